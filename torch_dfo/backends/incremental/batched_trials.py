"""On a very small graph, one batched replay of all of a visit's trials is the cheapest."""

import torch
from torch import Tensor

from ...core.candidates import DenseCandidates
from ..base import BoundPlan


class BatchedTrials:
    def __init__(self, plan: BoundPlan, start: Tensor, trial_count: int) -> None:
        # Row 0 keeps the current weights, so that both losses of a difference are rounded alike.
        self._plan, self._rows = plan, start.repeat(1 + trial_count, 1)
        self._column = self._rows[:, 0]  # of the weight being visited

    def compute_loss_changes(
        self, index: int, values: list[Tensor], needs_all: bool
    ) -> list[float | None]:
        self._column = self._rows[:, index]
        current = self._column[0].clone()
        padding = [current] * (self._rows.shape[0] - 1 - len(values))
        self._column.copy_(torch.stack([current, *values, *padding]))
        evaluation = self._plan.evaluate_candidates(DenseCandidates(self._rows))
        self._column.fill_(current)
        return evaluation.compute_changes()[: len(values)]

    def accept_trial(self, value: Tensor) -> None:
        self._column.fill_(value)
