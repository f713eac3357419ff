"""Rejects options whose allocations cannot fit in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from itertools import pairwise

import psutil
import torch

from torch_dfo.studies.settings import StudyError


def count_parameters(layer_sizes: Sequence[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(layer_sizes))


def format_option(flag: str, values: Sequence[object]) -> str:
    return " ".join(map(str, [flag, *values]))


def check_memory(required_bytes: int, options: str, device: str = "cpu") -> None:
    """Raise a StudyError that names `options` if `device` has less than `required_bytes`."""
    total_bytes = psutil.virtual_memory().total
    if torch.device(device).type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
    if required_bytes > total_bytes:
        raise StudyError(
            f"{options} needs about {Decimal(required_bytes) / 2**30:,.1f} GiB of memory, and "
            f"{device} has {total_bytes / 2**30:,.1f} GiB"
        )


@contextmanager
def explain_allocation_failure(options: str) -> Iterator[None]:
    """Name `options` if an allocation fails, as it can under a limit that `check_memory` omits."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        is_out_of_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_out_of_memory and "DefaultCPUAllocator" not in str(error):
            raise
        raise StudyError(f"out of memory with {options}") from error
