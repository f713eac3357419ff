"""Kernels that take one tile of rows through a net. A unit's values are one SIMD vector."""

import functools
from typing import Any

import torch

from .activations import IDENTITY, apply_activation
from .compilation import (
    call_address,
    compile_entry_point,
    create_dtype_token,
    define_struct,
    inlined,
    kernel,
)
from .losses import Tile, compute_row_losses
from .simd import (
    BLOCK_SIZE,
    broadcast_scalar,
    fma,
    get_lane_count,
    load,
    make_pointer,
    sqrt,
    store,
    transpose_block,
    where,
)

# It has the fields of `LayerOffsets`. `mask` and `normalization` (all scales, then all shifts) are
# offsets in the job's `constants`, or -1. `first_unit` counts the earlier layers' units.
# `next_dense_layer` is the layer's own index if there is none, or if a LayerNorm comes before it.
LayerStruct, get_layer = define_struct(
    """input_count unit_count first_unit is_dense weight unit_stride input_stride bias
    activation activation_kernel mask normalization standardizes_rows next_dense_layer
    unit_factors input_factors bias_factors bias_scale_factors""",
    "first_setting second_setting eps",
)
#: The fields of every job. A table has `stride` numbers per unit: one for each row, then padding.
#: `loss_weights` has `loss_weight_count` units: one, or one per output.
NET_FIELDS = """layers layer_count data row_count stride constants targets loss_weights
    loss_weight_count zeros loss max_unit_count scratch scratch_size task_count weights"""


@kernel
def _load_tile(job: Any, first_row: int, destination: Any) -> None:
    """Transposes the tile's rows of data into one vector per input, padded with zeros."""
    lanes, input_count = get_lane_count(destination), get_layer(job.layers, 0).input_count
    source = make_pointer(job.data, destination[0]) + first_row * input_count
    row_count = min(lanes, job.row_count - first_row)
    block_rows = row_count - row_count % BLOCK_SIZE
    block_inputs = input_count - input_count % BLOCK_SIZE
    for row in range(0, block_rows, BLOCK_SIZE):
        for i in range(0, block_inputs, BLOCK_SIZE):
            block = source + row * input_count + i
            transpose_block(block, input_count, destination + i * lanes + row, lanes)
    for row in range(lanes):
        for i in range(block_inputs if row < block_rows else 0, input_count):
            destination[i * lanes + row] = source[row * input_count + i] if row < row_count else 0


@kernel
def accumulate_product(
    weights: Any, strides: Any, unit_count: int, x: Any, input_count: int, out: Any, stride: int
) -> None:
    """`out[u] += sum(weights[u * strides[0] + i * strides[1]] * x[i])`, five units at a time."""
    lanes, (unit_stride, input_stride) = get_lane_count(x), strides
    unit = 0
    while unit + 5 <= unit_count:
        w, z = weights + unit * unit_stride, out + unit * stride
        s0, s1, s2 = load(z), load(z + stride), load(z + 2 * stride)
        s3, s4 = load(z + 3 * stride), load(z + 4 * stride)
        for i in range(input_count):
            value, column = load(x + i * lanes), w + i * input_stride
            s0 = fma(value, column[0], s0)
            s1 = fma(value, column[unit_stride], s1)
            s2 = fma(value, column[2 * unit_stride], s2)
            s3 = fma(value, column[3 * unit_stride], s3)
            s4 = fma(value, column[4 * unit_stride], s4)
        store(z, s0)
        store(z + stride, s1)
        store(z + 2 * stride, s2)
        store(z + 3 * stride, s3)
        store(z + 4 * stride, s4)
        unit += 5
    for u in range(unit, unit_count):
        s0 = load(out + u * stride)
        for i in range(input_count):
            s0 = fma(load(x + i * lanes), weights[u * unit_stride + i * input_stride], s0)
        store(out + u * stride, s0)


@kernel
def apply_weights(layer: Any, weights: Any, x: Any, out: Any, stride: int) -> None:
    """Computes a layer's preactivations from its input `x`."""
    count, weight, bias = layer.unit_count, layer.weight, layer.bias
    if layer.is_dense:
        for unit in range(count):
            store(
                out + unit * stride, broadcast_scalar(x, weights[bias + unit] if bias >= 0 else 0)
            )
        strides = layer.unit_stride, layer.input_stride
        accumulate_product(weights + weight, strides, count, x, layer.input_count, out, stride)
    elif weight >= 0 and bias >= 0:
        for unit in range(count):
            value = load(x + unit * get_lane_count(x))
            store(out + unit * stride, fma(value, weights[weight + unit], weights[bias + unit]))
    else:
        for unit in range(count):
            value = load(x + unit * get_lane_count(x))
            value = value * weights[weight + unit] if weight >= 0 else value
            store(out + unit * stride, value + weights[bias + unit] if bias >= 0 else value)


@functools.cache
def compile_activation_kernel(dtype: torch.dtype) -> Any:
    """An entry point, since numba would compile all activations again for each direct caller."""
    dtype_token = create_dtype_token(dtype)

    def run_activation(address: int, source: int, stride: int, out: int, count: int) -> None:
        layer, inputs = get_layer(address, 0), make_pointer(source, dtype_token)
        a, b = layer.first_setting, layer.second_setting
        apply_activation(
            layer.activation, a, b, inputs, stride, make_pointer(out, dtype_token), count
        )

    return compile_entry_point(run_activation, dtype)


@inlined
def activate_units(layer: Any, source: Any, stride: int, out: Any, count: int) -> None:
    call_address(layer.activation_kernel, (layer, source, stride, out, count))


@kernel
def apply_mask(mask: Any, mask_stride: int, values: Any, count: int) -> None:
    for index in range(count):
        pointer = values + index * get_lane_count(values)
        store(pointer, load(pointer) * load(mask + index * mask_stride))


@kernel
def _normalize_units(layer: Any, constants: Any, source: Any, stride: int, x: Any) -> None:
    lanes, count = get_lane_count(x), layer.input_count
    mean, inverse_std = broadcast_scalar(x, 0.0), broadcast_scalar(x, 1.0)
    if layer.standardizes_rows:
        # One pass. Relative to the first unit, the squared mean is under `count` variances.
        origin, mean_square = load(source), mean
        for unit in range(1, count):
            deviation = load(source + unit * stride) - origin
            mean, mean_square = mean + deviation, fma(deviation, deviation, mean_square)
        mean, mean_square = mean / count, mean_square / count
        inverse_std = 1.0 / sqrt(fma(-mean, mean, mean_square) + layer.eps)
        mean += origin
    scales = constants + layer.normalization
    for unit in range(count):
        standardized = (load(source + unit * stride) - mean) * inverse_std
        store(x + unit * lanes, fma(standardized, scales[unit], scales[count + unit]))


@inlined
def compute_layer_input(
    job: Any, index: int, first_row: int, source: Any, stride: int, x: Any
) -> None:
    """Writes to `x` what layer `index` multiplies by its weights.

    `source` has the previous layer's preactivations. Layer 0 reads the data instead.
    """
    layer, constants = get_layer(job.layers, index), make_pointer(job.constants, x[0])
    previous = get_layer(job.layers, max(index - 1, 0))
    if index == 0:
        _load_tile(job, first_row, x)
        source, stride = x, get_lane_count(x)
    elif previous.activation != IDENTITY or previous.mask >= 0 or layer.normalization < 0:
        activate_units(previous, source, stride, x, layer.input_count)
        if previous.mask >= 0:
            apply_mask(constants + previous.mask + first_row, job.stride, x, layer.input_count)
        source, stride = x, get_lane_count(x)
    if layer.normalization >= 0:
        _normalize_units(layer, constants, source, stride, x)


@inlined
def activate_output(job: Any, outputs: Any, count: int, targets: Any) -> Tile:
    """Activates the last layer in place, and returns it as a tile without a change."""
    last, lanes = get_layer(job.layers, job.layer_count - 1), get_lane_count(outputs)
    if last.activation != IDENTITY:
        activate_units(last, outputs, lanes, outputs, count)
    zeros = make_pointer(job.zeros, outputs[0])
    return Tile(outputs, lanes, broadcast_scalar(outputs, 0.0), zeros, targets, job.stride)


@inlined
def compute_weighted_losses(job: Any, tile: Tile, count: int, loss_weights: Any) -> Any:
    """Each row's loss. Outputs that share a weight go through the loss kernel together."""
    outputs, output_stride, change, direction, targets, stride = tile
    result, k = broadcast_scalar(outputs, 0.0), 0
    group_size = count if job.loss_weight_count == 1 else 1
    while k < count:
        pointer = outputs + k * output_stride
        group = Tile(pointer, output_stride, change, direction + k, targets + k * stride, stride)
        losses = compute_row_losses(job.loss, job.loss_setting, group, group_size)
        weights = load(loss_weights + k * stride)
        result += where(weights == 0.0, 0.0, losses * weights)  # padding may have any loss
        k += group_size
    return result


@inlined
def get_scratch(job: Any, task: int, dtype_token: Any) -> Any:
    """Two buffers for a layer's units, then the remainder of the task's memory."""
    first = make_pointer(job.scratch, dtype_token) + task * job.scratch_size
    size = job.max_unit_count * get_lane_count(first)
    return first, first + size, first + 2 * size
