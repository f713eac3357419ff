"""The kernel that iterates over a table of trials, and runs the trial kernels' phases."""

import functools
import math
from typing import Any

import numpy as np
import torch

from ..mlp.stages import OUTER_FUNCTIONS, emulate_overflow
from .compilation import (
    add_name_suffix,
    call_address,
    compile_entry_point,
    create_dispatcher,
    create_dtype_token,
    define_struct,
    inlined,
    kernel,
)
from .forward import get_layer
from .loss_bounds import compute_third_derivative_ratio
from .simd import get_lane_count, make_pointer
from .trial_kernels import (
    ACCEPT,
    BEGIN_VISIT,
    BOUND,
    EVALUATE,
    GATHER,
    INDEX_TOKEN,
    READ_COLUMN,
    REFRESH,
    SCATTER,
    TASK_STRIDE,
    get_job,
    get_preactivations,
    get_unit_address,
)

# `end` follows its last weight in the flat weights. `layer` is -1 if only a penalty uses it.
ParameterStruct, _get_parameter = define_struct("end layer is_bias")
# `*_factors` point at one float64 per parameter, or are 0. `change` is the last trial's.
StageStruct, _get_stage = define_struct(
    "function l1_factors l2_factors", "first_setting second_setting coefficient value change"
)

#: The number of vector multiply-adds below which a thread costs more than it saves.
MIN_TASK_COST = 1500
#: The cost of an activation or a loss, in multiply-adds.
FUNCTION_COST = 10

_apply_outer_function = create_dispatcher(
    "apply_outer_function", [inlined(add_name_suffix(f, n)) for n, f in OUTER_FUNCTIONS.items()]
)
_emulate_overflow = inlined(emulate_overflow)


@kernel
def _run_phase(job: Any, address: int, phase: int) -> None:
    job.phase = phase
    if job.task_count == 1:
        call_address(job.trial_kernel, (0, 1, address))
    else:
        call_address(job.parallel_for, (0, job.task_count, 1, job.trial_kernel, address))


@kernel
def _partition_tiles(job: Any, tile_count: int, tile_cost: int) -> None:
    job.tile_count = tile_count
    job.task_count = max(
        min(job.thread_count, tile_count, tile_count * tile_cost // MIN_TASK_COST), 1
    )


@kernel
def _sum_task_results(job: Any, index: int) -> float:
    total = 0.0
    for task in range(job.task_count):
        total += make_pointer(job.task_changes, 0.0)[task * TASK_STRIDE + index]
    return total


@kernel
def _evaluate_change(job: Any, address: int, weight_change: float) -> float:
    """The change of the sum of the rows' losses."""
    job.weight_change = weight_change
    _run_phase(job, address, EVALUATE)
    return _sum_task_results(job, 0)


@kernel
def _measure_losses(job: Any, address: int) -> None:
    """Fills `losses` by a trial, so that a weight without effect gives a change of exactly 0."""
    change = _evaluate_change(job, address, 0.0)
    job.losses, job.trial_losses = job.trial_losses, job.losses
    if job.are_losses_stale:  # trials were accepted by their bounds
        job.loss_change, job.are_losses_stale = job.loss_change + change, False


@kernel
def _locate_weight(job: Any, visit: int) -> tuple[int, int, int, int]:
    """The indices of a visited weight's parameter, layer, unit and input (-1 for a bias)."""
    index, owner = make_pointer(job.indices, np.int64(0))[visit], 0
    while index >= _get_parameter(job.parameters, owner).end:
        owner += 1
    parameter = _get_parameter(job.parameters, owner)
    if parameter.layer < 0:
        return owner, -1, 0, 0
    layer = get_layer(job.layers, parameter.layer)
    if parameter.is_bias:
        return owner, parameter.layer, index - layer.bias, -1
    unit = (index - layer.weight) // layer.unit_stride % layer.unit_count
    source = (index - layer.weight) // layer.input_stride % layer.input_count
    return owner, parameter.layer, unit, source


@kernel
def _compact_column(job: Any, dtype_token: Any) -> int:
    """Moves the column's nonzero rows to its start, and returns their number of tiles."""
    column, indices = (
        make_pointer(job.column, dtype_token),
        make_pointer(job.row_indices, INDEX_TOKEN),
    )
    count, lanes = 0, get_lane_count(column)
    for row in range(job.row_count):
        value = column[row]
        column[count], indices[count] = value, row
        count += value != 0
    tile_count = (count + lanes - 1) // lanes
    for row in range(count, tile_count * lanes):
        column[row], indices[row] = 0.0, job.stride - 1  # a padding row, whose weight is 0
    return tile_count


@inlined
def _changes_one_output(job: Any) -> bool:
    return job.is_elementwise != 0 and job.layer == job.layer_count - 1


@kernel
def _prepare_column(job: Any, address: int, visit_count: int, dtype_token: Any) -> None:
    """Prepares the tables for `visit_count` weights of the input `source` of `layer`."""
    job.start_layer = get_layer(job.layers, job.layer).next_dense_layer
    if job.first_stale_layer <= job.start_layer:
        input_count = get_layer(job.layers, job.first_stale_layer).input_count
        _partition_tiles(job, job.total_tile_count, input_count * job.max_unit_count)
        _run_phase(job, address, REFRESH)
        job.first_stale_layer = job.start_layer + 1
    _partition_tiles(job, job.total_tile_count, 0)
    _run_phase(job, address, READ_COLUMN)
    column, nonzero_count = make_pointer(job.column, dtype_token), 0
    for row in range(job.row_count):
        nonzero_count += column[row] != 0
    is_sparse = nonzero_count == 0 or (visit_count >= 4 and 4 * nonzero_count < 3 * job.row_count)
    one_output = _changes_one_output(job)
    # Masks, and the preactivations between `layer` and `start_layer`, have no gathered form.
    can_gather = job.layer > job.last_masked_layer and job.start_layer <= job.layer + 1
    job.is_gathered = is_sparse and can_gather and not one_output
    job.uses_bounds = job.has_bounded_loss and job.layer < job.start_layer == job.layer_count - 1
    job.start_count = 1 if one_output else get_layer(job.layers, job.start_layer).unit_count
    cost = (job.start_count + 1) * FUNCTION_COST
    for index in range(job.start_layer + 1, job.layer_count):
        layer = get_layer(job.layers, index)
        cost += layer.unit_count * (layer.input_count * layer.is_dense + FUNCTION_COST)
    if job.is_gathered:
        _partition_tiles(job, _compact_column(job, dtype_token), cost)
        job.active_start, job.active_targets = job.gathered_preactivations, job.gathered_targets
        job.active_weights = job.gathered_weights
        _run_phase(job, address, GATHER)
    else:
        _partition_tiles(job, job.total_tile_count, cost)
        job.active_start = get_preactivations(job, job.start_layer, 0, dtype_token)
        job.active_targets, job.active_weights = job.targets, job.loss_weights


@kernel
def _begin_visit(job: Any, address: int, dtype_token: Any) -> None:
    direction, unit = make_pointer(job.direction, dtype_token), job.unit
    start = get_layer(job.layers, job.start_layer)
    preactivations = get_preactivations(job, job.layer, unit, dtype_token)
    if job.start_layer > job.layer:
        outgoing = make_pointer(job.weights, dtype_token) + (
            start.weight + unit * start.input_stride
        )
        for k in range(start.unit_count):
            direction[k] = outgoing[k * start.unit_stride]
        job.third_derivative_ratio = compute_third_derivative_ratio(job, dtype_token)
        job.active_unit = job.gathered_unit if job.is_gathered else preactivations
        _run_phase(job, address, BEGIN_VISIT)
    elif _changes_one_output(job):
        direction[0], job.active_start = 1.0, preactivations
        job.active_targets = get_unit_address(job, job.targets, unit, dtype_token)
        weight_unit = unit if job.loss_weight_count > 1 else 0
        job.active_weights = get_unit_address(job, job.loss_weights, weight_unit, dtype_token)
    else:
        for k in range(start.unit_count):
            direction[k] = k == unit


@kernel
def _propagate_change(job: Any, change: float, owner: int, old: float, new: float) -> float:
    """The change of the loss, from that of the rows' losses and a weight's two values."""
    for index in range(job.stage_count):
        stage = _get_stage(job.stages, index)
        if index:
            x = _get_stage(job.stages, index - 1).value
            function, a, b = stage.function, stage.first_setting, stage.second_setting
            after = _apply_outer_function(function, x + change, a, b)
            after = _emulate_overflow(after, job.range_ratio)
            change = stage.coefficient * (after - _apply_outer_function(function, x, a, b))
        if stage.l1_factors:
            change += make_pointer(stage.l1_factors, 0.0)[owner] * (abs(new) - abs(old))
        if stage.l2_factors:
            change += make_pointer(stage.l2_factors, 0.0)[owner] * (new - old) * (new + old)
        if not math.isfinite(change):
            return math.nan
        stage.change = change
    return change


@kernel
def _decide_by_bounds(job: Any, address: int, weight_change: float, other_cost: float) -> int:
    """1 if the trial lowers the cost, -1 if it raises it, and 0 if the bounds leave that open."""
    job.weight_change = weight_change
    _run_phase(job, address, BOUND)
    lower, upper = _sum_task_results(job, 0), _sum_task_results(job, 1)
    # A smaller change may be rounded away in the closure.
    margin, first, second = (
        job.min_decided_change,
        job.sign * lower + other_cost,
        job.sign * upper + other_cost,
    )
    if not math.isfinite(lower):
        return 0
    if lower == upper == 0 <= other_cost:  # such as a unit that is inactive on all rows
        return -1
    return int(first < -margin and second < -margin) - int(first > margin and second > margin)


@kernel
def _run_trials(job: Any, address: int, visit: int, owner: int, dtype_token: Any) -> None:
    weight = make_pointer(job.weights, dtype_token) + make_pointer(job.indices, np.int64(0))[visit]
    values = make_pointer(job.values, dtype_token) + visit * job.trial_count
    costs = make_pointer(job.costs, dtype_token) + visit * job.trial_count
    for trial in range(job.trial_count):
        if not costs[trial] < math.inf:
            continue
        old, new = np.float64(weight[0]), np.float64(values[trial])
        decision, change = 0, 0.0
        if job.layer >= 0 and job.uses_bounds and job.varied:  # only an evaluation sets `varied`
            other_cost = job.sign * _propagate_change(job, 0.0, owner, old, new) + costs[trial]
            decision = _decide_by_bounds(job, address, new - old, other_cost)
        if decision < 0:
            continue
        if decision == 0 and job.layer >= 0:
            if job.are_losses_stale:
                _measure_losses(job, address)
            change = _evaluate_change(job, address, new - old)
        change = _propagate_change(job, change, owner, old, new)
        job.varied |= change != 0
        if decision > 0 or job.sign * change + costs[trial] < 0:
            if job.layer >= 0:
                _run_phase(job, address, ACCEPT)
                job.are_losses_stale = decision > 0
                if decision == 0:
                    job.losses, job.trial_losses = job.trial_losses, job.losses
                job.first_stale_layer = job.start_layer + 1
            for index in range(job.stage_count):
                stage = _get_stage(job.stages, index)
                stage.value += stage.change
            weight[0] = values[trial]
            make_pointer(job.choices, visit)[visit] = trial
            job.loss_change += change
            return


@functools.cache
def compile_coordinate_kernel(dtype: torch.dtype) -> Any:
    dtype_token = create_dtype_token(dtype)

    def search_coordinates(begin: int, end: int, address: int) -> None:
        job = get_job(address, 0)
        measured_layer = -1  # for whose trials `losses` holds the current loss of every row
        while begin < end:
            _, job.layer, _, job.source = _locate_weight(job, begin)
            stop = begin + 1
            while stop < end:
                _, layer, _, source = _locate_weight(job, stop)
                if layer != job.layer or source != job.source:
                    break
                stop += 1
            if job.layer >= 0:
                _prepare_column(job, address, stop - begin, dtype_token)
            for visit in range(begin, stop):
                owner, _, job.unit, _ = _locate_weight(job, visit)
                if job.layer >= 0:
                    _begin_visit(job, address, dtype_token)
                    is_current = measured_layer == job.layer and not job.is_gathered
                    if not (is_current or visit > begin) or _changes_one_output(job):
                        _measure_losses(job, address)
                _run_trials(job, address, visit, owner, dtype_token)
            if job.are_losses_stale:
                job.uses_bounds = False
                _begin_visit(job, address, dtype_token)  # the last one's unit may have changed
                _measure_losses(job, address)
            if job.layer >= 0:
                measured_layer = -1 if job.is_gathered else job.layer
                if job.is_gathered:
                    _run_phase(job, address, SCATTER)
            begin = stop

    return compile_entry_point(search_coordinates, dtype)
