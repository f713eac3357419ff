"""The Triton kernels against the closure path: on a GPU if there is one, or in the interpreter."""

import functools
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backend_comparison import (
    assert_same_coordinate_search,
    assert_same_losses,
    evaluate_on_path,
    force_backend,
    sample_candidates,
    sample_trials,
)
from dense_nets import (
    ACTIVATIONS,
    LOSSES,
    MODULES,
    OUTER_FUNCTIONS,
    PENALTIES,
    create_dense_net,
    create_net_with_module,
)
from loss_expressions import RandomProblem
from torch import nn
from triton_nets import COMPILED_NETS, create_net_with_every_layer_kind

from torch_dfo import AWDO, ES, MRW
from torch_dfo.core.candidates import DenseCandidates, RankOneCandidates

triton = pytest.importorskip("triton", reason="torch ships Triton on Linux only")
PATH = "fused on triton"
HAS_GPU = torch.cuda.is_available()
# The interpreter computes both branches of `where` with NumPy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")


@pytest.fixture(autouse=True)
def use_kernel_device():
    with torch.device("cuda" if HAS_GPU else "cpu"):
        yield


def assert_same_population(params, closure, tolerance=1e-10):
    for candidate_type in (DenseCandidates, RankOneCandidates):
        assert_same_losses(params, closure, PATH, candidate_type, tolerance)


def assert_same_search(params, closure, sign=1.0, visit_count=8):
    """The interpreter needs a tenth of a second per visit, so it takes a sample of them."""
    trials = sample_trials(params, 1000, sign)
    rows = slice(None, None, 1 if HAS_GPU else -(-len(trials.indices) // visit_count))
    trials = trials._replace(
        indices=trials.indices[rows], values=trials.values[rows], costs=trials.costs[rows]
    )
    result = assert_same_coordinate_search(params, closure, PATH, trials=trials)
    assert (result.choices < 5).any()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_triton_activation(name):
    for dtype, scale, tolerance in ((torch.float64, 1.0, 1e-10), (torch.float32, 300.0, 5e-6)):
        net = create_dense_net(ACTIVATIONS[name], LOSSES["mse"], rows=40, dtype=dtype, scale=scale)
        assert_same_losses(*net, PATH, RankOneCandidates, tolerance)


@pytest.mark.parametrize("name", LOSSES)
def test_triton_loss(name):
    assert_same_losses(
        *create_dense_net(torch.relu, LOSSES[name], rows=40), PATH, RankOneCandidates
    )


@pytest.mark.parametrize(
    "name", ["logits", "probabilities", "written out", "soft margin", "cross-entropy"]
)
@pytest.mark.parametrize("scale", [60.0, 3000.0])
def test_triton_saturated_outputs(name, scale):
    tolerance = 1e-5 if name in ("logits", "cross-entropy") else 5e-3
    net = create_dense_net(torch.relu, LOSSES[name], rows=40, dtype=torch.float32, scale=scale)
    assert_same_losses(*net, PATH, DenseCandidates, tolerance)


@pytest.mark.parametrize(
    ("sizes", "row_count", "loss"),
    [
        ((4, 2), 1, "mse"),
        ((33, 70), 33, "cross-entropy"),
        ((1, 1, 2), 64, "logits"),
        ((8, 11, 4, 17, 3), 65, "huber"),
    ],
)
def test_triton_irregular_shapes(sizes, row_count, loss):
    net = create_dense_net(
        torch.relu if sizes[1] > 1 else torch.tanh, LOSSES[loss], sizes, row_count
    )
    assert_same_population(*net)
    assert_same_search(*net)


def test_triton_every_layer_kind():
    assert_same_population(*create_net_with_every_layer_kind(torch.float32), 1e-5)
    assert_same_population(*create_net_with_every_layer_kind(torch.float64))
    assert_same_search(*create_net_with_every_layer_kind(torch.float64), visit_count=16)


@pytest.mark.parametrize(
    ("name", "position"),
    [("dropout", 1), ("layer norm without parameters", 2), ("frozen batch norm", 3)],
)
def test_triton_dropout_and_normalization(name, position):
    net = create_net_with_module(MODULES[name], position, LOSSES["element weights"], 20)
    assert_same_population(*net)
    assert_same_search(*net)


@pytest.mark.parametrize("name", OUTER_FUNCTIONS)
def test_triton_outer_function(name):
    """The last trial's cost lets it pass only if its change is accurate to six digits."""
    params, closure = create_dense_net(None, LOSSES["mse"], (3, 2), 9)

    def compute_loss():
        return OUTER_FUNCTIONS[name](closure())

    trials = sample_trials(params, 1)
    trials = trials._replace(values=trials.values[:, [0, 0]], costs=trials.costs[:, :2] - 100)
    change = (
        evaluate_on_path(params, compute_loss, "closure", trials)[0].loss - compute_loss().item()
    )
    margin = 1e-6 * abs(change)
    trials = trials._replace(costs=trials.costs.new_tensor([[margin - change, -margin - change]]))
    assert assert_same_coordinate_search(params, compute_loss, PATH, trials=trials).choices == [1]


def test_triton_maximizing_with_penalties_and_an_unused_parameter():
    params, closure = create_dense_net(torch.sigmoid, LOSSES["logits"], (5, 4, 3), 20, bias=False)
    params.append(torch.randn(3, dtype=torch.float64, requires_grad=True))
    net = params, lambda: closure() + PENALTIES["norms"](params)
    assert_same_population(*net)
    assert_same_search(*net, sign=-1.0)


def test_triton_bare_products():
    shapes = (6, 5), (1, 5), (5,), ()
    params = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    x, y = torch.randn(6, 20, dtype=torch.float64).t(), torch.randn(20, dtype=torch.float64)

    def closure():
        return F.mse_loss((params[1] + x @ params[0]).relu() @ params[2] + params[3], y)

    assert_same_population(params, closure)
    assert_same_search(params, closure)


def test_triton_programs_with_several_tiles_and_several_cuda_graphs():
    from torch_dfo.backends.triton import coordinate_kernel, sweep

    net = create_dense_net(torch.relu, LOSSES["mse"], (3, 300, 2), 100)
    coordinate_kernel.generate_coordinate_kernel.cache_clear()
    with (
        mock.patch.object(coordinate_kernel, "MAX_PROGRAM_COUNT", 2),
        mock.patch.object(sweep, "_VISITS_PER_GRAPH", 3),
    ):
        assert_same_search(*net)
    coordinate_kernel.generate_coordinate_kernel.cache_clear()


@pytest.mark.parametrize("min_program_count", [1, 512])
def test_triton_candidates_in_several_groups(min_program_count):
    params, closure = create_dense_net(torch.relu, LOSSES["mse"], rows=9)
    candidates = sample_candidates(params, RankOneCandidates, 67 if min_program_count == 1 else 19)
    expected, _ = evaluate_on_path(params, closure, "closure", candidates)
    with mock.patch(
        "torch_dfo.backends.triton.population_kernel._MIN_PROGRAM_COUNT", min_program_count
    ):
        losses, path = evaluate_on_path(params, closure, PATH, candidates)
    assert path == "fused"
    np.testing.assert_allclose(losses, expected, 1e-10)


def train_net(optimizer_class, evaluate="auto", sizes=(4, 8, 1), first_value=0.0):
    """Two steps on different batches. Returns the parameters and the report."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(*sizes[:2]), nn.Tanh(), nn.Linear(*sizes[1:])).double()
    options = {"weights_per_step": 4} if optimizer_class is MRW else {"population": 4}
    optimizer = optimizer_class(net.parameters(), evaluate=evaluate, **options)
    with force_backend(PATH):
        for _ in range(2):
            x, y = torch.randn(40, sizes[0]).double(), torch.randn(40, sizes[2]).double()
            x[0, 0], x[:, 1] = first_value, 0
            optimizer.step(functools.partial(lambda x, y: F.mse_loss(net(x), y), x, y))
    return [*net.parameters()], optimizer.report


def assert_same_training(optimizer_class, reason, **options):
    params, report = train_net(optimizer_class, **options)
    assert (report.path == "fused") == (not reason)
    assert reason in report.reason and report.path != "closure"
    torch.testing.assert_close(params, train_net(optimizer_class, "closure", **options)[0])


@pytest.mark.parametrize("optimizer_class", [MRW, AWDO, ES])
class TestTritonSteps:
    def test_equal_the_closure_path(self, optimizer_class):
        assert_same_training(optimizer_class, "")

    def test_wide_layer_takes_the_next_backend(self, optimizer_class):
        assert_same_training(optimizer_class, "8 by 300 is too wide", sizes=(4, 8, 300))

    def test_infinite_input_takes_the_next_backend(self, optimizer_class):
        assert_same_training(optimizer_class, "finite data", first_value=math.inf)

    def test_launch_error_takes_the_next_backend(self, optimizer_class):
        error = triton.OutOfResources(2**20, 2**16, "shared memory")
        with mock.patch.object(triton.KernelInterface, "__getitem__", side_effect=error) as launch:
            assert_same_training(optimizer_class, "raised OutOfResources")
        assert launch.call_count == 1

    def test_wrong_kernel_takes_the_next_backend(self, optimizer_class):
        from torch_dfo.backends.triton.layout import NetLayout

        def write_wrong_targets(net, table, pattern, inputs, targets, loss_weights):
            write_constants(net, table, pattern, inputs, targets + 1, loss_weights)

        write_constants = NetLayout.write_constants
        with mock.patch.object(NetLayout, "write_constants", write_wrong_targets):
            assert_same_training(optimizer_class, "disagreed with a plain replay")


def test_triton_kernels_compile_for_ampere_and_hopper():
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, Path(__file__).with_name("triton_compilation.py"), "80", "90"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    binaries = [*map(json.loads, result.stdout.splitlines())]
    assert len(binaries) == len(COMPILED_NETS) * 3 * 2
    assert all(binary["cubin"] > 0 and binary["shared"] <= 163 * 1024 for binary in binaries)


def compare_with_numba(problem):
    """Triton must take what numba takes, with the closure's results. Returns whether it did."""
    net = problem.params, problem.compute_loss
    candidates = sample_candidates(problem.params, RankOneCandidates, 2)
    if evaluate_on_path(*net, "fused", candidates)[1] != "fused":
        return False
    losses, path = evaluate_on_path(*net, PATH, candidates)
    pair = losses, evaluate_on_path(*net, "closure", candidates)[0]
    assert path == "fused", problem.description
    np.testing.assert_allclose(*(np.where(np.isfinite(x), x, np.nan) for x in pair), 1e-9, 1e-9)
    if math.isfinite(problem.compute_loss().item()):
        assert_same_coordinate_search(*net, PATH, trials=sample_trials(problem.params, 3))
    return True


@pytest.mark.skipif(HAS_GPU, reason="it compares with the numba backend, on the CPU")
def test_triton_random_loss_expressions():
    assert sum(compare_with_numba(RandomProblem(seed)) for seed in range(20)) >= 4
