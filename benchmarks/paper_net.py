"""The paper's MNIST net: the cost of an MRW trial, and the seconds to 95% training accuracy.

    python benchmarks/paper_net.py --seeds 0 1 2

Every method starts from the same weights. Only its steps are timed, after one throwaway run of two
steps, and the accuracy is checked after each.
"""

import argparse
import logging
import math
import statistics
from collections.abc import Callable
from functools import partial

import torch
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
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from torch_dfo import CG, ES, MRW
from torch_dfo.studies.methods import SteppedLBFGS
from torch_dfo.studies.mnist.data import Examples, load_paper_digits
from torch_dfo.studies.mnist.net import build_net, compute_accuracy, compute_cost, encode_one_hot

TARGET = 0.95
SWEEPS = 3  # about as many as reach the target
Setup = Callable[[nn.Module, Examples], Run]


def create_own_step(optimizer_class: type, net: nn.Module, digits: Examples) -> Run:
    optimizer, targets = optimizer_class(net.parameters()), encode_one_hot(digits.labels)
    return lambda: optimizer.step(lambda: compute_cost(net, digits.images, targets))


def create_gradient_step(
    optimizer_class: type, net: nn.Module, digits: Examples, **options: float
) -> Run:
    optimizer, targets = optimizer_class(net.parameters(), **options), encode_one_hot(digits.labels)

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = compute_cost(net, digits.images, targets)
        loss.backward()
        return loss

    return lambda: optimizer.step(closure)


def create_pgpe_step(options: argparse.Namespace, net: nn.Module, digits: Examples) -> Run:
    from evotorch.algorithms import PGPE
    from evotorch.neuroevolution import NEProblem

    logging.getLogger("evotorch").setLevel(logging.ERROR)
    all_rows = batch = digits.images, encode_one_hot(digits.labels)
    problem = NEProblem(
        "min", build_net(), torch.no_grad()(lambda trial: compute_cost(trial, *batch))
    )
    searcher = PGPE(
        problem,
        popsize=options.population,
        symmetric=False,
        center_init=parameters_to_vector(net.parameters()).detach(),
        radius_init=options.radius,
        center_learning_rate=options.step,
        stdev_learning_rate=0.0,
        optimizer="clipup",
        optimizer_config={"max_speed": options.step, "momentum": 0.0},
    )

    def step() -> None:
        nonlocal batch
        if options.batch < len(digits.labels):
            rows = torch.randperm(len(digits.labels))[: options.batch]
            batch = all_rows[0][rows], all_rows[1][rows]
        searcher.step()
        vector_to_parameters(torch.as_tensor(searcher.status["center"]).clone(), net.parameters())

    return step


def measure_time_to_target(
    setup: Setup, digits: Examples, seed: int, limit: float
) -> tuple[float, int]:
    """The seconds, infinite if over `limit`, and the steps."""
    warm_up = setup(build_net(seed).to(digits.images.device), digits)
    warm_up(), warm_up()
    torch.manual_seed(seed)
    net = build_net(seed).to(digits.images.device)
    step, seconds, steps = setup(net, digits), 0.0, 0
    while compute_accuracy(net, *digits) < TARGET:
        if seconds > limit:
            return math.inf, steps
        seconds, steps = seconds + measure_seconds(step), steps + 1
    return seconds, steps


def measure_trial_and_call(digits: Examples, seed: int) -> tuple[float, float]:
    """Seconds of whole steps for each trial, and of a closure call without gradients."""
    net, targets = build_net(seed).to(digits.images.device), encode_one_hot(digits.labels)
    optimizer = MRW(net.parameters(), seed=seed)

    def closure() -> torch.Tensor:
        return compute_cost(net, digits.images, targets)

    steps = math.ceil(SWEEPS * len(parameters_to_vector(net.parameters())) / 1024)
    seconds = sum(measure_seconds(lambda: optimizer.step(closure)) for _ in range(steps))
    call = measure_median_seconds({"call": torch.no_grad()(closure)}, seconds_per_run=0.5)["call"]
    return seconds / optimizer.report.evaluations, call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--limit", type=float, default=120.0, help="seconds a run; 0 skips PGPE")
    parser.add_argument("--population", type=int, default=24, help="of PGPE")
    parser.add_argument("--step", type=float, default=2.8, help="of PGPE's ClipUp")
    parser.add_argument("--radius", type=float, default=0.2, help="of PGPE")
    parser.add_argument("--batch", type=int, default=2500, help="images in a step of PGPE")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    digits = load_paper_digits()
    setups: dict[str, Setup] = {
        optimizer_class.__name__: partial(create_own_step, optimizer_class)
        for optimizer_class in (MRW, ES, CG)
    }
    setups["LBFGS"] = partial(create_gradient_step, SteppedLBFGS)
    for optimizer_class, rates in (
        (torch.optim.Adam, (0.03, 0.05, 0.1)),
        (torch.optim.SGD, (1.5, 2, 3)),
    ):
        setups |= {
            f"{optimizer_class.__name__}, lr {lr}": partial(
                create_gradient_step, optimizer_class, lr=lr
            )
            for lr in rates
        }
    if options.limit and check_peer_installed("EvoTorch"):
        setups["PGPE"] = partial(create_pgpe_step, options)
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in setups}
    for seed in options.seeds:
        for name, setup in setups.items():
            runs[name].append(
                measure_time_to_target(setup, digits, seed, options.limit or math.inf)
            )

    medians = {name: statistics.median(s for s, _ in results) for name, results in runs.items()}
    rows = [
        [name, ", ".join(f"{steps:,}" for _, steps in runs[name]), format_number(seconds)]
        + [format_number(seconds / medians[own]) for own in ("MRW", "ES")]
        for name, seconds in medians.items()
    ]
    print(describe_conditions("cpu", "evotorch"), end="\n\n")
    print(format_table(["Method", "Steps by seed", "Median seconds", "÷ MRW", "÷ ES"], rows))
    for seed in options.seeds:
        trial, call = measure_trial_and_call(digits, seed)
        print(f"seed {seed}: trial {1e6 * trial:.2f} µs, call {1e3 * call:.2f} ms", end=", ")
        print(f"ratio {call / trial:.0f}")


if __name__ == "__main__":
    main()
