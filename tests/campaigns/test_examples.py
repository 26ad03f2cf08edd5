import pytest

from catsieve import Campaign, InputError
from catsieve.candidates.source_factory import make_source
from catsieve.structures.smiles_input import read_smiles_file
from catsieve.structures.structure_files import read_frames


def test_quickstart_passes_check_and_marks_its_coarse_settings(tmp_path):
    pytest.importorskip("gpaw")
    campaign = Campaign.init("quickstart", tmp_path)
    assert campaign.check()["candidates"] == 70
    assert "coarse" in campaign.path.read_text()
    assert not campaign.directory.exists()


@pytest.mark.slow
def test_quickstart_stops_with_a_calculated_answer(programs, cli, tmp_path):
    campaign = Campaign.init("quickstart", tmp_path)
    exit_status, closing_table, _ = cli("start", campaign.path)
    status = campaign.status()
    assert exit_status == 0
    assert status["stop_reason"].startswith("confidence reached")
    assert status["calculations_by_role"]["adsorbed"] < status["candidates"] / 2
    assert campaign.query(top=3)["shift"].notna().all()  # so the undoped surfaces are settled too
    assert max(map(len, closing_table.splitlines())) <= 100


def test_mo2c_oxygen_is_the_published_space(tmp_path):
    config = Campaign.init("mo2c-oxygen", tmp_path).config
    pool = make_source(config.candidates).preview()
    assert set(pool.metadata["facet"]) == {"100", "010", "001", "110", "101", "011", "111"}
    assert len(set(pool.get_dopant_numbers())) == 1 + 23
    assert len(pool.slabs) == 37  # the published 54, minus the equivalent ones
    assert (config.simulator.spin, config.simulator.dipole) == ("off", False)


def test_mo2c_oxygen_has_slabs_of_the_published_sizes(tmp_path, shared):
    config = Campaign.init("mo2c-oxygen", tmp_path).config
    generated = make_source(config.candidates.model_copy(update={"dopants": ()})).preview().slabs
    published = read_frames(shared / "mo2c-oxygen" / "terminations.extxyz.gz")

    def get_sizes(slabs):
        return {(len(slab), round(slab.cell.area(2))) for slab in slabs}

    assert get_sizes(generated) == get_sizes(published)


def test_init_can_be_repeated_but_keeps_edits(tmp_path):
    Campaign.init("mo2c-oxygen", tmp_path)
    Campaign.init("mo2c-oxygen", tmp_path).path.write_text("edited")
    with pytest.raises(InputError, match=r"config\.toml exists"):
        Campaign.init("mo2c-oxygen", tmp_path)
    assert (tmp_path / "config.toml").read_text() == "edited"


def test_misspelled_example_name_gets_a_suggestion(tmp_path):
    with pytest.raises(InputError, match="did you mean quickstart"):
        Campaign.init("quick-start", tmp_path)


def test_rh111_biomass_is_the_published_network(tmp_path, shared):
    source = make_source(Campaign.init("rh111-biomass", tmp_path).config.candidates)
    published = read_smiles_file(shared / "rh111-biomass" / "adsorbates.smi")
    assert len(set(published)) == 171
    assert len(set(published) & set(source.preview().table["adsorbate"])) >= 170


def test_rh111_biomass_has_one_search_per_species_on_a_4x4x4_slab(tmp_path):
    config = Campaign.init("rh111-biomass", tmp_path).config
    jobs = make_source(config.candidates).jobs({})
    assert (len(jobs), len(jobs[0].atoms), config.simulator.code) == (177, 4 * 4 * 4, "espresso")


def test_small_molecules_passes_its_check(tmp_path):
    pytest.importorskip("gpaw")
    facts = Campaign.init("small-molecules", tmp_path).check()
    assert facts["molecules"] == {"CO": "CH4O"}
    assert facts["searches"] == len(facts["species"]) >= 3
    assert facts["steps"] > 0
