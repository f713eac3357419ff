"""Verifies a GPU plan before its first result counts, and takes the next backend if it fails.

Both are local to a rank. The comparison is with a plain replay of the trace, which `Evaluator`
compares with the closure.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from ..backends.base import BoundPlan, PlanError, SearchContext, Unsupported
from ..backends.closure.backend import ClosureBackend
from ..backends.coordinate_search import search_on_host
from ..core.candidates import (
    Candidates,
    CoordinateResult,
    CoordinateTrials,
    DenseCandidates,
    Evaluation,
    get_candidate_vector,
)
from . import verification
from .plan_cache import CachedGraph

_MISMATCH = "a GPU kernel disagreed with a plain replay of the trace"


class ProvisionalPlan(BoundPlan):
    """`plan`, or the first of `alternatives` that raises no `PlanError`."""

    def __init__(
        self,
        plan: BoundPlan,
        alternatives: Iterator[BoundPlan | Unsupported],
        cached: CachedGraph,
        reference: BoundPlan,
    ) -> None:
        self._plan: BoundPlan | None = plan
        self._alternatives, self._cached, self._reference = alternatives, cached, reference
        self.path = plan.path

    def _replay_point(self, point: Tensor) -> float:
        return float(self._reference.evaluate_candidates(DenseCandidates(point[None])).losses[0])

    def _run_first_valid[Result](
        self, run: Callable[[BoundPlan], Result], verify: Callable[[Result], bool | None]
    ) -> Result | None:
        """`verify` returns None for a result that proves nothing."""
        while (plan := self._plan) is not None:
            try:
                result = run(plan)
                if (state := plan.provisional_state) and not state.is_verified:
                    if (is_valid := verify(result)) is not None and not is_valid:
                        state.failure = _MISMATCH
                        raise PlanError(_MISMATCH)
                    state.is_verified = bool(is_valid)
            except PlanError as error:
                self.reason = self.reason or str(error)
                self._plan = next((p for p in self._alternatives if isinstance(p, BoundPlan)), None)
                continue
            self.path, self.reason = plan.path, self.reason or plan.reason
            return result
        return None

    def evaluate_candidates(self, candidates: Candidates) -> Evaluation:
        def verify_losses(result: Evaluation) -> bool:
            indices = verification.sample_indices(
                len(candidates), verification.SAMPLED_CANDIDATE_COUNT
            )
            replayed = [self._replay_point(get_candidate_vector(candidates, i)) for i in indices]
            center, claimed = float(np.median(replayed)), [*result.losses[indices]]
            return verification.are_most_losses_close(self._cached, center, replayed, claimed)

        result = self._run_first_valid(lambda p: p.evaluate_candidates(candidates), verify_losses)
        return result or self._reference.evaluate_candidates(candidates)

    def search_coordinates(
        self, trials: CoordinateTrials, context: SearchContext
    ) -> CoordinateResult:
        def verify_loss(result: CoordinateResult) -> bool | None:
            has_moved = (result.choices < trials.values.shape[1]).any()
            if not (has_moved and math.isfinite(context.loss)):
                return None
            replayed = [self._replay_point(trials.apply_choices(context.start, result.choices))]
            return verification.verify_losses(
                self._cached, context.loss, replayed, replayed, result.loss
            )

        result = self._run_first_valid(lambda p: p.search_coordinates(trials, context), verify_loss)
        if result is None:
            self.path = ClosureBackend.path
        return result or search_on_host(trials, context, None)
