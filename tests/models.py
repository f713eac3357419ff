"""A table of small models with ordinary closures. Each entry gives (parameters, closure)."""

import torch
import torch.nn.functional as F
from problems import create_mlp
from torch import nn

MODELS = {}


def register_model(build):
    def build_with_dtype(dtype=torch.float64):
        previous = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            module, closure = build()
        finally:
            torch.set_default_dtype(previous)
        params = module.parameters() if isinstance(module, nn.Module) else module
        return [param for param in params if param.requires_grad], closure

    MODELS[build.__name__.removeprefix("build_")] = build_with_dtype
    return build_with_dtype


def create_classification(net, *shape):
    x, labels = torch.randn(*shape), torch.randint(3, shape[:1])
    return net, lambda: F.cross_entropy(net(x), labels)


def create_small_mlp(*middle):
    return create_mlp((6, 7, 3), *middle)


@register_model
def build_mlp():
    return create_classification(create_small_mlp(), 20, 6)


@register_model
def build_with_backward_and_penalty():
    net, x, y = create_small_mlp(), torch.randn(20, 6), torch.randn(20, 3)

    def closure():
        net.zero_grad()
        loss = F.mse_loss(net(x), y) + 0.01 * net[0].weight.pow(2).sum()
        loss.backward()
        return loss

    return net, closure


@register_model
def build_convolution():
    net = nn.Sequential(
        *(nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(3, 4, 2), nn.Tanh(), nn.AvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)),
    )
    return create_classification(net, 5, 2, 6, 6)


@register_model
def build_other_convolutions():
    net = nn.Sequential(
        *(
            nn.Conv1d(2, 4, 3, stride=2, dilation=2),
            nn.GroupNorm(2, 4),
            nn.Conv1d(4, 4, 1, groups=2),
        ),
        *(nn.ConvTranspose1d(4, 3, 2), nn.AdaptiveAvgPool1d(1), nn.Flatten()),
    )
    return create_classification(net, 5, 2, 12)


@register_model
def build_channels_last():
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.SiLU(), nn.Flatten(), nn.Linear(12, 3))
    return create_classification(net.to(memory_format=torch.channels_last), 5, 2, 3, 3)


@register_model
def build_batch_norm_in_training():
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)
    return create_classification(
        nn.Sequential(*layers, nn.BatchNorm1d(3, momentum=None)), 6, 2, 3, 3
    )


@register_model
def build_batch_norm_in_evaluation():
    return create_classification(create_small_mlp(nn.BatchNorm1d(7)).eval(), 20, 6)


@register_model
def build_dropout():
    return create_classification(create_small_mlp(nn.Dropout(0.4)), 20, 6)


class RecurrentClassifier(nn.Module):
    def __init__(self, layer_class):
        super().__init__()
        self.rnn, self.head = layer_class(3, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


@register_model
def build_lstm():
    return create_classification(RecurrentClassifier(nn.LSTM), 5, 3, 3)


@register_model
def build_gru():
    return create_classification(RecurrentClassifier(nn.GRU), 5, 3, 3)


@register_model
def build_transformer():
    block = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.1, batch_first=True)
    return create_classification(nn.Sequential(block, nn.Flatten(), nn.Linear(12, 3)), 4, 3, 4)


@register_model
def build_tied_weights():
    embedding, head = nn.Embedding(5, 4), nn.Linear(4, 5)
    head.weight = embedding.weight
    net, tokens = nn.Sequential(embedding, nn.Tanh(), head), torch.randint(5, (12,))
    return net, lambda: F.cross_entropy(net(tokens), tokens.roll(1))


@register_model
def build_layer_used_twice():
    layer = nn.Linear(3, 3)
    return create_classification(nn.Sequential(layer, nn.Tanh(), layer), 20, 3)


@register_model
def build_residual():
    net, x, y = create_small_mlp(nn.LayerNorm(7)), torch.randn(20, 6), torch.randn(20, 3)
    return net, lambda: (net(x) + net[0](x)[:, :3] - y).square().mean().sqrt()


@register_model
def build_frozen_last_layer():
    net = create_small_mlp()
    net[-1].requires_grad_(False)
    return create_classification(net, 20, 6)


@register_model
def build_bare_products():
    params = [nn.Parameter(torch.randn(shape)) for shape in ((6, 4), (4,), (4, 1), ())]
    x, y = torch.randn(20, 6), torch.randn(20, 1)
    first, bias, second, scale = params
    return params, lambda: ((x @ first + bias).sin() @ second * scale - y).abs().mean()


@register_model
def build_one_flat_storage():
    net = create_small_mlp()
    nn.utils.vector_to_parameters(torch.randn(73), net.parameters())
    return create_classification(net, 20, 6)


@register_model
def build_derivative_in_the_loss():
    net, x = create_small_mlp(), torch.randn(10, 6, requires_grad=True)

    def closure():
        (gradient,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return (gradient - 1).square().mean()

    return net, closure


@register_model
def build_wide_with_few_rows():
    net = nn.Sequential(nn.Linear(6, 20), nn.LayerNorm(20), nn.Linear(20, 20), nn.Tanh())
    return create_classification(net.append(nn.Linear(20, 3)), 3, 6)


@register_model
def build_rosenbrock():
    x = nn.Parameter(torch.randn(6))
    return [x], lambda: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@register_model
def build_neighbours_on_a_grid():
    grid, target = nn.Parameter(torch.randn(6, 7)), torch.randn(6, 7)

    def closure():
        z = grid - target
        laplacian = z[2:, 1:-1] + z[:-2, 1:-1] + z[1:-1, 2:] * z[1:-1, :-2] - 4 * z[1:-1, 1:-1]
        return laplacian[-3:, :99].square().mean() + z[::2].sin().sum() + (z[:1] * z).sum() / 9

    return [grid], closure
