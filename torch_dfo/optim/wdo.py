"""Wind Driven Optimization with fixed coefficients."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch.optim.optimizer import ParamsT

from ..algorithms.wdo import FixedCoefficients, PendingSwarmState, SwarmState, WindDrivenAlgorithm
from .population import PopulationOptimizer, PopulationOptions
from .validation import is_finite, validate_option

_COEFFICIENT_NAMES = ("alpha", "g", "c", "rt")
# Its parcels range so far that, on one small batch, a far worse one can win by chance.
_REQUIRED_WIN_COUNT = 3


class WDO(PopulationOptimizer):
    """Wind Driven Optimization: air parcels blow towards the lowest pressure found so far.

    ```text
    for each parcel, with position x in a box [-1, 1], velocity u and rank i (1 is best):
        u <- (1 - alpha) u - g x + |1 - 1/i| rt (x* - x) + c shuffled(u) / i, clipped to ±0.3
        x <- x + lr * u, clipped to ±1
    score the parcels; the model holds x*, the best position so far
    ```

    Without `bounds` the box spans ±5 around the starting weights, and moves when x* meets a wall.

    Args:
        params: Parameters or parameter groups.
        lr: Multiplies every move.
        alpha: Friction.
        g: Gravity, which pulls to the centre of the box.
        c: The Coriolis force, which mixes the dimensions.
        rt: The gas constant times the temperature: the pull towards x*.
        **options: See `PopulationOptions` and `SearchOptions`.
    """

    state_type, pending_type = SwarmState, PendingSwarmState

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        alpha: float = 0.4,
        g: float = 0.2,
        c: float = 0.4,
        rt: float = 3.0,
        **options: Unpack[PopulationOptions],
    ) -> None:
        coefficients = dict(zip(_COEFFICIENT_NAMES, (alpha, g, c, rt), strict=True))
        super().__init__(params, lr, coefficients, **options)

    def validate_options(self, group: Mapping[str, Any]) -> None:
        super().validate_options(group)
        for name in _COEFFICIENT_NAMES:
            validate_option(is_finite(group[name]), name, group[name], "a finite number")

    def create_algorithm(self) -> WindDrivenAlgorithm:
        values = FixedCoefficients(tuple(float(self.get_option(n)) for n in _COEFFICIENT_NAMES))
        return WindDrivenAlgorithm(self.get_option("population"), values, _REQUIRED_WIN_COUNT)
