"""The frame of a step that descends along gradients, for CG, Hybrid and the audit."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from ..algorithms.cg import Descent, LineSearchState
from ..backends.closure.backend import Closure
from ..backends.closure.gradients import GradientEvaluator
from ..core.distributed import Communicator
from ..core.isolation import ensure_cleanup
from ..core.torch_compat import inference_mode
from ..runtime.verification import VerificationState, record_repeatability, warn_stateful
from .base import BaseOptimizer, Report


@contextlib.contextmanager
def start_descent(
    optimizer: BaseOptimizer,
    closure: Closure,
    previous: LineSearchState | None,
    state: VerificationState,
) -> Iterator[tuple[Descent, GradientEvaluator]]:
    """Makes a step's first call. However the block ends, the model holds the best point so far."""
    with inference_mode(False):
        context = optimizer.create_context(state)
        weights, group = context.weights, optimizer.process_group
        original = weights.read()
        descent: Descent | None = None
        with ensure_cleanup(
            lambda: weights.write(descent.state.best.weights if descent else original)
        ):
            start = context.start
            if previous is None:
                start = Communicator(group, weights.device).broadcast_tensor(start)
            if weights.limits is not None or group is not None:
                weights.write(start)
            evaluator = GradientEvaluator(closure, weights, group)
            context = dataclasses.replace(context, start=evaluator.backend.current)
            # The closure gets its autocast back; the directions need full precision.
            with (
                evaluator.backend.allow_further_calls(),
                torch.autocast(weights.device.type, enabled=False),
            ):
                descent = Descent(context, evaluator, previous)
                yield descent, evaluator


def check_repeatability(
    descent: Descent, evaluator: GradientEvaluator, state: VerificationState
) -> None:
    """Warns of a closure that fetches a new batch at every call. It calls it once in a run."""
    if state["repeatable"] is None:
        best = descent.state.best
        losses = best.loss, evaluator.compute_loss(best.weights)[1]
        if not record_repeatability(state, *losses, descent.tolerance):
            warn_stateful(state, "Its line searches compare unfairly.")


def create_report(descent: Descent, evaluator: GradientEvaluator, previous: Report) -> Report:
    evaluation_count = previous.evaluations + evaluator.call_count
    reason = "gradients come from the closure"
    return Report(descent.state.best.loss, evaluation_count, "closure", reason)
