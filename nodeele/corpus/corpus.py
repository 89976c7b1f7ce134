"""The `Corpus`: the container of all input translations, judgments and error spans."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from nodeele.corpus import pairing
from nodeele.corpus.columns import CONTEXT_COLUMNS, append_columns, list_score_columns
from nodeele.corpus.identity import resolve_names
from nodeele.corpus.labels import NO_VOTES, UNJUDGED
from nodeele.corpus.spans import Span, parse_span_cell, shift_spans
from nodeele.corpus.validation import Finding
from nodeele.errors import InputError, Parameter
from nodeele.text.language import describe_missing_language_pair
from nodeele.text.normalisation import normalise_text

# Below the first number of decisive pairs training is refused; below the second it warns.
MIN_CORPUS_PAIRS, MIN_RELIABLE_PAIRS = 10, 200
NO_JUDGMENTS = pd.DataFrame(columns=["row", "annotator", "label"]).astype({"row": int})


@dataclass(frozen=True)
class TableOrigin:
    """The name and label direction of one input table of a `Corpus`.

    Attributes:
        name: The table's name in messages.
        has_direction: Whether its format or the user states the direction of its judgments.
        is_winner_first: Whether its format defines A as the better translation in every row.
    """

    name: str
    has_direction: bool
    is_winner_first: bool


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Translations with their human judgments. Its length is the number of `pairs`.

    Attributes:
        translations: A row for each translation of the input, in its order: two for a row of a
            pairs table, and one for each rating of a scored table. The columns are `lp genre
            doc_id seg_id source references system translation human_score annotator` and the
            external scores. `row` is the index in `input_rows`, `table` the index in `origins`,
            `side` is `a` or `b` in a pairs table and else empty, and `location` names the line.
        input_rows: The input's cells, unparsed.
        judgments: The `row`, `annotator` and `label` of each judged row of a pairs table.
        column_names: The standard name for each header of `input_rows`.
        origins: The input tables.
        row_locations: The file and line of each of `input_rows`.
        marked_spans: By input row, the spans that a format marks within its texts, as MQM does.
        no_reference: Whether the corpus was read for a judge that uses no reference.
        reading_notes: How the input was interpreted.
        input_warnings: The messages that indicate a likely mistake in the input.
        reading_findings: Defects that only the raw cells show. Validation enforces them.
        unpaired_count: The number of segments with only one system.
        unjudged_count: The number of input rows without a label or a score.
        votes: Each named annotator's label for the pair with that `row_a` and `row_b`.
        mediator: The annotator whose label resolves a disagreement.
        repeated_rows: The input rows in which one annotator judges the same item again.
        assigned_pairs: The value of `pairs`, or None to derive it on first access.
    """

    translations: pd.DataFrame
    input_rows: pd.DataFrame
    judgments: pd.DataFrame = field(default_factory=NO_JUDGMENTS.copy)
    column_names: dict[str, str] = field(default_factory=dict)
    origins: tuple[TableOrigin, ...] = ()
    row_locations: np.ndarray = field(default_factory=lambda: np.array([], object))
    marked_spans: dict[int, Sequence[Span]] = field(default_factory=dict)
    no_reference: bool = False
    reading_notes: tuple[str, ...] = ()
    input_warnings: tuple[str, ...] = ()
    reading_findings: tuple[Finding, ...] = ()
    unpaired_count: int = 0
    unjudged_count: int = 0
    votes: pd.DataFrame = field(default_factory=NO_VOTES.copy)
    mediator: str | None = None
    repeated_rows: Sequence[int] = ()
    assigned_pairs: pd.DataFrame | None = None

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        return f"<Corpus: {len(self):,} pairs, {self.is_decisive.sum():,} decisive>"

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """A row for each pair of translations of one segment.

        The columns are `lp genre doc_id seg_id source references label` and, with the suffixes `_a`
        and `_b`, `system translation row` and the external scores. `label` is empty if unjudged.
        """
        if self.assigned_pairs is not None:
            return self.assigned_pairs
        return pairing.pair_translations(self).pairs

    @cached_property
    def paired_translations(self) -> pd.DataFrame:
        """The first row of each translation that is in a pair. This does not derive `pairs`."""
        rows = pairing.assign_segments(self.translations)
        if self.assigned_pairs is not None:
            is_paired = rows["row"].isin(np.union1d(self.pairs["row_a"], self.pairs["row_b"]))
        else:
            paired_segments = np.flatnonzero(pairing.count_systems(rows) > 1)
            is_first = rows["first_row"] == rows["row"]
            is_paired = (rows["side"] != "") | (is_first & rows["segment"].isin(paired_segments))
        return rows[is_paired].reset_index(drop=True)

    @cached_property
    def spans(self) -> pd.DataFrame:
        """A row for each annotated error: `row`, an index in `translations`, and a `Span`.

        The spans are parsed on first access, which raises `InputError` for an invalid cell.
        """
        spans = sorted(self._collect_spans(), key=lambda item: item[0])
        table = pd.DataFrame([(row, *span) for row, span in spans], columns=["row", *Span._fields])
        return table.astype(dict.fromkeys(("row", "start", "end"), int))

    def _collect_spans(self) -> Iterator[tuple[int, Span]]:
        for side, rows in self.translations.groupby("side"):
            if (raw_texts := self.get_input_column("translation", side)) is None:
                continue
            # Writing token offsets to `spans` moves the input's column to `input_spans`.
            cells = (self.get_input_column(name, side) for name in ("spans", "input_spans"))
            columns = [column for column in cells if column is not None]
            items = rows[["row", "translation", "annotator", "file", "location"]].itertuples()
            for index, row, text, annotator, file, location in items:
                spans, origin = list(self.marked_spans.get(row, ())), annotator or file
                for column in columns:
                    spans += parse_span_cell(column[row], raw_texts[row], origin, location)
                if spans:
                    spans = shift_spans(spans, normalise_text(raw_texts[row]), text)
                    yield from ((index, span) for span in spans)

    @property
    def pairing_notes(self) -> list[str]:
        note = f"Segments with one system, and so in no pair: {self.unpaired_count:,}."
        return [note] if self.unpaired_count else []

    @property
    def notes(self) -> list[str]:
        """`reading_notes` and `pairing_notes`, plus a note if a language pair is missing."""
        language_notes = [describe_missing_language_pair()] if "" in self.language_pairs else []
        return [*self.reading_notes, *self.pairing_notes, *language_notes]

    @property
    def preference(self) -> np.ndarray:
        """For each pair, 1 if the humans preferred A, -1 if B, and 0 if tied or unjudged."""
        return self.pairs["label"].map({"a": 1, "b": -1}).fillna(0).to_numpy(int)

    @property
    def has_different_texts(self) -> np.ndarray:
        return (self.pairs["translation_a"] != self.pairs["translation_b"]).to_numpy()

    @cached_property
    def is_decisive(self) -> np.ndarray:
        """A mask of the `pairs` whose `label` is `a` or `b` and whose translations differ."""
        return (self.preference != 0) & self.has_different_texts

    @property
    def is_scored(self) -> np.ndarray:
        """Whether each pair was derived from two rows of a scored table."""
        return (self.pairs["row_a"] != self.pairs["row_b"]).to_numpy()

    @cached_property
    def systems(self) -> list[str]:
        """The named systems of the pairs, in order of appearance."""
        names = self.pairs[["system_a", "system_b"]].to_numpy().ravel()
        return list(filter(None, pd.unique(names)))

    @cached_property
    def genres(self) -> list[str]:
        """The sorted genres of the pairs."""
        return sorted(self.pairs["genre"].unique())

    @property
    def genre_masks(self) -> dict[str | None, np.ndarray]:
        """A mask of all pairs under the key None, and one for each genre if there are several."""
        genres = [None, *(self.genres if len(self.genres) > 1 else [])]
        return {g: (g is None) | (self.pairs["genre"] == g).to_numpy() for g in genres}

    @cached_property
    def language_pairs(self) -> list[str]:
        return sorted(self.pairs["lp"].unique())

    @property
    def pair_identifiers(self) -> pd.DataFrame:
        """The columns that identify each pair in an output table."""
        return self.pairs[[*CONTEXT_COLUMNS, "system_a", "system_b", "label"]]

    @property
    def score_names(self) -> list[str]:
        """The names of the external scores."""
        return list_score_columns(self.translations)

    @cached_property
    def is_first_system_a(self) -> np.ndarray | None:
        """Whether `systems[0]` is side A of each pair. None unless all have the same systems."""
        systems, a, b = self.systems, self.pairs["system_a"], self.pairs["system_b"]
        if len(systems) != 2 or ((a == b) | (a == "") | (b == "")).any():
            return None
        return (a == systems[0]).to_numpy()

    def get_input_column(self, name: str, side: str = "") -> np.ndarray | None:
        """Return the unparsed cells of the column `name`, or `name_side`, or None if absent."""
        name = f"{name}_{side}" if side else name
        # Each table may have a different header for the column.
        headers = [header for header, other in self.column_names.items() if other == name]
        cells = self.input_rows[self.input_rows.columns.intersection(headers)]
        if cells.columns.empty:
            return None
        return cells.astype(object).fillna("").astype(str).to_numpy(object).sum(axis=1)

    def replace_pairs(self, pairs: pd.DataFrame) -> Self:
        """Return a copy whose `pairs` are a subset or a modified version of this corpus's."""
        return replace(self, assigned_pairs=pairs)

    def select_pairs(self, mask: np.ndarray | pd.Series) -> Self:
        """Return a copy with the `pairs` for which `mask` is true."""
        return self.replace_pairs(self.pairs[mask].reset_index(drop=True))

    def select_judged_pairs(self) -> Self:
        """Return a copy with the judged `pairs`, or raise `InputError` if there are none."""
        corpus = self.select_pairs(self.pairs["label"] != UNJUDGED)
        if not len(corpus):
            raise InputError(
                t"No pair is judged: populate the column label (pairs) or human_score (scored). "
                t"The columns are: {', '.join(self.input_rows.columns)}. For another header, pass "
                t"{Parameter('columns', 'label=HEADING')} or "
                t"{Parameter('columns', 'human_score=HEADING')}."
            )
        return corpus

    def select_translations(self, mask: np.ndarray | pd.Series) -> Self:
        """Return a copy with the `translations` for which `mask` is true, and their pairs."""
        translations, pairs = self.translations[mask].reset_index(drop=True), self.assigned_pairs
        rows = translations["row"]
        if pairs is not None:
            is_selected = pairs["row_a"].isin(rows) & pairs["row_b"].isin(rows)
            pairs = pairs[is_selected].reset_index(drop=True)
        judgments = self.judgments[self.judgments["row"].isin(rows)].reset_index(drop=True)
        return replace(self, translations=translations, judgments=judgments, assigned_pairs=pairs)

    def require_paired_systems(self, names: Iterable[str]) -> None:
        """Raise `InputError` if one of the systems `names` is in no pair."""
        if unpaired := set(names) - {"", *self.paired_translations["system"].unique()}:
            raise InputError(
                t"The rows of {', '.join(sorted(unpaired))} share no segment with another system's "
                t"rows. Make their lp, doc_id, seg_id and source equal to the other systems', or "
                t"list only the other systems in {Parameter('systems')}."
            )

    def narrowed(
        self, systems: Sequence[str] | None = None, genre: str | Sequence[str] | None = None
    ) -> Self:
        """Return a corpus that is restricted to some systems and genres.

        Args:
            systems: At least two system names. Only the pairs between them are retained.
            genre: One or several genre names.

        Returns:
            The restricted corpus, with a note on each restriction.

        Raises:
            InputError: A name is not in any pair of the corpus, or no pair remains.
        """
        if systems is None and genre is None:
            return self
        rows, paired, notes = self.translations, self.paired_translations, list(self.reading_notes)
        mask = np.ones(len(rows), bool)
        if systems is not None:
            names = resolve_names(systems, list(filter(None, rows["system"].unique())), "system")
            self.require_paired_systems(names)
            if len(names) < 2:
                option, count = Parameter("systems"), len(names)
                raise InputError(t"{option} requires at least two distinct systems, not {count}.")
            # The two translations of a pairs table's row are retained or dropped together.
            mask &= ~rows["row"].isin(rows["row"][~rows["system"].isin(names)]).to_numpy()
            notes.append(f"Only pairs between these systems are used: {', '.join(sorted(names))}.")
        if genre is not None:
            names = resolve_names(genre, sorted(paired["genre"].unique()), "genre")
            mask &= rows["genre"].isin(names).to_numpy()
            notes.append(f"Only these genres are used: {', '.join(sorted(names))}.")
        corpus = replace(self.select_translations(mask), reading_notes=tuple(notes))
        if corpus.paired_translations.empty:
            options = t"{Parameter('systems')} and {Parameter('genre')}"
            raise InputError(t"0 of {len(self):,} pairs match the {options} filters.")
        return corpus

    def append_translation_columns(self, columns: pd.DataFrame) -> pd.DataFrame:
        """Return the input rows of `translations`, with new columns.

        Args:
            columns: A row for each of `translations`. For a pairs table, each column is written
                twice, with the suffixes `_a` and `_b`.
        """
        rows, positions = np.unique(self.translations["row"], return_inverse=True)
        sides = self.translations["side"]
        appended = {}
        for name, values in columns.items():
            for side in sides.unique():
                mask = (sides == side).to_numpy()
                column = values[mask].set_axis(positions[mask]).reindex(range(len(rows)))
                column = column if column.dtype.kind == "f" else column.fillna("")
                appended[f"{name}_{side}" if side else name] = column.to_numpy()
        return append_columns(self.input_rows.iloc[rows], appended)
