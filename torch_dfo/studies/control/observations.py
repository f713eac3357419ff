"""Turns an environment's observations into a policy's inputs."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces


class ObservationFormat(NamedTuple):
    size: int  # of the encoded observation
    shape: tuple[int, ...] | None = None  # None accepts any shape with `size` elements
    #: For discrete observations, each element's lowest value and its number of values.
    categories: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_space(cls, space: spaces.Space) -> "ObservationFormat | None":
        """None if the space is not supported."""
        if isinstance(space, spaces.Box):
            return cls(math.prod(space.shape), space.shape)
        starts: Any
        counts: Any
        if isinstance(space, spaces.Discrete):
            starts, counts = space.start, space.n
        elif isinstance(space, spaces.MultiDiscrete):
            starts, counts = space.start, space.nvec
        elif isinstance(space, spaces.Tuple) and all(isinstance(s, spaces.Discrete) for s in space):
            starts, counts = [part.start for part in space], [part.n for part in space]
        else:
            return None
        categories = zip(np.ravel(starts).tolist(), np.ravel(counts).tolist(), strict=True)
        return cls(int(np.sum(counts)), np.shape(counts), tuple(categories))

    def validate_observation(self, observation: Any) -> None:
        shape = tuple(np.shape(observation))
        if shape != self.shape and (self.shape is not None or math.prod(shape) != self.size):
            expected = f"{self.size} values" if self.shape is None else f"shape {self.shape}"
            raise ValueError(
                f"the observation has shape {shape}, and this policy takes one observation of "
                f"{expected}"
            )
        for value, (start, count) in zip(np.ravel(observation), self.categories, strict=False):
            if value not in range(start, start + count):
                raise ValueError(
                    f"the observation has the value {value}, and this policy takes an integer "
                    f"from {start} to {start + count - 1}"
                )

    def encode_observation(self, observation: Any) -> np.ndarray:
        """A flat array; one-hot for discrete observations."""
        values = np.asarray(observation).ravel()
        if not self.categories:
            return values
        inputs, offset = np.zeros(self.size, np.float32), 0
        for value, (start, count) in zip(values, self.categories, strict=True):
            inputs[offset + int(value) - start] = 1
            offset += count
        return inputs
