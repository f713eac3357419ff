"""Draws on a CUDA device, where the host would need longer for them than the GPU for a step."""

import numpy as np
import torch
from torch import Tensor

from ..core.parameters import ParameterVector, copy_to_device


def create_device_generator(weights: ParameterVector, rng: np.random.Generator) -> torch.Generator:
    return torch.Generator(weights.device).manual_seed(int(rng.integers(2**63)))


def draw_permutation(weights: ParameterVector, count: int, rng: np.random.Generator) -> Tensor:
    if weights.device.type != "cuda":
        return copy_to_device(rng.permutation(count), weights.device)
    generator = create_device_generator(weights, rng)
    return torch.randperm(count, generator=generator, device=weights.device)


def fill_uniform(
    weights: ParameterVector, out: Tensor, radius: float, rng: np.random.Generator
) -> None:
    if weights.device.type == "cuda":
        out.uniform_(-radius, radius, generator=create_device_generator(weights, rng))
    else:
        out.copy_(weights.create_tensor((2 * rng.random(out.shape, np.float32) - 1) * radius))
