"""Brings heads and stresses of any spacing onto one daily calendar, and says how."""

from collections.abc import Collection, Iterable, Mapping
from datetime import timezone

import numpy as np
import pandas as pd

from torch_dfo.studies.settings import StudyError

MAX_INTERPOLATED_DAYS = 7  # in a gap of a stress other than pumping
MAX_FILLED_SHARE = 1 / 3
DAY = pd.Timedelta(days=1)
type Stresses = pd.DataFrame | Mapping[str, pd.Series]


def validate_series(series: pd.Series, name: str) -> pd.Series:
    """`series` as floats, sorted by time and without NaN."""
    if isinstance(series.index, pd.PeriodIndex):
        series = series.to_timestamp()
    if not isinstance(series.index, pd.DatetimeIndex) or series.index.hasnans:
        raise StudyError(f"{name} needs a DatetimeIndex without NaT, not {series.index[:3]!r}")
    try:
        series = series.astype(float).dropna().sort_index(kind="stable")
    except (TypeError, ValueError) as error:
        raise StudyError(f"{name} must hold numbers: {error}") from error
    if series.empty:
        raise StudyError(f"{name} has no values")
    if np.isinf(series).any():
        raise StudyError(f"{name} is infinite on {np.isinf(series).idxmax():%F}")
    counts = series.groupby(level=0).nunique()
    if (counts > 1).any():
        raise StudyError(f"{name} has different values for {counts.idxmax()}")
    return series[~series.index.duplicated()]


def validate_stresses(stresses: Stresses) -> dict[str, pd.Series]:
    if not isinstance(stresses, pd.DataFrame | Mapping) or not len(stresses.keys()):
        raise StudyError("stresses must be a DataFrame or a dict of Series, with a column or more")
    series = {
        str(name): validate_series(column, f"stress {name!r}") for name, column in stresses.items()
    }
    if len(series) < len(stresses.keys()):
        raise StudyError(f"the names of the stresses must differ: {list(stresses.keys())}")
    return series


def find_utc_offset(series: Iterable[pd.Series]) -> float | None:
    """In hours, the standard time of the first of `series` that has a time zone."""
    for index in (one.index for one in series):
        if index.tz is not None:
            return (index.tz_localize(None) - index.tz_convert(None)).min() / pd.Timedelta(hours=1)
    return None


def align_heads(heads: pd.Series, utc_offset: float | None) -> tuple[pd.Series, str]:
    """The mean head of each day that has one, and a note."""
    heads, remarks = _convert_to_local_time(heads, utc_offset)
    daily = heads.groupby(heads.index.normalize().as_unit("s").rename("date")).mean()
    if len(daily) < len(heads):
        remarks.append("averaged by day")
    spacing = daily.index.diff().median() / DAY
    summary = f"Heads: {len(daily):,} days, typically {spacing:g} apart, none filled"
    return daily, "; ".join([summary, *remarks])


def align_stresses(
    stresses: Mapping[str, pd.Series],
    totals: Collection[str],
    pumping: Collection[str],
    utc_offset: float | None,
) -> tuple[pd.DataFrame, list[str]]:
    """A value of every stress on each day that all of them cover, and a note for each."""
    resampled, remarks = {}, {}
    for name, series in stresses.items():
        series, remarks[name] = _convert_to_local_time(series, utc_offset)
        resampled[name] = _resample_daily(series, name in totals, remarks[name])
    last_to_start = max(resampled, key=lambda name: resampled[name].index[0])
    first_to_end = min(resampled, key=lambda name: resampled[name].index[-1])
    start, end = resampled[last_to_start].index[0], resampled[first_to_end].index[-1]
    if start > end:
        raise StudyError(
            f"the stresses share no day: {first_to_end!r} ends on {end:%F}, and "
            f"{last_to_start!r} starts on {start:%F}"
        )
    days = pd.date_range(start, end, name="date", unit="s")
    daily = {
        name: _fill_gaps(series, days, name, name in totals, name in pumping, remarks[name])
        for name, series in resampled.items()
    }
    notes = [f"Stresses: {len(days):,} shared days, {start:%F} to {end:%F}"]
    notes += [f"  {name}: {'; '.join(remarks[name])}" for name in daily]
    return pd.DataFrame(daily, days), notes


def _convert_to_local_time(
    series: pd.Series, utc_offset: float | None
) -> tuple[pd.Series, list[str]]:
    """Drop the time zone. Only several values a day are shifted: a daily one keeps its date."""
    own_offset, local = find_utc_offset([series]), series.tz_localize(None)
    is_subdaily = local.index.normalize().duplicated().mean() >= 0.4
    if own_offset is None or utc_offset in (None, own_offset) or not is_subdaily:
        return local, []
    assert utc_offset is not None
    zones = [timezone(pd.Timedelta(hours=hours)) for hours in (own_offset, utc_offset)]
    local.index += pd.Timedelta(hours=utc_offset - own_offset)
    return local, [f"converted from {zones[0]} to {zones[1]}"]


def _resample_daily(series: pd.Series, is_total: bool, remarks: list[str]) -> pd.Series:
    """A value or NaN for each day from the first that `series` covers to the last."""
    groups = series.groupby(series.index.normalize().as_unit("s"))
    values, counts = groups.sum() if is_total else groups.mean(), groups.count()
    if counts.max() > 1:
        remarks.append(f"up to {counts.max()} values a day, {'summed' if is_total else 'averaged'}")
        # Compared with its neighbours, since the spacing may change within a series.
        usual_counts = counts.rolling(15, center=True, min_periods=1).median()
        if (is_partial := (counts < usual_counts / 2) & (usual_counts > 2)).any():
            values = values[~is_partial]
            remarks.append(f"days dropped for having under half their values: {is_partial.sum()}")

    days = values.index
    starts, ends = days.to_series(), days.to_series()
    gaps = pd.Series(days.diff() / DAY, days)
    usual_gaps = gaps.rolling(9, center=True, min_periods=1).median().fillna(1)
    is_spread = pd.Series(False, days)
    for period, label, shortest, longest in (("Y", "yearly", 350, 380), ("M", "monthly", 26, 35)):
        periods = days.to_period(period)
        is_alone = pd.Series(~periods.duplicated(keep=False), days)
        ends_pair = is_alone & is_alone.shift(fill_value=False) & gaps.between(shortest, longest)
        is_periodic = ends_pair | ends_pair.shift(-1, fill_value=False)
        is_periodic |= is_alone & usual_gaps.between(shortest, longest)
        starts = starts.mask(is_periodic, periods.start_time.as_unit("s"))
        ends = ends.mask(is_periodic, periods.end_time.normalize().as_unit("s"))
        is_spread |= is_periodic
        if is_periodic.any():
            verb = "divided among" if is_total else "held over"
            remarks.append(f"{is_periodic.sum():,} {label} values, each {verb} its period's days")
    # Any other value covers the interval that it ends, unless a value is missing before it.
    is_coarse = ~is_spread & (usual_gaps >= 2) & (gaps.shift(-1).fillna(gaps) >= 2)
    lengths = gaps.where(gaps <= 1.5 * usual_gaps, usual_gaps).round()
    starts = starts.mask(is_coarse, ends - (lengths - 1) * DAY)
    if is_coarse.any():
        verb = "divided among" if is_total else "held over"
        remarks.append(
            f"{is_coarse.sum():,} values several days apart, each {verb} the days up to it"
        )
    if not (is_spread | is_coarse).any() and counts.max() == 1:
        remarks.append("daily, by the date as written")

    day_counts = ((ends - starts) // DAY + 1).to_numpy()
    daily = (values / day_counts if is_total else values).set_axis(starts).repeat(day_counts)
    daily.index += pd.to_timedelta(daily.groupby(level=0).cumcount().to_numpy(), unit="D")
    return daily.groupby(level=0).first().asfreq("D")


def _fill_gaps(
    series: pd.Series,
    days: pd.DatetimeIndex,
    name: str,
    is_total: bool,
    is_pumping: bool,
    remarks: list[str],
) -> pd.Series:
    is_missing = series.isna()
    if not is_missing[days].any():
        remarks.append("no gaps")
        return series[days]
    if is_missing[days].mean() > MAX_FILLED_SHARE:
        raise StudyError(
            f"stress {name!r} has no value on {is_missing[days].sum():,} of {len(days):,} days, "
            f"first on {is_missing[days].idxmax():%F}, and at most a third can be filled. Write "
            "0 for days without rain or pumping, or leave the column out with --stress-columns."
        )
    gap_lengths = is_missing.groupby((~is_missing).cumsum()).transform("sum").where(is_missing, 0)
    # Rain on the days around a gap says little about the gap.
    max_length = np.inf if is_pumping else 0 if is_total else MAX_INTERPOLATED_DAYS
    monthly_means = series.groupby(series.index.month).transform("mean").fillna(series.mean())
    is_interpolated = is_missing & (gap_lengths <= max_length)
    methods = {"interpolated": is_interpolated}
    methods["set to the calendar month's mean"] = is_missing & ~is_interpolated
    for method, is_filled in methods.items():
        if count := is_filled[days].sum():
            remarks.append(f"missing days {method}: {count:,}")
    remarks.append(f"longest gap in days: {gap_lengths[days].max():,}")
    return series.interpolate().where(gap_lengths <= max_length, monthly_means)[days]
