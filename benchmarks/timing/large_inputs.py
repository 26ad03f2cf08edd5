"""Time enumeration, a million candidates, a long file, and the rejection of oversized spaces."""

import gzip
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from catsieve import Campaign
from catsieve.acquisition.records import Plan
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.campaigns.opening import open_for_writing
from catsieve.campaigns.running import synchronize_store
from catsieve.candidates.frame_pool import read_pool
from catsieve.candidates.source_factory import make_source
from catsieve.core.jobs import Result
from catsieve.potentials.model_files import DEFAULT_MODEL_NAME
from timing.measurement import EngineRow, format_duration, measure_command, time_call
from timing.synthetic_inputs import generate_energies

# With these, the Mo2C example has over a million candidates.
ADSORBATES = ["O", "H", "C", "N", "S", "OH", "CO", "NH", "CH", "NO", "SH"]
REPLAY_SECTIONS_TEMPLATE = """
[acquisition]
initial = {initial_count}
[simulator]
code = "replay"
labels = "labels.csv"
[budget]
calculations = {max_calculations}
"""
QUERY_OPTIONS = [
    *(
        f"--by {by} --sort {sort}"
        for by in ("group", "candidate")
        for sort in ("rank", "uncertainty", "priority", "energy", "order")
    ),
    "--by group --where dopant=Ni --where site=top",
    "--by candidate --where facet=111 --where 'predicted<-2.5'",
    "--by candidate --where 'shift>0'",
    "--state done",
]
PYMATGEN_SAMPLE_SIZE = 100
FRAME_COUNT = 20_000


def init_mo2c_campaign(directory: str, adsorbates: list[str], extra_sections: str = "") -> Campaign:
    """Write a config with the space and the objective of the `mo2c-oxygen` example, for `adsorbates`."""
    config_path = Campaign.init("mo2c-oxygen", directory).path
    text = config_path.read_text().partition("[acquisition]")[0]
    config_path.write_text(text.replace('["O"]', json.dumps(adsorbates)) + extra_sections)
    return Campaign(config_path)


def init_replay_campaign(
    directory: str, adsorbates: list[str], initial_count: int, max_calculations: int
) -> int:
    """Write a replay campaign with synthetic labels, and return its number of candidates."""
    sections = REPLAY_SECTIONS_TEMPLATE.format(initial_count=initial_count, max_calculations=max_calculations)
    pool = make_source(init_mo2c_campaign(directory, adsorbates, sections).config.candidates).preview()
    energies = generate_energies(pool, offset=-3).round(4)
    labels = pd.DataFrame({"name": pool.table["name"], "adsorption_energy": energies})
    labels.to_csv(f"{directory}/labels.csv", index=False)
    return len(pool)


def write_populated_store(directory: str, pick_count: int, forecast_path: str) -> int:
    """Write a store with synthetic results, gases and clean slabs included, and return their number."""
    inputs = CampaignInputs(init_mo2c_campaign(directory, ADSORBATES).config)
    rng = np.random.default_rng(0)
    with open_for_writing(inputs.config.directory) as (store, _), store.transaction():
        scheduler = synchronize_store(store, inputs)
        plan = Plan.from_rows(rng.choice(len(scheduler.pool), pick_count, replace=False))
        scheduler.add_picks(scheduler.get_affordable_picks(plan, np.inf))
        ready_jobs = scheduler.iter_ready_jobs(lambda kind: True, wait_for_slabs=False)
        jobs = [scheduler.mark_job_running(job) for job in ready_jobs]
        results = {job.key: Result("done", rng.normal(), job.atoms) for job in jobs}
        failures = {key: Result("failed", reason="no convergence") for key in list(results)[100::100]}
        scheduler.record_results(results | failures)
    shutil.copy(forecast_path, inputs.config.directory)
    return len(jobs)


def time_resume(config_path: Path, max_calculations: int) -> float:
    """Raise the budget to `max_calculations`, and return the seconds until `resume` logs its first picks."""
    text = re.sub(r"calculations = \d+", f"calculations = {max_calculations}", config_path.read_text())
    config_path.write_text(text)
    command = [sys.executable, "-m", "catsieve.cli", "resume", str(config_path)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "model-guided" in line)
        seconds = time.perf_counter() - start_time
        process.terminate()
    return seconds


def time_command(command_line: str) -> float:
    """Return the median wall time in seconds of three runs."""
    return statistics.median(measure_command(command_line).seconds for _ in range(3))


def measure_million_with_potential(data_directory: Path):
    candidate_count = init_replay_campaign("guided", ADSORBATES, initial_count=40, max_calculations=60)
    weights = data_directory / "potentials" / DEFAULT_MODEL_NAME
    with Path("guided/config.toml").open("a") as file:
        file.write(f"[potential]\nmodel = {json.dumps(str(weights))}\n")
    command = [sys.executable, "-m", "catsieve.cli", "start", "guided/config.toml"]
    environment = os.environ | {"CATSIEVE_CACHE": str(Path("guided/cache").absolute())}
    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "model-guided" in line)
        cpu_seconds = sum(process.cpu_times()[:2])
        process.terminate()
    relaxed_count = Campaign("guided/config.toml").status()["potential"]["prerelaxed"]
    yield EngineRow(
        f"{candidate_count:,} candidates: `start` to the first picks, with TensorNet and an empty cache",
        "minutes",
        f"{format_duration(cpu_seconds)} of CPU time, with {relaxed_count} pre-relaxations",
    )


def measure_million(data_directory: Path):
    small_count = init_replay_campaign("small", ["O"], initial_count=40, max_calculations=60)
    large_count = init_replay_campaign("large", ADSORBATES, initial_count=40, max_calculations=60)
    small = measure_command("start small/config.toml")
    large = measure_command("start large/config.toml")
    operation = "candidates: `start` to its end, with the first model-guided batch"
    yield EngineRow(f"{small_count:,} {operation}", "", str(small))
    ratio = f"{large.seconds / small.seconds:.1f}× the time"
    yield EngineRow(f"{large_count:,} {operation}", "10 minutes, 4 GB, 12× the time", f"{large}, {ratio}")

    yield EngineRow("`--help`", "1 s", format_duration(time_command("--help")))
    result_counts = {
        "large": 60,
        "populated": write_populated_store("populated", 3000, "large/run/forecast.npz"),
    }
    for directory, result_count in result_counts.items():
        size = f"at that size, with {result_count:,} results"
        yield EngineRow(
            f"`status` {size}", "1 s", format_duration(time_command(f"status {directory}/config.toml"))
        )
        durations = [
            time_command(f"query {directory}/config.toml --top 20 {options}") for options in QUERY_OPTIONS
        ]
        duration_range = f"{min(durations):.2f} to {format_duration(max(durations))}"
        measured = (
            f"{format_duration(durations[0])}; {duration_range} over {len(durations)} sorts and filters"
        )
        yield EngineRow(f"`query --top 20` {size}", "1 s", measured)

    resume_seconds = time_resume(Path("large/config.toml"), max_calculations=80)
    yield EngineRow("`resume` at that size, to its first submission", "30 s", format_duration(resume_seconds))


def measure_late_resume(data_directory: Path):
    """Time `resume` with 1,000 labels, since a plan's time grows with their number."""
    candidate_count = init_replay_campaign("late", ADSORBATES, initial_count=1000, max_calculations=1000)
    measurement = measure_command("start late/config.toml")
    yield EngineRow(
        f"{candidate_count:,} candidates: `start` with an initial design of 1,000", "", str(measurement)
    )
    resume_seconds = time_resume(Path("late/config.toml"), max_calculations=1020)
    yield EngineRow("`resume` with those 1,000 labels", "30 s", format_duration(resume_seconds))


def measure_enumeration(data_directory: Path):
    """Compare with pymatgen, which gets catsieve's slabs and exposed atoms. Neither builds the structures."""
    from pymatgen.core import Structure
    from pymatgen.core.adsorption import AdsorbateSiteFinder
    from pymatgen.core.surface import SlabGenerator

    config = init_mo2c_campaign("space", ["O"]).config.candidates
    pool = make_source(config).preview()
    seconds = time_call(lambda: make_source(config).preview(), repeat_count=3)
    doped_slabs = []
    site_counts = []

    def count_sites(slab: Structure) -> int:
        return len(AdsorbateSiteFinder(slab).find_adsorption_sites()["all"])

    def enumerate_with_pymatgen() -> None:
        """Search for sites once per substitution, for all dopants."""
        crystal = Structure.from_file(config.bulk)
        for miller in config.miller:
            generator = SlabGenerator(crystal, miller, config.thickness, config.vacuum, primitive=False)
            generator.get_slabs(ftol=0.001)
        for atoms in pool.slabs:
            is_exposed = atoms.get_tags() == 1
            layer_labels = np.where(is_exposed, "surface", "subsurface").tolist()
            slab = Structure(atoms.cell, atoms.numbers, atoms.positions, coords_are_cartesian=True)
            slab.add_site_property("surface_properties", layer_labels)
            depth = (np.ptp(atoms.positions[is_exposed, 2]) + 0.1) / slab.lattice.c
            site_counts.append(count_sites(slab))
            finder = AdsorbateSiteFinder(slab)
            for substituted in finder.generate_substitution_structures("Og", [config.host], range_tol=depth):
                substituted.add_site_property("surface_properties", layer_labels)
                site_counts.append(count_sites(substituted) * len(config.dopants))
                for dopant in config.dopants:
                    doped_slabs.append(substituted.replace_species({"Og": dopant}, in_place=False))

    with warnings.catch_warnings(action="ignore"):
        shared_search_seconds = time_call(enumerate_with_pymatgen)
        sample_indices = np.random.default_rng(0).choice(
            len(doped_slabs), PYMATGEN_SAMPLE_SIZE, replace=False
        )
        sample_seconds = time_call(lambda: [count_sites(doped_slabs[index]) for index in sample_indices])
    pymatgen_seconds = shared_search_seconds + sample_seconds * len(doped_slabs) / PYMATGEN_SAMPLE_SIZE
    yield EngineRow(
        f"Enumerate the Mo2C space, {len(pool):,} candidates",
        "10× pymatgen",
        f"{format_duration(seconds)}: {pymatgen_seconds / seconds:.0f}× pymatgen "
        f"({format_duration(pymatgen_seconds)} for its {sum(site_counts):,} sites), "
        f"or {shared_search_seconds / seconds:.0f}× ({format_duration(shared_search_seconds)}) "
        "if its dopants share one site search",
    )


def measure_compressed_read(data_directory: Path):
    """Read the published frames, repeated under new names, from a plain and a compressed file."""
    published_text = gzip.decompress(
        (data_directory / "mo2c-oxygen" / "pool.extxyz.gz").read_bytes()
    ).decode()
    frames = re.findall(r"(?ms)^\d+\n.*?(?=^\d+\n|\Z)", published_text)
    text = "".join(
        frames[index % len(frames)].replace(" name=", f" name=n{index}") for index in range(FRAME_COUNT)
    )
    plain_path = Path("pool.extxyz")
    compressed_path = Path("pool.extxyz.gz")
    plain_path.write_text(text)
    compressed_path.write_bytes(gzip.compress(text.encode(), 6))
    plain_seconds = time_call(lambda: read_pool(plain_path), repeat_count=3)
    compressed_seconds = time_call(lambda: read_pool(compressed_path), repeat_count=3)
    yield EngineRow(
        f"Read a {FRAME_COUNT:,}-frame .extxyz.gz into a pool",
        "1.5× the plain file",
        f"{format_duration(compressed_seconds)}: {compressed_seconds / plain_seconds:.2f}× "
        f"({format_duration(plain_seconds)})",
    )


def measure_rejections(data_directory: Path):
    """Time how long `start` takes to reject a space that exceeds the size limits."""
    simulator_section = '[simulator]\ncode = "ase"\ncalculator = "ase.calculators.emt.EMT"'
    facets_path = init_mo2c_campaign("facets", ADSORBATES, simulator_section).path
    facets_path.write_text(re.sub(r"miller = .*", "max_index = 9", facets_path.read_text()))
    network_path = Campaign.init("small-molecules", "network").path
    glucose_keys = 'molecules = ["OCC1OC(O)C(O)C(O)C1O"]\ndepth = 20'
    text = re.sub(r"(?m)^depth = .*", "", network_path.read_text())
    network_path.write_text(re.sub(r"(?m)^molecules = .*", glucose_keys, text))
    config_paths = {"Mo2C up to Miller index 9": facets_path, "glucose's whole network": network_path}
    for description, config_path in config_paths.items():
        measurement = measure_command(f"start {config_path}", expected_exit_code=2)
        yield EngineRow(f"Reject {description}", "seconds", format_duration(measurement.seconds))


PARTS = {
    "enumeration": measure_enumeration,
    "compressed": measure_compressed_read,
    "million": measure_million,
    "million_potential": measure_million_with_potential,
    "late_resume": measure_late_resume,
    "refusals": measure_rejections,
}
