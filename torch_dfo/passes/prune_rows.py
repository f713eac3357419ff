"""Moves a selection of rows ahead of the operations that treat each row separately.

A classifier reads one position of each sequence, so the layers after the last attention need to
compute only that position. A row is a vector along the last dimension.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..tracing.functionalization import apply_dropout_mask
from ..tracing.graph import Graph, Node, Value
from .perturb_activations import PRODUCTS

aten = torch.ops.aten

_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.clone.default}
_UNTAGGED_POINTWISE_OPS = {aten._to_copy.default, aten.to.dtype, apply_dropout_mask}
_SINGLE_DIMENSION_SELECTIONS = {aten.select.int, aten.slice.Tensor, aten.index_select.default}


def _is_row_selection(node: Node) -> bool:
    """Whether `node` reads at most half the rows of `args[0]`, the same for all candidates."""
    if node.kwargs or not node.args or node.inputs != [source := node.args[0]]:
        return False
    last_dimension = len(source.shape) - 1
    if last_dimension < 1 or not 0 < 2 * node.numel <= source.numel:
        return False
    if node.target is aten.index.Tensor:
        masks = [i for i in node.args[1] if i is not None and i.dtype in (torch.bool, torch.uint8)]
        return len(node.args[1]) + sum(len(mask.shape) - 1 for mask in masks) <= last_dimension
    if node.target in _SINGLE_DIMENSION_SELECTIONS:
        return bool(node.get_argument(1, "dim", 0) not in (-1, last_dimension))
    return False


def _find_row_operands(node: Node) -> list[int]:
    """The positions of the arguments whose row i alone gives row i of `node`.

    Empty unless all other arguments are the same for each row.
    """
    target, args = node.target, node.args
    if any(isinstance(value, Value | torch.memory_format) for value in node.kwargs.values()):
        return [0] if target is aten.clone.default else []
    if target in _RESHAPES:
        return [0] if args[0].shape[-1:] == node.shape[-1:] else []
    if target in PRODUCTS:
        has_matrix_bias = target is aten.addmm.default and len(args[0].shape) > 1
        return [] if has_matrix_bias else [PRODUCTS[target] - 1]
    if target is aten.native_layer_norm.default:
        return [0] if len(args[1]) == 1 else []
    if target is operator.getitem:
        return [0] if args[0].target is aten.native_layer_norm.default and args[1] == 0 else []
    if target is aten.mean.dim:
        return [0] if args[1:] == ([-1], True) else []
    if target in _UNTAGGED_POINTWISE_OPS or torch.Tag.pointwise in getattr(target, "tags", ()):
        positions = [i for i, a in enumerate(args) if isinstance(a, Value) and len(a.shape) > 1]
        return positions if all(args[i].shape[:-1] == node.shape[:-1] for i in positions) else []
    return []


def _find_prunable_nodes(graph: Graph) -> dict[Node, Node]:
    """Maps each node of which only one selection's rows are needed to that selection."""
    required: dict[Any, Node | None] = dict.fromkeys([graph.loss, *graph.guards])  # None: all rows
    prunable = {}
    for node in reversed(graph.nodes):
        if (selection := required[node]) is not None and (positions := _find_row_operands(node)):
            prunable[node] = selection
        else:
            selection, positions = node, [0] if _is_row_selection(node) else []
        operands = [node.args[position] for position in positions]
        for source in node.inputs:
            is_selected = operands.count(source) == node.inputs.count(source)
            is_exclusive = is_selected and required.get(source, selection) is selection
            required[source] = selection if is_exclusive else None
    for node, selection in [*prunable.items()]:  # a tuple has no rows to gather
        if node.target is operator.getitem and node.args[0] not in prunable:
            prunable = {other: s for other, s in prunable.items() if s is not selection}
    profitable = {selection for node, selection in prunable.items() if node.target in PRODUCTS}
    return {node: selection for node, selection in prunable.items() if selection in profitable}


def gather_rows(tensor: Tensor, shape: Sequence[int], op: Any, args: Sequence[Any]) -> Tensor:
    """A matrix of the rows that `op` selects, if those of `tensor` are arranged in `shape`."""
    return op(tensor.reshape(*shape, -1), *args).reshape(-1, tensor.shape[-1])


def prune_unused_rows(graph: Graph) -> Graph:
    """Returns `graph` itself if no matrix product has unused rows."""
    prunable = _find_prunable_nodes(graph)

    def create_pruned_node(
        like: Value, selection: Node, op: Any, args: Any, kwargs: Any = None
    ) -> Node:
        node = Node(op, args, kwargs, like)
        if like.shape:
            node.shape = math.prod(selection.shape[:-1]), like.shape[-1]
        return node

    def replace_node(node: Node, get_new: Callable[[Any], Any]) -> Node | None:
        if (selection := prunable.get(node)) is None:
            if node.args and isinstance(node.args[0], Node) and node.args[0] in prunable:
                return Node(aten.reshape.default, [get_new(node.args[0]), [*node.shape]], like=node)
            return None
        args, kwargs = node.map_arguments(get_new)
        source, *indices = selection.args
        for position in _find_row_operands(node):
            if (operand := node.args[position]) not in prunable:
                gather_args = [args[position], [*source.shape[:-1]], selection.target, indices]
                args[position] = create_pruned_node(operand, selection, gather_rows, gather_args)
        if node.target in _RESHAPES:
            return args[0]
        return create_pruned_node(node, selection, node.target, args, kwargs)

    return graph.rewrite(replace_node) if prunable else graph
