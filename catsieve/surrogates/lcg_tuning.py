"""The published variants of `lcg-mpnn`, and a TPE search of its hyperparameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from catsieve.core.errors import InputError
from catsieve.surrogates.config import LcgConfig, SurrogateConfig
from catsieve.surrogates.evaluation import predict_folds, summarize_errors
from catsieve.surrogates.smiles_table import CandidateSet

LCG_VARIANTS: dict[str, dict[str, Any]] = {
    "three-shells": {"shells": 3},
    "atom-properties": {"atom_features": "properties"},
    "no-adsorption-distances": {"adsorption_distances": False},
    "no-lattice-distances": {"lattice_distances": False},
}
LAYER_WIDTHS = [16, 32, 64, 128, 256]


def search_hyperparameters(
    config: SurrogateConfig,
    candidates: CandidateSet,
    energies: np.ndarray,
    test_masks: Mapping[str, np.ndarray],
    trial_count: int,
    seed: int,
) -> pd.DataFrame:
    """Run `trial_count` cross-validations. The other arguments are those of `predict_folds`.

    Returns:
        Each trial's `mae` in eV and its `[surrogate.lcg]` keys, best first.

    Raises:
        InputError: If Optuna is not installed.
    """
    try:
        import optuna
    except ImportError as error:
        raise InputError('the search needs Optuna; install it with: pip install "optuna>=4"') from error
    records = []

    def run_trial(trial: optuna.Trial) -> float:
        settings = {
            "width": trial.suggest_categorical("width", LAYER_WIDTHS[:3]),
            "steps": trial.suggest_int("steps", 1, 12),
            "dropout": trial.suggest_float("dropout", 0, 0.4),
            "readout": trial.suggest_categorical("readout", ["set2set", "sum", "max", "min"]),
            "layers": [trial.suggest_categorical(f"layer{index}", LAYER_WIDTHS) for index in range(3)],
            "learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
            "batch": trial.suggest_int("batch", 20, 200, step=10),
        }
        lcg_config = LcgConfig.model_validate(config.lcg.model_dump() | settings)
        trial_config = config.model_copy(update={"lcg": lcg_config})
        predictions = predict_folds(trial_config, candidates, energies, test_masks, seed=seed)
        mae = float(summarize_errors(predictions)["mae"][0])
        records.append({"mae": mae} | settings)
        return mae

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(run_trial, n_trials=trial_count)
    return pd.DataFrame(records).sort_values("mae", ignore_index=True)
