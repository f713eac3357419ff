"""Random small models and closures: every fast path against the closure path."""

import math

import numpy as np
import pytest
import torch
from backend_comparison import (
    COORDINATE_PATHS,
    POPULATION_PATHS,
    assert_same_coordinate_search,
    assert_same_losses,
    evaluate_on_path,
    sample_candidates,
    sample_trials,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from loss_expressions import RandomProblem
from test_fused import ACTIVATIONS, LOSSES, NEAR_MISSES
from torch import nn

from torch_dfo import ES, WDO
from torch_dfo.core.candidates import DenseCandidates, RankOneCandidates

FAST_PATHS = [*POPULATION_PATHS, "incremental"]
repeatable = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def rescale_through_view(h):
    h = h.clone()
    h[::2, :1] *= 3
    return h


# Each takes the number of units, and preserves it.
EXTRA_MODULES = {
    "none": lambda width: nn.Identity(),
    "dropout": lambda width: nn.Dropout(0.3),
    "batch norm": lambda width: nn.BatchNorm1d(width),
    "batch norm in eval mode": lambda width: nn.BatchNorm1d(width).eval(),
    "layer norm": lambda width: nn.LayerNorm(width),
    "prelu": lambda width: nn.PReLU(),
    "view": lambda width: rescale_through_view,
    "centered": lambda width: lambda h: h - h.mean(0),
    "self-product": lambda width: lambda h: (h @ h.t()).softmax(1) @ h,
    "regrouped": lambda width: lambda h: h.t().reshape(h.shape),
    "skip": lambda width: lambda h: h + h.flip(1).sin(),
}
layers = st.tuples(
    st.integers(1, 12),
    st.booleans(),
    st.sampled_from([name for name in ACTIVATIONS if name != "sign"]),
    st.one_of(st.just("none"), st.sampled_from([*EXTRA_MODULES])),
)


def assert_all_paths_agree(params, closure):
    for path in POPULATION_PATHS:
        for kind in (DenseCandidates, RankOneCandidates):
            assert_same_losses(params, closure, path, kind, 1e-8, FAST_PATHS)
    for path in COORDINATE_PATHS:
        assert_same_coordinate_search(params, closure, path, expected=FAST_PATHS)


@repeatable
@given(
    seed=st.integers(0, 1000),
    rows=st.integers(4, 150),
    inputs=st.integers(1, 20),
    hidden=st.lists(layers, max_size=3),
    loss=st.sampled_from([*LOSSES, *NEAR_MISSES]),
    frozen=st.one_of(st.none(), st.integers(0, 7)),
    has_penalty=st.booleans(),
)
def test_dense_nets(seed, rows, inputs, hidden, loss, frozen, has_penalty):
    torch.manual_seed(seed)
    steps, width = [], inputs
    for units, bias, activation, extra in hidden:
        steps += [
            nn.Linear(width, units, bias),
            ACTIVATIONS[activation],
            EXTRA_MODULES[extra](units),
        ]
        width = units
    steps.append(nn.Linear(width, 3))
    params = [*nn.ModuleList(s for s in steps if isinstance(s, nn.Module)).double().parameters()]
    if frozen is not None:
        params.pop(frozen % len(params)).requires_grad_(False)
    x, y = torch.randn(rows, inputs).double().relu(), torch.rand(rows, 3).double()
    labels, weights = torch.arange(rows) % 3, torch.rand(rows).double()

    def closure():
        values = x
        for step in steps:
            values = step(values)
        penalty = 0.01 * params[0].square().sum() if has_penalty else 0
        return (LOSSES | NEAR_MISSES)[loss](values, y, labels, weights) + penalty

    assert_all_paths_agree(params, closure)


convolutions = st.tuples(
    *(st.integers(1, 3) for _ in range(2)),  # channels, kernel size
    *(st.integers(1, 2) for _ in range(2)),  # stride, dilation
    st.sampled_from(["zeros", "reflect"]),
    st.sampled_from([nn.Identity, nn.BatchNorm2d, nn.InstanceNorm2d, lambda _: nn.MaxPool2d(2, 1)]),
)


@settings(repeatable, max_examples=30)
@given(seed=st.integers(0, 1000), blocks=st.lists(convolutions, min_size=1, max_size=2))
def test_convolutional_nets(seed, blocks):
    torch.manual_seed(seed)
    net, channels = nn.Sequential(), 2
    for units, size, stride, dilation, padding, create_module in blocks:
        net.append(nn.Conv2d(channels, units, size, stride, 2, dilation, padding_mode=padding))
        net.extend([create_module(units), nn.Tanh()])
        channels = units
    x, labels = torch.randn(3, 2, 7, 6).double(), torch.arange(3)
    net.append(nn.Flatten()).double()
    net.append(nn.Linear(net(x).shape[1], 3).double())
    assert_all_paths_agree([*net.parameters()], lambda: nn.functional.cross_entropy(net(x), labels))


def compare_paths_with_closure(problem):
    """Asserts that every path gives the closure's results. Returns the paths that ran."""
    params, closure, paths = problem.params, problem.compute_loss, set()
    for candidate_type in (DenseCandidates, RankOneCandidates):
        candidates = sample_candidates(params, candidate_type)
        expected, _ = evaluate_on_path(params, closure, "closure", candidates)
        for path in POPULATION_PATHS:
            losses, actual_path = evaluate_on_path(params, closure, path, candidates)
            # An algorithm treats NaN and infinity alike.
            pair = (np.where(np.isfinite(values), values, np.nan) for values in (losses, expected))
            np.testing.assert_allclose(*pair, 1e-9, 1e-9, err_msg=f"{path}: {problem.description}")
            paths.add(actual_path)
    if math.isfinite(closure().item()):  # otherwise a search takes the closure path
        trials = sample_trials(params, visit_count=12)
        expected, _ = evaluate_on_path(params, closure, "closure", trials)
        for path in COORDINATE_PATHS:
            result, actual_path = evaluate_on_path(params, closure, path, trials)
            assert result.choices.tolist() == expected.choices.tolist(), (path, problem.description)
            assert result.loss == pytest.approx(expected.loss, 1e-9, 1e-9), problem.description
            paths.add(actual_path)
    return paths


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_random_loss_expressions(first_seed):
    seeds = range(first_seed, first_seed + 50)
    paths = [compare_paths_with_closure(RandomProblem(seed)) for seed in seeds]
    assert set().union(*paths) == set(FAST_PATHS)
    assert 10 < sum("fused" in used for used in paths) < 40  # both patterns and near misses


@pytest.mark.filterwarnings(
    "ignore::torch_dfo.warnings.NonFiniteLossWarning",
    "ignore::torch_dfo.warnings.ConstantLossWarning",
)
@pytest.mark.parametrize("optimizer_class", [WDO, ES])
def test_steps_on_random_loss_expressions(optimizer_class):
    for seed in range(1000, 1040):
        losses = []
        for evaluate in ("closure", "auto"):
            problem = RandomProblem(seed)
            optimizer = optimizer_class(problem.params, population=6, evaluate=evaluate, seed=0)
            with torch.random.fork_rng([]):  # so that the next call draws the same dropout masks
                optimizer.step(problem.compute_loss)
            losses += [optimizer.report.loss, problem.compute_loss().item()]
        assert optimizer.report.path != "closure", problem.description
        assert losses == pytest.approx(losses[:1] * 4, 1e-9, 1e-9, nan_ok=True), problem.description
