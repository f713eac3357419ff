"""The adapter for pycma's CMA-ES, whose state it exports as plain arrays."""

import functools
import math
import operator
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..core.parameters import FloatArray, IndexArray

# With these attributes restored, a new strategy continues bit for bit.
_SCALAR_ATTRIBUTES = ("sigma", "countiter", "countevals", "adapt_sigma.delta")
_VECTOR_ATTRIBUTES = ("mean", "pc", "pc2", "adapt_sigma.ps", "sigma_vec.scaling")
_COVARIANCE_SCALAR_ATTRIBUTES = (
    *("sm.count_tell", "sm.last_update", "sm.count_eigen"),
    *("sm._corr_condition", "sm._corr_condition_count_eigen"),
)
_MAX_DEVIATION = 7.0  # in standard deviations; pycma's diagonal update warns about larger ones


class CmaSettings(NamedTuple):
    """What determines a strategy before its first `tell`."""

    rng_key: tuple[int, ...]
    population: int
    dimension: int
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    is_diagonal: bool = False
    #: Whether a full covariance is preceded by a scale per variable, which adapts faster.
    adapts_scales: bool = False


class Covariance(NamedTuple):
    scalars: Annotated[list[float], (len(_COVARIANCE_SCALAR_ATTRIBUTES),)]
    matrix: Annotated[np.ndarray, ("variables", "variables")]
    eigenvectors: Annotated[np.ndarray, ("variables", "variables")]
    axis_lengths: Annotated[np.ndarray, ("variables",)]


class CmaProgress(NamedTuple):
    """A strategy's attributes and generator after its last `tell`."""

    population: int
    scalars: Annotated[list[float], (len(_SCALAR_ATTRIBUTES),)]
    vectors: Annotated[np.ndarray, (len(_VECTOR_ATTRIBUTES), "variables")]
    covariance: Covariance | None  # None if it is diagonal
    rng_state: Annotated[list[int], (2,)]  # of PCG64


@functools.cache  # catch_warnings changes process-wide state, so it runs only once
def _import_cma() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it warns if matplotlib is missing
        import cma
    return cma


class CmaStrategy:
    """A pycma strategy at `progress`. After `tell`, call `export_progress` before `samples`."""

    def __init__(self, settings: CmaSettings, progress: CmaProgress | None) -> None:
        cma, self._settings = _import_cma(), settings
        self._rng = rng = np.random.default_rng(settings.rng_key)
        options = {
            "popsize": settings.population,
            "CMA_stds": np.full(settings.dimension, settings.std),
            "CMA_diagonal": settings.is_diagonal or 0,
            "CMA_diagonal_decoding": int(settings.adapts_scales),
            "randn": lambda *shape: rng.standard_normal(shape),
            "seed": math.nan,  # leaves NumPy's global generator alone
            "verbose": -10,  # prints nothing, and reads and writes no file
            # The alternatives to these keep further state.
            "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA,
            "CMA_mirrors": 0,
            "conditioncov_alleviate": False,
        }
        mean = np.full(settings.dimension, settings.mean)
        self._strategy = strategy = cma.CMAEvolutionStrategy(mean, 1.0, options)
        strategy.timer = cma.utilities.utils.ElapsedWCTime()
        strategy.adapt_sigma.initialize(strategy)
        scales = strategy.sigma_vec
        scales.scaling = np.full(settings.dimension, settings.std)
        scales.is_identity = False
        update_scales = scales.update
        scales.update = lambda vectors, weights, **_: update_scales(
            np.clip(vectors, -_MAX_DEVIATION, _MAX_DEVIATION), weights
        )
        if progress is not None:
            self._restore_progress(progress)
        self._progress, self._is_exported = progress, True

    def is_at(self, settings: CmaSettings, progress: CmaProgress | None) -> bool:
        return self._is_exported and self._progress is progress and self._settings == settings

    def _set_attributes(self, paths: Sequence[str], values: Sequence[Any]) -> None:
        for path, value in zip(paths, values, strict=True):
            owner, _, name = path.rpartition(".")
            setattr(getattr(self._strategy, owner) if owner else self._strategy, name, value)

    def _get_scalars(self, paths: Sequence[str]) -> list[float]:
        return [np.asarray(value).item() for value in operator.attrgetter(*paths)(self._strategy)]

    def _restore_progress(self, progress: CmaProgress) -> None:
        # pycma completes its recombination weights in the first `tell`.
        self.tell(self.samples, np.arange(self._settings.population))
        del self.samples
        self._set_attributes(_SCALAR_ATTRIBUTES, progress.scalars)
        self._set_attributes(_VECTOR_ATTRIBUTES, [*progress.vectors.copy()])
        if progress.covariance is not None:
            scalars, *arrays = progress.covariance
            self._set_attributes(_COVARIANCE_SCALAR_ATTRIBUTES, scalars)
            self._set_attributes(("sm.C", "sm.B", "sm.D"), [*map(np.copy, arrays)])
        counters = dict(zip(("state", "inc"), progress.rng_state, strict=True))
        self._rng.bit_generator.state = {**self._rng.bit_generator.state, "state": counters}

    def export_progress(self) -> CmaProgress:
        covariance, sampler = None, self._strategy.sm
        if not self._settings.is_diagonal:
            scalars = self._get_scalars(_COVARIANCE_SCALAR_ATTRIBUTES)
            covariance = Covariance(scalars, *map(np.copy, (sampler.C, sampler.B, sampler.D)))
        self._progress = CmaProgress(
            self._settings.population,
            self._get_scalars(_SCALAR_ATTRIBUTES),
            np.array(operator.attrgetter(*_VECTOR_ATTRIBUTES)(self._strategy)),
            covariance,
            [*self._rng.bit_generator.state["state"].values()],
        )
        self.__dict__.pop("samples", None)
        self._is_exported = True
        return self._progress

    @functools.cached_property
    def samples(self) -> FloatArray:
        """The next generation, `[population, dimension]`. Do not modify it."""
        self._is_exported = False  # after an interrupt, this strategy matches no progress
        samples = self._strategy.ask_geno()
        self._is_exported = True
        return samples

    def tell(self, samples: FloatArray, ranks: IndexArray) -> None:
        """`samples` may differ from the strategy's own in some rows."""
        _ = self.samples  # a restored strategy has not drawn them yet
        self._is_exported = False
        self._strategy.tell(samples, [*map(float, ranks)], check_points=False)

    def pop_mean(self) -> FloatArray:
        """Returns the mean, and moves the distribution to the origin."""
        mean, self._strategy.mean = self._strategy.mean, np.zeros(self._settings.dimension)
        return mean

    def scale_sigma(self, factor: float) -> None:
        self._strategy.sigma *= factor

    def limit_stds(self, limits: FloatArray) -> None:
        self._strategy.sigma_vec.scaling *= np.minimum(limits / self.stds, 1.0)

    @property
    def stds(self) -> FloatArray:
        return self._strategy.stds

    @property
    def condition_number(self) -> float:
        return 1.0 if self._settings.is_diagonal else self._strategy.sm.condition_number

    @property
    def generation_count(self) -> int:
        return self._strategy.countiter


class StrategyCache:
    """Keeps the last strategy, which is slow to build. It changes no result."""

    _strategy: CmaStrategy | None = None

    def get_strategy(self, settings: CmaSettings, progress: CmaProgress | None) -> CmaStrategy:
        if self._strategy is None or not self._strategy.is_at(settings, progress):
            self._strategy = CmaStrategy(settings, progress)
        return self._strategy
