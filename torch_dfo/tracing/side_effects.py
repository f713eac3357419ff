"""What a closure call does besides returning a loss, so that further calls can be undone."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..core import torch_compat
from ..core.torch_compat import (
    DispatchMode,
    OpOverload,
    get_schema,
    get_storage_id,
    is_plain_tensor,
    iterate_tensors,
)


class StateAccessor(NamedTuple):
    """State outside tensors: a generator's, or which tensor a buffer's name refers to."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


def create_generator_accessor(owner: torch.Generator | torch.device) -> StateAccessor:
    """For the state of a generator, or of a device's default generator."""
    if isinstance(owner, torch.Generator):
        return StateAccessor(owner.get_state, owner.set_state)
    if owner.type in ("cpu", "meta"):
        return create_generator_accessor(torch.default_generator)
    module = torch.get_device_module(owner)
    return StateAccessor(
        lambda: module.get_rng_state(owner), lambda state: module.set_rng_state(state, owner)
    )


def find_generator_owner(
    args: Sequence[Any], kwargs: dict[str, Any]
) -> torch.Generator | torch.device:
    """The generator that a random operation uses, or the device whose default it uses."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Generator):
            return value
    devices = (tensor.device for tensor in iterate_tensors(args))
    return kwargs.get("device") or next(devices, _CPU)


def _get_numpy_state() -> tuple[Any, ...]:
    name, keys, *rest = np.random.get_state()
    return name, np.asarray(keys).tobytes(), *rest  # bytes, so that states compare with ==


def _set_numpy_state(state: Any) -> None:
    name, keys, position, has_gauss, gauss = state
    np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))


_CPU = torch.device("cpu")
# Each global generator, with the function that compares two of its states.
_GLOBAL_GENERATORS: dict[StateAccessor, Callable[[Any, Any], bool]] = {
    StateAccessor(random.getstate, random.setstate): tuple.__eq__,
    StateAccessor(_get_numpy_state, _set_numpy_state): tuple.__eq__,
    create_generator_accessor(_CPU): torch.equal,
}


def find_leaves(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors whose `grad` a backward pass through `tensors` can fill."""
    tensors = [*tensors]
    leaves = {id(tensor): tensor for tensor in tensors if tensor.is_leaf or tensor.retains_grad}
    stack: list[Any] = [tensor.grad_fn for tensor in tensors]
    visited = {None}
    while stack:
        if (node := stack.pop()) not in visited:
            visited.add(node)
            stack += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves[id(node.variable)] = node.variable
    return [*leaves.values()]


class Snapshot(NamedTuple):
    tensors: list[tuple[Tensor, Tensor]]  # each with its saved values
    states: list[tuple[StateAccessor, Any]]

    def capture_again(self) -> "Snapshot":
        """The same tensors and states, with their current values."""
        return Snapshot(
            [(tensor, tensor.clone()) for tensor, _ in self.tensors],
            [(accessor, accessor.get()) for accessor, _ in self.states],
        )

    def restore_values(self) -> None:
        if self.tensors:
            with torch_compat.inference_mode(True):  # the one mode that may write every tensor
                for tensor, value in self.tensors:
                    tensor.copy_(value)
        for accessor, state in self.states:
            accessor.set(state)


class SideEffectTracker(DispatchMode):
    """Saves the old values of the tensors and random generators that one call changes."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.process_group: Any = None  # of a DistributedDataParallel whose forward ran
        # Tensors that require a gradient and are older than the call, by id.
        self.grad_inputs: dict[int, Tensor] = {}
        self.written_storages: set[int | None] = set()
        self.created_storages: set[int | None] = set()
        self._saved_tensors: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        # Saved up front, since the closure may reseed one before its first draw.
        self._saved_states = {generator: generator.get() for generator in _GLOBAL_GENERATORS}
        self._state_keys: set[Any] = {_CPU}
        self._is_distributed = dist.is_available() and dist.is_initialized()

    def track_buffer(self, buffers: dict[str, Any], name: str) -> None:
        if name in buffers and (id(buffers), name) not in self._state_keys:
            self._state_keys.add((id(buffers), name))
            accessor = StateAccessor(lambda: buffers[name], lambda b: buffers.update({name: b}))
            self._saved_states[accessor] = buffers[name]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return self.run_opaque_op(op, args, kwargs)
        schema = get_schema(op)
        inputs = iterate_tensors((*args, *kwargs.values()) if kwargs else args)
        # It arrives whole where autograd is off, or where the tensor type has its own kernel.
        if schema.is_composite and all(map(is_plain_tensor, inputs)):
            with self:
                return torch_compat.decompose_op(op, args, kwargs)
        if schema.is_random:
            self._track_generator(find_generator_owner(args, kwargs))
        for tensor in inputs:
            if tensor.requires_grad and id(tensor) not in self.grad_inputs:
                self._track_grad_input(tensor)
        if self._is_distributed and self.process_group is None:
            self.process_group = torch_compat.find_active_ddp_group()
        written = []
        if schema.written_arguments:
            written = torch_compat.find_written_tensors(op, args, kwargs)
            for tensor in written:
                self._track_write(tensor)
        result = self.run_op(op, args, kwargs, inputs, written)
        if not schema.returns_alias:
            self.created_storages.update(map(get_storage_id, iterate_tensors((result,))))
        return result

    def run_op(
        self, op: OpOverload, args: Any, kwargs: Any, inputs: list[Tensor], written: list[Tensor]
    ) -> Any:
        """Runs an operation that reads `inputs` and modifies `written`."""
        return op(*args, **kwargs)

    def run_opaque_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs a higher-order operator, such as `torch.cond`, whose operations no mode sees."""
        return op(*args, **kwargs)

    def _track_grad_input(self, tensor: Tensor) -> None:
        if get_storage_id(tensor) not in self.created_storages:
            # Reading the `grad_fn` of a view can raise after a write to its base.
            base = tensor._base
            root = base if base is not None and base.requires_grad else tensor
            self.grad_inputs[id(root)] = root

    def _track_generator(self, owner: torch.Generator | torch.device) -> None:
        key = getattr(owner, "_cdata", owner)
        if key not in self._state_keys:
            self._state_keys.add(key)
            generator = create_generator_accessor(owner)
            self._saved_states[generator] = generator.get()

    def _track_write(self, tensor: Tensor) -> None:
        storage = get_storage_id(tensor)
        if storage is None or storage in self.created_storages:
            return
        self.written_storages.add(storage)
        region = (
            () if tensor.is_nested else (tensor.storage_offset(), tensor.shape, tensor.stride())
        )
        if (storage, *region) not in self._saved_tensors:
            self._saved_tensors[storage, *region] = tensor.detach(), tensor.clone()

    def create_snapshot(self) -> Snapshot:
        """What the call changed, as it was before. Call it before any further call."""
        # A global generator that the call left alone is not rewound: other threads may use it.
        states = [
            (accessor, state)
            for accessor, state in self._saved_states.items()
            if not (
                (is_equal := _GLOBAL_GENERATORS.get(accessor)) and is_equal(accessor.get(), state)
            )
        ]
        # Latest first, so that the oldest value wins where views or generators overlap.
        return Snapshot(list(self._saved_tensors.values())[::-1], states[::-1])
