"""Finds linear layers in a graph, however the user wrote them."""

from typing import Any, NamedTuple

import torch

from ..tracing.graph import Graph, Node

aten = torch.ops.aten


class Linear(NamedTuple):
    """`input @ weight + bias`, where the weight is a parameter or its transpose."""

    input: Any  # a node or a placeholder
    param: int  # the weight's index in `graph.parameters`
    transposed: bool  # true for nn.Linear, which keeps a unit's weights in a row
    bias: Any  # a node, a placeholder or None


def is_transpose(node: Node) -> bool:
    if node.target is aten.permute.default:
        return [dim % 2 for dim in node.args[1]] == [1, 0]
    if node.target is aten.transpose.int:
        return len(node.shape) == 2 and node.args[1] % 2 != node.args[2] % 2
    return node.target is aten.t.default


def match_linear(node: Node, graph: Graph) -> Linear | None:
    if node.target is aten.addmm.default and not node.kwargs:
        bias, inputs, weight = node.args
    elif node.target in (aten.mm.default, aten.mv.default):
        bias, (inputs, weight) = None, node.args
    else:
        return None
    transposed = False
    while isinstance(weight, Node) and is_transpose(weight):
        weight, transposed = weight.args[0], not transposed
    if not isinstance(weight, Node) or weight.target is not None:
        return None
    index = graph.parameters.index(weight)
    return Linear(inputs, index, transposed and len(weight.shape) == 2, bias)
