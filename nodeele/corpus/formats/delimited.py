"""TSV and CSV: detection of the header, delimiter and quoting, and formula-safe writing."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from nodeele.corpus import tables
from nodeele.corpus.columns import DRAW_COLUMN, VOTES_COLUMN, ReaderSettings, is_header_row
from nodeele.corpus.formats import TableFormat
from nodeele.corpus.formats.mqm import MAROT_HEADER, is_marot_row
from nodeele.corpus.formats.text_files import iterate_nonblank_lines, read_text
from nodeele.corpus.tables import HEADER_SEARCH_ROW_COUNT, Grid, Table
from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike
from nodeele.text.normalisation import MAX_CHARACTERS

_LINE_END = re.compile(r"\r\n|\n|\r")
_LINE = re.compile(r"(?!\Z)[^\r\n]*(?:\r\n?|\n)?")
_BLANK_ROWS = {delimiter: re.compile(rf"[\s{delimiter}]*[\r\n]") for delimiter in ("", *"\t,;")}
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
# Text that a spreadsheet would evaluate as a formula. A plain number is harmless, and is excluded.
_FORMULA = re.compile(r"(?![-+]?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?$)'*(?:\s*[-=+@]|[\t\r])")
_CELLS_PER_BLOCK = 1_000_000


def _should_escape_formulas(header: Iterable[str], delimiter: str) -> bool:
    """Return whether `delimiter` or `header` indicates CSV or a judgment sheet (spreadsheets)."""
    return delimiter != "\t" or not {DRAW_COLUMN, VOTES_COLUMN}.isdisjoint(header)


def _read_tables(path: PathLike, options: ReaderSettings) -> list[Table]:
    text, origin = read_text(path, options.encoding), str(path)
    offset = _skip_blank_rows(text, 0, "")
    blank_line_count, text = _count_line_ends(text, 0, offset), text[offset:]
    lines = _LINE_END.split(text, HEADER_SEARCH_ROW_COUNT)[:HEADER_SEARCH_ROW_COUNT]
    start, delimiter, implied_header = _find_header(lines, origin, options.columns)
    body = _LINE_END.split(text, start)[-1] if start else text
    first_line = blank_line_count + start + 1
    if implied_header:
        body, first_line = f"{implied_header}\n{body}", first_line - 1
    grid = _parse_quoted(body, delimiter, first_line)
    if delimiter == "\t" and not lines[start].startswith('"'):
        records = ((n, line.split("\t")) for n, line in iterate_nonblank_lines(body, first_line))
        grid = _select_tsv_dialect(grid, Grid.from_records(records))
    if ragged_row := grid.ragged_row:
        raise InputError(
            f"{origin}, line {ragged_row.line}: {ragged_row.field_count} fields, but the header "
            f"has {len(grid.header)}. Check for a missing or extra {delimiter!r}, quote or line "
            "break."
        )
    if grid.syntax_error:
        raise InputError(f"{origin}, {grid.syntax_error}")
    tables.require_table_size(origin, len(grid.header))
    if _should_escape_formulas(grid.header, delimiter):
        # Remove the apostrophe that `_format_cells` puts before a formula.
        for row in grid.rows.values():
            row[:] = [c[1:] if c[:1] == "'" and _FORMULA.match(c, 1) else c for c in row]
    return [Table(grid.to_frame(), origin)]


def _find_header(lines: list[str], origin: str, mapping: Mapping[str, str]) -> tuple[int, str, str]:
    """Return the table's start index in `lines`, its delimiter, and any implicit header."""
    for index, line in enumerate(lines):
        if is_marot_row(line):
            return index, "\t", MAROT_HEADER
        for delimiter in "\t,;":
            if is_header_row(line.split(delimiter, tables.MAX_COLUMNS), mapping):
                return index, delimiter, ""
    if not any(line.strip() for line in lines):
        raise InputError(f"{origin} is empty.")
    hint = tables.COLUMN_MAPPING_HINT
    if "\0" in lines[0]:
        hint = t"The NUL bytes suggest UTF-16: pass {Parameter('encoding', 'utf-16')}."
    raise InputError(
        t"{origin} has {tables.MISSING_HEADER_TEXT}, separated by tabs, commas or semicolons. "
        t"It starts with {lines[0][:80]!r}. {hint}"
    )


def _skip_blank_rows(text: str, offset: int, delimiter: str) -> int:
    """Return the offset after the lines at `offset` that contain only spaces and `delimiter`."""
    match = _BLANK_ROWS[delimiter].match(text, offset)
    return match.end() if match else offset


def _count_line_ends(text: str, start: int, end: int) -> int:
    lf_count, cr_count = text.count("\n", start, end), text.count("\r", start, end)
    return lf_count + cr_count - (cr_count and text.count("\r\n", start, end))


def _parse_quoted(body: str, delimiter: str, first_line: int) -> Grid:
    offset, syntax_error = 0, ""

    def iterate_lines() -> Iterator[str]:
        nonlocal offset
        while match := _LINE.match(body, offset):
            offset = match.end()
            yield match[0]

    def iterate_records() -> Iterator[tuple[int, list[str]]]:
        nonlocal offset, syntax_error
        line, start = first_line, 0
        try:
            for row in csv.reader(iterate_lines(), delimiter=delimiter, strict=True):
                yield line, row
                # `csv.reader` does not read ahead, so it never receives the skipped rows.
                offset = _skip_blank_rows(body, offset, delimiter)
                line, start = line + _count_line_ends(body, start, offset), offset
        except csv.Error as error:
            syntax_error = (
                f"line {line}: {error}. A quoted cell must be closed, double its inner quotes, "
                f"and contain at most {MAX_CHARACTERS:,} characters."
            )

    grid = Grid.from_records(iterate_records())
    return replace(grid, syntax_error=syntax_error)


def _select_tsv_dialect(quoted: Grid, verbatim: Grid) -> Grid:
    """Return the consistent parse: `quoted` (Excel, pandas) or `verbatim` (WMT)."""
    is_quoted_valid = not quoted.syntax_error and not quoted.ragged_row
    if verbatim.ragged_row:
        # If both fail, the parse that fails later identifies the real error.
        line = quoted.ragged_row.line if quoted.ragged_row else max(quoted.rows, default=0) + 1
        return quoted if is_quoted_valid or line > verbatim.ragged_row.line else verbatim
    has_same_rows = is_quoted_valid and len(quoted.rows) == len(verbatim.rows)
    return quoted if has_same_rows and _has_csv_quoting(verbatim) else verbatim


def _has_csv_quoting(verbatim: Grid) -> bool:
    cells = [cell for row in verbatim.rows.values() for cell in row]
    quoted_cells = [cell for cell in cells if '"' in cell]
    if not all(map(_QUOTED_CELL.fullmatch, quoted_cells)):
        return False
    has_escape = any('""' in cell[1:-1] or "\r" in cell for cell in quoted_cells)
    # Excel also quotes each cell that contains a comma, and no other.
    return has_escape or all(("," in cell) == ('"' in cell) for cell in cells)


def _write_table(frame: pd.DataFrame, file: BinaryIO, delimiter: str = "\t") -> None:
    """Write `frame` to `file` in blocks of rows. Each distinct value is formatted once."""
    should_escape = _should_escape_formulas(frame.columns, delimiter)
    columns = [column for _, column in frame.items()]
    texts = {
        index: _format_cells(column.tolist(), delimiter, should_escape)
        for index, column in enumerate(columns)
        if column.dtype.kind != "f"
    }
    # With tabs inside a cell, the rows could parse as unquoted TSV. A quoted header prevents that.
    has_tab = delimiter == "\t" and any("\t" in c for cells in texts.values() for c in set(cells))
    quoting = csv.QUOTE_ALL if has_tab else csv.QUOTE_MINIMAL
    header = delimiter.join(_format_cells(frame.columns, delimiter, should_escape, quoting))
    # Excel reads a CSV file as UTF-8 only if it starts with a BOM.
    file.write(f"{header}\n".encode("utf-8-sig" if delimiter == "," else "utf-8"))
    block_size = 1 + _CELLS_PER_BLOCK // frame.shape[1]
    for start in range(0, len(frame), block_size):
        rows = slice(start, start + block_size)
        block = [
            texts[index][rows] if index in texts else _format_floats(column.to_numpy()[rows])
            for index, column in enumerate(columns)
        ]
        file.write("\n".join(map(delimiter.join, zip(*block, strict=True))).encode() + b"\n")


def _format_cells(
    values: Iterable[object], delimiter: str, should_escape: bool, quoting: Any = csv.QUOTE_MINIMAL
) -> list[str]:
    # `writerow` returns the result of `write`. It quotes a CR only if its line terminator has one.
    writer = csv.writer(SimpleNamespace(write=str), delimiter=delimiter, quoting=quoting)

    def format_cell(cell: object) -> str:
        if should_escape and isinstance(cell, str) and _FORMULA.match(cell):
            cell = f"'{cell}"
        return "" if cell is None or str(cell) == "" else writer.writerow([cell])[:-2]

    format_string = cache(format_cell)
    return [format_string(v) if isinstance(v, str) else format_cell(v) for v in values]


def _format_floats(values: np.ndarray) -> list[str]:
    codes, numbers = pd.factorize(values)
    return np.array([*map(repr, numbers.tolist()), ""], object)[codes].tolist()


TSV = TableFormat(
    suffixes=(".tsv", ".txt", ""), is_text=True, read_tables=_read_tables, write_table=_write_table
)
CSV = replace(TSV, suffixes=(".csv",), write_table=partial(_write_table, delimiter=","))
