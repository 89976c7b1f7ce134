"""The built-in judge's features: similarities to the references, from 0 to 1, higher is better.

They are normalised by length, so their weights transfer between corpora. Each is the maximum over
the references, and so is independent of their order.
"""

from collections.abc import Callable, Container, Sequence
from functools import lru_cache
from itertools import compress
from operator import itemgetter, not_

from rapidfuzz import process
from rapidfuzz.distance import Indel

from nodeele.features import FeatureGroup, mark_matched_items
from nodeele.features.source import build_rarity_function
from nodeele.metrics.base import TranslationContext, divide_or_zero
from nodeele.metrics.risks import run_check
from nodeele.text.sacrebleu_adapter import compute_chrf_score
from nodeele.text.tokenisation import UNSPACED_CHARACTER, TokenisedText, has_unspaced_script

# Additive smoothing of a length, so that one error does not dominate a two-word segment.
_LENGTH_SMOOTHING = 5
_NEAR_MISS_SIMILARITY = 0.79
# Recall has nine times the weight, as in METEOR, because rewarding precision rewards omissions.
_BETA = 3
_RISK_CHECK_NAMES = ("number", "negation", "untranslated", "markup")
_get_prefix = itemgetter(slice(4))
_NGRAM_ORDERS = (3, 4)
# Up to this many characters, substring search is faster than building a set of n-grams.
_MAX_SEARCH_LENGTH = 600

type _ReferenceScorer = Callable[[TranslationContext, TokenisedText], list[float]]


def _select_unmatched_tokens(tokens: Sequence[str], other_tokens: Sequence[str]) -> list[str]:
    return list(compress(tokens, map(not_, mark_matched_items(tokens, other_tokens))))


def _compute_f3(precision: float, recall: float) -> float:
    return divide_or_zero((1 + _BETA**2) * precision * recall, _BETA**2 * precision + recall)


def _score_error_count(error_count: int, reference: TokenisedText) -> float:
    """Return 1 minus `error_count` per token of `reference`, smoothed and clipped at 0."""
    return max(0.0, 1 - error_count / (len(reference.tokens) + _LENGTH_SMOOTHING))


@lru_cache(maxsize=16)
def _compute_word_weights(text: TokenisedText, language: str) -> list[float]:
    return list(map(build_rarity_function(language), text.cased_words))


@lru_cache(maxsize=1 << 17)
def _extract_ngrams(word: str, order: int) -> tuple[str, ...]:
    word = f" {word} "
    return tuple({word[start : start + order] for start in range(max(1, len(word) - order + 1))})


class _WordIndex:
    """The words of a text, their prefixes and their character n-grams, for repeated lookups."""

    def __init__(self, text: TokenisedText) -> None:
        self.words, self.prefixes = set(text.words), list(map(_get_prefix, text.words))
        joined_words = f" {' '.join(self.words)} "
        self.ngrams: Container[str] = joined_words
        if len(joined_words) > _MAX_SEARCH_LENGTH:
            ngram_lists = (_extract_ngrams(word, n) for word in self.words for n in _NGRAM_ORDERS)
            self.ngrams = set().union(*ngram_lists)


_get_word_index = lru_cache(maxsize=16)(_WordIndex)


@lru_cache(maxsize=16)
def _is_unspaced(text: TokenisedText) -> bool:
    string = text.string
    return has_unspaced_script(string) and 4 * len(UNSPACED_CHARACTER.findall(string)) > len(string)


def _compute_character_f3(context: TranslationContext) -> list[float]:
    scores, spaced_scores = [], []
    for index, statistics in enumerate(context.get_chrf_statistics()):
        scores.append(compute_chrf_score(statistics, beta=_BETA))
        # In unspaced scripts, spaces around numbers are optional, and a bigram approximates a word.
        if _is_unspaced(context.references[index]):
            spaced_scores.append(compute_chrf_score(statistics, 2, _BETA))
        else:
            spaced_statistics = context.get_chrf_statistics(10, include_spaces=True)[index]
            spaced_scores.append(compute_chrf_score(spaced_statistics, 10, _BETA))
    return [max(scores) / 100, max(spaced_scores) / 100]


def _compute_coverage(text: TokenisedText, other: TokenisedText, language: str) -> list[float]:
    """Return the rarity-weighted fraction of `text` in `other`, by stem, prefix and n-grams."""
    weights, other_index = _compute_word_weights(text, language), _get_word_index(other)
    prefixes = _get_word_index(text).prefixes
    covered_weights = [
        sum(compress(weights, mark_matched_items(text.stems, other.stems))),
        sum(compress(weights, mark_matched_items(prefixes, other_index.prefixes))),
    ]
    # A word that `other` contains is fully covered, so only the others are split into n-grams.
    other_words, has_ngram = other_index.words, other_index.ngrams.__contains__
    unmatched = [p for p in zip(text.words, weights, strict=True) if p[0] not in other_words]
    total_weight = sum(weights)
    for order in _NGRAM_ORDERS:
        uncovered_weight = 0.0
        for word, weight in unmatched:
            ngrams = _extract_ngrams(word, order)
            uncovered_weight += weight * (len(ngrams) - sum(map(has_ngram, ngrams))) / len(ngrams)
        covered_weights.append(max(0.0, total_weight - uncovered_weight))
    return [divide_or_zero(weight, total_weight) for weight in covered_weights]


def _score_content_words(context: TranslationContext, reference: TokenisedText) -> list[float]:
    precisions = _compute_coverage(context.translation, reference, context.target_language)
    recalls = _compute_coverage(reference, context.translation, context.target_language)
    return list(map(_compute_f3, precisions, recalls, strict=True))


def _score_content_amount(context: TranslationContext, reference: TokenisedText) -> list[float]:
    texts, language = (context.translation, reference), context.target_language
    totals = [_LENGTH_SMOOTHING + sum(_compute_word_weights(text, language)) for text in texts]
    length_ratio = divide_or_zero(len(context.translation.string), len(reference.string))
    return [min(totals) / max(totals), min(1.0, length_ratio)]


def _score_punctuation(context: TranslationContext, reference: TokenisedText) -> list[float]:
    punctuation = context.translation.punctuation_tokens
    extra = _select_unmatched_tokens(punctuation, reference.punctuation_tokens)
    copied_count = sum(mark_matched_items(extra, context.source.punctuation_tokens))
    return [_score_error_count(len(extra), reference), _score_error_count(copied_count, reference)]


def _score_word_forms(context: TranslationContext, reference: TokenisedText) -> list[float]:
    """Return a score that penalises partial word matches with `reference` (inflection errors)."""
    extra = _select_unmatched_tokens(context.translation.words, reference.words)
    missing = _select_unmatched_tokens(reference.words, context.translation.words)
    similarities = process.cdist(
        extra, missing, scorer=Indel.normalized_similarity, score_cutoff=_NEAR_MISS_SIMILARITY
    )
    return [_score_error_count(int(similarities.any(axis=1).sum()), reference)]


def _score_capitalised_words(context: TranslationContext, reference: TokenisedText) -> list[float]:
    capitalised = [token for token in reference.tokens if token[0].isupper()]
    missing = _select_unmatched_tokens(capitalised, context.translation.tokens)
    acronym_count = sum(len(token) > 1 and token.isupper() for token in missing)
    return [1 - len(missing) / (len(capitalised) + 1), _score_error_count(acronym_count, reference)]


def _score_copied_words(context: TranslationContext, reference: TokenisedText) -> list[float]:
    translatable = set(context.source.words).difference(reference.words)
    copied = [word for word in context.translation.words if word in translatable and word.isalpha()]
    return [_score_error_count(len(copied), reference)]


def _score_risks(context: TranslationContext) -> list[float]:
    span_count = sum(len(run_check(context, name) or ()) for name in _RISK_CHECK_NAMES)
    return [max(_score_error_count(span_count, reference) for reference in context.references)]


def _create_max_group(name: str, score_reference: _ReferenceScorer) -> FeatureGroup:
    """Return a group whose values are the maxima of `score_reference` over the references."""

    def compute_maxima(context: TranslationContext) -> list[float]:
        first, *others = [score_reference(context, reference) for reference in context.references]
        return list(map(max, first, *others, strict=True)) if others else first

    return FeatureGroup(name, compute_maxima, "H")


GROUPS = (
    FeatureGroup("character_match", _compute_character_f3, "H").add_features(
        character_f3="chrF3, from 0 to 1",
        spaced_character_f3="chrF3 with spaces and order 10, or with order 2 in unspaced scripts",
    ),
    _create_max_group("content_words", _score_content_words).add_features(
        stem_f3="F3 over stems, with each word weighted by its rarity",
        beginning_f3="Rarity-weighted F3 over four-character word prefixes",
        trigram_f3="Rarity-weighted F3 over each word's character trigrams",
        fourgram_f3="Rarity-weighted F3 over each word's character 4-grams",
    ),
    _create_max_group("amount_of_content", _score_content_amount).add_features(
        content_ratio="Minimum over maximum of its and the reference's total word rarity",
        length_reached="Its character count over the reference's, clipped at 1",
    ),
    _create_max_group("stray_punctuation", _score_punctuation).add_features(
        no_stray_marks="1 minus the extra punctuation tokens per reference token",
        no_copied_marks="1 minus the extra punctuation tokens from the source per reference token",
    ),
    _create_max_group("word_forms", _score_word_forms).add_features(
        no_near_misses="1 minus the words similar to a missing word per reference token",
    ),
    _create_max_group("names", _score_capitalised_words).add_features(
        capitalised_recall="Recall of the reference's capitalised words",
        acronyms_kept="1 minus the missing acronyms per reference token",
    ),
    _create_max_group("words_translated", _score_copied_words).add_features(
        no_copied_words="1 minus the untranslated source words per reference token",
    ),
    FeatureGroup("risk_flags", _score_risks, "H").add_features(
        no_risks="1 minus the number, negation, untranslated and markup spans per reference token",
    ),
)
