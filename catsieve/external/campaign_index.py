"""An index of a campaign's surfaces, candidates and jobs, for looking them up by structure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from ase import Atoms
from ase.symbols import symbols2numbers

from catsieve.core.job_kinds import CLEAN_SLAB, JobKey
from catsieve.core.jobs import Job, Result
from catsieve.external.site_matching import CandidateSite, find_anchor_atom
from catsieve.external.slab_alignment import ELEMENT_COUNT, SlabGeometry
from catsieve.loop.source_sync import get_adsorbate_numbers
from catsieve.potentials.sources import PotentialSource
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.potential_versions import PotentialVersions
from catsieve.storage.prerelaxations import read_potential
from catsieve.storage.store import Store
from catsieve.storage.stored_pool import read_pool
from catsieve.structures.pool import Placement, Pool
from catsieve.structures.smiles import identify_species

NONMETAL_NUMBERS = symbols2numbers("HHeBCNOFNeSiPSClArSeBrKrIXe")


class CampaignIndex:
    """The candidates and jobs that imported runs are matched against.

    Args:
        store: The campaign's store. With None, the index has the candidates of `preview` and no results.
        preview: The config's pool, cut from the unrelaxed bulk.
        bulk_jobs: The bulk relaxations that the campaign needs.
        gas_jobs: The jobs of its gas references.

    Attributes:
        results: The stored result of each issued job; None for an unfinished one.
        new_results: The results that the current import has found.
        adsorbate_names: The campaign's name of each adsorbate, by SMILES.
    """

    def __init__(
        self, store: Store | None, preview: Pool, bulk_jobs: Sequence[Job], gas_jobs: Sequence[Job]
    ) -> None:
        self._store = store
        self._preview = preview
        self.bulk_jobs = bulk_jobs
        self.gas_jobs = gas_jobs
        self.pool = preview
        self.results: Mapping[JobKey, Result | None] = {}
        self.new_results: dict[JobKey, Result] = {}
        if store is not None:
            with store.transaction():
                self.pool = read_pool(store)
                self.results = CampaignState(store).results
        table = self.pool.table
        self.rows_by_surface: Mapping = table.groupby("surface", sort=False).indices if len(table) else {}
        self.rows_by_name = dict(zip(table["name"], table.index, strict=True))
        self._placement_indices = table["placement"].to_numpy()

        adsorbates = get_adsorbate_numbers(preview) | get_adsorbate_numbers(self.pool)
        self._compositions = {tuple(sorted(numbers)) for numbers in adsorbates.values()}
        self._adsorbable_numbers = np.union1d(NONMETAL_NUMBERS, np.concatenate(list(adsorbates.values())))
        self.adsorbate_names = _get_adsorbate_names(self.pool if len(self.pool) else preview)
        self._surfaces_by_substrate = defaultdict(list)
        for name, surface in self.pool.get_surfaces().items():
            self._surfaces_by_substrate[self.get_substrate_key(surface.numbers)].append(name)

        # The first two take a surface name, and return its unrelaxed clean slab.
        self.get_template = cache(
            lambda surface: self.pool.build_clean_slab(self.rows_by_surface[surface][0])
        )
        self.get_slab_geometry = cache(lambda surface: SlabGeometry.from_surface(self.get_template(surface)))
        self._get_placement_summary = cache(self._summarize_placement)

    @cached_property
    def unrelaxed(self) -> CampaignIndex:
        """The index of the surfaces that the unrelaxed bulk would give."""
        return CampaignIndex(None, self._preview, self.bulk_jobs, self.gas_jobs)

    @property
    def awaits_bulk(self) -> bool:
        """Whether the campaign has no surfaces yet, because its bulk is still to be relaxed."""
        return any(self.get_done_result(job.key) is None for job in self.bulk_jobs)

    @cached_property
    def potential_record(self) -> Mapping[str, Any] | None:
        """The record of the latest version of the campaign's `PotentialSource`, if it has one."""
        potential = read_potential(self._store) if self._store else None
        if not (potential and self._store):
            return None
        versions = PotentialVersions(self._store.directory, PotentialSource.from_record(potential.source))
        return versions.find_latest().to_record()

    def awaits_first_call(self, key: JobKey) -> bool:
        """Return whether the job `key` was issued as a single point, and has no result of any kind."""
        is_unfinished = key in self.results and self.results[key] is None and key not in self.new_results
        return bool(is_unfinished and self._store and self._store.read_job(key).max_force_calls)

    def get_substrate_key(self, numbers: Iterable[int]) -> bytes:
        """Return a key of the composition `numbers` without the elements that an adsorbate may add."""
        counts = np.bincount(np.asarray(numbers), minlength=ELEMENT_COUNT)
        counts[self._adsorbable_numbers] = 0
        return counts.tobytes()

    def may_adsorb(self, numbers: np.ndarray) -> bool:
        """Return whether the atoms `numbers` can be an adsorbate.

        Extra metal atoms are a thicker slab, unless the campaign has such an adsorbate.
        """
        return set(numbers.tolist()) <= set(NONMETAL_NUMBERS) or self.has_adsorbate(numbers)

    def has_adsorbate(self, numbers: np.ndarray) -> bool:
        """Return whether one of the campaign's adsorbates has the atomic numbers `numbers`."""
        return tuple(sorted(numbers)) in self._compositions

    def find_similar_surfaces(self, numbers: np.ndarray) -> list[str]:
        """Return the surfaces that have the substrate key of the composition `numbers`."""
        return self._surfaces_by_substrate.get(self.get_substrate_key(numbers), [])

    def get_surface_name(self, row: int) -> str:
        """Return the surface of the candidate at `row`."""
        return str(self.pool.table["surface"].iat[row])

    def get_candidate_sites(self, surface: str, adsorbate_numbers: np.ndarray) -> list[CandidateSite]:
        """Return the candidates on `surface` whose adsorbate has the atomic numbers `adsorbate_numbers`."""
        rows = self.rows_by_surface[surface]
        expected = sorted(adsorbate_numbers.tolist())
        summaries = map(self._get_placement_summary, self._placement_indices[rows].tolist())
        return [
            CandidateSite(row, placement, anchor_index)
            for row, (composition, placement, anchor_index) in zip(rows.tolist(), summaries, strict=True)
            if composition == expected
        ]

    def get_job(self, key: JobKey, atoms: Atoms) -> Job:
        """Return the job `key` as it was issued, or else a new job with `atoms`."""
        return self._store.read_job(key) if self._store and key in self.results else Job(*key, atoms)

    def get_done_result(self, key: JobKey) -> Result | None:
        """Return the new or stored result of the job `key`, with its geometry, if its state is "done"."""
        result = self.new_results.get(key)
        # The store keeps an implausible or vetoed result as done; `self.results` has its current state.
        current = self.results.get(key)
        if result is None and self._store and current and current.state == "done":
            result = self._store.read_result(key)
        return result if result and result.state == "done" else None

    def get_clean_slab_result(self, surface: str | None) -> Result | None:
        """Return the result of the clean slab of `surface`, if its state is "done"."""
        return self.get_done_result(CLEAN_SLAB.get_key(surface or ""))

    def _summarize_placement(self, index: int) -> tuple[list[int], Placement, int]:
        placement = self.pool.placements[index]
        return sorted(placement.numbers.tolist()), placement, find_anchor_atom(placement)


def _get_adsorbate_names(pool: Pool) -> dict[str, str]:
    names = {}
    first_rows = pool.table["adsorbate"].drop_duplicates()
    for row, name in zip(first_rows.index, first_rows, strict=True):
        placement = pool.get_placement(row)
        names[identify_species(Atoms(placement.numbers, placement.positions))] = name
    return names
