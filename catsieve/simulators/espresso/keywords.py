"""pw.x's keywords: catsieve's defaults, and validation of the user's. Names are flat and in lower case."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ase.io.espresso_namelist.keys import pw_keys
from ase.units import Bohr, Ry

from catsieve.core.job_kinds import JobKind, System
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.dft.backend import Keywords
from catsieve.simulators.dft.keywords import (
    KPOINT_KEYWORDS,
    NONCOLLINEAR_MESSAGE,
    NOT_RELAXED_MESSAGE,
    SET_BY_ELEMENT_MESSAGE,
    SET_PER_JOB_MESSAGE,
    collect_keywords,
    describe_misspelling,
    map_parameter_sections,
    move_spin_and_steps_to_config,
    validate_keywords,
)
from catsieve.simulators.espresso.upf import is_norm_conserving
from catsieve.simulators.outputs.espresso_settings import normalize_functional
from catsieve.simulators.outputs.input_settings import EXCHANGE_FRACTIONS
from catsieve.simulators.pseudopotentials import PseudopotentialLibrary
from catsieve.simulators.relaxation import get_force_tolerance
from catsieve.simulators.settings import get_merged_parameters

NAMELIST_BY_KEYWORD = {name: namelist for namelist, names in pw_keys.items() for name in names}
MIN_ECUTWFC_RY = 60
MAX_ECUTWFC_RY = 250  # A larger value was meant in eV.
# For a norm-conserving file with no recommended cutoff: PseudoDojo's need up to about 50 Ha.
NORM_CONSERVING_ECUTWFC_RY = 100
DUAL = 8  # ecutrho / ecutwfc, for ultrasoft and PAW files
NORM_CONSERVING_DUAL = 4
D3_VERSIONS = {"d3": 3, "d3-bj": 4}

# By system, the keywords of `parameters` that are meant for slabs and that it does not inherit.
SLAB_KEYWORDS = KPOINT_KEYWORDS | {
    "tefield",
    "dipfield",
    "edir",
    "emaxpos",
    "eopreg",
    "eamp",
    "assume_isolated",
}
SLAB_KEYWORDS |= {"calculation", "nbnd", "nosym", "tot_magnetization", "tot_charge"}
SLAB_KEYWORDS |= {"nr1", "nr2", "nr3", "nr1s", "nr2s", "nr3s", "ion_dynamics", "forc_conv_thr"}
EXCLUDED_KEYWORDS = {
    System.CRYSTAL: SLAB_KEYWORDS,
    System.MOLECULE: SLAB_KEYWORDS | {"occupations", "smearing", "degauss"},
}
# These must be the same for all jobs.
CAMPAIGN_WIDE_KEYWORDS = {"input_dft", "vdw_corr", "dftd3_version", "dftd3_threebody", "ecutwfc", "ecutrho"}
CAMPAIGN_WIDE_KEYWORDS |= {"exx_fraction", "nspin", "nstep"}
# These control the solver or the output, and do not change the converged energy.
ENERGY_NEUTRAL_KEYWORDS = {*pw_keys["electrons"], *pw_keys["ions"]} - {
    "conv_thr",
    "efield",
    "tqr",
    "real_space",
}
ENERGY_NEUTRAL_KEYWORDS |= {"title", "verbosity", "iprint", "tstress", "tprnfor", "disk_io", "wf_collect"}
ENERGY_NEUTRAL_KEYWORDS |= {"report", "nbnd", "nosym", "noinv", "cell_dynamics", "cell_factor"}

# With any of these, pw.x runs its own optimizer: they set it, or select a method that depends on it.
OWN_OPTIMIZER_KEYWORDS = {"ion_dynamics", "forc_conv_thr", "etot_conv_thr", "scf_must_converge"}
OWN_OPTIMIZER_KEYWORDS |= {
    "exx_fraction",
    "lfcp",
    "lgcscf",
    "trism",
    "wf_collect",
    "ts_vdw",
    "xdm",
    "mbd_vdw",
}
# In Ry / (eV/Å)², times fmax². The forces' error is then well under fmax.
CONV_THR_PER_SQUARED_FORCE = 4e-4
MAX_CONV_THR_REDUCTION = 100  # as pw.x's own `upscale`

# The error messages for keywords that are rejected with any value.
REJECTED_KEYWORDS = {
    **dict.fromkeys(["ibrav", "celldm", "a", "b", "c", "nat", "ntyp", "space_group"], SET_PER_JOB_MESSAGE),
    **dict.fromkeys(["outdir", "wfcdir", "prefix", "max_seconds", "restart_mode"], SET_PER_JOB_MESSAGE),
    **dict.fromkeys(["noncolin", "lspinorb", "angle1", "angle2"], NONCOLLINEAR_MESSAGE),
    **dict.fromkeys(["lda_plus_u", "hubbard_u", "hubbard"], SET_BY_ELEMENT_MESSAGE + "{ u = 4.0 }"),
    "starting_magnetization": SET_BY_ELEMENT_MESSAGE + "{ moment = 3.0 }",
    "pseudopotentials": SET_BY_ELEMENT_MESSAGE + '{ pseudopotential = "Fe.upf" }',
    "pseudo_dir": "is set by catsieve: name the directory in simulator.pseudopotentials",
    "koffset": "is not needed: gamma = false shifts an even grid off Γ",
    "kspacing": "is not a keyword of pw.x: set simulator.kpoint_spacing",
}


def normalize_config(config: SimulatorConfig) -> SimulatorConfig:
    """Return `config` with flat, lower-case keywords, and nspin and nstep as `spin` and `max_steps`.

    Raises:
        InputError: A keyword is misspelled or unsupported, or would give a wrong energy.
    """

    def normalize_section(table: Mapping[str, Any], section_key: str) -> Keywords:
        return collect_keywords(_flatten_namelists(table), section_key, is_text=lambda name: name == "title")

    config = map_parameter_sections(config, normalize_section)
    validate_keywords(config, _find_keyword_error, CAMPAIGN_WIDE_KEYWORDS)
    return move_spin_and_steps_to_config(config, spin_keyword="nspin", steps_keyword="nstep")


def build_base_keywords(config: SimulatorConfig, kind: JobKind) -> Keywords:
    """Return the structure-independent keywords for a job `kind`: the defaults, overridden by the user's."""
    user_keywords = get_merged_parameters(config, kind, EXCLUDED_KEYWORDS)
    defaults: Keywords = {
        "calculation": _get_calculation_type(kind),
        # pw.x applies it to each force component.
        "forc_conv_thr": _round_significant(get_force_tolerance(config, kind) * Bohr / Ry / 3**0.5),
        "disk_io": "low" if user_keywords.get("wf_collect") else "nowf",
        "ecutwfc": MIN_ECUTWFC_RY,
        "ecutrho": _round_significant(DUAL * user_keywords.get("ecutwfc", MIN_ECUTWFC_RY)),
        "occupations": "smearing",
        # A slab or a molecule must be able to break the symmetry of its initial geometry.
        "nosym": kind.system is not System.CRYSTAL,
        # The forces converge later than the energy.
        "conv_thr": _round_significant(config.scf_tolerance / Ry / 10),
        "electron_maxstep": 200,
        "mixing_mode": "local-TF" if kind.system is System.SLAB else "plain",
        "mixing_beta": 0.4,
    }
    if str(user_keywords.get("occupations", "smearing")).lower() == "smearing":
        width_ev = 0.01 if kind.system is System.MOLECULE else 0.1
        defaults |= {"smearing": "gaussian", "degauss": _round_significant(width_ev / Ry)}
    is_field_enabled = user_keywords.get("dipfield", user_keywords.get("tefield", True))
    if (
        kind.system is System.SLAB
        and config.dipole
        and is_field_enabled
        and "assume_isolated" not in user_keywords
    ):
        defaults |= {"tefield": True, "dipfield": True, "edir": 3, "eamp": 0}
    if config.dispersion:  # without the three-body term, as in VASP
        version = D3_VERSIONS[config.dispersion]
        defaults |= {"vdw_corr": "grimme-d3", "dftd3_version": version, "dftd3_threebody": False}
    return defaults | config.default_cutoffs | user_keywords


def needs_own_optimizer(keywords: Keywords) -> bool:
    """Return whether the user's `keywords` rule out driving pw.x step by step.

    In driver mode, pw.x does not restart a hybrid's outer loop, check that the atoms keep their symmetry,
    write portable wavefunctions, or report other dispersion methods than Grimme's.
    """
    return (
        not OWN_OPTIMIZER_KEYWORDS.isdisjoint(name.rpartition(".")[2] for name in keywords)
        or normalize_functional(str(keywords.get("input_dft", "PBE"))) in EXCHANGE_FRACTIONS
        or not keywords.get("nosym", True)
        or str(keywords.get("disk_io", "none")).lower() not in ("none", "minimal", "nowf")
        or not re.match(r"none|grimme|dft-d|d[23]", str(keywords.get("vdw_corr", "none")), re.I)
    )


def build_driven_keywords(config: SimulatorConfig, conv_thr: float) -> Keywords:
    """Return the keywords for driver mode, which cannot tighten `conv_thr` (Ry) as the forces fall."""
    required_conv_thr = CONV_THR_PER_SQUARED_FORCE * config.fmax**2
    conv_thr = min(conv_thr, max(required_conv_thr, conv_thr / MAX_CONV_THR_REDUCTION))
    return {"calculation": "scf", "tprnfor": True, "conv_thr": conv_thr}


def choose_cutoffs(
    config: SimulatorConfig, library: PseudopotentialLibrary, symbols: Sequence[str]
) -> dict[str, float]:
    """Return the default ecutwfc and ecutrho, in Ry, for a campaign with the elements `symbols`."""
    files = [library[symbol] for symbol in symbols]
    norm_conserving_files = [upf for upf in files if is_norm_conserving(upf.text)]
    has_recommendations = all(upf.cutoffs["ecutwfc"] for upf in norm_conserving_files)
    min_ecutwfc = MIN_ECUTWFC_RY if has_recommendations else NORM_CONSERVING_ECUTWFC_RY
    ecutwfc = library.choose_cutoff("ecutwfc", symbols, min_ecutwfc)
    dual = NORM_CONSERVING_DUAL if len(norm_conserving_files) == len(files) else DUAL
    min_ecutrho = _round_significant(dual * config.parameters.get("ecutwfc", ecutwfc))
    return {"ecutwfc": ecutwfc, "ecutrho": library.choose_cutoff("ecutrho", symbols, min_ecutrho)}


def _flatten_namelists(table: Mapping[str, Any], namelist: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each keyword and value. One that ASE does not list keeps its namelist, as in "system.name"."""
    for key, value in table.items():
        name = key.replace(" ", "").lstrip("&").lower()
        if isinstance(value, Mapping) and name in (*pw_keys, "input_data"):
            yield from _flatten_namelists(value, name if name in pw_keys else "")
        elif name in REJECTED_KEYWORDS:
            yield name, ""
        else:
            name = "input_dft" if name == "xc" else name
            is_known = name.partition("(")[0] in {*NAMELIST_BY_KEYWORD, *REJECTED_KEYWORDS, *KPOINT_KEYWORDS}
            yield name if is_known or not namelist else f"{namelist}.{name}", value


def _find_keyword_error(name: str, value: Any, kind: JobKind) -> str | None:
    base_name = name.rpartition(".")[2].partition("(")[0]
    if base_name in REJECTED_KEYWORDS:
        return REJECTED_KEYWORDS[base_name]
    if base_name not in NAMELIST_BY_KEYWORD:
        misspelling = describe_misspelling(base_name, NAMELIST_BY_KEYWORD)
        has_namelist = "." in name
        if misspelling or has_namelist:
            return misspelling
        return "is not known: if your pw.x has it, write it in its namelist's table"
    if "(" in name or isinstance(value, list):
        return "depends on the order of the species, which differs between jobs: remove it"
    calculation_type = _get_calculation_type(kind)
    match name:
        case "calculation" if str(value).lower() != calculation_type:
            return f'{NOT_RELAXED_MESSAGE}remove it, or write "{calculation_type}"'
        case "nstep" if not (type(value) is int and value > 1):
            return f"{NOT_RELAXED_MESSAGE}remove it, and set simulator.max_steps"
        case "nspin" if value not in (1, 2):
            return "must be 1 or 2"
        case "ecutwfc" | "ecutrho" if not (isinstance(value, int | float) and value > 0):
            return f"must be a positive number in Ry, not {value!r}"
        case "ecutwfc" if value > MAX_ECUTWFC_RY:
            return f"is in Ry, not eV: write {value / Ry:.1f}"
        case "tot_magnetization" if kind.system is System.MOLECULE:
            return "cannot fit every molecule, and each gets its own: remove it"
        case "assume_isolated" if str(value).lower() == "esm":
            return "needs a slab centered on z = 0, which is not supported: remove it"
    return None


def _get_calculation_type(kind: JobKind) -> str:
    return "vc-relax" if kind.system is System.CRYSTAL else "relax"


def _round_significant(number: float) -> float:
    return float(f"{number:.4g}")
