"""Rebuilding a damaged or missing store, and what the commands say until then."""

import json
import os
import shutil
import sqlite3
from contextlib import closing, suppress

import numpy as np
import pandas as pd
import pytest
from ase.build import bulk

from catsieve import Campaign
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.core.errors import InputError
from catsieve.core.former_defaults import FORMER_DEFAULTS
from catsieve.core.jobs import Result
from catsieve.core.records import write_record
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.simulators.settings import get_pseudopotential_fingerprints
from catsieve.storage.database import DATABASE_FILE, StoreDamagedError
from catsieve.storage.store import Store, check_store, open_snapshot

pytestmark = pytest.mark.slow  # the shared fixtures run whole campaigns

PAGE_BYTES = 4096
COMMON_CONFIG = """
directory = "run"
[surrogate]
model = "gp-hybrid"
[simulator]
code = "ase"
calculator = "ase.calculators.emt.EMT"
fmax = 0.1
[cluster]
workers = 2
[candidates]
bulk = "Cu.cif"
miller = [[1, 1, 1]]
layers = 2
repeat = [2, 2]
"""
DOPED_CONFIG = """
relax_bulk = true
dopants = ["Ni"]
adsorbates = ["H"]
[budget]
calculations = 10
"""
SEARCH_CONFIG = """
source = "minima-hopping"
molecules = ["[H]"]
search = { calculator = "ase.calculators.emt.EMT", force_calls = 40, minima = 2 }
[references]
H = 1.0
[budget]
calculations = 2
"""


def run_campaign(directory, section):
    bulk("Cu", cubic=True).write(directory / "Cu.cif")
    (directory / "config.toml").write_text(COMMON_CONFIG + section)
    campaign = Campaign(directory / "config.toml")
    campaign.start()
    return campaign


def copy_campaign(campaign, directory):
    return Campaign(shutil.copytree(campaign.path.parent, directory / "copy") / campaign.path.name)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Has a bulk, a gas, clean and stripped slabs, results, a pin and a veto."""
    campaign = run_campaign(tmp_path_factory.mktemp("doped"), DOPED_CONFIG)
    first, second, *_ = campaign.query(state="open")["name"]
    campaign.pin(first)
    campaign.veto(second)
    assert any(name.endswith("stripped") for _, name in get_results(campaign))
    return campaign


@pytest.fixture
def campaign(original, tmp_path):
    return copy_campaign(original, tmp_path)


@pytest.fixture(scope="module")
def original_replay(tmp_path_factory, write_replay):
    config = write_replay(tmp_path_factory.mktemp("replay"))
    config.write_text(config.read_text() + '[surrogate]\nmodel = "gp-hybrid"\n')
    Campaign(config).start()
    return Campaign(config)


@pytest.fixture
def replay(original_replay, tmp_path):
    return copy_campaign(original_replay, tmp_path)


def get_results(campaign):
    with open_snapshot(campaign.directory) as store:
        return {key: result and vars(result) for key, result in store.read_results().items()}


def get_energies(campaign):
    return campaign.query(state="done").set_index("name")["energy"].to_dict()


def get_pins_and_vetoes(campaign):
    with open_snapshot(campaign.directory) as store:
        return store.read_pins(), store.read_vetoes()


def list_job_files(campaign):
    return {path: path.stat().st_mtime_ns for path in (campaign.directory / "jobs").rglob("*")}


def edit_config(campaign, old, new):
    assert old in campaign.path.read_text()
    campaign.path.write_text(campaign.path.read_text().replace(old, new))
    return Campaign(campaign.path)


def overwrite_bytes(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def destroy_table(campaign, table):
    with closing(sqlite3.connect(campaign.directory / DATABASE_FILE)) as connection:
        (page,) = connection.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", (table,)).fetchone()
    overwrite_bytes(campaign.directory / DATABASE_FILE, (page - 1) * PAGE_BYTES, bytes(PAGE_BYTES))


def find_job_directory(campaign, role):
    job_directories = JobDirectory.find_all(campaign.directory)
    return next(
        job_directory for job_directory in job_directories if job_directory.read_job()[0].role == role
    )


DAMAGE_FUNCTIONS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "last bytes cut": lambda path: os.truncate(path, path.stat().st_size - 10),
    "header": lambda path: overwrite_bytes(path, 0, bytes(200)),
    "text": lambda path: path.write_text("not a database" * 1000),
}


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_readers_of_a_damaged_store_name_the_rebuild_command(cli, original, campaign, damage, tmp_path):
    DAMAGE_FUNCTIONS[damage](campaign.directory / DATABASE_FILE)
    name = next(iter(get_energies(original)))
    outputs = [("export", "--out", tmp_path / "a.csv"), ("report", "--out", tmp_path / "a.html")]
    for command, *options in [("status",), ("query",), ("check",), ("explain", name), *outputs]:
        status, _, message = cli(command, campaign.path, *options)
        assert (status, message.count("\n")) == (2, 1), message
        assert "campaign rebuild" in message


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_rebuild_restores_every_result_and_keeps_a_backup(cli, original, campaign, damage):
    path = campaign.directory / DATABASE_FILE
    DAMAGE_FUNCTIONS[damage](path)
    damaged_bytes = path.read_bytes() if path.exists() else None
    job_files = list_job_files(campaign)
    assert cli("rebuild", campaign.path)[0] == 0
    assert get_results(campaign) == get_results(original)
    assert get_energies(campaign) == get_energies(original)
    assert list_job_files(campaign) == job_files
    backups = [backup.read_bytes() for backup in campaign.directory.glob(f"{DATABASE_FILE}.backup-*")]
    assert backups == ([] if damaged_bytes is None else [damaged_bytes])


@pytest.mark.parametrize("command", ["start", "resume"])
def test_start_and_resume_rebuild_and_repeat_no_calculation(original, campaign, command):
    (campaign.directory / DATABASE_FILE).unlink()
    job_files = list_job_files(campaign)
    assert getattr(campaign, command)() == "budget spent: 10 calculations"
    assert get_energies(campaign) == get_energies(original)
    assert list_job_files(campaign) == job_files
    assert campaign.query(state="open")["predicted"].notna().all()


def test_veto_rebuilds_a_damaged_store_first(original, campaign):
    destroy_table(campaign, "geometries")
    name = original.query(state="open")["name"].iat[-1]
    assert campaign.veto(name) == [name]
    assert get_results(campaign) == get_results(original)


@pytest.mark.parametrize("seed", range(12))
def test_damaged_page_gives_right_answer_or_clear_error_and_loses_no_result(original, campaign, seed):
    random = np.random.default_rng(seed)
    path = campaign.directory / DATABASE_FILE
    for page in random.choice(path.stat().st_size // PAGE_BYTES, 1 + seed % 3, replace=False):
        overwrite_bytes(path, page * PAGE_BYTES, random.bytes(PAGE_BYTES) if seed % 2 else bytes(PAGE_BYTES))
    expected = get_energies(original)
    with suppress(StoreDamagedError):
        assert get_energies(campaign) == expected
    with suppress(StoreDamagedError):
        assert campaign.structures(list(expected)) == original.structures(list(expected))

    campaign.rebuild()
    check_store(campaign.directory)
    assert get_energies(campaign) == expected
    assert campaign.structures(list(expected)) == original.structures(list(expected))


@pytest.mark.parametrize("table", ["jobs", "geometries", "pool", "slabs", "reactions", "sqlite_schema"])
def test_pins_vetoes_and_picks_survive_the_loss_of_another_table(original, campaign, table):
    if table == "sqlite_schema":
        overwrite_bytes(campaign.directory / DATABASE_FILE, 0, bytes(PAGE_BYTES))
    else:
        destroy_table(campaign, table)
    assert len(campaign.rebuild()) == 1
    assert get_pins_and_vetoes(campaign) == get_pins_and_vetoes(original)
    assert campaign.query(by="candidate").equals(original.query(by="candidate"))


def test_lost_pins_are_reported_and_intact_vetoes_are_not(original, campaign):
    destroy_table(campaign, "pins")
    _, losses = campaign.rebuild()
    assert "pins" in losses and "vetoes" not in losses
    assert get_pins_and_vetoes(campaign) == (set(), get_pins_and_vetoes(original)[1])


def test_retry_is_restored_with_its_summed_cost(original, campaign):
    job_directory = find_job_directory(campaign, "adsorbed")
    job, _ = job_directory.read_job()
    job_directory.write_result_with_backup(Result("failed", reason="node failure", core_seconds=1000.0))
    campaign.rebuild()
    assert campaign.retry() == [f"adsorbed {job.name}"]
    campaign.rebuild()
    assert (job.role, job.name) not in get_results(campaign)  # it is still to be submitted again

    campaign.resume()
    expected = get_results(campaign)
    assert expected[job.role, job.name]["state"] == "done"
    (campaign.directory / DATABASE_FILE).unlink()
    campaign.rebuild()
    assert get_results(campaign) == expected
    with open_snapshot(campaign.directory) as store:
        assert store.read_job((job.role, job.name)).retry == 1


def test_unfinished_job_is_restored_as_running(campaign):
    for path in find_job_directory(campaign, "adsorbed").path.glob("result*.json"):
        path.unlink()
    (campaign.directory / DATABASE_FILE).unlink()
    campaign.rebuild()
    assert campaign.status()["running"] == 1


@pytest.mark.parametrize("table", ["history", "geometries"])
def test_added_result_without_job_directory_is_kept(campaign, table):
    campaign = edit_config(campaign, "calculations = 10", "calculations = 20")
    *references, job = campaign.ask()
    for issued_job in (*references, job):
        reference_energy = next(iter(get_results(campaign).values()))["total_energy"]
        campaign.tell(issued_job, energy=reference_energy)
    expected = get_results(campaign)
    destroy_table(campaign, table)
    campaign.rebuild()
    assert get_results(campaign) == expected
    assert expected["adsorbed", job.name]["state"] == "done"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fmax = 0.1", "fmax = 0.2", "simulator.fmax is 0.2, but was 0.1"),
        ("fmax = 0.1", "fmax = 0.1\nparameters = { asap_cutoff = true }", "asap_cutoff"),
        ("layers = 2", "layers = 2\nvacuum = 9", "other structures"),
        ("relax_bulk = true", "relax_bulk = false", "other structures"),
    ],
)
def test_config_of_other_settings_is_refused_and_nothing_is_written(campaign, old, new, message):
    (campaign.directory / DATABASE_FILE).unlink()
    with pytest.raises(InputError, match=message):
        edit_config(campaign, old, new).resume()
    assert not list(campaign.directory.glob(f"*{DATABASE_FILE}*"))


def test_job_directory_of_other_settings_is_not_adopted(original, campaign):
    job_directory = find_job_directory(campaign, "adsorbed")
    record = json.loads((job_directory.path / "job.json").read_text())
    record["settings"]["simulator.elements.Ni.moment"] = 2.0  # no part of the directory's name
    record["settings"]["simulator.spin"] = "on"
    (job_directory.path / "job.json").write_text(json.dumps(record))
    (campaign.directory / DATABASE_FILE).unlink()
    assert "1 job directories of other settings" in "".join(campaign.rebuild())
    assert get_energies(original).keys() - get_energies(campaign).keys() == {record["job"]["name"]}


def test_job_directories_of_release_0_3_keep_its_defaults(original, campaign):
    for path in campaign.directory.glob("jobs/*/*/job.json"):
        record = json.loads(path.read_text())
        del record["settings"]
        del record["simulator"]["file_fingerprints"]
        path.write_text(json.dumps(record))
    (campaign.directory / DATABASE_FILE).unlink()
    campaign.rebuild()
    assert get_energies(campaign) == get_energies(original)
    with open_snapshot(campaign.directory) as store:
        candidates = store.read_sessions()[-1].config["candidates"]
    assert (candidates["relax_bulk"], candidates["polar"]) == (True, "include")


def test_results_outside_a_narrowed_space_are_kept(original, campaign):
    campaign = edit_config(campaign, 'dopants = ["Ni"]', 'dopants = ["Pd"]')
    destroy_table(campaign, "pool")
    campaign.rebuild()
    assert get_energies(campaign) == get_energies(original)


def test_searches_are_restored_with_their_candidates(tmp_path):
    campaign = run_campaign(tmp_path, SEARCH_CONFIG)
    columns = ["name", "state", "energy"]
    expected = get_results(campaign), campaign.query(by="candidate", sort="energy")[columns]
    (campaign.directory / DATABASE_FILE).unlink()
    campaign.rebuild()
    assert campaign.status()["searches"] and get_energies(campaign)
    assert get_results(campaign) == expected[0]
    assert campaign.query(by="candidate", sort="energy")[columns].equals(expected[1])


@pytest.mark.parametrize("damage", ["missing", "halved"])
def test_replay_is_rebuilt_from_its_log_and_table(original_replay, replay, damage):
    DAMAGE_FUNCTIONS[damage](replay.directory / DATABASE_FILE)
    with pytest.raises(StoreDamagedError):
        replay.status()
    assert replay.resume() == "budget spent: 12 calculations"
    assert get_energies(replay) == get_energies(original_replay)


def test_default_cutoffs_of_release_0_3_survive_a_rebuild(tmp_path, programs):
    library = programs / "qe" / "share" / "sssp" / "efficiency"
    bulk("Mn", "fcc", 3.6, cubic=True).write(tmp_path / "Mn.cif")
    (tmp_path / "config.toml").write_text(
        f'[candidates]\nbulk = "Mn.cif"\nmiller = ["111"]\nadsorbates = ["H"]\n'
        f'[simulator]\ncode = "espresso"\npseudopotentials = "{library}"\n'
    )
    campaign = Campaign(tmp_path / "config.toml")
    former = {"default_cutoffs": {"ecutwfc": 60, "ecutrho": 480.0}} | FORMER_DEFAULTS["simulator"]
    settings = CampaignInputs(campaign.config).settings
    assert settings["simulator.parameters.ecutwfc"] > 60
    simulator = campaign.config.simulator.model_copy(
        update=former | {"fingerprints": get_pseudopotential_fingerprints(settings)}
    )
    inputs = CampaignInputs(campaign.config.model_copy(update={"simulator": simulator}))
    (job,) = inputs.gas_jobs
    job_directory = JobDirectory.for_job(job, inputs.settings, campaign.directory)
    job_directory.path.mkdir(parents=True)
    record = {"job": job.to_record(), "simulator": simulator.model_dump(mode="json", exclude=set(former))}
    write_record(job_directory.path / "job.json", record)
    job_directory.write_result_with_backup(Result("done", -31.7, job.atoms))

    campaign = Campaign(campaign.path)
    campaign.rebuild()
    assert campaign.status()["calculations"] == 1
    assert CampaignInputs(campaign.config).settings == inputs.settings


def test_implausible_result_of_replay_survives_a_rebuild(original_replay, tmp_path, write_replay):
    name = original_replay.query("candidate", sort="order")["name"].iat[2]
    config = write_replay(tmp_path)
    config.write_text(original_replay.path.read_text())
    labels = pd.read_csv(config.with_name("labels.csv"))
    labels.loc[labels["name"] == name, "adsorption_energy"] -= 40
    labels.to_csv(config.with_name("labels.csv"), index=False)
    campaign = Campaign(config)
    campaign.start()
    (campaign.directory / DATABASE_FILE).unlink()
    campaign.rebuild()
    assert campaign.query(state="anomalous")["name"].tolist() == [name]


def test_replay_with_edited_table_is_refused(replay):
    labels = replay.path.with_name("labels.csv")
    labels.write_text(labels.read_text().replace(",-", ",-1"))
    (replay.directory / DATABASE_FILE).unlink()
    with pytest.raises(InputError, match=r"simulator\.labels"):
        replay.rebuild()


def test_newer_format_is_not_rebuilt(campaign):
    with closing(Store.open(campaign.directory, write=True)) as store:
        store.connection.execute("PRAGMA user_version = 9")
    with pytest.raises(InputError, match="upgrade catsieve"):
        campaign.rebuild()


@pytest.mark.parametrize("name", ["forecast.npz", "model.safetensors"])
@pytest.mark.parametrize("damage", ["empty", "halved", "header"])
def test_damaged_derived_file_counts_as_absent(original_replay, replay, name, damage, tmp_path):
    DAMAGE_FUNCTIONS[damage](replay.directory / name)
    expected = get_energies(original_replay)
    assert get_energies(replay) == expected
    assert replay.export(tmp_path / "rows.csv").exists() and replay.report(tmp_path / "report.html").exists()
    assert replay.explain(next(iter(expected)))
    replay.resume()
    assert replay.query(state="open")["predicted"].notna().all()
