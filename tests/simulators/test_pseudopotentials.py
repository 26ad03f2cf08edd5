"""Default cutoffs follow the pseudopotentials of the whole campaign."""

import json
import re
import shutil

import pytest
from ase.build import bulk

from catsieve.core.errors import InputError
from catsieve.core.jobs import Job
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator, pin_pseudopotentials
from catsieve.simulators.pseudopotentials import get_cutoffs
from catsieve.simulators.settings import check_settings_compatible
from catsieve.structures.molecules import build_molecule

LITHIUM = 3
IRON = 26
UPF_V1_TEMPLATE = "<PP_HEADER>\n 0 Version\n Fe Element\n US Ultrasoft\n 16.0 Z valence\n{}\n</PP_HEADER>"
UPF_V2_TEMPLATE = '<PP_HEADER element="Fe" z_valence="16" {}/>'


@pytest.fixture
def upf_directory(tmp_path):
    directory = tmp_path / "upf"
    directory.mkdir()
    for symbol in ("H", "O", "Cu"):
        (directory / f"{symbol}.upf").write_text(f'<PP_HEADER element="{symbol}" z_valence="1"/>')
    (directory / "Fe.upf").write_text(
        UPF_V2_TEMPLATE.format('wfc_cutoff="6.39E+001" rho_cutoff="7.817E+002"')
    )
    return directory


@pytest.fixture
def check_simulator(build_adsorbed_slab, make_pool, upf_directory):
    """Return a function that checks O on doped Cu, optionally for a campaign with `stored` settings."""

    def check(dopant_number=0, stored=None, **options):
        config = SimulatorConfig(**{"code": "espresso", "pseudopotentials": upf_directory} | options)
        simulator = make_simulator(pin_pseudopotentials(config, stored) if stored else config)
        simulator.check(make_pool(build_adsorbed_slab(), dopant_number))
        return simulator

    return check


def get_cutoff_values(simulator):
    return tuple(get_cutoffs(simulator.settings()).values())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (UPF_V2_TEMPLATE.format('wfc_cutoff="6.39E+001" rho_cutoff="7.817E+002"'), (64, 782)),
        (UPF_V2_TEMPLATE.format("wfc_cutoff=' 70.2' rho_cutoff='244'"), (71, 568)),
        (UPF_V2_TEMPLATE.format('wfc_cutoff="30" rho_cutoff="120"'), (60, 480)),
        (UPF_V2_TEMPLATE.format('pseudo_type="NC" rho_cutoff="13.9"'), (100, 800)),
        (UPF_V1_TEMPLATE.format("  75.00000  900.00000 Suggested cutoff for wfc and rho"), (75, 900)),
        (UPF_V1_TEMPLATE.format("   0.00000    0.00000 Suggested cutoff for wfc and rho"), (60, 480)),
        (" Suggested minimum cutoff for wavefunctions:  80. Ry\n" + UPF_V2_TEMPLATE.format(""), (80, 640)),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_default_cutoffs_follow_upf_header(check_simulator, upf_directory, text, expected, newline):
    (upf_directory / "Fe.upf").write_text(text, newline=newline)
    assert get_cutoff_values(check_simulator(IRON)) == expected


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"Fe": {"filename": "Fe.upf", "cutoff_wfc": 90.0, "cutoff_rho": 1080.0}}, (90, 1080)),
        ({"Fe": {"filename": "Fe.upf", "cutoff": 85.0, "dual": 12.0}}, (85, 1020)),
        ({"pseudos_metadata": {"Fe": {"basename": "Fe.psp8", "hints": {"normal": {"ecut": 45}}}}}, (90, 782)),
        ({"Fe": {"filename": "Fe.other.upf", "cutoff_wfc": 200, "cutoff_rho": 1600}}, (64, 782)),
        (["Fe"], (64, 782)),
    ],
)
def test_default_cutoffs_follow_library_metadata(check_simulator, upf_directory, table, expected):
    (upf_directory / "library.json").write_text(json.dumps(table), encoding="utf-8-sig")
    (upf_directory / "truncated.json").write_text("{")
    assert get_cutoff_values(check_simulator(IRON)) == expected


@pytest.mark.parametrize("suffix", ["90,}}", 'NaN, "cutoff_rho": 1080}}', "90}}"])
def test_damaged_library_metadata_is_rejected(check_simulator, upf_directory, suffix):
    (upf_directory / "library.json").write_text('{"Fe": {"filename": "Fe.upf", "cutoff_wfc": ' + suffix)
    with pytest.raises(InputError, match=r"library\.json has no readable cutoffs for Fe\.upf"):
        check_simulator(IRON)


def test_norm_conserving_library_gets_dual_of_four(check_simulator, upf_directory):
    for file in upf_directory.iterdir():
        file.write_text(f'<PP_HEADER element="{file.stem}" pseudo_type="NC" wfc_cutoff="80"/>')
    assert get_cutoff_values(check_simulator()) == (80, 320)


@pytest.mark.parametrize(
    ("library", "dopant_number", "expected"),
    [
        ("efficiency", 0, (60, 480)),
        ("efficiency", IRON, (90, 1080)),
        ("efficiency", 25, (65, 780)),
        ("efficiency", 31, (70, 560)),
        ("precision", 25, (90, 1080)),
        ("precision", 78, (100, 800)),
    ],
)
def test_default_cutoffs_are_those_of_sssp(check_simulator, programs, library, dopant_number, expected):
    simulator = check_simulator(dopant_number, pseudopotentials=programs / "qe/share/sssp" / library)
    assert get_cutoff_values(simulator) == expected


def test_renamed_sssp_file_is_recognized_by_checksum(check_simulator, programs, upf_directory):
    shutil.copy(programs / "qe/share/sssp/efficiency/mn_pbe_v1.5.uspp.F.UPF", upf_directory / "Mn.upf")
    assert get_cutoff_values(check_simulator(25)) == (65, 780)


def test_job_without_hardest_element_gets_campaign_cutoffs(check_simulator, upf_directory):
    config = SimulatorConfig(code="espresso", pseudopotentials=upf_directory)
    job_config = pin_pseudopotentials(config, check_simulator(IRON).settings())
    job_simulator = make_simulator(SimulatorConfig.model_validate_json(job_config.model_dump_json()))
    text = job_simulator.inputs(Job("gas", "H2", build_molecule("H2")))["pw.in"]
    assert re.findall(r"ecut\w+ = (\d+)", text) == ["64", "782"]


def test_sufficient_user_cutoff_gives_no_warning(check_simulator, caplog):
    assert get_cutoff_values(check_simulator(IRON, parameters={"ecutwfc": 64})) == (64, 782)
    assert not caplog.records


def test_low_user_cutoff_is_kept_with_warning(check_simulator, caplog):
    assert get_cutoff_values(check_simulator(IRON, parameters={"ecutwfc": 50, "ecutrho": 400})) == (50, 400)
    assert "ecutwfc is 50 Ry, below the 64 Ry recommended for Fe" in caplog.text
    assert "ecutrho is 400 Ry, below the 782 Ry recommended for Fe" in caplog.text


def test_stored_campaign_keeps_cutoffs_after_hardest_element_is_removed(check_simulator):
    stored = check_simulator(IRON).settings()
    check_settings_compatible(stored, check_simulator(stored=stored).settings())


def test_stored_campaign_rejects_harder_element(check_simulator):
    with pytest.raises(InputError, match=r"ecutwfc is 60 Ry .* 64 Ry is recommended for the new element Fe"):
        check_simulator(IRON, check_simulator().settings())


def test_stored_campaign_accepts_harder_element_with_explicit_cutoffs(check_simulator):
    stored = check_simulator().settings()
    accepted = check_simulator(IRON, stored, parameters={"ecutwfc": 60, "ecutrho": 480}).settings()
    check_settings_compatible(stored, accepted)
    check_settings_compatible(accepted, check_simulator(IRON, accepted).settings())


@pytest.mark.parametrize(
    ("dopant_number", "references", "parameters", "expected"),
    [
        (0, [], {}, 450),
        (LITHIUM, [], {}, 499),
        (LITHIUM, [], {"ENCUT": 400}, 400),
        (0, [Job("bulk", "Cu", bulk("Cu"))], {}, 450),
        (0, [Job("bulk", "CuO", bulk("CuO", "rocksalt", a=4.2))], {}, 520),
    ],
)
def test_default_encut_covers_enmax_and_pulay_stress(
    make_vasp,
    write_potcars,
    potcar_set,
    build_adsorbed_slab,
    make_pool,
    dopant_number,
    references,
    parameters,
    expected,
):
    write_potcars(potcar_set, ["Li_sv"], cutoff=499)
    write_potcars(potcar_set, ["Cu"], cutoff=295)
    simulator = make_vasp(parameters)
    simulator.check(make_pool(build_adsorbed_slab(), dopant_number), references)
    assert f"ENCUT = {expected}\n" in simulator.inputs(Job("gas", "H2", build_molecule("H2")))["INCAR"]
