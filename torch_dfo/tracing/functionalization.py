"""Pure replacements for operations that write, draw random numbers or depend on memory layout."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_compat import (
    BATCH_NORMS,
    OpOverload,
    find_out_of_place_op,
    get_op_name,
    get_schema,
    is_batched,
    iterate_tensors,
)
from .side_effects import StateAccessor

aten = torch.ops.aten
Operation = Callable[..., Any]

# Their results do not depend on the values of their first argument.
_SHAPE_ONLY_OPS = {
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")),
    *("fill_", "zero_", "copy_", "normal_", "uniform_", "bernoulli_", "exponential_"),
    *("cauchy_", "geometric_", "log_normal_", "random_"),
    *("is_same_size", "is_pinned", "record_stream", "_has_same_storage_numel"),
}


@functools.cache
def ignores_first_argument(op: OpOverload) -> bool:
    return op.namespace == "prim" or get_op_name(op) in _SHAPE_ONLY_OPS


def may_change_dtype(name: str, arguments: list[Any], dtype: torch.dtype) -> bool:
    """Whether the pure form of an in-place operation can give another dtype than `dtype`."""
    compares = name.startswith(("eq_", "ne_", "lt_", "le_", "gt_", "ge_", "logical_", "cum"))
    return compares or any(getattr(value, "dtype", dtype) != dtype for value in arguments)


def broadcast_source(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, source: Tensor
) -> Tensor:
    """The result of `copy_` or `fill_`."""
    return source.to(device, dtype).expand(shape)


def apply_dropout_mask(values: Tensor, mask: Tensor, keep_probability: float) -> Tensor:
    return values * mask * (1 / keep_probability if keep_probability else 0.0)


def roll_tensor(values: Tensor, *settings: Any) -> Tensor:
    """`torch.roll`, which under vmap would roll a scalar across the candidates."""
    return aten.roll.default(values, *settings) if values.ndim else values.clone()


def apply_prelu(values: Tensor, slopes: Tensor) -> Tensor:
    """PReLU, whose kernel warns under vmap if only `slopes` is batched."""
    return torch.where(values > 0, values, slopes * values)


_VMAP_SAFE_FORMS: dict[OpOverload, Operation] = {
    aten.roll.default: roll_tensor,
    aten._prelu_kernel.default: apply_prelu,
}


def is_different(value: Tensor, traced_value: Any) -> Tensor:
    return (value != traced_value).reshape(())


def are_all_equal(first: Tensor, second: Tensor) -> Tensor:
    return (first == second).all() if first.shape == second.shape else first.new_zeros(()).bool()


def run_assertion(check: Operation, /, *args: Any, **kwargs: Any) -> Tensor:
    """Runs the assertion op `check` and returns a False guard. Its exception propagates."""
    check(*args, **kwargs)
    return torch.zeros((), dtype=torch.bool)


def call_with_shape(op: Operation, shape: tuple[int, ...], /, *args: Any, **kwargs: Any) -> Tensor:
    """Raises if the result's shape is not `shape`, which later operations may have as literals."""
    result = op(*args, **kwargs)
    if result.shape != shape:
        raise RuntimeError(f"{op} returned shape {tuple(result.shape)}, not {shape}")
    return result


def call_with_random_state(
    op: Operation, random_state: tuple[StateAccessor, Any], /, *args: Any, **kwargs: Any
) -> Any:
    if any(map(is_batched, iterate_tensors((*args, *kwargs.values())))):
        # For some operators vmap would loop, and give each candidate other draws.
        raise RuntimeError(f"the random operator {op} must draw alike for all candidates")
    generator, traced_state = random_state
    current_state = generator.get()
    try:
        generator.set(traced_state)
        return op(*args, **kwargs)
    finally:
        generator.set(current_state)


def _wrap_with_copy(op: OpOverload) -> Operation:
    ((position, name),) = get_schema(op).written_arguments

    def call_on_copy(*args: Any, **kwargs: Any) -> Tensor:
        if position < len(args):
            return op(*args[:position], args[position].clone(), *args[position + 1 :], **kwargs)
        return op(*args, **kwargs | {name: kwargs[name].clone()})

    return call_on_copy


def _wrap_with_contiguous(op: OpOverload) -> Operation:
    def call_on_contiguous(*args: Any, **kwargs: Any) -> Any:
        return op(*(a.contiguous() if isinstance(a, Tensor) else a for a in args), **kwargs)

    call_on_contiguous.__name__ = get_op_name(op)
    return call_on_contiguous


@functools.cache  # also makes each wrapper one object, as a graph key needs
def functionalize_op(op: OpOverload) -> Operation | None:
    """An operation with the same results that writes nothing, if there is one."""
    name, schema = get_op_name(op), get_schema(op)
    if op.namespace != "aten":
        return None  # it may communicate, or run any Python
    if name in ("as_strided_copy", "as_strided_scatter", "_reshape_alias_copy"):
        return None  # they take storage addresses, which a replay does not keep
    if op in (aten.view.default, aten._unsafe_view.default):
        return aten.reshape.default  # a replay's strides need not be the trace's
    if op in _VMAP_SAFE_FORMS:
        return _VMAP_SAFE_FORMS[op]
    if op in BATCH_NORMS:
        return aten.native_batch_norm.default
    if any(kind in name for kind in ("rnn", "group_norm", "_attention_for_cpu")):
        return _wrap_with_contiguous(op)  # their callers guarantee that layout
    if torch.Tag.inplace_view in op.tags:
        return find_out_of_place_op(op)
    if not schema.written_arguments:
        return op
    if not schema.returns_written_argument:
        return None
    return find_out_of_place_op(op) or _wrap_with_copy(op)
