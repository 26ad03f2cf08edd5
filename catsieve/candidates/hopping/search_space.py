"""Every intermediate on every surface: the search jobs, and the pool of candidates that their results give.

A group is one intermediate on one surface. It has one search, and the minima found are its candidates.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from ase import Atoms

from catsieve.candidates.doping import DopingSpec, SubstitutionSites
from catsieve.candidates.hopping.duplicates import DuplicateIndex
from catsieve.candidates.search_config import SearchConfig, SearchTask
from catsieve.candidates.size_limits import check_search_count
from catsieve.candidates.templates import Template
from catsieve.core.job_kinds import SEARCH
from catsieve.core.jobs import Job, Result
from catsieve.structures.pool import TABLE_COLUMNS, Placement, Pool
from catsieve.structures.smiles import get_smiles_formula
from catsieve.structures.surface import Surface
from catsieve.structures.symmetry import SurfaceSymmetry


@dataclass(frozen=True, eq=False)
class SearchSurface:
    """A doped or undoped surface that adsorbates are searched on."""

    template_index: int  # among the pool's slabs
    slab: Atoms  # with the dopant
    columns: dict[str, Any]  # the pool columns that describe the surface

    @cached_property
    def symmetry(self) -> SurfaceSymmetry:
        """The symmetry of the doped slab."""
        return SurfaceSymmetry.from_slab(self.slab)


class Candidate(NamedTuple):
    """One row of the pool, and its adsorbate geometry."""

    row: dict[str, Any]
    placement: Placement


class SearchGroup(NamedTuple):
    """One intermediate on one surface."""

    surface: SearchSurface
    species: str  # a canonical SMILES

    @property
    def name(self) -> str:
        """The name of the group and of its job. It has the formula, since the SMILES "CO" is methanol."""
        return f"{self.surface.columns['surface']}_{get_smiles_formula(self.species)}_{self.species}"

    @property
    def columns(self) -> dict[str, Any]:
        """The pool columns that all of the group's candidates share."""
        columns = {"group": self.name, "adsorbate": self.species, "formula": get_smiles_formula(self.species)}
        return columns | self.surface.columns

    def make_candidate(self, suffix: str, numbers: Any, positions: Any, **metadata: Any) -> Candidate:
        """Return a candidate of this group.

        Args:
            suffix: Appended to the group's name to give the candidate's.
            numbers: The adsorbate's atomic numbers, (atoms,).
            positions: Its positions in Å, (atoms, 3).
            **metadata: Further pool columns.
        """
        placement = Placement(self.surface.template_index, np.array(numbers, int), np.array(positions, float))
        return Candidate({"name": f"{self.name}_{suffix}"} | self.columns | metadata, placement)


class SearchSpace:
    """The groups of each of `species` on each surface that `templates` and `doping` give.

    Isomers must be adjacent in `species`.

    Raises:
        InputError: If there are too many searches.
    """

    def __init__(self, templates: Iterable[Template], doping: DopingSpec, species: Sequence[str]) -> None:
        self.templates: list[Template] = []
        self.surfaces: list[SearchSurface] = []
        for index, template in enumerate(templates):
            self.templates.append(template)
            self.surfaces += _generate_surfaces(index, SubstitutionSites(template, doping))
            check_search_count(len(self.surfaces) * len(species))
        species_by_formula = [list(isomers) for _, isomers in groupby(species, get_smiles_formula)]
        # An isomer set holds the groups of one formula on one surface, which can exchange minima.
        self._isomer_sets = [
            [SearchGroup(surface, smiles) for smiles in isomers]
            for isomers in species_by_formula
            for surface in self.surfaces
        ]
        self._isomer_set_names = [[group.name for group in groups] for groups in self._isomer_sets]
        self._candidate_cache: dict[tuple[object, ...], list[Candidate]] = {}
        self.groups = list(chain.from_iterable(self._isomer_sets))

    def make_jobs(self, config: SearchConfig, seed: int) -> list[Job]:
        """Return each group's search job under `config`. Its seed derives from `seed` and its name."""
        config_record = config.model_dump(mode="json")
        method = config.describe_method()
        jobs = []
        for groups in self._isomer_sets:
            for group in groups:
                digest = hashlib.sha256(f"{seed} {group.name}".encode()).digest()
                job_seed = int.from_bytes(digest[:4]) >> 1
                isomers = [other.species for other in groups if other is not group]
                task = SearchTask(group.species, job_seed, isomers, config_record, method)
                jobs.append(Job(SEARCH.name, group.name, group.surface.slab, task.to_record()))
        return jobs

    def collect_candidates(self, results: Mapping[str, Result]) -> Pool:
        """Return the pool of the minima in `results`, which maps a job's name to its result."""
        candidates: list[Candidate] = []
        for groups, names in zip(self._isomer_sets, self._isomer_set_names, strict=True):
            finished_names = [name for name in names if name in results]
            facts_by_name = {
                name: results[name].facts for name in finished_names if results[name].state == "done"
            }
            is_complete = len(finished_names) == len(names)
            cache_key = (is_complete, *facts_by_name)
            if cache_key not in self._candidate_cache:
                self._candidate_cache[cache_key] = _collect_isomer_candidates(
                    groups, facts_by_name, is_complete
                )
            candidates += self._candidate_cache[cache_key]
        return self.build_pool(candidates)

    def build_pool(self, candidates: Sequence[Candidate]) -> Pool:
        """Return the pool of `candidates` on this space's templates."""
        if not candidates:
            return Pool.empty()
        rows = pd.DataFrame([candidate.row for candidate in candidates]).assign(
            placement=range(len(candidates))
        )
        slabs = [template.slab for template in self.templates]
        placements = [candidate.placement for candidate in candidates]
        return Pool(slabs, placements, rows[TABLE_COLUMNS], rows.drop(columns=TABLE_COLUMNS))


def _generate_surfaces(template_index: int, sites: SubstitutionSites) -> Iterator[SearchSurface]:
    for modifications in sites.list_modifications():
        slab = sites.template.slab.copy()
        slab.numbers = Surface(slab, modifications).numbers  # a dopant keeps its host's magnetic moment
        yield SearchSurface(template_index, slab, sites.get_columns(modifications))


def _collect_isomer_candidates(
    groups: Sequence[SearchGroup], facts_by_name: Mapping[str, Mapping[str, Any]], is_complete: bool
) -> list[Candidate]:
    """Return the candidates of an isomer set.

    A minimum that rearranged into another isomer joins that isomer's group, unless it is a duplicate there.
    A candidate is named after its search and its index in that search's result, which never change.

    Args:
        groups: The groups of one formula on one surface.
        facts_by_name: The result facts of each successful search.
        is_complete: Whether all searches have ended. Only then can rearranged minima be deduplicated.
    """
    group_by_species = {group.species: group for group in groups}
    # A search from before the network was extended knew fewer isomers. It goes first, to keep its candidates.
    searched_groups = sorted(
        (group for group in groups if group.name in facts_by_name),
        key=lambda group: (len(facts_by_name[group.name].get("network", ())), group.species),
    )
    intact = []
    rearranged = []
    for origin in searched_groups:
        for number, minimum in enumerate(facts_by_name[origin.name]["minima"], start=1):
            if minimum["species"] == origin.species:
                intact.append(_make_minimum_candidate(origin, f"m{number}", minimum))
            elif is_complete and minimum["species"] in group_by_species:
                group = group_by_species[minimum["species"]]
                rearranged.append(_make_minimum_candidate(group, f"from_{origin.species}_m{number}", minimum))
    if not rearranged:
        return intact
    indexes = {species: DuplicateIndex(group.surface.symmetry) for species, group in group_by_species.items()}
    for row, placement in intact:
        indexes[row["adsorbate"]].append(placement.numbers, placement.positions)
    return intact + [
        Candidate(row, placement)
        for row, placement in rearranged
        if indexes[row["adsorbate"]].add_if_new(placement.numbers, placement.positions)
    ]


def _make_minimum_candidate(group: SearchGroup, suffix: str, minimum: Mapping[str, Any]) -> Candidate:
    return group.make_candidate(
        suffix,
        minimum["numbers"],
        minimum["positions"],
        smiles=minimum["smiles"],
        place=minimum["place"],
        cheap_energy=minimum["energy"],
        held=minimum.get("held", False),
    )
