import re

import jiwer
import numpy as np
import pandas as pd
import pytest
from sacrebleu.metrics import BLEU, CHRF

import nodeele
from nodeele.corpus.outputs import SystemOutputs
from nodeele.metrics.inspection import Inspector, add_corpus_metrics
from nodeele.progress import ignore_progress
from support import JUDGED_PATH, make_system_outputs

SAMPLE = pd.read_csv(JUDGED_PATH, sep="\t")
# A reference, and two systems' translations.
TEXTS = {
    "cs": ("Po večeři si vezměte dvě tablety.", "Po večeři si vezměte dva prášky.", "Dvě tablety."),
    "zh": ("晚饭后服用两片药。", "晚饭后服用两粒药。", "晚餐前服用两片药。"),
    "ja": (
        "夕食の後に薬を二錠飲んでください。",
        "夕食の後に薬を飲んでください。",
        "薬を二錠飲む。",
    ),
    "ko": ("저녁 식사 후에 약을 두 알 드세요.", "저녁 식사 후에 약을 드십시오.", "약을 두 알."),
    "th": ("กินยาสองเม็ดหลังอาหารเย็น", "กินยาสองเม็ดหลังอาหาร", "กินยาสามเม็ด"),
}
OUTPUTS = {side: SAMPLE[f"translation_{side}"].tolist() for side in "ab"}
REFERENCE = SAMPLE["reference"].tolist()


def assert_matches_sacrebleu(references, outputs, language_pair, **settings):
    sources = [f"source {number}" for number in range(len(references[0]))]
    result = nodeele.compare(
        sources, references, outputs, language_pair=language_pair, allow_input_mismatch=True
    )
    for name, metric in {"bleu": BLEU(**settings), "chrf": CHRF()}.items():
        for system, texts in outputs.items():
            assert result.ranking.loc[system, name] == metric.corpus_score(texts, references).score
        assert result.to_dict()["metric_signatures"][name] == str(metric.get_signature())


def test_corpus_bleu_and_chrf_match_sacrebleu_scores_and_signatures():
    assert_matches_sacrebleu([REFERENCE], OUTPUTS, "en-el")


def test_corpus_metrics_match_sacrebleu_with_multiple_references_and_empty_lines():
    second = ["" if n % 7 == 0 else text for n, text in enumerate(OUTPUTS["b"][::-1])]
    outputs = {"a": ["", *OUTPUTS["a"][1:]], "b": OUTPUTS["b"]}
    assert_matches_sacrebleu([[*REFERENCE[:-9], *[""] * 9], second], outputs, "en-el")


@pytest.mark.parametrize("language_pair", ["en-zh", "en_zh-CN", None])
def test_corpus_bleu_selects_zh_tokeniser_for_chinese(language_pair):
    outputs = {"a": ["晚饭后服用2片药。"], "b": ["晚餐前服用 2 片药。"]}
    assert_matches_sacrebleu([["晚饭后服用 2 片药。"]], outputs, language_pair, tokenize="zh")


def test_corpus_wer_pools_edits_and_meteor_averages_segments():
    sources, references, outputs = make_system_outputs(50)
    references[0] += " and then a good many more words"
    result = nodeele.compare(sources, references, outputs, language_pair="en-de")
    assert result.ranking.loc["south", "wer"] == pytest.approx(
        100 * jiwer.wer(references, outputs["south"])
    )
    meteor = nodeele.feature_table(result.segments, features="metrics")["meteor_b"]
    assert result.ranking.loc["south", "meteor"] == pytest.approx(100 * np.mean(meteor))


def compare_languages(*languages, has_language_pair=True):
    """Compare the systems x and y on one segment of `TEXTS` for each of `languages`."""
    rows = [
        [f"en-{language}", "Take two pills.", TEXTS[language][0], system, translation]
        for language in languages
        for system, translation in zip("xy", TEXTS[language][1:], strict=True)
    ]
    table = pd.DataFrame(rows, columns=["lp", "source", "reference", "system", "translation"])
    table = table if has_language_pair else table.drop(columns="lp")
    return nodeele.compare(table, allow_input_mismatch=True)


def get_ranking_entry(result, system):
    return next(entry for entry in result.to_dict()["ranking"] if entry["system"] == system)


def compute_expected_scores(metric, language):
    reference, *translations = TEXTS[language]
    return [metric.corpus_score([text], [[reference]]).score for text in translations]


def test_corpus_metrics_are_reported_per_language_pair():
    result = compare_languages("cs", "zh")
    entry = get_ranking_entry(result, "y")
    assert entry["bleu"] is None
    for language in ("cs", "zh"):
        scores = entry["metrics_by_language_pair"][f"en-{language}"]
        assert scores["bleu"] == compute_expected_scores(BLEU(trg_lang=language), language)[1]
        assert scores["chrf"] == compute_expected_scores(CHRF(), language)[1]
    signatures = result.to_dict()["metric_signatures"]
    assert list(signatures) == ["en-cs", "en-zh"] and "tok:zh" in signatures["en-zh"]["bleu"]
    czech_table = str(result).split("Metrics, en-cs")[1].split("Metrics, en-zh")[0]
    assert re.search(rf"x +{compute_expected_scores(BLEU(), 'cs')[0]:.1f}", czech_table)
    assert "Metrics, en-zh" in str(result)


@pytest.mark.parametrize("language", ["ja", "ko"])
@pytest.mark.parametrize("has_language_pair", [True, False])
def test_corpus_bleu_uses_mecab_for_japanese_and_korean(language, has_language_pair):
    pytest.importorskip("mecab_ko", reason="the extra `mecab` is not installed")
    result = compare_languages(language, has_language_pair=has_language_pair)
    metric = BLEU(trg_lang=language)
    assert list(result.ranking["bleu"].sort_index()) == compute_expected_scores(metric, language)
    assert result.to_dict()["metric_signatures"]["bleu"] == str(metric.get_signature())
    assert "bleu_caveat" not in get_ranking_entry(result, "x")


@pytest.mark.parametrize(("language", "tokeniser"), [("ja", "char"), ("ko", "13a"), ("th", "char")])
def test_corpus_bleu_has_caveat_with_fallback_tokeniser(monkeypatch, language, tokeniser):
    for name in ("ja", "ko"):
        monkeypatch.setattr(f"sacrebleu.tokenizers.tokenizer_{name}_mecab.MeCab", None)
    result = compare_languages(language)
    expected = compute_expected_scores(BLEU(tokenize=tokeniser), language)
    assert list(result.ranking["bleu"].sort_index()) == expected
    assert "BLEU (not comparable)" in str(result) and "Metrics, " not in str(result)
    assert "not comparable" in get_ranking_entry(result, "x")["bleu_caveat"]


def test_japanese_bleu_feature_uses_character_tokeniser():
    reference, a, b = TEXTS["ja"]
    row = {"lp": "en-ja", "source": "s", "reference": reference}
    table = pd.DataFrame([row | {"translation_a": a, "translation_b": b}])
    expected = BLEU(tokenize="char", effective_order=True).sentence_score(a, [reference]).score
    assert nodeele.feature_table(table, features="metrics")["bleu_a"][0] == pytest.approx(expected)


def inspect_with_metrics(metric_names, language_pairs, references):
    """Inspect three segments of the systems x and y, with a score column that has a gap."""
    segments = pd.DataFrame({"lp": language_pairs, "source": "Take 20.", "references": references})
    translations = pd.DataFrame({"x": ["Nimm 20."] * 3, "y": ["Nimm 200.", "", "Nimm 20."]})
    scores = pd.DataFrame({"x": [0.75, 100, 0.25], "y": [0.5, np.nan, 0.25]})
    outputs = SystemOutputs(segments, translations, scores={"metric_COMET": scores})
    inspection = Inspector(outputs.to_segments(), None).compute_inspection(ignore_progress)
    return add_corpus_metrics(inspection, outputs, metric_names)


def test_add_corpus_metrics_averages_segments_scored_for_all_systems():
    names = ["metric_COMET", "chrf", "risks"]
    inspection = inspect_with_metrics(names, "en-de", [("Nimm 20.",)] * 3)
    assert list(inspection.metrics) == ["bleu", "chrf", "meteor", "wer", "metric_COMET", "risks"]
    assert list(inspection.scores) == list(inspection.signatures) == list(inspection.metrics)
    assert inspection.scores["metric_COMET"] == [0.5, 0.375]
    # y changes one number, and loses another in its empty translation.
    assert inspection.scores["risks"] == [0, 1]
    (note,) = inspection.notes
    assert "metric_COMET" in note and "1 of 3" in note


def test_add_corpus_metrics_scores_each_language_pair_without_references():
    language_pairs, references = ["en-de", "en-de", "en-cs"], [("",)] * 3
    inspection = inspect_with_metrics(["metric_COMET"], language_pairs, references)
    assert not inspection.has_references and not inspection.scores
    assert {pair: entry.scores for pair, entry in inspection.by_language_pair.items()} == {
        "en-cs": {"metric_COMET": [0.25, 0.25]},
        "en-de": {"metric_COMET": [0.75, 0.5]},
    }
    with pytest.raises(nodeele.InputError, match="bleu needs references"):
        inspect_with_metrics(["bleu"], language_pairs, references)
