"""How a change confined to part of a tensor passes through an operation.

One weight changes one unit of its layer. While a change stays confined like that, only the part
is recomputed. An operation with no rule here is replayed whole.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...tracing.graph import Node, Value

aten = torch.ops.aten
SliceIndex = tuple[slice, ...]
ALL = slice(None)


class SliceUpdate(NamedTuple):
    """A node's cached value, with ``values`` in place of ``region``."""

    region: SliceIndex
    values: Any


class TrialValues:
    """The nodes that differ from their cached values during one trial."""

    def __init__(self, cached: dict[Value, Any]) -> None:
        self.cached_values = cached
        self.changed: dict[Node, Any] = {}  # an update, or the whole new value
        self.sliced_node_count = 0  # recomputed nodes up to the last one that a rule applied to
        self._full_values: dict[Node, Tensor] = {}
        self._fully_changed: set[Node] = set()

    def set_value(self, node: Node, change: Any) -> None:
        if type(change) is SliceUpdate and all(part is ALL for part in change.region):
            change = change.values
        if type(change) is not SliceUpdate:
            self._fully_changed.add(node)
        self.changed[node] = change

    def recompute_node(self, node: Node) -> None:
        result = self._apply_rule(node) if self._fully_changed.isdisjoint(node.inputs) else None
        if result is not None:
            self.sliced_node_count = len(self.changed)
        self.set_value(node, node.run(self.get_full_value) if result is None else result)

    def _apply_rule(self, node: Node) -> Any:
        rule = _find_rule(node.target)
        if not rule or any(map(self._is_sparse, node.args)):
            return None
        return rule(node, self, [self.changed[p] for p in node.inputs if p in self.changed])

    def _is_sparse(self, argument: Any) -> bool:
        return getattr(self.get_cached_value(argument), "layout", torch.strided) != torch.strided

    def get_full_value(self, node: Any) -> Any:
        change = self.changed.get(node)
        if type(change) is not SliceUpdate:
            return self.cached_values[node] if change is None else change
        if not isinstance(change.values, Tensor):
            return node.run(self.get_full_value)
        if node not in self._full_values:
            self._full_values[node] = _apply_update(self.cached_values[node], change)
        return self._full_values[node]

    def get_cached_value(self, value: Any) -> Any:
        return self.cached_values[value] if isinstance(value, Value) else value

    def is_changed(self, value: Any) -> bool:
        return type(value) is Node and value in self.changed

    def compute_difference(self, node: Node) -> tuple[SliceIndex, Tensor]:
        index, values = self.changed[node]
        return index, values - self.cached_values[node][index]

    def commit_values(self) -> None:
        """Writes the trial's values into the cache."""
        for node, change in self.changed.items():
            if type(change) is not SliceUpdate:
                self.cached_values[node] = change
            elif isinstance(change.values, Tensor):
                self.cached_values[node][change.region] = change.values


def create_element_index(position: tuple[int, ...], shape: tuple[int, ...]) -> SliceIndex:
    return tuple(_create_slice(start, 1, size) for start, size in zip(position, shape, strict=True))


def _create_slice(start: int, length: int, size: int) -> slice:
    return ALL if length == size else slice(start, start + length)


def _slice_operand(tensor: Any, index: SliceIndex) -> Any:
    """The part of an operand that broadcasts to ``index``."""
    if not isinstance(tensor, Tensor) or tensor.ndim == 0:
        return tensor
    parts = zip(index[len(index) - tensor.ndim :], tensor.shape, strict=True)
    return tensor[tuple(ALL if size == 1 else part for part, size in parts)]


def _apply_update(cached: Tensor, update: SliceUpdate) -> Tensor:
    """A copy with the update in place. Unlike an assignment, joining works under vmap."""
    index, values = update
    for dim, part in reversed([*enumerate(index)]):
        if part is not ALL:
            around, leading = cached[index[:dim]], [ALL] * dim
            before, after = (*leading, slice(part.start)), (*leading, slice(part.stop, None))
            values = torch.cat([around[before], values, around[after]], dim)
    return values


def _compute_bounding_index(indices: list[SliceIndex], shape: tuple[int, ...]) -> SliceIndex:
    bounding = []
    for parts, size in zip(zip(*indices, strict=True), shape, strict=True):
        starts, stops, _ = zip(*(part.indices(size) for part in parts), strict=True)
        bounding.append(_create_slice(min(starts), max(stops) - min(starts), size))
    return tuple(bounding)


def _extend_update(cached: Tensor, update: SliceUpdate, index: SliceIndex) -> Tensor:
    """The patched values in a index that contains the update's."""
    inner = tuple(
        part if outer is ALL else slice(part.start - outer.start, part.stop - outer.start)
        for part, outer in zip(update.region, index, strict=True)
    )
    return _apply_update(cached[index], SliceUpdate(inner, update.values))


def _update_pointwise(
    node: Node, trial: TrialValues, updates: list[SliceUpdate]
) -> SliceUpdate | None:
    if node.dtype is None:
        return None
    indices = [
        (ALL,) * (len(node.shape) - len(update.region)) + update.region for update in updates
    ]
    index, are_equal = indices[0], indices.count(indices[0]) == len(indices)
    if not are_equal:  # neighbours, as in x[1:] - x[:-1]
        if any(parent.shape != node.shape for parent in node.inputs):
            return None
        index = _compute_bounding_index(indices, node.shape)

    def get_part(value: Any) -> Any:
        if not trial.is_changed(value):
            return _slice_operand(trial.get_cached_value(value), index)
        update = trial.changed[value]
        return (
            update.values
            if are_equal
            else _extend_update(trial.cached_values[value], update, index)
        )

    assert node.target is not None
    keywords = {name: get_part(value) for name, value in node.kwargs.items()}
    return SliceUpdate(index, node.target(*map(get_part, node.args), **keywords))


def _update_slice(node: Node, trial: TrialValues, updates: list[SliceUpdate]) -> SliceUpdate | None:
    (index, values), shape = updates[0], node.inputs[0].shape
    dim = node.get_argument(1, "dim", 0) % len(shape)
    if index[dim] is ALL:
        return SliceUpdate(index, node.run(lambda _: values))
    taken = slice(
        node.get_argument(2, "start"), node.get_argument(3, "end"), node.get_argument(4, "step")
    )
    start, stop, step = taken.indices(shape[dim])
    first, last = max(index[dim].start, start), min(index[dim].stop, stop)
    if step != 1 or first >= last:
        return None
    moved = (
        *index[:dim],
        _create_slice(first - start, last - first, stop - start),
        *index[dim + 1 :],
    )
    return SliceUpdate(moved, values.narrow(dim, first - index[dim].start, last - first))


def _update_permute(node: Node, trial: TrialValues, updates: list[SliceUpdate]) -> SliceUpdate:
    index, values = updates[0]
    order = list(range(len(index)))
    if node.target is aten.permute.default:
        order = node.args[1]
    elif node.target is aten.t.default:
        order.reverse()
    else:
        first, second = node.args[1:]
        order[first], order[second] = order[second], order[first]
    return SliceUpdate(tuple(index[dim] for dim in order), values.permute(order))


def _update_reshape(
    node: Node, trial: TrialValues, updates: list[SliceUpdate]
) -> SliceUpdate | None:
    """Possible where each confined dimension is the leading part of one new dimension."""
    index, values = updates[0]
    old, new = node.inputs[0].shape, node.shape
    new_index, shape = [ALL] * len(new), list(new)
    for dim, part in enumerate(index):
        if part is ALL:
            continue
        leading = math.prod(old[:dim])
        targets = [d for d in range(len(new)) if math.prod(new[:d]) == leading and new[d] > 1]
        if not targets or new[targets[0]] % old[dim] or new_index[targets[0]] is not ALL:
            return None
        factor = new[targets[0]] // old[dim]
        new_index[targets[0]] = slice(part.start * factor, part.stop * factor)
        shape[targets[0]] = (part.stop - part.start) * factor
    return SliceUpdate(tuple(new_index), values.reshape(shape))


def _update_product(
    node: Node, trial: TrialValues, updates: list[SliceUpdate]
) -> SliceUpdate | None:
    """A matrix product moves by the product of the difference."""
    *bias, left, right = node.args
    index: SliceIndex
    if len(updates) > 1 or node.kwargs:
        return None
    if trial.is_changed(left):
        (rows, inner), difference = trial.compute_difference(left)
        index, factors = (rows, ALL), (difference, trial.get_cached_value(right)[inner])
    elif trial.is_changed(right):
        (inner, columns), difference = trial.compute_difference(right)
        index, factors = (ALL, columns), (trial.get_cached_value(left)[:, inner], difference)
    else:
        part, difference = trial.compute_difference(bias[0])
        index = (ALL, ALL, *part)[-2:]
        return SliceUpdate(index, trial.cached_values[node][index] + difference)
    multiply_add = torch.addcmul if factors[0].shape[1] == 1 else torch.addmm
    return SliceUpdate(index, multiply_add(trial.cached_values[node][index], *factors))


def _update_convolution(
    node: Node, trial: TrialValues, updates: list[SliceUpdate]
) -> SliceUpdate | None:
    image, kernel, bias, *settings = node.args
    if len(updates) > 1 or settings[3] or settings[5] != 1:  # transposed, or in groups
        return None
    spatial = (ALL,) * (len(node.shape) - 2)
    if trial.is_changed(bias):
        (units,), difference = trial.compute_difference(bias)
        index, delta = (ALL, units, *spatial), difference.reshape(-1, *[1] * len(spatial))
    elif trial.is_changed(kernel):
        (units, channels, *taps), difference = trial.compute_difference(kernel)
        padding = []
        for tap, size in zip(reversed(taps), reversed(kernel.shape), strict=False):
            start, stop, _ = tap.indices(size)
            padding += [start, size - stop]
        difference = aten.constant_pad_nd(difference, padding)
        index = (ALL, units, *spatial)
        delta = aten.convolution(
            trial.get_cached_value(image)[:, channels], difference, None, *settings
        )
    else:
        (rows, channels, *positions), difference = trial.compute_difference(image)
        if tuple(positions) != spatial:
            return None
        index = (rows, ALL, *spatial)
        delta = aten.convolution(
            difference, trial.get_cached_value(kernel)[:, channels], None, *settings
        )
    return SliceUpdate(index, trial.cached_values[node][index] + delta)


def _update_pool(node: Node, trial: TrialValues, updates: list[SliceUpdate]) -> SliceUpdate | None:
    index, values = updates[0]
    assert node.target is not None
    return (
        SliceUpdate(index, node.target(values, *node.args[1:]))
        if index[-2:] == (ALL, ALL)
        else None
    )


def _update_batch_norm(
    node: Node, trial: TrialValues, updates: list[SliceUpdate]
) -> SliceUpdate | None:
    """Channels are normalised apart."""
    image, *per_channel = node.args[:5]
    channels = updates[0].region[1 if trial.is_changed(image) else 0]
    index = (ALL, channels, *[ALL] * (len(image.shape) - 2))
    if len(updates) > 1 or (trial.is_changed(image) and updates[0].region != index):
        return None
    operands = [
        updates[0].values
        if trial.is_changed(value)
        else _slice_operand(trial.get_cached_value(value), part)
        for value, part in ((image, index), *((value, (channels,)) for value in per_channel))
    ]
    return SliceUpdate(index, aten.native_batch_norm(*operands, *node.args[5:]))


def _update_first_result(
    node: Node, trial: TrialValues, updates: list[SliceUpdate]
) -> SliceUpdate | None:
    return SliceUpdate(updates[0].region, updates[0].values[0]) if node.args[1] == 0 else None


def _update_reduction(node: Node, trial: TrialValues, updates: list[SliceUpdate]) -> Tensor | None:
    (source,) = node.inputs
    if source.dtype != node.dtype:
        return None
    factor = 1 / source.numel if node.target is aten.mean.default else 1
    return torch.add(
        trial.cached_values[node], trial.compute_difference(source)[1].sum(), alpha=factor
    )


Rule = Callable[[Node, TrialValues, list[SliceUpdate]], Any]
_RULES: dict[Any, Rule] = {
    **dict.fromkeys((aten.t.default, aten.transpose.int, aten.permute.default), _update_permute),
    **dict.fromkeys(
        (aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim), _update_reshape
    ),
    **dict.fromkeys((aten.mm.default, aten.addmm.default), _update_product),
    **dict.fromkeys((aten.sum.default, aten.mean.default), _update_reduction),
    **dict.fromkeys((aten.max_pool2d_with_indices.default, aten.avg_pool2d.default), _update_pool),
    aten._adaptive_avg_pool2d.default: _update_pool,
    aten.slice.Tensor: _update_slice,
    aten.convolution.default: _update_convolution,
    aten.native_batch_norm.default: _update_batch_norm,
    operator.getitem: _update_first_result,
}
#: Their rules add a difference to the kept result, instead of recomputing a part of it.
ADDITIVE_OPERATIONS = {
    op
    for op, rule in _RULES.items()
    if rule in (_update_product, _update_convolution, _update_reduction)
}


def _find_rule(op: Any) -> Rule | None:
    if op not in _RULES and torch.Tag.pointwise in getattr(op, "tags", ()):
        _RULES[op] = _update_pointwise
    return _RULES.get(op)
