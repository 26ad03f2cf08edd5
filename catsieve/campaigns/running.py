"""Assembling the loop for `start`, `resume`, `prerelax` and `check`, and for jobs that the user runs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from catsieve.acquisition.ranking import rank_calculated
from catsieve.campaigns.config import Config
from catsieve.campaigns.inputs import CampaignInputs
from catsieve.campaigns.opening import open_for_writing, refuse_saved_model
from catsieve.campaigns.progress import ProgressCallback, get_progress
from catsieve.campaigns.stored_config import get_file_fingerprints
from catsieve.candidates.config import SurfacesConfig
from catsieve.candidates.source_factory import make_source
from catsieve.core.errors import InputError
from catsieve.core.former_defaults import fill_former_defaults
from catsieve.core.jobs import Job
from catsieve.external.archive import check_imported_settings, load_external_labels
from catsieve.external.settings_policy import DEFAULT_SIMULATOR_CONFIG
from catsieve.loop import inbox, requests
from catsieve.loop.background import InProcessBackgroundExecutor
from catsieve.loop.budget import BudgetTracker
from catsieve.loop.dispatcher import BatchPlanner, Dispatcher
from catsieve.loop.driver import USER_STOP_REASON, Driver
from catsieve.loop.executors.factory import make_executor
from catsieve.loop.executors.interface import Executor, ManualExecutor
from catsieve.loop.executors.job_directory import JobDirectory
from catsieve.loop.executors.restart_files import delete_restart_files
from catsieve.loop.fine_tuning import FineTuner
from catsieve.loop.job_hints import JobHintBuilder
from catsieve.loop.planning.prefetching import PrefetchingPlanner
from catsieve.loop.pool_merge import StructureChangedError, merge_pools
from catsieve.loop.prerelaxer import Prerelaxer
from catsieve.loop.scheduler import JobScheduler
from catsieve.loop.slab_verification import CleanSlabVerifier
from catsieve.loop.source_sync import FAMILY_SELECTION_KEYS
from catsieve.simulators.factory import pin_pseudopotentials
from catsieve.simulators.replay import ReplaySimulator
from catsieve.simulators.settings import check_settings_compatible
from catsieve.storage.potential_versions import PotentialVersions
from catsieve.storage.prerelaxations import read_potential, write_potential
from catsieve.storage.store import Store, open_snapshot
from catsieve.storage.stored_pool import read_columns, read_pool

if TYPE_CHECKING:
    from catsieve.loop.planning.planner import Planner

STRUCTURE_FILE_KEYS = ("bulk", "slabs", "path", "molecules")  # in [candidates]
LABELS_KEY = "simulator.labels"
EXTERNAL_STOP_REASON = "waiting for results from outside"

log = logging.getLogger(__name__)


def run_campaign(config: Config, require_new: bool, watch: ProgressCallback | None) -> str:
    """Run the driver until it stops, and return the stop reason.

    Args:
        config: The config as read from its file.
        require_new: Reject a campaign that has already submitted jobs, as `start` does.
        watch: Called with the progress whenever it changes.

    Raises:
        InputError: The config is invalid or conflicts with the store, or another driver is running.
        RuntimeError: The campaign halted, for example after repeated failures.
    """
    stop_reason = _run_driver(CampaignInputs.for_execution(config), require_new, watch)
    if stop_reason != USER_STOP_REASON:
        delete_restart_files(config.directory)
    return stop_reason


def prerelax_campaign(config: Config, watch: ProgressCallback | None) -> str:
    """Run only the searches and pre-relaxations, store the forecast, and return the stop reason.

    This needs no simulator. The arguments and errors are those of `run_campaign`.
    """
    inputs = CampaignInputs(config)
    if inputs.potential is None:
        raise InputError(
            f'potential.model: "{inputs.config.potential.model}" gives this campaign no potential; '
            'name one, such as "tensornet"'
        )
    return _run_driver(inputs, False, watch, submits_calculations=False)


def _run_driver(
    inputs: CampaignInputs,
    require_new: bool,
    watch: ProgressCallback | None,
    submits_calculations: bool = True,
) -> str:
    config = inputs.config
    directory = config.directory
    with open_for_writing(directory, require_new) as (store, lock), ExitStack() as stack:
        with _begin_session(store, inputs):
            driver = _create_driver(store, inputs, stack)
        driver.dispatcher.submits_calculations = submits_calculations

        def is_stop_requested() -> bool:
            lock.check_ownership()
            claim_numbers = [request["driver"] for _, request in inbox.consume_requests(directory, "stop")]
            return lock.claim_number in claim_numbers

        if inputs.search_count:
            log.info("%d searches in %s", inputs.search_count, directory)
        else:
            log.info("%d candidates in %s", len(driver.scheduler.pool) or len(inputs.preview), directory)
        stop_reason = driver.run(is_stop_requested, _make_progress_reporter(config, watch) if watch else None)
        calculation_count = driver.scheduler.state.finished_calculation_count
        log.info("ended after %d calculations: %s", calculation_count, stop_reason)
        return stop_reason


def check_campaign(config: Config) -> dict[str, Any]:
    """Return a description of the work in `config`, without writing anything.

    Raises:
        InputError: Wherever `start` or `resume` would raise it.
    """
    inputs = CampaignInputs.for_execution(config)
    refuse_saved_model(config.directory)
    if inputs.sessions:
        with open_snapshot(config.directory) as store:
            store_copy = store.copy_to_memory(config.directory)
        with closing(store_copy):
            synchronize_store(store_copy, inputs)
    if config.surrogate.start_from:
        from catsieve.loop.planning.external_labels import WarmStart  # imports torch

        WarmStart(config.surrogate.start_from, config.surrogate)
    return inputs.describe()


def synchronize_store(store: Store, inputs: CampaignInputs) -> JobScheduler:
    """Update the writable `store` from `inputs` in a session without a driver, and return its scheduler.

    Raises:
        InputError: The config conflicts with the store, which is left unchanged.
    """
    with _begin_session(store, inputs):
        scheduler = JobScheduler(store, inputs.source, inputs.references)
    store.update_session(0, EXTERNAL_STOP_REASON)
    return scheduler


def issue_jobs(inputs: CampaignInputs, count: int, fresh: bool, can_pause: bool = False) -> list[Job]:
    """Select jobs for the user to run, and record them as running. Pre-relaxations run in this process.

    Args:
        inputs: The campaign's inputs.
        count: The maximum number of picks and searches. The references that they need come in addition.
        fresh: Return only new jobs. Otherwise, issued jobs that have no result yet are returned again, and
            count toward `count`.
        can_pause: Whether a new pick may get a single force call. Paused jobs are continued in any case.
    """
    config = inputs.config
    with open_for_writing(config.directory) as (store, _), _open_planner(config, background=False) as planner:
        scheduler = synchronize_store(store, inputs)
        prerelaxer = _create_prerelaxer(store, inputs)
        if requests.apply_requests(store, lambda: scheduler):
            scheduler.reload()

        reissued_jobs = []
        occupied_slot_count = 0
        for key in scheduler.state.results:
            if key not in scheduler.state.running_jobs:
                continue
            job = store.read_job(key)
            # A job that a driver submitted may still be running; `resume` collects it.
            if fresh or _has_unfinished_attempt(job, inputs, scheduler):
                occupied_slot_count += ManualExecutor.is_counted(job.kind)
            else:
                reissued_jobs.append(job)

        manual_executor = ManualExecutor(count + occupied_slot_count)
        executor = InProcessBackgroundExecutor(manual_executor)
        # Nobody watches these jobs to stop them early, and the user expects the start that was suggested.
        acquisition = config.acquisition.model_copy(update={"siblings": False, "stop_early": False})
        dispatcher = Dispatcher(
            scheduler,
            executor,
            planner,
            BudgetTracker(store, config.budget),
            _create_verifier(config),
            JobHintBuilder(config.objective, acquisition),
            partial(load_external_labels, store, inputs.references),
            wait_for_slabs=False,
            prerelaxer=prerelaxer,
            can_pause=can_pause,
        )
        stop_reason = scheduler.find_fatal_failure() or dispatcher.fill_workers()
        while dispatcher.background.record_results(executor.collect(0)):
            dispatcher.idle_reason = None
            stop_reason = dispatcher.fill_workers()
        if stop_reason and not scheduler.state.running_jobs:
            if len(scheduler.pool):
                dispatcher.plan_and_save_forecast()
            store.update_session(0, stop_reason)
            log.info("nothing to calculate: %s", stop_reason)
        return [*map(dispatcher.add_hints, reissued_jobs), *manual_executor.jobs]


def _has_unfinished_attempt(job: Job, inputs: CampaignInputs, scheduler: JobScheduler) -> bool:
    """Return whether a driver has started the running `job`, not counting the attempts before a pause."""
    attempts = JobDirectory.for_job(job, inputs.settings, inputs.config.directory).list_attempts()
    pause = scheduler.state.pauses.get(job.key)
    return len(attempts) > (pause.attempts if pause else 0)


def _create_prerelaxer(store: Store, inputs: CampaignInputs) -> Prerelaxer | None:
    """Record the potential of `inputs`, and return its prerelaxer. Another one's results are deleted."""
    source = inputs.potential
    stored = read_potential(store)
    if stored and stored.source["fingerprint"] != (source and source.fingerprint):
        log.info("the potential is no longer %s; its pre-relaxations are dropped", stored.source["label"])
    write_potential(store, source.to_record() if source else None, inputs.references.config)
    if source is None:
        return None
    prerelaxer = Prerelaxer(store, source, inputs.references.config, inputs.config.seed)
    if (
        inputs.fine_tunes
        and (latest := PotentialVersions(store.directory, source).find_latest()) is not source
    ):
        prerelaxer.adopt_version(latest)
    return prerelaxer


def _create_driver(store: Store, inputs: CampaignInputs, stack: ExitStack) -> Driver:
    """Create the driver, and register its planner and executor on `stack` to be closed."""
    config = inputs.config
    # A replay fits and plans synchronously, so that its picks do not depend on how long a fit takes.
    is_asynchronous = inputs.references.has_reference_jobs
    model_planner = stack.enter_context(_open_planner(config, background=is_asynchronous))
    planner: BatchPlanner = model_planner
    if is_asynchronous:
        planner = stack.enter_context(closing(PrefetchingPlanner(model_planner)))
    prerelaxer = _create_prerelaxer(store, inputs)
    simulator_config = pin_pseudopotentials(config.simulator or DEFAULT_SIMULATOR_CONFIG, inputs.settings)
    executor: Executor = make_executor(
        simulator_config, config.cluster, config.directory, config.acquisition.batch
    )
    stack.callback(executor.close)
    if simulator_config.code == "replay":
        executor = InProcessBackgroundExecutor(executor)
    driver = Driver(
        store,
        inputs.source,
        executor,
        planner,
        config.budget,
        inputs.references,
        _create_verifier(config),
        JobHintBuilder(config.objective, config.acquisition),
        partial(load_external_labels, store, inputs.references),
        prerelaxer,
        inputs.can_pause,
    )
    if prerelaxer and inputs.fine_tunes:
        driver.dispatcher.background.providers.append(FineTuner(prerelaxer, lambda: driver.scheduler.state))
    return driver


def _open_planner(config: Config, background: bool) -> closing[Planner]:
    from catsieve.loop.planning.planner import Planner  # imports torch

    return closing(
        Planner(
            config.objective, config.acquisition, config.surrogate, config.seed, config.directory, background
        )
    )


def _create_verifier(config: Config) -> CleanSlabVerifier:
    return CleanSlabVerifier(config.objective, config.acquisition.check_winners)


def _make_progress_reporter(config: Config, watch: ProgressCallback) -> Callable[[JobScheduler], None]:
    """Return a driver callback that passes each changed progress, with the best candidate, to `watch`."""
    previous_progress: dict[str, Any] = {}

    def report_progress(scheduler: JobScheduler) -> None:
        nonlocal previous_progress
        progress = get_progress(scheduler.state)
        if progress == previous_progress:
            return
        previous_progress = progress
        ranking = rank_calculated(config.objective, scheduler.pool.table, scheduler.state.energies)
        best = (ranking["name"].iat[0], float(ranking["value"].iat[0])) if len(ranking) else None
        watch(progress | {"best": best})

    return report_progress


@contextmanager
def _begin_session(store: Store, inputs: CampaignInputs) -> Iterator[None]:
    """Record a new session in a transaction that includes the block.

    If the config conflicts with the store, InputError is raised and the transaction is rolled back.
    """
    try:
        with store.transaction():
            store.clear_unused_settings()
            for session in store.read_sessions():
                if session.settings:
                    check_settings_compatible(session.settings, inputs.settings)
            if inputs.simulator:
                check_imported_settings(store, inputs.simulator)
            _check_structures_not_replaced(store, inputs)
            record = inputs.dump_config()
            if isinstance(inputs.simulator, ReplaySimulator):
                record["simulator"]["file_fingerprints"] = _check_replay_table(
                    store, inputs, inputs.simulator
                )
            # Before the block, in which SourceSynchronizer compares the configs of the sessions.
            store.begin_session(record, inputs.settings)
            yield
    except StructureChangedError as error:
        edited_keys = _format_edited_keys(store, inputs.config)
        raise StructureChangedError(error.name, error.attribute, edited_keys) from error


def _format_edited_keys(store: Store, config: Config) -> str:
    """Return the [candidates] keys that changed since the last session, or else those of structure files."""
    previous = fill_former_defaults(store.read_sessions()[-1].config["candidates"], "candidates")
    current = config.candidates.model_dump(mode="json")
    # Paths are ignored, because they also change when the directory moves.
    ignored_keys = {*FAMILY_SELECTION_KEYS, *STRUCTURE_FILE_KEYS, "modules"}
    keys = [
        key for key, value in current.items() if key not in ignored_keys and value != previous.get(key, value)
    ]
    keys = keys or [key for key in STRUCTURE_FILE_KEYS if current.get(key)]
    return ", ".join(f"candidates.{key}" for key in keys) or "candidates"


def _check_structures_not_replaced(store: Store, inputs: CampaignInputs) -> None:
    """Raise InputError if the config describes another material.

    SourceSynchronizer cannot detect this: it compares structures by name, and no stored name remains.
    """
    stored_surfaces = read_columns(store, "table", ["surface"])["surface"].drop_duplicates()
    if stored_surfaces.empty or stored_surfaces.isin(inputs.preview.table["surface"].unique()).any():
        return
    candidates = inputs.config.candidates
    if isinstance(candidates, SurfacesConfig) and candidates.bulk:
        if candidates.relax_bulk:  # SourceSynchronizer compares the crystal with the bulk job's start
            return
        # All facets may have been replaced. The same crystal must then reproduce the previous ones.
        previous = store.read_sessions()[-1].config["candidates"]
        previous_facets = {key: previous.get(key) for key in ("miller", "max_index")}
        if any(previous_facets.values()):
            source = make_source(
                candidates.model_copy(update=previous_facets), inputs.config.seed, inputs.bulk
            )
            pool = source.preview()
            if stored_surfaces.isin(pool.table["surface"].unique()).any():
                merge_pools(read_pool(store), pool, compare_starts=False)  # raises if a slab has changed
                return
    raise InputError(
        f"{_format_edited_keys(store, inputs.config)}: none of this campaign's surfaces, such as "
        f"{stored_surfaces.iat[0]}, is among the structures any more; restore them, or set another "
        "`directory` to start a new campaign"
    )


def _check_replay_table(store: Store, inputs: CampaignInputs, replay: ReplaySimulator) -> dict[str, str]:
    """Raise InputError if the replay's table was edited. Return the file fingerprints for the new session."""
    names = read_columns(store, "table", ["name"])["name"].tolist()
    imported_keys = store.read_origins()
    replayed_energies = {
        name: result.total_energy
        for (role, name), result in store.read_results().items()
        if result and result.total_energy is not None and (role, name) not in imported_keys
    }
    stored_fingerprint = get_file_fingerprints(store.read_sessions()).get(LABELS_KEY, "")
    replay.check_unchanged(replayed_energies, names, stored_fingerprint)
    fingerprint = replay.compute_fingerprint(names or inputs.preview.table["name"].tolist())
    return {LABELS_KEY: fingerprint} if fingerprint else {}
