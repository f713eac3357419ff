"""Multilayer perceptrons on a CPU, evaluated by numba kernels."""

from dataclasses import dataclass

from ...core.parameters import ParameterVector
from ...tracing.graph import Graph
from ..base import Plan, PlanRequest, Unsupported
from ..mlp import match_for_kernels


@dataclass(frozen=True)
class NumbaBackend:
    def build_plan(
        self, graph: Graph, weights: ParameterVector, request: PlanRequest
    ) -> Plan | Unsupported:
        pattern = match_for_kernels(graph, weights, request, "cpu")
        if isinstance(pattern, Unsupported):
            return pattern
        import numba  # only now, since it is slow to import

        if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            return Unsupported("NUMBA_DISABLE_JIT is set")
        from .plan import NumbaPlan

        plan = NumbaPlan(pattern, weights, request)
        if plan.is_mostly_padding or plan.estimate_bytes() > request.memory_budget:
            return Unsupported("the batch is too small for a tile, or too large for memory_budget")
        return plan
