"""Moves that follow the width of the bounds, and searches that must not stall."""

import pytest
import torch
from optimizer_table import OPTIMIZER_CLASSES
from torch import nn

from torch_dfo import AWDO, CG, ES, MRW

pytestmark = pytest.mark.filterwarnings("ignore::torch_dfo.warnings.ConstantLossWarning")


def run_search(optimizer_class, function, start, step_count, **options):
    """`function` reduces the last dimension."""
    point = nn.Parameter(start.clone())
    optimizer = optimizer_class([point], **options)
    for _ in range(step_count):
        if hasattr(optimizer, "ask"):
            optimizer.tell(function(optimizer.ask().stacked[0]))
        else:
            optimizer.step(lambda: function(point))
    return point.detach()


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_moves_are_relative_to_the_width_of_the_bounds(optimizer_class):
    optimum = torch.tensor([0.3, 0.7, 0.9], dtype=torch.float64)
    options = {} if optimizer_class is CG else {"seed": 0}

    def run_scaled(*widths):  # powers of two, which change no rounding
        high = torch.tensor(widths, dtype=torch.float64)
        return (
            run_search(
                optimizer_class,
                lambda x: (x / high - optimum).square().sum(-1),
                *(high / 2, 60),
                bounds=(0.0, high),
                **options,
            )
            / high
        )

    solution = run_scaled(2.0**-20, 2.0**13, 1.0)
    torch.testing.assert_close(solution, run_scaled(1.0, 1.0, 1.0))
    torch.testing.assert_close(solution, optimum, rtol=0, atol=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_es_leaves_its_bounds(seed):
    start = torch.tensor([3.0, 0.0, 3.0])
    solution = run_search(
        ES, lambda x: (x - 1).square().sum(-1), start, 100, bounds=(0, 3), seed=seed
    )
    assert (solution - 1).abs().max() < 0.01


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("bounds", [None, (0, 40)])
def test_mrw_leaves_the_plateau_of_one_variable(bounds, seed):
    optimum = torch.tensor([12.0, 31.0, 17.0])
    solution = run_search(
        MRW,
        lambda x: (x.round() - optimum).square().sum(),
        *(torch.full((3,), 20.0), 40),
        **{"bounds": bounds, "seed": seed, "evaluate": "closure"},
    )
    assert torch.equal(solution.round(), optimum)


def test_mrw_refines_a_minimum_within_loose_bounds():
    options = {"bounds": (-1e6, 1e6), "seed": 0, "evaluate": "closure"}
    solution = run_search(MRW, lambda x: (x - 1).square().sum(), torch.zeros(2), 60, **options)
    assert (solution - 1).abs().max() < 1e-3


@pytest.mark.parametrize("seed", [3, 4, 6])
def test_awdo_converges_on_a_shifted_sphere(seed):
    optimum = torch.linspace(-4, 4, 10)
    solution = run_search(
        AWDO, lambda x: (x - optimum).square().sum(-1), torch.zeros(10), 500, seed=seed
    )
    assert (solution - optimum).square().sum() < 0.1


def run_noisy_es(function, start, generation_count, seed, **options):
    """Each generation's losses share a random offset, as those of one episode seed do."""
    point = nn.Parameter(start.clone())
    optimizer = ES([point], seed=seed, **options)
    for offset in torch.randn(generation_count):
        losses = function(optimizer.ask().stacked[0]) + offset
        optimizer.tell(losses, loss=losses[0].item())
    return point.detach()


@pytest.mark.parametrize("seed", range(3))
def test_es_finds_a_rare_gain_beyond_a_local_minimum_of_a_noisy_loss(seed):
    def compute_loss(x):  # as in MountainCarContinuous, small actions only cost
        return x.square().mean(-1) - 100 * (x[..., 0] > 1)

    assert compute_loss(run_noisy_es(compute_loss, torch.zeros(20), 100, seed)) < -90


@pytest.mark.parametrize("seed", range(3))
def test_es_trains_rounded_weights_on_minibatches(seed):
    inputs = torch.randn(512, 200)
    targets = inputs @ torch.randint(-1, 2, (200,)).float()
    point = nn.Parameter(2 * torch.rand(200) - 1)
    optimizer = ES([point], seed=seed)

    def compute_loss(rows=slice(None)):
        return (inputs[rows] @ point.round() - targets[rows]).square().mean()

    initial_loss = compute_loss()
    for rows in torch.randint(512, (200, 64)):
        optimizer.step(lambda rows=rows: compute_loss(rows))
    assert compute_loss() < 0.35 * initial_loss
