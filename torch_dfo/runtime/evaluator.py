"""One step's objective: traces the closure, then evaluates on the fastest backend that is right."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.base import Backend, BoundPlan, PlanRequest, SearchContext, Unsupported
from ..backends.closure.backend import Closure, ClosureBackend
from ..backends.coordinate_search import search_on_host
from ..backends.loop import LoopPlan
from ..backends.replay import REPLAY_ERRORS, enter_replay_mode
from ..core import deferred
from ..core.candidates import (
    Candidates,
    CoordinateResult,
    CoordinateTrials,
    DenseCandidates,
    get_candidate_vector,
)
from ..core.deferred import Deferred, fetch_scalar, get_value
from ..core.diagnostics import warn_once
from ..core.distributed import Communicator
from ..core.parameters import FloatArray, ParameterVector, copy_to_host
from ..core.tolerance import are_losses_close, get_relative_tolerance
from ..tracing.graph import TraceError
from ..tracing.host_reads import HostReadDetector
from ..tracing.side_effects import SideEffectTracker
from ..tracing.trace import Trace
from ..tracing.tracer import Tracer
from ..warnings import SlowPathWarning
from . import backend_selection, verification
from .plan_cache import CachedGraph, PlanCache
from .verification import VerificationState

_REPORTED_PRECISION = 1e-4
_TRACE_MISMATCH = (
    "the trace disagreed with the closure, which must use the weights in a way that cannot "
    "be seen, such as a NumPy view made earlier or a branch on a number from item()"
)
_BACKEND_MISMATCH = "a fast path disagreed with a plain replay of the trace"


class EvaluatorOptions(NamedTuple):
    evaluate: str  # "auto", "compile" or "closure"
    memory_budget: int
    process_group: Any = None
    split_population: bool = False
    backends: Sequence[Backend] | None = None  # by default, `DEFAULT_BACKENDS`


class Evaluator:
    """The closure's loss as a function of the weights, on this step's batch and random draws.

    Use it under `isolate_state`. An evaluation may leave any candidate in the model; the caller
    writes its result, or `accepted_weights` after an exception.
    """

    sampled_candidate_count = verification.SAMPLED_CANDIDATE_COUNT

    def __init__(
        self,
        closure: Closure,
        weights: ParameterVector,
        options: EvaluatorOptions,
        state: VerificationState,
        plan_cache: PlanCache,
    ) -> None:
        self._weights, self._options, self._state = weights, options, state
        is_traced = options.evaluate != "closure"
        tracer = Tracer(weights.leaves, options.memory_budget) if is_traced else None
        tracker = tracer or SideEffectTracker()
        mode = HostReadDetector(tracer) if tracer else contextlib.nullcontext()
        self._closure, self.start = self._make_first_call(closure, tracker, mode)
        self._free_bytes = options.memory_budget - (tracer.retained_bytes if tracer else 0)
        self.returned = self._closure.returned
        self.communicator = self._create_communicator(tracker.process_group)
        self.start_loss = self._average_first_loss(self._closure.first_loss)
        self.path, self.reason = ClosureBackend.path, 'evaluate="closure" was asked for'
        self._traced = self._build_trace(tracer, plan_cache) if tracer else None
        self._population_plan: BoundPlan | None = None
        self._is_verification_due = self._verifies_every_result = False
        self._is_searching_in_model = False
        if self._traced is None:
            self.tolerance = get_relative_tolerance(weights.dtypes)
            return
        trace, cached = self._traced
        self.tolerance = cached.tolerance
        if state["repeatable"] is not False:
            is_due = verification.is_verification_due(state, cached)
            self._is_verification_due = self.communicator.reduce_any(is_due)
            self._verifies_every_result = self.communicator.reduce_any(trace.may_branch)
        verification.record_step(state, cached)

    @property
    def loss(self) -> float:
        """At `start`. Unlike `start_loss`, it may wait for the device."""
        return get_value(self.start_loss)

    @property
    def accepted_weights(self) -> Tensor:
        """The start, plus the moves that the closure itself has confirmed."""
        return self._closure.current if self._is_searching_in_model else self.start

    @property
    def calls_closure(self) -> bool:
        """Whether every candidate costs a closure call."""
        return self._traced is None

    def _make_first_call(
        self, closure: Closure, tracker: SideEffectTracker, mode: Any
    ) -> tuple[ClosureBackend, Tensor]:
        """The backend for further calls, and the point that the first call left in the model."""
        backend = ClosureBackend(closure, self._weights, tracker, mode)
        return backend, backend.current.clone()

    def _get_point(self, candidates: Candidates, index: int) -> Tensor:
        """One candidate, in the form that `_call_closure` and `_replay_point` take."""
        return get_candidate_vector(candidates, index)

    def _create_communicator(self, ddp_group: Any) -> Communicator:
        options = self._options
        if options.split_population and ddp_group is not None:
            raise ValueError(
                "split_population needs ranks that can call the closure apart, but "
                "DistributedDataParallel makes them wait for each other; use the bare model"
            )
        group = ddp_group if options.process_group is None else options.process_group
        return Communicator(group, self._weights.device, options.split_population)

    def _average_first_loss(self, first_loss: Tensor | float) -> float | Deferred[float]:
        communicator = self.communicator
        if communicator.size == 1 and isinstance(first_loss, Tensor):
            return fetch_scalar(first_loss)
        loss = float(first_loss)
        mean = communicator.reduce_mean(loss)
        if communicator.splits_population and communicator.reduce_any(
            not are_losses_close(loss, mean, 1e-5 * abs(mean))
        ):
            raise ValueError(
                "split_population needs the same objective on every rank, but their losses at "
                "the same weights differ; give all ranks the same data and random seed"
            )
        return mean

    def _build_trace(self, tracer: Tracer, cache: PlanCache) -> tuple[Trace, CachedGraph] | None:
        """None unless every rank has a trace."""
        self.reason = ""
        try:
            if self._closure.writes_parameters:
                raise TraceError("the closure writes to a parameter")
            trace = tracer.build_trace(self.returned)
            cached = cache.get_graph(trace)
            if verification.is_graph_rejected(self._state, cached):
                raise TraceError(_TRACE_MISMATCH)
        except TraceError as error:
            self.reason = str(error)
        if self.communicator.reduce_any(bool(self.reason)):
            self.reason = self.reason or "another rank's closure cannot be traced"
            return None
        return trace._replace(graph=cached.graph), cached

    def _create_request(self, query_type: type, candidate_count: int) -> PlanRequest:
        return PlanRequest(
            *(query_type, candidate_count, self._free_bytes, torch.get_num_threads()),
            *(self.communicator.size, self._options.evaluate == "compile"),
        )

    def _select_plan(self, query_type: type, candidate_count: int) -> BoundPlan | None:
        """None unless every rank has a plan."""
        assert self._traced is not None
        trace, cached = self._traced
        request = self._create_request(query_type, candidate_count)
        backends = self._options.backends or backend_selection.DEFAULT_BACKENDS
        plan = backend_selection.select_plan(backends, cached, trace, self._weights, request)
        if self.communicator.reduce_any(isinstance(plan, Unsupported)):
            self.reason = plan.reason or "another rank has no backend for its trace"
            return None
        assert isinstance(plan, BoundPlan)
        return plan

    def _report_plan(self, plan: BoundPlan, closure_count: int, total_count: int) -> None:
        self.path, self.reason = plan.path, plan.reason
        if closure_count:
            self.reason = (
                f"the closure evaluated {closure_count:,} of {total_count:,} candidates, for which "
                "the trace took another branch, changed a shape or raised an error"
            )
        if 2 * closure_count > total_count:
            self.path = ClosureBackend.path

    def evaluate_candidates(self, candidates: Candidates, sign: float) -> FloatArray:
        """Each candidate's loss. Verification takes the one with the lowest `sign * loss`."""

        def evaluate_from_trace() -> FloatArray | None:
            local = self.communicator.get_local_slice(len(candidates))
            plan = self._population_plan or self._select_plan(
                type(candidates), local.stop - local.start
            )
            if plan is None:
                return None
            losses, closure_count = self._evaluate_with(plan, candidates)
            if self._population_plan is None:  # the step's first evaluation is its main one
                self._population_plan = plan
                self._report_plan(plan, closure_count, len(candidates))
            return losses

        def get_claim(losses: FloatArray) -> tuple[Tensor, float]:
            best = int(np.nan_to_num(sign * losses, nan=math.inf).argmin())
            return self._get_point(candidates, best), float(losses[best])

        def verify_sample(losses: FloatArray, cached: CachedGraph) -> bool:
            indices = verification.sample_indices(len(candidates), self.sampled_candidate_count)
            replayed = [self._replay_point(self._get_point(candidates, i)) for i in indices]
            return verification.are_most_losses_close(
                cached, self.loss, replayed, [*losses[indices]]
            )

        with self._closure.allow_further_calls():
            if (
                losses := self._run_verified(evaluate_from_trace, get_claim, verify_sample)
            ) is None:
                self._announce_closure_path(f"{len(candidates) + 1:,}")
                losses, _ = self._evaluate_with(self._closure, candidates)
        return losses

    def launch_evaluation(self, point: Tensor) -> Tensor | None:
        """The loss at `point` as a scalar on a CUDA device, valid until the next evaluation.

        None if the host has to see it: for a guard, a verification or another rank.
        """
        if self._traced is None or not deferred.is_asynchronous(self._weights.device):
            return None
        trace, cached = self._traced
        if cached.graph.guards or self._verifies_every_result or self.communicator.size > 1:
            return None
        request = self._create_request(DenseCandidates, 1)
        plan = cached.get_plan(backend_selection.POINT_BACKEND, self._weights, request)
        assert isinstance(plan, LoopPlan)
        with contextlib.suppress(*REPLAY_ERRORS), enter_replay_mode():
            outputs = plan.bind_inputs(trace, self._weights).compute_outputs(point)
            self.reason = self.reason or plan.capture_failure
            return outputs[0].to(point.device)
        return None

    def _evaluate_with(
        self, plan: BoundPlan | ClosureBackend, candidates: Candidates
    ) -> tuple[FloatArray, int]:
        """The losses, and how many of them `plan` left to the closure."""
        communicator, count = self.communicator, len(candidates)
        table, local = np.zeros((2, count)), communicator.get_local_slice(count)
        if local.stop > local.start:
            share = candidates[local] if communicator.splits_population else candidates
            losses, guard_failed = plan.evaluate_candidates(share)
            if guard_failed is None and communicator.size == 1:
                return losses, 0
            table[0, local], table[1, local] = losses, 0 if guard_failed is None else guard_failed
        if communicator.splits_data:  # every rank makes the same calls, which may communicate
            table = communicator.reduce_sum(table) / communicator.size
        for index in np.flatnonzero(table[1]).tolist():
            loss = float(self._closure.compute_loss(self._get_point(candidates, index)))
            table[0, index] = communicator.reduce_mean(loss) if communicator.splits_data else loss
        if communicator.splits_population:
            table = communicator.reduce_sum(table)
        return table[0], int(np.count_nonzero(table[1]))

    def search_coordinates(self, trials: CoordinateTrials) -> CoordinateResult:
        def create_context() -> SearchContext:
            return SearchContext(self.start, self.start_loss, self._closure, self.communicator)

        def check_start_loss() -> bool:
            if not (is_finite := math.isfinite(self.loss)):
                self.reason = "the loss is not finite, so no change can be measured from it"
            return is_finite

        def search_from_trace() -> CoordinateResult | None:
            if not isinstance(self.start_loss, Deferred) and not check_start_loss():
                return None
            if (plan := self._select_plan(CoordinateTrials, 0)) is None:
                return None
            result = plan.search_coordinates(trials, create_context())
            if not check_start_loss():
                return None
            self._report_plan(
                plan, result.closure_count, result.closure_count + result.replay_count
            )
            # Summed changes carry the first loss's rounding error, which may exceed the last loss.
            if self.tolerance * abs(self.loss) > _REPORTED_PRECISION * abs(result.loss):
                return result._replace(loss=self._replay_point(get_claim(result)[0]))
            return result

        def get_claim(result: CoordinateResult) -> tuple[Tensor, float]:
            return trials.apply_choices(self.start, result.choices), result.loss

        def verify_sample(result: CoordinateResult, cached: CachedGraph) -> bool:
            if (result.choices < trials.values.shape[1]).any():
                return True
            # The final loss of a search that accepted no trial proves nothing.
            costs, start_loss = copy_to_host(trials.costs), self._replay_point(self.start)
            active, cost_changes = np.argwhere(costs < math.inf), []
            for visit, trial in active[
                verification.sample_indices(len(active), verification.SAMPLED_TRIAL_COUNT)
            ]:
                choices = result.choices.copy()
                choices[visit] = trial
                loss = self._replay_point(trials.apply_choices(self.start, choices))
                cost_changes.append(trials.sign * (loss - start_loss) + costs[visit, trial])
            return not verification.has_missed_decrease(cached, start_loss, cost_changes)

        with self._closure.allow_further_calls():
            if (result := self._run_verified(search_from_trace, get_claim, verify_sample)) is None:
                self._announce_closure_path(f"up to {trials.values.numel() + 1:,}")
                self._closure.reset_weights(self.start)
                self._is_searching_in_model = True
                result = search_on_host(trials, create_context(), None)
        return result

    def _run_verified[Result](
        self,
        run_backend: Callable[[], Result | None],
        get_claim: Callable[[Result], tuple[Tensor, float]],
        verify_sample: Callable[[Result, CachedGraph], bool],
    ) -> Result | None:
        """A backend's result, or None if there is none or it fails a verification that is due.

        `get_claim` gives the point that the step would rely on, with the backend's loss there.
        """
        if self._traced is None or (result := run_backend()) is None:
            return None
        cached = self._traced[1]
        if self._is_verification_due:
            if self.communicator.reduce_any(not verify_sample(result, cached)):
                self._reject_graph(cached, _BACKEND_MISMATCH)
                return None
        elif not self._verifies_every_result:
            return result
        return result if self._verify_with_closure(cached, *get_claim(result)) else None

    def _announce_closure_path(self, call_count: str) -> None:
        self.path = ClosureBackend.path
        if self._state["repeatable"] is None and not self._test_repeatability()[0]:
            verification.warn_stateful(self._state, "Its candidates compare unfairly.")
        if self._options.evaluate != "closure":
            warn_once(
                self._state,
                SlowPathWarning,
                f"each step will call the closure {call_count} times, because {self.reason}. "
                'Pass evaluate="closure" if that is expected.',
            )

    def _call_closure(self, point: Tensor) -> float:
        return self.communicator.reduce_mean(float(self._closure.compute_loss(point)))

    def _test_repeatability(self) -> tuple[bool, float]:
        """Whether two calls at the start agree, and the second one's loss."""
        first, second = self._call_closure(self.start), self._call_closure(self.start)
        return verification.record_repeatability(self._state, first, second, self.tolerance), second

    def _bind_reference_plan(self) -> BoundPlan:
        assert self._traced is not None
        return self._traced[1].reference_plan.bind_inputs(self._traced[0], self._weights)

    def _replay_point(self, point: Tensor) -> float:
        losses, _ = self._evaluate_with(self._bind_reference_plan(), DenseCandidates(point[None]))
        return float(losses[0])

    def _reject_graph(self, cached: CachedGraph, reason: str) -> None:
        verification.record_step(self._state, cached, is_rejected=True)
        self._traced, self.reason = None, reason

    def _choose_verification_points(self, cached: CachedGraph) -> list[Tensor]:
        """Where a guard fails the closure may well raise, so the point then moves closer."""
        for scale in (1.0, 1 / 16, 1 / 256):
            point = verification.make_verification_point(self._weights, self.start, scale)
            guard_failed = None
            if cached.graph.guards:
                candidates = DenseCandidates(point[None])
                _, guard_failed = self._bind_reference_plan().evaluate_candidates(candidates)
            if not self.communicator.reduce_any(guard_failed is not None and bool(guard_failed[0])):
                return [point]
        return [self.start]

    def _verify_with_closure(self, cached: CachedGraph, point: Tensor, claimed: float) -> bool:
        points = [point]
        if self._is_verification_due:
            points[:0] = self._choose_verification_points(cached)
        self._is_verification_due = False
        replayed, actual = [*map(self._replay_point, points)], [*map(self._call_closure, points)]
        agrees = verification.verify_losses(cached, self.loss, actual, replayed, claimed)
        if not self.communicator.reduce_any(not agrees):
            return True
        is_repeatable, loss = self._test_repeatability()
        if not is_repeatable:
            # Memory that was ever exported to NumPy can no longer be resized.
            is_exported = not all(p.untyped_storage().resizable() for p in self._weights.params)
            if not self.communicator.reduce_any(is_exported):
                verification.warn_stateful(
                    self._state,
                    "All candidates are evaluated on the first call's data, without verification.",
                )
                return True
            verification.warn_stateful(self._state, "Its candidates compare unfairly.")
        self._reject_graph(cached, _TRACE_MISMATCH)
        self.start_loss = loss
        return False
