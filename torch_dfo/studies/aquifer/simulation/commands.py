"""Runs ``aquifer fit`` and ``aquifer simulate``: from files to saved and printed results."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd

from torch_dfo.studies import output, storage
from torch_dfo.studies.aquifer.options import InputFiles
from torch_dfo.studies.aquifer.reading.columns import read_columns
from torch_dfo.studies.aquifer.simulation import figures, scenarios
from torch_dfo.studies.aquifer.simulation.data import (
    FitOptions,
    TrainingData,
    prepare_training_data,
)
from torch_dfo.studies.aquifer.simulation.fitting import FitResult, train_model
from torch_dfo.studies.aquifer.simulation.model import AquiferModel
from torch_dfo.studies.interrupts import allow_interrupts
from torch_dfo.studies.settings import Settings, StudyError

SIMULATE_FILES = ("simulation.csv", "simulation.png")
FIT_FILES = (*SIMULATE_FILES, "model.pt", storage.RESULTS_FILE, "responses.png")
GENERIC_HEADING = r"(?i)column \d+|values?"


def run_fit(files: InputFiles, options: FitOptions, directory: Path) -> None:
    heads, stresses = _read_series(files, "--stress-columns")
    data = prepare_training_data(heads, stresses, options)
    _print_notes(data.notes)
    with storage.open_output_directory(directory, FIT_FILES):
        with allow_interrupts(), output.progress_bar("Fitting") as show_progress:
            result = train_model(data, show_progress)
        model = result.model
        model.save(directory / "model.pt")
        _write_table(result.table, directory)
        storage.write_results(Settings(directory, seed=options.seed), _summarize_fit(result, data))
        _print_fit(result, data)
        test_days = data.test_heads.index
        figures.plot_heads(result.table, model.head_name, directory / "simulation.png", test_days)
        responses = scenarios.compute_responses(model)
        figures.plot_responses(responses, model.head_name, directory / "responses.png")


def run_simulation(
    model_path: Path, files: InputFiles, scale: Mapping[str, float], directory: Path
) -> None:
    try:
        model = AquiferModel.load(model_path)
    except OSError as error:
        raise StudyError(f"--model {model_path} cannot be read: {error.strerror}") from error
    # Named columns are read even if they are constant, as the pumping of a scenario may be.
    names = [scenarios.get_base_name(column) for column in model.extractor.columns]
    _, stresses = _read_series(replace(files, input_columns=names), "--model")
    simulation = scenarios.simulate_heads(model, stresses, scale)
    _print_notes(simulation.notes)
    heads = simulation.table["simulated"]
    output.print_message(
        f"Simulated {model.head_name}: mean {heads.mean():.6g}, lowest {heads.min():.6g} on "
        f"{heads.idxmin():%F}, highest {heads.max():.6g} on {heads.idxmax():%F}"
    )
    unscaled = scenarios.simulate_heads(model, stresses).table["simulated"] if scale else None
    if unscaled is not None:
        change = heads - unscaled
        output.print_message(
            f"Change by --scale: mean {change.mean():+.3g}, from {change.min():+.3g} to "
            f"{change.max():+.3g}"
        )
    with storage.open_output_directory(directory, SIMULATE_FILES):
        _write_table(simulation.table, directory)
        path = directory / "simulation.png"
        figures.plot_heads(simulation.table, model.head_name, path, unscaled=unscaled)


def _read_series(files: InputFiles, input_flag: str) -> tuple[pd.DataFrame, dict[str, pd.Series]]:
    columns = read_columns(files, keep_times=True, input_flag=input_flag)
    _print_notes(columns.notes)
    labels = columns.get_labels()
    for (path, name), label in labels.items():
        if re.fullmatch(GENERIC_HEADING, label):  # The file's name may say what it holds.
            labels[path, name] = f"{path.stem}:{name}"
    if not columns.inputs:
        raise StudyError("--stresses has no column other than the heads")
    heads = pd.DataFrame({labels[key]: series for key, series in columns.heads.items()})
    return heads, {labels[key]: series for key, series in columns.inputs.items()}


def _print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        output.print_message(note)


def _write_table(table: pd.DataFrame, directory: Path) -> None:
    with storage.write_atomically(directory / "simulation.csv") as file:
        table.to_csv(file, index_label="date", date_format="%Y-%m-%d", float_format="%.10g")


def _summarize_fit(result: FitResult, data: TrainingData) -> dict[str, object]:
    metrics: dict[str, dict[str, object]] = {}
    for (period, predictor), row in result.metrics.to_dict("index").items():
        metrics.setdefault(period, {})[predictor] = row
    return {
        "objective": data.objective,
        "threshold": data.threshold,
        "roles": asdict(data.extractor.roles),
        "metrics": metrics,
        "band_offsets": result.model.band_offsets,
        "settings": result.settings.to_dict("records"),
        "notes": result.notes,
    }


def _print_fit(result: FitResult, data: TrainingData) -> None:
    shares = result.settings["weight"] / result.settings["weight"].sum()
    has_snow = result.settings["recharge_model"].fillna("").str.startswith("snow")
    output.print_message(
        f"Validation kept {len(shares)} settings. Those with snow have "
        f"{shares[has_snow].sum():.0%} of the weight."
    )
    for period, heads in (("Training", data.training_heads), ("Test", data.test_heads)):
        if len(heads):
            output.print_message(f"{period} period: {heads.index[0]:%F} to {heads.index[-1]:%F}")
    rows = [
        [
            f"{period.capitalize()}, {predictor}",
            f"{row['heads']:,}",
            *(
                format(row[key], spec) if math.isfinite(row[key]) else ""
                for key, spec in {
                    "nse": ".3f",
                    "kge": ".3f",
                    "rmse": "#.3g",
                    "coverage": ".1%",
                }.items()
            ),
            f"{row['misjudged_days']:,}",
        ]
        for (period, predictor), row in result.metrics.to_dict("index").items()
    ]
    output.print_table(
        f"{result.model.head_name}, fitted for {data.objective}. Misjudged days are on the wrong "
        f"side of {data.threshold:g}.",
        ["Period", "Heads", "NSE", "KGE", "RMSE", "Band coverage", "Misjudged"],
        rows,
    )
    _print_notes(result.notes[len(data.notes) :])
