"""ES's step on a large model: as `SearchOptimizer.run_step`, without a flat vector."""

import dataclasses
import functools
from typing import Any

import torch

from ..algorithms.base import StepContext, StepResult
from ..algorithms.es_fine_tuning import DEFAULT_SIGMA, FineTuningStrategy, select_parameters
from ..backends.closure.backend import Closure
from ..core.distributed import Communicator
from ..core.isolation import ensure_cleanup
from ..core.low_rank import LowRankUpdate, iterate_blocks
from ..core.parameters import ParameterVector
from ..core.torch_compat import disable_autocast
from ..runtime.low_rank_evaluator import LowRankEvaluator
from .search import DEFAULT_MEMORY_BUDGET, SearchOptimizer, StepSummary

# Unless memory_budget is set, activations of further candidates take this fraction of the model.
_MEMORY_FRACTION = 0.15
_MIN_SAMPLE_COUNT = 12  # of a layer's inputs, from which the size of a perturbation is estimated
_SAMPLING_STREAM, _ROUNDING_STREAM = 1, 2


def run_fine_tuning_step(
    optimizer: SearchOptimizer, closure: Closure, population: int | None
) -> Any:
    """With a `population` of None, it depends on the cost of this step's candidates."""
    verification_state = optimizer.optimizer_state["verification_state"].copy()
    context = optimizer.create_search_context(verification_state, is_flat=False)
    state = optimizer.get_algorithm_state(context.weights)
    selection = select_parameters(state, context)
    context = _restrict_context(context, selection.indices)
    weights, options = context.weights, optimizer.create_evaluator_options()
    pair_count = selection.default_pair_count if population is None else (population - 1) // 2
    if context.step_index == 0 and options.process_group is not None:
        _broadcast_weights(context, Communicator(options.process_group, weights.device))
    evaluator = LowRankEvaluator(
        *(closure, weights, options, verification_state, optimizer.plan_cache),
        sample_count=max(pair_count, _MIN_SAMPLE_COUNT),
        seed=int(context.create_rng(_SAMPLING_STREAM, context.step_index).integers(2**63)),
        memory_fraction=_MEMORY_FRACTION
        if options.memory_budget == DEFAULT_MEMORY_BUDGET
        else None,
    )
    if evaluator.communicator.size > 1:  # ranks that drew their own seeds would diverge
        seed = int(evaluator.communicator.broadcast_tensor(torch.tensor(context.seed)))
        context = dataclasses.replace(context, seed=seed)
    uses = evaluator.collect_parameter_uses()
    if context.step_index == 0 and not any(uses):
        raise ValueError(
            "no torch operation in the closure reads a trainable parameter. Run the model inside "
            "the closure. If it reads the weights outside torch, pass fine_tune=False"
        )
    strategy = FineTuningStrategy(
        *(pair_count, float(optimizer.get_option("sigma") or DEFAULT_SIGMA), selection, uses),
        evaluator.tolerance,
        functools.partial(evaluator.evaluate_candidates, sign=context.sign),
    )
    with disable_autocast(), torch.no_grad():
        state = strategy.begin_step(state, evaluator.loss, context)
        for _ in range(optimizer.get_option("generations_per_step")):
            state, move, has_varied = strategy.run_generation(state, context)
            if move is not None:
                rng = context.create_rng(_ROUNDING_STREAM, context.step_index)
                update = LowRankUpdate(weights.leaves, move, rng)
                with ensure_cleanup(update.write_remaining_blocks):
                    pass  # an interrupt takes effect once all parameters have moved
            result = StepResult(context.start, state, state.loss)
            summary = StepSummary(result, 1 + 2 * pair_count, has_varied)
            optimizer.commit_state(
                context, summary, verification_state, evaluator.path, evaluator.reason
            )
            context = dataclasses.replace(
                context,
                step_index=context.step_index + 1,
                loss_has_varied=context.loss_has_varied or has_varied,
            )
    return evaluator.returned


def _restrict_context(context: StepContext, indices: list[int]) -> StepContext:
    """The other parameters count as frozen."""
    return dataclasses.replace(
        context,
        weights=ParameterVector([context.weights.leaves[index] for index in indices]),
        learning_rates=[context.learning_rates[index] for index in indices],
        weight_decays=[context.weight_decays[index] for index in indices],
    )


def _broadcast_weights(context: StepContext, communicator: Communicator) -> None:
    """All ranks start from the first one's weights."""
    for param in context.weights.leaves if communicator.size > 1 else ():
        for _, block in iterate_blocks(param):
            block.copy_(communicator.broadcast_tensor(block.contiguous()))
