"""The GPAW energy of OH on one trilayer of rutile(110), started under each `simulator.spin_rule`."""

from ase import Atoms
from gpaw import GPAW, PW, FermiDirac

from catsieve.core.jobs import ADSORBATE_TAG, Job
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.relaxation import prepare_atoms

LENGTH_ANGSTROM = 2.959  # along [001]
WIDTH_ANGSTROM = 6.497  # along [1-10]
OFFSET_ANGSTROM = 1.267  # of each O from the row of Ti that it bridges


def build_cell() -> Atoms:
    x = LENGTH_ANGSTROM / 2
    y = WIDTH_ANGSTROM / 2
    titanium = [(0, 0, 0), (x, y, 0)]
    oxygen = [
        (0, y - OFFSET_ANGSTROM, 0),
        (0, y + OFFSET_ANGSTROM, 0),
        (x, 0, OFFSET_ANGSTROM),
        (x, 0, -OFFSET_ANGSTROM),
    ]
    atoms = Atoms(
        "Ti2O4", titanium + oxygen, cell=[LENGTH_ANGSTROM, WIDTH_ANGSTROM, 11], pbc=[True, True, False]
    )
    atoms += Atoms("OH", [(x, y, 1.85), (x, y + 0.85, 2.32)], tags=[ADSORBATE_TAG] * 2)
    atoms.center(axis=2)
    return atoms


if __name__ == "__main__":
    for rule in ("magnetic-elements", "localized"):
        atoms = prepare_atoms(
            Job("adsorbed", "OH", build_cell()), SimulatorConfig(code="gpaw", spin_rule=rule)
        )
        atoms.calc = GPAW(mode=PW(300), xc="PBE", kpts=(3, 1, 1), occupations=FermiDirac(0.05), txt=None)
        print(f"{rule}: {atoms.get_potential_energy():.3f} eV, {atoms.get_magnetic_moment():.2f} μB")
