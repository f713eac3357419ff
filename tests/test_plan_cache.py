"""A cached plan gives what a new plan would, whatever changes between steps."""

import copy
import functools
import gc
import shutil
import weakref
from unittest import mock

import pytest
import torch
import torch._inductor
import torch.nn.functional as F
from torch import nn

from torch_dfo import ES, MRW, WDO
from torch_dfo.backends.numba import NumbaBackend

OPTIMIZER_OPTIONS = {ES: {"population": 6}, WDO: {"population": 6}, MRW: {"weights_per_step": 6}}
every_optimizer = pytest.mark.parametrize("optimizer_class", OPTIMIZER_OPTIONS)


def create_model(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2)).double()


def create_batch(row_count=8):
    inputs = torch.randn(row_count, 3, dtype=torch.float64)
    return inputs, inputs[:, :2].sin()


def compute_annealed_loss(model, inputs, targets, step_index):
    penalty = 0.1 * 0.9**step_index * model[0].weight.square().sum()
    return F.mse_loss(model(inputs), targets) + penalty


# Each varies something else between steps, besides the batch.
LOSSES = {
    "scalar factor": compute_annealed_loss,
    "literal": lambda m, x, y, i: F.huber_loss(m(x), y, delta=0.1 * (1 + i % 3)),
    "literal's type": lambda m, x, y, i: (
        (m(x).argmax(1) * (2, 2.0)[i % 2] + m(x)[:, 0]).square().mean()
    ),
    "row count": lambda m, x, y, i: F.mse_loss(m(x[: 2 + i % 3]), y[: 2 + i % 3]),
    "strides": lambda m, x, y, i: F.l1_loss(m(x.t().contiguous().t() if i % 2 else x).cos(), y),
    "operand order": lambda m, x, y, i: (m(x) - y if i % 2 else y - m(x)).exp().mean(),
    "shared input": lambda m, x, y, i: (m(x) * y - (y if i % 5 else y + 1)).square().sin().mean(),
    "dropout mask": lambda m, x, y, i: F.mse_loss(F.dropout(m(x), 0.3), y),
    "random state": lambda m, x, y, i: F.mse_loss(torch.normal(m(x), 0.1), y),
    "guard's value": lambda m, x, y, i: m(x)[:, int(m(x)[0].argmax())].sub(y[:, 0]).square().mean(),
    "infinite input": lambda m, x, y, i: F.mse_loss(
        m(x + F.pad(y[:1, :1] / (i % 4), (0, 2, 0, 7))), y
    ),
}


@every_optimizer
@pytest.mark.parametrize("loss_name", LOSSES)
def test_cached_plans_follow_the_closure(optimizer_class, loss_name, device):
    """The run is long enough for flattening."""

    def train_model(evaluate):
        model = create_model()
        options = OPTIMIZER_OPTIONS[optimizer_class] | {"evaluate": evaluate, "seed": 0}
        optimizer = optimizer_class(model.parameters(), **options)
        for step_index in range(28):
            batch = create_batch()
            optimizer.step(functools.partial(LOSSES[loss_name], model, *batch, step_index))
        return model.state_dict(), optimizer.report.loss

    torch.testing.assert_close(train_model("auto"), train_model("closure"))


@every_optimizer
@pytest.mark.parametrize("middle", [(), (nn.PReLU(),)], ids=["dense", "general"])
def test_copy_with_an_empty_cache_continues_bit_for_bit(optimizer_class, middle):
    model = create_model(*copy.deepcopy(middle)).float()
    inputs, targets = (tensor.float() for tensor in create_batch(40))
    optimizer = optimizer_class(model.parameters(), **OPTIMIZER_OPTIONS[optimizer_class])

    def train_model(model, optimizer, step_count):
        for _ in range(step_count):
            optimizer.step(lambda: F.mse_loss(model(inputs), targets))
        return model.state_dict()

    train_model(model, optimizer, 30)
    copied = train_model(*copy.deepcopy((model, optimizer)), 4)
    torch.testing.assert_close(train_model(model, optimizer, 4), copied, rtol=0, atol=0)


@every_optimizer
def test_plan_is_built_once_and_keeps_no_batch(optimizer_class):
    model, batch_references = create_model(), []
    optimizer = optimizer_class(model.parameters(), **OPTIMIZER_OPTIONS[optimizer_class])
    with mock.patch.object(
        NumbaBackend, "build_plan", autospec=True, side_effect=NumbaBackend.build_plan
    ) as build_plan:
        for step_index in range(20):
            batch = create_batch()
            batch_references += [weakref.ref(tensor.untyped_storage()) for tensor in batch]
            optimizer.step(functools.partial(compute_annealed_loss, model, *batch, step_index))
    assert (build_plan.call_count, optimizer.report.path) == (1, "fused")
    del batch
    gc.collect()
    assert not any(reference() for reference in batch_references)


def test_cache_is_bounded():
    model, graph_references = create_model(), []
    optimizer = ES(model.parameters(), population=3)
    build_plan = NumbaBackend.build_plan

    def record_graph(backend, graph, *arguments):
        graph_references.append(weakref.ref(graph))
        return build_plan(backend, graph, *arguments)

    with mock.patch.object(NumbaBackend, "build_plan", record_graph):
        for row_count in range(1, 101):
            optimizer.step(
                functools.partial(compute_annealed_loss, model, *create_batch(row_count), 0)
            )
    gc.collect()
    assert len(graph_references) == 100
    assert sum(reference() is not None for reference in graph_references) <= 32


def test_attention_without_dropout_is_batched():
    layer, inputs = nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), torch.randn(3, 5, 4)
    optimizer = ES(layer.parameters())
    optimizer.step(lambda: layer(inputs)[..., 0].square().mean())
    assert optimizer.report[2:] in (("batched", ""), ("folded", ""))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # in Inductor's own imports
def test_compiled_plan_follows_the_closure():
    def train_model(evaluate):
        torch.manual_seed(0)
        point = nn.Parameter(torch.zeros(5, dtype=torch.float64))
        optimizer = ES([point], evaluate=evaluate)
        for step_index in range(4):
            target = torch.randn_like(point)
            optimizer.step(lambda: (point - target).cosh().sum() * 0.9 ** (step_index + 1))  # noqa: B023
        return point, optimizer.report.path

    with mock.patch("torch._inductor.compile", wraps=torch._inductor.compile) as compile_graph:
        point, path = train_model("compile")
    assert (path, compile_graph.call_count) == ("batched", 1)
    torch.testing.assert_close(point, train_model("closure")[0])


def test_compiler_failure_is_an_error_that_names_the_option():
    point = nn.Parameter(torch.ones(5))
    with (
        mock.patch("torch._inductor.compile", side_effect=RuntimeError("no C++ compiler")),
        pytest.raises(ValueError, match=r'evaluate="compile" failed.*no C\+\+ compiler'),
    ):
        ES([point], evaluate="compile").step(lambda: point.cosh().sum())
    assert point.tolist() == [1] * 5
