"""Tunes a controller in a slow simulator, evaluating the candidates on a process pool."""

import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

from torch_dfo import ES

GENERATION_COUNT = 8 if os.environ.get("EXAMPLE_SMALL") == "1" else 80


def simulate_pendulum(gains: list[float]) -> float:
    """The mean squared angle of a pendulum held upright by a weak motor, with dry friction."""
    angle, speed, total, time_step, step_count = 0.4, 0.0, 0.0, 2e-4, 25_000
    for _ in range(step_count):
        torque = max(-6.0, min(6.0, -10 * (gains[0] * angle + gains[1] * speed)))
        speed += time_step * (9.81 * math.sin(angle) + torque - math.copysign(0.2, speed))
        angle += time_step * speed
        total += angle**2
    return total / step_count


def main() -> None:
    controller = nn.ParameterDict({"gains": nn.Parameter(torch.zeros(2))})
    optimizer = ES(controller.named_parameters(), seed=0)
    print(f"before: {simulate_pendulum(controller['gains'].tolist()):.4f}")
    # Spawned, since a forked process inherits torch's threads in a broken state.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for _ in range(GENERATION_COUNT):
            candidates = [candidate["gains"].tolist() for candidate in optimizer.ask()]
            optimizer.tell(list(pool.map(simulate_pendulum, candidates)))
    gains = controller["gains"].tolist()
    print(f"after: {simulate_pendulum(gains):.4f}, with gains {gains[0]:.2f} and {gains[1]:.2f}")


if __name__ == "__main__":
    main()
