"""Grouping imported runs by their physical settings. The user sees a group as a `family`."""

import json
import os
from collections.abc import Iterable

from catsieve.simulators.outputs.parsed_output import PhysicalSettings
from catsieve.simulators.outputs.settings_comparison import PER_SURFACE_KEYS, are_settings_compatible
from catsieve.simulators.settings import omit_keys
from catsieve.storage.archive import ImportedRun


class SettingsGroups:
    """Numbers groups of compatible settings in the order of their first run.

    Attributes:
        settings: For each group, the union of its runs' settings, without `PER_SURFACE_KEYS`.
    """

    def __init__(self) -> None:
        self.settings: list[PhysicalSettings] = []
        self._indices: dict[str, int] = {}

    def get_index(self, run: ImportedRun) -> int:
        """Return the index of the first group that is compatible with `run`, which may be a new one."""
        key = json.dumps(run.physics)
        if key not in self._indices:
            self._indices[key] = self._add(omit_keys(run.physics, PER_SURFACE_KEYS))
        return self._indices[key]

    def _add(self, settings: PhysicalSettings) -> int:
        for index, group_settings in enumerate(self.settings):
            if are_settings_compatible(group_settings, settings):
                self.settings[index] = settings | group_settings
                return index
        self.settings.append(settings)
        return len(self.settings) - 1


def sort_partners(run: ImportedRun, partners: Iterable[ImportedRun]) -> list[ImportedRun]:
    """Sort `partners`, the possible references of `run`, by increasing energy.

    If `run` records no settings, the longest common path comes first: such runs more likely share them.
    """

    def get_common_path_length(partner: ImportedRun) -> int:
        if run.physics.get("code"):
            return 0
        paths = [f"/{origin.partition('@')[0]}" for origin in (run.origin, partner.origin)]
        return len(os.path.commonpath(paths))

    return sorted(partners, key=lambda partner: (-get_common_path_length(partner), partner.energy))
