"""Judgment sheets: a sample, or the annotators' disagreements, as a table for a linguist."""

from math import ceil
from pathlib import Path
from typing import BinaryIO

import pandas as pd

from nodeele.corpus.agreement import select_overlapping_votes
from nodeele.corpus.columns import DRAW_COLUMN, VOTES_COLUMN, is_standard_column, split_references
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.formats.text_files import get_format_suffix
from nodeele.corpus.formats.writer import get_table_writer, read_existing_output, write_table_file
from nodeele.corpus.formats.xlsx import create_workbook, write_cells
from nodeele.corpus.labels import LABELS
from nodeele.file_io import PathLike
from nodeele.file_io.ownership import OutputKind, check_replaceable

_INPUT_COLUMNS = ["label", "comment"]
_HIDDEN_ID_COLUMNS = ("lp", "genre", "doc_id", "system_a", "system_b")
# In characters.
_COLUMN_WIDTHS = {"seg_id": 8, "label": 9, "comment": 24, VOTES_COLUMN: 24}
_MIN_TEXT_WIDTH, _MAX_TEXT_WIDTH = 42, 120
# In points. Not every spreadsheet program fits rows to their wrapped text when it opens a file.
_LINE_HEIGHT, _MAX_ROW_HEIGHT = 15, 409
# The fraction of a line that text occupies before it wraps.
_LINE_FILL_RATIO = 0.85
_LABEL_VALIDATION = {
    "validate": "list",
    "source": list(LABELS),
    "error_message": "Choose a, b or tie.",
    "input_message": "Which translation is the better: a, b, or neither (tie)?",
}
_INSTRUCTIONS = (
    "How to judge",
    "Each row has a source, a reference translation, and two machine translations.",
    "In the column label, choose a if translation_a is the better, b if translation_b is, "
    "and tie if neither is.",
    "Judge them against the source. The reference is one good translation, not the only one.",
    "Leave the texts as they are, since each row is found by them. Put remarks under comment.",
)
_SAMPLE_INSTRUCTIONS = (
    "The two sides are shuffled in each row, so a is not always the same system.",
    "Work from the top, and skip no row for being hard: the rows are a random sample. "
    "You may stop early.",
)


def build_disagreement_sheet(corpus: Corpus) -> pd.DataFrame:
    """Return the disagreements in `corpus` that no mediator has judged, with empty labels."""
    votes, mediated_indices = select_overlapping_votes(corpus)
    is_unresolved = votes.groupby("pair")["label"].transform("nunique") > 1
    is_unresolved &= ~votes["pair"].isin(mediated_indices)
    is_unresolved &= corpus.has_different_texts[votes["pair"].to_numpy(int)]
    votes = votes[is_unresolved].sort_values(["pair", "annotator"])
    summaries = (votes["annotator"] + ": " + votes["label"]).groupby(votes["pair"]).agg("; ".join)
    pairs = corpus.pairs.iloc[summaries.index].reset_index(drop=True)
    return pairs[["seg_id", "source"]].assign(
        **split_references(pairs["references"]),
        **pairs[["translation_a", "translation_b"]],
        label="",
        comment="",
        **{name: pairs[name] for name in _HIDDEN_ID_COLUMNS if pairs[name].any()},
        **{VOTES_COLUMN: summaries.to_numpy()},
    )


def _is_blank_sheet(path: Path) -> bool:
    cells = read_existing_output(path)
    header = list(cells.columns)
    if not set(_INPUT_COLUMNS) <= set(header) or header[-1] not in (DRAW_COLUMN, VOTES_COLUMN):
        return False
    extra_names = {name for name in header[:-1] if not is_standard_column(name)}
    return extra_names <= set(_INPUT_COLUMNS) and not cells[_INPUT_COLUMNS].to_numpy().any()


_BLANK_SHEET = OutputKind("blank sheet", _is_blank_sheet)


def check_sheet_destination(path: PathLike, force: bool = False) -> None:
    """Raise `InputError` if `write_sheet` would reject `path`."""
    get_table_writer(path)
    check_replaceable(path, _BLANK_SHEET, force)


def write_sheet(sheet: pd.DataFrame, path: PathLike, force: bool = False) -> None:
    """Write a judgment sheet in the format of the suffix of `path`.

    Args:
        sheet: The result of `draw_sample` or `build_disagreement_sheet`.
        path: The output file. A workbook gets a drop-down list, formatting and instructions.
        force: Whether to replace a file other than a blank sheet.

    Raises:
        InputError: The format cannot store `sheet`, or `path` must not be replaced.
    """
    writer = get_table_writer(path)
    if get_format_suffix(path) == ".xlsx":
        writer = _write_workbook
    write_table_file(writer, sheet, path, _BLANK_SHEET, force)


def _write_workbook(sheet: pd.DataFrame, file: BinaryIO) -> None:
    label_index = sheet.columns.get_loc("label")
    text_width, row_heights = _compute_layout(sheet.iloc[:, :label_index])
    with create_workbook(file) as workbook:
        worksheet, formats = workbook.add_worksheet("Judgments"), []
        for index, name in enumerate(sheet.columns):
            is_hidden = name in (*_HIDDEN_ID_COLUMNS, DRAW_COLUMN)
            width = _COLUMN_WIDTHS.get(name, text_width)
            worksheet.set_column(index, index, width, options={"hidden": is_hidden})
            style = {"num_format": "@", "right": 1, "bottom": 1, "border_color": "#BFBFBF"}
            style |= {} if is_hidden else {"text_wrap": True, "valign": "top"}
            style |= {"bg_color": "#FFF2CC"} if name == "label" else {}
            formats.append([workbook.add_format(style | {"bold": bold}) for bold in (True, False)])
        for index, height in enumerate(row_heights):
            worksheet.set_row(index, height)
        write_cells(workbook, sheet, lambda row, column: formats[column][row > 0])
        worksheet.data_validation(1, label_index, len(sheet), label_index, _LABEL_VALIDATION)
        instructions = workbook.add_worksheet("Instructions")
        instructions.set_column(0, 0, _MAX_TEXT_WIDTH)
        lines = _INSTRUCTIONS + (_SAMPLE_INSTRUCTIONS if DRAW_COLUMN in sheet else ())
        instructions.write_column(0, 0, lines)


def _compute_layout(texts: pd.DataFrame) -> tuple[int, list[float]]:
    """Return the column width and the row heights at which `texts` and their header are visible."""
    from rich.cells import cell_len

    rows = [texts.columns, *texts.to_numpy().tolist()]
    lengths = [max(map(cell_len, row)) / _LINE_FILL_RATIO for row in rows]
    max_line_count = _MAX_ROW_HEIGHT // _LINE_HEIGHT - 1
    width = min(_MAX_TEXT_WIDTH, max(_MIN_TEXT_WIDTH, ceil(max(lengths) / max_line_count)))
    return width, [min(_MAX_ROW_HEIGHT, _LINE_HEIGHT * (ceil(n / width) + 0.5)) for n in lengths]
