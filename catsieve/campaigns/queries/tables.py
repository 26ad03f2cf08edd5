"""The result tables of a campaign: its candidates, its groups and its reaction steps.

A pool can have millions of candidates, so a candidate column is built only on request, for the requested
rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.grouping import Grouping
from catsieve.acquisition.objectives import create_objective
from catsieve.acquisition.ranking import CandidateRanking, compute_group_rank_keys, rank_groups
from catsieve.acquisition.records import STATE_CODES, STATES, PoolPredictions
from catsieve.campaigns.config import Config
from catsieve.campaigns.queries.intermediates import (
    build_intermediate_columns,
    build_step_table,
    has_searches,
)
from catsieve.core.job_kinds import CLEAN_SLAB
from catsieve.energetics.references import ReferenceConfig
from catsieve.energetics.stability import STABILITY_COLUMNS
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.final_sites import FinalSiteCache
from catsieve.storage.forecast import load_forecast
from catsieve.storage.pool_columns import ALL_ROWS, PoolPart, RowSelection
from catsieve.storage.prerelaxations import PrerelaxationColumns, read_potential, read_prerelaxation_columns
from catsieve.storage.records import Pick, get_stripped_slab_name
from catsieve.storage.store import Store, open_snapshot
from catsieve.storage.surface_stability import read_stabilities
from catsieve.structures.binding_sites import OUTER_SHELL

if TYPE_CHECKING:
    from catsieve.potentials.sources import PotentialSource

TABLE_NAMES = ("candidate", "group", "step")
FINAL_SITE_COLUMNS = ["final_site", "final_dopant_shell"]
# Only a campaign with a potential has these, so that no other pays for them at a million rows.
POTENTIAL_DETAIL_COLUMNS = ["estimated_sigma", "potential_anomaly", "merged_with"]
UNCONVERGED_MARK = "unconverged: it reached the step limit"
FAILED_MARK = "failed: the potential gave no energy"
SURFACE_COLUMNS = ["facet", "termination", "dopant", "dopant_layer", "polar", *STABILITY_COLUMNS]


class EncodedColumn(NamedTuple):
    """A dictionary-encoded column. A condition is evaluated once for each value, not for each row."""

    values: pd.Series
    codes: RowSelection = ALL_ROWS  # each row's index into `values`

    def decode(self) -> pd.Series:
        """Return one value for each row."""
        return self.values.iloc[self.codes].reset_index(drop=True)


class ResultTables:
    """A campaign's results at one moment. A `table_name` is one of `TABLE_NAMES`.

    Args:
        store: An open store, which must outlive this object.
        objective: Ranks the rows. It may differ from that of the last session.
        references: The `[references]` section for stabilities; by default, that of the last session.

    Attributes:
        state: The candidates' states, picks and job results.
        sessions: The stored `DriverSession` records.
        has_objective_changed: Whether `objective` differs from that of the last session.
        predictions: The model's latest predictions, without those that no longer apply; None without a model.
        ranking: The candidates' predicted energies and ranks.
        columns: Builds the candidates' columns.
    """

    def __init__(
        self, store: Store, objective: ObjectiveConfig, references: ReferenceConfig | None = None
    ) -> None:
        self.store = store
        self.objective = create_objective(objective)
        with store.transaction():
            self.state = CampaignState(store)
            self.sessions = store.read_sessions()
        self._last_config = self.sessions[-1].config if self.sessions else {}
        # A stored config lacks the keys that were added since.
        last_objective = ObjectiveConfig().model_dump(mode="json") | self._last_config.get("objective", {})
        current_objective = objective.model_dump(mode="json")
        self.has_objective_changed = bool(self._last_config) and last_objective != current_objective
        self.predictions = self._load_predictions(last_objective["tolerance"])
        snapshot = self.state.create_snapshot()
        if self.state.pauses:  # the calibration of their estimates must agree with the planner's
            snapshot = replace(
                snapshot,
                selection_mean=self.state.predicted_energies,
                selection_sigma=self.state.predicted_sigmas,
            )
        self.ranking = CandidateRanking(self.objective, snapshot, self.predictions)
        if references is None:
            references = self._last_config.get("references", {})
        self.columns = CandidateColumns(self.state, self.ranking, references)

    def get_rows(self, table_name: str, indices: np.ndarray) -> pd.DataFrame:
        """Return the rows at `indices` of the table `table_name`, with all columns."""
        if table_name == "step":
            return self.steps.take(indices)
        return self.get_groups(indices) if table_name == "group" else self.get_candidates(indices)

    def count_rows(self, table_name: str) -> int:
        """Return the length of the table `table_name`."""
        if table_name == "candidate":
            return self.columns.row_count
        return len(self.groups if table_name == "group" else self.steps)

    def get_column_names(self, table_name: str) -> list[str]:
        """Return the names of all columns of the table `table_name`."""
        if table_name == "step":
            return list(self.steps.columns)
        return [*self.groups.columns, *FINAL_SITE_COLUMNS] if table_name == "group" else self.columns.names

    def get_column(self, table_name: str, name: str) -> EncodedColumn:
        """Return the column `name` of the table `table_name`, for all rows."""
        if table_name == "candidate":
            return self.columns.get_column(name)
        if table_name == "step":
            return EncodedColumn(self.steps[name])
        groups = self.get_groups(ALL_ROWS) if name in FINAL_SITE_COLUMNS else self.groups
        return EncodedColumn(groups[name])

    def get_candidates(self, rows: RowSelection | Sequence[int]) -> pd.DataFrame:
        """Return the candidates at the pool's `rows`, indexed by pool row."""
        rows = rows if isinstance(rows, slice) else np.asarray(rows, int)
        columns = {name: self.columns.get_column(name, rows).decode() for name in self.columns.names}
        return pd.DataFrame(columns, copy=False).set_axis(pd.RangeIndex(self.columns.row_count)[rows])

    def get_groups(self, indices: RowSelection) -> pd.DataFrame:
        """Return the rows of `groups` at `indices`, with the final site of each one's `best` candidate.

        `groups` omits those columns, since they may need the candidates' geometries.
        """
        groups = self.groups.iloc[indices].copy()
        best_rows = groups["best"].map(self.state.rows_by_name).dropna().astype(int)
        for position, name in enumerate(FINAL_SITE_COLUMNS, start=list(groups).index("best") + 1):
            values = self.columns.get_column(name, best_rows.to_numpy()).decode()
            groups.insert(position, name, values.set_axis(best_rows.index))
        return groups

    def compute_group_rank_keys(self) -> np.ndarray:
        """Return the sort key of each row of `groups`: lower is better, and NaN comes last."""
        return compute_group_rank_keys(self.objective, self.groups)

    @cached_property
    def potential(self) -> PotentialSource | None:
        """The campaign's potential, if it has one."""
        from catsieve.potentials.sources import PotentialSource  # slow to import, and a query needs none

        stored = self.columns.potential
        return PotentialSource.from_record(stored.source) if stored else None

    @cached_property
    def candidates(self) -> pd.DataFrame:
        """All candidates, in the pool's order."""
        return self.get_candidates(ALL_ROWS)

    @cached_property
    def grouping(self) -> Grouping:
        """Each candidate's group."""
        names, codes = self.columns.get_column("group")
        return Grouping(names, np.asarray(codes))

    @cached_property
    def groups(self) -> pd.DataFrame:
        """All groups by group index, followed by any searches that have no candidate."""
        first_rows = self.grouping.first_rows
        table = pd.DataFrame(
            {
                name: self.columns.read_stored_column("table", name, first_rows).decode()
                for name in ("group", "surface", "pristine", "adsorbate")
            }
        )
        acquisition = AcquisitionConfig.model_construct(**self._last_config.get("acquisition", {}))
        groups = rank_groups(self._get_group_ranking(), self.grouping, table, acquisition)
        groups["best"] = self._find_best_names(groups["energy"].to_numpy())
        estimates = self._compute_group_estimates(groups["energy"])
        for index, (name, values) in enumerate(estimates.items(), start=list(groups).index("order") + 1):
            groups.insert(index, name, values)
        shared_columns = self._get_shared_columns()
        groups = groups.assign(
            **{name: values for name, values in shared_columns.items() if name not in groups}
        )
        if has_searches(self._last_config):
            groups = _join_searches(groups, build_intermediate_columns(self.store, self.candidates))
        pinned_groups = self.grouping.get_group_indices(np.array(list(self.state.pinned_rows), int))
        return groups.assign(pinned=groups.index.isin(pinned_groups))

    @cached_property
    def steps(self) -> pd.DataFrame:
        """All elementary reaction steps, with the columns of their surfaces."""
        steps = build_step_table(self.store, self.groups)
        if steps.empty:
            return steps
        surfaces = self.groups.filter(SURFACE_COLUMNS).groupby(self.groups["surface"]).first()
        return steps.join(surfaces, on="surface")

    def _load_predictions(self, last_tolerance: float) -> PoolPredictions | None:
        predictions = load_forecast(self.store.directory)
        if predictions is None or self.state.is_fitted_to_implausible(predictions.predicted):
            return None
        if self.has_objective_changed:  # drop whatever depends on the objective
            predictions = replace(predictions, priority=np.empty(0), group_quantity_sigma=np.empty(0))
            if last_tolerance != self.objective.config.tolerance:
                predictions = replace(predictions, group_confidence=np.empty(0))
        return predictions

    def _get_group_ranking(self) -> CandidateRanking:
        """Return the ranking that the groups' minima derive from.

        Before any DFT, an expected minimum mostly reflects the group's number of starts, so the lowest
        prediction replaces it.
        """
        counts = self.state.count_states()
        if self.predictions is None or counts["done"] or self.state.pauses or self.columns.potential is None:
            return self.ranking
        lowest_predicted = self.grouping.reduce(np.fmin, self.ranking.get_usable_predicted())
        predictions = replace(self.predictions, group_predicted=lowest_predicted)
        return CandidateRanking(self.objective, self.ranking.snapshot, predictions)

    def _find_best_names(self, group_energies: np.ndarray) -> pd.Series:
        """Return, by group index, the name of the first candidate that has the group's lowest energy."""
        names = pd.Series({pick.row: pick.name for pick in self.state.picks}, dtype=str).sort_index()
        rows = names.index.to_numpy(int)
        group_indices = self.grouping.get_group_indices(rows)
        is_lowest = self.ranking.snapshot.energy[rows] == group_energies[group_indices]
        best_names = names.set_axis(group_indices)[is_lowest]
        return best_names[~best_names.index.duplicated()]

    def _compute_group_estimates(self, group_energies: pd.Series) -> dict[str, pd.Series]:
        """Return, by group index, the columns that come from the potential and from paused jobs."""
        prerelaxations = self.columns.prerelaxations
        is_intact = pd.isna(np.array(prerelaxations.anomaly, object))
        potential_energy = pd.Series(prerelaxations.energy[is_intact], dtype=float)
        potential_groups = self.grouping.get_group_indices(prerelaxations.rows[is_intact])

        picked_rows = np.array([pick.row for pick in self.state.picks], int)
        names = [name for name in ("estimated_energy", "estimated_sigma") if name in self.columns.names]
        picks = pd.DataFrame(
            {name: self.columns.get_column(name, picked_rows).decode() for name in (*names, "force_calls")}
        ).set_axis(self.grouping.get_group_indices(picked_rows))
        lowest = picks.sort_values("estimated_energy")
        lowest = lowest[~lowest.index.duplicated()]
        # An estimate above a calculated energy says nothing of the group's minimum.
        lowest = lowest[~(lowest["estimated_energy"] >= group_energies[lowest.index])]
        return {
            "potential_energy": potential_energy.groupby(potential_groups).min(),
            **{name: lowest[name] for name in names},
            "force_calls": picks["force_calls"].groupby(level=0).sum(min_count=1),
        }

    def _get_shared_columns(self) -> dict[str, pd.Series]:
        """Return, by group index, the descriptive columns that are constant within every group."""
        first_rows = self.grouping.first_rows
        shared_columns = {}
        for name in self.columns.descriptive_names:
            values, codes = self.columns.get_column(name)
            if len(first_rows) and self.grouping.is_constant_within_groups(values, np.asarray(codes)):
                shared_columns[name] = EncodedColumn(values, np.asarray(codes)[first_rows]).decode()
        return shared_columns


class CandidateColumns:
    """Builds the columns of the candidate table.

    Args:
        state: Gives the picks, the job results and the stored pool columns.
        ranking: Gives the states, energies, predictions and ranks.
        references: The `[references]` section for stabilities.

    Attributes:
        row_count: The number of candidates.
        potential: The campaign's potential and its weight, or None.
        names: All columns, in display order.
        descriptive_names: The columns that do not depend on the candidate's own result.
    """

    def __init__(self, state: CampaignState, ranking: CandidateRanking, references: ReferenceConfig) -> None:
        self._state = state
        self._snapshot = snapshot = ranking.snapshot
        self._references = references
        self._final_sites = FinalSiteCache(state)
        self.row_count = len(snapshot.energy)
        self.potential = read_potential(state.store)

        def wrap(get_values: Callable[[RowSelection], Any]) -> Callable[[RowSelection], EncodedColumn]:
            return lambda rows: EncodedColumn(pd.Series(get_values(rows), copy=False))

        self._builders: dict[str, Callable[[RowSelection], EncodedColumn]] = {
            "rank": wrap(ranking.get_ranks),
            "name": partial(self.read_stored_column, "table", "name"),
            "group": partial(self.read_stored_column, "table", "group"),
            "state": lambda rows: EncodedColumn(pd.Series(STATES), snapshot.state_codes[rows]),
            "energy": wrap(lambda rows: snapshot.energy[rows]),
            "predicted": wrap(ranking.get_predicted),
            "sigma": wrap(ranking.get_sigma),
            "final_site": self._get_final_sites,
            "final_dopant_shell": self._get_final_dopant_shells,
            "priority": wrap(ranking.get_priority),
            "order": wrap(lambda rows: _mask_zeros(snapshot.order[rows])),
            "potential_energy": self._get_potential_energies,
            "estimated_energy": wrap(ranking.get_estimated_energy),
            "estimated_sigma": wrap(ranking.get_estimated_sigma),
            "force_calls": wrap(lambda rows: _mask_zeros(snapshot.force_calls[rows])),
            "adsorbate": partial(self.read_stored_column, "table", "adsorbate"),
            "surface": partial(self.read_stored_column, "table", "surface"),
            "reason": self._get_reasons,
            "notes": partial(self._get_pick_texts, partial(_format_notes, state)),
            "why": partial(self._get_pick_texts, lambda pick: pick.reason),
            "pinned": wrap(lambda rows: np.isin(self._row_indices[rows], list(state.pinned_rows))),
            "potential_anomaly": self._get_potential_anomalies,
            "merged_with": self._get_merged_names,
        }
        reserved_names = {*self._builders, *STABILITY_COLUMNS}
        if self.potential is None:
            for name in POTENTIAL_DETAIL_COLUMNS:
                del self._builders[name]
        metadata_keys: dict[str, str] = {}  # by column name
        for key in state.columns.get_column_names("metadata"):
            if key not in ("adsorbate", "surface"):  # a pool that was read from an export repeats them
                metadata_keys.setdefault(f"metadata_{key}" if key in reserved_names else key, key)
        for name, key in metadata_keys.items():
            self._builders[name] = partial(self.read_stored_column, "metadata", key)
        for name in STABILITY_COLUMNS:
            self._builders[name] = partial(self._get_stability, name)
        self.names = list(self._builders)
        self.descriptive_names = ["adsorbate", "surface", *metadata_keys, *STABILITY_COLUMNS]

    def get_column(self, name: str, rows: RowSelection = ALL_ROWS) -> EncodedColumn:
        """Return the column `name`, one of `names`, at the pool's `rows`."""
        return self._builders[name](rows)

    def read_stored_column(self, part: PoolPart, name: str, rows: RowSelection = ALL_ROWS) -> EncodedColumn:
        """Return the column `name` of the stored pool's `part`, its table or its metadata, at `rows`."""
        values, codes = self._state.columns.read_column(part, name, rows)
        return EncodedColumn(pd.Series(values), codes)

    @cached_property
    def prerelaxations(self) -> PrerelaxationColumns:
        """The potential's results, for the pre-relaxed candidates only."""
        return read_prerelaxation_columns(self._state.store)

    @cached_property
    def _row_indices(self) -> np.ndarray:
        return np.arange(self.row_count, dtype=np.int32)

    @cached_property
    def _stabilities(self) -> pd.DataFrame:
        return read_stabilities(self._state, self._references)

    def _get_stability(self, name: str, rows: RowSelection) -> EncodedColumn:
        surfaces, codes = self.read_stored_column("table", "surface", rows)
        return EncodedColumn(self._stabilities[name].reindex(surfaces), codes)

    def _get_potential_energies(self, rows: RowSelection) -> EncodedColumn:
        return self._encode_prerelaxed(pd.Series([np.nan, *self.prerelaxations.energy]), rows)

    def _get_potential_anomalies(self, rows: RowSelection) -> EncodedColumn:
        prerelaxations = self.prerelaxations
        outcomes = np.full(len(prerelaxations.rows), np.nan, object)
        outcomes[~prerelaxations.is_converged] = UNCONVERGED_MARK
        outcomes[np.isnan(prerelaxations.energy)] = FAILED_MARK
        marks = pd.Series(prerelaxations.anomaly, dtype=object).fillna(pd.Series(outcomes, dtype=object))
        return self._encode_prerelaxed(pd.Series([np.nan, *marks], dtype=object), rows)

    def _get_merged_names(self, rows: RowSelection) -> EncodedColumn:
        minima = self._encode_prerelaxed(
            pd.Series([np.nan, *self.prerelaxations.minimum], dtype=object), rows
        )
        is_prerelaxed = np.asarray(minima.codes) > 0
        own_names = self.read_stored_column("table", "name", self._row_indices[rows][is_prerelaxed]).decode()
        codes = np.array(minima.codes)
        codes[is_prerelaxed] *= minima.values.to_numpy()[codes[is_prerelaxed]] != own_names.to_numpy(object)
        return EncodedColumn(minima.values, codes)

    def _encode_prerelaxed(self, values: pd.Series, rows: RowSelection) -> EncodedColumn:
        """Return a column at `rows`. `values` has a missing value, then one for each of `prerelaxations`."""
        codes = np.zeros(self.row_count, np.int32)
        codes[self.prerelaxations.rows] = np.arange(1, len(values))
        return EncodedColumn(values, codes[rows])

    def _get_picks(self, rows: RowSelection) -> list[Pick]:
        picked_rows = set(self._row_indices[rows][self._snapshot.order[rows] > 0].tolist())
        return [pick for pick in self._state.picks if pick.row in picked_rows]

    def _get_pick_texts(self, get_text: Callable[[Pick], str], rows: RowSelection) -> EncodedColumn:
        return self._encode_texts({pick.row: get_text(pick) for pick in self._get_picks(rows)}, rows)

    def _get_final_sites(self, rows: RowSelection) -> EncodedColumn:
        sites = self._final_sites.find_sites(self._get_picks(rows))
        return self._encode_texts({row: site.kind for row, site in sites.items()}, rows)

    def _get_final_dopant_shells(self, rows: RowSelection) -> EncodedColumn:
        sites = self._final_sites.find_sites(self._get_picks(rows))
        codes = np.zeros(self.row_count, np.int8)
        codes[list(sites)] = [site.dopant_shell + 1 for site in sites.values()]
        return EncodedColumn(pd.Series([None, *range(OUTER_SHELL + 1)], dtype="Int64"), codes[rows])

    def _get_reasons(self, rows: RowSelection) -> EncodedColumn:
        vetoed_rows = self._row_indices[rows][self._snapshot.state_codes[rows] == STATE_CODES["vetoed"]]
        veto_reasons = self._state.store.read_vetoes(among=vetoed_rows.tolist())
        return self._encode_texts(veto_reasons | self._state.reasons, rows)

    def _encode_texts(self, texts_by_row: Mapping[int, str], rows: RowSelection) -> EncodedColumn:
        """Return a sparse text column at `rows`. An absent or empty text is a missing value."""
        text_codes, texts = pd.factorize(np.array(list(texts_by_row.values()), object))
        codes = np.zeros(self.row_count, np.int32)
        codes[list(texts_by_row)] = text_codes + 1
        values = pd.Series([np.nan, *(text or np.nan for text in texts)], dtype=object)
        return EncodedColumn(values, codes[rows])


@contextmanager
def open_result_tables(config: Config) -> Iterator[ResultTables]:
    """Yield the tables of the campaign in `config.directory`, from a read-only snapshot of its store.

    Raises:
        CampaignNotFoundError: If the campaign has not been started.
    """
    with open_snapshot(config.directory) as store:
        yield ResultTables(store, config.objective, config.references)


def _mask_zeros(counts: np.ndarray) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(counts, counts == 0)


def _join_searches(groups: pd.DataFrame, searches: pd.DataFrame) -> pd.DataFrame:
    """Return `groups` with the columns of `searches`, and a row for each search that has no candidate."""
    if not len(searches):
        return groups
    names = pd.Index(dict.fromkeys([*groups["group"], *searches.index]), name="group")
    groups = groups.astype(dict.fromkeys(groups.select_dtypes(int), "Int64"))  # or new rows make them floats
    groups = groups.set_index("group").reindex(names)
    groups = groups.assign(**searches.reindex(names)).reset_index()  # type: ignore[arg-type]
    groups["settled"] = groups["settled"].eq(True)
    return groups[["rank", *groups.columns.drop("rank")]]


def _format_notes(state: CampaignState, pick: Pick) -> str:
    """Return the notes on the result of `pick` and on the verification of its clean slab."""
    result = state.results.get(pick.key)
    if not result:
        return ""
    notes = list(result.notes)
    if pick.slab and pick.slab in state.lower_slabs and result.state == "done":
        original_energy = state.get_total_energy(CLEAN_SLAB.get_key(pick.slab))
        lower_energy = state.get_total_energy(state.lower_slabs[pick.slab])
        notes.append(f"clean slab corrected by {lower_energy - original_energy:.3f} eV")
    verification = state.results.get(CLEAN_SLAB.get_key(get_stripped_slab_name(pick.name)))
    if verification and verification.state != "done":
        reason = verification.reason or verification.state
        notes.append(f"clean slab not confirmed: without the adsorbate, {reason}")
    return "; ".join(notes)
