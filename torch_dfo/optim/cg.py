"""Nonlinear conjugate gradient, the baseline of both papers."""

from typing import Any

from torch.optim.optimizer import ParamsT

from ..algorithms.cg import LineSearchState
from ..backends.closure.backend import Closure
from ..core.diagnostics import warn_once
from ..core.parameters import Bounds
from ..warnings import NonFiniteLossWarning
from .base import BaseOptimizer
from .descent import check_repeatability, create_report, start_descent


class CG(BaseOptimizer):
    """Conjugate gradient with Polak-Ribière+ directions: one line search a step.

    ```text
    g <- the gradient
    beta <- max(0, g . (g - last g) / |last g|^2), or 0 if the objective or the weights changed
    d <- beta * d - g, or -g if that leads nowhere lower
    w <- w + t * d, for a step t that meets the strong Wolfe conditions
    ```

    The closure may call ``backward()``, but need not. A step calls it three or four times.

    Args:
        params: Parameters or parameter groups.
        lr: The line search sets the length of a move, so this is only the largest change of a
            weight in the very first trial. Groups move in proportion to theirs.
        maximize: Raise the closure's value instead of lowering it.
        weight_decay: Adds ``weight_decay / 2`` times the squared weights. Per group.
        bounds: ``(low, high)``: as in `SearchOptions`. Per group.
        process_group: Ranks whose losses and gradients are averaged. Found by itself under
            `DistributedDataParallel`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        maximize: bool = False,
        weight_decay: float = 0.0,
        bounds: Bounds = None,
        process_group: Any = None,
    ) -> None:
        options = {"lr": lr, "maximize": maximize, "weight_decay": weight_decay, "bounds": bounds}
        super().__init__(params, options)
        self.process_group = process_group
        self.optimizer_state |= {"line_search_state": None}

    def get_state_fields(self) -> dict[str, Any]:
        return super().get_state_fields() | {"line_search_state": LineSearchState | None}

    def run_step(self, closure: Closure) -> Any:
        previous, state = (
            self.optimizer_state["line_search_state"],
            self.optimizer_state["verification_state"].copy(),
        )
        with start_descent(self, closure, previous, state) as (descent, evaluator):
            is_finite = descent.is_start_finite()
            check_repeatability(descent, evaluator, state)
            descent.run_line_search()
        self.optimizer_state = {
            "report": create_report(descent, evaluator, self.report),
            "line_search_state": descent.state,
            "verification_state": state,
        }
        if not is_finite:
            message = "the loss or its gradient is not finite, so CG left the weights as they were."
            warn_once(
                state, NonFiniteLossWarning, f"{message} Hybrid and MRW can leave such a point."
            )
        return evaluator.backend.returned
