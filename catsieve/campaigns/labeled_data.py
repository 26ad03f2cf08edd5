"""The inputs of the model commands: structures or SMILES, paired with their labels."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from ase import Atoms

from catsieve.campaigns.config import suggest_correction
from catsieve.candidates.frame_pool import build_pool_from_frames, read_pool
from catsieve.core.errors import InputError
from catsieve.structures.label_tables import (
    ENERGY_COLUMN,
    NAME_COLUMN,
    SMILES_COLUMN,
    read_labels,
    read_smiles_table,
)
from catsieve.structures.pool import Pool
from catsieve.structures.smiles import strip_surface_atoms
from catsieve.surrogates.smiles_table import CandidateSet, SmilesTable

SMILES_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".smi")
MAX_SMILES_LENGTH = 500
MAX_LISTED_NAME_COUNT = 5  # in an error message

Structures = str | Path | Sequence[Atoms] | Pool | pd.DataFrame


@dataclass(frozen=True, eq=False)
class LabeledData:
    """One row for each label.

    Attributes:
        pool: Each label's candidate.
        energies: The adsorption energies, in eV.
        table: The label file's columns, followed by the candidates' metadata.
    """

    pool: CandidateSet
    energies: np.ndarray
    table: pd.DataFrame

    @classmethod
    def read(cls, structures: Structures, labels: str | Path) -> LabeledData:
        """Match the table at the path `labels` to `structures` by name.

        Raises:
            InputError: If either input is invalid, or a label names no structure.
        """
        table = read_labels(Path(labels).expanduser())
        candidates = load_structures(structures)
        names = pd.Index(candidates.table["name"])
        rows = names.get_indexer(table.index)
        unmatched_names = table.index[rows < 0].unique()
        if len(unmatched_names):
            listed_names = ", ".join(map(repr, unmatched_names[:MAX_LISTED_NAME_COUNT]))
            if len(unmatched_names) > MAX_LISTED_NAME_COUNT:
                listed_names += f" and {len(unmatched_names) - MAX_LISTED_NAME_COUNT} more"
            suggestion = suggest_correction(unmatched_names[0], names)
            missing = (
                "the frames, with name= in their info" if isinstance(candidates, Pool) else "their SMILES"
            )
            fix = suggestion if suggestion.endswith("?") else f"add {missing}, or delete the rows"
            raise InputError(f"{labels}: no structure is named {listed_names}; {fix}")

        # Sort into the structures' order, so that the order of the labels does not change the model.
        order = np.lexsort((table[ENERGY_COLUMN], rows))
        candidates = candidates.take(rows[order])
        table = table.iloc[order].reset_index()
        metadata = candidates.metadata.assign(
            group=candidates.table["group"], adsorbate=candidates.table["adsorbate"]
        )
        table = table.join(metadata.drop(columns=table.columns, errors="ignore"))
        return cls(candidates, table[ENERGY_COLUMN].to_numpy(float), table)


def load_structures(structures: Structures) -> CandidateSet:
    """Return a `SmilesTable` if `structures` is a DataFrame or a table file's path, and otherwise a `Pool`.

    Raises:
        InputError: If `structures` is empty, unreadable or has an invalid entry.
    """
    if isinstance(structures, str | Path):
        path = Path(structures).expanduser()
        if path.suffix.lower() in SMILES_TABLE_SUFFIXES:
            return _build_smiles_table(read_smiles_table(path))
        return read_pool(path)

    candidates: CandidateSet
    if isinstance(structures, pd.DataFrame):
        if not {NAME_COLUMN, SMILES_COLUMN} <= set(structures):
            raise InputError(f"the table has no {NAME_COLUMN} or no {SMILES_COLUMN}; give it both columns")
        rows = structures[[NAME_COLUMN, SMILES_COLUMN]].fillna("").astype(str).itertuples()
        candidates = _build_smiles_table(
            (f"row {index}", name.strip(), smiles.strip()) for index, name, smiles in rows
        )
    else:
        candidates = structures if isinstance(structures, Pool) else build_pool_from_frames(structures)
    if not len(candidates):
        raise InputError("there are no structures; give at least one")
    return candidates


def _build_smiles_table(rows: Iterable[tuple[str, str, str]]) -> SmilesTable:
    """Validate and deduplicate `rows`. Each has its location for error messages, its name and its SMILES."""
    smiles_by_name: dict[str, str] = {}
    species_by_name: dict[str, str] = {}
    for location, name, smiles in rows:
        if not name:
            raise InputError(f"{location} has no {NAME_COLUMN}: fill it in, or delete the row")
        species_by_name[name] = _parse_species(location, smiles)
        if smiles_by_name.setdefault(name, smiles) != smiles:
            raise InputError(
                f"{location}: {name} is {smiles_by_name[name]} in an earlier row; rename one of them"
            )
    species = list(species_by_name.values())
    table = pd.DataFrame({"name": list(smiles_by_name), "group": species, "adsorbate": species})
    return SmilesTable(table, pd.DataFrame({SMILES_COLUMN: list(smiles_by_name.values())}))


def _parse_species(location: str, smiles: str) -> str:
    """Return `smiles` without its surface atoms."""
    if len(smiles) > MAX_SMILES_LENGTH:
        raise InputError(
            f"{location}: smiles has length {len(smiles)}; the maximum is {MAX_SMILES_LENGTH}, so shorten it"
        )
    # RDKit would read the text after a space as a name, and return a different molecule.
    if len(smiles.split()) == 1:
        with suppress(InputError):
            if species := strip_surface_atoms(smiles):
                return species
    raise InputError(
        f'{location}: {smiles!r} is not a valid adsorbate SMILES; write one such as "CCO[Rh]" for ethoxy'
    )
