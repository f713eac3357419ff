"""Random rank-one changes of every parameter, with a variance of one for each weight."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.candidates import RankOneCandidates, get_matrix_shape
from ..core.parameters import IndexArray, ParameterVector, copy_to_device
from ..core.schema import Factor
from . import noise

# A loss sees a sum over more weights as Gaussian anyway, and signs are far cheaper to draw.
_MAX_GAUSSIAN_LENGTH = 256


class _TableLayout(NamedTuple):
    """For a table with the columns of all left factors, and then those of all right factors."""

    sizes: tuple[int, ...]  # of the factors
    # For each column:
    owners: IndexArray  # the index of its parameter
    is_gaussian: np.ndarray
    is_constant: np.ndarray


@functools.lru_cache(maxsize=8)
def _compute_layout(shapes: tuple[tuple[int, int], ...]) -> _TableLayout:
    lengths = np.array(shapes).T  # [side, parameter]
    is_longer = np.array([lengths[0] >= lengths[1], lengths[0] < lengths[1]])
    is_gaussian = is_longer & (lengths <= _MAX_GAUSSIAN_LENGTH)
    tables = np.indices(lengths.shape)[1], is_gaussian, ~is_longer & (lengths == 1)
    sizes = tuple(lengths.flatten().tolist())
    return _TableLayout(sizes, *(table.repeat(sizes) for table in tables))


def _get_layout(weights: ParameterVector) -> _TableLayout:
    return _compute_layout(tuple(map(get_matrix_shape, weights.params)))


class Perturbations(NamedTuple):
    """The first one is zero, so that the center is a candidate."""

    table: Factor  # one table, since a step's cost on a small model is its number of operations

    def create_candidates(
        self, weights: ParameterVector, center: Tensor, scales: Sequence[float]
    ) -> RankOneCandidates:
        """`scales` has the size of the changes in each parameter."""
        layout, count = _get_layout(weights), len(scales)
        column_scales = np.ones(len(layout.owners))
        left_size = sum(layout.sizes[:count])
        column_scales[:left_size] = np.array(scales)[layout.owners[:left_size]]
        factors = (self.table * weights.create_tensor(column_scales)).split_with_sizes(
            layout.sizes, 1
        )
        return RankOneCandidates(center, [*factors[:count]], [*factors[count:]])


def get_factor_sizes(weights: ParameterVector) -> tuple[int, ...]:
    return _get_layout(weights).sizes


def compute_weighted_sum(sizes: tuple[int, ...], table: Tensor, coefficients: Tensor) -> Tensor:
    """A flat vector, from one matrix product per parameter. `sizes` are the factors'."""
    count = len(sizes) // 2
    left = (table.t() * coefficients).split_with_sizes(sizes)[:count]
    right = table.split_with_sizes(sizes, 1)[count:]
    return torch.cat([product.view(-1) for product in map(torch.mm, left, right)])


def _draw_signs(rng: np.random.Generator, count: int, length: int) -> np.ndarray:
    packed = np.frombuffer(rng.bytes(count * length // 8 + 1), np.uint8)
    bits = np.unpackbits(packed, count=count * length).view(np.int8)
    return (2 * bits - 1).astype(np.float32).reshape(count, length)


def draw_factors(
    shape: tuple[int, int], count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The left and the right factors of `count` perturbations of a matrix."""
    if max(shape) > _MAX_GAUSSIAN_LENGTH:
        longer = _draw_signs(rng, count, max(shape))
    else:
        longer = rng.standard_normal((count, max(shape)), np.float32)
    if min(shape) > 1:  # a product of two Gaussians would make a few candidates far too large
        shorter = _draw_signs(rng, count, min(shape))
    else:
        shorter = np.ones((count, 1), np.float32)
    return (longer, shorter) if shape[0] >= shape[1] else (shorter, longer)


def draw_perturbations(
    weights: ParameterVector, count: int, rng: np.random.Generator
) -> Perturbations:
    if weights.device.type != "cuda":
        left, right = zip(
            *(draw_factors(s, count, rng) for s in map(get_matrix_shape, weights.params)),
            strict=True,
        )
        array = np.concatenate(left + right, 1)
        array[0] = 0
        return Perturbations(weights.create_tensor(array))
    layout, generator = _get_layout(weights), noise.create_device_generator(weights, rng)
    is_gaussian, is_constant = copy_to_device(np.array(layout[2:]), weights.device)
    table = torch.randn(
        count, len(layout.owners), generator=generator, dtype=weights.dtype, device=weights.device
    )
    table = torch.where(is_gaussian, table, table.sign()).masked_fill_(is_constant, 1.0)
    table[0].zero_()
    return Perturbations(table)
