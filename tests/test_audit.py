"""The audit's verdicts on problems with known minima, and its lack of side effects."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_dfo import Verdict, audit

# The roots of the double well's derivative, at its two minima.
LOCAL_MINIMUM, _, GLOBAL_MINIMUM = sorted(np.roots([400, 0, -64, 1]).real.tolist(), reverse=True)


def compute_double_well(w):
    return 100 * w**4 - 32 * w**2 + w + 4


def create_least_squares(solved, decay=0.0, dtype=torch.float32):
    """A convex problem with badly scaled inputs, and its one minimum."""
    x = torch.randn(50, 6, dtype=dtype) * torch.logspace(-1, 1, 6, dtype=dtype)
    y = torch.randn(50, dtype=dtype) + x[:, 0] * 20
    solution = torch.linalg.solve(x.T @ x + 25 * decay * torch.eye(6, dtype=dtype), x.T @ y)
    w = (solution * solved).requires_grad_()
    return w, lambda: F.mse_loss(x @ w, y), F.mse_loss(x @ solution, y).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_unfinished_convex_fit_has_not_converged(dtype, device):
    w, closure, minimum_loss = create_least_squares(solved=False, dtype=dtype)
    result = audit([w], closure, walks=3)
    assert result.verdict == Verdict.NOT_CONVERGED == "not converged"
    assert result.descent_gain == pytest.approx(closure().item() - minimum_loss, rel=1e-4)
    assert result.walk_gain < 1e-4 * minimum_loss
    assert result.descent_finished


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_a_solved_convex_fit_has_no_better_minimum(decay, device):
    w, closure, minimum_loss = create_least_squares(solved=True, decay=decay)
    result = audit([w], closure, weight_decay=decay, walks=3)
    assert result.verdict == Verdict.NONE_FOUND
    assert result.best_loss == pytest.approx(minimum_loss, rel=1e-3)


@pytest.mark.parametrize("maximize", [False, True])
def test_a_local_minimum_has_a_better_minimum_nearby(maximize, device):
    w, sign = torch.tensor(LOCAL_MINIMUM, requires_grad=True), -1 if maximize else 1
    result = audit([w], lambda: sign * compute_double_well(w), maximize=maximize)
    assert result.verdict == Verdict.BETTER_MINIMUM
    assert result.descent_gain < 1e-5
    assert result.walk_gain == pytest.approx(
        compute_double_well(LOCAL_MINIMUM) - compute_double_well(GLOBAL_MINIMUM), rel=1e-4
    )
    assert "a better minimum nearby" in str(result)

    assert w.item() == pytest.approx(LOCAL_MINIMUM)
    assert result.weights[0].item() == pytest.approx(GLOBAL_MINIMUM, abs=1e-3)
    result.apply()
    assert sign * compute_double_well(w).item() == pytest.approx(result.best_loss)
    assert audit([w], lambda: compute_double_well(w)).verdict == Verdict.NONE_FOUND


def test_a_distant_minimum_is_found_with_a_larger_lr():
    w = torch.tensor(10 * LOCAL_MINIMUM, requires_grad=True)
    assert audit([w], lambda: compute_double_well(w / 10)).verdict == Verdict.NONE_FOUND
    assert audit([w], lambda: compute_double_well(w / 10), lr=10).verdict == Verdict.BETTER_MINIMUM


def test_a_walk_gain_after_an_unfinished_descent_is_reported_as_not_converged():
    w = torch.tensor([1e-3, 1.0], requires_grad=True)
    result = audit([w], lambda: 1e3 * w[0] ** 2 + w[1] ** 2, descent_steps=1)
    assert result.descent_gain < 0.01 < result.walk_gain
    assert result.verdict == Verdict.NOT_CONVERGED
    assert "still falling" in str(result)


def test_rounding_error_at_an_exact_fit_is_no_gain():
    w = torch.full((3,), 1e-6, requires_grad=True)
    assert audit([w], lambda: w.square().sum(), walks=2).verdict == Verdict.NONE_FOUND


@pytest.mark.parametrize("zero_grad_mode", [None, "to none", "in place"])
@pytest.mark.parametrize("failing_call", [0, 1, 2, 9], ids=lambda call: f"fault at {call}")
def test_has_no_side_effects(zero_grad_mode, failing_call, device):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
    x, calls = torch.randn(16, 3), itertools.count(1)
    model(x).square().sum().backward()
    model[0].bias.grad = model[3].bias.grad = None

    def closure():
        if zero_grad_mode:
            model.zero_grad(set_to_none=zero_grad_mode == "to none")
        loss = (model(x) - np.random.rand() - random.random()).square().mean()
        loss.backward()
        if next(calls) == failing_call:
            raise KeyboardInterrupt
        return loss

    def copy_state():
        tensors = [*model.state_dict().values(), *(param.grad for param in model.parameters())]
        states = torch.get_rng_state(), np.random.get_state()[1:], random.getstate()[1]
        return copy.deepcopy([tensors, states])

    before, gradients = copy_state(), [param.grad for param in model.parameters()]
    audited = [*model[:2].parameters()]  # the last layer's gradients must be restored too
    if failing_call:
        with pytest.raises(KeyboardInterrupt):
            audit(audited, closure)
    else:
        assert audit(audited, closure, descent_steps=2, walks=1).descent_gain > 0
    torch.testing.assert_close(copy_state(), before, rtol=0, atol=0)
    assert all(p.grad is g for p, g in zip(model.parameters(), gradients, strict=True))


def test_noise_in_the_closure_is_no_gain():
    w = torch.zeros(2, requires_grad=True)
    result = audit([w], lambda: w.square().sum() + torch.rand(()))
    assert (result.verdict, result.descent_gain, result.walk_gain) == (Verdict.NONE_FOUND, 0, 0)


def test_works_under_no_grad_and_with_a_closure_that_clamps():
    w = torch.zeros(2, requires_grad=True)

    def closure():
        w.data.clamp_(max=5)
        return (w - 3).cosh().sum()

    with torch.no_grad():
        result = audit([w], closure, walks=2, evaluate="closure")
    assert result.weights[0].tolist() == pytest.approx([3, 3], abs=1e-2)
    assert w.tolist() == [0, 0]


def test_invalid_input_is_reported():
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="Invalid closure"):
        audit([w], w.sum())
    with pytest.raises(ValueError, match="no gradient"):
        audit([w], lambda: w.sum().item())
    with pytest.raises(ValueError, match="not finite"):
        audit([w], lambda: (-w).log().sum())
    for name, value in {"walks": 0, "descent_steps": 1.5, "rtol": -1, "lr": 0}.items():
        with pytest.raises(ValueError, match=f"Invalid {name}"):
            audit([w], w.sum, **{name: value})


def test_another_optimizers_groups_are_left_as_they_were():
    x = torch.ones(2, requires_grad=True)
    groups = [{"params": [x]}]
    audit(groups, lambda: x.square().sum())
    assert groups[0].keys() == {"params"}
