from types import SimpleNamespace

import numpy as np
import pytest

from nodeele.models.calibration import Calibration


def fit_calibration(margins, target):
    target = np.array(target, float)
    examples = SimpleNamespace(target=target, is_decisive=target != 0.5)
    return Calibration.fit(np.array(margins), examples)


def test_fit_recovers_the_true_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, 20_000)
    target = rng.random(20_000) < 1 / (1 + np.exp(-logits))
    assert fit_calibration(logits * 7, target).temperature == pytest.approx(7, rel=0.05)


def test_prior_limits_the_probability_after_four_correct_margins():
    calibration = fit_calibration([5.0] * 4, [1] * 4)
    assert 0.6 < calibration.compute_probabilities(np.array([5.0]))[0] < 0.85


def test_wrong_margins_keep_their_sign_with_a_probability_near_one_half():
    calibration = fit_calibration([5.0] * 50, [0] * 50)
    assert 0.5 < calibration.compute_probabilities(np.array([5.0]))[0] < 0.51


def test_tie_threshold_maximises_tie_aware_accuracy():
    # A threshold of 0.3 gains two ties at no cost. The tie at 0.9 would cost two correct pairs.
    margins, target = [0.1, -0.2, 0.3, 0.5, -0.6, 0.9, np.nan], [0.5, 1, 0.5, 1, 0, 0.5, 0.5]
    assert fit_calibration(margins, target).tie_threshold == 0.3
    assert fit_calibration([0.1, -0.2], [1, 0]).tie_threshold == 0
