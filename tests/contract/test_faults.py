"""Non-finite losses, invalid input and interrupts, for every optimizer and path."""

import copy
import math
import sys
import warnings

import pytest
import torch
from harness import default_paths_only, derivative_free_default_paths_only, derivative_free_only
from torch import nn

from torch_dfo import AWDO, CG, MRW, WDO
from torch_dfo.warnings import (
    ConstantLossWarning,
    LearningRateWarning,
    NonFiniteLossWarning,
    SlowPathWarning,
)


@pytest.mark.parametrize("non_finite", [math.nan, math.inf, -math.inf])
def test_a_loss_that_is_not_finite_is_never_accepted(harness, non_finite):
    start = harness.net[2].bias.item()
    optimizer = harness.create_optimizer()
    for _ in range(12):
        optimizer.step(
            lambda: torch.where(
                harness.net[2].bias[0] > start,
                non_finite,
                harness.compute_loss() - harness.net[2].bias[0],
            )
        )
        assert harness.net[2].bias.item() <= start
        assert math.isfinite(optimizer.report.loss)


@derivative_free_only
def test_a_finite_candidate_replaces_a_nan_start(harness):
    bias = harness.net[2].bias
    threshold = bias.item() + 1e-4
    optimizer = harness.create_optimizer()
    with warnings.catch_warnings():
        for category in (SlowPathWarning, ConstantLossWarning, NonFiniteLossWarning):
            warnings.simplefilter("ignore", category)
        harness.run_steps(6, lambda: harness.compute_loss() + (bias[0] - threshold).sqrt())
    assert bias.item() >= threshold
    assert math.isfinite(optimizer.report.loss)


@derivative_free_default_paths_only
def test_nan_in_the_data_issues_one_warning(harness):
    harness.x[0, 0], start = math.nan, harness.get_weights()
    harness.create_optimizer()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(harness.run_steps(3), start)
    (message,) = (str(w.message) for w in caught if w.category is NonFiniteLossWarning)
    assert "NaN or infinity in the data" in message


@derivative_free_only
def test_a_loss_computed_outside_the_closure_issues_one_warning(harness):
    loss, start = harness.compute_loss(), harness.get_weights()
    harness.create_optimizer()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(harness.run_steps(3, lambda: loss), start)
    (message,) = (str(w.message) for w in caught if w.category is ConstantLossWarning)
    assert "computed outside the closure" in message


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("failing_call", [1, 2, 3])
@derivative_free_only
def test_an_exception_preserves_the_loss_and_the_report(harness, error, failing_call):
    harness.reset(nn.BatchNorm1d(4))
    optimizer, call_indices = harness.create_optimizer(), iter(range(1, 1000))
    harness.run_steps(3)  # the fourth step is verified, so a fast path calls three times too
    before, report = harness.compute_loss().item(), optimizer.report

    def closure():
        if next(call_indices) == failing_call:
            raise error
        return harness.compute_loss()

    with pytest.raises(error):
        optimizer.step(closure)
    assert harness.compute_loss().item() <= before
    assert optimizer.report == report
    with harness.expect_improvement():
        harness.run_steps()


def run_interrupted_step(harness, interrupt_index):
    """Raises KeyboardInterrupt in the library's call `interrupt_index`. Returns the call count."""
    call_count, is_interrupted = 0, False

    def profile(frame, event, argument):
        nonlocal call_count
        # Python would ignore an exception in a generator that is being closed.
        code = frame.f_code
        if event == "call" and "torch_dfo/" in code.co_filename and code.co_name != "<genexpr>":
            call_count += 1
            if call_count - 1 == interrupt_index:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        harness.optimizer.step(harness.compute_loss)
    except KeyboardInterrupt:
        is_interrupted = True
    finally:
        sys.setprofile(None)
    assert is_interrupted == (call_count > interrupt_index)
    return call_count


@derivative_free_default_paths_only
def test_an_interrupt_at_any_call_leaves_a_valid_state(harness):
    def prepare_fourth_step():  # which is verified, and so makes the most calls
        harness.reset()
        harness.create_optimizer()
        harness.run_steps(3)

    prepare_fourth_step()
    call_count = run_interrupted_step(harness, math.inf)
    prepare_fourth_step()
    indices, interrupt_count = range(0, call_count, math.ceil(call_count / 70)), 0
    for index in indices:
        harness_copy = copy.deepcopy(harness)
        valid_weights = harness_copy.get_weights(), harness_copy.run_steps(1)
        interrupt_count += run_interrupted_step(harness, index) > index
        assert any(torch.equal(harness.get_weights(), valid) for valid in valid_weights)
        assert torch.is_grad_enabled() and torch.backends.mha.get_fastpath_enabled()
    assert interrupt_count > len(indices) / 2
    assert harness.optimizer.report.reason == ""


@pytest.mark.parametrize(
    ("closure", "error", "message"),
    [
        (None, TypeError, "needs a closure"),
        (lambda: None, TypeError, "returned None"),
        (lambda: torch.ones(3), ValueError, r"scalar loss, not one of shape \(3,\)"),
        (lambda: 2 * torch.ones(2, requires_grad=True), ValueError, "scalar"),
        (lambda: (1.0, 2.0), TypeError, "not a tuple"),
        (lambda: torch.tensor(1j), TypeError, "real loss"),
    ],
)
@default_paths_only
def test_an_invalid_closure_is_reported(harness, closure, error, message):
    start = harness.get_weights()
    with pytest.raises(error, match=message):
        harness.create_optimizer().step(closure)
    assert torch.equal(harness.get_weights(), start)


INVALID_OPTIONS = [
    *(("lr", value) for value in (-1.0, math.nan, "1")),
    *(("bounds", value) for value in (3.0, (1, -1), (0, math.nan), (torch.zeros(7), None))),
    *(("seed", value) for value in (-1, 1.5)),
    *(("weight_decay", -0.1), ("evaluate", "fast"), ("maximize", "yes"), ("memory_budget", 0)),
    *(("lr", -1), ("weight_decay", math.nan), ("bounds", (1, 0)), ("maximize", 2)),
]


@pytest.mark.parametrize(("name", "value"), INVALID_OPTIONS)
@default_paths_only
def test_an_invalid_option_is_reported(harness, name, value):
    if harness.optimizer_class is CG and name in ("seed", "evaluate", "memory_budget"):
        pytest.skip(f"CG has no option {name}")
    with pytest.raises(ValueError, match=f"Invalid {name}"):
        harness.create_optimizer(**{name: value})


@pytest.mark.parametrize(
    ("optimizer_class", "name", "value"),
    [
        *((MRW, "weights_per_step", 0), (MRW, "sizes", ()), (MRW, "sizes", (0.5, -1))),
        *((MRW, "random_trials", -1), (WDO, "alpha", math.inf), (AWDO, "population", 1)),
    ],
)
def test_an_invalid_option_of_one_algorithm_is_reported(optimizer_class, name, value):
    with pytest.raises(ValueError, match=f"Invalid {name}"):
        optimizer_class([nn.Parameter(torch.ones(2))], **{name: value})


@derivative_free_default_paths_only
def test_other_invalid_arguments_are_reported(harness):
    with pytest.warns(LearningRateWarning, match="lr=0.001 looks left over"):
        harness.create_optimizer(lr=1e-3)
    with pytest.raises(ValueError, match="Invalid maximize"):
        harness.create_optimizer(
            [
                {"params": harness.net[0].weight},
                {"params": harness.net[0].bias, "maximize": True},
            ]
        )
    with pytest.raises(ValueError, match="requires_grad"):
        harness.create_optimizer([torch.zeros(3)]).step(harness.compute_loss)
    if harness.optimizer_class is not MRW:
        with pytest.raises(ValueError, match=r"population of 1,000,000,000 .* needs [\d,]+ bytes"):
            harness.create_optimizer(population=10**9)


@default_paths_only
def test_step_requires_a_closure(harness):
    with pytest.raises(TypeError, match="needs a closure"):
        harness.create_optimizer().step()


@pytest.mark.parametrize("optimizer_class", [MRW, WDO])
def test_step_with_only_nan_losses_does_not_hide_a_constant_loss(optimizer_class):
    weights = nn.Parameter(torch.ones(2))
    optimizer = optimizer_class([weights], evaluate="closure")
    with pytest.warns(NonFiniteLossWarning):
        optimizer.step(lambda: math.nan)
    with pytest.warns(ConstantLossWarning):
        optimizer.step(lambda: 1.0)
