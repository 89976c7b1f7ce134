"""Running the input checks on lines, table rows or a corpus, and the audit that reports them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd

from nodeele.corpus.agreement import Agreement
from nodeele.corpus.columns import SEGMENT_KEY, SIDES
from nodeele.corpus.corpus import MIN_CORPUS_PAIRS, MIN_RELIABLE_PAIRS, Corpus
from nodeele.corpus.identity import compute_pairs_digest, format_name_list
from nodeele.corpus.labels import LABELS, find_reversed_judgments, is_significantly_negative
from nodeele.corpus.pairing import index_translations
from nodeele.corpus.validation import Finding, enforce_findings
from nodeele.corpus.validation.alignment import find_misalignments
from nodeele.corpus.validation.displacement import find_maximum_subarray
from nodeele.corpus.validation.languages import find_language_mismatches
from nodeele.corpus.validation.markup import find_subword_marks, find_wrappers
from nodeele.corpus.validation.roles import find_reference_copies, find_source_mismatches
from nodeele.corpus.validation.texts import AlignedTexts, compute_similarities, split_table_rows
from nodeele.errors import InputError
from nodeele.text.chrf import compute_chrf_statistics
from nodeele.text.sacrebleu_adapter import compute_chrf_score

_MAX_LABEL_ROWS = 5000
_MIN_DOCUMENT_COUNT = 10
_MIN_AGREEMENT, _MIN_SHARED_PAIRS = 0.2, 20


@dataclass(frozen=True)
class ValidationOptions:
    allow_input_mismatch: bool = False
    # Without references in the result, an output that equals one is not circular.
    uses_references: bool = True
    # The language pair that a trained model assumes for rows that have none.
    model_language_pair: str = ""


def validate_corpus(corpus: Corpus, options: ValidationOptions) -> tuple[str, ...]:
    """Run all input checks on a corpus. Its pairs are derived only if it has labels.

    Args:
        corpus: The corpus to check.
        options: Which checks apply, and whether a mismatch is allowed.

    Returns:
        The input warnings.

    Raises:
        InputError: `corpus` has no pairs, or a mismatch is found and not allowed.
    """
    if corpus.paired_translations.empty:
        raise InputError("The corpus has no pairs (the minimum is 1). Check its row filter.")
    findings = check_table_rows(corpus.paired_translations, options)
    if len(corpus.judgments) and not any(finding.is_mismatch for finding in findings):
        findings += _find_shifted_labels(corpus)
    return enforce_findings([*corpus.reading_findings, *findings], options.allow_input_mismatch)


def check_table_rows(rows: pd.DataFrame, options: ValidationOptions) -> list[Finding]:
    """Return the findings on `rows`, which have the columns of `Corpus.translations`."""
    return [finding for texts in split_table_rows(rows) for finding in check_texts(texts, options)]


def check_texts(texts: AlignedTexts, options: ValidationOptions) -> list[Finding]:
    texts = replace(texts, references=[column for column in texts.references if any(column.texts)])
    columns = [texts.source, *texts.references, *texts.outputs]
    findings = [finding for column in columns for finding in find_subword_marks(column)]
    findings += [f for column in columns[1:] for f in find_wrappers(column, texts.source)]
    # These defects would mislead the other checks.
    if findings := findings or find_source_mismatches(texts):
        return findings
    findings += find_language_mismatches(texts, options.model_language_pair)
    findings += find_misalignments(texts)
    if options.uses_references:
        findings += find_reference_copies(texts)
    return findings


def _find_shifted_labels(corpus: Corpus) -> list[Finding]:
    """Detect `label` values in `corpus` that match the texts better at a row offset of 1 or -1."""
    rows = np.flatnonzero(~corpus.is_scored)[:_MAX_LABEL_ROWS]
    preferences, pairs = corpus.preference[rows], corpus.pairs.iloc[rows]
    if not preferences.any():
        return []
    references = np.array([texts[0] if texts else "" for texts in pairs["references"]], object)
    texts_a, texts_b = pairs[["translation_a", "translation_b"]].to_numpy().T
    margins = compute_similarities(texts_a, references) - compute_similarities(texts_b, references)
    margins = np.sign(margins)
    preferences, margins = preferences - preferences.mean(), margins - margins.mean()
    for offset, direction in {1: "below", -1: "above"}.items():
        shifted, in_place = preferences * np.roll(margins, -offset), preferences * margins
        fits_adjacent_row = is_significantly_negative(-shifted, z_threshold=4)
        if fits_adjacent_row and is_significantly_negative(in_place - shifted):
            start = find_maximum_subarray(shifted - in_place).start
            message = (
                f"{corpus.row_locations[pairs['row_a'].iloc[start]]}: the column label is shifted "
                f"from about here: labels fit the texts of the row {direction}. Look for a "
                "lost or added cell."
            )
            return [Finding(message)]
    return []


@dataclass(frozen=True)
class PairStatistics:
    """The counts of a set of judged pairs, and the agreement of their annotators."""

    pair_count: int
    decisive_count: int
    label_counts: dict[str, int]
    segment_count: int
    document_count: int
    agreement: Agreement | None

    @classmethod
    def from_corpus(cls, corpus: Corpus) -> Self:
        pairs = corpus.pairs
        return cls(
            len(pairs),
            int(corpus.is_decisive.sum()),
            {label: int((pairs["label"] == label).sum()) for label in LABELS},
            len(pairs.drop_duplicates(SEGMENT_KEY)),
            pairs["doc_id"][pairs["doc_id"] != ""].nunique(),
            Agreement.from_corpus(corpus),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys of the JSON output."""
        keys = "pairs", "decisive", "labels", "segments", "documents", "agreement"
        return dict(zip(keys, asdict(self).values(), strict=True))


@dataclass(frozen=True)
class Audit:
    """The result of `audit_corpus`.

    Attributes:
        counts: The statistics of all judged pairs.
        unjudged_count: The number of input rows without a label or a score.
        language_pairs: The stated language pairs.
        genres: The statistics of each genre.
        systems: Each system's numbers of `wins`, `ties` and `losses`.
        warnings: The likely defects.
        notes: How the input was interpreted.
        digest: The hash of the pairs, for the signature.
    """

    counts: PairStatistics
    unjudged_count: int
    language_pairs: list[str]
    genres: dict[str, PairStatistics]
    systems: dict[str, dict[str, int]]
    warnings: list[str]
    notes: list[str]
    digest: str


def audit_corpus(corpus: Corpus) -> Audit:
    """Count the pairs of a corpus, and run all input checks as warnings.

    Args:
        corpus: Judged or unjudged pairs.

    Returns:
        The statistics and the warnings.

    Raises:
        InputError: `corpus` has no pairs.
    """
    input_warnings = validate_corpus(corpus, ValidationOptions(True, not corpus.no_reference))
    judged = corpus.select_pairs(corpus.pairs["label"].isin(LABELS))
    counts = PairStatistics.from_corpus(judged)
    warnings = [
        *input_warnings,
        *filter(None, [find_reversed_judgments(corpus, _compute_chrf_margins(corpus))]),
        *corpus.input_warnings,
        *_check_empty_texts(corpus),
        *_check_duplicates(corpus),
        *_check_agreement(counts.agreement),
        *_check_sample_size(counts),
    ]
    genres = {
        genre: PairStatistics.from_corpus(judged.select_pairs(judged.pairs["genre"] == genre))
        for genre in ([] if judged.genres == [""] else judged.genres)
    }
    return Audit(
        counts,
        corpus.unjudged_count,
        list(filter(None, corpus.language_pairs)),
        genres,
        _count_outcomes(judged),
        warnings,
        [note for note in corpus.notes if note not in corpus.input_warnings],
        compute_pairs_digest(corpus.pairs),
    )


def _compute_chrf_margins(corpus: Corpus) -> np.ndarray:
    """Return chrF of A minus chrF of B for each pair of `corpus`, maximised over references."""
    segments, indices = index_translations(corpus.pairs)
    statistics = compute_chrf_statistics(
        [pair for s in segments for pair in product(s.translations, s.references or [""])]
    )
    reference_counts = [len(s.references) or 1 for s in segments for _ in s.translations]
    starts = np.cumsum(reference_counts) - reference_counts
    scores = np.maximum.reduceat(list(map(compute_chrf_score, statistics)), starts)
    return scores[indices[:, 0]] - scores[indices[:, 1]]


def _count_outcomes(corpus: Corpus) -> dict[str, dict[str, int]]:
    counts: Counter[tuple[str, str]] = Counter()
    for side, other_side in (SIDES, SIDES[::-1]):
        outcomes = corpus.pairs["label"].map({side: "wins", "tie": "ties", other_side: "losses"})
        counts.update(zip(corpus.pairs[f"system_{side}"].tolist(), outcomes.tolist(), strict=True))
    kinds = "wins", "ties", "losses"
    return {system: {kind: counts[system, kind] for kind in kinds} for system in corpus.systems}


def _describe_rows(corpus: Corpus, *row_groups: pd.Series) -> str:
    """Return the number of distinct input rows in `row_groups`, with the first locations."""
    rows = np.unique(np.concatenate(row_groups))
    first, *others = corpus.row_locations[rows[:6]]
    # The file is named once.
    prefix = first.rpartition(" ")[0] + " "
    locations = [first, *(location.removeprefix(prefix) for location in others)]
    return f"{len(rows):,} ({format_name_list(locations)})"


def _check_empty_texts(corpus: Corpus) -> Iterator[str]:
    pairs = corpus.pairs
    row_groups = [pairs[f"row_{side}"][pairs[f"translation_{side}"] == ""] for side in SIDES]
    if any(map(len, row_groups)):
        yield f"Rows with an empty translation: {_describe_rows(corpus, *row_groups)}."
    masks = {"source": pairs["source"] == "", "reference": pairs["references"].map(len) == 0}
    for name, is_empty in masks.items():
        if is_empty.any():
            rows = _describe_rows(corpus, pairs["row_a"][is_empty], pairs["row_b"][is_empty])
            yield f"Rows with an empty {name}, which `cv` and `train` refuse: {rows}."


def _check_duplicates(corpus: Corpus) -> Iterator[str]:
    if corpus.repeated_rows:
        rows = _describe_rows(corpus, pd.Series(corpus.repeated_rows))
        yield (
            f"Duplicate rows, in which one annotator judges the same again: {rows}. If they are by "
            "different people or are different segments, say so in the column annotator or seg_id."
        )
    # Scored tables are exempt: raters often give equal texts different scores.
    is_inconsistent = ~corpus.has_different_texts & (corpus.preference != 0) & ~corpus.is_scored
    if is_inconsistent.any():
        rows = _describe_rows(corpus, corpus.pairs["row_a"][is_inconsistent])
        yield f"Rows that prefer one of two equal texts: {rows}."


def _check_agreement(agreement: Agreement | None) -> list[str]:
    if agreement is None:
        return []
    kappas = [k for k in agreement.kappas if k.pairs >= _MIN_SHARED_PAIRS and k.kappa is not None]
    warnings = [
        f"{k.a} and {k.b} agree less than by chance (kappa {k.kappa:.2f}). Has one of them "
        "reversed the coding?"
        for k in kappas
        if (k.kappa or 0) < -_MIN_AGREEMENT
    ]
    value = agreement.coefficient
    if not warnings and kappas and value is not None and value < _MIN_AGREEMENT:
        return [f"The annotators agree little ({value:.2f}), which limits what a judge can learn."]
    return warnings


def _check_sample_size(counts: PairStatistics) -> Iterator[str]:
    prefix = f"Too few pairs to conclude much: {counts.decisive_count:,} are decisive"
    if counts.decisive_count < MIN_CORPUS_PAIRS:
        yield f"{prefix}, and `cv` and `train` need {MIN_CORPUS_PAIRS}."
        return
    if counts.decisive_count < MIN_RELIABLE_PAIRS:
        # Of the 95% interval at an accuracy of 50%, in percentage points.
        half_width = 98 / np.sqrt(counts.decisive_count)
        yield f"{prefix}, so an accuracy will be uncertain by about {half_width:.0f} points."
    if 0 < counts.document_count < _MIN_DOCUMENT_COUNT:
        yield (
            f"Documents are too few ({counts.document_count}) for ten folds to keep each whole, so "
            "accuracy on new documents may be lower than `cv` finds."
        )
