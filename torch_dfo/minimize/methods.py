"""The searches of `minimize`. Each returns when it has converged, which a target rules out."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from ..algorithms.bound_transform import (
    UNITS_PER_WIDTH,
    find_bounded_weights,
    map_to_bounded,
    map_to_unbounded,
)
from ..core.parameters import FloatArray, copy_to_host
from ..optim.awdo import AWDO
from ..optim.cmaes import CMAES
from ..optim.es import ES
from ..optim.mrw import MRW
from ..optim.population import PopulationOptimizer
from ..optim.wdo import WDO
from .newton import create_offsets, descend_by_newton
from .objective import Objective

OPTIMIZER_CLASSES: dict[str, type] = {cls.__name__: cls for cls in (CMAES, MRW, ES, AWDO, WDO)}
_AGREEING_RUN_COUNT = 3  # runs of CMA-ES that must end at the best value
_MAX_STAGNANT_STEP_COUNT = 200  # of the methods that do not restart
# The coordinate search ends after this many sweeps without a gain, plus some for each gain so far.
_IDLE_SWEEP_COUNT, _IDLE_SWEEPS_PER_GAIN, _MAX_IDLE_SWEEP_COUNT = 3, 4, 30
_MIN_GAIN_FRACTION = 0.2  # of the median gain; CMA-ES makes smaller gains more cheaply
_SWEEP_RATE_RANGE = (0.3, 5.0)  # in tenths of the bounds' width
_REFINEMENT_SIGMA = 0.01
_MAX_NEWTON_VARIABLE_COUNT = 16  # an iteration evaluates n (n + 3) / 2 points for the derivatives
_TRACED_NEWTON_START_COUNT = 4
_BOUNDED_DIFFERENCE, _RELATIVE_DIFFERENCE = 0.2, 0.1  # the first finite differences


def run_default_method(objective: Objective, rng: np.random.Generator) -> None:
    """Newton's method, then CMA-ES with restarts, and MRW from each new best minimum."""

    def search_variables() -> None:
        if _search_coordinates(objective, rng):
            sigma = _REFINEMENT_SIGMA * _estimate_unit(objective)
            _run_until_restart(_create_optimizer(CMAES, objective, rng, sigma=sigma), objective)

    if objective.weights.count <= _MAX_NEWTON_VARIABLE_COUNT:
        _run_newton(objective, rng)
    _run_cmaes(objective, rng, search_variables)


def run_single_method(cls: type, objective: Objective, rng: np.random.Generator) -> None:
    if cls is CMAES:
        _run_cmaes(objective, rng, lambda: None)
        return
    optimizer, stagnant_count = _create_optimizer(cls, objective, rng), 0
    while stagnant_count < _MAX_STAGNANT_STEP_COUNT or objective.limits.target > -math.inf:
        previous_cost = objective.best.cost
        if cls is MRW:
            _run_sweep(optimizer, objective)
        else:
            _run_generation(optimizer, objective)
        stagnant_count = 0 if objective.best.cost < previous_cost else stagnant_count + 1


def _create_optimizer(
    cls: type, objective: Objective, rng: np.random.Generator, **options: Any
) -> Any:
    point = nn.Parameter(objective.best.x.clone())
    return cls([point], bounds=objective.bounds, seed=int(rng.integers(2**62)), **options)


def _run_generation(optimizer: PopulationOptimizer, objective: Objective) -> None:
    optimizer.tell(objective.evaluate_population(optimizer.ask().stacked[0]))
    objective.finish_generation()


def _run_sweep(optimizer: MRW, objective: Objective) -> None:
    group = optimizer.param_groups[0]
    group["weights_per_step"] = objective.weights.count
    trial_count = 2 * len(group["sizes"]) + group["random_trials"]
    objective.run_coordinate_step(optimizer, objective.weights.count * trial_count)
    objective.finish_generation()


def _run_until_restart(optimizer: CMAES, objective: Objective) -> None:
    restart_count = optimizer.restart_count
    while optimizer.restart_count == restart_count:
        _run_generation(optimizer, objective)


def _is_lower(cost: float, reference: float, objective: Objective) -> bool:
    """By more than the precision at which a run of CMA-ES ends."""
    if not math.isfinite(reference):
        return cost < reference
    rtol = torch.finfo(objective.weights.dtype).eps ** (2 / 3)
    start_cost = objective.start.cost if math.isfinite(objective.start.cost) else reference
    return reference - cost > rtol * abs(reference) + rtol**2 * abs(start_cost - reference)


def _run_cmaes(
    objective: Objective, rng: np.random.Generator, refine_minimum: Callable[[], None]
) -> None:
    optimizer, final_costs = _create_optimizer(CMAES, objective, rng), []
    while True:
        previous_cost = objective.best.cost
        _run_until_restart(optimizer, objective)
        final_costs.append(optimizer.optimizer_state["algorithm_state"].final_cost)
        if len(final_costs) == 1 or _is_lower(objective.best.cost, previous_cost, objective):
            refine_minimum()
        best_cost = objective.best.cost
        agreeing_count = sum(not _is_lower(best_cost, cost, objective) for cost in final_costs)
        if agreeing_count >= _AGREEING_RUN_COUNT and objective.limits.target == -math.inf:
            return


def _run_newton(objective: Objective, rng: np.random.Generator) -> None:
    """From the best of the start and a sample of the range between finite bounds."""
    weights = objective.weights

    def evaluate_points(points: FloatArray) -> FloatArray:
        vectors = map_to_bounded(weights, weights.create_tensor(points))
        losses = objective.evaluate_population(weights.split_like_leaves(vectors)[0])
        objective.finish_generation()
        return np.where(np.isfinite(losses), losses, math.inf)

    def descend_from(point: FloatArray, cost: float) -> None:
        relative = _RELATIVE_DIFFERENCE * np.where(point == 0, 1.0, abs(point))
        scales = np.where(is_bounded, _BOUNDED_DIFFERENCE, relative)
        if math.isfinite(cost):
            descend_by_newton(evaluate_points, point, cost, scales, torch.finfo(weights.dtype).eps)

    is_bounded, start_cost = copy_to_host(find_bounded_weights(weights)) > 0, objective.best.cost
    start = copy_to_host(map_to_unbounded(weights, weights.join([objective.best.x])))
    if not is_bounded.any():
        descend_from(start, start_cost)
        return
    for attempt in range(_TRACED_NEWTON_START_COUNT):
        draws = rng.uniform(-1, 1, create_offsets(weights.count).shape)
        points = start + UNITS_PER_WIDTH * draws * is_bounded  # the bounds reflect them
        costs = evaluate_points(points)
        if attempt == 0 and start_cost <= costs.min():
            descend_from(start, start_cost)
        else:
            descend_from(points[costs.argmin()], float(costs.min()))
        if objective.path == "closure":  # where each point costs a call, CMA-ES is more economical
            return


def _estimate_unit(objective: Objective) -> float:
    """1 where bounds give the unit, and otherwise from the size of the best point."""
    if find_bounded_weights(objective.weights).any():
        return 1.0
    return float(objective.weights.join([objective.best.x]).square().mean().sqrt()) / 2 or 0.5


def _search_coordinates(objective: Objective, rng: np.random.Generator) -> bool:
    """Whether large changes of single variables lead out of the best point's local minimum."""
    gains: list[float] = []
    idle_count = 0
    while idle_count < min(
        _IDLE_SWEEP_COUNT + _IDLE_SWEEPS_PER_GAIN * len(gains), _MAX_IDLE_SWEEP_COUNT
    ):
        previous_cost = objective.best.cost
        optimizer = _create_optimizer(MRW, objective, rng, sizes=(0.5,), random_trials=10)
        rate = math.exp(rng.uniform(*np.log(_SWEEP_RATE_RANGE)))
        optimizer.param_groups[0]["lr"] = rate * _estimate_unit(objective)
        _run_sweep(optimizer, objective)
        idle_count, gain = idle_count + 1, previous_cost - objective.best.cost
        is_significant = not gains or gain > _MIN_GAIN_FRACTION * np.median(gains)
        if is_significant and _is_lower(objective.best.cost, previous_cost, objective):
            gains, idle_count = [*gains, gain], 0
    return bool(gains)
