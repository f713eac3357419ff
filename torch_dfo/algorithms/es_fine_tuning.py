"""ES on a model that is too large to copy, and that large steps would ruin.

The random factors are those of `es.py`. Here they come in mirrored pairs, which measure the loss's
slope and curvature. Both set the step, which goes into the weights at once, without momentum.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.candidates import get_matrix_shape
from ..core.low_rank import (
    LayerInputs,
    LowRankCandidates,
    ParameterUse,
    compute_decay_terms,
    compute_root_mean_squares,
)
from ..core.parameters import FloatArray, copy_to_device
from ..core.schema import Loss
from .base import StepContext
from .loss_response import ROUNDING_ERROR_RATIO, LossResponse, split_pairs
from .perturbations import draw_factors

#: Sigma is the root sum of squares, over the parameters, of the relative change of their outputs.
DEFAULT_SIGMA = 0.4
# On minibatches, more candidates soon fit little but the batch's noise. More batches do better.
_DEFAULT_PAIR_COUNT, _POOLED_PAIR_COUNT = 4, 16
# A step moves one scope of parameters, and runs the layers before them only once. Late layers need
# fewer operations per candidate, and their slopes agree better between batches.
_SCOPES = _ALL, _LAST_TWO_THIRDS, _LAST_THIRD, _POOLED = range(4)
_SCOPE_CYCLE = (_ALL, _LAST_THIRD, _LAST_THIRD, _LAST_TWO_THIRDS, _LAST_THIRD, _LAST_THIRD)
_POOLED_STEP_COUNT = 7  # after each step of that cycle; one costs little more than a forward pass
_MIN_DEEP_PARAMETER_COUNT = 12  # with fewer, every step moves all
# On minibatches, a move is `_RATE / (pair_count + _RATE_PAIR_OFFSET)` times the sum of the Newton
# steps along the directions. If all directions have the same effect, a rate of 2 diverges.
_RATE, _RATE_PAIR_OFFSET = 1.3, 6
_DECAY_STEP_COUNT = 10  # after this many steps the rate falls as 1 / √t, to average out the batches
# An objective is fixed if so many steps in a row began at the last one's loss, to within a fraction
# of the effect of a perturbation.
_MIN_UNCHANGED_COUNT, _NEGLIGIBLE_CHANGE = 3, 0.1
_MOVE_FRACTIONS = (1, 1 / 3, 1 / 9)
# The smallest scale of a vector, and of a matrix times √fan_in, such as LoRA's matrix of zeros.
_MIN_VECTOR_SCALE, _MIN_MATRIX_GAIN = 0.02, 0.5
# A matrix below this fraction of the smallest scale is unscaled: its size says nothing about how
# far it must move. If a step moves one, sigma beyond its initial value applies to those alone.
_UNSCALED_FRACTION = 0.5


class FineTuningState(NamedTuple):
    weight_scales: list[float]  # per parameter, the root mean square of the first step's weights
    # Per parameter, in the last step that moved all:
    depths: list[float]  # 0 if it was not read
    pooled_mask: list[bool]
    responses: list[LossResponse]  # per scope
    step_count: int = 0
    unchanged_count: int = 0  # consecutive steps that began at the last one's loss
    loss: Loss = math.nan  # at the weights left


class Selection(NamedTuple):
    """The parameters that a step moves."""

    scope: int
    indices: list[int]

    @property
    def default_pair_count(self) -> int:
        return _POOLED_PAIR_COUNT if self.scope == _POOLED else _DEFAULT_PAIR_COUNT


def select_parameters(state: FineTuningState | None, context: StepContext) -> Selection:
    rates, params = context.learning_rates, context.weights.leaves
    everything = Selection(_ALL, [*range(len(rates))])
    if state is None or sum(map(bool, state.depths)) + 1 < _MIN_DEEP_PARAMETER_COUNT:
        return everything
    pooled = [index for index, rate in enumerate(rates) if rate and state.pooled_mask[index]]
    position, offset = divmod(state.step_count, 1 + _POOLED_STEP_COUNT if pooled else 1)
    if offset:
        return Selection(_POOLED, pooled)
    if (scope := _SCOPE_CYCLE[position % len(_SCOPE_CYCLE)]) == _ALL:
        return everything
    later = [index for index, rate in enumerate(rates) if rate and state.depths[index] >= scope / 3]
    # A bias or a gain shifts all examples' outputs alike. That direction has by far the largest
    # curvature, and would limit the steps of the matrices.
    indices = [index for index in later if params[index].ndim > 1] or later
    return Selection(scope, indices) if indices else everything


class Generation(NamedTuple):
    state: FineTuningState
    move: LowRankCandidates | None  # to be added to the weights
    loss_has_varied: bool


@dataclass(frozen=True)
class FineTuningStrategy:
    """Serves one step, and so one objective."""

    pair_count: int
    initial_sigma: float
    selection: Selection  # a context has only these parameters
    uses: Sequence[ParameterUse | None]  # for each of those
    tolerance: float  # the relative rounding error of a loss
    compute_losses: Callable[[LowRankCandidates], FloatArray]

    def begin_step(
        self, state: FineTuningState | None, loss: float, context: StepContext
    ) -> FineTuningState:
        """`loss` is that of the model's weights under this step's objective."""
        depths = [0.0 if use is None else use.depth for use in self.uses]
        pooled_mask = [use is not None and use.is_pooled for use in self.uses]
        if state is None:
            scales = np.nan_to_num(compute_root_mean_squares(context.weights.leaves), posinf=0)
            responses = [LossResponse(self.initial_sigma)] * len(_SCOPES)
            return FineTuningState(scales.tolist(), depths, pooled_mask, responses, 1, loss=loss)
        if self.selection.scope == _ALL:
            state = state._replace(depths=depths, pooled_mask=pooled_mask)
        response = state.responses[self.selection.scope]
        is_unchanged = (
            abs(loss - state.loss) <= _NEGLIGIBLE_CHANGE * response.slope * response.sigma
        )
        count = state.unchanged_count + 1 if is_unchanged else 0
        return state._replace(step_count=state.step_count + 1, unchanged_count=count, loss=loss)

    def run_generation(self, state: FineTuningState, context: StepContext) -> Generation:
        if not any(context.learning_rates):
            return Generation(state, None, False)
        signs = np.kron(np.eye(self.pair_count), [[1.0], [-1.0]])
        left, right = self._draw_directions(state, context)
        sigma = state.responses[self.selection.scope].sigma
        candidates = LowRankCandidates(left, right, sigma * signs)
        compute_costs = _create_cost_function(candidates, context)
        losses = np.r_[state.loss, self.compute_losses(candidates)]
        costs = compute_costs(losses, np.r_[0 * signs[:1], candidates.coefficients])
        has_varied = bool((losses[1:] != losses[1]).any()) and not np.isnan(losses).all()
        step, state = self._compute_step(state, costs, context)
        # The move was fitted to this batch, so one that does harm even here is far too long.
        for fraction in _MOVE_FRACTIONS if step.any() else ():
            move = replace(candidates, coefficients=fraction * step[None])
            loss = self.compute_losses(move)
            if self._is_acceptable(compute_costs(loss, move.coefficients)[0], costs):
                return Generation(state._replace(loss=float(loss[0])), move, has_varied)
        return Generation(state, None, has_varied)

    def _compute_step(
        self, state: FineTuningState, costs: FloatArray, context: StepContext
    ) -> tuple[FloatArray, FineTuningState]:
        """The multiple of each direction in the move, and the adapted state."""
        scope, step = self.selection.scope, np.zeros(self.pair_count)
        response = state.responses[scope]
        if (costs[1:] == costs[1]).all():
            response = response.record_tie(costs, self.initial_sigma, self.tolerance)
        else:
            slopes, _ = split_pairs(costs, response.sigma)
            response = response.record_costs(costs).adapt_sigma(
                self.initial_sigma, self.tolerance, any(self._measure_scales(state, context)[1])
            )
            rate, decay = max(context.learning_rates), 1.0
            if state.unchanged_count < _MIN_UNCHANGED_COUNT:
                rate *= _RATE / (self.pair_count + _RATE_PAIR_OFFSET)
                decay = math.sqrt(_DECAY_STEP_COUNT / (state.step_count - 1 + _DECAY_STEP_COUNT))
            step = decay * response.compute_step(slopes, rate)
        # A scope without measurements starts at the latest sigma.
        responses = [r if r.sample_count else LossResponse(response.sigma) for r in state.responses]
        responses[scope] = response
        return step, state._replace(responses=responses)

    def _is_acceptable(self, cost: float, costs: FloatArray) -> bool:
        """Whether a move's `cost` exceeds `costs[0]` by no more than rounding can explain."""
        rounded = costs[0] + ROUNDING_ERROR_RATIO * self.tolerance * abs(costs[0])
        upper_quartile = np.sort(costs[1:])[3 * self.pair_count // 2]
        return cost < math.inf and cost <= max(costs[0], min(rounded, upper_quartile))

    def _measure_scales(
        self, state: FineTuningState, context: StepContext
    ) -> tuple[list[float], list[bool]]:
        """Each parameter's scale, and whether it is unscaled and moves."""
        scales, unscaled_mask = [], []
        terms = self.selection.indices, context.weights.leaves, self.uses, context.learning_rates
        for index, param, use, rate in zip(*terms, strict=True):
            fan_in = get_matrix_shape(param)[use.inputs.dimension if use and use.inputs else 1]
            floor = _MIN_MATRIX_GAIN / math.sqrt(fan_in) if param.ndim > 1 else _MIN_VECTOR_SCALE
            scales.append(max(state.weight_scales[index], floor))
            is_small = state.weight_scales[index] < _UNSCALED_FRACTION * floor
            unscaled_mask.append(bool(is_small and param.ndim > 1 and use and rate))
        return scales, unscaled_mask

    def _draw_directions(
        self, state: FineTuningState, context: StepContext
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The left and right factors, in each parameter's dtype."""
        rng, rates = context.create_rng(), context.learning_rates
        # A parameter that the closure did not read would only collect noise.
        shares = [
            0 if use is None else r / max(rates) for use, r in zip(self.uses, rates, strict=True)
        ]
        unit = 1 / math.sqrt(max(sum(map(bool, shares)), 1))
        scales, unscaled_mask = self._measure_scales(state, context)
        if any(unscaled_mask):
            fraction = min(self.initial_sigma / state.responses[self.selection.scope].sigma, 1)
            scales = np.where(unscaled_mask, scales, fraction * np.array(scales)).tolist()
        left, right = [], []
        terms = context.weights.leaves, self.uses, shares, scales
        for param, use, share, scale in zip(*terms, strict=True):
            shape = get_matrix_shape(param)
            factors = [
                copy_to_device(draws, param.device)
                for draws in draw_factors(shape, self.pair_count, rng)
            ]
            _, inputs, row_mask, _ = use or ParameterUse(0)
            if inputs is not None:
                factors[inputs.dimension] = _compute_input_factor(inputs)[: self.pair_count]
            if row_mask is not None:
                factors[0] = factors[0] * row_mask
            left.append((factors[0] * (unit * share * scale)).to(param.dtype))
            right.append(factors[1].to(param.dtype))
        return left, right


def _compute_input_factor(inputs: LayerInputs) -> Tensor:
    """Directions in which the inputs vary, since the loss responds to no others.

    Each is scaled so that its product with an input is as large as that of a vector of signs.
    """
    samples = inputs.deviations
    rows = torch.cat([inputs.mean[None], samples / math.sqrt(len(samples))])
    directions = samples.where(samples.any(1, keepdim=True), inputs.mean)
    directions = torch.nn.functional.normalize(directions, eps=1e-30)
    lengths = rows.norm() / (directions @ rows.t()).norm(dim=1, keepdim=True)
    # If this batch's inputs barely vary, a longer one could have a huge effect on other inputs.
    return (directions * lengths.clamp(max=math.sqrt(rows.shape[1]))).nan_to_num_(0, 0, 0)


def _create_cost_function(
    candidates: LowRankCandidates, context: StepContext
) -> Callable[[FloatArray, FloatArray], FloatArray]:
    """As `compute_fitness`, from losses and coefficients, less the decay of the model's weights."""
    terms = None
    if any(context.weight_decays):
        terms = compute_decay_terms(context.weights.leaves, context.weight_decays, candidates)

    def compute_costs(losses: FloatArray, coefficients: FloatArray) -> FloatArray:
        costs = context.sign * losses
        if terms is not None:
            costs = costs + ((terms[0] + coefficients @ terms[1] / 2) * coefficients).sum(1)
        return np.where(np.isfinite(costs), costs, math.inf)

    return compute_costs
