"""The behavior that every network surrogate must have."""

import numpy as np
import pytest
import torch
from ase import Atoms
from botorch.acquisition import qLogExpectedImprovement
from safetensors import safe_open

from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.surrogates.config import MODEL_FILE, SurrogateConfig
from catsieve.surrogates.model_file import load_surrogate, save_surrogate
from catsieve.surrogates.training import train_surrogate

CONFIGS = {
    "gp-mpnn": SurrogateConfig(members=2, epochs=15),
    "ensemble": SurrogateConfig(model="ensemble", members=3, epochs=25),
    "lcg-mpnn": SurrogateConfig(model="lcg-mpnn", epochs=30, lcg={"steps": 3, "batch": 12}),
    "lcg-ensemble": SurrogateConfig(
        model="lcg-mpnn", head="ensemble", members=2, epochs=30, lcg={"steps": 3, "batch": 12}
    ),
}
TEST_ROWS = [3, 12, 17, 30, 45]


@pytest.fixture(scope="module", params=CONFIGS)
def config(request):
    return CONFIGS[request.param]


@pytest.fixture(scope="module")
def pool(dataset):
    return build_pool_from_frames(dataset.frames)


@pytest.fixture(scope="module")
def model(config, dataset, pool):
    rows = np.delete(np.arange(len(pool)), TEST_ROWS)
    return train_surrogate(config, pool.take(rows), dataset.energies[rows])


@pytest.fixture
def posterior(model, build_frame):
    """The posterior over nine candidates with unseen dopants."""
    frames = [build_frame(dopant, site) for dopant in ("Au", "Co", "Ir") for site in ("fcc", "hcp", "ontop")]
    return model.compute_posterior(model.compute_pool_features(build_pool_from_frames(frames)))


def predict_frames(model, frames):
    """Return the energies and sigmas, of shape (2, frames)."""
    renamed_frames = [Atoms(frame, info={"name": str(index)}) for index, frame in enumerate(frames)]
    return np.array(model.predict(build_pool_from_frames(renamed_frames)))


def get_botorch_inputs(posterior):
    return torch.arange(len(posterior.mean), dtype=torch.double)[:, None]


def translate_atoms(atoms, rng):
    atoms.translate(rng.uniform(-6, 6, 3) * [1, 1, 0.2])
    atoms.wrap()
    return atoms


def rotate_about_normal(atoms, rng):
    atoms.rotate(rng.uniform(0, 360), "z", rotate_cell=True)
    return atoms


def rotate_about_random_axis(atoms, rng):
    atoms.rotate(rng.uniform(20, 160), rng.normal(size=3), rotate_cell=True)
    return atoms


def permute_atoms(atoms, rng):
    return atoms[rng.permutation(len(atoms))]


def repeat_slab(atoms, rng):
    return atoms[atoms.get_tags() != 2].repeat((2, 3, 1)) + atoms[atoms.get_tags() == 2]


@pytest.mark.parametrize(
    "transform", [translate_atoms, rotate_about_normal, rotate_about_random_axis, permute_atoms, repeat_slab]
)
def test_prediction_is_invariant(model, dataset, transform):
    rng = np.random.default_rng(0)
    frames = [dataset.frames[row] for row in TEST_ROWS]
    transformed_frames = [transform(frame.copy(), rng) for frame in frames]
    assert predict_frames(model, transformed_frames) == pytest.approx(predict_frames(model, frames), abs=2e-3)


def test_model_beats_mean_predictor_on_test_rows(model, dataset):
    predicted, sigma = predict_frames(model, [dataset.frames[row] for row in TEST_ROWS])
    expected = dataset.energies[TEST_ROWS]
    assert np.abs(predicted - expected).mean() < 0.6 * np.abs(dataset.energies.mean() - expected).mean()
    assert (sigma > 0).all()


def test_prediction_is_independent_of_batch(model, dataset, build_frame):
    frame = dataset.frames[12]
    batched = predict_frames(model, [frame, build_frame("Ni", "fcc", "COHNHCH")])
    assert batched[:, :1] == pytest.approx(predict_frames(model, [frame]), abs=1e-4)


def test_unseen_element_has_larger_sigma(model, build_frame):
    frames = [build_frame("Ni", "bridge"), build_frame("Cs", "bridge", "S")]
    _, (seen_sigma, unseen_sigma) = predict_frames(model, frames)
    assert unseen_sigma > seen_sigma


def test_save_writes_one_safetensors_file(model, tmp_path):
    save_surrogate(model, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [MODEL_FILE]
    with safe_open(tmp_path / MODEL_FILE, "numpy") as file:
        assert file.get_tensor("energies") == pytest.approx(model.labels.energies)


def test_load_restores_cached_label_features(model, tmp_path):
    save_surrogate(model, tmp_path)
    cached_features = vars(load_surrogate(tmp_path))["label_features"]
    assert torch.equal(cached_features.kernel_inputs, model.label_features.kernel_inputs)


def test_loaded_model_gives_same_predictions(model, dataset, tmp_path):
    save_surrogate(model, tmp_path)
    expected = predict_frames(model, dataset.frames)
    assert predict_frames(load_surrogate(tmp_path), dataset.frames) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("rows", "energies"),
    [
        ([0, 9], [-2.0, -1.0]),
        ([0, 9, 20, 33], [-1.5] * 4),
        ([0, 0, 0, 9], [-2.0, -2.1, -2.05, -1.0]),
        ([0, 0], [-2.0, -2.0]),
    ],
    ids=["two", "constant", "repeated", "one geometry"],
)
def test_degenerate_labels_give_bounded_predictions(config, pool, rows, energies):
    energies = np.array(energies)
    model = train_surrogate(config.model_copy(update={"epochs": 2}), pool.take(rows), energies)
    predicted, sigma = model.predict(pool)
    assert predicted[0] == pytest.approx(np.median(energies[np.array(rows) == 0]))
    assert np.abs(predicted - energies.mean()).max() < 2
    assert np.isfinite(sigma).all()
    assert sigma.min() > 0


def test_seed_determines_model(config, dataset, pool):
    short_config = config.model_copy(update={"epochs": 2})

    def train_and_predict(seed):
        return train_surrogate(short_config, pool.take(range(20)), dataset.energies[:20], seed).predict(pool)[
            0
        ]

    expected = train_and_predict(seed=1)
    assert train_and_predict(seed=1) == pytest.approx(expected, abs=1e-6)
    assert train_and_predict(seed=2) != pytest.approx(expected, abs=1e-6)


def test_botorch_posterior_variance_matches_sigma(posterior):
    variance = posterior.posterior(get_botorch_inputs(posterior)).variance
    assert variance.sqrt()[:, 0].numpy() == pytest.approx(posterior.sigma.numpy(), abs=1e-3)


def test_sample_correlation_matches_botorch_posterior(posterior):
    covariance = posterior.posterior(get_botorch_inputs(posterior)).covariance_matrix
    expected = covariance / posterior.sigma / posterior.sigma[:, None]
    torch.manual_seed(0)
    samples = torch.cat([posterior.sample_standardized_errors(500) for _ in range(12)], dim=1)
    assert samples.corrcoef().numpy() == pytest.approx(expected.numpy(), abs=0.15)


def test_botorch_acquisition_function_accepts_posterior(posterior):
    rows = get_botorch_inputs(posterior)
    acquisition_function = qLogExpectedImprovement(posterior, best_f=-1.0, X_pending=rows[:2])
    assert acquisition_function(rows[:, None]).isfinite().all()


def test_embeddings_distinguish_candidates(model, pool):
    assert len(np.unique(model.compute_embeddings(pool).round(5), axis=0)) > len(pool) / 2


def test_saliency_is_normalized_and_favors_adsorbate_over_bottom_layer(model, pool):
    saliency = model.compute_saliency(pool, 6)
    lowest_atom = pool.build_atoms(6).positions[:, 2].argmin()
    assert saliency.sum() == pytest.approx(1)
    assert saliency[lowest_atom] < saliency[-1]


def test_posterior_subsamples_labels_above_limit(model, pool, monkeypatch):
    expected, _ = model.predict(pool)
    monkeypatch.setattr("catsieve.surrogates.posterior.RECENT_LABEL_COUNT", 5)
    monkeypatch.setattr("catsieve.surrogates.posterior.MAX_OLDER_LABEL_COUNT", 20)
    posterior = model.compute_posterior(model.compute_pool_features(pool))
    assert len(posterior.label_features) == 25
    assert posterior.mean.numpy() == pytest.approx(expected, abs=0.3)
