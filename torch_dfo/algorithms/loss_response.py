"""The scalar part of fine-tuning: from the costs of mirrored pairs to the step and the next sigma.

`costs` has the cost at the model's weights, and then the pairs.
"""

import math
from typing import NamedTuple

import numpy as np

from ..core.parameters import FloatArray

_MAX_WINDOW = 16  # in generations
_MIN_SIGMA = 1e-12
_MAX_SIGMA_GROWTH = 4.0  # in one generation
# How far sigma may exceed its initial value: while the cost is linear, and while candidates tie.
_LINEAR_SIGMA_RATIO, _PLATEAU_SIGMA_RATIO = 256.0, 4.0
_NEWTON_FRACTION = 0.7  # sigma grows to this fraction of the Newton step along a typical direction
# Above that, it shrinks if the curvature raises the candidates' cost by more than this fraction.
# Unless a matrix is unscaled, it exceeds its initial value only until the slope has that effect.
_LOSS_FRACTION = 0.03
ROUNDING_ERROR_RATIO = 5.0  # a logit's rounding error can far exceed that of the loss's dtype


def _divide(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator > 0 else math.inf


def split_pairs(costs: FloatArray, sigma: float) -> tuple[FloatArray, FloatArray]:
    """The slope and the curvature along each direction. At least one cost must be finite."""
    finite = costs[np.isfinite(costs)]
    costs = costs.clip(max=finite.max() + (np.ptp(finite) or abs(finite[0]) or 1.0))
    above, below = costs[1::2] - costs[0], costs[2::2] - costs[0]
    return (above - below) / (2 * sigma), (above + below) / sigma**2


class LossResponse(NamedTuple):
    """Moving averages of how the cost changes along a random direction, per unit of sigma."""

    sigma: float  # the size of the next perturbations
    sample_count: float = 0.0  # the weight of the averages, relative to a new sample
    magnitude: float = 0.0  # of the cost itself
    slope: float = 0.0  # root mean square over the directions
    curvature: float = 0.0
    absolute_curvature: float = 0.0  # far above `curvature` if the cost is rough

    def record_costs(self, costs: FloatArray) -> "LossResponse":
        slopes, curvatures = split_pairs(costs, self.sigma)
        magnitude = abs(costs[np.isfinite(costs)][0])
        slope = math.hypot(*slopes) / math.sqrt(len(slopes))
        sample = np.array([magnitude, slope, curvatures.mean(), abs(curvatures).mean()])
        count = min(self.sample_count + 1, _MAX_WINDOW)
        return LossResponse(self.sigma, count, *(self[2:] + (sample - self[2:]) / count).tolist())

    def record_tie(self, costs: FloatArray, initial_sigma: float, rtol: float) -> "LossResponse":
        """For candidates that all have the same cost."""
        if costs[1] > costs[0] + rtol * abs(costs[0]):
            return self._replace(sigma=max(self.sigma / 2, _MIN_SIGMA))
        sigma = self._widen(_PLATEAU_SIGMA_RATIO * initial_sigma)
        return self._replace(sigma=sigma) if costs[1] < math.inf else self

    def _widen(self, max_sigma: float) -> float:
        return max(min(2 * self.sigma, max_sigma), self.sigma)

    def adapt_sigma(self, initial_sigma: float, rtol: float, is_unscaled: bool) -> "LossResponse":
        """`rtol` is the relative rounding error of a cost.

        `is_unscaled` tells that the weights' size gives no limit, as for a matrix of zeros.
        """
        is_below_rounding_error = self.slope * self.sigma < rtol * self.magnitude
        sigma = self._widen(
            (_PLATEAU_SIGMA_RATIO if is_below_rounding_error else 1) * initial_sigma
        )
        # Rounding errors look like curvature, and a smaller sigma would only add to their share.
        effect = max(_LOSS_FRACTION, ROUNDING_ERROR_RATIO * rtol) * self.magnitude
        harmless = math.sqrt(_divide(2 * effect, self.curvature))
        linear = min(
            _divide(_NEWTON_FRACTION * self.slope, self.absolute_curvature),
            math.inf if is_unscaled else max(initial_sigma, _divide(effect, self.slope)),
            _MAX_SIGMA_GROWTH * self.sigma,
            _LINEAR_SIGMA_RATIO * initial_sigma,
        )
        sigma = max(min(sigma, harmless), linear, _MIN_SIGMA)
        # The cost is not quadratic, so the averages say little about a much different sigma.
        retained = min(sigma / self.sigma, self.sigma / sigma) ** 2
        return self._replace(sigma=sigma, sample_count=retained * self.sample_count)

    def compute_step(self, slopes: FloatArray, rate: float) -> FloatArray:
        """`rate` times the Newton step along each direction, and at most sigma in all."""
        sample_count = len(slopes) * max(self.sample_count, 1)
        standard_error = self.absolute_curvature / math.sqrt(sample_count)
        curvature = max(self.curvature, standard_error, rate * math.hypot(*slopes) / self.sigma)
        return -rate * slopes / curvature if curvature else 0 * slopes
