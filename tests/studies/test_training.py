import copy
import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from problems import flatten_parameters

from torch_dfo.studies import storage, training
from torch_dfo.studies.methods import Method, index_by_name
from torch_dfo.studies.nets import build_sigmoid_net
from torch_dfo.studies.settings import Settings

SGD = Method("SGD", 20, {"lr": 0.1})
LBFGS = Method("LBFGS", 8)


@pytest.fixture
def problem():
    x = torch.linspace(-2, 2, 32)[:, None]
    return training.Problem(
        initial_model=build_sigmoid_net((1, 4, 1), max_weight=1, seed=0),
        compute_loss=lambda net: (net(x) - x.sin()).square().mean(),
        compute_metrics=lambda net: {},
    )


@pytest.fixture
def settings(tmp_path):
    return Settings(tmp_path)


def compare_methods(problem, methods, settings):
    runs = {}
    training.compare_methods(problem, methods, settings, runs.__setitem__)
    return runs


def train_method(problem, method, settings):
    return compare_methods(problem, {"only": method}, settings)["only"]


def test_methods_share_an_initial_model_that_training_does_not_modify(problem, settings):
    before = flatten_parameters(problem.initial_model)
    sgd, lbfgs = compare_methods(problem, index_by_name(SGD, LBFGS), settings).values()
    assert sgd.history[0] == lbfgs.history[0]
    assert torch.equal(flatten_parameters(problem.initial_model), before)
    assert (sgd.iterations, sgd.evaluations, sgd.stopped) == (20, 20, "budget")
    assert sgd.short_run["iterations"] == 2
    assert sgd.final_metrics["train_loss"] == problem.compute_loss(sgd.model).item()


def test_a_run_stops_at_the_first_step_that_solves_the_problem(problem, settings):
    target_loss = train_method(problem, SGD, settings).history[7]["train_loss"]
    problem = replace(problem, is_solved=lambda net: problem.compute_loss(net) <= target_loss)
    run = train_method(problem, SGD, settings)
    assert (run.iterations, run.stopped) == (7, "target")


def test_seconds_exclude_warmup_and_measurement(problem, settings, monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(training, "time", clock)
    costs = itertools.chain([1000], itertools.repeat(1))

    def compute_timed_loss(net):
        clock.now += next(costs) if torch.is_grad_enabled() else 50
        return problem.compute_loss(net)

    run = train_method(
        replace(problem, compute_loss=compute_timed_loss), SGD, replace(settings, seconds=30)
    )
    assert (run.seconds, run.iterations) == (30, 30)


def test_sigint_in_a_line_search_keeps_the_last_finished_step(problem, settings):
    calls = itertools.count()

    def compute_loss(net):
        if torch.is_grad_enabled() and next(calls) == 30:
            raise KeyboardInterrupt
        return problem.compute_loss(net)

    methods = {"first": SGD, "cut": LBFGS, "never": SGD}
    runs = {}
    with pytest.raises(KeyboardInterrupt):
        training.compare_methods(
            replace(problem, compute_loss=compute_loss), methods, settings, runs.__setitem__
        )
    stops = {name: run.stopped for name, run in runs.items()}
    assert stops == {"first": "budget", "cut": "interrupted"}
    uninterrupted = train_method(
        problem, LBFGS, replace(settings, iterations=runs["cut"].iterations)
    )
    assert torch.equal(
        flatten_parameters(runs["cut"].model), flatten_parameters(uninterrupted.model)
    )


def test_an_error_is_raised_after_its_run_is_saved(problem, settings):
    runs, methods = {}, {"good": SGD, "bad": Method("SGD", 5, {"lr": -1}), "skipped": SGD}
    with pytest.raises(ValueError, match="learning rate"):
        training.compare_methods(problem, methods, settings, runs.__setitem__)
    assert [run.stopped for run in runs.values()] == ["budget", "failed"]


def test_a_diverged_run_stops_and_is_written_as_valid_json(problem, settings):
    run = train_method(problem, Method("SGD", 1000, {"lr": 1e6}), settings)
    storage.write_results(settings, run.get_metrics())
    results = json.loads(
        (settings.output_directory / "results.json").read_text(), parse_constant=pytest.fail
    )
    assert (results["stopped"], results["train_loss"]) == ("diverged", None)


def test_stepped_lbfgs_matches_one_long_step_of_torch_at_the_same_cost(problem, settings):
    net = copy.deepcopy(problem.initial_model)
    optimizer = torch.optim.LBFGS(
        net.parameters(), max_iter=8, max_eval=1000, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        compute_loss = problem.compute_loss(net)
        compute_loss.backward()
        return compute_loss

    optimizer.step(closure)
    run = train_method(problem, LBFGS, settings)
    assert torch.equal(flatten_parameters(run.model), flatten_parameters(net))
    assert run.evaluations == optimizer.state_dict()["state"][0]["func_evals"]
