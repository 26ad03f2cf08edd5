"""Classifying imported runs as results of the campaign's jobs, as training labels, or as neither."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.symbols import symbols2numbers

from catsieve.core.job_kinds import ADSORBED, GAS
from catsieve.core.jobs import Job, Result, Step
from catsieve.external.campaign_index import NONMETAL_NUMBERS, CampaignIndex
from catsieve.external.labeling import RunLabeler
from catsieve.external.matching import (
    JobMatch,
    SurfaceAlignments,
    align_with_surfaces,
    match_bulk,
    match_candidate,
    match_clean_slabs,
    match_gas,
    match_issued_start,
)
from catsieve.external.settings_policy import SettingsPolicy
from catsieve.external.slab_alignment import SlabGeometry
from catsieve.simulators.outputs.settings_comparison import are_settings_compatible
from catsieve.simulators.relaxation import estimate_relaxation, make_converged_result
from catsieve.simulators.spin import compute_initial_moments
from catsieve.storage.archive import ImportedRun, StructureKind
from catsieve.structures.slabs import LAYER_GAP_ANGSTROM
from catsieve.structures.smiles import identify_species

KIND_ORDER = tuple(StructureKind)  # an adsorbed slab is checked against the result of its clean slab
SAME_RUN_TOLERANCE_EV = 1e-5  # a copy of a result, perhaps in another format, must not become a second label
UNMATCHED_REASONS = {
    StructureKind.BULK: "it is not a crystal that the campaign relaxes",
    StructureKind.GAS: "it is none of the campaign's references",
    StructureKind.SLAB: "it is none of the campaign's surfaces, in cell, thickness and fixed atoms",
    StructureKind.ADSORBED: "it is not clearly one of the candidates",
    StructureKind.OTHER: "it is neither a molecule, a slab nor a crystal",
}
UNRELAXED_CELL_REASON = (
    "it is on the unrelaxed cell of candidates.bulk, and this campaign relaxes the bulk: to rank it, add it"
    " to a new `directory` with candidates.relax_bulk = false"
)
UNKNOWN_SUBLATTICE_REASON = (
    "it is not clearly one of the candidates, and records no magnetic moments to identify its spin sublattice"
)
HAS_RESULT_REASON = "the campaign has a result for it already"
MISPLACED_FIRST_CALL_REASON = "it is a single point, but not at the geometry that was issued"
AWAITS_BULK_REASON = "the campaign's surfaces are cut once its bulk is relaxed: add the run again then"


class ImportedResult(NamedTuple):
    """A job, its result, and where that was read."""

    job: Job
    result: Result
    origin: str


class Classification(NamedTuple):
    """What importing a set of runs changes. Nothing of it is stored yet.

    Attributes:
        runs: The archive's run for each imported one, which may be a copy from an earlier import.
        archive: All runs, old and new.
        changed_records: The archive records that are new, or differ from the stored ones.
        results: The new results of the campaign's jobs.
        trajectories: The digest, atoms and force calls of each new run that has any and is no first call.
        adoption_note: The physical settings that the campaign adopted, if it did, for the user.
    """

    runs: list[ImportedRun]
    archive: list[ImportedRun]
    changed_records: list[dict[str, Any]]
    results: list[ImportedResult]
    trajectories: list[tuple[str, Atoms, Sequence[Step]]]
    adoption_note: str | None


class RunClassifier:
    """Classifies one set of new runs against the jobs in `index`, and the earlier runs in `archive`."""

    def __init__(self, index: CampaignIndex, policy: SettingsPolicy, archive: Sequence[ImportedRun]) -> None:
        self._index = index
        self._policy = policy
        self._archive = {run.digest: run for run in archive}
        self._results: list[ImportedResult] = []

    def classify(self, new_runs: Sequence[ImportedRun]) -> Classification:
        """Classify `new_runs`, and each archived run that they or new candidates may affect, in place."""
        stored_records = {digest: run.to_record() for digest, run in self._archive.items()}
        runs = self._merge_into_archive(new_runs)
        archive = list(self._archive.values())
        pending = self._select_pending(runs)

        matches = {}
        alignments = {}
        for run in pending:
            matches[run], alignments[run] = self._match_run(run)
        adoption_note = self._policy.adopt_settings([run for run in pending if run.matched_name])
        # Of several runs of one job, the issued one is its result, or else the lowest in energy.
        pending.sort(
            key=lambda run: (KIND_ORDER.index(run.structure_kind), run.marker_key is None, run.energy)
        )
        pending.sort(key=lambda run: run.is_first_call)  # needless if its job is relaxed in the same import
        for run in pending:
            apply_match = self._apply_first_call if run.is_first_call else self._apply_match
            for match in matches[run]:
                apply_match(run, match)
        labeler = RunLabeler(self._index, self._policy, archive)
        for run in pending:
            if run.structure_kind.has_slab and not (run.anomaly or run.is_first_call):
                labeler.assign_label(run, alignments[run])

        records = (run.to_record() for run in archive)
        changed_records = [record for record in records if record != stored_records.get(record["digest"])]
        trajectories = [
            (run.digest, run.atoms, run.trajectory)
            for run in runs
            if run.trajectory and not run.is_first_call
        ]
        return Classification(runs, archive, changed_records, self._results, trajectories, adoption_note)

    def _merge_into_archive(self, new_runs: Sequence[ImportedRun]) -> list[ImportedRun]:
        """Add those of `new_runs` that the archive lacks, and return the archive's run for each."""
        runs_by_energy = defaultdict(list)
        for run in self._archive.values():
            runs_by_energy[run.energy].append(run)
        merged = []
        for run in new_runs:
            archived = self._archive.get(run.digest)
            if archived is None:
                archived = _find_older_record(run, runs_by_energy[run.energy])
                if archived is None:
                    archived = self._archive[run.digest] = run
                archived.physics = run.physics
            archived.has_confirmed_settings = archived.has_confirmed_settings or run.has_confirmed_settings
            if not archived.marker_key:
                archived.marker_key = run.marker_key
                archived.issued_positions = run.issued_positions
                archived.is_first_call = run.is_first_call and not archived.job_key
            archived.trajectory = run.trajectory
            merged.append(archived)
        return merged

    def _select_pending(self, runs: Sequence[ImportedRun]) -> list[ImportedRun]:
        """Return the archive's runs that may now gain a clean slab, a job, or the campaign's settings."""

        def get_substrate_key(run: ImportedRun) -> bytes:
            return self._index.get_substrate_key(symbols2numbers(run.formula))

        def is_pending(run: ImportedRun) -> bool:
            is_unpaired = run.label is None and run.structure_kind.has_slab
            if is_unpaired and get_substrate_key(run) in new_substrate_keys:
                return True
            has_new_pool = run.pool_size != len(self._index.pool)
            return not run.job_key and (
                run in imported or run.structure_kind is StructureKind.GAS or has_new_pool
            )

        imported = set(runs)
        new_substrate_keys = set(map(get_substrate_key, runs))
        return list(filter(is_pending, self._archive.values()))

    def _match_run(self, run: ImportedRun) -> tuple[list[JobMatch], SurfaceAlignments]:
        """Reset the classification of `run`, and return the jobs and surfaces that have its structure."""
        index = self._index
        if run.job_key:
            return [], align_with_surfaces(index, SlabGeometry.from_run(run))
        run.matched_name = None
        run.surface = None
        run.label = None
        run.anomaly = None
        run.has_campaign_settings = False
        run.pool_size = len(index.pool)

        alignments: SurfaceAlignments = {}
        options: Sequence[JobMatch | None] = []
        if run.structure_kind is StructureKind.BULK:
            options = [match_bulk(index, run)]
        elif run.structure_kind is StructureKind.GAS:
            run.species = identify_species(run.atoms)
            options = [match_gas(index, run, self._policy.config.gas_vacuum)]
        elif run.structure_kind.has_slab:
            geometry = SlabGeometry.from_run(run)
            alignments = align_with_surfaces(index, geometry)
            run.surface = next(iter(alignments), None)
            issued = match_issued_start(index, run, geometry)
            if issued:
                run.structure_kind = StructureKind(issued.job.role)
                if issued.job.name in index.rows_by_surface:
                    run.surface = issued.job.name
                options = [issued]
            elif run.is_first_call:
                run.reason = MISPLACED_FIRST_CALL_REASON
                return [], alignments
            elif _has_adsorbate(geometry, alignments):
                run.structure_kind = StructureKind.ADSORBED
                options = [match_candidate(index, run, alignments)]
            else:
                run.structure_kind = StructureKind.SLAB
                options = match_clean_slabs(index, run, alignments)

        run.reason = self._describe_unmatched(run, alignments)  # until `_apply_match` replaces it
        matches = [match for match in options if match]
        if matches:
            run.matched_name = matches[0].job.name
            if run.structure_kind is StructureKind.ADSORBED:
                run.surface = index.get_surface_name(index.rows_by_name[run.matched_name])
        return matches, alignments

    def _describe_unmatched(self, run: ImportedRun, alignments: SurfaceAlignments) -> str:
        index = self._index
        if any(item.has_adsorbate and item.has_unknown_sublattices for item in alignments.values()):
            return UNKNOWN_SUBLATTICE_REASON
        if alignments or not run.structure_kind.has_slab:
            return UNMATCHED_REASONS[run.structure_kind]
        if index.bulk_jobs and align_with_surfaces(index.unrelaxed, SlabGeometry.from_run(run)):
            return UNRELAXED_CELL_REASON
        return AWAITS_BULK_REASON if index.awaits_bulk else UNMATCHED_REASONS[StructureKind.SLAB]

    def _apply_match(self, run: ImportedRun, match: JobMatch) -> None:
        """Make `run` the result of `match.job`, or set `run.reason` to why it is not."""
        job = match.job
        start = self._build_reference_geometry(run, match)
        result = make_converged_result(job.kind, start, match.end, run.energy, run.step_count)
        if result.state != "done" and not match.is_start_matched:
            run.matched_name = None
            return
        run.anomaly = result.reason
        mismatch = self._policy.find_settings_mismatch(run, job)
        run.has_campaign_settings = mismatch is None
        rejection = mismatch or match.rejection_reason or self._policy.find_loose_tolerance(run, job)
        # An anomalous reference that the campaign did not issue must not exclude surfaces, or halt it.
        if run.anomaly and job.kind is not ADSORBED and run.marker_key != job.key:
            rejection = run.anomaly
        existing = self._index.get_done_result(job.key)
        if (
            not rejection
            and existing
            and abs((existing.total_energy or 0.0) - run.energy) < SAME_RUN_TOLERANCE_EV
        ):
            self._mark_as_result(run, job)
            return
        if not rejection and (existing or (job.key in self._index.new_results and run.anomaly)):
            rejection = HAS_RESULT_REASON
        if rejection:
            run.reason = None if run.job_key else rejection  # it may be the result of an equivalent surface
            return
        notes = (
            result.notes if run.is_convergence_checked else (*result.notes, "its convergence was not checked")
        )
        self._add_result(run, job, replace(result, notes=notes))

    def _apply_first_call(self, run: ImportedRun, match: JobMatch) -> None:
        """Pause `match.job` with the estimate from the single point `run`, or set `run.reason`."""
        job = match.job
        step = match.first_call
        mismatch = self._policy.find_settings_mismatch(run, job)
        run.has_campaign_settings = mismatch is None
        run.reason = mismatch or self._policy.find_loose_tolerance(run, job)
        if not (run.reason or self._index.awaits_first_call(job.key)):
            run.reason = HAS_RESULT_REASON
        if run.reason or step is None:  # an archived run has no forces until it is added again
            return
        head_start = (step.positions - job.atoms.positions).tolist()
        hinted_job = replace(job, head_start=head_start, potential=self._index.potential_record)
        result = estimate_relaxation(hinted_job, self._policy.config, [step])
        if result.atoms is not None and match.end.has("initial_magmoms"):
            result.atoms.set_initial_magnetic_moments(match.end.get_initial_magnetic_moments())
        self._add_result(run, job, result)

    def _add_result(self, run: ImportedRun, job: Job, result: Result) -> None:
        result = replace(result, facts={"version": run.version} if run.version else {})
        self._results.append(ImportedResult(job, result, run.origin))
        self._index.new_results[job.key] = result
        self._mark_as_result(run, job)
        self._policy.register_result(run)

    def _mark_as_result(self, run: ImportedRun, job: Job) -> None:
        run.job_key = run.job_key or job.key
        run.reason = None
        run.simulator_settings = self._policy.simulator_settings

    def _build_reference_geometry(self, run: ImportedRun, match: JobMatch) -> Atoms:
        """Return the start that the anomaly checks compare `match.end` with.

        It has the end's magnetic moments wherever the campaign knows none, so that those are not compared.
        """
        job = match.job
        end = match.end
        if job.kind is GAS:  # its bonds are the molecule's, or it would not have matched
            return Atoms(end.numbers, end.positions, magmoms=compute_initial_moments(job, "auto"))
        start = job.atoms.copy()
        moments = end.get_initial_magnetic_moments()
        clean = self._index.get_clean_slab_result(run.surface) if job.kind is ADSORBED else None
        if clean and clean.atoms:
            start.positions[: len(clean.atoms)] = clean.atoms.positions
            if moments.any() and clean.atoms.has("initial_magmoms"):
                moments[: len(clean.atoms)] = clean.atoms.get_initial_magnetic_moments()
        start.set_initial_magnetic_moments(moments)
        return start


def _find_older_record(run: ImportedRun, same_energy_runs: Iterable[ImportedRun]) -> ImportedRun | None:
    """Return the record of `run` from a version that parsed fewer settings, and so gave it another digest."""
    for old in same_energy_runs:
        is_same_geometry = old.formula == run.formula and np.allclose(
            old.atoms.positions, run.atoms.positions
        )
        is_subset = old.physics.keys() <= run.physics.keys()
        if is_same_geometry and is_subset and are_settings_compatible(old.physics, run.physics):
            return old
    return None


def _has_adsorbate(geometry: SlabGeometry, alignments: SurfaceAlignments) -> bool:
    """Return whether a slab has an adsorbate. On a foreign slab, that is a nonmetal that protrudes."""
    if alignments:
        return any(alignment.has_adsorbate for alignment in alignments.values())
    for heights in (geometry.end[:, 2], -geometry.end[:, 2]):
        lower_numbers = geometry.numbers[heights < np.median(heights)]
        is_foreign = np.isin(geometry.numbers, np.setdiff1d(NONMETAL_NUMBERS, lower_numbers))
        if (
            0 < is_foreign.sum() < len(is_foreign)
            and heights[is_foreign].max() > heights[~is_foreign].max() + 2 * LAYER_GAP_ANGSTROM
        ):
            return True
    return False
