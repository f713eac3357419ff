"""``torch-dfo aquifer``."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from torch_dfo.cli import file_options
from torch_dfo.cli.options import (
    Device,
    Iterations,
    Optimizers,
    OutputDirectory,
    Seconds,
    Seed,
    Strings,
    make_date_option,
    make_list_option,
)
from torch_dfo.studies.aquifer import study as aquifer_study
from torch_dfo.studies.aquifer.samples import ExperimentConfig
from torch_dfo.studies.settings import Settings


def run_aquifer(
    context: Context,
    head: Annotated[list[Path] | None, make_list_option("FILE", "Heads to predict.")] = None,
    inputs: Annotated[
        list[Path] | None, make_list_option("FILE", "Rain, pumping and the like.")
    ] = None,
    head_columns: Annotated[
        Strings, make_list_option("NAME", "Columns that hold the heads.")
    ] = None,
    input_columns: Annotated[
        Strings, make_list_option("NAME", "Input columns, if not all.")
    ] = None,
    lags: Annotated[
        Strings,
        make_list_option("[COLUMN=]DAYS", "Days of an input that the net sees.  [default: 3]"),
    ] = None,
    head_lags: Annotated[int, Option(min=1, help="Earlier heads that the net sees.")] = 2,
    day_number: Annotated[
        bool, Option("--day-number", help="Add the day of the year to the inputs.")
    ] = False,
    hidden: Annotated[
        list[int] | None, Option(min=1, metavar="SIZE...", help="Hidden layers.  [default: 40 40]")
    ] = None,
    start: Annotated[datetime | None, make_date_option("First day to predict.")] = None,
    end: Annotated[datetime | None, make_date_option("Last day to predict.")] = None,
    train_share: Annotated[
        float, Option(min=0, max=1, help="Share of the days, from the first on, to train on.")
    ] = 0.75,
    optimizers: Optimizers = None,
    iterations: Iterations = None,
    seconds: Seconds = None,
    seed: Seed = 0,
    device: Device = "cpu",
    output_directory: OutputDirectory = Path("results/aquifer"),
    date_format: file_options.DateFormat = None,
    date_column: file_options.DateColumn = None,
    decimal: file_options.Decimal = None,
    repeated: file_options.Repeated = None,
    encoding: file_options.Encoding = None,
    sheet: file_options.Sheet = None,
    missing: file_options.Missing = None,
    keep_outliers: file_options.KeepOutliers = False,
) -> None:
    """Groundwater heads: fit and simulate, or the random-walk paper's experiment.

    Without a subcommand, it predicts the daily change of head as that paper does, by default on a
    synthetic karst aquifer. Runs sgd (backpropagation), cg, lbfgs, mrw, awdo, es and hybrid; wdo
    runs when named.
    """
    if context.invoked_subcommand:
        return
    aquifer_study.run(
        Settings(output_directory, optimizers or [], iterations, seconds, seed, device),
        file_options.build_input_files(
            context, head or [], inputs or [], head_columns, input_columns
        ),
        ExperimentConfig(
            hidden or ExperimentConfig.hidden,
            lags or [],
            head_lags,
            day_number,
            start,
            end,
            train_share,
        ),
    )
