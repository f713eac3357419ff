import itertools
import math
import time
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from problems import compute_rosenbrock
from scipy.optimize import Bounds

from torch_dfo import ES, minimize
from torch_dfo.warnings import BoundsWarning

METHODS = [None, "CMAES", "mrw", ES, "AWDO", "WDO"]


def compute_sphere(x):
    return ((x - 1) ** 2).sum()


def record_calls(function):
    """Returns the wrapped function, and the list of its points and values."""
    calls = []

    def call_and_record(x):
        calls.append((x, function(x)))
        return calls[-1][1]

    return call_and_record, calls


@pytest.mark.parametrize(
    "x0",
    [
        *(np.zeros((2, 2)), np.zeros(3, np.float32), [0, 0], 0.0),
        *(torch.zeros(2, 1), torch.zeros(2, dtype=torch.int64), torch.zeros(2, requires_grad=True)),
    ],
    ids=repr,
)
def test_the_function_and_the_result_have_the_type_and_shape_of_x0(x0):
    function = Mock(wraps=compute_sphere)
    result = minimize(function, x0, target=1e-6)
    expected_type = torch.Tensor if torch.is_tensor(x0) else np.ndarray
    for x in (result.x, function.call_args.args[0]):
        assert type(x) is expected_type
        assert tuple(x.shape) == tuple(x0.shape if torch.is_tensor(x0) else np.shape(x0))
    assert (result.reason, result.success) == ("target", True)
    assert result.fun == float(compute_sphere(result.x)) <= 1e-6
    assert not torch.as_tensor(x0).any()


@pytest.mark.parametrize("method", METHODS)
def test_returns_the_best_of_exactly_max_evaluations_points_within_bounds(method):
    function, calls = record_calls(compute_rosenbrock)
    result = minimize(function, np.zeros(3), method=method, bounds=(-1, 0.5), max_evaluations=150)
    best_x, best_value = min(calls, key=lambda call: call[1])
    assert (result.reason, result.success, result.nfev) == ("max_evaluations", False, 150)
    assert len(calls) == 150
    assert all(x.min() >= -1 and x.max() <= 0.5 for x, _ in calls)
    assert result.fun == best_value < calls[0][1]
    assert (result.x == best_x).all()


@pytest.mark.parametrize("method", METHODS)
def test_a_traced_search_agrees_with_calls_and_needs_few_of_them(method):
    function = Mock(wraps=compute_rosenbrock)
    options = {"method": method, "max_evaluations": 250, "seed": 0}
    traced = minimize(function, torch.zeros(3, dtype=torch.float64), **options)
    called = minimize(lambda x: compute_rosenbrock(torch.tensor(x)), np.zeros(3), **options)
    assert (traced.path != "closure", called.path) == (True, "closure")
    assert function.call_count < 125
    assert traced.nfev == 250
    assert traced.fun == compute_rosenbrock(traced.x).item()
    assert traced.fun == pytest.approx(called.fun, rel=0.2, abs=1e-4)


def test_a_tensor_function_that_cannot_be_traced_is_called():
    result = minimize(lambda x: compute_sphere(x.numpy()), torch.zeros(2), target=1e-6)
    assert (result.reason, result.path) == ("target", "closure")


def test_a_value_that_only_the_trace_has_is_not_returned():
    def compute_hidden_branch(x):  # the trace cannot see that the branch depends on x
        loss = compute_sphere(x)
        return loss + 5 if loss.item() < 0.01 else loss

    result = minimize(compute_hidden_branch, torch.zeros(2), max_evaluations=400, seed=0)
    assert 0.01 <= result.fun == compute_hidden_branch(result.x).item() < 0.02


@pytest.mark.parametrize("method", [None, "MRW"])
def test_stops_on_convergence(method):
    result = minimize(lambda x: 3 + compute_sphere(x), np.zeros(2), method=method, seed=0)
    assert (result.reason, result.success) == ("converged", True)
    assert result.fun < 3 + 1e-10


def test_the_default_leaves_the_local_minima_of_a_separable_function():
    def compute_rastrigin(x):
        return ((x - 1) ** 2 + 10 * (1 - np.cos(2 * np.pi * (x - 1)))).sum()

    options = {"bounds": (-5, 5), "target": 1e-8, "max_evaluations": 7000, "seed": 0}
    assert minimize(compute_rastrigin, np.full(6, -3.3), **options).success


@pytest.mark.parametrize("bounds", [None, (-2, 3)])
def test_the_default_finds_a_smooth_minimum_in_fewer_evaluations_than_cmaes(bounds):
    options = {"bounds": bounds, "target": 1e-9, "max_evaluations": 700, "seed": 0}
    assert minimize(compute_rosenbrock, np.zeros(3), **options).success
    assert not minimize(compute_rosenbrock, np.zeros(3), method="CMAES", **options).success


def test_stops_at_the_timeout(monkeypatch):
    function = Mock(wraps=compute_sphere)
    monkeypatch.setattr(time, "monotonic", lambda: function.call_count)
    result = minimize(function, np.zeros(2), timeout=10)
    assert (result.reason, result.success, result.nfev) == ("timeout", False, 10)


@pytest.mark.parametrize("method", [None, "MRW"])
@pytest.mark.parametrize("call_count", [0, 1, 30])
def test_an_interrupt_returns_the_best_point_so_far(method, call_count):
    def compute_until_interrupt(x):
        if len(calls) == call_count:
            raise KeyboardInterrupt
        return compute_rosenbrock(x)

    function, calls = record_calls(compute_until_interrupt)
    result = minimize(function, np.zeros(3), method=method)
    assert (result.reason, result.success) == ("interrupted", False)
    np.testing.assert_equal(result.fun, min((value for _, value in calls), default=math.nan))


def test_an_exception_propagates_with_the_best_point():
    function = Mock(side_effect=[2.0, 1.0, ZeroDivisionError()])
    with pytest.raises(ZeroDivisionError, match=r"minimize had reached 1\.0 at x = \["):
        minimize(function, np.zeros(2))


@pytest.mark.parametrize("last_effect", [True, StopIteration])
def test_the_callback_receives_the_progress_and_stops_the_search(last_effect):
    callback = Mock(side_effect=[None, False, last_effect])
    result = minimize(compute_rosenbrock, np.zeros(3), callback=callback)
    counts = [call.args[0].nfev for call in callback.call_args_list]
    assert result.reason == "callback"
    assert counts[0] < counts[1] < counts[2] == result.nfev


def test_the_seed_determines_the_search():
    first, same, other = (
        minimize(compute_rosenbrock, np.zeros(3), method="CMAES", max_evaluations=50, seed=seed).fun
        for seed in (1, 1, 2)
    )
    assert first == same != other


def test_values_that_are_not_finite_rank_last():
    values = itertools.cycle([math.nan, -math.inf, math.inf])
    result = minimize(lambda x: next(values), np.zeros(2), max_evaluations=100)
    assert not result.success
    assert "No value of the function was finite" in result.message
    result = minimize(
        lambda x: compute_sphere(x) if x[0] > 0.1 else next(values), np.zeros(2), target=1e-6
    )
    assert result.success


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        (([0, 2], [0.5, 3]), [0.5, 2]),
        ([(0, 0.5), (2, None)], [0.5, 2]),
        (Bounds([0, 2], [0.5, 3]), [0.5, 2]),
        (np.array([[0, 0.5], [2, 3], [0, 3]]), [0.5, 2, 1]),
        ([(0, 0.5), (2, 2), (0, 3)], [0.5, 2, 1]),
    ],
)
def test_accepts_the_forms_of_bounds_and_clamps_x0(bounds, expected):
    target = compute_sphere(np.array(expected)) + 1e-6
    with pytest.warns(BoundsWarning, match="x0 is outside bounds"):
        result = minimize(compute_sphere, np.zeros(len(expected)), bounds=bounds, target=target)
    np.testing.assert_allclose(result.x, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("x0", []), ("x0", [math.nan]), ("x0", "text"), ("x0", [[1], [1, 2]])),
        *(("method", "BFGS"), ("bounds", (1, 0)), ("max_evaluations", 0), ("target", math.nan)),
        *(("timeout", 0), ("seed", -1), ("callback", 3), ("function", None)),
    ],
)
def test_an_invalid_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"Invalid {name}"):
        minimize(**{"function": compute_sphere, "x0": [0.0], name: value})


def test_a_function_that_returns_no_scalar_is_rejected():
    with pytest.raises(ValueError, match=r"one real number, but returned float64 of shape \(2,\)"):
        minimize(lambda x: x, np.zeros(2))
