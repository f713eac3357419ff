"""Lays out a matched net's memory once, and fills it with each step's inputs."""

import ctypes
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.candidates import CoordinateTrials
from ...core.parameters import ParameterVector
from ...passes.decompose_loss import Coefficient, Inputs, copy_to_numpy
from ...passes.match_mlp import MlpPattern
from ...tracing.trace import Trace
from ..base import BoundPlan, PlanRequest, Unsupported
from ..mlp.formulas import ACTIVATIONS
from ..mlp.offsets import compute_layer_offsets
from .backend import BoundNumbaPlan
from .coordinate_kernel import ParameterStruct
from .forward import LayerStruct, compile_activation_kernel
from .loss_bounds import BOUNDED_LOSSES
from .losses import LOSS_KERNELS
from .simd import VECTOR_BYTES
from .trial_kernels import ROW_TABLES

_REJECTED = Unsupported("the kernels need dense, finite data and loss weights that do not cancel")


def _sum_elements(tensor: Tensor) -> Any:
    """NumPy has less overhead, and torch has threads."""
    is_small = tensor.numel() < 2**16
    return np.add.reduce(copy_to_numpy(tensor), None) if is_small else tensor.sum().item()


class NumbaPlan:
    """A step's constants are one buffer: targets, loss weights, masks, normalizations and zeros."""

    def __init__(self, pattern: MlpPattern, weights: ParameterVector, request: PlanRequest) -> None:
        self.pattern, self.request, self.dtype = pattern, request, weights.dtype
        self.lane_count = VECTOR_BYTES // self.dtype.itemsize
        self.tile_count = -(-pattern.row_count // self.lane_count)
        # One tile of padding, and an odd count so that the units fall in different cache sets.
        self.stride = (self.tile_count + 1 | 1) * self.lane_count
        self.is_mostly_padding = pattern.row_count * 4 < self.lane_count and weights.count > 20_000
        unit_counts = [layer.unit_count for layer in pattern.layers]
        self.unit_count, self.output_count = sum(unit_counts), unit_counts[-1]
        self.max_loss_weight_count = self.output_count if pattern.loss.is_elementwise else 1
        self.constant_count = (self.output_count + self.max_loss_weight_count) * self.stride
        self.has_bounded_loss = (
            pattern.loss.name in BOUNDED_LOSSES
            and len(pattern.stages) == 1
            and pattern.layers[-1].activation.name == "identity"
        )
        self._create_structs(weights)
        self.zeros_offset = self._reserve_constants(self.output_count)
        self.scratch_vector_count = 2 * max(unit_counts) + pattern.layers[0].input_count
        #: The number of units in each table of a coordinate search.
        self.search_tables = dict.fromkeys(ROW_TABLES.split(), 1) | {
            "row_indices": 1,
            "preactivations": self.unit_count,
            "gathered_preactivations": max(unit_counts),
            "gathered_targets": self.output_count,
            "gathered_weights": self.max_loss_weight_count,
            "direction": -(-max(unit_counts) // self.stride),
        }
        self.job_fields = {
            "layers": ctypes.addressof(self.layers),
            "layer_count": len(self.layers),
            "row_count": pattern.row_count,
            "stride": self.stride,
            "loss": [*LOSS_KERNELS].index(pattern.loss.name),
            "loss_setting": pattern.loss.setting,
            "max_unit_count": max(unit_counts),
        }

    def _reserve_constants(self, count: int) -> int:
        """Returns their offset, which is aligned to a SIMD vector."""
        offset = self.constant_count
        self.constant_count += count + -count % self.lane_count
        return offset

    def _create_structs(self, weights: ParameterVector) -> None:
        offsets, parameter_count = weights.offsets.tolist(), len(weights.sizes)
        self.parameters = (ParameterStruct * parameter_count)(*((end, -1) for end in offsets[1:]))
        self.layers = (LayerStruct * len(self.pattern.layers))()
        self.last_masked_layer, first_unit = -1, 0
        layer_offsets = compute_layer_offsets(self.pattern.layers, weights)
        for index, (layer, struct) in enumerate(zip(self.pattern.layers, self.layers, strict=True)):
            input_count, unit_count, weight, bias = layer[:4]
            struct.input_count, struct.unit_count = input_count, unit_count
            struct.first_unit, first_unit = first_unit, first_unit + unit_count
            struct.is_dense, struct.mask, struct.normalization = layer.is_dense, -1, -1
            for field, offset in layer_offsets[index]._asdict().items():
                setattr(struct, field, offset)
            name, struct.first_setting, struct.second_setting = layer.activation
            struct.activation = [*ACTIVATIONS].index(name)
            struct.activation_kernel = compile_activation_kernel(self.dtype).address
            if weight is not None:
                self.parameters[weight].layer = index
            if bias is not None:
                self.parameters[bias] = offsets[bias + 1], index, True
            if layer.mask:
                struct.mask = self._reserve_constants(unit_count * self.stride)
                self.last_masked_layer = index
            if layer.normalization:
                struct.normalization = self._reserve_constants(2 * unit_count)
                struct.standardizes_rows = not layer.normalization.running_statistics
                struct.eps = layer.normalization.eps
        next_dense = None
        for index, struct in reversed([*enumerate(self.layers)]):
            struct.next_dense_layer = next_dense or index
            if struct.is_dense or struct.standardizes_rows:
                next_dense = index if struct.is_dense else None

    def estimate_bytes(self) -> int:
        """Without a copy of the data, which only `bind_inputs` can know of."""
        vector_count = self.scratch_vector_count + self.layers[0].unit_count
        count = self.constant_count + self.request.thread_count * vector_count * self.lane_count
        if self.request.query_type is CoordinateTrials:
            count += sum(self.search_tables.values()) * self.stride
        return count * self.dtype.itemsize

    def _write_table(
        self, constants: np.ndarray, offset: int, values: Coefficient, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Writes `values`, broadcast to `shape`, with one line per unit. Returns the table."""
        row_count, array = self.pattern.row_count, copy_to_numpy(values)
        unit_count = math.prod(shape) // row_count
        table = constants[offset : offset + unit_count * self.stride].reshape(unit_count, -1)
        if isinstance(array, np.ndarray):
            if array.shape != shape:
                array = np.broadcast_to(array, shape)
            array = array.reshape(row_count, unit_count).T
        table[:, :row_count] = array
        return table

    def _write_constants(
        self, constants: np.ndarray, inputs: Inputs, targets: Coefficient, weights: Coefficient
    ) -> int:
        """Returns the number of loss weights per row."""
        for layer, struct in zip(self.pattern.layers, self.layers, strict=True):
            if mask := layer.mask:
                table = self._write_table(
                    constants, struct.mask, inputs[mask.values.index], mask.shape
                )
                if mask.scale != 1:
                    table *= mask.scale
            if layer.normalization:
                table = constants[struct.normalization :][: 2 * layer.unit_count].reshape(2, -1)
                scale, shift = layer.normalization.compute_scale_and_shift(inputs)
                table[0], table[1] = copy_to_numpy(scale), copy_to_numpy(shift)
        loss, offset = self.pattern.loss, self.output_count * self.stride
        target_table = self._write_table(constants, 0, targets, loss.output.shape)
        if not loss.is_elementwise:
            constants[offset : offset + self.stride] = target_table.any(0) * weights
            return 1
        table = self._write_table(constants, offset, weights, loss.output.shape)
        if len(table) == 1 or not isinstance(weights, Tensor):
            return 1
        # y + (1 - y) may differ from 1 by a rounding error.
        tolerance = 4 * np.finfo(table.dtype).eps * abs(table[0])
        return 1 if (abs(table - table[0]) <= tolerance).all() else len(table)

    def bind_inputs(self, trace: Trace, weights: ParameterVector) -> BoundPlan | Unsupported:
        pattern, inputs = self.pattern, trace.inputs
        if (values := pattern.compute_values(inputs, len(weights.sizes))) is None:
            return _REJECTED
        stages, targets, loss_weights = values
        data = inputs[pattern.data.index]
        if (
            not data.is_contiguous()
            and self.estimate_bytes() + data.nbytes > self.request.memory_budget
        ):
            return Unsupported("a contiguous copy of the batch does not fit memory_budget")
        constants = torch.zeros(self.constant_count, dtype=self.dtype, device="cpu")
        with np.errstate(all="ignore"):
            array = constants.numpy()
            loss_weight_count = self._write_constants(array, inputs, targets, loss_weights)
            total = np.add.reduce(array) + sum(
                map(_sum_elements, (data, *map(Tensor.detach, weights.params)))
            )
        if not math.isfinite(total):  # the kernels and torch propagate NaN differently
            return _REJECTED
        data = data.resolve_neg().contiguous()
        return BoundNumbaPlan(self, weights, data, constants, loss_weight_count, stages)
