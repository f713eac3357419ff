"""Runs a graph's operations in order."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor

from ..core.diagnostics import get_first_line
from ..core.torch_compat import disable_autocast, find_python_binding
from ..passes.liveness import find_last_uses
from ..tracing.graph import Graph, Node, Value

#: What torch raises if an operation rejects a candidate's values, or vmap has no rule for it.
REPLAY_ERRORS = (RuntimeError, IndexError)
#: The target, the getter of its arguments, the slot of its result and the slots to free after it.
Instruction = tuple[Callable[..., Any], Callable[[list[Any]], Any], int, tuple[int, ...]]


@contextlib.contextmanager
def enter_replay_mode() -> Iterator[None]:
    """A graph holds autocast's casts already, and nothing needs a gradient."""
    with torch.no_grad(), disable_autocast():
        yield


def describe_vmap_error(error: Exception) -> str:
    return f"vmap raised {type(error).__name__}: {get_first_line(error)}"


def pack_outputs(loss: Tensor, *guards: Tensor) -> Tensor:
    """The loss and, if there are guards, whether any failed: one tensor, for one transfer."""
    loss = loss.reshape(1)
    if not loss.is_floating_point():
        loss = loss.double()
    if not guards:
        return loss
    any_failed = torch.stack([guard.to(loss.device) for guard in guards]).any()
    return torch.cat([loss, any_failed.reshape(1).to(loss.dtype)])


class Replay:
    """Maps the values of `inputs` to those of `outputs`, by running `nodes`.

    Each input, literal and result has a slot in one list, so a run looks nothing up by name.
    """

    def __init__(self, inputs: list[Value], nodes: list[Node], outputs: list[Node]) -> None:
        self.inputs = inputs
        self._slots = {value: slot for slot, value in enumerate(inputs)}
        self._initial_values: list[Any] = [None] * len(inputs)
        self._instructions: list[Instruction] = []
        for node, freed_nodes in zip(nodes, find_last_uses(nodes, {*outputs}), strict=True):
            target, arguments = find_python_binding(node.target), node.args
            if node.kwargs:
                target = functools.partial(_call_with_keywords, target, (*node.kwargs,))
                arguments = (*arguments, *node.kwargs.values())
            freed_slots = [self._slots[freed] for freed in freed_nodes]
            self._slots[node] = self._add_instruction(target, arguments, freed_slots)
        self._output_slots = [self._slots[node] for node in outputs]

    @classmethod
    def from_graph(cls, graph: Graph) -> Self:
        """From the parameters and then the placeholders, to the loss and then the guards."""
        return cls(
            [*graph.parameters, *graph.placeholders], graph.nodes, [graph.loss, *graph.guards]
        )

    def _add_slot(self, initial_value: Any) -> int:
        self._initial_values.append(initial_value)
        return len(self._initial_values) - 1

    def _add_instruction(
        self, target: Callable[..., Any], arguments: Sequence[Any], freed_slots: list[int]
    ) -> int:
        """Returns the slot of the result."""
        slots = []
        for argument in arguments:
            if isinstance(argument, Value):
                slots.append(self._slots[argument])
            elif _is_list_with_values(argument):
                slots.append(self._add_instruction(_create_list, argument, []))
                freed_slots.append(slots[-1])
            else:
                slots.append(self._add_slot(argument))
        # For one index, itemgetter would return the item and not a sequence.
        indices: Any = slots if len(slots) > 1 else [slice(slots[0], slots[0] + 1)]
        result_slot = self._add_slot(None)
        self._instructions.append((target, itemgetter(*indices), result_slot, (*freed_slots,)))
        return result_slot

    def run(self, *arguments: Any) -> list[Any]:
        assert len(arguments) == len(self.inputs)
        values = self._initial_values.copy()
        values[: len(arguments)] = arguments
        for target, get_arguments, result_slot, freed_slots in self._instructions:
            values[result_slot] = target(*get_arguments(values))
            for slot in freed_slots:
                values[slot] = None
        return [values[slot] for slot in self._output_slots]


def _is_list_with_values(argument: Any) -> bool:
    return type(argument) is list and any(
        isinstance(item, Value) or _is_list_with_values(item) for item in argument
    )


def _create_list(*items: Any) -> list[Any]:
    return [*items]


def _call_with_keywords(target: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    """The last of `values` belong to `names`."""
    return target(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))
