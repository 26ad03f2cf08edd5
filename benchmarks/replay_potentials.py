"""The potentials of a replay: the default one, none, and three that are badly wrong.

`mo-repulsion` and `noise` are derived from the default potential's cached relaxations, so that they cost no
further relaxation. `emt` is relaxed for real, and needs a data set whose elements EMT covers.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers
from scipy.special import expit

from catsieve.loop.prerelaxation import prerelax_pool
from catsieve.potentials.config import PotentialConfig
from catsieve.potentials.model_files import DEFAULT_MODEL_NAME
from catsieve.potentials.sources import PotentialSource, resolve_potential
from catsieve.structures.neighbors import find_nearest_atoms
from catsieve.structures.pool import Pool
from catsieve.structures.prerelaxation import Prerelaxation

POTENTIALS = ["default", "none", "mo-repulsion", "emt", "noise"]
# SevenNet-0 puts O in a threefold hollow of Mo(110) 12.5 eV above the default potential.
MO_REPULSION_EV = 12.5 / 3
MO_O_CUTOFF_ANGSTROM = 2.5
CUTOFF_WIDTH_ANGSTROM = 0.1
NEIGHBOR_COUNT = 8
NOISE_DISPLACEMENT_ANGSTROM = 0.2


def attach_potential(pool: Pool, potential: str, data_directory: Path) -> Pool:
    """Return `pool` with the pre-relaxations of `potential`, which is one of POTENTIALS."""
    if potential == "none":
        return pool
    if potential == "emt":
        config = PotentialConfig(model="ase.calculators.emt.EMT")
        return prerelax_pool(pool, resolve_potential(config, Path.cwd(), is_dft=False))
    source = PotentialSource.from_directory(data_directory / "potentials" / DEFAULT_MODEL_NAME)
    pool = prerelax_pool(pool, source)
    if potential == "default":
        return pool
    entries = add_mo_repulsion(pool) if potential == "mo-repulsion" else shuffle_prerelaxations(pool)
    return replace(pool, prerelaxations=entries, potential_fingerprint=potential)


def add_mo_repulsion(pool: Pool) -> dict[int, Prerelaxation]:
    """Imitate SevenNet-0's error: each O-Mo bond costs energy. The relaxed geometries stay as they are.

    The features are dropped, since the correct energy is linear in them.
    """

    def compute_repulsion(atoms) -> float:
        is_oxygen = atoms.numbers == atomic_numbers["O"]
        slab = atoms[~is_oxygen]
        neighbors, _, distances = find_nearest_atoms(slab, atoms.positions[is_oxygen, None], NEIGHBOR_COUNT)
        bonds = expit((MO_O_CUTOFF_ANGSTROM - distances) / CUTOFF_WIDTH_ANGSTROM)
        return MO_REPULSION_EV * bonds[slab.numbers[neighbors] == atomic_numbers["Mo"]].sum()

    entries = {}
    for row, entry in pool.prerelaxations.items():
        atoms = pool.build_atoms(row)
        del atoms.constraints
        start_energy = entry.start_energy + compute_repulsion(atoms)
        atoms.positions = entry.positions
        energy = entry.energy + compute_repulsion(atoms)
        no_features = entry.features[:0]
        entries[row] = replace(
            entry, energy=energy, start_energy=start_energy, features=no_features, feature_changes=no_features
        )
    return entries


def shuffle_prerelaxations(pool: Pool) -> dict[int, Prerelaxation]:
    """Give each start a random start's energies, features and mark, a random geometry, and random merges."""
    generator = np.random.default_rng(0)
    names = pool.table["name"].to_numpy()
    entries = {}
    shuffled_rows = generator.permutation(len(pool))
    for rows in pool.table.groupby("group").indices.values():
        first_row_by_minimum = {}
        for row, peer_row in zip(rows.tolist(), generator.permutation(rows), strict=True):
            first_row = first_row_by_minimum.setdefault(pool.prerelaxations[peer_row].minimum, row)
            positions = pool.build_atoms(row).positions
            entries[row] = replace(
                pool.prerelaxations[shuffled_rows[first_row]],
                positions=generator.normal(positions, NOISE_DISPLACEMENT_ANGSTROM),
                minimum=names[first_row],
            )
    return entries
