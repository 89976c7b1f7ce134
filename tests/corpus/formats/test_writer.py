import gzip

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.corpus.formats import read_tables, text_files
from nodeele.corpus.formats.writer import write_table
from nodeele.text.normalisation import MAX_CHARACTERS, normalise_text
from support import (
    make_pairs_table,
    sample_words,
)

SUFFIXES = [".tsv", ".csv", ".xlsx", ".jsonl", ".tsv.gz", ".csv.gz", ".jsonl.gz"]
TEXT_FRAGMENTS = [
    *"\"\"''=+-@,;\\#<&{} ά中𝄞\x01\x1b\x7f\uffff",
    "NA",
    "null",
    "1.10",
    "007",
    "#N/A",
    "TRUE",
]
TEXT_FRAGMENTS += [
    "_x0001_",
    "_x005F_",
    "_x0041_",
    "x0001_",
    "_x0001",
    "<r>",
    "</r>",
    "{=1}",
    "source",
    "label",
    "1e5",
    "#NAME?",
]
TEXT_COLUMNS = ["source", "translation_a", "translation_b", "doc_id"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip_preserves_normalised_text(tmp_path, suffix):
    rng = np.random.default_rng(0)
    # Dialect detection uses the entire file, so small tables are its hardest input.
    for size in [100] if suffix.endswith(".gz") else [1] * 40 + [2] * 20 + [100]:
        table = make_pairs_table(size)
        for name in [*TEXT_COLUMNS, "reference"]:
            texts = (
                normalise_text("".join(rng.choice(TEXT_FRAGMENTS, rng.integers(4))))
                for _ in range(size)
            )
            table[name] = [text or "x" * (name in ("source", "reference")) for text in texts]
        write_table(table, path := tmp_path / f"t{suffix}")
        pairs = nodeele.read_corpus(path).pairs
        assert pairs[TEXT_COLUMNS].to_numpy().tolist() == table[TEXT_COLUMNS].to_numpy().tolist()
        assert pairs["references"].str[0].tolist() == table["reference"].tolist()


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
def test_round_trip_preserves_whitespace_and_floats(tmp_path, suffix):
    texts = ["a\tb", "a\nb", "a\r\nb", " a ", "a\u2028b", '"']
    frame = pd.DataFrame(
        {"source": texts, "translation": texts[::-1], "p": [0.1 + 0.2, np.nan] * 3}
    )
    write_table(frame, path := tmp_path / f"t{suffix}")
    cells = read_tables(path)[0].cells
    assert cells["source"].tolist() == texts
    assert (float(cells["p"].iloc[0]), cells["p"].iloc[1]) == (pytest.approx(0.3, rel=1e-15), "")


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
def test_maximum_length_text_is_never_truncated(tmp_path, suffix):
    table, path = (
        make_pairs_table(1).assign(source='ά"' * (MAX_CHARACTERS // 2)),
        tmp_path / f"t{suffix}",
    )
    if suffix == ".xlsx":
        with pytest.raises(InputError, match="row 2 has a cell that exceeds the limit of 32,767"):
            write_table(table, path)
        assert not path.exists()
    else:
        write_table(table, path)
        assert nodeele.read_corpus(path).pairs["source"][0] == table["source"][0]


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
def test_surrogate_code_point_is_rejected(tmp_path, suffix):
    table = make_pairs_table(2).astype(object)
    table.loc[1, "source"] = "cut \ud83d"
    with pytest.raises(InputError, match=r"Cannot write .* surrogate code point"):
        write_table(table, tmp_path / f"t{suffix}")
    with pytest.raises(InputError, match="row 1: source contains a surrogate"):
        nodeele.read_corpus(table)


def test_formulas_are_escaped_in_csv_only(tmp_path):
    for suffix, expected in {".csv": "'=1+1", ".tsv": "\n=1+1", ".jsonl": '"=1+1"'}.items():
        write_table(pd.DataFrame({"source": ["=1+1"]}), tmp_path / f"t{suffix}")
        assert expected in (tmp_path / f"t{suffix}").read_text()


def test_segment_of_5000_words_is_read_and_compared(write_file):
    rng = np.random.default_rng(0)
    reference = sample_words(rng, 5000)
    texts = {
        "reference": reference,
        "translation_a": reference[:4900],
        "translation_b": reference[::2],
    }
    table = make_pairs_table(1).assign(**{name: " ".join(text) for name, text in texts.items()})
    assert nodeele.check(write_file(table)).to_dict()["pairs"] == 1
    assert nodeele.compare(write_file(table)).segments["winner"].tolist() == ["a"]


def test_size_limit_applies_to_uncompressed_bytes(tmp_path, write_file, monkeypatch):
    table = make_pairs_table(1).assign(source="x" * 30_000)
    (gzip_path := tmp_path / "t.tsv.gz").write_bytes(gzip.compress(write_file(table).read_bytes()))
    write_table(table, tmp_path / "t.xlsx")
    monkeypatch.setattr(text_files, "MAX_BYTES", 20_000)
    for path in (write_file(table), gzip_path, tmp_path / "t.xlsx"):
        with pytest.raises(InputError, match="limit of 20,000 bytes"):
            nodeele.read_corpus(path)
