import json
from itertools import permutations

import numpy as np
import pytest
from ase.build import bulk, fcc111
from pydantic import TypeAdapter, ValidationError

from catsieve.candidates.config import CandidatesConfig
from catsieve.candidates.hopping.cell_size import estimate_extended_length
from catsieve.candidates.hopping.start_geometries import build_start_geometry, measure_conformer_width
from catsieve.candidates.source_factory import make_source
from catsieve.core.errors import InputError
from catsieve.core.jobs import Result
from catsieve.structures.smiles import canonicalize_smiles

CONFIG_ADAPTER = TypeAdapter(CandidatesConfig)
EMT_SEARCH = {"calculator": "ase.calculators.emt.EMT"}
DOPED_METHOXY = "Cu_111_t1_Pt@Cu1_CH3O_C[O]"


@pytest.fixture
def make_hopping_source(tmp_path):
    bulk("Cu").write(tmp_path / "Cu.traj")

    def make_hopping_source(seed=0, **keys):
        slab_keys = {} if "slabs" in keys else {"bulk": "Cu.traj", "miller": ["111"], "layers": 2}
        keys = {"source": "minima-hopping", "molecules": ["CO"], "search": EMT_SEARCH} | slab_keys | keys
        return make_source(CONFIG_ADAPTER.validate_python(keys, context={"config_directory": tmp_path}), seed)

    return make_hopping_source


def make_search_result(job, *minima):
    """Return a result for `job`. Each of `minima` is a species and its shift from the start geometry."""
    records = []
    for species, shift in minima:
        atoms = build_start_geometry(job.atoms, species)
        geometry = {"numbers": atoms.numbers.tolist(), "positions": (atoms.positions + shift).tolist()}
        records.append({"species": species, "smiles": species, "place": "terrace", "energy": -1.0} | geometry)
    return Result("done", facts={"minima": records, "network": job.task["network"]})


def test_each_intermediate_gets_one_search_on_each_surface(make_hopping_source):
    source = make_hopping_source(depth=1, dopants=["Pt"])
    jobs = {job.name: job for job in source.jobs({})}
    assert len(jobs) == 2 * 6 == source.describe()["searches"]
    assert list(source.preview().table["group"]) == list(jobs)
    job = jobs[DOPED_METHOXY]
    assert (job.role, job.atoms.get_chemical_formula()) == ("search", "Cu17Pt")
    assert (job.task["smiles"], job.task["network"]) == ("C[O]", ["[CH2]O"])
    assert json.loads(json.dumps(job.task)) == job.task


def test_search_seed_depends_only_on_campaign_seed_and_group(make_hopping_source):
    seeds = [{job.task["seed"] for job in make_hopping_source(seed, depth=1).jobs({})} for seed in (0, 1)]
    assert seeds[0] < {job.task["seed"] for job in make_hopping_source(depth=1, dopants=["Pt"]).jobs({})}
    assert len(seeds[0] | seeds[1]) == 12


def test_minimum_becomes_candidate_on_its_search_surface(make_hopping_source):
    source = make_hopping_source(depth=1, dopants=["Pt"])
    (job,) = [job for job in source.jobs({}) if job.name == DOPED_METHOXY]
    pool = source.candidates({job.name: make_search_result(job, ("C[O]", 0))})
    assert pool.build_clean_slab(0) == job.atoms
    assert pool.table.loc[0, ["name", "pristine"]].tolist() == [f"{job.name}_m1", "Cu_111_t1"]
    assert pool.metadata.loc[0, ["formula", "dopant", "cheap_energy"]].tolist() == ["CH3O", "Pt", -1.0]


def test_describe_lists_formulas_and_estimates_cost(make_hopping_source):
    description = make_hopping_source(molecules=["CO", "[C-]#[O+]"], depth=1, search={}).describe()
    assert description["molecules"] == {"CO": "CH4O", "[C][O]": "CO"}
    assert 0 < description["search_core_hours"]["longest"] < description["search_core_hours"]["all"]


def test_rearranged_minimum_joins_its_isomer_once_in_any_completion_order(make_hopping_source):
    keys = {"depth": 1, "intermediates": ["C[O]", "O[CH2]", "[H]"]}
    jobs = make_hopping_source(**keys).jobs({})
    hydrogen, methoxy, hydroxymethyl = jobs
    lattice_vector = methoxy.atoms.cell[0] / 3
    results = {
        hydrogen.name: Result("failed", reason="no SCF"),
        methoxy.name: make_search_result(methoxy, ("C[O]", 0)),
        hydroxymethyl.name: make_search_result(
            hydroxymethyl, ("C[O]", lattice_vector), ("[CH2]O", 0), ("C[O]", lattice_vector / 2), ("[OH]", 0)
        ),
    }
    expected = [f"{methoxy.name}_m1", f"{hydroxymethyl.name}_m2", f"{methoxy.name}_from_[CH2]O_m3"]
    for order in permutations(job.name for job in jobs):
        source = make_hopping_source(**keys)
        for finished_count in range(4):
            pool = source.candidates({name: results[name] for name in order[:finished_count]})
            assert set(pool.table["name"]) <= set(expected)
        assert list(pool.table["name"]) == expected
        assert list(pool.table["adsorbate"]) == ["C[O]", "[CH2]O", "C[O]"]


def test_extending_network_keeps_candidate_names(make_hopping_source):
    narrow = make_hopping_source(molecules=["CCO"], depth=1, intermediates=["[CH2]CO", "C[CH]O"])
    results = {
        job.name: make_search_result(job, ("C[CH]O", 0.7 * (job.task["smiles"] != "C[CH]O")))
        for job in narrow.jobs({})
    }
    before = narrow.candidates(results)
    wide = make_hopping_source(molecules=["CCO", "O"], depth=2)
    for job in wide.jobs({}):
        results.setdefault(
            job.name, make_search_result(job, *[("C[CH]O", 0.7)] * (job.task["smiles"] == "CC[O]"))
        )
    after = wide.candidates(results)
    assert len(before) == 2
    assert list(after.table["name"]) == list(before.table["name"])
    assert after.build_atoms(1) == before.build_atoms(1)


def test_searches_wait_for_relaxed_bulk(make_hopping_source):
    source = make_hopping_source(relax_bulk=True)
    (job,) = source.jobs({})
    assert source.jobs({job.name: Result("failed")}) == [job]
    assert len(source.candidates({job.name: Result("failed")})) == 0
    _, search = source.jobs({job.name: Result("done", -1.0, bulk("Cu", a=3.7))})
    assert search.atoms.cell.lengths()[0] == pytest.approx(3 * 3.7 / 2**0.5)


@pytest.mark.parametrize(
    "species", ["[H]", "[C][O]", "OCC(O)CO", "CCCCCCCC", "c1ccccc1", "OCC1OC(O)C(O)C(O)C1O"]
)
def test_default_cell_fits_molecule_at_any_depth(make_hopping_source, species):
    assert (
        estimate_extended_length(canonicalize_smiles(species))
        > measure_conformer_width(canonicalize_smiles(species)) - 0.3
    )
    (slab,) = make_hopping_source(molecules=[species]).preview().slabs
    assert slab.cell.lengths()[0] > max(7, measure_conformer_width(canonicalize_smiles(species)) + 2.5)
    assert np.allclose(
        make_hopping_source(molecules=[species], depth=1).space.templates[0].slab.cell, slab.cell
    )


@pytest.mark.parametrize(
    ("keys", "message", "corrected_keys"),
    [
        ({"repeat": (2, 2)}, r"5\.1 Å apart, and it needs 8\.9 Å.*repeat = \[4, 4\]", {"repeat": (4, 4)}),
        ({"image_distance": 7}, r"image_distance = 8\.9", {"image_distance": 8.9}),
        ({"vacuum": 10}, "vacuum = 16", {"vacuum": 16}),
        ({"slabs": "own.traj"}, r"repeat = \[2, 2\]", {"repeat": (2, 2)}),
    ],
)
def test_small_cell_is_rejected_with_sufficient_size(
    make_hopping_source, tmp_path, keys, message, corrected_keys
):
    fcc111("Cu", (2, 2, 2), vacuum=9).write(tmp_path / "own.traj")
    with pytest.raises(InputError, match=rf"too small for OCC\(O\)CO \(C3H8O3\).*{message}"):
        make_hopping_source(molecules=["OCC(O)CO"], **keys).preview()
    assert len(make_hopping_source(molecules=["OCC(O)CO"], **keys | corrected_keys).preview()) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"molecules": ["CCO", "C("]}, r"candidates\.molecules: 'C\(' is not"),
        ({"molecules": "absent.smi"}, r"candidates\.molecules: .*absent\.smi is not a file"),
        ({"intermediates": ["[C][O]"], "depth": 2}, r"\[C\]\[O\] \(CO\) is not in the network"),
        ({"molecules": []}, "the list is empty"),
        ({"search": {"calculator": "no.such.Module"}}, r"candidates\.search\.calculator"),
        (
            {"molecules": ["OCC(O)C(O)CO"], "depth": 3, "max_index": 3, "dopants": ["Pt", "Ni", "Au", "Ag"]},
            "searches or more, above the limit",
        ),
    ],
)
def test_invalid_input_error_names_key(make_hopping_source, keys, message):
    with pytest.raises((InputError, ValidationError), match=message):
        make_hopping_source(**keys).preview()


@pytest.mark.parametrize("molecules", ["CCO", ["CCO"], "mine.smi", ["mine.smi"]])
def test_molecules_accepts_list_or_file_and_round_trips(make_hopping_source, tmp_path, molecules):
    (tmp_path / "mine.smi").write_text("OCC ethanol\n")
    source = make_hopping_source(molecules=molecules)
    assert source.species.searched == ["CCO"]
    assert CONFIG_ADAPTER.validate_python(source.config.model_dump(mode="json")) == source.config
