"""The input and output of acquisition: a snapshot of the candidates' states, predictions, and a plan."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:  # `status` does not import pandas
    from ase import Atoms

    from catsieve.structures.pool import Pool

STATES = ("open", "waiting", "running", "done", "stopped", "anomalous", "failed", "vetoed", "estimated")
STATE_CODES = {state: code for code, state in enumerate(STATES)}
PENDING_STATES = ["waiting", "running"]
UNUSABLE_STATES = ["stopped", "anomalous", "failed", "vetoed"]  # they have no energy, and will not get one
FAILURE_STATES = ["anomalous", "failed"]  # an early stop is intended, and is not a failure

MIN_POTENTIAL_WEIGHT = 0.2  # of `Plan.potential_weight`; below it, DFT relaxations do not use the potential
TO_CONVERGENCE = 0  # a value of `Plan.max_force_calls`

SelectionReason = Literal["initial design", "first round", "model", "pinned", "added", "recovered"]


def encode_states(states: Iterable[str]) -> np.ndarray:
    """Return the int8 code of each of `states`."""
    return np.array([STATE_CODES[state] for state in states], np.int8)


def _fill_empty_arrays(record: object, length: int, **fill_values: float) -> None:
    """Replace each empty array of the frozen `record` that `fill_values` names by a read-only constant."""
    for name, fill_value in fill_values.items():
        if not len(getattr(record, name)):
            object.__setattr__(record, name, np.broadcast_to(fill_value, length))


class ExternalLabelSet(NamedTuple):
    """Labels from added runs that match no candidate. They are only used to train the model."""

    pool: Pool
    energies: np.ndarray  # adsorption energies in eV, one for each row of `pool`
    is_comparable: bool  # they have the campaign's settings and references, so they need no offset


@dataclass(frozen=True, eq=False)
class CampaignSnapshot:
    """The candidates' states at one moment. Each array has one entry per pool row, and is never modified.

    A ranking needs only the first three fields and the last. The loop fills in the others for the planner.

    Attributes:
        state_codes: Indices into `STATES`.
        energy: The adsorption energy in eV where the state is `done`, else NaN.
        order: 1 for the first pick, and so on; 0 if not picked.
        selection_mean: The predicted energy in eV when the candidate was picked, else NaN.
        selection_sigma: The uncalibrated sigma in eV when the candidate was picked, else NaN.
        cost: The number of calculations that picking the candidate takes: 1, or 2 with a new clean slab.
        relaxed_atoms: By row, for the `done` rows that have a geometry.
        external_labels: One set for each group of settings. It is a new tuple whenever runs are added.
        is_pool_growing: Whether searches have yet to start. Their groups will need budget too.
        remaining_budget: The number of calculations that new picks may still take.
        total_budget: The number of calculations over the whole campaign.
        implausible_rows: The `anomalous` rows whose energy was rejected as implausible.
        can_pause: Whether the simulator can pause a relaxation, so that a pick may get a single force call.
        estimated_energy: The estimated adsorption energy in eV of an `estimated` row, also while its
            continuation is pending; else NaN.
        estimate_sigma: The optimizer's uncalibrated error indicator for `estimated_energy` in eV, else NaN.
        has_calibrated_estimates: Whether `calibrate_estimates` has replaced those two arrays.
        first_estimate: The row's first `estimated_energy`, which is kept once it is `done`; else NaN.
        first_estimate_sigma: The `estimate_sigma` of `first_estimate`.
        force_calls: The force calls of the row's own job so far, or 0 if unknown.
        core_seconds: The cost of those calls, or 0 if unknown.
        slab_force_calls: The force calls of the row's clean slab so far, or 0 if unknown.
        is_slab_paused: Whether the row's clean slab is paused, so that finishing the row continues it too.
        remaining_force_calls: The number of force calls that new picks and continuations may still take.
        total_force_calls: The number of force calls over the whole campaign.
    """

    state_codes: np.ndarray
    energy: np.ndarray
    order: np.ndarray
    selection_mean: np.ndarray = field(default_factory=partial(np.empty, 0))
    selection_sigma: np.ndarray = field(default_factory=partial(np.empty, 0))
    cost: np.ndarray = field(default_factory=partial(np.empty, 0, int))
    relaxed_atoms: Mapping[int, Atoms] = field(default_factory=dict)
    external_labels: tuple[ExternalLabelSet, ...] = ()
    is_pool_growing: bool = False
    remaining_budget: float = np.inf
    total_budget: float = np.inf
    implausible_rows: tuple[int, ...] = ()
    can_pause: bool = False
    estimated_energy: np.ndarray = field(default_factory=partial(np.empty, 0))
    estimate_sigma: np.ndarray = field(default_factory=partial(np.empty, 0))
    has_calibrated_estimates: bool = False
    first_estimate: np.ndarray = field(default_factory=partial(np.empty, 0))
    first_estimate_sigma: np.ndarray = field(default_factory=partial(np.empty, 0))
    force_calls: np.ndarray = field(default_factory=partial(np.empty, 0, int))
    core_seconds: np.ndarray = field(default_factory=partial(np.empty, 0))
    slab_force_calls: np.ndarray = field(default_factory=partial(np.empty, 0, int))
    is_slab_paused: np.ndarray = field(default_factory=partial(np.empty, 0, bool))
    remaining_force_calls: float = np.inf
    total_force_calls: float = np.inf

    def __post_init__(self) -> None:
        _fill_empty_arrays(
            self,
            len(self.state_codes),
            selection_mean=np.nan,
            selection_sigma=np.nan,
            estimated_energy=np.nan,
            estimate_sigma=np.nan,
            first_estimate=np.nan,
            first_estimate_sigma=np.nan,
            force_calls=0,
            core_seconds=0.0,
            slab_force_calls=0,
            is_slab_paused=False,
        )

    def has_state(self, *states: str) -> np.ndarray:
        """Return a mask of the rows that are in any of `states`."""
        return np.logical_or.reduce([self.state_codes == STATE_CODES[state] for state in states])

    def find_failed(self) -> np.ndarray:
        """Return a mask of the failed and implausible rows, each of which may be its group's minimum."""
        is_failed = self.has_state("failed")
        is_failed[list(self.implausible_rows)] = True
        return is_failed

    @cached_property
    def pending_rows(self) -> np.ndarray:
        """The rows that are picked and have no result yet."""
        return np.flatnonzero(self.has_state(*PENDING_STATES))

    @cached_property
    def estimated_rows(self) -> np.ndarray:
        """The rows whose relaxation is paused."""
        return np.flatnonzero(self.has_state("estimated"))

    @cached_property
    def unfinished_rows(self) -> np.ndarray:
        """The rows that are pending or paused."""
        return np.union1d(self.pending_rows, self.estimated_rows)

    @property
    def has_label(self) -> np.ndarray:
        """A mask of the rows that have an energy or an estimate."""
        return self.has_state("done") | np.isfinite(self.estimated_energy)


@dataclass(frozen=True, eq=False)
class PoolPredictions:
    """The model's latest predictions, in eV. Groups are in order of first appearance in the pool.

    If the pool has grown since, it is longer than these arrays.
    """

    predicted: np.ndarray
    sigma: np.ndarray
    priority: np.ndarray  # higher is picked sooner; NaN if not eligible
    group_predicted: np.ndarray  # the mean of the group's minimum energy
    group_sigma: np.ndarray
    group_confidence: np.ndarray  # the probability that the group's minimum is calculated
    group_quantity_sigma: np.ndarray  # of the ranked quantity: the energy, a shift or a descriptor


@dataclass(frozen=True, eq=False)
class Plan:
    """The candidates to calculate next, or a reason to stop."""

    rows: np.ndarray  # pool rows, best first; may be fewer than were requested. `estimated` ones continue
    mean: np.ndarray  # for each of `rows`, the predicted energy in eV; NaN in the initial design
    sigma: np.ndarray  # for each of `rows`, the uncalibrated sigma in eV
    predictions: PoolPredictions | None  # None until there is a model
    stop_reason: str | None  # set when no further calculation is worthwhile
    selection_reason: SelectionReason = "model"
    confidence: float | None = None  # the expected fraction of the solution that is calculated
    has_more: bool = False  # planning again immediately may give more picks
    # For each of `rows`, the total number of force calls at which its job pauses. By default TO_CONVERGENCE.
    max_force_calls: np.ndarray = field(default_factory=partial(np.empty, 0, int))
    prerelaxation_rows: np.ndarray = field(default_factory=partial(np.empty, 0, int))  # worth relaxing next
    potential_weight: float | None = None  # what the potential has earned, 0 to about 1; None without a model

    def get_max_force_calls(self) -> np.ndarray:
        """Return `max_force_calls` with one entry for each of `rows`."""
        return self.max_force_calls if len(self.max_force_calls) else np.full(len(self.rows), TO_CONVERGENCE)

    @classmethod
    def from_rows(cls, rows: np.ndarray, selection_reason: SelectionReason = "initial design") -> Plan:
        """Return a plan for pool `rows` that were selected without a model."""
        missing = np.full(len(rows), np.nan)
        return cls(rows, missing, missing, None, None, selection_reason, has_more=True)
