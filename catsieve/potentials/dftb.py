"""An ASE calculator for DFTB+ with the user's Slater-Koster set.

ASE's own DFTB+ calculator is not used: it ignores misspelled keywords, omits the empty shells that a set was
fitted with, and returns an energy that is inconsistent with the forces when the filling is smeared.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
from codecs import BOM_UTF8
from collections.abc import Collection, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import CalculationFailed, Calculator
from ase.io import write
from ase.units import Bohr, Hartree

from catsieve.core.errors import InputError
from catsieve.structures.decompression import read_text

KPOINT_SPACING_PER_ANGSTROM = 0.35  # includes the factor 2π
DEFAULT_HAMILTONIAN: dict[str, Any] = {
    "SCC": True,
    "SCCTolerance": 1e-5,
    "MaxSCCIterations": 250,
    "Filling": {"Fermi": {"Temperature [K]": 1000}},
    "Mixer": {"Broyden": {"MixingParameter": 0.05}},
    "SlaterKosterFiles": {
        "Type2FileNames": {"Prefix": '"slater-koster/"', "Separator": '"-"', "Suffix": '".skf"'}
    },
}
SCC_ONLY_KEYWORDS = ("scctolerance", "maxscciterations", "mixer")


class DftbSetup(NamedTuple):
    """The user's DFTB+ installation."""

    slater_koster_directory: Path
    command: str  # the program's path, or a command line
    base_directory: Path  # the base of relative paths in `command`

    def check_installation(self, symbols: Collection[str], config_section: str) -> None:
        """Check that the program exists and that the set has every pair of `symbols`.

        Raises:
            InputError: If either is missing. The message names the key in `config_section`.
        """
        directory = self.slater_koster_directory
        prefix = f"{config_section}.slater_koster: {directory}"
        if not directory.is_dir():
            raise InputError(f"{prefix} is not a directory: give the directory of your Slater-Koster set")
        missing = [name for name in _list_slater_koster_names(symbols) if not (directory / name).is_file()]
        if missing:
            raise InputError(
                f"{prefix} lacks {', '.join(missing)}: use a set that has every pair of elements,"
                ' or calculator = "gfn1-xtb", which needs no files'
            )
        for symbol in symbols:
            read_highest_shell(directory / f"{symbol}-{symbol}.skf")
        if not shutil.which(self.build_command()[0]):
            raise InputError(
                f"{config_section}.command: cannot find {self.command!r}: install DFTB+ (conda install -c"
                " conda-forge dftbplus), or give the path of the program"
            )

    def build_command(self) -> list[str]:
        """Return the argument list. A `command` that names a file is not split, even if it has spaces."""
        arguments = [self.command]
        if not self._resolve_path(self.command).is_file():
            with contextlib.suppress(ValueError):  # an unmatched quote, as in a path that does not exist
                arguments = shlex.split(self.command) or arguments
        return [
            str(self._resolve_path(argument)) if "/" in argument and argument[0] != "-" else argument
            for argument in arguments
        ]

    def _resolve_path(self, path: str) -> Path:
        return self.base_directory / Path(path).expanduser()


class DftbCalculator(Calculator):
    """Runs DFTB+ in `work_directory`. Each call restarts from the previous call's charges.

    Args:
        setup: The program and the Slater-Koster set.
        hamiltonian: Keywords of the Hamiltonian block. They override DEFAULT_HAMILTONIAN, in any letter case.
        work_directory: The directory for the input and output of the latest call.
    """

    implemented_properties = ["energy", "free_energy", "forces"]

    def __init__(self, setup: DftbSetup, hamiltonian: Mapping[str, Any], work_directory: Path) -> None:
        super().__init__()
        self.setup = setup
        self.hamiltonian = hamiltonian
        self.work_directory = work_directory
        self.program_version: str | None = None  # known after the first successful call
        self._link_directory = work_directory / "slater-koster"

    def calculate(self, atoms: Any = None, properties: Any = None, system_changes: Any = ()) -> None:
        super().calculate(atoms, properties, system_changes)
        self._link_slater_koster_files(set(atoms.symbols))
        results_path = self.work_directory / "results.tag"
        reuse_charges = results_path.exists() and "numbers" not in system_changes
        results_path.unlink(missing_ok=True)
        write(self.work_directory / "geometry.gen", atoms)
        input_text = self._format_input(atoms, reuse_charges)
        (self.work_directory / "dftb_in.hsd").write_text(input_text, encoding="utf-8")

        command = self.setup.build_command()
        process = subprocess.run(command, cwd=self.work_directory, capture_output=True, check=False)
        output = process.stdout + process.stderr
        (self.work_directory / "dftb.out").write_bytes(output)
        output_text = output.decode(errors="replace")
        if process.returncode or "SCC is NOT converged" in output_text or not results_path.exists():
            results_path.unlink(missing_ok=True)
            messages = re.findall(r"^-> (.*)", output_text, re.MULTILINE) or [output_text[-200:].strip()]
            raise CalculationFailed(f"DFTB+: {messages[-1]}")

        version_match = re.search(r"DFTB\+ (?:release )?(.*\S)", output_text)
        self.program_version = version_match[1] if version_match else None
        tags = dict(re.findall(r"^(\w+) *:.*\n([^:]*)(?:\n|\Z)", results_path.read_text(), re.MULTILINE))
        energy = float(tags["mermin_energy"]) * Hartree
        forces = np.array(tags["forces"].split(), dtype=float).reshape(-1, 3) * Hartree / Bohr
        self.results = {"energy": energy, "free_energy": energy, "forces": forces}

    def _link_slater_koster_files(self, symbols: Collection[str]) -> None:
        """Link the files into the work directory, so that the user's path needs no quoting for DFTB+."""
        self._link_directory.mkdir(parents=True, exist_ok=True)
        for name in _list_slater_koster_names(symbols):
            source = self.setup.slater_koster_directory / name
            link = self._link_directory / name
            if link.exists():
                continue
            content = source.read_bytes()
            if content.startswith(BOM_UTF8):  # some editors add it, and DFTB+ cannot read it
                link.write_bytes(content.removeprefix(BOM_UTF8))
            else:
                link.symlink_to(source)

    def _format_input(self, atoms: Atoms, reuse_charges: bool) -> str:
        count_a, count_b = compute_kpoint_grid(atoms)
        shift = f"{(count_a + 1) % 2 / 2} {(count_b + 1) % 2 / 2} 0"
        folding = f"{count_a} 0 0  0 {count_b} 0  0 0 1  {shift}"
        defaults = DEFAULT_HAMILTONIAN | {"KPointsAndWeights": f"SupercellFolding {{{folding}}}"}
        # DFTB+ ignores letter case, so the entries are indexed by the lowercase keyword.
        entries: dict[str, tuple[str, Any]] = {
            keyword.lower(): (keyword, value)
            for keyword, value in (*defaults.items(), *self.hamiltonian.items())
        }
        if entries["scc"][1] in (False, "No", "no"):
            entries = {
                keyword: entry for keyword, entry in entries.items() if keyword not in SCC_ONLY_KEYWORDS
            }
        else:
            entries["readinitialcharges"] = ("ReadInitialCharges", reuse_charges)
        user_shells = dict(entries["maxangularmomentum"][1]) if "maxangularmomentum" in entries else {}
        shells = {
            symbol: user_shells.get(symbol)
            or read_highest_shell(self._link_directory / f"{symbol}-{symbol}.skf")
            for symbol in sorted(set(atoms.symbols))
        }
        entries["maxangularmomentum"] = ("MaxAngularMomentum", shells)
        return _format_hsd(
            {
                "Geometry": 'GenFormat {\n<<< "geometry.gen"\n}',
                "Hamiltonian": {"DFTB": dict(entries.values())},
                "Options": {"WriteResultsTag": True, "WriteDetailedOut": False},
                "Analysis": {"CalculateForces": True, "WriteBandOut": False},
                "ParserOptions": {"ParserVersion": 8},  # later versions of DFTB+ convert it
            }
        )


def compute_kpoint_grid(atoms: Atoms) -> tuple[int, int]:
    """Return the number of k-points along each in-plane reciprocal vector of `atoms`."""
    reciprocal_lengths = 2 * np.pi * atoms.cell.reciprocal().lengths()[:2]
    count_a, count_b = np.ceil(reciprocal_lengths / KPOINT_SPACING_PER_ANGSTROM).astype(int).tolist()
    return count_a, count_b


def read_highest_shell(path: Path) -> str:
    """Return an element's highest shell: "s", "p", "d" or "f".

    Args:
        path: The element's homonuclear Slater-Koster file. If it declares no shells, the result is the
            highest shell with a nonzero overlap.

    Raises:
        InputError: If the file is not in the Slater-Koster format.
    """
    text = read_text(path)
    if declaration := re.search(r"<Shells>([\dspdf\s]+)</Shells>", text):
        return max(re.findall("[spdf]", declaration[1]), key="spdf".index)
    if text.startswith("@"):  # the extended format, which exists for f shells
        return "f"
    table_text = text.partition("Spline")[0]
    expanded_text = re.sub(r"(\d+)\*([^\s,]+)", lambda match: f"{match[2]} " * int(match[1]), table_text)
    try:
        rows = [line.replace(",", " ").split() for line in expanded_text.splitlines()[3:]]
        table = np.array([row for row in rows if len(row) == 20], dtype=float)
        dd_overlap, pp_overlap = table[len(table) // 4, [10, 15]]  # the first rows may be placeholders
    except ValueError, IndexError:
        raise InputError(f"{path} is not a Slater-Koster file: download it again") from None
    if dd_overlap:
        return "d"
    return "p" if pp_overlap else "s"


def _list_slater_koster_names(symbols: Collection[str]) -> list[str]:
    return [f"{first}-{second}.skf" for first, second in product(symbols, repeat=2)]


def _format_hsd(block: Mapping[str, Any]) -> str:
    """Return `block` in DFTB+'s input format. A nested mapping becomes a nested block."""
    lines = []
    for keyword, value in block.items():
        if isinstance(value, Mapping):
            lines.append(f"{keyword} {{\n{_format_hsd(value)}}}")
        elif isinstance(value, bool):
            lines.append(f"{keyword} = {'Yes' if value else 'No'}")
        elif isinstance(value, list):
            lines.append(f"{keyword} = {' '.join(map(str, value))}")
        else:
            lines.append(f"{keyword} = {value}")
    return "".join(f"{line}\n" for line in lines)
