"""The kernel in which a program takes one tile of rows through the net for some candidates."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.candidates import Candidates, RankOneCandidates
from .layers import LayerWriter, format_units
from .layout import MIN_BLOCK_SIZE, LayerLayout, NetLayout, pad_to_block
from .source import KernelSource, Variable, create_kernel

TILE_ROW_COUNT = 64
_INPUT_BLOCK_SIZE = 32  # a dense first layer takes its inputs in blocks, so it has no size limit
_MAX_RESIDENT_WEIGHT_COUNT = 20_000  # shared matrices that a program loads once
# Rank-one candidates in a group share the first layer's product. Small groups fill the GPU.
_GROUP_SIZES, _MIN_PROGRAM_COUNT = (MIN_BLOCK_SIZE, 64), 512
_PARAMETERS = "data, constants, weights, candidates, losses, row_count, candidate_count, stride"


class PopulationKernel(NamedTuple):
    function: Any
    group_size: int  # candidates per program
    warp_count: int


def _write_first_products(writer: LayerWriter, weights: str, group_size: int) -> Variable:
    """A dense first layer's preactivations. For a group, it also defines `projections`."""
    source, layer = writer.source, writer.net.layers[0]
    shape = f"({TILE_ROW_COUNT}, {pad_to_block(layer.unit_count)})"
    products = source.assign(f"tl.zeros({shape}, {source.dtype})")
    if group_size > 1:
        source.write(f"projections = tl.zeros(({TILE_ROW_COUNT}, {group_size}), {source.dtype})")
    with source.open_block(f"for start in range(0, {layer.input_count}, {_INPUT_BLOCK_SIZE})"):
        source.write(
            f"inputs = start + tl.arange(0, {_INPUT_BLOCK_SIZE})",
            f"is_input = inputs < {layer.input_count}",
            "x = tl.load(row_data + inputs[None, :], is_row[:, None] & is_input[None, :], 0.0)",
        )
        matrix = writer.load_matrix(layer, weights, "inputs")
        source.write(f"{products} += {writer.format_product('x', matrix)}")
        if group_size > 1:
            index = f"group[None, :] * stride + {layer.offsets.input_factors} + inputs[:, None]"
            mask = "(group[None, :] < candidate_count) & is_input[:, None]"
            factors = source.assign(f"tl.load(candidates + {index}, {mask}, 0.0)")
            source.write(f"projections += {writer.format_product('x', factors)}")
    return writer.add_bias(layer, weights, products)


def _write_first_layer(
    writer: LayerWriter, weights: str, group_size: int
) -> tuple[Variable | None, Variable]:
    """Its input, unless it is dense, and its preactivations."""
    layer = writer.net.layers[0]
    if layer.is_dense:
        return None, _write_first_products(writer, weights, group_size)
    inputs = f"{format_units(layer.input_count)}[None, :]"
    mask = f"is_row[:, None] & ({inputs} < {layer.input_count})"
    x = writer.source.assign(f"tl.load(row_data + {inputs}, {mask}, 0.0)")
    x = writer.normalize_inputs(layer, x)
    return x, writer.apply_weights(layer, weights, x)


def _add_perturbation(
    writer: LayerWriter, layer: LayerLayout, x: Variable | None, z: Variable
) -> Variable:
    """Adds the effect of the rank-one candidate at `own` to the center's preactivations."""
    source, offsets, count = writer.source, layer.offsets, layer.unit_count
    if offsets.bias >= 0:
        scale = source.assign(f"tl.load(own + {offsets.bias_scale_factors})")
        z = z + writer.load_vector(f"own + {offsets.bias_factors}", count) * scale
    if offsets.weight < 0:
        return z
    if x is None:
        selected = source.assign("tl.where(group[None, :] == candidate, projections, 0.0)")
        projected = writer.sum_units(selected)
    elif layer.is_dense:
        factors = writer.load_vector(f"own + {offsets.input_factors}", layer.input_count)
        projected = writer.sum_units(x * factors)
    else:
        projected = x * source.assign(f"tl.load(own + {offsets.input_factors})")
    return z + projected * writer.load_vector(f"own + {offsets.unit_factors}", count)


@functools.cache
def generate_population_kernel(net: NetLayout, group_size: int) -> PopulationKernel:
    """A `group_size` of 1 is for dense candidates."""
    source = KernelSource("evaluate_population", _PARAMETERS, net.dtype)
    writer, is_rank_one = LayerWriter(source, net), group_size > 1
    source.write(
        f"tile_count = tl.cdiv(row_count, {TILE_ROW_COUNT})",
        "tile = tl.program_id(0) % tile_count",
        f"first = (tl.program_id(0) // tile_count).to(tl.int64) * {group_size}",
        f"group = first + tl.arange(0, {group_size})",
        f"rows = tile * {TILE_ROW_COUNT} + tl.arange(0, {TILE_ROW_COUNT})",
        "is_row = rows < row_count",
        f"row_data = data + rows[:, None] * {net.layers[0].input_count}",
    )
    if not is_rank_one:
        source.write("weights = candidates + first * stride")
    x, z = _write_first_layer(writer, "weights", group_size)
    tables = writer.load_loss_tables()
    dense_layers = [layer for layer in net.layers[1:] if layer.is_dense]
    sizes = [pad_to_block(x.input_count) * pad_to_block(x.unit_count) for x in dense_layers]
    is_resident = is_rank_one and sum(sizes) <= _MAX_RESIDENT_WEIGHT_COUNT
    matrices = {x: writer.load_matrix(x, "weights") for x in dense_layers if is_resident}

    end = f"tl.minimum(first + {group_size}, candidate_count)"
    with source.open_block(f"for candidate in tl.range(first, {end}, num_stages=1)"):
        source.write("own = candidates + candidate * stride")
        for index, layer in enumerate(net.layers):
            if index:
                x = writer.normalize_inputs(layer, writer.compute_outputs(net.layers[index - 1], z))
                z = writer.apply_weights(layer, "weights", x, matrices.get(layer))
            if is_rank_one:
                z = _add_perturbation(writer, layer, x, z)
        row_losses = writer.compute_row_losses(z, *tables)
        source.write(f"tl.store(losses + candidate * tile_count + tile, tl.sum({row_losses}))")
    warp_count = 8 if max(layer.unit_count for layer in net.layers) > 64 else 4
    return PopulationKernel(create_kernel(str(source)), group_size, warp_count)


def sum_row_losses(
    net: NetLayout, data: Tensor, constants: Tensor, candidates: Candidates
) -> Tensor:
    """For each candidate, in float64."""
    row_count, count, group_size = constants.shape[1], len(candidates), 1
    tile_count = -(-row_count // TILE_ROW_COUNT)
    if isinstance(candidates, RankOneCandidates):
        weights = candidates.center.contiguous()
        table = torch.cat([*candidates.left, *candidates.right], 1).to(net.dtype).contiguous()
        group_size = _GROUP_SIZES[tile_count * count >= _MIN_PROGRAM_COUNT * _GROUP_SIZES[1]]
    else:
        weights = table = candidates.vectors.contiguous()
    kernel = generate_population_kernel(net, group_size)
    losses = constants.new_empty(count, tile_count, dtype=torch.float64)
    kernel.function[(tile_count * -(-count // group_size),)](
        *(data, constants, weights, table, losses, row_count, count, table.shape[1]),
        num_warps=kernel.warp_count,
        num_stages=2,
        enable_fp_fusion=True,
    )
    return losses.sum(1)
