"""Optimizers that evaluate a whole population a step, through a closure or by ask and tell."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypedDict, Unpack

import numpy as np
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from ..algorithms.base import Origin, PopulationAlgorithm, StepContext
from ..core.candidates import Candidates
from ..core.deferred import get_value
from ..core.isolation import ensure_cleanup, isolate_state
from ..core.parameters import FloatArray, are_vectors_equal, copy_to_host, view_as_real
from ..core.schema import Vector
from ..core.tolerance import get_relative_tolerance
from ..core.torch_compat import disable_autocast
from ..runtime import captured_updates
from ..runtime.evaluator import Evaluator
from .base import is_trainable
from .generation import PendingCosts, detect_external_weights, run_generation
from .search import SearchOptimizer, SearchOptions, StepSummary
from .validation import validate_count, validate_flag


class PopulationOptions(SearchOptions, total=False):
    """The further keyword options of WDO, AWDO and ES."""

    population: int
    """Candidates per generation, 25 by default. For ES, the first is the model's own weights."""
    generations_per_step: int
    """Generations that a step runs on one closure call, and so on one batch. 1 by default."""
    split_population: bool
    """Ranks that share one objective each evaluate a part of the population."""


class Population(list[Any]):
    """The candidates of one generation, each ready for `torch.func.functional_call`.

    Attributes:
        stacked: All of them in one structure of tensors ``[population, ...]``, for `torch.vmap`.
    """

    stacked: Any


class PopulationOptimizer(SearchOptimizer):
    """A subclass implements `create_algorithm`, and sets `state_type` and `pending_type`."""

    #: What the algorithm's `ask` returns for its `tell`, against which a checkpoint is validated.
    pending_type: Any = Any
    added_options: ClassVar[dict[str, Any]] = {"generations_per_step": 1}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        own_options: dict[str, Any] | None = None,
        **options: Unpack[PopulationOptions],
    ) -> None:
        own = {
            "population": options.pop("population", 25),
            "generations_per_step": options.pop("generations_per_step", 1),
            "split_population": options.pop("split_population", False),
        }
        super().__init__(params, lr, own | (own_options or {}), **options)  # type: ignore[misc]
        self.optimizer_state |= {"pending_generation": None}

    def validate_options(self, group: Mapping[str, Any]) -> None:
        super().validate_options(group)
        validate_count("population", group["population"], 3)
        validate_count("generations_per_step", group["generations_per_step"], 1)
        validate_flag("split_population", group["split_population"])
        params = [view_as_real(param) for param in self.get_parameters() if is_trainable(param)]
        required_bytes = group["population"] * self.estimate_candidate_bytes(params)
        if required_bytes > group["memory_budget"]:
            raise ValueError(
                f"a population of {group['population']:,} on {sum(p.numel() for p in params):,} "
                f"weights needs {required_bytes:,} bytes a step, more than memory_budget "
                f"({group['memory_budget']:,}); lower the population, raise the budget, or "
                "use ES without bounds, which fine-tunes a large model in inference memory"
            )

    def get_state_fields(self) -> dict[str, Any]:
        fields = {"start": Vector, "requires_grad_mask": list[bool], "candidates": Candidates}
        pending: Any = TypedDict("PendingGeneration", fields | {"state": self.pending_type})  # type: ignore[misc]
        return super().get_state_fields() | {"pending_generation": pending | None}

    def commit_state(self, *arguments: Any) -> None:
        self.optimizer_state = self.optimizer_state | {"pending_generation": None}
        super().commit_state(*arguments)

    def estimate_candidate_bytes(self, params: list[Tensor]) -> int:
        """The working memory that a step needs for each candidate: by default, two vectors."""
        return 2 * sum(param.numel() * max(param.element_size(), 4) for param in params)

    def create_algorithm(self) -> PopulationAlgorithm[Any]:
        """For the current options."""
        raise NotImplementedError

    def run_algorithm(self, state: Any, context: StepContext, evaluator: Evaluator) -> StepSummary:
        algorithm, generation_count = (
            self.create_algorithm(),
            self.get_option("generations_per_step"),
        )
        updates = captured_updates.CapturedUpdates(
            self.plan_cache, self.get_option("memory_budget")
        )
        if (
            context.start.device.type == captured_updates.DEVICE_TYPE
            and not evaluator.calls_closure
        ):
            context = dataclasses.replace(context, run_update=updates.run_update)
        origin, start_loss, has_varied = Origin.NEW_TRACE, evaluator.start_loss, False
        for _ in range(generation_count):
            result, losses = run_generation(
                algorithm, state, context, evaluator, start_loss, origin
            )
            has_varied = has_varied or _has_varied(losses)
            state, origin, start_loss = result.state, Origin.SAME_TRACE, result.loss
            if generation_count > 1:
                context = dataclasses.replace(
                    context, start=result.weights, step_index=context.step_index + 1
                )
        evaluator.reason = evaluator.reason or updates.failure
        return StepSummary(result, generation_count * len(losses), has_varied, generation_count)

    @isolate_state
    def ask(self, model: nn.Module | None = None) -> Population:
        """The next candidates, to be evaluated in any way and reported with `tell`.

        Args:
            model: Names the parameters, if the optimizer was not given ``named_parameters()``.

        Returns:
            For each candidate, a dict from names to tensors; with no names known, a list of
            tensors in the order of the trainable parameters.
        """
        self.validate_groups()
        verification_state = self.optimizer_state["verification_state"].copy()
        context = self.create_search_context(verification_state)
        algorithm, state = self.create_algorithm(), self.get_algorithm_state(context.weights)
        is_external = get_value(detect_external_weights(state, context.start))
        context = dataclasses.replace(context, has_external_weights=is_external)
        candidates, pending = algorithm.ask(state, context)
        names = self._get_names(context.weights.leaves, model)
        parts = context.weights.split_like_leaves(candidates.vectors)
        stacked = [part.clone() for part in parts]

        def attach_names(tensors: Sequence[Tensor]) -> Any:
            return [*tensors] if names is None else dict(zip(names, tensors, strict=True))

        # Each has its own memory, or sending one to a worker would send them all.
        rows = range(len(candidates))
        population = Population(attach_names([part[i].clone() for part in stacked]) for i in rows)
        population.stacked = attach_names(stacked)
        generation = {"start": context.start, "requires_grad_mask": self.get_requires_grad_mask()}
        self.optimizer_state = self.optimizer_state | {
            "verification_state": verification_state,
            "pending_generation": generation | {"candidates": candidates, "state": pending},
        }
        return population

    def _get_names(self, params: list[Tensor], model: nn.Module | None) -> list[str] | None:
        if model is not None:
            known = {id(param): name for name, param in model.named_parameters()}
            for index, param in enumerate(params):
                if id(param) not in known:
                    raise ValueError(
                        f"ask(model): parameter {index} with shape {tuple(param.shape)} is not in "
                        "model.named_parameters()"
                    )
        elif all("param_names" in group for group in self.param_groups):
            known = {
                id(param): name
                for group in self.param_groups
                for name, param in zip(group["param_names"], group["params"], strict=True)
            }
        else:
            return None
        return [known[id(param)] for param in params]

    @isolate_state
    def tell(self, losses: Sequence[Any] | Tensor | FloatArray, loss: float | None = None) -> None:
        """Finishes the step that `ask` began.

        Args:
            losses: One for each candidate, in order.
            loss: The loss of the model's own weights under the same conditions. Give it when
                the objective changes between generations (new episodes, a new batch), or a
                lucky old loss is never beaten.
        """
        if (pending := self.optimizer_state["pending_generation"]) is None:
            raise RuntimeError("tell() needs the candidates of an ask() made since the last step")
        self.validate_groups()
        verification_state = self.optimizer_state["verification_state"].copy()
        context, candidates = self.create_search_context(verification_state), pending["candidates"]
        if isinstance(losses, Tensor):
            values = copy_to_host(losses.detach())
        else:
            values = np.array(
                [v.item() if isinstance(v, Tensor) else v for v in losses], np.float64
            )
        if values.shape != (len(candidates),):
            raise ValueError(
                f"tell() needs {len(candidates)} losses, one for each candidate, "
                f"but got shape {values.shape}"
            )
        is_same_mask = pending["requires_grad_mask"] == self.get_requires_grad_mask()
        if not (is_same_mask and are_vectors_equal(pending["start"], context.start)):
            raise RuntimeError(
                "the model's weights changed between ask() and tell(), and tell() would overwrite "
                "them. Evaluate candidates with functional_call or a model copy, or ask again"
            )
        with disable_autocast():
            algorithm, tolerance = (
                self.create_algorithm(),
                get_relative_tolerance(context.weights.dtypes),
            )
            feedback = PendingCosts(algorithm, candidates, context).create_feedback(
                values, None if loss is None else float(loss), Origin.CALLER, tolerance
            )
            result = algorithm.tell(pending["state"], candidates, feedback, context)
        with ensure_cleanup(lambda: context.weights.write(result.weights)):
            self._opt_called = True  # or a scheduler would warn that no step was taken
        summary = StepSummary(result, len(values), _has_varied(values))
        reason = "the caller evaluates the candidates"
        self.commit_state(context, summary, verification_state, "ask and tell", reason)


def _has_varied(losses: FloatArray) -> bool:
    return bool((losses != losses[0]).any()) and not np.isnan(losses).all()
