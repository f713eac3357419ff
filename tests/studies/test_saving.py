"""No command loses results: signals, reruns, failed writes, wrong files and impossible sizes."""

import errno
import json
import multiprocessing
import os
import signal

import filelock
import numpy as np
import pandas as pd
import pytest
import torch

from torch_dfo.studies import storage, training
from torch_dfo.studies.aquifer import problem
from torch_dfo.studies.aquifer.model import HeadModel
from torch_dfo.studies.control import training as control_training
from torch_dfo.studies.control.policy import Policy
from torch_dfo.studies.methods import Method
from torch_dfo.studies.mnist import data, net
from torch_dfo.studies.settings import StudyError

COMMANDS = {
    "mnist": ["mnist"],
    "aquifer": ["aquifer", "--hidden", 2, "--end", "2001-03-01"],
    "control": ["control", "CartPole-v1", "--max-steps", 5],
}
TWO_RUNS = ["--optimizers", "es", "wdo", "--iterations", 2]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture(params=COMMANDS)
def command(request, monkeypatch):
    """The arguments of a short command. Other tests check its plots, so they are not drawn."""
    digits = data.Examples(torch.rand(20, 400), torch.arange(20) % 10)
    monkeypatch.setattr(data, "load_paper_digits", lambda: digits)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, file, format: None)
    return [*COMMANDS[request.param], *TWO_RUNS]


def read_stop_reasons(directory):
    """Each run's `stopped`, after checking that the run's model loads."""
    runs = json.loads((directory / "results.json").read_text())["runs"]
    for name in runs:
        (path,) = directory.glob(f"*{name}.pt")
        assert torch.load(path, weights_only=True)
    return {name: run["stopped"] for name, run in runs.items()}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*.*")}


@posix_only
def test_sigterm_saves_the_current_run_and_the_earlier_one_is_saved_already(
    run_study, command, monkeypatch, tmp_path
):
    saved_before_signal = {}

    def create_progress_bar(name, original=training.show_progress_bar):
        if name == "WDO":
            saved_before_signal.update(read_stop_reasons(tmp_path / "out"))
            signal.raise_signal(signal.SIGTERM)
        return original(name)

    for module in (training, control_training):
        monkeypatch.setattr(module, "show_progress_bar", create_progress_bar)
    handler = signal.getsignal(signal.SIGTERM)
    invocation = run_study(*command, exit_code=130)
    assert saved_before_signal == {"es": "budget"}
    assert read_stop_reasons(invocation.output_directory) == {"es": "budget", "wdo": "interrupted"}
    assert signal.getsignal(signal.SIGTERM) is handler


@posix_only
def test_signals_during_saving_wait_until_every_file_is_written(run_study, command, monkeypatch):
    monkeypatch.setattr(storage.os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    invocation = run_study(*command, exit_code=130)
    assert read_stop_reasons(invocation.output_directory) == {"es": "budget"}
    assert list(invocation.output_directory.glob("*.png"))
    assert not list(invocation.output_directory.glob("*.tmp"))


def test_a_rerun_archives_all_earlier_results_and_no_other_file(run_study, command):
    directory = run_study(*command).output_directory
    first_files = read_files(directory)
    (directory / "notes.txt").write_text("mine")
    for seed in (1, 2):
        invocation = run_study(
            *COMMANDS[command[0]], *TWO_RUNS[:2], "--iterations", 1, "--seed", seed
        )
    assert str(directory / "previous" / "2") in invocation.output
    assert read_files(directory / "previous" / "1") == first_files
    assert json.loads((directory / "previous" / "2" / "results.json").read_text())["seed"] == 1
    assert not list(directory.glob("*wdo.pt"))
    assert (directory / "notes.txt").read_text() == "mine"


def test_a_directory_in_use_is_rejected(run_study, command, tmp_path):
    (tmp_path / "results.json").write_text("{}")
    with filelock.FileLock(tmp_path / ".torch-dfo.lock"):
        invocation = run_study(*command, output_directory=tmp_path, exit_code=2)
    assert "another torch-dfo command is writing to --out" in invocation.output
    assert invocation.results == {}


def test_a_full_disk_leaves_the_earlier_content_and_names_the_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "results.json"
    path.write_text("earlier")
    monkeypatch.setattr(storage.os, "fsync", raise_disk_full)
    with (
        pytest.raises(StudyError, match=r"results\.json: No space"),
        storage.write_atomically(path) as file,
    ):
        file.write(b"later")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


BLOCKING_ENVIRONMENT = """
import contextlib, multiprocessing, os, pathlib, signal, time
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Blocking(CartPoleEnv):
    def step(self, action):
        if multiprocessing.parent_process():
            with contextlib.suppress(FileExistsError):
                pathlib.Path("signal-sent").touch(exist_ok=False)
                os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(60)
            pathlib.Path("episode-finished").touch()
            os._exit(1)
        return super().step(action)

gym.register("Blocking-v0", Blocking)
"""


@posix_only
def test_sigterm_ends_workers_in_the_middle_of_an_episode(run_study, tmp_path, monkeypatch):
    (tmp_path / "blocking.py").write_text(BLOCKING_ENVIRONMENT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    invocation = run_study("control", "blocking:Blocking-v0", "--workers", 2, exit_code=130)
    assert not multiprocessing.active_children()
    assert not (tmp_path / "episode-finished").exists()
    assert read_stop_reasons(invocation.output_directory) == {"awdo": "interrupted"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("aquifer --hidden 1000000 1000000", "--hidden 1000000 1000000 needs about"),
        (f"aquifer --hidden {10**400}", "GiB of memory"),
        ("control CartPole-v1 --hidden 100000000000", "--hidden 100000000000 with"),
        ("control CartPole-v1 --episodes 100000000000", "--episodes 100000000000 needs"),
        ("control CartPole-v1 --workers 10000000", "--workers 10000000 needs"),
    ],
    ids=lambda value: value[:40],
)
def test_a_size_beyond_memory_is_rejected_before_anything_is_written(run_study, arguments, message):
    invocation = run_study(*arguments.split(), exit_code=2)
    assert message in invocation.output
    assert not invocation.output_directory.exists()


def test_a_failed_allocation_names_the_option(run_study, monkeypatch):
    monkeypatch.setattr(problem, "build_logistic_net", lambda *_: torch.empty(2**60))
    assert (
        "out of memory with --hidden 7" in run_study("aquifer", "--hidden", 7, exit_code=2).output
    )


def test_a_file_of_the_wrong_kind_is_reported(tmp_path):
    path = tmp_path / "saved.pt"
    Policy([2, 2], 0, []).save(path)
    with pytest.raises(StudyError, match=r"saved\.pt is not a saved HeadModel, but a Policy"):
        HeadModel.load(path)
    content, serialized = torch.load(path), path.read_bytes()
    for other, message in [
        (torch.zeros(3), "is not a saved Policy"),
        (net.build_net().state_dict(), "is not a saved Policy"),
        (Method("SGD", 1), "is not a saved Policy"),
        (content | {"format_version": 99}, "has format version 99"),
        (content | {"state": {}}, "is a damaged Policy"),
    ]:
        torch.save(other, path)
        with pytest.raises(StudyError, match=rf"saved\.pt {message}"):
            Policy.load(path)
    for corrupted in (b"", b"date,head\n", serialized[:500]):
        path.write_bytes(corrupted)
        with pytest.raises(StudyError, match=r"saved\.pt is not a saved Policy"):
            Policy.load(path)


def test_a_version_1_policy_loads_completely(reference_data):
    path = reference_data / "format-1" / "policy.pt"
    expected = torch.load(path)["state"]
    expected["std"] = expected.pop("spread")
    policy = Policy.load(path)
    torch.testing.assert_close(policy.state_dict(), expected, rtol=0, atol=0)
    assert policy(np.zeros(3)).shape == (1,)
    with pytest.raises(StudyError, match="but a Policy"):
        HeadModel.load(path)


def test_a_version_1_head_model_loads_completely(reference_data):
    path = reference_data / "format-1" / "head-model.pt"
    expected, model = torch.load(path), HeadModel.load(path)
    torch.testing.assert_close(model.net.state_dict(), expected["weights"], rtol=0, atol=0)
    for scaling, key in ((model.features, "features"), (model.head_changes, "changes")):
        assert scaling.names == expected[key]["names"]
        torch.testing.assert_close(scaling[1:], (expected[key]["low"], expected[key]["span"]))
    features = pd.DataFrame(1.0, range(2), model.features.names)
    assert list(model.predict(features)) == expected["changes"]["names"]
