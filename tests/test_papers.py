"""The algorithms against values worked out from the papers' text."""

import math

import numpy as np
import pytest
import torch
from problems import create_mlp
from torch import nn

from torch_dfo import AWDO, MRW, WDO
from torch_dfo.algorithms.base import StepContext
from torch_dfo.algorithms.parcel_motion import (
    Box,
    compute_forces,
    compute_velocities,
    shuffle_velocities,
)
from torch_dfo.algorithms.wdo import (
    FixedCoefficients,
    WindDrivenAlgorithm,
)
from torch_dfo.core.parameters import ParameterVector


def run_single_visit(compute_loss, **options):
    """One visit of a single weight that starts at 1."""
    weight, evaluated = nn.Parameter(torch.ones((), dtype=torch.float64)), []

    def closure():
        evaluated.append(weight.item())
        return compute_loss(weight.item())

    optimizer = MRW([weight], evaluate="closure", **options)
    optimizer.step(closure)
    trials = [value - 1 for value in evaluated if value != 1]
    assert optimizer.report.evaluations == len(trials)
    return trials, weight.item()


def test_a_visit_tries_the_twelve_changes_in_order():
    trials, weight = run_single_visit(lambda w: abs(w - 1))
    assert trials[:2] + trials[8:] == pytest.approx([0.5, -0.5, 0.05, -0.05, 0.005, -0.005])
    assert len(set(trials[2:8])) == 6
    assert all(abs(change) <= 1 for change in trials[2:8])
    assert weight == 1


@pytest.mark.parametrize(
    ("minimum", "trial_count", "expected_weight"),
    [(3.0, 1, 1.5), (-3.0, 2, 0.5), (1.026, 9, 1.05), (0.974, 10, 0.95), (0.997, 12, 0.995)],
)
def test_a_visit_keeps_the_first_gain(minimum, trial_count, expected_weight):
    trials, weight = run_single_visit(lambda w: (w - minimum) ** 2, seed=0)
    assert (len(trials), weight) == (trial_count, pytest.approx(expected_weight))


def test_tan_and_gu_walk_and_lr():
    trials, _ = run_single_visit(lambda w: abs(w - 1), sizes=(0.1,), random_trials=3, lr=0.5)
    assert trials[:2] == pytest.approx([0.05, -0.05])
    assert len(trials) == 5


@pytest.mark.parametrize("weights_per_step", [1, 7, 20, 23, 1024])
def test_sweeps_visit_every_weight(weights_per_step):
    params = [nn.Parameter(torch.zeros(4, 5)), nn.Parameter(torch.zeros(3))]
    optimizer = MRW(params, weights_per_step=weights_per_step)

    def count_visits():
        return 2 * nn.utils.parameters_to_vector(params)

    for _ in range(math.ceil(3 * 23 / min(weights_per_step, 23))):
        before = count_visits()
        optimizer.step(lambda: -sum(param.sum() for param in params))
        assert (
            (count_visits() - before).sum()
            == (count_visits() != before).sum()
            == min(weights_per_step, 23)
        )
    assert count_visits().min() >= 2


def test_on_a_fixed_objective_the_sizes_stay_the_papers():
    net = create_mlp((5, 8, 1))
    x, y = torch.randn(200, 5), torch.randn(200, 1)
    optimizer = MRW(net.parameters(), random_trials=0)
    for _ in range(40):
        before = nn.utils.parameters_to_vector(net.parameters())
        optimizer.step(lambda: (net(x) - y).square().mean())
        changes = (nn.utils.parameters_to_vector(net.parameters()) - before).abs()
        assert (changes[:, None] - torch.tensor([0, 0.005, 0.05, 0.5])).abs().amin(1).max() < 1e-6


def test_one_velocity_update_matches_a_worked_example():
    # alpha 0.4, g 0.2, c 0.4, RT 3; x* = (0.1, -0.2); u' swaps the two dimensions.
    # Rank 1, x = (0.1, -0.2), u = (0.05, 0.1):
    #   0.6 * 0.05 - 0.2 * 0.1 + 0 + 0.4 * 0.1 = 0.05;  0.06 + 0.04 + 0 + 0.02 = 0.12
    # Rank 4, x = (0.2, -0.5), u = (-0.1, 0.2):
    #   -0.06 - 0.04 + 0.75 * 3 * -0.1 + 0.4 * 0.2 / 4 = -0.305, clipped to -0.3
    #   0.12 + 0.1 + 0.75 * 3 * 0.3 - 0.01 = 0.885, clipped to 0.3
    # Rank 2, x = (0, -0.1), u = (0.1, 0):
    #   0.06 - 0 + 0.5 * 3 * 0.1 + 0 = 0.21;  0 + 0.02 - 0.15 + 0.02 = -0.11
    x = torch.tensor([[0.1, -0.2], [0.2, -0.5], [0.0, -0.1]])
    u = torch.tensor([[0.05, 0.1], [-0.1, 0.2], [0.1, 0.0]])
    center, half_width = torch.tensor([3.0, -1.0]), torch.tensor([2.0, 5.0])
    positions = center + half_width * x
    forces = compute_forces(np.array([1.0, 4.0, 2.0]), np.tile([0.4, 0.2, 0.4, 3.0], (3, 1)))
    arguments = Box(center, half_width), torch.tensor(forces).float(), torch.empty(3, 2)
    new = compute_velocities(u, u.flip(1), positions, positions[0], *arguments)
    torch.testing.assert_close(new, torch.tensor([[0.05, 0.12], [-0.3, 0.3], [0.21, -0.11]]))


def test_each_parcel_shuffles_its_own_velocity():
    shuffled = shuffle_velocities(
        torch.arange(8).view(2, 4), torch.tensor([2, 0, 3, 1]), torch.tensor([0, 3])
    )
    assert shuffled.tolist() == [[2, 0, 3, 1], [5, 6, 4, 7]]


def test_many_weights_are_shuffled_in_blocks():
    velocities = torch.arange(2 * 200).view(2, 200)
    shuffled = shuffle_velocities(velocities, torch.tensor([2, 0, 1]), torch.tensor([0, 70]))
    assert torch.equal(shuffled.sort().values, velocities)
    assert shuffled[0, ::64].tolist() == [128, 0, 64, 192]
    assert shuffled[1, 0] == 206


def test_wdo_generations_follow_the_equation():
    """In one dimension the other dimension is the same one, so no draw is involved."""
    weight = nn.Parameter(torch.tensor([0.3], dtype=torch.float64))
    optimizer = WDO([weight], population=5, bounds=(-1.0, 1.0), seed=0)

    def run_generation():
        x = optimizer.ask().stacked[0].flatten().tolist()
        optimizer.tell([(value - 0.6) ** 2 for value in x])
        return x

    x = run_generation()
    # The first parcel stays at the start, so only the algorithm's state has its velocity.
    start = torch.tensor([0.3], dtype=torch.float64)
    context = StepContext(ParameterVector([start], [(-1.0, 1.0)]), start, [1.0], [0.0], sign=1.0)
    algorithm = WindDrivenAlgorithm(5, FixedCoefficients((0.4, 0.2, 0.4, 3.0)))
    candidates, pending = algorithm.ask(None, context)
    assert candidates.vectors.flatten().tolist() == x
    velocities = pending.state.velocities
    evaluated, u = [*x], velocities.flatten().tolist()
    for _ in range(6):
        best = min(evaluated, key=lambda value: abs(value - 0.6))
        by_pressure = sorted(range(5), key=lambda p: abs(x[p] - 0.6))
        for p in range(5):
            i = by_pressure.index(p) + 1
            velocity = 0.6 * u[p] - 0.2 * x[p] + abs(1 - 1 / i) * 3 * (best - x[p]) + 0.4 * u[p] / i
            u[p] = max(-0.3, min(0.3, velocity))
            x[p] = max(-1, min(1, x[p] + u[p]))
        assert run_generation() == pytest.approx(x)
        evaluated += x


FUNCTIONS = {
    "sphere": lambda z: z.square().sum(),
    "ellipsoid": lambda z: (z.cumsum(0) ** 2).sum(),
    "cone": lambda z: z.abs().sum(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("optimizer_class", "loss_ratio"), [(MRW, 2e-3), (AWDO, 2e-3), (WDO, 0.05)]
)
def test_converges_on_a_shifted_function(optimizer_class, loss_ratio, name, device):
    x, shift = nn.Parameter(torch.zeros(4)), torch.tensor([1.3, -2.2, 0.7, 2.9])
    optimizer = optimizer_class([x])
    losses = [optimizer.step(lambda: FUNCTIONS[name](x - shift)).item() for _ in range(150)]
    assert losses[-1] < loss_ratio * losses[0]


@pytest.mark.parametrize("optimizer_class", [WDO, AWDO])
def test_the_box_follows_a_distant_minimum(optimizer_class, device):
    x = nn.Parameter(torch.zeros(2))
    optimizer = optimizer_class([x])
    for _ in range(200):
        optimizer.step(lambda: (x - 23).square().sum())
    assert (x - 23).abs().max() < 0.5


def test_mrw_leaves_a_local_minimum_of_rastrigin(device):
    x = nn.Parameter(torch.full((3,), 4.0))
    optimizer = MRW([x])
    for _ in range(200):
        optimizer.step(lambda: ((x - 1) ** 2 - 10 * torch.cos(2 * math.pi * (x - 1))).sum())
    assert (x - 1).abs().max() < 0.01


def test_on_changing_batches_a_wdo_parcel_must_win_three_in_a_row():
    x = torch.zeros(3, requires_grad=True)
    optimizer, offsets = WDO([x], population=4), iter(range(10, 1000, 10))

    def check_weights_change(winner):
        before, offset = x.detach().clone(), next(offsets)
        optimizer.ask()
        optimizer.tell([offset + (-1 if i == winner else 1 + i) for i in range(4)], loss=offset)
        return not torch.equal(x, before)

    winners = None, 1, 1, None, 1, 2, 2, 2
    assert [*map(check_weights_change, winners)] == [False] * 7 + [True]
