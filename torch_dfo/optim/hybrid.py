"""The CG-RW hybrid that Trichakis, Nikolos and Karatzas propose in their conclusions."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

from torch.optim.optimizer import ParamsT

from ..algorithms.cg import LineSearchState
from ..backends.closure.backend import Closure
from ..backends.closure.gradients import NoGradientError
from ..core.diagnostics import warn_once
from ..core.parameters import view_as_real
from ..core.schema import Loss
from ..warnings import NoGradientWarning
from .descent import check_repeatability, create_report, start_descent
from .search import SearchOptions
from .validation import is_finite, validate_count, validate_option
from .walk import WalkOptimizer


class Hybrid(WalkOptimizer):
    """Descends by conjugate gradient until that stalls, walks as MRW does, and repeats.

    ```text
    in the descent phase, searches_per_step times (once if the objective has changed):
        H <- the inverse curvature that the last history_size moves have shown (as in L-BFGS)
        beta <- max(0, H g . (g - last g) / last (H g . g))
        d <- beta * d - H g (or -H g if that points uphill), and search along d as CG does
        if that fails, or the last patience searches gained under tolerance * |loss|:
            phase <- walk
    in the walk phase:
        take one step of MRW
        phase <- descent
    ```

    The closure may call ``backward()``, but need not.

    Args:
        params: Parameters or parameter groups.
        lr: Multiplies the walk's changes, and is CG's ``lr`` in the descent.
        history_size: Moves that precondition the directions; 0 gives plain CG. Each keeps two
            copies of the weights, and fewer are kept if ``memory_budget`` requires it.
        searches_per_step: Line searches in one step on an unchanged objective.
        patience: Line searches over which progress is judged.
        tolerance: The share of the loss that they must gain together.
        weights_per_step: As in `MRW`.
        sizes: As in `MRW`.
        random_trials: As in `MRW`.
        **options: See `SearchOptions`.
    """

    walks_every_step = False  # the descent limits its own steps

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        *,
        history_size: int = 200,
        searches_per_step: int = 10,
        patience: int = 50,
        tolerance: float = 1e-4,
        weights_per_step: int = 1024,
        sizes: Sequence[float] = (0.5, 0.05, 0.005),
        random_trials: int = 6,
        **options: Unpack[SearchOptions],
    ) -> None:
        own = {"weights_per_step": weights_per_step, "sizes": sizes, "random_trials": random_trials}
        own |= {"history_size": history_size, "searches_per_step": searches_per_step}
        own |= {"patience": patience, "tolerance": tolerance}
        super().__init__(params, lr, own, **options)
        self.optimizer_state |= {
            "phase": "descent",
            "line_search_state": None,
            "recent_cost_decreases": [],
        }

    def validate_options(self, group: Mapping[str, Any]) -> None:
        super().validate_options(group)
        validate_count("history_size", group["history_size"], 0)
        validate_count("searches_per_step", group["searches_per_step"], 1)
        validate_count("patience", group["patience"], 1)
        tolerance = group["tolerance"]
        validate_option(is_finite(tolerance, 0), "tolerance", tolerance, "a number, at least 0")

    @property
    def phase(self) -> Literal["descent", "walk"]:
        """What the next step will do. It may be set."""
        return self.optimizer_state["phase"]

    @phase.setter
    def phase(self, phase: Literal["descent", "walk"]) -> None:
        validate_option(phase in ("descent", "walk"), "phase", phase, '"descent" or "walk"')
        self.optimizer_state = self.optimizer_state | {"phase": phase, "recent_cost_decreases": []}

    def get_state_fields(self) -> dict[str, Any]:
        fields = {"phase": Literal["descent", "walk"], "line_search_state": LineSearchState | None}
        return super().get_state_fields() | fields | {"recent_cost_decreases": list[Loss]}

    def run_step(self, closure: Closure) -> Any:
        if self.phase == "descent":
            return self._run_descent(closure)
        returned = super().run_step(closure)
        self.phase = "descent"
        return returned

    def _get_history_size(self) -> int:
        # Two vectors per pair, in the stored history, the last search's and the next one's.
        params = [view_as_real(param) for param, _ in self.get_trainable()]
        pair_bytes = sum(6 * p.numel() * max(p.element_size(), 4) for p in params)
        return min(self.get_option("history_size"), self.get_option("memory_budget") // pair_bytes)

    def _run_descent(self, closure: Closure) -> Any:
        optimizer_state, history_size, window = (
            self.optimizer_state,
            self._get_history_size(),
            self.get_option("patience"),
        )
        decreases, state = (
            optimizer_state["recent_cost_decreases"],
            optimizer_state["verification_state"].copy(),
        )
        with start_descent(self, closure, optimizer_state["line_search_state"], state) as (
            descent,
            evaluator,
        ):
            first_cost = descent.state.best.cost
            # On a new objective, which may be a minibatch, more searches would fit its noise.
            for _ in range(self.get_option("searches_per_step") if descent.is_continuation else 1):
                cost = descent.state.best.cost
                try:
                    has_moved = descent.run_line_search(history_size)
                except NoGradientError as error:
                    warn_once(state, NoGradientWarning, f"{error}. Hybrid can only walk.")
                    has_moved = False
                decreases = [*decreases, cost - descent.state.best.cost][-window:]
                is_slow = sum(decreases) <= self.get_option("tolerance") * abs(cost)
                if has_stalled := not has_moved or (is_slow and len(decreases) == window):
                    break
            check_repeatability(descent, evaluator, state)
        self.optimizer_state = optimizer_state | {
            "report": create_report(descent, evaluator, self.report),
            "verification_state": state,
            "loss_has_varied": optimizer_state["loss_has_varied"]
            or descent.state.best.cost < first_cost,
            "phase": "walk" if has_stalled else "descent",
            "line_search_state": descent.state,
            "recent_cost_decreases": decreases,
        }
        return evaluator.backend.returned
