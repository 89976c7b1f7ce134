import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele.features.feature_sets import load_feature_set
from nodeele.models.default_model import (
    fit_nodeele,
    fit_nodeele_without_lstm,
    should_train_deep_layers,
)
from nodeele.models.linear import LinearModel, LinearWeights
from nodeele.models.network.architecture import build_nodeele_network
from nodeele.models.network.training import (
    NetworkScorer,
    compile_network,
    create_linear_network_weights,
)
from nodeele.models.solver import RidgeSolver, fit_linear_model
from nodeele.models.training import TrainingSet, choose_prior
from support import (
    FEATURES,
    build_examples,
    compute_accuracy,
    make_pairs_table,
    make_scored_table,
    make_word_order_table,
    swap_sides,
)

WORD_ORDER_TABLE = make_word_order_table(200, seed=1)


def build_training_set(table, prior=None):
    return TrainingSet(build_examples(table), FEATURES, False, 0, prior)


def is_selected_by_screening(table):
    training_set = build_training_set(table)
    margins = training_set.fit_model(fit_linear_model).held_out_margins
    return should_train_deep_layers(training_set, margins)


def randomise_labels(table, fraction):
    rng = np.random.default_rng(0)
    labels = rng.choice(["a", "b"], len(table))
    return table.assign(label=table["label"].mask(rng.random(len(table)) < fraction, labels))


def test_lstm_learns_labels_that_depend_only_on_word_order(order_judge):
    predictions = order_judge.predict(WORD_ORDER_TABLE)
    assert compute_accuracy(predictions) > 0.95
    assert abs(predictions["p_nodeele"] - 0.5).mean() > 0.4
    assert "LSTM and dense layer: used" in order_judge.card


def test_word_order_accuracy_is_at_chance_without_the_lstm():
    judge = build_training_set(make_word_order_table(300)).fit_judge(fit_nodeele_without_lstm)
    margins = judge.predict_margins(build_examples(WORD_ORDER_TABLE))
    agreement = np.sign(margins) * np.where(WORD_ORDER_TABLE["label"] == "a", 1, -1)
    assert 0.38 < (1 + agreement.mean()) / 2 < 0.62


def test_lstm_does_not_truncate_a_5000_word_text(order_judge):
    table = make_word_order_table(20, seed=2, prefix_length=5000)
    predictions = order_judge.predict(table)
    assert np.mean((predictions["p_nodeele"] > 0.5) == (table["label"] == "a")) >= 0.75
    assert (predictions["p_nodeele"] != 0.5).all()


def test_exported_lstm_is_exactly_antisymmetric(order_judge):
    probabilities = order_judge.predict(WORD_ORDER_TABLE)["p_nodeele"]
    assert order_judge.predict(swap_sides(WORD_ORDER_TABLE))["p_nodeele"].equals(1 - probabilities)


def test_onnx_export_matches_the_keras_network(order_judge):
    prior, _ = choose_prior(load_feature_set(), from_scratch=False)
    keras_judge = build_training_set(make_word_order_table(300), prior).fit_judge(fit_nodeele)
    tables = WORD_ORDER_TABLE, make_word_order_table(3, prefix_length=400), make_pairs_table(20)
    table = pd.concat(tables, ignore_index=True)
    margins = keras_judge.predict_margins(build_examples(table))
    expected = keras_judge.calibration.compute_probabilities(margins)
    assert order_judge.predict(table)["p_nodeele"].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_network_without_deep_layers_equals_the_linear_model():
    training_set = build_training_set(make_scored_table())
    result, layout = training_set.fit_model(fit_nodeele), training_set.layout
    assert isinstance(result.scorer, LinearModel)
    weights = create_linear_network_weights(result.scorer, layout, seed=0)
    network = compile_network(build_nodeele_network, layout)
    scorer = NetworkScorer(network, weights, layout, result.scorer)
    expected = result.scorer(training_set.rows, training_set.features)
    assert scorer(training_set.rows, training_set.features) == pytest.approx(expected, abs=1e-4)


def test_screening_requires_a_strong_effect_below_500_pairs():
    assert is_selected_by_screening(make_word_order_table(70))
    assert is_selected_by_screening(
        randomise_labels(make_word_order_table(200, prefix_length=25), 0.3)
    )
    assert not is_selected_by_screening(randomise_labels(make_word_order_table(400), 1))
    assert is_selected_by_screening(randomise_labels(make_word_order_table(500), 1))


def test_screening_detects_an_interaction_with_source_length():
    table = make_pairs_table(300)
    is_long = np.arange(len(table)) % 2 == 0
    table.loc[is_long, "source"] += " more" * 20
    table.loc[is_long, "label"] = table["label"].map({"a": "b", "b": "a"})
    assert is_selected_by_screening(table)


def test_training_accepts_a_text_that_exceeds_the_batch_capacity():
    table = make_pairs_table(24)
    table.loc[0, ["reference", "translation_a", "translation_b"]] += " word" * 5000
    report = nodeele.cross_validate(table, folds=2, models="nodeele,paper")
    assert np.isfinite(report.predictions[["p_nodeele", "p_paper"]].to_numpy()).all()


def test_training_accepts_a_feature_set_with_an_empty_matrix_h(write_file):
    path, table = write_file('include = ["similarity"]', "custom.toml"), make_pairs_table(40)
    judge = nodeele.train(table, features=path)
    assert compute_accuracy(judge.predict(make_pairs_table(30, seed=1))) > 0.9
    report = nodeele.cross_validate(table, 2, features=path, models="nodeele_no_lstm")
    assert report.to_frame()["accuracy"]["nodeele_no_lstm"] > 0.9


def test_ngram_features_learn_a_word_preference():
    table = make_pairs_table(160)
    texts = table["translation_a"].copy()
    for side in "ab":
        table[f"translation_{side}"] = texts + np.where(table["label"] == side, " shall", " shell")
    judge = build_training_set(table[:120]).fit_judge(fit_nodeele_without_lstm)
    margins = judge.predict_margins(build_examples(table[120:]))
    assert np.mean((margins > 0) == (table["label"][120:] == "a")) > 0.95


def test_train_rejects_non_finite_weights(monkeypatch):
    def return_nan_delta(solver, *hyperparameters):
        return LinearWeights(*(np.full_like(array, np.nan) for array in solver._initial_weights))

    monkeypatch.setattr(RidgeSolver, "fit_weight_delta", return_nan_delta)
    with pytest.raises(FloatingPointError, match=r"non-finite values in .*the linear weights"):
        nodeele.train(make_pairs_table(20))
