"""Runs GPAW on the structure in input.json, serially or under MPI, and reports each step in state.json.

It either relaxes the structure itself, or calculates each geometry that catsieve puts in request.json.
This file and optimiser.py are copied into each job directory, so that any Python with GPAW can run it.
"""

import json
import os
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import gpaw
from gpaw.convergence_criteria import Criterion
from gpaw.mpi import broadcast, broadcast_float, world  # before ASE, which then writes from one rank only

# isort: split
import numpy as np
from ase import Atoms
from ase.calculators.mixing import SumCalculator
from ase.io.jsonio import encode, object_hook
from ase.units import Bohr, Ha

sys.path.insert(0, str(Path(__file__).parent))  # `gpaw python` omits the script's directory.
from optimiser import make_optimizer  # type: ignore[import-not-found]

MAX_RELATIVE_FORCE_ERROR = 0.25  # of the largest force. This error barely slows the optimizer.
FORCE_ERROR_PER_ELECTRON = 12.0  # eV/Å for each electron of density residual, times √(atom count)
MAX_USEFUL_FORCE_ERROR = 1.0  # eV/Å. With a larger error, the forces are not computed.
ENERGY_HISTORY_LENGTH = 3  # the SCF iterations over which a rough energy must be steady

REQUEST_PATH = Path("request.json")
POLL_SECONDS = 0.05
MAX_POLL_COUNT = 72_000  # An hour without a request means that catsieve's runner has died.
RESTART_PATH = Path("restart.gpw")
RESTART_KEYWORDS_PATH = Path("restart.json")  # written last, so it also marks a complete RESTART_PATH


class LargeForce(Criterion):
    """Ends an SCF once a force is certain to exceed `fmax`, so never in the last step of a relaxation."""

    name = tablename = "rough"
    description = "Or a [rough] force that is large against its error"
    override_others = True
    # These are set after construction, because GPAW prints a criterion's arguments.
    atoms: Atoms
    fmax: float
    dispersion: Any
    energy_tolerance = np.inf  # eV

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Prepare for the next SCF cycle."""
        self.energies: list[float] = []
        self.forces: np.ndarray | None = None
        self.force_error = 0.0  # eV/Å; nonzero only if this criterion ended the SCF

    def __call__(self, context: Any) -> tuple[bool, str]:
        self.energies.append(broadcast_float(context.ham.e_total_extrapolated * Ha, world))
        density_residual = np.inf if context.dens.error is None else context.dens.error
        error = FORCE_ERROR_PER_ELECTRON * broadcast_float(density_residual, world) / len(self.atoms) ** 0.5
        if self.forces is None and error > MAX_USEFUL_FORCE_ERROR:
            return False, ""
        # From now on, compute the forces in every iteration, because GPAW caches the last ones.
        previous_forces = self.forces
        self.forces = context.calculate_forces() * Ha / Bohr
        if previous_forces is None:
            error = np.inf
        else:
            error = max(error, np.linalg.norm(self.forces - previous_forces, axis=1).max())
        max_force = broadcast_float(self.compute_max_force(self.forces), world)
        error = broadcast_float(error, world)
        is_accurate_enough = error < min(MAX_RELATIVE_FORCE_ERROR * max_force, (max_force - self.fmax) / 2)
        is_accurate_enough &= np.ptp(self.energies[-ENERGY_HISTORY_LENGTH:]) < self.energy_tolerance
        self.force_error = error if is_accurate_enough else 0.0
        return bool(self.force_error), f"{max_force:.2f}"

    def compute_max_force(self, forces: np.ndarray) -> float:
        """Return the largest of the DFT `forces` (atoms, 3) after dispersion and constraints, in eV/Å."""
        forces = forces + (self.dispersion.get_forces(self.atoms) if self.dispersion else 0)
        for constraint in self.atoms.constraints:
            constraint.adjust_forces(self.atoms, forces)
        return float(np.linalg.norm(forces, axis=1).max())


def update_state(state: dict[str, Any], **updates: Any) -> None:
    """Apply `updates` to `state`, and replace state.json atomically."""
    state.update(updates)
    if world.rank == 0:
        temporary_path = Path("state.json.new")
        temporary_path.write_text(encode(state))
        temporary_path.replace("state.json")


def get_applied_settings(calculator: Any) -> dict[str, Any]:
    """Return the settings that `calculator` has applied, in eV, as far as its GPAW version exposes them."""
    applied: dict[str, Any] = {"spin": calculator.get_number_of_spins() == 2}
    points = calculator.get_bz_k_points().round(6)
    sizes = [len(np.unique(coordinates)) for coordinates in points.T]
    is_shifted = not (points == 0).all(axis=1).any()
    applied["kpoints"] = "x".join(map(str, sizes)) + " shifted" * is_shifted
    with suppress(AttributeError):
        applied["functional"] = calculator.get_xc_functional()
    with suppress(AttributeError, TypeError):  # Only plane waves have a cutoff.
        applied["cutoff"] = float(calculator.wfs.ecut * Ha) or None
    with suppress(AttributeError):
        for setup in calculator.setups:
            applied[f"hubbard.{setup.symbol}"] = (
                float(sum(setup.hubbard_u.U) * Ha) if setup.hubbard_u else 0.0
            )
    with suppress(AttributeError, KeyError):
        occupations = calculator.wfs.occupations.todict()
        applied["smearing_width"] = float(occupations["width"])
        name = occupations["name"].replace("_", "-")
        if name == "methfessel-paxton":
            name = f"{name} {occupations['order']}" if occupations["order"] else "gaussian"
        applied["smearing"] = name
    with suppress(AttributeError):
        is_legacy = not hasattr(calculator, "dft")
        solver = calculator.hamiltonian.poisson if is_legacy else calculator.dft.pot_calc.poisson_solver
        applied["dipole"] = "dipole" in f"{solver} {calculator.parameters.poissonsolver}".lower()
    return applied


class Calculation:
    """GPAW on the `job` from input.json. It reports each force call in `state`."""

    def __init__(self, job: dict[str, Any], state: dict[str, Any]) -> None:
        self.job = job
        self.state = state
        self.atoms = job["atoms"]
        dispersion = None
        if job["dispersion"]:
            from dftd3.ase import DFTD3

            dispersion = DFTD3(**job["dispersion"])
        self.criterion = LargeForce()
        self.criterion.atoms = self.atoms
        self.criterion.fmax = job["fmax"]
        self.criterion.dispersion = dispersion
        self.keywords_text = encode(job["keywords"])
        self.calculator = self.read_restart_file() if self.can_restart() else self.build_calculator()
        self.atoms.calc = SumCalculator([self.calculator, dispersion]) if dispersion else self.calculator

    def build_calculator(self) -> Any:
        """Return a calculator that starts from scratch."""
        keywords = self.job["keywords"]
        if not self.job["relax_cell"]:
            keywords["convergence"]["custom"] = [self.criterion]
        return gpaw.GPAW(**keywords)

    def can_restart(self) -> bool:
        """Return whether there is a restart file with this job's keywords. GPAW takes them from that file."""
        has_file = self.job["read_restart"] and RESTART_KEYWORDS_PATH.exists() and RESTART_PATH.exists()
        is_usable = has_file and RESTART_KEYWORDS_PATH.read_text() == self.keywords_text
        return world.sum_scalar(int(is_usable)) == world.size

    def read_restart_file(self) -> Any:
        """Return a calculator with the wavefunctions of the paused job."""
        keywords = self.job["keywords"]
        calculator: Any = gpaw.GPAW(str(RESTART_PATH), txt=keywords["txt"], parallel=keywords.get("parallel"))
        if hasattr(calculator, "dft"):
            calculator.dft.scf_loop.convergence[self.criterion.name] = self.criterion
        else:  # The legacy calculator moves the wavefunctions with the atoms only once it has loaded them.
            calculator.set_positions(calculator.atoms)
            calculator.scf.criteria[self.criterion.name] = self.criterion
        if self.atoms.has(
            "initial_magmoms"
        ):  # With other moments, the legacy calculator starts from scratch.
            self.atoms.set_initial_magnetic_moments(calculator.atoms.get_initial_magnetic_moments())
        return calculator

    def write_restart_file(self) -> None:
        """Save the wavefunctions for the job's continuation."""
        self.calculator.write(str(RESTART_PATH), mode="all")
        if world.rank == 0:
            RESTART_KEYWORDS_PATH.write_text(self.keywords_text)

    def report_step(self, forces: np.ndarray) -> None:
        """Add the last force call to state.json. `forces` are those that the optimizer minimizes."""
        atoms = self.atoms
        is_polarized = atoms.has("initial_magmoms")
        step = [
            atoms.get_positions(),
            float(atoms.get_potential_energy(apply_constraint=False)),  # at zero smearing
            atoms.get_forces(apply_constraint=False),
            bool(self.criterion.force_error),
        ]
        update_state(
            self.state,
            steps=self.state["steps"] + 1,
            trajectory=[*self.state["trajectory"], step],
            energy=float(atoms.get_potential_energy()),
            force=float(np.linalg.norm(forces, axis=1).max()),
            cell=atoms.cell.array,
            moments=self.calculator.get_property("magmoms", atoms) if is_polarized else None,
            moment=float(self.calculator.get_property("magmom", atoms)) if is_polarized else None,
            setups={setup.symbol: setup.fingerprint for setup in self.calculator.setups},
            applied=get_applied_settings(self.calculator),
        )

    def run_relaxation(self) -> str | None:
        """Relax the structure. Return None if it converged, or else the cause for state.json."""
        job = self.job
        self.criterion.energy_tolerance = job["energy_tolerance"] or np.inf
        output_files = {"logfile": "relax.log", "trajectory": "relax.traj"}
        with make_optimizer(self.atoms, job["relax_cell"], **output_files) as optimizer:
            for is_converged in optimizer.irun(job["fmax"], steps=job["steps"]):
                self.report_step(optimizer.atoms.get_forces())
                if not np.isfinite([self.state["energy"], self.state["force"]]).all():
                    return "error"
                if is_converged:
                    return "electronic" if self.criterion.force_error else None
                optimizer.noise = self.criterion.force_error / 5  # the error of a typical component
                self.criterion.reset()
                if world.sum_scalar(int(Path("STOP").exists())):  # All ranks must agree.
                    return "stopped"
        if job["write_restart"]:
            self.write_restart_file()
        return "ionic"

    def serve_requests(self) -> str:
        """Calculate each requested geometry until a request has none. Return the cause "stopped"."""
        while "positions" in (request := receive_request()):
            self.atoms.positions = request["positions"]
            self.criterion.reset()
            self.criterion.energy_tolerance = request["energy_tolerance"]
            self.report_step(self.atoms.get_forces())
            if world.rank == 0:
                REQUEST_PATH.unlink()
        if request.get("write_restart_files"):
            self.write_restart_file()
        return "stopped"


def read_json(path: Path) -> dict[str, Any]:
    """Return the record in `path`, which may hold arrays and atoms."""
    return json.loads(path.read_text(encoding="utf-8"), object_hook=object_hook)


def wait_for_request() -> dict[str, Any]:
    """Return the next request, or an empty one after MAX_POLL_COUNT polls."""
    for _ in range(MAX_POLL_COUNT):
        # Unlike a lookup by name, a listing makes an NFS client refresh its cache.
        if REQUEST_PATH.name in os.listdir():  # noqa: PTH208
            return read_json(REQUEST_PATH)
        time.sleep(POLL_SECONDS)
    return {}


def receive_request() -> dict[str, Any]:
    """Return the next request on every rank."""
    return broadcast(wait_for_request() if world.rank == 0 else None, comm=world)


def main() -> None:
    """Run the job in the current directory."""
    if world.rank == 0:
        print(f"GPAW {gpaw.__version__} on {world.size} ranks", flush=True)
    job = read_json(Path("input.json"))
    warnings.filterwarnings("ignore", "Custom convergence criterion")
    gpaw.setup_paths[:0] = job["setup_paths"]
    state = {"version": gpaw.__version__, "steps": 0, "trajectory": [], "cause": "killed"}
    try:
        calculation = Calculation(job, state)
        cause = calculation.serve_requests() if job["driven"] else calculation.run_relaxation()
    except gpaw.ConvergenceError:
        cause = "electronic"
    update_state(state, cause=cause)


if __name__ == "__main__":
    main()
