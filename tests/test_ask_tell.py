import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from optimizer_table import POPULATION_CLASSES
from problems import create_mlp
from torch import nn
from torch.func import functional_call

pytestmark = pytest.mark.parametrize("optimizer_class", POPULATION_CLASSES)


@pytest.fixture
def model(device):
    return create_mlp((3, 4, 1)).double()


def compute_loss(model, weights=None):
    x = torch.linspace(-2, 2, 48, dtype=torch.float64).view(16, 3).sin()
    return F.mse_loss(functional_call(model, weights or {}, x), x[:, :1] * x[:, 1:2])


def run_generation(optimizer, model):
    optimizer.tell([compute_loss(model, candidate) for candidate in optimizer.ask(model)])


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"evaluate": "closure"}, {"maximize": True, "bounds": (-0.5, 0.5)}, {"weight_decay": 0.1}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::torch_dfo.warnings.BoundsWarning")
def test_gives_the_weights_that_step_gives(optimizer_class, model, options):
    model_copy, start = copy.deepcopy(model), model[0].weight.detach().clone()
    step_optimizer, ask_optimizer = (
        optimizer_class(net.parameters(), seed=3, population=25, **options)
        for net in (model_copy, model)
    )
    for _ in range(10):
        step_optimizer.step(lambda: compute_loss(model_copy))
        run_generation(ask_optimizer, model)
        assert_same_weights(model, model_copy)
    assert not torch.equal(model[0].weight, start)
    assert ask_optimizer.report.evaluations == step_optimizer.report.evaluations == 250
    assert ask_optimizer.report.path == "ask and tell"


def test_step_and_tell_can_alternate(optimizer_class, model):
    model_copy = copy.deepcopy(model)
    step_optimizer, mixed_optimizer = (
        optimizer_class(net.parameters(), seed=3) for net in (model_copy, model)
    )
    for _ in range(4):
        run_generation(mixed_optimizer, model)
        mixed_optimizer.step(lambda: compute_loss(model))
        for _ in range(2):
            step_optimizer.step(lambda: compute_loss(model_copy))
    assert_same_weights(model, model_copy)


def test_the_stacked_candidates_go_through_vmap(optimizer_class, model):
    candidates = optimizer_class(model.named_parameters(), population=7).ask()
    vmapped_losses = torch.vmap(lambda weights: compute_loss(model, weights))(candidates.stacked)
    looped_losses = torch.stack([compute_loss(model, candidate) for candidate in candidates])
    assert vmapped_losses.shape == (7,)
    torch.testing.assert_close(vmapped_losses, looped_losses)


def test_without_names_candidates_are_lists_of_the_trainable_parameters(optimizer_class, model):
    model[0].requires_grad_(False)
    optimizer = optimizer_class(model.parameters())
    assert [part.shape for part in optimizer.ask()[1]] == [(1, 4), (1,)]
    assert [*optimizer.ask(model)[1]] == ["2.weight", "2.bias"]


def test_ask_is_idempotent_and_returns_copies(optimizer_class, model):
    model_copy = copy.deepcopy(model)
    optimizer, reference = (
        optimizer_class(net.named_parameters(), seed=3) for net in (model, model_copy)
    )
    first, candidates = optimizer.ask(), optimizer.ask()
    torch.testing.assert_close(first.stacked, candidates.stacked, atol=0, rtol=0)
    losses = [compute_loss(model, candidate) for candidate in candidates]
    for tensors in (*candidates, candidates.stacked):
        for tensor in tensors.values():
            tensor.zero_()
    optimizer.tell(losses)
    run_generation(reference, model_copy)
    assert_same_weights(model, model_copy)


def test_a_candidate_is_sent_to_a_worker_without_the_others(optimizer_class):
    candidates = optimizer_class(nn.Linear(50, 50).named_parameters()).ask()
    assert len(pickle.dumps(candidates[1])) < 2 * 4 * 51 * 50


@pytest.mark.parametrize("container", [list, tuple, np.array, torch.tensor, iter])
def test_accepts_losses_in_any_container(optimizer_class, model, container):
    optimizer = optimizer_class(model.named_parameters(), population=25)
    optimizer.tell(
        container([compute_loss(model, candidate).item() for candidate in optimizer.ask()])
    )
    assert optimizer.report.evaluations == 25


def test_failed_simulations_rank_last(optimizer_class):
    point = nn.Parameter(torch.zeros(1))
    optimizer = optimizer_class([point], population=25)
    values = optimizer.ask().stacked[0][:, 0]
    optimizer.tell(torch.where(values < 0, math.nan, -values))
    assert point.item() > 0


def test_the_loss_argument_replaces_a_stale_loss(optimizer_class):
    point = nn.Parameter(torch.zeros(2))
    optimizer = optimizer_class([point])
    for offset in range(40):  # the losses rise by 10 in each generation
        losses = (optimizer.ask().stacked[0] - 1).square().sum(1)
        optimizer.tell(losses + 10 * offset, loss=(point - 1).square().sum().item() + 10 * offset)
    assert (point - 1).square().sum() < 0.5


def test_a_checkpoint_continues_the_run(optimizer_class, model):
    optimizer, file = optimizer_class(model.parameters()), io.BytesIO()
    for _ in range(3):
        run_generation(optimizer, model)
    model_copy = copy.deepcopy(model)
    torch.save(optimizer.state_dict(), file)
    resumed = optimizer_class(model_copy.parameters())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for _ in range(3):
        run_generation(optimizer, model)
        run_generation(resumed, model_copy)
    assert_same_weights(model, model_copy)


@pytest.mark.parametrize("generation_count", [0, 3])
@pytest.mark.parametrize("options", [{}, {"bounds": (-2.0, 2.0)}], ids=str)
def test_checkpoint_between_ask_and_tell_resumes(optimizer_class, model, generation_count, options):
    optimizer, file = optimizer_class(model.parameters(), **options), io.BytesIO()
    for _ in range(generation_count):
        run_generation(optimizer, model)
    losses = [compute_loss(model, candidate) for candidate in optimizer.ask(model)]
    torch.save(optimizer.state_dict(), file)
    loaded_model = copy.deepcopy(model)
    loaded = optimizer_class(loaded_model.parameters())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    runs = [(model, optimizer), (loaded_model, loaded), copy.deepcopy((model, optimizer))]
    for run_model, run_optimizer in runs:
        run_optimizer.tell(losses)
        run_generation(run_optimizer, run_model)
        torch.testing.assert_close(run_model.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_complex_candidates(optimizer_class):
    point = nn.Parameter(torch.zeros(2, dtype=torch.complex128))
    optimizer = optimizer_class([point])
    for _ in range(60):
        optimizer.tell((optimizer.ask().stacked[0] - (1 - 1j)).abs().sum(1))
    assert (point - (1 - 1j)).abs().max() < 0.2


def test_tell_requires_a_pending_ask(optimizer_class, model):
    optimizer = optimizer_class(model.parameters(), population=25)
    earlier_state = optimizer.state_dict()
    for consume_candidates in (
        lambda: optimizer.tell(range(25)),
        lambda: optimizer.step(lambda: compute_loss(model)),
        lambda: optimizer.load_state_dict(earlier_state),
    ):
        optimizer.ask()
        consume_candidates()
        with pytest.raises(RuntimeError, match="needs the candidates of an ask"):
            optimizer.tell(range(25))


@pytest.mark.parametrize("shape", [(24,), (25, 2)])
def test_losses_of_the_wrong_shape_are_rejected_and_tell_can_be_retried(
    optimizer_class, model, shape
):
    optimizer = optimizer_class(model.parameters(), population=25)
    optimizer.ask()
    with pytest.raises(ValueError, match="needs 25 losses"):
        optimizer.tell(torch.rand(shape))
    optimizer.tell(torch.rand(25))


def test_weights_changed_since_ask_are_not_overwritten(optimizer_class, model):
    optimizer = optimizer_class(model.parameters(), population=25)
    optimizer.ask()
    nn.init.zeros_(model[0].weight)
    with pytest.raises(RuntimeError, match="changed between ask"):
        optimizer.tell(torch.rand(25))
    assert not model[0].weight.any()


def test_another_model_cannot_name_the_candidates(optimizer_class, model):
    with pytest.raises(ValueError, match=r"parameter 0 with shape \(4, 3\) is not in model"):
        optimizer_class(model.parameters()).ask(copy.deepcopy(model))
