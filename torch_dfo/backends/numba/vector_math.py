"""Elementary functions of vectors, accurate to their precision. NaN stays NaN."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ..mlp.formulas import EXP_LIMITS, UNDERFLOW_LIMITS, Formula, bind_formula
from .compilation import inlined
from .simd import define_bit_operation, define_constant, define_polynomial, fma, where

_LN2 = math.log(2)


def _fit_polynomial(
    function: Callable[[float], float], radius: float, degrees: tuple[int, int]
) -> Any:
    """The polynomial through `function` on ±radius, of one degree for each precision."""
    fits = (Chebyshev.interpolate(np.vectorize(function), d, [-radius, radius]) for d in degrees)
    return define_polynomial(*(fit.convert(kind=Polynomial).coef.tolist() for fit in fits))


_exp_quotient = _fit_polynomial(lambda r: math.expm1(r) / r if r else 1.0, _LN2 / 2, (4, 11))
_atanh_quotient = define_polynomial(*([2 / (2 * k + 1) for k in range(terms)] for terms in (4, 10)))
_exp_limit = define_constant(*EXP_LIMITS.values())
get_underflow_limit = define_constant(*UNDERFLOW_LIMITS.values())
# Adding this rounds to an integer, and leaves it plus the exponent's bias in the lowest bits.
_rounding_offset = define_constant(1.5 * 2**23 + 127, 1.5 * 2**52 + 1023)
_shift_into_exponent = define_bit_operation(
    lambda builder, bits, splat, width: builder.shl(bits, splat(width))
)


@define_bit_operation
def _extract_exponent(builder: Any, bits: Any, splat: Any, width: int) -> Any:
    """A number's binary exponent, as adding `_rounding_offset` would leave it."""
    bias = 127 if width == 23 else 1023
    return builder.or_(
        builder.lshr(bits, splat(width)), splat((bias + width) << width | 1 << width - 1)
    )


@inlined
def clamp_min(x: Any, low: Any) -> Any:
    return where(x < low, low, x)


@inlined
def clamp_max(x: Any, high: Any) -> Any:
    return where(x > high, high, x)


@inlined
def _decompose_exp(x: Any) -> Any:
    """(s, r, q) with exp(x) = s (1 + r q), for x at most the limit."""
    x = clamp_min(x, -_exp_limit(x))
    rounded = fma(x, 1 / _LN2, _rounding_offset(x))
    # The rounding error of ln 2 contributes less than that of x.
    remainder = fma(rounded - _rounding_offset(x), -_LN2, x)
    return _shift_into_exponent(rounded), remainder, _exp_quotient(remainder)


@inlined
def exp_of_negative(x: Any) -> Any:
    scale, remainder, quotient = _decompose_exp(x)
    return scale * fma(remainder, quotient, 1.0)


@inlined
def exp(x: Any) -> Any:
    return exp_of_negative(clamp_max(x, _exp_limit(x)))


@inlined
def expm1(x: Any) -> Any:
    scale, remainder, quotient = _decompose_exp(clamp_max(x, _exp_limit(x)))
    return fma(scale, remainder * quotient, scale - 1.0)


@inlined
def log(x: Any) -> Any:
    """Of positive normal numbers."""
    power = _extract_exponent(x * math.sqrt(2.0)) - _rounding_offset(x)
    mantissa = x * _shift_into_exponent(_rounding_offset(x) - power)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return fma(power, _LN2, ratio * _atanh_quotient(ratio * ratio))


@inlined
def log1p(x: Any) -> Any:
    """For x of at least 0. The second term is the rounding error of 1 + x."""
    rounded = 1.0 + x
    return log(rounded) + (x - (rounded - 1.0)) / rounded


def _compute_scaled_erfc(u: float) -> float:
    x = 3 * (1 + u) / (2 - u)  # from 0 to 6, where erfc is 2e-17
    return math.erfc(x) * math.exp(x * x)


_erfc_factor = _fit_polynomial(_compute_scaled_erfc, 1.0, (9, 20))


@inlined
def erfc_of_positive(x: Any) -> Any:
    bounded = clamp_max(x, 6.0)
    return exp_of_negative(-x * x) * _erfc_factor((2.0 * bounded - 3.0) / (bounded + 3.0))


def compile_formula(formula: Formula) -> Any:
    return inlined(bind_formula(formula, globals()))
