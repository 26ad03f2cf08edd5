"""The Python API for surrogates outside a campaign: train, predict, evaluate and tune."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import networkx as nx
import numpy as np
import pandas as pd
from ase import Atoms

from catsieve.campaigns.config import format_unknown_value, parse_surrogate_config
from catsieve.campaigns.exports.destination import stage_output
from catsieve.campaigns.labeled_data import LabeledData, Structures, load_structures
from catsieve.campaigns.model_potentials import find_potential, find_training_potential
from catsieve.core.errors import InputError
from catsieve.loop.prerelaxation import prerelax_pool
from catsieve.structures.pool import Pool
from catsieve.surrogates.config import MODEL_FILE, SurrogateConfig
from catsieve.surrogates.evaluation import make_test_masks, predict_folds, summarize_errors
from catsieve.surrogates.lcg.graphs import build_coordination_graph, read_coordination_graph
from catsieve.surrogates.lcg.network import encode_graphs
from catsieve.surrogates.lcg_tuning import LCG_VARIANTS, search_hyperparameters
from catsieve.surrogates.model_file import load_surrogate, save_surrogate
from catsieve.surrogates.network_surrogate import NetworkSurrogate
from catsieve.surrogates.registry import resolve_config
from catsieve.surrogates.smiles_table import CandidateSet, require_geometries
from catsieve.surrogates.surrogate import Surrogate
from catsieve.surrogates.training import train_surrogate

PREDICTION_COLUMNS = ["size", "fold", "energy", "predicted", "sigma"]


class Model:
    """A trained surrogate.

    A `structures` argument is a structure file's path, a list of Atoms with tagged adsorbates, or a table
    with the columns `name` and `smiles`, as a path or a DataFrame. Invalid input raises InputError.

    A model that was trained with a potential pre-relaxes the structures with it.
    """

    def __init__(self, surrogate: Surrogate, potential: str | Path | None = None) -> None:
        self.surrogate = surrogate
        self._potential = potential

    @classmethod
    def train(
        cls,
        structures: Structures,
        labels: str | Path,
        out: str | Path | None = None,
        seed: int = 0,
        potential: str | Path | None = None,
        **settings: Any,
    ) -> Model:
        """Fit a model on every label.

        Args:
            structures: The structures or SMILES that the labels name.
            labels: The path of a table with the columns `name` and `adsorption_energy` (eV).
            out: A directory to save the model in. It must not hold one already.
            seed: The random seed.
            potential: A value of `potential.model`, to pre-relax the structures with; by default, none.
            **settings: Keys of `[surrogate]`, and `variant` for a published variant of `lcg-mpnn`.
        """
        config = _build_config(**settings)
        data = LabeledData.read(structures, labels)
        resolve_config(config, data.pool)
        if out is not None:
            _create_model_directory(out, config)  # fail before the fit, which takes minutes
        data = _prerelax_labels(data, potential, config)
        config = resolve_config(config, data.pool)
        model = cls(train_surrogate(config, data.pool, data.energies, seed))
        if out is not None:
            model.save(out)
        return model

    @classmethod
    def load(cls, directory: str | Path, device: str = "auto", potential: str | Path | None = None) -> Model:
        """Load a saved model's or a campaign's `directory`.

        Args:
            directory: The directory that holds the model.
            device: "auto", "cpu" or "cuda".
            potential: The potential that the model was trained with, if it has moved since.
        """
        surrogate = load_surrogate(Path(directory).expanduser(), _build_config(device=device).device)
        if potential is not None and not surrogate.potential_record:
            raise InputError(f"--potential: {directory} was trained without one; remove it, or train again")
        return cls(surrogate, potential)

    def save(self, directory: str | Path) -> None:
        """Save into `directory`. Raises InputError if that already holds a model, or this is a plug-in."""
        save_surrogate(self.surrogate, _create_model_directory(directory, self.surrogate.config))

    def predict(self, structures: Structures) -> pd.DataFrame:
        """Return the `name`, `predicted` energy and `sigma` (eV) of each of `structures`.

        With a potential, there is also the column `potential_energy`.
        """
        candidates = self._load_candidates(structures)
        if self.surrogate.config.model != "gp-hybrid":  # which can also predict from SMILES alone
            resolve_config(self.surrogate.config, candidates)
        predicted, sigma = self.surrogate.predict(candidates)
        table = pd.DataFrame({"name": candidates.table["name"], "predicted": predicted, "sigma": sigma})
        if isinstance(candidates, Pool) and candidates.prerelaxations:
            table["potential_energy"] = {
                row: entry.energy for row, entry in candidates.prerelaxations.items()
            }
        return table

    def predict_graphs(self, paths: Sequence[str | Path]) -> np.ndarray:
        """Return the networks' energy in eV for each GraphML file in `paths`. Only `lcg-mpnn` reads graphs.

        A graph has no geometry for the head, so there is no sigma.
        """
        model = self.surrogate
        if not isinstance(model, NetworkSurrogate) or model.config.model != "lcg-mpnn":
            raise InputError(f"{model.config.model} needs structures; only lcg-mpnn reads graphs")
        inputs = encode_graphs([read_coordination_graph(path) for path in paths], model.config.lcg)
        standardized_energies = model.ensemble(inputs).energies.mean(dim=1).numpy()
        return model.energy_offset + model.energy_scale * standardized_energies

    def features(self, structures: Structures) -> np.ndarray:
        """Return the learned features of `structures`, of shape (structures, features), for clustering."""
        candidates = self._load_candidates(structures)
        resolve_config(self.surrogate.config, candidates)
        return self.surrogate.compute_embeddings(candidates)

    def saliency(self, structures: Structures) -> list[Atoms]:
        """Return `structures` upright, with each atom's sensitivity fraction in `arrays["saliency"]`."""
        pool = require_geometries(self._load_candidates(structures), "saliency")
        frames = []
        for row, name in enumerate(pool.table["name"]):
            frame = pool.build_atoms(row)
            frame.info["name"] = name
            frame.arrays["saliency"] = self.surrogate.compute_saliency(pool, row)
            frames.append(frame)
        return frames

    def _load_candidates(self, structures: Structures) -> CandidateSet:
        """Return `structures`, pre-relaxed if the model needs that. A campaign's `Pool` is used as it is."""
        candidates = load_structures(structures)
        record = self.surrogate.potential_record
        if not record or isinstance(structures, Pool):
            return candidates
        pool = require_geometries(candidates, "a model with a potential")
        source = find_training_potential(record["source"], self._potential, self.surrogate.config.device)
        return prerelax_pool(pool, source, references=record["references"])


def evaluate(
    structures: Structures,
    labels: str | Path,
    split: str | None = None,
    folds: int = 5,
    fold: str | int | None = None,
    sizes: Sequence[int] = (),
    by: Sequence[str] = (),
    each: bool = False,
    seed: int = 0,
    potential: str | Path | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Cross-validate a model, and return its errors (eV) and calibration.

    Args:
        structures: As for `Model.train`.
        labels: As for `Model.train`.
        split: "given", "random", "group", "leave-dopant-out", "leave-facet-out" or a column of the labels.
            By default "given" if the labels have a `split` or `fold` column, and otherwise "group".
        folds: The number of folds in a random or grouped split.
        fold: The name of the only fold to run.
        sizes: Training set sizes, for a learning curve. The result has a row for each.
        by: Columns by which to group the metrics.
        each: Return every prediction instead of the metrics.
        seed: The random seed.
        potential: As for `Model.train`.
        **settings: As for `Model.train`.

    Raises:
        InputError: If an input is invalid, or `split`, `fold`, `sizes` or `by` does not fit the labels.
    """
    config = _build_config(**settings)
    data = LabeledData.read(structures, labels)
    split = split or ("given" if {"split", "fold"} & set(data.table) else "group")
    test_masks = make_test_masks(data.table, split, folds, seed)
    if fold is not None:
        if str(fold) not in test_masks:
            raise InputError(format_unknown_value("fold", fold, test_masks))
        test_masks = {str(fold): test_masks[str(fold)]}
    metadata = data.table.drop(columns=[*PREDICTION_COLUMNS, "adsorption_energy"], errors="ignore")
    groupable_columns = [*metadata, "fold"]
    for column in by:
        if column not in groupable_columns:
            raise InputError(format_unknown_value("by", column, groupable_columns))
    data = _prerelax_labels(data, potential, config)
    predictions = predict_folds(config, data.pool, data.energies, test_masks, sizes, seed).join(metadata)
    if each:
        return predictions[["name", *predictions.columns.drop("name")]].reset_index(drop=True)
    return summarize_errors(predictions, by)


def tune(
    structures: Structures,
    labels: str | Path,
    trials: int = 100,
    folds: int = 4,
    seed: int = 0,
    **settings: Any,
) -> pd.DataFrame:
    """Search the hyperparameters of `lcg-mpnn` by cross-validation. Labels whose `split` is test are unused.

    Args:
        structures: As for `Model.train`, but not SMILES.
        labels: As for `Model.train`.
        trials: The number of hyperparameter sets to try.
        folds: The number of random folds.
        seed: The random seed.
        **settings: As for `Model.train`.

    Returns:
        Each trial's `mae` in eV and its `[surrogate.lcg]` keys, best first.
    """
    config = _build_config(model="lcg-mpnn", **settings)
    data = LabeledData.read(structures, labels)
    resolve_config(config, data.pool)
    rows = np.arange(len(data.table))
    if "split" in data.table:
        rows = rows[~make_test_masks(data.table, "given", folds, seed)["test"]]
    test_masks = make_test_masks(data.table.iloc[rows], "random", folds, seed)
    return search_hyperparameters(config, data.pool.take(rows), data.energies[rows], test_masks, trials, seed)


def write_graphs(structures: Structures, folder: str | Path, force: bool = False, **lcg: Any) -> list[Path]:
    """Write each structure's local coordination graph as a GraphML file, and return the paths.

    Args:
        structures: As for `Model.train`, but not SMILES.
        folder: The output directory.
        force: Replace even a file that catsieve did not write, or that has changed since.
        **lcg: `shells` and `margin`, as in `[surrogate.lcg]`.

    Raises:
        InputError: If an input is invalid, or such a file would be replaced without `force`.
    """
    config = _build_config(model="lcg-mpnn", lcg=lcg).lcg
    pool = require_geometries(load_structures(structures), "write_graphs")
    directory = Path(folder).expanduser()
    paths = [directory / f"{quote(name, safe='@')}.graphml" for name in pool.table["name"]]
    with stage_output(directory, "graphml", force, merge=True) as staging_directory:
        staging_directory.mkdir()
        for row, path in enumerate(paths):
            graph = build_coordination_graph(pool.build_atoms(row), config.shells, config.margin)
            nx.write_graphml(graph, staging_directory / path.name)
    return paths


def _build_config(variant: str | None = None, **settings: Any) -> SurrogateConfig:
    settings = {key: value for key, value in settings.items() if value is not None}
    if variant:
        if variant not in LCG_VARIANTS:
            raise InputError(format_unknown_value("variant", variant, LCG_VARIANTS))
        settings["lcg"] = LCG_VARIANTS[variant] | settings.get("lcg", {})
    if "start_from" in settings:
        raise InputError("start_from is for campaigns; to train on more labels, add them to the table")
    return parse_surrogate_config(settings)


def _prerelax_labels(data: LabeledData, potential: str | Path | None, config: SurrogateConfig) -> LabeledData:
    source = find_potential(potential, config.device)
    if source is None:
        return data
    if config.model not in ("auto", "gp-potential"):
        raise InputError(f"--potential: {config.model} does not use one; remove --potential or --model")
    return replace(data, pool=prerelax_pool(require_geometries(data.pool, "--potential"), source))


def _create_model_directory(directory: str | Path, config: SurrogateConfig) -> Path:
    path = Path(directory).expanduser()
    if config.is_plugin:
        raise InputError(
            f"{config.model} cannot be saved; use it in a campaign or in evaluate, or without out"
        )
    if (path / MODEL_FILE).exists():
        raise InputError(f"{path} already holds a model; give another directory, or delete {MODEL_FILE}")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create the directory {path} ({error.strerror}); give another") from error
    return path
