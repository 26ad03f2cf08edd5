"""VASP's input files, and results from the stand-in as the real parser reads them."""

import gzip

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.constraints import FixBondLength, FixedLine
from pymatgen.io.vasp import Incar, Kpoints, Poscar

from catsieve.core.errors import InputError
from catsieve.core.jobs import Job, Result
from catsieve.simulators.factory import pin_pseudopotentials
from catsieve.simulators.settings import check_settings_compatible
from catsieve.simulators.start_geometries import build_adsorbed_start
from catsieve.structures.molecules import build_molecule

CARBON_MONOXIDE = Atoms("CO", [(0, 0, 0), (0, 0, 1.15)])


@pytest.fixture
def alloy(build_adsorbed_slab):
    """Return CO on CuNi, with the elements interleaved and the molecule across the cell boundary."""
    atoms = build_adsorbed_slab(CARBON_MONOXIDE, "ontop", 1.9)
    atoms.symbols[[1, 9]] = "Ni"
    atoms.positions[-2:, :2] -= 0.1
    return atoms


@pytest.fixture
def get_checked_settings(make_vasp, make_pool, alloy):
    def get(parameters=(), dopant_number=0, **options):
        simulator = make_vasp(parameters, **options)
        simulator.check(make_pool(alloy, dopant_number))
        return simulator.settings()

    return get


def parse_incar(simulator, role, atoms):
    return Incar.from_str(simulator.inputs(Job(role, "x", atoms))["INCAR"])


def test_result_has_atom_order_and_coordinates_of_job(make_vasp, alloy, attempt_directory):
    atoms = make_vasp().run(Job("adsorbed", "CO", alloy), attempt_directory).atoms
    assert (atoms.numbers == alloy.numbers).all()
    assert (atoms.get_tags() == alloy.get_tags()).all()
    assert atoms.positions[:8] == pytest.approx(alloy.positions[:8])
    assert 0.01 < np.abs(atoms.positions - alloy.positions).max() < 2
    assert atoms.get_initial_magnetic_moments() == pytest.approx(1.35 * (atoms.symbols == "Ni"))


def test_result_has_zero_smearing_energy_of_relaxed_geometry(make_vasp, alloy, attempt_directory):
    result = make_vasp().run(Job("adsorbed", "CO", alloy), attempt_directory)
    assert (result.state, result.facts) == ("done", {"version": "6.4.3"})
    result.atoms.calc = EMT()
    assert result.total_energy == pytest.approx(result.atoms.get_potential_energy(), abs=1e-6)
    assert np.linalg.norm(result.atoms.get_forces(), axis=1).max() < 0.05


def test_molecule_keeps_its_total_moment(make_vasp, attempt_directory):
    result = make_vasp().run(Job("gas", "O2", build_molecule("O2")), attempt_directory)
    assert result.state == "done"
    assert result.atoms.get_initial_magnetic_moments().sum() == pytest.approx(2)


def test_crystal_is_relaunched_until_its_cell_converges(make_vasp, attempt_directory):
    crystal = bulk("Cu", a=3.7)
    crystal.set_cell(crystal.cell[[1, 0, 2]])  # left-handed
    result = make_vasp().run(Job("bulk", "Cu", crystal), attempt_directory)
    assert result.atoms.cell.array == pytest.approx(crystal.cell.array * 3.59 / 3.7, abs=0.005)
    assert [path.name for path in attempt_directory.glob("try-*")] == ["try-1"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, set()),
        ({"gas_parameters": {"LWAVE": True}}, {"WAVECAR", "vaspwave.h5"}),
        ({"bulk_parameters": {"LWAVE": True}}, set()),
        ({"parameters": {"lcharg": True}}, {"CHG", "CHGCAR", "vaspwave.h5"}),
        ({"parameters": {"LAECHG": ".TRUE."}}, {"CHGCAR"}),
        ({"parameters": {"LORBIT": 11}}, {"DOSCAR", "PROCAR"}),
        ({"parameters": {"EMIN": 0, "custom": {"LCHARGH5": "T"}}}, {"DOSCAR", "vaspwave.h5"}),
    ],
)
def test_only_requested_large_files_are_kept(make_vasp, attempt_directory, options, expected):
    names = {"WAVECAR", "vaspwave.h5", "CHG", "CHGCAR", "DOSCAR", "PROCAR"}
    for name in names:
        (attempt_directory / name).touch()
    simulator = make_vasp(fmax=99, **options)
    assert simulator.run(Job("gas", "H2", build_molecule("H2")), attempt_directory).state == "done"
    assert names & {path.name for path in attempt_directory.iterdir()} == expected
    assert ("LCHARG = .TRUE." in (attempt_directory / "INCAR").read_text()) == ("CHGCAR" in expected)


@pytest.mark.parametrize("seed", range(5))
def test_element_settings_follow_poscar_order(make_vasp, write_potcars, potcar_set, alloy, seed):
    write_potcars(potcar_set, ["Ni_pv"])
    simulator = make_vasp(elements={"ni": {"u": 6.2, "moment": 2, "pseudopotential": "Ni_pv"}, "O": {"u": 1}})
    shuffled = alloy[np.random.default_rng(seed).permutation(len(alloy))]
    files = simulator.inputs(Job("adsorbed", "CO", shuffled))
    tags = Incar.from_str(files["INCAR"])
    poscar = Poscar.from_str(files["POSCAR"])
    species = poscar.site_symbols
    assert dict(zip(species, tags["LDAUU"], strict=True)) == {"Cu": 0, "Ni": 6.2, "C": 0, "O": 1}
    assert dict(zip(species, tags["LDAUL"], strict=True)) == {"Cu": -1, "Ni": 2, "C": -1, "O": 1}
    assert tags["MAGMOM"] == [2 * (site.specie.symbol == "Ni") for site in poscar.structure]
    assert [bool(flags[0]) for flags in poscar.selective_dynamics] == [
        site.z > 7 for site in poscar.structure
    ]
    titles = [line.split()[3] for line in files["POTCAR"].splitlines() if "TITEL" in line]
    assert titles == [symbol.replace("Ni", "Ni_pv") for symbol in species]


def test_clean_and_adsorbed_slab_share_tags_and_kpoints(make_vasp, alloy):
    simulator = make_vasp(dispersion="d3-bj")
    relaxed_slab = alloy[:-2]
    relaxed_slab.positions[8:, 2] -= 0.1
    start = build_adsorbed_start(alloy, Result("done", 0, relaxed_slab))
    clean_files = simulator.inputs(Job("slab", "x", alloy[:-2]))
    adsorbed_files = simulator.inputs(Job("adsorbed", "x", start))
    tags = Incar.from_str(clean_files["INCAR"])
    assert tags.diff(Incar.from_str(adsorbed_files["INCAR"]))["Different"].keys() == {"MAGMOM"}
    assert (tags["DIPOL"], tags["IVDW"], tags["EDIFFG"]) == ([0.5] * 3, 12, -0.05)
    assert clean_files["KPOINTS"] == adsorbed_files["KPOINTS"]
    assert Kpoints.from_str(adsorbed_files["KPOINTS"]).kpts == [(6, 6, 1)]


@pytest.mark.parametrize(
    ("role", "atoms", "expected"),
    [
        ("adsorbed", None, {"GGA": "Rp", "ISMEAR": 1, "SIGMA": 0.2, "ISPIN": 1, "NSW": 99, "ENCUTS": 1}),
        (
            "gas",
            build_molecule("OH"),
            {"GGA": "Rp", "ISMEAR": 0, "SIGMA": 0.01, "ISPIN": 2, "NUPDOWN": 1, "LDIPOL": None},
        ),
        ("bulk", bulk("Cu"), {"ISIF": 3}),
    ],
)
def test_slab_tags_apply_only_to_slabs(make_vasp, alloy, role, atoms, expected):
    parameters = {"xc": "rpbe", "ismear": 1, "Sigma": "0.2", "kpts": [4, 4, 1], "ISPIN": 1, "isif": 2}
    simulator = make_vasp(parameters | {"nsw": 99.0, "custom": {"ENCUTS": 1}})
    tags = parse_incar(simulator, role, alloy if atoms is None else atoms)
    assert {name: tags.get(name) for name in expected} == expected


def test_text_tags_are_written_as_given(make_vasp):
    parameters = {"ALGO": "F", "PRECFOCK": "F", "SYSTEM": "1e3", "GGA": "91", "LREAL": "F", "LWAVE": "T"}
    simulator = make_vasp(parameters | {"custom": {"NEW_MODE": "T"}})
    lines = simulator.inputs(Job("gas", "H2", build_molecule("H2")))["INCAR"].splitlines()
    expected = parameters | {"LREAL": ".FALSE.", "LWAVE": ".TRUE.", "NEW_MODE": "T"}
    assert {f"{name} = {value}" for name, value in expected.items()} <= set(lines)
    assert simulator.settings()["simulator.parameters.GGA"] == 91


@pytest.mark.filterwarnings("error::pymatgen.io.vasp.inputs.BadIncarWarning")
def test_pymatgen_accepts_default_and_recovery_tags(make_vasp, alloy):
    simulator = make_vasp(dispersion="d3", elements={"Ni": {"u": 6}})
    structures = {"adsorbed": alloy, "gas": build_molecule("O2"), "bulk": bulk("Ni")}
    incars = [parse_incar(simulator, role, atoms) for role, atoms in structures.items()]
    recovery_steps = [step for steps in simulator.backend.recovery_steps.values() for step in steps]
    for tags in incars + recovery_steps:
        Incar(dict(tags)).check_params()
    assert {tags["IVDW"] for tags in incars} == {11}


def test_check_shows_inputs_with_redacted_potcar(make_vasp, alloy, make_pool):
    facts = make_vasp().check(make_pool(alloy))
    assert facts["files"]["INCAR"] == make_vasp().inputs(Job("adsorbed", "x", alloy))["INCAR"]
    assert "PAW_PBE Ni" in facts["files"]["POTCAR"]
    assert "licensed" not in str(facts)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"nsw": 0}, "NSW would not give a relaxed"),
        ({"IBRION": -1}, "IBRION would not"),
        ({"ICHARG": 11}, "ICHARG would not"),
        ({"ISIF": 3}, "ISIF must relax the crystal's cell and no other"),
        ({"EDIFFG": 0.001}, "EDIFFG would not limit"),
        ({"MAGMOM": [1, 2]}, "MAGMOM.*simulator.elements"),
        ({"LDAUU": "4 0"}, "LDAUU.*simulator.elements"),
        ({"ldau_luj": {"Ni": {"U": 4}}}, "LDAU_LUJ.*simulator.elements"),
        ({"LSORBIT": ".TRUE."}, "LSORBIT is not supported"),
        ({"ALGO": "Eigenval"}, "ALGO would not"),
        ({"ALGO": False}, "ALGO must be text"),
        ({"ENCUTT": 400}, "did you mean ENCUT"),
        ({"encut": 400, "ENCUT": 500}, "twice"),
        ({"ENCUT": "high"}, "must be a number"),
        ({"PREC": "Low; NSW = 0"}, "one value"),
        ({"kpts": [4, 4, 4]}, "must end in 1"),
        ({"xc": "PBEE"}, "xc: 'PBEE' is not known"),
    ],
)
def test_invalid_tag_is_rejected(make_vasp, parameters, message):
    with pytest.raises(InputError, match=rf"simulator\.parameters\..*{message}"):
        make_vasp(parameters)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dopant_number": 42}, "elements.Mo.pseudopotential: .* no POTCAR Mo_sv: set it to Mo or Mo_pv"),
        ({"elements": {"Ni": {"pseudopotential": "Cu"}}}, "not one complete POTCAR for Ni"),
        ({"elements": {"Xx": {"u": 1}}}, "elements.Xx"),
        ({"gas_parameters": {"encut": 300}}, "gas_parameters.ENCUT must be the same"),
        ({"pseudopotentials": None}, "or set VASP_PP_PATH"),
    ],
)
def test_invalid_config_is_rejected(
    get_checked_settings, write_potcars, potcar_set, monkeypatch, options, message
):
    write_potcars(potcar_set, ["Mo", "Mo_pv"])
    monkeypatch.delenv("VASP_PP_PATH", raising=False)
    with pytest.raises(InputError, match=message):
        get_checked_settings(**options)


@pytest.mark.parametrize("constraint", [FixedLine([8], (1, 1, 1)), FixBondLength(8, 9)])
def test_unsupported_constraint_is_rejected(make_vasp, alloy, make_pool, constraint):
    pool = make_pool(alloy)
    pool.slabs[0].set_constraint(constraint)
    with pytest.raises(InputError, match="cannot apply the Fix"):
        make_vasp().check(pool)


def test_ambiguous_potcar_set_is_rejected(get_checked_settings, potcar_set):
    potcar_set.rename(potcar_set.with_name("potpaw_PBE.54"))
    potcar_set.with_name("potpaw_PBE.64").mkdir()
    with pytest.raises(InputError, match=r"potpaw_PBE\.54 and potpaw_PBE\.64"):
        get_checked_settings()


@pytest.mark.parametrize(
    ("available", "expected"),
    [(["W", "W_sv"], "W_sv"), (["W", "W_pv"], "W_pv"), (["At"], "At"), (["At", "At_d"], "At_d")],
)
def test_default_potcar_exists_in_each_set(make_vasp, write_potcars, potcar_set, available, expected):
    write_potcars(potcar_set, available)
    job = Job("bulk", "x", bulk(available[0], "bcc", a=3.2))
    assert make_vasp().inputs(job)["POTCAR"].split()[1] == expected


def test_solver_tags_and_tighter_tolerances_are_compatible(get_checked_settings):
    parameters = {"encut": 400.0, "NCORE": 4, "algo": "Fast", "NSW": 50, "prec": "accurate", "EDIFFG": -0.01}
    changed = get_checked_settings(parameters, scf_tolerance=1e-6, command="srun vasp_gam")
    check_settings_compatible(get_checked_settings({"ENCUT": 400}), changed)


def test_new_element_is_compatible(get_checked_settings):
    changed = get_checked_settings(dopant_number=46, elements={"Pd": {"u": 3}})
    check_settings_compatible(get_checked_settings(), changed)


def test_potcars_in_pymatgen_layout_with_crlf_are_compatible(
    get_checked_settings, potcar_set, tmp_path, monkeypatch
):
    directory = tmp_path / "pymatgen"
    directory.mkdir()
    for path in potcar_set.glob("*/POTCAR"):
        content = gzip.compress(path.read_bytes().replace(b"\n", b"\r\n"))
        (directory / f"POTCAR.{path.parent.name}.gz").write_bytes(content)
    monkeypatch.setenv("VASP_PP_PATH", str(directory))
    assert get_checked_settings(pseudopotentials=None) == get_checked_settings()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": {"ENCUT": 400}}, "simulator.parameters.ENCUT is 400, but was 450"),
        ({"parameters": {"EDIFF": 1e-3}}, "simulator.parameters.EDIFF "),
        ({"elements": {"Ni": {"u": 3}}}, "simulator.elements.Ni.u"),
        ({"dispersion": True}, "simulator.dispersion|IVDW"),
    ],
)
def test_change_that_affects_energies_is_incompatible(get_checked_settings, options, message):
    with pytest.raises(InputError, match=message):
        check_settings_compatible(get_checked_settings(), get_checked_settings(**options))


def test_edited_potcar_is_incompatible_and_fails_jobs(
    get_checked_settings, make_vasp, potcar_set, alloy, tmp_path
):
    stored = get_checked_settings()
    path = potcar_set / "Cu" / "POTCAR"
    path.write_text(path.read_text().replace("numbers", "other numbers"))
    with pytest.raises(InputError, match=r"simulator\.pseudopotentials\.Cu"):
        check_settings_compatible(stored, get_checked_settings())
    fingerprints = pin_pseudopotentials(make_vasp().config, stored).fingerprints
    result = make_vasp(fingerprints=fingerprints).run(Job("adsorbed", "CO", alloy), tmp_path)
    assert result.state == "failed"
    assert "the file for Cu has the fingerprint" in result.reason
