"""Detection of a swapped source and reference, and of columns that are copies of another."""

import numpy as np
import pandas as pd

from nodeele.corpus.validation import Finding
from nodeele.corpus.validation.languages import are_languages_different
from nodeele.corpus.validation.texts import AlignedTexts, TextColumn, compute_similarities
from nodeele.errors import Parameter
from nodeele.text.language import get_source_language, get_target_language

_SAMPLE_SIZE = 64
_MIN_SEGMENTS = 4
_EITHER_SIDE = "translation_a or translation_b"
_COPY_FRACTION = 0.9
# Independent translations of a shorter text are often equal.
_MIN_COPY_BYTES = 16
# A count leads the report where this fraction of the references, and as many, are copied.
_PARTIAL_COPY_FRACTION, _MIN_PARTIAL_COPIES = 0.15, 8
_EXCHANGE_MARGIN, _CHANCE_MARGIN, _EXCHANGE_FRACTION = 0.05, 0.02, 0.6
# A source and reference that are this similar may be of one language, as in post-editing.
_MAX_TRANSLATION_SIMILARITY = 0.75


def find_source_mismatches(texts: AlignedTexts) -> list[Finding]:
    """Detect a reference in `texts` that equals the source or is swapped with it."""
    source, language_pair = texts.source, texts.language_pair
    for reference in texts.references:
        sample = reference.sample_rows(_SAMPLE_SIZE)
        if _is_copy(_match_texts(sample, [source]), sample):
            return [
                Finding(
                    f"{reference.get_location(0)} onwards: {reference.name} has the same text as "
                    f"{source.name}. The source is given as the reference, or the reverse. "
                    + _format_role_hint()
                )
            ]
    is_monolingual = get_source_language(language_pair) == get_target_language(language_pair) != ""
    if not texts.references or is_monolingual:
        return []
    reference = texts.references[0]
    samples = [output.sample_rows(_SAMPLE_SIZE) for output in texts.outputs]
    # An engine that copies its input says nothing about which column is which.
    votes = [
        _vote_for_exchange(sample, source, reference)
        for sample in samples
        if len(sample) >= _MIN_SEGMENTS and not _is_copy(_match_texts(sample, [source]), sample)
    ]
    if sum(votes) <= 0:
        return []
    return [
        Finding(
            f"{source.get_location(0)} onwards: the outputs resemble {source.name}, not "
            f"{reference.name}, so the two look exchanged. {_format_role_hint()}"
        )
    ]


def _format_role_hint() -> str:
    return (
        f"Give the original as the source ({Parameter('sources')}) and a human translation as the "
        f"reference ({Parameter('references')})."
    )


def find_reference_copies(texts: AlignedTexts) -> list[Finding]:
    """Detect outputs in `texts` that equal a reference: a mismatch if in nearly all rows."""
    candidates = [(output, _match_texts(output, texts.references)) for output in texts.outputs]
    if texts.references and texts.sides and not any(_is_copy(m, c) for c, m in candidates):
        # With shuffled sides, the copy is in one column in some rows and in the other in the rest.
        first, second = texts.sides
        is_second = _match_texts(second, texts.references)
        either = TextColumn(
            _EITHER_SIDE,
            np.where(is_second, second.texts, first.texts),
            first.segment_indices,
            first.locations,
        ).select_rows(first.texts != second.texts)
        if _is_copy(matches := _match_texts(either, texts.references), either):
            candidates = [(either, matches)]
    findings = []
    for column, matches in candidates:
        evidence = matches[_select_copy_evidence(column)] if matches.any() else matches
        is_copy = _is_copy(matches, column)
        # A copy that has rows for a small part of the test set does not decide the whole result.
        is_mismatch = is_copy and (
            column.name == _EITHER_SIDE or 2 * len(column) > len(texts.source)
        )
        if is_copy or evidence.sum() >= max(
            _MIN_PARTIAL_COPIES, _PARTIAL_COPY_FRACTION * len(evidence)
        ):
            consequence = (
                "The comparison is circular: a copy of the reference always wins. Use an "
                "independent reference, leave that system out, or train with "
                f"{Parameter('no_reference', True)}."
                if is_mismatch
                else "If the reference was made from it, as by post-editing, every measure here "
                "favours it."
            )
            location = column.get_location(int(matches.argmax()))
            message = (
                f"{location}: {column.name} equals the reference in "
                f"{matches.sum():,} of {len(matches):,} rows ({matches.mean():.0%}), first here. "
            )
            findings.append(Finding(message + consequence, is_mismatch))
    return findings


def _match_texts(column: TextColumn, others: list[TextColumn]) -> np.ndarray:
    """Return whether each text of `column` equals the aligned one in `others`, ignoring spaces."""
    matches = np.zeros(len(column), bool)
    for other in others:
        pairs = zip(column.texts, other.texts[column.segment_indices], strict=True)
        matches |= np.array(
            [a[-1:] == b[-1:] != "" and a.replace(" ", "") == b.replace(" ", "") for a, b in pairs],
            bool,
        )
    return matches


def _select_copy_evidence(column: TextColumn) -> np.ndarray:
    """Return a mask of the non-duplicate texts of `column` that reach the minimum length."""
    is_long = [len(text.encode(errors="replace")) >= _MIN_COPY_BYTES for text in column.texts]
    return np.array(is_long, bool) & ~pd.Index(column.texts, object).duplicated()


def _is_copy(matches: np.ndarray, column: TextColumn) -> bool:
    if matches.sum() < max(_MIN_SEGMENTS, _COPY_FRACTION * (column.texts != "").sum()):
        return False
    evidence = matches[_select_copy_evidence(column)]
    return bool(evidence.sum() >= max(_MIN_SEGMENTS, _COPY_FRACTION * len(evidence)))


def _vote_for_exchange(output: TextColumn, source: TextColumn, reference: TextColumn) -> int:
    """Return 1 if `output` resembles `source`, -1 if it resembles `reference`, and else 0."""
    output = output.select_rows(reference.texts[output.segment_indices] != "")
    if len(output) < _MIN_SEGMENTS:
        return 0
    sources, references = (c.prefixes[output.segment_indices] for c in (source, reference))
    if compute_similarities(sources, references).mean() > _MAX_TRANSLATION_SIMILARITY:
        return 0
    to_source, to_reference = (
        compute_similarities(output.prefixes, column) for column in (sources, references)
    )
    if np.median(to_reference - to_source) > 0:
        return -1
    # An output in a third language may share its script and names with the source.
    chance = compute_similarities(output.prefixes, np.roll(sources, len(sources) // 2))
    is_closer = to_source > np.maximum(to_reference + _EXCHANGE_MARGIN, chance + _CHANCE_MARGIN)
    return int(
        is_closer.mean() >= _EXCHANGE_FRACTION and not are_languages_different(source, output)
    )
