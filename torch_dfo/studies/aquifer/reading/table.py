"""Finds the table in a file: its separator or worksheet, its header, its dates and its rows."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from torch_dfo.studies.aquifer.options import FileOptions, matches_column
from torch_dfo.studies.aquifer.reading import cells as cell_reader
from torch_dfo.studies.aquifer.reading.cells import Grid
from torch_dfo.studies.aquifer.reading.dates import looks_like_date
from torch_dfo.studies.aquifer.reading.fixed_width import align_fields
from torch_dfo.studies.aquifer.reading.numbers import looks_like_number
from torch_dfo.studies.settings import StudyError

DATE_HEADING = r"(?i)dat|time|day|tag|fecha|jour|month|yyyymmdd"
DATE_PART_HEADINGS = (
    r"(?i)year|yr|yyyy|jahr|jaar|año|année",
    r"(?i)month|mon?|mm|monat|maand|mes|mois",
    r"(?i)day|dy|dd|tag|dag|día|jour",
)
HOUR_HEADING = r"(?i)hour|hh|hr|uur|stunde"
# A unit, a date pattern, or a column format of USGS RDB such as 14n.
UNIT_CELL = (
    r"(?i)|-|[(\[].*[)\]]|\d+[sdn]|[ymd]{2,4}\W[ymd]{2,4}.*|date|(deg|°|º)\s?[cf]?|[ck%]"
    r"|([\d.]+ ?)?([mck]?m|ft|feet|in|inch|l|cfs|gpm|[hk]?pa|w|masl|met(er|re)s?)"
    r"\^?[23²³]?([/ ].*)?"
)
SAMPLE_ROW_COUNT = 400  # rows that decide which columns hold dates and times


@dataclass(frozen=True)
class RawTable:
    """The data rows of a file as text, indexed by line number."""

    dates: pd.Series  # with the time of day, if the file has it
    cells: pd.DataFrame  # every other column, under its name
    separator: str
    header_line: int  # 0 without a header
    skipped_line_count: int  # titles, units, totals and notes


def read_table(path: Path, options: FileOptions) -> RawTable:
    is_workbook = path.suffix.lower() in cell_reader.WORKBOOK_SUFFIXES
    try:
        table = (_read_workbook_table if is_workbook else _read_text_table)(path, options)
    except OSError as error:
        raise StudyError(f"cannot be read: {error.strerror}") from error
    if table is None:
        raise StudyError(
            "has no table of dates and values. It needs a column of dates, or columns named year, "
            "month and day. For unusual dates, give --date-format. If a spreadsheet wrote them as "
            "numbers, such as 37377, format the column as dates and save it again."
        )
    return table


def _read_workbook_table(path: Path, options: FileOptions) -> RawTable | None:
    grids = cell_reader.read_worksheets(path)
    if options.sheet:
        if options.sheet not in grids:
            raise StudyError(f"--sheet names {options.sheet!r}, but it has: {', '.join(grids)}")
        return _find_table(grids[options.sheet], options)
    tables = {name: table for name, grid in grids.items() if (table := _find_table(grid, options))}
    if len(tables) > 1:
        raise StudyError(f"has tables in sheets {', '.join(tables)}. Choose one with --sheet.")
    return next(iter(tables.values()), None)


def _read_text_table(path: Path, options: FileOptions) -> RawTable | None:
    """Split the file at the first separator under which it has dates."""
    lines, comment_lines = cell_reader.read_lines(path, options)
    for separator in cell_reader.SEPARATORS:
        if sum(separator in line for line in lines) < 2:
            continue
        rows = cell_reader.split_lines(lines, separator)
        table = _find_table(cell_reader.make_grid(rows, separator, comment_lines), options)
        if table and separator == " ":
            rows = align_fields(lines, table.header_line, table.dates.index.tolist())
            table = _find_table(cell_reader.make_grid(rows, separator), options)
        if table:
            return table
    return None


def _find_table(grid: Grid, options: FileOptions) -> RawTable | None:
    if len(grid.cells.columns) < 2:
        return None
    found = _find_date_column(grid, options) or _find_date_part_columns(grid.cells)
    if not found:
        return None
    header_line, date_columns = found
    body = grid.cells.loc[header_line + 1 :].drop(grid.comment_lines, errors="ignore")
    names = _get_column_names(grid.cells, header_line)
    parts = [body[column].str.removesuffix(".0") for column in date_columns]
    dates = parts[0].str.cat(parts[1:], sep="-") if parts[1:] else parts[0]
    values = body.drop(columns=date_columns)

    # A mistyped date beside a number is a data row too, so that it is reported and not skipped.
    is_data = looks_like_date(dates, options.date_format)
    has_number = values[~is_data].apply(looks_like_number).any(axis=1)
    is_data |= dates.str.contains(r"\d") & has_number.reindex(dates.index, fill_value=False)
    if not is_data.any():
        return None
    dates, values = dates[is_data], values[is_data]
    if header_line and grid.separator != " ":
        _reject_unnamed_values(values, grid.cells.loc[header_line], header_line)
    for column, cells in _sample_rows(values).items():
        is_hour = re.fullmatch(HOUR_HEADING, names[column]) and cells.str.isdigit().all()
        if is_hour or cells.str.match(r"\d\d?:\d\d").all():
            dates = dates + " " + values.pop(column) + (":00" if is_hour else "")
            break
    return RawTable(
        dates=dates.rename(", ".join(names[column] for column in date_columns)),
        cells=values.loc[:, (values != "").any() | values.columns.isin(_get_named(names))].rename(
            columns=names
        ),
        separator=grid.separator,
        header_line=header_line,
        skipped_line_count=len(grid.cells.index.difference([*grid.comment_lines, header_line]))
        - len(dates),
    )


def _get_named(names: dict[int, str]) -> list[int]:
    return [column for column, name in names.items() if name != f"column {column + 1}"]


def _sample_rows(cells: pd.DataFrame) -> pd.DataFrame:
    return cells.iloc[:: len(cells) // SAMPLE_ROW_COUNT + 1]


def _reject_unnamed_values(values: pd.DataFrame, header: pd.Series, header_line: int) -> None:
    unnamed = values.loc[:, values.columns > header.index[header != ""][-1]]
    has_number = unnamed.apply(looks_like_number).any(axis=1)
    if has_number.any():
        raise StudyError(
            f"line {has_number.idxmax()} has more values than line {header_line} has names. "
            "If its numbers hold commas, quote them or separate the columns by semicolons."
        )


def _find_date_column(grid: Grid, options: FileOptions) -> tuple[int, list[int]] | None:
    """The header's line, or 0 if there is none, and the column that holds the dates."""
    cells = grid.cells.drop(grid.comment_lines, errors="ignore")
    columns = []
    for column, sample in _sample_rows(cells).items():
        dates = sample[looks_like_date(sample, options.date_format)]
        if len(dates) > sample.str.contains(r"\d").sum() / 2 and dates.nunique() > 1:
            columns.append(column)
    if not columns:
        return None
    first_line = looks_like_date(cells[columns[0]], options.date_format).idxmax()
    header_line = _find_header_line(grid, columns[0], first_line)
    if len(columns) > 1:
        names = _get_column_names(grid.cells, header_line)
        offered = ", ".join(repr(names[column]) for column in columns)
        columns = [c for c in columns if matches_column(options.date_column or "", names[c])]
        if len(columns) != 1:
            raise StudyError(f"has dates in columns {offered}. Choose one with --date-column.")
    return header_line, columns


def _find_header_line(grid: Grid, date_column: int, first_data_line: int) -> int:
    """Of the lines above the data, the last that best names the columns, or 0."""
    above = grid.cells.loc[: first_data_line - 1]
    filled_shares = (grid.cells.loc[first_data_line:] != "").mean()
    filled_shares[date_column] = -1
    is_used = filled_shares >= filled_shares.max() / 2
    above = above[(above.loc[:, is_used] != "").any(axis=1)]
    if above.empty:
        return 0
    is_named = above.loc[:, is_used] != ""
    has_date_heading = above[date_column].str.contains(DATE_HEADING)
    is_units = above.drop(columns=date_column).apply(lambda cells: cells.str.fullmatch(UNIT_CELL))
    is_units = is_units.all(axis=1)
    is_comment = above.index.isin(grid.comment_lines)
    # KNMI's header is the last comment above the data.
    last_line = (~is_units)[::-1].idxmax()
    is_complete = is_named.loc[last_line].all() and has_date_heading[last_line]
    if last_line in grid.comment_lines and is_complete:
        return last_line
    is_text = is_named & ~above.loc[:, is_used].apply(looks_like_number)
    score = is_named.sum(axis=1) + has_date_heading + is_text.mean(axis=1) / 2
    # A row of units replaces no header directly above it that names as many columns.
    follows_header = is_named.sum(axis=1).diff().le(0) & above.index.diff().isin([1])
    score = score[~is_comment & ~(is_units & follows_header)]
    return score[::-1].idxmax() if len(score) else 0


def _find_date_part_columns(cells: pd.DataFrame) -> tuple[int, list[int]] | None:
    """The header's line, and the columns of year, month and, unless it is monthly, day."""
    top = cells.iloc[:SAMPLE_ROW_COUNT]
    parts = [
        top.apply(lambda column, heading=heading: column.str.fullmatch(heading))
        for heading in DATE_PART_HEADINGS
    ]
    is_header = parts[0].any(axis=1) & parts[1].any(axis=1)
    if not is_header.any():
        return None
    line = is_header.idxmax()
    # "mm" and "dd" can also be rain and wind, so the longer name is taken.
    headings = [top.loc[line, part.loc[line]] for part in parts]
    return line, [found.str.len().idxmax() for found in headings if len(found)]


def _get_column_names(cells: pd.DataFrame, header_line: int) -> dict[int, str]:
    """A unique name for each column."""
    header = cells.loc[header_line] if header_line else pd.Series("", index=cells.columns)
    header = header.str.split().str.join(" ")
    is_ambiguous = (header == "") | header.duplicated(keep=False)
    return {
        column: f"{name} column {column + 1}".strip() if is_ambiguous[column] else name
        for column, name in header.items()
    }
