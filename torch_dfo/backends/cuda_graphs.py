"""Captures a sequence of launches on static buffers in a CUDA graph, which one call replays."""

import contextlib
import functools
import gc
import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.diagnostics import get_first_line
from ..core.parameters import ParameterVector
from ..core.torch_compat import copy_tensors, get_op_name
from ..passes.liveness import estimate_peak_bytes
from ..tracing.functionalization import call_with_random_state, call_with_shape, run_assertion
from ..tracing.graph import Graph, Node
from .replay import REPLAY_ERRORS

Function = Callable[[Sequence[Any]], Tensor]

_MAX_BUFFER_SET_COUNT = 16
_HOST_TARGETS = {call_with_random_state, call_with_shape, run_assertion}
# They read a size or a status on the host. A capture that fails is costly, so these are not tried.
_SYNCHRONIZING_OPS = re.compile(
    "_?linalg_(?!vector_norm|cross)|_?ctc_loss|_?unique|masked_s|nonzero|repeat_interleave|histc"
)


class CaptureError(Exception):
    """The function still runs without a CUDA graph."""


class StaticBufferCache:
    """A plan's static buffers and CUDA graphs. They end with the plan, or are evicted."""

    def __init__(self) -> None:
        self._entries = weakref.WeakKeyDictionary[Any, tuple[Any, Any, int]]()
        self._lock = threading.RLock()

    def get_buffers[Buffers](
        self, owner: Any, key: Any, create: Callable[[], Buffers], size: int, memory_budget: int
    ) -> Buffers:
        """`size` estimates their bytes. They must not reference `owner`."""
        with self._lock:
            entry = self._entries.pop(owner, None)
            while self._entries and (
                len(self._entries) >= _MAX_BUFFER_SET_COUNT
                or size + sum(other[2] for other in self._entries.values()) > memory_budget
            ):
                del self._entries[next(iter(self._entries))]
            if entry is None or entry[0] != key:
                with torch.inference_mode(False):  # later steps may run outside inference mode
                    entry = key, create(), size
            self._entries[owner] = entry
            return entry[1]


STATIC_BUFFERS = StaticBufferCache()


def is_dense_tensor(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor) and type(value.data) is Tensor
    return is_tensor and value.layout is torch.strided


def is_on_one_device(weights: ParameterVector, device_type: str) -> bool:
    is_on_device = (is_dense_tensor(p) and p.device == weights.device for p in weights.params)
    return weights.device.type == device_type and all(is_on_device)


def _needs_host(node: Node, device_type: str) -> bool:
    name, arguments = get_op_name(node.target), (*node.args, *node.kwargs.values())
    indices = node.args[1] if name in ("index", "index_put") else ()
    return bool(
        node.target in _HOST_TARGETS
        or _SYNCHRONIZING_OPS.match(name)
        or any(index and index.dtype in (torch.bool, torch.uint8) for index in indices)
        or any(a.type != device_type for a in arguments if isinstance(a, torch.device))
    )


def can_capture(graph: Graph, weights: ParameterVector, device_type: str) -> bool:
    """False if an operation needs the host, whose work a CUDA graph would not repeat."""
    return is_on_one_device(weights, device_type) and not any(
        _needs_host(node, device_type) for node in graph.nodes
    )


def select_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@functools.cache
def _get_capture_stream(device: torch.device, thread_id: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # reused, since cuBLAS keeps a workspace for each stream


def _record_launches[Result](function: Callable[[], Result], pool: Any) -> tuple[Any, Result]:
    graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    try:
        gc.disable()  # destroying another CUDA graph would invalidate the capture
        graph.capture_begin(pool, capture_error_mode="thread_local")
        return graph, function()
    finally:
        if was_collecting:
            gc.enable()
        if torch.cuda.is_current_stream_capturing():
            graph.capture_end()


def capture_function[Result](
    function: Callable[[], Result], device: torch.device, shared_with: Any = None
) -> tuple[Any, Result]:
    """Runs `function` once, then captures it. Returns the CUDA graph and its static result.

    The graph reuses the temporaries of the graph `shared_with`.
    """
    if device.type != "cuda":
        function()
        raise CaptureError("a CUDA graph needs a CUDA device")
    stream, current = (
        _get_capture_stream(device, threading.get_ident()),
        torch.cuda.current_stream(device),
    )
    stream.wait_stream(current)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            function()  # compiles kernels and allocates workspaces
            try:
                return _record_launches(function, shared_with and shared_with.pool())
            except RuntimeError as error:
                # Only a capture that ends takes torch's generator out of capture mode again.
                _record_launches(lambda: torch.zeros(1, device=device), None)
                first_line = get_first_line(error.__context__ or error)
                raise CaptureError(f"no CUDA graph could be captured: {first_line}") from error
    finally:
        current.wait_stream(stream)


class StaticInputs:
    """Copies of tensors at fixed addresses on `device`. A CUDA graph would freeze a CPU scalar."""

    def __init__(self, values: Sequence[Tensor], device: torch.device) -> None:
        self.tensors = [torch.empty_like(value, device=device) for value in values]

    def write(self, values: Sequence[Tensor]) -> None:
        pairs = defaultdict[torch.dtype, list[tuple[Tensor, Tensor]]](list)
        for tensor, value in zip(self.tensors, values, strict=True):
            if value.device == tensor.device:
                pairs[tensor.dtype].append((tensor, value))
            else:  # a copy from pageable memory is staged before the call returns
                tensor.copy_(value, non_blocking=not (value.is_cpu and value.is_pinned()))
        for group in pairs.values():  # one launch takes tensors of one dtype
            copy_tensors([tensor for tensor, _ in group], [value for _, value in group])


class StaticFunction:
    """A pure function that runs on static buffers, and from its third call on as a CUDA graph.

    Every call launches the same kernels, so a resumed run rounds alike.
    """

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self._device = arguments[0].device
        self._inputs = StaticInputs(arguments, self._device)
        self._captured: tuple[Any, Tensor] | None = None
        self._call_count = 0
        self.failure = ""  # why there is no CUDA graph

    def run(self, function: Function, arguments: Sequence[Tensor]) -> Tensor:
        """The result is valid until the next call."""
        self._inputs.write(arguments)
        self._call_count += 1
        if self._captured is not None and self._call_count > 3:
            self._captured[0].replay()
            return self._captured[1]
        run_eagerly = functools.partial(function, self._inputs.tensors)
        try:
            expected = run_eagerly()
        except REPLAY_ERRORS:
            expected = function(arguments)  # raises too, unless the error came from the copies
            self.failure = "an operation needs one of its inputs on the CPU"
            return expected
        if self._captured is not None:  # on other inputs than during the capture
            (graph, result), self._captured, self._call_count = self._captured, None, 3
            graph.replay()
            if torch.allclose(result, expected, rtol=1e-5, atol=0, equal_nan=True):
                self._captured = graph, result
            else:
                self.failure = "a CUDA graph disagreed with the launches that it captured"
        elif self._call_count == 2 and not self.failure:
            try:
                self._captured = capture_function(run_eagerly, self._device)
            except CaptureError as error:
                self.failure = str(error)
        return expected


class CapturedFunction:
    """A `StaticFunction` for arguments of the first call's shapes, while it fits `memory_budget`.

    Beyond that size, the launches cost little against the arithmetic.
    """

    def __init__(self, function: Function, graph: Graph, memory_budget: int) -> None:
        self._function, self._memory_budget = function, memory_budget
        self._peak_bytes = estimate_peak_bytes(graph)
        self._first_shape: torch.Size | None = None  # a population's last chunk may be smaller
        self.failure = ""

    def run(self, arguments: Sequence[Any], candidate_count: int) -> Tensor:
        """The result is valid until the next call."""
        if self._first_shape is None:
            self._first_shape = arguments[0].shape
        if arguments[0].shape != self._first_shape or not all(map(is_dense_tensor, arguments)):
            return self._function(arguments)
        size = 2 * candidate_count * self._peak_bytes + sum(x.nbytes for x in arguments)
        if 2 * size > self._memory_budget:
            return self._function(arguments)
        create = functools.partial(StaticFunction, arguments)
        static = STATIC_BUFFERS.get_buffers(self, None, create, size, self._memory_budget)
        result = static.run(self._function, arguments)
        self.failure = static.failure
        return result
