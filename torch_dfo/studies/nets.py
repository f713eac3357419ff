"""The architecture that both papers train."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn


def build_sigmoid_net(sizes: Sequence[int], max_weight: float, seed: int) -> nn.Sequential:
    """Sigmoid hidden layers and a linear output, with parameters uniform in ±`max_weight`."""
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.Sigmoid())]
    net = nn.Sequential(*layers[:-1])
    generator = torch.Generator().manual_seed(seed)
    for parameter in net.parameters():
        nn.init.uniform_(parameter, -max_weight, max_weight, generator=generator)
    return net
