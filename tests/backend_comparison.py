"""Selects a backend, and compares its results with the closure's without an algorithm."""

import contextlib
from unittest import mock

import numpy as np
import torch

from torch_dfo.backends.incremental.backend import IncrementalBackend
from torch_dfo.backends.incremental.captured_visits import CapturedVisitsBackend
from torch_dfo.backends.loop import LoopBackend
from torch_dfo.backends.triton import TritonBackend
from torch_dfo.backends.vmap import VmapBackend
from torch_dfo.core.candidates import (
    CoordinateTrials,
    DenseCandidates,
    RankOneCandidates,
    get_matrix_shape,
)
from torch_dfo.core.isolation import isolate_state
from torch_dfo.core.parameters import ParameterVector
from torch_dfo.runtime import backend_selection
from torch_dfo.runtime.evaluator import Evaluator, EvaluatorOptions
from torch_dfo.runtime.plan_cache import PlanCache
from torch_dfo.runtime.verification import create_verification_state

POPULATION_PATHS = ["fused", "folded", "batched", "looped"]
COORDINATE_PATHS = ["fused", "incremental", "incremental on device"]

_KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_BATCHED = VmapBackend(fold=False, chunk_size=3), IncrementalBackend()
#: For each path, the backends without those that would be preferred to it.
BACKENDS = {
    "closure": backend_selection.DEFAULT_BACKENDS,
    "fused": backend_selection.DEFAULT_BACKENDS,
    "fused on triton": (
        TritonBackend(_KERNEL_DEVICE),
        LoopBackend(),
        IncrementalBackend(),
    ),
    "captured": (
        VmapBackend(fold=False, capture_device_type=_KERNEL_DEVICE),
        *(LoopBackend(), CapturedVisitsBackend(_KERNEL_DEVICE), IncrementalBackend()),
    ),
    "captured loop": (LoopBackend(capture_device_type=_KERNEL_DEVICE),),
    "folded": (VmapBackend(fold=True, chunk_size=3), *_BATCHED),
    "batched": _BATCHED,
    "looped": (LoopBackend(), IncrementalBackend()),
    "looped with channels last": (LoopBackend(min_channels_last_bytes=0),),
    "incremental": (IncrementalBackend(use_slice_updates=True),),
    "incremental on device": (IncrementalBackend(use_slice_updates=True, select_on_device=True),),
    "incremental without slice updates": (IncrementalBackend(use_slice_updates=False),),
}


def force_backend(path):
    """Makes every optimizer use the backends of `path`."""
    return mock.patch.object(backend_selection, "DEFAULT_BACKENDS", BACKENDS[path])


@contextlib.contextmanager
def open_evaluator(params, closure, trace, skip_verification=True, plan_cache=None, path=None):
    """An evaluator with the backends of `path`. Restores the weights and the random state."""
    weights = ParameterVector(params)
    start = weights.read()
    # A closure that is known to be stateful is not verified.
    state = create_verification_state() | {"repeatable": False if skip_verification else None}
    options = EvaluatorOptions(
        "auto" if trace else "closure", 2**30, backends=BACKENDS[path] if path else None
    )
    with torch.random.fork_rng([weights.device] if weights.device.type == "cuda" else []):
        try:
            yield Evaluator(closure, weights, options, state, plan_cache or PlanCache())
        finally:
            weights.write(start)


def sample_candidates(params, candidate_type, candidate_count=5, std=0.1):
    weights, rng = ParameterVector(params), np.random.default_rng(1)

    def draw_normal(size):
        return weights.create_tensor(rng.standard_normal((candidate_count, size)))

    if candidate_type is DenseCandidates:
        return DenseCandidates(weights.constrain(weights.read() + std * draw_normal(weights.count)))
    shapes = [get_matrix_shape(param) for param in params]
    left, right = (
        [std * draw_normal(row_count) for row_count, _ in shapes],
        [draw_normal(column_count) for _, column_count in shapes],
    )
    return RankOneCandidates(weights.read(), left, right)


def sample_trials(params, visit_count=60, sign=1.0):
    """Trials for whole columns and for single weights, as in a sweep."""
    weights, rng = ParameterVector(params), np.random.default_rng(2)
    parts = []
    for param, offset in zip(params, weights.offsets, strict=False):
        row_count, column_count = get_matrix_shape(param)
        grid = offset + np.arange(row_count * column_count).reshape(row_count, column_count)
        parts += [grid[:8, column] for column in rng.permutation(column_count)[:2]]
    parts += [rng.integers(weights.count, size=1) for _ in range(visit_count // 3)]
    order = np.concatenate([parts[index] for index in rng.permutation(len(parts))])
    indices = np.array([*dict.fromkeys(order.tolist())][:visit_count])
    changes = weights.create_tensor(rng.uniform(-0.6, 0.6, (len(indices), 5)))
    values = weights.read()[torch.as_tensor(indices)][:, None] + changes
    # Each trial costs 1e-9, so rounding error cannot accept one that leaves the loss unchanged.
    return CoordinateTrials(indices, values, torch.full_like(values, 1e-9), sign)


@isolate_state
def assert_same_losses(
    params, closure, path, candidate_type=DenseCandidates, tolerance=1e-10, expected=None
):
    candidates = sample_candidates(params, candidate_type)
    with open_evaluator(params, closure, trace=False) as evaluator:
        expected_result = evaluator.evaluate_candidates(candidates, 1.0)
    with open_evaluator(params, closure, trace=True, path=path) as evaluator:
        losses = evaluator.evaluate_candidates(candidates, 1.0)
    assert evaluator.path in (expected or [path.split()[0]]), evaluator.reason
    np.testing.assert_allclose(losses, expected_result, rtol=tolerance, atol=tolerance)
    return expected_result


@isolate_state
def assert_same_coordinate_search(params, closure, path, sign=1.0, expected=None, trials=None):
    """Requires float64, in which rounding error changes no choice."""
    trials = trials or sample_trials(params, sign=sign)
    with open_evaluator(params, closure, trace=False) as evaluator:
        expected_result = evaluator.search_coordinates(trials)
    with open_evaluator(params, closure, trace=True, path=path) as evaluator:
        result = evaluator.search_coordinates(trials)
    assert evaluator.path in (expected or [path.split()[0]]), evaluator.reason
    np.testing.assert_array_equal(result.choices, expected_result.choices)
    np.testing.assert_allclose(result.loss, expected_result.loss, rtol=1e-10, atol=1e-10)
    return expected_result


@isolate_state
def evaluate_on_path(params, closure, path, request):
    """Returns the result for `request`, which holds candidates or trials, and the path."""
    with open_evaluator(params, closure, trace=path != "closure", path=path) as evaluator:
        if isinstance(request, CoordinateTrials):
            return evaluator.search_coordinates(request), evaluator.path
        return evaluator.evaluate_candidates(request, 1.0), evaluator.path
