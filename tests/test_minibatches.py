"""Minibatch runs: the loss on all rows must stay low, whatever the batches' own losses are."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from optimizer_table import OPTIMIZER_CLASSES
from problems import create_mlp
from torch import nn

from torch_dfo import AWDO, CG, CMAES, ES, MRW, WDO, Hybrid

pytestmark = pytest.mark.filterwarnings("ignore::torch_dfo.warnings.ConstantLossWarning")

ROW_COUNT, BATCH_SIZE = 400, 8  # small batches diverge soonest


def compute_separable_loss(params, inputs):
    """The binary cross-entropy of a 3-4-1 net, or of each net in a stack."""
    weight1, bias1, weight2, bias2 = params
    logits = weight2 @ (weight1 @ inputs.T + bias1[..., None]).tanh() + bias2[..., None]
    targets = (inputs[:, 0] > 0).float().expand_as(logits)
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean((-2, -1))


def train_on_separable_batches(optimizer_class, interface, step_count):
    """Return the loss on all rows at every tenth step of the run's second half."""
    inputs = torch.randn(ROW_COUNT, 3)
    model = create_mlp((3, 4, 1))
    params = [*model.parameters()]
    optimizer, losses = optimizer_class(params), []
    for step, rows in enumerate(torch.randint(ROW_COUNT, (step_count, BATCH_SIZE))):

        def closure(x=inputs[rows]):
            return F.binary_cross_entropy_with_logits(model(x), (x[:, :1] > 0).float())

        if interface == "step":
            optimizer.step(closure)
        else:
            values = compute_separable_loss(optimizer.ask().stacked, inputs[rows])
            optimizer.tell(values, loss=closure().item() if interface == "tell-loss" else None)
        if step >= step_count // 2 and step % 10 == 0:
            losses.append(closure(inputs).item())
    return torch.tensor(losses)


@pytest.mark.parametrize(
    ("optimizer_class", "interface", "step_count"),
    [
        (ES, "step", 600),
        (ES, "tell", 800),
        (ES, "tell-loss", 800),
        (AWDO, "step", 500),
        (AWDO, "tell-loss", 700),
        (WDO, "tell-loss", 1500),
        (CMAES, "tell-loss", 600),
        (MRW, "step", 600),
        (CG, "step", 300),
        (Hybrid, "step", 300),
    ],
)
def test_the_loss_on_all_rows_stays_low_on_separable_batches(
    optimizer_class, interface, step_count
):
    losses = train_on_separable_batches(optimizer_class, interface, step_count)
    assert losses.mean() < 0.1
    assert losses.max() < 0.25


def run_noisy_sphere(optimizer, point, step_count, transform=lambda step, loss: loss):
    """Minimize the distance to targets drawn around 1, with the same targets in every call."""
    generator = torch.Generator().manual_seed(0)
    for step in range(step_count):
        target = 1 + torch.randn(len(point), generator=generator, dtype=point.dtype)
        optimizer.step(lambda s=step, t=target: transform(s, (point - t).square().sum()))


@pytest.mark.parametrize("optimizer_class", [ES, AWDO, CG])
def test_the_noise_averages_out_despite_an_outlier_batch(optimizer_class):
    point = nn.Parameter(torch.full((4,), -2.0))
    optimizer = optimizer_class([point])
    run_noisy_sphere(optimizer, point, 300, lambda step, loss: loss * (1e12 if step == 5 else 1))
    assert (point - 1).square().mean() < 0.3  # one batch's minimum has an expected value of 1


@pytest.mark.parametrize("optimizer_class", [ES, AWDO])
def test_the_step_limit_is_independent_of_the_unit_of_the_loss(optimizer_class):
    points = [nn.Parameter(torch.zeros(4)) for _ in range(2)]
    for point, scale in zip(points, (1.0, 2.0**-20), strict=True):
        optimizer = optimizer_class([point], seed=0)
        run_noisy_sphere(optimizer, point, 40, lambda _, loss, scale=scale: scale * loss)
    assert torch.equal(*points)


@pytest.mark.parametrize("optimizer_class", [ES, AWDO, CG])
def test_the_step_limit_ends_when_the_objective_is_fixed(optimizer_class):
    point = nn.Parameter(torch.zeros(4))
    optimizer = optimizer_class([point])
    run_noisy_sphere(optimizer, point, 60)
    for _ in range(60):  # gains far below those of the batches
        optimizer.step(lambda: 1e-6 * (point - 2).square().sum())
    assert (point - 2).abs().max() < 0.3


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_a_minibatch_run_reports_its_loss_and_resumes_exactly(optimizer_class):
    point = nn.Parameter(torch.zeros(4))
    optimizer = optimizer_class([point], bounds=(-1.0, 1.5))
    run_noisy_sphere(optimizer, point, 30)
    point_copy = copy.deepcopy(point)
    resumed = optimizer_class([point_copy], bounds=(-1.0, 1.5))
    resumed.load_state_dict(optimizer.state_dict())
    for target in torch.randn(10, 4):
        optimizer.step(lambda t=target: (point - t).square().sum())
        resumed.step(lambda t=target: (point_copy - t).square().sum())
        expected = (point - target).square().sum().item()
        assert math.isclose(optimizer.report.loss, expected, rel_tol=1e-4)
        assert torch.equal(point, point_copy)


def test_mrw_shrinks_its_sizes_on_minibatches_and_restores_them_on_a_fixed_objective():
    point = nn.Parameter(torch.zeros(4))
    optimizer = MRW([point], sizes=(0.5,), random_trials=0)

    def measure_step_size(target):
        before = point.detach().clone()
        optimizer.step(lambda: (point - target).square().sum())
        return (point - before).abs().max().item()

    sizes = [measure_step_size(target) for target in 1 + torch.randn(100, 4)]
    assert sizes[0] == 0.5
    assert 0 < max(sizes[50:]) < 0.25
    sizes = [measure_step_size(100.0) for _ in range(40)]
    assert sizes[-1] == pytest.approx(0.5, abs=1e-5)
