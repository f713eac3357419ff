"""The result of one closure call, and the key under which its plans are cached."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.torch_compat import get_op_name
from .graph import Graph, Node, Placeholder


class GraphKey(NamedTuple):
    """Equal for two traces if a plan for one is valid for the other."""

    nodes: tuple[Any, ...]  # each one's target, arguments, shape and dtype
    tensors: tuple[Any, ...]  # of the parameters and the inputs: shape, dtype, device and so on
    output_indices: tuple[int, ...]  # of the loss, then the guards

    def compute_digest(self) -> str:
        """Names the sequence of operations, whatever the shapes, and alike in every process."""
        names = " ".join(get_op_name(target) for target, *_ in self.nodes)
        return hashlib.blake2b(names.encode(), digest_size=8).hexdigest()


class Trace(NamedTuple):
    graph: Graph
    key: GraphKey
    inputs: tuple[Any, ...]  # the values of `graph.placeholders`
    #: Whether the closure read other values into Python after computing the loss. That is usually
    #: logging, but they may have decided what it returned.
    may_branch: bool


def create_trace(
    graph: Graph, parameters: Sequence[Tensor], values: Mapping[Placeholder, Any], may_branch: bool
) -> Trace:
    """Numbers the placeholders that `graph` uses, and encodes its structure."""
    indices = {node: index for index, node in enumerate((*graph.parameters, *graph.nodes))}

    def encode_arguments(arguments: Iterable[Any]) -> tuple[Any, ...]:
        encoded: list[Any] = []
        for argument in arguments:
            kind = type(argument)
            if kind is Node:
                encoded.append(indices[argument])
            elif kind is Placeholder:
                if not hasattr(argument, "index"):
                    argument.index = len(graph.placeholders)
                    graph.placeholders.append(argument)
                encoded.append(-1 - argument.index)
            elif kind is list:
                encoded.append((list, encode_arguments(argument)))
            else:  # with its type, since 1 == 1.0 == True; as text, since 0.0 == -0.0 != nan
                encoded.append((kind, repr(argument) if kind in (float, complex) else argument))
        return tuple(encoded)

    nodes = tuple(
        (
            node.target,
            encode_arguments(node.args),
            (*node.kwargs, encode_arguments(node.kwargs.values())) if node.kwargs else (),
            node.shape,
            node.dtype,
        )
        for node in graph.nodes
    )
    inputs = tuple(values[placeholder] for placeholder in graph.placeholders)
    tensors = tuple(map(_describe_tensor, (*parameters, *inputs)))
    outputs = tuple(indices[node] for node in (graph.loss, *graph.guards))
    return Trace(graph, GraphKey(nodes, tensors, outputs), inputs, may_branch)


def _describe_tensor(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return None
    strides = value.stride() if value.layout is torch.strided else value.layout
    return type(value), value.shape, strides, value.dtype, value.device
