import resource
import zipfile
from datetime import datetime, time, timedelta

import openpyxl
import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.corpus.formats import read_tables
from nodeele.corpus.formats.writer import write_table
from nodeele.corpus.formats.xlsx import is_unedited_workbook
from support import make_pairs_table

TABLE = make_pairs_table(6)


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_reader_skips_cover_sheet_titles_and_blank_rows(tmp_path):
    numeric_table = TABLE.assign(label=TABLE["label"].map({"a": 1, "b": 2.0})).astype(
        {"seg_id": int}
    )
    body = numeric_table.to_numpy().tolist()
    rows = [["Round one"], [], list(numeric_table.columns), *body[:3], [], *body[3:]]
    path = write_workbook(
        tmp_path / "t.xlsx", Cover=[["source", "label"], ["English", "1 or 2"]], Rows=rows
    )
    assert nodeele.read_corpus(path).pairs.equals(nodeele.read_corpus(TABLE).pairs)


def test_workbook_errors_name_row_or_cause(tmp_path, write_file):
    rows = [list(TABLE.columns), *TABLE.assign(label=["a", "maybe"] * 3).to_numpy().tolist()]
    for path, message in {
        write_workbook(tmp_path / "a.xlsx", Rows=rows): "a.xlsx, row 3: the label 'maybe'",
        write_workbook(tmp_path / "c.xlsx", Empty=[]): "no header",
        write_file(TABLE, "d.xlsx"): "not a readable XLSX",
        tmp_path / "e.xlsx": "Cannot read",
    }.items():
        with pytest.raises(InputError, match=message):
            nodeele.read_corpus(path)


def test_reader_reads_visible_worksheets_and_warns_of_hidden_ones(tmp_path):
    rows = [list(TABLE.columns), *TABLE.to_numpy().tolist()]
    path = write_workbook(tmp_path / "t.xlsx", Anna=rows, Ben=rows[:4], Old=rows)
    book = openpyxl.load_workbook(path)
    book["Old"].sheet_state = "hidden"
    book.save(path)
    result = nodeele.check(path).to_dict()
    assert (result["pairs"], result["agreement"]["annotators"]) == (6, ["Anna", "Ben"])
    assert "Old is not read, as it is hidden" in result["warnings"][0]


def test_cells_are_read_as_displayed(tmp_path):
    cases = {"1.10": (1.1, "0.00"), "007": (7, "000"), "5%": (0.05, "0%"), "0.125": (0.125, "0.0")}
    cases |= {"2024-03-01": (datetime(2024, 3, 1), "yyyy-mm-dd"), "TRUE": (True, "General")}
    cases |= {"=D": ("=D", "General"), "NA": ("NA", "General")}
    rows = [["source", "translation"], *(["s", value] for value, _ in cases.values())]
    book = openpyxl.load_workbook(write_workbook(tmp_path / "t.xlsx", Rows=rows))
    for (cell,), (_, number_format) in zip(book.active["B2:B9"], cases.values(), strict=True):
        cell.number_format = number_format
    book.active["A2"] = "merged"
    book.active.merge_cells("A2:A4")
    book.save(tmp_path / "t.xlsx")
    cells = read_tables(tmp_path / "t.xlsx")[0].cells
    assert cells["translation"].tolist() == list(cases)
    assert cells["source"].tolist() == ["merged"] * 3 + ["s"] * 5


def test_error_value_in_text_column_is_rejected(tmp_path):
    table = TABLE.assign(translation_b=["x", "#N/A"] * 3, remark="#REF!")
    path = write_workbook(
        tmp_path / "t.xlsx", Rows=[list(table.columns), *table.to_numpy().tolist()]
    )
    with pytest.raises(InputError, match=r"row 3: translation_b is #N/A"):
        nodeele.read_corpus(path)


def test_cells_at_worksheet_limits_do_not_change_pairs(tmp_path):
    table, workbook = make_pairs_table(6), openpyxl.Workbook()
    for row in [list(table), *table.to_numpy().tolist()]:
        workbook.active.append(row)
    workbook.active["XFD3"] = workbook.active["XFD1048576"] = "stray"
    workbook.save(tmp_path / "t.xlsx")
    corpus = nodeele.read_corpus(tmp_path / "t.xlsx")
    assert corpus.pairs.equals(nodeele.read_corpus(table).pairs)
    assert corpus.input_rows.iloc[:, len(table.columns) :].to_numpy().tolist()[:2] == [
        [""],
        ["stray"],
    ]


def test_failed_write_preserves_existing_workbook(tmp_path):
    frame = pd.DataFrame({"source": ["text " * 20] * 100, "reference": "r"})
    write_table(frame, path := tmp_path / "t.xlsx")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with zipfile.ZipFile(path) as archive:
        worksheet_size = archive.getinfo("xl/worksheets/sheet1.xml").file_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (worksheet_size - 5, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Cannot write .*t\.xlsx"):
            write_table(frame, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


def test_dates_times_and_long_integers_keep_their_type_when_rewritten(tmp_path, write_file):
    values = [datetime(2024, 3, 1, 12, 30), time(8, 15), timedelta(hours=30), True, 2.5]
    rows = [["source", "translation"], *(["s", value] for value in values)]
    tables = [
        *read_tables(write_workbook(tmp_path / "in.xlsx", Rows=rows)),
        *read_tables(write_file('{"source": "s", "translation": 12345678901234567}', "in.jsonl")),
    ]
    write_table(pd.concat(table.cells for table in tables), tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["B"][1:]
    assert [cell.value for cell in cells] == [*values, "12345678901234567"]


def test_overlapping_escape_sequences_round_trip(tmp_path):
    texts = ["_x0041_x0001_", "_x0001\x01", "_x005F_x005F_", "x005F_"]
    write_table(pd.DataFrame({"source": texts, "translation": "t"}), tmp_path / "t.xlsx")
    assert read_tables(tmp_path / "t.xlsx")[0].cells["source"].tolist() == texts


def test_workbook_counts_as_edited_after_any_change(tmp_path):
    write_table(TABLE, path := tmp_path / "t.xlsx")
    assert is_unedited_workbook(path)
    openpyxl.load_workbook(path).save(tmp_path / "saved.xlsx")
    assert not is_unedited_workbook(tmp_path / "saved.xlsx")
    # A program that updates the archive in place retains its comment.
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("xl/comments1.xml", "<comments/>")
    assert not is_unedited_workbook(path)


def test_workbook_from_version_0_5_counts_as_unedited_until_saved(tmp_path):
    workbook, path = openpyxl.Workbook(write_only=True), tmp_path / "t.xlsx"
    worksheet = workbook.create_sheet("Table")
    worksheet.freeze_panes = "A2"
    worksheet.append(["source", "p_nodeele"])
    workbook.save(path)
    assert is_unedited_workbook(path)
    openpyxl.load_workbook(path).save(path)
    assert not is_unedited_workbook(path)
