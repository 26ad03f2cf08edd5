"""Parser for VASP's vasprun.xml. It uses no XML parser, so that a truncated file still has a geometry."""

import re
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.constraints import FixScaled
from ase.units import GPa

from catsieve.core.jobs import Step
from catsieve.simulators.outputs.kpoints import infer_kpoint_settings
from catsieve.simulators.outputs.outcar import parse_outcar_tags
from catsieve.simulators.outputs.parsed_output import (
    ParsedOutput,
    RunFailure,
    compute_max_force,
    make_axis_constraints,
    make_parsed_output,
    unwrap_steps,
)
from catsieve.simulators.outputs.text import (
    find_plain_or_compressed,
    get_uncompressed_name,
    parse_matrix,
    parse_numbers,
    read_input_text,
    read_output_text,
    search_group,
    search_number,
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

OUTCAR_HEADER_BYTES = 2_000_000
# Stiff values, so that the energy gain that they estimate from a force or a stress is a lower bound.
FORCE_CONSTANT = 10.0  # eV/Å²
ELASTIC_MODULUS = 300 * GPa
_TAG_PATTERN = re.compile(r'<[iv] [^>]*name="(\w+)"[^>]*>([^<]*)<')
_SPECIES_PATTERN = re.compile(r"<rc><c> *(\d+)</c><c>[^<]*</c><c>[^<]*</c><c>([^<]*)</c><c>([^<]*)</c>")


def read_vasprun(path: Path, text: str) -> ParsedOutput:
    """Return the run in `text`, the content of the vasprun.xml at `path`. Also reads its OUTCAR or INCAR.

    Raises:
        EOFError: `text` ends before the first geometry.
    """
    header, *calculations = text.split("<calculation>")
    assignments = _TAG_PATTERN.findall(_slice_between("<parameters>", "</parameters>", header))
    assignments += _TAG_PATTERN.findall(_slice_between("<incar>", "</incar>", header))
    # The first occurrence counts: NELM appears again in the GW section.
    values = {tag.upper(): value for tag, value in reversed(assignments)}
    tags = InputTags(values | {"ENCUT": values.get("ENMAX", "")})

    species = _SPECIES_PATTERN.findall(header)
    symbols = [parse_potcar_element(title) for count, _, title in species for _ in range(int(count))]
    start = _parse_structure(_slice_between('name="initialpos"', "</structure>", header), symbols)
    steps = [step for step in calculations if "</energy>" in _get_step_summary(step)]
    atoms = start.copy()
    force = None
    if steps:
        atoms = _parse_structure(steps[-1], symbols)
        atoms.set_constraint(start.constraints)
        forces = _parse_varray("forces", steps[-1])
        force = None if forces is None else compute_max_force(atoms, forces)
    set_starting_moments(start, tags)

    neutral_electron_count = sum(int(count) * float(valence) for count, valence, _ in species)
    settings = get_vasp_settings(tags, [title for *_, title in species], neutral_electron_count)
    failure = (
        find_unsuitable_method(tags)
        or _find_chain_method(path)
        or _find_failure(text, tags, steps, atoms, force)
    )
    return make_parsed_output(
        path,
        failure,
        _parse_energy(steps[-1]) if steps else None,
        code="vasp",
        version=search_group(r'name="version"[^>]*> *(\d+(?:\.\d+){1,2})', header),
        atoms=atoms,
        start=start,
        steps=len(steps),
        physics=settings | infer_kpoint_settings(_parse_varray("kpointlist", header), start.cell.array),
        force=force,
        force_tolerance=tags.force_tolerance,
        trajectory=() if find_unsuitable_method(tags) else _parse_trajectory(steps, tags, start, atoms),
    )


def _find_chain_method(path: Path) -> RunFailure | None:
    """Check IMAGES and ICHAIN, which a vasprun.xml may omit, in the run's OUTCAR or else its INCAR."""
    name = get_uncompressed_name(path)
    outcar = find_plain_or_compressed(path.with_name(name.replace("vasprun.xml", "OUTCAR")))
    if "vasprun.xml" in name and outcar:
        tags = parse_outcar_tags(read_output_text(outcar, OUTCAR_HEADER_BYTES))
    elif incar := read_input_text(path.with_name("INCAR"), path):
        tags = parse_incar(incar)
    else:
        # The images of a band are the directories 01 to IMAGES below its INCAR; the end points are minima.
        directory = path.resolve().parent
        if not directory.name.isdecimal():
            return None
        tags = parse_incar(read_input_text(directory.parent / "INCAR", path) or "")
        if not 0 < int(directory.name) <= tags.get_number("IMAGES"):
            return None
    chain_tags = {tag: tags.get_word(tag) for tag in ("IMAGES", "ICHAIN", "LCLIMB")}
    return find_unsuitable_method(InputTags(chain_tags))


def _find_failure(
    text: str, tags: InputTags, steps: list[str], atoms: Atoms, force: float | None
) -> RunFailure | None:
    if "</modeling>" not in text[-200:] or not steps:
        reason = f"it is unfinished after {len(steps)} ionic steps: killed, or still running"
        return RunFailure("killed", reason)
    scf_failure = _find_scf_failure(steps[-1], tags)

    # The file does not record that a relaxation converged, so VASP's own test is repeated.
    if tags.force_tolerance is not None:
        is_relaxed = force is not None and force <= tags.force_tolerance * 1.01
        # A cell relaxation that reached NSW may have residual stress.
        is_relaxed &= tags.get_number("ISIF", 2) < 3 or len(steps) < tags.get_number("NSW")
    else:
        is_relaxed = _meets_energy_criterion(tags, steps, atoms, force)
    return find_vasp_failure(
        tags,
        step_count=len(steps),
        is_scf_converged=scf_failure != "electronic",
        is_relaxed=is_relaxed,
        is_stopped=scf_failure == "stopped",
    )


def _find_scf_failure(step: str, tags: InputTags) -> str | None:
    """Return "electronic" if the SCF of `step` reached NELM, or "stopped" if it was interrupted."""
    energies = _parse_energies("e_fr_energy", step.rpartition("</scstep>")[0])
    if len(energies) >= tags.get_number("NELM", 60):
        return "electronic"
    is_interrupted = len(energies) > 1 and abs(energies[-1] - energies[-2]) > 10 * tags.get_number("EDIFF")
    return "stopped" if is_interrupted else None


def _parse_trajectory(steps: list[str], tags: InputTags, start: Atoms, end: Atoms) -> list[Step]:
    if not np.allclose(start.cell, end.cell, atol=1e-5):
        return []
    trajectory = []
    for step in steps:
        summary = _get_step_summary(step)
        scaled_positions = _parse_varray("positions", summary)
        forces = _parse_varray("forces", summary)
        energy = _parse_energy(step)
        if scaled_positions is None or forces is None or energy is None or _find_scf_failure(step, tags):
            continue
        trajectory.append(Step(scaled_positions @ start.cell.array, energy, forces))
    return unwrap_steps(trajectory, start.cell.array)


def _meets_energy_criterion(tags: InputTags, steps: list[str], atoms: Atoms, force: float | None) -> bool:
    """Return whether a relaxation met a positive EDIFFG.

    VASP may end on an energy change that its optimizer predicts, which the file does not record. An end
    before NSW is therefore convergence, unless the last change and the remaining gain both show a STOPCAR.
    """
    tolerance = tags.get_number("EDIFFG", 10 * tags.get_number("EDIFF", 1e-4))
    energies = [_parse_energies("e_fr_energy", _get_step_summary(step))[0] for step in steps[-2:]]
    change = abs(energies[1] - energies[0]) if len(energies) == 2 else np.inf
    if len(steps) >= tags.get_number("NSW"):
        return change <= tolerance
    remaining_gain = np.inf if force is None else force**2 / (2 * FORCE_CONSTANT)
    if tags.get_number("ISIF", 2) >= 3:
        stress = _parse_varray("stress", steps[-1])  # kbar
        max_stress = np.inf if stress is None else np.abs(stress).max() * GPa / 10
        remaining_gain += atoms.cell.volume * max_stress**2 / (2 * ELASTIC_MODULUS)
    return change <= 10 * tolerance or remaining_gain <= tolerance


def _parse_energy(step: str) -> float | None:
    """Return the energy of an ionic step in eV, at zero smearing.

    VASP 5 mislabels the step's own e_0_energy, and its SCF iterations lack the dispersion energy. The last
    iteration's smearing correction is therefore applied to the step's free energy.
    """
    iteration = step[step.rfind("<scstep>") : step.rfind("</scstep>")]
    free_energy = search_number(r'"e_fr_energy">([^<]*)', _get_step_summary(step))
    scf_free_energy = search_number(r'"e_fr_energy">([^<]*)', iteration)
    scf_extrapolated = search_number(r'"e_0_energy">([^<]*)', iteration)
    if free_energy is None or scf_free_energy is None or scf_extrapolated is None:
        return None
    return free_energy + scf_extrapolated - scf_free_energy


def _get_step_summary(step: str) -> str:
    """Return the structure, forces and energy that follow the SCF iterations of `step`."""
    offset = step.find("<structure>")
    return step[offset : step.find("</energy>", offset) + len("</energy>")] if offset >= 0 else ""


def _parse_energies(name: str, text: str) -> list[float]:
    return [(parse_numbers(energy) or [np.nan])[0] for energy in re.findall(rf'"{name}">([^<]*)', text)]


def _slice_between(opening: str, closing: str, text: str) -> str:
    start = text.find(opening)
    end = text.find(closing, start)
    return text[start:end] if min(start, end) >= 0 else ""


def _parse_varray(name: str, text: str) -> np.ndarray | None:
    varray = _slice_between(f'name="{name}"', "</varray>", text)
    rows = re.findall(r"<v>([^<]*)", varray)
    return parse_matrix(" ".join(rows), len(rows), 3) if rows else None


def _parse_structure(text: str, symbols: list[str]) -> Atoms:
    cell = _parse_varray("basis", text)
    scaled_positions = _parse_varray("positions", text)
    if cell is None or scaled_positions is None:
        raise EOFError
    atoms = Atoms(symbols, scaled_positions @ cell, cell=cell, pbc=True)
    if flags := re.findall(r"\b[TF]\b", _slice_between('name="selective"', "</varray>", text)):
        atoms.set_constraint(make_axis_constraints(np.reshape(flags, (-1, 3)) == "F", FixScaled))
    return atoms
