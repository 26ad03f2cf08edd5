"""Each candidate's state and adsorption energy, derived from the store and then updated in memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from catsieve.acquisition.records import PENDING_STATES, STATE_CODES, STATES, TO_CONVERGENCE, CampaignSnapshot
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB, GAS, JOB_KINDS, JobKey, JobKind
from catsieve.core.jobs import Job, Result
from catsieve.energetics.plausibility import MAX_DEVIATION_EV, find_implausible_energies
from catsieve.storage.pool_columns import PoolColumns
from catsieve.storage.records import JOB_VETOES, RESULT_VETO, USER_VETO, Pick, Screening
from catsieve.storage.store import Store

USABLE_RESULT_STATES = ("done", "paused")
SAME_MINIMUM_TOLERANCE_EV = 0.01  # two relaxations into one minimum can differ by less
MAX_EXTRAPOLATION_EV = 2.0  # the furthest that a model predicts outside the range of its labels
MIN_SHIFTED_COUNT = 3  # implausible energies that must agree before their clean slab counts as the cause


class CampaignState:
    """The current state of every candidate and job.

    This class only reads `store`. `JobScheduler` writes each change to the store, and then passes it to
    `add_picks`, `add_job` or `record_results`. Either way, the same facts give the same state.

    Attributes:
        state_codes: (rows,) indices into `STATES`.
        energies: (rows,) adsorption energies in eV; NaN unless the state is `done`.
        pick_order: (rows,) 1 for the first pick; 0 if not picked.
        reasons: Why a candidate has no energy, by row. The store has those of vetoed, unpicked rows.
        picks: In order of selection. `pending_picks` are those that are waiting or running.
        rows_by_name: The pool row of each pick.
        results: By job key, for every submitted job; None while it runs. A job with an implausible energy,
            or a vetoed slab, is `anomalous` here. The store keeps its original result, since a later
            result or `veto --undo` may restore it.
        pauses: The estimate and the cost at the latest pause, for each job that is paused or continues.
        screenings: By name, for the picks that have had a limit on their force calls.
        force_calls: The number that the charged jobs have reported.
        implausible_jobs: The reason, by job key.
        lower_slabs: By surface, the stripped slab that replaces its clean slab as the reference.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        with store.transaction():
            self.columns = PoolColumns(store)
            self.reactions = store.read_reactions()
            self.results = store.read_results()
            self.running_jobs = {key for key, result in self.results.items() if result is None}
            self.uncharged_jobs = store.read_uncharged_jobs()
            self.core_seconds = store.read_core_seconds()
            self.force_calls = store.read_force_calls()
            self.pauses = store.read_pauses()
            self.screenings = store.read_screenings()
            self.finished_search_count = _count_uncharged_jobs(self.results.keys() - self.running_jobs)

            picks = store.read_picks()
            self.pinned_rows = store.read_pins()
            self.vetoed_jobs = _find_vetoed_jobs(store, picks)
            self._vetoed_rows = store.read_vetoed_rows()
            self._vetoed_pick_rows = store.read_vetoes(USER_VETO, [pick.row for pick in picks])

            self.state_codes = np.empty(self.columns.row_count, np.int8)
            self.pick_order = np.zeros(self.columns.row_count, int)
            self.energies = np.empty(self.columns.row_count)
            self.picks: list[Pick] = []
            self.pending_picks: list[Pick] = []
            self.rows_by_name: dict[str, int] = {}
            self._picks_by_row: dict[int, Pick] = {}
            self._picks_by_stripped_slab: dict[JobKey, Pick] = {}
            self._rejected_results: dict[JobKey, Result] = {}  # as stored, where `results` has `anomalous`
            self._atomic_numbers: dict[str, list[int]] = {}  # by adsorbate
            self.add_picks(picks)
            self._verified_picks = self._find_verified_picks(self.results)
            self._derive_states()

    @property
    def state_names(self) -> np.ndarray:
        """(rows,) each candidate's state."""
        return np.array(STATES)[self.state_codes]

    @property
    def predicted_energies(self) -> np.ndarray:
        """(rows,) the energy in eV that was predicted when a candidate was picked, else NaN."""
        return self._scatter_to_rows([pick.predicted_energy for pick in self.picks])

    @property
    def predicted_sigmas(self) -> np.ndarray:
        """(rows,) the uncalibrated standard deviation in eV of `predicted_energies`, else NaN."""
        return self._scatter_to_rows([pick.predicted_sigma for pick in self.picks])

    @property
    def finished_calculation_count(self) -> int:
        """The number of jobs that have ended or paused, imported ones included and searches excluded."""
        running_count = sum(key not in self.pauses for key in self.running_jobs)
        return len(self.results) - running_count - self.finished_search_count

    @property
    def charged_count(self) -> int:
        """The number of submitted jobs that count against `budget.calculations`."""
        return len(self.results) - len(self.uncharged_jobs)

    def create_snapshot(self) -> CampaignSnapshot:
        """Return a copy of the states, energies, estimates and costs, which later results do not change."""
        results = [self.get_latest_result(pick.key) for pick in self.picks]
        return CampaignSnapshot(
            self.state_codes.copy(),
            self.energies.copy(),
            self.pick_order.copy(),
            implausible_rows=tuple(self._implausible_rows),
            force_calls=self._scatter_to_rows([result.force_calls if result else 0 for result in results], 0),
            core_seconds=self._scatter_to_rows(
                [result.core_seconds if result else 0 for result in results], 0.0
            ),
            **self._get_estimate_arrays(),
        )

    def get_state(self, row: int) -> str:
        """Return the state of the candidate in the pool `row`."""
        return STATES[self.state_codes[row]]

    def count_states(self) -> dict[str, int]:
        """Return the number of candidates in each state."""
        return {name: int(np.count_nonzero(self.state_codes == code)) for name, code in STATE_CODES.items()}

    def get_clean_slab_key(self, surface: str) -> JobKey:
        """Return the job that gives the reference energy of `surface`."""
        return self.lower_slabs.get(surface, (CLEAN_SLAB.name, surface))

    def get_total_energy(self, key: JobKey) -> float:
        """Return the total energy in eV of the job `key`, or NaN unless it is done."""
        result = self.results.get(key)
        if result is None or result.state != "done" or result.total_energy is None:
            return np.nan
        return result.total_energy

    def get_latest_result(self, key: JobKey) -> Result | None:
        """Return the result of the job `key`, or its pause while it continues; else None."""
        return self.results.get(key) or self.pauses.get(key)

    def get_estimated_total_energy(self, key: JobKey) -> float:
        """Return the total energy in eV of the job `key` if it is done, else its estimate, else NaN."""
        if key not in self.pauses:
            return self.get_total_energy(key)
        energy = self.pauses[key].estimated_energy
        return np.nan if energy is None else energy

    def compute_estimate(self, pick: Pick) -> tuple[float, float]:
        """Return the estimated adsorption energy of `pick` and its uncalibrated sigma, in eV, or NaN."""
        sigmas = [self.pauses[key].estimate_sigma or 0.0 for key in pick.required_jobs if key in self.pauses]
        return self._compute_adsorption_energy(pick, self.get_estimated_total_energy), math.hypot(*sigmas)

    def get_max_force_calls(self, pick: Pick) -> int:
        """Return the number of force calls at which the job of `pick` pauses, or TO_CONVERGENCE."""
        return self.screenings.get(pick.name, Screening()).max_force_calls

    def list_jobs_to_continue(self, pick: Pick) -> list[JobKey]:
        """Return the jobs of `pick` whose pause is below its limit. A clean slab pauses only once."""
        limit = self.get_max_force_calls(pick)
        return [
            key
            for key in (pick.slab_key, pick.key)
            if key and key in self.pauses
            if limit == TO_CONVERGENCE or (key == pick.key and self.pauses[key].force_calls < limit)
        ]

    def get_pick(self, row: int) -> Pick:
        """Return the pick of the pool `row`. Raises KeyError if it is not picked."""
        return self._picks_by_row[row]

    def get_total_energies(self, kind: JobKind) -> dict[str, float]:
        """Return the total energy in eV of each done job of `kind`, by name."""
        return {
            name: self.get_total_energy((role, name))
            for (role, name), result in self.results.items()
            if role == kind.name and result and result.state == "done"
        }

    def add_picks(self, picks: list[Pick]) -> None:
        """Mark the candidates of `picks` as waiting."""
        rows = [pick.row for pick in picks]
        self.state_codes[rows] = STATE_CODES["waiting"]
        self.pick_order[rows] = [pick.order for pick in picks]
        self.rows_by_name.update((pick.name, pick.row) for pick in picks)
        self._picks_by_row.update((pick.row, pick) for pick in picks)
        self._picks_by_stripped_slab.update((pick.stripped_slab_key, pick) for pick in picks)
        self.picks += picks
        self.pending_picks += picks

    def set_screening(self, pick: Pick, screening: Screening) -> None:
        """Apply the new `screening` of `pick`, which becomes pending if one of its jobs is to continue."""
        self.screenings[pick.name] = screening
        if self.get_state(pick.row) == "estimated" and self.list_jobs_to_continue(pick):
            self.state_codes[pick.row] = STATE_CODES["waiting"]
            self.pending_picks = sorted([*self.pending_picks, pick], key=lambda pick: pick.order)

    def add_job(self, job: Job) -> None:
        """Mark `job` as running, and its candidate too if it has one."""
        self.results[job.key] = None
        self.running_jobs.add(job.key)
        if job.kind is ADSORBED:
            self.state_codes[self.rows_by_name[job.name]] = STATE_CODES["running"]
        if not job.kind.is_charged:
            self.uncharged_jobs.add(job.key)

    def record_results(self, results: dict[JobKey, Result]) -> list[Pick]:
        """Apply the `results` of running jobs.

        Returns:
            The picks that are no longer pending, or whose plausibility has changed.
        """
        self.results.update(results)
        self.running_jobs -= results.keys()
        self.finished_search_count += _count_uncharged_jobs(results)
        self._verified_picks |= self._find_verified_picks(results)
        continued_slabs = _filter_names(results.keys() & self.pauses.keys(), CLEAN_SLAB)
        for key, result in results.items():
            self._record_cost_and_pause(key, result)
        on_continued_slabs = (
            [pick for pick in self.picks if pick.slab in continued_slabs] if continued_slabs else []
        )
        estimated = {pick for pick in on_continued_slabs if self.get_state(pick.row) == "estimated"}
        self._propagate_slab_failures(results)
        self.pending_picks += sorted(estimated, key=lambda pick: pick.order)
        resolved = [
            pick
            for pick in self._resolve_pending_picks()
            if pick not in estimated or self.get_state(pick.row) != "estimated"
        ]

        # Derive everything again only if these results can affect candidates that were resolved earlier.
        previous_rows = self._implausible_rows
        may_change_reference = self._verified_picks and _filter_names(results, CLEAN_SLAB)
        has_rejected_slab = _filter_names(self._rejected_results, CLEAN_SLAB)
        has_changed = self._find_implausible_rows() != previous_rows or self._find_implausible_clean_slabs()
        if may_change_reference or has_rejected_slab or has_changed:
            self._derive_states()
            changed_rows = sorted(previous_rows.keys() ^ self._implausible_rows.keys())
            resolved = list(dict.fromkeys([*resolved, *(self._picks_by_row[row] for row in changed_rows)]))
        return [pick for pick in resolved if self.get_state(pick.row) not in PENDING_STATES]

    def find_implausible_estimates(self, picks: list[Pick]) -> list[Pick]:
        """Return those of `picks` whose estimate is missing, or would be rejected as an energy."""
        estimates = {pick: self.compute_estimate(pick)[0] for pick in picks}
        energies = {pick.adsorbate: dict(self._raw_energies[pick.adsorbate]) for pick in picks}
        for pick, estimate in estimates.items():
            if math.isfinite(estimate):
                energies[pick.adsorbate][pick.row] = estimate
        reasons = self._find_implausible_rows(energies)
        return [pick for pick in picks if pick.row in reasons or not math.isfinite(estimates[pick])]

    def find_suspect_jobs(self, pick: Pick) -> list[JobKey]:
        """Return the job of `pick` and its unconfirmed references, if its energy is implausible."""
        if pick.row not in self._implausible_rows:
            return []
        done_picks = [other for other in self.picks if self.get_state(other.row) == "done"]
        confirmed = {key for other in done_picks for key in self._get_reference_jobs(other)}
        return [pick.key, *(key for key in self._get_reference_jobs(pick) if key not in confirmed)]

    def find_suspect_slabs(self) -> set[str]:
        """Return the surfaces that have an implausible adsorption energy and no plausible one."""
        suspect_slabs = {self._picks_by_row[row].slab for row in self._implausible_rows}
        confirmed_slabs = {pick.slab for pick in self.picks if self.get_state(pick.row) == "done"}
        return {slab for slab in suspect_slabs - confirmed_slabs if slab}

    def find_invalid_stops(self) -> list[JobKey]:
        """Return the jobs that were stopped early in favor of a result that is now vetoed or implausible."""
        excluded_names = _filter_names([*self.implausible_jobs, *self.vetoed_jobs], ADSORBED)
        if not excluded_names:
            return []
        suffixes = tuple(f" {name}" for name in excluded_names)
        return [
            key
            for key, result in self.results.items()
            if result and result.state == "stopped" and key not in self.vetoed_jobs
            if (result.reason or "").partition(";")[0].endswith(suffixes)
        ]

    def is_fitted_to_implausible(self, predicted: np.ndarray) -> bool:
        """Return whether `predicted` (eV, by pool row) reproduces an implausible or vetoed outlier."""
        for row in self._implausible_rows:
            if (
                row < len(predicted)
                and abs(predicted[row] - self._get_raw_energy(row)) < MAX_DEVIATION_EV / 2
            ):
                return True
        for name in _filter_names(self.vetoed_jobs, ADSORBED):
            row = self.rows_by_name[name]
            others = self.energies[list(self._raw_energies[self._picks_by_row[row].adsorbate])]
            if row < len(predicted) and np.isfinite(others).any():
                excess = max(np.nanmin(others) - predicted[row], predicted[row] - np.nanmax(others))
                if excess > MAX_EXTRAPOLATION_EV:
                    return True
        return False

    def _record_cost_and_pause(self, key: JobKey, result: Result) -> None:
        pause = self.pauses.pop(key, Result("paused"))
        self.core_seconds += max(result.core_seconds - pause.core_seconds, 0)
        if key not in self.uncharged_jobs:
            self.force_calls += max(result.force_calls - pause.force_calls, 0)
        if result.state == "paused":
            self.pauses[key] = result

    def _get_estimate_arrays(self) -> dict[str, Any]:
        """Return the snapshot's fields for estimates. Only a pick with a first estimate has a current one."""
        if not self.screenings:
            return {}
        screenings = [self.screenings.get(pick.name, Screening()) for pick in self.picks]
        estimates = [
            self.compute_estimate(pick)
            if screening.first_estimate is not None
            and self.get_state(pick.row) in ("estimated", *PENDING_STATES)
            else (np.nan, np.nan)
            for pick, screening in zip(self.picks, screenings, strict=True)
        ]
        return {
            "estimated_energy": self._scatter_to_rows([energy for energy, _ in estimates]),
            "estimate_sigma": self._scatter_to_rows([sigma for _, sigma in estimates]),
            "first_estimate": self._scatter_to_rows([screening.first_estimate for screening in screenings]),
            "first_estimate_sigma": self._scatter_to_rows(
                [screening.first_sigma for screening in screenings]
            ),
        }

    def _derive_states(self) -> None:
        """Derive every state and energy from the stored results."""
        self.results.update(self._rejected_results)
        self._rejected_results = {}
        self.state_codes[:] = STATE_CODES["open"]
        self.state_codes[self._vetoed_rows] = STATE_CODES["vetoed"]
        self.energies[:] = np.nan
        self.reasons: dict[int, str] = {}
        # Adsorption energies before the plausibility check, by adsorbate and row.
        self._raw_energies: dict[str, dict[int, float]] = defaultdict(dict)
        self.pending_picks = list(self.picks)

        self._reject_results(
            {(CLEAN_SLAB.name, name): USER_VETO for name in _filter_names(self.vetoed_jobs, CLEAN_SLAB)}
        )
        self.implausible_jobs = self._find_implausible_stripped_slabs()
        self._reject_results(self.implausible_jobs)
        self._propagate_slab_failures(self.results)
        self.lower_slabs = self._find_lower_slabs()
        self._resolve_pending_picks()

        self._implausible_rows = self._find_implausible_rows()
        if self._implausible_rows:
            reasons = {self._picks_by_row[row].key: reason for row, reason in self._implausible_rows.items()}
            reasons |= self._find_implausible_clean_slabs()
            self.implausible_jobs |= reasons
            self._reject_results(reasons)
            self._propagate_slab_failures(reasons)
            self.energies[list(self._implausible_rows)] = np.nan
            self.pending_picks += [self._picks_by_row[row] for row in self._implausible_rows]
            self._resolve_pending_picks()

    def _resolve_pending_picks(self) -> list[Pick]:
        """Update the state of each pending pick, and return those that are no longer pending."""
        pending: list[Pick] = []
        resolved: list[Pick] = []
        for pick in self.pending_picks:
            state = self._resolve_pick(pick)
            self.state_codes[pick.row] = STATE_CODES[state]
            (pending if state in PENDING_STATES else resolved).append(pick)
        self.pending_picks = pending
        return resolved

    def _resolve_pick(self, pick: Pick) -> str:
        """Set the energy or the reason of `pick`, and return its state."""
        slab_result = self.results.get(pick.slab_key) if pick.slab_key else None
        if slab_result and slab_result.state not in USABLE_RESULT_STATES:
            return slab_result.state
        if pick.row in self._vetoed_pick_rows and pick.key not in self.results:
            self.reasons[pick.row] = USER_VETO
            return "vetoed"
        result = self.results.get(pick.key)
        if result is None:
            return "running" if pick.key in self.running_jobs else "waiting"
        if pick.key in self.vetoed_jobs:
            self.reasons[pick.row] = RESULT_VETO
            return "vetoed"
        if result.state not in USABLE_RESULT_STATES:
            self.reasons[pick.row] = result.reason or result.state
            return result.state
        if pick.key in self.pauses or pick.slab_key in self.pauses:
            references = map(self.get_latest_result, self._get_reference_jobs(pick))
            has_references = all(result and result.state in USABLE_RESULT_STATES for result in references)
            return "estimated" if has_references and not self.list_jobs_to_continue(pick) else "waiting"
        energy = self._compute_adsorption_energy(pick, self.get_total_energy)
        if math.isnan(energy):  # a reference has no result yet
            return "waiting"
        self.energies[pick.row] = energy
        self._raw_energies[pick.adsorbate][pick.row] = energy
        return "done"

    def _compute_adsorption_energy(self, pick: Pick, get_energy: Callable[[JobKey], float]) -> float:
        energy = get_energy(pick.key)
        if pick.slab is None:  # a replay's result is the adsorption energy
            return energy
        reaction = self.reactions[pick.adsorbate]
        gas_energies = {gas: self.get_total_energy((GAS.name, gas)) for gas in reaction.gases}
        slab_energy = get_energy(self.get_clean_slab_key(pick.slab))
        return reaction.compute_adsorption_energy(energy, gas_energies, slab_energy)

    def _propagate_slab_failures(self, keys: Iterable[JobKey]) -> None:
        """Give the state of each unusable clean slab among `keys` to all its candidates, picked or not."""
        results = {name: self.results[CLEAN_SLAB.name, name] for name in _filter_names(keys, CLEAN_SLAB)}
        unusable = {
            name: result
            for name, result in results.items()
            if result and result.state not in USABLE_RESULT_STATES
        }
        if not unusable:
            return
        surfaces, codes = self.columns.read_column("table", "surface")
        is_unusable = np.array([surface in unusable for surface in surfaces], bool)
        for row in np.flatnonzero(is_unusable[codes]).tolist():
            surface = surfaces[codes[row]]
            self.state_codes[row] = STATE_CODES[unusable[surface].state]
            self.reasons[row] = f"clean slab {surface}: {unusable[surface].reason}"

    def _reject_results(self, reasons: dict[JobKey, str]) -> None:
        """Mark the usable results among the keys of `reasons` as anomalous, in memory only."""
        for key, reason in reasons.items():
            result = self.results.get(key)
            if result and result.state in USABLE_RESULT_STATES:
                self._rejected_results[key] = result
                self.results[key] = replace(result, state="anomalous", reason=reason)

    def _find_verified_picks(self, keys: Iterable[JobKey]) -> set[Pick]:
        """Return the picks whose stripped slab is among `keys`."""
        return {self._picks_by_stripped_slab[key] for key in keys if key in self._picks_by_stripped_slab}

    def _find_lower_slabs(self) -> dict[str, JobKey]:
        """Return the lowest stripped slab of each surface on which one relaxed below the clean slab."""
        lower_slabs: dict[str, JobKey] = {}
        for pick in sorted(self._verified_picks, key=lambda pick: pick.order):
            if not pick.slab:
                continue
            reference_energy = self.get_total_energy(lower_slabs.get(pick.slab, (CLEAN_SLAB.name, pick.slab)))
            if self.get_total_energy(pick.stripped_slab_key) < reference_energy - SAME_MINIMUM_TOLERANCE_EV:
                lower_slabs[pick.slab] = pick.stripped_slab_key
        return lower_slabs

    def _find_implausible_rows(self, energies: dict[str, dict[int, float]] | None = None) -> dict[int, str]:
        return find_implausible_energies(
            self._raw_energies if energies is None else energies,
            self.reactions,
            lambda row: self._picks_by_row[row].slab,
            self._get_atomic_numbers,
        )

    def _find_implausible_stripped_slabs(self) -> dict[JobKey, str]:
        reasons = {}
        for pick in self._verified_picks:
            if not pick.slab_key:
                continue
            key = pick.stripped_slab_key
            difference = self.get_total_energy(key) - self.get_total_energy(pick.slab_key)
            if abs(difference) > MAX_DEVIATION_EV:
                reasons[key] = f"implausible energy: {difference:+.2f} eV from the clean slab {pick.slab}"
        return reasons

    def _find_implausible_clean_slabs(self) -> dict[JobKey, str]:
        """Find the slabs on which all energies have one offset, while other surfaces' are plausible."""
        if not self._implausible_rows:
            return {}
        suspect_picks = defaultdict(list)
        confirmed_slabs = set()
        confirmed_adsorbates = set()
        for row in (row for by_row in self._raw_energies.values() for row in by_row):
            pick = self._picks_by_row[row]
            if row not in self._implausible_rows:
                confirmed_slabs.add(pick.slab)
                confirmed_adsorbates.add(pick.adsorbate)
            elif pick.slab:
                suspect_picks[pick.slab].append(pick)
        reasons: dict[JobKey, str] = {}
        for slab in suspect_picks.keys() - confirmed_slabs:
            rows = [pick.row for pick in suspect_picks[slab] if pick.adsorbate in confirmed_adsorbates]
            energies = [self._get_raw_energy(row) for row in rows]
            if len(rows) >= MIN_SHIFTED_COUNT and np.ptp(energies) <= MAX_DEVIATION_EV:
                reasons[CLEAN_SLAB.name, slab] = (
                    f"implausible energy: it gives adsorption energies of about {np.median(energies):.0f} eV"
                )
        return reasons

    def _get_raw_energy(self, row: int) -> float:
        return self._raw_energies[self._picks_by_row[row].adsorbate][row]

    def _get_atomic_numbers(self, row: int) -> list[int]:
        adsorbate = self._picks_by_row[row].adsorbate
        if adsorbate not in self._atomic_numbers:
            self._atomic_numbers[adsorbate] = self.columns.read_adsorbate_numbers(row)
        return self._atomic_numbers[adsorbate]

    def _get_reference_jobs(self, pick: Pick) -> list[JobKey]:
        if not pick.slab_key:
            return []
        return [pick.slab_key, *((GAS.name, gas) for gas in self.reactions[pick.adsorbate].gases)]

    def _scatter_to_rows(self, values: list[Any], fill_value: float = np.nan) -> np.ndarray:
        """Return one value for each pick as an array over pool rows, with `fill_value` elsewhere."""
        array = np.full(len(self.state_codes), fill_value)
        array[[pick.row for pick in self.picks]] = np.array(values, float)
        return array


def _find_vetoed_jobs(store: Store, picks: list[Pick]) -> set[JobKey]:
    """Return the jobs of `picks` whose results the user has vetoed."""
    picks_by_row = {pick.row: pick for pick in picks}
    return {
        picks_by_row[row].jobs_by_veto[reason]
        for reason in JOB_VETOES
        for row in store.read_vetoes(reason, list(picks_by_row))
    }


def _filter_names(keys: Iterable[JobKey], kind: JobKind) -> list[str]:
    """Return the names of the jobs of `kind` among `keys`."""
    return [name for role, name in keys if role == kind.name]


def _count_uncharged_jobs(keys: Iterable[JobKey]) -> int:
    """Return how many of `keys` are of a kind that is not charged as a calculation."""
    uncharged_roles = {kind.name for kind in JOB_KINDS.values() if not kind.is_charged}
    return sum(role in uncharged_roles for role, _ in keys)
