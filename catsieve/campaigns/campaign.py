"""The Python API, which each `campaign` command calls.

Methods import their dependencies lazily: the chemistry libraries and torch are slow to load, and a query
needs neither.
"""

import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from catsieve.campaigns.config import Config, load_config
from catsieve.campaigns.examples import write_example
from catsieve.campaigns.progress import ProgressCallback, get_status
from catsieve.campaigns.ranked_preview import PREVIEW_NOTE, find_preview_config, has_pool, make_preview_config
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import BULK
from catsieve.loop.lock import DriverLock
from catsieve.storage.store import CampaignNotFoundError, open_snapshot

if TYPE_CHECKING:
    from ase import Atoms
    from pandas import DataFrame

    from catsieve.campaigns.queries.query import Where
    from catsieve.core.jobs import Job
    from catsieve.simulators.outputs.reading import Paths

log = logging.getLogger(__name__)


class Campaign:
    """A campaign, identified by its config file. Every method raises InputError for invalid input.

    Attributes:
        path: The config file.
        config: Its validated contents.
        directory: The directory that holds the store and the job directories.

    >>> campaign = Campaign.init("quickstart", "demo")
    >>> campaign.start()
    >>> campaign.query(by="group", top=5)
    """

    def __init__(self, config: str | Path) -> None:
        self.path = Path(config).expanduser()
        self.config = load_config(self.path)
        self.directory = self.config.directory

    def __repr__(self) -> str:
        return f"Campaign({str(self.path)!r})"

    @classmethod
    def init(cls, example: str, folder: str | Path | None = None) -> Campaign:
        """Write the files of `example` into `folder`, by default named after it, and return the campaign."""
        return cls(write_example(example, Path(folder or example).expanduser()))

    def check(self) -> dict[str, Any]:
        """Validate all input and return a description of the work. Nothing is written or calculated."""
        from catsieve.campaigns.running import check_campaign

        return check_campaign(self.config)

    def start(self, watch: ProgressCallback | None = None) -> str:
        """Run a new campaign, and return its stop reason.

        Args:
            watch: Called whenever the progress changes, with the counts that `status` gives and "best":
                the name and value of the best calculated candidate, or None.

        Raises:
            RuntimeError: The campaign halted, for example after repeated failures.
        """
        from catsieve.campaigns.running import run_campaign

        return run_campaign(self.config, require_new=not self._repair_store(), watch=watch)

    def resume(self, watch: ProgressCallback | None = None) -> str:
        """Continue with the current config, keeping every result. Otherwise the same as `start`."""
        from catsieve.campaigns.running import run_campaign

        self._repair_store()
        if not self.directory.is_dir():
            raise CampaignNotFoundError(self.directory)
        return run_campaign(self.config, require_new=False, watch=watch)

    def prerelax(self, watch: ProgressCallback | None = None) -> str:
        """Relax the candidates on the potential and rank them for `query`, with no DFT. See `start`.

        `start`, `suggest` and `ask` do this themselves, and reuse its results.
        """
        from catsieve.campaigns.inputs import CampaignInputs
        from catsieve.campaigns.running import prerelax_campaign

        self._repair_store()
        config = self.config
        if not has_pool(self.directory) and any(
            job.kind is BULK for job in CampaignInputs(config).source.jobs({})
        ):
            config = make_preview_config(config)
        return prerelax_campaign(config, watch)

    def rebuild(self) -> list[str]:
        """Rebuild the store from the job directories, and return lines that say what was kept and lost."""
        from catsieve.campaigns.rebuilding import rebuild_store

        return rebuild_store(self.config)

    def stop(self, timeout: float = 60.0) -> bool:
        """Stop the driver, and return whether it exited within `timeout` seconds. Calculations continue."""
        from catsieve.loop import inbox

        if not self.directory.is_dir():
            raise CampaignNotFoundError(self.directory)
        lock = DriverLock(self.directory)
        deadline = time.monotonic() + timeout
        owner = lock.get_owner()
        if owner:
            inbox.post_request(self.directory, "stop", {"driver": owner.number})
        while owner and lock.get_owner() == owner:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True

    def status(self) -> dict[str, Any]:
        """Return the counts of candidates and jobs, the cost so far, and the driver's state."""
        with open_snapshot(self.directory) as store:
            return get_status(store)

    def reactions(self) -> dict[str, str]:
        """Return the equation that defines each adsorbate's adsorption energy. A replay has none."""
        with open_snapshot((find_preview_config(self.config) or self.config).directory) as store:
            return {name: reaction.equation for name, reaction in store.read_reactions().items()}

    def query(
        self,
        by: str | None = None,
        sort: str = "rank",
        state: str | None = None,
        where: Where | None = None,
        top: int | None = None,
    ) -> DataFrame:
        """Return a table of results and predictions. Energies are in eV.

        Args:
            by: "candidate", "group" or "step". The default is `objective.rank`, or "candidate" with `state`.
            sort: "rank", "uncertainty", "priority", "energy", "order", "potential_energy",
                "estimated_energy" or "force_calls".
            state: Keep only rows in this state, such as "done".
            where: Conditions such as "energy<-1.5", or a mapping from columns to a value or list of values.
            top: The maximum number of rows. `attrs["matching"]` holds the number before this limit.
        """
        from catsieve.campaigns.queries.query import Query, run_query
        from catsieve.campaigns.queries.tables import open_result_tables

        with open_result_tables(self._get_result_config()) as tables:
            return run_query(tables, Query.from_options(self.config.objective, by, sort, state, where, top))

    def structures(
        self, rows: DataFrame | Iterable[str] | str, start: bool = False, prerelaxed: bool = False
    ) -> list[Atoms]:
        """Return one geometry for each row, relaxed if it has been calculated.

        Args:
            rows: A table from `query`, or one or more candidate names.
            start: Return starting geometries, even where relaxed ones exist.
            prerelaxed: Return the potential's geometries, where they exist, and else the starting ones.
        """
        from pandas import DataFrame

        from catsieve.campaigns.exports.frames import get_row_structures, select_geometry

        if not isinstance(rows, DataFrame):
            rows = DataFrame({"name": [rows] if isinstance(rows, str) else list(rows)})
        config = self._get_result_config()
        with open_snapshot(config.directory) as store:
            return get_row_structures(store, config, rows, select_geometry(start, prerelaxed))

    def export(
        self,
        out: str | Path,
        by: str | None = None,
        sort: str = "rank",
        state: str | None = None,
        where: Where | None = None,
        top: int | None = None,
        format: str | None = None,
        start: bool = False,
        force: bool = False,
        prerelaxed: bool = False,
        trajectories: bool = False,
    ) -> Path:
        """Write a query's rows or structures, and return the path. Before `start`, writes the preview.

        Args:
            out: A file, or a directory for one file per row.
            by, sort, state, where, top: As in `query`.
            format: csv, json, extxyz, db, poscar, cif or graphml. By default it follows the name of `out`.
            start: Write starting geometries, even where relaxed ones exist.
            force: Replace a file that catsieve did not write, or that has changed since.
            prerelaxed: Write the potential's geometries, where they exist, and else the starting ones.
            trajectories: Write a frame with the energy and forces of each DFT force call instead, as extxyz
                or db. Without `state`, `where` and `top`, references and added runs are included.

        Raises:
            InputError: If `out` is such a file and `force` is false, or belongs to the campaign.
        """
        from catsieve.campaigns.exports.frames import select_geometry
        from catsieve.campaigns.exports.writing import export_query, export_trajectories
        from catsieve.campaigns.queries.query import Query

        query = Query.from_options(self.config.objective, by, sort, state, where, top)
        if not trajectories:
            return export_query(self.config, out, query, format, select_geometry(start, prerelaxed), force)
        if start or prerelaxed:
            raise InputError("--trajectories writes every DFT geometry; remove --start and --prerelaxed")
        return export_trajectories(self.config, out, query, format, force)

    def report(self, out: str | Path, force: bool = False) -> Path:
        """Write a self-contained HTML report to `out`, and return its path.

        Without `force`, an existing file is replaced only if it is an unmodified report.
        """
        from catsieve.campaigns.report.page import write_report

        return write_report(self._get_result_config(), Path(out), force)

    def explain(self, name: str) -> dict[str, Any]:
        """Return why the candidate `name` was or was not picked, and the jobs that give its energy."""
        from catsieve.campaigns.explanation import explain_candidate

        return explain_candidate(self._get_result_config(), name)

    def pin(self, *names: str, where: Where | None = None, undo: bool = False) -> list[str]:
        """Schedule candidates ahead of the model's picks.

        Args:
            names: Candidates or groups.
            where: Conditions that the candidates must also meet, as in `query`.
            undo: Remove the pin instead.

        Returns:
            The candidates that it applies to.
        """
        from catsieve.campaigns.control_requests import pin_or_veto

        self._repair_store()
        return pin_or_veto(self.config, "pin", names, where, undo)

    def veto(self, *names: str, where: Where | None = None, undo: bool = False) -> list[str]:
        """Exclude candidates from calculation, and their results from ranking and training.

        Args:
            names: Candidates, groups, or finished clean or stripped slabs.
            where: Conditions that the candidates must also meet, as in `query`.
            undo: Remove the veto instead, which restores any result.

        Returns:
            The names that it applies to.
        """
        from catsieve.campaigns.control_requests import pin_or_veto

        self._repair_store()
        return pin_or_veto(self.config, "veto", names, where, undo)

    def retry(self, *names: str) -> list[str]:
        """Request new runs of the jobs in `names`, or by default of all failed and implausible jobs.

        The current or next driver runs them. Returns each job as "role name".
        """
        from catsieve.campaigns.control_requests import retry_jobs

        self._repair_store()
        with open_snapshot(self.directory) as store:
            return retry_jobs(self.config, store, names)

    def add(self, paths: Paths, same_settings: bool = False) -> DataFrame:
        """Import calculations that were run elsewhere, and return a table with the outcome for each.

        Args:
            paths: Output files, or directories to search for them.
            same_settings: Assume that the settings which the files do not record are the campaign's.
        """
        from catsieve.campaigns.importing import import_runs

        self._repair_store()
        return import_runs(self.config, paths, same_settings)

    def suggest(self, count: int | None = None, out: str | Path | None = None) -> DataFrame:
        """Write the next batch as job directories without running it, and return a table of the jobs.

        Args:
            count: The number of candidates; by default, `acquisition.batch`.
            out: The output directory; by default, "suggested" in the campaign's directory.
        """
        from catsieve.campaigns.ask_tell import suggest_jobs

        self._repair_store()
        return suggest_jobs(self.config, count, out)

    def ask(self, count: int = 1, first_calls: bool = False) -> list[Job]:
        """Return the jobs of the next `count` candidates and of their references, for `tell` to complete.

        Args:
            count: The number of candidates.
            first_calls: With a potential, screen with single points. A job whose `max_force_calls` is 1
                then needs only the energy and forces at `job.atoms`, and may be asked for again.
        """
        from catsieve.campaigns.ask_tell import ask_jobs

        self._repair_store()
        return ask_jobs(self.config, count, first_calls)

    def tell(
        self, job: Job, atoms: Atoms | None = None, energy: float | None = None, failed: str | None = None
    ) -> None:
        """Record the outcome of a job from `ask`.

        Args:
            job: The job as `ask` returned it.
            atoms: The relaxed geometry, or that of a single point, usually with its calculator's results.
            energy: The total energy in eV, if `atoms` does not carry it.
            failed: The reason for a failure, instead of `atoms` and `energy`.
        """
        from catsieve.campaigns.ask_tell import tell_result

        self._repair_store()
        tell_result(self.config, job, atoms, energy, failed)

    def fine_tune(self) -> dict[str, Any]:
        """Fine-tune the potential on the stored DFT forces now, as a running campaign does by itself.

        Returns:
            "step_count", "is_adopted", and the force errors on held-out runs in eV/Å: "previous_error" and
            "error". The new version is adopted only if it is better.
        """
        from catsieve.campaigns.potential_tuning import fine_tune_potential

        self._repair_store()
        return fine_tune_potential(self.config)

    def save_potential(self, out: str | Path, force: bool = False) -> str:
        """Write the latest fine-tuned potential, and return its label.

        Args:
            out: The directory to write. `potential.model` and `catsieve.load_calculator` can name it.
            force: Replace files that catsieve did not write, or that have changed since.
        """
        from catsieve.campaigns.potential_tuning import save_potential

        return save_potential(self.config, Path(out).expanduser(), force)

    def _get_result_config(self) -> Config:
        """Return the config whose results to read: until there are candidates, that of any ranked preview."""
        preview_config = find_preview_config(self.config)
        if preview_config:
            log.warning(PREVIEW_NOTE)
        return preview_config or self.config

    def _repair_store(self) -> bool:
        """Rebuild a damaged or missing store before a write, and return whether that was needed."""
        from catsieve.campaigns.rebuilding import rebuild_damaged_store

        return rebuild_damaged_store(self.config)
