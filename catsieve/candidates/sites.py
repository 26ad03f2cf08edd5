"""Top, bridge and hollow sites from a triangulation of the exposed atoms, and their dopant shells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.spatial import Delaunay, KDTree

from catsieve.candidates.exposure import find_exposed_atoms
from catsieve.structures.binding_sites import MAX_SLAB_BOND_GAP_ANGSTROM, OUTER_SHELL, SITE_KINDS
from catsieve.structures.lattice import reduce_lattice, tile_points, wrap_in_plane

# The angles opposite a rectangle's diagonal sum to 180°, and at a long bridge of bcc(110) to 141°.
MIN_DIAGONAL_ANGLE_SUM_RADIANS = np.radians(165)
PROBE_RADIUS_ANGSTROM = 0.7  # of a typical adsorbate
MAX_RING_BOND_RATIO = 1.4  # times a covalent bond; the hollow of bcc Li(100) has sides of 1.37
SURFACE_NORMAL = np.array([0.0, 0.0, 1.0])


@dataclass(frozen=True, eq=False)
class AdsorptionSite:
    """A top, bridge or hollow site of an upright slab."""

    atoms: np.ndarray  # the indices of the slab atoms that form it; in a small cell, one can occur twice
    center: np.ndarray  # (3,) in Å, a weighted mean of those atoms
    normal: np.ndarray  # (3,), the outward unit vector, which is tilted at a step
    is_compact: bool  # whether its atoms are close enough to be a ring of neighbors

    @property
    def kind(self) -> str:
        """The value of the `site` column, such as "top" or "threefold"."""
        return SITE_KINDS.get(len(self.atoms), "hollow")


class _Tessellation(NamedTuple):
    corner_points: np.ndarray  # (corners,), point indices, sorted by face
    face_sizes: np.ndarray  # (faces,), the number of corners of each
    edge_points: np.ndarray  # (edges, 2), point indices
    edge_faces: np.ndarray  # (edges, 2), the faces on either side


def find_sites(slab: Atoms, overlayer: np.ndarray | None = None) -> list[AdsorptionSite]:
    """Return every site in the cell of the upright `slab`, by atom count and then by descending height.

    If the mask `overlayer` (atoms,) marks pre-adsorbed atoms, the sites of the substrate are appended.
    """
    sites = _find_sites_among(slab, find_exposed_atoms(slab))
    if overlayer is not None and overlayer.any():
        sites += _find_sites_among(slab, find_exposed_atoms(slab, ~overlayer))
    return sites


def move_sites(
    sites: Sequence[AdsorptionSite] | np.ndarray, slab: Atoms, deformed: Atoms
) -> list[AdsorptionSite]:
    """Return the `sites` of `slab` on a `deformed` copy that has the same atoms in the same order."""
    strain = np.eye(3)
    strain[:2, :2] = np.linalg.solve(slab.cell[:2, :2], deformed.cell[:2, :2])
    displacements = deformed.positions - slab.positions @ strain
    return [
        replace(site, center=site.center @ strain + displacements[site.atoms].mean(axis=0)) for site in sites
    ]


def compute_dopant_shells(
    slab: Atoms, sites: Sequence[AdsorptionSite], host_indices: Sequence[int]
) -> dict[int, np.ndarray]:
    """Return, for each atom of `slab` in `host_indices`, its shell (sites,) around each of `sites`.

    The shell is 1 if the atom is part of the site, 2 if it is bonded to a site atom, and 3 otherwise.
    """
    if not host_indices:
        return {}
    radii = covalent_radii[slab.numbers]
    cutoff = 2 * radii.max() + MAX_SLAB_BOND_GAP_ANGSTROM
    images, image_atoms = tile_points(slab.positions, slab.cell[:2], cutoff)
    atom_tree = KDTree(wrap_in_plane(slab.positions, slab.cell.array))
    pairs = atom_tree.sparse_distance_matrix(KDTree(images), cutoff, output_type="ndarray")
    first = pairs["i"]
    second = image_atoms[pairs["j"]]
    distances = pairs["v"]
    is_bond = (first != second) & (distances < radii[first] + radii[second] + MAX_SLAB_BOND_GAP_ANGSTROM)
    graph = csr_array((distances[is_bond], (first[is_bond], second[is_bond])), shape=(len(slab),) * 2)
    path_lengths = dijkstra(graph, indices=host_indices, unweighted=True)  # (hosts, atoms), in bonds

    site_atoms = np.concatenate([site.atoms for site in sites])
    site_offsets = np.cumsum([0] + [len(site.atoms) for site in sites[:-1]])
    min_path_lengths = np.minimum.reduceat(path_lengths[:, site_atoms], site_offsets, axis=1)
    shells = np.minimum(min_path_lengths + 1, OUTER_SHELL).astype(int)
    return dict(zip(host_indices, shells, strict=True))


def _find_sites_among(slab: Atoms, surface_mask: np.ndarray) -> list[AdsorptionSite]:
    surface_atoms = np.flatnonzero(surface_mask)
    lattice = reduce_lattice(slab.cell[:2])
    # No empty circle is wider than the cell's diagonal, so the distorted boundary faces are outside the cell.
    margin = min(np.linalg.norm(lattice, axis=1).sum(), 20.0) + 1
    points, point_indices = tile_points(slab.positions[surface_atoms], lattice, margin)
    point_atoms = surface_atoms[point_indices]
    radii = covalent_radii[slab.numbers[point_atoms]]
    mesh = _tessellate(points[:, :2])

    # Every point, face and edge is a site. `members` concatenates the point indices of all sites.
    members = np.concatenate([np.arange(len(points)), mesh.corner_points, mesh.edge_points.ravel()])
    sizes = np.concatenate([np.ones(len(points), int), mesh.face_sizes, np.full(len(mesh.edge_points), 2)])
    offsets = np.cumsum(sizes) - sizes
    scaled = points[:, :2] @ np.linalg.inv(lattice[:, :2]) + 1.37e-3
    scaled_sums = np.add.reduceat(scaled[members], offsets)
    is_in_cell = ((scaled_sums >= 0) & (scaled_sums < sizes[:, None])).all(axis=1)

    weights = (radii + PROBE_RADIUS_ANGSTROM) ** -2  # a center is nearer to the atom with the shorter bond
    weighted_points = weights[:, None] * np.column_stack([points, np.ones(len(points))])
    weighted_sums = np.add.reduceat(weighted_points[members], offsets)
    centers = weighted_sums[:, :3] / weighted_sums[:, 3:]
    center_distances = np.linalg.norm(points[members] - np.repeat(centers, sizes, axis=0), axis=1)
    ring_radii = np.maximum.reduceat(center_distances / radii[members], offsets)
    is_compact = ring_radii * np.sin(np.pi / sizes) < MAX_RING_BOND_RATIO
    centers = wrap_in_plane(centers, slab.cell.array)

    face_normals = _compute_face_normals(points[mesh.corner_points], mesh.face_sizes)
    edge_vectors = points[mesh.edge_points[:, 1]] - points[mesh.edge_points[:, 0]]
    bridge_normals = _compute_bridge_normals(edge_vectors, face_normals[mesh.edge_faces].mean(axis=1))
    normals = np.concatenate([np.tile(SURFACE_NORMAL, (len(points), 1)), face_normals, bridge_normals])

    indices = np.flatnonzero(is_in_cell)
    sort_keys = np.rint(centers[indices] * (1000, 1000, -1000) + 0.137).T
    sites = []
    for index in indices[np.lexsort([*sort_keys, sizes[indices]])]:
        site_atoms = point_atoms[members[offsets[index] : offsets[index] + sizes[index]]]
        sites.append(AdsorptionSite(site_atoms, centers[index], normals[index], is_compact[index]))
    return sites


def _tessellate(points: np.ndarray) -> _Tessellation:
    """Triangulate `points` (n, 2). Cocircular points have no unique triangulation, so they form one face."""
    mesh = Delaunay(points)
    triangle_count = len(mesh.simplices)
    # Each interior edge once: a triangle, its corner opposite the edge, and the neighbor across the edge.
    triangles, corners = np.nonzero(mesh.neighbors > np.arange(triangle_count)[:, None])
    neighbors = mesh.neighbors[triangles, corners]
    edge_points = mesh.simplices[triangles[:, None], (corners[:, None] + (1, 2)) % 3]
    neighbor_apexes = mesh.simplices[neighbors].sum(axis=1) - edge_points.sum(axis=1)
    opposite_angle_sums = np.zeros(len(edge_points))
    for apexes in (mesh.simplices[triangles, corners], neighbor_apexes):
        legs = (points[edge_points] - points[apexes, None]) @ np.array([1, 1j])
        opposite_angle_sums += np.abs(np.angle(legs[:, 0] / legs[:, 1]))

    is_diagonal = opposite_angle_sums > MIN_DIAGONAL_ANGLE_SUM_RADIANS
    merge_graph = coo_array(
        (opposite_angle_sums[is_diagonal], (triangles[is_diagonal], neighbors[is_diagonal])),
        shape=(triangle_count, triangle_count),
    )
    faces = connected_components(merge_graph, directed=False)[1]  # by triangle
    corner_codes = np.unique(faces[:, None].astype(int) * len(points) + mesh.simplices)
    corner_faces, corner_points = np.divmod(corner_codes, len(points))
    edge_faces = np.column_stack([faces[triangles], faces[neighbors]])
    is_boundary = edge_faces[:, 0] != edge_faces[:, 1]
    return _Tessellation(
        corner_points, np.bincount(corner_faces), edge_points[is_boundary], edge_faces[is_boundary]
    )


def _compute_face_normals(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the normal of each face's least-squares plane. `corners` (n, 3) is sorted by face."""
    offsets = np.cumsum(sizes) - sizes
    centroids = np.add.reduceat(corners, offsets) / sizes[:, None]
    x, y, z = (corners - np.repeat(centroids, sizes, axis=0)).T
    xx, yy, xy, xz, yz = np.add.reduceat([x * x, y * y, x * y, x * z, y * z], offsets, axis=1)
    determinants = np.maximum(xx * yy - xy**2, 1e-12)  # a face on the boundary can have zero area
    return _limit_tilt(np.column_stack([xy * yz - yy * xz, xy * xz - xx * yz, determinants]))


def _compute_bridge_normals(edge_vectors: np.ndarray, mean_normals: np.ndarray) -> np.ndarray:
    """Return the part of `mean_normals`, of the two adjacent faces, that is perpendicular to each edge."""
    projections = np.vecdot(mean_normals, edge_vectors) / np.vecdot(edge_vectors, edge_vectors)
    return _limit_tilt(mean_normals - edge_vectors * projections[:, None])


def _limit_tilt(directions: np.ndarray) -> np.ndarray:
    """Return `directions` as unit vectors that are at most 45° from +z."""
    x, y, z = directions.T
    directions = np.column_stack([x, y, np.maximum(z, np.hypot(x, y))])
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)
