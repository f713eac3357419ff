"""The kernel that evaluates a population: all candidates per tile of rows, while it is cached."""

import functools
from typing import Any

import torch

from .compilation import compile_entry_point, create_dtype_token, define_struct, kernel
from .forward import (
    NET_FIELDS,
    accumulate_product,
    activate_output,
    apply_weights,
    compute_layer_input,
    compute_weighted_losses,
    get_layer,
    get_scratch,
)
from .simd import broadcast_scalar, fma, get_lane_count, load, make_pointer, store, sum_lanes

# Candidates are rows of length `candidate_stride`: of `factors` if they are rank one, otherwise of
# `weights`. `losses` is [tile_count, candidate_count], in float64.
PopulationJob, _get_job = define_struct(
    f"{NET_FIELDS} tile_count candidate_count factors candidate_stride losses", "loss_setting"
)


@kernel
def _project_input(layer: Any, factors: Any, stride: int, count: int, x: Any, out: Any) -> None:
    """Multiplies a dense layer's input by the input factors of `count` candidates."""
    lanes, input_factors = get_lane_count(x), factors + layer.input_factors
    for index in range(count):
        store(out + index * lanes, broadcast_scalar(out, 0.0))
    accumulate_product(input_factors, (stride, 1), count, x, layer.input_count, out, lanes)


@kernel
def _perturb_layer(
    layer: Any, factors: Any, x: Any, projection: Any, center: Any, out: Any
) -> None:
    """Adds one candidate's perturbation to the center's preactivations."""
    lanes, is_dense, projected = get_lane_count(out), layer.is_dense, load(projection)
    unit_factors, bias_factors = factors + layer.unit_factors, factors + layer.bias_factors
    has_weight, has_bias = layer.weight >= 0, layer.bias >= 0
    input_scale = factors[max(layer.input_factors, 0)]
    bias_scale = factors[max(layer.bias_scale_factors, 0)]
    for unit in range(layer.unit_count):
        value = load(center + unit * lanes)
        if has_bias:
            value += bias_factors[unit] * bias_scale
        if is_dense:
            value = fma(projected, unit_factors[unit], value)
        elif has_weight:
            value = fma(load(x + unit * lanes), unit_factors[unit] * input_scale, value)
        store(out + unit * lanes, value)


@kernel
def _evaluate_tile(job: Any, task: int, tile: int, begin: int, end: int, dtype_token: Any) -> None:
    """Evaluates the candidates from `begin` to `end`."""
    values, x, data = get_scratch(job, task, dtype_token)
    lanes, first, stride = get_lane_count(data), get_layer(job.layers, 0), job.candidate_stride
    center = data + first.input_count * lanes
    projection = center + first.unit_count * lanes
    first_projections, row = projection + lanes, tile * lanes
    weights, factors = (
        make_pointer(job.weights, dtype_token),
        make_pointer(job.factors, dtype_token),
    )
    compute_layer_input(job, 0, row, values, lanes, data)
    if job.factors:
        apply_weights(first, weights, data, center, lanes)
        if first.is_dense:
            _project_input(
                first, factors + begin * stride, stride, end - begin, data, first_projections
            )
    for candidate in range(begin, end):
        own_weights, own_factors = weights, factors + candidate * stride
        if job.factors:
            own_projection = first_projections + (candidate - begin) * lanes
            _perturb_layer(first, own_factors, data, own_projection, center, values)
        else:
            own_weights = weights + candidate * stride
            apply_weights(first, own_weights, data, values, lanes)
        for index in range(1, job.layer_count):
            layer = get_layer(job.layers, index)
            compute_layer_input(job, index, row, values, lanes, x)
            apply_weights(layer, own_weights, x, values, lanes)
            if job.factors:
                if layer.is_dense:
                    _project_input(layer, own_factors, 0, 1, x, projection)
                _perturb_layer(layer, own_factors, x, projection, values, values)
        count = get_layer(job.layers, job.layer_count - 1).unit_count
        outputs = activate_output(job, values, count, make_pointer(job.targets, dtype_token) + row)
        loss_weights = make_pointer(job.loss_weights, dtype_token) + row
        loss = sum_lanes(compute_weighted_losses(job, outputs, count, loss_weights))
        make_pointer(job.losses, 0.0)[tile * job.candidate_count + candidate] = loss


@functools.cache
def compile_population_kernel(dtype: torch.dtype) -> Any:
    dtype_token = create_dtype_token(dtype)

    def evaluate_population(begin: int, end: int, address: int) -> None:
        job = _get_job(address, 0)
        pair_count = job.tile_count * job.candidate_count  # the tasks get equal shares of these
        pair, stop = pair_count * begin // job.task_count, pair_count * end // job.task_count
        while pair < stop:
            tile, first = pair // job.candidate_count, pair % job.candidate_count
            last = min(job.candidate_count, first + stop - pair)
            _evaluate_tile(job, begin, tile, first, last, dtype_token)
            pair += last - first

    return compile_entry_point(evaluate_population, dtype)
