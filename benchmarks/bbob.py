"""`minimize` against pycma and SciPy, on the 24 noiseless BBOB functions of `ioh`.

    python benchmarks/bbob.py --out results/bbob

Every method starts from the same random point, knows the bounds of ±5, and has 2,000 evaluations
per dimension. Finished runs are kept under `--out`; delete a method's files to repeat them.
"""

import argparse
import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cma
import ioh
import numpy as np
from measure import format_table
from result_cache import compute_cached
from scipy import optimize

from torch_dfo import minimize
from torch_dfo.studies import plots

EVALUATIONS_PER_DIMENSION = 2000
TARGETS = np.logspace(2, -8, 51)  # distances from the optimal value
LOW, HIGH = -5.0, 5.0


class RunFinished(Exception):
    pass


class RecordedProblem:
    """Counts the calls, and ends the run at the last target or the end of the budget."""

    def __init__(self, function_id: int, instance: int, dimension: int) -> None:
        self._problem = ioh.get_problem(function_id, instance, dimension)
        self.optimal_value, self.dimension = self._problem.optimum.y, dimension
        self.budget, self.call_count = EVALUATIONS_PER_DIMENSION * dimension, 0
        self.hit_counts: list[int] = []  # the calls up to each target that was hit
        self._rng = np.random.default_rng([function_id, instance, dimension])
        self.seed = int(self._rng.integers(1, 2**31))

    def draw_start(self) -> np.ndarray:
        return self._rng.uniform(-4, 4, self.dimension)

    def __call__(self, x: np.ndarray) -> float:
        value, hits = self._problem(x), self.hit_counts
        self.call_count += 1
        while len(hits) < len(TARGETS) and value - self.optimal_value <= TARGETS[len(hits)]:
            hits.append(self.call_count)
        if len(hits) == len(TARGETS) or self.call_count == self.budget:
            raise RunFinished
        return value


def run_minimize(problem: RecordedProblem, method: str | None = None) -> None:
    minimize(
        problem,
        problem.draw_start(),
        method=method,
        bounds=(LOW, HIGH),
        max_evaluations=problem.budget,
        target=problem.optimal_value,  # so that it uses the budget, as the others do
        seed=problem.seed,
    )


def run_pycma(problem: RecordedProblem) -> None:
    """IPOP-CMA-ES, with an initial step size of a fifth of the range."""
    options = {"bounds": [LOW, HIGH], "seed": problem.seed, "verbose": -10}
    cma.fmin2(problem, problem.draw_start, 2.0, options, restarts=20, incpopsize=2)


def run_differential_evolution(problem: RecordedProblem) -> None:
    """With a third of the default population, which suits this budget, and restarts."""
    bounds, rng = [(LOW, HIGH)] * problem.dimension, np.random.default_rng(problem.seed)
    options = {"popsize": 5, "maxiter": problem.budget, "tol": 0, "atol": 1e-11, "polish": False}
    while True:
        optimize.differential_evolution(
            problem, bounds, x0=problem.draw_start(), rng=rng, **options
        )


def run_nelder_mead(problem: RecordedProblem) -> None:
    """With dimension-dependent coefficients, a simplex of a fifth of the range, and restarts."""
    bounds = [(LOW, HIGH)] * problem.dimension
    options = {"adaptive": True, "xatol": 1e-9, "fatol": 1e-11, "maxfev": problem.budget}
    while True:
        start = problem.draw_start()
        options["initial_simplex"] = np.vstack([start, start - 2 * np.diag(np.sign(start))])
        optimize.minimize(problem, start, method="Nelder-Mead", bounds=bounds, options=options)


METHODS: dict[str, Callable[[RecordedProblem], None]] = {
    "minimize": run_minimize,
    "pycma": run_pycma,
    "differential-evolution": run_differential_evolution,
    "Nelder-Mead": run_nelder_mead,
    "CMAES": partial(run_minimize, method="CMAES"),
}


def run_method(name: str, function_id: int, instance: int, dimension: int) -> list[int]:
    problem = RecordedProblem(function_id, instance, dimension)
    with contextlib.suppress(RunFinished):
        METHODS[name](problem)
    return problem.hit_counts


def compute_share(runs: list[list[int]], evaluation_counts: np.ndarray | float) -> np.ndarray:
    """The fraction of all targets of all runs that were hit within each count."""
    hits = np.sort(np.concatenate(runs))
    return hits.searchsorted(evaluation_counts, "right") / (len(runs) * len(TARGETS))


def format_row(name: str, runs: list[list[int]], dimension: int, reference: float) -> list[str]:
    counts = np.arange(1, EVALUATIONS_PER_DIMENSION + 1)
    shares = compute_share(runs, counts * dimension)
    matching = counts[shares >= reference]
    solved_count = sum(len(hits) == len(TARGETS) for hits in runs)
    return [
        *(str(dimension), name, f"{shares[len(counts) // 2 - 1]:.1%}", f"{shares[-1]:.1%}"),
        *(f"{solved_count} of {len(runs)}", f"{matching[0]:,}" if len(matching) else "not reached"),
    ]


def plot_shares(results: dict[int, dict[str, list[list[int]]]], path: Path) -> None:
    figure, counts = plots.create_figure(11, 3.6), np.geomspace(1, EVALUATIONS_PER_DIMENSION, 200)
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (dimension, runs_by_method) in zip(panels, results.items(), strict=True):
        for name, runs in runs_by_method.items():
            axes.semilogx(counts, compute_share(runs, counts * dimension), label=name)
        axes.set(title=f"{dimension} dimensions", xlabel="Evaluations per dimension", ylim=(0, 1))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Share of targets hit")
    panels[0].legend()
    plots.save_figure(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS][:4])
    parser.add_argument("--functions", nargs="+", type=int, default=range(1, 25))
    parser.add_argument("--dimensions", nargs="+", type=int, default=[5, 10, 20])
    parser.add_argument("--instances", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--out", type=Path, default=Path("results/bbob"))
    options = parser.parse_args()
    results, rows = {}, []
    for dimension in options.dimensions:
        results[dimension] = {
            name: [
                compute_cached(
                    options.out / name,
                    f"f{function_id}-i{instance}-d{dimension}",
                    partial(run_method, name, function_id, instance, dimension),
                )
                for function_id, instance in itertools.product(options.functions, options.instances)
            ]
            for name in options.methods
        }
        pycma_runs = results[dimension].get("pycma")
        reference = float(compute_share(pycma_runs, np.inf)) if pycma_runs else np.inf
        rows += [format_row(*item, dimension, reference) for item in results[dimension].items()]
    header = ["Dimensions", "Method", "Half the budget", "Whole budget", "Runs solved"]
    print(format_table([*header, "Evaluations per dimension to pycma's final share"], rows))
    plot_shares(results, options.out / "bbob.png")


if __name__ == "__main__":
    main()
