"""What every optimizer here shares: torch's `Optimizer` protocol, its state and its report."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT, StateDict
from torch.utils._pytree import tree_map_only

from ..algorithms.base import StepContext
from ..backends.closure.backend import Closure
from ..core.deferred import get_value
from ..core.diagnostics import has_warned, warn_once
from ..core.isolation import isolate_state
from ..core.parameters import ParameterVector
from ..core.schema import Loss, StateParser, convert_to_plain_data
from ..runtime.verification import VerificationState, create_verification_state
from ..warnings import BoundsWarning
from .checkpoint import FORMAT_VERSION, STATE_KEY, migrate_state, pack_state, unpack_state
from .frameworks import SkippedBatch, adapt_closure
from .validation import is_finite, parse_bounds, validate_flag, validate_option, validate_parameter


class Report(NamedTuple):
    """The state of the run after the last step."""

    loss: Loss = math.nan
    """The closure's loss at the weights that the step left.

    After ES's ``tell``, or a ``tell`` that shortened a move on minibatches, it is from before.
    """
    evaluations: int = 0
    """Candidates evaluated so far."""
    path: str = "closure"
    """How the last step evaluated most of them: ``"closure"``, or the name of a faster way."""
    reason: str = "no step has been taken"
    """Why the step, or a part of it, took a slower path; otherwise empty."""


class BaseOptimizer(torch.optim.Optimizer):
    """Keeps all state in one :attr:`optimizer_state` of tensors and plain values.

    A step builds a new dict and stores it last, so an exception leaves the old one whole.
    """

    #: Options that may differ between parameter groups.
    per_group_options: tuple[str, ...] = ("lr", "weight_decay", "bounds")
    #: Options that format 1 lacks, with the values that give its behaviour.
    added_options: ClassVar[dict[str, Any]] = {}
    process_group: Any = None

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self.optimizer_state = {
            "report": Report(),
            "verification_state": create_verification_state(),
        }

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            # As plain data, so that a pickle opens after the state's classes have changed.
            "state": {STATE_KEY: convert_to_plain_data(self.optimizer_state)},
            "format_version": FORMAT_VERSION,
            # A process group cannot be copied or pickled, but its name identifies it.
            "process_group": getattr(self.process_group, "group_name", self.process_group),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("format_version", 1)
        super().__setstate__(state)
        del self.defaults["differentiable"]  # torch adds this option, which no group has
        if "defaults" in state:  # from a pickle; `load_state_dict` passes a parsed state
            self.state = defaultdict(dict, self.state)
            self.optimizer_state = self._parse_state(
                migrate_state(self.optimizer_state, version), False
            )
        for options in (self.defaults, *self.param_groups):
            options |= self.added_options | options

    @property
    def optimizer_state(self) -> dict[str, Any]:
        # Not under a parameter, so that frameworks neither cast nor split it.
        return self.state[STATE_KEY]  # type: ignore[index]

    @optimizer_state.setter
    def optimizer_state(self, optimizer_state: dict[str, Any]) -> None:
        self.state[STATE_KEY] = optimizer_state  # type: ignore[index]

    @property
    def report(self) -> Report:
        """The loss, the evaluations so far, and the evaluation path with its reason."""
        report = self.optimizer_state["report"]
        return report._replace(loss=get_value(report.loss))

    def get_option(self, name: str) -> Any:
        """An option that holds for all groups."""
        return self.param_groups[0][name]

    def get_parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def validate_options(self, group: Mapping[str, Any]) -> None:
        """Raises ``ValueError`` for an invalid option. Subclasses add their own."""
        for name in ("lr", "weight_decay"):
            validate_option(is_finite(group[name], 0), name, group[name], "a number, at least 0")
        validate_flag("maximize", group["maximize"])

    def validate_groups(self, groups: list[dict[str, Any]] | None = None) -> None:
        """Validates `groups`, by default `param_groups`, and normalizes their `bounds`."""
        groups = self.param_groups if groups is None else groups
        for group in groups:
            for name in self.defaults.keys() - group.keys():
                raise ValueError(f"a parameter group lacks the option {name}")
            for param in group["params"]:
                if param.requires_grad:
                    validate_parameter(param)
            self.validate_options(group)
            group["bounds"] = parse_bounds(group["bounds"], group["params"])
            for name in (
                self.defaults.keys() - self.per_group_options if group is not groups[0] else ()
            ):
                value, first = group[name], groups[0][name]
                if value != first:
                    validate_option(False, name, value, f"{first!r}, as in the first group")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups and isinstance(param_group, dict):
            shared = {
                name: self.get_option(name)
                for name in self.defaults.keys() - self.per_group_options
            }
            param_group = shared | param_group
        super().add_param_group(param_group)
        try:
            self.validate_groups([self.param_groups[0], self.param_groups[-1]])
        except ValueError:
            self.param_groups.pop()
            raise

    def get_trainable(self) -> list[tuple[Tensor, dict[str, Any]]]:
        """Each parameter that is neither frozen nor uninitialized, once, with its group."""
        found = {
            id(param): (param, group)
            for group in self.param_groups
            for param in group["params"]
            if is_trainable(param) and param.numel()
        }
        if not found:
            raise ValueError(
                "all parameters are frozen or uninitialized; set requires_grad=True on those "
                "that should move, and run a lazy module once"
            )
        return [*found.values()]

    def create_context(
        self, state: VerificationState, is_flat: bool = True, **fields: Any
    ) -> StepContext:
        """Its `start` is the model's weights within their bounds, or empty unless `is_flat`."""
        params, groups = zip(*self.get_trainable(), strict=True)
        weights = ParameterVector(params, [group["bounds"] for group in groups])
        return StepContext(
            weights,
            _clamp_initial_weights(weights, state) if is_flat else weights.create_tensor([]),
            [float(group["lr"]) for group in groups],
            [float(group["weight_decay"]) for group in groups],
            -1.0 if self.get_option("maximize") else 1.0,
            **fields,
        )

    @isolate_state
    def step(self, closure: Closure | None = None) -> Any:
        """Takes one step, and returns what the closure gave at the weights it started from."""
        closure = adapt_closure(closure, type(self).__name__)
        try:
            is_first = not self.optimizer_state["report"].evaluations
            if is_first and any(map(is_lazy, self.get_parameters())):
                with torch.enable_grad():
                    closure()  # initializes lazy modules
            self.validate_groups()
            return self.run_step(closure)
        except SkippedBatch:
            return None

    def run_step(self, closure: Closure) -> Any:
        raise NotImplementedError

    def state_dict(self) -> StateDict:
        def add_state(_: object, state_dict: StateDict) -> StateDict:
            name = type(self).__name__
            return pack_state(state_dict, self.optimizer_state, name, self.get_parameters())

        # As the first hook, so that the user's hooks receive the complete state dict.
        with self.register_state_dict_post_hook(add_state, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        def parse_state_dict(_: object, saved: StateDict) -> StateDict:
            params = self.get_parameters()
            optimizer_state = unpack_state(saved, type(self).__name__, params)
            optimizer_state = tree_map_only(
                Tensor, lambda t: t.to(params[0].device, copy=True), optimizer_state
            )
            # The state of a run with NaN or infinite weights has such values too.
            require_finite = all(is_lazy(p) or p.is_meta or p.isfinite().all() for p in params)
            optimizer_state = self._parse_state(optimizer_state, require_finite)
            pairs = zip(saved["param_groups"], self.param_groups, strict=False)
            self.validate_groups(
                [self.added_options | new | {"params": old["params"]} for new, old in pairs]
            )
            return saved | {"state": {STATE_KEY: optimizer_state}}

        # As the last hook, so that the user's hooks can convert a checkpoint before validation.
        with self.register_load_state_dict_pre_hook(parse_state_dict):
            super().load_state_dict(state_dict)

    def get_state_fields(self) -> dict[str, Any]:
        """The annotation of each entry of `optimizer_state`. Subclasses add their own."""
        return {"report": Report, "verification_state": VerificationState}

    def get_state_sizes(self, name: str, parsed: dict[str, Any]) -> dict[str, int]:
        """The sizes that the shapes in the entry `name` must have, from the earlier entries."""
        return {}

    def _parse_state(self, optimizer_state: dict[str, Any], require_finite: bool) -> dict[str, Any]:
        parsed: dict[str, Any] = {}
        for name, annotation in self.get_state_fields().items():
            parser = StateParser(self.get_state_sizes(name, parsed), require_finite)
            parsed |= parser.parse_fields(optimizer_state, {name: annotation}, "state")
        return parsed


def is_trainable(param: Tensor) -> bool:
    return param.requires_grad and not is_lazy(param)


def _clamp_initial_weights(weights: ParameterVector, state: VerificationState) -> Tensor:
    """Warns once in a run if a weight is outside its bounds."""
    flat = weights.read()
    if weights.limits is not None and not has_warned(state, BoundsWarning):
        low, high = weights.limits
        if outside_count := int(((flat < low) | (flat > high)).sum()):
            message = f"{outside_count:,} of {weights.count:,} weights are outside bounds"
            warn_once(state, BoundsWarning, f"{message}, and are clamped to them.")
    return flat if weights.limits is None else weights.constrain(flat)
