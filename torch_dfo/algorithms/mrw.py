"""The Modified Random Walk of Trichakis, Nikolos and Karatzas (section 3.3 of their paper)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.candidates import CoordinateResult, CoordinateTrials
from ..core.parameters import FloatArray, copy_to_device
from .base import StepContext, StepResult
from .bound_transform import compute_units
from .coordinate_order import get_next_visits
from .fitness import compute_decay_changes
from .gain_retention import GainRetention
from .step_limit import BatchStatistics

_MAX_PLATEAU_SCALE = 1024.0
_INITIAL_SIZE_LIMIT = 2.0  # on minibatches, the sizes' factor is at most this over √sweeps
_FULL_GAIN_RATIO = 0.5  # below it, a step is kept with a probability proportional to the ratio
_ACCEPTANCE_STREAM = 3
# After each sweep that accepts no trial, the sizes take the next of these factors. Larger sizes
# leave one weight's plateau or local minimum, and smaller ones refine a minimum.
_STALL_SCALES = (1.0, *(s for k in range(10) for s in (4.0 ** (k % 5 + 1), 8.0 ** -(k + 1))))


class MrwState(NamedTuple):
    visit_count: int = 0  # the position in the sequence of sweeps
    plateau_scale: float = 1.0  # grows while no trial has ever changed the loss
    gain_retention: GainRetention = GainRetention()
    batch_statistics: BatchStatistics = BatchStatistics()
    rejected_visit_count: int = 0  # since the last accepted trial or stalled sweep
    stalled_sweep_count: int = 0  # on the current objective


@dataclass(frozen=True)
class RandomWalk:
    weights_per_step: int
    sizes: Sequence[float]
    random_trial_count: int
    #: Whether a step starts from the last step's weights, so that their losses are comparable.
    is_consecutive: bool = True

    def _draw_changes(self, visit_count: int, context: StepContext) -> FloatArray:
        """One row per visit, in the order of the trials."""
        fixed = [sign * float(size) for size in self.sizes for sign in (1, -1)]
        changes = np.empty((visit_count, len(fixed) + self.random_trial_count))
        changes[:] = [*fixed[:2], *[0.0] * self.random_trial_count, *fixed[2:]]
        draws = context.create_rng().uniform(-1, 1, (visit_count, self.random_trial_count))
        changes[:, 2 : 2 + self.random_trial_count] = draws
        return changes

    def record_start_loss(
        self, state: MrwState, loss: float, tolerance: float, context: StepContext
    ) -> MrwState:
        """Before `tell`. The sizes follow it a step late if it comes after `ask`."""
        cost, retention, statistics = (
            context.sign * loss,
            state.gain_retention,
            state.batch_statistics,
        )
        if self.is_consecutive:
            statistics = statistics.record_reevaluation(retention.end_cost, cost, tolerance)
        if not self.is_consecutive or retention.has_changed(cost, tolerance):
            state = state._replace(rejected_visit_count=0, stalled_sweep_count=0)
        retention = retention.record_start_cost(cost, tolerance)._replace(start_cost=cost)
        return state._replace(gain_retention=retention, batch_statistics=statistics)

    def ask(self, state: MrwState, context: StepContext) -> tuple[CoordinateTrials, MrwState]:
        weights, retention, statistics = (
            context.weights,
            state.gain_retention,
            state.batch_statistics,
        )
        indices, visit_count = get_next_visits(context, state.visit_count, self.weights_per_step)
        # A weight is visited once per sweep, so its limit decays with the sweeps and not the steps.
        limit = _INITIAL_SIZE_LIMIT * math.sqrt(weights.count / max(len(indices), 1))
        factor = retention.compute_size_factor()
        factor *= statistics.compute_step_fraction(1.0, factor / limit)
        factor *= _STALL_SCALES[state.stalled_sweep_count % len(_STALL_SCALES)]
        changes = self._draw_changes(len(indices), context) * (factor * state.plateau_scale)

        device_indices = copy_to_device(indices, weights.device)
        current = context.start[device_indices]
        rates = weights.expand_per_parameter(context.learning_rates, indices)
        if weights.limits is not None:
            rates = rates * compute_units(weights)[device_indices]
        values = weights.constrain(current + weights.create_tensor(changes.T) * rates, indices)
        # NaN where a value is not finite, even without decay.
        costs = compute_decay_changes(context, indices, current, values)
        costs = costs.nan_to_num_(math.inf, math.inf, math.inf).masked_fill_(
            values == current, math.inf
        )
        trials = CoordinateTrials(
            indices, values.T.contiguous(), costs.T.contiguous(), context.sign
        )
        return trials, state._replace(visit_count=visit_count)

    def tell(
        self,
        state: MrwState,
        trials: CoordinateTrials,
        result: CoordinateResult,
        context: StepContext,
    ) -> StepResult[MrwState]:
        weights, loss = trials.apply_choices(context.start, result.choices), result.loss
        start_cost = state.gain_retention.start_cost
        statistics, gain_ratio = state.batch_statistics.record_gain(
            start_cost - context.sign * loss
        )
        # In expectation this shortens the move, without evaluating another point.
        if (is_limited := statistics.is_limit_active) and gain_ratio < _FULL_GAIN_RATIO:
            draw = context.create_rng(_ACCEPTANCE_STREAM, context.step_index).random()
            if gain_ratio < _FULL_GAIN_RATIO * draw:
                weights, loss = context.start, context.sign * start_cost
        is_plateau = not (context.loss_has_varied or result.varied)
        is_rejected = (result.choices == trials.values.shape[1]).all()
        rejected_count = 0
        if is_rejected and any(context.learning_rates) and not (is_plateau or is_limited):
            rejected_count = state.rejected_visit_count + len(trials.indices)
        is_stalled = rejected_count >= context.weights.count
        state = state._replace(
            rejected_visit_count=0 if is_stalled else rejected_count,
            stalled_sweep_count=state.stalled_sweep_count + is_stalled,
            plateau_scale=min(2 * state.plateau_scale, _MAX_PLATEAU_SCALE) if is_plateau else 1.0,
            gain_retention=state.gain_retention._replace(end_cost=context.sign * loss),
            batch_statistics=statistics,
        )
        return StepResult(weights, state, loss)
