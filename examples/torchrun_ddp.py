"""Trains on several processes, each with its own data.

torchrun --nproc-per-node 2 examples/torchrun_ddp.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_dfo import ES

dist.init_process_group("gloo")
rank = dist.get_rank()

torch.manual_seed(rank)  # the ranks need share neither data nor seed
x = torch.randn(512, 2)
y = (x[:, 0] * x[:, 1] > 0).long()
model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2)))
optimizer = ES(model.parameters())


def closure():
    return F.cross_entropy(model(x), y)


for _ in range(60):
    optimizer.step(closure)

# The loss is the mean over the ranks, and all hold the same weights.
checksum = sum(param.sum().item() for param in model.parameters())
print(f"rank {rank}: loss {optimizer.report.loss:.4f}, sum of weights {checksum!r}\n", end="")
dist.destroy_process_group()
