"""Audits a net that Adam has left with a dead unit, and takes the better weights."""

import torch
import torch.nn.functional as F
from torch import nn

from torch_dfo import Verdict, audit

x = torch.linspace(-1, 1, 65)[:, None]
y = x.abs()

# Two ReLU units can fit |x| exactly, but the second starts below zero for every input.
model = nn.Sequential(nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1))
with torch.no_grad():
    model[0].weight.copy_(torch.tensor([[1.0], [-0.1]]))
    model[0].bias.copy_(torch.tensor([0.0, -0.3]))
    model[2].weight.fill_(1.0)
    model[2].bias.zero_()


def closure():
    return F.mse_loss(model(x), y)


adam = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(500):
    adam.zero_grad()
    closure().backward()
    adam.step()

result = audit(model.parameters(), closure)
print(result)
assert result.verdict == Verdict.BETTER_MINIMUM

result.apply()  # until here the model is as Adam left it
print(f"loss with the better weights: {closure().item():.2g}")
