"""When two losses count as equal."""

import math
from collections.abc import Set

import torch


def get_relative_tolerance(dtypes: Set[torch.dtype | None]) -> float:
    """How far two ways of computing a loss in `dtypes` may differ, relative to its size."""
    if dtypes & {torch.float16, torch.bfloat16, torch.complex32}:
        return 2e-2
    return 1e-5 if dtypes & {torch.float32, torch.complex64} else 1e-10


def are_losses_close(first: float, second: float, atol: float) -> bool:
    """All values that are not finite count as equal."""
    if math.isfinite(first) and math.isfinite(second):
        return abs(first - second) <= atol
    return not (math.isfinite(first) or math.isfinite(second))


def get_magnitude(*losses: float) -> float:
    """The largest finite absolute value, or 0."""
    return max((abs(loss) for loss in losses if math.isfinite(loss)), default=0.0)


def has_objective_changed(previous: float, current: float, rtol: float, scale: float = 0.0) -> bool:
    """From two losses at the same weights. `scale` is a larger loss that either was derived from.

    False if `previous` is unknown or not finite.
    """
    atol = rtol * get_magnitude(previous, current, scale)
    return math.isfinite(previous) and not are_losses_close(previous, current, atol)
