import json

import pandas as pd
import pytest

from nodeele import InputError, read_corpus


def make_span_table(translation, spans, **columns):
    table = pd.DataFrame({"system": ["x", "y"], "translation": ["Other.", translation]})
    return table.assign(
        source="s", reference="r", human_score=[0, -1], spans=["[]", spans], **columns
    )


def list_span_texts(corpus):
    columns = {
        "source": corpus.translations["source"],
        "target": corpus.translations["translation"],
    }
    return [columns[s.side][s.row][s.start : s.end] for s in corpus.spans.itertuples()]


@pytest.mark.parametrize(
    ("translation", "marked_text", "expected"),
    [
        ("The wrong word", "wrong", "wrong"),
        ("  Cafe\u0301 \u00a0 cre\u0300me here", "cre\u0300me", "crème"),
        ("It&#39;s &quot;the&quot; end", "the", "the"),
        ("A &amp;#39;b&#39; c", "&amp;#39;b&#39;", "'b'"),
        ("A &nbsp; B  &amp; wrong", "wrong", "wrong"),
    ],
)
def test_span_offsets_refer_to_normalised_and_decoded_text(translation, marked_text, expected):
    start = translation.index(marked_text)
    cell = json.dumps([[start, start + len(marked_text), "major"]])
    assert list_span_texts(read_corpus(make_span_table(translation, cell))) == [expected]


@pytest.mark.parametrize("cell", ['[[0, 3, "minor"]]', [[0, 3, "minor"]]])
def test_spans_frame_has_translation_index_and_annotator(cell):
    spans = read_corpus(make_span_table("Bad one", cell, annotator="kim")).spans
    assert list(spans) == [
        "row",
        "side",
        "start",
        "end",
        "category",
        "severity",
        "origin",
        "detail",
    ]
    assert spans.to_numpy().tolist() == [[1, "target", 0, 3, "", "minor", "kim", ""]]


def test_spans_of_pairs_table_follow_side_and_selection():
    table = pd.DataFrame({"genre": ["law", "news"], "translation_b": ["One two", "Three four"]})
    table = table.assign(source="s", reference="r", translation_a="t", spans_b='[[0, 3, "minor"]]')
    corpus = read_corpus(table)
    assert list_span_texts(corpus) == ["One", "Thr"]
    assert list_span_texts(corpus.narrowed(genre="news")) == ["Thr"]


def test_token_offsets_are_not_error_spans():
    table = make_span_table("Bad one", "0-3 4-7", input_spans=["", '[[4, 7, "minor"]]'])
    assert list_span_texts(read_corpus(table)) == ["one"]


@pytest.mark.parametrize("cell", ['[[0, 8, "minor"]]', '[[3, 1, "minor"]]', "[[0, 3]]", "[[", "{}"])
def test_invalid_span_cell_raises_only_on_access(cell):
    corpus = read_corpus(make_span_table("Bad one", cell))
    with pytest.raises(InputError, match=r"row 1: spans is .* end <= 7"):
        list_span_texts(corpus)


def test_mqm_markup_becomes_spans():
    rows = [
        ("x", "A <v>big</v> dog", "Ein Hund", "Accuracy/Omission", "Major"),
        ("y", "A big dog", "Ein&#39;  <v>grosse</v> Hund", "Fluency/Grammar", "Minor"),
        ("ref", "A big dog", "Ein großer Hund", "No-error", "No-error"),
    ]
    table = pd.DataFrame(rows, columns=["system", "source", "target", "category", "severity"])
    corpus = read_corpus(table.assign(rater="kim"))
    assert list_span_texts(corpus) == ["big", "grosse"]
    assert corpus.spans[["row", "side", "origin"]].to_numpy().tolist() == [
        [0, "source", "kim"],
        [1, "target", "kim"],
    ]


def test_public_table_retains_all_spans(data_directory):
    path = next(data_directory.glob("data/*/ted-mqm-spans.en-de.tsv.gz"))
    corpus = read_corpus(path)
    cells = corpus.input_rows["spans"]
    assert len(corpus.spans) == sum(len(json.loads(cell)) for cell in cells if cell) > 1000
