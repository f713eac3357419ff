"""Recognizes the elementwise functions that have kernels: activations, and functions of a loss."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..tracing.graph import Node, Value

aten = torch.ops.aten


class Function(NamedTuple):
    name: str = "identity"  # of the kernel that each backend has for it
    first_setting: float = 0.0
    second_setting: float = 0.0


# Each entry takes an operation's arguments after the first, and returns None to reject them.
_FunctionTable = dict[Any, Callable[..., Function | None]]

_ACTIVATIONS: _FunctionTable = {
    aten.sigmoid.default: lambda: Function("sigmoid"),
    aten.relu.default: lambda: Function("relu"),
    aten.tanh.default: lambda: Function("tanh"),
    aten.silu.default: lambda: Function("silu"),
    aten.mish.default: lambda: Function("mish"),
    aten.sign.default: lambda: Function("sign"),
    aten.gelu.default: lambda approximate="none": Function(
        "gelu_tanh" if approximate == "tanh" else "gelu"
    ),
    aten.leaky_relu.default: lambda negative_slope=0.01: Function("leaky_relu", negative_slope),
    aten.elu.default: lambda alpha=1, scale=1, input_scale=1: (
        Function("elu", alpha, scale) if input_scale == 1 else None
    ),
    aten.softplus.default: lambda beta=1, threshold=20: Function("softplus", beta, threshold),
    aten.hardtanh.default: lambda min_val=-1, max_val=1: Function("hardtanh", min_val, max_val),
}
_OUTER_FUNCTIONS: _FunctionTable = {
    aten.sqrt.default: lambda: Function("power", 0.5),
    aten.rsqrt.default: lambda: Function("power", -0.5),
    aten.reciprocal.default: lambda: Function("power", -1),
    aten.pow.Tensor_Scalar: lambda exponent: Function("power", exponent),
    aten.log.default: lambda: Function("log", 1),
    aten.log2.default: lambda: Function("log", math.log(2)),
    aten.log10.default: lambda: Function("log", math.log(10)),
    aten.log1p.default: lambda: Function("log1p"),
    aten.exp.default: lambda: Function("exp", 1),
    aten.exp2.default: lambda: Function("exp", math.log(2)),
    aten.expm1.default: lambda: Function("expm1"),
    aten.tanh.default: lambda: Function("tanh"),
    aten.sigmoid.default: lambda: Function("sigmoid"),
    aten.atan.default: lambda: Function("atan"),
    aten.asinh.default: lambda: Function("asinh"),
    aten.relu.default: lambda: Function("clamp", 0, math.inf),
    aten.clamp_min.default: lambda low: Function("clamp", low, math.inf),
    aten.clamp_max.default: lambda high: Function("clamp", -math.inf, high),
    aten.clamp.default: lambda low=None, high=None: Function(
        "clamp", -math.inf if low is None else low, math.inf if high is None else high
    ),
}


def _match_function(node: Node, table: _FunctionTable) -> Function | None:
    if node.target not in table or any(isinstance(a, Value) for a in node.args[1:]):
        return None
    return table[node.target](*node.args[1:], **node.kwargs) if node.inputs else None


def match_activation(node: Node) -> Function | None:
    return _match_function(node, _ACTIVATIONS)


def match_outer_function(node: Node) -> tuple[Function, Node] | None:
    """A scalar function, and the node to whose sum `node` applies it."""
    if node.numel != 1:
        return None
    if node.target is aten.linalg_vector_norm.default and node.get_argument(1, "ord", 2) == 2:
        squares = Node(aten.pow.Tensor_Scalar, [node.args[0], 2], like=node.args[0])
        return Function("power", 0.5), squares
    function = _match_function(node, _OUTER_FUNCTIONS)
    return function and (function, node.args[0])
