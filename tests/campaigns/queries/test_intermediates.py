"""Results for molecules, on a store with known contents and from a whole campaign."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk

from catsieve import Campaign
from catsieve.campaigns.queries.intermediates import (
    build_step_table,
    compute_aligned_energies,
    evaluate_cheap_energies,
)
from catsieve.campaigns.queries.tables import ResultTables
from catsieve.candidates.hopping.start_geometries import build_start_geometry
from catsieve.candidates.source_factory import make_source
from catsieve.core.jobs import Job, Result
from catsieve.loop.source_sync import SourceSynchronizer
from catsieve.storage.records import Pick
from catsieve.storage.store import Store
from catsieve.structures.pool import Pool

CONFIG = """
directory = "run"
[candidates]
source = "minima-hopping"
bulk = "Cu.traj"
miller = ["111"]
layers = 2
repeat = [2, 2]
search = { calculator = "ase.calculators.emt.EMT", force_calls = 40, minima = 2 }
%s
[acquisition]
initial = 2
first_round = 1
check_winners = 0
[simulator]
code = "ase"
calculator = "ase.calculators.emt.EMT"
[references]
H = 1.0
O = 2.0
C = 3.0
[cluster]
workers = 1
"""
OFFSETS_EV = {"H": 3.0, "O": 5.0}
# By species, each minimum's cheap energy, its DFT energy beyond the offsets, why it was picked, and how far
# DFT lifts it in Å.
MINIMA = {
    "[H]": [(-4.0, 0.0, "first round", 0), (-3.9, 0.0, "model", 0), (-3.0, None, None, 0)],
    "[O]": [(-7.0, 0.2, "first round", 0), (-6.9, -0.2, "model", 0)],
    "[OH]": [(-9.0, 0.3, "first round", 0), (-8.9, -0.3, "model", 2)],
    "O": [(-11.5, None, None, 0)],
}


def create_campaign(directory, candidate_keys):
    bulk("Cu").write(directory / "Cu.traj")
    (directory / "config.toml").write_text(CONFIG % candidate_keys)
    return Campaign(directory / "config.toml")


def store_searches(store, source):
    """The search of HO2 has failed, that of O2 is running, and that of H2O2 was never submitted."""
    for job in source.jobs({}):
        species = job.task["smiles"]
        if species != "OO":
            store.add_job(job)
        if species == "[O]O":
            store.add_result(("search", job.name), Result("failed", reason="no SCF"))
        if species in MINIMA:
            atoms = build_start_geometry(job.atoms, species)
            labels = {"species": species, "smiles": "stale", "place": "terrace"}
            geometry = {"numbers": atoms.numbers, "positions": atoms.positions}
            minima = [labels | geometry | {"energy": cheap_energy} for cheap_energy, *_ in MINIMA[species]]
            facts = {"minima": minima, "saturated": species == "[H]"}
            store.add_result(("search", job.name), Result("done", facts=facts))


def store_relaxations(store, pool):
    for row, name, species in pool.table[["name", "adsorbate"]].itertuples():
        cheap_energy, residual, reason, lift = MINIMA[species][int(name[-1]) - 1]
        if not reason:
            continue
        order = len(store.read_picks()) + 1
        store.add_picks([Pick(row, name, species, None, order, 1, 0, None, None, reason)])
        atoms = pool.build_atoms(row)
        store.add_job(Job("adsorbed", name, atoms))
        adsorbate = Atoms(pool.get_placement(row).numbers)
        atoms.positions[-len(adsorbate) :, 2] += lift
        energy = cheap_energy + residual + sum(OFFSETS_EV[symbol] for symbol in adsorbate.symbols)
        store.add_result(("adsorbed", name), Result("done", energy, atoms))


@pytest.fixture
def tables(tmp_path):
    config = create_campaign(tmp_path, 'molecules = ["O", "OO"]\ndepth = 2').config
    config.directory.mkdir()
    source = make_source(config.candidates)
    with closing(Store.create(config.directory)) as store:
        store.begin_session(config.model_dump(mode="json"), {})
        store_searches(store, source)
        store_relaxations(store, SourceSynchronizer(store, source).synchronize_pool(Pool.empty()))
        yield ResultTables(store, config.objective)


def test_group_summarizes_its_search_and_relaxations(tables):
    groups = tables.groups.set_index("adsorbate").loc[["[H]", "[O]", "[OH]"]]
    assert list(groups["smiles"]) == ["[H][Cu]", "[O][Cu]", "[OH]"]
    assert list(groups["improved"]) == ["no", "same SMILES", "new SMILES"]
    assert list(groups["improved_by"]) == pytest.approx([0, 0.3, 0.5])
    assert list(groups["spearman"]) == pytest.approx([1, -1, -1])
    assert list(groups["saturated"]) == [True, False, False]
    assert list(groups["minima"]) == [3, 2, 2]


def test_searches_without_candidates_are_listed(tables):
    groups = tables.groups.set_index("adsorbate").loc[["[O]O", "[O][O]", "OO"]]
    assert list(groups["search"]) == ["failed", "running", "waiting"]
    assert groups["search_reason"].iat[0] == "no SCF"
    assert groups["energy"].isna().all()


def test_results_are_readable_without_input_files(tables, tmp_path, caplog):
    (tmp_path / "Cu.traj").unlink()
    assert set(tables.groups["search"]) == {"done", "failed", "running"}
    assert "not listed" in caplog.text
    assert tables.steps["predicted"].notna().sum() == 1


def test_element_offsets_align_cheap_energies(tables):
    metrics = evaluate_cheap_energies(tables.store, tables.candidates)
    assert metrics["offsets"] == pytest.approx(OFFSETS_EV)
    assert metrics["mae"] == pytest.approx(1 / 6)
    assert metrics["group_spearman"] == pytest.approx(-1 / 3)
    is_water = tables.candidates["adsorbate"] == "O"
    assert compute_aligned_energies(tables.store, tables.candidates)[is_water].item() == pytest.approx(-0.5)


def test_undetermined_offsets_are_missing(tables):
    is_hydroxyl = tables.candidates["adsorbate"] == "[OH]"
    candidates = tables.candidates.assign(energy=tables.candidates["energy"].where(is_hydroxyl))
    metrics = evaluate_cheap_energies(tables.store, candidates)
    assert metrics["offsets"] == {"H": None, "O": None}
    assert metrics["mae"] is None
    assert compute_aligned_energies(tables.store, candidates).notna().equals(is_hydroxyl)


def test_no_metrics_without_calculated_energies(tables):
    assert evaluate_cheap_energies(tables.store, tables.candidates.assign(energy=np.nan)) == {}


def test_step_energy_needs_settled_minima(tables):
    assert tables.steps["energy"].isna().all()  # H has an open candidate, and no model excludes it


def test_step_energy_is_products_minus_reactant(tables):
    steps = build_step_table(tables.store, tables.groups.assign(settled=True)).set_index("reaction")
    assert steps.loc["[OH] -> [H] + [O]", "bond"] == "O-H"
    assert steps.loc["[OH] -> [H] + [O]", "energy"] == pytest.approx(-1 - 2.1 + 1.2)
    assert np.isnan(steps.loc["O -> [H] + [OH]", "energy"])


def test_repeated_product_has_correlated_errors(tables):
    steps = build_step_table(tables.store, tables.groups.assign(predicted=1.0, sigma=0.1))
    step = steps.set_index("reaction").loc["OO -> [OH] + [OH]"]
    assert step[["predicted", "sigma"]].tolist() == pytest.approx([1.0, 0.05**0.5])


@pytest.fixture(scope="module")
def widened_campaign(tmp_path_factory):
    """A finished campaign on O that was then widened to O2, with its rows from before the widening."""
    directory = tmp_path_factory.mktemp("widened")
    candidate_keys = 'molecules = ["%s"]\ndepth = 1\ndopants = ["Pt"]'
    first = create_campaign(directory, candidate_keys % "[O]")
    first.start()
    first_groups = first.query(by="group")
    first_results = first.query(by="candidate").dropna(subset="energy")
    campaign = create_campaign(directory, candidate_keys % "O=O")
    campaign.resume()
    return SimpleNamespace(campaign=campaign, first_groups=first_groups, first_results=first_results)


@pytest.mark.slow
def test_finished_campaign_settles_every_intermediate(widened_campaign):
    groups = widened_campaign.first_groups
    assert list(groups["search"]) == ["done"] * 2
    assert groups["smiles"].str.fullmatch(r"\[(Cu|Pt)\]O\[(Cu|Pt)\]").all()
    assert (groups["confidence"] >= 0.95).all()


@pytest.mark.slow
def test_widening_keeps_earlier_picks(widened_campaign):
    candidates = widened_campaign.campaign.query(by="candidate").set_index("name")
    first_results = widened_campaign.first_results
    assert list(candidates.loc[first_results["name"], "order"]) == list(first_results["order"])


@pytest.mark.slow
def test_widening_adds_reaction_steps(widened_campaign):
    steps = widened_campaign.campaign.query(by="step")
    assert list(steps["reaction"]) == ["[O][O] -> [O] + [O]"] * 2
    assert steps["energy"].notna().any()  # EMT may dissociate O2 beside the dopant
