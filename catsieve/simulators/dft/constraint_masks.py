"""ASE constraints in the form that VASP and pw.x accept: each atom is free or fixed along each axis."""

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixedLine, FixedPlane, FixScaled

from catsieve.core.errors import InputError


def compute_free_axis_mask(atoms: Atoms, axes: np.ndarray) -> np.ndarray:
    """Return the mask (atoms, 3) of the `axes` (3, 3) along which each atom may move.

    Raises:
        InputError: A constraint of `atoms` cannot be expressed as such a mask.
    """
    unit_axes = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    is_free = np.ones((len(atoms), 3), dtype=bool)
    for constraint in atoms.constraints:
        directions = _get_free_directions(constraint, atoms)
        is_axis_free = np.zeros(3, dtype=bool)
        if directions is not None and len(directions):
            projected_axes = unit_axes @ np.linalg.pinv(directions) @ directions
            is_axis_free = np.abs(unit_axes - projected_axes).max(axis=1) < 1e-5
        if directions is None or is_axis_free.sum() != len(directions):
            raise InputError(
                f"simulator.code cannot apply the {type(constraint).__name__} constraint of "
                f"{atoms.get_chemical_formula()}: fix whole atoms instead"
            )
        is_free[constraint.index] &= is_axis_free
    return is_free


def _get_free_directions(constraint: object, atoms: Atoms) -> np.ndarray | None:
    """Return a basis (directions, 3) of the motion that `constraint` allows; None for another type."""
    match constraint:
        case FixAtoms():
            return np.zeros((0, 3))
        case FixScaled():
            return atoms.cell.array[~constraint.mask]
        case FixCartesian():
            return np.eye(3)[~constraint.mask]
        case FixedLine():
            return constraint.dir[None]
        case FixedPlane():
            return np.linalg.svd(constraint.dir[None])[2][1:]
    return None
