"""Checks on options and parameters. Each raises ValueError with the name and the value."""

import math
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..scoring.weights import Bounds, Limit

_PARAMETER_DTYPES = (
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16),
    *(torch.complex128, torch.complex64),
)
_BOUNDS_FORMAT = (
    "(low, high) with low <= high, low < inf and high > -inf in the parameter's dtype; each is "
    "None, a number, or a tensor, array or list that broadcasts to every parameter of the group"
)


def validate_option(condition: bool, name: str, value: object, expected: str) -> None:
    if not condition:
        raise ValueError(f"Invalid {name}: {value!r} (expected {expected})")


def validate_count(name: str, value: Any, minimum: int) -> None:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    validate_option(is_integer and value >= minimum, name, value, f"an integer, at least {minimum}")


def validate_flag(name: str, value: Any) -> None:
    is_flag = isinstance(value, int | np.bool_) and value in (True, False)
    validate_option(is_flag, name, value, "True or False")


def is_finite(value: Any, minimum: float = -math.inf) -> bool:
    is_scalar = hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1
    return is_scalar and math.isfinite(value) and bool(value >= minimum)


def validate_parameter(param: Tensor) -> None:
    """Accepts the trainable parameters that can be read and written as part of a flat vector."""
    distributed_tensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if isinstance(param, distributed_tensor) or hasattr(param, "_fsdp_flattened"):
        raise ValueError(
            f"a parameter of shape {tuple(param.shape)} is sharded (a DTensor, or managed by "
            "FSDP), but each rank must hold whole parameters. Use DistributedDataParallel instead"
        )
    dtype, layout = param.dtype, "nested" if param.is_nested else param.layout
    if dtype not in _PARAMETER_DTYPES:
        validate_option(False, "parameter dtype", dtype, f"one of {_PARAMETER_DTYPES}")
    validate_option(layout is torch.strided, "parameter layout", layout, "torch.strided")


def parse_bounds(bounds: Any, params: list[Tensor]) -> Bounds:
    """Validates `bounds` for `params`, and converts its arrays and lists to tensors."""
    if bounds is None:
        return None
    is_pair = isinstance(bounds, tuple | list) or getattr(bounds, "ndim", 0) == 1
    validate_option(is_pair and len(bounds) == 2, "bounds", bounds, _BOUNDS_FORMAT)
    try:
        low, high = map(_convert_limit, bounds)
        are_valid = all(_is_valid_range(low, high, p) for p in params if not is_lazy(p))
    except (TypeError, ValueError, RuntimeError):  # not numbers, or not broadcastable
        are_valid = False
    validate_option(are_valid, "bounds", bounds, _BOUNDS_FORMAT)
    validate_option(
        not _is_ambiguous(bounds),
        "bounds",
        bounds,
        "([low_0, low_1], [high_0, high_1]), a tuple of two lists: this form could also be "
        "SciPy's, with one (low, high) pair per variable",
    )
    return low, high


def _convert_limit(limit: Any) -> Limit:
    if limit is None or type(limit) in (int, float):
        return limit
    if not isinstance(limit, Tensor):
        array = np.asarray(limit).astype(np.float64, casting="same_kind")
        return torch.tensor(array.copy(), device="cpu") if array.ndim else float(array)
    if limit.is_complex():
        raise TypeError("complex numbers have no order")
    return limit


def _is_valid_range(low: Limit, high: Limit, param: Tensor) -> bool:
    lower, upper = (
        torch.as_tensor(default if limit is None else limit, device="cpu", dtype=torch.float64)
        for limit, default in ((low, -math.inf), (high, math.inf))
    )
    lower.expand(param.shape), upper.expand(param.shape)
    dtype = param.dtype.to_real() if param.requires_grad else torch.float64
    is_representable = (lower.to(dtype) < math.inf) & (upper.to(dtype) > -math.inf)
    return bool(((lower <= upper) & is_representable).all())


def _is_ambiguous(bounds: Any) -> bool:
    """Whether `bounds` is also valid, with another meaning, as two (low, high) pairs."""
    if isinstance(bounds, tuple) and not any(isinstance(limit, tuple) for limit in bounds):
        return False
    are_pairs = all(isinstance(limit, tuple | list) and np.shape(limit) == (2,) for limit in bounds)
    return are_pairs and all(a <= b for a, b in bounds) and bounds[0][1] != bounds[1][0]
