"""Batched relaxation on a potential, and its cache."""

import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms, FixedLine
from ase.optimize import BFGS

from catsieve.potentials import relaxation
from catsieve.potentials.ase_adapters import CalculatorPotential
from catsieve.potentials.config import PotentialConfig
from catsieve.potentials.relaxation import find_lower_half, relax_structures
from catsieve.potentials.relaxation_cache import RelaxationCache
from catsieve.potentials.sources import PotentialSource, resolve_potential

FAULTY_CALCULATORS = """
import numpy as np
from ase.calculators.emt import EMT

class FailsOnHydrogen(EMT):
    def calculate(self, atoms, *arguments):
        if "H" in atoms.symbols:
            raise RuntimeError("no SCF convergence")
        super().calculate(atoms, *arguments)

class Collapses(EMT):
    def calculate(self, atoms, *arguments):
        vector = atoms.positions[1] - atoms.positions[0]
        self.results = {"energy": vector @ vector, "forces": np.array([2 * vector, -2 * vector])}
"""


def resolve(model, directory=Path()):
    return resolve_potential(PotentialConfig(model=model), directory, is_dft=False)


@pytest.fixture(scope="module")
def emt():
    return resolve("ase.calculators.emt.EMT")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CATSIEVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def evaluated(monkeypatch):
    """The structures that ASE calculators have been given."""
    structures = []
    evaluate = CalculatorPotential.evaluate
    monkeypatch.setattr(
        CalculatorPotential, "evaluate", lambda self, batch: structures.extend(batch) or evaluate(self, batch)
    )
    return structures


def build_start(height=1.6, site="fcc", layer_count=2):
    atoms = fcc111("Cu", (2, 2, layer_count), vacuum=6)
    add_adsorbate(atoms, "O", height, site)
    atoms.set_tags([0] * (len(atoms) - 1) + [2])
    return atoms


def test_mixed_batch_reaches_minima_of_ase(emt):
    structures = [build_start(), molecule("CO"), build_start(layer_count=4)[:-1]]
    originals = [atoms.copy() for atoms in structures]
    records = relax_structures(emt, structures)
    assert structures == originals
    for atoms, record, fixed_count in zip(originals, records, [4, 0, 8], strict=True):
        assert (record.positions[:fixed_count] == atoms.positions[:fixed_count]).all()
        atoms.set_constraint(FixAtoms(range(fixed_count)))
        atoms.calc = EMT()
        assert record.start_energy == pytest.approx(atoms.get_potential_energy())
        BFGS(atoms, logfile=None).run(fmax=0.02)
        assert record.energy == pytest.approx(atoms.get_potential_energy(), abs=0.005)
        atoms.positions = record.positions
        assert record.energy == pytest.approx(atoms.get_potential_energy())
        assert record.is_converged
        assert record.force_calls < 12


def test_own_constraints_replace_lower_half(emt):
    on_line = build_start(2.1)
    on_line.positions[-1, 0] += 0.4
    on_line.set_constraint([FixAtoms(range(4, 8)), FixedLine(8, (0, 0, 1))])
    all_fixed = build_start()
    all_fixed.set_constraint(FixAtoms(range(9)))
    record, fixed_record = relax_structures(emt, [on_line, all_fixed])
    displacements = record.positions - on_line.positions
    assert record.is_converged
    assert displacements[:4].any()
    assert not displacements[4:8].any()
    assert displacements[8, :2] == pytest.approx(0)
    assert displacements[8, 2] < -0.1
    assert (fixed_record.force_calls, fixed_record.is_converged) == (1, True)


def test_lower_half_follows_surface_normal():
    atoms = build_start(layer_count=3)
    atoms.rotate(110, "x", rotate_cell=True)
    atoms.pbc = True
    assert np.flatnonzero(find_lower_half(atoms)).tolist() == list(range(8))
    gas = molecule("CH4", vacuum=5, pbc=True)
    assert not find_lower_half(gas).any()
    assert not find_lower_half(bulk("Cu", cubic=True)).any()


@pytest.mark.parametrize("height", [0.0, 0.2])
def test_adsorbate_inside_slab_atom_comes_out(emt, height):
    overlapping, regular = relax_structures(emt, [build_start(height, "ontop"), build_start(1.8, "ontop")])
    assert overlapping.is_converged
    assert overlapping.energy == pytest.approx(regular.energy, abs=0.01)


def test_step_limit_leaves_lower_unconverged_geometry(emt, monkeypatch):
    monkeypatch.setattr(relaxation, "MAX_STEP_COUNT", 1)
    (record,) = relax_structures(emt, [build_start(2.0)])
    assert (record.force_calls, record.is_converged) == (2, False)
    assert record.energy < record.start_energy


def test_failure_affects_only_its_structure_and_is_not_cached(tmp_path, evaluated, caplog):
    (tmp_path / "faulty.py").write_text(FAULTY_CALCULATORS)
    source = resolve("faulty.FailsOnHydrogen", tmp_path)
    failed, relaxed = relax_structures(source, [molecule("H2"), molecule("CO")])
    assert np.isnan(failed.energy)
    assert not failed.is_converged
    assert relaxed.is_converged
    assert "no SCF convergence" in caplog.text
    evaluated.clear()
    relax_structures(source, [molecule("H2"), molecule("CO")])
    assert [atoms.get_chemical_formula() for atoms in evaluated] == ["H2"]


def test_collapse_gives_no_energy(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_CALCULATORS)
    (record,) = relax_structures(resolve("faulty.Collapses", tmp_path), [molecule("CO")])
    assert np.isnan(record.energy)
    assert (record.positions == molecule("CO").positions).all()


def test_unsupported_element_affects_only_its_structure(tiny_model):
    unsupported, supported = relax_structures(
        PotentialSource.from_directory(tiny_model), [Atoms("N"), Atoms("O")]
    )
    assert np.isnan(unsupported.energy)
    assert np.isfinite(supported.energy)
    assert unsupported.features.shape == supported.features.shape


def test_features_are_pooled_over_adsorbate_binding_atom_and_neighbors(tiny_model):
    atoms = build_start(1.8, "ontop")
    atoms += Atoms("H", [atoms.positions[-1] + (0, 0, 1.0)], tags=[2])
    atoms.set_constraint(FixAtoms(range(len(atoms))))
    source = PotentialSource.from_directory(tiny_model)
    features = source.load().evaluate([atoms]).features[0]
    (record,) = relax_structures(source, [atoms])
    adsorbate, binding, neighbors = record.features.reshape(3, -1)
    assert adsorbate == pytest.approx(features[-2:].mean(axis=0), rel=1e-3, abs=1e-4)
    assert np.linalg.norm(features - binding, axis=1).argmin() == 8
    assert np.linalg.norm(features - neighbors, axis=1).argmin() == 4
    assert record.feature_sums == pytest.approx(features.sum(axis=0))


def test_copied_cache_gives_equal_records_without_loading_potential(tiny_model, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(relaxation, "MAX_STEP_COUNT", 2)
    source = PotentialSource.from_directory(tiny_model)
    structures = [build_start(), molecule("CO"), build_start()]
    records = relax_structures(source, structures)
    monkeypatch.setenv("CATSIEVE_CACHE", str(shutil.copytree(cache, tmp_path / "copy")))
    monkeypatch.delattr(PotentialSource, "load")
    structures[0].positions += 1e-9  # as after a round trip through a text file
    for cached, record in zip(relax_structures(source, structures), records, strict=True):
        np.testing.assert_equal(asdict(cached), asdict(record))


@pytest.mark.parametrize(
    "modify",
    [
        lambda atoms: atoms.translate([(0, 0, 0.001), (0, 0, 0)]),
        lambda atoms: atoms.set_chemical_symbols("NO"),
        lambda atoms: atoms.set_cell([9, 9, 9]),
        lambda atoms: atoms.set_pbc(True),
        lambda atoms: atoms.set_tags([2, 2]),
        lambda atoms: atoms.set_initial_magnetic_moments([1, 0]),
        lambda atoms: atoms.set_constraint(FixAtoms([0])),
        lambda atoms: atoms.set_constraint(FixedLine(0, (0, 0, 1))),
    ],
)
def test_each_input_is_part_of_cache_key(emt, evaluated, modify):
    atoms = molecule("CO", vacuum=5)
    relax_structures(emt, [atoms])
    evaluated.clear()
    relax_structures(emt, [atoms])
    assert not evaluated
    modify(atoms)
    relax_structures(emt, [atoms])
    assert evaluated


def test_cache_key_is_stable():
    assert (
        relaxation._compute_key(Atoms("CO", [(0, 0, 0), (0, 0, 1.1)])).hex()
        == "4eaaca1220d006f6b1003a73c393aaa1"
    )


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_damaged_cache_file_is_recomputed(emt, cache, damage):
    (expected,) = relax_structures(emt, [molecule("CO")])
    relax_structures(emt, [molecule("CO")])  # indexes the file
    (path,) = cache.rglob("*.safetensors")
    damage(path)
    assert relax_structures(emt, [molecule("CO")])[0].energy == pytest.approx(expected.energy)
    assert len(RelaxationCache(path.parent).read_records([relaxation._compute_key(molecule("CO"))])) == 1


def test_open_cache_sees_other_writers(emt, tmp_path):
    (record,) = relax_structures(emt, [molecule("CO")])
    first = RelaxationCache(tmp_path / "common")
    second = RelaxationCache(tmp_path / "common")
    assert not first.read_records([b"a", b"b"])
    second.write_records({b"a": record})
    first.write_records({b"a": record, b"b": record})
    assert first.read_records([b"a", b"b"]).keys() == second.read_records([b"a", b"b"]).keys() == {b"a", b"b"}


def test_unwritable_cache_only_warns(emt, cache, caplog):
    cache.write_text("not a directory")
    assert relax_structures(emt, [molecule("CO")])[0].is_converged
    assert "CATSIEVE_CACHE" in caplog.text
