"""VASP's INCAR tags: catsieve's defaults, and validation of the user's. Names are kept in upper case."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from catsieve.core.errors import InputError
from catsieve.core.job_kinds import JobKind, System
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft.backend import Keywords
from catsieve.simulators.dft.keywords import (
    KPOINT_KEYWORDS,
    NONCOLLINEAR_MESSAGE,
    NOT_RELAXED_MESSAGE,
    SET_BY_ELEMENT_MESSAGE,
    collect_keywords,
    describe_misspelling,
    map_parameter_sections,
    move_spin_and_steps_to_config,
    validate_keywords,
)
from catsieve.simulators.outputs.vasp_tags import InputTags, find_unsuitable_method
from catsieve.simulators.relaxation import get_force_tolerance
from catsieve.simulators.settings import get_merged_parameters

MIN_ENCUT_EV = 450
DEFAULT_TAGS: Keywords = {
    "PREC": "Accurate",
    "ENCUT": MIN_ENCUT_EV,
    "LASPH": True,
    "LREAL": False,
    "ISMEAR": 0,
}
DEFAULT_TAGS |= {"ALGO": "Normal", "NELM": 120, "NELMIN": 4, "IBRION": 2, "LWAVE": False, "LCHARG": False}
IVDW_VALUES = {"d3": 11, "d3-bj": 12}

# By system, the tags of `parameters` that are meant for slabs and that it does not inherit.
SLAB_TAGS = KPOINT_KEYWORDS | {"LDIPOL", "IDIPOL", "DIPOL", "EFIELD", "ISIF", "ISYM", "NBANDS", "NUPDOWN"}
SLAB_TAGS |= {"NGX", "NGY", "NGZ", "NGXF", "NGYF", "NGZF"}
EXCLUDED_TAGS = {
    System.CRYSTAL: SLAB_TAGS | {"EDIFFG", "LSOL", "IOPT"},
    System.MOLECULE: SLAB_TAGS | {"ISMEAR", "SIGMA", "KSPACING", "KGAMMA", "KPAR"},
}
# These must be the same for all jobs.
CAMPAIGN_WIDE_TAGS = {"ENCUT", "GGA", "METAGGA", "LHFCALC", "AEXX", "HFSCREEN", "LUSE_VDW", "IVDW", "LASPH"}
CAMPAIGN_WIDE_TAGS |= {"LDAUTYPE", "ISPIN", "NSW"}
# These control the solver, the parallelization or the output, and do not change the converged energy.
ENERGY_NEUTRAL_TAGS = set(
    """NCORE NPAR KPAR NSIM LPLANE LSCALU LSCALAPACK ALGO IALGO ISEARCH TIME NELM NELMIN NELMDL NBANDS
    ISTART ICHARG INIWAV IWAVPR IMIX AMIX BMIX AMIX_MAG BMIX_MAG AMIN MAXMIX INIMIX MIXPRE WC LMAXMIX
    WEIMIN LDIAG ISYM SYMPREC IBRION POTIM NFREE SMASS IOPT MAXMOVE SYSTEM NWRITE LWAVE LCHARG
    LAECHG LVTOT LVHAR LELF LH5 LORBIT NEDOS EMIN EMAX LDAUPRINT""".split()  # noqa: SIM905
)
NUMERIC_TAGS = {"ENCUT", "NSW", "IBRION", "ISIF", "ICHARG", "EDIFF", "EDIFFG", "ISPIN", "NUPDOWN", "NELM"}

# The error messages for tags that are rejected with any value.
REJECTED_TAGS = dict.fromkeys(["LDAUU", "LDAUJ", "LDAUL", "LDAU_LUJ"], SET_BY_ELEMENT_MESSAGE + "{ u = 4.0 }")
REJECTED_TAGS |= dict.fromkeys(
    ["NELECT", "RWIGS", "POMASS", "ZVAL", "ROPT", "VDW_C6", "VDW_R0", "FERWE", "FERDO", "M_CONSTR"],
    "depends on the atoms and their order, which differ between jobs: remove it",
)
REJECTED_TAGS |= {
    "MAGMOM": SET_BY_ELEMENT_MESSAGE + "{ moment = 3.0 }",
    "SETUPS": SET_BY_ELEMENT_MESSAGE + '{ pseudopotential = "Fe_pv" }',
    "PP": "is not a tag: name the set's directory in simulator.pseudopotentials",
}
# The error messages for tags that are rejected if they are enabled.
REJECTED_SWITCHES = dict.fromkeys(["LNONCOLLINEAR", "LSORBIT"], NONCOLLINEAR_MESSAGE)
REJECTED_SWITCHES |= dict.fromkeys(["IMAGES", "ML_LMLFF", "LEPSILON"], NOT_RELAXED_MESSAGE + "remove it")
REJECTED_SWITCHES |= {"LDAU": SET_BY_ELEMENT_MESSAGE + "{ u = 4.0 }"}


def normalize_config(config: SimulatorConfig) -> SimulatorConfig:
    """Return `config` with upper-case tags and parsed values, and ISPIN and NSW as `spin` and `max_steps`.

    Raises:
        InputError: A tag is misspelled or unsupported, or would give a wrong energy.
    """

    def normalize_tags(include_custom: bool) -> SimulatorConfig:
        return map_parameter_sections(
            config,
            lambda table, key: collect_keywords(_expand_tags(table, key, include_custom), key, _is_text_tag),
        )

    def find_name_error(name: str, value: Any, kind: JobKind) -> str | None:
        return REJECTED_TAGS.get(name) or describe_misspelling(name, _get_known_tags())

    validate_keywords(normalize_tags(include_custom=False), find_name_error)
    normalized = normalize_tags(include_custom=True)
    validate_keywords(normalized, _find_tag_error, CAMPAIGN_WIDE_TAGS)
    return move_spin_and_steps_to_config(normalized, spin_keyword="ISPIN", steps_keyword="NSW")


def build_base_tags(config: SimulatorConfig, kind: JobKind) -> Keywords:
    """Return the structure-independent tags for a job `kind`: the defaults, overridden by the user's."""
    user_tags = get_merged_parameters(config, kind, EXCLUDED_TAGS)
    defaults = DEFAULT_TAGS | {
        "SIGMA": 0.01 if kind.system is System.MOLECULE else 0.1,
        "EDIFF": config.scf_tolerance,
        "EDIFFG": -round(get_force_tolerance(config, kind), 10),
    }
    # A slab or a molecule must be able to break the symmetry of its initial geometry.
    defaults |= {"ISIF": 3} if kind.system is System.CRYSTAL else {"ISIF": 2, "ISYM": 0}
    if kind.system is System.SLAB and config.dipole and user_tags.get("LDIPOL", True):
        # The dipole layer is half a cell from DIPOL, at z = 0.
        defaults |= {"LDIPOL": True, "IDIPOL": 3, "DIPOL": [0.5, 0.5, 0.5]}
    if config.dispersion:
        defaults["IVDW"] = IVDW_VALUES[config.dispersion]
    if user_tags.get("LAECHG"):  # A Bader analysis needs CHGCAR as well as the AECCAR files.
        defaults["LCHARG"] = True
    return defaults | config.default_cutoffs | user_tags


def _expand_tags(
    table: Mapping[str, Any], section_key: str, include_custom: bool
) -> Iterator[tuple[str, Any]]:
    """Yield each tag and value. As in ASE, `xc` names a functional and `custom` has unlisted tags."""
    for key, value in table.items():
        name = key.strip().upper()
        if name.lower() in KPOINT_KEYWORDS:
            yield name.lower(), value
        elif name == "CUSTOM" and isinstance(value, Mapping):
            if include_custom:
                yield from ((tag.strip().upper(), tag_value) for tag, tag_value in value.items())
        elif name == "XC":
            yield from _get_functional_tags(str(value), section_key).items()
        else:
            yield name, "" if name in REJECTED_TAGS else value


def _get_functional_tags(name: str, section_key: str) -> Keywords:
    from ase.calculators.vasp.create_input import GenerateVaspInput

    functionals: dict[str, Any] = {**GenerateVaspInput.xc_defaults, "lda": {"gga": "CA"}}
    if name.lower() not in functionals:
        raise InputError(
            f"{section_key}.xc: {name!r} is not known: use one of {', '.join(functionals)}, "
            "or VASP's own tags"
        )
    return {tag.upper(): value for tag, value in functionals[name.lower()].items() if tag != "pp"}


@cache
def _read_tag_types() -> dict[str, str]:
    """Read pymatgen's tag list as a file, as pymatgen is slow to import."""
    path = files("pymatgen.io") / "vasp" / "incar_parameters.json"
    entries = json.loads(path.read_text(encoding="utf-8"))
    return {tag.upper(): entry.get("type") for tag, entry in entries.items()}


@cache
def _get_known_tags() -> set[str]:
    """Return the tags to check spelling against. VASP silently ignores a misspelled one."""
    return _read_tag_types().keys() | ENERGY_NEUTRAL_TAGS | REJECTED_SWITCHES.keys() | {"ZAB_VDW", "IVDW_NL"}


def _is_text_tag(name: str) -> bool:
    """Return whether a tag may take text. An unknown one may, and VASP also parses its other literals."""
    if name in KPOINT_KEYWORDS:
        return False
    return name not in _get_known_tags() or _read_tag_types().get(name) == "str"


def _find_tag_error(name: str, value: Any, kind: JobKind) -> str | None:
    if name in REJECTED_TAGS:
        return REJECTED_TAGS[name]
    if value and name in REJECTED_SWITCHES:
        return REJECTED_SWITCHES[name]
    if name in ("ALGO", "PREC", "PRECFOCK") and not isinstance(value, str):
        return f'must be text, such as "Normal", not {value!r}'
    if name in ("ALGO", "IALGO", "ICHAIN", "LCALCEPS") and find_unsuitable_method(
        InputTags({name: str(value)})
    ):
        return f"{NOT_RELAXED_MESSAGE}remove it"
    if name in NUMERIC_TAGS and type(value) not in (int, float):
        return f"must be a number, not {value!r}"
    match name:
        case "ENCUT" if value < 100:
            return "is in eV, and too low for any POTCAR: raise it"
        case "NSW" if value < 2:
            return f"{NOT_RELAXED_MESSAGE}remove it, and set simulator.max_steps"
        case "IBRION" if value not in (1, 2, 3):
            return f"{NOT_RELAXED_MESSAGE}use 1, 2 or 3"
        case "ICHARG" if value >= 10:
            return f"{NOT_RELAXED_MESSAGE}remove it"
        case "ISIF" if (value > 2) != (kind.system is System.CRYSTAL):
            return "must relax the crystal's cell and no other: remove it"
        case "EDIFFG" if value >= 0:
            return "would not limit the forces: make it negative, or set simulator.fmax"
        case "ISPIN" if value not in (1, 2):
            return "must be 1 or 2"
        case "NUPDOWN" if kind.system is System.MOLECULE:
            return "cannot fit every molecule, and each gets its own: remove it"
    return None
