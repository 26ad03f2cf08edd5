"""Measure the SMILES models' errors on the Rh(111) biomass intermediates.

python benchmarks/smiles.py DATA [--validate] [--model gp-smiles ...]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

from catsieve.campaigns.labeled_data import LabeledData
from catsieve.surrogates.config import SMILES_MODELS, SurrogateConfig
from catsieve.surrogates.evaluation import make_test_masks, predict_folds, summarize_errors

SPLITS = ["split1", "split2", "split3", "split4"]


def compute_ranking_metrics(predictions: pd.DataFrame) -> dict[str, float]:
    """Score the top-ranked geometry of each adsorbate that has several. Tied predictions are averaged."""
    metrics = []
    for _, geometries in predictions.groupby("group"):
        if len(geometries) > 1:
            is_top_ranked = geometries["predicted"] <= geometries["predicted"].min() + 1e-6
            regret = geometries["energy"][is_top_ranked] - geometries["energy"].min()
            metrics.append(
                {
                    "lowest_first": (regret == 0).mean(),
                    "within_0.1": (regret <= 0.1).mean(),
                    "regret": regret.mean(),
                }
            )
    return {"adsorbates": len(metrics), **pd.DataFrame(metrics).mean()}


def evaluate_model(data: LabeledData, model_name: str, validate: bool) -> dict[str, float]:
    """Return the model's metrics on the paper's splits, or with `validate` on split1's training rows."""
    rows = np.flatnonzero(data.table["split1"] == "train") if validate else np.arange(len(data.table))
    table = data.table.iloc[rows].reset_index(drop=True)
    config = SurrogateConfig(model=model_name)
    if validate:
        row_masks = make_test_masks(table, "random", fold_count=8, seed=0)
        adsorbate_masks = make_test_masks(table, "group", fold_count=8, seed=0)
    else:
        row_masks = {split: make_test_masks(table, split, fold_count=0, seed=0)["test"] for split in SPLITS}
        adsorbate_masks = make_test_masks(table, "fold", fold_count=0, seed=0)
    start_time = time.process_time()
    row_predictions = predict_folds(config, data.pool.take(rows), data.energies[rows], row_masks)
    adsorbate_predictions = predict_folds(config, data.pool.take(rows), data.energies[rows], adsorbate_masks)
    fold_maes = summarize_errors(row_predictions, ["fold"]).set_index("fold")["mae"]
    return {
        "mae": fold_maes.mean(),
        **({} if validate else fold_maes.to_dict()),
        **summarize_errors(row_predictions).iloc[0][["inside_50", "inside_90", "inside_99"]].to_dict(),
        "mae_by_adsorbate": summarize_errors(adsorbate_predictions)["mae"][0],
        **compute_ranking_metrics(adsorbate_predictions.join(table["group"])),
        "cpu_s_per_fit": (time.process_time() - start_time) / (len(row_masks) + len(adsorbate_masks)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the data sets")
    parser.add_argument("--model", action="append", choices=SMILES_MODELS, help="default: all")
    parser.add_argument(
        "--validate", action="store_true", help="cross-validate on split1's training rows only"
    )
    options = parser.parse_args()
    labels_path = options.data / "rh111-biomass" / "labels.csv"
    data = LabeledData.read(labels_path, labels_path)
    metrics = {name: evaluate_model(data, name, options.validate) for name in options.model or SMILES_MODELS}
    print(pd.DataFrame(metrics).round(3).to_string())


if __name__ == "__main__":
    main()
