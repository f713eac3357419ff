"""Plots and colors that the studies share."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from torch_dfo.studies.storage import write_atomically
from torch_dfo.studies.training import Run

# Mostly Okabe and Ito's palette, which color-blind readers can distinguish.
COLORS = {
    "sgd": "#000000",
    "lbfgs": "#0072B2",
    "cg": "#56B4E9",
    "mrw": "#D55E00",
    "wdo": "#999999",
    "awdo": "#009E73",
    "es": "#E69F00",
    "cmaes": "#785EF0",
    "hybrid": "#CC79A7",
}
OBSERVED_COLOR, SIMULATED_COLOR = "#555555", "#D55E00"


def create_figure(width: float, height: float) -> Figure:
    """A figure, sized in inches, that needs no display."""
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as file:
        figure.savefig(file, format="png")


def get_line_style(name: str, run: Run) -> dict[str, Any]:
    return {"color": COLORS[name], "label": run.method.name}


def plot_convergence(runs: dict[str, Run], loss_name: str, title: str, path: Path) -> None:
    """Draw the training loss against iterations and against seconds."""
    figure = create_figure(10, 4)
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, x_key in zip(panels, ("iterations", "seconds"), strict=True):
        axes.set(xscale="log", yscale="log", xlabel=x_key.capitalize())
        axes.grid(alpha=0.3)
        for name, run in runs.items():
            points = run.history[1:]  # A logarithmic axis cannot show iteration 0.
            axes.plot(
                [point[x_key] for point in points],
                [point["train_loss"] for point in points],
                marker="o",
                markevery=[-1] if points else None,
                **get_line_style(name, run),
            )
    panels[0].set_ylabel(loss_name)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    save_figure(figure, path)
