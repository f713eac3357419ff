"""A Gymnasium environment, with spaces that `Policy` supports."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim

from torch_dfo.studies.control.observations import ObservationFormat
from torch_dfo.studies.control.policy import Policy
from torch_dfo.studies.settings import StudyError

DEFAULT_MAX_STEPS = 1_000
_SAMPLE_STEP_COUNT = 2_000


@dataclass(frozen=True)
class Task:
    name: str
    max_steps: int
    threshold: float | None  # the mean return that counts as solving it
    observation_format: ObservationFormat
    action_size: int
    has_bounded_actions: bool
    has_discrete_actions: bool

    @classmethod
    def from_name(cls, name: str, max_steps: int | None = None) -> "Task":
        try:
            env = gym.make(name)
        except (gym.error.Error, ImportError, TypeError, ValueError) as error:
            raise StudyError(f"cannot make the environment {name!r}: {error}") from error
        env.close()
        observations, actions = env.observation_space, env.action_space
        if (observation_format := ObservationFormat.from_space(observations)) is None:
            raise StudyError(
                f"{name} observes {observations}, and the policy needs a Box, Discrete, "
                "MultiDiscrete or a Tuple of Discrete"
            )
        is_continuous = isinstance(actions, Box) and np.issubdtype(actions.dtype, np.floating)
        if not (is_continuous or isinstance(actions, Discrete)):
            raise StudyError(
                f"{name} acts in {actions}, and the policy needs Discrete or a Box of floats"
            )
        assert env.spec is not None
        limit = max_steps or env.spec.max_episode_steps or DEFAULT_MAX_STEPS
        is_bounded = not isinstance(actions, Box) or actions.is_bounded()
        threshold = env.spec.reward_threshold
        size = flatdim(actions)
        return cls(name, limit, threshold, observation_format, size, is_bounded, not is_continuous)

    def create_environment(self, **options: Any) -> gym.Env:
        return gym.make(
            self.name, max_episode_steps=self.max_steps, disable_env_checker=True, **options
        )

    def create_policy(self, hidden: list[int], seed: int) -> Policy:
        """An untrained policy, standardized on the observations of random actions."""
        encode = self.observation_format.encode_observation
        with self.create_environment() as env:
            actions = env.action_space
            actions.seed(seed)
            observations = [np.array(encode(env.reset(seed=seed)[0]), np.float64)]
            while len(observations) < _SAMPLE_STEP_COUNT:
                observation, _, terminated, truncated, _ = env.step(actions.sample())
                observations.append(np.array(encode(observation), np.float64))
                if terminated or truncated:
                    env.reset()
        assert isinstance(actions, Box | Discrete)
        return Policy.create_untrained(
            np.stack(observations), self.observation_format, actions, hidden, seed
        )
