"""The GPAW backend: writing the script and input of a job, and reading the state that the script reports."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ase import Atoms
from ase.io.jsonio import encode

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import CLEAN_SLAB, JobKind, System
from catsieve.core.jobs import Allocation, Step
from catsieve.core.records import read_record
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft.applied_settings import compare_applied_settings
from catsieve.simulators.dft.backend import ControlFile, DftBackend, Keywords, Launch, StepChannel
from catsieve.simulators.gpaw import installation
from catsieve.simulators.gpaw.channel import REQUEST_FILENAME, FileChannel
from catsieve.simulators.gpaw.keywords import (
    ENERGY_NEUTRAL_KEYWORDS,
    build_base_keywords,
    build_dispersion_keywords,
    build_job_keywords,
    get_requested_settings,
    normalize_config,
)
from catsieve.simulators.outputs.parsed_output import ParsedOutput, RunFailure, make_parsed_output
from catsieve.simulators.pseudopotentials import describe_fingerprint_mismatch
from catsieve.simulators.relaxation import ESTIMATE_ENERGY_TOLERANCE_EV, get_force_tolerance
from catsieve.simulators.settings import KIND_BY_SECTION, Settings, flatten_settings, omit_keys

if TYPE_CHECKING:
    from catsieve.structures.pool import Pool

OPTIMIZER_FILENAME = "optimiser.py"
# The source files that are copied into each job directory, by their name there.
SCRIPT_PATHS = {
    "relax.py": Path(__file__).with_name("relax.py"),
    OPTIMIZER_FILENAME: Path(__file__).parents[2] / "potentials" / "optimizer.py",
}
RESTART_FILENAMES = ("restart.gpw", "restart.json")  # as in relax.py
FAILURE_REASONS = {
    "electronic": "the SCF did not converge, with gentler mixing either: try a higher maxiter",
    "error": "the energy or a force is not a number",
}


class GpawBackend(DftBackend):
    """The `DftBackend` for GPAW, which runs relax.py."""

    arguments = "relax.py"
    log_filename = "stdout.txt"
    output_filename = "state.json"
    retained_filenames = ("gpaw.txt", REQUEST_FILENAME)
    banner_pattern = r"GPAW \S+ on (\d+) ranks"
    stop_request = ControlFile("STOP")
    recovery_steps = {
        "electronic": [
            {"mixer": {"beta": 0.03, "nmaxold": 8, "weight": 100}},
            {"mixer": {"beta": 0.01, "nmaxold": 5, "weight": 100, "method": "separate"}},
        ],
        "other": [{}],
    }

    def __init__(self, config: SimulatorConfig) -> None:
        self.config = normalize_config(config)
        self._setup_fingerprints: dict[str, str] = {}

    def get_executable(self, allocation: Allocation) -> str:
        return shlex.quote(sys.executable) + (" -m gpaw python" if allocation.ranks > 1 else "")

    def check_campaign(
        self, pool: Pool, symbols: Sequence[str], bulk_symbols: Sequence[str], allocation: Allocation
    ) -> dict[str, Any]:
        version = installation.get_gpaw_version()
        installation.check_keywords(self.config)
        installation.check_dispersion(self.config)
        if allocation.ranks > 1 and not self.config.command:
            installation.check_mpi()
        self._setup_fingerprints |= installation.compute_setup_fingerprints(self.config, symbols)
        keywords = {kind.name: build_base_keywords(self.config, kind) for kind in KIND_BY_SECTION.values()}
        if len(pool):
            keywords[CLEAN_SLAB.name] = build_job_keywords(self.config, CLEAN_SLAB, pool.build_clean_slab(0))
        return {"version": version, "keywords": keywords, "setups": self._setup_fingerprints}

    def get_settings(self) -> Settings:
        sections = {
            section: omit_keys(build_base_keywords(self.config, kind), ENERGY_NEUTRAL_KEYWORDS | {"setups"})
            for section, kind in KIND_BY_SECTION.items()
        }
        sections["parameters"]["setups"] = self._setup_fingerprints
        return flatten_settings(sections)

    def build_input_files(self, launch: Launch) -> dict[str, str]:
        atoms = launch.atoms.copy()
        atoms.info.clear()
        if launch.kind.system is System.SLAB:
            atoms.pbc = [True, True, not self.has_dipole_layer()]
        keywords = build_job_keywords(self.config, launch.kind, atoms) | launch.recovery_keywords
        script_input = {
            "keywords": keywords | {"txt": keywords.get("txt") or "gpaw.txt"},
            "dispersion": build_dispersion_keywords(self.config),
            "setup_paths": installation.get_setup_paths(self.config),
            "fmax": get_force_tolerance(self.config, launch.kind),
            "driven": launch.is_driven,
            "steps": launch.max_steps - 1,  # after the first force call
            "energy_tolerance": ESTIMATE_ENERGY_TOLERANCE_EV if launch.max_steps == 1 else None,
            "read_restart": launch.reads_restart_files,
            "write_restart": launch.writes_restart_files,
            "relax_cell": launch.kind.system is System.CRYSTAL,
            "atoms": atoms,
        }
        json_members = ",\n".join(f' "{key}": {encode(value)}' for key, value in script_input.items())
        scripts = {name: path.read_text(encoding="utf-8") for name, path in SCRIPT_PATHS.items()}
        return {"input.json": f"{{\n{json_members}\n}}\n", **scripts}

    def redact_input_files(self, files: dict[str, str]) -> dict[str, str]:
        """Omit the optimizer's source from `files`."""
        return omit_keys(files, {OPTIMIZER_FILENAME})

    def read_output(self, directory: Path, launch: Launch) -> ParsedOutput:
        state = read_record(directory / self.output_filename) or {"cause": "killed", "steps": 0}
        fields = {"code": "gpaw", "version": state.get("version"), "steps": state["steps"]}
        if state["steps"]:
            self._check_setups(state["setups"])
            steps = [Step(*step_fields) for step_fields in state["trajectory"]]
            fields |= {
                "atoms": Atoms(
                    launch.atoms.numbers, steps[-1].positions, cell=state["cell"], magmoms=state["moments"]
                ),
                "trajectory": () if launch.kind.system is System.CRYSTAL else steps,
                "force": state["force"],
                "magnetization": state["moment"],
                "physics": state.get("applied", {}),
            }
        cause = state["cause"]
        failure = (
            None if cause is None else RunFailure(cause, FAILURE_REASONS.get(cause, "it has not converged"))
        )
        return make_parsed_output(directory, failure, state.get("energy"), **fields)

    def find_settings_mismatch(self, output: ParsedOutput, launch: Launch) -> str | None:
        keywords = build_job_keywords(self.config, launch.kind, launch.atoms)
        requested = get_requested_settings(keywords, launch.atoms)
        return compare_applied_settings(requested, output.physics, launch.kind)

    def has_frozen_f(self, symbol: str) -> bool:
        return installation.setup_has_frozen_f(self.config, symbol)

    def has_dipole_layer(self) -> bool:
        return bool(build_base_keywords(self.config, CLEAN_SLAB).get("poissonsolver", {}).get("dipolelayer"))

    def can_drive(self, launch: Launch) -> bool:
        """Return False if GPAW uses the point group, which a potential's rounding errors would break."""
        symmetry = build_base_keywords(self.config, launch.kind)["symmetry"]
        return symmetry == "off" or (isinstance(symmetry, dict) and not symmetry.get("point_group", True))

    def open_channel(self, directory: Path, launch: Launch) -> AbstractContextManager[StepChannel]:
        return nullcontext(FileChannel(directory, partial(self.read_output, directory, launch)))

    def get_calculator_keywords(self, launch: Launch) -> Keywords:
        keywords = build_job_keywords(self.config, launch.kind, launch.atoms)
        return keywords | {"dispersion": self.config.dispersion or "none"}

    def get_restart_patterns(self, is_driven: bool) -> Sequence[str]:
        return RESTART_FILENAMES

    def get_scratch_patterns(self, kind: JobKind) -> list[str]:
        return [*RESTART_FILENAMES, REQUEST_FILENAME]

    def _check_setups(self, used_fingerprints: dict[str, str]) -> None:
        """Raise InputError if the job used other setups than those in `config.fingerprints`."""
        for symbol in used_fingerprints.keys() & self.config.fingerprints.keys():
            actual = installation.hash_setup_fingerprint(used_fingerprints[symbol])
            expected = self.config.fingerprints[symbol].split()[-1]
            if actual != expected:
                raise InputError(describe_fingerprint_mismatch(symbol, actual, expected))
