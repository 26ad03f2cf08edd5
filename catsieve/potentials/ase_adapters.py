"""Adapters in both directions between ASE calculators and the batched `Potential` interface."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes

from catsieve.potentials.interface import Evaluation, Potential

logger = logging.getLogger(__name__)

MIN_IMAGE_GAP_ANGSTROM = 10.0  # beyond the cutoff of a usual potential


class CalculatorPotential:
    """An ASE `calculator` as a `Potential` without features. It evaluates one structure at a time."""

    feature_count = 0

    def __init__(self, calculator: Any) -> None:
        self._calculator = calculator

    def evaluate(self, structures: Sequence[Atoms]) -> Evaluation:
        """Return the results for `structures`. A failed calculation is logged, and its results are NaN."""
        energies = np.full(len(structures), np.nan)
        forces = [np.full((len(atoms), 3), np.nan) for atoms in structures]
        for index, structure in enumerate(structures):
            atoms = _enclose_in_box(structure)
            atoms.calc = self._calculator
            try:
                forces[index] = atoms.get_forces(apply_constraint=False)
                # With smearing, the forces are the gradient of the free energy.
                free_energy = getattr(self._calculator, "results", {}).get("free_energy")
                energies[index] = free_energy or atoms.get_potential_energy(apply_constraint=False)
            except Exception as error:  # the user's calculator can raise anything
                logger.warning("The potential failed on %s: %r", atoms.get_chemical_formula(), error)
                if hasattr(self._calculator, "reset"):
                    self._calculator.reset()
        return Evaluation(energies, forces, [np.zeros((len(atoms), 0)) for atoms in structures])


class PotentialCalculator(Calculator):
    """A `potential` as an ASE calculator of energies and forces."""

    implemented_properties = ["energy", "free_energy", "forces"]

    def __init__(self, potential: Potential) -> None:
        super().__init__()
        self.potential = potential

    def calculate(self, atoms: Any = None, properties: Any = None, system_changes: Any = all_changes) -> None:
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        evaluation = self.potential.evaluate([self.atoms])
        energy = float(evaluation.energies[0])
        self.results = {"energy": energy, "free_energy": energy, "forces": evaluation.forces[0]}


def _enclose_in_box(structure: Atoms) -> Atoms:
    """Return a copy with vacuum along each open axis, since many calculators treat all axes as periodic."""
    atoms = structure.copy()
    cell = atoms.cell.complete().array
    reciprocal = np.linalg.inv(cell)
    heights = 1 / np.linalg.norm(reciprocal, axis=0)
    min_heights = np.ptp(atoms.positions @ reciprocal, axis=0) * heights + MIN_IMAGE_GAP_ANGSTROM
    # Whole multiples keep the cell constant during a relaxation, and so a calculator's state.
    atoms.cell = cell * np.where(atoms.pbc, 1, np.ceil(min_heights / heights))[:, None]
    atoms.pbc = atoms.pbc.any()  # few support exactly two periodic directions
    return atoms
