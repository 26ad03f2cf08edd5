from collections import Counter

import networkx as nx
import numpy as np
import pytest
import torch

from catsieve import InputError
from catsieve.campaigns.config import parse_surrogate_config
from catsieve.candidates.frame_pool import build_pool_from_frames
from catsieve.surrogates.config import LcgConfig, SurrogateConfig
from catsieve.surrogates.lcg.graphs import build_coordination_graph, read_coordination_graph
from catsieve.surrogates.lcg.network import LcgArchitecture, encode_graphs
from catsieve.surrogates.lcg_tuning import LCG_VARIANTS
from catsieve.surrogates.training import train_surrogate


@pytest.mark.parametrize(
    ("site", "shell_sizes"), [("ontop", [1, 1, 9]), ("fcc", [1, 3, 15]), ("hcp", [1, 3, 16])]
)
def test_shell_sizes_on_fcc111(build_frame, site, shell_sizes):
    graph = build_coordination_graph(build_frame("Cu", site))
    assert list(Counter(shell for _, shell in graph.nodes(data="shell")).values()) == shell_sizes
    assert {node["coordination"] for node in graph.nodes.values() if node["shell"] == 1} == {9}
    assert len(build_coordination_graph(build_frame("Cu", site), shells=3)) > len(graph)


def test_graphml_round_trip_preserves_every_edge_kind(build_frame, tmp_path):
    graph = build_coordination_graph(build_frame("Ni", "bridge", "OH"))
    assert {kind for *_, kind in graph.edges(data="kind")} == {"molecule", "adsorption", "lattice"}
    nx.write_graphml(graph, tmp_path / "site.graphml")
    inputs = encode_graphs([graph, read_coordination_graph(tmp_path / "site.graphml")], LcgConfig())
    assert all(torch.equal(original, loaded) for original, loaded in inputs.values())


def test_graphml_without_attributes_is_rejected(tmp_path):
    nx.write_graphml(nx.path_graph(2), tmp_path / "other.graphml")
    with pytest.raises(InputError, match="attribute atom is missing"):
        read_coordination_graph(tmp_path / "other.graphml")


def test_messages_are_bond_matrices_times_neighbor_states(dataset):
    architecture = LcgArchitecture(LcgConfig(steps=2, readout="sum"))
    inputs = architecture.build_inputs(build_pool_from_frames(dataset.frames[:12]))
    network = architecture.create_network(inputs).eval()
    output = network(inputs)
    for row in (0, 11):
        state = output.atom_embeddings[row][inputs["nodes"][row, :, 0] > 0]
        edges = inputs["edges"][row][inputs["edges"][row, :, 0] > 0]
        for _ in range(2):
            received = torch.zeros_like(state)
            for bond_class, first, second in edges.tolist():
                matrix = network.bonds[network.bond_classes.tolist().index(bond_class)]
                received[first] += state[second] @ matrix
                received[second] += state[first] @ matrix
            state = network.update(received, state)
        assert torch.allclose(output.features[row], state.sum(dim=0), atol=1e-4)


@pytest.mark.parametrize(
    "settings", [*LCG_VARIANTS.values(), *({"readout": name} for name in ("sum", "max", "min"))], ids=str
)
def test_each_variant_and_readout_changes_predictions(dataset, settings):
    pool = build_pool_from_frames(dataset.frames[:16:2])

    def compute_network_energies(lcg_settings):
        config = SurrogateConfig(model="lcg-mpnn", epochs=2, lcg=lcg_settings)
        model = train_surrogate(config, pool, dataset.energies[:16:2])
        return model.compute_pool_features(pool).mean_energy.numpy()

    energies = compute_network_energies(settings)
    assert np.isfinite(energies).all()
    assert energies != pytest.approx(compute_network_energies({}), abs=1e-6)


@pytest.mark.parametrize(
    ("key", "value"),
    [("width", 100_000), ("layers", [256, 10**7]), ("layers", [8] * 1000), ("steps", 10**6), ("shells", 999)],
)
def test_oversized_network_is_rejected_with_its_key(key, value):
    with pytest.raises(InputError, match=rf"surrogate\.lcg\.{key}"):
        parse_surrogate_config({"model": "lcg-mpnn", "lcg": {key: value}})
