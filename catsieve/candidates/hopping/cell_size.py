"""The cell size at which an adsorbate does not touch its periodic images."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from ase.data import covalent_radii
from scipy.sparse.csgraph import shortest_path

from catsieve.candidates.config import MinimaHoppingConfig
from catsieve.candidates.templates import DEFAULT_IMAGE_DISTANCE_ANGSTROM, Template
from catsieve.core.errors import InputError
from catsieve.structures.lattice import find_supercell_repeat, reduce_lattice
from catsieve.structures.reaction_network import find_scissions
from catsieve.structures.slabs import DEFAULT_VACUUM_ANGSTROM, VACUUM_FRACTION_BELOW
from catsieve.structures.smiles import build_molecule_graph, extract_graph, get_smiles_formula

CHAIN_PROJECTION_FACTOR = math.sin(math.radians(109.5 / 2))  # of a bond onto the axis of an extended chain
# The gap between an extended molecule and its image. At the minimum, two hydrogens just touch.
MIN_IMAGE_GAP_ANGSTROM = 2.5
DEFAULT_IMAGE_GAP_ANGSTROM = 3.0
VERTICAL_MARGIN_ANGSTROM = 4.0  # a bond to the surface below an upright molecule, and the same above it


@lru_cache(maxsize=4096)
def estimate_extended_length(smiles: str) -> float:
    """Return the length in Å of `smiles` when extended, computed from its bond graph alone."""
    numbers, bonds = extract_graph(build_molecule_graph(smiles))
    bond_lengths = np.zeros((len(numbers), len(numbers)))
    for first, second in bonds:
        bond_lengths[first, second] = covalent_radii[numbers[first]] + covalent_radii[numbers[second]]
    longest_path = shortest_path(bond_lengths, directed=False).max()
    return float(max(CHAIN_PROJECTION_FACTOR * longest_path, bond_lengths.max()))


def apply_default_cell_size(
    config: MinimaHoppingConfig, molecules: Sequence[str], network: Iterable[str]
) -> MinimaHoppingConfig:
    """Return `config` with unset cell keys sized for the longest species, unless it names slab files.

    Args:
        config: The [candidates] section.
        molecules: The SMILES that the reaction network starts from.
        network: The SMILES of all its species.
    """
    if config.slabs:
        return config
    # Only an opened ring is longer than its molecule. It counts at any depth, so that a deeper network fits.
    opened_rings = [
        step.products[0] for smiles in molecules if "1" in smiles for step in find_scissions(smiles)
    ]
    max_length = max(map(estimate_extended_length, {*network, *opened_rings}))
    sizes = {"vacuum": config.vacuum or max(DEFAULT_VACUUM_ANGSTROM, _compute_min_vacuum(max_length))}
    if config.repeat is None and config.image_distance is None:
        sizes["image_distance"] = max(
            DEFAULT_IMAGE_DISTANCE_ANGSTROM, max_length + DEFAULT_IMAGE_GAP_ANGSTROM
        )
    return config.model_copy(update=sizes)


def check_cell_size(template: Template, species: Iterable[str], config: MinimaHoppingConfig) -> None:
    """Check that the cell of `template` is wide and high enough for every SMILES in `species`.

    Raises:
        InputError: If it is not. The message gives a value for a key of `config` that suffices.
    """
    slab = template.slab
    longest = max(species, key=estimate_extended_length)
    length = estimate_extended_length(longest)
    prefix = f"{template.name} is too small for {longest} ({get_smiles_formula(longest)})"

    width = np.linalg.norm(reduce_lattice(slab.cell[:2])[0])
    min_width = math.ceil(10 * (length + MIN_IMAGE_GAP_ANGSTROM)) / 10
    if width < min_width - 1e-6:
        setting = f"candidates.image_distance = {min_width:g}"
        if config.image_distance is None:
            unit_lattice = slab.cell[:2] / np.array(config.repeat or (1, 1))[:, None]
            setting = f"candidates.repeat = {list(find_supercell_repeat(unit_lattice, min_width))}"
        raise InputError(
            f"{prefix}: its images are {width:.1f} Å apart, and it needs {min_width:g} Å; set {setting}"
        )

    height = slab.cell[2, 2] - slab.positions[:, 2].max()
    min_height = length + VERTICAL_MARGIN_ANGSTROM
    if height < min_height - 1e-6:
        raise InputError(
            f"{prefix}: the cell ends {height:.1f} Å above the surface, and it needs {min_height:.1f} Å; set"
            f" candidates.vacuum = {_compute_min_vacuum(length)}"
        )


def _compute_min_vacuum(molecule_length: float) -> int:
    return math.ceil((molecule_length + VERTICAL_MARGIN_ANGSTROM) / (1 - VACUUM_FRACTION_BELOW))
