"""Columns of aligned texts: the common input of the checks, for line files and tables."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np
import pandas as pd
from rapidfuzz.distance import Indel
from rapidfuzz.process import cdist, cpdist

from nodeele.corpus.columns import SEGMENT_KEY, SIDES, get_reference_column_name

# The start of a text is enough to identify it, and bounds the cost of a comparison.
_PREFIX_LENGTH = 128


@dataclass(frozen=True, eq=False)
class TextColumn:
    """A line file, a column of a table, or one system's rows of a table."""

    # As a message names it.
    name: str
    texts: np.ndarray
    # For each text, the index of its segment in the source and reference columns.
    segment_indices: np.ndarray
    # For each text, its file and line, or only what follows `location_prefix`.
    locations: np.ndarray
    location_prefix: str = ""

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def prefixes(self) -> np.ndarray:
        return np.array([text[:_PREFIX_LENGTH] for text in self.texts], object)

    def get_location(self, row: int) -> str:
        return f"{self.location_prefix}{self.locations[row]}"

    def select_rows(self, rows: np.ndarray) -> TextColumn:
        arrays = self.texts[rows], self.segment_indices[rows], self.locations[rows]
        return TextColumn(self.name, *arrays, self.location_prefix)

    def sample_rows(self, sample_size: int) -> TextColumn:
        """Return at most `sample_size` evenly spaced rows with distinct, non-empty texts."""
        rows = sample_evenly(np.flatnonzero(self.texts != ""), 4 * sample_size)
        rows = rows[~pd.Index(self.texts[rows]).duplicated()]
        return self.select_rows(sample_evenly(rows, sample_size))

    def index_by_segment(self, segment_count: int) -> TextColumn:
        """Return a column of `segment_count` rows, each with its segment's first text or empty."""
        all_indices = np.arange(segment_count)
        if np.array_equal(self.segment_indices, all_indices):
            return self
        texts = np.full(segment_count, "", object)
        locations = np.full(segment_count, self.locations[0], object)
        indices, rows = np.unique(self.segment_indices, return_index=True)
        texts[indices], locations[indices] = self.texts[rows], self.locations[rows]
        return TextColumn(self.name, texts, all_indices, locations, self.location_prefix)


@dataclass(frozen=True)
class AlignedTexts:
    """The segments of one language pair. `source` and `references` have a row for each."""

    language_pair: str
    source: TextColumn
    references: list[TextColumn]
    outputs: list[TextColumn]
    # `translation_a` and `translation_b` of a pairs table, row by row.
    sides: Sequence[TextColumn] = ()


def sample_evenly(values: np.ndarray, sample_size: int) -> np.ndarray:
    if len(values) <= sample_size:
        return values
    return values[np.linspace(0, len(values) - 1, sample_size).astype(int)]


def compute_similarities(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the character similarity, from 0 to 1, of `first` and `second` at each index."""
    return cpdist(first.tolist(), second.tolist(), scorer=Indel.normalized_similarity)


def compute_similarity_matrix(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return cdist(first.tolist(), second.tolist(), scorer=Indel.normalized_similarity)


def split_table_rows(rows: pd.DataFrame) -> Iterator[AlignedTexts]:
    """Yield the texts of each table and language pair in `rows`, as in `Corpus.translations`."""
    rows = rows[[*SEGMENT_KEY, "references", "system", "translation", "location", "table", "side"]]
    rows = rows.assign(segment=rows.groupby([*SEGMENT_KEY, "references"], sort=False).ngroup())
    # A segment's systems may come in a file each, so it belongs to the first table that has it.
    tables = rows.groupby("segment")["table"].transform("first")
    for (language_pair, _), group in rows.groupby([rows["lp"], tables], sort=False):
        yield _build_aligned_texts(language_pair, group)


def _build_aligned_texts(language_pair: str, rows: pd.DataFrame) -> AlignedTexts:
    rows = rows.assign(segment=pd.factorize(rows["segment"])[0])
    segments = rows.drop_duplicates("segment")
    source = _build_column("the column source", segments, segments["source"])
    references = [
        _build_column(f"the column {get_reference_column_name(index)}", segments, texts)
        for index, texts in enumerate(zip_longest(*segments["references"], fillvalue=""))
    ]
    sides = {
        side: _build_column(f"the column translation_{side}", selected)
        for side in SIDES
        if len(selected := rows[rows["side"] == side])
    }
    outputs = []
    unnamed_sides = rows["side"].where(rows["system"] == "", "")
    for (system, side), selected in rows.groupby([rows["system"], unnamed_sides], sort=False):
        if side and len(selected) == len(sides[side]):
            outputs.append(sides[side])
            continue
        name = f"the translation by {system}" if system else f"the column translation_{side}"
        outputs.append(_build_column(name if system or side else name[:-1], selected))
    return AlignedTexts(language_pair, source, references, outputs, list(sides.values()))


def _build_column(name: str, rows: pd.DataFrame, texts: Iterable[str] | None = None) -> TextColumn:
    values = np.array(rows["translation"] if texts is None else texts, object)
    return TextColumn(name, values, rows["segment"].to_numpy(), rows["location"].to_numpy(object))
