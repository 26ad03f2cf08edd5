import pytest

from catsieve.core.errors import InputError
from catsieve.structures.structure_files import read_frames


def write_poscar(directory, title, counts, symbol_line=""):
    positions = "".join(f"{index / 20} 0 0\n" for index in range(min(sum(counts), 20)))
    count_line = " ".join(map(str, counts))
    path = directory / "POSCAR"
    path.write_text(f"{title}\n1.0\n40 0 0\n0 4 0\n0 0 4\n{symbol_line}{count_line}\nDirect\n{positions}")
    return path


@pytest.mark.parametrize(
    ("title", "counts", "expected"),
    [
        ("FCC Cu", [4], "Cu4"),
        ("BCC Fe", [2], "Fe2"),
        ("HCP-Ru(0001) slab", [2], "Ru2"),
        ("Cu4", [4], "Cu4"),
        ("Pt C O", [4, 1, 1], "Pt4CO"),
        ("rutile TiO2", [2, 4], "Ti2O4"),
        ("TiO2", [4, 2], "O4Ti2"),
        ("NaCl B1", [1, 1], "NaCl"),
    ],
)
def test_vasp4_title_gives_elements(tmp_path, title, counts, expected):
    assert str(read_frames(write_poscar(tmp_path, title, counts))[0].symbols) == expected


@pytest.mark.parametrize(
    ("title", "counts"),
    [
        ("FCC", [4]),
        ("CO on Cu", [4, 1, 1]),
        ("H on Pt", [4, 1]),
        ("O/Pt(111)", [4, 1]),
        ("CU", [4]),
        ("", [1]),
    ],
)
def test_ambiguous_vasp4_title_is_refused(tmp_path, title, counts):
    with pytest.raises(InputError, match="no line of element symbols"):
        read_frames(write_poscar(tmp_path, title, counts))


def test_potcar_gives_vasp4_elements_unless_title_conflicts(tmp_path):
    (tmp_path / "POTCAR").write_text("  TITEL  = PAW_PBE Pt_pv 01Jan2000\n  TITEL  = PAW_PBE H 01Jan2000\n")
    assert str(read_frames(write_poscar(tmp_path, "H on Pt", [4, 1]))[0].symbols) == "Pt4H"
    with pytest.raises(InputError, match=r"title gives Cu H.*Pt H"):
        read_frames(write_poscar(tmp_path, "Cu H", [4, 1]))


def test_title_gives_moments(tmp_path):
    path = write_poscar(tmp_path, "ISPIN = 2; MAGMOM = 2*1.5 -1.5 1*0", [3, 1], "NI O\n")
    assert read_frames(path)[0].get_initial_magnetic_moments().tolist() == [1.5, 1.5, -1.5, 0]


@pytest.mark.parametrize("symbol_line", ["", "Cu\n"])
def test_atom_count_beyond_file_is_refused(tmp_path, symbol_line):
    with pytest.raises(InputError, match="declares 4,000,000,000 atoms"):
        read_frames(write_poscar(tmp_path, "Cu", [4_000_000_000], symbol_line))


def test_xdatcar_atom_count_beyond_file_is_refused(tmp_path):
    path = write_poscar(tmp_path, "Cu", [4_000_000_000], "Cu\n").rename(tmp_path / "XDATCAR")
    with pytest.raises(InputError, match="declares 4,000,000,000 atoms"):
        read_frames(path)
