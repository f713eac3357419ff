"""The study's training problem, and its baselines: persistence and linear regression."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from torch_dfo.studies.aquifer.model import HeadModel, Scaling, build_logistic_net
from torch_dfo.studies.aquifer.samples import Samples
from torch_dfo.studies.training import Metrics, Problem


@torch.no_grad()
def build_untrained_model(samples: Samples, hidden: Sequence[int], seed: int) -> HeadModel:
    """A random net, shifted so that it starts near the mean change of the training days.

    Without the shift, the first steps of backpropagation saturate the output on some seeds.
    """
    train = samples.splits["train"]
    features, changes = samples.features[train], samples.head_changes[train]
    net = build_logistic_net([features.shape[1], *hidden, changes.shape[1]], seed)
    model = HeadModel(net, Scaling.fit(features), Scaling.fit(changes))
    logits = net[:-1](model.features.transform(features))
    output_bias = list(net.parameters())[-1]
    output_bias.add_(model.head_changes.transform(changes).mean(0).logit() - logits.mean(0))
    return model


def make_problem(samples: Samples, model: HeadModel, device: str) -> Problem:
    """Minimize the mean squared error of the scaled changes on the training days."""
    train = samples.splits["train"]
    inputs = model.features.transform(samples.features).to(device)
    train_inputs = model.features.transform(samples.features[train]).to(device)
    train_targets = model.head_changes.transform(samples.head_changes[train]).to(device)
    return Problem(
        initial_model=model.net.to(device),
        compute_loss=lambda net: F.mse_loss(net(train_inputs), train_targets),
        compute_metrics=lambda net: compute_errors(
            samples,
            model.head_changes.inverse_transform(net(inputs), samples.head_changes.index),
            model.head_changes,
        ),
    )


def compute_errors(samples: Samples, predicted: pd.DataFrame, scaling: Scaling) -> Metrics:
    """For each split, the scaled mean squared error, and each well's RMSE in its own units."""
    squares = (predicted - samples.head_changes).to_numpy() ** 2
    metrics: Metrics = {}
    for split, rows in samples.splits.items():
        per_well = squares[rows].mean(axis=0)
        metrics[f"{split}_loss"] = float((per_well / scaling.span.numpy() ** 2).mean())
        metrics[f"{split}_rmse"] = np.sqrt(per_well).tolist()
    return metrics


def predict_baselines(samples: Samples, model: HeadModel) -> dict[str, pd.DataFrame]:
    train = samples.splits["train"]
    inputs = model.features.transform(samples.features).double().numpy()
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    # The inputs are float32, so smaller singular values are only rounding.
    coefficients = np.linalg.lstsq(inputs[train], samples.head_changes[train], rcond=1e-6)[0]
    persistence_forecast = pd.DataFrame(
        0.0, samples.head_changes.index, samples.head_changes.columns
    )
    return {
        "no_change": persistence_forecast,
        "linear": persistence_forecast + inputs @ coefficients,
    }
