"""Writes POSCAR files, with the magnetic moments in the title line."""

import io
from itertools import groupby
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import sort
from ase.io import write

from catsieve.core.errors import InputError

MOMENT_DECIMALS = 3


def write_poscar(path: Path, atoms: Atoms) -> None:
    """Write `atoms` to `path`, sorted by element. The title gives any magnetic moments as an INCAR line.

    Raises:
        InputError: If a POSCAR cannot express the constraints of `atoms`.
    """
    sorted_atoms = sort(atoms)  # a stable sort, so the atoms of each element keep their order
    buffer = io.StringIO()
    try:
        write(buffer, sorted_atoms, format="vasp", direct=True)
    except RuntimeError as error:
        raise InputError(f"{atoms.info['name']}: {error}; export it in another format, such as db") from error
    title, body = buffer.getvalue().split("\n", 1)
    moments = sorted_atoms.get_initial_magnetic_moments()
    if moments.any():
        title = _format_incar_moments(moments)
    path.write_text(f"{title}\n{body}", encoding="utf-8")


def _format_incar_moments(moments: np.ndarray) -> str:
    spin_tag = "ISPIN = 2" if moments.ndim == 1 else "LNONCOLLINEAR = .TRUE."
    values = (moments.ravel().round(MOMENT_DECIMALS) + 0.0).tolist()  # adding zero removes -0.0
    runs = " ".join(f"{len(list(run))}*{value:g}" for value, run in groupby(values))
    return f"{spin_tag}; MAGMOM = {runs}"
