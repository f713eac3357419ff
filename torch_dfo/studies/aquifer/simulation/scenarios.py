"""Runs a fitted model on other stresses."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from torch_dfo.studies.aquifer.options import find_columns, matches_column, split_unit
from torch_dfo.studies.aquifer.simulation import alignment
from torch_dfo.studies.aquifer.simulation.features import HALF_LIVES, compute_moving_averages
from torch_dfo.studies.aquifer.simulation.model import AquiferModel
from torch_dfo.studies.settings import StudyError

RANGE_TOLERANCE = 0.1  # of the training range
RESPONSE_DAYS = 2 * 365
RESPONSE_INTERVAL = 5  # days between the points of a response
RESPONSE_START_COUNT = 4  # a quarter of a year apart


@dataclass(frozen=True)
class Simulation:
    table: pd.DataFrame  # simulated, lower, upper and an empty observed, for each day
    notes: list[str]  # how the series were aligned, and where stresses leave the training range


def simulate_heads(
    model: AquiferModel, stresses: alignment.Stresses, scale: Mapping[str, float] | None = None
) -> Simulation:
    """Simulate the head on each day that `stresses` share.

    Args:
        model: From `fit_model` or `AquiferModel.load`.
        stresses: The model's stresses, in the same units and at any spacing.
        scale: A factor for some of the stresses, by name.
    """
    if isinstance(stresses, pd.DataFrame | Mapping):
        labels = _match_labels(model, map(str, stresses))
        stresses = {labels[str(key)]: stresses[key] for key in stresses if str(key) in labels}
    series, roles = alignment.validate_stresses(stresses), model.extractor.roles
    daily, notes = alignment.align_stresses(series, roles.totals, roles.pumping, model.utc_offset)
    daily = daily[list(model.extractor.columns)]
    for name, factor in (scale or {}).items():
        if not (math.isfinite(factor) and factor >= 0):
            raise StudyError(f"--scale {name} needs a finite factor of 0 or more, not {factor}")
        for column in find_columns(name, daily, "--scale"):
            daily[column] *= factor
            notes.append(f"{column} is multiplied by {factor:g}.")

    days = daily.index
    history = model.stresses[: days[0] - alignment.DAY]
    if len(history) and history.index[-1] == days[0] - alignment.DAY:
        notes.append(f"Before {days[0]:%F}, the simulation uses the stresses given to the fit.")
        daily = pd.concat([history, daily])
    else:
        notes.append(f"Before {days[0]:%F}, the simulation assumes average stresses.")
    heads = model.predict(model.extractor.compute_signals(daily), slice(-len(days), None))
    if not np.isfinite(heads).all():
        raise StudyError("the simulation overflows; check --scale and the stresses' units")
    table = add_band(model, pd.Series(heads, days)).assign(observed=np.nan)
    return Simulation(table, notes + find_range_violations(model, daily, days))


def get_base_name(label: str) -> str:
    """NAME, from FILE:NAME (UNIT)."""
    return split_unit(label)[0].rpartition(":")[2] or label


def _match_labels(model: AquiferModel, labels: Iterable[str]) -> dict[str, str]:
    """For each label that is one of the model's stresses, that stress's name in the model."""
    labels, columns = list(labels), model.extractor.columns
    matched = {column: column for column in columns if column in labels}
    for column in (column for column in columns if column not in labels):
        name = get_base_name(column)
        found = [label for label in labels if label not in matched and matches_column(name, label)]
        if len(found) != 1:
            raise StudyError(
                f"the model needs one stress named {column!r}, but the stresses are: "
                f"{', '.join(labels)}"
            )
        units = [split_unit(label)[1] for label in (column, found[0])]
        if all(units) and units[0].casefold() != units[1].casefold():
            raise StudyError(f"the model was fitted to {column!r}, not to {found[0]!r}")
        matched[found[0]] = column
    return matched


def add_band(model: AquiferModel, heads: pd.Series) -> pd.DataFrame:
    low, high = model.band_offsets
    return pd.DataFrame({"simulated": heads, "lower": heads + low, "upper": heads + high})


def find_range_violations(
    model: AquiferModel, stresses: pd.DataFrame, days: pd.DatetimeIndex
) -> list[str]:
    """A note for each stress with a moving average outside its training range on some of `days`."""
    means = model.normalization.signal_means.numpy()[: len(model.extractor.columns)]
    known, averages = (
        compute_moving_averages(frame.to_numpy() - means) + means[:, None]
        for frame in (model.stresses, stresses)
    )
    known, averages = known[slice(*model.training_rows)], averages[-len(days) :]
    lows, highs = known.min(axis=0), known.max(axis=0)
    excess = np.maximum(averages - highs, lows - averages)
    is_outside = excess > RANGE_TOLERANCE * (highs - lows)
    notes = []
    for index, column in enumerate(model.extractor.columns):
        if is_outside[:, index].any():
            worst = is_outside[:, index].sum(axis=0).argmax()
            outside_days = days[is_outside[:, index, worst]]
            extreme = averages[excess[:, index, worst].argmax(), index, worst]
            notes.append(
                f"Warning: {column} is outside the training range on {len(outside_days):,} days "
                f"from {outside_days[0]:%F} to {outside_days[-1]:%F}. Its average with a half-life "
                f"of {HALF_LIVES[worst]} d reaches {extreme:.4g}, against "
                f"{lows[index, worst]:.4g} to {highs[index, worst]:.4g} in training."
            )
    return notes


def compute_responses(model: AquiferModel) -> dict[str, pd.Series]:
    """For each stress, the head's change against the days since a lasting increase of it.

    The increase is applied to the end of the training period, and the result is averaged over
    starts in different seasons. Each series is named for its increase.
    """
    first, end = model.training_rows
    training = model.stresses.iloc[first:end]
    length = min(RESPONSE_DAYS, len(training) // 2)
    spacing = min(365, len(training) - length) // RESPONSE_START_COUNT
    rows, lags = slice(-length, None, RESPONSE_INTERVAL), np.arange(0, length, RESPONSE_INTERVAL)
    extractor, roles = model.extractor, model.extractor.roles
    fluxes = (roles.precipitation, roles.evaporation)
    steps = {
        name: 0.1 * (series.mean() if name in roles.pumping else series.std())
        for name, series in training.items()
    }
    changes = pd.DataFrame(0.0, lags, training.columns)
    for start_index in range(RESPONSE_START_COUNT):
        window = model.stresses.iloc[: end - start_index * spacing].iloc[-length - 365 :]
        is_raised = np.arange(len(window)) >= len(window) - length
        signals = extractor.compute_signals(window)
        reference = model.predict(signals, rows)
        for index, (name, series) in enumerate(window.items()):
            raised = series + is_raised * (0.1 * series if name in fluxes else steps[name])
            if name in (*fluxes, roles.temperature):
                raised_signals = extractor.compute_signals(window.assign(**{name: raised}))
            else:  # Recharge does not depend on it, and is slow to compute.
                raised_signals = signals.copy()
                raised_signals[:, index] = raised
            changes[name] += (
                model.predict(raised_signals, rows) - reference
            ) / RESPONSE_START_COUNT
    # Averaging over a window that grows with the lag removes single storms, and keeps fast rises.
    is_near = abs(lags - lags[:, None]) <= lags[:, None] / 4
    smoothed = pd.DataFrame(is_near / is_near.sum(axis=1, keepdims=True), lags, lags) @ changes
    return {
        name: response.rename("+10%" if name in fluxes else f"{steps[name]:+.3g}")
        for name, response in smoothed.items()
    }
