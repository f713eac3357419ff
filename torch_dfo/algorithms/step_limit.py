"""The limit on the length of a step while the objective keeps changing, as on minibatches.

Ranks, greedy selection and line searches all ignore the size of a batch's gain, so they minimize
the loss of the typical batch and not the mean loss. On nearly separable data, most batches gain
a little from larger weights and a few lose much, and the weights diverge. The limit is therefore
proportional to the batch's gain, and decays as 1 / √t to average out the noise of the batches.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..core.tolerance import has_objective_changed

_RATE_SMOOTHING = 0.03
_ESTIMATE_SMOOTHING = 0.01  # estimates give bursts of false positives on rugged objectives
_MIN_CHANGE_RATE = 0.1  # four changes in a row exceed it, so a single new phase of training cannot
_MAX_UNCHANGED_COUNT = 8
_NEGLIGIBLE_CHANGE = 0.1  # times rms_gain; near a loss of 0, rounding exceeds a relative tolerance
# The window of rms_gain, in steps. It must follow the fast decrease of the gains early in a run,
# and later span the intervals between the rare batches with a large gain.
_WINDOW_FRACTION, _MAX_WINDOW = 0.05, 200
_MAX_GAIN_RATIO = 3.0
_OUTLIER_RATIO = 30.0  # limits the effect of one batch on rms_gain


class BatchStatistics(NamedTuple):
    change_rate: float = 0.0  # moving average of whether the objective had changed
    unchanged_count: int = 0  # consecutive steps with an exactly unchanged objective
    step_count: int = 0  # steps to which the limit has applied
    rms_gain: float = 0.0  # moving root mean square of the gains

    @property
    def is_limit_active(self) -> bool:
        return self.change_rate > _MIN_CHANGE_RATE

    def _record_change(self, has_changed: bool, smoothing: float, count: int) -> "BatchStatistics":
        rate = self.change_rate + smoothing * (has_changed - self.change_rate)
        return BatchStatistics(rate, count, self.step_count, self.rms_gain)

    def record_change_estimate(self, has_changed: bool) -> "BatchStatistics":
        """For an estimate, where no weights were evaluated twice."""
        return self._record_change(has_changed, _ESTIMATE_SMOOTHING, self.unchanged_count)

    def record_reevaluation(
        self, previous: float, current: float, rtol: float
    ) -> "BatchStatistics":
        """For two consecutive steps' losses at the same weights."""
        difference = abs(current - previous)
        # Different batches of separable data can both have a loss of exactly 0.
        if not math.isfinite(difference) or previous == current == 0:
            return self
        if has_objective_changed(previous, current, rtol):
            is_negligible = difference <= _NEGLIGIBLE_CHANGE * self.rms_gain
            return self if is_negligible else self._record_change(True, _RATE_SMOOTHING, 0)
        if self.unchanged_count >= _MAX_UNCHANGED_COUNT:
            return self._replace(change_rate=0.0)
        return self._record_change(False, _RATE_SMOOTHING, self.unchanged_count + 1)

    def record_gain(self, gain: float) -> tuple["BatchStatistics", float]:
        """Also returns `gain`, this step's largest decrease of the cost, relative to `rms_gain`."""
        if not gain < math.inf:  # the starting cost is not finite
            return self, math.inf
        gain, rms_gain = max(gain, 0.0), self.rms_gain
        sample = min(gain, _OUTLIER_RATIO * rms_gain) if rms_gain else gain
        window = min(2 + _WINDOW_FRACTION * self.step_count, _MAX_WINDOW)
        rms_gain = math.hypot(math.sqrt(window - 1) * rms_gain, sample) / math.sqrt(window)
        ratio = min(gain / rms_gain, _MAX_GAIN_RATIO) if rms_gain else 0.0
        step_count = self.step_count + self.is_limit_active
        return BatchStatistics(self.change_rate, self.unchanged_count, step_count, rms_gain), ratio

    def compute_step_fraction(self, gain_ratio: float, length: float | Tensor) -> Any:
        """The fraction of a move that the limit allows. `length` is relative to the first limit."""
        if not self.is_limit_active:
            return 1.0
        limit = gain_ratio / math.sqrt(max(self.step_count, 1))
        if isinstance(length, Tensor):
            return (limit / length).where(length > limit, 1.0)
        return limit / length if length > limit else 1.0
