import sys

import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.corpus.formats import FORMATS
from nodeele.corpus.formats.writer import write_table
from support import make_pairs_table

TABLE = make_pairs_table(12)
PLUGIN_SOURCE = """
from dataclasses import replace

import pandas as pd

from nodeele.corpus.formats import TableFormat


def convert_preferences(tables, options):
    names = {"chosen": "translation_a", "rejected": "translation_b"}
    return [replace(t, cells=t.cells.rename(columns=names).assign(label="a")) for t in tables]


RECORDS = TableFormat(
    suffixes=(".json",),
    read_tables=lambda path, options: pd.read_json(path, dtype=False),
    write_table=lambda frame, file: file.write(frame.to_json(orient="records").encode()),
)
READ_ONLY = replace(RECORDS, suffixes=(".records",), write_table=None)
PREFERENCES = TableFormat(
    supports_header=lambda table, options: "chosen" in table.cells,
    convert_tables=convert_preferences,
)
"""


@pytest.fixture
def unscanned_registry():
    vars(FORMATS).pop("plugin_references", None)
    yield FORMATS
    vars(FORMATS).pop("plugin_references", None)


@pytest.fixture
def plugin(tmp_path, monkeypatch, unscanned_registry):
    """Install a distribution that registers three formats."""
    (metadata := tmp_path / "site" / "format_plugin-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: format-plugin\nVersion: 1\n")
    entries = [f"{n.lower()} = format_plugin:{n}" for n in ("RECORDS", "READ_ONLY", "PREFERENCES")]
    (metadata / "entry_points.txt").write_text("\n".join(["[nodeele.formats]", *entries]))
    (metadata.parent / "format_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(metadata.parent)
    yield
    sys.modules.pop("format_plugin", None)


def test_plugin_format_is_read_and_written_by_commands(plugin, run_cli, tmp_path):
    write_table(TABLE, path := tmp_path / "judged.json")
    assert nodeele.read_corpus(path).pairs.equals(nodeele.read_corpus(TABLE).pairs)
    assert run_cli("compare", path, "--segments", tmp_path / "segments.json")[0] == 0
    winners = nodeele.compare(TABLE).segments["winner"]
    assert pd.read_json(tmp_path / "segments.json")["winner"].tolist() == winners.tolist()
    assert run_cli("sheet", path, "-n", 5, "-o", tmp_path / "sheet.json")[0] == 0
    assert nodeele.read_corpus(tmp_path / "sheet.json").unjudged_count == 5


def test_plugin_format_claims_table_by_header(plugin, write_file):
    table = TABLE[["source", "reference"]].assign(chosen="good", rejected="bad")
    pairs = nodeele.read_corpus(write_file(table)).pairs
    assert pairs[["translation_a", "label"]].to_numpy().tolist() == [["good", "a"]] * 12


def test_format_without_writer_is_rejected_as_output(plugin, tmp_path):
    with pytest.raises(InputError, match=r"\.records has no writer"):
        write_table(TABLE, tmp_path / "t.records")


def test_missing_file_of_plugin_format_raises_input_error(plugin, tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.json"):
        nodeele.read_corpus(tmp_path / "absent.json")


def test_entry_points_are_scanned_only_for_unknown_suffix(unscanned_registry, tmp_path):
    for name in ("t.tsv", "t.csv.gz", "t.jsonl", "t.xlsx", "t.txt", "t", "t.unknown"):
        write_table(TABLE, tmp_path / name)
        assert len(nodeele.read_corpus(tmp_path / name)) == 12
        assert ("plugin_references" in vars(unscanned_registry)) == (name == "t.unknown")


@pytest.mark.parametrize(
    ("name", "message"), [("t.json", "is not supported"), ("t.xlsx.gz", "without .gz")]
)
def test_unsupported_suffix_is_rejected_for_reading_and_writing(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        nodeele.read_corpus(tmp_path / name)
    with pytest.raises(InputError, match=message):
        write_table(TABLE, tmp_path / name)
