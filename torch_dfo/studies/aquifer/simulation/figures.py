"""The figures of ``aquifer fit`` and ``aquifer simulate``."""

import math
from pathlib import Path

import pandas as pd

from torch_dfo.studies.plots import OBSERVED, SIMULATED, new_figure, save_figure


def plot_heads(
    table: pd.DataFrame,
    head_name: str,
    path: Path,
    test_days: pd.DatetimeIndex | None = None,
    unscaled: pd.Series | None = None,
) -> None:
    """Draw the simulated head with its band, and any observed heads."""
    figure = new_figure(11, 4.2)
    axes = figure.subplots()
    band = table["lower"], table["upper"]
    axes.fill_between(table.index, *band, color=SIMULATED, alpha=0.2, lw=0, label="95% band")
    if table["observed"].notna().any():
        axes.plot(table["observed"].dropna(), ".", color=OBSERVED, markersize=2, label="Observed")
    if unscaled is not None:
        axes.plot(unscaled, color=OBSERVED, lw=0.8, label="Without scaling")
    axes.plot(table["simulated"], color=SIMULATED, lw=0.8, label="Simulated")
    if test_days is not None and len(test_days):
        axes.axvspan(*test_days[[0, -1]], color="#0072B2", alpha=0.08, label="Test period")
    axes.set_ylabel(head_name, parse_math=False)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.margins(x=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower left", ncols=4, markerscale=4)
    save_figure(figure, path)


def plot_responses(responses: dict[str, pd.Series], head_name: str, path: Path) -> None:
    column_count = min(len(responses), 3)
    row_count = math.ceil(len(responses) / column_count)
    figure = new_figure(1.5 + 3.2 * column_count, 0.8 + 2.3 * row_count)
    axes = None
    for index, (column, response) in enumerate(responses.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, index, sharey=axes)
        axes.axhline(0, color=OBSERVED, lw=0.8)
        axes.plot(response, color=SIMULATED)
        axes.set_title(f"{column} {response.name}", parse_math=False)
        axes.grid(alpha=0.3)
    figure.supxlabel("Days since the stress was raised")
    figure.supylabel(f"Change of {head_name}", parse_math=False)
    save_figure(figure, path)
