"""What an algorithm receives for one generation, and what it returns."""

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..core.candidates import Candidates
from ..core.deferred import Deferred
from ..core.parameters import FloatArray, ParameterVector


def _call_update(
    function: Callable[..., Sequence[Tensor]], constants: tuple[Hashable, ...], *tensors: Tensor
) -> Sequence[Tensor]:
    return function(*constants, *tensors)


@dataclass(frozen=True)
class StepContext:
    weights: ParameterVector  # for its layout and bounds; an algorithm never writes to it
    start: Tensor  # the model's weights, flat; empty if the algorithm never copies them
    learning_rates: list[float]  # per parameter
    weight_decays: list[float]  # per parameter
    sign: float  # the cost is sign * loss + decay
    seed: int = 0
    step_index: int = 0  # counts generations
    loss_has_varied: bool = False  # whether any candidate has ever changed the loss
    has_external_weights: bool = False  # whether `start` differs from the state's `best`, if any
    #: As `_call_update`, for a pure function that never uses the host and has results of one dtype.
    #: On CUDA it is captured.
    run_update: Callable[..., Sequence[Tensor]] = _call_update

    def create_rng(self, *stream: int) -> np.random.Generator:
        """Draws that follow from the seed alone, so no generator is saved and devices agree."""
        return np.random.default_rng([self.seed, *(stream or (0, self.step_index))])


class Origin(enum.Enum):
    """Where a generation's losses come from."""

    NEW_TRACE = enum.auto()  # a step's first generation; the objective may have changed
    SAME_TRACE = enum.auto()  # a later one, which says nothing about changes of the objective
    CALLER = enum.auto()  # `tell`


class Feedback(NamedTuple):
    losses: FloatArray  # [candidates]
    costs: FloatArray  # [candidates], from `compute_fitness`
    start_loss: float | None  # at `StepContext.start`, if it was measured with `losses`
    start_decay: float  # the weight decay term at `StepContext.start`
    origin: Origin
    tolerance: float  # the relative rounding error of a loss


class StepResult[State](NamedTuple):
    weights: Tensor
    state: State
    loss: float | Deferred[float]  # at `weights` if `is_evaluated`, or else the latest one known
    is_evaluated: bool = True


class PopulationAlgorithm[State](Protocol):
    """No method modifies its arguments, so an exception leaves the last state valid.

    `ask` reads no deferred value of the state, since that would wait for the device.
    """

    #: Whether candidate 0 is always `StepContext.start`.
    includes_start: bool

    def ask(self, state: State | None, context: StepContext) -> tuple[Candidates, Any]:
        """The candidates, and the pending state for `tell`. `state` is None at first."""

    def tell(
        self, pending: Any, candidates: Candidates, feedback: Feedback, context: StepContext
    ) -> StepResult[State]: ...

    def confirm_move(
        self,
        state: State,
        weights: Tensor,
        loss: float | Deferred[float],
        is_reverted: bool | Deferred[bool],
    ) -> State:
        """Follows a result that was not evaluated, with the weights that `step` keeps.

        `is_reverted` is true if those are the old ones, since the new loss was not finite.
        """
