"""The force field, its residual GP, and the proposals that are relaxed on it."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc211, surface

from catsieve.candidates.hopping.fixed_slab import FixedSlab
from catsieve.candidates.hopping.force_calls import ForceCall
from catsieve.candidates.hopping.force_field import ForceField
from catsieve.candidates.hopping.moves import MoveGenerator
from catsieve.candidates.hopping.proposals import ProposalGenerator
from catsieve.candidates.hopping.residual_gp import ResidualGP
from catsieve.candidates.hopping.start_geometries import build_start_geometry
from catsieve.candidates.hopping.topology import MolecularTopology
from catsieve.structures.smiles import canonicalize_smiles, identify_adsorbate

STEPPED_SLAB = fcc211("Rh", (6, 3, 2), vacuum=8)
OXIDE_SLAB = surface(bulk("MgO", "rocksalt", 4.2, cubic=True), (0, 0, 1), 1, vacuum=8).repeat((2, 2, 1))


def make_force_field(slab, smiles):
    return ForceField(MolecularTopology(canonicalize_smiles(smiles)), FixedSlab(slab))


def make_proposal_generator(force_field):
    return ProposalGenerator(force_field, MoveGenerator(force_field.topology, force_field.slab, 0))


def sample_force_calls(slab, smiles, rng, call_count):
    """Return calls near the start geometry, from a potential that is softer than the prior and offset."""
    start = build_start_geometry(slab, smiles).positions
    geometries = start + rng.normal(0, 0.03, (call_count, *start.shape))
    energies, gradients = make_force_field(slab, smiles)(geometries)
    return [
        ForceCall(positions, 0.8 * energy - 5000, -0.8 * gradient)
        for positions, energy, gradient in zip(geometries, energies, gradients, strict=True)
    ]


@pytest.mark.parametrize("slab", [STEPPED_SLAB, OXIDE_SLAB], ids=["stepped", "oxide"])
@pytest.mark.parametrize("smiles", ["[O]", "[H][H]", "[CH]1OC1", "OC[CH]C([O])[C][O]"])
def test_gradients_match_finite_differences_and_gp_interpolates_calls(slab, smiles):
    rng = np.random.default_rng(0)
    calls = sample_force_calls(slab, smiles, rng, 3)
    force_field = make_force_field(slab, smiles)
    force_field.update(calls[0])
    residual_gp = ResidualGP(force_field, calls)
    positions = build_start_geometry(slab, smiles).positions
    step = rng.normal(0, 1e-5, positions.shape)
    for potential in (force_field, residual_gp):
        energies, gradients = potential(np.array([positions, positions + step, positions - step]))
        assert (energies[1] - energies[2]) / 2 == pytest.approx((gradients[0] * step).sum(), rel=1e-4)
    (energy,), (gradient,) = residual_gp(calls[1].positions[None])
    assert energy == pytest.approx(calls[1].energy, abs=5e-3)
    assert -gradient == pytest.approx(calls[1].forces, abs=0.03)


def test_update_reduces_held_out_error_and_sigma():
    *calls, held_out = sample_force_calls(STEPPED_SLAB, "CC[O]", np.random.default_rng(0), 13)
    batch = held_out.positions[None]
    force_field = make_force_field(STEPPED_SLAB, "CC[O]")
    prior_force_error = np.linalg.norm(force_field(batch)[1] + held_out.forces)
    force_field.update(calls[0])
    initial_sigma = force_field.predict_sigma(batch)
    for call in calls[1:]:
        force_field.update(call)
    (energy,), gradients = force_field(batch)
    assert np.linalg.norm(gradients + held_out.forces) < prior_force_error / 2
    assert energy == pytest.approx(held_out.energy, abs=0.1)
    assert force_field.predict_sigma(batch) < initial_sigma


@pytest.mark.parametrize("slab", [STEPPED_SLAB, OXIDE_SLAB], ids=["stepped", "oxide"])
@pytest.mark.parametrize("smiles", ["C", "c1ccoc1", "O[CH]C[O]"])
def test_proposals_preserve_species(slab, smiles):
    force_field = make_force_field(slab, smiles)
    generator = make_proposal_generator(force_field)
    starts = generator.generate_proposals(
        np.random.default_rng(0), [build_start_geometry(slab, smiles).positions]
    )
    proposals = generator.find_unvisited_minima(starts, lambda _: False)
    adsorbates = [Atoms(force_field.topology.numbers, proposal.positions) for proposal in proposals]
    species = {identify_adsorbate(slab + adsorbate, len(adsorbate)).species for adsorbate in adsorbates}
    assert species == {canonicalize_smiles(smiles)}


def test_fit_to_noise_keeps_collapsed_and_subsurface_geometries_high():
    rng = np.random.default_rng(0)
    force_field = make_force_field(STEPPED_SLAB, "O[CH]C[O]")
    topology = force_field.topology
    geometries = make_proposal_generator(force_field).generate_proposals(rng, [])
    for positions in geometries * 5:
        force_field.update(ForceCall(positions, rng.normal(0, 0.3), rng.normal(0, 0.3, positions.shape)))
    lowest_energy = force_field(np.array(geometries))[0].min()
    highest_slab_atom = STEPPED_SLAB.positions[STEPPED_SLAB.positions[:, 2].argmax()]
    for positions in geometries:
        collapsed = positions.copy()
        collapsed[-1] = positions[topology.graph_distances[-1].argmax()] + 0.01
        subsurface = positions + highest_slab_atom + 0.1 - positions[1]
        assert force_field(np.array([collapsed, subsurface]))[0].min() > lowest_energy + 10
        assert not topology.is_intact(collapsed)
        assert not force_field.slab.is_adsorbed(subsurface, topology.radii)
