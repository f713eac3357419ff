"""The paths that replay CUDA graphs: on a GPU if there is one, or with a simulated graph."""

import contextlib
import functools
import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from backend_comparison import BACKENDS, assert_same_coordinate_search, force_backend
from deferred_copies import defer_copies
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_dfo import AWDO, ES, MRW, WDO
from torch_dfo.backends import cuda_graphs
from torch_dfo.core.torch_compat.state import FULL_PRECISION
from torch_dfo.runtime import backend_selection, captured_updates

HAS_GPU = torch.cuda.is_available()
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no CUDA device")


class SimulatedGraph(TorchDispatchMode):
    """Repeats operations on the same tensors without running their Python, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self._calls, self.result = [], None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot synchronize"
        self._calls.append((op, args, kwargs or {}, op(*args, **kwargs or {})))
        return self._calls[-1][-1]

    def replay(self):
        values = {}

        def get_value(tensor):
            return values.get(id(tensor), tensor)

        for op, args, kwargs, result in self._calls:
            args, kwargs = tree_map_only(torch.Tensor, get_value, (args, kwargs))
            values |= zip(
                map(id, tree_leaves(result)), tree_leaves(op(*args, **kwargs)), strict=True
            )
        if self.result is not None:
            self.result.copy_(values[id(self.result)])


def simulate_capture(function, device, shared_with=None):
    with SimulatedGraph() as graph:
        graph.result = function()
    return graph, graph.result


@pytest.fixture(autouse=True)
def replay_spy():
    graph_class = torch.cuda.CUDAGraph if HAS_GPU else SimulatedGraph
    capture = cuda_graphs.capture_function if HAS_GPU else simulate_capture
    with (
        torch.device("cuda" if HAS_GPU else "cpu"),
        contextlib.nullcontext() if HAS_GPU else defer_copies(),
        mock.patch.object(backend_selection, "POINT_BACKEND", BACKENDS["captured loop"][0]),
        mock.patch.object(captured_updates, "DEVICE_TYPE", "cuda" if HAS_GPU else "cpu"),
        mock.patch.object(cuda_graphs, "capture_function", capture),
        mock.patch.object(
            graph_class, "replay", autospec=True, side_effect=graph_class.replay
        ) as spy,
    ):
        yield spy


def create_net():
    layers = nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(9, 3)
    return nn.Sequential(*layers).double()


def train_net(
    optimizer_class, evaluate="auto", transform=lambda z: z, step_count=6, path="captured"
):
    """The batch, the dropout mask and a Python factor change at every step."""
    torch.manual_seed(0)
    net, options = (
        create_net(),
        {"weights_per_step": 12} if optimizer_class is MRW else {"population": 6},
    )
    optimizer = optimizer_class(net.parameters(), evaluate=evaluate, **options)

    def compute_loss(x, labels, temperature):
        return F.cross_entropy(transform(net(x)) / temperature, labels)

    with force_backend(path):
        for step in range(step_count):
            batch = torch.randn(8, 2, 4).double(), torch.randint(3, (8,))
            optimizer.step(functools.partial(compute_loss, *batch, 1.5 + step))
    return [*net.parameters()], optimizer


def assert_same_training(optimizer_class, **options):
    params, optimizer = train_net(optimizer_class, **options)
    torch.testing.assert_close(params, train_net(optimizer_class, "closure", **options)[0])
    assert optimizer.report.path != "closure"
    return optimizer.report


@pytest.mark.parametrize("optimizer_class", [MRW, WDO, AWDO, ES])
def test_cuda_graph_takes_each_step_s_inputs(optimizer_class, replay_spy):
    assert assert_same_training(optimizer_class).reason == ""
    # The first visit of each of 4 parameters, and the first 2 calls of a function, have no graph.
    # ES has three functions: the population, the update and the moved mean. WDO has two, and its
    # first generation is sampled without the update.
    expected = {MRW: 6 * 12 - 4, ES: 3 * (6 - 2)}.get(optimizer_class, (6 - 2) + (5 - 2))
    assert replay_spy.call_count >= expected


@pytest.mark.parametrize("optimizer_class", [WDO, ES])
def test_captured_update_follows_the_options(optimizer_class):
    def train_with_schedule(evaluate):
        torch.manual_seed(0)
        net, x = create_net().eval(), torch.randn(8, 2, 4).double()
        groups = [{"params": layer.parameters()} for layer in (net[0], net[4])]
        optimizer = optimizer_class(groups, population=6, bounds=(-1, 1), evaluate=evaluate)
        for step in range(12):
            optimizer.param_groups[0]["lr"] = 1 / (1 + step) if step < 7 else 0.0
            optimizer.step(lambda: net(x).sin().mean())
        return [*net.parameters()]

    with force_backend("captured"):
        torch.testing.assert_close(train_with_schedule("auto"), train_with_schedule("closure"))


def test_cuda_graph_of_a_single_candidate(replay_spy):
    assert assert_same_training(ES, path="captured loop").path == "looped"
    assert replay_spy.call_count == (6 * 6 - 2) + 2 * (6 - 2)  # with the update and the move


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_captured_visits_equal_the_closure_path(sign, replay_spy):
    net, x = create_net(), torch.randn(8, 2, 4).double()
    arguments = [*net.parameters()], lambda: net(x).sin().mean(), "captured"
    assert_same_coordinate_search(*arguments, sign, expected=["incremental"])
    assert replay_spy.called


@pytest.mark.parametrize("optimizer_class", [MRW, ES])
def test_guard_that_fails_in_a_cuda_graph(optimizer_class):
    assert_same_training(optimizer_class, transform=lambda z: z if z.mean() > 0.05 else 2 * z)


@pytest.mark.parametrize("optimizer_class", [MRW, ES])
def test_failed_capture_falls_back_with_its_reason(optimizer_class, replay_spy):
    def fail_capture(function, *_):
        function()
        raise cuda_graphs.CaptureError("no CUDA graph could be captured: example")

    with mock.patch.object(cuda_graphs, "capture_function", side_effect=fail_capture) as capture:
        assert "captured: example" in assert_same_training(optimizer_class).reason
    assert (capture.call_count, replay_spy.call_count) == (3 if optimizer_class is ES else 1, 0)


def test_cuda_graph_with_a_stale_result_is_discarded(replay_spy):
    replay_spy.side_effect = None
    assert "a CUDA graph disagreed" in assert_same_training(ES).reason


@pytest.mark.parametrize("optimizer_class", [MRW, ES])
@pytest.mark.parametrize(
    "transform",
    [
        lambda z: torch.normal(z, 0.1),
        lambda z: z[torch.ones(8, dtype=torch.bool)],
        lambda z: z * torch.linalg.svdvals(z)[0],
    ],
)
def test_operation_on_the_host_is_not_captured(optimizer_class, transform, replay_spy):
    with mock.patch.object(captured_updates, "DEVICE_TYPE", None):  # so that only the trace counts
        assert_same_training(optimizer_class, transform=transform, step_count=4)
    assert not replay_spy.called


@requires_gpu
@pytest.mark.parametrize("optimizer_class", [MRW, ES])
def test_synchronizing_operation_leaves_cuda_usable(optimizer_class, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_needs_host", lambda *_: False)
    report = assert_same_training(
        optimizer_class, transform=lambda z: z * torch.linalg.svdvals(z)[0]
    )
    assert "no CUDA graph could be captured" in report.reason
    assert torch.randn(3).isfinite().all()


def test_static_buffers_end_with_their_owner_or_are_evicted():
    cache, owners, create = (
        cuda_graphs.StaticBufferCache(),
        [nn.Identity() for _ in range(3)],
        mock.Mock(list),
    )
    for index in (0, 1, 0, 2, 0):  # the third owner evicts the second
        cache.get_buffers(owners[index], "key", create, size=4, memory_budget=10)
    assert create.call_count == 3
    cache.get_buffers(owners[1], "key", create, 4, 10)
    cache.get_buffers(owners[1], "other key", create, 4, 10)
    assert create.call_count == 5
    owners.clear()
    gc.collect()
    assert not cache._entries


def read_precision_flags():
    backends, flags = torch.backends, []
    getters = torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32
    for getter in getters:
        with contextlib.suppress(RuntimeError):  # if the older and the newer flags contradict
            flags.append(getter())
    newer = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return flags + [backend.fp32_precision for backend in newer]


@pytest.mark.parametrize(
    "configure",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    ],
)
def test_tf32_is_disabled_and_restored(configure):
    original, original_flags = FULL_PRECISION.get(), read_precision_flags()
    try:
        configure()
        saved, flags = FULL_PRECISION.get(), read_precision_flags()
        FULL_PRECISION.set(FULL_PRECISION.required_value)
        assert read_precision_flags() == ["highest", False, *["ieee"] * 4]
        FULL_PRECISION.set(saved)
        assert read_precision_flags() == flags
    finally:
        FULL_PRECISION.set(original)
    assert read_precision_flags() == original_flags
