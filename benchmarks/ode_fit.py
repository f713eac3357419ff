"""Seconds to fit the six parameters of an ODE: `minimize` against pycma and EvoX's CMA-ES.

    OMP_NUM_THREADS=1 python benchmarks/ode_fit.py

The objective integrates the Lotka-Volterra equations in torch. pycma calls it for each candidate,
and EvoX once per generation, on the whole population. EvoX runs with several populations.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import cma
import numpy as np
import torch
from measure import check_peer_installed, describe_conditions, format_table
from torch import Tensor

from torch_dfo import minimize

TRUE_PARAMETERS = (1.1, 0.4, 0.9, 0.3, 2.0, 1.2)  # four rates, then the initial populations
LOW, HIGH = 0.1, 3.0
SIGMA = 0.2 * (HIGH - LOW)
STEP_COUNT, STEP_SIZE = 40, 0.2
TARGET = 1e-8


def integrate(parameters: Tensor) -> Tensor:
    """The trajectory by fourth-order Runge-Kutta, for parameters `[..., 6]`."""
    growth, predation, death, conversion, prey, predators = parameters.unbind(-1)
    rates, interactions = torch.stack([growth, -death]), torch.stack([-predation, conversion])

    def compute_derivative(state: Tensor) -> Tensor:
        return state * (rates + interactions * state.flip(0))

    states = [torch.stack([prey, predators])]
    for _ in range(STEP_COUNT):
        state = states[-1]
        k1 = compute_derivative(state)
        k2 = compute_derivative(state + STEP_SIZE / 2 * k1)
        k3 = compute_derivative(state + STEP_SIZE / 2 * k2)
        k4 = compute_derivative(state + STEP_SIZE * k3)
        states.append(state + STEP_SIZE / 6 * (k1 + 2 * (k2 + k3) + k4))
    return torch.cat(states).movedim(0, -1)


OBSERVED = integrate(torch.tensor(TRUE_PARAMETERS, dtype=torch.float64))


def compute_loss(parameters: Tensor) -> Tensor:
    return (integrate(parameters) - OBSERVED).square().mean(-1).nan_to_num(1e9, 1e9)


def run_minimize(start: np.ndarray, seed: int, timeout: float) -> bool:
    options = {"bounds": (LOW, HIGH), "target": TARGET, "timeout": timeout, "seed": seed}
    return minimize(compute_loss, torch.tensor(start), **options).success


def run_pycma(population: int, start: np.ndarray, seed: int, timeout: float) -> bool:
    deadline = time.perf_counter() + timeout
    options = {"bounds": [LOW, HIGH], "ftarget": TARGET, "popsize": population, "seed": seed + 1}
    options |= {"verbose": -10, "termination_callback": lambda _: time.perf_counter() > deadline}
    _, strategy = cma.fmin2(
        lambda x: compute_loss(torch.tensor(x)).item(), start, SIGMA, options, restarts=9
    )
    return strategy.result.fbest <= TARGET


def run_evox(population: int, start: np.ndarray, seed: int, timeout: float) -> bool:
    """EvoX has neither bounds nor restarts, so they are added here."""
    from evox.algorithms import CMAES
    from evox.core import Problem
    from evox.workflows import StdWorkflow

    class BoundedProblem(Problem):
        def evaluate(self, points: Tensor) -> Tensor:
            inside = points.clamp(LOW, HIGH)
            losses = compute_loss(inside)
            minima.append(losses.min().item())
            return losses + (points - inside).square().sum(1)

    torch.manual_seed(seed)
    deadline = time.perf_counter() + timeout
    while time.perf_counter() < deadline:
        minima: list[float] = []
        workflow = StdWorkflow(CMAES(torch.tensor(start), SIGMA, population), BoundedProblem())
        workflow.init_step()
        while time.perf_counter() < deadline:
            workflow.step()
            if minima[-1] <= TARGET:
                return True
            if len(minima) > 40 and min(minima[-20:]) > 0.999 * min(minima[-40:-20]):
                break
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(10, 19))
    parser.add_argument("--timeout", type=float, default=8.0)
    parser.add_argument("--pycma-populations", nargs="*", type=int, default=[9])
    parser.add_argument("--evox-populations", nargs="*", type=int, default=[32, 128, 512])
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    methods: dict[str, Callable[[np.ndarray, int, float], bool]] = {"minimize": run_minimize}
    methods |= {f"pycma, {n}": partial(run_pycma, n) for n in options.pycma_populations}
    if check_peer_installed("EvoX"):
        methods |= {f"EvoX, {n}": partial(run_evox, n) for n in options.evox_populations}
    rows = []
    for name, run in methods.items():
        run(np.ones(6), 0, 0.3)  # for its imports
        seconds = []
        for seed in options.seeds:
            start, started = np.random.default_rng(seed).uniform(LOW, HIGH, 6), time.perf_counter()
            is_solved = run(start, seed, options.timeout)
            seconds.append(time.perf_counter() - started if is_solved else math.inf)
        rows.append([name, *(f"{value:.2f}" for value in (statistics.median(seconds), *seconds))])
    print(describe_conditions("cpu", "cma", "evox"))
    print(format_table(["Method, population", "Median", *map(str, options.seeds)], rows))


if __name__ == "__main__":
    main()
