"""An evolution strategy that follows the ranks of rank-one perturbations."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.candidates import Candidates, DenseCandidates, get_candidate_vector
from ..core.deferred import Deferred, fetch_array, fetch_scalar, get_value, map_value
from ..core.parameters import FloatArray
from ..core.schema import Loss, Vector
from ..core.tolerance import has_objective_changed
from .base import Feedback, Origin, StepContext, StepResult
from .bound_transform import (
    compute_units,
    convert_to_weights,
    map_to_bounded,
    map_to_unbounded,
    measure_distance,
    measure_weight_scale,
)
from .es_step_size import (
    INITIAL_SIGMA,
    StepSizeState,
    adapt_sigma,
    compute_radius,
    compute_step_coefficients,
    is_plateau,
)
from .perturbations import Perturbations, compute_weighted_sum, draw_perturbations, get_factor_sizes
from .step_limit import BatchStatistics

_MOMENTUM = 0.9  # without it, steps overshoot where one direction is far steeper than the rest
_SIGMA_PER_WEIGHT, _MIN_INITIAL_SIGMA = 0.1, 1e-5
# In `tell`, the objective counts as changed if the mean's cost changes by this multiple of what
# the last move explains. A move counts as at least _MIN_MOVE_LENGTH sigmas, for stepped losses.
_UNEXPLAINED_RATIO, _MIN_MOVE_LENGTH = 3.0, 0.3


class EsState(NamedTuple):
    velocity: Vector  # before lr
    cumulative_step: Vector  # the sum of all steps, before lr
    step_size: StepSizeState = StepSizeState()
    distance: float | Deferred[float] = 0.0  # the length of cumulative_step
    mean: Vector | None = None  # before rounding and bounds, if there are any
    unevaluated_step: Vector | None = None  # the last move, if its loss is still unknown
    loss: Loss | Deferred[float] = math.nan  # at the weights left
    previous_cost: Loss = math.nan  # before the last move
    # On CUDA these two reach the host a generation late, and take effect then.
    alignment: float | Deferred[float] = 0.0  # of the last step with the momentum
    is_move_reverted: bool | Deferred[bool] = False


class PendingEsState(NamedTuple):
    state: EsState
    mean: Vector
    perturbations: Perturbations


@dataclass(frozen=True)
class EvolutionStrategy:
    population: int
    initial_sigma: float | None = None
    includes_start = True

    def ask(self, state: EsState | None, context: StepContext) -> tuple[Candidates, PendingEsState]:
        rates = context.learning_rates
        if state is None:
            step_size = StepSizeState(
                sigma=self.initial_sigma or _derive_initial_sigma(context),
                weight_scale=measure_weight_scale(context),
                exploration_scale=self.initial_sigma or 0.0,
            )
            state = EsState(
                torch.zeros_like(context.start), torch.zeros_like(context.start), step_size
            )
        perturbations = draw_perturbations(context.weights, self.population, context.create_rng())
        # Below 1, lr shortens the move alone: sigma would grow to undo smaller perturbations.
        unit = state.step_size.sigma / (min(max(rates), 1.0) or 1.0)
        mean = _get_mean(state, context)
        candidates: Candidates = perturbations.create_candidates(
            context.weights, mean, [unit * r for r in rates]
        )
        if context.weights.is_constrained:
            vectors = convert_to_weights(candidates.vectors, context)
            vectors[0] = context.start
            candidates = DenseCandidates(vectors)
        return candidates, PendingEsState(state, mean, perturbations)

    def tell(
        self,
        pending: PendingEsState,
        candidates: Candidates,
        feedback: Feedback,
        context: StepContext,
    ) -> StepResult[EsState]:
        costs, weights, rates = feedback.costs, context.start, context.learning_rates
        state = _handle_reverted_move(pending.state)
        state = _track_objective_changes(state, feedback, context)._replace(
            previous_cost=float(costs[0]), unevaluated_step=None, loss=math.nan
        )
        has_varied, is_finite = bool((costs != costs[0]).any()), math.isfinite(costs[0])
        if not any(rates):
            pass
        elif has_varied and is_finite and not _is_on_worst_plateau(state, costs, context):
            weights, state = _follow_ranks(pending._replace(state=state), costs, context)
        elif has_varied:  # costs[0] is not finite, or is a wide plateau at max(costs)
            weights = get_candidate_vector(candidates, int(costs.argmin()))
            state = _reset_momentum_and_halve_sigma(state)
            total = state.cumulative_step + (weights - context.start) / compute_units(
                context.weights
            )
            distance = float(measure_distance(context.weights, total))
            state = state._replace(cumulative_step=total, distance=distance)
        elif not is_finite and (last_step := pending.state.unevaluated_step) is not None:
            is_trained = context.weights.expand_per_parameter(rates) != 0
            weights = context.weights.constrain(weights - last_step * is_trained)
            state = _reset_momentum_and_halve_sigma(state)
        else:  # ranks carry no information on a plateau
            state = state._replace(step_size=state.step_size.scale_sigma(2))
        latest_loss = float(feedback.losses[0 if is_finite else costs.argmin()])
        return StepResult(weights, state, latest_loss, is_evaluated=False)

    def confirm_move(
        self,
        state: EsState,
        weights: Tensor,
        loss: float | Deferred[float],
        is_reverted: bool | Deferred[bool],
    ) -> EsState:
        state = state._replace(loss=loss, unevaluated_step=None, is_move_reverted=is_reverted)
        return state if isinstance(is_reverted, Deferred) else _handle_reverted_move(state)


def _derive_initial_sigma(context: StepContext) -> float:
    """Smaller than usual if the weights are, so that the first candidates resemble the model."""
    sigma = _SIGMA_PER_WEIGHT * measure_weight_scale(context)
    if context.weights.limits is None and 0 < sigma < INITIAL_SIGMA:
        return max(sigma, _MIN_INITIAL_SIGMA)
    return INITIAL_SIGMA


def _get_mean(state: EsState, context: StepContext) -> Tensor:
    """Small moves add up in the mean until they change a half-precision weight."""
    point = map_to_unbounded(context.weights, context.start)
    if state.mean is None:
        return point
    # The saved mean does not apply to a weight that was changed from outside.
    return torch.where(
        map_to_bounded(context.weights, state.mean) == context.start, state.mean, point
    )


def _reset_momentum_and_halve_sigma(state: EsState) -> EsState:
    return state._replace(
        step_size=state.step_size.scale_sigma(0.5), velocity=torch.zeros_like(state.velocity)
    )


def _handle_reverted_move(state: EsState) -> EsState:
    if not get_value(state.is_move_reverted):
        return state
    return _reset_momentum_and_halve_sigma(state)._replace(is_move_reverted=False)


def _count_trained_weights(context: StepContext) -> int:
    pairs = zip(context.weights.sizes, context.learning_rates, strict=True)
    return sum(size for size, rate in pairs if rate)


def _compute_radius(state: EsState, context: StepContext) -> float:
    return compute_radius(
        get_value(state.distance), _count_trained_weights(context), state.step_size.initial_radius
    )


def _is_on_worst_plateau(state: EsState, costs: FloatArray, context: StepContext) -> bool:
    """Whether the mean has the highest cost, on a plateau that is wider than a step may be."""
    is_worst = costs[0] == costs.max()
    return (
        is_worst and is_plateau(costs) and state.step_size.sigma > _compute_radius(state, context)
    )


def _track_objective_changes(state: EsState, feedback: Feedback, context: StepContext) -> EsState:
    if feedback.origin is Origin.SAME_TRACE:
        return state
    step_size = state.step_size
    if feedback.origin is Origin.CALLER or feedback.start_loss is None:
        statistics = _estimate_objective_change(state, feedback.costs, context)
        has_changed = feedback.start_loss is not None or statistics.is_limit_active
    else:
        last_loss = get_value(state.loss)
        has_changed = has_objective_changed(last_loss, feedback.start_loss, feedback.tolerance)
        # Near 0, the closure and a fast path can disagree, and either may have computed last_loss.
        loss = min(feedback.start_loss, float(feedback.losses[0]), key=lambda x: abs(x - last_loss))
        statistics = step_size.batch_statistics.record_reevaluation(  # as slopes, like the gains
            last_loss / step_size.sigma, loss / step_size.sigma, feedback.tolerance
        )
        step_size = step_size.record_noise(loss - last_loss)
    rate = step_size.objective_change_rate + (has_changed - step_size.objective_change_rate) / 10
    step_size = step_size._replace(objective_change_rate=rate, batch_statistics=statistics)
    return state._replace(step_size=step_size)


def _estimate_objective_change(
    state: EsState, costs: FloatArray, context: StepContext
) -> BatchStatistics:
    """For ask and tell, where no point is evaluated twice.

    The candidates' costs show how much a move of a given length can change the cost.
    """
    statistics, move = state.step_size.batch_statistics, state.unevaluated_step
    difference = abs(float(costs[0]) - state.previous_cost)
    if move is None or not math.isfinite(difference) or is_plateau(costs):
        return statistics
    sigma = state.step_size.sigma * max(*context.learning_rates, 1.0)
    # The move combines the perturbations, so it is at most this well aligned with the gradient.
    alignment = math.sqrt(min(len(costs) / max(_count_trained_weights(context), 1), 1.0))
    move = move / compute_units(context.weights)
    length = max(alignment * float(move.norm()) / sigma, _MIN_MOVE_LENGTH)
    explained = float(np.median(abs(costs[1:] - costs[0]))) * max(length, length * length)
    return statistics.record_change_estimate(difference > _UNEXPLAINED_RATIO * explained)


def _compute_update(
    factor_sizes: tuple[int, ...],
    table: Tensor,
    coefficients: Tensor,
    last_velocity: Tensor,
    cumulative_step: Tensor,
    is_trained: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The move before lr, the new velocity and cumulative step, and the alignment's measures."""
    step = compute_weighted_sum(factor_sizes, table, coefficients)
    if is_trained is not None:
        step *= is_trained
    velocity = torch.lerp(step, last_velocity, _MOMENTUM)
    norms = map(torch.linalg.vector_norm, (step, last_velocity))
    measures = torch.stack([step.dot(last_velocity), *norms])
    return torch.lerp(step, velocity, _MOMENTUM), velocity, cumulative_step + step, measures


def _compute_alignment(measures: FloatArray) -> float:
    product, length, other_length = measures.tolist()
    # The norms of a vanishing step and velocity can underflow.
    return product / (length * other_length) if abs(product) < 2 * length * other_length else 0.0


def _follow_ranks(
    pending: PendingEsState, costs: FloatArray, context: StepContext
) -> tuple[Tensor, EsState]:
    """The weights and the state after an ordinary generation."""
    state, rates = pending.state, context.learning_rates
    weight_count, radius = _count_trained_weights(context), _compute_radius(state, context)
    coefficients, step_size = compute_step_coefficients(
        state.step_size, costs, weight_count, radius
    )
    tensors = [pending.perturbations.table, context.weights.create_tensor(coefficients)]
    tensors += [state.velocity, state.cumulative_step]
    if not all(rates):
        tensors.append(context.weights.expand_per_parameter(rates) != 0)
    move, velocity, total, measures = context.run_update(
        _compute_update, (get_factor_sizes(context.weights),), *tensors
    )
    if {*rates} != {1.0}:
        move *= context.weights.expand_per_parameter(rates)
    mean = pending.mean + move
    weights = convert_to_weights(mean, context)
    alignment = map_value(_compute_alignment, fetch_array(measures))
    known_alignment = get_value(state.alignment) if isinstance(alignment, Deferred) else alignment
    return weights, state._replace(
        step_size=adapt_sigma(step_size, costs, known_alignment, radius),
        velocity=velocity,
        cumulative_step=total,
        distance=fetch_scalar(measure_distance(context.weights, total)),
        alignment=alignment,
        mean=mean if context.weights.is_constrained else None,
        unevaluated_step=weights - context.start,
    )
