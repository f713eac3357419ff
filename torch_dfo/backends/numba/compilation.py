"""Compiles kernels, caches them on disk, and defines the structures that they take."""

import contextlib
import ctypes
import pickle
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import extending, types
from numba.core.caching import FunctionCache

# Kernels allocate nothing and raise nothing, which keeps calls between them cheap.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_INTERNAL: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel: Callable[[Any], Any] = numba.njit(**_INTERNAL)
inlined: Callable[[Any], Any] = numba.njit(forceinline=True, **_INTERNAL)
# numba's own annotation keeps the first argument, which callers do not pass.
intrinsic: Callable[[Any], Any] = extending.intrinsic


def add_name_suffix(function: Any, suffix: str) -> Any:
    """Cached code is linked by name, so functions from one factory need distinct names."""
    function.__qualname__ += f"_{suffix}"
    return function


def create_dispatcher(name: str, kernels: Sequence[Any]) -> Any:
    """A kernel that calls `kernels[its first argument]` with the other arguments."""
    # Generated as one function: numba recompiles all callees at each level of nesting.
    scope = {"__name__": __name__} | {f"kernel{i}": callee for i, callee in enumerate(kernels)}
    cases = (f"if index == {i}: return kernel{i}(*arguments)" for i in range(1, len(kernels)))
    lines = [f"def {name}(index, *arguments):", *cases, "return kernel0(*arguments)"]
    exec("\n    ".join(lines), scope)
    return inlined(scope[name])


def compile_entry_point(function: Callable[..., None], dtype: torch.dtype) -> Any:
    """Compiles a function of 64-bit integers or addresses, for C to call."""
    # numba would notice changes to the function's own file only.
    directories = (Path(__file__).parents[1] / name for name in ("numba", "mlp"))
    sources = b"".join(path.read_bytes() for d in directories for path in sorted(d.glob("*.py")))
    add_name_suffix(function, f"{dtype.itemsize}_{zlib.crc32(sources):08x}")
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    # numba raises RuntimeError if no cache directory is writable, and OSError if a write fails.
    with contextlib.suppress(RuntimeError, OSError):
        try:
            return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
        except (EOFError, pickle.UnpicklingError):  # a truncated cache file
            FunctionCache(function).flush()
            return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    return numba.cfunc(signature, **_OPTIONS)(function)


@intrinsic
def call_address(context: Any, address: Any, arguments: Any) -> Any:
    """Calls the C function at `address` with a tuple of 64-bit integers, pointers and structs."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), unpacked)

    return types.void(address, types.Tuple([*map(types.unliteral, arguments)])), lower


def define_struct(integer_names: str, float_names: str = "") -> tuple[Any, Any]:
    """A ctypes structure of 64-bit fields, and `get(address, index)` for kernels.

    An address in a field does not keep its memory alive.
    """
    fields: list[tuple[str, Any]] = [(name, ctypes.c_int64) for name in integer_names.split()]
    fields += [(name, ctypes.c_double) for name in float_names.split()]
    structure = type("Struct", (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    record, size = numba.from_dtype(np.dtype(fields, align=True)), ctypes.sizeof(structure)

    @intrinsic
    def get_element(context: Any, address: Any, index: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            start = builder.add(values[0], builder.mul(values[1], values[1].type(size)))
            return builder.inttoptr(start, context.get_value_type(record))

        return record(types.int64, types.int64), lower

    return structure, get_element


def create_dtype_token(dtype: torch.dtype) -> Any:
    """A zero from whose type the kernels take their precision."""
    return np.float32(0) if dtype is torch.float32 else np.float64(0)
