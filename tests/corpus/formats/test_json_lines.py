import json

import pytest

import nodeele
from nodeele import InputError

ROW = {"source": "s", "reference": "r", "translation_a": "x", "translation_b": "y"}


def make_json_lines(*changes):
    row = {"src": "s", "ref": "r", "mt1": "a", "mt2": "b", "label": "a"}
    records = ({k: v for k, v in (row | change).items() if v is not ...} for change in changes)
    return "".join(json.dumps(record) + "\r\n\n" for record in records)


def test_json_lines_preserve_number_literals_and_expand_reference_lists(write_file):
    content = make_json_lines(
        {"ref": ["r", "q"], "meta": {"x": [1]}}, {"ref": ["r"], "label": None, "mt2": None}
    )
    content = content.replace('"s"', "1.10", 1)
    pairs = nodeele.read_corpus(write_file(content, "t.jsonl")).pairs
    assert pairs[["source", "references", "translation_b", "label"]].to_numpy().tolist() == [
        ["1.10", ("r", "q"), "b", "a"],
        ["s", ("r",), "", ""],
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_json_lines({}, {"mt2": ...}), "line 3: mt2 is missing"),
        (make_json_lines({"mt1": ["a", "b"]}), r'line 1: mt1 is \["a", "b"\]'),
        (make_json_lines({}) + '{"src": "cut', "line 3: .* is not a JSON object"),
        ("[1]", "not a JSON object"),
        ("\n", "is empty"),
    ],
)
def test_malformed_json_lines_raise_input_error(write_file, content, message):
    with pytest.raises(InputError, match=message):
        nodeele.read_corpus(write_file(content, "t.jsonl"))


def test_infinite_score_is_rejected_and_not_read_as_missing(write_file):
    line = json.dumps(ROW | {"metric_M_a": float("inf"), "metric_M_b": 1})
    with pytest.raises(InputError, match="line 1: metric_M_a is 'Infinity'"):
        nodeele.read_corpus(write_file(line, "t.jsonl"))


def test_sparse_json_lines_enforce_size_limits(write_file):
    lines = [json.dumps(ROW | {f"note{number}": 1}) for number in range(2_000)]
    assert len(nodeele.read_corpus(write_file("\n".join(lines[:100]), "t.jsonl"))) == 100
    with pytest.raises(InputError, match="limit of 2,000 columns or keys"):
        nodeele.read_corpus(write_file("\n".join(lines), "t.jsonl"))
    with pytest.raises(InputError, match="limit of 10,000,000 absent cells"):
        nodeele.read_corpus(write_file("\n".join(lines[:1_500] * 5), "t.jsonl"))
