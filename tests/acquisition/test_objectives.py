"""The objective classes, and that a new one needs only a class and a registration."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from catsieve import Campaign, InputError
from catsieve.acquisition.config import ObjectiveConfig
from catsieve.acquisition.objectives import OBJECTIVE_CLASSES, create_objective
from catsieve.acquisition.objectives.base import Objective
from catsieve.acquisition.quantity import Quantity

# Groups a, b and c in two samples. Group c has no usable candidate in the second.
MINIMA = np.array([[-2.0, -0.5], [-1.0, -1.0], [0.0, np.inf]])
TABLE = pd.DataFrame(
    {"group": list("abc"), "surface": list("abc"), "pristine": ["", "a", "a"], "adsorbate": "O"}
)


class NearestObjective(Objective):
    """The `top` values nearest to -1 eV."""

    def check_config(self):
        super().check_config()
        if self.config.top is None:
            raise ValueError('goal = "nearest" needs top; add it')

    def compute_loss(self, values):
        return abs(values + 1)


@pytest.fixture
def write_config(write_replay, tmp_path, monkeypatch):
    """Register `NearestObjective`, and return a function that writes a replay with given objective keys."""
    monkeypatch.setitem(OBJECTIVE_CLASSES, "nearest", NearestObjective)

    def write_config(objective_keys):
        path = write_replay(tmp_path)
        text = path.read_text().replace('goal = "lowest"', objective_keys)
        path.write_text(text.replace("calculations = 12", "calculations = 18"))
        return path

    return write_config


@pytest.mark.parametrize(
    ("options", "expected_groups"),
    [
        ({"goal": "lowest", "top": 1}, ["a", "b"]),
        ({"goal": "highest", "top": 2}, ["bc", "ab"]),
        ({"goal": "target", "range": (-1.2, -0.4)}, ["b", "ab"]),
        ({"goal": "minima"}, ["abc", "ab"]),
        ({"goal": "explore"}, ["abc", "ab"]),
        ({"goal": "highest", "top": 1, "quantity": "shift"}, ["ac", "ab"]),
    ],
)
def test_objective_maps_each_sample_to_its_solution(options, expected_groups):
    config = ObjectiveConfig(**options)
    solution = create_objective(config).compute_solution(MINIMA, Quantity(config, TABLE))
    assert ["".join(TABLE["group"][mask]) for mask in solution.mask.T] == expected_groups


@pytest.mark.parametrize(
    ("objective_keys", "message"),
    [
        ('goal = "target"', "go together"),
        ('goal = "minima"\nrange = [0, 1]', "go together"),
        ('goal = "target"\nrange = [1, 0]', r"low below high, not \[1, 0\]"),
        ("goal = [1]", "objective.goal: .* use one of lowest, highest"),
        ('goal = "neerest"', "objective.goal: .* did you mean nearest"),
        ('goal = "nearest"', 'objective: goal = "nearest" needs top'),
    ],
)
def test_config_is_validated_by_registered_objective(write_config, objective_keys, message):
    with pytest.raises(InputError, match=message):
        Campaign(write_config(objective_keys))


@pytest.mark.slow
def test_registered_objective_drives_campaign_and_its_results(write_config, tmp_path):
    campaign = Campaign(write_config('goal = "nearest"\ntop = 2'))
    campaign.start()
    rows = campaign.query()
    distances = (rows["predicted"] + 1).abs()
    assert distances.is_monotonic_increasing
    assert distances[rows["why"] == "model"].mean() < distances[rows["state"] == "open"].mean()
    last_open_name = rows["name"][rows["state"] == "open"].iat[-1]
    assert "short of the top 2" in campaign.explain(last_open_name)["explanation"]
    assert "has the nearest adsorption energy" in campaign.report(tmp_path / "report.html").read_text()


def test_objectives_import_no_torch_scipy_or_pandas():
    script = (
        "import sys, catsieve.acquisition.objectives;"
        "assert not {'torch', 'scipy', 'pandas'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
