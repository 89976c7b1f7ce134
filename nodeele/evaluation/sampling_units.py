"""Groupings of a test set's lines: clusters for significance tests, and strata for breakdowns.

A line is a distinct source with its references. Segments that repeat a line count once.
"""

from dataclasses import dataclass
from math import ceil, log2
from typing import Self

import numpy as np
import pandas as pd

from nodeele.evaluation.statistics import SUFFICIENT_DOCUMENT_COUNT, OutcomeSummary
from nodeele.text.tokenisation import is_word, tokenise_text

# A sign-flip test over fewer documents has too few outcomes to reach 5% with any power.
_MIN_DOCUMENT_COUNT = 10
_BLOCK_COUNT, _COARSE_BLOCK_COUNT = 20, 5
_MIN_LINES_PER_LENGTH_BIN, _MAX_LENGTH_BIN_COUNT = 10, 4


@dataclass(frozen=True)
class SamplingUnits:
    """The partitions of a test set into statistically independent sampling units.

    Attributes:
        line_indices: For each segment, the index of its line.
        first_segments: For each line, the index of its first segment.
        clusters: For each line, the cluster whose sign the paired test flips.
        documents: For each line, its document, or its block if there are fewer than two documents.
        blocks: For each line, its block of consecutive lines, after sorting by genre and document.
        coarse_blocks: For each line, its index in a partition into fewer, longer blocks.
        name: The kind of the clusters: "document", "block" or "segment".
        notes: Notes for the report.
    """

    line_indices: np.ndarray
    first_segments: np.ndarray
    clusters: np.ndarray
    documents: np.ndarray
    blocks: np.ndarray
    coarse_blocks: np.ndarray
    name: str
    notes: list[str]

    @classmethod
    def from_segments(
        cls, segments: pd.DataFrame, line_indices: np.ndarray, system_pair_count: int = 1
    ) -> Self:
        """Group `segments` by their `genre` and `doc_id`, for `system_pair_count` tests."""
        first_segments = np.unique(line_indices, return_index=True)[1]
        line_count = len(first_segments)
        genres, document_ids = segments[["genre", "doc_id"]].to_numpy(str)[first_segments].T
        # The lines of a document are contiguous in a file, so blocks approximate documents.
        ranks = np.argsort(np.lexsort((document_ids, genres)))
        blocks = ranks * min(_BLOCK_COUNT, line_count) // line_count
        coarse_blocks = ranks * min(_COARSE_BLOCK_COUNT, line_count) // line_count
        # A line without a document id is a separate document.
        keys = np.where(document_ids != "", pd.factorize(document_ids)[0], -1 - first_segments)
        documents = pd.factorize(keys)[0]
        document_count = int(documents.max()) + 1 if (document_ids != "").any() else 0
        # Holm's correction divides the level by the number of pairs, and each document halves
        # the smallest possible p-value.
        required_count = _MIN_DOCUMENT_COUNT + ceil(log2(system_pair_count))
        clusters, name, notes = documents, "document", []
        if document_count < min(required_count, SUFFICIENT_DOCUMENT_COUNT):
            clusters, name = blocks, "block" if line_count > _BLOCK_COUNT else "segment"
            if document_count:
                notes.append(
                    f"There are too few documents ({document_count}) to test by document, so the "
                    f"test is by {name} and holds for these documents only."
                )
        documents = documents if document_count > 1 else blocks
        return cls(
            line_indices, first_segments, clusters, documents, blocks, coarse_blocks, name, notes
        )

    @property
    def groupings(self) -> list[np.ndarray]:
        """The cluster index arrays of the lines, one per partition with correlated outcomes."""
        return [np.arange(self.line_count), self.documents, self.blocks, self.coarse_blocks]

    @property
    def line_count(self) -> int:
        return len(self.first_segments)

    @property
    def repeated_count(self) -> int:
        """The number of segments that duplicate an earlier segment's source and references."""
        return len(self.line_indices) - self.line_count

    def compute_line_means(self, values: np.ndarray) -> np.ndarray:
        """Return, for each line, the mean of `values` over its segments."""
        return np.bincount(self.line_indices, values) / np.bincount(self.line_indices)

    def mark_lines(self, mask: np.ndarray) -> np.ndarray:
        """Return, for each line, whether `mask` is set for any of its segments."""
        return np.bincount(self.line_indices, mask) > 0

    def compute_line_outcomes(self, outcomes: np.ndarray) -> np.ndarray:
        """Return, for each line, the majority of its segments' `outcomes`: 1, 0 or -1."""
        return np.sign(np.bincount(self.line_indices, outcomes)).astype(int)


@dataclass(frozen=True)
class Breakdown:
    """The judge's outcomes for two systems by stratum. A field with one stratum is empty.

    Attributes:
        genres: The outcomes by genre.
        languages: The outcomes by language pair.
        lengths: The outcomes by the minimum and maximum word count of the sources in a bin.
        documents: The columns `wins`, `ties` and `losses` by document, in descending order of
            wins minus losses.
    """

    genres: dict[str, OutcomeSummary]
    languages: dict[str, OutcomeSummary]
    lengths: dict[tuple[int, int], OutcomeSummary]
    documents: pd.DataFrame


def compute_breakdown(table: pd.DataFrame, outcomes: np.ndarray, units: SamplingUnits) -> Breakdown:
    """Aggregate `outcomes` by the `genre`, `lp`, `source` length and `doc_id` in `table`."""
    lines = table.iloc[units.first_segments].reset_index(drop=True)
    outcomes = units.compute_line_outcomes(outcomes)

    def summarise_strata(keys: pd.Series | list[pd.Series]) -> dict:
        strata = {key: rows.index.to_numpy() for key, rows in lines.groupby(keys)}
        return {
            key: OutcomeSummary.from_outcomes(outcomes[indices], units.clusters[indices])
            for key, indices in strata.items()
            if len(strata) > 1
        }

    word_counts = lines["source"].map(lambda text: sum(map(is_word, tokenise_text(text))))
    bin_count = min(_MAX_LENGTH_BIN_COUNT, len(lines) // _MIN_LINES_PER_LENGTH_BIN)
    bin_edges = np.quantile(word_counts, np.arange(1, bin_count) / max(1, bin_count))
    bins = word_counts.groupby(np.searchsorted(bin_edges, word_counts))
    lengths = summarise_strata([bins.transform("min"), bins.transform("max")])
    indicators = pd.DataFrame(outcomes[:, None] == [1, 0, -1], columns=["wins", "ties", "losses"])
    documents = indicators.groupby(lines["doc_id"], sort=False).sum()
    order = np.argsort((documents["losses"] - documents["wins"]).to_numpy(), kind="stable")
    documents = documents.iloc[order if 1 < len(documents) < len(lines) else []]
    genres, languages = summarise_strata(lines["genre"]), summarise_strata(lines["lp"])
    return Breakdown(genres, languages, lengths, documents)
