"""Deriving settings and failures from VASP's tags, as read from an OUTCAR, a vasprun.xml or an INCAR."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ase import Atoms

from catsieve.simulators.outputs.parsed_output import PhysicalSettings, RunFailure, merge_species_settings
from catsieve.simulators.outputs.text import parse_numbers

FUNCTIONALS = {"PE": "PBE", "RP": "RPBE", "PS": "PBESOL", "RE": "REVPBE", "91": "PW91", "CA": "LDA"}
POTCAR_FUNCTIONALS = {"PAW_PBE": "PE", "PAW_GGA": "91", "PAW_RPBE": "RP", "PAW": "CA", "US": "CA"}
DISPERSIONS = {0: "none", 1: "D2", 10: "D2", 11: "D3", 12: "D3(BJ)", 13: "D4", 2: "TS", 20: "TS"}
SMEARINGS = {-5: "tetrahedron", -4: "linear tetrahedron", -2: "fixed", -1: "fermi-dirac", 0: "gaussian"}
PRECISIONS = {"n": "normal", "a": "accurate", "l": "low", "m": "medium", "h": "high", "s": "single"}
DAMPING_TAGS = ("VDW_S6", "VDW_S8", "VDW_SR", "VDW_A1", "VDW_A2", "VDW_D")
# An INCAR or a vasprun.xml omits the default coefficients, which must still differ from custom ones.
DEFAULT_DAMPING = {
    ("PBE", "D2"): {"VDW_S6": 0.75, "VDW_SR": 1.0, "VDW_D": 20.0},
    ("PBE", "D3"): {"VDW_S8": 0.722, "VDW_SR": 1.217},
    ("PBE", "D3(BJ)"): {"VDW_S8": 0.7875, "VDW_A1": 0.4289, "VDW_A2": 4.4407},
    ("RPBE", "D3"): {"VDW_S8": 0.514, "VDW_SR": 0.872},
    ("RPBE", "D3(BJ)"): {"VDW_S8": 0.8318, "VDW_A1": 0.182, "VDW_A2": 4.0094},
}
HUBBARD_FORMS = {1: "Liechtenstein", 2: "Dudarev"}
# Numeric tags that not every output records, by the flag that activates them. Compared if both have them.
CONDITIONAL_TAGS = {
    None: ("ALDAX", "AGGAX", "ALDAC", "AGGAC"),
    "LUSE_VDW": ("PARAM1", "PARAM2", "BPARAM", "CPARAM"),
    "LHFCALC": ("NKREDX", "NKREDY", "NKREDZ"),
    "LSOL": ("EB_K", "TAU", "LAMBDA_D_K", "NC_K", "SIGMA_K"),
}
# The values of ICHAIN in a build with the VTST tools.
CHAIN_METHODS = {1: "a finite-difference calculation", 2: "a dimer search", 3: "a Lanczos saddle search"}
IONIC_METHODS = {0: "molecular dynamics", 40: "a reaction path", 44: "a dimer search"}
IONIC_METHODS |= dict.fromkeys((5, 6), "a finite-difference calculation")
# Values of ALGO that keep the orbitals fixed, or post-process them.
POST_PROCESSING_PATTERN = re.compile(r"NONE|NOTH|EIG|SUB|CHI|BSE|TDHF|TIMEEV|ACFDT|C?RPA|MP2|.*GW|.*G0W0")


@dataclass(frozen=True)
class InputTags:
    """The unparsed values of a code's input keywords, by upper-case name."""

    values: Mapping[str, str]

    def get_word(self, tag: str, default: str = "") -> str:
        """Return the first word of `tag`, or else `default`, in upper case."""
        return (self.values.get(tag, "").split() or [default])[0].upper()

    def get_flag(self, tag: str) -> bool:
        """Return whether `tag` is a true Fortran logical, such as T or .TRUE."""
        return self.get_word(tag).lstrip(".").startswith("T")

    def get_number(self, tag: str, default: float = 0.0) -> float:
        """Return the first number of `tag`, or else `default`."""
        return (parse_numbers(self.values.get(tag, "")) or [default])[0]

    def get_numbers(self, tag: str) -> list[float]:
        """Return all numbers of `tag`, with repeat counts such as 3*0.5 expanded."""
        text = self.values.get(tag, "")
        return parse_numbers(re.sub(r"(\d+)\*(\S+)", lambda match: f"{match[2]} " * int(match[1]), text))

    @property
    def is_relaxation(self) -> bool:
        """Whether VASP minimizes the energy over the atoms' positions."""
        return self.get_number("NSW") > 0 and self.get_number("IBRION") in (1, 2, 3)

    @property
    def force_tolerance(self) -> float | None:
        """The force threshold of a VASP relaxation in eV/Å, or None if it has none."""
        return -self.get_number("EDIFFG") if self.is_relaxation and self.get_number("EDIFFG") < 0 else None


def parse_potcar_element(title: str) -> str:
    """Return the element symbol in a POTCAR's `title`, such as "PAW_PBE Mo_sv 02Feb2006"."""
    return re.split(r"[^A-Za-z]", title.split()[1])[0]


def get_vasp_settings(
    tags: InputTags, titles: Sequence[str], neutral_electron_count: float | None = None
) -> PhysicalSettings:
    """Return all physical settings but the k-points, with VASP's defaults applied.

    Args:
        tags: The run's tags.
        titles: The POTCAR title of each species.
        neutral_electron_count: Valence electrons of the neutral cell. With None, the charge is 0.
    """
    smearing = int(tags.get_number("ISMEAR", 1))
    dispersion = int(tags.get_number("IVDW", tags.get_flag("LVDW")))
    charge = 0.0
    if neutral_electron_count is not None:
        charge = neutral_electron_count - tags.get_number("NELECT", neutral_electron_count)
    settings: PhysicalSettings = {
        "code": "vasp",
        "functional": _get_functional_name(tags, titles[0]),
        "cutoff": tags.get_number("ENCUT") or None,
        "precision": PRECISIONS.get(tags.get_word("PREC", "N")[0].lower()),
        "real_space": not tags.get_word("LREAL", "F").lstrip(".").startswith("F"),
        "aspherical": tags.get_flag("LASPH"),
        "dispersion": DISPERSIONS.get(dispersion, f"IVDW {dispersion}"),
        "smearing": SMEARINGS.get(smearing, f"methfessel-paxton {smearing}"),
        "smearing_width": tags.get_number("SIGMA", 0.2) if smearing >= -1 else 0.0,
        "spin": tags.get_number("ISPIN", 1) == 2,
        "noncollinear": tags.get_flag("LNONCOLLINEAR") or tags.get_flag("LSORBIT"),
        "fixed_moment": tags.get_number("NUPDOWN") if tags.get_number("NUPDOWN", -1) >= 0 else "free",
        "dipole": tags.get_number("IDIPOL") > 0,
        "field": tags.get_number("EFIELD"),
        "solvent": tags.get_flag("LSOL"),
        "charge": round(float(charge), 3),
        "pressure": tags.get_number("PSTRESS"),
        "scf_tolerance": tags.get_number("EDIFF", 1e-4),
        "spin_orbit": tags.get_flag("LSORBIT"),
        "constrained_moments": tags.get_number("I_CONSTRAINED_M") > 0 or tags.get_flag("LSPIRAL"),
        "core_hole": tags.get_number("ICORELEVEL") == 2,
        "virtual_crystal": any(weight != 1 for weight in tags.get_numbers("VCA")),
        "support_grid": tags.get_flag("ADDGRID"),
    }
    if settings["dipole"]:
        settings["dipole_axis"] = int(tags.get_number("IDIPOL"))
        settings["dipole_potential"] = tags.get_flag("LDIPOL")
        settings["dipole_permittivity"] = tags.get_number("EPSILON", 1.0)
    if settings["charge"]:
        settings["incar.LMONO"] = tags.get_flag("LMONO")
    if settings["functional"] == "PW91":
        settings["incar.VOSKOWN"] = tags.get_number("VOSKOWN")
    for flag, names in CONDITIONAL_TAGS.items():
        if flag is None or tags.get_flag(flag):
            settings |= {f"incar.{tag}": tags.get_number(tag) for tag in names if tag in tags.values}
    settings |= {f"incar.{tag}": tags.get_word(tag) for tag in ("LIBXC1", "LIBXC2") if tag in tags.values}
    damping = DEFAULT_DAMPING.get((settings["functional"], settings["dispersion"]), {})
    if dispersion:
        damping = damping | {tag: tags.get_number(tag) for tag in DAMPING_TAGS if tag in tags.values}
    settings |= {f"dispersion_{tag[4:].lower()}": coefficient for tag, coefficient in damping.items()}
    species_settings = []
    for species_index, title in enumerate(titles):
        symbol = parse_potcar_element(title)
        species_settings.append({f"pseudopotential.{symbol}": " ".join(title.split()[:3])})
        species_settings.append(_get_hubbard_settings(tags, species_index, symbol))
    return settings | merge_species_settings(species_settings)


def set_starting_moments(start: Atoms, tags: InputTags) -> None:
    """Give `start` the collinear moments in MAGMOM, if `tags` have one for each atom."""
    moments = tags.get_numbers("MAGMOM")
    if tags.get_number("ISPIN", 1) == 2 and len(moments) == len(start):
        start.set_initial_magnetic_moments(moments)


def parse_incar(text: str) -> InputTags:
    """Parse the assignments in the INCAR `text`. Of a repeated tag, the first counts."""
    assignments = re.findall(r"(\w+)[ \t]*=[ \t]*([^;\n]*)", re.sub(r"[#!].*", "", text))
    return InputTags({tag.upper(): value for tag, value in reversed(assignments)})


def find_unsuitable_method(tags: InputTags) -> RunFailure | None:
    """Return a failure if `tags` select anything but a self-consistent minimization or single point."""
    ibrion = int(tags.get_number("IBRION", -1))
    ichain = int(tags.get_number("ICHAIN"))
    if tags.get_flag("ML_LMLFF") or tags.get_flag("ML_FF_LMLFF"):
        return RunFailure("unsuitable", "its energies come from a machine-learned force field (ML_LMLFF = T)")
    if tags.get_number("IMAGES") > 0:
        image = "an image of a climbing-image" if tags.get_flag("LCLIMB") else "an image of a"
        return RunFailure("unsuitable", f"it is {image} nudged elastic band (NEB), not a minimum")
    if ichain > 0:
        method = CHAIN_METHODS.get(ichain, "a VTST calculation")
        return RunFailure("unsuitable", f"it is {method} (ICHAIN = {ichain}), not a minimization")
    if (ibrion == 0 and tags.get_number("NSW") > 0) or ibrion > 3:
        method = f"{IONIC_METHODS[ibrion]}, " if ibrion in IONIC_METHODS else ""
        return RunFailure(
            "unsuitable", f"it is {method}not a relaxation or a single point (IBRION = {ibrion})"
        )
    if tags.get_flag("LCALCEPS"):
        return RunFailure("unsuitable", "it is a finite-field calculation (LCALCEPS = T)")
    if tags.get_number("ICHARG") >= 10:
        return RunFailure("unsuitable", f"it is not self-consistent (ICHARG = {tags.get_word('ICHARG')})")
    if POST_PROCESSING_PATTERN.match(tags.get_word("ALGO")):
        return RunFailure(
            "unsuitable", f"it is not a self-consistent ground state (ALGO = {tags.get_word('ALGO')})"
        )
    if tags.get_number("IALGO") in (2, 3, 4):
        return RunFailure("unsuitable", f"it is not self-consistent (IALGO = {tags.get_word('IALGO')})")
    return None


def find_vasp_failure(
    tags: InputTags, *, step_count: int, is_scf_converged: bool, is_relaxed: bool, is_stopped: bool
) -> RunFailure | None:
    """Return the failure of a run that exited normally, or None if it converged.

    Args:
        tags: The run's tags.
        step_count: Number of completed ionic steps.
        is_scf_converged: Whether the last SCF cycle converged. Earlier ones do not count.
        is_relaxed: Whether the run met EDIFFG.
        is_stopped: Whether a STOPCAR ended it.
    """
    nsw = int(tags.get_number("NSW"))
    if is_stopped:
        reason = f"it was stopped on request after {step_count} ionic steps, before it converged"
        return RunFailure("stopped", reason)
    if not is_scf_converged:
        nelm = int(tags.get_number("NELM", 60))
        return RunFailure("electronic", f"electronic convergence was not reached in NELM = {nelm} iterations")
    if not tags.is_relaxation or is_relaxed:
        return None
    if step_count < nsw:
        reason = f"it was stopped after {step_count} of {nsw} ionic steps, before it converged"
        return RunFailure("stopped", reason)
    return RunFailure("ionic", f"ionic convergence was not reached in NSW = {nsw} steps")


def _get_functional_name(tags: InputTags, title: str) -> str:
    potcar_set = title.split()[0]
    gga = tags.get_word("GGA", "--").strip("-") or POTCAR_FUNCTIONALS.get(potcar_set, potcar_set)
    name = FUNCTIONALS.get(gga, gga)
    if tags.get_word("METAGGA", "F") not in ("F", "--", "NONE"):
        name = tags.get_word("METAGGA")
    if tags.get_flag("LHFCALC"):
        fraction = tags.get_number("AEXX", 0.25)
        name += f" + {fraction:g} exact exchange, screened by {tags.get_number('HFSCREEN'):g}"
    if tags.get_flag("LUSE_VDW"):
        name += " + vdW-DF2" if tags.get_number("ZAB_VDW") < -1.5 else " + vdW-DF"
    return name


def _get_hubbard_settings(tags: InputTags, species_index: int, symbol: str) -> PhysicalSettings:
    """Return `hubbard.<symbol>`, which is U − J in eV, and if it acts, the correction's other settings."""
    shell = int((tags.get_numbers("LDAUL")[species_index:] or [2])[0])
    u = (tags.get_numbers("LDAUU")[species_index:] or [0.0])[0]
    j = (tags.get_numbers("LDAUJ")[species_index:] or [0.0])[0]
    form = int(tags.get_number("LDAUTYPE", 2))
    if not tags.get_flag("LDAU") or shell < 0 or (u == j and (form == 2 or u == 0)):
        return {f"hubbard.{symbol}": 0.0}
    settings: PhysicalSettings = {
        f"hubbard.{symbol}": round(u - j, 3),
        f"hubbard_form.{symbol}": HUBBARD_FORMS.get(form, f"LDAUTYPE {form}"),
        f"hubbard_shell.{symbol}": "spdf"[shell],
    }
    if form != 2:  # Dudarev's form depends on U − J alone
        settings[f"hubbard_j.{symbol}"] = j
    return settings
