"""The 400-25-10 net in an ordinary minibatch loop.

    python benchmarks/minibatches.py paper
    python benchmarks/minibatches.py fashion-mnist --data-dir data

The first gives training accuracy on the paper's 5,000 images, the second test accuracy after
training on 60,000. Seconds include fetching the batches.
"""

import argparse
import itertools
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measure import describe_conditions

from torch_dfo import AWDO, ES, MRW
from torch_dfo.studies.mnist.data import Dataset, Examples, load_full_set, load_paper_digits
from torch_dfo.studies.mnist.net import build_net, compute_accuracy, compute_cost, encode_one_hot

REPORTS = 5


class RunConfig(NamedTuple):
    optimizer_class: type
    options: dict[str, Any]
    batch: int
    steps: int


PAPER_CONFIGS = {
    "mrw": RunConfig(MRW, {}, 256, 2000),
    "awdo": RunConfig(AWDO, {}, 256, 10_000),
    "es": RunConfig(ES, {}, 256, 10_000),
}
FULL_SET_CONFIGS = {
    "adam": RunConfig(torch.optim.Adam, {}, 256, 11_750),  # 50 epochs
    "adam-tuned": RunConfig(torch.optim.Adam, {"lr": 3e-3}, 256, 11_750),
    "mrw": RunConfig(MRW, {}, 256, 11_750),
    "mrw-large": RunConfig(MRW, {}, 4000, 1500),
    "es": RunConfig(ES, {}, 256, 11_750),
    "es-large": RunConfig(ES, {"population": 1000}, 1000, 3000),
}


def train_net(config: RunConfig, examples: Examples, test_examples: Examples, seed: int) -> str:
    torch.manual_seed(seed)
    net, targets = build_net(seed), encode_one_hot(examples.labels)
    optimizer, started = (
        config.optimizer_class(net.parameters(), **config.options),
        time.perf_counter(),
    )
    epochs = (torch.randperm(len(targets)).split(config.batch) for _ in itertools.count())
    batches, reports = itertools.chain.from_iterable(epochs), []
    for step, rows in enumerate(itertools.islice(batches, config.steps), 1):

        def closure(x=examples.images[rows], y=targets[rows]):
            loss = compute_cost(net, x, y)
            if config.optimizer_class is torch.optim.Adam:
                optimizer.zero_grad()
                loss.backward()
            return loss

        optimizer.step(closure)
        if step % (config.steps // REPORTS) == 0:
            seconds = time.perf_counter() - started
            reports.append(
                f"{compute_accuracy(net, *test_examples):.2%} at {step:,} steps, {seconds:.1f} s"
            )
    return "; ".join(reports)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Dataset, choices=[*Dataset])
    parser.add_argument("--runs", nargs="+", choices=PAPER_CONFIGS | FULL_SET_CONFIGS)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.dataset == Dataset.PAPER:
        configs, parts = PAPER_CONFIGS, [load_paper_digits()] * 2
    else:
        configs = FULL_SET_CONFIGS
        parts = [load_full_set(options.dataset, options.data_dir, train=t) for t in (True, False)]
    print(describe_conditions("cpu"))
    for name, config in configs.items():
        if name in (options.runs or configs):
            print(f"{name}: {train_net(config, *parts, options.seed)}", flush=True)


if __name__ == "__main__":
    main()
