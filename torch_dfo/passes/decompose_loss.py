"""Splits a loss into a constant and a weighted sum of terms.

Sums, means, scalings, masks and class weights all become coefficients, so that the many ways of
writing one loss give the same terms. The terms follow from the graph, and the coefficients from
each step's inputs.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..tracing.graph import Graph, Node, Placeholder

aten = torch.ops.aten
Coefficient = Tensor | float  # one number for all of a node's elements, or one for each
Inputs = Sequence[Any]  # `Trace.inputs`
_Propagated = tuple[list[Coefficient], float]  # the coefficients of a node's inputs, and a constant

_RESHAPES = {
    *(aten.reshape.default, aten.unsqueeze.default, aten.clone.default, aten.alias.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
}
_SUMS = {aten.sum.default, aten.sum.dim_IntList}
_MEANS = {aten.mean.default, aten.mean.dim}
_SIGNS = {
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), (1, 1)),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), (1, -1)),
    aten.rsub.Scalar: (-1, 1),
    aten.neg.default: (-1,),
}
_PRODUCTS = {aten.mul.Tensor, aten.mul.Scalar}
_QUOTIENTS = {aten.div.Tensor, aten.div.Scalar}
_CONCATENATIONS = {aten.stack.default, aten.cat.default}
_NLL_LOSS = aten.nll_loss_forward.default
_AFFINE_OPS = {*_RESHAPES, *_SUMS, *_MEANS, *_SIGNS, *_CONCATENATIONS}
_AFFINE_IN_FIRST_ARGUMENT = {
    *(aten.gather.default, aten.index.Tensor, aten.masked_fill.Scalar, aten.dot.default),
    *(_NLL_LOSS, aten.to.dtype, *_QUOTIENTS),
}


def get_input_value(argument: Any, inputs: Inputs) -> Any:
    """A placeholder's value, or any other argument itself."""
    return inputs[argument.index] if type(argument) is Placeholder else argument


def copy_to_numpy(values: Coefficient) -> Any:
    """A copy, since `numpy()` would make the user's storage permanently non-resizable."""
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.dtype is torch.bfloat16 else values.clone()).numpy(force=True)


def skip_reshapes(node: Node) -> Node:
    """The earliest node that has the same elements in the same order."""
    while node.inputs and (
        node.target in _RESHAPES
        or (node.target is aten.select.int and node.args[0].shape[node.args[1]] == 1)
    ):
        node = node.args[0]
    return node


def match_square(node: Node) -> Node | None:
    """The node whose square `node` is."""
    is_power = node.target is aten.pow.Tensor_Scalar and node.args[1] == 2
    if is_power or (node.target is aten.mul.Tensor and node.args[0] is node.args[1]):
        return node.inputs[0] if node.inputs else None
    return None


def _is_affine(node: Node) -> bool:
    if node.target is operator.getitem:
        return node.args[1] == 0 and node.args[0].target is _NLL_LOSS
    if node.target in _PRODUCTS:
        return len(node.inputs) == 1
    if node.target in _AFFINE_IN_FIRST_ARGUMENT:
        return len(node.inputs) == 1 and node.inputs[0] is node.args[0]
    return bool(node.inputs) and node.target in _AFFINE_OPS


def _propagate_scalar_coefficient(
    node: Node, coefficient: float, inputs: Inputs
) -> _Propagated | None:
    """None unless all elements of each input have one coefficient."""
    op = node.target
    if op in _CONCATENATIONS and len(node.inputs) < len(node.args[0]):
        return None
    if op in _RESHAPES or op in _SUMS or op in _CONCATENATIONS:
        return [coefficient] * len(node.inputs), 0.0
    if op in _MEANS:
        return [coefficient * node.numel / node.inputs[0].numel], 0.0
    if node.kwargs or len(node.args) > 2 or not (op in _SIGNS or op in _PRODUCTS | _QUOTIENTS):
        return None
    if any(type(argument) is Placeholder and argument.shape for argument in node.args):
        return None
    operands = [a if type(a) is Node else float(get_input_value(a, inputs)) for a in node.args]
    if op in _SIGNS:
        total = coefficient * node.numel
        pairs = [*zip(operands, _SIGNS[op], strict=True)]
        return (
            [sign * total / value.numel for value, sign in pairs if isinstance(value, Node)],
            sum(sign * total * value for value, sign in pairs if isinstance(value, float)),
        )
    (factor,) = (value for value in operands if isinstance(value, float))
    if op in _PRODUCTS:
        return [coefficient * factor], 0.0
    return ([coefficient / factor], 0.0) if factor else None


@np.errstate(all="ignore")
def _compute_nll_coefficients(
    shape: tuple[int, ...],
    coefficient: Coefficient,
    labels: Tensor,
    class_weights: Tensor | None,
    reduction: int,
    ignore_index: int,
) -> Tensor:
    """In NumPy, since autograd would cost more than a small net's evaluation."""
    indices = copy_to_numpy(labels).astype(np.int64, copy=False).reshape(-1)
    weights: Any = indices != ignore_index
    indices = indices * weights
    if class_weights is not None:
        weights = weights * copy_to_numpy(class_weights)[indices]
    if reduction == 1:
        weights = weights / np.add.reduce(weights)  # NaN for a mean of no rows, as in torch
    result = np.zeros((len(indices), shape[-1]))
    result[np.arange(len(indices)), indices] = weights * -copy_to_numpy(coefficient)
    return torch.from_numpy(result.reshape(shape))


def _find_device(inputs: Inputs) -> torch.device:
    """Scalars and indices may be on the CPU while the model is not."""
    return next((tensor.device for tensor in inputs if not tensor.is_cpu), inputs[0].device)


def _propagate_tensor_coefficient(
    node: Node, coefficient: Coefficient, inputs: Inputs
) -> _Propagated:
    """For any affine operation: its gradient, and its value at zero."""
    source = node.inputs[0]
    constants = [get_input_value(a, inputs) for a in node.args if type(a) is not Node]
    if node.target in _PRODUCTS and isinstance(constants[0], Tensor):
        product = constants[0].to(source.dtype) * coefficient
        return [product.expand(node.shape).sum_to_size(source.shape)], 0.0
    if node.target is _NLL_LOSS and constants[0].is_cpu:
        return [_compute_nll_coefficients(source.shape, coefficient, *constants)], 0.0
    if node.target is _NLL_LOSS:  # torch's own gradient, without autograd or a transfer
        zeros = constants[0].new_zeros(source.shape, dtype=source.dtype)
        loss, total_weight = _NLL_LOSS(zeros, *constants)
        return [
            aten.nll_loss_backward(loss.add_(coefficient), zeros, *constants, total_weight)
        ], 0.0
    options: dict[str, Any] = {"dtype": source.dtype, "device": _find_device(inputs)}
    with torch.inference_mode(False), torch.enable_grad():
        leaves = {n: torch.zeros(n.shape, requires_grad=True, **options) for n in node.inputs}

        def get_operand(argument: Any) -> Tensor:
            value = leaves[argument] if type(argument) is Node else inputs[argument.index]
            return value.clone() if value.is_inference() else value  # which autograd cannot save

        value = node.run(get_operand)
        value = value[0] if node.target is _NLL_LOSS else value
        upstream = torch.as_tensor(coefficient, **options).expand(value.shape)
        gradients = torch.autograd.grad(value, [*leaves.values()], upstream)
    by_node = dict[Node, Coefficient](zip(leaves, gradients, strict=True))
    constant = float((value.detach() * upstream).sum())
    return [by_node.pop(parent, 0.0) for parent in node.inputs], constant


class Decomposition(NamedTuple):
    """`sum(root) = constant + sum(coefficient * term for each term)`."""

    root: Node
    affine_nodes: list[Node]  # between `root` and the terms, each before its inputs
    terms: list[Node]

    def compute_coefficients(self, inputs: Inputs) -> tuple[dict[Node, Coefficient], float]:
        """Each term's coefficient, and the constant."""
        coefficients: dict[Node, Coefficient] = {self.root: 1.0}
        constant = 0.0
        for node in self.affine_nodes:
            coefficient, propagated = coefficients.pop(node), None
            if node.target is operator.getitem:
                propagated = [coefficient], 0.0
            elif not isinstance(coefficient, Tensor):
                propagated = _propagate_scalar_coefficient(node, coefficient, inputs)
            parts, offset = propagated or _propagate_tensor_coefficient(node, coefficient, inputs)
            constant += offset
            for parent, part in zip(node.inputs, parts, strict=True):
                coefficients[parent] = (
                    coefficients[parent] + part if parent in coefficients else part
                )
        return coefficients, constant


def decompose_loss(root: Node, graph: Graph) -> Decomposition:
    terms, affine_nodes = {root: None}, []
    for node in reversed(graph.nodes):
        if node in terms and _is_affine(node):
            del terms[node]
            affine_nodes.append(node)
            terms |= dict.fromkeys(node.inputs)
    return Decomposition(root, affine_nodes, [*terms])
