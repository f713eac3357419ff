"""The options that say how to read the user's files, and how options name files and columns."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch_dfo.studies.settings import StudyError


@dataclass(frozen=True)
class FileOptions:
    """How to read one file. What is unset is inferred from the file, or asked for."""

    encoding: str | None = None
    sheet: str | None = None
    date_column: str | None = None
    date_format: str | None = None
    decimal: str | None = None
    repeated: str | None = None
    missing: Sequence[str] = ()
    keep_outliers: bool = False


@dataclass(frozen=True)
class InputFiles:
    """The user's files. Each entry of `per_file` is a list of VALUE or FILE=VALUE."""

    head: Sequence[Path] = ()
    inputs: Sequence[Path] = ()
    head_columns: Sequence[str] = ()
    input_columns: Sequence[str] = ()
    missing: Sequence[str] = ()
    per_file: Mapping[str, Sequence[str] | None] = field(default_factory=dict)
    keep_outliers: bool = False

    def __post_init__(self) -> None:
        for option, entries in self.per_file.items():
            for name, _ in map(split_entry, entries or ()):
                if name and not self.find_paths(name):
                    flag = option.replace("_", "-")
                    raise StudyError(f"--{flag} names {name!r}, which is not one of the files")

    def find_paths(self, name: str) -> list[Path]:
        """The files that `name` refers to; all of them if it is empty."""
        return [
            path
            for path in (*self.head, *self.inputs)
            if Path(name) == path or name in ("", path.name, path.stem)
        ]

    def get_options(self, path: Path) -> FileOptions:
        chosen = {
            option: select_entry(entries or (), lambda name: path in self.find_paths(name))
            for option, entries in self.per_file.items()
        }
        return FileOptions(missing=self.missing, keep_outliers=self.keep_outliers, **chosen)


def split_entry(entry: str) -> tuple[str, str]:
    """Split KEY=VALUE. A bare VALUE has an empty key."""
    return entry.rpartition("=")[::2]


def select_entry(entries: Sequence[str], matches_key: Callable[[str], bool]) -> str | None:
    """The value of the last KEY=VALUE entry whose key matches, or else the last bare VALUE."""
    pairs = [split_entry(entry) for entry in entries]
    bare = [value for key, value in pairs if not key]
    keyed = [value for key, value in pairs if key and matches_key(key)]
    return next(reversed(bare + keyed), None)


def split_unit(label: str) -> tuple[str, str]:
    """Split "NAME (UNIT)" or "NAME [UNIT]"."""
    name, *unit = re.split(r"\s*[(\[]", label, maxsplit=1)
    return name, "".join(unit).strip(" )]")


def matches_column(name: str, label: str) -> bool:
    """Whether `name` means the column FILE:NAME (UNIT). Case, file and unit may be left out."""
    forms = {label, label.partition(":")[2], split_unit(label)[0].rpartition(":")[2]}
    forms |= {split_unit(form)[0] for form in forms}
    return name.strip().casefold() in {form.casefold() for form in forms if form}


def find_columns(name: str, labels: Iterable[str], option: str) -> list[str]:
    """The labels that `name` matches. `option` is named in the error if there are none."""
    labels = list(labels)
    matches = [name] if name in labels else [x for x in labels if matches_column(name, x)]
    if not matches:
        raise StudyError(f"{option} names {name!r}, but the inputs are: {', '.join(labels)}")
    return matches
