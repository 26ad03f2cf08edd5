"""The candidates of a campaign, stored as slab templates, surface modifications and adsorbate placements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from ase import Atoms
from numpy.typing import ArrayLike

from catsieve.core.jobs import ADSORBATE_TAG
from catsieve.structures.prerelaxation import Prerelaxation
from catsieve.structures.surface import Modification, Substitution, Surface

# The table's encoding of a surface's modifications. Only this module interprets these columns:
#   host_atom      the index of the template atom that the dopant replaces, or -1
#   dopant_number  the dopant's atomic number, or 0
MODIFICATION_COLUMNS = ("host_atom", "dopant_number")
TABLE_COLUMNS = ["name", "group", "surface", "pristine", "adsorbate", "placement", *MODIFICATION_COLUMNS]

type RowIndices = Sequence[int] | np.ndarray


@dataclass(frozen=True, eq=False)
class Placement:
    """An adsorbate above one slab template. All surfaces of that template can share it."""

    slab: int  # an index into `Pool.slabs`
    numbers: np.ndarray  # (atoms,)
    positions: np.ndarray  # (atoms, 3) in Å, contiguous: not wrapped into the cell


@dataclass(frozen=True, eq=False)
class Pool:
    """Candidates by row. A campaign only appends rows, so a row index is a stable identifier.

    `slabs` are the templates. They have no adsorbate and are upright: the first two cell vectors lie in
    the xy plane, the atoms are contiguous along z, and adsorbates bind to the +z face. They carry their
    constraints and magnetic moments.

    `table` has a RangeIndex, the `MODIFICATION_COLUMNS`, and these columns:

    name       unique, and unchanged when the config adds candidates
    group      the name shared by the candidates that compete for one minimum
    surface    the name of the clean slab, dopant included; its energy is calculated once
    pristine   the name of the same termination undoped; "" if undoped or unknown
    adsorbate  its name or formula
    placement  an index into `placements`

    `metadata` has the same rows, with source-specific columns such as facet, termination, dopant and site.

    `prerelaxations` holds the candidates that were relaxed on a potential, by row. It is empty without a
    potential, and partial in a large pool. `potential_fingerprint` identifies that potential, or is "".
    `potential_record` has the JSON that reproduces them: the potential's "source", and the "references".
    """

    slabs: Sequence[Atoms]
    placements: Sequence[Placement]
    table: pd.DataFrame
    metadata: pd.DataFrame
    prerelaxations: Mapping[int, Prerelaxation] = field(default_factory=dict)
    potential_fingerprint: str = ""
    potential_record: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def empty(cls) -> Pool:
        """Return a pool with no candidates."""
        return cls([], [], pd.DataFrame(columns=TABLE_COLUMNS), pd.DataFrame())

    def __len__(self) -> int:
        return len(self.table)

    def take(self, rows: RowIndices) -> Pool:
        """Return a pool of the candidates at `rows`, renumbered from 0. It shares slabs and placements."""
        indices = np.asarray(rows, int)
        relaxed = np.flatnonzero(np.isin(indices, list(self.prerelaxations))).tolist()
        return replace(
            self,
            table=self.table.take(indices).reset_index(drop=True),
            metadata=self.metadata.take(indices).reset_index(drop=True),
            prerelaxations={row: self.prerelaxations[indices[row]] for row in relaxed},
        )

    def with_prerelaxations(
        self,
        prerelaxations: Mapping[int, Prerelaxation],
        source: Mapping[str, Any],
        references: Mapping[str, Any],
    ) -> Pool:
        """Return this pool with `prerelaxations` from the potential record `source`, on [references]."""
        return replace(
            self,
            prerelaxations=prerelaxations,
            potential_fingerprint=source["fingerprint"],
            potential_record={"source": dict(source), "references": dict(references)},
        )

    def get_placement(self, row: int) -> Placement:
        """Return the adsorbate placement of candidate `row`."""
        return self.placements[self.table["placement"].iat[row]]

    def get_surface(self, row: int) -> Surface:
        """Return the template and modifications of candidate `row`."""
        encoded = (self.table[column].iat[row] for column in MODIFICATION_COLUMNS)
        return Surface(self.slabs[self.get_placement(row).slab], decode_modifications(*encoded))

    def get_surfaces(self) -> dict[str, Surface]:
        """Return each distinct surface by its name, as its first candidate has it."""
        first_rows = self.table[["surface", "placement", *MODIFICATION_COLUMNS]].drop_duplicates("surface")
        return {
            name: Surface(self.slabs[self.placements[placement].slab], decode_modifications(*encoded))
            for name, placement, *encoded in first_rows.to_numpy()
        }

    def build_clean_slab(self, row: int) -> Atoms:
        """Return the atoms of the surface of candidate `row`, without the adsorbate."""
        return self.get_surface(row).build_atoms()

    def build_atoms(self, row: int) -> Atoms:
        """Return the starting geometry of candidate `row`: its clean slab, then the tagged adsorbate."""
        placement = self.get_placement(row)
        return add_adsorbate(self.build_clean_slab(row), placement.numbers, placement.positions)

    def get_dopant_numbers(self) -> np.ndarray:
        """Return the atomic number (rows,) of each candidate's dopant; 0 for an undoped surface."""
        return self.table["dopant_number"].to_numpy(int)

    def get_elements(self) -> set[int]:
        """Return the atomic numbers that occur in any template, dopant or adsorbate."""
        elements = set(self.table["dopant_number"].unique().tolist()) - {0}
        elements.update(*(slab.numbers.tolist() for slab in self.slabs))
        elements.update(*(placement.numbers.tolist() for placement in self.placements))
        return elements

    def get_slab_numbers(self, rows: RowIndices) -> np.ndarray:
        """Return the atomic numbers (rows, atoms) of the clean slabs of `rows`, which share one template."""
        numbers, inverse = self.get_distinct_slab_numbers(rows)
        return numbers[inverse]

    def get_distinct_slab_numbers(self, rows: RowIndices) -> tuple[np.ndarray, np.ndarray]:
        """Return the atomic numbers of each distinct clean slab among `rows`, without building any Atoms.

        Args:
            rows: At least one row. All must have the same template.

        Returns:
            The atomic numbers (surfaces, atoms), and each row's index (rows,) into the first axis.
        """
        indices = np.asarray(rows, int)
        template = self.slabs[self.get_placement(indices[0]).slab]
        encoded = [self.table[column].take(indices).to_numpy(int) for column in MODIFICATION_COLUMNS]
        substitutions, inverse = np.unique(np.column_stack(encoded), axis=0, return_inverse=True)
        is_substituted = np.arange(len(template)) == substitutions[:, :1]
        return np.where(is_substituted, substitutions[:, 1:], template.numbers), inverse

    def find_siblings(self, row: int, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` that start on the same site of the same template as candidate `row`.

        A site is identified by its label, such as "_bridge3": the candidate's name after its group's name.
        The placement cannot identify it, because a very large or small dopant has its own placement.
        """
        template_index = self.get_placement(row).slab
        site_label = self.table["name"].iat[row].removeprefix(self.table["group"].iat[row])
        others = self.table.take(np.asarray(rows, int))
        is_sibling = [
            self.placements[placement].slab == template_index and name.removeprefix(group) == site_label
            for name, group, placement in others[["name", "group", "placement"]].itertuples(index=False)
        ]
        return rows[np.array(is_sibling, bool)]


def add_adsorbate(slab: Atoms, numbers: ArrayLike, positions: ArrayLike) -> Atoms:
    """Return a copy of `slab`, followed by tagged atoms with the atomic `numbers` at `positions` in Å."""
    return slab + Atoms(numbers, positions, tags=np.full(np.size(numbers), ADSORBATE_TAG))


def encode_modifications(modifications: Sequence[Modification]) -> dict[str, int]:
    """Return the values of `MODIFICATION_COLUMNS`, by column.

    Raises:
        ValueError: If there are several `modifications`. The columns hold at most one substitution.
    """
    if not modifications:
        return {"host_atom": -1, "dopant_number": 0}
    (substitution,) = modifications
    return {"host_atom": substitution.atom_index, "dopant_number": substitution.atomic_number}


def decode_modifications(host_atom: int, dopant_number: int) -> tuple[Modification, ...]:
    """Return the modifications that one row's values of `MODIFICATION_COLUMNS` encode."""
    return (Substitution(int(host_atom), int(dopant_number)),) if host_atom >= 0 else ()
