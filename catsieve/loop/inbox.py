"""Requests to the driver. They are files in `inbox/`, because only the driver writes the store."""

import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from catsieve.core.records import read_record, write_record

INBOX_DIRECTORY = "inbox"


def post_request(directory: Path, kind: str, request: Mapping[str, Any]) -> Path:
    """Write `request` to the inbox in `directory`, and return its path, whose suffix is `kind`."""
    inbox = directory / INBOX_DIRECTORY
    inbox.mkdir(exist_ok=True)
    path = inbox / f"{time.time_ns()}-{uuid.uuid4().hex}.{kind}"
    write_record(path, request)
    return path


def consume_requests(directory: Path, *kinds: str) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the path and content of each request of `kinds`, oldest first.

    A file is removed only when the next is requested, so a kill while it is being applied loses nothing.
    """
    for path in sorted((directory / INBOX_DIRECTORY).glob("[0-9]*")):
        if path.suffix[1:] in kinds:
            request = read_record(path)
            if request is not None:
                yield path, request
            path.unlink(missing_ok=True)
