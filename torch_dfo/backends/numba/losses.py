"""A kernel for each loss that `passes/match_loss.py` names.

A kernel returns each row's loss, from a tile's `count` outputs and targets.
"""

from typing import Any, NamedTuple

from ..mlp.formulas import ELEMENTWISE_LOSSES, Formula
from .compilation import add_name_suffix, create_dispatcher, inlined
from .simd import broadcast_scalar, fma, is_any_set, load, where
from .vector_math import clamp_min, compile_formula, exp_of_negative, log, log1p

#: By name. A kernel's position is its id.
LOSS_KERNELS: dict[str, Any] = {}


class Tile(NamedTuple):
    """Output `k` is `outputs[k] + change * direction[k]`, so that a trial need not store it."""

    outputs: Any
    output_stride: int
    change: Any
    direction: Any
    targets: Any
    target_stride: int


@inlined
def load_output(tile: Tile, k: int) -> Any:
    return fma(tile.change, tile.direction[k], load(tile.outputs + k * tile.output_stride))


@inlined
def _load_target(tile: Tile, k: int) -> Any:
    return load(tile.targets + k * tile.target_stride)


def register_loss(function: Any) -> Any:
    """Registers `function(setting, tile, count)` under its name, in place of a slower formula."""
    LOSS_KERNELS[function.__name__] = inlined(function)
    return LOSS_KERNELS[function.__name__]


def _create_elementwise_kernel(formula: Formula) -> Any:
    """The sum of `formula` over a row's outputs."""
    compiled = compile_formula(formula)

    def sum_losses(setting: Any, tile: Any, count: int) -> Any:
        result = broadcast_scalar(tile.outputs, 0.0)
        for k in range(count):
            result += compiled(load_output(tile, k), _load_target(tile, k), setting)
        return result

    return inlined(add_name_suffix(sum_losses, formula.__name__))


LOSS_KERNELS |= {name: _create_elementwise_kernel(f) for name, f in ELEMENTWISE_LOSSES.items()}
_sum_rounded_losses = LOSS_KERNELS["binary_from_sigmoid"]


@register_loss
def binary_from_logits(setting: Any, tile: Any, count: int) -> Any:
    """The terms log(1 + exp(-|z|)) share one logarithm: that of their product."""
    result = zeros = broadcast_scalar(tile.outputs, 0.0)
    for first in range(0, count, 64):  # 2**64 cannot overflow
        excess = zeros  # the product minus one, which keeps small terms exact
        for k in range(first, min(first + 64, count)):
            z = load_output(tile, k)
            exponential = exp_of_negative(-abs(z))
            excess = fma(excess, exponential, excess + exponential)
            result += fma(-z, _load_target(tile, k), clamp_min(z, 0.0))
        result += log1p(excess)
    return result


@register_loss
def binary_from_sigmoid(min_log: Any, tile: Any, count: int) -> Any:
    """As from logits, except in rows where rounding the probability changes the loss."""
    result = binary_from_logits(min_log, tile, count)
    saturation = broadcast_scalar(tile.outputs, 0.0)
    for k in range(count):
        z = load_output(tile, k)
        near_one = where(_load_target(tile, k) < 1.0, 2.0 * z, z if min_log < -100 else 0.0 * z)
        saturation = clamp_min(saturation, clamp_min(near_one, -0.2 * z))
    if not is_any_set(saturation > 16.0):
        return result
    return where(saturation > 16.0, _sum_rounded_losses(min_log, tile, count), result)


@register_loss
def cross_entropy(setting: Any, tile: Any, count: int) -> Any:
    """The targets include all weights: those of classes, of smoothing and of the mean."""
    maximum = load_output(tile, 0)
    for k in range(1, count):
        maximum = clamp_min(maximum, load_output(tile, k))
    exponential_sum = target_sum = result = broadcast_scalar(tile.outputs, 0.0)
    for k in range(count):
        z, target = load_output(tile, k) - maximum, _load_target(tile, k)
        exponential_sum += exp_of_negative(z)
        target_sum += target
        result = fma(-z, target, result)
    return fma(target_sum, log(exponential_sum), result)


#: `(id, setting, tile, count)`
compute_row_losses = create_dispatcher("compute_row_losses", [*LOSS_KERNELS.values()])
