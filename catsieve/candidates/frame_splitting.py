"""Orientation of the frames of a ready-made pool, and their separation into slab and adsorbate."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.symbols import symbols2numbers

from catsieve.core.errors import InputError
from catsieve.core.jobs import ADSORBATE_TAG
from catsieve.structures.constraints import get_fixed_mask
from catsieve.structures.lattice import wrap_in_plane
from catsieve.structures.slabs import Pose, apply_pose, argsort_bottom_up, compute_upright_poses

BATCH_FRAME_COUNT = 2000
MAX_ATOM_PAIR_COUNT = 100_000  # of adsorbate atoms in one array, which bounds the memory use
_NONMETALS = set(symbols2numbers("HHeBCNOFNeSiPSClArSeBrKrIXe"))
_TAGGING_ADVICE = "tag the adsorbate's atoms 2 and the slab's 0 or 1"


class SplitFrame(NamedTuple):
    """A frame with its upright pose, and its division into slab and adsorbate."""

    frame: Atoms
    pose: Pose
    slab_indices: np.ndarray  # (slab atoms,), sorted from the bottom
    adsorbate_mask: np.ndarray  # (atoms,)
    geometry_digest: str  # of the slab's cell, positions, moments and constraints, but not its elements

    @property
    def slab_numbers(self) -> np.ndarray:
        """The slab's atomic numbers, in the order of `slab_indices`."""
        return self.frame.numbers[self.slab_indices]

    def build_slab(self) -> Atoms:
        """Return the upright slab without the adsorbate. Surface atoms have tag 1, and all others 0."""
        slab = apply_pose(self.frame, self.pose)[self.slab_indices]
        slab.set_tags(slab.get_tags() == 1)
        return slab


def split_frames(frames: Iterable[Atoms], error_prefix: str) -> Iterator[SplitFrame]:
    """Yield each of `frames` oriented and split, in order.

    Raises:
        InputError: If a frame is not a slab with one tagged adsorbate. The message starts with
            `error_prefix` and the frame's number.
    """
    for batch_index, batch in enumerate(batched(frames, BATCH_FRAME_COUNT, strict=False)):
        try:
            yield from _split_batch(batch)
        except InputError:
            # Repeat frame by frame, to name the invalid one.
            for frame_number, frame in enumerate(batch, start=batch_index * BATCH_FRAME_COUNT + 1):
                try:
                    _split_batch((frame,))
                except InputError as error:
                    label = f" ({frame.info['name']})" if "name" in frame.info else ""
                    raise InputError(f"{error_prefix}frame {frame_number}{label}: {error}") from error
            raise


def infer_adsorbate_mask(frame: Atoms) -> np.ndarray:
    """Return the mask (atoms,) of the adsorbate of `frame`, from its tags.

    Open Catalyst tags the subsurface 0, the surface 1 and the adsorbate 2. ASE's builders number the layers
    from 1 at the top, and leave an added adsorbate at 0. With two layers both use the same three tags, and
    a frame can be upside down, so neither tags nor heights alone identify the convention.

    Raises:
        InputError: If the tags mark no adsorbate, or are ambiguous.
    """
    tags = frame.get_tags()
    if tags.max() > ADSORBATE_TAG:
        masks = [tags == 0]
    elif not (tags == 1).any():
        masks = [tags == ADSORBATE_TAG]
    else:
        masks = [tags == tag for tag in (ADSORBATE_TAG, 0) if not _is_slab_layer(frame, tags, tag)]
    masks = [mask for mask in masks if mask.any() and not mask.all()]
    if not masks:
        raise InputError(f"its tags mark no adsorbate; {_TAGGING_ADVICE}")
    if len(masks) > 1:
        raise InputError(
            f"its tags are ambiguous, as 0 or 2 could mark the adsorbate; {_TAGGING_ADVICE}, or fix the slab"
        )
    return masks[0]


def compute_digest(*arrays: np.ndarray, salt: str = "") -> str:
    """Return 12 hexadecimal digits that hash `salt` and `arrays`, rounded to 0.001, on any platform."""
    # The offset keeps round values such as 1.2345 away from a rounding boundary.
    rounded = np.rint(np.concatenate(arrays, axis=None) * 1000 + 0.137).astype("<i8")
    return hashlib.sha256(salt.encode() + rounded.tobytes()).hexdigest()[:12]


def _split_batch(frames: tuple[Atoms, ...]) -> list[SplitFrame]:
    masks = [infer_adsorbate_mask(frame) for frame in frames]
    indices_by_size = defaultdict(list)
    for index, mask in enumerate(masks):
        indices_by_size[len(mask), int(np.count_nonzero(mask))].append(index)
    splits: dict[int, SplitFrame] = {}
    for (_, adsorbate_size), indices in indices_by_size.items():
        chunk_size = max(MAX_ATOM_PAIR_COUNT // adsorbate_size**2, 1)
        for chunk in batched(indices, chunk_size, strict=False):
            chunk_frames = [frames[index] for index in chunk]
            chunk_masks = np.array([masks[index] for index in chunk])
            splits.update(zip(chunk, _split_equal_size_frames(chunk_frames, chunk_masks), strict=True))
    return [splits[index] for index in range(len(frames))]


def _split_equal_size_frames(frames: list[Atoms], masks: np.ndarray) -> Iterator[SplitFrame]:
    """Split `frames` that have equal slab sizes and equal adsorbate sizes, in one vectorized pass."""
    cells, positions, rotations = compute_upright_poses(frames, masks)
    unsorted_indices = np.nonzero(~masks)[1].reshape(len(frames), -1)
    slab_positions = wrap_in_plane(positions[~masks].reshape(len(frames), -1, 3), cells)
    positions[~masks] = slab_positions.reshape(-1, 3)
    sorted_indices = np.take_along_axis(unsorted_indices, argsort_bottom_up(slab_positions), axis=1)
    for index, frame in enumerate(frames):
        # Copies, so that a frame that is kept does not keep the arrays of its whole batch in memory.
        pose = Pose(np.copy(cells[index]), np.copy(positions[index]), np.copy(rotations[index]))
        slab_indices = sorted_indices[index].copy()
        constrained = [constraint.index for constraint in frame.constraints if hasattr(constraint, "index")]
        constraint_counts = np.bincount(np.concatenate([[], *constrained]).astype(int), minlength=len(frame))
        digest = compute_digest(
            pose.cell,
            pose.positions[slab_indices],
            frame.get_initial_magnetic_moments()[slab_indices],
            constraint_counts[slab_indices],
        )
        yield SplitFrame(frame, pose, slab_indices, masks[index], digest)


def _is_slab_layer(frame: Atoms, tags: np.ndarray, tag: int) -> bool:
    """Return whether the atoms with `tag` appear to belong to the slab whose surface has tag 1."""
    numbers = frame.numbers[tags == tag].tolist()
    surface_numbers = frame.numbers[tags == 1].tolist()
    has_metal = not _NONMETALS.issuperset(numbers)
    if has_metal and tag == 0:
        return True
    if len(numbers) >= len(surface_numbers) and (has_metal or not set(numbers).isdisjoint(surface_numbers)):
        return True
    return bool(get_fixed_mask(frame)[tags == tag].all())
