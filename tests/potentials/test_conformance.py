"""What every implementation of `Potential` must satisfy."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111, molecule
from ase.constraints import FixAtoms
from scipy.spatial.transform import Rotation

from catsieve.potentials.config import PotentialConfig
from catsieve.potentials.sources import PotentialSource, resolve_potential

TOLERANCE = 2e-4  # in eV and eV/Å, for float32
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(
    scope="module",
    params=[
        ("ase.calculators.emt.EMT", "cpu"),
        ("tiny_model", "cpu"),
        ("pretrained_model", "cpu"),
        pytest.param(("tiny_model", "cuda"), marks=NEEDS_GPU),
        pytest.param(("pretrained_model", "cuda"), marks=NEEDS_GPU),
        ("chgnet", "cpu"),
    ],
    ids="-".join,
)
def source(request):
    model, device = request.param
    if model.endswith("_model"):
        model = str(request.getfixturevalue(model))
    elif model == "chgnet":
        request.getfixturevalue("shared")  # it takes seconds, so it runs only with the long tests
    return resolve_potential(PotentialConfig(model=model, device=device), Path(), is_dft=False)


@pytest.fixture(scope="module")
def potential(source):
    return source.load()


def build_slab():
    atoms = fcc111("Cu", (1, 2, 2), vacuum=6)
    atoms.symbols[1] = "Al"
    add_adsorbate(atoms, "O", 1.3, "fcc")
    atoms.rattle(0.08, seed=1)
    return atoms


def build_crystal():
    """Return a skewed cell in which each atom has many images of itself within the cutoff."""
    atoms = bulk("AlCu", "cesiumchloride", 3.0)
    atoms.set_cell(atoms.cell.array + 0.3 * np.triu(np.ones((3, 3)), 1))
    atoms.rattle(0.08, seed=2)
    return atoms


def build_molecule():
    atoms = molecule("H2CO")
    atoms.rattle(0.05, seed=3)
    return atoms


each_structure = pytest.mark.parametrize("build_atoms", [build_slab, build_crystal, build_molecule])


@each_structure
def test_forces_are_negative_gradient_of_energy(potential, build_atoms):
    atoms = build_atoms()
    forces = potential.evaluate([atoms]).forces[0]
    assert abs(forces).max() > 0.01
    step = 0.004 * forces / np.linalg.norm(forces) + np.random.default_rng(0).normal(0, 0.001, forces.shape)
    displaced = [atoms.copy(), atoms.copy()]
    displaced[0].positions += step
    displaced[1].positions -= step
    forward, backward = potential.evaluate(displaced).energies
    assert (backward - forward) / 2 == pytest.approx((forces * step).sum(), rel=0.01, abs=1e-5)


@each_structure
def test_results_follow_rotation_reflection_translation_and_permutation(potential, build_atoms):
    atoms = build_atoms()
    rng = np.random.default_rng(0)
    rotation = -Rotation.random(rng=rng).as_matrix()
    order = rng.permutation(len(atoms))
    moved = atoms[order]
    moved.positions = moved.positions @ rotation + rng.normal(0, 5, 3)
    moved.cell = atoms.cell.array @ rotation
    results = potential.evaluate([atoms, moved])
    assert results.energies[1] == pytest.approx(results.energies[0], abs=TOLERANCE)
    assert results.forces[1] == pytest.approx(results.forces[0][order] @ rotation, abs=TOLERANCE)
    assert results.features[1] == pytest.approx(results.features[0][order], abs=TOLERANCE)


def test_batch_equals_single_calls_and_modifies_nothing(potential):
    structures = [build_molecule(), build_slab().repeat((2, 1, 1)), build_crystal(), build_slab()]
    originals = [atoms.copy() for atoms in structures]
    batch = potential.evaluate(structures)
    assert batch.energies.dtype == np.float64
    for index, atoms in enumerate(structures):
        single = potential.evaluate([atoms])
        assert batch.energies[index] == pytest.approx(single.energies[0], abs=TOLERANCE)
        assert batch.forces[index] == pytest.approx(single.forces[0], abs=TOLERANCE)
        assert batch.features[index] == pytest.approx(single.features[0], abs=TOLERANCE)
        assert batch.features[index].shape == (len(atoms), potential.feature_count)
    assert structures == originals
    assert all(atoms.calc is None for atoms in structures)


def test_supercell_with_unwrapped_atom_repeats_results(potential):
    atoms = build_crystal()
    supercell = atoms.repeat((2, 1, 1))
    supercell.positions[0] += (3, -2, 1) @ supercell.cell.array
    results = potential.evaluate([atoms, supercell])
    assert results.energies[1] == pytest.approx(2 * results.energies[0], abs=TOLERANCE)
    assert results.forces[1] == pytest.approx(np.tile(results.forces[0], (2, 1)), abs=TOLERANCE)


@pytest.mark.parametrize("build_atoms", [build_slab, build_molecule])
def test_open_axes_equal_vacuum_whatever_their_length(potential, build_atoms):
    periodic = build_atoms()
    open_axes = np.flatnonzero(~periodic.pbc)
    periodic.center(vacuum=8, axis=open_axes)
    variants = [periodic.copy(), periodic.copy()]
    variants[0].cell[open_axes] *= 0.2
    variants[1].cell[open_axes] = 0
    periodic.pbc = True
    energies = potential.evaluate([periodic, *variants]).energies
    assert energies == pytest.approx(energies[0], abs=TOLERANCE)


def test_constraints_are_not_applied(potential):
    fixed = build_slab()
    fixed.set_constraint(FixAtoms(range(4)))
    forces = potential.evaluate([build_slab(), fixed]).forces
    assert forces[1] == pytest.approx(forces[0], abs=TOLERANCE)


def test_empty_batch_gives_empty_results(potential):
    results = potential.evaluate([])
    assert results.energies.shape == (0,)
    assert results.forces == results.features == []


def test_isolated_atom_has_no_force(source, potential):
    if source.calculator == "chgnet":
        pytest.skip("CHGNet rejects isolated atoms")
    results = potential.evaluate([Atoms("O")])
    assert np.isfinite(results.energies[0])
    assert not results.forces[0].any()


def test_calculator_from_stored_record_agrees(source, potential):
    restored = PotentialSource.from_record(json.loads(json.dumps(source.to_record())))
    assert restored == source
    assert restored.load() is potential
    atoms = build_crystal()
    expected = potential.evaluate([atoms])
    atoms.calc = restored.build_calculator()
    assert atoms.get_potential_energy() == pytest.approx(expected.energies[0], abs=TOLERANCE)
    assert atoms.get_forces() == pytest.approx(expected.forces[0], abs=TOLERANCE)


def test_unsupported_elements_are_known(source):
    assert source.find_unsupported(["O", "Cf", "Cu", "Cf"]) == ["Cf"]
