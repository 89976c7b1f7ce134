"""Features of lexical overlap with the reference: the metrics, and counts of unmatched tokens."""

from collections import Counter
from itertools import groupby, pairwise
from math import log

import regex

from nodeele.features import FeatureGroup, apply_log1p, count_unmatched_items
from nodeele.metrics.base import TranslationContext, divide_or_zero
from nodeele.metrics.lexical import BLEU, CHRF, METEOR, WER, LexicalMetric
from nodeele.text.tokenisation import TokenisedText

DIGIT_RUN = regex.compile(r"\d+")
_SENTENCE_END = regex.compile(r"[.!?।؟][\"'»«“”’)]*(?: |$)|[。！？]")
_MAX_SHORT_STEM_LENGTH = 3
_MIN_LONG_WORD_LENGTH = 5
_LOG_LENGTH_RATIO_TOLERANCE = 0.2


def _create_metric_group(metric: LexicalMetric, description: str) -> FeatureGroup:
    group = FeatureGroup(metric.name, lambda context: [metric.score_segment(context)], "H")
    return group.add_features(**{metric.name: description})


def _count_letters(stems: Counter[str]) -> int:
    return sum(len(stem) * count for stem, count in stems.items())


def _count_short_stems(stems: Counter[str]) -> int:
    return sum(count for stem, count in stems.items() if len(stem) <= _MAX_SHORT_STEM_LENGTH)


def _measure_longest_unmatched_run(stems: list[str], other_stems: Counter[str]) -> int:
    runs = groupby(stems, other_stems.__contains__)
    return max((len(list(run)) for is_matched, run in runs if not is_matched), default=0)


def _compare_stems(context: TranslationContext) -> list[float]:
    translation, reference = context.translation, context.reference
    actual, expected = Counter(translation.stems), Counter(reference.stems)
    extra, missing = actual - expected, expected - actual
    return [
        # The letter count approximates rarity without corpus statistics.
        divide_or_zero(_count_letters(extra), _count_letters(actual)),
        divide_or_zero(_count_letters(missing), _count_letters(expected)),
        *apply_log1p(
            _count_short_stems(extra),
            _count_short_stems(missing),
            max(0, count_unmatched_items(translation.words, reference.words)[0] - extra.total()),
            _measure_longest_unmatched_run(translation.stems, expected),
            _measure_longest_unmatched_run(reference.stems, actual),
            *count_unmatched_items(pairwise(translation.stems), pairwise(reference.stems)),
        ),
    ]


def _compare_lengths(context: TranslationContext) -> list[float]:
    log_ratio = log((1 + len(context.translation.string)) / (1 + len(context.reference.string)))
    tolerances = 0, _LOG_LENGTH_RATIO_TOLERANCE
    return [max(0.0, sign * log_ratio - tolerance) for tolerance in tolerances for sign in (-1, 1)]


def _count_copied_words(context: TranslationContext) -> list[float]:
    source, reference = set(context.source.words), set(context.reference.words)
    words = context.translation.words
    copied = [word for word in words if word in source and word not in reference and word.isalpha()]
    long_count = sum(len(word) >= _MIN_LONG_WORD_LENGTH for word in copied)
    return apply_log1p(len(copied), long_count, len((source & reference).difference(words)))


def _compare_numbers(context: TranslationContext) -> list[float]:
    texts = context.translation, context.reference, context.source
    translation, reference, source = (set(DIGIT_RUN.findall(text.string)) for text in texts)
    actual, expected = ({word for word in text.words if word[0].isdigit()} for text in texts[:2])
    added, lost = translation - reference - source, (reference & source) - translation
    return apply_log1p(len(added), len(lost), len(actual ^ expected))


def _compare_capitalisation(context: TranslationContext) -> list[float]:
    texts = context.translation, context.reference
    capitalised = [[token for token in text.tokens if token[0].isupper()] for text in texts]
    acronyms = ([t for t in tokens if len(t) > 1 and t.isupper()] for tokens in capitalised)
    cased_count, _ = count_unmatched_items(*(text.tokens for text in texts))
    uncased_count, _ = count_unmatched_items(*(text.lowercase_tokens for text in texts))
    unmatched_counts = *count_unmatched_items(*capitalised), *count_unmatched_items(*acronyms)
    return apply_log1p(*unmatched_counts, cased_count - uncased_count)


def _compare_sentence_counts(context: TranslationContext) -> list[float]:
    texts = context.translation, context.reference, context.source
    translation, reference, source = (len(_SENTENCE_END.findall(text.string)) for text in texts)
    return apply_log1p(translation, abs(translation - reference), max(0, source - translation))


def count_excess_trigram_repeats(text: TokenisedText, baseline: TokenisedText) -> int:
    """Return the repeated word trigram count of `text` minus that of `baseline`, at least 0."""
    return max(0, _count_trigram_repeats(text.words) - _count_trigram_repeats(baseline.words))


def _count_trigram_repeats(words: list[str]) -> int:
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    return len(trigrams) - len(set(trigrams))


def _count_repetitions(context: TranslationContext) -> list[float]:
    expected = Counter(context.reference.stems)
    extra = Counter(context.translation.stems) - expected
    long_stems = [stem for stem in extra.keys() & expected if len(stem) > _MAX_SHORT_STEM_LENGTH]
    trigram_count = count_excess_trigram_repeats(context.translation, context.reference)
    return apply_log1p(trigram_count, sum(extra[stem] for stem in long_stems))


GROUPS = (
    FeatureGroup("bleu_with_parts", BLEU.compute_components, "H").add_features(
        bleu="sacrebleu's sentence BLEU with effective order, 0 to 100",
        **{f"bleu_{n}gram": f"BLEU's smoothed {n}-gram precision" for n in range(1, 5)},
        bleu_brevity="BLEU's brevity penalty",
    ),
    _create_metric_group(
        METEOR, "nltk's METEOR with the target language's stemmer and no synonyms, 0 to 1"
    ),
    _create_metric_group(WER, "Token edits per reference token"),
    _create_metric_group(CHRF, "chrF2, 0 to 100"),
    FeatureGroup("stem_overlap", _compare_stems, "H").add_features(
        extra_stem_share="Fraction of its stem characters in stems absent from the reference",
        missing_stem_share="Fraction of the reference's stem characters in missing stems",
        extra_short_words="Extra stems of up to three characters (log)",
        missing_short_words="Missing stems of up to three characters (log)",
        other_inflections="Words that match the reference by stem only (log)",
        longest_extra_run="Longest run of stems absent from the reference (log)",
        longest_missing_run="Longest run of reference stems that are missing (log)",
        extra_bigrams="Stem bigrams absent from the reference (log)",
        missing_bigrams="Stem bigrams of the reference that are missing (log)",
    ),
    FeatureGroup("length_gaps", _compare_lengths).add_features(
        shorter_by="Log ratio of the reference's character count to its count, or 0 if negative",
        longer_by="Log ratio of its character count to the reference's, or 0 if negative",
        much_shorter_by="The part of `shorter_by` above 0.2",
        much_longer_by="The part of `longer_by` above 0.2",
    ),
    FeatureGroup("carried_over", _count_copied_words).add_features(
        untranslated_words="Source words that it contains and the reference does not (log)",
        untranslated_long_words="`untranslated_words` of at least five characters (log)",
        lost_shared_words="Missing words that are in both the source and the reference (log)",
    ),
    FeatureGroup("numbers", _compare_numbers).add_features(
        added_digits="Digit runs in neither the source nor the reference (log)",
        lost_digits="Missing digit runs that are in both the source and the reference (log)",
        number_spellings="Numeric tokens in exactly one of it and the reference (log)",
    ),
    FeatureGroup("capitals", _compare_capitalisation).add_features(
        extra_capitalised="Capitalised words absent from the reference (log)",
        missing_capitalised="Capitalised reference words that are missing (log)",
        extra_acronyms="Uppercase words absent from the reference (log)",
        missing_acronyms="Uppercase reference words that are missing (log)",
        other_case="Tokens that match the reference only case-insensitively (log)",
    ),
    FeatureGroup("sentences", _compare_sentence_counts).add_features(
        sentence_ends="Sentence-final punctuation marks (log)",
        sentence_gap="Absolute difference from the reference's sentence count (log)",
        lost_sentences="The source's sentence count minus its count, or 0 if negative (log)",
    ),
    FeatureGroup("repetition", _count_repetitions).add_features(
        repeated_trigrams="Repeated word trigrams in excess of the reference's (log)",
        overused_words="Excess occurrences of reference stems of at least four characters (log)",
    ),
)
