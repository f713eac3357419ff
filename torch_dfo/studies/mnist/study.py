"""Runs the MNIST study and reports it."""

from pathlib import Path

import torch

from torch_dfo.studies import output, plots, storage, training
from torch_dfo.studies.methods import Method, index_by_name
from torch_dfo.studies.mnist import data, figures, noise
from torch_dfo.studies.mnist.data import Dataset, Examples
from torch_dfo.studies.mnist.problem import create_problem
from torch_dfo.studies.settings import Settings
from torch_dfo.studies.training import Metrics, Run

METHODS = index_by_name(
    Method("SGD", 5_000, {"lr": 2.0}),  # the fastest to 95% of six rates from 1 to 4
    Method("LBFGS", 500),
    Method("CG", 500),
    Method("MRW", 100, {"weights_per_step": 1024}),  # ten sweeps over the weights
    Method("WDO", 10_000),
    Method("AWDO", 10_000),
    Method("ES", 5_000),
    Method("Hybrid", 50),
)
DEFAULT_METHODS = ("sgd", "lbfgs", "cg", "mrw", "awdo", "es")
OUTPUT_FILES = (
    storage.RESULTS_FILE,
    *(f"{name}{suffix}.pt" for name in METHODS for suffix in ("", "-wrong-labels")),
    *(f"{name}.png" for name in ("samples", "hidden-weights", "cost", "noise")),
)
PAPER_ITERATIONS_TO_95_PERCENT = {"gradient descent": 50, "AWDO": 10_000}


def run_study(
    settings: Settings,
    dataset: Dataset = Dataset.PAPER,
    data_directory: Path = Path("data"),
    target: float = 0.95,
    corrupted_fraction: float | None = None,
) -> None:
    """Compare the methods. A `corrupted_fraction` of labels adds the noise experiment."""
    methods = {name: METHODS[name] for name in settings.select_optimizers(METHODS, DEFAULT_METHODS)}
    train, test = _load_splits(
        dataset, data_directory, settings.device, needs_test=corrupted_fraction is not None
    )
    title = f"{len(train.labels):,} training images ({dataset}), seed {settings.seed}"
    directory = settings.output_directory
    runs: dict[str, Run] = {}
    results: Metrics = {
        "dataset": dataset,
        "train_images": len(train.labels),
        "test_images": len(test.labels) if test else 0,
        "target": target,
        "runs": {},
    }

    def save_run(name: str, run: Run) -> None:
        runs[name], results["runs"][name] = run, run.get_metrics()
        _save_weights(run, directory / f"{name}.pt")
        storage.write_results(settings, results)

    with storage.open_output_directory(directory, OUTPUT_FILES):
        output.print_message(
            f"{title}. A run stops at {target:.1%} training accuracy or at its budget."
        )
        problem = create_problem(train, test, settings.seed, target)
        try:
            training.compare_methods(problem, methods, settings, save_run)
        finally:
            if runs:
                figures.plot_samples(train, directory / "samples.png")
                figures.plot_hidden_weights(runs, directory / "hidden-weights.png")
                loss_name = "Cost on the training set"
                plots.plot_convergence(runs, loss_name, title, directory / "cost.png")
                _print_runs(runs, title, has_test=test is not None)
        if test and corrupted_fraction is not None:
            _run_noise_experiment(runs, results, train, test, corrupted_fraction, settings)


def _run_noise_experiment(
    runs: dict[str, Run],
    results: Metrics,
    train: Examples,
    test: Examples,
    corrupted_fraction: float,
    settings: Settings,
) -> None:
    pixel_accuracies = noise.compute_noisy_accuracies(runs, test, settings.seed)
    noise_results = noise.NoiseResults(pixel_accuracies, corrupted_fraction, retrained={})

    def save_run(name: str, run: Run) -> None:
        noise_results.retrained[name] = run
        _save_weights(run, settings.output_directory / f"{name}-wrong-labels.pt")
        storage.write_results(settings, results | {"noise": noise_results.get_metrics()})

    output.print_message(f"\nTraining again with {corrupted_fraction:.0%} wrong labels.")
    try:
        noise.retrain_on_wrong_labels(runs, train, test, corrupted_fraction, settings, save_run)
    finally:
        figures.plot_noise(runs, noise_results, settings.output_directory / "noise.png")
        _print_noise(runs, noise_results)


def _save_weights(run: Run, path: Path) -> None:
    with storage.write_atomically(path) as file:
        torch.save({name: tensor.cpu() for name, tensor in run.model.state_dict().items()}, file)


def _load_splits(
    dataset: Dataset, data_directory: Path, device: str, needs_test: bool
) -> tuple[Examples, Examples | None]:
    if dataset != Dataset.PAPER:
        return (
            data.load_full_set(dataset, data_directory, train=True).to(device),
            data.load_full_set(dataset, data_directory, train=False).to(device),
        )
    digits = data.load_paper_digits().to(device)
    return data.split_test_set(digits) if needs_test else (digits, None)


def _print_runs(runs: dict[str, Run], title: str, has_test: bool) -> None:
    accuracies = {"train_accuracy": "Accuracy"} | ({"test_accuracy": "Test"} if has_test else {})
    rows = [
        [
            run.method.name,
            f"{run.iterations:,}",
            f"{run.evaluations:,}",
            f"{run.seconds:.2f}",
            f"{run.final_metrics['train_loss']:.3f}",
            *(f"{run.final_metrics[key]:.2%}" for key in accuracies),
            run.stopped,
        ]
        for run in runs.values()
    ]
    header = ["Method", "Iterations", "Evaluations", "Seconds", "Cost", *accuracies.values()]
    output.print_table(title, [*header, "Stopped by"], rows)
    training.print_sweeps(runs)
    output.print_table(
        "The paper, on its 5,000 images",
        ["Method", "Iterations", "Accuracy"],
        [[name, f"{count:,}", "95%"] for name, count in PAPER_ITERATIONS_TO_95_PERCENT.items()],
    )


def _print_noise(runs: dict[str, Run], noise_results: noise.NoiseResults) -> None:
    rows = []
    for name, run in runs.items():
        accuracies = noise_results.pixel_accuracies[name].copy()
        if name in noise_results.retrained and noise_results.retrained[name].stopped == "budget":
            accuracies.append(noise_results.retrained[name].final_metrics["test_accuracy"])
        rows.append([run.method.name, *(f"{accuracy:.1%}" for accuracy in accuracies)])
    levels = [f"sd {level:g}" for level in noise.PIXEL_NOISE_STDS]
    output.print_table(
        "Test accuracy with Gaussian noise on the pixels, and after training on wrong labels",
        ["Method", *levels, f"{noise_results.corrupted_fraction:.0%} wrong labels"],
        rows,
    )
