"""`query`, `explain` and `export` on a campaign with real relaxations, and on a replay with unusual names."""

import csv
import gzip
import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.db import connect
from ase.io import read, write

from catsieve import Campaign, InputError
from catsieve.campaigns.exports import formats
from catsieve.core.jobs import Job
from catsieve.storage.archive import write_archive_records
from catsieve.storage.records import get_stripped_slab_name
from catsieve.storage.store import Store
from catsieve.surrogates.lcg.graphs import read_coordination_graph

CONFIG = """
[candidates]
bulk = "Cu.cif"
relax_bulk = true
miller = ["111"]
dopants = ["Ni"]
adsorbates = ["O"]
repeat = [1, 1]
layers = 3

[references]
O = "O2"

[acquisition]
initial = 2
check_winners = 0

[simulator]
code = "ase"
calculator = "ase.calculators.emt.EMT"

[cluster]
workers = 1

[budget]
calculations = 4
"""
UNUSUAL_NAMES = ["=1+1", "../../up", "0012", "F", "Same", "same", 'a "b" c\\d', "é@1"]


@pytest.fixture(scope="module")
def relaxed_campaign(tmp_path_factory):
    directory = tmp_path_factory.mktemp("results @ home")
    write(directory / "Cu.cif", bulk("Cu", cubic=True))
    (directory / "config.toml").write_text(CONFIG)
    campaign = Campaign(directory / "config.toml")
    campaign.start()
    campaign.pin("Cu_111_t1_O_threefold1", "Cu_111_t1_Ni@Cu1_O_threefold1")
    campaign.path.write_text(CONFIG.replace("calculations = 4", "calculations = 7"))
    campaign = Campaign(campaign.path)
    campaign.resume()
    return campaign


@pytest.fixture(scope="module")
def replay_campaign(tmp_path_factory, write_replay):
    config = write_replay(tmp_path_factory.mktemp("replay"))
    frames = read(config.parent / "pool.extxyz", ":")
    labels = pd.read_csv(config.parent / "labels.csv")
    for row, name in enumerate(UNUSUAL_NAMES):
        frames[row].info["name"] = name
        labels.loc[row, "name"] = name
    for atoms in frames:
        atoms.info |= {"facet": "001", "formula": "mine", "batch no": 3}
    formats.write_extxyz(config.parent / "pool.extxyz", frames)
    labels.to_csv(config.parent / "labels.csv", index=False)
    config.write_text(config.read_text().replace("batch = 3", "batch = 3\nwindow = 0.05"))
    campaign = Campaign(config)
    campaign.start()
    return campaign


def copy_campaign(campaign, directory):
    return Campaign(shutil.copytree(campaign.path.parent, directory / "copy") / campaign.path.name)


def compute_emt_energy(atoms):
    return EMT().get_potential_energy(atoms.copy())


def test_query_warns_once_about_mistyped_reference(relaxed_campaign, tmp_path, cli):
    campaign = copy_campaign(relaxed_campaign, tmp_path)
    campaign.path.write_text(CONFIG.replace('O = "O2"', 'O = "O2"\nni = -0.25'))
    status, _, notes = cli("query", campaign.path)
    assert status == 0
    assert notes.count("write Ni") == 1


def test_surface_and_substitution_energies_use_references(relaxed_campaign, tmp_path):
    assert relaxed_campaign.query("group")["substitution_energy"].isna().all()
    campaign = copy_campaign(relaxed_campaign, tmp_path)
    campaign.path.write_text(CONFIG.replace('O = "O2"', 'O = "O2"\nNi = -0.25'))
    campaign = Campaign(campaign.path)
    groups = campaign.query("group").set_index("dopant")
    pristine, doped = (
        campaign.explain(groups["group"][dopant])["jobs"][1]["total_energy"] for dopant in ("", "Ni")
    )
    crystal = bulk("Cu", a=3.59)  # EMT's lattice constant
    area = 2 * np.sqrt(3) / 4 * 3.59**2
    assert groups["surface_energy"][""] == pytest.approx(
        (pristine - 3 * compute_emt_energy(crystal)) / area, abs=3e-4
    )
    assert groups["substitution_energy"]["Ni"] == pytest.approx(
        doped - pristine + 0.25 + compute_emt_energy(crystal), abs=1e-3
    )
    surface_energy_change = groups["surface_energy"]["Ni"] - groups["surface_energy"][""]
    assert surface_energy_change == pytest.approx(groups["substitution_energy"]["Ni"] / area, rel=0.01)
    filtered = campaign.query("candidate", where=["substitution_energy>-9", "polar=false", "facet=1 1 1"])
    assert set(filtered["dopant"]) == {"Ni"}
    assert filtered.equals(campaign.query("candidate", where="predicted_shift>-9"))


def test_explain_lists_jobs_whose_energies_sum_to_adsorption_energy(relaxed_campaign, cli):
    fields = relaxed_campaign.explain("Cu_111_t1_Ni@Cu1_O_threefold1")
    assert "because it was pinned" in fields["explanation"]
    assert [(job["role"], job["coefficient"]) for job in fields["jobs"]] == [
        ("adsorbed", 1),
        ("slab", -1),
        ("gas", -0.5),
    ]
    stored_results = [json.loads(Path(job["folder"], "result.json").read_text()) for job in fields["jobs"]]
    assert np.dot([1, -1, -0.5], [job["total_energy"] for job in stored_results]) == pytest.approx(
        fields["energy"]
    )


def test_explain_command_prints_job_directories_and_arithmetic(relaxed_campaign, cli):
    fields = relaxed_campaign.explain("Cu_111_t1_Ni@Cu1_O_threefold1")
    stored_results = [json.loads(Path(job["folder"], "result.json").read_text()) for job in fields["jobs"]]
    status, stdout, _ = cli("explain", relaxed_campaign.path, fields["name"])
    assert status == 0
    assert all(job["folder"] in stdout for job in fields["jobs"])
    assert f"0.5 × ({stored_results[2]['total_energy']:.4f}) = {fields['energy']:.4f} eV" in stdout
    assert (
        json.loads(cli("explain", relaxed_campaign.path, fields["name"], "--format", "json")[1])["why"]
        == "pinned"
    )


def test_explain_resolves_group_in_any_letter_case_to_its_best(relaxed_campaign):
    assert (
        relaxed_campaign.explain("cu_111_t1_ni@cu1_o")["name"]
        == relaxed_campaign.query(where="dopant=Ni")["best"][0]
    )


def test_explain_suggests_spelling_of_unknown_name(relaxed_campaign, cli):
    status, _, stderr = cli("explain", relaxed_campaign.path, "Cu_111_t1_O_treefold1")
    assert status == 2
    assert "did you mean Cu_111_t1_O_threefold1?" in stderr


def test_lower_stripped_slab_corrects_explanation_and_protects_its_file(relaxed_campaign, tmp_path):
    campaign = copy_campaign(relaxed_campaign, tmp_path)
    name = "Cu_111_t1_O_threefold1"
    before = campaign.explain(name)
    origin = tmp_path / "old.db"
    origin.write_text("the user's runs")
    with closing(Store.open(campaign.directory, write=True)) as store:
        slab = store.read_result(("slab", "Cu_111_t1"))
        store.add_job(Job("slab", get_stripped_slab_name(name), slab.atoms), f"{origin}@id=3")
        store.add_result(
            ("slab", get_stripped_slab_name(name)), replace(slab, total_energy=slab.total_energy - 0.25)
        )
        write_archive_records(store, [{"digest": "1", "origin": f"{origin}@id=3"}])
    after = campaign.explain(name)
    assert after["energy"] == pytest.approx(before["energy"] + 0.25)
    assert sum(job["coefficient"] * job["total_energy"] for job in after["jobs"]) == pytest.approx(
        after["energy"]
    )
    assert after["jobs"][1]["folder"] == f"{origin}@id=3"
    assert "clean slab corrected by -0.250 eV" in after["notes"]
    assert before["surface_energy"] - after["surface_energy"] == pytest.approx(
        0.125 / slab.atoms.cell.area(2)
    )
    with pytest.raises(InputError, match="inputs"):
        campaign.export(origin)


def test_explain_reports_candidate_outside_energy_window(replay_campaign):
    rows = replay_campaign.query("candidate")
    last = rows[rows["state"] == "open"].iloc[-1]
    fields = replay_campaign.explain(last["name"])
    assert "outside the energy window" in fields["explanation"]
    assert f"{last['predicted'] - rows['predicted'][9]:.3f} eV short of the top 10" in fields["explanation"]
    assert replay_campaign.status()["stop_reason"] in fields["explanation"]


def test_explain_lists_nearest_calculated_candidates(replay_campaign):
    fields = replay_campaign.explain(replay_campaign.query(state="open")["name"].iat[-1])
    energies = replay_campaign.query("candidate").set_index("name")["energy"]
    assert [neighbor["energy"] for neighbor in fields["neighbours"]] == [
        energies[neighbor["name"]] for neighbor in fields["neighbours"]
    ]
    assert pd.DataFrame(fields["neighbours"])["distance"].is_monotonic_increasing


def test_explain_lists_influential_atoms(replay_campaign):
    fields = replay_campaign.explain(replay_campaign.query(state="open")["name"].iat[-1])
    (atoms,) = replay_campaign.structures(fields["name"])
    assert len(fields["atoms"]) > 1
    for atom in fields["atoms"]:
        assert atom["element"] == atoms.symbols[atom["index"]]
        assert atom["distance"] == pytest.approx(atoms.get_distance(atom["index"], -1, mic=True))


def test_explain_reports_queue_position_or_veto(replay_campaign, tmp_path):
    first = replay_campaign.query(sort="priority", top=1)["name"][0]
    assert "number 1 in the queue" in replay_campaign.explain(first)["explanation"]
    campaign = copy_campaign(replay_campaign, tmp_path)
    campaign.veto(first)
    assert "vetoed by the user" in campaign.explain(first)["explanation"]


def test_explain_and_query_work_without_model(relaxed_campaign, cli, tmp_path):
    campaign = copy_campaign(relaxed_campaign, tmp_path)
    for name in ("forecast.npz", "model.safetensors"):
        (campaign.directory / name).unlink(missing_ok=True)
    fields = campaign.explain("Cu_111_t1_O_top1")
    assert "no model yet" in fields["explanation"]
    assert fields["neighbours"] == fields["atoms"] == []
    _, stdout, stderr = cli(
        "query", campaign.path, "--by", "candidate", "--sort", "uncertainty", "--format", "json"
    )
    assert (json.loads(stdout)[0]["state"], "no model yet" in stderr) == ("open", True)


@pytest.mark.parametrize("name", ["all.extxyz", "all.xyz.gz", "all.db"])
def test_export_attaches_energy_only_to_relaxed_geometry(relaxed_campaign, tmp_path, name):
    rows = relaxed_campaign.query("candidate")
    for _ in range(2):  # the second replaces the first
        path = relaxed_campaign.export(tmp_path / name, "candidate")
    if name.endswith("db"):
        pairs = [(row.toatoms(), row.key_value_pairs) for row in connect(path).select()]
    else:
        pairs = [(atoms, atoms.info) for atoms in read(path, ":")]
    assert [info["name"] for _, info in pairs] == list(rows["name"])
    for (atoms, info), energy in zip(pairs, rows["energy"], strict=True):
        assert info["reference_reaction"] == "* + 1/2 O2 -> O*"
        assert (atoms.get_tags()[-1], len(atoms.constraints[0].index)) == (2, 1)
        if np.isnan(energy):
            assert (info["geometry"], atoms.calc, info.get("adsorption_energy")) == ("start", None, None)
        else:
            assert (info["geometry"], info["adsorption_energy"]) == ("relaxed", energy)
            assert atoms.get_potential_energy() == pytest.approx(compute_emt_energy(atoms), abs=1e-6)


def test_start_structures_have_no_energy(relaxed_campaign):
    assert all(
        atoms.calc is None
        for atoms in relaxed_campaign.structures(relaxed_campaign.query("candidate"), start=True)
    )


def test_group_structure_is_its_lowest_calculated_or_predicted_candidate(replay_campaign):
    groups = replay_campaign.query("group")
    rows = replay_campaign.query("candidate")
    for atoms, (_, group) in zip(replay_campaign.structures(groups), groups.iterrows(), strict=True):
        expected = rows[rows["group"] == group["group"]].sort_values(["energy", "predicted"]).iloc[0]
        assert atoms.info["name"] == expected["name"]
        assert (atoms.info["geometry"], atoms.calc) == ("start", None)


def test_poscars_are_sorted_and_keep_fixed_atoms(relaxed_campaign, cli, tmp_path):
    assert cli("export", relaxed_campaign.path, "--by", "candidate", "--out", f"{tmp_path}/all.1/")[0] == 0
    index = pd.read_csv(tmp_path / "all.1" / "index.csv")
    for file, atoms in zip(index["file"], relaxed_campaign.structures(index["name"]), strict=True):
        species = (tmp_path / "all.1" / file).read_text().splitlines()[5].split()
        assert species == sorted(set(atoms.symbols))
        poscar = read(tmp_path / "all.1" / file)
        assert compute_emt_energy(poscar) == pytest.approx(compute_emt_energy(atoms))
        fixed_positions = (frame.positions[frame.constraints[0].index] for frame in (poscar, atoms))
        assert np.allclose(*fixed_positions)


def test_directory_export_replaces_earlier_export_but_not_user_file(replay_campaign, cli, tmp_path):
    output_path = tmp_path / "picks.poscar"
    replay_campaign.export(output_path)
    status, _, stderr = cli(
        "export",
        replay_campaign.path,
        "--state",
        "open",
        "--sort",
        "uncertainty",
        "--top",
        10,
        "--out",
        output_path,
    )
    assert status == 0
    assert "Wrote 10 candidates" in stderr
    index = pd.read_csv(output_path / "index.csv")
    assert list(index["sigma"]) == pytest.approx(
        list(replay_campaign.query(state="open")["sigma"].nlargest(10))
    )
    assert {path.name for path in tmp_path.rglob("*")} == {output_path.name, "index.csv", *index["file"]}
    (output_path / "OUTCAR").write_text("hours of work")
    with pytest.raises(InputError, match="OUTCAR exists"):
        replay_campaign.export(output_path)


def test_single_row_is_exported_as_one_file(replay_campaign, tmp_path):
    assert len(read(replay_campaign.export(tmp_path / "best.cif", top=1))) == 9


@pytest.mark.parametrize("format_name", ["poscar", "cif", "graphml"])
def test_unusual_names_give_distinct_files_inside_directory(replay_campaign, tmp_path, format_name):
    output_path = replay_campaign.export(
        tmp_path / "a" / "b" / "out", where={"name": UNUSUAL_NAMES}, format=format_name
    )
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "index.csv"]
    assert {path.parent for path in files} == {output_path}
    assert len({path.name.casefold() for path in files}) == len(UNUSUAL_NAMES)
    if format_name == "graphml":
        assert {read_coordination_graph(path).graph["name"] for path in files} == set(UNUSUAL_NAMES)
    else:
        assert all(len(read(path)) == 9 for path in files)


def test_unusual_names_round_trip_as_text(replay_campaign, tmp_path):
    def export_unusual_names(name):
        return replay_campaign.export(tmp_path / name, where={"name": UNUSUAL_NAMES})

    assert {
        (atoms.info["name"], atoms.info["facet"]) for atoms in read(export_unusual_names("a.extxyz"), ":")
    } == {(name, "001") for name in UNUSUAL_NAMES}
    rows = list(
        connect(export_unusual_names("a.db")).select(facet="(001)", metadata_formula="mine", batch_no=3)
    )
    assert {row.data["row"]["name"] for row in rows} == set(UNUSUAL_NAMES)
    assert {row["name"] for row in json.loads(export_unusual_names("a.json").read_text())} == set(
        UNUSUAL_NAMES
    )
    with gzip.open(export_unusual_names("a.csv.gz"), "rt", encoding="utf-8") as file:
        assert {row["name"] for row in csv.DictReader(file)} == {"'=1+1", *UNUSUAL_NAMES[1:]}


@pytest.mark.parametrize(
    ("output_path", "options", "message"),
    [
        ("labels.csv", [], "inputs"),
        ("link.extxyz", [], "inputs"),
        ("config.toml", ["--format", "csv"], "campaign's inputs"),
        ("config/campaign.sqlite", ["--format", "db"], "exists"),
        ("config/inbox/1.json", [], "belongs to the campaign"),
        ("config", [], "no export wrote"),
        (".", [], "current directory"),
        ("rows.xlsx", [], "shows no format"),
        ("rows.csv", ["--format", "db"], "change one"),
        ("rows/", ["--format", "csv"], "is one file"),
        ("labels.csv/rows.csv", [], "cannot write"),
        ("rows.db", ["--by", "step"], "have a structure"),
    ],
)
def test_rejected_export_changes_nothing(
    replay_campaign, cli, tmp_path, monkeypatch, output_path, options, message
):
    def read_tree():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    monkeypatch.chdir(copy_campaign(replay_campaign, tmp_path).path.parent)
    Path("link.extxyz").symlink_to("pool.extxyz")
    before = read_tree()
    status, _, stderr = cli("export", "config.toml", "--out", output_path, *options)
    assert status == 2
    assert message in stderr
    assert read_tree() == before


def test_interrupted_export_keeps_previous_output(replay_campaign, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    replay_campaign.export(tmp_path / "picks", top=2)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(formats, "write_csv", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        replay_campaign.export(tmp_path / "picks")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.extxyz", "a.db", "a"])
def test_empty_export_succeeds_with_note(replay_campaign, cli, tmp_path, name):
    status, _, stderr = cli("export", replay_campaign.path, "--where", "dopant=Pdd", "--out", tmp_path / name)
    assert status == 0
    assert "did you mean Pd?" in stderr
    assert "holds none" in stderr


def test_narrow_terminal_keeps_filtered_column(relaxed_campaign, cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    _, stdout, stderr = cli("query", relaxed_campaign.path, "--where", "surface_energy>0")
    assert all(column in stdout.splitlines()[0] for column in ("group", "energy", "surface_energy"))
    assert "termination" in stderr
