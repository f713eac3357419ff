"""The pictures of the aquifer study."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from torch_dfo.studies.aquifer.samples import Samples
from torch_dfo.studies.plots import OBSERVED, SIMULATED, new_figure, save_figure
from torch_dfo.studies.training import Metrics

LOSS_NAME = "Mean squared error of the scaled change"


def plot_errors(rows: dict[str, Metrics], title: str, path: Path) -> None:
    """The paper's figure 1: each method's training and evaluation error."""
    figure = new_figure(8, 1.2 + 0.42 * len(rows))
    axes = figure.subplots()
    places = np.arange(len(rows))
    for part, label, offset in (("train", "Training", -0.2), ("evaluation", "Evaluation", 0.2)):
        losses = [1000 * figures[f"{part}_loss"] for figures in rows.values()]
        bars = axes.barh(places + offset, losses, height=0.4, label=label)
        axes.bar_label(bars, fmt="%#.3g", fontsize=8, padding=2)
    axes.set_yticks(places, list(rows))
    axes.invert_yaxis()
    axes.set_xlabel(f"{LOSS_NAME} × 1000")
    axes.set_title(title, parse_math=False)
    axes.margins(x=0.1, y=0.02)
    figure.legend(loc="outside right center")
    save_figure(figure, path)


def plot_simulation(samples: Samples, predicted: pd.DataFrame, method: str, path: Path) -> None:
    """The paper's figures 2 and 3: observed against simulated, one day ahead, for each well."""
    figure = new_figure(11, 4.6 * len(predicted.columns))
    panels = figure.subfigures(len(predicted.columns), squeeze=False)[:, 0]
    for panel, well in zip(panels, predicted, strict=True):
        panel.suptitle(f"{well}: observed, and simulated a day ahead by {method}", parse_math=False)
        axes = panel.subplot_mosaic([["head", "fit"], ["change", "fit"]], width_ratios=(2.2, 1))
        pairs = {
            "head": (samples.heads[well], samples.simulated_heads(predicted)[well]),
            "change": (samples.head_changes[well], predicted[well]),
        }
        for name, (observed, simulated) in pairs.items():
            # Filling the calendar breaks the lines at gaps.
            axes[name].plot(observed.asfreq("D"), color=OBSERVED, lw=1.4, label="Observed")
            axes[name].plot(simulated.asfreq("D"), color=SIMULATED, lw=0.6, label="Simulated")
            evaluation = observed.index[[samples.train_days, -1]]
            axes[name].axvspan(*evaluation, color="#0072B2", alpha=0.1, label="Evaluation days")
            axes[name].xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
            axes[name].set_ylabel(name.capitalize())
        panel.legend(*axes["head"].get_legend_handles_labels(), loc="outside lower left", ncols=3)

        observed, simulated = (series[samples.parts["evaluation"]] for series in pairs["change"])
        axes["fit"].scatter(observed, simulated, s=6, color=SIMULATED, alpha=0.5)
        axes["fit"].axline((0, 0), slope=1, color=OBSERVED, lw=0.8)
        axes["fit"].set(xlabel="Observed change, evaluation days", ylabel="Simulated change")
    save_figure(figure, path)
