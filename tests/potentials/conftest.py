import pytest
import torch

from catsieve.potentials.model_files import DEFAULT_MODEL_NAME, Architecture
from catsieve.potentials.tensornet import TensorNet
from catsieve.potentials.tensornet_potential import save_network


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a small TensorNet with seeded random weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = TensorNet(Architecture(("H", "C", "O", "Al", "Cu"), channel_count=6, cutoff=4.0))
        network.element_energies.normal_()
        network.energy_scale.fill_(30.0)  # for forces of about 1 eV/Å
    directory = tmp_path_factory.mktemp("models") / "tiny"
    save_network(network, directory)
    return directory


@pytest.fixture(scope="session")
def pretrained_model(shared):
    """The directory of the default weights."""
    return shared / "potentials" / DEFAULT_MODEL_NAME
