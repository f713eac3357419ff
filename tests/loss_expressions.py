"""Random layer stacks and loss expressions: the fused patterns, and near misses of each."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

OUTPUT_COUNT = 3
NEAR_MISS_PROBABILITY = 0.12  # at each choice


class RandomProblem:
    """A float64 closure. `description` lists the choices that `seed` led to."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.rng, self.description, self.params = random.Random(seed), [], []
        row_count = self.rng.choice([OUTPUT_COUNT, 8, 37])
        self.inputs = torch.randn(row_count, 4).double()
        self.targets = torch.rand(row_count, OUTPUT_COUNT).double()
        self.labels = torch.randint(OUTPUT_COUNT, (row_count,))
        self.stages = []
        sizes = [4, *self.rng.choices([OUTPUT_COUNT, 5], k=self.rng.randrange(3))]
        for input_count, unit_count in zip(sizes, [*sizes[1:], OUTPUT_COUNT], strict=True):
            self.stages.append(self.create_layer(input_count, unit_count))
            if self.rng.random() < 0.3:
                self.stages.append(self.create_regularizer(unit_count))
            self.stages.append(self.create_activation())
            if self.rng.random() < 0.2:
                self.stages.append(self.create_regularizer(unit_count))
        if self.rng.random() < 0.8:
            self.stages.pop()
        self.stages.append(self.create_elementwise_loss())
        self.stages += [self.create_transform() for _ in range(self.rng.randrange(3))]
        self.stages.append(self.create_reduction())
        self.penalty = self.create_penalty()
        self.outer_function = self.create_outer_function() if self.rng.random() < 0.4 else None
        self.corrupt_data()

    def compute_loss(self):
        values = self.inputs
        for stage in self.stages:
            values = stage(values)
        loss = values + self.penalty()
        return self.outer_function(loss) - self.penalty() / 2 if self.outer_function else loss

    def choose_variant(self, patterns, near_misses):
        variants = near_misses if self.rng.random() < NEAR_MISS_PROBABILITY else patterns
        name = self.rng.choice([*variants])
        self.description.append(name)
        return variants[name]

    def create_parameter(self, *shape):
        self.params.append(nn.Parameter(torch.randn(shape).double() / 2))
        return self.params[-1]

    def create_layer(self, input_count, unit_count):
        w, b = self.create_parameter(unit_count, input_count), self.create_parameter(unit_count)
        frozen = b.detach().clone()
        return self.choose_variant(
            {
                "linear": lambda x: F.linear(x, w, b),
                "no bias": lambda x: F.linear(x, w),
                "matmul": lambda x: b + x @ w.T,
                "leading dimension": lambda x: F.linear(x[None], w, b)[0],
            },
            {
                "addmm with alpha": lambda x: torch.addmm(b, x, w.T, alpha=0.5),
                "addmm with beta": lambda x: torch.addmm(b, x, w.T, beta=2),
                "scaled bias": lambda x: torch.add(x @ w.T, b, alpha=2),
                "subtracted bias": lambda x: x @ w.T - b,
                "two biases": lambda x: F.linear(x, w, b) + b,
                "frozen bias": lambda x: F.linear(x, w, frozen),
                "scalar bias": lambda x: x @ w.T + b[0],
                "reshaped weight": lambda x: x @ w.reshape(input_count, unit_count) + b,
                "regrouped input": lambda x: F.linear(x.T.reshape(x.shape), w, b),
            },
        )

    def create_regularizer(self, unit_count):
        """Dropout or a normalization."""
        w, b = self.create_parameter(unit_count), self.create_parameter(unit_count)
        mean, variance = torch.randn(unit_count).double(), torch.rand(unit_count).double()
        shape, mask = [unit_count], torch.rand(len(self.inputs), 1) < 0.7
        return self.choose_variant(
            {
                "dropout": nn.Dropout(0.3),
                "row dropout": lambda z: mask * z,
                "unit scales": lambda z: z * mean,
                "scalar scale": lambda z: z * 0.7,
                "layer norm": lambda z: F.layer_norm(z, shape, w, b, 0.1),
                "layer norm, bias only": lambda z: F.layer_norm(z, shape, None, b, 0.1),
                "frozen layer norm": lambda z: F.layer_norm(z, shape, mean, variance, 0.1),
                "batch norm": lambda z: F.batch_norm(z, mean, variance, w, b, eps=0.1),
                "batch norm, frozen weight": lambda z: F.batch_norm(z, mean, variance, mean, b),
            },
            {
                "trained scales": lambda z: z * w,
                "infinite scales": lambda z: (z * (mean / 0)).sign(),
                "layer norm, tied": lambda z: F.layer_norm(z, shape, w, w, 0.1),
                "layer norm, frozen bias": lambda z: F.layer_norm(z, shape, w, mean, 0.1),
                "layer norm, derived weight": lambda z: F.layer_norm(z, shape, 1 + w, b, 0.1),
                "layer norm over all": lambda z: F.layer_norm(z, z.shape, eps=0.1),
                "batch statistics": lambda z: F.batch_norm(z, None, None, w, b, True, eps=0.1),
                "negative variance": lambda z: F.batch_norm(z, mean, -variance, w, b).sign(),
            },
        )

    def create_outer_function(self):
        return self.choose_variant(
            {
                "root": torch.sqrt,
                "negative log": lambda loss: -(loss + 3.0).log(),
                "cube": lambda loss: (loss / 50) ** 3,
                "nested functions": lambda loss: 2 * (loss / 50).exp().log1p() + 1,
                "clamped loss": lambda loss: loss.clamp(-0.5, 0.5),
            },
            {
                "loss times its asinh": lambda loss: loss * loss.asinh(),
                "loss plus its atan": lambda loss: loss + loss.atan(),
                "tensor exponent": lambda loss: loss ** torch.tensor(0.5).double(),
            },
        )

    def create_activation(self):
        return self.choose_variant(
            {
                **{f.__name__: f for f in (torch.tanh, torch.sigmoid, F.relu, F.silu, F.gelu)},
                **{f.__name__: f for f in (F.mish, F.selu, torch.sign)},
                "negative slope": nn.LeakyReLU(-0.5),
                "negative alpha": nn.ELU(-0.7),
                "negative beta": nn.Softplus(-2.0, 1.0),
                "hardtanh": nn.Hardtanh(0.1, 0.4),
                "two activations": lambda z: z.tanh().relu(),
            },
            {
                "celu": nn.CELU(0.5),
                "clamp": lambda z: z.clamp(min=0.1),
                "hardsigmoid": F.hardsigmoid,
                "log sigmoid": F.logsigmoid,
                "residual": lambda z: z + z.tanh(),
            },
        )

    def create_elementwise_loss(self):
        y, labels, unreduced = self.targets, self.labels, {"reduction": "none"}
        signed, column = torch.randn_like(y), torch.rand(len(y), 1).double()
        classes, rows = torch.rand(OUTPUT_COUNT).double(), torch.arange(len(y))
        from_logits = F.binary_cross_entropy_with_logits

        def create_log_loss(on, off, complement=lambda p: 1 - p):
            def compute_log_loss(z):
                p = z.sigmoid()
                return on() * p.log() + off() * complement(p).log()

            return compute_log_loss

        return self.choose_variant(
            {
                "mse": lambda z: F.mse_loss(z, y, **unreduced),
                "square": lambda z: (y - z).square(),
                "scalar target": lambda z: (0.5 - z) ** 2,
                "no target": lambda z: z * z,
                "absolute": lambda z: (z - y[0]).abs(),
                "weighted l1": lambda z: F.l1_loss(z, y, weight=column.expand_as(y)),
                "huber": lambda z: F.huber_loss(z, y, delta=0.3, **unreduced),
                "smooth l1": lambda z: F.smooth_l1_loss(z, y, beta=0.2, reduction="sum"),
                "logits": lambda z: from_logits(z, y, column, **unreduced),
                "logits, any targets": lambda z: from_logits(z, signed),
                "probabilities": lambda z: F.binary_cross_entropy(z.sigmoid(), y.nan_to_num(0, 1)),
                "written out": create_log_loss(lambda: -y, lambda: y - 1),
                "soft margin": lambda z: F.soft_margin_loss(z, signed, **unreduced),
                "cross-entropy": lambda z: F.cross_entropy(z, labels, classes, **unreduced),
                "smoothed": lambda z: F.cross_entropy(z, labels, label_smoothing=0.2),
                "soft targets": lambda z: signed * z.log_softmax(1),
                "indexed": lambda z: -z.log_softmax(-1)[rows, labels],
                "swapped mse": lambda z: F.mse_loss(y, z, **unreduced),
                "weighted mse": lambda z: F.mse_loss(z, y, weight=signed.abs()),
                "pos_weight": lambda z: from_logits(z, y, signed, pos_weight=classes, **unreduced),
                "class-weighted logs": create_log_loss(lambda: -classes * y, lambda: y - 1),
            },
            {
                "sum, not difference": lambda z: (z + y).square(),
                "scaled output": lambda z: torch.sub(y, z, alpha=2).square(),
                "scaled scalar target": lambda z: torch.rsub(z, 1, alpha=2).abs(),
                "fourth power": lambda z: (z - y) ** 4,
                "two residuals": lambda z: (z - y) * (z + y),
                "smooth l1, beta 0": lambda z: F.smooth_l1_loss(z, y, beta=0, **unreduced),
                "trained targets": lambda z: from_logits(z, z.detach().sigmoid() / 2),
                "signed pos_weight": lambda z: from_logits(z, y, pos_weight=signed[0]),
                "log odds": create_log_loss(lambda: signed, lambda: -signed),
                "almost log odds": create_log_loss(lambda: column, lambda: 1e-13 - column),
                "shifted complement": create_log_loss(lambda: y, lambda: 1 - y, lambda p: 2 - p),
                "swapped soft margin": lambda z: F.soft_margin_loss(signed, z.detach()),
                "softmax over rows": lambda z: y * z.log_softmax(0),
                "softmax over all": lambda z: y.flatten() * z.flatten().log_softmax(0),
                "temperature": lambda z: F.cross_entropy(z / 2, labels),
            },
        )

    def create_transform(self):
        def get_rows(values, scale=1.0):
            """One constant per index of the first dimension."""
            shape = (*values.shape[:1], *[1] * (values.ndim - 1))
            return torch.arange(math.prod(shape)).double().view(shape).mul(scale).sin()

        return self.choose_variant(
            {
                "scale": lambda v: -0.5 * v,
                "offset": lambda v: 2 - v / 3,
                "add with alpha": lambda v: torch.add(v, v, alpha=2),
                "row weights": lambda v: v * get_rows(v),
                "row mask": lambda v: v.masked_fill(get_rows(v, 2) > 0.5, 1.5),
                "broadcast offset": lambda v: v[..., None] + torch.ones(2).double(),
                "partial mean": lambda v: v.mean(-1),
                "stack": lambda v: torch.stack([v, 2 * v, torch.ones_like(v)]),
                "flatten": lambda v: v.flatten(),
                "element weights": lambda v: v.flatten() * get_rows(v.flatten()),
            },
            {
                "reciprocal": lambda v: 1 / (v.square() + 1),
                "floor division": lambda v: torch.div(v, 0.013, rounding_mode="floor"),
                "zero times a root": lambda v: v + 0 * v.sqrt(),
                "clamp": lambda v: v.clamp(max=0.4),
                "nan_to_num": lambda v: v.nan_to_num(0.1, 0.2, 0.3),
                "cumulative sum": lambda v: v.cumsum(0),
            },
        )

    def create_reduction(self):
        return self.choose_variant(
            {"sum": torch.sum, "mean": torch.mean, "squared mean": lambda v: v.mean() ** 2},
            {
                "max": torch.max,
                "nanmean": torch.nanmean,
                "norm": torch.linalg.vector_norm,
            },
        )

    def create_penalty(self):
        w, b = self.params[:2]
        return self.choose_variant(
            {
                "no penalty": lambda: 0,
                "squares": lambda: 0.1 * w.square().sum() - 0.01 * (b * b).mean(),
                "magnitudes": lambda: 0.1 * w.abs().mean() + 0.1 * b.norm(1),
                "squared row norms": lambda: 0.1 * w.norm(dim=1).square().sum(),
            },
            {
                "unsquared norm": lambda: 0.1 * w.norm(),
                "squared l1 norm": lambda: 0.1 * w.norm(1) ** 2,
                "plain sum": lambda: 0.1 * w.sum(),
                "part of a parameter": lambda: 0.1 * w[:, 1:].square().sum(),
                "distance": lambda: 0.1 * (w - 1).square().sum(),
            },
        )

    def corrupt_data(self):
        tensor, value = self.choose_variant(
            {"finite data": (torch.zeros(2, 1), 0.0)},
            {
                f"{value} in {name}": (tensor, value)
                for name, tensor in (("inputs", self.inputs), ("targets", self.targets))
                for value in (math.nan, math.inf)
            },
        )
        if tensor is self.targets or "probabilities" not in self.description:  # which raises on NaN
            tensor[1, 0] = value
