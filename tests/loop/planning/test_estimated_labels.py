"""Estimated energies as noisy labels of a campaign's surrogate."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase.build import add_adsorbate, fcc111

from catsieve.acquisition.records import CampaignSnapshot, encode_states
from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.loop.planning.trainer import SurrogateTrainer
from catsieve.surrogates.config import SurrogateConfig
from catsieve.surrogates.model_file import load_surrogate

STATES = ["done"] * 8 + ["estimated", "estimated", "running"] + ["open"] * 9
ESTIMATED_ROWS = [8, 9, 10]
ESTIMATE_SIGMAS = [0.03, 0.3, 0.05]
SETTINGS = {
    "gp-mpnn": {"epochs": 1},
    "gp-hybrid": {"model": "gp-hybrid"},
    "gp-smiles": {"model": "gp-smiles"},
}


@pytest.fixture(scope="module")
def pool():
    rng = np.random.default_rng(0)
    frames = []
    for index in range(len(STATES)):
        atoms = fcc111("Cu", (2, 2, 2), vacuum=8)
        add_adsorbate(atoms, "O", rng.uniform(1.3, 1.9), rng.uniform(0, 2.5, 2))
        atoms.set_tags([0] * 8 + [2])
        atoms.info = {"name": f"site{index}", "group": "O", "smiles": "[Cu]O[Cu]"}
        frames.append(atoms)
    return build_pool_from_frames(frames)


@pytest.fixture(scope="module")
def snapshot():
    states = np.array(STATES)
    energies = np.random.default_rng(1).normal(-1, 0.5, len(states))
    sigmas = np.full(len(states), np.nan)
    sigmas[ESTIMATED_ROWS] = ESTIMATE_SIGMAS
    return CampaignSnapshot(
        state_codes=encode_states(states),
        energy=np.where(states == "done", energies, np.nan),
        order=np.where(states == "open", 0, np.arange(len(states)) + 1),
        estimated_energy=np.where(np.isfinite(sigmas), energies, np.nan),
        estimate_sigma=sigmas,
    )


@pytest.fixture(scope="module", params=SETTINGS)
def trainer(request, tmp_path_factory):
    config = SurrogateConfig(**SETTINGS[request.param])
    return SurrogateTrainer(config, 0, tmp_path_factory.mktemp("campaign"), background=False)


def test_estimated_row_collapses_to_its_estimate(trainer, pool, snapshot):
    posterior = trainer.compute_posterior(pool, snapshot)
    assert posterior.estimated_rows.tolist() == ESTIMATED_ROWS
    assert posterior.mean[[8, 10]].numpy() == pytest.approx(snapshot.estimated_energy[[8, 10]], abs=0.06)
    assert posterior.sigma[[8, 10]].numpy() == pytest.approx([0.03, 0.05], rel=0.1)
    assert 0.1 < posterior.sigma[9] < 0.3


def test_samples_of_estimated_rows_match_covariance(trainer, pool, snapshot):
    posterior = trainer.compute_posterior(pool, snapshot)
    rows = torch.arange(8, len(pool))
    covariance = posterior.compute_covariance(rows)
    assert covariance.diag().sqrt().numpy() == pytest.approx(posterior.sigma[rows].numpy())
    assert torch.linalg.eigvalsh(covariance).min() > 0
    torch.manual_seed(0)
    correlation = posterior.sample_standardized_errors(4000)[rows].corrcoef()
    expected = covariance / posterior.sigma[rows] / posterior.sigma[rows, None]
    assert correlation[:3].numpy() == pytest.approx(expected[:3].numpy(), abs=0.08)


def test_estimate_informs_other_rows_less_as_its_sigma_grows(trainer, pool, snapshot):
    sigmas = [
        trainer.compute_posterior(
            pool, replace(snapshot, estimate_sigma=factor * snapshot.estimate_sigma)
        ).sigma
        for factor in (1, 100)
    ]
    assert sigmas[0][11:].mean() < sigmas[1][11:].mean()


def test_saved_model_keeps_sigmas_of_estimates(trainer, pool, snapshot):
    trainer.compute_posterior(pool, snapshot)
    trainer.save_model(pool, snapshot, sigma_scale=1)
    assert load_surrogate(trainer.directory).labels.sigmas.tolist() == [0] * 8 + ESTIMATE_SIGMAS
