"""A step's fixed cost: nets of about 100 weights, with a new minibatch at each step.

    python benchmarks/small_steps.py

The first table gives the time of a step in Adam steps (zero_grad, forward, backward and step),
verification included. The second is for batches whose shape changes at every step.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from measure import Run, describe_conditions, format_number, format_table, measure_median_seconds
from torch import nn
from workloads import Workload, create_dense_workload

from torch_dfo import AWDO, ES, MRW, WDO

STEPS_PER_RUN = 64  # the interval between verifications
ROW_COUNT, BATCH_SIZE, GENERATION_COUNT = 4096, 32, 20
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "5-12-3 tanh MSE": lambda: create_dense_workload((5, 12, 3), ROW_COUNT),
    # Not used for tuning:
    "6-10-4 ReLU CE": lambda: create_dense_workload(
        (6, 10, 4), ROW_COUNT, nn.ReLU, F.cross_entropy
    ),
    "4-7-7-1 SiLU Huber": lambda: create_dense_workload(
        (4, 7, 7, 1), ROW_COUNT, nn.SiLU, F.huber_loss
    ),
    "5-12-3 PReLU MSE": lambda: create_dense_workload((5, 12, 3), ROW_COUNT, nn.PReLU),
}


def create_run(name: str, optimizer_class: type, batch_sizes: range, **options: Any) -> Run:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    optimizer = optimizer_class(workload.net.parameters(), **options)
    starts = itertools.cycle(range(0, ROW_COUNT - max(batch_sizes), BATCH_SIZE))
    rows = [slice(i, i + size) for i, size in zip(starts, [*batch_sizes] * 128, strict=False)]
    batches = itertools.cycle([(workload.x[row], workload.y[row]) for row in rows])

    def run_steps() -> None:
        for x, y in itertools.islice(batches, STEPS_PER_RUN):
            if optimizer_class is torch.optim.Adam:
                optimizer.zero_grad()
                workload.criterion(workload.net(x), y).backward()
                optimizer.step()
            else:
                optimizer.step(lambda x=x, y=y: workload.criterion(workload.net(x), y))

    run_steps()
    return run_steps


def measure_ratios(name: str, batch_sizes: range, seconds: float) -> list[str]:
    classes = torch.optim.Adam, ES, WDO, MRW, AWDO
    runs = {cls.__name__: create_run(name, cls, batch_sizes) for cls in classes}
    if len(batch_sizes) == 1:
        runs["generation"] = create_run(
            name, ES, batch_sizes, generations_per_step=GENERATION_COUNT
        )
    medians = measure_median_seconds(runs, seconds, round_count=5)
    adam = medians.pop("Adam")
    ratios = (
        t / adam / (GENERATION_COUNT if key == "generation" else 1) for key, t in medians.items()
    )
    return [name, format_number(1e6 * adam / STEPS_PER_RUN), *map(format_number, ratios)]


def print_memory_growth(name: str, step_count: int) -> None:
    run_steps, resident = create_run(name, ES, range(8, 1008)), []
    for _ in range(step_count // STEPS_PER_RUN):
        run_steps()
        resident.append(psutil.Process().memory_info().rss / 2**20)
    early, last = resident[len(resident) // 5], resident[-1]
    print(f"{name}: {early:.0f} MiB at ES step {step_count // 5:,}, {last:.0f} at {step_count:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each timing")
    parser.add_argument("--memory-steps", type=int, default=10_000)
    parser.add_argument("--shapes-only", action="store_true", help="skip the first table")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(describe_conditions("cpu"), end="\n\n")
    header = ["Adam, µs", "ES", "WDO", "MRW", "AWDO"]
    if not options.shapes_only:
        fixed = range(BATCH_SIZE, BATCH_SIZE + 1)
        rows = [measure_ratios(name, fixed, options.seconds) for name in WORKLOADS]
        print(
            format_table(["32 rows", *header, f"ES, one of {GENERATION_COUNT} generations"], rows)
        )
    dense, *_, general = WORKLOADS
    rows = [measure_ratios(name, range(8, 108), options.seconds) for name in (dense, general)]
    print(format_table(["8 to 107 rows", *header], rows))
    for name in (dense, general) if options.memory_steps else ():
        print_memory_growth(name, options.memory_steps)


if __name__ == "__main__":
    main()
