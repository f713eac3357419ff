"""The models that the step benchmark crosses with every optimizer and peer."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_dfo.studies.mnist.data import load_paper_digits
from torch_dfo.studies.mnist.net import build_net, encode_one_hot


@dataclass
class Workload:
    net: nn.Module
    x: Tensor
    y: Tensor
    criterion: Callable[[Tensor, Tensor], Tensor]
    sizes: tuple[int, ...] = ()  # of a dense net's layers, inputs first

    def compute_loss(self) -> Tensor:
        return self.criterion(self.net(self.x), self.y)

    @property
    def weight_count(self) -> int:
        return sum(param.numel() for param in self.net.parameters())

    def to(self, device: str) -> "Workload":
        self.net, self.x, self.y = self.net.to(device), self.x.to(device), self.y.to(device)
        return self


class CustomForward(nn.Module):
    def __init__(self, sizes: tuple[int, ...], activation: nn.Module) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        return self.layers[-1](x)


class BareProducts(nn.Module):
    def __init__(self, sizes: tuple[int, ...], activation: nn.Module) -> None:
        super().__init__()
        pairs = [*itertools.pairwise(sizes)]
        self.matrices = nn.ParameterList(torch.randn(a, b) / a**0.5 for a, b in pairs)
        self.biases = nn.ParameterList(torch.zeros(b) for _, b in pairs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        for depth, (matrix, bias) in enumerate(zip(self.matrices, self.biases, strict=True)):
            x = (self.activation(x) if depth else x) @ matrix + bias
        return x


def create_sequential(sizes: tuple[int, ...], activation: nn.Module) -> nn.Module:
    layers = [(activation, nn.Linear(*pair)) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*[*itertools.chain(*layers)][1:])


def create_dense_workload(
    sizes: tuple[int, ...],
    rows: int,
    activation: Callable[[], nn.Module] = nn.Tanh,
    criterion: Callable[..., Tensor] = F.mse_loss,
    style: Callable[..., nn.Module] = create_sequential,
) -> Workload:
    """Targets come from a random linear teacher, so that there is something to learn."""
    x = torch.randn(rows, sizes[0])
    y = x @ torch.randn(sizes[0], sizes[-1]) / sizes[0] ** 0.5
    if criterion is F.cross_entropy:
        y = y.argmax(1)
    elif criterion is BINARY:
        y = (y > 0).float()
    return Workload(style(sizes, activation()), x, y, criterion, sizes)


def create_paper_workload() -> Workload:
    images, labels = load_paper_digits()

    def compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
        return BINARY(logits, targets, reduction="sum") / len(targets)

    return Workload(build_net(), images, encode_one_hot(labels), compute_loss, (400, 25, 10))


def create_classifier(net: nn.Module, *shape: int) -> Workload:
    return Workload(net, torch.randn(shape), torch.randint(10, shape[:1]), F.cross_entropy)


def create_cnn(
    rows: int, width: int = 8, side: int = 28, norm: type[nn.Module] = nn.Identity
) -> Workload:
    blocks = [
        (nn.Conv2d(a, b, 3, padding=1), norm(b), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((1, width), (width, 2 * width))
    ]
    head = nn.Flatten(), nn.Linear(2 * width * (side // 4) ** 2, 10)
    return create_classifier(nn.Sequential(*itertools.chain(*blocks), *head), rows, 1, side, side)


def create_transformer(rows: int, width: int = 32, length: int = 16) -> Workload:
    block = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
    net = nn.Sequential(block, nn.Flatten(), nn.Linear(length * width, 10))
    return create_classifier(net, rows, length, width)


class Recurrent(nn.Module):
    def __init__(self, optimizer_class: type[nn.Module], inputs: int, width: int) -> None:
        super().__init__()
        self.cell, self.head = (
            optimizer_class(inputs, width, batch_first=True),
            nn.Linear(width, 10),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.cell(x)[0][:, -1])


class Rosenbrock(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.point = nn.Parameter(torch.randn(size))

    def forward(self, shift: Tensor) -> Tensor:
        z = self.point - shift
        return 100 * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2


def create_rosenbrock(size: int) -> Workload:
    return Workload(Rosenbrock(size), torch.ones(1), torch.ones(1), lambda terms, _: terms.sum())


def create_dropout_workload(sizes: tuple[int, ...], rows: int) -> Workload:
    net = create_sequential(sizes, nn.Sequential(nn.ReLU(), nn.Dropout(0.2)))
    return create_classifier(net, rows, sizes[0])


def create_normalized_workload(sizes: tuple[int, ...], rows: int) -> Workload:
    """With LayerNorm after the one hidden layer."""
    net = create_sequential(sizes, nn.Sequential(nn.LayerNorm(sizes[1]), nn.GELU()))
    return create_classifier(net, rows, sizes[0])


def compute_rmse(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(outputs, targets).sqrt()


BINARY, CLASSES = F.binary_cross_entropy_with_logits, F.cross_entropy

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "paper 400-25-10, 5000 rows": create_paper_workload,
    "8-10-1 tanh MSE, 32 rows": lambda: create_dense_workload((8, 10, 1), 32),
    "13-40-40-1 sigmoid MSE, 3800 rows": lambda: create_dense_workload(
        (13, 40, 40, 1), 3800, nn.Sigmoid
    ),
    "23-37-39-2 sigmoid MSE, 1000 rows": lambda: create_dense_workload(
        (23, 37, 39, 2), 1000, nn.Sigmoid
    ),
    "20-32-1 ReLU L1, 1000 rows, custom": lambda: create_dense_workload(
        (20, 32, 1), 1000, nn.ReLU, F.l1_loss, CustomForward
    ),
    "64-64-10 GELU CE, 2000 rows, bare": lambda: create_dense_workload(
        (64, 64, 10), 2000, nn.GELU, CLASSES, BareProducts
    ),
    "50-32-16-4 SiLU BCE, 60000 rows": lambda: create_dense_workload(
        (50, 32, 16, 4), 60000, nn.SiLU, BINARY
    ),
    "16-32x4-2 tanh Huber, 2000 rows": lambda: create_dense_workload(
        (16, *[32] * 4, 2), 2000, nn.Tanh, F.huber_loss
    ),
    "32-64x6-10 ReLU CE, 1000 rows": lambda: create_dense_workload(
        (32, *[64] * 6, 10), 1000, nn.ReLU, CLASSES
    ),
    "784-1024-256-10 ReLU CE, 32 rows": lambda: create_dense_workload(
        (784, 1024, 256, 10), 32, nn.ReLU, CLASSES
    ),
    "784-1280-10 ReLU CE, 1000 rows": lambda: create_dense_workload(
        (784, 1280, 10), 1000, nn.ReLU, CLASSES
    ),
    "CNN, 128 images": lambda: create_cnn(128),
    "transformer block, 32 sequences": lambda: create_transformer(32),
    "LSTM, 64 sequences": lambda: create_classifier(Recurrent(nn.LSTM, 8, 32), 64, 20, 8),
    "Rosenbrock, 100 weights": lambda: create_rosenbrock(100),
    "Rosenbrock, 100000 weights": lambda: create_rosenbrock(100_000),
}

#: A check on the tuning. Of these, only the GRU and the net with dropout have been profiled.
UNTUNED: dict[str, Callable[[], Workload]] = {
    "120-84-7 Mish CE, 3000 rows": lambda: create_dense_workload(
        (120, 84, 7), 3000, nn.Mish, CLASSES
    ),
    "5-100-50-3 ELU L1, 12000 rows": lambda: create_dense_workload(
        (5, 100, 50, 3), 12000, nn.ELU, F.l1_loss
    ),
    "30-48x3-1 softplus BCE, 300 rows": lambda: create_dense_workload(
        (30, *[48] * 3, 1), 300, nn.Softplus, BINARY
    ),
    "100-64-10 with dropout, 1500 rows": lambda: create_dropout_workload((100, 64, 10), 1500),
    "40-56-10 with LayerNorm, 2500 rows": lambda: create_normalized_workload((40, 56, 10), 2500),
    "30-50-2 tanh RMSE, 2500 rows": lambda: create_dense_workload(
        (30, 50, 2), 2500, criterion=compute_rmse
    ),
    "CNN with BatchNorm, 48 images": lambda: create_cnn(48, 6, 16, nn.BatchNorm2d),
    "GRU, 200 sequences": lambda: create_classifier(Recurrent(nn.GRU, 5, 24), 200, 10, 5),
}
