from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from catsieve.acquisition.config import AcquisitionConfig, ObjectiveConfig
from catsieve.acquisition.grouping import Grouping
from catsieve.acquisition.objectives import create_objective
from catsieve.acquisition.ranking import CandidateRanking, rank_calculated, rank_groups
from catsieve.acquisition.records import CampaignSnapshot, PoolPredictions, encode_states

TABLE = pd.DataFrame(
    {
        "name": ["a1", "a2", "a3", "b1", "b2", "c1"],
        "group": list("aaabbc"),
        "surface": list("aaabbc"),
        "pristine": ["", "", "", "a", "a", "a"],
        "adsorbate": "O",
    }
)


def test_predicted_shift_is_independent_of_untried_site_count(make_snapshot):
    predicted = np.array([-1, -1, -1, -1.2, -9, -0.9])
    group_predicted = np.array([-1.6, -1.2, -0.9])
    predictions = PoolPredictions(predicted, np.ones(6), np.ones(6), group_predicted, *np.ones((3, 3)))
    objective = create_objective(ObjectiveConfig(goal="highest", quantity="shift"))
    ranking = CandidateRanking(objective, make_snapshot(6, states={4: "anomalous"}), predictions)
    grouping = Grouping(TABLE["group"], np.arange(6))
    groups = rank_groups(ranking, grouping, TABLE.take(grouping.first_rows), AcquisitionConfig())
    assert groups["predicted_shift"].tolist() == pytest.approx([np.nan, -0.2, 0.1], nan_ok=True)
    assert groups["rank"].tolist()[1:] == [2, 1]


@pytest.mark.parametrize(
    ("options", "expected_rows"),
    [({}, [4, 0]), ({"goal": "highest", "rank": "candidate"}, [1, 3, 0, 4]), ({"quantity": "shift"}, [4])],
)
def test_calculated_ranking_gives_pool_row_of_each_value(options, expected_rows):
    energy = np.array([-1, 0, np.nan, -0.5, -2, np.nan])
    assert rank_calculated(ObjectiveConfig(**options), TABLE, energy)["row"].tolist() == expected_rows


def rank_table_groups(snapshot, predictions):
    ranking = CandidateRanking(create_objective(ObjectiveConfig()), snapshot, predictions)
    grouping = Grouping(pd.Series(list("abc")), np.array([0, 0, 0, 1, 1, 2]))
    return ranking, rank_groups(ranking, grouping, TABLE.take(grouping.first_rows), AcquisitionConfig())


def test_vetoed_result_leaves_ranking_before_model_is_refitted():
    states = encode_states(["vetoed", "done", "open", "done", "done", "done"])
    energy = np.array([np.nan, -0.5, np.nan, -1.0, -0.8, -0.7])
    predicted = np.array([-2.0, -0.5, -0.6, -1.0, -0.8, -0.7])
    sigma = np.array([0, 0, 0.1, 0, 0, 0])
    predictions = PoolPredictions(predicted, sigma, np.ones(6), np.array([-2, -1, -0.7]), *np.ones((3, 3)))
    snapshot = CampaignSnapshot(states, energy, np.array([1, 2, 0, 3, 4, 5]))
    ranking, groups = rank_table_groups(snapshot, predictions)
    assert np.isnan(ranking.get_predicted()[0])
    assert groups["predicted"].tolist() == pytest.approx([-0.6, -1.0, -0.7])
    assert groups["rank"].tolist() == [3, 1, 2]


def test_implausible_result_leaves_its_group_unsettled():
    states = encode_states(["anomalous", *["done"] * 5])
    snapshot = CampaignSnapshot(states, np.array([np.nan, 0, 0, -1, -1, -1]), np.arange(1, 7))
    assert rank_table_groups(snapshot, None)[1]["settled"].all()
    _, groups = rank_table_groups(replace(snapshot, implausible_rows=(0,)), None)
    assert groups["settled"].tolist() == [False, True, True]
    assert groups["shift"].isna().all()
