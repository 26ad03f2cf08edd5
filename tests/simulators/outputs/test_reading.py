"""Finding runs, and reading truncated, compressed and real output."""

import bz2
import csv
import gzip
import lzma

import pytest

import catsieve
from catsieve.simulators.outputs import find_runs, read_run


def test_directory_walk_finds_each_run_once(tmp_path, make_outcar, make_vasprun, make_pw_output):
    files = {
        "a/OUTCAR": make_outcar(),
        "a/vasprun.xml": make_vasprun(),
        "a/OUTCAR.relax1": make_outcar(ending=None),
        "b/deep/vasprun.xml": make_vasprun(),
        "c/slurm-7.out": "MPI has a warning\n" + make_pw_output("scf", "relaxed", "done"),
        "c/notes.txt": "nothing",
        "c/input.xyz": "1\n\nH 0 0 0\n",
        "d/OSZICAR": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)

    rows = catsieve.inspect([tmp_path, tmp_path / "a"])
    relative_paths = [path.removeprefix(f"{tmp_path}/") for path in rows["path"]]
    assert relative_paths == ["a", "a/OUTCAR.relax1", "b/deep", "c/slurm-7.out", "d"]
    assert rows["converged"].tolist() == rows["total_energy"].notna().tolist() == [1, 0, 1, 1, 0]


def test_empty_directory_is_unreadable(tmp_path):
    assert [run.cause for run in find_runs(tmp_path)] == ["unreadable"]


def test_missing_path_is_unreadable_or_an_input_error(tmp_path):
    assert read_run(tmp_path / "typo").cause == "unreadable"
    with pytest.raises(catsieve.InputError, match="typo"):
        catsieve.inspect(tmp_path / "typo")


def test_truncated_output_has_no_energy(parse_text, make_outcar, make_vasprun, make_pw_output):
    for text in (make_outcar(), make_vasprun(), make_pw_output("scf", "step", "scf", "relaxed", "done")):
        for length in range(0, len(text) - 60, 37):
            run = parse_text(text[:length])
            assert run.total_energy is None
            assert run.cause == "killed" or length < 80
            assert run.atoms is None or run.atoms.positions[2, 2] > 7.4


def test_compressed_output_with_bom_and_crlf_is_read(tmp_path, make_outcar):
    content = b"\xef\xbb\xbf" + make_outcar().replace("\n", "\r\n").encode()
    (tmp_path / "OUTCAR.gz").write_bytes(gzip.compress(content))
    assert read_run(tmp_path).total_energy == pytest.approx(-11.5)


def test_damaged_compressed_output_is_not_converged(tmp_path, make_outcar):
    compressed = gzip.compress(make_outcar().encode())
    for damaged in (compressed[:-30], compressed[::-1]):
        (tmp_path / "OUTCAR.gz").write_bytes(damaged)
        assert not read_run(tmp_path).converged


@pytest.mark.parametrize(
    ("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress)]
)
def test_output_that_expands_to_gigabytes_is_unreadable(tmp_path, make_outcar, suffix, compress):
    content = compress(make_outcar().encode()) + compress(b" " * (4 << 20)) * 768
    (tmp_path / f"OUTCAR.{suffix}").write_bytes(content)
    run = read_run(tmp_path)
    assert (run.cause, run.total_energy) == ("unreadable", None)
    assert "expands to more than" in run.reason


def test_real_outputs_have_expected_cause_and_energy(shared):
    root = shared / "user-files"
    causes_by_name_part = {
        **dict.fromkeys(
            ("elec-unconverged", "nelm-breach", "scf_not_converged", "failed_electronic"), "electronic"
        ),
        **dict.fromkeys(("ionic-unconverged", "nstep"), "ionic"),
        **dict.fromkeys(("unfinished", "truncated", "interrupted"), "killed"),
    }
    # Taken from the text of the files that ASE cannot read.
    energies = {"Ru_mol3": -882.4555, "gas_mol3": -153.6019, "250521": -3437.9842, "fixed_coords": -309.4468}
    with (root / "MANIFEST.tsv").open() as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    outputs = [row for row in rows if any(part in row["file"] for part in ("OUTCAR", "vasprun", ".pwo"))]
    assert len(outputs) == 21
    for row in outputs:
        name = row["file"]
        run = read_run(root / name)
        expected_cause = next((cause for part, cause in causes_by_name_part.items() if part in name), None)
        assert run.cause == expected_cause, name
        if expected_cause is None:
            listed_energies = [energy for part, energy in energies.items() if part in name]
            expected_energy = float((listed_energies or row["ase_read"].split("="))[-1])
            assert run.total_energy == pytest.approx(expected_energy, abs=1e-4)
