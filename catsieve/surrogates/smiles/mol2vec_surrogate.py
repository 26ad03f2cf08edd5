"""The regressions of Chang and Medford on Mol2Vec vectors: `mol2vec-ols`, `mol2vec-lda` and `mol2vec-pls`."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.pool_features import PoolFeatures
from catsieve.surrogates.posterior import (
    FIXED_MARGINAL_PRIOR,
    FixedMarginalPosterior,
    build_fixed_marginal_features,
)
from catsieve.surrogates.site_clusters import ModelInputs
from catsieve.surrogates.smiles.corpus import build_corpus
from catsieve.surrogates.smiles.inputs import build_smiles_inputs, decode_strings, get_adsorbed_smiles
from catsieve.surrogates.smiles.mol2vec import (
    DIMENSION_COUNT,
    Embedding,
    compute_reaction_vectors,
    get_reaction_class,
)
from catsieve.surrogates.smiles.regression import Regression, fit_regression
from catsieve.surrogates.smiles_table import CandidateSet
from catsieve.surrogates.surrogate import FitRequest, Surrogate, Tensors

MAX_COMPONENT_COUNTS = {"ols": 55, "lda": 65, "pls": 30}  # the paper's
# The paper's window keeps a candidate that either PLS or LDA puts in it, so each is the other's alternative.
REGRESSION_METHODS = {"mol2vec-ols": ["ols"], "mol2vec-lda": ["lda", "pls"], "mol2vec-pls": ["pls", "lda"]}
UNKNOWN_WORD_SIGMA_EV = 0.3  # an unknown word takes the mean vector, whose leverage understates the error
CORPUS_GROWTH_FACTOR = 1.5  # the embedding is retrained when the distinct SMILES grow by this factor


class EmbeddingSpace(NamedTuple):
    """The part of the model that is fitted without labels."""

    embedding: Embedding
    discriminants: np.ndarray  # (dimensions, at most classes - 1), of the reaction classes
    structure_count: int  # of the adsorbed SMILES that generated the corpus

    @classmethod
    def fit(cls, adsorbed_smiles: set[str], seed: int) -> EmbeddingSpace:
        """Fit on the corpus of `adsorbed_smiles`. `seed` fixes the embedding."""
        structures, steps = build_corpus(adsorbed_smiles)
        embedding = Embedding.train(structures, seed)
        classes = [get_reaction_class(step) for step in steps]
        analysis = LinearDiscriminantAnalysis().fit(compute_reaction_vectors(embedding, steps), classes)
        return cls(embedding, analysis.scalings_, len(adsorbed_smiles))


@dataclass(frozen=True, eq=False, kw_only=True)
class Mol2VecSurrogate(Surrogate):
    """Linear models in `space`. The first of `regressions` gives the mean, and the last the alternative."""

    refit_growth_factor = 1.0
    posterior_class = FixedMarginalPosterior

    space: EmbeddingSpace
    regressions: dict[str, Regression]

    @staticmethod
    def build_inputs(config: SurrogateConfig, candidates: CandidateSet) -> ModelInputs:
        return build_smiles_inputs(candidates)

    @classmethod
    def fit(cls, request: FitRequest) -> Self:
        inputs, energies, _ = request.labels
        labeled_smiles = decode_strings(inputs["smiles"])
        all_smiles = {*labeled_smiles, *get_adsorbed_smiles(request.candidates)}
        previous = request.previous_model
        space = previous.space if isinstance(previous, Mol2VecSurrogate) else None
        if space is None or len(all_smiles) >= CORPUS_GROWTH_FACTOR * space.structure_count:
            space = EmbeddingSpace.fit(all_smiles, request.seed % 2**32)

        vectors = space.embedding.embed(labeled_smiles)
        axes = {"ols": np.eye(DIMENSION_COUNT), "lda": space.discriminants, "pls": None}
        regressions = {
            method: fit_regression(vectors, energies, axes[method], MAX_COMPONENT_COUNTS[method])
            for method in REGRESSION_METHODS[request.config.model]
        }
        return cls(
            config=request.config,
            prior=FIXED_MARGINAL_PRIOR,
            labels=request.labels,
            training_label_count=len(energies),
            head={"scale": torch.tensor([1 / (np.linalg.norm(vectors.std(axis=0)) + 1)])},
            space=space,
            regressions=regressions,
        )

    def compute_features(self, inputs: ModelInputs) -> PoolFeatures:
        embedding = self.space.embedding
        structures = decode_strings(inputs["smiles"])
        vectors = embedding.embed(structures)
        predictions = (regression.predict(vectors) for regression in self.regressions.values())
        energies, sigmas = zip(*predictions, strict=True)
        unknown_counts = np.array([embedding.count_unknown_words(smiles) for smiles in structures])
        total_sigmas = np.hypot(sigmas[0], UNKNOWN_WORD_SIGMA_EV * np.sqrt(unknown_counts))
        kernel_inputs = torch.tensor(vectors) * self.head["scale"]
        return build_fixed_marginal_features(kernel_inputs, np.column_stack(energies), total_sigmas)

    def get_state(self) -> tuple[dict[str, Tensors], dict[str, Any]]:
        embedding, discriminants, structure_count = self.space
        arrays = {method: regression.to_arrays() for method, regression in self.regressions.items()}
        arrays["space"] = {"vectors": embedding.vectors, "discriminants": discriminants}
        sections = {
            name: {key: torch.tensor(array) for key, array in section.items()}
            for name, section in arrays.items()
        }
        return sections, {"words": embedding.words, "structures": structure_count}

    @classmethod
    def from_state(cls, sections: dict[str, Tensors], header: dict[str, Any], **base_fields: Any) -> Self:
        arrays = {
            name: {key: tensor.numpy() for key, tensor in section.items()}
            for name, section in sections.items()
        }
        embedding = Embedding(header["words"], arrays["space"]["vectors"])
        methods = REGRESSION_METHODS[base_fields["config"].model]
        return cls(
            space=EmbeddingSpace(embedding, arrays["space"]["discriminants"], header["structures"]),
            regressions={method: Regression.from_arrays(arrays[method]) for method in methods},
            **base_fields,
        )
