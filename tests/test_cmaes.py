"""CMAES beyond the contract suite: convergence, restarts, and pycma's state in checkpoints."""

import copy
import io
import math

import pytest
import torch
from problems import compute_rosenbrock
from torch import nn

from torch_dfo import CMAES

pytestmark = pytest.mark.filterwarnings("ignore::torch_dfo.warnings.ConstantLossWarning")


def create_point(size, value=0.0):
    return nn.Parameter(torch.full((size,), value, dtype=torch.float64))


def run_generations(optimizer, function, generation_count):
    for _ in range(generation_count):
        optimizer.tell(torch.vmap(function)(optimizer.ask().stacked[0]))


def compute_sphere(x):
    return 1 + (x - 1).square().sum()


def get_covariance(optimizer):
    return optimizer.optimizer_state["algorithm_state"].run.progress.covariance


def test_learns_a_rotated_ill_conditioned_quadratic():
    rotation = torch.linalg.qr(torch.randn(5, 5, dtype=torch.float64)).Q
    scales, point = torch.logspace(0, 3, 5, dtype=torch.float64), create_point(5)
    optimizer = CMAES([point], seed=0)
    run_generations(optimizer, lambda x: (scales * (rotation @ (x - 1))).square().sum(), 250)
    assert optimizer.report.loss < 1e-10


def test_a_restart_doubles_the_population_and_the_model_keeps_the_best_weights():
    point = create_point(2)
    optimizer, sizes, losses = CMAES([point], bounds=(-3, 3), seed=0), [], []
    while optimizer.restart_count < 2:
        sizes.append(len(optimizer.ask()))
        run_generations(optimizer, compute_sphere, 1)
        losses.append(compute_sphere(point).item())
        assert len(sizes) < 400
    assert [*dict.fromkeys(sizes)] == [6, 12]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 1 + 1e-12


def test_a_restart_within_a_step_is_evaluated_and_counted_as_by_ask_and_tell():
    points = create_point(2), create_point(2)
    stepped = CMAES([points[0]], seed=0, generations_per_step=150)
    stepped.step(lambda: compute_sphere(points[0]))
    asked = CMAES([points[1]], seed=0)
    run_generations(asked, compute_sphere, 150)
    assert stepped.report.path == "batched"
    assert stepped.restart_count == asked.restart_count > 0
    assert stepped.report.evaluations == asked.report.evaluations > 150 * 6
    torch.testing.assert_close(*points)


@pytest.mark.parametrize(
    ("size", "memory_budget", "generation_count", "is_diagonal"),
    [
        (2, 2**30, 120, False),
        (30, 2**30, 25, False),
        (310, 2**30, 9, False),
        (310, 2**21, 25, True),
    ],
)
def test_resumes_bit_for_bit(size, memory_budget, generation_count, is_diagonal):
    def run_with_checkpoints(resume_period):
        point = create_point(size)
        optimizer = CMAES([point], seed=0, memory_budget=memory_budget)
        for generation in range(1, generation_count):
            run_generations(optimizer, compute_rosenbrock if size > 2 else compute_sphere, 1)
            if generation % resume_period == 0:
                torch.save(optimizer.state_dict(), file := io.BytesIO())
                optimizer = CMAES([point])
                optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert (get_covariance(optimizer) is None) == is_diagonal
        assert (optimizer.restart_count > 0) == (size == 2)
        return optimizer.ask().stacked[0]

    assert torch.equal(run_with_checkpoints(4), run_with_checkpoints(1000))


def test_a_diagonal_covariance_learns_the_scales():
    point, scales = create_point(20), torch.logspace(0, 3, 20, dtype=torch.float64)
    optimizer = CMAES([point], seed=0, memory_budget=30_000)
    run_generations(optimizer, lambda x: (scales * (x - 1)).square().sum(), 400)
    assert get_covariance(optimizer) is None
    assert optimizer.report.loss < 1e-6


@pytest.mark.parametrize(
    ("options", "expected_std"),
    [({}, 2.0), ({"sigma": 0.01}, 0.01), ({"bounds": (-96, 104), "sigma": 0.5}, 10.0)],
)
def test_the_initial_standard_deviation(options, expected_std):
    candidates = CMAES([create_point(3, 4.0)], population=500, **options).ask().stacked[0]
    assert candidates[0].tolist() == [4.0] * 3
    assert candidates.std().item() == pytest.approx(expected_std, rel=0.1)


@pytest.mark.parametrize("sigma", [0, -1.0, math.nan, "1"])
def test_an_invalid_sigma_is_rejected(sigma):
    with pytest.raises(ValueError, match="Invalid sigma"):
        CMAES([create_point(2)], sigma=sigma)


def test_the_population_may_change_between_steps():
    optimizer = CMAES([create_point(3)], seed=0)
    run_generations(optimizer, compute_sphere, 3)
    candidates = optimizer.ask().stacked[0]
    optimizer.param_groups[0]["population"] = 20
    optimizer.tell(torch.vmap(compute_sphere)(candidates))
    run_generations(optimizer, compute_sphere, 40)
    assert optimizer.report.evaluations == 4 * 7 + 40 * 20
    assert copy.deepcopy(optimizer).report.loss < 1.001


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: ((x / 30).round() - 2).square().sum(), id="wide plateau"),
        pytest.param(
            lambda x: (x - 1e-4).square().sum() / 1e-8 + 0 * (1e-3 - x.norm()).sqrt(),
            id="small finite region",
        ),
    ],
)
def test_sigma_adapts_where_all_candidates_tie(function):
    optimizer = CMAES([create_point(2)], seed=0)
    run_generations(optimizer, function, 80)
    assert optimizer.report.loss < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_without_the_step_limit_the_mean_reaches_a_distant_minimum_on_episodes(seed):
    """Each generation's losses share a random offset, as those of one episode seed do."""
    point = create_point(4)
    optimizer = CMAES([point], sigma=0.1, limit_steps=False, seed=seed)
    for offset in 1000 * torch.randn(100):
        points = torch.cat([point.detach()[None], optimizer.ask().stacked[0]])
        losses = (points - 20).square().sum(1) + offset
        optimizer.tell(losses[1:], loss=losses[0].item())
    assert (point - 20).abs().max() < 0.1
