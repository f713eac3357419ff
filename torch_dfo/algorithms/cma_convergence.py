"""When a run of CMA-ES has nothing more to find, judged by its costs."""

import math
from typing import NamedTuple

import numpy as np

from ..core.parameters import FloatArray
from ..core.schema import Loss

# A run is abandoned if its recent costs span less than this fraction of their distance to the
# best cost of an earlier run.
_MIN_RANGE_FRACTION = 0.01
_MAX_FLAT_COUNT = 3


class CostHistory(NamedTuple):
    recent_costs: list[Loss] = []  # noqa: RUF012  # each generation's lowest
    lowest_cost: Loss = math.inf
    lowest_median_cost: Loss = math.inf
    stagnant_count: int = 0  # generations since `lowest_median_cost`
    flat_count: int = 0  # consecutive generations whose costs were all equal

    def record_costs(self, costs: FloatArray, dimension: int) -> "CostHistory":
        ordered = np.sort(costs)
        minimum, median = float(ordered[0]), float(ordered[len(costs) // 2])
        return CostHistory(
            [*self.recent_costs, minimum][-_compute_window(dimension, len(costs)) :],
            min(self.lowest_cost, minimum),
            min(self.lowest_median_cost, median),
            0 if median < self.lowest_median_cost else self.stagnant_count + 1,
            self.flat_count + 1 if ordered[0] == ordered[-1] else 0,
        )

    def has_converged(
        self, costs: FloatArray, best_cost: float, dimension: int, rtol: float
    ) -> bool:
        """`costs` were recorded last. `best_cost` is the lowest of all runs."""
        window = _compute_window(dimension, len(costs))
        if self.flat_count >= _MAX_FLAT_COUNT or self.stagnant_count > 6 * window:
            return True
        low, high = min(self.recent_costs), max(*self.recent_costs, float(np.median(costs)))
        tolerance = max(rtol * abs(low), _MIN_RANGE_FRACTION * (low - best_cost))
        return len(self.recent_costs) == window and high - low <= tolerance


def _compute_window(dimension: int, population: int) -> int:
    return 10 + min(10 * dimension // population, 1000)
