"""Measure the CPU time of twelve GPAW relaxations, as campaigns and with ASE's BFGS.

The BFGS baseline is cached in relaxations.csv. On other hardware, delete that file to measure it again.
"""

import ctypes
import os
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
from ase.build import bulk
from ase.optimize import BFGS

from catsieve.campaigns.config import load_config
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.core.job_kinds import ADSORBED
from catsieve.loop.executors.launcher import RUNNER_MODULE
from catsieve.potentials.model_files import DEFAULT_MODEL_NAME, WEIGHTS_VARIABLE
from catsieve.simulators.contacts import find_site_contacts
from catsieve.storage.store import open_snapshot
from timing.measurement import measure_command

BASELINE_PATH = Path(__file__).with_suffix(".csv")
WEIGHTS_PATH = f"potentials/{DEFAULT_MODEL_NAME}"  # in the data directory
PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.5
CONFIG_TEMPLATE = """
[candidates]
bulk = "bulk.cif"
relax_bulk = false
layers = 2
vacuum = 12
{candidate_keys}

[references]
H = 0.0
C = 0.0
N = 0.0
O = 0.0

[simulator]
code = "gpaw"
parameters = {{ mode = {{ name = "pw", ecut = 350 }}, kpts = [2, 2, 1] }}

[cluster]
workers = 1

[budget]
calculations = 6
"""
# (bulk, [candidates] keys, sites): two adsorbates, each on one site of the undoped and of a doped surface.
STUDIES = {
    "Cu_111": (
        bulk("Cu", a=3.63, cubic=True),
        'miller = ["111"]\nrepeat = [2, 2]\ndopants = ["Zn"]\nadsorbates = ["O", "NH3"]',
        ["O_threefold1", "NH3_top1", "Zn@Cu1_O_threefold1", "Zn@Cu1_NH3_top1"],
    ),
    "Al_100": (
        bulk("Al", a=4.04, cubic=True),
        'miller = ["100"]\nrepeat = [2, 2]\ndopants = ["Si"]\nadsorbates = ["OH", "CH3"]',
        ["OH_bridge1", "CH3_top1", "Si@Al1_OH_bridge4", "Si@Al1_CH3_top1"],
    ),
    "TiC_100": (
        bulk("TiC", "rocksalt", a=4.33, cubic=True),
        'miller = ["100"]\nrepeat = [2, 1]\nhost = "Ti"\ndopants = ["Zr"]\nadsorbates = ["H", "CO"]',
        ["H_top3", "CO_top1", "Zr@Ti1_H_top3", "Zr@Ti1_CO_top1"],
    ),
}


class RelaxationRow(NamedTuple):
    relaxation: str
    bfgs_force_calls: int
    campaign_force_calls: int
    energy_minus_bfgs: str
    same_site: str


class StudyRow(NamedTuple):
    study: str
    bfgs: str
    bfgs_with_clean_slabs: str
    whole_campaign: str
    fraction_of_bfgs: str
    potential_and_optimizer: str


def write_study(study: str) -> tuple[Path, list[str]]:
    """Write the inputs of `study`, and return its config path and candidate names."""
    crystal, candidate_keys, sites = STUDIES[study]
    Path(study).mkdir(exist_ok=True)
    crystal.write(f"{study}/bulk.cif")
    config_path = Path(study, "config.toml")
    config_path.write_text(CONFIG_TEMPLATE.format(candidate_keys=candidate_keys))
    return config_path, [f"{study}_t1_{site}" for site in sites]


def format_site(atoms) -> str:
    """Return the indices of the slab atoms that the adsorbate binds to."""
    return " ".join(map(str, sorted(find_site_contacts(atoms).second)))


def count_scf_iterations(log_paths) -> int:
    return sum(len(re.findall(r"^\|iter: ", path.read_text(), re.M)) for path in log_paths)


def run_baseline(study: str):
    """Relax with BFGS and the campaign's keywords. GPAW reuses its wavefunctions between steps here too."""
    from gpaw import GPAW

    config_path, names = write_study(study)
    inputs = CampaignInputs(load_config(config_path))
    pool = inputs.preview
    keywords = inputs.describe()["simulator"]["keywords"]["slab"]
    log_path = Path("gpaw.txt")
    rows = pd.Index(pool.table["name"]).get_indexer(names)
    clean_slabs = {pool.table["surface"][row]: pool.build_clean_slab(row) for row in rows}
    candidates = dict(zip(names, map(pool.build_atoms, rows), strict=True))
    for name, atoms in (clean_slabs | candidates).items():
        start_time = time.process_time()
        atoms.calc = GPAW(**keywords, txt=str(log_path))
        optimizer = BFGS(atoms, logfile=None)
        optimizer.run(fmax=0.05, steps=200)
        yield {
            "name": name,
            "seconds": round(time.process_time() - start_time, 1),
            "force_calls": optimizer.nsteps + 1,
            "iterations": count_scf_iterations([log_path]),
            "total_energy": round(atoms.get_potential_energy(), 4),
            "site": format_site(atoms) if name in candidates else "",
        }


def collect_descendant_cpu_seconds() -> float:
    """Wait for all child processes, and return their cumulative CPU time."""
    with suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_campaign(config_path: Path, names: list[str]) -> float:
    """Calculate `names`, and return the CPU seconds of the job runners: the potential and the optimizer."""
    measure_command(f"pin {config_path} {' '.join(names)}")
    runner_seconds = {}
    with ThreadPoolExecutor() as executor:
        future = executor.submit(measure_command, f"resume {config_path}")
        while wait([future], POLL_SECONDS).not_done:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if RUNNER_MODULE in process.cmdline():
                        runner_seconds[process.pid] = sum(process.cpu_times()[:2])
        future.result()
    return sum(runner_seconds.values())


def compare_relaxations(config_path: Path, names: list[str], baseline: pd.DataFrame):
    """Yield a row for each of the finished campaign's candidates in `names`."""
    with open_snapshot(load_config(config_path).directory) as store:
        for name in names:
            result = store.read_result((ADSORBED.name, name))
            expected = baseline.loc[name]
            if result.state == "done":
                difference = f"{result.total_energy - expected.total_energy:+.3f}"
            else:
                difference = result.state
            same_site = "yes" if format_site(result.atoms) == expected.site else "no"
            yield RelaxationRow(f"`{name}`", expected.force_calls, result.force_calls, difference, same_site)


def measure_relaxations(data_directory: Path):
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ[WEIGHTS_VARIABLE] = str(data_directory / WEIGHTS_PATH)
    os.environ["CATSIEVE_CACHE"] = str(Path("cache").resolve())  # empty, so the pre-relaxations count
    if not BASELINE_PATH.exists():
        pd.DataFrame(row for study in STUDIES for row in run_baseline(study)).to_csv(
            BASELINE_PATH, index=False
        )
    baseline = pd.read_csv(BASELINE_PATH, index_col="name", dtype={"site": str})
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that detached processes count too
    costs = {}  # (CPU seconds, SCF iterations) of BFGS, of BFGS with the clean slabs, and of the campaign
    runner_seconds = {}
    for study in STUDIES:
        config_path, names = write_study(study)
        initial_cpu_seconds = collect_descendant_cpu_seconds()
        runner_seconds[study] = run_campaign(config_path, names)
        cpu_seconds = collect_descendant_cpu_seconds() - initial_cpu_seconds
        iteration_count = count_scf_iterations(Path(study).rglob("gpaw.txt"))
        bfgs_costs = baseline.loc[baseline.index.str.startswith(study), ["seconds", "iterations"]]
        costs[study] = np.array(
            [bfgs_costs.loc[names].sum(), bfgs_costs.sum(), [cpu_seconds, iteration_count]]
        )
        yield from compare_relaxations(config_path, names, baseline)
    costs["All"] = sum(costs.values())
    runner_seconds["All"] = sum(runner_seconds.values())
    for study, cost in costs.items():
        cells = [f"{seconds:,.0f} s, {count:,.0f} iterations" for seconds, count in cost]
        bfgs_seconds, _, campaign_seconds = cost[:, 0]
        yield StudyRow(
            study, *cells, f"{campaign_seconds / bfgs_seconds:.0%}", f"{runner_seconds[study]:,.0f} s"
        )


PARTS = {"relaxations": measure_relaxations}
