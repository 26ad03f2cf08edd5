"""The class that implements each value of `surrogate.model`."""

from catsieve.structures.pool import Pool
from catsieve.surrogates.additive_gp import AdditiveGP
from catsieve.surrogates.config import NETWORK_MODELS, SMILES_MODELS, SurrogateConfig
from catsieve.surrogates.network_surrogate import NetworkSurrogate
from catsieve.surrogates.plugin import PluginSurrogate
from catsieve.surrogates.potential_gp import PotentialGP
from catsieve.surrogates.smiles_table import CandidateSet, require_geometries
from catsieve.surrogates.surrogate import Surrogate


def get_surrogate_class(config: SurrogateConfig) -> type[Surrogate]:
    """Return the class for `config.model`, which must not be "auto"."""
    if config.is_plugin:
        return PluginSurrogate
    if config.model == "gp-potential":
        return PotentialGP
    if config.model.startswith("mol2vec"):
        from catsieve.surrogates.smiles.mol2vec_surrogate import Mol2VecSurrogate  # slow to import

        return Mol2VecSurrogate
    return NetworkSurrogate if config.model in NETWORK_MODELS else AdditiveGP


def resolve_config(config: SurrogateConfig, candidates: CandidateSet) -> SurrogateConfig:
    """Return `config` with "auto" replaced by the default model for `candidates`.

    Raises:
        InputError: If the model needs geometries, and `candidates` has none.
    """
    is_prerelaxed = isinstance(candidates, Pool) and bool(candidates.prerelaxations)
    config = config.resolve_model(candidates.metadata.columns, isinstance(candidates, Pool), is_prerelaxed)
    if config.model not in SMILES_MODELS:
        require_geometries(candidates, config.model, f"train one of {', '.join(SMILES_MODELS)}")
    return config
