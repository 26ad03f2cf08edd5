"""Kinds of site: starts that differ only in the dopant's element, and so tend to relax alike."""

import numpy as np
import pandas as pd
from ase import Atoms
from scipy.spatial import KDTree

from catsieve.structures.neighbors import find_nearest_atoms
from catsieve.structures.pool import Pool

PROBE_HEIGHT_ANGSTROM = 1.5
NEIGHBOR_COUNT = 12
KIND_TOLERANCE_ANGSTROM = 0.15  # in each distance of a signature
CHUNK_SIZE = 2048  # placements in one neighbor search


class SiteKindCache:
    """Finds the kinds of only the starts that need one, since a whole large pool would take seconds."""

    def __init__(self) -> None:
        self._is_needed = np.empty(0, bool)
        self._kinds = np.empty(0, int)

    def find_kinds(self, pool: Pool, picked_rows: np.ndarray) -> np.ndarray:
        """Return the kinds, (rows,), of the pre-relaxed starts and the groups of `picked_rows`; else 0."""
        groups = pool.table["group"]
        is_needed = groups.isin(groups.take(picked_rows).unique()).to_numpy(copy=True)
        is_needed[list(pool.prerelaxations)] = True
        if not np.array_equal(is_needed, self._is_needed):
            self._is_needed = is_needed
            self._kinds = np.zeros(len(pool), int)
            if is_needed.any():
                self._kinds[is_needed] = 1 + find_site_kinds(pool.take(np.flatnonzero(is_needed)))
        return self._kinds


def find_site_kinds(pool: Pool) -> np.ndarray:
    """Return an index for each row of `pool`, (rows,), that the starts of one kind of site share.

    They have the same adsorbate at the same lateral position, relative to the lattice and to the dopant.
    The comparison is geometric, since a pool from a file may shift its slabs and has no site labels.
    """
    placement_indices = pool.table["placement"].to_numpy(int)
    layouts = [(placement.slab, len(placement.numbers)) for placement in pool.placements]
    layout_codes = pd.factorize(pd.Series(layouts))[0][placement_indices]
    signature_indices = np.empty(len(pool), int)
    signatures = []
    signature_count = 0
    for rows in pd.Series(layout_codes).groupby(layout_codes).indices.values():
        layout_signatures, inverse = _compute_signatures(pool, np.asarray(rows))
        signature_indices[rows] = signature_count + inverse
        signature_count += len(layout_signatures)
        signatures.append(layout_signatures)
    clusters = _cluster_signatures(np.concatenate(signatures))[signature_indices]
    adsorbate_codes = pd.factorize(pool.table["adsorbate"])[0]
    return pd.factorize(adsorbate_codes * signature_count + clusters)[0]


def move_to_probe_height(positions: np.ndarray, surface_height: float) -> np.ndarray:
    """Return adsorbate `positions`, (sites, atoms, 3) in Å, at one height above `surface_height`.

    An adsorbate's height depends on the dopant's radius, and changes in a relaxation. Its site does not.
    """
    probes = positions.copy()
    probes[..., 2] += surface_height + PROBE_HEIGHT_ANGSTROM - probes[..., 2].min(axis=1, keepdims=True)
    return probes


def _compute_signatures(pool: Pool, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct signatures of `rows`, which share a template and an atom count, and their indices.

    A signature has the distances in Å to the nearest slab atoms, and the distance to the nearest dopant.
    """
    template = pool.slabs[pool.get_placement(rows[0]).slab]
    slab_numbers, surface_indices = pool.get_distinct_slab_numbers(rows)
    dopant_masks, mask_indices = np.unique(slab_numbers != template.numbers, axis=0, return_inverse=True)
    placement_indices, distinct_placements = pd.factorize(pool.table["placement"].to_numpy(int)[rows])
    positions = np.stack([pool.placements[index].positions for index in distinct_placements])
    neighbors, distances = _find_probe_neighbors(template, positions)

    inverse, pairs = pd.factorize(placement_indices * len(dopant_masks) + mask_indices[surface_indices])
    pair_placements, pair_masks = np.divmod(pairs, len(dopant_masks))
    distances = distances[pair_placements]
    is_dopant = dopant_masks[pair_masks[:, None], neighbors[pair_placements]]
    dopant_distances = np.where(is_dopant, distances, distances[:, -1:]).min(axis=1)
    return np.column_stack([distances, dopant_distances]), inverse


def _find_probe_neighbors(template: Atoms, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances of the atoms of `template` nearest to each of the `positions`."""
    probes = move_to_probe_height(positions, template.positions[:, 2].max())
    chunks = [
        find_nearest_atoms(template, probes[start : start + CHUNK_SIZE], NEIGHBOR_COUNT)
        for start in range(0, len(probes), CHUNK_SIZE)
    ]
    neighbors, _, distances = map(np.concatenate, zip(*chunks, strict=True))
    return neighbors, distances


def _cluster_signatures(signatures: np.ndarray) -> np.ndarray:
    """Return, for each of `signatures`, the index of the first cluster center within the tolerance."""
    tree = KDTree(signatures)
    centers = np.full(len(signatures), -1)
    for index, signature in enumerate(signatures):
        if centers[index] < 0:
            members = np.array(tree.query_ball_point(signature, KIND_TOLERANCE_ANGSTROM, p=np.inf))
            centers[members[centers[members] < 0]] = index
    return centers
