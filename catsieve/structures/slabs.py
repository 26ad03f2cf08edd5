"""Slab geometry: orientation, wrapping and layers. Lengths are in Å.

An upright slab has its first two cell vectors in the xy plane, its atoms contiguous along z, and its
adsorption face towards +z.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

from catsieve.core.errors import InputError
from catsieve.structures.constraints import get_fixed_mask, rotate_constraints

MIN_VACUUM_ANGSTROM = 4.0  # wider than the interlayer gap of a layered crystal
DEFAULT_VACUUM_ANGSTROM = 15.0
VACUUM_FRACTION_BELOW = 1 / 3  # the rest is above the slab, for adsorbates
LAYER_GAP_ANGSTROM = 0.3  # atoms that are closer in height belong to one rumpled layer
SLAB_PBC = (True, True, False)
_NEIGHBOR_CELLS = np.array(list(np.ndindex(3, 3))) - 1


class Pose(NamedTuple):
    """The geometry of a structure after a rigid motion, with the rotation that was applied."""

    cell: np.ndarray  # (3, 3)
    positions: np.ndarray  # (atoms, 3)
    rotation: np.ndarray  # (3, 3), proper; it acts on row vectors


def orient_slab(atoms: Atoms, adsorbate_mask: np.ndarray | None = None) -> Atoms:
    """Return an upright copy of `atoms`. See `compute_upright_poses` for the parameters and errors."""
    return apply_pose(atoms, compute_upright_pose(atoms, adsorbate_mask))


def flip_slab(slab: Atoms) -> Atoms:
    """Return an upright copy of the upright `slab`, with its opposite face up."""
    rotation = np.diag([1.0, -1.0, -1.0])
    cell = np.vstack([slab.cell[[1, 0]] @ rotation, slab.cell[2]])
    shift = np.array([0, 0, slab.positions[:, 2].min() + slab.positions[:, 2].max()])
    return apply_pose(slab, Pose(cell, slab.positions @ rotation + shift, rotation))


def apply_pose(atoms: Atoms, pose: Pose) -> Atoms:
    """Return a copy of `atoms` in `pose`, with its tags, moments and constraints, but no results or info."""
    return Atoms(
        atoms.numbers,
        pose.positions,
        cell=pose.cell,
        pbc=SLAB_PBC,
        tags=atoms.get_tags(),
        magmoms=atoms.arrays.get("initial_magmoms"),
        constraint=rotate_constraints(atoms, pose.rotation),
    )


def compute_upright_pose(atoms: Atoms, adsorbate_mask: np.ndarray | None = None) -> Pose:
    """Return `compute_upright_poses` for one structure, with an `adsorbate_mask` of shape (atoms,)."""
    poses = compute_upright_poses([atoms], None if adsorbate_mask is None else adsorbate_mask[None])
    return Pose(poses.cell[0], poses.positions[0], poses.rotation[0])


def compute_upright_poses(frames: Sequence[Atoms], adsorbate_masks: np.ndarray | None = None) -> Pose:
    """Rotate and translate slabs into the upright orientation. No slab is mirrored.

    Args:
        frames: Structures with equal atom counts.
        adsorbate_masks: (frames, atoms), with equal sums. The adsorbate ends up on top, and contiguous.
            Without masks, the fixed atoms end up at the bottom.

    Returns:
        A pose whose arrays have a leading axis over `frames`.

    Raises:
        InputError: If a frame has no cell or no vacuum.
    """
    if adsorbate_masks is None:
        is_slab = np.ones((len(frames), len(frames[0])), dtype=bool)
    else:
        is_slab = ~adsorbate_masks
    cells, positions = _unwrap_across_vacuum(frames, is_slab)

    normals = _normalize(np.linalg.inv(cells)[:, :, 2])
    heights = (positions @ normals[:, :, None])[..., 0]
    min_heights = heights.min(1, where=is_slab, initial=np.inf)
    max_heights = heights.max(1, where=is_slab, initial=-np.inf)
    heights -= (min_heights + max_heights)[:, None] / 2
    if adsorbate_masks is None:
        upward_evidence = -heights * [get_fixed_mask(atoms) for atoms in frames]
    else:
        upward_evidence = heights * adsorbate_masks
    signs = np.where(upward_evidence.sum(axis=1, keepdims=True) < -LAYER_GAP_ANGSTROM, -1, 1)
    normals = signs * normals
    heights = signs * heights

    x_axes = _normalize(cells[:, 0])
    needs_rotation = (normals[:, 2] < 0) | (np.abs(normals[:, :2]).max(axis=1) > 1e-9)
    surface_axes = np.stack([x_axes, np.cross(normals, x_axes), normals], axis=-1)
    rotations = np.where(needs_rotation[:, None, None], surface_axes, np.eye(3))

    cell_heights = np.abs((cells[:, 2] * normals).sum(axis=1))
    thicknesses = max_heights - min_heights
    # Only a cell that is not periodic along the normal can be too short, as from ASE's slab builders.
    is_too_short = cell_heights < thicknesses + MIN_VACUUM_ANGSTROM
    cell_heights = np.where(is_too_short, thicknesses + DEFAULT_VACUUM_ANGSTROM, cell_heights)
    cells = cells @ rotations
    cells[:, :, 2] = 0
    cells[:, 2] = cell_heights[:, None] * (0, 0, 1)
    cells = np.where(np.linalg.det(cells)[:, None, None] < 0, cells[:, [1, 0, 2]], cells)

    positions = positions @ rotations
    bottoms = heights.min(axis=1, where=is_slab, initial=np.inf, keepdims=True)
    positions[..., 2] = heights - bottoms + VACUUM_FRACTION_BELOW * (cell_heights - thicknesses)[:, None]
    if adsorbate_masks is not None:
        adsorbates = positions[adsorbate_masks].reshape(len(frames), -1, 3)
        positions[adsorbate_masks] = unwrap_molecule(adsorbates, cells).reshape(-1, 3)
    return Pose(cells, positions, rotations)


def find_vacuum_gaps(cell: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the widest empty layer along each vector of `cell` (..., 3, 3), for `positions` (..., atoms, 3).

    Returns:
        The layers' widths (..., 3) in Å, and the scaled coordinates (..., 3) of their centers.
    """
    reciprocal = np.linalg.inv(cell)
    scaled = np.sort(positions @ reciprocal % 1, axis=-2)
    gaps = np.diff(scaled, axis=-2, append=scaled[..., :1, :] + 1)
    gap_starts = np.take_along_axis(scaled, gaps.argmax(axis=-2, keepdims=True), -2)[..., 0, :]
    widest_gaps = gaps.max(axis=-2)
    return widest_gaps / np.linalg.norm(reciprocal, axis=-2), gap_starts + widest_gaps / 2


def unwrap_molecule(positions: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """Undo the in-plane wrapping of a molecule along a minimum spanning tree. The first atom does not move.

    Args:
        positions: (atoms, 3), or (molecules, atoms, 3).
        cell: An upright cell (3, 3), or one for each molecule (molecules, 3, 3).

    Returns:
        Contiguous positions, of the same shape as `positions`.
    """
    shape = positions.shape
    atom_count = shape[-2]
    if atom_count == 1:
        return positions
    positions = positions.reshape(-1, atom_count, 3).copy()
    cells = cell.reshape(-1, 3, 3)
    molecule_count = len(cells)

    separations = (positions[:, None] - positions[:, :, None]).reshape(molecule_count, -1, 3)
    cell_indices = _NEIGHBOR_CELLS - (separations @ np.linalg.inv(cells)[..., :2]).round()[:, :, None]
    shifts = cell_indices.reshape(molecule_count, -1, 2) @ cells[:, :2]
    images = separations[:, :, None] + shifts.reshape(molecule_count, -1, 9, 3)  # (molecules, pairs, 9, 3)
    lengths = np.sqrt(images[..., 0] ** 2 + images[..., 1] ** 2 + images[..., 2] ** 2)
    nearest_images = lengths.argmin(axis=-1)
    distances = lengths.min(axis=-1)

    molecules = np.arange(molecule_count)
    in_tree = np.tile(np.arange(atom_count) == 0, (molecule_count, 1))
    for _ in range(atom_count - 1):
        leaves_tree = (in_tree[:, :, None] & ~in_tree[:, None]).reshape(molecule_count, -1)
        pairs = np.where(leaves_tree, distances, np.inf).argmin(axis=1)
        parents, children = np.divmod(pairs, atom_count)
        bonds = images[molecules, pairs, nearest_images[molecules, pairs]]
        positions[molecules, children] = positions[molecules, parents] + bonds
        in_tree[molecules, children] = True
    return positions.reshape(shape)


def argsort_bottom_up(positions: np.ndarray) -> np.ndarray:
    """Return the indices that sort `positions` (..., atoms, 3) by z, then y, then x, rounded to 0.001 Å."""
    return np.lexsort(np.moveaxis(np.rint(positions * 1000 + 0.137), -1, 0))


def assign_layers(heights: np.ndarray, gap: float = LAYER_GAP_ANGSTROM) -> np.ndarray:
    """Return the layer index of each of `heights`, from 0 at the bottom. Layers are over `gap` Å apart."""
    sorted_heights = np.sort(heights)
    layer_starts = sorted_heights[1:][np.diff(sorted_heights) > gap]
    return np.searchsorted(layer_starts, heights, side="right")


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _unwrap_across_vacuum(frames: Sequence[Atoms], is_slab: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells with the vacuum along their third vector, and positions contiguous along it."""
    cells = np.array([frame.cell.array for frame in frames])
    positions = np.array([frame.positions for frame in frames])
    frame_indices = np.arange(len(frames))
    first_slab_atoms = is_slab.argmax(axis=1)
    has_vector = np.asarray(cells.any(axis=2))
    for index in np.flatnonzero(has_vector.sum(axis=1) == 2).tolist():
        cells[index] = frames[index].cell.complete().array
    if (np.abs(np.linalg.det(cells)) < 1e-6).any():
        raise InputError("it has no cell; save it in a format that keeps one, such as extxyz or POSCAR")

    slab_positions = np.where(is_slab[..., None], positions, positions[frame_indices, first_slab_atoms, None])
    gap_widths = find_vacuum_gaps(cells, slab_positions)[0]
    is_periodic = np.array([frame.pbc for frame in frames])
    is_open_axis = np.where(has_vector.all(axis=1, keepdims=True), ~is_periodic, ~has_vector)
    has_one_open_axis = is_open_axis.sum(axis=1) == 1
    vacuum_axes = np.where(has_one_open_axis, is_open_axis.argmax(axis=1), gap_widths.argmax(axis=1))
    has_vacuum = gap_widths[frame_indices, vacuum_axes] >= MIN_VACUUM_ANGSTROM
    if not (has_vacuum | has_one_open_axis).all():
        raise InputError(
            f"it is not a slab, as no gap reaches {MIN_VACUUM_ANGSTROM:g} Å; add vacuum above it"
        )

    scaled = (positions @ np.linalg.inv(cells))[frame_indices, :, vacuum_axes]
    gap_centers = find_vacuum_gaps(cells, positions)[1][frame_indices, vacuum_axes, None]
    shifts = np.floor(scaled - gap_centers) * has_vacuum[:, None]
    shifts = shifts - shifts[frame_indices, first_slab_atoms, None]
    positions -= shifts[..., None] * cells[frame_indices, vacuum_axes, None]
    axis_order = (np.arange(3) + vacuum_axes[:, None] + 1) % 3
    return cells[frame_indices[:, None], axis_order], positions
