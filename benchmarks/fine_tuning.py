"""Fine-tune the default potential on ten trajectories, and measure its force error on the others.

python benchmarks/fine_tuning.py DATA [platinum ruthenium] [--seed 0]
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from ase.constraints import FixAtoms

from catsieve.core.jobs import ADSORBATE_TAG, Step
from catsieve.potentials.fine_tuning import LabeledRun, train_network
from catsieve.potentials.model_files import DEFAULT_MODEL_NAME
from catsieve.potentials.tensornet_potential import TensorNetPotential, load_network
from catsieve.structures.structure_files import read_frames

TRAINING_RUN_COUNT = 10
MAX_ADSORBATE_NUMBER = 8


def read_runs(path: Path) -> list[LabeledRun]:
    """Return the trajectories in `path` that have both a slab and an adsorbate."""
    frames_by_run = defaultdict(list)
    for frame in read_frames(path):
        frames_by_run[frame.info["trajectory"]].append(frame)
    runs = []
    for frames in frames_by_run.values():
        atoms = frames[0].copy()
        is_adsorbate = atoms.numbers <= MAX_ADSORBATE_NUMBER
        atoms.set_tags(ADSORBATE_TAG * is_adsorbate)
        atoms.set_constraint(FixAtoms(mask=atoms.arrays["fixed"]))
        steps = [Step(frame.positions, frame.get_potential_energy(), frame.get_forces()) for frame in frames]
        if is_adsorbate.any() and not is_adsorbate.all():
            runs.append(LabeledRun(atoms, steps))
    return runs


def measure_adsorbate_errors(potential: TensorNetPotential, runs: list[LabeledRun]) -> str:
    """Describe the force errors on the adsorbate atoms, over evenly spaced steps of `runs`."""
    errors = []
    for run in runs:
        steps = run.select_steps()
        predicted = potential.evaluate([run.build_atoms(step) for step in steps]).forces
        differences = np.subtract(predicted, [step.forces for step in steps])
        errors.extend(differences[:, run.atoms.get_tags() == ADSORBATE_TAG].reshape(-1, 3))
    return (
        f"length {np.linalg.norm(errors, axis=1).mean():.3f}, component MAE {np.abs(errors).mean():.3f} eV/Å"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the data sets")
    parser.add_argument("metals", nargs="*", default=["platinum", "ruthenium"])
    parser.add_argument("--seed", type=int, default=0, help="selects the training trajectories")
    parser.add_argument("--samples", type=int, default=2000, help="the number of training samples")
    options = parser.parse_args()
    weights_directory = options.data / "potentials" / DEFAULT_MODEL_NAME
    for metal in options.metals:
        runs = read_runs(options.data / "trajectories" / f"{metal}.extxyz.gz")
        runs = [runs[index] for index in np.random.default_rng(options.seed).permutation(len(runs))]
        test_runs = runs[TRAINING_RUN_COUNT:]
        untuned = TensorNetPotential(load_network(weights_directory))
        print(f"{metal}, untuned: {measure_adsorbate_errors(untuned, test_runs)}", flush=True)
        network = load_network(weights_directory)
        start_seconds = time.process_time()
        train_network(network, runs[:TRAINING_RUN_COUNT], options.samples, options.seed)
        seconds = time.process_time() - start_seconds
        errors = measure_adsorbate_errors(TensorNetPotential(network), test_runs)
        print(f"{metal}, tuned in {seconds:.0f} s of CPU: {errors}", flush=True)


if __name__ == "__main__":
    main()
