"""Pre-relaxation on EMT: of a pool in this process, and by a driver's background jobs."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, fcc111, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.optimize import BFGS

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.records import Plan
from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.core.jobs import Job, Result
from catsieve.energetics.references import GasReferenceScheme
from catsieve.loop import prerelaxation, prerelaxer
from catsieve.loop.background import InProcessBackgroundExecutor
from catsieve.loop.config import BudgetConfig
from catsieve.loop.driver import Driver
from catsieve.loop.executors.interface import WorkerPool
from catsieve.loop.job_hints import JobHintBuilder
from catsieve.loop.prerelaxation import prerelax_pool, split_into_batches
from catsieve.loop.prerelaxer import Prerelaxer
from catsieve.potentials.config import PotentialConfig
from catsieve.potentials.sources import resolve_potential
from catsieve.storage.prerelaxations import read_potential_usage, read_prerelaxations, write_potential
from catsieve.storage.store import Store

REFERENCES = {"O": "O2"}
# In-plane offsets in Å from the fcc hollow. The second is a lattice translation of the first.
OFFSETS = {"fcc": (0.2, 0.0), "image": (2.55, 0.2), "top": (-1.275, -0.736)}


def build_frame(dopant, site):
    atoms = fcc111("Cu", (2, 2, 2), a=3.606, vacuum=6)
    atoms.symbols[:4] = dopant  # the whole lower layer, which keeps the translations
    add_adsorbate(atoms, "O", 1.8 if site == "top" else 1.2, "fcc")
    atoms.positions[-1, :2] += OFFSETS[site]
    atoms.set_tags([0] * 8 + [2])
    atoms.set_constraint(FixAtoms(range(4)))
    atoms.info = {"name": f"{dopant}-{site}", "group": dopant}
    return atoms


@pytest.fixture(scope="module")
def pool():
    """EMT has no parameters for zinc."""
    return build_pool_from_frames(
        [build_frame(dopant, site) for dopant in ("Cu", "Ni", "Zn") for site in OFFSETS]
    )


@pytest.fixture(scope="module")
def emt():
    return resolve_potential(PotentialConfig(model="ase.calculators.emt.EMT"), Path(), is_dft=True)


@pytest.fixture(scope="module")
def other():
    config = PotentialConfig(model="ase.calculators.emt.EMT", parameters={"asap_cutoff": True})
    return resolve_potential(config, Path(), is_dft=True)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(prerelaxation, "BATCH_ROW_COUNT", 3)


def relax_with_ase(atoms):
    atoms.calc = EMT()
    BFGS(atoms, logfile=None).run(0.02)
    return atoms.get_potential_energy()


def test_energy_is_on_the_given_references(pool, emt):
    (entry,) = prerelax_pool(pool, emt, [0], REFERENCES).prerelaxations.values()
    expected = relax_with_ase(pool.build_atoms(0)) - relax_with_ase(pool.build_clean_slab(0))
    assert entry.energy == pytest.approx(expected - relax_with_ase(molecule("O2")) / 2, abs=0.01)
    assert entry.start_energy > entry.energy


@pytest.mark.parametrize("first_rows", [[], [0]], ids=["one job", "two jobs"])
def test_symmetry_images_merge_within_their_group(pool, emt, first_rows):
    relaxed = prerelax_pool(prerelax_pool(pool, emt, first_rows, REFERENCES), emt, range(6), REFERENCES)
    minima = [relaxed.prerelaxations[row].minimum for row in range(6)]
    assert minima == ["Cu-fcc", "Cu-fcc", "Cu-top", "Ni-fcc", "Ni-fcc", "Ni-top"]
    assert [entry.minimum for entry in relaxed.take([8, 4]).prerelaxations.values()] == ["Ni-fcc"]


def test_unsupported_element_fails_only_its_candidates(pool, emt):
    entries = prerelax_pool(pool, emt, None, REFERENCES).prerelaxations
    assert [np.isnan(entries[row].energy) for row in range(9)] == [False] * 6 + [True] * 3
    np.testing.assert_allclose(entries[8].positions, pool.build_atoms(8).positions, atol=1e-5)


def test_start_that_desorbs_is_marked(emt):
    frame = build_frame("Cu", "top")
    frame = frame[:8] + Atoms("O", [frame.positions[-1] + (0, 0, 4)], tags=[2])
    (entry,) = prerelax_pool(build_pool_from_frames([frame]), emt).prerelaxations.values()
    assert entry.anomaly.startswith("desorbed")


def test_second_call_reads_whole_batches_from_the_cache(pool, emt, monkeypatch):
    first = prerelax_pool(pool, emt, range(6), REFERENCES).prerelaxations
    monkeypatch.setattr(prerelaxation, "relax_structures", None)
    second = prerelax_pool(pool, emt, range(6), REFERENCES).prerelaxations
    np.testing.assert_equal(*([vars(entry) for entry in entries.values()] for entries in (first, second)))


@pytest.mark.parametrize("seed", range(5))
def test_batches_cover_each_row_once_and_divide_only_large_groups(pool, seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(20, size=60)
    shuffled = pool.take(np.zeros(60, int))
    shuffled = replace(shuffled, table=shuffled.table.assign(group=groups))
    batches = split_into_batches(shuffled, np.arange(60))
    assert sorted(row for batch in batches for row in batch) == list(range(60))
    assert max(map(len, batches)) < 2 * prerelaxation.BATCH_ROW_COUNT
    for group in np.flatnonzero(np.bincount(groups) <= prerelaxation.BATCH_ROW_COUNT):
        assert sum(group in groups[batch] for batch in batches) <= 1


class GrowingSource:
    """Offers each group once its search is done."""

    def __init__(self, pool, has_searches):
        self.pool = pool
        self.groups = pool.table["group"].drop_duplicates() if has_searches else {}

    def jobs(self, results):
        return [Job("search", name, self.pool.build_clean_slab(row)) for row, name in self.groups.items()]

    def candidates(self, results):
        return (
            self.pool.take(np.flatnonzero(self.pool.table["group"].isin(results)))
            if len(self.groups)
            else self.pool
        )

    def preview(self):
        return self.pool


class ImmediateExecutor:
    """Every calculation converges where it starts, with an adsorption energy of -1 eV."""

    def __init__(self):
        self.jobs = {}
        self.running = []

    def get_worker_pools(self):
        return [WorkerPool(2)]

    def submit(self, job):
        self.jobs[job.name] = job
        self.running.append(job)

    def collect(self, timeout):
        jobs = self.running[:1]
        del self.running[:1]
        energies = [float(job.atoms.numbers.sum() - (job.role == "adsorbed")) for job in jobs]
        return [
            (job, Result("done", energy, job.atoms, force_calls=1))
            for job, energy in zip(jobs, energies, strict=True)
        ]


class RelaxedRowsPlanner:
    """Picks in row order, and asks for each row's pre-relaxation first."""

    def __init__(self, weight=None):
        self.weight = weight
        self.pools = []

    def plan(self, pool, snapshot, count):
        self.pools.append(pool)
        rows = np.flatnonzero(snapshot.has_state("open"))
        is_ready = np.isin(rows, list(pool.prerelaxations)) | (not pool.prerelaxations)
        picked_rows = rows[is_ready][:count]
        return replace(
            Plan.from_rows(picked_rows),
            max_force_calls=np.ones(len(picked_rows), int),
            prerelaxation_rows=rows[~is_ready][:2],
            potential_weight=self.weight,
        )


@pytest.fixture
def run_driver(tmp_path, pool, emt):
    """Run or resume a campaign, and return its DFT jobs by name, its state, and the potential's usage."""

    def run_driver(planner, source=emt, has_searches=False, version=None, **budget):
        executor = ImmediateExecutor()
        with closing(Store.open(tmp_path, write=True) or Store.create(tmp_path)) as store:
            write_potential(store, source.to_record(), REFERENCES)
            driver = Driver(
                store,
                GrowingSource(pool, has_searches),
                InProcessBackgroundExecutor(executor),
                planner,
                BudgetConfig(**budget),
                GasReferenceScheme(REFERENCES),
                hint_builder=JobHintBuilder(ObjectiveConfig(), AcquisitionConfig(siblings=False)),
                prerelaxer=Prerelaxer(store, source, REFERENCES),
            )
            store.begin_session({}, {})
            if version:
                driver.dispatcher.prerelaxer.synchronize(driver.scheduler.pool, driver.scheduler.state)
                driver.dispatcher.prerelaxer.adopt_version(version, [2])
            driver.run()
            return executor.jobs, driver.scheduler.state, read_potential_usage(store)

    return run_driver


@pytest.mark.parametrize("has_searches", [False, True])
def test_small_pool_is_relaxed_whole_before_any_pick_and_is_not_charged(run_driver, has_searches):
    planner = RelaxedRowsPlanner()
    _, state, usage = run_driver(planner, has_searches=has_searches)
    assert all(len(pool.prerelaxations) == len(pool) for pool in planner.pools)
    assert state.charged_count == state.finished_calculation_count == state.force_calls == 9 + 3 + 1
    assert (state.finished_search_count, state.core_seconds) == (3 * has_searches, 0)
    assert usage["prerelaxed"] == 9
    assert usage["core_hours"] > 0


def test_large_pool_is_relaxed_as_the_planner_asks(run_driver, monkeypatch):
    monkeypatch.setattr(prerelaxer, "MAX_WHOLE_POOL_ROWS", 8)
    monkeypatch.setattr(prerelaxer, "SEED_ROW_COUNT", 3)
    planner = RelaxedRowsPlanner()
    _, state, _ = run_driver(planner)
    assert set(planner.pools[0].take(list(planner.pools[0].prerelaxations)).table["group"]) == {
        "Cu",
        "Ni",
        "Zn",
    }
    assert len(planner.pools[0].prerelaxations) == 3
    assert state.count_states()["done"] == 9


def test_only_the_first_start_of_a_minimum_begins_there(run_driver, pool, emt):
    jobs, _, _ = run_driver(RelaxedRowsPlanner())
    entry = prerelax_pool(pool, emt, range(3), REFERENCES).prerelaxations[0]
    first, image, unsupported = (jobs[name] for name in ("Cu-fcc", "Cu-image", "Zn-fcc"))
    np.testing.assert_allclose(first.atoms.positions + first.head_start, entry.positions, atol=1e-5)
    assert (first.potential, first.max_force_calls) == (emt.to_record(), 1)
    assert (image.head_start, image.max_force_calls) == (None, None)
    assert (unsupported.potential, unsupported.max_force_calls) == (None, None)


def test_potential_without_weight_guides_no_candidate(run_driver):
    jobs, _, usage = run_driver(RelaxedRowsPlanner(weight=0.05))
    assert usage["weight"] == 0.05
    slab_jobs = [job for job in jobs.values() if job.role != "gas"]
    assert {(job.potential, job.head_start, job.max_force_calls) for job in slab_jobs} == {(None, None, None)}


def test_fine_tuned_version_guides_the_jobs_and_the_model_keeps_the_base(run_driver, pool, emt, other):
    planner = RelaxedRowsPlanner()
    jobs, _, usage = run_driver(planner, version=other)
    assert {pool.potential_fingerprint for pool in planner.pools} == {emt.fingerprint}
    assert usage["prerelaxed"] == 9
    for row, source in ((2, other), (5, emt)):
        job = jobs[pool.table["name"][row]]
        expected = prerelax_pool(pool, source, [row], REFERENCES).prerelaxations[row].positions
        np.testing.assert_allclose(job.atoms.positions + job.head_start, expected, atol=1e-5)
        assert job.potential == other.to_record()


def test_failing_potential_does_not_halt_and_is_tried_again_on_resume(run_driver, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(prerelaxation, "run_prerelaxation_job", lambda *_: 1 / 0)
        planner = RelaxedRowsPlanner()
        _, state, usage = run_driver(planner, calculations=4)
    assert (state.count_states()["done"], usage["prerelaxed"]) == (2, 0)
    assert not any(pool.prerelaxations for pool in planner.pools)
    assert "the potential keeps failing" in caplog.text
    assert run_driver(RelaxedRowsPlanner())[2]["prerelaxed"] == 9


def test_resume_keeps_the_prerelaxations_unless_the_potential_changes(run_driver, tmp_path, other):
    usage = run_driver(RelaxedRowsPlanner(), calculations=4)[2]
    assert run_driver(RelaxedRowsPlanner(), calculations=5)[2] == usage
    planner = RelaxedRowsPlanner()
    run_driver(planner, other)
    assert {pool.potential_fingerprint for pool in planner.pools} == {other.fingerprint}
    with closing(Store.open(tmp_path)) as store:
        assert len(read_prerelaxations(store)) == 9
        assert store.connection.execute("SELECT count(*) FROM prerelaxations").fetchone() == (9,)
