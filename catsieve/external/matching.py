"""Finding the campaign's job that has the structure of an imported run. An ambiguous run matches none."""

from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.geometry import find_mic
from scipy.linalg import polar
from scipy.optimize import linear_sum_assignment

from catsieve.core.atoms_json import decode_atoms
from catsieve.core.job_kinds import ADSORBED, CLEAN_SLAB
from catsieve.core.jobs import Job, Step
from catsieve.external.campaign_index import CampaignIndex
from catsieve.external.conversion import compute_vacuum_widths
from catsieve.external.site_matching import (
    EXACT_SCORE,
    AdsorbateAlignment,
    SiteFit,
    fit_sites,
    select_unambiguous_fit,
)
from catsieve.external.slab_alignment import SlabGeometry, find_slab_alignments
from catsieve.simulators.contacts import get_adsorbate_mask
from catsieve.simulators.spin import compute_initial_moments
from catsieve.storage.archive import ImportedRun
from catsieve.structures.constraints import get_fixed_mask
from catsieve.structures.slabs import compute_upright_pose, unwrap_molecule
from catsieve.structures.smiles import identify_species

EQUAL_FIT_TOLERANCE_ANGSTROM = 0.02  # two surfaces that fit a run equally well are one under two names
RMSD_MARGIN_ANGSTROM = 0.1  # alignments within this of the best RMSD are all considered
MOMENT_RMSD_MARGIN = 0.05  # μB: the same for the magnitudes of the magnetic moments
MAX_RMSD_ANGSTROM = 0.35  # more is a different reconstruction
MAX_ISSUED_RMSD_ANGSTROM = 0.005  # from the issued start, which a file has rounded
MAX_STRAIN = 0.1  # of a relaxed crystal, relative to the given cell
MAX_MARKED_STRAIN = 0.4  # the same for the issued job: a layered crystal may expand by a quarter
MIN_RELAXATION_STRAIN = 1e-5  # less is the rounding of the given cell in an output file
MAX_BULK_DISPLACEMENT_ANGSTROM = 0.5
SUFFICIENT_IMAGE_DISTANCE_ANGSTROM = 8  # between a molecule and its periodic images
UNRELAXED_BULK_REASON = (
    "its cell was not relaxed; if candidates.bulk is relaxed already, set candidates.relax_bulk = false"
)

SurfaceAlignments = dict[str, AdsorbateAlignment]  # by surface name


@dataclass(frozen=True, eq=False)
class JobMatch:
    """A job that has the structure of a run.

    Attributes:
        job: The campaign's job.
        end: The run's final geometry, in the job's atom order and frame.
        is_start_matched: Whether the run started as the job does, so that an anomaly is the job's too.
        rejection_reason: Why the run still cannot be the job's result.
        first_call: The run's force call in the job's atom order and frame, if it is the job's first call.
    """

    job: Job
    end: Atoms
    is_start_matched: bool = True
    rejection_reason: str | None = None
    first_call: Step | None = None


def align_with_surfaces(index: CampaignIndex, geometry: SlabGeometry) -> SurfaceAlignments:
    """Return the surfaces in `index` that `geometry` fits best, with or without an adsorbate."""
    alignments = {}
    for surface in index.find_similar_surfaces(geometry.numbers):
        if alignment := align_with_slab(index, index.get_slab_geometry(surface), geometry):
            alignments[surface] = alignment
    # An oxide's O-rich termination is a clean slab, and not O on the other termination.
    clean = {surface: alignment for surface, alignment in alignments.items() if not alignment.has_adsorbate}
    alignments = clean or alignments
    best_rmsd = min((alignment.rmsd for alignment in alignments.values()), default=0.0)
    max_rmsd = min(best_rmsd + EQUAL_FIT_TOLERANCE_ANGSTROM, MAX_RMSD_ANGSTROM)
    alignments = {surface: item for surface, item in alignments.items() if item.rmsd <= max_rmsd}
    return _select_by_moments(alignments) if alignments and geometry.spin_signs.any() else alignments


def align_with_slab(
    index: CampaignIndex, clean: SlabGeometry, geometry: SlabGeometry
) -> AdsorbateAlignment | None:
    """Align `geometry` with the slab `clean`. Returns None if the other atoms cannot be an adsorbate."""
    alignments = find_slab_alignments(clean, geometry)
    if not alignments or not index.may_adsorb(geometry.numbers[alignments.extra_indices[0]]):
        return None
    has_same_adsorbate = (alignments.extra_indices == alignments.extra_indices[0]).all(axis=1)
    is_close = alignments.rmsds <= alignments.rmsds[0] + RMSD_MARGIN_ANGSTROM
    alignments = alignments[has_same_adsorbate & is_close]
    # Magnetic order lowers the symmetry: keep the alignments that preserve it best, up to a global spin flip.
    agreement = np.abs(geometry.spin_signs[alignments.slab_indices] @ clean.spin_signs)
    alignments = alignments[agreement == agreement.max()]
    # The sublattices of a ferrimagnet differ in magnitude, so a spin flip does not exchange them.
    moment_rmsds = AdsorbateAlignment(clean, geometry, alignments).moment_rmsds
    is_closest = moment_rmsds <= moment_rmsds.min() + MOMENT_RMSD_MARGIN
    return AdsorbateAlignment(clean, geometry, alignments[is_closest])


def match_issued_start(index: CampaignIndex, run: ImportedRun, geometry: SlabGeometry) -> JobMatch | None:
    """Return the job in the marker of `run`, if `geometry` begins at `run.issued_positions`.

    A pre-relaxed start may be on another candidate's site, or far from its template, so only this finds it.
    """
    key = run.marker_key
    if key is None or key not in index.results or run.issued_positions is None:
        return None
    job = index.get_job(key, run.atoms)
    issued = job.atoms.copy()
    if np.shape(run.issued_positions) != issued.positions.shape or len(run.atoms) != len(issued):
        return None
    issued.positions = run.issued_positions
    alignment = align_with_slab(index, SlabGeometry.from_surface(issued), geometry)
    if alignment is None or alignment.rmsd > MAX_ISSUED_RMSD_ANGSTROM:
        return None

    end = alignment.build_final_slab(issued)
    is_adsorbate = get_adsorbate_mask(end)
    if job.kind.has_adsorbate:  # its atoms may have moved by over half a cell
        end.positions[is_adsorbate] = unwrap_molecule(end.positions[is_adsorbate], end.cell.array)
    atom_order = alignment.slab_alignments.slab_indices[0]
    _copy_moments(run, end, atom_order)
    if not (run.is_first_call and run.trajectory):
        return JobMatch(job, end)
    rotation = compute_upright_pose(run.atoms).rotation @ alignment.slab_alignments.rotations[0]
    forces = run.trajectory[0].forces[atom_order] @ rotation
    return JobMatch(job, end, first_call=Step(end.positions, run.energy, forces))


def match_clean_slabs(
    index: CampaignIndex, run: ImportedRun, alignments: SurfaceAlignments
) -> list[JobMatch]:
    """Return the clean-slab job of each surface in `alignments`, starting with the one in `run`'s marker.

    A verification job repeats a surface under another name, so only the marker identifies it.
    """
    marker_key = run.marker_key
    is_verification = (
        marker_key is not None
        and marker_key in index.results
        and marker_key[0] == CLEAN_SLAB.name
        and marker_key[1] not in index.rows_by_surface
    )
    matches = []
    for surface, alignment in alignments.items():
        template = index.get_template(surface)
        end = alignment.build_final_slab(template)
        _copy_moments(run, end, alignment.slab_alignments.slab_indices[0])
        if marker_key and is_verification:
            job = index.get_job(marker_key, end)
            if np.array_equal(job.atoms.numbers, end.numbers):
                return [JobMatch(job, end)]
        else:
            job = index.get_job(CLEAN_SLAB.get_key(surface), template)
            reason = _find_order_mismatch(run, job, alignment)
            if len(alignments) > 1 and alignment.has_unknown_sublattices and job.key != marker_key:
                reason = "it fits several surfaces, and records no magnetic moments to distinguish them"
            matches.append(JobMatch(job, end, rejection_reason=reason))
    return sorted(matches, key=lambda match: match.job.key != marker_key)


def match_candidate(index: CampaignIndex, run: ImportedRun, alignments: SurfaceAlignments) -> JobMatch | None:
    """Return the candidate on `alignments` that `run` started as, or else the one that it ended as."""

    def fit_all_sites(use_start: bool) -> list[SiteFit]:
        fits = []
        for surface, alignment in alignments.items():
            positions = alignment.run.start if use_start else alignment.run.end
            sites = index.get_candidate_sites(surface, alignment.adsorbate_numbers)
            fits += fit_sites(alignment, positions, sites)
        return fits

    start_fit = None
    if run.start_geometry:
        start_fit = select_unambiguous_fit(fit_all_sites(use_start=True), EXACT_SCORE)
    marked_fit = _fit_marked_candidate(index, run, alignments)
    # A run that was restarted from its last geometry starts elsewhere, and still belongs to its marker.
    if marked_fit and (
        not start_fit
        or start_fit.height_offset > EXACT_SCORE
        or marked_fit.score <= start_fit.score + EQUAL_FIT_TOLERANCE_ANGSTROM
    ):
        start_fit = marked_fit
    fit = start_fit or select_unambiguous_fit(fit_all_sites(use_start=False))
    if fit is None:
        return None

    row = fit.site.row
    alignment = fit.alignment
    start = index.pool.build_atoms(row)
    slab = alignment.build_final_slab(index.get_template(index.get_surface_name(row)), fit.alignment_index)
    end = start.copy()
    end.positions = np.vstack([slab.positions, fit.get_final_adsorbate_positions()])
    slab_indices = alignment.slab_alignments.slab_indices[fit.alignment_index]
    _copy_moments(run, end, np.concatenate([slab_indices, alignment.adsorbate_indices[fit.atom_order]]))
    job = index.get_job(ADSORBED.get_key(index.pool.table["name"].iat[row]), start)
    reason = _find_order_mismatch(run, job, alignment)
    return JobMatch(job, end, is_start_matched=start_fit is not None, rejection_reason=reason)


def match_gas(index: CampaignIndex, run: ImportedRun, gas_vacuum: float) -> JobMatch | None:
    """Return the gas job in `index` with `run.species`. `gas_vacuum` is the campaign's, in Å on each side."""
    job = next((job for job in index.gas_jobs if identify_species(job.atoms) == run.species), None)
    if job is None:
        return None
    job_ranks = np.argsort(np.argsort(job.atoms.numbers, kind="stable"))
    order = np.argsort(run.atoms.numbers, kind="stable")[job_ranks]
    end = Atoms(run.atoms.numbers[order], run.atoms.positions[order])
    moment = 0.0 if run.physics.get("spin") is False else run.physics.get("fixed_moment")
    if not isinstance(moment, float):
        moment = run.magnetization
    # If the code records no spin at all, the ground state is assumed.
    moments = compute_initial_moments(job, "auto") if moment is None else np.full(len(end), moment / len(end))
    end.set_initial_magnetic_moments(moments)

    reason = None
    image_distance = compute_vacuum_widths(run.atoms).min()
    if image_distance < min(2 * gas_vacuum - 1, SUFFICIENT_IMAGE_DISTANCE_ANGSTROM):
        reason = f"its box leaves only {image_distance:.1f} Å between images"
    elif get_fixed_mask(run.atoms).sum() > 1:
        reason = "its atoms were fixed"
    return JobMatch(job, end, rejection_reason=reason)


def match_bulk(index: CampaignIndex, run: ImportedRun) -> JobMatch | None:
    """Return the bulk job in `index` that `run` relaxes.

    `run` may be rotated, but must have the job's cell and origin, as slabs are cut from it atom by atom.
    """
    atoms = run.atoms
    for job in index.bulk_jobs:
        given = job.atoms
        if sorted(given.numbers) != sorted(atoms.numbers):
            continue
        deformation = np.linalg.solve(given.cell.array, atoms.cell.array)
        # VASP is given a left-handed cell with its vectors reversed.
        rotation, stretch = polar(deformation * np.sign(np.linalg.det(deformation)), side="left")
        max_strain = MAX_MARKED_STRAIN if run.marker_key == job.key else MAX_STRAIN
        if np.abs(stretch - np.eye(3)).max() > max_strain:
            continue
        end = given.copy()
        end.set_cell(given.cell.array @ stretch, scale_atoms=True)
        differences = atoms.positions @ rotation.T - end.positions[:, None]
        offsets = find_mic(differences.reshape(-1, 3), end.cell)[0].reshape(len(atoms), -1, 3)
        costs = np.linalg.norm(offsets, axis=-1) + 1e3 * (given.numbers[:, None] != atoms.numbers)
        assignment = linear_sum_assignment(costs)
        if costs[assignment].max() < MAX_BULK_DISPLACEMENT_ANGSTROM:
            end.positions += offsets[assignment]
            _copy_moments(run, end, assignment[1])
            # A symmetric crystal has no forces, so a single point on the given cell looks converged.
            is_strained = np.abs(stretch - np.eye(3)).max() > MIN_RELAXATION_STRAIN
            is_relaxed = (
                _has_changed_cell(run) or run.marker_key or (run.has_confirmed_settings and is_strained)
            )
            return JobMatch(job, end, rejection_reason=None if is_relaxed else UNRELAXED_BULK_REASON)
    return None


def _fit_marked_candidate(
    index: CampaignIndex, run: ImportedRun, alignments: SurfaceAlignments
) -> SiteFit | None:
    """Return the fit of the run's start to the candidate in its marker, at any distance."""
    role, name = run.marker_key or (None, None)
    row = index.rows_by_name.get(name) if role == ADSORBED.name else None
    if row is None:
        return None
    surface = index.get_surface_name(row)
    alignment = alignments.get(surface)
    if alignment is None:
        return None
    sites = [
        site for site in index.get_candidate_sites(surface, alignment.adsorbate_numbers) if site.row == row
    ]
    return next(iter(fit_sites(alignment, alignment.run.start, sites, np.inf)), None)


def _select_by_moments(alignments: SurfaceAlignments) -> SurfaceAlignments:
    """Return the surfaces whose moments fit the run best, such as one of two doped spin sublattices."""
    same_order = {surface: item for surface, item in alignments.items() if not item.has_other_magnetic_order}
    rmsds = {surface: item.moment_rmsds.min() for surface, item in (same_order or alignments).items()}
    max_rmsd = min(rmsds.values()) + MOMENT_RMSD_MARGIN
    return {surface: alignments[surface] for surface, rmsd in rmsds.items() if rmsd <= max_rmsd}


def _find_order_mismatch(run: ImportedRun, job: Job, alignment: AdsorbateAlignment) -> str | None:
    """Return why `run` has another magnetic order than `job`, or None. An issued run began with the job's."""
    if alignment.has_other_magnetic_order and run.marker_key != job.key:
        return "its magnetic order is not that of the campaign's slab"
    return None


def _has_changed_cell(run: ImportedRun) -> bool:
    if not run.start_geometry:
        return False
    return np.abs(decode_atoms(run.start_geometry).cell - run.atoms.cell.array).max() > 1e-4


def _copy_moments(run: ImportedRun, target: Atoms, atom_order: np.ndarray) -> None:
    """Give `target` the final magnetic moments of the atoms `atom_order` of `run`."""
    moments = run.atoms.get_initial_magnetic_moments()[atom_order]
    target.set_initial_magnetic_moments(moments if moments.any() else None)
