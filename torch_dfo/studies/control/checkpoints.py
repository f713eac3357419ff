"""The files from which `--resume` continues a run."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch_dfo.studies.control.policy import Policy
from torch_dfo.studies.control.training import Checkpoint, Run
from torch_dfo.studies.methods import Method
from torch_dfo.studies.settings import StudyError
from torch_dfo.studies.storage import load_model, save_model

_KIND, _FORMAT_VERSION = "ControlCheckpoint", 1
_SAVE_INTERVAL_SECONDS = 30  # the most that a killed process loses, besides one generation
_RUN_FIELDS = [field.name for field in fields(Run) if field.name not in ("method", "policy")]


def get_checkpoint_name(method_name: str) -> str:
    return f"{method_name}-checkpoint.pt"


def find_checkpoints(directory: Path, method_names: Iterable[str]) -> list[str]:
    """The methods that have a checkpoint in `directory`. There must be one."""
    names = [name for name in method_names if (directory / get_checkpoint_name(name)).is_file()]
    if not names:
        raise StudyError(f"--resume found no NAME-checkpoint.pt in --out {directory}")
    return names


class CheckpointFile:
    """One method's file. `setup` has the options that a resumed run must share."""

    def __init__(self, directory: Path, method_name: str, setup: dict[str, object]) -> None:
        self._path, self._setup = directory / get_checkpoint_name(method_name), setup
        self._latest: Checkpoint | None = None
        self._saved_time = time.monotonic()

    def keep_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._latest = checkpoint
        if time.monotonic() - self._saved_time > _SAVE_INTERVAL_SECONDS:
            self.save()

    def save(self) -> None:
        if self._latest is None:
            return
        run, policy, optimizer_state = self._latest
        content = {
            "setup": self._setup,
            "run": {name: getattr(run, name) for name in _RUN_FIELDS}
            | {"history": {**run.history}},
            "best_policy": run.policy.export_content(),
            "policy": policy.export_content(),
            "optimizer": optimizer_state,
        }
        save_model(self._path, _KIND, _FORMAT_VERSION, content)
        self._saved_time = time.monotonic()

    def load(self, method: Method, device: str) -> Checkpoint:
        def build(content: dict[str, Any]) -> tuple[Checkpoint, dict[str, object]]:
            best, policy = (Policy.from_content(content[key]) for key in ("best_policy", "policy"))
            # So that a damaged state is reported before anything is written.
            method.build_optimizer(copy.deepcopy(policy), 0).load_state_dict(content["optimizer"])
            run = Run(method, best.to(device), **content["run"])
            run.history = defaultdict(list, run.history)
            setup = {name: content["setup"][name] for name in self._setup}
            return Checkpoint(run, policy.to(device), content["optimizer"]), setup

        checkpoint, saved_setup = load_model(self._path, _KIND, _FORMAT_VERSION, build)
        for name, value in self._setup.items():
            if saved_setup[name] != value:
                raise StudyError(
                    f"--resume: {self._path} has {name.replace('_', '-')} {saved_setup[name]}, and "
                    f"this command has {value}; repeat the options of the first command"
                )
        return checkpoint
