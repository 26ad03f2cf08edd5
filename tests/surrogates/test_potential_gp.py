"""`gp-potential`, on made-up pre-relaxations whose energies differ from the labels in known ways."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase.build import add_adsorbate, fcc111

from catsieve.acquisition.records import CampaignSnapshot, ExternalLabelSet, encode_states
from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.core.errors import InputError
from catsieve.loop.planning.trainer import SurrogateTrainer
from catsieve.structures.prerelaxation import Prerelaxation
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.model_file import load_surrogate, save_surrogate
from catsieve.surrogates.surrogate import Surrogate
from catsieve.surrogates.training import train_surrogate

DOPANT_ENERGIES = {"Cu": 0.0, "Ni": -0.6, "Ag": 0.5, "Pt": 0.1, "Au": 0.7, "Al": -1.2}
STARTS_PER_DOPANT = 20
ROW_COUNT = STARTS_PER_DOPANT * len(DOPANT_ENERGIES)
LABELED_ROWS = np.arange(0, ROW_COUNT, 3)
UNLABELED_ROWS = np.delete(np.arange(ROW_COUNT), LABELED_ROWS)
DOPANT_INDEX = 4


@pytest.fixture(scope="module")
def starts():
    rng = np.random.default_rng(0)
    frames = []
    for dopant in np.repeat(list(DOPANT_ENERGIES), STARTS_PER_DOPANT):
        atoms = fcc111("Cu", (2, 2, 2), vacuum=7)
        atoms.symbols[DOPANT_INDEX] = dopant
        add_adsorbate(
            atoms, "O", rng.uniform(1.3, 1.8), rng.uniform(-1, 1, 2) + atoms.positions[DOPANT_INDEX, :2]
        )
        atoms.set_tags([0] * 8 + [2])
        atoms.info = {"name": f"site{len(frames)}", "group": dopant}
        frames.append(atoms)
    return build_pool_from_frames(frames)


@pytest.fixture(scope="module")
def smooth_energies():
    """The part of the energies that the starts reveal."""
    return np.repeat(list(DOPANT_ENERGIES.values()), STARTS_PER_DOPANT) - 2


@pytest.fixture(scope="module")
def energies(smooth_energies):
    """Only a pre-relaxation reveals the random part."""
    return smooth_energies + np.random.default_rng(1).normal(0, 0.3, ROW_COUNT)


@pytest.fixture
def featurized_counts(monkeypatch):
    """The row count of each `compute_pool_features` call."""
    counts = []
    compute_pool_features = Surrogate.compute_pool_features

    def record_pool_size(model, candidates, *arguments):
        counts.append(len(candidates))
        return compute_pool_features(model, candidates, *arguments)

    monkeypatch.setattr(Surrogate, "compute_pool_features", record_pool_size)
    return counts


def attach_prerelaxations(pool, potential_energies, rows=range(ROW_COUNT), fingerprint="first", **fields):
    entries = {}
    for row in rows:
        entry = Prerelaxation(
            energy=potential_energies[row],
            start_energy=potential_energies[row] + 0.5,
            positions=pool.build_atoms(row).positions,
            features=np.empty(0),
            is_converged=True,
            anomaly=None,
            minimum=pool.table["name"][row],
        )
        entries[row] = replace(entry, **{name: values[row] for name, values in fields.items()})
    return pool.with_prerelaxations(entries, {"fingerprint": fingerprint}, {})


def make_snapshot(energies, labeled_rows=LABELED_ROWS, **fields):
    order = np.zeros(len(energies), int)
    order[labeled_rows] = np.arange(len(labeled_rows)) + 1
    states = encode_states(np.where(order, "done", "open"))
    return CampaignSnapshot(states, np.where(order, energies, np.nan), order, **fields)


def make_trainer(directory, **settings):
    return SurrogateTrainer(SurrogateConfig(**settings), 0, directory, background=False)


def compute_error(posterior, energies, rows=UNLABELED_ROWS):
    return np.abs(posterior.mean.numpy() - energies)[rows].mean()


def test_posterior_without_labels_follows_potential(starts, energies, tmp_path):
    pool = attach_prerelaxations(starts, energies)
    trainer = make_trainer(tmp_path)
    assert trainer.uses_potential(pool)
    posterior = trainer.compute_posterior(pool, make_snapshot(energies, []))
    assert posterior.mean.numpy() == pytest.approx(energies, abs=0.25)
    assert 0.3 < posterior.sigma.min() <= posterior.sigma.max() < 1.5

    covariance = posterior.compute_covariance(torch.arange(ROW_COUNT))
    correlation = covariance / posterior.sigma / posterior.sigma[:, None]
    assert correlation[0, 1:STARTS_PER_DOPANT].mean() > correlation[0, STARTS_PER_DOPANT:].mean() > 0
    torch.manual_seed(0)
    samples = torch.cat([posterior.sample_standardized_errors(500) for _ in range(6)], dim=1)
    assert samples.corrcoef().numpy() == pytest.approx(correlation.numpy(), abs=0.15)


def test_shifted_potential_earns_its_weight(starts, energies, tmp_path):
    pool = attach_prerelaxations(starts, energies + 7)
    posterior = make_trainer(tmp_path).compute_posterior(pool, make_snapshot(energies))
    assert posterior.potential_weight > 0.9
    assert compute_error(posterior, energies) < 0.03
    assert posterior.sigma.median() < 0.1


@pytest.mark.parametrize("noise_std", [0.5, 10])
def test_random_potential_loses_its_weight(starts, smooth_energies, tmp_path, noise_std):
    pool = attach_prerelaxations(starts, np.random.default_rng(2).normal(0, noise_std, ROW_COUNT))
    posterior = make_trainer(tmp_path).compute_posterior(pool, make_snapshot(smooth_energies))
    assert posterior.potential_weight < 0.1
    assert compute_error(posterior, smooth_energies) < 0.1


@pytest.mark.parametrize("error", [10, -1e6])
def test_large_error_on_one_element_is_doubted_and_learned(starts, energies, tmp_path, error):
    is_affected = starts.table["group"].to_numpy() == "Al"
    pool = attach_prerelaxations(starts, energies + error * is_affected)
    trainer = make_trainer(tmp_path)
    posterior = trainer.compute_posterior(
        pool, make_snapshot(energies, LABELED_ROWS[~is_affected[LABELED_ROWS]])
    )
    assert (np.abs(posterior.mean.numpy() - energies) < 2 * posterior.sigma.numpy())[is_affected].all()

    posterior = trainer.compute_posterior(pool, make_snapshot(energies))
    assert compute_error(posterior, energies, is_affected) < 0.3
    assert compute_error(posterior, energies, ~is_affected) < 0.05


def test_features_reveal_error_of_potential(starts, energies, tmp_path):
    features = np.random.default_rng(3).normal(size=(ROW_COUNT, 4))
    pool = attach_prerelaxations(
        starts, energies + 0.4 * features[:, 0], features=features, feature_changes=features
    )
    posterior = make_trainer(tmp_path).compute_posterior(pool, make_snapshot(energies))
    assert compute_error(posterior, energies) < 0.05


def test_doubtful_and_failed_rows_have_wider_sigma(starts, energies, tmp_path):
    rows = np.arange(ROW_COUNT)
    pool = attach_prerelaxations(starts, np.where(rows == 2, np.nan, energies), is_converged=rows != 1)
    sigmas = [
        make_trainer(tmp_path).compute_posterior(candidates, make_snapshot(energies, [])).sigma
        for candidates in (pool, attach_prerelaxations(starts, energies))
    ]
    assert (sigmas[0][1:3] > 1.02 * sigmas[1][1:3]).all()


def test_pool_of_failed_relaxations_is_predicted_from_starts(starts, smooth_energies, tmp_path):
    pool = attach_prerelaxations(starts, np.full(ROW_COUNT, np.nan))
    posterior = make_trainer(tmp_path).compute_posterior(pool, make_snapshot(smooth_energies))
    assert compute_error(posterior, smooth_energies) < 0.1


def test_unrelaxed_rows_are_imputed_until_they_are_relaxed(starts, energies, tmp_path, featurized_counts):
    unrelaxed_rows = UNLABELED_ROWS[::4]
    partial_pool = attach_prerelaxations(
        starts, energies, np.delete(np.arange(ROW_COUNT), unrelaxed_rows).tolist()
    )
    trainer = make_trainer(tmp_path)
    posterior = trainer.compute_posterior(partial_pool, make_snapshot(energies))
    assert 0.15 < compute_error(posterior, energies, unrelaxed_rows) < 0.4
    assert 0.2 < posterior.sigma[unrelaxed_rows].mean() < 0.5

    posterior = trainer.compute_posterior(attach_prerelaxations(starts, energies), make_snapshot(energies))
    assert featurized_counts == [ROW_COUNT, len(unrelaxed_rows)]
    assert compute_error(posterior, energies, unrelaxed_rows) < 0.03


def test_new_potential_refits_model(starts, energies, tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.compute_posterior(attach_prerelaxations(starts, -energies), make_snapshot(energies))
    pool = attach_prerelaxations(starts, energies, fingerprint="second")
    assert trainer.compute_posterior(pool, make_snapshot(energies)).potential_weight > 0.9
    assert load_surrogate(tmp_path).potential_record["source"]["fingerprint"] == "second"


def test_new_composition_makes_model_stale(starts, energies, build_frame):
    pool = attach_prerelaxations(starts, energies)
    model = train_surrogate(SurrogateConfig(), pool.take([0, 1]), energies[:2], pool=pool)
    assert not model.is_stale(pool)
    for adsorbate, is_stale in (("O", False), ("OH", True)):
        other_pool = build_pool_from_frames([build_frame("Ni", "fcc", adsorbate)])
        assert model.is_stale(attach_prerelaxations(other_pool, energies, [0])) == is_stale


def test_feature_cache_is_updated_for_new_prerelaxations(
    starts, energies, tmp_path, monkeypatch, featurized_counts
):
    monkeypatch.setattr("catsieve.loop.planning.feature_cache.LARGE_POOL_SIZE", ROW_COUNT)
    monkeypatch.setattr("catsieve.loop.planning.feature_cache.VERIFIED_ROW_COUNT", 3)
    snapshot = make_snapshot(energies)
    make_trainer(tmp_path).compute_posterior(attach_prerelaxations(starts, energies, range(110)), snapshot)
    pool = attach_prerelaxations(starts, energies)
    resumed = make_trainer(tmp_path).compute_posterior(pool, snapshot)
    assert featurized_counts == [ROW_COUNT, 3, 10]
    assert resumed.mean.numpy() == pytest.approx(load_surrogate(tmp_path).predict(pool)[0], abs=0.03)


def test_imported_labels_need_no_prerelaxation(starts, energies, tmp_path):
    imported = ExternalLabelSet(starts.take(LABELED_ROWS), energies[LABELED_ROWS], is_comparable=True)
    snapshot = make_snapshot(energies, [], external_labels=(imported,))
    posterior = make_trainer(tmp_path).compute_posterior(
        attach_prerelaxations(starts, energies + 1), snapshot
    )
    assert compute_error(posterior, energies) < 0.15


@pytest.mark.parametrize("fingerprint", ["first", "second", None])
def test_warm_start_works_with_any_potential(starts, energies, tmp_path, fingerprint):
    make_trainer(tmp_path / "earlier").compute_posterior(
        attach_prerelaxations(starts, energies), make_snapshot(energies)
    )
    shift = 2 * (fingerprint == "second")
    pool = attach_prerelaxations(starts, energies + shift, fingerprint=fingerprint) if fingerprint else starts
    trainer = make_trainer(tmp_path / "later", start_from=tmp_path / "earlier")
    posterior = trainer.compute_posterior(pool, make_snapshot(energies, UNLABELED_ROWS[:2]))
    assert compute_error(posterior, energies) < (0.15 if fingerprint else 0.3)


def test_saved_model_predicts_and_explains(starts, energies, tmp_path):
    pool = attach_prerelaxations(starts, energies)
    model = train_surrogate(SurrogateConfig(), pool.take(LABELED_ROWS), energies[LABELED_ROWS])
    save_surrogate(model, tmp_path)
    loaded = load_surrogate(tmp_path)
    assert loaded.config.model == "gp-potential"
    expected = np.array(model.predict(pool))
    assert np.array(loaded.predict(pool)) == pytest.approx(expected)
    assert np.array(loaded.predict(pool.take([4]))) == pytest.approx(expected[:, [4]], abs=1e-3)
    assert len(np.unique(loaded.compute_embeddings(starts), axis=0)) == ROW_COUNT
    saliency = loaded.compute_saliency(pool, 4)
    assert saliency.sum() == pytest.approx(1)
    assert saliency[-1] > saliency[0]


def test_explicit_model_ignores_potential(starts, energies, tmp_path):
    pool = attach_prerelaxations(starts, energies)
    trainer = make_trainer(tmp_path, model="gp-mpnn", epochs=1)
    assert not trainer.uses_potential(pool)
    assert trainer.compute_posterior(pool, make_snapshot(energies)).potential_weight is None


def test_model_without_potential_is_rejected(starts, energies):
    with pytest.raises(InputError, match="gp-potential needs a potential"):
        train_surrogate(SurrogateConfig(model="gp-potential"), starts, energies)


@pytest.fixture
def small_networks(monkeypatch, tmp_path):
    """Enables the networks for a small pool, with a short pretraining."""
    monkeypatch.setenv("CATSIEVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("catsieve.surrogates.potential_gp.MIN_PRETRAINING_ROW_COUNT", ROW_COUNT)
    monkeypatch.setattr("catsieve.surrogates.potential_gp.MIN_FINE_TUNING_LABEL_COUNT", 5)
    monkeypatch.setattr("catsieve.surrogates.potential_network.PRETRAINING_ATOM_COUNT", 15_000)


@pytest.mark.usefixtures("small_networks")
def test_pretrained_network_predicts_unlabeled_dopants_and_is_cached(
    starts, smooth_energies, tmp_path, monkeypatch
):
    pool = attach_prerelaxations(starts, smooth_energies + 3)
    snapshot = make_snapshot(smooth_energies, LABELED_ROWS[:12])
    posterior = make_trainer(tmp_path / "first", epochs=2).compute_posterior(pool, snapshot)
    network_energies = posterior.pool_features.member_energies[:, 1].numpy()
    assert np.corrcoef(network_energies, smooth_energies)[0, 1] > 0.8
    assert np.median(network_energies - smooth_energies) == pytest.approx(0, abs=0.4)
    assert load_surrogate(tmp_path / "first").predict(pool)[0] == pytest.approx(
        posterior.mean.numpy(), abs=1e-4
    )

    monkeypatch.delattr("catsieve.surrogates.ensemble.Ensemble.create")
    repeated = make_trainer(tmp_path / "second", epochs=2).compute_posterior(pool, snapshot)
    assert torch.equal(repeated.mean, posterior.mean)


@pytest.mark.usefixtures("small_networks")
def test_network_has_no_weight_beside_exact_potential(starts, energies, tmp_path):
    pool = attach_prerelaxations(starts, energies)
    trainer = make_trainer(tmp_path, epochs=1)
    assert (
        trainer.compute_posterior(pool, make_snapshot(energies, LABELED_ROWS[::2])).prior.network_weight
        < 0.05
    )
    trainer.model = replace(trainer.model, prior=replace(trainer.model.prior, network_weight=0.8))
    assert trainer.compute_posterior(pool, make_snapshot(energies)).prior.network_weight < 0.5


def test_smiles_groups_replace_useless_potential(starts, tmp_path):
    has_surface_bond = np.random.default_rng(4).random(ROW_COUNT) < 0.5
    metadata = starts.metadata.assign(smiles=np.where(has_surface_bond, "[Cu]O[Cu]", "[O][Cu]"))
    pool = attach_prerelaxations(replace(starts, metadata=metadata), np.zeros(ROW_COUNT))
    energies = -1.0 * has_surface_bond
    assert (
        compute_error(make_trainer(tmp_path).compute_posterior(pool, make_snapshot(energies)), energies)
        < 0.05
    )
