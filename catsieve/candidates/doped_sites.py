"""The doped-sites source: adsorbates on every distinct site of undoped and doped slabs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from ase import Atoms
from ase.data import covalent_radii

from catsieve.candidates.config import DopedSitesConfig
from catsieve.candidates.doping import DopingSpec, SubstitutionSites
from catsieve.candidates.placement import MAX_ANCHOR_BOND_RATIO, AdsorbatePlacer
from catsieve.candidates.sites import SURFACE_NORMAL, compute_dopant_shells, find_sites, move_sites
from catsieve.candidates.size_limits import check_candidate_count
from catsieve.candidates.template_builder import TemplateBuilder
from catsieve.candidates.templates import Template
from catsieve.core.errors import InputError
from catsieve.core.jobs import Job, Result
from catsieve.structures.molecules import Adsorbate, build_adsorbate
from catsieve.structures.pool import TABLE_COLUMNS, Placement, Pool
from catsieve.structures.surface import Substitution, Surface
from catsieve.structures.symmetry import PlaneGroup

MIN_CONTACT_RATIO = 0.8  # times the sum of covalent radii; a closer dopant gets its own placement
LOWERING_DISTANCE_ANGSTROM = 0.9  # puts an unbonded start just under the plane of its site
LOWERED_SUFFIX = "-low"
UNDOPED = -1  # in place of a host atom's index


class DopedSitesSource:
    """The `Source` for `config`. `bulk`, if given, replaces the crystal in the file `config.bulk`."""

    def __init__(self, config: DopedSitesConfig, bulk: Atoms | None = None) -> None:
        self.config = config
        self._template_builder = TemplateBuilder(config, bulk)
        self._relaxed_pool: Pool | None = None

    def jobs(self, results: Mapping[str, Result]) -> list[Job]:
        """Return the bulk relaxation, if `config.relax_bulk` is set."""
        return self._template_builder.jobs

    def candidates(self, results: Mapping[str, Result]) -> Pool:
        """Return the pool. With `config.relax_bulk`, it is empty until `results` has the relaxed bulk."""
        if not self.config.relax_bulk:
            return self.preview()
        relaxed_bulk = self._template_builder.get_relaxed_bulk(results)
        if relaxed_bulk is None:
            return Pool.empty()
        if self._relaxed_pool is None:
            self._relaxed_pool = self._enumerate_pool(relaxed_bulk)
        return self._relaxed_pool

    def preview(self) -> Pool:
        """Return the pool on the input structures. It is the final pool unless `relax_bulk` is set."""
        return self._unrelaxed_pool

    def describe(self) -> dict[str, Any]:
        """Return the report on the terminations."""
        self.preview()
        return self._template_builder.report.describe()

    @cached_property
    def _unrelaxed_pool(self) -> Pool:
        return self._enumerate_pool(None)

    @cached_property
    def _adsorbates(self) -> list[Adsorbate]:
        try:
            adsorbates = [build_adsorbate(text) for text in self.config.adsorbates]
        except InputError as error:
            raise InputError(f"candidates.adsorbates: {error}") from error
        return list({adsorbate.name: adsorbate for adsorbate in adsorbates}.values())

    def _enumerate_pool(self, relaxed_bulk: Atoms | None) -> Pool:
        templates, doping = self._template_builder.build_templates(relaxed_bulk, self._check_estimated_size)
        return enumerate_pool(templates, doping, self._adsorbates, self.config.site_tolerance)

    def _check_estimated_size(self, surface_count: float, site_count: float) -> None:
        check_candidate_count(site_count * len(self._adsorbates))


def enumerate_pool(
    templates: Iterable[Template], doping: DopingSpec, adsorbates: Sequence[Adsorbate], site_tolerance: float
) -> Pool:
    """Return a candidate for each adsorbate on each distinct site of each undoped and doped template.

    Args:
        templates: The undoped slabs; at least one.
        doping: The substitutions to make in each.
        adsorbates: At least one, with distinct names.
        site_tolerance: Starts whose binding atoms are closer than this, in Å, are one candidate.

    Raises:
        InputError: If the pool is too large, or if an adsorbate does not fit in a slab's cell.
    """
    slabs: list[Atoms] = []
    placements: list[Placement] = []
    groups: list[dict[str, Any]] = []
    candidate_count = 0
    for template in templates:
        template_sites = _TemplateSites(template, len(slabs), doping, site_tolerance)
        slabs.append(template.slab)
        candidate_count += template_sites.site_count * len(adsorbates)
        check_candidate_count(candidate_count)
        for adsorbate in adsorbates:
            groups += _GroupBuilder(template_sites, adsorbate, placements).generate_groups()

    # Each column of a group is a scalar for all its rows, or an array with one value for each row.
    group_sizes = [len(group["name"]) for group in groups]
    columns = {}
    for key, first_value in groups[0].items():
        values = [group[key] for group in groups]
        if isinstance(first_value, np.ndarray):
            columns[key] = pd.Series(np.concatenate(values))
        else:
            columns[key] = pd.Series(values).repeat(group_sizes).reset_index(drop=True)
    rows = pd.DataFrame(columns)
    return Pool(slabs, placements, rows[TABLE_COLUMNS], rows.drop(columns=TABLE_COLUMNS))


class _TemplateSites:
    """The sites and dopant positions of one template, computed once for all dopants and adsorbates."""

    def __init__(
        self, template: Template, template_index: int, doping: DopingSpec, site_tolerance: float
    ) -> None:
        self.template = template
        self.template_index = template_index
        self._site_tolerance = site_tolerance
        slab = template.reference_slab
        self.sites = find_sites(slab, template.overlayer)
        self.site_kinds = np.array([site.kind for site in self.sites], dtype=object)
        counters = {kind: count(1) for kind in set(self.site_kinds)}
        self.site_names = np.array(
            [f"{kind}{next(counters[kind])}" for kind in self.site_kinds], dtype=object
        )

        self.substitution_sites = SubstitutionSites(template, doping)
        symmetry = self.substitution_sites.symmetry
        hosts = self.substitution_sites.host_indices
        # Both dictionaries are keyed by the substituted atom's index, or by UNDOPED.
        self.plane_groups: dict[int, PlaneGroup] = {UNDOPED: symmetry.get_undoped_group()}
        self.plane_groups |= {host: symmetry.get_doped_group(slab.positions[host]) for host in hosts}
        # Operations preserve height, so an offset by atom count keeps sites of different kinds distinct.
        points = np.array([site.center + 100 * len(site.atoms) * SURFACE_NORMAL for site in self.sites])
        self.distinct_sites = {host: group.find_distinct(points) for host, group in self.plane_groups.items()}

        self.dopant_shells = compute_dopant_shells(slab, self.sites, hosts)
        doped_site_count = sum(len(self.distinct_sites[host]) for host in hosts)
        self.site_count = len(self.distinct_sites[UNDOPED]) + len(doping.dopants) * doped_site_count

    def compute_distinct_point_mask(self, points: np.ndarray, host: int) -> np.ndarray:
        """Return a mask of the `points` (n, 3) that are not near an image of an earlier point in the mask.

        Images are taken under the symmetry that remains with a dopant at `host`, which can be UNDOPED.
        """
        first, second, distances = self.plane_groups[host].find_close_pairs(points, self._site_tolerance)
        is_close = (distances < self._site_tolerance) & (first != second)
        pairs = np.sort(np.column_stack([first[is_close], second[is_close]]), axis=1)
        is_separate = np.ones(len(points), dtype=bool)
        for earlier, later in sorted(pairs.tolist()):
            is_separate[later] &= not is_separate[earlier]
        return is_separate


class _GroupBuilder:
    """Builds the candidates of one adsorbate on one template, and appends their starts to `placements`."""

    def __init__(
        self, template_sites: _TemplateSites, adsorbate: Adsorbate, placements: list[Placement]
    ) -> None:
        self._template_sites = template_sites
        self._adsorbate = adsorbate
        self._placements = placements
        template = template_sites.template
        self._placer = AdsorbatePlacer(template.reference_slab, adsorbate, template.name)
        self._relaxed_placer = None
        if template.unrelaxed_slab:
            self._relaxed_placer = AdsorbatePlacer(template.slab, adsorbate, template.name)

        # These arrays are indexed by site, and describe the starts on the undoped slab.
        self._sites = np.array(template_sites.sites, dtype=object)
        self._site_names = template_sites.site_names.copy()
        self._start_positions = np.zeros((len(self._sites), len(adsorbate.atoms), 3))
        self._is_supported = np.zeros(len(self._sites), dtype=bool)
        self._placement_indices = np.full(len(self._sites), -1)

    def generate_groups(self) -> Iterator[dict[str, Any]]:
        """Yield the columns of the undoped group, then those of each doped group."""
        self._place_undoped()
        selected = self._select_sites()
        used = np.unique(np.concatenate(list(selected.values())))
        slab_numbers = self._template_sites.template.slab.numbers
        self._placement_indices[used] = self._append_placements(
            used, slab_numbers, self._start_positions[used]
        )
        undoped = selected.pop(UNDOPED)
        yield self._build_group(None, undoped, self._site_names[undoped], self._placement_indices[undoped])
        for host, site_indices in selected.items():
            yield from self._generate_doped_groups(host, site_indices)

    def _place_undoped(self) -> None:
        """Compute the start of each site that is distinct on any surface.

        An unbonded start over a wide gap is lowered into it. Beside an overlayer, it is left unsupported,
        because the substrate's sites replace it.
        """
        used = np.unique(np.concatenate(list(self._template_sites.distinct_sites.values())))
        self._place_at(used)
        unbonded = used[~self._is_supported[used]]
        if len(unbonded) and self._template_sites.template.overlayer is None:
            self._sites[unbonded] = [
                replace(site, center=site.center - LOWERING_DISTANCE_ANGSTROM * site.normal)
                for site in self._sites[unbonded]
            ]
            self._site_names[unbonded] += LOWERED_SUFFIX
            self._place_at(unbonded)

    def _place_at(self, site_indices: np.ndarray) -> None:
        sites = self._sites[site_indices]
        starts = self._placer.place(sites, self._placer.slab.numbers)
        overlayer = self._template_sites.template.overlayer
        self._start_positions[site_indices] = starts
        self._is_supported[site_indices] = self._placer.find_supported(sites, starts, overlayer)

    def _select_sites(self) -> dict[int, np.ndarray]:
        """Return the indices of the sites with supported, separate starts, by host index or UNDOPED."""
        selected: dict[int, np.ndarray] = {}
        first_asymmetric_host = None  # all dopant positions that leave no symmetry have the same sites
        for host, distinct in self._template_sites.distinct_sites.items():
            if host != UNDOPED and len(self._template_sites.plane_groups[host].rotations) == 1:
                if first_asymmetric_host is not None:
                    selected[host] = selected[first_asymmetric_host]
                    continue
                first_asymmetric_host = host
            supported = distinct[self._is_supported[distinct]]
            anchor_positions = self._start_positions[supported, self._adsorbate.anchor]
            selected[host] = supported[
                self._template_sites.compute_distinct_point_mask(anchor_positions, host)
            ]
        return selected

    def _generate_doped_groups(self, host: int, site_indices: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yield a group for each dopant at `host`. It reuses the undoped starts that suit its radius."""
        min_radii, max_radii = self._get_radius_ranges(host, site_indices)
        for dopant in self._template_sites.substitution_sites.doping.dopants:
            substitution = Substitution(host, dopant)
            labels = self._site_names[site_indices]
            placement_indices = self._placement_indices[site_indices]
            is_too_small = covalent_radii[dopant] < min_radii
            is_moved = is_too_small | (covalent_radii[dopant] > max_radii)
            kept: np.ndarray | slice = slice(None)
            if is_moved.any():
                numbers = Surface(self._template_sites.template.slab, (substitution,)).numbers
                moved = site_indices[is_moved]
                starts = self._start_positions[site_indices]
                starts[is_moved] = self._placer.place(self._sites[moved], numbers)
                placement_indices[is_moved] = self._append_placements(moved, numbers, starts[is_moved])
                labels[is_too_small] += LOWERED_SUFFIX
                kept = self._template_sites.compute_distinct_point_mask(
                    starts[:, self._adsorbate.anchor], host
                )
            yield self._build_group(substitution, site_indices[kept], labels[kept], placement_indices[kept])

    def _get_radius_ranges(self, host: int, site_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each site's minimum and maximum dopant radius, in Å, for which its placement is reusable."""
        template_sites = self._template_sites
        anchor = self._adsorbate.anchor
        adsorbate_radii = covalent_radii[self._adsorbate.atoms.numbers]
        distances = self._placer.compute_distances_to_atom(self._start_positions[site_indices], host)
        max_radii = (distances / MIN_CONTACT_RATIO - adsorbate_radii).min(axis=1)
        min_radii = distances[:, anchor] / MAX_ANCHOR_BOND_RATIO - adsorbate_radii[anchor]
        # Only a start that is on top of the host atom, and bonded to it, can lose its only bond.
        is_on_host = (template_sites.site_kinds == "top") & (template_sites.dopant_shells[host] == 1)
        host_radius = covalent_radii[template_sites.template.slab.numbers[host]]
        min_radii[~is_on_host[site_indices] | (min_radii > host_radius)] = 0
        return min_radii, max_radii

    def _append_placements(
        self, site_indices: np.ndarray, slab_numbers: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        """Append `starts` to the placements, recomputed if the bulk was relaxed, and return their indices."""
        if self._relaxed_placer:
            sites = move_sites(self._sites[site_indices], self._placer.slab, self._relaxed_placer.slab)
            starts = self._relaxed_placer.place(sites, slab_numbers)
        first_index = len(self._placements)
        numbers = self._adsorbate.atoms.numbers
        self._placements.extend(
            Placement(self._template_sites.template_index, numbers, start) for start in starts
        )
        return np.arange(first_index, len(self._placements))

    def _build_group(
        self,
        substitution: Substitution | None,
        site_indices: np.ndarray,
        labels: np.ndarray,
        placement_indices: np.ndarray,
    ) -> dict[str, Any]:
        template_sites = self._template_sites
        if substitution:
            columns = template_sites.substitution_sites.get_columns([substitution])
            shells = template_sites.dopant_shells[substitution.atom_index][site_indices]
        else:
            columns = template_sites.substitution_sites.get_columns()
            shells = np.zeros(len(site_indices), dtype=int)
        group = f"{columns['surface']}_{self._adsorbate.name}"
        return columns | {
            "name": f"{group}_" + labels,
            "group": group,
            "adsorbate": self._adsorbate.name,
            "placement": placement_indices,
            "site": template_sites.site_kinds[site_indices],
            "dopant_shell": shells,
        }
