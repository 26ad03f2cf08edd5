from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from catsieve.acquisition.config import ObjectiveConfig
from catsieve.acquisition.grouping import Grouping
from catsieve.acquisition.objectives import create_objective
from catsieve.acquisition.ranking import CandidateRanking
from catsieve.acquisition.records import STATES, UNUSABLE_STATES, CampaignSnapshot, PoolPredictions
from catsieve.campaigns.exports.frames import find_group_representatives

ROW_COUNT = 40


@pytest.mark.parametrize("seed", range(20))
def test_group_representative_has_lowest_energy_or_else_lowest_usable_prediction(seed):
    rng = np.random.default_rng(seed)
    grouping = Grouping(pd.Series(list("abcdefghi")), rng.integers(9, size=ROW_COUNT))
    state_codes = rng.integers(len(STATES), size=ROW_COUNT)
    energy = np.where(state_codes == STATES.index("done"), rng.integers(3, size=ROW_COUNT), np.nan)
    predicted = rng.choice([-1.0, 0.0, 1.0, np.nan], ROW_COUNT)
    snapshot = CampaignSnapshot(state_codes, energy, order=state_codes)
    ranking = CandidateRanking(
        create_objective(ObjectiveConfig()), snapshot, PoolPredictions(*[predicted] * 7)
    )
    requested_groups = rng.integers(len(grouping.names), size=6)

    def get_sort_key(row):
        is_unusable = STATES[state_codes[row]] in UNUSABLE_STATES
        return np.nan_to_num([energy[row], is_unusable, ranking.get_predicted()[row]], nan=9).tolist()

    group_indices = grouping.get_group_indices(np.arange(ROW_COUNT))
    expected = [min(np.flatnonzero(group_indices == group), key=get_sort_key) for group in requested_groups]
    tables = SimpleNamespace(grouping=grouping, ranking=ranking)
    assert list(find_group_representatives(tables, requested_groups)) == expected
