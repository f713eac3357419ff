"""Collectives for several processes that take one step together."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .parameters import FloatArray, copy_to_host
from .torch_compat import resolve_process_group


def _choose_collective_device(group: Any, parameter_device: torch.device) -> torch.device:
    """The CPU if `group` has a backend for it, and otherwise an accelerator."""
    # Not `get_backend`, which is "undefined" if `init_process_group` named none.
    device_types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in device_types:
        return torch.device("cpu")
    is_supported = parameter_device.type in device_types
    return parameter_device if is_supported else torch.device(device_types[0])


class Communicator:
    """The ranks of a process group; with no group, a single process.

    Either each rank has its own data and the loss is their mean, or they split the candidates of
    one shared objective.
    """

    def __init__(self, group: Any, device: torch.device, split_population: bool = False) -> None:
        # A copied optimizer holds its group's name.
        self._group = group = resolve_process_group(group) if isinstance(group, str) else group
        self.size = 1 if group is None else dist.get_world_size(group)
        self.splits_population = split_population and self.size > 1
        self.splits_data = self.size > 1 and not split_population
        self._device = _choose_collective_device(group, device) if self.size > 1 else device

    def reduce_sum(self, values: FloatArray) -> FloatArray:
        if self.size == 1:
            return values
        total = torch.tensor(values, dtype=torch.float64, device=self._device)
        dist.all_reduce(total, group=self._group)
        return copy_to_host(total)

    def reduce_mean(self, value: float) -> float:
        return value if self.size == 1 else float(self.reduce_sum(np.array([value]))[0]) / self.size

    def reduce_any(self, flag: bool) -> bool:
        return self.reduce_mean(float(flag)) > 0

    def average_tensor(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self._device, copy=True)
        dist.all_reduce(total, group=self._group)
        return total.to(tensor.device) / self.size

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """The first rank's value, on every rank."""
        if self.size == 1:
            return tensor
        shared = tensor.to(self._device, copy=True)
        dist.broadcast(shared, group=self._group, group_src=0)
        return shared.to(tensor.device)

    def get_local_slice(self, candidate_count: int) -> slice:
        """The candidates that this rank evaluates."""
        if not self.splits_population:
            return slice(0, candidate_count)
        rank = dist.get_rank(self._group)
        return slice(candidate_count * rank // self.size, candidate_count * (rank + 1) // self.size)
