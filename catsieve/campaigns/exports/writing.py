"""`campaign export`: runs a query, and writes its rows or structures in the format of the output path."""

import gzip
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from ase import Atoms

from catsieve.campaigns.config import Config, format_unknown_value
from catsieve.campaigns.exports.destination import check_output_path, stage_output
from catsieve.campaigns.exports.formats import (
    StructureWriter,
    write_cif,
    write_database,
    write_extxyz,
    write_graphml,
    write_structure_directory,
)
from catsieve.campaigns.exports.frames import (
    Geometry,
    add_provenance_columns,
    generate_frames,
    join_candidate_columns,
)
from catsieve.campaigns.exports.tables import (
    INDEX_FILE_NAME,
    POTENTIAL_COLUMN,
    iterate_table_rows,
    write_csv,
    write_json,
)
from catsieve.campaigns.exports.trajectories import generate_step_frames
from catsieve.campaigns.preview import open_preview
from catsieve.campaigns.queries.query import Query, run_query
from catsieve.campaigns.queries.tables import ResultTables, open_result_tables
from catsieve.campaigns.ranked_preview import PREVIEW_NOTE, find_preview_config
from catsieve.core.errors import InputError
from catsieve.storage.store import CampaignNotFoundError
from catsieve.structures.poscar_writer import write_poscar

TABLE_WRITERS = {"csv": write_csv, "json": write_json}
MULTI_FRAME_WRITERS = {"extxyz": write_extxyz, "db": write_database}
# The formats that hold one structure in a file, so that several rows need a directory.
SINGLE_FRAME_SUFFIXES = {"poscar": ".vasp", "cif": ".cif", "graphml": ".graphml"}
COMPRESSIBLE_FORMATS = (*TABLE_WRITERS, "extxyz")
FORMAT_BY_ALIAS = {name: name for name in (*TABLE_WRITERS, *MULTI_FRAME_WRITERS, *SINGLE_FRAME_SUFFIXES)}
FORMAT_BY_ALIAS |= {"xyz": "extxyz", "vasp": "poscar"}

log = logging.getLogger(__name__)


class _OutputTarget(NamedTuple):
    path: Path
    format_name: str
    is_compressed: bool
    is_file_name: bool  # whether the path is no directory, and its name indicates the format


def export_query(
    config: Config,
    output_path: str | Path,
    query: Query,
    format_name: str | None = None,
    geometry: Geometry = "relaxed",
    force: bool = False,
) -> Path:
    """Write the rows of `query`, or their structures, and return the absolute output path.

    Args:
        config: The campaign's config. Until the campaign has a pool, its preview is exported.
        output_path: A file, or a directory if it exists as one or ends with a slash.
        query: The rows to export.
        format_name: A key of FORMAT_BY_ALIAS. By default it is inferred from `output_path`.
        geometry: The structure to write for a row that has it. Any other row gives its start.
        force: Replace files that catsieve did not write, or that have changed since.

    Raises:
        InputError: If the query or the format is invalid, or if data would be overwritten.
    """
    target = _resolve_target(output_path, format_name)
    path = target.path
    with _open_tables_or_preview(config) as tables:
        check_output_path(path.resolve(), config, tables.store)
        rows = run_query(tables, query)
        potential = tables.potential
        is_directory = target.format_name in SINGLE_FRAME_SUFFIXES and not (
            target.is_file_name and len(rows) == 1
        )
        if is_directory:
            check_output_path(path.resolve() / INDEX_FILE_NAME, config, tables.store)
            if path.is_dir() and path.samefile(Path.cwd()) and not force:
                raise InputError(
                    "--out: the current directory cannot be replaced; name one inside it, such as picks/"
                )
        elif path.exists() and not path.is_file():
            raise InputError(f"--out: {path} exists, and is not a regular file; name another")

        if target.format_name in TABLE_WRITERS:
            rows = add_provenance_columns(tables, rows)
        else:
            rows = join_candidate_columns(tables, rows)
        frames = generate_frames(tables.store, config, rows, geometry)  # lazy, and unused by a table
        with stage_output(path, target.format_name, force) as temporary_path:
            _write_output(temporary_path, target.format_name, is_directory, rows, frames, config)
            if target.is_compressed:
                _compress_file(temporary_path)
    if not len(rows):
        log.warning("No row matches, so %s holds none", path)
    log.info("Wrote %d %s%s to %s", len(rows), query.by, "" if len(rows) == 1 else "s", path)
    if potential and POTENTIAL_COLUMN in rows:
        credit = "; ".join(potential.credit.values())
        log.info("`potential_energy` is from %s, not DFT%s", potential.label, credit and f". Cite: {credit}")
    return path


def export_trajectories(
    config: Config, output_path: str | Path, query: Query, format_name: str | None = None, force: bool = False
) -> Path:
    """Write a frame for each stored DFT force call, and return the absolute output path.

    A `query` with no condition and no limit gives every run. Any other gives those of its candidates, and
    for a group, that of the candidate that represents it. See `export_query` for the other arguments.
    """
    target = _resolve_target(output_path, format_name)
    path = target.path
    if target.format_name not in MULTI_FRAME_WRITERS:
        raise InputError(f"--out: trajectories need an .extxyz or .db file, not {path.name}")
    if path.exists() and not path.is_file():
        raise InputError(f"--out: {path} exists, and is not a regular file; name another")
    frame_counter = count()
    with open_result_tables(config) as tables:
        check_output_path(path.resolve(), config, tables.store)
        names = None
        if query.where or query.top:
            names = set(join_candidate_columns(tables, run_query(tables, query))["name"])
        frames = (
            frame for frame, _ in zip(generate_step_frames(tables.state, names), frame_counter, strict=False)
        )
        with stage_output(path, target.format_name, force) as temporary_path:
            MULTI_FRAME_WRITERS[target.format_name](temporary_path, frames)
            if target.is_compressed:
                _compress_file(temporary_path)
    frame_count = next(frame_counter)
    if not frame_count:
        log.warning("No force call is stored for these runs; a replay and catsieve 0.4 store none")
    log.info("Wrote %d force calls to %s", frame_count, path)
    return path


def _resolve_target(output_path: str | Path, requested_format: str | None) -> _OutputTarget:
    path = Path(output_path).expanduser().absolute()
    is_directory = str(output_path).endswith(("/", os.sep)) or path.is_dir()
    is_compressed = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if is_compressed else path).suffix.lower()
    inferred_format = "poscar" if path.name == "POSCAR" else FORMAT_BY_ALIAS.get(suffix[1:])
    if is_directory and inferred_format not in SINGLE_FRAME_SUFFIXES:
        inferred_format = None

    if requested_format:
        if requested_format.lower() not in FORMAT_BY_ALIAS:
            raise InputError(format_unknown_value("format", requested_format, FORMAT_BY_ALIAS))
        format_name = FORMAT_BY_ALIAS[requested_format.lower()]
    elif inferred_format:
        format_name = inferred_format
    elif is_directory or not suffix:
        format_name = "poscar"
    else:
        raise InputError(
            f"--out: {path.name} shows no format; end it with .csv, .json, .extxyz or .db,"
            " or with / for a directory of POSCARs"
        )

    if inferred_format not in (None, format_name):
        raise InputError(
            f"--out: {path.name} is named as {inferred_format}, but --format is {format_name}; change one"
        )
    if is_directory and format_name not in SINGLE_FRAME_SUFFIXES:
        raise InputError(
            f"--out: {path} is a directory, and {format_name} is one file;"
            f" name it, such as rows.{format_name}"
        )
    if is_compressed and format_name not in COMPRESSIBLE_FORMATS:
        raise InputError(f"--out: only CSV, JSON and extxyz can be compressed; remove .gz from {path}")
    return _OutputTarget(path, format_name, is_compressed, inferred_format is not None and not is_directory)


@contextmanager
def _open_tables_or_preview(config: Config) -> Iterator[ResultTables]:
    """Yield the campaign's result tables, or those of its preview until it has a pool."""
    with ExitStack() as stack:
        tables = None
        preview_config = find_preview_config(config)
        if preview_config:
            log.warning(PREVIEW_NOTE)
        with suppress(CampaignNotFoundError):
            tables = stack.enter_context(open_result_tables(preview_config or config))
        if tables is None or not (tables.state.columns.row_count or tables.state.finished_search_count):
            tables = stack.enter_context(open_preview(config))
            if config.candidates.source == "minima-hopping":
                caveat = ": placeholders for the geometries that the searches will find"
            elif getattr(config.candidates, "bulk", None):
                caveat = ", cut from the bulk file's lattice before any relaxation"
            else:
                caveat = ""
            log.warning("The campaign has no candidates yet, so this is the config's preview%s", caveat)
        yield tables


def _write_output(
    path: Path,
    format_name: str,
    is_directory: bool,
    rows: pd.DataFrame,
    frames: Iterator[Atoms],
    config: Config,
) -> None:
    if format_name in TABLE_WRITERS:
        with path.open("w", encoding="utf-8", newline="") as file:
            TABLE_WRITERS[format_name](file, iterate_table_rows(rows))
    elif format_name in MULTI_FRAME_WRITERS:
        MULTI_FRAME_WRITERS[format_name](path, frames)
    else:
        writers: dict[str, StructureWriter] = {
            "poscar": write_poscar,
            "cif": write_cif,
            "graphml": partial(write_graphml, graph_config=config.surrogate.lcg),
        }
        if is_directory:
            write_structure_directory(
                path, frames, rows, SINGLE_FRAME_SUFFIXES[format_name], writers[format_name]
            )
        else:
            writers[format_name](path, next(frames))


def _compress_file(path: Path) -> None:
    """Replace the file at `path`, which is in a staging directory, with its gzip compression."""
    uncompressed_path = path.rename(path.with_name("uncompressed"))
    with (
        uncompressed_path.open("rb") as source,
        path.open("wb") as destination,
        gzip.GzipFile(filename="", mode="wb", compresslevel=6, fileobj=destination) as compressed,
    ):
        shutil.copyfileobj(source, compressed)
