"""The paths meant for a GPU, on CUDA tensors that have a device and a shape but no values."""

import contextlib
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from optimizer_table import DERIVATIVE_FREE_CLASSES
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_dfo import MRW
from torch_dfo.algorithms import noise
from torch_dfo.backends import cuda_graphs
from torch_dfo.core import parameters
from torch_dfo.core.candidates import DenseCandidates
from torch_dfo.core.parameters import ParameterVector
from torch_dfo.runtime import verification
from torch_dfo.runtime.evaluator import Evaluator, EvaluatorOptions
from torch_dfo.runtime.plan_cache import PlanCache

aten = torch.ops.aten


class HostSyncCounter(TorchDispatchMode):
    """Counts the operations that would synchronize with a real device, and fakes their results."""

    def __init__(self):
        super().__init__()
        self.sync_count, self.ops, self.scalar_value = 0, [], 1.0

    def record_event(self):
        """A stream runs in order, so an event costs no wait after a later synchronization."""
        recorded_count = self.sync_count

        def synchronize():
            self.sync_count += self.sync_count == recorded_count

        return mock.Mock(synchronize=synchronize)

    def read_fake_value(self, tensor):
        self.sync_count += tensor.is_cuda
        if tensor.ndim == 0:
            value = getattr(tensor, "scalar_value", self.scalar_value)
            return value if tensor.is_floating_point() else tensor.dtype == torch.bool
        losses = np.arange(tensor.numel()).reshape(tensor.shape) % 7
        return (losses if tensor.is_floating_point() else 0 * losses).tolist()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        if op is aten._local_scalar_dense.default:
            return self.read_fake_value(args[0].new_empty(()))
        if op in (aten.equal.default, aten.allclose.default):
            return not self.read_fake_value(args[0].new_empty((), dtype=torch.bool))
        result = op(*args, **(kwargs or {}))
        if op in (aten._to_copy.default, aten.copy_.default):
            source = args[op is aten.copy_.default]
            is_async = (kwargs or {}).get("non_blocking") or args[2:] == (True,)
            self.sync_count += source.device != result.device and not is_async
            result.scalar_value = self.scalar_value  # as of the copy, whenever it is read
        return result


@pytest.fixture
def sync_counter(monkeypatch):
    counter = HostSyncCounter()
    monkeypatch.setattr(FakeTensor, "tolist", lambda tensor: counter.read_fake_value(tensor))
    # Fake losses cannot pass verification, and no option disables it.
    monkeypatch.setattr(verification, "is_verification_due", lambda *_: False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: None)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: counter)
    monkeypatch.setattr(parameters, "_MAX_LIST_SIZE", math.inf)  # a fake tensor has no `numpy`
    monkeypatch.setattr(noise, "create_device_generator", lambda weights, rng: None)
    with FakeTensorMode(allow_non_fake_inputs=True), counter:
        yield counter


def create_problem(name):
    with torch.device("cuda"):
        first, shape = (
            (nn.Conv2d(1, 2, 3), (8, 1, 4, 4))
            if name == "convolution"
            else (nn.Linear(6, 8), (8, 6))
        )
        middle = nn.Dropout() if name == "dropout" else nn.Identity()
        net = nn.Sequential(first, nn.ReLU(), middle, nn.Flatten(), nn.Linear(8, 32))
        x, labels = torch.randn(shape), torch.randint(3, (8,))

    @torch.no_grad()  # autograd would require a real device
    def closure():
        return F.cross_entropy(net(x), labels)

    return net, closure


@pytest.mark.parametrize("optimizer_class", DERIVATIVE_FREE_CLASSES)
@pytest.mark.parametrize("name", ["dense", "dropout", "convolution"])
def test_host_syncs_do_not_grow_with_the_candidate_count(optimizer_class, name, sync_counter):
    sync_counts = []
    for size in (4, 12):
        net, closure = create_problem(name)
        option = "weights_per_step" if optimizer_class is MRW else "population"
        optimizer = optimizer_class(net.parameters(), seed=0, **{option: size})
        for _ in range(3):
            before = sync_counter.sync_count
            loss = optimizer.step(closure)
        sync_counts.append(sync_counter.sync_count - before)
        population_path = "batched" if name == "convolution" else "folded"
        assert optimizer.report.path == (
            "incremental" if optimizer_class is MRW else population_path
        )
        state = [leaf for leaf in tree_leaves(dict(optimizer.state)) if torch.is_tensor(leaf)]
        assert state or optimizer_class is MRW
        assert all(tensor.is_cuda for tensor in (loss, *state, *net.parameters()))
    assert 0 < sync_counts[0] == sync_counts[1] < 30


def test_dropout_draws_once(sync_counter):
    net, closure = create_problem("dropout")
    weights, options = ParameterVector([*net.parameters()]), EvaluatorOptions("auto", 2**30)
    # A closure that is known to be stateful is not verified, and so is called once.
    verification_state = verification.create_verification_state() | {"repeatable": False}
    evaluator = Evaluator(closure, weights, options, verification_state, PlanCache())
    evaluator.evaluate_candidates(DenseCandidates(weights.read().repeat(5, 1)), 1.0)
    assert evaluator.path == "folded"
    assert sync_counter.ops.count(aten.native_dropout.default) == 1


@pytest.fixture
def launch_counter(sync_counter, monkeypatch):
    """Fake tensors take the Triton and CUDA graph backends, and each launch enters `ops`."""
    triton = pytest.importorskip("triton", reason="torch ships Triton on Linux only")

    def capture_function(function, device, shared_with=None):
        return mock.Mock(replay=lambda: sync_counter.ops.append("CUDA graph")), function()

    def get_launcher(kernel, grid):
        return lambda *arguments, **options: sync_counter.ops.append("Triton kernel")

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", get_launcher)
    monkeypatch.setattr(cuda_graphs, "capture_function", capture_function)
    monkeypatch.setattr(cuda_graphs, "is_dense_tensor", torch.is_tensor)
    monkeypatch.setattr(torch, "allclose", lambda *_, **__: True)
    for name in ("verify_losses", "are_most_losses_close"):
        monkeypatch.setattr(verification, name, lambda *_: True)
    return sync_counter


@pytest.mark.parametrize("optimizer_class", DERIVATIVE_FREE_CLASSES)
@pytest.mark.parametrize("name", ["dropout", "convolution"])
def test_launches_of_triton_and_cuda_graphs_do_not_grow(optimizer_class, name, launch_counter):
    counts = []
    for size in (4, 40 if optimizer_class is MRW else 1000):
        net, closure = create_problem(name)
        option = "weights_per_step" if optimizer_class is MRW else "population"
        optimizer = optimizer_class(net.parameters(), seed=0, **{option: size})
        for _ in range(12 if optimizer_class is MRW else 6):  # until every graph is captured
            before, launch_counter.ops = launch_counter.sync_count, []
            optimizer.step(closure)
        ops = launch_counter.ops
        assert ("Triton kernel" if name == "dropout" else "CUDA graph") in ops
        if optimizer_class is MRW and name == "convolution":
            assert ops.count("CUDA graph") == size
            ops = [op for op in ops if op != "CUDA graph"]
        assert launch_counter.sync_count - before == 1
        counts.append(sum(op is not torch.ops.prim.device.default for op in ops))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("optimizer_class", DERIVATIVE_FREE_CLASSES)
def test_minibatches_and_penalties_add_no_synchronization(optimizer_class, launch_counter):
    net, closure = create_problem("dense")
    optimizer = optimizer_class(net.parameters(), seed=0, weight_decay=0.1)
    for step in range(10):
        launch_counter.scalar_value, before = 10.0 + step, launch_counter.sync_count
        optimizer.step(torch.no_grad()(lambda: closure() + net[0].weight.square().sum()))
    assert launch_counter.sync_count - before == 1
    assert optimizer.report.path == "fused"
    state = optimizer.optimizer_state["algorithm_state"]
    assert getattr(state, "step_size", state).batch_statistics.is_limit_active
