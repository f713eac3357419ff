"""The static buffers of the coordinate kernel, and its launches."""

import numpy as np
import torch
from torch import Tensor

from ...core.candidates import CoordinateTrials
from ...core.parameters import FloatArray, IndexArray, ParameterVector, copy_to_device
from ...passes.match_mlp import StageValues
from .. import cuda_graphs
from ..mlp.formulas import ACTIVATIONS
from . import coordinate_kernel as fields
from .layout import NetLayout, pad_to_block

_VISITS_PER_GRAPH = 64  # few, so that a capture is cheap


def _locate_visits(net: NetLayout, indices: IndexArray) -> np.ndarray:
    """The kernel's `visits`."""
    visits = np.empty((len(indices), fields.VISIT_FIELD_COUNT), np.int32)
    visits[:] = len(net.layers) - 1, 0, fields.ZEROS_LINE, 0
    visits[:, fields.WEIGHT_INDEX] = indices
    lines = fields.compute_table_layout(net).inputs
    for index, (layer, first_line) in enumerate(zip(net.layers, lines, strict=True)):
        offsets, unit_count = layer.offsets, layer.unit_count
        weight_count = unit_count * (layer.input_count if layer.is_dense else 1)
        for first, count in ((offsets.weight, weight_count), (offsets.bias, unit_count)):
            if first < 0:
                continue
            (found,) = np.nonzero((indices >= first) & (indices < first + count))
            units = position = indices[found] - first
            input_lines: IndexArray | int = fields.ONES_LINE
            if first == offsets.weight:
                units = position // offsets.unit_stride % unit_count
                input_lines = first_line + position // offsets.input_stride % layer.input_count
            visits[found, fields.LAYER], visits[found, fields.UNIT] = index, units
            visits[found, fields.INPUT_LINE] = input_lines
    return visits


class Sweep:
    """For tables of trials of one shape."""

    def __init__(
        self, net: NetLayout, start: Tensor, row_count: int, visit_count: int, trial_count: int
    ) -> None:
        self._net, self._visit_count, self._row_count = net, visit_count, row_count
        slot_count, stage_count = pad_to_block(trial_count + 1), len(net.outer_functions)
        self._kernel = fields.generate_coordinate_kernel(net, slot_count)
        tile_count = -(-row_count // self._kernel.tile_row_count)
        tiles_per_program = -(-tile_count // fields.MAX_PROGRAM_COUNT)
        self._program_count = -(-tile_count // tiles_per_program)
        self._rows_per_program = tiles_per_program * self._kernel.tile_row_count

        self.weights = torch.empty_like(start)
        self.constants = start.new_empty(net.constant_count, row_count)
        self._tables = start.new_zeros(fields.compute_table_layout(net).line_count, row_count)
        self._tables[fields.ONES_LINE].fill_(1)
        self._partial_sums = start.new_zeros(2, fields.MAX_PROGRAM_COUNT, slot_count)
        self._visits = start.new_empty(visit_count, fields.VISIT_FIELD_COUNT, dtype=torch.int32)
        self._visit_offset = self._visits.new_zeros(1)
        self._settings = start.new_zeros(stage_count, dtype=torch.float64)
        self._results = self._settings.new_zeros(visit_count + 1, fields.FIRST_STAGE + stage_count)
        trial_shape = visit_count, fields.FIRST_PENALTY + stage_count, slot_count
        self._trials = self._settings.new_zeros(trial_shape)
        self._trials[:, fields.COST].fill_(torch.inf)

        self._cuda_graph, self.reason = None, ""
        if self._program_count > 1:
            self._visit_offset.fill_(visit_count + 1)  # so that the warm-up reads no table
            try:
                self._cuda_graph, _ = cuda_graphs.capture_function(
                    self._launch_next_visits, start.device
                )
            except cuda_graphs.CaptureError as error:
                self.reason = str(error)

    def _launch_kernel(self, first_visit: int, end_visit: int) -> None:
        self._kernel.function[(self._program_count,)](
            *(self.weights, self._tables, self.constants, self._visits, self._trials),
            *(self._settings, self._results, self._partial_sums, self._visit_offset),
            *(first_visit, end_visit, self._visit_count, self._row_count, self._rows_per_program),
            **self._kernel.options,
            enable_fp_fusion=True,
        )

    def _launch_next_visits(self) -> None:
        count = min(_VISITS_PER_GRAPH, self._visit_count + 1)
        for visit in range(count):
            self._launch_kernel(visit, visit + 1)
        self._visit_offset.add_(count)

    def _write_tables(self, data: Tensor) -> None:
        """Each layer's inputs and preactivations at `weights`."""
        lines, x = fields.compute_table_layout(self._net), data.view(self._row_count, -1).t()
        for layer, first_input, first_unit in zip(self._net.layers, *lines[:2], strict=True):
            input_count, count, offsets = layer.input_count, layer.unit_count, layer.offsets
            if layer.eps is not None:
                x = torch.layer_norm(x.t(), [count], eps=layer.eps).t()
            if layer.normalization >= 0:
                scale, shift = self.constants[layer.normalization :][: 2 * count].chunk(2)
                x = torch.addcmul(shift, x, scale)
            x = self._tables[first_input : first_input + input_count].copy_(x)
            z = self._tables[first_unit : first_unit + count]
            if layer.is_dense:
                strides = offsets.unit_stride, offsets.input_stride
                matrix = self.weights.as_strided((count, input_count), strides, offsets.weight)
                torch.mm(matrix, x, out=z)
            elif offsets.weight >= 0:
                torch.mul(x, self.weights[offsets.weight :][:count, None], out=z)
            else:
                z.copy_(x)
            if offsets.bias >= 0:
                z += self.weights[offsets.bias :][:count, None]
            name, *settings = layer.activation
            x = ACTIVATIONS[name](z, *settings).to(z.dtype)
            if layer.mask >= 0:
                x = x * self.constants[layer.mask :][:count]

    def _write_trials(
        self, trials: CoordinateTrials, stages: list[StageValues], weights: ParameterVector
    ) -> None:
        device = self.weights.device
        self._visits.copy_(copy_to_device(_locate_visits(self._net, trials.indices), device))
        table = self._trials[:, :, : trials.values.shape[1]]
        old = self.weights.index_select(0, self._visits[:, fields.WEIGHT_INDEX]).double()[:, None]
        new = table[:, fields.VALUE].copy_(trials.values)
        change = torch.sub(new, old, out=table[:, fields.WEIGHT_CHANGE])
        table[:, fields.COST].copy_(trials.costs)
        for stage, values in enumerate(stages):
            penalties = table[:, fields.FIRST_PENALTY + stage].zero_()
            for power, factors in values.penalty_factors.items():
                owners = weights.find_owners(trials.indices)
                column = copy_to_device(np.array(factors)[owners, None], device)
                penalties.addcmul_(
                    column, change * (new + old) if power == 2 else new.abs() - old.abs()
                )
        settings = [trials.sign, *(float(values.coefficients[0]) for values in stages[1:])]
        self._settings.copy_(copy_to_device(np.array(settings), device))

    def run_visits(
        self,
        data: Tensor,
        trials: CoordinateTrials,
        stages: list[StageValues],
        stage_values: FloatArray,
        weights: ParameterVector,
    ) -> Tensor:
        """From `self.weights` and `self.constants`, to one row of results per visit."""
        self._write_tables(data)
        self._write_trials(trials, stages, weights)
        self._results[0, fields.FIRST_STAGE :].copy_(copy_to_device(stage_values, data.device))
        self._visit_offset.zero_()
        if self._program_count == 1:
            self._launch_kernel(0, self._visit_count + 1)
        else:
            for _ in range(0, self._visit_count + 1, _VISITS_PER_GRAPH):
                self._cuda_graph.replay() if self._cuda_graph else self._launch_next_visits()
        return self._results[1:]
