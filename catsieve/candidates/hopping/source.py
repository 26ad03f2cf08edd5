"""The minima-hopping source: searches each intermediate on each surface, and lists the minima."""

from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.data import chemical_symbols

from catsieve.candidates.config import MinimaHoppingConfig
from catsieve.candidates.hopping.cell_size import apply_default_cell_size, check_cell_size
from catsieve.candidates.hopping.search_space import SearchSpace
from catsieve.candidates.hopping.start_geometries import build_start_geometry
from catsieve.candidates.size_limits import MAX_SEARCH_COUNT, check_search_count
from catsieve.candidates.template_builder import TemplateBuilder
from catsieve.core.errors import InputError
from catsieve.core.jobs import Job, Result
from catsieve.structures.pool import Pool
from catsieve.structures.reaction_network import build_reaction_network, find_steps_among
from catsieve.structures.smiles import count_smiles_atoms, get_smiles_formula
from catsieve.structures.smiles_input import read_smiles_file, validate_smiles


class NetworkSpecies:
    """The species that `config` asks for, as canonical SMILES. Each property may raise InputError."""

    def __init__(self, config: MinimaHoppingConfig) -> None:
        self._config = config

    @cached_property
    def molecules(self) -> list[str]:
        """The species that the reaction network starts from."""
        return _read_smiles_key(self._config.molecules, "molecules")

    @cached_property
    def network(self) -> list[str]:
        """All species of the reaction network."""
        return build_reaction_network(self.molecules, self._config.depth).species

    @cached_property
    def searched(self) -> list[str]:
        """The species to search. The smallest come first, so that DFT starts early. Isomers are adjacent."""
        selected = self.network
        if self._config.intermediates is not None:
            selected = _read_smiles_key(self._config.intermediates, "intermediates")
            for smiles in selected:
                if smiles not in self.network:
                    raise InputError(
                        f"candidates.intermediates: {smiles} ({get_smiles_formula(smiles)}) is not in the"
                        " network; correct it, raise candidates.depth, or add it to candidates.molecules"
                    )
        return sorted(
            selected, key=lambda smiles: (count_smiles_atoms(smiles), get_smiles_formula(smiles), smiles)
        )


class MinimaHoppingSource:
    """The `Source` for `source = "minima-hopping"`.

    Args:
        config: The [candidates] section.
        seed: The campaign's seed.
        bulk: The crystal that a started campaign recorded, which replaces the config's file.
    """

    def __init__(self, config: MinimaHoppingConfig, seed: int, bulk: Atoms | None = None) -> None:
        self.config = config
        self.seed = seed
        self.species = NetworkSpecies(config)
        self._stored_bulk = bulk
        self._space_and_jobs: tuple[SearchSpace, list[Job]] | None = None

    @cached_property
    def space(self) -> SearchSpace:
        """The search space on the unrelaxed structures. Relaxing the bulk changes no name in it."""
        templates, doping = self._template_builder.build_templates(check_size=self._check_estimated_size)
        return SearchSpace(templates, doping, self.species.searched)

    def jobs(self, results: Mapping[str, Result]) -> list[Job]:
        """Return the bulk relaxation, if any, and the searches once `results` has the relaxed bulk."""
        space_and_jobs = self._get_space_and_jobs(results)
        return self._template_builder.jobs + (space_and_jobs[1] if space_and_jobs else [])

    def candidates(self, results: Mapping[str, Result]) -> Pool:
        """Return the minima of the searches in `results`, which maps a job's name to its result."""
        space_and_jobs = self._get_space_and_jobs(results)
        return space_and_jobs[0].collect_candidates(results) if space_and_jobs else Pool.empty()

    def preview(self) -> Pool:
        """Return one unrelaxed start for each group, as a placeholder for the minima of its search."""
        return self._preview_pool

    def describe(self) -> dict[str, Any]:
        """Return the species, the counts and the estimated cost that `campaign check` shows."""
        return {
            "molecules": {smiles: get_smiles_formula(smiles) for smiles in self.species.molecules},
            "species": {smiles: get_smiles_formula(smiles) for smiles in self.species.searched},
            "steps": len(find_steps_among(self.species.searched)),
            "searches": len(self._preview_pool),
            "search_calculator": self.config.search.calculator,
            "search_core_hours": self._estimate_core_hours(),
        } | self._template_builder.report.describe()

    @cached_property
    def _template_builder(self) -> TemplateBuilder:
        config = apply_default_cell_size(self.config, self.species.molecules, self.species.network)
        return TemplateBuilder(config, self._stored_bulk)

    @cached_property
    def _preview_pool(self) -> Pool:
        space = self.space
        for template in space.templates:
            check_cell_size(template, self.species.searched, self.config)

        @cache
        def build_start(template_index: int, smiles: str) -> Atoms:
            return build_start_geometry(space.templates[template_index].slab, smiles)

        starts = [build_start(group.surface.template_index, group.species) for group in space.groups]
        structures = [*starts, *(surface.slab for surface in space.surfaces)]
        numbers = {int(number) for atoms in structures for number in atoms.numbers}
        symbols = sorted(chemical_symbols[number] for number in numbers)
        self.config.search.make_calculator_factory().check_setup(symbols)
        return space.build_pool(
            [
                group.make_candidate("start", start.numbers, start.positions)
                for group, start in zip(space.groups, starts, strict=True)
            ]
        )

    def _check_estimated_size(self, surface_count: float, site_count: float) -> None:
        search_count = surface_count * len(self.species.searched)
        if search_count > 2 * MAX_SEARCH_COUNT:  # nearer the limit, SearchSpace checks the exact count
            check_search_count(search_count)

    def _estimate_core_hours(self) -> dict[str, float] | None:
        """Return the cost of the longest search and of all, at their call limits, or None if unknown."""
        factory = self.config.search.make_calculator_factory()
        pool = self._preview_pool
        call_seconds = [factory.estimate_seconds_per_call(pool.build_atoms(row)) for row in range(len(pool))]
        hours = [
            seconds * self.config.search.force_calls / 3600 for seconds in call_seconds if seconds is not None
        ]
        if not hours:
            return None
        return {"longest": _round_to_two_digits(max(hours)), "all": _round_to_two_digits(sum(hours))}

    def _get_space_and_jobs(self, results: Mapping[str, Result]) -> tuple[SearchSpace, list[Job]] | None:
        """Return the search space and its jobs, or None while the bulk is not relaxed yet."""
        bulk = self._template_builder.get_relaxed_bulk(results) if self.config.relax_bulk else None
        if self.config.relax_bulk and bulk is None:
            return None
        if self._space_and_jobs is None:
            if bulk:
                templates, doping = self._template_builder.build_templates(bulk)
                space = SearchSpace(templates, doping, self.species.searched)
            else:
                space = self.space
            self._space_and_jobs = (space, space.make_jobs(self.config.search, self.seed))
        return self._space_and_jobs


def _read_smiles_key(value: tuple[str, ...] | Path, key: str) -> list[str]:
    """Return the distinct canonical SMILES in `value`, the list or file that `candidates.<key>` gives."""
    try:
        species = read_smiles_file(value) if isinstance(value, Path) else map(validate_smiles, value)
        return list(dict.fromkeys(species))
    except InputError as error:
        raise InputError(f"candidates.{key}: {error}") from None


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")
