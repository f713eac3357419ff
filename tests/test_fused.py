"""The numba kernels against the closure path."""

import contextlib
import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backend_comparison import (
    assert_same_coordinate_search,
    assert_same_losses,
    evaluate_on_path,
    open_evaluator,
    sample_candidates,
    sample_trials,
)
from dense_nets import (
    ACTIVATIONS,
    LOSSES,
    MODULES,
    OUTER_FUNCTIONS,
    PENALTIES,
    compute_log_odds,
    create_dense_net,
    create_net_with_module,
    randomize_module,
)
from torch import nn

from torch_dfo import AWDO, ES, MRW
from torch_dfo.core.candidates import CoordinateTrials, DenseCandidates, RankOneCandidates
from torch_dfo.passes.match_mlp import match_mlp
from torch_dfo.runtime.plan_cache import PlanCache

NEAR_MISS_MODULES = {
    "batch norm in training mode": lambda n: randomize_module(nn.BatchNorm1d(n)),
    "batch norm without statistics": lambda n: randomize_module(
        nn.BatchNorm1d(n, track_running_stats=False)
    ).eval(),
    "frozen bias": lambda n: randomize_module(nn.LayerNorm(n), ["bias"]),
    "layer norm over all rows": lambda n: lambda z: F.layer_norm(z, z.shape),
    "layer norm over pairs": lambda n: lambda z: F.layer_norm(z.view(-1, 2), [2]).view(z.shape),
    "batch norm over pairs": lambda n: nn.Sequential(
        nn.Unflatten(1, (-1, 2)), randomize_module(nn.BatchNorm1d(n // 2)).eval(), nn.Flatten()
    ),
    "layer norm's mean": lambda n: lambda z: z * torch.native_layer_norm(z, [n], None, None, 1)[1],
    "sign of an activation": lambda n: lambda z: z.sigmoid().sign(),
    "gate": lambda n: lambda z: z * z.sigmoid(),
}
# These resemble a pattern, but must not match.
NEAR_MISSES = {
    "negative pos_weight": lambda z, y, c, w: F.binary_cross_entropy_with_logits(
        z, y, pos_weight=-w[:3]
    ),
    "swapped logits": lambda z, y, c, w: F.binary_cross_entropy_with_logits(y, z),
    "swapped and broadcast": lambda z, y, c, w: F.mse_loss(y, z[:, :1].expand_as(y)),
    "softmax over rows": lambda z, y, c, w: F.nll_loss(z.log_softmax(0), c),
    "broadcast targets": lambda z, y, c, w: (z[:, :, None] - y[:, None]).square().mean(),
    "scaled targets": lambda z, y, c, w: torch.sub(y, z, alpha=2).square().mean(),
    "cubes": lambda z, y, c, w: (z - y).abs().pow(3).mean(),
    "log of p plus eps": lambda z, y, c, w: -(y * torch.log(z.sigmoid() + 0.01)).mean(),
    "two losses": lambda z, y, c, w: F.mse_loss(z, y) + F.l1_loss(z, y),
    "transposed": lambda z, y, c, w: F.mse_loss(z.t().reshape(y.shape), y),
    "log odds": lambda z, y, c, w: compute_log_odds(z.sigmoid(), y),
    "root of each row": lambda z, y, c, w: (z - y).square().mean(1).sqrt().mean(),
    "norm of each row": lambda z, y, c, w: (z - y).norm(dim=1).mean(),
    "3-norm": lambda z, y, c, w: (z - y).norm(3),
    "loss plus its root": lambda z, y, c, w: (loss := F.mse_loss(z, y)) + loss.sqrt(),
    "sine": lambda z, y, c, w: F.mse_loss(z, y).sin(),
}


@contextlib.contextmanager
def use_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def assert_fused(params, closure):
    assert_same_losses(params, closure, "fused", DenseCandidates)
    assert_same_losses(params, closure, "fused", RankOneCandidates)
    assert (assert_same_coordinate_search(params, closure, "fused").choices < 5).any()


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("scale", [1e-3, 1.0, 300.0])
def test_activation(name, scale):
    arguments = ACTIVATIONS[name], LOSSES["mse"], (9, 6, 5, 3)
    assert_fused(*create_dense_net(*arguments, scale=scale))
    float32_net = create_dense_net(*arguments, dtype=torch.float32, scale=scale)
    assert_same_losses(*float32_net, "fused", tolerance=2e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name):
    assert_fused(*create_dense_net(torch.tanh, LOSSES[name]))
    assert_same_losses(
        *create_dense_net(torch.tanh, LOSSES[name], dtype=torch.float32),
        "fused",
        DenseCandidates,
        2e-6,
    )


@pytest.mark.parametrize(
    "name", ["logits", "probabilities", "written out", "soft margin", "cross-entropy"]
)
@pytest.mark.parametrize("scale", [10.0, 60.0, 3000.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_saturated_outputs(name, scale, dtype):
    # Near 1, the last bit of a probability is a large part of 1 - p.
    tolerance = 1e-5 if name in ("logits", "cross-entropy") else 5e-3
    net = create_dense_net(torch.relu, LOSSES[name], dtype=dtype, scale=scale)
    assert_same_losses(*net, "fused", DenseCandidates, tolerance)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_cross_entropy_with_every_row_ignored(reduction):
    """The mean is NaN, which only another path can give."""

    def compute_loss(z, y, c, w):
        return F.cross_entropy(z, torch.full_like(c, -100), reduction=reduction)

    path = "folded" if reduction == "mean" else "fused"
    assert_same_losses(*create_dense_net(torch.tanh, compute_loss), "fused", expected=[path])


@pytest.mark.parametrize("name", PENALTIES)
def test_penalty(name):
    params, closure = create_dense_net(torch.sigmoid, LOSSES["logits"])
    assert_fused(params, lambda: closure() + PENALTIES[name](params))


@pytest.mark.parametrize("name", OUTER_FUNCTIONS)
def test_outer_function(name):
    params, closure = create_dense_net(torch.tanh, LOSSES["mse"])
    assert_fused(params, lambda: OUTER_FUNCTIONS[name](closure()))


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_trial_costs_and_penalties_around_an_outer_function(sign):
    params, closure = create_dense_net(torch.tanh, LOSSES["cross-entropy"])

    def compute_loss():
        root = (closure() + PENALTIES["magnitudes"](params)).sqrt()
        return 5 * root + PENALTIES["squares"](params)

    assert_fused(params, compute_loss)
    trials = sample_trials(params, sign=sign)
    trials = trials._replace(costs=0.02 * torch.randn_like(trials.costs))
    expected, _ = evaluate_on_path(params, compute_loss, "closure", trials)
    actual, path = evaluate_on_path(params, compute_loss, "fused", trials)
    assert (path, actual.choices.tolist()) == ("fused", expected.choices.tolist())
    assert actual.loss == pytest.approx(expected.loss, 1e-10)


@pytest.mark.parametrize("overflows", [False, True])
def test_outer_function_at_the_limit_of_its_domain(overflows):
    """Some candidates and trials give NaN, or infinity in float32 only."""
    params, closure = create_dense_net(torch.tanh, LOSSES["mse"], dtype=torch.float32)
    start = closure().item()

    def compute_loss():
        excess = closure() - start
        return (100 * excess + 88.5).exp() if overflows else (0.002 - excess).sqrt()

    losses = assert_same_losses(params, compute_loss, "fused", tolerance=1e-3)
    assert not np.isfinite(losses).all()
    trials = sample_trials(params, sign=-1.0 if overflows else 1.0)
    result, path = evaluate_on_path(params, compute_loss, "fused", trials)
    assert path == "fused"
    assert (result.choices < 5).any()
    assert math.isfinite(result.loss)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("loss", ["cross-entropy", "element weights"])
def test_dropout_and_normalization(name, position, loss):
    assert_fused(*create_net_with_module(MODULES[name], position, LOSSES[loss]))


@pytest.mark.parametrize("name", ["dropout", "layer norm", "batch norm"])
@pytest.mark.parametrize("offset", [0.0, 100.0])
def test_dropout_and_normalization_in_float32(name, offset):
    """With an offset, the mean of a row is large against its standard deviation."""
    net = nn.Sequential(nn.Linear(6, 40), MODULES[name](40), nn.ReLU(), nn.Linear(40, 3)).float()
    nn.init.constant_(net[0].bias, offset)
    x, y = torch.randn(70, 6), torch.randn(70, 3)
    arguments = [*net.parameters()], lambda: F.mse_loss(net(x), y).sqrt(), "fused"
    for candidate_type in (DenseCandidates, RankOneCandidates):
        assert_same_losses(*arguments, candidate_type, 1e-5)


@pytest.mark.parametrize("name", NEAR_MISS_MODULES)
def test_near_miss_module_takes_another_path(name):
    params, closure = create_net_with_module(NEAR_MISS_MODULES[name], 1, LOSSES["mse"])
    assert_same_losses(params, closure, "fused", expected=["folded", "batched"])
    assert_same_coordinate_search(params, closure, "fused", expected=["incremental"])


@pytest.mark.parametrize("name", ["dropout", "layer norm", "batch norm"])
def test_dropout_and_normalization_on_three_threads(name):
    with use_thread_count(3):
        assert_fused(*create_net_with_module(MODULES[name], 1, LOSSES["pos_weight"], 3000))


def test_tensors_stay_resizable():
    """`Tensor.numpy()` would end that, and the runtime takes it as a sign of a NumPy view."""
    net, x = nn.Linear(4, 3), torch.randn(20, 4)
    labels, class_weights, targets = torch.randint(3, (20,)), torch.rand(3), torch.rand(20, 3)
    for closure in (
        lambda: F.cross_entropy(net(x), labels, class_weights),
        lambda: F.mse_loss(net(x), targets),
    ):
        assert_same_losses([*net.parameters()], closure, "fused", tolerance=1e-5)
    tensors = *net.parameters(), x, labels, class_weights, targets
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)


def test_one_plan_takes_new_values_at_each_step():
    """The batch, the mask, the class weights and the factors change; one step has NaN."""
    net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, 3)).double()
    params, cache, paths = [*net.parameters()], PlanCache(), []

    def compute_loss(x, labels, class_weights, factor):
        loss = F.cross_entropy(net(x), labels, class_weights)
        return (loss / factor).sqrt() * factor + factor * params[0].square().sum()

    with mock.patch("torch_dfo.backends.mlp.match_mlp", wraps=match_mlp) as matcher:
        for step in range(4):
            x, labels = torch.randn(20, 4).double(), torch.randint(3, (20,))
            x[0, 0] = math.nan if step == 2 else 0
            arguments = x, labels, torch.rand(3).double(), step + 0.5
            closure, results = functools.partial(compute_loss, *arguments), []
            candidates = sample_candidates(params, DenseCandidates)
            for is_traced in (False, True):
                with open_evaluator(params, closure, is_traced, plan_cache=cache) as evaluator:
                    results.append(evaluator.evaluate_candidates(candidates, 1.0))
            np.testing.assert_allclose(*results, 1e-10)
            paths.append(evaluator.path)
    assert paths == ["fused", "fused", "folded", "fused"]
    assert matcher.call_count == 1


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_takes_another_path(name):
    params, closure = create_dense_net(torch.tanh, NEAR_MISSES[name])
    assert_same_losses(params, closure, "fused", expected=["folded"])
    assert_same_coordinate_search(params, closure, "fused", expected=["incremental"])


@pytest.mark.parametrize("loss", ["mse", "cross-entropy", "logits"])
@pytest.mark.parametrize(
    ("sizes", "rows"),
    [
        ((4, 2), 1),
        ((17, 70), 33),
        ((1, 1, 2), 64),
        ((8, 11, 4, 16, 5, 7, 3), 129),
        ((20, 30, 4), 3000),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_shapes_and_threads(loss, sizes, rows, threads):
    with use_thread_count(threads):
        assert_fused(*create_dense_net(torch.relu, LOSSES[loss], sizes, rows))


def test_no_bias_and_maximizing():
    params, closure = create_dense_net(torch.tanh, LOSSES["mse"], bias=False)
    assert_fused(params, closure)
    assert_same_coordinate_search(params, closure, "fused", sign=-1.0)


def test_bare_products_and_an_unused_parameter():
    shapes = (6, 5), (1, 5), (5,), (), (3,)
    params = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    first, bias, second, offset, unused = params
    x, y = torch.randn(6, 40, dtype=torch.float64).t(), torch.randn(40, dtype=torch.float64)

    def closure():
        error = (torch.tanh(bias + x @ first) @ second + offset - y) ** 2
        return error.mean() + unused.square().sum()

    assert_fused(params, closure)


def test_per_row_offset_is_not_a_bias():
    params = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (4, 1))
    ]
    x = torch.randn(4, 3, dtype=torch.float64)
    assert_same_losses(
        params, lambda: (x @ params[0] + params[1]).square().sum(), "fused", expected=["folded"]
    )


def test_sequences_of_rows():
    net = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 1)).double()
    x, y = torch.randn(5, 7, 4, dtype=torch.float64), torch.randn(5, 7, dtype=torch.float64)
    assert_fused([*net.parameters()], lambda: F.mse_loss(net(x).squeeze(-1), y))


def test_weight_without_effect_is_unchanged():
    net = nn.Sequential(nn.Linear(5, 6), nn.Sigmoid(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))
    x, y = torch.randn(100, 5), torch.randn(100, 2)
    x[:, 2] = 0
    unused = net[0].weight[:, 2].clone()
    optimizer = MRW(net.parameters())
    for _ in range(10):
        optimizer.step(lambda: F.mse_loss(net(x), y))
    assert optimizer.report.path == "fused"
    assert torch.equal(net[0].weight[:, 2], unused)


@pytest.mark.parametrize("optimizer_class", [MRW, AWDO, ES])
@pytest.mark.parametrize(("activation", "value"), [(torch.sign, math.nan), (torch.tanh, math.inf)])
def test_activation_that_hides_a_non_finite_input(optimizer_class, activation, value):
    """torch gives a finite loss here, and the run equals that of the closure path."""

    def train_model(evaluate):
        torch.manual_seed(0)
        hidden, output = nn.Linear(4, 8).double(), nn.Linear(8, 1).double()
        x, y = torch.randn(200, 4).double(), torch.randn(200, 1).double()
        x[0, 0] = value
        params = [*hidden.parameters(), *output.parameters()]
        optimizer = optimizer_class(params, evaluate=evaluate)
        for _ in range(2):
            optimizer.step(lambda: F.mse_loss(output(activation(hidden(x))), y))
        assert (optimizer.report.path == "closure") == (evaluate == "closure")
        return params

    torch.testing.assert_close(train_model("auto"), train_model("closure"))


@pytest.mark.parametrize(
    "name", ["logits", "weighted logits", "class weights", "soft targets", "negated"]
)
@pytest.mark.parametrize("scale", [0.1, 30.0])
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_trials_that_bounds_decide(name, scale, sign):
    """Whole sweeps with changes from 1e-4 to 10, and with saturated or concave rows."""
    loss = LOSSES.get(name, lambda z, y, c, w: -F.cross_entropy(z, c))
    params, closure = create_dense_net(torch.relu, loss, (5, 6, 3), 40, scale=scale)
    start = torch.cat([param.detach().flatten() for param in params])
    changes = torch.randn(len(start), 4).double() * torch.logspace(1, -4, 4)
    costs = 1e-9 + 1e-2 * changes * torch.randn_like(changes)
    trials = CoordinateTrials(np.arange(len(start)), start[:, None] + changes, costs, sign)
    result = assert_same_coordinate_search(params, closure, "fused", trials=trials)
    assert {0, 1, 2} <= {*result.choices}
