"""The small models and objectives that the tests share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector


def create_mlp(sizes, *middle, dtype=None, seed=None):
    """A tanh net whose `sizes` are (inputs, hidden, outputs). `middle` precedes the tanh."""
    if seed is not None:
        torch.manual_seed(seed)
    first, last = nn.Linear(*sizes[:2]), nn.Linear(*sizes[1:])
    return nn.Sequential(first, *middle, nn.Tanh(), last).to(dtype)


def create_regression(*middle, dtype=torch.float32):
    """Returns a model and its closure, both the same in every call."""
    model = create_mlp((3, 5, 1), *middle, dtype=dtype, seed=0)
    x = torch.randn(32, 3, dtype=dtype)
    y = x[:, :1].sin() + x[:, 1:2]
    return model, lambda: F.mse_loss(model(x), y)


def compute_rosenbrock(w):
    return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum()


def flatten_parameters(model):
    return parameters_to_vector(model.parameters()).detach()


def run_steps(optimizer, closure, step_count):
    for _ in range(step_count):
        optimizer.step(closure)
    return optimizer.report


class RegressionProblem:
    """A float64 net and its data. Subclasses add closures as methods."""

    def __init__(self):
        self.net = create_mlp((4, 5, 3), dtype=torch.float64)
        self.params = [*self.net.parameters()]
        self.x = torch.randn(16, 4, dtype=torch.float64)
        self.y = torch.randn(16, 3, dtype=torch.float64)
        self.labels = torch.randint(3, (16,))
        self.buffer = torch.zeros(16, 3, dtype=torch.float64)
        self.generator = torch.Generator(self.x.device)
        self.early_view = self.params[0].t()[1:]
        self.log = []

    @property
    def output(self):
        return self.net(self.x)

    def compute_mse(self, output=None):
        return F.mse_loss(self.output if output is None else output, self.y)

    def compute_decay(self):
        return 0.01 * self.params[0].square().sum()
