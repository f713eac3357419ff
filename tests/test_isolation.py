"""A step restores torch's process-wide and thread-local state."""

import contextlib
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils import _python_dispatch

from torch_dfo import CG, ES, MRW

TIMEOUT_SECONDS = 30


def get_torch_state():
    return {
        "stance": torch._dynamo.eval_frame._stance.stance,
        "attention fast path": torch.backends.mha.get_fastpath_enabled(),
        "function modes": torch.overrides._get_current_function_mode_stack(),
        "dispatch modes": _python_dispatch._get_current_dispatch_mode_stack(),
        "dispatch mode flag": _python_dispatch.is_in_torch_dispatch_mode(),
        "dispatch keys": repr(torch._C._dispatch_tls_local_exclude_set()),
        "vmap level": torch._C._functorch.maybe_current_level(),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": torch.is_autocast_enabled("cpu"),
        "buffer hooks": [*nn.modules.module._global_buffer_registration_hooks],
    }


def create_problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    inputs, targets = torch.randn(8, 3), torch.randn(8, 2)
    return model, lambda: F.mse_loss(model(inputs), targets)


def test_overlapping_steps_in_two_threads_restore_the_state():
    first_started, second_started, first_finished = (threading.Event() for _ in range(3))
    optimizers = [ES([nn.Parameter(torch.ones(2))]) for _ in range(2)]
    expected, attention_flags = get_torch_state(), []

    def run_step(optimizer, started, awaited):
        def closure():
            started.set()
            assert awaited.wait(TIMEOUT_SECONDS)
            attention_flags.append(torch.backends.mha.get_fastpath_enabled())
            return optimizer.param_groups[0]["params"][0].square().sum()

        optimizer.step(closure)

    with ThreadPoolExecutor(2) as pool:  # the step that starts first also ends first
        first = pool.submit(run_step, optimizers[0], first_started, second_started)
        assert first_started.wait(TIMEOUT_SECONDS)
        second = pool.submit(run_step, optimizers[1], second_started, first_finished)
        first.result()
        first_finished.set()
        second.result()
    assert get_torch_state() == expected
    assert not any(attention_flags)
    graphs = []
    torch.compile(torch.sin, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert len(graphs) == 1


def test_step_does_not_restore_a_generator_that_the_closure_does_not_use():
    model, closure = create_problem()
    optimizer, call_indices, draws = (
        ES(model.parameters(), evaluate="closure"),
        itertools.count(),
        [],
    )

    def draw_in_another_thread():
        if next(call_indices):
            with ThreadPoolExecutor(1) as pool:
                draws.append(pool.submit(torch.rand, ()).result().item())
        return closure()

    optimizer.step(draw_in_another_thread)
    assert len(set(draws)) == len(draws) > 20


@contextlib.contextmanager
def interrupt_at_boundary(boundary_index):
    """Raises KeyboardInterrupt at one of the points where Python handles signals, in or next to a
    context manager's method: on entering a function, or on returning from a C function."""
    indices = itertools.count()
    names = {"__enter__", "__exit__", "run_isolated", "restore", "_undo_further_calls"}

    def profile(frame, event, argument):
        is_near = names & {frame.f_code.co_name, frame.f_back and frame.f_back.f_code.co_name}
        # torch's wrapper around every optimizer's step is outside this package.
        is_outside = "profiler" in frame.f_code.co_filename or "_ops.py" in frame.f_code.co_filename
        is_outside = is_outside or "test_isolation" in frame.f_code.co_filename
        is_boundary = event in ("call", "c_return") and is_near and not is_outside
        if is_boundary and next(indices) == boundary_index:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [(ES, {"population": 3}), (MRW, {"weights_per_step": 1}), (CG, {})],
)
def test_interrupt_in_any_context_manager_restores_the_state(optimizer_class, options):
    def prepare_step():
        model, closure = create_problem()
        optimizer = optimizer_class(model.parameters(), **options)
        return model, lambda: optimizer.step(closure)

    model, run_step = prepare_step()
    initial_weights = parameters_to_vector(model.parameters())
    run_step()
    valid_weights = initial_weights, parameters_to_vector(model.parameters())
    expected, interrupts = get_torch_state(), []
    for boundary_index in itertools.count():
        model, run_step = prepare_step()
        try:
            with interrupt_at_boundary(boundary_index):
                run_step()
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)  # keeps its frames alive, as a REPL does
        else:
            break
        assert get_torch_state() == expected, boundary_index
        weights = parameters_to_vector(model.parameters())
        assert any(torch.equal(weights, valid) for valid in valid_weights), boundary_index
        assert model[1].num_batches_tracked <= 1, boundary_index
    assert len(interrupts) > 100
    interrupts.clear()
    gc.collect()
    assert get_torch_state() == expected


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # dynamo probes the returned loss
@pytest.mark.parametrize("optimizer_class", [MRW, ES, CG])
def test_step_inside_a_compiled_function(optimizer_class):
    def train_model(transform):
        model, closure = create_problem()
        optimizer = optimizer_class(model.parameters())
        run_step = transform(lambda: optimizer.step(closure) + 1)
        return run_step(), run_step(), model.state_dict()

    compiled = train_model(torch.compile(backend="eager"))
    torch.testing.assert_close(compiled, train_model(lambda function: function), rtol=0, atol=0)
