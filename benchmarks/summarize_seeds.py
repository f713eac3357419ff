"""Prints a Markdown table of a study's figures over several seeds: median (lowest to highest).

python benchmarks/summarize_seeds.py results/edwards/* --figures train_loss evaluation_loss
"""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np


def collect_runs(directories: list[Path], short_runs: bool) -> dict[str, list[dict[str, Any]]]:
    """Each method's figures, one set for each directory."""
    rows = defaultdict(list)
    for directory in directories:
        results = json.loads((directory / "results.json").read_text(encoding="utf-8"))
        for name, metrics in (results.get("baselines", {}) | results["runs"]).items():
            if short_runs and metrics.get("short_run"):
                rows[f"{name}, short run"].append(metrics["short_run"])
            rows[name].append(metrics)
    return rows


def summarize_metric(seeds: list[dict[str, Any]], figure: str) -> str:
    """Losses are shown times 1000, and a diverged run counts as infinite."""
    if figure not in seeds[0]:
        return ""
    values = np.array([math.inf if seed[figure] is None else seed[figure] for seed in seeds])
    if figure.endswith("_loss"):
        values = 1000 * values
    style = ",.0f" if values.dtype == int else "#.3g"
    low, middle, high = (format(pick(values), style) for pick in (np.min, np.median, np.max))
    return middle if low == high else f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directories", nargs="+", type=Path, help="the --out directory of each seed"
    )
    parser.add_argument("--figures", nargs="+", default=["iterations", "train_loss"])
    parser.add_argument("--short-runs", action="store_true", help="add a tenth of each budget")
    arguments = parser.parse_args()

    names = [f"{name} ×1000" if name.endswith("_loss") else name for name in arguments.figures]
    table = [["method", *names], ["---"] * (1 + len(names))]
    for name, seeds in collect_runs(arguments.directories, arguments.short_runs).items():
        table.append([name, *(summarize_metric(seeds, figure) for figure in arguments.figures)])
    for row in table:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
