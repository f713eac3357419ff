"""The structure of a trace: pure operations that lead from the parameters to the loss."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch


class TraceError(Exception):
    """The closure did something that a trace cannot repeat. The message names it."""


class Value:
    """A tensor's shape and dtype. A result that is not one tensor has neither."""

    __slots__ = ("dtype", "shape")

    def __init__(self, like: Any = None) -> None:
        self.shape: tuple[int, ...] = getattr(like, "shape", ())
        self.dtype: torch.dtype | None = getattr(like, "dtype", None)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize if self.dtype else 0


class Placeholder(Value):
    """A value that is equal for all candidates, but may differ between steps.

    It stands for `Trace.inputs[index]`: a batch, a frozen weight, a mask, a scalar factor or the
    state of a random generator.
    """

    __slots__ = ("index",)
    index: int


class Node(Value):
    """A value that depends on a parameter: the result of `target(*args, **kwargs)`.

    Each argument is a node, a placeholder, a literal or a list of those. A node without a
    `target` is a parameter, or a value that cannot be replayed because of `failure_reason`.
    """

    __slots__ = ("args", "failure_reason", "inputs", "kwargs", "sequence_number", "target")

    def __init__(
        self,
        target: Callable[..., Any] | None,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        like: Any = None,
        failure_reason: str = "",
    ) -> None:
        self.shape, self.dtype = getattr(like, "shape", ()), getattr(like, "dtype", None)
        self.target, self.args, self.kwargs = target, tuple(args), kwargs or {}
        self.failure_reason = failure_reason
        self.inputs = _find_nodes((*args, *kwargs.values()) if kwargs else args)
        self.sequence_number = 0  # among the closure's operations; 0 if the tracer derived it

    def get_argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def map_arguments(self, lookup: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `lookup(value)` in place of each node and placeholder."""
        kwargs = self.kwargs
        if kwargs:
            kwargs = dict(zip(kwargs, _substitute(kwargs.values(), lookup), strict=True))
        return _substitute(self.args, lookup), kwargs

    def run(self, lookup: Callable[[Any], Any]) -> Any:
        assert self.target is not None
        if not self.kwargs:  # nearly all; a replay of small operations is mostly this Python
            return self.target(*_substitute(self.args, lookup))
        args, kwargs = self.map_arguments(lookup)
        return self.target(*args, **kwargs)


def _find_nodes(arguments: Iterable[Any]) -> list[Node]:
    nodes = []
    for argument in arguments:
        if type(argument) is Node:
            nodes.append(argument)
        elif type(argument) is list:
            nodes += _find_nodes(argument)
    return nodes


def _substitute(arguments: Iterable[Any], lookup: Callable[[Any], Any]) -> list[Any]:
    return [
        lookup(a) if isinstance(a, Value) else _substitute(a, lookup) if type(a) is list else a
        for a in arguments
    ]


def _sort_topologically(outputs: Sequence[Node]) -> list[Node]:
    """The nodes that `outputs` need, each after its inputs."""
    ordered: dict[Node, None] = {}
    stack = [(node, iter(node.inputs)) for node in reversed(outputs)]
    while stack:
        for parent in stack[-1][1]:
            if parent not in ordered:
                stack.append((parent, iter(parent.inputs)))
                break
        else:
            ordered[stack.pop()[0]] = None
    return list(ordered)


class Graph:
    """The operations that the loss and its guards need. It references no tensor.

    A guard is true for a candidate that would make the closure read another Python value than it
    read during the trace. The graph's loss is not valid for such a candidate.
    """

    def __init__(
        self,
        parameters: list[Node],
        loss: Node,
        guards: Sequence[Node] = (),
        placeholders: Sequence[Placeholder] = (),
    ) -> None:
        self.parameters, self.loss, self.guards = parameters, loss, list(guards)
        self.placeholders = list(placeholders)  # in the order of `Trace.inputs`
        required = _sort_topologically([loss, *guards])
        for node in required:
            if node.failure_reason:
                raise TraceError(node.failure_reason)
        self.nodes = [node for node in required if node.target is not None]

    def rewrite(
        self,
        replace_node: Callable[[Node, Callable[[Any], Any]], Node | None],
        parameters: list[Node] | None = None,
        placeholders: Sequence[Placeholder] = (),
    ) -> "Graph":
        """A graph with `replace_node(node, get_new)` in place of each node that it is not None for.

        `get_new` maps an earlier node to its replacement, and any other argument to itself. The
        result has the given `parameters`, if any, and the additional `placeholders`.
        """
        new_nodes: dict[Node, Node] = {}

        def get_new(argument: Any) -> Any:
            return new_nodes[argument] if type(argument) is Node else argument

        for node in (*self.parameters, *self.nodes):
            replacement = replace_node(node, get_new)
            if replacement is None and node.target is not None:
                replacement = Node(node.target, *node.map_arguments(get_new), like=node)
            new_nodes[node] = replacement or node
        guards = [new_nodes[guard] for guard in self.guards]
        all_placeholders = [*self.placeholders, *placeholders]
        return Graph(parameters or self.parameters, new_nodes[self.loss], guards, all_placeholders)
