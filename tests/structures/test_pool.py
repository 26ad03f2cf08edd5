import numpy as np
import pytest
from ase.build import bulk, fcc111

from catsieve.candidates.config import DopedSitesConfig
from catsieve.candidates.source_factory import make_source
from catsieve.structures.moments import DOPANT_SIGNS
from catsieve.structures.pool import MODIFICATION_COLUMNS, decode_modifications, encode_modifications
from catsieve.structures.surface import Substitution, Surface


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    path = tmp_path_factory.mktemp("bulk") / "Cu.cif"
    bulk("Cu").write(path)
    config = DopedSitesConfig(
        bulk=path,
        miller=["111", "100"],
        repeat=(2, 2),
        dopants=["Ni", "Cs"],
        subsurface=True,
        adsorbates=["O"],
    )
    return make_source(config).preview()


def test_substitution_replaces_element_and_resets_moment_in_a_copy():
    template = fcc111("Ni", (1, 1, 3), vacuum=7)
    template.set_initial_magnetic_moments([1, 1, -1])
    slab = Surface(template, (Substitution(2, 29),)).build_atoms()
    assert slab.get_chemical_symbols() == ["Ni", "Ni", "Cu"]
    assert slab.get_initial_magnetic_moments().tolist() == [1, 1, 0]
    assert slab.arrays[DOPANT_SIGNS].tolist() == [0, 0, -1]
    assert template.get_chemical_formula() == "Ni3"
    assert template.get_initial_magnetic_moments().tolist() == [1, 1, -1]


@pytest.mark.parametrize(
    ("modifications", "encoded"),
    [
        ((), {"host_atom": -1, "dopant_number": 0}),
        ((Substitution(0, 28),), {"host_atom": 0, "dopant_number": 28}),
    ],
)
def test_modifications_have_stable_column_encoding(modifications, encoded):
    assert encode_modifications(modifications) == encoded
    assert decode_modifications(*(encoded[column] for column in MODIFICATION_COLUMNS)) == modifications


def test_two_substitutions_cannot_be_encoded():
    with pytest.raises(ValueError, match="too many values"):
        encode_modifications([Substitution(0, 28), Substitution(1, 28)])


@pytest.mark.parametrize("facet", ["111", "100"])
def test_vectorized_slab_numbers_match_built_slabs(pool, facet):
    rows = np.random.default_rng(0).permutation(np.flatnonzero(pool.metadata["facet"] == facet))
    expected = [pool.build_clean_slab(row).numbers for row in rows]
    np.testing.assert_array_equal(pool.get_slab_numbers(rows), expected)
    assert len(pool.get_distinct_slab_numbers(rows)[0]) == pool.table["surface"].take(rows).nunique()


def test_surfaces_by_name_have_the_numbers_of_their_built_slabs(pool):
    surfaces = pool.get_surfaces()
    assert list(surfaces) == list(pool.table["surface"].unique())
    for row, name in enumerate(pool.table["surface"]):
        np.testing.assert_array_equal(surfaces[name].numbers, pool.build_clean_slab(row).numbers)


def test_dopant_numbers_match_metadata(pool):
    expected = pool.metadata["dopant"].map({"": 0, "Ni": 28, "Cs": 55})
    assert pool.get_dopant_numbers().tolist() == expected.tolist()


def test_elements_include_templates_dopants_and_adsorbates(pool):
    assert pool.get_elements() == {8, 28, 29, 55}


def test_siblings_share_template_and_site_even_with_another_placement(pool):
    row = pool.table["name"].tolist().index("Cu_111_t1_O_top1")
    siblings = pool.table.take(pool.find_siblings(row, np.arange(len(pool))))
    surfaces = ["", "_Ni@Cu1", "_Cs@Cu1", "_Ni@Cu2", "_Cs@Cu2"]
    assert siblings["name"].tolist() == [f"Cu_111_t1{surface}_O_top1" for surface in surfaces]
    assert siblings["placement"].nunique() > 1


def test_no_rows_give_no_siblings(pool):
    assert pool.find_siblings(0, np.array([], int)).tolist() == []
