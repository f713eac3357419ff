"""Conjugate directions, preconditioned with the curvature that earlier steps have shown."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from ..core.schema import Vector


class Curvature(NamedTuple):
    """The history of L-BFGS, oldest first."""

    steps: Annotated[Tensor, ("pairs", "weights")]
    gradient_differences: Annotated[Tensor, ("pairs", "weights")]
    # The upper triangle of steps @ gradient_differences.T.
    products: Annotated[Tensor, ("pairs", "pairs")]


class DirectionState(NamedTuple):
    direction: Vector  # of the next line search
    squared_norm: Annotated[Tensor, ()]  # g . H g, which divides the next beta
    curvature: Curvature | None = None


def get_steepest_direction(gradient: Tensor) -> DirectionState:
    return DirectionState(-gradient, gradient @ gradient)


def compute_conjugate_direction(
    state: DirectionState, step: float, old: Tensor, new: Tensor, history_size: int
) -> DirectionState:
    """The state after a step along `state.direction` changed the gradient from `old` to `new`.

    With a `history_size` of 0, H is the identity and this is plain Polak-Ribière+.
    """
    difference, curvature = new - old, state.curvature
    # A pair with negative curvature would make the next direction an ascent direction.
    if history_size and state.direction @ difference > 0:
        curvature = _append_pair(curvature, step * state.direction, difference, history_size)
    scaled = new if curvature is None else _precondition_gradient(curvature, new)
    beta = (scaled @ difference / state.squared_norm).clamp(min=0)
    direction = beta * state.direction - scaled
    if not direction @ new < 0:  # after an inexact search; the curvature is still valid
        direction = -scaled
    return DirectionState(direction, scaled @ new, curvature)


def _append_pair(
    curvature: Curvature | None, step: Tensor, difference: Tensor, history_size: int
) -> Curvature:
    if curvature is None:
        return Curvature(step[None], difference[None], (step @ difference).view(1, 1))
    first = max(len(curvature.steps) + 1 - history_size, 0)
    steps = torch.cat([curvature.steps[first:], step[None]])
    differences = torch.cat([curvature.gradient_differences[first:], difference[None]])
    products = torch.nn.functional.pad(curvature.products[first:, first:], (0, 1, 0, 1))
    products[:, -1] = steps @ difference
    return Curvature(steps, differences, products)


def _precondition_gradient(curvature: Curvature, gradient: Tensor) -> Tensor:
    """H g, for the limited-memory BFGS estimate H of the inverse Hessian.

    Each loop of the usual two-loop recursion is one triangular solve.
    """
    steps, differences, products = curvature
    solve = torch.linalg.solve_triangular
    alphas = solve(products, (steps @ gradient)[:, None], upper=True)[:, 0]
    scale = products[-1, -1] / (differences[-1] @ differences[-1])
    residual = scale * (gradient - alphas @ differences)
    right_side = products.diagonal() * alphas - differences @ residual
    return residual + solve(products.T, right_side[:, None], upper=False)[:, 0] @ steps
