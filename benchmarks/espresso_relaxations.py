"""Count the SCF iterations of four relaxations with pw.x: its own BFGS, against catsieve with the potential.

    python benchmarks/espresso_relaxations.py DATA_DIRECTORY PROGRAMS_DIRECTORY WORK_DIRECTORY

Both start from the same adsorbate on the same relaxed clean slab, with the same settings. catsieve does what
a campaign does: it pre-relaxes, makes one force call, pauses, and continues in a new pw.x process. The clean
slabs and the BFGS runs are kept in WORK_DIRECTORY, and are not repeated.
"""

import argparse
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from ase import Atoms
from ase.build import bulk, surface
from ase.constraints import FixAtoms

from catsieve.core.jobs import ADSORBATE_TAG, Job, Result
from catsieve.core.records import read_record, write_record
from catsieve.potentials.model_files import DEFAULT_MODEL_NAME
from catsieve.potentials.relaxation import relax_structures
from catsieve.potentials.sources import PotentialSource
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator
from catsieve.simulators.interface import Simulator
from catsieve.simulators.outputs.espresso import FORCES_MARKER
from catsieve.simulators.outputs.parsed_output import compute_max_force
from catsieve.simulators.start_geometries import build_adsorbed_start

POTENTIAL_DIRECTORY = f"potentials/{DEFAULT_MODEL_NAME}"
PARAMETERS = {"ecutwfc": 28, "ecutrho": 120, "kpts": [2, 2, 1], "gamma": False}
ITERATION_MARKER = "iteration #"
FMAX = SimulatorConfig.model_fields["fmax"].default
SITE_OFFSETS = {"top": (0, 0), "bridge": (0.25, 0.25), "hollow": (0.5, 0)}  # from a surface atom, in cells


class Case(NamedTuple):
    """An adsorbate on two layers of an fcc(100) c(2×2) cell. Its positions are relative to the site, in Å."""

    metal: str
    lattice_constant: float
    site: str
    symbols: str
    positions: list[tuple[float, float, float]]


CASES = {
    "CO on Pt": Case("Pt", 3.97, "top", "CO", [(0, 0, 2.0), (0.05, 0, 3.15)]),
    "OH on Al": Case("Al", 4.04, "bridge", "OH", [(0, 0, 1.3), (0.3, -0.3, 2.17)]),
    "NH2 on Cu": Case("Cu", 3.63, "bridge", "NH2", [(0, 0, 1.6), (0.58, -0.58, 2.2), (-0.58, 0.58, 2.2)]),
    "SH on Ir": Case("Ir", 3.87, "bridge", "SH", [(0, 0, 2.0), (0.8, -0.8, 2.75)]),
}


class Run(NamedTuple):
    result: Result
    iteration_count: int
    cpu_seconds: float


def build_candidate(case: Case) -> Atoms:
    slab = surface(bulk(case.metal, "fcc", case.lattice_constant, cubic=True), (1, 0, 0), 1, vacuum=6)
    slab.set_tags(0)
    heights = slab.positions[:, 2]
    slab.set_constraint(FixAtoms(mask=heights < heights.mean()))
    site = slab.positions[heights.argmax()] + [*SITE_OFFSETS[case.site], 0] @ slab.cell
    adsorbate = Atoms(case.symbols, site + case.positions)
    adsorbate.set_tags(ADSORBATE_TAG)
    return slab + adsorbate


def make_espresso(programs: Path, **parameters) -> Simulator:
    config = SimulatorConfig(
        code="espresso",
        command=str(programs / "qe/bin/pw.x"),
        environment={"OMP_NUM_THREADS": "1"},
        pseudopotentials=programs / "qe/share/sssp/efficiency",
        spin="off",
        parameters=PARAMETERS | parameters,
    )
    return make_simulator(config)


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and its finished subprocesses."""
    return sum(os.times()[:4])


def run_job(simulator: Simulator, job: Job, directory: Path) -> Run:
    """Run `job` in `directory`, and count the SCF iterations of all launches there."""
    directory.mkdir(parents=True, exist_ok=True)
    start_seconds = get_cpu_seconds()
    result = simulator.run(job, directory)
    texts = (path.read_text(errors="replace") for path in directory.rglob("pw.out"))
    return Run(result, sum(text.count(ITERATION_MARKER) for text in texts), get_cpu_seconds() - start_seconds)


def run_cached_job(simulator: Simulator, job: Job, directory: Path) -> Run:
    path = directory / "run.json"
    if record := read_record(path):
        return Run(**record | {"result": Result.from_record(record["result"])})
    shutil.rmtree(directory, ignore_errors=True)
    run = run_job(simulator, job, directory)
    write_record(path, run._asdict() | {"result": run.result.to_record()})
    return run


def count_iterations_to_fmax(job: Job, run: Run, directory: Path) -> int:
    """Return the iterations of a BFGS `run` until no force exceeds `fmax`. pw.x's own test is stricter."""
    is_converged = [compute_max_force(job.atoms, step.forces) <= FMAX for step in run.result.steps]
    cycles = (directory / "pw.out").read_text().split(FORCES_MARKER)
    return sum(cycle.count(ITERATION_MARKER) for cycle in cycles[: np.argmax(is_converged) + 1])


def build_adsorbed_job(case: Case, programs: Path, directory: Path) -> Job:
    candidate = build_candidate(case)
    slab_job = Job("slab", case.metal, candidate[candidate.get_tags() != ADSORBATE_TAG])
    clean_run = run_cached_job(make_espresso(programs), slab_job, directory / "slab")
    return Job("adsorbed", case.symbols, build_adsorbed_start(candidate, clean_run.result))


def measure_case(case: Case, source: PotentialSource, programs: Path, directory: Path) -> dict:
    job = build_adsorbed_job(case, programs, directory)
    bfgs = run_cached_job(make_espresso(programs, ion_dynamics="bfgs"), job, directory / "bfgs")

    shutil.rmtree(directory / "catsieve", ignore_errors=True)
    start_seconds = get_cpu_seconds()
    head_start = relax_structures(source, [job.atoms])[0].positions - job.atoms.positions
    prerelaxation_seconds = get_cpu_seconds() - start_seconds
    guided_job = replace(job, head_start=head_start, potential=source.to_record())
    simulator = make_espresso(programs)
    first = run_job(simulator, replace(guided_job, max_force_calls=1), directory / "catsieve")
    final = run_job(simulator, replace(guided_job, steps=first.result.steps), directory / "catsieve")
    estimate = first.result.estimated_energy or first.result.total_energy
    return {
        "bfgs_calls": bfgs.result.force_calls,
        "calls": final.result.force_calls,
        "bfgs_iterations": bfgs.iteration_count,
        "bfgs_iterations_to_fmax": count_iterations_to_fmax(job, bfgs, directory / "bfgs"),
        "iterations": final.iteration_count,
        "first_call_iterations": first.iteration_count,
        "bfgs_seconds": bfgs.cpu_seconds,
        "seconds": prerelaxation_seconds + first.cpu_seconds + final.cpu_seconds,
        "prerelaxation_seconds": prerelaxation_seconds,
        "energy_minus_bfgs": final.result.total_energy - bfgs.result.total_energy,
        "estimate_error": estimate - final.result.total_energy,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("data_directory", "programs_directory", "work_directory"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    arguments = parser.parse_args()
    os.environ["CATSIEVE_CACHE"] = str(arguments.work_directory / "cache")
    shutil.rmtree(os.environ["CATSIEVE_CACHE"], ignore_errors=True)  # so that pre-relaxations are timed
    source = PotentialSource.from_directory(arguments.data_directory / POTENTIAL_DIRECTORY)
    source.load()
    rows = {}
    for name, case in CASES.items():
        directory = arguments.work_directory / name.replace(" ", "-")
        rows[name] = measure_case(case, source, arguments.programs_directory, directory)
        print(name, {key: round(value, 3) for key, value in rows[name].items()}, flush=True)
    table = pd.DataFrame(rows)
    table["total"] = table.sum(axis=1).drop(["energy_minus_bfgs", "estimate_error"])
    print(table.round(3).to_string())
    print(
        f"SCF iterations, as a fraction of BFGS's: {table.total.iterations / table.total.bfgs_iterations:.2f}"
    )


if __name__ == "__main__":
    main()
