"""The ``torch-dfo`` command: one subcommand for each study."""

import typer

from torch_dfo.cli.aquifer import run_aquifer
from torch_dfo.cli.aquifer_fit import run_fit
from torch_dfo.cli.aquifer_simulate import run_simulation
from torch_dfo.cli.control import run_control
from torch_dfo.cli.mnist import run_mnist
from torch_dfo.cli.parsing import StudyCommand, StudyGroup

app = typer.Typer(
    cls=StudyGroup,
    help="Experiments that train PyTorch models with and without gradients.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("mnist", cls=StudyCommand)(run_mnist)
app.command("control", cls=StudyCommand)(run_control)

aquifer_app = typer.Typer(cls=StudyGroup, rich_markup_mode=None)
aquifer_app.callback(invoke_without_command=True)(run_aquifer)
aquifer_app.command("fit", cls=StudyCommand)(run_fit)
aquifer_app.command("simulate", cls=StudyCommand)(run_simulation)
app.add_typer(aquifer_app, name="aquifer")
