"""The planner's input: the candidate state, plus the training data that is read from the store."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from ase import Atoms

from catsieve.acquisition.records import STATE_CODES, CampaignSnapshot, ExternalLabelSet
from catsieve.loop.scheduler import JobScheduler
from catsieve.storage.records import Pick

type ExternalLabelLoader = Callable[[], tuple[ExternalLabelSet, ...]]


class _ResultDetails(NamedTuple):
    """The parts of a stored result that `CampaignState` does not load."""

    fingerprint: tuple[float | None, str | None]  # total energy and reason, to detect a retry's result
    atoms: Atoms | None
    minimum_name: str | None  # the candidate whose minimum a stopped run was converging to


class SnapshotBuilder:
    """Builds snapshots of the state of `scheduler`, reading each relaxed geometry only once.

    `load_external_labels` returns the imported runs that only train the model.
    """

    def __init__(self, scheduler: JobScheduler, load_external_labels: ExternalLabelLoader = tuple) -> None:
        self._scheduler = scheduler
        self._load_external_labels = load_external_labels
        self._external_labels: tuple[ExternalLabelSet, ...] | None = None
        self._details: dict[int, _ResultDetails] = {}  # by pool row

    def invalidate_external_labels(self) -> None:
        """Make the next snapshot load the external labels again, after runs were imported."""
        self._external_labels = None

    def build_snapshot(
        self, total_budget: float = np.inf, total_force_calls: float = np.inf, can_pause: bool = False
    ) -> CampaignSnapshot:
        """Return a snapshot that a background fit may use while results arrive.

        A run that was stopped while converging to a known minimum counts as done, with that minimum's energy
        and geometry, so that the model learns where its start leads.

        Args:
            total_budget: The number of calculations over the whole campaign.
            total_force_calls: The number of force calls over the whole campaign.
            can_pause: Whether new picks may get a limit on their force calls.
        """
        scheduler = self._scheduler
        state = scheduler.state
        snapshot = state.create_snapshot()
        relaxed_atoms = {}
        for pick in state.picks:
            if state.get_state(pick.row) == "done" and (atoms := self._read_details(pick).atoms):
                relaxed_atoms[pick.row] = atoms
        for pick in state.picks:
            if state.get_state(pick.row) != "stopped":
                continue
            minimum_row = state.rows_by_name.get(self._read_details(pick).minimum_name or "")
            if minimum_row is not None and minimum_row in relaxed_atoms:
                snapshot.state_codes[pick.row] = STATE_CODES["done"]
                snapshot.energy[pick.row] = snapshot.energy[minimum_row]
                relaxed_atoms[pick.row] = relaxed_atoms[minimum_row]

        if self._external_labels is None:
            self._external_labels = self._load_external_labels()
        remaining_force_calls = total_force_calls - state.force_calls
        if np.isfinite(total_force_calls):
            remaining_force_calls -= scheduler.estimate_pending_force_calls()
        if can_pause or state.pauses or np.isfinite(total_force_calls):
            slab_force_calls, is_slab_paused = scheduler.get_slab_progress()
            snapshot = replace(snapshot, slab_force_calls=slab_force_calls, is_slab_paused=is_slab_paused)
        return replace(
            snapshot,
            selection_mean=state.predicted_energies,
            selection_sigma=state.predicted_sigmas,
            cost=scheduler.compute_pick_costs(),
            relaxed_atoms=relaxed_atoms,
            external_labels=self._external_labels,
            is_pool_growing=scheduler.has_unsubmitted_source_jobs(),
            remaining_budget=scheduler.get_remaining_budget(total_budget),
            total_budget=total_budget,
            can_pause=can_pause,
            remaining_force_calls=remaining_force_calls,
            total_force_calls=total_force_calls,
        )

    def _read_details(self, pick: Pick) -> _ResultDetails:
        summary = self._scheduler.state.results.get(pick.key)
        if summary is None:  # its state is that of its clean slab
            return _ResultDetails((None, None), None, None)
        fingerprint = summary.total_energy, summary.reason
        if pick.row not in self._details or self._details[pick.row].fingerprint != fingerprint:
            result = self._scheduler.store.read_result(pick.key)
            self._details[pick.row] = _ResultDetails(fingerprint, result.atoms, result.facts.get("minimum"))
        return self._details[pick.row]
