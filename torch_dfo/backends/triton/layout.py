"""The structure of a matched net, and its step's constants as one table."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...core.parameters import ParameterVector
from ...passes.decompose_loss import Coefficient, Inputs
from ...passes.match_activation import Function
from ...passes.match_mlp import MlpPattern
from ..mlp.offsets import LayerOffsets, compute_layer_offsets

MIN_BLOCK_SIZE = 16  # of each dimension in `tl.dot`


def pad_to_block(count: int) -> int:
    return max(1 << (count - 1).bit_length(), MIN_BLOCK_SIZE)


class LayerLayout(NamedTuple):
    input_count: int
    unit_count: int
    is_dense: bool
    activation: Function
    offsets: LayerOffsets
    eps: float | None  # of a LayerNorm
    # The first lines of these in the table of constants, or -1.
    mask: int
    normalization: int  # all scales, then all shifts


class NetLayout(NamedTuple):
    """All that a kernel's source depends on. It has no row count, so batches share kernels.

    The table of constants has one line per unit and one column per row. It starts with the targets
    and then the loss weights.
    """

    layers: tuple[LayerLayout, ...]
    loss_name: str
    loss_setting: float
    outer_functions: tuple[Function, ...]  # one per stage
    dtype: torch.dtype
    constant_count: int  # lines of the table

    @classmethod
    def from_pattern(cls, pattern: MlpPattern, weights: ParameterVector) -> Self:
        layers, line_count = [], 2 * pattern.layers[-1].unit_count
        all_offsets = compute_layer_offsets(pattern.layers, weights)
        for layer, offsets in zip(pattern.layers, all_offsets, strict=True):
            eps, mask, normalization = None, -1, -1
            if layer.mask:
                mask, line_count = line_count, line_count + layer.unit_count
            if layer.normalization:
                normalization, line_count = line_count, line_count + 2 * layer.unit_count
                eps = None if layer.normalization.running_statistics else layer.normalization.eps
            shape = layer.input_count, layer.unit_count, layer.is_dense
            layers.append(LayerLayout(*shape, layer.activation, offsets, eps, mask, normalization))
        functions = tuple(stage.function for stage in pattern.stages)
        loss = pattern.loss
        return cls(tuple(layers), loss.name, loss.setting, functions, weights.dtype, line_count)

    def write_constants(
        self,
        table: Tensor,
        pattern: MlpPattern,
        inputs: Inputs,
        targets: Coefficient,
        loss_weights: Coefficient,
    ) -> None:
        row_count, shape = pattern.row_count, pattern.loss.output.shape

        def iterate_parts() -> Iterator[tuple[int, Coefficient, tuple[int, ...]]]:
            yield from ((0, targets, shape), (self.layers[-1].unit_count, loss_weights, shape))
            for layer, layout in zip(pattern.layers, self.layers, strict=True):
                if mask := layer.mask:
                    yield (
                        layout.mask,
                        inputs[mask.values.index].to(self.dtype) * mask.scale,
                        mask.shape,
                    )
                if layer.normalization:
                    scale, shift = layer.normalization.compute_scale_and_shift(inputs)
                    yield layout.normalization, scale, (row_count, layer.unit_count)
                    yield (
                        layout.normalization + layer.unit_count,
                        shift,
                        (row_count, layer.unit_count),
                    )

        for first_line, values, full_shape in iterate_parts():
            lines = table[first_line : first_line + math.prod(full_shape) // row_count]
            if isinstance(values, Tensor) and values.ndim:
                lines.t().copy_(values.expand(full_shape).reshape(row_count, -1))
            else:
                lines.fill_(values)
