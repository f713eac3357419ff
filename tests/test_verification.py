"""Closures whose dependencies the tracer cannot observe, and the verification of traces."""

import itertools
import math
import warnings
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backend_comparison import force_backend, open_evaluator, sample_candidates
from problems import RegressionProblem
from torch import nn
from torch.distributions import Bernoulli

from torch_dfo import AWDO, ES, MRW, WDO
from torch_dfo.backends.incremental.backend import BoundIncrementalPlan
from torch_dfo.backends.vmap import BoundVmapPlan
from torch_dfo.core.candidates import CoordinateResult, DenseCandidates, Evaluation
from torch_dfo.warnings import SlowPathWarning, StatefulClosureWarning


@pytest.mark.parametrize("optimizer_class", [MRW, AWDO])
def test_a_closure_that_fetches_its_batch_issues_one_warning(optimizer_class):
    problem = RegressionProblem()
    batches = itertools.cycle(zip(problem.x.split(4), problem.y.split(4), strict=True))

    def closure():
        x, y = next(batches)
        return F.mse_loss(problem.net(x), y)

    optimizer = optimizer_class(problem.params)
    with pytest.warns(StatefulClosureWarning, match=r"stateful or noisy.*next\(loader\)") as caught:
        optimizer.step(closure)
    counted = Mock(wraps=closure)
    optimizer.step(counted)
    assert (len(caught), counted.call_count, optimizer.report.path) == (1, 1, "fused")


def test_a_carried_state_is_detected_on_the_closure_path():
    problem = RegressionProblem()

    def closure():
        problem.buffer = problem.buffer + problem.output.detach()
        return problem.compute_mse(problem.buffer)

    with pytest.warns(StatefulClosureWarning, match="stateful or noisy"):
        WDO(problem.params, evaluate="closure").step(closure)


@pytest.mark.parametrize("optimizer_class", [MRW, WDO])
@pytest.mark.parametrize("parameter_index", range(4))
def test_verification_detects_a_numpy_view(optimizer_class, parameter_index):
    results = []
    for evaluate in ("auto", "closure"):
        torch.manual_seed(0)
        problem = RegressionProblem()
        view = problem.params[parameter_index].detach().numpy().reshape(-1)
        optimizer = optimizer_class(problem.params, evaluate=evaluate)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                optimizer.step(lambda: problem.compute_mse() + 0.01 * view[-1] ** 2)  # noqa: B023
        assert optimizer.report.path == "closure"
        is_mismatch = [
            w.category is SlowPathWarning and "disagreed" in str(w.message) for w in caught
        ]
        assert is_mismatch == [True] * (evaluate == "auto")
        results.append(nn.utils.parameters_to_vector(problem.params))
    assert torch.equal(*results)


def test_verification_detects_a_wrong_fast_path(monkeypatch):
    from torch_dfo.backends.numba.backend import BoundNumbaPlan

    problem, evaluate_candidates = RegressionProblem(), BoundNumbaPlan.evaluate_candidates
    monkeypatch.setattr(
        BoundNumbaPlan,
        "evaluate_candidates",
        lambda self, c: evaluate_candidates(self, DenseCandidates(c.vectors.roll(1, 0))),
    )
    candidates = sample_candidates(problem.params, DenseCandidates)
    with open_evaluator(problem.params, problem.compute_mse, trace=False) as evaluator:
        expected = evaluator.evaluate_candidates(candidates, 1.0)
    with (
        pytest.warns(SlowPathWarning, match="disagreed"),
        open_evaluator(
            problem.params, problem.compute_mse, trace=True, skip_verification=False
        ) as evaluator,
    ):
        assert evaluator.evaluate_candidates(candidates, 1.0).tolist() == expected.tolist()


def test_a_loss_near_zero_passes_verification():
    net, x = nn.Linear(2, 1), torch.tensor([[1.0, 2], [2, 1], [-1, -2], [-2, -1]])
    optimizer = MRW(net.parameters())
    for _ in range(64):
        optimizer.step(lambda: F.binary_cross_entropy_with_logits(net(x), (x[:, :1] > 0).float()))
    assert optimizer.report.path == "fused"
    assert abs(optimizer.report.loss) < 1e-6


def test_verification_runs_at_doubling_intervals_and_for_each_new_graph():
    problem = RegressionProblem()
    optimizer, verified_steps = WDO(problem.params, population=3), []
    for step in range(1, 201):
        closure = Mock(
            wraps=problem.compute_mse if step < 199 else lambda: problem.compute_mse() * 2
        )
        optimizer.step(closure)
        assert closure.call_count in (1, 3)
        verified_steps += [step] * (closure.call_count == 3)
    assert verified_steps == [1, 2, 4, 8, 16, 32, 64, 128, 192, 199, 200]


@pytest.mark.parametrize("optimizer_class", [MRW, WDO, ES])
def test_a_branch_on_a_number_read_after_the_loss_is_checked_at_every_step(optimizer_class):
    problem, limit = RegressionProblem(), math.inf

    def closure():
        loss = problem.compute_mse()
        return loss + 100 if problem.output.sub(start).abs().max().item() > limit else loss

    start, optimizer = problem.output.detach(), optimizer_class(problem.params)
    for _ in range(4):  # the next step has no scheduled verification
        optimizer.step(closure)
    start, limit = problem.output.detach(), 0.0
    with pytest.warns(SlowPathWarning, match="a branch on a number"):
        optimizer.step(closure)
    assert optimizer.report.loss == pytest.approx(closure().item())


@pytest.mark.parametrize("optimizer_class", [MRW, ES])
def test_the_verification_point_is_in_the_closures_domain(optimizer_class):
    probability = nn.Parameter(torch.tensor([0.97, 0.5]))
    optimizer = optimizer_class(
        [probability], lr=0.011, **({"sizes": (0.5,)} if optimizer_class is MRW else {})
    )
    optimizer.step(lambda: -Bernoulli(probability).log_prob(torch.zeros(2)).sum())
    assert optimizer.report.reason == ""
    assert probability.sum() < 1.47


@pytest.mark.parametrize("loss_name", ["mean squared error", "error rate"])
@pytest.mark.parametrize("optimizer_class", [MRW, WDO])
def test_fast_path_that_accepts_no_move_is_detected(optimizer_class, loss_name, monkeypatch):
    def reject_trials(self, trials, context):
        return CoordinateResult(
            np.full(len(trials.indices), trials.values.shape[1]), context.loss, True
        )

    def reject_candidates(self, candidates):
        return Evaluation(np.arange(len(candidates)) + 100.0)

    monkeypatch.setattr(BoundIncrementalPlan, "search_coordinates", reject_trials)
    monkeypatch.setattr(BoundVmapPlan, "evaluate_candidates", reject_candidates)
    net, x = nn.Linear(4, 3), torch.randn(200, 4)

    def closure():
        if loss_name == "error rate":
            return (net(x).argmax(1) != x[:, :3].argmax(1)).float().mean()
        return F.mse_loss(net(x), x[:, :3])

    optimizer = optimizer_class(net.parameters())
    with force_backend("batched"), pytest.warns(SlowPathWarning, match="a fast path disagreed"):
        initial_loss = optimizer.step(closure).item()
    assert optimizer.report.path == "closure"
    assert closure().item() < initial_loss
