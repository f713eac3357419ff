"""Runs the kernels on one step's data."""

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...core.candidates import (
    Candidates,
    CoordinateResult,
    CoordinateTrials,
    DenseCandidates,
    Evaluation,
    RankOneCandidates,
)
from ...core.parameters import FloatArray, ParameterVector
from ...core.torch_compat import load_parallel_for
from ...passes.match_mlp import StageValues
from ..base import BoundPlan, SearchContext
from ..mlp.stages import OUTER_FUNCTIONS, RANGE_RATIOS, evaluate_stages
from .coordinate_kernel import FUNCTION_COST, MIN_TASK_COST, StageStruct, compile_coordinate_kernel
from .population_kernel import PopulationJob, compile_population_kernel
from .trial_kernels import TASK_STRIDE, SearchJob, compile_trial_kernel

if TYPE_CHECKING:
    from .plan import NumbaPlan

# A search returns to Python, which handles Ctrl-C, after this many rows times weights times visits.
_COST_BETWEEN_SIGNAL_CHECKS = 2**37


class BoundNumbaPlan(BoundPlan):
    """A job holds only addresses, so each buffer needs a name until its kernel has returned."""

    path = "fused"

    def __init__(
        self,
        plan: "NumbaPlan",
        weights: ParameterVector,
        data: Tensor,
        constants: Tensor,
        loss_weight_count: int,
        stages: list[StageValues],
    ) -> None:
        self._plan, self._weights, self._stages = plan, weights, stages
        self._buffers = data, constants
        address, itemsize = constants.data_ptr(), plan.dtype.itemsize
        self._job_fields = plan.job_fields | {
            "data": data.data_ptr(),
            "constants": address,
            "targets": address,
            "loss_weights": address + plan.output_count * plan.stride * itemsize,
            "loss_weight_count": loss_weight_count,
            "zeros": address + plan.zeros_offset * itemsize,
        }

    def _sum_row_losses(self, candidates: Candidates) -> FloatArray:
        plan, count = self._plan, len(candidates)
        job = PopulationJob(**self._job_fields)
        if isinstance(candidates, RankOneCandidates):
            weights = candidates.center.contiguous()
            factors = (
                torch.cat([*candidates.left, *candidates.right], 1).to(plan.dtype).contiguous()
            )
            job.factors, job.candidate_stride = factors.data_ptr(), factors.shape[1]
        else:
            weights, job.candidate_stride = candidates.vectors.contiguous(), self._weights.count
        cost = plan.tile_count * count * (self._weights.count + FUNCTION_COST * plan.unit_count)
        task_count = max(min(plan.request.thread_count, cost // MIN_TASK_COST), 1)
        vector_count = plan.scratch_vector_count + plan.layers[0].unit_count + 1 + count
        job.scratch_size = vector_count * plan.lane_count
        scratch = weights.new_empty(task_count * job.scratch_size)
        losses = np.empty((plan.tile_count, count))
        job.weights, job.scratch = weights.data_ptr(), scratch.data_ptr()
        job.tile_count, job.candidate_count = plan.tile_count, count
        job.task_count, job.losses = task_count, losses.ctypes.data
        kernel = compile_population_kernel(plan.dtype)
        load_parallel_for()(0, task_count, 1, kernel.address, ctypes.addressof(job))
        return np.add.reduce(losses)

    def _evaluate_stages(self, candidates: Candidates) -> list[FloatArray]:
        return evaluate_stages(
            self._plan.pattern, self._stages, self._weights, candidates, self._sum_row_losses
        )

    def evaluate_candidates(self, candidates: Candidates) -> Evaluation:
        return Evaluation(self._evaluate_stages(candidates)[-1])

    def _create_stage_structs(self, start: Tensor) -> tuple[Any, list[Any]]:
        """The structures, and the buffers that they point at."""
        structs, buffers = (StageStruct * len(self._stages))(), []
        for struct, values in zip(structs, self._stages, strict=True):
            for power, factors in values.penalty_factors.items():
                buffers.append((ctypes.c_double * len(factors))(*factors))
                setattr(struct, f"l{power}_factors", ctypes.addressof(buffers[-1]))
        if len(structs) > 1:  # an outer function's change depends on its argument's value
            results = self._evaluate_stages(DenseCandidates(start[None]))
            for index, struct in enumerate(structs):
                function = self._plan.pattern.stages[index].function
                name, struct.first_setting, struct.second_setting = function
                struct.function, struct.value = [*OUTER_FUNCTIONS].index(name), results[index][0]
                struct.coefficient = float(self._stages[index].coefficients[0]) if index else 1.0
        return structs, buffers

    def search_coordinates(
        self, trials: CoordinateTrials, context: SearchContext
    ) -> CoordinateResult:
        plan, weights = self._plan, context.start.clone()
        (visit_count, trial_count), thread_count = trials.values.shape, plan.request.thread_count
        values, costs = trials.values.contiguous(), trials.costs.to(plan.dtype).contiguous()
        indices = np.ascontiguousarray(trials.indices, np.int64)
        choices = np.empty(visit_count, np.int64)
        choices.fill(trial_count)
        stages, _penalty_buffers = self._create_stage_structs(weights)
        start_loss = stages[-1].value
        task_changes = (ctypes.c_double * (thread_count * TASK_STRIDE))()
        job = SearchJob(
            **self._job_fields,
            scratch_size=plan.scratch_vector_count * plan.lane_count,
            weights=weights.data_ptr(),
            task_changes=ctypes.addressof(task_changes),
            is_elementwise=plan.pattern.loss.is_elementwise,
            last_masked_layer=plan.last_masked_layer,
            total_tile_count=plan.tile_count,
            parameters=ctypes.addressof(plan.parameters),
            stages=ctypes.addressof(stages),
            stage_count=len(stages),
            indices=indices.ctypes.data,
            values=values.data_ptr(),
            costs=costs.data_ptr(),
            trial_count=trial_count,
            choices=choices.ctypes.data,
            thread_count=thread_count,
            trial_kernel=compile_trial_kernel(plan.dtype).address,
            parallel_for=ctypes.c_void_p.from_buffer(load_parallel_for()).value,
            range_ratio=RANGE_RATIOS[plan.dtype],
            sign=trials.sign,
            has_bounded_loss=plan.has_bounded_loss and self._job_fields["loss_weight_count"] == 1,
            min_decided_change=torch.finfo(plan.dtype).eps * abs(context.loss),
        )
        table_size = sum(plan.search_tables.values()) * plan.stride
        workspace = weights.new_zeros(table_size + thread_count * job.scratch_size)
        address, unit_bytes = workspace.data_ptr(), plan.stride * plan.dtype.itemsize
        for name, unit_count in plan.search_tables.items():
            setattr(job, name, address)
            address += unit_count * unit_bytes
        job.scratch = address
        kernel = compile_coordinate_kernel(plan.dtype).ctypes
        size = max(_COST_BETWEEN_SIGNAL_CHECKS // (job.row_count * self._weights.count), 16)
        for first in range(0, visit_count, size):
            kernel(first, min(first + size, visit_count), ctypes.addressof(job))
        change = job.loss_change
        if change and len(stages) > 1:  # an outer function amplifies accumulated rounding errors
            change = self.evaluate_candidates(DenseCandidates(weights[None])).losses[0] - start_loss
        return CoordinateResult(choices, context.loss + float(change), bool(job.varied))
