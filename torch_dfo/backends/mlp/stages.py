"""From the sum of the rows' losses to the closure's loss: penalties and scalar functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...core.candidates import Candidates, compute_norms
from ...core.deferred import fetch_array, get_value
from ...core.parameters import FloatArray, ParameterVector
from ...passes.match_mlp import MlpPattern, StageValues

RANGE_RATIOS = {torch.float32: 2.0 ** (1024 - 128), torch.float64: 1.0}

#: `function(x, first_setting, second_setting)`, for NumPy arrays, numba and Triton.
#: A function's position is its id.
OUTER_FUNCTIONS: dict[str, Any] = {
    "identity": lambda x, a, b: x,
    "power": lambda x, exponent, b: np.power(x, exponent),
    "log": lambda x, log_base, b: np.log(x) / log_base,
    "log1p": lambda x, a, b: np.log1p(x),
    "exp": lambda x, log_base, b: np.exp(x * log_base),
    "expm1": lambda x, a, b: np.expm1(x),
    "tanh": lambda x, a, b: np.tanh(x),
    "sigmoid": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "atan": lambda x, a, b: np.arctan(x),
    "asinh": lambda x, a, b: np.arcsinh(x),
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}


def emulate_overflow(x: Any, range_ratio: float) -> Any:
    """The float64 `x`, or infinity where a dtype with `range_ratio` times less range overflows."""
    return x * range_ratio / range_ratio


@np.errstate(all="ignore")
def evaluate_stages(
    pattern: MlpPattern,
    stages: list[StageValues],
    weights: ParameterVector,
    candidates: Candidates,
    sum_row_losses: Callable[[Candidates], FloatArray],
) -> list[FloatArray]:
    """Each stage's value for each candidate."""
    penalties = [  # first, so that one wait for the device covers them too
        [
            fetch_array(compute_norms(candidates, weights.sizes, factors, power))
            for power, factors in values.penalty_factors.items()
        ]
        for values in stages
    ]
    losses, results = sum_row_losses(candidates), list[FloatArray]()
    for stage, values, terms in zip(pattern.stages, stages, penalties, strict=True):
        if results:
            name, *settings = stage.function
            losses = OUTER_FUNCTIONS[name](losses, *map(float, settings))
            losses = emulate_overflow(losses, RANGE_RATIOS[weights.dtype])
            losses *= float(values.coefficients[0])
        losses += values.constant
        for term in terms:
            losses += get_value(term)
        results.append(losses)
    return results
