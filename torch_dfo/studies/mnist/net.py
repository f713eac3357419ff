"""The paper's net and its cost (section III)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_dfo.studies.mnist.data import CLASS_COUNT, IMAGE_SIZE
from torch_dfo.studies.nets import build_sigmoid_net


def build_net(seed: int = 0) -> nn.Sequential:
    """The 400-25-10 net. It returns logits: the cost applies the last sigmoid."""
    return build_sigmoid_net((IMAGE_SIZE * IMAGE_SIZE, 25, CLASS_COUNT), max_weight=0.12, seed=seed)


def encode_one_hot(labels: Tensor) -> Tensor:
    return F.one_hot(labels, CLASS_COUNT).float()


def compute_cost(net: nn.Module, images: Tensor, targets: Tensor, penalty: float = 0.01) -> Tensor:
    """J(θ) for one-hot `targets`. `penalty` is the paper's λ, which excludes the biases."""
    image_count = len(images)
    cross_entropy = (
        F.binary_cross_entropy_with_logits(net(images), targets, reduction="sum") / image_count
    )
    weights = (layer.weight for layer in net.children() if isinstance(layer, nn.Linear))
    return cross_entropy + penalty / (2 * image_count) * sum(
        weight.square().sum() for weight in weights
    )


@torch.no_grad()
def compute_accuracy(net: nn.Module, images: Tensor, labels: Tensor) -> float:
    return int((net(images).argmax(1) == labels).sum()) / len(labels)
