"""CMA-ES with restarts as an optimizer."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..algorithms.base import StepContext
from ..algorithms.cma_strategy import StrategyCache
from ..algorithms.cmaes import CmaesState, CovarianceAdaptation, PendingCmaesState
from ..core.parameters import view_as_real
from ..runtime.evaluator import Evaluator
from .base import is_trainable
from .population import PopulationOptimizer, PopulationOptions
from .search import StepSummary
from .validation import is_finite, validate_flag, validate_option

# The covariance and its eigenvectors in pycma and in the old and the new state, and the workspace
# of the eigendecomposition. All are float64 on the host.
_COVARIANCE_BYTES_PER_ELEMENT = 10 * 8
_BYTES_PER_CANDIDATE_WEIGHT = 8 * 8


class CMAES(PopulationOptimizer):
    """Covariance Matrix Adaptation Evolution Strategy, by pycma, for up to thousands of weights.

    ```text
    evaluate candidates from a Gaussian; the model holds the best one so far
    move the Gaussian's mean, size and shape towards those that rank best
    once it has converged, restart with twice the population
    ```

    While the objective keeps changing, as on minibatches, the model holds the mean instead. The
    covariance is diagonal if a full one does not fit in ``memory_budget``.

    Args:
        params: Parameters or parameter groups.
        lr: Multiplies every move.
        sigma: The initial standard deviation. Between finite ``bounds`` it is in tenths of their
            width, and 2 by default. Otherwise the default is half of each parameter's root mean
            square.
        limit_steps: Whether the mean's moves shrink as 1 / √t while the objective keeps changing.
            Minibatches need that. Episodes that rank the candidates alike do far better without.
        **options: See `PopulationOptions` and `SearchOptions`. The default ``population`` is
            4 + 3 ln(weights).
    """

    state_type, pending_type = CmaesState, PendingCmaesState

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        sigma: float | None = None,
        limit_steps: bool = True,
        **options: Unpack[PopulationOptions],
    ) -> None:
        own = {"sigma": sigma, "limit_steps": limit_steps}
        super().__init__(params, lr, own, **{"population": None} | options)  # type: ignore[arg-type]

    @property
    def restart_count(self) -> int:
        """How many runs have converged."""
        state = self.optimizer_state["algorithm_state"]
        return 0 if state is None else state.restart_count

    @functools.cached_property
    def _strategy_cache(self) -> StrategyCache:
        return StrategyCache()  # `__getstate__` leaves it out of copies

    def _count_weights(self) -> int:
        params = {id(param): param for param in self.get_parameters() if is_trainable(param)}
        return max(sum(view_as_real(param).numel() for param in params.values()), 1)

    def _get_population(self, group: Mapping[str, Any]) -> int:
        if group["population"] is None:
            return 4 + int(3 * math.log(self._count_weights()))
        return group["population"]

    def validate_options(self, group: Mapping[str, Any]) -> None:
        super().validate_options({**group, "population": self._get_population(group)})
        sigma = group["sigma"]
        is_valid = sigma is None or (is_finite(sigma) and sigma > 0)
        validate_option(is_valid, "sigma", sigma, "None or a positive number")
        validate_flag("limit_steps", group["limit_steps"])

    def estimate_candidate_bytes(self, params: list[Tensor]) -> int:
        return _BYTES_PER_CANDIDATE_WEIGHT * sum(param.numel() for param in params)

    def create_algorithm(self) -> CovarianceAdaptation:
        weight_count, budget = self._count_weights(), self.get_option("memory_budget")
        population, sigma = self._get_population(self.param_groups[0]), self.get_option("sigma")
        return CovarianceAdaptation(
            int(population),
            int(max(budget // (_BYTES_PER_CANDIDATE_WEIGHT * weight_count), population)),
            None if sigma is None else float(sigma),
            bool(_COVARIANCE_BYTES_PER_ELEMENT * weight_count**2 > budget),
            bool(self.get_option("limit_steps")),
            self._strategy_cache,
        )

    def run_algorithm(self, state: Any, context: StepContext, evaluator: Evaluator) -> StepSummary:
        summary = super().run_algorithm(state, context, evaluator)
        # A restart changes the population between the generations of a step.
        count = summary.result.state.evaluation_count - (state.evaluation_count if state else 0)
        return summary._replace(evaluation_count=count)
