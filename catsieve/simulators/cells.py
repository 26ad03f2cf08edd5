"""The k-point grid of a cell, and the height of a slab relative to the dipole layer at z = 0.

Neither depends on the adsorbate, so a clean slab and its adsorbed structures share both.
"""

from typing import TYPE_CHECKING

import numpy as np
from ase import Atoms

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import JobKind, System
from catsieve.simulators.contacts import get_adsorbate_mask

if TYPE_CHECKING:
    from catsieve.structures.pool import Pool

DIPOLE_CLEARANCE_ANGSTROM = 2.5  # between the top of an adsorbate and the dipole layer


def compute_kpoint_grid(atoms: Atoms, spacing: float, kind: JobKind) -> list[int]:
    """Return the number of k-points along each reciprocal vector.

    Args:
        atoms: The structure, of which only the cell is used.
        spacing: The largest k-point spacing in 1/Å, including the factor 2π.
        kind: The job's kind. A molecule gets one k-point, and a slab gets one along z.
    """
    if kind.system is System.MOLECULE:
        return [1, 1, 1]
    cell = atoms.cell.array.copy()
    if kind.system is System.SLAB:
        cell[2] = [0, 0, 1]
    reciprocal_lengths = 2 * np.pi * np.linalg.norm(np.linalg.inv(cell), axis=0)
    counts = np.ceil(reciprocal_lengths / spacing - 1e-6).astype(int).tolist()
    return [*counts[:2], 1] if kind.system is System.SLAB else counts


def shift_slab_to_base_height(slab: Atoms) -> float:
    """Translate `slab` in place to its height above the dipole layer, and return the shift along z in Å."""
    slab.cell[2] = [0, 0, abs(slab.cell[2, 2])]
    z_shift = _get_base_height(slab) - slab.positions[~get_adsorbate_mask(slab), 2].min()
    slab.positions[:, 2] += z_shift
    return z_shift


def check_pool_vacuum(pool: Pool) -> None:
    """Raise InputError if a candidate of `pool` has too little vacuum for the dipole correction."""
    for placement in pool.placements:
        check_slab_vacuum(pool.slabs[placement.slab], placement.positions, DIPOLE_CLEARANCE_ANGSTROM)


def check_slab_vacuum(slab: Atoms, adsorbate_positions: np.ndarray, clearance: float) -> None:
    """Raise InputError if the adsorbate would be too close to the dipole layer.

    Args:
        slab: The clean slab.
        adsorbate_positions: The positions (atoms, 3) in Å.
        clearance: The required distance to the dipole layer in Å.
    """
    heights = np.concatenate([slab.positions[:, 2], adsorbate_positions[:, 2]])
    shortfall = _get_base_height(slab) + np.ptp(heights) + clearance - abs(slab.cell[2, 2])
    if shortfall > 0:
        extra_vacuum = np.ceil(shortfall + DIPOLE_CLEARANCE_ANGSTROM - clearance)
        raise InputError(
            f"simulator.dipole: the slab {slab.get_chemical_formula()} has too little vacuum for the "
            f"dipole correction: add {extra_vacuum:.0f} Å or more, or set dipole = false"
        )


def _get_base_height(slab: Atoms) -> float:
    """Return the target height in Å of the slab's lowest atom above the dipole layer."""
    return float(np.clip(abs(slab.cell[2, 2]) / 5, 4.0, 6.0))
