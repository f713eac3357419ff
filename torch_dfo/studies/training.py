"""Trains copies of one model by several methods, counting and timing each in the same way."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torch_dfo.studies.interrupts import allow_interrupts, raise_pending_interrupt
from torch_dfo.studies.methods import Method
from torch_dfo.studies.output import print_message, show_progress_bar
from torch_dfo.studies.settings import Settings

Metrics = dict[str, Any]

# Plots have logarithmic axes, so a long run needs a point only when it has grown by this factor.
HISTORY_GROWTH_FACTOR = 1.02
# The random-walk paper reports each method after a tenth of its budget too.
SHORT_RUN_FRACTION = 0.1


@dataclass(frozen=True)
class Problem:
    """An initial model and its loss. `compute_metrics` is for reporting only."""

    initial_model: nn.Module
    compute_loss: Callable[[nn.Module], Tensor]
    compute_metrics: Callable[[nn.Module], Metrics]
    is_solved: Callable[[nn.Module], bool] = lambda model: False


@dataclass
class Run:
    """One method's training. `stopped` ends as target, budget, diverged, interrupted or failed."""

    method: Method
    model: nn.Module
    stopped: str = ""
    iterations: int = 0
    evaluations: int = 0
    seconds: float = 0.0
    path: str | None = None
    history: list[Metrics] = field(default_factory=list)
    short_run: Metrics | None = None

    @property
    def final_metrics(self) -> Metrics:
        return self.history[-1]

    @property
    def sweep_metrics(self) -> Metrics:
        """For MRW, the number of weight visits and of sweeps."""
        if self.method.name != "MRW":
            return {}
        weight_count = sum(parameter.numel() for parameter in self.model.parameters())
        visit_count = self.iterations * min(self.method.options["weights_per_step"], weight_count)
        return {"weight_visits": visit_count, "sweeps": visit_count / weight_count}

    def record_metrics(self, problem: Problem) -> None:
        """Append the current metrics to `history`, unless it has this iteration."""
        if self.history and self.final_metrics["iterations"] == self.iterations:
            return
        with torch.no_grad():
            point = {
                "iterations": self.iterations,
                "evaluations": self.evaluations,
                "seconds": self.seconds,
                "train_loss": problem.compute_loss(self.model).item(),
                **problem.compute_metrics(self.model),
            }
        self.history.append(point)

    def get_metrics(self) -> Metrics:
        """This run's entry in results.json."""
        return {
            **self.final_metrics,
            **self.sweep_metrics,
            "stopped": self.stopped,
            "path": self.path,
            "options": self.method.options,
            "short_run": self.short_run,
            "history": {key: [point[key] for point in self.history] for key in self.final_metrics},
        }


class _Stoppable(Protocol):
    stopped: str


@contextmanager
def track_interruption(run: _Stoppable) -> Iterator[None]:
    """Allow interrupts, and set `run.stopped` if one of them or an error ends the block."""
    try:
        with allow_interrupts():
            yield
    except BaseException as error:
        run.stopped = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        raise


def compare_methods(
    problem: Problem,
    methods: dict[str, Method],
    settings: Settings,
    save_run: Callable[[str, Run], None],
) -> None:
    """Train by each method in turn, and call `save_run` when a run ends, even by an exception."""
    for name, method in methods.items():
        raise_pending_interrupt()
        run = Run(method, copy.deepcopy(problem.initial_model))
        run.record_metrics(problem)
        try:
            _train_model(run, problem, settings)
        finally:
            run.record_metrics(problem)
            save_run(name, run)


def print_sweeps(runs: dict[str, Run]) -> None:
    for metrics in filter(None, (run.sweep_metrics for run in runs.values())):
        print_message(
            f"MRW made {metrics['weight_visits']:,} weight visits, "
            f"or {metrics['sweeps']:.1f} sweeps."
        )


def _train_model(run: Run, problem: Problem, settings: Settings) -> None:
    """Train `run.model` until it solves the problem or the budget is exhausted."""
    finished_weights = problem.initial_model.state_dict()
    try:
        with track_interruption(run), show_progress_bar(run.method.name) as update_progress:
            _run_warmup(problem, run.method, settings)
            for _ in _iterate_steps(run, problem, settings):
                finished_weights = {k: v.clone() for k, v in run.model.state_dict().items()}
                budget_fraction = _compute_budget_fraction(run, settings)
                _update_run_status(run, problem, budget_fraction)
                loss = run.final_metrics["train_loss"]
                update_progress(budget_fraction, f"step {run.iterations:,}, loss {loss:.4g}")
                if run.stopped:
                    break
                raise_pending_interrupt()  # Python discards one that is raised in a finalizer.
    except BaseException:
        # An aborted line search leaves a trial point in the model.
        run.model.load_state_dict(finished_weights)
        raise


def _run_warmup(problem: Problem, method: Method, settings: Settings) -> None:
    """Step a copy of the model, so that `Run.seconds` excludes imports and compilation."""
    steps = _iterate_steps(Run(method, copy.deepcopy(problem.initial_model)), problem, settings)
    for _ in range(2):  # AWDO starts CMA-ES only on its second step.
        next(steps)
    if method.name == "Hybrid":  # Its first steps do not reach the walk.
        _run_warmup(problem, Method("MRW", 1), settings)


def _iterate_steps(run: Run, problem: Problem, settings: Settings) -> Iterator[None]:
    """Yield after each step, and update `run`'s counters. Only `optimizer.step` is timed."""
    optimizer = run.method.build_optimizer(run.model, settings.seed)
    device = torch.device(settings.device)
    call_count = 0

    def closure() -> Any:
        nonlocal call_count
        call_count += 1
        loss = problem.compute_loss(run.model)
        if run.method.needs_backward:
            optimizer.zero_grad()
            loss.backward()
        return loss

    while True:
        start_time = time.perf_counter()
        optimizer.step(closure)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        run.seconds += time.perf_counter() - start_time
        run.iterations += 1
        report = getattr(optimizer, "report", None)
        run.evaluations, run.path = (
            (report.evaluations, report.path) if report else (call_count, None)
        )
        yield


def _compute_budget_fraction(run: Run, settings: Settings) -> float:
    if settings.seconds is None:
        return run.iterations / (settings.iterations or run.method.iterations)
    return max(run.seconds / settings.seconds, run.iterations / (settings.iterations or math.inf))


@torch.no_grad()
def _update_run_status(run: Run, problem: Problem, budget_fraction: float) -> None:
    """Record the metrics if they are due, and set `run.stopped` if a stop condition holds."""
    if run.short_run is None and budget_fraction >= SHORT_RUN_FRACTION:
        run.record_metrics(problem)
        run.short_run = run.final_metrics
    if run.iterations >= HISTORY_GROWTH_FACTOR * run.final_metrics["iterations"]:
        run.record_metrics(problem)

    if not math.isfinite(run.final_metrics["train_loss"]):
        run.stopped = "diverged"
    elif problem.is_solved(run.model):
        run.stopped = "target"
    elif budget_fraction >= 1:
        run.stopped = "budget"
