"""The pw.x parser."""

import pytest
from ase.units import Ry


@pytest.mark.parametrize(
    ("sections", "expected_cause"),
    [
        ("scf, step, scf, relaxed, done", None),
        ("failed scf, step, scf, relaxed, done", None),
        ("scf, step, failed scf, done", "electronic"),
        ("scf, step, loose scf, relaxed, done", "electronic"),
        ("scf, relaxed, final scf, failed scf, done", "electronic"),
        ("scf, step, step limit, done", "ionic"),
        ("scf, step, scf, failed bfgs, done", "ionic"),
        ("scf, step, timeout, done", "stopped"),
        ("scf, step, error", "error"),
        ("scf, step, scf, relaxed", "killed"),
    ],
)
def test_output_gives_failure_cause_and_last_geometry(parse_text, make_pw_output, sections, expected_cause):
    run = parse_text(make_pw_output(*sections.split(", ")))
    assert run.cause == expected_cause
    assert (run.total_energy is None) == (expected_cause is not None)
    assert str(run.atoms.symbols) == "Cu2H"
    assert run.atoms.positions[2, 2] == pytest.approx(8)
    assert run.atoms.constraints[0].index.tolist() == [0]


@pytest.mark.parametrize(
    ("smearing", "expected_rydbergs"),
    [("Fermi-Dirac", -2.97), ("Methfessel-Paxton", -2.98), ("Marzari-Vanderbilt", -3)],
)
def test_cell_relaxation_gives_final_scf_at_zero_smearing(
    parse_text, make_pw_output, smearing, expected_rydbergs
):
    run = parse_text(make_pw_output("scf", "relaxed", "final scf", "done", smearing=smearing))
    assert run.total_energy == pytest.approx(expected_rydbergs * Ry)
    assert run.atoms.cell.lengths() == pytest.approx([3, 3, 20])


def test_card_name_in_message_is_not_a_geometry(parse_text, make_pw_output):
    messages = "".join(
        f" DEPRECATED: no units in {card} card\n" for card in ("ATOMIC_POSITIONS", "CELL_PARAMETERS")
    )
    relaxation = make_pw_output("scf", "step", "scf", "relaxed", "done")
    run = parse_text(relaxation.replace(" number of atoms", f"{messages} number of atoms"))
    assert run.converged
    assert run.atoms == parse_text(relaxation).atoms
    single_point = make_pw_output("scf", "done").replace(" nstep = 9\n", messages)
    assert parse_text(single_point).atoms.positions[2, 2] == pytest.approx(7.5)


def test_damped_cell_relaxation_is_converged(parse_text, make_pw_output):
    ending = " Damped Cell Dynamics Minimization:\n Entering Dynamics;\n convergence achieved, Efinal= -2.0\n"
    assert parse_text(make_pw_output("scf", "step", "scf") + ending + " JOB DONE.\n").converged


@pytest.mark.parametrize(("section", "expected_cause"), [("scf", None), ("failed scf", "electronic")])
def test_rism_convergence_is_not_scf_convergence(parse_text, make_pw_output, section, expected_cause):
    solvent = " 3D-RISM Calculation\n End of 3D-RISM calculation\n\n convergence has been achieved in 9\n"
    text = make_pw_output(section, "relaxed", "done").replace(" JOB DONE", f"{solvent} JOB DONE")
    run = parse_text(text.replace(" number of atoms", " convergence threshold = 1.0E-12\n number of atoms"))
    assert run.cause == expected_cause
    assert run.physics["solvent"] is True
    assert run.physics["scf_tolerance"] == pytest.approx(1e-6 * Ry)
