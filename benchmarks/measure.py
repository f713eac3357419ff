"""Timing, peak memory and the description of the machine, for all benchmarks. Linux only."""

import ctypes
import gc
import importlib.util
import re
import statistics
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

import torch

Run = Callable[[], object]


def measure_seconds(run: Run) -> float:
    started = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def measure_median_seconds(
    runs: dict[str, Run], seconds_per_run: float, round_count: int = 3
) -> dict[str, float]:
    """The runs take turns, so that a slow spell of the machine falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(round_count):
        for name, run in runs.items():
            until = time.perf_counter() + seconds_per_run / round_count
            times[name].append(measure_seconds(run))
            while time.perf_counter() < until:
                times[name].append(measure_seconds(run))
    return {name: statistics.median(values) for name, values in times.items()}


def _read_proc_field(file: str, field: str) -> str:
    found = re.search(rf"^{field}\s*:\s*(.*)", Path("/proc", file).read_text(), re.MULTILINE)
    return found[1] if found else "unknown"


def measure_peak_bytes(run: Run, device: str) -> int:
    """How far memory rises during a run, above what was held before it."""
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # freed memory would otherwise be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = int(_read_proc_field("self/status", "VmHWM").split()[0])
    run()
    return 1024 * (int(_read_proc_field("self/status", "VmHWM").split()[0]) - before)


def check_peer_installed(name: str) -> bool:
    """Whether the package `name.lower()` is importable. If not, prints that `name` is skipped."""
    installed = importlib.util.find_spec(name.lower()) is not None
    if not installed:
        print(f"Skipping {name}: it is not installed. See docs/performance.md.", flush=True)
    return installed


def describe_conditions(device: str, *packages: str) -> str:
    hardware = (
        f"{_read_proc_field('cpuinfo', 'model name')} ({torch.backends.cpu.get_cpu_capability()})"
        if device == "cpu"
        else torch.cuda.get_device_name(device)
    )
    installed = filter(importlib.util.find_spec, ("torch", "numba", *packages))
    versions = (f"{name} {metadata.version(name)}" for name in installed)
    return ", ".join([hardware, f"{torch.get_num_threads()} thread(s)", *versions])


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def format_number(value: float) -> str:
    """Two or three significant digits, without an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
