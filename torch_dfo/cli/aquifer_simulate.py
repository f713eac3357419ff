"""``torch-dfo aquifer simulate``."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from torch_dfo.cli import file_options
from torch_dfo.cli.options import OutputDirectory, Strings, make_list_option
from torch_dfo.studies.aquifer.options import split_entry
from torch_dfo.studies.aquifer.simulation import commands
from torch_dfo.studies.settings import StudyError


def run_simulation(
    context: Context,
    model: Annotated[Path, Option(metavar="FILE", help="The model.pt that fit wrote.")],
    stresses: file_options.StressFiles,
    scale: Annotated[
        Strings, make_list_option("COLUMN=FACTOR", "Multiply a stress, such as Well=2.")
    ] = None,
    output_directory: OutputDirectory = Path("results/aquifer-simulate"),
    date_format: file_options.DateFormat = None,
    date_column: file_options.DateColumn = None,
    decimal: file_options.Decimal = None,
    repeated: file_options.Repeated = None,
    encoding: file_options.Encoding = None,
    sheet: file_options.Sheet = None,
    missing: file_options.Missing = None,
    keep_outliers: file_options.KeepOutliers = False,
) -> None:
    """Run a fitted model on other stresses, or on scaled ones."""
    files = file_options.build_input_files(context, [], stresses)
    commands.run_simulation(model, files, _parse_factors(scale or []), output_directory)


def _parse_factors(entries: list[str]) -> dict[str, float]:
    factors: dict[str, float] = {}
    for entry in entries:
        column, factor = split_entry(entry)
        if column in factors:
            raise StudyError(f"--scale names {column!r} twice")
        try:
            factors[column] = float(factor if column else "")
        except ValueError:
            raise StudyError(
                f"--scale takes COLUMN=FACTOR, such as Well=1.5, not {entry!r}"
            ) from None
    return factors
