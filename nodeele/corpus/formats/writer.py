"""Atomic writing of tables in any format, without overwriting a file that a user has edited."""

import gzip
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

import pandas as pd

from nodeele.corpus.columns import CONTEXT_COLUMNS
from nodeele.corpus.formats import FORMAT_HINT, TableWriter, get_format, read_tables
from nodeele.corpus.formats.text_files import get_format_suffix, is_gzipped
from nodeele.corpus.formats.xlsx import is_unedited_workbook
from nodeele.corpus.tables import Table
from nodeele.errors import InputError
from nodeele.file_io import PathLike
from nodeele.file_io.outputs import open_output
from nodeele.file_io.ownership import OutputKind, check_replaceable

# The names of output kinds. The last two are corpora, which no other command may replace.
RESULT_TABLE, SCORED_TABLE, DATASET = "result table", "table of quality scores", "data set"
# The leading columns of `features` and `cv --predictions`, and of `compare --flags`.
_RESULT_HEADERS = [*CONTEXT_COLUMNS, "system_a", "system_b", "label"], ["system", "flag", "segment"]


def get_table_writer(path: PathLike) -> TableWriter:
    """Return the writer for the suffix of `path`, or raise `InputError` if it has none."""
    if writer := get_format(path).write_table:
        return writer
    raise InputError(f"{path}: the format {get_format_suffix(path)} has no writer. {FORMAT_HINT}")


def check_table_destination(path: PathLike, force: bool, kind_name: str = RESULT_TABLE) -> None:
    """Raise `InputError` if `write_table` would reject `path` regardless of the new rows."""
    get_table_writer(path)
    check_replaceable(path, OutputKind(kind_name, partial(_is_superseded, kind_name, None)), force)


def write_table(
    frame: pd.DataFrame, path: PathLike, force: bool = False, kind_name: str = RESULT_TABLE
) -> None:
    """Write a table in the format of the suffix of `path`, or else as TSV.

    Args:
        frame: The table. Its index is not written.
        path: The output file, which is gzipped if it ends in `.gz`.
        force: Whether to replace a file that is not an unedited output of the same kind.
        kind_name: `RESULT_TABLE`, `SCORED_TABLE` or `DATASET`.

    Raises:
        InputError: The format cannot store `frame`, or `path` must not be replaced.
    """
    kind = OutputKind(kind_name, partial(_is_superseded, kind_name, frame))
    write_table_file(get_table_writer(path), frame, path, kind, force)


def write_table_file(
    writer: TableWriter, frame: pd.DataFrame, path: PathLike, kind: OutputKind, force: bool
) -> None:
    """Write `frame` to `path` with `writer`, as an output of `kind`."""
    with open_output(path, kind, force) as file:
        try:
            if is_gzipped(path):
                with gzip.GzipFile("", "wb", 3, file, mtime=0) as compressed_file:
                    writer(frame, cast(BinaryIO, compressed_file))
            else:
                writer(frame, file)
        except InputError as error:
            raise InputError(f"Cannot write {path}: ", *error.args) from error
        except UnicodeError as error:
            reason = "a cell contains a surrogate code point, which UTF-8 cannot encode"
            raise InputError(f"Cannot write {path}: {reason}.") from error


def read_existing_output(path: Path) -> pd.DataFrame:
    """Return the cells of `path`, or an empty frame if it may contain more than a table."""
    if get_format_suffix(path) == ".xlsx" and not is_unedited_workbook(path):
        return pd.DataFrame()
    try:
        return read_tables(path)[0].cells
    except InputError:
        return pd.DataFrame()


def _is_superseded(kind_name: str, frame: pd.DataFrame | None, path: Path) -> bool:
    """Return whether replacing `path`, which has no recorded digest, loses no user data.

    Such a file comes from 0.5.0 or another machine. A text file does not reveal edits, so `frame`
    must repeat all of its cells except the computed numbers.
    """
    old = read_existing_output(path)
    if old.columns.empty or not _has_output_header(list(old.columns), kind_name):
        return False
    if frame is None or (get_format_suffix(path) == ".xlsx" and kind_name != DATASET):
        return True
    new = Table.from_frame(frame).cells
    if len(old) != len(new) or not (old.columns.is_unique and new.columns.is_unique):
        return False
    for name, column in old.items():
        old_cells, new_cells = column.to_numpy(), new[name].to_numpy() if name in new else ""
        is_preserved = (old_cells == "") | (old_cells == new_cells)
        if name in frame and frame[name].dtype.kind == "f":
            is_preserved |= pd.notna(pd.to_numeric(old_cells, errors="coerce")) & (new_cells != "")
        if not is_preserved.all():
            return False
    return True


def _has_output_header(header: list[str], kind_name: str) -> bool:
    if kind_name == SCORED_TABLE:
        return any(name.startswith("qe_") for name in header)
    has_result_header = any(header[: len(prefix)] == prefix for prefix in _RESULT_HEADERS)
    return kind_name == DATASET or "p_nodeele" in header or has_result_header
