"""Reads the chosen columns of several files, each as a series with the file's own time stamps."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timezone
from pathlib import Path

import pandas as pd

from torch_dfo.studies.aquifer.options import FileOptions, InputFiles, matches_column, split_entry
from torch_dfo.studies.aquifer.reading import plausibility
from torch_dfo.studies.aquifer.reading.dates import parse_dates, parse_times
from torch_dfo.studies.aquifer.reading.numbers import is_missing, looks_like_number, parse_numbers
from torch_dfo.studies.aquifer.reading.table import RawTable, read_table
from torch_dfo.studies.settings import StudyError

METADATA_HEADING = (
    r"(?i)year|month|day|jd|doy|hour|id|index|row|n[or]\.?|#|unnamed: 0|flag|quality|.*_cd"
)
REPEATED_RULES = ("mean", "sum", "first", "last")
ColumnKey = tuple[Path, str]


@dataclass(frozen=True)
class FileColumns:
    """Series by file and column name, with NaN where a value is missing."""

    heads: dict[ColumnKey, pd.Series]
    inputs: dict[ColumnKey, pd.Series]
    notes: list[str]

    def get_labels(self) -> dict[ColumnKey, str]:
        """For each column, the shortest of NAME, STEM:NAME and PATH:NAME that no other has."""
        forms = {
            (path, name): (name, f"{path.stem}:{name}", f"{path}:{name}")
            for path, name in (*self.heads, *self.inputs)
        }
        counts = Counter(form for options in forms.values() for form in set(options))
        return {key: next(form for form in forms[key] if counts[form] == 1) for key in forms}


def read_columns(
    files: InputFiles, *, keep_times: bool, input_flag: str = "--input-columns"
) -> FileColumns:
    """Read all `files`. Without `keep_times`, each series has at most one value a day."""
    notes: list[str] = []
    tables: dict[Path, RawTable] = {}
    heads: dict[ColumnKey, pd.Series] = {}
    inputs: dict[ColumnKey, pd.Series] = {}
    for series, paths, requested, flag in (
        (heads, files.head, files.head_columns, "--head-columns"),
        (inputs, files.inputs, files.input_columns, input_flag),
    ):
        are_heads = series is heads
        offered: list[str] = []
        for path in dict.fromkeys(paths):
            options = files.get_options(path)
            try:
                table = tables[path] = tables.get(path) or read_table(path, options)
                labels = {column: f"{path.stem}:{column}" for column in table.cells}
                columns = [
                    column
                    for column, label in labels.items()
                    if any(matches_column(name, label) for name in requested)
                ] or _find_measured_columns(table, options, flag, are_heads)
                values, remarks = _parse_rows(table, columns, options, path, are_heads, keep_times)
            except StudyError as error:
                raise StudyError(f"{path}: {error}") from error
            offered += labels.values()
            series |= {(path, column): values[column] for column in columns}
            notes.append(f"{path}: {'heads' if are_heads else 'inputs'} from {', '.join(columns)}")
            notes += [f"  {remark}" for remark in remarks]
        for name in requested:
            if not any(matches_column(name, label) for label in offered):
                raise StudyError(
                    f"{flag} names {name!r}, but the columns are: {', '.join(offered) or 'none'}"
                )
    _check_date_columns(files, tables)
    for (path, name), candidate in list(inputs.items()):
        # The day's own head among the inputs would give the model its target.
        if any(_is_same_series(candidate, head) for head in heads.values()):
            notes.append(f"{path}: {name} is a head to predict, so it is not an input.")
            del inputs[path, name]
    return FileColumns(heads, inputs, notes)


def _check_date_columns(files: InputFiles, tables: dict[Path, RawTable]) -> None:
    for file, name in map(split_entry, files.per_file.get("date_column") or ()):
        used = [str(tables[path].dates.name) for path in files.find_paths(file)]
        if not any(matches_column(name, part) for names in used for part in names.split(", ")):
            raise StudyError(
                f"--date-column names {name!r}, but the dates are in: {', '.join(used) or 'none'}"
            )


def _find_measured_columns(
    table: RawTable, options: FileOptions, flag: str, require_one: bool
) -> list[str]:
    """The columns of numbers, except station numbers, row numbers, flags and parts of the date."""
    columns = []
    for name, cells in table.cells.items():
        cells = cells[~is_missing(cells, options.missing)]
        numbers = cells[looks_like_number(cells)]
        is_metadata = re.fullmatch(METADATA_HEADING, name)
        is_remark = re.fullmatch(plausibility.REMARK_HEADING, name)
        is_row_number = name == "column 1" and numbers.str.isdigit().all()
        is_measured = len(numbers) > len(cells) / 2 and numbers.nunique() > 1
        if is_measured and not (is_metadata or is_remark or is_row_number):
            columns.append(name)
    if not columns:
        raise StudyError(
            f"has no column of numbers that vary; its columns are: {', '.join(table.cells)}. "
            f"Name the one to use in {flag}."
        )
    if require_one and len(columns) > 1:
        raise StudyError(f"has numbers in {', '.join(columns)}. Name the heads in {flag}.")
    return columns


def _parse_rows(
    table: RawTable,
    columns: Sequence[str],
    options: FileOptions,
    path: Path,
    are_heads: bool,
    keep_times: bool,
) -> tuple[pd.DataFrame, list[str]]:
    days, date_format = parse_dates(table.dates, options.date_format, path.name)
    times, utc_offset = parse_times(table.dates)
    if table.separator == "," and not options.decimal:
        plausibility.reject_split_decimals(table.cells)
    values = parse_numbers(table.cells[columns], options.decimal, options.missing, table.separator)
    if not options.keep_outliers:
        plausibility.reject_mistyped_years(days)
        for _, column in values.items():
            plausibility.reject_outliers(column, are_heads)
    if keep_times:
        times += _separate_repeated_hour(days, times, pd.concat([table.dates, values], axis=1))
    merged = _merge_rows(values, days, times, options.repeated, path.name, keep_times)
    if keep_times and utc_offset is not None:
        merged = merged.tz_localize(timezone(utc_offset))

    first, last = days.min(), days.max()
    remarks = [f"dates from {table.dates.name} as {date_format}, {first:%F} to {last:%F}"]
    counts = {
        "days without a row": 0 if keep_times else (last - first).days + 1 - len(merged),
        f"{'rows' if keep_times else 'days'} with a missing value": merged.isna().any(axis=1).sum(),
        "rows merged with another of the same day": len(values) - len(merged),
        "lines skipped for having no date": table.skipped_line_count,
    }
    remarks += [f"{what}: {count:,}" for what, count in counts.items() if count]
    if unused := [column for column in table.cells if column not in columns]:
        remarks.append(f"columns not used: {', '.join(unused)}")
    return merged, remarks


def _separate_repeated_hour(days: pd.Series, times: pd.Series, rows: pd.DataFrame) -> pd.Series:
    """One second for each row of the hour that repeats when daylight saving time ends, else 0."""
    hours = times // pd.Timedelta(hours=1)
    is_repeated = (days + times).duplicated() & ~rows.duplicated()
    is_repeated &= hours.where(is_repeated).groupby(days).transform("nunique") == 1
    is_repeated &= hours.groupby(days).transform("nunique") == 24
    return pd.to_timedelta((is_repeated & hours.isin([0, 1, 2, 3, 23])).astype(int), unit="s")


def _merge_rows(
    values: pd.DataFrame,
    days: pd.Series,
    times: pd.Series,
    rule: str | None,
    file: str,
    keep_times: bool,
) -> pd.DataFrame:
    """One row a day or, with `keep_times` and no `rule`, one for each time stamp."""
    if rule not in (None, *REPEATED_RULES):
        raise StudyError(f"--repeated must be one of {', '.join(REPEATED_RULES)}, not {rule!r}")
    stamps = (days + times).sort_values(kind="stable")
    keys = stamps if keep_times and not rule else days
    groups = values.loc[stamps.index].groupby(keys.rename("date"))
    if rule is None:
        has_conflict = (groups.nunique() > 1).any(axis=1)
        if has_conflict.any():
            key = has_conflict.idxmax()
            first, second = sorted(keys.index[keys == key])[:2]
            raise StudyError(
                f"lines {first} and {second} both give values for {key:%F}. Say how to combine "
                f"them with --repeated '{file}=RULE', where RULE is one of "
                f"{', '.join(REPEATED_RULES)}."
            )
    return groups.agg(rule or "first").where(groups.count() > 0)


def _is_same_series(one: pd.Series, other: pd.Series) -> bool:
    difference = (one.tz_localize(None) - other.tz_localize(None)).dropna()
    return len(difference) > 0 and not difference.any()
