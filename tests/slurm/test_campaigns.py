import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ase.build import add_adsorbate, hcp0001
from ase.constraints import FixAtoms
from ase.io import write

from catsieve import Campaign

pytestmark = pytest.mark.slow

# The cutoffs, smearing and k-points are the defaults. Symmetry makes it quick, and H2 takes two ranks.
CONFIG = """
candidates = {{ source = "file", path = "pool.extxyz" }}
acquisition = {{ check_winners = 0 }}
surrogate = {{ epochs = 1 }}

[simulator]
code = "{code}"
command = "srun --mpi=pmix {program}"
{extra_keys}
dipole = false
gas_vacuum = 3.5

[simulator.environment]
PATH = "{path}:$PATH"
OMPI_MCA_mpi_yield_when_idle = 1

[cluster]
kind = "slurm"
walltime = "1h"
gas = {{ ranks = 2 }}
"""


def run_campaign(directory, **template_values):
    """Run H on two sites of Be(0001), and return the adsorption energies by site."""
    frames = []
    for site, height in [("fcc", 0.87), ("ontop", 1.35)]:
        atoms = hcp0001("Be", (1, 1, 2), a=2.27, c=3.72, vacuum=5.5)
        add_adsorbate(atoms, "H", height, site)
        atoms.set_tags([0, 0, 2])
        atoms.set_constraint(FixAtoms([0]))
        atoms.info = {"name": site, "group": "Be"}
        frames.append(atoms)
    directory.mkdir()
    write(directory / "pool.extxyz", frames)
    (directory / "config.toml").write_text(CONFIG.format(**template_values))
    campaign = Campaign(directory / "config.toml")
    assert campaign.start() == "pool exhausted"
    assert campaign.status()["calculations"] == 4
    rows = campaign.query(by="candidate", state="done")
    return dict(zip(rows["name"], rows["energy"], strict=True))


def test_quantum_espresso_and_gpaw_agree_through_slurm(slurm, programs, directory):
    library = json.dumps(str(programs / "qe/share/sssp/efficiency"))
    extra_keys = f"pseudopotentials = {library}\nparameters.nosym = false"
    espresso = run_campaign(
        directory / "qe", code="espresso", program="pw.x", path=programs / "qe/bin", extra_keys=extra_keys
    )
    slurm.wait_until_empty()
    extra_keys = "parameters.symmetry.point_group = true"
    gpaw = run_campaign(
        directory / "gpaw",
        code="gpaw",
        program="gpaw python",
        path=programs / "gpaw/bin",
        extra_keys=extra_keys,
    )
    slurm.wait_until_empty()
    print(f"H on Be(0001) in eV: pw.x {espresso}, GPAW {gpaw}")
    assert set(espresso) == {"fcc", "ontop"}
    assert gpaw == pytest.approx(espresso, abs=0.15)

    for code, output_name, two_ranks_pattern in [
        ("qe", "pw.out", r"running on +2 processor"),
        ("gpaw", "gpaw.txt", r"cores: +2\b"),
    ]:
        (text,) = (
            path.read_text() for path in (directory / code).glob(f"*/jobs/*/gas-*/attempt-1/{output_name}")
        )
        assert re.search(two_ranks_pattern, text)


@pytest.mark.skipif(os.getuid() != 0, reason="mounting a tmpfs takes root")
def test_campaign_survives_one_fault_of_each_kind():
    script = Path(__file__).parents[2] / "benchmarks" / "faults.py"
    subprocess.run([sys.executable, script, "--jobs=28", "--faults=9"], check=True)
