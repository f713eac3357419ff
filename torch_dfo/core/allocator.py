"""Returns freed memory to the operating system."""

import ctypes
import functools
import sys
from typing import Any

import torch


@functools.cache
def _load_malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory(device: torch.device) -> None:
    """Call it between forward passes. It acts only on a CPU, and with glibc.

    glibc keeps freed blocks of up to 32 MiB, and often cannot reuse one for an aligned block of
    the same size. Resident memory would grow to several times that of one pass's activations.
    """
    if device.type == "cpu" and (malloc_trim := _load_malloc_trim()) is not None:
        malloc_trim(0)
