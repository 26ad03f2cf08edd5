"""Labels that the campaign did not calculate: those of `start_from`, and those of imported runs.

Other settings or references shift energies. A model fitted on the shifted labels predicts the anchors, which
are labels on the campaign's own energy scale, and its residuals estimate the offset.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from catsieve.acquisition.records import ExternalLabelSet
from catsieve.core.errors import InputError
from catsieve.structures.pool import Pool
from catsieve.surrogates.additive_gp import MAX_TUNING_LABELS, AdditiveGP
from catsieve.surrogates.config import NETWORK_MODELS, SurrogateConfig
from catsieve.surrogates.model_file import load_surrogate
from catsieve.surrogates.registry import get_surrogate_class
from catsieve.surrogates.site_clusters import ModelInputs, build_site_clusters, concatenate_inputs
from catsieve.surrogates.smiles_table import CandidateSet, require_geometries
from catsieve.surrogates.surrogate import FitRequest, Labels, Surrogate
from catsieve.surrogates.trend import count_adsorbate_elements

# Only the anchors with the smallest sigma count: far from the model's labels, a residual is model error.
MAX_ANCHORS_PER_FORMULA = 25
RIDGE_PENALTY = 0.01


class WarmStart:
    """The model in `directory`, which `surrogate.start_from` names.

    Attributes:
        model: The saved surrogate.
        config: The saved model's config, with the epochs of the campaign's `config`.

    Raises:
        InputError: If the model cannot be loaded, or `config` sets a key that contradicts it.
    """

    def __init__(self, directory: Path, config: SurrogateConfig) -> None:
        try:
            self.model = load_surrogate(directory, config.device)
        except InputError as error:
            raise InputError(f"surrogate.start_from: {error}") from error
        saved_config = self.model.config
        for key in config.identity_settings.keys() & config.model_fields_set:
            if config.identity_settings[key] not in ("auto", saved_config.identity_settings[key]):
                raise InputError(
                    f"surrogate.{key} is not that of the model in start_from; remove one of them"
                )
        epochs = config.epochs if saved_config.model in ("gp-potential", *NETWORK_MODELS) else None
        self.config = saved_config.model_copy(update={"epochs": epochs})

    @property
    def label_count(self) -> int:
        """The number of labels in the saved model."""
        return len(self.model.labels.energies)


class OffsetEstimator:
    """Estimates the offset of the labels of `model` from its residuals on anchors.

    Predictions are cached by position, so each anchor set must keep its index between calls, and its pool may
    only grow. `predict_all_rows` fills the cache for a whole pool at once, for a model with a costly call.
    """

    def __init__(self, model: Surrogate, predict_all_rows: bool = False) -> None:
        self.model = model
        self._predict_all_rows = predict_all_rows
        self._predictions: dict[int, np.ndarray] = {}  # (2, rows) energies and sigmas; NaN until predicted

    def compute_residuals(self, anchors: Sequence[ExternalLabelSet]) -> tuple[np.ndarray, np.ndarray]:
        """Return energy minus prediction, and sigma, in eV for each finite energy of `anchors`."""
        residuals = []
        sigmas = []
        for index, (pool, energies, _) in enumerate(anchors):
            is_labeled = np.isfinite(energies)
            predictions = self._predictions.get(index, np.empty((2, 0)))
            new_row_count = len(pool) - predictions.shape[1]
            predictions = np.pad(predictions, ((0, 0), (0, new_row_count)), constant_values=np.nan)
            is_missing = np.isnan(predictions[0])
            if (is_missing & is_labeled).any():
                rows = np.flatnonzero(is_missing & (is_labeled | self._predict_all_rows))
                predictions[:, rows] = self.model.predict(pool.take(rows))
            self._predictions[index] = predictions
            residuals.append((energies - predictions[0])[is_labeled])
            sigmas.append(predictions[1][is_labeled])
        return np.concatenate(residuals), np.concatenate(sigmas)

    def estimate_formula_offsets(
        self, label_set: ExternalLabelSet, anchors: Sequence[ExternalLabelSet]
    ) -> np.ndarray:
        """Return an offset in eV for each label of `label_set`, shared by all with one adsorbate formula.

        Only `anchors` with one of these formulas count. Other references shift an energy by a constant for
        each atom, so a formula without anchors takes a linear fit over its elements.
        """
        formulas, formula_of_label = np.unique(
            count_adsorbate_elements(label_set.pool), axis=0, return_inverse=True
        )
        index_by_formula = {formula.tobytes(): index for index, formula in enumerate(formulas)}
        matching_anchors = []
        anchor_formulas = []
        for pool, energies, _ in anchors:
            rows = np.flatnonzero(np.isfinite(energies))
            indices = np.full(len(pool), -1)
            indices[rows] = [
                index_by_formula.get(formula.tobytes(), -1)
                for formula in count_adsorbate_elements(pool.take(rows))
            ]
            matching_anchors.append(ExternalLabelSet(pool, np.where(indices < 0, np.nan, energies), True))
            anchor_formulas.append(indices[indices >= 0])

        residuals, sigmas = self.compute_residuals(matching_anchors)
        order = np.argsort(sigmas, kind="stable")
        residuals = residuals[order]
        formula_of_residual = np.concatenate(anchor_formulas)[order]
        residuals_by_formula = [
            residuals[formula_of_residual == index][:MAX_ANCHORS_PER_FORMULA]
            for index in range(len(formulas))
        ]

        design = np.c_[np.ones(len(formulas)), formulas[:, formulas.any(axis=0)]]
        anchored_formulas = np.unique(formula_of_residual)
        anchored_design = design[anchored_formulas]
        medians = np.array([np.median(residuals_by_formula[index]) for index in anchored_formulas])
        gram = anchored_design.T @ anchored_design + RIDGE_PENALTY * np.eye(design.shape[1])
        prior_offsets = design @ np.linalg.solve(gram, anchored_design.T @ medians)
        offsets = list(map(estimate_offset, residuals_by_formula, prior_offsets, strict=True))
        return np.array(offsets)[formula_of_label]


class ExternalLabels:
    """All external labels, in order: the warm start's, the comparable sets, then the sets that need offsets.

    Args:
        config: The resolved config of the campaign's surrogate.
        warm_start: The model of `start_from`, if any.
        label_sets: The labels of imported runs, one set for each group of settings.
    """

    def __init__(
        self, config: SurrogateConfig, warm_start: WarmStart | None, label_sets: Sequence[ExternalLabelSet]
    ) -> None:
        self.config = config
        self.label_sets = label_sets
        self.imported_label_count = sum(len(label_set.energies) for label_set in label_sets)
        self._warm_start_estimator = (
            OffsetEstimator(warm_start.model, predict_all_rows=True) if warm_start else None
        )
        self._warm_start_label_count = warm_start.label_count if warm_start else 0
        nonempty_sets = [label_set for label_set in label_sets if len(label_set.energies)]
        nonempty_sets.sort(key=lambda label_set: -len(label_set.energies))
        self._comparable_sets = [label_set for label_set in nonempty_sets if label_set.is_comparable]
        self._shifted_sets = [label_set for label_set in nonempty_sets if not label_set.is_comparable]
        self._estimators = [_fit_offset_estimator(label_set) for label_set in self._shifted_sets]

    def __len__(self) -> int:
        return self._warm_start_label_count + self.imported_label_count

    @cached_property
    def inputs(self) -> ModelInputs:
        """The model inputs of all the labels."""
        build_inputs = get_surrogate_class(self.config).build_inputs
        parts = [self._warm_start_estimator.model.labels.inputs] if self._warm_start_estimator else []
        for label_set in (*self._comparable_sets, *self._shifted_sets):
            parts.append(build_inputs(self.config, label_set.pool))
        return concatenate_inputs(*parts)

    @property
    def sigmas(self) -> np.ndarray:
        """The labels' errors in eV. Only a warm start can hold estimates."""
        estimator = self._warm_start_estimator
        warm_start_sigmas = estimator.model.labels.sigmas if estimator else np.empty(0)
        return np.r_[warm_start_sigmas, np.zeros(self.imported_label_count)]

    def compute_aligned_energies(self, pool: Pool, pool_energies: np.ndarray) -> np.ndarray:
        """Return all the labels' energies in eV, shifted onto the campaign's energy scale.

        `pool_energies` has the campaign's own result for each row of `pool`, or NaN.
        """
        anchors = [ExternalLabelSet(pool, pool_energies, True), *self._comparable_sets]
        parts = []
        if estimator := self._warm_start_estimator:
            residuals, _ = estimator.compute_residuals(anchors)
            parts.append(estimator.model.labels.energies + estimate_offset(residuals))
        parts += [label_set.energies for label_set in self._comparable_sets]
        for index, (label_set, estimator) in enumerate(
            zip(self._shifted_sets, self._estimators, strict=True)
        ):
            energies = label_set.energies + estimator.estimate_formula_offsets(label_set, anchors)
            parts.append(energies)
            # The largest set anchors the others, so that they agree even before the campaign has a result.
            if index == 0:
                anchors.append(label_set._replace(energies=energies))
        return np.concatenate(parts)


def estimate_offset(residuals: np.ndarray, prior_offset: float = 0.0) -> float:
    """Return the median of `residuals` and `prior_offset`, which damps the effect of a single outlier."""
    return float(np.median(np.r_[residuals, prior_offset]))


class _SiteOnlyGP(AdditiveGP):
    """The fastest model that reads a geometry. It estimates offsets whatever the campaign's model is."""

    @staticmethod
    def build_inputs(config: SurrogateConfig, candidates: CandidateSet) -> ModelInputs:
        return build_site_clusters(require_geometries(candidates, config.model))


def _fit_offset_estimator(label_set: ExternalLabelSet) -> OffsetEstimator:
    rows = np.random.default_rng(0).permutation(len(label_set.energies))[:MAX_TUNING_LABELS]
    labels = Labels.from_converged(build_site_clusters(label_set.pool.take(rows)), label_set.energies[rows])
    return OffsetEstimator(
        _SiteOnlyGP.fit(FitRequest(SurrogateConfig(model="gp-hybrid"), labels, Pool.empty()))
    )
