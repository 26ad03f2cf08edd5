"""The base class of every surrogate: candidates -> `ModelInputs` -> `PoolFeatures` -> `Posterior`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import cached_property
from threading import Event
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from catsieve.core.errors import InputError
from catsieve.structures.pool import Pool
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.parallel import make_slices
from catsieve.surrogates.pool_features import PoolFeatures
from catsieve.surrogates.posterior import Posterior, Prior
from catsieve.surrogates.site_clusters import ModelInputs, select_inputs
from catsieve.surrogates.smiles_table import CandidateSet
from catsieve.surrogates.trend import is_alignment_stale

FEATURE_CHUNK_SIZE = 8192

type Tensors = dict[str, torch.Tensor]


class Labels(NamedTuple):
    """Training data, oldest first."""

    inputs: ModelInputs
    energies: np.ndarray  # (labels,), in eV
    sigmas: np.ndarray  # (labels,), in eV: the error of an estimated energy, and 0 for a converged one

    @classmethod
    def from_converged(cls, inputs: ModelInputs, energies: np.ndarray) -> Labels:
        """Return labels of which none is an estimate."""
        return cls(inputs, energies, np.zeros(len(energies)))

    def take(self, rows: np.ndarray) -> Labels:
        """Return the labels at `rows`."""
        return Labels(
            select_inputs(self.inputs, torch.as_tensor(rows)), self.energies[rows], self.sigmas[rows]
        )


@dataclass(frozen=True, eq=False)
class FitRequest:
    """The arguments of one fit.

    Attributes:
        config: The resolved config, whose `model` is not "auto".
        labels: The training data.
        candidates: The unlabeled candidates. The fit may use their SMILES and cheap energies.
        seed: The random seed.
        previous_model: The preceding fit, for a warm start. It is not modified.
        new_label_count: How many of the last `labels` were not in the training data of `previous_model`.
        cancel_event: When set, network training returns early.
    """

    config: SurrogateConfig
    labels: Labels
    candidates: CandidateSet
    seed: int = 0
    previous_model: Surrogate | None = None
    new_label_count: int = 0
    cancel_event: Event = field(default_factory=Event)


@dataclass(frozen=True, eq=False, kw_only=True)
class Surrogate(ABC):
    """An immutable fitted model. A subclass implements `build_inputs`, `fit` and `compute_features`.

    Attributes:
        refit_growth_factor: A campaign refits whenever its label count has grown by this factor.
        posterior_class: The class that `compute_posterior` returns.
        config: The resolved config.
        prior: The hyperparameters of the Gaussian process.
        labels: All the labels that the posterior conditions on, those that arrived after the fit included.
        training_label_count: The number of labels at the time of the fit.
        head: The parameters that map features to kernel inputs.
        alignment: The element offsets of the cheap energies; empty if the model uses none.
        sigma_scale: A factor on sigma, from a campaign's calibration on its own picks.
        imported_label_count: The number of training labels that came from imported runs.
        new_imported_label_count: The number of further such labels in `labels`, imported after the fit.
        potential_record: The `Pool.potential_record` that candidates are to be pre-relaxed with; empty if the
            model reads no pre-relaxations.
    """

    refit_growth_factor: ClassVar[float]
    posterior_class: ClassVar[type[Posterior]] = Posterior

    config: SurrogateConfig
    prior: Prior
    labels: Labels
    training_label_count: int
    head: Tensors = field(default_factory=dict)
    alignment: Tensors = field(default_factory=dict)
    sigma_scale: float = 1.0
    imported_label_count: int = 0
    new_imported_label_count: int = 0
    potential_record: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    @abstractmethod
    def build_inputs(config: SurrogateConfig, candidates: CandidateSet) -> ModelInputs:
        """Return the tensors that the model of `config` reads from `candidates`."""

    @classmethod
    @abstractmethod
    def fit(cls, request: FitRequest) -> Self:
        """Return a model fitted to `request`, quickly enough to repeat during a campaign."""

    @abstractmethod
    def compute_features(self, inputs: ModelInputs) -> PoolFeatures:
        """Return the features of `inputs`, which come from `build_inputs`."""

    def is_stale(self, pool: Pool) -> bool:
        """Return whether `pool` has changed so much since the fit that a refit is due without new labels."""
        return is_alignment_stale(self.alignment, pool)

    def get_state(self) -> tuple[dict[str, Tensors], dict[str, Any]]:
        """Return what the subclass adds to the model file: tensors by section, and JSON header entries."""
        return {}, {}

    @classmethod
    def from_state(cls, sections: dict[str, Tensors], header: dict[str, Any], **base_fields: Any) -> Self:
        """Invert `get_state`. `base_fields` are the fields of `Surrogate` itself."""
        return cls(**base_fields)

    @cached_property
    def label_features(self) -> PoolFeatures:
        """The features of `labels`."""
        label_count = len(self.labels.energies)
        chunks = (
            self.compute_features(select_inputs(self.labels.inputs, rows))
            for rows in make_slices(label_count, FEATURE_CHUNK_SIZE)
        )
        return PoolFeatures.from_chunks(chunks, label_count)

    def compute_pool_features(
        self, candidates: CandidateSet, cancel_event: Event | None = None
    ) -> PoolFeatures:
        """Return the features of `candidates`. Raises CancelledError once `cancel_event` is set."""

        def generate_chunks() -> Iterator[PoolFeatures]:
            for rows in make_slices(len(candidates), FEATURE_CHUNK_SIZE):
                if cancel_event and cancel_event.is_set():
                    raise CancelledError
                chunk = candidates.take(range(len(candidates))[rows])
                yield self.compute_features(self.build_inputs(self.config, chunk))

        return PoolFeatures.from_chunks(generate_chunks(), len(candidates))

    def compute_posterior(self, pool_features: PoolFeatures) -> Posterior:
        """Return the posterior over the rows of `pool_features`, conditioned on `labels`."""
        _, energies, sigmas = self.labels
        return self.posterior_class(self.prior, pool_features, self.label_features, energies, sigmas)

    def predict(self, candidates: CandidateSet) -> tuple[np.ndarray, np.ndarray]:
        """Return the energies and sigmas of `candidates`, in eV. The 90% interval is ±1.645 sigma."""
        posterior = self.compute_posterior(self.compute_pool_features(candidates))
        return posterior.mean.numpy(), self.sigma_scale * posterior.sigma.numpy()

    def compute_embeddings(self, candidates: CandidateSet) -> np.ndarray:
        """Return (candidates, features) vectors that are close where the model treats them as similar."""
        return self.compute_pool_features(candidates).kernel_inputs.numpy()

    def compute_saliency(self, pool: Pool, row: int) -> np.ndarray:
        """Return each atom's fraction of the prediction's sensitivity, for the candidate at `row` of `pool`.

        Raises:
            InputError: If the model does not read geometries.
        """
        raise InputError(f"{self.config.model} gives atoms no saliency; use gp-hybrid or gp-mpnn for that")


def compute_atom_fractions(values: torch.Tensor, atom_indices: torch.Tensor, atom_count: int) -> np.ndarray:
    """Return (atom_count,) fractions: a cluster's `values` summed over periodic images, and normalized."""
    sums = np.bincount(atom_indices, values, atom_count)
    return sums / sums.sum()
