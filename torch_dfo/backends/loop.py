"""Replays the graph for one candidate after another."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.candidates import Candidates, CoordinateTrials, Evaluation, get_candidate_vector
from ..core.parameters import ParameterVector, copy_to_host
from ..passes.memory_format import convert_to_channels_last
from ..tracing.graph import Graph
from ..tracing.trace import Trace
from . import cuda_graphs
from .base import BoundPlan, PlanRequest, Unsupported
from .replay import REPLAY_ERRORS, Replay, enter_replay_mode, pack_outputs


def unpack_outputs(packed: Tensor) -> Evaluation:
    """From one row of `pack_outputs` per candidate."""
    table = copy_to_host(packed)
    return Evaluation(table[:, 0], table[:, 1] != 0 if table.shape[1] > 1 else None)


def concatenate_lazily(parts: Iterable[Tensor], max_row_count: int) -> Tensor | None:
    """As `torch.cat`, but keeps no part.

    Small tensors that outlive each replay would stop malloc from reusing the large ones between
    them, and memory would grow with the population.
    """
    table, row_count = None, 0
    for part in parts:
        if part.shape[0] == max_row_count:
            table = part
        else:
            table = part.new_empty(max_row_count, part.shape[1]) if table is None else table
            table[row_count : row_count + part.shape[0]] = part
        row_count += part.shape[0]
    return None if table is None else table[:row_count]


def evaluate_in_loop(compute_outputs: Callable[[int], Tensor], count: int) -> Evaluation:
    """A replay that raises leaves its candidate to the closure, which raises too or handles it."""
    succeeded = []

    def generate_rows() -> Iterator[Tensor]:
        for index in range(count):
            try:
                packed = compute_outputs(index)
            except REPLAY_ERRORS:
                continue
            succeeded.append(index)
            yield packed[None]

    losses, guard_failed = np.full(count, math.nan), np.ones(count, bool)
    if (table := concatenate_lazily(generate_rows(), count)) is not None:
        losses[succeeded], failed = unpack_outputs(table)
        guard_failed[succeeded] = False if failed is None else failed
    return Evaluation(losses, guard_failed)


@dataclass(frozen=True)
class LoopBackend:
    min_channels_last_bytes: float = 512 * 2**10  # of a convolution's result
    capture_device_type: str = "cuda"

    def build_plan(
        self, graph: Graph, weights: ParameterVector, request: PlanRequest
    ) -> "LoopPlan | Unsupported":
        if request.query_type is CoordinateTrials:
            return Unsupported("")
        can_capture = cuda_graphs.can_capture(graph, weights, self.capture_device_type)
        return self.create_plan(
            graph, weights.device, request.memory_budget if can_capture else None
        )

    def create_plan(
        self, graph: Graph, device: torch.device, capture_budget: int | None
    ) -> "LoopPlan":
        if device.type == "cpu":
            graph = convert_to_channels_last(graph, self.min_channels_last_bytes)
        return LoopPlan(graph, capture_budget)


class LoopPlan:
    def __init__(self, graph: Graph, capture_budget: int | None = None) -> None:
        """With a `capture_budget` in bytes, a replay is a CUDA graph."""
        replay = Replay.from_graph(graph)

        def compute_outputs(arguments: Sequence[Any]) -> Tensor:
            return pack_outputs(*replay.run(*arguments))

        self.compute_outputs, self.captured = compute_outputs, None
        if capture_budget:
            self.captured = cuda_graphs.CapturedFunction(compute_outputs, graph, capture_budget)

    @property
    def capture_failure(self) -> str:
        return self.captured.failure if self.captured else ""

    def bind_inputs(self, trace: Trace, weights: ParameterVector) -> "BoundLoopPlan":
        return BoundLoopPlan(self, trace, weights)


@dataclass
class BoundLoopPlan(BoundPlan):
    plan: LoopPlan
    trace: Trace
    weights: ParameterVector
    path = "looped"

    def compute_outputs(self, point: Tensor) -> Tensor:
        """As `pack_outputs`, and valid until the next call. Use it under `enter_replay_mode`."""
        arguments = *self.weights.split(point), *self.trace.inputs
        captured = self.plan.captured
        return captured.run(arguments, 1) if captured else self.plan.compute_outputs(arguments)

    def evaluate_candidates(self, candidates: Candidates) -> Evaluation:
        with enter_replay_mode():
            evaluation = evaluate_in_loop(
                lambda index: self.compute_outputs(get_candidate_vector(candidates, index)),
                len(candidates),
            )
        self.reason = self.plan.capture_failure
        return evaluation
