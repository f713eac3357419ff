"""A small net from observations to actions, evaluated for many weights at once."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from torch_dfo.studies.control.observations import ObservationFormat
from torch_dfo.studies.storage import load_model, save_model

FORMAT_VERSION = 2
_MIN_STD = 1e-6  # an input that varies less is not scaled


class Policy(nn.Module):
    """Standardizes an observation, and passes it through tanh layers to an action.

    Args:
        sizes: The number of inputs, the hidden layers if any, and the number of outputs.
        first_action: The lowest of discrete actions; None for a box of actions.
        action_shape: Of a box of actions.
        observation_format: By default, any array of ``sizes[0]`` numbers.
    """

    mean: Tensor
    std: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self,
        sizes: list[int],
        first_action: int | None,
        action_shape: list[int],
        observation_format: ObservationFormat | None = None,
    ) -> None:
        super().__init__()
        self.observation_format = observation_format or ObservationFormat(sizes[0])
        self.sizes, self.first_action, self.action_shape = sizes, first_action, action_shape
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        for name, size in ("mean", 0), ("std", 0), ("low", -1), ("high", -1):
            self.register_buffer(name, torch.ones(sizes[size]))

    @classmethod
    def create_untrained(
        cls,
        observations: np.ndarray,
        observation_format: ObservationFormat,
        action_space: Box | Discrete,
        hidden: list[int],
        seed: int,
    ) -> "Policy":
        """A policy for encoded observations like the rows of ``observations``."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            sizes = [observations.shape[1], *hidden]
            if isinstance(action_space, Discrete):
                policy = cls(
                    [*sizes, int(action_space.n)], int(action_space.start), [], observation_format
                )
            else:
                policy = cls(
                    [*sizes, action_space.low.size], None, [*action_space.shape], observation_format
                )
                policy.low.copy_(torch.tensor(action_space.low.ravel()))
                policy.high.copy_(torch.tensor(action_space.high.ravel()))
        policy.mean.zero_()
        if not observation_format.categories:  # a rare category would become a huge input
            std = observations.std(0)
            policy.mean.copy_(torch.tensor(observations.mean(0)))
            policy.std.copy_(torch.tensor(np.where(std > _MIN_STD, std, 1.0)))
        # With small outputs, the first perturbations already change the policy's actions.
        for param in policy.layers[-1].parameters():
            param.detach().mul_(0.01)
        return policy

    def get_stacked_weights(self) -> dict[str, Tensor]:
        """This policy as a population of one, with its `mean` and `std`."""
        tensors = {**dict(self.named_parameters()), "mean": self.mean, "std": self.std}
        return {name: tensor.detach()[None] for name, tensor in tensors.items()}

    def update_statistics(self, moments: np.ndarray, count: int, total_count: int) -> None:
        """Adds `count` observations, of `total_count` so far, to `mean` and `std`.

        `moments` has their sums and the sums of their squares.
        """
        weight, (mean, square) = (
            count / total_count,
            self.mean.new_tensor(moments / count, dtype=torch.float64),
        )
        variance = (1 - weight) * self.std.square() + weight * (square - mean.square())
        variance += weight * (1 - weight) * (mean - self.mean).square()
        self.mean.lerp_(mean.float(), weight)
        self.std.copy_(torch.where(variance > _MIN_STD**2, variance.sqrt(), 1.0))

    def compute_actions(self, weights: Mapping[str, Tensor], observations: Tensor) -> Tensor:
        """The action of each of the stacked ``weights`` for its own row of ``observations``."""
        mean, std = weights.get("mean", self.mean), weights.get("std", self.std)
        values = ((observations - mean) / std)[:, :, None]
        for index in range(len(self.sizes) - 1):
            weight, bias = weights[f"layers.{index}.weight"], weights[f"layers.{index}.bias"]
            values = torch.baddbmm(bias[:, :, None], weight, values.tanh() if index else values)
        values = values[:, :, 0]
        if self.first_action is not None:
            return values.argmax(1) + self.first_action
        width = self.high - self.low
        values = torch.where(width.isfinite(), self.low + width * (2 * values).sigmoid(), values)
        return values.clamp(self.low, self.high).reshape(len(values), *self.action_shape)

    def forward(self, observation: Any) -> Any:
        """The action for one observation, ready for ``env.step``."""
        self.observation_format.validate_observation(observation)
        inputs = self.observation_format.encode_observation(observation)
        row = torch.tensor(inputs, dtype=torch.float32, device=self.mean.device)
        return self.compute_actions(self.get_stacked_weights(), row[None]).cpu().numpy()[0]

    def export_content(self) -> dict[str, Any]:
        return {
            "shape": [self.sizes, self.first_action, self.action_shape],
            "observation_format": self.observation_format._asdict(),
            "state": self.state_dict(),
        }

    @classmethod
    def from_content(cls, content: dict[str, Any]) -> "Policy":
        if content.get("format_version") == 1:
            content["state"]["std"] = content["state"].pop("spread")
        fields = content.get("observation_format")
        policy = cls(*content["shape"], fields and ObservationFormat(**fields))  # type: ignore[call-arg]
        policy.load_state_dict(content["state"])
        return policy

    def save(self, path: Path) -> None:
        save_model(path, "Policy", FORMAT_VERSION, self.export_content())

    @classmethod
    def load(cls, path: str | Path) -> "Policy":
        return load_model(path, "Policy", FORMAT_VERSION, cls.from_content)
