import unicodedata

import pandas as pd
import pytest

from nodeele import InputError, read_corpus
from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.reader import load_translations
from nodeele.text.language import parse_language_pair
from support import make_pairs_table, make_scored_table


def make_rating_table(*rows, **columns):
    table = pd.DataFrame(rows, columns=["system", "translation", "human_score"])
    return table.assign(**{"source": "s", "reference": "r", **columns})


def list_pair_labels(corpus):
    return ["".join(row) for row in corpus.pairs[["system_a", "system_b", "label"]].to_numpy()]


def test_scored_table_yields_all_system_pairs():
    table = make_rating_table(("Z", "x", 3), ("Y", "y", 1), ("X", "z", 3), ("W", "w", None))
    assert list_pair_labels(read_corpus(table).select_judged_pairs()) == ["ZYa", "ZXtie", "YXb"]
    assert list_pair_labels(read_corpus(table, lower_is_better=True).select_judged_pairs()) == [
        "ZYb",
        "ZXtie",
        "YXa",
    ]


def test_repeated_ratings_are_averaged():
    table = make_rating_table(("X", "x", 0.1), ("Y", "y", 0.15), ("X", "x", 0.2), ("X", "x", None))
    assert list_pair_labels(read_corpus(table)) == ["XYtie"]


def test_segments_match_across_files_with_repeated_ids():
    table = make_scored_table(6, 2).assign(doc_id="1", seg_id="1")
    corpus = read_corpus([part for _, part in table.groupby("system")])
    assert corpus.pairs["source"].tolist() == table["source"].unique().tolist()


def test_corpus_combines_pairs_and_scored_tables():
    assert len(read_corpus(make_pairs_table(5), make_scored_table(2, 3))) == 5 + 2 * 3


@pytest.mark.parametrize(("score", "label"), [("2,5", "a"), ("\u22123", "b"), ("2e0", "tie")])
def test_scores_accept_decimal_comma_unicode_minus_and_exponent(score, label):
    assert list_pair_labels(read_corpus(make_rating_table(("X", "x", score), ("Y", "y", "2")))) == [
        "XY" + label
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_rating_table(("X", "x", "good"), ("Y", "y", 1)), "row 0: human_score is 'good'"),
        (make_rating_table(("X", "x", "1,250"), ("Y", "y", 9)), "thousands"),
        (make_rating_table(("X", "x", "inf"), ("Y", "y", 9)), "'inf'"),
        (make_rating_table(("X", "x", 1), ("X", "y", 2)), "different translation by the same"),
        (
            make_rating_table(("X", "x", 1), ("Y", "y", 2), reference=["r", "q"]),
            "different reference",
        ),
        (
            make_rating_table(("X", "x", 1), ("Y", "y", 2), seg_id=[1, 2]),
            "seg_id is not a row index",
        ),
        (make_rating_table(*((f"s{n}", "x", n) for n in range(201))), "201 systems"),
        (make_pairs_table(2).assign(lp="Greek"), "row 0: 'Greek' is not a language pair"),
    ],
)
def test_invalid_rows_are_rejected(table, message):
    with pytest.raises(InputError, match=message):
        read_corpus(table)


def test_duplicate_path_is_rejected(write_file):
    path = write_file(make_pairs_table(2))
    with pytest.raises(InputError, match="twice"):
        read_corpus([path, path])


def test_texts_are_normalised_before_comparison():
    greek = "Ο μισθωτής πληρώνει"
    decomposed = unicodedata.normalize("NFD", " Ο\u00a0μισθωτής\u200b\u3000πληρώνει")
    corpus = read_corpus(make_pairs_table(1).assign(translation_a=greek, translation_b=decomposed))
    assert corpus.pairs["translation_b"][0] == greek
    assert not corpus.is_decisive[0]


def test_notes_list_ignored_columns():
    table = make_pairs_table(2).rename(columns={"doc_id": "dok_id"}).assign(metric_X_a=1)
    assert "ignored columns: dok_id, metric_X_a." in read_corpus(table).notes[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("en-el", "en-el"),
        ("en_ZH", "en-zh"),
        ("EN-zh-cn", "en-zh-CN"),
        ("en-sr_latn", "en-sr-Latn"),
    ],
)
def test_language_pair_is_normalised(text, expected):
    assert parse_language_pair(text) == expected


@pytest.mark.parametrize("text", ["el", "zh-CN-en", "english-greek"])
def test_invalid_language_pair_is_rejected(text):
    with pytest.raises(InputError, match="not a language pair"):
        parse_language_pair(text)


def test_language_pair_option_is_default_and_rejects_conflict():
    table_without_lp = make_pairs_table(2).drop(columns="lp")
    assert "not stemmed" in " ".join(read_corpus(table_without_lp).notes)
    assert read_corpus(table_without_lp, language_pair="en_EL").language_pairs == ["en-el"]
    with pytest.raises(InputError, match="`language_pair` is en-el"):
        read_corpus(make_pairs_table(2), language_pair="en-el")


def test_name_spellings_are_unified():
    table = make_scored_table(6, 2)
    table.loc[0, ["system", "genre"]] = "S0", "Ｌegal."
    corpus = read_corpus(table)
    assert corpus.pairs.equals(read_corpus(make_scored_table(6, 2)).pairs)
    assert "The system 'S0' is taken for 's0'." in corpus.notes
    assert len(corpus.narrowed(["S0", "S1"], "LEGAL")) == 4


def test_similar_system_names_in_one_segment_stay_distinct():
    assert read_corpus(make_rating_table(("base", "x", 1), ("Base", "y", 2))).systems == [
        "base",
        "Base",
    ]
    assert read_corpus(make_pairs_table(3).assign(system_b="North")).systems == ["north", "North"]


def test_narrowed_filters_systems_and_genre():
    corpus = read_corpus(make_scored_table(8, 4))
    narrowed = corpus.narrowed(["s3", "s1"], "legal")
    assert (len(narrowed), narrowed.systems, narrowed.genres) == (4, ["s1", "s3"], ["legal"])
    with pytest.raises(InputError, match=r"no system 's9'\. Its systems are: s0, s1"):
        corpus.narrowed(["s1", "s9"])
    with pytest.raises(InputError, match="at least two"):
        corpus.narrowed(["s1"])


@pytest.mark.parametrize(("name", "decisive"), [("bio-mqm.de-en", 9450), ("ted-mqm.en-de", 18745)])
def test_public_tables_have_expected_decisive_count(data_directory, name, decisive):
    assert read_corpus(data_directory / f"data/scored/{name}.tsv.gz").is_decisive.sum() == decisive


def test_pairs_table_has_two_translations_per_row_and_judged_labels():
    table = make_pairs_table(3).assign(label=["b", "", "tie"], annotator="kim")
    corpus = read_corpus(table)
    assert corpus.translations["row"].tolist() == [0, 0, 1, 1, 2, 2]
    assert corpus.translations["side"].tolist() == ["a", "b"] * 3
    assert corpus.translations["translation"][1::2].tolist() == table["translation_b"].tolist()
    assert corpus.judgments.to_numpy().tolist() == [[0, "kim", "b"], [2, "kim", "tie"]]


@pytest.mark.parametrize(("columns", "expected"), [({}, [0.5]), ({"human_score": [7]}, [7])])
def test_mlqe_z_mean_is_default_human_score(columns, expected):
    table = pd.DataFrame({"original": ["s"], "translation": ["t"], "z_mean": [0.5], **columns})
    corpus = load_translations(table, ReaderSettings())
    assert corpus.translations["human_score"].tolist() == expected
