"""The forms in which an algorithm submits candidates, and in which it receives their losses."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .parameters import FloatArray, IndexArray, copy_to_device
from .schema import Factor, PopulationMatrix, Vector


@dataclass(frozen=True)
class DenseCandidates:
    """Whole weight vectors."""

    vectors: PopulationMatrix

    def __len__(self) -> int:
        return self.vectors.shape[0]

    def __getitem__(self, rows: slice) -> "DenseCandidates":
        return DenseCandidates(self.vectors[rows])


@dataclass(frozen=True)
class RankOneCandidates:
    """A center plus, in each parameter, the outer product of two vectors.

    A parameter counts as the matrix of `get_matrix_shape`. The candidates then share the
    center's matrix products, and none is stored whole.
    """

    center: Vector
    left: list[Factor]  # per parameter, [candidates, rows]
    right: list[Factor]  # per parameter, [candidates, columns]

    def __len__(self) -> int:
        return self.left[0].shape[0]

    def __getitem__(self, rows: slice) -> "RankOneCandidates":
        left, right = ([factor[rows] for factor in side] for side in (self.left, self.right))
        return RankOneCandidates(self.center, left, right)

    def compute_offsets(self, parameter_index: int) -> Tensor:
        """What is added to one parameter, `[candidates, its weights]`."""
        left, right = self.left[parameter_index], self.right[parameter_index]
        return (left[:, :, None] * right[:, None, :]).flatten(1)

    @property
    def vectors(self) -> Tensor:
        """The dense form, `[candidates, weights]`."""
        return torch.cat([*map(self.compute_offsets, range(len(self.left)))], 1).add_(self.center)


Candidates = DenseCandidates | RankOneCandidates


def get_candidate_vector(candidates: Candidates, index: int) -> Tensor:
    return candidates[index : index + 1].vectors[0]


def compute_norms(
    candidates: Candidates, sizes: list[int], factors: list[float], power: int
) -> Tensor:
    """Each candidate's sum of `factor * abs(weight) ** power`, with one factor per parameter."""
    if isinstance(candidates, DenseCandidates):
        parts = zip(candidates.vectors.split(sizes, 1), factors, strict=True)
        norms = (factor * part.norm(power, 1) ** power for part, factor in parts if factor)
        return sum(norms, candidates.vectors.new_zeros(len(candidates)))
    if power != 2:
        rows = (DenseCandidates(candidates[i : i + 1].vectors) for i in range(len(candidates)))
        return torch.cat([compute_norms(row, sizes, factors, power) for row in rows])
    total = candidates.center.new_zeros(len(candidates))
    terms = factors, candidates.center.split(sizes), candidates.left, candidates.right
    for factor, center, left, right in zip(*terms, strict=True):
        if factor:
            # |c + l r'|^2 = |c|^2 + (2 l'c + |l|^2 r') r
            lengths = left.square().sum(1, keepdim=True)
            inner = torch.addmm(right * lengths, left, center.view(left.shape[1], -1), alpha=2)
            total.add_((inner * right).sum(1) + center @ center, alpha=factor)
    return total


def get_matrix_shape(param: Tensor) -> tuple[int, int]:
    """The first dimension by all the others; a vector or a scalar is one column."""
    row_count = param.shape[0] if param.ndim else 1
    return row_count, param.numel() // row_count


class Evaluation(NamedTuple):
    """A backend's losses, on the host."""

    losses: FloatArray  # [candidates]
    #: True where only the closure can give the loss: a guard failed, or the replay raised.
    guard_failed: NDArray[np.bool_] | None = None

    def compute_changes(self) -> list[float | None]:
        """Each later loss minus the first; None where either is unknown."""
        first, *others = self.losses.tolist()
        failed = [False] * len(self.losses) if self.guard_failed is None else self.guard_failed
        return [
            None if failed[0] or failed[i] else loss - first for i, loss in enumerate(others, 1)
        ]


class CoordinateTrials(NamedTuple):
    """Values to try for single weights, in order.

    A visit accepts the first value for which `sign * change of loss + cost` is negative.
    """

    indices: IndexArray  # [visits], all different
    values: Tensor  # [visits, trials]
    costs: Tensor  # [visits, trials]; infinite for a value to skip
    sign: float

    def apply_choices(self, start: Tensor, choices: IndexArray) -> Tensor:
        """`start` with the chosen values."""
        accepted = np.flatnonzero(choices < self.values.shape[1])
        table = np.stack([self.indices[accepted], accepted, choices[accepted]])
        indices, visits, trials = copy_to_device(table, start.device)
        return start.index_put((indices,), self.values[visits, trials])


class CoordinateResult(NamedTuple):
    choices: IndexArray  # [visits]; the trial count where no value was accepted
    loss: float  # after the last visit
    varied: bool  # whether any trial changed the loss
    closure_count: int = 0  # trials that the closure evaluated
    replay_count: int = 0  # trials that the incremental backend evaluated
