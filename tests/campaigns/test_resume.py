"""Which changes `resume` and `check` refuse, and what a stored campaign keeps."""

import shutil

import numpy as np
import pytest
from ase.build import bulk, fcc111
from ase.io import read, write

from catsieve import Campaign
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.candidates.config import DopedSitesConfig
from catsieve.candidates.doped_sites import DopedSitesSource
from catsieve.core.errors import InputError
from catsieve.storage.store import open_snapshot
from catsieve.storage.stored_pool import read_columns
from catsieve.surrogates.config import MODEL_FILE

CONFIG = """
[candidates]
bulk = "bulk.cif"
miller = [[1, 1, 1]]
layers = 2
dopants = ["Ni"]
adsorbates = ["H"]
repeat = [2, 2]

[simulator]
code = "ase"
calculator = "scaled:make"
fmax = 0.5

[cluster]
workers = 1

[budget]
calculations = 3
"""
CALCULATOR = """
from ase.calculators.emt import EMT

def make():
    return EMT(asap_cutoff=False)
"""


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_pool_state(config):
    with open_snapshot(Campaign(config).directory) as store:
        return read_columns(store, "table", ["name"])["name"].tolist(), set(store.read_vetoes())


def begin_campaign(config):
    """Store the pool and a running job, which binds the settings, without calculating."""
    return Campaign(config).ask(1)


def assert_refused(config, pattern):
    files = read_files(config.parent)
    with pytest.raises(InputError, match=pattern) as check_error:
        Campaign(config).check()
    assert read_files(config.parent) == files
    for command in (Campaign.resume, Campaign.ask, Campaign.suggest):
        with pytest.raises(InputError) as command_error:
            command(Campaign(config))
        assert str(command_error.value) == str(check_error.value)


@pytest.fixture
def config(tmp_path):
    directory = tmp_path / "study"
    directory.mkdir()
    bulk("Cu", cubic=True).write(directory / "bulk.cif")
    (directory / "scaled.py").write_text(CALCULATOR)
    (directory / "config.toml").write_text(CONFIG)
    return directory / "config.toml"


@pytest.fixture(scope="module")
def finished_replay(write_replay, tmp_path_factory):
    path = write_replay(tmp_path_factory.mktemp("replay"))
    replace_text(path, "calculations = 12", "calculations = 6")
    Campaign(path).start()
    return path.parent


@pytest.fixture
def replay(finished_replay, tmp_path):
    return shutil.copytree(finished_replay, tmp_path / "replay") / "config.toml"


@pytest.mark.parametrize(
    ("name", "old", "new", "pattern"),
    [
        ("scaled.py", "=False", "=True", r"simulator\.calculator: the module scaled has changed"),
        ("config.toml", "fmax = 0.5", "fmax = 0.9", r"simulator\.fmax is 0.9, but was 0.5"),
        ("config.toml", "layers = 2", "layers = 3", r"candidates\.layers: the geometry of Cu_111"),
        ("config.toml", "repeat = [2, 2]", "", r"candidates\.repeat: the geometry of Cu_111"),
        ("bulk.cif", "Cu", "Ag", r"candidates\.bulk: none of this campaign's surfaces, such as Cu_111_t1"),
    ],
)
def test_check_and_resume_refuse_a_change_with_one_message(config, name, old, new, pattern):
    begin_campaign(config)
    replace_text(config.with_name(name), old, new)
    assert_refused(config, pattern)


def test_directory_that_holds_a_model_is_refused(config):
    directory = Campaign(config).directory
    directory.mkdir()
    (directory / MODEL_FILE).touch()
    assert_refused(config, "holds a model")


def test_other_facets_are_accepted_only_from_the_same_crystal(config):
    begin_campaign(config)
    replace_text(config, "[[1, 1, 1]]", "[[1, 0, 0]]")
    assert Campaign(config).check()["sample_candidate"].startswith("Cu_100")
    bulk("Cu", a=3.7, cubic=True).write(config.with_name("bulk.cif"))
    assert_refused(config, r"candidates\.bulk: the geometry of Cu_111")


def test_replaced_slabs_are_refused_and_added_slabs_are_accepted(config):
    for symbol in ("Cu", "Ag"):
        fcc111(symbol, (1, 1, 2), vacuum=6).write(config.with_name(f"{symbol}.vasp"))
    replace_text(config, 'bulk = "bulk.cif"\nmiller = [[1, 1, 1]]\nlayers = 2', 'slabs = ["Cu.vasp"]')
    replace_text(config, 'dopants = ["Ni"]', "")
    begin_campaign(config)
    replace_text(config, "Cu.vasp", "Ag.vasp")
    assert_refused(config, r"candidates\.slabs: none of this campaign's surfaces")
    replace_text(config, '"Ag.vasp"', '"Ag.vasp", "Cu.vasp"')
    begin_campaign(config)
    names, vetoes = read_pool_state(config)
    assert ({name[:2] for name in names}, vetoes) == ({"Cu", "Ag"}, set())


def test_replaced_pool_file_is_refused(replay):
    frames = read(replay.with_name("pool.extxyz"), ":")
    for frame in frames:
        frame.symbols[:8] = "Al"
        frame.info["name"] = f"Al{frame.info['name']}"
    write(replay.with_name("pool.extxyz"), frames)
    with replay.with_name("labels.csv").open("a") as labels:
        labels.writelines(f"\n{frame.info['name']},-1" for frame in frames)
    assert_refused(replay, r"candidates\.path: none of this campaign's surfaces")


@pytest.mark.parametrize("state", ["done", "open"])
def test_edited_replay_table_is_refused(replay, state):
    name = Campaign(replay).query(state=state)["name"].iat[0]
    replace_text(replay.with_name("labels.csv"), f"{name},-", f"{name},-1")
    assert_refused(replay, r"simulator\.labels: .* restore the table")


def test_replay_table_may_be_reordered_and_extended(replay):
    header, *rows = replay.with_name("labels.csv").read_text().splitlines()
    replay.with_name("labels.csv").write_text("\r\n".join([header, "other,-3", *reversed(rows)]))
    assert Campaign(replay).resume() == "budget spent: 6 calculations"


@pytest.mark.slow
def test_job_refuses_a_module_that_is_edited_during_the_run(config):
    def edit_module(progress):
        if progress["calculations"] >= 1 and "=False" in config.with_name("scaled.py").read_text():
            replace_text(config.with_name("scaled.py"), "=False", "=True")

    with pytest.raises(RuntimeError, match="the module scaled has changed"):
        Campaign(config).start(edit_module)
    assert Campaign(config).status()["states"]["done"] == 0

    config.with_name("scaled.py").write_text(CALCULATOR + "# restored\n")
    Campaign(config).retry()
    Campaign(config).resume()
    assert Campaign(config).status()["states"]["done"] == 1


@pytest.mark.slow
def test_module_that_gave_only_failures_may_be_corrected(config):
    replace_text(config.with_name("scaled.py"), "return EMT", "return Missing")
    with pytest.raises(RuntimeError, match="Missing"):
        Campaign(config).start()
    config.with_name("scaled.py").write_text(CALCULATOR)
    Campaign(config).retry()
    Campaign(config).resume()
    assert Campaign(config).status()["states"]["done"] == 1


@pytest.mark.parametrize("relax_bulk", ["false", "true"])
def test_moved_directory_with_a_resaved_bulk_keeps_its_pool(config, tmp_path, relax_bulk):
    crystal = bulk("Cu", a=3.7, cubic=True)
    crystal.symbols[2] = "Au"
    crystal.write(config.with_name("bulk.cif"))
    replace_text(config, 'dopants = ["Ni"]', f'host = "Cu"\nrelax_bulk = {relax_bulk}')
    replace_text(config, "[2, 2]", "[1, 1]")
    replace_text(config, "calculations = 3", "calculations = 4")
    if relax_bulk == "true":
        (job,) = (job for job in begin_campaign(config) if job.role == "bulk")
        relaxed = job.atoms.copy()
        relaxed.set_cell(0.99 * relaxed.cell, scale_atoms=True)
        Campaign(config).tell(job, relaxed, -1.0)
    begin_campaign(config)
    expected = read_pool_state(config)
    assert expected[0]

    config = shutil.move(config.parent, tmp_path / "moved") / config.name
    replace_text(config, "bulk.cif", "POSCAR")
    rng = np.random.default_rng(0)
    for _ in range(4):
        saved = crystal[rng.permutation(len(crystal))]
        saved.rotate(rng.uniform(0, 90), rng.normal(size=3), rotate_cell=True)
        saved.write(config.with_name("POSCAR"))
        Campaign(config).suggest(1)
        assert read_pool_state(config) == expected


@pytest.mark.parametrize("seed", range(3))
def test_stored_families_keep_their_rows_when_the_enumeration_changes(config, monkeypatch, seed):
    enumerate_all = DopedSitesSource.preview

    def use_enumeration(dropped_class):
        """Offer one of two overlapping subsets of the starts, as two releases might."""

        def preview_subset(self):
            pool = enumerate_all(self)
            is_first = ~pool.table["group"].duplicated().to_numpy()
            is_kept = np.random.default_rng(seed).integers(3, size=len(pool)) != dropped_class
            return pool.take(np.flatnonzero(is_first | is_kept))

        monkeypatch.setattr(DopedSitesSource, "preview", preview_subset)

    use_enumeration(0)
    begin_campaign(config)
    names, _ = read_pool_state(config)
    use_enumeration(1)
    assert set(CampaignInputs(Campaign(config).config).preview.table["name"]) != set(names)
    begin_campaign(config)
    assert read_pool_state(config) == (names, set())

    replace_text(config, '["Ni"]', '["Pd"]')
    begin_campaign(config)
    extended_names, vetoes = read_pool_state(config)
    assert {name for name in extended_names if "Pd" not in name} == set(names) != set(extended_names)
    assert vetoes == {row for row, name in enumerate(names) if "Ni" in name}

    replace_text(config, '["Pd"]', '["Pd", "Ni"]')
    begin_campaign(config)
    assert read_pool_state(config) == (extended_names, set())


def test_stored_campaign_keeps_a_default_that_a_later_release_changes(config):
    begin_campaign(config)
    loaded = Campaign(config).config
    # As a release with another default would read the same file: the value differs, but is not set.
    candidates = DopedSitesConfig.model_construct(
        loaded.candidates.model_fields_set, **dict(loaded.candidates) | {"plane_tolerance": 0.5}
    )
    inputs = CampaignInputs(loaded.model_copy(update={"candidates": candidates}))
    assert inputs.config.candidates.plane_tolerance == loaded.candidates.plane_tolerance != 0.5


@pytest.mark.parametrize(
    ("code", "line", "expected"),
    [("gpaw", "", True), ("gpaw", "relax_bulk = false", False), ("ase", "", False)],
)
def test_new_dft_campaign_relaxes_its_bulk_by_default(config, code, line, expected):
    replace_text(config, "layers = 2", f"layers = 2\n{line}")
    replace_text(config, "calculations = 3", "calculations = 4")
    if code == "gpaw":
        replace_text(config, 'code = "ase"\ncalculator = "scaled:make"', 'code = "gpaw"')
    assert ("bulk Cu" in Campaign(config).check()["first_jobs"]) == expected
