"""Compares `Grouping` with pandas, on groups that are scattered and have several codes."""

import numpy as np
import pandas as pd
import pytest

from catsieve.acquisition.grouping import Grouping

NAMES = pd.Series(list("abacb"))


@pytest.fixture(params=range(20))
def generator(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def codes(generator):
    return generator.integers(0, 5, 6).repeat(generator.integers(1, 4, 6))


def test_reduce_and_broadcast_match_groupby(generator, codes):
    grouping = Grouping(NAMES, codes)
    values = generator.normal(size=len(codes))
    expected = pd.Series(values).groupby(NAMES.take(codes).to_numpy(), sort=False)
    assert dict(zip(grouping.names, grouping.reduce(np.fmin, values), strict=True)) == dict(expected.min())
    assert list(grouping.broadcast(grouping.first_rows)) == list(
        expected.transform(lambda rows: rows.index[0])
    )


def test_constant_column_check_matches_groupby(generator, codes):
    grouping = Grouping(NAMES, codes)
    assert grouping.is_constant_within_groups(NAMES, codes)
    for row in range(len(codes)):
        changed_codes = np.where(np.arange(len(codes)) == row, generator.integers(5), codes)
        expected = NAMES.take(changed_codes).groupby(NAMES.take(codes).to_numpy()).nunique().max() == 1
        assert grouping.is_constant_within_groups(NAMES, changed_codes) == expected
