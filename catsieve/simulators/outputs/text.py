"""Reading and searching the text files of DFT codes, which may be compressed or truncated anywhere."""

import io
import re
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np

from catsieve.structures.decompression import DECOMPRESSORS, open_decompressed

# Fortran prints wide numbers without a separator, as in "-10.5-11.2".
NUMBER_PATTERN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[EeDd][-+]?\d+)?")
CHUNK_BYTES = 1 << 20
MAX_LINE_LENGTH = 200
MTIME_TOLERANCE_SECONDS = 60  # copying a directory gives its files slightly different modification times


def read_output_text(path: Path, max_bytes: float = np.inf) -> str:
    """Read up to about `max_bytes` of `path`, or as much as a truncated compressed file holds.

    The codes write bytes in no particular encoding, so the text is decoded as Latin-1, which is lossless.
    A UTF-8 byte order mark is removed, and line endings are normalized.

    Raises:
        InputError: A compressed file exceeds the limit of `open_decompressed`.
    """
    content = bytearray()
    chunk_size = int(min(max_bytes, CHUNK_BYTES))
    with cast(io.BufferedReader, open_decompressed(path)) as file, suppress(EOFError):
        while len(content) < max_bytes and (chunk := file.read1(chunk_size)):
            content += chunk
    text = content.decode("latin-1")
    del content  # each step below may copy the text
    return text.removeprefix("\xef\xbb\xbf").replace("\r\n", "\n").replace("\r", "\n")


def read_input_text(path: Path, output_path: Path) -> str | None:
    """Read the input file `path`, unless it is missing or was modified after `output_path`."""
    file = find_plain_or_compressed(path)
    if file is None or file.stat().st_mtime > output_path.stat().st_mtime + MTIME_TOLERANCE_SECONDS:
        return None
    return read_output_text(file)


def get_uncompressed_name(path: Path) -> str:
    """Return the file name of `path` without a compression suffix."""
    return path.stem if path.suffix in DECOMPRESSORS else path.name


def find_plain_or_compressed(path: Path) -> Path | None:
    """Return `path` if it is a file, or else a compressed copy of it, or else None."""
    copies = (path.with_name(path.name + suffix) for suffix in ("", *DECOMPRESSORS))
    return next((copy for copy in copies if copy.is_file()), None)


def parse_numbers(text: str) -> list[float]:
    """Return all numbers in `text`, including those with Fortran's D exponent."""
    return [float(number.lower().replace("d", "e")) for number in NUMBER_PATTERN.findall(text)]


def search_group(pattern: str, text: str) -> str | None:
    """Return the first group of the first match of `pattern` in `text`, or None."""
    match = re.search(pattern, text)
    return match[1] if match else None


def search_number(pattern: str, text: str) -> float | None:
    """Return the first number in the first group of the first match of `pattern` in `text`, or None."""
    values = parse_numbers(search_group(pattern, text) or "")
    return values[0] if values else None


def slice_from_last(marker: str, text: str, length: int = 400) -> str:
    """Return `length` characters of `text` from the last occurrence of `marker`, or "" if there is none."""
    offset = text.rfind(marker)
    return text[offset : offset + length] if offset >= 0 else ""


def get_lines_at(text: str, offset: int, skip_count: int, line_count: int) -> list[str] | None:
    """Return `line_count` complete lines, starting `skip_count` lines below the character at `offset`.

    Returns None if `offset` is negative or `text` ends first.
    """
    stop = skip_count + line_count
    lines = text[offset : offset + MAX_LINE_LENGTH * stop].split("\n")
    return lines[skip_count:stop] if offset >= 0 and len(lines) > stop else None


def parse_matrix(text: str, row_count: int, column_count: int) -> np.ndarray | None:
    """Return the numbers in `text` with shape (row_count, column_count); None unless that many are finite.

    This is faster than `parse_table_at`, but `text` must hold nothing but numbers.
    """
    try:
        values = np.array(text.split(), dtype=float)
    except ValueError:  # Some numbers have no separator, or have overflowed.
        values = np.array(parse_numbers(text))
    is_complete = values.size == row_count * column_count and np.isfinite(values).all()
    return values.reshape(row_count, column_count) if is_complete else None


def parse_table_at(text: str, offset: int, skip_count: int, row_count: int) -> np.ndarray | None:
    """Return the numbers on the lines that `get_lines_at` selects, shape (row_count, columns).

    Returns None if any number is missing, NaN, or has overflowed into asterisks.
    """
    lines = get_lines_at(text, offset, skip_count, row_count)
    if lines is None or any("*" in line or "NaN" in line for line in lines):
        return None
    rows = [parse_numbers(line) for line in lines]
    return np.array(rows) if len({len(row) for row in rows}) == 1 and rows[0] else None
