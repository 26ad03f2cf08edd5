"""The settings that determine an energy, and which changes to them a campaign accepts."""

import json
from collections.abc import Collection, Container, Mapping
from typing import Any

from catsieve.core.errors import InputError
from catsieve.core.former_defaults import FORMER_DEFAULTS
from catsieve.core.job_kinds import BULK, CLEAN_SLAB, GAS, JobKind, System
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft_codes import get_code_spec

Settings = dict[str, Any]  # JSON values by dotted key, such as "simulator.parameters.ENCUT"

# The keyword sections of [simulator]. Each applies to every job kind with the same `system` as its kind here.
KIND_BY_SECTION = {"parameters": CLEAN_SLAB, "gas_parameters": GAS, "bulk_parameters": BULK}
FINGERPRINT_KEY_PREFIXES = ("simulator.pseudopotentials.", "simulator.parameters.setups.")
ELEMENT_KEY_PREFIX = "simulator.elements."


def omit_keys(table: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    """Return a copy of `table` without `keys`."""
    return {key: value for key, value in table.items() if key not in keys}


def get_merged_parameters(
    config: SimulatorConfig, kind: JobKind, excluded: Mapping[System, Collection[str]] | None = None
) -> dict[str, Any]:
    """Return the user's keywords for a job: `config.parameters`, overridden by the section for its system.

    Args:
        config: The [simulator] section.
        kind: The job's kind.
        excluded: By `JobKind.system`, the keywords that it does not inherit from `config.parameters`.
    """
    section = next(
        name for name, section_kind in KIND_BY_SECTION.items() if section_kind.system is kind.system
    )
    excluded_keywords = (excluded or {}).get(kind.system, ())
    return omit_keys(config.parameters, excluded_keywords) | getattr(config, section)


def flatten_settings(table: Mapping[str, Any], prefix: str = "simulator") -> Settings:
    """Return the nested `table` with dotted keys that start with `prefix`."""
    settings: Settings = {}
    for name, value in table.items():
        key = f"{prefix}.{name}"
        settings |= flatten_settings(value, key) if isinstance(value, Mapping) else {key: value}
    # A JSON round trip gives the values their stored types, so that a tuple equals its list.
    return json.loads(json.dumps(settings, default=str))


def get_config_settings(config: SimulatorConfig, *extra_keys: str) -> Settings:
    """Return the settings among catsieve's own keys of `config`: those of every simulator, and `extra_keys`.

    Dispersion and element settings are included only if set. A key with a former default is omitted at
    that value, so that stored campaigns keep their settings.
    """
    changed_keys = [
        key
        for key, former_value in FORMER_DEFAULTS["simulator"].items()
        if getattr(config, key) != former_value
    ]
    include: Any = dict.fromkeys(("code", "fmax", "spin", "gas_vacuum", *extra_keys, *changed_keys), True)
    include |= {"dispersion": True, "elements": {"__all__": {"u", "orbital", "moment"}}}
    return flatten_settings(config.model_dump(include=include, exclude_none=True))


def get_invariant_settings(settings: Settings) -> Settings:
    """Return the `settings` that cannot change during a campaign, with integers converted to floats."""
    variable_keys = {key for key in settings if _is_tolerance_key(key, settings) or _is_element_key(key)}
    return json.loads(json.dumps(omit_keys(settings, variable_keys)), parse_int=float)


def get_pseudopotential_fingerprints(settings: Settings) -> dict[str, str]:
    """Return the pseudopotential fingerprints in `settings`, by element symbol."""
    return {
        key.rpartition(".")[2]: value
        for key, value in settings.items()
        if key.startswith(FINGERPRINT_KEY_PREFIXES)
    }


def check_settings_compatible(stored: Settings, current: Settings) -> None:
    """Raise InputError if energies computed with `current` cannot be mixed with those with `stored`.

    Added or removed elements and tighter tolerances are compatible.
    """
    for key in stored | current:
        old_value = stored.get(key)
        new_value = current.get(key)
        if old_value == new_value or (
            _is_element_key(key) and _is_element_added_or_removed(key, stored, current)
        ):
            continue
        if _is_tolerance_key(key, stored) and (old_value is None or _is_tighter(new_value, old_value)):
            continue
        raise InputError(
            f"{key} is {_format_value(new_value)}, but was {_format_value(old_value)} for this campaign's "
            "calculations, and their energies cannot be mixed: put it back, or start a new campaign in "
            "another directory"
        )


def _format_value(value: object) -> str:
    return "not set" if value is None else json.dumps(value)


def _is_tolerance_key(key: str, settings: Settings) -> bool:
    code_keywords = get_code_spec(settings.get("simulator.code", "")).tolerance_keywords
    return (
        key in ("simulator.fmax", "simulator.scf_tolerance")
        or key.rpartition(".")[2] in code_keywords
        or ".convergence." in key
    )


def _is_element_key(key: str) -> bool:
    return ".setups." in key or key.startswith((*FINGERPRINT_KEY_PREFIXES, ELEMENT_KEY_PREFIX))


def _is_element_added_or_removed(key: str, stored: Settings, current: Settings) -> bool:
    """Return whether the element of `key` is missing on one side. The fingerprints list the elements."""
    if not key.startswith(ELEMENT_KEY_PREFIX):
        return None in (stored.get(key), current.get(key))
    symbol = key.split(".")[2]
    fingerprint_tables = map(get_pseudopotential_fingerprints, (stored, current))
    return any(fingerprints and symbol not in fingerprints for fingerprints in fingerprint_tables)


def _is_tighter(new_value: object, old_value: object) -> bool:
    if not (isinstance(new_value, int | float) and isinstance(old_value, int | float)):
        return False
    return abs(new_value) < abs(old_value)
