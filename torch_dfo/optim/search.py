"""The step that all derivative-free optimizers take around their own algorithm."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from ..algorithms.base import StepContext, StepResult
from ..backends.closure.backend import Closure
from ..core.deferred import Deferred
from ..core.diagnostics import issue_warning, warn_once
from ..core.distributed import Communicator
from ..core.isolation import ensure_cleanup
from ..core.parameters import Bounds, ParameterVector, view_as_real
from ..core.torch_compat import disable_autocast
from ..runtime.evaluator import Evaluator, EvaluatorOptions
from ..runtime.plan_cache import PlanCache
from ..runtime.verification import VerificationState
from ..warnings import ConstantLossWarning, LearningRateWarning, NonFiniteLossWarning
from .base import BaseOptimizer, Report, is_trainable
from .validation import validate_count, validate_option

DEFAULT_MEMORY_BUDGET = 2 * 2**30
_EVALUATE_MODES = ("auto", "compile", "closure")
_MAX_GRADIENT_LR = 0.01  # and below: the usual values for Adam and SGD
_NON_FINITE_MESSAGE = (
    "the loss is not finite, and no candidate's was. Look for NaN or infinity in the data."
)
_CONSTANT_LOSS_MESSAGE = (
    "every candidate gave the same loss. The likely cause is a loss computed outside the closure: "
    "run the model inside it. If the loss is just flat here, the search widens by itself."
)


class SearchOptions(TypedDict, total=False):
    """The keyword options of MRW, WDO, AWDO and ES."""

    seed: int | None
    """Fixes all draws. By default it comes from torch's generator, so `torch.manual_seed` does."""
    maximize: bool
    """Raise the closure's value instead of lowering it."""
    weight_decay: float
    """Adds ``weight_decay / 2`` times the squared weights to what is lowered. Per group."""
    bounds: Bounds
    """``(low, high)``: each None, a number, a tensor, an array or a list. The closure sees no
    weight outside them, and weights that start outside are clamped, with a warning. Per group."""
    evaluate: str
    """``"auto"``; ``"compile"`` to also compile a general graph, for long runs on fixed shapes;
    or ``"closure"`` to call the closure for every candidate."""
    memory_budget: int
    """Bytes that a step may use beyond the optimizer's state. 2 GiB by default."""
    process_group: Any
    """Ranks whose losses are averaged. Found by itself under `DistributedDataParallel`."""


class StepSummary(NamedTuple):
    result: StepResult[Any]
    evaluation_count: int
    loss_has_varied: bool  # between any two of the step's candidates
    generation_count: int = 1


class SearchOptimizer(BaseOptimizer):
    """A subclass implements `run_algorithm`."""

    #: The algorithm's state, a NamedTuple, against which a checkpoint is validated.
    state_type: Any = Any

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        own_options: dict[str, Any],
        *,
        seed: int | None = None,
        maximize: bool = False,
        weight_decay: float = 0.0,
        bounds: Bounds = None,
        evaluate: str = "auto",
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
        process_group: Any = None,
    ) -> None:
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        validate_count("seed", seed, 0)
        validate_option(seed < 2**63, "seed", seed, "less than 2**63")
        shared = {"maximize": maximize, "evaluate": evaluate, "memory_budget": memory_budget}
        options = {"lr": lr, "weight_decay": weight_decay, "bounds": bounds, **shared}
        super().__init__(params, options | own_options)
        self.process_group = process_group
        self.optimizer_state |= {"seed": int(seed), "step_count": 0, "loss_has_varied": False}
        self.optimizer_state |= {"requires_grad_mask": [], "algorithm_state": None}

    @functools.cached_property
    def plan_cache(self) -> PlanCache:
        return PlanCache()  # `__getstate__` leaves it out of copies

    def validate_options(self, group: Mapping[str, Any]) -> None:
        super().validate_options(group)
        evaluate = group["evaluate"]
        validate_option(evaluate in _EVALUATE_MODES, "evaluate", evaluate, f"in {_EVALUATE_MODES}")
        validate_count("memory_budget", group["memory_budget"], 1)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if 0 < (lr := self.param_groups[-1]["lr"]) <= _MAX_GRADIENT_LR:
            issue_warning(
                LearningRateWarning,
                f"lr={lr} looks left over from a gradient optimizer. Here it "
                "multiplies the size of every move, and 1.0 gives the usual sizes.",
            )

    def get_state_fields(self) -> dict[str, Any]:
        fields = {"seed": int, "step_count": int, "loss_has_varied": bool}
        fields |= {"requires_grad_mask": list[bool], "algorithm_state": self.state_type | None}
        return super().get_state_fields() | fields

    def get_state_sizes(self, name: str, parsed: dict[str, Any]) -> dict[str, int]:
        if name != "algorithm_state":
            return {}
        # For the parameters that were trainable at the time.
        pairs = zip(self.get_parameters(), parsed["requires_grad_mask"], strict=False)
        trained = {id(param): view_as_real(param) for param, flag in pairs if flag}
        return {"weights": sum(param.numel() for param in trained.values())}

    def run_algorithm(self, state: Any, context: StepContext, evaluator: Evaluator) -> StepSummary:
        raise NotImplementedError

    def create_evaluator_options(self) -> EvaluatorOptions:
        group = self.process_group
        split = self.param_groups[0].get("split_population", False)
        if split and group is None:
            validate_option(
                dist.is_initialized(), "split_population", split, "a process group to exist"
            )
            group = dist.group.WORLD
        return EvaluatorOptions(
            self.get_option("evaluate"), self.get_option("memory_budget"), group, split
        )

    def run_step(self, closure: Closure) -> Any:
        verification_state = self.optimizer_state["verification_state"].copy()
        context = self.create_search_context(verification_state)
        weights, options = context.weights, self.create_evaluator_options()
        group = options.process_group
        # What the model holds at the end, however the step ends.
        final = context.start if weights.limits is None else weights.read()
        with ensure_cleanup(lambda: weights.write(final)):
            start, seed = context.start, context.seed
            if context.step_index == 0:
                start = Communicator(group, weights.device).broadcast_tensor(start)
            if weights.limits is not None or group is not None:
                weights.write(start)
            evaluator = Evaluator(closure, weights, options, verification_state, self.plan_cache)
            if evaluator.communicator.size > 1:  # ranks that drew their own seeds would diverge
                seed = int(evaluator.communicator.broadcast_tensor(torch.tensor(seed)))
            # The closure may have written to a parameter.
            context = dataclasses.replace(context, start=evaluator.start, seed=seed)
            try:
                with disable_autocast():
                    summary = self.run_algorithm(
                        self.get_algorithm_state(weights), context, evaluator
                    )
            finally:
                final = evaluator.accepted_weights
            final = summary.result.weights
        self.commit_state(context, summary, verification_state, evaluator.path, evaluator.reason)
        return evaluator.returned

    def create_search_context(self, state: VerificationState, is_flat: bool = True) -> StepContext:
        optimizer_state = self.optimizer_state
        fields = {
            "seed": optimizer_state["seed"],
            "loss_has_varied": optimizer_state["loss_has_varied"],
        }
        return self.create_context(
            state, is_flat, step_index=optimizer_state["step_count"], **fields
        )

    def get_requires_grad_mask(self) -> list[bool]:
        return [*map(is_trainable, self.get_parameters())]

    def get_algorithm_state(self, weights: ParameterVector) -> Any:
        """None at first, and when other parameters are trainable than in the last step."""
        state = self.optimizer_state["algorithm_state"]
        if (
            state is None
            or self.optimizer_state["requires_grad_mask"] != self.get_requires_grad_mask()
        ):
            return None
        # The model may have changed its device or dtype since.
        moved = (v.to(weights.device, weights.dtype) if torch.is_tensor(v) else v for v in state)
        return type(state)(*moved)

    def commit_state(
        self,
        context: StepContext,
        summary: StepSummary,
        verification_state: VerificationState,
        path: str,
        reason: str,
    ) -> None:
        loss: Any = summary.result.loss  # `report` reads a deferred one, which is always finite
        evaluation_count = self.optimizer_state["report"].evaluations + summary.evaluation_count
        loss_has_varied = context.loss_has_varied or summary.loss_has_varied
        self.optimizer_state = self.optimizer_state | {
            "report": Report(loss, evaluation_count, path, reason),
            "seed": context.seed,
            "step_count": context.step_index + summary.generation_count,
            "loss_has_varied": loss_has_varied,
            "requires_grad_mask": self.get_requires_grad_mask(),
            "algorithm_state": summary.result.state,
            "verification_state": verification_state,
        }
        if not (isinstance(loss, Deferred) or math.isfinite(loss)):
            warn_once(verification_state, NonFiniteLossWarning, _NON_FINITE_MESSAGE)
        elif not loss_has_varied and any(context.learning_rates):
            warn_once(verification_state, ConstantLossWarning, _CONSTANT_LOSS_MESSAGE)
