"""Detecting whether a relaxation ended in another structure than the one that the job requested.

Lengths are in Å. A gap is a distance minus both covalent radii. The thresholds leave a margin between
bonded and broken, so that an ordinary relaxation is not flagged. Each `_detect_*` function compares the
`start` and `end` geometries, and returns a description or None.
"""

from collections.abc import Callable

import numpy as np
from ase import Atoms
from ase.data.vdw_alvarez import vdw_radii
from ase.formula import Formula

from catsieve.core.job_kinds import JobKind, System
from catsieve.simulators.contacts import (
    Contacts,
    find_contacts,
    find_site_contacts,
    find_surface_contacts,
    get_adsorbate_mask,
)
from catsieve.structures.binding_sites import MAX_BOUND_GAP_ANGSTROM, SITE_KINDS
from catsieve.structures.constraints import get_fixed_mask

type Detector = Callable[[Atoms, Atoms], str | None]

BONDED_GAP_ANGSTROM = 0.5  # the largest gap of a bond to or within the slab
MAX_MOLECULAR_BOND_GAP_ANGSTROM = 0.25
MIN_BROKEN_BOND_GAP_ANGSTROM = 0.55  # within a molecule
MIN_BURIAL_DEPTH_ANGSTROM = 0.4  # below the neighboring slab atoms
MAX_OPENING_DEGREES = 150  # between the azimuths of the slab atoms that cover a buried atom
RECONSTRUCTION_DISPLACEMENT_ANGSTROM = 1.2  # less than the slip that changes a close-packed stacking
SIGNIFICANT_DISPLACEMENT_ANGSTROM = 0.5  # more than a relaxation within one site
MAX_LAYER_SPACING_ANGSTROM = 3.0
VAN_DER_WAALS_MARGIN_ANGSTROM = 0.3  # without dispersion, a functional binds beyond the sum of the radii
MAX_MOMENT_CHANGE = 1.0  # μB
# Stable gases whose bonds do not follow the usual valences.
STABLE_GAS_FORMULAS = {"CO", "NO", "NO2", "N2O", "O3", "O2S", "O3S"}


def find_anomaly(kind: JobKind, start: Atoms, end: Atoms) -> str | None:
    """Return why the relaxed structure does not represent the job, or None.

    Args:
        kind: The job's kind, which selects the checks.
        start: The job's initial geometry.
        end: The relaxed geometry, with the final magnetic moments as its initial ones.

    Returns:
        A description that starts with the type of anomaly, such as "desorbed: ...".
    """
    detectors: list[Detector] = []
    if kind.has_adsorbate:
        detectors = [
            _detect_reaction,
            _detect_extraction,
            _detect_desorption,
            _detect_subsurface_atom,
            _detect_reconstruction,
            _detect_moment_jump,
        ]
    elif kind.system is System.SLAB:
        detectors = [_detect_disintegration]
    elif kind.system is System.MOLECULE:
        detectors = [_detect_dissociation, _detect_multiplicity_change]
    return next(filter(None, (detect(start, end) for detect in detectors)), None)


def find_notes(kind: JobKind, start: Atoms, end: Atoms) -> tuple[str, ...]:
    """Return descriptions of the changes from `start` to `end` that are valid for a job of this `kind`.

    A clean slab may reconstruct, because its adsorbed jobs start from the relaxed geometry.
    """
    detectors: list[Detector] = []
    if kind.has_adsorbate:
        detectors = [_detect_site_change, _detect_physisorption]
    elif kind.system is System.SLAB:
        detectors = [_detect_reconstruction]
    return tuple(filter(None, (detect(start, end) for detect in detectors)))


def _detect_dissociation(start: Atoms, end: Atoms, molecule_mask: np.ndarray | None = None) -> str | None:
    if molecule_mask is None:
        molecule_mask = np.full(len(start), True)
    bonds = _find_molecular_bonds(start, molecule_mask)
    is_broken = (bonds.compute_gaps(end) > MIN_BROKEN_BOND_GAP_ANGSTROM) & ~bonds.image.any(axis=1)
    if is_broken.any():
        return f"dissociated: its {_format_bond(start, bonds[is_broken])} bond broke"
    return None


def _detect_reaction(start: Atoms, end: Atoms) -> str | None:
    is_adsorbate = get_adsorbate_mask(start)
    if reason := _detect_dissociation(start, end, is_adsorbate):
        return reason
    initial_bonds = _find_molecular_bonds(start, is_adsorbate)
    final_bonds = _find_molecular_bonds(end, is_adsorbate)

    # A proton moves very little to cross a hydrogen bond, so compare its bond partners too.
    partner_by_atom = np.full(len(start), -1)
    partner_by_atom[initial_bonds.first] = initial_bonds.second
    initial_partners = partner_by_atom[final_bonds.first]
    is_hydrogen = start.numbers[final_bonds.first] == 1
    is_proton_transfer = is_hydrogen & (initial_partners >= 0) & (initial_partners != final_bonds.second)
    is_new = (final_bonds.compute_gaps(start) > MIN_BROKEN_BOND_GAP_ANGSTROM) | is_proton_transfer
    if is_new.any():
        return f"rearranged: a new {_format_bond(start, final_bonds[is_new])} bond formed"
    return None


def _detect_extraction(start: Atoms, end: Atoms) -> str | None:
    is_slab = ~get_adsorbate_mask(start)
    is_displaced = is_slab & (_compute_displacements(start, end) > SIGNIFICANT_DISPLACEMENT_ANGSTROM)
    if not is_displaced.any():
        return None
    surface_contacts = find_surface_contacts(end)
    lattice_contacts = find_contacts(start, is_displaced, is_slab)
    for index in np.unique(surface_contacts.second[surface_contacts.gap < BONDED_GAP_ANGSTROM]):
        bonds = lattice_contacts[
            (lattice_contacts.first == index) & (lattice_contacts.gap < BONDED_GAP_ANGSTROM)
        ]
        is_stretched = bonds.compute_gaps(end) > bonds.gap + SIGNIFICANT_DISPLACEMENT_ANGSTROM
        if bonds and is_stretched.mean() >= 0.5:
            return f"extracted: the adsorbate pulled {_format_atom(end, index)} out of the lattice"
    return None


def _detect_desorption(start: Atoms, end: Atoms) -> str | None:
    if is_bound(end) or _is_physisorbed(end):
        return None
    return "desorbed: the adsorbate has no bond to the surface"


def _detect_physisorption(start: Atoms, end: Atoms) -> str | None:
    return None if is_bound(end) else "physisorbed"


def _detect_subsurface_atom(start: Atoms, end: Atoms) -> str | None:
    buried_indices = _find_buried_atoms(end)
    if buried_indices:
        buried_indices -= _find_buried_atoms(start)
    if buried_indices:
        return f"subsurface: {_format_atom(end, min(buried_indices))} went below the surface"
    return None


def _detect_reconstruction(start: Atoms, end: Atoms) -> str | None:
    displacements = _compute_displacements(start, end) * ~get_adsorbate_mask(start)
    if displacements.max() > RECONSTRUCTION_DISPLACEMENT_ANGSTROM:
        return f"reconstructed: {_format_atom(end, displacements.argmax())} moved {displacements.max():.1f} Å"
    return None


def _detect_disintegration(start: Atoms, end: Atoms) -> str | None:
    def get_max_layer_spacing(atoms: Atoms) -> float:
        return np.diff(np.sort(atoms.positions[:, 2])).max(initial=0.0)

    limit = max(
        MAX_LAYER_SPACING_ANGSTROM, get_max_layer_spacing(start) + RECONSTRUCTION_DISPLACEMENT_ANGSTROM
    )
    if get_max_layer_spacing(end) > limit:
        return "disintegrated: atoms left the clean slab"
    return None


def _detect_moment_jump(start: Atoms, end: Atoms) -> str | None:
    """Detect a change of magnetic state. A surface bond may quench the moments of its own atoms."""
    initial = start.get_initial_magnetic_moments()
    final = end.get_initial_magnetic_moments()
    if not (initial.any() or final.any()):
        return None
    if initial @ final < 0:
        final = -final  # A global spin reversal gives the same state.
    contacts = find_surface_contacts(end)
    may_be_quenched = get_adsorbate_mask(start)
    may_be_quenched[contacts.second[contacts.gap < BONDED_GAP_ANGSTROM]] = True
    is_flipped = (initial * final < 0) & (np.minimum(abs(initial), abs(final)) > MAX_MOMENT_CHANGE / 2)
    has_jumped = is_flipped | (~may_be_quenched & (abs(final - initial) > MAX_MOMENT_CHANGE))
    if not has_jumped.any():
        return None
    index = has_jumped.argmax()
    return f"moment jump: {_format_atom(end, index)} went from {initial[index]:.1f} to {final[index]:.1f} μB"


def _detect_multiplicity_change(start: Atoms, end: Atoms) -> str | None:
    expected = abs(start.get_initial_magnetic_moments().sum())
    actual = abs(end.get_initial_magnetic_moments().sum())
    if abs(actual - expected) > MAX_MOMENT_CHANGE / 2:
        return f"moment jump: the molecule has {actual:.1f} μB, and its ground state {expected:.0f}"
    return None


def _detect_site_change(start: Atoms, end: Atoms) -> str | None:
    def get_site_atoms(site: Contacts) -> set[tuple[int, ...]]:
        return {(index, *image) for index, image in zip(site.second, site.image, strict=True)}

    lateral_displacements = np.linalg.norm((end.positions - start.positions)[:, :2], axis=1)
    if not (lateral_displacements > SIGNIFICANT_DISPLACEMENT_ANGSTROM).any():
        return None
    initial_site = find_site_contacts(start)
    final_site = find_site_contacts(end)
    if not (initial_site and final_site) or get_site_atoms(initial_site) == get_site_atoms(final_site):
        return None
    distance = lateral_displacements[final_site.first[0]]
    if distance > SIGNIFICANT_DISPLACEMENT_ANGSTROM:
        initial_name = _format_site(start, initial_site)
        return f"moved {distance:.1f} Å from {initial_name} to {_format_site(end, final_site)}"
    return None


def _find_molecular_bonds(atoms: Atoms, molecule_mask: np.ndarray) -> Contacts:
    """Return the covalent bonds. A hydrogen bonds only to its nearest atom, which excludes hydrogen bonds."""
    pairs = find_contacts(atoms, molecule_mask, molecule_mask, MAX_MOLECULAR_BOND_GAP_ANGSTROM)
    min_gaps = np.full(len(atoms), np.inf)
    np.minimum.at(min_gaps, pairs.first, pairs.gap)
    gap_limits = np.where(atoms.numbers == 1, min_gaps + 1e-9, np.inf)
    return pairs[pairs.gap <= np.minimum(gap_limits[pairs.first], gap_limits[pairs.second])]


def is_bound(atoms: Atoms) -> bool:
    """Return whether the adsorbate of `atoms` has a chemical bond to the surface."""
    return bool((find_surface_contacts(atoms).gap < MAX_BOUND_GAP_ANGSTROM).any())


def _is_physisorbed(atoms: Atoms) -> bool:
    """Return whether the adsorbate is a stable molecule in van der Waals contact with the slab.

    A fragment at that distance has desorbed.
    """
    is_adsorbate = get_adsorbate_mask(atoms)
    radii = np.nan_to_num(vdw_radii[atoms.numbers], nan=2.5)
    pairs = find_contacts(atoms, is_adsorbate, ~is_adsorbate, max_gap=3.0)
    max_distances = radii[pairs.first] + radii[pairs.second] + VAN_DER_WAALS_MARGIN_ANGSTROM
    is_in_contact = np.linalg.norm(pairs.vector, axis=1) < max_distances
    return bool(is_in_contact.any()) and _is_stable_molecule(atoms, is_adsorbate)


def _is_stable_molecule(atoms: Atoms, molecule_mask: np.ndarray) -> bool:
    """Return whether all free valences of the molecule pair up into multiple bonds."""
    import networkx  # These two imports are slow, and seldom needed.

    from catsieve.structures.smiles import VALENCES, count_free_valences

    if atoms.symbols[molecule_mask].get_chemical_formula() in STABLE_GAS_FORMULAS:
        return True
    bonds = _find_molecular_bonds(atoms, molecule_mask)
    bonds = bonds[(bonds.first < bonds.second) & ~bonds.image.any(axis=1)]
    edges = list(zip(bonds.first.tolist(), bonds.second.tolist(), strict=True))
    free_valences = np.array(count_free_valences(atoms.numbers.tolist(), edges)) * molecule_mask
    # Each free valence is a node, with an edge to each free valence of a bonded atom.
    graph = networkx.Graph(
        [
            ((first, first_valence), (second, second_valence))
            for first, second in edges
            for first_valence in range(free_valences[first])
            for second_valence in range(free_valences[second])
        ]
    )
    paired_count = 2 * len(networkx.max_weight_matching(graph, maxcardinality=True))
    return paired_count == free_valences.sum() and set(atoms.numbers[molecule_mask]) <= VALENCES.keys()


def _find_buried_atoms(atoms: Atoms) -> set[int]:
    """Return the adsorbate atoms with slab atoms directly above, or above on all sides (unlike at a step)."""
    contacts = find_surface_contacts(atoms)
    above = contacts[
        (contacts.gap < BONDED_GAP_ANGSTROM) & (contacts.vector[:, 2] > MIN_BURIAL_DEPTH_ANGSTROM)
    ]
    buried_indices = set()
    for index in np.unique(above.first):
        x, y, z = above.vector[above.first == index].T
        azimuths = np.sort(np.degrees(np.arctan2(y, x)))
        widest_opening = np.diff(azimuths, append=azimuths[0] + 360).max()
        if (np.hypot(x, y) < z / 2).any() or widest_opening < MAX_OPENING_DEGREES:
            buried_indices.add(int(index))
    return buried_indices


def _compute_displacements(start: Atoms, end: Atoms) -> np.ndarray:
    """Return the distances (atoms,) that the atoms moved, without a rigid translation of the slab.

    An unconstrained slab may drift, and a code's coordinates may be shifted from the job's.
    """
    shifts = end.positions - start.positions
    is_fixed = get_fixed_mask(start)
    is_anchor = is_fixed if is_fixed.any() else ~get_adsorbate_mask(start)
    return np.linalg.norm(shifts - np.median(shifts[is_anchor], axis=0), axis=1)


def _format_atom(atoms: Atoms, index: int | np.integer) -> str:
    return f"{atoms.symbols[int(index)]} (atom {index})"


def _format_bond(atoms: Atoms, bonds: Contacts) -> str:
    return f"{atoms.symbols[bonds.first[0]]}-{atoms.symbols[bonds.second[0]]}"


def _format_site(atoms: Atoms, site: Contacts) -> str:
    formula = Formula.from_list(list(atoms.symbols[site.second]))
    return f"{SITE_KINDS.get(len(site), 'hollow')} {formula:hill}"
