"""Operator schemas and tensor storages."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor

aten = torch.ops.aten

# All take (input, weight, bias, running_mean, running_var, training, momentum, eps).
BATCH_NORMS = {
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
    aten.miopen_batch_norm.default,
    aten._native_batch_norm_legit.default,
}
# Operators with running statistics update them, often undeclared, unless their name says otherwise.
_RUNNING_STATISTICS = ("running_mean", "running_var")
_READ_ONLY_VARIANTS = ("backward", "functional", "no_training", "no_update")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These parse their arguments in a third of the time that `torch.ops` takes.
_PYTHON_BINDINGS = {
    **{getattr(aten, n).Tensor: getattr(torch, n) for n in ("add", "sub", "mul", "div")},
    **{
        getattr(aten, name).default: getattr(torch, name)
        for name in ("addmm", "bmm", "mm", "permute", "relu", "reshape", "sigmoid", "t", "tanh")
    },
    aten.transpose.int: torch.transpose,
    aten.unsqueeze.default: torch.unsqueeze,
}

copy_tensors: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_
is_batched: Callable[[Tensor], bool] = torch._C._functorch.is_batchedtensor


def iterate_tensors(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`, and in their nested lists and tuples."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += iterate_tensors(value)
    return tensors


def get_storage_id(tensor: Tensor) -> int | None:
    """Equal for all aliases of a tensor. Sparse and other opaque layouts have none."""
    return torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else None  # type: ignore[attr-defined]


def is_plain_tensor(tensor: Tensor) -> bool:
    """False for a nested tensor, and for a subclass that implements operators itself."""
    overrides_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not tensor.is_nested and (not overrides_dispatch or isinstance(tensor, FakeTensor))


def get_op_name(op: Any) -> str:
    """`"add"` for `aten.add.Tensor`; a Python function's own name."""
    return getattr(op, "_opname", None) or op.__name__


class Schema(NamedTuple):
    written_arguments: tuple[tuple[int, str], ...]  # the position and the name of each
    returns_alias: bool  # whether a result shares memory with an argument
    returns_written_argument: bool  # and writes and returns nothing else
    is_composite: bool  # whether it is made of other operations
    is_random: bool
    has_dynamic_shape: bool
    dropout_argument: tuple[int, str] | None  # of attention or an RNN, whose draws it scales


def _find_written_arguments(op: OpOverload) -> tuple[tuple[int, str], ...]:
    arguments = [*enumerate(op._schema.arguments)]
    if torch.Tag.inplace_view in op.tags:
        return ()  # only shapes and strides change
    if declared := [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]:
        return tuple(declared)
    if op.namespace != "aten" and op._opname.endswith("_"):  # such as c10d's collectives
        return tuple((i, a.name) for i, a in arguments if "Tensor" in str(a.type))
    if any(variant in op._opname for variant in _READ_ONLY_VARIANTS):
        return ()
    return tuple((i, a.name) for i, a in arguments if a.name in _RUNNING_STATISTICS)


@functools.cache
def get_schema(op: OpOverload) -> Schema:
    name, written, results = op.name(), _find_written_arguments(op), op._schema.returns
    arguments = enumerate(op._schema.arguments)
    returns_alias = any(result.alias_info for result in results)
    return Schema(
        written,
        returns_alias or "unsafe" in name,
        returns_alias and len(written) == len(results) == 1,
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE),
        torch.Tag.nondeterministic_seeded in op.tags,
        torch.Tag.dynamic_output_shape in op.tags,
        next(((i, a.name) for i, a in arguments if a.name in ("dropout_p", "dropout")), None),
    )


def draws_random_numbers(op: OpOverload, args: Sequence[Any], kwargs: Any) -> bool:
    schema = get_schema(op)
    if not schema.is_random or schema.dropout_argument is None:
        return schema.is_random
    position, name = schema.dropout_argument
    return bool(args[position] if position < len(args) else kwargs.get(name))


def find_written_tensors(op: OpOverload, args: Sequence[Any], kwargs: Any) -> list[Tensor]:
    if op in BATCH_NORMS and not args[5]:
        return []
    written = get_schema(op).written_arguments
    return iterate_tensors(args[i] if i < len(args) else kwargs.get(name) for i, name in written)


def decompose_op(op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
    """Runs a composite operator's implementation, so that a mode receives its parts."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def find_out_of_place_op(op: OpOverload) -> Callable[..., Any] | None:
    """`add.Tensor` for `add_.Tensor` and for `add.out`, found by its arguments."""
    packet = getattr(aten, op._opname.removesuffix("_"), None)
    output_names = {a.name for a in op._schema.arguments if a.is_out}
    expected = [(a.name, str(a.type)) for a in op._schema.arguments if not a.is_out]
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    matches = (
        o for o in overloads if [(a.name, str(a.type)) for a in o._schema.arguments] == expected
    )
    pure_op = next((match for match in matches if not match._schema.is_mutable), None)
    if pure_op is None or not output_names:
        return pure_op

    def call_without_out(*args: Any, **kwargs: Any) -> Any:
        return pure_op(*args, **{name: kwargs[name] for name in kwargs.keys() - output_names})

    return call_without_out


def find_python_binding(op: Any) -> Any:
    """The fastest way to call `op` with the arguments of its schema."""
    return _PYTHON_BINDINGS.get(op) or (op._op if isinstance(op, OpOverload) else op)


def compile_with_inductor(function: Callable[..., Tensor], arguments: list[Tensor]) -> Any:
    """`torch.compile`'s backend without its front end, which a step turns off."""
    from torch._inductor import compile as compile_graph  # slow to import
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda *values: (function(*values),), tracing_mode="fake")(*arguments)
    compiled: Any = compile_graph(graph, [*arguments])
    return lambda *values: compiled(*values)[0]
