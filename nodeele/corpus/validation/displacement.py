"""Detection of a displaced range between two columns.

Columns in one language are compared by character similarity, and others by text length, which is
comparable across languages (Gale and Church, 1993).
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nodeele.corpus.validation.texts import (
    TextColumn,
    compute_similarities,
    compute_similarity_matrix,
    sample_evenly,
)

# Real test sets have short displaced ranges. A range of this length or fraction is a mismatch.
_MISMATCH_ROWS, _MISMATCH_FRACTION = 30, 0.1
# So is this fraction of displaced rows, however they are scattered.
_SCATTERED_MISMATCH_FRACTION = 0.25

# Added to each byte count, since the ratio of two short lengths is noisy.
_LENGTH_SMOOTHING = 10
# The log length ratio of a text and its translation is normal, apart from a fraction of outliers.
_ALIGNED_DEVIATION, _OUTLIER_FRACTION = 0.14, 0.1
# Log lengths that vary less than this cannot distinguish one row from another.
_MIN_LOG_LENGTH_DEVIATION = 0.18
# Log-likelihood ratios: to start a search for an offset, and to accept one.
_MIN_SEARCH_EVIDENCE, _MIN_SHIFT_EVIDENCE = 4, 14
_MAX_OFFSET, _MAX_SEARCH_ROWS = 100, 300
_MIN_UNRELATED_ROWS, _MAX_UNRELATED_CORRELATION = 30, 0.3

# Differences of similarity: over one other row's, and over that of the best of many rows.
_NEIGHBOUR_MARGIN, _SEARCH_MARGIN = 0.12, 0.15
# Subtracted for each row of a range, so that scattered coincidences do not add up to a shift.
_ROW_PENALTY = 0.2
_QUERY_COUNT, _CANDIDATE_COUNT = 24, 1500
_MIN_ROWS = 4
# Fractions of suspect rows: in a range to search, matched by the search, and in an unrelated range.
_MIN_SEARCH_DENSITY, _MIN_MATCH_FRACTION, _MIN_UNRELATED_DENSITY = 0.2, 0.25, 0.7


@dataclass(frozen=True)
class Misalignment:
    """A row range in which a column is shifted or permuted relative to an anchor column."""

    rows: slice
    # Estimated number of affected rows in that range.
    row_count: int
    # Row `i` holds the text of row `i + offset`. None if there is no constant offset.
    offset: int | None = None
    # Whether the texts were found in other rows.
    has_matches: bool = True

    def is_mismatch(self, column_length: int) -> bool:
        if 2 * self.row_count < self.rows.stop - self.rows.start:
            return self.row_count >= _SCATTERED_MISMATCH_FRACTION * column_length
        # A shift that lasts to the end means a lost or added line.
        if self.offset and self.rows.stop + abs(self.offset) + 1 >= column_length:
            return True
        return self.row_count >= min(_MISMATCH_ROWS, _MISMATCH_FRACTION * column_length)


def find_maximum_subarray(values: np.ndarray) -> slice:
    """Return the contiguous range of `values` that has the largest sum."""
    totals = np.concatenate([[0], np.cumsum(values)])
    stop = int(np.argmax(totals - np.minimum.accumulate(totals)))
    return slice(stop - int(np.argmin(totals[stop::-1])), stop)


def compute_log_lengths(texts: np.ndarray) -> np.ndarray:
    """Return the log UTF-8 byte length of each of `texts`, which is comparable across scripts."""
    counts = np.array([len(text.encode(errors="replace")) for text in texts], float)
    return np.log(np.where(counts > 0, counts + _LENGTH_SMOOTHING, np.nan))


def score_length_fit(first: np.ndarray, second: np.ndarray, offset: int = 0) -> np.ndarray:
    """Return each row's log-likelihood ratio of `first[i]` translating `second[i + offset]`.

    The alternative is that they are unrelated. A row with an empty text scores 0.
    """
    if np.isnan(first + second).all():
        return np.zeros(len(first))
    residuals = first - np.roll(second, -offset) - np.nanmean(first) + np.nanmean(second)
    unrelated = max(np.hypot(np.nanstd(first), np.nanstd(second)), _ALIGNED_DEVIATION)
    exponent = residuals**2 * (unrelated**-2 - _ALIGNED_DEVIATION**-2) / 2
    ratio = unrelated / _ALIGNED_DEVIATION * np.exp(exponent)
    return np.nan_to_num(np.log((1 - _OUTLIER_FRACTION) * ratio + _OUTLIER_FRACTION))


def are_lengths_unrelated(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether the log lengths `first` and `second` are non-constant and uncorrelated."""
    lengths = np.array([first, second])[:, ~np.isnan(first + second)]
    if (
        lengths.shape[1] < _MIN_UNRELATED_ROWS
        or lengths.std(axis=1).min() < _MIN_LOG_LENGTH_DEVIATION
    ):
        return False
    # Differences remove the level that a document's rows share. Ranks limit outliers.
    ranks = np.diff(lengths).argsort(kind="stable").argsort()
    return bool(np.corrcoef(*ranks).flat[1] < _MAX_UNRELATED_CORRELATION)


def find_length_misalignment(first: np.ndarray, second: np.ndarray) -> Misalignment | None:
    """Return the range in which the log lengths `first` are misaligned with `second`."""
    fit = score_length_fit(first, second)
    rows = find_maximum_subarray(-fit)
    if -fit[rows].sum() < _MIN_SEARCH_EVIDENCE:
        return None
    # Rank all offsets on a sample of that range, and then test the best few on all rows.
    indices = sample_evenly(np.arange(rows.start, rows.stop), _MAX_SEARCH_ROWS)
    max_offset = min(_MAX_OFFSET, len(first) // 2)
    offsets = np.setdiff1d(np.arange(-max_offset, max_offset + 1), [0])
    residuals = first[indices] - second[(indices + offsets[:, None]) % len(second)]
    errors = np.fmin(abs(residuals - np.nanmean(first) + np.nanmean(second)), 0.5).mean(axis=1)
    shifts = []
    for offset in {1, -1, *offsets[errors.argsort()[:3]].tolist()}:
        shifted = score_length_fit(first, second, offset)
        best = find_maximum_subarray(shifted - fit)
        # The rows must fit at `offset`, and also fit better than at offset 0.
        evidence = min((shifted - fit)[best].sum(), 2 * shifted[best].sum())
        shifts.append((evidence - 2 * np.log(abs(offset)), offset, best))
    evidence, offset, best = max(shifts)
    if evidence >= _MIN_SHIFT_EVIDENCE:
        return Misalignment(best, best.stop - best.start, offset)
    if are_lengths_unrelated(first[rows], second[rows]):
        return Misalignment(rows, rows.stop - rows.start, has_matches=False)
    return None


class _ColumnPair:
    """The texts of a column and of an anchor column, aligned by segment index."""

    def __init__(self, column: TextColumn, anchor: TextColumn) -> None:
        self.texts, self.expected = column.prefixes, anchor.prefixes[column.segment_indices]
        # A repeated line is one piece of evidence, and an empty one is none.
        self.is_evidence = (self.texts != "") & (self.expected != "")
        self.is_evidence &= ~pd.Index(self.texts, object).duplicated()
        self.similarities = compute_similarities(self.texts, self.expected)
        # A row is suspect if a distant row fits it about as well. Only these are searched.
        gains = self.compute_gains(len(column) // 2, self.is_evidence)
        self.is_suspect = self.is_evidence & (gains > -_NEIGHBOUR_MARGIN) & (self.similarities < 1)

    def compute_gains(self, offset: int, mask: np.ndarray) -> np.ndarray:
        """Return the similarity gain at `offset` for each row in `mask`, and 0 for other rows."""
        gains = np.zeros(len(mask))
        shifted = compute_similarities(self.texts[mask], np.roll(self.expected, -offset)[mask])
        gains[mask] = shifted - self.similarities[mask]
        return gains

    def find_shift(self, offset: int) -> tuple[float, Misalignment] | None:
        """Return the vote count and the row range with the strongest match at `offset`."""

        def count_votes(gains: np.ndarray) -> np.ndarray:
            votes = (gains > _NEIGHBOUR_MARGIN) * 1 - (gains < -_NEIGHBOUR_MARGIN)
            return (votes - _ROW_PENALTY) * self.is_evidence

        required = (1 - _ROW_PENALTY) * (_MIN_ROWS - 0.1)
        votes = count_votes(self.compute_gains(offset, self.is_suspect))
        if votes[find_maximum_subarray(votes)].sum() < required / 2:
            return None
        gains = self.compute_gains(offset, self.texts != "")
        votes = count_votes(gains)
        if (total := votes[core := find_maximum_subarray(votes)].sum()) < required:
            return None
        # Small gains decide nothing, but they locate the ends of the range.
        weights = np.clip(gains, -_NEIGHBOUR_MARGIN, _NEIGHBOUR_MARGIN)
        weights -= _ROW_PENALTY * _NEIGHBOUR_MARGIN
        weights[core] = 1
        rows = find_maximum_subarray(weights)
        return total, Misalignment(rows, rows.stop - rows.start, offset)

    def search_matches(self, rows: slice) -> tuple[list[int], int]:
        """Search the low-similarity `rows` for the best match of each row in a sample of them.

        Return the offsets of the matches, and the estimated number of `rows` with a match.
        """
        suspects = rows.start + np.flatnonzero(self.is_suspect[rows])
        if len(suspects) < max(_MIN_ROWS, _MIN_SEARCH_DENSITY * (rows.stop - rows.start)):
            return [], 0
        candidates = suspects[:_CANDIDATE_COUNT]
        queries = sample_evenly(candidates, _QUERY_COUNT)
        scores = compute_similarity_matrix(self.texts[queries], self.expected[candidates])
        # Some row always scores best, so a match must also stand out from those ranked after it.
        baseline = np.maximum(self.similarities[queries], np.sort(scores)[:, -_MIN_ROWS])
        is_match = scores.max(axis=1) > baseline + _SEARCH_MARGIN
        best = candidates[scores.argmax(axis=1)]
        matches = dict(zip(best[is_match], queries[is_match], strict=True))
        is_conclusive = len(matches) >= max(_MIN_ROWS, _MIN_MATCH_FRACTION * len(queries))
        row_count = round(len(matches) / len(queries) * len(suspects)) if is_conclusive else 0
        return [int(match - query) for match, query in matches.items()], row_count


def find_text_misalignment(column: TextColumn, anchor: TextColumn) -> Misalignment | None:
    """Return the range in which `column` is misaligned with `anchor`, by text similarity."""
    pair = _ColumnPair(column, anchor)
    suspects = np.flatnonzero(pair.is_suspect)
    if len(suspects) < _MIN_ROWS:
        return None
    densest = find_maximum_subarray(np.where(pair.is_suspect, 1, -1 * pair.is_evidence))
    offsets: Counter[int] = Counter()
    candidates = []
    for rows in (densest, slice(int(suspects[0]), int(suspects[-1]) + 1)):
        match_offsets, row_count = pair.search_matches(rows)
        offsets.update(match_offsets)
        candidates += [Misalignment(rows, row_count)] * bool(row_count)
    frequent = (offset for offset, count in offsets.most_common(3) if count > 1)
    if shifts := list(filter(None, map(pair.find_shift, {1, -1, *frequent}))):
        _, shift = max(shifts, key=lambda entry: entry[0])
        if all(2 * shift.row_count >= other.row_count for other in candidates):
            return shift
        candidates.append(shift)
    # A poor engine's lengths still follow its input, and a failing one repeats its message.
    if pair.is_suspect[densest].sum() >= _MIN_UNRELATED_DENSITY * sum(pair.texts[densest] != ""):
        texts = column.texts[densest], anchor.texts[column.segment_indices[densest]]
        is_explained = any(other.is_mismatch(len(column)) for other in candidates)
        if not is_explained and are_lengths_unrelated(*map(compute_log_lengths, texts)):
            return Misalignment(densest, densest.stop - densest.start, has_matches=False)
    return max(candidates, key=lambda c: (c.is_mismatch(len(column)), c.row_count), default=None)
