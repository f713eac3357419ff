"""AWDO's coefficients, which CMA-ES adapts from the parcels' ranks."""

from typing import Annotated, NamedTuple

import numpy as np

from ..core.parameters import FloatArray, IndexArray
from .cma_strategy import CmaProgress, CmaSettings, CmaStrategy, StrategyCache

_RNG_STREAM = 2
_INITIAL_STD = 0.5
# Noisy ranks would shrink the strategy to a point, so it restarts with at least this width.
_GENERATIONS_PER_RUN, _MIN_STD = 200, 0.05

Coefficients = Annotated[list[float], (4,)]  # alpha, g, c and RT


class CmaState(NamedTuple):
    restart_count: int
    initial_mean: Coefficients
    initial_std: Coefficients
    progress: CmaProgress | None = None  # None before the run's first `tell`


class AdaptiveCoefficients:
    """Gives each parcel one sample of CMA-ES."""

    def __init__(self) -> None:
        self._cache = StrategyCache()

    def _get_run(
        self, state: CmaState | None, seed: int, population: int
    ) -> tuple[CmaState, CmaStrategy]:
        if state is None or (state.progress and state.progress.population != population):
            mean = np.random.default_rng([seed, _RNG_STREAM, 0]).random(4).tolist()
            state = CmaState(0, mean, [_INITIAL_STD] * 4)
        rng_key = seed, _RNG_STREAM, state.restart_count + 1
        settings = CmaSettings(rng_key, population, 4, state.initial_mean, state.initial_std)
        return state, self._cache.get_strategy(settings, state.progress)

    def get_coefficients(self, state: CmaState | None, seed: int, population: int) -> FloatArray:
        return self._get_run(state, seed, population)[1].samples

    def record_ranks(self, state: CmaState | None, seed: int, ranks: IndexArray) -> CmaState:
        state, strategy = self._get_run(state, seed, len(ranks))
        strategy.tell(strategy.samples, ranks)
        state = state._replace(progress=strategy.export_progress())
        if strategy.generation_count < _GENERATIONS_PER_RUN:
            return state
        std = strategy.samples.std(0).clip(_MIN_STD, _INITIAL_STD)
        return CmaState(state.restart_count + 1, strategy.samples.mean(0).tolist(), std.tolist())
