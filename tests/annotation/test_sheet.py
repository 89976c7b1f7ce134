import zipfile
from pathlib import Path

import openpyxl
import pytest

import nodeele
from nodeele import InputError
from support import JUDGED_PATH, get_first_comparison, make_system_outputs

SOURCES, REFERENCES, OUTPUTS = make_system_outputs()
TEXTS = SOURCES, REFERENCES, OUTPUTS


def fill_workbook(path, preferred_texts, row_count=None):
    workbook = openpyxl.load_workbook(path)
    header, *body = workbook.worksheets[0].iter_rows()
    for row in body[:row_count]:
        cells = {column_name.value: cell for column_name, cell in zip(header, row, strict=True)}
        cells["label"].value = "a" if cells["translation_a"].value in preferred_texts else "b"
    workbook.save(path)


def get_human_result(judged, *texts):
    return get_first_comparison(nodeele.compare(*(texts or TEXTS), judged=judged))["human"]


def test_workbook_sheet_is_anonymised_wrapped_and_validated(tmp_path):
    sample = nodeele.sheet(*TEXTS, tmp_path / "s.xlsx", size=40)
    assert sample["translation_a"].isin(OUTPUTS["north"]).sum() == 20
    archive = zipfile.ZipFile(tmp_path / "s.xlsx")
    content = b"".join(map(archive.read, archive.namelist()))
    assert (b"north" in content, b"south" in content) == (False, False)
    assert sample.equals(
        nodeele.sheet(SOURCES, REFERENCES, dict(reversed(OUTPUTS.items())), size=40)
    )
    sheet = openpyxl.load_workbook(tmp_path / "s.xlsx").active
    (choice,) = sheet.data_validations.dataValidation
    assert (sheet["F1"].value, str(choice.sqref), choice.formula1) == (
        "label",
        "F2:F41",
        '"a,b,tie"',
    )
    assert sheet["D2"].alignment.wrap_text
    assert sheet.row_dimensions[2].height > 2 * 15


def test_partially_filled_sheet_supports_second_draw_and_training(tmp_path):
    first_path, second_path = tmp_path / "1.xlsx", tmp_path / "2.xlsx"
    earlier = nodeele.sheet(*TEXTS, first_path, size=30, language_pair="en-de")
    with pytest.raises(InputError, match="has no judgments"):
        get_human_result(first_path)
    fill_workbook(first_path, OUTPUTS["north"], row_count=20)
    assert (
        get_human_result(first_path)["judgments"],
        get_human_result(first_path)["estimate"] > 0.95,
    ) == (20, True)
    later = nodeele.sheet(*TEXTS, second_path, size=30, judged=first_path, language_pair="en-de")
    assert not set(later["seg_id"]) & set(earlier["seg_id"])
    fill_workbook(second_path, OUTPUTS["north"])
    assert [
        get_human_result([first_path, second_path])[key] for key in ("judgments", "sample")
    ] == [50, "recorded"]
    judge = nodeele.train([first_path, second_path], features="metrics")
    assert nodeele.compare(*TEXTS, judge=judge, language_pair="en-de").winner == "north"


def test_filled_sheet_or_unrecognised_file_is_not_overwritten(tmp_path, write_file):
    nodeele.sheet(*TEXTS, path := tmp_path / "s.xlsx", size=5)
    nodeele.sheet(*TEXTS, path, size=6)
    fill_workbook(path, OUTPUTS["north"], row_count=1)
    for target in (path, write_file("mine")):
        before = target.read_bytes()
        with pytest.raises(InputError, match="force=True"):
            nodeele.sheet(*TEXTS, target, size=5)
        assert target.read_bytes() == before


def test_saved_format_1_sheet_remains_readable():
    path = Path(__file__).parents[1] / "corpus" / "saved" / "sheet-format-1.xlsx"
    actual = get_human_result(path, JUDGED_PATH)
    assert (actual["judgments"], actual["sample"]) == (20, "recorded")
    pairs = nodeele.read_corpus(path).pairs
    assert (len(pairs), set(pairs["lp"]), pairs["doc_id"].all()) == (24, {"en-el"}, True)


@pytest.mark.parametrize("suffix", [".xlsx", ".csv", ".tsv"])
def test_sheet_round_trip_preserves_special_text_without_formulas(tmp_path, suffix):
    special_texts = [
        "=1+1",
        "-5",
        "1.10",
        "NA",
        "#N/A",
        "a\x01b",
        "_x000D_",
        '"q',
        "'x",
        "TRUE",
        "",
    ]
    texts = (
        [f"s{n}" for n in range(len(special_texts))],
        ["r"] * len(special_texts),
        {"a": special_texts, "b": ["z"] * len(special_texts)},
    )
    nodeele.sheet(*texts, path := tmp_path / f"s{suffix}", size=len(special_texts))
    pairs = nodeele.read_corpus(path).pairs
    assert {*pairs["translation_a"], *pairs["translation_b"]} == {*special_texts, "z"}
    if suffix == ".xlsx":
        cells = [cell for row in openpyxl.load_workbook(path).active for cell in row if cell.value]
        assert {cell.data_type for cell in cells} == {"s"}


def test_sheet_rejects_text_above_cell_limit(tmp_path):
    with pytest.raises(InputError, match="32,767"):
        nodeele.sheet(["s"], ["r"], {"a": ["x" * 40_000], "b": ["y"]}, tmp_path / "s.xlsx", size=1)
    assert list(tmp_path.iterdir()) == []
