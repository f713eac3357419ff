"""Trains with MRW in an accelerate loop."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torch_dfo import MRW

torch.manual_seed(0)
inputs = torch.randn(1024, 2)
labels = (inputs[:, 0] * inputs[:, 1] > 0).long()

accelerator = Accelerator()
net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
inner_optimizer = MRW(net.parameters())
loader = DataLoader(TensorDataset(inputs, labels), batch_size=256, shuffle=True)
model, optimizer, loader = accelerator.prepare(net, inner_optimizer, loader)

for epoch in range(10):
    for x, y in loader:

        def closure(x=x, y=y):
            return F.cross_entropy(model(x), y)

        optimizer.step(closure)
    # The wrapper returns nothing and has no report, so read the wrapped optimizer's.
    report = inner_optimizer.report
    accelerator.print(f"epoch {epoch}: loss {report.loss:.3f} ({report.path} path)")
