from threading import Event

import pytest
import torch
from torch.nn.functional import silu

from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.surrogates.ensemble import Ensemble
from catsieve.surrogates.mpnn import HEAD_COUNT, InteractionLayer, MpnnArchitecture
from catsieve.surrogates.site_clusters import build_site_clusters, group_by_cluster_size


def run_reference_layer(layer, state, edges, envelope, vectors):
    """Return the output of the `InteractionLayer`, computed with plain einsums."""
    normalized = layer.norm(state)
    values, moment_values, receivers, senders = layer.project(normalized).split([64, 16, 16, 16], -1)
    values = values.unflatten(-1, (HEAD_COUNT, -1))
    moment_values = moment_values.unflatten(-1, (HEAD_COUNT, -1))
    weights = layer.filter(silu(edges + receivers[:, :, None] + senders[:, None])) * envelope[..., None]
    messages = torch.einsum("sijh,sjhc->sihc", weights, values).flatten(2)
    moments = torch.einsum("sijh,sjhc,sxij->sixhc", weights, moment_values, vectors)
    first, second = layer.mix(moments.flatten(3)).chunk(2, dim=-1)
    norms = (first.square().sum(2) + 0.01).sqrt()
    dot_products = (first * second).sum(2).asinh()
    features = torch.cat([normalized, messages, moments[:, :, 2].flatten(2), norms, dot_products], -1)
    gate, update = layer.widen(features).chunk(2, -1)
    return state + layer.narrow(silu(gate) * update)


@pytest.fixture
def mixed_size_inputs(build_frame):
    formulas = "O", "COHNHCHCOH", "OH", "COHNH", "COHNHCHCO"
    return build_site_clusters(
        build_pool_from_frames([build_frame("Ni", "fcc", formula) for formula in formulas])
    )


@pytest.mark.parametrize(
    ("site_count", "atom_count", "scale"), [(1, 1, 1), (3, 7, 0), (4, 4, 1), (2, 21, 30)]
)
def test_layer_output_and_gradients_match_reference(site_count, atom_count, scale):
    torch.manual_seed(atom_count)
    layer = InteractionLayer(64).double()
    state = torch.randn(site_count, atom_count, 64).double()
    edges = torch.randn(site_count, atom_count, atom_count, 16).double()
    envelope = torch.randn(site_count, atom_count, atom_count).double()
    vectors = scale * torch.randn(site_count, 3, atom_count, atom_count).double()

    def compute_gradients(output):
        return torch.autograd.grad(output.square().sum(), [*layer.parameters()])

    actual = layer(state, edges, envelope, vectors * envelope[:, None])
    expected = run_reference_layer(layer, state, edges, envelope, vectors)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_gradients(actual), compute_gradients(expected))


def test_clusters_are_grouped_and_trimmed_by_size(mixed_size_inputs):
    groups = group_by_cluster_size(mixed_size_inputs, min_size_ratio=0.75)
    rows_and_widths = [(rows.tolist(), inputs["weight"].shape[1]) for rows, inputs in groups]
    assert rows_and_widths == [([1, 4], 39), ([2, 3], 29), ([0], 21)]


def test_training_on_size_groups_matches_training_on_padded_batch(mixed_size_inputs, monkeypatch):
    def train_and_predict(min_size_ratio):
        monkeypatch.setattr("catsieve.surrogates.mpnn.MIN_CLUSTER_SIZE_RATIO", min_size_ratio)
        architecture = MpnnArchitecture()
        ensemble = Ensemble.create(architecture, mixed_size_inputs, member_count=1, seed=0)
        ensemble.fit(
            architecture, mixed_size_inputs, torch.arange(5.0), epochs=2, seed=0, cancel_event=Event()
        )
        return ensemble(mixed_size_inputs).energies

    torch.testing.assert_close(train_and_predict(0.75), train_and_predict(0.01), atol=1e-4, rtol=0)
