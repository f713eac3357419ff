"""Replays chunks of candidates at once: `vmap` over `functional_call`."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..core.candidates import Candidates, CoordinateTrials, Evaluation, RankOneCandidates
from ..core.deferred import Deferred, fetch_scalar, get_value
from ..core.parameters import ParameterVector
from ..passes import fold_linear
from ..passes.liveness import estimate_peak_bytes
from ..passes.match_linear import match_linear
from ..tracing.graph import Graph, Placeholder
from ..tracing.trace import Trace
from . import cuda_graphs
from .base import BoundPlan, PlanRequest, Unsupported
from .flattening import compile_function, flatten_function
from .loop import LoopBackend, LoopPlan, concatenate_lazily, unpack_outputs
from .replay import REPLAY_ERRORS, Replay, describe_vmap_error, enter_replay_mode, pack_outputs

# On a CPU, vmap saves Python's time per operation and costs cache misses. It is faster up to this
# mean size of an operation's result, and while the chunk's activations fit the last-level cache.
_MAX_MEAN_RESULT_BYTES = 128 * 2**10
_CACHE_BYTES = 32 * 2**20
# Flattening costs about as much as this many runs under vmap add.
_RUNS_BEFORE_FLATTENING = 24


@dataclass(frozen=True)
class VmapBackend:
    fold: bool  # whether it requires layers whose work the candidates can share
    chunk_size: int | None = None  # by default, it follows from the shapes
    capture_device_type: str = "cuda"

    def build_plan(
        self, graph: Graph, weights: ParameterVector, request: PlanRequest
    ) -> "VmapPlan | Unsupported":
        if request.query_type is CoordinateTrials:
            return Unsupported("")
        batched_graph, saves_arithmetic = graph, False
        takes_factors = self.fold and request.query_type is RankOneCandidates
        if self.fold:
            layers = fold_linear.find_foldable_layers(graph, takes_factors)
            if not (layers or (takes_factors and fold_linear.find_embeddings(graph))):
                return Unsupported("")
            fold = fold_linear.fold_rank_one if takes_factors else fold_linear.fold_dense
            batched_graph = fold(graph, layers)
            saves_arithmetic = takes_factors or fold_linear.has_wide_shared_input(layers)
        size = self.chunk_size or _choose_chunk_size(
            batched_graph, weights.device, request, saves_arithmetic
        )
        if min(size, request.candidate_count) <= 1:
            return Unsupported("")
        vectorized, captured = VectorizedGraph(batched_graph, request.compile), None
        if cuda_graphs.can_capture(graph, weights, self.capture_device_type):
            captured = cuda_graphs.CapturedFunction(
                vectorized.run_chunk, batched_graph, request.memory_budget
            )
        return VmapPlan(
            vectorized,
            captured,
            "folded" if self.fold else "batched",
            size,
            _find_layer_inputs(graph) if takes_factors else None,
            functools.cache(
                functools.partial(
                    LoopBackend().create_plan,
                    graph,
                    weights.device,
                    request.memory_budget if captured else None,
                )
            ),
        )


def _choose_chunk_size(
    graph: Graph, device: torch.device, request: PlanRequest, saves_arithmetic: bool
) -> int:
    # Operations have temporaries, and allocators keep freed blocks.
    memory_budget = request.memory_budget // 3
    if device.type == "cpu" and not request.compile:
        total_bytes = sum(node.nbytes for node in graph.nodes)
        if not saves_arithmetic and total_bytes > _MAX_MEAN_RESULT_BYTES * len(graph.nodes):
            return 1
        memory_budget = min(memory_budget, _CACHE_BYTES)
    return max(memory_budget // estimate_peak_bytes(graph), 1)


def _find_layer_inputs(graph: Graph) -> list[int]:
    """The indices of the trace's inputs that enter a linear layer."""
    layers = filter(None, (match_linear(node, graph) for node in graph.nodes))
    return [layer.input.index for layer in layers if isinstance(layer.input, Placeholder)]


class GraphModule(nn.Module):
    """A graph as a module, whose buffers are the graph's parameters."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._replay = Replay.from_graph(graph)
        self.names = [f"parameter{index}" for index in range(len(graph.parameters))]
        for name in self.names:
            self.register_buffer(name, None)

    def forward(self, *inputs: Any) -> Tensor:
        return pack_outputs(*self._replay.run(*(getattr(self, n) for n in self.names), *inputs))


class VectorizedGraph:
    """Maps a chunk's stacked parameters, then the inputs, to one row of outputs per candidate."""

    def __init__(self, graph: Graph, should_compile: bool) -> None:
        self._module, self._should_compile = GraphModule(graph), should_compile
        self._run_counts = Counter[int]()
        self._functions: dict[int, Callable[..., Tensor]] = {}  # by the chunk's size

    def _run_under_vmap(self, *arguments: Any) -> Tensor:
        names = self._module.names

        def compute_outputs(*params: Tensor) -> Tensor:
            named, inputs = dict(zip(names, params, strict=True)), arguments[len(names) :]
            return torch.func.functional_call(self._module, named, inputs, tie_weights=False)

        return torch.vmap(compute_outputs)(*arguments[: len(names)])

    def run_chunk(self, arguments: Sequence[Any]) -> Tensor:
        size = arguments[0].shape[0]
        if (function := self._functions.get(size)) is not None:
            return function(*arguments)
        outputs = self._run_under_vmap(*arguments)  # first, since it raises if vmap cannot run
        self._run_counts[size] += 1
        if self._should_compile:
            self._functions[size] = compile_function(self._run_under_vmap, arguments)
            return self._functions[size](*arguments)  # so that a resumed run rounds alike
        if self._run_counts[size] == _RUNS_BEFORE_FLATTENING:
            self._functions[size] = flatten_function(self._run_under_vmap, arguments)
        return outputs


@dataclass(frozen=True)
class VmapPlan:
    graph: VectorizedGraph
    captured: cuda_graphs.CapturedFunction | None
    path: str
    max_chunk_size: int
    layer_input_indices: list[int] | None  # None unless the graph takes rank-one factors
    get_loop_plan: Callable[[], LoopPlan]

    def bind_inputs(self, trace: Trace, weights: ParameterVector) -> BoundPlan | Unsupported:
        # A rank-one layer adds two products, which turns an infinite input into NaN.
        sums = [fetch_scalar(trace.inputs[i].sum()) for i in self.layer_input_indices or ()]
        if not all(isinstance(total, Deferred) or math.isfinite(total) for total in sums):
            return Unsupported("")
        return BoundVmapPlan(self, trace, weights, sums)


class BoundVmapPlan(BoundPlan):
    def __init__(
        self,
        plan: VmapPlan,
        trace: Trace,
        weights: ParameterVector,
        input_sums: Sequence[float | Deferred[float]] = (),
    ) -> None:
        self._plan, self._trace, self._weights, self.path = plan, trace, weights, plan.path
        self._input_sums = input_sums

    def evaluate_candidates(self, candidates: Candidates) -> Evaluation:
        takes_factors = self._plan.layer_input_indices is not None
        fits_graph = isinstance(candidates, RankOneCandidates) or not takes_factors
        if fits_graph and len(candidates) > 1 and self.path != "looped":
            try:
                with enter_replay_mode():
                    table = self._evaluate_chunks(candidates, takes_factors)
                self.reason = self._plan.captured.failure if self._plan.captured else ""
                evaluation = unpack_outputs(table)
                if all(math.isfinite(get_value(total)) for total in self._input_sums):
                    return evaluation
                self.path, self.reason = "looped", "a linear layer's input is not finite"
            except REPLAY_ERRORS as error:  # the loop needs no batching rules
                self.path, self.reason = "looped", describe_vmap_error(error)
        loop = self._plan.get_loop_plan().bind_inputs(self._trace, self._weights)
        return loop.evaluate_candidates(candidates)

    def _evaluate_chunks(self, candidates: Any, takes_factors: bool) -> Tensor:
        weights, inputs, count = self._weights, self._trace.inputs, len(candidates)
        if takes_factors:
            inputs += tuple(weights.split(candidates.center))

        def evaluate_chunk(chunk: Any) -> Tensor:
            if takes_factors:
                factors = zip([*chunk.left, *chunk.right], weights.params * 2, strict=True)
                stacked = [factor.to(param.device).contiguous() for factor, param in factors]
            else:  # only contiguous weights fold into one product
                stacked = [part.contiguous() for part in weights.split(chunk.vectors)]
            if self._plan.captured:
                return self._plan.captured.run((*stacked, *inputs), len(chunk))
            return self._plan.graph.run_chunk((*stacked, *inputs))

        size = math.ceil(count / math.ceil(count / self._plan.max_chunk_size))  # even chunks
        starts = range(0, count, size)
        chunks = (candidates[i : i + size] if size < count else candidates for i in starts)
        table = concatenate_lazily(map(evaluate_chunk, chunks), count)
        assert table is not None
        return table
