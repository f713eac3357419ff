"""A stack of small independent nets, which train as one problem."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_dfo import Hybrid

HIDDEN_SIZE = 8
STEP_COUNT = 6  # of ten line searches each; longer training validates worse
LINEAR_GAIN = 0.3  # makes the weight decay of the linear term stronger than the hidden layer's


class NetStack(NamedTuple):
    """Each net is a tanh layer plus a linear term, which keeps responding where tanh saturates.

    `output_weight` is never negative. That costs no generality, since tanh is odd, and it makes
    a net decrease with a feature whose `hidden_weight` and `linear_weight` are at most 0.
    """

    hidden_weight: Tensor  # [net_count, HIDDEN_SIZE, feature_count]
    hidden_bias: Tensor  # [net_count, HIDDEN_SIZE, 1]
    output_weight: Tensor  # [net_count, 1, HIDDEN_SIZE]
    linear_weight: Tensor  # [net_count, feature_count]
    output_bias: Tensor  # [net_count, 1]

    def predict(self, features: Tensor) -> Tensor:
        """From [row_count, feature_count] to [net_count, row_count]."""
        sums = self.hidden_weight.flatten(0, 1) @ features.T
        hidden = (sums.unflatten(0, self.hidden_weight.shape[:2]) + self.hidden_bias).tanh()
        linear = LINEAR_GAIN * self.linear_weight @ features.T
        return (self.output_weight @ hidden)[:, 0] + linear + self.output_bias


class Regularization(NamedTuple):
    weight_decay: float
    # The weight of each season's mean error, against 1 for the deviations from it. Residuals
    # are autocorrelated, so a lower weight keeps slow features from fitting a few seasons.
    seasonal_weight: float


def train_nets(
    features: Tensor,
    heads: Tensor,
    is_training_row: Tensor,
    season_indices: Tensor,
    is_pumping: Tensor,
    regularization: Regularization,
    seed: int,
) -> NetStack:
    """Train one net for each row of `is_training_row` [net_count, row_count], by least squares."""
    net_count, feature_count = len(is_training_row), features.shape[1]
    generator = torch.Generator().manual_seed(seed)
    shape = (net_count, HIDDEN_SIZE)
    hidden_weight = features.new_empty(*shape, feature_count).normal_(generator=generator)
    hidden_weight = torch.where(is_pumping, -hidden_weight.abs(), hidden_weight)
    nets = NetStack(
        hidden_weight=0.3 * hidden_weight / feature_count**0.5,
        hidden_bias=features.new_empty(*shape, 1).normal_(std=0.5, generator=generator),
        output_weight=features.new_full((net_count, 1, HIDDEN_SIZE), 0.2),
        linear_weight=features.new_zeros(net_count, feature_count),
        output_bias=features.new_zeros(net_count, 1),
    )
    for parameter in nets:
        parameter.requires_grad_()
    input_bounds = (None, torch.where(is_pumping, 0.0, torch.inf))
    decay = {"weight_decay": regularization.weight_decay}
    groups: list[dict[str, Any]] = [
        {"params": [nets.hidden_weight, nets.linear_weight], "bounds": input_bounds, **decay},
        {"params": [nets.output_weight], "bounds": (0.0, None), **decay},
        {"params": [nets.hidden_bias, nets.output_bias]},
    ]
    # Short walks through the closure, since compiling a faster path takes longer than training.
    optimizer = Hybrid(groups, history_size=20, weights_per_step=4, evaluate="closure", seed=seed)

    mask = is_training_row.to(features)
    membership = torch.nn.functional.one_hot(season_indices).to(features)
    season_sizes = (mask @ membership).clamp(min=1)

    def compute_loss() -> Tensor:
        errors = (nets.predict(features) - heads) * mask
        seasonal = ((errors @ membership).square() / season_sizes).sum(1)
        squares = errors.square().sum(1) - (1 - regularization.seasonal_weight) * seasonal
        return (squares / mask.sum(1)).sum()

    for _ in range(STEP_COUNT):
        optimizer.step(compute_loss)
    return NetStack(*(parameter.detach().double() for parameter in nets))
