"""Rejects cells that parse but cannot be meant: split decimals, placeholders and mistyped years."""

import re
from itertools import pairwise

import numpy as np
import pandas as pd

from torch_dfo.studies.aquifer.reading.numbers import looks_like_number
from torch_dfo.studies.settings import StudyError

REMARK_HEADING = r"(?i)(remark|comment|note|bemerkung|opmerking|observacion)(s|en|es)?"
# Values that loggers and databases write for "no data", but that could also be measured.
PLACEHOLDERS = (32767, 65535, *(10**n - d for n in range(2, 9) for d in (1, 0.1, 0.01, 0.001)))
MAX_SUSPECT_DISTANCE = 3  # from the other values, in multiples of their range
MAX_HEAD_DISTANCE = 30  # from the median, in multiples of the range of the central 80%
MIN_ROW_COUNT = 10  # for statistics on a column
MAX_MISTYPED_ROW_COUNT = 31
DAYS_PER_YEAR = 365.25
_OVERRIDE = "If it is right, give --keep-outliers."


def reject_split_decimals(cells: pd.DataFrame) -> None:
    """In a comma-separated file, 374,76 moves 76 into the next column, at last into a text one."""
    is_integer = cells.apply(lambda column: column.str.fullmatch(r"[-+]?\d+"))
    is_pair = is_integer & is_integer.shift(-1, axis=1, fill_value=False)
    is_pair = is_pair.loc[:, is_pair.any()]
    if is_pair.empty:
        return
    has_points = cells[is_pair.columns].apply(lambda column: column.str.contains(".", regex=False))
    is_unusual_pair = is_pair & (has_points.sum() > (cells[is_pair.columns] != "").sum() / 2)
    for index, (name, column) in enumerate(cells.items()):
        is_number = looks_like_number(column)
        if re.fullmatch(REMARK_HEADING, name):
            pairs = is_pair
        elif is_number.sum() <= max(1, (column != "").sum() / 2):
            pairs = is_unusual_pair & (has_points.sum() >= len(cells) - is_number.sum() * 2)
        else:
            continue
        pairs = pairs.loc[is_number, pairs.columns.isin(cells.columns[:index])].stack()
        if pairs.any():
            line, first = pairs.idxmax()
            text = ",".join(cells.loc[line, first:].iloc[:2])
            raise StudyError(
                f"line {line}: {text!r} seems to be one number with a decimal comma, which moves "
                f"a value into column {name!r}. Quote such numbers, or separate the columns by "
                "semicolons. If they are two values, give --decimal point."
            )


def reject_outliers(values: pd.Series, is_head: bool) -> None:
    """Reject a placeholder, or a head far from the median, if no other value comes near it."""
    values = values.dropna()
    if values.empty:
        return
    is_suspect = values.abs().isin(PLACEHOLDERS)
    low, median, high = values.quantile([0.1, 0.5, 0.9], interpolation="nearest")
    if is_head and len(values) >= MIN_ROW_COUNT and high > low:
        is_suspect |= (values - median).abs() > MAX_HEAD_DISTANCE * (high - low)
    low, high = values[~is_suspect].min(), values[~is_suspect].max()
    distance = np.maximum(values - high, low - values)
    is_outlier = is_suspect & (distance > MAX_SUSPECT_DISTANCE * (high - low)) & (high > low)
    if is_outlier.any():
        line = is_outlier.idxmax()
        raise StudyError(
            f"line {line}: {values[line]:.10g} in column {values.name!r} is far from the other "
            f"values, which are between {low:g} and {high:g}. Correct it, or give "
            f"--missing={values[line]:.10g} if it stands for no value. {_OVERRIDE}"
        )


def reject_mistyped_years(days: pd.Series) -> None:
    """Reject a few rows that lie whole years from their neighbours, or far from all other rows."""
    days = days[days != days.shift()]
    for ordered, is_sorted in ((days, False), (days.sort_values(), True)):
        numbers = (ordered - ordered.min()).dt.days.to_numpy()
        steps = np.diff(numbers)
        usual_step = np.median(steps) if len(steps) else np.inf
        if abs(usual_step) > DAYS_PER_YEAR / 4 or np.median(abs(steps)) > DAYS_PER_YEAR / 4:
            continue
        # Each block of rows lies between two steps of most of a year, or more.
        edges = [0, *(np.flatnonzero(abs(steps) > 0.75 * DAYS_PER_YEAR) + 1), len(numbers)]
        for start, end in sorted(pairwise(edges), key=lambda block: block[1] - block[0]):
            if end - start > min(MAX_MISTYPED_ROW_COUNT, len(numbers) / 3):
                continue
            is_inner = start > 0 and end < len(numbers)
            step = steps[start - 1] if start else steps[end - 1]
            if is_sorted:
                rest = np.delete(numbers, slice(start, end))
                is_mistyped = not is_inner and step > max(np.ptp(rest), 5 * DAYS_PER_YEAR)
            elif is_inner:
                gap = abs(numbers[end] - numbers[start - 1])
                is_mistyped = gap < abs(step) / 2 and _get_year_remainder(step) <= gap + 1
            else:
                is_mistyped = _get_year_remainder(step - usual_step) <= abs(usual_step) / 2 + 1
            if is_mistyped:
                line, neighbour = ordered.index[[start, start - 1 if start else end]]
                raise StudyError(
                    f"line {line}: the year of {days[line]:%F} seems mistyped, since line "
                    f"{neighbour} has {days[neighbour]:%F}. Correct it. {_OVERRIDE}"
                )


def _get_year_remainder(day_count: float) -> float:
    return abs(day_count - round(day_count / DAYS_PER_YEAR) * DAYS_PER_YEAR)
