import pandas as pd
import pytest

import nodeele
from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.reader import load_corpus
from support import make_pairs_table, make_scored_table


@pytest.mark.parametrize("extra_columns", [{}, {"human_score": ""}])
def test_predict_retains_segment_with_equal_candidates(extra_columns):
    rows = [("Thanks.", "Danke."), ("Yes.", "Ja."), ("Thanks.", "Danke."), ("Yes.", "Jawohl.")]
    table = pd.DataFrame(rows, columns=["source", "translation"])
    table = table.assign(lp="en-de", reference="Ja.", rank=[1, 1, 2, 2], **extra_columns)
    predictions = nodeele.load().predict(table)
    assert predictions[["source", "rank_a", "rank_b", "winner"]].to_numpy().tolist() == [
        ["Thanks.", 1, 2, "tie"],
        ["Yes.", 1, 2, "a"],
    ]


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [("xxy", ["xx", "xy", "xy"]), ("xxx", ["xx"] * 3), ("xyxy", ["xy", "xy"])],
)
def test_pairing_includes_duplicate_n_best_candidates(candidates, expected):
    table = pd.DataFrame({"source": "s", "reference": "r", "translation": list(candidates)})
    corpus = nodeele.read_corpus(table)
    assert (corpus.pairs["translation_a"] + corpus.pairs["translation_b"]).tolist() == expected
    assert corpus.unpaired_count == 0


def test_pairs_retain_score_column_order_of_input():
    names = ["metric_y_b", "metric_a", "metric_b", "metric_y_a"]
    corpus = nodeele.read_corpus(make_pairs_table(2).assign(**dict.fromkeys(names, 1)))
    assert list(corpus.pairs)[-4:] == names


def test_lazy_pairs_of_narrowed_corpus_keep_sides_of_full_corpus():
    table = make_scored_table(4, 3)
    table = pd.concat([table[:6], table[:5:-1]])
    lazy = load_corpus(table, ReaderSettings(reads_judgments=False)).narrowed(genre="medical")
    expected = nodeele.read_corpus(table).narrowed(genre="medical").pairs
    assert lazy.assigned_pairs is None
    assert lazy.pairs.drop(columns="label").equals(expected.drop(columns="label"))
    assert lazy.pairs is lazy.pairs
