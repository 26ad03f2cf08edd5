"""Campaigns on crystals and adsorbates that were not used for tuning, and synthetic runs and energies."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.db import connect

from catsieve import Campaign
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.structures.pool import Pool

CAMPAIGN_CUTOFF_ANGSTROM = 6.0
OTHER_CUTOFF_ANGSTROM = 5.0  # used by a fifth of the runs
CONFIG_TEMPLATE = """
[candidates]
bulk = {bulk}
miller = {miller}
host = "{host}"
dopants = {dopants}
adsorbates = {adsorbates}
[simulator]
code = "ase"
calculator = "ase.calculators.lj.LennardJones"
parameters = {{ rc = {cutoff} }}
"""


class CandidateSpace(NamedTuple):
    """The last three fields are lists, separated by spaces."""

    bulk_file: str
    host: str
    miller: str
    dopants: str
    adsorbates: str

    def write_campaign(self, data_directory: Path, directory: Path, extra_sections: str = "") -> Campaign:
        lists = {key: json.dumps(getattr(self, key).split()) for key in ("miller", "dopants", "adsorbates")}
        bulk = json.dumps(str(data_directory / "user-files" / "bulk" / self.bulk_file))
        text = CONFIG_TEMPLATE.format(bulk=bulk, host=self.host, cutoff=CAMPAIGN_CUTOFF_ANGSTROM, **lists)
        directory.mkdir()
        config_path = directory / "config.toml"
        config_path.write_text(text + extra_sections)
        return Campaign(config_path)


RHODIUM_SPACE = CandidateSpace("Rh_cod.cif", "Rh", "111 100", "Ni Cu Pd Ag Pt Au", "H CO")
CARBIDE_SPACE = CandidateSpace(
    "WC_cod.cif",
    "W",
    "001 100 101 110 111 102",
    "Ti V Cr Mn Fe Co Ni Cu Zr Nb Mo Ru Rh Pd Ag Hf Ta Re Ir Pt",
    "H N OH CO",
)


def generate_energies(pool: Pool, offset: float = 0.0) -> np.ndarray:
    """Return energies in eV that depend on the dopant and the placement, plus `offset` and noise."""
    noise = np.random.default_rng(0).normal(offset, 0.2, len(pool))
    return pool.get_dopant_numbers() % 7 / 7 + pool.table["placement"].to_numpy() % 5 / 5 + noise


def write_runs(campaign: Campaign, run_count: int, database_path: Path) -> list[str]:
    """Write runs of random candidates and their references to an ASE database, and return their names."""
    inputs = CampaignInputs(campaign.config)
    pool = inputs.preview
    dopant_numbers = pool.get_dopant_numbers()
    rng = np.random.default_rng(0)
    names = []
    written_slabs = set()
    with connect(database_path) as database:

        def write_run(name: str, start_atoms: Atoms, energy: float, cutoff: float) -> None:
            database.write(_build_final_atoms(start_atoms, energy, cutoff, rng))
            names.append(name)

        for job in inputs.gas_jobs:
            for cutoff in (CAMPAIGN_CUTOFF_ANGSTROM, OTHER_CUTOFF_ANGSTROM):
                write_run(job.name, job.atoms, 0.0, cutoff)
        for row in rng.permutation(len(pool)):
            if len(names) >= run_count:
                break
            candidate = pool.table.iloc[row]
            cutoff = CAMPAIGN_CUTOFF_ANGSTROM if rng.random() < 0.8 else OTHER_CUTOFF_ANGSTROM
            slab = pool.build_clean_slab(row)
            if (candidate["surface"], cutoff) not in written_slabs:
                written_slabs.add((candidate["surface"], cutoff))
                write_run(candidate["surface"], slab, -cutoff, cutoff)
            atoms = pool.build_atoms(row)
            bond_count = (atoms.get_distances(len(slab), range(len(slab)), mic=True) < 2.4).sum()
            write_run(candidate["name"], atoms, dopant_numbers[row] / 100 - 0.3 * bond_count - cutoff, cutoff)
    return names


def _build_final_atoms(start_atoms: Atoms, energy: float, cutoff: float, rng: np.random.Generator) -> Atoms:
    """Return a perturbed, reordered and untagged copy of `start_atoms`, as another program would write it."""
    atoms = start_atoms.copy()
    atoms.set_positions(atoms.positions + rng.normal(0, 0.03, (len(atoms), 3)))
    atoms = atoms[rng.permutation(len(atoms))]
    atoms.set_tags(0)
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=np.zeros((len(atoms), 3)))
    atoms.calc.name = "lennardjones"
    atoms.calc.todict = lambda: {"rc": cutoff}
    return atoms
