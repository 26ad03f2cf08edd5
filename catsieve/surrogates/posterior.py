"""The joint Gaussian-process posterior over a pool's energies, as a BoTorch model of row indices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling.pathwise import gen_kernel_features
from gpytorch.distributions import MultivariateNormal

from catsieve.surrogates.config import Z90
from catsieve.surrogates.gp_head import (
    compute_outlier_variances,
    create_matern_kernel,
    update_student_t_variances,
)
from catsieve.surrogates.linear_terms import compute_linear_kernel, sample_linear_effects
from catsieve.surrogates.parallel import map_chunks
from catsieve.surrogates.pool_features import PoolFeatures, assign_geometry_ids, match_labeled_geometries

# The process conditions on the most recent labels and an even sample of the older. Networks train on all.
RECENT_LABEL_COUNT = 2000
MAX_OLDER_LABEL_COUNT = 6000
FOURIER_FEATURE_COUNT = 1024
# A chunk of candidates has about this many covariances with the labels, within CHUNK_SIZE_RANGE.
COVARIANCES_PER_CHUNK = 2**19
CHUNK_SIZE_RANGE = (512, 2048)
WEIGHT_PRIOR_STD = 0.15  # of the network weight
# The Student-t fit takes EM_LABEL_BUDGET / labels steps: many labels expose outliers at once, and cost more.
EM_LABEL_BUDGET = 3000
EM_STEP_RANGE = (1, 6)
PRIOR_REPEAT_ERROR_EV = 0.08  # the assumed 90th percentile of differences between repeats of one geometry
MIN_REPEAT_SIGMA_EV = 0.005

PRIOR_FIELD_BY_KEY = {
    "trust": "network_weight",
    "signal": "signal_variance",
    "noise": "noise_variance",
    "smoothness": "smoothness",
    "exponents": "sigma_exponents",
    "freedom": "noise_degrees_of_freedom",
    "blocks": "block_sizes",
    "slope": "slope_std",
}


@dataclass(frozen=True)
class Prior:
    """The model: energy = `network_weight` × the networks' energy + a Gaussian process + noise."""

    network_weight: float
    signal_variance: float  # eV², of the Matérn kernel
    noise_variance: float  # eV²
    smoothness: float  # the Matérn kernel's nu
    # The logarithm of sigma is the dot product of these with `Posterior.compute_error_indicators`.
    sigma_exponents: Sequence[float] = (0, 1, 0, 0)
    noise_degrees_of_freedom: float = 0  # if positive, the noise is Student-t
    block_sizes: Sequence[int] = ()  # this and the next are for `PotentialPosterior`
    slope_std: float = 0

    def to_record(self) -> dict[str, Any]:
        """Return the fields by their keys in the model file."""
        return {key: getattr(self, field) for key, field in PRIOR_FIELD_BY_KEY.items()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Prior:
        """Invert `to_record`. A key that an older `record` lacks takes its default."""
        return cls(**{PRIOR_FIELD_BY_KEY[key]: record[key] for key in record})


# Only the ratio matters: half of an error's variance is shared between similar candidates.
FIXED_MARGINAL_PRIOR = Prior(network_weight=1, signal_variance=0.1, noise_variance=0.1, smoothness=1.5)


class Posterior(Model):
    """The posterior over a pool's energies, given the labels.

    Args:
        prior: The fitted hyperparameters.
        pool_features: The candidates to predict.
        label_features: The labeled candidates, oldest first.
        energies: (labels,), in eV.
        label_sigmas: (labels,), in eV: the error of an estimated energy, and 0 for a converged one.
        label_rows: (labels,), each label's row of `pool_features`, or -1. By default only fingerprints match.

    Attributes:
        mean: (candidates,), in eV.
        sigma: (candidates,), in eV, noise included.
        alternative_mean: (candidates,), the mean of the process alone, without the networks' energies.
        duplicate_rows: The candidates that repeat a labeled geometry, and take its median label.
        estimated_rows: The candidates whose own label is an estimate. Their sigma is at most the label's.
        potential_weight: The weight that a potential has earned; None if the model uses none.
    """

    potential_weight: float | None = None

    def __init__(
        self,
        prior: Prior,
        pool_features: PoolFeatures,
        label_features: PoolFeatures,
        energies: np.ndarray,
        label_sigmas: np.ndarray | None = None,
        label_rows: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        self.prior = prior
        self.pool_features = pool_features
        self.kernel = create_matern_kernel(prior.smoothness)

        label_sigmas = np.zeros(len(energies)) if label_sigmas is None else label_sigmas
        distinct, distinct_energies, repeat_sigma = _merge_repeated_labels(
            label_features, energies, label_sigmas
        )
        subset = _select_label_subset(len(distinct))
        self.label_features = label_features[distinct[subset]]
        self.energies = distinct_energies[subset]
        self._estimate_variances = torch.tensor(label_sigmas[distinct[subset]]).double().square()
        covariance = self._compute_prior_covariance(self.label_features, self.label_features)
        covariance.diagonal().add_(self._estimate_variances)
        self.noise_variances, self.cholesky_factor = self._factorize_covariance(covariance)
        # Variances and samples dominate the cost, and need double precision only if a wide trend must cancel.
        has_linear_terms = self.label_features.linear_terms is not None
        self._whitening_factor = self.cholesky_factor if has_linear_terms else self.cholesky_factor.float()

        means, variances, self.label_weights = self._compute_marginals()
        self.mean, self.alternative_mean = (means + self._stack_prior_means(pool_features)).T
        self.gp_sigma = (variances.clamp(min=0) + self._compute_noise_variances(pool_features).float()).sqrt()
        log_sigma = self.compute_error_indicators() @ torch.tensor(prior.sigma_exponents).float()
        self.sigma = log_sigma.exp().double()

        self.duplicate_rows, matches = match_labeled_geometries(pool_features, label_features[distinct])
        self.mean[self.duplicate_rows] = distinct_energies[matches]
        self.alternative_mean[self.duplicate_rows] = distinct_energies[matches]
        self.sigma[self.duplicate_rows] = torch.tensor(label_sigmas[distinct[matches]].clip(repeat_sigma))

        # For each candidate, the index of the estimate that measures its energy, or -1.
        estimates = np.flatnonzero(self._estimate_variances)
        estimate_indices = np.full(len(distinct), -1)
        estimate_indices[subset[estimates]] = estimates
        self._estimate_of_row = torch.full((len(pool_features),), -1)
        self._estimate_of_row[self.duplicate_rows] = torch.tensor(estimate_indices[matches])
        if label_rows is not None:
            self._estimate_of_row[label_rows[distinct[subset[estimates]]]] = torch.tensor(estimates)
        self.estimated_rows = (self._estimate_of_row >= 0).nonzero()[:, 0]
        self._condition_estimated_rows()

    @property
    def num_outputs(self) -> int:
        return 1

    def posterior(self, X: torch.Tensor, *args: Any, **kwargs: Any) -> GPyTorchPosterior:
        """Return BoTorch's joint posterior at `X`, which holds (..., q, 1) row indices."""
        rows, inverse = X[..., 0].long().unique(return_inverse=True)
        covariance = self.compute_covariance(rows)[inverse[..., None], inverse[..., None, :]]
        jitter = 1e-6 * torch.eye(X.shape[-2])  # X may repeat a row
        joint = GPyTorchPosterior(MultivariateNormal(self.mean[rows][inverse], covariance + jitter))
        transform = kwargs.get("posterior_transform")
        return transform(joint) if transform else joint

    def compute_covariance(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the (rows, rows) covariance in eV²: the process's correlations, scaled by `sigma`."""
        features = self.pool_features[rows]
        cross_covariance = self._compute_prior_covariance(features, self.label_features)
        covariance = self._compute_prior_covariance(features, features)
        covariance.diagonal().add_(self._compute_noise_variances(features))
        estimates = self._estimate_of_row[rows]
        is_estimated = estimates >= 0
        cross_covariance[is_estimated] = self._compute_estimate_covariance(estimates[is_estimated])
        covariance[is_estimated] = 0
        covariance[:, is_estimated] = 0
        covariance.diagonal()[is_estimated] = self._estimate_variances[estimates[is_estimated]]
        whitened = self._whiten(cross_covariance)
        covariance -= whitened @ whitened.T
        scale = self.sigma[rows] / covariance.diag().sqrt()
        return covariance * scale * scale[:, None]

    def sample_standardized_errors(self, sample_count: int) -> torch.Tensor:
        """Return (candidates, sample_count) joint samples of (energy - mean) / sigma.

        They come from torch's global generator. Pathwise conditioning makes the cost linear in the pool size.
        """
        evaluate_kernel_samples = self._sample_kernel(sample_count)
        evaluate_linear_effects = sample_linear_effects(
            self.pool_features.linear_terms, self.label_features.linear_terms, sample_count
        )

        def evaluate_prior_samples(features: PoolFeatures) -> torch.Tensor:
            return evaluate_kernel_samples(features) + evaluate_linear_effects(features.linear_terms)

        noise_stds = self.noise_variances[:, None].sqrt().float()
        label_noise = noise_stds * torch.randn(len(self.label_features), sample_count)
        is_estimate = self._estimate_variances > 0
        estimate_errors = self._estimate_variances[:, None].sqrt().float().repeat(1, sample_count)
        estimate_errors[is_estimate] *= torch.randn(int(is_estimate.sum()), sample_count)
        label_samples = (evaluate_prior_samples(self.label_features) + label_noise + estimate_errors).double()
        update = torch.cholesky_solve(label_samples, self.cholesky_factor).to(self._whitening_factor.dtype)
        estimated_row_errors = (self._estimate_variances[:, None] * update - estimate_errors).float()
        samples = torch.randn(len(self.pool_features), sample_count)

        def fill_chunk(rows: slice) -> None:
            features = self.pool_features[rows]
            errors = samples[rows].mul_(self._compute_noise_variances(features)[:, None].sqrt().float())
            errors += evaluate_prior_samples(features)
            errors -= self._compute_prior_covariance(features, self.label_features, update.dtype) @ update
            estimates = self._estimate_of_row[rows]
            errors[estimates >= 0] = estimated_row_errors[estimates[estimates >= 0]]
            errors -= errors.mean(1, keepdim=True)
            errors *= (sample_count - 1) ** 0.5 / errors.norm(dim=1, keepdim=True)

        self._map_chunks(fill_chunk)
        return samples

    def compute_error_indicators(self) -> torch.Tensor:
        """Return the (candidates, 4) regressors of log sigma.

        They are a constant and the logarithms of the process's sigma, the ensemble's standard deviation and
        the networks' learned error scale.
        """
        floor = 0.3 * self.prior.noise_variance**0.5
        ensemble_std = self.pool_features.ensemble_deviation.norm(dim=1) + floor
        constant = torch.ones_like(ensemble_std)
        return torch.stack(
            [constant, self.gp_sigma.log(), ensemble_std.log(), self.pool_features.log_scales], 1
        )

    def estimate_network_weight(self, new_label_count: int) -> float:
        """Return the network weight, from 0 to 1, that best predicts each new label from the earlier ones.

        The estimate is shrunk toward the prior's weight. The last `new_label_count` labels must not be among
        the networks' training data.
        """
        base_means, network_terms = self._split_prior_means(self.label_features)
        energies = torch.stack([self.energies - base_means, network_terms.double()], dim=1)
        whitened = torch.linalg.solve_triangular(
            self.cholesky_factor, energies - energies.mean(0), upper=False
        )
        residuals, network_residuals = whitened[-new_label_count:].T
        ridge_penalty = (residuals.square().mean() + 1e-9) / WEIGHT_PRIOR_STD**2
        numerator = residuals @ network_residuals + ridge_penalty * self.prior.network_weight
        denominator = network_residuals @ network_residuals + ridge_penalty
        return float((numerator / denominator).clamp(0, 1))

    def _condition_estimated_rows(self) -> None:
        """Set the marginals of `estimated_rows`.

        An estimate measures its candidate's own noise term too. So that energy is the estimate minus its
        error, and the error is the variable to condition on the labels.
        """
        estimates = self._estimate_of_row[self.estimated_rows]
        cross_covariance = self._compute_estimate_covariance(estimates)
        means = self.energies[estimates, None] + cross_covariance @ self.label_weights
        self.mean[self.estimated_rows], self.alternative_mean[self.estimated_rows] = means.T
        variances = self._estimate_variances[estimates] - self._whiten(cross_covariance).square().sum(1)
        self.sigma[self.estimated_rows] = variances.sqrt()

    def _compute_estimate_covariance(self, estimates: torch.Tensor) -> torch.Tensor:
        """Return the (estimates, labels) prior covariance of the labels with minus these errors."""
        return -self._estimate_variances * (estimates[:, None] == torch.arange(len(self.energies)))

    def _compute_marginals(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the (candidates, 2) means, (candidates,) noise-free variances and (labels, 2) label weights.

        The two columns model the residuals of those of `_stack_prior_means`.
        """
        targets = self.energies[:, None] - self._stack_prior_means(self.label_features)
        constant_mean = targets.mean(dim=0).nan_to_num()  # 0 without labels
        weights = torch.cholesky_solve(targets - constant_mean, self.cholesky_factor)
        means = torch.empty(len(self.pool_features), 2, dtype=torch.double)
        variances = torch.empty(len(self.pool_features))

        def fill_chunk(rows: slice) -> None:
            features = self.pool_features[rows]
            cross_covariance = self._compute_prior_covariance(features, self.label_features)
            means[rows] = cross_covariance @ weights + constant_mean
            prior_variances = self._compute_kernel_variances(features)
            if features.linear_terms is not None:
                prior_variances = prior_variances + torch.tensor(features.linear_terms.power(2).sum(axis=1))
            variances[rows] = prior_variances - self._whiten(cross_covariance).square_().sum(1)

        self._map_chunks(fill_chunk)
        return means, variances, weights

    def _map_chunks(self, function: Callable[[slice], None]) -> None:
        chunk_size = np.clip(COVARIANCES_PER_CHUNK // max(len(self.label_features), 1), *CHUNK_SIZE_RANGE)
        map_chunks(function, len(self.pool_features), int(chunk_size))

    def _compute_prior_covariance(
        self, first: PoolFeatures, second: PoolFeatures, dtype: torch.dtype = torch.double
    ) -> torch.Tensor:
        """Return the sum of `_compute_kernel` and the linear terms' kernel, of shape (first, second)."""
        covariance = self._compute_kernel(first, second, dtype)
        if first.linear_terms is None:
            return covariance
        return covariance + torch.from_numpy(compute_linear_kernel(first.linear_terms, second.linear_terms))

    def _stack_prior_means(self, features: PoolFeatures) -> torch.Tensor:
        """Return the (rows, 2) prior means in eV, with the networks and without them."""
        base_means, network_terms = self._split_prior_means(features)
        return torch.stack([base_means + self.prior.network_weight * network_terms, base_means], dim=1)

    # A subclass with another prior overrides the next five methods.

    def _split_prior_means(self, features: PoolFeatures) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the prior mean without the networks, and what they add at a weight of 1, in eV."""
        return torch.zeros(len(features)), features.mean_energy

    def _compute_kernel(self, first: PoolFeatures, second: PoolFeatures, dtype: torch.dtype) -> torch.Tensor:
        """Return the sum of the Matérn and ensemble kernels in eV², of shape (first, second)."""
        covariance = self.kernel.forward(first.kernel_inputs.to(dtype), second.kernel_inputs.to(dtype))
        return covariance.addmm_(
            first.ensemble_deviation.to(dtype),
            second.ensemble_deviation.to(dtype).T,
            beta=self.prior.signal_variance,
        )

    def _compute_kernel_variances(self, features: PoolFeatures) -> torch.Tensor:
        """Return the diagonal of `_compute_kernel` for `features`."""
        return self.prior.signal_variance + features.ensemble_deviation.square().sum(1)

    def _sample_kernel(self, sample_count: int) -> Callable[[PoolFeatures], torch.Tensor]:
        """Return a function from features to their (rows, sample_count) samples of `_compute_kernel`."""
        fourier_features = gen_kernel_features(
            create_matern_kernel(self.prior.smoothness),
            self.pool_features.kernel_inputs.shape[1],
            FOURIER_FEATURE_COUNT,
        )
        fourier_weights = self.prior.signal_variance**0.5 * torch.randn(FOURIER_FEATURE_COUNT, sample_count)
        member_weights = torch.randn(self.pool_features.member_energies.shape[1], sample_count)
        return lambda features: (
            fourier_features(features.kernel_inputs) @ fourier_weights
            + features.ensemble_deviation @ member_weights
        )

    def _compute_noise_variances(self, features: PoolFeatures) -> torch.Tensor:
        """Return the variance in eV² of each row's independent term."""
        return torch.full((len(features),), self.prior.noise_variance, dtype=torch.double)

    def _factorize_covariance(self, covariance: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each label's noise variance, and the Cholesky factor of `covariance` plus that noise."""
        prior = self.prior
        targets = self.energies - self.energies.mean()
        prior_variances = self._compute_noise_variances(self.label_features)
        noise_variances = prior_variances

        def factorize(noise_variances: torch.Tensor) -> torch.Tensor:
            return torch.linalg.cholesky(covariance.diagonal_scatter(covariance.diag() + noise_variances))

        if prior.noise_degrees_of_freedom:
            prior_means = self._stack_prior_means(self.label_features)[:, 0]
            targets -= prior_means - prior_means.mean()
            for _ in range(int(np.clip(EM_LABEL_BUDGET // max(len(targets), 1), *EM_STEP_RANGE))):
                precision = torch.cholesky_inverse(factorize(noise_variances))
                noise_variances = update_student_t_variances(
                    precision, targets, noise_variances, prior_variances, prior.noise_degrees_of_freedom
                )
        elif prior.signal_variance:
            noise_variances += compute_outlier_variances(factorize(noise_variances), targets, torch.zeros(()))
        return noise_variances, factorize(noise_variances)

    def _whiten(self, cross_covariance: torch.Tensor) -> torch.Tensor:
        factor = self._whitening_factor
        return torch.linalg.solve_triangular(factor.T, cross_covariance.to(factor), upper=True, left=False)


class FixedMarginalPosterior(Posterior):
    """The posterior of a model that predicts its own energies and sigmas.

    The process supplies only the correlations, which keep a batch diverse. The features come from
    `build_fixed_marginal_features`.
    """

    def __init__(self, prior: Prior, pool_features: PoolFeatures, *labels: Any) -> None:
        super().__init__(prior, pool_features, *labels)
        is_estimated = self._estimate_of_row >= 0
        self.mean = self.mean.where(is_estimated, pool_features.member_energies[:, 0])
        self.alternative_mean = self.alternative_mean.where(
            is_estimated, pool_features.member_energies[:, -1]
        )
        self.sigma = self.sigma.where(is_estimated, pool_features.log_scales.double().exp())


def build_fixed_marginal_features(
    kernel_inputs: torch.Tensor, energies: np.ndarray, sigmas: np.ndarray
) -> PoolFeatures:
    """Return the features for a `FixedMarginalPosterior`.

    Args:
        kernel_inputs: (candidates, features), in lengthscale units.
        energies: (candidates, 1 or 2), in eV: the mean, and optionally an alternative mean.
        sigmas: (candidates,), in eV.
    """
    return PoolFeatures(
        kernel_inputs=kernel_inputs.float(),
        member_energies=torch.tensor(energies).float(),
        log_scales=torch.tensor(sigmas).log().float(),
        fingerprints=kernel_inputs[:, :0],
    )


def _merge_repeated_labels(
    label_features: PoolFeatures, energies: np.ndarray, sigmas: np.ndarray
) -> tuple[np.ndarray, torch.Tensor, float]:
    """Return each distinct geometry's last label index and median energy, and the sigma of a repeat in eV.

    Of a geometry's labels, only those with the smallest of `sigmas` count.
    """
    geometry_ids = assign_geometry_ids(label_features.fingerprints)
    labels = pd.DataFrame({"energy": energies, "row": range(len(energies)), "geometry": geometry_ids})
    by_geometry = labels[sigmas == pd.Series(sigmas).groupby(geometry_ids).transform("min")].groupby(
        "geometry"
    )
    repeat_errors = np.r_[by_geometry["energy"].diff().dropna().abs(), [PRIOR_REPEAT_ERROR_EV] * 5]
    repeat_sigma = max(np.quantile(repeat_errors, 0.9) / Z90, MIN_REPEAT_SIGMA_EV)
    distinct = by_geometry.agg({"energy": "median", "row": "max"}).sort_values("row")
    return distinct["row"].to_numpy(int, copy=True), torch.tensor(distinct["energy"].to_numpy()), repeat_sigma


def _select_label_subset(label_count: int) -> np.ndarray:
    older_count = max(label_count - RECENT_LABEL_COUNT, 0)
    older_rows = np.linspace(0, older_count - 1, min(older_count, MAX_OLDER_LABEL_COUNT)).round().astype(int)
    return np.r_[older_rows, older_count:label_count]
