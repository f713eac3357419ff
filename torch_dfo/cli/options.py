"""Option types that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

Optimizers = Annotated[
    list[str] | None, Option(metavar="NAME...", help="The optimizers to compare.")
]
Iterations = Annotated[
    int | None, Option(min=1, help="Steps for each optimizer, in place of its own budget.")
]
Seconds = Annotated[
    float | None, Option(help="Training time for each optimizer, in place of its own budget.")
]
Seed = Annotated[
    int, Option(min=0, max=2**32 - 1, help="Seed of the starting weights and the optimizers.")
]
Device = Annotated[str, Option(help="Where to train, such as cpu or cuda.")]
OutputDirectory = Annotated[
    Path, Option("--out", metavar="DIR", help="Directory for the results and the plots.")
]


Strings = list[str] | None


def make_list_option(metavar: str, text: str) -> Any:
    return Option(metavar=f"{metavar}...", help=text)


def make_date_option(text: str) -> Any:
    return Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help=text)
