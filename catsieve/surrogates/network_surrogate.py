"""An ensemble of networks with a Gaussian-process head: `gp-mpnn`, `ensemble` and `lcg-mpnn`."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from catsieve.core.errors import InputError
from catsieve.structures.pool import Pool
from catsieve.surrogates.config import DEFAULT_ENSEMBLE_SIZE, SurrogateConfig
from catsieve.surrogates.descriptors import compute_descriptors, compute_fingerprints
from catsieve.surrogates.ensemble import Architecture, Ensemble, EnsembleOutput
from catsieve.surrogates.gp_head import (
    MAX_HEAD_TUNING_LABELS,
    SMOOTHNESS,
    compute_kernel_inputs,
    fit_head,
)
from catsieve.surrogates.linear_terms import combine_families
from catsieve.surrogates.mpnn import MpnnArchitecture
from catsieve.surrogates.pool_features import PoolFeatures, assign_geometry_ids
from catsieve.surrogates.posterior import Posterior, Prior
from catsieve.surrogates.site_clusters import ModelInputs, group_by_cluster_size, select_inputs
from catsieve.surrogates.smiles_table import CandidateSet, require_geometries
from catsieve.surrogates.surrogate import FitRequest, Surrogate, Tensors, compute_atom_fractions
from catsieve.surrogates.trend import (
    TREND_PRIOR_STDS,
    build_cheap_energy_inputs,
    compute_trend_terms,
    detrend_energies,
    fit_alignment,
)

# A campaign's refit is a warm start, so it trains on only about this many samples, within REFIT_EPOCH_RANGE.
REFIT_SAMPLE_COUNT = 2000
REFIT_EPOCH_RANGE = (20, 50)
INITIAL_NETWORK_WEIGHT = 0.1
MIN_ENERGY_STD_EV = 0.05  # equal labels must not imply zero variance across sites


@dataclass(frozen=True, eq=False, kw_only=True)
class NetworkSurrogate(Surrogate):
    """Networks that predict (energy - `energy_offset`) / `energy_scale`, and a process on their residuals."""

    refit_growth_factor = 1.7

    ensemble: Ensemble
    energy_offset: float  # eV
    energy_scale: float  # eV

    @staticmethod
    def build_inputs(config: SurrogateConfig, candidates: CandidateSet) -> ModelInputs:
        pool = require_geometries(candidates, config.model)
        return create_architecture(config).build_inputs(pool) | build_cheap_energy_inputs(pool)

    @classmethod
    def fit(cls, request: FitRequest) -> Self:
        config = request.config
        inputs, energies, _ = request.labels
        architecture = create_architecture(config)
        epochs = architecture.get_epoch_count(inputs)
        if architecture.supports_warm_start:
            epochs = min(epochs, float(np.clip(REFIT_SAMPLE_COUNT / len(energies), *REFIT_EPOCH_RANGE)))

        # A network that is trained briefly on a biased sample can mislead. So its weight is estimated from
        # the previous network's predictions of the new labels.
        previous = request.previous_model
        network_weight = previous.prior.network_weight if previous else INITIAL_NETWORK_WEIGHT
        if previous and request.new_label_count:
            features = previous.compute_features(inputs)
            posterior = Posterior(previous.prior, features[:1], features, energies)
            network_weight = posterior.estimate_network_weight(request.new_label_count)

        member_count = config.members or (1 if config.has_gp_head else DEFAULT_ENSEMBLE_SIZE)
        return cls.fit_ensemble(request, member_count, config.epochs or epochs, network_weight)

    @classmethod
    def fit_ensemble(
        cls, request: FitRequest, member_count: int, epochs: float, network_weight: float | None = None
    ) -> Self:
        """Train the networks, then fit the head. With cheap energies, both fit the trend's residuals.

        Args:
            request: Training continues from its `previous_model` if the architecture supports that.
            member_count: The number of networks, when training from scratch.
            epochs: The number of passes over the labels.
            network_weight: See `Prior`. By default it grows with the number of labels.
        """
        config = request.config
        inputs, energies, _ = request.labels
        alignment = fit_alignment(require_geometries(request.candidates, config.model))
        if alignment:
            energies = detrend_energies(inputs, energies, alignment)
        energy_offset = float(energies.mean())
        energy_scale = max(float(energies.std()), MIN_ENERGY_STD_EV)
        targets = torch.tensor((energies - energy_offset) / energy_scale)

        architecture = create_architecture(config)
        if isinstance(request.previous_model, NetworkSurrogate) and architecture.supports_warm_start:
            ensemble = copy.deepcopy(request.previous_model.ensemble)
        else:
            ensemble = Ensemble.create(architecture, inputs, member_count, request.seed)
            ensemble = ensemble.to(resolve_device(config))
        ensemble.fit(architecture, inputs, targets, epochs, request.seed, request.cancel_event)

        _, distinct_rows = np.unique(assign_geometry_ids(compute_fingerprints(inputs)), return_index=True)
        geometry_count = len(distinct_rows)
        if network_weight is None:
            # This curve follows the best weight on validation data.
            network_weight = (geometry_count + 500) / (geometry_count + 1200)
        # Even at a small weight, features that fit the labels pull the process toward the networks'
        # predictions. So they enter the kernel only once the networks have proved accurate.
        learned_weight = 0.5 * geometry_count / (geometry_count + 3000) * (network_weight > 0.5)

        shuffled_rows = np.random.default_rng(request.seed).permutation(distinct_rows)
        tuning_rows = torch.tensor(shuffled_rows[:MAX_HEAD_TUNING_LABELS])
        tuning_inputs = select_inputs(inputs, tuning_rows)
        head = fit_head(
            compute_descriptors(tuning_inputs),
            run_ensemble(ensemble, tuning_inputs).features,
            targets[tuning_rows],
            learned_weight,
        )
        prior = Prior(
            network_weight=network_weight if config.has_gp_head else 1,
            signal_variance=head.signal_variance * energy_scale**2 if config.has_gp_head else 0,
            noise_variance=head.noise_variance * energy_scale**2,
            smoothness=SMOOTHNESS,
        )
        return cls(
            config=config,
            prior=prior,
            labels=request.labels,
            training_label_count=len(energies),
            head=head.parameters,
            alignment=alignment,
            ensemble=ensemble,
            energy_offset=energy_offset,
            energy_scale=energy_scale,
        )

    def compute_features(self, inputs: ModelInputs) -> PoolFeatures:
        output = run_ensemble(self.ensemble, inputs)
        linear_terms = None
        if self.alignment:
            linear_terms = combine_families(compute_trend_terms(inputs, self.alignment), TREND_PRIOR_STDS)
        return PoolFeatures(
            kernel_inputs=compute_kernel_inputs(self.head, compute_descriptors(inputs), output.features),
            member_energies=self.energy_offset + self.energy_scale * output.energies,
            log_scales=output.log_scales.mean(dim=1),
            fingerprints=compute_fingerprints(inputs),
            linear_terms=linear_terms,
        )

    def compute_embeddings(self, candidates: CandidateSet) -> np.ndarray:
        """Return the (candidates, features) outputs of the networks' readouts."""
        return run_ensemble(self.ensemble, self.build_inputs(self.config, candidates)).features.numpy()

    def compute_saliency(self, pool: Pool, row: int) -> np.ndarray:
        inputs = self.build_inputs(self.config, pool.take([row]))
        atom_indices = inputs[create_architecture(self.config).atom_index_key][0]
        saliency = self.ensemble.compute_saliency(inputs)[0]
        return compute_atom_fractions(saliency, atom_indices, len(pool.build_atoms(row)))

    def get_state(self) -> tuple[dict[str, Tensors], dict[str, Any]]:
        sections = {f"member{index}": network.state_dict() for index, network in enumerate(self.ensemble)}
        return sections, {"members": len(sections), "centre": self.energy_offset, "unit": self.energy_scale}

    @classmethod
    def from_state(cls, sections: dict[str, Tensors], header: dict[str, Any], **base_fields: Any) -> Self:
        config = base_fields["config"]
        ensemble = Ensemble()
        for index in range(header["members"]):
            state = sections[f"member{index}"]
            network = create_architecture(config).create_network_for_state(state)
            network.load_state_dict(state)
            ensemble.append(network)
        return cls(
            ensemble=ensemble.to(resolve_device(config)).eval(),
            energy_offset=header["centre"],
            energy_scale=header["unit"],
            **base_fields,
        )


def create_architecture(config: SurrogateConfig) -> Architecture:
    """Return the network architecture of `config.model`."""
    if config.model == "lcg-mpnn":
        from catsieve.surrogates.lcg.network import LcgArchitecture  # imports networkx

        return LcgArchitecture(config.lcg)
    return MpnnArchitecture()


def resolve_device(config: SurrogateConfig) -> torch.device:
    """Return the device that `config.device` selects. Raises InputError for "cuda" without a GPU."""
    if config.device == "cuda" and not torch.cuda.is_available():
        raise InputError('surrogate.device is "cuda", but torch finds no CUDA GPU; use "auto" or "cpu"')
    return torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")


def run_ensemble(ensemble: Ensemble, inputs: ModelInputs) -> EnsembleOutput:
    """Run `ensemble` on each cluster size separately, because padding costs as much as real atoms."""
    group_rows = []
    outputs = []
    for rows, clusters in group_by_cluster_size(inputs, min_size_ratio=1):
        group_rows.append(rows)
        outputs.append(ensemble(clusters))
    order = torch.cat(group_rows).argsort()
    return EnsembleOutput(*(torch.cat(tensors)[order] for tensors in zip(*outputs, strict=True)))
