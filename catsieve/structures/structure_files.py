"""Reading and validation of structure files in any format that ASE supports."""

import io
import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import ase.io
import numpy as np
from ase import Atoms
from ase.io.extxyz import key_val_str_to_dict
from ase.io.formats import filetype, get_ioformat

from catsieve.core.errors import InputError, format_estimate
from catsieve.structures.decompression import (
    DECOMPRESSORS,
    MAX_DECOMPRESSED_BYTES,
    open_text,
    read_bytes,
    read_text,
)
from catsieve.structures.moments import adopt_moments
from catsieve.structures.poscar import read_atom_counts, read_poscar

MAX_FRAME_COUNT = 5_000_000
FRAME_COUNT_CHECK_INTERVAL = 5000  # frames between extrapolations of an extxyz file's frame count
MAX_POOL_COMPRESSION_RATIO = 100  # of a pool above the size limit; published pools reach 43 with gzip
EXTXYZ_BATCH_FRAME_COUNT = 500  # passed to ASE at a time, so that a long file is never entirely in memory
MAX_ATOM_COUNT = 1_000_000  # in one extxyz frame
MAX_LINE_LENGTH = 1 << 24  # characters; an extxyz comment line can hold a Hessian
# ASE would parse name=0012 as 12, name=1e5 as 100000.0 and facet=001 as 1.
_TEXT_FIELDS = re.compile(
    r"""(?<!\S)(name|group|facet|adsorbate|dopant)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))"""
)


def read_frames(path: Path, calculated_moments: bool = True) -> list[Atoms]:
    """Return every structure in a file, with scalar initial magnetic moments.

    Args:
        path: A structure file, which can be compressed.
        calculated_moments: Whether a frame's calculated moments replace its initial ones.

    Raises:
        InputError: If the file is unreadable, ambiguous or above a size limit. The message names `path`.
    """
    return list(_read_checked(path, calculated_moments, MAX_DECOMPRESSED_BYTES))


def iterate_frames(path: Path, calculated_moments: bool = True) -> Iterator[Atoms]:
    """Yield the frames of `read_frames`. An extxyz file is streamed, so it has a higher size limit."""
    compressed_bytes = path.stat().st_size if path.is_file() else 0
    max_bytes = max(MAX_DECOMPRESSED_BYTES, MAX_POOL_COMPRESSION_RATIO * compressed_bytes)
    return _read_checked(path, calculated_moments, max_bytes)


def check_frame(frame: Atoms, path: Path | str) -> None:
    """Validate `frame`. `path` identifies it in the error message.

    Raises:
        InputError: If it has a non-finite coordinate, a dummy atom or a partially occupied site.
    """
    if not (np.isfinite(frame.positions).all() and np.isfinite(frame.cell.array).all()):
        raise InputError(f"{path} has a position or a cell vector that is not a number; correct it")
    if not frame.numbers.all():
        raise InputError(f"{path} has an atom X of no element; name the element or remove the atom")
    occupancies = frame.info.get("occupancy")
    for site in occupancies.values() if isinstance(occupancies, dict) else ():
        # A CIF writes "?" or "." for an unknown occupancy.
        is_partial = any(not isinstance(occupancy, str) and occupancy < 0.99 for occupancy in site.values())
        if len(site) > 1 or is_partial:
            description = ", ".join(f"{symbol} {occupancy}" for symbol, occupancy in site.items())
            raise InputError(
                f"{path} has a site with partial occupancy ({description}); give an ordered cell or"
                " supercell, with one element on each site"
            )


def read_extxyz(file: TextIO) -> Iterator[Atoms]:
    """Yield each frame of the extended XYZ `file`. Raises ValueError for a malformed frame."""
    # A line above MAX_LINE_LENGTH is read in parts, which fail to parse.
    frame_texts = _split_extxyz_frames(iter(partial(file.readline, MAX_LINE_LENGTH), ""))
    while batch := "".join(islice(frame_texts, EXTXYZ_BATCH_FRAME_COUNT)):
        yield from ase.io.iread(io.StringIO(batch), format="extxyz", properties_parser=_parse_extxyz_info)


def _read_checked(path: Path, calculated_moments: bool, max_streamed_bytes: int) -> Iterator[Atoms]:
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty; give a complete structure file")
    frame = None
    try:
        for frame in _parse_file(path, max_streamed_bytes):
            if not len(frame):
                break
            check_frame(frame, path)
            adopt_moments(frame, str(path), calculated_moments)
            yield frame
    except InputError:
        raise
    except Exception as error:  # ASE's parsers raise many exception types
        cause = str(error) or type(error).__name__
        raise InputError(
            f"{path} cannot be read ({cause}); give a complete structure file whose name shows its format,"
            " such as .cif, .extxyz or POSCAR"
        ) from error
    if not frame:
        raise InputError(f"{path} holds no atoms; give a complete structure file")


def _parse_file(path: Path, max_streamed_bytes: int) -> Iterator[Atoms]:
    file_format = "cif" if ".mcif" in path.suffixes else filetype(str(path))
    if file_format == "extxyz":
        with open_text(path, max_streamed_bytes) as file:
            for frame_count, frame in enumerate(read_extxyz(file), start=1):
                if not frame_count % FRAME_COUNT_CHECK_INTERVAL:
                    offset = os.lseek(file.fileno(), 0, os.SEEK_CUR)
                    _check_frame_count(frame_count * path.stat().st_size / offset, path)
                yield frame
    elif file_format == "cif":
        from catsieve.structures.cif import read_cif  # ASE's space groups are slow to import

        yield from read_cif(read_text(path).encode(), path)
    elif file_format == "vasp":
        yield read_poscar(read_text(path), path)
    elif get_ioformat(file_format).isbinary or not get_ioformat(file_format).acceptsfd:
        if path.suffix in DECOMPRESSORS:
            read_bytes(path)  # only enforces the size limit; ASE opens the file itself
        yield from ase.io.iread(path, format=file_format, do_not_split_by_at_sign=True)
    else:
        # Parse from memory: ASE seeks for each frame, and each seek decompresses the file from its start.
        text = read_text(path)
        if file_format == "vasp-xdatcar":
            read_atom_counts(text, path)  # only validates; ASE allocates the atoms before it reads them
        elif file_format == "espresso-out":
            text = re.sub(r" constr:.*", "", text)  # older pw.x prints it last, where ASE expects the moment
        stream: Any = io.StringIO(text)
        stream.name = str(path)  # ASE reads an OUTCAR's constraints from the CONTCAR in the same directory
        yield from ase.io.iread(stream, format=file_format)


def _check_frame_count(estimated_count: float, path: Path) -> None:
    if estimated_count > MAX_FRAME_COUNT:
        raise InputError(
            f"{path} has about {format_estimate(estimated_count)} frames, above the limit of"
            f" {MAX_FRAME_COUNT:,}; give a file with fewer frames"
        )


def _split_extxyz_frames(lines: Iterator[str]) -> Iterator[str]:
    """Yield the text of each frame."""
    line = next(filter(str.strip, lines), "")
    frame_number = 0
    while line.strip():
        atom_count = int(line.strip()[:20])
        frame_number += 1
        if atom_count > MAX_ATOM_COUNT:
            raise ValueError(
                f"frame {frame_number} declares {atom_count:,} atoms, above the limit of {MAX_ATOM_COUNT:,}"
            )
        frame_lines = [line, next(lines, ""), *islice(lines, atom_count)]
        if len(frame_lines) < atom_count + 2:
            raise ValueError(f"frame {frame_number} has {len(frame_lines) - 2} of its {atom_count} atoms")
        line = next(lines, "")
        while line.lstrip().startswith("VEC"):  # the cell, in some plain XYZ files
            frame_lines.append(line)
            line = next(lines, "")
        yield "".join(frame_lines)
    if any(map(str.strip, lines)):  # ASE would silently ignore the remaining frames
        raise ValueError(f"the blank line after frame {frame_number} hides the later frames, so remove it")


def _parse_extxyz_info(line: str) -> dict[str, Any]:
    """Parse a comment line, and keep the values of `_TEXT_FIELDS` as strings."""
    info = key_val_str_to_dict(line)
    for key, *alternatives in _TEXT_FIELDS.findall(line):
        if not isinstance(info.get(key, ""), str):
            info[key] = "".join(alternatives)
    return info
