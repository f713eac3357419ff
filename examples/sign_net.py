"""Minimizes the error rate of a net with sign activations and rounded weights."""

import os

import torch
import torch.nn.functional as F
from torch import nn

from torch_dfo import AWDO, ES, MRW

STEP_COUNT = 3 if os.environ.get("EXAMPLE_SMALL") == "1" else 500


class SignNet(nn.Module):
    """Its weights are rounded to tenths, and each hidden unit gives -1, 0 or 1."""

    def __init__(self):
        super().__init__()
        self.hidden, self.output = nn.Linear(2, 16), nn.Linear(16, 2)

    def forward(self, x):
        x = F.linear(x, self.hidden.weight.round(decimals=1), self.hidden.bias).sign()
        return F.linear(x, self.output.weight.round(decimals=1), self.output.bias)


torch.manual_seed(0)
points = torch.randn(2000, 2)
labels = (points.norm(dim=1) > 1.2).long()
train, test = slice(1000), slice(1000, None)


def compute_error_rate(model, rows):
    return (model(points[rows]).argmax(1) != labels[rows]).float().mean()


for optimizer_class in (MRW, AWDO, ES):
    torch.manual_seed(1)
    model = SignNet()
    before = compute_error_rate(model, train)
    optimizer = optimizer_class(model.parameters())
    # A step of MRW visits every weight.
    for _ in range(STEP_COUNT // 10 + 1 if optimizer_class is MRW else STEP_COUNT):
        optimizer.step(lambda model=model: compute_error_rate(model, train))
    print(
        f"{optimizer_class.__name__:4} error {before:.1%} -> {optimizer.report.loss:.1%}, "
        f"held out {compute_error_rate(model, test):.1%} ({optimizer.report.path} path)"
    )
