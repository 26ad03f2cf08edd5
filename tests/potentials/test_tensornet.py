"""TensorNet: its agreement with MatGL 2.0.4, its training, and its model directories."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import add_adsorbate, bcc110, fcc111, molecule
from ase.constraints import FixAtoms

from catsieve.candidates.hopping.search import run_search_job
from catsieve.candidates.search_config import SearchConfig, SearchTask
from catsieve.core.errors import InputError
from catsieve.core.jobs import Allocation, Job
from catsieve.potentials.relaxation import relax_structures
from catsieve.potentials.sources import PotentialSource
from catsieve.potentials.tensornet_potential import load_network, load_potential, save_network
from catsieve.structures.structure_files import iterate_frames


def test_energies_equal_those_of_matgl(shared, pretrained_model):
    expected = {"site0000": -365.262, "site0005": -360.196, "site4000": -239.673}
    frames = iterate_frames(shared / "mo2c-oxygen" / "pool.extxyz.gz", True)
    structures = [atoms for atoms in frames if atoms.info["name"] in expected]
    energies = load_potential(pretrained_model).evaluate(structures).energies
    assert energies == pytest.approx(list(expected.values()), abs=0.002)


@pytest.mark.parametrize(
    ("build_surface", "metal", "site", "expected"),
    [
        (bcc110, "Nb", "hollow", -4.45),
        (bcc110, "Mo", "hollow", -3.59),
        (bcc110, "W", "hollow", -3.83),
        (fcc111, "Ni", "fcc", -1.95),
        (fcc111, "Rh", "fcc", -1.98),
        (fcc111, "Pt", "fcc", -0.48),
    ],
)
def test_oxygen_binds_as_with_matgl(pretrained_model, build_surface, metal, site, expected):
    slab = build_surface(metal, (2, 2, 3), vacuum=8)
    slab.set_constraint(FixAtoms(range(len(slab))))
    covered = slab.copy()
    add_adsorbate(covered, "O", 1.2, site)
    records = relax_structures(
        PotentialSource.from_directory(pretrained_model), [covered, slab, molecule("O2")]
    )
    assert records[0].energy - records[1].energy - records[2].energy / 2 == pytest.approx(expected, abs=0.03)


def test_gradient_of_force_loss_equals_finite_difference(tiny_model):
    network = load_network(tiny_model, "cpu").double()
    graph = network.build_graph([molecule("H2CO"), molecule("H2O")])

    def compute_loss():
        prediction = network(graph)
        return prediction.forces.square().sum() + prediction.energies.sum()

    compute_loss().backward()
    generator = torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        step = 1e-6 * torch.randn(weight.shape, generator=generator, dtype=weight.dtype)
        weight.data += step
        forward = compute_loss().item()
        weight.data -= 2 * step
        backward = compute_loss().item()
        weight.data += step
        assert (forward - backward) / 2 == pytest.approx((weight.grad * step).sum().item(), rel=1e-3), name


def test_saved_network_has_its_own_fingerprint_and_same_results(tiny_model, tmp_path):
    network = load_network(tiny_model, "cpu")
    save_network(network, tmp_path / "copy")
    network.element_energies += 1
    save_network(network, tmp_path / "shifted")
    sources = [
        PotentialSource.from_directory(path) for path in (tiny_model, tmp_path / "copy", tmp_path / "shifted")
    ]
    assert sources[0].fingerprint == sources[1].fingerprint != sources[2].fingerprint
    energies = [source.load().evaluate([molecule("H2O")]).energies[0] for source in sources]
    assert energies == pytest.approx(energies[0] + np.array([0, 0, 3]))


def test_weights_replaced_after_resolution_are_refused(tiny_model, tmp_path):
    network = load_network(tiny_model, "cpu")
    save_network(network, tmp_path)
    source = PotentialSource.from_directory(tmp_path)
    network.element_energies += 1
    save_network(network, tmp_path)
    with pytest.raises(InputError, match="have changed"):
        source.load()


def test_coincident_atoms_give_finite_results(tiny_model):
    results = load_potential(tiny_model).evaluate([Atoms("OH")])
    assert np.isfinite(results.energies).all()
    assert np.isfinite(results.forces).all()


def test_unsupported_element_is_named(tiny_model):
    with pytest.raises(InputError, match="no parameters for N:"):
        load_potential(tiny_model).evaluate([molecule("NH3")])


def test_missing_device_is_refused(tiny_model):
    with pytest.raises(InputError, match='no "cuda:99"'):
        load_potential(tiny_model, "cuda:99")


def test_newer_format_is_refused(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    description = json.loads((directory / "potential.json").read_text())
    (directory / "potential.json").write_text(json.dumps(description | {"format": 2}))
    with pytest.raises(InputError, match=r"format 2.*upgrade"):
        load_potential(directory)


@pytest.mark.parametrize("name", ["potential.json", "potential.safetensors"])
def test_truncated_file_is_named(tiny_model, tmp_path, name):
    path = shutil.copytree(tiny_model, tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(InputError, match=name):
        load_potential(path.parent)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"@model_version": 1', '"@model_version": 2'),
        ('"@class": "TensorNet"', '"@class": "M3GNet"'),
        ('"activation_type": "swish"', '"activation_type": "tanh"'),
        ('"calc_repuls": false', '"calc_repuls": true'),
    ],
)
def test_matgl_model_that_would_be_misread_is_refused(pretrained_model, tmp_path, old, new):
    (tmp_path / "model.json").write_text((pretrained_model / "model.json").read_text().replace(old, new))
    shutil.copy(pretrained_model / "state.pt", tmp_path)
    with pytest.raises(InputError, match=old.split('"')[1]):
        load_potential(tmp_path)


def test_matgl_state_with_pickled_object_is_refused(pretrained_model, tmp_path):
    shutil.copy(pretrained_model / "model.json", tmp_path)
    torch.save({"data_mean": Path()}, tmp_path / "state.pt")
    with pytest.raises(InputError, match="UnpicklingError"):
        load_potential(tmp_path)


def test_search_method_identifies_weights_not_directory(tiny_model, tmp_path):
    network = load_network(tiny_model, "cpu")
    save_network(network, tmp_path / "moved")
    network.element_energies += 1
    save_network(network, tmp_path / "other")
    methods = [
        SearchConfig(calculator="tensornet", parameters={"model": model}, modules=tmp_path).describe_method()
        for model in (str(tiny_model), "moved", "other")
    ]
    assert methods[0] == methods[1] != methods[2]


@pytest.mark.parametrize(
    ("parameters", "symbols", "message"),
    [({}, ["Cu", "Pt"], "no parameters for Pt"), ({"gpu": 1}, [], "gpu")],
)
def test_search_setup_is_checked(tiny_model, parameters, symbols, message):
    config = SearchConfig(calculator="tensornet", parameters={"model": str(tiny_model), **parameters})
    with pytest.raises(InputError, match=message):
        config.make_calculator_factory().check_setup(symbols)


def test_search_binds_methoxy_by_oxygen(pretrained_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CATSIEVE_WEIGHTS", str(pretrained_model))
    config = SearchConfig(calculator="tensornet", force_calls=30)
    task = SearchTask("C[O]", 0, [], config.model_dump(mode="json"))
    job = Job("search", "methoxy", fcc111("Cu", (3, 3, 2), vacuum=7), task.to_record())
    result = run_search_job(job, tmp_path, Allocation())
    lowest = result.facts["minima"][0]
    assert lowest["smiles"] == "CO[Cu]"
    assert "held" not in lowest
    assert result.facts["version"] == PotentialSource.from_directory(pretrained_model).fingerprint
