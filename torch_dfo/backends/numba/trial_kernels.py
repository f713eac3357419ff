"""The kernels that evaluate and accept a change of one weight, over a range of tiles.

A weight changes one unit, and that unit changes the next dense layer's preactivations along one
direction. So a trial starts from the cached preactivations of that layer or, if a LayerNorm comes
first, of the weight's own. The weights of one input form a column. If that input is mostly zero,
its other rows are gathered once, and the trials use only those.
"""

import functools
from typing import Any

import numpy as np
import torch

from .activations import IDENTITY
from .compilation import compile_entry_point, create_dtype_token, define_struct, inlined, kernel
from .forward import (
    NET_FIELDS,
    activate_output,
    activate_units,
    apply_mask,
    apply_weights,
    compute_layer_input,
    compute_weighted_losses,
    get_layer,
    get_scratch,
)
from .loss_bounds import compute_derivatives, sum_bounds
from .losses import Tile, load_output
from .simd import broadcast_scalar, fma, get_lane_count, load, make_pointer, store, sum_lanes

#: The job's tables with one number per row.
ROW_TABLES = "column unit_values unit_changes gathered_unit losses trial_losses slopes curvatures"
SearchJob, get_job = define_struct(
    # What Python sets.
    f"""{NET_FIELDS} {ROW_TABLES} preactivations gathered_preactivations gathered_targets
    gathered_weights direction row_indices task_changes is_elementwise last_masked_layer
    total_tile_count parameters stages stage_count indices values costs trial_count choices
    thread_count trial_kernel parallel_for has_bounded_loss """
    # What the coordinate kernel sets. `active_*` point at full or at gathered tables.
    """phase tile_count layer unit source start_layer start_count first_stale_layer is_gathered
    active_unit active_start active_targets active_weights varied uses_bounds are_losses_stale""",
    "loss_setting range_ratio sign min_decided_change weight_change loss_change "
    "third_derivative_ratio",
)

REFRESH, READ_COLUMN, GATHER, SCATTER, BEGIN_VISIT, EVALUATE, BOUND, ACCEPT = range(8)
TASK_STRIDE = 16  # in `task_changes`, so that tasks write to different cache lines
INDEX_TOKEN = np.int32(0)


@inlined
def get_unit_address(job: Any, table: int, unit: int, dtype_token: Any) -> int:
    return table + unit * job.stride * (4 if isinstance(dtype_token, np.float32) else 8)


@inlined
def get_preactivations(job: Any, layer_index: int, unit: int, dtype_token: Any) -> int:
    first_unit = get_layer(job.layers, layer_index).first_unit
    return get_unit_address(job, job.preactivations, first_unit + unit, dtype_token)


@kernel
def _recompute_layers(job: Any, task: int, begin: int, end: int, dtype_token: Any) -> None:
    """Recomputes the stale layers up to `start_layer`, or reads a normalized input as `column`."""
    hidden_input, _, data = get_scratch(job, task, dtype_token)
    lanes, weights = get_lane_count(data), make_pointer(job.weights, dtype_token)
    is_read = job.phase == READ_COLUMN
    first, last = (job.layer, job.layer) if is_read else (job.first_stale_layer, job.start_layer)
    for row in range(begin, end, lanes):
        for index in range(first, last + 1):
            x = hidden_input if index else data
            source = get_preactivations(job, max(index - 1, 0), 0, dtype_token)
            compute_layer_input(
                job, index, row, make_pointer(source, dtype_token) + row, job.stride, x
            )
            if is_read:
                store(make_pointer(job.column, dtype_token) + row, load(x + job.source * lanes))
            else:
                out = make_pointer(get_preactivations(job, index, 0, dtype_token), dtype_token)
                apply_weights(get_layer(job.layers, index), weights, x, out + row, job.stride)


@inlined
def _compute_unit_values(
    job: Any, layer_index: int, unit: int, source: Any, out: Any, begin: int, end: int
) -> None:
    """Activates and masks one unit's preactivations `source`."""
    layer, lanes = get_layer(job.layers, layer_index), get_lane_count(out)
    activate_units(layer, source + begin, lanes, out + begin, (end - begin) // lanes)
    if layer.mask >= 0:
        mask = make_pointer(job.constants, out[0]) + (layer.mask + unit * job.stride)
        apply_mask(mask + begin, lanes, out + begin, (end - begin) // lanes)


@kernel
def _propagate_unit(job: Any, source: Any, out: Any, begin: int, end: int) -> None:
    """From the visited unit's preactivations `source`, computes its input to `start_layer`.

    In ACCEPT, it also updates the cached preactivations of the layers in between.
    """
    unit, token = job.unit, out[0]
    weights, constants = make_pointer(job.weights, token), make_pointer(job.constants, token)
    for index in range(job.layer, job.start_layer):
        if index > job.layer:
            layer = get_layer(job.layers, index)
            offset, bias = layer.normalization + unit, layer.bias
            scale = constants[offset] if layer.normalization >= 0 else 1
            shift = constants[offset + layer.unit_count] if layer.normalization >= 0 else 0
            weight = weights[layer.weight + unit] if layer.weight >= 0 else 1
            cached = make_pointer(get_preactivations(job, index, unit, token), token)
            source = cached if job.phase == ACCEPT else out
            for row in range(begin, end, get_lane_count(out)):
                value = fma(load(out + row), scale, shift)
                store(source + row, fma(value, weight, weights[bias + unit] if bias >= 0 else 0))
        _compute_unit_values(job, index, unit, source, out, begin, end)


@kernel
def _copy_rows(
    job: Any, table: int, gathered: int, unit_count: int, begin: int, end: int, dtype_token: Any
) -> None:
    """Gathers the rows `row_indices` of `table` or, in SCATTER and ACCEPT, writes them back."""
    indices = make_pointer(job.row_indices, INDEX_TOKEN)
    for unit in range(unit_count):
        full = make_pointer(table, dtype_token) + unit * job.stride
        compact = make_pointer(gathered, dtype_token) + unit * job.stride
        if job.phase == SCATTER or job.phase == ACCEPT:
            for row in range(begin, end):
                full[indices[row]] = compact[row]
        else:
            for row in range(begin, end):
                compact[row] = full[indices[row]]


@kernel
def _compute_unit_changes(job: Any, changes: Any, begin: int, end: int) -> None:
    """How the trial changes the visited unit's input to a later `start_layer`."""
    column, unit = make_pointer(job.column, changes[0]), make_pointer(job.active_unit, changes[0])
    values, weight_change = make_pointer(job.unit_values, changes[0]), job.weight_change
    for row in range(begin, end, get_lane_count(changes)):
        store(changes + row, fma(load(column + row), weight_change, load(unit + row)))
    _propagate_unit(job, changes, changes, begin, end)
    _add_scaled(values, -1.0, changes, begin, end)


@kernel
def _bound_trial(job: Any, task: int, begin: int, end: int, dtype_token: Any) -> None:
    changes, bounds = (
        make_pointer(job.unit_changes, dtype_token),
        make_pointer(job.task_changes, 0.0),
    )
    _compute_unit_changes(job, changes, begin, end)
    bounds[task * TASK_STRIDE], bounds[task * TASK_STRIDE + 1] = sum_bounds(
        job, changes, begin, end
    )


@kernel
def _evaluate_trial(job: Any, task: int, begin: int, end: int, dtype_token: Any) -> None:
    values, x, _ = get_scratch(job, task, dtype_token)
    lanes, weights = get_lane_count(x), make_pointer(job.weights, dtype_token)
    direction, column = make_pointer(job.direction, x[0]), make_pointer(job.column, x[0])
    changes, start = make_pointer(job.unit_changes, x[0]), make_pointer(job.active_start, x[0])
    weight_change, stride, last = job.weight_change, job.stride, job.layer_count - 1
    starts_at_later_layer = job.start_layer > job.layer
    if starts_at_later_layer:
        _compute_unit_changes(job, changes, begin, end)
    loss_change = broadcast_scalar(x, 0.0)
    is_output = job.start_layer == last and get_layer(job.layers, last).activation == IDENTITY
    for row in range(begin, end, lanes):
        if not starts_at_later_layer:
            store(changes + row, load(column + row) * weight_change)
        change = load(changes + row)
        targets, count = make_pointer(job.active_targets, dtype_token) + row, job.start_count
        tile = Tile(start + row, stride, change, direction, targets, stride)
        if not is_output:
            for k in range(count):
                store(values + k * lanes, load_output(tile, k))
            for index in range(job.start_layer + 1, job.layer_count):
                layer = get_layer(job.layers, index)
                compute_layer_input(job, index, row, values, lanes, x)
                apply_weights(layer, weights, x, values, lanes)
                count = layer.unit_count
            tile = activate_output(job, values, count, targets)
        loss_weights = make_pointer(job.active_weights, dtype_token) + row
        losses = compute_weighted_losses(job, tile, count, loss_weights)
        store(make_pointer(job.trial_losses, dtype_token) + row, losses)
        # Subtracts per row, so that a small change is not rounded away in a large sum.
        loss_change += losses - load(make_pointer(job.losses, dtype_token) + row)
    make_pointer(job.task_changes, 0.0)[task * TASK_STRIDE] = sum_lanes(loss_change)


@kernel
def _add_scaled(source: Any, factor: Any, out: Any, begin: int, end: int) -> None:
    for row in range(begin, end, get_lane_count(out)):
        store(out + row, fma(load(source + row), factor, load(out + row)))


@kernel
def _update_tables(job: Any, task: int, begin: int, end: int, dtype_token: Any) -> None:
    """Runs any phase but EVALUATE and BOUND on the rows from `begin` to `end`."""
    phase, column = job.phase, make_pointer(job.column, dtype_token)
    unit = make_pointer(job.active_unit, dtype_token)
    full_unit = get_preactivations(job, job.layer, job.unit, dtype_token)
    if phase == ACCEPT:  # makes the last trial's preactivations the cached ones
        changes, start = make_pointer(job.unit_changes, dtype_token), job.active_start
        for k in range(job.start_count):
            out = make_pointer(start, dtype_token) + k * job.stride
            _add_scaled(changes, make_pointer(job.direction, dtype_token)[k], out, begin, end)
        if job.start_layer > job.layer:
            _add_scaled(column, job.weight_change, unit, begin, end)
            if job.start_layer > job.layer + 1:
                _propagate_unit(job, unit, changes, begin, end)
            if job.is_gathered:
                _copy_rows(job, full_unit, job.active_unit, 1, begin, end, dtype_token)
    elif phase == BEGIN_VISIT:
        if job.is_gathered:
            _copy_rows(job, full_unit, job.active_unit, 1, begin, end, dtype_token)
        values = make_pointer(job.unit_values, dtype_token)
        _propagate_unit(job, unit, values, begin, end)
        if job.uses_bounds:
            compute_derivatives(job, begin, end, dtype_token)
    elif phase in (GATHER, SCATTER):
        start = get_preactivations(job, job.start_layer, 0, dtype_token)
        _copy_rows(job, start, job.active_start, job.start_count, begin, end, dtype_token)
        if phase == GATHER:
            count = get_layer(job.layers, job.layer_count - 1).unit_count
            _copy_rows(job, job.targets, job.active_targets, count, begin, end, dtype_token)
            count = job.loss_weight_count
            _copy_rows(job, job.loss_weights, job.active_weights, count, begin, end, dtype_token)
    elif phase == READ_COLUMN and job.source < 0:
        for row in range(begin, end):
            column[row] = 1.0
    elif phase == REFRESH or not get_layer(job.layers, job.layer).is_dense:
        _recompute_layers(job, task, begin, end, dtype_token)
    elif job.layer == 0:
        data, input_count = (
            make_pointer(job.data, dtype_token),
            get_layer(job.layers, 0).input_count,
        )
        for row in range(begin, min(end, job.row_count)):
            column[row] = data[row * input_count + job.source]
    else:
        source = get_preactivations(job, job.layer - 1, job.source, dtype_token)
        pointer = make_pointer(source, dtype_token)
        _compute_unit_values(job, job.layer - 1, job.source, pointer, column, begin, end)


@functools.cache
def compile_trial_kernel(dtype: torch.dtype) -> Any:
    dtype_token = create_dtype_token(dtype)

    def run_tasks(first_task: int, end_task: int, address: int) -> None:
        job = get_job(address, 0)
        lanes = get_lane_count(make_pointer(address, dtype_token))
        for task in range(first_task, end_task):
            begin = job.tile_count * task // job.task_count * lanes
            end = job.tile_count * (task + 1) // job.task_count * lanes
            if job.phase == EVALUATE:
                _evaluate_trial(job, task, begin, end, dtype_token)
            elif job.phase == BOUND:
                _bound_trial(job, task, begin, end, dtype_token)
            else:
                _update_tables(job, task, begin, end, dtype_token)

    return compile_entry_point(run_tasks, dtype)
