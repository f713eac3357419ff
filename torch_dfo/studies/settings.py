"""The options of all studies, validated before training starts."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch


class StudyError(ValueError):
    """An invalid option or input file. The message names the cause and the remedy."""


@dataclass(frozen=True)
class Settings:
    """The options that all studies share. None or () selects the study's default."""

    output_directory: Path
    optimizers: Sequence[str] = ()
    iterations: int | None = None
    seconds: float | None = None
    seed: int = 0
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise StudyError(f"--seconds must be a positive number, not {self.seconds}")
        try:
            torch.zeros(1, device=self.device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).splitlines()[0]
            raise StudyError(f"--device {self.device} cannot be used: {reason}") from error

    def select_optimizers(self, available: Collection[str], default: Sequence[str]) -> list[str]:
        """The lower-case names of the optimizers to run, each once."""
        names = list(dict.fromkeys(name.lower() for name in self.optimizers or default))
        for name in names:
            if name not in available:
                raise StudyError(
                    f"--optimizers has no {name!r}; choose from: {' '.join(available)}"
                )
        return names
