"""The options and the step of a random walk, which MRW and Hybrid share."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
from torch.optim.optimizer import ParamsT

from ..algorithms.base import StepContext
from ..algorithms.mrw import MrwState, RandomWalk
from ..core.deferred import Deferred, get_value
from ..core.diagnostics import issue_warning
from ..runtime.evaluator import Evaluator
from ..warnings import DFOWarning
from .base import is_trainable
from .search import SearchOptimizer, SearchOptions, StepSummary
from .validation import is_finite, validate_count, validate_option

_MAX_SWEEP_STEPS = 10_000


class WalkOptimizer(SearchOptimizer):
    state_type = MrwState
    #: Whether every step is a walk, so that the losses of consecutive walks are comparable.
    walks_every_step = True

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        own_options: dict[str, Any],
        **options: Unpack[SearchOptions],
    ) -> None:
        super().__init__(params, lr, own_options, **options)
        self._warn_if_sweep_is_long(own_options["weights_per_step"])

    def _warn_if_sweep_is_long(self, weights_per_step: int) -> None:
        weight_count = sum(param.numel() for param in filter(is_trainable, self.get_parameters()))
        if weight_count > _MAX_SWEEP_STEPS * weights_per_step:
            issue_warning(
                DFOWarning,
                f"with weights_per_step={weights_per_step:,}, a sweep over {weight_count:,} "
                f"weights takes {math.ceil(weight_count / weights_per_step):,} steps, more than "
                f"{_MAX_SWEEP_STEPS:,}. Use ES, which moves every weight at each step.",
            )

    def validate_options(self, group: Mapping[str, Any]) -> None:
        super().validate_options(group)
        validate_count("weights_per_step", group["weights_per_step"], 1)
        validate_count("random_trials", group["random_trials"], 0)
        sizes = group["sizes"]
        valid = isinstance(sizes, list | tuple) and all(is_finite(s) and s > 0 for s in sizes)
        validate_option(valid and len(sizes) > 0, "sizes", sizes, "a tuple of positive numbers")

    def run_algorithm(self, state: Any, context: StepContext, evaluator: Evaluator) -> StepSummary:
        options = map(self.get_option, ("weights_per_step", "sizes", "random_trials"))
        walk = RandomWalk(*options, is_consecutive=self.walks_every_step)  # type: ignore[misc]
        state, loss = state or MrwState(), evaluator.start_loss
        # A stalled search's extreme sizes must not apply to another objective, even for one step.
        is_deferred = isinstance(loss, Deferred) and not state.stalled_sweep_count
        if not is_deferred:
            state = walk.record_start_loss(state, get_value(loss), evaluator.tolerance, context)
        trials, state = walk.ask(state, context)
        search = evaluator.search_coordinates(trials)
        if is_deferred:
            state = walk.record_start_loss(state, get_value(loss), evaluator.tolerance, context)
        trial_count = int(np.minimum(search.choices + 1, trials.values.shape[1]).sum())
        return StepSummary(walk.tell(state, trials, search, context), trial_count, search.varied)
