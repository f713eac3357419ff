"""Where each layer's parameters are in the flat weights and in a rank-one candidate's factors."""

import itertools
from typing import NamedTuple

from ...core.candidates import get_matrix_shape
from ...core.parameters import ParameterVector
from ...passes.match_mlp import Layer


class LayerOffsets(NamedTuple):
    """The `*_factors` index a row of all left factors followed by all right factors."""

    weight: int = -1  # in the flat weights; -1 if there is none
    bias: int = -1
    unit_stride: int = 1
    input_stride: int = 1
    unit_factors: int = 0
    input_factors: int = 0  # one number, unless the layer is dense
    bias_factors: int = 0
    bias_scale_factors: int = 0  # one number


def compute_layer_offsets(layers: list[Layer], weights: ParameterVector) -> list[LayerOffsets]:
    offsets, parameter_count = weights.offsets.tolist(), len(weights.sizes)
    row_counts, column_counts = zip(*map(get_matrix_shape, weights.params), strict=True)
    factor_offsets = [0, *itertools.accumulate(row_counts + column_counts)]

    def find_factors(index: int, is_left_per_unit: bool) -> list[int]:
        """The offsets of a parameter's factor with one number per unit, and of its other."""
        return factor_offsets[index:-1:parameter_count][:: 1 if is_left_per_unit else -1]

    def locate_layer(layer: Layer) -> LayerOffsets:
        result, weight, bias = LayerOffsets(), layer.weight, layer.bias
        if layer.is_transposed:
            result = result._replace(unit_stride=layer.input_count)
        elif layer.is_dense:
            result = result._replace(input_stride=layer.unit_count)
        if weight is not None:
            is_left = layer.is_transposed if layer.is_dense else row_counts[weight] > 1
            units, inputs = find_factors(weight, is_left)
            result = result._replace(
                weight=offsets[weight], unit_factors=units, input_factors=inputs
            )
        if bias is not None:
            units, scale = find_factors(bias, row_counts[bias] > 1)
            result = result._replace(
                bias=offsets[bias], bias_factors=units, bias_scale_factors=scale
            )
        return result

    return [*map(locate_layer, layers)]
