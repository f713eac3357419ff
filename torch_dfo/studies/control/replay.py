"""Runs a saved policy in its environment."""

from pathlib import Path

import gymnasium as gym
import numpy as np

from torch_dfo.studies.control.episodes import create_rollout_pool
from torch_dfo.studies.control.policy import Policy
from torch_dfo.studies.control.task import Task
from torch_dfo.studies.control.training import TEST_EPISODES, EpisodeSeeds
from torch_dfo.studies.output import print_message
from torch_dfo.studies.settings import Settings, StudyError


def replay_policy(
    path: Path, task: Task, settings: Settings, episodes: int | None, render: bool, workers: int
) -> None:
    """Prints the mean return. By default, the episodes are those of training's final test."""
    policy = _load_policy(path, task).to(settings.device)
    first_seed = EpisodeSeeds(settings.seed).test.start
    seeds = range(first_seed, first_seed + (episodes or (1 if render else TEST_EPISODES)))
    if render:
        returns = np.array(_render_episodes(policy, task, seeds))
    else:
        with create_rollout_pool(task, policy, workers) as run_episodes:
            returns = run_episodes(policy.get_stacked_weights(), seeds).returns[0]
    print_message(
        f"{task.name}, {len(seeds):,} episodes: a return of {returns.mean():.1f} ± "
        f"{returns.std():.1f}, from {returns.min():.1f} to {returns.max():.1f}"
    )


def _describe_spaces(policy: Policy) -> str:
    kind = "continuous" if policy.first_action is None else "discrete"
    return f"{policy.sizes[0]} inputs and {policy.sizes[-1]} {kind} actions"


def _load_policy(path: Path, task: Task) -> Policy:
    try:
        policy = Policy.load(path)
    except OSError as error:
        raise StudyError(f"cannot read --replay {path}: {error.strerror}") from error
    expected = task.create_policy([], seed=0)
    if _describe_spaces(policy) != _describe_spaces(expected):
        raise StudyError(
            f"{path} has {_describe_spaces(policy)}, and {task.name} has "
            f"{_describe_spaces(expected)}"
        )
    return policy


def _render_episodes(policy: Policy, task: Task, seeds: range) -> list[float]:
    returns = []
    try:
        with task.create_environment(render_mode="human") as env:
            for seed in seeds:
                observation, total, is_done = env.reset(seed=seed)[0], 0.0, False
                while not is_done:
                    action = np.asarray(policy(observation), env.action_space.dtype)[()]
                    observation, reward, terminated, truncated, _ = env.step(action)
                    total, is_done = total + float(reward), terminated or truncated
                returns.append(total)
    except (gym.error.Error, ImportError) as error:
        raise StudyError(f"--render cannot show {task.name}: {error}") from error
    return returns
