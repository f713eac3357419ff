"""Long minibatch runs on small nets: the loss on all rows must stay low.

    python benchmarks/long_runs.py
    python benchmarks/long_runs.py --tasks separable --optimizers es awdo --interface tell

Each line gives the loss on all rows, averaged over each fifth of the run, then its maximum after
the first fifth and the largest final weight.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from measure import conditions
from torch import Tensor, nn

from torch_dfo import AWDO, CG, ES, MRW, WDO, Hybrid
from torch_dfo.optim.population import PopulationOptimizer

ROW_COUNT = 400
PERIOD_COUNT, SAMPLES_PER_PERIOD = 5, 20


class Task(NamedTuple):
    layer_sizes: tuple[int, int, int]
    make_targets: Callable[[Tensor], Tensor]
    loss_function: Callable[..., Tensor]
    batch_size: int


def label_by_sign(inputs: Tensor) -> Tensor:
    return (inputs[:, :1] > 0).float()


def label_with_noise(inputs: Tensor) -> Tensor:
    return ((inputs[:, :1] > 0) ^ (torch.rand(len(inputs), 1) < 0.1)).float()


def label_by_argmax(inputs: Tensor) -> Tensor:
    return F.one_hot(inputs[:, :3].argmax(1), 3).float()


def label_by_quadrant(inputs: Tensor) -> Tensor:
    return (inputs[:, :1] * inputs[:, 1:2] > 0).float()


def make_regression_targets(inputs: Tensor) -> Tensor:
    return inputs[:, :1].sin() + 0.5 * inputs[:, 1:2] + 0.1 * torch.randn(len(inputs), 1)


TASKS = {
    "separable": Task((3, 4, 1), label_by_sign, F.binary_cross_entropy_with_logits, 32),
    "batch-8": Task((3, 4, 1), label_by_sign, F.binary_cross_entropy_with_logits, 8),
    "batch-128": Task((3, 4, 1), label_by_sign, F.binary_cross_entropy_with_logits, 128),
    "noisy-labels": Task((3, 4, 1), label_with_noise, F.binary_cross_entropy_with_logits, 32),
    "multiclass": Task((5, 8, 3), label_by_argmax, F.cross_entropy, 32),
    "xor": Task((2, 8, 1), label_by_quadrant, F.binary_cross_entropy_with_logits, 16),
    "regression": Task((3, 8, 1), make_regression_targets, F.mse_loss, 32),
}
OPTIMIZERS = {
    cls.__name__.lower(): cls for cls in (torch.optim.Adam, MRW, WDO, AWDO, ES, CG, Hybrid)
}


def evaluate_population(
    task: Task, stacked: list[Tensor], inputs: Tensor, targets: Tensor
) -> Tensor:
    weight1, bias1, weight2, bias2 = stacked
    outputs = weight2 @ (weight1 @ inputs.T + bias1[..., None]).tanh() + bias2[..., None]
    losses = task.loss_function(outputs, targets.T.expand_as(outputs), reduction="none")
    return losses.flatten(1).mean(1)


def run_training(task: Task, name: str, interface: str, step_count: int, seed: int) -> str:
    torch.manual_seed(seed)
    input_size, hidden_size, output_size = task.layer_sizes
    inputs = torch.randn(ROW_COUNT, input_size)
    targets = task.make_targets(inputs)
    model = nn.Sequential(
        nn.Linear(input_size, hidden_size), nn.Tanh(), nn.Linear(hidden_size, output_size)
    )
    optimizer, losses = OPTIMIZERS[name](model.parameters()), []
    for step in range(1, step_count + 1):
        rows = torch.randint(ROW_COUNT, (task.batch_size,))

        def closure(x=inputs[rows], y=targets[rows]):
            loss = task.loss_function(model(x), y)
            if name == "adam":
                optimizer.zero_grad()
                loss.backward()
            return loss

        if interface == "step":
            optimizer.step(closure)
        else:
            values = evaluate_population(task, optimizer.ask().stacked, inputs[rows], targets[rows])
            optimizer.tell(values, loss=closure().item() if interface == "tell-loss" else None)
        if step % (step_count // (PERIOD_COUNT * SAMPLES_PER_PERIOD)) == 0:
            losses.append(task.loss_function(model(inputs), targets).item())
    periods = torch.tensor(losses).tensor_split(PERIOD_COUNT)
    means = " ".join(f"{period.mean():.3g}" for period in periods)
    largest_weight = max(param.abs().max().item() for param in model.parameters())
    return f"{means}; max {torch.cat(periods[1:]).max():.3g}; weight {largest_weight:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=[*OPTIMIZERS])
    parser.add_argument(
        "--interface",
        choices=["step", "tell", "tell-loss"],
        default="step",
        help="step(closure), tell(losses) or tell(losses, loss=...)",
    )
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    if options.steps < PERIOD_COUNT * SAMPLES_PER_PERIOD:
        parser.error(f"--steps must be at least {PERIOD_COUNT * SAMPLES_PER_PERIOD}")
    print(conditions("cpu"))
    for task, name, seed in itertools.product(options.tasks, options.optimizers, options.seeds):
        if options.interface == "step" or issubclass(OPTIMIZERS[name], PopulationOptimizer):
            result = run_training(TASKS[task], name, options.interface, options.steps, seed)
            print(f"{task}, {name}, seed {seed}: {result}", flush=True)


if __name__ == "__main__":
    main()
