"""CMA-ES with restarts of increasing population, on the model's weights.

pycma's distribution stays at the origin, and gives deviations in initial standard deviations.
The mean is kept here, so that `lr`, bounds and changes of the weights from outside apply to it.
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.candidates import Candidates, DenseCandidates
from ..core.deferred import Deferred, get_value
from ..core.parameters import FloatArray, copy_to_host
from ..core.schema import Loss, Vector
from .base import Feedback, Origin, StepContext, StepResult
from .bound_transform import (
    UNITS_PER_WIDTH,
    convert_to_weights,
    find_bounded_weights,
    map_to_unbounded,
)
from .cma_convergence import CostHistory
from .cma_strategy import CmaProgress, CmaSettings, CmaStrategy, StrategyCache
from .fitness import compute_start_cost
from .step_limit import BatchStatistics

_SAMPLE_STREAM, _RESTART_STREAM = 4, 5
_BOUNDED_SIGMA, _MAX_BOUNDED_STD = 0.2 * UNITS_PER_WIDTH, UNITS_PER_WIDTH / 3
_UNBOUNDED_SIGMA = 0.5  # times the root mean square of the parameter, or of 1 if it is zero
_MIN_STD, _MAX_STD, _MAX_PLATEAU_STD = 1e-13, 1e15, 1024.0  # in initial standard deviations
_MAX_CONDITION_NUMBER = 1e14
_MIN_RELATIVE_TOLERANCE = 1e-13
_MAX_DOUBLING_COUNT = 8
_INITIAL_STEP_LIMIT = 1.0  # on minibatches, in initial standard deviations


class CmaRun(NamedTuple):
    """The search between two restarts."""

    mean: Vector  # unbounded, in units
    sigmas: Vector  # the initial standard deviations, in units
    max_stds: Annotated[np.ndarray, ("variables",)]  # in multiples of `sigmas`
    progress: CmaProgress | None = None  # None before the first `tell`
    history: CostHistory = CostHistory()  # empty until the costs of a generation have differed


class CmaesState(NamedTuple):
    best: Vector  # as the last step left the model
    run: CmaRun
    best_loss: Loss | Deferred[float] = math.nan
    restart_count: int = 0
    evaluation_count: int = 0
    final_cost: Loss = math.nan  # the lowest of the last finished run
    batch_statistics: BatchStatistics = BatchStatistics()


class PendingCmaesState(NamedTuple):
    state: CmaesState
    samples: Annotated[np.ndarray, ("population", "variables")]
    has_external_weights: bool  # if so, they are candidate 0


@dataclass(frozen=True)
class CovarianceAdaptation:
    population: int  # of the first run
    max_population: int
    sigma: float | None
    is_diagonal: bool
    limits_steps: bool
    cache: StrategyCache
    includes_start = False

    def _create_run(self, mean: Tensor, context: StepContext) -> CmaRun:
        is_bounded = find_bounded_weights(context.weights)
        if self.sigma is None:
            sigmas = torch.where(is_bounded, _BOUNDED_SIGMA, _estimate_sigmas(is_bounded, context))
        else:
            sigmas = torch.full_like(mean, self.sigma)
        sigmas = torch.where(is_bounded, sigmas.clamp(max=_MAX_BOUNDED_STD), sigmas)
        max_stds = np.full(len(mean), _MAX_STD)
        if context.weights.limits is not None:
            limits = torch.where(is_bounded, _MAX_BOUNDED_STD / sigmas, _MAX_STD)
            max_stds = np.minimum(max_stds, copy_to_host(limits))
        return CmaRun(mean, sigmas, max_stds)

    def _get_settings(self, state: CmaesState, context: StepContext) -> CmaSettings:
        population = self.population << min(state.restart_count, _MAX_DOUBLING_COUNT)
        return CmaSettings(
            (context.seed, _SAMPLE_STREAM, state.restart_count),
            min(population, self.max_population),
            context.weights.count,
            is_diagonal=self.is_diagonal,
            adapts_scales=True,
        )

    def ask(
        self, state: CmaesState | None, context: StepContext
    ) -> tuple[Candidates, PendingCmaesState]:
        weights, start = context.weights, context.start
        is_external = state is None or context.has_external_weights
        if state is None:
            state = CmaesState(start, self._create_run(map_to_unbounded(weights, start), context))
        run, settings = state.run, self._get_settings(state, context)
        if run.progress is not None and (
            run.progress.population != settings.population
            or (run.progress.covariance is None) != self.is_diagonal
        ):  # the options have changed
            run = self._create_run(map_to_unbounded(weights, start), context)
        elif is_external:
            run = run._replace(mean=map_to_unbounded(weights, start), history=CostHistory())
        # The model may have changed its device or dtype since the last step.
        run = run._replace(mean=run.mean.to(start), sigmas=run.sigmas.to(start))
        samples = self.cache.get_strategy(settings, run.progress).samples.copy()
        vectors = convert_to_weights(_add_deviations(run, samples, context), context)
        if is_external:  # so that `tell` receives the loss of these weights
            vectors[0], samples[0] = start, 0.0
        pending = PendingCmaesState(state._replace(best=start, run=run), samples, is_external)
        return DenseCandidates(vectors), pending

    def tell(
        self,
        pending: PendingCmaesState,
        candidates: Candidates,
        feedback: Feedback,
        context: StepContext,
    ) -> StepResult[CmaesState]:
        (state, samples, is_external), costs, loss = pending, feedback.costs, feedback.start_loss
        statistics, last_loss = state.batch_statistics, get_value(state.best_loss)
        if loss is None:
            loss = float(feedback.losses[0]) if is_external else last_loss
        elif not is_external and feedback.origin is not Origin.SAME_TRACE:
            statistics = statistics.record_reevaluation(last_loss, loss, feedback.tolerance)
        start_cost, index = compute_start_cost(context, feedback, loss), int(costs.argmin())
        gain = float(np.median(costs)) - float(costs[index])
        statistics, gain_ratio = statistics.record_gain(gain)
        was_following_mean = state.batch_statistics.is_limit_active
        state = state._replace(
            best_loss=loss,
            batch_statistics=statistics,
            evaluation_count=state.evaluation_count + len(costs),
        )
        if not any(context.learning_rates):
            return StepResult(context.start, state, loss)

        settings = self._get_settings(state, context)._replace(population=len(samples))
        strategy = self.cache.get_strategy(settings, state.run.progress)
        run, has_varied = state.run, bool((costs != costs[0]).any())
        shift = _update_strategy(strategy, samples, costs, run, start_cost)
        if statistics.is_limit_active:
            # The best candidate of one batch is often worse on all rows, and the mean is not.
            if not was_following_mean:  # after a restart, the mean can be anywhere
                run = run._replace(mean=map_to_unbounded(context.weights, context.start))
                shift = 0 * shift
            if self.limits_steps:
                length = math.sqrt(np.square(shift).mean()) / _INITIAL_STEP_LIMIT
                shift *= statistics.compute_step_fraction(gain_ratio, length)
            run = run._replace(mean=_add_deviations(run, shift, context), history=CostHistory())
            best = convert_to_weights(run.mean, context)
            run = run._replace(progress=strategy.export_progress())
            if _is_degenerate(strategy):
                run = self._create_run(run.mean, context)
            state = state._replace(best=best, best_loss=math.nan, run=run)
            return StepResult(best, state, loss, is_evaluated=False)

        # Backends round differently, so candidates on the start's plateau could seem to beat it.
        is_tie = not has_varied and math.isclose(costs[0], start_cost, rel_tol=feedback.tolerance)
        if costs[index] < start_cost and not is_tie and not (is_external and index == 0):
            best, loss = candidates.vectors[index].clone(), float(feedback.losses[index])
            state = state._replace(best=best, best_loss=loss)
        history = run.history
        if has_varied or history.recent_costs:
            history = history.record_costs(costs, context.weights.count)
        mean = _add_deviations(run, shift, context)
        run = run._replace(mean=mean, progress=strategy.export_progress(), history=history)
        rtol = max(4 * torch.finfo(mean.dtype).eps, _MIN_RELATIVE_TOLERANCE)
        if _is_degenerate(strategy) or (
            history.recent_costs
            and history.has_converged(costs, start_cost, context.weights.count, rtol)
        ):
            state = state._replace(
                restart_count=state.restart_count + 1, final_cost=history.lowest_cost
            )
            run = self._create_run(_draw_restart_mean(state, context), context)
        return StepResult(state.best, state._replace(run=run), loss)

    def confirm_move(
        self,
        state: CmaesState,
        weights: Tensor,
        loss: float | Deferred[float],
        is_reverted: bool | Deferred[bool],
    ) -> CmaesState:
        return state._replace(best=weights, best_loss=loss)


def _estimate_sigmas(is_bounded: Tensor, context: StepContext) -> Tensor:
    """For the weights that are not between finite bounds, from those of the same parameter."""
    sizes, parts = context.weights.sizes, []
    values = context.start.nan_to_num(0.0, 0.0, 0.0).masked_fill_(is_bounded, 0.0)
    for part, mask in zip(values.split(sizes), is_bounded.split(sizes), strict=True):
        rms = torch.linalg.vector_norm(part) / (~mask).sum().sqrt()
        parts.append(torch.where((rms > 0) & rms.isfinite(), rms, 1.0).expand(len(part)))
    return _UNBOUNDED_SIGMA * torch.cat(parts)


def _add_deviations(run: CmaRun, deviations: FloatArray, context: StepContext) -> Tensor:
    scales = run.sigmas * context.weights.expand_per_parameter(context.learning_rates)
    return torch.addcmul(run.mean, context.weights.create_tensor(deviations), scales)


def _update_strategy(
    strategy: CmaStrategy, samples: FloatArray, costs: FloatArray, run: CmaRun, start_cost: float
) -> FloatArray:
    """Returns the move of the mean."""
    strategy.tell(samples, costs.argsort(kind="stable").argsort())
    shift = strategy.pop_mean()
    if (costs == costs[0]).all():  # the ranks carry no information
        shift = 0 * shift
        if math.isinf(costs[0]) and math.isfinite(start_cost):
            strategy.scale_sigma(0.5)
        elif strategy.stds.max() < _MAX_PLATEAU_STD:
            strategy.scale_sigma(2.0)
    strategy.limit_stds(run.max_stds)
    return shift


def _is_degenerate(strategy: CmaStrategy) -> bool:
    return (
        float(strategy.stds.max()) < _MIN_STD or strategy.condition_number > _MAX_CONDITION_NUMBER
    )


def _draw_restart_mean(state: CmaesState, context: StepContext) -> Tensor:
    """A uniform draw between finite bounds, and otherwise the best weights."""
    weights, point = context.weights, state.best
    if weights.limits is not None:
        draws = context.create_rng(_RESTART_STREAM, state.restart_count).random(weights.count)
        drawn = torch.lerp(*weights.limits, weights.create_tensor(draws))
        point = torch.where(find_bounded_weights(weights), drawn, point)
    return map_to_unbounded(weights, point)
