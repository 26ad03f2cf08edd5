"""The lock that allows one driver for each campaign. It needs no file locks, which NFS and Lustre may lack.

A driver claims the next number in `drivers/` with a hard link, which only one process can create. The
highest number owns the campaign. Claims are never deleted, so no number is claimed twice.
"""

import json
import os
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from catsieve.core.errors import InputError
from catsieve.core.liveness import (
    HEARTBEAT_INTERVAL_SECONDS,
    create_owner_record,
    is_owner_alive,
    is_owner_local,
)

HEARTBEAT_TIMEOUT_SECONDS = 90.0  # after which a driver on another host counts as dead
RELEASED_SUFFIX = ".released"


@dataclass(frozen=True)
class LockOwner:
    """The process that holds the lock."""

    number: int  # of its claim
    host: str
    pid: int
    is_local: bool


class DriverLock:
    """A context manager that holds the lock of the campaign in `directory`.

    Entering raises InputError if a live driver holds the lock. If the last owner is on another host,
    entering blocks until its next heartbeat, or for up to HEARTBEAT_TIMEOUT_SECONDS.
    """

    def __init__(self, directory: Path) -> None:
        self.claims_directory = directory / "drivers"
        self.claim_number = 0
        self._released = threading.Event()

    def __enter__(self) -> Self:
        self.claims_directory.mkdir(exist_ok=True)
        while True:
            latest_number = self._get_latest_claim_number()
            self._wait_for_owner_exit(latest_number)
            with suppress(FileExistsError):
                self._create_claim(latest_number + 1)
                break
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._released.set()
        with suppress(OSError):  # on a full disk, the claim expires when this process exits
            self._get_claim_path(self.claim_number).with_suffix(RELEASED_SUFFIX).touch()

    def get_owner(self) -> LockOwner | None:
        """Return the live driver, or None if there is none."""
        return self._read_live_owner(self._get_latest_claim_number())

    def check_ownership(self) -> None:
        """Raise RuntimeError if another driver took the lock, as it may while this one is suspended."""
        if self._get_claim_path(self.claim_number + 1).exists():
            raise RuntimeError("another driver has taken over this campaign")

    def _get_claim_path(self, claim_number: int) -> Path:
        return self.claims_directory / f"{claim_number}.json"

    def _get_latest_claim_number(self) -> int:
        stems = (path.stem for path in self.claims_directory.glob("*.json"))
        return max((int(stem) for stem in stems if stem.isdigit()), default=0)

    def _read_live_owner(self, claim_number: int) -> LockOwner | None:
        path = self._get_claim_path(claim_number)
        if path.with_suffix(RELEASED_SUFFIX).exists():
            return None
        try:
            record = json.loads(path.read_text())
        except FileNotFoundError, json.JSONDecodeError:  # never claimed, or truncated by a power failure
            return None
        if not is_owner_alive(record, path, HEARTBEAT_TIMEOUT_SECONDS):
            return None
        return LockOwner(record["number"], record["host"], record["pid"], is_owner_local(record))

    def _wait_for_owner_exit(self, claim_number: int) -> None:
        """Return once the claim's owner is dead. Raise InputError as soon as it is known to be alive."""
        previous_heartbeat = None
        while owner := self._read_live_owner(claim_number):
            heartbeat = self._get_claim_path(claim_number).stat().st_mtime
            if owner.is_local or previous_heartbeat not in (None, heartbeat):
                raise InputError(
                    f"a driver is already running {self.claims_directory.parent} (pid {owner.pid} on "
                    f"{owner.host}); follow it with `campaign status`, or end it with `campaign stop`"
                )
            previous_heartbeat = heartbeat
            time.sleep(HEARTBEAT_INTERVAL_SECONDS / 5)

    def _create_claim(self, claim_number: int) -> None:
        """Raise FileExistsError if another process has claimed `claim_number`."""
        temporary_path = self.claims_directory / f"{uuid.uuid4().hex}.draft"
        temporary_path.write_text(json.dumps({"number": claim_number} | create_owner_record()))
        try:
            os.link(temporary_path, self._get_claim_path(claim_number))
        finally:
            temporary_path.unlink()
        self.claim_number = claim_number

    def _send_heartbeats(self) -> None:
        while not self._released.wait(HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                os.utime(self._get_claim_path(self.claim_number))
