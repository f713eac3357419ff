"""``torch-dfo control``."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from torch_dfo.cli.options import Device, Iterations, Optimizers, OutputDirectory, Seconds, Seed
from torch_dfo.studies.control.replay import replay_policy
from torch_dfo.studies.control.study import DEFAULT_POPULATION, ControlOptions, run_study
from torch_dfo.studies.control.task import Task
from torch_dfo.studies.control.training import Fitness
from torch_dfo.studies.settings import Settings, StudyError


def run_control(
    env: Annotated[str, typer.Argument(help="A Gymnasium environment, such as CartPole-v1.")],
    optimizers: Optimizers = None,
    iterations: Iterations = None,
    seconds: Seconds = None,
    seed: Seed = 0,
    device: Device = "cpu",
    output_directory: OutputDirectory = Path("results/control"),
    hidden: Annotated[
        list[int] | None, Option(min=1, metavar="SIZE...", help="Hidden layers.  [default: 16]")
    ] = None,
    linear: Annotated[bool, Option("--linear", help="A policy without hidden layers.")] = False,
    population: Annotated[
        int, Option(min=3, help="Candidates in a generation.")
    ] = DEFAULT_POPULATION,
    episodes: Annotated[
        int | None, Option(min=1, help="Episodes for each candidate, or to replay.  [default: 3]")
    ] = None,
    alive_bonus: Annotated[
        float, Option(help="Subtracted from each step's reward in training, such as 1 for Hopper.")
    ] = 0.0,
    normalize: Annotated[
        bool, Option("--normalize", help="Standardize on all training episodes' observations.")
    ] = False,
    sigma: Annotated[
        float | None, Option(help="The first perturbations' size.  [default: es 1, cmaes 0.5]")
    ] = None,
    max_steps: Annotated[
        int | None, Option(min=1, help="Steps in an episode, in place of the environment's limit.")
    ] = None,
    workers: Annotated[int, Option(min=1, help="Processes that run the episodes.")] = 1,
    resume: Annotated[
        bool, Option("--resume", help="Continue the runs in --out. Budgets count from their start.")
    ] = False,
    replay: Annotated[
        Path | None, Option(metavar="FILE", help="Run a saved policy, in place of training.")
    ] = None,
    render: Annotated[bool, Option("--render", help="Show the replay in a window.")] = False,
) -> None:
    """Train a policy for a Gymnasium environment on its returns alone.

    Observations and actions may each be a box or discrete. Runs awdo and es; cmaes and wdo run
    when named.
    """
    if not math.isfinite(alive_bonus):
        raise StudyError(f"--alive-bonus must be a finite number, not {alive_bonus}")
    if sigma is not None and not 0 < sigma < math.inf:
        raise StudyError(f"--sigma must be a positive number, not {sigma}")
    if linear and hidden:
        raise StudyError("--linear has no hidden layers, so leave out --hidden")
    if render and replay is None:
        raise StudyError("--render shows a saved policy, so it needs --replay FILE")
    if resume and replay is not None:
        raise StudyError("--replay does not train, so leave out --resume")
    settings = Settings(output_directory, optimizers or [], iterations, seconds, seed, device)
    task = Task.from_name(env, max_steps)
    if replay is not None:
        replay_policy(replay, task, settings, episodes, render, workers)
    else:
        sizes, fitness = (
            [] if linear else hidden or [16],
            Fitness(episodes or 3, alive_bonus, normalize),
        )
        run_study(
            settings, task, ControlOptions(sizes, fitness, population, sigma, workers, resume)
        )
