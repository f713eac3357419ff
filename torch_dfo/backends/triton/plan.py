"""Runs the Triton kernels on one step's data."""

import contextlib
import math
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from ...core.candidates import (
    Candidates,
    CoordinateResult,
    CoordinateTrials,
    DenseCandidates,
    Evaluation,
    RankOneCandidates,
)
from ...core.parameters import FloatArray, ParameterVector, copy_to_host
from ...passes.match_mlp import MlpPattern, StageValues
from ...tracing.trace import Trace
from ..base import BoundPlan, PlanError, PlanRequest, ProvisionalState, SearchContext, Unsupported
from ..cuda_graphs import STATIC_BUFFERS, select_device
from ..mlp.stages import evaluate_stages
from . import coordinate_kernel as fields
from .layout import NetLayout, pad_to_block
from .population_kernel import TILE_ROW_COUNT, sum_row_losses
from .sweep import Sweep

# A layer must fit a program's registers and shared memory.
_MAX_UNIT_COUNT, _MAX_MATRIX_SIZE = 256, 128 * 128
_MAX_TRIAL_COUNT, _MAX_OFFSET = 63, 2**31 - 1
_REJECTED = "the kernels need dense, finite data and loss weights that do not cancel"
# Triton builds its launcher with the C compiler.
_LAUNCH_ERRORS = (triton.TritonError, RuntimeError, OSError, subprocess.CalledProcessError)


class TritonPlan:
    def __init__(self, pattern: MlpPattern, weights: ParameterVector, request: PlanRequest) -> None:
        self.pattern, self.net = pattern, NetLayout.from_pattern(pattern, weights)
        self.request, self.state = request, ProvisionalState()
        self._is_search = request.query_type is CoordinateTrials
        self._line_count = self.net.constant_count + (
            fields.compute_table_layout(self.net).line_count
            if self._is_search
            else pattern.layers[0].input_count
        )
        self.required_bytes = self._line_count * pattern.row_count * weights.dtype.itemsize
        self.required_bytes += (
            8 * request.candidate_count * (pattern.row_count // TILE_ROW_COUNT + 1)
        )

    def find_exceeded_limit(self, weights: ParameterVector) -> str:
        net = self.net
        # With outer functions, a search also runs the population kernel.
        has_blocks = not self._is_search or len(net.outer_functions) > 1
        for index in range(len(net.layers)) if has_blocks else fields.get_block_layers(net):
            input_count, unit_count, is_dense = net.layers[index][:3]
            size = pad_to_block(input_count) * pad_to_block(unit_count) if index and is_dense else 0
            if unit_count > _MAX_UNIT_COUNT or (
                size > _MAX_MATRIX_SIZE and (has_blocks or index > 1)
            ):
                return f"a layer of {input_count:,} by {unit_count:,} is too wide for the kernels"
        if max(self._line_count * (self.pattern.row_count + 1024), weights.count) > _MAX_OFFSET:
            return "the kernels' 32-bit offsets cannot address this batch"
        if self.required_bytes > self.request.memory_budget:
            return f"the kernels need {self.required_bytes:,} bytes, more than memory_budget leaves"
        return ""

    def bind_inputs(self, trace: Trace, weights: ParameterVector) -> BoundPlan | Unsupported:
        if (values := self.pattern.compute_values(trace.inputs, len(weights.sizes))) is None:
            return Unsupported(_REJECTED)
        data = trace.inputs[self.pattern.data.index].resolve_neg().contiguous()
        return BoundTritonPlan(self, trace, weights, data, values[0], values[1:], self.state)


@dataclass
class BoundTritonPlan(BoundPlan):
    plan: TritonPlan
    trace: Trace
    weights: ParameterVector
    data: Tensor
    stages: list[StageValues]
    loss_tables: tuple[Any, Any]
    provisional_state: ProvisionalState
    path = "fused"
    _constants: Tensor | None = None
    _is_known_finite = False

    @contextlib.contextmanager
    def _launch_kernels(self) -> Iterator[None]:
        try:
            with select_device(self.weights.device):
                yield
        except _LAUNCH_ERRORS as error:
            last_line = str(error).strip().rpartition("\n")[2]
            self.plan.state.failure = f"a Triton kernel raised {type(error).__name__}: {last_line}"
            raise PlanError(self.plan.state.failure) from error

    def _write_constants(self, table: Tensor) -> Tensor:
        plan = self.plan
        plan.net.write_constants(table, plan.pattern, self.trace.inputs, *self.loss_tables)
        self._constants = table
        return table

    def _fetch_results(self, results: Tensor, weights: Tensor) -> FloatArray:
        """The same transfer shows if all inputs are finite; torch propagates NaN differently."""
        if self._is_known_finite:
            return copy_to_host(results)
        assert self._constants is not None
        total = self.data.sum() + self._constants.sum() + weights.sum()
        values = copy_to_host(torch.cat([results.flatten(), total.view(1)]))
        if not math.isfinite(values[-1]):
            raise PlanError(_REJECTED)
        self._is_known_finite = True
        return values[:-1].reshape(results.shape)

    def _sum_row_losses(self, candidates: Candidates) -> FloatArray:
        plan, constants = self.plan, self._constants
        with self._launch_kernels():
            if constants is None:
                shape = plan.net.constant_count, plan.pattern.row_count
                constants = self._write_constants(self.data.new_empty(shape))
            sums = sum_row_losses(plan.net, self.data, constants, candidates)
        weights = (
            candidates.center if isinstance(candidates, RankOneCandidates) else candidates.vectors
        )
        return self._fetch_results(sums, weights)

    def _evaluate_stages(self, candidates: Candidates) -> list[FloatArray]:
        return evaluate_stages(
            self.plan.pattern, self.stages, self.weights, candidates, self._sum_row_losses
        )

    def evaluate_candidates(self, candidates: Candidates) -> Evaluation:
        return Evaluation(self._evaluate_stages(candidates)[-1])

    def search_coordinates(
        self, trials: CoordinateTrials, context: SearchContext
    ) -> CoordinateResult:
        plan, start, (visit_count, trial_count) = self.plan, context.start, trials.values.shape
        if trial_count > _MAX_TRIAL_COUNT:
            raise PlanError(f"the kernels take at most {_MAX_TRIAL_COUNT} trials per weight")
        stage_values = np.zeros(1)
        if len(self.stages) > 1:  # an outer function's change depends on its argument's value
            stage_values = np.concatenate(self._evaluate_stages(DenseCandidates(start[None])))
        with self._launch_kernels():
            shape = plan.pattern.row_count, visit_count, trial_count
            sweep = STATIC_BUFFERS.get_buffers(
                plan,
                shape,
                lambda: Sweep(plan.net, start, *shape),
                plan.required_bytes,
                plan.request.memory_budget,
            )
            sweep.weights.copy_(start)
            self._write_constants(sweep.constants)
            table = sweep.run_visits(self.data, trials, self.stages, stage_values, self.weights)
        results, self.reason = self._fetch_results(table, start), sweep.reason
        choices = np.minimum(results[:, fields.CHOICE].astype(np.int64), trial_count)
        end_value = results[-1, -1]
        if len(self.stages) > 1 and (choices < trial_count).any():
            # An outer function amplifies accumulated rounding errors.
            end_value = self._evaluate_stages(DenseCandidates(sweep.weights[None]))[-1][0]
        loss = context.loss + float(end_value - stage_values[-1])
        return CoordinateResult(choices, loss, bool(results[:, fields.HAS_VARIED].any()))
