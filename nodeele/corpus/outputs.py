"""The segment-by-system view of a corpus, and its loading for comparisons and sheets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd

from nodeele.corpus import columns
from nodeele.corpus.columns import SEGMENT_KEY, ReaderSettings, list_score_columns
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.external_scores import ScoreRanges, read_score_sources
from nodeele.corpus.formats import TableSources
from nodeele.corpus.identity import format_name_list, resolve_names
from nodeele.corpus.labels import UNJUDGED
from nodeele.corpus.lines import Lines, Outputs, References, read_line_corpus
from nodeele.corpus.pairing import Segment, average_repeated_rows
from nodeele.corpus.reader import load_corpus
from nodeele.corpus.validation import enforce_findings
from nodeele.corpus.validation.alignment import find_reordered_series
from nodeele.corpus.validation.checks import ValidationOptions, validate_corpus
from nodeele.corpus.validation.markup import find_native_entities
from nodeele.errors import InputError, Parameter, reject_input_mismatches
from nodeele.options import ComparisonOptions, SheetOptions
from nodeele.text.normalisation import normalise_text

_LINE_COLUMNS = ["lp", "source", "references"]

type _Options = ComparisonOptions | SheetOptions


@dataclass(frozen=True, eq=False)
class SystemOutputs:
    """The segments that every system has translated. Its length is the number of segments.

    Attributes:
        segments: A row for each segment, with `lp genre doc_id seg_id source references` and its
            `name` in reports. A reference may be empty.
        translations: The same rows, with a column for each system, in the user's order.
        notes: How the input was interpreted.
        has_judgments: Whether the input has labels or human scores, which the view omits.
        scores: Each external score, in the shape of `translations`.
        token_cells: The unparsed columns `tokens` and `logprobs`, in the same shape.
        needs_references: Whether a segment with only empty references cannot be judged.
        input_warnings: The input's defects that were repaired or allowed.
        incomplete_count: The number of segments that are omitted because a system has no row.
    """

    segments: pd.DataFrame
    translations: pd.DataFrame
    notes: tuple[str, ...] = ()
    has_judgments: bool = False
    scores: dict[str, pd.DataFrame] = field(default_factory=dict)
    token_cells: dict[str, pd.DataFrame] = field(default_factory=dict)
    needs_references: bool = True
    input_warnings: tuple[str, ...] = ()
    incomplete_count: int = 0

    @classmethod
    def from_corpus(cls, corpus: Corpus, system_order: Sequence[str] | None = None) -> Self:
        """Pivot the translations of `corpus`, without deriving its pairs.

        Args:
            corpus: Translations by at least two systems.
            system_order: The order of all its systems. The default is their order of appearance.

        Returns:
            The view. Its `input_warnings` are mismatches, which the caller must reject or allow.

        Raises:
            InputError: The systems are unnamed or fewer than two, or have no common segment.
        """
        rows = _list_system_rows(corpus)
        corpus.require_paired_systems(corpus.translations["system"].unique())
        systems = list(rows["system"].unique())
        if system_order:
            systems = resolve_names(system_order, systems, "system")
        if len(systems) < 2:
            raise InputError(f"The column system has 1 value, {systems[0]}; the minimum is 2.")
        # By segment and system, the index in `rows`, or -1.
        indices = np.full((rows["segment"].max() + 1, len(systems)), -1)
        indices[rows["segment"], pd.Index(systems).get_indexer(rows["system"])] = range(len(rows))
        is_complete = (indices >= 0).all(axis=1)
        if not is_complete.any():
            raise InputError(
                t"No segment has translations by all of {', '.join(systems)}. "
                t"Select systems with common segments, as in {Parameter('systems', ['A', 'B'])}."
            )
        indices = indices[is_complete]

        def pivot_column(values: np.ndarray) -> pd.DataFrame:
            return pd.DataFrame(values[indices], columns=systems, dtype=values.dtype)

        judgment_columns = map(corpus.get_input_column, ("label", "human_score"))
        has_judgments = any(c is not None and any(map(str.strip, c)) for c in judgment_columns)
        complete_rows = rows["row"].to_numpy()[indices].ravel()
        incomplete_count, mismatches = _find_missing_rows(corpus, systems, complete_rows)
        incomplete_count = max(incomplete_count, int((~is_complete).sum()))
        note = f"Segments that not every system has translated are left out: {incomplete_count:,}."
        return cls(
            _list_segments(rows)[is_complete].reset_index(drop=True),
            pivot_column(rows["translation"].to_numpy(object)),
            (*corpus.reading_notes, note) if incomplete_count else corpus.reading_notes,
            has_judgments,
            scores={n: pivot_column(rows[n].to_numpy(float)) for n in list_score_columns(rows)},
            token_cells={n: pivot_column(c) for n, c in _get_token_cells(corpus, rows).items()},
            # Raters often see different samples of each system, but without ratings a missing
            # row is more likely a failed translation.
            input_warnings=() if has_judgments else mismatches,
            incomplete_count=incomplete_count,
        )

    def __len__(self) -> int:
        return len(self.segments)

    @property
    def systems(self) -> list[str]:
        return list(self.translations.columns)

    @property
    def system_pairs(self) -> list[tuple[str, str]]:
        return list(combinations(self.systems, 2))

    @property
    def language_pairs(self) -> list[str]:
        return sorted(self.segments["lp"].unique())

    @property
    def segment_names(self) -> np.ndarray:
        return self.segments["name"].to_numpy()

    @property
    def reference_columns(self) -> dict[str, pd.Series]:
        return columns.split_references(self.segments["references"])

    @cached_property
    def line_indices(self) -> np.ndarray:
        """For each segment, the index of its line: a distinct source with its references."""
        return self.segments.groupby(_LINE_COLUMNS, sort=False).ngroup().to_numpy()

    def compute_difference_mask(self, system_a: str, system_b: str) -> np.ndarray:
        """Return whether the translations of `system_a` and `system_b` differ in each segment."""
        return self.translations[system_a].to_numpy() != self.translations[system_b].to_numpy()

    @cached_property
    def judgeable_subset(self) -> Self:
        """The subset that satisfies `needs_references`, with a note on the excluded segments."""
        if not self.needs_references:
            return self
        references = self.segments["references"].map(lambda texts: tuple(filter(None, texts)))
        mask, notes = references.map(bool).to_numpy(), self.notes
        if not mask.any():
            raise InputError(f"All {len(self):,} references are empty; at least 1 is required.")
        if not mask.all():
            names = format_name_list(self.segment_names[~mask])
            notes += (
                f"Segments with an empty reference: {(~mask).sum():,} ({names}). "
                "They are neither judged nor checked; the metrics keep them, as sacrebleu does.",
            )

        def select_rows(table: pd.DataFrame) -> pd.DataFrame:
            return table[mask].reset_index(drop=True)

        return replace(
            self,
            segments=select_rows(self.segments.assign(references=references)),
            translations=select_rows(self.translations),
            notes=notes,
            scores={name: select_rows(table) for name, table in self.scores.items()},
            token_cells={name: select_rows(table) for name, table in self.token_cells.items()},
        )

    def to_segments(self) -> list[Segment]:
        """Return each segment with its translations in the order of `systems`."""
        translations = map(tuple, self.translations.to_numpy().tolist())
        contexts = (self.segments[name].tolist() for name in _LINE_COLUMNS)
        return list(map(Segment, *contexts, translations, strict=True))

    def to_pairs(self) -> pd.DataFrame:
        """Return a pairs frame with a block of all segments for each of `system_pairs`."""
        blocks, texts = [], self.translations
        for a, b in self.system_pairs:
            cells = {"translation_a": texts[a], "translation_b": texts[b], "label": UNJUDGED}
            for side, system in zip(columns.SIDES, (a, b), strict=True):
                cells |= {f"{name}_{side}": table[system] for name, table in self.scores.items()}
            blocks.append(self.segments.assign(system_a=a, system_b=b, **cells))
        return pd.concat(blocks, ignore_index=True)


def _list_system_rows(corpus: Corpus) -> pd.DataFrame:
    """Return a row per segment and system of `corpus`, with consecutive ids in `segment`."""
    rows = corpus.paired_translations
    is_scored, is_unnamed = rows["side"] == "", rows["system"] == ""
    if (is_scored & is_unnamed).any():
        option = Parameter("columns", "system=HEADING")
        raise InputError(t"The column system is missing or empty. Add it, or pass {option}.")
    column_names = set(corpus.column_names.values())
    if column_names & {columns.DRAW_COLUMN, columns.VOTES_COLUMN} and is_unnamed.all():
        sheet = corpus.origins[0].name
        raise InputError(
            t"{sheet} is a judgment sheet: translation_a and translation_b are shuffled across "
            t"systems. Pass the systems' outputs with {Parameter('sources')}, "
            t"{Parameter('references')} and {Parameter('outputs')}, and add "
            t"{Parameter('judged', sheet)}."
        )
    if (score_names := list_score_columns(rows)) and is_scored.any():
        means = average_repeated_rows(corpus.translations[corpus.translations["side"] == ""])
        means = means.set_index("row").loc[rows["row"][is_scored], score_names]
        rows = rows.copy()
        rows.loc[is_scored, score_names] = means.to_numpy()
    if is_scored.all():
        return rows.assign(segment=pd.factorize(rows["segment"])[0])
    rows = rows.assign(system=rows["system"].mask(is_unnamed, rows["side"].str.upper()))
    rows = rows.drop_duplicates(["row", "system"])
    if not is_scored.any() and ("label" in column_names or rows["system"].nunique() > 2):
        # A translation recurs for each other system and each annotator, within one segment.
        rows = rows.drop_duplicates([*SEGMENT_KEY, "system", "translation"])
    occurrence = rows.groupby([*SEGMENT_KEY, "system"]).cumcount()
    return rows.assign(segment=rows.groupby([*SEGMENT_KEY, occurrence], sort=False).ngroup())


def _list_segments(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the first of `rows` for each segment, with a unique `name`."""
    segments = rows.drop_duplicates("segment")[columns.SEGMENT_COLUMNS].reset_index(drop=True)
    segments["references"] = [texts or ("",) for texts in segments["references"]]
    numbers = (segments.index + 1).astype(str)
    segments["seg_id"] = segments["seg_id"].where(segments["seg_id"] != "", numbers)
    candidates = segments["seg_id"], segments["doc_id"] + ":" + segments["seg_id"], numbers
    return segments.assign(name=next(names for names in candidates if names.is_unique))


def _get_token_cells(corpus: Corpus, rows: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the cells `tokens` and `logprobs` of `rows`, or {} if a column is missing."""
    cells = {name: np.empty(len(rows), object) for name in ("tokens", "logprobs")}
    for side in rows["side"].unique():
        mask = (rows["side"] == side).to_numpy()
        for name, values in cells.items():
            if (column := corpus.get_input_column(name, side)) is None:
                return {}
            values[mask] = column[rows["row"][mask]]
    return cells


def _find_missing_rows(
    corpus: Corpus, systems: list[str], complete_rows: np.ndarray
) -> tuple[int, tuple[str, ...]]:
    """Return the count of scored segments absent from `complete_rows`, and an optional error."""
    rows = corpus.translations
    if len(complete_rows) == len(rows) or (rows["side"] != "").any():
        return 0, ()
    rows = rows[rows["system"].isin(systems)]
    keys = rows.groupby(SEGMENT_KEY, sort=False).ngroup()
    incomplete_keys = keys[~keys.isin(keys[rows["row"].isin(complete_rows)])].unique()
    if not len(incomplete_keys):
        return 0, ()
    example = rows[keys == incomplete_keys[0]]
    missing_systems = [name for name in systems if name not in set(example["system"])]
    message = (
        f"{example['location'].iloc[0]}: this segment has no row for "
        f"{format_name_list(missing_systems)}. Segments that lack a system's row: "
        f"{len(incomplete_keys):,}. Leaving them out would hide a system's failures, so add those "
        "rows with an empty translation."
    )
    return len(incomplete_keys), (message,)


def load_system_outputs(
    sources: Corpus | TableSources | Lines,
    references: References | None,
    outputs: Outputs | None,
    options: _Options,
    *,
    needs_reference: bool,
    score_names: Sequence[str] = (),
    score_ranges: ScoreRanges | None = None,
    model_language_pair: str = "",
) -> SystemOutputs:
    """Read and validate the input of a comparison or of a judgment sheet.

    Args:
        sources: A corpus, tables or, with `outputs`, the source lines.
        references: Reference lines for `outputs`.
        outputs: Each system's lines.
        options: The operation's options.
        needs_reference: Whether the judge or the annotators use references.
        score_names: The external scores that the judge needs.
        score_ranges: Their ranges in the judge's training data.
        model_language_pair: The language pair that the judge assumes for rows without one.

    Returns:
        The segment-by-system view, with the scores of the table or of `options.scores`.

    Raises:
        InputError: The arguments mix tables and lines, the input is invalid, or an input check
            fails.
    """
    inputs: Any = sources
    settings, allows_mismatch = _build_settings(options), options.allow_input_mismatch
    validation = ValidationOptions(allows_mismatch, needs_reference, model_language_pair)
    if outputs is not None and (references is not None or not needs_reference):
        genres = [options.genre] if isinstance(options.genre, str) else list(options.genre or [])
        if options.systems is not None or len(genres) > 1:
            raise InputError(
                t"{Parameter('systems')} and several values of {Parameter('genre')} select rows "
                t"from a table, and are invalid with line-aligned inputs."
            )
        corpus = read_line_corpus(inputs, references, outputs, options.docs, settings, validation)
        view = _build_line_view(corpus, *genres)
    elif references is not None or outputs is not None:
        raise InputError(
            t"Pass all of {Parameter('sources')}, {Parameter('references')} and "
            t"{Parameter('outputs')}, or only a table."
        )
    elif options.docs is not None:
        docs = Parameter("docs")
        raise InputError(t"{docs} applies to line-aligned files. In a table, use a doc_id column.")
    else:
        extra_columns = (*settings.extra_columns, *score_names)
        settings = replace(settings, extra_columns=extra_columns, no_reference=not needs_reference)
        settings = replace(settings, reads_judgments=False, allows_empty_texts=True)
        corpus = sources if isinstance(sources, Corpus) else load_corpus(inputs, settings)
        corpus = corpus.narrowed(options.systems, options.genre)
        input_warnings = validate_corpus(corpus, validation)
        view = SystemOutputs.from_corpus(corpus, options.systems)
        reject_input_mismatches(view.input_warnings, allows_mismatch)
        view = replace(view, input_warnings=(*input_warnings, *view.input_warnings))
    view = replace(view, needs_references=needs_reference)
    score_sources = options.scores if isinstance(options, ComparisonOptions) else None
    _require_score_sources(score_sources is not None, outputs is not None, score_names)
    if score_sources is None:
        return view
    ranges, translations = score_ranges or {}, view.translations
    scores = read_score_sources(score_sources, score_names, ranges, translations, options.encoding)
    findings = find_reordered_series(
        {"sources": sources, "references": references, "outputs": outputs, "scores": score_sources}
    )
    messages = *enforce_findings(findings, allows_mismatch), *view.input_warnings
    return replace(view, scores=scores, input_warnings=tuple(dict.fromkeys(messages)))


def build_sample_settings(options: _Options, outputs: SystemOutputs) -> ReaderSettings:
    """Return the settings that decode `options.judged` with the same entities as `outputs`."""
    settings = _build_settings(options)
    if options.judged is None:
        return settings
    entities = find_native_entities(outputs.segments["source"], outputs.segments["references"])
    return replace(settings, native_entities=entities)


def _build_settings(options: _Options) -> ReaderSettings:
    if isinstance(options, SheetOptions):
        return ReaderSettings.from_attributes(options, reads_judgments=False)
    return ReaderSettings.from_attributes(options, extra_columns=(*columns.TOKEN_COLUMNS, "spans"))


def _build_line_view(corpus: Corpus, genre: str | None = None) -> SystemOutputs:
    """Return the view of a `corpus` of line inputs, with `genre` for all segments."""
    view = SystemOutputs.from_corpus(corpus)
    # The digest in a comparison's signature depends on this column order.
    segments = view.segments[[*columns.CONTEXT_COLUMNS, "name", "source", "references"]]
    if genre is not None:
        if (segments["genre"] != "").any():
            docs, option = Parameter("docs"), Parameter("genre")
            raise InputError(t"The {docs} file already specifies genres, so omit {option}.")
        segments["genre"] = normalise_text(genre)
    return replace(view, segments=segments, input_warnings=corpus.input_warnings)


def _require_score_sources(has_sources: bool, is_line_input: bool, names: Sequence[str]) -> None:
    """Raise `InputError` unless `has_sources` matches `is_line_input` with required `names`."""
    if has_sources and not names:
        raise InputError(
            t"The judge has 0 score features. Train one with {Parameter('use_scores')}, and "
            t"pass it to {Parameter('model')}."
        )
    if has_sources and not is_line_input:
        scores = Parameter("scores")
        raise InputError(t"{scores} applies to line-aligned files. In a table, use score columns.")
    if names and is_line_input and not has_sources:
        example = Parameter("scores", f"{names[0]}=FILE_A,FILE_B")
        raise InputError(
            t"The comparison requires the scores: {', '.join(names)}. Pass each as in {example}, "
            t"or pass the table that `nodeele qe score` wrote."
        )
