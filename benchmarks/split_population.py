"""Two ranks that split a population, against one process, on a slow closure.

python benchmarks/split_population.py
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from torch_dfo import AWDO

STEPS, ROUNDS = 2, 5


def run_busy_simulator(gains):
    """A damped spring under a controller, integrated in Python: it keeps one core busy."""
    stiffness, damping = gains
    position, velocity, error = 1.0, 0.0, 0.0
    for _ in range(200_000):
        velocity -= 1e-5 * ((1 + stiffness) * position + damping * velocity)
        position += 1e-5 * velocity
        error += 1e-5 * position * position
    return error


def run_idle_simulator(gains):
    """A simulator that runs elsewhere."""
    time.sleep(0.02)
    return sum((gain - 1) ** 2 for gain in gains)


def measure_step_seconds(simulator, split):
    """Seconds a step, and the weights reached."""
    gains = torch.zeros(2, requires_grad=True)
    optimizer = AWDO([gains], seed=0, evaluate="closure", split_population=split)

    def closure():
        return simulator(gains.tolist())

    optimizer.step(closure)  # the first step makes extra calls, to check the closure
    started = time.perf_counter()
    for _ in range(STEPS):
        optimizer.step(closure)
    return (time.perf_counter() - started) / STEPS, gains.detach()


def run_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=2, rank=rank)
    for simulator in (run_busy_simulator, run_idle_simulator):
        timings = []
        for _ in range(ROUNDS):
            alone = measure_step_seconds(simulator, split=False) if rank == 0 else None
            dist.barrier()
            together = measure_step_seconds(simulator, split=True)
            if rank == 0:
                assert torch.equal(alone[1], together[1]), "the split changed the result"
                timings.append((alone[0], together[0], alone[0] / together[0]))
        if rank == 0:
            one, two, ratio = map(statistics.median, zip(*timings, strict=True))
            print(
                f"{simulator.__name__}  one process {one * 1e3:.0f} ms a step, "
                f"two ranks {two * 1e3:.0f} ms: {ratio:.2f} times faster (medians of {ROUNDS})"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, (Path(folder, "store").as_uri(),), nprocs=2)
