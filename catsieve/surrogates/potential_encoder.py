"""What a pool's pre-relaxations tell without any label: scaled features, and a model for missing ones."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from catsieve.structures.pool import Pool
from catsieve.surrogates.descriptors import compute_descriptors
from catsieve.surrogates.elements import ATOMIC_NUMBERS
from catsieve.surrogates.gp_head import compute_descriptor_scale
from catsieve.surrogates.potential_inputs import (
    RelaxationSummary,
    build_potential_inputs,
    compute_potential_id,
    get_potential_energies,
)
from catsieve.surrogates.site_clusters import ModelInputs, build_site_clusters
from catsieve.surrogates.trend import count_adsorbate_elements

MAX_FITTED_ROW_COUNT = 8192
COMPONENT_COUNT = 48  # principal components of the relaxed site, and of the feature changes
SITE_SPREAD = 0.6  # the root-mean-square distance of the relaxed sites from their center, in lengthscales
# Few real sites lie this far from the median of their composition. A reactive dopant can lower one far.
MAX_DEVIATION_EV = 4.0
MIN_DEVIATION_EV = -5.0
BASELINE_STEP_COUNT = 20
INDUCING_ROW_COUNT = 512
IMPUTATION_NOISE_RATIO = 0.15  # of the kernel's variance
PRIOR_IMPUTATION_STD_EV = 0.5
TYPICAL_LOCAL_DEVIATION_EV = 0.2


class EncodedRows(NamedTuple):
    """The encoder's output. The first three are imputed for a row without a plausible pre-relaxation."""

    deviation: torch.Tensor  # (candidates,), the potential's energy minus `baseline`, in eV
    site: torch.Tensor  # (candidates, components), the relaxed site in lengthscales
    changes: torch.Tensor  # (candidates, components), the feature changes, with a mean squared norm of 1
    start: torch.Tensor  # (candidates, descriptors), the start's descriptors in lengthscales
    baseline: torch.Tensor  # (candidates,), the potential's median energy for the composition, in eV
    imputation_std: torch.Tensor  # (candidates,), of `deviation` in eV; 0 where it is not imputed
    local_deviation: torch.Tensor  # (candidates,), `deviation` minus that of similar starts, in eV
    error_indicators: torch.Tensor  # (candidates, 5), centered; higher where DFT may reach another minimum
    is_too_high: torch.Tensor  # (candidates,)
    is_too_low: torch.Tensor  # (candidates,)


@dataclass(frozen=True, eq=False)
class PotentialEncoder:
    """Maps model inputs to `EncodedRows`. The model file stores `parameters` by key."""

    parameters: dict[str, torch.Tensor]

    @classmethod
    def fit(cls, pool: Pool) -> PotentialEncoder:
        """Fit on a sample of the rows of `pool`."""
        inputs = build_sample_inputs(pool)
        summary = RelaxationSummary(*inputs["prerelaxation"].T)
        descriptors = compute_descriptors(inputs)
        element_counts = count_elements(inputs)
        offsets = fit_median_offsets(element_counts, summary.energy)
        deviation = (summary.energy - element_counts @ offsets).float()
        is_plausible = (deviation >= MIN_DEVIATION_EV) & (deviation <= MAX_DEVIATION_EV)
        is_plausible[deviation.abs().argmin()] = True  # at least one

        parameters = {
            "potential": torch.tensor([compute_potential_id(pool), count_relaxed_rows(pool)]),
            "compositions": _compute_composition_gram(pool),
            "offsets": offsets,
            "start center": descriptors.mean(dim=0),
            "start scale": compute_descriptor_scale(descriptors),
            "indicator center": _compute_error_indicators(summary).mean(dim=0),
        }
        targets = [deviation[is_plausible, None]]
        for key, spread in (("relaxed site", SITE_SPREAD), ("feature changes", 1)):
            values = inputs.get(key, descriptors[:, :0])[is_plausible]
            center = values.mean(dim=0)
            projection = spread * _fit_projection(values - center, is_standardized=key == "relaxed site")
            parameters |= {f"{key} center": center, f"{key} projection": projection}
            targets.append((values - center) @ projection)
        starts = (descriptors - parameters["start center"]) * parameters["start scale"]
        return cls(parameters | _fit_imputation(starts[is_plausible], torch.cat(targets, dim=1)))

    def is_stale(self, pool: Pool, growth_factor: float) -> bool:
        """Return whether `pool` has another potential, a new composition, or `growth_factor`-fold rows."""
        potential_id, fitted_count = self.parameters["potential"].tolist()
        relaxed_count = count_relaxed_rows(pool)
        if not relaxed_count:
            return False
        fitted_gram = self.parameters["compositions"].numpy()
        rank, fitted_rank = np.linalg.matrix_rank(
            [fitted_gram + _compute_composition_gram(pool).numpy(), fitted_gram], tol=1e-3, hermitian=True
        )
        is_other_potential = potential_id != compute_potential_id(pool)
        return bool(is_other_potential or rank > fitted_rank or relaxed_count >= growth_factor * fitted_count)

    def encode(self, inputs: ModelInputs) -> EncodedRows:
        """Encode `inputs`. A row that another potential relaxed counts as not relaxed."""
        parameters = self.parameters
        start = (compute_descriptors(inputs) - parameters["start center"]) * parameters["start scale"]
        summary = RelaxationSummary(*inputs["prerelaxation"].T)
        is_relaxed = summary.potential_id == parameters["potential"][0]
        baseline = self.compute_baseline(inputs)
        deviation = (summary.energy - baseline).float()
        is_too_high = is_relaxed & (deviation > MAX_DEVIATION_EV)
        is_too_low = is_relaxed & (deviation < MIN_DEVIATION_EV)

        # A row that is too low keeps its rank, so that a calculation soon tests it.
        is_imputed = ~is_relaxed | is_too_high
        blocks = [deviation.clamp(min=MIN_DEVIATION_EV)[:, None]]
        for key in ("relaxed site", "feature changes"):
            center = parameters[f"{key} center"]
            values = inputs.get(key, start[:, :0])
            values = torch.nn.functional.pad(values, (0, len(center) - values.shape[1]))
            components = (values - center) @ parameters[f"{key} projection"]
            blocks.append(components.where(~is_too_low[:, None], 0))
        encoded = torch.cat(blocks, dim=1)
        imputed, imputation_std = self._impute(start)
        encoded = imputed.where(is_imputed[:, None], encoded)
        local_deviation = (encoded - imputed)[:, 0].where(~is_too_low, 0)
        deviation_column, site, changes = encoded.split([block.shape[1] for block in blocks], dim=1)

        indicators = _compute_error_indicators(summary) - parameters["indicator center"]
        indicators[:, -1] += is_too_low
        indicators = torch.column_stack(
            [indicators, (local_deviation.abs() / TYPICAL_LOCAL_DEVIATION_EV + 1).div(2).log()]
        )
        return EncodedRows(
            deviation=deviation_column[:, 0],
            site=site,
            changes=changes,
            start=start,
            baseline=baseline.float(),
            imputation_std=imputation_std * is_imputed,
            local_deviation=local_deviation,
            error_indicators=indicators.where(~is_imputed[:, None], 0),
            is_too_high=is_too_high,
            is_too_low=is_too_low,
        )

    def compute_baseline(self, inputs: ModelInputs) -> torch.Tensor:
        """Return `EncodedRows.baseline`."""
        return count_elements(inputs) @ self.parameters["offsets"]

    def _impute(self, starts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the predicted targets of `_fit_imputation`, and the first one's standard deviation in eV."""
        covariance = compute_exponential_kernel(starts, self.parameters["inducing"])
        explained_variance = (covariance @ self.parameters["variance reduction"] * covariance).sum(dim=1)
        variance = (1 - explained_variance).clamp(min=0) + IMPUTATION_NOISE_RATIO
        return covariance @ self.parameters["imputation"], self.parameters["imputation std"] * variance.sqrt()


def count_relaxed_rows(pool: Pool) -> int:
    """Return the number of pre-relaxations in `pool` that did not fail."""
    return sum(math.isfinite(entry.energy) for entry in pool.prerelaxations.values())


def build_sample_inputs(pool: Pool) -> ModelInputs:
    """Return the inputs of a shuffled sample of the pre-relaxed rows; of any rows if every one failed."""
    is_relaxed = get_potential_energies(pool).isfinite().numpy()
    rows = np.flatnonzero(is_relaxed) if is_relaxed.any() else np.arange(len(pool))
    sample = pool.take(np.random.default_rng(0).permutation(rows)[:MAX_FITTED_ROW_COUNT])
    return build_site_clusters(sample) | build_potential_inputs(sample)


def compute_exponential_kernel(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the (first, second) Matérn kernel with nu = 1/2, for inputs in lengthscales."""
    return torch.cdist(first, second).neg().exp()


def count_elements(inputs: ModelInputs) -> torch.Tensor:
    """Return the adsorbates' (candidates, elements) atom counts, with an intercept as element 0."""
    counts = torch.zeros(len(inputs["numbers"]), len(ATOMIC_NUMBERS), dtype=torch.double)
    counts[:, 0] = 1
    return counts.scatter_add_(1, inputs["numbers"], inputs["adsorbate"].double())


def _compute_composition_gram(pool: Pool) -> torch.Tensor:
    """Return the Gram matrix of the pre-relaxed compositions, whose span has a determined baseline."""
    counts = count_adsorbate_elements(
        pool.take(get_potential_energies(pool).isfinite().nonzero()[:, 0].numpy())
    )
    counts[:, 0] = 1  # the intercept
    compositions = torch.from_numpy(counts).double()
    return compositions.T @ compositions


def _compute_error_indicators(summary: RelaxationSummary) -> torch.Tensor:
    """Return (candidates, 4) measures of how far and how doubtfully each start relaxed."""
    columns = [
        (summary.adsorbate_shift.clamp(max=4) + 0.3).log(),
        (summary.slab_shift.clamp(max=3) + 0.2).log(),
        (summary.energy_drop.clamp(max=10) + 1).log(),
        summary.is_suspect,
    ]
    return torch.stack(columns, dim=1).float()


def fit_median_offsets(element_counts: torch.Tensor, energies: torch.Tensor) -> torch.Tensor:
    """Return each element's offset in eV, by least absolute deviations: a potential can have deep holes."""
    is_present = element_counts.any(dim=0)
    design = element_counts[:, is_present]
    residuals = energies - energies.median()
    offsets = torch.zeros(len(is_present), dtype=torch.double)
    for _ in range(BASELINE_STEP_COUNT):
        weighted_design = design.T / (residuals.abs() + 0.1)
        ridge = 1e-6 * (weighted_design @ design).diag().diag()
        offsets[is_present] = torch.linalg.solve(weighted_design @ design + ridge, weighted_design @ energies)
        residuals = energies - element_counts @ offsets
    return offsets


def _fit_projection(values: torch.Tensor, is_standardized: bool) -> torch.Tensor:
    """Return a matrix from centered `values` to half-whitened principal components of mean squared norm 1."""
    scale = torch.ones(values.shape[1])
    if is_standardized and values.numel():
        stds = values.square().mean(dim=0).sqrt()
        scale = 1 / (stds + 0.05 * stds.mean() + 1e-3)
    scaled = values * scale
    variances, axes = torch.linalg.eigh((scaled.T @ scaled).double() / len(values))
    # The floor keeps rounding errors small where the rows are few or all alike.
    stds = (variances[-COMPONENT_COUNT:].clamp(min=0) + 1e-4 * variances.sum() + 1e-6).sqrt()
    return (scale[:, None] * axes[:, -COMPONENT_COUNT:] / (stds * stds.sum()).sqrt()).float()


def _fit_imputation(starts: torch.Tensor, targets: torch.Tensor) -> dict[str, torch.Tensor]:
    """Fit a sparse Gaussian process from `starts` to (rows, outputs) `targets`. Its first rows induce it."""
    inducing = starts[:INDUCING_ROW_COUNT].clone()
    covariance = compute_exponential_kernel(starts, inducing).double()
    inducing_covariance = covariance[: len(inducing)] + 0.01 * torch.eye(len(inducing))
    precision = (covariance.T @ covariance + IMPUTATION_NOISE_RATIO * inducing_covariance).inverse()
    weights = precision @ (covariance.T @ targets.double())
    variance_reduction = inducing_covariance.inverse() - IMPUTATION_NOISE_RATIO * precision

    leverages = (covariance @ precision * covariance).sum(dim=1)
    leave_one_out_errors = (targets[:, 0] - covariance @ weights[:, 0]) / (1 - leverages)
    variances = 1 + IMPUTATION_NOISE_RATIO - (covariance @ variance_reduction * covariance).sum(dim=1)
    variances += (
        IMPUTATION_NOISE_RATIO * leverages**2 / (1 - leverages)
    )  # the part that a row's own label removed
    squared_errors = (leave_one_out_errors.square() / variances).sum() + PRIOR_IMPUTATION_STD_EV**2
    return {
        "inducing": inducing,
        "imputation": weights.float(),
        "variance reduction": variance_reduction.float(),
        "imputation std": (squared_errors / (len(starts) + 1)).sqrt().float()[None],
    }
