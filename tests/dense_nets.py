"""The nets and losses that have kernels. A new activation or loss needs one row here."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import nn

ACTIVATIONS = {
    "none": lambda z: z,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": nn.ReLU(inplace=True),
    "silu": F.silu,
    "mish": F.mish,
    "gelu": F.gelu,
    "gelu, tanh approximation": nn.GELU("tanh"),
    "leaky relu": nn.LeakyReLU(0.2),
    "elu": nn.ELU(0.7),
    "selu": F.selu,
    "softplus": nn.Softplus(2.0),
    "relu6": F.relu6,
    "sign": torch.sign,
}


def compute_log_loss(p, y):
    return -(y * torch.log(p) + (1 - y) * torch.log(1 - p)).sum() / len(y)


def compute_log_odds(p, weight):
    return (weight * torch.log(p) - weight * torch.log(1 - p)).mean()


# Of the outputs z, targets y in [0, 1], class labels c and row weights w.
LOSSES = {
    "mse": lambda z, y, c, w: F.mse_loss(z, y),
    "mse of sigmoid": lambda z, y, c, w: F.mse_loss(z.sigmoid(), y, reduction="sum"),
    "squares": lambda z, y, c, w: 0.5 * ((y - z) ** 2).sum(1).mean() + 3,
    "weighted squares": lambda z, y, c, w: (w[:, None] * (z - y).square()).mean(),
    "flattened": lambda z, y, c, w: (z.flatten() - y.flatten()).pow(2).mean(),
    "l1": lambda z, y, c, w: F.l1_loss(z, y),
    "huber": lambda z, y, c, w: F.huber_loss(z, y, delta=0.4),
    "smooth l1": lambda z, y, c, w: F.smooth_l1_loss(z, y, beta=0.3),
    "logits": lambda z, y, c, w: F.binary_cross_entropy_with_logits(z, y),
    "weighted logits": lambda z, y, c, w: F.binary_cross_entropy_with_logits(z, y, w[:, None]),
    "probabilities": lambda z, y, c, w: F.binary_cross_entropy(z.sigmoid(), y.round()),
    "written out": lambda z, y, c, w: compute_log_loss(z.sigmoid(), y.round()),
    "soft margin": lambda z, y, c, w: F.soft_margin_loss(z, 2 * y.round() - 1),
    "cross-entropy": lambda z, y, c, w: F.cross_entropy(z, c),
    "class weights": lambda z, y, c, w: F.cross_entropy(z, c, w[: z.shape[1]], ignore_index=1),
    "smoothed": lambda z, y, c, w: F.cross_entropy(z, c, label_smoothing=0.1),
    "soft targets": lambda z, y, c, w: F.cross_entropy(z, y),
    "unreduced": lambda z, y, c, w: (F.cross_entropy(z, c, reduction="none") * w).sum(),
    "picked": lambda z, y, c, w: -z.log_softmax(-1)[torch.arange(len(c)), c].mean(),
    "swapped mse": lambda z, y, c, w: F.mse_loss(y, z),
    "swapped huber": lambda z, y, c, w: F.huber_loss(y, z, delta=0.4),
    "swapped smooth l1": lambda z, y, c, w: F.smooth_l1_loss(y, z, beta=0.3),
    "output weights": lambda z, y, c, w: (w[:3] * (z - y) ** 2).mean(),
    "element weights": lambda z, y, c, w: F.mse_loss(z, y, weight=y.flip(0)),
    "boolean mask": lambda z, y, c, w: ((z - y).abs() * (y > 0.3)).sum(),
    "pos_weight": lambda z, y, c, w: F.binary_cross_entropy_with_logits(z, y, pos_weight=w[:3]),
    "weight and pos_weight": lambda z, y, c, w: F.binary_cross_entropy_with_logits(
        z, y.round(), w[:, None], pos_weight=5 * w[:3]
    ),
    "weighted probabilities": lambda z, y, c, w: F.binary_cross_entropy(z.sigmoid(), y, w[:3]),
    "scaled outputs": lambda z, y, c, w: F.mse_loss(z * w[:3], y),
    "rmse": lambda z, y, c, w: F.mse_loss(z, y).sqrt(),
    "residual norm": lambda z, y, c, w: (z - y).norm() / 3,
}
# Of a positive loss.
OUTER_FUNCTIONS = {
    **{f.__name__: f for f in (torch.sqrt, torch.rsqrt, torch.log, torch.log2, torch.log1p)},
    **{f.__name__: f for f in (torch.exp, torch.exp2, torch.expm1, torch.tanh, torch.sigmoid)},
    **{f.__name__: f for f in (torch.atan, torch.asinh, torch.square)},
    "psnr": lambda loss: 10 * torch.log10(1 / loss),
    "nested": lambda loss: 2 - (0.5 * loss + 1e-3).pow(1.5).log().reshape(1).mean(),
    "hinge": lambda loss: (loss - 0.1).relu(),
    "clamped": lambda loss: loss.clamp(min=1e-3).clamp_min(0.01).clamp(max=9).clamp_max(8).sqrt(),
}


def randomize_module(module, frozen_names=()):
    for name, tensor in module.double().state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
        if name in frozen_names:
            tensor.requires_grad_(False)
    return module


# Each takes the number of units.
MODULES = {
    "dropout": lambda n: nn.Dropout(0.3),
    "native dropout": lambda n: lambda z: torch.native_dropout(z, 0.3, True)[0],
    "layer norm": lambda n: randomize_module(nn.LayerNorm(n, eps=0.01)),
    "layer norm without bias": lambda n: randomize_module(nn.LayerNorm(n, bias=False)),
    "layer norm without parameters": lambda n: nn.LayerNorm(n, elementwise_affine=False),
    "frozen layer norm": lambda n: randomize_module(nn.LayerNorm(n), ["weight", "bias"]),
    "batch norm": lambda n: randomize_module(nn.BatchNorm1d(n, eps=0.01)).eval(),
    "batch norm, frozen weight": lambda n: randomize_module(nn.BatchNorm1d(n), ["weight"]).eval(),
    "frozen batch norm": lambda n: randomize_module(nn.BatchNorm1d(n), ["weight", "bias"]).eval(),
}
PENALTIES = {
    "squares": lambda params: 0.1 * sum(p.pow(2).sum() for p in params),
    "magnitudes": lambda params: 0.02 * params[0].abs().sum() + params[1].abs().mean(),
    "norms": lambda params: 0.1 * params[0].norm() ** 2 + 0.01 * params[2].norm(1),
    "stacked": lambda params: torch.stack([(p * p).sum() for p in params]).sum() / 10,
}


def create_dense_net(
    activation, loss, sizes=(9, 6, 3), rows=70, dtype=torch.float64, scale=1.0, **options
):
    layers = [nn.Linear(*pair, dtype=dtype, **options) for pair in itertools.pairwise(sizes)]
    x = scale * torch.randn(rows, sizes[0], dtype=dtype) * (torch.rand(rows, sizes[0]) < 0.5)
    y, w = torch.rand(rows, sizes[-1], dtype=dtype), torch.rand(rows + 3, dtype=dtype)[:rows]
    labels = torch.randint(sizes[-1], (rows,))

    def closure():
        values = x
        for layer in layers[:-1]:
            values = activation(layer(values))
        return loss(layers[-1](values), y, labels, w)

    return [param for layer in layers for param in layer.parameters()], closure


def create_net_with_module(create_module, position, loss, row_count=70):
    """A 6-8-4-3 net, with one module inserted at `position` and another one layer later."""
    stages = [nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 3)]
    for index in (position + 2, position):
        stages.insert(index, create_module([6, 8, 8, 4, 4, 3][index]))
    modules = nn.ModuleList(stage for stage in stages if isinstance(stage, nn.Module)).double()
    x, y = torch.randn(row_count, 6).double().relu(), torch.rand(row_count, 3).double()
    labels, weights = torch.randint(3, (row_count,)), torch.rand(row_count).double()

    def closure():
        return loss(functools.reduce(lambda z, stage: stage(z), stages, x), y, labels, weights)

    return [param for param in modules.parameters() if param.requires_grad], closure
