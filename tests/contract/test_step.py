"""What `step` guarantees, for every optimizer on every evaluation path."""

import copy
import io
import itertools
import pickle
import random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import (
    DERIVATIVE_FREE_CONFIGS,
    default_paths_only,
    derivative_free_default_paths_only,
    derivative_free_only,
    parametrize_harness,
)
from optimizer_table import ELITIST_CLASSES
from torch import nn
from torch.utils._pytree import tree_leaves

from torch_dfo import CG, MRW
from torch_dfo.warnings import BoundsWarning


def assert_no_fallback(harness):
    if harness.is_derivative_free:
        assert (harness.optimizer.report.path == "closure") == (harness.path == "closure")


def test_step_and_report(harness):
    optimizer, evaluations = harness.create_optimizer(), 0
    initial_loss = harness.compute_loss().item()
    # The fast paths round differently from the closure, which CG and Hybrid compare with.
    rtol = 1e-6 if harness.is_derivative_free else 0
    for _ in range(12):
        before = harness.compute_loss().item()
        assert optimizer.step(harness.compute_loss).item() == before
        assert optimizer.report.loss == pytest.approx(harness.compute_loss().item(), rel=1e-5)
        assert optimizer.report.evaluations > evaluations
        evaluations = optimizer.report.evaluations
        if harness.optimizer_class in ELITIST_CLASSES:
            assert harness.compute_loss().item() <= before * (1 + rtol)
    assert harness.compute_loss() < initial_loss / (1 if harness.is_derivative_free else 5)
    if harness.is_derivative_free:
        assert optimizer.report.path == harness.path.split()[0]
        assert bool(optimizer.report.reason) == (harness.path == "closure")


def test_state_has_the_parameters_device_and_dtype(harness):
    """test_fake_cuda.py checks the device where there is only a CPU."""
    harness.reset(dtype=torch.float64)
    optimizer = harness.create_optimizer()
    harness.run_steps(3)
    tensors = [leaf for leaf in tree_leaves(dict(optimizer.state)) if torch.is_tensor(leaf)]
    assert tensors or harness.optimizer_class is MRW
    for tensor in tensors:
        assert (tensor.device, tensor.dtype) == (harness.x.device, torch.float64)


@parametrize_harness([config for config in DERIVATIVE_FREE_CONFIGS if "closure" not in config.id])
def test_runs_agree_with_the_closure_path_in_float64(harness):
    results, paths = [], []
    for options in ({}, {"evaluate": "closure"}):
        harness.reset(dtype=torch.float64)
        optimizer = harness.create_optimizer(weight_decay=0.01, **options)
        results.append(harness.run_steps())
        paths.append(optimizer.report.path)
    assert paths == [harness.path.split()[0], "closure"]
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-9)


def test_groups_frozen_parameters_and_add_param_group(harness):
    first, last = harness.net[0], harness.net[2]
    first.bias.requires_grad_(False)
    initial_values = [param.clone() for param in (first.bias, last.weight, last.bias)]
    optimizer = harness.create_optimizer(
        [{"params": first.parameters()}, {"params": [last.weight], "lr": 0.0}]
    )
    with harness.expect_improvement():
        harness.run_steps()
    assert all(map(torch.equal, initial_values, (first.bias, last.weight, last.bias)))
    optimizer.add_param_group({"params": [last.bias]})
    first.bias.requires_grad_(True)
    harness.run_steps()
    is_unchanged = [*map(torch.equal, initial_values, (first.bias, last.weight, last.bias))]
    assert is_unchanged == [False, True, False]


def test_tied_parameters(harness):
    harness.reset(nn.Linear(4, 4), nn.Linear(4, 4))
    harness.net[2].weight = harness.net[1].weight
    optimizer, initial_weight = harness.create_optimizer(), harness.net[1].weight.clone()
    with harness.expect_improvement():
        for _ in range(12):
            optimizer.step(harness.compute_loss)
            # A backend that changed the weight in only one of its layers would report another loss.
            assert optimizer.report.loss == pytest.approx(harness.compute_loss().item(), rel=1e-5)
    assert not torch.equal(harness.net[1].weight, initial_weight)
    assert_no_fallback(harness)


@default_paths_only
def test_a_scheduler_is_read_at_every_step(harness):
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        harness.create_optimizer(), lambda step: float(step < 4)
    )
    start = harness.get_weights()
    for _ in range(4):
        updated = harness.run_steps(1)
        scheduler.step()
    assert not torch.equal(start, updated)
    assert torch.equal(harness.run_steps(4), updated)


def test_maximize_mirrors_minimize(harness):
    results = []
    for sign in (1, -1):
        harness.reset(dtype=torch.float64)
        optimizer = harness.create_optimizer(maximize=sign < 0, weight_decay=0.1)
        results.append(harness.run_steps(6, lambda: sign * harness.compute_loss()))  # noqa: B023
        assert optimizer.report.loss == pytest.approx(sign * harness.compute_loss().item())
    torch.testing.assert_close(*results)


def test_weight_decay_equals_an_l2_penalty(harness):
    def compute_penalized_loss():
        return harness.compute_loss() + 0.15 * sum(
            p.square().sum() for p in harness.net.parameters()
        )

    results = []
    for options, closure in (
        ({"weight_decay": 0.3}, harness.compute_loss),
        ({}, compute_penalized_loss),
    ):
        harness.reset(dtype=torch.float64)
        harness.create_optimizer(**options)
        results.append(harness.run_steps(6, closure))
    torch.testing.assert_close(*results)


@derivative_free_only
def test_bounds_hold_for_every_call(harness):
    def closure():
        observed_weights.append(harness.get_weights())
        return harness.compute_loss()

    observed_weights = []
    harness.create_optimizer(bounds=(-0.25, torch.tensor(0.5)))
    with pytest.warns(BoundsWarning):
        observed_weights.append(harness.run_steps(12, closure))
    assert torch.stack(observed_weights).min() == -0.25
    assert torch.stack(observed_weights).max() <= 0.5


@default_paths_only
def test_hooks_fire_once(harness):
    MRW(harness.net.parameters())  # torch now wraps MRW.step, which Hybrid must not call, in hooks
    optimizer, calls = harness.create_optimizer(), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    harness.run_steps(2)
    assert calls == ["before", "after"] * 2


def copy_through_checkpoint(harness):
    file = io.BytesIO()
    torch.save([harness.net.state_dict(), harness.optimizer.state_dict()], file)
    file.seek(0)
    weights, state = torch.load(file)
    net = copy.deepcopy(harness.net)
    net.load_state_dict(weights)
    options = {} if harness.optimizer_class is CG else {"seed": 99}
    optimizer = harness.optimizer_class(net.parameters(), **options)
    optimizer.load_state_dict(state)
    return net, optimizer


COPY_FUNCTIONS = {
    "deepcopy": lambda harness: copy.deepcopy((harness.net, harness.optimizer)),
    "pickle": lambda harness: pickle.loads(pickle.dumps((harness.net, harness.optimizer))),
    "checkpoint": copy_through_checkpoint,
}


def assert_copy_continues(harness, copy_method, dtype, bounds):
    harness.reset(dtype=dtype)
    harness.create_optimizer(bounds=bounds)
    harness.run_steps(3)
    copied = COPY_FUNCTIONS[copy_method](harness)
    expected, report = harness.run_steps(4), harness.optimizer.report
    harness.net, harness.optimizer = copied
    assert torch.equal(harness.run_steps(4), expected)
    assert harness.optimizer.report == report


@pytest.mark.parametrize(
    ("copy_method", "dtype"),
    [*itertools.product(COPY_FUNCTIONS, [torch.float32]), ("checkpoint", torch.bfloat16)],
)
def test_a_copy_of_a_bounded_run_continues_bit_for_bit(harness, copy_method, dtype):
    assert_copy_continues(harness, copy_method, dtype, bounds=(None, 3.0))


@default_paths_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("copy_method", COPY_FUNCTIONS)
def test_a_copy_of_an_unbounded_run_continues_bit_for_bit(harness, copy_method, dtype):
    assert_copy_continues(harness, copy_method, dtype, bounds=None)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_dtypes(harness, dtype):
    harness.reset(dtype=dtype)
    harness.create_optimizer()
    with harness.expect_improvement():
        harness.run_steps()
    assert {param.dtype for param in harness.net.parameters()} == {dtype}
    assert_no_fallback(harness)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rejected_trials_leave_the_weights_bit_identical(harness, dtype):
    if harness.optimizer_class not in ELITIST_CLASSES:
        pytest.skip("ES moves at every step")
    harness.reset(dtype=dtype)
    harness.y = harness.net(harness.x).detach()
    start = harness.get_weights()
    harness.create_optimizer()
    assert torch.equal(harness.run_steps(4), start)


def test_inside_autocast(harness):
    harness.create_optimizer()
    with harness.expect_improvement(), torch.autocast(harness.x.device.type, torch.bfloat16):
        harness.run_steps()
    assert_no_fallback(harness)


def test_memory_layout_is_kept(harness):
    harness.reset(nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 4, (2, 1)), nn.Flatten())
    harness.net.to(memory_format=torch.channels_last)
    harness.net[0].weight = nn.Parameter(torch.randn(3, 8).t()[::2])
    layouts = [(param.stride(), param.data_ptr()) for param in harness.net.parameters()]
    optimizer = harness.create_optimizer()
    with harness.expect_improvement():
        harness.run_steps()
    assert layouts == [(param.stride(), param.data_ptr()) for param in harness.net.parameters()]
    assert optimizer.report.loss == pytest.approx(harness.compute_loss().item(), rel=1e-4)


@derivative_free_only
def test_compiled_model_and_float_losses(harness):
    harness.net = torch.compile(harness.net, backend="eager")
    optimizer = harness.create_optimizer()
    with harness.expect_improvement():
        harness.run_steps(12, lambda: harness.compute_loss().item())
    assert isinstance(optimizer.step(lambda: harness.compute_loss().item()), float)
    assert optimizer.report.path == harness.path.split()[0]


def test_adam_on_other_parameters_gets_the_first_calls_gradient(harness):
    optimizer, adam = (
        harness.create_optimizer(harness.net[2].parameters()),
        torch.optim.Adam(harness.net[0].parameters(), 0.01),
    )

    def closure():
        loss = harness.compute_loss()
        loss.backward()
        return loss

    with harness.expect_improvement():
        for _ in range(6):
            harness.net.zero_grad()
            (expected,) = torch.autograd.grad(harness.compute_loss(), harness.net[0].weight)
            optimizer.step(closure)
            assert torch.equal(harness.net[0].weight.grad, expected)
            adam.step()


def test_weights_loaded_between_steps_are_adopted(harness):
    optimizer = harness.create_optimizer()
    harness.run_steps(5)
    with torch.no_grad():  # an almost exact fit, far outside the search box of the old weights
        for param in harness.net.parameters():
            param.mul_(40)
        harness.y = harness.net(harness.x) + 0.1
    loaded, before = harness.get_weights(), harness.compute_loss().item()
    assert optimizer.step(harness.compute_loss).item() == before
    assert (harness.get_weights() - loaded).abs().max() <= 2
    if harness.optimizer_class in ELITIST_CLASSES:
        assert harness.compute_loss().item() <= before


def test_statistics_and_draws_advance_once_a_step(harness):
    harness.reset(nn.BatchNorm1d(4), nn.Dropout())
    optimizer = harness.create_optimizer(seed=1)
    for _ in range(3):
        model_copy = copy.deepcopy(harness.net)
        with torch.random.fork_rng([harness.x.device] if harness.x.is_cuda else []):
            model_copy(harness.x)
            next_draw = torch.rand(())
        optimizer.step(harness.compute_loss)
        assert torch.rand(()) == next_draw
        assert all(map(torch.equal, harness.net.buffers(), model_copy.buffers()))


def test_a_buffer_set_by_assignment_advances_once_a_step(harness):
    harness.net.register_buffer("calls", torch.zeros(()))

    def closure():
        harness.net.calls = harness.net.calls + 1
        return harness.compute_loss() * harness.net.calls

    harness.create_optimizer()
    harness.run_steps(3, closure)
    assert harness.net.calls == 3


def test_learns_on_minibatches_with_different_loss_offsets(harness):
    optimizer = harness.create_optimizer()
    with harness.expect_improvement():
        for step in range(24):
            rows, offset = torch.randperm(32)[:16], 10.0 * step
            x, y = harness.x[rows], harness.y[rows]
            optimizer.step(lambda x=x, y=y, c=offset: F.mse_loss(harness.net(x), y) + c)
            if step == 11:
                halfway = harness.get_weights()
    assert not torch.equal(harness.get_weights(), halfway)


@derivative_free_default_paths_only
def test_the_seed_determines_the_run(harness):
    def train_with_seed(global_seed, **options):
        harness.reset()
        torch.manual_seed(global_seed)
        harness.create_optimizer(**options)
        return harness.run_steps(5)

    assert torch.equal(train_with_seed(1), train_with_seed(1))
    assert not torch.equal(train_with_seed(1), train_with_seed(2))
    assert torch.equal(train_with_seed(1, seed=0), train_with_seed(2, seed=0))
    assert not torch.equal(train_with_seed(1, seed=0), train_with_seed(1, seed=1))


def test_step_has_no_global_side_effects(harness, capfd, tmp_path, monkeypatch):
    def get_rng_states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    monkeypatch.chdir(tmp_path)
    before, thread_count = get_rng_states(), torch.get_num_threads()
    harness.create_optimizer(seed=0)
    harness.run_steps(4)
    assert (get_rng_states(), torch.get_num_threads()) == (before, thread_count)
    assert capfd.readouterr() == ("", "")
    assert not [*tmp_path.iterdir()]


@derivative_free_only
def test_generations_per_step_equal_single_steps_on_a_fixed_objective(harness):
    if harness.optimizer_class is MRW:
        pytest.skip("MRW has no generations")
    runs = []
    for generation_count in (1, 4):
        harness.reset(dtype=torch.float64)
        optimizer, closure = (
            harness.create_optimizer(generations_per_step=generation_count),
            Mock(wraps=harness.compute_loss),
        )
        runs.append((harness.run_steps(12 // generation_count, closure), optimizer.report[:2]))
    torch.testing.assert_close(*runs)
    assert (
        harness.path == "closure" or closure.call_count == 3 + 2 * 2
    )  # steps 1 and 2 are verified


def test_every_call_of_a_step_sees_the_same_draws(harness):
    draws = []

    def closure():
        draws.append((torch.rand(1).item(), np.random.rand(), random.random()))
        return harness.compute_loss()

    harness.create_optimizer().step(closure)
    assert len(draws) > 2
    assert len(set(draws)) == 1


def test_all_gradients_are_those_of_the_first_call(harness):
    params, optimizer = (
        [*harness.net.parameters()],
        harness.create_optimizer(harness.net[0].parameters()),
    )

    def closure():
        harness.net.zero_grad()
        loss = harness.compute_loss()
        loss.backward()
        return loss

    for _ in range(2):
        expected = torch.autograd.grad(harness.compute_loss(), params)
        optimizer.step(closure)
        torch.testing.assert_close([param.grad for param in params], [*expected])


def test_the_model_may_change_dtype_between_steps(harness):
    optimizer = harness.create_optimizer()
    harness.run_steps(1)
    float32_loss = optimizer.report.loss
    harness.net, harness.x, harness.y = harness.net.double(), harness.x.double(), harness.y.double()
    harness.run_steps(12 if harness.is_derivative_free else 2)
    assert optimizer.report.loss < float32_loss
