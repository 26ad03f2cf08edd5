"""The binding site on which each calculated adsorbate ended, derived from its stored geometry.

Decoding thousands of geometries takes seconds, so the driver keeps a cache beside the database. Readers
derive the entries that the cache lacks, and never write it.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from catsieve.core.files import write_atomically
from catsieve.core.job_kinds import ADSORBED
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.records import Pick
from catsieve.storage.stored_pool import read_templates
from catsieve.structures.binding_sites import SiteClassifier
from catsieve.structures.pool import MODIFICATION_COLUMNS, decode_modifications

FINAL_SITES_FILE = "final_sites.json"
GEOMETRIES_QUERY = """
    SELECT name, json_extract(relaxed, '$.numbers', '$.positions') FROM jobs JOIN geometries ON job = id
    WHERE role = ? AND name IN (SELECT value FROM json_each(?)) AND relaxed IS NOT NULL
"""


class FinalSite(NamedTuple):
    """Stored in the cache as a list, in this order."""

    kind: str
    dopant_shell: int
    total_energy: float | None  # eV: identifies the run that a cached site belongs to


class FinalSiteCache:
    """The final sites of the results in `state`."""

    def __init__(self, state: CampaignState) -> None:
        self._state = state
        self._path = state.store.directory / FINAL_SITES_FILE

    def find_sites(self, picks: list[Pick]) -> dict[int, FinalSite]:
        """Return the sites, by pool row, of those `picks` that have an energy and a relaxed geometry."""
        done = [pick for pick in picks if not np.isnan(self._state.energies[pick.row])]
        self._sites.update(self._classify_sites([pick for pick in done if pick.name not in self._sites]))
        return {pick.row: self._sites[pick.name] for pick in done if pick.name in self._sites}

    def save(self) -> None:
        """Bring the cache file up to date. Only the holder of the driver lock may call this."""
        cached_count = len(self._sites)
        self.find_sites(self._state.picks)
        if len(self._sites) > cached_count:
            with write_atomically(self._path) as temporary_path:
                temporary_path.write_text(json.dumps(self._sites))

    @cached_property
    def _sites(self) -> dict[str, FinalSite]:
        with suppress(OSError, ValueError, TypeError, AttributeError):  # a damaged cache counts as absent
            cached = json.loads(self._path.read_bytes())
            sites = {name: FinalSite(*fields) for name, fields in cached.items()}
            return {name: site for name, site in sites.items() if site.total_energy == self._get_energy(name)}
        return {}

    def _get_energy(self, name: str) -> float | None:
        result = self._state.results.get((ADSORBED.name, name))
        return float(result.total_energy) if result and result.total_energy is not None else None

    def _classify_sites(self, picks: list[Pick]) -> Iterator[tuple[str, FinalSite]]:
        store = self._state.store
        columns = self._state.columns
        names = json.dumps([pick.name for pick in picks])
        geometries = dict(store.connection.execute(GEOMETRIES_QUERY, (ADSORBED.name, names)))
        if not geometries:
            return
        picks = [pick for pick in picks if pick.name in geometries]
        rows = np.array([pick.row for pick in picks])
        placements = columns.read_values("table", "placement", rows)
        dopants = columns.read_values("metadata", "dopant", rows)
        modifications = [columns.read_values("table", name, rows) for name in MODIFICATION_COLUMNS]

        templates: dict[int, tuple[Atoms, SiteClassifier]] = {}
        for slab, placement_ids in read_templates(store, list(set(placements))):
            templates |= dict.fromkeys(placement_ids, (slab, SiteClassifier(slab)))
        for pick, placement, dopant, *encoded in zip(picks, placements, dopants, *modifications, strict=True):
            slab, classifier = templates[placement]
            numbers, positions = map(np.array, json.loads(geometries[pick.name]))
            substitutions = decode_modifications(*encoded)
            dopant_index = substitutions[0].atom_index if substitutions else _find_named_dopant(slab, dopant)
            kind, shell = classifier.classify(numbers, positions, dopant_index)
            yield pick.name, FinalSite(kind, shell, self._get_energy(pick.name))


def _find_named_dopant(slab: Atoms, dopant: object) -> int:
    """Return the index of the only `dopant` atom in `slab`, or -1.

    A file pool that lacks the undoped slab identifies its dopant only by the symbol in its metadata.
    """
    indices = np.flatnonzero(slab.numbers == atomic_numbers.get(str(dopant), -1))
    return int(indices[0]) if len(indices) == 1 else -1
