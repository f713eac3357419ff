"""Multilayer perceptrons on a CUDA device, evaluated by generated Triton kernels."""

import importlib.util
from dataclasses import dataclass

import torch

from ...core.parameters import ParameterVector
from ...tracing.graph import Graph
from ..base import Plan, PlanRequest, Unsupported
from ..mlp import match_for_kernels


@dataclass(frozen=True)
class TritonBackend:
    device_type: str = "cuda"  # Triton's interpreter takes "cpu"

    def build_plan(
        self, graph: Graph, weights: ParameterVector, request: PlanRequest
    ) -> Plan | Unsupported:
        pattern = match_for_kernels(graph, weights, request, self.device_type)
        if isinstance(pattern, Unsupported):
            return pattern
        if torch.version.hip or importlib.util.find_spec("triton") is None:
            return Unsupported("the GPU kernels need Triton and an NVIDIA GPU", is_reported=True)
        from .plan import TritonPlan  # only now, since Triton is slow to import

        plan = TritonPlan(pattern, weights, request)
        reason = plan.find_exceeded_limit(weights)
        return Unsupported(reason, is_reported=True) if reason else plan
