"""JSON files that can hold ASE atoms and NumPy arrays, and that are written atomically."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ase.io.jsonio import encode, object_hook

from catsieve.core.files import write_atomically

CHECKPOINT_FILE = "checkpoint.json"  # a calculation's progress; the next attempt starts with a copy


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    """Write `record` to `path` as JSON, atomically, and sync it to disk."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.write(encode(record))
        file.flush()
        os.fsync(file.fileno())


def read_record(path: Path) -> dict[str, Any] | None:
    """Return the record in `path`, or None if the file is missing or a file system crash truncated it."""
    try:
        # ASE's own reader would convert the lists among a user's keywords to arrays.
        return json.loads(path.read_bytes(), object_hook=object_hook)
    except FileNotFoundError, ValueError:
        return None
