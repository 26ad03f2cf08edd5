"""Slab templates: undoped slabs with vacuum, constraints and tags, cut from a crystal or read from files."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms

from catsieve.candidates.bonding import CrystalBonds
from catsieve.candidates.config import SurfacesConfig
from catsieve.candidates.crystal import Crystal, Deformation, check_no_overlaps, format_facet
from catsieve.candidates.exposure import find_exposed_atoms, find_overlayer
from catsieve.candidates.polarity import is_metallic, is_polar
from catsieve.candidates.size_limits import check_slab_size
from catsieve.candidates.terminations import Stacking, Termination, count_repeats
from catsieve.core.errors import InputError
from catsieve.structures.constraints import get_fixed_mask, repeat_slab
from catsieve.structures.lattice import find_supercell_repeat
from catsieve.structures.slabs import (
    DEFAULT_VACUUM_ANGSTROM,
    LAYER_GAP_ANGSTROM,
    VACUUM_FRACTION_BELOW,
    assign_layers,
    flip_slab,
    orient_slab,
)
from catsieve.structures.structure_files import read_frames
from catsieve.structures.symmetry import SurfaceSymmetry

DEFAULT_THICKNESS_ANGSTROM = 8.0  # four layers of a close-packed metal
DEFAULT_IMAGE_DISTANCE_ANGSTROM = 7.0  # a 3×3 supercell of a close-packed metal
SITES_PER_ATOM = 5  # for estimates: a triangular net has six, and a square one four
ALL_POLAR_MESSAGE = (
    'every termination is polar, so candidates.polar = "exclude" leaves none; set it to "auto", or give'
    " other candidates.miller or slabs"
)
REPORT_NOTES = {
    "polar": 'a polar termination would reconstruct; candidates.polar = "include" keeps them',
    "not_intact": "the cut breaks an ion, a molecule or a sheet, or detaches an atom;"
    " candidates.keep_intact = false keeps them",
    "spin_reversed": "reversing every spin gives a termination that is kept",
    "only_polar": "kept because the facet has no other; a real surface reconstructs or takes up charge",
    "rounded_up": "candidates.layers would break an ion or a sheet, or leave a polar bottom face",
}


@dataclass(frozen=True, eq=False)
class Template:
    """One termination as an upright, undoped slab."""

    name: str
    facet: str
    termination: int  # its number within the facet, from 1
    slab: Atoms
    polar: bool
    overlayer: np.ndarray | None = None  # a mask of the pre-adsorbed atoms, if there are any
    unrelaxed_slab: Atoms | None = None  # the same atoms before the bulk was relaxed

    @property
    def reference_slab(self) -> Atoms:
        """The slab on which sites and dopant positions are found and numbered."""
        return self.unrelaxed_slab or self.slab


@dataclass(frozen=True, eq=False)
class FacetPlan:
    """A facet before its templates are built. It suffices to estimate the size of the candidate space."""

    facet: str
    stacking: Stacking
    repeat: tuple[int, int]
    atom_count: int  # of each slab; an estimate if `candidates.layers` is set
    is_listed: bool  # in `candidates.miller`

    def estimate_sizes(self, host: int, substitution_count: int) -> tuple[float, float]:
        """Estimate the facet's number of surfaces, and the total number of their sites.

        Args:
            host: The atomic number that dopants replace.
            substitution_count: The number of dopants times the number of doped layers.
        """
        primitive = self.stacking.crystal.primitive
        cell = self.stacking.cell
        surface_atom_count = cell[0, 0] * cell[1, 1] * (len(primitive) / primitive.get_volume()) ** (2 / 3)
        doped_count = substitution_count * surface_atom_count * np.mean(primitive.numbers == host)
        site_count = SITES_PER_ATOM * surface_atom_count * (1 + doped_count * np.prod(self.repeat))
        termination_count = self.stacking.estimated_termination_count
        return float(termination_count * (1 + doped_count)), float(termination_count * site_count)


class PlannedSlab(NamedTuple):
    """A selected termination, before its slab is built."""

    name: str
    facet_plan: FacetPlan
    termination_number: int
    termination: Termination
    repeat_counts: np.ndarray  # (atoms,), the number of images of each primitive atom along the normal


@dataclass
class TerminationReport:
    """The names of the terminations that were excluded or need a note, by their key in REPORT_NOTES."""

    left_out: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    kept: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def describe(self) -> dict[str, Any]:
        """Return the fields for `campaign check`, which are empty if there is nothing to report."""
        fields = {}
        for title, section in (("terminations_left_out", self.left_out), ("terminations_kept", self.kept)):
            notes = {
                key: {"names": names, "reason": REPORT_NOTES[key]} for key, names in section.items() if names
            }
            if notes:
                fields[title] = notes
        return fields


def plan_facets(crystal: Crystal, config: SurfacesConfig) -> Iterator[FacetPlan]:
    """Yield a plan for each distinct facet of `crystal` in `config.miller`, then up to `config.max_index`."""
    listed_facets = [crystal.canonicalize_facet(miller) for miller in config.miller]
    image_distance = (
        DEFAULT_IMAGE_DISTANCE_ANGSTROM if config.image_distance is None else config.image_distance
    )
    has_units = config.keep_intact and not is_metallic(crystal.primitive.numbers)
    bonds = CrystalBonds.from_crystal(crystal.primitive) if has_units else None
    for facet in dict.fromkeys(listed_facets + crystal.enumerate_facets(config.max_index or 0)):
        stacking = Stacking(crystal, facet, config.plane_tolerance, bonds)
        repeat = config.repeat or find_supercell_repeat(stacking.cell[:2], image_distance)
        atom_count = len(crystal.primitive) * math.prod(repeat)
        if config.layers:
            atom_count = atom_count * config.layers // stacking.plane_count
        else:
            atom_count *= count_repeats(stacking.cell, config.thickness or DEFAULT_THICKNESS_ANGSTROM)
        yield FacetPlan(format_facet(facet), stacking, repeat, atom_count, facet in listed_facets)


def plan_slabs(
    facet_plans: Sequence[FacetPlan], config: SurfacesConfig, report: TerminationReport
) -> list[PlannedSlab]:
    """Select the physically plausible terminations of `facet_plans`, and record the others in `report`.

    Terminations are numbered before the selection, so that no key of `config` changes what a name means.

    Raises:
        InputError: If `config.polar` excludes every termination.
    """
    primitive = facet_plans[0].stacking.crystal.primitive
    formula = primitive.get_chemical_formula("metal", empirical=True)
    avoid_polar = config.polar == "exclude" or (config.polar == "auto" and not is_metallic(primitive.numbers))
    slab_plans: list[PlannedSlab] = []
    rounded_up = []
    for index, facet_plan in enumerate(facet_plans):
        stacking = facet_plan.stacking
        is_duplicate_facet = any(
            stacking.is_spin_reversal_of(other.stacking) for other in facet_plans[:index] if other.is_listed
        )
        orbits = set()
        for number, termination in enumerate(stacking.find_terminations(), start=1):
            name = f"{formula}_{facet_plan.facet}_t{number}"
            if not termination.intact:
                report.left_out["not_intact"].append(name)
                continue
            if is_duplicate_facet or termination.orbit in orbits:
                report.left_out["spin_reversed"].append(name)
                continue
            orbits.add(termination.orbit)
            if config.layers:
                nonpolar = avoid_polar and not termination.polar
                counts = termination.count_repeats_for_layers(config.layers, config.plane_tolerance, nonpolar)
                if _count_layers(termination, counts) > config.layers:
                    rounded_up.append(name)
            else:
                counts = termination.count_repeats_for_thickness(
                    config.thickness or DEFAULT_THICKNESS_ANGSTROM
                )
            slab_plans.append(PlannedSlab(name, facet_plan, number, termination, counts))
    if avoid_polar:
        slab_plans = _drop_polar(slab_plans, config, report)
    report.kept["rounded_up"] += [plan.name for plan in slab_plans if plan.name in rounded_up]
    return slab_plans


def build_template(plan: PlannedSlab, config: SurfacesConfig, deformation: Deformation | None) -> Template:
    """Cut the slab of `plan` as `config` specifies, and apply the `deformation` of a relaxed bulk, if any.

    Raises:
        InputError: If the slab is too large, or has fewer layers than `config` requires.
    """
    name, facet_plan, number, termination, repeat_counts = plan
    if config.layers and _count_layers(termination, repeat_counts) < config.layers:
        raise InputError(
            f"candidates.layers: {name} has no distinct layers; give candidates.thickness instead"
        )
    unit_slab, primitive_indices = termination.cut_slab(repeat_counts)
    check_slab_size(name, len(unit_slab) * math.prod(facet_plan.repeat))
    vacuum = config.vacuum or DEFAULT_VACUUM_ANGSTROM
    slab = _finalize_slab(unit_slab, name, facet_plan.repeat, vacuum, config.fixed_layers)
    if deformation is None:
        return Template(name, facet_plan.facet, number, slab, termination.polar)
    # `unit_slab` now has its constraints and tags, which the deformed copy inherits.
    relaxed_slab = deformation.apply(unit_slab, primitive_indices, termination.rotation)
    _set_vacuum(relaxed_slab, vacuum)
    relaxed_slab = repeat_slab(relaxed_slab, facet_plan.repeat)
    return Template(name, facet_plan.facet, number, relaxed_slab, termination.polar, unrelaxed_slab=slab)


def read_user_templates(config: SurfacesConfig, report: TerminationReport) -> list[Template]:
    """Return a template for the free face of each frame in `config.slabs`, or for both distinct free faces.

    Those that `config.polar` excludes are recorded in `report`.

    Raises:
        InputError: If a slab is invalid, two have the same name, or none is left.
    """
    templates: dict[str, Template] = {}
    for path in dict.fromkeys(config.slabs):
        try:
            file_templates = list(_read_file_templates(path, config))
        except InputError as error:
            raise InputError(f"candidates.slabs: {error}") from error
        for template in file_templates:
            if template.name in templates:
                raise InputError(f"candidates.slabs: two slabs are named {template.name}; rename {path}")
            templates[template.name] = template
    excluded = [name for name, template in templates.items() if template.polar and config.polar == "exclude"]
    if len(excluded) == len(templates):
        raise InputError(ALL_POLAR_MESSAGE)
    report.left_out["polar"] += excluded
    return [template for name, template in templates.items() if name not in excluded]


def _drop_polar(
    slab_plans: Sequence[PlannedSlab], config: SurfacesConfig, report: TerminationReport
) -> list[PlannedSlab]:
    """Remove polar terminations. "auto" keeps an all-polar facet that is listed, or if all facets are."""
    nonpolar_facets = {plan.facet_plan for plan in slab_plans if not plan.termination.polar}
    kept = []
    for plan in slab_plans:
        is_facet_required = plan.facet_plan.is_listed or not nonpolar_facets
        if not plan.termination.polar:
            kept.append(plan)
        elif config.polar == "auto" and is_facet_required and plan.facet_plan not in nonpolar_facets:
            kept.append(plan)
            report.kept["only_polar"].append(plan.name)
        else:
            report.left_out["polar"].append(plan.name)
    if not kept:
        raise InputError(ALL_POLAR_MESSAGE)
    return kept


def _count_layers(termination: Termination, repeat_counts: np.ndarray) -> int:
    slab, _ = termination.cut_slab(repeat_counts)
    return int(assign_layers(slab.positions[:, 2]).max()) + 1


def _read_file_templates(path: Path, config: SurfacesConfig) -> Iterator[Template]:
    frames = read_frames(path, config.calculated_moments)
    file_name = path.name.removesuffix(".gz")
    stem = Path(file_name).stem
    if stem in ("POSCAR", "CONTCAR"):  # named by its suffix, or else by its directory
        stem = file_name.partition(".")[2] or path.parent.name
    for frame_number, frame in enumerate(frames, start=1):
        name = str(frame.info.get("name", stem if len(frames) == 1 else f"{stem}-{frame_number}"))
        try:
            yield from _build_face_templates(frame, name, config)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def _build_face_templates(frame: Atoms, name: str, config: SurfacesConfig) -> Iterator[Template]:
    """Yield the top face of `frame`, and its bottom face unless that is fixed or equivalent."""
    slab = orient_slab(frame)
    repeat = config.repeat or find_supercell_repeat(slab.cell[:2], config.image_distance or 0)
    check_slab_size(name, len(slab) * math.prod(repeat))
    check_no_overlaps(slab, name)
    heights = slab.positions[:, 2]
    mid_height = (heights.min() + heights.max()) / 2
    is_bottom_fixed = (mid_height - heights[get_fixed_mask(slab)]).sum() > LAYER_GAP_ANGSTROM
    faces = [slab]
    if not (is_bottom_fixed or SurfaceSymmetry.from_slab(slab).has_equivalent_faces):
        faces.append(flip_slab(slab))
    polar = is_polar(slab.numbers, heights, slab.cell.area(2), np.ptp(heights) + 1)
    facet = str(frame.info.get("facet", ""))
    for number, face in enumerate(faces, start=1):
        fixed_layers = 0 if face.constraints else config.fixed_layers
        overlayer = find_overlayer(face)
        substrate = ~overlayer if config.slab_scheme > 1 else None
        supercell = _finalize_slab(face, name, repeat, config.vacuum, fixed_layers, substrate)
        supercell_overlayer = np.tile(overlayer, math.prod(repeat)) if overlayer.any() else None
        yield Template(f"{name}_t{number}", facet, number, supercell, polar, supercell_overlayer)


def _set_vacuum(slab: Atoms, vacuum: float) -> None:
    heights = slab.positions[:, 2] - slab.positions[:, 2].min()
    slab.cell[2] = 0, 0, heights.max() + vacuum
    slab.positions[:, 2] = heights + VACUUM_FRACTION_BELOW * vacuum


def _finalize_slab(
    slab: Atoms,
    name: str,
    repeat: tuple[int, int],
    vacuum: float | None,
    fixed_layers: int | None,
    substrate: np.ndarray | None = None,
) -> Atoms:
    """Set the vacuum, constraint and tags of `slab`, in place, and return its supercell.

    `fixed_layers=None` fixes the lower half of the atoms in the mask `substrate`, or of the whole slab.
    """
    heights = slab.positions[:, 2] - slab.positions[:, 2].min()
    if vacuum:
        _set_vacuum(slab, vacuum)
    is_exposed = find_exposed_atoms(slab)
    thickness = heights.max()
    if substrate is not None and not substrate.all():
        is_exposed |= find_exposed_atoms(slab, substrate)
        thickness = heights[substrate].max()
    layers = assign_layers(heights)
    if fixed_layers is None:
        is_fixed = (heights < thickness / 2 - LAYER_GAP_ANGSTROM / 3) & ~is_exposed
    elif fixed_layers > layers.max() + 1:
        raise InputError(f"candidates.fixed_layers: {name} has only {layers.max() + 1} layers; lower it")
    else:
        is_fixed = layers < fixed_layers
    if is_fixed.any():
        slab.set_constraint(FixAtoms(mask=is_fixed))
    slab.set_tags(is_exposed)
    return repeat_slab(slab, repeat)
