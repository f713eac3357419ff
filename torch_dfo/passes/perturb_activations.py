"""Applies a weight's low-rank offset to the result of the operation that reads the weight.

`x @ (W + b aᵀ)` is `x @ W + (x @ b) aᵀ`, and lookups and convolutions split likewise. No perturbed
matrix is formed, so a half-precision weight need not be able to represent the offset.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.low_rank import Offset
from ..core.torch_compat import is_batched
from ..tracing.graph import Graph, Node, Placeholder
from .match_linear import is_transpose

aten = torch.ops.aten

#: The position of the weight among each operation's arguments.
PRODUCTS = {aten.mm.default: 1, aten.addmm.default: 2}
LOOKUPS = {aten.embedding.default: 0, aten.index_select.default: 0, aten.index.Tensor: 0}
_WEIGHT_POSITIONS = PRODUCTS | LOOKUPS | {aten.convolution.default: 1}


def find_weight_position(op: Any, args: Sequence[Any], kwargs: Any) -> int | None:
    """The argument whose offset `run_with_offset` can apply. `args` has tensors or graph values."""
    if (position := _WEIGHT_POSITIONS.get(op)) is None or kwargs:
        return None
    if op is aten.convolution.default:
        is_transposed, group_count = args[6], args[8]
        return position if group_count == 1 and not is_transposed else None
    if op is aten.index_select.default and args[1] != 0:
        return None
    if op is aten.index.Tensor and (
        len(args[1]) != 1 or args[1][0].dtype not in (torch.int64, torch.int32)
    ):
        return None
    return position if len(args[position].shape) == 2 else None


def get_row_indices(op: Any, args: Sequence[Any]) -> Tensor:
    """The rows that one of `LOOKUPS` reads."""
    if op is aten.index.Tensor:
        return args[1][0]
    return args[2] if op is aten.index_select.default else args[1]


def run_with_offset(op: Any, args: Sequence[Any], *factors: Tensor) -> Tensor:
    """`op(*args)`, as if `Offset(*factors)` had been added to the weight among `args`."""
    result = op(*args)
    left, right, coefficients = factors
    left, right, coefficients = left.to(result), right.to(result), coefficients.to(result.device)
    if op is aten.convolution.default:
        kernels = right.view(-1, *args[1].shape[1:])
        responses = op(args[0], kernels, None, *args[3:]).movedim(1, -1)
        return _add_product(result.movedim(1, -1), responses * coefficients, left).movedim(-1, 1)
    if op in LOOKUPS:
        return _add_product(result, left.t()[get_row_indices(op, args)] * coefficients, right)
    return _add_product(result, (args[PRODUCTS[op] - 1] @ left.t()) * coefficients, right)


def _add_product(result: Tensor, responses: Tensor, factor: Tensor) -> Tensor:
    responses = responses.to(result.dtype)
    if not is_batched(responses) and result.ndim == responses.ndim == 2:
        return result.addmm_(responses, factor)  # logits can be the largest tensor of all
    if is_batched(responses) and not is_batched(result):  # the candidates share `result`
        return result + responses @ factor
    return result.add_(responses @ factor)


def build_perturbed_weight(weight: Tensor, *factors: Tensor) -> Tensor:
    """For the operations that `run_with_offset` does not cover."""
    return Offset(*factors).add_to(weight).to(weight.dtype)


def _find_source(value: Any) -> tuple[Node, list[Node]] | None:
    """The parameter that `value` is a transpose or a cast of, and those operations in order."""
    chain: list[Node] = []
    while isinstance(value, Node) and value.target is not None:
        is_cast = value.target is aten._to_copy.default and value.dtype.is_floating_point  # type: ignore[union-attr]
        if not (is_cast or is_transpose(value)):
            return None
        chain.insert(0, value)
        value = value.args[0]
    return (value, chain) if isinstance(value, Node) else None


def perturb_activations(graph: Graph) -> Graph:
    """A graph whose only parameter is one candidate's coefficients.

    The weights, the left factors and the right factors follow the placeholders of `graph`.
    """
    coefficients = Node(None)
    weights, left, right = ([*map(Placeholder, graph.parameters)] for _ in range(3))
    operands = dict(zip(graph.parameters, zip(weights, left, right, strict=True), strict=True))

    def replace_node(node: Node, get_new: Callable[[Any], Any]) -> Node | None:
        if node in operands:
            return Node(build_perturbed_weight, [*operands[node], coefficients], like=node)
        position = find_weight_position(node.target, node.args, node.kwargs)
        if position is None or (source := _find_source(node.args[position])) is None:
            return None
        weight: Any
        weight, *factors = operands[source[0]]
        for link in source[1]:  # without `like`, since no candidate has its own copy
            weight = Node(link.target, [weight, *link.args[1:]], link.kwargs)
            factors = factors[::-1] if is_transpose(link) else factors
        args, _ = node.map_arguments(get_new)
        args[position] = weight
        return Node(run_with_offset, [node.target, args, *factors, coefficients], like=node)

    return graph.rewrite(replace_node, [coefficients], [*weights, *left, *right])
