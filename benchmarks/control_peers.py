"""Environment steps a second: the control study against EvoTorch's GymNE.

    python benchmarks/control_peers.py --cores 2

Both train the same net, with 25 candidates of 3 episodes each. For several cores GymNE runs once
on each, apart, and the rates are added. That is the most its Ray actors could reach, since these
runs never wait for each other.
"""

import argparse
import logging
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from measure import check_peer_installed

from torch_dfo.studies.control.episodes import create_rollout_pool
from torch_dfo.studies.control.study import select_method
from torch_dfo.studies.control.task import Task
from torch_dfo.studies.control.training import Fitness, Run, train_policy
from torch_dfo.studies.output import print_table
from torch_dfo.studies.settings import Settings

HIDDEN, EPISODES = 16, 3


def measure_gymne_rate(name: str, generations: int, normalise: bool) -> float:
    from evotorch.algorithms import PGPE
    from evotorch.neuroevolution import GymNE

    logging.getLogger("evotorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    net = f"Linear(obs_length, {HIDDEN}) >> Tanh() >> Linear({HIDDEN}, act_length)"
    problem = GymNE(name, net, num_episodes=EPISODES, observation_normalization=normalise)
    searcher = PGPE(
        problem,
        popsize=25,
        symmetric=False,
        radius_init=2.0,
        center_learning_rate=0.5,
        stdev_learning_rate=0.1,
    )
    searcher.step()
    before, started = problem.interaction_count, time.perf_counter()
    searcher.run(generations)
    return (problem.interaction_count - before) / (time.perf_counter() - started)


def measure_own_rate(name: str, generations: int, cores: int) -> float:
    task, settings = Task.from_name(name), Settings(Path(), iterations=generations)
    start = task.create_policy([HIDDEN], seed=0)
    run = Run(select_method("es", task, 25), start)
    with create_rollout_pool(task, start, cores) as play:
        train_policy(run, play, settings, Fitness(EPISODES), target=float("inf"))
    return run.steps_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=["CartPole-v1", "Acrobot-v1", "Pendulum-v1"])
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--generations", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cores, rows = options.cores, []
    normalisations = (False, True) if check_peer_installed("EvoTorch") else ()
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        for name in options.envs:
            own = measure_own_rate(name, 3 * options.generations, cores)
            row = [name, f"{own:,.0f}"]
            for normalise in normalisations:
                job = name, options.generations, normalise
                peer = sum(pool.map(measure_gymne_rate, *([argument] * cores for argument in job)))
                row += [f"{peer:,.0f}", f"{own / peer:.1f}"]
            rows.append(row)
    header = ["Environment", "torch_dfo", "GymNE", "Ratio", "GymNE, normalising", "Ratio"]
    print_table(f"Environment steps a second on {cores} core(s)", header[: len(rows[0])], rows)


if __name__ == "__main__":
    main()
