"""torch's `Optimizer` protocol, option validation and warnings, for every optimizer."""

import contextlib
import copy
import functools
import io
import itertools
import math
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from optimizer_table import DERIVATIVE_FREE_CLASSES, GRADIENT_CLASSES, OPTIMIZER_CLASSES
from torch import nn

from torch_dfo import CG, Hybrid
from torch_dfo import warnings as categories

pytestmark = pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)


def assert_loss_decreases(optimizer, closure, step_count=5):
    initial_loss = closure().item()
    for _ in range(step_count):
        optimizer.step(closure)
    assert initial_loss > closure().item() == pytest.approx(optimizer.report.loss, 1e-3, 1e-6)


def save_and_load(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return optimizer


def test_state_dict_hooks_can_wrap_and_unwrap_a_checkpoint(optimizer_class):
    weights = nn.Parameter(torch.ones(3))
    source, target, loaded_reports = optimizer_class([weights]), optimizer_class([weights]), []
    source.step(lambda: weights.square().sum())
    expected = repr(source.state_dict())
    source.register_state_dict_post_hook(lambda _, state: {"wrapped": state}, prepend=True)
    target.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    target.register_load_state_dict_post_hook(lambda self: loaded_reports.append(self.report))
    state = source.state_dict()
    assert repr(state) == f"{{'wrapped': {expected}}}"
    target.load_state_dict(state)
    assert loaded_reports == [source.report]


@pytest.mark.parametrize(
    "restore", [save_and_load, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_add_param_group_after_a_restore(optimizer_class, restore):
    optimizer = restore(optimizer_class([nn.Parameter(torch.ones(2))]))
    added = nn.Parameter(torch.ones(3))
    optimizer.add_param_group({"params": [added]})
    assert_loss_decreases(save_and_load(optimizer), lambda: (added - 0.3).square().sum())


@pytest.mark.parametrize("initialized_by", ["the caller", "the first step"])
def test_lazy_modules(optimizer_class, initialized_by):
    model, unused = nn.LazyLinear(1), nn.LazyLinear(1)
    inputs = torch.randn(16, 4)
    optimizer = optimizer_class([*model.parameters(), *unused.parameters()], bounds=(-9, 9))
    save_and_load(optimizer)  # as accelerate does

    def closure():
        return F.mse_loss(model(inputs), inputs[:, :1])

    initial_loss = closure() if initialized_by == "the caller" else optimizer.step(closure)
    for _ in range(20):  # CMAES begins with the whole range of the bounds
        save_and_load(optimizer).step(closure)
    assert closure() < initial_loss


@pytest.mark.parametrize("evaluate", ["auto", "closure"])
def test_complex_parameter_trains_as_pairs_of_reals(optimizer_class, evaluate, device):
    initial, target = torch.randn(2, 3, 2, dtype=torch.complex128)
    options = {} if optimizer_class is CG else {"seed": 0, "evaluate": evaluate}
    options |= {"weight_decay": 0.1, "bounds": (-3.0, torch.tensor([3.0, 4.0]))}

    def train_parameter(values, as_complex, **overrides):
        parameter = nn.Parameter(values.clone(), requires_grad=False)
        optimizer = optimizer_class([parameter], **options | overrides)
        parameter.requires_grad_()
        assert_loss_decreases(
            optimizer, lambda: (as_complex(parameter).t() * 1j - target.t()).abs().square().sum()
        )
        return as_complex(parameter), save_and_load(optimizer).report.path

    actual = train_parameter(initial, lambda parameter: parameter)
    bounds = -3.0, torch.tensor([[3.0], [4.0]])
    expected = train_parameter(torch.view_as_real(initial), torch.view_as_complex, bounds=bounds)
    torch.testing.assert_close(actual[0], expected[0])
    assert actual[1] == expected[1]


@pytest.mark.parametrize("convert", [np.array, list, torch.tensor])
@pytest.mark.parametrize("in_constructor", [True, False])
def test_bounds_as_arrays_and_lists(optimizer_class, convert, in_constructor):
    weights = nn.Parameter(torch.zeros(2))
    bounds = convert([-1.0, -0.5]), convert([0.25, 0.5])
    optimizer = optimizer_class([weights], bounds=bounds if in_constructor else None)
    if not in_constructor:
        optimizer.param_groups[0] |= {"bounds": bounds, "lr": np.float64(1.0)}
    save_and_load(optimizer)
    for _ in range(40):
        optimizer.step(lambda: -weights.sum())
    assert weights.tolist() == pytest.approx([0.25, 0.5], abs=0.02)


INVALID_BOUNDS = [
    *((math.inf, math.inf), (None, -math.inf), (1e39, None), (math.nan, None), (1, 0)),
    *(([0.0] * 3, None), (np.array([0, np.nan]), 1), ("0", "1"), (1j, None), (0, 1, 2)),
    *([(0, 2), (1, 3)], [[0, 2], [1, 3]], np.array([[0, 2], [1, 3]])),  # or SciPy's pairs
]
INVALID_OPTIONS = [
    *(("lr", value) for value in (math.nan, math.inf, -1.0, None, torch.ones(2))),
    *(("weight_decay", math.nan), ("maximize", "yes"), ("maximize", None)),
    *(("bounds", bounds) for bounds in INVALID_BOUNDS),
    *(("evaluate", "fast"), ("memory_budget", 0), ("population", 1), ("population", 9.5)),
    *(("sizes", (math.nan,)), ("weights_per_step", 0), ("alpha", math.nan), ("patience", 0)),
    ("generations_per_step", 0),
]


def test_invalid_option_set_in_a_group_is_rejected_before_any_change(optimizer_class):
    weights = nn.Parameter(torch.full((2,), 0.5))
    for name, value in INVALID_OPTIONS:
        optimizer = optimizer_class([weights])
        if name not in optimizer.defaults:
            continue
        calls = [functools.partial(optimizer.step, weights.sum)]
        if hasattr(optimizer, "ask"):
            optimizer.ask()
            calls += [optimizer.ask, functools.partial(optimizer.tell, range(25))]
        optimizer.param_groups[0][name] = value
        for call in [*calls, functools.partial(optimizer_class, [weights], **{name: value})]:
            with pytest.raises(ValueError, match=f"^Invalid {name}: ") as caught:
                call()
            assert repr(value) in str(caught.value)
        assert weights.tolist() == [0.5, 0.5]


def test_shared_option_changed_in_one_group_is_rejected(optimizer_class):
    first, second = (nn.Parameter(torch.ones(1)) for _ in range(2))
    optimizer = optimizer_class([{"params": first}, {"params": second}])
    optimizer.param_groups[1]["maximize"] = True
    with pytest.raises(ValueError, match=r"Invalid maximize: True .*as in the first group"):
        optimizer.step(lambda: first * second)


def test_sparse_parameter_is_rejected(optimizer_class):
    with pytest.raises(ValueError, match=r"Invalid parameter layout: torch\.sparse_coo"):
        optimizer_class([nn.Parameter(torch.eye(2).to_sparse())])


@contextlib.contextmanager
def expect_one_warning_from_this_file(category, pattern):
    with pytest.warns(categories.DFOWarning) as caught:
        yield
    (warning,) = (warning for warning in caught if warning.category is category)
    assert re.search(pattern, str(warning.message))
    assert warning.filename == __file__


def test_weights_outside_bounds_are_counted(optimizer_class, device):
    weights = nn.Parameter(torch.tensor([5.0, 0.5, -1.0]))
    optimizer = optimizer_class([weights], bounds=(0.0, 1.0))
    with expect_one_warning_from_this_file(
        categories.BoundsWarning, "2 of 3 weights are outside bounds"
    ):
        assert optimizer.step(lambda: weights.square().sum()) == 1.25
        weights.data[0] = 5.0
        optimizer.step(lambda: weights.square().sum())


def test_each_warning_has_its_category_and_points_at_the_caller(optimizer_class):
    weights = nn.Parameter(torch.ones(2))
    counter = itertools.count()
    searches, descents = DERIVATIVE_FREE_CLASSES, GRADIENT_CLASSES
    warning_cases = [
        (categories.SlowPathWarning, "tolist", searches, lambda: sum(weights.tolist())),
        (categories.ConstantLossWarning, "same loss", searches, lambda: 0 * weights.sum()),
        (categories.NoGradientWarning, "only walk", [Hybrid], lambda: weights.detach().sum()),
        (categories.NonFiniteLossWarning, "finite", [*searches, CG], lambda: weights.sum() / 0),
        (
            categories.StatefulClosureWarning,
            "stateful",
            [*searches, *descents],
            lambda: weights.square().sum() + next(counter),
        ),
    ]
    for category, pattern, optimizer_classes, closure in warning_cases:
        if optimizer_class in optimizer_classes:
            with expect_one_warning_from_this_file(category, pattern):
                optimizer_class([weights]).step(closure)
    if optimizer_class is not CG:
        with expect_one_warning_from_this_file(categories.LearningRateWarning, "lr=0.001"):
            optimizer_class([weights], lr=0.001)
