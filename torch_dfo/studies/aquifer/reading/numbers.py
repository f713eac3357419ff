"""Reads columns of numbers, written with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from torch_dfo.studies.settings import StudyError

MISSING_WORDS = ("", "-", "--", "–", "—", ".", "?", "na", "n/a", "#n/a", "nan", "null", "none")
MISSING_CODES = (-999, -999.9, -999.99, -9999, -9999.9, -9999.99, -99999, -32767, -32768)
MIN_FILL_VALUE = 1e20  # NetCDF and raster software write this or more for "no data"
DECIMAL_AND_THOUSANDS = {"point": (".", ","), "comma": (",", ".")}


def is_missing(cells: pd.Series, markers: Sequence[str]) -> pd.Series:
    return cells.str.casefold().isin([*MISSING_WORDS, *map(str.casefold, markers)])


def looks_like_number(cells: pd.Series) -> pd.Series:
    return _parse(cells, "point").notna() | _parse(cells, "comma").notna()


def parse_numbers(
    cells: pd.DataFrame, decimal: str | None, markers: Sequence[str], separator: str
) -> pd.DataFrame:
    """The cells as floats, with NaN where a value is missing. The index is the line."""
    if decimal not in (None, *DECIMAL_AND_THOUSANDS):
        raise StudyError(f"--decimal must be point or comma, not {decimal!r}")
    text = cells.stack()
    text = text[~is_missing(text, markers)]
    readings = {mark: _parse(text, mark) for mark in DECIMAL_AND_THOUSANDS}
    mark = decimal or max(readings, key=lambda mark: readings[mark].count())
    values = readings[mark]

    if values.isna().any():
        line, column = values.isna().idxmax()
        raise StudyError(
            f"line {line}: {text[line, column]!r} in column {column!r} is not a number with a "
            f"decimal {mark}. Correct it, or name it in --missing if it stands for no value."
        )
    if not decimal and all(reading.notna().all() for reading in readings.values()):
        differs = readings["point"] != readings["comma"]
        # Between commas, a point can only be a decimal point.
        if differs.any() and (separator != "," or text.str.contains(",").any()):
            position = differs.idxmax()
            raise StudyError(
                f"line {position[0]}: {text[position]!r} could be "
                f"{readings['point'][position]:g} or {readings['comma'][position]:g}. "
                "Give --decimal point or --decimal comma."
            )
    codes = [*MISSING_CODES, *_parse(pd.Series(markers, dtype=str), "point").dropna()]
    return (
        values.mask(values.isin(codes) | (values.abs() >= MIN_FILL_VALUE))
        .unstack()
        .reindex_like(cells)
    )


def _parse(cells: pd.Series, mark: str) -> pd.Series:
    decimal, thousands = map(re.escape, DECIMAL_AND_THOUSANDS[mark])
    grouping = f"[{thousands}'’ \u00a0\u202f]"
    shape = rf"[-+]?(?=.?\d)([1-9]\d{{0,2}}({grouping}\d{{3}})+|\d*)({decimal}\d*)?([eE][-+]?\d+)?"
    indices, distinct = pd.factorize(cells)
    text = pd.Series(distinct, dtype=object).str.replace("−", "-")
    text = text.where(text.str.fullmatch(shape), "nan")
    plain = text.str.replace(grouping, "", regex=True).str.replace(",", ".")
    values = pd.to_numeric(plain, errors="coerce").astype(float)
    return pd.Series(values.where(np.isfinite(values)).to_numpy()[indices], cells.index)
