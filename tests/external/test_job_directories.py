"""The job directories of `Campaign.suggest`, and importing them with `Campaign.add`."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from ase.build import bulk
from ase.io import read, write

from catsieve import InputError
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.storage.store import open_snapshot

BATCH_NAME = "Bob's $batch"  # needs quoting in a shell


def run_job_scripts(rows):
    for directory in rows["folder"]:
        subprocess.run([Path(directory) / "job.sh"], check=True, capture_output=True)


def keep_given_cell(text):
    return text.replace("[candidates]", "[candidates]\nrelax_bulk = false")


def use_other_directory(text):
    return f'directory = "other"\n{text}'


def compute_adsorption_energy(rows):
    """Return the adsorption energy of an atom from its diatomic gas, given the three rows of `add`."""
    energies = rows.set_index("kind")["total_energy"]
    return energies["adsorbed"] - energies["slab"] - energies["gas"] / 2


@pytest.fixture
def vasp_batch(make_campaign, vasp_section, tmp_path):
    """A VASP campaign, and the rows of one suggested candidate, which has not run."""
    campaign, _ = make_campaign(vasp_section, keep_given_cell)
    return campaign, campaign.suggest(1, tmp_path / BATCH_NAME)


def test_suggest_lists_unfinished_jobs_again(vasp_batch, tmp_path):
    campaign, rows = vasp_batch
    assert rows["role"].tolist() == ["adsorbed", "slab", "gas"]
    assert campaign.suggest(1, tmp_path / BATCH_NAME).equals(rows)


def test_directories_without_output_are_refused(vasp_batch, tmp_path):
    campaign, _ = vasp_batch
    assert campaign.add(tmp_path / BATCH_NAME)["reason"].tolist() == ["it has no output yet"] * 3


@pytest.mark.slow
def test_vasp_directories_become_results_once_their_output_is_valid(vasp_batch, tmp_path):
    campaign, rows = vasp_batch
    run_job_scripts(rows)
    adsorbed_directory, slab_directory, gas_directory = map(Path, rows["folder"])
    outcar = adsorbed_directory / "OUTCAR"
    valid = outcar.read_text()
    for invalid, expected in [
        (valid[:-2000], "unfinished"),
        (valid.replace(" 450", " 300"), "cutoff is 300"),
    ]:
        outcar.write_text(invalid)
        assert expected in campaign.add(outcar)["reason"][0]
        assert campaign.status()["calculations"] == 0
    outcar.write_text(valid)
    shutil.copy(gas_directory / "catsieve-job.json", slab_directory)  # the structure overrules the marker

    added = campaign.add(tmp_path / BATCH_NAME)
    assert added["taken_as"].tolist() == ["result"] * 3
    (done,) = campaign.query(state="done").itertuples()
    assert done.name == rows["name"][0]
    assert done.energy == pytest.approx(compute_adsorption_energy(added))
    assert done.name not in campaign.suggest(1)["name"].tolist()


@pytest.mark.slow
def test_later_simulator_must_have_the_adopted_vasp_settings(
    vasp_batch, make_campaign, vasp_section, tmp_path
):
    def make_other_campaign(simulator):
        return make_campaign(simulator, lambda text: use_other_directory(keep_given_cell(text)))[0]

    run_job_scripts(vasp_batch[1])
    assert make_other_campaign("").add(tmp_path / BATCH_NAME)["taken_as"].eq("result").all()
    with pytest.raises(InputError, match="functional"):
        make_other_campaign(vasp_section + 'parameters = { GGA = "RP" }').suggest(1)
    assert len(make_other_campaign(vasp_section).suggest(1))


@pytest.mark.slow
def test_runner_executes_directories_of_an_ase_calculator(make_campaign):
    campaign, _ = make_campaign()
    rows = campaign.suggest(1)
    suggested = campaign.directory / "suggested"
    run_job_scripts(rows[1:])
    assert campaign.add(suggested)["taken_as"].tolist() == ["refused", "result", "result"]
    run_job_scripts(rows[:1])
    for _ in range(2):
        assert campaign.add(suggested)["taken_as"].tolist() == ["result"] * 3
    assert campaign.query(state="done")["name"].tolist() == [rows["name"][0]]


def test_directories_without_simulator_hold_structures_under_safe_names(make_campaign, relax_atoms, tmp_path):
    _, pool = make_campaign()
    names = ["../../escape", "=a b"]
    frames = [pool.build_atoms(row) for row in (3, 4)]
    for frame, name in zip(frames, names, strict=True):
        frame.info["name"] = name
    write(tmp_path / "pool.extxyz", frames)
    config_text = '[candidates]\nsource = "file"\npath = "pool.extxyz"\n[references]\nO = "O2"\n'
    campaign, _ = make_campaign("", lambda _: config_text)

    for directory in map(Path, campaign.suggest(2)["folder"]):
        assert directory.parent == campaign.directory / "suggested"
        assert {file.name for file in directory.iterdir()} == {
            "POSCAR",
            "structure.extxyz",
            "catsieve-job.json",
        }
        relax_atoms(read(directory / "POSCAR"), directory / "run.traj")
    campaign.add(campaign.directory / "suggested")
    assert set(campaign.query(state="done")["name"]) == set(names)


@pytest.mark.slow
def test_espresso_directories_become_results(make_campaign, programs, tmp_path):
    def use_beryllium(text):
        text = text.replace('"Cu.cif"', '"Be.cif"').replace('"Cu"', '"Be"').replace('["Ag", "Pt"]', '["Li"]')
        text = text.replace('["O"]', '["H"]').replace("[2, 2]", "[1, 1]\nvacuum = 10").replace('O = "O2"', "")
        return keep_given_cell(text).replace("layers = 3\nfixed_layers = 2", "layers = 2\nfixed_layers = 1")

    write(tmp_path / "Be.cif", bulk("Be", "fcc", a=3.2))
    simulator = f"""[simulator]
code = "espresso"
command = "{programs}/qe/bin/pw.x"
pseudopotentials = "{programs}/qe/share/sssp/efficiency"
fmax = 0.2
gas_vacuum = 2.5
dispersion = "d3-bj"
parameters = {{ ecutwfc = 20, kpts = [2, 2, 1], degauss = 0.03 }}
"""
    campaign, _ = make_campaign(simulator, use_beryllium)
    run_job_scripts(campaign.suggest(1))
    added = campaign.add(campaign.directory / "suggested")
    assert added["taken_as"].tolist() == ["result"] * 3, added["reason"].tolist()
    (done,) = campaign.query(state="done").itertuples()
    assert done.energy == pytest.approx(compute_adsorption_energy(added))

    other, _ = make_campaign(
        simulator.replace("d3-bj", "d3"), lambda text: use_other_directory(use_beryllium(text))
    )
    assert other.add(campaign.directory / "suggested")["reason"].str.contains("damping").all()


@pytest.mark.slow
def test_searches_are_issued_by_suggest_and_run_by_ask(make_campaign):
    def use_minima_hopping(text):
        header = (
            text.partition("dopants")[0].replace("doped-sites", "minima-hopping").replace('host = "Cu"', "")
        )
        return f"""{header}molecules = ["O"]
depth = 2
intermediates = ["[O]", "[H]"]
layers = 2
repeat = [2, 2]
[candidates.search]
calculator = "ase.calculators.emt.EMT"
force_calls = 40
"""

    campaign, _ = make_campaign("", use_minima_hopping)
    rows = campaign.suggest(1)
    run_job_scripts(rows[rows["role"] == "search"])
    added = campaign.add(rows["folder"][0])
    assert added["kind"].tolist() == ["search"]
    assert added["taken_as"].tolist() == ["result"]
    assert campaign.status()["candidates"] > 0
    assert [job.role for job in campaign.ask(2)] == ["slab", "adsorbed", "adsorbed"]


def test_replay_suggests_no_references(write_replay, tmp_path, cli):
    exit_code, stdout, _ = cli("suggest", write_replay(tmp_path), "--count", 2, "--format", "json")
    assert exit_code == 0
    assert [row["role"] for row in json.loads(stdout)] == ["adsorbed"] * 2


def test_job_that_a_driver_started_is_not_suggested(make_campaign):
    campaign, _ = make_campaign()
    started_job = campaign.ask(1)[-1]
    with open_snapshot(campaign.directory) as store:
        settings = store.read_sessions()[-1].settings
    JobDirectory.for_job(started_job, settings, campaign.directory).get_attempt_path(1).mkdir(parents=True)
    rows = campaign.suggest(1)
    assert started_job.name not in set(rows["name"])
    assert list(rows["role"]).count("adsorbed") == 1
