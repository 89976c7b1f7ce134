"""`Table`, the result of every format's reader, with its cell types and size limits."""

import re
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from nodeele.corpus.columns import is_score_column, is_token_column, normalise_column_name
from nodeele.corpus.spans import Span
from nodeele.errors import InputError, Parameter

# The header must be among this many leading rows. The rows above it are titles.
HEADER_SEARCH_ROW_COUNT = 30
MAX_COLUMNS, MAX_ABSENT_CELLS = 2_000, 10_000_000
MISSING_HEADER_TEXT = "no header naming columns such as source, reference and translation_a"
_EXAMPLE_MAPPING = Parameter("columns", "source=Quelle,reference=Referenz")
COLUMN_MAPPING_HINT = t"Map other column names with {_EXAMPLE_MAPPING}."
_DECIMAL_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_CONTAINER_TYPES = list, tuple, dict, set, bytes, np.ndarray


class TypedCell(str):
    """A cell's text, with the number, date or other non-string `value` that its file stored."""

    value: Any

    @classmethod
    def from_value(cls, value: Any, text: str) -> Self:
        cell = cls(text)
        cell.value = value
        return cell


class CellError(NamedTuple):
    """A cell that has no valid text. It is reported only if its column is used."""

    row: Hashable
    column_name: str
    description: str
    # The error applies only if the column's standard name starts with one of these.
    name_prefixes: tuple[str, ...] = ("",)


@dataclass(frozen=True)
class Table:
    """An input table before column mapping and validation.

    Attributes:
        cells: The text of each cell, under the file's column names. The index locates each row
            in messages.
        origin: The name of the file, worksheet or DataFrame in messages.
        unit: What the index of `cells` counts, such as `line` or `row`.
        notes: Statements on how the file was read.
        is_converted: Whether a reader built `cells`, which then has the standard column names
            and a `human_score` of which higher is better.
        cell_errors: The cells that have no valid text.
        worksheet: The title of the worksheet, if the workbook has several tables.
        input_warnings: Probable mistakes in the file.
        spans: The raters' error spans, by index label. Rows without spans are absent.
    """

    cells: pd.DataFrame
    origin: str
    unit: str = "line"
    notes: tuple[str, ...] = ()
    is_converted: bool = False
    cell_errors: Sequence[CellError] = ()
    worksheet: str = ""
    input_warnings: tuple[str, ...] = ()
    spans: Mapping[Hashable, Sequence[Span]] = field(default_factory=dict)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, origin: str = "the DataFrame") -> Self:
        """Return `frame` with each value as text, and missing values as empty strings."""
        frame = frame.rename(columns=str)
        if not frame.index.is_unique or frame.index.nlevels > 1:
            frame = frame.reset_index(drop=True)
        values, errors = frame.to_numpy(object, copy=True), []
        for name, column in zip(frame.columns, values.T, strict=True):
            if is_token_column(name):
                column[:] = np.frompyfunc(_join_if_sequence, 1, 1)(column)
            if any(issubclass(cell_type, _CONTAINER_TYPES) for cell_type in set(map(type, column))):
                index = next(i for i, v in enumerate(column) if isinstance(v, _CONTAINER_TYPES))
                description = f"is a {type(column[index]).__name__}. Use one string or number."
                errors.append(CellError(frame.index[index], name, description))
        values[pd.isna(values)] = ""
        texts = np.frompyfunc(format_value, 1, 1)(values)
        cells = pd.DataFrame(texts, frame.index, frame.columns, dtype=object)
        return cls(cells, origin, "row", cell_errors=errors)

    @property
    def file_path(self) -> str:
        return self.origin.removesuffix(f" [{self.worksheet}]")

    def get_location(self, index: object) -> str:
        """Return the location of the row with the label `index`, such as `a.tsv, line 3`."""
        return f"{self.origin}, {self.unit} {index}"

    def require_valid_cells(self, names: Sequence[str], used_names: Container[str]) -> None:
        """Raise `InputError` for the first of `cell_errors` in a column of `used_names`.

        Args:
            names: The standard name of each column of `cells`.
            used_names: The standard names that the caller reads.
        """
        for column_name, name in zip(self.cells.columns, names, strict=True):
            for row, error_column, description, prefixes in self.cell_errors:
                if name in used_names and error_column == column_name and name.startswith(prefixes):
                    raise InputError(f"{self.get_location(row)}: {column_name} {description}")


class RaggedRow(NamedTuple):
    line: int
    field_count: int


@dataclass(frozen=True)
class Grid:
    """The header and rows that a parser of delimited text or of a worksheet has split.

    Attributes:
        header: The column names.
        rows: The cells of each row, by the number of the line or row on which it starts.
        ragged_row: The first row with too few or too many fields. `rows` is then incomplete.
        syntax_error: The reason why the parser stopped early.
    """

    header: list[str]
    rows: dict[int, list[str]]
    ragged_row: RaggedRow | None = None
    syntax_error: str = ""

    @classmethod
    def from_records(cls, records: Iterable[tuple[int, list[str]]]) -> Self:
        """Return the numbered `records` under the first, without empty rows and columns."""
        records = iter(records)
        _, header = next(records, (0, []))
        # Spreadsheets pad the header with empty cells, and Google's MQM files end it on a comment.
        named_width = len(header)
        while named_width and header[named_width - 1][:2] in ("", "# "):
            named_width -= 1
        # Marot's last field is optional.
        has_optional_field = header[:named_width][-2:] == ["severity", "metadata"]
        rows: dict[int, list[str]] = {}
        field_counts = {}
        unnamed_cells: dict[int, dict[int, str]] = defaultdict(dict)
        for line, row in records:
            # Concatenating files with `cat` repeats the header.
            if row == header or not any(map(str.strip, row)):
                continue
            if has_optional_field and len(row) == named_width - 1:
                row = [*row, ""]
            if len(row) < named_width or any(row[len(header) :]):
                return cls(header[:named_width], rows, RaggedRow(line, len(row)))
            rows[line], field_counts[line] = row[:named_width], len(row)
            for column in compress(count(named_width), row[named_width:]):
                unnamed_cells[column][line] = row[column]

        width = max(unnamed_cells, default=named_width - 1) + 1
        if short_row := next((item for item in field_counts.items() if item[1] < width), None):
            return cls(header[:width], rows, RaggedRow(*short_row))
        named = [c for c in range(named_width) if header[c] or any(r[c] for r in rows.values())]
        unnamed = sorted(unnamed_cells)
        if unnamed or len(named) < named_width:
            rows = {
                line: [row[c] for c in named] + [unnamed_cells[c].get(line, "") for c in unnamed]
                for line, row in rows.items()
            }
        return cls([header[column] for column in (*named, *unnamed)], rows)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(list(self.rows.values()), list(self.rows), self.header, dtype=object)


def format_value(value: object) -> str:
    """Return `value` as text. Spreadsheets and pandas store the integer 1 as 1.0, which gives 1."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def join_tokens(values: Iterable[Any]) -> str:
    """Return tokens, or their numeric `values`, separated by spaces. Inner whitespace is `▁`."""
    return " ".join(re.sub(r"\s", "▁", str(value)) or "▁" for value in values)


def _join_if_sequence(value: object) -> object:
    return join_tokens(value) if isinstance(value, list | tuple | np.ndarray) else value


def restore_numeric_scores(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with the numeric strings of its score columns as `TypedCell` floats."""
    frame = frame.copy(deep=False)
    for index, (column_name, column) in enumerate(frame.items()):
        name = normalise_column_name(str(column_name)).removeprefix("input_")
        if column.dtype.kind == "O" and (is_score_column(name) or name.startswith("human_score")):
            frame.isetitem(index, pd.Series(map(_restore_number, column), frame.index, object))
    return frame


def _restore_number(cell: object) -> object:
    if type(cell) is str and _DECIMAL_NUMBER.fullmatch(cell):
        return TypedCell.from_value(float(cell), cell)
    return cell


def require_table_size(origin: str, column_count: int, absent_cell_count: int = 0) -> None:
    """Raise `InputError` if a table exceeds `MAX_COLUMNS`, or is too sparse to store densely."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{origin} has {column_count:,} columns or keys, which exceeds the limit of "
            f"{MAX_COLUMNS:,} columns or keys. Remove the unused ones."
        )
    if absent_cell_count > MAX_ABSENT_CELLS:
        raise InputError(
            f"{origin} exceeds the limit of {MAX_ABSENT_CELLS:,} absent cells, in "
            f"{column_count:,} columns or keys. Remove the sparse columns."
        )
