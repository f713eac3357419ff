"""torch's intra-op thread pool, through its stable C interface."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch


@functools.cache
def load_parallel_for() -> Any:
    """The C function `(begin, end, grain_size, function_address, context_address)`.

    A second thread pool would compete with torch's, whose threads spin after each operation.
    """
    library = next(Path(torch.__file__).parent.glob("lib/*torch_cpu.[sd]*"))
    function = ctypes.CDLL(str(library)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 5
    return function
