"""A line search for the strong Wolfe conditions that treats NaN as a step too long."""

import math
from collections.abc import Callable
from typing import NamedTuple

_ARMIJO_FACTOR = (
    1e-4  # the fraction of the decrease predicted by the first slope that a step must reach
)
_MAX_TRIAL_COUNT = 25
_MAX_UNRESOLVED_COUNT = 3  # trials inside a bracket whose costs differ only by rounding
_GROWTH_FACTOR = 4.0
_MARGIN = 0.1  # keeps a trial off the ends of its bracket, so that the bracket shrinks


class LinePoint(NamedTuple):
    step: float
    cost: float
    slope: float = math.nan  # measured only where it can matter


def search_strong_wolfe(
    compute_cost: Callable[[float], float],
    compute_slope: Callable[[], float],
    start: LinePoint,
    step: float,
    curvature_tolerance: float,
    atol: float,
) -> LinePoint:
    """A step that lowers the cost and flattens the slope; failing that, the best one, or ``start``.

    Args:
        compute_cost: The cost after a step.
        compute_slope: The slope where `compute_cost` was last called. The result is the last
            point at which it was called and was finite.
        start: The cost and the (negative) slope at step 0.
        step: The first one to try.
        curvature_tolerance: The fraction of the first slope that may remain.
        atol: The cost's rounding. Where costs differ by less, slopes alone decide: in float32
            a narrow valley gives such small gains long before its end.
    """
    best, previous, far = start, start, None  # a minimum lies between best and far
    unresolved_count = 0
    for trial_index in range(_MAX_TRIAL_COUNT):
        trial = LinePoint(step, compute_cost(step))
        armijo_bound = start.cost + _ARMIJO_FACTOR * step * start.slope
        if -math.inf < trial.cost <= min(best.cost, armijo_bound) + atol:
            if trial_index == 0 and not _is_below_rounding_error(start, trial, atol):
                # A gradient costs more than a loss, so take none where a parabola shows a miss.
                vertex = _interpolate_minimum(start, trial, atol)
                if abs(step - vertex) > curvature_tolerance * vertex:
                    step = min(vertex, _GROWTH_FACTOR * step)
                    continue
            trial = trial._replace(slope=compute_slope())
        if not math.isfinite(trial.slope):
            far = trial
        elif abs(trial.slope) <= -curvature_tolerance * start.slope:
            return trial
        else:
            if trial.slope * (trial.step - best.step) > 0:
                far = best
            previous, best = best, trial
        if far is None:
            minimum = _interpolate_minimum(previous, best, atol)
            step *= (
                min(max(minimum / step, 1 + _MARGIN), _GROWTH_FACTOR)
                if minimum > step
                else _GROWTH_FACTOR
            )
            continue
        unresolved_count += _is_below_rounding_error(best, far, atol)
        width = far.step - best.step
        if unresolved_count > _MAX_UNRESOLVED_COUNT or not width:
            break
        fraction = (_interpolate_minimum(best, far, atol) - best.step) / width
        fraction = (
            1 / _GROWTH_FACTOR if math.isnan(fraction) else min(max(fraction, _MARGIN), 1 - _MARGIN)
        )
        step = best.step + fraction * width
    return best


def _is_below_rounding_error(near: LinePoint, other: LinePoint, atol: float) -> bool:
    """Whether the decrease that the slope predicts between two trials is too small to measure."""
    return abs(near.slope * (other.step - near.step)) <= atol


def _interpolate_minimum(near: LinePoint, other: LinePoint, atol: float) -> float:
    """The minimum of a cubic or parabola through what is known of two trials, or NaN."""
    # cost = near.cost + linear * s + square * s^2 + cube * s^3, with s = 1 at the other trial.
    width = other.step - near.step
    linear, slope_change = near.slope * width, (other.slope - near.slope) * width
    excess = other.cost - near.cost - linear
    if math.isnan(slope_change):
        square, cube = excess, 0.0
    elif _is_below_rounding_error(near, other, atol):
        square, cube = slope_change / 2, 0.0
    else:
        square, cube = 3 * excess - slope_change, slope_change - 2 * excess
    discriminant = square * square - 3 * cube * linear
    divisor = square + math.sqrt(discriminant) if discriminant >= 0 else math.nan
    return near.step - linear / divisor * width if 0 < divisor < math.inf else math.nan
