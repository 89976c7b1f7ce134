"""Unit tests of the decision rules, with their sampling units and agreement model."""

import numpy as np
import pandas as pd
import pytest

from nodeele.evaluation.human_agreement import (
    MIN_WINNER_PROBABILITY,
    PLAIN_JUDGE,
    LeadCovariates,
    compute_standard_error,
)
from nodeele.evaluation.sampling_units import SamplingUnits
from nodeele.evaluation.statistics import OutcomeSummary
from nodeele.evaluation.verdict import Verdict, correct_p_values, rank_systems


def build_units(document_ids, line_indices, system_pair_count=1):
    segments = pd.DataFrame({"genre": "", "doc_id": document_ids})
    return SamplingUnits.from_segments(segments, line_indices, system_pair_count)


def build_verdicts(counts_by_pair):
    """Return corrected verdicts from the wins and losses of each pair, with likely agreement."""
    verdicts = []
    for pair, counts in counts_by_pair.items():
        summary = OutcomeSummary.from_outcomes(np.repeat([1, -1], counts), np.arange(sum(counts)))
        verdicts.append(Verdict(*pair, summary, human_agreement_probability=0.95))
    return correct_p_values(verdicts)


def test_type_one_error_rate_is_nominal_for_correlated_documents():
    rng, documents = np.random.default_rng(0), np.arange(600) // 20
    significant_count = covered_count = 0
    for _ in range(2000):
        outcomes = np.where(rng.random(600) < rng.beta(3, 3, 30)[documents], 1, -1)
        summary = OutcomeSummary.from_outcomes(outcomes, documents)
        (verdict,) = correct_p_values([Verdict("a", "b", summary)])
        significant_count += verdict.is_significant
        covered_count += summary.low <= 0.5 <= summary.high
    assert 60 <= significant_count <= 120
    assert covered_count >= 1880


@pytest.mark.parametrize(
    ("document_size", "system_pair_count", "expected"),
    [(8, 1, (10, "document", 0)), (10, 1, (20, "block", 1)), (8, 6, (20, "block", 1))],
)
def test_sampling_units_fall_back_to_blocks_for_few_documents(
    document_size, system_pair_count, expected
):
    indices = np.arange(80)
    units = build_units((indices // document_size).astype(str), indices // 2, system_pair_count)
    assert (len(set(units.clusters)), units.name, len(units.notes)) == expected
    assert (len(units.clusters), units.repeated_count) == (40, 40)


@pytest.mark.parametrize("has_document_ids", [False, True])
@pytest.mark.parametrize("document_count", [5, 19, 100, 500])
def test_false_winner_rate_is_bounded_for_equal_systems(document_count, has_document_ids):
    rng, documents = np.random.default_rng(0), np.arange(500) * document_count // 500
    units = build_units(documents.astype(str) if has_document_ids else [""] * 500, np.arange(500))
    winner_count = 0
    for _ in range(500):
        outcomes = np.where(rng.random(500) < rng.uniform(0.5, 0.8), 1, -1)
        outcomes *= rng.choice([-1, 1], document_count)[documents]
        lead = LeadCovariates(
            abs(outcomes.mean()) / 2, compute_standard_error(outcomes, units), 0, 0
        )
        summary = OutcomeSummary.from_outcomes(outcomes, units.clusters)
        verdict = Verdict("a", "b", summary, None, PLAIN_JUDGE.predict_probability(lead))
        winner_count += correct_p_values([verdict])[0].winner is not None
    assert winner_count <= 30


def test_agreement_probability_increases_with_lead_and_decreases_with_error():
    def predict_probability(size=0.1, standard_error=0.02, overlap=0, copying=0):
        lead = LeadCovariates(size, standard_error, overlap, copying)
        return PLAIN_JUDGE.predict_probability(lead)

    assert predict_probability(size=0) == 0.5
    assert predict_probability(size=0.02, standard_error=0) < 0.7
    assert predict_probability(size=0.4, overlap=0.15, copying=1) > MIN_WINNER_PROBABILITY
    assert predict_probability(size=0.25) > 0.95
    for covariate in {"standard_error": 0.1}, {"overlap": 0.1}, {"copying": 1}:
        assert predict_probability(**covariate) < predict_probability()


def test_ranking_groups_systems_by_holm_corrected_verdicts():
    counts = {"AB": (61, 39), "AC": (90, 10), "AD": (95, 5), "BC": (80, 20), "BD": (85, 15)}
    verdicts = build_verdicts(counts | {"CD": (45, 55)})
    uncorrected_p_value = verdicts[0].deciding_win_rate.p_value
    assert uncorrected_p_value < 0.05 < verdicts[0].p_value == 2 * uncorrected_p_value
    ranking = rank_systems("ABCD", verdicts)
    ranks = [(entry.system, entry.group, entry.best_rank, entry.worst_rank) for entry in ranking]
    assert ranks == [("A", 1, 1, 2), ("B", 1, 1, 2), ("D", 2, 3, 4), ("C", 2, 3, 4)]


def test_ranking_orders_by_verdicts_before_mean_win_rate():
    verdicts = build_verdicts({"AB": (30, 70), "AC": (99, 1), "BC": (51, 49)})
    assert [entry.system for entry in rank_systems("ABC", verdicts)] == ["B", "A", "C"]
