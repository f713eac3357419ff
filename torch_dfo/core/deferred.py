"""Values that are copied from a CUDA device without waiting, and read after a later wait.

A stream runs in order. So once a step has waited for its candidates' losses, every copy that
was started before has finished, and reading it costs no further synchronization.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .parameters import FloatArray, copy_to_host


class Deferred[T]:
    """A checkpoint, a pickle or a copy has the value itself."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute

    def get_value(self) -> T:
        value = self._compute()
        self._compute = lambda: value  # releases the buffer
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return get_value, (self.get_value(),)


def get_value[T](value: T | Deferred[T]) -> T:
    return value.get_value() if isinstance(value, Deferred) else value


def map_value[T, R](function: Callable[[T], R], value: T | Deferred[T]) -> R | Deferred[R]:
    if isinstance(value, Deferred):
        return Deferred(lambda: function(value.get_value()))
    return function(value)


def is_asynchronous(device: torch.device) -> bool:
    return device.type == "cuda"


def _start_copy(values: Tensor) -> tuple[Tensor, Any]:
    """A pinned buffer, and the event after which it holds `values`."""
    buffer = values.to("cpu", non_blocking=True)
    return buffer, torch.cuda.current_stream(values.device).record_event()


def fetch_array(values: Tensor) -> FloatArray | Deferred[FloatArray]:
    if not is_asynchronous(values.device):
        return copy_to_host(values)
    buffer, event = _start_copy(values.detach())

    def wait_for_copy() -> FloatArray:
        event.synchronize()
        return copy_to_host(buffer)

    return Deferred(wait_for_copy)


def fetch_scalar(value: Tensor) -> float | Deferred[float]:
    return map_value(float, fetch_array(value))
