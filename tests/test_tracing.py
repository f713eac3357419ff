"""Closures that a naive trace evaluates wrongly. Each must give the closure path's result."""

import contextlib
import random
import re
import warnings
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backend_comparison import (
    POPULATION_PATHS,
    assert_same_coordinate_search,
    assert_same_losses,
    open_evaluator,
    sample_candidates,
)
from problems import RegressionProblem, create_mlp
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils._python_dispatch import TorchDispatchMode

from torch_dfo import CG, ES, MRW, WDO
from torch_dfo.core.candidates import DenseCandidates
from torch_dfo.warnings import SlowPathWarning

FAST_PATHS = ["fused", "folded", "batched", "looped", "incremental"]


@torch.library.custom_op("torch_dfo_tests::compute_total", mutates_args=())
def compute_total(values: torch.Tensor) -> float:
    return float(values.sum())


class UntraceableClosures(RegressionProblem):
    def calls_tolist(self):
        return sum(self.output.sum(1).tolist()) + self.compute_decay()

    def computes_a_numpy_metric(self):
        return np.abs(self.output.detach().cpu().numpy()).mean() + self.compute_decay()

    def converts_to_an_array(self):
        return float(np.asarray(self.output.detach().cpu()).std()) + self.compute_decay()

    def builds_a_tensor_from_a_list(self):
        return (
            torch.tensor([row.square().sum() for row in self.output.detach()]).mean()
            + self.compute_decay()
        )

    def calls_a_legacy_constructor(self):
        return torch.DoubleTensor([self.compute_mse().detach().cpu()]).sum() + self.compute_decay()

    def scales_by_item(self):
        return self.compute_mse() * self.output.max().item()

    def computes_on_item(self):
        return 2 * self.compute_mse().item()

    def formats_the_loss(self):
        return float(f"{self.compute_mse():.12f}") + self.compute_decay()

    def selects_by_a_mask(self):
        error = self.output - self.y
        return error[error > 0].mean()

    def divides_by_a_dynamic_length(self):
        error = self.output - self.y
        return error.square().sum() / len(error[error > 0])

    def reads_a_count(self):
        return torch.tensor((self.output > 0).sum().item() / 48)

    def clamps_a_parameter(self):
        self.params[0].data.clamp_(-0.3, 0.3)
        return self.compute_mse()

    def rebinds_a_parameter(self):
        self.params[0].data = self.params[0].data.clamp(-0.3, 0.3)
        return self.compute_mse()

    def renormalizes_an_embedding(self):
        return F.embedding(self.labels, self.params[0], max_norm=0.3).sum() + self.compute_mse()

    def assigns_each_element(self):
        output, result = self.output.flatten(), torch.zeros(192, dtype=torch.float64)
        for index in range(192):
            result[index] = output[index % 48]
        return result.square().mean()

    def conjugates_a_spectrum(self):
        spectrum = torch.fft.fft(self.output)
        return (spectrum.roll(1) * spectrum.conj()).imag.square().mean()

    def calls_a_scalar_custom_operator(self):
        return compute_total(self.output.detach()) + self.compute_decay()

    def calls_as_strided_copy(self):
        return torch.as_strided_copy(self.output.t(), (5, 2), (3, 2), 1).square().sum()

    def uses_a_jagged_tensor(self):
        rows = torch.nested.nested_tensor(self.x.split([5, 11]), layout=torch.jagged)
        return torch.nested.to_padded_tensor(self.net[0](rows), 0.0).square().mean()

    def uses_a_strided_nested_tensor(self):
        with warnings.catch_warnings(action="ignore"):  # torch calls this layout a prototype
            rows = torch.nested.nested_tensor([*self.x.split([5, 11])], layout=torch.strided)
        return torch.nested.to_padded_tensor(self.net[0](rows), 0.0).square().mean()


class TraceableClosures(RegressionProblem):
    def assigns_data(self):
        hidden = self.net[0](self.x)
        hidden.data = hidden.data.sign()
        return self.compute_mse(self.net[2](hidden))

    def uses_a_normal_distribution(self):
        return -Normal(self.output, self.output.exp()).log_prob(self.y).mean()

    def uses_a_categorical_distribution(self):
        return -Categorical(logits=self.output).log_prob(self.labels).mean()

    def calls_gaussian_nll(self):
        return F.gaussian_nll_loss(self.output, self.y, self.output.exp())

    def calls_one_hot(self):
        return self.compute_mse(self.output * F.one_hot(self.output.argmax(1), 3))

    def checks_finite(self):
        loss = self.compute_mse()
        if not loss.isfinite():
            raise FloatingPointError
        return loss

    def branches_on_a_value(self):
        return (
            self.compute_mse()
            if self.output.mean() > self.output[0].mean() + 0.02
            else 2 * self.output.abs().mean()
        )

    def branches_after_the_loss(self):
        loss = self.compute_mse()
        return loss if torch.equal(self.output[:2] > 0, self.y[:2] > -9) or loss > 1.1 else loss / 2

    def indexes_by_a_value(self):
        return self.output[int(self.output[:, 0].argmax())].sum()

    def logs_values(self):
        output = self.output
        loss = self.compute_mse(output)
        self.log += [loss.item(), f"{loss:.3f}", output.tolist(), (output > 0).sum().item()]
        return loss

    def logs_inside_a_framework(self):
        loss = self.compute_mse()
        self.log.append(loss.item())
        return (loss / 1).detach().clone()

    def returns_item(self):
        return self.compute_mse().item()

    def returns_float(self):
        return float(self.compute_mse().detach())

    def selects_by_a_constant_mask(self):
        return (self.output - self.y)[self.y > 0].square().mean()

    def computes_a_confusion_matrix(self):
        counts = torch.bincount(3 * self.labels + self.output.argmax(1), minlength=9)
        return self.compute_mse() - counts[::4].sum()

    def calls_randn_like(self):
        output = self.output
        return self.compute_mse(
            output + torch.randn_like(output) * output.new_ones(3) + torch.zeros_like(output)
        )

    def calls_native_dropout(self):
        return self.compute_mse(torch.native_dropout(self.output, 0.5, True)[0])

    def draws_from_the_output(self):
        return self.compute_mse(
            torch.bernoulli(self.output.sigmoid()) + torch.normal(self.output, 0.1)
        )

    def draws_in_place(self):
        output = self.output
        return self.compute_mse(
            output * torch.empty_like(output).bernoulli_(output.detach().sigmoid())
        )

    def overwrites_with_draws(self):
        noise = self.output.detach().cauchy_().tanh() + self.output.detach().log_normal_()
        return self.compute_mse(self.output + noise)

    def rolls_a_scalar(self):
        return self.compute_mse().roll(1)

    def calls_weighted_l1(self):
        return F.l1_loss(self.output, self.y, weight=self.y.abs())

    def draws_random_slopes(self):
        return self.compute_mse(
            F.dropout(self.output, 0.3, inplace=True).clone().uniform_() * self.output
        )

    def writes_through_views(self):
        output = self.output
        first = output[:, 0]
        output[::2].mul_(2)
        output[3] = 0.5
        output.t()[1].add_(first)
        return self.compute_mse(output) + first.sum()

    def fills_a_buffer(self):
        result = torch.ones(16, 3, dtype=torch.float64)
        for row in range(0, 16, 4):
            result[row : row + 2] = self.net(self.x[row : row + 2])
        return self.compute_mse(result)

    def accumulates_in_place(self):
        total = torch.zeros((), dtype=torch.float64)
        for part in self.output.split(4):
            total += part.square().mean()
        return total

    def passes_an_out_argument(self):
        return self.compute_mse(torch.mul(self.output.detach(), self.y, out=self.buffer))

    def overwrites_a_constant(self):
        loss = 0
        for scale in (1.0, -2.0):
            self.buffer.copy_(self.y * scale)
            loss = loss + (self.output.detach() - self.buffer).square().mean()
        self.buffer.zero_()
        return loss

    def reshapes_in_place(self):
        return self.output.clone().t_().unsqueeze_(0)[0, 1].square().sum()

    def calls_as_strided(self):
        return self.output.t().as_strided((5, 2), (3, 2), 1).square().sum()

    def reads_an_existing_view(self):
        return self.compute_mse() + self.early_view.detach().sin().sum()

    def uses_a_gradient(self):
        x = self.x.clone().requires_grad_()
        self.compute_mse(self.net(x)).backward()
        return self.compute_mse(self.net(self.x + 0.1 * x.grad))

    def computes_a_cholesky_factor(self):
        return torch.linalg.cholesky(self.output.t() @ self.output + torch.eye(3)).sum()

    def multiplies_by_a_sparse_constant(self):
        return self.compute_mse(
            torch.sparse.mm((self.y @ self.y.t()).relu().to_sparse(), self.output)
        )

    def evaluates_an_empty_batch(self):
        return self.net(self.x[:0]).square().sum() + self.compute_decay()

    def ignores_a_row_of_nan(self):
        x = torch.cat([self.x, torch.full_like(self.x[:1], torch.nan)])
        return F.cross_entropy(self.net(x), F.pad(self.labels, (0, 1), value=-100))

    def enters_inference_mode(self):
        with torch.inference_mode():
            return F.cross_entropy(F.dropout(self.output), self.labels)


def get_closure_names(problem_class):
    return [name for name in vars(problem_class) if not name.startswith("_")]


@pytest.mark.parametrize("name", get_closure_names(UntraceableClosures))
def test_untraceable_closure_takes_the_closure_path_with_a_reason(name, device):
    problem = UntraceableClosures()
    for assert_same_result in (assert_same_losses, assert_same_coordinate_search):
        with pytest.warns(SlowPathWarning, match=r"call the closure (up to )?\d+ times, because "):
            assert_same_result(
                problem.params, getattr(problem, name), "fused", expected=["closure"]
            )


# The numba backend must accept these. It may accept others, which otherwise take the next backend.
FUSED_CLOSURES = {
    "assigns_data",
    "logs_values",
    "logs_inside_a_framework",
    "returns_item",
    "returns_float",
}
# vmap has no rule for a draw whose distribution depends on the candidate.
LOOPED_CLOSURES = {"draws_from_the_output", "draws_in_place"}


@pytest.mark.parametrize("name", get_closure_names(TraceableClosures))
def test_traceable_closure_is_exact_on_each_backend(name, device):
    problem = TraceableClosures()
    closure = getattr(problem, name)

    def get_expected_paths(forced_path, path):
        if device.type != "cpu":  # vmap's rules differ between devices
            return [*FAST_PATHS, path]
        if forced_path != "fused":
            return [path]
        return ["fused"] if name in FUSED_CLOSURES else ["fused", path]

    for forced_path in POPULATION_PATHS:
        path = "looped" if name in LOOPED_CLOSURES else forced_path.replace("fused", "folded")
        expected = get_expected_paths(forced_path, path)
        assert_same_losses(problem.params, closure, forced_path, expected=expected)
    # Once an accepted trial changes this index, the trace is invalid for the remaining trials.
    path = "closure" if name == "indexes_by_a_value" else "incremental"
    for forced_path in ("fused", "incremental on device"):
        expected = get_expected_paths(forced_path, path)
        assert_same_coordinate_search(problem.params, closure, forced_path, expected=expected)


def test_only_candidates_that_fail_a_guard_call_the_closure():
    x = nn.Parameter(torch.tensor([0.0, 0.0]))
    closure = Mock(wraps=lambda: x.sum() if x[0] < 1 else -x.sum())
    with open_evaluator([x], closure, trace=True) as evaluator:
        losses = evaluator.evaluate_candidates(
            DenseCandidates(torch.tensor([[0.5, 1], [2, 1], [-3, 1]])), 1.0
        )
    assert losses.tolist() == [1.5, -3, -2]
    assert closure.call_count == 2


def test_the_closure_path_warns_once():
    problem = UntraceableClosures()
    optimizer = WDO(problem.params)
    with pytest.warns(SlowPathWarning, match="26 times") as caught:
        for _ in range(3):
            optimizer.step(problem.computes_a_numpy_metric)
    assert len(caught) == 1
    assert optimizer.report.path == "closure"
    assert "numpy()" in optimizer.report.reason


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "middle", [nn.Identity, lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Dropout())]
)
def test_grad_modes(mode, middle, device):
    net = create_mlp((4, 5, 3), middle()).double()
    with mode():
        x, labels = torch.randn(16, 4, dtype=torch.float64), torch.randint(3, (16,))
        for assert_same_result in (assert_same_losses, assert_same_coordinate_search):
            assert_same_result(
                [*net.parameters()],
                lambda: F.cross_entropy(net(x), labels),
                "fused",
                expected=FAST_PATHS,
            )


def test_inside_autocast(device):
    net = create_mlp((4, 5, 3))
    x, mixing = torch.randn(16, 4), torch.randn(3, 3)

    def closure():
        output = net(x)
        with torch.autocast(device.type, enabled=False):
            return (output.float() @ mixing).square().mean()

    with torch.autocast(device.type, torch.bfloat16):
        closure()  # fills the cache of casts
        losses = assert_same_losses([*net.parameters()], closure, "looped", tolerance=1e-6)
        assert_same_losses([*net.parameters()], closure, "batched", tolerance=2e-2)
    assert len(set(losses)) == len(losses)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_model(fullgraph):
    problem = RegressionProblem()
    compiled = torch.compile(problem.net, fullgraph=fullgraph, backend="aot_eager")
    assert_same_losses(problem.params, lambda: problem.compute_mse(compiled(problem.x)), "fused")


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_padded_attention_in_evaluation(mode, capfd, device):
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).double().eval(), torch.randn(3, 5, 4).double()
    padding = torch.arange(5) >= torch.tensor([[5], [3], [2]])

    def closure():
        with mode():
            return encoder(x, src_key_padding_mask=padding)[~padding][:, 0].square().mean()

    assert_same_losses([*encoder.parameters()], closure, "batched", expected=FAST_PATHS)
    assert capfd.readouterr() == ("", "")


def test_spectral_norm(device):
    problem = RegressionProblem()
    nn.utils.parametrizations.spectral_norm(problem.net[0])
    params, state = (
        [*problem.net.parameters()],
        [buffer.clone() for buffer in problem.net.buffers()],
    )

    def closure():  # the comparison's two steps must start from the same vectors
        for buffer, value in zip(problem.net.buffers(), state, strict=True):
            buffer.copy_(value)
        return problem.compute_mse()

    assert_same_losses(params, closure, "batched")


@pytest.mark.parametrize("evaluate", ["auto", "closure"])
def test_every_random_source_repeats_within_a_step(evaluate):
    problem = RegressionProblem()

    def closure():
        generator_draw = torch.rand((), generator=problem.generator).item()
        problem.log.append(
            (torch.rand(()).item(), generator_draw, random.random(), np.random.rand())
        )
        return problem.compute_mse()

    optimizer = WDO(problem.params, evaluate=evaluate)
    for _ in range(2):
        optimizer.step(closure)
    assert len(problem.log) > 2
    assert all(len(set(draws)) == 2 for draws in zip(*problem.log, strict=True))


def test_tracing_stops_above_the_memory_budget():
    problem = RegressionProblem()

    def closure():
        return sum(problem.net(problem.x.repeat(50, 1) + i).square().mean() for i in range(20))

    optimizer = MRW(problem.params, memory_budget=200_000, weights_per_step=2)
    with pytest.warns(SlowPathWarning, match="outgrew memory_budget"):
        optimizer.step(closure)
    assert optimizer.report.loss == closure().item()


def test_a_trace_holds_no_activations():
    problem, storages = RegressionProblem(), []

    def closure():
        with torch.no_grad():
            output = problem.output
            storages.append(weakref.ref(output.untyped_storage()))
            return problem.compute_mse(output)

    with open_evaluator(problem.params, closure, trace=True):
        assert storages[0]() is None


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_replay_skips_a_frozen_layer(is_frozen):
    problem = RegressionProblem()
    problem.net[0].requires_grad_(not is_frozen)
    params = [param for param in problem.params if param.requires_grad]
    with (
        open_evaluator(params, problem.compute_mse, trace=True, path="looped") as evaluator,
        torch.autograd.profiler.profile() as profile,
    ):
        evaluator.evaluate_candidates(sample_candidates(params, DenseCandidates, 5), 1.0)
    tanh_count = sum(event.name == "aten::tanh" for event in profile.function_events)
    assert tanh_count == (0 if is_frozen else 5)


def test_step_returns_the_loss_of_an_untraced_call():
    """torch omits `weight` when it passes `F.l1_loss` to a function mode."""
    problem = TraceableClosures()
    expected = problem.calls_weighted_l1().item()
    assert ES(problem.params).step(problem.calls_weighted_l1).item() == expected


@pytest.mark.parametrize("evaluate", ["auto", "closure"])
def test_undeclared_write_of_statistics_happens_once(evaluate, device):
    problem = RegressionProblem()
    statistics, expected = ([torch.zeros(3).double(), torch.ones(3).double()] for _ in range(2))
    torch.batch_norm_update_stats(problem.output.detach(), *expected, 0.1)

    def closure():
        torch.batch_norm_update_stats(problem.output.detach(), *statistics, 0.1)
        return problem.compute_mse()

    ES(problem.params, evaluate=evaluate).step(closure)
    torch.testing.assert_close(statistics, expected)


@pytest.mark.parametrize("optimizer_class", [ES, MRW, CG])
@pytest.mark.parametrize("usage", ["in the closure", "through an earlier graph"])
def test_other_leaves_keep_the_gradient_of_the_first_call(optimizer_class, usage):
    problem = RegressionProblem()
    leaf = torch.ones(3, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(problem.compute_mse(problem.output + 2 * leaf), leaf)
    offset = 2 * leaf

    def closure():
        loss = problem.compute_mse(
            problem.output + (2 * leaf if usage == "in the closure" else offset)
        )
        loss.backward(retain_graph=True)
        return loss

    optimizer_class(problem.params).step(closure)
    torch.testing.assert_close(leaf.grad, expected)


@pytest.mark.parametrize("optimizer_class", [MRW, ES])
def test_report_names_the_closure_if_replays_fail(optimizer_class, device):
    weights = nn.Parameter(torch.zeros(8))

    def compute_loss():  # every candidate changes the shape of the counts
        counts = torch.bincount((weights.abs() * 1e4).long())
        return (weights - 1).square().sum() + 1 / counts.sum()

    optimizer, closure = optimizer_class([weights]), Mock(wraps=compute_loss)
    initial_loss = optimizer.step(closure).item()
    assert closure.call_count > 8
    assert optimizer.report.path == "closure"
    assert re.match(r"the closure evaluated \d+ of \d+ candidates", optimizer.report.reason)
    assert initial_loss > optimizer.report.loss == pytest.approx(closure().item())


def test_report_gives_the_error_of_vmap():
    problem = TraceableClosures()
    optimizer = WDO(problem.params)
    optimizer.step(problem.draws_in_place)
    assert optimizer.report.path == "looped"
    assert optimizer.report.reason.startswith("vmap raised RuntimeError")


class ReplayFault(TorchDispatchMode):
    """Raises an error that no replay expects, at the second `sin`."""

    sin_count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.sin_count += op is torch.ops.aten.sin.default
        if self.sin_count == 2:
            self.sin_count += 1
            raise ZeroDivisionError
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("optimizer_class", [MRW, ES])
def test_unexpected_error_in_a_replay_propagates(optimizer_class):
    weights = nn.Parameter(torch.ones(3))
    with pytest.raises(ZeroDivisionError), ReplayFault():
        optimizer_class([weights]).step(lambda: weights.sin().sum())
    assert weights.tolist() == [1, 1, 1]
