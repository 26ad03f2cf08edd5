"""The surface and substitution energies of a campaign's calculated clean slabs."""

import logging
from collections import Counter
from collections.abc import Container

import numpy as np
import pandas as pd

from catsieve.acquisition.grouping import find_run_starts
from catsieve.core.job_kinds import BULK, CLEAN_SLAB, GAS
from catsieve.energetics.references import ReferenceConfig
from catsieve.energetics.stability import STABILITY_COLUMNS, ChemicalPotentials, StabilityCalculator
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.pool_columns import PoolColumns
from catsieve.storage.stored_pool import read_templates
from catsieve.structures.pool import MODIFICATION_COLUMNS, decode_modifications

log = logging.getLogger(__name__)


def read_stabilities(state: CampaignState, config: ReferenceConfig) -> pd.DataFrame:
    """Return the stability of each surface whose clean slab is done, unless an energy is implausible.

    Args:
        state: The campaign's results.
        config: The [references] table.

    Returns:
        `surface_energy` in eV/Å² and `substitution_energy` in eV, indexed by surface name. It has no rows
        unless there is a bulk job or `config` has an entry.
    """
    suspect_slabs = state.find_suspect_slabs()
    slab_energies = {
        surface: state.get_total_energy(state.get_clean_slab_key(surface))
        for surface in state.get_total_energies(CLEAN_SLAB)
        if surface not in suspect_slabs
    }
    stabilities = {}
    implausible_surfaces = []
    if slab_energies and (config or state.get_total_energies(BULK)):
        potentials = _read_chemical_potentials(state, config)
        first_rows = _find_first_rows(state.columns, slab_energies)
        rows = np.array(list(first_rows.values()), int)
        placements, *columns = (
            state.columns.read_values("table", name, rows)
            for name in ("placement", "pristine", *MODIFICATION_COLUMNS)
        )
        calculators: dict[int, StabilityCalculator] = {}
        for template, placement_ids in read_templates(state.store, list(set(placements))):
            calculators |= dict.fromkeys(placement_ids, StabilityCalculator(template, potentials))
        for surface, placement, pristine, *encoded in zip(first_rows, placements, *columns, strict=True):
            calculator = calculators[placement]
            substitutions = decode_modifications(*encoded)
            stability = calculator.compute_stability(
                substitutions, slab_energies[surface], slab_energies.get(pristine, np.nan)
            )
            if calculator.is_plausible(stability, len(substitutions)):
                stabilities[surface] = stability
            else:
                implausible_surfaces.append(surface)
    if implausible_surfaces:
        log.warning(
            "surface_energy and substitution_energy are implausible, and omitted, for %d of the surfaces, "
            "such as %s: check the energies of their clean slabs, of the bulk and in [references]",
            len(implausible_surfaces),
            implausible_surfaces[0],
        )
    return pd.DataFrame(list(stabilities.values()), list(stabilities), STABILITY_COLUMNS, float)


def _read_chemical_potentials(state: CampaignState, config: ReferenceConfig) -> ChemicalPotentials:
    composition: Counter[str] = Counter()
    bulk_name, bulk_energy = next(iter(state.get_total_energies(BULK).items()), (None, np.nan))
    if bulk_name is not None:
        composition.update(state.store.read_job((BULK.name, bulk_name)).atoms.symbols)
    return ChemicalPotentials.from_energies(config, state.get_total_energies(GAS), composition, bulk_energy)


def _find_first_rows(columns: PoolColumns, surfaces: Container[str]) -> dict[str, int]:
    """Return the first pool row of each of `surfaces` that the pool contains."""
    names, codes = columns.read_column("table", "surface")
    starts = find_run_starts(codes)
    first_rows: dict[str, int] = {}
    for row, code in zip(starts.tolist(), codes[starts].tolist(), strict=True):
        if names[code] in surfaces:
            first_rows.setdefault(names[code], row)
    return first_rows
