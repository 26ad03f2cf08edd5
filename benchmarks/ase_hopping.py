"""The baseline of hopping.py, ASE's MinimaHopping with Hookean constraints, and the force call recorder."""

import contextlib
import tempfile

import numpy as np
from ase import Atoms
from ase.calculators.calculator import CalculationFailed, Calculator
from ase.constraints import FixAtoms, Hookean
from ase.optimize.minimahopping import MinimaHopping
from rdkit import Chem
from rdkit.Chem import rdDistGeom, rdForceFieldHelpers
from scipy.spatial.transform import Rotation

# (threshold length in Å, spring constant in eV/Å²), by element pair
BOND_SPRINGS = {"CH": (1.59, 7), "HO": (1.40, 5), "CO": (1.79, 5), "CC": (1.90, 5)}
START_HEIGHT_ANGSTROM = 1.9  # of the lowest atom above the slab
MAX_HEIGHT_ANGSTROM = 7.0  # above it, a spring pushes the molecule toward the slab


class ForceCallLimitReached(BaseException):
    """The run has made `max_call_count` force calls."""


class RecordingCalculator(Calculator):
    """Records each force call that includes an adsorbate. The energies exclude the Hookean terms."""

    implemented_properties = ("energy", "free_energy", "forces")

    def __init__(self, calculator, slab, max_call_count):
        super().__init__()
        self.wrapped_calculator = calculator
        self.slab_atom_count = len(slab)
        self.max_call_count = max_call_count
        self.energies = []
        self.positions = []
        self.numbers = []

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, properties, system_changes)
        unconstrained = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)
        unconstrained.calc = self.wrapped_calculator
        has_adsorbate = len(atoms) > self.slab_atom_count
        if has_adsorbate:
            if len(self.energies) >= self.max_call_count:
                raise ForceCallLimitReached
            self.energies.append(np.inf)  # a failed call counts too
            self.positions.append(unconstrained.positions[self.slab_atom_count :])
            self.numbers = unconstrained.numbers[self.slab_atom_count :]
        try:
            forces = unconstrained.get_forces().astype(float)
            energy = float(unconstrained.get_potential_energy())
        except CalculationFailed:
            self.wrapped_calculator.reset()
            raise
        if has_adsorbate:
            self.energies[-1] = energy
        self.results = {"energy": energy, "free_energy": energy, "forces": forces}

    def save_trace(self, path):
        np.savez(path, energies=self.energies, positions=self.positions, numbers=self.numbers)


def build_start_geometry(slab, molecule, rng):
    """Return a UFF conformer at a random position above `slab`, with its most unsaturated atom down."""
    molecule = Chem.Mol(molecule)
    rdDistGeom.EmbedMolecule(molecule, randomSeed=int(rng.integers(2**30)))
    rdForceFieldHelpers.UFFOptimizeMolecule(molecule)
    positions = molecule.GetConformer().GetPositions()
    binding_atom = max(
        molecule.GetAtoms(), key=lambda atom: (atom.GetNumRadicalElectrons(), atom.GetAtomicNum())
    )
    origin = positions[binding_atom.GetIdx()]
    alignment = Rotation.align_vectors([0, 0, 1], positions.mean(axis=0) - origin)[0]
    rotation = Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)) * alignment
    positions = rotation.apply(positions - origin) + rng.random(2) @ slab.cell[:2]
    positions[:, 2] += slab.positions[:, 2].max() + START_HEIGHT_ANGSTROM - positions[:, 2].min()
    return Atoms([atom.GetAtomicNum() for atom in molecule.GetAtoms()], positions)


def run_minima_hopping(slab, smiles, seed, recorder):
    """Run ASE's MinimaHopping until `recorder` raises ForceCallLimitReached."""
    rng = np.random.default_rng(seed)
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    atoms = slab + build_start_geometry(slab, molecule, rng)
    slab_atom_count = len(slab)
    constraints = [FixAtoms(range(slab_atom_count))]
    for bond in molecule.GetBonds():
        first_index = slab_atom_count + bond.GetBeginAtomIdx()
        second_index = slab_atom_count + bond.GetEndAtomIdx()
        threshold, spring_constant = BOND_SPRINGS["".join(sorted(atoms.symbols[[first_index, second_index]]))]
        constraints.append(Hookean(first_index, second_index, spring_constant, threshold))
    plane = (0, 0, 1, -slab.positions[:, 2].max() - MAX_HEIGHT_ANGSTROM)
    constraints.append(Hookean(slab_atom_count, plane, 15))
    atoms.set_constraint(constraints)
    atoms.calc = recorder
    atoms.pbc = True
    while True:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            # A failed force call ends an ASE run. Restart from the lowest geometry.
            with contextlib.suppress(CalculationFailed):
                MinimaHopping(atoms, T0=2000, Ediff0=2.5, rng=rng)()
            atoms.positions[slab_atom_count:] = recorder.positions[np.argmin(recorder.energies)]
