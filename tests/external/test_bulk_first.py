"""`suggest`, `ask` and `add` in a DFT campaign, which relaxes its bulk by default."""

import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.filters import FrechetCellFilter
from ase.io import read, write
from ase.optimize import BFGS

from catsieve.campaigns.inputs import CampaignInputs
from catsieve.core.errors import InputError
from catsieve.core.jobs import Result


def drop_settings(atoms, path):
    """Return `atoms` as read from an extxyz file, which does not record that EMT calculated it."""
    write(path, atoms)
    return read(path)


def relax_crystal(atoms):
    crystal = atoms.copy()
    crystal.calc = EMT()
    with BFGS(FrechetCellFilter(crystal), logfile=None) as optimizer:
        optimizer.run(0.002)
    return crystal


def test_first_suggest_gives_the_bulk_and_the_next_step(make_campaign, vasp_section, relax_atoms, tmp_path):
    campaign, pool = make_campaign(vasp_section)
    rows = campaign.suggest(1)
    assert rows["role"].tolist() == ["gas", "bulk"]
    assert "`suggest` again" in rows.attrs["notes"][0]

    write(tmp_path / "slab.extxyz", relax_atoms(pool.build_clean_slab(0)))
    (row,) = campaign.add(tmp_path / "slab.extxyz", same_settings=True).itertuples()
    assert row.taken_as == "kept"
    assert "relax_bulk = false" in row.reason


def test_first_add_on_the_given_cell_keeps_that_cell(make_campaign, vasp_section, relax_atoms, tmp_path):
    campaign, pool = make_campaign(vasp_section)
    write(tmp_path / "runs.extxyz", [relax_atoms(pool.build_clean_slab(0)), relax_atoms(pool.build_atoms(0))])
    rows = campaign.add(tmp_path / "runs.extxyz", same_settings=True)
    assert rows["taken_as"].tolist() == ["result"] * 2
    assert "does not relax the bulk" in rows.attrs["notes"][0]
    assert "bulk" not in campaign.suggest(1)["role"].tolist()


@pytest.mark.slow
def test_slabs_added_before_the_bulk_become_results_after_it(
    make_campaign, vasp_section, relax_atoms, tmp_path
):
    campaign, _ = make_campaign(vasp_section)
    strained = read(tmp_path / "Cu.cif")
    strained.set_cell(strained.cell * 1.03, scale_atoms=True)
    write(tmp_path / "Cu.cif", strained)
    source = CampaignInputs(campaign.config).source
    (bulk_job,) = source.jobs({})
    crystal = relax_crystal(bulk_job.atoms)
    pool = source.candidates({bulk_job.name: Result("done", 0.0, atoms=crystal)})
    write(tmp_path / "runs.extxyz", [relax_atoms(pool.build_clean_slab(0)), relax_atoms(pool.build_atoms(0))])
    rows = campaign.add(tmp_path / "runs.extxyz", same_settings=True)
    assert rows["taken_as"].tolist() == ["kept", "label"]
    assert rows["reason"].str.contains("once its bulk is relaxed").all()

    job, gas_job = campaign.ask(1)
    unrelaxed = job.atoms.copy()
    unrelaxed.calc = EMT()
    unrelaxed.get_stress()
    campaign.tell(job, drop_settings(unrelaxed, tmp_path / "told.extxyz"))
    assert campaign.status()["candidates"] == 0

    crystal.rotate(40, (1, 2, 3), rotate_cell=True)
    crystal.get_stress()
    campaign.tell(job, drop_settings(crystal, tmp_path / "told.extxyz"))
    campaign.tell(gas_job, drop_settings(relax_atoms(gas_job.atoms), tmp_path / "told.extxyz"))
    assert campaign.ask(1)[-1].role == "adsorbed"
    assert campaign.query(state="done")["name"].tolist() == [pool.table["name"][0]]


def test_bulk_job_may_end_far_from_its_given_cell(make_campaign, vasp_section):
    campaign, pool = make_campaign(vasp_section)
    job = campaign.ask(1)[0]
    expanded = job.atoms.copy()
    expanded.set_cell(expanded.cell * 1.15, scale_atoms=True)
    campaign.tell(job, expanded, energy=-3.0)
    slab = campaign.ask(1)[0].atoms
    assert slab.cell.lengths()[0] == pytest.approx(1.15 * pool.build_clean_slab(0).cell.lengths()[0])


@pytest.mark.parametrize(("name", "is_relaxed"), [("POSCAR", True), ("Cu.vasp", True), ("CONTCAR", False)])
def test_suggest_relaxes_bulk_unless_it_is_an_output(make_campaign, vasp_section, tmp_path, name, is_relaxed):
    write(tmp_path / name, bulk("Cu", a=3.59))
    campaign, _ = make_campaign(vasp_section, lambda text: text.replace("Cu.cif", name))
    assert ("bulk" in campaign.suggest(1)["role"].tolist()) == is_relaxed


def test_single_point_on_the_given_cell_is_no_bulk_result(make_campaign, vasp_section, tmp_path):
    campaign, _ = make_campaign(vasp_section)
    job = campaign.ask(1)[0]
    with pytest.raises(InputError, match="cell is unchanged"):
        campaign.tell(job, job.atoms.copy(), energy=-3.0)

    crystal = job.atoms.copy()
    crystal.calc = EMT()
    crystal.get_forces()
    write(tmp_path / "bulk.extxyz", crystal)
    assert "not relaxed" in campaign.add(tmp_path / "bulk.extxyz", same_settings=True)["reason"][0]
    assert campaign.status()["candidates"] == 0
