"""A fake VASP: reads INCAR, POSCAR, POTCAR and KPOINTS, relaxes with EMT, and writes VASP's output format.

Environment variables control it:

STAND_IN_SECONDS  the duration of each ionic step
STAND_IN_RANKS    the number of MPI ranks that it reports
STAND_IN_FAULT    scf, stuck, zbrent, edddav, segfault, truncated, full or killed
STAND_IN_UNTIL    an INCAR line that disables the fault, such as "ALGO = All"
"""

import itertools
import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
from ase.calculators.emt import EMT
from ase.filters import FrechetCellFilter
from ase.io.vasp import read_vasp
from ase.optimize import BFGS

ENTROPY_TERM_EV = -0.0123  # Nonzero, so that tests detect a parser that reads the free energy.
CRASH_MESSAGES = {
    "zbrent": " ZBRENT: fatal error in bracketing",
    "edddav": " Error EDDDAV: Call to ZHEGV failed. Returncode = 7 1 8",
    "full": " forrtl: No space left on device",
    "segfault": " forrtl: severe (174): SIGSEGV, segmentation fault occurred",
}


def write_potcars(root, names=("H", "C", "N", "O", "Al", "Ni", "Cu", "Pd", "Ag", "Pt", "Au"), cutoff=400):
    """Write fake POTCARs with only a header and ENMAX = `cutoff` under `root`, and return its path."""
    for name in names:
        directory = Path(root) / name
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "POTCAR").write_text(
            f"  PAW_PBE {name} 01Jan2000\n 10.0\n   TITEL  = PAW_PBE {name} 01Jan2000\n"
            f"   POMASS = 1.0; ZVAL = 10.000\n   ENMAX = {cutoff}.000; ENMIN = 200.000 eV\n"
            " licensed numbers\n End of Dataset\n"
        )
    return Path(root)


def format_rows(table, width=13):
    return "".join("".join(f"{number:{width}.8f}" for number in row) + "\n" for row in table)


def expand_run_lengths(text):
    values = []
    for token in text.split():
        count, _, value = token.rpartition("*")
        values += [float(value)] * int(count or 1)
    return values


class FakeVasp:
    def __init__(self):
        incar = Path("INCAR").read_text()
        self.tags = dict(line.split(" = ", 1) for line in incar.splitlines())
        self.atoms = read_vasp("POSCAR")
        self.titles = re.findall(r"TITEL *= *(.*)", Path("POTCAR").read_text())
        self.species = [(symbol, len(list(run))) for symbol, run in itertools.groupby(self.atoms.symbols)]
        self.moments = expand_run_lengths(self.tags.get("MAGMOM", ""))
        is_fault_disabled = os.environ.get("STAND_IN_UNTIL") in incar.splitlines()
        self.fault = None if is_fault_disabled else os.environ.get("STAND_IN_FAULT")
        self.outcar = Path("OUTCAR").open("w", buffering=1)  # noqa: SIM115

        # VASP would accept these errors, and give a wrong energy.
        assert [re.split("[ _]", title)[2] for title in self.titles] == [symbol for symbol, _ in self.species]
        assert len(self.moments) == (len(self.atoms) if self.tags["ISPIN"] == "2" else 0)
        assert all(
            len(self.tags[tag].split()) == len(self.species)
            for tag in self.tags
            if re.match("LDAU[LUJ]$", tag)
        )
        assert np.linalg.det(self.atoms.cell) > 0

    def format_lattice(self):
        lattices = np.hstack([self.atoms.cell, self.atoms.cell.reciprocal()])
        heading = "      direct lattice vectors                 reciprocal lattice vectors"
        return f"{heading}\n{format_rows(lattices)}\n"

    def format_header(self):
        scheme, size = (
            Path("KPOINTS").read_text().splitlines()[2:4] if Path("KPOINTS").exists() else ("G", "1 1 1")
        )
        size = np.array(size.split(), dtype=int)
        points = (np.array(list(np.ndindex(*size))) + 0.5 * (size % 2 == 0) * (scheme[0] == "M")) / size
        tags = {tag: {".TRUE.": "T", ".FALSE.": "F"}.get(value, value) for tag, value in self.tags.items()}
        return (
            " vasp.6.4.3 19Mar24 (stand-in) complex\n\n executed on LinuxGNU date 2000.01.01  00:00:00\n"
            + "".join(f" POTCAR:    {title}\n" for title in self.titles * 2)
            + f"{self.format_lattice()} Dimension of arrays:\n   k-points           NKPTS = {len(points)}\n"
            + f"   ions per type =  {' '.join(str(count) for _, count in self.species)}\n"
            + "".join(f"   {tag} = {value}\n" for tag, value in tags.items())
            + " k-points in units of 2pi/SCALE and weight:\n\n k-points in reciprocal lattice and weights:\n"
            + format_rows([[*point, 1 / len(points)] for point in points])
            + "\n position of ions in cartesian coordinates  (Angst):\n"
            + f"{format_rows(self.atoms.get_positions(wrap=True))}\n"
        )

    def run_scf(self, step):
        """Write one SCF cycle, and return False if it was aborted."""
        end_time = time.time() + float(os.environ.get("STAND_IN_SECONDS", 0))
        while "LABORT" not in read_stopcar() and time.time() < end_time:
            time.sleep(0.02)
        is_aborted = "LABORT" in read_stopcar()
        is_unconverged = self.fault in ("scf", "stuck")
        count = int(self.tags["NELM"]) if is_unconverged else 9
        change = 0.3 if is_unconverged or is_aborted else 1e-9
        exit_message = (
            "hard stop encountered!  aborting job ..."
            if is_aborted
            else "aborting loop because EDIFF is reached"
        )
        print(f"DAV: {count:3}    -0.100000000000E+02    {change:.5E}")
        self.outcar.write(
            f"{'-' * 39} Iteration {step:6}({count:4})  {'-' * 39}\n"
            f" total energy-change (2. order) : {change:.7E}  ( {change:.7E})\n\n"
            f"------ {exit_message} ------\n"
        )
        return not is_aborted

    def write_step(self, step, is_scf_complete):
        atoms = self.atoms
        dashes = f" {'-' * 83}\n"
        energy = atoms.get_potential_energy() + (0 if is_scf_complete and self.fault != "scf" else 5)
        if self.moments and "LORBIT" in self.tags:
            table = "".join(
                f"{n:5} 0.000 0.000 {0.9 * m:7.3f} {0.9 * m:7.3f}\n" for n, m in enumerate(self.moments, 1)
            )
            self.outcar.write(
                f" magnetization (x)\n\n# of ion       s       p       d       tot\n{dashes}{table}{dashes}"
            )
        table = format_rows(
            np.hstack([atoms.get_positions(wrap=True), atoms.get_forces(apply_constraint=False)]), 14
        )
        self.outcar.write(
            f"{self.format_lattice()} POSITION          TOTAL-FORCE (eV/Angst)\n{dashes}{table}{dashes}\n"
            f"  FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)\n  {'-' * 51}\n"
            f"  free  energy   TOTEN  = {energy + ENTROPY_TERM_EV:18.8f} eV\n\n"
            f"  energy  without entropy= {energy - ENTROPY_TERM_EV:18.8f}"
            f"  energy(sigma->0) = {energy:18.8f}\n\n"
        )
        print(f"{step:4} F= {energy + ENTROPY_TERM_EV:.8E} E0= {energy:.8E}", flush=True)
        atoms.write("CONTCAR", format="vasp")

    def run(self):
        print(f" running {os.environ.get('STAND_IN_RANKS', 1):>4} mpi-ranks, on    1 nodes", flush=True)
        self.outcar.write(self.format_header())
        if Path("WAVECAR").exists() and Path("WAVECAR").stat().st_size:
            print(" found WAVECAR, reading the header")
        Path("WAVECAR").write_bytes(bytes(1000 * (self.tags["LWAVE"] == ".TRUE.")))
        for name in ("CHGCAR", "CHG"):
            Path(name).write_bytes(bytes(1000))
        self.atoms.calc = EMT()
        optimizable = FrechetCellFilter(self.atoms) if self.tags["ISIF"] == "3" else self.atoms
        steps = BFGS(optimizable, logfile=None).irun(-float(self.tags["EDIFFG"]), int(self.tags["NSW"]) - 1)
        for step, is_converged in enumerate(steps, 1):
            if step == 2:
                self.inject_fault()
            is_scf_complete = self.run_scf(step)
            self.write_step(step, is_scf_complete)
            if is_scf_complete and is_converged and self.fault != "stuck":
                self.outcar.write(" reached required accuracy - stopping structural energy minimisation\n")
            elif is_scf_complete and "LSTOP" in read_stopcar():
                self.outcar.write(" soft stop encountered!  aborting job ...\n")
            if not is_scf_complete or "LSTOP" in read_stopcar():
                break
        self.outcar.write(" General timing and accounting informations for this job:\n")

    def inject_fault(self):
        if self.fault in CRASH_MESSAGES:
            print(CRASH_MESSAGES[self.fault])
            sys.exit(1)
        if self.fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "truncated":
            sys.exit(0)


def read_stopcar():
    return Path("STOPCAR").read_text() if Path("STOPCAR").exists() else ""


if __name__ == "__main__":
    FakeVasp().run()
