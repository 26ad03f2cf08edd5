import numpy as np
import pandas as pd
import pytest

from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.initial_design import select_first_round, select_initial_design
from catsieve.structures.pool import Pool

SEARCH_RESULTS = pd.DataFrame(
    [
        ("a", 0.0, "top", "terrace"),
        ("a", 0.1, "top", "terrace"),
        ("a", 0.4, "top", "step"),
        ("a", 0.9, "bridge", "terrace"),
        ("a", 1.5, "hollow", "terrace"),
        ("a", 1.6, "hollow", "terrace"),
        ("b", 7.2, "top", "terrace"),
        ("b", 7.0, "bridge", "terrace"),
    ],
    columns=["group", "cheap_energy", "smiles", "place"],
)


@pytest.mark.parametrize("seed", range(3))
def test_initial_design_is_diverse_when_selected_one_row_at_a_time(doped_pool, make_snapshot, seed):
    rows = []
    for _ in range(8):
        snapshot = make_snapshot(len(doped_pool), states=dict.fromkeys(rows, "running"))
        rows += select_initial_design(
            doped_pool, snapshot, 1, np.random.default_rng([seed, len(rows)])
        ).tolist()
    assert len(set(rows)) == 8
    assert doped_pool.table["adsorbate"][rows].nunique() == 2
    assert doped_pool.metadata["site"][rows].nunique() == 3
    assert doped_pool.metadata["dopant"][rows].nunique() == 3


@pytest.mark.parametrize(
    ("options", "snapshot_fields", "expected_rows"),
    [
        ({}, {}, [0, 7, 2, 6, 3]),
        ({"first_round": 1}, {}, [0, 7]),
        ({"cheap_window": 0.3}, {}, [0, 7, 6]),
        ({"initial": 20}, {}, [0, 7, 2, 6, 3, 1, 4]),
        ({"initial": 20}, {"is_pool_growing": True}, [0, 7]),
        ({}, {"states": {0: "failed", 7: "running"}}, [2, 6, 3]),
        ({}, {"states": {0: "vetoed"}}, [1, 7, 2, 6, 3]),
    ],
)
def test_first_round_interleaves_groups_over_binding_modes_in_window(
    make_snapshot, options, snapshot_fields, expected_rows
):
    pool = Pool([], [], SEARCH_RESULTS, SEARCH_RESULTS)
    snapshot = make_snapshot(len(pool), **snapshot_fields)
    config = AcquisitionConfig(**{"initial": 2} | options)
    assert select_first_round(pool, snapshot, config).tolist() == expected_rows


def test_pool_without_cheap_energies_has_no_first_round(make_snapshot):
    pool = Pool([], [], SEARCH_RESULTS, SEARCH_RESULTS[["smiles"]])
    assert select_first_round(pool, make_snapshot(len(pool)), AcquisitionConfig()) is None
