"""A full fit outside a campaign, with sigma calibrated on held-out labels."""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize

from catsieve.core.errors import InputError
from catsieve.surrogates.config import DEFAULT_ENSEMBLE_SIZE, Z90, SurrogateConfig
from catsieve.surrogates.descriptors import compute_fingerprints
from catsieve.surrogates.network_surrogate import NetworkSurrogate, create_architecture
from catsieve.surrogates.pool_features import assign_geometry_ids
from catsieve.surrogates.registry import get_surrogate_class, resolve_config
from catsieve.surrogates.smiles_table import CandidateSet
from catsieve.surrogates.surrogate import FitRequest, Labels, Surrogate

HOLDOUT_FRACTION = 0.2  # of the distinct geometries
MIN_HOLDOUT_COUNT = 10
MAX_HOLDOUT_COUNT = 600
FINAL_EPOCH_FRACTION = 0.4  # of the epochs, trained on all labels after the calibration
POTENTIAL_MEMBER_COUNT = 2
POTENTIAL_EPOCH_COUNT = 30


def train_surrogate(
    config: SurrogateConfig,
    candidates: CandidateSet,
    energies: np.ndarray,
    seed: int = 0,
    pool: CandidateSet | None = None,
) -> Surrogate:
    """Fit the model of `config`. Networks train for longer than in a campaign.

    Args:
        config: The model and its settings.
        candidates: The labeled candidates.
        energies: One adsorption energy in eV for each candidate.
        seed: The random seed.
        pool: All candidates, unlabeled ones included. `gp-potential` learns from their pre-relaxations.

    Raises:
        InputError: If there are fewer than two labels, or the model cannot read `candidates`.
    """
    if len(energies) < 2:
        raise InputError(f"a model needs at least two labels, and there are {len(energies)}; add more")
    config = resolve_config(config, candidates)
    surrogate_class = get_surrogate_class(config)
    labels = Labels.from_converged(
        surrogate_class.build_inputs(config, candidates), np.asarray(energies, float)
    )
    if config.model == "gp-potential":
        candidates = candidates if pool is None else pool
        settings = {
            "members": config.members or POTENTIAL_MEMBER_COUNT,
            "epochs": config.epochs or POTENTIAL_EPOCH_COUNT,
        }
        model = surrogate_class.fit(FitRequest(config.model_copy(update=settings), labels, candidates, seed))
        return replace(model, config=config)
    request = FitRequest(config, labels, candidates, seed)
    if surrogate_class is NetworkSurrogate:
        return _train_network_surrogate(request)
    return surrogate_class.fit(request)


def _train_network_surrogate(request: FitRequest) -> NetworkSurrogate:
    config = request.config
    labels = request.labels
    architecture = create_architecture(config)
    member_count = config.members or _get_default_member_count(config, len(labels.energies))
    epochs = config.epochs or architecture.get_epoch_count(labels.inputs)

    geometry_ids = assign_geometry_ids(compute_fingerprints(labels.inputs))
    _, first_rows = np.unique(geometry_ids, return_index=True)
    holdout_count = min(int(HOLDOUT_FRACTION * len(first_rows)), MAX_HOLDOUT_COUNT)
    if holdout_count < MIN_HOLDOUT_COUNT:
        return NetworkSurrogate.fit_ensemble(request, member_count, epochs)

    holdout_ids = np.random.default_rng(request.seed).permutation(len(first_rows))[:holdout_count]
    holdout_labels = labels.take(first_rows[holdout_ids])
    training_labels = labels.take(np.flatnonzero(~np.isin(geometry_ids, holdout_ids)))
    final_epochs = FINAL_EPOCH_FRACTION * epochs if architecture.supports_warm_start else 0
    model = NetworkSurrogate.fit_ensemble(
        replace(request, labels=training_labels), member_count, epochs - final_epochs
    )

    posterior = model.compute_posterior(model.compute_features(holdout_labels.inputs))
    errors = np.abs(posterior.mean.numpy() - holdout_labels.energies) + 1e-3
    initial_exponents = np.array(model.prior.sigma_exponents, float)
    exponents = _fit_sigma_exponents(posterior.compute_error_indicators(), errors, initial_exponents)
    if final_epochs:
        final_request = replace(request, seed=request.seed + 1, previous_model=model)
        model = NetworkSurrogate.fit_ensemble(final_request, member_count, final_epochs)
    prior = replace(model.prior, sigma_exponents=tuple(exponents.tolist()))
    return replace(model, labels=labels, prior=prior)


def _get_default_member_count(config: SurrogateConfig, label_count: int) -> int:
    if not config.has_gp_head:
        return DEFAULT_ENSEMBLE_SIZE
    if config.model == "lcg-mpnn":
        return 1
    # With many labels, the time is better spent on training two networks for longer.
    return 4 if label_count < 2000 else 2


def _fit_sigma_exponents(
    error_indicators: torch.Tensor, errors: np.ndarray, initial_exponents: np.ndarray
) -> np.ndarray:
    """Fit the exponents by a Laplace likelihood, then the constant for 90% coverage of absolute `errors`."""
    indicators = error_indicators.double().numpy()

    def compute_loss(exponents: np.ndarray) -> float:
        log_sigmas = indicators @ exponents
        negative_log_likelihood = (log_sigmas + errors * np.exp(-log_sigmas)).sum()
        penalty = 4 * ((exponents - initial_exponents)[1:] ** 2).sum()
        return float(negative_log_likelihood + penalty)

    # A larger error indicator must never reduce sigma.
    bounds = [(None, None)] + [(0, 2)] * (len(initial_exponents) - 1)
    exponents = minimize(compute_loss, initial_exponents, bounds=bounds).x
    exponents[0] += np.log(np.quantile(errors * np.exp(-indicators @ exponents), 0.9) / Z90)
    return exponents
