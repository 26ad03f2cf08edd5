"""Joint posterior samples of every energy in the pool, and the objective's solution in each sample."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch

from catsieve.acquisition.calibration import Calibration
from catsieve.acquisition.improvement import ImprovementForecast
from catsieve.acquisition.objectives.base import Objective
from catsieve.acquisition.quantity import Quantity
from catsieve.acquisition.records import PENDING_STATES, UNUSABLE_STATES, CampaignSnapshot, PoolPredictions
from catsieve.acquisition.relations import Links
from catsieve.surrogates.parallel import make_slices, map_chunks
from catsieve.surrogates.posterior import Posterior

SAMPLE_COUNT_RANGE = (64, 512)
MAX_SAMPLE_ELEMENT_COUNT = 2**25  # candidates × samples, unless that leaves too few samples
CHUNK_ELEMENT_COUNT = 2**18  # a (rows, samples) tensor is too large to copy whole at each step
SAMPLES_PER_CHUNK = 16  # for computing solutions
GROUP_CORRELATION = 0.4  # of improvements: where a lower minimum exists, several starts tend to reach it


class PosteriorSamples:
    """Calibrated samples of the pool's energies, in eV, drawn from torch's global random generator.

    A unit is what the objective selects: a group, or a single candidate.

    Args:
        objective: Maps each sample to its solution.
        table: The pool's table.
        snapshot: The candidates' states and calculated energies.
        posterior: The surrogate's posterior over the pool.
        calibration: The scale and the tails of the errors.
        links: The starts that may share another start's energy.
        improvements: If given, it decides in which samples a start improves on its group's lowest result.

    Attributes:
        calculated: The calculated energies, (candidates,); infinite where there is none.
        is_usable: Whether a candidate has an energy or can still get one, (candidates,).
        mean: The calculated or else the predicted energy, (candidates,).
        sigma: The calibrated standard deviation, (candidates,); 0 where calculated.
        energies: The samples, (candidates, samples); infinite for unusable candidates.
        group_indices: Each candidate's group, (candidates,), in order of first appearance.
        group_minimum: Each group's lowest energy, (groups, samples).
        group_calculated_minimum: Each group's lowest calculated energy, (groups,); infinite if it has none.
        unit_indices: Each candidate's unit, (candidates,).
        unit_minimum: Each unit's lowest energy, (units, samples).
        unit_calculated_minimum: Each unit's lowest calculated energy, expanded to (units, samples).
        solution_mask: Whether the solution needs the unit's minimum, (units, samples).
        solution_probability: The mean of `solution_mask` over the samples, (units,).
        loss_cutoffs: The highest loss in each solution, (samples,).
    """

    def __init__(
        self,
        objective: Objective,
        table: pd.DataFrame,
        snapshot: CampaignSnapshot,
        posterior: Posterior,
        calibration: Calibration,
        links: Links,
        improvements: ImprovementForecast | None = None,
    ) -> None:
        self.objective = objective
        self.snapshot = snapshot
        self.posterior = posterior
        self._improvements = improvements
        self.quantity = Quantity(objective.config, table)

        self.calculated = torch.tensor(np.nan_to_num(snapshot.energy, nan=np.inf))
        self.is_usable = torch.tensor(~snapshot.has_state(*UNUSABLE_STATES))
        self.mean = torch.where(self.calculated.isfinite(), self.calculated, posterior.mean)
        self.sigma = torch.where(self.calculated.isfinite(), 0, calibration.scale * posterior.sigma)
        self.sigma[posterior.estimated_rows] /= calibration.scale  # estimates have their own calibration
        self.group_indices = torch.tensor(pd.factorize(table["group"])[0])
        self.group_count = int(self.group_indices.max()) + 1
        self.group_calculated_minimum = self._compute_group_minima(self.calculated).float()

        self.energies = self._sample_energies(calibration, links)
        # A failed candidate is not picked again, but may still be its group's lowest.
        is_failed = torch.tensor(snapshot.find_failed())
        self._group_failed_minimum = scatter_minimum(
            self.energies[is_failed], self.group_indices[is_failed], self.group_count
        )
        self.energies[(~self.is_usable).nonzero()[:, 0]] = torch.inf
        self.group_minimum = self._compute_group_minima(self.energies)
        self._apply_migration(calibration.migration_probability)

        if objective.selects_groups:
            self.unit_indices = self.group_indices
            self.unit_minimum = self.group_minimum
            calculated_minimum = self.group_calculated_minimum
        else:
            self.unit_indices = torch.arange(len(table))
            self.unit_minimum = self.energies
            calculated_minimum = self.calculated.float()
        self.unit_calculated_minimum = calculated_minimum[:, None].expand_as(self.unit_minimum)
        self.solution_mask, self.loss_cutoffs = self._compute_solutions()
        self.solution_probability = self._compute_unit_probability(lambda units: self.solution_mask[units])

    @property
    def confidence(self) -> float:
        """The expected fraction of the solution that is calculated. It is 1 for an empty solution."""
        missing_probability = self._compute_unit_probability(
            lambda units: self.is_missing(self.unit_calculated_minimum[units], units)
        )
        solution_size = max(float(self.solution_probability.double().sum()), 1)
        return 1 - float(missing_probability.double().sum()) / solution_size

    @property
    def group_confidence(self) -> torch.Tensor:
        """The probability that each group's lowest calculated energy counts as its minimum, (groups,)."""
        is_settled = self.group_calculated_minimum[:, None] <= self.get_thresholds(slice(None))
        return (is_settled & self.group_minimum.isfinite()).float().mean(dim=1)

    def get_thresholds(self, groups: torch.Tensor | slice) -> torch.Tensor:
        """Return the highest energy in eV that counts as the minimum of `groups`, as (groups, samples)."""
        minimum = self.group_minimum[groups].minimum(self._group_failed_minimum[groups])
        return minimum + self.objective.config.tolerance

    def is_missing(self, incumbents: torch.Tensor, units: torch.Tensor | slice) -> torch.Tensor:
        """Return where the solution needs the minimum of `units`, and their `incumbents` do not reach it.

        `incumbents` are the units' lowest known energies in eV. They and the result are (units, samples).
        """
        thresholds = self.unit_minimum[units] + self.objective.config.tolerance
        return self.solution_mask[units] & (incumbents > thresholds)

    def compute_found_probability(self) -> torch.Tensor:
        """Return the probability that each unit is in the solution with its minimum calculated, (units,)."""

        def is_found(units: slice) -> torch.Tensor:
            return self.solution_mask[units] & ~self.is_missing(self.unit_calculated_minimum[units], units)

        return self._compute_unit_probability(is_found)

    def compute_unit_minima(self, energies: torch.Tensor) -> torch.Tensor:
        """Return the lowest of `energies`, (candidates,), among each unit's usable candidates."""
        usable_energies = energies.where(self.is_usable, torch.inf)
        return scatter_minimum(usable_energies, self.unit_indices, len(self.unit_minimum))

    def compute_covariance(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the calibrated (rows, rows) covariance in eV², with the errors that a site kind shares."""
        scale = self.sigma[rows] / self.posterior.sigma[rows]
        covariance = (self.posterior.compute_covariance(rows) * scale * scale[:, None]).float()
        if self._improvements is None:
            return covariance
        kinds = torch.full((len(self.mean),), -1)
        kinds[self._improvements.rows] = torch.tensor(self._improvements.kinds)
        correlations = torch.zeros(len(self.mean))
        correlations[self._improvements.rows] = torch.tensor(self._improvements.kind_correlations).float()
        own_scale = (1 - correlations[rows]).sqrt()
        shared_sigma = correlations[rows].sqrt() * self.sigma[rows].float()
        is_same_kind = kinds[rows] == kinds[rows, None]
        return covariance * own_scale.outer(own_scale) + is_same_kind * shared_sigma.outer(shared_sigma)

    def summarize(self, priority: np.ndarray) -> PoolPredictions:
        """Return the statistics that queries read, together with each candidate's `priority`."""
        minimum = self.group_minimum.where(self.group_minimum.isfinite(), torch.nan)
        return PoolPredictions(
            predicted=self.mean.numpy(),
            sigma=self.sigma.numpy(),
            priority=priority,
            group_predicted=minimum.mean(dim=1).numpy(),
            group_sigma=minimum.std(dim=1).numpy(),
            group_confidence=self.group_confidence.numpy(),
            group_quantity_sigma=self.quantity.evaluate(minimum.numpy().T).std(axis=0, ddof=1),
        )

    def _compute_group_minima(self, energies: torch.Tensor) -> torch.Tensor:
        return scatter_minimum(energies, self.group_indices, self.group_count)

    def _sample_energies(self, calibration: Calibration, links: Links) -> torch.Tensor:
        sample_count = int(np.clip(MAX_SAMPLE_ELEMENT_COUNT // len(self.mean), *SAMPLE_COUNT_RANGE))
        energies = self.posterior.sample_standardized_errors(sample_count)
        mean = self.mean.float()
        sigma = self.sigma.float()
        if self._improvements is not None:
            margins = self._sample_improvement_margins(self._improvements, energies)

        def convert_errors(rows: slice) -> None:
            errors = calibration.transform_normal_samples(energies[rows])
            energies[rows] = errors.mul_(sigma[rows, None]).add_(mean[rows, None])

        map_row_chunks(convert_errors, energies)
        if self._improvements is not None:
            self._impose_improvements(self._improvements, margins, energies)

        # A run that was stopped early is no lower than its group's lowest energy, nor is an equivalent start.
        stopped_rows = np.flatnonzero(self.snapshot.has_state("stopped")).tolist()
        floors = self.group_calculated_minimum[self.group_indices[stopped_rows], None]
        energies[stopped_rows] = energies[stopped_rows].maximum(floors.nan_to_num(posinf=-torch.inf))

        # Each link holds in a cyclic range of samples. The ranges differ, so that links fail independently.
        offsets = torch.randint(sample_count, (len(links.rows), 1))
        linked_counts = torch.tensor(links.probabilities)[:, None] * sample_count
        is_linked = (torch.arange(sample_count) + offsets) % sample_count < linked_counts
        energies[links.rows] = torch.where(is_linked, energies[links.target_rows], energies[links.rows])
        return energies

    def _sample_improvement_margins(
        self, forecast: ImprovementForecast, errors: torch.Tensor
    ) -> torch.Tensor:
        """Return (starts, samples) scores minus latent errors, which are positive where a start improves.

        A latent error mixes the posterior's standard normal `errors` with one for its kind of site, and the
        result with one for its group.
        """
        sample_count = errors.shape[1]
        distribution = torch.distributions.MultivariateNormal(
            torch.tensor(forecast.coefficients), torch.tensor(forecast.covariance), validate_args=False
        )
        margins = torch.tensor(forecast.features).float() @ distribution.sample((sample_count,)).float().T
        kind_errors = torch.randn(forecast.kinds.max(initial=-1) + 1, sample_count)[forecast.kinds]
        groups, group_indices = self.group_indices[forecast.rows].unique(return_inverse=True)
        margins.sub_(torch.randn(len(groups), sample_count)[group_indices], alpha=GROUP_CORRELATION**0.5)
        kind_variances = (1 - GROUP_CORRELATION) * torch.tensor(forecast.kind_correlations).float()[:, None]
        margins.addcmul_(kind_errors, kind_variances.sqrt(), value=-1)
        own_variances = 1 - GROUP_CORRELATION - kind_variances
        return margins.addcmul_(errors[forecast.rows], own_variances.sqrt(), value=-1)

    def _impose_improvements(
        self, forecast: ImprovementForecast, margins: torch.Tensor, energies: torch.Tensor
    ) -> None:
        """Change the samples in `energies` that contradict their `margins`: to an improvement or a tie."""
        levels = torch.tensor(forecast.levels).float()[:, None]
        thresholds = levels - self.objective.config.tolerance
        sampled = energies[forecast.rows]
        should_improve = margins > 0
        improved = thresholds - margins * self.sigma[forecast.rows, None].float()
        is_consistent = (sampled < thresholds) == should_improve
        energies[forecast.rows] = sampled.where(is_consistent, improved.where(should_improve, levels))

    def _apply_migration(self, probability: float) -> None:
        """With `probability`, replace each sample of a candidate without a result by its group's minimum."""
        is_undecided = torch.tensor(
            self.snapshot.has_state("open", *PENDING_STATES) & ~self.snapshot.has_label
        )
        for rows in make_slices(len(is_undecided), CHUNK_ELEMENT_COUNT // self.energies.shape[1]):
            energies = self.energies[rows]
            minimum = self.group_minimum.index_select(0, self.group_indices[rows])
            migrates = torch.rand(energies.shape) < probability * is_undecided[rows, None]
            torch.where(migrates, minimum, energies, out=energies)

    def _compute_solutions(self) -> tuple[torch.Tensor, np.ndarray]:
        minima = self.unit_minimum.numpy()
        mask = torch.empty(minima.shape, dtype=torch.bool)
        cutoffs = np.empty(minima.shape[1])

        def solve_chunk(samples: slice) -> None:
            solution = self.objective.compute_solution(minima[:, samples], self.quantity)
            mask[:, samples] = torch.from_numpy(solution.mask)
            cutoffs[samples] = solution.loss_cutoffs

        map_chunks(solve_chunk, len(cutoffs), SAMPLES_PER_CHUNK)
        return mask, cutoffs

    def _compute_unit_probability(self, predicate: Callable[[slice], torch.Tensor]) -> torch.Tensor:
        """Return the fraction of samples in which `predicate`, which is given a slice of units, holds."""
        return torch.cat(
            map_row_chunks(lambda units: predicate(units).float().mean(dim=1), self.unit_minimum)
        )


def map_row_chunks[Result](function: Callable[[slice], Result], tensor: torch.Tensor) -> list[Result]:
    """Call `function` in parallel on slices of the rows of `tensor`, (rows, samples); list the results."""
    return map_chunks(function, len(tensor), CHUNK_ELEMENT_COUNT // tensor.shape[1])


def scatter_minimum(values: torch.Tensor, indices: torch.Tensor, size: int) -> torch.Tensor:
    """Return the minimum over the rows of `values` that share an index; infinite for an unused index.

    Args:
        values: (rows, ...).
        indices: Each row's index into the result, (rows,).
        size: The length of the result, which is (size, ...).
    """
    minima = values.new_full((size, *values.shape[1:]), torch.inf)
    expanded_indices = indices.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    return minima.scatter_reduce_(0, expanded_indices, values, "amin")
