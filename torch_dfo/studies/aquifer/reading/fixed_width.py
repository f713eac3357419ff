"""Assigns the fields of a space-separated table to columns, where a blank cell leaves no field."""

import re
from collections.abc import Sequence

import numpy as np

from torch_dfo.studies.aquifer.reading.cells import SPACED_FIELD
from torch_dfo.studies.settings import StudyError

Span = tuple[int, int]


def align_fields(
    lines: list[str], header_line: int, data_lines: Sequence[int]
) -> dict[int, list[str]]:
    """The cells of the header and the data, by position if the columns are aligned."""
    fields = {number: list(SPACED_FIELD.finditer(lines[number - 1])) for number in data_lines}
    spans = _find_column_spans(list(fields.values()))
    rows = {number: _assign_fields(row, spans) for number, row in fields.items()}
    is_aligned = not any(re.search(r"\d\n[-+.]?\d", cell) for row in rows.values() for cell in row)
    if not is_aligned:
        rows = {number: [field[0] for field in row] for number, row in fields.items()}
        _reject_short_rows(rows)
    if header_line:
        column_count = max(map(len, rows.values()))
        is_padded = is_aligned and any("  " in lines[number - 1].strip() for number in data_lines)
        names = _split_header(lines[header_line - 1], column_count, spans if is_padded else None)
        if names is None:
            raise StudyError(
                f"line {header_line} has more names than the rows have values. Quote names that "
                "contain spaces, or separate the columns by commas or tabs."
            )
        rows = {header_line: names} | rows
    return {number: [cell.strip('"') for cell in row] for number, row in rows.items()}


def _find_column_spans(rows: list[list[re.Match[str]]]) -> list[Span]:
    """The ranges of character positions that a field covers in any row."""
    is_covered = np.zeros(max(row[-1].end() for row in rows) + 1, dtype=int)
    for start, end in {field.span() for row in rows for field in row}:
        is_covered[start:end] = 1
    edges = np.flatnonzero(np.diff(is_covered, prepend=0)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _assign_fields(fields: list[re.Match[str]], spans: list[Span]) -> list[str]:
    """For each span, the fields that overlap it, joined by line feeds."""
    return [
        "\n".join(field[0] for field in fields if field.start() < end and field.end() > start)
        for start, end in spans
    ]


def _reject_short_rows(rows: dict[int, list[str]]) -> None:
    """In an unaligned table, a row with too few values does not show which one is missing."""

    def count_through_last_number(row: list[str]) -> int:
        is_text = [cell[0].isalpha() and len(cell) > 1 for cell in row] + [True]
        first_number = is_text.index(False)
        return is_text.index(True, first_number)

    expected = max(map(count_through_last_number, rows.values()))
    for number, row in rows.items():
        if 1 < len(row) < expected:
            raise StudyError(
                f"line {number} has {len(row)} fields where others have {expected}, and the "
                "columns are not aligned. Write NA for a missing value."
            )


def _split_header(line: str, column_count: int, spans: list[Span] | None) -> list[str] | None:
    fields = list(SPACED_FIELD.finditer(line))
    words = [field[0] for field in fields]
    for names in (words, re.split(r"\s{2,}", line.strip())):
        if len(names) == column_count:
            return names
    if spans:
        return _assign_fields(fields, spans)
    if len(words) < column_count:
        return words
    return [words[0], " ".join(words[1:])] if column_count == 2 else None
