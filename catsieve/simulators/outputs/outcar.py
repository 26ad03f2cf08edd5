"""Parser for VASP's OUTCAR."""

import io
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms

from catsieve.core.jobs import Step
from catsieve.simulators.outputs.kpoints import infer_kpoint_settings
from catsieve.simulators.outputs.parsed_output import (
    ParsedOutput,
    RunFailure,
    compute_max_force,
    make_parsed_output,
    unwrap_steps,
)
from catsieve.simulators.outputs.text import (
    find_plain_or_compressed,
    get_lines_at,
    get_uncompressed_name,
    parse_matrix,
    parse_numbers,
    parse_table_at,
    read_input_text,
    read_output_text,
    search_group,
    search_number,
    slice_from_last,
)
from catsieve.simulators.outputs.vasp_tags import (
    InputTags,
    find_unsuitable_method,
    find_vasp_failure,
    get_vasp_settings,
    parse_incar,
    parse_potcar_element,
    set_starting_moments,
)

ITERATION_MARKER = "- Iteration"
STEP_END_MARKER = "FREE ENERGIE OF THE ION-ELECTRON SYSTEM"
ERROR_MARKERS = ("I REFUSE TO CONTINUE", "ZBRENT: fatal", "VERY BAD NEWS", "Error EDDDAV")
_TAG_PATTERN = re.compile(r"([A-Z]\w+) *= *([^=;\n]*?)(?= +\w+ *=|[;\n])")


def read_outcar(path: Path, text: str) -> ParsedOutput:
    """Return the run in `text`, the content of the OUTCAR at `path`. Also reads its CONTCAR or POSCAR.

    Raises:
        EOFError: `text` ends before the first geometry.
    """
    header = text[: text.find(ITERATION_MARKER)]
    tags = parse_outcar_tags(text)
    counts = [int(count) for count in parse_numbers(search_group(r"ions per type *=(.*)", header) or "")]
    titles = re.findall(r"POTCAR: +(\S+ +\S.*)", header)[: len(counts)]
    symbols = np.repeat([parse_potcar_element(title) for title in titles], counts).tolist()
    start = _parse_initial_geometry(header, symbols)
    step_count = text.count(STEP_END_MARKER)

    contcar = _read_sibling_structure(path, "CONTCAR", symbols)
    constrained = contcar or _read_sibling_structure(path, "POSCAR", symbols)
    if constrained:
        start.set_constraint(constrained.constraints)
    atoms, force = _parse_final_geometry(text, start, step_count, contcar)
    if not constrained and atoms is not None and step_count > 1 and "using selective dynamics" in header:
        # An OUTCAR does not list its fixed atoms, so they are taken to be those that did not move.
        is_unmoved = np.linalg.norm(atoms.positions - start.positions, axis=1) < 2e-5
        for geometry in (start, atoms):
            geometry.set_constraint(FixAtoms(mask=is_unmoved) if is_unmoved.any() else None)
    moments = parse_table_at(text, text.rfind(" magnetization (x)"), 4, len(symbols))
    if atoms is not None and moments is not None:
        atoms.set_initial_magnetic_moments(moments[:, -1])
    elif tags.get_number("ISPIN", 1) == 2:  # without LORBIT, only the INCAR has the magnetic order
        set_starting_moments(start, parse_incar(read_input_text(path.with_name("INCAR"), path) or ""))

    valences = tags.get_numbers("ZVAL")
    neutral_electron_count = np.dot(valences, counts) if len(valences) == len(counts) else None
    settings = get_vasp_settings(tags, titles, neutral_electron_count)
    kpoint_count = int(tags.get_number("NKPTS", 1))
    kpoints = parse_table_at(header, header.find("k-points in reciprocal lattice"), 1, kpoint_count)
    settings |= infer_kpoint_settings(None if kpoints is None else kpoints[:, :3], start.cell.array)
    return make_parsed_output(
        path,
        find_unsuitable_method(tags) or _find_failure(text, tags, step_count),
        _parse_energy(slice_from_last(STEP_END_MARKER, text)),
        code="vasp",
        version=search_group(r"vasp\.(\d+(?:\.\d+){1,2})", header[:1000]),
        atoms=atoms,
        start=start,
        steps=step_count,
        physics=settings,
        force=force,
        force_tolerance=tags.force_tolerance,
        magnetization=_parse_magnetization(text, moments),
        trajectory=_parse_trajectory(text, tags, start, atoms),
    )


def parse_outcar_tags(text: str) -> InputTags:
    """Parse the tags of the OUTCAR `text`. VASP's listing overrides the INCAR that newer versions echo."""
    header = text[: text.find(ITERATION_MARKER)]
    offset = max(header.find("Dimension of arrays"), 0)
    incar_echo = re.sub(r"[#!].*", "", header[: header.find("POTCAR:")])
    listing = re.sub(r"(SYSTEM|POSCAR) *=.*|METAGGA *= *[TF] ", "", header[offset:])
    listing = listing.partition("k-points in units of")[0]
    dispersion = text[text.rfind("IVDW") :][:600].partition("Edisp")[0] if "IVDW" in text[offset:] else ""
    assignments = _TAG_PATTERN.findall(f"{listing}\n{dispersion}\n{incar_echo}")
    values = {tag.upper(): value for tag, value in reversed(assignments)}
    if "LDA+U is selected" in header:
        values["LDAU"] = "T"
    if search_number(r"= *(\S+)", slice_from_last("Ediel_sol", text)):  # VASPsol prints 0 for a vacuum
        values["LSOL"] = "T"
    # VASP 5 does not echo the INCAR, and shows these tags only by their effects.
    if "each image running on" in header or "CHAIN: Running the NEB" in header:
        values["IMAGES"] = "1"  # the count is not printed
    if climbing := search_group(r"NEB: +LCLIMB +(\w)", header):
        values["LCLIMB"] = climbing
    if chain_method := search_group(r"CHAIN: Read ICHAIN +(\d+)", header):
        values["ICHAIN"] = chain_method
    elif chain_name := search_group(r"CHAIN: Running the (Dynamical|Dimer|Lanczos)", header):
        values["ICHAIN"] = {"Dynamical": "1", "Dimer": "2", "Lanczos": "3"}[chain_name]
    if "energy ML TOTEN" in text or f"ML {STEP_END_MARKER}" in text:
        values["ML_LMLFF"] = "T"
    if len(set(re.findall(r"(?:x,y,z|support grid) +NGXF= *(\d+)", listing))) > 1:
        values["ADDGRID"] = "T"
    return InputTags(values)


def _find_failure(text: str, tags: InputTags, step_count: int) -> RunFailure | None:
    tail = text[max(text.rfind(ITERATION_MARKER), 0) :]
    if "General timing and accounting" not in tail:
        if message := next((marker for marker in ERROR_MARKERS if marker in tail[-3000:]), None):
            return RunFailure("error", f"VASP ended with an error after {step_count} ionic steps: {message}")
        reason = f"it is unfinished after {step_count} ionic steps: killed, or still running"
        return RunFailure("killed", reason)

    is_relaxed = "reached required accuracy" in tail
    return find_vasp_failure(
        tags,
        step_count=step_count,
        is_scf_converged=_is_scf_converged(tail, tags),
        is_relaxed=is_relaxed,
        is_stopped="hard stop" in tail or ("soft stop" in tail and tags.is_relaxation and not is_relaxed),
    )


def _is_scf_converged(last_iteration: str, tags: InputTags) -> bool:
    """Return whether an SCF cycle converged, from the text that starts at its `last_iteration`."""
    # VASP 5 prints "EDIFF is reached" also when it reaches NELM.
    iteration_count = search_number(r"Iteration *\d+\( *(\d+)", last_iteration) or 0
    changes = parse_numbers(search_group(r"total energy-change \(2\. order\) *:(.*)", last_iteration) or "")
    ended_early = iteration_count < tags.get_number("NELM", 60)
    meets_ediff = max(map(abs, changes), default=np.inf) < tags.get_number("EDIFF", 1e-4)
    return (ended_early or meets_ediff) and "EDIFF was not reached" not in last_iteration


def _parse_energy(summary: str) -> float | None:
    """Return the energy in eV at zero smearing, from the text that starts at a step's STEP_END_MARKER."""
    return search_number(r"energy\(sigma->0\) *= *(\S+)\s", summary)


def _parse_trajectory(text: str, tags: InputTags, start: Atoms, end: Atoms | None) -> list[Step]:
    if end is None or not np.allclose(start.cell, end.cell, atol=1e-5) or find_unsuitable_method(tags):
        return []
    steps = []
    step_start = 0
    for marker in re.finditer(STEP_END_MARKER, text):
        step_end = marker.start()
        last_iteration = text[max(text.rfind(ITERATION_MARKER, step_start, step_end), step_start) : step_end]
        step_start = marker.end()
        lines = get_lines_at(last_iteration, last_iteration.rfind("TOTAL-FORCE"), 2, len(start))
        rows = parse_matrix(" ".join(lines or []), len(start), 6)
        energy = _parse_energy(text[step_end : step_end + 400])
        is_converged = _is_scf_converged(last_iteration, tags) and "hard stop" not in last_iteration
        if rows is not None and energy is not None and is_converged:
            steps.append(Step(rows[:, :3], energy, rows[:, 3:]))
    return unwrap_steps(steps, start.cell.array)


def _parse_magnetization(text: str, moments: np.ndarray | None) -> float | None:
    """Return the larger of the net moment and the sum of absolute local moments, which misses some."""
    net_moment = search_number(
        r"magnetization +(\S+) *\n", slice_from_last(" number of electron ", text, 100)
    )
    estimates = [] if moments is None else [float(np.abs(moments[:, -1]).sum())]
    if net_moment is not None:
        estimates.append(abs(net_moment))
    return max(estimates, default=None)


def _parse_last_cell(text: str) -> np.ndarray | None:
    rows = parse_table_at(text, text.rfind("direct lattice vectors"), 1, 3)
    return None if rows is None else rows[:, :3]


def _parse_initial_geometry(header: str, symbols: list[str]) -> Atoms:
    positions = parse_table_at(header, header.find("position of ions in cartesian"), 1, len(symbols))
    if not symbols or positions is None:
        raise EOFError
    return Atoms(symbols, positions, cell=_parse_last_cell(header), pbc=True)


def _parse_final_geometry(
    text: str, start: Atoms, step_count: int, contcar: Atoms | None
) -> tuple[Atoms | None, float | None]:
    """Return the last geometry and its largest force in eV/Å.

    With NWRITE = 0, VASP prints neither, and only `contcar` has the geometry.
    """
    if not step_count:
        return start.copy(), None
    step_end = text.rfind(STEP_END_MARKER)
    step_start = max(text.rfind(STEP_END_MARKER, 0, step_end), 0)
    offset = text.rfind("TOTAL-FORCE", step_start, step_end)
    rows = parse_table_at(text, offset, 2, len(start))
    if rows is None:
        return (start.copy() if step_count == 1 else contcar), None
    atoms = start.copy()
    atoms.cell = _parse_last_cell(text[:offset])
    atoms.positions = rows[:, :3]
    return atoms, compute_max_force(atoms, rows[:, 3:6])


def _read_sibling_structure(path: Path, file_type: str, symbols: list[str]) -> Atoms | None:
    """Read the structure file that belongs to an OUTCAR, such as CONTCAR.relax1 for OUTCAR.relax1."""
    from ase.io.vasp import read_vasp  # slow to import

    if "OUTCAR" not in path.name:
        return None
    name = get_uncompressed_name(path).replace("OUTCAR", file_type)
    if file := find_plain_or_compressed(path.with_name(name)):
        with suppress(Exception):  # it is empty or partly written while VASP runs
            atoms = read_vasp(io.StringIO(read_output_text(file)))
            if atoms.get_chemical_symbols() == symbols:
                return Atoms(
                    symbols, atoms.positions, cell=atoms.cell, pbc=True, constraint=atoms.constraints
                )
    return None
