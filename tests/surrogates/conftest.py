from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc111

from catsieve.structures.reaction_network import build_reaction_network
from catsieve.structures.smiles import enumerate_binding_modes
from catsieve.surrogates.smiles.graphs import build_heavy_atom_graph

DOPANT_ENERGIES = {"Cu": 0.0, "Ni": -0.5, "Ag": 0.4, "Pt": 0.1, "Ti": -1.4, "Zn": 0.2}
SITE_ENERGIES = {"fcc": -2.0, "hcp": -1.9, "bridge": -1.6, "ontop": -1.0}
SITE_HEIGHTS = {"fcc": 1.3, "hcp": 1.3, "bridge": 1.5, "ontop": 1.9}
ADSORBATE_ENERGIES = {"O": 0.0, "OH": 0.7}
PARENT_SPECIES = "C", "CO", "CC", "CCO", "OCCO", "CCC", "CCCO", "CC(O)C", "CC(O)CO", "OCCCO"


class Dataset(NamedTuple):
    frames: list[Atoms]
    energies: np.ndarray


@pytest.fixture(scope="session")
def build_frame():
    """A function that puts an adsorbate on a site of doped Cu(111)."""

    def build_frame(dopant, site, adsorbate="O"):
        atoms = fcc111("Cu", (2, 2, 3), vacuum=7)
        atoms.symbols[8] = dopant
        molecule = Atoms(adsorbate, [(0.3 * n, 0.1 * n, 0.9 * n) for n in range(len(Atoms(adsorbate)))])
        add_adsorbate(atoms, molecule, SITE_HEIGHTS[site], site)
        atoms.set_tags([0] * 12 + [2] * len(molecule))
        atoms.info = {
            "name": f"{dopant}-{site}-{adsorbate}",
            "group": f"{dopant}-{adsorbate}",
            "dopant": dopant,
        }
        return atoms

    return build_frame


@pytest.fixture(scope="session")
def dataset(build_frame):
    """O and OH on doped Cu(111). The energy is additive in the dopant, the site and the adsorbate."""
    frames = []
    energies = []
    for dopant, dopant_energy in DOPANT_ENERGIES.items():
        for site, site_energy in SITE_ENERGIES.items():
            for adsorbate, adsorbate_energy in ADSORBATE_ENERGIES.items():
                frames.append(build_frame(dopant, site, adsorbate))
                energies.append(dopant_energy + site_energy + adsorbate_energy)
    return Dataset(frames, np.array(energies))


@pytest.fixture(scope="session")
def intermediates():
    """A table of adsorbed SMILES with additive energies."""
    all_species = [species for species in build_reaction_network(PARENT_SPECIES, 2).species if "C" in species]
    rows = []
    for species in all_species[::3]:
        for smiles in enumerate_binding_modes(species, "Rh")[:3]:
            rows.append((f"m{len(rows)}", smiles, _compute_additive_energy(smiles), species))
    return pd.DataFrame(rows, columns=["name", "smiles", "adsorption_energy", "group"])


def _compute_additive_energy(smiles):
    """Return the sum of one term for each atom, and 0.7 eV for each free valence."""
    return sum(
        {"C": 1.2, "O": 0.9}[atom.symbol] - 0.1 * atom.hydrogen_count + 0.7 * atom.free_valence_count
        for atom in build_heavy_atom_graph(smiles)
        if not atom.is_surface
    )
