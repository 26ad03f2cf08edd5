"""Parser for the standard output of Quantum ESPRESSO's pw.x."""

import re
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.units import Bohr, Ry

from catsieve.core.jobs import Step
from catsieve.simulators.outputs.espresso_geometry import (
    parse_alat,
    parse_final_geometry,
    parse_initial_geometry,
)
from catsieve.simulators.outputs.espresso_settings import parse_printed_settings
from catsieve.simulators.outputs.input_settings import parse_pw_unprinted_settings
from catsieve.simulators.outputs.parsed_output import (
    ParsedOutput,
    PhysicalSettings,
    RunFailure,
    compute_max_force,
    make_parsed_output,
)
from catsieve.simulators.outputs.text import (
    get_uncompressed_name,
    parse_matrix,
    parse_numbers,
    read_input_text,
    search_group,
    search_number,
    slice_from_last,
)

SCF_START = "Self-consistent Calculation"
SCF_END = "convergence has been achieved"
FORCES_MARKER = "Forces acting on atoms"
DRIVER_MODE_MARKER = "@ DRIVER MODE"
RELAXED_MARKERS = (
    "bfgs converged",
    "Damped Dynamics: convergence achieved",
    "FIRE: convergence achieved",
    "convergence achieved, Efinal",  # damped cell dynamics
)
# The solvent's own iterations report their convergence with the same text as the SCF.
RISM_CONVERGENCE_PATTERN = re.compile(r"(End of \S*RISM calculation\s+)convergence .*")
OTHER_PROGRAMS = {
    "NEB": "a nudged elastic band",
    "CP": "molecular dynamics",
    "PHONON": "a phonon calculation",
}
STOPPED_MARKERS = ("Maximum CPU time exceeded", "stopped by user")
# pw.x prints the free energy. Removing this fraction of −TS extrapolates it to zero smearing, as in VASP.
ENTROPY_FRACTIONS = {"gaussian": 1 / 2, "fermi-dirac": 1 / 2, "methfessel-paxton 1": 1 / 3, "cold": 0.0}


def read_espresso(path: Path, text: str) -> ParsedOutput:
    """Return the last pw.x run in `text`, the content of `path`. Its input file is read too, if needed."""
    text = text[text.rfind("Program PWSCF") :]  # a restart may have been appended
    text = "".join(text.partition("JOB DONE")[:2])  # a job's log may continue with the next input
    if "RISM" in text:
        text = RISM_CONVERGENCE_PATTERN.sub(r"\1", text)
    header = text.partition(SCF_START)[0]
    start = parse_initial_geometry(header)
    atoms = None
    force = None
    if start is not None:
        atoms = parse_final_geometry(text, start, parse_alat(header))
        start.set_constraint(atoms.constraints)
        atoms.set_initial_magnetic_moments(_parse_moments(text, len(atoms)))
        force = _parse_max_force(text, atoms)

    settings = parse_printed_settings(header, text, start)
    unprinted_keys = [key for key in ("kpoints", "damping") if settings.get(key, "") is None]
    if unprinted_keys or settings["dispersion"] == "D2":
        requested = _read_unprinted_settings(path, header)
        settings |= {key: requested.get(key) for key in unprinted_keys}
        if settings["dispersion"] == "D2" and requested:
            settings["dispersion_s6"] = requested["dispersion_s6"]
    is_relaxation = "nstep" in header or "Geometry Optimization" in text
    tolerance = _parse_force_tolerance(header, text) if is_relaxation else None
    failure = _find_unsuitable_method(text) or _find_failure(text, settings["scf_tolerance"], is_relaxation)
    if not failure and DRIVER_MODE_MARKER in text:
        failure = RunFailure("unsuitable", "it was driven through a socket, and omits the geometries")
    # Some versions report a stalled optimizer as converged.
    if not failure and tolerance and force and force > 1.05 * tolerance and "\nCELL_PARAMETERS" not in text:
        reason = f"ionic convergence was not reached: a force of {force:.3f} eV/Å is left"
        failure = RunFailure("ionic", reason)
    return make_parsed_output(
        path,
        failure,
        _parse_energy(text, settings["smearing"]),
        code="espresso",
        version=search_group(r"Program PWSCF +v\.(\S+)", header),
        atoms=atoms,
        start=start,
        steps=_count_ionic_steps(text),
        physics=settings,
        force=force,
        force_tolerance=tolerance,
        magnetization=search_number(r"= *(\S+)", slice_from_last("absolute magnetization    =", text)),
        trajectory=() if start is None else _parse_trajectory(text, start, parse_alat(header), settings),
    )


def read_other_program(path: Path, text: str) -> ParsedOutput:
    """Return an "unsuitable" run for `text`, the output at `path` of one of `OTHER_PROGRAMS`."""
    method = next(method for name, method in OTHER_PROGRAMS.items() if f"Program {name} v." in text)
    failure = RunFailure("unsuitable", f"it is {method}, not a minimization")
    return make_parsed_output(path, failure, code="espresso")


def parse_free_energy(text: str) -> float | None:
    """Return the last converged total energy in the output `text` in eV, which includes −TS."""
    energy_line = slice_from_last("\n!", text.replace("!    Total+", ""), 100)
    free_energy = search_number(r"total energy *= *(\S+)", energy_line)
    return None if free_energy is None else free_energy * Ry


def _read_unprinted_settings(path: Path, header: str) -> PhysicalSettings:
    """Read the settings from the input file beside `path`, unless it was modified after the run."""
    stem = Path(get_uncompressed_name(path)).stem
    printed_name = Path(search_group(r"Reading input from (.*\S)", header) or "").name
    names = filter(None, [printed_name, f"{stem}.in", f"{stem}.pwi"])
    texts = (read_input_text(path.parent / name, path) for name in names)
    return next(map(parse_pw_unprinted_settings, filter(None, texts)), {})


def _find_unsuitable_method(text: str) -> RunFailure | None:
    if "Band Structure Calculation" in text:
        return RunFailure("unsuitable", "it is not self-consistent (calculation = 'nscf' or 'bands')")
    # Variable-cell dynamics prints no title, and the damped minimizers also print "Entering Dynamics".
    is_undamped = "Entering Dynamics" in text and not ("Damped" in text or "FIRE" in text)
    if is_undamped or "Molecular Dynamics Calculation" in text or "Langevin Dynamics" in text:
        return RunFailure("unsuitable", "it is molecular dynamics, not a relaxation or a single point")
    return None


def _find_failure(text: str, scf_tolerance: float | None, is_relaxation: bool) -> RunFailure | None:
    step_count = _count_ionic_steps(text)
    if "JOB DONE" not in text:
        reason = f"it is unfinished after {step_count} ionic steps: killed, or still running"
        return _find_error_message(text) or RunFailure("killed", reason)

    # Only the last SCF cycle counts. A vc-relax adds one after the optimizer has finished.
    last_cycle = text[max(text.rfind(SCF_START), 0) :]
    last_step = re.split("[Ff]inal scf calculation at the relaxed", text)[0].rpartition(SCF_START)[2]
    is_relaxed = not is_relaxation or any(marker in last_step for marker in RELAXED_MARKERS)
    is_scf_converged = _is_scf_converged(last_cycle, scf_tolerance, is_hybrid="EXX-fraction" in text)
    if is_scf_converged and is_relaxed:
        return None
    if any(marker in text for marker in STOPPED_MARKERS):
        return RunFailure("stopped", f"it was stopped after {step_count} ionic steps, before it converged")
    if not is_scf_converged:
        return RunFailure("electronic", "electronic convergence was not reached in its last SCF cycle")
    if "maximum number of steps" in last_cycle:
        return RunFailure("ionic", f"ionic convergence was not reached in nstep = {step_count} steps")
    reason = f"ionic convergence was not reached: the optimizer aborted after {step_count} steps"
    return RunFailure("ionic", reason)


def _is_scf_converged(cycle: str, scf_tolerance: float | None, is_hybrid: bool) -> bool:
    """Return whether the SCF `cycle`, the text from its SCF_START on, met `scf_tolerance` in eV."""
    # With scf_must_converge off, pw.x reports convergence when it reaches the iteration limit.
    accuracy = search_number(r"< *(\S+)", slice_from_last("estimated scf accuracy", cycle)) or 0.0
    is_converged = cycle.rfind(SCF_END) > cycle.rfind("convergence NOT achieved")
    is_converged &= scf_tolerance is None or accuracy <= 1.05 * scf_tolerance / Ry + 5e-9
    if is_hybrid:  # older versions do not mark the final energy with "!!"
        is_exchange_final = "est. exchange err" in cycle and "go back to refine" not in cycle
        is_converged &= "!!" in cycle or is_exchange_final
    return is_converged


def _parse_trajectory(text: str, start: Atoms, alat: float, settings: PhysicalSettings) -> list[Step]:
    """Return the steps of `text`. Each cycle ends with its forces and then the next cycle's geometry."""
    if "\nCELL_PARAMETERS" in text or DRIVER_MODE_MARKER in text or _find_unsuitable_method(text):
        return []
    steps = []
    atoms = Atoms(start.numbers, start.positions, cell=start.cell)
    is_hybrid = "EXX-fraction" in text
    for cycle in text.split(SCF_START)[1:]:
        forces = _parse_forces(cycle, len(atoms))
        energy = _parse_energy(cycle, settings["smearing"])
        is_converged = _is_scf_converged(cycle, settings["scf_tolerance"], is_hybrid)
        if forces is not None and energy is not None and is_converged:
            steps.append(Step(atoms.positions, energy, forces))
        atoms = parse_final_geometry(cycle, atoms, alat)
    return steps


def _count_ionic_steps(text: str) -> int:
    return text.count("Total force") or min(text.count(SCF_END), 1)


def _find_error_message(text: str) -> RunFailure | None:
    message = search_group(r"(Error in routine .*\n.*)", text)
    return RunFailure("error", f"pw.x ended with: {' '.join(message.split())}") if message else None


def _parse_energy(text: str, smearing: str | None) -> float | None:
    """Return the last energy in eV, extrapolated to zero smearing."""
    free_energy = parse_free_energy(text)
    entropy_term = search_number(r"= *(\S+)", slice_from_last("smearing contrib. (-TS)", text)) or 0.0
    fraction = ENTROPY_FRACTIONS.get(smearing or "gaussian", 0.0)  # Gaussian is pw.x's default
    return None if free_energy is None else free_energy - fraction * entropy_term * Ry


def _parse_moments(text: str, atom_count: int) -> list[float] | None:
    listing = slice_from_last("Magnetic moment per site", text, 100 * atom_count + 200)
    moments = parse_numbers(" ".join(re.findall(r"magn[=:] *(\S+)", listing)))[:atom_count]
    return moments if len(moments) == atom_count else None


def _parse_force_tolerance(header: str, text: str) -> float | None:
    """Return the bound in eV/Å on the norm of a force. pw.x's threshold applies to each component."""
    threshold = search_number(r"force convergence thresh\. *= *(\S+)", header)
    threshold = threshold or search_number(r", force < *(\S+)", text)
    return 3**0.5 * threshold * Ry / Bohr if threshold else None


def _parse_max_force(text: str, atoms: Atoms) -> float | None:
    """Return the largest force in eV/Å of the last SCF cycle or, while that is running, of the one before."""
    forces = _parse_forces(text, len(atoms))
    is_outdated = text.rfind(FORCES_MARKER) < text.rfind(SCF_START) and "JOB DONE" in text
    return None if is_outdated or forces is None else compute_max_force(atoms, forces)


def _parse_forces(text: str, atom_count: int) -> np.ndarray | None:
    """Return the last forces (atoms, 3) in `text` in eV/Å, or None if they are incomplete."""
    listing = slice_from_last(FORCES_MARKER, text, 100 * atom_count + 500)
    rows = re.findall(r"force =(.*)\n", listing)[:atom_count]
    forces = parse_matrix(" ".join(rows), atom_count, 3)
    return None if forces is None else forces * Ry / Bohr
