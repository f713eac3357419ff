"""Linear policies on MuJoCo tasks: the control study against sb3-contrib's ARS.

    OMP_NUM_THREADS=1 python benchmarks/control_ars.py

Each method's environment steps per second are measured first. ARS then runs the steps of five
minutes. CMAES runs those of half that time, validation included, or until it has passed ARS's
median return. Finished runs are kept under `--out`.
"""

import argparse
import contextlib
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from measure import describe_conditions, format_table
from result_cache import compute_cached

from torch_dfo.studies.control.episodes import RolloutResult, create_rollout_pool
from torch_dfo.studies.control.study import select_method
from torch_dfo.studies.control.task import Task
from torch_dfo.studies.control.training import EpisodeSeeds, Fitness, Run, train_policy
from torch_dfo.studies.settings import Settings

ARS_SECONDS, TEST_EPISODES, POPULATION = 300, 20, 12
# From hyperparams/ars.yml of rl-baselines3-zoo, which normalizes Hopper's observations only.
ARS_SETTINGS = {
    "Swimmer-v5": {"learning_rate": 0.02, "delta_std": 0.01, "n_delta": 1, "n_top": 1},
    "Hopper-v5": {"learning_rate": 0.01, "delta_std": 0.025, "n_delta": 8, "n_top": 4}
    | {"alive_bonus_offset": -1},
}
FITNESS = {"Swimmer-v5": Fitness(1), "Hopper-v5": Fitness(1, alive_bonus=1.0, normalize=True)}


class BudgetSpent(Exception):
    pass


def create_ars(name: str, seed: int) -> Any:
    from sb3_contrib import ARS
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = make_vec_env(name, seed=seed)
    if name == "Hopper-v5":
        env = VecNormalize(env, norm_reward=False)
    return ARS("LinearPolicy", env, seed=seed, device="cpu", **ARS_SETTINGS[name])


def measure_ars_rate(name: str) -> float:
    model = create_ars(name, 0).learn(10_000)
    before, started = model.num_timesteps, time.perf_counter()
    model.learn(50_000, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - started)


def run_ars(name: str, seed: int, step_count: float) -> float:
    from stable_baselines3.common.evaluation import evaluate_policy

    model = create_ars(name, seed).learn(int(step_count))
    model.env.training = False
    return float(evaluate_policy(model, model.env, TEST_EPISODES)[0])


def run_cmaes(name: str, seed: int, step_count: float, target: float) -> dict[str, float]:
    """The steps and seconds used, and the return of the best policy on unseen episodes."""
    task, fitness, seeds = Task.from_name(name), FITNESS[name], EpisodeSeeds(seed)
    run = Run(select_method("cmaes", task, POPULATION), task.create_policy([], seed))
    used = {"steps": 0.0, "seconds": 0.0}
    with create_rollout_pool(task, run.policy, 1) as run_episodes:

        def run_within_budget(weights: Any, episode_seeds: range) -> RolloutResult:
            if episode_seeds == seeds.test:
                raise BudgetSpent
            rollout = run_episodes(weights, episode_seeds)
            if used["steps"] + rollout.steps > step_count:
                raise BudgetSpent
            used["steps"] += rollout.steps
            used["seconds"] = time.perf_counter() - started
            return rollout

        settings, started = Settings(Path(), iterations=10**9, seed=seed), time.perf_counter()
        with contextlib.suppress(BudgetSpent):
            train_policy(run, run_within_budget, settings, fitness, target)  # type: ignore[arg-type]
        test = run_episodes(run.policy.get_stacked_weights(), seeds.test[:TEST_EPISODES])
    return used | {"return": float(test.returns.mean())}


def measure_cmaes_rate(name: str) -> float:
    run_cmaes(name, 0, 0, math.inf)  # for its imports
    used = run_cmaes(name, 0, 80_000, math.inf)
    return used["steps"] / used["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=[*ARS_SETTINGS])
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("results/control-ars"))
    options, rows = parser.parse_args(), []

    def get_result(key: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return compute_cached(options.out, f"{name}-{key}", partial(function, name, *arguments))

    for name in options.envs:
        ars_rate = get_result("ars-rate", measure_ars_rate)
        own_rate = get_result("cmaes-rate", measure_cmaes_rate)
        returns = [
            get_result(f"ars-{s}", run_ars, s, ARS_SECONDS * ars_rate) for s in options.seeds
        ]
        budget, target = ARS_SECONDS / 2 * own_rate, statistics.median(returns or [0])
        runs = [get_result(f"cmaes-{s}", run_cmaes, s, budget, target) for s in options.seeds]
        cells = [f"{run['return']:,.0f} ({run['steps'] / own_rate:.0f} s)" for run in runs]
        rows.append([name, "ARS", f"{ars_rate:,.0f}", *(f"{value:,.0f}" for value in returns)])
        rows.append([name, "CMAES", f"{own_rate:,.0f}", *cells])
    print(describe_conditions("cpu", "mujoco", "sb3_contrib"))
    header = ["Environment", "Method", "Steps/s", *(f"Seed {seed}" for seed in options.seeds)]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
