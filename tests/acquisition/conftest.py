from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from ase.build import bulk
from ase.io import write

from catsieve.acquisition.calibration import Calibration
from catsieve.acquisition.config import ObjectiveConfig
from catsieve.acquisition.objectives import create_objective
from catsieve.acquisition.records import CampaignSnapshot, encode_states
from catsieve.acquisition.relations import Links, StartRelations
from catsieve.acquisition.samples import PosteriorSamples
from catsieve.candidates.config import DopedSitesConfig
from catsieve.candidates.source_factory import make_source


class GaussianPosterior:
    """A posterior with a given mean and covariance."""

    def __init__(self, mean, covariance, alternative_mean):
        self.mean = torch.tensor(mean, dtype=torch.double)
        self.covariance = torch.tensor(covariance).double()
        self.sigma = self.covariance.diag().sqrt()
        self.estimated_rows = torch.empty(0, dtype=torch.long)
        self.alternative_mean = (
            self.mean if alternative_mean is None else torch.tensor(alternative_mean).double()
        )

    def compute_covariance(self, rows):
        return self.covariance[rows][:, rows]

    def sample_standardized_errors(self, count):
        correlation_factor = (torch.linalg.cholesky(self.covariance) / self.sigma[:, None]).float()
        return correlation_factor @ torch.randn(len(self.mean), count)


@pytest.fixture
def make_snapshot():
    """Return a factory of snapshots. `energies` and `states` are by row, and all other rows are open."""

    def make_snapshot(row_count, energies=(), states=(), cost=1, **fields):
        energies = dict(energies)
        states = dict.fromkeys(energies, "done") | dict(states)
        order = np.zeros(row_count, int)
        order[list(states)] = np.arange(len(states)) + 1
        snapshot = CampaignSnapshot(
            state_codes=encode_states(states.get(row, "open") for row in range(row_count)),
            energy=np.array([energies.get(row, np.nan) for row in range(row_count)], float),
            order=order,
            selection_mean=np.full(row_count, np.nan),
            selection_sigma=np.full(row_count, np.nan),
            cost=np.ones(row_count, int) * cost,
        )
        return replace(snapshot, **fields)

    return make_snapshot


@pytest.fixture
def make_relations():
    """Return a factory of relations. By default each start is relaxed, and has its own kind and minimum."""

    def make_relations(groups, **fields):
        all_rows = np.arange(len(groups))
        relations = StartRelations(
            groups=pd.factorize(pd.Series(list(groups)))[0],
            kinds=all_rows,
            minima=all_rows,
            is_relaxed=np.ones(len(groups), bool),
            is_marked=np.zeros(len(groups), bool),
        )
        return replace(relations, **{name: np.array(values) for name, values in fields.items()})

    return make_relations


@pytest.fixture
def make_samples(make_snapshot):
    """Return a factory of seeded posterior samples. `groups` has a name for each candidate's group.

    The samples carry their pool's table as `table`. Further keywords are those of `ObjectiveConfig`.
    """

    def make_samples(
        groups,
        mean,
        sigma,
        energies=(),
        states=(),
        cost=1,
        correlated_rows=(),
        alternative_mean=None,
        migration_probability=0,
        pristine="",
        equivalent_rows=None,
        improvements=None,
        **objective_options,
    ):
        row_count = len(mean)
        sigma = np.ones(row_count) * sigma
        correlation = np.eye(row_count)
        correlation[np.ix_(correlated_rows, correlated_rows)] = 0.99 + 0.01 * np.eye(len(correlated_rows))
        table = pd.DataFrame(
            {"group": list(groups), "surface": list(groups), "pristine": pristine, "adsorbate": "O"}
        )
        torch.manual_seed(0)
        samples = PosteriorSamples(
            create_objective(ObjectiveConfig(**objective_options)),
            table,
            make_snapshot(row_count, energies, states, cost),
            GaussianPosterior(mean, correlation * sigma * sigma[:, None], alternative_mean),
            Calibration(1, 1, migration_probability, validated_count=100),
            Links.from_targets(np.array(equivalent_rows or range(row_count)), 0.9),
            improvements,
        )
        samples.table = table
        return samples

    return make_samples


@pytest.fixture(scope="session")
def doped_pool(tmp_path_factory):
    """O and CO on Cu(111): undoped, and doped with Ni or Ag."""
    path = tmp_path_factory.mktemp("bulk") / "Cu.cif"
    write(path, bulk("Cu", cubic=True))
    config = DopedSitesConfig(
        bulk=path, miller=["111"], dopants=["Ni", "Ag"], adsorbates=["O", "CO"], layers=3
    )
    return make_source(config).preview()
