"""Surface features: lengths, string similarity, noise, punctuation and typography."""

from collections.abc import Callable
from itertools import pairwise

import regex
from rapidfuzz.distance import Indel

from nodeele.features import FeatureGroup, Subject, apply_log1p, count_unmatched_items, prefix_name
from nodeele.metrics.base import TranslationContext, divide_or_zero
from nodeele.text.tokenisation import TokenisedText

_LENGTHS = {
    "words": "Length in words",
    "characters": "Length in characters",
    "longest_word": "Length of the longest word",
}
_NOISE = {
    "repeated_words": "Words that occurred earlier in the text",
    "doubled_words": "Words that repeat the word just before",
    "special_characters": "Punctuation marks and symbols",
}
_BRACKETS = (("(", ")"), ("[", "]"), ("«", "»"), ("（", "）"))
_TYPOGRAPHY = {
    "spaces_before_marks": (r" [,.;:!?)%]|\( ", "Spaces before a closing mark or after `(`"),
    "missing_spaces": (r"\p{Ll}[,.;:!?]\p{L}", "Marks between two letters, with no space"),
    "straight_quotes": ('"', "Typewriter quotation marks"),
    "typographic_quotes": ("[„“”«»]", "Curly and angled quotation marks"),
    "commas": (",", "Commas"),
    "hyphens": ("-", "Hyphens"),
}
_TYPOGRAPHY_PATTERNS = [regex.compile(pattern) for pattern, _ in _TYPOGRAPHY.values()]
_NON_ASCII_LETTER = regex.compile(r"[^\P{L}a-zA-Z]")


def _describe_ratios(denominator: str) -> dict[str, str]:
    return {
        f"{name}_to_{denominator}": f"{description} over the {denominator}'s, each plus one"
        for name, description in _LENGTHS.items()
    }


def _compute_lengths(text: TokenisedText) -> tuple[int, int, int]:
    return len(text.words), len(text.string), max(map(len, text.words), default=0)


def _compute_length_ratios(text: TokenisedText, other: TokenisedText) -> list[float]:
    lengths = zip(_compute_lengths(text), _compute_lengths(other), strict=True)
    return [(1 + length) / (1 + other_length) for length, other_length in lengths]


def _measure_reference(context: TranslationContext) -> list[float]:
    reference = context.reference
    return [*_compute_lengths(reference), *_compute_length_ratios(reference, context.source)]


def _compare_lengths(context: TranslationContext) -> list[float]:
    others = context.source, context.reference
    return [ratio for text in others for ratio in _compute_length_ratios(context.translation, text)]


def _compute_string_similarity(context: TranslationContext) -> tuple[float, ...]:
    translation, reference = context.translation, context.reference
    suffixes, expected = ({word[-3:] for word in text.words} for text in (translation, reference))
    return (
        Indel.normalized_similarity(translation.lowercase_tokens, reference.lowercase_tokens),
        Indel.normalized_similarity(translation.string, reference.string),
        divide_or_zero(len(suffixes & expected), len(suffixes | expected)),
    )


def _count_noise(text: TokenisedText) -> tuple[int, int, int]:
    words = text.words
    doubled_count = sum(first == second for first, second in pairwise(words))
    return len(words) - len(set(words)), doubled_count, len(text.punctuation_tokens)


def get_final_punctuation(text: str) -> str:
    """Return the last character of `text`, or "" if it is alphanumeric."""
    return "" if text[-1:].isalnum() else text[-1:]


def _compare_punctuation(context: TranslationContext) -> list[float]:
    translation, reference = context.translation, context.reference
    punctuation = translation.punctuation_tokens
    return [
        *apply_log1p(
            *count_unmatched_items(punctuation, reference.punctuation_tokens),
            *count_unmatched_items(punctuation, context.source.punctuation_tokens),
            len(set(punctuation) - set(reference.punctuation_tokens)),
        ),
        get_final_punctuation(translation.string) == get_final_punctuation(reference.string),
        translation.string[:1].isupper() == reference.string[:1].isupper(),
    ]


def _count_typographic_marks(context: TranslationContext) -> list[float]:
    text = context.translation.string
    unclosed_count = sum(abs(text.count(left) - text.count(right)) for left, right in _BRACKETS)
    unclosed_count += sum(map(text.count, '"„“”')) % 2
    return apply_log1p(unclosed_count, *(len(p.findall(text)) for p in _TYPOGRAPHY_PATTERNS))


def _compare_letters(context: TranslationContext) -> list[float]:
    translation, reference = context.translation.string, context.reference.string
    return apply_log1p(
        *count_unmatched_items(*map(_NON_ASCII_LETTER.findall, (translation, reference))),
        len(set(translation.lower()).difference(reference.lower(), context.source.string.lower())),
    )


def _create_text_group(
    subject: Subject, name: str, measure_text: Callable[[TokenisedText], tuple[int, ...]]
) -> FeatureGroup:
    """Return a group whose values are the result of `measure_text` for the text `subject`."""
    return FeatureGroup(
        prefix_name(subject, name),
        lambda context: measure_text(getattr(context, subject)),
        "H" if subject == "source" else "A",
        subject,
    )


# The paper's string and noise features.
PAPER_GROUPS = (
    _create_text_group("source", "length", _compute_lengths).add_features(**_LENGTHS),
    FeatureGroup("reference_length", _measure_reference, subject="reference").add_features(
        **_LENGTHS, **_describe_ratios("source")
    ),
    _create_text_group("translation", "length", _compute_lengths).add_features(**_LENGTHS),
    FeatureGroup("length_ratios", _compare_lengths).add_features(
        **_describe_ratios("source"), **_describe_ratios("reference")
    ),
    FeatureGroup("similarity", _compute_string_similarity).add_features(
        segment_similarity="Normalised longest common token subsequence with the reference",
        character_similarity="Normalised longest common character subsequence with the reference",
        suffix_similarity="Jaccard index of its and the reference's three-character suffixes",
    ),
    _create_text_group("source", "noise", _count_noise).add_features(**_NOISE),
    _create_text_group("reference", "noise", _count_noise).add_features(**_NOISE),
    _create_text_group("translation", "noise", _count_noise).add_features(**_NOISE),
)
TYPOGRAPHY_GROUPS = (
    FeatureGroup("punctuation", _compare_punctuation).add_features(
        extra_marks="Punctuation tokens absent from the reference (log)",
        missing_marks="Punctuation tokens of the reference that are missing (log)",
        marks_not_in_source="Punctuation tokens absent from the source (log)",
        source_marks_lost="Punctuation tokens of the source that are missing (log)",
        new_kinds_of_mark="Distinct punctuation characters absent from the reference (log)",
        same_last_mark="1 if its final punctuation equals the reference's, or neither has any",
        same_first_case="1 if it starts in the same letter case as the reference",
    ),
    FeatureGroup("typography", _count_typographic_marks).add_features(
        unclosed_marks="Unpaired brackets and quotation marks (log)",
        **{name: f"{description} (log)" for name, (_, description) in _TYPOGRAPHY.items()},
    ),
    FeatureGroup("letters", _compare_letters).add_features(
        extra_letters="Non-ASCII letters absent from the reference (log)",
        missing_letters="Non-ASCII letters of the reference that are missing (log)",
        foreign_characters="Distinct characters in neither the source nor the reference (log)",
    ),
)
