"""`Campaign.add`: what imported runs become."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc100, fcc111, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms
from ase.db import connect
from ase.filters import FrechetCellFilter
from ase.io import read, write
from ase.optimize import BFGS

from catsieve import InputError
from catsieve.energetics.references import GasReferenceScheme
from catsieve.external.archive import load_external_labels
from catsieve.storage.archive import read_imported_runs
from catsieve.storage.store import Store, open_snapshot


def find_row(pool, *parts):
    return next(row for row, name in enumerate(pool.table["name"]) if all(part in name for part in parts))


def find_hollow_rows(pool):
    return [row for row, name in enumerate(pool.table["name"]) if "hollow" in name or "fold" in name]


def load_label_sets(campaign):
    with closing(Store.open(campaign.directory)) as store:
        return load_external_labels(store, GasReferenceScheme(campaign.config.references))


def dump_tables(campaign):
    with closing(sqlite3.connect(campaign.directory / "campaign.sqlite")) as database:
        return [
            database.execute(f"SELECT * FROM {table}").fetchall() for table in ("archive", "jobs", "picks")
        ]


def get_done_energies(campaign):
    done = campaign.query(state="done")
    return dict(zip(done["name"], done["energy"], strict=True))


@pytest.fixture
def write_candidate_runs(make_campaign, relax_atoms, tmp_path):
    """Return a function that writes one candidate's three runs, and returns its name and energy."""

    def write_candidate_runs(directory_name="old", **keywords):
        _, pool = make_campaign()
        row = find_hollow_rows(pool)[-1]
        systems = {
            "adsorbed": pool.build_atoms(row),
            "clean": pool.build_clean_slab(row),
            "gas": molecule("O2"),
        }
        total_energies = [
            relax_atoms(atoms, tmp_path / directory_name / f"{name}.traj", **keywords).get_potential_energy()
            for name, atoms in systems.items()
        ]
        return pool.table["name"][row], total_energies[0] - total_energies[1] - total_energies[2] / 2

    return write_candidate_runs


def test_transformed_geometries_become_results_and_a_second_import_changes_nothing(
    make_campaign, relax_atoms, transform_randomly, tmp_path
):
    campaign, pool = make_campaign()
    rng = np.random.default_rng(0)
    expected = {}
    with connect(tmp_path / "old runs.db") as database:
        gas = relax_atoms(molecule("O2"))
        database.write(gas)
        for row in find_hollow_rows(pool)[::2]:
            if "Ag@Cu1_O_threefold1" in pool.table["name"][row]:  # O leaves it for a bridge
                continue
            relaxed_slabs = [
                relax_atoms(transform_randomly(atoms, rng))
                for atoms in (pool.build_atoms(row), pool.build_clean_slab(row))
            ]
            for atoms in relaxed_slabs:
                database.write(atoms)
            total_energies = [atoms.get_potential_energy() for atoms in (*relaxed_slabs, gas)]
            expected[pool.table["name"][row]] = total_energies[0] - total_energies[1] - total_energies[2] / 2

    rows = campaign.add(tmp_path / "old runs.db")
    assert rows["kind"].tolist() == ["gas", *["adsorbed", "slab"] * len(expected)]
    assert get_done_energies(campaign) == pytest.approx(expected, abs=2e-3)
    assert load_label_sets(campaign) == ()

    before = dump_tables(campaign)
    assert campaign.add(tmp_path / "old runs.db").equals(rows)
    assert dump_tables(campaign) == before


def test_references_may_be_imported_in_any_order(make_campaign, write_candidate_runs, tmp_path):
    name, energy = write_candidate_runs()
    campaign, _ = make_campaign()
    for part in ("adsorbed", "gas"):
        campaign.add(tmp_path / "old" / f"{part}.traj")
        assert get_done_energies(campaign) == {}
    campaign.add(tmp_path / "old" / "clean.traj")
    assert get_done_energies(campaign) == pytest.approx({name: energy})


def test_run_with_other_settings_is_a_label_and_never_ranked(make_campaign, write_candidate_runs, tmp_path):
    name, energy = write_candidate_runs(asap_cutoff=True)
    campaign, pool = make_campaign()
    for part in ("adsorbed", "gas", "clean"):
        rows = campaign.add(tmp_path / "old" / f"{part}.traj", same_settings=True)
        assert "asap_cutoff" in rows["reason"][0]
    (label_set,) = load_label_sets(campaign)
    assert get_done_energies(campaign) == {}
    assert not label_set.is_comparable
    assert label_set.energies == pytest.approx([energy])
    start = pool.build_atoms(find_row(pool, name))
    assert np.sort(label_set.pool.build_atoms(0).get_all_distances(mic=True)[-1]) == pytest.approx(
        np.sort(start.get_all_distances(mic=True)[-1])
    )


def test_run_on_other_surface_is_a_comparable_label(make_campaign, relax_atoms, tmp_path):
    campaign, _ = make_campaign()
    slab = fcc100("Cu", (2, 2, 3), vacuum=7)
    slab.set_constraint(FixAtoms(range(4)))
    adsorbed = slab.copy()
    thicker = fcc100("Cu", (2, 2, 4), vacuum=7)
    add_adsorbate(adsorbed, "O", 1.0, "hollow")
    thicker.cell = slab.cell
    systems = {"a": adsorbed, "b": slab, "c": molecule("O2"), "d": thicker}
    total_energies = [
        relax_atoms(atoms, tmp_path / f"old/{name}.traj").get_potential_energy()
        for name, atoms in systems.items()
    ]

    rows = campaign.add(tmp_path / "old")
    assert rows["taken_as"].tolist() == ["label", "kept", "result", "kept"]
    (label_set,) = load_label_sets(campaign)
    assert label_set.is_comparable
    assert label_set.energies == pytest.approx(
        [total_energies[0] - total_energies[1] - total_energies[2] / 2]
    )


def test_run_that_changed_site_matches_its_starting_candidate(make_campaign, relax_atoms, tmp_path):
    campaign, pool = make_campaign()
    row = find_row(pool, "Ag", "top")
    start = pool.build_atoms(row)
    start.positions[-1, 0] += 0.05
    end = relax_atoms(start, tmp_path / "moved.traj", fmax=0.005)
    assert np.linalg.norm((end.positions - start.positions)[-1, :2]) > 0.6
    assert campaign.add(tmp_path / "moved.traj")["name"][0] == pool.table["name"][row]


@pytest.mark.parametrize("change", ["strain", "vacuum", "fewer fixed", "more fixed", "loose", "unconverged"])
def test_run_with_other_slab_or_tolerance_is_no_result(make_campaign, relax_atoms, tmp_path, change):
    campaign, pool = make_campaign()
    atoms = pool.build_atoms(find_hollow_rows(pool)[0])
    atoms.pbc = True
    if change == "strain":
        atoms.set_cell(atoms.cell * [[1.005], [1.005], [1]], scale_atoms=True)
    elif change == "vacuum":
        atoms.cell[2, 2] += 2
    elif "fixed" in change:
        atoms.set_constraint(FixAtoms(np.argsort(atoms.positions[:, 2])[: 4 if "fewer" in change else 12]))
    options = {"loose": {"fmax": 0.3}, "unconverged": {"steps": 1}}.get(change, {})
    relax_atoms(atoms, tmp_path / "run.traj", **options)
    (row,) = campaign.add(tmp_path / "run.traj").itertuples()
    assert row.taken_as == ("refused" if change == "unconverged" else "kept")
    assert campaign.status()["calculations"] == 0


def test_unrecorded_settings_and_missing_forces_need_same_settings(
    make_campaign, write_candidate_runs, tmp_path
):
    name, energy = write_candidate_runs()
    frames = [read(path) for path in sorted((tmp_path / "old").iterdir())]
    for frame in frames:
        frame.calc = SinglePointCalculator(frame, energy=frame.get_potential_energy())
    write(tmp_path / "all.extxyz", frames)
    campaign, _ = make_campaign()

    rows = campaign.add(tmp_path / "all.extxyz")
    assert rows["reason"].str.contains("--same-settings").all()
    assert (get_done_energies(campaign), len(load_label_sets(campaign))) == ({}, 1)
    campaign.add(tmp_path / "all.extxyz", same_settings=True)
    assert get_done_energies(campaign) == pytest.approx({name: energy})
    assert load_label_sets(campaign) == ()


def test_desorbed_run_is_neither_result_nor_label(make_campaign, write_candidate_runs, relax_atoms, tmp_path):
    write_candidate_runs()
    campaign, pool = make_campaign()
    atoms = pool.build_atoms(find_hollow_rows(pool)[-1])
    atoms.positions[-1, 2] += 5
    relax_atoms(atoms, tmp_path / "old" / "adsorbed.traj")
    rows = campaign.add(tmp_path / "old")
    assert (rows["taken_as"][0], rows["reason"][0][:8]) == ("anomalous", "desorbed")
    assert (get_done_energies(campaign), load_label_sets(campaign)) == ({}, ())


def test_molecule_in_wrong_spin_state_is_no_result(make_campaign, relax_atoms, tmp_path):
    campaign, _ = make_campaign()
    oxygen = relax_atoms(molecule("O2"))
    oxygen.calc.results["magmom"] = 0.0
    connect(tmp_path / "gas.db").write(oxygen)
    assert "moment" in campaign.add(tmp_path / "gas.db")["reason"][0]
    assert campaign.status()["calculations"] == 0


def test_campaign_without_simulator_adopts_one_settings_group(
    make_campaign, write_candidate_runs, relax_atoms, tmp_path
):
    name, energy = write_candidate_runs("many", asap_cutoff=True)
    campaign, pool = make_campaign("")
    relax_atoms(pool.build_clean_slab(0), tmp_path / "few" / "clean.traj")
    rows = campaign.add([tmp_path / "few", tmp_path / "many"])
    assert rows["taken_as"].tolist() == ["kept", "result", "result", "result"]
    assert "asap_cutoff" in rows.attrs["notes"][0]
    assert get_done_energies(campaign) == pytest.approx({name: energy})

    for row in find_hollow_rows(pool)[:3]:
        relax_atoms(pool.build_atoms(row), tmp_path / "few" / f"{row}.traj")
    assert "result" not in campaign.add(tmp_path / "few")["taken_as"].tolist()

    emt = '[simulator]\ncode = "ase"\ncalculator = "ase.calculators.emt.EMT"\n'
    with pytest.raises(InputError, match="asap_cutoff"):
        make_campaign(emt)[0].start()
    matching_campaign = make_campaign(emt + "parameters = { asap_cutoff = true }")[0]
    assert matching_campaign.add(tmp_path / "many")["taken_as"].eq("result").all()


def test_relaxed_crystal_creates_the_pool(make_campaign, tmp_path):
    campaign, pool = make_campaign(
        edit=lambda text: text.replace("layers = 3", "layers = 3\nrelax_bulk = true")
    )
    crystal = read(tmp_path / "Cu.cif")
    crystal.set_cell(crystal.cell * 1.02, scale_atoms=True)
    crystal.calc = EMT()
    with BFGS(FrechetCellFilter(crystal), trajectory=str(tmp_path / "bulk.traj"), logfile=None) as optimizer:
        optimizer.run(0.002)
    assert campaign.add(tmp_path / "bulk.traj")["taken_as"].tolist() == ["result"]
    assert campaign.status()["candidates"] == len(pool)


def test_missing_path_changes_nothing(make_campaign, write_candidate_runs, tmp_path, cli):
    write_candidate_runs()
    campaign, _ = make_campaign()
    exit_code, _, message = cli("add", campaign.path, tmp_path / "old", tmp_path / "typo")
    assert (exit_code, "typo" in message, campaign.directory.exists()) == (2, True, False)


def test_damaged_file_does_not_affect_other_runs(make_campaign, write_candidate_runs, tmp_path, cli):
    name, _ = write_candidate_runs()
    campaign, _ = make_campaign()
    (tmp_path / "old" / "broken.traj").write_bytes(b"- of Ulm")
    write(tmp_path / "old" / "input.xyz", Atoms("H"))
    exit_code, stdout, _ = cli("add", campaign.path, tmp_path / "old", "--format", "json")
    assert [row["taken_as"] for row in json.loads(stdout)] == ["result", "result", "result", "refused"]
    assert (exit_code, list(get_done_energies(campaign))) == (0, [name])


def test_real_runs_are_paired_though_their_solvers_differ(make_campaign, shared):
    campaign, _ = make_campaign("")
    runs = shared / "user-files" / "vasp"
    campaign.add([runs / "slab_Ru_mol3", runs / "gas_mol3"])
    assert load_label_sets(campaign) == ()
    rows = campaign.add(runs.parent).set_index("path")
    paired = rows.loc[str(runs / "slab_Ru_mol3")]
    assert paired["adsorption_energy"] == pytest.approx(-882.45546818 + 725.4400795 + 153.6018589)
    assert (paired["slab"], paired["gases"]) == (str(runs / "slab_Ru_clean"), str(runs / "gas_mol3"))
    assert rows.loc[str(runs / "bulk_elec-unconverged"), "taken_as"] == "refused"
    assert [len(label_set.energies) for label_set in load_label_sets(campaign)] == [1]


def test_copy_of_result_is_no_label_and_cluster_is_no_molecule(make_campaign, write_candidate_runs, tmp_path):
    write_candidate_runs()
    campaign, _ = make_campaign()
    copy = read(tmp_path / "old" / "adsorbed.traj")
    cluster = Icosahedron("Cu", 4)
    copy.calc.atoms.positions += 1
    copy.positions += 1
    cluster.calc = SinglePointCalculator(cluster, energy=1.0)
    write(tmp_path / "old" / "more.traj", [copy, cluster])
    assert campaign.add(tmp_path / "old")["kind"].tolist()[-2:] == ["adsorbed", "other"]
    assert (len(get_done_energies(campaign)), load_label_sets(campaign)) == (1, ())


def test_fragments_on_a_foreign_slab_are_dissociated(make_campaign, tmp_path):
    campaign, _ = make_campaign("", lambda text: text.replace('["O"]', '["CO"]').replace('O = "O2"', ""))
    clean = fcc111("Cu", (3, 3, 2), a=3.7, vacuum=8, periodic=True)
    adsorbed = clean.copy()
    add_adsorbate(adsorbed, "C", 1.2, "fcc")
    add_adsorbate(adsorbed, "O", 1.2, "fcc", offset=(1, 1))
    for name, atoms in {"clean": clean, "adsorbed": adsorbed}.items():
        atoms.info = {}
        atoms.calc = SinglePointCalculator(atoms, energy=-len(atoms), forces=np.zeros((len(atoms), 3)))
        write(tmp_path / f"{name}.extxyz", atoms)
    rows = campaign.add([tmp_path / "clean.extxyz", tmp_path / "adsorbed.extxyz"], same_settings=True)
    assert rows["taken_as"].tolist() == ["kept", "anomalous"]
    assert rows["reason"][1].startswith("dissociated")


def test_run_archived_with_fewer_settings_is_not_added_twice(make_campaign, write_candidate_runs, tmp_path):
    write_candidate_runs()
    campaign, _ = make_campaign()
    campaign.add(tmp_path / "old")
    with closing(sqlite3.connect(campaign.directory / "campaign.sqlite")) as database, database:
        database.execute(
            "UPDATE archive SET digest = id || '', record = json_set(record, '$.digest', id || '')"
        )
    assert campaign.add(tmp_path / "old")["taken_as"].tolist() == ["result"] * 3
    with open_snapshot(campaign.directory) as store:
        assert len(read_imported_runs(store)) == 3


def test_result_with_implausible_energy_is_reported_and_replaced(make_campaign, relax_atoms, tmp_path):
    campaign, pool = make_campaign()
    adsorbed = relax_atoms(pool.build_atoms(0))
    shifted = adsorbed.copy()
    energy = adsorbed.get_potential_energy() - 40
    shifted.calc = SinglePointCalculator(shifted, energy=energy, forces=adsorbed.get_forces())
    write(
        tmp_path / "first.extxyz",
        [relax_atoms(molecule("O2")), relax_atoms(pool.build_clean_slab(0)), shifted],
    )
    rows = campaign.add(tmp_path / "first.extxyz", same_settings=True)
    assert rows["taken_as"].tolist() == ["result", "result", "anomalous"]
    write(tmp_path / "corrected.extxyz", adsorbed)
    assert campaign.add(tmp_path / "corrected.extxyz", same_settings=True)["taken_as"].tolist() == ["result"]
    assert len(campaign.query(state="done")) == 1
