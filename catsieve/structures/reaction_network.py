"""The reaction network of some molecules: what is left when their bonds break, one at a time."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ase.data import chemical_symbols
from rdkit import Chem

from catsieve.core.errors import InputError, format_estimate
from catsieve.structures.smiles import (
    build_molecule_graph,
    canonicalize_smiles,
    extract_graph,
    format_mol_smiles,
)

MAX_SPECIES_COUNT = 2000


class ReactionStep(NamedTuple):
    reactant: str
    products: tuple[str, ...]  # two, sorted; one where a ring opens
    bond: str  # such as "C-H"


class ReactionNetwork(NamedTuple):
    species: list[str]  # the molecules, then their fragments by depth
    steps: list[ReactionStep]  # those that were taken


def build_reaction_network(molecules: Iterable[str], depth: int) -> ReactionNetwork:
    """All that up to `depth` broken bonds leave of each molecule. A double bond breaks in one step."""
    species = dict.fromkeys(map(canonicalize_smiles, molecules))
    steps: list[ReactionStep] = []
    newest = list(species)
    for broken in range(1, depth + 1):
        known = len(species)
        for done, reactant in enumerate(newest, start=1):
            for step in find_scissions(reactant):
                steps.append(step)
                species.update(dict.fromkeys(step.products))
            if len(species) > MAX_SPECIES_COUNT:
                size = format_estimate(known + (len(species) - known) * len(newest) / done)
                raise InputError(
                    f"the network has about {size} species by depth {broken}, above the limit of"
                    f" {MAX_SPECIES_COUNT:,} species; lower candidates.depth to {broken - 1}, or give fewer or"
                    " smaller molecules"
                )
        newest = list(species)[known:]
    return ReactionNetwork(list(species), steps)


def find_steps_among(species: Collection[str]) -> list[ReactionStep]:
    """Every step whose two sides are among these, which may be more than were taken to find them."""
    known = set(species)
    return [
        step for reactant in species for step in find_scissions(reactant) if known.issuperset(step.products)
    ]


def find_scissions(species: str) -> list[ReactionStep]:
    """The distinct ways to break one bond of a species, given in its canonical spelling."""
    return sorted(set(_generate_scissions(species)))


def _generate_scissions(species: str) -> Iterator[ReactionStep]:
    mol = build_molecule_graph(species)
    numbers, bonds = extract_graph(mol)
    ranks = list(Chem.CanonicalRankAtoms(mol, breakTies=False))
    for ends in bonds:
        hydrogens = [atom for atom in ends if numbers[atom] == 1]
        if len(numbers) > 2 and any(ranks.index(ranks[atom]) != atom for atom in hydrogens):
            continue  # an equivalent hydrogen gives the same step
        broken = Chem.RWMol(mol)
        broken.RemoveBond(*ends)
        for atom in ends:
            broken.GetAtomWithIdx(atom).SetNumRadicalElectrons(0)  # counted anew
        elements = sorted((numbers[atom] for atom in ends), key=lambda number: (number != 6, -number))
        bond = "-".join(chemical_symbols[number] for number in elements)
        yield ReactionStep(
            species, tuple(sorted(map(canonicalize_smiles, format_mol_smiles(broken).split(".")))), bond
        )
