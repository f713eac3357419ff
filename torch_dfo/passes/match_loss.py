"""Recognizes the losses that have kernels, among the terms of a decomposed loss."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tracing.graph import Node
from .decompose_loss import Coefficient, Inputs, get_input_value, match_square, skip_reshapes

aten = torch.ops.aten
#: The targets and the weights, which broadcast to the output. None rejects a step's values.
LossTables = tuple[Coefficient, Coefficient] | None


class LossPattern(NamedTuple):
    """The terms add up to `sum(weights * kernel(output, targets, setting))`."""

    name: str  # of the kernel that each backend has for it
    output: Node
    compute_tables: Callable[..., LossTables]  # from the inputs, then each term's coefficient
    setting: float = 0.0
    #: False if the kernel reduces the output's last dimension. The weights are then one number, and
    #: a row whose targets are all 0 must be skipped, since torch ignores it even if it overflows.
    is_elementwise: bool = True


def _match_operator(
    node: Node, name: str, reduction_index: int, is_symmetric: bool = False, scale: float = 1.0
) -> LossPattern | None:
    """One of torch's loss operators, applied to an output and constant targets."""
    output, targets = node.args[:2]
    if is_symmetric and isinstance(targets, Node):
        output, targets = targets, output
    if node.inputs != [output] or not _can_broadcast(targets.shape, output.shape):
        return None
    if node.get_argument(reduction_index, "reduction", 1) == 1:
        scale /= output.numel
    return LossPattern(name, output, lambda inputs, c: (inputs[targets.index], c * scale))


def _can_broadcast(shape: tuple[int, ...], output_shape: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], output_shape[::-1], strict=False)
    return len(shape) <= len(output_shape) and all(size in (1, other) for size, other in pairs)


def _match_residual(name: str, residual: Node) -> LossPattern | None:
    """For an even function of the output minus the targets, in either order."""
    difference = skip_reshapes(residual)
    if difference.target not in (aten.sub.Tensor, aten.rsub.Scalar) or len(difference.inputs) > 1:
        return LossPattern(name, residual, lambda inputs, coefficient: (0.0, coefficient))
    (source,) = difference.inputs
    if difference.get_argument(2, "alpha", 1) != 1 or source.numel != difference.numel:
        return None
    targets = difference.args[difference.args[0] is source]

    def compute_tables(inputs: Inputs, weights: Coefficient) -> LossTables:
        if isinstance(weights, Tensor):
            weights = weights.reshape(difference.shape)
        return get_input_value(targets, inputs), weights

    return LossPattern(name, _reshape_like(source, difference), compute_tables)


def _reshape_like(source: Node, like: Node) -> Node:
    return Node(aten.reshape.default, [source, like.shape], like=like)


def _match_huber(node: Node) -> LossPattern | None:
    is_huber = node.target is aten.huber_loss.default
    delta = node.get_argument(3, "delta" if is_huber else "beta", 1.0)
    pattern = (
        _match_operator(node, "huber", 2, True, 1 if is_huber else 1 / delta) if delta else None
    )
    return pattern and pattern._replace(setting=delta)


def _match_soft_margin(node: Node) -> LossPattern | None:
    if (pattern := _match_operator(node, "soft_margin", 2)) is None:
        return None

    def compute_tables(inputs: Inputs, coefficient: Coefficient) -> LossTables:
        # The kernels skip an element of weight 0, but torch gives NaN for 0 times an overflow.
        has_zeros = not torch.as_tensor(coefficient).all()
        return None if has_zeros else pattern.compute_tables(inputs, coefficient)

    return pattern._replace(compute_tables=compute_tables)


def _combine_log_weights(positive: Any, negative: Any, dtype: Any) -> LossTables:
    """`-(positive * log(p) + negative * log(1 - p))` as a weighted binary cross-entropy."""
    weights = torch.as_tensor(positive + negative, dtype=dtype)
    targets = positive / weights  # NaN or infinite where the two cancel
    return (targets, weights) if ((targets >= 0) & (targets <= 1)).all() else None


def _match_sigmoid(pattern: LossPattern, min_log: float) -> LossPattern | None:
    """Makes the logits the output, if the output is their sigmoid."""
    source = skip_reshapes(pattern.output)
    if source.target is not aten.sigmoid.default:
        return None
    return pattern._replace(output=_reshape_like(source.args[0], pattern.output), setting=min_log)


def _match_binary(node: Node) -> LossPattern | None:
    takes_logits = node.target is aten.binary_cross_entropy_with_logits.default
    name, reduction_index = (
        ("binary_from_logits", 4) if takes_logits else ("binary_from_sigmoid", 3)
    )
    if (pattern := _match_operator(node, name, reduction_index)) is None:
        return None
    weight = node.get_argument(2, "weight")
    pos_weight = node.get_argument(3, "pos_weight") if takes_logits else None

    def compute_tables(inputs: Inputs, coefficient: Coefficient) -> LossTables:
        tables: Any = pattern.compute_tables(inputs, coefficient)
        targets, weights = tables
        if weight is not None:
            weights = weights * inputs[weight.index].to(node.dtype)
        if pos_weight is None:
            return targets, weights
        targets = targets.to(node.dtype)
        tables = _combine_log_weights(inputs[pos_weight.index] * targets, 1 - targets, node.dtype)
        return tables and (tables[0], tables[1] * weights)

    weighted = pattern._replace(compute_tables=compute_tables)
    return weighted if takes_logits else _match_sigmoid(weighted, -100.0)


def _match_log_pair(terms: list[Node]) -> LossPattern | None:
    """`-(y * log(p) + (1 - y) * log(1 - p))`, as in the papers."""
    if len(terms) != 2 or any(term.target is not aten.log.default for term in terms):
        return None
    order = -1 if terms[0].args[0].target is aten.rsub.Scalar else 1
    probability, complement = (term.args[0] for term in terms[::order])
    if complement.target is not aten.rsub.Scalar or complement.args != (probability, 1):
        return None

    def compute_tables(inputs: Inputs, *coefficients: Coefficient) -> LossTables:
        positive, negative = coefficients[::order]
        return _combine_log_weights(-positive, -negative, probability.dtype)

    pattern = LossPattern("binary_from_sigmoid", probability, compute_tables)
    return _match_sigmoid(pattern, -math.inf)


def _match_log_softmax(node: Node) -> LossPattern | None:
    if not node.shape or node.args[1] not in (-1, len(node.shape) - 1):
        return None
    return LossPattern("cross_entropy", node.args[0], lambda _, c: (c, -1.0), is_elementwise=False)


_MATCHERS: dict[Any, Callable[[Node], LossPattern | None]] = {
    aten.mse_loss.default: lambda node: _match_operator(node, "squared", 2, is_symmetric=True),
    aten.abs.default: lambda node: _match_residual("absolute", node.args[0]),
    aten.huber_loss.default: _match_huber,
    aten.smooth_l1_loss.default: _match_huber,
    aten.soft_margin_loss.default: _match_soft_margin,
    aten.binary_cross_entropy_with_logits.default: _match_binary,
    aten.binary_cross_entropy.default: _match_binary,
    aten._log_softmax.default: _match_log_softmax,
}


def match_loss(terms: list[Node]) -> LossPattern | None:
    if len(terms) != 1:
        return _match_log_pair(terms)
    (node,) = terms
    if (residual := match_square(node)) is not None:
        return _match_residual("squared", residual)
    return _MATCHERS[node.target](node) if node.target in _MATCHERS else None
