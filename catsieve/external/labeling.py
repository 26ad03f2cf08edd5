"""Pairing an imported adsorbed slab with its clean slab, to make a training label of it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ase import Atoms
from ase.symbols import symbols2numbers

from catsieve.core.atoms_json import encode_atoms
from catsieve.core.job_kinds import ADSORBED
from catsieve.core.jobs import ADSORBATE_TAG, Job
from catsieve.external.campaign_index import CampaignIndex
from catsieve.external.matching import RMSD_MARGIN_ANGSTROM, SurfaceAlignments, align_with_slab
from catsieve.external.settings_groups import sort_partners
from catsieve.external.settings_policy import SettingsPolicy
from catsieve.external.site_matching import AdsorbateAlignment
from catsieve.external.slab_alignment import SlabGeometry
from catsieve.simulators.anomalies import find_anomaly
from catsieve.simulators.contacts import get_adsorbate_mask
from catsieve.simulators.outputs.settings_comparison import (
    are_settings_compatible,
    describe_settings_difference,
)
from catsieve.storage.archive import ImportedRun, StructureKind, TrainingLabel
from catsieve.structures.slabs import SLAB_PBC
from catsieve.structures.smiles import identify_adsorbate, identify_species

MAX_LABEL_FORCE = 0.25  # eV/Å: a single point with more force gives no adsorption energy, even as a label
ASSUMED_START_OFFSET = [0, 0, 4.0]  # Å: an unknown start of an adsorbate, relative to its final position


class CleanSlabPair(NamedTuple):
    """The clean slab of an adsorbed slab."""

    alignment: AdsorbateAlignment
    atoms: Atoms  # relaxed, in the frame of `alignment`
    energy: float  # eV
    origin: str
    has_confirmed_settings: bool


class CleanSlabFinder:
    """Searches the imported `clean_runs` for the clean slab of another run."""

    def __init__(self, index: CampaignIndex, clean_runs: Iterable[ImportedRun]) -> None:
        self._index = index
        self._get_final_geometry = cache(lambda run: SlabGeometry.from_atoms(run.atoms))
        self._runs_by_substrate = defaultdict(list)
        for run in clean_runs:
            self._runs_by_substrate[index.get_substrate_key(symbols2numbers(run.formula))].append(run)

    def find_pair(self, run: ImportedRun, geometry: SlabGeometry) -> CleanSlabPair | None:
        """Return the smallest slab that leaves one molecule of `geometry`: OH on Cu, not H on Cu with O.

        If there is none, and `run` is known to have an adsorbate, a slab that leaves fragments qualifies.
        """
        compatible = (
            clean_run
            for clean_run in self._find_smaller_runs(geometry)
            if are_settings_compatible(clean_run.physics, run.physics)
        )
        aligned = {}
        for clean_run in sort_partners(run, compatible):
            if alignment := self._align(clean_run, geometry):
                aligned[clean_run] = alignment
        options = [clean_run for clean_run, alignment in aligned.items() if _holds_one_molecule(alignment)]
        if not options and run.structure_kind is StructureKind.ADSORBED:
            options = list(aligned)
        if not options:
            return None
        max_rmsd = min(aligned[option].rmsd for option in options) + RMSD_MARGIN_ANGSTROM
        best = min(
            options,
            key=lambda option: (-len(aligned[option].adsorbate_indices), aligned[option].rmsd > max_rmsd),
        )
        clean = aligned[best].clean
        atoms = Atoms(clean.numbers, clean.end, cell=clean.cell, pbc=SLAB_PBC)
        return CleanSlabPair(aligned[best], atoms, best.energy, best.origin, best.has_confirmed_settings)

    def describe_missing_pair(self, run: ImportedRun, geometry: SlabGeometry) -> str:
        """Return why `find_pair` found no clean slab for `run` and its `geometry`."""
        for clean_run in self._find_smaller_runs(geometry):
            if not are_settings_compatible(clean_run.physics, run.physics) and self._align(
                clean_run, geometry
            ):
                difference = describe_settings_difference(run.physics, clean_run.physics)
                difference = difference or "only one records its settings"
                return f"its clean slab {clean_run.origin} has other physics: {difference}"
        return "no clean slab with its cell, fixed atoms and physics has been added"

    def _find_smaller_runs(self, geometry: SlabGeometry) -> Iterable[ImportedRun]:
        runs = self._runs_by_substrate[self._index.get_substrate_key(geometry.numbers)]
        return (run for run in runs if len(run.atoms) < len(geometry.numbers))

    def _align(self, clean_run: ImportedRun, geometry: SlabGeometry) -> AdsorbateAlignment | None:
        return align_with_slab(self._index, self._get_final_geometry(clean_run), geometry)


class RunLabeler:
    """Makes training labels of adsorbed slabs, whether or not they are candidates.

    Their clean slabs are the campaign's results in `index`, or else runs in `archive`.
    """

    def __init__(self, index: CampaignIndex, policy: SettingsPolicy, archive: Sequence[ImportedRun]) -> None:
        self._index = index
        self._policy = policy
        clean_runs = (
            run
            for run in archive
            if run.structure_kind is StructureKind.SLAB and _is_relaxed(run) and not run.anomaly
        )
        self._clean_slabs = CleanSlabFinder(index, clean_runs)

    def assign_label(self, run: ImportedRun, alignments: SurfaceAlignments) -> None:
        """Set `run.label`, or else its `anomaly` or `reason`. `alignments` has its surfaces in the campaign.

        A foreign slab that looks clean is tried too, as it may be another slab with an adsorbate.
        """
        if run.structure_kind is StructureKind.SLAB and alignments:
            return
        alignment = alignments.get(run.surface or "")
        geometry = alignment.run if alignment else SlabGeometry.from_run(run)
        if not _is_relaxed(run):
            _append_reason(run, f"it is not relaxed: a force of {run.force:.2f} eV/Å is left")
            return
        if alignment and not run.matched_name:
            start = self._index.get_template(run.surface) + alignment.build_adsorbate(geometry.start)
            self._check_campaign_settings(run, start)
        pair = self._pair_with_campaign_slab(run, alignment) if alignment else None
        pair = pair or self._clean_slabs.find_pair(run, geometry)
        if pair:
            self._label_pair(run, pair)
        elif run.structure_kind is StructureKind.ADSORBED:
            _append_reason(run, self._clean_slabs.describe_missing_pair(run, geometry))

    def _check_campaign_settings(self, run: ImportedRun, start: Atoms) -> None:
        job = Job(ADSORBED.name, "", start)
        run.has_campaign_settings = self._policy.find_settings_mismatch(run, job) is None

    def _pair_with_campaign_slab(
        self, run: ImportedRun, alignment: AdsorbateAlignment
    ) -> CleanSlabPair | None:
        result = self._index.get_clean_slab_result(run.surface) if run.has_campaign_settings else None
        if result is None or result.total_energy is None:
            return None
        atoms = result.atoms or self._index.get_template(run.surface)
        return CleanSlabPair(alignment, atoms, result.total_energy, f"the campaign's {run.surface}", True)

    def _label_pair(self, run: ImportedRun, pair: CleanSlabPair) -> None:
        index = self._index
        alignment = pair.alignment
        clean = Atoms(pair.atoms.numbers, pair.atoms.positions, cell=pair.atoms.cell, pbc=pair.atoms.pbc)
        adsorbate = alignment.build_adsorbate(alignment.run.start)
        formula = adsorbate.get_chemical_formula()
        frame = clean + adsorbate
        end = alignment.build_final_slab(clean) + alignment.build_adsorbate(alignment.run.end)
        if run.matched_name:  # the surrogate sees a candidate as its unrelaxed start
            frame = index.pool.build_atoms(index.rows_by_name[run.matched_name])
            frame.set_tags(get_adsorbate_mask(frame) * ADSORBATE_TAG)
        elif _holds_one_molecule(alignment):
            start = frame.copy()
            start.positions[len(clean) :] += 0 if run.start_geometry else ASSUMED_START_OFFSET
            run.anomaly = find_anomaly(ADSORBED, start, end)
        elif run.start_geometry is None and index.has_adsorbate(adsorbate.numbers):
            run.anomaly = f"dissociated: the {formula} on its slab is not one molecule"
        else:  # the fragments were placed there, which is coadsorption
            _append_reason(run, f"the {formula} on its slab is not one molecule")
            return
        if run.anomaly:
            return
        identity = identify_adsorbate(end, len(adsorbate))
        if identity is None:
            _append_reason(run, "what is on its slab is not one molecule")
            return
        if run.surface is None:
            self._check_campaign_settings(run, frame)
        run.species = identity.species
        has_known_slab_settings = pair.has_confirmed_settings or bool(run.physics.get("code"))
        run.label = TrainingLabel(
            frame=encode_atoms(frame),
            adsorbate=index.adsorbate_names.get(identity.species, identity.species),
            formula=formula,
            smiles=identity.smiles,
            slab_energy=pair.energy,
            slab_origin=pair.origin,
            has_campaign_settings=run.has_campaign_settings and has_known_slab_settings,
        )


def _is_relaxed(run: ImportedRun) -> bool:
    force = min(run.force or 0.0, run.force_tolerance or MAX_LABEL_FORCE + 1)
    return force <= MAX_LABEL_FORCE and not run.is_first_call


def _holds_one_molecule(alignment: AdsorbateAlignment) -> bool:
    """Return whether the adsorbate's atoms are connected in the run's first known geometry."""
    return "." not in identify_species(alignment.build_adsorbate(alignment.run.start))


def _append_reason(run: ImportedRun, reason: str) -> None:
    if not run.job_key:
        run.reason = f"{run.reason}; {reason}"
