"""Runs batches of episodes, with one forward pass per time step for the whole batch."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from torch_dfo.studies.control.policy import Policy
from torch_dfo.studies.control.task import Task

# Environments kept open in each process. More would cost memory and no longer save time.
MAX_BATCH_SIZE = 128


class RolloutResult(NamedTuple):
    returns: np.ndarray  # [candidates, seeds]
    lengths: np.ndarray  # [candidates, seeds]
    moments: np.ndarray  # [2, inputs]: the sums of all observations, and of their squares

    @property
    def steps(self) -> int:
        return int(self.lengths.sum())


BatchResult = tuple[list[float], list[int], np.ndarray]  # returns, lengths and moments
RolloutFunction = Callable[[Mapping[str, Tensor], Sequence[int]], RolloutResult]


class VectorEnvironment:
    """Copies of a task that step together.

    Gymnasium's own vector environments restart an episode that ends, and keep stepping it
    until the longest has ended. This class steps only the active episodes.
    """

    def __init__(self, task: Task, policy: Policy) -> None:
        self._task, self._policy = task, policy
        self._envs: list[gym.Env] = []

    def close(self) -> None:
        for env in self._envs:
            env.close()

    @torch.inference_mode()
    def run_episodes(self, weights: dict[str, np.ndarray], seeds: list[int]) -> BatchResult:
        """Runs each row of weights on its own seed."""
        policy, device = self._policy, self._policy.mean.device
        self._envs += [self._task.create_environment() for _ in range(len(seeds) - len(self._envs))]
        stacked = {name: torch.tensor(rows, device=device) for name, rows in weights.items()}
        observations = np.empty((len(seeds), policy.sizes[0]), np.float32)
        encode = self._task.observation_format.encode_observation
        for row, seed in enumerate(seeds):
            observations[row] = encode(self._envs[row].reset(seed=seed)[0])
        observation_tensor, dtype = torch.from_numpy(observations), self._envs[0].action_space.dtype
        returns, lengths, active_rows = [0.0] * len(seeds), [0] * len(seeds), [*range(len(seeds))]
        moments = np.zeros((2, policy.sizes[0]))
        while active_rows:
            active = observations[active_rows].astype(np.float64)
            moments += active.sum(0), np.square(active).sum(0)
            actions = (
                policy.compute_actions(stacked, observation_tensor.to(device))
                .cpu()
                .numpy()
                .astype(dtype)
            )
            for row in active_rows.copy():
                observation, reward, terminated, truncated, _ = self._envs[row].step(actions[row])
                observations[row] = encode(observation)
                returns[row] += float(reward)
                lengths[row] += 1
                if terminated or truncated:
                    active_rows.remove(row)
        return returns, lengths, moments


@contextmanager
def create_rollout_pool(task: Task, policy: Policy, worker_count: int) -> Iterator[RolloutFunction]:
    """Yields a function that runs each row of stacked weights on each seed."""
    environment = VectorEnvironment(task, policy)
    # A forked process would inherit torch's thread pool in a broken state.
    context = multiprocessing.get_context("spawn")
    # The workers exit when `keepalive` closes, which also happens if this process is killed.
    exit_signal, keepalive = context.Pipe(duplex=False)
    pool = None
    if worker_count > 1:
        pool = ProcessPoolExecutor(worker_count, context, _start_worker, (environment, exit_signal))

    def run_episodes(weights: Mapping[str, Tensor], seeds: Sequence[int]) -> RolloutResult:
        arrays = {name: tensor.cpu().numpy() for name, tensor in weights.items()}
        episode_count = len(next(iter(arrays.values()))) * len(seeds)
        batch_count = min(
            episode_count, worker_count * -(-episode_count // (worker_count * MAX_BATCH_SIZE))
        )
        batches = np.array_split(np.arange(episode_count), batch_count)
        rows = [{k: array[batch // len(seeds)] for k, array in arrays.items()} for batch in batches]
        batch_seeds = [[seeds[index % len(seeds)] for index in batch.tolist()] for batch in batches]
        results = (
            pool.map(_run_episodes_in_worker, rows, batch_seeds)
            if pool
            else map(environment.run_episodes, rows, batch_seeds)
        )
        returns, lengths, moments = zip(*results, strict=True)
        shape = -1, len(seeds)
        return RolloutResult(
            np.concatenate(returns).reshape(shape),
            np.concatenate(lengths).reshape(shape),
            np.sum(moments, 0),
        )

    with closing(environment), exit_signal, keepalive:
        try:
            yield run_episodes
        except BaseException:
            keepalive.close()  # Otherwise shutdown waits for the running episodes.
            raise
        finally:
            if pool:
                pool.shutdown(cancel_futures=True)


_worker_environment: VectorEnvironment


def _start_worker(environment: VectorEnvironment, exit_signal: Connection) -> None:
    global _worker_environment
    _worker_environment = environment
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent saves the results and ends the pool
    threading.Thread(target=_exit_on_close, args=(exit_signal,), daemon=True).start()


def _exit_on_close(connection: Connection) -> None:
    wait([connection])
    os._exit(1)


def _run_episodes_in_worker(weights: dict[str, np.ndarray], seeds: list[int]) -> BatchResult:
    return _worker_environment.run_episodes(weights, seeds)
