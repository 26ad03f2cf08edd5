"""`gp-potential`: a Gaussian process for the DFT energy less a potential's pre-relaxed energy.

It has a kernel on the start geometry, one on the relaxed site, and linear terms. The first can model the
energy, so a potential that the labels contradict loses its slope and its kernel's amplitude.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from catsieve.core.errors import InputError
from catsieve.structures.pool import Pool
from catsieve.surrogates.additive_gp import (
    CALIBRATION_QUANTILE,
    FAMILY_PRIOR_STDS,
    NOISE_DEGREES_OF_FREEDOM,
    PRIOR_STANDARDIZED_ERRORS,
    compute_finite_difference_saliency,
    compute_group_terms,
    select_tuning_rows,
)
from catsieve.surrogates.config import Z90, SurrogateConfig
from catsieve.surrogates.descriptors import compute_fingerprints
from catsieve.surrogates.gp_head import MIN_NOISE_VARIANCE, update_student_t_variances
from catsieve.surrogates.linear_terms import (
    TermFamilies,
    combine_families,
    compute_linear_kernel,
    compute_pair_terms,
    hash_integer_terms,
)
from catsieve.surrogates.pool_features import PoolFeatures, assign_geometry_ids
from catsieve.surrogates.posterior import Prior
from catsieve.surrogates.potential_encoder import EncodedRows, PotentialEncoder, count_relaxed_rows
from catsieve.surrogates.potential_inputs import RelaxationSummary, build_potential_inputs
from catsieve.surrogates.potential_network import (
    MIN_FINE_TUNING_LABEL_COUNT,
    MIN_PRETRAINING_ROW_COUNT,
    PotentialNetworks,
    pretrain_network,
)
from catsieve.surrogates.potential_posterior import PRIOR_SLOPE, PotentialPosterior, compute_block_kernel
from catsieve.surrogates.site_clusters import ModelInputs, build_site_clusters
from catsieve.surrogates.smiles.groups import count_groups
from catsieve.surrogates.smiles.inputs import build_smiles_inputs, decode_strings
from catsieve.surrogates.smiles_table import CandidateSet, require_geometries
from catsieve.surrogates.surrogate import FitRequest, Labels, Surrogate, Tensors
from catsieve.surrogates.trend import (
    Alignment,
    build_cheap_energy_inputs,
    compute_trend_terms,
    fit_alignment,
)


class LogNormal(NamedTuple):
    """The prior of a positive hyperparameter, or of a vector of them."""

    median: float | tuple[float, ...]
    log_std: float


# The model file stores the fitted values by these keys. Amplitudes and standard deviations are in eV.
HYPERPRIORS = {
    "shared factor": LogNormal(1, 0.5),  # on the amplitudes; small if the potential is close to the DFT
    "amplitudes": LogNormal((0.25, 0.25, 0.15), 0.6),  # of the start's kernel, the relaxed site's, and noise
    "noise factors": LogNormal((1.3, 1.2, 1.3, 1.5, 1.4), 0.25),  # for each unit of an error indicator
    "inverse lengthscales": LogNormal((1, 1), 0.5),
    "relevances": LogNormal(1, 0.7),  # of each start descriptor
    "slope": LogNormal(0.25, 0.7),
    "local slope": LogNormal(0.15, 0.7),
    "feature changes": LogNormal(0.3, 0.6),
    "composition": LogNormal(0.2, 1.5),  # wide, since a replay's references may differ from the potential's
    "surface": LogNormal(0.1, 0.6),
    "additive": LogNormal(0.3, 0.8),  # a factor on the priors of `gp-hybrid`
    "outlier": LogNormal(2.5, 0.1),
}
SELF_SUFFICIENT_LABEL_COUNT = 1000  # with this many, a network is half independent of its pretraining
TUNING_STEP_COUNT = 14
TUNING_LEARNING_RATE = 0.35


@dataclass(frozen=True, eq=False, kw_only=True)
class PotentialGP(Surrogate):
    """The surrogate of a pool with pre-relaxations. `head` has the values of HYPERPRIORS."""

    refit_growth_factor = 1.5
    posterior_class = PotentialPosterior

    encoder: PotentialEncoder
    networks: PotentialNetworks | None  # None while pre-relaxations or labels are too few

    @staticmethod
    def build_inputs(config: SurrogateConfig, candidates: CandidateSet) -> ModelInputs:
        pool = require_geometries(candidates, config.model)
        surface_hashes = pd.util.hash_array(pool.table["surface"].to_numpy(object)) >> 2
        return (
            build_site_clusters(pool)
            | build_potential_inputs(pool)
            | build_cheap_energy_inputs(pool)
            | (build_smiles_inputs(pool) if "smiles" in pool.metadata else {})
            | {"surface": torch.tensor(surface_hashes.astype(np.int64))[:, None]}
        )

    @classmethod
    def fit(cls, request: FitRequest) -> Self:
        """Fit the encoder on the candidates, and the hyperparameters on the labels, of which none is needed.

        Raises:
            InputError: If no candidate has a pre-relaxation, and there is no previous model.
        """
        pool = require_geometries(request.candidates, request.config.model)
        previous = request.previous_model if isinstance(request.previous_model, PotentialGP) else None
        if previous and not previous.encoder.is_stale(pool, cls.refit_growth_factor):
            encoder = previous.encoder
            potential_record = previous.potential_record
        elif pool.prerelaxations:
            encoder = PotentialEncoder.fit(pool)
            potential_record = pool.potential_record
        else:
            raise InputError(
                "gp-potential needs a potential; set potential.model or --potential, or use another model"
            )
        alignment = fit_alignment(pool)
        example = encoder.encode(cls.build_inputs(request.config, pool.take([0])))
        labels = request.labels
        tuning = _get_prior_tuning(example)
        if len(labels.energies):
            _, rows = np.unique(assign_geometry_ids(compute_fingerprints(labels.inputs)), return_index=True)
            tuning_labels = labels.take(np.sort(rows)[select_tuning_rows(len(rows), request.seed)])
            tuning = _fit_hyperparameters(encoder, alignment, tuning_labels)
        head = tuning.head

        networks = None
        network_weight = 0.0
        if previous and previous.networks and previous.encoder is encoder:
            networks = PotentialNetworks.fit(request, encoder, previous.networks.pretrained)
            network_weight = previous._estimate_network_weight(request)
        elif (
            len(labels.energies) >= MIN_FINE_TUNING_LABEL_COUNT
            and count_relaxed_rows(pool) >= MIN_PRETRAINING_ROW_COUNT
        ):
            networks = PotentialNetworks.fit(request, encoder, pretrain_network(request, pool, encoder))
            pretraining_error = networks.measure_pretraining_error(labels.inputs, encoder)
            network_weight = _compute_initial_network_weight(tuning, pretraining_error, len(labels.energies))

        blocks, _ = _apply_hyperparameters(example, head)
        prior = Prior(
            network_weight=network_weight,
            signal_variance=0,
            noise_variance=MIN_NOISE_VARIANCE,
            smoothness=0.5,
            sigma_exponents=(math.log(tuning.sigma_factor), 1, 0, 0),
            noise_degrees_of_freedom=NOISE_DEGREES_OF_FREEDOM,
            block_sizes=[block.shape[1] for block in blocks],
            slope_std=head["slope"].item(),
        )
        return cls(
            config=request.config,
            prior=prior,
            labels=labels,
            training_label_count=len(labels.energies),
            head=head,
            alignment=alignment,
            potential_record=potential_record,
            encoder=encoder,
            networks=networks,
        )

    def is_stale(self, pool: Pool) -> bool:
        return super().is_stale(pool) or self.encoder.is_stale(pool, self.refit_growth_factor)

    def compute_features(self, inputs: ModelInputs) -> PoolFeatures:
        rows = self.encoder.encode(inputs)
        blocks, amplitudes = _apply_hyperparameters(rows, self.head)
        families = _compute_term_families(inputs, rows, self.alignment)
        summary = RelaxationSummary(*inputs["prerelaxation"].T)
        prior_mean = _compute_prior_mean(rows)
        network_energies = (
            rows.baseline + self.networks.predict_deviations(inputs) if self.networks else prior_mean
        )
        return PoolFeatures(
            kernel_inputs=torch.cat(blocks, dim=1),
            member_energies=torch.stack([prior_mean, network_energies], dim=1),
            log_scales=torch.zeros(len(amplitudes)),
            fingerprints=compute_fingerprints(inputs),
            linear_terms=combine_families(families, {name: self.head[name].item() for name in families}),
            amplitudes=amplitudes,
            potential_energies=summary.energy.where(summary.potential_id > 0, torch.inf),
        )

    def compute_saliency(self, pool: Pool, row: int) -> np.ndarray:
        """Return the saliency by finite differences. The pre-relaxation is imputed from the start."""
        return compute_finite_difference_saliency(self, replace(pool, prerelaxations={}), row)

    def get_state(self) -> tuple[dict[str, Tensors], dict[str, Any]]:
        return {"encoder": self.encoder.parameters} | (
            self.networks.to_sections() if self.networks else {}
        ), {}

    @classmethod
    def from_state(cls, sections: dict[str, Tensors], header: dict[str, Any], **base_fields: Any) -> Self:
        networks = (
            PotentialNetworks.from_sections(sections, base_fields["config"])
            if "networks" in sections
            else None
        )
        return cls(encoder=PotentialEncoder(sections["encoder"]), networks=networks, **base_fields)

    def _estimate_network_weight(self, request: FitRequest) -> float:
        """Return the weight that the networks have earned on the new labels of `request`."""
        if not request.new_label_count:
            return self.prior.network_weight
        inputs, energies, sigmas = request.labels
        features = self.compute_features(inputs)
        posterior = PotentialPosterior(self.prior, features[:1], features, energies, sigmas)
        return posterior.estimate_network_weight(request.new_label_count)


class _Tuning(NamedTuple):
    head: Tensors  # the values of HYPERPRIORS, and the "fitted slope"
    sigma_factor: float  # scales the process's sigma so that the 90% interval covers 90% of new labels
    error: float  # eV, the mean absolute leave-one-out error


def _get_prior_tuning(rows: EncodedRows) -> _Tuning:
    head = _compute_hyperparameters(_create_z_scores(rows)) | {"fitted slope": torch.tensor([PRIOR_SLOPE])}
    return _Tuning(head, sigma_factor=1, error=math.nan)


def _compute_initial_network_weight(tuning: _Tuning, pretraining_error: float, label_count: int) -> float:
    """Return the weight of networks that no new label has tested. `pretraining_error` is in eV.

    They help only where the process has larger errors than their imitation of the potential. Their
    pretraining is worth only the potential's own weight, until many labels have replaced it.
    """
    error_share = tuning.error**2 / (tuning.error**2 + pretraining_error**2 + 1e-9)
    potential_weight = float(tuning.head["fitted slope"].clamp(0, 1))
    independence = label_count / (label_count + SELF_SUFFICIENT_LABEL_COUNT)
    return error_share * (potential_weight + (1 - potential_weight) * independence)


def _compute_prior_mean(rows: EncodedRows) -> torch.Tensor:
    return rows.baseline + PRIOR_SLOPE * rows.deviation


def _compute_term_families(inputs: ModelInputs, rows: EncodedRows, alignment: Alignment) -> TermFamilies:
    """Return the sparse linear terms, by their keys in HYPERPRIORS."""
    row_count = len(rows.deviation)
    row_indices = np.arange(row_count)
    families = compute_trend_terms(inputs, alignment)
    composition = families.pop("composition")
    if "smiles" in inputs:  # an imported label may have none
        all_smiles = decode_strings(inputs["smiles"])
        families |= compute_group_terms(
            [count_groups(smiles).counts if smiles else {} for smiles in all_smiles]
        )
        del families["elements"]  # the same as the composition
    outlier_rows = (rows.is_too_high | rows.is_too_low).nonzero()[:, 0].numpy()
    outlier_keys = rows.is_too_low.long().numpy()[outlier_rows]
    return {
        "composition": composition,
        "surface": hash_integer_terms(
            "surface", row_count, row_indices, inputs["surface"][:, 0].numpy(), np.ones(row_count)
        ),
        "additive": combine_families(families | compute_pair_terms(inputs), FAMILY_PRIOR_STDS),
        "outlier": hash_integer_terms(
            "outlier", row_count, outlier_rows, outlier_keys, np.ones(len(outlier_rows))
        ),
    }


def _create_z_scores(rows: EncodedRows) -> Tensors:
    """Return the prior means of the hyperparameters' standardized logarithms."""
    z_scores = {name: torch.zeros(np.size(prior.median)) for name, prior in HYPERPRIORS.items()}
    return z_scores | {"relevances": torch.zeros(rows.start.shape[1])}


def _compute_hyperparameters(z_scores: Tensors) -> Tensors:
    return {
        name: torch.tensor(prior.median) * (prior.log_std * z_scores[name]).exp()
        for name, prior in HYPERPRIORS.items()
    }


def _apply_hyperparameters(rows: EncodedRows, head: Tensors) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """Return the blocks of kernel inputs and the (candidates, 3) amplitudes, for `PotentialPosterior`."""
    start_scale, site_scale = head["inverse lengthscales"]
    change_terms = head["shared factor"] * head["feature changes"] * rows.changes
    local_terms = head["shared factor"] * head["local slope"] * rows.local_deviation[:, None]
    blocks = (
        rows.start * (start_scale * head["relevances"]),
        rows.site * site_scale,
        torch.cat([head["slope"] * rows.deviation[:, None], local_terms, change_terms], dim=1),
    )
    start_std, site_std, noise_std = head["shared factor"] * head["amplitudes"]
    noise_stds = noise_std * (rows.error_indicators @ head["noise factors"].log()).exp()
    # Similar starts share about half of an imputation's error.
    imputation_variances = (head["fitted slope"] * rows.imputation_std).square() / 2
    variances = [
        start_std**2 + imputation_variances,
        site_std.square().expand_as(noise_stds),
        noise_stds**2 + imputation_variances + MIN_NOISE_VARIANCE,
    ]
    return blocks, torch.stack(variances, dim=1).sqrt()


def _fit_hyperparameters(encoder: PotentialEncoder, alignment: Alignment, labels: Labels) -> _Tuning:
    """Maximize the marginal likelihood under HYPERPRIORS, with Student-t noise."""
    rows = encoder.encode(labels.inputs)
    families = _compute_term_families(labels.inputs, rows, alignment)
    gram_matrices = torch.tensor(
        np.stack([compute_linear_kernel(terms, terms) for terms in families.values()])
    )
    targets = torch.tensor(labels.energies) - _compute_prior_mean(rows)
    targets -= targets.mean()
    # The constant is the prior of the mean that was just removed. Without it, few labels seem too alike.
    fixed_covariance = torch.tensor(labels.sigmas).square().diag() + 1

    z_scores = {name: z_score.requires_grad_() for name, z_score in _create_z_scores(rows).items()}
    optimizer = torch.optim.Adam(z_scores.values(), TUNING_LEARNING_RATE, betas=(0.7, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 2 - 2 * step / TUNING_STEP_COUNT)
    )
    noise_inflation = torch.ones_like(targets)
    slope = torch.tensor([PRIOR_SLOPE])
    for _ in range(TUNING_STEP_COUNT):
        head = _compute_hyperparameters(z_scores) | {"fitted slope": slope}
        blocks, amplitudes = _apply_hyperparameters(rows, head)
        family_variances = torch.cat([head[name] for name in families]).double().square()
        noise_variances = amplitudes[:, -1].double().square()
        label_variances = noise_variances * noise_inflation
        covariance = (
            torch.tensordot(family_variances, gram_matrices, 1)
            + compute_block_kernel(blocks, blocks, amplitudes, amplitudes)
            + fixed_covariance
            + label_variances.diag()
        )
        with torch.no_grad():
            precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
            weights = precision @ targets
            slope = PRIOR_SLOPE + head["slope"].square() * (rows.deviation @ weights.float())
            leave_one_out_variances = 1 / precision.diag() - label_variances + noise_variances
            leave_one_out_errors = (weights / precision.diag()).abs()
            updated_variances = update_student_t_variances(
                precision, targets, label_variances, noise_variances, NOISE_DEGREES_OF_FREEDOM
            )
            noise_inflation = updated_variances / noise_variances

        # The gradient by the covariance has a closed form, which avoids differentiating the factorization.
        covariance_gradient = precision - weights.outer(weights)
        optimizer.zero_grad()
        ((covariance_gradient * covariance).sum() + torch.cat([*z_scores.values()]).square().sum()).backward()
        optimizer.step()
        schedule.step()

    standardized_errors = leave_one_out_errors / leave_one_out_variances.sqrt()
    errors = np.r_[standardized_errors.numpy(), PRIOR_STANDARDIZED_ERRORS]
    # Small errors on labeled rows must not narrow the sigma of an outlier or of an imputed row.
    sigma_factor = max(np.quantile(errors, CALIBRATION_QUANTILE) / Z90, 1)
    head = {name: value.detach() for name, value in head.items()}
    return _Tuning(head, sigma_factor, float(leave_one_out_errors.mean()))
