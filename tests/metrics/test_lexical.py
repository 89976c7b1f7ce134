from types import SimpleNamespace

import jiwer
import pandas as pd
import pytest
import sacrebleu
import Stemmer
from nltk.translate.meteor_score import meteor_score

from nodeele import feature_table
from nodeele.text.normalisation import normalise_text
from nodeele.text.tokenisation import tokenise_text
from support import JUDGED_PATH


def compute_features(translation, reference, lp, **columns):
    row = {"source": "s", "reference": reference, "translation_a": translation, "lp": lp, **columns}
    return feature_table(pd.DataFrame([row | {"translation_b": ""}])).iloc[0]


def assert_matches_libraries(table, stemmer, tokeniser):
    stems = SimpleNamespace(stem=lambda word: Stemmer.Stemmer(stemmer).stemWord(word) or word)
    no_synonyms = SimpleNamespace(synsets=lambda word: [])
    for row, actual in zip(table.itertuples(), feature_table(table).itertuples(), strict=True):
        text, reference = normalise_text(row.translation_b), normalise_text(row.reference)
        bleu = sacrebleu.sentence_bleu(text, [reference], tokenize=tokeniser)
        assert (actual.bleu_b, actual.bleu_2gram_b) == (bleu.score, bleu.precisions[1])
        assert actual.chrf_b == pytest.approx(sacrebleu.sentence_chrf(text, [reference]).score)
        words, expected = tokenise_text(text), tokenise_text(reference)
        assert actual.meteor_b == meteor_score(
            [expected], words, stemmer=stems, wordnet=no_synonyms
        )
        assert actual.wer_b == pytest.approx(jiwer.wer(" ".join(expected), " ".join(words)))


def test_metrics_match_reference_libraries_on_greek():
    assert_matches_libraries(pd.read_csv(JUDGED_PATH, sep="\t"), "greek", "intl")


def test_metrics_match_reference_libraries_on_wmt_german(data_directory):
    table = pd.read_csv(data_directory / "data/pairs/wmt12-ranking.en-de.tsv.gz", sep="\t")
    # nodeele decodes HTML entities in a translation, and the libraries do not.
    table = table[~(table["translation_a"] + table["translation_b"]).str.contains(r"&#?\w+;")]
    assert_matches_libraries(table[::80].drop(columns="annotator"), "german", "13a")


@pytest.mark.parametrize("lp", ["en-zh", "en-zh-CN", "en_ZH", "en-cn", ""])
def test_chinese_bleu_matches_sacrebleu_for_any_language_tag(lp):
    text, reference = "租户每月支付租金。", "承租人应每月支付租金。"
    expected = sacrebleu.sentence_bleu(text, [reference], tokenize="zh").score
    assert compute_features(text, reference, lp)["bleu_a"] == expected > 40


@pytest.mark.parametrize(
    ("language", "text", "reference"),
    [
        ("th", "ผู้เช่าต้องชำระค่าเช่าทุกเดือน", "ผู้เช่าต้องชำระค่าเช่าทุกปี"),
        ("ja", "賃借人は毎月家賃を支払う。", "賃借人は毎年家賃を支払う。"),
        ("el", "«ναι» είπε ο άνδρας στη γυναίκα·", "ναι είπε ο άνδρας στη γυναίκα"),
    ],
)
def test_near_match_scores_high_in_any_script(language, text, reference):
    for lp in (f"en-{language}", ""):
        row = compute_features(text, reference, lp)
        assert (row["bleu_a"] > 45, row["meteor_a"] > 0.7, row["wer_a"] <= 0.5) == (True,) * 3


def test_metrics_support_multiple_references():
    text, references = "the cat sat on a mat", ["a dog lay there", "the cat sat on the mat"]
    row = compute_features(text, references[0], "de-en", reference_2=references[1])
    assert row["bleu_a"] == sacrebleu.sentence_bleu(text, references).score
    assert row["chrf_a"] == pytest.approx(sacrebleu.sentence_chrf(text, references).score)
    assert row["wer_a"] == pytest.approx(1 / 6)


def test_metrics_reach_bounds_for_exact_match_and_empty_translation():
    row = compute_features("Vielen Dank", "Vielen Dank", "en-de")
    assert row[["bleu_a", "chrf_a", "wer_a"]].tolist() == pytest.approx([100, 100, 0])
    assert row[["bleu_b", "chrf_b", "meteor_b", "wer_b"]].tolist() == [0, 0, 0, 1]


def test_meteor_stems_greek_only_with_language_pair():
    assert compute_features("του μισθωτή", "ο μισθωτής", "en-el")["meteor_a"] > 0
    assert compute_features("του μισθωτή", "ο μισθωτής", "")["meteor_a"] == 0
