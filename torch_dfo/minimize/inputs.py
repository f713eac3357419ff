"""Converts the starting point and the bounds of `minimize` to the optimizers' forms."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.parameters import Bounds
from ..optim.validation import parse_bounds, validate_option, validate_parameter

_START_FORMAT = "a tensor, array or list of at least one finite number"


def convert_start(x0: Any) -> Tensor:
    """A copy of `x0` in floating point."""
    if isinstance(x0, Tensor):
        is_integer = not (x0.is_floating_point() or x0.is_complex())
        start = x0.detach().to(torch.get_default_dtype() if is_integer else x0.dtype, copy=True)
    else:
        try:
            array = np.array(x0)
            is_integer = array.dtype.kind in "biu"
            start = torch.from_numpy(array.astype(np.float64) if is_integer else array)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Invalid x0: {x0!r} (expected {_START_FORMAT})") from error
    validate_parameter(start)
    validate_option(start.numel() > 0 and bool(start.isfinite().all()), "x0", x0, _START_FORMAT)
    return start.requires_grad_()


def convert_bounds(bounds: Any, start: Tensor) -> Bounds:
    """Accepts SciPy's forms too: `Bounds`, and one (low, high) pair per variable."""
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        bounds = bounds.lb, bounds.ub
    elif _has_pair_per_variable(bounds, start.numel()):
        lows = [-math.inf if low is None else low for low, _ in bounds]
        highs = [math.inf if high is None else high for _, high in bounds]
        bounds = np.reshape(lows, start.shape), np.reshape(highs, start.shape)
    return parse_bounds(bounds, [start])


def _has_pair_per_variable(bounds: Any, variable_count: int) -> bool:
    is_sequence = isinstance(bounds, list | tuple) or getattr(bounds, "ndim", 0) == 2
    if not is_sequence or len(bounds) != variable_count:
        return False
    if variable_count == 2:  # two pairs could also be (low, high)
        return isinstance(bounds, list) and all(
            isinstance(pair, tuple) and len(pair) == 2 for pair in bounds
        )
    return all(np.shape(pair) == (2,) for pair in bounds)
