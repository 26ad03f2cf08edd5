"""Reading of files that can be compressed, as bytes or text, with a limit on the decompressed size."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from catsieve.core.errors import InputError

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_DECOMPRESSED_BYTES = 1 << 30
SAMPLE_BYTES = 32 << 20  # decompressed before the total size is extrapolated
READS_PER_FILE = 1000  # at least, so that the offset tracks progress in a tiny compressed file


def open_decompressed(path: Path, max_bytes: float = MAX_DECOMPRESSED_BYTES) -> BinaryIO:
    """Open `path` for sequential binary reading, and decompress it if its suffix is .gz, .bz2 or .xz.

    An uncompressed file has no limit. For a compressed one, a read raises InputError once the decompressed
    size, measured or extrapolated from the first 32 MiB, exceeds `max_bytes`. A truncated stream raises
    EOFError; `read1` returns all the data before that.
    """
    if path.suffix not in DECOMPRESSORS:
        return path.open("rb")
    return io.BufferedReader(_LimitedReader(path, max_bytes), 1 << 16)


def open_text(path: Path, max_bytes: float = MAX_DECOMPRESSED_BYTES) -> TextIO:
    """Open `path` like `open_decompressed`, and decode it like `read_text`."""
    return _wrap_as_text(open_decompressed(path, max_bytes), "replace")


def read_text(path: Path, max_bytes: int = MAX_DECOMPRESSED_BYTES, errors: str = "replace") -> str:
    """Return the decompressed content of `path` as UTF-8 text, with universal newlines and without a BOM.

    Args:
        path: The file, which can be compressed.
        max_bytes: The limit on its size, compressed or not.
        errors: The codec's error handler. "strict" raises UnicodeDecodeError for invalid bytes.

    Raises:
        InputError: If the size exceeds `max_bytes`.
    """
    return _wrap_as_text(io.BytesIO(read_bytes(path, max_bytes)), errors).read()


def read_bytes(path: Path, max_bytes: int = MAX_DECOMPRESSED_BYTES) -> bytes:
    """Return the decompressed content of `path`. Raises InputError above `max_bytes`, compressed or not."""
    size = path.stat().st_size
    if size > max_bytes:
        raise InputError(
            f"{path} has {size >> 20:,} MiB, above the limit of {max_bytes >> 20:,} MiB; give a smaller file"
        )
    with open_decompressed(path, max_bytes) as file:
        return file.read()


def _wrap_as_text(stream: BinaryIO, errors: str) -> TextIO:
    return io.TextIOWrapper(stream, "utf-8-sig", errors)


class _CompressedFile(io.FileIO):
    """A file that serves large reads in small parts, so that its offset tracks the decompressor."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.size = path.stat().st_size

    def read(self, size: int | None = -1, /) -> bytes:
        # Decompressors request whole buffers and accept fewer bytes, but gzip needs its header fields whole.
        limit = max(self.size // READS_PER_FILE, 16)
        return super().read(min(size, limit) if size and size >= io.DEFAULT_BUFFER_SIZE else size)


class _LimitedReader(io.RawIOBase):
    """A decompressing stream that raises InputError once its estimated size exceeds `max_bytes`."""

    def __init__(self, path: Path, max_bytes: float) -> None:
        self._compressed = _CompressedFile(path)
        self._stream = DECOMPRESSORS[path.suffix](self._compressed, "rb")
        self._path = path
        self._max_bytes = max_bytes
        self._byte_count = 0

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._compressed.fileno()

    def readinto(self, buffer: Any, /) -> int:
        count = self._stream.readinto1(buffer)
        self._byte_count += count
        estimated_bytes = float(self._byte_count)
        if self._byte_count > SAMPLE_BYTES:
            estimated_bytes *= self._compressed.size / self._compressed.tell()
        if estimated_bytes > self._max_bytes:
            raise InputError(
                f"{self._path} expands to more than the limit of {self._max_bytes / 2**20:,.0f} MiB;"
                " check its content, and decompress or split it"
            )
        return count

    def close(self) -> None:
        if not self.closed and hasattr(self, "_stream"):
            self._stream.close()
            self._compressed.close()
        super().close()
