"""The benchmarks run, and name the peers that they skip."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_step_benchmark_skips_a_missing_peer_by_name(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    for package in ("evotorch", "evox", "torchzero"):
        monkeypatch.setitem(sys.modules, package, None)
    arguments = ["--only", "8-10-1", "--without", "compiled vmap", "--seconds", "0.001"]
    arguments += ["--threads", str(torch.get_num_threads()), "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["steps.py", *arguments])
    runpy.run_path(str(BENCHMARKS / "steps.py"), run_name="__main__")
    assert "Skipping EvoTorch: it is not installed" in capsys.readouterr().out
    (metrics,) = json.loads((tmp_path / "steps.json").read_text())["workloads"].values()
    assert "EvoTorch" not in metrics
    assert metrics["vmap"]["seconds"] > 0
    assert metrics["ES"]["path"] == "fused"


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
@pytest.mark.filterwarnings("ignore:There is a performance drop")  # the peer's vmap of attention
def test_gpu_benchmark_runs_on_a_cpu(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(BENCHMARKS)
    arguments = ["--device", "cpu", "--quick", "--peers", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["gpu.py", *arguments])
    runpy.run_path(str(BENCHMARKS / "gpu.py"), run_name="__main__")
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert [row["passed"] for row in results["checks"]] == [True] * 18
    assert {"MRW", "AWDO", "ES", "LBFGS"} <= {row["method"] for row in results["paper"]}
    assert [row["ES"] > 0 < row["vmap"] for row in results["steps"]] == [True] * 3
    assert results["mnist"][0]["path"] == "fused"
