"""The templates and doping that a config requests. Every source that builds slabs uses this module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from catsieve.candidates.config import SurfacesConfig
from catsieve.candidates.crystal import Crystal, Deformation, find_miller_setting, read_bulk
from catsieve.candidates.doping import DopingSpec
from catsieve.candidates.size_limits import check_slab_size, check_total_atom_count
from catsieve.candidates.templates import (
    Template,
    TerminationReport,
    build_template,
    plan_facets,
    plan_slabs,
    read_user_templates,
)
from catsieve.core.errors import InputError
from catsieve.core.job_kinds import BULK
from catsieve.core.jobs import Job, Result


class TemplateBuilder:
    """Builds the templates of `config`. `bulk`, if given, replaces the crystal in the file `config.bulk`."""

    def __init__(self, config: SurfacesConfig, bulk: Atoms | None = None) -> None:
        self.config = config
        self._stored_bulk = bulk
        self.report = TerminationReport()  # from the last call to `build_templates` without a relaxed bulk

    @property
    def bulk(self) -> Atoms:
        """The crystal before any relaxation."""
        return self._bulk_and_setting[0]

    @cached_property
    def jobs(self) -> list[Job]:
        """The bulk relaxation, if `config.relax_bulk` is set."""
        if not self.config.relax_bulk:
            return []
        return [Job(BULK.name, self.bulk.get_chemical_formula("metal", empirical=True), self.bulk.copy())]

    def get_relaxed_bulk(self, results: Mapping[str, Result]) -> Atoms | None:
        """Return the relaxed crystal from `results`, by job name, or None unless its job is done."""
        result = results.get(self.jobs[0].name)
        if result is None or result.state != "done" or result.atoms is None:
            return None
        # Keep the input moments: calculated ones differ between equivalent atoms, which lowers the symmetry.
        relaxed = self.bulk.copy()
        relaxed.set_cell(result.atoms.cell)
        relaxed.positions = result.atoms.positions
        return relaxed

    def build_templates(
        self,
        relaxed_bulk: Atoms | None = None,
        check_size: Callable[[float, float], None] | None = None,
    ) -> tuple[Iterable[Template], DopingSpec]:
        """Return the templates, which are cut lazily, and the substitutions to make in them.

        Args:
            relaxed_bulk: The result of `get_relaxed_bulk`. By default, the input structures are used.
            check_size: Called with the estimated numbers of surfaces and of sites before any slab is cut.
                It can raise to reject the config.

        Raises:
            InputError: If a structure file or a key is invalid, or the space is too large.
        """
        report = TerminationReport()
        if relaxed_bulk is None:
            self.report = report
        if not self.config.bulk:
            templates = read_user_templates(self.config, report)
            slabs = [template.slab for template in templates]
            return templates, self._resolve_doping(slabs, "candidates.slabs")

        doping = self._resolve_doping([self.bulk], str(self.config.bulk))
        crystal, deformation = self._get_crystal(relaxed_bulk)
        facet_plans = list(plan_facets(crystal, self.config))
        if check_size:
            substitution_count = len(doping.dopants) * doping.layer_count
            sizes = [plan.estimate_sizes(doping.host, substitution_count) for plan in facet_plans]
            check_size(*np.sum(sizes, axis=0))
        largest = max(facet_plans, key=lambda plan: plan.atom_count)
        check_slab_size(f"a slab of ({largest.facet})", int(largest.atom_count))
        termination_counts = np.array([plan.stacking.estimated_termination_count for plan in facet_plans])
        atom_counts = np.array([plan.atom_count for plan in facet_plans])
        check_total_atom_count(termination_counts.sum(), termination_counts @ atom_counts)
        slab_plans = plan_slabs(facet_plans, self.config, report)
        return (build_template(plan, self.config, deformation) for plan in slab_plans), doping

    def _get_crystal(self, relaxed_bulk: Atoms | None) -> tuple[Crystal, Deformation | None]:
        """Return the crystal to cut, and the deformation that maps its slabs to `relaxed_bulk`, if any."""
        bulk, setting = self._bulk_and_setting
        initial = Crystal.from_bulk(bulk, setting)
        if relaxed_bulk is None:
            return initial, None
        relaxed = Crystal.from_bulk(relaxed_bulk, setting)
        lost_translations = len(relaxed.primitive) > len(initial.primitive)
        lost_rotations = len(relaxed.rotations) < len(initial.rotations)
        # A lower symmetry gives different terminations.
        if lost_translations or lost_rotations or self.config.slab_scheme == 1:
            return relaxed, None
        return initial, Deformation.from_relaxation(initial, setting, bulk, relaxed_bulk)

    @cached_property
    def _bulk_and_setting(self) -> tuple[Atoms, np.ndarray]:
        """The input crystal, and its Miller axes in units of its cell vectors."""
        assert self.config.bulk is not None
        try:
            bulk = self._stored_bulk or read_bulk(self.config.bulk, self.config.calculated_moments)
            return bulk, find_miller_setting(bulk, self.config.bulk, bool(self.config.miller))
        except InputError as error:
            raise InputError(f"candidates.bulk: {error}") from error

    def _resolve_doping(self, structures: Sequence[Atoms], structures_name: str) -> DopingSpec:
        elements = sorted({symbol for atoms in structures for symbol in atoms.symbols})
        choices = " or ".join(f'"{element}"' for element in elements)
        if self.config.host is None and self.config.dopants and len(elements) > 1:
            raise InputError(f"candidates.host is missing; name the element that dopants replace: {choices}")
        host = self.config.host or elements[0]
        if host not in elements:
            raise InputError(f"candidates.host: {structures_name} has no {host}; choose {choices}")
        dopants = [atomic_numbers[symbol] for symbol in dict.fromkeys(self.config.dopants) if symbol != host]
        return DopingSpec(atomic_numbers[host], dopants, 2 if self.config.subsurface else 1)
