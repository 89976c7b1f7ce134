"""Word rarity, and the features that need only the source and the translation."""

import gzip
from collections.abc import Callable
from functools import cache, lru_cache
from math import log, log10

import regex
from rapidfuzz.distance import Indel

from nodeele.features import FeatureGroup, apply_log1p
from nodeele.features.overlap import DIGIT_RUN, count_excess_trigram_repeats
from nodeele.features.surface import get_final_punctuation
from nodeele.metrics.base import TranslationContext, divide_or_zero
from nodeele.text.tokenisation import TokenisedText

# The rarity of a word with a frequency of one in a million.
RARE_WORD_THRESHOLD = 5.0
_MAX_SHORT_WORD_LENGTH = 3
_LETTER = regex.compile(r"\p{L}")
# Just below the minimum frequency in wordfreq's small lists.
_UNLISTED_FREQUENCY = 3e-7
# Up to this CLDR distance, two tags name one language. wordfreq itself accepts 60, and so would
# look up Swahili in the English list.
_MAX_TAG_DISTANCE = 5
# The distance of Croatian and Bosnian from their common list, `sh`.
_SERBO_CROATIAN_DISTANCE = 9
_HANGUL_WORD = regex.compile(r"\p{Hangul}{2,30}")


@cache
def build_rarity_function(language: str) -> Callable[[str], float]:
    """Return a function from a word to its rarity, from about 0.3 for "the" to 5.5.

    Pass words in their original case: Turkish has special case rules for `I` and `İ`. If wordfreq
    has no list for `language`, rarity is estimated from the word's length.
    """
    import langcodes
    import wordfreq
    from wordfreq.preprocess import preprocess_text

    if (list_language := _match_list_language(language)) is None:
        return lambda word: min(5.5, 0.6 * (len(word) if word < "\u2e80" else 3 * len(word)))
    frequencies = wordfreq.get_frequency_dict(list_language, "small")
    tag = langcodes.get(list_language)
    simplified_characters = _load_simplified_characters() if list_language == "zh" else {}

    @lru_cache(1 << 17)
    def get_rarity(word: str) -> float:
        key = preprocess_text(word, tag).translate(simplified_characters)
        frequency = frequencies.get(key)
        if frequency is None and list_language == "ko" and _HANGUL_WORD.fullmatch(key):
            frequency = _estimate_korean_frequency(key, frequencies)
        return -log10(frequency or _UNLISTED_FREQUENCY) - 1

    return get_rarity


def _match_list_language(language: str) -> str | None:
    """Return the tag of wordfreq's list for `language`, or None if it has none."""
    import langcodes
    import wordfreq

    available = sorted(wordfreq.available_languages("small"))
    if language in available:
        return language
    if not langcodes.tag_is_valid(language):
        return None
    match, distance = langcodes.closest_match(language, available)
    max_distance = _SERBO_CROATIAN_DISTANCE if match == "sh" else _MAX_TAG_DISTANCE
    return match if distance <= max_distance else None


def _load_simplified_characters() -> dict[int, str]:
    """Load wordfreq's map from Traditional to Simplified Chinese characters."""
    # Importing `wordfreq.chinese` for it would require jieba.
    import msgpack  # type: ignore[import-untyped]
    from wordfreq.util import data_path

    with gzip.open(data_path("_chinese_mapping.msgpack.gz")) as file:
        return msgpack.load(file, strict_map_key=False)


def _estimate_korean_frequency(word: str, frequencies: dict[str, float]) -> float | None:
    """Split `word` into its most probable morphemes, and combine their frequencies.

    The Korean list contains morphemes. wordfreq segments with MeCab, which is optional, and
    a feature must not depend on what is installed. The formula is wordfreq's: 1/f = sum(1/f_i).
    """
    # By prefix length: the best segmentation's probability, and its sum of inverse frequencies.
    best = {0: (1.0, 0.0)}
    for end in range(1, len(word) + 1):
        if candidates := [
            (probability * frequency, inverse_sum + 1 / frequency)
            for start, (probability, inverse_sum) in best.items()
            if (frequency := frequencies.get(word[start:end]))
        ]:
            best[end] = max(candidates)
    return max(_UNLISTED_FREQUENCY, 1 / best[len(word)][1]) if len(word) in best else None


def _compute_rarities(text: TokenisedText, language: str) -> list[float]:
    return list(map(build_rarity_function(language), filter(_LETTER.match, text.cased_words)))


def _compute_vocabulary_statistics(text: TokenisedText, language: str) -> list[float]:
    rarities = _compute_rarities(text, language)
    return [
        divide_or_zero(sum(rarities), len(rarities)),
        divide_or_zero(sum(rarity > RARE_WORD_THRESHOLD for rarity in rarities), len(rarities)),
        divide_or_zero(sum(token[0].isupper() for token in text.tokens), len(text.words)),
        divide_or_zero(len(set(text.words)), len(text.words)),
    ]


def _measure_source(context: TranslationContext) -> list[float]:
    return _compute_vocabulary_statistics(context.source, context.source_language)


def _measure_translation(context: TranslationContext) -> list[float]:
    return _compute_vocabulary_statistics(context.translation, context.target_language)


def _compare_with_source(context: TranslationContext) -> list[float]:
    texts = translation, source = context.translation, context.source
    source_words = set(source.words)
    copied = [word for word in translation.words if word in source_words and word.isalpha()]
    common_words = {t for t in source.tokens if t.islower() and len(t) > _MAX_SHORT_WORD_LENGTH}
    names = {token.lower() for token in source.tokens[1:] if token[0].isupper()}
    digits, source_digits = (set(DIGIT_RUN.findall(text.string)) for text in texts)
    total_rarity = sum(_compute_rarities(translation, context.target_language))
    source_total_rarity = sum(_compute_rarities(source, context.source_language))
    return [
        divide_or_zero(len(copied), len(translation.words)),
        Indel.normalized_similarity(translation.string, source.string),
        log((1 + total_rarity) / (1 + source_total_rarity)),
        get_final_punctuation(translation.string) == get_final_punctuation(source.string),
        *apply_log1p(
            sum(word in common_words for word in copied),
            len(names.difference(translation.words)),
            len(digits - source_digits),
            len(source_digits - digits),
            count_excess_trigram_repeats(translation, source),
        ),
    ]


_VOCABULARY = {
    "mean_rarity": "Mean word rarity, from wordfreq's frequencies",
    "rare_word_share": "Fraction of words that are rare or unlisted",
    "capitalised_share": "Fraction of words that are capitalised",
    "distinct_word_share": "Type-token ratio",
}
GROUPS = (
    FeatureGroup("source_vocabulary", _measure_source, "H", "source").add_features(**_VOCABULARY),
    FeatureGroup("vocabulary", _measure_translation).add_features(**_VOCABULARY),
    FeatureGroup("against_source", _compare_with_source).add_features(
        copied_share="Fraction of its words that are in the source",
        source_similarity="Normalised longest common character subsequence with the source",
        content_to_source="Log ratio of its total word rarity to the source's",
        source_last_mark="1 if its final punctuation equals the source's, or neither has any",
        copied_common_words="Copied lowercase source words of at least four characters (log)",
        source_names_lost="Capitalised source words that are missing (log)",
        digits_not_in_source="Digit runs absent from the source (log)",
        source_digits_lost="Digit runs of the source that are missing (log)",
        trigrams_beyond_source="Repeated word trigrams in excess of the source's (log)",
    ),
)
