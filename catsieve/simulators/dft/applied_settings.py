"""Comparing the settings that a DFT code reports with those that its input requested."""

from catsieve.core.job_kinds import JobKind, System
from catsieve.simulators.outputs.parsed_output import PhysicalSettings
from catsieve.simulators.outputs.settings_comparison import describe_settings_difference

# The keys of `PhysicalSettings` that the codes report reliably enough to fail a job on.
VERIFIED_KEYS = {
    *("functional", "pseudopotential", "dispersion", "hubbard", "hubbard_shell", "hubbard_form"),
    *("cutoff", "density_cutoff", "precision", "real_space", "aspherical", "smearing", "smearing_width"),
    *("spin", "noncollinear", "fixed_moment"),
    *("dipole", "dipole_axis", "dipole_potential", "boundary", "solvent", "charge"),
}
MAX_FIELD_DIFFERENCE = 1e-4  # The codes print four decimals.
MAX_TOLERANCE_RATIO = 1.51  # An OUTCAR prints one digit of EDIFF and EDIFFG.


def compare_applied_settings(
    requested: PhysicalSettings, applied: PhysicalSettings, kind: JobKind
) -> str | None:
    """Describe the first setting of `requested` that differs in `applied`, such as "spin is off, not on".

    A key that either lacks, or has as None, is not compared. `kind` is that of the job.
    """
    verified = {key: value for key, value in requested.items() if key.partition(".")[0] in VERIFIED_KEYS}
    if mismatch := describe_settings_difference(verified, applied):
        return mismatch
    for key in ("kpoints", "field", "scf_tolerance", "force_tolerance"):
        expected = requested.get(key)
        actual = applied.get(key)
        if expected is None or actual is None:
            continue
        if key == "kpoints":
            if not _is_same_mesh(expected, actual, kind):
                return f"kpoints is {actual}, not {expected}"
            continue
        if key == "field":
            is_mismatch = abs(actual - expected) > MAX_FIELD_DIFFERENCE
        else:
            is_mismatch = actual > MAX_TOLERANCE_RATIO * expected
        if is_mismatch:
            return f"{key} is {actual:g}, not {expected:g}"
    return None


def _is_same_mesh(requested: str, applied: str, kind: JobKind) -> bool:
    """Compare two meshes. The applied one is inferred from irreducible points, so it can be ambiguous."""
    if kind.system is System.CRYSTAL or "shifted" in requested:
        return applied != "1x1x1" or requested == applied
    expected_sizes = requested.split()[0].split("x")
    actual_sizes = applied.split()[0].split("x")
    # An axis with one point is inferred to have the points of an axis of equal length.
    return "shifted" not in applied and all(
        actual == expected or (expected == "1" and actual in expected_sizes)
        for expected, actual in zip(expected_sizes, actual_sizes, strict=True)
    )
