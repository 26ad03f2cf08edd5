"""The commands, on a small replay and on bad input."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ase.build import bulk
from ase.io import read, write

from catsieve import Campaign
from catsieve.cli.progress_display import format_progress_summary
from catsieve.loop import inbox
from catsieve.storage.store import Store

EMT_CONFIG = """
[candidates]
bulk = "Cu.cif"
miller = [[1, 1, 1]]
host = "Cu"
dopants = ["Ni"]
adsorbates = ["O"]

[simulator]
code = "ase"
calculator = "ase.calculators.emt.EMT"
"""


@pytest.fixture(scope="module")
def finished_config(tmp_path_factory, write_replay):
    config = write_replay(tmp_path_factory.mktemp("a study's 100% #1"))
    Campaign(config).start()
    return config


@pytest.fixture
def copied_config(finished_config, tmp_path):
    return shutil.copytree(finished_config.parent, tmp_path / "copy") / finished_config.name


@pytest.fixture
def run_query(cli, finished_config):
    return lambda *options: json.loads(cli("query", finished_config, "--format", "json", *options)[1])


def replace_in_file(config, old, new):
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


def test_status_reports_counts_and_stop_reason(cli, finished_config):
    status = json.loads(cli("status", finished_config)[1])
    assert (status["candidates"], status["calculations"], status["driver_alive"]) == (32, 12, False)
    assert {state: count for state, count in status["states"].items() if count} == {"open": 20, "done": 12}
    assert status["stop_reason"] == "budget spent: 12 calculations"
    assert "(model-guided, 9 labels)" in (finished_config.parent / "config" / "campaign.log").read_text()


def test_query_sorts_calculated_rows_by_order(run_query, finished_config):
    labels = dict(line.split(",") for line in (finished_config.parent / "labels.csv").read_text().split())
    done = run_query("--state", "done", "--sort", "order")
    assert [row["order"] for row in done] == list(range(1, 13))
    assert all(row["energy"] == float(labels[row["name"]]) for row in done)


def test_query_ranks_by_prediction(run_query):
    predicted = [row["predicted"] for row in run_query("--all")]
    assert len(predicted) == 32
    assert predicted == sorted(predicted)


def test_query_sorts_by_uncertainty(run_query):
    uncertain = run_query("--sort", "uncertainty", "--top", "3")
    assert uncertain[0]["sigma"] >= uncertain[2]["sigma"] > 0
    assert uncertain[0]["energy"] is uncertain[0]["order"] is None


def test_query_filters_rows(run_query):
    done = run_query("--state", "done", "--sort", "order")
    filtered = run_query("--where", "dopant=Ni", "--where", "dopant=Pt", "--where", "site=fcc")
    assert {row["name"] for row in filtered} == {"Ni-fcc", "Pt-fcc"}
    assert run_query("--where", "order=2") == [done[1]]
    assert len(run_query("--where", "energy=", "--all")) == 20
    assert run_query("--where", "name=' OR 1=1; --") == []


def test_group_row_has_lowest_energy_and_shared_metadata(run_query):
    done = run_query("--state", "done")
    for group in run_query("--by", "group"):
        energies = [row["energy"] for row in done if row["group"] == group["group"]]
        assert group["energy"] == min(energies, default=None)
        assert group["dopant"] == group["group"]
        assert {"predicted", "sigma", "confidence", "shift"} <= group.keys()
        assert "site" not in group
    assert len(run_query("--by", "group", "--where", "name=Ni-fcc")) == 1


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--where=dopnt=Ni", "did you mean dopant?"),
        ("--where=Ni", "KEY=VALUE"),
        ("--state=don", "mean done?"),
    ],
)
def test_mistyped_filter_exits_2_with_hint(cli, finished_config, option, message):
    status, stdout, stderr = cli("query", finished_config, option)
    assert (status, stdout) == (2, "")
    assert message in stderr


def test_status_and_query_import_no_heavy_packages(finished_config):
    script = (
        "import sys, catsieve.cli.main; assert 'pandas' not in sys.modules;"
        "campaign = catsieve.Campaign(sys.argv[1]); campaign.status(); campaign.query('group');"
        "assert not {'torch', 'dask', 'rdkit', 'spglib'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, finished_config], check=True)


def test_start_refuses_existing_campaign(cli, copied_config):
    status, _, stderr = cli("start", copied_config)
    assert status == 2
    assert "campaign resume" in stderr


def test_resume_applies_new_budget_and_goal_despite_stale_stop_request(cli, copied_config):
    campaign = Campaign(copied_config)
    before = campaign.query(state="done", sort="order")
    assert cli("stop", copied_config)[0] == 0
    inbox.post_request(campaign.directory, "stop", {"driver": 1})

    replace_in_file(copied_config, "calculations = 12", "calculations = 14")
    replace_in_file(copied_config, "lowest", "highest")
    status, stdout, _ = cli("resume", copied_config, "--format", "json")
    assert status == 0
    assert json.loads(stdout)[0]["predicted"] >= json.loads(stdout)[-1]["predicted"]
    after = campaign.query(state="done", sort="order")
    assert len(after) == 14
    assert after["name"][:12].equals(before["name"])


def test_replay_killed_during_writes_matches_uninterrupted_replay(finished_config, tmp_path, write_replay):
    def exit_after_calls(method, allowed_call_count):
        call_counter = itertools.count(1)

        def call_and_maybe_exit(*args, **kwargs):
            result = method(*args, **kwargs)
            if next(call_counter) > allowed_call_count:
                raise SystemExit
            return result

        return call_and_maybe_exit

    campaign = Campaign(write_replay(tmp_path))
    campaign.directory.mkdir()
    for name, allowed_call_count in (("add_picks", 0), ("add_job", 7), ("add_result", 4)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(Store, name, exit_after_calls(getattr(Store, name), allowed_call_count))
            campaign.resume()
    campaign.resume()
    assert campaign.query().equals(Campaign(finished_config).query())


@pytest.mark.parametrize("command", ["resume", "stop", "status", "query"])
def test_command_on_unstarted_campaign_exits_2(cli, tmp_path, write_replay, command):
    status, _, stderr = cli(command, write_replay(tmp_path))
    assert status == 2
    assert "campaign start" in stderr
    assert not (tmp_path / "config").exists()


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ("dopants", "dopant", "candidates.dopant"),
        ('"Ni"', '"Nx"', "candidates.dopants"),
        ('"O"', '"*C(("', "candidates.adsorbates"),
        ("[1, 1, 1]", "[1, 1]", "candidates.miller"),
        ("Cu.cif", "Ag.cif", "Ag.cif"),
        ('host = "Cu"', 'host = "Mo"', "candidates.host"),
        ("emt.EMT", "emt.ETM", "simulator.calculator"),
        ("[simulator]", "[budget]\ncalculations = 3\n[simulator]", "budget.calculations"),
        ("[simulator]", "[objective]\ndescriptor = { H = 1 }\n[simulator]", "objective.descriptor"),
        ("[simulator]", "[references]\nO = 'Xx9'\n[simulator]", "references.O"),
        ("[simulator]", "[surrogate]\nstart_from = 'nowhere'\n[simulator]", "nowhere"),
        ("[candidates]", "directory = 'Cu.cif'\n[candidates]", "directory"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_leaves_nothing(cli, tmp_path, old, new, expected_text):
    write(tmp_path / "Cu.cif", bulk("Cu", cubic=True))
    (tmp_path / "config.toml").write_text(EMT_CONFIG.replace(old, new))
    status, stdout, stderr = cli("start", tmp_path / "config.toml")
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert expected_text in stderr
    assert {path.name for path in tmp_path.iterdir()} == {"Cu.cif", "config.toml"}


def test_empty_pool_is_rejected(cli, tmp_path, write_replay):
    config = write_replay(tmp_path)
    (tmp_path / "pool.extxyz").write_text("")
    status, _, stderr = cli("start", config)
    assert status == 2
    assert "pool.extxyz" in stderr


def test_user_cifs_pass_check_or_are_rejected_by_name(cli, tmp_path, shared):
    for cif in (shared / "user-files" / "bulk").glob("*.cif"):
        text = (
            f"[candidates]\nbulk = '{cif}'\nmiller = ['001']\nadsorbates = ['O']\n[simulator]\ncode = 'gpaw'"
        )
        (tmp_path / "config.toml").write_text(text)
        status, _, stderr = cli("check", tmp_path / "config.toml")
        assert (status, cif.name in stderr) == ((2, True) if "partial" in cif.name else (0, False)), stderr


def test_unexpected_error_exits_1_and_saves_traceback(cli, copied_config, monkeypatch):
    monkeypatch.setattr("catsieve.campaigns.campaign.Campaign.status", lambda self: 1 / 0)
    status, _, stderr = cli("status", copied_config)
    assert status == 1
    assert "Traceback" not in stderr
    traceback_path = Path(stderr.split()[-1])
    assert "Traceback" in traceback_path.read_text()
    traceback_path.unlink()


@pytest.mark.parametrize("command", ["start", "resume"])
def test_store_without_jobs_can_be_read_and_continued(cli, copied_config, command):
    directory = copied_config.parent / "config"
    shutil.rmtree(directory)
    directory.mkdir()
    Store.create(directory).close()
    assert json.loads(cli("status", copied_config)[1])["candidates"] == 0
    for by in ("candidate", "group"):
        assert json.loads(cli("query", copied_config, "--by", by, "--format", "json")[1]) == []
    replace_in_file(copied_config, "calculations = 12", "calculations = 1")
    assert cli(command, copied_config)[0] == 0
    assert cli("query", copied_config, "--by", "group")[0] == 0
    assert Campaign(copied_config).status()["calculations"] == 1


def test_edited_structure_file_is_rejected_with_its_key(cli, copied_config):
    frames = read(copied_config.parent / "pool.extxyz", ":")
    frames[5].positions[-1, 2] += 0.1
    write(copied_config.parent / "pool.extxyz", frames)
    status, _, stderr = cli("resume", copied_config)
    assert status == 2
    assert "candidates.path" in stderr
    assert "Ni-hcp" in stderr


@pytest.mark.parametrize(
    ("objective", "best"),
    [
        ('goal = "lowest"\nrank = "candidate"', "-2.000 eV: Cu-fcc"),
        ('goal = "highest"', "-1.230 eV: Rh"),
        ('quantity = "shift"', "0.110 eV: Ni"),
    ],
)
def test_progress_summary_shows_best_under_objective(tmp_path, write_replay, objective, best):
    config = write_replay(tmp_path)
    progress_updates = []
    replace_in_file(config, 'goal = "lowest"\nrank = "candidate"', objective)
    replace_in_file(config, "initial = 6\nbatch = 3", "initial = 32\nbatch = 32")
    replace_in_file(config, "calculations = 12", "calculations = 40")
    campaign = Campaign(config)
    assert campaign.start(watch=progress_updates.append) == "pool exhausted"
    assert (
        format_progress_summary(progress_updates[-1], campaign.config.budget)
        == f"32/40 calculations, 0 running, best so far {best}"
    )
