"""The config of a campaign: its file, completed with the defaults and fingerprints that it began with."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ase import Atoms
from pydantic import TypeAdapter

from catsieve.campaigns.config import Config
from catsieve.candidates.config import SurfacesConfig
from catsieve.core.atoms_json import decode_atoms
from catsieve.core.config import Section
from catsieve.core.former_defaults import FORMER_DEFAULTS, fill_former_defaults
from catsieve.simulators.dft_codes import DFT_CODES
from catsieve.simulators.file_fingerprints import pin_file_fingerprints
from catsieve.storage.records import DriverSession
from catsieve.structures.comparison import is_same_crystal

# Keys that a session stores in addition to the config's own.
EXPLICIT_KEYS = "explicit_keys"  # the dotted keys that the config file set
CRYSTAL_KEY = "crystal"  # the atoms of candidates.bulk


def complete_config(config: Config, sessions: Sequence[DriverSession], relax_bulk_default: bool) -> Config:
    """Return `config` with each key that its file leaves unset at its value in the first session.

    Args:
        config: The config as read from its file.
        sessions: The stored sessions; none for a new campaign. One with empty settings pins no file.
        relax_bulk_default: Whether a new DFT campaign relaxes its bulk, unless the file says otherwise.

    Raises:
        InputError: A calculator's module or model file has changed since the campaign's calculations.
    """
    sections: dict[str, Any] = {name: getattr(config, name) for name in FORMER_DEFAULTS}
    is_dft = config.simulator is not None and config.simulator.code in DFT_CODES
    has_bulk = getattr(config.candidates, "bulk", None) is not None
    if relax_bulk_default and is_dft and has_bulk and "relax_bulk" not in config.candidates.model_fields_set:
        sections["candidates"] = config.candidates.model_copy(update={"relax_bulk": True})

    current_explicit_keys = set(list_explicit_keys(config))
    for name, section in sections.items():
        # A section is None if the file omitted it, and missing if the release did not have it.
        configs = (session.config for session in sessions if session.config.get(name, {}) is not None)
        first_config = next(configs, None)
        if section is None or first_config is None:
            continue
        stored = fill_former_defaults(first_config.get(name, {}), name)
        # If a release did not record its explicit keys, only those in FORMER_DEFAULTS are restored.
        fallback_keys = [f"{name}.{key}" for key in stored if key not in FORMER_DEFAULTS[name]]
        explicit_keys = current_explicit_keys.union(first_config.get(EXPLICIT_KEYS, fallback_keys))
        sections[name] = _restore_defaults(section, stored, explicit_keys, name)

    # The stored campaign had a bulk, and the file now gives slabs instead.
    if not has_bulk and getattr(sections["candidates"], "relax_bulk", False):
        sections["candidates"] = sections["candidates"].model_copy(update={"relax_bulk": False})
    if sections["simulator"]:
        sections["simulator"] = pin_file_fingerprints(sections["simulator"], get_file_fingerprints(sessions))
    return config.model_copy(update=sections)


def read_crystal(config: Config, sessions: Sequence[DriverSession]) -> Atoms | None:
    """Return the crystal in `candidates.bulk`, as the last session recorded it if it is still the same one.

    The origin of a slab depends on the order of the crystal's atoms, which a file format may change.
    """
    if not (isinstance(config.candidates, SurfacesConfig) and config.candidates.bulk):
        return None
    from catsieve.candidates.template_builder import TemplateBuilder  # imports spglib

    crystal = TemplateBuilder(config.candidates).bulk
    stored_json = sessions[-1].config.get(CRYSTAL_KEY) if sessions else None
    stored_crystal = decode_atoms(stored_json) if stored_json else None
    return stored_crystal if stored_crystal and is_same_crystal(stored_crystal, crystal) else crystal


def get_file_fingerprints(sessions: Sequence[DriverSession]) -> dict[str, str]:
    """Return the fingerprints of modules, model files and replay tables that `sessions` have pinned."""
    sections = (session.config.get("simulator") or {} for session in sessions if session.settings)
    return {key: value for section in sections for key, value in section.get("file_fingerprints", {}).items()}


def list_explicit_keys(section: Section, prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys that the config file sets in `section`, each after `prefix`."""
    for key in sorted(section.model_fields_set):
        value = getattr(section, key)
        if isinstance(value, Section):
            yield from list_explicit_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def _restore_defaults[S: Section](
    section: S, stored: Mapping[str, Any], explicit_keys: Collection[str], prefix: str
) -> S:
    """Return `section` with the `stored` value of each key that is not in `explicit_keys`.

    A key that was explicit and is now deleted takes the current default, because deleting it is an edit.
    """
    current = section.model_dump(mode="json")
    update = {}
    for key, value in section:
        dotted_key = f"{prefix}.{key}"
        is_unchanged = stored.get(key, current[key]) == current[key]
        # A default path follows the config file when it moves.
        if dotted_key in explicit_keys or is_unchanged or isinstance(value, Path):
            continue
        if isinstance(value, Section):
            update[key] = _restore_defaults(value, stored[key], explicit_keys, dotted_key)
        else:
            annotation: Any = type(section).model_fields[key].annotation
            update[key] = TypeAdapter(annotation).validate_python(stored[key])
    return section.model_copy(update=update)
