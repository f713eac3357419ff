"""Checkpoints across processes and versions. The contract suite resumes them on every path."""

import copy
import itertools
import math
import os
import pickle
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from optimizer_table import OPTIMIZER_CLASSES
from problems import create_mlp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_unflatten

import torch_dfo
from torch_dfo import AWDO, CG, ES, MRW, WDO, Hybrid
from torch_dfo.algorithms.awdo import AdaptiveCoefficients

VERSION_1_CLASSES = [MRW, WDO, AWDO, ES, CG, Hybrid]
TESTS_DIRECTORY = Path(__file__).parent
REFERENCE_CHECKPOINTS = (
    TESTS_DIRECTORY.parents[1] / "shared" / "data" / "format-1" / "checkpoints.pt"
)


def create_run(optimizer_class, dtype=torch.float32, width=3):
    net = create_mlp((2, width, 1), dtype=dtype, seed=0)
    x = torch.linspace(-1, 1, 40).reshape(20, 2).to(dtype)
    optimizer = optimizer_class(net.parameters())

    def run_steps(step_count):
        for _ in range(step_count):
            optimizer.step(lambda: (net(x) - x[:, :1].square()).square().mean())
        return [param.detach().clone() for param in net.parameters()]

    return net, optimizer, run_steps


def create_checkpoint(net, optimizer):
    return {"net": net.state_dict(), "optimizer": optimizer.state_dict()}


def resume_run(optimizer_class, saved):
    net, optimizer, run_steps = create_run(optimizer_class, saved["net"]["0.bias"].dtype)
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    return optimizer, run_steps


def get_optimizer_state(state_dict):
    return state_dict["state"][0]["torch_dfo"][0]


def assert_keeps_every_value(optimizer, format_1_state):
    """Ignores the keys, and AWDO's rank history, which migrates to a CMA-ES state."""
    stored = format_1_state["state"]["torch_dfo"]
    assert stored["version"] == 1
    leaves = Counter(
        repr(leaf) for leaf in tree_leaves(get_optimizer_state(optimizer.state_dict()))
    )
    for path, leaf in tree_flatten_with_path(stored)[0]:
        if not re.search(r"\['(version|log)'\]", keystr(path)):
            assert leaves[repr(leaf)] > 0, keystr(path)
            leaves[repr(leaf)] -= 1


def test_another_process_continues_from_a_read_only_install(tmp_path):
    runs = [
        (optimizer_class, dtype)
        for optimizer_class in OPTIMIZER_CLASSES
        for dtype in (torch.float32, torch.float16)
    ]
    expected = []
    for index, (optimizer_class, dtype) in enumerate(runs):
        net, optimizer, run_steps = create_run(optimizer_class, dtype)
        run_steps(5)
        torch.save(create_checkpoint(net, optimizer), tmp_path / f"{index}.pt")
        expected.append(run_steps(5))
    # Root ignores permissions, so regular files occupy the paths of the cache directories.
    package = tmp_path / "install" / "torch_dfo"
    shutil.copytree(Path(torch_dfo.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    cache_paths = {module.parent / "__pycache__" for module in package.rglob("*.py")}
    for blocked in (*cache_paths, tmp_path / "home"):
        blocked.touch()
    script = f"""
import torch, torch_dfo
from test_checkpoints import resume_run
assert torch_dfo.__file__.startswith({str(package)!r})
torch.set_num_threads({torch.get_num_threads()})
classes = [getattr(torch_dfo, name) for name in {[cls.__name__ for cls, _ in runs]}]
runs = [resume_run(cls, torch.load(f"{{index}}.pt")) for index, cls in enumerate(classes)]
torch.save([run_steps(5) for _, run_steps in runs], "results.pt")
assert runs[0][0].report.path == "fused"
"""
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "home"))
    environment["PYTHONPATH"] = os.pathsep.join([str(package.parent), str(TESTS_DIRECTORY)])
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("population", [4, 25])
def test_awdo_resumes_at_any_generation_and_across_a_restart_of_its_strategy(population):
    def run_generations(resume_period):
        point = nn.Parameter(torch.zeros(3))
        optimizer = AWDO([point], population=population, seed=0)
        for generation in range(1, 210):
            candidates = optimizer.ask().stacked[0]
            optimizer.tell((candidates * 50).sin().sum(1) + generation)
            if generation % resume_period == 0:
                state, optimizer = optimizer.state_dict(), AWDO([point])
                optimizer.load_state_dict(state)
        return optimizer.ask().stacked[0]

    assert torch.equal(run_generations(7), run_generations(1000))
    coefficients, cma_state = AdaptiveCoefficients(), None
    for _ in range(205):  # so the runs above include a restart
        cma_state = coefficients.record_ranks(
            cma_state, 0, np.random.default_rng(0).permutation(population) + 1
        )
    assert cma_state.restart_count == 1


@pytest.mark.parametrize("container", ["state dict", "pickle"])
@pytest.mark.parametrize("optimizer_class", VERSION_1_CLASSES)
def test_version_1_continues_as_in_its_release(optimizer_class, container):
    saved = torch.load(TESTS_DIRECTORY / "checkpoints" / "version-1-continued.pt")[
        optimizer_class.__name__
    ]
    net, optimizer, _ = create_run(optimizer_class, torch.float64)
    if container == "pickle":
        net, optimizer = pickle.loads(saved["pickle"])
    else:
        net.load_state_dict(saved["net"])
        optimizer.load_state_dict(saved["optimizer"])
    x = torch.linspace(-1, 1, 40).reshape(20, 2).double()
    for _ in range(4):
        optimizer.step(lambda: (net(x) - x[:, :1].square()).square().mean())
    torch.testing.assert_close(net.state_dict(), saved["net after 4 more steps"])
    assert optimizer.report.evaluations == saved["evaluations"]


@pytest.mark.parametrize("optimizer_class", VERSION_1_CLASSES)
def test_version_1_loads_every_value(optimizer_class):
    saved = torch.load(TESTS_DIRECTORY / "checkpoints" / "version-1.pt")[optimizer_class.__name__]
    optimizer, run_steps = resume_run(optimizer_class, saved)
    assert_keeps_every_value(optimizer, saved["optimizer"])
    before = optimizer.report
    run_steps(30)
    assert optimizer.report.evaluations > before.evaluations > 0
    assert optimizer.report.loss < before.loss


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_a_checkpoint_is_not_changed_by_later_steps(optimizer_class):
    net, optimizer, run_steps = create_run(optimizer_class)
    run_steps(3)
    saved = optimizer.state_dict()
    text = repr(saved)
    run_steps(3)
    resume_run(optimizer_class, {"net": net.state_dict(), "optimizer": saved})[1](3)
    assert repr(saved) == text


def test_an_incompatible_checkpoint_is_rejected_with_the_cause():
    net, optimizer, run_steps = create_run(WDO)
    run_steps(2)
    unknown_version = optimizer.state_dict()
    get_optimizer_state(unknown_version)["version"] = 99
    incompatible_states = {
        "is of AWDO, not WDO": create_run(AWDO)[1].state_dict(),
        r"another model.*\[4, 2\]": create_run(WDO, width=4)[1].state_dict(),
        "not a checkpoint of WDO": torch.optim.Adam(net.parameters()).state_dict(),
        "format version 99": unknown_version,
    }
    for message, state in incompatible_states.items():
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert optimizer.report.evaluations == 50


@pytest.mark.skipif(not REFERENCE_CHECKPOINTS.exists(), reason="needs the reference checkpoints")
def test_reference_checkpoints_of_version_1_load_every_value():
    checkpoints = torch.load(REFERENCE_CHECKPOINTS)
    for optimizer_class, dtype_name in itertools.product(
        VERSION_1_CLASSES, ("float32", "bfloat16")
    ):
        saved = checkpoints[f"{optimizer_class.__name__}/{dtype_name}"]
        net = create_mlp((4, 6, 2)).to(saved["x"].dtype)
        net.load_state_dict(saved["model"])
        groups = [{"params": net[index].parameters()} for index in (0, 2)]
        optimizer = optimizer_class(groups)
        optimizer.load_state_dict(saved["optimizer"])
        assert_keeps_every_value(optimizer, saved["optimizer"])
        optimizer.step(lambda: (net(saved["x"]) - saved["y"]).square().mean())  # noqa: B023
        assert optimizer.report.evaluations > saved["evaluations"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled, unavailable or uninitialized")
@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_distributed_checkpoint_files_resume_bit_for_bit(optimizer_class, tmp_path):
    def get_states(net, optimizer):
        return dict(zip(("net", "optimizer"), get_state_dict(net, optimizer), strict=True))

    net, optimizer, run_steps = create_run(optimizer_class)
    run_steps(3)
    distributed_checkpoint.save(get_states(net, optimizer), checkpoint_id=tmp_path)
    new_net, new_optimizer, run_resumed = create_run(optimizer_class)
    states = get_states(new_net, new_optimizer)
    distributed_checkpoint.load(states, checkpoint_id=tmp_path)
    set_state_dict(
        new_net, new_optimizer, model_state_dict=states["net"], optim_state_dict=states["optimizer"]
    )
    assert new_optimizer.report == optimizer.report
    torch.testing.assert_close(run_resumed(3), run_steps(3), rtol=0, atol=0)


def generate_corrupted_copies(state_dict):
    """Yields the path of each corrupted value, and a copy of `state_dict` that contains it."""
    leaves, structure = tree_flatten_with_path(state_dict)
    for index, (path, value) in enumerate(leaves):
        replacements = []
        if isinstance(value, torch.Tensor):
            replacements = [value[None], value[:-1] if value.ndim else "text"]
        # Losses may be NaN, and so may the gradient and direction, which the next search replaces.
        may_be_nan = re.search("loss|cost(?!_change)|gradient|direction_state", keystr(path))
        if isinstance(value, torch.Tensor | float) and not may_be_nan:
            replacements.append(value * math.nan)
        for replacement in replacements:
            values = [replacement if i == index else leaf for i, (_, leaf) in enumerate(leaves)]
            yield path, tree_unflatten(values, structure)


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_corrupted_checkpoint_is_rejected_and_changes_nothing(optimizer_class):
    _, optimizer, run_steps = create_run(optimizer_class)
    run_steps(3)
    if hasattr(optimizer, "ask"):
        optimizer.ask()
    valid = copy.deepcopy(optimizer.state_dict())
    corrupted_copies = [*generate_corrupted_copies(valid)]
    assert len(corrupted_copies) > 5
    for path, corrupted in corrupted_copies:
        with pytest.raises(ValueError, match=r"^Invalid "):
            optimizer.load_state_dict(corrupted)
            pytest.fail(f"{keystr(path)} was accepted")
    assert repr(optimizer.state_dict()) == repr(valid)


def test_checkpoint_error_names_the_entry_and_its_value():
    _, optimizer, run_steps = create_run(ES)
    run_steps(1)
    state = optimizer.state_dict()
    get_optimizer_state(state)["algorithm_state"]["velocity"] = torch.zeros(5)
    with pytest.raises(
        ValueError, match=r"algorithm_state\.velocity is \(5,\) \(expected \(13,\)\)"
    ):
        optimizer.load_state_dict(state)
    state = optimizer.state_dict()
    del get_optimizer_state(state)["algorithm_state"]["step_size"]["sigma"]
    with pytest.raises(ValueError, match=r"algorithm_state\.step_size\.sigma is missing"):
        optimizer.load_state_dict(state)


@pytest.mark.filterwarnings("ignore::torch_dfo.warnings.DFOWarning")
@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_checkpoint_of_a_run_with_a_nan_weight_loads(optimizer_class):
    net, optimizer, run_steps = create_run(optimizer_class)
    net[0].bias.data[0] = math.nan
    run_steps(2)
    loaded, _ = resume_run(optimizer_class, create_checkpoint(net, optimizer))
    assert loaded.report.evaluations == optimizer.report.evaluations > 0
