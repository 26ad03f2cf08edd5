"""A ready-made pool, built from frames: one complete structure for each candidate."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from ase import Atoms
from ase.calculators.calculator import all_properties
from ase.symbols import Symbols

from catsieve.candidates.frame_splitting import SplitFrame, compute_digest, split_frames
from catsieve.candidates.slab_matching import FrameAlignment, SurfaceIndex
from catsieve.core.errors import InputError
from catsieve.core.jobs import Job, Result
from catsieve.structures.pool import TABLE_COLUMNS, Placement, Pool, encode_modifications
from catsieve.structures.structure_files import iterate_frames
from catsieve.structures.surface import Substitution

# Info keys that hold calculated results. As metadata, they would leak labels into training and queries.
_RESULT_KEY_PATTERN = re.compile(
    r"energ|enthalp|force|stress|fmax|(^|_)d?[eg](_|$)|^d?[eg](ads|bind|b|tot|pot|form|f|ref|dft|0)$|_ev$",
    re.IGNORECASE,
)
_RESERVED_COLUMNS = {*TABLE_COLUMNS, "state", "order", "predicted", "sigma", "confidence", "shift"}


class StaticSource:
    """A `Source` with no jobs. It calls `build_pool` on first use, and prefixes errors with `config_key`."""

    def __init__(self, build_pool: Callable[[], Pool], config_key: str) -> None:
        self._build_pool = build_pool
        self._config_key = config_key

    def jobs(self, results: Mapping[str, Result]) -> list[Job]:
        """Return no jobs."""
        return []

    def candidates(self, results: Mapping[str, Result]) -> Pool:
        """Return the pool, which does not depend on `results`."""
        return self._pool

    def preview(self) -> Pool:
        """Return the pool."""
        return self._pool

    def describe(self) -> dict[str, Any]:
        """Return no source-specific fields."""
        return {}

    @cached_property
    def _pool(self) -> Pool:
        try:
            return self._build_pool()
        except InputError as error:
            raise InputError(f"{self._config_key}: {error}") from error


class _FrameCandidate(NamedTuple):
    name: str
    group: str
    slab_name: str  # identifies the exact slab geometry; similar slabs share one surface name
    adsorbate: str
    numbers: np.ndarray  # (atoms,), of the adsorbate
    positions: np.ndarray  # (atoms, 3), of the adsorbate, aligned to its surface
    metadata: dict[str, Any]


class _DopedSurface(NamedTuple):
    pristine: str  # the name of the undoped surface
    substitution: Substitution


def read_pool(path: Path, surface_tolerance: float = 0.0, calculated_moments: bool = True) -> Pool:
    """Return the pool of a structure file. The parameters are the [candidates] keys of the same names.

    Raises:
        InputError: If the file is unreadable or has an invalid frame.
    """
    frames = iterate_frames(Path(path), calculated_moments)
    return build_pool_from_frames(frames, f"{path}: ", surface_tolerance)


def build_pool_from_frames(
    frames: Iterable[Atoms], error_prefix: str = "", surface_tolerance: float = 0.0
) -> Pool:
    """Return a pool with one candidate for each frame, in order.

    Args:
        frames: Slabs with a tagged adsorbate, in any orientation.
        error_prefix: The start of every error message.
        surface_tolerance: Frames whose slabs match to this distance in Å share a surface, and are moved
            rigidly onto it.

    Raises:
        InputError: If a frame is not a slab with one tagged adsorbate, or if two have the same name.
    """
    candidates, alignments = _align_frames(frames, error_prefix, surface_tolerance)
    if not candidates:
        return Pool.empty()

    # By surface, its first frame that has constraints.
    constrained = {
        alignment.surface: alignment.split
        for alignment in reversed(alignments.values())
        if alignment.split.frame.constraints
    }
    # A surface that takes its constraints from a later frame cannot share a template with another surface.
    doped_surfaces = _find_substitutions(
        {
            name: alignment.split
            for name, alignment in alignments.items()
            if alignment.surface == name and constrained.get(name, alignment.split) is alignment.split
        }
    )
    template_names = [name for name in alignments if name not in doped_surfaces]

    def build_template(slab_name: str) -> Atoms:
        surface = alignments[slab_name].surface
        template = alignments[slab_name].split.build_slab()
        if surface in constrained and not template.constraints:
            template.constraints = constrained[surface].build_slab().constraints
        if surface in doped_surfaces:  # a template is undoped
            pristine, substitution = doped_surfaces[surface]
            host = substitution.atom_index
            template.numbers[host] = alignments[pristine].split.slab_numbers[host]
        return template

    template_indices = {name: index for index, name in enumerate(template_names)}
    placements: list[Placement] = []
    placement_indices: dict[tuple[int, bytes, bytes], int] = {}
    rows = []
    for name, group, slab_name, adsorbate, numbers, positions, _ in candidates:
        surface = alignments[slab_name].surface
        doped = doped_surfaces.get(surface)
        pristine = doped.pristine if doped else ""
        template_index = template_indices[slab_name if slab_name in template_indices else pristine]
        placement_key = (template_index, numbers.tobytes(), positions.tobytes())
        placement_index = placement_indices.setdefault(placement_key, len(placements))
        if placement_index == len(placements):
            placements.append(Placement(template_index, numbers, positions))
        encoded = encode_modifications([doped.substitution] if doped else [])
        rows.append((name, group, surface, pristine, adsorbate, placement_index, *encoded.values()))

    templates = [build_template(name) for name in template_names]
    metadata = pd.DataFrame([candidate.metadata for candidate in candidates], range(len(candidates)))
    return Pool(templates, placements, pd.DataFrame(rows, columns=TABLE_COLUMNS), metadata)


def _align_frames(
    frames: Iterable[Atoms], error_prefix: str, surface_tolerance: float
) -> tuple[list[_FrameCandidate], dict[str, FrameAlignment]]:
    """Return each frame's candidate, and the alignment of each distinct slab by its name."""
    surface_index = SurfaceIndex(surface_tolerance)
    alignments: dict[str, FrameAlignment] = {}
    frame_numbers: dict[str, int] = {}  # by candidate name
    candidates = []
    for frame_number, split in enumerate(split_frames(frames, error_prefix), start=1):
        frame = split.frame
        slab_numbers = split.slab_numbers
        slab_name = (
            f"{_format_formula(slab_numbers)}-{compute_digest(slab_numbers, salt=split.geometry_digest)}"
        )
        if slab_name not in alignments:
            alignments[slab_name] = surface_index.add(slab_name, split)
        surface, _, rotation, shift = alignments[slab_name]
        numbers = frame.numbers[split.adsorbate_mask]
        positions = split.pose.positions[split.adsorbate_mask]
        adsorbate = _get_info_text(frame, "adsorbate") or _format_formula(numbers)
        name = (
            _get_info_text(frame, "name") or f"{slab_name}_{adsorbate}_{compute_digest(numbers, positions)}"
        )
        if frame_numbers.setdefault(name, frame_number) != frame_number:
            raise InputError(
                f"{error_prefix}frames {frame_numbers[name]} and {frame_number} are both {name!r};"
                " rename or remove one"
            )
        group = _get_info_text(frame, "group") or f"{surface}_{adsorbate}"
        aligned = positions @ rotation + shift
        candidates.append(
            _FrameCandidate(name, group, slab_name, adsorbate, numbers, aligned, _extract_metadata(frame))
        )
    return candidates, alignments


def _find_substitutions(surfaces: dict[str, SplitFrame]) -> dict[str, _DopedSurface]:
    """Return, by name, each of `surfaces` that equals another except for one atom of a foreign element."""
    numbers_by_name = {name: split.slab_numbers for name, split in surfaces.items()}
    undoped_names: dict[tuple[str, bytes], str] = {}  # by geometry digest and atomic numbers
    doped_surfaces = {}
    # An undoped surface has fewer elements, so it is visited before its doped versions.
    for name in sorted(surfaces, key=lambda name: (len(set(numbers_by_name[name].tolist())), name)):
        numbers = numbers_by_name[name]
        digest = surfaces[name].geometry_digest
        element_counts = Counter(numbers.tolist())
        unique_atoms = [index for index, number in enumerate(numbers.tolist()) if element_counts[number] == 1]
        for index, host in product(unique_atoms, element_counts):
            undoped_numbers = numbers.copy()
            undoped_numbers[index] = host
            pristine = undoped_names.get((digest, undoped_numbers.tobytes()))
            if pristine:
                doped_surfaces[name] = _DopedSurface(pristine, Substitution(index, int(numbers[index])))
                break
        else:
            undoped_names[digest, numbers.tobytes()] = name
    return doped_surfaces


def _extract_metadata(frame: Atoms) -> dict[str, Any]:
    metadata = {}
    for key, value in frame.info.items():
        column = _get_metadata_column(key) if np.isscalar(value) else None
        if column:
            metadata[column] = value.item() if isinstance(value, np.generic) else value
    return metadata


@cache
def _get_metadata_column(key: str) -> str | None:
    """Return the metadata column for the info `key`, or None if its value is not metadata."""
    is_result = key in all_properties or (key != "cheap_energy" and _RESULT_KEY_PATTERN.search(key))
    if is_result or key in ("name", "group", "adsorbate"):
        return None
    return f"frame_{key}" if key in _RESERVED_COLUMNS else key


def _get_info_text(frame: Atoms, key: str) -> str:
    return str(frame.info.get(key, "")).strip()


def _format_formula(numbers: np.ndarray) -> str:
    return _format_hill_formula(tuple(sorted(numbers.tolist())))


@cache
def _format_hill_formula(numbers: tuple[int, ...]) -> str:
    return Symbols(numbers).get_chemical_formula("hill")
