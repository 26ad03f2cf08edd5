"""Grouping of a ready-made pool's frames by surface, although each slab was relaxed under its adsorbate."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from catsieve.candidates.frame_splitting import SplitFrame
from catsieve.structures.constraints import get_fixed_mask
from catsieve.structures.lattice import reduce_lattice
from catsieve.structures.slabs import Pose

CELL_TOLERANCE_ANGSTROM = 0.005  # in the plane
CELL_HEIGHT_TOLERANCE_ANGSTROM = 1.0  # it can depend on the slab's relaxed thickness
FIXED_ATOM_TOLERANCE_ANGSTROM = 0.02
REMOTE_TOLERANCE_FRACTION = 0.3  # for the mean displacement of the atoms that are far from both adsorbates
ADSORBATE_RANGE_ANGSTROM = 3.5
MOMENT_TOLERANCE = 1.0  # μB
OCCUPATION_RADIUS_ANGSTROM = 0.6
MAX_ALIGNMENT_SEARCH_COUNT = 4  # of the most similar surfaces, for a copy with another origin or orientation
MAX_PROBE_ATOM_COUNT = 8  # atoms that prefilter a rigid motion before all atoms are matched


class FrameAlignment(NamedTuple):
    """A frame aligned to a surface. Its adsorbate moves to `positions @ rotation + shift`."""

    surface: str
    split: SplitFrame  # in the surface's cell and atom order
    rotation: np.ndarray = np.eye(3)
    shift: np.ndarray = np.zeros(3)


class _FrameSlab(NamedTuple):
    """A frame's slab, in the order of `split.slab_indices`."""

    name: str
    split: SplitFrame
    lattice: np.ndarray  # (2, 3), reduced
    numbers: np.ndarray
    positions: np.ndarray  # with the mean height at 0
    is_fixed: np.ndarray
    is_near_adsorbate: np.ndarray
    moments: np.ndarray


class _SurfaceBucket:
    """The distinct surfaces of one formula and lattice, with two filters that avoid most comparisons."""

    def __init__(self, atom_count: int) -> None:
        self.slabs: list[_FrameSlab] = []
        self._occupations = np.empty((1, atom_count), np.uint8)
        self._descriptors = np.empty((1, 2 * atom_count), np.float32)

    def find_or_add(self, slab: _FrameSlab, tolerance: float) -> FrameAlignment:
        """Align `slab` to a known surface, or add it as a new one. The identity motion is tried first."""
        count = len(self.slabs)
        occupation = _get_occupation(slab, self.slabs[0] if count else slab)
        known = self._occupations[:count]
        conflicts = (known != occupation) & (known != 0) & (occupation != 0)
        for index in np.flatnonzero(~conflicts.any(axis=1)):
            alignment = _align(slab, self.slabs[index], np.eye(3), np.zeros(3), tolerance)
            if alignment:
                return alignment

        descriptor = _get_descriptor(slab)
        differences = abs(self._descriptors[:count] - descriptor)
        similar = np.flatnonzero((differences[:, : len(slab.numbers)] <= tolerance).all(axis=1))
        for index in similar[
            np.argsort(differences[similar].sum(axis=1), kind="stable")[:MAX_ALIGNMENT_SEARCH_COUNT]
        ]:
            for rotation, shift in _find_motions(slab, self.slabs[index], tolerance):
                alignment = _align(slab, self.slabs[index], rotation, shift, tolerance)
                if alignment:
                    return alignment

        if count == len(self._occupations):
            self._occupations = np.tile(self._occupations, (2, 1))
            self._descriptors = np.tile(self._descriptors, (2, 1))
        self._occupations[count] = occupation
        self._descriptors[count] = descriptor
        self.slabs.append(slab)
        return FrameAlignment(slab.name, slab.split)


class SurfaceIndex:
    """Groups slabs whose free atoms match to `tolerance` in Å. The first of each group represents it."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._buckets: dict[bytes, list[_SurfaceBucket]] = {}  # by formula
        self._cell_sizes: dict[bytes, np.ndarray] = {}  # (buckets, 4): two edges, a diagonal and the height

    def add(self, name: str, split: SplitFrame) -> FrameAlignment:
        """Return `split` aligned to a known surface, or as a new surface with this `name`."""
        if not self._tolerance:
            return FrameAlignment(name, split)
        slab = _describe_slab(name, split)
        return self._get_bucket(slab).find_or_add(slab, self._tolerance)

    def _get_bucket(self, slab: _FrameSlab) -> _SurfaceBucket:
        formula = np.sort(slab.numbers).tobytes()
        first, second = slab.lattice
        lengths = np.linalg.norm([first, second, first - second, first + second], axis=1)
        size = np.append(np.sort(lengths)[:3], slab.split.pose.cell[2, 2])
        sizes = self._cell_sizes.get(formula, np.empty((0, 4)))
        buckets = self._buckets.setdefault(formula, [])
        is_match = (
            abs(sizes - size) <= [CELL_TOLERANCE_ANGSTROM] * 3 + [CELL_HEIGHT_TOLERANCE_ANGSTROM]
        ).all(axis=1)
        if is_match.any():
            return buckets[is_match.argmax()]
        self._cell_sizes[formula] = np.vstack([sizes, size])
        buckets.append(_SurfaceBucket(len(slab.numbers)))
        return buckets[-1]


def _describe_slab(name: str, split: SplitFrame) -> _FrameSlab:
    frame = split.frame
    lattice = reduce_lattice(split.pose.cell[:2])
    positions = split.pose.positions[split.slab_indices]
    offsets = _get_offsets(positions, split.pose.positions[split.adsorbate_mask], lattice)
    return _FrameSlab(
        name,
        split,
        lattice,
        split.slab_numbers,
        positions - (0, 0, positions[:, 2].mean()),
        get_fixed_mask(frame)[split.slab_indices],
        _compute_squared_norms(offsets).min(axis=1) < ADSORBATE_RANGE_ANGSTROM**2,
        frame.get_initial_magnetic_moments()[split.slab_indices],
    )


def _get_occupation(slab: _FrameSlab, reference: _FrameSlab) -> np.ndarray:
    """Return the atomic number that `slab` has at each atom of `reference`; 0 where it has no atom."""
    squared_distances = _get_squared_distances(reference.positions, slab.positions, reference.lattice)
    is_occupied = squared_distances.min(axis=1) < OCCUPATION_RADIUS_ANGSTROM**2
    return (slab.numbers[squared_distances.argmin(axis=1)] * is_occupied).astype(np.uint8)


def _get_descriptor(slab: _FrameSlab) -> np.ndarray:
    """Return the sorted heights, then the sorted same-element densities: invariant under rigid motion."""
    squared_distances = _get_squared_distances(slab.positions, slab.positions, slab.lattice)
    is_same_element = slab.numbers[:, None] == slab.numbers
    densities = (np.exp(-squared_distances / ADSORBATE_RANGE_ANGSTROM**2) * is_same_element).sum(axis=1)
    features = (slab.positions[:, 2], densities)
    return np.concatenate([values[np.lexsort((values, slab.numbers))] for values in features])


def _find_motions(
    slab: _FrameSlab, reference: _FrameSlab, tolerance: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rotations about z, with shifts, that put the rarest element of `slab` on `reference`."""
    elements, counts = np.unique(slab.numbers, return_counts=True)
    points = slab.positions[slab.numbers == elements[counts.argmin()]]
    targets = reference.positions[reference.numbers == elements[counts.argmin()]]
    anchor = targets[0]  # the lowest, which is the least relaxed
    origins = points[abs(points[:, 2] - anchor[2]) <= tolerance]
    probes = points[-MAX_PROBE_ATOM_COUNT:]

    vectors = np.array([(1, 0), (0, 1), (1, 1), (1, -1)]) @ slab.lattice
    vectors = vectors[abs(np.linalg.norm(vectors, axis=1) - np.linalg.norm(reference.lattice[0])) < 0.1]
    for x, y, _ in (*vectors, *-vectors):
        angle = np.arctan2(reference.lattice[0, 1], reference.lattice[0, 0]) - np.arctan2(y, x)
        rotation = np.array(
            [[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]]
        )
        shifts = (anchor - origins @ rotation) * (1, 1, 0)
        moved = (probes @ rotation + shifts[:, None]).reshape(-1, 3)
        squared_distances = _get_squared_distances(moved, targets, reference.lattice).min(axis=1)
        is_match = (squared_distances.reshape(len(shifts), len(probes)) <= tolerance**2).all(axis=1)
        yield from ((rotation, shift) for shift in shifts[is_match])


def _align(
    slab: _FrameSlab, reference: _FrameSlab, rotation: np.ndarray, shift: np.ndarray, tolerance: float
) -> FrameAlignment | None:
    """Return the frame of `slab` moved onto `reference`, or None if that motion does not match them.

    On a match, an unconstrained `reference` takes the fixed atoms of `slab`.
    """
    lattice_error = _get_offsets(np.zeros((1, 3)), slab.lattice @ rotation, reference.lattice)
    if abs(lattice_error).max() > 3 * CELL_TOLERANCE_ANGSTROM:
        return None
    offsets = _get_offsets(reference.positions, slab.positions @ rotation + shift, reference.lattice)
    order = np.where(
        reference.numbers[:, None] == slab.numbers, _compute_squared_norms(offsets), np.inf
    ).argmin(axis=1)
    if len(set(order.tolist())) < len(order):
        return None
    is_fixed = reference.is_fixed | slab.is_fixed[order]
    displacements = offsets[np.arange(len(order)), order]
    drift = np.median(displacements[is_fixed if is_fixed.any() else ...], axis=0)
    distances = np.linalg.norm(displacements - drift, axis=1)
    is_remote = ~(reference.is_near_adsorbate | slab.is_near_adsorbate[order])
    if (
        (distances > np.where(is_fixed, FIXED_ATOM_TOLERANCE_ANGSTROM, tolerance)).any()
        or distances[is_remote].sum() > REMOTE_TOLERANCE_FRACTION * tolerance * is_remote.sum()
        or not _is_same_magnetic_state(reference.moments, slab.moments[order], is_remote)
    ):
        return None
    if (slab.is_fixed[order] != reference.is_fixed).any():
        # A frame that was relaxed with the same atoms fixed may have been saved without its constraints.
        height_changes = np.sort(slab.positions[:, 2]) - np.sort(reference.positions[:, 2])
        if (slab.is_fixed.any() and reference.is_fixed.any()) or np.ptp(
            height_changes
        ) < CELL_TOLERANCE_ANGSTROM:
            return None
        reference.is_fixed[:] = is_fixed

    pose = slab.split.pose
    slab_indices = slab.split.slab_indices[order]
    reference_positions = reference.split.pose.positions[reference.split.slab_indices]
    height_shift = reference_positions[:, 2].mean() - pose.positions[slab_indices, 2].mean()
    shift = shift - drift + (0, 0, height_shift)
    positions = pose.positions @ rotation + shift
    positions[slab_indices] = reference_positions + displacements - drift
    aligned = Pose(reference.split.pose.cell, positions, pose.rotation @ rotation)
    return FrameAlignment(
        reference.name, slab.split._replace(pose=aligned, slab_indices=slab_indices), rotation, shift
    )


def _get_offsets(origins: np.ndarray, points: np.ndarray, lattice: np.ndarray) -> np.ndarray:
    """Return (origins, points, 3): the vectors to the points' periodic images, exact where they are short."""
    offsets = (points - origins[:, None]).reshape(-1, 3)
    offsets -= (offsets[:, :2] @ np.linalg.inv(lattice[:, :2])).round() @ lattice
    return offsets.reshape(len(origins), len(points), 3)


def _get_squared_distances(origins: np.ndarray, points: np.ndarray, lattice: np.ndarray) -> np.ndarray:
    return _compute_squared_norms(_get_offsets(origins, points, lattice))


def _compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", vectors, vectors)


def _is_same_magnetic_state(first: np.ndarray, second: np.ndarray, is_remote: np.ndarray) -> bool:
    """Compare moments. An adsorbate can quench nearby ones, but not flip any or change remote ones."""
    if first @ second < 0:
        second = -second
    is_flipped = (first * second < 0) & (np.minimum(abs(first), abs(second)) > MOMENT_TOLERANCE / 2)
    return not (is_flipped | (is_remote & (abs(first - second) > MOMENT_TOLERANCE))).any()
