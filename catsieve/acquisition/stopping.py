"""The stop rule: when no further calculation is worthwhile."""

import numpy as np
import pandas as pd

from catsieve.acquisition.calibration import Calibration
from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.objectives.base import Objective
from catsieve.acquisition.quantity import Quantity
from catsieve.acquisition.records import FAILURE_STATES, PENDING_STATES, CampaignSnapshot
from catsieve.acquisition.samples import PosteriorSamples
from catsieve.acquisition.window import compute_window_mask

MIN_VALIDATED_COUNT = 20  # tested predictions, before the window and the confidence apply
MAX_GROUP_FAILURES = 5  # with no energy among them: the adsorbate does not survive DFT
MIN_BOUND_LABELS = 10  # calculated energies, before their span bounds the others
BOUND_MARGIN_EV = 3.0  # beyond that span: more than the largest observed outliers, of about 2 eV


def apply_stop_rule(samples: PosteriorSamples, config: AcquisitionConfig) -> tuple[np.ndarray, str | None]:
    """Return a mask of the eligible candidates, and the stop reason or None.

    Args:
        samples: The posterior samples of the pool.
        config: A fixed `window` replaces the test on `confidence`.
    """
    is_eligible = compute_window_mask(samples, config)
    if config.window is None:
        confidence_reason = f"confidence reached: {config.confidence:g}"
        if samples.objective.requires_confidence_per_group(config):
            is_eligible = _find_unsettled_candidates(samples, config.confidence, is_eligible)
            return is_eligible, None if is_eligible.any() else confidence_reason
        if samples.objective.is_solved(samples, config.confidence):
            return is_eligible, confidence_reason
    return is_eligible, None if is_eligible.any() else "the energy window is empty"


def is_model_validated(calibration: Calibration, config: AcquisitionConfig) -> bool:
    """Return whether `calibration` rests on enough predictions, or on `config.initial` if that is fewer."""
    return calibration.validated_count >= min(MIN_VALIDATED_COUNT, config.initial)


def is_out_of_reach(objective: Objective, table: pd.DataFrame, snapshot: CampaignSnapshot) -> bool:
    """Return whether the calculated energies alone show that the solution is empty, without any model.

    A group's minimum is at most its lowest calculated energy. Once every adsorbate has been sampled, any
    other energy is assumed to miss their span by less than its width plus `BOUND_MARGIN_EV`.

    Args:
        objective: Only one with a `no_solution_reason` can be out of reach.
        table: The pool's table.
        snapshot: The candidates' states and calculated energies.
    """
    is_done = ~np.isnan(snapshot.energy)
    if objective.no_solution_reason is None or snapshot.is_pool_growing or not is_done.any():
        return False
    energies = snapshot.energy[is_done]
    margin = np.inf
    if len(energies) >= MIN_BOUND_LABELS and table["adsorbate"].isin(table["adsorbate"][is_done]).all():
        margin = np.ptp(energies) + BOUND_MARGIN_EV
    is_unknown = snapshot.has_state("open", "estimated", *PENDING_STATES) | snapshot.find_failed()
    lower = np.where(is_unknown, energies.min() - margin, snapshot.energy)
    upper = np.where(is_unknown, energies.max() + margin, snapshot.energy)
    if objective.selects_groups:
        minima = pd.DataFrame({"lower": lower, "upper": upper}).groupby(table["group"], sort=False).min()
        lower, upper = Quantity(objective.config, table).get_bounds(*minima.to_numpy().T)
    return not objective.can_reach(lower, upper).any()


def has_hits(samples: PosteriorSamples, confidence: float) -> bool:
    """Return whether the solution is non-empty in more than 1 - `confidence` of the `samples`."""
    return bool(samples.solution_mask.any(dim=0).float().mean() > 1 - confidence)


def find_abandoned_groups(samples: PosteriorSamples) -> np.ndarray:
    """Return a mask of the groups without an energy after `MAX_GROUP_FAILURES` failed or anomalous runs."""
    failure_counts = np.bincount(samples.group_indices.numpy(), samples.snapshot.has_state(*FAILURE_STATES))
    return (failure_counts >= MAX_GROUP_FAILURES) & ~samples.group_calculated_minimum.isfinite().numpy()


def _find_unsettled_candidates(
    samples: PosteriorSamples, confidence: float, is_in_window: np.ndarray
) -> np.ndarray:
    """Return a mask of the open candidates of groups below `confidence`.

    A group that has candidates in the window contributes only those.
    """
    groups = samples.group_indices.numpy()
    is_unsettled = (samples.group_confidence.numpy() < confidence) & ~find_abandoned_groups(samples)
    has_empty_window = np.bincount(groups, is_in_window) == 0
    is_open = samples.snapshot.has_state("open")
    return is_unsettled[groups] & is_open & (is_in_window | has_empty_window[groups])
