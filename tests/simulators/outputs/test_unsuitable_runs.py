"""Runs that end with an energy and small forces, but are no minimization."""

from itertools import groupby

import numpy as np
import pytest
from ase.build import add_adsorbate, bulk, fcc100
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.db import connect
from ase.filters import FrechetCellFilter
from ase.io import Trajectory, read, write
from ase.md.verlet import VelocityVerlet
from ase.mep import NEB, DimerControl, MinModeAtoms, MinModeTranslate
from ase.optimize import BFGS, FIRE, LBFGS, BFGSLineSearch, MDMin

from catsieve.simulators.outputs.frame_sequences import split_into_runs
from catsieve.simulators.outputs.reading import find_runs
from catsieve.structures.structure_files import read_frames


def get_causes(path):
    return [run.cause for run in find_runs(path)]


def make_adatom(shift=0.0):
    """Au in a hollow of Al(100). A `shift` of 1 is the next hollow."""
    atoms = fcc100("Al", (2, 2, 2), vacuum=5)
    add_adsorbate(atoms, "Au", 1.7, "hollow")
    atoms.info = {}
    atoms.set_constraint(FixAtoms(range(8)))
    atoms.positions[-1, 0] += shift * atoms.cell[0, 0] / 2
    atoms.calc = EMT()
    return atoms


def relax_atoms(atoms, path=None, optimizer=BFGS, fmax=0.02, steps=300):
    with optimizer(atoms, trajectory=path and str(path), logfile=None) as dynamics:
        dynamics.run(fmax, steps)
    return atoms


def copy_with_results(atoms):
    frame = atoms.copy()
    frame.calc = SinglePointCalculator(frame, energy=atoms.get_potential_energy(), forces=atoms.get_forces())
    return frame


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"extra": " each image running on 2 cores\n"}, "NEB"),
        ({"extra": " CHAIN: Running the NEB\n NEB:   LCLIMB   T\n"}, "climbing-image"),
        ({"extra": " CHAIN: Read ICHAIN  2\n"}, "dimer"),
        ({"extra": " CHAIN: Running the Lanczos method\n"}, "Lanczos"),
        ({"extra": " CHAIN: Read ICHAIN  1\n"}, "finite-difference"),
        ({"IBRION": 44}, "dimer"),
        ({"IBRION": 5}, "finite-difference"),
        ({"IBRION": 0, "ending": None}, "dynamics"),
        ({"ML_LMLFF": "T"}, "force field"),
        ({"ending": "  free  energy ML TOTEN = -1.0 eV\n reached required accuracy"}, "force field"),
        ({"ALGO": "G0W0"}, "ALGO"),
        ({"IALGO": 2}, "IALGO"),
    ],
)
def test_outcar_of_other_method_is_unsuitable(parse_text, make_outcar, arguments, expected):
    run = parse_text(make_outcar(**arguments), "OUTCAR")
    assert (run.cause, run.total_energy) == ("unsuitable", None)
    assert expected in run.reason


def test_vtst_minimization_is_converged(parse_text, make_outcar):
    text = make_outcar(extra=" CHAIN: Read ICHAIN  0\n", IBRION=3, POTIM=0, LCLIMB="T", ALGO="Normal")
    assert parse_text(text, "OUTCAR").converged


@pytest.mark.parametrize("tag", ['"IMAGES"> 3', '"ICHAIN"> 2', '"ML_LMLFF"> T'])
@pytest.mark.parametrize("step_count", [0, 2])
def test_vasprun_of_other_method_is_unsuitable(parse_text, make_vasprun, tag, step_count):
    text = make_vasprun(step_count).replace("<parameters>", f"<incar><i name={tag}</i></incar><parameters>")
    assert parse_text(text, "vasprun.xml").cause == "unsuitable"


def test_vasprun_takes_images_from_the_incar_of_its_band(tmp_path, parse_text, make_vasprun):
    (tmp_path / "INCAR").write_text("SPRING = -5; IMAGES = 1 # inner images\n")
    runs = [parse_text(make_vasprun(), f"{name}/vasprun.xml") for name in (".", "00", "01", "02")]
    assert [run.cause for run in runs] == ["unsuitable", None, "unsuitable", None]


@pytest.mark.parametrize(
    "marker",
    ["Molecular Dynamics Calculation", "Entering Dynamics;  it = 1", "Band Structure Calculation"],
)
def test_pw_output_of_other_method_is_unsuitable(parse_text, make_pw_output, marker):
    text = make_pw_output("scf", "done").replace("JOB DONE", f"{marker}\n JOB DONE")
    assert parse_text(text, "pw.out").cause == "unsuitable"
    assert parse_text(" Program NEB v.7.2 starts\n", "neb.out").cause == "unsuitable"


@pytest.mark.parametrize("image_count", [5, 9])  # steps above and below the length of an optimizer's
def test_band_images_are_unsuitable(tmp_path, image_count):
    images = [make_adatom(shift) for shift in np.linspace(0, 1, image_count)]
    relax_atoms(images[0])
    relax_atoms(images[-1])
    relax_atoms(NEB(images, climb=True, method="improvedtangent"), tmp_path / "history.traj", fmax=0.05)
    assert get_causes(tmp_path / "history.traj") == ["unsuitable"]

    frames = list(map(copy_with_results, images))
    assert np.abs(frames[image_count // 2].get_forces()).max() < 0.05
    write(tmp_path / "band.extxyz", frames)
    assert get_causes(tmp_path / "band.extxyz") == [None, "unsuitable", None]
    with connect(tmp_path / "band.db") as database:
        for frame in frames:
            database.write(frame)
    assert get_causes(tmp_path / "band.db") == [None, *["unsuitable"] * (image_count - 2), None]


def test_independent_relaxations_in_a_row_are_converged(tmp_path):
    write(
        tmp_path / "sites.extxyz",
        [copy_with_results(relax_atoms(make_adatom(shift))) for shift in (0, 0.5, 1)],
    )
    assert get_causes(tmp_path / "sites.extxyz") == [None] * 3


def test_dimer_search_is_unsuitable(tmp_path):
    atoms = relax_atoms(make_adatom())
    displacement = np.zeros((len(atoms), 3))
    displacement[-1, 0] = 0.3
    options = {"initial_eigenmode_method": "displacement", "displacement_method": "vector"}
    with DimerControl(logfile=None, mask=[0] * 8 + [1], **options) as control:
        dimer = MinModeAtoms(atoms, control)
        dimer.displace(displacement_vector=displacement)
        frames = []
        with MinModeTranslate(dimer, trajectory=str(tmp_path / "dimer.traj"), logfile=None) as search:
            search.attach(lambda: frames.append(copy_with_results(atoms)))
            search.run(0.02)
    write(tmp_path / "dimer.extxyz", frames)
    assert get_causes(tmp_path) == ["unsuitable"] * 2


def test_saddle_search_that_descends_overall_is_unsuitable(tmp_path):
    relaxed = relax_atoms(make_adatom(0.5))  # symmetry holds it on the bridge
    frames = []
    for offset in (0.3, 0.15, 0.05, 0):  # up the barrier, and down from above the surface
        atoms = relaxed.copy()
        atoms.positions[-1] += (offset, 0, 0.4 * (offset == 0.3))
        atoms.calc = EMT()
        frames.append(copy_with_results(atoms))
    write(tmp_path / "search.extxyz", frames)
    (run,) = find_runs(tmp_path)
    assert run.cause == "unsuitable"
    assert "against the force" in run.reason


@pytest.mark.slow
def test_published_saddle_searches_are_distinguished_from_relaxations(shared):
    flagged = {True: [], False: []}
    for metal in ("platinum", "ruthenium"):
        frames = read_frames(shared / "trajectories" / f"{metal}.extxyz.gz")
        for frame in frames:
            frame.set_constraint(FixAtoms(mask=frame.arrays["fixed"].astype(bool)))
        for name, steps in groupby(frames, lambda frame: frame.info["trajectory"]):
            segments = split_into_runs(list(steps), lambda *_: True)
            flagged["TS" in name].append(any(segment.failure for segment in segments))
    assert (sum(flagged[True]), len(flagged[True])) == (60, 63)
    assert (sum(flagged[False]), len(flagged[False])) == (0, 154)


def test_cold_dynamics_is_unsuitable(tmp_path):
    atoms = relax_atoms(make_adatom())
    atoms.set_momenta(np.full((len(atoms), 3), 0.1))
    with VelocityVerlet(atoms, 0.2, trajectory=str(tmp_path / "md.traj")) as dynamics:
        dynamics.run(3)
    write(tmp_path / "md.extxyz", read(tmp_path / "md.traj", ":"))
    assert get_causes(tmp_path) == ["unsuitable"] * 2

    atoms.positions[-1, 2] += 0.2
    relax_atoms(atoms, tmp_path / "quench.traj")
    assert get_causes(tmp_path / "quench.traj") == [None]


def test_displacements_are_split_from_their_relaxation(tmp_path):
    atoms = make_adatom(0.1)
    energy = relax_atoms(atoms, tmp_path / "run.traj").get_potential_energy()
    center = atoms.get_positions()
    with Trajectory(tmp_path / "run.traj", "a") as trajectory:
        for shift in np.kron(np.eye(3), [[-0.005], [0.005]]):
            atoms.positions[-1] = center[-1] + shift
            trajectory.write(copy_with_results(atoms))
    runs = list(find_runs(tmp_path))
    assert [(run.cause, run.total_energy) for run in runs] == [(None, energy), ("unsuitable", None)]


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("vasp", {"ibrion": 44}),
        ("vasp", {"custom": {"ML_LMLFF": ".TRUE."}}),
        ("espresso", {"input_data": {"control": {"calculation": "md"}}}),
    ],
)
def test_recorded_keywords_of_other_method_are_unsuitable(tmp_path, name, keywords):
    frame = copy_with_results(relax_atoms(make_adatom()))
    frame.calc.name = name
    frame.calc.todict = lambda: keywords
    write(tmp_path / "run.traj", frame)
    assert get_causes(tmp_path) == ["unsuitable"]


def test_interrupted_cell_relaxation_is_not_converged(tmp_path):
    for step_count, expected in [(1, "ionic"), (100, None)]:
        crystal = bulk("Cu", a=3.9)
        crystal.calc = EMT()
        relax_atoms(FrechetCellFilter(crystal), tmp_path / "bulk.traj", steps=step_count)
        assert get_causes(tmp_path / "bulk.traj") == [expected]


@pytest.mark.parametrize("optimizer", [BFGS, LBFGS, FIRE, MDMin, BFGSLineSearch])
def test_any_minimization_ends_converged(tmp_path, optimizer):
    rng = np.random.default_rng(0)
    for _ in range(4):
        atoms = make_adatom(rng.uniform(0, 1))
        atoms.positions[-1] += rng.uniform(0, 0.8, 3)
        relax_atoms(atoms, tmp_path / "run.traj", optimizer, fmax=0.05)
        runs = list(find_runs(tmp_path))
        assert "unsuitable" not in [run.cause for run in runs]
        assert runs[-1].total_energy == atoms.get_potential_energy()
