"""The tables of the aquifer study: those printed, and predictions.csv."""

from pathlib import Path

import pandas as pd

from torch_dfo.studies.aquifer.samples import Samples
from torch_dfo.studies.output import print_message, print_table
from torch_dfo.studies.storage import write_atomically
from torch_dfo.studies.training import Metrics, Run, print_sweeps

# Table 1 of the paper: training and evaluation error in Attica, then in the Edwards aquifer.
PAPER_ERRORS = {
    "BP, 1,000": (2.66e-4, 1.73e-4, 6.29e-5, 6.49e-5),
    "BP, 10,000": (2.01e-4, 1.34e-4, 4.20e-5, 4.57e-5),
    "RW, 1,000": (1.49e-4, 1.03e-4, 3.97e-5, 4.33e-5),
    "RW, 10,000": (1.35e-4, 1.02e-4, 1.78e-5, 2.09e-5),
    "CG, 100": (2.59e-4, 1.68e-4, 6.98e-5, 7.23e-5),
}


def print_samples(samples: Samples) -> None:
    print_message(f"Days dropped: {sum(samples.dropped.values()):,}")
    for reason, count in samples.dropped.items():
        print_message(f"  {count:,} with {reason}")
    if samples.constant_features:
        print_message(
            f"Left out for being constant in training: {', '.join(samples.constant_features)}"
        )
    for split, rows in zip(("Training", "Evaluation"), samples.splits.values(), strict=True):
        days = samples.head_changes.index[rows]
        print_message(f"{split}: {len(days):,} days, {days[0]:%F} to {days[-1]:%F}")


def print_errors(baselines: dict[str, Metrics], runs: dict[str, Run], wells: list[str]) -> None:
    """The paper's Table 1, each method after a tenth of its budget and after all of it."""
    rows = list(baselines.items())
    for run in runs.values():
        if run.short_run and run.short_run is not run.final_metrics:
            rows.append((run.method.name, run.short_run))
        suffix = "" if run.stopped == "budget" else f" ({run.stopped})"
        rows.append((run.method.name + suffix, run.final_metrics))

    print_table(
        "Mean squared error of the change, scaled so that training days span 0 to 1",
        ["Method", "Iterations", "Evaluations", "Seconds", "Training", "Evaluation"],
        [
            [
                name,
                *_format_counters(row),
                f"{row['train_loss']:.2e}",
                f"{row['evaluation_loss']:.2e}",
            ]
            for name, row in rows
        ],
    )
    print_sweeps(runs)
    for well_index, well in enumerate(wells):
        print_table(
            f"Root mean squared error in the units of {well}",
            ["Method", "Iterations", "Training", "Evaluation"],
            [
                [name, _format_counters(row)[0]]
                + [f"{row[key][well_index]:#.3g}" for key in ("train_rmse", "evaluation_rmse")]
                for name, row in rows
            ],
        )
    print_table(
        "The paper's Table 1. Its data and scaling differ, so only ratios compare",
        ["Method, iterations", "Attica training", "evaluation", "Edwards training", "evaluation"],
        [[name, *(f"{error:.2e}" for error in row)] for name, row in PAPER_ERRORS.items()],
    )


def write_predictions(samples: Samples, predictions: dict[str, pd.DataFrame], path: Path) -> None:
    """One row a day. Headings have a fixed prefix, so none parses as a spreadsheet formula."""
    table = {"part": pd.Series("evaluation", samples.head_changes.index)}
    table["part"].iloc[samples.splits["train"]] = "train"
    for source, changes in {"observed": samples.head_changes, **predictions}.items():
        heads = samples.compute_heads(changes)
        for well in changes:
            table[f"{source} change [{well}]"] = changes[well]
            table[f"{source} head [{well}]"] = heads[well]
    with write_atomically(path) as file:
        pd.DataFrame(table).to_csv(
            file, index_label="date", float_format="%.8g", encoding="utf-8-sig"
        )


def _format_counters(row: Metrics) -> list[str]:
    if "iterations" not in row:
        return ["", "", ""]
    return [f"{row['iterations']:,}", f"{row['evaluations']:,}", f"{row['seconds']:.2f}"]
