"""Keeps the results of long runs in JSON files, so that a benchmark can be run in parts."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def compute_cached(directory: Path, key: str, compute: Callable[[], Any]) -> Any:
    """The content of `directory/key.json`, which `compute` gives if the file is missing."""
    path = directory / f"{key}.json"
    if not path.exists():
        text = json.dumps(compute())
        directory.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(path.read_text())
