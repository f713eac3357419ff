"""Replays a trace whose activations carry the candidates' offsets, a few candidates at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.allocator import release_freed_memory
from ...core.candidates import Evaluation
from ...core.low_rank import LowRankCandidates
from ...core.parameters import ParameterVector
from ...passes.liveness import estimate_peak_bytes
from ...passes.perturb_activations import PRODUCTS, perturb_activations
from ...passes.prune_rows import prune_unused_rows
from ...tracing.graph import Graph
from ...tracing.trace import Trace
from ..base import BoundPlan, PlanRequest
from ..loop import concatenate_lazily, evaluate_in_loop, unpack_outputs
from ..replay import REPLAY_ERRORS, Replay, describe_vmap_error, enter_replay_mode, pack_outputs

# Each candidate of a chunk pays for the directions of all of them.
_MAX_CHUNK_SIZE = 32
# On a CPU, a matrix product with this many rows gains less from batching than vmap's copies cost.
_MAX_BATCHED_CPU_ROWS = 64
_MIN_MODEL_BYTES = 32 * 2**20  # a smaller model gets as much memory as one of this size


@dataclass(frozen=True)
class LowRankBackend:
    #: The memory for further candidates' activations, relative to that of all weights and inputs.
    memory_fraction: float | None = None

    def build_plan(
        self, graph: Graph, weights: ParameterVector, request: PlanRequest
    ) -> "LowRankPlan":
        budget = request.memory_budget
        if self.memory_fraction is not None:
            model_bytes = sum(value.nbytes for value in (*graph.parameters, *graph.placeholders))
            budget = min(budget, int(self.memory_fraction * max(model_bytes, _MIN_MODEL_BYTES)))
        graph = prune_unused_rows(graph)
        perturbed = perturb_activations(graph)
        # Under vmap, an operation's result and its offset exist side by side.
        chunk_size = 1 + budget // (2 * estimate_peak_bytes(perturbed))
        row_count = max((n.shape[0] for n in graph.nodes if n.target in PRODUCTS), default=0)
        if weights.device.type == "cpu" and row_count > _MAX_BATCHED_CPU_ROWS:
            chunk_size = 1
        return LowRankPlan(Replay.from_graph(perturbed), min(chunk_size, _MAX_CHUNK_SIZE))


@dataclass(frozen=True)
class LowRankPlan:
    replay: Replay
    chunk_size: int

    def bind_inputs(self, trace: Trace, weights: ParameterVector) -> "BoundLowRankPlan":
        return BoundLowRankPlan(self, trace, weights)


class BoundLowRankPlan(BoundPlan):
    def __init__(self, plan: LowRankPlan, trace: Trace, weights: ParameterVector) -> None:
        self._plan = plan
        self._inputs = (*trace.inputs, *(param.detach() for param in weights.leaves))
        self.path = "folded" if plan.chunk_size > 1 else "looped"

    def evaluate_candidates(self, candidates: LowRankCandidates) -> Evaluation:  # type: ignore[override]
        count, size = len(candidates), self._plan.chunk_size
        with enter_replay_mode():
            if self.path == "folded" and count > 1:
                chunks = (candidates[start : start + size] for start in range(0, count, size))
                try:
                    table = concatenate_lazily(map(self._evaluate_chunk, chunks), count)
                    assert table is not None
                    return unpack_outputs(table)
                except REPLAY_ERRORS as error:  # the loop needs no batching rules
                    self.path, self.reason = "looped", describe_vmap_error(error)
            return evaluate_in_loop(lambda i: self._evaluate_chunk(candidates[i : i + 1])[0], count)

    def _evaluate_chunk(self, chunk: LowRankCandidates) -> Tensor:
        def compute_outputs(coefficients: Tensor) -> Tensor:
            inputs = (*self._inputs, *chunk.left, *chunk.right)
            return pack_outputs(*self._plan.replay.run(coefficients, *inputs))

        table = chunk.copy_coefficients_to_device()
        release_freed_memory(table.device)
        if len(chunk) == 1:
            return compute_outputs(table[0])[None]
        return torch.vmap(compute_outputs)(table)
