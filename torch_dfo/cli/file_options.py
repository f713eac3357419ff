"""The options with which every aquifer command reads its files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from torch_dfo.cli.options import Strings, make_list_option
from torch_dfo.studies.aquifer.options import InputFiles

StressFiles = Annotated[
    list[Path], make_list_option("FILE", "Rain, evaporation, temperature, pumping and the like.")
]
DateFormat = Annotated[Strings, make_list_option("[FILE=]FORMAT", "Such as %d/%m/%Y.")]
DateColumn = Annotated[Strings, make_list_option("[FILE=]NAME", "If several hold dates.")]
Decimal = Annotated[Strings, make_list_option("[FILE=]MARK", "point or comma.")]
Repeated = Annotated[
    Strings, make_list_option("[FILE=]RULE", "For several values a day: mean, sum, first or last.")
]
Encoding = Annotated[Strings, make_list_option("[FILE=]NAME", "If it is not UTF-8.")]
Sheet = Annotated[Strings, make_list_option("[FILE=]NAME", "If a workbook has several tables.")]
Missing = Annotated[Strings, make_list_option("TEXT", "Further markers of a missing value.")]
KeepOutliers = Annotated[
    bool, Option("--keep-outliers", help="Accept values and years that look mistyped.")
]

_PER_FILE_OPTIONS = ("date_format", "date_column", "decimal", "repeated", "encoding", "sheet")


def build_input_files(
    context: Context,
    head: Sequence[Path],
    inputs: Sequence[Path],
    head_columns: Strings = None,
    input_columns: Strings = None,
) -> InputFiles:
    """Combine the files with the command's options of the types above, read from `context`."""
    return InputFiles(
        head,
        inputs,
        head_columns or (),
        input_columns or (),
        missing=context.params["missing"] or (),
        per_file={name: context.params[name] for name in _PER_FILE_OPTIONS},
        keep_outliers=context.params["keep_outliers"],
    )
