"""The physical settings and tolerances that an imported run must have to become a result."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from catsieve.core.errors import InputError
from catsieve.core.jobs import Job
from catsieve.external.settings_groups import SettingsGroups
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.outputs.parsed_output import PhysicalSettings
from catsieve.simulators.outputs.planned_settings import get_ignored_keys, get_planned_settings
from catsieve.simulators.outputs.settings_comparison import (
    GAS_EXEMPT_KEYS,
    PER_SURFACE_KEYS,
    describe_settings_difference,
    find_unknown_settings,
    summarize_settings,
)
from catsieve.simulators.relaxation import get_force_tolerance
from catsieve.simulators.settings import Settings, omit_keys
from catsieve.storage.archive import ImportedRun, StructureKind

if TYPE_CHECKING:
    from catsieve.simulators.interface import Simulator

SAME_SETTINGS_HINT = "if they are the campaign's, add it with --same-settings"
SCF_TOLERANCE_FACTOR = 1.4  # an OUTCAR prints one digit of EDIFF
FORCE_TOLERANCE_FACTOR = 1.03
DEFAULT_SIMULATOR_CONFIG = SimulatorConfig(code="vasp")  # has the tolerances of a campaign with no simulator


class SettingsPolicy:
    """Requires the settings of the campaign's simulator, or without one, those of its first results.

    Args:
        simulator: The campaign's simulator, if it has one.
        config: Its `[simulator]` section.
        simulator_settings: The value of `simulator.settings()`, which is stored with each result.
        archive: The runs that were imported earlier.
    """

    def __init__(
        self,
        simulator: Simulator | None,
        config: SimulatorConfig | None,
        simulator_settings: Settings,
        archive: Sequence[ImportedRun],
    ) -> None:
        self.config = config or DEFAULT_SIMULATOR_CONFIG
        self.simulator_settings = simulator_settings or None
        self._simulator = simulator
        self._adopted: PhysicalSettings = {}
        self._settings_by_surface: dict[str | None, PhysicalSettings] = {}
        self._planned_cache: dict[tuple, PhysicalSettings] = {}
        for run in archive:
            if run.job_key:
                self.register_result(run)

    def adopt_settings(self, matched_runs: Sequence[ImportedRun]) -> str | None:
        """With no simulator and no result yet, adopt the settings that most of the campaign's jobs have.

        Returns:
            A note on which of `matched_runs` gave the settings, and why; None if nothing was adopted.
        """
        if self._simulator or self._adopted:
            return None
        eligible = [
            run
            for run in matched_runs
            if run.has_confirmed_settings or (run.is_convergence_checked and _has_complete_settings(run))
        ]
        # A molecule does not determine the settings of the slabs, unless the campaign issued it.
        voters = [run for run in eligible if run.structure_kind is not StructureKind.GAS]
        voters = voters or [run for run in eligible if run.marker_key]
        if not voters:
            return None
        groups = SettingsGroups()
        jobs = {(groups.get_index(run), run.matched_name) for run in voters}
        (best_index, job_count), *others = Counter(index for index, _ in sorted(jobs)).most_common()
        example = next(run for run in voters if groups.get_index(run) == best_index)
        self._adopted = _get_campaign_wide_settings(example, groups.settings[best_index])
        comparison = "and no other family has any"
        if others:
            comparison = f"the most of any family, against {others[0][1]} for the next"
        return (
            f"With no [simulator], the campaign now keeps to the physics of {example.origin} "
            f"({summarize_settings(example.physics)}): its family has {job_count} of the campaign's "
            f"calculations, {comparison}"
        )

    def register_result(self, run: ImportedRun) -> None:
        """Fix the settings that `run` is the first result to have, such as a pseudopotential or a mesh."""
        self._adopted = _get_campaign_wide_settings(run, run.physics) | self._adopted
        if run.surface:
            surface_settings = {key: run.physics[key] for key in PER_SURFACE_KEYS & run.physics.keys()}
            self._settings_by_surface.setdefault(run.surface, surface_settings)

    def find_settings_mismatch(self, run: ImportedRun, job: Job) -> str | None:
        """Return why the energy of `run` is not comparable with the campaign's energy of `job`, or None."""
        if self._simulator and not self._simulator.needs_references:
            return "the simulator gives adsorption energies, which total energies cannot be mixed with"
        try:
            expected = self._get_expected_settings(run, job)
            ignored_keys = get_ignored_keys(job)
        except InputError as error:
            return f"the simulator could not run it ({error})"
        if not expected and (run.has_confirmed_settings or _has_complete_settings(run)):
            return "with no simulator, the campaign has yet to take its physics from a run of its slabs"
        if difference := describe_settings_difference(expected, run.physics, ignored_keys):
            return f"other physics: {difference}"
        unknown_keys = find_unknown_settings(expected or run.physics, run.physics, ignored_keys)
        if unknown_keys and not run.has_confirmed_settings:
            return (
                f"unknown physics: its {', '.join(unknown_keys[:3])} cannot be compared: {SAME_SETTINGS_HINT}"
            )
        return None

    def find_loose_tolerance(self, run: ImportedRun, job: Job) -> str | None:
        """Return why `run`, with the campaign's settings, is less converged than `job` needs, or None.

        A first call needs only the SCF tolerance.
        """
        expected = self._get_expected_settings(run, job)
        planned_scf_tolerance = expected.get("scf_tolerance") if self._simulator else None
        max_scf_tolerance = max(self.config.scf_tolerance, planned_scf_tolerance or 0)
        scf_tolerance = run.physics.get("scf_tolerance") or 0
        if scf_tolerance > SCF_TOLERANCE_FACTOR * max_scf_tolerance:
            return (
                f"its SCF tolerance of {scf_tolerance:.1g} eV is looser than the campaign's"
                f" {max_scf_tolerance:.1g}"
            )
        if run.is_first_call:
            return None
        max_force = expected.get("force_tolerance") or get_force_tolerance(self.config, job.kind)
        force = min((bound for bound in (run.force, run.force_tolerance) if bound is not None), default=None)
        if force is not None and force > FORCE_TOLERANCE_FACTOR * max_force:
            return f"a force of {force:.3f} eV/Å may be left, and the campaign allows {max_force:.3g}"
        if force is None and not run.has_confirmed_settings:
            return "it records no forces: if it was relaxed tightly enough, add it with --same-settings"
        return None

    def _get_expected_settings(self, run: ImportedRun, job: Job) -> PhysicalSettings:
        if self._simulator is None:
            surface_settings = self._settings_by_surface.get(run.surface, {})
            return _get_campaign_wide_settings(run, self._adopted) | surface_settings
        atoms = job.atoms
        is_magnetic = atoms.get_initial_magnetic_moments().any()
        key = (job.role, atoms.get_chemical_formula(), atoms.cell.array.tobytes(), is_magnetic)
        if key not in self._planned_cache:
            self._planned_cache[key] = get_planned_settings(self._simulator, job)
        return self._planned_cache[key]


def _has_complete_settings(run: ImportedRun) -> bool:
    return not find_unknown_settings(run.physics, run.physics)


def _get_campaign_wide_settings(run: ImportedRun, settings: PhysicalSettings) -> PhysicalSettings:
    """Return those `settings` that a structure like `run` shares with all other jobs of a campaign."""
    return omit_keys(settings, PER_SURFACE_KEYS if run.structure_kind.has_slab else GAS_EXEMPT_KEYS)
