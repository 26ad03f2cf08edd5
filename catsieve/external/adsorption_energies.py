"""Adsorption energies of imported runs, from the gas runs that have the same settings."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from ase.symbols import symbols2numbers

from catsieve.acquisition.records import ExternalLabelSet
from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.core.atoms_json import decode_atoms
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import GAS, JobKey
from catsieve.core.jobs import Result
from catsieve.energetics.plausibility import MAX_UNCONFIRMED_EV, get_median
from catsieve.energetics.references import GasReferenceScheme, Reaction, ReferenceScheme
from catsieve.external.settings_groups import SettingsGroups, sort_partners
from catsieve.simulators.outputs.settings_comparison import GAS_EXEMPT_KEYS, are_settings_compatible
from catsieve.storage.archive import ImportedRun, StructureKind, TrainingLabel
from catsieve.structures.smiles import identify_species

# A label further from its adsorbate's median was paired with a run that has other, unrecorded, settings.
MAX_MEDIAN_DEVIATION_EV = 10.0


class AdsorptionEnergy(NamedTuple):
    """The adsorption energy of an imported run, and its references.

    Attributes:
        energy: In eV. If `equation` is None, it still includes the total energy of the adsorbate.
        equation: The reaction that `energy` belongs to; None if there is no gas run.
        gas_origins: Where the gas energies were read.
        uses_campaign_reaction: Whether `equation` is the campaign's reaction for this adsorbate.
        is_comparable: Whether all runs in that reaction also have the campaign's settings.
    """

    energy: float
    equation: str | None
    gas_origins: list[str]
    uses_campaign_reaction: bool = False
    is_comparable: bool = False


class _GasEnergy(NamedTuple):
    energy: float
    origin: str
    has_campaign_settings: bool


class GasReferenceResolver:
    """Finds the gas energies for imported adsorbed slabs.

    Args:
        runs: All imported runs.
        results: The campaign's results by job; None for an unfinished job.
        references: The campaign's reference scheme. In a replay, labels use the default gases.
    """

    def __init__(
        self,
        runs: Sequence[ImportedRun],
        results: Mapping[JobKey, Result | None],
        references: ReferenceScheme,
    ) -> None:
        self._results = results
        self._has_reference_jobs = references.has_reference_jobs
        self._scheme = GasReferenceScheme(references.config)
        self._get_reaction = cache(self._solve_reaction)
        self._gas_runs = defaultdict(list)  # by SMILES
        for run in runs:
            if run.structure_kind is StructureKind.GAS and not run.anomaly:
                self._gas_runs[run.species].append(run)

    def compute_adsorption_energy(self, run: ImportedRun, label: TrainingLabel) -> AdsorptionEnergy:
        """Return the adsorption energy of `run`, whose clean slab is in `label`.

        The reference is the campaign's reaction if all its gases are available, or else the adsorbate as a
        molecule, or else nothing.
        """
        binding_energy = run.energy - label.slab_energy
        if adsorption := self._apply_campaign_reaction(run, label, binding_energy):
            return adsorption
        if gas := self._find_imported_gas(run, run.species):
            equation = f"* + {label.formula} -> {label.formula}*"
            return AdsorptionEnergy(binding_energy - gas.energy, equation, [gas.origin])
        return AdsorptionEnergy(binding_energy, None, [])

    def has_references(self, label: TrainingLabel) -> bool:
        """Return whether the campaign has a result for each gas that the adsorbate of `label` needs."""
        reaction, gas_species = self._get_reaction(label.adsorbate, label.formula)
        return reaction is not None and all(map(self._find_campaign_gas, gas_species))

    def _apply_campaign_reaction(
        self, run: ImportedRun, label: TrainingLabel, binding_energy: float
    ) -> AdsorptionEnergy | None:
        reaction, gas_species = self._get_reaction(label.adsorbate, label.formula)
        # The config's energies per atom hold only for the campaign's settings.
        if reaction is None or (reaction.constant and not label.has_campaign_settings):
            return None
        gases = {}
        for name, species in gas_species.items():
            gas = self._find_campaign_gas(name) if label.has_campaign_settings else None
            gas = gas or self._find_imported_gas(run, species)
            if gas is None:
                return None
            gases[name] = gas
        gas_energies = {name: gas.energy for name, gas in gases.items()}
        # The constant is subtracted last, so that labels keep the rounding of earlier releases.
        energy = replace(reaction, constant=0.0).compute_adsorption_energy(binding_energy, gas_energies)
        has_campaign_gases = all(gas.has_campaign_settings for gas in gases.values())
        return AdsorptionEnergy(
            energy - reaction.constant,
            reaction.equation,
            [gas.origin for gas in gases.values()],
            uses_campaign_reaction=True,
            is_comparable=label.has_campaign_settings and self._has_reference_jobs and has_campaign_gases,
        )

    def _find_campaign_gas(self, name: str) -> _GasEnergy | None:
        result = self._results.get(GAS.get_key(name))
        if result is None or result.state != "done" or result.total_energy is None:
            return None
        return _GasEnergy(result.total_energy, f"the campaign's {name}", True)

    def _find_imported_gas(self, run: ImportedRun, species: str | None) -> _GasEnergy | None:
        compatible = (
            gas
            for gas in self._gas_runs[species]
            if are_settings_compatible(run.physics, gas.physics, GAS_EXEMPT_KEYS)
        )
        best = next(iter(sort_partners(run, compatible)), None)
        return None if best is None else _GasEnergy(best.energy, best.origin, best.has_campaign_settings)

    def _solve_reaction(self, adsorbate: str, formula: str) -> tuple[Reaction | None, dict[str, str]]:
        """Return the reaction and the SMILES of its gases by name; None if an element has no reference."""
        adsorbates = {adsorbate: np.array(symbols2numbers(formula))}
        try:
            reaction = self._scheme.get_reactions(adsorbates)[adsorbate]
        except InputError:
            return None, {}
        gas_jobs = self._scheme.create_gas_jobs(adsorbates)
        return reaction, {job.name: identify_species(job.atoms) for job in gas_jobs}


def build_label_sets(
    runs: Sequence[ImportedRun], resolver: GasReferenceResolver
) -> tuple[ExternalLabelSet, ...]:
    """Return the labels among `runs`, one set for each unknown offset from the campaign's energies."""
    settings_groups = SettingsGroups()
    groups = defaultdict(list)
    for run in runs:
        label = run.label
        # A result trains the surrogate as a label until the campaign has its gas energies.
        if label is None or (run.job_key and resolver.has_references(label)):
            continue
        adsorption = resolver.compute_adsorption_energy(run, label)
        reference = "" if adsorption.uses_campaign_reaction else (run.species, adsorption.equation)
        key = None if adsorption.is_comparable else (settings_groups.get_index(run), reference)
        groups[key].append((label, adsorption))
    label_sets = (_build_label_set(*zip(*group, strict=True)) for group in groups.values())
    return tuple(label_set for label_set in label_sets if label_set is not None)


def _build_label_set(
    labels: Sequence[TrainingLabel], adsorptions: Sequence[AdsorptionEnergy]
) -> ExternalLabelSet | None:
    """Return the set of the `labels` whose energies are plausible, or None if there is none."""
    energies = np.array([adsorption.energy for adsorption in adsorptions])
    adsorbates = np.array([label.adsorbate for label in labels])
    medians = {name: get_median(energies[adsorbates == name].tolist()) for name in set(adsorbates)}
    is_plausible = np.abs(energies - [medians[name] for name in adsorbates]) < MAX_MEDIAN_DEVIATION_EV
    # An adsorbate's only label has no median to be compared with.
    label_counts = Counter(adsorbates)
    for index, adsorption in enumerate(adsorptions):
        if label_counts[adsorbates[index]] == 1 and adsorption.gas_origins:
            is_plausible[index] = abs(adsorption.energy) <= MAX_UNCONFIRMED_EV
    indices = np.flatnonzero(is_plausible).tolist()
    if not indices:
        return None
    frames = []
    for index in indices:
        label = labels[index]
        frame = decode_atoms(label.frame)
        frame.info = {"name": f"added-{index}", "adsorbate": label.adsorbate, "smiles": label.smiles}
        frames.append(frame)
    # Without a gas reference, only the differences between the energies are meaningful.
    center = energies[indices].mean() if adsorptions[0].equation is None else 0.0
    return ExternalLabelSet(
        build_pool_from_frames(frames), energies[indices] - center, adsorptions[0].is_comparable
    )
