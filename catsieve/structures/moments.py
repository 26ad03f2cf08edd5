"""The collinear magnetic moments of a structure, in μB: their extraction and comparison."""

from itertools import product
from typing import Any

import numpy as np
from ase import Atoms

from catsieve.core.errors import InputError

# The name of an array of a doped slab with moments: the spin sublattice (+1 or -1) at the dopant, else 0.
DOPANT_SIGNS = "dopant_signs"
MOMENT_TOLERANCE = 0.08  # calculated moments of equivalent atoms differ by less
MAX_TRANSVERSE_MOMENT = 0.1  # relative to the largest moment: canting by about 6°
_CALCULATED_ARRAYS = ("magmoms", "magmom", "final_magmoms", "final_magmom")


def adopt_moments(atoms: Atoms, name: str, use_calculated: bool = True, calculator: Any = None) -> None:
    """Set the initial moments of `atoms`, in place, to scalars from whichever moments it carries.

    Args:
        atoms: The structure to modify.
        name: Identifies the structure in error messages.
        use_calculated: Whether calculated moments replace the initial ones.
        calculator: The source of calculated moments; by default `atoms.calc`.

    Raises:
        InputError: If the moments are not finite or not collinear.
    """
    calculated = _get_calculated_moments(atoms, calculator or atoms.calc) if use_calculated else None
    if calculated is None and not atoms.has("initial_magmoms"):
        return
    moments = _to_collinear(atoms.get_initial_magnetic_moments(), name)
    if calculated is not None:
        calculated = _to_collinear(calculated, name)
        calculated = np.where(abs(calculated) < MOMENT_TOLERANCE, 0.0, calculated)
        # Some potentials, such as CHGNet, predict magnitudes only.
        loses_order = _has_both_signs(moments) and not _has_both_signs(calculated)
        if calculated.any() and not loses_order:
            moments = calculated
    if moments.any() or atoms.has("initial_magmoms"):
        atoms.arrays["initial_magmoms"] = moments


def reset_dopant_moment(slab: Atoms, index: int) -> None:
    """Remove the replaced atom's moment from the dopant at `index`, and keep its sign in `DOPANT_SIGNS`."""
    if not slab.has("initial_magmoms"):
        return
    signs = np.zeros(len(slab), int)
    signs[index] = -1 if slab.arrays["initial_magmoms"][index] < 0 else 1
    slab.arrays[DOPANT_SIGNS] = signs
    slab.arrays["initial_magmoms"][index] = 0


def get_clustered_moments(atoms: Atoms) -> np.ndarray:
    """Return the initial moments (atoms,), with each element's nearly equal magnitudes made equal."""
    moments = atoms.get_initial_magnetic_moments()
    for number in np.unique(atoms.numbers[moments != 0]):
        is_element = atoms.numbers == number
        magnitudes = abs(moments[is_element])
        sorted_magnitudes = np.sort(np.append(magnitudes, 0.0))
        cluster_starts = sorted_magnitudes[np.diff(sorted_magnitudes, prepend=-np.inf) > MOMENT_TOLERANCE]
        clusters = np.searchsorted(cluster_starts, magnitudes, side="right") - 1
        moments[is_element] = np.sign(moments[is_element]) * cluster_starts[clusters]
    return moments + 0.0  # no negative zero


def get_atom_types(atoms: Atoms, signed: bool = True) -> np.ndarray:
    """Return integers (atoms,) from 0, equal for atoms of one element and moment (magnitude, if unsigned)."""
    moments = get_clustered_moments(atoms)
    keys = np.column_stack([atoms.numbers, moments if signed else abs(moments)])
    return np.unique(keys, axis=0, return_inverse=True)[1]


def _get_calculated_moments(atoms: Atoms, calculator: Any) -> np.ndarray | None:
    results = getattr(calculator, "results", {})
    for source, name in product((results, atoms.arrays), _CALCULATED_ARRAYS):
        moments = source.get(name)
        if moments is not None and np.shape(moments) in ((len(atoms),), (len(atoms), 3)):
            return np.asarray(moments, float)
    # vasprun.xml has no local moments, but records the MAGMOM that the run started from.
    parameters = getattr(calculator, "parameters", None) or {}
    if parameters.get("ispin") == 2 and np.shape(parameters.get("magmom", ())) == (len(atoms),):
        moments = np.asarray(parameters["magmom"], float)
        return moments if _has_both_signs(moments) else None
    return None


def _has_both_signs(moments: np.ndarray) -> bool:
    return bool(moments.min() < 0 < moments.max())


def _to_collinear(moments: np.ndarray, name: str) -> np.ndarray:
    """Project vectors (atoms, 3) onto their common axis."""
    if not np.isfinite(moments).all():
        raise InputError(f"{name} has a magnetic moment that is not a number; correct it")
    if moments.ndim == 1:
        return moments
    axis = np.linalg.eigh(moments.T @ moments)[1][:, -1]
    axis *= np.sign(axis[abs(axis).argmax()])
    projected = moments @ axis
    transverse = np.linalg.norm(moments - np.outer(projected, axis), axis=1)
    if transverse.max() > max(MAX_TRANSVERSE_MOMENT * abs(projected).max(), MOMENT_TOLERANCE):
        raise InputError(
            f"{name} has non-collinear magnetic moments, and only collinear spin is supported;"
            " give one signed moment for each atom"
        )
    return projected.round(6) + 0.0
