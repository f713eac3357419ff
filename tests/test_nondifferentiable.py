import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_dfo import AWDO, ES, MRW

# On these losses the first candidates may have equal losses.
pytestmark = pytest.mark.filterwarnings("ignore::torch_dfo.warnings.ConstantLossWarning")
STEP_COUNTS = {MRW: 6, AWDO: 150, ES: 60}


def compute_error_rate(scores, labels):
    return (scores.argmax(1) != labels).float().mean()


def compute_f1_loss(scores, labels):
    predicted = scores[:, 1] > scores[:, 0]
    return 1 - 2 * (predicted & labels.bool()).sum() / (predicted.sum() + labels.sum())


def forward_tanh(layers, x):
    return layers[1](layers[0](x).tanh())


def forward_sign(layers, x):
    return layers[1](layers[0](x).sign())


def forward_rounded(layers, x):
    hidden = F.linear(x, layers[0].weight.round(decimals=1)).tanh()
    return F.linear(hidden, layers[1].weight.round(decimals=1))


@pytest.mark.parametrize("optimizer_class", STEP_COUNTS)
@pytest.mark.parametrize(
    ("forward", "loss"),
    [
        (forward_tanh, compute_error_rate),
        (forward_tanh, compute_f1_loss),
        (forward_sign, compute_error_rate),
        (forward_rounded, F.cross_entropy),
    ],
)
def test_a_loss_without_a_gradient_decreases_on_a_fast_path(device, optimizer_class, forward, loss):
    x = torch.randn(200, 3)
    labels = (x[:, 0] > x[:, 1]).long()
    layers = nn.ModuleList([nn.Linear(3, 6), nn.Linear(6, 2)])
    before, optimizer = (
        loss(forward(layers, x), labels).item(),
        optimizer_class(layers.parameters()),
    )
    for _ in range(STEP_COUNTS[optimizer_class]):
        optimizer.step(lambda: loss(forward(layers, x), labels))
        assert optimizer.report.path != "closure", optimizer.report.reason
    assert loss(forward(layers, x), labels) < min(0.15, before / 2)


@pytest.mark.parametrize("optimizer_class", STEP_COUNTS)
def test_a_plateau_at_the_start_does_not_stop_the_search(optimizer_class):
    x = torch.randn(100, 2)
    labels, layer = (x[:, 0] > 0).long(), nn.Linear(2, 2)
    layer.bias.detach().copy_(torch.tensor([6.0, -6.0]))  # no small change alters a prediction
    before, optimizer = compute_error_rate(layer(x), labels), optimizer_class(layer.parameters())
    for _ in range(100):
        optimizer.step(lambda: compute_error_rate(layer(x), labels))
    # MRW leaves the plateau too, but stops once no single weight lowers the loss.
    assert compute_error_rate(layer(x), labels) < (before if optimizer_class is MRW else before / 2)


@pytest.mark.parametrize("optimizer_class", STEP_COUNTS)
def test_the_frozen_part_of_a_transformer_runs_once_a_step(optimizer_class):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=16, dim=12, hidden_dim=12, n_layers=1)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    model.requires_grad_(False).classifier.requires_grad_(True)
    tokens, labels = torch.randint(16, (20, 5)), torch.randint(2, (20,))
    forward_calls = []
    model.distilbert.register_forward_hook(lambda *_: forward_calls.append(1))
    optimizer, call_counts = optimizer_class(model.classifier.parameters()), []
    for _ in range(7):
        forward_calls.clear()
        optimizer.step(lambda: compute_f1_loss(model(tokens).logits, labels))
        call_counts.append(len(forward_calls))
    # On steps 1, 2, 4, 8 and so on, two more calls verify the trace.
    assert call_counts == [3, 3, 1, 3, 1, 1, 1]


@pytest.mark.parametrize("optimizer_class", STEP_COUNTS)
def test_the_frozen_part_is_not_replayed_either(optimizer_class):
    frozen, head = nn.Conv1d(2, 4, 3).requires_grad_(False), nn.Linear(4, 2)
    x, labels = torch.randn(20, 2, 3), torch.randint(2, (20,))
    optimizer = optimizer_class(head.parameters())

    def closure():
        return compute_f1_loss(head(frozen(x).flatten(1)), labels)

    for _ in range(2):
        optimizer.step(closure)
    with torch.autograd.profiler.profile() as profile:
        optimizer.step(closure)
    assert sum(event.name == "aten::_convolution" for event in profile.function_events) == 1
