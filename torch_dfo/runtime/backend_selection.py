"""Selects the first backend that supports a graph and this step's inputs."""

from collections.abc import Sequence

from ..backends.base import Backend, BoundPlan, PlanRequest, Unsupported
from ..backends.incremental.backend import IncrementalBackend
from ..backends.incremental.captured_visits import CapturedVisitsBackend
from ..backends.loop import LoopBackend
from ..backends.numba import NumbaBackend
from ..backends.triton import TritonBackend
from ..backends.vmap import VmapBackend
from ..core.parameters import ParameterVector
from ..tracing.trace import Trace
from .plan_cache import CachedGraph
from .provisional_plan import ProvisionalPlan

#: In order of preference. The choice follows from shapes, never from timing, so that a resumed
#: run repeats.
DEFAULT_BACKENDS: Sequence[Backend] = (
    NumbaBackend(),
    TritonBackend(),
    VmapBackend(fold=True),
    VmapBackend(fold=False),
    LoopBackend(),
    CapturedVisitsBackend(),
    IncrementalBackend(),
)
#: For one point whose loss stays on the device.
POINT_BACKEND: Backend = LoopBackend()


def select_plan(
    backends: Sequence[Backend],
    cached: CachedGraph,
    trace: Trace,
    weights: ParameterVector,
    request: PlanRequest,
) -> BoundPlan | Unsupported:
    """If no backend applies, the result is that of the last one."""

    def bind_plan(backend: Backend) -> BoundPlan | Unsupported:
        plan = cached.get_plan(backend, weights, request)
        bound = plan if isinstance(plan, Unsupported) else plan.bind_inputs(trace, weights)
        state = bound.provisional_state if isinstance(bound, BoundPlan) else None
        return Unsupported(state.failure, is_reported=True) if state and state.failure else bound

    # Not a generator: Python ignores a KeyboardInterrupt that arrives while it closes one.
    plans, last, reason = map(bind_plan, backends), Unsupported("no backend is enabled"), ""
    for plan in plans:
        if isinstance(plan, Unsupported):
            last, reason = plan, reason or (plan.reason if plan.is_reported else "")
            continue
        if plan.provisional_state or reason:
            plan = ProvisionalPlan(
                plan, plans, cached, cached.reference_plan.bind_inputs(trace, weights)
            )
            plan.reason = reason
        return plan
    return last
