"""Comparing the physical settings of two runs, within the precision that the codes print."""

from collections.abc import Iterable
from typing import Any

from catsieve.simulators.outputs.parsed_output import PhysicalSettings
from catsieve.simulators.outputs.text import NUMBER_PATTERN, parse_numbers

# The "spin" of a spin-polarized run whose moments vanished. Its energy equals that without spin.
SPIN_WITHOUT_MOMENT = "on, with no moment"
# Must agree only between a clean slab and the adsorbed slabs on the same surface.
PER_SURFACE_KEYS = frozenset({"kpoints", "spin", "fixed_moment"})
DIPOLE_KEYS = frozenset({"dipole", "dipole_axis", "dipole_potential", "dipole_permittivity"})
SAMPLING_KEYS = (
    PER_SURFACE_KEYS | DIPOLE_KEYS | {"kpoint_spacing", "boundary", "esm_boundary", "exchange_mesh"}
)
SMEARING_KEYS = frozenset({"smearing", "smearing_width"})
# May differ between a gas molecule and the slabs that it is a reference for.
GAS_EXEMPT_KEYS = SAMPLING_KEYS | SMEARING_KEYS | {"real_space", "support_grid"}
# Absolute tolerances for printed values. An OUTCAR has one decimal of U, and two of SIGMA.
ROUNDING_TOLERANCES = {
    "cutoff": 0.06,
    "density_cutoff": 0.06,
    "hubbard": 0.051,
    "smearing_width": 0.0051,
    "charge": 0.006,
    "hubbard_j": 0.051,
    "exchange_cutoff": 0.06,
    "exchange_fraction": 0.0051,
    "incar": 6e-5,
    **dict.fromkeys((f"dispersion_{name}" for name in ("s6", "s8", "sr", "a1", "a2", "d")), 6e-4),
}
RELATIVE_TOLERANCE = 1e-6  # for all other numbers
CONVERGENCE_KEYS = ("scf_tolerance", "force_tolerance")
# Prefixes of the keys that a run may lack: they apply only to some runs, or its archive record predates them.
OPTIONAL_PREFIXES = (
    *("pseudopotential.", "hubbard", "dispersion_", "dipole_", "exchange_", "incar.", "kpoint_spacing"),
    *("fixed_moment", "noncollinear", "spin_orbit", "constrained_moments", "core_hole", "virtual_crystal"),
    *("support_grid", "real_space_augmentation", "esm_boundary", "gate", "constant_potential"),
    *CONVERGENCE_KEYS,
)
MAX_KPOINT_SPACING_RATIO = 1.5  # spacings within this ratio are the same density on different cells
PARAMETER_PREFIX = "parameters."  # of an ASE calculator's own keywords


def describe_settings_difference(
    expected: PhysicalSettings, actual: PhysicalSettings, ignore: Iterable[str] = ()
) -> str | None:
    """Describe the first setting of `actual` that is known to differ from `expected`, or return None.

    The keys in `ignore` are skipped. So are `CONVERGENCE_KEYS`, which are thresholds.
    """
    for key in _get_shared_keys(expected, actual, ignore):
        if not _values_agree(key, expected[key], actual[key]):
            return f"{key} is {_format_value(actual[key])}, not {_format_value(expected[key])}"
    # A calculator omits its defaults, so a keyword that only `actual` has is one that it changed.
    if expected.get("code") and expected.get("code") == actual.get("code"):
        for key in actual.keys() - expected.keys():
            if key.startswith(PARAMETER_PREFIX):
                return f"{key} is {_format_value(actual[key])}, not the default"
    return None


def find_unknown_settings(
    expected: PhysicalSettings, actual: PhysicalSettings, ignore: Iterable[str] = ()
) -> list[str]:
    """Return the keys, other than `ignore`, that cannot be compared; ["settings"] if a code is unknown."""
    if not (expected.get("code") and actual.get("code")):
        return ["settings"]
    missing = [
        key
        for key in expected
        if key not in actual and not key.startswith(OPTIONAL_PREFIXES) and key not in ignore
    ]
    shared = _get_shared_keys(expected, actual, ignore)
    return missing + [key for key in shared if None in (expected[key], actual[key])]


def are_settings_compatible(
    first: PhysicalSettings, second: PhysicalSettings, ignore: Iterable[str] = ()
) -> bool:
    """Return whether no setting other than `ignore` is known to differ.

    A run with no recorded code is compatible only with another such run.
    """
    return (
        first.get("code") == second.get("code")
        and not describe_settings_difference(first, second, ignore)
        and not describe_settings_difference(second, first, ignore)
    )


def summarize_settings(settings: PhysicalSettings) -> str:
    """Return a one-line summary of `settings`, such as "vasp, PBE, 450 eV, D2"."""
    cutoff = settings.get("cutoff")
    dispersion = settings.get("dispersion")
    parts = [
        settings.get("code") or "unknown code",
        settings.get("functional"),
        f"{cutoff:.0f} eV" if cutoff else None,
        None if dispersion == "none" else dispersion,
    ]
    parameters = [
        f"{key.removeprefix(PARAMETER_PREFIX)} = {_format_value(value)}"
        for key, value in settings.items()
        if key.startswith(PARAMETER_PREFIX)
    ]
    return ", ".join([*filter(None, parts), *parameters[:3]])


def _get_shared_keys(first: PhysicalSettings, second: PhysicalSettings, ignore: Iterable[str]) -> list[str]:
    excluded = {*CONVERGENCE_KEYS, *ignore}
    return [key for key in first if key in second and key not in excluded]


def _values_agree(key: str, first: Any, second: Any) -> bool:
    if first == second or None in (first, second):
        return True
    if key == "spin":
        return SPIN_WITHOUT_MOMENT in (first, second)
    if key == "kpoint_spacing":
        return max(first, second) <= MAX_KPOINT_SPACING_RATIO * min(first, second)
    if isinstance(first, str) and isinstance(second, str):
        normalize = _normalize_setup if key.startswith("pseudopotential.") else str.lower
        return normalize(first) == normalize(second)
    if type(first) in (int, float) and type(second) in (int, float):
        tolerance = ROUNDING_TOLERANCES.get(key.partition(".")[0], RELATIVE_TOLERANCE * abs(first))
        return abs(first - second) <= tolerance
    return False


def _normalize_setup(name: str) -> str:
    """Return one spelling for equal GPAW setups, such as ":d,4", ":d, 4.0" and "paw:d,4"."""
    kind, separator, correction = name.lower().partition(":")
    correction = correction.replace(" ", "")
    correction = NUMBER_PATTERN.sub(lambda match: f"{parse_numbers(match[0])[0]:g}", correction)
    return f"{kind or 'paw'}{separator}{correction}"


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:g}" if isinstance(value, float) else str(value)
