"""The distinct dopant positions of a template, and the names and metadata of the resulting surfaces."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ase.data import chemical_symbols

from catsieve.candidates.exposure import assign_host_layers
from catsieve.candidates.templates import Template
from catsieve.structures.pool import encode_modifications
from catsieve.structures.slabs import argsort_bottom_up
from catsieve.structures.surface import Modification, Substitution
from catsieve.structures.symmetry import SurfaceSymmetry


class DopingSpec(NamedTuple):
    """Which substitutions a config requests."""

    host: int  # the atomic number to replace
    dopants: Sequence[int]  # atomic numbers
    layer_count: int  # the number of host layers to dope, from the top


class SubstitutionSites:
    """The symmetry-distinct host atoms of `template` that `doping` replaces."""

    def __init__(self, template: Template, doping: DopingSpec) -> None:
        self.template = template
        self.doping = doping
        slab = template.reference_slab
        self.symmetry = SurfaceSymmetry.from_slab(slab)
        self._layers = assign_host_layers(slab, doping.host, doping.layer_count if doping.dopants else 0)
        self._position_numbers: dict[int, int] = {}  # by atom index: the 1 in "Ni@Mo1"
        self.host_indices: list[int] = []
        hosts = np.flatnonzero(self._layers)
        if not len(hosts):
            return
        hosts = hosts[argsort_bottom_up(slab.positions[hosts] * (1, 1, -1))]
        # Sort by layer, so that enabling `subsurface` renumbers no position.
        hosts = hosts[np.argsort(self._layers[hosts], kind="stable")]
        hosts = hosts[self.symmetry.find_distinct(slab.positions[hosts], spin_reversal=False)]
        # Number the positions before merging spin-reversed ones, because stored names contain the numbers.
        self._position_numbers = {atom: number for number, atom in enumerate(hosts.tolist(), start=1)}
        self.host_indices = hosts[self.symmetry.find_distinct(slab.positions[hosts])].tolist()

    def list_modifications(self) -> list[tuple[Modification, ...]]:
        """Return the modifications of each surface: the undoped one, then by host atom and by dopant."""
        doped = [
            (Substitution(atom, dopant),) for atom in self.host_indices for dopant in self.doping.dopants
        ]
        return [(), *doped]

    def get_columns(self, modifications: Sequence[Modification] = ()) -> dict[str, Any]:
        """Return the pool's table and metadata values for the surface with these `modifications`."""
        template = self.template
        columns = {
            "surface": template.name,
            "pristine": "",
            **encode_modifications(modifications),
            "facet": template.facet,
            "termination": template.termination,
            "polar": template.polar,
            "dopant": "",
            "dopant_layer": 0,
        }
        for substitution in modifications:
            dopant = chemical_symbols[substitution.atomic_number]
            host = chemical_symbols[self.doping.host]
            position_number = self._position_numbers[substitution.atom_index]
            columns |= {
                "surface": f"{template.name}_{dopant}@{host}{position_number}",
                "pristine": template.name,
                "dopant": dopant,
                "dopant_layer": int(self._layers[substitution.atom_index]),
            }
        return columns
