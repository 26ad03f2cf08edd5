"""Scoring how well a run's adsorbate fits the site and shape of each candidate on a surface."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms
from scipy.optimize import linear_sum_assignment

from catsieve.core.jobs import ADSORBATE_TAG
from catsieve.external.slab_alignment import SlabAlignments, SlabGeometry
from catsieve.structures.pool import Placement
from catsieve.structures.slabs import unwrap_molecule

# A score is mostly the lateral distance in Å. Neighboring sites of a close-packed metal are 0.7 Å apart.
EXACT_SCORE = 0.15
MAX_MATCH_SCORE = 0.4
MIN_SCORE_MARGIN = 0.15  # of the best fit over the next one
SEARCH_RADIUS_ANGSTROM = 0.6
MAX_HEIGHT_OFFSET_ANGSTROM = 1.5  # users start an adsorbate at very different heights
# Of a heavy atom's position relative to the anchor atom. That of a hydrogen may be 2.5 times as large.
MAX_SHAPE_DEVIATION_ANGSTROM = 0.7


@dataclass(frozen=True, eq=False)
class AdsorbateAlignment:
    """A run on a clean slab, in each symmetry-equivalent alignment. Its extra atoms are the adsorbate."""

    clean: SlabGeometry
    run: SlabGeometry
    slab_alignments: SlabAlignments  # by increasing RMSD, and all with the same extra atoms

    @property
    def adsorbate_indices(self) -> np.ndarray:
        """The run's atoms that are not part of the slab; empty for a clean slab."""
        return self.slab_alignments.extra_indices[0]

    @property
    def adsorbate_numbers(self) -> np.ndarray:
        """The atomic numbers of the adsorbate."""
        return self.run.numbers[self.adsorbate_indices]

    @property
    def has_adsorbate(self) -> bool:
        """Whether the run has more atoms than the clean slab."""
        return len(self.adsorbate_indices) > 0

    @property
    def rmsd(self) -> float:
        """The root-mean-square deviation of the slab atoms in the best alignment, in Å."""
        return self.slab_alignments.rmsds[0]

    @property
    def moment_rmsds(self) -> np.ndarray:
        """The root-mean-square deviation of the moments' magnitudes in μB, shape (alignments,)."""
        differences = np.abs(self.run.moments[self.slab_alignments.slab_indices]) - np.abs(self.clean.moments)
        return np.sqrt((differences**2).mean(axis=1))

    @property
    def has_other_magnetic_order(self) -> bool:
        """Whether some of the run's moments are parallel to the clean slab's, and others antiparallel."""
        products = self.run.spin_signs[self.slab_alignments.slab_indices[0]] * self.clean.spin_signs
        return bool(products.min() < 0 < products.max())

    @property
    def has_unknown_sublattices(self) -> bool:
        """Whether the clean slab has spin sublattices, and the run records no moments to align them with."""
        return self.clean.has_spin_sublattices and not self.run.spin_signs.any()

    def transform_adsorbate(self, positions: np.ndarray) -> np.ndarray:
        """Return the unwrapped adsorbate in the clean slab's frame, shape (alignments, atoms, 3).

        `positions` is `run.start` or `run.end`.
        """
        unwrapped = unwrap_molecule(positions[self.adsorbate_indices], self.run.cell)
        return self.slab_alignments.transform(unwrapped)

    def build_adsorbate(self, positions: np.ndarray) -> Atoms:
        """Return the tagged adsorbate in the best alignment. `positions` is `run.start` or `run.end`."""
        numbers = self.adsorbate_numbers
        return Atoms(numbers, self.transform_adsorbate(positions)[0], tags=[ADSORBATE_TAG] * len(numbers))

    def build_final_slab(self, template: Atoms, alignment_index: int = 0) -> Atoms:
        """Return the run's final slab atoms in the order and frame of `template`, which is the clean slab."""
        alignment = self.slab_alignments[[alignment_index]]
        positions = alignment.transform(self.run.end[alignment.slab_indices[0]])[0]
        slab = template.copy()
        slab.positions += self.clean.get_minimum_images(positions - template.positions)
        return slab


class CandidateSite(NamedTuple):
    """A candidate's row in the pool, its adsorbate's placement, and the index of its anchor atom."""

    row: int
    placement: Placement
    anchor_index: int


class SiteFit(NamedTuple):
    """The best fit of a run's adsorbate to one candidate.

    Attributes:
        score: The lateral distance of the anchor atom in Å, plus penalties for shape and height.
        site: The candidate.
        alignment: The run on the candidate's clean slab.
        alignment_index: The index into `alignment.slab_alignments` that fits best.
        atom_order: The index into the run's adsorbate for each atom of the candidate's.
        height_offset: The vertical distance of the anchor atom in Å.
    """

    score: float
    site: CandidateSite
    alignment: AdsorbateAlignment
    alignment_index: int
    atom_order: np.ndarray
    height_offset: float

    def get_final_adsorbate_positions(self) -> np.ndarray:
        """Return the run's final adsorbate in the candidate's atom order and periodic image, in Å."""
        _, placement, anchor_index = self.site
        transformed = self.alignment.transform_adsorbate(self.alignment.run.end)
        positions = transformed[self.alignment_index, self.atom_order]
        offset = positions[anchor_index] - placement.positions[anchor_index]
        return positions - offset + self.alignment.clean.get_minimum_images(offset)


def find_anchor_atom(placement: Placement) -> int:
    """Return the index of the lowest heavy atom of `placement`, or of its lowest atom if all are H."""
    return int(np.lexsort((placement.positions[:, 2], placement.numbers == 1))[0])


def fit_sites(
    alignment: AdsorbateAlignment,
    positions: np.ndarray,
    sites: Sequence[CandidateSite],
    radius: float = SEARCH_RADIUS_ANGSTROM,
) -> list[SiteFit]:
    """Return the best fit for each of `sites` that the adsorbate is near.

    Args:
        alignment: The run on the clean slab of `sites`.
        positions: The run's start or end positions in Å, shape (atoms, 3).
        sites: Candidates whose adsorbate has the same atoms as the run's.
        radius: Largest lateral distance of the anchor atom in Å. If infinite, any height and shape fit too.
    """
    if not sites:
        return []
    is_unlimited = np.isinf(radius)
    numbers = alignment.adsorbate_numbers
    adsorbates = alignment.transform_adsorbate(positions)
    anchor_positions = np.array([site.placement.positions[site.anchor_index] for site in sites])
    anchor_numbers = np.array([site.placement.numbers[site.anchor_index] for site in sites])
    # Shape (sites, alignments, atoms, 3).
    offsets = alignment.clean.get_minimum_images(adsorbates - anchor_positions[:, None, None])
    lateral_distances = np.hypot(offsets[..., 0], offsets[..., 1])
    height_offsets = np.abs(offsets[..., 2])
    can_be_anchor = (numbers == anchor_numbers[:, None, None]) & (lateral_distances < radius)
    can_be_anchor &= (height_offsets < MAX_HEIGHT_OFFSET_ANGSTROM) | is_unlimited
    best_fits: dict[int, SiteFit] = {}
    for site_index, alignment_index, atom_index in np.argwhere(can_be_anchor).tolist():
        site = sites[site_index]
        shape = adsorbates[alignment_index] - adsorbates[alignment_index, atom_index]
        atom_order, deviations = _assign_atoms(site, numbers, shape)
        is_heavy = site.placement.numbers > 1
        has_same_shape = (
            deviations[is_heavy].max(initial=0) < MAX_SHAPE_DEVIATION_ANGSTROM
            and deviations.max() < 2.5 * MAX_SHAPE_DEVIATION_ANGSTROM
        )
        if not (is_unlimited or has_same_shape):
            continue
        height_offset = height_offsets[site_index, alignment_index, atom_index]
        shape_penalty = (deviations * np.where(is_heavy, 0.3, 0.1)).mean()
        score = (
            lateral_distances[site_index, alignment_index, atom_index] + shape_penalty + 0.02 * height_offset
        )
        if site.row not in best_fits or score < best_fits[site.row].score:
            best_fits[site.row] = SiteFit(score, site, alignment, alignment_index, atom_order, height_offset)
    return list(best_fits.values())


def select_unambiguous_fit(fits: Iterable[SiteFit], max_score: float = MAX_MATCH_SCORE) -> SiteFit | None:
    """Return the best of `fits`, or None if it exceeds `max_score` or lies between two candidates."""
    ranked = sorted(fits, key=lambda fit: fit.score)
    if not ranked or ranked[0].score > max_score:
        return None
    best, *others = ranked
    has_margin = not others or others[0].score >= best.score + MIN_SCORE_MARGIN
    # Sites that differ only in their spin sublattice all fit exactly.
    is_exact = best.score <= EXACT_SCORE and not best.alignment.has_unknown_sublattices
    return best if is_exact or has_margin else None


def _assign_atoms(
    site: CandidateSite, numbers: np.ndarray, shape: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the atom of `shape` for each atom of `site`, and their distances in Å.

    `shape` has positions relative to the anchor atom. Each hydrogen stays with its heavy atom.
    """
    placement = site.placement
    expected = placement.positions - placement.positions[site.anchor_index]
    distances = np.linalg.norm(expected[:, None] - shape, axis=-1)
    costs = distances**2 + 1e6 * (placement.numbers[:, None] != numbers)
    order = linear_sum_assignment(costs)[1]
    if (numbers > 1).sum() > 1:
        expected_heavy_atoms = order[_find_nearest_heavy_atoms(placement.numbers, expected), None]
        changes_heavy_atom = expected_heavy_atoms != _find_nearest_heavy_atoms(numbers, shape)
        order = linear_sum_assignment(costs + 1e3 * changes_heavy_atom)[1]
    return order, distances[np.arange(len(order)), order]


def _find_nearest_heavy_atoms(numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the index of each atom's nearest heavy atom, which for a heavy atom is its own."""
    heavy_indices = np.flatnonzero(numbers > 1)
    distances = np.linalg.norm(positions[:, None] - positions[heavy_indices], axis=-1)
    return heavy_indices[distances.argmin(axis=1)]
