"""Potentials whose errors against EMT are known."""

import zlib

import numpy as np
from ase.calculators.emt import EMT


class DistortedEmt(EMT):
    """EMT with scaled lengths and energies, and optionally a force on the last atom, noise or an error."""

    def __init__(self, length_scale=1.0, energy_scale=1.0, lift=0.0, noise=0.0, error=None):
        super().__init__()
        self.length_scale = length_scale
        self.energy_scale = energy_scale
        self.lift = lift
        self.noise = noise
        self.error = error
        self.reference = EMT()

    def calculate(self, atoms, *args):
        if self.error:
            raise RuntimeError(self.error)
        self.atoms = atoms.copy()
        scaled = atoms.copy()
        scaled.set_constraint()
        scaled.set_cell(atoms.cell / self.length_scale)
        scaled.positions = atoms.positions / self.length_scale
        energy = self.energy_scale * self.reference.get_potential_energy(scaled)
        forces = self.energy_scale * self.reference.get_forces(scaled) / self.length_scale
        if atoms.get_tags()[-1] == 2:
            energy -= self.lift * atoms.positions[-1, 2]
            forces[-1, 2] += self.lift
        rng = np.random.default_rng(zlib.crc32(atoms.positions.tobytes()))
        energy += rng.normal(0, self.noise)
        self.results = {"energy": energy, "forces": forces + rng.normal(0, self.noise, forces.shape)}
