"""Times whole steps of every optimizer on every workload, beside the peers.

    python benchmarks/steps.py --device cpu

It writes steps.md, steps.json and steps.png. First calls, which include compiling, are timed apart.
"""

import argparse
import copy
import itertools
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from measure import (
    Run,
    check_peer_installed,
    describe_conditions,
    measure_median_seconds,
    measure_peak_bytes,
    measure_seconds,
)
from peers import PACKAGED_PEERS, PEERS, create_bare_products, create_peer_runs
from step_report import format_tables, plot_speedups
from workloads import UNTUNED, WORKLOADS, Workload

from torch_dfo import AWDO, CG, ES, MRW, WDO, Hybrid

Metrics = dict[str, Any]
_TRIALS_PER_VISIT = 6
_COMPILED_LAYERS = torch.nn.Conv2d, torch.nn.MultiheadAttention


def create_stepper(workload: Workload, optimizer_class: type, **options: Any) -> tuple[Run, Any]:
    torch.manual_seed(0)
    workload = copy.deepcopy(workload)
    optimizer = optimizer_class(workload.net.parameters(), **options)
    return lambda: optimizer.step(workload.compute_loss), optimizer


class TrialTimer:
    """MRW's steps differ, so their total time is divided by the trials that they scored."""

    def __init__(self, workload: Workload, **options: Any) -> None:
        self._step, self.optimizer = create_stepper(workload, MRW, **options)
        self.seconds, self.trials = 0.0, 0

    def __call__(self) -> None:
        before = self.optimizer.report.evaluations
        self.seconds += measure_seconds(self._step)
        self.trials += self.optimizer.report.evaluations - before


def measure_unavoidable_seconds(workload: Workload, seconds: float) -> float:
    """A weight moves the next layer along one direction; the layers after that need products."""
    sizes = [(inputs + 1) * units for inputs, units in itertools.pairwise(workload.sizes)]
    runs = {
        str(depth): create_bare_products(workload, depth + 2, 1) for depth in range(len(sizes) - 2)
    }
    times = measure_median_seconds(runs, seconds / len(runs))
    return sum(times[depth] * sizes[int(depth)] for depth in runs) / sum(sizes)


def measure_workload(workload: Workload, peers: list[str], seconds: float) -> Metrics:
    runs, optimizers = {}, {}
    metrics: Metrics = {
        "weights": workload.weight_count,
        "rows": len(workload.x),
        "sizes": workload.sizes,
    }
    for optimizer_class, evaluate in itertools.product((WDO, AWDO, ES), ("auto", "closure")):
        name = optimizer_class.__name__ + ("" if evaluate == "auto" else ", closure")
        runs[name], optimizers[name] = create_stepper(workload, optimizer_class, evaluate=evaluate)
    # A full step of 1,024 visits by closure could take minutes.
    call = measure_median_seconds({"call": workload.compute_loss}, seconds_per_run=0.05)["call"]
    visits = min(max(round(seconds / call / _TRIALS_PER_VISIT), 8), 1024)
    timers = {
        "MRW": TrialTimer(workload),
        "MRW, closure": TrialTimer(workload, evaluate="closure", weights_per_step=visits),
    }
    optimizers |= {name: timer.optimizer for name, timer in timers.items()}
    runs |= timers
    # Compiling a plan pays where the numba kernels do not apply.
    if "compiled vmap" in peers and any(
        isinstance(m, _COMPILED_LAYERS) for m in workload.net.modules()
    ):
        runs["ES, compile"], optimizers["ES, compile"] = create_stepper(
            workload, ES, evaluate="compile"
        )
    for name in peers:
        runs |= create_peer_runs(workload, name)
    if workload.sizes:
        runs["bare products"] = create_bare_products(workload)

    for name, run in [*runs.items()]:
        try:
            metrics[name] = {"first": measure_seconds(run)}
        except Exception as error:
            if name.partition(",")[0] not in PEERS:
                raise
            metrics[name] = {"failed": f"{type(error).__name__}: {str(error)[:200]}"}
            del runs[name]
            continue
        run()
        metrics[name]["peak"] = measure_peak_bytes(run, workload.x.device.type)
        # Steps 1, 2, 4 and 8 verify the trace, and step 8 flattens a batched plan.
        for _ in range(6 if name in ("WDO", "AWDO", "ES") else 1):
            run()
    for timer in timers.values():
        timer.seconds, timer.trials = 0.0, 0
    for name, median in measure_median_seconds(runs, seconds).items():
        metrics[name]["seconds"] = median
    for name, timer in timers.items():
        metrics[name]["seconds"] = timer.seconds / timer.trials
    for name, optimizer in optimizers.items():
        metrics[name]["path"] = optimizer.report.path

    for optimizer_class in (CG, Hybrid):  # early steps, since they have little to do once converged
        run, _ = create_stepper(workload, optimizer_class)
        metrics[optimizer_class.__name__] = {
            "first": measure_seconds(run),
            "seconds": measure_seconds(run),
        }

    if len(workload.sizes) > 4:
        metrics["unavoidable products"] = {
            "seconds": measure_unavoidable_seconds(workload, seconds)
        }
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--only", nargs="+", default=[""], help="parts of workloads' names")
    parser.add_argument("--without", nargs="+", default=[], choices=[*PEERS][1:], help="peers")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each timing")
    parser.add_argument("--out", type=Path, default=Path("results/steps"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore")
    options.out.mkdir(parents=True, exist_ok=True)

    peers = [name for name in PEERS if name not in options.without]
    peers = [name for name in peers if name not in PACKAGED_PEERS or check_peer_installed(name)]
    conditions = describe_conditions(options.device, *map(str.lower, PACKAGED_PEERS))
    results: dict[str, Metrics] = {}
    for name, build in (WORKLOADS | UNTUNED).items():
        if any(part in name for part in options.only):
            print(name, flush=True)
            torch.manual_seed(0)
            results[name] = measure_workload(build().to(options.device), peers, options.seconds)
            saved = {"conditions": conditions, "workloads": results}
            (options.out / "steps.json").write_text(json.dumps(saved, indent=1))
    report = f"{conditions}\n\n{format_tables(results)}"
    (options.out / "steps.md").write_text(report, encoding="utf-8")
    plot_speedups(results, conditions, options.out / "steps.png")
    print(report)


if __name__ == "__main__":
    main()
