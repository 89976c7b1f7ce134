"""Reading a glossary: source terms, each with its accepted translations."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pandas.api.types import is_list_like

from nodeele.corpus.formats import get_format, read_tables
from nodeele.corpus.formats.text_files import get_format_suffix, read_text
from nodeele.corpus.formats.xlsx import read_worksheets
from nodeele.corpus.identity import compute_digest
from nodeele.errors import InputError
from nodeele.file_io import PathLike
from nodeele.text.normalisation import normalise_text

_SOURCE_HEADER = re.compile(r"(?:source|src)(?:[ _-]?(?:term|text))?|terms?")
_TARGET_HEADER = re.compile(r"(?:target|tgt|trg)(?:[ _-]?(?:term|text))?|translations?")
_LANGUAGE_TAG = re.compile(r"[a-z]{2}(?:[-_][a-z]{2,4})?")
_LANGUAGE_NAMES = {
    "en": "english englisch anglais inglés αγγλικά английский",
    "el": "greek ελληνικά",
    "de": "german deutsch",
    "fr": "french français",
    "es": "spanish español",
    "ru": "russian русский",
    "zh": "chinese 中文",
    "it": "italian italiano",
    "pt": "portuguese português",
    "nl": "dutch nederlands",
    "pl": "polish polski",
    "cs": "czech čeština",
    "ja": "japanese 日本語",
}
_TAGS_BY_NAME = {name: tag for tag, names in _LANGUAGE_NAMES.items() for name in names.split()}
_MAX_HEADER_ROW = 10
_FORMAT_HINT = "A glossary has a row for each term: the source term, then its translation."


# Compared by identity: it is a cache key, and hashing all entries each time would be slow.
@dataclass(frozen=True, eq=False)
class Glossary:
    """The distinct pairs of a source term and an accepted translation."""

    entries: tuple[tuple[str, str], ...]

    @property
    def digest(self) -> str:
        return compute_digest(pd.DataFrame(list(self.entries)))


type GlossarySource = PathLike | Mapping[str, str | Sequence[str]] | pd.DataFrame | Glossary


def read_glossary(
    source: GlossarySource, language_pairs: Sequence[str] = (), encoding: str | None = None
) -> Glossary:
    """Read a glossary from a table or a mapping.

    Args:
        source: A file or DataFrame with source and target columns, or a mapping of terms. `|` or
            a further row adds an alternative translation.
        language_pairs: The corpus's language pairs, which select columns named by language.
        encoding: The encoding of a text file, if not UTF-8.

    Returns:
        The normalised entries, in their order.

    Raises:
        InputError: The file is unreadable or empty, or a row lacks its term or its translation.
    """
    if isinstance(source, Glossary):
        return source
    if isinstance(source, str | os.PathLike):
        origin, rows = str(source), _read_rows(source, encoding)
        header_row, columns = _find_header(rows, language_pairs)
    else:
        origin, header_row, columns = "The glossary", 0, (0, 1)
        rows = dict(enumerate(map(_convert_entry, _list_entries(source)), start=1))
        if isinstance(source, pd.DataFrame):
            columns = _find_header({0: list(map(str, source.columns))}, language_pairs)[1]
    entries = []
    for number, row in rows.items():
        term, target_cell = (normalise_text(row[i]) if i < len(row) else "" for i in columns)
        targets = list(filter(None, map(str.strip, target_cell.split("|"))))
        if number <= header_row or not (term or targets):
            continue
        if not (term and targets):
            defect = f"{term or target_cell!r} has no {'translation' if term else 'source term'}"
            raise InputError(f"{origin}, row {number}: {defect}. {_FORMAT_HINT}")
        entries += [(term, target) for target in targets]
    if not entries:
        raise InputError(f"{origin} contains no terms. {_FORMAT_HINT}")
    return Glossary(tuple(dict.fromkeys(entries)))


def _list_entries(source: Any) -> Iterable[Any]:
    if isinstance(source, pd.DataFrame):
        return source.to_numpy().tolist()
    return source.items() if isinstance(source, Mapping) else source


def _convert_entry(entry: Any) -> list[str]:
    """Return `entry` as text cells, with alternatives joined by `|`."""
    cells = [entry] if isinstance(entry, str) else entry
    return ["|".join(c) if is_list_like(c) else "" if pd.isna(c) else str(c) for c in cells]


def _read_rows(path: PathLike, encoding: str | None) -> dict[int, list[str]]:
    """Return the cells of `path` by row number: of a workbook, those of its largest table."""
    is_text = get_format(path).is_text
    if get_format_suffix(path) == ".xlsx":
        worksheets = (sheet.rows for sheet in read_worksheets(path).values())
        return max(worksheets, key=lambda rows: sum(len(row) > 1 for row in rows.values()))
    if not is_text:
        cells = read_tables(path)[0].cells
        return dict(enumerate([list(cells.columns), *cells.to_numpy().tolist()], start=1))
    text = read_text(path, encoding)
    lines = text.splitlines()
    delimiter = max("\t;,", key=lambda character: sum(character in line for line in lines))
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
        return dict(enumerate(reader, start=1))
    except csv.Error as error:
        if delimiter == "\t":
            return {number: line.split("\t") for number, line in enumerate(lines, start=1)}
        raise InputError(
            f"{path}, line {reader.line_num}: {error}. Check for an unbalanced quotation mark."
        ) from None


def _find_header(
    rows: dict[int, list[str]], language_pairs: Sequence[str]
) -> tuple[int, tuple[int, ...]]:
    """Return the header's row number, or 0, and the indices of the source and target columns."""
    tag_pairs = {tuple(pair.split("-")[:2]) for pair in language_pairs if pair}
    for number in list(rows)[:_MAX_HEADER_ROW]:
        cells = [normalise_text(cell).lower() for cell in rows[number]]
        source_columns = [i for i, cell in enumerate(cells) if _SOURCE_HEADER.fullmatch(cell)]
        target_columns = [i for i, cell in enumerate(cells) if _TARGET_HEADER.fullmatch(cell)]
        if source_columns and target_columns:
            return number, (source_columns[0], target_columns[0])
        tags = [c[:2] if _LANGUAGE_TAG.fullmatch(c) else _TAGS_BY_NAME.get(c) for c in cells]
        for pair in tag_pairs:
            if set(pair) <= set(tags):
                return number, tuple(map(tags.index, pair))
        language_columns = [i for i, cell in enumerate(cells) if cell in _TAGS_BY_NAME]
        if len({tags[index] for index in language_columns}) > 1:
            return number, tuple(language_columns[:2])
    return 0, (0, 1)
