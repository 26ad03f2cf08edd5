"""Each candidate's adsorbed SMILES, as a model input."""

from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np
import torch
from ase import Atoms
from scipy.sparse.csgraph import connected_components

from catsieve.core.errors import InputError
from catsieve.structures.molecules import compute_adjacency_matrix
from catsieve.structures.pool import Placement, Pool
from catsieve.structures.smiles import identify_adsorbate
from catsieve.surrogates.site_clusters import ModelInputs
from catsieve.surrogates.smiles.graphs import build_heavy_atom_graph
from catsieve.surrogates.smiles_table import CandidateSet, SmilesTable

# By placement, then by surface name. Some models read the whole pool again after every result.
_SMILES_CACHE: WeakKeyDictionary[Placement, dict[str, str]] = WeakKeyDictionary()


def get_adsorbed_smiles(candidates: CandidateSet) -> list[str]:
    """Return the SMILES of `candidates`.

    A pool's `smiles` metadata is used where it includes a surface atom. Other rows are identified from their
    geometry.
    """
    if isinstance(candidates, SmilesTable):
        return candidates.metadata["smiles"].tolist()
    given_smiles = candidates.metadata.get("smiles", [None] * len(candidates))
    return [
        str(smiles) if _has_surface_atom(smiles) else _identify_smiles(candidates, row)
        for row, smiles in enumerate(given_smiles)
    ]


def build_smiles_inputs(candidates: CandidateSet) -> ModelInputs:
    """Return the input "smiles" of `candidates`, in the form of `encode_strings`."""
    return {"smiles": encode_strings(get_adsorbed_smiles(candidates))}


def encode_strings(strings: Sequence[str]) -> torch.Tensor:
    """Return `strings` as (strings, bytes) UTF-8, zero-padded like any other model input."""
    padded = np.array([string.encode() for string in strings], bytes)
    return torch.from_numpy(padded.view(np.uint8).reshape(len(strings), -1))


def decode_strings(encoded: torch.Tensor) -> list[str]:
    """Invert `encode_strings`."""
    return [row.tobytes().rstrip(b"\0").decode() for row in encoded.numpy()]


def _has_surface_atom(smiles: object) -> bool:
    with suppress(InputError):
        return isinstance(smiles, str) and any(atom.is_surface for atom in build_heavy_atom_graph(smiles))
    return False


def _identify_smiles(pool: Pool, row: int) -> str:
    placement = pool.get_placement(row)
    surface_name = pool.table["surface"].iat[row]
    smiles_by_surface = _SMILES_CACHE.setdefault(placement, {})
    if surface_name not in smiles_by_surface:
        adsorbate = Atoms(placement.numbers, placement.positions)
        smiles_by_surface[surface_name] = ".".join(_identify_fragments(pool.build_clean_slab(row), adsorbate))
    return smiles_by_surface[surface_name]


def _identify_fragments(slab: Atoms, adsorbate: Atoms) -> list[str]:
    if identity := identify_adsorbate(slab + adsorbate, len(adsorbate)):
        return [identity.smiles]
    fragment_count, fragment_ids = connected_components(compute_adjacency_matrix(adsorbate))
    if fragment_count == 1:  # only a shared hydrogen connects it, so split that off
        fragment_count = 2
        fragment_ids = (np.arange(len(adsorbate)) == adsorbate.numbers.argmin()).astype(int)
    fragments = (adsorbate[fragment_ids == fragment_id] for fragment_id in range(fragment_count))
    return [smiles for fragment in fragments for smiles in _identify_fragments(slab, fragment)]
