"""The energy window: the open candidates that can still be in the solution. Each plan computes it anew."""

import numpy as np
import torch
from scipy.special import ndtri

from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.samples import PosteriorSamples, map_row_chunks, scatter_minimum


def compute_window_mask(samples: PosteriorSamples, config: AcquisitionConfig) -> np.ndarray:
    """Return a mask of the open candidates that are in the energy window.

    Args:
        samples: The posterior samples of the pool.
        config: With a fixed `window`, a candidate stays if either of the posterior's two means puts it
            inside. Otherwise the window follows from `confidence`.
    """
    is_open = samples.snapshot.has_state("open")
    if not samples.objective.has_solution:
        return is_open
    if config.window is not None:
        gaps = _compute_gaps(samples, samples.mean)
        alternative_gaps = _compute_gaps(samples, samples.posterior.alternative_mean)
        return is_open & (torch.minimum(gaps, alternative_gaps) <= config.window).numpy()
    compute_mask = _compute_group_window if samples.objective.selects_groups else _compute_candidate_window
    return is_open & compute_mask(samples, 1 - config.confidence).numpy()


def _compute_gaps(samples: PosteriorSamples, predicted: torch.Tensor) -> torch.Tensor:
    """Return `Objective.compute_window_gaps` for the calculated energies, and elsewhere `predicted`."""
    energies = samples.calculated.where(samples.calculated.isfinite(), predicted)
    energies = energies.where(samples.is_usable, torch.nan)
    gaps = samples.objective.compute_window_gaps(
        energies.numpy(), samples.group_indices.numpy(), samples.loss_cutoffs.mean()
    )
    return torch.from_numpy(gaps)


def _compute_group_window(samples: PosteriorSamples, risk: float) -> torch.Tensor:
    """Return a mask of the candidates that are within z sigmas of their group's lowest predicted candidate.

    `risk` is the accepted probability that an excluded candidate is lower. It is divided equally among the
    group's candidates to give z. The samples are not normal, so a candidate also stays if it improves on
    the lowest in a larger fraction of them than its part of `risk`.
    """
    gaps = _compute_gaps(samples, samples.mean)
    groups = samples.group_indices
    zero_gap_rows = torch.arange(len(groups), dtype=torch.double).where(gaps == 0, torch.inf)
    leader_rows = scatter_minimum(zero_gap_rows, groups, samples.group_count).nan_to_num(posinf=0).long()

    candidate_risks = risk / groups.bincount()
    z_scores = torch.tensor((-ndtri(candidate_risks.numpy())).clip(0))

    def compute_mask(rows: slice) -> torch.Tensor:
        differences = samples.energies.index_select(0, leader_rows[groups[rows]]).sub_(samples.energies[rows])
        improvement_probability = (differences > samples.objective.config.tolerance).float().mean(dim=1)
        deviations = differences.sub_(differences.mean(dim=1, keepdim=True))
        gap_sigma = deviations.norm(dim=1) / (deviations.shape[1] - 1) ** 0.5
        is_near = gaps[rows] <= z_scores[groups[rows]] * gap_sigma
        return is_near | (improvement_probability > candidate_risks[groups[rows]])

    return torch.cat(map_row_chunks(compute_mask, samples.energies))


def _compute_candidate_window(samples: PosteriorSamples, risk: float) -> torch.Tensor:
    """Return a mask without the least probable candidates, which hold at most `risk` / 2 of the solution."""
    probabilities, rows = samples.solution_probability.sort()
    mask = torch.zeros(len(rows), dtype=torch.bool)
    mask[rows] = probabilities.cumsum(0) > risk / 2 * probabilities.sum()
    return mask
