"""The paper's training problem."""

from torch_dfo.studies.mnist.data import Examples
from torch_dfo.studies.mnist.net import build_net, compute_accuracy, compute_cost, encode_one_hot
from torch_dfo.studies.training import Problem


def create_problem(train: Examples, test: Examples | None, seed: int, target: float) -> Problem:
    """Minimize the cost on `train` until the accuracy on it reaches `target`."""
    targets = encode_one_hot(train.labels)
    splits = {"train_accuracy": train, "test_accuracy": test}
    return Problem(
        initial_model=build_net(seed).to(train.images.device),
        compute_loss=lambda net: compute_cost(net, train.images, targets),
        compute_metrics=lambda net: {
            key: compute_accuracy(net, *split) for key, split in splits.items() if split
        },
        is_solved=lambda net: compute_accuracy(net, *train) >= target,
    )
