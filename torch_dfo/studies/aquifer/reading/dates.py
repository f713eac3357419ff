"""Reads a column of dates without ever guessing between day and month."""

import re

import pandas as pd

from torch_dfo.studies.settings import StudyError

# Dates and formats are compared with every separator turned into "-".
UNAMBIGUOUS = ("%Y-%m-%d", "%Y%m%d", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%d%b%Y")
MONTHLY = ("%Y-%m", "%m-%Y", "%b-%Y", "%B-%Y")
AMBIGUOUS = ("%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d", "%d-%b-%y")
DATE_SHAPE = (
    r"\d{1,4}-(\d{1,2}|[^\W\d]{3,9})-\d{1,4}|[^\W\d]{3,9}-\d{1,2}-\d{2,4}"
    r"|(18|19|20)\d\d[01]\d[0-3]\d|\d{1,2}[A-Za-z]{3}\d{4}"
)
MONTH_SHAPE = r"(18|19|20)\d\d[-/][01]?\d|([01]?\d[-/]|[A-Za-z]{3,9}[- ])(18|19|20)\d\d"
WEEKDAY = r"(?i)^((mon|tue|wed|thu|fri|sat|sun)[a-z]*|%a)\W+"
TIME_OF_DAY = (
    r"(?i)[T\s,]+(\d{1,2}(:\d\d){1,2}(\.\d+)?(\s*[A-Z]{1,4})*(\s*[-+]\d\d(:?\d\d)?)?|%[HI].*)$"
)
CLOCK = (
    r"(?i)(?<![\d:])(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)[.\d]*)?"
    r"\s*(?P<half_day>[AP]M)?"
    r"\s*(?:(?:UTC|GMT)(?=[-+]))?(?P<zone>Z|UTC|GMT|[-+][01]\d(?::?[0-5]\d)?)?"
)


def looks_like_date(cells: pd.Series, given_format: str | None) -> pd.Series:
    text = _simplify(cells)
    shaped = text.str.fullmatch(DATE_SHAPE) | cells.str.fullmatch(MONTH_SHAPE)
    return shaped | _parse(text, given_format).notna() if given_format else shaped


def parse_dates(cells: pd.Series, given_format: str | None, file: str) -> tuple[pd.Series, str]:
    """The day of each cell, and the one format that fits them all. The index is the line."""
    text = _simplify(cells)
    # A format given for all files must not stand in the way of those that leave no doubt.
    candidates = [given_format, *UNAMBIGUOUS] if given_format else [*UNAMBIGUOUS, *AMBIGUOUS]
    # Formats that fit none of the first rows need not be tried on all of them.
    formats = [form for form in (*candidates, *MONTHLY) if _parse(text.iloc[:50], form).count()]
    formats = formats or candidates[:1]
    readings = {form: _parse(text, form) for form in formats}
    fitting = [form for form, days in readings.items() if days.notna().all()]

    if not fitting:
        closest = max(readings, key=lambda form: readings[form].count())
        line = readings[closest].isna().idxmax()
        raise StudyError(
            f"line {line}: {cells[line]!r} is not a date of the form {closest}, and no other "
            f"form fits every line. Correct it, or give --date-format '{file}=FORMAT'."
        )
    days = readings[fitting[0]]
    if not given_format:
        _reject_ambiguous_dates(cells, {form: readings[form] for form in fitting}, file)
    _reject_partly_swapped_dates(cells, days)
    return days, fitting[0]


def parse_times(cells: pd.Series) -> tuple[pd.Series, pd.Timedelta | None]:
    """The time of day of each cell as written, and the lowest UTC offset, if any has one."""
    parts = cells.str.extract(CLOCK)
    hours, minutes, seconds = (
        pd.to_numeric(parts[name]).fillna(0) for name in ("hour", "minute", "second")
    )
    half_day = parts["half_day"].fillna("").str.upper()
    hours = hours.where(half_day == "", hours % 12 + 12 * (half_day == "PM"))
    # 24:00 ends the day that is written beside it.
    seconds = (3600 * hours + 60 * minutes + seconds).clip(upper=86_399)
    offsets = [
        pd.Timestamp(f"2000-01-01 00:00{zone.upper()}").utcoffset()
        for zone in parts["zone"].dropna().unique()
    ]
    return pd.to_timedelta(seconds, unit="s"), min(offsets, default=None)


def _simplify(cells: pd.Series) -> pd.Series:
    for pattern, replacement in ((WEEKDAY, ""), (TIME_OF_DAY, ""), (r"[-/.,\s]+", "-")):
        cells = cells.str.replace(pattern, replacement, regex=True)
    return cells.str.strip("-")


def _parse(text: pd.Series, form: str) -> pd.Series:
    try:
        simple_form = _simplify(pd.Series([form]))[0]
        days = pd.to_datetime(text, format=simple_form, errors="coerce")
    except (ValueError, re.error) as error:
        raise StudyError(f"--date-format {form!r} is not a format like %d/%m/%Y") from error
    if "%y" in form:
        # strptime reads the year 32 as 2032, but measurements lie in the past.
        days = days.mask(days > pd.Timestamp.now(), days - pd.DateOffset(years=100))
    return days


def _reject_ambiguous_dates(cells: pd.Series, readings: dict[str, pd.Series], file: str) -> None:
    (form, days), *others = readings.items()
    for other_form, other_days in others:
        if (differs := days != other_days).any():
            line = differs.idxmax()
            raise StudyError(
                f"line {line}: {cells[line]!r} could be {days[line]:%d %B %Y} or "
                f"{other_days[line]:%d %B %Y}, and no line settles it. Give "
                f"--date-format '{file}={form}' or --date-format '{file}={other_form}'."
            )


def _reject_partly_swapped_dates(cells: pd.Series, days: pd.Series) -> None:
    """A spreadsheet set to another country swaps day and month only where both are 12 or less."""

    def in_order(series: pd.Series) -> bool:
        return series.is_monotonic_increasing or series.is_monotonic_decreasing

    if in_order(days):
        return
    swapped = _parse(days.dt.strftime("%Y-%m-%d"), "%Y-%d-%m").fillna(days)
    if in_order(swapped):
        line = (swapped != days).idxmax()
        raise StudyError(
            f"line {line}: {cells[line]!r} reads as {days[line]:%d %B %Y}, yet the lines are in "
            f"order only if it is {swapped[line]:%d %B %Y}. Day and month seem to be swapped; "
            "check --date-format, or export the file again."
        )
