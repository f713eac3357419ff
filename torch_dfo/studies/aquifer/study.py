"""Runs the aquifer study and reports it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torch_dfo.studies import memory, output, plots, storage, training
from torch_dfo.studies.aquifer import figures, problem, tables
from torch_dfo.studies.aquifer.options import InputFiles
from torch_dfo.studies.aquifer.samples import (
    ExperimentConfig,
    Samples,
    build_samples,
    read_daily_series,
)
from torch_dfo.studies.aquifer.synthetic import generate_series
from torch_dfo.studies.methods import Method, by_name
from torch_dfo.studies.settings import Settings, StudyError
from torch_dfo.studies.training import Metrics, Run

METHODS = by_name(
    Method("SGD", 10_000, {"lr": 1.0, "momentum": 0.99}),
    Method("CG", 1_000),
    Method("LBFGS", 1_000),
    Method("MRW", 100, {"weights_per_step": 100}),  # the paper's 10,000 weight visits
    Method("WDO", 1_000),
    Method("AWDO", 1_000),
    Method("ES", 1_000),
    Method("Hybrid", 100),  # of up to ten line searches each
)
DEFAULT_METHODS = ("sgd", "cg", "lbfgs", "mrw", "awdo", "es", "hybrid")
BASELINE_NAMES = {"no_change": "No change", "linear": "Linear regression"}
OUTPUT_FILES = (
    storage.RESULTS_FILE,
    "predictions.csv",
    *(f"{name}.pt" for name in METHODS),
    *(f"{name}.png" for name in ("errors", "convergence", "simulation")),
)


def run(settings: Settings, files: InputFiles, config: ExperimentConfig) -> None:
    """Compare the methods on the user's files or, without any, on a synthetic aquifer."""
    methods = {name: METHODS[name] for name in settings.choose(METHODS, DEFAULT_METHODS)}
    if not files.head:
        given = {"--inputs": files.inputs, "--head-columns": files.head_columns}
        given |= {"--input-columns": files.input_columns}
        given |= {"--date-column": files.per_file.get("date_column") or ()}
        for flag in filter(given.get, given):
            raise StudyError(f"{flag} needs --head, the file of the heads to predict")
    series = read_daily_series(files) if files.head else generate_series()
    for note in series.notes:
        output.print_message(note)
    samples = build_samples(series, config)
    tables.print_samples(samples)
    hidden_option = memory.format_option("--hidden", config.hidden)
    required_bytes = _estimate_bytes(samples, config.hidden, methods, settings)
    memory.check_memory(required_bytes, hidden_option, settings.device)
    with (
        memory.explain_allocation_failure(hidden_option),
        storage.open_output_directory(settings.output_directory, OUTPUT_FILES),
    ):
        provenance = {"simulated": not files.head, "notes": series.notes}
        _compare_methods(samples, config.hidden, methods, settings, provenance)


def _estimate_bytes(
    samples: Samples, hidden: Sequence[int], methods: dict[str, Method], settings: Settings
) -> int:
    """The optimizer's parameter vectors, and each hidden layer's input and output, in float32."""
    row_count, feature_count = samples.features.shape
    parameter_count = memory.count_parameters([feature_count, *hidden, samples.heads.shape[1]])
    copies = max(method.count_parameter_copies(settings.iterations) for method in methods.values())
    return 4 * (copies * parameter_count + 2 * row_count * sum(hidden))


def _compare_methods(
    samples: Samples,
    hidden: Sequence[int],
    methods: dict[str, Method],
    settings: Settings,
    provenance: Metrics,
) -> None:
    directory = settings.output_directory
    start = problem.untrained_model(samples, hidden, settings.seed)
    wells = start.head_changes.names
    shape = "-".join(map(str, start.sizes))
    title = f"{', '.join(wells)}: {shape} net, seed {settings.seed}"
    output.print_message(title)
    predictions = problem.baseline_predictions(samples, start)
    baselines = {
        name: problem.errors(samples, predicted, start.head_changes)
        for name, predicted in predictions.items()
    }
    runs: dict[str, Run] = {}
    results: Metrics = provenance | {
        "wells": wells,
        "features": start.features.names,
        "net": shape,
        "days": {part: len(samples.head_changes[rows]) for part, rows in samples.parts.items()},
        "dropped_days": samples.dropped,
        "baselines": baselines,
        "runs": {},
    }

    def save_run(name: str, run: Run) -> None:
        runs[name], results["runs"][name] = run, run.get_metrics()
        model = replace(start, net=run.model)
        model.save(directory / f"{name}.pt")
        storage.write_results(settings, results)
        predictions[name] = model.predict(samples.features)
        tables.write_predictions(samples, predictions, directory / "predictions.csv")

    try:
        training.compare_methods(
            problem.make_problem(samples, start, settings.device), methods, settings, save_run
        )
    finally:
        if finished := {name: run for name, run in runs.items() if name in predictions}:
            _report_runs(samples, finished, baselines, predictions, title, directory)


def _report_runs(
    samples: Samples,
    runs: dict[str, Run],
    baselines: dict[str, Metrics],
    predictions: dict[str, pd.DataFrame],
    title: str,
    directory: Path,
) -> None:
    rows = {BASELINE_NAMES[name]: errors for name, errors in baselines.items()}
    trained = {run.method.name: run.final for run in runs.values() if run.stopped != "diverged"}
    figures.plot_errors(rows | trained, title, directory / "errors.png")
    plots.plot_convergence(runs, figures.LOSS_NAME, title, directory / "convergence.png")
    # Chosen on training error, as in the paper, so that the evaluation days stay a fair test.
    best = min(runs, key=lambda name: np.nan_to_num(runs[name].final["train_loss"], nan=np.inf))
    figures.plot_simulation(
        samples, predictions[best], runs[best].method.name, directory / "simulation.png"
    )
    tables.print_errors(rows, runs, list(samples.heads))
