"""Settings that decide an energy must differ between runs, and equal runs must not."""

import pytest
from ase import Atoms

from catsieve.simulators.outputs.calculator_settings import get_calculator_settings
from catsieve.simulators.outputs.settings_comparison import (
    are_settings_compatible,
    describe_settings_difference,
    find_unknown_settings,
)

DIPOLE = {"LDIPOL": "T", "IDIPOL": 3}
HUBBARD = {"LDAU": "T", "LDAUTYPE": 2, "LDAUL": "2 -1", "LDAUU": "4.0 0.0", "LDAUJ": "0.0 0.0"}
PW_HUBBARD = " Hubbard projectors: ortho-atomic\n (Dudarev formulation)\n U(Cu-3d) = 4.0000\n"
PW_HYBRID = " EXX-fraction = 0.25\n"


@pytest.fixture
def parse_settings(parse_text):
    return lambda text: parse_text(text).physics


@pytest.mark.parametrize(
    ("tags", "change"),
    [
        (DIPOLE, {"LDIPOL": "F"}),
        (DIPOLE, {"IDIPOL": 4}),
        (DIPOLE, {"IDIPOL": 1}),
        (DIPOLE, {"EPSILON": 4.0}),
        (HUBBARD, {"LDAUTYPE": 1}),
        (HUBBARD, {"LDAUL": "1 -1"}),
        (HUBBARD | {"LDAUTYPE": 1}, {"LDAUU": "5.0 0.0", "LDAUJ": "1.0 0.0"}),
        ({"LNONCOLLINEAR": "T"}, {"LSORBIT": "T"}),
        ({"IVDW": 12}, {"VDW_S8": 1.5}),
        ({"LSOL": "T", "EB_K": 78.4}, {"EB_K": 20}),
        ({"LUSE_VDW": "T", "PARAM1": 0.1833}, {"PARAM1": 0.1234}),
        ({}, {"VCA": "0.9 1.0"}),
        ({}, {"I_CONSTRAINED_M": 1}),
        ({}, {"ADDGRID": "T"}),
        ({}, {"ENCUT": 450}),
        ({}, {"SIGMA": 0.1}),
        ({}, {"ISPIN": 2}),
        ({}, {"METAGGA": "SCAN"}),
        ({}, {"IDIPOL": 3}),
    ],
)
def test_vasp_setting_makes_runs_differ(parse_settings, make_outcar, tags, change):
    assert not are_settings_compatible(
        parse_settings(make_outcar(**tags)), parse_settings(make_outcar(**tags | change))
    )


@pytest.mark.parametrize(
    ("tags", "change"),
    [
        (HUBBARD, {"LDAUU": "5.0 0.0", "LDAUJ": "1.0 0.0"}),
        (HUBBARD, {"LDAUL": "2 1"}),  # on an element with no U
        ({}, HUBBARD | {"LDAU": "F", "LDAUTYPE": 1}),
        ({}, {"EPSILON": 4.0, "EB_K": 20, "VOSKOWN": 1}),
        ({}, {"NELM": 99, "IBRION": 1, "EDIFF": "0.1E-06", "NCORE": 8}),
        ({"IVDW": 12}, {"VDW_S8": 0.7875, "VDW_A1": 0.4289}),
    ],
)
def test_inactive_or_solver_vasp_setting_leaves_runs_equal(parse_settings, make_outcar, tags, change):
    assert are_settings_compatible(
        parse_settings(make_outcar(**tags)), parse_settings(make_outcar(**tags | change))
    )


@pytest.mark.parametrize(
    ("lines", "other_lines"),
    [
        (PW_HUBBARD, PW_HUBBARD.replace("ortho-atomic", "atomic")),
        (PW_HUBBARD, PW_HUBBARD.replace("Dudarev", "Liechtenstein")),
        (PW_HUBBARD, PW_HUBBARD.replace("3d", "4s")),
        (PW_HUBBARD, PW_HUBBARD + " J0(Cu-3d) = 0.5000\n"),
        (PW_HYBRID, PW_HYBRID + " EXX-fraction = 0.30\n"),
        (PW_HYBRID, PW_HYBRID + " EXX Screening parameter changed: 0.2\n"),
        (" Computed dipole along edir(3)\n", " Computed dipole along edir(1)\n"),
        ("", " Non magnetic calculation with spin-orbit\n"),
        ("", "    1    2   5.31816072  V =    0.5000\n"),
        ("", " FCP: Total Charge = 0.1\n"),
    ],
)
def test_pw_setting_makes_runs_differ(parse_settings, make_pw_output, lines, other_lines):
    first, second = (
        make_pw_output("scf", "done").replace(" celldm", f"{variant} celldm")
        for variant in (lines, other_lines)
    )
    assert not are_settings_compatible(parse_settings(first), parse_settings(second))


def test_older_pw_hubbard_table_equals_the_newer_listing(parse_settings, make_pw_output):
    table = " atomic species L U alpha J0 beta\n Cu 2 4.0000 0.0000 0.0000 0.0000\n\n"
    table += " Atomic wfc used for LDA+U Projector are orthogonalized\n"
    older, newer = (
        make_pw_output("scf").replace(" celldm", f"{variant} celldm") for variant in (table, PW_HUBBARD)
    )
    assert parse_settings(older) == parse_settings(newer)


def test_recorded_keywords_are_compared():
    atoms = Atoms("Ni", cell=[2.5, 2.5, 20], pbc=True, magmoms=[1])

    def are_compatible(name, keywords, change):
        return are_settings_compatible(
            *(get_calculator_settings(name, variant, atoms) for variant in (keywords, keywords | change))
        )

    gpaw = {"setups": {"Ni": ":d,4"}, "poissonsolver": {"dipolelayer": "xy"}, "basis": "dzp"}
    assert are_compatible("gpaw", gpaw, {"setups": {"Ni": "paw:d,4.0"}, "basis": {"default": "dzp"}})
    assert not are_compatible("gpaw", gpaw, {"poissonsolver": {"dipolelayer": "yz"}})
    assert not are_compatible("gpaw", gpaw, {"occupations": {"name": "fermi-dirac", "fixmagmom": True}})
    assert not are_compatible("gpaw", gpaw, {"magmoms": [[1, 0, 0]]})
    vasp = {"ldau_luj": {"Ni": {"L": 2, "U": 4.0, "J": 0.0}}}
    assert not are_compatible("vasp", vasp, {"ldautype": 1})
    assert not are_compatible("vasp", vasp, {"ldau_luj": {"Ni": {"L": 1, "U": 4.0, "J": 0.0}}})


def test_settings_archived_without_newer_keys_still_match(parse_settings, make_outcar):
    settings = parse_settings(make_outcar(**DIPOLE, **HUBBARD))
    former_keys = """code functional cutoff precision real_space aspherical dispersion smearing smearing_width
        spin noncollinear fixed_moment dipole field solvent charge pressure scf_tolerance kpoints
        pseudopotential hubbard"""
    archived = {key: value for key, value in settings.items() if key.partition(".")[0] in former_keys.split()}
    assert len(archived) < len(settings)
    assert (describe_settings_difference(settings, archived), find_unknown_settings(settings, archived)) == (
        None,
        [],
    )


def test_equivalent_gpaw_keywords_are_compatible():
    atoms = Atoms("CuH", [(0, 0, 5), (0, 0, 6.5)], cell=[5, 5, 20], pbc=True)
    keywords = {"mode": {"name": "pw", "ecut": 400}, "xc": "PBE", "kpts": {"size": [3, 3, 1], "gamma": True}}
    equivalent = keywords | {"xc": {"name": "PBE"}, "kpts": (3, 3, 1), "mixer": {"beta": 0.1}, "txt": "out"}
    settings = get_calculator_settings("gpaw", keywords, atoms)
    assert are_settings_compatible(settings, get_calculator_settings("gpaw", equivalent, atoms))
    for change in ({"kpts": (4, 4, 1)}, {"setups": {"Cu": ":d,4"}}, {"h": 0.15}):
        assert not are_settings_compatible(
            settings, get_calculator_settings("gpaw", equivalent | change, atoms)
        )


def test_every_species_of_an_element_is_compared(parse_settings, make_outcar, make_pw_output):
    def parse_vasp(u_values):
        text = make_outcar(**HUBBARD | {"LDAUL": "2 2", "LDAUU": u_values})
        return parse_settings(text.replace("PAW_PBE H 2001", "PAW_PBE Cu_pv 06Sep2000"))

    assert parse_vasp("4.0 4.0")["hubbard.Cu"] == 4
    assert are_settings_compatible(parse_vasp("0.0 4.0"), parse_vasp("4.0 0.0"))
    assert not are_settings_compatible(parse_vasp("0.0 4.0"), parse_vasp("4.0 4.0"))

    species = " Cu 11.00 63.546 Cu( 1.00)\n Cu1 11.00 63.546 Cu( 1.00)\n"
    one_species, both_species = (
        parse_settings(make_pw_output("scf").replace(" celldm", f"{species}{lines} celldm"))
        for lines in (PW_HUBBARD, PW_HUBBARD + " U(Cu1-3d) = 4.0000\n")
    )
    assert both_species["hubbard.Cu"] == 4
    assert not are_settings_compatible(one_species, both_species)
