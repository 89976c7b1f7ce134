"""XLSX workbooks: cells are read as displayed, and text is never written as a formula.

openpyxl reads them, because it exposes number formats, formula text and sparse cells. XlsxWriter
writes them. Both are imported on first use.
"""

import hashlib
import io
import math
import re
import tempfile
import traceback
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time, timedelta
from functools import cache, partial
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO
from warnings import catch_warnings

import pandas as pd

from nodeele.corpus import tables
from nodeele.corpus.columns import ReaderSettings, is_header_row
from nodeele.corpus.formats import TableFormat, has_translation_column
from nodeele.corpus.formats.text_files import require_file_size, wrap_read_errors
from nodeele.corpus.tables import CellError, Grid, Table, TypedCell, format_value
from nodeele.errors import InputError
from nodeele.file_io import PathLike
from nodeele.text.normalisation import SURROGATE_CODE_POINT

_MAX_CELL_CHARACTERS, _MAX_ROWS, _MAX_INTEGER_DIGITS = 32_767, 1_048_576, 15
# XML cannot contain most control characters, so XLSX escapes them, as in _x0001_.
_ESCAPE_SEQUENCE = re.compile(r"_x(00[01][0-9A-F]|005F|FFF[EF])_")
_NON_XML = "\0-\x08\x0b-\x1f\ufffe\uffff"
_CHARACTER_TO_ESCAPE = re.compile(f"[{_NON_XML}]|_(?=x[0-9A-Fa-f]{{4}}[_{_NON_XML}])")
_ZERO_PADDED_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")
_MERGED_RANGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_TEXT_COLUMNS = ("source", "reference", "translation", "system", "genre", "doc_id", "seg_id")
_TEMPORAL_FORMATS = {
    datetime: "yyyy-mm-dd h:mm:ss",
    date: "yyyy-mm-dd",
    time: "h:mm:ss",
    timedelta: "[hh]:mm:ss",
}


@dataclass
class Worksheet:
    """The displayed text of a worksheet.

    Attributes:
        is_visible: Whether the worksheet is not hidden.
        rows: The nonempty rows, by row number.
        error_cells: The row number and column index of each error value, such as `#NAME?`.
    """

    is_visible: bool
    rows: dict[int, list[str]] = field(default_factory=dict)
    error_cells: list[tuple[int, int]] = field(default_factory=list)


def _read_tables(path: PathLike, options: ReaderSettings) -> list[Table]:
    """Return a table per translation worksheet of `path`. The first lists skipped worksheets."""
    sheets = read_worksheets(path)
    results = {name: t for name, s in sheets.items() if (t := _find_table(s, str(path), options))}
    if not results:
        raise InputError(t"{path} has {tables.MISSING_HEADER_TEXT}. {tables.COLUMN_MAPPING_HINT}")
    # A cover sheet may explain the columns by name, but not all of them in one row.
    nonempty = [title for title, table in results.items() if len(table.cells)]
    usable = [title for title in nonempty if has_translation_column(results[title], options)]
    titles = [title for title in usable if sheets[title].is_visible] or usable or [*results][:1]
    input_warnings = tuple(
        f"{path}: the worksheet {title} is not read, as it "
        + ("is hidden." if title in usable else "has no column translation or translation_a.")
        for title, sheet in sheets.items()
        # A cover sheet is a few lines of prose, and a table has several columns.
        if title not in titles and sum(len(row) > 3 for row in sheet.rows.values()) > 1
    )
    results[titles[0]] = replace(results[titles[0]], input_warnings=input_warnings)
    if len(titles) == 1:
        return [results[titles[0]]]
    return [replace(results[t], origin=f"{path} [{t}]", worksheet=t) for t in titles]


def _find_table(sheet: Worksheet, origin: str, options: ReaderSettings) -> Table | None:
    records = list(sheet.rows.items())
    candidates = enumerate(records[: tables.HEADER_SEARCH_ROW_COUNT])
    starts = (index for index, (_, row) in candidates if is_header_row(row, options.columns))
    if (start := next(starts, None)) is None:
        return None
    header, width = records[start][1], max(len(row) for _, row in records[start:])
    # A cell outside the header's columns does not create a row.
    records = [(number, row) for number, row in records[start:] if any(compress(row, header))]
    grid = Grid.from_records((number, row + [""] * (width - len(row))) for number, row in records)
    hint = "A formula failed there. If it is text, enter it again after an apostrophe."
    errors = [
        CellError(row, header[column], f"is {sheet.rows[row][column]}. {hint}", _TEXT_COLUMNS)
        for row, column in sheet.error_cells
        if row in grid.rows and column < len(header)
    ]
    return Table(grid.to_frame(), origin, "row", cell_errors=errors)


def read_worksheets(path: PathLike) -> dict[str, Worksheet]:
    """Return the worksheets of `path` by title, or raise `InputError` if it is unreadable."""
    import openpyxl

    with wrap_read_errors(path), Path(path).open("rb") as file, catch_warnings(action="ignore"):
        load_workbook = cache(partial(openpyxl.load_workbook, file, read_only=True))
        try:
            require_file_size(sum(m.file_size for m in zipfile.ZipFile(file).infolist()), path)
            sheets = load_workbook(data_only=False).worksheets
            return {sheet.title: _read_worksheet(sheet, load_workbook, path) for sheet in sheets}
        except InputError, OSError:
            raise
        # A corrupt workbook can fail in any of several parsers.
        except Exception as error:
            raise InputError(
                f"{path} is not a readable XLSX workbook ({error}). Save it again as .xlsx, "
                "without a password."
            ) from error


def _read_worksheet(sheet: Any, load_workbook: Callable[..., Any], path: PathLike) -> Worksheet:
    cells, result = _parse_cells(sheet), Worksheet(sheet.sheet_state == "visible")
    if formula_keys := [key for key, cell in cells.items() if cell.data_type == "f"]:
        values = _parse_cells(load_workbook(data_only=True)[sheet.title])
        # A formula without a cached value is text that a script wrote, such as "=D".
        cells |= {key: values[key] for key in formula_keys if key in values}
    last_row = max(cells, default=(0, 0))[0]
    for top, column, bottom in _find_merged_ranges(sheet):
        if (top, column) in cells:
            merged_rows = range(top + 1, min(bottom, last_row) + 1)
            cells |= {(row, column): cells[top, column] for row in merged_rows}
    texts = {key: text for key in sorted(cells) if (text := _format_cell(cells[key])).strip()}
    # Empty columns are skipped, except A and B: a glossary without a header is read by index.
    used_columns = sorted({0, 1, *(column for _, column in texts)})
    indices = {column: index for index, column in enumerate(used_columns)}
    cell_count = len(indices) * len({number for number, _ in texts})
    tables.require_table_size(f"{path} [{sheet.title}]", len(indices), cell_count - len(texts))
    for (number, column), text in texts.items():
        cell, index = cells[number, column], indices[column]
        # A number that is displayed as 007 or 1.10 stays text, since outputs drop its format.
        if not (isinstance(cell.value, str) or _ZERO_PADDED_FORMAT.fullmatch(cell.number_format)):
            text = TypedCell.from_value(cell.value, text)
        row = result.rows.setdefault(number, [])
        row += [""] * (index - len(row)) + [text]
        if cell.data_type == "e":
            result.error_cells.append((number, index))
    return result


def _parse_cells(sheet: Any) -> dict[tuple[int, int], Any]:
    """Return the nonempty cells and empty formula results of `sheet`, by row and column."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    # `iter_rows` would create each empty cell up to a distant one, and trusts the recorded size.
    workbook = sheet.parent
    with sheet._get_source() as source:
        parser = WorkSheetParser(
            source,
            sheet._shared_strings,
            data_only=workbook.data_only,
            epoch=workbook.epoch,
            date_formats=workbook._date_formats,
            timedelta_formats=workbook._timedelta_formats,
        )
        return {
            (number, cell["column"] - 1): ReadOnlyCell(sheet, **cell)
            for number, row in parser.parse()
            for cell in row
            if cell["value"] is not None or (workbook.data_only and cell["data_type"] == "str")
        }


def _find_merged_ranges(sheet: Any) -> list[tuple[int, int, int]]:
    """Return the top row, left column index and bottom row of each multi-row merge in `sheet`."""
    from openpyxl.utils import range_boundaries

    # openpyxl reports merged ranges only if it loads every cell of the workbook as an object.
    with sheet._get_source() as source:
        ranges = [range_boundaries(text.decode()) for text in _MERGED_RANGE.findall(source.read())]
    return [(top, left - 1, bottom) for left, top, _, bottom in ranges if bottom > top]


def _format_cell(cell: Any) -> str:
    """Return the text that a spreadsheet program displays for `cell`, without rounding."""
    match value := cell.value:
        case str() if "_x" in value:
            return _ESCAPE_SEQUENCE.sub(lambda escape: chr(int(escape[1], 16)), value)
        case str() | None:
            return value or ""
        case bool():
            return str(value).upper()
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case int() | float() if padding := _ZERO_PADDED_FORMAT.fullmatch(cell.number_format):
            # 1.10, 007 and 5% are stored as plain numbers. Scores need all their digits.
            digits, decimals, percent = len(padding[1]), len(padding[2] or ""), padding[3]
            number = round(value * 100, 10) if percent else value
            text = f"{number:0{digits + decimals + bool(decimals)}.{decimals}f}"
            return (text if float(text) == number else format_value(number)) + percent
    return format_value(value)


def _write_table(frame: pd.DataFrame, file: BinaryIO) -> None:
    with create_workbook(file) as workbook:
        workbook.add_worksheet("Table")
        write_cells(workbook, tables.restore_numeric_scores(frame))


@contextmanager
def create_workbook(file: BinaryIO) -> Iterator[Any]:
    """Yield an empty `xlsxwriter.Workbook`, and write it to `file` when the block ends."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as directory:
        # Rows are streamed to temporary files. This mode also avoids shared strings, in which
        # openpyxl would corrupt escape sequences.
        options = {"constant_memory": True, "tmpdir": directory, "use_zip64": True}
        workbook = Workbook(content, options)
        try:
            yield workbook
            workbook.close()
        except FileCreateError as error:
            # The frames hold an open ZipFile, which must be finalised before `content` is.
            traceback.clear_frames(error.args[0].__traceback__)
            raise error.args[0] from None
        finally:
            # A file that stays open after a failed write reports it again when it is collected.
            for handle in (h for s in workbook.worksheets() for h in (s.fh, s.row_data_fh)):
                with suppress(OSError):
                    handle.close()
    with zipfile.ZipFile(content, "a") as archive:
        archive.comment = _compute_signature(archive)
    file.write(content.getbuffer())


def write_cells(workbook: Any, frame: pd.DataFrame, get_format: Callable | None = None) -> None:
    """Write a table with a frozen header row to the first worksheet.

    Args:
        workbook: The result of `create_workbook`. Rows are streamed, so their heights must be set
            before this call.
        frame: The table.
        get_format: Returns the XlsxWriter format for a row and column index. The header is row 0.

    Raises:
        InputError: The table exceeds a limit of XLSX, and would be truncated.
    """
    if len(frame) >= _MAX_ROWS:
        raise InputError(
            f"the table has {len(frame) + 1:,} rows, and the limit of a worksheet is "
            f"{_MAX_ROWS:,}. Write .tsv or .csv instead."
        )
    sheet = workbook.worksheets()[0]
    sheet.freeze_panes(1, 0)
    # XlsxWriter's function misses overlapping sequences, as in _x0041_x0001_.
    sheet._escape_control_characters = _escape_value
    formats = {t: workbook.add_format({"num_format": f}) for t, f in _TEMPORAL_FORMATS.items()}
    for row_index, row in enumerate([frame.columns, *frame.astype(object).to_numpy().tolist()]):
        for column_index, value in enumerate(map(_to_cell_value, row)):
            cell_format = get_format(row_index, column_index) if get_format else None
            cell_format = formats.get(type(value), cell_format)
            if not isinstance(value, str):
                sheet.write(row_index, column_index, value, cell_format)
            elif SURROGATE_CODE_POINT.search(value):
                raise InputError(f"row {row_index + 1} contains a surrogate code point.")
            # `write_string` never creates a formula. A nonzero status means truncation.
            elif sheet.write_string(row_index, column_index, value, cell_format):
                raise InputError(
                    f"row {row_index + 1} has a cell that exceeds the limit of "
                    f"{_MAX_CELL_CHARACTERS:,} characters. Write .tsv or .csv instead."
                )


def _to_cell_value(value: Any) -> Any:
    """Return `value` in a type that XLSX stores without loss, or None for a blank cell."""
    if isinstance(value, TypedCell):
        is_long_integer = isinstance(value.value, int) and len(value) > _MAX_INTEGER_DIGITS
        if not is_long_integer and not isinstance(value.value, list | dict):
            value = value.value
    is_blank = not math.isfinite(value) if isinstance(value, float) else value == ""
    return None if is_blank else value


def _escape_value(value: object) -> str:
    return _CHARACTER_TO_ESCAPE.sub(lambda character: f"_x{ord(character[0]):04X}_", str(value))


def _compute_signature(archive: zipfile.ZipFile) -> bytes:
    """Return the ZIP comment that marks `archive` as unedited: a hash of its members' CRCs."""
    members = "".join(f"{member.filename} {member.CRC}\n" for member in archive.infolist())
    return f"nodeele {hashlib.sha256(members.encode()).hexdigest()}".encode()


def is_unedited_workbook(path: Path) -> bool:
    """Return whether nodeele wrote `path`, and no other program has saved it since."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("xl/worksheets/sheet1.xml") as sheet:
            if archive.comment == _compute_signature(archive):
                return True
            head, properties = sheet.read(2048), archive.read("docProps/core.xml")
    except zipfile.BadZipFile, zlib.error, KeyError, RuntimeError:
        return False
    # 0.5.0 used openpyxl's write-only mode. Any other writer adds a `dimension` element.
    return b">openpyxl<" in properties and b"<dimension" not in head and b'topLeftCell="A2"' in head


XLSX = TableFormat(suffixes=(".xlsx",), read_tables=_read_tables, write_table=_write_table)
