"""Relax every candidate of a space of `force_calls.py`, or a random sample with BFGS. It can be resumed.

python benchmarks/force_calls_exhaustive.py CACHE {doped,molecules} {catsieve,bfgs} [SHARD SHARD_COUNT]
"""

import json
import os
import sys
import tempfile
import uuid
from pathlib import Path

import numpy as np
from ase.optimize import BFGS
from force_calls_scoring import read_exhaustive_results
from force_calls_spaces import CALLS_VARIABLE, MemoizedChgnet, format_candidates_section, write_space_files

from catsieve.campaigns.config import load_config
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB
from catsieve.core.jobs import Job, Result
from catsieve.loop.source_sync import get_adsorbate_numbers
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.relaxation import make_converged_result, prepare_atoms, relax_with_calculator
from catsieve.simulators.start_geometries import build_adsorbed_start

BFGS_SAMPLE_SIZE = 40


def load_space(cache_directory: Path, space: str) -> CampaignInputs:
    """Return the inputs of a campaign on `space`."""
    write_space_files(cache_directory)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "config.toml")
        path.write_text(
            f"{format_candidates_section(space, cache_directory)}"
            '[simulator]\ncode = "ase"\ncalculator = "force_calls_spaces:MemoizedChgnet"\n'
        )
        return CampaignInputs(load_config(path))


def relax_with_catsieve(job: Job, config: SimulatorConfig) -> Result:
    """Relax `job` as a campaign does without a potential or any hint."""
    with tempfile.TemporaryDirectory() as directory:
        return relax_with_calculator(job, MemoizedChgnet(), config, Path(directory), None)


def relax_with_bfgs(job: Job, config: SimulatorConfig) -> Result:
    """Relax `job` with ASE's BFGS, and check the result as a campaign does."""
    start = prepare_atoms(job, config)
    atoms = start.copy()
    atoms.calc = MemoizedChgnet()
    optimizer = BFGS(atoms, logfile=None)
    if not optimizer.run(config.fmax, config.max_steps):
        return Result("failed", force_calls=optimizer.nsteps + 1)
    return make_converged_result(
        job.kind, start, atoms.copy(), atoms.get_potential_energy(), optimizer.nsteps + 1
    )


RELAXERS = {"catsieve": relax_with_catsieve, "bfgs": relax_with_bfgs}


def relax_shard(
    cache_directory: Path, space: str, optimizer: str, shard: int = 0, shard_count: int = 1
) -> None:
    """Relax the candidates in the consecutive part `shard` of `shard_count`, with their references."""
    inputs = load_space(cache_directory, space)
    pool = inputs.preview
    relax = RELAXERS[optimizer]
    config = inputs.config.simulator
    gases = {job.name: relax(job, config) for job in inputs.gas_jobs}
    gas_energies = {name: result.total_energy for name, result in gases.items()}
    reactions = inputs.references.get_reactions(get_adsorbate_numbers(pool))
    finished_names = read_exhaustive_results(cache_directory, space, optimizer).index
    path = cache_directory / "exhaustive" / f"{space}-{optimizer}-{uuid.uuid4().hex}.jsonl"
    path.parent.mkdir(exist_ok=True)
    slabs = {}
    rows = np.arange(len(pool))
    if optimizer == "bfgs":
        rows = np.random.default_rng(0).permutation(rows)[:BFGS_SAMPLE_SIZE]
    for row in np.array_split(rows, shard_count)[shard]:
        name, group, surface, adsorbate = pool.table[["name", "group", "surface", "adsorbate"]].iloc[row]
        if name in finished_names:
            continue
        if surface not in slabs:
            slabs[surface] = relax(Job(CLEAN_SLAB.name, surface, pool.build_clean_slab(row)), config)
        slab = slabs[surface]
        result = relax(Job(ADSORBED.name, name, build_adsorbed_start(pool.build_atoms(row), slab)), config)
        record = {"name": name, "group": group, "surface": surface, "state": result.state}
        record["force_calls"] = result.force_calls
        record["slab_calls"] = slab.force_calls
        record["gas_calls"] = sum(gas.force_calls for gas in gases.values())
        if result.state == slab.state == "done":
            record["energy"] = reactions[adsorbate].compute_adsorption_energy(
                result.total_energy, gas_energies, slab.total_energy
            )
        with path.open("a") as results_file:
            results_file.write(json.dumps(record) + "\n")


if __name__ == "__main__":
    cache_path = Path(sys.argv[1]).resolve()
    os.environ[CALLS_VARIABLE] = str(cache_path / "calls" / f"{sys.argv[2]}-{sys.argv[3]}")
    relax_shard(cache_path, sys.argv[2], sys.argv[3], *map(int, sys.argv[4:]))
