"""Builds the net's inputs and targets from daily series, and splits them by time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import pandas as pd

from torch_dfo.studies.aquifer.options import (
    InputFiles,
    find_columns,
    matches_column,
    select_entry,
    split_entry,
)
from torch_dfo.studies.aquifer.reading.columns import read_columns
from torch_dfo.studies.settings import StudyError

DEFAULT_LAGS = 3
MIN_DAYS_PER_PART = 5
MAX_LAGS = 1_000


@dataclass(frozen=True)
class ExperimentConfig:
    """Which days are used, and what the net sees of each. `lags` holds DAYS or COLUMN=DAYS."""

    hidden: Sequence[int] = (40, 40)
    lags: Sequence[str] = ()
    head_lags: int = 2
    day_number: bool = False
    start: datetime | None = None
    end: datetime | None = None
    train_share: float = 0.75

    def __post_init__(self) -> None:
        for entry in self.lags:
            days = split_entry(entry)[1]
            if not days.isdecimal() or float(days) > MAX_LAGS:
                raise StudyError(
                    f"--lags takes DAYS or COLUMN=DAYS, with DAYS from 0 to {MAX_LAGS:,}, "
                    f"not {entry!r}"
                )
        if self.head_lags > MAX_LAGS:
            raise StudyError(f"--head-lags must be at most {MAX_LAGS:,}, not {self.head_lags}")


@dataclass(frozen=True)
class DailySeries:
    """Series indexed by day, one a column, with NaN where a value is missing."""

    heads: pd.DataFrame
    inputs: pd.DataFrame
    notes: list[str]


def read_daily_series(files: InputFiles) -> DailySeries:
    columns = read_columns(files, keep_times=False)
    labels = columns.get_labels()
    heads, inputs = (
        pd.DataFrame({labels[key]: series for key, series in group.items()})
        for group in (columns.heads, columns.inputs)
    )
    return DailySeries(heads, inputs, columns.notes)


@dataclass(frozen=True)
class Samples:
    """One row for each usable day, oldest first. The first `train_days` rows are for training."""

    features: pd.DataFrame
    head_changes: pd.DataFrame  # the day's head minus the previous day's, a column for each well
    heads: pd.DataFrame
    train_days: int
    dropped: dict[str, int]  # days, by the first reason that applies
    constant_features: list[str]  # left out, since training could learn nothing about them

    @property
    def parts(self) -> dict[str, slice]:
        return {"train": slice(self.train_days), "evaluation": slice(self.train_days, None)}

    def simulated_heads(self, predicted_changes: pd.DataFrame) -> pd.DataFrame:
        """The previous day's observed head plus the predicted change."""
        return self.heads - self.head_changes + predicted_changes


def build_samples(daily: DailySeries, config: ExperimentConfig) -> Samples:
    # With a row for every day of the calendar, a shift that crosses a gap yields NaN.
    calendar = daily.heads.index.union(daily.inputs.index) if len(daily.inputs) else None
    heads = daily.heads.reindex(calendar).asfreq("D")
    changes = heads.diff()
    groups = {"no head on the day before, or on an earlier lag": _head_features(heads, config)}
    for name, count in _lag_counts(list(daily.inputs), config.lags).items():
        series = daily.inputs[name].reindex(heads.index)
        lagged = {_lagged(name, lag): series.shift(lag) for lag in range(count)}
        groups[f"no {name} on the day, or on a lag"] = pd.DataFrame(lagged, heads.index)

    days = heads.loc[heads.first_valid_index() : heads.last_valid_index()].index
    days = days[days.slice_indexer(config.start, config.end)]
    dropped = {}
    for reason, needed in {"no head on the day": heads, **groups}.items():
        complete = needed.loc[days].notna().all(axis=1)
        if not complete.all():
            dropped[reason] = int((~complete).sum())
        days = days[complete]

    train_days = int(config.train_share * len(days))
    if min(train_days, len(days) - train_days) < MIN_DAYS_PER_PART:
        reasons = "".join(f"\n  {count:,} dropped: {reason}" for reason, count in dropped.items())
        raise StudyError(
            f"{train_days} days are left for training and {len(days) - train_days} for "
            f"evaluation, and each needs {MIN_DAYS_PER_PART}. The study needs heads on "
            "consecutive days that the inputs cover too. Check --start, --end, --train-share "
            f"and the lags.{reasons}"
        )
    features = pd.concat(groups.values(), axis=1).loc[days]
    if config.day_number:
        features["day of the year"] = days.day_of_year.astype(float)
    is_constant = features.iloc[:train_days].nunique() == 1
    for well in changes.columns[changes.loc[days[:train_days]].nunique() == 1]:
        raise StudyError(f"{well} changes by the same amount on every training day")
    return Samples(
        features=features.loc[:, ~is_constant],
        head_changes=changes.loc[days],
        heads=heads.loc[days],
        train_days=train_days,
        dropped=dropped,
        constant_features=list(features.columns[is_constant]),
    )


def _head_features(heads: pd.DataFrame, config: ExperimentConfig) -> pd.DataFrame:
    """Yesterday's head, and earlier heads as daily changes.

    The changes carry the same information, which scaled heads would hide in their last digits.
    """
    features = {}
    for well, series in heads.items():
        features[_lagged(well, 1)] = series.shift(1)
        for lag in range(1, config.head_lags):
            features[_lagged(f"change of {well}", lag)] = series.diff().shift(lag)
    return pd.DataFrame(features)


def _lag_counts(columns: list[str], lags: Sequence[str]) -> dict[str, int]:
    for name, _ in map(split_entry, lags):
        if name:
            find_columns(name, columns, "--lags")
    return {
        column: int(select_entry(lags, partial(matches_column, label=column)) or DEFAULT_LAGS)
        for column in columns
    }


def _lagged(name: str, lag: int) -> str:
    return f"{name} [t-{lag}]" if lag else f"{name} [t]"
