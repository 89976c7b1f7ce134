import numpy as np
import pytest

import nodeele
from nodeele import InputError
from nodeele.api.corpora import build_feature_set
from nodeele.features.feature_sets import load_feature_set
from nodeele.models.judge import JudgeDescription, Preferences, compute_source_hashes
from nodeele.models.learners import (
    TrainingFold,
    create_baseline_learners,
    create_learner,
    prepare_training_data,
)
from nodeele.options import FeatureOptions
from nodeele.progress import ignore_progress
from support import make_pairs_table, make_scored_table

SCORED_TABLE = make_scored_table().drop(columns="reference")
PENALTY_TABLE = SCORED_TABLE.assign(human_score=[0, 0, 1, 5, 0, 2, 6, 25] * 20)
PAIRS_TABLE = make_pairs_table(40)
IS_A_WIN = PAIRS_TABLE["label"] == "a"
FEATURE_SET = load_feature_set("metrics")


def count_training_pairs(table, glossary=None, **options):
    corpus = nodeele.read_corpus(table, no_reference=True, **options)
    feature_set = build_feature_set(corpus, FeatureOptions(glossary=glossary))
    return len(prepare_training_data(corpus, feature_set, ignore_progress).corpus)


def test_penalties_without_references_require_a_direction_option():
    with pytest.raises(InputError, match=r"38% of its values are 0.*lower.is.better"):
        count_training_pairs(PENALTY_TABLE)
    assert count_training_pairs(PENALTY_TABLE, lower_is_better=True) == 240
    assert count_training_pairs(PENALTY_TABLE, higher_is_better=True) == 240


@pytest.mark.parametrize("scores", [[0, -1, -5, 0], [0, 0, 70, 85, 95], [0, 0, 0, 1]])
def test_ratings_with_many_zeros_are_accepted(scores):
    assert count_training_pairs(SCORED_TABLE.assign(human_score=np.resize(scores, 160))) == 240


def test_score_column_named_rank_is_rejected():
    table = SCORED_TABLE.drop(columns="human_score").assign(Rank=[1, 2, 3, 4] * 40)
    with pytest.raises(InputError, match="is 'Rank'"):
        count_training_pairs(table, columns="human_score=Rank")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"translation_b": PAIRS_TABLE["source"].where(IS_A_WIN, "x")}, "copy of the"),
        ({"translation_b": PAIRS_TABLE["translation_b"].mask(IS_A_WIN, "")}, "is empty"),
        ({"metric_COMET_a": IS_A_WIN * 1, "metric_COMET_b": 0.5}, "metric_COMET"),
        ({"reference": ["", *PAIRS_TABLE["reference"][1:]]}, "further from the reference"),
    ],
)
def test_reversed_labels_are_rejected_without_complete_references(columns, message):
    table = PAIRS_TABLE.drop(columns="reference").assign(**columns)
    assert count_training_pairs(table) == 40
    with pytest.raises(InputError, match=message):
        count_training_pairs(table.assign(label=table["label"].map({"a": "b", "b": "a"})))


def test_glossary_is_rejected_only_if_its_columns_are_swapped():
    table = PAIRS_TABLE.copy()
    table.loc[0, ["source", "translation_a"]] = "Acme signs contracts", "Acme schließt den Vertrag"
    with pytest.raises(InputError, match=r"columns of .*glossary.* swapped"):
        count_training_pairs(table, {"Vertrag": "contract", "Acme": "Acme"})
    for glossary in ({"contract": "Vertrag"}, {"tenant": "Mieter"}, {"Acme": "Acme"}):
        assert count_training_pairs(table, glossary) == 40


@pytest.fixture(scope="module")
def training_data():
    table = PAIRS_TABLE.assign(metric_penalty_a=1.0 - IS_A_WIN, metric_penalty_b=0.5)
    return prepare_training_data(nodeele.read_corpus(table), FEATURE_SET, ignore_progress, ["svm"])


def fit_first_pairs(learner, training_data):
    """Return the judge from the first 30 pairs, and its margins on the other 10."""
    judge = learner(TrainingFold(training_data.examples[:30], use_smote=False, seed=0))
    return judge, judge.predict_margins(training_data.examples[30:])


def test_baseline_learners_reverse_only_a_contradicting_score_column(training_data):
    learners = create_baseline_learners(training_data, metric_names=["risks", "chrf"])
    expected_names = ["bleu", "meteor", "wer", "chrf", "risks", "metric_penalty", "usual_winner"]
    assert list(learners) == expected_names
    for name in ("wer", "chrf", "metric_penalty"):
        judge, margins = fit_first_pairs(learners[name], training_data)
        assert judge.is_reversed == (name == "metric_penalty")
        assert np.mean((margins > 0) == IS_A_WIN[30:]) >= 0.9


class ScoreColumnJudge:
    needs_reference, signature, description = False, "column-1", None

    def predict_preferences(self, pairs):
        assert "label" not in pairs
        assert set(pairs["system_a"]) == {""}
        return Preferences(1 - pairs["metric_penalty_a"])


class MemorisingJudge:
    """Predicts 0.9 for a source of its training data, and 0.3 for any other."""

    needs_reference, signature, labels_by_source = False, "memorising-1", None

    def fit(self, pairs):
        self.labels_by_source = dict(zip(pairs["source"], pairs["label"], strict=True))

    def predict_preferences(self, pairs):
        return Preferences(np.where(pairs["source"].isin(self.labels_by_source), 0.9, 0.3))


def test_fixed_plugin_judge_is_calibrated_in_the_fold(training_data, register_judge):
    register_judge("column", ScoreColumnJudge)
    learner = create_learner("column", training_data, FEATURE_SET, None)
    judge, margins = fit_first_pairs(learner, training_data)
    probabilities = judge.calibration.compute_probabilities(margins)
    assert ((probabilities > 0.5) == IS_A_WIN[30:]).all()
    assert (abs(probabilities - 0.5) < 0.49).all()


def test_trainable_plugin_judge_is_copied_and_fitted_on_the_fold(training_data, register_judge):
    register_judge("memorising", registered_judge := MemorisingJudge())
    learner = create_learner("memorising", training_data, FEATURE_SET, None)
    judge, margins = fit_first_pairs(learner, training_data)
    assert judge.calibration.compute_probabilities(margins) == pytest.approx([0.3] * 10)
    assert list(judge.judge.labels_by_source.values()) == PAIRS_TABLE["label"][:30].tolist()
    assert registered_judge.labels_by_source is None


def test_plugin_judge_trained_on_the_corpus_is_rejected(training_data, register_judge):
    judge = ScoreColumnJudge()
    judge.description = JudgeDescription(source_hashes=compute_source_hashes(PAIRS_TABLE["source"]))
    register_judge("column", judge)
    with pytest.raises(InputError, match="column was trained on 40 of the corpus's sources"):
        create_learner("column", training_data, FEATURE_SET, None)
