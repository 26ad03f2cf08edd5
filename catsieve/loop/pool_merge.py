"""Merging the candidates that a source offers now into a campaign's stored pool. Rows are matched by name."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from catsieve.core.errors import InputError
from catsieve.structures.comparison import are_arrays_close, is_same_structure
from catsieve.structures.pool import MODIFICATION_COLUMNS, Pool

IDENTITY_COLUMNS = ["group", "surface", "adsorbate", *MODIFICATION_COLUMNS]  # fixed for a candidate's name


class StructureChangedError(InputError):
    """A stored name now refers to another structure.

    Args:
        name: The candidate, surface or job.
        attribute: What differs.
        config_keys: The keys whose change is the likely cause.
    """

    def __init__(self, name: str, attribute: str = "geometry", config_keys: str = "candidates") -> None:
        self.name = name
        self.attribute = attribute
        super().__init__(
            f"{config_keys}: the {attribute} of {name} is not the one that this campaign began with; "
            "undo the change, or set another `directory` to start a new campaign"
        )


def merge_pools(stored: Pool, offered: Pool, compare_starts: bool = True) -> Pool:
    """Return `stored`, followed by the rows of `offered` whose names are new.

    Raises:
        StructureChangedError: A stored name has another slab in `offered` or, with `compare_starts`,
            another adsorbate placement.
    """
    if not len(offered):
        return stored
    if not len(stored):
        return offered
    stored_rows = pd.Index(stored.table["name"]).get_indexer(pd.Index(offered.table["name"]))
    known_rows = np.flatnonzero(stored_rows >= 0)
    slab_ids, placement_ids = _match_geometries(
        stored.take(stored_rows[known_rows]), offered.take(known_rows), compare_starts
    )
    new = offered.take(np.flatnonzero(stored_rows < 0))
    if not len(new):
        return stored
    is_surface_checked = new.table["surface"].isin(offered.table["surface"].take(known_rows).unique())
    _check_shared_surfaces(stored, new.take(np.flatnonzero(~is_surface_checked)))

    slabs = list(stored.slabs)
    placements = list(stored.placements)
    for offered_id in new.table["placement"].unique():
        if offered_id not in placement_ids:
            placement = new.placements[offered_id]
            if placement.slab not in slab_ids:
                slab_ids[placement.slab] = len(slabs)
                slabs.append(new.slabs[placement.slab])
            placement_ids[offered_id] = len(placements)
            placements.append(replace(placement, slab=slab_ids[placement.slab]))
    table = new.table.assign(placement=new.table["placement"].map(placement_ids))
    return Pool(
        slabs,
        placements,
        pd.concat([stored.table, table], ignore_index=True),
        pd.concat([stored.metadata, new.metadata], ignore_index=True),
    )


def match_families(stored: Pool, offered: Pool, by_facet: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the stored rows whose family is offered, and the offered rows whose family is stored.

    A family is what the config adds or removes as a whole: one adsorbate and one dopant, in one layer, on
    one facet or given slab. Its terminations, dopant positions and starts follow from catsieve's own rules.
    Without `by_facet` its facets do too, as where `max_index` leaves out equivalent ones.
    """
    stored_families: Any = _get_families(stored)
    offered_families: Any = _get_families(offered)
    if not by_facet:
        stored_families = stored_families.droplevel(0)
        offered_families = offered_families.droplevel(0)
    return stored_families.isin(offered_families), offered_families.isin(stored_families)


def _get_families(pool: Pool) -> pd.MultiIndex:
    """Return the facet, adsorbate, dopant and dopant layer of each row."""
    table = pool.table
    codes, templates = pd.factorize(table["pristine"].where(table["pristine"] != "", table["surface"]))
    facets = templates.str.replace(r"_t\d+$", "", regex=True)[codes]
    layers = pool.metadata.get("dopant_layer", np.zeros(len(pool), int))
    return pd.MultiIndex.from_arrays([facets, table["adsorbate"], pool.get_dopant_numbers(), layers])


def _match_geometries(
    stored: Pool, offered: Pool, compare_starts: bool
) -> tuple[dict[int, int], dict[int, int]]:
    """Return the stored ids of the offered slabs and placements. Both pools have the same names, in order."""
    names = stored.table["name"]

    @cache
    def is_same_slab(stored_id: int, offered_id: int) -> bool:
        return is_same_structure(stored.slabs[stored_id], offered.slabs[offered_id])

    slab_ids = {}
    placement_ids = {}
    pairs = pd.DataFrame({"stored": stored.table["placement"], "offered": offered.table["placement"]})
    for row, stored_id, offered_id in pairs.drop_duplicates().itertuples():
        old = stored.placements[stored_id]
        new = offered.placements[offered_id]
        is_same_start = are_arrays_close(old.numbers, new.numbers) and are_arrays_close(
            old.positions, new.positions
        )
        if not is_same_slab(old.slab, new.slab) or (compare_starts and not is_same_start):
            raise StructureChangedError(names[row])
        slab_ids[new.slab] = old.slab
        if is_same_start:
            placement_ids[offered_id] = stored_id
    for column in IDENTITY_COLUMNS:
        differs = stored.table[column] != offered.table[column]
        if differs.any():
            raise StructureChangedError(names[differs].iloc[0], column.replace("_", " "))
    return slab_ids, placement_ids


def _check_shared_surfaces(stored: Pool, new: Pool) -> None:
    """Require the stored slab under each stored surface name, since `new` will share its energy."""
    stored_rows = {name: row for row, name in _list_surfaces(stored)}
    for row, name in _list_surfaces(new):
        if name not in stored_rows:
            continue
        if not is_same_structure(stored.build_clean_slab(stored_rows[name]), new.build_clean_slab(row)):
            raise StructureChangedError(f"the surface {name}")


def _list_surfaces(pool: Pool) -> list[tuple[int, str]]:
    """Return the first row and the name of each surface."""
    surfaces = pool.table["surface"].drop_duplicates()
    return list(zip(surfaces.index, surfaces, strict=True))
