"""Held-out accuracy of 400-64-10 nets without a gradient, on 4,000 + 1,000 of the paper's digits.

    OMP_NUM_THREADS=1 python benchmarks/stepped_nets.py

One net has its weights rounded to -1, 0 and 1, and the other has snnTorch's spiking units. Each
method's step rate is measured first, and it then runs the steps that fit in `--seconds`.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from measure import describe_conditions, format_table
from result_cache import compute_cached
from torch import Tensor, nn

from torch_dfo import ES, MRW
from torch_dfo.studies.mnist.data import Examples, load_paper_digits, split_test_set
from torch_dfo.studies.mnist.net import compute_accuracy

TIME_STEP_COUNT = 10
WARMUP_SECONDS = 2.0


class TernaryLinear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -1, 1)
        nn.init.zeros_(self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight.round().clamp(-1, 1)
        return F.linear(inputs * (2 / self.in_features**0.5), weight, self.bias)


class SpikingNet(nn.Module):
    """Its logits are the output units' spike counts."""

    def __init__(self) -> None:
        import snntorch

        super().__init__()
        self.hidden, self.output = nn.Linear(400, 64), nn.Linear(64, 10)
        self.hidden_units, self.output_units = snntorch.Leaky(0.9), snntorch.Leaky(0.9)

    def forward(self, images: Tensor) -> Tensor:
        current, counts = self.hidden(images), 0
        hidden_potential = images.new_zeros(len(images), 64)
        output_potential = images.new_zeros(len(images), 10)
        for _ in range(TIME_STEP_COUNT):
            spikes, hidden_potential = self.hidden_units(current, hidden_potential)
            spikes, output_potential = self.output_units(self.output(spikes), output_potential)
            counts = counts + spikes
        return counts


NETS: dict[str, Callable[[], nn.Module]] = {
    "ternary": lambda: nn.Sequential(TernaryLinear(400, 64), nn.ReLU(), TernaryLinear(64, 10)),
    "spiking": SpikingNet,
}
OPTIMIZERS = {
    "ES": ES,
    "MRW": MRW,
    "Adam": partial(torch.optim.Adam, lr=2e-3),
}
#: The net, the optimizer and the batch size. Adam uses snnTorch's surrogate gradient.
RUNS = ["ternary-ES-256", "ternary-MRW-500", "spiking-ES-256", "spiking-Adam-128"]


@cache
def load_splits() -> tuple[Examples, Examples]:
    return split_test_set(load_paper_digits())


def generate_steps(run_name: str, seed: int) -> Iterator[nn.Module]:
    """Yields the net after each step."""
    net_name, optimizer_name, batch_size = run_name.split("-")
    (images, labels), _ = load_splits()
    torch.manual_seed(seed)
    net = NETS[net_name]()
    optimizer = OPTIMIZERS[optimizer_name](net.parameters())

    def compute_loss(rows: Tensor) -> Tensor:
        loss = F.cross_entropy(net(images[rows]), labels[rows])
        if optimizer_name == "Adam":
            optimizer.zero_grad()
            loss.backward()
        return loss

    while True:
        rows = torch.randperm(len(labels))[: int(batch_size)].sort().values
        optimizer.step(partial(compute_loss, rows))
        yield net


def measure_step_rate(run_name: str, seconds: float = 6.0) -> float:
    steps = generate_steps(run_name, 0)
    next(steps)  # loads the data
    for duration in (WARMUP_SECONDS, seconds):
        started, step_count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < duration:
            next(steps)
            step_count += 1
    return step_count / elapsed


def measure_accuracy(run_name: str, seed: int, step_count: int) -> float:
    net = next(itertools.islice(generate_steps(run_name, seed), step_count - 1, None))
    return compute_accuracy(net, *load_splits()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=RUNS)
    parser.add_argument("--seconds", type=float, default=120.0)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0])
    parser.add_argument("--out", type=Path, default=Path("results/stepped-nets"))
    options, rows = parser.parse_args(), []
    for name in options.runs:
        rate = compute_cached(options.out, f"{name}-rate", partial(measure_step_rate, name))
        step_count = round(rate * options.seconds)
        accuracies = (
            compute_cached(
                options.out,
                f"{name}-{step_count}-{seed}",
                partial(measure_accuracy, name, seed, step_count),
            )
            for seed in options.seeds
        )
        rows.append([name, f"{step_count:,}", *(f"{value:.1%}" for value in accuracies)])
    print(describe_conditions("cpu", "snntorch"))
    print(format_table(["Run", "Steps", *(f"Seed {seed}" for seed in options.seeds)], rows))


if __name__ == "__main__":
    main()
