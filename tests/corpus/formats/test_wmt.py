import json

import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from support import (
    align_pairs,
)

KEYS = {"sources": "source", "references": "target", "system-outputs": "hypothesis"}


def write_test_set(directory, pair, suffix=".txt", second_output=("y1", "y2")):
    files = {
        f"sources/{pair}": ["s1", "s2"],
        f"references/{pair}.refA": ["r1", "r2"],
        f"system-outputs/{pair}/x": ["x1", "x2"],
        f"system-outputs/{pair}/y": second_output,
    }
    for name, lines in files.items():
        if suffix == ".jsonl":
            lines = [json.dumps({KEYS[name.split("/")[0]]: line}) for line in lines]
        (path := directory / f"{name}{suffix}").parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines) + "\n")
    (directory / "human-scores").mkdir(exist_ok=True)
    (directory / f"human-scores/{pair}.esa-human1.seg.score").write_text("x 9\nx 9\ny 1\ny 1\n")
    return directory


@pytest.fixture
def test_set(tmp_path):
    files = {
        "sources/en-de.txt": "a\u2028a\nb\n",
        "sources/en-cs.txt": "a\nb\n",
        "documents/en-de.docs": "news d1\nsocial\td2\n",
        "references/en-de.refA.txt": "A1\nA2\n",
        "references/en-de.refB.txt": "B1\nB2\n",
        "system-outputs/en-de/refB.txt": "B1\nB2\n",
        "system-outputs/en-de/x.1.txt": "x1\nx2\n",
        "system-outputs/en-de/y.txt": "y1\n\n",
        "human-scores/en-de.mqm.seg.score": "x.1\t-1\nx.1\tNone\ny\t-5\ny\t0\n",
        "human-scores/en-de.da-sqm.seg.score": "x.1 10\nx.1 20\ny 30\ny 20\n",
        "metric-scores/en-de/M-23-refA.seg.score": "x.1 1\nx.1 2\ny 3\ny 4\n",
        "metric-scores/en-de/M-23-refB.seg.score": "x.1 5\nx.1 6\ny 7\ny 8\n",
        "metric-scores/en-de/QE-src.seg.score": "y 3\ny 4\n",
    }
    for name, content in files.items():
        (path := tmp_path / "wmt99" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    return tmp_path / "wmt99"


def test_wmt23_directory_reproduces_scored_table(data_directory):
    (directory,) = data_directory.glob(
        "data/published/wmt-conference/*/*/data/mt-metrics-eval-v2/wmt23"
    )
    actual = nodeele.read_corpus(directory)
    expected = nodeele.read_corpus(data_directory / "data/scored/wmt23-mqm.en-de.tsv.gz")
    pairs, expected_pairs = align_pairs(actual.select_judged_pairs(), expected)
    pd.testing.assert_frame_equal(pairs, expected_pairs, check_dtype=False)
    assert {"genre", "references", "label", "metric_COMET_a", "metric_GEMBA-MQM_b"} < set(pairs)
    assert actual.unjudged_count == 97 * 12


def test_wmt_reader_loads_genres_documents_and_metrics(test_set):
    columns = ["genre", "doc_id", "source", "references", "label", "metric_M-23_a", "metric_QE_b"]
    assert nodeele.read_corpus(test_set).pairs[columns].to_numpy().tolist() == [
        ["news", "d1", "a a", ("A1",), "a", 1, 3],
        ["social", "d2", "b", ("A2",), "", 2, 4],
    ]
    other = nodeele.read_corpus(test_set, columns="reference=refB,human_score=da-sqm").pairs
    assert other[["label", "metric_M-23_a"]].to_numpy().tolist() == [["b", 5], ["tie", 6]]
    assert nodeele.compare(test_set, language_pair="en_DE").systems == ["x.1", "y"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("system-outputs/en-de/y.txt", "y1\n", "y.txt has 1 lines, and sources/en-de.txt has 2"),
        ("human-scores/en-de.mqm.seg.score", "y 1\n", "mqm.seg.score: y has 1 lines"),
        ("human-scores/en-de.mqm.seg.score", "z 1\nz 2\n", "scores for z, but no output"),
        ("human-scores/en-de.mqm.seg.score", "y 1\ny good\n", "y, line 2: human_score is 'good'"),
    ],
)
def test_inconsistent_wmt_directory_raises_input_error(test_set, name, content, message):
    (test_set / name).write_text(content)
    with pytest.raises(InputError, match=message):
        nodeele.read_corpus(test_set)


def test_invalid_directory_or_language_pair_error_lists_alternatives(test_set):
    with pytest.raises(InputError, match=r"Pass one of .*wmt99"):
        nodeele.read_corpus(test_set.parent)
    with pytest.raises(InputError, match="Its language pairs: en-cs, en-de"):
        nodeele.read_corpus(test_set, language_pair="en-el")


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("en-pt-BR", ["en-pt-BR"]),
        ("en-pt", ["en-pt-BR", "en-pt-PT"]),
        ("en-sr-Cyrl", ["en-sr-Cyrl-RS"]),
        ("en-de-CH", ["en-de"]),
    ],
)
def test_language_pair_selects_matching_variants(tmp_path, requested, expected):
    for pair in ("en-pt_BR", "en-pt_PT", "en-sr_Cyrl_RS", "en-sr_Latn_RS", "en-de"):
        write_test_set(tmp_path, pair)
    assert nodeele.read_corpus(tmp_path, language_pair=requested).language_pairs == expected


def test_language_pair_does_not_match_other_variant(tmp_path):
    with pytest.raises(nodeele.InputError, match=r"has no en-pt-BR.*en-pt_PT"):
        nodeele.read_corpus(write_test_set(tmp_path, "en-pt_PT"), language_pair="en-pt-BR")


@pytest.mark.parametrize(
    ("suffix", "missing"), [(".txt", "[No translation supplied]"), (".jsonl", None)]
)
def test_missing_translation_is_empty_and_unjudged(tmp_path, suffix, missing):
    corpus = nodeele.read_corpus(write_test_set(tmp_path, "en-de", suffix, [missing, "y2"]))
    assert corpus.pairs[["source", "references", "translation_b", "label"]].to_numpy().tolist() == [
        ["s1", ("r1",), "", ""],
        ["s2", ("r2",), "y2", "a"],
    ]
    assert "empty and not judged: 1" in corpus.notes[0]


def test_wmt_json_lines_allow_line_breaks_and_require_key(tmp_path):
    write_test_set(tmp_path, "en-de", ".jsonl", ["y\n1", "y2"])
    assert nodeele.read_corpus(tmp_path).pairs["translation_b"].tolist() == ["y 1", "y2"]
    (tmp_path / "system-outputs/en-de/y.jsonl").write_text('{"hypothesis": "y1"}\n{"mt": "y2"}\n')
    with pytest.raises(nodeele.InputError, match=r"y\.jsonl, line 2: 'hypothesis' is absent"):
        nodeele.read_corpus(tmp_path)
