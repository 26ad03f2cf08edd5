"""`gp-smiles` and `gp-hybrid`: a Gaussian process without a network.

Its kernel is linear in many small effects, plus a Matérn kernel on a few totals of the SMILES and, if there
is a geometry, on the site descriptors.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from catsieve.structures.pool import Pool
from catsieve.surrogates.config import Z90, SurrogateConfig
from catsieve.surrogates.descriptors import compute_descriptors, compute_fingerprints
from catsieve.surrogates.gp_head import (
    MIN_NOISE_VARIANCE,
    SMOOTHNESS,
    compute_descriptor_scale,
    create_matern_kernel,
    update_student_t_variances,
)
from catsieve.surrogates.linear_terms import (
    PAIR_PRIOR_STDS,
    TermFamilies,
    combine_families,
    compute_linear_kernel,
    compute_pair_terms,
    hash_named_terms,
)
from catsieve.surrogates.pool_features import PoolFeatures
from catsieve.surrogates.posterior import Prior
from catsieve.surrogates.site_clusters import (
    ModelInputs,
    build_site_clusters,
    count_input_rows,
    select_inputs,
)
from catsieve.surrogates.smiles.groups import GROUP_PRIOR_STDS, count_groups
from catsieve.surrogates.smiles.inputs import build_smiles_inputs, decode_strings
from catsieve.surrogates.smiles_table import CandidateSet, SmilesTable, require_geometries
from catsieve.surrogates.surrogate import FitRequest, Surrogate, Tensors, compute_atom_fractions
from catsieve.surrogates.trend import (
    TREND_PRIOR_STDS,
    Alignment,
    align_cheap_energies,
    build_cheap_energy_inputs,
    compute_trend_terms,
    fit_alignment,
)

FAMILY_PRIOR_STDS = GROUP_PRIOR_STDS | PAIR_PRIOR_STDS | TREND_PRIOR_STDS
SUMMARY_LENGTHSCALE = 4.5  # of the Matérn kernel on the totals, in atoms or valences
NOISE_DEGREES_OF_FREEDOM = 3.0  # of the Student-t noise
PRIOR_SIGNAL_STD_EV = 0.3
PRIOR_NOISE_STD_EV = 0.15
PRIOR_CHEAP_ENERGY_SLOPE = 0.5

MAX_TUNING_LABELS = 500
TUNING_STEP_COUNT = 30
TUNING_LEARNING_RATE = 0.25
# Standard deviations of the hyperparameters' log-normal priors. Wider ones did worse on validation data.
INDIVIDUAL_LOG_STD = 0.2  # of one family's standard deviation, or one feature's relevance
SHARED_LOG_STD = 0.4  # of a factor on all families, or on all relevances
AMPLITUDE_LOG_STD = 0.5  # of the signal or noise standard deviation
# Above 0.9, because leave-one-out labels helped to fit the hyperparameters, so new labels have larger errors.
CALIBRATION_QUANTILE = 0.92
PRIOR_STANDARDIZED_ERRORS = np.full(3, Z90)  # pseudo-observations that stabilize a calibration on few labels

FINITE_DIFFERENCE_STEP_ANGSTROM = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class AdditiveGP(Surrogate):
    """A group-additive Gaussian process. `family_stds` has each term family's fitted standard deviation."""

    refit_growth_factor = 1.3

    family_stds: dict[str, float]

    @staticmethod
    def build_inputs(config: SurrogateConfig, candidates: CandidateSet) -> ModelInputs:
        if config.model == "gp-smiles":
            return build_smiles_inputs(candidates)
        pool = require_geometries(candidates, config.model)
        return build_site_clusters(pool) | build_smiles_inputs(pool) | build_cheap_energy_inputs(pool)

    @classmethod
    def fit(cls, request: FitRequest) -> Self:
        labels = request.labels
        alignment = {}
        if "positions" in labels.inputs:
            alignment = fit_alignment(require_geometries(request.candidates, request.config.model))
        inputs, energies, _ = labels.take(select_tuning_rows(len(labels.energies), request.seed))
        families, summary, descriptors, prior_mean = _compute_raw_features(inputs, alignment)

        features = torch.cat([summary, descriptors], dim=1)
        center = features.mean(dim=0)
        descriptor_scale = compute_descriptor_scale(descriptors) if descriptors.numel() else torch.ones(0)
        scale = torch.cat([torch.ones(summary.shape[1]), descriptor_scale])
        residuals = energies - prior_mean
        hyperparameters = _fit_hyperparameters(
            torch.tensor(np.stack([compute_linear_kernel(terms, terms) for terms in families.values()])),
            torch.tensor([FAMILY_PRIOR_STDS[name] for name in families]).double(),
            ((features - center) * scale).double(),
            torch.tensor(residuals - np.mean(residuals)),
        )
        prior = Prior(
            network_weight=1,
            signal_variance=hyperparameters.signal_variance,
            noise_variance=hyperparameters.noise_variance,
            smoothness=SMOOTHNESS,
            sigma_exponents=(math.log(hyperparameters.sigma_factor), 1, 0, 0),
            noise_degrees_of_freedom=NOISE_DEGREES_OF_FREEDOM,
        )
        return cls(
            config=request.config,
            prior=prior,
            labels=labels,
            training_label_count=len(labels.energies),
            head={"centre": center, "scale": scale * hyperparameters.relevance.float()},
            alignment=alignment,
            family_stds=dict(zip(families, hyperparameters.family_stds.tolist(), strict=True)),
        )

    def compute_features(self, inputs: ModelInputs) -> PoolFeatures:
        families, summary, descriptors, prior_mean = _compute_raw_features(inputs, self.alignment)
        features = torch.cat([summary, descriptors], dim=1)
        # One SMILES has many geometries, so candidates without positions are never duplicates.
        fingerprints = compute_fingerprints(inputs) if "positions" in inputs else features[:, :0]
        return PoolFeatures(
            kernel_inputs=(features - self.head["centre"]) * self.head["scale"],
            member_energies=torch.tensor(prior_mean).float()[:, None],
            log_scales=torch.zeros(len(prior_mean)),
            fingerprints=fingerprints,
            linear_terms=combine_families(families, self.family_stds),
        )

    def predict(self, candidates: CandidateSet) -> tuple[np.ndarray, np.ndarray]:
        """Predict, after a refit without geometries or cheap energies if `candidates` lack them."""
        if isinstance(candidates, SmilesTable) and "positions" in self.labels.inputs:
            smiles_labels = self.labels._replace(inputs={"smiles": self.labels.inputs["smiles"]})
            request = FitRequest(SurrogateConfig(model="gp-smiles"), smiles_labels, candidates)
        elif self.alignment and "cheap_energy" not in candidates.metadata:
            request = FitRequest(self.config, self.labels, candidates)
        else:
            return super().predict(candidates)
        return self.fit(request).predict(candidates)

    def compute_saliency(self, pool: Pool, row: int) -> np.ndarray:
        """Return the saliency by finite differences, at a fixed SMILES and cheap energy."""
        if "positions" not in self.labels.inputs:
            return super().compute_saliency(pool, row)
        return compute_finite_difference_saliency(self, pool, row)

    def get_state(self) -> tuple[dict[str, Tensors], dict[str, Any]]:
        return {}, {"spreads": self.family_stds}

    @classmethod
    def from_state(cls, sections: dict[str, Tensors], header: dict[str, Any], **base_fields: Any) -> Self:
        return cls(family_stds=header["spreads"], **base_fields)


class _RawFeatures(NamedTuple):
    families: TermFamilies
    summary: torch.Tensor  # (candidates, totals); no columns without SMILES
    descriptors: torch.Tensor  # (candidates, descriptors); no columns without geometries
    prior_mean: np.ndarray  # (candidates,), in eV


class _Hyperparameters(NamedTuple):
    family_stds: torch.Tensor  # (families,), in eV
    relevance: torch.Tensor  # (features,)
    signal_variance: float  # eV²
    noise_variance: float  # eV²
    sigma_factor: float  # scales the process's sigma so that the 90% interval covers 90% of new labels


def compute_finite_difference_saliency(model: Surrogate, pool: Pool, row: int) -> np.ndarray:
    """Return `Surrogate.compute_saliency` from displacements of the atoms in the start's cluster."""
    cluster = model.build_inputs(model.config, pool.take([row]))
    atom_count = cluster["numbers"].shape[1]
    # Row 0 is the cluster itself, and each later row displaces one coordinate.
    displaced = select_inputs(cluster, torch.zeros(3 * atom_count + 1, dtype=torch.long))
    unit_displacements = torch.eye(3 * atom_count).view(-1, atom_count, 3)
    displaced["positions"][1:] += FINITE_DIFFERENCE_STEP_ANGSTROM * unit_displacements
    features = model.compute_features(displaced)
    energies = model.compute_posterior(replace(features, fingerprints=features.fingerprints[:, :0])).mean
    saliency = (energies[1:] - energies[0]).view(atom_count, 3).norm(dim=1)
    return compute_atom_fractions(saliency, cluster["atom"][0], len(pool.build_atoms(row)))


def compute_group_terms(all_counts: Sequence[Mapping[str, Mapping[str, int]]]) -> TermFamilies:
    """Return the families of GROUP_PRIOR_STDS, given each candidate's `GroupCounts.counts`."""
    return {
        family: hash_named_terms(family, (counts.get(family, {}) for counts in all_counts))
        for family in GROUP_PRIOR_STDS
    }


def select_tuning_rows(label_count: int, seed: int) -> np.ndarray:
    """Return a random sample of the older labels, followed by the most recent ones.

    A campaign's own labels come last, and must not be outnumbered by those of imported runs.
    """
    half_count = MAX_TUNING_LABELS // 2
    older_count = max(label_count - half_count, 0)
    older_rows = np.random.default_rng(seed).permutation(older_count)[:half_count]
    return np.r_[older_rows, older_count:label_count]


def _compute_raw_features(inputs: ModelInputs, alignment: Alignment) -> _RawFeatures:
    """Return the features of whichever of SMILES, geometries and cheap energies `inputs` has."""
    row_count = count_input_rows(inputs)
    families = {}
    summary = torch.zeros(row_count, 0)
    descriptors = torch.zeros(row_count, 0)
    prior_mean = np.zeros(row_count)
    if "smiles" in inputs:
        all_groups = [count_groups(smiles) for smiles in decode_strings(inputs["smiles"])]
        families = compute_group_terms([groups.counts for groups in all_groups])
        summary = torch.tensor([groups.summary for groups in all_groups]) / SUMMARY_LENGTHSCALE
        prior_mean = np.array([groups.prior_energy for groups in all_groups])
    if "positions" in inputs:
        families |= compute_pair_terms(inputs) | compute_trend_terms(inputs, alignment)
        descriptors = compute_descriptors(inputs)
        cheap_energies = align_cheap_energies(inputs, alignment)
        blended_mean = (1 - PRIOR_CHEAP_ENERGY_SLOPE) * prior_mean + PRIOR_CHEAP_ENERGY_SLOPE * cheap_energies
        prior_mean = np.where(np.isnan(cheap_energies), prior_mean, blended_mean)
    return _RawFeatures(families, summary, descriptors, prior_mean)


def _fit_hyperparameters(
    gram_matrices: torch.Tensor, prior_stds: torch.Tensor, features: torch.Tensor, targets: torch.Tensor
) -> _Hyperparameters:
    """Maximize the marginal likelihood under log-normal priors. All tensors are double precision.

    Args:
        gram_matrices: (families, labels, labels), each family's linear kernel.
        prior_stds: (families,), in eV.
        features: (labels, features), the Matérn kernel's inputs.
        targets: (labels,), centered, in eV.
    """
    block_sizes = len(prior_stds), 1, features.shape[1], 1, 2
    block_log_stds = INDIVIDUAL_LOG_STD, SHARED_LOG_STD, INDIVIDUAL_LOG_STD, SHARED_LOG_STD, AMPLITUDE_LOG_STD
    log_stds = torch.tensor(block_log_stds).double().repeat_interleave(torch.tensor(block_sizes))
    z_scores = torch.zeros(len(log_stds), dtype=torch.double, requires_grad=True)
    kernel = create_matern_kernel(SMOOTHNESS).double()
    noise_inflation = torch.ones_like(targets)
    optimizer = torch.optim.Adam([z_scores], TUNING_LEARNING_RATE)
    for _ in range(TUNING_STEP_COUNT):
        factors = (z_scores * log_stds).exp().split(block_sizes)
        family_factors, shared_family_factor, feature_factors, shared_feature_factor, amplitudes = factors
        signal_factor, noise_factor = amplitudes
        family_stds = prior_stds * family_factors * shared_family_factor
        relevance = feature_factors * shared_feature_factor
        signal_variance = (PRIOR_SIGNAL_STD_EV * signal_factor) ** 2
        noise_variance = (PRIOR_NOISE_STD_EV * noise_factor) ** 2 + MIN_NOISE_VARIANCE

        kernel_inputs = features * relevance
        linear_covariance = torch.tensordot(family_stds**2, gram_matrices, 1)
        covariance = linear_covariance + signal_variance * kernel.forward(kernel_inputs, kernel_inputs)
        label_variances = noise_variance * noise_inflation
        covariance = covariance + label_variances.diag()
        with torch.no_grad():
            precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
            weights = precision @ targets
            leave_one_out_variances = 1 / precision.diag() - label_variances + noise_variance
            standardized_errors = (weights / precision.diag()).abs() / leave_one_out_variances.sqrt()
            updated_variances = update_student_t_variances(
                precision, targets, label_variances, noise_variance.item(), NOISE_DEGREES_OF_FREEDOM
            )
            noise_inflation = updated_variances / noise_variance

        # The gradient by the covariance has a closed form, which avoids differentiating the factorization.
        covariance_gradient = precision - weights.outer(weights)
        optimizer.zero_grad()
        ((covariance_gradient * covariance).sum() + z_scores.square().sum()).backward()
        optimizer.step()

    errors = np.r_[standardized_errors.numpy(), PRIOR_STANDARDIZED_ERRORS]
    return _Hyperparameters(
        family_stds=family_stds.detach(),
        relevance=relevance.detach(),
        signal_variance=signal_variance.item(),
        noise_variance=noise_variance.item(),
        sigma_factor=float(np.quantile(errors, CALIBRATION_QUANTILE) / Z90),
    )
