"""Stores of the released formats, restored from SQL dumps."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from ase.build import bulk

from catsieve import Campaign
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.core.errors import InputError
from catsieve.storage.database import DATABASE_FILE, create_in_memory
from catsieve.storage.salvage import PAGE_BYTES, SalvagedStore
from catsieve.storage.store import Store, open_snapshot
from catsieve.storage.stored_pool import read_pool

CONFIG = """
directory = "."

[candidates]
bulk = "Cu.cif"
miller = [[1, 1, 1]]
dopants = ["Ni"]
adsorbates = ["H"]
layers = 2
repeat = [2, 2]

[simulator]
code = "ase"
calculator = "ase.calculators.emt.EMT"

[budget]
calculations = 10
"""

# As catsieve 0.3.0 read it: no relaxed bulk, the polar terminations of (111), and its own rule for spin.
OXIDE_CONFIG = """
directory = "."

[candidates]
bulk = "NiO.cif"
miller = [[1, 0, 0], [1, 1, 1]]
host = "Ni"
adsorbates = ["H"]
thickness = 4
repeat = [1, 1]

[simulator]
code = "gpaw"
"""
OXIDE_JOB_DIRECTORIES = {
    "adsorbed-NiO-111-t1-H-threefold2-fbe8d8840c692b41",
    "adsorbed-NiO-111-t2-H-bridge1-1bc6f1046ae258ce",
    "slab-NiO-111-t1-8bb0f84c3f3145ab",
    "slab-NiO-111-t2-a8292d530ec0933f",
    "gas-H2-0d3ea447b4881878",
}


def restore_campaign(directory, version):
    with closing(sqlite3.connect(directory / DATABASE_FILE)) as connection:
        connection.executescript(Path(__file__).with_name(f"format-{version}.sql").read_text())
    (directory / "config.toml").write_text(CONFIG)
    return Campaign(directory / "config.toml")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("write", [False, True])
def test_only_a_writer_migrates_an_older_file(tmp_path, write, version):
    campaign = restore_campaign(tmp_path, version)
    original_bytes = (tmp_path / DATABASE_FILE).read_bytes()
    Store.open(tmp_path, write).close()
    campaign.status()
    campaign.query(by="group")
    assert ((tmp_path / DATABASE_FILE).read_bytes() != original_bytes) == write


@pytest.fixture(params=[False, True], ids=["unmigrated", "migrated"])
def format_1_campaign(request, tmp_path):
    campaign = restore_campaign(tmp_path, 1)
    Store.open(tmp_path, write=request.param).close()
    return campaign


def test_status_reads_format_1(format_1_campaign):
    status = format_1_campaign.status()
    assert (status["candidates"], status["calculations"], status["states"]["done"]) == (13, 8, 5)
    assert status["references"] == {"H": "* + 1/2 H2 -> H*"}


def test_query_reads_format_1(format_1_campaign):
    best = format_1_campaign.query(by="group").iloc[0]
    assert (best["best"], best["dopant"], best["facet"]) == ("Cu_111_t1_Ni@Cu1_H_threefold3", "Ni", "111")
    assert best["energy"] == pytest.approx(-0.508, abs=1e-3)


def test_format_1_keeps_its_geometries(format_1_campaign):
    with open_snapshot(format_1_campaign.directory) as store:
        pick = store.read_picks()[0]
        assert read_pool(store).build_atoms(pick.row).get_chemical_formula() == "HCu7Ni"
        assert store.read_result(pick.key).atoms.constraints


def test_migration_derives_the_reason_of_each_pick(format_1_campaign):
    with open_snapshot(format_1_campaign.directory) as store:
        picks = store.read_picks()
    expected = ["initial design" if pick.predicted_energy is None else "model" for pick in picks]
    assert [pick.reason for pick in picks] == expected


@pytest.mark.slow
def test_campaign_of_format_1_resumes(tmp_path):
    campaign = restore_campaign(tmp_path, 1)
    bulk("Cu", cubic=True).write(tmp_path / "Cu.cif")
    before = campaign.query(state="done").set_index("name")["energy"]
    (pinned,) = campaign.pin(campaign.query(state="open")["name"].iat[0])
    campaign.veto(campaign.query(state="open")["name"].iat[-1])
    assert campaign.resume() == "budget spent: 10 calculations"
    after = campaign.query(state="done").set_index("name")["energy"]
    assert after.drop(pinned).to_dict() == before.to_dict()


def test_campaign_of_format_2_still_opens(tmp_path):
    campaign = restore_campaign(tmp_path, 2)
    status = campaign.status()
    assert (status["calculations"], status["states"]["done"], status["states"]["vetoed"]) == (10, 6, 1)
    assert campaign.query(sort="order", state="done")["why"].iat[-1] == "pinned"
    assert campaign.query(by="group")["energy"].iat[0] == pytest.approx(-0.508, abs=1e-3)


@pytest.mark.parametrize("is_migrated", [False, True])
def test_file_of_format_2_is_salvaged_without_its_first_page(tmp_path, is_migrated):
    restore_campaign(tmp_path, 2)
    path = tmp_path / DATABASE_FILE
    with open_snapshot(tmp_path) as store:
        expected = store.read_picks()
    with closing(create_in_memory(2)) as released, closing(sqlite3.connect(path)) as dumped:
        for (table,) in released.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
            for row in dumped.execute(f"SELECT * FROM {table}"):  # a dump has its tables on other pages
                released.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
        path.write_bytes(released.serialize())
    Store.open(tmp_path, write=is_migrated).close()
    path.write_bytes(bytes(PAGE_BYTES) + path.read_bytes()[PAGE_BYTES:])
    with closing(SalvagedStore(tmp_path)) as salvaged:
        assert (salvaged.read_picks(), len(salvaged.read_results())) == (expected, 10)


@pytest.fixture
def oxide_config(tmp_path):
    restore_campaign(tmp_path, "2-oxide")
    bulk("NiO", "rocksalt", a=4.17, cubic=True).write(tmp_path / "NiO.cif")
    (tmp_path / "config.toml").write_text(OXIDE_CONFIG)
    return tmp_path / "config.toml"


def test_older_campaign_keeps_its_pool_and_job_directories(oxide_config):
    for _ in range(2):
        campaign = Campaign(oxide_config)
        assert campaign.check()["first_jobs"] == ["gas H2"]
        assert {Path(path).name for path in campaign.suggest(2)["folder"]} == OXIDE_JOB_DIRECTORIES
        status = campaign.status()
        assert (status["candidates"], status["states"]["vetoed"]) == (12, 0)


def test_older_campaign_has_no_potential_unless_its_file_names_one(oxide_config):
    Campaign(oxide_config).suggest(1)
    assert CampaignInputs(Campaign(oxide_config).config).config.potential.model == "none"
    oxide_config.write_text(f'{OXIDE_CONFIG}[potential]\nmodel = "ase.calculators.emt.EMT"')
    assert Campaign(oxide_config).check()["potential"]["model"] == "ase.calculators.emt.EMT"


def test_older_campaign_is_widened_with_its_own_defaults(oxide_config):
    oxide_config.write_text(OXIDE_CONFIG.replace("thickness", 'dopants = ["Mg"]\nthickness'))
    assert {Path(path).name for path in Campaign(oxide_config).suggest(2)["folder"]} == OXIDE_JOB_DIRECTORIES
    with open_snapshot(oxide_config.parent) as store:
        added = read_pool(store).metadata[12:]
        assert not store.read_vetoes()
    assert (set(added["dopant"]), set(added["facet"])) == ({"Mg"}, {"100", "111"})


@pytest.mark.parametrize(
    ("section", "line", "pattern"),
    [
        ("candidates", "relax_bulk = true", r"candidates\.relax_bulk: the geometry of the bulk"),
        ("simulator", 'spin_rule = "localized"', r'simulator\.spin_rule is "localized"'),
    ],
)
def test_older_campaign_refuses_a_new_default_that_is_set(oxide_config, section, line, pattern):
    oxide_config.write_text(OXIDE_CONFIG.replace(f"[{section}]", f"[{section}]\n{line}"))
    with pytest.raises(InputError, match=pattern):
        Campaign(oxide_config).check()


def test_older_campaign_may_be_narrowed_with_a_new_filter(oxide_config):
    oxide_config.write_text(OXIDE_CONFIG.replace("thickness", 'polar = "exclude"\nthickness'))
    Campaign(oxide_config).suggest(2)
    assert set(Campaign(oxide_config).query(state="vetoed")["facet"]) == {"111"}
