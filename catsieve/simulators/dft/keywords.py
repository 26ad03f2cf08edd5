"""Normalizing and validating the user's keywords for the Fortran codes, VASP and pw.x."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from ase import Atoms

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import JobKind, System
from catsieve.simulators.cells import compute_kpoint_grid
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft.backend import Keywords
from catsieve.simulators.pseudopotentials import PseudopotentialLibrary
from catsieve.simulators.settings import KIND_BY_SECTION, Settings, flatten_settings, omit_keys

KPOINT_KEYWORDS = {"kpts", "gamma"}  # ASE's names. The codes read k-points from a separate file or card.

# Parts of error messages, which follow the keyword's name.
SET_BY_ELEMENT_MESSAGE = "cannot fit every structure: set it by element, as simulator.elements.Fe = "
SET_PER_JOB_MESSAGE = "is set by catsieve for each job: remove it"
NOT_RELAXED_MESSAGE = "would not give a relaxed, self-consistent energy: "
NONCOLLINEAR_MESSAGE = "is not supported, as catsieve sets collinear moments: remove it"


def map_parameter_sections(
    config: SimulatorConfig, transform: Callable[[Mapping[str, Any], str], Keywords]
) -> SimulatorConfig:
    """Return `config` with each keyword section replaced by `transform(table, "simulator.SECTION")`."""
    update = {
        section: transform(getattr(config, section), f"simulator.{section}") for section in KIND_BY_SECTION
    }
    return config.model_copy(update=update)


def collect_keywords(
    pairs: Iterable[tuple[str, Any]], section_key: str, is_text: Callable[[str], bool]
) -> Keywords:
    """Return the keywords of one section, with Fortran literals parsed.

    Args:
        pairs: The normalized names, and the values as written.
        section_key: The section's dotted key, for error messages.
        is_text: Whether a keyword's string value stays a string: ALGO = "F" is not a logical.

    Raises:
        InputError: A keyword has two different values, or its value holds several keywords.
    """
    keywords: Keywords = {}
    for name, value in pairs:
        parsed = value.strip() if isinstance(value, str) and is_text(name) else parse_fortran_value(value)
        first_value = keywords.setdefault(name, parsed)
        if parse_fortran_value(first_value) != parse_fortran_value(value):
            raise InputError(f"{section_key}.{name} is given twice, with different values: keep one")
        if isinstance(value, Mapping) or re.search(r"[;\n]", str(value)):
            raise InputError(
                f"{section_key}.{name} must be one value, not {value!r}: give each keyword its own key"
            )
    return keywords


def parse_fortran_value(value: Any) -> Any:
    """Convert a Fortran literal, such as ".TRUE." or "1.d-6". An integral float `value` becomes an int."""
    if isinstance(value, str):
        value = value.strip()
        if re.fullmatch(r"\.?(t|true|f|false)\.?", value, re.I):
            return "t" in value.lower()
        if re.fullmatch(r"[-+]?(0|[1-9]\d*|\d*\.\d+|\d+\.)([de][-+]?\d+)?", value, re.I):
            value = float(value.lower().replace("d", "e"))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def move_spin_and_steps_to_config(
    config: SimulatorConfig, spin_keyword: str, steps_keyword: str
) -> SimulatorConfig:
    """Return `config` with two of the code's keywords converted to `spin` and `max_steps`.

    Args:
        config: The [simulator] section.
        spin_keyword: The code's keyword for the number of spin channels.
        steps_keyword: Its keyword for the maximum number of ionic steps.
    """
    update: dict[str, Any] = {"parameters": omit_keys(config.parameters, {spin_keyword, steps_keyword})}
    if spin_keyword in config.parameters:
        update["spin"] = "on" if config.parameters[spin_keyword] == 2 else "off"
    if steps_keyword in config.parameters:
        update["max_steps"] = config.parameters[steps_keyword]
    return config.model_copy(update=update)


def validate_keywords(
    config: SimulatorConfig,
    find_error: Callable[[str, Any, JobKind], str | None],
    campaign_wide_keywords: Collection[str] = (),
) -> None:
    """Raise InputError for the first invalid keyword in any section of `config`.

    Args:
        config: The [simulator] section.
        find_error: Given a keyword, its value and its section's job kind, returns an error message or None.
        campaign_wide_keywords: Those that only `parameters` may set, as energies that differ in them cannot
            be subtracted.
    """
    for section, kind in KIND_BY_SECTION.items():
        for name, value in getattr(config, section).items():
            error = (
                _find_kpoint_error(name, value, kind)
                if name in KPOINT_KEYWORDS
                else find_error(name, value, kind)
            )
            if not error and section != "parameters" and name in campaign_wide_keywords:
                error = "must be the same for all calculations: set it in simulator.parameters"
            if error:
                raise InputError(f"simulator.{section}.{name} {error}")


def describe_misspelling(name: str, known_names: Collection[str]) -> str | None:
    """Return an error message if `name` is not in `known_names` but is close to one of them."""
    matches = [] if name in known_names else get_close_matches(name, known_names, n=1, cutoff=0.8)
    return f"is not known: did you mean {matches[0]}?" if matches else None


def resolve_kpoints(
    keywords: Keywords, atoms: Atoms, kind: JobKind, spacing: float
) -> tuple[list[int], bool]:
    """Return the grid in `keywords`, or else the one for `spacing` in 1/Å, and whether it is Γ-centered."""
    grid = keywords.get("kpts") or compute_kpoint_grid(atoms, spacing, kind)
    return list(grid), keywords.get("gamma", True)


def build_keyword_settings(
    build_keywords: Callable[[JobKind], Keywords],
    neutral_keywords: Collection[str],
    library: PseudopotentialLibrary,
) -> Settings:
    """Return a code's settings. Text values are in lower case, as these codes ignore case.

    Args:
        build_keywords: Returns the keywords for a job kind.
        neutral_keywords: Those that do not change the energy, and are omitted.
        library: The source of the pseudopotential fingerprints.
    """

    def normalize_value(value: Any) -> Any:
        parsed = parse_fortran_value(value)
        return parsed.lower() if isinstance(parsed, str) else parsed

    sections = {}
    for section, kind in KIND_BY_SECTION.items():
        keywords = omit_keys(build_keywords(kind), neutral_keywords)
        sections[section] = {name: normalize_value(value) for name, value in keywords.items()}
    return flatten_settings(sections | {"pseudopotentials": library.fingerprints})


def _find_kpoint_error(name: str, value: Any, kind: JobKind) -> str | None:
    if name == "gamma":
        return None if isinstance(value, bool) else "must be true, or false for a Monkhorst-Pack grid"
    is_triple = isinstance(value, list | tuple) and len(value) == 3
    if not (is_triple and all(type(count) is int and count > 0 for count in value)):
        return f"must be three positive integers, such as [4, 4, 1], not {value!r}"
    if kind.system is System.SLAB and value[2] != 1:
        return "must end in 1, as a slab is not periodic along z"
    return None
