"""``torch-dfo aquifer fit``."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from torch_dfo.cli import file_options
from torch_dfo.cli.options import OutputDirectory, Seed, Strings, make_date_option, make_list_option
from torch_dfo.studies.aquifer.simulation import commands
from torch_dfo.studies.aquifer.simulation.data import FitOptions
from torch_dfo.studies.aquifer.simulation.metrics import Objective

Role = Annotated[
    str | None, Option(metavar="COLUMN", help="If its name does not show it, or none.")
]


def run_fit(
    context: Context,
    heads: Annotated[Path, Option(metavar="FILE", help="Heads of one well, at any spacing.")],
    stresses: file_options.StressFiles,
    pumping: Annotated[
        Strings, make_list_option("COLUMN", "Stresses of which more never raises the head.")
    ] = None,
    test_from: Annotated[
        datetime | None, make_date_option("Hold out the heads from this day on.")
    ] = None,
    objective: Annotated[
        Objective, Option(help="threshold counts the days on the wrong side of --threshold.")
    ] = Objective.RMSE,
    threshold: Annotated[
        float | None,
        Option(help="The drought level.  [default: the training heads' 20th percentile]"),
    ] = None,
    output_directory: OutputDirectory = Path("results/aquifer-fit"),
    seed: Seed = 0,
    head_column: Annotated[
        str | None,
        Option("--head-column", "--head-columns", metavar="NAME", help="If several hold numbers."),
    ] = None,
    stress_columns: Annotated[
        Strings, make_list_option("NAME", "The stresses, if not all columns.")
    ] = None,
    depth: Annotated[
        bool, Option("--depth", help="The heads are depths to water; negate them.")
    ] = False,
    precipitation: Role = None,
    evaporation: Role = None,
    temperature: Role = None,
    totals: Annotated[
        Strings, make_list_option("COLUMN", "Amounts per time step, such as m3 in a month.")
    ] = None,
    rates: Annotated[
        Strings, make_list_option("COLUMN", "Rates or states, such as mm/day.")
    ] = None,
    date_format: file_options.DateFormat = None,
    date_column: file_options.DateColumn = None,
    decimal: file_options.Decimal = None,
    repeated: file_options.Repeated = None,
    encoding: file_options.Encoding = None,
    sheet: file_options.Sheet = None,
    missing: file_options.Missing = None,
    keep_outliers: file_options.KeepOutliers = False,
) -> None:
    """Fit a model that simulates a well's heads from stresses alone."""
    head_columns = [head_column] if head_column else None
    files = file_options.build_input_files(context, [heads], stresses, head_columns, stress_columns)
    options = FitOptions(
        pumping=pumping or (),
        precipitation=precipitation,
        evaporation=evaporation,
        temperature=temperature,
        totals=totals or (),
        rates=rates or (),
        depth=depth,
        test_from=test_from,
        objective=objective,
        threshold=threshold,
        seed=seed,
    )
    commands.run_fit(files, options, output_directory)
