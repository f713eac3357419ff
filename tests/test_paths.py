"""Every path gives the closure path's losses."""

import math

import numpy as np
import pytest
import torch
from backend_comparison import (
    assert_same_coordinate_search,
    assert_same_losses,
    open_evaluator,
    sample_candidates,
)
from models import MODELS
from torch import nn

from torch_dfo.backends import vmap
from torch_dfo.backends.flattening import flatten_function
from torch_dfo.core.candidates import DenseCandidates, RankOneCandidates

parametrize_models = pytest.mark.parametrize("name", MODELS)
# vmap has no rule for the fused recurrent layers of oneDNN and cuDNN, nor for some attention.
MODELS_WITHOUT_VMAP_RULES = {"lstm", "gru", "transformer"}


@parametrize_models
@pytest.mark.parametrize("candidate_type", [DenseCandidates, RankOneCandidates])
@pytest.mark.parametrize("path", ["folded", "batched", "looped"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 2e-5)])
def test_population(name, candidate_type, path, dtype, tolerance, device):
    expected = {path, "batched"} if path == "folded" else {path}
    if name in MODELS_WITHOUT_VMAP_RULES and (dtype is torch.float32 or device.type == "cuda"):
        expected.add("looped")
    losses = assert_same_losses(*MODELS[name](dtype), path, candidate_type, tolerance, expected)
    assert len(set(losses)) == len(losses)


@pytest.mark.parametrize("name", ["mlp", "dropout", "residual", "bare_products"])
def test_a_shared_input_folds(name, device):
    assert_same_losses(*MODELS[name](), "folded")


@pytest.mark.parametrize("candidate_type", [DenseCandidates, RankOneCandidates])
def test_spiking_units_with_an_initial_state(candidate_type, device):
    hidden, output = nn.Linear(5, 7).double(), nn.Linear(7, 3).double()
    inputs, initial_potential = torch.randn(7, 5).double(), torch.rand(7, 7).double()

    def closure():
        current, potential, total = hidden(inputs), initial_potential, 0
        for _ in range(3):
            spikes = ((potential := 0.9 * potential + current) > 0.5).double()
            potential, total = potential - spikes, total + output(spikes)
        return total.square().mean()

    params = [*hidden.parameters(), *output.parameters()]
    assert_same_losses(params, closure, "folded", candidate_type)


@parametrize_models
def test_a_flattened_graph_gives_the_losses_of_vmap(name, monkeypatch):
    monkeypatch.setattr(vmap, "_RUNS_BEFORE_FLATTENING", 1)
    params, closure = MODELS[name]()
    candidates = sample_candidates(params, RankOneCandidates, candidate_count=3)
    with open_evaluator(params, closure, trace=True, path="folded") as evaluator:
        expected, actual = (evaluator.evaluate_candidates(candidates, 1.0) for _ in range(2))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_a_flattened_comparison_has_the_same_values(name, dtype, device):
    def compare_values(left, right):
        operands = 0.1, 1, right, right.double(), right.double()[0], right[:, None]
        masks = [getattr(torch, name)(left, operand) for operand in operands]
        return torch.cat([mask.to(t).flatten() for mask in masks for t in (dtype, torch.float32)])

    values = torch.tensor([0.1, -0.0, 0.0, 1.0, 0.1001, math.nan, math.inf] * 5).double()
    arguments = values.to(dtype), values.roll(1).to(dtype)
    flattened = flatten_function(compare_values, [*map(torch.ones_like, arguments)])
    assert flattened is not compare_values
    torch.testing.assert_close(flattened(*arguments), compare_values(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["convolution", "batch_norm_in_training", "channels_last"])
def test_convolutions_in_channels_last(name):
    assert_same_losses(*MODELS[name](), "looped with channels last", expected=["looped"])


@parametrize_models
@pytest.mark.parametrize("path", ["", " on device", " without slice updates"])
def test_coordinate_search(name, path, device):
    result = assert_same_coordinate_search(*MODELS[name](), f"incremental{path}")
    assert (result.choices < 5).any()
