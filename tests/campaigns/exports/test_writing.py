"""Outputs never replace a user's data, keep magnetic moments, and work before `start`."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111
from ase.calculators.emt import EMT
from ase.db import connect
from ase.geometry import find_mic
from ase.io import read, write
from ase.io.cif import parse_cif

from catsieve import Campaign, InputError
from catsieve.campaigns.models import write_graphs
from catsieve.structures.poscar_writer import write_poscar

MULTI_ROW_FILE_NAMES = ["a.csv", "a.csv.gz", "a.json", "a.extxyz", "a.extxyz.gz", "a.db"]
SINGLE_STRUCTURE_FILE_NAMES = ["POSCAR", "a.vasp", "a.cif", "a.graphml"]
DOPED_CONFIG = """
[candidates]
bulk = "Cu.cif"
miller = ["111"]
dopants = ["Ni"]
adsorbates = ["O"]
layers = 2
repeat = [2, 2]
relax_bulk = true

[simulator]
code = "ase"
calculator = "ase.calculators.emt.EMT"
elements.Ni.moment = 2.0
"""


@pytest.fixture(scope="module")
def replay_campaign(write_replay, tmp_path_factory):
    config = write_replay(tmp_path_factory.mktemp("replay"))
    config.write_text(config.read_text().replace("calculations = 12", "calculations = 6"))
    campaign = Campaign(config)
    campaign.start()
    return campaign


@pytest.fixture
def unstarted_campaign(tmp_path):
    write(tmp_path / "Cu.cif", bulk("Cu", a=3.6, cubic=True))
    (tmp_path / "config.toml").write_text(DOPED_CONFIG)
    return Campaign(tmp_path / "config.toml")


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def write_user_file(path):
    if path.name.endswith((".csv", ".gz")):
        pd.DataFrame({"name": ["mine"], "energy": [-1.0]}).to_csv(path)
    elif path.suffix == ".graphml":
        path.write_text("<graphml/>")
    else:
        write(path, bulk("Pt"))


def read_magmom(poscar_path):
    """Return the moments in a POSCAR's title, as VASP would read that line in an INCAR."""
    tags = dict(tag.strip().split(" = ") for tag in poscar_path.read_text().splitlines()[0].split(";"))
    assert tags["ISPIN"] == "2"
    runs = (run.split("*") for run in tags["MAGMOM"].split())
    return [float(value) for count, value in runs for _ in range(int(count))]


@pytest.mark.parametrize("name", MULTI_ROW_FILE_NAMES + SINGLE_STRUCTURE_FILE_NAMES)
def test_only_force_replaces_a_user_file(replay_campaign, cli, tmp_path, name):
    path = tmp_path / name
    write_user_file(path)
    before = read_tree(tmp_path)
    status, _, error = cli("export", replay_campaign.path, "--top", 1, "--out", path)
    assert status == 2
    assert "--force" in error
    assert read_tree(tmp_path) == before
    assert cli("export", replay_campaign.path, "--top", 1, "--out", path, "--force")[0] == 0
    assert path.read_bytes() != before[path]


@pytest.mark.parametrize("name", MULTI_ROW_FILE_NAMES + SINGLE_STRUCTURE_FILE_NAMES)
def test_own_export_is_replaced_until_it_is_edited(replay_campaign, tmp_path, name):
    path = replay_campaign.export(tmp_path / name, where="name=Ni-fcc")
    first_content = path.read_bytes()
    replay_campaign.export(path, where="name=Pt-hcp")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() != first_content
    path.write_bytes(path.read_bytes().replace(b"1", b"2") + b"\n")
    with pytest.raises(InputError, match="has changed since"):
        replay_campaign.export(path, top=1)


@pytest.mark.parametrize("name", [*MULTI_ROW_FILE_NAMES, "picks"])
def test_export_from_another_machine_is_recognized(replay_campaign, tmp_path, monkeypatch, name):
    path = replay_campaign.export(tmp_path / "out" / name, top=3)
    before = read_tree(tmp_path / "out")
    monkeypatch.setenv("CATSIEVE_CACHE", str(tmp_path / "other-cache"))
    replay_campaign.export(path, top=2)
    assert read_tree(tmp_path / "out") != before


def add_column(path):
    pd.read_csv(path).assign(comment="mine").to_csv(path, index=False)


def add_json_row(path):
    path.write_text(json.dumps([*json.loads(path.read_text()), {"name": "mine"}]))


def add_forces(path):
    atoms = read(path)
    atoms.calc = EMT()
    atoms.get_forces()
    write(path, atoms)


@pytest.mark.parametrize(
    ("name", "extend"),
    [
        ("a.csv", add_column),
        ("a.csv", lambda path: path.write_text(path.read_text() + "mine,1\n")),
        ("a.json", add_json_row),
        ("a.extxyz", lambda path: write(path, bulk("Pt"), append=True)),
        ("a.extxyz", add_forces),
        ("a.db", lambda path: connect(path).write(bulk("Pt"))),
        ("a.db", lambda path: connect(path).update(1, data={"comment": "mine"}, checked=True)),
    ],
)
def test_extended_copy_of_an_export_is_kept(replay_campaign, tmp_path, monkeypatch, name, extend):
    path = replay_campaign.export(tmp_path / name, where="group=Ni")
    copy = shutil.copy(path, path.with_stem("copy"))
    if name == "a.db":  # ASE stamps an update with the time, which must be later than the row's creation
        monkeypatch.setattr("ase.db.sqlite.now", lambda: 1000.0)
    extend(copy)
    with pytest.raises(InputError, match="no export wrote"):
        replay_campaign.export(copy)


def test_unrelated_sqlite_database_is_not_modified(replay_campaign, tmp_path):
    with closing(sqlite3.connect(tmp_path / "mine.db")) as database:
        database.execute("CREATE TABLE notes (text)")
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match="--force"):
        replay_campaign.export(tmp_path / "mine.db")
    assert read_tree(tmp_path) == before


def test_directory_keeps_user_files_even_with_force(replay_campaign, tmp_path):
    directory = replay_campaign.export(tmp_path / "picks", top=3)
    edited = max(directory.glob("*.vasp"))
    edited.write_text("relaxed by the user")
    with pytest.raises(InputError, match="has changed since"):
        replay_campaign.export(directory, top=1)
    (directory / "run").mkdir()
    replay_campaign.export(directory, top=1, force=True)
    (exported,) = pd.read_csv(directory / "index.csv")["file"]
    assert {path.name for path in directory.iterdir()} == {exported, "index.csv", edited.name, "run"}


def test_force_replaces_neither_inputs_nor_the_store(replay_campaign):
    for path in (
        replay_campaign.path,
        replay_campaign.path.with_name("labels.csv"),
        replay_campaign.directory / "campaign.sqlite",
    ):
        with pytest.raises(InputError, match=r"inputs|campaign itself"):
            replay_campaign.export(path, format="csv", force=True)


def test_report_replaces_only_a_report(replay_campaign, tmp_path):
    path = tmp_path / "index.html"
    path.write_text("<p>My page about catsieve</p>")
    with pytest.raises(InputError, match="--force"):
        replay_campaign.report(path)
    assert "My page" in path.read_text()
    replay_campaign.report(path, force=True)
    replay_campaign.report(path.rename(tmp_path / "moved.html"))
    assert [path.name for path in tmp_path.iterdir()] == ["moved.html"]


def test_graphs_replace_only_their_own_files(replay_campaign, tmp_path):
    pool_path = replay_campaign.path.with_name("pool.extxyz")
    (tmp_path / "notes.txt").write_text("mine")
    write_graphs(pool_path, tmp_path)
    paths = write_graphs(pool_path, tmp_path, shells=1)
    paths[-1].write_text("mine")
    before = read_tree(tmp_path)
    with pytest.raises(InputError, match="has changed since"):
        write_graphs(pool_path, tmp_path)
    assert read_tree(tmp_path) == before
    write_graphs(pool_path, tmp_path, force=True)
    assert paths[-1].read_text() != "mine"
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("seed", range(5))
def test_magmom_follows_the_sorted_atoms(tmp_path, seed):
    rng = np.random.default_rng(seed)
    moments = rng.choice([-4.2, 0, 0.125, 4.2], 12)
    atoms = Atoms(
        rng.choice(["O", "Fe", "Ni"], 12), rng.uniform(0, 9, (12, 3)), magmoms=moments, cell=[9] * 3
    )
    write_poscar(tmp_path / "POSCAR", atoms)
    positions = read(tmp_path / "POSCAR").positions
    order = np.linalg.norm(positions[:, None] - atoms.positions, axis=2).argmin(axis=1)
    assert read_magmom(tmp_path / "POSCAR") == moments[order].tolist()


def test_every_structure_format_keeps_antiferromagnetic_order(tmp_path):
    atoms = fcc111("Ni", (2, 2, 2), vacuum=6)
    atoms.set_initial_magnetic_moments([2, -2] * 4)
    add_adsorbate(atoms, "H", 1.0, "fcc")
    atoms.set_tags([0] * 8 + [2])
    atoms.info = {"name": "site"}
    write(tmp_path / "pool.extxyz", atoms)
    (tmp_path / "config.toml").write_text('[candidates]\nsource = "file"\npath = "pool.extxyz"')
    campaign = Campaign(tmp_path / "config.toml")
    # The pool has an order of its own, so match the atoms by their offsets from the adsorbate.
    exported = read(campaign.export(tmp_path / "out.extxyz"))
    offsets = (exported.positions - exported.positions[-1])[:, None] - (atoms.positions - atoms.positions[-1])
    distances = find_mic(offsets.reshape(-1, 3), atoms.cell)[1].reshape(len(atoms), -1)
    expected = atoms.get_initial_magnetic_moments()[distances.argmin(axis=1)].tolist()
    for name in ("out.extxyz", "out.db"):
        assert read(campaign.export(tmp_path / name)).get_initial_magnetic_moments().tolist() == expected
    assert read_magmom(campaign.export(tmp_path / "out.vasp")) == [0, *expected[:-1]]
    (block,) = parse_cif(str(campaign.export(tmp_path / "out.cif")))
    assert block["_atom_site_moment.label"] == block["_atom_site_label"]
    assert block["_atom_site_moment.crystalaxis_z"] == expected


@pytest.mark.parametrize("by", ["candidate", "group"])
def test_export_before_start_writes_the_preview_and_no_campaign(unstarted_campaign, cli, tmp_path, by):
    status, _, error = cli(
        "export", unstarted_campaign.path, "--by", by, "--start", "--out", tmp_path / "starts.extxyz"
    )
    assert status == 0
    assert "preview" in error
    assert not unstarted_campaign.directory.exists()
    frames = read(tmp_path / "starts.extxyz", ":")
    assert len(frames) == unstarted_campaign.check()[f"{by}s"]
    assert {atoms.info["reference_reaction"] for atoms in frames} == {"* + H2O -> O* + H2"}
    for atoms in frames:
        assert atoms.get_initial_magnetic_moments().tolist() == (2.0 * (atoms.symbols == "Ni")).tolist()


def test_export_and_veto_work_while_the_bulk_is_pending(unstarted_campaign, tmp_path):
    vetoed = unstarted_campaign.veto(where="dopant=Ni")
    assert unstarted_campaign.status()["candidates"] == 0
    rows = pd.read_csv(unstarted_campaign.export(tmp_path / "rows.csv", "candidate"))
    assert sorted(rows["name"][rows["dopant"] == "Ni"]) == sorted(vetoed) != []

    (job,) = [job for job in unstarted_campaign.ask() if job.role == "bulk"]
    job.atoms.calc = EMT()
    job.atoms.get_forces()
    unstarted_campaign.tell(job, job.atoms)
    unstarted_campaign.ask()
    assert sorted(unstarted_campaign.query(state="vetoed")["name"]) == sorted(vetoed)
