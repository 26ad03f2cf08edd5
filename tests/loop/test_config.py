import datetime
import tomllib

import pytest
from pydantic import ValidationError

from catsieve.core.job_kinds import ADSORBED, BULK, CLEAN_SLAB, FINE_TUNING, GAS, PRERELAXATION, SEARCH
from catsieve.core.jobs import Allocation
from catsieve.loop.config import ClusterConfig, parse_megabytes, parse_seconds
from catsieve.loop.executors.interface import WorkerPool, get_worker_pools

CONFIG = ClusterConfig(
    kind="slurm", workers=9, nodes=2, ranks=8, threads=3, gas={"nodes": 1, "ranks": 2, "workers": 1}
)


def test_each_job_kind_gets_the_allocation_of_its_resource_table():
    allocations = [CONFIG.get_allocation(kind) for kind in (GAS, BULK, CLEAN_SLAB, ADSORBED, SEARCH)]
    assert allocations == [Allocation(2, 3), *[Allocation(8, 3)] * 3, Allocation(1, 3)]


def test_resource_table_that_sets_workers_gets_its_own_pool():
    expected = [
        WorkerPool(9, (SEARCH, BULK, CLEAN_SLAB, ADSORBED, PRERELAXATION, FINE_TUNING)),
        WorkerPool(1, (GAS,)),
    ]
    assert get_worker_pools(CONFIG) == expected


def test_cluster_config_round_trips_through_json():
    assert ClusterConfig.model_validate(CONFIG.model_dump(mode="json")) == CONFIG


@pytest.mark.parametrize("text", ["1:30:00", "90m", "1.5 h", "0-01:30:00", "5400s"])
def test_duration_formats_are_parsed(text):
    assert parse_seconds(text) == 5400


@pytest.mark.parametrize("text", ["2G", "2 gb", "2GiB", "2048MB"])
def test_memory_formats_are_parsed(text):
    assert parse_megabytes(text) == 2048


def test_unquoted_toml_values_and_an_uppercase_kind_are_normalized():
    keys = tomllib.loads('kind = "SLURM"\nwalltime = 12:00:00\naccount = 1234')
    assert keys["walltime"] == datetime.time(12)
    assert ClusterConfig(**keys) == ClusterConfig(kind="slurm", walltime="12:00:00", account="1234")


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ({"kind": "condor"}, '"slurm"'),
        ({"walltime": 30}, "12:00:00"),
        ({"walltime": "12:30"}, "12:00:00"),
        ({"gas": {"timeout": "0s"}}, "gas.timeout"),
        ({"memory": 64}, "64GB"),
        ({"account": "a\n#SBATCH --hold"}, "one line"),
        ({"kind": "slurm", "nodes": 2, "ranks": 4, "gas": {"ranks": 1}}, "cluster.gas"),
        ({"bulk": {"ranks": 1}}, "extra_forbidden"),
    ],
)
def test_ambiguous_or_invalid_value_is_rejected(keys, pattern):
    with pytest.raises(ValidationError, match=pattern):
        ClusterConfig(**keys)
