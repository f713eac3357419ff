"""Follows every tensor operation of one closure call that depends on a parameter."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.parameters import join_complex_parts, view_as_real
from ..core.torch_compat import (
    BATCH_NORMS,
    OpOverload,
    draws_random_numbers,
    get_op_name,
    get_schema,
    get_storage_id,
    is_plain_tensor,
    iterate_tensors,
)
from . import functionalization as functional
from .aliasing import (
    MAX_COMPARISON_COUNT,
    TracedStorage,
    covers_storage,
    get_region,
    view_whole_storage,
)
from .functionalization import Operation
from .graph import Graph, Node, Placeholder, TraceError, Value
from .side_effects import SideEffectTracker, create_generator_accessor, find_generator_owner
from .trace import Trace, create_trace

aten = torch.ops.aten

# Views whose values differ from their storage's.
_LAZY_VIEWS = {"_conj", "_neg_view"}
# Views that are defined by addresses, which a replay does not keep.
_ADDRESS_VIEWS = {"as_strided", "as_strided_", "_reshape_alias", "set_", "detach_", "lift_fresh"}
_OVERWRITES = {"copy_", "fill_"}
# A float operand of these becomes an input, so that an annealed coefficient keeps the graph's key.
_ARITHMETIC_OPS = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}


class HostRead(NamedTuple):
    sequence_number: int  # of the last operation before it
    source: Value | None
    result: Any  # the Python scalar or, for an escape, its description


class Tracer(SideEffectTracker):
    """Builds a `Trace`. An unsupported operation stops the tracing, never the closure."""

    def __init__(self, leaves: Sequence[Tensor], memory_budget: int) -> None:
        super().__init__()
        self.failure_reason = ""
        self.retained_bytes = 0  # of constants that only the trace keeps alive
        self._memory_budget = memory_budget
        self._operation_count = 0
        self._storages: dict[int | None, TracedStorage] = {}
        self._input_values: dict[Placeholder, Any] = {}
        self._inputs_by_storage: dict[int | None, list[Placeholder]] = {}
        self._guards: list[Node] = []
        self._scalar_reads: list[HostRead] = []
        self._escapes: list[HostRead] = []
        self._params = [*map(view_as_real, leaves)]
        self._parameter_nodes = [*map(self._register_parameter, leaves, self._params)]

    def _register_parameter(self, leaf: Tensor, param: Tensor) -> Node:
        node, region, storage_id = Node(None, like=param), get_region(param), get_storage_id(param)
        if (storage := self._storages.get(storage_id)) is None:
            background = None if covers_storage(param) else view_whole_storage(param)
            placeholder = None if background is None else self._create_input(background)
            storage = self._storages[storage_id] = TracedStorage(param, placeholder)
        if region in storage.views:
            self.abort_trace("two parameters share their memory")
        storage.write_region(region, node)
        if leaf is not param:
            storage.views[get_region(leaf)] = Node(join_complex_parts, [node], like=leaf)
        return node

    def abort_trace(self, reason: str) -> None:
        self.failure_reason = self.failure_reason or reason
        for container in (self._storages, self._input_values, self._inputs_by_storage):
            container.clear()

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether `tensor` may depend on a parameter."""
        return get_storage_id(tensor) in self._storages

    def record_escape(self, description: str, tensor: Tensor | None = None) -> None:
        """Values that depend on a parameter went where the tracer cannot follow them."""
        source = None if tensor is None else self._get_value(tensor)
        self._escapes.append(HostRead(self._operation_count, source, description))

    def record_scalar_read(self, tensor: Tensor, result: Any) -> None:
        node = self._get_value(tensor)
        if isinstance(node, Node):
            if isinstance(result, bool) and tensor.dtype != torch.bool:
                node = Node(aten.ne.Scalar, [node, 0])
            elif isinstance(result, int) and tensor.is_floating_point():
                result = float(result)
            self._scalar_reads.append(HostRead(self._operation_count, node, result))

    def run_opaque_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.abort_trace(f"the closure uses the higher-order operator {op.name()}")
        return super().run_opaque_op(op, args, kwargs)

    def run_op(
        self, op: OpOverload, args: Any, kwargs: Any, inputs: list[Tensor], written: list[Tensor]
    ) -> Any:
        skipped_count = int(functional.ignores_first_argument(op))
        # A detached tensor is the same region of the same storage, so it needs no node.
        if op is aten.detach.default or not any(map(self.is_traced, inputs[skipped_count:])):
            self._preserve_inputs(written)
            result = op(*args, **kwargs)
            for tensor in filter(self.is_traced, written):
                self._record_write(tensor, self._capture_constant(tensor.clone(), is_new=True))
            return result
        if not all(map(is_plain_tensor, inputs)):
            self.record_escape(f"passes a parameter and a nested tensor or a subclass to {op}")
            self._preserve_inputs(written)
            self._mark_unreplayable(op, [*filter(is_plain_tensor, written)])
            return op(*args, **kwargs)
        arguments = self._capture_arguments(args[skipped_count:])
        if skipped_count:  # only its shape, dtype and layout count, and an overwrite needs none
            is_overwrite = get_op_name(op) in _OVERWRITES
            template = None if is_overwrite else torch.zeros_like(args[0])
            arguments[:0] = self._capture_arguments([template])
        keywords = kwargs and dict(
            zip(kwargs, self._capture_arguments(kwargs.values()), strict=True)
        )
        self._preserve_inputs(written)
        target = functional.functionalize_op(op)
        if (
            draws_random_numbers(op, args, kwargs)
            and target is not None
            and op is not aten.native_dropout.default
        ):
            generator = create_generator_accessor(find_generator_owner(args, kwargs))
            arguments[:0] = target, self._create_input((generator, generator.get()))
            target = functional.call_with_random_state
        result = op(*args, **kwargs)
        self._operation_count += 1
        if not self.failure_reason:
            self._record_op(op, target, arguments, keywords, written, result)
        return result

    def _record_op(
        self,
        op: OpOverload,
        target: Operation | None,
        arguments: list[Any],
        keywords: dict[str, Any],
        written: list[Tensor],
        result: Any,
    ) -> None:
        name, results = get_op_name(op), iterate_tensors((result,))
        if name in _LAZY_VIEWS or any(
            t.layout is not torch.strided or t.is_nested for t in results
        ):
            self.abort_trace(f"{op} makes a sparse, nested or conjugate tensor from a parameter")
        elif name in _ADDRESS_VIEWS:
            pass
        elif target is None:
            self._mark_unreplayable(op, written + results)
            values = result if isinstance(result, tuple | list) else [result]
            if not (written or results) or any(isinstance(v, numbers.Number) for v in values):
                self.record_escape(f"passes a value that depends on the weights to {op}")
        elif not results:
            self._record_tensorless_op(op, arguments, keywords, result)
        elif op is aten.native_dropout.default:
            values, probability, is_training = arguments
            mask = self._capture_constant(results[1], is_new=True)
            masked = [values, mask, 1.0 if is_training is False else 1 - probability]
            self._define_result(results[0], functional.apply_dropout_mask, masked)
        elif written:
            self._record_mutation(op, target, arguments, keywords, written, result)
        elif name == "bincount":
            arguments = [target, tuple(result.shape), *arguments]
            self._define_result(result, functional.call_with_shape, arguments, keywords)
        else:
            if get_schema(op).has_dynamic_shape and _shape_depends_on_values(name, arguments):
                self.record_escape(f"makes a tensor whose shape depends on the weights ({name})")
            if op in _ARITHMETIC_OPS and type(arguments[1]) is float and result.element_size() >= 4:
                # In half precision, torch keeps such an operand in float32.
                scalar = torch.tensor(arguments[1], dtype=result.dtype, device="cpu")
                arguments[1] = 1.0 if arguments[1] == 1 else self._create_input(scalar)
            self._define_result(result, target, arguments, keywords)

    def _record_mutation(
        self,
        op: OpOverload,
        target: Operation,
        arguments: list[Any],
        keywords: dict[str, Any],
        written: list[Tensor],
        result: Any,
    ) -> None:
        name = get_op_name(op)
        if op in BATCH_NORMS:
            for statistic in written:
                reason = "the loss reads statistics it updates"
                self._record_write(statistic, Node(None, failure_reason=reason))
            self._define_result(result[:3], target, [*arguments[:3], None, None, *arguments[5:]])
            return
        if name in _OVERWRITES:
            arguments = [tuple(result.shape), result.dtype, result.device, arguments[1]]
            node = self._create_node(functional.broadcast_source, arguments, {}, result)
        else:
            node = self._create_node(target, arguments, keywords, result)
            if keywords or functional.may_change_dtype(name, arguments, result.dtype):
                node = self._create_node(aten.to.dtype, [node, result.dtype], {}, result)
        self._record_write(result, node)

    def _record_tensorless_op(
        self, op: OpOverload, arguments: list[Any], keywords: dict[str, Any], result: Any
    ) -> None:
        if op is aten._local_scalar_dense.default:
            if isinstance(arguments[0], Node):
                self._scalar_reads.append(HostRead(self._operation_count, arguments[0], result))
        elif op is aten.equal.default:
            node = Node(functional.are_all_equal, arguments)
            self._scalar_reads.append(HostRead(self._operation_count, node, result))
        elif result is None:
            self._guards.append(Node(functional.run_assertion, [op, *arguments], keywords))
        else:
            self.record_escape(f"calls {get_op_name(op)} on a value that depends on the weights")

    def _mark_unreplayable(self, op: OpOverload, tensors: list[Tensor]) -> None:
        node = Node(None, failure_reason=f"the loss goes through {op}, which cannot be replayed")
        for tensor in tensors:
            self._record_write(tensor, node)

    def _create_node(self, target: Operation, args: list[Any], kwargs: Any, like: Any) -> Node:
        node = Node(target, args, kwargs, like)
        node.sequence_number = self._operation_count
        return node

    def _define_result(
        self, result: Any, target: Operation, args: list[Any], kwargs: Any = None
    ) -> None:
        """Makes the new tensors or views in `result` stand for an operation."""
        node = self._create_node(target, args, kwargs, result)
        if isinstance(result, Tensor):
            storage_id = get_storage_id(result)
            if (storage := self._storages.get(storage_id)) is None:
                storage = self._storages[storage_id] = TracedStorage(result)
                storage.write_region(get_region(result), node)
            else:
                storage.views.setdefault(get_region(result), node)
        elif isinstance(result, list | tuple):
            for index, part in enumerate(result):
                self._define_result(part, operator.getitem, [node, index])

    def _record_write(self, tensor: Tensor, value: Value) -> None:
        if self.failure_reason:
            return
        if (storage := self._storages.get(get_storage_id(tensor))) is None:
            background = None
            if not covers_storage(tensor):
                background = self._capture_constant(view_whole_storage(tensor).clone(), is_new=True)
            storage = self._storages[get_storage_id(tensor)] = TracedStorage(tensor, background)
        storage.write_region(get_region(tensor), value)
        if storage.comparison_count > MAX_COMPARISON_COUNT:
            self.abort_trace("the closure fills a tensor slice by slice (torch.stack is fast)")

    def _get_value(self, tensor: Tensor) -> Value:
        if (storage := self._storages.get(get_storage_id(tensor))) is None:
            return self._capture_constant(tensor)
        return storage.read_region(get_region(tensor))

    def _capture_arguments(self, arguments: Any) -> list[Any]:
        return [
            self._get_value(argument)
            if isinstance(argument, Tensor)
            else self._capture_arguments(argument)
            if isinstance(argument, list | tuple)
            else argument
            for argument in arguments
        ]

    def _create_input(self, value: Any) -> Placeholder:
        placeholder = Placeholder(value)
        self._input_values[placeholder] = value
        return placeholder

    def _capture_constant(self, tensor: Tensor, is_new: bool = False) -> Placeholder:
        # An alias is safe from later changes to the tensor's shape.
        placeholder, storage = self._create_input(tensor.detach()), get_storage_id(tensor)
        if storage is not None:
            is_retained = is_new or storage in self.created_storages
            if is_retained and storage not in self._inputs_by_storage:
                self._add_retained_bytes(tensor.untyped_storage().nbytes())
            self._inputs_by_storage.setdefault(storage, []).append(placeholder)
        return placeholder

    def _preserve_inputs(self, written: list[Tensor]) -> None:
        """Copies the inputs that are about to be overwritten."""
        for tensor in written:
            for placeholder in self._inputs_by_storage.pop(get_storage_id(tensor), ()):
                if not self.failure_reason:
                    self._input_values[placeholder] = self._input_values[placeholder].clone()
                    self._add_retained_bytes(placeholder.nbytes)

    def _add_retained_bytes(self, byte_count: int) -> None:
        self.retained_bytes += byte_count
        if self.retained_bytes > self._memory_budget:
            self.abort_trace(f"the trace outgrew memory_budget ({self._memory_budget:,} bytes)")

    def build_trace(self, returned: Any) -> Trace:
        """The trace of a call that returned `returned`. Raises `TraceError`."""
        loss: Any
        if isinstance(returned, Tensor):
            loss = self._get_value(returned)
        else:  # `return loss.item()` returns the very object that was read
            reads = (read for read in self._scalar_reads if read.result is returned)
            loss = next((read.source for read in reads if type(returned) is float), None)
        if self.failure_reason:
            raise TraceError(self.failure_reason)
        origin = _skip_copies(loss)
        # A value gathered from writes has no sequence number, so every read counts as earlier.
        loss_number = getattr(origin, "sequence_number", 0) or self._operation_count + 1
        for escape in self._escapes:
            if escape.sequence_number < loss_number:
                raise TraceError(f"the closure {escape.result} before the loss is finished")
        late_reads, guards = [*self._escapes], {}
        for read in self._scalar_reads:
            is_early = read.sequence_number < loss_number
            if isinstance(read.result, bool):
                guards[read[1:]] = Node(functional.is_different, read[1:])
            elif is_early and isinstance(read.result, int):
                traced_value = self._create_input(torch.tensor(read.result, device="cpu"))
                guards[read[1:]] = Node(functional.is_different, [read.source, traced_value])
            elif is_early:
                raise TraceError(
                    "the closure turns a value that depends on the weights into a Python number "
                    "before the loss is finished"
                )
            else:
                late_reads.append(read)
        if not isinstance(loss, Node):
            raise TraceError("no tensor operation leads from the parameters to the loss")
        graph = Graph(self._parameter_nodes, loss, [*guards.values(), *self._guards])
        may_branch = any(_skip_copies(read.source) is not origin for read in late_reads)
        return create_trace(graph, self._params, self._input_values, may_branch)


def _shape_depends_on_values(name: str, arguments: list[Any]) -> bool:
    if name == "index":
        masks = (torch.bool, torch.uint8)
        return any(isinstance(index, Node) and index.dtype in masks for index in arguments[1])
    if name == "masked_select":
        return isinstance(arguments[1], Node)
    return not name.startswith(("_ctc_loss", "linalg_lstsq"))


def _skip_copies(value: Any) -> Any:
    """The node that `value` is a copy of. Frameworks copy the loss and divide it by one."""
    while isinstance(value, Node) and value.target is not None and len(value.inputs) == 1:
        name, (source,) = get_op_name(value.target), value.inputs
        is_scaled = name in ("div", "mul") and type(value.args[1]) in (int, float)
        is_copy = name in ("clone", "_to_copy") and value.dtype == source.dtype
        if not (is_copy or (is_scaled and value.args[1] == 1)):
            break
        value = source
    return value
