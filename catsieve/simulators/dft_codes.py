"""The registry of DFT codes.

To add a code, subclass `DftBackend` and add an entry to `DFT_CODES`. An entry holds what the config
and the stored settings need to know about a code without importing its backend.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CodeSpec:
    """The static description of a DFT code.

    Attributes:
        backend_path: The import path of its `DftBackend`.
        executable_pattern: A regular expression for the names of its executables.
        aliases: Other names for the code, for which the config suggests the registered name.
        pseudopotential_variable: The environment variable that names its pseudopotential directory.
        cutoff_keywords: The cutoff keywords whose defaults follow the pseudopotentials.
        cutoff_unit: The unit of those keywords.
        tolerance_keywords: The convergence keywords that a campaign may tighten.
    """

    backend_path: str = ""
    executable_pattern: str = ""
    aliases: tuple[str, ...] = ()
    pseudopotential_variable: str | None = None
    cutoff_keywords: tuple[str, ...] = ()
    cutoff_unit: str = "eV"
    tolerance_keywords: tuple[str, ...] = ()


DFT_CODES = {
    "vasp": CodeSpec(
        backend_path="catsieve.simulators.vasp.backend:VaspBackend",
        executable_pattern=r"vasp(_\w+)?",
        pseudopotential_variable="VASP_PP_PATH",
        cutoff_keywords=("ENCUT",),
        tolerance_keywords=("EDIFF", "EDIFFG"),
    ),
    "espresso": CodeSpec(
        backend_path="catsieve.simulators.espresso.backend:EspressoBackend",
        executable_pattern=r"pw\.x",
        aliases=("qe", "pw.x", "pwscf"),
        pseudopotential_variable="ESPRESSO_PSEUDO",
        cutoff_keywords=("ecutwfc", "ecutrho"),
        cutoff_unit="Ry",
        tolerance_keywords=("conv_thr", "forc_conv_thr", "etot_conv_thr", "press_conv_thr"),
    ),
    "gpaw": CodeSpec(
        backend_path="catsieve.simulators.gpaw.backend:GpawBackend",
        executable_pattern=r"gpaw|python[\d.]*",
    ),
}


def get_code_spec(code: str) -> CodeSpec:
    """Return the entry for `code`, or an empty one for a simulator that is not a DFT code."""
    return DFT_CODES.get(code, CodeSpec())
