"""ES on large models: when it fine-tunes, what it learns, and what a step leaves behind."""

import copy
import io
import itertools
import math
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from problems import create_mlp
from torch import nn
from torch.nn.utils import parameters_to_vector

from torch_dfo import AWDO, ES, MRW, WDO
from torch_dfo.algorithms.loss_response import LossResponse, split_pairs
from torch_dfo.core import low_rank
from torch_dfo.optim import es, model_size
from torch_dfo.warnings import (
    ConstantLossWarning,
    DFOWarning,
    NonFiniteLossWarning,
    SlowPathWarning,
)


def create_net():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), *create_mlp((16, 16, 2)))


def create_problem(dtype=torch.float32):
    """A net, and its squared error on some rows against a copy with other weights."""
    net, x = create_net(), torch.randn(256, 16)
    teacher = copy.deepcopy(net)
    with torch.no_grad():
        for param in teacher.parameters():
            param += 0.1 * torch.randn_like(param)
        y = teacher(x)
    net, x = net.to(dtype), x.to(dtype)
    return net, lambda rows=slice(32): F.mse_loss(net(x[rows]).float(), y[rows])


def get_weights(net):
    return parameters_to_vector(net.parameters()).detach()


def train_on_minibatches(optimizer, compute_loss, step_count):
    for rows in itertools.islice(itertools.cycle(torch.arange(256).split(16)), step_count):
        optimizer.step(lambda rows=rows: compute_loss(rows))


def is_fine_tuning(optimizer):
    return isinstance(optimizer.optimizer_state["algorithm_state"], es.FineTuningState)


@pytest.fixture
def lower_size_threshold(monkeypatch):
    for module in (es, model_size):
        monkeypatch.setattr(module, "LARGE_WEIGHT_COUNT", 500)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_learns_on_minibatches(device, dtype):
    net, compute_loss = create_problem(dtype)
    initial_loss = compute_loss(slice(None))
    train_on_minibatches(ES(net.parameters(), fine_tune=True), compute_loss, 64)
    assert compute_loss(slice(None)) < 0.5 * initial_loss
    assert all(param.dtype == dtype and param.grad is None for param in net.parameters())


def test_the_trace_and_the_closure_take_the_same_steps():
    results = []
    for evaluate in ("auto", "closure"):
        torch.manual_seed(0)
        net, compute_loss = create_problem()
        optimizer = ES(net.parameters(), fine_tune=True, evaluate=evaluate)
        train_on_minibatches(optimizer, compute_loss, 3)
        results.append(get_weights(net))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("generation_count", [1, 3])
def test_the_report_has_the_loss_of_the_weights_left(generation_count):
    net, compute_loss = create_problem()
    optimizer = ES(net.parameters(), fine_tune=True, generations_per_step=generation_count)
    initial_loss = compute_loss()
    assert optimizer.step(compute_loss) == initial_loss
    assert optimizer.report.loss == pytest.approx(compute_loss().item(), rel=1e-5)
    assert optimizer.report.loss < initial_loss
    assert optimizer.report[1:] == (9 * generation_count, "folded", "")


@pytest.mark.parametrize("lr", [1, 30, 3000])
def test_a_model_at_a_sharp_minimum_is_not_wrecked(lr):
    net, x = create_net(), torch.randn(256, 16)
    y = net(x).detach() + 0.003 * torch.randn(256, 2)
    compute_loss = lambda rows: F.mse_loss(net(x[rows]), y[rows])  # noqa: E731
    initial_loss = compute_loss(slice(None))
    train_on_minibatches(ES(net.parameters(), lr, fine_tune=True), compute_loss, 20)
    assert compute_loss(slice(None)) < 1.5 * initial_loss  # the first candidates: 100 times


@pytest.mark.parametrize("spread", [0.0, 1e-4])
def test_inputs_that_barely_vary_give_a_move_of_the_usual_size(spread):
    layer = nn.Linear(16, 4, bias=False)
    x, start = torch.zeros(2, 16), get_weights(layer)
    x[:, 0], x[0, 1], x[1, 1] = 1, spread, -spread
    ES(layer.parameters(), fine_tune=True).step(lambda: layer(x)[0].sum())
    assert 0 < (get_weights(layer) - start).norm() < 0.5 * start.norm()


def test_the_scale_of_the_loss_does_not_matter():
    results = []
    for scale in (1.0, 1024.0):
        torch.manual_seed(0)
        net, compute_loss = create_problem()
        optimizer = ES(net.parameters(), fine_tune=True)
        train_on_minibatches(optimizer, lambda r, s=scale, f=compute_loss: s * f(r), 8)
        results.append(get_weights(net))
    torch.testing.assert_close(*results)


def test_an_untraceable_reward_is_maximized_and_no_candidate_is_written():
    net, compute_loss = create_problem()
    optimizer, versions = ES(net.parameters(), fine_tune=True, maximize=True), []

    def compute_reward():
        versions.append(net[0].weight._version)
        return -round(compute_loss().item(), 4)

    initial_reward = compute_reward()
    with pytest.warns(SlowPathWarning, match="call the closure"):
        optimizer.step(compute_reward)
    assert len(versions) > 9 and len(set(versions)) == 1
    assert compute_reward() == pytest.approx(optimizer.report.loss, abs=1e-4)
    assert optimizer.report.loss > initial_reward


def test_a_frozen_prefix_runs_once_per_step():
    net, x = create_net(), torch.randn(8, 16)
    net[0].requires_grad_(False).register_forward_hook(hook := Mock(return_value=None))
    optimizer = ES(net.parameters(), fine_tune=True)
    for _ in range(3):  # the third step has no verification
        hook.reset_mock()
        optimizer.step(lambda: net(x).square().mean())
    assert hook.call_count == 1


def test_most_steps_of_a_deep_net_move_only_its_later_layers():
    layers, x = [nn.Linear(4, 4) for _ in range(6)], torch.randn(8, 4)
    net, moved_counts = nn.Sequential(*layers), []
    optimizer = ES([*net.parameters()][::-1], fine_tune=True)  # the order of use counts
    compute_loss = lambda: (net(x) - 3).square().mean()  # noqa: E731 (far from its minimum)
    for _ in range(7):
        before = [*map(get_weights, layers)]
        optimizer.step(compute_loss)
        assert optimizer.report.loss == pytest.approx(compute_loss().item(), rel=1e-5)
        is_moved = [not torch.equal(get_weights(a), b) for a, b in zip(layers, before, strict=True)]
        assert is_moved == sorted(is_moved)
        moved_counts.append(sum(is_moved))
    assert moved_counts == [6, 2, 2, 4, 2, 2, 6]


@pytest.mark.parametrize(
    ("options", "expected_indices", "expected_count"),
    [
        ({}, [8, 10], 33),
        ({"population": 5}, [8, 10], 5),
        ({"evaluate": "closure"}, [8, 10], 9),  # the last third
    ],
)
def test_later_steps_move_only_matrices(options, expected_indices, expected_count):
    layers, x = [nn.Linear(4, 4) for _ in range(6)], torch.randn(3, 8, 4)
    body, head = nn.Sequential(*layers[:4]), nn.Sequential(*layers[4:])
    params = [*body.parameters(), *head.parameters()]
    optimizer = ES(params, fine_tune=True, **options)
    for _ in range(2):
        before, count = copy.deepcopy(params), optimizer.report.evaluations
        optimizer.step(lambda: (head(body(x).cumsum(1))[:, -1] - 3).square().mean())
    assert [i for i, p in enumerate(params) if not torch.equal(p, before[i])] == expected_indices
    assert optimizer.report.evaluations - count == expected_count


def test_seven_steps_of_the_pooled_layers_follow_each_other_step():
    layers, x = [nn.Linear(4, 4) for _ in range(6)], torch.randn(3, 8, 4)
    body, counts = nn.Sequential(*layers[:5]), []
    optimizer = ES([*body.parameters(), *layers[5].parameters()], fine_tune=True)
    for _ in range(10):
        optimizer.step(lambda: layers[5](body(x).mean(1)).sin().mean())
        counts.append(optimizer.report.evaluations - sum(counts))
    assert counts == [9, *[33] * 7, 9, 33]


@pytest.mark.parametrize("initial_std", [0.0, 1e-3])
@pytest.mark.parametrize("gain", [0.01, 1.0, 30.0])
def test_an_adapter_learns_whatever_its_effect_on_the_output(gain, initial_std):
    down, up = nn.Linear(16, 4, bias=False), nn.Linear(4, 2, bias=False)
    x, start = torch.randn(256, 16), get_weights(down)
    y = down(x).detach() @ torch.randn(4, 2)
    nn.init.normal_(up.weight, std=initial_std)
    compute_loss = lambda rows: F.mse_loss(gain * up(down(x[rows])), y[rows])  # noqa: E731
    initial_loss = compute_loss(slice(None))
    train_on_minibatches(ES([down.weight, up.weight], fine_tune=True), compute_loss, 32)
    assert compute_loss(slice(None)) < 0.5 * initial_loss
    assert (get_weights(down) - start).norm() < 2 * start.norm()


def test_rounding_errors_do_not_shrink_sigma():
    response, rng = LossResponse(0.4), np.random.default_rng(0)
    for _ in range(100):
        costs = 0.5 + 0.03 * rng.standard_normal(9)
        response = response.record_costs(costs).adapt_sigma(0.4, 2e-2, is_unscaled=False)
        assert response.sigma > 0.2


def test_the_step_on_a_quadratic_is_newtons_up_to_a_length_of_sigma():
    offsets, slopes = 0.5 * np.array([0, 1, -1, 1, -1]), np.array([0.6, -0.3])
    costs = 7 + np.r_[0, slopes.repeat(2)] * offsets + 3 / 2 * offsets**2
    response = LossResponse(0.5).record_costs(costs)
    np.testing.assert_allclose(split_pairs(costs, 0.5), [slopes, [3, 3]])
    np.testing.assert_allclose(response.compute_step(slopes, 1.0), -slopes / 3)
    assert np.linalg.norm(response.compute_step(slopes, 100.0)) == pytest.approx(0.5)


@pytest.mark.parametrize(("options", "expected"), [({}, 9), ({"population": 25}, 25)])
def test_a_given_population_is_used(options, expected):
    net, compute_loss = create_problem()
    (optimizer := ES(net.parameters(), fine_tune=True, **options)).step(compute_loss)
    assert optimizer.report.evaluations == expected


def test_backward_is_skipped_and_buffers_advance_once():
    net, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4)

    def closure():
        (loss := net(x).sin().sum()).backward()
        return loss

    ES(net.parameters(), fine_tune=True, evaluate="closure").step(closure)
    assert net[1].num_batches_tracked == 1
    assert all(param.grad is None for param in net.parameters())


def test_only_what_the_closure_reads_and_lr_allows_is_moved():
    table, layer, unused = nn.Embedding(6, 4), nn.Linear(4, 4), nn.Linear(4, 4)
    before = [get_weights(module) for module in (table, layer, unused)]
    groups = [{"params": [table.weight, *unused.parameters()]}]
    optimizer = ES([*groups, {"params": layer.parameters(), "lr": 0}], fine_tune=True)
    optimizer.step(lambda: layer(table(torch.tensor([1, 4]))).square().sum())
    assert (table.weight != before[0].view(6, 4)).any(1).nonzero().flatten().tolist() == [1, 4]
    assert torch.equal(get_weights(layer), before[1])
    assert torch.equal(get_weights(unused), before[2])


def test_weight_decay_shrinks_the_weights():
    net, compute_loss = create_problem()
    initial_norm = get_weights(net).norm()
    train_on_minibatches(ES(net.parameters(), fine_tune=True, weight_decay=10), compute_loss, 48)
    assert get_weights(net).norm() < 0.995 * initial_norm  # without it, the norm grows


@pytest.mark.parametrize(
    ("factor", "category"), [(0.0, ConstantLossWarning), (math.nan, NonFiniteLossWarning)]
)
def test_a_loss_without_information_moves_nothing(factor, category):
    net, compute_loss = create_problem()
    optimizer, start = ES(net.parameters(), fine_tune=True), get_weights(net)
    with pytest.warns(category):
        train_on_minibatches(optimizer, lambda rows: factor * compute_loss(rows), 4)
    assert torch.equal(get_weights(net), start)


def test_a_move_onto_nan_is_not_taken():
    point = nn.Parameter(torch.full((3,), 0.9))
    optimizer = ES([point], fine_tune=True)
    for _ in range(20):
        optimizer.step(lambda: (point - 3).square().sum() + 0 * (1 - point[0]).sqrt())
        assert point[0] <= 1
    assert optimizer.report.loss < 12  # from 13.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_repeats_and_its_state_has_no_tensor(dtype):
    net, compute_loss = create_problem(dtype)
    optimizer, file = ES(net.parameters(), fine_tune=True), io.BytesIO()
    train_on_minibatches(optimizer, compute_loss, 3)
    torch.save([net.state_dict(), optimizer.state_dict()], file)
    assert "tensor" not in repr(optimizer.state_dict()["state"])
    train_on_minibatches(optimizer, compute_loss, 3)
    expected, resumed = get_weights(net), ES(net.parameters())
    file.seek(0)
    for target, state_dict in zip((net, resumed), torch.load(file), strict=True):
        target.load_state_dict(state_dict)
    train_on_minibatches(resumed, compute_loss, 3)
    assert torch.equal(get_weights(net), expected)


def test_an_exception_in_a_candidates_call_changes_nothing():
    net, compute_loss = create_problem()
    optimizer, start = ES(net.parameters(), fine_tune=True, evaluate="closure"), get_weights(net)
    calls = itertools.count()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: compute_loss() + 0 / (next(calls) - 6))
    assert torch.equal(get_weights(net), start) and optimizer.report.evaluations == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_interrupt_at_any_line_of_the_update_completes_it(dtype):
    layer, x = nn.Linear(4, 4).to(dtype), torch.randn(8, 4).to(dtype)

    def run_step(interrupted_line):
        net, lines = copy.deepcopy(layer), itertools.count()

        def trace_update(frame, event, _):
            if event == "line" and next(lines) == interrupted_line:
                raise KeyboardInterrupt
            is_update = frame.f_code is low_rank.LowRankUpdate.write_remaining_blocks.__code__
            return trace_update if is_update else None

        optimizer, previous_trace = ES(net.parameters(), fine_tune=True, seed=0), sys.gettrace()
        sys.settrace(trace_update)
        try:
            optimizer.step(lambda: net(x).float().square().sum())
        except KeyboardInterrupt:
            return get_weights(net), None
        finally:
            sys.settrace(previous_trace)
        return get_weights(net), next(lines)

    expected, line_count = run_step(None)
    assert line_count > 10 and not torch.equal(expected, get_weights(layer))
    for line in range(line_count):
        weights, remaining = run_step(line)
        assert remaining is None and torch.equal(weights, expected)


def test_a_large_half_precision_model_is_fine_tuned_by_default():
    table = nn.Embedding(2**18, 48, _weight=torch.ones(2**18, 48, dtype=torch.bfloat16))
    optimizer = ES(table.parameters())
    initial_loss = optimizer.step(lambda: table(torch.arange(4)).float().square().mean())
    assert is_fine_tuning(optimizer) and optimizer.report.loss < initial_loss


@pytest.mark.usefixtures("lower_size_threshold")
@pytest.mark.parametrize(
    ("frozen_layers", "options", "expected"),
    [
        ([], {}, True),
        ([], {"fine_tune": False}, False),
        ([], {"bounds": (-9, 9)}, False),
        ([2], {}, True),  # trained layers around a frozen one, as with adapters
        ([0, 2], {}, False),  # a head
    ],
)
def test_the_default_follows_from_the_weights_that_candidates_pass(
    frozen_layers, options, expected
):
    net, compute_loss = create_problem()
    for index in frozen_layers:
        net[index].requires_grad_(False)
    optimizer = ES([param for param in net.parameters() if param.requires_grad], **options)
    train_on_minibatches(optimizer, compute_loss, 2)
    assert is_fine_tuning(optimizer) == expected


@pytest.mark.usefixtures("lower_size_threshold")
def test_a_small_net_on_a_frozen_backbone_is_not_fine_tuned():
    backbone, (head, x) = (
        nn.Linear(40, 4).requires_grad_(False),
        (create_mlp((4, 4, 1)), torch.randn(8, 40)),
    )
    optimizer = ES(head.parameters())
    optimizer.step(lambda: head(backbone(x)).square().mean())
    assert not is_fine_tuning(optimizer)


def test_the_option_can_change_during_a_run():
    net, compute_loss = create_problem()
    optimizer = ES(net.parameters())
    for fine_tune in (False, True, False):
        optimizer.param_groups[0]["fine_tune"] = fine_tune
        optimizer.step(compute_loss)
        assert is_fine_tuning(optimizer) == fine_tune


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"sigma": sigma}, "Invalid sigma") for sigma in (0, -1.0, math.inf, "1")),
        ({"fine_tune": "yes"}, "Invalid fine_tune"),
        ({"fine_tune": True, "bounds": (-1, 1)}, "Invalid fine_tune.*bounds"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        ES(nn.Linear(2, 2).parameters(), **options)


def test_unsupported_uses_name_the_way_out():
    weight = nn.Parameter(torch.ones(3))
    optimizer, array = ES([weight], fine_tune=True), weight.detach().numpy()

    def assign_data():
        weight.data = weight.data.clamp(0, 2)
        return weight.sum()

    for closure in (lambda: float(array.sum()), assign_data):
        with pytest.raises(ValueError, match="fine_tune=False"):
            optimizer.step(closure)
    with pytest.raises(RuntimeError, match="fine_tune=False"):
        optimizer.ask()


@pytest.mark.parametrize("optimizer_class", [WDO, AWDO])
def test_the_swarms_refusal_of_a_large_model_names_es(optimizer_class):
    with pytest.raises(ValueError, match=r"memory_budget.*use ES"):
        optimizer_class(nn.Linear(4096, 4096, device="meta").parameters())


def test_mrw_warns_of_a_long_sweep():
    MRW([nn.Parameter(torch.zeros(20_000))], weights_per_step=2)
    with pytest.warns(DFOWarning, match="10,001 steps, more than 10,000. Use ES"):
        MRW([nn.Parameter(torch.zeros(20_001))], weights_per_step=2)
