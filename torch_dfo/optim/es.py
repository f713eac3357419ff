"""The evolution strategy as an optimizer."""

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from ..algorithms.es import EsState, EvolutionStrategy, PendingEsState
from ..algorithms.es_fine_tuning import FineTuningState
from ..backends.closure.backend import Closure
from ..core.candidates import get_matrix_shape
from ..core.parameters import ParameterVector
from .base import is_trainable
from .fine_tuning import run_fine_tuning_step
from .model_size import LARGE_WEIGHT_COUNT, LargeModelDetected, add_adapter_detection
from .population import Population, PopulationOptimizer, PopulationOptions
from .validation import is_finite, validate_flag, validate_option


class ES(PopulationOptimizer):
    """Evolution strategy: steps towards the better of some random perturbations.

    ```text
    evaluate w, and w + sigma * e[i] for n = population - 1 rank-one perturbations e[i]
    u <- the ranks of the n losses, centred and scaled to length 1, with the best highest
    p <- the share of the n that did as well as w
    step <- min(2 √n sigma, radius / √t) * sum(u[i] * e[i]), and less if p < 0.35
    w <- w + lr * step, through Nesterov momentum
    sigma <- sigma * exp(p - 0.35 + 0.2 * cosine(step, momentum))
    ```

    ``radius`` is the root mean square of how far the weights have come. It keeps the noise in
    the steps from swamping the weights. On a fixed objective only ranks within one step count.
    On minibatches, ``radius / √t`` is also scaled by the batch's slope relative to that of recent
    batches. Moves are taken even if the loss rises, though never onto a NaN.

    On a large model it fine-tunes, in the memory of inference: the perturbations come in mirrored
    pairs and are added to activations, and the step and ``sigma`` follow from the slope and the
    curvature that the pairs measure. There is no momentum, and a move that raises the batch's loss
    is shortened or dropped. Most steps move only the later layers. ``population`` is 9 by default,
    and 33 in steps that move only layers with few input rows, as after pooling.

    Args:
        params: Parameters or parameter groups.
        lr: Multiplies every move.
        sigma: The initial size of the perturbations, by default derived from the weights or
            ``bounds``. When fine-tuning it is relative to the layers' outputs.
        fine_tune: By default true from 4,194,304 weights on, if there are no ``bounds``. The
            frozen weights behind adapters count.
        **options: See `PopulationOptions` and `SearchOptions`.
    """

    state_type, pending_type = EsState | FineTuningState, PendingEsState
    added_options: ClassVar[dict[str, Any]] = PopulationOptimizer.added_options | {
        "sigma": None,
        "fine_tune": None,
        "is_population_default": False,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        sigma: float | None = None,
        fine_tune: bool | None = None,
        **options: Unpack[PopulationOptions],
    ) -> None:
        own = {"sigma": sigma, "fine_tune": fine_tune}
        own |= {"is_population_default": "population" not in options}
        super().__init__(params, lr, own, **options)

    def validate_options(self, group: Mapping[str, Any]) -> None:
        sigma, fine_tune = group["sigma"], group["fine_tune"]
        is_valid = sigma is None or (is_finite(sigma) and sigma > 0)
        validate_option(is_valid, "sigma", sigma, "None or a positive number")
        if fine_tune is not None:
            validate_flag("fine_tune", fine_tune)
        if fine_tune:
            expected = "None or False, since a group has bounds or complex parameters"
            validate_option(not _needs_flat_weights(group), "fine_tune", fine_tune, expected)
        super().validate_options(group)

    def _should_fine_tune(self) -> bool | None:
        """None if that depends on the frozen weights that the closure reads."""
        if (fine_tune := self.get_option("fine_tune")) is not None:
            return bool(fine_tune)
        if any(map(_needs_flat_weights, self.param_groups)):
            return False
        state = self.optimizer_state.get("algorithm_state")
        if isinstance(state, FineTuningState):
            return True
        if (
            state is not None
            and self.optimizer_state["requires_grad_mask"] == self.get_requires_grad_mask()
        ):
            return False
        weight_count = sum(param.numel() for param in filter(is_trainable, self.get_parameters()))
        return True if weight_count >= LARGE_WEIGHT_COUNT else None

    def run_step(self, closure: Closure) -> Any:
        if (fine_tune := self._should_fine_tune()) is None:
            params = [param for param, _ in self.get_trainable()]
            with contextlib.suppress(LargeModelDetected):
                return super().run_step(add_adapter_detection(closure, params))
        elif not fine_tune:
            return super().run_step(closure)
        population = self.get_option("population")
        if self.get_option("is_population_default") and population == self.defaults["population"]:
            population = None
        return run_fine_tuning_step(self, closure, population)

    def get_algorithm_state(self, weights: ParameterVector) -> Any:
        """Also None if a change of the options has turned fine-tuning on or off."""
        state = super().get_algorithm_state(weights)
        if state is None or isinstance(state, FineTuningState) != self._should_fine_tune():
            return None
        return state

    def ask(self, model: nn.Module | None = None) -> Population:
        if self.get_option("fine_tune") or (
            isinstance(self.optimizer_state["algorithm_state"], FineTuningState)
            and self._should_fine_tune()
        ):
            raise RuntimeError(
                "ask() copies the model for each candidate, which fine-tuning avoids. Call "
                "step(closure), or create the optimizer with fine_tune=False"
            )
        return super().ask(model)

    ask.__doc__ = PopulationOptimizer.ask.__doc__

    def estimate_candidate_bytes(self, params: list[Tensor]) -> int:
        is_bounded = any(group["bounds"] is not None for group in self.param_groups)
        element_sizes = {param.element_size() for param in params}
        width = max(element_sizes | {4})
        # Such candidates are made dense, then constrained.
        if is_bounded or (element_sizes != {width} and not self._should_fine_tune()):
            return 2 * width * sum(param.numel() for param in params)
        return 2 * width * sum(sum(get_matrix_shape(param)) for param in params if param.numel())

    def create_algorithm(self) -> EvolutionStrategy:
        sigma = self.get_option("sigma")
        return EvolutionStrategy(self.get_option("population"), sigma and float(sigma))


def _needs_flat_weights(group: Mapping[str, Any]) -> bool:
    return group["bounds"] is not None or any(
        param.is_complex() for param in group["params"] if param.requires_grad
    )
