"""Fine-tuning a campaign's potential on request, and saving its latest version."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from catsieve.campaigns.config import Config
from catsieve.campaigns.exports.destination import check_output_path, stage_output
from catsieve.campaigns.opening import open_for_writing
from catsieve.core.errors import InputError
from catsieve.loop.fine_tuning import (
    HELD_OUT_PERIOD,
    MIN_HELD_OUT_RUN_COUNT,
    MIN_TRAINING_RUN_COUNT,
    create_fine_tuning_job,
    end_round,
    run_fine_tuning_job,
)
from catsieve.potentials.sources import PotentialSource
from catsieve.storage.candidate_state import CampaignState
from catsieve.storage.potential_versions import PotentialVersions
from catsieve.storage.prerelaxations import read_potential
from catsieve.storage.store import Store, open_snapshot


def fine_tune_potential(config: Config) -> dict[str, Any]:
    """Run one round of fine-tuning in this process, and return the fields of its `TuningOutcome`.

    Raises:
        InputError: A driver is running, the potential is not a TensorNet, or there are too few runs.
    """
    with open_snapshot(config.directory) as snapshot:
        versions = _read_versions(snapshot)
    with open_for_writing(config.directory, keep_blank=True) as (store, _):
        job = create_fine_tuning_job(CampaignState(store), versions)
        if job is None:
            raise InputError(
                f"fine-tuning needs {MIN_TRAINING_RUN_COUNT} runs with forces to train on, and "
                f"{MIN_HELD_OUT_RUN_COUNT} held-out ones (one in {HELD_OUT_PERIOD}); calculate or add more"
            )
        return asdict(end_round(versions, job, run_fine_tuning_job(job)))


def save_potential(config: Config, output_path: Path, force: bool = False) -> str:
    """Write the campaign's latest adopted potential as the model directory `output_path`; return its label.

    Raises:
        InputError: No version was adopted, or `output_path` has other files and `force` is False.
    """
    from catsieve.potentials.tensornet_potential import load_network, save_network  # imports torch

    with open_snapshot(config.directory) as store:
        check_output_path(output_path.resolve(), config, store)
        versions = _read_versions(store)
    source = versions.find_latest()
    if source is versions.base:
        raise InputError(f"no fine-tuned version of {source.label} is adopted yet; run `campaign fine-tune`")
    with stage_output(output_path, "potential", force) as temporary_path:
        save_network(load_network(Path(source.directory), "cpu"), temporary_path)
    return source.label


def _read_versions(store: Store) -> PotentialVersions:
    stored = read_potential(store)
    source = stored and PotentialSource.from_record(stored.source)
    if not source or source.calculator:
        current = f"the ASE calculator {source.label}" if source else "no potential"
        raise InputError(
            f"only a TensorNet can be fine-tuned, and the campaign has {current}; "
            'set potential.model = "tensornet"'
        )
    return PotentialVersions(store.directory, source)
