"""Small nets that together use every part of the Triton kernels."""

import functools

import torch
from dense_nets import ACTIVATIONS, LOSSES, MODULES, OUTER_FUNCTIONS, PENALTIES, create_dense_net
from torch import nn


def create_net_with_every_layer_kind(dtype):
    """Normalized inputs, dropout, both normalizations, a penalty and an outer function."""
    net = nn.Sequential(
        *(MODULES["layer norm"](6), nn.Linear(6, 17), nn.GELU(), nn.Dropout(0.3)),
        *(nn.Linear(17, 5), MODULES["batch norm"](5), nn.Tanh(), nn.Linear(5, 3)),
    ).to(dtype)
    x, labels, params = (
        torch.randn(37, 6, dtype=dtype),
        torch.randint(3, (37,)),
        [*net.parameters()],
    )

    def closure():
        loss = LOSSES["cross-entropy"](net(x), None, labels, None)
        return OUTER_FUNCTIONS["sqrt"](loss + PENALTIES["magnitudes"](params))

    return params, closure


COMPILED_NETS = {
    "every layer kind": functools.partial(create_net_with_every_layer_kind, torch.float32),
    "float64": functools.partial(create_dense_net, ACTIVATIONS["sigmoid"], LOSSES["mse"]),
}
