import pytest

from nodeele import InputError, read_corpus
from nodeele.corpus.labels import find_reversal_without_references
from support import make_pairs_table


def read_labelled_corpus(labels, coding=None, **columns):
    return read_corpus(make_pairs_table(len(labels)).assign(label=labels, **columns), labels=coding)


@pytest.mark.parametrize(
    ("cells", "coding", "labels", "expected_note"),
    [
        (["A", " b", "Tie", ""], None, ["a", "b", "tie", ""], "a, b or tie"),
        (["NORTH", "south", "tie"], None, ["a", "b", "tie"], "system's name"),
        (["1", "0"], None, ["a", "b"], "1: A is better; 0: B is better"),
        (["1.0", "2,00"], None, ["a", "b"], "1: A is better; 2: B is better"),
        ([1, 0, None], None, ["a", "b", ""], "0: B is better"),
        (["1", "2", "0"], "a=1,b=2,tie=0", ["a", "b", "tie"], "0: a tie"),
        (["-1", "1"], {"a": -1, "b": 1}, ["a", "b"], "-1: A is better"),
        (["a", "b"], "a=b,b=a", ["b", "a"], "b: A is better"),
    ],
)
def test_labels_are_decoded_and_coding_is_noted(cells, coding, labels, expected_note):
    corpus = read_labelled_corpus(cells, coding)
    assert corpus.pairs["label"].tolist() == labels
    assert expected_note in " ".join(corpus.notes)


@pytest.mark.parametrize("cells", [["0", "1", "2"], ["1", "1"], ["-1", "1"], ["a", "1", "0"]])
def test_ambiguous_numeric_coding_is_rejected(cells):
    with pytest.raises(InputError, match="labels='a=1,b=2,tie=0'"):
        read_labelled_corpus(cells)


@pytest.mark.parametrize(
    ("cells", "systems"),
    [(["a"], ("B", "A")), (["1", "2"], ("2", "1")), (["x"], ("X", "x"))],
)
def test_label_matching_both_sides_is_rejected(cells, systems):
    with pytest.raises(InputError, match="matches both sides"):
        read_labelled_corpus(cells, system_a=systems[0], system_b=systems[1])


def test_numeric_label_matches_system_name():
    assert read_labelled_corpus(["7", "3"], system_a="3", system_b="7").pairs["label"].tolist() == [
        "b",
        "a",
    ]


def test_conflicting_numeric_codings_are_rejected():
    tables = [make_pairs_table(2, seed).assign(label=[1, seed]) for seed in (0, 2)]
    with pytest.raises(InputError, match=r"has 1 and 0, and .* has 1 and 2"):
        read_corpus(tables)
    corpus = read_corpus(tables, labels="a=1,b=2,tie=0")
    assert corpus.pairs["label"].tolist() == ["a", "tie", "a", "b"]


def test_unknown_label_error_names_row_and_value():
    with pytest.raises(InputError, match="row 2: the label 'Perhaps'"):
        read_labelled_corpus(["1", "0", "Perhaps"])


@pytest.mark.parametrize("coding", ["a=1", "a=1,b=1", "left=1,b=2", "a,b"])
def test_invalid_coding_option_is_rejected(coding):
    with pytest.raises(InputError, match="coding"):
        read_labelled_corpus(["1", "2"], coding)


def test_empty_labels_count_as_unjudged():
    corpus = read_labelled_corpus(["a", "", ""])
    assert (len(corpus), len(corpus.select_judged_pairs())) == (3, 1)
    assert any("not judged yet" in note and note.endswith(": 2.") for note in corpus.notes)


@pytest.mark.parametrize("defect", ["empty", "copy"])
def test_reversal_without_references_names_table_that_prefers_failed_outputs(defect):
    correct, reversed_table = make_pairs_table(60), make_pairs_table(20, seed=1)
    for table, label in ((correct, "b"), (reversed_table, "a")):
        table["translation_a"] = table["source"] if defect == "copy" else ""
        table["label"] = label
    assert find_reversal_without_references(read_corpus(correct)) is None
    corpus = read_corpus([correct, reversed_table])
    message = find_reversal_without_references(corpus)
    assert message.startswith(f"The judgments in {corpus.origins[1].name} clearly favour")
    assert corpus.origins[0].name != corpus.origins[1].name
