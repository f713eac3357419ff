"""Compares every GPU backend with the closure path, in float32, in bfloat16 and under TF32."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from workloads import CLASSES, Workload, create_cnn, create_dense_workload

from torch_dfo.core.candidates import CoordinateTrials, DenseCandidates, RankOneCandidates
from torch_dfo.core.isolation import isolate_state
from torch_dfo.core.tolerance import get_relative_tolerance
from torch_dfo.runtime.plan_cache import PlanCache

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from backend_comparison import open_evaluator, sample_candidates, sample_trials

_STEP_COUNT = 4  # the last ones replay CUDA graphs
_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "TF32": torch.float32}


@isolate_state
def _compare_step(workload: Workload, kind: type, cache: PlanCache) -> tuple[float, str, str]:
    """The largest relative error of a loss, the path and its reason."""
    params = [*workload.net.parameters()]
    with open_evaluator(params, workload.compute_loss, True, plan_cache=cache) as evaluator:
        if kind is CoordinateTrials:
            trials = sample_trials(params, 24)
            trials = trials._replace(values=trials.values.to(params[0].dtype).float())
            result = evaluator.search_coordinates(trials)
            candidates = DenseCandidates(
                trials.apply_choices(evaluator.start, result.choices)[None]
            )
            losses = np.array([result.loss])
        else:
            candidates = sample_candidates(params, kind, 7, std=0.02)
            if params[0].dtype is torch.bfloat16:  # as ES does
                candidates = DenseCandidates(candidates.vectors.bfloat16().float())
            losses = evaluator.evaluate_candidates(candidates, 1.0)
    with open_evaluator(params, workload.compute_loss, False) as reference:
        expected = reference.evaluate_candidates(candidates, 1.0)
    return float(abs(losses / expected - 1).max()), evaluator.path, evaluator.reason


def check_backends(device: str) -> Iterator[dict[str, object]]:
    for precision, dtype in _PRECISIONS.items():
        torch.set_float32_matmul_precision("high" if precision == "TF32" else "highest")
        torch.manual_seed(0)
        workloads = {
            "MLP": create_dense_workload((45, 25, 10), 333, torch.nn.Sigmoid, CLASSES),
            "CNN": create_cnn(9, 4, 8),
        }
        for name, workload in workloads.items():
            workload.to(device).net.to(dtype)
            for kind in (DenseCandidates, RankOneCandidates, CoordinateTrials):
                cache, errors = PlanCache(), []
                for _ in range(_STEP_COUNT):
                    workload.x = torch.randn_like(workload.x, dtype=dtype)
                    error, path, reason = _compare_step(workload, kind, cache)
                    errors.append(error)
                is_close = np.max(errors) <= get_relative_tolerance({dtype})
                yield {
                    **{"precision": precision, "model": name, "query": kind.__name__, "path": path},
                    **{"relative error": f"{np.max(errors):.0e}", "reason": reason},
                    "passed": bool(is_close and path != "closure" and not reason),
                }
    torch.set_float32_matmul_precision("highest")
