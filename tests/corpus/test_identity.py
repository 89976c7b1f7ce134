import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele.corpus.identity import deduplicate_pairs
from support import make_pairs_table, make_scored_table, run_logistic_cv, swap_sides

FOOTER = {
    "lp": "en-de",
    "genre": "legal",
    "source": "Back to the top",
    "reference": "Zurück nach oben",
    "system_a": "north",
    "translation_a": "Zurück nach oben hin",
    "system_b": "south",
    "translation_b": "Rücken zur Spitze",
}


def make_footers(labels):
    rows = [FOOTER | {"doc_id": f"d{n}", "seg_id": "9", "label": v} for n, v in enumerate(labels)]
    return pd.DataFrame(rows)


def deduplicate_tables(*tables):
    return deduplicate_pairs(nodeele.read_corpus(pd.concat(tables, ignore_index=True)))


@pytest.mark.parametrize("dropped_columns", [[], ["doc_id"], ["seg_id"], ["doc_id", "seg_id"]])
def test_cross_validation_counts_repeated_pair_once(dropped_columns):
    body = make_pairs_table(60)
    body["label"] = np.random.default_rng(0).choice(["a", "b"], len(body))
    once, repeated = (
        run_logistic_cv(pd.concat([body, make_footers("a" * count)]).drop(columns=dropped_columns))
        for count in (1, 15)
    )
    assert repeated.to_dict()["models"] == once.to_dict()["models"]
    assert repeated.to_dict()["pairs"] == 61
    assert "references and translations: 14." in " ".join(repeated.to_dict()["notes"])


def test_predictions_retain_repeats_and_side_order():
    footers = make_footers("aaa")
    table = pd.concat(
        [make_pairs_table(40), footers[:2], swap_sides(footers[2:])], ignore_index=True
    )
    rows = run_logistic_cv(table).predictions[40:]
    assert rows[["label", "decisive", "repeat"]].to_numpy().tolist() == [
        ["a", 1, 0],
        ["a", 0, 1],
        ["b", 0, 1],
    ]
    first, second, third = rows["p_logistic"]
    assert first == second == pytest.approx(1 - third)
    assert first != 0.5
    assert rows["fold"].nunique() == 1


@pytest.mark.parametrize(
    ("labels", "expected"), [("baa", "a"), ("ab", "tie"), (["a", "tie", "tie"], "tie")]
)
def test_majority_label_of_repeats_ignores_row_order(labels, expected):
    footers = make_footers(labels)
    for table in (footers, footers[::-1], pd.concat([footers[:1], swap_sides(footers[1:])])):
        pairs = deduplicate_tables(table).without_repeats.pairs
        assert pairs[["doc_id", "label"]].to_numpy().tolist() == [["d0", expected]]


@pytest.mark.parametrize("column", ["source", "reference", "translation_b", "lp"])
def test_pairs_that_differ_in_one_text_are_not_repeats(column):
    footers = make_footers("aa")
    footers.loc[1, column] = "en-nl"
    assert not deduplicate_tables(footers).is_repeat.any()


def test_unnamed_annotators_of_one_segment_are_not_repeats():
    pairs = deduplicate_tables(make_footers("aab").assign(doc_id="d0")).without_repeats.pairs
    assert pairs["label"].tolist() == ["a", "a", "b"]


@pytest.mark.parametrize("dropped_columns", [[], ["doc_id", "seg_id"]])
def test_systems_with_equal_text_on_one_segment_are_not_repeats(dropped_columns):
    table = make_scored_table(1, system_count=3)
    table.loc[1, "translation"] = table.loc[0, "translation"]
    assert deduplicate_tables(table.drop(columns=dropped_columns)).is_repeat.tolist() == [False] * 3


def test_repeated_segment_of_scored_table_counts_once():
    table = make_scored_table(1, system_count=3)
    result = deduplicate_tables(table, table.assign(doc_id="d1"))
    assert result.is_repeat.tolist() == [False] * 3 + [True] * 3


def test_train_rejects_corpus_of_one_repeated_pair():
    with pytest.raises(nodeele.InputError, match=r"1 are decisive.*translations: 19\."):
        nodeele.train(make_footers("a" * 20))
