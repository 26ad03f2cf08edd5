"""The force field's prior: its terms, their textbook coefficients and their standard deviations.

Energies are in eV and lengths in Å. The bond to the slab is second-moment tight binding: a repulsion from
each slab atom, minus the square root of a density.

Each generator takes `indices`, which maps a descriptor's name to its indices in the descriptor vector.
"""

from collections.abc import Hashable, Iterator
from itertools import combinations, combinations_with_replacement
from typing import NamedTuple

import numpy as np

from catsieve.candidates.hopping.descriptors import (
    DENSITY_DECAY_PER_ANGSTROM,
    REPULSION_DECAY_PER_ANGSTROM,
    AdsorptionDescriptors,
    NamedArrays,
    NonbondedDescriptors,
)
from catsieve.candidates.hopping.topology import MolecularTopology

CONSTANT_INDEX = 0  # of the descriptor that is always 1
COUPLING_PRIOR_STD_EV = 0.02  # with both coordinates one typical deviation from their mean
COUPLED_GAP_COUNT = 5  # only the Gaussians at the smallest gaps are coupled
# Two coupled tilts would outgrow the slab's repulsion, and let atoms sink into it.
UNCOUPLED_FAMILY_PAIRS = set(combinations_with_replacement(("gap", "tilt", "torsion"), 2))

# These have one entry for each Gaussian basis function.
HYDROGEN_BOND_DEPTHS_EV = (0.11, 0.09, 0.05, 0.02, 0, 0, 0, 0, 0)
PAIR_STD_FACTORS = (1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.3)
GAP_PRIOR_STDS_EV = (0.15, 0.12, 0.1, 0.07, 0.04, 0.025, 0.015)


class Term(NamedTuple):
    """A coefficient times the product of two descriptors.

    Terms with the same `group` and `label` share one learned correction, which each multiplies by its
    `prior_std`. The corrections within a `group` have a prior correlation of one half.
    """

    first_index: int
    second_index: int
    coefficient: float
    prior_std: float = 0.0
    group: Hashable = None
    label: Hashable = None


class _Coordinate(NamedTuple):
    """An internal coordinate that can be coupled to another."""

    family: str
    name: str
    atoms: tuple[int, ...]
    descriptor_indices: list[int]  # the coordinate is the sum of these descriptors
    typical_deviation: float
    mean: float = 0.0


def generate_bonded_terms(topology: MolecularTopology, indices: NamedArrays) -> Iterator[Term]:
    """Yield the terms of the bonds, angles and torsions of `topology`."""
    yield from _generate_bond_terms(topology, indices)
    yield from _generate_angle_terms(topology, indices)
    yield from _generate_torsion_terms(topology, indices)


def generate_nonbonded_terms(descriptors: NonbondedDescriptors, indices: NamedArrays) -> Iterator[Term]:
    """Yield a fixed repulsion and a learned pair potential for each pair type of `descriptors`."""
    for clash, basis, pair_type in zip(
        indices["clash"], indices["pair_basis"], descriptors.pair_types, strict=True
    ):
        roles = tuple(role.rstrip("*") for role in pair_type[:2])
        polar_count = sum(role in ("acceptor", "donor") for role in roles)
        yield Term(clash, CONSTANT_INDEX, 0.1)  # not learned: a negative value would let atoms collapse
        for rank, gaussian in enumerate(basis):
            depth = HYDROGEN_BOND_DEPTHS_EV[rank] if roles == ("acceptor", "donor") else 0
            prior_std = (0.02, 0.03, 0.05)[polar_count] * PAIR_STD_FACTORS[rank]
            yield Term(gaussian, CONSTANT_INDEX, -depth, prior_std, ("pair", roles, rank), pair_type)


def generate_adsorption_terms(
    topology: MolecularTopology, descriptors: AdsorptionDescriptors, indices: NamedArrays
) -> Iterator[Term]:
    """Yield the terms that bind each atom of `topology` to the slab, and that orient its bonds."""
    for atom, label in enumerate(topology.atom_types):
        number = label[0]
        repulsion, attraction, dative = _estimate_binding_coefficients(topology, atom)
        scale = 1 if topology.free_valences[atom] else 0.4
        saturation = indices["saturation"][atom]
        yield Term(indices["wall"][atom], CONSTANT_INDEX, 400)
        yield Term(
            indices["repulsion"][atom],
            CONSTANT_INDEX,
            repulsion,
            0.15 * repulsion,
            ("repulsion", number),
            label,
        )
        yield Term(
            indices["sqrt_density"][atom],
            CONSTANT_INDEX,
            attraction,
            0.3 * scale,
            ("sqrt density", number),
            label,
        )
        yield Term(saturation, CONSTANT_INDEX, dative, 0.5 * scale, ("saturation", number), label)
        yield Term(saturation, saturation, 0, 0.5 * scale, ("saturation squared", number), label)
        yield Term(indices["density"][atom], CONSTANT_INDEX, 0, 0.15 * scale, ("density", number), label)
        basis = indices["gap_basis"][atom]
        for slab_type, rank in np.ndindex(basis.shape):
            prior_std = GAP_PRIOR_STDS_EV[rank] * (0.5 if number == 1 else 1)
            yield Term(basis[slab_type, rank], CONSTANT_INDEX, 0, prior_std, ("gap", label, rank), slab_type)

    directed_bonds = zip(
        indices["tilt"], indices["tilt_squared"], descriptors.directed_bonds.tolist(), strict=True
    )
    for tilt, tilt_squared, (atom, other) in directed_bonds:
        bond_count = len(topology.neighbors[atom])
        elements = tuple(topology.numbers[[atom, other]].tolist())
        types = (topology.atom_types[atom], topology.atom_types[other])
        if topology.has_lone_pair[atom]:
            stiffness = 0.6
            terminal_cosine = -0.55
        else:
            stiffness = 1.0 if bond_count > 1 else 0.3
            terminal_cosine = -0.75
        cosine = (terminal_cosine, -0.4, -0.28, -0.33)[min(bond_count, 4) - 1]
        saturation = indices["saturation"][atom]
        yield Term(indices["density"][atom], CONSTANT_INDEX, stiffness * cosine**2)
        yield Term(tilt, CONSTANT_INDEX, -2 * stiffness * cosine, 0.2, ("tilt", elements), types)
        yield Term(tilt_squared, CONSTANT_INDEX, stiffness, 0.25, ("tilt squared", elements), types)
        yield Term(tilt, saturation, 0, 0.2, ("bound tilt", elements), types)
        yield Term(tilt_squared, saturation, 0, 0.2, ("bound tilt squared", elements), types)


def generate_coupling_terms(
    topology: MolecularTopology, descriptors: AdsorptionDescriptors, indices: NamedArrays
) -> Iterator[Term]:
    """Yield cross terms, such as that of a bond that lengthens as its atom approaches the slab.

    Their prior mean is zero. Two coordinates are coupled if the atoms of one are a subset of the other's.
    """
    numbers = topology.numbers.tolist()
    coordinates = sorted(
        _generate_coordinates(topology, descriptors, indices), key=lambda coordinate: len(coordinate.atoms)
    )
    for inner, outer in combinations(coordinates, 2):
        if not set(inner.atoms) <= set(outer.atoms):
            continue
        if tuple(sorted((inner.family, outer.family))) in UNCOUPLED_FAMILY_PAIRS:
            continue
        # A tilt is directed. A bond, an angle or a torsion is the same when reversed.
        orderings = [outer.atoms] if outer.family == "tilt" else [outer.atoms, outer.atoms[::-1]]
        normalize = list if inner.family == "tilt" else sorted
        pattern = min(
            ([numbers[atom] for atom in ordering], normalize(ordering.index(atom) for atom in inner.atoms))
            for ordering in orderings
        )
        group = (
            inner.name,
            outer.name,
            repr(pattern),
            *sorted(topology.free_valences[list(inner.atoms)] > 0),
        )
        prior_std = COUPLING_PRIOR_STD_EV / (inner.typical_deviation * outer.typical_deviation)
        (outer_index,) = outer.descriptor_indices
        for inner_index in inner.descriptor_indices:
            yield Term(inner_index, outer_index, 0, prior_std, group)
            if outer.mean:
                yield Term(inner_index, CONSTANT_INDEX, 0, -outer.mean * prior_std, group)
        if inner.mean:
            yield Term(outer_index, CONSTANT_INDEX, 0, -inner.mean * prior_std, group)


def _generate_bond_terms(topology: MolecularTopology, indices: NamedArrays) -> Iterator[Term]:
    numbers = topology.numbers.tolist()
    saturation = indices["saturation"]
    for stretch, overstretch, atoms in zip(
        indices["stretch"], indices["overstretch"], topology.bonds.tolist(), strict=True
    ):
        i, j = sorted(atoms, key=topology.atom_types.__getitem__)
        elements = (numbers[i], numbers[j])
        types = (topology.atom_types[i], topology.atom_types[j])
        pi_order = topology.pi_orders[i, j]
        sigma_stiffness = 22 if elements == (1, 8) else 16 if 1 in elements else 12
        stiffness = sigma_stiffness + 14 * pi_order
        yield Term(overstretch, overstretch, 100)
        yield Term(stretch, CONSTANT_INDEX, 0, 0.8 + pi_order, ("length", elements), types)
        yield Term(stretch, stretch, stiffness, 0.15 * stiffness, ("stiffness", elements), types)
        for end, atom in enumerate((i, j)):  # binding to the slab consumes a π bond
            yield Term(
                stretch,
                saturation[atom],
                -3.5 * pi_order**0.5,
                1 + pi_order,
                ("elongation", elements, end),
                types,
            )
        if 1 not in elements:
            yield Term(
                saturation[i], saturation[j], -0.5 * min(pi_order, 1), 0.4, ("1,2 binding", elements), types
            )


def _generate_angle_terms(topology: MolecularTopology, indices: NamedArrays) -> Iterator[Term]:
    numbers = topology.numbers.tolist()
    atom_types = topology.atom_types
    saturation = indices["saturation"]
    stretches = dict(zip(map(frozenset, topology.bonds.tolist()), indices["stretch"], strict=True))
    for bend, (i, j, k) in zip(indices["bend"], topology.angles, strict=True):
        i, k = sorted((i, k), key=atom_types.__getitem__)
        elements = (numbers[i], numbers[j], numbers[k])
        label = (numbers[i], atom_types[j], numbers[k])
        is_unsaturated = topology.free_valences[j] > 0
        stiffness = 1.9 + 0.6 * (numbers[i] > 1) + 0.6 * (numbers[k] > 1)
        pi_order = min(topology.pi_orders[j].sum(), 1)
        cosine = -0.3 if topology.has_lone_pair[j] else -0.34 - 0.1 * is_unsaturated - 0.08 * pi_order
        cosine += 0.05 * (numbers[k] == 1 and not is_unsaturated) - 0.06 * (numbers[i] > 1)
        yield Term(bend, bend, stiffness)
        yield Term(bend, CONSTANT_INDEX, -2 * stiffness * cosine, 0.3, ("angle", elements), label)
        yield from _generate_centered_terms(bend, cosine, bend, cosine, 0.5, ("bending", elements), None)
        yield from _generate_centered_terms(
            bend, cosine, saturation[j], 0, 0.4, ("puckering", elements), label
        )
        yield Term(bend, saturation[j], -0.5 * is_unsaturated)
        yield Term(stretches[frozenset((i, j))], stretches[frozenset((j, k))], 1, 2, ("coupling", elements))
        if 1 not in elements:
            end_types = (atom_types[i], atom_types[k])
            yield Term(saturation[i], saturation[k], 0, 0.2, ("1,3 binding", elements), end_types)


def _generate_torsion_terms(topology: MolecularTopology, indices: NamedArrays) -> Iterator[Term]:
    numbers = topology.numbers.tolist()
    for torsion, torsion_squared, atoms in zip(
        indices["torsion"], indices["torsion_squared"], topology.torsions, strict=True
    ):
        _, j, k, _ = atoms
        elements = min(tuple(numbers[atom] for atom in ordering) for ordering in (atoms, atoms[::-1]))
        types = frozenset((topology.atom_types[j], topology.atom_types[k]))
        pi_order = max(topology.pi_orders[j].sum(), topology.pi_orders[k].sum())
        is_conjugated = topology.pi_orders[j, k] > 0 or topology.has_lone_pair[j] or topology.has_lone_pair[k]
        staggering = 0.006 * (topology.free_valences[j] + topology.free_valences[k] == 0)
        planarity = 0.1 * min(pi_order, 1) * is_conjugated
        yield Term(torsion, CONSTANT_INDEX, -3 * staggering, 0.03, ("cis", elements), types)
        yield Term(
            torsion_squared, CONSTANT_INDEX, -planarity, 0.03 + planarity / 2, ("planar", elements), types
        )
        yield Term(torsion, torsion_squared, 4 * staggering, 0.015, ("staggered", elements))


def _generate_centered_terms(
    first_index: int,
    first_center: float,
    second_index: int,
    second_center: float,
    prior_std: float,
    group: Hashable,
    label: Hashable,
) -> Iterator[Term]:
    """Yield a correction in (first − first_center)(second − second_center), without its constant."""
    yield Term(first_index, second_index, 0, prior_std, group, label)
    yield Term(first_index, CONSTANT_INDEX, 0, -second_center * prior_std, group, label)
    yield Term(second_index, CONSTANT_INDEX, 0, -first_center * prior_std, group, label)


def _estimate_binding_coefficients(topology: MolecularTopology, atom: int) -> tuple[float, float, float]:
    """Return the prior coefficients of the descriptors repulsion, sqrt_density and saturation of `atom`."""
    free_valence = topology.free_valences[atom]
    if free_valence:
        # The coefficients give the bond to a single slab atom this depth, at this gap.
        unpaired_valence = topology.unpaired_valences[atom]
        depth = 1.7 * unpaired_valence + 0.55 * min(free_valence - unpaired_valence, 1)
        gap = -0.08 - 0.1 * unpaired_valence**0.5
        decay_ratio = DENSITY_DECAY_PER_ANGSTROM / 2 / REPULSION_DECAY_PER_ANGSTROM
        repulsion = depth * decay_ratio / (1 - decay_ratio) * np.exp(REPULSION_DECAY_PER_ANGSTROM * gap)
        attraction = -depth / (1 - decay_ratio) * np.exp(DENSITY_DECAY_PER_ANGSTROM / 2 * gap)
        return repulsion, attraction, 0.0
    if topology.has_lone_pair[atom]:  # a dative bond, which one slab atom saturates
        return 0.3, 0.0, -0.95
    return (0.25, -0.12, 0.0) if topology.numbers[atom] == 1 else (0.8, 0.0, 0.0)


def _generate_coordinates(
    topology: MolecularTopology, descriptors: AdsorptionDescriptors, indices: NamedArrays
) -> Iterator[_Coordinate]:
    for atom, basis in enumerate(indices["gap_basis"]):
        for rank in range(COUPLED_GAP_COUNT):
            yield _Coordinate("gap", f"gap{rank}", (atom,), basis[:, rank].tolist(), 1.5)
    for atoms, index in zip(topology.bonds.tolist(), indices["stretch"], strict=True):
        yield _Coordinate("stretch", "stretch", tuple(atoms), [index], 0.06)
    for name in ("tilt", "tilt_squared"):
        for atoms, index in zip(descriptors.directed_bonds.tolist(), indices[name], strict=True):
            yield _Coordinate("tilt", name, tuple(atoms), [index], 0.7)
    for angle, index in zip(topology.angles, indices["bend"], strict=True):
        yield _Coordinate("bend", "bend", angle, [index], 0.2, -0.35)
    for name, mean in (("torsion", 0), ("torsion_squared", 0.5)):
        for torsion, index in zip(topology.torsions, indices[name], strict=True):
            yield _Coordinate("torsion", name, torsion, [index], 1.5, mean)
