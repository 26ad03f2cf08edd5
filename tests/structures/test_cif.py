import numpy as np
import pytest
import spglib
from ase import Atoms

from catsieve.core.errors import InputError
from catsieve.structures.structure_files import read_frames

pytestmark = pytest.mark.filterwarnings("ignore:Set OLD_ERROR_HANDLING:DeprecationWarning")
CELL_TAGS = [f"_cell_length_{axis}" for axis in "abc"] + [
    f"_cell_angle_{x}" for x in ("alpha", "beta", "gamma")
]
SITE_LOOP = "loop_\n_atom_site_label\n_atom_site_fract_x\n_atom_site_fract_y\n_atom_site_fract_z\n"
MOMENT_LOOP = "loop_\n_atom_site_moment.label\n" + "".join(
    f"_atom_site_moment.crystalaxis_{x}\n" for x in "xyz"
)
CUBE = (4, 4, 4, 90, 90, 90)


@pytest.fixture
def read_cif(tmp_path):
    def read(sites, header="", cell=CUBE, name="crystal.cif"):
        cell_text = "".join(f"{tag} {value}\n" for tag, value in zip(CELL_TAGS, cell, strict=True))
        (tmp_path / name).write_text(f"data_x\n{cell_text}{header}\n{SITE_LOOP}{sites}\n")
        (atoms,) = read_frames(tmp_path / name)
        return atoms

    return read


@pytest.mark.parametrize(
    ("labels", "formula", "expected"),
    [
        ("CU1", "", "Cu"),
        ("cu", "", "Cu"),
        ("NI1 O1", "", "Ni O"),
        ("SI1 C1", "", "Si C"),
        ("CO1 O1", "Co O", "Co O"),
        ("CO1 O1", "C O", "C O"),
        ("CU1 C1", "C CU", "Cu C"),
        ("Ca1 OH1 HO1 Wat", "", "Ca O H O"),
        ("Fe3+ O2- D1", "Fe O D", "Fe O H"),
        ("PT1 NH1", "", "Pt N"),
    ],
)
def test_label_gives_element(read_cif, labels, formula, expected):
    sites = "\n".join(f"{label} {index / 4} 0 0" for index, label in enumerate(labels.split()))
    atoms = read_cif(sites, f"_chemical_formula_sum '{formula}'" if formula else "")
    assert atoms.get_chemical_symbols() == expected.split()


@pytest.mark.parametrize("label", ["HO1", "M1"])
def test_ambiguous_label_is_refused(read_cif, label):
    with pytest.raises(InputError, match=f"{label}.*_atom_site_type_symbol"):
        read_cif(f"{label} 0 0 0")


@pytest.mark.parametrize(("formula", "message"), [("Mg O2 H2", "MgO2, with no H"), ("Mg O", "give MgO2;")])
def test_sites_that_contradict_formula_are_refused(read_cif, formula, message):
    with pytest.raises(InputError, match=message):
        read_cif("Mg 0 0 0\nO1 0.5 0 0\nO2 0 0.5 0", f"_chemical_formula_sum '{formula}'")


def test_listed_operations_override_symbol(read_cif):
    header = "_symmetry_space_group_name_H-M 'P 1 21/n 1'\nloop_\n_symmetry_equiv_pos_as_xyz\n"
    header += "x,y,z\n'1/2-x, 0.5+y, 1/2-z'\n-X,-Y,-Z\n1/2+x,1/2-y,z-1/2"
    atoms = read_cif("S 0.1 0.2 0.3", header, (5, 6, 7, 90, 100, 90))
    expected = [(0.1, 0.2, 0.3), (0.4, 0.7, 0.2), (0.9, 0.8, 0.7), (0.6, 0.3, 0.8)]
    assert atoms.get_scaled_positions() == pytest.approx(np.array(expected))


@pytest.mark.parametrize(
    ("symbol", "cell", "site", "atom_count", "image"),
    [
        ("C 1 2/c 1", (5, 6, 7, 90, 100, 90), "0.1 0.2 0.3", 8, (0.9, 0.2, 0.2)),
        ("P21/n", (5, 6, 7, 90, 100, 90), "0.1 0.2 0.3", 4, (0.4, 0.7, 0.2)),
        ("P 21/c", (5, 6, 7, 90, 100, 90), "0.1 0.2 0.3", 4, (0.9, 0.7, 0.2)),
        ("P b n m", (5, 6, 7, 90, 90, 90), "0.1 0.2 0.1", 8, (0.1, 0.2, 0.4)),
        ("C m c a", (5, 6, 7, 90, 90, 90), "0 0 0", 4, (0.5, 0, 0.5)),
        ("Fm3m", CUBE, "0 0 0", 4, (0.5, 0.5, 0)),
        ("F d -3 m :2", CUBE, "0.125 0.125 0.125", 8, (0.875, 0.875, 0.875)),
        ("F d -3 m", CUBE, "0 0 0", 8, (0.25, 0.25, 0.25)),
        ("R -3 m", (5, 5, 5, 57, 57, 57), "0.2 0.2 0.2", 2, (0.8, 0.8, 0.8)),
        ("R -3 m", (4, 4, 12, 90, 90, 120), "0 0 0.2", 6, (0, 0, 0.8)),
        ("P6_3/mmc", (3, 3, 5, 90, 90, 120), "0.33333 0.66667 0.25", 2, (2 / 3, 1 / 3, 0.75)),
    ],
)
def test_symbol_selects_setting(read_cif, symbol, cell, site, atom_count, image):
    atoms = read_cif(f"Si {site}", f"_symmetry_space_group_name_H-M '{symbol}'", cell)
    assert len(atoms) == atom_count
    assert abs(atoms.get_scaled_positions() - image).max(axis=1).min() < 1e-4


@pytest.mark.parametrize("hall_number", np.random.default_rng(0).choice(np.arange(3, 349), 12).tolist())
def test_full_symbol_gives_its_space_group(read_cif, hall_number):
    setting = spglib.get_spacegroup_type(hall_number)
    header = f"_symmetry_space_group_name_H-M '{setting.international_full}'"
    angles = [100 if setting.number <= 15 and axis in setting.choice else 90 for axis in "abc"]
    atoms = read_cif("Si 0.11 0.23 0.07\nO 0.31 0.04 0.19\nC 0.06 0.4 0.33", header, (9, 10, 11, *angles))
    structure = atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers
    assert spglib.get_symmetry_dataset(structure).number == setting.number


def test_unknown_space_group_is_refused(read_cif):
    with pytest.raises(InputError, match="unknown space group 'Q 7'"):
        read_cif("Cu 0 0 0", "_symmetry_space_group_name_H-M 'Q 7'")


@pytest.mark.parametrize(
    "operations",
    [
        "_space_group_symop_magn_operation.xyz\nx,y,z,+1\n-x+1/2,y+1/2,-z+1/2,+1",
        "_space_group_symop_magn_operation.xyz\nx,y,z,+1\nloop_\n"
        "_space_group_symop_magn_centering.xyz\nx,y,z,+1\nx+1/2,y+1/2,z+1/2,-1",
    ],
)
def test_magnetic_operations_give_antiferromagnet(read_cif, operations):
    atoms = read_cif("Cr1 0 0 0", f"loop_\n{operations}\n{MOMENT_LOOP}Cr1 0 0 1.5(1)", name="Cr.mcif")
    assert atoms.get_scaled_positions()[1] == pytest.approx([0.5] * 3)
    assert atoms.get_initial_magnetic_moments().tolist() == [1.5, -1.5]


def test_file_written_by_ase_is_read_back(tmp_path):
    atoms = Atoms("CoOH", [(0, 0, 0), (1, 1, 1), (2, 1, 1)], cell=(3, 4, 5, 80, 95, 100), pbc=True)
    atoms.write(tmp_path / "a.cif")
    assert read_frames(tmp_path / "a.cif")[0].positions == pytest.approx(atoms.positions)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("Mo2C_mp-1552", "C4Mo8"),
        ("Mo2C_mp-1221498", "CMo2"),
        ("TiO2_anatase_pymatgen", "O8Ti4"),
        ("Rh_cod", "Rh4"),
        ("WC_cod", "CW"),
        ("TiO2_rutile_cod", "O4Ti2"),
    ],
)
def test_published_files_have_expected_formula(shared, name, formula):
    assert read_frames(shared / "user-files" / "bulk" / f"{name}.cif")[0].get_chemical_formula() == formula
