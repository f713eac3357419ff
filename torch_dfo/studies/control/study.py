"""Runs the control study and reports it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch_dfo.studies import memory, output, plots, storage
from torch_dfo.studies.control.checkpoints import (
    CheckpointFile,
    find_checkpoints,
    get_checkpoint_name,
)
from torch_dfo.studies.control.episodes import MAX_BATCH_SIZE, create_rollout_pool
from torch_dfo.studies.control.task import Task
from torch_dfo.studies.control.training import (
    TEST_EPISODES,
    Fitness,
    Run,
    train_policy,
)
from torch_dfo.studies.interrupts import raise_pending_interrupt
from torch_dfo.studies.methods import Method, index_by_name
from torch_dfo.studies.settings import Settings

DEFAULT_POPULATION = 25
# The optimizers' defaults keep a trained model intact, and limit their steps on noisy returns.
# An untrained policy must first leave the nearest local optimum, which takes far larger changes.
METHODS = index_by_name(
    Method("WDO", 300),
    Method("AWDO", 300, {"lr": 3.0}),
    Method("ES", 300, {"sigma": 1.0}),
    Method("CMAES", 300, {"sigma": 0.5, "limit_steps": False}),
)
# Large weights only saturate bounded actions, but they make unbounded ones huge.
_UNBOUNDED_ACTION_OPTIONS = {"lr": 1.0, "sigma": 0.1}
# An argmax ignores the weights' scale, so longer moves only keep AWDO's parcels far from the best.
_DISCRETE_ACTION_OPTIONS = {"lr": 1.0}
DEFAULT_METHODS = ("awdo", "es")
_SUMMARY_FILES = (storage.RESULTS_FILE, "learning.png")
_BYTES_PER_EPISODE = 48  # its seed, index and return
_BYTES_PER_WORKER = 100 * 2**20  # the private memory of a process that has imported torch


class ControlOptions(NamedTuple):
    hidden: list[int]  # empty for a linear policy
    fitness: Fitness
    population: int
    sigma: float | None  # of ES and CMAES, in place of their defaults here
    workers: int
    resume: bool


def select_method(name: str, task: Task, population: int, sigma: float | None = None) -> Method:
    overrides = {} if task.has_bounded_actions else _UNBOUNDED_ACTION_OPTIONS
    overrides = _DISCRETE_ACTION_OPTIONS if task.has_discrete_actions else overrides
    overrides = overrides | ({} if sigma is None else {"sigma": sigma})
    options = {key: overrides.get(key, value) for key, value in METHODS[name].options.items()}
    return replace(METHODS[name], options=options | {"population": population})


def run_study(settings: Settings, task: Task, options: ControlOptions) -> None:
    """Train a policy by each method."""
    hidden, fitness, population, sigma, workers, _ = options
    directory, title = settings.output_directory, f"{task.name}, seed {settings.seed}"
    saved_names = find_checkpoints(directory, METHODS) if options.resume else []
    names = settings.select_optimizers(METHODS, saved_names or DEFAULT_METHODS)
    methods = {name: select_method(name, task, population, sigma) for name in names}
    size_options = memory.format_option("--hidden", hidden) if hidden else "--linear"
    size_options += f" with --population {population} and --episodes {fitness.episodes}"
    memory.check_memory(
        _estimate_bytes(task, options, methods, settings), size_options, settings.device
    )
    memory.check_memory(workers * _BYTES_PER_WORKER, f"--workers {workers}")
    target = math.inf if task.threshold is None else task.threshold
    target_text = "" if task.threshold is None else f"a mean return of {target:g} or at "
    # A resumed run must have the same values.
    setup: dict[str, object] = {"environment": task.name, "max_steps": task.max_steps}
    setup |= {"hidden": hidden, "population": population, "seed": settings.seed}
    setup |= fitness._asdict() | {"sigma": sigma}
    files = {name: CheckpointFile(directory, name, setup) for name in methods}
    resumed = {
        name: files[name].load(method, settings.device)
        for name, method in methods.items()
        if name in saved_names
    }
    runs: dict[str, Run] = {}

    def save_run(name: str, run: Run) -> None:
        runs[name] = run
        files[name].save()
        run.policy.save(directory / f"policy-{name}.pt")
        metrics = {key: run.get_metrics() for key, run in runs.items()}
        results = {"threshold": task.threshold, "workers": workers, "runs": metrics}
        storage.write_results(settings, setup | results)

    with memory.explain_allocation_failure(size_options):
        initial_policy = task.create_policy(hidden, settings.seed).to(settings.device)
        archived_files = [*_SUMMARY_FILES]
        for name in METHODS:
            if name not in saved_names:
                archived_files += [f"policy-{name}.pt", get_checkpoint_name(name)]
        with storage.open_output_directory(directory, archived_files):
            output.print_message(f"{title}. A run stops at {target_text}its budget.")
            try:
                with create_rollout_pool(task, initial_policy, workers) as run_episodes:
                    for name, method in methods.items():
                        raise_pending_interrupt()
                        checkpoint = resumed.get(name)
                        run = checkpoint.run.copy() if checkpoint else Run(method, initial_policy)
                        try:
                            train_policy(
                                *(run, run_episodes, settings, fitness, target),
                                *(checkpoint, files[name].keep_checkpoint),
                            )
                        finally:
                            save_run(name, run)
            finally:
                if runs:
                    _plot_learning(runs, task, title, directory / "learning.png")
                    _print_runs(runs, title)


def _estimate_bytes(
    task: Task, options: ControlOptions, methods: dict[str, Method], settings: Settings
) -> int:
    """Each episode of a generation has a float32 copy of its policy, and each batch another."""
    sizes = [task.observation_format.size, *options.hidden, task.action_size]
    episode_count = max((options.population + 1) * options.fitness.episodes, TEST_EPISODES)
    copies = max(method.count_parameter_copies(settings.iterations) for method in methods.values())
    copies += episode_count + min(episode_count, MAX_BATCH_SIZE)
    return 4 * copies * memory.count_parameters(sizes) + _BYTES_PER_EPISODE * episode_count


def _print_runs(runs: dict[str, Run], title: str) -> None:
    rows = [
        [
            run.method.name,
            f"{run.iterations:,}",
            f"{run.steps:,}",
            f"{run.seconds:.1f}",
            f"{run.steps_per_second:,.0f}",
            f"{run.test_return:.1f} ± {run.test_return_std:.1f}",
            run.stopped,
        ]
        for run in runs.values()
    ]
    header = ["Method", "Generations", "Steps", "Seconds", "Steps/s", "Return", "Stopped by"]
    output.print_table(f"{title}: returns on {TEST_EPISODES} fresh episodes", header, rows)


def _plot_learning(runs: dict[str, Run], task: Task, title: str, path: Path) -> None:
    figure = plots.create_figure(6.5, 4)
    figure.suptitle(title, parse_math=False)
    axes = figure.subplots()
    for name, run in runs.items():
        steps, returns = run.history["steps"], run.history["validation_return"]
        axes.plot(steps, returns, ".-", color=plots.COLORS[name], label=run.method.name)
    if task.threshold is not None:
        axes.axhline(task.threshold, color="gray", linestyle="--", label="Threshold")
    axes.set_xlabel("Environment steps in training")
    axes.set_ylabel("Mean return on the validation episodes")
    axes.grid(alpha=0.3)
    axes.legend()
    plots.save_figure(figure, path)
