"""What Hybrid adds to CG. contract/test_gradient_methods.py tests what they share."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_dfo import CG, Hybrid
from torch_dfo.algorithms.conjugate_directions import (
    compute_conjugate_direction,
    get_steepest_direction,
)


def run(optimizer, closure, steps):
    for _ in range(steps):
        optimizer.step(closure)
    return optimizer.report.loss


def rastrigin(w):
    """A minimum near every integer point; the lowest, 0, at the origin."""
    return (w**2 + 10 * (1 - torch.cos(2 * math.pi * w))).sum()


@pytest.mark.parametrize("seed", range(3))
def test_escapes_a_poor_minimum_where_cg_stays(seed, device):
    def final(kind, **options):
        w = torch.tensor([2.01, -0.98, 3.0], dtype=torch.float64, requires_grad=True)
        optimizer = kind([w], **options)
        return run(optimizer, lambda: rastrigin(w), 150), w.round().tolist()

    assert final(CG) == (pytest.approx(13.929, abs=1e-3), [2, -1, 3])
    assert final(Hybrid, seed=seed) == (pytest.approx(0, abs=1e-9), [0, 0, 0])


def test_revives_a_dead_unit_that_has_no_gradient(device):
    x = torch.linspace(-1, 1, 33)[:, None]

    def final(kind):
        model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1))
        values = [[[1.0], [-0.1]], [0.0, -0.3], [[1.0, 1.0]], [0.0]]
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, values), strict=True)))
        return run(kind(model.parameters()), lambda: F.mse_loss(model(x), x.abs()), 40)

    assert final(CG) > 0.03  # one unit fits only one arm of |x|
    assert final(Hybrid) < 1e-6


def test_walks_only_after_a_stall_and_on_a_fast_path():
    w = torch.tensor([2.1, -0.9], requires_grad=True)
    optimizer = Hybrid([w])
    while optimizer.phase == "descent":
        optimizer.step(lambda: rastrigin(w))
    assert torch.autograd.grad(rastrigin(w), w)[0].abs().max() < 0.05
    optimizer.step(lambda: rastrigin(w))
    assert optimizer.report.path != "closure"
    assert optimizer.phase == "descent"


def test_without_history_its_descent_is_cg():
    first, second = (torch.tensor([-1.2, 1.0, 2.0], requires_grad=True) for _ in range(2))
    matrix = torch.randn(5, 3)
    run(CG([first]), lambda: (matrix @ first - 1).cosh().sum(), 5)
    optimizer = Hybrid([second], history_size=0, searches_per_step=2)
    run(optimizer, lambda: (matrix @ second - 1).cosh().sum(), 3)  # of 1, 2 and 2 searches
    assert torch.equal(first, second)


def test_directions_match_the_bfgs_formula():
    size, pairs = 6, 3
    root = torch.randn(size, size, dtype=torch.float64)
    identity = torch.eye(size, dtype=torch.float64)
    hessian, gradient = root @ root.T + identity, torch.randn(size, dtype=torch.float64)
    state, moves, last_size = get_steepest_direction(gradient), [], gradient @ gradient
    for step in (0.3, 1.5, 0.7, 1.9, 1.2):
        moves.append(step * state.direction)
        change = hessian @ moves[-1]
        inverse = identity * (moves[-1] @ change) / (change @ change)
        for move in moves[-pairs:]:
            curved = move @ hessian @ move
            shear = identity - torch.outer(move, hessian @ move) / curved
            inverse = shear @ inverse @ shear.T + torch.outer(move, move) / curved
        scaled = inverse @ (gradient + change)
        expected = max(scaled @ change / last_size, 0) * state.direction - scaled
        if expected @ (gradient + change) >= 0:
            expected = -scaled
        state = compute_conjugate_direction(state, step, gradient, gradient + change, pairs)
        torch.testing.assert_close(state.direction, expected)
        gradient = gradient + change
        last_size = scaled @ gradient


def test_gets_further_than_cg_on_the_same_calls():
    x = torch.rand(200, 4)
    y = torch.sin(6 * x[:, :1]) * x[:, 1:2] + x[:, 2:3] * x[:, 3:]

    def final(kind, **options):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 12), nn.Sigmoid(), nn.Linear(12, 1))
        optimizer, losses = kind(model.parameters(), **options), []

        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            losses.append(loss.item())
            return loss

        while len(losses) < 500:
            optimizer.step(closure)
        return min(losses[:500])

    assert final(Hybrid) < final(CG) / 2


def test_the_history_keeps_to_the_memory_budget():
    w, matrix = torch.zeros(100, requires_grad=True), torch.randn(100, 100)
    optimizer = Hybrid([w], memory_budget=10_000)
    run(optimizer, lambda: (matrix @ w - 1).square().sum(), 3)
    tensors = [leaf for leaf in tree_leaves(optimizer.state_dict()) if torch.is_tensor(leaf)]
    history_bytes = sum(tensor.nbytes for tensor in tensors if tensor.shape[1:] == (100,))
    assert 0 < 3 * history_bytes <= 10_000  # a step holds up to three histories


def test_walks_away_from_a_nan_start():
    w = torch.tensor([-0.2], requires_grad=True)
    run(Hybrid([w], evaluate="closure"), lambda: (w - w.log()).sum(), 5)
    assert w.item() == pytest.approx(1, abs=1e-2)


def test_only_walks_where_there_is_no_gradient_and_says_so_once():
    w = torch.zeros(2, requires_grad=True)
    with pytest.warns(UserWarning, match=r"no gradient.*can only walk") as caught:
        loss = run(Hybrid([w]), lambda: (w - 1).square().sum().item(), 8)
    assert len(caught) == 1
    assert loss == 0


@pytest.mark.parametrize(
    "option",
    [{"history_size": -1}, {"searches_per_step": 0}, {"patience": 0.5}, {"tolerance": -1.0}],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"Invalid {next(iter(option))}"):
        Hybrid([torch.ones(1, requires_grad=True)], **option)


def test_a_bad_phase_is_named():
    with pytest.raises(ValueError, match="Invalid phase"):
        Hybrid([torch.ones(1, requires_grad=True)]).phase = "run"
