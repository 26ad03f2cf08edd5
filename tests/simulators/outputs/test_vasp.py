"""The OUTCAR and vasprun.xml parsers."""

import pytest
from ase import Atoms
from ase.constraints import FixAtoms
from ase.io import write

from catsieve.simulators.outputs import read_run


@pytest.mark.parametrize(
    ("arguments", "expected_cause"),
    [
        ({}, None),
        ({"cycles": (6, 4), "change": 0.1}, None),  # only the last SCF cycle counts
        ({"cycles": (4, 6)}, None),  # converged in iteration NELM
        ({"cycles": (4,), "NSW": 0, "ending": ""}, None),
        ({"cycles": (4, 6), "change": 0.1}, "electronic"),
        ({"NSW": 2, "ending": ""}, "ionic"),
        ({"ending": ""}, "stopped"),
        ({"NSW": 0, "ending": " hard stop encountered!"}, "stopped"),
        ({"ending": None}, "killed"),
        ({"IBRION": 0}, "unsuitable"),
        ({"ICHARG": 11}, "unsuitable"),
    ],
)
def test_outcar_gives_failure_cause_and_last_geometry(parse_text, make_outcar, arguments, expected_cause):
    run = parse_text(make_outcar(**arguments))
    assert run.cause == expected_cause
    assert run.converged == (run.reason is None) == (expected_cause is None)
    assert run.total_energy == (None if expected_cause else pytest.approx(-11.3 - run.steps / 10))
    assert run.atoms.positions[2, 2] == pytest.approx(7.4 + run.steps / 10)


def test_outcar_without_forces_takes_geometry_from_contcar(parse_text, make_outcar, tmp_path):
    assert parse_text(make_outcar(has_forces=False), "OUTCAR").atoms is None
    end = Atoms("Cu2H", [(0, 0, 5), (1, 1, 7), (0, 0, 8)], cell=[2.5, 2.5, 20], constraint=FixAtoms([0]))
    write(tmp_path / "CONTCAR", end, format="vasp")
    run = read_run(tmp_path)
    assert run.converged
    assert run.atoms.positions == pytest.approx(end.positions)
    assert run.start.constraints[0].index.tolist() == [0]


def test_outcar_gives_physical_settings(parse_text, make_outcar):
    hubbard = " LDA+U is selected, type is set to LDAUTYPE = 2\n for each species LDAUL = 2 -1\n"
    hubbard += " for each species LDAUU = 5.0 0.0\n for each species LDAUJ = 1.0 0.0\n"
    expected = {
        "functional": "RPBE",
        "hubbard.Cu": 4.0,
        "dispersion": "D3(BJ)",
        "kpoints": "2x2x1",
        "pseudopotential.Cu": "PAW_PBE Cu_pv 06Sep2000",
    }
    assert parse_text(make_outcar(extra=hubbard, GGA="RP", IVDW=12)).physics.items() >= expected.items()


@pytest.mark.parametrize(
    ("arguments", "expected_cause"),
    [
        ({}, None),
        ({"iteration_count": 6}, "electronic"),
        ({"force": 0.3, "nsw": 2}, "ionic"),
        ({"force": 0.3}, "stopped"),
    ],
)
def test_vasprun_gives_failure_cause_and_last_geometry(parse_text, make_vasprun, arguments, expected_cause):
    run = parse_text(make_vasprun(**arguments))
    assert run.cause == expected_cause
    assert run.total_energy == (None if expected_cause else -11.75)
    assert run.atoms.positions[2, 2] == pytest.approx(7.6)


@pytest.mark.parametrize(
    ("change", "force", "nsw", "expected_cause"),
    [
        (5e-4, 0.3, 2, None),
        (2e-3, 0.3, 9, None),  # VASP ended on its predicted change
        (0.1, 0.02, 9, None),  # the last step reached the minimum
        (0.1, 0.3, 9, "stopped"),
        (2e-3, 0.02, 2, "ionic"),
    ],
)
def test_vasprun_applies_energy_criterion(parse_text, make_vasprun, change, force, nsw, expected_cause):
    text = make_vasprun(force=force, nsw=nsw).replace("-0.05<", "0.001<")
    assert parse_text(text.replace("-12.25", str(-12.25 + change), 1)).cause == expected_cause


def test_start_has_the_moments_in_magmom(parse_text, make_outcar, make_vasprun, tmp_path):
    tags = '<i name="ISPIN"> 2</i><v name="MAGMOM"> 2 -2 0</v></parameters>'
    vasprun = parse_text(make_vasprun().replace("</parameters>", tags))
    (tmp_path / "INCAR").write_text("ISPIN = 2\nMAGMOM = 2 -2 1*0\n")
    for run in (vasprun, parse_text(make_outcar(ISPIN=2), "OUTCAR")):
        assert run.start.get_initial_magnetic_moments().tolist() == [2, -2, 0]
        assert not run.atoms.get_initial_magnetic_moments().any()
