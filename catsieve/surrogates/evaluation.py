"""Cross-validation of a surrogate: test splits, predictions, and metrics of error and calibration."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.model_selection import GroupKFold, KFold

from catsieve.core.errors import InputError
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.smiles_table import CandidateSet
from catsieve.surrogates.training import train_surrogate

GROUP_COLUMN_BY_SPLIT = {"group": "group", "leave-dopant-out": "dopant", "leave-facet-out": "facet"}
SPLIT_NAMES = ["given", "random", *GROUP_COLUMN_BY_SPLIT]
PARTITION_NAMES = ["train", "valid", "validation", "val", "test"]
COVERAGE_PERCENTAGES = (50, 90, 99)


def make_test_masks(table: pd.DataFrame, split: str, fold_count: int, seed: int) -> dict[str, np.ndarray]:
    """Return each fold's boolean mask of test rows, by fold name.

    Args:
        table: One row for each label, with a `name` column.
        split: One of SPLIT_NAMES, or a column of `table` whose values are PARTITION_NAMES.
        fold_count: The maximum number of folds in a random or grouped split.
        seed: The seed of a random or grouped split.

    Raises:
        InputError: If `split` is unknown, or the column that it needs is missing or invalid.
    """
    if split not in SPLIT_NAMES:
        if split not in table:
            raise InputError(
                f"split: {split!r} is not known; use {', '.join(SPLIT_NAMES)} or a column of the labels"
            )
        return _read_fold_column(table) if split == "fold" else _read_partition_column(table, split)
    if split == "given":
        return _read_given_split(table)
    if split == "random":
        folds = KFold(min(fold_count, len(table)), shuffle=True, random_state=seed).split(table)
    else:
        column = GROUP_COLUMN_BY_SPLIT[split]
        groups = table[column].fillna("").astype(str) if column in table else pd.Series(dtype=str)
        group_count = groups.nunique()
        if group_count < 2:
            raise InputError(
                f"split {split} needs at least two values of {column}; add that column to the labels"
            )
        splitter = GroupKFold(min(fold_count, group_count), shuffle=True, random_state=seed)
        folds = splitter.split(table, groups=groups)
    rows = np.arange(len(table))
    return {str(fold): np.isin(rows, test_rows) for fold, (_, test_rows) in enumerate(folds)}


def predict_folds(
    config: SurrogateConfig,
    candidates: CandidateSet,
    energies: np.ndarray,
    test_masks: Mapping[str, np.ndarray],
    sizes: Sequence[int] = (),
    seed: int = 0,
) -> pd.DataFrame:
    """Predict each fold with a model that is trained on the other labels.

    Args:
        config: The model and its settings.
        candidates: The labeled candidates.
        energies: One adsorption energy in eV for each candidate.
        test_masks: From `make_test_masks`.
        sizes: The sizes of nested random training subsets, for a learning curve. By default all labels.
        seed: The seed of the subsets and the fits.

    Returns:
        The columns `size`, `fold`, `energy`, `predicted` and `sigma`, indexed by candidate row.

    Raises:
        InputError: If a fold is empty, or one of `sizes` is below 2 or above its training set's size.
    """
    # Validate every fold before the first fit, which may take minutes.
    fits = []
    for fold, is_test in test_masks.items():
        available_rows = np.random.default_rng(seed).permutation(np.flatnonzero(~is_test))
        if not is_test.any():
            raise InputError(f"no label is in fold {fold}; mark some as test")
        if sizes and not 2 <= min(sizes) <= max(sizes) <= len(available_rows):
            raise InputError(
                f"sizes: fold {fold} has {len(available_rows)} labels to fit on; ask for 2 to that many"
            )
        for size in sizes or [len(available_rows)]:
            training_rows = np.sort(available_rows[:size])
            fits.append((fold, size if sizes else "all", training_rows, np.flatnonzero(is_test)))

    frames = []
    for fold, size_label, training_rows, test_rows in fits:
        model = train_surrogate(
            config, candidates.take(training_rows), energies[training_rows], seed, candidates
        )
        predicted, sigma = model.predict(candidates.take(test_rows))
        columns = {
            "size": size_label,
            "fold": fold,
            "energy": energies[test_rows],
            "predicted": predicted,
            "sigma": sigma,
        }
        frames.append(pd.DataFrame(columns, index=test_rows))
    return pd.concat(frames)


def summarize_errors(predictions: pd.DataFrame, by: Sequence[str] = ()) -> pd.DataFrame:
    """Return the metrics of `predictions` for each training size and each value of the columns `by`.

    `mae`, `rmse` and the mean `sigma` are in eV. `inside_N` is the coverage of the N% normal interval.
    `error_ratio` is the mean error of the top sigma quintile over that of the bottom one.
    """
    keys = list(dict.fromkeys(["size", *by]))
    records = [
        dict(zip(keys, values, strict=True)) | _compute_metrics(group)
        for values, group in predictions.groupby(keys, dropna=False)
    ]
    return pd.DataFrame(records)


def _read_given_split(table: pd.DataFrame) -> dict[str, np.ndarray]:
    if "split" in table:
        return _read_partition_column(table, "split")
    if "fold" not in table:
        raise InputError("the labels have no split or fold column; add one, or use --split random")
    return _read_fold_column(table)


def _read_fold_column(table: pd.DataFrame) -> dict[str, np.ndarray]:
    blank_rows = table.index[table["fold"].isna()]
    if len(blank_rows):
        raise InputError(f"{table['name'][blank_rows[0]]} has no fold; give it one")
    return {str(fold): (table["fold"] == fold).to_numpy() for fold in sorted(table["fold"].unique())}


def _read_partition_column(table: pd.DataFrame, column: str) -> dict[str, np.ndarray]:
    partitions = table[column].astype(str).str.strip().str.lower()
    invalid_rows = partitions.index[~partitions.isin(PARTITION_NAMES)]
    if len(invalid_rows):
        row = invalid_rows[0]
        raise InputError(
            f"the {column} of {table['name'][row]} is {partitions[row]!r}; write train, valid or test"
        )
    return {"test": (partitions == "test").to_numpy()}


def _compute_metrics(predictions: pd.DataFrame) -> dict[str, float]:
    errors = (predictions["predicted"] - predictions["energy"]).abs().to_numpy()
    sigmas = predictions["sigma"]
    coverages = {
        f"inside_{percentage}": np.mean(errors <= norm.ppf(0.5 + percentage / 200) * sigmas)
        for percentage in COVERAGE_PERCENTAGES
    }
    quintiles = np.array_split(errors[np.argsort(sigmas.to_numpy())], 5)
    error_ratio = quintiles[-1].mean() / max(quintiles[0].mean(), 1e-9) if len(errors) >= 5 else np.nan
    return {
        "tested": len(errors),
        "mae": errors.mean(),
        "rmse": np.sqrt(np.mean(errors**2)),
        "sigma": sigmas.mean(),
        **coverages,
        "error_ratio": error_ratio,
    }
