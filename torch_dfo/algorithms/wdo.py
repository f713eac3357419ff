"""The swarm of Wind Driven Optimization (section II of Bayraktar's paper)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core import deferred
from ..core.candidates import Candidates, DenseCandidates
from ..core.deferred import Deferred, get_value
from ..core.parameters import FloatArray, IndexArray, allocate_matrix
from ..core.schema import Loss, PopulationMatrix, Vector
from ..core.tolerance import has_objective_changed
from .awdo import AdaptiveCoefficients, CmaState
from .base import Feedback, Origin, StepContext, StepResult
from .fitness import compute_start_cost
from .noise import fill_uniform
from .parcel_motion import (
    MAX_SPEED,
    Box,
    compute_forces,
    draw_shuffle,
    iterate_chunks,
    move_parcels,
)
from .step_limit import BatchStatistics

_HALF_WIDTH = 5.0  # of the box, without bounds; trained sigmoid nets have weights up to about 4
_INITIAL_RADIUS = 0.024  # in half-widths: the paper's initial weights, ±0.12, in that box
_MAX_OFFSET_RATIO = 2.0  # on minibatches: from x* to the swarm's mean, in AWDO's step limits

# On a fixed objective, the swarm restarts once x* has been unchanged for this many generations,
# or for this fraction of all generations if that is more.
_MIN_STALL_COUNT, _STALL_FRACTION = 25, 0.1


class SwarmState(NamedTuple):
    positions: PopulationMatrix  # in the weights' own units
    velocities: PopulationMatrix  # in half-widths
    box_center: Vector
    best: Vector  # x*, as the last step left the model
    best_loss: Loss | Deferred[float] = math.nan  # NaN until a shortened move is evaluated
    # Of the positions, from 1 for the best; empty if they must be sampled anew.
    ranks: Annotated[list[int], ("population",)] = []  # noqa: RUF012
    sample_radius: float = _INITIAL_RADIUS
    pending_best_index: int = -1  # the parcel that beat x* on the last batch, if it must again
    win_count: int = 0  # its consecutive batches
    batch_statistics: BatchStatistics = BatchStatistics()
    cma_state: CmaState | None = None  # of AWDO
    stall_count: int = 0  # generations since x* last moved
    restart_count: int = 0


class PendingSwarmState(NamedTuple):
    state: SwarmState
    has_moved: bool  # false if the parcels were sampled anew
    has_external_weights: bool  # whether the weights were changed from outside


class MoveLimits(NamedTuple):
    step_scale: Tensor  # the move at a velocity of 1
    low: Tensor
    high: Tensor


@dataclass(frozen=True)
class FixedCoefficients:
    values: tuple[float, ...]  # alpha, g, c and RT

    def get_coefficients(self, state: CmaState | None, seed: int, population: int) -> FloatArray:
        return np.array([self.values] * population)

    def record_ranks(self, state: CmaState | None, seed: int, ranks: IndexArray) -> None:
        return None


def _compute_box(state: SwarmState | None, is_external: bool, context: StepContext) -> Box:
    """The bounds where both are finite, and otherwise a box around the weights."""
    center, half_width = context.start, context.weights.create_tensor(_HALF_WIDTH)
    if state is not None:
        center = state.box_center
        if is_external:
            center = center + (context.start - state.best).nan_to_num_(0.0, 0.0, 0.0)
        is_inside = (context.start - center).abs_() < _HALF_WIDTH * (1 - 1e-2)
        center = torch.where(is_inside, center, context.start)
    if context.weights.limits is not None:
        low, high = context.weights.limits
        is_bounded = (high - low).isfinite() & (high > low)
        center = torch.where(is_bounded, (low + high) / 2, center)
        half_width = torch.where(is_bounded, (high - low) / 2, half_width)
    return Box(center, half_width)


def _compute_move_limits(box: Box, context: StepContext) -> MoveLimits:
    step_scale = context.weights.expand_per_parameter(context.learning_rates) * box.half_width
    low, high = box.center - box.half_width, box.center + box.half_width
    if not all(context.learning_rates):
        low, high = (torch.where(step_scale == 0, context.start, limit) for limit in (low, high))
    return MoveLimits(step_scale, low, high)


def _measure_move(position: Tensor, context: StepContext) -> float | Tensor:
    """The root mean square of the move from x* to `position`, relative to a parcel's longest.

    On CUDA it stays on the device.
    """
    rates = context.weights.expand_per_parameter(context.learning_rates)
    relative = (position - context.start) / (rates * _compute_box(None, False, context).half_width)
    length = relative.square_().nanmean().sqrt_()  # an lr of 0 gives NaN
    return (length if deferred.is_asynchronous(length.device) else float(length)) / MAX_SPEED


def _sample_parcels(
    count: int, radius: float, limits: MoveLimits, context: StepContext
) -> tuple[Tensor, Tensor]:
    """Positions around x*, and the velocities that lead there."""
    rng = context.create_rng()
    positions, velocities = (allocate_matrix(count, context.start) for _ in range(2))
    for rows in iterate_chunks(positions):
        fill_uniform(context.weights, velocities[rows], radius, rng)
        moved = torch.addcmul(
            context.start, velocities[rows], limits.step_scale, out=positions[rows]
        )
        moved.clamp_(limits.low, limits.high)
    return positions, velocities


@dataclass(frozen=True)
class WindDrivenAlgorithm:
    population: int
    coefficients: FixedCoefficients | AdaptiveCoefficients
    #: While the objective keeps changing, the consecutive batches on which a parcel must beat x*.
    required_win_count: int = 1
    includes_start = False

    def _move_parcels(
        self, state: SwarmState, box: Box, limits: MoveLimits, context: StepContext
    ) -> Sequence[Tensor]:
        weights, start, count = context.weights, context.start, self.population
        coefficients = self.coefficients.get_coefficients(state.cma_state, context.seed, count)
        forces = weights.create_tensor(compute_forces(np.array(state.ranks, float), coefficients))
        if state.restart_count:  # gravity would pull the parcels away from x* again
            box = box._replace(center=start)
        positions = state.positions
        if context.has_external_weights:  # the parcels follow the weights
            positions = (positions + (start - state.best)).nan_to_num_(0.0, 0.0, 0.0)
        shuffle = draw_shuffle(weights, count, context.create_rng())
        return context.run_update(
            move_parcels, (), positions, state.velocities, *shuffle, forces, start, *box, *limits
        )

    def ask(
        self, state: SwarmState | None, context: StepContext
    ) -> tuple[Candidates, PendingSwarmState]:
        weights, start, count = context.weights, context.start, self.population
        is_external = state is None or context.has_external_weights
        box = _compute_box(state, is_external, context)
        limits = _compute_move_limits(box, context)
        old = state or SwarmState(start, start, box.center, start)  # the parcels are replaced
        if has_moved := len(old.ranks) == count:
            positions, velocities = self._move_parcels(old, box, limits, context)
        else:
            positions, velocities = _sample_parcels(count, old.sample_radius, limits, context)
        if weights.is_constrained:
            for rows in iterate_chunks(positions):
                positions[rows] = weights.constrain(positions[rows])
        if old.batch_statistics.is_limit_active:
            # A swarm to one side of x* wins some batches even if its mean loss is higher, and
            # every such win would move x* the same way. A small offset remains, since AWDO tunes
            # gravity by its effect.
            mean = positions.mean(0)
            fraction = old.batch_statistics.compute_step_fraction(
                _MAX_OFFSET_RATIO, _measure_move(mean, context)
            )
            if isinstance(fraction, Tensor):
                positions.addcmul_(start - mean, 1 - fraction)
            else:
                positions.add_(start - mean, alpha=1 - fraction)
            positions = weights.constrain(positions.clamp_(limits.low, limits.high))
        index = old.pending_best_index if has_moved and not is_external else -1
        if is_external:  # so that `tell` receives the loss of these weights
            positions[0] = start
        elif index >= 0:
            positions[index] = old.positions[index]
        new = old._replace(
            positions=positions,
            velocities=velocities,
            box_center=box.center,
            best=start,
            ranks=[],
            pending_best_index=index,
        )
        return DenseCandidates(positions), PendingSwarmState(new, has_moved, is_external)

    def tell(
        self,
        pending: PendingSwarmState,
        candidates: Candidates,
        feedback: Feedback,
        context: StepContext,
    ) -> StepResult[SwarmState]:
        state, has_moved, is_external = pending
        losses, costs, loss, _, origin, tolerance = feedback
        last_loss = get_value(state.best_loss)
        is_reevaluated = loss is not None and not is_external
        if loss is None:
            loss = float(losses[0]) if is_external else last_loss
        start_cost, lowest = compute_start_cost(context, feedback, loss), int(costs.argmin())
        has_varied = bool((costs != costs[0]).any())
        index, win_count = lowest, 1
        if state.pending_best_index >= 0 and costs[state.pending_best_index] < start_cost:
            index = state.pending_best_index
            win_count = state.win_count + (origin is not Origin.SAME_TRACE)
        # Backends round differently, so parcels on x*'s own plateau could seem to beat it.
        is_tie = not has_varied and math.isclose(costs[0], start_cost, rel_tol=1e-5)
        is_better = costs[index] < start_cost and not is_tie and not (is_external and index == 0)

        statistics = state.batch_statistics
        if is_reevaluated and origin is not Origin.SAME_TRACE:
            statistics = statistics.record_reevaluation(last_loss, loss, tolerance)
        statistics, gain_ratio = statistics.record_gain(start_cost - float(costs[lowest]))
        is_changing = statistics.is_limit_active or has_objective_changed(
            last_loss, loss, tolerance
        )
        must_wait = (
            is_better and is_changing and not is_external and win_count < self.required_win_count
        )
        best, best_loss = context.start, loss
        if is_better and not must_wait:
            position = state.positions[index]
            fraction: float | Tensor = 1.0
            if is_reevaluated and statistics.is_limit_active:
                # x* moves once in `required_win_count` steps, so a move may be that much longer.
                length = _measure_move(position, context) / self.required_win_count
                fraction = statistics.compute_step_fraction(gain_ratio, length)
                if origin is Origin.CALLER:  # nothing would evaluate a move that is not shortened
                    fraction = float(fraction)
            if isinstance(fraction, Tensor) or fraction < 1:
                best, best_loss = context.weights.constrain(best.lerp(position, fraction)), math.nan
            else:
                best = position.clone()
                best_loss = loss = float(losses[index])

        ranks, cma_state = costs.argsort(kind="stable").argsort() + 1, state.cma_state
        if has_moved:
            cma_state = self.coefficients.record_ranks(cma_state, context.seed, ranks)
        stall_count = 0 if is_better or is_changing or not has_varied else state.stall_count + 1
        is_stalled = stall_count > max(_MIN_STALL_COUNT, _STALL_FRACTION * context.step_index)
        if is_stalled:
            state, stall_count = state._replace(restart_count=state.restart_count + 1), 0
            cma_state = None
        state = state._replace(
            best=best,
            best_loss=best_loss,
            # Ranks carry no information on a plateau, so the next sample is wider.
            ranks=ranks.tolist() if has_varied and not is_stalled else [],
            stall_count=stall_count,
            sample_radius=_INITIAL_RADIUS if has_varied else min(2 * state.sample_radius, 1.0),
            pending_best_index=index if must_wait else -1,
            win_count=win_count,
            batch_statistics=statistics,
            cma_state=cma_state,
        )
        return StepResult(best, state, loss, best is context.start or not math.isnan(best_loss))

    def confirm_move(
        self,
        state: SwarmState,
        weights: Tensor,
        loss: float | Deferred[float],
        is_reverted: bool | Deferred[bool],
    ) -> SwarmState:
        return state._replace(best=weights, best_loss=loss)
