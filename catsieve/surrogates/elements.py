"""Element properties, indexed by atomic number. They let a model interpolate to unseen elements."""

import numpy as np
from ase.data import chemical_symbols, covalent_radii

# Pauling scale, one period a row. A noble gas without a value repeats the adjacent element's.
_ELECTRONEGATIVITY = """
2.20 4.16
0.98 1.57 2.04 2.55 3.04 3.44 3.98 3.98
0.93 1.31 1.61 1.90 2.19 2.58 3.16 3.16
0.82 1.00 1.36 1.54 1.63 1.66 1.55 1.83 1.88 1.91 1.90 1.65 1.81 2.01 2.18 2.55 2.96 3.00
0.82 0.95 1.22 1.33 1.60 2.16 1.90 2.20 2.28 2.20 1.93 1.69 1.78 1.96 2.05 2.10 2.66 2.60
0.79 0.89 1.10 1.12 1.13 1.14 1.13 1.17 1.20 1.20 1.10 1.22 1.23 1.24 1.25 1.10 1.27
1.30 1.50 2.36 1.90 2.20 2.20 2.28 2.54 2.00 1.62 1.87 2.02 2.00 2.20 2.20
0.70 0.90 1.10 1.30 1.50 1.38 1.36 1.28 1.30
"""
# Cohesive energy of the elemental solid, in eV/atom.
_COHESIVE_ENERGY = """
2.26 0.00
1.63 3.32 5.81 7.37 4.92 2.60 0.84 0.02
1.11 1.51 3.39 4.63 3.43 2.85 1.40 0.08
0.93 1.84 3.90 4.85 5.31 4.10 2.92 4.28 4.39 4.44 3.49 1.35 2.81 3.85 2.96 2.46 1.22 0.12
0.85 1.72 4.37 6.25 7.57 6.82 6.85 6.74 5.75 3.89 2.95 1.16 2.52 3.14 2.75 2.19 1.11 0.16
0.80 1.90 4.47 4.32 3.70 3.40 3.20 2.14 1.86 4.14 4.05 3.04 3.14 3.29 2.42 1.60 4.43
6.44 8.10 8.90 8.03 8.17 6.94 5.84 3.81 0.67 1.88 2.03 2.18 1.50 1.00 0.20
0.80 1.66 4.25 6.20 6.00 5.55 4.73 3.60 2.73
"""
# Bond energy of the diatomic oxide, in kJ/mol: the usual measure of how strongly an element adsorbs.
_OXIDE_BOND_ENERGY = """
430 0
340 437 809 1076 632 498 220 0
270 358 502 800 589 518 267 0
272 383 671 667 637 461 362 407 397 366 287 159 374 657 484 430 238 0
276 426 714 766 727 502 548 528 405 238 221 236 346 528 434 377 240 36
293 562 798 790 740 703 674 573 473 715 694 615 606 606 514 388 669
801 839 720 627 575 414 418 223 269 213 382 337 340 240 0
290 560 794 877 801 755 731 656 553
"""

ATOMIC_NUMBERS = np.arange(len(chemical_symbols))
COVALENT_RADIUS = covalent_radii  # Å


def _parse_element_table(text: str) -> np.ndarray:
    """Return the values by atomic number. Index 0 is padding, and heavier elements repeat the last value."""
    values = np.array(text.split(), float)
    return np.pad(values, (1, len(ATOMIC_NUMBERS) - len(values) - 1), mode="edge")


ELECTRONEGATIVITY = _parse_element_table(_ELECTRONEGATIVITY)
_PERIOD_ENDS = np.array([0, 2, 10, 18, 36, 54, 86, 118])
PERIOD = np.searchsorted(_PERIOD_ENDS, ATOMIC_NUMBERS).clip(1)
_FROM_START = ATOMIC_NUMBERS - _PERIOD_ENDS[PERIOD - 1]
_TO_END = _PERIOD_ENDS[PERIOD] - ATOMIC_NUMBERS
GROUP = np.where((_FROM_START <= 2) & (_TO_END > 0), _FROM_START, np.maximum(18 - _TO_END, 3))
# Metals lie left of the diagonal from B to At, and below the first period.
IS_METAL = (GROUP <= PERIOD + 10) & (PERIOD > 1)
_IS_D_BLOCK = (GROUP >= 3) & (GROUP <= 12)
_D_FILLING = np.clip(GROUP - 1, 0, 10) / 10 * (PERIOD > 3)

# Shape (elements, 9), each column scaled to order one.
ELEMENT_PROPERTIES = np.stack(
    [
        ~IS_METAL * 1.0,
        (GROUP - 8) / 4 * IS_METAL,
        4 * _D_FILLING * (1 - _D_FILLING) * _IS_D_BLOCK,
        (PERIOD - 5) / 2 * IS_METAL,
        # Among metals, electronegativity correlates poorly with binding.
        (ELECTRONEGATIVITY - 2) * np.where(IS_METAL, 0.5, 1.5),
        (_parse_element_table(_COHESIVE_ENERGY) - 5) / 3,
        (COVALENT_RADIUS - 1.4) * 2,
        np.maximum(GROUP - 12, 0) / 3,
        (_parse_element_table(_OXIDE_BOND_ENERGY) - 500) / 300,
    ],
    axis=1,
)
