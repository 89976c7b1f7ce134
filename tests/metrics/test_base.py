import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sacrebleu.metrics import BLEU

import nodeele
from nodeele import InputError
from nodeele.metrics import DEFAULT_METRIC_NAMES, METRICS, get_metric
from nodeele.metrics.base import (
    MetricScores,
    apply_metric,
    compute_corpus_score,
    format_score,
    get_display_name,
)
from support import JUDGED_PATH

SAMPLE = pd.read_csv(JUDGED_PATH, sep="\t")[:30]
TRANSLATIONS = pd.DataFrame(
    {
        "lp": "en-el",
        "source": SAMPLE["source"],
        "references": [(reference,) for reference in SAMPLE["reference"]],
        "translation": SAMPLE["translation_a"],
    }
)


class LengthGap:
    name, signature = "length_gap", "version:1"
    higher_is_better, needs_reference = False, True

    def score_translations(self, translations):
        rows = zip(translations["translation"], translations["references"], strict=True)
        return MetricScores([abs(len(text) - len(references[0])) for text, references in rows])


@pytest.fixture
def plugin_references(monkeypatch):
    """Make `plugin:LengthGap` importable, and return the registry's empty plug-in table."""
    monkeypatch.setitem(sys.modules, "plugin", SimpleNamespace(LengthGap=LengthGap))
    monkeypatch.setattr(METRICS, "plugin_references", {})
    return METRICS.plugin_references


@pytest.mark.parametrize("name", list(METRICS.built_in_references))
def test_built_in_metric_satisfies_protocol_contract(name):
    metric = get_metric(name)
    assert metric.name == name and metric.signature
    values = apply_metric(metric, TRANSLATIONS).values
    assert np.isfinite(values).all()
    assert list(apply_metric(metric, TRANSLATIONS[::-3]).values) == list(values[::-3])
    assert apply_metric(metric, TRANSLATIONS[:0]).values.shape == (0,)
    exact, empty = (
        apply_metric(metric, TRANSLATIONS.assign(translation=texts)).values
        for texts in (SAMPLE["reference"], "")
    )
    assert ((exact > empty) == metric.higher_is_better).all()


@pytest.mark.parametrize("name", DEFAULT_METRIC_NAMES)
def test_lexical_metric_matches_feature_and_comparison_ranking(name):
    metric = get_metric(name)
    scores = apply_metric(metric, TRANSLATIONS)
    features = nodeele.feature_table(SAMPLE, features="metrics")
    assert list(scores.values) == list(features[f"{name}_a"])
    outputs = {side: SAMPLE[f"translation_{side}"] for side in "ab"}
    result = nodeele.compare(SAMPLE["source"], SAMPLE["reference"], outputs, language_pair="en-el")
    assert compute_corpus_score(metric, scores, np.arange(30)) == result.ranking.loc["a", name]


def test_corpus_score_aggregates_statistics_of_selected_rows():
    metric, subset = get_metric("bleu"), SAMPLE[5:12]
    expected = BLEU().corpus_score(list(subset["translation_a"]), [list(subset["reference"])])
    scores = apply_metric(metric, TRANSLATIONS)
    assert compute_corpus_score(metric, scores, np.arange(5, 12)) == expected.score


def test_risks_metric_returns_spans_by_row_position():
    translations = pd.DataFrame(
        [
            ["en-de", "Take 20.", ("Nimm 20.",), "Nimm 20."],
            ["en-de", "Take 20.", ("Nimm 20.",), "Nimm 200."],
            ["en-de", "Take 20.", (), ""],
        ],
        columns=TRANSLATIONS.columns,
        index=[7, 3, 5],
    )
    scores = apply_metric(get_metric("risks"), translations)
    assert list(scores.values) == [0, 1, 1]
    assert {row: [span[:4] for span in spans] for row, spans in scores.spans.items()} == {
        1: [("target", 5, 8, "number")],
        2: [("source", 0, 8, "empty")],
    }


def test_apply_metric_fails_rows_without_required_reference():
    table = TRANSLATIONS[:4].assign(references=[(), ("", "abc"), ("",), ("a",)], translation="a")
    scores = apply_metric(LengthGap(), table)
    assert (list(scores.failed_rows), list(scores.values[[1, 3]])) == ([0, 2], [2, 0])
    with pytest.raises(InputError, match="length_gap needs references"):
        apply_metric(LengthGap(), table[:1])


@pytest.mark.parametrize(
    ("result", "message"),
    [([1, 2], "not <class 'list'>"), (MetricScores([1]), r"not shape \(1,\)")],
)
def test_apply_metric_rejects_invalid_result(result, message):
    metric = LengthGap()
    metric.score_translations = lambda translations: result
    with pytest.raises(InputError, match=message):
        apply_metric(metric, TRANSLATIONS[:2])


def test_score_column_metric_fails_missing_and_infinite_cells():
    metric = get_metric("metric_COMET", ["metric_COMET"])
    scores = apply_metric(metric, TRANSLATIONS[:3].assign(metric_COMET=[0.5, None, np.inf]))
    assert (scores.values[0], list(scores.failed_rows)) == (0.5, [1, 2])
    with pytest.raises(InputError, match="no score column metric_COMET"):
        apply_metric(metric, TRANSLATIONS)


def test_get_metric_instantiates_plugin_class_with_default_formatting(plugin_references):
    plugin_references["length_gap"] = "plugin:LengthGap"
    metrics = get_metric("length_gap"), get_metric("chrf")
    assert [get_display_name(metric) for metric in metrics] == ["length_gap", "chrF"]
    assert [format_score(metric, 1 / 3) for metric in metrics] == ["0.333", "0.3"]


def test_get_metric_rejects_unknown_name_and_incomplete_plugin(plugin_references):
    plugin_references["broken"] = "builtins:object"
    with pytest.raises(InputError, match="lacks required attributes: higher_is_better, name"):
        get_metric("broken")
    with pytest.raises(InputError, match="bleu, chrf, meteor, wer, risks, broken, qe_tp"):
        get_metric("comet", ["qe_tp"])
