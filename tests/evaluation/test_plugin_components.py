"""Comparison and cross-validation with judges and metrics that implement only the protocols."""

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.metrics import METRICS
from nodeele.metrics.base import MetricScores
from nodeele.models.judge import JUDGES, Preferences
from support import (
    fill_sheet,
    get_first_comparison,
    make_pairs_table,
    make_system_outputs,
    run_logistic_cv,
)

SOURCES, REFERENCES, OUTPUTS = make_system_outputs(200)


def count_word_errors(translations, references):
    rows = zip(translations, references, strict=True)
    return np.array([np.sum(np.array(t.split()) != np.array(r[0].split())) for t, r in rows])


class WordErrorMetric:
    name, signature, higher_is_better, needs_reference = "errors", "v1", False, True

    def score_translations(self, translations):
        return MetricScores(
            count_word_errors(translations["translation"], translations["references"])
        )


class RewardedErrorMetric(WordErrorMetric):
    name, higher_is_better = "rewarded", True


class WordErrorJudge:
    """A judge with no attributions, no record of its sources and no held-out accuracy."""

    signature, needs_reference = "errors-v1", True
    call_count = 0

    def predict_preferences(self, pairs):
        WordErrorJudge.call_count += 1
        a, b = (count_word_errors(pairs[f"translation_{s}"], pairs["references"]) for s in "ab")
        return Preferences(0.5 + 0.4 * np.sign(b - a))


@pytest.fixture(autouse=True)
def registered_plugins(monkeypatch):
    monkeypatch.setattr(WordErrorJudge, "call_count", 0)
    for registry, name, component in (
        (METRICS, "errors", WordErrorMetric),
        (METRICS, "rewarded", RewardedErrorMetric),
        (JUDGES, "counter", WordErrorJudge),
        (JUDGES, "chrf", WordErrorJudge),
    ):
        monkeypatch.setitem(registry.plugin_references, name, f"{__name__}:{component.__name__}")


def compare_outputs(**options):
    return nodeele.compare(SOURCES, REFERENCES, OUTPUTS, language_pair="en-de", **options)


def test_uncalibrated_judge_yields_significant_lead_but_no_winner():
    result = compare_outputs(judge="counter")
    entry = get_first_comparison(result)
    assert (entry["leading_side"], entry["significant"], result.winner) == ("a", True, None)
    assert (entry["human_agreement_probability"], entry["drivers"]) == (0.5, {})
    assert result.to_dict()["signature"]["judge"] == "errors-v1"
    assert result.ranking["chrf"].equals(compare_outputs().ranking["chrf"])
    for text in str(result), result.to_html(), result.to_latex():
        assert "Undecided: north leads south" in text


def test_judge_without_source_record_is_replaced_in_human_estimate():
    judged = fill_sheet(nodeele.sheet(SOURCES, REFERENCES, OUTPUTS, size=30), OUTPUTS, "north")
    result = compare_outputs(judge="counter", judged=judged)
    assert result.winner == "north"
    expected = get_first_comparison(compare_outputs(judged=judged))["human"]
    assert get_first_comparison(result)["human"] == expected


def test_comparison_applies_direction_of_additional_metrics():
    result = compare_outputs(metrics=["errors", "rewarded"])
    references = [[text] for text in REFERENCES]
    expected = {
        name: count_word_errors(texts, references).mean() for name, texts in OUTPUTS.items()
    }
    assert result.ranking["errors"].to_dict() == pytest.approx(expected)
    assert get_first_comparison(result)["disagreeing_metrics"] == ["rewarded"]
    assert "rewarded favours south" in " ".join(str(result).split())


def test_unknown_metric_raises_before_judge_runs():
    with pytest.raises(InputError, match="'missing'"):
        compare_outputs(judge="counter", metrics="missing")
    assert WordErrorJudge.call_count == 0


def test_additional_cv_baselines_do_not_change_other_accuracies():
    table = make_pairs_table(60)
    expected = run_logistic_cv(table, folds=2).to_frame()["accuracy"]
    report = run_logistic_cv(table, folds=2, models="logistic,counter", metrics="errors,rewarded")
    accuracies = report.to_frame()["accuracy"]
    assert accuracies[expected.index].equals(expected)
    assert accuracies["counter"] == accuracies["errors"] > 0.95
    assert accuracies["rewarded"] == pytest.approx(1 - accuracies["errors"])
    assert report.to_dict()["signature"]["metrics"] == "errors+rewarded"


def test_fixed_judge_is_called_once_and_has_no_ablations():
    table = make_pairs_table(80, a_win_rate=0.75)
    report = nodeele.cross_validate(table, 2, models="counter", smote="both", learning_curve=True)
    assert WordErrorJudge.call_count == 1
    assert report.predictions.filter(like="p_").columns.tolist() == ["p_counter"]
    assert "SMOTE" not in report.to_latex()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "chrf"}, "'chrf' in `models` conflicts with a baseline name"),
        ({"models": "missing"}, "`models` takes .*counter.*, not 'missing'"),
        ({"models": []}, "`models` is empty"),
        ({"metrics": "missing"}, "'missing'"),
    ],
)
def test_invalid_cv_component_name_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        run_logistic_cv(make_pairs_table(40), **options)


def test_compare_reads_score_column_for_metrics_from_table_and_line_inputs():
    sources, references, outputs = make_system_outputs(20)
    first, second = outputs
    scores = {first: [0.25] * 20, second: [0.75] * 20}
    table = pd.concat(
        pd.DataFrame(
            {"source": sources, "reference": references, "translation": outputs[system]}
        ).assign(system=system, metric_x=scores[system])
        for system in outputs
    )
    from_lines = nodeele.compare(
        sources, references, outputs, metrics=["metric_x"], scores={"x": scores}
    )
    for result in (nodeele.compare(table, metrics=["metric_x"]), from_lines):
        assert result.ranking["metric_x"].to_dict() == {first: 0.25, second: 0.75}


def test_score_column_judge_negates_metricx_files(tmp_path):
    sources, references, outputs = make_system_outputs(20)
    paths = [tmp_path / f"{system}.jsonl" for system in outputs]
    for path, lines, penalty in zip(paths, outputs.values(), (9.0, 1.0), strict=True):
        rows = pd.DataFrame({"hypothesis": lines, "prediction": penalty})
        rows.to_json(path, orient="records", lines=True)
    result = nodeele.compare(
        sources, references, outputs, judge="metric_MetricX", scores={"MetricX": paths}
    )
    assert result.to_dict()["comparisons"][0]["leading_side"] == "b"
