"""Compare the force calls of the conformer search with those of ASE's constrained MinimaHopping.

python benchmarks/hopping.py CACHE
python benchmarks/hopping.py CACHE --calculator gfn1-xtb --cases 0 --seeds 0

Each run's trace is cached in CACHE: delete the `*-search-*` files to measure a changed search. A run's energy
after n calls is the lowest that it has calculated, without springs, for the intact molecule on the surface.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.build import fcc111, fcc211
from ase.data import chemical_symbols, covalent_radii
from ase_hopping import ForceCallLimitReached, RecordingCalculator, run_minima_hopping
from rdkit import Chem
from rdkit.Chem import rdDetermineBonds

from catsieve.candidates.hopping.fixed_slab import FixedSlab
from catsieve.candidates.hopping.search import search_minima
from catsieve.candidates.search_config import SearchConfig, SearchTask
from catsieve.core.job_kinds import SEARCH
from catsieve.core.jobs import Allocation, Job
from catsieve.structures.smiles import canonicalize_smiles


class Case(NamedTuple):
    smiles: str
    slab_builder: Callable[..., Atoms]
    slab_size: tuple[int, int, int]

    def build_slab(self) -> Atoms:
        return self.slab_builder("Rh", self.slab_size, a=3.83, vacuum=9)


class Comparison(NamedTuple):
    table_row: str
    is_three_times_faster: bool
    ends_no_higher: bool


CASES = [
    Case("CC[O]", fcc111, (3, 3, 2)),
    Case("O[CH]CO", fcc111, (3, 3, 2)),
    Case("CCC([O])=O", fcc111, (3, 3, 2)),
    Case("[O]CC(O)CO", fcc111, (3, 3, 2)),
    Case("O=[C]C(O)C(O)CO", fcc111, (4, 4, 2)),
    Case("[CH2]C(O)C[O]", fcc211, (6, 3, 2)),
]
CONVERGENCE_TOLERANCE_EV = 0.05
TIE_TOLERANCE_EV = 0.01  # about the energy uncertainty at the force tolerance


def load_or_record_trace(method, case_index, seed, config, cache_directory):
    """Return the force calls of one run of `method`, which is "search" or "ase"."""
    case = CASES[case_index]
    trace_path = cache_directory / f"{config.calculator}-{method}-{case_index}-{seed}.npz"
    if not trace_path.exists():
        with tempfile.TemporaryDirectory() as directory:
            slab = case.build_slab()
            calculator = config.make_calculator_factory().build_calculator(Path(directory))
            recorder = RecordingCalculator(calculator, slab, config.force_calls)
            with contextlib.suppress(ForceCallLimitReached):
                if method == "ase":
                    run_minima_hopping(slab, case.smiles, seed, recorder)
                else:
                    task = SearchTask(
                        canonicalize_smiles(case.smiles), seed, [], config.model_dump(mode="json")
                    )
                    job = Job(SEARCH.name, "benchmark", slab, task.to_record())
                    search_minima(job, recorder, Path(directory), Allocation())
        recorder.save_trace(trace_path)
    return np.load(trace_path)


def identify_isomer(numbers, positions):
    """Return the isomeric SMILES of a geometry and of its mirror image, as a set."""
    smiles_set = set()
    for sign in (1, -1):
        lines = [
            f"{chemical_symbols[number]} {x:f} {y:f} {z:f}"
            for number, (x, y, z) in zip(numbers, sign * positions, strict=True)
        ]
        molecule = Chem.MolFromXYZBlock("\n".join([str(len(lines)), "", *lines]))
        rdDetermineBonds.DetermineConnectivity(molecule, useVdw=True, covFactor=1.25)
        molecule.UpdatePropertyCache(strict=False)
        Chem.AssignStereochemistryFrom3D(molecule)
        smiles_set.add(Chem.MolToSmiles(molecule))
    return smiles_set


def compute_running_minimum(trace, case, max_call_count, expected_isomer):
    """Return the lowest energy in eV of the adsorbed `expected_isomer` after each call of `trace`."""
    slab = FixedSlab(case.build_slab())
    numbers = trace["numbers"]
    lowest_energy = np.inf
    curve = []
    for energy, positions in zip(trace["energies"][:max_call_count], trace["positions"], strict=False):
        if (
            energy < lowest_energy
            and slab.is_adsorbed(positions, covalent_radii[numbers])
            and identify_isomer(numbers, positions) == expected_isomer
        ):
            lowest_energy = energy
        curve.append(lowest_energy)
    return np.array(curve)


def count_calls_to_reach(curve, energy):
    """Return the number of calls after which `curve` is below `energy`, or None if it never is."""
    return int(np.argmax(curve < energy)) + 1 if curve[-1] < energy else None


def compare_methods(case_index, seed, config, cache_directory):
    case = CASES[case_index]
    search_trace = load_or_record_trace("search", case_index, seed, config, cache_directory)
    ase_trace = load_or_record_trace("ase", case_index, seed, config, cache_directory)
    # The search tries every diastereomer, but only the one that ASE is constrained to counts.
    expected_isomer = identify_isomer(ase_trace["numbers"], ase_trace["positions"][0])
    search_curve = compute_running_minimum(search_trace, case, config.force_calls, expected_isomer)
    ase_curve = compute_running_minimum(ase_trace, case, config.force_calls, expected_isomer)
    target_energy = min(search_curve[-1], ase_curve[-1]) + CONVERGENCE_TOLERANCE_EV
    search_calls = count_calls_to_reach(search_curve, target_energy)
    ase_calls = count_calls_to_reach(ase_curve, target_energy)
    # If ASE never reaches the target, it needs at least one more call than it made.
    is_faster = search_calls is not None and 3 * search_calls <= (ase_calls or len(ase_curve) + 1)
    differences = [search_curve[:count][-1] - ase_curve[:count][-1] for count in (100, 333, len(ase_curve))]
    facet = case.slab_builder.__name__.removeprefix("fcc")
    row = f"{case.smiles:18}{facet:>6}{seed:5}{len(search_curve):7}{len(ase_curve):5}"
    row += f"{search_calls or 'never':>8}{ase_calls or 'never':>7}"
    row += "".join(f"{difference:+8.3f}" for difference in differences)
    return Comparison(row, is_faster, differences[-1] < TIE_TOLERANCE_EV)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--calculator", default="chgnet")
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    config = SearchConfig(calculator=options.calculator, force_calls=options.calls)
    print(f"{'':29}{'calls made':>12}{'calls needed':>15}{'search − ASE in eV, at':>24}")
    print(f"{'adsorbate':18} facet seed search  ASE  search    ASE     100     333     end")
    comparisons = []
    for case_index in options.cases:
        for seed in options.seeds:
            comparisons.append(compare_methods(case_index, seed, config, options.cache))
            print(comparisons[-1].table_row, flush=True)
    faster_count = sum(comparison.is_three_times_faster for comparison in comparisons)
    no_higher_count = sum(comparison.ends_no_higher for comparison in comparisons)
    print(
        f"of {len(comparisons)} runs, {faster_count} need at most a third of ASE's calls, "
        f"and {no_higher_count} end no higher"
    )


if __name__ == "__main__":
    main()
