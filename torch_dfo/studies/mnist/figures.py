"""The plots of the MNIST study."""

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from torch_dfo.studies.mnist.data import Examples, reshape_to_images
from torch_dfo.studies.mnist.noise import PIXEL_NOISE_STDS, NoiseResults
from torch_dfo.studies.plots import create_figure, get_line_style, save_figure
from torch_dfo.studies.training import Run


def plot_samples(examples: Examples, path: Path) -> None:
    """The paper's figure 1: a hundred training images."""
    order = torch.randperm(len(examples.images), generator=torch.Generator().manual_seed(0))
    figure = create_figure(4, 4.2)
    axes = figure.subplots()
    axes.imshow(_tile_images(examples.images[order[:100]]), cmap="gray_r", vmin=0, vmax=1)
    axes.set_title("Training images")
    axes.set_axis_off()
    save_figure(figure, path)


def plot_hidden_weights(runs: dict[str, Run], path: Path) -> None:
    """The paper's figure 2: each hidden unit's weights, laid out like the image."""
    column_count = min(len(runs), 3)
    row_count = math.ceil(len(runs) / column_count)
    figure = create_figure(3.5 * column_count, 3 * row_count)
    for index, run in enumerate(runs.values(), start=1):
        weights = run.model.get_parameter("0.weight").detach()
        # A few extreme weights would otherwise dominate the color scale.
        limit = weights.abs().quantile(0.995).item()
        axes = figure.add_subplot(row_count, column_count, index)
        image = axes.imshow(_tile_images(weights), cmap="RdBu_r", vmin=-limit, vmax=limit)
        figure.colorbar(image, shrink=0.8)
        axes.set_title(f"{run.method.name}, {run.final_metrics['train_accuracy']:.1%}")
        axes.set_axis_off()
    save_figure(figure, path)


def plot_noise(runs: dict[str, Run], noise: NoiseResults, path: Path) -> None:
    figure = create_figure(10, 4)
    pixel_axes, label_axes = figure.subplots(1, 2, sharey=True)
    for name, run in runs.items():
        pixel_axes.plot(
            PIXEL_NOISE_STDS, noise.pixel_accuracies[name], "o-", **get_line_style(name, run)
        )
    for name, run in noise.retrained.items():
        accuracies = runs[name].final_metrics["test_accuracy"], run.final_metrics["test_accuracy"]
        label_axes.plot(
            (0, noise.corrupted_fraction), accuracies, "o-", **get_line_style(name, run)
        )
    pixel_axes.set(xlabel="Standard deviation of the noise on test images", ylabel="Test accuracy")
    label_axes.set(xlabel="Wrong training labels", xticks=(0, noise.corrupted_fraction))
    for axis in (pixel_axes.yaxis, label_axes.xaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    for axes in (pixel_axes, label_axes):
        axes.grid(alpha=0.3)
    figure.legend(*pixel_axes.get_legend_handles_labels(), loc="outside right center")
    save_figure(figure, path)


def _tile_images(rows: Tensor) -> np.ndarray:
    """Tile the images in a square, with blank gaps between them."""
    side = math.ceil(math.sqrt(len(rows)))
    tiles = F.pad(
        reshape_to_images(rows.cpu()), (0, 1, 0, 1, 0, side**2 - len(rows)), value=math.nan
    )
    return torch.cat([torch.cat(list(row), dim=1) for row in tiles.split(side)]).numpy()
