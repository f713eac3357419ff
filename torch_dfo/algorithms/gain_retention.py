"""How much of a step's gain remains at the next step, and what that means for its size.

On a fixed objective all of it does. On minibatches, large changes mostly fit the batch's noise.
"""

import math
from typing import NamedTuple

from ..core.schema import Loss
from ..core.tolerance import has_objective_changed

_DECAY = 0.97  # slow enough for the differences between batches to cancel
_MIN_SIZE_FACTOR = 0.1
_NEGLIGIBLE_LOSS = 0.1  # so that noise in the loss's last digits leaves the paper's sizes alone
_FIXED_STEP_COUNT = 8  # steps on one objective, after which it counts as fixed


class GainRetention(NamedTuple):
    start_cost: Loss = math.nan  # of the last step
    end_cost: Loss = math.nan
    gained: float = 0.0  # the decaying sum of start_cost - end_cost
    lost: float = 0.0  # and of the increase that the next step found
    change_count: int = 0  # of the objective, since it last counted as fixed
    unchanged_count: int = 0  # steps since the last change

    def has_changed(self, cost: float, rtol: float) -> bool:
        """Whether `cost`, at the weights that the last step left, is of another objective."""
        return has_objective_changed(self.end_cost, cost, rtol, self.start_cost)

    def record_start_cost(self, cost: float, rtol: float) -> "GainRetention":
        gained, lost = self.start_cost - self.end_cost, cost - self.end_cost
        if not math.isfinite(gained + lost):
            return self
        has_changed = self.has_changed(cost, rtol)
        if not has_changed and self.unchanged_count >= _FIXED_STEP_COUNT:
            return GainRetention(unchanged_count=_FIXED_STEP_COUNT)
        return self._replace(
            gained=_DECAY * self.gained + gained,
            lost=_DECAY * self.lost + lost * has_changed,
            change_count=self.change_count + has_changed,
            unchanged_count=0 if has_changed else self.unchanged_count + 1,
        )

    def compute_size_factor(self) -> float:
        # A single change is weights loaded from outside, or a new phase of training.
        if self.change_count < 2 or self.gained <= 0:
            return 1.0
        lost_fraction = self.lost / self.gained
        return 1.0 if lost_fraction < _NEGLIGIBLE_LOSS else max(1 - lost_fraction, _MIN_SIZE_FACTOR)
