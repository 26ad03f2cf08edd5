"""The adapter for a user's model, which has `fit(structures, energies)` and `predict(structures)`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from ase import Atoms
from ase.io.jsonio import decode, encode

from catsieve.core.errors import InputError
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.descriptors import compute_descriptors
from catsieve.surrogates.gp_head import compute_descriptor_scale
from catsieve.surrogates.pool_features import PoolFeatures
from catsieve.surrogates.posterior import (
    FIXED_MARGINAL_PRIOR,
    FixedMarginalPosterior,
    build_fixed_marginal_features,
)
from catsieve.surrogates.site_clusters import ModelInputs, build_site_clusters
from catsieve.surrogates.smiles.inputs import decode_strings, encode_strings
from catsieve.surrogates.smiles_table import CandidateSet, require_geometries
from catsieve.surrogates.surrogate import FitRequest, Surrogate

MIN_SIGMA_EV = 1e-3


@dataclass(frozen=True, eq=False, kw_only=True)
class PluginSurrogate(Surrogate):
    """Takes energies and sigmas from `user_model`, and correlations from the site descriptors."""

    refit_growth_factor = 1.0
    posterior_class = FixedMarginalPosterior

    user_model: Any

    @staticmethod
    def build_inputs(config: SurrogateConfig, candidates: CandidateSet) -> ModelInputs:
        pool = require_geometries(candidates, config.model)
        metadata = pool.metadata.assign(**{key: pool.table[key] for key in ("name", "group", "adsorbate")})
        documents = []
        for row, (_, info) in enumerate(metadata.iterrows()):
            atoms = pool.build_atoms(row)
            atoms.info = info.dropna().to_dict()
            documents.append(encode(atoms))
        descriptors = compute_descriptors(build_site_clusters(pool))
        return {"atoms": encode_strings(documents), "descriptors": descriptors}

    @classmethod
    def fit(cls, request: FitRequest) -> Self:
        """Fit a new instance of the user's class, because the previous one may be predicting meanwhile."""
        inputs, energies, _ = request.labels
        user_model = request.config.create_plugin()
        user_model.fit(_decode_structures(inputs), energies.copy())
        return cls(
            config=request.config,
            prior=FIXED_MARGINAL_PRIOR,
            labels=request.labels,
            training_label_count=len(energies),
            head={"scale": compute_descriptor_scale(inputs["descriptors"])},
            user_model=user_model,
        )

    def compute_features(self, inputs: ModelInputs) -> PoolFeatures:
        """Run the user's model. Raises InputError if its result has a wrong shape or invalid values."""
        structures = _decode_structures(inputs)
        prediction = self.user_model.predict(structures)
        try:
            energies, sigmas = (np.asarray(values, float).reshape(len(structures)) for values in prediction)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"surrogate.model: make {self.config.model}.predict return (energies, sigmas), each with one"
                f" number for each of the {len(structures)} structures ({error})"
            ) from error
        is_invalid = ~np.isfinite(energies + sigmas) | (sigmas < 0)
        if is_invalid.any():
            row = int(is_invalid.argmax())
            raise InputError(
                f"surrogate.model: {self.config.model} predicts {energies[row]} ± {sigmas[row]} for"
                f" {structures[row].info['name']}; make it return finite numbers, and no negative sigma"
            )
        kernel_inputs = inputs["descriptors"] * self.head["scale"]
        return build_fixed_marginal_features(kernel_inputs, energies[:, None], sigmas.clip(MIN_SIGMA_EV))


def _decode_structures(inputs: ModelInputs) -> list[Atoms]:
    return [decode(document) for document in decode_strings(inputs["atoms"])]
