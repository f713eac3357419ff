"""Trains a scikit-learn style classifier with MRW."""

import torch
from sklearn.datasets import make_moons
from skorch import NeuralNetClassifier
from torch import nn

from torch_dfo import MRW

torch.manual_seed(0)
x, y = make_moons(1000, noise=0.1, random_state=0)
x = x.astype("float32")

net = NeuralNetClassifier(
    nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2)),
    criterion=nn.CrossEntropyLoss,
    optimizer=MRW,
    lr=1.0,  # skorch's default, 0.01, would make every move a hundred times too small
    optimizer__weights_per_step=64,
    batch_size=-1,
    max_epochs=15,
)
net.fit(x, y)
print(f"accuracy {net.score(x, y):.1%} on the {net.optimizer_.report.path} path")
