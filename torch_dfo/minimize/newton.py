"""Newton's method from function values, which finds a smooth minimum in few generations."""

from collections.abc import Callable

import numpy as np

from ..core.parameters import FloatArray

_MAX_ITERATION_COUNT, _MAX_FAILURE_COUNT = 30, 3
_MAX_STEP_LENGTH = 100.0  # in scales
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 6, 32  # steps of different lengths in one iteration
_DIFFERENCE_RATIO = 0.005  # the finite differences' size, relative to the last step
_FAILURE_SHRINKAGE = 0.1


def create_offsets(dimension: int) -> FloatArray:
    """The points that determine a quadratic: ±e[i], then e[i] + e[j] for i < j."""
    identity, (rows, columns) = np.eye(dimension), np.triu_indices(dimension, 1)
    return np.vstack([identity, -identity, identity[rows] + identity[columns]])


def _estimate_derivatives(changes: FloatArray, dimension: int) -> tuple[FloatArray, FloatArray]:
    """The gradient and the Hessian, from the changes of the cost at `create_offsets`."""
    forward, backward, mixed = np.split(changes, [dimension, 2 * dimension])
    hessian, (rows, columns) = np.diag(forward + backward), np.triu_indices(dimension, 1)
    hessian[rows, columns] = hessian[columns, rows] = mixed - forward[rows] - forward[columns]
    return (forward - backward) / 2, hessian


def _create_steps(gradient: FloatArray, hessian: FloatArray, count: int) -> FloatArray:
    """Multiples of Newton's step, then ever more damped ones."""
    curvatures, axes = np.linalg.eigh(hessian)
    # With absolute values a saddle repels, and the floor limits the step on a linear slope.
    floor = max(1e-12 * abs(curvatures).max(), 1e-6 * abs(gradient).max())
    curvatures, slopes = np.maximum(abs(curvatures), floor), gradient @ axes
    multiples = 2.0 ** (np.arange(count // 4 + 1)[:, None] / 2)
    dampings = np.geomspace(curvatures.min() / 3, 10 * curvatures.max(), count - len(multiples))
    steps = np.vstack([multiples * slopes / curvatures, slopes / (curvatures + dampings[:, None])])
    return -steps @ axes.T


def descend_by_newton(
    evaluate: Callable[[FloatArray], FloatArray],
    point: FloatArray,
    cost: float,
    scales: FloatArray,
    eps: float,
) -> None:
    """Searches from `point`, whose `cost` is finite, until it stops gaining.

    `evaluate` maps rows to costs or infinity, with a relative precision of `eps`. The finite
    differences start at `scales` and then follow the steps' length, so they average over
    roughness at first and are accurate at the end.
    """
    offsets, size, failure_count = create_offsets(len(point)) * scales, 1.0, 0
    step_count = min(max(len(offsets), _MIN_STEP_COUNT), _MAX_STEP_COUNT)
    for _ in range(_MAX_ITERATION_COUNT):
        points = point + size * offsets
        costs, next_size = evaluate(points), _FAILURE_SHRINKAGE * size
        with np.errstate(all="ignore"):
            gradient, hessian = _estimate_derivatives(costs - cost, len(point))
        if np.isfinite(hessian).all() and gradient.any():
            steps = size * _create_steps(gradient, hessian, step_count)
            steps *= np.minimum(_MAX_STEP_LENGTH / abs(steps).max(1, keepdims=True), 1.0)
            step_costs = evaluate(point + steps * scales)
            if step_costs.min() < cost:
                next_size = _DIFFERENCE_RATIO * float(np.linalg.norm(steps[step_costs.argmin()]))
            points, costs = np.vstack([points, point + steps * scales]), np.r_[costs, step_costs]
        has_gained = costs.min() < cost - eps ** (2 / 3) * abs(cost)
        if costs.min() < cost:
            point, cost = points[costs.argmin()], float(costs.min())
        size, failure_count = max(next_size, 10 * eps**0.5), 0 if has_gained else failure_count + 1
        if failure_count == _MAX_FAILURE_COUNT:
            return
