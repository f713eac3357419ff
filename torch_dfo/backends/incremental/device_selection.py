"""Selects each visit's trial on the device, so that a whole search needs one transfer."""

import math

import numpy as np
import torch
from torch import Tensor

from ...core.candidates import CoordinateResult
from ...core.parameters import copy_to_host
from ..base import SearchContext


def select_trial(outputs: Tensor, costs: Tensor, sign: Tensor | float) -> Tensor:
    """The index of the first trial that lowers the cost, with shape `[1]`.

    `outputs` has a row of `pack_outputs` per trial, then one for the current value, which is
    selected if no trial is.
    """
    losses = outputs[:, 0].to(costs.device)
    cost_changes = (losses[:-1] - losses[-1]) * sign + costs
    is_lower = (cost_changes < 0) & (cost_changes > -math.inf)
    # argmax takes the first of equals.
    return torch.cat([is_lower, is_lower.new_ones(1)]).byte().argmax(0, keepdim=True)


def fetch_result(
    outputs: Tensor, choices: Tensor, context: SearchContext
) -> CoordinateResult | None:
    """From the `outputs` and the choice of every visit. None if a guard failed."""
    values = copy_to_host(torch.cat([outputs.flatten().to(choices.device).double(), choices]))
    table, chosen = values[: outputs.numel()].reshape(outputs.shape), values[outputs.numel() :]
    if table[:, :, 1:].any():
        return None
    with np.errstate(invalid="ignore"):
        changes = table[:, :, 0] - table[:, -1:, 0]
    indices = chosen.astype(np.int64)
    loss = context.loss + float(changes[range(len(indices)), indices].sum())
    return CoordinateResult(indices, loss, bool((changes != 0).any()))
