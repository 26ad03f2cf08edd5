"""The pw.x backend: writing its input file, reading its output and classifying its failures."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import CLEAN_SLAB, JobKind, System
from catsieve.core.jobs import Allocation
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft.applied_settings import compare_applied_settings
from catsieve.simulators.dft.backend import ControlFile, DftBackend, Keywords, Launch, StepChannel
from catsieve.simulators.dft.constraint_masks import compute_free_axis_mask
from catsieve.simulators.dft.keywords import KPOINT_KEYWORDS, build_keyword_settings, resolve_kpoints
from catsieve.simulators.elements import get_hubbard_correction
from catsieve.simulators.espresso.channel import open_socket_channel
from catsieve.simulators.espresso.keywords import (
    ENERGY_NEUTRAL_KEYWORDS,
    EXCLUDED_KEYWORDS,
    NAMELIST_BY_KEYWORD,
    build_base_keywords,
    build_driven_keywords,
    choose_cutoffs,
    needs_own_optimizer,
    normalize_config,
)
from catsieve.simulators.espresso.upf import find_upf, read_valence_electron_count
from catsieve.simulators.outputs.input_settings import parse_pw_input_settings
from catsieve.simulators.outputs.parsed_output import ParsedOutput
from catsieve.simulators.outputs.reading import read_run
from catsieve.simulators.pseudopotentials import Pseudopotential, PseudopotentialLibrary
from catsieve.simulators.settings import Settings, get_merged_parameters, omit_keys

if TYPE_CHECKING:
    from catsieve.structures.pool import Pool

INPUT_FILENAME = "pw.in"
FILE_PREFIX = "pwscf"
SCRATCH_DIRECTORY = "scratch"
DIPOLE_LAYER_THICKNESS_ANGSTROM = 1.0
# pw.x has one initial moment per species, so atoms below this moment, in μB, form a species such as "Ni1".
SPIN_DOWN_THRESHOLD = -0.2
SPIN_DOWN_SUFFIX = "1"
# By failure type, the routines that report it.
FAILURE_PATTERNS = {
    "diagonalisation": r"routine (\w*diaghg|c_bands|\w*egterg)",
    "electronic": r"routine (mix_rho|broyden|electrons|efermig)",
    "ionic": r"routine (bfgs|\w*scale_h|n_plane_waves)",
    "symmetry": r"routine (checkallsym|sym_rho\w*|set_sym_bl|d_matrix)",
}


class EspressoBackend(DftBackend):
    """The `DftBackend` for Quantum ESPRESSO's pw.x."""

    arguments = f"-in {INPUT_FILENAME}"
    log_filename = "pw.out"
    output_filename = "pw.out"
    retained_filenames = ("CRASH",)
    banner_pattern = (
        r"(?:Number of MPI processes:|\(MPI\), running on) +(\d+)|Serial (?:multi-threaded )?version"
    )
    abort_request = ControlFile(f"{FILE_PREFIX}.EXIT")  # max_seconds does not count the startup time.
    recovery_steps = {
        "electronic": [
            {"mixing_beta": 0.15, "mixing_mode": "local-TF", "electron_maxstep": 300},
            {"mixing_beta": 0.05, "mixing_ndim": 16, "electron_maxstep": 500},
        ],
        "diagonalisation": [{"diagonalization": "cg"}],
        "ionic": [{"upscale": 1000}, {"trust_radius_ini": 0.2, "trust_radius_max": 0.4}],
        "symmetry": [{"nosym": True}],
        # With `ion_dynamics`, pw.x runs its own optimizer, and needs no socket.
        "channel": [{"ion_dynamics": "bfgs"}],
        "other": [{"ion_dynamics": "bfgs"}],
    }

    def __init__(self, config: SimulatorConfig) -> None:
        self.config = normalize_config(config)
        self._library = PseudopotentialLibrary(self.config, find_upf)

    def get_executable(self, allocation: Allocation) -> str:
        return "pw.x"

    def check_campaign(
        self, pool: Pool, symbols: Sequence[str], bulk_symbols: Sequence[str], allocation: Allocation
    ) -> dict[str, Any]:
        for slab in pool.slabs:
            compute_free_axis_mask(slab, np.eye(3))  # raises for an unsupported constraint
        cutoffs = choose_cutoffs(self.config, self._library, symbols)
        self.config = self.config.model_copy(update={"default_cutoffs": cutoffs})
        return self._library.check(symbols, build_base_keywords(self.config, CLEAN_SLAB))

    def get_settings(self) -> Settings:
        build_keywords = partial(build_base_keywords, self.config)
        return build_keyword_settings(build_keywords, ENERGY_NEUTRAL_KEYWORDS, self._library)

    def build_input_files(self, launch: Launch) -> dict[str, str]:
        is_molecule = launch.kind.system is System.MOLECULE
        labels = _assign_species_labels(launch)
        species = {str(label): self._library[_get_symbol(label)] for label in dict.fromkeys(labels)}
        keywords = self._build_launch_keywords(launch, labels, species)
        hubbard_lines = [
            f"U {label}-{correction.shell} {correction.u}"
            for label in species
            if (correction := get_hubbard_correction(self.config, _get_symbol(label)))
        ]
        grid, is_gamma_centered = resolve_kpoints(
            keywords, launch.atoms, launch.kind, self.config.kpoint_spacing
        )

        lines = _format_namelists(omit_keys(keywords, KPOINT_KEYWORDS)) + _format_species_card(species)
        # pw.x has no forces for ortho-atomic projectors with real wavefunctions.
        lines += _format_kpoints_card(grid, is_gamma_centered, allow_real=is_molecule and not hubbard_lines)
        # pw.x would return no force on a fixed atom.
        lines += _format_geometry_cards(launch.atoms, labels, apply_constraints=not launch.is_driven)
        if hubbard_lines:
            lines += ["HUBBARD ortho-atomic", *hubbard_lines]
        return {INPUT_FILENAME: "\n".join(lines) + "\n"}

    def read_output(self, directory: Path, launch: Launch) -> ParsedOutput:
        output = read_run(directory / self.output_filename)
        return replace(output, magnetization=None)  # A molecule's total moment is fixed.

    def find_settings_mismatch(self, output: ParsedOutput, launch: Launch) -> str | None:
        keywords = build_base_keywords(self.config, launch.kind)
        requested = parse_pw_input_settings(self.build_input_files(launch)[INPUT_FILENAME])
        functional_names = f"{requested['functional']}{output.physics.get('functional')}"
        # UPF files list the parts of a functional in many different ways.
        if "input_dft" not in keywords and not functional_names.isalnum():
            del requested["functional"]
        if any(keywords.get(switch) for switch in ("xdm", "ts_vdw", "mbd_vdw")):  # older forms of vdw_corr
            del requested["dispersion"]
        del requested["solvent"]  # The solvent plug-in has its own input file.
        applied = output.physics | {"force_tolerance": output.force_tolerance}
        mismatch = compare_applied_settings(requested, applied, launch.kind)
        if mismatch and mismatch.startswith("hubbard"):
            return f"{mismatch} (U needs pw.x 7.1 or later, as earlier versions ignore the HUBBARD card)"
        return mismatch

    def has_frozen_f(self, symbol: str) -> bool:
        return self._library[symbol].has_frozen_f

    def has_dipole_layer(self) -> bool:
        return bool(build_base_keywords(self.config, CLEAN_SLAB).get("dipfield")) and self.can_shift_slabs()

    def can_shift_slabs(self) -> bool:
        return "emaxpos" not in self.config.parameters

    def can_drive(self, launch: Launch) -> bool:
        user_keywords = get_merged_parameters(self.config, launch.kind, EXCLUDED_KEYWORDS)
        return not needs_own_optimizer(user_keywords | launch.recovery_keywords)

    def open_channel(self, directory: Path, launch: Launch) -> AbstractContextManager[StepChannel]:
        return open_socket_channel(directory / self.output_filename, launch.atoms)

    def get_calculator_keywords(self, launch: Launch) -> Keywords:
        return build_base_keywords(self.config, launch.kind)

    def classify_failure(self, output: ParsedOutput, log_text: str) -> str:
        # A driven pw.x cannot reach the socket from another node or a container, or was built to ignore it.
        if "Error opening UNIX socket" in log_text or output.converged:
            return "channel"
        for failure_type, pattern in FAILURE_PATTERNS.items():
            if re.search(pattern, output.reason or ""):
                return failure_type
        return super().classify_failure(output, log_text)

    def get_restart_patterns(self, is_driven: bool) -> Sequence[str]:
        """Return none for pw.x's own optimizer, which starts at a geometry where they save no iteration."""
        return (SCRATCH_DIRECTORY,) if is_driven else ()

    def get_scratch_patterns(self, kind: JobKind) -> list[str]:
        user_keywords = get_merged_parameters(self.config, kind, EXCLUDED_KEYWORDS)
        is_requested = (
            user_keywords.get("wf_collect") or str(user_keywords.get("disk_io", "none")).lower() != "none"
        )
        return [] if is_requested else [SCRATCH_DIRECTORY]

    def _build_launch_keywords(
        self, launch: Launch, labels: np.ndarray, species: Mapping[str, Pseudopotential]
    ) -> Keywords:
        atoms = launch.atoms
        keywords = build_base_keywords(self.config, launch.kind) | launch.recovery_keywords
        keywords |= {
            "nstep": launch.max_steps,
            "prefix": FILE_PREFIX,
            "outdir": SCRATCH_DIRECTORY,
            "pseudo_dir": str(self._library.directory),
            "ibrav": 0,
            "nat": len(atoms),
            "ntyp": len(species),
        }
        keywords |= _build_spin_keywords(launch, labels, species)
        has_fixed_occupations = str(keywords["occupations"]).lower() == "fixed"
        if has_fixed_occupations and keywords.get("nspin") == 2 and "tot_magnetization" not in keywords:
            raise InputError(
                'simulator.parameters.occupations = "fixed" cannot find the moment of a spin-polarized cell: '
                'remove it, or set simulator.spin = "off"'
            )
        is_clean_slab = launch.kind.system is System.SLAB and not launch.kind.has_adsorbate
        if is_clean_slab and not compute_free_axis_mask(atoms, np.eye(3)).any():
            keywords["calculation"] = "scf"  # With no free atom, the optimizer never reports convergence.
        if launch.is_driven:
            keywords |= build_driven_keywords(self.config, keywords["conv_thr"])
            if launch.reads_restart_files:  # pw.x starts from scratch if they are missing
                keywords |= {"startingpot": "file", "startingwfc": "file"}
            if launch.writes_restart_files:
                keywords["disk_io"] = "low"
        if launch.max_seconds is not None:
            keywords["max_seconds"] = round(launch.max_seconds, 1)
        if keywords.get("dipfield") and "emaxpos" not in keywords:
            keywords.setdefault("eopreg", round(DIPOLE_LAYER_THICKNESS_ANGSTROM / atoms.cell[2, 2], 6))
            keywords["emaxpos"] = round(1 - keywords["eopreg"] / 2, 6)
        return keywords


def _assign_species_labels(launch: Launch) -> np.ndarray:
    """Return the species label of each atom. A molecule's total moment is fixed, so it needs no suffix."""
    moments = launch.atoms.get_initial_magnetic_moments()
    is_spin_down = (moments < SPIN_DOWN_THRESHOLD) & (launch.kind.system is not System.MOLECULE)
    return np.char.add(launch.atoms.get_chemical_symbols(), np.where(is_spin_down, SPIN_DOWN_SUFFIX, ""))


def _get_symbol(label: str) -> str:
    return label.removesuffix(SPIN_DOWN_SUFFIX)


def _build_spin_keywords(
    launch: Launch, labels: np.ndarray, species: Mapping[str, Pseudopotential]
) -> Keywords:
    moments = launch.atoms.get_initial_magnetic_moments()
    if not moments.any():
        return {}
    keywords: Keywords = {"nspin": 2}
    if launch.kind.system is System.MOLECULE:
        return keywords | {"tot_magnetization": round(abs(moments.sum()))}
    for number, (label, upf) in enumerate(species.items(), 1):
        # A fraction of the valence electrons. Newer versions read a value of 1 or more as a moment.
        fraction = np.clip(
            moments[labels == label].mean() / read_valence_electron_count(upf.text), -0.99, 0.99
        )
        keywords[f"starting_magnetization({number})"] = float(f"{fraction:.4g}")
    return keywords


def _format_namelists(keywords: Keywords) -> list[str]:
    assignments: dict[str, list[str]] = {"control": [], "system": [], "electrons": [], "ions": []}
    is_variable_cell = "vc" in keywords["calculation"].lower()
    if is_variable_cell:
        assignments["cell"] = []
    for key, value in keywords.items():
        namelist, _, name = key.rpartition(".")
        namelist = namelist or NAMELIST_BY_KEYWORD[name.partition("(")[0]]
        if namelist != "cell" or is_variable_cell:
            assignments.setdefault(namelist, []).append(f"  {name} = {_format_fortran_value(value)}")
    return [line for namelist, body in assignments.items() for line in (f"&{namelist.upper()}", *body, "/")]


def _format_fortran_value(value: Any) -> str:
    if isinstance(value, bool):
        return ".true." if value else ".false."
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


def _format_species_card(species: Mapping[str, Pseudopotential]) -> list[str]:
    lines = ["ATOMIC_SPECIES"]
    for label, upf in species.items():
        needs_quotes = set(upf.path.name) & set(" ,'\"")
        filename = _format_fortran_value(upf.path.name) if needs_quotes else upf.path.name
        lines.append(f"{label} {atomic_masses[atomic_numbers[_get_symbol(label)]]:.4f} {filename}")
    return lines


def _format_kpoints_card(grid: list[int], is_gamma_centered: bool, allow_real: bool) -> list[str]:
    if allow_real and grid == [1, 1, 1]:
        return ["K_POINTS gamma"]  # real wavefunctions, at half the cost
    shifts = [int(not is_gamma_centered and count % 2 == 0) for count in grid]
    return ["K_POINTS automatic", " ".join(map(str, grid + shifts))]


def _format_geometry_cards(atoms: Atoms, labels: np.ndarray, apply_constraints: bool) -> list[str]:
    def format_vector(vector: np.ndarray) -> str:
        return " ".join(f"{component:15.10f}" for component in vector)

    lines = ["CELL_PARAMETERS angstrom", *map(format_vector, atoms.cell.array), "ATOMIC_POSITIONS angstrom"]
    is_free = compute_free_axis_mask(atoms, np.eye(3)) | (not apply_constraints)
    for label, position, flags in zip(labels, atoms.positions, is_free.astype(int), strict=True):
        lines.append(f"{label:3} {format_vector(position)}  {' '.join(map(str, flags))}")
    return lines
