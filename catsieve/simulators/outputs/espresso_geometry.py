"""Parsing the initial and final geometry from the output of pw.x."""

import re

import numpy as np
from ase import Atoms
from ase.constraints import FixCartesian
from ase.data import atomic_numbers
from ase.units import Bohr

from catsieve.simulators.outputs.parsed_output import make_axis_constraints
from catsieve.simulators.outputs.text import get_lines_at, parse_numbers, search_group, search_number


def parse_alat(header: str) -> float:
    """Return the lattice parameter `alat` in Å, or 0 if `header` lacks it."""
    return (search_number(r"celldm\(1\)= *(\S+)", header) or 0.0) * Bohr


def parse_initial_geometry(header: str) -> Atoms | None:
    """Return the geometry in `header`, the output before the first SCF cycle, or None if it is truncated."""
    atom_count = int(search_number(r"number of atoms/cell *= *(\d+)", header) or 0)
    sites = re.findall(r"(\S+) +tau\( *\d+\) = \((.*)\)", header)[:atom_count]
    if not atom_count or len(sites) < atom_count:
        return None
    cell = np.array([parse_numbers(row) for row in re.findall(r" a\(\d\) = \((.*)\)", header)[:3]])
    positions = np.array([parse_numbers(row) for _, row in sites])
    symbols = [parse_species_element(label) for label, _ in sites]
    alat = parse_alat(header)
    return Atoms(symbols, positions * alat, cell=cell * alat, pbc=True)


def parse_final_geometry(text: str, start: Atoms, alat: float) -> Atoms:
    """Return a copy of `start` with the last complete geometry of `text`. `alat` is in Å."""
    # pw.x also names these cards in its messages, but prints a geometry only from the start of a line.
    atoms = start.copy()
    offset = text.rfind("\nATOMIC_POSITIONS")
    if offset < 0:
        return atoms
    lines = get_lines_at(text, offset, 1, len(start) + 1)
    if lines is None:
        return parse_final_geometry(text[:offset], start, alat)
    if cell_lines := get_lines_at(text, text.rfind("\nCELL_PARAMETERS", 0, offset), 1, 4):
        unit = cell_lines[0].lower()
        scale = 1.0 if "angstrom" in unit else Bohr if "bohr" in unit else alat
        if printed_alat := parse_numbers(unit):
            scale = printed_alat[0] * Bohr
        atoms.cell = np.array([parse_numbers(line) for line in cell_lines[1:]]) * scale
    # Three coordinates, then three `if_pos` flags, which default to 1 (free).
    rows = np.array([[*parse_numbers(line.split(None, 1)[1]), 1, 1, 1][:6] for line in lines[1:]])
    bases = {"crystal": atoms.cell.array, "angstrom": np.eye(3), "bohr": Bohr * np.eye(3)}
    atoms.positions = rows[:, :3] @ bases.get(search_group(r"\((\w+)", lines[0]) or "", alat * np.eye(3))
    atoms.set_constraint(make_axis_constraints(rows[:, 3:] == 0, FixCartesian))
    return atoms


def parse_species_element(label: str) -> str:
    """Return the element symbol of a species `label`, such as "Fe2" or "O_h"."""
    symbol = label[:2].capitalize()
    return symbol if symbol in atomic_numbers else label[0].upper()
