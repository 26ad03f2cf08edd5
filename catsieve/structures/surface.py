"""A clean surface, described as a slab template plus the modifications that are applied to it."""

from dataclasses import dataclass

import numpy as np
from ase import Atoms

from catsieve.structures.moments import reset_dopant_moment


@dataclass(frozen=True)
class Substitution:
    """The replacement of template atom `atom_index` by a dopant with `atomic_number`."""

    atom_index: int
    atomic_number: int

    def apply(self, slab: Atoms) -> None:
        """Substitute the dopant in `slab`, in place. The simulator chooses its initial magnetic moment."""
        slab.numbers = self.apply_to_numbers(slab.numbers)
        reset_dopant_moment(slab, self.atom_index)

    def apply_to_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Return a copy of a slab's atomic `numbers` (atoms,) with the dopant substituted."""
        modified = numbers.copy()
        modified[self.atom_index] = self.atomic_number
        return modified


# The union of all kinds of modification. Each has both methods, and an encoding in structures/pool.py.
type Modification = Substitution


@dataclass(frozen=True, eq=False)
class Surface:
    """A slab without an adsorbate: an upright `template`, with `modifications` applied in order."""

    template: Atoms
    modifications: tuple[Modification, ...] = ()

    @property
    def numbers(self) -> np.ndarray:
        """The atomic numbers (atoms,) of the modified slab. Much cheaper than `build_atoms`."""
        numbers = self.template.numbers.copy()
        for modification in self.modifications:
            numbers = modification.apply_to_numbers(numbers)
        return numbers

    def build_atoms(self) -> Atoms:
        """Return a modified copy of the template, with its constraints, tags and moments."""
        slab = self.template.copy()
        for modification in self.modifications:
            modification.apply(slab)
        return slab
