"""Writes results so that neither a crash nor a later command loses them."""

import io
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch

from torch_dfo.studies.interrupts import defer_interrupts
from torch_dfo.studies.output import print_message
from torch_dfo.studies.settings import Settings, StudyError

RESULTS_FILE = "results.json"
ARCHIVE_DIRECTORY = "previous"


@contextmanager
def open_output_directory(directory: Path, file_names: Iterable[str]) -> Iterator[None]:
    """Lock `directory`, archive earlier files with one of `file_names`, and defer interrupts."""
    paths = [directory / name for name in file_names]
    with defer_interrupts(), ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            stack.enter_context(filelock.FileLock(directory / ".torch-dfo.lock", timeout=0))
            _archive_files([path for path in paths if os.path.lexists(path)], directory)
        except filelock.Timeout as error:
            raise StudyError(
                f"another torch-dfo command is writing to --out {directory}; choose another --out"
            ) from error
        except OSError as error:
            raise StudyError(f"cannot write to --out {directory}: {error.strerror}") from error
        try:
            yield
        except BaseException:
            if any(path.exists() for path in paths):
                print_message(f"\nStopped early. The results so far are in {directory}")
            raise
        print_message(f"\nThe results and plots are in {directory}")


def _archive_files(paths: list[Path], directory: Path) -> None:
    """Move `paths` to previous/N in `directory`, where N exceeds every number in use."""
    if not paths:
        return
    archive = directory / ARCHIVE_DIRECTORY
    numbers = [int(path.name) for path in archive.glob("*") if path.name.isdecimal()]
    destination = archive / str(max(numbers, default=0) + 1)
    destination.mkdir(parents=True)
    for path in paths:
        path.rename(destination / path.name)
    print_message(f"Moved the earlier results to {destination}")


@contextmanager
def write_atomically(path: Path | str) -> Iterator[io.BytesIO]:
    """Yield a buffer whose content replaces `path` on exit, either completely or not at all."""
    path, buffer = Path(path), io.BytesIO()
    yield buffer
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise StudyError(f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_results(settings: Settings, results: dict[str, Any]) -> None:
    """Write results.json: `results`, the seed, device, thread count and torch version."""
    conditions = {
        "seed": settings.seed,
        "device": settings.device,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    text = json.dumps(_replace_non_finite(conditions | results), indent=1)
    with write_atomically(settings.output_directory / RESULTS_FILE) as file:
        file.write(f"{text}\n".encode())


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def save_model(path: Path | str, kind: str, format_version: int, content: dict[str, Any]) -> None:
    with write_atomically(path) as file:
        torch.save({"kind": kind, "format_version": format_version, **content}, file)


def load_model[Model](
    path: Path | str, kind: str, format_version: int, build: Callable[[dict[str, Any]], Model]
) -> Model:
    """Pass the content of a file that `save_model` wrote, with `kind`, to `build`."""
    file = io.BytesIO(Path(path).read_bytes())
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler has no fixed set of exception types.
        raise StudyError(f"{path} is not a saved {kind}: torch.load cannot read it") from error
    header = content if isinstance(content, dict) else {}
    saved_kind = header.get("kind", _infer_version_1_kind(header))
    if saved_kind != kind:
        detail = f", but a {saved_kind}" if saved_kind else ""
        raise StudyError(f"{path} is not a saved {kind}{detail}")
    saved_version = content.setdefault("format_version", 1)
    if saved_version not in range(1, format_version + 1):
        raise StudyError(
            f"{path} has format version {saved_version}, and this release of torch_dfo reads "
            f"versions up to {format_version}"
        )
    try:
        return build(content)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise StudyError(f"{path} is a damaged {kind}: {error!r}") from error


def _infer_version_1_kind(content: dict[str, Any]) -> str | None:
    """The first files had no "kind" entry."""
    if content.keys() == {"shape", "state"}:
        return "Policy"
    return "HeadModel" if content.keys() == {"sizes", "weights", "features", "changes"} else None
