"""Hints that shorten a relaxation: a head start, the potential, a pause's steps, and early-stop data.

A head start leads to the pre-relaxed geometry or, without a potential, follows a sibling's result. A sibling
has the same adsorbate on the same site of the same termination, with another dopant.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.geometry import find_mic

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.objectives import create_objective
from catsieve.core.job_kinds import ADSORBED, BULK, CLEAN_SLAB
from catsieve.core.jobs import Job, KnownMinimum
from catsieve.loop.scheduler import JobScheduler
from catsieve.simulators.anomalies import find_anomaly
from catsieve.simulators.start_geometries import build_adsorbed_start, compute_head_start
from catsieve.storage.records import get_stripped_slab_name
from catsieve.storage.steps import read_steps
from catsieve.structures.constraints import get_fixed_mask
from catsieve.structures.pool import Pool

if TYPE_CHECKING:
    from catsieve.loop.prerelaxer import Prerelaxer

DEFAULT_WINDOW_EV = 0.5  # above a group's lowest energy, unless `acquisition.window` is set
CEILING_MARGIN_EV = 0.5  # by which a relaxation's energy may still fall after a plateau
MAX_SIBLING_COUNT = 3  # tried for a head start
MAX_MINIMUM_COUNT = 20  # the lowest minima of a group that a job receives
DOPANT_DECAY_LENGTH_ANGSTROM = 1.5  # of a dopant's influence on the adsorbate
ELEMENT_MISMATCH_ANGSTROM = 0.1  # a different element counts as this difference in covalent radius


@dataclass(frozen=True)
class JobHintBuilder:
    """Sets a job's hints, as `objective` and `acquisition` allow."""

    objective: ObjectiveConfig
    acquisition: AcquisitionConfig

    def add_hints(self, job: Job, scheduler: JobScheduler, prerelaxer: Prerelaxer | None = None) -> Job:
        """Return `job` with hints from `scheduler` and `prerelaxer`. A retry gets none, and no limit."""
        if job.retry or job.kind.runner or not scheduler.references.has_reference_jobs:
            return replace(job, max_force_calls=None)
        job = _add_start_hints(job, scheduler, prerelaxer)
        if job.kind is not ADSORBED:
            return job
        row = scheduler.state.rows_by_name[job.name]
        if self.acquisition.siblings and job.potential is None and job.head_start is None:
            job = replace(job, head_start=_find_head_start(job, row, scheduler))
        may_stop_early = (
            self.acquisition.stop_early
            and create_objective(self.objective).allows_early_stop
            and row not in scheduler.state.pinned_rows
        )
        if may_stop_early and (minima := _find_known_minima(job, row, scheduler)):
            window = DEFAULT_WINDOW_EV if self.acquisition.window is None else self.acquisition.window
            job = replace(job, minima=minima, ceiling=minima[0]["total_energy"] + window + CEILING_MARGIN_EV)
        return job


def _add_start_hints(job: Job, scheduler: JobScheduler, prerelaxer: Prerelaxer | None) -> Job:
    """Add the potential, and the way to the pause or to the pre-relaxed geometry.

    A job that starts far from a minimum does not pause, since its first force call would estimate little.
    """
    # The potential could undo the reconstruction that a stripped slab is there to detect.
    is_stripped_slab = job.kind is CLEAN_SLAB and job.name.endswith(get_stripped_slab_name(""))
    if prerelaxer and job.kind is not BULK and not is_stripped_slab and prerelaxer.can_guide(job.atoms):
        job = replace(job, potential=prerelaxer.latest_source.to_record())
    if job.key in scheduler.state.pauses:
        estimated = scheduler.store.read_result(job.key).atoms or job.atoms
        head_start = _compute_displacements(job.atoms, estimated.positions).tolist()
        return replace(job, head_start=head_start, steps=read_steps(scheduler.store, job.key))
    if prerelaxer is None or job.potential is None:
        return replace(job, max_force_calls=None)
    if job.kind is not ADSORBED:  # the simulator relaxes it on the potential
        return job
    displacements = _find_prerelaxed_displacements(job, scheduler, prerelaxer)
    if displacements is None:
        return replace(job, max_force_calls=None)
    return replace(job, head_start=displacements.tolist())


def _find_prerelaxed_displacements(
    job: Job, scheduler: JobScheduler, prerelaxer: Prerelaxer
) -> np.ndarray | None:
    """Return (atoms, 3) in Å, or None if DFT is to start from `job.atoms`, where it may end elsewhere."""
    state = scheduler.state
    row = state.rows_by_name[job.name]
    entry = next(iter(prerelaxer.get_latest_entries(row)), None)
    if entry is None or entry.anomaly or np.isnan(entry.energy):
        return None
    earlier_rows = np.array([pick.row for pick in state.picks[: state.pick_order[row] - 1]], int)
    groups = scheduler.pool.table["group"]
    for earlier_row in earlier_rows[groups.take(earlier_rows) == groups.iat[row]].tolist():
        pair = prerelaxer.get_latest_entries(row, earlier_row)
        if pair and pair[0].minimum == pair[1].minimum:
            return None
    displacements = _compute_displacements(job.atoms, entry.positions)
    target = job.atoms.copy()
    target.positions += displacements
    # The clean slab may have reconstructed under DFT, and not on the potential.
    return None if find_anomaly(ADSORBED, job.atoms, target) else displacements


def _compute_displacements(start: Atoms, positions: np.ndarray) -> np.ndarray:
    """Return (atoms, 3) in Å from `start` to `positions`; exactly 0 where an atom is fixed."""
    displacements = positions - start.positions
    displacements[get_fixed_mask(start)] = 0
    return displacements


def _find_done_rows(scheduler: JobScheduler, row: int, shared_columns: list[str]) -> np.ndarray:
    """Return the rows that have an energy, and the same values as `row` in `shared_columns`."""
    table = scheduler.pool.table
    rows = np.flatnonzero(np.isfinite(scheduler.state.energies))
    for column in shared_columns:
        rows = rows[(table[column].take(rows) == table[column].iat[row]).to_numpy()]
    return rows


def _find_head_start(job: Job, row: int, scheduler: JobScheduler) -> list[list[float]] | None:
    """Return (atoms, 3) displacements in Å from the most similar sibling that gives any."""
    pool = scheduler.pool
    siblings = pool.find_siblings(row, _find_done_rows(scheduler, row, ["adsorbate"]))
    for sibling in _sort_by_similarity(pool, row, siblings)[:MAX_SIBLING_COUNT]:
        name, surface = (pool.table[column].iat[sibling] for column in ("name", "surface"))
        relaxed = scheduler.store.read_result((ADSORBED.name, name)).atoms
        if relaxed is None:
            continue
        slab_result = scheduler.store.read_result(scheduler.state.get_clean_slab_key(surface))
        start = build_adsorbed_start(pool.build_atoms(sibling), slab_result)
        displacements = compute_head_start(job.atoms, start, relaxed)
        if displacements is not None:
            return displacements.tolist()
    return None


def _sort_by_similarity(pool: Pool, row: int, siblings: np.ndarray) -> np.ndarray:
    """Sort `siblings` by how much their slab atoms differ from those of `row` near the adsorbate."""
    if not len(siblings):
        return siblings
    slab = pool.build_clean_slab(row)
    offsets = (slab.positions[:, None] - pool.get_placement(row).positions).reshape(-1, 3)
    distances = find_mic(offsets, slab.cell, slab.pbc)[1].reshape(len(slab), -1).min(axis=1)
    numbers = pool.get_slab_numbers(siblings)
    radius_differences = abs(covalent_radii[numbers] - covalent_radii[slab.numbers])
    mismatches = ELEMENT_MISMATCH_ANGSTROM * (numbers != slab.numbers) + radius_differences
    weights = np.exp(-distances / DOPANT_DECAY_LENGTH_ANGSTROM)
    return siblings[np.argsort(mismatches @ weights, kind="stable")]


def _find_known_minima(job: Job, row: int, scheduler: JobScheduler) -> list[KnownMinimum]:
    """Return the minima of the group of `row` that have the same atoms as `job`, lowest first."""
    pool = scheduler.pool
    adsorbate_size = len(pool.get_placement(row).numbers)
    group_rows = _find_done_rows(scheduler, row, ["group", "surface", "adsorbate"])
    minima = []
    for group_row in group_rows[np.argsort(scheduler.state.energies[group_rows])[:MAX_MINIMUM_COUNT]]:
        name = str(pool.table["name"].iat[group_row])
        result = scheduler.store.read_result((ADSORBED.name, name))
        if result.atoms is None or result.total_energy is None:
            continue
        if np.array_equal(result.atoms.numbers, job.atoms.numbers):
            positions = result.atoms.positions[-adsorbate_size:].tolist()
            minima.append(KnownMinimum(name=name, total_energy=result.total_energy, positions=positions))
    return minima
