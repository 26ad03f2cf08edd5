"""The structures that train the Mol2Vec embedding, and the reactions that train its discriminants."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from rdkit import Chem

from catsieve.structures.reaction_network import ReactionStep, build_reaction_network, find_scissions
from catsieve.structures.smiles import enumerate_binding_modes, is_surface_atom, strip_surface_atoms

# These species and their fragments are always included, so that a few small adsorbates also have a corpus.
BASE_SPECIES = ("OCC(O)C=O", "CCC(=O)O")
# Larger sets are subsampled evenly.
MAX_SPECIES_COUNT = 400
MAX_BINDING_MODE_COUNT = 24
MAX_DESORBING_STRUCTURE_COUNT = 1500


class Corpus(NamedTuple):
    """Unlabeled training data."""

    structures: list[str]  # SMILES
    steps: list[ReactionStep]


def build_corpus(adsorbed_smiles: Iterable[str]) -> Corpus:
    """Return `adsorbed_smiles` with their species' other binding modes and single-scission fragments."""
    given_structures = sorted(set(adsorbed_smiles))
    given_species = {
        species
        for smiles in given_structures
        for species in strip_surface_atoms(smiles).split(".")
        if species
    }
    sampled_species = _subsample_evenly(sorted(given_species), MAX_SPECIES_COUNT)
    all_species = sorted({*build_reaction_network(BASE_SPECIES, 1).species, *sampled_species})
    corpora = [_build_species_corpus(species) for species in all_species]

    structures = sorted({*given_structures, *(smiles for corpus in corpora for smiles in corpus.structures)})
    steps = [step for corpus in corpora for step in corpus.steps]
    for smiles in _subsample_evenly(structures, MAX_DESORBING_STRUCTURE_COUNT):
        steps += _enumerate_desorptions(smiles)
    return Corpus(structures, steps)


def _subsample_evenly(items: list[str], max_count: int) -> list[str]:
    return items[:: len(items) // max_count + 1]


@lru_cache(maxsize=2**12)
def _build_species_corpus(species: str) -> Corpus:
    steps = find_scissions(species)
    modes = _subsample_evenly(enumerate_binding_modes(species, "Rh"), MAX_BINDING_MODE_COUNT)
    return Corpus([*modes, *(product for step in steps for product in step.products)], steps)


def _enumerate_desorptions(smiles: str) -> list[ReactionStep]:
    """Return the steps that break one bond to the surface."""
    molecule = Chem.MolFromSmiles(smiles, sanitize=False)
    molecule.UpdatePropertyCache(strict=False)
    steps = []
    for bond in molecule.GetBonds():
        surface_atom, atom = sorted(
            (bond.GetEndAtom(), bond.GetBeginAtom()), key=is_surface_atom, reverse=True
        )
        if not is_surface_atom(surface_atom) or is_surface_atom(atom):
            continue
        product = Chem.RWMol(molecule)
        # As a radical, the atom is written in brackets with its current hydrogen count.
        radical = product.GetAtomWithIdx(atom.GetIdx())
        radical.SetNumExplicitHs(atom.GetTotalNumHs())
        radical.SetNoImplicit(True)
        radical.SetNumRadicalElectrons(1)
        product.RemoveBond(surface_atom.GetIdx(), atom.GetIdx())
        steps.append(
            ReactionStep(smiles, tuple(Chem.MolToSmiles(product).split(".")), f"{atom.GetSymbol()}-M")
        )
    return steps
