"""The tables and the plot of steps.py."""

import math
from pathlib import Path
from typing import Any

from measure import format_number, format_table
from peers import PEERS, POPULATION

from torch_dfo.studies import plots

Metrics = dict[str, Any]
SEARCHES = ("MRW", "WDO", "AWDO", "ES")


def _get_seconds(metrics: Metrics, name: str) -> float:
    return metrics.get(name, {}).get("seconds", math.inf)


def _format_milliseconds(seconds: float) -> str:
    return format_number(1000 * seconds) if math.isfinite(seconds) else "–"


def _find_fastest_peer(metrics: Metrics, excluded: str = "") -> str:
    return min(
        (peer for peer in PEERS if peer != excluded), key=lambda name: _get_seconds(metrics, name)
    )


def compute_speedup(metrics: Metrics, name: str) -> float:
    """MRW against one closure call a trial, and the others against the fastest peer."""
    if name == "MRW":
        return (
            _get_seconds(metrics, "closure loop, evaluation")
            / POPULATION
            / _get_seconds(metrics, name)
        )
    return _get_seconds(metrics, _find_fastest_peer(metrics)) / _get_seconds(metrics, name)


def _format_ratio(metrics: Metrics, name: str, baseline: str) -> str:
    ratio = _get_seconds(metrics, name) / _get_seconds(metrics, baseline)
    return format_number(ratio) if 0 < ratio < math.inf else "–"


def _format_mrw_cells(metrics: Metrics) -> dict[str, str]:
    return {
        "Weights": f"{metrics['weights']:,}",
        "Path": metrics["MRW"]["path"],
        "Trial, µs": format_number(1e6 * _get_seconds(metrics, "MRW")),
        "Closure call ÷ trial": format_number(compute_speedup(metrics, "MRW")),
        "Trial ÷ products": _format_ratio(metrics, "MRW", "unavoidable products"),
    }


def _format_population_cells(metrics: Metrics) -> dict[str, str]:
    peer = _find_fastest_peer(metrics)
    return {
        "Path": metrics["AWDO"]["path"],
        "AWDO, ms": _format_milliseconds(_get_seconds(metrics, "AWDO")),
        "ES, ms": _format_milliseconds(_get_seconds(metrics, "ES")),
        "Fastest peer, ms": f"{_format_milliseconds(_get_seconds(metrics, peer))} ({peer})",
        "Peer ÷ AWDO": format_number(compute_speedup(metrics, "AWDO")),
        "Peer ÷ ES": format_number(compute_speedup(metrics, "ES")),
        "Uncompiled peer ÷ ES": _format_ratio(
            metrics, _find_fastest_peer(metrics, "compiled vmap"), "ES"
        ),
        "ES ÷ products": _format_ratio(metrics, "ES", "bare products"),
        "vmap's evaluation ÷ AWDO": _format_ratio(metrics, "vmap, evaluation", "AWDO"),
        "Compiled ES ÷ compiled vmap's evaluation": _format_ratio(
            metrics, "ES, compile", "compiled vmap, evaluation"
        ),
    }


def _format_closure_cells(metrics: Metrics) -> dict[str, str]:
    return {name: _format_ratio(metrics, f"{name}, closure", name) for name in SEARCHES}


def _format_other_cells(metrics: Metrics) -> dict[str, str]:
    return {
        name: _format_milliseconds(_get_seconds(metrics, name))
        for name in ("WDO", "CG", "Hybrid", *PEERS)
    }


def _format_first_call_cells(metrics: Metrics) -> dict[str, str]:
    names = (*SEARCHES, "ES, compile", "vmap", "compiled vmap")
    return {
        name: _format_milliseconds(metrics.get(name, {}).get("first", math.inf)) for name in names
    }


def _format_memory_cells(metrics: Metrics) -> dict[str, str]:
    peaks = {
        name: metrics.get(name, {}).get("peak") for name in (*SEARCHES, "closure loop", "vmap")
    }
    return {name: "–" if peak is None else f"{peak / 2**20:,.0f}" for name, peak in peaks.items()}


_TABLES = {
    "MRW": _format_mrw_cells,
    "Populations": _format_population_cells,
    'evaluate="closure" ÷ evaluate="auto"': _format_closure_cells,
    "Other optimizers and all peers, ms": _format_other_cells,
    "First call, ms": _format_first_call_cells,
    "Peak memory of a step, MiB": _format_memory_cells,
}


def format_tables(results: dict[str, Metrics]) -> str:
    parts = []
    for title, format_cells in _TABLES.items():
        cells = {name: format_cells(metrics) for name, metrics in results.items()}
        header = ["Workload", *next(iter(cells.values()))]
        rows = [[name, *row.values()] for name, row in cells.items()]
        parts.append(f"## {title}\n\n{format_table(header, rows)}")
    return "\n".join(parts)


def plot_speedups(results: dict[str, Metrics], conditions: str, path: Path) -> None:
    figure = plots.create_figure(10, 1.5 + 0.27 * len(results))
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, names, label in (
        (left, ["MRW"], "A closure call ÷ an MRW trial"),
        (right, ["AWDO", "ES"], "The fastest peer's step ÷ ours"),
    ):
        for name in names:
            ratios = [compute_speedup(metrics, name) for metrics in results.values()]
            axes.plot(ratios, [*results], "o", color=plots.COLORS[name.lower()], label=name)
        axes.axvline(1, color="grey")
        axes.set(xscale="log", xlabel=label)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.grid(alpha=0.3)
        axes.legend()
    left.invert_yaxis()
    figure.suptitle(f"Speed-up (right of the line is faster)\n{conditions}", fontsize=9)
    figure.savefig(path)
