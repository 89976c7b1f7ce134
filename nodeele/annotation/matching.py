"""Matching of judged rows, by their texts, to the segments and systems of a comparison."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product, starmap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nodeele.annotation import sampling
from nodeele.annotation.sampling import DrawRecord, compute_outputs_fingerprint
from nodeele.corpus.annotators import get_file_stem, is_mediator_table
from nodeele.corpus.columns import DRAW_COLUMN, SIDES, VOTES_COLUMN, ReaderSettings
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.formats import TableSources, list_sources
from nodeele.corpus.identity import fold_name, format_name_list
from nodeele.corpus.labels import UNJUDGED
from nodeele.corpus.outputs import SystemOutputs
from nodeele.corpus.reader import load_corpus
from nodeele.errors import InputError, Parameter, reject_input_mismatches

type SystemPair = tuple[str, str]
# A named tuple from `itertuples`, with the columns of `_build_rows`.
type _Row = Any

_OUTCOMES = {"a": 1.0, "b": 0.0, "tie": 0.5, UNJUDGED: np.nan}
# Other systems produce the same translation on some segments, which are not a random sample. Rows
# that are known to share two systems therefore count only if this fraction of them matches.
_MIN_MATCH_FRACTION = 0.8
# A mild position bias is normal, and the balanced sides cancel it.
_MAX_SIDE_FRACTION, _SIDE_SIGNIFICANCE_LEVEL = 0.9, 0.001


@dataclass
class HumanSample:
    """The human judgments of two systems, on segments where their translations differ.

    Attributes:
        outcomes: The judgments by segment index: 1 if A wins, 0 if B wins, and 0.5 for a tie.
        is_recorded: Whether all come from sheets that record their draw from these outputs.
        has_unknown_direction: Whether any comes from scores whose direction was not stated.
        skipped_segment_ids: The segments that were drawn into a sheet and skipped or deleted.
        input_warnings: The mismatches in the judged tables that the user allowed.
    """

    outcomes: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    is_recorded: bool = True
    has_unknown_direction: bool = False
    skipped_segment_ids: list[str] = field(default_factory=list)
    input_warnings: list[str] = field(default_factory=list)

    @property
    def segment_indices(self) -> np.ndarray:
        return np.array(sorted(self.outcomes), int)

    @property
    def mean_outcomes(self) -> np.ndarray:
        return np.array([np.mean(self.outcomes[index]) for index in self.segment_indices])


class _Match(NamedTuple):
    # Several if a segment is repeated.
    segment_indices: list[int]
    # As in `HumanSample.outcomes`. NaN for an unjudged row.
    outcome: float


def read_human_samples(
    tables: Corpus | TableSources | None, outputs: SystemOutputs, options: ReaderSettings
) -> tuple[dict[SystemPair, HumanSample], list[str]]:
    """Read judged sheets or other judged tables, and match their rows to `outputs`.

    Args:
        tables: The judged tables, or None.
        outputs: The compared systems' translations.
        options: The reader's options, including the mediator.

    Returns:
        The judgments by pair of systems, and notes on how they were read.

    Raises:
        InputError: A table is unjudged, one-sided or does not match `outputs`, or the mediator
            is not an annotator.
    """
    mediator = options.mediator
    if tables is None:
        if mediator:
            raise InputError(
                t"{Parameter('mediator', mediator)} requires {Parameter('judged')}, the sheets "
                t"that this annotator mediates."
            )
        return {}, []
    matcher, notes, mismatches = _Matcher(outputs), list[str](), []
    mediator_rows: list[_Row] = []
    options = replace(
        options, language_pair=None, mediator=None, allows_empty_texts=True, is_human_sample=True
    )
    for table in [tables] if isinstance(tables, Corpus) else list_sources(tables):
        name = "The judged table" if isinstance(table, pd.DataFrame | Corpus) else str(table)
        corpus = table if isinstance(table, Corpus) else load_corpus(table, options)
        if not options.reads_judgments:
            # The caller needs only the segments that the table contains.
            matcher.add_rows(_build_rows(corpus).assign(label="tie"), corpus, name)
            continue
        if (corpus.pairs["label"] == UNJUDGED).all():
            raise InputError(f"{name} has no judgments. Enter values in its column label.")
        rows = _build_rows(corpus, is_by_rater=bool(mediator))
        is_mediator_row = _compute_mediator_mask(rows, name, mediator)
        mediator_rows += rows[is_mediator_row & (rows["label"] != UNJUDGED)].itertuples()
        rows = rows[~is_mediator_row]
        mismatches += _find_side_imbalance(rows, name)
        mismatches += [f.message for f in corpus.reading_findings if f.is_mismatch]
        notes += corpus.reading_notes
        if not rows.empty:
            notes.append(matcher.add_rows(rows, corpus, name))
    reject_input_mismatches(mismatches, options.allow_input_mismatch)
    if mediator_rows:
        notes.append(matcher.apply_mediator_rows(mediator_rows))
    elif mediator:
        raise InputError(
            t"The mediator {mediator} is not among the annotators. Pass a value of the column "
            t"annotator, or one of the files in {Parameter('judged')}."
        )
    for pair, sample in matcher.samples.items() if options.reads_judgments else ():
        draws, indices = matcher.draws[pair], sample.segment_indices
        sample.skipped_segment_ids = sampling.find_skipped_segments(outputs, pair, draws, indices)
        sample.input_warnings = list(mismatches)
    return dict(matcher.samples), notes


def _build_rows(corpus: Corpus, is_by_rater: bool = False) -> pd.DataFrame:
    """Return the pairs of `corpus` with the input's `annotator`, `draw_record` and `votes`.

    `votes` has the annotators' labels in a sheet of disagreements. With `is_by_rater`, a scored
    pair has a row for each rater.
    """
    cells = corpus.input_rows.rename(columns=corpus.column_names).iloc[corpus.pairs["row_a"]]
    rows = corpus.pairs.assign(annotator="", **{DRAW_COLUMN: "", VOTES_COLUMN: ""})
    for name in cells.columns.intersection(["annotator", DRAW_COLUMN, VOTES_COLUMN]):
        rows[name] = cells[name].fillna("").astype(str).str.strip().to_numpy()
    if is_by_rater and len(corpus.votes):
        rows = rows.drop(columns=["annotator", "label"]).merge(corpus.votes)
    return rows.rename(columns={DRAW_COLUMN: "draw_record", VOTES_COLUMN: "votes"})


def _compute_mediator_mask(rows: pd.DataFrame, path: str, mediator: str | None) -> pd.Series:
    """Return whether each of `rows` comes from `mediator` or from a sheet of disagreements."""
    mask = (rows["votes"] != "") | is_mediator_table(mediator, get_file_stem(path), path)
    return mask | (rows["annotator"].map(fold_name) == fold_name(mediator)) if mediator else mask


def _find_side_imbalance(rows: pd.DataFrame, table_name: str) -> list[str]:
    """Return a message if the labels in `rows` are biased to one side of a shuffled sheet."""
    counts = Counter(rows["label"][(rows["draw_record"] != "") & rows["label"].isin(SIDES)])
    p_value = sampling.compute_sign_test_p_value(counts["a"], counts["b"])
    return [
        f"{table_name}: {count:,} of the {counts.total():,} labels other than tie are {side}, but "
        f"each system is translation_{side} in half of the rows by design. Have each row judged "
        "by its own two texts."
        for side, count in counts.items()
        if count >= _MAX_SIDE_FRACTION * counts.total() and p_value < _SIDE_SIGNIFICANCE_LEVEL
    ]


class _Matcher:
    """Accumulates judged rows into a `HumanSample` for each pair of systems.

    Attributes:
        samples: The judgments by pair of systems.
        draws: By pair of systems and draw, the segment index of each row, judged or not.
    """

    def __init__(self, outputs: SystemOutputs) -> None:
        self.samples: dict[SystemPair, HumanSample] = defaultdict(HumanSample)
        self.draws: dict[SystemPair, dict[DrawRecord, list[int]]] = defaultdict(dict)
        self._outputs = outputs
        self._system_order = {system: index for index, system in enumerate(outputs.systems)}
        self._ids = outputs.segments[["doc_id", "seg_id"]].to_numpy().tolist()
        self._get_fingerprint = cache(lambda pair: compute_outputs_fingerprint(outputs, *pair))
        # The segment indices by source, translation and system.
        self._index: dict[str, dict[str, dict[str, set[int]]]] = defaultdict(dict)
        sources = outputs.segments["source"].tolist()
        for system, texts in outputs.translations.items():
            for index, (source, text) in enumerate(zip(sources, texts, strict=True)):
                self._index[source].setdefault(text, {}).setdefault(system, set()).add(index)

    def add_rows(self, rows: pd.DataFrame, corpus: Corpus, table_name: str) -> str:
        """Add the judgments in `rows`, which come from `corpus`, and return a note on them."""
        is_judged = rows["label"] != UNJUDGED
        differs = rows["translation_a"] != rows["translation_b"]
        judged_count, differing_count = is_judged.sum(), (is_judged & differs).sum()
        groups, unused = defaultdict(list), []
        # A sheet's blank rows reveal which segments were skipped.
        for row in rows[differs & (is_judged | (rows["draw_record"] != ""))].itertuples():
            groups[row.draw_record, frozenset({row.system_a, row.system_b} - {""})].append(row)
        has_direction = all(origin.has_direction for origin in corpus.origins)
        has_unknown_direction = not has_direction and bool(corpus.is_scored.any())
        for group in groups.values():
            unused += self._add_group(group, has_unknown_direction)
        masks = starmap(self._outputs.compute_difference_mask, self._outputs.system_pairs)
        if len(unused) == differing_count and any(mask.any() for mask in masks):
            raise InputError(
                f"{table_name} does not match the outputs: too few of its {judged_count:,} judged "
                "rows match a segment's source and two systems' differing translations. Pass the "
                "files that it was sampled from, or create a new sheet."
            )
        note = f"{table_name}: judgments used: {differing_count - len(unused):,}."
        if equal_count := judged_count - differing_count:
            note += f" Rows with two equal texts, which always count as ties: {equal_count:,}."
        if unused:
            ids = list(dict.fromkeys(row.seg_id or repr(row.source[:30]) for row in unused))
            note += (
                " Rows left out, as their texts or systems are not the compared ones: "
                f"{len(unused):,} ({format_name_list(ids)})."
            )
        return note

    def apply_mediator_rows(self, rows: Sequence[_Row]) -> str:
        """Replace conflicting judgments with the mediator's `rows`, and return a note on them."""
        if not self.samples:
            raise InputError(
                t"{Parameter('judged')} contains only the mediator's judgments, and the "
                t"disagreements are not a random sample. Add the annotators' sheets."
            )
        decisions: dict[tuple[SystemPair, int], list[float]] = defaultdict(list)
        for row in rows:
            for pair, match in self._match_row(row).items():
                outcomes = self.samples[pair].outcomes if pair in self.samples else {}
                indices = [i for i in match.segment_indices if len(set(outcomes.get(i, ()))) > 1]
                # A named mediator may also judge rows of the sample that no annotator did.
                if outcomes and not row.votes and outcomes.keys().isdisjoint(match.segment_indices):
                    indices = match.segment_indices
                if indices:
                    index = self._select_segment(row, indices, 0)
                    decisions[pair, index].append(match.outcome)
        for (pair, index), decided_outcomes in decisions.items():
            self.samples[pair].outcomes[index] = decided_outcomes
        return f"Segments that the mediator decides: {len(decisions):,}."

    def _add_group(self, rows: list[_Row], has_unknown_direction: bool) -> list[_Row]:
        """Add `rows`, which share a draw and system names, and return the unused judged ones."""
        row_matches = [self._match_row(row) for row in rows]
        counts = Counter(pair for matches in row_matches for pair in matches)
        record = DrawRecord.from_text(rows[0].draw_record)
        pairs = {p for p in counts if record and self._get_fingerprint(p) == record.fingerprint}
        is_recorded = bool(pairs)
        if not is_recorded and (record or rows[0].system_a or rows[0].system_b):
            min_count = _MIN_MATCH_FRACTION * sum(row.source in self._index for row in rows)
            max_count = max(counts.values(), default=0)
            pairs = {pair for pair, count in counts.items() if count == max_count >= min_count}
        elif not is_recorded:
            # A row may match two pairs by coincidence. It counts for the more frequent one.
            for matches in row_matches:
                max_count = max(map(counts.__getitem__, matches), default=0)
                pairs |= {pair for pair in matches if counts[pair] == max_count}
        occurrences: Counter[tuple[object, ...]] = Counter()
        unused = []
        for row, matches in zip(rows, row_matches, strict=True):
            if row.label != UNJUDGED and pairs.isdisjoint(matches):
                unused.append(row)
            for pair in pairs & matches.keys():
                indices = matches[pair].segment_indices
                key = pair, indices[0], row.annotator
                index = self._select_segment(row, indices, occurrences[key])
                occurrences[key] += 1
                if record:
                    self.draws[pair].setdefault(record, []).append(index)
                if row.label != UNJUDGED:
                    sample = self.samples[pair]
                    sample.outcomes[index].append(matches[pair].outcome)
                    sample.is_recorded &= is_recorded
                    sample.has_unknown_direction |= has_unknown_direction
        return unused

    def _match_row(self, row: _Row) -> dict[SystemPair, _Match]:
        """Return each pair of systems that produced the two translations of `row`."""
        by_text, outcome, matches = self._index.get(row.source, {}), _OUTCOMES[row.label], {}
        sides = (by_text.get(text, {}).items() for text in (row.translation_a, row.translation_b))
        for (a, indices_a), (b, indices_b) in product(*sides):
            if indices := sorted(indices_a & indices_b):
                is_swapped = self._system_order[a] > self._system_order[b]
                pair = (b, a) if is_swapped else (a, b)
                matches[pair] = _Match(indices, 1 - outcome if is_swapped else outcome)
        return matches

    def _select_segment(self, row: _Row, indices: Sequence[int], occurrence: int) -> int:
        """Return the item of `indices` with the id of `row`, or else select one by `occurrence`."""
        ids = [row.doc_id, row.seg_id], ["", row.seg_id]
        return next((i for i in indices if self._ids[i] in ids), indices[occurrence % len(indices)])
