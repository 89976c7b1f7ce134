"""Highlighting of tokens that differ from the reference or have a low probability."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import regex
from rapidfuzz.distance import Indel

from nodeele.qe.token_scores import TokenScores, find_token_offsets
from nodeele.text.tokenisation import tokenise_with_offsets

# Highlight bits. An OMITS run is empty, and marks where reference words are missing.
DIFFERS, OMITS, UNCERTAIN, VERY_UNCERTAIN = 1, 2, 4, 8
CSS_CLASSES = {DIFFERS: "differs", OMITS: "omits", UNCERTAIN: "doubt", VERY_UNCERTAIN: "doubt-more"}
# Upper limits on the probability of a word's least likely token.
UNCERTAINTY_THRESHOLDS = {UNCERTAIN: 0.1, VERY_UNCERTAIN: 0.01}
RIGHT_TO_LEFT = regex.compile(r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]")
_RIGHT_TO_LEFT_LANGUAGES = frozenset({"ar", "ckb", "dv", "fa", "he", "ps", "sd", "ug", "ur", "yi"})
_LEFT_TO_RIGHT = regex.compile(r"\p{Bidi_Class=L}")


@dataclass(frozen=True)
class HighlightedText:
    """A text split into character runs, each with a highlight bitmask."""

    runs: list[tuple[str, int]]
    # From the language or the majority of letters, since the first may be in a foreign name.
    direction: str

    def to_list(self) -> list[str | int]:
        """Return a list of the text direction, then each run's substring and highlight bitmask."""
        return [self.direction, *(part for run in self.runs for part in run)]


def highlight_text(
    text: str, language: str, reference: str = "", scores: TokenScores | None = None
) -> HighlightedText:
    """Split `text` into highlighted runs, from its diff with `reference` and its token `scores`."""
    direction = "ltr"
    if not text.isascii() and RIGHT_TO_LEFT.search(text):
        is_majority = 2 * len(RIGHT_TO_LEFT.findall(text)) > len(_LEFT_TO_RIGHT.findall(text))
        if is_majority or language.split("-")[0] in _RIGHT_TO_LEFT_LANGUAGES:
            direction = "rtl"
    if not text or not (reference or scores):
        return HighlightedText([(text, 0)] * bool(text), direction)
    words, starts, ends = _tokenise_cached(text)
    marks, gaps = [0] * len(words), set()
    if reference:
        word_index = reference_index = 0
        for block in Indel.editops(words, _tokenise_cached(reference)[0]).as_matching_blocks():
            marks[word_index : block.a] = [DIFFERS] * (block.a - word_index)
            if block.a == word_index and block.b > reference_index:
                gaps.add(word_index)
            word_index, reference_index = block.a + block.size, block.b + block.size
    if scores and scores.tokens:
        for word, mark in _find_uncertain_words(scores, text, starts, ends).items():
            marks[word] |= mark

    # A run continues over the spaces between words with the same marks.
    run_starts = [i for i in range(1, len(words)) if marks[i] != marks[i - 1] or i in gaps]
    runs: list[tuple[str, int]] = []
    for first, stop in pairwise([0, *run_starts, len(words)]):
        runs += [("", OMITS)] * (first in gaps)
        runs.append((text[starts[first] : ends[stop - 1]], marks[first]))
        runs.append((text[ends[stop - 1] : starts[stop] if stop < len(words) else None], 0))
    runs += [("", OMITS)] * (len(words) in gaps)
    return HighlightedText(_merge_plain_runs(runs), direction)


# All outputs of a segment share its reference.
_tokenise_cached = lru_cache(maxsize=8)(tokenise_with_offsets)


def _find_uncertain_words(
    scores: TokenScores, text: str, starts: list[int], ends: list[int]
) -> dict[int, int]:
    marks: dict[int, int] = {}
    token_spans = find_token_offsets(scores.tokens, text)
    for mark, threshold in UNCERTAINTY_THRESHOLDS.items():
        for token in np.flatnonzero(scores.logprobs < math.log(threshold)):
            start, end = token_spans[token]
            # A token that is only a space belongs to the word after it.
            first = np.searchsorted(ends, start, "right")
            last = np.searchsorted(starts, max(end, start + 1))
            marks |= dict.fromkeys(range(first, last), mark)
    return marks


def _merge_plain_runs(runs: list[tuple[str, int]]) -> list[tuple[str, int]]:
    merged: list[tuple[str, int]] = []
    for text, mark in runs:
        if merged and mark == merged[-1][1] == 0:
            merged[-1] = merged[-1][0] + text, 0
        elif text or mark:
            merged.append((text, mark))
    return merged
