"""Loading and validating everything that a config refers to, before anything is written or calculated."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers, chemical_symbols

from catsieve.acquisition.quantity import check_objective
from catsieve.campaigns.config import Config
from catsieve.campaigns.stored_config import (
    CRYSTAL_KEY,
    EXPLICIT_KEYS,
    complete_config,
    list_explicit_keys,
    read_crystal,
)
from catsieve.candidates.source_factory import make_source
from catsieve.core.atoms_json import encode_atoms
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import ADSORBED
from catsieve.energetics.references import GasReferenceScheme, ReferenceScheme, ReplayReferenceScheme
from catsieve.loop.config import MAX_WHOLE_POOL_ROWS
from catsieve.loop.executors.batch_scripts import build_worker_script, check_cluster
from catsieve.loop.source_sync import get_adsorbate_numbers
from catsieve.potentials.sources import PotentialSource, resolve_potential
from catsieve.simulators.dft_codes import DFT_CODES, get_code_spec
from catsieve.simulators.factory import check_executables_found, make_simulator, pin_pseudopotentials
from catsieve.simulators.interface import Simulator
from catsieve.simulators.settings import Settings
from catsieve.storage.records import DriverSession
from catsieve.storage.store import Store
from catsieve.surrogates.config import MODEL_FILE

log = logging.getLogger(__name__)


class CampaignInputs:
    """A validated config, with the objects that it describes.

    Args:
        config: The config as read from its file.
        sessions: The campaign's driver sessions; by default, those in its store.
        relax_bulk_default: Whether a new DFT campaign relaxes its bulk, unless the file says otherwise.

    Attributes:
        config: The config, completed with the defaults and fingerprints that a stored campaign began with.
        bulk: The crystal in `candidates.bulk`, if any.
        source: The source of candidates.
        preview: Its pool before any calculation.
        search_count: The number of searches that it plans.
        simulator: None if the config has no [simulator] section.
        settings: The simulator's settings that determine an energy; empty without a simulator.
        references: The scheme that converts total energies to adsorption energies.
        gas_jobs: The jobs for the gas molecules that the scheme needs.

    Raises:
        InputError: The config, or a file that it names, cannot be used.
    """

    def __init__(
        self, config: Config, sessions: Sequence[DriverSession] | None = None, relax_bulk_default: bool = True
    ) -> None:
        self.sessions = _read_sessions(config.directory) if sessions is None else sessions
        self._explicit_keys = list(list_explicit_keys(config))
        config = complete_config(config, self.sessions, relax_bulk_default)
        self.config = config

        self.bulk = read_crystal(config, self.sessions)
        self.source = make_source(config.candidates, config.seed, self.bulk)
        self.preview = self.source.preview()
        if not len(self.preview):
            raise InputError("candidates: the space has no candidates; add facets, adsorbates or frames")
        check_objective(config.objective, self.preview.table)
        _check_surrogate(config)

        self.simulator = self._make_simulator()
        self.references = self._make_reference_scheme()
        self.gas_jobs = self.references.create_gas_jobs(get_adsorbate_numbers(self.preview))
        source_jobs = self.source.jobs({})
        self._source_facts = self.source.describe()
        self.search_count = self._source_facts.get("searches", 0)
        if self.search_count and not self.references.has_reference_jobs:
            raise InputError("simulator.code: a replay knows no energy for what a search finds; name a code")

        self._first_jobs = [job for job in (*source_jobs, *self.gas_jobs) if job.kind.is_charged]
        self._simulator_facts: dict[str, Any] = {}
        self.settings: Settings = {}
        if self.simulator:
            relaxations = [job for job in (*source_jobs, *self.gas_jobs) if not job.kind.runner]
            allocation = config.cluster.get_allocation(ADSORBED)
            self._simulator_facts = self.simulator.check(self.preview, relaxations, allocation)
            self.settings = self.simulator.settings()
        self._check_budget()

    @classmethod
    def for_execution(cls, config: Config) -> CampaignInputs:
        """Return the inputs of `config`. Also raises InputError if this machine cannot run its jobs."""
        config.require_simulator()
        inputs = cls(config)
        check_cluster(config.cluster)
        if config.cluster.kind == "local":  # a cluster's nodes may have programs that this machine lacks
            check_executables_found(inputs._simulator_facts)
        return inputs

    @cached_property
    def potential(self) -> PotentialSource | None:
        """The potential, if any. The first use may download it, and raises InputError if it is unusable."""
        source = self._resolve_potential()
        surrogate = self.config.surrogate
        if source is None and surrogate.model == "gp-potential" and not surrogate.start_from:
            raise InputError(
                'surrogate.model: gp-potential needs a potential; set potential.model, or use model = "auto"'
            )
        return source

    @property
    def can_pause(self) -> bool:
        """Whether the simulator pauses a job at `max_force_calls`. A plug-in is not expected to."""
        return self.config.simulator is not None and self.config.simulator.code in (*DFT_CODES, "ase")

    @property
    def fine_tunes(self) -> bool:
        """Whether the potential is trained on the campaign's force calls. Only a TensorNet can be."""
        is_tensornet = self.potential is not None and self.potential.calculator is None
        return is_tensornet and self.config.potential.fine_tune and self.references.has_reference_jobs

    def dump_config(self) -> dict[str, Any]:
        """Return the JSON form of the config that a session stores."""
        crystal = None if self.bulk is None else encode_atoms(self.bulk)
        extra_keys = {EXPLICIT_KEYS: self._explicit_keys, CRYSTAL_KEY: crystal}
        return self.config.model_dump(mode="json") | extra_keys

    def describe(self) -> dict[str, Any]:
        """Return the facts that `campaign check` shows, as JSON."""
        config = self.config
        pool = self.preview
        slab_count = pool.table["surface"].nunique() if self.references.has_reference_jobs else 0
        atom_counts = [len(slab) for slab in pool.slabs]
        reactions = self.references.get_reactions(get_adsorbate_numbers(pool))
        facts = {
            "directory": str(config.directory),
            "candidates": len(pool),
            "groups": pool.table["group"].nunique(),
            "clean_slabs": slab_count,
            "slab_atoms": {"least": min(atom_counts), "most": max(atom_counts)},
            **self._source_facts,
            "references": {name: reaction.equation for name, reaction in reactions.items()},
            "first_jobs": [f"{job.role} {job.name}" for job in self._first_jobs],
            "calculations_for_all": len(pool) + slab_count + len(self._first_jobs),
            "budget": config.budget.model_dump(exclude_none=True),
            "sample_candidate": pool.table["name"].iat[0],
            "simulator": self._simulator_facts,
            "potential": self.potential
            and {
                "model": self.potential.label,
                "fine_tune": self.fine_tunes,
                "prerelaxed": "all" if len(pool) <= MAX_WHOLE_POOL_ROWS else "as needed",
                "unsupported_elements": self._find_unsupported_elements(self.potential),
            },
        }
        if self.search_count:  # the preview holds only placeholders for what the searches will find
            facts |= dict.fromkeys(["candidates", "calculations_for_all", "sample_candidate"])
        if script := build_worker_script(config.cluster, ADSORBED, config.directory):
            facts["cluster"] = {"kind": config.cluster.kind, "files": {"job script": script}}
        return facts

    def _resolve_potential(self) -> PotentialSource | None:
        config = self.config
        is_dft = config.simulator is None or config.simulator.code in DFT_CODES
        source = resolve_potential(config.potential, config.file_directory, is_dft)
        if source is None or not (unsupported := self._find_unsupported_elements(source)):
            return source
        message = f"{source.label} has no parameters for {', '.join(unsupported)}"
        pool = self.preview
        numbers = [atomic_numbers[symbol] for symbol in unsupported]
        is_covered = [
            not np.isin([*placement.numbers, *pool.slabs[placement.slab].numbers], numbers).any()
            for placement in pool.placements
        ]
        if any(is_covered):
            log.warning("%s; candidates that contain these are not pre-relaxed", message)
            return source
        if config.potential.model != "auto":
            raise InputError(f'potential.model: {message}; name another potential, or "none"')
        log.warning("Running without the potential: %s", message)
        return None

    def _find_unsupported_elements(self, source: PotentialSource) -> list[str]:
        return source.find_unsupported(chemical_symbols[number] for number in self.preview.get_elements())

    def _make_simulator(self) -> Simulator | None:
        config = self.config.simulator
        if config is None:
            return None
        stored_settings = {key: value for session in self.sessions for key, value in session.settings.items()}
        is_same_code = stored_settings.get("simulator.code") == config.code
        if is_same_code and get_code_spec(config.code).pseudopotential_variable:
            config = pin_pseudopotentials(config, stored_settings)  # keeps the first default cutoffs
        return make_simulator(config)

    def _make_reference_scheme(self) -> ReferenceScheme:
        if self.simulator and not self.simulator.needs_references:
            return ReplayReferenceScheme()
        return GasReferenceScheme(self.config.references)

    def _check_budget(self) -> None:
        jobs_per_candidate = 2 if self.references.has_reference_jobs else 1  # with its clean slab
        required_count = len(self._first_jobs) + jobs_per_candidate
        limit = self.config.budget.calculations
        if limit is not None and limit < required_count:
            raise InputError(
                f"budget.calculations: one energy with its references takes {required_count}; raise it"
            )
        if self.config.budget.force_calls and not self.references.has_reference_jobs:
            raise InputError("budget.force_calls: a replay makes no force calls; use budget.calculations")


def _check_surrogate(config: Config) -> None:
    model_directory = config.surrogate.start_from
    if model_directory and (
        model_directory == config.directory or not (model_directory / MODEL_FILE).is_file()
    ):
        raise InputError(
            "surrogate.start_from: name the directory of a trained model or of another campaign, "
            f"not {model_directory}"
        )
    if config.surrogate.is_plugin:
        config.surrogate.create_plugin()


def _read_sessions(directory: Path) -> list[DriverSession]:
    """Return the stored sessions that constrain the next one.

    A blank store has none, because it is recreated. Settings are dropped if they gave only failures.
    """
    store = Store.open(directory)
    if store is None:
        return []
    with closing(store):
        sessions = [] if store.is_blank() else store.read_sessions()
        if store.has_binding_jobs():
            return sessions
        return [replace(session, settings={}) for session in sessions]
