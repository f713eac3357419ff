"""The equation of motion of Wind Driven Optimization's air parcels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.parameters import FloatArray, ParameterVector, allocate_matrix, copy_to_device
from .noise import draw_permutation

MAX_SPEED = 0.3  # in half-widths of the box
# Parcels move in chunks of about this many weights. A CPU's stay in its cache, and a GPU's take
# longer than their launches.
_CPU_CHUNK_SIZE, _GPU_CHUNK_SIZE = 2**18, 2**24
# More weights than this are shuffled in blocks, since each single one would miss the cache.
_MAX_SINGLY_SHUFFLED, _BLOCK_SIZE = 2**16, 64


class Box(NamedTuple):
    """The paper's x is `(position - center) / half_width`."""

    center: Tensor
    half_width: Tensor


def compute_forces(ranks: FloatArray, coefficients: FloatArray) -> FloatArray:
    """From each parcel's (alpha, g, c, RT), the factors of u, u', x* - x and -x*.

    The paper's u <- (1 - alpha) u - g x + |1 - 1/i| RT (x* - x) + c u' / i, with -g x written as
    g (x* - x) - g x*, which saves a pass over the parcels.
    """
    friction, gravity, coriolis, pressure = coefficients.T
    attraction = abs(1 - 1 / ranks) * pressure + gravity
    return np.array([1 - friction, coriolis / ranks, attraction, gravity]).T


def draw_shuffle(
    weights: ParameterVector, count: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """The `order` and the `shifts` of `shuffle_velocities`, for `count` parcels."""
    size = weights.count
    block_count = size if size <= _MAX_SINGLY_SHUFFLED else size // _BLOCK_SIZE
    order = draw_permutation(weights, block_count, rng)
    return order, copy_to_device(rng.integers(size, size=count), weights.device)


def shuffle_velocities(velocities: Tensor, order: Tensor, shifts: Tensor) -> Tensor:
    """Each row in the random `order`, rotated by its own entry of `shifts`.

    Each parcel's order is new and uniform, at the cost of one shuffle for all. Rotation alone
    is cheaper still, but trains far worse. A shorter `order` is one of blocks of weights.
    """
    count, size = velocities.shape
    if order.shape[0] == size:
        parts = [velocities.gather(1, order.expand(count, -1))]
    else:
        blocks, rest = velocities.tensor_split([len(order) * _BLOCK_SIZE], 1)
        parts = [blocks.unflatten(1, (-1, _BLOCK_SIZE)).index_select(1, order).flatten(1), rest]
    starts = shifts + torch.arange(0, count * 2 * size, 2 * size, device=shifts.device)
    return torch.cat(parts * 2, 1).view(-1).unfold(0, size, 1).index_select(0, starts)


def compute_velocities(
    velocities: Tensor,
    shuffled: Tensor,
    positions: Tensor,
    best: Tensor,
    box: Box,
    forces: Tensor,
    out: Tensor,
) -> Tensor:
    """The new velocities. `shuffled` is u', the velocities of other dimensions."""
    inertia, coriolis, attraction, gravity = forces.chunk(4, 1)
    torch.sub(best, positions, out=out).mul_(attraction).addcmul_(gravity, box.center - best)
    out.div_(box.half_width).addcmul_(velocities, inertia).addcmul_(shuffled, coriolis)
    return out.clamp_(-MAX_SPEED, MAX_SPEED)


def iterate_chunks(parcels: Tensor) -> Iterator[slice]:
    count, weight_count = parcels.shape
    size = max((_CPU_CHUNK_SIZE if parcels.is_cpu else _GPU_CHUNK_SIZE) // weight_count, 1)
    return (slice(first, first + size) for first in range(0, count, size))


def move_parcels(
    positions: Tensor,
    velocities: Tensor,
    order: Tensor,
    shifts: Tensor,
    forces: Tensor,
    best: Tensor,
    center: Tensor,
    half_width: Tensor,
    step_scale: Tensor,
    low: Tensor,
    high: Tensor,
) -> tuple[Tensor, Tensor]:
    """The new positions, between `low` and `high`, and the new velocities."""
    moved, speeds = (allocate_matrix(len(positions), best) for _ in range(2))
    box = Box(center, half_width)
    for rows in iterate_chunks(positions):
        old, old_speeds = positions[rows], velocities[rows]
        shuffled = shuffle_velocities(old_speeds, order, shifts[rows])
        new = compute_velocities(old_speeds, shuffled, old, best, box, forces[rows], speeds[rows])
        torch.addcmul(old, new, step_scale, out=moved[rows]).clamp_(low, high)
    return moved, speeds
