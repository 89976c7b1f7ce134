from itertools import product

import numpy as np
import pytest
from scipy import stats

from nodeele.evaluation.statistics import (
    OutcomeSummary,
    apply_holm_correction,
    compute_sign_flip_p_value,
    estimate_mean,
    estimate_proportion,
)


def summarise_counts(wins, ties, losses):
    outcomes = np.repeat([1, 0, -1], [wins, ties, losses])
    return OutcomeSummary.from_outcomes(outcomes, np.arange(len(outcomes)))


def test_sign_flip_p_value_is_one_for_zero_differences():
    assert compute_sign_flip_p_value(np.zeros(500), np.arange(500)) == 1


def test_sign_flip_p_value_is_bounded_by_cluster_count():
    assert compute_sign_flip_p_value(np.ones(400), np.arange(400) // 100) == pytest.approx(0.125)


@pytest.mark.parametrize(("wins", "losses"), [(9, 2), (30, 18), (260, 240)])
def test_sign_flip_p_value_equals_sign_test_for_singleton_clusters(wins, losses):
    differences = np.array([1.0] * wins + [-1.0] * losses + [0.0] * 5)
    actual = compute_sign_flip_p_value(differences, np.arange(len(differences)))
    assert actual == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)


@pytest.mark.parametrize("seed", range(20))
def test_sign_flip_p_value_equals_exhaustive_enumeration(seed):
    rng = np.random.default_rng(seed)
    differences, clusters = rng.choice([-1, -0.5, 0, 0.5, 1, 1], 40), rng.integers(10, size=40)
    totals = np.bincount(clusters, differences)
    sums = np.array(list(product((-1, 1), repeat=len(totals)))) @ totals
    expected = np.mean(np.abs(sums) >= abs(totals.sum()))
    assert compute_sign_flip_p_value(differences, clusters) == pytest.approx(expected)


def test_holm_correction_matches_manual_calculation():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_mean_interval_equals_t_interval_for_singleton_clusters():
    values = np.random.default_rng(0).normal(size=15)
    estimate = estimate_mean(values, np.arange(15))
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))


def test_proportion_interval_equals_wilson_interval_for_singleton_clusters():
    estimate = estimate_proportion((np.arange(1000) < 700) * 1.0, np.arange(1000))
    expected = stats.binomtest(700, 1000).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=2e-4)


def test_proportion_interval_has_nonzero_width_for_unanimous_sample():
    estimate = estimate_proportion(np.ones(10), np.arange(10))
    assert 0.6 < estimate.low < 0.75
    assert estimate.high == 1


def test_proportion_interval_has_nominal_coverage_for_correlated_clusters():
    rng, clusters, covered_count = np.random.default_rng(0), np.arange(1500) // 50, 0
    for _ in range(1000):
        successes = (rng.random(1500) < rng.beta(7, 3, 30)[clusters]) * 1.0
        estimate = estimate_proportion(successes, clusters)
        covered_count += estimate.low <= 0.7 <= estimate.high
    assert 930 <= covered_count <= 975


def test_outcome_summary_matches_manual_calculation():
    summary = summarise_counts(4, 7, 1)
    assert (summary.estimate, summary.p_value) == (0.625, pytest.approx(2 * 6 / 32))
    assert vars(summary.swap_sides()) == pytest.approx(vars(summarise_counts(1, 7, 4)))


def test_outcome_summary_ignores_unused_cluster_indices():
    outcomes, clusters = np.array([1, 1, 0, -1, 1, 1]), np.array([0, 0, 1, 1, 2, 3])
    expected = OutcomeSummary.from_outcomes(outcomes, clusters)
    assert OutcomeSummary.from_outcomes(outcomes, 5 * clusters + 2) == expected


@pytest.mark.parametrize("ties", [0, 10, 1000])
def test_outcome_interval_excludes_half_only_if_significant(ties):
    for wins in range(1, 40):
        for losses in range(wins + 1):
            summary = summarise_counts(wins, ties, losses)
            assert 0 <= summary.low <= summary.estimate <= summary.high <= 1
            assert (summary.low > 0.5) == (summary.p_value < 0.05), (wins, losses)
