"""Bounds as a change of variables: a unit for each weight, and a smooth map into its range.

Where both bounds are finite, sizes are multiples of a tenth of their width. Bounds of ±5, the
range that the papers' sizes suit, therefore give the same sizes as no bounds.

Clipping would put a kink in the loss where a weight presses against a bound, and a search's
steps shrink to nothing at a kink. Here an unbounded point nears the bound along a parabola and is
then reflected, so the bound is an ordinary minimum. Away from the bounds the map is linear.
"""

import torch
from torch import Tensor

from ..core.parameters import ParameterVector
from .base import StepContext

UNITS_PER_WIDTH = 10.0
_MARGIN, _MAX_DISPLACEMENT = 0.3, 2.0  # in units, between finite bounds


def find_bounded_weights(weights: ParameterVector) -> Tensor:
    """Whether each weight has two finite, different bounds."""
    if weights.limits is None:
        return torch.zeros(weights.count, dtype=torch.bool, device=weights.device)
    return _measure_widths(*weights.limits) > 0


def compute_units(weights: ParameterVector) -> Tensor:
    """Each weight's unit. Without bounds, it is a scalar 1."""
    if weights.limits is None:
        return weights.create_tensor(1.0)
    widths = _measure_widths(*weights.limits)
    return torch.where(widths > 0, widths / UNITS_PER_WIDTH, 1.0)


def measure_distance(weights: ParameterVector, displacement: Tensor) -> Tensor:
    """The length of a displacement of unbounded points, in which reflected moves do not add up."""
    if weights.limits is not None:
        limited = displacement.clamp(-_MAX_DISPLACEMENT, _MAX_DISPLACEMENT)
        displacement = torch.where(find_bounded_weights(weights), limited, displacement)
    return torch.linalg.vector_norm(displacement)


def measure_weight_scale(context: StepContext) -> float:
    """The root mean square of the weights, in units; 0 if it is not finite."""
    scale = (context.start / compute_units(context.weights)).square_().mean().sqrt_()
    return float(scale.nan_to_num_(0.0, 0.0))


def _measure_widths(low: Tensor, high: Tensor) -> Tensor:
    """0 where a bound is infinite."""
    return (high - low).nan_to_num_(0.0, 0.0, 0.0)


def map_to_bounded(weights: ParameterVector, points: Tensor) -> Tensor:
    """What the model may hold for unbounded points ``[..., weights]``, which are in units."""
    if weights.limits is None:
        return weights.constrain(points)
    low, high = weights.limits
    below, above = _compute_margins(low, high)
    points = _reflect_points(points * compute_units(weights), low - below, high + above)
    # Relative to the margins, since the square of a tiny or huge width is not representable.
    lower = low + below * (((points - low) / below + 1) / 2).square()
    upper = high - above * (((high - points) / above + 1) / 2).square()
    points = torch.where(points < low + below, lower, points)
    points = torch.where(points > high - above, upper, points)
    return weights.constrain(points)


def convert_to_weights(points: Tensor, context: StepContext) -> Tensor:
    """The weights for `points`, with those of a group whose lr is 0 exactly as they were."""
    rates, weights = context.learning_rates, map_to_bounded(context.weights, points)
    if all(rates):
        return weights
    return torch.where(context.weights.expand_per_parameter(rates) == 0, context.start, weights)


def map_to_unbounded(weights: ParameterVector, flat: Tensor) -> Tensor:
    """The unbounded point for weights that lie within their bounds."""
    if weights.limits is None:
        return flat
    low, high = weights.limits
    below, above = _compute_margins(low, high)
    lower = low + below * (2 * ((flat - low) / below).sqrt() - 1)
    upper = high - above * (2 * ((high - flat) / above).sqrt() - 1)
    points = torch.where(flat < low + below, lower, torch.where(flat > high - above, upper, flat))
    return points / compute_units(weights)


def _compute_margins(low: Tensor, high: Tensor) -> list[Tensor]:
    """How far inside each bound its parabola begins."""
    relative = (high - low) * (_MARGIN / UNITS_PER_WIDTH)
    margins = (torch.where(relative.isfinite(), relative, (1 + b.abs()) / 20) for b in (low, high))
    return [margin.nan_to_num(posinf=0.0) for margin in margins]


def _reflect_points(points: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Points reflected back and forth until they lie between `first` and `last`."""
    period = 2 * (last - first)
    outside = ((points < first) | (points > last)) & period.isfinite()
    wrapped = first + (points - first).remainder(period).nan_to_num(0.0)  # equal bounds give NaN
    points = torch.where(outside, wrapped, points)
    points = torch.minimum(points, 2 * last - points)
    return torch.maximum(points, 2 * first - points)
