import gzip
import unicodedata

import pandas as pd
import pytest

from nodeele import InputError
from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.lines import read_line_corpus
from nodeele.corpus.outputs import SystemOutputs
from nodeele.corpus.validation.checks import ValidationOptions

LINES = ["Η δόση είναι 20 mg", "", "Καλή μέρα"]


def read_view(sources=LINES, references=LINES, outputs=(LINES, LINES), docs=None, encoding=None):
    settings = ReaderSettings(language_pair="en_EL", encoding=encoding)
    corpus = read_line_corpus(sources, references, outputs, docs, settings, ValidationOptions())
    return SystemOutputs.from_corpus(corpus)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES) + "\n",
        "\ufeff" + "\r\n".join(LINES),
        unicodedata.normalize("NFD", "\n".join(LINES)),
        *("\n".join(LINES).replace(" ", space) for space in "\u2028\x85\f\r\v\xa0\t\x1c"),
    ],
)
def test_lines_are_split_only_at_line_feed(write_file, content):
    assert (
        read_view(outputs={"a": write_file(content), "b": LINES}).translations["a"].tolist()
        == LINES
    )


def test_line_files_support_gzip_and_encoding_option(write_file, tmp_path):
    (gzip_path := tmp_path / "a.gz").write_bytes(gzip.compress("\n".join(LINES).encode()))
    assert read_view(gzip_path).segments["source"].tolist() == LINES
    path = write_file("\n".join(LINES), encoding="cp1253")
    assert read_view(path, encoding="cp1253").segments["source"].tolist() == LINES
    with pytest.raises(InputError, match="encoding"):
        read_view(path)


def test_unequal_line_counts_error_lists_each_input(write_file):
    complete, short = write_file("a\nb\nc\n", "complete.txt"), write_file("a\nb\n", "short.txt")
    with pytest.raises(
        InputError, match=r"complete.txt has 3, reference 1 has 3, .*short.txt has 2"
    ):
        read_view(complete, outputs=[short, complete])
    with pytest.raises(InputError, match="trailing empty lines"):
        read_view(write_file("a\nb\nc\n\n"))


def test_outputs_with_equal_base_name_get_unique_names(tmp_path):
    paths = [tmp_path / name for name in ("x/run/out", "y/run/out", "z/out", "hyp.a", "hyp.a")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("a\nb\nc\n")
    assert read_view(outputs=paths).systems == [
        "x/run/out",
        "y/run/out",
        "z/out",
        "hyp.a (4)",
        "hyp.a (5)",
    ]


def test_references_and_docs_accept_files_lists_and_frames(write_file):
    other = ["x", "y", "z"]
    expected = list(zip(LINES, other, strict=True))
    files = [
        str(write_file("\n".join(lines), name)) for name, lines in (("1", LINES), ("2", other))
    ]
    for references in (
        files,
        pd.DataFrame(expected),
        [LINES, other],
        [write_file("\n".join(LINES)), pd.Series(other, [7, 8, 9])],
    ):
        assert read_view(references=references).segments["references"].tolist() == expected
    segments = read_view(docs=write_file("news\tone\r\nnews\tone\r\nsocial\ttwo\r\n")).segments
    assert segments["genre"].tolist() == ["news", "news", "social"]
    assert segments["doc_id"].nunique() == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outputs": {"only": LINES}}, "2 to 200 systems"),
        ({"outputs": {"a": LINES, "b": [["a"], ["b"], ["c"]]}}, "b must be a path, or a list"),
        ({"sources": dict.fromkeys("abc", "text")}, "must be a path, or a list"),
        ({"sources": [b"a", b"b", b"c"]}, "must be a path, or a list"),
        ({"references": [["a"], ["b"], ["c"]]}, "not one for each segment"),
        ({"sources": "absent.txt"}, "Cannot read absent.txt"),
        ({"sources": "source.docx"}, "not plain text"),
        ({"sources": ["a", "b" * 100_001, "c"]}, "line 2 has 100,001 characters"),
        ({"sources": ["a", "b\ud83d", "c"]}, "line 2 contains a surrogate code point"),
        ({"sources": [], "references": [], "outputs": [[], []]}, "is empty"),
    ],
)
def test_invalid_line_input_is_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        read_view(**changes)


def test_cr_only_line_endings_are_rejected(write_file):
    with pytest.raises(InputError, match="CR line endings"):
        read_view(write_file("a\rb\rc\r"))


def test_line_corpus_has_translations_with_locations_and_pairs():
    corpus = read_line_corpus(
        ["s", "t"],
        ["r", "q"],
        {"x": ["", "b"], "y": ["c", "d"]},
        None,
        ReaderSettings(),
        ValidationOptions(),
    )
    assert corpus.translations[["system", "translation", "location"]].to_numpy().tolist() == [
        ["x", "", "x, line 1"],
        ["y", "c", "y, line 1"],
        ["x", "b", "x, line 2"],
        ["y", "d", "y, line 2"],
    ]
    assert list(corpus.input_rows) == ["seg_id", "source", "reference", "system", "translation"]
    assert corpus.pairs[["source", "translation_a", "translation_b"]].to_numpy().tolist() == [
        ["s", "", "c"],
        ["t", "b", "d"],
    ]
