"""Writers for each structure format. They store `atoms.info` so that it is read back unchanged."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import networkx as nx
import pandas as pd
from ase import Atoms
from ase.db import connect
from ase.db.core import convert_str_to_int_float_bool_or_str, reserved_keys
from ase.io import write
from ase.io.extxyz import key_val_dict_to_str, key_val_str_to_dict

from catsieve.campaigns.exports.tables import (
    INDEX_FILE_NAME,
    INDEX_LEADING_COLUMNS,
    list_table_rows,
    write_csv,
)
from catsieve.structures.poscar_writer import MOMENT_DECIMALS
from catsieve.surrogates.config import LcgConfig
from catsieve.surrogates.lcg.graphs import build_coordination_graph

MAX_FILE_LABEL_LENGTH = 100

type StructureWriter = Callable[[Path, Atoms], None]


def write_extxyz(path: Path, frames: Iterable[Atoms]) -> None:
    """Write `frames` to `path` as extended XYZ. The text in each frame's `info` is escaped in place."""
    with path.open("w", encoding="utf-8") as file:
        for atoms in frames:
            atoms.info = {
                key: _escape_extxyz_text(value) if isinstance(value, str) else value
                for key, value in atoms.info.items()
            }
            write(file, atoms, format="extxyz")


def write_database(path: Path, frames: Iterable[Atoms]) -> None:
    """Write `frames` to `path` as an ASE database. Each `info` is stored as keys, and verbatim as data."""
    with connect(path, type="db", use_lock_file=False) as database:
        database.count()  # creates the tables, even if there are no frames
        for atoms in frames:
            pairs = {
                _escape_database_key(key): _escape_database_value(value) for key, value in atoms.info.items()
            }
            database.write(atoms, key_value_pairs=pairs, data={"row": atoms.info})


def write_cif(path: Path, atoms: Atoms) -> None:
    """Write `atoms` to `path`, with any collinear magnetic moments as a magCIF loop along the c axis."""
    element_counts: Counter[str] = Counter()
    labels = []
    for symbol in atoms.symbols:
        element_counts[symbol] += 1
        labels.append(f"{symbol}{element_counts[symbol]}")
    with path.open("wb") as file:
        write(file, atoms, format="cif", labels=[labels])
    moments = atoms.get_initial_magnetic_moments()
    if moments.any() and moments.ndim == 1:
        keys = ("label", "crystalaxis_x", "crystalaxis_y", "crystalaxis_z")
        lines = ["", "loop_", *(f"  _atom_site_moment.{key}" for key in keys)]
        lines += [
            f"  {label} 0 0 {moment:.{MOMENT_DECIMALS}f}"
            for label, moment in zip(labels, moments, strict=True)
        ]
        with path.open("a", encoding="utf-8") as text_file:
            text_file.write("\n".join(lines) + "\n")


def write_graphml(path: Path, atoms: Atoms, graph_config: LcgConfig) -> None:
    """Write the local coordination graph of `atoms` under `graph_config` to `path`."""
    graph = build_coordination_graph(atoms, graph_config.shells, graph_config.margin)
    graph.graph.update(atoms.info)
    nx.write_graphml(graph, path)


def write_structure_directory(
    directory: Path,
    frames: Iterable[Atoms],
    rows: pd.DataFrame,
    suffix: str,
    write_structure: StructureWriter,
) -> None:
    """Create `directory` with one file for each frame, and an index.

    The file names start with a number, which keeps their order and keeps them distinct on any file system.

    Args:
        directory: A path that does not exist yet.
        frames: The structures, with "name" and "geometry" in their `info`.
        rows: One row for each frame, for the index.
        suffix: The file extension, with its dot.
        write_structure: Writes one frame.
    """
    directory.mkdir()
    digit_count = len(str(len(rows)))
    file_names = []
    geometries = []
    for number, atoms in enumerate(frames, start=1):
        label = re.sub(r"[^A-Za-z0-9_+-]+", "-", atoms.info["name"])[:MAX_FILE_LABEL_LENGTH].strip("-")
        file_name = f"{number:0{digit_count}d}_{label}{suffix}"
        file_names.append(file_name)
        geometries.append(atoms.info["geometry"])
        write_structure(directory / file_name, atoms)
    index = rows.rename(columns={"file": "metadata_file"}).assign(file=file_names, geometry=geometries)
    columns = [*INDEX_LEADING_COLUMNS, *index.columns.drop(INDEX_LEADING_COLUMNS)]
    with (directory / INDEX_FILE_NAME).open("w", encoding="utf-8", newline="") as file:
        write_csv(file, list_table_rows(index[columns]))


@lru_cache(maxsize=4096)
def _escape_extxyz_text(text: str) -> str:
    """Return `text` as JSON if ASE would misread it: 001 as 1, F as False, or without its backslashes."""
    if text.isascii() and text.isprintable() and not text.startswith("_JSON"):
        round_tripped = key_val_str_to_dict(key_val_dict_to_str({"key": text})).get("key")
        if isinstance(round_tripped, str) and round_tripped == text:
            return text
    return "_JSON " + json.dumps(text).replace("\\", "\\\\")


def _escape_database_key(key: str) -> str:
    identifier = re.sub(r"\W", "_", key, flags=re.ASCII)
    is_reserved = (
        identifier in reserved_keys or identifier == "external_tables" or not re.match("[a-z]", identifier)
    )
    return f"metadata_{identifier}" if is_reserved else identifier


def _escape_database_value(value: Any) -> Any:
    """Return text that looks like a number, which ASE rejects, in parentheses: the facet 111 as (111)."""
    looks_numeric = isinstance(value, str) and not isinstance(
        convert_str_to_int_float_bool_or_str(value), str
    )
    return f"({value})" if looks_numeric else value
