"""JSON Lines, with one object on each line. Numbers keep their literal, so 1.10 is not 1.1."""

import json
import math
from datetime import date
from typing import Any, BinaryIO

import pandas as pd

from nodeele.corpus import columns, tables
from nodeele.corpus.formats import TableFormat
from nodeele.corpus.formats.text_files import iterate_nonblank_lines, read_text
from nodeele.corpus.tables import CellError, Grid, Table, TypedCell
from nodeele.errors import InputError
from nodeele.file_io import PathLike

_REFERENCE_LIST_KEYS = ("reference", "references", "ref", "refs")
_DECODER = json.JSONDecoder(
    parse_float=lambda text: TypedCell.from_value(float(text), text),
    parse_int=lambda text: TypedCell.from_value(int(text), text),
    parse_constant=lambda text: None if text == "NaN" else TypedCell.from_value(float(text), text),
    strict=False,
)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_NULL_CELL = TypedCell.from_value(None, "")


def parse_json_lines(text: str, origin: str) -> Table:
    """Return the objects in `text` as a table, with a column for each key of any object."""
    records: dict[int, dict[str, Any]] = {}
    keys: dict[str, Any] = {}
    cell_count = 0
    for number, line in iterate_nonblank_lines(text):
        records[number] = record = parse_json_record(line, f"{origin}, line {number}")
        keys |= record
        cell_count += len(record)
        tables.require_table_size(origin, len(keys), len(keys) * len(records) - cell_count)
    if not records:
        raise InputError(f"{origin} is empty.")
    rows = {}
    # The first error of each kind in each column.
    errors: dict[tuple[str, str], CellError] = {}
    for number, record in records.items():
        rows[number] = [_to_cell(record.get(key)) for key in keys]
        for key in keys:
            if key not in record and (key, "missing") not in errors:
                # A translation that was not exported must not be read as an empty one.
                description = 'is missing. Write "" for an empty translation, or remove the line.'
                errors[key, "missing"] = CellError(number, key, description, ("translation",))
            elif isinstance(record.get(key), (list, dict)) and (key, "nested") not in errors:
                description = f"is {_to_cell(record[key])[:60]}. Use one string or number."
                errors[key, "nested"] = CellError(number, key, description)
    return Table(Grid(list(keys), rows).to_frame(), origin, cell_errors=list(errors.values()))


def parse_json_record(line: str, location: str) -> dict[str, Any]:
    """Return the object in `line`, with reference lists expanded and token lists joined."""
    try:
        record = _DECODER.decode(line)
    except ValueError, RecursionError:
        record = None
    if not isinstance(record, dict):
        raise InputError(f"{location}: {line[:60]!r} is not a JSON object. Expected one per line.")
    for key in [key for key, value in record.items() if isinstance(value, list)]:
        if columns.normalise_column_name(key) in _REFERENCE_LIST_KEYS:
            for index, text in enumerate(record.pop(key) or [""]):
                record[columns.get_reference_column_name(index)] = text
        elif columns.is_token_column(key):
            record[key] = TypedCell.from_value(record[key], tables.join_tokens(record[key]))
    return record


def _to_cell(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return _NULL_CELL
    return TypedCell.from_value(value, _ENCODER.encode(_to_json_value(value)))


def _to_json_value(value: Any) -> Any:
    if isinstance(value, TypedCell):
        # JSON has no infinity and no dates.
        is_json = not isinstance(value.value, date) and value.value not in (math.inf, -math.inf)
        return _to_json_value(value.value) if is_json else str(value)
    if isinstance(value, list):
        return list(map(_to_json_value, value))
    return {k: _to_json_value(v) for k, v in value.items()} if isinstance(value, dict) else value


def _write_table(frame: pd.DataFrame, file: BinaryIO) -> None:
    frame = tables.restore_numeric_scores(frame)
    for row in frame.astype(object).where(frame.notna(), None).to_numpy().tolist():
        record = dict(zip(frame.columns, map(_to_json_value, row), strict=True))
        file.write(f"{_ENCODER.encode(record)}\n".encode())


def _read_tables(path: PathLike, options: columns.ReaderSettings) -> list[Table]:
    return [parse_json_lines(read_text(path, options.encoding), str(path))]


JSON_LINES = TableFormat(
    suffixes=(".jsonl", ".ndjson"), is_text=True, read_tables=_read_tables, write_table=_write_table
)
