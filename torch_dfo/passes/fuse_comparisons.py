"""Comparisons that write floats directly, as in `(x > 0).float()`.

On a CPU, both a boolean result and its conversion are computed element by element, while a result
of the operands' dtype is vectorized. `vmap` has no rule for `out=`, so this is for flat graphs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tracing.graph import Graph, Node

aten = torch.ops.aten

_COMPARISONS = {
    overload: getattr(torch, name)
    for name in ("eq", "ne", "lt", "le", "gt", "ge")
    for overload in (getattr(aten, name).Scalar, getattr(aten, name).Tensor)
}


def _compare_as_float(compare: Callable[..., Tensor], left: Tensor, right: Any) -> Tensor:
    return compare(left, right, out=left.new_empty(0))


def fuse_comparisons(graph: Graph) -> Graph:
    def replace_node(node: Node, get_new: Callable[[Any], Any]) -> Node | None:
        if node.target is not aten._to_copy.default or node.kwargs.keys() != {"dtype"}:
            return None
        source = node.args[0]
        if not isinstance(source, Node) or source.target not in _COMPARISONS:
            return None
        left, right = source.args
        # A tensor without dimensions may be on another device than the result.
        if left.dtype != node.dtype or not left.dtype.is_floating_point or not left.shape:
            return None
        arguments = _COMPARISONS[source.target], get_new(left), get_new(right)
        return Node(_compare_as_float, arguments, like=node)

    return graph.rewrite(replace_node)
