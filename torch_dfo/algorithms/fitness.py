"""The cost that every optimizer minimizes: `sign * loss + weight_decay / 2 * weight ** 2`."""

import math

import numpy as np
from torch import Tensor

from ..core.candidates import Candidates, DenseCandidates, compute_norms
from ..core.deferred import Deferred, fetch_array, get_value, map_value
from ..core.parameters import FloatArray, IndexArray
from .base import Feedback, StepContext


def fetch_decays(context: StepContext, candidates: Candidates) -> FloatArray | Deferred[FloatArray]:
    """Each candidate's weight decay term, or a single 0."""
    if not any(context.weight_decays):
        return np.zeros(1)
    norms = compute_norms(candidates, context.weights.sizes, context.weight_decays, 2)
    return map_value(lambda values: values / 2, fetch_array(norms))


def compute_fitness(sign: float, losses: FloatArray, decays: FloatArray) -> FloatArray:
    """Each candidate's cost, with infinity for all that are not finite."""
    costs = sign * losses + decays
    return np.where(np.isfinite(costs), costs, math.inf)


def compute_start_cost(context: StepContext, feedback: Feedback, loss: float) -> float:
    return float(compute_fitness(context.sign, np.array(loss), np.array(feedback.start_decay)))


def compute_cost(context: StepContext, flat: Tensor, loss: float) -> float:
    decays = get_value(fetch_decays(context, DenseCandidates(flat[None])))
    return float(compute_fitness(context.sign, np.array([loss]), decays)[0])


def compute_cost_gradient(context: StepContext, flat: Tensor, loss_gradient: Tensor) -> Tensor:
    gradient = loss_gradient if context.sign > 0 else -loss_gradient
    if not any(context.weight_decays):
        return gradient
    return gradient + context.weights.expand_per_parameter(context.weight_decays) * flat


def compute_decay_changes(
    context: StepContext, indices: IndexArray, old: Tensor, new: Tensor
) -> Tensor:
    """The change of the decay term if the weights `indices` go from `old` to `new`."""
    decay = context.weights.expand_per_parameter(context.weight_decays, indices)
    return decay / 2 * (new - old) * (new + old)
