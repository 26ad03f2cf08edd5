"""A campaign's model, on a pool of searched geometries and on external labels."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import fcc111

from catsieve import Model
from catsieve.acquisition.records import CampaignSnapshot, ExternalLabelSet, encode_states
from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.loop.planning.trainer import SurrogateTrainer
from catsieve.surrogates.additive_gp import AdditiveGP
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.model_file import load_surrogate
from catsieve.surrogates.trend import count_adsorbate_elements

SMILES_BY_FORMULA = {
    "OH": "O[Cu]", "O": "[Cu]O[Cu]", "CH": "[CH]([Cu])[Cu]", "CO": "[O][C][Cu]", "COH": "O[C][Cu]",
    "CCH": "[CH][C][Cu]", "OCH": "[CH]O[Cu]", "CCOH": "O[C][C][Cu]",
}  # fmt: skip
GEOMETRIES_PER_SPECIES = 8
EVERY_FOURTH_ROW = np.arange(0, 64, 4)
EVERY_SECOND_ROW = np.arange(0, 64, 2)


@pytest.fixture(scope="module")
def searched_data():
    """A pool and its energies. Those of one SMILES differ by height, and by a term in the cheap energy."""
    rng = np.random.default_rng(0)
    formulas = np.repeat(list(SMILES_BY_FORMULA), GEOMETRIES_PER_SPECIES).tolist()
    heights = rng.uniform(1.5, 2.0, len(formulas))
    frames = []
    for index, (formula, height) in enumerate(zip(formulas, heights, strict=True)):
        slab = fcc111("Cu", (2, 2, 2), vacuum=8)
        adsorbate = Atoms(formula)
        adsorbate.positions = [*rng.uniform(0, 2.5, 2), slab.positions[:, 2].max() + height]
        adsorbate.positions[:, 2] += 1.1 * np.arange(len(adsorbate))
        frame = slab + adsorbate
        frame.set_tags([0] * len(slab) + [2] * len(adsorbate))
        frame.info = {"name": f"g{index}", "group": formula, "smiles": SMILES_BY_FORMULA[formula]}
        frames.append(frame)
    pool = build_pool_from_frames(frames)
    latent_energies = rng.normal(0, 0.4, len(frames))
    counts = count_adsorbate_elements(pool)[:, [1, 6, 8]]
    pool.metadata["cheap_energy"] = counts @ [-12, -50, -120] + 2 * latent_energies
    return pool, counts @ [-0.2, 2.5, 1.0] + latent_energies + 0.3 * heights


@pytest.fixture(scope="module")
def geometric_data(searched_data):
    """A pool without SMILES or cheap energies, and energies that depend only on the geometry."""
    pool, _ = searched_data
    heights = np.array([pool.get_placement(row).positions[0, 2] for row in range(len(pool))])
    energies = count_adsorbate_elements(pool)[:, [1, 6, 8]] @ [-0.2, 0.5, 0.3] + heights - heights.mean()
    return replace(pool, metadata=pool.metadata[[]]), energies


@pytest.fixture(
    scope="module",
    params=[("gp-hybrid", {}), ("gp-mpnn", {"model": "gp-mpnn", "epochs": 1})],
    ids=["auto", "gp-mpnn"],
)
def few_label_fit(request, searched_data, tmp_path_factory):
    """The posterior and the saved model after a fit on every fourth row."""
    expected_model, settings = request.param
    pool, energies = searched_data
    directory = tmp_path_factory.mktemp("campaign")
    posterior = make_trainer(directory, **settings).compute_posterior(
        pool, make_snapshot(energies, EVERY_FOURTH_ROW)
    )
    model = Model.load(directory)
    assert model.surrogate.config.model == expected_model
    return posterior, model


def make_snapshot(energies, labeled_rows, external_labels=()):
    order = np.zeros(len(energies), int)
    order[labeled_rows] = np.arange(len(labeled_rows)) + 1
    return CampaignSnapshot(
        state_codes=encode_states(np.where(order, "done", "open")),
        energy=np.where(order, energies, np.nan),
        order=order,
        external_labels=external_labels,
    )


def make_trainer(directory, background=False, **settings):
    return SurrogateTrainer(SurrogateConfig(**settings), 0, directory, background)


def make_label_set(pool, energies, rows, is_comparable):
    return ExternalLabelSet(pool.take(rows), energies[rows], is_comparable)


def compute_test_error(posterior, energies, labeled_rows=()):
    """Return the mean absolute error on the rows without a label."""
    return np.abs(np.delete(posterior.mean.numpy() - energies, list(labeled_rows))).mean()


def test_few_labels_determine_element_offsets_and_cheap_energy_slope(searched_data, few_label_fit):
    _, energies = searched_data
    posterior, _ = few_label_fit
    assert compute_test_error(posterior, energies, EVERY_FOURTH_ROW) < 0.12
    assert posterior.duplicate_rows.tolist() == EVERY_FOURTH_ROW.tolist()


def test_saved_model_reproduces_posterior_mean(searched_data, few_label_fit):
    pool, _ = searched_data
    posterior, model = few_label_fit
    assert model.predict(pool)["predicted"].to_numpy() == pytest.approx(posterior.mean.numpy(), abs=1e-4)


def test_saved_model_gives_normalized_saliency(searched_data, few_label_fit):
    pool, _ = searched_data
    _, model = few_label_fit
    assert model.saliency(pool.take([9]))[0].arrays["saliency"].sum() == pytest.approx(1)


def test_saved_model_predicts_without_cheap_energies_at_larger_sigma(searched_data, few_label_fit):
    pool, energies = searched_data
    posterior, model = few_label_fit
    predictions = model.predict(replace(pool, metadata=pool.metadata.drop(columns="cheap_energy")))
    assert np.abs(predictions["predicted"] - energies).mean() < 0.45
    assert predictions["sigma"].mean() > posterior.sigma.mean()


def test_uninformative_cheap_energy_is_ignored(searched_data, tmp_path):
    pool, _ = searched_data
    energies = count_adsorbate_elements(pool)[:, 6] * 2.5
    posterior = make_trainer(tmp_path).compute_posterior(pool, make_snapshot(energies, EVERY_SECOND_ROW))
    assert compute_test_error(posterior, energies, EVERY_SECOND_ROW) < 0.03


def test_sample_correlation_matches_covariance(searched_data, tmp_path):
    pool, energies = searched_data
    posterior = make_trainer(tmp_path).compute_posterior(pool, make_snapshot(energies, [0, 8, 9]))
    rows = torch.arange(12, 40)
    expected = posterior.compute_covariance(rows) / posterior.sigma[rows] / posterior.sigma[rows, None]
    torch.manual_seed(0)
    samples = posterior.sample_standardized_errors(2000)[rows]
    assert samples.corrcoef().numpy() == pytest.approx(expected.numpy(), abs=0.12)


def test_hybrid_model_predicts_from_smiles_table(searched_data, tmp_path):
    pool, energies = searched_data
    make_trainer(tmp_path).compute_posterior(pool, make_snapshot(energies, np.arange(64)))
    table = pool.metadata.assign(name=pool.table["name"])[::GEOMETRIES_PER_SPECIES]
    expected = energies.reshape(-1, GEOMETRIES_PER_SPECIES).mean(axis=1)
    assert Model.load(tmp_path).predict(table)["predicted"].to_numpy() == pytest.approx(expected, abs=0.4)


@pytest.mark.parametrize("model", ["gp-smiles", "mol2vec-pls"])
def test_geometries_of_one_smiles_are_not_duplicates(searched_data, tmp_path, model):
    pool, energies = searched_data
    posterior = make_trainer(tmp_path, model=model).compute_posterior(
        pool, make_snapshot(energies, EVERY_SECOND_ROW)
    )
    assert compute_test_error(posterior, energies, EVERY_SECOND_ROW) < 0.5
    assert posterior.sigma.min() > 0.15
    covariance = posterior.compute_covariance(torch.tensor([1, 3]))
    assert 0 < covariance[0, 1] < 0.9 * covariance[0, 0]
    assert posterior.sample_standardized_errors(16).isfinite().all()


def test_pls_and_lda_are_alternative_means_of_each_other(searched_data, tmp_path):
    pool, energies = searched_data
    snapshot = make_snapshot(energies, np.arange(0, 64, 3))
    pls = make_trainer(tmp_path, model="mol2vec-pls").compute_posterior(pool, snapshot)
    lda = make_trainer(tmp_path, model="mol2vec-lda").compute_posterior(pool, snapshot)
    assert torch.equal(pls.alternative_mean, lda.mean)
    assert torch.equal(lda.alternative_mean, pls.mean)
    assert not torch.equal(pls.mean, lda.mean)


def test_pool_growth_during_refit_featurizes_only_new_rows(searched_data, tmp_path, monkeypatch):
    pool, energies = searched_data
    trainer = make_trainer(tmp_path, background=True)
    fit_allowed = threading.Event()
    original_fit = AdditiveGP.fit
    original_compute_pool_features = AdditiveGP.compute_pool_features
    featurized_counts = []

    def record_pool_size(model, candidates, cancel_event=None):
        featurized_counts.append(len(candidates))
        return original_compute_pool_features(model, candidates)

    def fit_when_allowed(request):
        assert fit_allowed.wait(120)
        return original_fit(request)

    def compute_posterior(pool_size, label_count):
        snapshot = make_snapshot(energies[:pool_size], np.arange(label_count) * 3)
        return trainer.compute_posterior(pool.take(range(pool_size)), snapshot)

    monkeypatch.setattr(AdditiveGP, "compute_pool_features", record_pool_size)
    compute_posterior(pool_size=40, label_count=6)
    monkeypatch.setattr(AdditiveGP, "fit", fit_when_allowed)
    assert len(compute_posterior(pool_size=48, label_count=12).mean) == 48
    fit_allowed.set()
    trainer._pending_fit.result(120)
    posterior = compute_posterior(pool_size=64, label_count=12)
    assert featurized_counts == [40, 8, 48, 16]
    assert posterior.mean.numpy() == pytest.approx(trainer.model.predict(pool)[0], abs=1e-4)


def test_new_elements_are_aligned_without_new_labels(searched_data, tmp_path):
    pool, energies = searched_data
    trainer = make_trainer(tmp_path)
    labeled_rows = np.arange(0, 16, 2)
    trainer.compute_posterior(pool.take(range(16)), make_snapshot(energies[:16], labeled_rows))
    mean = trainer.compute_posterior(pool, make_snapshot(energies, labeled_rows)).mean.numpy()
    last_species = slice(-GEOMETRIES_PER_SPECIES, None)
    assert np.corrcoef(mean[last_species], energies[last_species])[0, 1] > 0.9


def test_withdrawn_label_does_not_affect_model(searched_data, tmp_path):
    pool, energies = searched_data
    energies_with_outlier = energies.copy()
    energies_with_outlier[EVERY_FOURTH_ROW[0]] -= 40
    trainer = make_trainer(tmp_path / "withdrawn")
    trainer.compute_posterior(pool, make_snapshot(energies_with_outlier, EVERY_FOURTH_ROW))
    snapshot = make_snapshot(energies, EVERY_FOURTH_ROW[1:])
    expected = make_trainer(tmp_path / "fresh").compute_posterior(pool, snapshot).mean.numpy()
    assert trainer.compute_posterior(pool, snapshot).mean.numpy() == pytest.approx(expected, abs=1e-5)


def test_refit_of_warm_start_trains_on_earlier_labels_too(geometric_data, tmp_path):
    pool, energies = geometric_data
    make_trainer(tmp_path / "earlier", epochs=1).compute_posterior(pool, make_snapshot(energies, [0, 9]))
    trainer = make_trainer(tmp_path / "later", epochs=1, start_from=tmp_path / "earlier")
    trainer.compute_posterior(pool, make_snapshot(energies, EVERY_SECOND_ROW))
    assert trainer.model.training_label_count == 34


@pytest.mark.parametrize("settings", [{"epochs": 1}, {"model": "gp-hybrid"}], ids=str)
def test_external_labels_alone_train_model_that_resume_reuses(geometric_data, tmp_path, settings):
    full_pool, all_energies = geometric_data
    pool = full_pool.take(EVERY_FOURTH_ROW)
    energies = all_energies[EVERY_FOURTH_ROW]
    external_rows = np.delete(np.arange(64), EVERY_FOURTH_ROW)
    comparable_set = make_label_set(full_pool, all_energies, external_rows[:-4], is_comparable=True)
    shifted_set = make_label_set(full_pool, all_energies, external_rows[-4:], is_comparable=False)

    trainer = make_trainer(tmp_path, **settings)
    snapshot = make_snapshot(energies, [], (comparable_set,))
    assert trainer.count_external_labels(snapshot) == 44
    assert compute_test_error(trainer.compute_posterior(pool, snapshot), energies) < 0.15

    snapshot = make_snapshot(energies, [0, 1], (comparable_set, shifted_set))
    expected = trainer.compute_posterior(pool, snapshot).mean
    trainer.save_model(pool, snapshot, sigma_scale=1.0)
    assert torch.equal(make_trainer(tmp_path, **settings).compute_posterior(pool, snapshot).mean, expected)
    saved_model = load_surrogate(tmp_path)
    assert saved_model.training_label_count == 44
    assert len(saved_model.labels.energies) == 50


def test_each_label_set_and_formula_has_its_own_offset(geometric_data, tmp_path):
    """The first set has another oxygen reference, which must also shift its formulas without an anchor."""
    pool, energies = geometric_data
    oxygen_counts = count_adsorbate_elements(pool)[:, 8]
    row_sets = [np.arange(1, 64, 2), np.arange(2, 64, 4), np.array([4])]
    label_sets = tuple(
        make_label_set(pool, energies + offset, rows, is_comparable=False)
        for rows, offset in zip(row_sets, [2.5 * oxygen_counts, -1, 7], strict=True)
    )
    snapshot = make_snapshot(energies, [0, 8, 16, 24, 40], label_sets)
    posterior = make_trainer(tmp_path, model="gp-hybrid").compute_posterior(pool, snapshot)
    assert compute_test_error(posterior, energies) < 0.15
    assert load_surrogate(tmp_path).labels.energies[:49] == pytest.approx(energies[np.r_[*row_sets]], abs=0.4)


def test_label_sets_are_aligned_with_largest_before_any_result(geometric_data, tmp_path):
    pool, energies = geometric_data
    label_sets = (
        make_label_set(pool, energies + 3, EVERY_FOURTH_ROW, is_comparable=False),
        make_label_set(pool, energies, np.arange(1, 64, 2), is_comparable=False),
    )
    posterior = make_trainer(tmp_path, model="gp-hybrid").compute_posterior(
        pool, make_snapshot(energies, [], label_sets)
    )
    assert compute_test_error(posterior, energies) < 0.15
