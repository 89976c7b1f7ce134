"""Unicode and whitespace normalisation, with offset maps between raw and normalised text."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

NORMALISATION = "nfc+spaces"
MAX_CHARACTERS = 100_000
# JSON and Python strings can contain these, but UTF-8 cannot encode them.
SURROGATE_CODE_POINT = re.compile("[\ud800-\udfff]")
# A whitespace run between words, or one character that `normalise_text` retains.
_RETAINED_UNIT = re.compile(r"(?P<space>[\s\u200b][\s\u200b\ufeff\0]*)|[^\ufeff\0]")


def describe_excess_length(text: str) -> str:
    """Return the predicate of an error message for a `text` longer than `MAX_CHARACTERS`."""
    return (
        f"has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
        "Split it into shorter segments."
    )


def normalise_text(text: str) -> str:
    """Return `text` in NFC, stripped, with each run of Unicode whitespace as one space."""
    # `str.split` handles all spaces but the two of zero width. pandas truncates strings at NUL.
    words = text.replace("\u200b", " ").replace("\ufeff", "").replace("\0", "").split()
    return unicodedata.normalize("NFC", " ".join(words))


class NormalisedText(NamedTuple):
    """A normalised text with its offset map. All spans are half-open.

    Attributes:
        text: The result of `normalise_text`.
        raw_starts: For each character of `text`, the start offset of its origin in the raw text.
        raw_ends: The corresponding end offsets.
    """

    text: str
    raw_starts: Sequence[int]
    raw_ends: Sequence[int]

    def to_normalised_span(self, raw_start: int, raw_end: int) -> tuple[int, int]:
        """Return the span of `text` whose characters originate in `raw_start:raw_end`."""
        start = bisect_right(self.raw_ends, raw_start)
        return start, bisect_left(self.raw_starts, raw_end) if raw_start < raw_end else start

    def to_raw_span(self, start: int, end: int) -> tuple[int, int]:
        """Return the span of the raw text in which `text[start:end]` originates."""
        raw_end = self.raw_ends[end - 1] if end else 0
        return self.raw_starts[start] if start < end else raw_end, raw_end


def normalise_with_offsets(text: str) -> NormalisedText:
    """Normalise `text`, and record the origin of each resulting character.

    Args:
        text: The raw text.

    Returns:
        The result of `normalise_text` with its offset map. Characters that NFC composes or
        reorders all map to their entire combining sequence.
    """
    normalised = normalise_text(text)
    if normalised == text:
        return NormalisedText(text, range(len(text)), range(1, len(text) + 1))
    spans: list[tuple[int, int]] = []
    for sequence, raw_spans in _split_combining_sequences(text):
        composed = unicodedata.normalize("NFC", sequence)
        full_span = raw_spans[0][0], raw_spans[-1][1]
        spans += raw_spans if composed == sequence else [full_span] * len(composed)
    del spans[len(normalised) :]  # Trailing whitespace.
    return NormalisedText(normalised, [start for start, _ in spans], [end for _, end in spans])


def _split_combining_sequences(text: str) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    """Yield the substrings that NFC transforms independently, with each character's raw span."""
    sequence = ""
    raw_spans: list[tuple[int, int]] = []
    for unit in _RETAINED_UNIT.finditer(text):
        character = " " if unit["space"] else unit[0]
        if not sequence and unit["space"]:
            continue
        if sequence and _is_composition_boundary(sequence, character):
            yield sequence, raw_spans
            sequence, raw_spans = "", []
        sequence += character
        raw_spans.append(unit.span())
    if sequence:
        yield sequence, raw_spans


def _is_composition_boundary(prefix: str, character: str) -> bool:
    if character.isascii():
        return True
    if unicodedata.combining(unicodedata.normalize("NFD", character)[0]):
        return False
    # Hangul jamo and some Indic vowel signs compose although their combining class is 0.
    parts = (unicodedata.normalize("NFC", part) for part in (prefix, character))
    return unicodedata.is_normalized("NFC", "".join(parts))


def map_lowercase_offsets(text: str, start: int, end: int) -> tuple[int, int]:
    """Return the offsets in `text` of the non-empty substring `text.lower()[start:end]`."""
    # The lowercase form of İ has two characters.
    ends = list(accumulate(len(character.lower()) for character in text))
    return bisect_right(ends, start), bisect_left(ends, end) + 1
