"""The VASP backend: writing its input files, reading its output and classifying its failures.

VASP requires the atoms to be grouped by element, and every per-atom list to be in that order.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from catsieve.core.job_kinds import CLEAN_SLAB, JobKind, System
from catsieve.core.jobs import Allocation, Step
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.contacts import get_adsorbate_mask
from catsieve.simulators.dft.applied_settings import compare_applied_settings
from catsieve.simulators.dft.backend import ControlFile, DftBackend, Keywords, Launch
from catsieve.simulators.dft.constraint_masks import compute_free_axis_mask
from catsieve.simulators.dft.keywords import (
    KPOINT_KEYWORDS,
    build_keyword_settings,
    parse_fortran_value,
    resolve_kpoints,
)
from catsieve.simulators.elements import get_hubbard_correction
from catsieve.simulators.outputs.input_settings import parse_vasp_input_settings
from catsieve.simulators.outputs.parsed_output import ParsedOutput
from catsieve.simulators.outputs.reading import read_run
from catsieve.simulators.outputs.text import find_plain_or_compressed, read_output_text
from catsieve.simulators.pseudopotentials import PseudopotentialLibrary
from catsieve.simulators.settings import Settings, get_merged_parameters, omit_keys
from catsieve.simulators.vasp.potcars import find_potcar, read_potcar_title
from catsieve.simulators.vasp.tags import (
    ENERGY_NEUTRAL_TAGS,
    EXCLUDED_TAGS,
    MIN_ENCUT_EV,
    build_base_tags,
    normalize_config,
)
from catsieve.structures.slabs import unwrap_molecule

if TYPE_CHECKING:
    from catsieve.structures.pool import Pool

PULAY_FACTOR = 1.3  # times ENMAX, if the cell is relaxed
# Custodian's error names by failure type. Its own corrections would change ISMEAR, PREC or the k-points.
CUSTODIAN_ERRORS = {
    "ionic": "zbrent",
    "diagonalisation": "edddav eddrmm eddiag zheev zpotrf pssyevx pdsyevx subspacematrix grad_not_orth",
    "electronic": "brmix fexcf",
    "symmetry": "inv_rot_mat rot_matrix pricel pricelv rhosyg posmap point_group bravais ksymm ibzkpt hnform",
}
META_GGA_PATTERN = r"METAGGA *= *(?!F\b|NONE)\w"
SCF_ITERATION_PATTERN = r"\n[A-Z ]{3}: *"  # precedes the iteration number, as in "DAV:  12"
# Files that are deleted after a launch, unless the user sets one of the tags that request them.
LARGE_FILES = {
    "WAVECAR": ["LWAVE"],
    "vaspwave.h5": ["LWAVE", "LCHARG", "LH5", "LWAVEH5", "LCHARGH5"],
    "CHG": ["LCHARG"],
    "CHGCAR": ["LCHARG", "LAECHG"],
    "DOSCAR": ["NEDOS", "EMIN", "EMAX", "LORBIT"],
    "PROCAR": ["LORBIT"],
}


class VaspBackend(DftBackend):
    """The `DftBackend` for VASP."""

    log_filename = "vasp.out"
    output_filename = "OUTCAR"
    retained_filenames = ("CONTCAR", "OSZICAR", "XDATCAR", "vasprun.xml")
    banner_pattern = r"running(?: on)? +(\d+) +(?:total cores|mpi-ranks)"
    stop_request = ControlFile("STOPCAR", "LSTOP = .TRUE.\n")
    abort_request = ControlFile("STOPCAR", "LABORT = .TRUE.\n")
    recovery_steps = {
        "electronic": [
            {
                "ALGO": "Normal",
                "NELM": 300,
                "AMIX": 0.1,
                "BMIX": 0.01,
                "AMIX_MAG": 0.4,
                "BMIX_MAG": 0.01,
                "AMIN": 0.01,
            },
            {"ALGO": "All"},
        ],
        "diagonalisation": [{"ALGO": "Normal", "POTIM": 0.2}, {"ALGO": "All"}],
        "ionic": [{"IBRION": 1, "NELMIN": 8}, {"IBRION": 2, "POTIM": 0.2}],
        "symmetry": [{"SYMPREC": 1e-4}, {"ISYM": 0}],
        "other": [{}],
    }

    def __init__(self, config: SimulatorConfig) -> None:
        self.config = normalize_config(config)
        self._library = PseudopotentialLibrary(self.config, find_potcar)

    def get_executable(self, allocation: Allocation) -> str:
        return "vasp_std"

    def check_campaign(
        self, pool: Pool, symbols: Sequence[str], bulk_symbols: Sequence[str], allocation: Allocation
    ) -> dict[str, Any]:
        for slab in pool.slabs:
            compute_free_axis_mask(slab, slab.cell.complete().array)  # raises for an unsupported constraint
        # The Pulay stress would shrink the crystal. Its energy is a reference, so all jobs get its cutoff.
        bulk_enmax, _ = self._library.get_recommended_cutoff("ENCUT", bulk_symbols)
        min_encut = max(MIN_ENCUT_EV, round(PULAY_FACTOR * bulk_enmax))
        cutoffs = {"ENCUT": self._library.choose_cutoff("ENCUT", symbols, min_encut)}
        self.config = self.config.model_copy(update={"default_cutoffs": cutoffs})
        return self._library.check(symbols, build_base_tags(self.config, CLEAN_SLAB))

    def get_settings(self) -> Settings:
        return build_keyword_settings(
            partial(build_base_tags, self.config), ENERGY_NEUTRAL_TAGS, self._library
        )

    def build_input_files(self, launch: Launch) -> dict[str, str]:
        species = _list_species(launch.atoms)
        tags = _build_spin_tags(launch) | _build_hubbard_tags(self.config, species)
        tags |= build_base_tags(self.config, launch.kind) | launch.recovery_keywords
        tags["NSW"] = launch.max_steps
        if launch.writes_restart_files:
            tags["LWAVE"] = get_merged_parameters(self.config, launch.kind, EXCLUDED_TAGS).get("LWAVE", True)
        incar_tags = omit_keys(tags, KPOINT_KEYWORDS)
        files = {
            "INCAR": "".join(f"{tag} = {_format_value(value)}\n" for tag, value in incar_tags.items()),
            "POSCAR": _format_poscar(launch.atoms),
            "POTCAR": "".join(self._library[symbol].text.rstrip() + "\n" for symbol in species),
        }
        if "KSPACING" not in tags or "kpts" in tags:
            grid, is_gamma_centered = resolve_kpoints(
                tags, launch.atoms, launch.kind, self.config.kpoint_spacing
            )
            scheme = "Gamma" if is_gamma_centered else "Monkhorst-Pack"
            files["KPOINTS"] = f"catsieve\n0\n{scheme}\n{_format_value(grid)}\n0 0 0\n"
        return files

    def redact_input_files(self, files: dict[str, str]) -> dict[str, str]:
        """Replace the POTCAR in `files`, which is licensed, with its titles."""
        titles = filter(None, map(read_potcar_title, files["POTCAR"].split("End of Dataset")))
        return files | {"POTCAR": "".join(f"({title})\n" for title in titles)}

    def read_output(self, directory: Path, launch: Launch) -> ParsedOutput:
        output = read_run(directory / self.output_filename)
        atoms = None if output.atoms is None else _restore_launch_frame(output.atoms, launch)
        trajectory = _restore_launch_steps(output.trajectory, launch)
        # A molecule's total moment is fixed.
        return replace(output, atoms=atoms, trajectory=trajectory, magnetization=None)

    def find_settings_mismatch(self, output: ParsedOutput, launch: Launch) -> str | None:
        tags = build_base_tags(self.config, launch.kind)
        requested = parse_vasp_input_settings(self.build_input_files(launch), launch.atoms.cell.array)
        applied: dict[str, Any] = output.physics | {"force_tolerance": output.force_tolerance or np.inf}
        outcar_path = find_plain_or_compressed(output.path)
        outcar = read_output_text(outcar_path) if outcar_path else ""
        for settings in (requested, applied):  # OUTCARs round AEXX, and not all of them name vdW-DF.
            settings["functional"] = re.sub(
                r" \+ vdW-DF2?|[\d.]+ (?=exact)|, screened by \S+", "", settings["functional"]
            )
        # VASP 5 prints any meta-GGA as "T", so only its presence can be compared.
        if "METAGGA" in tags and bool(parse_fortran_value(tags["METAGGA"])) == bool(
            re.search(META_GGA_PATTERN, outcar)
        ):
            del requested["functional"]
        if tags.get("IVDW", 0) not in (0, 1, 10, 11, 12):  # Other methods have their own output formats.
            del requested["dispersion"]
        if "KSPACING" in tags and "kpts" not in tags:
            del requested["kpoints"]
        # VASP 6 echoes the INCAR, including the tags of patches that it was built without.
        applied["solvent"] &= "Ediel_sol" in outcar
        return compare_applied_settings(requested, applied, launch.kind)

    def has_frozen_f(self, symbol: str) -> bool:
        return self._library[symbol].has_frozen_f

    def has_dipole_layer(self) -> bool:
        return bool(build_base_tags(self.config, CLEAN_SLAB).get("LDIPOL")) and self.can_shift_slabs()

    def can_shift_slabs(self) -> bool:
        return "DIPOL" not in self.config.parameters

    def classify_failure(self, output: ParsedOutput, log_text: str) -> str:
        """Classify a crash by the last error after the last SCF iteration, as VASP survives many errors."""
        if output.cause in ("electronic", "ionic"):
            return output.cause
        from custodian.vasp.handlers import VaspErrorHandler  # slow to import

        log_tail = re.split(rf"{SCF_ITERATION_PATTERN}\d+ ", log_text)[-1]
        offset, failure_type = max(
            (log_tail.rfind(message), failure_type)
            for failure_type, error_names in CUSTODIAN_ERRORS.items()
            for error_name in error_names.split()
            for message in VaspErrorHandler.error_msgs.get(error_name, ())
        )
        return failure_type if offset >= 0 else "other"

    def has_unconverged_scf_streak(self, log_text: str, launch: Launch, step_count: int) -> bool:
        max_iterations = (build_base_tags(self.config, launch.kind) | launch.recovery_keywords)["NELM"]
        finished_steps = re.split(r"\n *\d+ F=", log_text)[:-1]
        pattern = f"{SCF_ITERATION_PATTERN}{max_iterations} "
        return sum(bool(re.search(pattern, step)) for step in finished_steps[-step_count:]) == step_count

    def get_restart_patterns(self, is_driven: bool) -> Sequence[str]:
        return ("WAVECAR",)  # By default, VASP reads it if it exists and fits.

    def get_scratch_patterns(self, kind: JobKind) -> list[str]:
        user_tags = get_merged_parameters(self.config, kind, EXCLUDED_TAGS)
        enabled_tags = {tag for tag, value in user_tags.items() if parse_fortran_value(value) is not False}
        return [name for name, tags in LARGE_FILES.items() if enabled_tags.isdisjoint(tags)]


def _list_species(atoms: Atoms) -> list[str]:
    return list(dict.fromkeys(atoms.get_chemical_symbols()))


def _get_poscar_order(atoms: Atoms) -> np.ndarray:
    """Return the index in `atoms` of each atom of the POSCAR."""
    return np.argsort(list(map(_list_species(atoms).index, atoms.symbols)), kind="stable")


def _get_handedness(atoms: Atoms) -> float:
    """Return -1 for a left-handed cell, which VASP rejects. The negated vectors span the same lattice."""
    return float(np.sign(np.linalg.det(atoms.cell.array)))


def _build_spin_tags(launch: Launch) -> Keywords:
    moments = launch.atoms.get_initial_magnetic_moments()[_get_poscar_order(launch.atoms)]
    if not moments.any():
        return {"ISPIN": 1}
    run_lengths = [f"{len(list(group))}*{moment:g}" for moment, group in groupby(moments.round(3) + 0.0)]
    tags = {"ISPIN": 2, "MAGMOM": run_lengths, "LORBIT": 11}  # LORBIT prints each atom's moment.
    if launch.kind.system is System.MOLECULE:
        tags["NUPDOWN"] = round(abs(moments.sum()))
    return tags


def _build_hubbard_tags(config: SimulatorConfig, species: list[str]) -> Keywords:
    corrections = [get_hubbard_correction(config, symbol) for symbol in species]
    if not any(corrections):
        return {}
    angular_momenta = ["spdf".index(correction.shell[1]) if correction else -1 for correction in corrections]
    return {
        "LDAU": True,
        "LDAUTYPE": 2,
        "LDAUL": angular_momenta,
        "LDAUU": [correction.u if correction else 0 for correction in corrections],
        "LDAUJ": [0] * len(species),
        "LMAXMIX": max(2 * max(angular_momenta), 2),
    }


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return ".TRUE." if value else ".FALSE."
    return " ".join(map(_format_value, value)) if isinstance(value, list | tuple) else str(value)


def _format_poscar(atoms: Atoms) -> str:
    def format_vector(vector: np.ndarray) -> str:
        return " ".join(f"{component:20.14f}" for component in vector)

    cell = atoms.cell.array * _get_handedness(atoms)
    species = _list_species(atoms)
    scaled_positions = atoms.positions @ np.linalg.inv(cell)
    is_free = compute_free_axis_mask(atoms, cell)
    lines = [" ".join(species), "1.0", *map(format_vector, cell), " ".join(species)]
    lines += [
        _format_value([atoms.symbols.count(symbol) for symbol in species]),
        "Selective dynamics",
        "Direct",
    ]
    for index in _get_poscar_order(atoms):
        flags = " ".join("T" if is_axis_free else "F" for is_axis_free in is_free[index])
        lines.append(f"{format_vector(scaled_positions[index])} {flags}")
    return "\n".join(lines) + "\n"


def _restore_launch_steps(steps: Sequence[Step], launch: Launch) -> list[Step]:
    """Undo VASP's sorting by element in `steps`, and put the first on the launch's side of the cell."""
    if not steps:
        return []
    order = np.argsort(_get_poscar_order(launch.atoms))
    offsets = steps[0].positions[order] - launch.atoms.positions
    translations = find_mic(offsets, launch.atoms.cell)[0] - offsets
    return [
        step._replace(positions=step.positions[order] + translations, forces=step.forces[order])
        for step in steps
    ]


def _restore_launch_frame(parsed_atoms: Atoms, launch: Launch) -> Atoms:
    """Undo VASP's sorting by element and its wrapping into the cell."""
    start = launch.atoms
    parsed_atoms.set_constraint()
    atoms = parsed_atoms[np.argsort(_get_poscar_order(start))]
    atoms.cell = atoms.cell.array * _get_handedness(start)
    start_positions = start.get_scaled_positions(wrap=False) @ atoms.cell.array
    atoms.positions = start_positions + find_mic(atoms.positions - start_positions, atoms.cell)[0]
    is_adsorbate = get_adsorbate_mask(start)
    if launch.kind.has_adsorbate and is_adsorbate.any():  # It may have moved by over half a cell.
        atoms.positions[is_adsorbate] = unwrap_molecule(atoms.positions[is_adsorbate], atoms.cell.array)
    return atoms
