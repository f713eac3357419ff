"""Rewrites of linear layers and embeddings that let a population share their work.

With the weights on the left, `vmap` stacks the candidates of a layer with a shared input into
one wide product. Its result is stored features-major, and the layers after it keep it so.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.candidates import get_matrix_shape
from ..tracing.graph import Graph, Node, Placeholder, Value
from .match_linear import Linear, match_linear

aten = torch.ops.aten


def find_foldable_layers(graph: Graph, is_rank_one: bool) -> dict[Node, Linear]:
    """The linear layers worth rewriting.

    They are those with a shared input, and those that pointwise operations lead to from there.
    For rank-one candidates, also any whose weight is larger than its activations.
    """
    layers: dict[Node, Linear] = {}
    features_major: set[Node] = set()
    # A reshape would have to copy a features-major result.
    reshaped = {n.inputs[0] for n in graph.nodes if n.target is aten.reshape.default and n.inputs}
    for node in graph.nodes:
        if len(node.shape) == 2 and (layer := match_linear(node, graph)):
            has_layout = not isinstance(layer.input, Node) or layer.input in features_major
            is_large = graph.parameters[layer.param].numel > node.numel + layer.input.numel
            if (has_layout and node not in reshaped) or (is_rank_one and is_large):
                layers[node] = layer
        if node in layers or _inherits_layout(node, features_major):
            features_major.add(node)
    return layers


def _inherits_layout(node: Node, sources: set[Node]) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_cast = node.target is aten._to_copy.default
    return (is_pointwise or is_cast) and not sources.isdisjoint(node.inputs)


def _convert_to_features_major(matrix: Tensor) -> Tensor:
    return matrix.t().contiguous().t()


def _align_operands(graph: Graph) -> Graph:
    """Gives shared matrices, such as an initial state, the layout of the folded results they meet.

    An operation on two layouts is several times slower, and passes on that of its first operand.
    """
    features_major: set[Node] = set()

    def replace_node(node: Node, get_new: Callable[[Any], Any]) -> Node | None:
        def convert_operand(value: Value) -> Any:
            if isinstance(value, Placeholder) and len(value.shape) == 2 and min(value.shape) > 1:
                return Node(_convert_to_features_major, [value], like=value)
            return get_new(value)

        if node.target in (_apply_linear, _apply_rank_one_linear):
            features_major.add(node)
        elif _inherits_layout(node, features_major):
            features_major.add(node)
            return Node(node.target, *node.map_arguments(convert_operand), like=node)
        return None

    return graph.rewrite(replace_node)


def find_embeddings(graph: Graph) -> list[Node]:
    """The lookups in a table that is a parameter."""
    lookups = (node for node in graph.nodes if node.target is aten.embedding.default)
    return [n for n in lookups if isinstance(n.args[0], Node) and n.args[0].target is None]


def has_wide_shared_input(layers: dict[Node, Linear]) -> bool:
    """Whether folding saves rereading an input that is much larger than its layer's result."""
    inputs = ((node, layer.input) for node, layer in layers.items())
    return any(not isinstance(x, Node) and x.numel > 4 * node.numel for node, x in inputs)


def _add_bias(features_major: Tensor, bias: Tensor | None) -> Tensor:
    return features_major.t() if bias is None else features_major.t().add_(bias)


def _apply_linear(x: Tensor, weight: Tensor, transposed: bool, bias: Tensor | None) -> Tensor:
    return _add_bias((weight if transposed else weight.t()) @ x.t(), bias)


def _apply_rank_one_linear(
    x: Tensor, center: Tensor, left: Tensor, right: Tensor, transposed: bool, bias: Tensor | None
) -> Tensor:
    """`x` through `center + outer(left, right)`, without forming that matrix."""
    if not transposed:
        center, left, right = center.t(), right, left
    return _add_bias(torch.addcmul(center @ x.t(), left[:, None], right[None] @ x.t()), bias)


def _apply_rank_one_embedding(indices: Tensor, center: Tensor, left: Tensor, right: Tensor) -> Any:
    rows = aten.embedding(center, indices) + aten.embedding(left[:, None], indices) * right
    return rows.to(center.dtype)


def _build_rank_one_weight(center: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return (center + torch.outer(left, right).reshape(center.shape)).to(center.dtype)


def fold_dense(graph: Graph, layers: dict[Node, Linear]) -> Graph:
    def replace_node(node: Node, get_new: Callable[[Any], Any]) -> Node | None:
        if (layer := layers.get(node)) is None:
            return None
        weight = graph.parameters[layer.param]
        arguments = get_new(layer.input), weight, layer.transposed, get_new(layer.bias)
        return Node(_apply_linear, arguments, like=node)

    return _align_operands(graph.rewrite(replace_node))


def fold_rank_one(graph: Graph, layers: dict[Node, Linear]) -> Graph:
    """A graph whose parameters are the left factors, then the right factors.

    The centers follow the placeholders of `graph`.
    """
    templates = [torch.empty(n.shape, dtype=n.dtype, device="meta") for n in graph.parameters]
    left, right = (
        [Node(None, like=t.new_empty(get_matrix_shape(t)[side])) for t in templates]
        for side in (0, 1)
    )
    centers = [*map(Placeholder, graph.parameters)]
    factors = dict(zip(graph.parameters, zip(centers, left, right, strict=True), strict=True))
    embeddings = find_embeddings(graph)

    def replace_node(node: Node, get_new: Callable[[Any], Any]) -> Node | None:
        if node in factors:
            return Node(_build_rank_one_weight, factors[node], like=node)
        if node in embeddings:
            table, indices = node.args[:2]
            return Node(_apply_rank_one_embedding, [get_new(indices), *factors[table]], like=node)
        layer = layers.get(node)
        # In half precision the closure rounds the whole weight, which has to be repeated.
        if layer is None or templates[layer.param].element_size() < 4:
            return None
        weight = factors[graph.parameters[layer.param]]
        arguments = get_new(layer.input), *weight, layer.transposed, get_new(layer.bias)
        return Node(_apply_rank_one_linear, arguments, like=node)

    return _align_operands(graph.rewrite(replace_node, [*left, *right], centers))
