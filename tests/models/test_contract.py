"""The properties of every registered model, and of every registered judge and metric."""

import numpy as np
import pytest

import nodeele
from nodeele.features.feature_sets import load_feature_set
from nodeele.metrics import METRICS
from nodeele.models import MODELS
from nodeele.models.judge import JUDGES, JudgeContext, resolve_judge
from nodeele.models.prediction import apply_judge
from nodeele.models.training import TrainingSet
from support import build_examples, make_pairs_table, swap_sides

TRAINING_TABLE = make_pairs_table(a_win_rate=0.8)
TEST_TABLE = make_pairs_table(60, seed=1)
EQUAL_TEXTS_TABLE = TEST_TABLE.assign(translation_b=TEST_TABLE["translation_a"])


def fit_model(model_name, table, use_smote=False):
    spec = MODELS[model_name]
    feature_names = load_feature_set(spec.feature_set_name or "default").features
    training_set = TrainingSet(build_examples(table), feature_names, use_smote, 0)
    return training_set.fit_judge(spec.import_fit_function())


def predict_probabilities(model, table):
    return model.calibration.compute_probabilities(model.predict_margins(build_examples(table)))


@pytest.fixture(scope="module", params=list(MODELS))
def model_name(request):
    return request.param


@pytest.fixture(scope="module")
def model(model_name):
    return fit_model(model_name, TRAINING_TABLE)


def test_model_learns_separable_labels(model):
    is_a_predicted = predict_probabilities(model, TEST_TABLE) > 0.5
    assert np.mean(is_a_predicted == (TEST_TABLE["label"] == "a")) > 0.9


def test_model_returns_the_exact_complement_for_swapped_sides(model):
    forward = predict_probabilities(model, TEST_TABLE)
    backward = predict_probabilities(model, swap_sides(TEST_TABLE))
    assert (backward == 1 - forward).all()
    assert (forward == 1 - backward).all()


def test_model_scorer_is_antisymmetric(model):
    examples = build_examples(TEST_TABLE)
    rows = model.scaler.scale_examples(examples)
    swapped_margins = model.scorer(rows.swap_sides(True, model.scaler.layout), examples.features)
    assert swapped_margins == pytest.approx(-model.scorer(rows, examples.features), abs=1e-3)


def test_model_returns_one_half_for_equal_texts(model):
    assert (predict_probabilities(model, EQUAL_TEXTS_TABLE) == 0.5).all()


def test_model_prediction_is_independent_of_the_batch(model):
    expected = predict_probabilities(model, TEST_TABLE)[7:8]
    assert predict_probabilities(model, TEST_TABLE[7:8]) == pytest.approx(expected, abs=1e-4)


def test_model_is_invariant_to_row_order_sides_and_system_names(model_name, model):
    table = swap_sides(TRAINING_TABLE[::-1]).assign(system_a="x", system_b="y")
    actual = predict_probabilities(fit_model(model_name, table), TEST_TABLE)
    assert (actual == predict_probabilities(model, TEST_TABLE)).all()


@pytest.mark.parametrize("size", [2, 5])
def test_model_is_not_overconfident_after_few_single_class_pairs(model_name, size):
    model = fit_model(model_name, make_pairs_table(size, a_win_rate=1), use_smote=True)
    assert (abs(predict_probabilities(model, TEST_TABLE) - 0.5) < 0.49).all()


@pytest.fixture(params=[*JUDGES, *METRICS])
def registered_judge(request):
    return resolve_judge(request.param)


def make_minimal_pairs(table):
    """Return only the columns that `PairwiseJudge` guarantees. Each worse side adds a number."""
    pairs = nodeele.read_corpus(table).pairs
    for side, other_side in ("ab", "ba"):
        pairs[f"translation_{side}"] += np.where(pairs["label"] == other_side, " 42", "")
    return pairs[["lp", "source", "references", "translation_a", "translation_b"]]


def test_judge_prefers_the_translation_with_fewer_errors(registered_judge):
    outcomes = registered_judge.predict_preferences(make_minimal_pairs(TEST_TABLE)).outcomes
    assert np.mean(outcomes == np.where(TEST_TABLE["label"] == "a", 1, -1)) > 0.9


def test_judge_returns_the_exact_complement_for_swapped_sides(registered_judge):
    forward, backward = (
        registered_judge.predict_preferences(make_minimal_pairs(table)).probabilities
        for table in (TEST_TABLE, swap_sides(TEST_TABLE))
    )
    assert (backward == 1 - forward).all()


def test_judge_outcome_is_independent_of_the_batch(registered_judge):
    pairs = make_minimal_pairs(TEST_TABLE)
    expected = registered_judge.predict_preferences(pairs).outcomes[7:12]
    assert (registered_judge.predict_preferences(pairs[7:12]).outcomes == expected).all()


def test_judge_returns_one_half_for_equal_texts(registered_judge):
    pairs = make_minimal_pairs(EQUAL_TEXTS_TABLE.assign(label="tie"))
    assert (registered_judge.predict_preferences(pairs).probabilities == 0.5).all()


def test_judge_attributions_are_absent_or_sum_to_the_lead(registered_judge):
    context = JudgeContext(should_attribute=True)
    preferences = apply_judge(registered_judge, make_minimal_pairs(TEST_TABLE), context)
    attributions = preferences.attributions
    has_feature_groups = attributions.group_names != ["empty_outputs"]
    expected = (preferences.probabilities - 0.5) * has_feature_groups
    assert attributions.values.sum(axis=1) == pytest.approx(expected, abs=1e-5)
