"""Splits a text file or a workbook into cells, indexed by line number."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from torch_dfo.studies.aquifer.options import FileOptions
from torch_dfo.studies.settings import StudyError

SEPARATORS = ("\t", ";", "|", ",", " ")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
COMMENT_PREFIX = re.compile(r"\s*#+(?=\s|$|[^\W\d]{2})")
# A field between spaces: quoted text, a date with its time, or a word with its unit in brackets.
SPACED_FIELD = re.compile(
    r'(?i)"[^"]+"|\bdat\w+\s+(time|tijd|zeit|uhrzeit)\b|\S+\s+\d\d?:\d\d\S*(\s[AP]M\b)?'
    r"|\S+(\s[(\[][^)\]]*[)\]])?"
)
DATA_ROW = r"\n[^\n]*\d[-/.]?\w+[-/.]?\d[^\n]*{separator}[^\n]*\d"


@dataclass(frozen=True)
class Grid:
    """The non-empty lines and columns of a file, as text."""

    cells: pd.DataFrame
    separator: str  # "," for a workbook, whose numbers also have a decimal point
    comment_lines: Sequence[int] = ()


def read_worksheets(path: Path) -> dict[str, Grid]:
    content = io.BytesIO(path.read_bytes())
    try:
        sheets = pd.read_excel(
            content, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except ModuleNotFoundError:
        raise
    except Exception as error:  # The engine's exception types are not part of pandas' interface.
        raise StudyError(f"cannot be read as a workbook ({error})") from error
    return {
        name: make_grid(dict(enumerate(sheet.map(str).to_numpy().tolist(), start=1)), ",")
        for name, sheet in sheets.items()
    }


def read_lines(path: Path, options: FileOptions) -> tuple[list[str], list[int]]:
    """The lines, with spaces in place of each comment's "#", and the comments' line numbers."""
    try:
        text = path.read_text(encoding=options.encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise StudyError(
            f"cannot be read as text ({error}). Save it as CSV in UTF-8, or give its "
            "--encoding, such as cp1252 or utf-16."
        ) from error
    lines, comment_lines = text.split("\n"), []
    for index, line in enumerate(lines):
        if prefix := COMMENT_PREFIX.match(line):
            lines[index] = " " * prefix.end() + line[prefix.end() :].replace('"', " ")
            comment_lines.append(index + 1)
    return lines, comment_lines


def split_lines(lines: list[str], separator: str) -> dict[int, list[str]]:
    if separator == " ":
        return {
            number: [field[0].strip('"') for field in SPACED_FIELD.finditer(line)]
            for number, line in enumerate(lines, start=1)
        }
    escaped = re.escape(separator)
    ditto_mark = re.compile(rf'(?<={escaped}) *" *(?=({escaped})*$)')
    # A quotation mark that is alone on its line and in the last cell opens no quoted text.
    lines = [ditto_mark.sub("", line) if line.count('"') == 1 else line for line in lines]
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, number = {}, 1
    try:
        for row in reader:
            has_line_break = reader.line_num > number or (row and row[-1].endswith("\n"))
            if has_line_break and re.search(DATA_ROW.format(separator=escaped), "".join(row)):
                raise csv.Error("it would include the following rows")
            rows[number], number = row, reader.line_num + 1
    except csv.Error as error:
        raise StudyError(f"line {number} has an unclosed quotation mark: {error}") from error
    return rows


def make_grid(
    rows: dict[int, list[str]], separator: str, comment_lines: Sequence[int] = ()
) -> Grid:
    columns = zip_longest(*rows.values(), fillvalue="")
    stripped = {
        index: [cell.strip().strip("'") for cell in column] for index, column in enumerate(columns)
    }
    cells = pd.DataFrame(stripped, index=list(rows), dtype=object)
    is_filled = cells != ""
    return Grid(cells.loc[is_filled.any(axis=1), is_filled.any()], separator, comment_lines)
