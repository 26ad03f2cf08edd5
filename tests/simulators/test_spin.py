import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc100, fcc111, graphene, molecule, mx2, surface
from ase.calculators.emt import EMT
from ase.spacegroup import crystal

from catsieve.candidates.config import DopedSitesConfig
from catsieve.candidates.source_factory import make_source
from catsieve.core.jobs import Job, Result
from catsieve.potentials.optimizer import make_optimizer
from catsieve.simulators.checkpoints import Checkpoint
from catsieve.simulators.config import SimulatorConfig
from catsieve.simulators.early_stopping import EarlyStopMonitor
from catsieve.simulators.relaxation import prepare_atoms
from catsieve.simulators.start_geometries import build_adsorbed_start
from catsieve.structures import molecules


def get_moments(role, atoms, frozen_f=(), **options):
    start = prepare_atoms(Job(role, "job", atoms), SimulatorConfig(code="vasp", **options), frozen_f)
    return start.get_initial_magnetic_moments()


def add_adsorbate(slab, formula="O", index=-1, height=2.0):
    slab = slab.copy()
    slab.set_tags(0)
    adsorbate = Atoms(formula, molecule(formula).positions, tags=[2] * len(molecule(formula)))
    adsorbate.translate(slab.positions[index] + (0, 0, height) - adsorbate.positions[0])
    return slab + adsorbate


def build_rocksalt(formula, a):
    return surface(bulk(formula, "rocksalt", a=a, cubic=True), (1, 0, 0), 2, vacuum=8)


def build_rutile():
    cell = [4.594, 4.594, 2.959, 90, 90, 90]
    return surface(
        crystal("TiO", [(0, 0, 0), (0.305, 0.305, 0)], spacegroup=136, cellpar=cell), (1, 1, 0), 2, 8
    )


def build_doped(slab, *symbols):
    slab.symbols[-len(symbols) :] = symbols
    return slab


def build_metal(symbol="Cu"):
    return fcc111(symbol, (3, 3, 4), vacuum=10)


def build_supported_oxide():
    slab = fcc100("Ag", (2, 2, 8), a=4.1, vacuum=10)
    film = build_doped(slab[-4:], "Mg", "Mg", "Mg", "Mg")
    film.translate((0, 0, 2.7))
    return slab + film + Atoms("O4", film.positions + np.array([1.45, 1.45, 0]))


LOCALIZING_HOSTS = {
    "rutile": build_rutile,
    "Cu-N4 graphene": lambda: build_doped(graphene(size=(4, 4, 1), vacuum=8), "Cu", "N", "N", "N", "N"),
    "MoS2": lambda: mx2(size=(2, 2, 1), vacuum=8),
    "MgO": lambda: build_rocksalt("MgO", 4.2),
    "ScN": lambda: build_rocksalt("ScN", 4.5),
    "Si": lambda: surface(bulk("Si", cubic=True), (1, 0, 0), 2, vacuum=8),
    "MgO on Ag": build_supported_oxide,
    "Mo in Ag": lambda: build_doped(build_metal("Ag"), "Mo"),
}
METALLIC_HOSTS = {
    "Cu": build_metal,
    "Pt in Cu": lambda: build_doped(build_metal(), "Pt"),
    "Mo in Pt": lambda: build_doped(build_metal("Pt"), "Mo"),
    "CO on Cu": lambda: add_adsorbate(build_metal(), "CO", height=3.0),
    "MoC": lambda: build_rocksalt("MoC", 4.3),
    "TiN": lambda: build_rocksalt("TiN", 4.24),
    "PdH": lambda: build_rocksalt("PdH", 4.1),
}


@pytest.mark.parametrize("host", [*LOCALIZING_HOSTS, *METALLIC_HOSTS])
def test_auto_polarizes_only_hosts_that_localize_spin(host):
    slab = (LOCALIZING_HOSTS | METALLIC_HOSTS)[host]()
    for role, atoms in (
        ("slab", slab),
        ("adsorbed", add_adsorbate(slab, "OH")),
        ("adsorbed", add_adsorbate(slab)),
    ):
        assert get_moments(role, atoms).any() == (host in LOCALIZING_HOSTS)
        assert not get_moments(role, atoms, spin_rule="magnetic-elements").any()
        assert not get_moments(role, atoms, spin="off").any()


def test_adsorbed_job_is_seeded_after_clean_slab_lost_its_moments():
    slab = build_rutile()
    slab.set_initial_magnetic_moments([0.001] * len(slab))
    start = build_adsorbed_start(add_adsorbate(build_rutile(), "OH"), Result("done", 0.0, slab))
    assert set(get_moments("adsorbed", start)) == {0.5}


@pytest.mark.parametrize(
    ("metal", "spin", "is_polarized"),
    [("Cu", "auto", False), ("Ni", "auto", True), ("Ni", "off", False), ("Cu", "on", True)],
)
def test_clean_and_adsorbed_slab_are_polarized_alike(build_adsorbed_slab, metal, spin, is_polarized):
    atoms = build_adsorbed_slab(Atoms("O", magmoms=[2]), metal=metal)
    assert get_moments("adsorbed", atoms, spin=spin).any() == is_polarized
    assert get_moments("slab", atoms[:-1], spin=spin).any() == is_polarized


@pytest.mark.parametrize(("formula", "expected"), [("O2", 2), ("OH", 1), ("N", 3), ("H2O", 0)])
def test_molecule_has_ground_state_moment_even_with_spin_off(formula, expected):
    assert get_moments("gas", Atoms(formula), spin="off").sum() == pytest.approx(expected)


def test_frozen_f_shell_has_no_moment():
    slab = surface(bulk("Gd"), (0, 0, 1), 2, vacuum=8)
    assert set(get_moments("slab", slab)) == {7}
    assert not get_moments("slab", slab, frozen_f={"Gd"}).any()


@pytest.mark.parametrize(
    ("name", "expected"), [("CH2_s1A1d", 0), ("CH2_s3B1d", 2), ("CH2", 2), ("SiH2_s1A1d", 0), ("O=O", 2)]
)
def test_molecule_keeps_its_spin_state(name, expected):
    assert get_moments("gas", molecules.build_molecule(name)).sum() == pytest.approx(expected)


@pytest.fixture
def make_nickel_oxide_source(tmp_path):
    def make(**options):
        atoms = Atoms("Ni2O2", cell=2.085 * (1 + np.eye(3)), pbc=True, magmoms=[1.7, -1.7, 0, 0])
        atoms.set_scaled_positions(np.outer([0, 0.5, 0.25, 0.75], [1, 1, 1]))
        atoms.write(tmp_path / "NiO.extxyz")
        options |= {"miller": ["100"], "repeat": [1, 1], "layers": 2, "host": "Ni", "adsorbates": ["H"]}
        return make_source(DopedSitesConfig(bulk=tmp_path / "NiO.extxyz", **options))

    return make


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("dopant", "elements", "expected"),
    [("Fe", {"Fe": {"moment": 5}}, 5), ("Fe", {}, 3.5), ("Li", {"Li": {"moment": 0}}, 0), ("Li", {}, 0)],
)
def test_dopant_has_own_moment_with_sublattice_sign(
    make_nickel_oxide_source, sign, dopant, elements, expected
):
    pool = make_nickel_oxide_source(dopants=[dopant]).preview()
    row = len(pool) - 1
    (substitution,) = pool.get_surface(row).modifications
    host_index = substitution.atom_index
    template_moments = pool.slabs[pool.get_placement(row).slab].arrays["initial_magmoms"]
    template_moments *= sign * np.sign(template_moments[host_index])
    for role, atoms in ("slab", pool.build_clean_slab(row)), ("adsorbed", pool.build_atoms(row)):
        assert get_moments(role, atoms, elements=elements)[host_index] == sign * expected


def test_spin_reversed_dopant_positions_and_sites_are_merged(make_nickel_oxide_source):
    pool = make_nickel_oxide_source(dopants=["Fe"]).preview()
    undoped = pool.metadata[pool.table["pristine"] == ""]
    assert pool.table["surface"].nunique() == 2
    assert (undoped["site"] == "top").sum() == 2  # Ni and O


def test_magnetic_order_survives_bulk_relaxation(make_nickel_oxide_source):
    source = make_nickel_oxide_source(relax_bulk=True)
    (job,) = source.jobs({})
    assert get_moments("bulk", job.atoms).tolist() == [1.7, -1.7, 0, 0]
    relaxed = job.atoms.copy()
    relaxed.set_cell(relaxed.cell + 0.01, scale_atoms=True)
    relaxed.set_initial_magnetic_moments([1.41, -1.38, 0.01, 0])
    slab = source.candidates({job.name: Result("done", 0.0, relaxed)}).build_clean_slab(0)
    assert set(get_moments("slab", slab)) == {1.7, -1.7, 0}


@pytest.mark.parametrize(
    ("top_moments", "is_stopped"), [([2.5, 2.51, 2.49, 2.5], True), ([3, 3, -1, 3], False)]
)
def test_early_stop_respects_magnetic_order(top_moments, is_stopped):
    slab = fcc100("Fe", (2, 2, 2), a=3.6, vacuum=8)
    slab.set_initial_magnetic_moments([2] * 4 + top_moments)
    atoms = add_adsorbate(slab, index=-1)
    minimum = {
        "name": "other",
        "total_energy": -5.0,
        "positions": add_adsorbate(slab, index=-2).positions[-1:],
    }
    monitor = EarlyStopMonitor(Job("adsorbed", "O", atoms, minima=[minimum]), atoms, 0.05)
    assert (monitor.evaluate_step(Checkpoint(atoms, 3), -4.95, 0.2) is not None) == is_stopped


@pytest.mark.parametrize(("moments", "operation_count"), [([1, 1, 1, 1], 192), ([1, 1, -1, -1], 32)])
def test_bulk_relaxation_keeps_only_magnetic_symmetry(moments, operation_count):
    atoms = bulk("Ni", cubic=True)
    atoms.set_initial_magnetic_moments(moments)
    atoms.calc = EMT()
    with make_optimizer(atoms, relax_cell=True, logfile=None):
        assert len(atoms.constraints[0].rotations) == operation_count
