"""A step that reads its scalars late, as on CUDA, against one that reads them at once."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from backend_comparison import force_backend
from deferred_copies import defer_copies
from optimizer_table import DERIVATIVE_FREE_CLASSES
from torch import nn

from torch_dfo import AWDO, CMAES, ES, MRW, WDO


def create_problem():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    x = torch.randn(64, 3, dtype=torch.float64)
    return net, lambda rows=slice(None): F.mse_loss(net(x[rows]), x[rows].prod(1, keepdim=True))


def take_minibatch_steps(optimizer, compute_loss, steps):
    for step in steps:
        optimizer.step(lambda step=step: compute_loss(slice(step % 4, None, 4)))


@pytest.mark.parametrize("optimizer_class", [MRW, WDO, AWDO, CMAES])
def test_weights_changed_from_outside_give_the_same_run(optimizer_class):
    def train_net():
        net, compute_loss = create_problem()
        optimizer = optimizer_class(net.parameters(), seed=0, weight_decay=0.01)
        for step in range(8):
            if step == 5:
                net[0].weight.data.mul_(0.5)
            optimizer.step(compute_loss)
        return net.state_dict(), optimizer.report[:2]

    expected = train_net()
    with defer_copies():
        torch.testing.assert_close(train_net(), expected)


@pytest.mark.parametrize("optimizer_class", [WDO, AWDO, CMAES])
def test_minibatches_give_the_same_run(optimizer_class):
    def train_net():
        net, compute_loss = create_problem()
        optimizer = optimizer_class(net.parameters(), seed=0)
        take_minibatch_steps(optimizer, compute_loss, range(30))
        assert optimizer.optimizer_state["algorithm_state"].batch_statistics.is_limit_active
        return net.state_dict(), optimizer.report[:2]

    expected = train_net()
    with defer_copies():
        torch.testing.assert_close(train_net(), expected)


@pytest.mark.parametrize("optimizer_class", DERIVATIVE_FREE_CLASSES)
def test_checkpoint_of_deferred_values_resumes_exactly(optimizer_class):
    with defer_copies():
        (net, compute_loss), (net_copy, compute_copy_loss) = create_problem(), create_problem()
        optimizer, resumed = (optimizer_class(n.parameters(), seed=0) for n in (net, net_copy))
        take_minibatch_steps(optimizer, compute_loss, range(10))
        net_copy.load_state_dict(net.state_dict())
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        take_minibatch_steps(optimizer, compute_loss, range(10, 15))
        take_minibatch_steps(resumed, compute_copy_loss, range(10, 15))
    assert resumed.report == optimizer.report
    assert optimizer.report.loss == pytest.approx(compute_loss(slice(2, None, 4)).item())
    torch.testing.assert_close(net_copy.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_es_never_moves_onto_nan():
    x, reverted_count = nn.Parameter(torch.ones(5)), 0
    optimizer = ES([x], seed=0)
    with defer_copies():
        for _ in range(60):
            start = x.detach().clone()
            optimizer.step(lambda: x.sqrt().sum())
            assert optimizer.report.loss == pytest.approx(x.sqrt().sum().item())
            reverted_count += torch.equal(x, start)
    assert reverted_count > 0
    assert optimizer.report.loss < 2.5


def test_mrw_leaves_a_start_whose_loss_is_not_finite():
    x = nn.Parameter(torch.tensor([-0.01, 1.0]))
    optimizer = MRW([x], seed=0)
    with defer_copies(), pytest.warns(UserWarning, match="not finite"):
        optimizer.step(lambda: (x.sqrt() - 1).square().sum())
    assert math.isfinite(optimizer.report.loss)
    assert optimizer.report.loss == pytest.approx((x.sqrt() - 1).square().sum().item())


def test_infinite_input_of_a_folded_layer_takes_the_loop():
    def train_layer(evaluate):
        torch.manual_seed(0)
        layer, x = nn.Linear(3, 2).double(), torch.randn(5, 3, dtype=torch.float64)
        x[0, 0] = math.inf
        optimizer = ES(layer.parameters(), seed=0, evaluate=evaluate)
        for _ in range(3):
            optimizer.step(lambda: layer(x).tanh().sum())
        return layer.state_dict(), optimizer.report

    with defer_copies(), force_backend("folded"):
        (weights, report), (expected, _) = map(train_layer, ("auto", "closure"))
    assert (report.path, report.reason) == ("looped", "a linear layer's input is not finite")
    torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize("optimizer_class", [WDO, AWDO])
def test_tell_on_a_changing_objective_gives_the_same_run(optimizer_class):
    def run_search():
        torch.manual_seed(0)
        x, reported = nn.Parameter(torch.zeros(4, dtype=torch.float64)), []
        optimizer = optimizer_class([x], seed=0)
        for target in 1 + torch.randn(40, 4, dtype=torch.float64) / 4:
            losses = (optimizer.ask().stacked[0] - target).square().sum(1)
            optimizer.tell(losses, loss=(x - target).square().sum().item())
            reported.append(optimizer.report.loss)
        return x, reported

    expected = run_search()
    with defer_copies():
        torch.testing.assert_close(run_search(), expected)


def test_state_with_deferred_values_can_be_pickled():
    net, compute_loss = create_problem()
    optimizer = ES(net.parameters(), seed=0)
    with defer_copies():
        take_minibatch_steps(optimizer, compute_loss, range(3))
    assert pickle.loads(pickle.dumps(optimizer.optimizer_state))["report"] == optimizer.report
