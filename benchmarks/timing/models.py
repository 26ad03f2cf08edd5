"""Time featurization, prediction, batch selection, a replay, and a large fit.

Energies are synthetic, except in the replay. Their values do not affect the timings.
"""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from ase.neighborlist import neighbor_list
from botorch.acquisition import qLogExpectedImprovement
from botorch.optim import optimize_acqf_discrete

from catsieve import Campaign
from catsieve.acquisition.records import CampaignSnapshot, encode_states
from catsieve.candidates.source_factory import make_source
from catsieve.loop.planning.planner import Planner
from catsieve.structures.pool import Pool
from catsieve.surrogates.descriptors import compute_descriptors
from catsieve.surrogates.site_clusters import build_site_clusters
from timing.measurement import EngineRow, format_duration, measure_command, measure_python, time_call
from timing.synthetic_inputs import generate_energies

CANDIDATE_COUNT = 20_000
LABEL_COUNT = 1000
BATCH_SIZE = 20
LARGE_FIT_LABEL_COUNT = 50_000
# The times of ASE and BoTorch are linear in the number of candidates, so they are scaled from a sample.
ASE_SAMPLE_SIZE = 500
BOTORCH_SAMPLE_SIZE = 2000
REPLAY_CONFIG_TEMPLATE = """
candidates = {{ source = "file", path = {pool} }}
objective = {{ goal = "lowest", rank = "candidate", top = 81 }}
acquisition = {{ initial = 40 }}
simulator = {{ code = "replay", labels = {labels} }}
budget = {{ calculations = 600 }}
"""
FIT_SCRIPT = """
import catsieve
from catsieve.candidates.source_factory import make_source
pool = make_source(catsieve.Campaign("config.toml").config.candidates).preview()
catsieve.Model.train(pool, "labels.csv", out="model", epochs=1).predict(pool.take(range(1000)))
"""


def init_example():
    """Write the Mo2C example to the working directory, and return its config and pool."""
    config = Campaign.init("mo2c-oxygen", ".").config
    return config, make_source(config.candidates).preview()


def sample_pool(pool: Pool, row_count: int) -> Pool:
    return pool.take(np.random.default_rng(0).choice(len(pool), row_count, replace=False))


def build_snapshot(pool: Pool) -> CampaignSnapshot:
    """Return a snapshot in which the first LABEL_COUNT rows of `pool` are done."""
    is_done = np.arange(len(pool)) < LABEL_COUNT
    energies = np.where(is_done, generate_energies(pool), np.nan)
    return CampaignSnapshot(
        state_codes=encode_states(np.where(is_done, "done", "open")),
        energy=energies,
        order=is_done * np.arange(1, len(pool) + 1),
        selection_mean=energies + np.random.default_rng(1).normal(0, 0.2, len(pool)),
        selection_sigma=np.where(is_done, 0.2, np.nan),
        cost=np.ones(len(pool), int),
    )


def measure_featurization(data_directory: Path):
    """Compare with ASE, which gets prebuilt structures and only finds their neighbors."""
    _, pool = init_example()
    seconds = time_call(lambda: compute_descriptors(build_site_clusters(pool)), repeat_count=3)
    structures = list(map(sample_pool(pool, ASE_SAMPLE_SIZE).build_atoms, range(ASE_SAMPLE_SIZE)))
    ase_seconds = time_call(lambda: [neighbor_list("ijD", atoms, 4.5) for atoms in structures])
    ase_seconds *= len(pool) / ASE_SAMPLE_SIZE
    yield EngineRow(
        f"Featurize the Mo2C space, {len(pool):,} candidates",
        "10× ASE's neighbor list",
        f"{format_duration(seconds)}: {ase_seconds / seconds:.0f}× ASE "
        f"({format_duration(ase_seconds)}, scaled from {ASE_SAMPLE_SIZE})",
    )


def measure_scoring(data_directory: Path):
    """Time prediction and selection with the model that a planner fits. BoTorch gets a computed posterior."""
    config, pool = init_example()
    candidates = sample_pool(pool, CANDIDATE_COUNT)
    snapshot = build_snapshot(candidates)
    sections = (config.objective, config.acquisition, config.surrogate)
    with closing(Planner(*sections, config.seed, config.directory, background=False)) as planner:
        assert len(planner.plan(candidates, snapshot, BATCH_SIZE).rows) == BATCH_SIZE
        plan_seconds = time_call(lambda: planner.plan(candidates, snapshot, BATCH_SIZE), repeat_count=3)
        model = planner.trainer.model

    prediction_seconds = time_call(lambda: model.predict(pool))
    yield EngineRow(
        f"Predict it with uncertainty, from the structures, with {LABEL_COUNT:,} labels",
        "5,000 per second",
        f"{len(pool) / prediction_seconds:,.0f} per second ({format_duration(prediction_seconds)})",
    )

    botorch_candidates = candidates.take(range(LABEL_COUNT, LABEL_COUNT + BOTORCH_SAMPLE_SIZE))
    posterior = model.compute_posterior(model.compute_pool_features(botorch_candidates))
    function = qLogExpectedImprovement(posterior, best_f=np.nanmax(snapshot.energy))
    rows = torch.arange(BOTORCH_SAMPLE_SIZE, dtype=torch.double)[:, None]
    botorch_seconds = time_call(
        lambda: optimize_acqf_discrete(function, BATCH_SIZE, rows, max_batch_size=128)
    )
    botorch_seconds *= (CANDIDATE_COUNT - LABEL_COUNT) / BOTORCH_SAMPLE_SIZE
    yield EngineRow(
        f"Select {BATCH_SIZE} from {CANDIDATE_COUNT:,} with {LABEL_COUNT:,} labels",
        "10× BoTorch's `optimize_acqf_discrete`, and 2 s",
        f"{format_duration(plan_seconds)}: {botorch_seconds / plan_seconds:.0f}× BoTorch "
        f"({format_duration(botorch_seconds)}, scaled from {BOTORCH_SAMPLE_SIZE:,})",
    )


def measure_replay(data_directory: Path):
    pool_path = data_directory / "mo2c-oxygen" / "pool.extxyz.gz"
    labels_path = data_directory / "mo2c-oxygen" / "labels.csv"
    text = REPLAY_CONFIG_TEMPLATE.format(pool=json.dumps(str(pool_path)), labels=json.dumps(str(labels_path)))
    Path("config.toml").write_text(text)
    measurement = measure_command("start config.toml")
    done_rows = json.loads(measure_command("query config.toml --state done --all --format json").stdout)
    lowest_names = pd.read_csv(labels_path).nsmallest(81, "adsorption_energy")["name"]
    recall = lowest_names.isin([row["name"] for row in done_rows]).mean()
    yield EngineRow(
        f"Replay {len(done_rows)} calculations on Mo2C, refits included",
        "2 minutes",
        f"{measurement}. It finds {recall:.0%} of the lowest 81",
    )


def measure_large_fit(data_directory: Path):
    """Fit for one epoch. Further epochs add time, but no memory."""
    _, pool = init_example()
    pool = sample_pool(pool, LARGE_FIT_LABEL_COUNT)
    labels = pd.DataFrame({"name": pool.table["name"], "adsorption_energy": generate_energies(pool)})
    labels.to_csv("labels.csv", index=False)
    measurement = measure_python("-c", FIT_SCRIPT)
    yield EngineRow(f"Fit on {len(pool):,} labels for one epoch, and predict 1,000", "8 GB", str(measurement))


PARTS = {
    "features": measure_featurization,
    "scoring": measure_scoring,
    "replay": measure_replay,
    "large_fit": measure_large_fit,
}
