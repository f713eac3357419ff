"""The training methods that the studies compare, with a common factory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from torch_dfo import AWDO, CG, CMAES, ES, MRW, WDO, Hybrid


class SteppedLBFGS(torch.optim.LBFGS):
    """torch's LBFGS, one line search a step, for a fixed objective.

    torch begins every step by evaluating the point where its last line search ended. That would
    nearly double the cost of such short steps, so the last evaluation is reused.
    """

    def __init__(self, params: Iterable[nn.Parameter]) -> None:
        # The step budget ends a run; absolute tolerances would end it early on a small loss.
        super().__init__(
            params,
            max_iter=1,
            max_eval=26,
            tolerance_grad=0,
            tolerance_change=0,
            line_search_fn="strong_wolfe",
        )
        self._last_evaluation: tuple[Tensor, Tensor] | None = None

    def step(self, closure: Callable[[], Tensor]) -> Tensor:  # type: ignore[override]
        def evaluate_if_moved() -> Tensor:
            weights = parameters_to_vector(self.param_groups[0]["params"]).detach()
            if self._last_evaluation is None or not torch.equal(weights, self._last_evaluation[0]):
                self._last_evaluation = weights, closure().detach()
            return self._last_evaluation[1]

        return super().step(evaluate_if_moved)


OptimizerFactory = Callable[..., torch.optim.Optimizer]
TORCH_OPTIMIZERS: dict[str, OptimizerFactory] = {"SGD": torch.optim.SGD, "LBFGS": SteppedLBFGS}
SEEDED_OPTIMIZERS: dict[str, OptimizerFactory] = {
    optimizer_class.__name__: optimizer_class
    for optimizer_class in (MRW, WDO, AWDO, ES, CMAES, Hybrid)
}
OPTIMIZERS: dict[str, OptimizerFactory] = TORCH_OPTIMIZERS | SEEDED_OPTIMIZERS | {"CG": CG}
# Peak memory in parameter vectors, rounded down, so that no size that fits is rejected.
_PARAMETER_COPIES = {"SGD": 5, "WDO": 100, "AWDO": 100}
_DEFAULT_PARAMETER_COPIES = 12
_LBFGS_HISTORY_SIZE = 100


@dataclass(frozen=True)
class Method:
    """An optimizer, with the options and the budget of steps that a study gives it."""

    name: str
    iterations: int
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def needs_backward(self) -> bool:
        return self.name in TORCH_OPTIMIZERS

    def count_parameter_copies(self, iterations: int | None) -> int:
        """A lower estimate of the peak memory of training, in parameter vectors."""
        copies = _PARAMETER_COPIES.get(self.name, _DEFAULT_PARAMETER_COPIES)
        if self.name == "LBFGS":
            copies += 2 * min(iterations or self.iterations, _LBFGS_HISTORY_SIZE)
        return copies

    def build_optimizer(self, model: nn.Module, seed: int) -> torch.optim.Optimizer:
        seed_option = {"seed": seed} if self.name in SEEDED_OPTIMIZERS else {}
        return OPTIMIZERS[self.name](model.parameters(), **self.options, **seed_option)


def index_by_name(*methods: Method) -> dict[str, Method]:
    """The methods under the names that --optimizers and results.json use."""
    return {method.name.lower(): method for method in methods}
