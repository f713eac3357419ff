"""Line searches along conjugate directions: the descent of CG and Hybrid."""

import math
from typing import Annotated, NamedTuple, Protocol

import torch
from torch import Tensor

from ..core.schema import NON_FINITE, Loss, Vector
from ..core.tolerance import get_relative_tolerance, has_objective_changed
from .base import StepContext
from .bound_transform import compute_units
from .conjugate_directions import (
    DirectionState,
    compute_conjugate_direction,
    get_steepest_direction,
)
from .fitness import compute_cost, compute_cost_gradient
from .line_search import LinePoint, search_strong_wolfe
from .step_limit import BatchStatistics

# Wolfe's curvature condition. Plain conjugate directions need nearly exact searches.
_CURVATURE_TOLERANCE, _PRECONDITIONED_CURVATURE_TOLERANCE = 0.1, 0.9
# Rounding moves a trained net's loss by some twenty times eps. To allow for more costs nothing,
# while too little ends a descent early.
_ROUNDING_ERROR_IN_EPS = 128
# The root mean square of a move on minibatches, relative to that of the weights or _MIN_RADIUS.
_INITIAL_STEP_LIMIT, _MIN_RADIUS = 0.7, 0.1


class DifferentiableLoss(Protocol):
    first_loss: float  # at `StepContext.start`

    @property
    def loss_eps(self) -> float:
        """Of the loss's own dtype."""

    def compute_loss(self, flat: Tensor) -> tuple[Tensor, float]:
        """The weights as the closure left them, and their loss."""

    def compute_gradient(self) -> Tensor:
        """Of the latest loss."""


class Point(NamedTuple):
    weights: Vector
    loss: Loss
    cost: Loss


class LineSearchState(NamedTuple):
    """Where the last line search ended, and what the next one can reuse."""

    best: Point  # left in the model; the searches may pass points that are worse by rounding
    point: Point  # where the search ended
    # Either can overflow in a valid run. The next search then restarts along the gradient.
    gradient: Annotated[Vector | None, NON_FINITE] = None  # of the cost at `point`
    direction_state: Annotated[DirectionState | None, NON_FINITE] = None  # None after a failure
    predicted_cost_change: float = 0.0  # step times initial slope, which changes slowly
    batch_statistics: BatchStatistics = BatchStatistics()


class Descent:
    """One step's line searches. Each replaces `state`."""

    def __init__(
        self, context: StepContext, objective: DifferentiableLoss, previous: LineSearchState | None
    ) -> None:
        self._context, self._objective, self._weights = context, objective, context.weights
        rates = context.learning_rates
        self._lr, self._lr_scale = max(rates), None
        if min(rates) < self._lr:
            scales = [math.sqrt(rate / self._lr) for rate in rates]
            self._lr_scale = self._weights.expand_per_parameter(scales)
        self._units = units = compute_units(self._weights)
        if self._weights.limits is not None:
            self._lr_scale = units if self._lr_scale is None else self._lr_scale * units
        self.tolerance = get_relative_tolerance({self._weights.dtype})
        eps = _ROUNDING_ERROR_IN_EPS * torch.finfo(self._weights.dtype).eps
        self._rounding_error = max(eps, objective.loss_eps)
        start = self._create_point(context.start, objective.first_loss)
        self.state = LineSearchState(start, start)
        #: Whether neither the weights nor the objective have changed since `previous`.
        self.is_continuation = previous is not None and self._resume_state(previous)

    def _create_point(self, flat: Tensor, loss: float) -> Point:
        return Point(flat, loss, compute_cost(self._context, flat, loss))

    def _evaluate_point(self, flat: Tensor) -> Point:
        return self._create_point(*self._objective.compute_loss(flat))

    def _update_state(self, **fields: object) -> None:
        self.state = self.state._replace(**fields)  # type: ignore[arg-type]

    def _resume_state(self, previous: LineSearchState) -> bool:
        old, new, statistics = previous.best, self.state.best, previous.batch_statistics
        self._update_state(
            predicted_cost_change=previous.predicted_cost_change, batch_statistics=statistics
        )
        is_comparable = (old.weights.device, old.weights.dtype) == (
            new.weights.device,
            new.weights.dtype,
        )
        if not (is_comparable and torch.equal(old.weights, new.weights)):
            return False
        self._update_state(
            batch_statistics=statistics.record_reevaluation(old.cost, new.cost, self.tolerance)
        )
        if has_objective_changed(old.cost, new.cost, self.tolerance):
            return False
        self._update_state(direction_state=previous.direction_state)
        if old.cost == new.cost and previous.direction_state is not None:  # saves a backward pass
            self._update_state(point=previous.point, gradient=previous.gradient)
        return True

    def is_start_finite(self) -> bool:
        """Whether the cost and its gradient are."""
        return math.isfinite(self.state.best.cost) and bool(self._get_gradient().isfinite().all())

    def _compute_gradient(self, flat: Tensor) -> Tensor:
        return compute_cost_gradient(self._context, flat, self._objective.compute_gradient())

    def _get_gradient(self) -> Tensor:
        if (gradient := self.state.gradient) is None:
            self._update_state(
                gradient=(gradient := self._compute_gradient(self.state.point.weights))
            )
        return gradient

    def run_line_search(self, history_size: int = 0) -> bool:
        """False if not even the steepest direction leads to a lower cost."""
        start, direction = self.state.best, self.state.direction_state
        if not (math.isfinite(start.cost) and self._lr):
            return False
        gradient = self._project_gradient(self.state.point.weights, self._get_gradient())
        has_moved = direction is not None and self._search_along(direction, gradient, history_size)
        if not has_moved:
            has_moved = self._search_along(get_steepest_direction(gradient), gradient, history_size)
        if not has_moved:
            self._update_state(direction_state=None, predicted_cost_change=0.0)
        self._limit_step(start)
        return has_moved

    def _limit_step(self, start: Point) -> None:
        """On minibatches, shortens the move from `start`, which fits this batch alone."""
        end = self.state.best
        statistics, gain_ratio = self.state.batch_statistics.record_gain(start.cost - end.cost)
        self._update_state(batch_statistics=statistics)
        if not statistics.is_limit_active:
            return
        radius = math.hypot(_MIN_RADIUS, _compute_rms(start.weights / self._units))
        move = (end.weights - start.weights) / self._units
        length = _compute_rms(move) / (_INITIAL_STEP_LIMIT * radius)
        if (fraction := statistics.compute_step_fraction(gain_ratio, length)) < 1:
            point = self._evaluate_point(
                self._weights.constrain(start.weights.lerp(end.weights, fraction))
            )
            if point.cost > start.cost:
                point = self._evaluate_point(start.weights)  # for the next search's gradient
            self._update_state(best=point, point=point, gradient=None, direction_state=None)

    def _search_along(self, state: DirectionState, gradient: Tensor, history_size: int) -> bool:
        start = trial = self.state.point
        direction = self._project_direction(start.weights, state.direction)
        slope = float(gradient @ direction)
        if not -math.inf < slope < 0:
            return False
        scaled = direction if self._lr_scale is None else direction * self._lr_scale
        if state.curvature is None:
            step = self.state.predicted_cost_change / slope
            step = step or self._lr / float((scaled / self._units).abs().max())
            tolerance = _CURVATURE_TOLERANCE
        else:  # the direction has the right length already
            step, tolerance = 1.0, _PRECONDITIONED_CURVATURE_TOLERANCE
        accepted: tuple[Point, Tensor, Tensor] | None = None

        def compute_trial_cost(step: float) -> float:
            nonlocal trial
            weights = self._weights.constrain(start.weights + step * scaled)
            if not math.isfinite(weights.sum()):  # a saturated net's loss would not show it
                return math.inf
            trial = self._evaluate_point(weights)
            return trial.cost

        def compute_trial_slope() -> float:
            nonlocal accepted
            raw = self._compute_gradient(trial.weights)
            projected = self._project_gradient(trial.weights, raw)
            slope = float(projected @ self._project_direction(trial.weights, direction))
            if math.isfinite(slope):
                accepted = trial, raw, projected
            return slope

        origin, atol = LinePoint(0.0, start.cost, slope), self._rounding_error * abs(start.cost)
        end = search_strong_wolfe(
            compute_trial_cost, compute_trial_slope, origin, step, tolerance, atol
        )
        if accepted is None or not (end.cost < start.cost or abs(end.slope) <= -tolerance * slope):
            return False
        point, raw, projected = accepted
        followed = state._replace(direction=direction)
        self._update_state(
            best=point if point.cost <= self.state.best.cost else self.state.best,
            point=point,
            gradient=raw,
            direction_state=compute_conjugate_direction(
                followed, end.step, gradient, projected, history_size
            ),
            predicted_cost_change=end.step * slope,
        )
        return True

    def _project_gradient(self, flat: Tensor, gradient: Tensor) -> Tensor:
        """The gradient weighted by `lr`, and zero where it points out of the bounds."""
        if self._weights.limits is not None:
            gradient = -self._project_direction(flat, -gradient)
        return gradient if self._lr_scale is None else gradient * self._lr_scale

    def _project_direction(self, flat: Tensor, direction: Tensor) -> Tensor:
        if self._weights.limits is None:
            return direction
        low, high = self._weights.limits
        return direction.masked_fill(torch.where(direction > 0, flat >= high, flat <= low), 0.0)


def _compute_rms(flat: Tensor) -> float:
    return float(flat.norm()) / math.sqrt(len(flat))
