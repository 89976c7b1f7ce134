import gzip
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.corpus.formats import read_tables
from nodeele.corpus.formats.writer import write_table
from support import (
    make_pairs_table,
)

HEADER = "source\treference\ttranslation_a\ttranslation_b\tlabel\n"
TABLE = make_pairs_table(6)
CSV = TABLE.to_csv(index=False)
ROW = {"source": "s", "reference": "r", "translation_a": "x", "translation_b": "y"}


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        TABLE.to_csv(index=False, sep=";"),
        TABLE.to_csv(index=False, sep="\t", quoting=1),
        "Spring review,,\n\n" + CSV.replace("\n", "\n,,,\n"),
        CSV.replace("\n", ",,\n"),
        CSV.replace("translation_a", "Translation A ").replace("doc_id", "DOC-ID"),
    ],
)
def test_delimited_dialects_give_equal_pairs(write_file, content):
    assert nodeele.read_corpus(write_file(content, "t.csv")).pairs.equals(
        nodeele.read_corpus(TABLE).pairs
    )


def test_gzipped_csv_is_decompressed(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    assert nodeele.read_corpus(tmp_path / "t.csv.gz").pairs.equals(nodeele.read_corpus(TABLE).pairs)


@pytest.mark.parametrize(
    ("rows", "sources"),
    [
        (['"Open', 'and closed."'], ['"Open', 'and closed."']),
        (['"Never closed', "plain"], ['"Never closed', "plain"]),
        (['"Yes," he said.', '"No."'], ['"Yes," he said.', '"No."']),
        (['"Whole quotation."', "plain"], ['"Whole quotation."', "plain"]),
        (['"He said ""no""."', "plain"], ['He said "no".', "plain"]),
        (['"Two\nlines"', "plain"], ["Two lines", "plain"]),
        (['"Excel quotes, for commas"', "plain"], ["Excel quotes, for commas", "plain"]),
        (["NA", "null", "1.10", "007"], ["NA", "null", "1.10", "007"]),
        (["one\u2028line\x0cstill"], ["one line still"]),
    ],
)
def test_tsv_quoting_is_detected(write_file, rows, sources):
    content = HEADER + "".join(f"{row}\tr\tx\ty\ta\n" for row in rows)
    assert nodeele.read_corpus(write_file(content)).pairs["source"].tolist() == sources


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("just some text\n", "no header"),
        (HEADER + "s\tr\tx\ty\ta\ns\tr\tx\ta\n", "line 3: 4 fields"),
        (HEADER + "s\tr\tx\ty\tz\ta\n", "line 2: 6 fields"),
        (HEADER.replace("\t", ",") + 's,r,"x,y,a\n', "line 2.*quoted cell must be closed"),
        (HEADER.replace("reference", "gold") + "s\tr\tx\ty\ta\n", "no column reference"),
        (HEADER.replace("label", "Source") + "s\tr\tx\ty\ta\n", "duplicate column source"),
        (HEADER + "s\t \tx\ty\ta\n", "line 2: reference is empty"),
        (HEADER + f"s\tr\t{'x' * 100_001}\ty\ta\n", "line 2: translation_a has 100,001"),
    ],
    ids=lambda value: value[-24:],
)
def test_malformed_table_error_names_file_and_line(write_file, content, message):
    with pytest.raises(InputError, match=f"table.tsv.*{message}"):
        nodeele.read_corpus(write_file(content))


def test_non_utf8_file_requires_encoding(write_file):
    path = write_file(HEADER + "s\tναι\tx\ty\ta\n", encoding="cp1253")
    with pytest.raises(InputError, match="encoding='cp1253'"):
        nodeele.read_corpus(path)
    assert nodeele.read_corpus(path, encoding="cp1253").pairs["references"][0] == ("ναι",)


def test_missing_or_truncated_file_raises_input_error(tmp_path):
    (tmp_path / "cut.tsv.gz").write_bytes(gzip.compress(CSV.encode())[:40])
    for name in ("cut.tsv.gz", "absent.tsv"):
        with pytest.raises(InputError, match=f"Cannot read .*{name}"):
            nodeele.read_corpus(tmp_path / name)


def test_repeated_header_rows_are_skipped(write_file):
    assert (
        len(nodeele.read_corpus(write_file(make_pairs_table(3).to_csv(sep="\t", index=False) * 2)))
        == 6
    )


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("delimiter", "blank"), [("\t", ""), ("\t", "\t\t\t"), (",", ",,,")])
def test_blank_lines_use_constant_memory_and_preserve_line_numbers(
    write_file, line_end, delimiter, blank
):
    header, row = (delimiter.join(cells) + line_end for cells in (ROW, ROW.values()))
    text = line_end * 50 + header + row + (blank + line_end) * 500_000 + row
    nodeele.read_corpus(write_file(header + row))
    path = write_file(text)
    tracemalloc.start()
    corpus = nodeele.read_corpus(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [location.split()[-1] for location in corpus.row_locations] == ["52", "500053"]
    # A file is read in blocks of 16 MiB. A list for each line would take 60 MB more.
    assert peak_bytes < 2**25


def test_quoted_cell_preserves_blank_lines(write_file):
    corpus = nodeele.read_corpus(write_file(",".join(ROW) + '\n"s\n\n,,,\n",r,x,y\n', "t.csv"))
    assert corpus.input_rows["source"].tolist() == ["s\n\n,,,\n"]


def test_csv_drops_empty_columns_before_cell_with_large_column_index(write_file):
    lines = [",".join(cells) + "," * 16_380 for cells in (ROW, ROW.values())]
    corpus = nodeele.read_corpus(write_file("\n".join(lines) + "stray\n", "t.csv"))
    assert corpus.input_rows.to_numpy().tolist() == [[*ROW.values(), "stray"]]


@pytest.mark.parametrize("name", ["t.tsv", "t.csv", "t.tsv.gz"])
def test_delimited_round_trip_preserves_random_text(tmp_path, name):
    rng, characters = np.random.default_rng(0), list("\"'\t\n\r,;=-@ aή1")
    for _ in range(150):
        cells = [["".join(rng.choice(characters, rng.integers(5))) for _ in "12"] for _ in "12"]
        frame = pd.DataFrame(cells, columns=["source", "reference"]).assign(label="a")
        write_table(frame, tmp_path / name)
        assert (
            read_tables(tmp_path / name)[0].cells.to_numpy().tolist() == frame.to_numpy().tolist()
        )


def test_csv_writer_escapes_formulas_but_not_numbers(tmp_path):
    frame = pd.DataFrame({"=x": ["=1+1", "@a", "-2+3", "-2.5"], "p": [0.1 + 0.2, -1, np.nan, 0]})
    write_table(frame, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text("utf-8-sig").split() == [
        "'=x,p",
        "'=1+1,0.30000000000000004",
        "'@a,-1.0",
        "'-2+3,",
        "-2.5,0.0",
    ]


def test_tsv_sheet_writer_escapes_formulas_but_not_numbers(tmp_path):
    frame = pd.DataFrame(
        {"source": ["=SUM(1)", "@a", "'=b"], "reference": ["-2.5", "+a", "-2+3"], "sheet_draw": "d"}
    )
    write_table(frame, path := tmp_path / "t.tsv")
    assert path.read_text().splitlines()[1:] == [
        "'=SUM(1)\t-2.5\td",
        "'@a\t'+a\td",
        "''=b\t'-2+3\td",
    ]
    assert read_tables(path)[0].cells.to_dict("list") == frame.to_dict("list")


def test_plain_tsv_reader_preserves_leading_apostrophe(write_file):
    cells = read_tables(write_file(HEADER + "'- Yes,' he said\t'=r\tx\ty\ta\n"))[0].cells
    assert cells.iloc[0, :2].tolist() == ["'- Yes,' he said", "'=r"]
