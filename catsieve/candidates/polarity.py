"""Tasker's criterion: a termination is polar if its repeat unit has a dipole along the surface normal."""

import numpy as np
from ase.data import atomic_numbers
from ase.symbols import symbols2numbers

MIN_POLAR_CHARGE_DENSITY = 0.005  # bound surface charge, in anion charges per Å²; CdTe(111) has 0.014
MIN_ANION_FRACTION = 0.15  # of the atoms; a structure with fewer counts as a metal with impurities


def _index_by_atomic_number(symbols_by_value: dict[int, str]) -> dict[int, int]:
    """Invert {value: "space-separated symbols"} to {atomic number: value}."""
    return {
        atomic_numbers[symbol]: value
        for value, symbols in symbols_by_value.items()
        for symbol in symbols.split()
    }


_ANION_CHARGES = _index_by_atomic_number({-1: "F Cl Br I H", -2: "O S Se Te", -3: "N P As B", -4: "C Si"})
_ELECTRONEGATIVITY_ORDER = [
    atomic_numbers[symbol]
    for symbol in ["F", "O", "Cl", "N", "Br", "I", "S", "C", "Se", "H", "P", "As", "Te", "B", "Si"]
]
_CATION_CHARGES = _index_by_atomic_number(
    {1: "H Li Na K Rb Cs", 2: "Be Mg Ca Sr Ba Zn Cd", 3: "B Al Ga In Sc Y La Pr Nd Sm Gd Bi", 4: "C Si Zr Hf"}
    | {5: "P As Nb Ta", 6: "S Se"}
)

_SEMIMETALS = symbols2numbers("BSiGeSbBi")
_CHALCOGENS = symbols2numbers("OSSeTe")
_HALOGENS = symbols2numbers("FClBrI")
# The electrons that each transition metal can donate. The d shell of Cu, Ag and Au stays full.
_VALENCE_ELECTRONS = _index_by_atomic_number(
    {1: "Cu Ag Au", 3: "Sc Y La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu", 4: "Ti Zr Hf Th", 5: "V Nb Ta"}
    | {6: "Cr Mo W U Pu", 7: "Mn Tc Re", 8: "Fe Ru Os", 9: "Co Rh Ir", 10: "Ni Pd Pt"}
)


def is_metallic(numbers: np.ndarray) -> bool:
    """Return whether a crystal with the atomic `numbers` has conduction electrons to screen a dipole.

    True of metals, intermetallics, borides and silicides. Also true of the carbides of transition metals,
    and of their nitrides, phosphides, hydrides and metal-rich chalcogenides that have excess electrons:
    TiN and Ni3S2, but not ScN, Ta3N5 or Cu2O.
    """
    is_semimetal = np.isin(numbers, _SEMIMETALS)
    is_anion = np.isin(numbers, list(_ANION_CHARGES)) & ~is_semimetal
    if (is_anion | is_semimetal).all():
        return False
    if is_anion.mean() < MIN_ANION_FRACTION:
        return True
    electrons = np.array([_VALENCE_ELECTRONS.get(number, 0) for number in numbers[~is_anion]])
    metal_count = np.count_nonzero(electrons)
    anions = numbers[is_anion]
    if 2 * metal_count < len(electrons) or np.isin(anions, _HALOGENS).any():
        return False
    if np.isin(anions, _CHALCOGENS).any() and len(anions) >= metal_count:
        return False
    if np.isin(anions, symbols2numbers("CN")).sum() >= 2 * len(electrons):  # cyanides, azides, acetylides
        return False
    is_carbide = (anions == atomic_numbers["C"]).all()
    return bool(is_carbide or electrons.sum() > -sum(_ANION_CHARGES[number] for number in anions))


def is_polar(numbers: np.ndarray, heights: np.ndarray, area: float, thickness: float) -> bool:
    """Return whether a repeat unit or a slab has a dipole along z. Elements and alloys of metals never do.

    Args:
        numbers: The atomic numbers (atoms,).
        heights: Their z coordinates (atoms,) in Å.
        area: The cell's in-plane area in Å².
        thickness: The height of the repeat unit or slab in Å.
    """
    charges = assign_formal_charges(numbers)
    return bool(abs(charges @ heights) > MIN_POLAR_CHARGE_DENSITY * -charges.min() * area * thickness)


def assign_formal_charges(numbers: np.ndarray) -> np.ndarray:
    """Return formal charges (atoms,) for the atomic `numbers` that sum to zero; all zero for a metal.

    Anions close their shells. Metals with several oxidation states share the charge that remains after the
    other cations.
    """
    elements = [number for number in _ELECTRONEGATIVITY_ORDER if number in numbers]
    # With a more electronegative element, H, C, P and S are cations, as in a hydroxide or a phosphate.
    anion_elements = elements[:1] + [number for number in elements if number in _ELECTRONEGATIVITY_ORDER[:6]]
    is_anion = np.isin(numbers, anion_elements)
    if is_anion.mean() < MIN_ANION_FRACTION or is_anion.all():
        return np.zeros(len(numbers))
    charges = np.array([_CATION_CHARGES.get(number, 0) for number in numbers], float)
    charges[is_anion] = [_ANION_CHARGES[number] for number in numbers[is_anion]]
    is_variable = charges == 0
    if is_variable.any():
        charges[is_variable] = -charges.sum() / is_variable.sum()
    else:
        charges[~is_anion] *= -charges[is_anion].sum() / charges[~is_anion].sum()
    return charges
