"""Verification of the clean slabs under the best candidates.

An adsorbate can move its slab into a lower minimum, and then appears to bind too strongly. Relaxing the final
geometry again without the adsorbate (the stripped slab) detects that, and gives the lower reference energy.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from catsieve.acquisition.config import ObjectiveConfig
from catsieve.acquisition.ranking import rank_calculated
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB
from catsieve.core.jobs import Job
from catsieve.loop.scheduler import JobScheduler
from catsieve.storage.records import get_stripped_slab_name


@dataclass(frozen=True)
class CleanSlabVerifier:
    """Verifies the `surface_count` surfaces that `objective` ranks first."""

    objective: ObjectiveConfig
    surface_count: int

    def create_jobs(self, scheduler: JobScheduler) -> Iterator[Job]:
        """Yield the stripped slab of each such surface's best candidate, unless it was already submitted."""
        state = scheduler.state
        table = scheduler.pool.table
        if not scheduler.references.has_reference_jobs or not np.isfinite(state.energies).any():
            return
        ranking = rank_calculated(self.objective, table, state.energies)
        for row in table.loc[ranking["row"], "surface"].drop_duplicates().index[: self.surface_count]:
            name = str(table["name"].iat[row])
            key = CLEAN_SLAB.name, get_stripped_slab_name(name)
            relaxed = scheduler.store.read_result((ADSORBED.name, name)).atoms
            if relaxed is None or key in state.results:
                continue
            slab = scheduler.pool.build_clean_slab(row)
            slab.positions = relaxed.positions[: len(slab)]
            if relaxed.has("initial_magmoms"):
                slab.set_initial_magnetic_moments(relaxed.get_initial_magnetic_moments()[: len(slab)])
            yield Job(*key, slab)
