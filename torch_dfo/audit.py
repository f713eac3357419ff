"""Is a trained model stuck in a poor minimum?"""

import contextlib
import copy
import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .algorithms.fitness import compute_cost
from .backends.closure.backend import Closure
from .core.isolation import ensure_cleanup, isolate_state
from .core.parameters import ParameterVector
from .core.torch_compat import FunctionMode, get_storage_id, inference_mode, iterate_tensors
from .optim.descent import start_descent
from .optim.hybrid import Hybrid
from .optim.search import SearchOptions
from .optim.validation import is_finite, validate_count, validate_option
from .tracing.side_effects import SideEffectTracker

# Stricter than Hybrid's own, since a false stall gives a false verdict.
_STALL_WINDOW, _TOLERANCE = 100, 1e-5


class Verdict(enum.StrEnum):
    NOT_CONVERGED = "not converged"
    BETTER_MINIMUM = "a better minimum nearby"
    NONE_FOUND = "none found within this budget"


_MEANINGS = {
    Verdict.NOT_CONVERGED: "Gradient descent had not finished. Train on, then audit again.",
    Verdict.BETTER_MINIMUM: "Gradient descent is stuck here, and the walk got out.",
    Verdict.NONE_FOUND: "That does not prove this minimum the lowest.",
}


@dataclass(frozen=True)
class Audit:
    """What `audit` found. Gains are never negative, and they count ``weight_decay``."""

    verdict: Verdict
    loss: float
    """The closure's, at the model's own weights."""
    best_loss: float
    """The closure's, at `weights`."""
    descent_gain: float
    """From going on with gradient descent."""
    walk_gain: float
    """From walking after that, and descending from wherever the walk led."""
    descent_finished: bool
    """Whether the first descent stalled within its budget."""
    evaluations: int
    weights: list[Tensor] = field(repr=False, compare=False)
    """The best found, one tensor for each trainable parameter."""
    _target: ParameterVector = field(repr=False, compare=False)

    @isolate_state
    def apply(self) -> None:
        """Writes the best weights into the audited model."""
        flat = self._target.join(self.weights)
        with ensure_cleanup(lambda: self._target.write(flat)):
            pass

    def __str__(self) -> str:
        unfinished = "" if self.descent_finished else " (still falling when its budget ran out)"
        return (
            f"Verdict: {self.verdict}. {_MEANINGS[self.verdict]}\n"
            f"  loss          {self.loss:.6g}\n"
            f"  descent gain  {self.descent_gain:.6g}{unfinished}\n"
            f"  walk gain     {self.walk_gain:.6g}\n"
            f"  best loss     {self.best_loss:.6g}, after {self.evaluations:,} evaluations"
        )


@isolate_state
def audit(
    params: ParamsT,
    closure: Closure,
    *,
    descent_steps: int = 200,
    walks: int = 20,
    lr: float = 1.0,
    rtol: float = 0.01,
    atol: float = 1e-8,
    **options: Unpack[SearchOptions],
) -> Audit:
    """Finishes the gradient descent, then walks, and says which of them found a lower loss.

    A walk that gains on an unfinished descent proves no poor minimum, so the gains are kept apart.
    Weights, buffers, gradients and random generators are left as they were.

    Args:
        params: Parameters or parameter groups.
        closure: Computes the training loss on fixed data. It may call ``backward()``.
        descent_steps: The budget of the first descent, in steps of `Hybrid` (ten line searches
            each), and that of all the later ones together.
        walks: Steps of `MRW`. Each visits 1,024 weights, or all if there are fewer.
        lr: Multiplies the walk's changes, which reach up to 1.0 by default.
        rtol: A gain counts if it exceeds ``atol + rtol * |loss|``.
        atol: See ``rtol``.
        **options: See `SearchOptions`. Give the ``weight_decay`` that training used. The seed is
            0 by default.
    """
    validate_option(callable(closure), "closure", closure, "a function that computes the loss")
    validate_count("descent_steps", descent_steps, 1)
    validate_count("walks", walks, 1)
    for name, value in (("rtol", rtol), ("atol", atol)):
        validate_option(is_finite(value, 0), name, value, "a number, at least 0")
    validate_option(is_finite(lr) and lr > 0, "lr", lr, "a positive number")
    options["seed"] = options.get("seed") or 0
    if isinstance(params, list):  # they may be another optimizer's groups, which torch fills in
        params = [copy.copy(item) if isinstance(item, dict) else item for item in params]
    optimizer = Hybrid(params, lr, patience=_STALL_WINDOW, tolerance=_TOLERANCE, **options)
    state = optimizer.optimizer_state["verification_state"]
    context = optimizer.create_context(state)
    weights = context.weights

    def run_step() -> float:
        rewind_state()
        optimizer.step(closure)
        return compute_cost(context, weights.read(), optimizer.report.loss)

    with _preserve_state(closure, weights) as rewind_state:
        with start_descent(optimizer, closure, None, state) as (descent, _):
            if not descent.is_start_finite():
                raise ValueError("the loss or its gradient is not finite at the model's weights")
        start = descent.state.best
        for _ in range(descent_steps):
            descended = run_step()
            if finished := optimizer.phase == "walk":
                break
        walked, steps_left = descended, descent_steps if finished else 0
        for _ in range(walks):
            optimizer.phase = "walk"
            before, walked = walked, run_step()
            while walked < before and optimizer.phase == "descent" and steps_left:
                walked, steps_left = run_step(), steps_left - 1
        best = weights.split_like_leaves(weights.read())

    # The walk's paths and the closure round differently.
    descent_gain, walk_gain = max(start.cost - descended, 0.0), max(descended - walked, 0.0)
    min_gain = atol + rtol * abs(start.cost)
    if descent_gain > min_gain or (walk_gain > min_gain and not finished):
        verdict = Verdict.NOT_CONVERGED
    else:
        verdict = Verdict.BETTER_MINIMUM if walk_gain > min_gain else Verdict.NONE_FOUND
    report = optimizer.report
    return Audit(
        *(verdict, start.loss, report.loss, descent_gain, walk_gain, finished),
        *(report.evaluations, best, weights),
    )


class _GradientStash(FunctionMode):
    """Sets each parameter's gradient aside when first touched, which is before any zero_grad."""

    def __init__(self) -> None:
        super().__init__()
        self._stashed: dict[int, tuple[Tensor, Tensor | None]] = {}

    def call_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.stash_gradients([*args, *kwargs.values()])
        return function(*args, **kwargs)

    def stash_gradients(self, values: list[Any]) -> None:
        for tensor in iterate_tensors(values):
            if tensor.is_leaf and tensor.requires_grad and id(tensor) not in self._stashed:
                self._stashed[id(tensor)] = tensor, tensor.grad
                tensor.grad = None

    def restore_gradients(self) -> None:
        for tensor, gradient in self._stashed.values():
            tensor.grad = gradient


@contextlib.contextmanager
def _preserve_state(closure: Closure, weights: ParameterVector) -> Iterator[Callable[[], None]]:
    """Undoes the block's calls of the closure, and yields what rewinds buffers and generators."""
    with inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        gradients, tracker = _GradientStash(), SideEffectTracker()
        stack.enter_context(ensure_cleanup(functools.partial(weights.write, weights.read())))
        stack.enter_context(ensure_cleanup(gradients.restore_gradients))
        gradients.stash_gradients(weights.leaves)
        try:
            with gradients, tracker:
                closure()
        finally:
            snapshot = tracker.create_snapshot()
            stack.enter_context(ensure_cleanup(snapshot.restore_values))
        # A closure that writes to a parameter must not rewind the search.
        parameter_storages = {get_storage_id(param) for param in weights.params}
        others = [
            pair for pair in snapshot.tensors if get_storage_id(pair[0]) not in parameter_storages
        ]
        snapshot.restore_values()
        yield snapshot._replace(tensors=others).restore_values
