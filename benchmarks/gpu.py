"""Checks the GPU backends against the closure path, then times them beside their peers.

    python benchmarks/gpu.py --data DIRECTORY

DIRECTORY holds MNIST's four gzipped IDX files. `--device cpu --quick` runs every part briefly, and
on random images if there is no `--data`.
"""

import argparse
import gzip
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import paper_net
import peers
import torch
import torch.nn.functional as F
from gpu_checks import check_backends
from measure import (
    Run,
    check_peer_installed,
    describe_conditions,
    format_number,
    format_table,
    measure_median_seconds,
    measure_seconds,
)
from torch import nn
from workloads import Workload, create_classifier, create_cnn, create_sequential, create_transformer

from torch_dfo import AWDO, CG, ES, MRW
from torch_dfo.studies.methods import SteppedLBFGS
from torch_dfo.studies.mnist.data import Examples, downsample_images
from torch_dfo.studies.mnist.net import compute_accuracy

Rows = Iterator[dict[str, object]]
GENERATION_COUNT = 10  # in one `lax.scan`, and in one of our steps beside it
MAX_CHUNK_SIZE = 1000  # of torch's peers, which then share one compilation
MEMORY_BUDGET = 32 * 2**30
TEST_ACCURACY = 0.97


def load_images(directory: Path | None, split: str) -> Examples:
    """With 28×28 gray levels from 0 to 255."""
    if directory is None:
        return Examples(torch.randint(256, (200, 28, 28)), torch.arange(200) % 10)

    def read_idx(name: str, header_size: int) -> torch.Tensor:
        content = gzip.decompress((directory / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_size)

    return Examples(read_idx("images-idx3", 16).view(-1, 28, 28), read_idx("labels-idx1", 8).long())


def time_paper_net(options: argparse.Namespace) -> Rows:
    """On the first 500 images of each digit, as in the paper."""
    images, labels = load_images(options.data, "train")
    rows = torch.cat([(labels == digit).nonzero()[:500, 0] for digit in range(10)])
    digits = Examples(downsample_images(images[rows]), labels[rows])
    own = {c.__name__: partial(paper_net.create_own_step, c) for c in (MRW, AWDO, ES, CG)}
    rivals = {
        "SGD, lr 2": partial(paper_net.create_gradient_step, torch.optim.SGD, lr=2),
        "Adam, lr 0.05": partial(paper_net.create_gradient_step, torch.optim.Adam, lr=0.05),
        "LBFGS": partial(paper_net.create_gradient_step, SteppedLBFGS),
    }
    for device, setups in ({"cpu": own} | {options.device: own | rivals}).items():
        for name, setup in setups.items():
            seeds = [0] if options.quick or name == "AWDO" or device == "cpu" else [0, 1, 2]
            limit = 0 if options.quick else 45
            runs = [
                paper_net.measure_time_to_target(setup, digits.to(device), s, limit) for s in seeds
            ]
            seconds, step_count = statistics.median_low(runs)
            row = {"device": device, "method": name, "seconds": seconds, "steps": step_count}
            yield row | {"ms per step": 1e3 * seconds / step_count}


def _create_torch_peer(workload: Workload, population: int, evaluate: peers.Evaluate) -> Run:
    def evaluate_chunks(stacked: peers.Stacked) -> torch.Tensor:
        chunks = zip(*(part.split(MAX_CHUNK_SIZE) for part in stacked.values()), strict=True)
        return torch.cat([evaluate(dict(zip(stacked, chunk, strict=True))) for chunk in chunks])

    return peers.create_step(workload, evaluate_chunks, population)


def _create_step_runs(workload: Workload, population: int, options: argparse.Namespace) -> dict:
    """For each method, a run and its number of generations."""

    def create_own_run(generation_count: int) -> tuple[Run, int]:
        settings = {"generations_per_step": generation_count, "memory_budget": MEMORY_BUDGET}
        optimizer = ES(workload.net.parameters(), population=population, **settings)
        return partial(optimizer.step, workload.compute_loss), generation_count

    runs = {
        "ES": create_own_run(1),
        f"ES, {GENERATION_COUNT} per step": create_own_run(GENERATION_COUNT),
    }
    runs["vmap"] = _create_torch_peer(workload, population, peers.create_vmap(workload)), 1
    if not options.quick:
        compiled = peers.create_vmap(workload, compiled=True)
        runs["compiled vmap"] = _create_torch_peer(workload, population, compiled), 1
    if "EvoX" in options.peers:
        problem = peers.create_evox_problem(workload, min(population, MAX_CHUNK_SIZE))
        runs["EvoX"] = _create_torch_peer(workload, population, problem), 1
    if "evosax" in options.peers:
        from jax_peer import create_evosax_run

        runs["evosax"] = create_evosax_run(workload, population, GENERATION_COUNT), GENERATION_COUNT
    return runs


def time_steps(options: argparse.Namespace) -> Rows:
    """Milliseconds per generation: draw, evaluate and update."""
    workloads = {
        "MLP": create_classifier(create_sequential((784, 128, 10), nn.ReLU()), 256, 784),
        "CNN": create_cnn(32, 8, 16),
        "transformer": create_transformer(8),
    }
    for name in options.models:
        for population in [5] if options.quick else options.populations:
            runs = _create_step_runs(workloads[name].to(options.device), population, options)
            for run, count in runs.values():  # compilations and captures
                for _ in range(4 if count == 1 else 1):
                    run()
            only_runs = {method: run for method, (run, _) in runs.items()}
            seconds = measure_median_seconds(only_runs, 0 if options.quick else 0.4, 2)
            times = {method: 1e3 * seconds[method] / count for method, (_, count) in runs.items()}
            yield {"model": name, "population": population} | times


def time_full_mnist(options: argparse.Namespace) -> Rows:
    """Trains 784-128-128-10 by ES. The accuracy checks are not timed."""
    train, test = (
        Examples((images.flatten(1) / 255 - 0.13) / 0.31, labels).to(options.device)
        for images, labels in (load_images(options.data, split) for split in ("train", "t10k"))
    )
    population, batch_size = (5, 32) if options.quick else options.mnist_sizes

    def train_net(seed: int, limit: float) -> dict[str, object]:
        torch.manual_seed(seed)
        net = create_sequential((784, 128, 128, 10), nn.ReLU()).to(options.device)
        optimizer = ES(net.parameters(), population=population, memory_budget=MEMORY_BUDGET)

        def run_steps() -> None:
            for rows in torch.randint(len(train.labels), (10, batch_size), device=options.device):
                x, labels = train.images[rows], train.labels[rows]
                optimizer.step(lambda: F.cross_entropy(net(x), labels))  # noqa: B023

        seconds, step_count, accuracy = 0.0, 0, 0.0
        while seconds <= limit and accuracy < TEST_ACCURACY:
            seconds, step_count = seconds + measure_seconds(run_steps), step_count + 10
            accuracy = compute_accuracy(net, *test)
        row = {"seed": seed, "population": population, "batch": batch_size, "steps": step_count}
        return row | {
            "seconds": seconds,
            "test accuracy": f"{accuracy:.2%}",
            "path": optimizer.report.path,
        }

    train_net(0, 0)  # compiles the kernels
    yield from (
        train_net(seed, 0 if options.quick else 10)
        for seed in ([0] if options.quick else [0, 1, 2])
    )


PARTS = {
    "checks": lambda options: check_backends(options.device),
    "paper": time_paper_net,
    "steps": time_steps,
    "mnist": time_full_mnist,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--models", nargs="+", default=["MLP", "CNN", "transformer"])
    parser.add_argument("--populations", nargs="+", type=int, default=[25, 1000, 10_000])
    parser.add_argument("--peers", nargs="*", default=["EvoX", "evosax"])
    parser.add_argument(
        "--mnist-sizes", nargs=2, type=int, default=[4096, 512], help="population, batch"
    )
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    if options.data is None and not options.quick and {"paper", "mnist"} & {*options.only}:
        parser.error("--data must name the directory of MNIST's gzipped IDX files")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too
    options.peers = [*filter(check_peer_installed, options.peers)]
    options.out.mkdir(parents=True, exist_ok=True)
    results: dict = {"conditions": describe_conditions(options.device, "triton", "evox", "evosax")}
    text = results["conditions"] + "\n"
    for part in options.only:
        started, rows = time.perf_counter(), [*PARTS[part](options)]
        cells = [
            [format_number(v) if isinstance(v, float) else str(v) for v in row.values()]
            for row in rows
        ]
        text += (
            f"\n{part} ({time.perf_counter() - started:.0f} s)\n\n{format_table([*rows[0]], cells)}"
        )
        results[part] = [{k: None if v == math.inf else v for k, v in row.items()} for row in rows]
        (options.out / "gpu.json").write_text(json.dumps(results, indent=1))
        (options.out / "gpu.md").write_text(text)
        if not all(row.get("passed", True) for row in rows):
            sys.exit(f"{text}\nA backend failed its check, so nothing was timed.")
    print(text)


if __name__ == "__main__":
    main()
