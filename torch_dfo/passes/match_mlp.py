"""Recognizes a graph as a multilayer perceptron with a known loss and penalties on its weights."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tracing.functionalization import apply_dropout_mask
from ..tracing.graph import Graph, Node, Placeholder
from .decompose_loss import (
    Coefficient,
    Decomposition,
    Inputs,
    decompose_loss,
    match_square,
    skip_reshapes,
)
from .match_activation import Function, match_activation, match_outer_function
from .match_linear import match_linear
from .match_loss import LossPattern, match_loss

aten = torch.ops.aten


class Mask(NamedTuple):
    """A constant factor for each element, as in dropout: `scale * values`."""

    values: Placeholder
    shape: tuple[int, ...]  # to which `values` broadcasts
    scale: float


class Normalization(NamedTuple):
    """LayerNorm or BatchNorm in eval mode, without its trained parameters."""

    eps: float
    running_statistics: tuple[Placeholder, ...]  # mean and variance; empty for LayerNorm
    frozen_weight: Placeholder | None
    frozen_bias: Placeholder | None

    def compute_scale_and_shift(self, inputs: Inputs) -> tuple[Coefficient, Coefficient]:
        """Per unit. For LayerNorm, they apply after each row is standardized."""
        scale, shift = 1.0, 0.0
        if self.frozen_weight is not None:
            scale = inputs[self.frozen_weight.index]
        if self.running_statistics:
            mean, variance = (inputs[statistic.index] for statistic in self.running_statistics)
            scale = scale * (variance + self.eps).rsqrt()
            shift = -mean * scale
        return scale, shift if self.frozen_bias is None else shift + inputs[self.frozen_bias.index]


class Layer(NamedTuple):
    """`mask * activation(weight * normalization(input) + bias)`, where each part is optional."""

    input_count: int
    unit_count: int
    weight: int | None = None  # an index in `graph.parameters`
    bias: int | None = None
    is_dense: bool = False  # whether `weight` is a matrix; otherwise it is one factor per unit
    is_transposed: bool = False  # whether the matrix has one row per unit
    normalization: Normalization | None = None  # never in a dense layer
    activation: Function = Function()
    mask: Mask | None = None  # never in the last layer


class StageValues(NamedTuple):
    coefficients: list[Coefficient]  # of `Stage.terms`
    constant: float
    penalty_factors: dict[int, list[float]]  # by power (1 or 2), one factor per parameter


class Stage(NamedTuple):
    """`coefficient * function(the previous stage) + constant + penalties`.

    In the first stage, the `LossPattern` replaces the first summand. The last stage is the loss.
    """

    function: Function
    decomposition: Decomposition
    terms: list[Node]  # that are not penalties
    penalties: dict[Node, tuple[int, int]]  # each one's power and parameter index

    def compute_values(self, inputs: Inputs, parameter_count: int) -> StageValues | None:
        coefficients, constant = self.decomposition.compute_coefficients(inputs)
        factors: dict[int, list[float]] = {}
        for term, (power, index) in self.penalties.items():
            if isinstance(factor := coefficients[term], Tensor) or not math.isfinite(factor):
                return None
            factors.setdefault(power, [0.0] * parameter_count)[index] += factor
        values = StageValues([coefficients[term] for term in self.terms], constant, factors)
        return values if math.isfinite(constant) else None


class MlpPattern(NamedTuple):
    data: Placeholder  # reshapes to [row_count, inputs of the first layer]
    row_count: int
    layers: list[Layer]
    loss: LossPattern
    stages: list[Stage]

    def compute_values(
        self, inputs: Inputs, parameter_count: int
    ) -> tuple[list[StageValues], Coefficient, Coefficient] | None:
        """Each stage's values, the targets and the loss weights. None rejects these inputs."""
        if any(tensor.layout is not torch.strided for tensor in inputs):
            return None
        stages: Any = [stage.compute_values(inputs, parameter_count) for stage in self.stages]
        tables = self.loss.compute_tables(inputs, *stages[0].coefficients) if all(stages) else None
        return tables and (stages, *tables)


def _find_parameter(value: Any, graph: Graph) -> int | None:
    source = skip_reshapes(value) if isinstance(value, Node) else None
    return graph.parameters.index(source) if source and source.target is None else None


def _match_penalty(term: Node, graph: Graph) -> tuple[int, int] | None:
    """The power and the parameter index of a sum of squares or of absolute values."""
    node, power = match_square(term), 2
    if node is None:
        node, power = term.args[0] if term.target is aten.abs.default else term, 1
    if node.target is aten.linalg_vector_norm.default and node.get_argument(1, "ord", 2) == power:
        node = node.args[0]
    elif node is term:
        return None
    index = _find_parameter(node, graph)
    return None if index is None else (power, index)


def _is_unit_vector(value: Any, unit_count: int, graph: Graph) -> bool:
    """Whether `value` is a parameter with one weight per unit, in one row or one column."""
    if (index := _find_parameter(value, graph)) is None or value.numel != unit_count:
        return False
    return graph.parameters[index].shape[:1] in ((), (1,), (unit_count,))


def _match_dense_layer(node: Node, row_count: int, graph: Graph) -> tuple[Layer, Any] | None:
    """The layer and its input."""
    bias, shape, unit_count = None, node.shape, node.numel // row_count
    if node.target is aten.add.Tensor and len(node.inputs) == 2 and not node.kwargs:
        product, bias = sorted(node.inputs, key=lambda n: _find_parameter(n, graph) is not None)
        if product.shape != shape:
            return None
        node = skip_reshapes(product)
    linear = match_linear(node, graph)
    if linear is None or node.shape[0] != row_count or (bias and linear.bias):
        return None
    if bias := bias or linear.bias:
        is_along_units = bias.shape[-1:] == shape[-1:] == (unit_count,) or unit_count == 1
        if not (is_along_units and _is_unit_vector(bias, unit_count, graph)):
            return None
    indices = linear.param, _find_parameter(bias, graph)
    return Layer(linear.input.shape[1], unit_count, *indices, True, linear.transposed), linear.input


def _match_normalization(node: Node, row_count: int, graph: Graph) -> tuple[Layer, Any] | None:
    """The layer and its input."""
    if node.target is not operator.getitem or node.args[1] != 0:
        return None
    call, unit_count = node.args[0], node.numel // row_count
    if call.target is aten.native_layer_norm.default:
        source, normalized_shape, weight, bias, eps = call.args
        statistics, is_supported = [], normalized_shape == [unit_count]
    elif call.target is aten.native_batch_norm.default:
        source, weight, bias, *statistics, is_training, _, eps = call.args
        is_supported = not is_training and node.shape == (row_count, unit_count)
    else:
        return None
    trained = [value for value in (weight, bias) if isinstance(value, Node)]
    frozen = [value if isinstance(value, Placeholder) else None for value in (weight, bias)]
    if (
        not is_supported
        or not all(isinstance(statistic, Placeholder) for statistic in statistics)
        or not all(_is_unit_vector(value, unit_count, graph) for value in trained)
        or (isinstance(weight, Node) and frozen[1])  # the kernels would scale that bias
    ):
        return None
    indices = _find_parameter(weight, graph), _find_parameter(bias, graph)
    normalization = Normalization(eps, tuple(statistics), *frozen)
    return Layer(unit_count, unit_count, *indices, normalization=normalization), source


def _match_mask(node: Node) -> Mask | None:
    if node.target not in (aten.mul.Tensor, apply_dropout_mask) or len(node.inputs) != 1:
        return None
    values = node.args[node.args[0] is node.inputs[0]]
    if not isinstance(values, Placeholder) or node.inputs[0].shape != node.shape:
        return None
    keep_probability = node.get_argument(2, "keep_probability", 1.0)
    return Mask(values, node.shape, 1 / keep_probability if keep_probability else 0.0)


def _match_layers(output: Node, row_count: int, graph: Graph) -> tuple[list[Layer], Any] | None:
    """Follows the chain from the output back to the data, which it also returns."""
    layers: list[Layer] = []
    source: Any = output
    while isinstance(source, Node):
        node, unit_count = skip_reshapes(source), source.numel // row_count
        if mask := _match_mask(node):
            node = skip_reshapes(node.inputs[0])
        if activation := match_activation(node):
            node = skip_reshapes(node.inputs[0])
        found = _match_dense_layer(node, row_count, graph)
        found = found or _match_normalization(node, row_count, graph)
        # `sign` would tell another activation's underflow to 0 from the kernels' tiny value.
        if not found and (not (mask or activation) or activation == Function("sign")):
            return None
        if mask and not layers:
            layers.append(Layer(unit_count, unit_count))
        layer, source = found or (Layer(unit_count, unit_count), node)
        layers.insert(0, layer._replace(activation=activation or Function(), mask=mask))
    indices = [i for layer in layers for i in (layer.weight, layer.bias) if i is not None]
    has_tied_weights = len(set(indices)) < len(indices)
    return None if has_tied_weights or not any(x.is_dense for x in layers) else (layers, source)


def match_mlp(graph: Graph) -> MlpPattern | None:
    """Reads the structure only. A backend must still reject inputs that are not finite."""
    linear_node = next((node for node in graph.nodes if match_linear(node, graph)), None)
    if linear_node is None or graph.guards or any(node.numel == 0 for node in graph.nodes):
        return None
    row_count, root, stages = linear_node.shape[0], graph.loss, list[Stage]()
    while True:
        decomposition = decompose_loss(root, graph)
        penalties = {t: found for t in decomposition.terms if (found := _match_penalty(t, graph))}
        terms = [term for term in decomposition.terms if term not in penalties]
        stage = Stage(Function(), decomposition, terms, penalties)
        if (loss := match_loss(terms)) and (chain := _match_layers(loss.output, row_count, graph)):
            layers, data = chain
            if loss.is_elementwise or loss.output.shape[-1] == layers[-1].unit_count:
                return MlpPattern(data, row_count, layers, loss, [stage, *stages])
        if len(terms) != 1 or (outer := match_outer_function(terms[0])) is None:
            return None
        function, root = outer
        stages.insert(0, stage._replace(function=function))
