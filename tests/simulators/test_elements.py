"""A lanthanide's initial moment and Hubbard U follow the valence of its pseudopotential."""

import pytest

from catsieve.core.errors import InputError
from catsieve.core.jobs import Job
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.factory import make_simulator

GADOLINIUM = 64


@pytest.fixture
def doped_job(build_adsorbed_slab):
    slab = build_adsorbed_slab()[:-1]
    slab.symbols[-1] = "Gd"
    return Job("slab", "Gd", slab)


@pytest.fixture
def doped_pool(build_adsorbed_slab, make_pool):
    return make_pool(build_adsorbed_slab(), GADOLINIUM)


@pytest.fixture
def potcar_set(potcar_set, write_potcars):
    return write_potcars(potcar_set, ["Gd", "Gd_3"])


def parse_incar(simulator, job):
    return dict(line.split(" = ", 1) for line in simulator.inputs(job)["INCAR"].splitlines())


@pytest.mark.parametrize("moments", [None, [0] * 11 + [7]])
def test_potcar_with_frozen_f_gets_no_moment(make_vasp, doped_job, moments):
    doped_job.atoms.set_initial_magnetic_moments(moments)
    assert parse_incar(make_vasp(), doped_job)["ISPIN"] == "1"


def test_u_on_frozen_f_potcar_is_rejected(make_vasp, doped_pool):
    with pytest.raises(InputError, match=r'Gd\.u acts on 4f, .* core.*pseudopotential = "Gd"'):
        make_vasp(elements={"Gd": {"u": 6}}).check(doped_pool)


def test_potcar_with_valence_f_gets_moment_and_u(make_vasp, doped_job, doped_pool):
    simulator = make_vasp(elements={"Gd": {"u": 6, "pseudopotential": "Gd"}})
    simulator.check(doped_pool)
    tags = parse_incar(simulator, doped_job)
    assert (tags["MAGMOM"], tags["LDAUL"]) == ("11*0 1*7", "-1 3")


@pytest.mark.parametrize(
    ("header", "is_polarized", "error_message"),
    [
        ('z_valence="11" number_of_wfc="1"/><PP_CHI.1 label="5D"', False, "4f electrons in its core"),
        ('z_valence="11"', False, "4f electrons in its core"),
        ('z_valence="18" number_of_wfc="1"/><PP_CHI.1 l="3"', True, "orbitals are none"),
        ('z_valence="10" number_of_wfc="1"/><PP_CHI.1\n label="4F"', True, None),
    ],
)
def test_upf_valence_determines_f_moment_and_u(
    tmp_path, doped_job, doped_pool, header, is_polarized, error_message
):
    for symbol in ("H", "O", "Cu", "Gd"):
        (tmp_path / f"{symbol}.upf").write_text(f'<PP_HEADER element="{symbol}" {header}/>')
    config = SimulatorConfig(code="espresso", pseudopotentials=tmp_path, elements={"Gd": {"u": 6}})
    simulator = make_simulator(config)
    assert ("nspin = 2" in simulator.inputs(doped_job)["pw.in"]) == is_polarized
    if error_message:
        with pytest.raises(InputError, match=error_message):
            simulator.check(doped_pool)
    else:
        assert "Gd" in simulator.check(doped_pool)["pseudopotentials"]


def test_gpaw_setup_with_valence_f_gets_moment(doped_job):
    pytest.importorskip("gpaw")
    assert "7.0]" in make_simulator(SimulatorConfig(code="gpaw")).inputs(doped_job)["input.json"]


def test_u_on_shell_missing_from_gpaw_setup_is_rejected(build_adsorbed_slab, make_pool):
    pytest.importorskip("gpaw")
    simulator = make_simulator(SimulatorConfig(code="gpaw", elements={"O": {"u": 3, "orbital": "d"}}))
    with pytest.raises(InputError, match="orbitals are 2p, 2s"):
        simulator.check(make_pool(build_adsorbed_slab()))
