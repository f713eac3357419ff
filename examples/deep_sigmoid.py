"""Trains a net of 20 sigmoid layers, in which gradients vanish, by each method."""

import os

import torch
import torch.nn.functional as F
from torch import nn

from torch_dfo import AWDO, ES, MRW

SEED_COUNT, STEP_COUNT = (1, 4) if os.environ.get("EXAMPLE_SMALL") == "1" else (3, 2000)
WIDTH = 8
torch.manual_seed(0)
x = torch.randn(128, 2, dtype=torch.float64)
y = (x[:, :1] + x[:, 1:] > 0).double()


def build_deep_net(seed):
    torch.manual_seed(seed)
    layers = [nn.Linear(WIDTH if index else 2, WIDTH) for index in range(20)]
    hidden = [module for layer in layers for module in (layer, nn.Sigmoid())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 1)).double()


def train_model(optimizer_class, options, step_count, seed):
    model = build_deep_net(seed)
    optimizer = optimizer_class(model.parameters(), **options)

    def closure():
        loss = F.binary_cross_entropy_with_logits(model(x), y)
        if optimizer_class in (torch.optim.SGD, torch.optim.Adam):
            optimizer.zero_grad()
            loss.backward()
        return loss

    for _ in range(step_count):
        if optimizer.step(closure) < 1e-3:
            break
    return f"{closure().item():.3f} ({((model(x) > 0) == y).double().mean():.0%})"


net = build_deep_net(0)
F.binary_cross_entropy_with_logits(net(x), y).backward()
first, last = net[0].weight.grad.norm(), net[-1].weight.grad.norm()
print(f"gradient norm: {first:.0e} in the first layer, {last:.0e} in the last")
for optimizer_class, options, step_count in [
    (torch.optim.SGD, {"lr": 0.5}, STEP_COUNT),
    (torch.optim.Adam, {"lr": 0.01}, STEP_COUNT),
    (MRW, {}, STEP_COUNT // 20 + 1),  # each of its steps visits 1,024 weights
    (AWDO, {}, STEP_COUNT),
    (ES, {}, STEP_COUNT),
]:
    results = [
        train_model(optimizer_class, options, step_count, seed) for seed in range(SEED_COUNT)
    ]
    print(f"{optimizer_class.__name__:4} loss (accuracy):", *results)
