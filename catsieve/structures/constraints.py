"""Transformation of a slab's ASE constraints under rotation and repetition."""

from copy import deepcopy
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixedLine, FixedPlane, FixScaled

from catsieve.core.errors import InputError


def get_fixed_mask(atoms: Atoms) -> np.ndarray:
    """Return a mask (atoms,) of the `atoms` that are fixed along all three axes."""
    is_fixed = np.zeros(len(atoms), dtype=bool)
    for constraint in atoms.constraints:
        is_per_axis = isinstance(constraint, FixCartesian | FixScaled)
        if isinstance(constraint, FixAtoms) or (is_per_axis and constraint.mask.all()):
            is_fixed[constraint.index] = True
    return is_fixed


def rotate_constraints(atoms: Atoms, rotation: np.ndarray) -> list[Any]:
    """Return the constraints of `atoms` for `positions @ rotation`, in a form independent of the cell."""
    is_fixed = get_fixed_mask(atoms)
    rotated: list[Any] = [FixAtoms(mask=is_fixed)] if is_fixed.any() else []
    for constraint in atoms.constraints:
        if isinstance(constraint, FixCartesian | FixScaled):
            axes = atoms.cell.array if isinstance(constraint, FixScaled) else np.eye(3)
            free_axes = axes[~constraint.mask] @ rotation
            if len(free_axes) == 1:
                rotated.append(FixedLine(constraint.index, free_axes[0]))
            elif len(free_axes) == 2:
                rotated.append(FixedPlane(constraint.index, np.cross(*free_axes)))
        elif isinstance(constraint, FixedLine | FixedPlane):
            rotated.append(type(constraint)(constraint.index, constraint.dir @ rotation))
        elif not isinstance(constraint, FixAtoms):
            rotated.append(deepcopy(constraint))
    return rotated


def repeat_slab(slab: Atoms, repeat: tuple[int, int]) -> Atoms:
    """Return the in-plane supercell of `slab`. Unlike `Atoms.repeat`, it keeps FixedLine and FixedPlane.

    Raises:
        InputError: If `slab` has another kind of constraint than those and FixAtoms.
    """
    if repeat == (1, 1):
        return slab.copy()

    unconstrained = slab.copy()
    unconstrained.set_constraint()
    supercell = unconstrained.repeat((*repeat, 1))
    index_offsets = len(slab) * np.arange(repeat[0] * repeat[1])[:, None]
    for constraint in deepcopy(slab.constraints):
        if not isinstance(constraint, FixAtoms | FixedLine | FixedPlane):
            raise InputError(
                f"its {type(constraint).__name__} constraint cannot be repeated; give the supercell"
            )
        constraint.index = (index_offsets + constraint.index).ravel()
        supercell.constraints.append(constraint)
    return supercell
