"""Acquisition functions over a shortlist of candidates: the default one, and BoTorch's standard ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction, analytic
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal

from catsieve.acquisition.samples import PosteriorSamples, scatter_minimum

# The value of removed uncertainty, relative to a candidate's own gain. Where low energies are sought, a
# result can prove a winner. Otherwise it can only eliminate its group, and its information matters more.
INFORMATION_WEIGHT = 0.1
ELIMINATION_INFORMATION_WEIGHT = 2.0
ELIMINATION_GAIN_DISCOUNT = 0.8  # when eliminating, delays the calculation of a group that is sure to win
UNDOPED_GAIN_WEIGHT = 20.0  # an undoped group changes no rank, but a winner has no shift without it

# Maps shortlist indices, (candidates, 1, 1), to acquisition values, (candidates,).
ScoreFunction = Callable[[torch.Tensor], torch.Tensor]


class Shortlist(Model):
    """The candidates that a batch is selected from, as a BoTorch model whose input is a shortlist index.

    Args:
        rows: The candidates' pool rows, (candidates,).
        mean: The merit of their mean energies in eV, (candidates,).
        covariance: The calibrated covariance of their energies in eV², (candidates, candidates).
    """

    def __init__(self, rows: torch.Tensor, mean: torch.Tensor, covariance: torch.Tensor) -> None:
        super().__init__()
        self.rows = rows
        self.mean = mean
        self.covariance = covariance

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def variance(self) -> torch.Tensor:
        """The positive diagonal of `covariance`."""
        return self.covariance.diag().clamp(min=1e-8)

    @property
    def inputs(self) -> torch.Tensor:
        """Every shortlist index as a batch of one: (candidates, 1, 1)."""
        return torch.arange(len(self.rows), dtype=torch.double).view(-1, 1, 1)

    def posterior(self, X: torch.Tensor, *args: Any, **kwargs: Any) -> GPyTorchPosterior:
        """Return the joint distribution of the merits at the shortlist indices `X`, (..., q, 1)."""
        indices = X[..., 0].long()
        jitter = 1e-6 * torch.eye(X.shape[-2])
        covariance = self.covariance[indices[..., None], indices[..., None, :]] + jitter
        return GPyTorchPosterior(MultivariateNormal(self.mean[indices], covariance.double()))

    def mark_pending(self, index: int) -> None:
        """Condition the covariance on a calculation of the candidate at `index`. The means do not change."""
        column = self.covariance[index] / (self.covariance[index, index].clamp(min=0) + 1e-5).sqrt()
        self.covariance.addr_(column, column, alpha=-1)


class GainEstimator:
    """Estimates from `samples` what each candidate adds to the solution.

    Args:
        samples: The posterior samples of the pool.
        covered_rows: The pool rows that count as calculated. By default, the pending and the paused ones.

    Attributes:
        information_weight: The value of removed uncertainty, relative to gain.
    """

    def __init__(self, samples: PosteriorSamples, covered_rows: np.ndarray | None = None) -> None:
        self.samples = samples
        objective = samples.objective
        pending_rows = torch.tensor(
            samples.snapshot.unfinished_rows if covered_rows is None else covered_rows
        )
        pending_minimum = scatter_minimum(
            samples.energies[pending_rows], samples.unit_indices[pending_rows], len(samples.unit_minimum)
        )
        self._incumbents = pending_minimum.clamp_(max=samples.unit_calculated_minimum)  # (units, samples)

        is_eliminating = (
            objective.selects_groups and objective.has_solution and not objective.prefers_low_energy
        )
        self.information_weight = ELIMINATION_INFORMATION_WEIGHT if is_eliminating else INFORMATION_WEIGHT
        self._unit_weights = 1 - ELIMINATION_GAIN_DISCOUNT * is_eliminating * samples.solution_probability
        if objective.config.quantity == "shift":
            is_winner = (samples.solution_probability > 0.5) & samples.group_calculated_minimum.isfinite()
            terms = samples.quantity.terms[is_winner.numpy() & samples.quantity.is_defined]
            _, undoped_terms = np.hsplit(terms, 2)
            self._unit_weights[undoped_terms.ravel()] = UNDOPED_GAIN_WEIGHT

    def mark_pending(self, row: int) -> None:
        """Count the candidate at pool `row` as calculated, with its sampled energy in each sample."""
        unit = self.samples.unit_indices[row]
        self._incumbents[unit] = torch.minimum(self._incumbents[unit], self.samples.energies[row])

    def compute_gain(self, rows: torch.Tensor | slice) -> torch.Tensor:
        """Return the weighted probability that each of the `rows` is a missing part of the solution."""
        samples = self.samples
        units = samples.unit_indices[rows]
        gain = torch.zeros(len(units))
        if not samples.objective.has_solution:
            return gain
        active = samples.solution_probability[units].nonzero()[:, 0]  # few units are in any solution
        active_units = units[active]
        thresholds = samples.unit_minimum[active_units] + samples.objective.config.tolerance
        is_minimum = samples.energies[rows][active] <= thresholds
        is_missing = samples.is_missing(self._incumbents[active_units], active_units)
        gain[active] = (is_minimum & is_missing).float().mean(dim=1)
        return gain * self._unit_weights[units]

    def compute_uncertainty(self, rows: torch.Tensor | slice) -> torch.Tensor:
        """Return how much of the solution's uncertainty is due to the energy of each of the pool's `rows`."""
        return self.samples.objective.compute_uncertainty(
            self.samples, rows, partial(self.compute_gain, rows)
        )


class DiscoveryAcquisition(AcquisitionFunction):
    """The default: a candidate's gain, plus the uncertainty that its result removes from the shortlist."""

    def __init__(self, shortlist: Shortlist, estimator: GainEstimator) -> None:
        super().__init__(shortlist)
        self.shortlist = shortlist
        self.estimator = estimator
        uncertainty = estimator.compute_uncertainty(shortlist.rows)
        self.uncertainty_per_variance = estimator.information_weight * uncertainty / shortlist.variance
        self.gain = estimator.compute_gain(shortlist.rows)
        self._squares = torch.empty_like(shortlist.covariance)  # allocating it for each pick is slow

    def mark_pending(self, row: int) -> None:
        """Count pool `row` as calculated. That changes the gains within its unit only."""
        self.estimator.mark_pending(row)
        unit_indices = self.estimator.samples.unit_indices
        is_same_unit = unit_indices[self.shortlist.rows] == unit_indices[row]
        self.gain[is_same_unit] = self.estimator.compute_gain(self.shortlist.rows[is_same_unit])

    def forward(self, X: torch.Tensor) -> torch.Tensor:
        """Return the acquisition values, (candidates,), at the shortlist indices `X`, (candidates, 1, 1)."""
        shortlist = self.shortlist
        squares = torch.square(shortlist.covariance, out=self._squares)
        information = squares @ self.uncertainty_per_variance / shortlist.variance
        return (self.gain + information)[X.long().flatten()]


def compute_screening_score(function_name: str, samples: PosteriorSamples) -> torch.Tensor:
    """Return a cheap approximation of a standard function for the whole pool, to select the shortlist by."""
    if function_name == "uncertainty":
        return samples.sigma
    sigma_weight = 0 if function_name == "greedy" else 2
    return samples.objective.compute_merit(samples, samples.mean) + sigma_weight * samples.sigma


def create_standard_function(
    function_name: str, shortlist: Shortlist, samples: PosteriorSamples
) -> ScoreFunction:
    """Return a standard acquisition function that maximizes the objective's merit.

    Args:
        function_name: "thompson", "log-ei", "ucb", "greedy" or "uncertainty".
        shortlist: The model that the function evaluates.
        samples: The posterior samples of the pool.
    """
    objective = samples.objective

    def score_random_sample(inputs: torch.Tensor) -> torch.Tensor:
        energies = samples.energies[:, torch.randint(samples.energies.shape[1], ())].double()
        return objective.compute_merit(samples, energies)[shortlist.rows[inputs.long().flatten()]]

    match function_name:
        case "thompson":
            return score_random_sample
        case "log-ei":
            calculated_merits = objective.compute_merit(samples, samples.mean)[samples.calculated.isfinite()]
            incumbent_merit = objective.get_incumbent_merit(calculated_merits)
            return analytic.LogExpectedImprovement(shortlist, best_f=incumbent_merit)
        case "ucb":
            return analytic.UpperConfidenceBound(shortlist, beta=1.0)
        case "greedy":
            return analytic.PosteriorMean(shortlist)
        case _:
            return analytic.PosteriorStandardDeviation(shortlist)
