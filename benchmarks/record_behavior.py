"""Write what seeded campaigns pick, report and generate, to compare two versions with `diff -r`.

python benchmarks/record_behavior.py OUTPUT_DIRECTORY [--data DATA] [--pseudopotentials UPF_DIRECTORY]

It uses only the public API. Fits depend on the processor and the thread count, so compare on one machine.
"""

import argparse
import json
import runpy
import shutil
import tempfile
import zlib
from pathlib import Path

import pandas as pd
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.optimize import BFGS

import catsieve
from catsieve import Campaign, Model

VASP_STAND_IN = Path(__file__).parents[1] / "tests" / "simulators" / "stand_in_vasp.py"
# Free text and paths, which may change while the behavior does not.
IGNORED_COLUMNS = ["reason", "notes", "path", "folder", "core_hours"]
SURFACES = """
[candidates]
bulk = "Cu.cif"
miller = [[1, 1, 1], [1, 0, 0]]
dopants = ["Ni", "Ag", "Pt", "Pd"]
adsorbates = ["O", "H"]
layers = 2
repeat = [2, 2]
relax_bulk = false
"""
REPLAY = """
[simulator]
code = "replay"
labels = "labels.csv"
[budget]
calculations = 28
[acquisition]
initial = 12
batch = 8
"""
REPLAY_VARIANTS = {
    "lowest-candidates": '[objective]\nrank = "candidate"\ntop = 5',
    "highest-groups": '[objective]\ngoal = "highest"\ntop = 3',
    "target": '[objective]\ngoal = "target"\nrange = [-1.0, -0.7]',
    "minima": '[objective]\ngoal = "minima"',
    "explore": '[objective]\ngoal = "explore"',
    "shift": '[objective]\nquantity = "shift"\ntop = 3',
    "descriptor": "[objective]\ndescriptor = { O = 1, H = -1 }\ntop = 3",
    "window": 'window = 0.45\n[surrogate]\nmodel = "ensemble"',
    "botorch-function": 'function = "log-ei"\n[surrogate]\nmodel = "lcg-mpnn"\nepochs = 5',
}
EMT_SIMULATOR = '[simulator]\ncode = "ase"\ncalculator = "ase.calculators.emt.EMT"\n'
SEARCH = """
[candidates]
source = "minima-hopping"
bulk = "Cu.cif"
miller = [[1, 1, 1]]
molecules = ["C[O]"]
layers = 2
search = { calculator = "ase.calculators.emt.EMT", force_calls = 40 }
[cluster]
workers = 1
"""


def create_campaign(directory: Path, name: str, config_text: str) -> Campaign:
    config_path = directory / f"{name}.toml"
    config_path.write_text(config_text)
    return Campaign(config_path)


def write_rows(rows: pd.DataFrame, path: Path) -> None:
    rows.drop(columns=IGNORED_COLUMNS, errors="ignore").to_csv(path, index=False, float_format="%.5f")


def record_results(campaign: Campaign, output_directory: Path) -> None:
    output_directory.mkdir()
    write_rows(campaign.query(by="candidate", sort="order"), output_directory / "candidates.csv")
    write_rows(campaign.query(by="group"), output_directory / "groups.csv")
    campaign.export(output_directory / "best.extxyz", top=3)
    status = campaign.status()
    summary = {key: status[key] for key in ("calculations", "states", "stop_reason", "references")}
    (output_directory / "status.json").write_text(json.dumps(summary, indent=1))
    job_names = sorted(path.name for path in campaign.directory.glob("jobs/*/*"))
    (output_directory / "jobs.txt").write_text("\n".join(job_names))


def record_replays(directory: Path, output_directory: Path) -> None:
    preview = create_campaign(directory, "preview", SURFACES + EMT_SIMULATOR)
    rows = pd.read_csv(preview.export(directory / "preview.csv", by="candidate"), keep_default_na=False)

    def get_offsets(column: str) -> pd.Series:
        return rows[column].map(lambda value: zlib.crc32(str(value).encode()) / 2**32)

    energies = -1.5 + get_offsets("dopant") + 0.6 * get_offsets("site") + 0.2 * get_offsets("name")
    rows.assign(adsorption_energy=energies)[["name", "adsorption_energy"]].to_csv(directory / "labels.csv")
    for name, variant in REPLAY_VARIANTS.items():
        campaign = create_campaign(directory, name, SURFACES + REPLAY + variant)
        campaign.start()
        record_results(campaign, output_directory / name)


def record_ask_and_tell(directory: Path, output_directory: Path) -> None:
    campaign = create_campaign(directory, "ask", SURFACES + EMT_SIMULATOR + "[acquisition]\ninitial = 8")
    for _ in range(2):
        for job in campaign.ask(8):
            atoms = job.atoms.copy()
            atoms.calc = EMT()
            BFGS(atoms, logfile=None).run(fmax=0.05)
            campaign.tell(job, atoms, atoms.get_potential_energy())
    record_results(campaign, output_directory / "ask-and-tell")


def record_driver(directory: Path, output_directory: Path) -> None:
    """With one worker and no model, since the timing of a background fit changes the picks."""
    unguided = "[acquisition]\ninitial = 100\n"
    limits = "[cluster]\nworkers = 1\n[budget]\ncalculations = 14\n"
    for name, config_text in {"driver": SURFACES + limits, "search": SEARCH}.items():
        campaign = create_campaign(directory, name, config_text + EMT_SIMULATOR + unguided)
        campaign.start()
        record_results(campaign, output_directory / name)


def record_inputs(directory: Path, output_directory: Path, upf_directory: Path | None) -> None:
    potcars = runpy.run_path(str(VASP_STAND_IN))["write_potcars"](directory / "potpaw_PBE")
    libraries = {"gpaw": None, "vasp": potcars} | ({"espresso": upf_directory} if upf_directory else {})
    surfaces = SURFACES.replace(', "Ag", "Pt", "Pd"', "")
    for code, library in libraries.items():
        simulator = f'[simulator]\ncode = "{code}"\nelements = {{ Ni = {{ u = 4.0 }} }}\n'
        simulator += f'pseudopotentials = "{library}"\n' if library else ""
        create_campaign(directory, code, surfaces + simulator).suggest(3, directory / f"{code}-jobs")
        ignored = shutil.ignore_patterns("*.py", "*.upf", "*.UPF")
        shutil.copytree(directory / f"{code}-jobs", output_directory / code, ignore=ignored)


def record_published_data(data_directory: Path, output_directory: Path) -> None:
    write_rows(catsieve.inspect(data_directory / "user-files"), output_directory / "inspect.csv")
    labels = data_directory / "rh111-biomass" / "labels.csv"
    for name in ("gp-smiles", "mol2vec-pls"):
        write_rows(Model.train(labels, labels, model=name).predict(labels), output_directory / f"{name}.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="a new directory")
    parser.add_argument("--data", type=Path, help="the benchmark data directory")
    parser.add_argument("--pseudopotentials", type=Path, help="UPF files, for the inputs of pw.x")
    arguments = parser.parse_args()
    output_directory = arguments.output_directory
    output_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        bulk("Cu", cubic=True).write(directory / "Cu.cif")
        record_inputs(directory, output_directory, arguments.pseudopotentials)
        record_ask_and_tell(directory, output_directory)
        record_driver(directory, output_directory)
        record_replays(directory, output_directory)
        if arguments.data:
            record_published_data(arguments.data, output_directory)
        for path in output_directory.rglob("*"):
            if path.is_file():
                path.write_bytes(path.read_bytes().replace(name.encode(), b"DIRECTORY"))


if __name__ == "__main__":
    main()
