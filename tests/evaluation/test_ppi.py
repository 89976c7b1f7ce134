import numpy as np
import pytest
from scipy import stats

from nodeele.evaluation.ppi import estimate_human_win_rate


def estimate_win_rate(credits, indices, probabilities, is_different=None, document_size=1):
    line_indices = np.arange(len(probabilities))
    is_different = np.ones(len(probabilities), bool) if is_different is None else is_different
    documents = line_indices // document_size
    return estimate_human_win_rate(credits, indices, probabilities, is_different, documents)


def simulate_test_set(rng, size=2000, judge_skill=1.0):
    """Return human credits that favour A, probabilities that favour B, and a 90% differing mask."""
    quality, is_different = rng.normal(0.15, 1, size), rng.random(size) < 0.9
    probabilities = stats.norm.cdf(judge_skill * quality + rng.normal(-0.6, 0.8, size))
    credits = np.where(is_different, (1 + np.sign(quality.round())) / 2, 0.5)
    return credits, probabilities, is_different


@pytest.mark.parametrize(
    ("judge_skill", "max_width_ratio"), [(1.0, 1.05), (0.0, 1.31), (-1.0, 1.31)]
)
def test_interval_keeps_coverage_and_narrows_with_judge_accuracy(judge_skill, max_width_ratio):
    rng, is_covered, widths = np.random.default_rng(0), [], []
    credits, probabilities, is_different = simulate_test_set(rng, judge_skill=judge_skill)
    for _ in range(1000):
        indices = rng.choice(np.flatnonzero(is_different), 100, replace=False)
        rate = estimate_win_rate(credits[indices], indices, probabilities, is_different)
        is_covered.append(rate.low <= credits.mean() <= rate.high)
        assert (rate.p_value < 0.05) == (not rate.low <= 0.5 <= rate.high)
        widths.append(rate.high - rate.low)
    assert np.mean(is_covered) >= 0.93
    assert np.mean(widths) < max_width_ratio * 2 * 1.96 * credits.std() / 10


@pytest.mark.parametrize(("sample_size", "is_significant"), [(1, False), (5, False), (12, True)])
def test_interval_is_wide_for_small_unanimous_sample(sample_size, is_significant):
    rate = estimate_win_rate(np.ones(sample_size), np.arange(sample_size), np.full(500, 0.5))
    assert (rate.estimate, rate.low > 0.5) == (1, is_significant)
    assert rate.low < 0.8


def test_fully_judged_test_set_retains_sampling_error():
    credits = np.repeat([1.0, 0.0], [7, 5])
    rate = estimate_win_rate(credits, np.arange(12), np.linspace(0.9, 0.1, 12))
    assert rate.estimate == pytest.approx(7 / 12)
    assert rate.p_value > 0.5
    assert rate.estimate_additional_sample_size(0.05) is None


@pytest.mark.parametrize(("document_size", "is_significant"), [(1, True), (25, False)])
def test_within_document_correlation_widens_interval(document_size, is_significant):
    credits = np.repeat([1.0, 1.0, 1.0, 0.0], 25)
    rate = estimate_win_rate(credits, np.arange(100), np.full(100, 0.5), None, document_size)
    assert (rate.p_value < 0.05) == is_significant


def test_interval_has_simultaneous_coverage_over_ten_interim_analyses():
    rng, is_covered = np.random.default_rng(0), []
    credits, probabilities, is_different = simulate_test_set(rng, size=20_000)
    for _ in range(200):
        order = rng.choice(np.flatnonzero(is_different), 250, replace=False)
        rates = [
            estimate_win_rate(credits[order[:size]], order[:size], probabilities, is_different)
            for size in range(25, 251, 25)
        ]
        is_covered.append(all(rate.low <= credits.mean() <= rate.high for rate in rates))
    assert np.mean(is_covered) >= 0.93


@pytest.mark.parametrize(("document_count", "sample_size"), [(6, 150), (30, 100), (30, 750)])
def test_interval_covers_win_rate_of_unseen_documents(document_count, sample_size):
    rng, size, is_covered = np.random.default_rng(0), 25 * document_count, []
    for _ in range(500):
        win_probabilities = np.repeat(rng.beta(4.2, 2.8, document_count), 25)
        credits = 1.0 * (rng.random(size) < win_probabilities)
        indices = rng.permutation(size)[:sample_size]
        rate = estimate_win_rate(credits[indices], indices, np.full(size, 0.5), document_size=25)
        is_covered.append(rate.low <= 0.6 <= rate.high)
    assert np.mean(is_covered) >= 0.93


def test_estimate_ignores_judge_if_all_judgments_are_ties():
    assert estimate_win_rate(np.full(40, 0.5), np.arange(40), np.linspace(0, 1, 99)).estimate == 0.5


def test_additional_sample_size_reaches_target_power():
    rng, probabilities = np.random.default_rng(0), np.full(5000, 0.5)
    initial_credits, is_significant = np.repeat([1.0, 0.0], [57, 43]), []
    initial_rate = estimate_win_rate(initial_credits, np.arange(100), probabilities)
    added_count = initial_rate.estimate_additional_sample_size(0.05)
    for _ in range(300):
        credits = np.append(initial_credits, rng.random(added_count) < 0.57)
        rate = estimate_win_rate(credits, np.arange(len(credits)), probabilities)
        is_significant.append(rate.p_value < 0.05)
    assert 0.72 < np.mean(is_significant) < 0.92
