"""Turns a function that runs under `vmap` into a flat sequence of batched operations."""

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.diagnostics import get_first_line
from ..core.torch_compat import compile_with_inductor
from ..passes.fuse_comparisons import fuse_comparisons
from ..tracing.graph import TraceError
from ..tracing.tracer import Tracer
from .replay import Replay


def _copy_with_strides(tensor: Tensor) -> Tensor:
    """A copy in a storage of its own. Batching rules choose their operations by strides."""
    last_offset = sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    memory = tensor.as_strided((last_offset + 1 if tensor.numel() else 0,), (1,)).clone()
    return memory.as_strided(tensor.shape, tensor.stride())


def flatten_function(
    function: Callable[..., Tensor], arguments: Sequence[Tensor]
) -> Callable[..., Tensor]:
    """`function` without vmap's dispatch cost, for arguments of the same shapes and strides.

    It uses `Tracer`, since `make_fx` patches `nn.Module` in the whole process while it runs.
    """
    if any(a.layout is not torch.strided or a.is_conj() or a.is_neg() for a in arguments):
        return function
    copies = [*map(_copy_with_strides, arguments)]
    with Tracer(copies, sys.maxsize) as tracer:
        outputs = function(*copies)
    try:
        trace = tracer.build_trace(outputs)
    except TraceError:
        return function
    if trace.graph.guards or any(argument.is_complex() for argument in arguments):
        return function
    replay = Replay.from_graph(fuse_comparisons(trace.graph))
    return lambda *values: replay.run(*values, *trace.inputs)[0]


def compile_function(
    function: Callable[..., Tensor], arguments: Sequence[Tensor]
) -> Callable[..., Tensor]:
    # Copies, or the compiler would merge two arguments that happen to be one tensor.
    copies = [*map(_copy_with_strides, arguments)]
    try:
        return compile_with_inductor(function, copies)
    except RuntimeError as error:  # as a replay error, it would be retried at every step
        first_line = get_first_line(error)
        raise ValueError(f'evaluate="compile" failed; use "auto" instead: {first_line}') from error
