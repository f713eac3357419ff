"""Which node a tensor stands for, when views of one storage are read and written."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .graph import Node, Placeholder, Value

#: Enough for a tensor that is written in about 140 slices.
MAX_COMPARISON_COUNT = 10_000


class Region(NamedTuple):
    """The elements of a storage that a tensor covers."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    def create_view(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.stride, self.offset)


def get_region(tensor: Tensor) -> Region:
    # Not `Region(...)`, whose constructor is Python code: this runs for every traced tensor.
    fields = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    return tuple.__new__(Region, fields)


@functools.lru_cache(maxsize=2 * MAX_COMPARISON_COUNT)
def _may_overlap(first: Region, second: Region) -> bool:
    if first.dtype != second.dtype:
        return True
    # NumPy answers from the addresses alone; these arrays are never read.
    strided = np.lib.stride_tricks.as_strided
    memory = strided(np.zeros(1, np.uint8), (max(first.offset, second.offset) + 1,), (1,))
    a, b = (strided(memory[r.offset :], r.shape, r.stride) for r in (first, second))
    return np.may_share_memory(a, b, max_work=1000)


def gather_region(
    result: Region, size: int, background: Tensor | None, regions: list[Region], parts: list[Tensor]
) -> Tensor:
    """Reads `result` from a storage of `size` elements, to which `parts` were written in order.

    It is one gather, so it holds under vmap and for any memory layout of the parts.
    """
    device = parts[0].device
    sources = [] if background is None else [background]
    source_size = size if sources else 0
    source_indices = torch.arange(size, device=device) * bool(sources)
    for region, part in zip(regions, parts, strict=True):
        part_indices = torch.arange(source_size, source_size + part.numel(), device=device)
        region.create_view(source_indices).copy_(part_indices.view(region.shape))
        sources.append(part.reshape(-1))
        source_size += part.numel()
    index = result.create_view(source_indices)
    return torch.cat(sources).index_select(0, index.reshape(-1)).reshape(index.shape)


class TracedStorage:
    """A storage that holds values which depend on a parameter."""

    def __init__(self, tensor: Tensor, background: Placeholder | None = None) -> None:
        storage = tensor.untyped_storage()
        self._weak_reference = StorageWeakRef(storage)  # prevents reuse of its id, not of its data
        self._size = storage.nbytes() // tensor.element_size()
        self._background = background  # the constant elements outside the written regions
        self.comparison_count = 0  # of regions; quadratic in the number of slices written
        self._writes: dict[Region, Value] = {}  # oldest first
        self.views: dict[Region, Value] = {}  # regions whose current value is known

    def write_region(self, region: Region, value: Value) -> None:
        if self.views:
            self.comparison_count += len(self.views)
            self.views = {r: v for r, v in self.views.items() if not _may_overlap(r, region)}
            self._writes.pop(region, None)
        self.views[region] = self._writes[region] = value

    def read_region(self, region: Region) -> Value:
        if (value := self.views.get(region)) is None:
            writes = {r: v for r, v in self._writes.items() if _may_overlap(r, region)}
            writes = writes or self._writes
            if any(written.dtype != region.dtype for written in writes):
                return Node(None, failure_reason="the closure reads a storage as another dtype")
            arguments = region, self._size, self._background, [*writes], [*writes.values()]
            value = self.views[region] = Node(gather_region, arguments, like=region)
        return value


def view_whole_storage(tensor: Tensor) -> Tensor:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((size,), (1,), 0)


def covers_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()
