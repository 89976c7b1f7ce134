"""The `TableFormat` interface, the registry of formats, and the dispatch of inputs to them.

A format is one module that defines a `TableFormat`, and one line in `FORMATS`. Another package
registers its `TableFormat` in the entry point group `nodeele.formats`:

    PARQUET = TableFormat(
        suffixes=(".parquet",),
        read_tables=lambda path, options: pandas.read_parquet(path),
        write_table=lambda frame, file: frame.to_parquet(file),
    )

Built-in formats take precedence. Entry points are scanned only for a path that no built-in format
claims, or for a table that has no translation column.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import pandas as pd

from nodeele.corpus import columns
from nodeele.corpus.columns import ReaderSettings, normalise_column_name
from nodeele.corpus.formats.text_files import get_format_suffix, is_gzipped, wrap_read_errors
from nodeele.corpus.tables import Table
from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike
from nodeele.registry import Registry

type TableSources = PathLike | pd.DataFrame | Sequence[PathLike | pd.DataFrame]
type TableWriter = Callable[[pd.DataFrame, BinaryIO], None]

FORMAT_HINT = "Use .tsv, .csv, .xlsx or .jsonl."
# Without a plug-in, these are rejected and not parsed as delimited text.
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".json", ".parquet")


@dataclass(frozen=True, kw_only=True, eq=False)
class TableFormat:
    """A file format, selected by the path or the header of an input. Each field is optional.

    The functions raise `InputError` for malformed input.

    Attributes:
        suffixes: The lower-case file suffixes that the format reads and writes, without `.gz`.
        supports_path: Returns whether it reads another path, such as a directory.
        is_text: Whether its files are text, and so may be gzipped.
        read_tables: Reads a supported path. It returns a DataFrame, or `Table` objects if it has
            several tables, line numbers, notes or spans.
        write_table: Writes a DataFrame to an open binary file.
        supports_header: Returns whether it converts a parsed table, based on its columns.
        convert_tables: Converts all tables that `supports_header` accepts to the standard columns.
            A result replaces the table with its `origin`. A table without a result is dropped.
    """

    suffixes: tuple[str, ...] = ()
    supports_path: Callable[[Path], bool] = lambda path: False
    is_text: bool = False
    read_tables: Callable[[PathLike, ReaderSettings], pd.DataFrame | list[Table]] | None = None
    write_table: TableWriter | None = None
    supports_header: Callable[[Table, ReaderSettings], bool] = lambda table, options: False
    convert_tables: Callable[[list[Table], ReaderSettings], list[Table]] = lambda tables, _: tables


FORMATS = Registry[TableFormat](
    "nodeele.formats",
    {
        # First, because a directory's name may end in any suffix.
        "wmt": "nodeele.corpus.formats.wmt:WMT",
        "tsv": "nodeele.corpus.formats.delimited:TSV",
        "csv": "nodeele.corpus.formats.delimited:CSV",
        "jsonl": "nodeele.corpus.formats.json_lines:JSON_LINES",
        "xlsx": "nodeele.corpus.formats.xlsx:XLSX",
        "mqm": "nodeele.corpus.formats.mqm:MQM",
    },
)


def _iterate_formats(names: Iterable[str] = FORMATS) -> Iterator[TableFormat]:
    """Yield the format for each of `names`, except the plug-ins that fail to load."""
    for name in names:
        with suppress(InputError):
            yield FORMATS[name]


def get_format(path: PathLike) -> TableFormat:
    """Return the format for the suffix of `path`, or TSV if the suffix is unregistered.

    Raises:
        InputError: The suffix names an unsupported format or a binary format with `.gz`, or it is
            unknown and a plug-in fails to load.
    """
    suffix = get_format_suffix(path)
    table_format = next((f for f in _iterate_formats() if suffix in f.suffixes), None)
    if not table_format and suffix not in ("", ".txt"):
        # The suffix may belong to a plug-in that was skipped, so its load error is raised here.
        table_format = next((f for f in FORMATS.values() if suffix in f.suffixes), None)
    if not table_format and suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path}: the format {suffix} is not supported. {FORMAT_HINT}")
    if table_format and not table_format.is_text and is_gzipped(path):
        raise InputError(f"{path}: only text formats can be gzipped. Use {suffix} without .gz.")
    return table_format or FORMATS["tsv"]


def has_binary_format(path: PathLike) -> bool:
    """Return whether the suffix of `path` belongs to a format whose files are not text."""
    suffix = get_format_suffix(path)
    return next((not f.is_text for f in _iterate_formats() if suffix in f.suffixes), False)


def read_tables(path: PathLike, options: ReaderSettings | None = None) -> list[Table]:
    """Read one file or directory, without the conversion that a table's header may select.

    Args:
        path: The file or directory.
        options: The encoding, the column mapping and the language pair.

    Returns:
        The file's table, or one for each worksheet or language pair.

    Raises:
        InputError: `path` is unreadable, malformed or in an unsupported format.
    """
    suffix, file = get_format_suffix(path), Path(path)
    with wrap_read_errors(path):
        matches = (f for f in _iterate_formats() if suffix in f.suffixes or f.supports_path(file))
        table_format = next(matches, None)
        if not table_format or suffix in table_format.suffixes:
            table_format = get_format(path)
        if not table_format.read_tables:
            raise InputError(f"{path}: the format {suffix} has no reader. {FORMAT_HINT}")
        result = table_format.read_tables(path, options or ReaderSettings())
    return [_convert_frame(result, str(path))] if isinstance(result, pd.DataFrame) else result


def list_sources(sources: TableSources) -> list[PathLike | pd.DataFrame]:
    return [sources] if isinstance(sources, str | os.PathLike | pd.DataFrame) else list(sources)


def read_sources(sources: TableSources, options: ReaderSettings) -> list[Table]:
    """Read files, directories and DataFrames in any registered format.

    Args:
        sources: A path or a DataFrame, or a sequence of them.
        options: The encoding, the column mapping and the language pair.

    Returns:
        The tables in the order of `sources`. Those that match a format's header, such as
        MQM annotations, are converted.

    Raises:
        InputError: A source is invalid or repeated, or `options.columns` names an absent column.
    """
    if not (source_list := list_sources(sources)):
        raise InputError("The list of tables is empty. Pass at least one path or DataFrame.")
    tables, resolved_paths = [], set()
    for number, source in enumerate(source_list, start=1):
        if isinstance(source, pd.DataFrame):
            origin = f"DataFrame {number}" if len(source_list) > 1 else "the DataFrame"
            tables.append(_convert_frame(source, origin))
        elif not isinstance(source, str | os.PathLike):
            raise InputError(f"A table must be a path or a DataFrame, not {type(source).__name__}.")
        elif (path := Path(source).resolve()) in resolved_paths:
            raise InputError(f"{source} is a duplicate input: its judgments would count twice.")
        else:
            resolved_paths.add(path)
            tables += read_tables(source, options)

    tables_by_format = defaultdict(list)
    for table in tables:
        names = FORMATS.built_in_references if has_translation_column(table, options) else FORMATS
        matches = (f for f in _iterate_formats(names) if f.supports_header(table, options))
        if table_format := next(matches, None):
            tables_by_format[table_format].append(table)
    if not options.is_human_sample:
        is_converted = bool(tables_by_format) or any(table.is_converted for table in tables)
        _require_mapped_columns(tables, options.columns, is_converted)
    replacements: dict[str, Table | None] = {}
    for table_format, group in tables_by_format.items():
        replacements |= dict.fromkeys(table.origin for table in group)
        replacements |= {t.origin: t for t in table_format.convert_tables(group, options)}
    return [result for table in tables if (result := replacements.get(table.origin, table))]


def has_translation_column(table: Table, options: ReaderSettings) -> bool:
    names = columns.resolve_column_names(list(table.cells.columns), options.columns)
    return "translation" in names or "translation_a" in names


def _convert_frame(frame: pd.DataFrame, origin: str) -> Table:
    """Return `frame` as a table. A column `references` of tuples becomes one column for each."""
    cells = None if "reference" in frame else frame.get("references")
    if isinstance(cells, pd.Series) and all(isinstance(cell, tuple | list) for cell in cells):
        references = columns.split_references(cells.map(lambda texts: texts or [""]))
        frame = frame.drop(columns="references").assign(**references)
    return Table.from_frame(frame, origin)


def _require_mapped_columns(tables: list[Table], mapping: dict, is_converted: bool) -> None:
    """Raise `InputError` if `mapping` names a column that none of `tables` has."""
    headers = {normalise_column_name(name) for table in tables for name in table.cells.columns}
    for name, column_name in mapping.items():
        # In the MQM and WMT formats, these two select a system or a file, not a column.
        is_selector = is_converted and name in ("reference", "human_score")
        if normalise_column_name(column_name) not in headers and not is_selector:
            raise InputError(
                t"{Parameter('columns')} specifies {column_name!r}, but the columns of "
                t"{tables[0].origin} are: {', '.join(tables[0].cells.columns)}."
            )
