"""Runs one optimizer on one evaluation path, on a small regression problem."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from backend_comparison import COORDINATE_PATHS, POPULATION_PATHS
from optimizer_table import DERIVATIVE_FREE_CLASSES, GRADIENT_FACTORIES
from problems import create_mlp

from torch_dfo import CG, MRW, Hybrid


def create_config(factory, path=None):
    """A `path` of None leaves the choice of backend to the optimizer."""
    return pytest.param((factory, path), id="-".join(filter(None, (factory.__name__, path))))


DERIVATIVE_FREE_CONFIGS = [
    create_config(optimizer_class, path)
    for optimizer_class in DERIVATIVE_FREE_CLASSES
    for path in ("closure", *(COORDINATE_PATHS if optimizer_class is MRW else POPULATION_PATHS))
]
CONFIGS = [*DERIVATIVE_FREE_CONFIGS, *map(create_config, GRADIENT_FACTORIES)]
DEFAULT_CONFIGS = [*map(create_config, [*DERIVATIVE_FREE_CLASSES, *GRADIENT_FACTORIES])]


def parametrize_harness(configs):
    """Runs a test on `configs` instead of `CONFIGS`."""
    return pytest.mark.parametrize("harness", configs, indirect=True)


# For properties that do not depend on the path, or that CG and Hybrid do not have.
default_paths_only = parametrize_harness(DEFAULT_CONFIGS)
derivative_free_only = parametrize_harness(DERIVATIVE_FREE_CONFIGS)
derivative_free_default_paths_only = parametrize_harness(
    [*map(create_config, DERIVATIVE_FREE_CLASSES)]
)


class OptimizerHarness:
    def __init__(self, factory, path):
        self.factory, self.path = factory, path
        self.optimizer_class = factory if isinstance(factory, type) else Hybrid
        self.is_derivative_free = factory in DERIVATIVE_FREE_CLASSES
        self.reset()

    def reset(self, *middle, dtype=torch.float32):
        self.net = create_mlp((3, 4, 1), *middle, dtype=dtype, seed=0)
        self.x = torch.randn(32, 3).to(dtype)
        self.y = self.x[:, :1] - self.x[:, 1:2]

    def create_optimizer(self, params=None, **options):
        if self.is_derivative_free:
            size_option = "weights_per_step" if self.factory is MRW else "population"
            evaluate = "closure" if self.path == "closure" else "auto"
            options = {size_option: 8, "evaluate": evaluate} | options
        elif self.factory is CG:
            options.pop("seed", None)  # it draws nothing
        self.optimizer = self.factory(
            self.net.parameters() if params is None else params, **options
        )
        return self.optimizer

    def compute_loss(self):
        return F.mse_loss(self.net(self.x), self.y)

    def run_steps(self, step_count=12, closure=None):
        for _ in range(step_count):
            self.optimizer.step(closure or self.compute_loss)
        return self.get_weights()

    def get_weights(self):
        return torch.cat([p.detach().flatten().double() for p in self.net.parameters()])

    @contextlib.contextmanager
    def expect_improvement(self):
        before = self.compute_loss().item()
        yield
        assert self.compute_loss().item() < before
