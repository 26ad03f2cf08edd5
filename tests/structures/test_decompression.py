import bz2
import gzip
import lzma

import pytest
from ase.build import bulk

from catsieve.core.errors import InputError
from catsieve.structures.decompression import open_decompressed
from catsieve.structures.label_tables import read_labels
from catsieve.structures.structure_files import iterate_frames, read_frames

COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_limit_applies_to_decompressed_size(tmp_path, suffix):
    path = tmp_path / f"data{suffix}"
    path.write_bytes(COMPRESSORS[suffix](b"line\n" * 1000))
    with open_decompressed(path, 5000) as file:
        assert file.read() == b"line\n" * 1000
    with open_decompressed(path, 4999) as file, pytest.raises(InputError, match="expands to more"):
        file.read()


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("a.extxyz.gz", lambda path: list(iterate_frames(path))),
        ("a.cif.gz", read_frames),
        ("POSCAR.gz", read_frames),
        ("OUTCAR.gz", read_frames),
        ("a.traj.gz", read_frames),
        ("labels.csv.gz", read_labels),
    ],
)
def test_three_gibibytes_are_refused(tmp_path, name, read):
    (tmp_path / name).write_bytes(gzip.compress(b" " * 2**20) * 3072)
    with pytest.raises(InputError, match="expands to more than the limit"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["a.extxyz.xz", "a.cif.bz2", "POSCAR.gz"])
def test_compressed_structure_is_read(tmp_path, name):
    bulk("Cu", cubic=True).write(tmp_path / name)
    assert read_frames(tmp_path / name)[0].get_chemical_formula() == "Cu4"


def test_frame_with_huge_atom_count_is_refused(tmp_path):
    (tmp_path / "a.xyz").write_text("4000000000\n\nCu 0 0 0\n")
    with pytest.raises(InputError, match="declares 4,000,000,000 atoms"):
        read_frames(tmp_path / "a.xyz")
