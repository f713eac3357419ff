"""One formula for each activation and elementwise loss that `passes/` names.

Called directly, a formula takes torch tensors. `bind_formula` gives it another backend's
primitives in place of those defined here.
"""

import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

Formula = Callable[..., Any]

#: By name: `formula(x, first_setting, second_setting)`.
ACTIVATIONS: dict[str, Formula] = {}
#: By name: `formula(output, target, setting)`.
ELEMENTWISE_LOSSES: dict[str, Formula] = {}
#: For each dtype: the logit below which torch's sigmoid is 0.
UNDERFLOW_LIMITS = {torch.float32: -88.7228, torch.float64: -709.7827}
#: For each dtype: where `exp` and `expm1` saturate. exp(-limit) times a weight is not subnormal.
EXP_LIMITS = {torch.float32: 70.0, torch.float64: 600.0}

exp = exp_of_negative = torch.exp
log, log1p, erfc_of_positive = torch.log, torch.log1p, torch.erfc
where, clamp_min, clamp_max = torch.where, torch.clamp_min, torch.clamp_max


def expm1(x: Any) -> Any:
    return x.clamp_max(EXP_LIMITS[x.dtype]).expm1()


def fma(x: Any, factor: Any, offset: Any) -> Any:
    return x * factor + offset


def get_underflow_limit(x: Any) -> float:
    return UNDERFLOW_LIMITS[x.dtype]


def bind_formula(formula: Formula, primitives: Mapping[str, Any]) -> Formula:
    """A copy of `formula` whose global names are `primitives`."""
    return types.FunctionType(formula.__code__, {"__name__": __name__, "math": math, **primitives})


def _register_activation(formula: Formula) -> Formula:
    return ACTIVATIONS.setdefault(formula.__name__, formula)


def _register_loss(formula: Formula) -> Formula:
    return ELEMENTWISE_LOSSES.setdefault(formula.__name__, formula)


@_register_activation
def identity(x: Any, a: Any, b: Any) -> Any:
    return x


@_register_activation
def sigmoid(x: Any, a: Any, b: Any) -> Any:
    return 1.0 / (1.0 + exp(-x))


@_register_activation
def relu(x: Any, a: Any, b: Any) -> Any:
    return clamp_min(x, 0.0)


@_register_activation
def tanh(x: Any, a: Any, b: Any) -> Any:
    exponential = expm1(x + x)
    return exponential / (exponential + 2.0)


@_register_activation
def silu(x: Any, a: Any, b: Any) -> Any:
    return x / (1.0 + exp(-x))


@_register_activation
def mish(x: Any, a: Any, b: Any) -> Any:
    exponential = exp(clamp_max(x, 20.0))  # for larger x, the quotient is 1
    squared = exponential * (exponential + 2.0)
    return x * (squared / (squared + 2.0))


@_register_activation
def gelu(x: Any, a: Any, b: Any) -> Any:
    tail = 0.5 * erfc_of_positive(abs(x) * math.sqrt(0.5))
    return x * where(x > 0.0, 1.0 - tail, tail)


@_register_activation
def gelu_tanh(x: Any, a: Any, b: Any) -> Any:
    return x / (1.0 + exp(fma(0.044715 * x, x * x, x) * -math.sqrt(8 / math.pi)))


@_register_activation
def leaky_relu(x: Any, slope: Any, b: Any) -> Any:
    return where(x > 0.0, x, x * slope)


@_register_activation
def elu(x: Any, alpha: Any, scale: Any) -> Any:
    return where(x > 0.0, x, expm1(x) * alpha) * scale


@_register_activation
def softplus(x: Any, beta: Any, threshold: Any) -> Any:
    scaled = x * beta
    smooth = clamp_min(scaled, 0.0) + log1p(exp_of_negative(-abs(scaled)))
    return where(scaled > threshold, x, smooth / beta)


@_register_activation
def hardtanh(x: Any, low: Any, high: Any) -> Any:
    return clamp_max(clamp_min(x, low), high)


@_register_activation
def sign(x: Any, a: Any, b: Any) -> Any:
    return where(x > 0.0, 1.0, where(x < 0.0, -1.0, where(x == 0.0, x, 0.0)))  # 0 for NaN too


@_register_loss
def squared(output: Any, target: Any, setting: Any) -> Any:
    return (output - target) * (output - target)


@_register_loss
def absolute(output: Any, target: Any, setting: Any) -> Any:
    return abs(output - target)


@_register_loss
def huber(output: Any, target: Any, delta: Any) -> Any:
    distance = abs(output - target)
    clamped = clamp_max(distance, delta)
    return clamped * fma(clamped, -0.5, distance)


@_register_loss
def soft_margin(output: Any, target: Any, setting: Any) -> Any:
    margin = output * target
    value = clamp_min(-margin, 0.0) + log1p(exp_of_negative(-abs(margin)))
    return where(margin < get_underflow_limit(margin), math.inf, value)  # where torch's overflows


@_register_loss
def binary_from_logits(z: Any, target: Any, setting: Any) -> Any:
    return fma(-z, target, clamp_min(z, 0.0)) + log1p(exp_of_negative(-abs(z)))


@_register_loss
def binary_from_sigmoid(z: Any, target: Any, min_log: Any) -> Any:
    """Where the probability is near 0 or 1, it is rounded as torch's sigmoid rounds it."""
    exponential = exp_of_negative(-abs(z))
    tail = log1p(exponential)
    log_p = where(z < get_underflow_limit(z), min_log, clamp_max(z, 0.0) - tail)
    q = 1.0 - 1.0 / (1.0 + exponential)
    log_q = where(z > 8.0, where(q == 0.0, min_log, log(q)), -clamp_min(z, 0.0) - tail)
    return -target * clamp_min(log_p, min_log) - (1.0 - target) * log_q
