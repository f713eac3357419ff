"""One generation of a population algorithm: ask, evaluate and tell.

On a fast CUDA path it waits for the device once, for the losses. Other numbers are deferred.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algorithms.base import Feedback, Origin, PopulationAlgorithm, StepContext, StepResult
from ..algorithms.fitness import compute_fitness, fetch_decays
from ..core import deferred
from ..core.candidates import Candidates, DenseCandidates
from ..core.deferred import Deferred, fetch_scalar, get_value, map_value
from ..core.parameters import FloatArray, are_vectors_equal
from ..runtime.evaluator import Evaluator


def detect_external_weights(state: Any, start: Tensor) -> bool | Deferred[bool]:
    """Whether `start` differs from `state.best`, for a state that keeps the weights it left."""
    if (last := getattr(state, "best", None)) is None or last is start:
        return False
    if not deferred.is_asynchronous(start.device):
        return not are_vectors_equal(last, start)
    is_equal = (last == start) | (last.isnan() & start.isnan())
    return map_value(lambda flag: not flag, fetch_scalar(is_equal.all()))


class PendingCosts:
    """The weight decay terms of a generation, whose copies start before its evaluation."""

    def __init__(
        self, algorithm: PopulationAlgorithm[Any], candidates: Candidates, context: StepContext
    ) -> None:
        self._sign, self._decays = context.sign, fetch_decays(context, candidates)
        self._start_decays = self._decays
        if not algorithm.includes_start and any(context.weight_decays):
            self._start_decays = fetch_decays(context, DenseCandidates(context.start[None]))

    def create_feedback(
        self, losses: FloatArray, start_loss: float | None, origin: Origin, tolerance: float
    ) -> Feedback:
        costs = compute_fitness(self._sign, losses, get_value(self._decays))
        start_decay = float(get_value(self._start_decays)[0])
        return Feedback(losses, costs, start_loss, start_decay, origin, tolerance)


def run_generation(
    algorithm: PopulationAlgorithm[Any],
    state: Any,
    context: StepContext,
    evaluator: Evaluator,
    start_loss: float | Deferred[float],
    origin: Origin,
) -> tuple[StepResult[Any], FloatArray]:
    """The result, and the candidates' losses."""

    def ask_and_evaluate(context: StepContext) -> tuple[Candidates, Any, PendingCosts, FloatArray]:
        candidates, pending = algorithm.ask(state, context)
        costs = PendingCosts(algorithm, candidates, context)
        if algorithm.includes_start and evaluator.calls_closure:  # its loss is known
            others = evaluator.evaluate_candidates(candidates[1:], context.sign)
            return candidates, pending, costs, np.r_[get_value(start_loss), others]
        # A fast path rounds in its own way, which must not decide ties with the start.
        return candidates, pending, costs, evaluator.evaluate_candidates(candidates, context.sign)

    is_external, generation = detect_external_weights(state, context.start), None
    if isinstance(is_external, Deferred) and not evaluator.calls_closure:
        generation = ask_and_evaluate(context)  # speculatively, since the flag is rarely true
    if get_value(is_external):
        context, generation = dataclasses.replace(context, has_external_weights=True), None
    candidates, pending, costs, losses = generation or ask_and_evaluate(context)
    start_loss = get_value(start_loss)
    feedback = costs.create_feedback(losses, start_loss, origin, evaluator.tolerance)
    result = algorithm.tell(pending, candidates, feedback, context)
    if not result.is_evaluated:
        weights, loss, is_reverted = _evaluate_move(result.weights, start_loss, context, evaluator)
        state = algorithm.confirm_move(result.state, weights, loss, is_reverted)
        result = StepResult(weights, state, loss)
    return result, losses


def _evaluate_move(
    weights: Tensor, start_loss: float, context: StepContext, evaluator: Evaluator
) -> tuple[Tensor, float | Deferred[float], bool | Deferred[bool]]:
    """The weights to keep, their loss, and whether a loss that is not finite reverted the move."""
    start = context.start
    if weights is start:
        return start, start_loss, False
    # A deferred result is then finite either way, so no warning depends on it.
    device_loss = evaluator.launch_evaluation(weights) if math.isfinite(start_loss) else None
    loss: float | Deferred[float] = start_loss
    if device_loss is not None:
        weights = torch.where(device_loss.isfinite(), weights, start)
        loss = fetch_scalar(device_loss)
    else:
        # On a GPU, a comparison would cost a transfer, like the evaluation itself.
        if not ((start.is_cpu or evaluator.calls_closure) and torch.equal(weights, start)):
            moved = DenseCandidates(weights[None])
            loss = float(evaluator.evaluate_candidates(moved, context.sign)[0])
        weights = weights if math.isfinite(get_value(loss)) else start
    kept_loss = map_value(lambda value: value if math.isfinite(value) else start_loss, loss)
    return weights, kept_loss, map_value(lambda value: not math.isfinite(value), loss)
