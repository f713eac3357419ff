"""What CG and Hybrid guarantee in addition to the contract of all optimizers."""

import itertools
import math
from unittest.mock import Mock

import pytest
import scipy.optimize
import torch
import torch.nn.functional as F
from optimizer_table import parametrize_descent, parametrize_gradient_methods
from problems import (
    compute_rosenbrock,
    create_mlp,
    create_regression,
    flatten_parameters,
    run_steps,
)
from torch import nn

from torch_dfo import CG, MRW, Hybrid
from torch_dfo.warnings import BoundsWarning, NonFiniteLossWarning, StatefulClosureWarning


@parametrize_descent
def test_counts_every_call(make_optimizer):
    model, closure = create_regression()
    closure = Mock(wraps=closure)
    assert (
        run_steps(make_optimizer(model.parameters()), closure, 3).evaluations == closure.call_count
    )


@parametrize_descent
@pytest.mark.parametrize("style", ["zero_grad", "accumulating", "float", "no_grad", "inference"])
def test_every_kind_of_closure_gives_the_same_run(make_optimizer, style, device):
    reference, closure = create_regression()
    run_steps(make_optimizer(reference.parameters()), closure, 3)
    model, compute_loss = create_regression()
    optimizer = make_optimizer(model.parameters())

    def compute_loss_with_backward():
        if style == "zero_grad":
            optimizer.zero_grad(set_to_none=False)
        loss = compute_loss()
        loss.backward()
        return loss.item() if style == "float" else loss

    if style in ("no_grad", "inference"):
        with torch.no_grad() if style == "no_grad" else torch.inference_mode():
            run_steps(optimizer, compute_loss, 3)
    else:
        run_steps(optimizer, compute_loss_with_backward, 3)
    assert torch.equal(flatten_parameters(model), flatten_parameters(reference))


@pytest.mark.parametrize("gradient_fault", ["float", "detached", "outside", "discarded"])
def test_a_loss_without_a_gradient_is_explained(gradient_fault):
    model, loss = create_regression()
    before, precomputed_loss = flatten_parameters(model), loss()

    def discard_gradient():
        value = loss()
        value.backward()
        model.zero_grad()
        return value

    closure = {
        "float": lambda: loss().item(),
        "detached": lambda: loss().detach(),
        "outside": lambda: precomputed_loss,
        "discarded": discard_gradient,
    }[gradient_fault]
    with pytest.raises(ValueError, match=r"no gradient\. Compute it inside the closure"):
        CG(model.parameters()).step(closure)
    assert torch.equal(flatten_parameters(model), before)


@parametrize_gradient_methods
def test_maximize_and_weight_decay_find_the_known_optimum(make_optimizer, device):
    a, b = (torch.zeros(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizer = make_optimizer(
        [{"params": [a], "weight_decay": 2.0}, {"params": [b]}], maximize=True
    )
    report = run_steps(optimizer, lambda: -((a - 4) ** 2 + (b - 4) ** 2).sum(), 16)
    assert [*a.tolist(), *b.tolist()] == pytest.approx([2, 2, 2, 4, 4, 4], abs=1e-3)
    assert report.loss == pytest.approx(-12, abs=1e-2)


@parametrize_descent
def test_bounds_hold_in_every_call_and_give_scipys_optimum(make_optimizer, device):
    w = torch.tensor([-3.0, 1.0, 0.0], dtype=torch.float64, requires_grad=True)

    def closure():
        assert bool(((w >= -1) & (w <= 0.5)).all())
        return compute_rosenbrock(w)

    with pytest.warns(BoundsWarning, match="2 of 3 weights"):
        run_steps(make_optimizer([w], bounds=(-1, 0.5)), closure, 40)
    scipy_result = scipy.optimize.minimize(
        scipy.optimize.rosen, [-1, 0.5, 0], bounds=[(-1, 0.5)] * 3
    )
    assert w.tolist() == pytest.approx(scipy_result.x, abs=1e-4)


@parametrize_gradient_methods
def test_groups_frozen_tied_unused_and_added_parameters(make_optimizer, device):
    trained, zero_lr, unused, added = (torch.ones(2, requires_grad=True) for _ in range(4))
    frozen = torch.ones(2)
    groups = [{"params": [trained, frozen, unused]}, {"params": [zero_lr], "lr": 0.0}]
    optimizer = make_optimizer(groups)

    def closure():
        return sum((w - 3).square().sum() for w in (trained, trained, zero_lr, frozen, added))

    run_steps(optimizer, closure, 4)
    assert added.tolist() == [1, 1]
    optimizer.add_param_group({"params": [added], "lr": 0.5})
    run_steps(optimizer, closure, 10)
    assert [*trained.tolist(), *added.tolist()] == pytest.approx([3] * 4, abs=1e-2)
    assert torch.cat([zero_lr, frozen, unused]).tolist() == [1] * 6


@parametrize_descent
@pytest.mark.parametrize("change", ["weights", "objective"])
def test_restarts_along_the_gradient_after_a_change(make_optimizer, change):
    w = torch.tensor([-1.2, 1.0, 0.5], dtype=torch.float64, requires_grad=True)
    optimizer = make_optimizer([w])
    run_steps(optimizer, lambda: compute_rosenbrock(w), 4)
    shift = 0.3 * (change == "objective")
    w.detach().add_(0.3 - shift)
    before, (gradient,) = w.detach().clone(), torch.autograd.grad(compute_rosenbrock(w + shift), w)
    optimizer.step(lambda: compute_rosenbrock(w + shift))
    assert F.cosine_similarity(before - w, gradient, 0).item() == pytest.approx(1, abs=1e-12)


@parametrize_descent
def test_learns_from_minibatches(make_optimizer, device):
    x = torch.randn(1024, 8)
    y = (x[:, :4] + x[:, 4:]).argmax(1)
    model = create_mlp((8, 16, 4))
    optimizer = make_optimizer(model.parameters())
    for rows in torch.randint(1024, (60, 64)):
        optimizer.step(lambda rows=rows: F.cross_entropy(model(x[rows]), y[rows]))
    assert (model(x).argmax(1) == y).float().mean() > 0.9


@parametrize_descent
def test_a_closure_that_fetches_batches_issues_a_warning(make_optimizer):
    w, targets = torch.zeros(2, requires_grad=True), itertools.count(1)
    with pytest.warns(StatefulClosureWarning, match="stateful or noisy"):
        make_optimizer([w]).step(lambda: (w - next(targets)).square().sum())


@parametrize_gradient_methods
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"])
def test_half_precision_learns(make_optimizer, dtype, device):
    model, closure = create_regression(dtype=torch.float32 if dtype == "autocast" else dtype)
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == "autocast"):
        first = closure().item()
        report = run_steps(make_optimizer(model.parameters()), closure, 12)
        assert closure().item() == pytest.approx(report.loss, rel=0.05)
    assert report.loss < first / 5


@parametrize_gradient_methods
def test_unusual_layouts_and_sparse_gradients(make_optimizer, device):
    convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    table, transposed = nn.Embedding(4, 2, sparse=True), torch.randn(3, 2).T.requires_grad_()
    params, x = [*convolution.parameters(), table.weight, transposed], torch.randn(4, 2, 3, 3)
    strides = [param.stride() for param in params]

    def closure():
        return (
            convolution(x).square().mean() + (table(torch.arange(4)) @ transposed).square().mean()
        )

    first = closure().item()
    assert run_steps(make_optimizer(params), closure, 12).loss < first / 20
    assert [param.stride() for param in params] == strides


@parametrize_descent
def test_a_compiled_model_gives_the_same_run(make_optimizer):
    (reference, eager_closure), (model, closure) = create_regression(), create_regression()
    run_steps(make_optimizer(reference.parameters()), eager_closure, 2)
    model.compile(backend="eager", fullgraph=True)
    run_steps(make_optimizer(model.parameters()), closure, 2)
    assert torch.equal(flatten_parameters(model), flatten_parameters(reference))


@parametrize_descent
def test_a_closure_may_clamp_its_parameters(make_optimizer):
    w = torch.zeros(2, requires_grad=True)

    def closure():
        w.data.clamp_(max=1)
        return (w - 3).square().sum()

    assert (
        run_steps(
            make_optimizer([w], **{} if make_optimizer is CG else {"evaluate": "closure"}),
            closure,
            3,
        ).loss
        == 8
    )
    assert w.tolist() == [1, 1]


@parametrize_descent
def test_backtracks_from_nan(make_optimizer, device):
    w = torch.tensor([0.01, 5.0], requires_grad=True)
    run_steps(make_optimizer([w]), lambda: (w - 0.1 * w.log()).sum(), 25)
    assert w.tolist() == pytest.approx([0.1, 0.1], abs=1e-3)


@parametrize_descent
@pytest.mark.parametrize("loss", [torch.sum, F.softplus], ids=["unbounded", "never reached"])
def test_weights_stay_finite_where_there_is_no_minimum(make_optimizer, loss):
    w, unused = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    optimizer = make_optimizer(
        [w, unused], **{} if make_optimizer is CG else {"evaluate": "closure"}
    )
    assert math.isfinite(run_steps(optimizer, lambda: loss(w), 30).loss)
    assert -math.inf < w < -10
    assert unused == 0


@pytest.mark.parametrize("start", [-1.0, 0.0], ids=["loss", "gradient"])
def test_a_start_that_is_not_finite_is_kept_and_warned_of_once(start):
    w = torch.tensor([start], requires_grad=True)
    with pytest.warns(NonFiniteLossWarning, match="not finite") as caught:
        run_steps(CG([w]), lambda: w.sqrt().sum(), 3)
    assert len(caught) == 1
    assert w.item() == start


@parametrize_gradient_methods
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_fault_at_any_call_leaves_accepted_weights_and_a_usable_state(make_optimizer, error):
    for failing_call in range(1, 9):
        model, loss = create_regression()
        optimizer, calls, last_accepted = make_optimizer(model.parameters()), itertools.count(1), []

        def closure(calls=calls, failing_call=failing_call, loss=loss):
            if next(calls) == failing_call:
                raise error
            return loss()

        with pytest.raises(error):
            while True:
                last_accepted = flatten_parameters(model), loss().item()
                optimizer.step(closure)
        # Only a step of several searches can have accepted a point before the fault.
        assert torch.equal(flatten_parameters(model), last_accepted[0]) or (
            make_optimizer is not CG and loss().item() < last_accepted[1]
        )
        assert run_steps(optimizer, loss, 2).loss < last_accepted[1]


def test_a_checkpoint_of_another_optimizer_is_rejected():
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="of Hybrid, not MRW"):
        MRW([w]).load_state_dict(Hybrid([w]).state_dict())
    with pytest.raises(ValueError, match="of CG, not Hybrid"):
        Hybrid([w]).load_state_dict(CG([w]).state_dict())
