"""Bounds on a trial's change of the loss, which decide most trials without an exponential.

A trial moves a row's logits by `t` along the visit's direction. Along it, both cross-entropies
satisfy |f'''| <= m f'', where `m` follows from the direction's entries. With x = m |t|,

    t² f'' / (2 + x)  <=  f(t) - f(0) - t f'  <=  t² f'' / (2 - 2 x / 3)   for x < 3.
"""

import math
from typing import Any

from .compilation import inlined, kernel
from .losses import LOSS_KERNELS
from .simd import (
    broadcast_scalar,
    fma,
    get_lane_count,
    is_any_set,
    load,
    make_pointer,
    store,
    sum_lanes,
    where,
)
from .vector_math import clamp_max, clamp_min, exp, exp_of_negative

BOUNDED_LOSSES = ("binary_from_logits", "cross_entropy")
_BINARY = [*LOSS_KERNELS].index("binary_from_logits")
_MAX_DISTANCE = 2.5  # of x, for an upper bound


@inlined
def _differentiate_binary(logits: Any, targets: Any, direction: Any, job: Any) -> tuple[Any, Any]:
    slope = curvature = broadcast_scalar(logits, 0.0)
    for k in range(job.start_count):
        odds = exp(load(logits + k * job.stride))
        weighted_complement = direction[k] / (1.0 + odds)
        weighted_probability = odds * weighted_complement
        slope += fma(load(targets + k * job.stride), -direction[k], weighted_probability)
        curvature = fma(weighted_probability, weighted_complement, curvature)
    return slope, curvature


@inlined
def _differentiate_softmax(logits: Any, targets: Any, direction: Any, job: Any) -> tuple[Any, Any]:
    maximum = load(logits)
    for k in range(1, job.start_count):
        maximum = clamp_min(maximum, load(logits + k * job.stride))
    total = mean = mean_square = target_sum = target_mean = broadcast_scalar(logits, 0.0)
    for k in range(job.start_count):
        exponential = exp_of_negative(load(logits + k * job.stride) - maximum)
        target, entry = load(targets + k * job.stride), direction[k]
        total, target_sum = total + exponential, target_sum + target
        mean, target_mean = fma(exponential, entry, mean), fma(target, entry, target_mean)
        mean_square = fma(exponential, entry * entry, mean_square)
    mean = mean / total
    variance = clamp_min(fma(-mean, mean, mean_square / total), 0.0)
    return fma(target_sum, mean, -target_mean), target_sum * variance


@kernel
def compute_derivatives(job: Any, begin: int, end: int, dtype_token: Any) -> None:
    """Fills `slopes` and `curvatures`. A concave row gets NaN, which decides no trial."""
    direction = make_pointer(job.direction, dtype_token)
    for row in range(begin, end, get_lane_count(direction)):
        logits = make_pointer(job.active_start, dtype_token) + row
        targets = make_pointer(job.active_targets, dtype_token) + row
        if job.loss == _BINARY:
            slope, curvature = _differentiate_binary(logits, targets, direction, job)
        else:
            slope, curvature = _differentiate_softmax(logits, targets, direction, job)
        weights = load(make_pointer(job.active_weights, dtype_token) + row)
        curvature = curvature * weights
        store(make_pointer(job.slopes, dtype_token) + row, slope * weights)
        curvature = where(curvature < 0.0, math.nan, curvature)
        store(make_pointer(job.curvatures, dtype_token) + row, curvature)


@kernel
def compute_third_derivative_ratio(job: Any, dtype_token: Any) -> float:
    """The `m` of the visit's direction."""
    direction = make_pointer(job.direction, dtype_token)
    low = high = direction[0]
    for k in range(1, job.start_count):
        low, high = min(low, direction[k]), max(high, direction[k])
    return max(-low, high) if job.loss == _BINARY else high - low


@kernel
def sum_bounds(job: Any, changes: Any, begin: int, end: int) -> tuple[float, float]:
    """The lower and the upper bound, from each row's `t` in `changes`."""
    slopes, curvatures = (
        make_pointer(job.slopes, changes[0]),
        make_pointer(job.curvatures, changes[0]),
    )
    linear = lower = upper = max_distance = broadcast_scalar(changes, 0.0)
    for row in range(begin, end, get_lane_count(changes)):
        change = load(changes + row)
        distance, quadratic = (
            abs(change) * job.third_derivative_ratio,
            change * change * load(curvatures + row),
        )
        linear = fma(change, load(slopes + row), linear)
        lower += quadratic / (2.0 + distance)
        upper += quadratic / fma(clamp_max(distance, _MAX_DISTANCE), -2 / 3, 2.0)
        max_distance = clamp_min(max_distance, distance)
    has_upper_bound = not is_any_set(max_distance > _MAX_DISTANCE)
    total = sum_lanes(linear)
    return total + sum_lanes(lower), total + sum_lanes(upper) if has_upper_bound else math.inf
