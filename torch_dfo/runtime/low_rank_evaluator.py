"""One step's objective for `LowRankCandidates`. It never copies the weights or writes to them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..backends.closure.backend import Closure
from ..backends.low_rank.backend import LowRankBackend
from ..backends.low_rank.closure import PerturbedClosureBackend
from ..backends.low_rank.input_sampling import InputSampler
from ..backends.replay import REPLAY_ERRORS, Replay, enter_replay_mode
from ..core.candidates import get_matrix_shape
from ..core.low_rank import LowRankCandidates, ParameterUse
from ..core.parameters import ParameterVector
from ..passes.prune_rows import prune_unused_rows
from ..tracing.side_effects import SideEffectTracker
from ..tracing.trace import Trace
from .evaluator import Evaluator, EvaluatorOptions
from .plan_cache import CachedGraph, PlanCache
from .verification import VerificationState

_MAX_EXACT_TOLERANCE = 1e-3  # half precision has a larger one
_MIN_POOLING_RATIO = 4  # of the rows of the largest product to those of a pooled one

Uses = list[ParameterUse | None]


def _mark_pooled(uses: Uses, params: Sequence[Tensor]) -> Uses:
    matrices = [use for use, param in zip(uses, params, strict=True) if use and param.ndim > 1]
    max_count = max((use.inputs.row_count for use in matrices if use.inputs), default=0)
    unpooled_depths = [
        use.depth
        for use in matrices
        if use.inputs is None or _MIN_POOLING_RATIO * use.inputs.row_count > max_count
    ]
    depth = max(unpooled_depths, default=1.0)
    return [
        use._replace(is_pooled=True) if use and use.inputs and use.depth > depth else use
        for use in uses
    ]


class LowRankEvaluator(Evaluator):
    """Where `Evaluator` passes a flat vector as a point, this passes a single candidate."""

    sampled_candidate_count = 1  # each costs as much as a candidate of the step

    def __init__(
        self,
        closure: Closure,
        weights: ParameterVector,
        options: EvaluatorOptions,
        state: VerificationState,
        plan_cache: PlanCache,
        *,
        sample_count: int,
        seed: int,
        memory_fraction: float | None,
    ) -> None:
        self._create_sampler = functools.partial(InputSampler, weights.leaves, sample_count, seed)
        self._sampler = self._create_sampler()
        options = options._replace(backends=[LowRankBackend(memory_fraction)])
        super().__init__(closure, weights, options, state, plan_cache)

    def collect_parameter_uses(self) -> Uses:
        """None for a parameter that the closure did not read. Equal on all ranks."""
        uses = self._sampler.collect_uses()
        if self.communicator.size == 1:
            if self._traced is None:
                return uses
            return _mark_pooled(self._resample_inputs(uses, self._traced[0]), self._weights.leaves)
        # Each rank has its own inputs, and ranks exchange no activations.
        table = np.array([(0.0, 0.0) if use is None else (use.depth, 1.0) for use in uses])
        sums = self.communicator.reduce_sum(table).tolist()
        return [ParameterUse(depth / count) if count else None for depth, count in sums]

    def _resample_inputs(self, uses: Uses, trace: Trace) -> Uses:
        """Leaves out the inputs that the trace shows to have no effect on the loss."""
        if (graph := prune_unused_rows(trace.graph)) is trace.graph:
            return uses
        sampler, params = self._create_sampler(), [p.detach() for p in self._weights.leaves]
        try:
            with enter_replay_mode(), sampler.intercept_call():
                Replay.from_graph(graph).run(*params, *trace.inputs)
        except REPLAY_ERRORS:  # the candidates then go to the closure
            return uses
        pairs = zip(uses, sampler.collect_uses(), strict=True)
        return [use._replace(inputs=new.inputs) if use and new else use for use, new in pairs]

    def _make_first_call(self, closure: Closure, tracker: SideEffectTracker, mode: Any) -> Any:
        @contextlib.contextmanager
        def enter_modes() -> Iterator[None]:
            with self._sampler.intercept_call(), mode:  # below the tracker, which must not see it
                yield

        backend = PerturbedClosureBackend(closure, self._weights, tracker, enter_modes())
        params = self._weights.leaves
        left, right = (
            [p.new_zeros(()).expand(1, get_matrix_shape(p)[side]) for p in params]
            for side in (0, 1)
        )
        return backend, LowRankCandidates(left, right, np.zeros((1, 1)))

    def _get_point(self, candidates: Any, index: int) -> Any:
        return candidates[index : index + 1]

    def _replay_point(self, point: Any) -> float:
        assert self._population_plan is not None  # it runs a single candidate without vmap
        return float(self._evaluate_with(self._population_plan, point)[0][0])

    def _choose_verification_points(self, cached: CachedGraph) -> list[Any]:
        return []  # the candidate that is verified has moved every parameter already

    def _verify_with_closure(self, cached: CachedGraph, point: Any, claimed: float) -> bool:
        # In half precision, a batched product's rounding can move a logit by a whole spacing.
        if self.communicator.reduce_any(cached.tolerance > _MAX_EXACT_TOLERANCE):
            claimed = self._replay_point(point)
        return super()._verify_with_closure(cached, point, claimed)
