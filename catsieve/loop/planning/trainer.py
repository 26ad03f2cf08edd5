"""A campaign's surrogate: the posterior conditions on every result, and the model refits as labels grow."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np
import torch

from catsieve.acquisition.records import PENDING_STATES, CampaignSnapshot
from catsieve.core.errors import InputError
from catsieve.loop.planning.external_labels import ExternalLabels, WarmStart
from catsieve.loop.planning.feature_cache import LARGE_POOL_SIZE, complete_pool_features, write_feature_cache
from catsieve.structures.pool import Pool
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.model_file import load_surrogate, save_surrogate
from catsieve.surrogates.network_surrogate import resolve_device
from catsieve.surrogates.parallel import set_thread_count
from catsieve.surrogates.pool_features import PoolFeatures
from catsieve.surrogates.posterior import Posterior
from catsieve.surrogates.registry import get_surrogate_class, resolve_config
from catsieve.surrogates.site_clusters import concatenate_inputs
from catsieve.surrogates.surrogate import FitRequest, Labels, Surrogate

# A warm start, or a model with this many imported labels, is first refitted at this many campaign labels.
MIN_FIRST_REFIT_LABELS = 20
MIN_ESTIMATE_SIGMA_EV = 1e-3  # a sigma of 0 would mark the label as converged


class SurrogateTrainer:
    """Fits, refits and saves a campaign's surrogate.

    Args:
        config: The `[surrogate]` section.
        seed: The campaign's seed.
        directory: The campaign directory, which holds the model file and the feature cache.
        background: Refit in a thread, and use the previous model until the refit ends.

    Raises:
        InputError: If the GPU is missing, or the plug-in or `start_from` cannot be loaded.
    """

    def __init__(self, config: SurrogateConfig, seed: int, directory: Path, background: bool) -> None:
        # Validate the device and the plug-in before any calculation starts.
        resolve_device(config)
        if config.is_plugin:
            config.create_plugin()
        self.seed = seed
        self.directory = directory
        self.background = background
        self.warm_start = WarmStart(config.start_from, config) if config.start_from else None
        self._given_config = self.warm_start.config if self.warm_start else config
        self.config = self._given_config  # resolved once there is a pool
        self.model: Surrogate | None = None
        self._warm_start_label_count = self.warm_start.label_count if self.warm_start else 0
        self._external_labels = ExternalLabels(self.config, self.warm_start, ())
        self._labeled_rows = np.empty(0, int)  # with a result or an estimate, in order of selection
        self._done_rows = np.empty(0, int)
        self._pool_features: PoolFeatures | None = None
        self._external_features: PoolFeatures | None = None
        self._executor = ThreadPoolExecutor(
            1, initializer=set_thread_count, initargs=(torch.get_num_threads(),)
        )
        self._cancel_event = Event()
        self._pending_fit: Future[tuple[Surrogate, PoolFeatures]] | None = None

    def close(self) -> None:
        """Cancel any background fit, without waiting for it."""
        self._cancel_event.set()
        self._executor.shutdown(wait=False)

    def count_external_labels(self, snapshot: CampaignSnapshot) -> int:
        """Return the number of labels in the warm start and in the imported runs of `snapshot`."""
        imported_count = sum(len(label_set.energies) for label_set in snapshot.external_labels)
        return self._warm_start_label_count + imported_count

    def uses_potential(self, pool: Pool) -> bool:
        """Return whether the model reads the pre-relaxations of `pool`, and so needs no label."""
        return bool(pool.prerelaxations) and resolve_config(self._given_config, pool).model == "gp-potential"

    def start_early_fit(self, pool: Pool, snapshot: CampaignSnapshot, required_label_count: int) -> None:
        """Start a large pool's first fit in the background, before workers have to wait for it.

        The model is first needed at `required_label_count` labels. It may lag that count by the refit growth
        factor, like any model between refits.
        """
        if not self.background or len(pool) < LARGE_POOL_SIZE or self.model or self._pending_fit:
            return
        self._synchronize(pool, snapshot)
        min_label_count = max(required_label_count / get_surrogate_class(self.config).refit_growth_factor, 2)
        is_due = min_label_count <= len(self._labeled_rows) < required_label_count
        if is_due and not self._load_saved_model(snapshot):
            self._start_background_fit(pool, snapshot)

    def compute_posterior(self, pool: Pool, snapshot: CampaignSnapshot) -> Posterior:
        """Return the posterior over `pool`, given every label in `snapshot`. Refit if that is due.

        An `estimated_energy` is a noisy label, with the error `estimate_sigma`.
        """
        self._synchronize(pool, snapshot)
        model = self._update_model(pool, snapshot)
        self._pool_features = complete_pool_features(self.directory, model, pool, self._pool_features)
        label_features = self._pool_features[self._labeled_rows]
        energies, sigmas = self._get_label_values(pool, snapshot)
        if external := self._external_labels:
            self._external_features = self._external_features or model.compute_features(external.inputs)
            label_features = PoolFeatures.concatenate(self._external_features, label_features)
        label_rows = np.r_[np.full(len(external), -1), self._labeled_rows]
        return model.posterior_class(
            model.prior, self._pool_features, label_features, energies, sigmas, label_rows
        )

    def save_model(self, pool: Pool, snapshot: CampaignSnapshot, sigma_scale: float) -> None:
        """Save the model with every label of `snapshot` and `sigma_scale`, for `predict` and `start_from`."""
        self._synchronize(pool, snapshot)
        if not self.model or not (len(self._labeled_rows) or self._external_labels):
            return
        new_imported_count = self._external_labels.imported_label_count - self.model.imported_label_count
        model = replace(
            self.model,
            labels=self._collect_labels(pool, snapshot),
            sigma_scale=sigma_scale,
            new_imported_label_count=new_imported_count,
        )
        save_surrogate(model, self.directory)

    def _synchronize(self, pool: Pool, snapshot: CampaignSnapshot) -> None:
        """Resolve the config for `pool`, and update the labeled rows and the external labels."""
        is_done = snapshot.has_state("done")
        if not is_done[self._done_rows].all():
            # A result was withdrawn, so weights that were trained on it must not seed the next fit.
            self._replace_model(None, None)
        self._done_rows = np.flatnonzero(is_done)
        labeled_rows = np.flatnonzero(np.isfinite(_get_label_energies(snapshot)))
        self._labeled_rows = labeled_rows[np.argsort(snapshot.order[labeled_rows])]
        # The first pre-relaxations may arrive after a model without them was fitted.
        config = resolve_config(self._given_config if self.uses_potential(pool) else self.config, pool)
        is_other_model = config.model != self.config.model
        self.config = config
        if is_other_model:
            self._replace_model(None, None)
        if is_other_model or snapshot.external_labels is not self._external_labels.label_sets:
            self._external_labels = ExternalLabels(self.config, self.warm_start, snapshot.external_labels)
            self._external_features = None

    def _update_model(self, pool: Pool, snapshot: CampaignSnapshot) -> Surrogate:
        """Return the most recent model, after running or starting any fit that is due."""
        if self._pending_fit and (self._pending_fit.done() or not self.model):
            self._commit_fit(pool, *self._pending_fit.result())
        self.model = self.model or self._load_saved_model(snapshot) or self._get_warm_start_model()
        if not self.model:
            return self._run_fit(pool, snapshot)
        if not self._pending_fit and self._is_refit_due(self.model, pool):
            if not self.background:
                self._pool_features = None  # free their memory before the next are computed
                return self._run_fit(pool, snapshot)
            self._start_background_fit(pool, snapshot)
        return self.model

    def _is_refit_due(self, model: Surrogate, pool: Pool) -> bool:
        def has_grown(count: int, count_at_fit: int) -> bool:
            return count > max(count_at_fit, 0) and count >= model.refit_growth_factor * count_at_fit

        label_count = len(self._labeled_rows)
        # With a growth factor of 1, the posterior ignores new labels, so a refit is never deferred.
        is_pretrained = self.warm_start or model.imported_label_count >= MIN_FIRST_REFIT_LABELS
        is_deferred = model.refit_growth_factor > 1 and is_pretrained and label_count < MIN_FIRST_REFIT_LABELS
        return (
            (has_grown(label_count, self._count_own_training_labels(model)) and not is_deferred)
            or has_grown(self._external_labels.imported_label_count, model.imported_label_count)
            or model.is_stale(pool)
        )

    def _count_own_training_labels(self, model: Surrogate) -> int:
        return model.training_label_count - self._warm_start_label_count - model.imported_label_count

    def _collect_labels(self, pool: Pool, snapshot: CampaignSnapshot) -> Labels:
        """Return the external labels, followed by the campaign's own."""
        parts = [self._external_labels.inputs] if self._external_labels else []
        if len(self._labeled_rows):
            parts.append(
                get_surrogate_class(self.config).build_inputs(self.config, pool.take(self._labeled_rows))
            )
        return Labels(concatenate_inputs(*parts), *self._get_label_values(pool, snapshot))

    def _get_label_values(self, pool: Pool, snapshot: CampaignSnapshot) -> tuple[np.ndarray, np.ndarray]:
        """Return the energies and sigmas in eV of the external labels, followed by the campaign's own."""
        rows = self._labeled_rows
        pool_energies = _get_label_energies(snapshot)
        energies = pool_energies[rows]
        sigmas = np.where(
            np.isfinite(snapshot.energy[rows]),
            0,
            np.fmax(snapshot.estimate_sigma[rows], MIN_ESTIMATE_SIGMA_EV),
        )
        if external := self._external_labels:
            energies = np.r_[external.compute_aligned_energies(pool, pool_energies), energies]
            sigmas = np.r_[external.sigmas, sigmas]
        return energies, sigmas

    def _get_warm_start_model(self) -> Surrogate | None:
        if not self.warm_start:
            return None
        return replace(self.warm_start.model, imported_label_count=0, new_imported_label_count=0)

    def _load_saved_model(self, snapshot: CampaignSnapshot) -> Surrogate | None:
        """Return the previous run's model, unless the config or the energies have changed since."""
        try:
            model = load_surrogate(self.directory, self.config.device)
        except InputError:  # a missing or damaged model is fitted again
            return None
        imported_count = model.imported_label_count + model.new_imported_label_count
        own_labels = slice(self._warm_start_label_count + imported_count, None)
        own_energies = model.labels.energies[own_labels]
        is_converged = model.labels.sigmas[own_labels] == 0  # an estimate may have been refined since
        is_current = (
            (len(own_energies) or imported_count)
            and imported_count <= self._external_labels.imported_label_count
            and np.isin(own_energies[is_converged], snapshot.energy).all()
            and model.config.identity_settings == self.config.identity_settings
        )
        return model if is_current else None

    def _build_fit_request(self, pool: Pool, snapshot: CampaignSnapshot) -> FitRequest:
        labels = self._collect_labels(pool, snapshot)
        new_label_count = 0
        if self.model:
            new_label_count = max(len(self._labeled_rows) - self._count_own_training_labels(self.model), 0)
        return FitRequest(
            config=self.config,
            labels=labels,
            candidates=pool,
            seed=self.seed + len(labels.energies),
            previous_model=self.model,
            new_label_count=new_label_count,
            cancel_event=self._cancel_event,
        )

    def _run_fit(self, pool: Pool, snapshot: CampaignSnapshot) -> Surrogate:
        request = self._build_fit_request(pool, snapshot)
        model, features = _fit_and_featurize(request, self._external_labels.imported_label_count)
        self._commit_fit(pool, model, features)
        return model

    def _start_background_fit(self, pool: Pool, snapshot: CampaignSnapshot) -> None:
        request = self._build_fit_request(pool, snapshot)
        imported_count = self._external_labels.imported_label_count
        self._pending_fit = self._executor.submit(_fit_and_featurize, request, imported_count)

    def _commit_fit(self, pool: Pool, model: Surrogate, features: PoolFeatures) -> None:
        self._replace_model(model, features)
        if len(model.labels.energies):
            save_surrogate(model, self.directory)
        write_feature_cache(self.directory, model, features, pool)

    def _replace_model(self, model: Surrogate | None, features: PoolFeatures | None) -> None:
        self.model = model
        self._pool_features = features
        self._external_features = None
        self._pending_fit = None


def _fit_and_featurize(request: FitRequest, imported_label_count: int) -> tuple[Surrogate, PoolFeatures]:
    model = get_surrogate_class(request.config).fit(request)
    model = replace(model, imported_label_count=imported_label_count)
    return model, model.compute_pool_features(request.candidates, request.cancel_event)


def _get_label_energies(snapshot: CampaignSnapshot) -> np.ndarray:
    """Return each row's result, or else its estimate, in eV; NaN if it has neither."""
    return np.where(
        snapshot.has_state("estimated", *PENDING_STATES), snapshot.estimated_energy, snapshot.energy
    )
