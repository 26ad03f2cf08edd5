"""Validates an output path, and moves a finished output there without overwriting the user's data."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from catsieve.campaigns.config import Config
from catsieve.campaigns.exports.provenance import (
    SINGLE_FILE_KEY,
    compute_digest,
    has_export_content,
    read_digests,
    read_indexed_names,
    write_digests,
)
from catsieve.core.errors import InputError
from catsieve.storage.store import Store

CAMPAIGN_DIRECTORY_NAMES = ("jobs", "inbox", "drivers", "workers", "suggested", "potentials")
CAMPAIGN_FILE_SUFFIXES = (".sqlite", ".npz", ".safetensors", ".log")
IGNORED_FILE_NAMES = {".DS_Store", "Thumbs.db"}  # created by file managers


def check_output_path(output_path: Path, config: Config, store: Store) -> None:
    """Check that the resolved `output_path` is neither a file of the campaign nor one of its inputs.

    Raises:
        InputError: If it is. The inputs are the files that `config` names, and the runs added to `store`.
    """
    for path in (output_path, *output_path.parents):
        if path.name.casefold() in CAMPAIGN_DIRECTORY_NAMES and _is_same_path(path.parent, config.directory):
            raise InputError(f"--out: {output_path} belongs to the campaign itself; name another")
    if not output_path.is_file():
        return
    if output_path.suffix in CAMPAIGN_FILE_SUFFIXES and _is_same_path(output_path.parent, config.directory):
        raise InputError(f"--out: {output_path} exists, and belongs to the campaign itself; name another")
    input_paths = {
        *_find_paths(config.model_dump(exclude={"directory"})),
        *map(Path, store.read_archive_origins()),
    }
    # A path may end with a selector, as in runs.db@id=3.
    input_paths |= {
        path.with_name(path.name.rpartition("@")[0]) for path in input_paths if "@" in path.name[1:]
    }
    if output_path.suffix == ".toml" or any(
        output_path.samefile(path) for path in input_paths if path.is_file()
    ):
        raise InputError(f"--out: {output_path} is one of the campaign's inputs; name another")


@contextmanager
def stage_output(output_path: Path, format_name: str, force: bool, merge: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and then move it to `output_path`.

    Args:
        output_path: The destination. A symbolic link is followed.
        format_name: The output's format, by which an earlier output without a record is recognized.
        force: Replace files that catsieve did not write or that were changed since. In a directory, such
            files are kept unless the output has one of the same name.
        merge: Add to the directory `output_path`, instead of replacing the earlier output in it.

    Raises:
        InputError: If `output_path` cannot be written, or if data would be lost without `force`.
    """
    output_path = output_path.resolve()
    try:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        staging_parent = output_path if merge and output_path.is_dir() else output_path.parent
        staging = TemporaryDirectory(prefix=".export-", dir=staging_parent)
    except OSError as error:
        raise InputError(
            f"--out: cannot write in {output_path.parent} ({error.strerror}); name another"
        ) from error
    with staging as staging_directory:
        temporary_path = Path(staging_directory) / "new"
        yield temporary_path
        if temporary_path.is_dir():
            _publish_directory(temporary_path, output_path, force, merge)
        else:
            _publish_file(temporary_path, output_path, format_name, force)


def _publish_file(temporary_path: Path, output_path: Path, format_name: str, force: bool) -> None:
    digest = compute_digest(temporary_path)
    if not force and output_path.exists() and output_path.stat().st_size:
        recorded_digest = read_digests(output_path).get(SINGLE_FILE_KEY)
        is_unchanged = compute_digest(output_path) in (recorded_digest, digest)
        if not is_unchanged and (recorded_digest or not has_export_content(output_path, format_name)):
            raise _make_overwrite_error(output_path, was_recorded=bool(recorded_digest))
    temporary_path.replace(output_path)
    write_digests(output_path, {SINGLE_FILE_KEY: digest})


def _publish_directory(temporary_path: Path, output_path: Path, force: bool, merge: bool) -> None:
    digests = {path.name: compute_digest(path) for path in temporary_path.iterdir()}
    if not output_path.exists():
        temporary_path.rename(output_path)
        write_digests(output_path, digests)
        return
    if not output_path.is_dir():
        raise InputError(f"--out: {output_path} is a file, and this output needs a directory; name another")
    recorded_digests = read_digests(output_path)
    indexed_names = set() if recorded_digests or merge else read_indexed_names(output_path)
    obsolete_paths = []
    for path in sorted(output_path.iterdir()):
        if path.name in IGNORED_FILE_NAMES or (merge and path.name not in digests):
            continue
        known_digests = (recorded_digests.get(path.name), digests.get(path.name))
        if path.is_file() and (
            path.name in indexed_names or (any(known_digests) and compute_digest(path) in known_digests)
        ):
            obsolete_paths.append(path)
        elif not force or (path.is_dir() and path.name in digests):
            raise _make_overwrite_error(path, was_recorded=path.name in recorded_digests)
    for path in obsolete_paths:
        path.unlink()
    # Recorded before the move, so that an interruption leaves no file that looks like the user's.
    write_digests(output_path, recorded_digests | digests if merge else digests)
    for name in digests:
        (temporary_path / name).replace(output_path / name)


def _make_overwrite_error(path: Path, was_recorded: bool) -> InputError:
    cause = "has changed since catsieve wrote it" if was_recorded else "exists, and no export wrote it"
    return InputError(f"--out: {path} {cause}; name another path, or give --force (force=True in Python)")


def _is_same_path(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first == second


def _find_paths(value: Any) -> Iterator[Path]:
    """Yield every Path in the nested `value`."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_paths(item)
