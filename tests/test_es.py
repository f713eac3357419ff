import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from problems import create_mlp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from torch_dfo import ES
from torch_dfo.algorithms.bound_transform import map_to_bounded, map_to_unbounded
from torch_dfo.algorithms.es_step_size import StepSizeState, adapt_sigma
from torch_dfo.algorithms.perturbations import draw_perturbations
from torch_dfo.core.parameters import ParameterVector
from torch_dfo.warnings import ConstantLossWarning, NonFiniteLossWarning

IGNORE_CONSTANT_LOSS = "ignore::torch_dfo.warnings.ConstantLossWarning"


def minimize_function(function, start, generation_count, **options):
    """`function` takes a row for each candidate."""
    point = nn.Parameter(start.clone())
    optimizer = ES([point], **options)
    for _ in range(generation_count):
        optimizer.tell(function(optimizer.ask().stacked[0]))
    return point.detach()


def make_squared_distance(target):
    return lambda rows: (rows.double() - target).square().sum(1)


def create_model_and_data(rows=128):
    x = torch.randn(rows, 3)
    model = create_mlp((3, 8, 1))
    return model, x, x[:, :1].sin() + 0.5 * x[:, 1:2]


@pytest.mark.parametrize(
    ("size", "target", "generation_count"),
    [(1, 3.0, 100), (10, -3.0, 120), (10, 1e-4, 100), (5, 900.0, 160)],
)
def test_converges_on_a_shifted_sphere_at_any_scale(device, size, target, generation_count):
    solution = minimize_function(make_squared_distance(target), torch.zeros(size), generation_count)
    assert (solution / target - 1).abs().max() < 1e-3


def test_converges_on_rosenbrock():
    def compute_rosenbrock(rows):
        x, y = rows.T
        return 100 * (y - x**2) ** 2 + (1 - x) ** 2

    solution = minimize_function(compute_rosenbrock, torch.tensor([-1.2, 1.0]), 1500)
    assert (solution - 1).abs().max() < 0.02


def test_only_the_order_of_the_losses_matters_on_a_fixed_objective():
    sphere = make_squared_distance(1.0)
    reference = minimize_function(sphere, torch.zeros(6), 20, seed=1)
    transformed = minimize_function(lambda x: sphere(x).log() + 100, torch.zeros(6), 20, seed=1)
    assert torch.equal(reference, transformed)


def test_fits_a_small_net_and_reports_the_loss_it_leaves(device):
    model, x, y = create_model_and_data()
    optimizer = ES(model.parameters())
    for _ in range(150):
        optimizer.step(lambda: F.mse_loss(model(x), y))
    assert optimizer.report.loss == pytest.approx(F.mse_loss(model(x), y).item(), rel=1e-4)
    assert optimizer.report.loss < 0.03 * y.var()
    assert optimizer.report.evaluations == 150 * 25


def test_learns_on_minibatches_and_then_on_the_full_batch():
    model, x, y = create_model_and_data(1024)
    optimizer = ES(model.parameters())
    for _ in range(8):
        for rows in torch.randperm(1024).split(32):
            optimizer.step(lambda rows=rows: F.mse_loss(model(x[rows]), y[rows]))
    assert F.mse_loss(model(x), y) < 0.06 * y.var()
    minibatch_loss = F.mse_loss(model(x), y)
    for _ in range(100):  # full steps resume once the objective is fixed
        optimizer.step(lambda: F.mse_loss(model(x), y))
    assert optimizer.report.loss < 0.8 * minibatch_loss


def test_the_first_steps_preserve_a_trained_models_loss():
    model, x, y = create_model_and_data()
    adam = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(400):
        adam.zero_grad()
        F.mse_loss(model(x), y).backward()
        adam.step()
    trained_loss, optimizer = F.mse_loss(model(x), y).item(), ES(model.parameters())
    for _ in range(30):
        optimizer.step(lambda: F.mse_loss(model(x), y))
        assert optimizer.report.loss < 1.1 * trained_loss


@pytest.mark.filterwarnings(IGNORE_CONSTANT_LOSS)
def test_sigma_grows_until_the_mean_leaves_a_plateau():
    solution = minimize_function(
        lambda rows: make_squared_distance(3.0)(rows.round()), torch.zeros(5), 80
    )
    assert solution.round().tolist() == [3.0] * 5


@pytest.mark.filterwarnings(IGNORE_CONSTANT_LOSS)
def test_a_constant_loss_moves_nothing_and_sigma_stays_finite():
    solution = minimize_function(lambda rows: (0 * rows).sum(1), torch.ones(3), 200)
    assert solution.tolist() == [1.0] * 3


@pytest.mark.filterwarnings("ignore::torch_dfo.warnings.BoundsWarning")
@pytest.mark.parametrize("start", [0.0, 1.0, -7.0])
def test_reaches_an_optimum_on_its_bounds(device, start):
    target = torch.linspace(-2, 2, 10)

    def compute_checked_loss(rows):
        assert rows.abs().max() <= 1
        return make_squared_distance(target)(rows)

    solution = minimize_function(
        compute_checked_loss, torch.full((10,), start), 150, bounds=(-1, 1)
    )
    torch.testing.assert_close(solution, target.clamp(-1, 1), atol=5e-3, rtol=0)


def test_the_bound_transform_is_bounded_continuous_and_invertible():
    low = torch.tensor([-1.0, 0.0, -math.inf, -math.inf, 2.0, 0.0])
    high = torch.tensor([1.0, math.inf, 5.0, math.inf, 2.0, 0.01])
    weights = ParameterVector([torch.zeros(6, dtype=torch.float64)], [(low, high)])
    points = torch.linspace(-9, 9, 1801, dtype=torch.float64)[:, None].expand(-1, 6)
    values = map_to_bounded(weights, points)
    assert ((low <= values) & (values <= high)).all()
    assert values.diff(dim=0).abs().max() <= 0.01 + 1e-9
    assert (values[:, [0, 1, 2, 3]].diff(n=1, dim=0) == 0).sum(
        0
    ).max() <= 10  # no constant interval
    torch.testing.assert_close(map_to_bounded(weights, map_to_unbounded(weights, values)), values)


@pytest.mark.filterwarnings(IGNORE_CONSTANT_LOSS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_accumulate_steps_below_their_resolution(dtype):
    solution = minimize_function(
        make_squared_distance(66.0), torch.full((8,), 64.0, dtype=dtype), 150
    )
    assert solution.dtype == dtype
    assert (solution - 66).abs().max() <= 0.1


@pytest.mark.parametrize("bounds", [None, (-1.0, 0.31)])
def test_a_group_is_constant_once_its_lr_is_zero(bounds):
    first, second = nn.Parameter(torch.full((3,), 0.3)), nn.Parameter(torch.zeros(3))
    optimizer = ES([{"params": [first], "bounds": bounds}, {"params": [second]}])
    for step in range(10):
        if step == 5:
            optimizer.param_groups[0]["lr"], frozen_values = 0.0, first.detach().clone()
        optimizer.step(lambda: (first - 1).square().sum() + (second - 1).square().sum())
    assert torch.equal(first, frozen_values)
    assert all(torch.equal(candidate[0], frozen_values) for candidate in optimizer.ask())


def test_lr_multiplies_the_move():
    full, half = (
        minimize_function(make_squared_distance(1.0), torch.zeros(4), 1, lr=lr, seed=0)
        for lr in (1, 0.5)
    )
    torch.testing.assert_close(half, full / 2)


def test_a_move_onto_nan_is_not_kept():
    point = nn.Parameter(torch.zeros(3))
    optimizer = ES([point])
    for _ in range(60):
        optimizer.step(lambda: (point - 3).square().sum() + 0 * (1 - point[0]).sqrt())
        assert math.isfinite(optimizer.report.loss)
        assert point[0] <= 1
    assert optimizer.report.loss < 6  # from 27; the minimum over the finite region is 4


def test_a_finite_candidate_replaces_a_nan_start():
    point = nn.Parameter(torch.tensor([-0.1]))
    optimizer = ES([point])
    with pytest.warns(
        NonFiniteLossWarning, match="not finite"
    ):  # all of the first candidates are negative
        for _ in range(10):
            optimizer.step(lambda: (point.sqrt() - 1).square().sum())
    assert math.isfinite(optimizer.report.loss)


def test_leaves_a_wide_plateau_of_the_highest_loss():
    point = nn.Parameter(torch.zeros(10))
    optimizer = ES([point])
    with pytest.warns(ConstantLossWarning, match="same loss"):
        for _ in range(15):  # the lower losses surround the start, so their mean direction is zero
            optimizer.step(lambda: -point.square().sum().div(100).floor().clamp(max=1))
    assert optimizer.report.loss == -1


def test_tell_reverts_a_move_whose_loss_is_nan():
    point = nn.Parameter(torch.ones(3))
    optimizer = ES([point])
    optimizer.tell(make_squared_distance(3.0)(optimizer.ask().stacked[0]))
    assert optimizer.report.loss == 12  # from before the move
    assert not torch.equal(point, torch.ones(3))
    with pytest.warns(NonFiniteLossWarning, match="not finite"):
        optimizer.tell([math.nan] * len(optimizer.ask()))
    torch.testing.assert_close(point.detach(), torch.ones(3))


def test_the_closure_path_evaluates_the_mean_only_once():
    point = nn.Parameter(torch.zeros(3))
    optimizer = ES([point], evaluate="closure")
    for _ in range(2):
        closure = Mock(wraps=lambda: (point - 1).square().sum())
        optimizer.step(closure)
    assert closure.call_count == 25 + 1  # and the new weights


def test_perturbations_have_unit_variance_and_no_correlation():
    shapes = [(), (3,), (1, 3), (3, 2), (2, 2, 2), (257, 2)]
    weights = ParameterVector([torch.zeros(shape) for shape in shapes])
    perturbations = draw_perturbations(weights, 20_000, np.random.default_rng(0))
    vectors = perturbations.create_candidates(
        weights, torch.zeros(weights.count), [1.0] * 6
    ).vectors
    assert not vectors[0].any()
    torch.testing.assert_close(vectors.T.cov(), torch.eye(weights.count), atol=0.06, rtol=0)


class AllocationTracker(TorchDispatchMode):
    largest_bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest_bytes = max(self.largest_bytes, result.untyped_storage().nbytes())
        return result


def test_embedding_table_is_not_built_for_each_candidate():
    table, indices = nn.Embedding(20_000, 16), torch.randint(20_000, (64,))
    optimizer = ES(table.parameters())
    with AllocationTracker() as tracker:
        initial_loss = optimizer.step(lambda: table(indices).sum(1).tanh().mean())
    assert tracker.largest_bytes <= 2 * table.weight.nbytes
    assert optimizer.report.path == "folded"
    assert initial_loss > optimizer.report.loss


def test_memory_does_not_grow_as_population_times_weights():
    layer = nn.Linear(1000, 1000)
    optimizer, x = (
        ES(layer.parameters(), population=1000, memory_budget=2**25),
        torch.randn(4, 1000),
    )
    with AllocationTracker() as tracker:  # dense candidates would take 4 GB
        optimizer.step(lambda: layer(x).square().mean())
    assert 2**20 < tracker.largest_bytes <= 2**25
    with pytest.raises(ValueError, match="population of 1,000 on 1,001,000 weights"):
        ES(layer.parameters(), population=1000, memory_budget=2**25, bounds=(-1, 1))


@pytest.mark.parametrize(
    ("weight", "sigma", "expected"),
    [(1.0, None, 0.002), (0.0, None, 0.002), (1e-3, None, 1e-4), (1.0, 5.0, 5.0)],
)
def test_the_first_perturbations_have_the_size_sigma(weight, sigma, expected):
    point = nn.Parameter(torch.full((200,), weight))
    candidates = ES([point], sigma=sigma).ask().stacked[0]
    assert (candidates[1:] - weight).std().item() == pytest.approx(expected, rel=0.05)


def test_a_large_sigma_covers_a_large_distance_at_once():
    far, near = (
        minimize_function(make_squared_distance(900.0), torch.zeros(5), 12, sigma=sigma)
        for sigma in (300.0, None)
    )
    assert (far - 900).norm() < 0.5 * (near - 900).norm()


@pytest.mark.parametrize(("update_count", "expected"), [(20, 0.3), (1000, 0.15), (9000, 0.03)])
def test_smoothing_shrinks_over_a_minibatch_run(update_count, expected):
    """No candidate succeeds, but all are within the noise of the batches."""
    state = StepSizeState(update_count=update_count, objective_change_rate=1.0, noise_level=1.0)
    sigmas = []
    for _ in range(100):
        state = adapt_sigma(state, np.linspace(0, 1, 25), alignment=0.0, radius=1.0)
        sigmas.append(state.sigma)
    assert max(sigmas) == pytest.approx(expected, rel=0.11)
