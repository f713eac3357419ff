"""The scalar part of ES: from the costs to the step's coefficients and the next sigma."""

import math
from typing import NamedTuple

import numpy as np

from ..core.parameters import FloatArray
from .step_limit import BatchStatistics

INITIAL_SIGMA = 0.002  # small enough for a trained model; it can grow tenfold in ten steps
_MIN_SIGMA, _MAX_SIGMA = 1e-12, 1024.0
_TARGET_SUCCESS_RATE = 0.35  # the fraction of candidates that should do as well as the mean
# At that rate, a step is about 1.5 times the one with the largest immediate decrease. Longer steps
# cross flat valleys sooner, and at twice that length a quadratic diverges.
_STEP_FACTOR = 2.0
_ALIGNMENT_WEIGHT = 0.2  # much more, and sigma outgrows the scale at which ranks show a slope
_INITIAL_RADIUS = 0.1
# Steps of factor * radius / √t keep their size in a pure random walk at a factor of 1, and at 0.7
# fall as t ** -0.25, which averages out the differences between batches.
_STEP_LIMIT_FACTOR, _MINIBATCH_LIMIT_FACTOR = 0.95, 0.7
_MEAN_SLOPE_RATIO = 0.9  # on batches of equal slope

# The remaining constants apply to a noisy objective: one that keeps changing between steps.
_MIN_NOISY_CHANGE_RATE = 0.15  # two changes in a row exceed it
# The mean soon lies in a local minimum that is narrower than the useful slope, and the usual
# success rate would shrink sigma to it. So sigma is larger here, and a step is not.
_NOISY_SUCCESS_RATE, _NOISY_STEP_FACTOR = 0.15, 0.7
# With few weights the steps follow each batch closely, and the radius grows faster.
_NOISY_RADIUS_FACTOR, _FEW_WEIGHTS_REDUCTION = 0.9, 0.15
_NOISY_RADIUS_RANGE = (0.06, 0.4)  # the initial radius is the weights' root mean square, in this
_RADIUS_PER_SIGMA, _MAX_SIGMA_RADIUS = 4.0, 0.6  # a large sigma shows that longer steps are safe
_DELAY_FACTOR = 0.1  # t starts at this times the weights per candidate
# On a stepped loss, hardly any candidate succeeds at the sigma that shows the slope. So sigma also
# grows, to a fraction of the radius, while it raises the cost by less than a multiple of the noise.
_SMOOTHING_SIGMA_PER_RADIUS, _SMOOTHING_NOISE_RATIO, _SMOOTHING_GROWTH = 0.3, 2.0, 1.1
# That fraction halves in this many steps. Early on it reaches units that have stopped responding,
# and later it would only blur the minimum.
_SMOOTHING_STEP_COUNT = 1000
_NOISE_OUTLIER_RATIO = 10.0
# The success rate can rise again at the scale of whole weights, where a policy acts differently.
# That sigma is probed ever more rarely, and kept if a candidate succeeds in each probe generation.
_PROBE_SIGMA, _PROBE_GENERATION_COUNT = 1.0, 2
_MAX_SIGMA_PER_RADIUS = 0.25  # applies above _PROBE_SIGMA
# A sigma that the user gives also permits steps of its size, for a search that must leave the
# nearest minimum. That size decays, and faster while the steps reverse their direction.
_EXPLORATION_STEP_FACTOR, _EXPLORATION_STEP_COUNT, _REVERSAL_WEIGHT = 3.0, 300, 0.5


class StepSizeState(NamedTuple):
    sigma: float = INITIAL_SIGMA  # the size of the perturbations
    update_count: int = 0  # generations in which the candidates' costs differed
    objective_change_rate: float = 0.0  # a moving average
    batch_statistics: BatchStatistics = BatchStatistics()
    weight_scale: float = 0.0  # the root mean square of the first weights; 0 if unknown
    exploration_scale: float = 0.0  # starts as the sigma that the user gave, if any
    noise_level: float = 0.0  # a moving average of the loss's change between two batches
    local_sigma: float = 0.0  # during a probe, the sigma to return to
    probe_count: int = 0  # the probe's successful generations

    @property
    def is_noisy(self) -> bool:
        return self.objective_change_rate > _MIN_NOISY_CHANGE_RATE

    @property
    def target_success_rate(self) -> float:
        return _NOISY_SUCCESS_RATE if self.is_noisy else _TARGET_SUCCESS_RATE

    @property
    def initial_radius(self) -> float:
        if not self.objective_change_rate:
            return max(_INITIAL_RADIUS, self.exploration_scale)
        if not (self.is_noisy and self.weight_scale):
            return _INITIAL_RADIUS
        return min(max(self.weight_scale, _NOISY_RADIUS_RANGE[0]), _NOISY_RADIUS_RANGE[1])

    def record_noise(self, difference: float) -> "StepSizeState":
        """`difference` is between two batches' losses at the same weights."""
        if not math.isfinite(difference):
            return self
        sample = min(abs(difference), _NOISE_OUTLIER_RATIO * self.noise_level or math.inf)
        return self._replace(noise_level=self.noise_level + (sample - self.noise_level) / 10)

    def scale_sigma(self, factor: float, max_sigma: float = _MAX_SIGMA) -> "StepSizeState":
        return self._replace(sigma=max(min(self.sigma * factor, max_sigma), _MIN_SIGMA))


def compute_radius(
    distance: float, weight_count: int, initial_radius: float = _INITIAL_RADIUS
) -> float:
    """The scale of the weights, from the length of the sum of all steps."""
    return math.hypot(initial_radius, distance / math.sqrt(weight_count))


def is_plateau(costs: FloatArray) -> bool:
    return bool(np.count_nonzero(costs[1:] == costs[0]) / (len(costs) - 1) > _TARGET_SUCCESS_RATE)


def _compute_success_rate(costs: FloatArray) -> float:
    return int(np.count_nonzero(costs[1:] <= costs[0])) / (len(costs) - 1)


def _measure_smoothing(state: StepSizeState, costs: FloatArray) -> tuple[float, float] | None:
    """How much more the median candidate costs than the mean, and the candidates' spread.

    None unless that increase is positive, and small against the objective's noise.
    """
    if not state.is_noisy:
        return None
    ordered, count = np.sort(costs[1:]).tolist(), len(costs) - 1
    increase = ordered[count // 2] - float(costs[0])
    spread = (ordered[-1 - count // 6] - ordered[count // 6]) / 2  # a robust standard deviation
    return (increase, spread) if 0 < increase < _SMOOTHING_NOISE_RATIO * state.noise_level else None


def _compute_utilities(costs: FloatArray, favors_best: bool) -> FloatArray:
    """Centered ranks, highest for the lowest cost. Without ties their vector has length 1.

    `favors_best` gives CMA-ES's logarithmic weights instead, which follow rare large gains.
    """
    ordered, count = np.sort(costs), len(costs)
    better, worse = ordered.searchsorted(costs), count - ordered.searchsorted(costs, "right")
    ranks = (worse - better) / math.sqrt(count * (count**2 - 1) / 3)
    if not (favors_best and ranks.any()):
        return ranks
    weights = np.log((count + 1) / (count + 1 + better - worse)).clip(min=0)
    weights -= weights.mean()
    return weights * (np.linalg.norm(ranks) / np.linalg.norm(weights))


def _compute_step_limit(
    state: StepSizeState, count: int, weight_count: int, radius: float
) -> float:
    """Before the limit's factor. `count` is that of the perturbations."""
    if not state.is_noisy:
        return radius / math.sqrt(state.update_count + 3)
    radius = max(radius, min(_RADIUS_PER_SIGMA * state.sigma, _MAX_SIGMA_RADIUS))
    # With many weights a step is mostly noise, and long early ones would dominate the weights.
    delay = 3 + _DELAY_FACTOR * weight_count / count
    signal_fraction = math.sqrt(count / (count + weight_count))
    radius *= _NOISY_RADIUS_FACTOR - _FEW_WEIGHTS_REDUCTION * signal_fraction
    return max(
        radius / math.sqrt(state.update_count + delay),
        _EXPLORATION_STEP_FACTOR * signal_fraction * state.exploration_scale,
    )


def compute_step_coefficients(
    state: StepSizeState, costs: FloatArray, weight_count: int, radius: float
) -> tuple[FloatArray, StepSizeState]:
    """The multiple of each perturbation in the step. `costs[0]` belongs to the mean."""
    if state.local_sigma:  # a probe moves nothing
        return np.zeros(len(costs)), state
    count, smoothing = len(costs) - 1, _measure_smoothing(state, costs)
    gain = float(costs[0] - costs.min()) + (smoothing[0] if smoothing else 0.0)
    statistics, slope_ratio = state.batch_statistics.record_gain(gain / state.sigma)
    state = state._replace(update_count=state.update_count + 1, batch_statistics=statistics)
    limit_factor = (
        _MINIBATCH_LIMIT_FACTOR if state.objective_change_rate > 0.5 else _STEP_LIMIT_FACTOR
    )
    if statistics.is_limit_active:
        limit_factor = _MINIBATCH_LIMIT_FACTOR / _MEAN_SLOPE_RATIO * slope_ratio
    limit = limit_factor * _compute_step_limit(state, count, weight_count, radius)
    # With few weights the perturbations overlap, and their sum is longer.
    sigmas_per_step = math.sqrt(count * weight_count / (weight_count + count))
    size = (_NOISY_STEP_FACTOR if state.is_noisy else _STEP_FACTOR) * sigmas_per_step * state.sigma
    if smoothing:  # the best step is proportional to the slope, over the curvature
        size = min(size * min(smoothing[1] / smoothing[0], 1.0), limit)
    else:  # if few candidates succeed, their ranks show the curvature and not the slope
        success_rate = _compute_success_rate(costs) + 0.25 / count
        size = min(size, limit) * min(success_rate / state.target_success_rate, 1.0)
    return np.concatenate([(0.0,), size * _compute_utilities(costs[1:], state.is_noisy)]), state


def adapt_sigma(
    state: StepSizeState, costs: FloatArray, alignment: float, radius: float
) -> StepSizeState:
    """`alignment` is the cosine between this step and the momentum of the earlier ones."""
    if state.local_sigma:
        return _continue_probe(state, costs)
    if state.is_noisy:
        decay = 1 / _EXPLORATION_STEP_COUNT + _REVERSAL_WEIGHT * min(alignment, 0.0) ** 2
        state = state._replace(exploration_scale=state.exploration_scale * math.exp(-decay))
        is_probe_due = state.update_count > 2 and (state.update_count + 1).bit_count() == 1
        if is_probe_due and state.sigma < _PROBE_SIGMA / 2:
            return state._replace(sigma=_PROBE_SIGMA, local_sigma=state.sigma)
        fraction = _SMOOTHING_SIGMA_PER_RADIUS / (1 + state.update_count / _SMOOTHING_STEP_COUNT)
        if state.sigma < fraction * radius and _measure_smoothing(state, costs):
            return state.scale_sigma(_SMOOTHING_GROWTH)
        radius = max(_MAX_SIGMA_PER_RADIUS * radius, _PROBE_SIGMA)
    # Ties count as successes, so sigma grows to the scale of a stepped loss. Steps that keep their
    # direction could be longer, even along a ridge where few candidates succeed.
    surplus = _compute_success_rate(costs) - state.target_success_rate
    surplus += _ALIGNMENT_WEIGHT * alignment
    # The first sigma is only a guess, and the success rate is noisier in a small population.
    adaptation_rate = (1 + 4 / (state.update_count + 1)) * min(math.sqrt(len(costs)) / 5, 1.0)
    # An untrained net does no better than random ones, however far away they are.
    max_sigma = _MAX_SIGMA if is_plateau(costs) else max(radius, 0.8 * state.sigma)
    return state.scale_sigma(math.exp(adaptation_rate * surplus), max_sigma)


def _continue_probe(state: StepSizeState, costs: FloatArray) -> StepSizeState:
    if costs[1:].min() >= costs[0]:
        return state._replace(sigma=state.local_sigma, local_sigma=0.0, probe_count=0)
    if state.probe_count + 1 < _PROBE_GENERATION_COUNT:
        return state._replace(probe_count=state.probe_count + 1)
    return state._replace(local_sigma=0.0, probe_count=0)
