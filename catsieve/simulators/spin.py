"""The initial magnetic moments of a calculation. If they are all zero, it is not spin-polarized."""

from collections.abc import Collection, Mapping

import numpy as np
from ase import Atoms
from ase.data import ground_state_magnetic_moments
from ase.geometry import find_mic

from catsieve.core.job_kinds import System
from catsieve.core.jobs import Job
from catsieve.simulators.contacts import find_contacts, get_adsorbate_mask
from catsieve.structures.moments import DOPANT_SIGNS

# μB. These are overestimates, because an SCF reduces a moment more readily than it increases one.
DEFAULT_MOMENTS = {"V": 2.0, "Cr": 4.0, "Mn": 4.0, "Fe": 3.5, "Co": 2.5, "Ni": 1.5}
DEFAULT_MOMENTS |= {"Ce": 1.0, "Pr": 3.0, "Nd": 4.0, "Pm": 5.0, "Sm": 6.0, "Eu": 7.0, "Gd": 7.0}
DEFAULT_MOMENTS |= {"Tb": 6.0, "Dy": 5.0, "Ho": 4.0, "Er": 3.0, "Tm": 2.0}
SEED_MOMENT = 0.5  # μB. An SCF that starts with equal spin densities keeps them, even where they are unstable
MIN_MOMENT = 0.2  # μB; less may be the residue of a seed
TRIPLET_FORMULAS = {"O2", "S2", "OS", "HN", "CH2"}  # even-electron molecules with a triplet ground state

IONIC_ANIONS = ["O", "S", "Se", "Te", "F", "Cl", "Br", "I"]
PNICTOGENS = ["N", "P", "As", "Sb"]
NONMETALS = [*IONIC_ANIONS, *PNICTOGENS, "H", "B", "C", "Si", "Ge", "He", "Ne", "Ar", "Kr", "Xe"]
# Their d band stays partly filled in carbides, nitrides, phosphides, borides, silicides and hydrides.
D_BAND_METALS = ["Ti", "Zr", "Hf", "Nb", "Ta", "Mo", "W", "Tc", "Re", "Ru", "Os", "Rh", "Ir", "Pd", "Pt"]
D_BAND_METALS += ["V", "Cr", "Mn", "Fe", "Co", "Ni"]
# Dilute in a metal with no d states at the Fermi level, these keep an atom-like moment.
MAGNETIC_IMPURITIES = ["Ti", "Nb", "Ta", "Mo", "W", "Tc", "Re", "Ru", "Os"]
WEAKLY_HYBRIDIZING_HOSTS = ["Cu", "Ag", "Au", "Zn", "Cd", "Hg", "Li", "Na", "K", "Rb", "Cs"]
MAX_IMPURITY_FRACTION = 0.2  # of the atoms
MAX_PNICTOGEN_FRACTION = 0.6  # Ta3N5 and RuP2 are semiconductors
MIN_D_BAND_FRACTION = 0.3  # TiB2 and MoSi2 are metals
MAX_BOND_GAP_ANGSTROM = 0.35  # beyond the sum of covalent radii


def compute_initial_moments(
    job: Job,
    spin: str,
    element_moments: Mapping[str, float] | None = None,
    rule: str = "localized",
    frozen_f: Collection[str] = (),
) -> np.ndarray:
    """Return the initial moments (atoms,) in μB; all zero for a calculation that is not polarized.

    Args:
        job: The job.
        spin: The value of `simulator.spin`.
        element_moments: The user's moments by element, for dopants and elements with none in the structure.
        rule: The value of `simulator.spin_rule`.
        frozen_f: The elements whose pseudopotentials have the 4f shell in the core.
    """
    atoms = job.atoms
    is_localized_rule = rule == "localized"
    if job.kind.system is System.MOLECULE:
        return _get_molecule_moments(atoms, keep_singlet=is_localized_rule)
    if spin == "off":
        return np.zeros(len(atoms))

    # The adsorbate does not affect whether a cell is polarized, so that it matches its clean slab.
    is_host = ~get_adsorbate_mask(atoms) if job.kind.has_adsorbate else np.full(len(atoms), True)
    element_moments = element_moments or {}
    moments = atoms.get_initial_magnetic_moments() * is_host
    is_from_clean_slab = job.kind.has_adsorbate and moments.any() and not atoms.has(DOPANT_SIGNS)
    if not is_from_clean_slab:
        frozen_f = frozen_f if is_localized_rule else ()
        moments[np.isin(atoms.symbols, list(frozen_f))] = 0
        defaults = {symbol: moment for symbol, moment in DEFAULT_MOMENTS.items() if symbol not in frozen_f}
        seed = SEED_MOMENT if spin == "on" else 0.0
        defaults |= element_moments
        default_moments = np.array([defaults.get(symbol, seed) for symbol in atoms.symbols])
        signs = atoms.arrays.get(DOPANT_SIGNS, np.zeros(len(atoms)))
        is_given = moments != 0
        if is_localized_rule:  # A zero among nonzero moments of one element is low spin, as in Co3O4.
            is_given |= np.isin(atoms.numbers, atoms.numbers[is_given]) & (signs == 0)
        moments = np.where(is_given, moments, default_moments * np.where(signs < 0, -1, 1)) * is_host + 0.0
    if not is_localized_rule or not (spin == "on" or _can_localize_spin(atoms, is_host)):
        return moments

    # A clean slab may have relaxed to zero moments, while its adsorbate still unpairs an electron.
    if abs(moments).max() < MIN_MOMENT:
        seeds = np.array(
            [0.0 if element_moments.get(symbol) == 0 else SEED_MOMENT for symbol in atoms.symbols]
        )
        return seeds if seeds[is_host].any() else moments
    return moments if is_host.all() else _seed_adsorbate(atoms, moments, is_host)


def _can_localize_spin(atoms: Atoms, is_host: np.ndarray) -> bool:
    """Return False if the atoms in the mask `is_host` are a metal, which screens an unpaired electron."""
    symbols = np.array(atoms.get_chemical_symbols())

    def get_fraction(elements: list[str]) -> float:
        return float(np.isin(symbols[is_host], elements).mean())

    if get_fraction(NONMETALS) >= MAX_IMPURITY_FRACTION and (
        get_fraction(D_BAND_METALS) < MIN_D_BAND_FRACTION
        or get_fraction(IONIC_ANIONS) >= MAX_IMPURITY_FRACTION
        or get_fraction(PNICTOGENS) >= MAX_PNICTOGEN_FRACTION
    ):
        return True
    if get_fraction(MAGNETIC_IMPURITIES) and get_fraction(WEAKLY_HYBRIDIZING_HOSTS) >= 0.75:
        return True

    # A metal may support an oxide film or cluster, or a covalent sheet such as graphene or h-BN.
    is_metal = is_host & ~np.isin(symbols, NONMETALS)
    is_anion = is_host & np.isin(symbols, IONIC_ANIONS)
    is_covalent = is_host & np.isin(symbols, ["C", "N"])
    return (
        _get_max_coordination(atoms, is_metal, is_anion) >= 3
        or _get_max_coordination(atoms, is_covalent, is_covalent | (is_host & (symbols == "B"))) >= 3
    )


def _get_max_coordination(atoms: Atoms, center_mask: np.ndarray, neighbor_mask: np.ndarray) -> int:
    if not (center_mask.any() and neighbor_mask.any()):
        return 0
    bonds = find_contacts(atoms, center_mask, neighbor_mask, MAX_BOND_GAP_ANGSTROM)
    return int(np.bincount(bonds.first).max(initial=0))


def _seed_adsorbate(atoms: Atoms, moments: np.ndarray, is_host: np.ndarray) -> np.ndarray:
    """Seed the adsorbate parallel to the nearest moment, so that spin-reversed sites start alike."""
    magnetic_indices = np.flatnonzero(abs(moments) >= MIN_MOMENT)
    offsets = atoms.positions[magnetic_indices, None] - atoms.positions[~is_host]
    distances = find_mic(offsets.reshape(-1, 3), atoms.cell, atoms.pbc)[1].reshape(len(magnetic_indices), -1)
    nearest_index = magnetic_indices[distances.min(axis=1).argmin()]
    return np.where(is_host, moments, SEED_MOMENT * np.sign(moments[nearest_index]))


def _get_molecule_moments(atoms: Atoms, keep_singlet: bool) -> np.ndarray:
    """Keep a given spin state that fits the electron count; otherwise take the ground state."""
    if len(atoms) == 1:
        return ground_state_magnetic_moments[atoms.numbers]
    moments = atoms.get_initial_magnetic_moments()
    electron_count = atoms.numbers.sum()
    is_given = moments.any() or (keep_singlet and atoms.has("initial_magmoms"))
    if is_given and round(moments.sum()) % 2 == electron_count % 2:
        return moments * round(moments.sum()) / moments.sum() if moments.sum() else moments
    unpaired_count = 2 if atoms.get_chemical_formula() in TRIPLET_FORMULAS else electron_count % 2
    return np.full(len(atoms), unpaired_count / len(atoms))
