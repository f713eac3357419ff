"""The host's loop over a table of trials, which the closure and incremental backends share."""

import math
from collections.abc import Iterable
from typing import Protocol

import numpy as np
from torch import Tensor

from ..core.candidates import CoordinateResult, CoordinateTrials
from ..core.distributed import Communicator
from .base import SearchContext


class TrialEvaluator(Protocol):
    def compute_loss_changes(
        self, index: int, values: list[Tensor], needs_all: bool
    ) -> Iterable[float | None]:
        """For each value of the weight `index`; None where only the closure can tell."""

    def accept_trial(self, value: Tensor) -> None:
        """Gives this value to the weight of the last `compute_loss_changes`."""


def _average_changes(
    communicator: Communicator, changes: Iterable[float | None]
) -> list[float | None]:
    """One reduction for the whole visit. If any rank needs the closure, all call it."""
    table = np.array([(change or 0.0, change is None) for change in changes]).reshape(-1, 2)
    rows = communicator.reduce_sum(table).tolist()
    return [None if is_unknown else total / communicator.size for total, is_unknown in rows]


def search_on_host(
    trials: CoordinateTrials, context: SearchContext, evaluator: TrialEvaluator | None
) -> CoordinateResult:
    """Uses `evaluator` wherever it gives a change, and otherwise the closure."""
    loss, closure, communicator = context.loss, context.closure, context.communicator
    choices = np.full(len(trials.indices), trials.values.shape[1])
    varied, closure_count, replay_count = False, 0, 0
    rows = zip(trials.indices.tolist(), trials.values, trials.costs.tolist(), strict=True)
    for visit, (index, row, costs) in enumerate(rows):
        active = [trial for trial, cost in enumerate(costs) if cost < math.inf]
        values, is_distributed = row.unbind(), communicator.size > 1
        changes: Iterable[float | None] = [None] * len(active)
        if evaluator is not None:
            changes = evaluator.compute_loss_changes(
                index, [values[t] for t in active], is_distributed
            )
            if is_distributed:
                changes = _average_changes(communicator, changes)
        for trial, change in zip(active, changes, strict=True):
            if change is None:
                new_loss = communicator.reduce_mean(closure.evaluate_trial(index, values[trial]))
                change, closure_count = new_loss - loss, closure_count + 1
            else:
                new_loss, replay_count = loss + change, replay_count + 1
            varied = varied or (change != 0 and not (math.isnan(loss) and math.isnan(new_loss)))
            is_lower = trials.sign * change + costs[trial] < 0 or not math.isfinite(loss)
            if is_lower and math.isfinite(new_loss):
                closure.accept_trial(index, values[trial])
                if evaluator is not None:
                    evaluator.accept_trial(values[trial])
                choices[visit], loss = trial, new_loss
                break
    return CoordinateResult(choices, loss, varied, closure_count, replay_count)
