"""The structure of each row of a query, with the row's fields in its `info`."""

import logging
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from catsieve.acquisition.records import UNUSABLE_STATES
from catsieve.campaigns.config import Config
from catsieve.campaigns.exports.tables import POTENTIAL_COLUMN, REFERENCE_COLUMN, iterate_table_rows
from catsieve.campaigns.fuzzy_matching import suggest_spelling
from catsieve.campaigns.queries.tables import ResultTables
from catsieve.core.errors import InputError
from catsieve.core.former_defaults import fill_former_defaults
from catsieve.core.job_kinds import ADSORBED
from catsieve.core.jobs import Job
from catsieve.simulators.config import SimulatorConfig
from catsieve.storage.prerelaxations import read_prerelaxations
from catsieve.storage.records import DriverSession
from catsieve.storage.store import Store
from catsieve.storage.stored_pool import read_pool
from catsieve.structures.pool import Pool

REPLAY_REFERENCE_LABEL = "the replayed table's own reference"
CONVERGED_STATES = {"done", "anomalous", "vetoed"}

type Geometry = Literal["relaxed", "start", "prerelaxed"]

log = logging.getLogger(__name__)


def select_geometry(start: bool, prerelaxed: bool) -> Geometry:
    """Return the geometry that the options of `Campaign.export` request. Raises InputError for both."""
    if start and prerelaxed:
        raise InputError("--start and --prerelaxed request different geometries; give one")
    return "start" if start else "prerelaxed" if prerelaxed else "relaxed"


def get_row_structures(
    store: Store, config: Config, rows: pd.DataFrame, geometry: Geometry = "relaxed"
) -> list[Atoms]:
    """Return the structure of each of a query's `rows`. `generate_frames` documents the other parameters.

    Raises:
        InputError: If `rows` are not candidates or groups of this campaign.
    """
    tables = ResultTables(store, config.objective)
    return list(generate_frames(store, config, join_candidate_columns(tables, rows), geometry))


def generate_frames(store: Store, config: Config, rows: pd.DataFrame, requested: Geometry) -> Iterator[Atoms]:
    """Yield the structure of each row.

    Args:
        store: The campaign's store.
        config: The campaign's config, which determines the starting magnetic moments.
        rows: The result of `join_candidate_columns`.
        requested: The geometry to yield for a row that has it. Any other row gives its start.

    Yields:
        Atoms whose `info` has the row's fields and "geometry". Only a geometry that DFT has relaxed
        has a calculator, which holds its total energy.
    """
    pool = read_pool(store, rows.index.to_numpy())
    results = store.read_results()
    start_builder = _StartBuilder(pool, config.simulator, store.read_sessions())
    pool_rows = rows.index.tolist()
    prerelaxations = read_prerelaxations(store, pool_rows) if requested == "prerelaxed" else {}
    records = iterate_table_rows(rows)
    header = next(records)
    for row, record in enumerate(records):
        info: dict[str, Any] = {
            column: value for column, value in zip(header, record, strict=True) if value is not None
        }
        job_key = ADSORBED.get_key(info["name"])
        # A row's state may be that of its clean slab, so the job's own state is checked too.
        stored_result = results.get(job_key)  # None until the job has finished
        is_converged = stored_result is not None and {stored_result.state, info["state"]} <= CONVERGED_STATES
        result = store.read_result(job_key) if is_converged and requested == "relaxed" else None
        if result and result.atoms is not None:  # a replay has energies but no geometries
            geometry = "relaxed"
            atoms = result.atoms
            atoms.calc = SinglePointCalculator(atoms, energy=result.total_energy)
        else:
            geometry = "start"
            atoms = start_builder.build_atoms(row)
            prerelaxation = prerelaxations.get(pool_rows[row])
            if prerelaxation and np.isfinite(prerelaxation.energy):
                geometry = "prerelaxed"
                atoms.positions = prerelaxation.positions
        atoms.info = {"name": info["name"], "geometry": geometry} | info
        yield atoms


def join_candidate_columns(tables: ResultTables, rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with their candidates' columns from `tables`, indexed by the candidates' pool rows.

    A group is joined to its representative. One that has no candidate is dropped, with a warning.

    Raises:
        InputError: If `rows` are neither candidates nor groups, or if one of them is unknown.
    """
    if "name" not in rows and "group" not in rows:
        raise InputError("by: only candidates and groups have a structure; ask for those, or export a table")
    pool_names = pd.Index(tables.columns.get_column("name").decode())
    if "name" in rows:
        names = rows["name"]
        overriding_columns = rows.columns
    else:
        rows = _drop_empty_groups(tables, rows)
        if "search" in rows:  # the candidate's own `smiles` is that of its start
            rows = rows.rename(columns={"smiles": "relaxed_smiles"})
        group_indices = tables.grouping.names.get_indexer(pd.Index(rows["group"]))
        names = pd.Series(pool_names[find_group_representatives(tables, group_indices)], rows.index)
        if "best" in rows:  # the candidate that gave the row's energy, even if a lower one has finished since
            names = rows["best"].astype(object).fillna(names)
        overriding_columns = rows.columns.drop(["best", "order", "pinned"], errors="ignore")
    pool_rows = pool_names.get_indexer(pd.Index(names))
    _check_known_values("name", names[pool_rows < 0], pool_names)
    joined = tables.get_candidates(pool_rows).assign(
        **{column: rows[column].array for column in overriding_columns}
    )
    # In ASE, `energy` is a total energy.
    joined = joined.rename(columns={"energy": "adsorption_energy", "geometry": "metadata_geometry"})
    return add_provenance_columns(tables, joined.loc[:, ~joined.columns.duplicated()])


def find_group_representatives(tables: ResultTables, group_indices: np.ndarray) -> np.ndarray:
    """Return the pool row of each group's lowest calculated candidate, or else of its lowest predicted."""
    grouping = tables.grouping
    snapshot = tables.ranking.snapshot
    is_requested_group = np.isin(np.arange(len(grouping.names)), group_indices)
    rows = np.flatnonzero(grouping.broadcast(is_requested_group))
    is_unusable = snapshot.has_state(*UNUSABLE_STATES)[rows]
    rows = rows[np.lexsort((tables.ranking.get_predicted(rows), is_unusable, snapshot.energy[rows]))]
    sorted_groups, first_indices = np.unique(grouping.get_group_indices(rows), return_index=True)
    return rows[first_indices[np.searchsorted(sorted_groups, group_indices)]]


def add_provenance_columns(tables: ResultTables, rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with a column for any potential of `tables`, and a last for their reference reaction."""
    if "reactant" in rows and "group" not in rows:  # the references cancel in a reaction step
        return rows
    equations = {name: reaction.equation for name, reaction in tables.state.reactions.items()}
    rows = rows.drop(columns=REFERENCE_COLUMN, errors="ignore")  # the pool itself may be an export
    if tables.potential:
        rows = rows.assign(**{POTENTIAL_COLUMN: tables.potential.label})
    if not equations:
        return rows.assign(**{REFERENCE_COLUMN: REPLAY_REFERENCE_LABEL})
    if "adsorbate" not in rows:  # a group of a pool from a file may have several adsorbates
        return rows.assign(**{REFERENCE_COLUMN: "; ".join(equations.values())})
    return rows.assign(**{REFERENCE_COLUMN: rows["adsorbate"].map(equations).array})


class _StartBuilder:
    """Builds starting geometries, with the magnetic moments that their calculations would start from."""

    def __init__(self, pool: Pool, simulator: SimulatorConfig | None, sessions: list[DriverSession]) -> None:
        self._pool = pool
        self._simulator = simulator or SimulatorConfig(code="vasp")
        stored_simulator = sessions[-1].config.get("simulator") if sessions else None
        if stored_simulator:
            spin_rule = fill_former_defaults(stored_simulator)["spin_rule"]
            self._simulator = self._simulator.model_copy(update={"spin_rule": spin_rule})
        self._surfaces = pool.table["surface"].to_numpy()
        self._unpolarized_surfaces: set[str] = set()  # polarization does not depend on the adsorbate

    def build_atoms(self, row: int) -> Atoms:
        atoms = self._pool.build_atoms(row)
        is_unpolarized = self._simulator.code == "replay" or self._surfaces[row] in self._unpolarized_surfaces
        if is_unpolarized and not atoms.has("initial_magmoms"):
            return atoms
        from catsieve.simulators.relaxation import prepare_atoms  # imports SciPy, which `explain` avoids

        atoms = prepare_atoms(Job(ADSORBED.name, "", atoms), self._simulator)
        if not atoms.has("initial_magmoms"):
            self._unpolarized_surfaces.add(self._surfaces[row])
        return atoms


def _drop_empty_groups(tables: ResultTables, rows: pd.DataFrame) -> pd.DataFrame:
    has_candidates = rows["group"].isin(tables.grouping.names)
    empty_groups = rows["group"][~has_candidates]
    if empty_groups.empty:
        return rows
    _check_known_values("group", empty_groups, tables.groups["group"])
    log.warning(
        "Left out %d groups that no search has given a geometry: %s",
        len(empty_groups),
        ", ".join(empty_groups[:3]),
    )
    return rows[has_candidates]


def _check_known_values(column: str, values: pd.Series, known_values: pd.Series | pd.Index) -> None:
    for value in values[~values.isin(known_values)]:
        suggestion = suggest_spelling(str(value), list(known_values.unique()))
        raise InputError(f"{column}: {value!r} is not known; {suggestion}")
