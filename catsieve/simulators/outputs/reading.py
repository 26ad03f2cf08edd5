"""Finding the runs in files and directories, and choosing a parser for each by its content."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from catsieve.core.errors import InputError
from catsieve.simulators.outputs.ase_frames import (
    DEFAULT_MAX_FORCE,
    FRAME_FILE_SUFFIXES,
    NO_ENERGY,
    read_frame_runs,
)
from catsieve.simulators.outputs.espresso import OTHER_PROGRAMS, read_espresso, read_other_program
from catsieve.simulators.outputs.gpaw_log import GPAW_BANNER_PATTERN, read_gpaw_log
from catsieve.simulators.outputs.outcar import read_outcar
from catsieve.simulators.outputs.parsed_output import ParsedOutput, RunFailure, make_parsed_output
from catsieve.simulators.outputs.text import find_plain_or_compressed, get_uncompressed_name, read_output_text
from catsieve.simulators.outputs.vasprun import read_vasprun

VASP_OUTPUT_NAMES = ("OUTCAR", "vasprun.xml")  # in order of preference: an OUTCAR records how the run ended
VASP_DIRECTORY_MARKERS = {*VASP_OUTPUT_NAMES, "OSZICAR"}
# Never opened by the walk: on a network file system, opening them takes longer than reading a whole OUTCAR.
NON_OUTPUT_NAMES = {
    *("INCAR", "KPOINTS", "POSCAR", "CONTCAR", "POTCAR", "WAVECAR", "CHGCAR", "CHG", "DOSCAR"),
    *("EIGENVAL", "IBZKPT", "PCDAT", "PROCAR", "XDATCAR", "REPORT", "LOCPOT", *VASP_DIRECTORY_MARKERS),
}
HEADER_BYTES = 20_000  # a job's log may have MPI warnings above pw.x's first line
SAME_ENERGY_TOLERANCE_EV = 2e-6  # GPAW's log has six decimals
NO_OUTPUT = RunFailure(
    "unreadable", "it holds no output of VASP, pw.x or GPAW, and no ASE file with energies"
)

Paths = str | Path | Iterable[str | Path]
OutputParser = Callable[..., ParsedOutput | list[ParsedOutput]]


def find_runs(paths: Paths, max_force: float = DEFAULT_MAX_FORCE) -> Iterator[ParsedOutput]:
    """Yield each run once, in the order of `paths`, and by name within a directory.

    A path with no run yields one "unreadable" record.

    Args:
        paths: Output files, and directories to search recursively.
        max_force: Convergence threshold in eV/Å for files that record none.

    Raises:
        InputError: `paths` is empty, or one of them does not exist.
    """
    visited: set[Path] = set()
    for path in validate_paths(paths):
        sources = list(_walk_outputs(path)) if path.is_dir() else [path]
        is_empty = True
        gpaw_trajectories: dict[Path, list[ParsedOutput]] = defaultdict(list)  # by directory
        for source in sources:
            resolved = source.resolve()
            if resolved in visited:
                is_empty = False
                continue
            visited.add(resolved)
            is_explicit = source == path
            siblings = gpaw_trajectories[source.parent]
            if _is_frame_file(source, is_explicit):
                runs = read_frame_runs(source, max_force)
                # A trajectory has the constraints and the tolerance, which the log of the same run lacks.
                siblings += [run for run in runs if run.code == "gpaw"]
            else:
                runs = read_runs(source, max_force)
                runs = [run for run in runs if not any(_is_same_run(run, other) for other in siblings)]
            # Skip the input structures that a directory holds beside its runs.
            if is_explicit or any(run.reason != NO_ENERGY.reason for run in runs):
                is_empty = False
                yield from runs
        if is_empty:
            yield make_parsed_output(path, NO_OUTPUT)


def validate_paths(paths: Paths) -> list[Path]:
    """Return `paths` as a list, with `~` expanded. Raises InputError if it is empty or one is missing."""
    if isinstance(paths, str | Path):
        paths = [paths]
    expanded = [Path(path).expanduser() for path in paths]
    if not expanded:
        raise InputError("no path is given; name the runs' files, or directories that hold them")
    for path in expanded:
        if not path.exists():
            raise InputError(f"{path} does not exist; check the path")
    return expanded


def read_run(path: str | Path) -> ParsedOutput:
    """Return the last run in the VASP directory or output file `path`. A damaged file raises no error."""
    return read_runs(Path(path))[-1]


def read_runs(path: Path, max_force: float = DEFAULT_MAX_FORCE) -> list[ParsedOutput]:
    """Return each run in the VASP directory or output file `path`.

    Only a GPAW log may hold several runs, and `max_force` is its convergence threshold in eV/Å.
    """
    if not path.is_dir():
        return _parse_file(path, path, max_force)
    files = [file for name in VASP_OUTPUT_NAMES if (file := find_plain_or_compressed(path / name))]
    run = make_parsed_output(path, RunFailure("unreadable", "it has no OUTCAR or vasprun.xml"))
    for file in files:
        parsed = _parse_file(path, file, max_force)[-1]
        if file == files[0] or parsed.atoms is not None:
            run = parsed
        if run.atoms is not None or run.cause == "unsuitable":
            break
    return [run]


def detect_parser(header: str) -> OutputParser | None:
    """Return the parser for a file that begins with `header`, or None if no known code wrote it."""
    if header.lstrip().startswith("vasp.") and "executed on" in header:  # VASP's stdout has the version too
        return read_outcar
    if "<modeling>" in header:
        return read_vasprun
    if "Program PWSCF" in header:
        return read_espresso
    if any(f"Program {name} v." in header for name in OTHER_PROGRAMS):
        return read_other_program
    return read_gpaw_log if GPAW_BANNER_PATTERN.search(header) else None


def _parse_file(path: Path, file: Path, max_force: float) -> list[ParsedOutput]:
    """Parse `file`, and report its runs under `path`. Every error becomes a failed run."""
    try:
        # The header identifies the code, so that any other file is rejected without being read whole.
        header = read_output_text(file, HEADER_BYTES)[:HEADER_BYTES]
        parser = detect_parser(header)
        if parser is None and "OUTCAR" in file.name and "vasp." in header:
            parser = read_outcar
        if parser is read_gpaw_log:
            runs = cast(list[ParsedOutput], read_gpaw_log(file, read_output_text(file), max_force))
            return runs if len(runs) > 1 else [replace(runs[0], entry_index=None)]
        if parser is not None:
            return [replace(cast(ParsedOutput, parser(file, read_output_text(file))), path=path)]
        if header.strip():
            failure = RunFailure("unreadable", f"{file.name} is not output of VASP, pw.x or GPAW")
        else:
            failure = RunFailure("killed", f"it is unfinished: {file.name} is empty")
    except EOFError:
        failure = RunFailure("killed", f"it is unfinished: {file.name} ends before its first geometry")
    except InputError as error:
        failure = RunFailure("unreadable", str(error))
    except MemoryError:
        failure = RunFailure("unreadable", f"{file.name} is too large for the available memory")
    except Exception as error:  # a corrupt file can raise anything, and must not abort a walk over thousands
        failure = RunFailure("unreadable", f"{file.name} cannot be read ({error})")
    return [make_parsed_output(path, failure)]


def _is_same_run(run: ParsedOutput, other: ParsedOutput) -> bool:
    energy = run.total_energy or run.intermediate_energy
    other_energy = other.total_energy or other.intermediate_energy
    if energy is None or other_energy is None:
        return False
    return run.code == other.code and abs(energy - other_energy) < SAME_ENERGY_TOLERANCE_EV


def _is_frame_file(path: Path, is_explicit: bool) -> bool:
    """Return whether `path` is an ASE file. A .json file counts only if the user named it."""
    suffixes = (*FRAME_FILE_SUFFIXES, ".json") if is_explicit else FRAME_FILE_SUFFIXES
    return path.is_file() and get_uncompressed_name(path).lower().endswith(suffixes)


def _walk_outputs(root: Path) -> Iterator[Path]:
    """Yield each VASP directory under `root`, and each other file that may hold runs."""
    visited: set[Path] = set()
    for directory_name, subdirectories, file_names in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        resolved = directory.resolve()
        if resolved in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(".") and not name.endswith(".save")
        )
        paths = [directory / name for name in sorted(file_names) if not name.startswith(".")]
        if VASP_DIRECTORY_MARKERS & set(map(get_uncompressed_name, paths)):
            yield directory
        parsers = {
            path: _detect_file_parser(path)
            for path in paths
            if get_uncompressed_name(path) not in NON_OUTPUT_NAMES
        }
        # GPAW's logs come after the trajectories that may hold the same runs.
        for path, parser in sorted(parsers.items(), key=lambda item: item[1] is read_gpaw_log):
            duplicates_outcar = parser is read_vasprun and read_outcar in parsers.values()
            if (parser and not duplicates_outcar) or _is_frame_file(path, is_explicit=False):
                yield path


def _detect_file_parser(path: Path) -> OutputParser | None:
    with suppress(Exception):  # a file that cannot be opened is not known to be a run
        return detect_parser(read_output_text(path, HEADER_BYTES)) if path.is_file() else None
    return None
