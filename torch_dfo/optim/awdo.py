"""Adaptive Wind Driven Optimization: CMA-ES chooses each parcel's coefficients."""

import functools
from typing import Unpack

from torch.optim.optimizer import ParamsT

from ..algorithms.awdo import AdaptiveCoefficients
from ..algorithms.wdo import PendingSwarmState, SwarmState, WindDrivenAlgorithm
from .population import PopulationOptimizer, PopulationOptions


class AWDO(PopulationOptimizer):
    """Adaptive Wind Driven Optimization: `WDO` that tunes its own coefficients.

    ```text
    ask CMA-ES for one (alpha, g, c, rt) a parcel
    move each parcel as WDO does, with its own coefficients, and score it
    tell CMA-ES how each parcel did; the model holds the best position so far
    ```

    Args:
        params: Parameters or parameter groups.
        lr: Multiplies every move.
        **options: See `PopulationOptions` and `SearchOptions`.
    """

    state_type, pending_type = SwarmState, PendingSwarmState

    def __init__(
        self, params: ParamsT, lr: float = 1.0, **options: Unpack[PopulationOptions]
    ) -> None:
        super().__init__(params, lr, **options)

    @functools.cached_property
    def _coefficients(self) -> AdaptiveCoefficients:
        return AdaptiveCoefficients()  # `__getstate__` leaves it out of copies

    def create_algorithm(self) -> WindDrivenAlgorithm:
        return WindDrivenAlgorithm(self.get_option("population"), self._coefficients)
