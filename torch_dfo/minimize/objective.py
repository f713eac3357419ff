"""Evaluates the function of `minimize`: counts the points, keeps the best and enforces limits."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..backends.closure.backend import Closure, validate_loss
from ..core.candidates import DenseCandidates
from ..core.diagnostics import issue_warning
from ..core.isolation import isolate_state
from ..core.parameters import Bounds, FloatArray, ParameterVector, view_as_real
from ..core.tolerance import get_relative_tolerance, has_objective_changed
from ..optim.search import DEFAULT_MEMORY_BUDGET, SearchOptimizer
from ..runtime.evaluator import Evaluator, EvaluatorOptions
from ..runtime.plan_cache import PlanCache
from ..runtime.verification import create_verification_state
from ..warnings import BoundsWarning
from .result import MESSAGES, MinimizeResult, StopReason

# Evaluations that tracing, verification and the confirmation of the best point may add to a step.
_RESERVED_COUNT = 8
_CONFIRMATION_INTERVAL = 16  # generations


class Limits(NamedTuple):
    max_evaluations: float
    target: float
    timeout: float


class Point(NamedTuple):
    x: Tensor
    loss: float

    @property
    def cost(self) -> float:
        return self.loss if math.isfinite(self.loss) else math.inf


class SearchStopped(Exception):
    def __init__(self, reason: StopReason) -> None:
        self.reason: StopReason = reason


class TraceRejected(Exception):
    """The function contradicted a trace, so the search must begin again from the best point."""


class Objective:
    """Any evaluation raises `SearchStopped` once a limit is reached.

    A value from a trace is provisional. The function itself confirms the best one regularly and
    before the search stops, and if they disagree, it evaluates all further points.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        start: Tensor,
        bounds: Bounds,
        takes_tensor: bool,
        limits: Limits,
        callback: Callable[[MinimizeResult], object] | None,
    ) -> None:
        self._function, self._takes_tensor, self._callback = function, takes_tensor, callback
        self.bounds, self.limits, self.evaluation_count = bounds, limits, 0
        self._deadline = time.monotonic() + limits.timeout
        self.weights = weights = ParameterVector([start], [bounds])
        if not torch.equal(clamped := weights.constrain(weights.read()), weights.read()):
            issue_warning(BoundsWarning, "x0 is outside bounds, and is clamped to them.")
            weights.write(clamped)
        self.start = self._confirmed = Point(start.detach().clone(), math.nan)
        self._provisional: Point | None = None
        self._can_trace, self.path = takes_tensor, "closure"
        self._evaluator: Evaluator | None = None
        self._verification_state = create_verification_state()
        self._generation_count = 0

    @property
    def best(self) -> Point:
        provisional, confirmed = self._provisional, self._confirmed
        return provisional if provisional and provisional.cost < confirmed.cost else confirmed

    def create_result(self, reason: StopReason) -> MinimizeResult:
        x, loss = self.best
        is_success, message = reason in ("target", "converged"), MESSAGES[reason]
        if self.evaluation_count and not math.isfinite(loss):
            is_success, message = False, f"{message} No value of the function was finite."
        x = self._convert_point(x)
        return MinimizeResult(
            x, loss, self.evaluation_count, is_success, message, reason, self.path
        )

    def stop_search(self, reason: StopReason) -> NoReturn:
        self._confirm_best()
        raise SearchStopped(reason)

    def evaluate_start(self) -> None:
        self.start = Point(self.start.x, self._call_function(self.start.x))

    def evaluate_population(self, points: Tensor) -> FloatArray:
        """The value at each row of `points`."""
        if self._should_trace(len(points)):
            return self._evaluate_from_trace(points)
        if not self._can_trace:
            self.path = "closure"
        return np.array([self._call_function(point) for point in points])

    def run_coordinate_step(self, optimizer: SearchOptimizer, max_trial_count: int) -> None:
        """One step of MRW, whose trials depend on each other's values."""
        point, group = optimizer.get_parameters()[0], optimizer.param_groups[0]
        is_traced = self._should_trace(max_trial_count)
        group["evaluate"] = "auto" if is_traced else "closure"
        count_before, trials_before = self.evaluation_count, optimizer.report.evaluations
        optimizer.step(self._create_closure(point))
        if is_traced:
            self.path = optimizer.report.path
            self._record_traced(
                Point(point.detach().clone(), optimizer.report.loss),
                count_before + optimizer.report.evaluations - trials_before,
            )

    def finish_generation(self) -> None:
        self._generation_count += 1
        is_due = self._generation_count % _CONFIRMATION_INTERVAL == 0
        if (is_due or self.best.cost <= self.limits.target) and not self._confirm_best():
            self._can_trace = False
            raise TraceRejected
        if self._callback is not None:
            try:
                should_stop = self._callback(self.create_result("running"))
            except StopIteration:
                should_stop = True
            if isinstance(should_stop, bool | np.bool_ | Tensor) and should_stop:
                self.stop_search("callback")
        if time.monotonic() >= self._deadline:
            self.stop_search("timeout")

    def _convert_point(self, x: Tensor) -> Any:
        """A copy, which the function may modify or keep."""
        return x.detach().clone() if self._takes_tensor else x.detach().numpy().copy()

    def _call_function(self, x: Tensor) -> float:
        self.evaluation_count += 1
        loss = _convert_value(self._function(self._convert_point(x)))
        if Point(x, loss).cost < self._confirmed.cost:
            self._confirmed = Point(x.detach().clone(), loss)
        if self._confirmed.cost <= self.limits.target:
            raise SearchStopped("target")
        if self.evaluation_count >= self.limits.max_evaluations:
            self._provisional = None
            raise SearchStopped("max_evaluations")
        if time.monotonic() >= self._deadline:
            self.stop_search("timeout")
        return loss

    def _create_closure(self, point: Tensor) -> Closure:
        is_first_call = True

        def call_at_point() -> Any:
            nonlocal is_first_call
            if not is_first_call:
                return self._call_function(point)
            # This call may be traced, so it does not read the value. `point` is not a new one.
            is_first_call = False
            if self.evaluation_count + 1 >= self.limits.max_evaluations:
                return self._call_function(point)
            self.evaluation_count += 1
            return self._function(self._convert_point(point))

        return call_at_point

    def _confirm_best(self) -> bool:
        """False if the function's value at the best point differs from the trace's."""
        best, self._provisional = self.best, None
        if best is self._confirmed:
            return True
        try:
            loss = self._call_function(best.x)
        except KeyboardInterrupt:
            self._provisional = best
            raise
        rtol = get_relative_tolerance(self.weights.dtypes)
        if self._evaluator is not None:  # the function may compute in a lower precision
            rtol = max(rtol, self._evaluator.tolerance)
        return not has_objective_changed(best.loss, loss, rtol, self.start.loss)

    def _should_trace(self, point_count: int) -> bool:
        remaining_count = self.limits.max_evaluations - self.evaluation_count
        if self._can_trace and remaining_count <= point_count + _RESERVED_COUNT:
            self._confirm_best()
            return False
        return self._can_trace

    def _record_traced(self, best: Point, evaluation_count: int) -> None:
        """`evaluation_count` includes the points that a trace left to the function."""
        self.evaluation_count = max(self.evaluation_count, evaluation_count)
        if best.cost < self.best.cost:
            self._provisional = best

    @isolate_state
    def _evaluate_from_trace(self, points: Tensor) -> FloatArray:
        weights = self.weights
        if self._evaluator is None:
            weights.write(weights.join([self.best.x]))
            options = EvaluatorOptions("auto", DEFAULT_MEMORY_BUDGET)
            closure = self._create_closure(weights.leaves[0])
            self._evaluator = Evaluator(
                closure, weights, options, self._verification_state, PlanCache()
            )
        evaluator, count_before = self._evaluator, self.evaluation_count
        vectors = view_as_real(points).reshape(len(points), -1).to(weights.dtype)
        losses = evaluator.evaluate_candidates(DenseCandidates(vectors), 1.0)
        self.path = evaluator.path
        if evaluator.calls_closure or self._verification_state["repeatable"] is False:
            self._can_trace = False
        index = int(np.where(np.isfinite(losses), losses, math.inf).argmin())
        self._record_traced(Point(points[index], float(losses[index])), count_before + len(points))
        return losses


def _convert_value(returned: Any) -> float:
    try:
        return float(validate_loss(returned))
    except (TypeError, ValueError) as error:
        shape = getattr(returned, "shape", None)
        found = repr(returned) if shape is None else f"{returned.dtype} of shape {tuple(shape)}"
        raise type(error)(f"function must return one real number, but returned {found}") from None
