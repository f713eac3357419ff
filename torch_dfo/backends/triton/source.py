"""Generates a kernel's source, and evaluates formulas symbolically into it."""

import contextlib
import functools
import hashlib
import linecache
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from ..mlp import formulas


def _define_operator(template: str) -> Any:
    return lambda self, *others: self.source.assign(
        template.format(self, *map(format_value, others))
    )


class Variable:
    """A block of numbers in a kernel. An operator appends a line to its `source`."""

    def __init__(self, source: "KernelSource", name: str) -> None:
        self.source, self._name = source, name

    def __str__(self) -> str:
        return self._name

    __add__, __radd__ = _define_operator("{0} + {1}"), _define_operator("{1} + {0}")
    __sub__, __rsub__ = _define_operator("{0} - {1}"), _define_operator("{1} - {0}")
    __mul__, __rmul__ = _define_operator("{0} * {1}"), _define_operator("{1} * {0}")
    __truediv__, __rtruediv__ = _define_operator("{0} / {1}"), _define_operator("{1} / {0}")
    __lt__, __gt__ = _define_operator("{0} < {1}"), _define_operator("{0} > {1}")
    __eq__ = _define_operator("{0} == {1}")
    __neg__, __abs__ = _define_operator("-{0}"), _define_operator("tl.abs({0})")


def format_value(value: Any) -> str:
    if isinstance(value, int | float):
        return f"({float(value)!r})" if math.isfinite(value) else f'float("{value}")'
    return str(value)


def _call_builtin(name: str, first: Variable, *others: Any) -> Variable:
    return first.source.assign(f"tl.{name}({', '.join(map(format_value, (first, *others)))})")


# Triton's interpreter has no libdevice, so these are built from the functions that it has.
_where, _exp, _log, _sqrt, _erf = (
    functools.partial(_call_builtin, name) for name in ("where", "exp", "log", "sqrt", "erf")
)


def _clamp_min(x: Variable, low: float) -> Variable:
    return _where(x < low, low, x)


def _clamp_max(x: Variable, high: float) -> Variable:
    return _where(x > high, high, x)


def _evaluate_polynomial(x: Variable, coefficients: list[float]) -> Any:
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def _expm1(x: Variable, term_count: int = 12) -> Variable:
    series = x * _evaluate_polynomial(x, [1 / math.factorial(k + 1) for k in range(term_count)])
    return _where(abs(x) < 0.25, series, _exp(x) - 1.0)


def _log1p(x: Variable) -> Variable:
    rounded = 1.0 + x
    return _log(rounded) + (x - (rounded - 1.0)) / rounded


def _power(x: Variable, exponent: float) -> Variable:
    if exponent == 0.5:
        return _sqrt(x)
    if not float(exponent).is_integer():
        return _exp(_log(x) * exponent)
    magnitude = _exp(_log(abs(x)) * exponent)
    return _where(x < 0.0, -magnitude, magnitude) if exponent % 2 else magnitude


def _arctan(x: Variable) -> Variable:
    for _ in range(4):  # each halves the angle
        x = x / (1.0 + _sqrt(1.0 + x * x))
    return 16.0 * x * _evaluate_polynomial(-x * x, [1 / (2 * k + 1) for k in range(8)])


def _arcsinh(x: Variable) -> Variable:
    magnitude = _log1p(abs(x) + x * x / (1.0 + _sqrt(1.0 + x * x)))
    return _where(x < 0.0, -magnitude, magnitude)


@functools.cache
def _create_primitives(dtype: torch.dtype) -> dict[str, Any]:
    """The global names of `formulas`, and those of `OUTER_FUNCTIONS`, which run in float64."""
    limit, term_count = formulas.EXP_LIMITS[dtype], 6 if dtype is torch.float32 else 12
    numpy_functions = types.SimpleNamespace(
        **{"power": _power, "log": _log, "log1p": _log1p, "exp": _exp, "expm1": _expm1},
        **{"arctan": _arctan, "arcsinh": _arcsinh, "minimum": _clamp_max, "maximum": _clamp_min},
        tanh=lambda x: 1.0 - 2.0 / (_exp(x + x) + 1.0),
    )
    return {
        **{"where": _where, "clamp_min": _clamp_min, "clamp_max": _clamp_max, "fma": formulas.fma},
        **{"log": _log, "log1p": _log1p, "exp_of_negative": _exp, "np": numpy_functions},
        "exp": lambda x: _exp(_clamp_max(x, limit)),
        "expm1": lambda x: _expm1(_clamp_max(x, limit), term_count),
        "erfc_of_positive": lambda x: 1.0 - _erf(x),
        "get_underflow_limit": lambda x: formulas.UNDERFLOW_LIMITS[dtype],
    }


class KernelSource:
    """The text of one `triton.jit` function."""

    def __init__(self, name: str, parameters: str, dtype: torch.dtype) -> None:
        self._lines, self._indent = [f"def {name}({parameters}):"], "    "
        self._dtype = dtype
        self.dtype = str(dtype).replace("torch", "tl")

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    def write(self, *lines: str) -> None:
        self._lines += [self._indent + line for line in lines]

    def assign(self, expression: str) -> Variable:
        """A new variable with the value of `expression`."""
        variable = Variable(self, f"v{len(self._lines)}")
        self.write(f"{variable} = {expression}")
        return variable

    @contextlib.contextmanager
    def open_block(self, header: str) -> Iterator[None]:
        self.write(f"{header}:")
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def apply_formula(self, formula: Callable[..., Any], *arguments: Any) -> Variable:
        return formulas.bind_formula(formula, _create_primitives(self._dtype))(*arguments)


@functools.cache
def create_kernel(text: str) -> Any:
    """Triton compiles it at its first launch, and caches the binary on disk."""
    # Triton reads a function's source through `inspect`, which finds it in `linecache`.
    filename = f"<torch_dfo kernel {hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, filename, "exec"), scope)
    return triton.jit(scope.popitem()[1], do_not_specialize=["first_visit", "end_visit"])
