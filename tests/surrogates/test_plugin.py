"""A user's own model as a campaign's surrogate."""

import json
import sys

import pytest
from safetensors.torch import save_file

from catsieve import Campaign, InputError, Model

PLUGIN_SOURCE = """
import numpy as np

class DopantMean:
    def __init__(self, sigma=0.3, fixed_result=None):
        self.sigma = sigma
        self.fixed_result = fixed_result

    def fit(self, structures, energies):
        self.dopants = np.array([atoms.info["dopant"] for atoms in structures])
        self.energies = energies

    def predict(self, structures):
        matches = [self.energies[self.dopants == atoms.info["dopant"]] for atoms in structures]
        means = [np.mean(energies if len(energies) else self.energies) for energies in matches]
        return self.fixed_result or (means, np.full(len(means), self.sigma))
"""


@pytest.fixture
def write_plugin_config(write_replay, tmp_path, monkeypatch):
    """Writes my_surrogate.py, and returns a function that writes a replay with a `[surrogate]` section."""

    def write_plugin_config(section):
        path = write_replay(tmp_path)
        path.write_text(f"{path.read_text()}\n[surrogate]\n{section}\n")
        return path

    (tmp_path / "my_surrogate.py").write_text(PLUGIN_SOURCE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield write_plugin_config
    sys.modules.pop("my_surrogate", None)


def test_campaign_uses_plugin_predictions_and_does_not_save_plugin(write_plugin_config, cli):
    config_path = write_plugin_config('model = "my_surrogate:DopantMean"\noptions = { sigma = 0.25 }')
    assert cli("start", config_path)[0] == 0
    table = Campaign(config_path).query(by="candidate")
    dopant_means = table.groupby("dopant")["energy"].mean().dropna()
    open_rows = table[(table["state"] == "open") & table["dopant"].isin(dopant_means.index)]
    assert len(open_rows)
    assert open_rows["predicted"].tolist() == pytest.approx(
        dopant_means[open_rows["dopant"]].tolist(), abs=1e-5
    )
    with pytest.raises(InputError, match="never saved"):
        Model.load(config_path.with_suffix(""))


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ('model = "my_surrogate:Missing"', "cannot import"),
        ('model = "collections:Counter"', "the methods fit"),
        ('model = "my_surrogate:DopantMean"\noptions = { sigm = 1 }', "surrogate.options"),
        ('model = "my_surrogate:DopantMean"\noptions = { fixed_result = [1, 2] }', "(energies, sigmas)"),
        ('model = "my_surrogate:DopantMean"\noptions = { sigma = -1 }', "negative sigma"),
        ("options = { sigma = 1 }", "your own model"),
    ],
)
def test_invalid_plugin_is_reported(write_plugin_config, cli, section, message):
    status, _, stderr = cli("start", write_plugin_config(section))
    assert status == 2
    assert message in " ".join(stderr.split())


@pytest.mark.usefixtures("write_plugin_config")
def test_load_does_not_import_module_named_in_model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    header = {"format": 2, "config": {"model": "my_surrogate:DopantMean"}}
    save_file({}, tmp_path / "model.safetensors", {"catsieve": json.dumps(header)})
    with pytest.raises(InputError, match="never saved"):
        Model.load(tmp_path)
    assert "my_surrogate" not in sys.modules
