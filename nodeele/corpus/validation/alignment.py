"""Detection of columns that are shifted, sorted or shuffled relative to the others."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from nodeele.corpus.validation import Finding
from nodeele.corpus.validation.displacement import (
    Misalignment,
    compute_log_lengths,
    find_length_misalignment,
    find_text_misalignment,
    score_length_fit,
)
from nodeele.corpus.validation.texts import (
    AlignedTexts,
    TextColumn,
)

# In a pairs table, a system with a smaller fraction of the rows may be a kind of deliberate damage.
_MIN_SYSTEM_FRACTION = 0.1
# Log-likelihood ratios by which the anchor must fit the source worse to be named as displaced.
_ANCHOR_EVIDENCE, _OUTVOTED_ANCHOR_EVIDENCE = 2, -5


def find_misalignments(texts: AlignedTexts) -> list[Finding]:
    """Detect misaligned columns in `texts`: targets by similarity, and the source by length."""
    targets = [*texts.references, *texts.outputs]
    anchor = targets[0].index_by_segment(len(texts.source))
    misalignments = _find_displaced_columns(targets[1:], anchor)
    disagrees_with_all = len({column.name for column, _ in misalignments}) == len(targets) - 1
    if misalignments and _is_anchor_displaced(texts, anchor, *misalignments[0], disagrees_with_all):
        column, misalignment = misalignments[0]
        anchor = anchor.select_rows(column.segment_indices)
        misalignment = replace(misalignment, offset=misalignment.offset and -misalignment.offset)
        return [_describe_misalignment(anchor, column, misalignment)]
    # Where systems change sides, a displaced column of a pairs table belongs to no one system.
    if len(texts.outputs) > 2 or (texts.sides and not _are_sides_systems(texts)):
        sides = [side for side in texts.sides if side not in targets]
        misalignments = (
            _find_displaced_columns(sides, anchor) if len(misalignments) != 1 else []
        ) or misalignments
    if texts.sides:
        min_rows = _MIN_SYSTEM_FRACTION * len(texts.sides[0])
        misalignments = [
            (c, rows) for c, rows in misalignments if rows.has_matches or len(c) >= min_rows
        ]
    findings = [_describe_misalignment(column, anchor, rows) for column, rows in misalignments]
    if not any(finding.is_mismatch for finding in findings):
        findings += _find_displaced_source(texts.source, anchor, targets)
    return findings


def _are_sides_systems(texts: AlignedTexts) -> bool:
    return any(np.array_equal(texts.sides[0].texts, output.texts) for output in texts.outputs)


def _find_displaced_columns(
    columns: list[TextColumn], anchor: TextColumn
) -> list[tuple[TextColumn, Misalignment]]:
    misalignments = [
        (rows, misalignment)
        for column in columns
        for rows in _select_segment_edges(column)
        if (misalignment := find_text_misalignment(rows, anchor))
    ]
    misalignments.sort(key=lambda entry: -entry[1].row_count)
    return [
        entry
        for entry in misalignments
        if entry is next(e for e in misalignments if e[0].name == entry[0].name)
    ]


def _select_segment_edges(column: TextColumn) -> Iterator[TextColumn]:
    """Select the first and last row of each segment run in `column`, where a shift is visible."""
    is_boundary = np.diff(column.segment_indices) != 0
    if is_boundary.all():
        yield column
    else:
        yield column.select_rows(np.append(True, is_boundary))
        yield column.select_rows(np.append(is_boundary, True))


def _is_anchor_displaced(
    texts: AlignedTexts,
    anchor: TextColumn,
    column: TextColumn,
    misalignment: Misalignment,
    disagrees_with_all: bool,
) -> bool:
    """Return whether `anchor` rather than `column` is misaligned, based on source lengths."""
    if not disagrees_with_all:
        return False
    source = compute_log_lengths(texts.source.texts[column.segment_indices])
    column_fit, anchor_fit = (
        score_length_fit(compute_log_lengths(candidate), source)[misalignment.rows].sum()
        for candidate in (column.texts, anchor.texts[column.segment_indices])
    )
    has_majority = len(texts.references) + len(texts.outputs) > 2
    return column_fit - anchor_fit > (
        _OUTVOTED_ANCHOR_EVIDENCE if has_majority else _ANCHOR_EVIDENCE
    )


def _find_displaced_source(
    source: TextColumn, anchor: TextColumn, targets: list[TextColumn]
) -> list[Finding]:
    source_lengths = compute_log_lengths(source.texts)
    # A repeated line is one piece of evidence.
    source_lengths[pd.Index(source.texts, object).duplicated()] = np.nan
    # A free reference or a poor engine may not follow the source, so two columns must agree.
    others = [target.index_by_segment(len(source)) for target in targets[1:2]]
    misalignments = [find_length_misalignment(source_lengths, compute_log_lengths(anchor.texts))]
    if misalignments[0]:
        misalignments += [
            find_length_misalignment(source_lengths, compute_log_lengths(other.texts))
            for other in others
            if (other.texts[misalignments[0].rows] != "").mean() > 0.5
        ]
    if not all(misalignments) or misalignments[0] is None:
        return []
    return [_describe_misalignment(source, anchor, misalignments[0], is_ambiguous=not others)]


def _describe_misalignment(
    column: TextColumn, other: TextColumn, misalignment: Misalignment, is_ambiguous: bool = False
) -> Finding:
    rows, offset = misalignment.rows, misalignment.offset
    extent = f"for {rows.stop - rows.start:,} segments"
    if offset:
        distance = f"{abs(offset):,} segment{'s' * (abs(offset) > 1)}"
        problem = (
            f"{column.name} is shifted from here, {extent}: each text matches the one "
            f"{distance} {'later' if offset > 0 else 'earlier'} in {other.name}. Look for a "
            "lost, added, split or joined line near here"
        )
    elif misalignment.has_matches:
        problem = (
            f"{column.name} is out of order from here, {extent}: its texts belong to other "
            f"segments of {other.name}. Undo any sorting or shuffling, and look for lost or added "
            "lines"
        )
    else:
        problem = (
            f"{column.name} is not aligned with {other.name} from here, {extent}. It may be "
            "sorted, shuffled or shifted, or be from another test set. Restore its order, or give "
            "the right file"
        )
    return Finding(
        f"{column.get_location(rows.start)}: {problem}"
        + (f", in it or in {other.name}." if is_ambiguous else "."),
        misalignment.is_mismatch(len(column)),
    )


def find_reordered_series(arguments: Mapping[str, object]) -> list[Finding]:
    """Detect a Series, at any depth of `arguments`, whose index is a permutation of another's."""
    seen: list[tuple[str, pd.Index]] = []
    for name, value in arguments.items():
        for label, index in _collect_indexes(name, value):
            if any(index.equals(other) for _, other in seen):
                continue
            for other_label, other in seen:
                if len(index) == len(other) and set(index) == set(other):
                    row = next(i for i in range(len(index)) if not index[[i]].equals(other[[i]]))
                    message = (
                        f"{label} has the index labels of {other_label} in another order, from "
                        f"row {row + 1} on, and rows are paired by position. Align them first, as "
                        "in series.loc[other.index], or pass lists if the order is intended."
                    )
                    return [Finding(message)]
            seen.append((label, index))
    return []


def _collect_indexes(name: str, value: object) -> Iterator[tuple[str, pd.Index]]:
    if isinstance(value, pd.Series | pd.DataFrame):
        yield name, value.index
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, str):
                yield from _collect_indexes(f"{name}[{key!r}]", item)
