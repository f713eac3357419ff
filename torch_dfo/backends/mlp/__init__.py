"""What the numba and Triton backends share: formulas, offsets and the loss's outer stages."""

from ...core.candidates import CoordinateTrials
from ...core.parameters import ParameterVector
from ...passes.match_mlp import MlpPattern, match_mlp
from ...tracing.graph import Graph
from ..base import PlanRequest, Unsupported
from ..cuda_graphs import is_on_one_device


def match_for_kernels(
    graph: Graph, weights: ParameterVector, request: PlanRequest, device_type: str
) -> MlpPattern | Unsupported:
    if not is_on_one_device(weights, device_type):
        return Unsupported(f"the kernels need all parameters on one {device_type} device")
    if {node.dtype for node in (*graph.parameters, *graph.nodes)} - {None} != {weights.dtype}:
        return Unsupported("the kernels need one dtype: float32 or float64")
    if request.query_type is CoordinateTrials and request.rank_count > 1:
        return Unsupported("the kernels cannot exchange losses between ranks at each weight")
    if 0 in weights.sizes or (pattern := match_mlp(graph)) is None:
        return Unsupported("the graph is not a multilayer perceptron with a known loss")
    return pattern
