"""``torch-dfo mnist``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torch_dfo.cli.options import Device, Iterations, Optimizers, OutputDirectory, Seconds, Seed
from torch_dfo.studies.mnist import study as mnist_study
from torch_dfo.studies.mnist.data import Dataset
from torch_dfo.studies.settings import Settings


def run_mnist(
    optimizers: Optimizers = None,
    iterations: Iterations = None,
    seconds: Seconds = None,
    seed: Seed = 0,
    device: Device = "cpu",
    output_directory: OutputDirectory = Path("results/mnist"),
    target: Annotated[
        float, Option(min=0, max=1, help="Training accuracy at which a run stops.")
    ] = 0.95,
    dataset: Annotated[
        Dataset, Option(help="The paper's 5000 digits, or a full set from torchvision.")
    ] = Dataset.PAPER,
    data_dir: Annotated[
        Path, Option(metavar="DIR", help="Directory of torchvision's full data sets.")
    ] = Path("data"),
    noise: Annotated[
        bool, Option("--noise", help="Also compare the nets on noisy pixels and wrong labels.")
    ] = False,
    wrong_labels: Annotated[
        float, Option(min=0, max=1, help="Fraction of training labels that --noise corrupts.")
    ] = 0.3,
) -> None:
    """Train the AWDO paper's 400-25-10 net on handwritten digits.

    Runs sgd, lbfgs, cg, mrw, awdo and es; wdo and hybrid run when named.
    """
    settings = Settings(output_directory, optimizers or [], iterations, seconds, seed, device)
    mnist_study.run_study(settings, dataset, data_dir, target, wrong_labels if noise else None)
