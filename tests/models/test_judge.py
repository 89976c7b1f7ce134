import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nodeele import InputError
from nodeele.metrics.base import MetricScores
from nodeele.models.judge import (
    JudgeContext,
    MetricJudge,
    Preferences,
    get_description,
    resolve_judge,
)
from nodeele.models.prediction import apply_judge
from nodeele.models.storage import load_built_in_model, load_judge


class LongerTextJudge:
    needs_reference = False
    signature = "longer-1"

    def predict_preferences(self, pairs):
        self.received_columns = list(pairs)
        is_a_longer = pairs["translation_a"].str.len() >= pairs["translation_b"].str.len()
        return Preferences([0.8 if is_longer else 0.2 for is_longer in is_a_longer])


class PenaltyMetric:
    """Parses each translation as its own penalty."""

    name, signature = "penalty", "unit:1|version:2"
    higher_is_better = needs_reference = False

    def score_translations(self, translations):
        self.received_texts = translations["translation"].tolist()
        return MetricScores(translations["translation"].astype(float))


def make_pairs(texts_a, texts_b, **columns):
    references = [("reference",)] * len(texts_a)
    texts = {"references": references, "translation_a": texts_a, "translation_b": texts_b}
    return pd.DataFrame({"lp": "en-de", "source": "source", **texts, **columns})


def test_metric_judge_applies_the_direction_and_ties_missing_scores():
    pairs = make_pairs(["1", "3", "nan", "2"], ["3", "1", "1", "2.0"])
    preferences = MetricJudge(PenaltyMetric()).predict_preferences(pairs)
    assert preferences.probabilities == pytest.approx([0.643, 0.357, 0.5, 0.5], abs=0.001)
    assert preferences.notes == ["Of 4 pairs, 1 lack penalty on a side, and are ties."]


def test_metric_judge_scores_each_distinct_translation_once():
    metric = PenaltyMetric()
    MetricJudge(metric).predict_preferences(make_pairs(["1", "1", "2"], ["2", "3", "3"]))
    assert metric.received_texts == ["1", "2", "3"]


def test_metric_judge_signature_is_one_signature_value():
    assert MetricJudge(PenaltyMetric()).signature == "penalty[unit:1,version:2]"


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_score_column_probabilities_are_monotonic_and_independent_of_the_unit(unit):
    scores = unit * np.array([1e-6, 0.5, 1, 2, 1e6])
    pairs = make_pairs(["x"] * 5, ["y"] * 5, metric_COMET_a=scores, metric_COMET_b=0.0)
    preferences = apply_judge(resolve_judge("metric_COMET"), pairs)
    assert preferences.probabilities == pytest.approx([0.502, 0.58, 0.643, 0.724, 1], abs=0.001)
    assert preferences.outcomes.tolist() == [1] * 5
    assert "A higher metric_COMET is taken as better" in preferences.notes[0]


def test_score_column_judge_requires_its_column():
    with pytest.raises(InputError, match="metric_COMET_a"):
        apply_judge(resolve_judge("metric_COMET"), make_pairs(["x"], ["y"]))


def test_reference_based_judge_requires_references():
    with pytest.raises(InputError, match="requires references"):
        apply_judge(resolve_judge("chrf"), make_pairs(["x"], ["y"], references=[("",)]))


@pytest.mark.parametrize(
    "component", [LongerTextJudge, LongerTextJudge(), lambda: LongerTextJudge()]
)
def test_resolve_judge_accepts_a_class_an_instance_or_a_factory(register_judge, component):
    register_judge("longer", component)
    assert resolve_judge("longer").signature == "longer-1"


def test_resolve_judge_lists_the_choices_for_an_unknown_name(register_judge):
    register_judge("longer", LongerTextJudge)
    with pytest.raises(InputError, match=r"built-in, longer, bleu, chrf.*not 'chrff'"):
        resolve_judge("chrff")


def test_resolve_judge_names_the_missing_protocol_members(register_judge):
    register_judge("incomplete", PenaltyMetric)
    with pytest.raises(InputError, match="lacks required attributes: predict_preferences"):
        resolve_judge("incomplete")


def test_default_description_has_no_evidence_and_unknown_training_data():
    description = get_description(LongerTextJudge())
    assert (description.held_out_accuracy, description.is_built_in) == (None, False)
    assert description.find_seen_sources(["source"]) is None
    assert get_description(resolve_judge("chrf")).find_seen_sources(["source"]).tolist() == [False]


def test_apply_judge_hides_labels_from_the_judge():
    judge, pairs = LongerTextJudge(), make_pairs(["long"], ["x"])
    assert apply_judge(judge, pairs.assign(label="b")).probabilities.tolist() == [0.8]
    assert judge.received_columns == list(pairs)


def test_apply_judge_overrides_empty_and_equal_translations():
    pairs = make_pairs(["", "x", "x", "x"], ["x", "", "x", "long"])
    preferences = apply_judge(LongerTextJudge(), pairs, JudgeContext(should_attribute=True))
    assert preferences.probabilities.tolist() == [0, 1, 0.5, 0.2]
    assert preferences.attributions.values.tolist() == [[-0.5], [0.5], [0], [0]]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([0.5], "Preferences, not list"),
        (Preferences([0.5, 0.5]), r"probabilities of shape \(1,\), not \(2,\)"),
        (Preferences([1.5]), "probabilities from 0 to 1, not 1.5"),
        (Preferences([np.nan]), "probabilities from 0 to 1, not nan"),
    ],
)
def test_apply_judge_rejects_an_invalid_result(result, message):
    judge = LongerTextJudge()
    judge.predict_preferences = lambda pairs: result
    with pytest.raises(InputError, match=f"longer-1 must return {message}"):
        apply_judge(judge, make_pairs(["x"], ["y"]))


def test_load_judge_prefers_a_model_directory_to_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_judge("built-in").signature == load_built_in_model().signature
    assert load_judge("chrf").signature.startswith("chrf[")
    shutil.copytree(Path(__file__).parent / "saved/format-4", "chrf")
    assert load_judge("chrf").signature.startswith("trained-")


def test_load_judge_rejects_an_encoder_for_a_metric():
    with pytest.raises(InputError, match="`encoder` is invalid with the judge chrf"):
        load_judge("chrf", encoder="default")


def test_score_column_judge_rejects_penalty_that_contradicts_chrf():
    pairs = make_pairs(["reference", "x"] * 15, ["x", "reference"] * 15, metric_x_b=0.0)
    scores, judge = np.tile([1.0, -1.0], 15), resolve_judge("metric_x")
    assert apply_judge(judge, pairs.assign(metric_x_a=scores)).outcomes.tolist() == [1, -1] * 15
    with pytest.raises(InputError, match="metric_x correlates negatively with chrF"):
        apply_judge(judge, pairs.assign(metric_x_a=-scores))


def test_score_column_judge_accepts_system_level_disagreement_with_chrf():
    pairs = make_pairs(["x"] * 30, ["reference"] * 30, metric_x_a=1.0, metric_x_b=0.0)
    assert apply_judge(resolve_judge("metric_x"), pairs).outcomes.tolist() == [1] * 30


def test_apply_judge_ignores_probability_for_equal_translations():
    judge = LongerTextJudge()
    judge.predict_preferences = lambda pairs: Preferences([np.nan, 0.8])
    pairs = make_pairs(["", "x"], ["", "y"])
    assert apply_judge(judge, pairs).probabilities.tolist() == [0.5, 0.8]


def test_load_judge_instantiates_class_and_lists_names_for_wrong_case():
    assert load_judge(LongerTextJudge, None).signature == "longer-1"
    with pytest.raises(InputError, match="chrf"):
        load_judge("chrF", None)
