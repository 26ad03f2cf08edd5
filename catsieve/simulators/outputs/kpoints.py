"""The k-point mesh as a physical setting. VASP and pw.x may print only its irreducible points."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms

from catsieve.simulators.outputs.parsed_output import PhysicalSettings
from catsieve.structures.slabs import find_vacuum_gaps

_DIVISIONS = np.arange(1, 129)


def make_kpoint_settings(
    size: Sequence[int] | None, is_shifted: Sequence[bool] = (False, False, False)
) -> PhysicalSettings:
    """Return the "kpoints" setting, such as "4x4x1 shifted", of a mesh. A `size` of None is unknown."""
    if size is None:
        return {"kpoints": None}
    mesh = "x".join(str(int(count)) for count in size)
    return {"kpoints": f"{mesh} shifted" if any(is_shifted) else mesh}


def infer_kpoint_settings(points: np.ndarray | None, cell: np.ndarray) -> PhysicalSettings:
    """Return the "kpoints" setting of the mesh that contains `points`; its value is None if none does.

    Args:
        points: Irreducible k-points in reciprocal coordinates, shape (points, 3), or None if unknown.
        cell: Lattice vectors in Å, shape (3, 3).
    """
    if points is None:
        return make_kpoint_settings(None)
    multiples = points[:, :, None] * _DIVISIONS
    is_integer = (np.abs(multiples - multiples.round()) < 3e-3).all(axis=0)  # (axes, divisions)
    if not is_integer.any(axis=1).all():
        return make_kpoint_settings(None)
    divisions = _DIVISIONS[is_integer.argmax(axis=1)]
    # Both codes start with the mesh's own first point; later ones may be its images under symmetry.
    is_shifted = ((points[0] * divisions).round() % 2 == 1) & (divisions % 2 == 0)
    size = np.where(is_shifted, divisions // 2, divisions)

    # Symmetry may have folded all points of one axis onto an equivalent axis.
    lengths = np.linalg.norm(cell, axis=1)
    is_equivalent = np.abs(lengths[:, None] - lengths) < 1e-3
    size = np.where(size == 1, (is_equivalent * size).max(axis=1), size)
    return make_kpoint_settings(size.tolist(), is_shifted.tolist())


def normalize_slab_settings(settings: PhysicalSettings, slab: Atoms) -> PhysicalSettings:
    """Return `settings` with a mesh and dipole axis that do not depend on the order of `slab`'s cell vectors.

    Also adds "kpoint_spacing", the in-plane spacing of the mesh in 1/Å.
    """
    cell = slab.cell.complete().array
    normal_axis = np.where(slab.pbc, find_vacuum_gaps(cell, slab.positions)[0], np.inf).argmax()
    dipole_axis = settings.get("dipole_axis")
    if isinstance(dipole_axis, int):  # numbered from 1, and 4 is VASP's "all"
        directions = {int(normal_axis) + 1: "the surface normal", 4: "all"}
        settings = settings | {"dipole_axis": directions.get(dipole_axis, "in-plane")}
    if not settings.get("kpoints"):
        return settings
    mesh, separator, shift = settings["kpoints"].partition(" ")
    size = np.array(mesh.split("x"), int)
    lengths = np.linalg.norm(cell, axis=1).round(1)
    axes = sorted(range(3), key=lambda axis: (axis == normal_axis, lengths[axis], size[axis]))
    area = np.linalg.norm(np.cross(*cell[axes[:2]]))
    spacing = round(float(2 * np.pi / np.sqrt(area * size[axes[:2]].prod())), 3)
    ordered_mesh = "x".join(map(str, size[axes]))
    return settings | {"kpoints": f"{ordered_mesh}{separator}{shift}", "kpoint_spacing": spacing}
