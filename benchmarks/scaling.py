"""How a step's time grows with ten times the rows, weights or population, and its peak memory.

python benchmarks/scaling.py
"""

import argparse
import warnings
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from measure import (
    describe_conditions,
    format_number,
    format_table,
    measure_median_seconds,
    measure_peak_bytes,
)
from steps import create_stepper
from torch import nn
from workloads import Workload, create_cnn, create_dense_workload, create_dropout_workload

from torch_dfo import AWDO, ES, MRW

BUDGET = 64 * 2**20


def create_mlp(rows: int, hidden: int) -> Workload:
    return create_dense_workload((100, hidden, 10), rows, nn.ReLU, F.cross_entropy)


# Each takes the factor, 1 or 10.
CASES: dict[str, Callable[[int], tuple[Workload, dict[str, Any]]]] = {
    "dense, 600 rows": lambda k: (create_mlp(600 * k, 90), {}),
    "dense, 6,000 rows": lambda k: (create_mlp(6000 * k, 90), {}),
    "dense, 10,000 weights": lambda k: (create_mlp(1000, 90 * k), {}),
    "dense, 100,000 weights": lambda k: (create_mlp(1000, 900 * k), {}),
    "dense, 25 candidates": lambda k: (create_mlp(2000, 90), {"population": 25 * k}),
    "dense, 250 candidates": lambda k: (create_mlp(2000, 90), {"population": 250 * k}),
    "dropout, 2,000 rows": lambda k: (create_dropout_workload((100, 90, 10), 2000 * k), {}),
    "dropout, 25 candidates": lambda k: (
        create_dropout_workload((100, 90, 10), 2000),
        {"population": 25 * k},
    ),
    "CNN, 32 images": lambda k: (create_cnn(32 * k), {}),
}
WITHIN_BUDGET: dict[str, Callable[[], Workload]] = {
    "dense, 20,000 rows": lambda: create_mlp(20_000, 90),
    "dropout, 10,000 rows": lambda: create_dropout_workload((100, 90, 10), 10_000),
    "CNN, 128 images": lambda: create_cnn(128),
}


def measure_growth(case: Callable[[int], Any], optimizer_class: type, device: str) -> str:
    runs = {}
    for factor in (1, 10):
        workload, options = case(factor)
        if optimizer_class is MRW and options:
            return "–"
        runs[str(factor)], _ = create_stepper(workload.to(device), optimizer_class, **options)
        for _ in range(2 if optimizer_class is MRW else 4):  # past the first checks of the trace
            runs[str(factor)]()
    seconds = measure_median_seconds(runs, seconds_per_run=0.5)
    return format_number(seconds["10"] / seconds["1"])


def measure_peak_mebibytes(workload: Workload, optimizer_class: type, device: str) -> str:
    run, _ = create_stepper(workload.to(device), optimizer_class, memory_budget=BUDGET)
    run()
    return f"{measure_peak_bytes(run, device) / 2**20:.0f}"  # a step that also checks its trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, optimizer_classes = parser.parse_args().device, (MRW, AWDO, ES)
    warnings.simplefilter("ignore")
    names = [optimizer_class.__name__ for optimizer_class in optimizer_classes]
    print(describe_conditions(device), end="\n\n")
    rows = [
        [name, *(measure_growth(case, k, device) for k in optimizer_classes)]
        for name, case in CASES.items()
    ]
    print(format_table(["Ten times as many as", *names], rows))
    rows = []
    for name, build in WITHIN_BUDGET.items():
        own = f"{measure_peak_bytes(build().to(device).compute_loss, device) / 2**20:.0f}"
        rows.append(
            [
                name,
                own,
                *(
                    measure_peak_mebibytes(build(), optimizer_class, device)
                    for optimizer_class in optimizer_classes
                ),
            ]
        )
    print(format_table([f"Peak MiB, with a budget of {BUDGET // 2**20}", "One call", *names], rows))


if __name__ == "__main__":
    main()
