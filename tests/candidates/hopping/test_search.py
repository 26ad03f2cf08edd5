import time

import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc111, fcc211
from ase.calculators.calculator import CalculationFailed, Calculator
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.optimize import BFGS

from catsieve.candidates.hopping import search
from catsieve.candidates.hopping.duplicates import DuplicateIndex
from catsieve.candidates.hopping.force_calls import ForceCall
from catsieve.candidates.hopping.search import SearchCheckpoint, run_search_job, search_minima
from catsieve.candidates.hopping.search_state import Proposal, SearchState
from catsieve.candidates.search_config import SearchConfig, SearchTask
from catsieve.core.jobs import Allocation, Job, OutOfTime
from catsieve.structures.smiles import canonicalize_smiles

SLAB = fcc111("Cu", (2, 2, 2), vacuum=8)
# For each element pair: depth in eV, length in Å and decay rate in 1/Å. A negative depth is pure repulsion.
MORSE_PARAMETERS = {
    "CCu": (0.5, 2.1, 1.8),
    "CuO": (0.1, 2.4, 1.6),
    "CuH": (0.03, 2.4, 1.5),
    "CO": (8, 1.22, 2.2),
    "CH": (4, 1.1, 1.9),
    "HO": (0.8, 2.0, 1.5),
}
CLEAN_SLAB_ENERGY_EV = 7


class MorseCalculator(Calculator):
    """Morse potentials for formyl on SLAB. Before each call, `on_call` receives the call count."""

    implemented_properties = ("energy", "forces")

    def __init__(self, on_call=lambda call_count: None, **parameter_overrides):
        super().__init__()
        self.pair_parameters = MORSE_PARAMETERS | parameter_overrides
        self.on_call = on_call
        self.call_count = 0

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, properties, system_changes)
        self.call_count += 1
        self.on_call(self.call_count)
        shifts = (np.array(list(np.ndindex(7, 7))) - 3) @ atoms.cell[:2]
        energy = 0.0
        forces = np.zeros((len(atoms), 3))
        symbols = list(atoms.symbols)
        for i in range(len(SLAB), len(atoms)):
            for j in range(i):
                depth, length, rate = self.pair_parameters["".join(sorted((symbols[i], symbols[j])))]
                vectors = atoms.positions[j] - atoms.positions[i] + (shifts if j < len(SLAB) else [[0, 0, 0]])
                distances = np.linalg.norm(vectors, axis=1)
                decay = np.exp(-rate * (distances - length))
                energy += abs(depth) * (decay**2 - 2 * decay * (depth > 0)).sum()
                force = -2 * rate * abs(depth) * (decay**2 - decay * (depth > 0)) / distances @ vectors
                forces[i] += force
                forces[j] -= force
        self.results = {"energy": energy + CLEAN_SLAB_ENERGY_EV, "forces": forces}


def make_failing_calculator(failing_calls):
    def fail_selected_calls(call_count):
        if call_count in failing_calls:
            raise CalculationFailed("SCF not converged")

    return MorseCalculator(fail_selected_calls)


def make_job(smiles, slab=SLAB, isomers=(), retry=0, **config_keys):
    config_record = SearchConfig(**config_keys).model_dump(mode="json")
    task = SearchTask(canonicalize_smiles(smiles), 0, list(map(canonicalize_smiles, isomers)), config_record)
    return Job("search", "test", slab, task.to_record(), retry)


def build_minimum_atoms(minimum, calculator):
    atoms = SLAB + Atoms(minimum["numbers"], minimum["positions"])
    atoms.calc = calculator
    return atoms


FORMYL_JOB = make_job("[CH]=O", force_calls=30)


@pytest.fixture(scope="module")
def formyl_result(tmp_path_factory):
    return search_minima(FORMYL_JOB, MorseCalculator(), tmp_path_factory.mktemp("formyl"), Allocation())


@pytest.fixture(scope="module")
def oxygen_run(tmp_path_factory):
    """The result of a search for O with EMT, and the process's current directory during it."""
    current_directory = tmp_path_factory.mktemp("oxygen")
    job = make_job("[O]", calculator="ase.calculators.emt.EMT")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(current_directory)
        return run_search_job(job, current_directory / "work", Allocation()), current_directory


def test_search_ends_unsaturated_at_force_call_limit(formyl_result):
    assert (formyl_result.state, formyl_result.force_calls) == ("done", 30)
    assert not formyl_result.facts["saturated"]


def test_minima_are_distinct_and_sorted_by_energy(formyl_result):
    minima = formyl_result.facts["minima"]
    assert len(minima) > 1
    assert minima == sorted(minima, key=lambda minimum: minimum["energy"])
    index = DuplicateIndex(SLAB)
    assert all(index.add_if_new(minimum["numbers"], minimum["positions"]) for minimum in minima)


def test_minima_are_converged_adsorbed_and_have_calculated_energies(formyl_result):
    for minimum in formyl_result.facts["minima"]:
        atoms = build_minimum_atoms(minimum, MorseCalculator())
        assert atoms.get_potential_energy() - CLEAN_SLAB_ENERGY_EV == pytest.approx(
            minimum["energy"], abs=1e-4
        )
        assert np.linalg.norm(atoms.get_forces()[len(SLAB) :], axis=1).max() < 0.05
        assert minimum["species"] == "[CH][O]"
        assert "[Cu]" in minimum["smiles"]


def test_result_facts_have_stored_keys(formyl_result):
    assert list(formyl_result.facts) == ["minima", "hops", "lost_hops", "saturated", "network"]
    assert list(formyl_result.facts["minima"][0]) == [
        "species",
        "smiles",
        "place",
        "numbers",
        "positions",
        "energy",
    ]


def test_checkpoint_has_stored_keys():
    state = SearchState(
        hop_count=1,
        failure_reasons=["no SCF"],
        stagnant_count=2,
        consecutive_failure_count=3,
        visited_target_count=4,
        bond_breaking_count=5,
        last_proposal_call_count=6,
        minima=[{"energy": -1.0}],
        visited_positions=[[[0, 0, 1]]],
        suspended=[Proposal(-0.5, [[0, 0, 2]])],
        proposed_positions=[[[0, 0, 3]]],
    )
    call = ForceCall(positions=[[0, 0, 4]], energy=-2.0, forces=[[0, 0, 5]], error=None)
    checkpoint = SearchCheckpoint(retry=7, state_record=state.to_record(), settled_call_count=8, calls=[call])
    record = {
        "retry": 7,
        "progress": {
            "hops": 1,
            "lost": ["no SCF"],
            "dry": 2,
            "unlucky": 3,
            "tours": 4,
            "releases": 5,
            "scouted": 6,
            "minima": [{"energy": -1.0}],
            "visited": [[[0, 0, 1]]],
            "parked": [[-0.5, [[0, 0, 2]]]],
            "prospects": [[[0, 0, 3]]],
        },
        "behind": 8,
        "calls": [[[[0, 0, 4]], -2.0, [[0, 0, 5]], None]],
    }
    assert checkpoint.to_record() == record
    assert SearchCheckpoint.from_record(record) == checkpoint
    assert SearchState.from_record(record["progress"]) == state


def test_single_atom_search_saturates_early(oxygen_run):
    result, _ = oxygen_run
    assert result.facts["saturated"]
    assert result.force_calls < 60


def test_search_job_records_version_and_writes_only_to_work_directory(oxygen_run):
    result, current_directory = oxygen_run
    assert result.facts["version"]
    assert [path.name for path in current_directory.iterdir()] in ([], ["work"])


@pytest.mark.parametrize("site", ["fcc", "hcp"])
def test_single_atom_search_finds_hollow_site(oxygen_run, site):
    minima = oxygen_run[0].facts["minima"]
    index = DuplicateIndex(SLAB)
    for minimum in minima:
        index.append(minimum["numbers"], minimum["positions"])
    expected = SLAB.copy()
    add_adsorbate(expected, "O", 1.2, site)
    expected.calc = EMT()
    expected.constraints = [FixAtoms(range(len(SLAB)))]
    BFGS(expected, logfile=None).run(0.01)
    found = build_minimum_atoms(minima[index.find_duplicate([8], expected.positions[-1:])], EMT())
    assert found.get_potential_energy() < expected.get_potential_energy() + 0.005


def test_minima_limit_keeps_terrace_and_step(tmp_path):
    job = make_job("[O]", fcc211("Cu", (3, 3, 2), vacuum=8), minima=2, force_calls=60)
    result = search_minima(job, EMT(), tmp_path, Allocation())
    assert sorted(minimum["place"] for minimum in result.facts["minima"]) == ["step", "terrace"]


def test_search_resumed_after_deadlines_matches_uninterrupted_search(formyl_result, tmp_path, monkeypatch):
    calculator = MorseCalculator()
    monkeypatch.setattr(time, "time", lambda: float(calculator.call_count))  # each call takes one second
    result = None
    interruption_count = 0
    while result is None:
        try:
            result = search_minima(FORMYL_JOB, calculator, tmp_path, Allocation(deadline=time.time() + 11))
        except OutOfTime:
            interruption_count += 1
    assert interruption_count >= 2
    assert calculator.call_count == 30
    assert result.facts == formyl_result.facts


def test_killed_search_repeats_no_checkpointed_call(formyl_result, tmp_path, monkeypatch):
    def interrupt_call_17(call_count):
        if call_count == 17:
            raise KeyboardInterrupt

    monkeypatch.setattr(search, "CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        search_minima(FORMYL_JOB, MorseCalculator(interrupt_call_17), tmp_path, Allocation())
    calculator = MorseCalculator()
    result = search_minima(FORMYL_JOB, calculator, tmp_path, Allocation())
    assert calculator.call_count == 30 - 16
    assert result.facts == formyl_result.facts


def test_failed_scf_costs_one_hop(formyl_result, tmp_path):
    job = make_job("[CH]=O", force_calls=40)
    result = search_minima(job, make_failing_calculator([1, 3, 9]), tmp_path, Allocation())
    assert result.state == "done"
    assert result.facts["lost_hops"] == 2  # call 1 is on the clean slab
    expected_energy = formyl_result.facts["minima"][0]["energy"]
    assert result.facts["minima"][0]["energy"] == pytest.approx(expected_energy, abs=0.05)


@pytest.mark.parametrize("first_failing_call", [1, 2])
def test_broken_calculator_fails_early_and_retry_ignores_checkpoint(
    first_failing_call, tmp_path, monkeypatch
):
    monkeypatch.setattr(search, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(search, "MAX_CONSECUTIVE_FAILED_HOPS", 3)
    calculator = make_failing_calculator(range(first_failing_call, 99))
    result = search_minima(make_job("[C]"), calculator, tmp_path, Allocation())
    assert result.state == "failed"
    assert "SCF not converged" in result.reason
    assert result.force_calls < 6
    retry_job = make_job("[C]", retry=1, force_calls=12)
    assert search_minima(retry_job, MorseCalculator(), tmp_path, Allocation()).state == "done"


@pytest.mark.parametrize("isomers", [[], ["[C]O"]])
def test_rearranged_minimum_is_kept_only_if_it_is_a_network_isomer(isomers, tmp_path):
    calculator = MorseCalculator(CH=(-0.3, 1.9, 1.2), HO=(5, 0.98, 1.0))  # the hydrogen migrates to oxygen
    result = search_minima(
        make_job("[CH]=O", isomers=isomers, force_calls=70), calculator, tmp_path, Allocation()
    )
    minima = result.facts["minima"]
    assert {minimum["species"] for minimum in minima} == {"[CH][O]", *isomers}
    (intact,) = [minimum for minimum in minima if minimum["species"] == "[CH][O]"]
    assert intact["held"]
    assert result.notes
    assert isomers or result.facts["lost_hops"] > 0


def test_default_calculator_binds_hydroxyl_by_oxygen(tmp_path):
    job = make_job("[OH]", fcc111("Al", (2, 2, 2), vacuum=7), force_calls=12)
    result = run_search_job(job, tmp_path, Allocation())
    lowest = result.facts["minima"][0]
    assert lowest["smiles"] == "O[Al]"
    assert "held" not in lowest
    assert result.facts["version"]
