"""Runs an algorithm's update as one CUDA graph, in place of its many small launches."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import cuda_graphs

DEVICE_TYPE = "cuda"
# Copying larger arguments into static buffers takes the GPU longer than the launches take Python.
_MAX_ARGUMENT_BYTES = 32 * 2**20
_BYTES_PER_ARGUMENT_BYTE = 6  # the static inputs, the temporaries and the results


class CapturedUpdates:
    """For one step. The buffers last as long as `owner`."""

    def __init__(self, owner: Any, memory_budget: int) -> None:
        self._owner, self._memory_budget = owner, memory_budget
        self.failure = ""  # why there is no CUDA graph

    def run_update(
        self,
        function: Callable[..., Sequence[Tensor]],
        constants: tuple[Hashable, ...],
        *tensors: Tensor,
    ) -> Sequence[Tensor]:
        """As `StepContext.run_update`."""
        argument_bytes = sum(tensor.nbytes for tensor in tensors)
        size = _BYTES_PER_ARGUMENT_BYTE * argument_bytes
        is_small = argument_bytes <= _MAX_ARGUMENT_BYTES and 2 * size <= self._memory_budget
        if not (is_small and all(map(cuda_graphs.is_dense_tensor, tensors))):
            return function(*constants, *tensors)
        key = function, constants, [(t.shape, t.dtype, t.device) for t in tensors]
        static, shapes = cuda_graphs.STATIC_BUFFERS.get_buffers(
            self._owner,
            key,
            lambda: (cuda_graphs.StaticFunction(tensors), list[torch.Size]()),
            size,
            self._memory_budget,
        )

        def compute_flat_results(arguments: Sequence[Tensor]) -> Tensor:
            results = function(*constants, *arguments)
            shapes[:] = [result.shape for result in results]
            return torch.cat([result.flatten() for result in results])

        flat = static.run(compute_flat_results, tensors).clone()  # the state outlives the buffers
        self.failure = static.failure
        parts = flat.split_with_sizes([shape.numel() for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
