"""Candidates as low-rank offsets from the model's own weights, which are never copied."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .parameters import FloatArray, copy_to_device, copy_to_host

# Weights in a block: what fits a CPU's cache, and what hides a GPU's launch time.
_CPU_BLOCK_SIZE, _ACCELERATOR_BLOCK_SIZE = 2**17, 2**21
_FLOAT32_EXPONENT_MASK = 0x7F800000
# Rounding thresholds lie on a grid this fine, so that adding one to a float16 mantissa is exact.
_THRESHOLD_COUNT = 2**12


class Offset(NamedTuple):
    """`sum(coefficients[i] * outer(left[i], right[i]))`, in the shape of `get_matrix_shape`."""

    left: Tensor  # [directions, rows]
    right: Tensor  # [directions, columns]
    coefficients: Tensor  # [directions], in at least float32

    def transpose(self) -> "Offset":
        return Offset(self.right, self.left, self.coefficients)

    def add_to(self, weight: Tensor) -> Tensor:
        """A new tensor, in the dtype of the coefficients."""
        coefficients = self.coefficients.to(weight.device)
        left, right = self.left.to(coefficients), self.right.to(coefficients)
        return ((left.t() * coefficients) @ right).view(weight.shape).add_(weight)


@dataclass(frozen=True)
class LowRankCandidates:
    """Each is the model's weights plus a combination of the same rank-one directions."""

    left: list[Tensor]  # per parameter, [directions, rows]
    right: list[Tensor]  # per parameter, [directions, columns]
    coefficients: FloatArray  # [candidates, directions]

    def __len__(self) -> int:
        return len(self.coefficients)

    def __getitem__(self, rows: slice) -> "LowRankCandidates":
        """Keeps only the range of directions that these candidates use."""
        used = np.flatnonzero(self.coefficients[rows].any(0))
        kept = slice(used[0], used[-1] + 1) if len(used) else slice(1)
        left, right = ([factor[kept] for factor in side] for side in (self.left, self.right))
        return LowRankCandidates(left, right, self.coefficients[rows, kept])

    def copy_coefficients_to_device(self) -> Tensor:
        is_double = any(factor.dtype == torch.float64 for factor in self.left)
        values = self.coefficients.astype(np.float64 if is_double else np.float32)
        return copy_to_device(values, self.left[0].device)

    def get_offsets(self) -> list[Offset]:
        """The first candidate's offset in each parameter."""
        coefficients = self.copy_coefficients_to_device()[0]
        return [Offset(*pair, coefficients) for pair in zip(self.left, self.right, strict=True)]


class LayerInputs(NamedTuple):
    """What one closure call multiplied a weight matrix by."""

    dimension: int  # of the weight, along which the inputs run
    mean: Tensor  # [features]
    deviations: Tensor  # [samples, features]; random, with the inputs' covariance
    row_count: int  # the number of inputs that were sampled


class ParameterUse(NamedTuple):
    """How one closure call used a parameter."""

    depth: float  # the fraction of all parameters read whose first read came earlier
    inputs: LayerInputs | None = None
    row_mask: Tensor | None = None  # [rows]; if it only looked up rows, true for those
    #: Whether it is a matrix from which on all products have few rows, as after pooling.
    is_pooled: bool = False


def iterate_blocks(param: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Ranges of rows, each with a view of them, small enough for float32 temporaries."""
    matrix = param.detach() if param.ndim else param.detach()[None]
    block_size = _CPU_BLOCK_SIZE if param.is_cpu else _ACCELERATOR_BLOCK_SIZE
    row_count = max(block_size // math.prod(matrix.shape[1:]), 1)
    for start in range(0, len(matrix), row_count):
        yield (rows := slice(start, start + row_count)), matrix[rows]


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def compute_root_mean_squares(params: Sequence[Tensor]) -> FloatArray:
    norms = (torch.stack([_widen(b).norm() for _, b in iterate_blocks(p)]).norm() for p in params)
    stacked = torch.stack([norm.to(params[0].device) for norm in norms])
    return copy_to_host(stacked) / np.sqrt([param.numel() for param in params])


def compute_decay_terms(
    params: Sequence[Tensor], decays: Sequence[float], candidates: LowRankCandidates
) -> tuple[FloatArray, FloatArray]:
    """The gradient and the Hessian of `decay / 2 * weight ** 2`, in the coefficients."""
    count = candidates.coefficients.shape[1]
    terms = _widen(candidates.left[0]).new_zeros(1 + count, count)
    for param, decay, *factors in zip(
        params, decays, candidates.left, candidates.right, strict=True
    ):
        if decay:
            left, right = map(_widen, factors)
            product = sum(
                left[:, rows] @ _widen(b).reshape(len(b), -1) for rows, b in iterate_blocks(param)
            )
            terms[0].add_((right * product).sum(1).to(terms), alpha=decay)
            terms[1:].add_(((left @ left.t()) * (right @ right.t())).to(terms), alpha=decay)
    table = copy_to_host(terms)
    return table[0], table[1:]


def round_stochastically(values: Tensor, dtype: torch.dtype, thresholds: Tensor) -> Tensor:
    """Rounds float32 `values` in place to numbers of `dtype`, without bias.

    `thresholds` is uniform between 0 and 1.
    """
    info = torch.finfo(dtype)
    powers_of_two = (values.view(torch.int32) & _FLOAT32_EXPONENT_MASK).view(torch.float32)
    spacings = powers_of_two.clamp_(info.tiny, info.max).mul_(info.eps)
    return values.div_(spacings).add_(thresholds).floor_().mul_(spacings)


class LowRankUpdate:
    """Adds one candidate's offsets to the parameters in place, a block of rows at a time.

    Rounding to nearest would discard most of a step in half precision, so it is stochastic there.
    """

    def __init__(
        self, params: Sequence[Tensor], candidate: LowRankCandidates, rng: np.random.Generator
    ) -> None:
        self._blocks: list[tuple[Tensor, Offset, tuple[Tensor, Tensor] | None]] = []
        for param, offset in zip(params, candidate.get_offsets(), strict=True):
            row_count, draws = offset.left.shape[1], None
            if param.element_size() < 4:
                # One draw per row and one per column: their sums modulo 1 are independent in pairs.
                integers = rng.integers(_THRESHOLD_COUNT, size=row_count + offset.right.shape[1])
                draws = (integers.astype(np.float32) + 0.25) / _THRESHOLD_COUNT
                by_row, by_column = copy_to_device(draws, param.device).tensor_split([row_count])
            for rows, block in iterate_blocks(param):
                thresholds = None if draws is None else (by_row[rows, None], by_column)
                self._blocks.append((block, offset._replace(left=offset.left[:, rows]), thresholds))
        # The next block's index, and its new values once computed. One assignment changes both.
        self._progress: tuple[int, Tensor | None] = 0, None

    def write_remaining_blocks(self) -> None:
        """After an interrupt at any point, another call completes the update."""
        while (index := self._progress[0]) < len(self._blocks):
            block, offset, thresholds = self._blocks[index]
            if (values := self._progress[1]) is None:
                values = offset.add_to(block)
                if thresholds is not None:
                    uniform = torch.add(*thresholds).frac_().view(block.shape)
                    values = round_stochastically(values.float(), block.dtype, uniform)
                self._progress = index, values
            block.copy_(values)
            self._progress = index + 1, None
        torch.clear_autocast_cache()
