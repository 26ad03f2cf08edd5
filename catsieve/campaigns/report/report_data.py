"""A consistent copy of a campaign's results, from which every section of the report is built."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from ase.data import chemical_symbols

from catsieve.acquisition.records import UNUSABLE_STATES
from catsieve.campaigns.config import Config
from catsieve.campaigns.models import Model
from catsieve.campaigns.queries.tables import ResultTables
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED, JOB_KINDS
from catsieve.loop.lock import DriverLock
from catsieve.simulators.settings import flatten_settings
from catsieve.storage.forecast import load_forecast, save_forecast
from catsieve.storage.potential_versions import PotentialVersions, TuningOutcome
from catsieve.storage.prerelaxations import attach_prerelaxations
from catsieve.storage.store import Store, open_snapshot
from catsieve.storage.stored_pool import read_pool

UNDOPED = "undoped"


class ReportData:
    """A campaign's query tables, pool and model. A candidate's index in every table is its pool row.

    Attributes:
        candidates: The rows of `query --by candidate`, in rank order.
        groups: The rows of `query --by group`, in rank order.
        calculated: The candidates with an energy, in the order in which they were picked.
        predicted_energies: Each candidate's prediction in eV; NaN for those that can have no energy.
        first_estimates: Each candidate's estimate from its first force call in eV, or NaN.
        potential: The campaign's potential, or None.
    """

    def __init__(self, config: Config, store: Store, is_running: bool) -> None:
        tables = ResultTables(store, config.objective, config.references)
        self.config = config
        self.store = store
        self.is_running = is_running
        self.objective = tables.objective
        self.state = tables.state
        self.sessions = tables.sessions
        self.steps = tables.steps
        self.potential = tables.potential
        self.pool = attach_prerelaxations(store, read_pool(store))
        self.first_estimates = pd.Series(tables.ranking.snapshot.first_estimate)
        self.candidates = tables.candidates.take(np.argsort(tables.ranking.rank_keys, kind="stable"))
        self.groups = tables.get_groups(np.argsort(tables.compute_group_rank_keys(), kind="stable"))
        is_unusable = self.candidates["state"].isin(UNUSABLE_STATES)
        self.predicted_energies = self.candidates["predicted"].mask(is_unusable)

        # The campaign may have been moved between runs.
        former_directories = [session.config.get("directory", config.directory) for session in self.sessions]
        self._directories = {Path(path).resolve() for path in (config.directory, *former_directories)}
        for table in (self.candidates, self.groups):
            for column in table.columns.intersection(["reason", "search_reason", "notes"]):
                table[column] = table[column].map(self.redact_paths, na_action="ignore")
        self.calculated = self.candidates.dropna(subset="energy").sort_values("order")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config of the last run by dotted key, since the file may have been edited after it."""
        config = self.sessions[-1].config if self.sessions else self.config.model_dump(mode="json")
        return {key.removeprefix("."): value for key, value in flatten_settings(config, "").items()}

    @cached_property
    def tuning_outcomes(self) -> list[TuningOutcome]:
        """The finished rounds of fine-tuning of the potential, oldest first."""
        return PotentialVersions(self.config.directory, self.potential).outcomes if self.potential else []

    @cached_property
    def model(self) -> Model | None:
        """The campaign's saved model, or None if none has been fitted."""
        try:
            return Model.load(self.config.directory, "cpu")
        except InputError:
            return None

    @cached_property
    def attributes(self) -> pd.DataFrame:
        """Text columns by pool row: the adsorbate, dopant, final site and the source's metadata."""
        metadata = self.pool.metadata
        dopants = np.array(["", *chemical_symbols[1:]], object)[self.pool.get_dopant_numbers()]
        columns = {"adsorbate": self.pool.table["adsorbate"], "dopant": pd.Series(dopants, dtype=object)}
        columns |= {key: metadata[key] for key in ("facet", "dopant", "site", "place") if key in metadata}
        columns["final_site"] = self.candidates["final_site"].sort_index()
        defaults = dict.fromkeys(columns, "unknown") | {"dopant": UNDOPED}
        return pd.DataFrame({key: _format_attribute(columns[key], defaults[key]) for key in columns})

    @cached_property
    def calculation_counts(self) -> pd.Series:
        """For each row of `calculated`, the number of calculations submitted up to and including its own."""
        results = self.state.results
        keys = [(role, name) for role, name in results if results[role, name] and JOB_KINDS[role].is_charged]
        counts = {key: count for count, key in enumerate(keys, 1)}
        return self.calculated["name"].map(lambda name: counts[ADSORBED.get_key(name)])

    def redact_paths(self, text: str) -> str:
        """Remove the campaign's and the home directory's paths from `text`, as they identify the user."""
        for directory in self._directories:
            text = text.replace(f"{directory}/", "")
        return text.replace(f"{Path.home()}/", "~/")

    def get_top_rows(self, count: int) -> pd.DataFrame:
        """Return up to `count` ranked groups or candidates, as the objective ranks them, with a `name`."""
        if not self.objective.selects_groups:
            return self.candidates.head(min(count, self.candidates["rank"].count()))
        groups = self.groups.dropna(subset="rank").head(count)
        return groups.assign(name=groups["group"])


@contextmanager
def open_report_data(config: Config) -> Iterator[ReportData]:
    """Copy the campaign of `config` into memory and yield its data, so that the driver is never delayed."""
    directory = config.directory
    # Checked first: a driver that has exited by now has already stored its stop reason.
    is_running = directory.is_dir() and DriverLock(directory).get_owner() is not None
    with open_snapshot(directory) as snapshot, TemporaryDirectory() as copy_directory:
        # Copied before the store, so that the forecast rests on no result that the copy lacks.
        if forecast := load_forecast(directory):
            save_forecast(Path(copy_directory), forecast)
        with closing(snapshot.copy_to_memory(Path(copy_directory))) as store:
            yield ReportData(config, store, is_running)


def _format_attribute(values: pd.Series, default: str) -> pd.Series:
    """Convert `values` to text, with `default` for missing ones. A facet read as 111.0 becomes "111"."""
    codes, distinct_values = values.factorize(use_na_sentinel=False)
    texts = pd.Series(distinct_values).convert_dtypes().astype("string").fillna("").replace("", default)
    return texts.astype(object).take(codes).set_axis(values.index)
