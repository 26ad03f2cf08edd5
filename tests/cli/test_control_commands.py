import json
import threading

import pandas as pd
import pytest

from catsieve import Campaign, Model
from tests.waiting import wait_until


@pytest.fixture
def config_path(write_replay, tmp_path):
    return write_replay(tmp_path)


def query_all_rows(cli, config_path, *options):
    return json.loads(cli("query", config_path, "--all", "--format", "json", *options)[1])


@pytest.mark.slow
def test_pins_and_vetoes_before_start_are_applied(cli, config_path):
    assert cli("veto", config_path, "--where", "site=ontop")[0] == 0
    assert cli("veto", config_path, "Cu", "Ni-fcc")[0] == 0
    assert cli("veto", config_path, "Cu-hcp", "--undo")[0] == 0
    assert "Rh-ontop" in cli("pin", config_path, "Rh-ontop")[2]
    assert cli("start", config_path)[0] == 0
    vetoed = {row["name"] for row in query_all_rows(cli, config_path, "--state", "vetoed")}
    assert {name for name in vetoed if "ontop" not in name} == {"Cu-fcc", "Cu-bridge", "Ni-fcc"}
    assert len(vetoed) == 3 + 7
    assert query_all_rows(cli, config_path, "--sort", "order")[0]["name"] == "Rh-ontop"


def test_running_driver_applies_pin(config_path):
    campaign = Campaign(config_path)
    pin_threads = []

    def pin_last_candidate_once(progress):
        if not pin_threads:
            name = campaign.query(state="open")["name"].iat[-1]
            thread = threading.Thread(target=campaign.pin, args=[name], name=name)
            pin_threads.append(thread)
            thread.start()
            wait_until(lambda: any((campaign.directory / "inbox").glob("[0-9]*.pin")))

    campaign.start(pin_last_candidate_once)
    (thread,) = pin_threads
    thread.join()
    assert campaign.query(sort="order")["name"].iat[3] == thread.name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pin"], "say what to pin"),
        (["pin", "Rh-ontp"], "did you mean Rh-ontop"),
        (["veto", "--where", "sitee=fcc"], "did you mean site"),
        (["veto", "--where", "site=cave"], "no candidate matches"),
        (["retry", "Rh-ontop"], "no job named 'Rh-ontop' has failed"),
    ],
)
def test_invalid_request_exits_2_and_changes_nothing(cli, config_path, arguments, message):
    cli("veto", config_path, "Cu-fcc")
    status, _, error = cli(arguments[0], config_path, *arguments[1:])
    assert status == 2
    assert message in error
    assert Campaign(config_path).status()["states"]["vetoed"] == 1


FLAKY_CALCULATOR_SOURCE = """
from ase.calculators.emt import EMT

def make_calculator(is_licensed):
    if not is_licensed:
        raise RuntimeError("no license")
    return EMT()
"""


@pytest.mark.slow
def test_halted_campaign_resumes_after_config_fix_and_retry(cli, config_path):
    config_path.with_name("flaky.py").write_text(FLAKY_CALCULATOR_SOURCE)
    text = config_path.read_text().replace("calculations = 12", "calculations = 3")
    simulator = (
        'code = "ase"\ncalculator = "flaky:make_calculator"\nfmax = 0.5\nparameters = { is_licensed = false }'
    )
    text = text.replace('code = "replay"\nlabels = "labels.csv"', simulator) + '[references]\nO = "O2"\n'
    config_path.write_text(text)
    status, _, error = cli("start", config_path)
    assert status == 1
    assert "no license" in error
    assert "campaign retry" in error

    config_path.write_text(text.replace("false", "true"))
    assert "gas O2" in cli("retry", config_path)[2]
    assert cli("resume", config_path)[0] == 0
    assert Campaign(config_path).status()["states"]["done"] == 1


def test_veto_excludes_a_finished_result_and_undo_restores_it(cli, config_path):
    cli("start", config_path)
    ranked = query_all_rows(cli, config_path, "--state", "done")
    name = ranked[0]["name"]
    assert name in cli("veto", config_path, name)[2]
    (vetoed,) = query_all_rows(cli, config_path, "--state", "vetoed")
    assert (vetoed["name"], vetoed["energy"], vetoed["rank"]) == (name, None, None)
    assert len(query_all_rows(cli, config_path, "--state", "done")) == len(ranked) - 1
    assert name in cli("veto", config_path, "--undo", "--where", "state=vetoed")[2]
    assert query_all_rows(cli, config_path, "--state", "done") == ranked


@pytest.mark.parametrize("offset", [0, 100])
def test_implausible_label_is_anomalous_but_two_ev_outlier_ranks_first(cli, config_path, offset):
    labels_path = config_path.with_name("labels.csv")
    labels = pd.read_csv(labels_path, index_col="name") + offset
    labels.loc[["Ni-hcp", "Cu-fcc"], "adsorption_energy"] -= [40, 2]
    labels.to_csv(labels_path)
    cli("pin", config_path, "Ni-hcp", "Cu-fcc")
    assert cli("start", config_path)[0] == 0
    assert query_all_rows(cli, config_path)[0]["name"] == "Cu-fcc"
    (anomalous,) = query_all_rows(cli, config_path, "--state", "anomalous")
    assert (anomalous["name"], anomalous["energy"], anomalous["rank"]) == ("Ni-hcp", None, None)
    assert anomalous["reason"].startswith("implausible energy")
    assert Model.load(Campaign(config_path).directory).surrogate.labels.energies.min() == pytest.approx(
        offset - 4
    )
    assert Campaign(config_path).retry() == ["adsorbed Ni-hcp"]


@pytest.fixture
def ask_tell_campaign(config_path):
    """A campaign that has been told its first clean slab's energy, with that job and the adsorbed one."""
    text = config_path.read_text().replace(
        'code = "replay"\nlabels = "labels.csv"', 'code = "ase"\ncalculator = "ase.calculators.emt.EMT"'
    )
    config_path.write_text(text + "[references]\nO = -5.0\n")
    campaign = Campaign(config_path)
    slab, adsorbed = campaign.ask()
    campaign.tell(slab, energy=-30.0)
    return campaign, slab, adsorbed


def test_implausible_told_energy_is_anomalous_until_corrected(ask_tell_campaign):
    campaign, _, adsorbed = ask_tell_campaign
    campaign.tell(adsorbed, energy=-76.0)
    assert campaign.query(state="anomalous")["name"].tolist() == [adsorbed.name]
    campaign.tell(adsorbed, energy=-36.0)
    assert campaign.query(state="done")["energy"].tolist() == [-1.0]


def test_veto_of_clean_slab_excludes_its_candidates_until_undone(ask_tell_campaign):
    campaign, slab, adsorbed = ask_tell_campaign
    campaign.tell(adsorbed, energy=-36.0)
    assert campaign.veto(slab.name) == [slab.name]
    assert campaign.status()["states"]["done"] == 0
    campaign.veto(slab.name, undo=True)
    assert campaign.query(state="done")["energy"].tolist() == [-1.0]


def test_retry_of_vetoed_slab_replaces_its_energy(ask_tell_campaign):
    campaign, slab, adsorbed = ask_tell_campaign
    campaign.tell(adsorbed, energy=-36.0)
    campaign.veto(slab.name)
    assert campaign.retry(slab.name) == [f"slab {slab.name}"]
    assert (slab.name, 1) in [(job.name, job.retry) for job in campaign.ask()]
    campaign.tell(slab, energy=-30.5)
    assert campaign.query(state="done")["energy"].tolist() == [-0.5]


@pytest.mark.slow
def test_veto_of_outlier_hides_predictions_until_refit(cli, config_path):
    labels_path = config_path.with_name("labels.csv")
    labels = pd.read_csv(labels_path, index_col="name")
    labels.loc["Ni-hcp", "adsorption_energy"] = -9.0
    labels.to_csv(labels_path)
    campaign = Campaign(config_path)
    campaign.pin("Ni-hcp")
    campaign.start()
    assert campaign.query()["name"].iat[0] == "Ni-hcp"
    campaign.veto("Ni-hcp")
    assert campaign.query(state="open")["predicted"].isna().all()
    campaign.resume()
    assert campaign.query(state="open")["predicted"].between(-3, 0).all()
