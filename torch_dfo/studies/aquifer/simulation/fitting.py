"""Fits a model to heads, and measures it."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from torch_dfo import MRW, Hybrid
from torch_dfo.studies.aquifer.simulation import metrics
from torch_dfo.studies.aquifer.simulation.alignment import Stresses
from torch_dfo.studies.aquifer.simulation.data import (
    FitOptions,
    TrainingData,
    prepare_training_data,
)
from torch_dfo.studies.aquifer.simulation.features import compute_moving_averages
from torch_dfo.studies.aquifer.simulation.metrics import Objective
from torch_dfo.studies.aquifer.simulation.model import AquiferModel, Normalization
from torch_dfo.studies.aquifer.simulation.scenarios import add_band, find_range_violations
from torch_dfo.studies.aquifer.simulation.selection import (
    FOLD_COUNT,
    Candidate,
    Progress,
    select_candidates,
)

BAND_QUANTILES = (0.025, 0.975)
CALIBRATION_STEP_COUNT = 20


@dataclass(frozen=True)
class FitResult:
    model: AquiferModel
    table: pd.DataFrame  # simulated, lower, upper and observed, for each day
    metrics: pd.DataFrame  # a row for each period and predictor
    settings: pd.DataFrame  # the ensemble's members, with their weights
    notes: list[str]  # how the series were aligned, and where stresses leave the training range


def fit_model(heads: pd.Series, stresses: Stresses, **options: Any) -> FitResult:
    """Fit a model that simulates `heads` from `stresses` alone.

    Args:
        heads: Heads at any spacing, with a DatetimeIndex.
        stresses: A DataFrame, or a dict of Series that may each have their own spacing.
        **options: The fields of `FitOptions`, such as ``pumping`` and ``test_from``.
    """
    return train_model(prepare_training_data(heads, stresses, FitOptions(**options)))


def train_model(data: TrainingData, show_progress: Progress = lambda *_: None) -> FitResult:
    observed = data.training_heads
    rows = data.stresses.index.get_indexer(observed.index)
    training_rows = int(rows[0]), int(rows[-1]) + 1
    signals = data.extractor.compute_signals(data.stresses)
    signal_means = signals[slice(*training_rows)].mean(axis=0)
    averages = torch.from_numpy(compute_moving_averages(signals - signal_means)).flatten(1)
    stds, means = torch.std_mean(averages[slice(*training_rows)], dim=0)
    normalization = Normalization(torch.from_numpy(signal_means), means, stds.where(stds > 0, 1))
    features = normalization.compute_features(signals)[rows]
    head_mean, head_std = float(observed.mean()), float(observed.std())
    heads = torch.from_numpy(((observed - head_mean) / head_std).to_numpy(copy=True))

    candidates, weights = select_candidates(
        features, heads, observed.index, data.extractor, data.seed, show_progress
    )
    predictions = torch.stack([one.member.predict(features).mean(0) for one in candidates])
    threshold = (data.threshold - head_mean) / head_std
    weights, offset = _calibrate_weights(predictions, heads, weights, threshold, data)
    validation_heads = weights @ torch.stack([one.validation_heads for one in candidates]) + offset
    residuals = head_std * (heads - validation_heads)
    model = AquiferModel(
        extractor=data.extractor,
        normalization=normalization,
        members=[candidate.member for candidate in candidates],
        member_weights=head_std * weights,
        head_offset=head_mean + head_std * offset,
        band_offsets=_compute_band_offsets(residuals),
        head_name=str(observed.name),
        utc_offset=data.utc_offset,
        stresses=data.stresses,
        training_rows=training_rows,
    )
    table = add_band(model, pd.Series(model.predict(signals), data.stresses.index))
    table["observed"] = pd.concat([observed, data.test_heads])
    validation = add_band(model, observed - residuals.numpy()).assign(observed=observed)
    return FitResult(
        model=model,
        table=table,
        metrics=_measure_periods(table, validation, data),
        settings=_tabulate_settings(candidates, weights),
        notes=data.notes + find_range_violations(model, data.stresses, data.stresses.index),
    )


def _calibrate_weights(
    predictions: Tensor, heads: Tensor, weights: Tensor, threshold: float, data: TrainingData
) -> tuple[Tensor, float]:
    """Adjust the members' weights and an offset to an objective other than their own RMSE."""
    if data.objective == Objective.RMSE:
        return weights, 0.0
    weights, offset = weights.clone().requires_grad_(), weights.new_zeros(1).requires_grad_()
    groups: list[dict[str, Any]] = [
        {"params": [weights], "bounds": (0.0, None)},
        {"params": [offset]},
    ]

    def compute_loss() -> Tensor:
        simulated = weights @ predictions + offset
        if data.objective == Objective.KGE:
            # Relative to the mean head, the bias would depend on the datum and hardly count.
            return -metrics.compute_kge(simulated, heads, bias_scale=heads.std())
        return metrics.count_misjudged_days(simulated, heads, threshold).double()

    # A count of days has no gradient, so it gets Hybrid's random walk alone.
    optimizer_class = Hybrid if data.objective == Objective.KGE else MRW
    optimizer = optimizer_class(groups, lr=0.1, evaluate="closure", seed=data.seed)
    for _ in range(CALIBRATION_STEP_COUNT):
        optimizer.step(compute_loss)
    return weights.detach(), offset.item()


def _compute_band_offsets(residuals: Tensor) -> tuple[float, float]:
    """Quantiles of the validation residuals, widened for their effective sample size."""
    # Residuals that persist for years are few independent samples: n, by the means of blocks.
    # A 95% prediction interval from n samples is about 1 + 2.5 / n times the normal one.
    block_means = torch.stack([block.mean() for block in residuals.tensor_split(FOLD_COUNT)])
    sample_size = FOLD_COUNT * residuals.square().mean() / block_means.square().mean()
    quantiles = residuals.quantile(residuals.new_tensor(BAND_QUANTILES))
    low, high = (quantiles * (1 + 2.5 / sample_size)).tolist()
    return min(low, 0.0), max(high, 0.0)


def _measure_periods(
    table: pd.DataFrame, validation: pd.DataFrame, data: TrainingData
) -> pd.DataFrame:
    """The model's metrics, and those of each calendar month's mean training head."""
    observed = data.training_heads
    monthly_means = observed.groupby(observed.index.month).mean()
    monthly_means = monthly_means.reindex(range(1, 13), fill_value=observed.mean())
    baseline = table[["observed"]].assign(simulated=monthly_means[table.index.month].to_numpy())
    tables = {
        ("training", "model"): table.loc[observed.index],
        ("training", "seasonal mean"): baseline.loc[observed.index],
        ("validation", "model"): validation,
    }
    if len(data.test_heads):
        tables["test", "model"] = table.loc[data.test_heads.index]
        tables["test", "seasonal mean"] = baseline.loc[data.test_heads.index]
    return pd.DataFrame(
        [metrics.compute_metrics(part, data.threshold) for part in tables.values()],
        pd.MultiIndex.from_tuples(tables, names=["period", "predictor"]),
    )


def _tabulate_settings(candidates: list[Candidate], weights: Tensor) -> pd.DataFrame:
    return pd.DataFrame(
        candidate.feature_set._asdict()
        | candidate.regularization._asdict()
        | {"validation_nse": 1 - candidate.validation_error, "weight": weight}
        for candidate, weight in zip(candidates, weights.tolist(), strict=True)
    )
