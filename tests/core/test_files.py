import errno
import time

import pytest

from catsieve.core.files import retry_while_disk_full, write_atomically


def test_atomic_write_replaces_the_file_only_when_the_block_ends(tmp_path):
    path = tmp_path / "arrays.npz"
    path.write_text("old")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert path.read_text() == "old"
    assert temporary_path.suffix == ".npz"  # or np.savez would append one
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {path: "new"}


def test_failed_atomic_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    path = tmp_path / "result.json"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError(errno.ENOSPC, "full")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == {path: "old"}


def test_write_is_retried_while_the_disk_is_full(monkeypatch):
    errors = [OSError(errno.ENOSPC, "full")] * 3

    def write_file():
        if errors:
            raise errors.pop()

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    retry_while_disk_full(write_file)
    assert errors == []
