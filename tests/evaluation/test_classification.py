import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, f1_score

from nodeele.evaluation.classification import GroundTruth, Predictions, compute_metrics


def score_margins(margins, outcomes, probabilities=0.5, is_tie=False, first_side_signs=1):
    margins, outcomes, probabilities, is_tie, first_side_signs = np.broadcast_arrays(
        margins, outcomes, probabilities, is_tie, first_side_signs
    )
    clusters = np.arange(len(margins))
    truth = GroundTruth(outcomes, outcomes != 0, clusters, first_side_signs, is_upset=outcomes < 0)
    predictions = Predictions(margins, probabilities, is_tie)
    return compute_metrics(predictions, truth)


def test_accuracies_match_manual_calculation():
    metrics = score_margins(
        margins=[2, -1, 0, 0.1, 0.1, 3, np.nan],
        outcomes=[1, 1, -1, 1, 0, 0, 1],
        is_tie=[False, False, True, True, True, False, False],
    )
    assert (metrics.pairs, metrics.accuracy, metrics.upset_accuracy) == (4, 2.5 / 4, 0.5)
    assert metrics.tie_aware_accuracy == 2 / 6


def test_f1_and_brier_score_match_scikit_learn():
    rng = np.random.default_rng(0)
    probabilities, outcomes, signs = rng.random(300), *rng.choice([1, 1, -1], (2, 300))
    metrics = score_margins(probabilities - 0.5, outcomes, probabilities, first_side_signs=signs)
    expected = f1_score(outcomes * signs, np.sign(probabilities - 0.5) * signs, average=None)
    assert [metrics.f1_b, metrics.f1_a] == pytest.approx(expected)
    assert metrics.brier == pytest.approx(brier_score_loss(outcomes, probabilities))
