import random

import pytest

from nodeele.text.normalisation import normalise_text, normalise_with_offsets

# Whitespace, deleted characters, combining marks, Hangul jamo, Indic vowel signs that compose, and
# characters that NFC expands or replaces.
ALPHABET = (
    "ae \t\xa0\x1f\u200b\ufeff\0\u0301\u0323\u1100\u1161\u11a8\u0b47\u0b3e\u0958\u0f73\u212b😀"
)


@pytest.mark.parametrize(
    ("raw_text", "raw_substring", "substring"),
    [
        ("Take 5 mg", "5 mg", "5 mg"),
        ("  Take \t 5\xa0\xa0mg ", "5\xa0\xa0mg", "5 mg"),
        ("\ufeffcafe\u0301 au  lait", "cafe\u0301", "café"),
        ("cafe\u0301 au  lait", "lait", "lait"),
        ("\u1112\u1161\u11ab \u1100\u1173\u11af", "\u1100\u1173\u11af", "글"),
    ],
)
def test_offset_map_converts_spans_in_both_directions(raw_text, raw_substring, substring):
    normalised = normalise_with_offsets(raw_text)
    raw_start, start = raw_text.index(raw_substring), normalised.text.index(substring)
    raw_span, span = (raw_start, raw_start + len(raw_substring)), (start, start + len(substring))
    assert normalised.to_normalised_span(*raw_span) == span
    assert normalised.to_raw_span(*span) == raw_span


def test_offset_map_preserves_empty_spans():
    normalised = normalise_with_offsets(" a   b ")
    spans = [normalised.to_normalised_span(offset, offset) for offset in (0, 3, 7)]
    assert spans == [(0, 0), (1, 1), (3, 3)]
    assert [normalised.to_raw_span(*span) for span in spans] == [(0, 0), (2, 2), (6, 6)]
    assert normalise_with_offsets("  ").to_raw_span(0, 0) == (0, 0)


def test_offset_map_locates_each_character_of_random_text():
    rng = random.Random(0)
    for _ in range(3000):
        raw_text = "".join(rng.choices(ALPHABET, k=rng.randrange(12)))
        text, raw_starts, raw_ends = normalise_with_offsets(raw_text)
        assert text == normalise_text(raw_text)
        assert list(raw_starts) == sorted(raw_starts)
        for character, start, end in zip(text, raw_starts, raw_ends, strict=True):
            assert character in normalise_text(f"x{raw_text[start:end]}x")
