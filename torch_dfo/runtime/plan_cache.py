"""Keeps what has been derived from a graph's structure, between steps."""

from collections import OrderedDict
from functools import cached_property

from ..backends.base import Backend, Plan, PlanRequest, Unsupported
from ..backends.loop import LoopPlan
from ..core.parameters import ParameterVector
from ..core.tolerance import get_relative_tolerance
from ..tracing.graph import Graph
from ..tracing.trace import GraphKey, Trace

# Padded sequences give a new key at most steps, and a scheduler may vary the population.
_MAX_GRAPH_COUNT, _MAX_PLAN_COUNT = 32, 16


class CachedGraph:
    """The first graph that had a key, with its analyses and plans."""

    def __init__(self, graph: Graph, key: GraphKey) -> None:
        self.graph, self.digest = graph, key.compute_digest()
        self.tolerance = get_relative_tolerance({node.dtype for node in graph.nodes})
        self._plans: dict[tuple[Backend, PlanRequest], Plan | Unsupported] = {}

    @cached_property
    def reference_plan(self) -> LoopPlan:
        """A replay without rewrites, against which fast paths are verified."""
        return LoopPlan(self.graph)

    def get_plan(
        self, backend: Backend, weights: ParameterVector, request: PlanRequest
    ) -> Plan | Unsupported:
        if (plan := self._plans.get((backend, request))) is None:
            if len(self._plans) == _MAX_PLAN_COUNT:
                self._plans.clear()
            plan = self._plans[backend, request] = backend.build_plan(self.graph, weights, request)
        return plan


class PlanCache:
    """A least-recently-used cache. It is never copied or checkpointed, and changes no result."""

    def __init__(self) -> None:
        self._graphs = OrderedDict[GraphKey, CachedGraph]()

    def get_graph(self, trace: Trace) -> CachedGraph:
        if (cached := self._graphs.pop(trace.key, None)) is None:
            cached = CachedGraph(trace.graph, trace.key)
            if len(self._graphs) == _MAX_GRAPH_COUNT:
                self._graphs.popitem(last=False)
        self._graphs[trace.key] = cached
        return cached
