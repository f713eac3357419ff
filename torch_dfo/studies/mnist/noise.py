"""Robustness to noisy pixels and wrong labels: the paper's proposed next experiment."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_dfo.studies.mnist.data import CLASS_COUNT, Examples
from torch_dfo.studies.mnist.net import compute_accuracy
from torch_dfo.studies.mnist.problem import create_problem
from torch_dfo.studies.settings import Settings
from torch_dfo.studies.training import Metrics, Run, compare_methods

# Standard deviations of the Gaussian noise, where black to white is 1.
PIXEL_NOISE_STDS = (0.0, 0.1, 0.2, 0.3, 0.5)


@dataclass(frozen=True)
class NoiseResults:
    pixel_accuracies: dict[str, list[float]]  # test accuracy at each of PIXEL_NOISE_STDS
    corrupted_fraction: float
    retrained: dict[str, Run]  # on the wrong labels

    def get_metrics(self) -> Metrics:
        return {
            "pixels": {"levels": PIXEL_NOISE_STDS, "test_accuracy": self.pixel_accuracies},
            "labels": {
                "wrong_share": self.corrupted_fraction,
                "runs": {name: run.get_metrics() for name, run in self.retrained.items()},
            },
        }


def compute_noisy_accuracies(
    runs: dict[str, Run], test: Examples, seed: int
) -> dict[str, list[float]]:
    """Evaluate every net on the same noisy copies of the test images."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(test.images.shape, generator=generator).to(test.images)
    noisy = [test.images + std * noise for std in PIXEL_NOISE_STDS]
    return {
        name: [compute_accuracy(run.model, images, test.labels) for images in noisy]
        for name, run in runs.items()
    }


def corrupt_labels(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """Give a random `fraction` of the examples one of the nine labels that they do not have."""
    generator = torch.Generator().manual_seed(seed)
    is_corrupted = torch.randperm(len(labels), generator=generator) < round(fraction * len(labels))
    shift = torch.randint(1, CLASS_COUNT, labels.shape, generator=generator) * is_corrupted
    return (labels + shift.to(labels)) % CLASS_COUNT


def retrain_on_wrong_labels(
    runs: dict[str, Run],
    train: Examples,
    test: Examples,
    fraction: float,
    settings: Settings,
    save_run: Callable[[str, Run], None],
) -> None:
    """Repeat each run on corrupted labels, for as many steps as it took on the true ones.

    The accuracy target does not apply: only a net that memorizes the errors would reach it.
    """
    corrupted = Examples(train.images, corrupt_labels(train.labels, fraction, settings.seed))
    compare_methods(
        create_problem(corrupted, test, settings.seed, target=math.inf),
        {name: replace(run.method, iterations=run.iterations) for name, run in runs.items()},
        replace(settings, iterations=None, seconds=None),
        save_run,
    )
