import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc111, molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

from catsieve.candidates.config import FileConfig
from catsieve.candidates.frame_pool import build_pool_from_frames, read_pool
from catsieve.candidates.source_factory import make_source
from catsieve.core.errors import InputError
from catsieve.structures.constraints import get_fixed_mask


def build_frame(adsorbate="O", site="fcc", layers=3, dopant=None, open_catalyst=True, **info):
    atoms = fcc111("Cu", (2, 2, layers), vacuum=8)
    if dopant:
        atoms.symbols[-1] = dopant
    add_adsorbate(atoms, molecule(adsorbate), 1.8, site)
    if open_catalyst:
        atoms.set_tags([{0: 2, 1: 1}.get(tag, 0) for tag in atoms.get_tags()])
    atoms.info = info
    return atoms


@pytest.mark.parametrize("open_catalyst", [True, False])
@pytest.mark.parametrize("layers", [1, 2, 3, 4])
@pytest.mark.parametrize("adsorbate", ["O", "CH4"])
def test_adsorbate_is_found_in_both_tag_conventions(open_catalyst, layers, adsorbate):
    pool = build_pool_from_frames([build_frame(adsorbate, layers=layers, open_catalyst=open_catalyst)])
    atoms = pool.build_atoms(0)
    assert pool.table["adsorbate"][0] == atoms[atoms.get_tags() == 2].get_chemical_formula() == adsorbate
    assert (atoms.get_tags() == 1).sum() == 4


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_error_names_frame_without_adsorbate(layers):
    bare = fcc111("Cu", (2, 2, layers), vacuum=8)
    bare.info["name"] = "bare"
    with pytest.raises(InputError, match=r"frame 2 \(bare\).*no adsorbate"):
        build_pool_from_frames([build_frame(), bare])


@pytest.fixture
def multi_batch_frames(monkeypatch):
    """Return 12 rotated and wrapped frames of two sizes, with limits that split them into several batches."""
    monkeypatch.setattr("catsieve.candidates.frame_splitting.BATCH_FRAME_COUNT", 5)
    monkeypatch.setattr("catsieve.candidates.frame_splitting.MAX_ATOM_PAIR_COUNT", 50)
    frames = [build_frame(["CH4", "O", "CH4", "CH4"][index % 4], name=str(index)) for index in range(12)]
    for index, atoms in enumerate(frames):
        atoms.pbc = True
        atoms.translate((index, 2 * index, 3 * index))
        atoms.wrap()
        atoms.rotate(40 * index, "x", rotate_cell=True)
    return frames


def test_batching_preserves_frame_order_and_geometry(multi_batch_frames):
    pool = build_pool_from_frames(multi_batch_frames)
    for row, atoms in enumerate(multi_batch_frames):
        expected = build_pool_from_frames([atoms]).build_atoms(0)
        assert pool.build_atoms(row).positions == pytest.approx(expected.positions)


def test_error_names_invalid_frame_in_later_batch(multi_batch_frames):
    multi_batch_frames[7].cell = None
    with pytest.raises(InputError, match=r"frame 8 \(7\): it has no cell"):
        build_pool_from_frames(multi_batch_frames)


def test_error_names_frame_with_ambiguous_tags():
    atoms = build_frame(layers=1) + Atoms("H", [(0, 0, 6.5)])
    atoms.info["name"] = "both"
    with pytest.raises(InputError, match=r"\(both\).*ambiguous"):
        build_pool_from_frames([atoms])


@pytest.fixture
def file_source(tmp_path):
    frames = [
        build_frame(name="0012", group="1e5", facet="001", coverage=0.25, adsorption_energy=-1.0, E_ads=-1.0),
        build_frame(site="ontop", name="T", group="1e5", facet="111", state="old"),
    ]
    frames[0].calc = SinglePointCalculator(frames[0], energy=-3.0, forces=np.ones((13, 3)))
    ase.io.write(tmp_path / "pool.extxyz.gz", frames)
    return make_source(FileConfig(path=tmp_path / "pool.extxyz.gz"))


def test_file_source_reads_its_pool_once(file_source):
    assert file_source.candidates({}) is file_source.preview()


def test_numeric_names_and_facets_remain_strings(file_source):
    pool = file_source.preview()
    assert pool.table[["name", "group"]].to_numpy().tolist() == [["0012", "1e5"], ["T", "1e5"]]
    assert list(pool.metadata["facet"]) == ["001", "111"]


def test_calculated_results_are_excluded_from_pool(file_source):
    pool = file_source.preview()
    assert list(pool.metadata) == ["facet", "coverage", "frame_state"]
    atoms = pool.build_atoms(0)
    assert (atoms.calc, atoms.info, atoms.has("forces")) == (None, {}, False)


def test_duplicate_names_are_refused():
    with pytest.raises(InputError, match="frames 1 and 2 are both 'a'"):
        build_pool_from_frames([build_frame(name="a"), build_frame(site="ontop", name="a")])


def test_doped_frames_share_undoped_template_in_any_atom_order():
    frames = [
        build_frame(dopant="Ni"),
        build_frame()[::-1],
        build_frame(site="ontop"),
        build_frame(dopant="Zn"),
    ]
    pool = build_pool_from_frames(frames)
    assert (len(pool.slabs), len(pool.placements)) == (1, 2)
    undoped = pool.table["surface"][1]
    assert list(pool.table["pristine"]) == [undoped, "", "", undoped]
    assert pool.table["group"].nunique() == 3
    for row, atoms in enumerate(frames):
        single_frame_pool = build_pool_from_frames([atoms])
        assert single_frame_pool.build_atoms(0) == pool.build_atoms(row)
        assert all(
            single_frame_pool.table[key][0] == pool.table[key][row] for key in ("name", "group", "surface")
        )


@pytest.mark.parametrize("seed", range(12))
def test_random_pose_becomes_upright_contiguous_and_unmirrored(seed):
    def get_invariants(atoms):
        adsorbate = atoms.positions[atoms.get_tags() == 2]
        slab = atoms.positions[atoms.get_tags() < 2]
        chirality = np.linalg.det(adsorbate[[1, 2, 4]] - adsorbate[0])
        return [chirality, np.ptp(slab[:, 2]), *(adsorbate[:, 2] - slab[:, 2].max())]

    rng = np.random.default_rng(seed)
    original = build_frame("CH3OH")
    original.set_constraint(FixAtoms(range(4)))
    atoms = original.copy()
    atoms.pbc = True
    atoms.positions += rng.uniform(-30, 30, size=3)
    atoms.cell = atoms.cell[rng.permutation(3)] * rng.choice([-1, 1], size=(3, 1))
    atoms.wrap()
    atoms.rotate(rng.uniform(0, 360), rng.normal(size=3), rotate_cell=True)
    actual = build_pool_from_frames([atoms]).build_atoms(0)
    assert get_invariants(actual) == pytest.approx(get_invariants(original))
    assert not actual.cell[:2, 2].any()
    assert np.linalg.det(actual.cell) > 0
    assert list(np.flatnonzero(get_fixed_mask(actual))) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("dataset", "expected_count"),
    [
        ("mo2c-oxygen", 8125),
        ("alloy-hydroxyl", 748),
        ("alloy-small-adsorbates", 1422),
        ("metal-organics", 3108),
    ],
)
def test_published_pools_have_expected_size_and_adsorbates_on_top(shared, dataset, expected_count):
    pool = read_pool(shared / dataset / "pool.extxyz.gz")
    assert len(pool) == expected_count
    for placement in pool.placements:
        assert -2 < placement.positions[:, 2].min() - pool.slabs[placement.slab].positions[:, 2].max() < 3.6
