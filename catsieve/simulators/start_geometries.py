"""The first geometry of a relaxation, from the clean slab, a finished sibling or the potential."""

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from catsieve.core.job_kinds import System
from catsieve.core.jobs import Job, Result
from catsieve.potentials.corrected_optimizer import CorrectedOptimizer
from catsieve.simulators.anomalies import find_anomaly, is_bound
from catsieve.simulators.contacts import (
    find_contacts,
    find_site_contacts,
    find_surface_contacts,
    get_adsorbate_mask,
)
from catsieve.structures.moments import DOPANT_SIGNS

OVERLAP_GAP_ANGSTROM = -0.25  # a distance minus both covalent radii
LIFT_STEP_ANGSTROM = 0.05
MAX_LATERAL_DISPLACEMENT_ANGSTROM = 0.25  # of a sibling's binding atom, relative to its site
MAX_DISPLACEMENT_ANGSTROM = 1.5  # of any atom
RADIUS_CORRECTION_FACTOR = 0.5  # A difference in covalent radii overstates the change in bond length.
HEAD_START_INCREMENT_COUNT = 10  # ASE restores a fixed bond length only after a small rotation.


def build_adsorbed_start(candidate: Atoms, clean_result: Result) -> Atoms:
    """Return a candidate on its relaxed clean slab, with that slab's moments.

    Args:
        candidate: The unrelaxed structure: slab atoms, then adsorbate atoms. The adsorbate follows its site.
        clean_result: The clean slab's result. If it has no geometry, a copy of `candidate` is returned.

    Raises:
        ValueError: The clean slab's elements are not the candidate's.
    """
    start = candidate.copy()
    slab = clean_result.atoms
    if slab is None:
        return start
    slab_size = len(slab)
    if not np.array_equal(slab.numbers, candidate.numbers[:slab_size]):
        raise ValueError(f"{slab.symbols} is not the clean slab of {candidate.symbols}")

    displacements, _ = find_mic(
        slab.positions - candidate.positions[:slab_size], candidate.cell, candidate.pbc
    )
    start.positions[:slab_size] += displacements
    if site := find_site_contacts(candidate):
        start.positions[slab_size:] += displacements[site.second].mean(axis=0)

    # A double bond to the surface may overlap by design, so the candidate's own smallest gap is accepted.
    min_gap = find_surface_contacts(candidate).gap.min(initial=OVERLAP_GAP_ANGSTROM) - 1e-6
    while (find_surface_contacts(start).gap < min_gap).any():
        start.positions[slab_size:, 2] += LIFT_STEP_ANGSTROM

    moments = np.zeros(len(start))
    moments[:slab_size] = slab.get_initial_magnetic_moments()
    start.set_initial_magnetic_moments(moments if moments.any() else None)
    if moments.any():
        start.arrays.pop(DOPANT_SIGNS, None)  # The dopant's moment is now a calculated one.
    return start


def compute_head_start(start: Atoms, sibling_start: Atoms, sibling_end: Atoms) -> np.ndarray | None:
    """Return the displacements that a sibling, the same site under another dopant, predicts for `start`.

    Args:
        start: The new job's initial geometry.
        sibling_start: The sibling's initial geometry.
        sibling_end: The sibling's relaxed geometry.

    Returns:
        The displacements (atoms, 3) in Å. None if they would make atoms overlap, or if the sibling left its
        site, where the new job may still be stable.
    """
    if len(sibling_end) != len(start) or not np.array_equal(sibling_end.numbers, sibling_start.numbers):
        return None
    if np.linalg.norm(sibling_start.positions - start.positions, axis=1).max() > MAX_DISPLACEMENT_ANGSTROM:
        return None  # One of the clean slabs has reconstructed.
    displacements, distances = find_mic(
        sibling_end.positions - sibling_start.positions, sibling_start.cell, sibling_start.pbc
    )
    unwrapped_end = sibling_start.copy()
    unwrapped_end.positions += displacements
    initial_site = find_site_contacts(sibling_start)
    final_site = find_site_contacts(unwrapped_end)
    if not (initial_site and final_site) or distances.max() > MAX_DISPLACEMENT_ANGSTROM:
        return None
    site_offset = displacements[final_site.first[0]] - displacements[initial_site.second].mean(axis=0)
    if np.hypot(*site_offset[:2]) > MAX_LATERAL_DISPLACEMENT_ANGSTROM:
        return None

    predicted = start.copy()
    predicted.set_positions(start.positions + displacements)  # applies the constraints
    # If the dopant is part of the site, its bond to the adsorbate has another length.
    gap_error = (final_site.gap - final_site.compute_gaps(predicted)).mean()
    predicted.positions[get_adsorbate_mask(start), 2] += RADIUS_CORRECTION_FACTOR * gap_error
    if _find_min_gap(predicted) > _find_min_gap(unwrapped_end) + OVERLAP_GAP_ANGSTROM:
        return predicted.positions - start.positions
    return None


def find_first_positions(job: Job, start: Atoms) -> np.ndarray:
    """Return the positions (atoms, 3) in Å for the first force call of `job`, in the coordinates of `start`.

    They are those of `start` plus `job.head_start`, as far as the constraints allow. A clean slab, and an
    adsorbed one with a head start, is then relaxed on `job.potential`. A gas is not: it gains little, and
    a saddle point that a wrong potential led to would shift every energy.
    """
    atoms = start.copy()
    if job.head_start is not None:
        for fraction in np.linspace(0, 1, HEAD_START_INCREMENT_COUNT + 1):
            atoms.set_positions(start.positions + fraction * np.asarray(job.head_start))
    keeps_geometry = job.kind.system is not System.SLAB or (job.kind.has_adsorbate and job.head_start is None)
    if job.potential is None or keeps_geometry:
        return atoms.positions
    clean_slab_mask = ~get_adsorbate_mask(start) & job.kind.has_adsorbate
    atoms.positions = CorrectedOptimizer(start, job.potential).prerelax(atoms.positions, clean_slab_mask)
    # The forces on a molecule that a wrong potential has repelled are small, so DFT would not reject it.
    is_repelled = job.kind.has_adsorbate and is_bound(start) and not is_bound(atoms)
    if is_repelled or find_anomaly(job.kind, start, atoms):
        return start.get_positions()
    return atoms.positions


def _find_min_gap(atoms: Atoms) -> float:
    """Return the most negative gap between any two atoms in Å, or 0."""
    all_atoms = np.ones(len(atoms), bool)
    return find_contacts(atoms, all_atoms, all_atoms, max_gap=0).gap.min(initial=0)
