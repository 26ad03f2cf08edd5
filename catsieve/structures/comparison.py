"""Equality of structures, within the precision of structure files."""

import numpy as np
from ase import Atoms

from catsieve.core.atoms_json import serialize_constraints

POSITION_TOLERANCE = 1e-4  # Å: above the rounding of structure files, and below any intended change
CRYSTAL_TOLERANCE = 1e-3  # Å and degrees: a CIF often has four decimals of a fractional coordinate


def are_arrays_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays have one shape, and differ by at most `POSITION_TOLERANCE`."""
    return first.shape == second.shape and bool((abs(first - second) <= POSITION_TOLERANCE).all())


def is_same_structure(first: Atoms, second: Atoms) -> bool:
    """Return whether elements, positions, cell, initial moments and constraints agree, atom by atom."""
    return (
        are_arrays_close(first.numbers, second.numbers)
        and are_arrays_close(first.positions, second.positions)
        and are_arrays_close(first.cell.array, second.cell.array)
        and are_arrays_close(first.get_initial_magnetic_moments(), second.get_initial_magnetic_moments())
        and serialize_constraints(first) == serialize_constraints(second)
    )


def is_same_crystal(first: Atoms, second: Atoms) -> bool:
    """Return whether two periodic cells differ only by a rotation, wrapping and atom order."""
    cell_difference = abs(first.cell.cellpar() - second.cell.cellpar()).max()
    if len(first) != len(second) or cell_difference > CRYSTAL_TOLERANCE:
        return False
    offsets = second.get_scaled_positions()[:, None] - first.get_scaled_positions()
    distances = np.linalg.norm((offsets - offsets.round()) @ first.cell.array, axis=-1)
    order = distances.argmin(axis=1)
    moments = first.get_initial_magnetic_moments()[order]
    return (
        distances.min(axis=1).max() <= CRYSTAL_TOLERANCE
        and are_arrays_close(first.numbers[order], second.numbers)
        and are_arrays_close(moments, second.get_initial_magnetic_moments())
    )
