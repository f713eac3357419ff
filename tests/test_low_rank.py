"""The paths that perturb activations, against a model that holds each candidate's weights."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from test_es import AllocationTracker
from torch import nn

from torch_dfo.backends.low_rank import backend
from torch_dfo.core import low_rank
from torch_dfo.core.candidates import get_matrix_shape
from torch_dfo.core.isolation import isolate_state
from torch_dfo.core.low_rank import LowRankCandidates, LowRankUpdate, compute_decay_terms
from torch_dfo.core.parameters import ParameterVector
from torch_dfo.runtime.evaluator import EvaluatorOptions
from torch_dfo.runtime.low_rank_evaluator import LowRankEvaluator
from torch_dfo.runtime.plan_cache import PlanCache
from torch_dfo.runtime.verification import create_verification_state

PATHS = ["folded", "looped", "closure"]


def create_candidates(params, scale=0.05):
    """Two mirrored pairs, and a combination of all directions."""
    left, right = (
        [torch.randn(3, get_matrix_shape(p)[side]).to(p) for p in params] for side in (0, 1)
    )
    rows = [[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0], [0.5, -1, 2]]
    return LowRankCandidates(left, right, scale * np.array(rows))


def add_offsets(params, candidates, index):
    coefficients = torch.tensor(candidates.coefficients[index])
    for param, left, right in zip(params, candidates.left, candidates.right, strict=True):
        offset = torch.einsum("k,ki,kj->ij", coefficients, left.double(), right.double())
        param.detach().copy_(param.double() + offset.view(param.shape))


def compute_written_losses(params, closure, candidates):
    losses, saved = [], [param.detach().clone() for param in params]
    for index in range(len(candidates)):
        add_offsets(params, candidates, index)
        torch.manual_seed(1)
        losses.append(torch.as_tensor(closure()).item())
        for param, values in zip(params, saved, strict=True):
            param.detach().copy_(values)
    return np.array(losses)


def create_evaluator(params, closure, path):
    torch.manual_seed(1)
    options = EvaluatorOptions("closure" if path == "closure" else "auto", 2**30)
    arguments = ParameterVector(params), options, create_verification_state(), PlanCache()
    fraction = 0.0 if path == "looped" else None
    return LowRankEvaluator(closure, *arguments, sample_count=400, seed=0, memory_fraction=fraction)


@isolate_state
def evaluate_on_path(params, closure, candidates, path):
    evaluator = create_evaluator(params, closure, path)
    losses = evaluator.evaluate_candidates(candidates, 1.0)
    assert (evaluator.path, evaluator.reason if path != "closure" else "") == (path, "")
    return losses


def assert_path_matches_written_weights(params, closure, path, tolerance=1e-9):
    params = [param for param in params if param.requires_grad]
    candidates, before = create_candidates(params), copy.deepcopy(params)
    expected = compute_written_losses(params, closure, candidates)
    versions = [param._version for param in params]
    actual = evaluate_on_path(params, closure, candidates, path)
    assert np.ptp(expected) > 5 * tolerance
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)
    assert [param._version for param in params] == versions
    assert all(map(torch.equal, params, before))


def create_language_model(name):
    sizes = {"vocab_size": 40, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
    if name == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=8, **sizes))
    if name == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=8, **sizes))
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    if name == "lora":
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))
    return model


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "lora"])
def test_language_models(name, path):
    model, ids = create_language_model(name).eval(), torch.randint(40, (2, 5))
    closure = lambda: model(ids, labels=ids).loss  # noqa: E731
    assert_path_matches_written_weights(model.parameters(), closure, path, 1e-5)


@pytest.mark.parametrize("path", ["folded", "looped"])
@pytest.mark.parametrize(("name", "expected_count"), [("gpt2", 3), ("bert", 4), ("llama", 5)])
def test_the_layers_after_the_last_attention_run_on_the_answers_only(name, expected_count, path):
    model, ids = create_language_model(name).eval(), torch.randint(40, (2, 5))
    closure = lambda: model(ids).logits[[0, 1], [4, 2]].sin().sum()  # noqa: E731
    assert_path_matches_written_weights(model.parameters(), closure, path, 1e-5)
    uses = create_evaluator([*model.parameters()], closure, path).collect_parameter_uses()
    assert [use.inputs.row_count for use in uses if use.is_pooled] == [2] * expected_count


# For a tensor of shape (4, 4, 4), so that a wrong dimension changes no shape. Each has the number
# of rows on which the layer before it must run.
MASK = torch.eye(4, dtype=torch.bool)
ROW_SELECTIONS = {
    "position": (lambda h: h[:, 0], 4),
    "sequence": (lambda h: h[-1], 4),
    "slice": (lambda h: h[:, 1::2], 8),
    "index_select": (lambda h: h.index_select(-2, torch.tensor([3, 3])), 8),
    "index table": (lambda h: h[:, torch.tensor([[0], [-1]])], 8),
    "mask": (lambda h: h[MASK], 4),
    "residual": (lambda h: (h + F.gelu(h) * torch.arange(64).view(4, 4, 4))[:, 0], 4),
    "normalized": (lambda h: F.layer_norm(h, [4])[:, 0], 4),
    "dropout": (lambda h: F.dropout(h)[:, 0], 4),
    "flattened": (lambda h: h.view(16, 4)[3], 1),
    "column": (lambda h: h[..., 0], 16),
    "masked columns": (lambda h: h[:, MASK], 16),
    "most rows": (lambda h: h[:, 1:], 16),
    "two selections": (lambda h: h[:, 0] * h[:, 1], 16),
    "also read whole": (lambda h: h.tanh()[:, 0] + h.sum(), 16),
    "normalized over rows": (lambda h: F.layer_norm(h, [4, 4])[:, 0], 16),
    "regrouped": (lambda h: h.view(4, 2, 8)[:, 0], 16),
    "transposed": (lambda h: h.transpose(0, 1).contiguous()[:, 0], 16),
    "broadcast": (lambda h: (h * torch.arange(4)[:, None])[:, 1], 16),
    "index from the weights": (lambda h: h[h[:, 0, 0].argmax()[None]], 16),
}


@pytest.mark.parametrize("name", ROW_SELECTIONS)
def test_only_rows_that_reach_the_loss_are_computed(name):
    layer, x = nn.Linear(4, 4).double(), torch.randn(4, 4, 4).double()
    select_rows, expected_count = ROW_SELECTIONS[name]
    closure = lambda: select_rows(layer(x)).flatten().cumsum(0).sin().sum()  # noqa: E731
    assert_path_matches_written_weights(layer.parameters(), closure, "looped")
    uses = create_evaluator([*layer.parameters()], closure, "looped").collect_parameter_uses()
    assert uses[0].inputs.row_count == expected_count


@pytest.mark.parametrize("do_sample", [False, True])
def test_generate(do_sample):
    model, ids = create_language_model("gpt2").double().eval(), torch.randint(1, 40, (3, 4))

    def compute_reward():
        options = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        generated = model.generate(ids, max_new_tokens=3, do_sample=do_sample, **options)
        return sum(generated.flatten().tolist())

    assert_path_matches_written_weights(model.parameters(), compute_reward, "closure")


LAYERS = {
    "conv1d": lambda: (nn.Conv1d(3, 4, 2, stride=2, dilation=2), (2, 3, 9)),
    "conv2d": lambda: (nn.Conv2d(3, 4, (2, 3), padding=1), (2, 3, 4, 5)),
    "unbatched conv": lambda: (nn.Conv2d(3, 4, 2), (3, 4, 5)),
    "channels last": lambda: (
        nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last),
        (2, 3, 4, 4),
    ),
    "grouped conv": lambda: (nn.Conv2d(4, 4, 2, groups=2), (2, 4, 3, 3)),
    "transposed conv": lambda: (nn.ConvTranspose2d(3, 3, 2), (2, 3, 3, 3)),
    "attention": lambda: (nn.TransformerEncoderLayer(4, 2, 4, dropout=0), (3, 2, 4)),
    "batch norm": lambda: (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), (5, 4)),
    "dropout": lambda: (nn.Sequential(nn.Linear(4, 4), nn.Dropout()), (5, 4)),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, path):
    layer, shape = LAYERS[name]()
    layer, x = layer.double(), torch.randn(shape, dtype=torch.float64)
    assert_path_matches_written_weights(layer.parameters(), lambda: layer(x).sin().sum(), path)


# Of a square matrix, so that a missed transpose changes no shape.
WEIGHT_USES = {
    "right operand": lambda w, x: x @ w,
    "left operand": lambda w, x: w @ x.t(),
    "both operands": lambda w, x: w @ w.t(),
    "double transpose": lambda w, x: x @ w.t().permute(1, 0),
    "scaled addmm": lambda w, x: torch.addmm(x, x, w, beta=0.5, alpha=3),
    "as the bias too": lambda w, x: torch.addmm(w, w, w),
    "vector": lambda w, x: F.linear(x[0], w),
    "slice": lambda w, x: F.linear(x, w[1:3]),
    "detached": lambda w, x: x @ w.detach() + x @ w.data.t(),
    "rows": lambda w, x: w[torch.tensor([[3, -1], [0, 2]])],
    "columns": lambda w, x: w[:, [0, 2]] + w.t()[[1, 3]].t() + w.index_select(1, torch.arange(2)),
    "selected rows": lambda w, x: w.index_select(0, torch.tensor([2, 2, 1])),
    "masked rows": lambda w, x: w[torch.tensor([True, False, True, False])],
    "reshaped copy": lambda w, x: w.t().reshape(-1)[:6],
    "concatenated": lambda w, x: torch.cat([w, x]).cumsum(0),
    "cast": lambda w, x: x.float() @ w.t().float(),
    "modified cast": lambda w, x: x.float() @ w.float().mul_(3),
    "shape only": lambda w, x: x @ (w + torch.ones_like(w)),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", WEIGHT_USES)
def test_uses_of_a_weight(name, path):
    weight, x = nn.Parameter(torch.randn(4, 4).double()), torch.randn(3, 4).double()
    closure = lambda: WEIGHT_USES[name](weight, x).sin().sum()  # noqa: E731
    assert_path_matches_written_weights([weight], closure, path, 2e-5 if "cast" in name else 1e-9)


@pytest.mark.parametrize("path", PATHS)
def test_parameters_that_share_a_storage(path):
    memory, x = torch.randn(30).double(), torch.randn(3, 4).double()
    weight, bias = nn.Parameter(memory[2:18].view(4, 4)), nn.Parameter(memory[20:24])
    closure = lambda: F.linear(x, weight, bias).sin().sum() + memory[16:22].cumsum(0).sum()  # noqa: E731
    assert_path_matches_written_weights([weight, bias], closure, path)


def test_reads_that_bypass_the_dispatcher():
    weight = nn.Parameter(torch.randn(3, 2).double())
    closure = lambda: np.sin(weight.detach().numpy()).sum() + weight[0].tolist()[1]  # noqa: E731
    assert_path_matches_written_weights([weight], closure, "closure")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"])
def test_half_precision(dtype, path):
    net, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(8, 16)
    if dtype != "autocast":
        net, x = net.to(dtype), x.to(dtype)

    def compute_loss():
        with torch.autocast("cpu", enabled=dtype == "autocast"):
            return net(x).float().square().mean()

    assert_path_matches_written_weights(net.parameters(), compute_loss, path, 2e-3)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_no_matrix_is_built_for_a_candidate(context, path):
    table, indices = nn.Embedding(300, 64), torch.randint(300, (2, 3))
    layer, convolution = nn.Linear(64, 64), nn.Conv1d(64, 64, 2)

    @context()
    def compute_loss():
        hidden = convolution(layer(table(indices)).mT).mT
        logits = F.linear(hidden[:, -1:], table.weight)  # of a slice that is not contiguous
        return logits.sin().sum() + table.weight[[1, 2]].sum()

    params = [*table.parameters(), *layer.parameters(), *convolution.parameters()]
    candidates, sizes = create_candidates(params), []

    class MatrixTracker(AllocationTracker):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(op, types, args, kwargs)
            if isinstance(result, torch.Tensor) and not op.is_view:
                sizes.append(result.numel())
            return result

    evaluator = isolate_state(create_evaluator)(params, compute_loss, path)
    with MatrixTracker():
        isolate_state(evaluator.evaluate_candidates)(candidates, 1.0)
    assert evaluator.path == path
    assert 600 <= max(sizes) < layer.weight.numel()


def test_uneven_chunks_give_the_losses_of_one_chunk(monkeypatch):
    monkeypatch.setattr(backend, "_MAX_CHUNK_SIZE", 2)
    layer, x = nn.Linear(4, 4).double(), torch.randn(3, 4).double()
    assert_path_matches_written_weights(layer.parameters(), lambda: layer(x).sin().sum(), "folded")


def test_a_candidate_that_takes_another_branch_goes_to_the_closure():
    layer, x = nn.Linear(4, 4).double(), torch.randn(3, 4).double()
    threshold, params = layer(x).sum().item() + 1e-9, [*layer.parameters()]

    def compute_loss():
        return layer(x).sin().sum() if layer(x).sum() > threshold else layer(x).cos().sum()

    candidates, evaluator = (
        create_candidates(params),
        create_evaluator(params, compute_loss, "folded"),
    )
    losses = isolate_state(evaluator.evaluate_candidates)(candidates, 1.0)
    assert "took another branch" in evaluator.reason
    np.testing.assert_allclose(losses, compute_written_losses(params, compute_loss, candidates))


def test_sampled_inputs_have_the_mean_and_covariance_of_all_uses():
    weights = [nn.Parameter(torch.randn(shape)) for shape in [(2, 3), (3, 2), (5, 2), (2,)]]
    x = torch.randn(200, 3) * torch.tensor([3.0, 1.0, 0.0]) + 2

    def compute_loss():
        halves = sum(F.linear(half, weights[0]).sum() for half in x.chunk(2))
        return halves + (x @ weights[1]).sum() + F.embedding(torch.tensor([1, 3]), weights[2]).sum()

    uses = create_evaluator(weights, compute_loss, "folded").collect_parameter_uses()
    for use, dimension in zip(uses, (1, 0), strict=False):
        assert use.inputs.dimension == dimension
        torch.testing.assert_close(use.inputs.mean, x.mean(0))
        torch.testing.assert_close(use.inputs.deviations.std(0), x.std(0), rtol=0.15, atol=1e-4)
    assert uses[2].row_mask.tolist() == [False, True, False, True, False]
    assert uses[3] is None


def test_the_update_adds_the_offsets_in_blocks(monkeypatch):
    monkeypatch.setattr(low_rank, "_CPU_BLOCK_SIZE", 10)
    params = [torch.randn(shape).double() for shape in [(), (25,), (7, 3), (2, 12), (4, 2, 2, 2)]]
    params[-1] = params[-1].to(memory_format=torch.channels_last)
    candidates, expected = create_candidates(params), copy.deepcopy(params)
    add_offsets(expected, candidates, 4)
    terms = compute_decay_terms(params, [0.5] * 5, candidates)
    coefficients = candidates.coefficients[4]
    change = sum((b.square() - a.square()).sum() for a, b in zip(params, expected, strict=True)) / 4
    assert (terms[0] + terms[1] @ coefficients / 2) @ coefficients == pytest.approx(change.item())
    LowRankUpdate(params, candidates[4:], np.random.default_rng(0)).write_remaining_blocks()
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.5, -100.0, 2**-20])  # the last is subnormal in float16
def test_a_half_precision_update_far_below_the_spacing_is_unbiased(dtype, value):
    weight = torch.full((300, 200), value, dtype=dtype)
    spacing = torch.nextafter(weight[0, 0], weight.new_tensor(1e3)).item() - value
    left = torch.ones(1, 300, dtype=dtype)
    left[:, 200:] = 0
    candidate = LowRankCandidates([left], [left[:, :200]], np.array([[spacing / 50]]))
    LowRankUpdate([weight], candidate, np.random.default_rng(0)).write_remaining_blocks()
    assert weight.unique().tolist() == [value, value + spacing]
    assert (weight[:200].double() - value).mean() / spacing == pytest.approx(1 / 50, rel=0.15)
    assert (weight[200:] == value).all()
