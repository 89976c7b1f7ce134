from math import log, log1p

import numpy as np
import pandas as pd
import pytest

from nodeele import feature_table, read_corpus
from nodeele.features.extraction import extract_features
from support import FEATURES, make_pairs_table, make_scored_table

ROW = {
    "lp": "en-de",
    "source": "The WHO tested 20 drugs. It failed.",
    "reference": "Die WHO prüfte 20 Mittel. Es misslang.",
    "translation_a": "Die die Who prufte 30 drugs (ganz .",
    "translation_b": "",
}
EXPECTED_VALUES = {
    "source_words": 7,
    "source_special_characters": 2,
    "reference_longest_word": 8,
    "words_a": 7,
    "characters_a": 35,
    "longest_word_a": 6,
    "longest_word_to_reference_a": 7 / 9,
    "words_to_source_b": 1 / 8,
    "repeated_words_a": 1,
    "doubled_words_a": 1,
    "special_characters_a": 2,
    "segment_similarity_a": 2 * 3 / (9 + 9),
    "suffix_similarity_a": 3 / 10,
    "shorter_by_a": log(39 / 36),
    "much_shorter_by_b": log(39) - 0.2,
    "missing_stem_share_b": 1,
    "longest_missing_run_b": log1p(7),
    "untranslated_words_a": log1p(1),
    "lost_shared_words_a": log1p(1),
    "added_digits_a": log1p(1),
    "lost_digits_a": log1p(1),
    "missing_acronyms_a": log1p(1),
    "other_case_a": log1p(1),
    "lost_sentences_a": log1p(1),
    "unclosed_marks_a": log1p(1),
    "spaces_before_marks_a": log1p(1),
    "missing_letters_a": log1p(1),
    "same_last_mark_a": 1,
    "same_last_mark_b": 0,
}


def test_feature_values_match_manual_calculation():
    row = feature_table(pd.DataFrame([ROW])).iloc[0]
    assert row[list(EXPECTED_VALUES)].to_dict() == pytest.approx(EXPECTED_VALUES)


def test_features_are_finite_for_degenerate_texts():
    texts = ["", ".", "😀", "1", "\u0301", "שלום", "İ", "a " * 300, "\u202e", "语"]
    rows = [
        ROW | {"source": original, "reference": original, "translation_a": text, "lp": lp}
        for original in texts[1:]
        for text in texts
        for lp in ("en-el", "en-zh", "")
    ]
    assert np.isfinite(feature_table(pd.DataFrame(rows)).iloc[:, 7:].to_numpy()).all()


def test_extract_features_returns_one_row_per_distinct_translation():
    table = make_scored_table(5, 6)
    features = extract_features(read_corpus(table).pairs, FEATURES)
    assert len(features.pairs) == 5 * 15
    assert len(features.values) == len(table.drop_duplicates(["source", "translation"]))


def test_pair_features_are_independent_of_other_rows():
    table = make_pairs_table(10)
    assert feature_table(table)[3:4].reset_index(drop=True).equals(feature_table(table[3:4]))
