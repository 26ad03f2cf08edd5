import numpy as np

from catsieve.acquisition.config import AcquisitionConfig
from catsieve.acquisition.window import compute_window_mask


def get_window_rows(samples, **options):
    return np.flatnonzero(compute_window_mask(samples, AcquisitionConfig(**options))).tolist()


def test_window_widens_with_confidence(make_samples):
    samples = make_samples("aaaa", [-2, -1.8, -1.45, 0], 0.2, {0: -2})
    assert get_window_rows(samples, confidence=0.8) == [1]
    assert get_window_rows(samples, confidence=0.999) == [1, 2]


def test_window_uses_sigma_of_energy_difference(make_samples):
    assert get_window_rows(make_samples("aa", [-2, -1.7], 0.5)) == [0, 1]
    assert get_window_rows(make_samples("aa", [-2, -1.7], 0.5, correlated_rows=[0, 1])) == [0]


def test_fixed_window_includes_candidates_by_either_mean(make_samples):
    samples = make_samples("aaaab", [-2, -1.6, -1.5, -1.5, 3], 1.0, alternative_mean=[-2, -1, -1.7, -1.5, 3])
    assert get_window_rows(samples, window=0.45) == [0, 1, 2, 4]


def test_fixed_window_on_candidates_starts_at_last_winner(make_samples):
    samples = make_samples("aaaa", [-3, -2, -1.7, -1], 0.01, rank="candidate", top=2)
    assert get_window_rows(samples, window=0.45) == [0, 1, 2]


def test_candidate_reenters_window_when_lowest_is_higher_than_predicted_or_fails(make_samples):
    assert get_window_rows(make_samples("aa", [-2, -1], 0.1)) == [0]
    assert get_window_rows(make_samples("aa", [-2, -1], 0.1, {0: -0.9})) == [1]
    assert get_window_rows(make_samples("aa", [-2, -1], 0.1, states={0: "failed"})) == [1]


def test_candidate_ranking_includes_candidates_above_group_minimum(make_samples):
    assert get_window_rows(make_samples("aaa", [-3, -2, 0], 0.1, rank="candidate", top=2)) == [0, 1]
