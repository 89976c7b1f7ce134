"""Initialisation from the built-in judge, and the learning curve that starts at it."""

import json

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele.features.feature_sets import load_feature_set
from nodeele.models.judge import compute_source_hashes, count_source_overlap
from nodeele.models.solver import fit_linear_model
from nodeele.models.storage import load_built_in_model
from nodeele.models.training import TrainingSet, choose_prior
from support import (
    FEATURES,
    build_examples,
    compute_accuracy,
    make_pairs_table,
    run_logistic_cv,
    sample_words,
)

pytestmark = pytest.mark.filterwarnings("ignore:The built-in judge learned")
PRIOR, _ = choose_prior(load_feature_set(), from_scratch=False)
TEST_TABLE = make_pairs_table(100, seed=1)


def measure_accuracy(table, test_table=TEST_TABLE, prior=PRIOR, use_smote=False):
    training_set = TrainingSet(build_examples(table), FEATURES, use_smote, 0, prior)
    margins = training_set.fit_judge(fit_linear_model).predict_margins(build_examples(test_table))
    return np.mean((margins > 0) == (test_table["label"] == "a"))


def randomise_labels(table, seed):
    return table.assign(label=np.random.default_rng(seed).choice(["a", "b"], len(table)))


def reverse_labels(table):
    return table.replace({"label": {"a": "b", "b": "a"}})


def cross_validate_without_lstm(table, folds=2, **options):
    return nodeele.cross_validate(table, folds, models="nodeele_no_lstm", **options)


def test_initial_weights_reproduce_the_built_in_model():
    training_set = TrainingSet(build_examples(TEST_TABLE), FEATURES, False, 0, PRIOR)
    actual = training_set.create_initial_weights().score_features(training_set.rows)
    model = load_built_in_model()
    expected = model.scorer(
        model.scaler.scale_examples(training_set.examples), training_set.features
    )
    assert actual == pytest.approx(expected, abs=1e-5)


def test_prior_preserves_accuracy_under_few_random_labels():
    tables = [randomise_labels(make_pairs_table(20, seed), seed) for seed in range(2, 8)]
    assert np.mean([measure_accuracy(table) for table in tables]) > 0.9
    assert np.mean([measure_accuracy(table, prior=None) for table in tables]) < 0.7


def test_consistently_reversed_labels_override_the_prior():
    table, test_table = map(reverse_labels, (make_pairs_table(40), TEST_TABLE))
    assert measure_accuracy(table, test_table) > 0.95


def test_smote_on_mislabelled_minority_pairs_does_not_invert_the_prior():
    accuracies = []
    for seed in range(4):
        # System A is always better, so its five losses are label noise.
        table = make_pairs_table(40, seed, a_win_rate=1)
        table.loc[:4, "label"] = "b"
        accuracies.append(measure_accuracy(table, use_smote=True))
    assert np.mean(accuracies) > 0.95


def test_model_trained_on_random_labels_inherits_prior_accuracy_and_hashes():
    judge = nodeele.train(randomise_labels(make_pairs_table(20), 3))
    assert "Started from: built-in judge" in judge.card
    assert compute_accuracy(judge.predict(TEST_TABLE)) > 0.9
    assert set(PRIOR.source_hashes) < set(judge._model.source_hashes)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"from_scratch": True}, "as asked"),
        ({"features": "metrics"}, "lacks some of the built-in judge's features"),
        ({"no_reference": True}, "need a reference"),
    ],
)
def test_cv_notes_state_why_there_is_no_prior(options, reason):
    report = cross_validate_without_lstm(make_pairs_table(20), **options).to_dict()
    assert report["signature"]["start"] == "scratch"
    assert any(reason in note for note in report["notes"])


def test_cv_disables_the_prior_on_its_training_sources(data_directory):
    path = data_directory / "data/scored/ted-mqm.en-de.tsv.gz"
    table = pd.read_csv(path, sep="\t", keep_default_na=False)
    table = table[table["seg_id"].isin(table["seg_id"].unique()[:30])]
    # The detection depends neither on ids nor on the kind of space.
    table = table.assign(doc_id="", genre="", source=table["source"].str.replace(" ", "\u00a0"))
    report = cross_validate_without_lstm(table)
    expected = cross_validate_without_lstm(table, from_scratch=True).predictions
    assert report.predictions.equals(expected)
    assert "would flatter the result" in " ".join(str(report).split())


def test_source_overlap_ignores_common_phrases():
    rng, phrases = np.random.default_rng(0), ["Thank you.", "(Applause)"]
    unseen, seen = ([" ".join(sample_words(rng, 8)) for _ in range(300)] for _ in range(2))
    hashes = compute_source_hashes([*seen, *phrases])
    assert count_source_overlap([*unseen[:50], *phrases], hashes) == 0
    assert count_source_overlap([*unseen[:50], seen[0]], hashes) == 1
    assert count_source_overlap([*unseen, *seen[:2]], hashes) == 2
    assert count_source_overlap(phrases, hashes) == 2


def make_vocabulary_table(size):
    """Return pairs whose label depends on which of 60 words ends each translation."""
    table, rng = make_pairs_table(size), np.random.default_rng(0)
    for side in "ab":
        word_indices = rng.integers(30, size=size) + 30 * (table["label"] == side)
        table[f"translation_{side}"] = table["reference"] + [f" w{i + 10}x" for i in word_indices]
    return table


def test_learning_curve_rises_on_a_large_vocabulary(run_cli, write_file, tmp_path):
    table_path = write_file(make_vocabulary_table(240))
    command = ["cv", table_path, "--models", "nodeele_no_lstm", "--folds", "3"]
    output_options = ["--html", tmp_path / "page.html", "--json", tmp_path / "report.json"]
    status, stdout, _ = run_cli(*command, "--learning-curve", *output_options)
    report = json.loads((tmp_path / "report.json").read_text())
    points = report["learning_curve"]["points"]
    assert status == 0
    assert "More labels would probably help:" in stdout
    assert [point["pairs"] for point in points] == [0, 10, 40, 80, 160]
    assert points[-1]["accuracy"] == report["models"]["nodeele_no_lstm"]["accuracy"]
    expected_gain = points[-1]["accuracy"] - points[2]["accuracy"]
    assert points[2]["gain"]["value"] == pytest.approx(expected_gain)
    assert "Accuracy by training pairs" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert json.loads(run_cli(*command, "--json", "-")[1])["models"] == report["models"]


def test_learning_curve_is_flat_if_the_prior_is_already_accurate():
    table = make_pairs_table(120)
    for side in "ab":
        table.loc[table["label"] == side, f"translation_{side}"] = table["reference"]
    report = cross_validate_without_lstm(table, learning_curve=True, allow_input_mismatch=True)
    assert "would probably help little" in report.to_dict()["learning_curve"]["summary"]
    prior_accuracy = compute_accuracy(nodeele.load().predict(table, allow_input_mismatch=True))
    assert report.learning_curve.iloc[0][["pairs", "accuracy"]].tolist() == [0, prior_accuracy]


def test_learning_curve_is_inconclusive_on_few_noisy_labels():
    table = make_pairs_table(60)
    table[::5] = reverse_labels(table[::5])
    report = cross_validate_without_lstm(table, folds=3, learning_curve=True)
    assert "is not clear" in report.to_dict()["learning_curve"]["summary"]


def test_learning_curve_reports_a_corpus_of_ten_pairs_as_too_small():
    report = run_logistic_cv(make_pairs_table(10), folds=2, learning_curve=True)
    assert "too small to tell" in report.to_dict()["learning_curve"]["summary"]


def test_learning_curve_does_not_leak_test_labels():
    table = randomise_labels(make_vocabulary_table(200), 1)
    curve = cross_validate_without_lstm(table, learning_curve=True).learning_curve
    assert curve["accuracy"].max() < 0.62
