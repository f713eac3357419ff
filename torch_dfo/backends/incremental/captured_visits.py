"""Single weights on a GPU: a visit is the replay of one CUDA graph per parameter.

Slice updates depend on the weight's position, so a visit recomputes the graph instead. That costs
less than launching from Python for as long as a visit's activations are small.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...core.candidates import CoordinateResult, CoordinateTrials
from ...core.diagnostics import get_first_line
from ...core.parameters import ParameterVector, copy_to_device
from ...passes.liveness import estimate_peak_bytes
from ...tracing.graph import Graph
from ...tracing.trace import Trace
from .. import cuda_graphs
from ..base import BoundPlan, PlanError, PlanRequest, ProvisionalState, SearchContext, Unsupported
from ..replay import REPLAY_ERRORS, Replay, enter_replay_mode, pack_outputs
from .device_selection import fetch_result, select_trial

# A GPU moves this many bytes in about the time that Python needs for an operation under vmap.
_MAX_MEAN_RESULT_BYTES = 32 * 2**20


@dataclass(frozen=True)
class CapturedVisitsBackend:
    device_type: str = "cuda"

    def build_plan(
        self, graph: Graph, weights: ParameterVector, request: PlanRequest
    ) -> "CapturedVisitsPlan | Unsupported":
        is_local_search = request.query_type is CoordinateTrials and request.rank_count == 1
        if not (is_local_search and cuda_graphs.can_capture(graph, weights, self.device_type)):
            return Unsupported("")
        return CapturedVisitsPlan(graph, request.memory_budget, Replay.from_graph(graph))


@dataclass(eq=False)
class CapturedVisitsPlan:
    graph: Graph
    memory_budget: int
    replay: Replay
    state: ProvisionalState = field(default_factory=ProvisionalState)

    def bind_inputs(self, trace: Trace, weights: ParameterVector) -> BoundPlan | Unsupported:
        if not all(map(cuda_graphs.is_dense_tensor, trace.inputs)):
            return Unsupported("")
        return BoundCapturedVisitsPlan(self, trace, weights, self.state)


class VisitBuffers:
    """A visit reads its row of the tables at `_cursor`, and then advances it."""

    def __init__(
        self, plan: CapturedVisitsPlan, inputs: Sequence[Tensor], start: Tensor, values: Tensor
    ) -> None:
        self._graph, self._replay, (visit_count, trial_count) = (
            plan.graph,
            plan.replay,
            values.shape,
        )
        self._inputs = cuda_graphs.StaticInputs(inputs, start.device)
        self._weights, self._sign = torch.empty_like(start), start.new_empty(())
        self._values, self._costs = start.new_empty(2, visit_count, trial_count)
        self._indices, self.choices = start.new_empty(2, visit_count, dtype=torch.int64)
        self._cursor = self.choices.new_zeros(1)
        shape = visit_count, trial_count + 1, 1 + bool(plan.graph.guards)
        self.outputs = start.new_empty(shape, dtype=torch.float64)
        self._cuda_graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by parameter

    def write_inputs(
        self, inputs: Sequence[Tensor], start: Tensor, trials: CoordinateTrials
    ) -> None:
        self._inputs.write(inputs)
        self._weights.copy_(start)
        self._indices.copy_(copy_to_device(trials.indices, start.device))
        self._values.copy_(trials.values)
        self._costs.copy_(trials.costs)
        self._sign.fill_(trials.sign)
        self._cursor.zero_()

    def _launch_visit(self, owner: int) -> None:
        nodes, cursor = self._graph.parameters, self._cursor
        parts = self._weights.split([node.numel for node in nodes])
        params = [part.view(n.shape).to(n.dtype) for part, n in zip(parts, nodes, strict=True)]
        index = self._indices.index_select(0, cursor)
        current = self._weights.index_select(0, index)
        options = torch.cat([self._values.index_select(0, cursor)[0], current])
        position = index - parts[owner].storage_offset()
        stacked = parts[owner].repeat(len(options), 1).index_copy_(1, position, options[:, None])

        def compute_outputs(param: Tensor) -> Tensor:
            values = *params[:owner], param, *params[owner + 1 :], *self._inputs.tensors
            return pack_outputs(*self._replay.run(*values))

        shape, dtype = (len(options), *nodes[owner].shape), nodes[owner].dtype
        outputs = torch.vmap(compute_outputs)(stacked.view(shape).to(dtype)).double()
        choice = select_trial(outputs, self._costs.index_select(0, cursor)[0], self._sign)
        self._weights.index_copy_(0, index, options.index_select(0, choice))
        self.outputs.index_copy_(0, cursor, outputs[None])
        self.choices.index_copy_(0, cursor, choice)
        cursor.add_(1)

    def run_visit(self, owner: int) -> None:
        if (graph := self._cuda_graphs.get(owner)) is not None:
            graph.replay()
            return
        launch: Callable[[], None] = functools.partial(self._launch_visit, owner)
        first = next(iter(self._cuda_graphs.values()), None)
        self._cuda_graphs[owner], _ = cuda_graphs.capture_function(
            launch, self._weights.device, first
        )


@dataclass
class BoundCapturedVisitsPlan(BoundPlan):
    plan: CapturedVisitsPlan
    trace: Trace
    weights: ParameterVector
    provisional_state: ProvisionalState
    path = "incremental"

    def search_coordinates(
        self, trials: CoordinateTrials, context: SearchContext
    ) -> CoordinateResult:
        plan, inputs, option_count = self.plan, self.trace.inputs, trials.values.shape[1] + 1
        nodes = (*plan.graph.parameters, *plan.graph.nodes)
        size = 2 * option_count * estimate_peak_bytes(plan.graph) + sum(x.nbytes for x in inputs)
        result_bytes = option_count * sum(node.nbytes for node in nodes)
        if size > plan.memory_budget or result_bytes > _MAX_MEAN_RESULT_BYTES * len(nodes):
            raise PlanError("")
        create = functools.partial(VisitBuffers, plan, inputs, context.start, trials.values)
        with enter_replay_mode():
            buffers = cuda_graphs.STATIC_BUFFERS.get_buffers(
                plan, trials.values.shape, create, size, plan.memory_budget
            )
            buffers.write_inputs(inputs, context.start, trials)
            try:
                for owner in self.weights.find_owners(trials.indices).tolist():
                    buffers.run_visit(owner)
            except (*REPLAY_ERRORS, cuda_graphs.CaptureError) as error:
                plan.state.failure = get_first_line(error)
                raise PlanError(plan.state.failure) from error
        if (result := fetch_result(buffers.outputs, buffers.choices, context)) is None:
            raise PlanError("")  # a guard failed, so the host has to select
        return result
