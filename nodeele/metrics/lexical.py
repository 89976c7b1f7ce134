"""BLEU, chrF, METEOR and WER at segment level and at corpus level."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import regex
from rapidfuzz.distance import Levenshtein

from nodeele.corpus.pairing import Segment
from nodeele.metrics import base
from nodeele.metrics.base import Metric, MetricScores, TranslationContext, divide_or_zero
from nodeele.process import import_without_dependencies
from nodeele.text import sacrebleu_adapter as adapter
from nodeele.text.chrf import CHRF_ORDER
from nodeele.text.language import get_target_language
from nodeele.text.sacrebleu_adapter import compute_chrf_score, get_sacrebleu_version
from nodeele.text.tokenisation import TokenisedText, get_stemmer

_SCRIPT_TOKENISERS = {
    "char": regex.compile(r"[\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"),
    "zh": regex.compile(r"\p{Han}"),
    "13a": regex.compile(r"[\p{Latin}\p{Cyrillic}]"),
    "intl": regex.compile(r"(?V1)[\p{L}--\p{Latin}--\p{Cyrillic}]"),
}
_LANGUAGE_TOKENISERS = {
    **dict.fromkeys(["zh", "zho", "cmn", "yue"], "zh"),
    **dict.fromkeys(["ja", "jpn", "th", "tha", "lo", "lao", "km", "khm", "my", "mya"], "char"),
    # 13a does not split off the punctuation of these scripts, such as Greek « » and ·.
    **dict.fromkeys(["el", "ell", "ar", "fa", "ur", "he", "hy", "am", "ko"], "intl"),
    **dict.fromkeys(["hi", "bn", "mr", "ne", "pa"], "intl"),
}
_MECAB_LANGUAGES = {"ja": "ja-mecab", "jpn": "ja-mecab", "ko": "ko-mecab", "kor": "ko-mecab"}
# By sentence-level tokeniser, for text with no language pair.
_MECAB_SCRIPTS = {
    "char": ("ja-mecab", regex.compile(r"[\p{Hiragana}\p{Katakana}]")),
    "intl": ("ko-mecab", regex.compile(r"\p{Hangul}")),
}
_MIN_SCRIPT_FRACTION = 0.1
_REFERENCE_SAMPLE_SIZE = 200


@lru_cache(maxsize=256)
def select_sentence_tokeniser(language: str, reference: str) -> str:
    """Return sentence BLEU's tokeniser for `language`, or else for the script of `reference`."""
    if language in _LANGUAGE_TOKENISERS or get_stemmer(language).is_snowball:
        return _LANGUAGE_TOKENISERS.get(language, "13a")
    counts = {name: len(script.findall(reference)) for name, script in _SCRIPT_TOKENISERS.items()}
    # Unspaced text contains Latin names and terms, each of which has many letters.
    if 10 * (counts["char"] + counts["zh"]) > counts["13a"] + counts["intl"]:
        return "char" if counts["char"] else "zh"
    return "intl" if counts["intl"] > counts["13a"] else "13a"


class CorpusTokeniser(NamedTuple):
    """The tokeniser of corpus BLEU. It is sacrebleu's default if `caveat` is empty."""

    name: str
    caveat: str = ""


# By target language.
type Tokenisers = dict[str, CorpusTokeniser]


def select_corpus_tokenisers(segments: Sequence[Segment]) -> Tokenisers:
    """Return corpus BLEU's tokeniser for each target language of `segments`."""
    references: dict[str, list[str]] = defaultdict(list)
    for segment in segments:
        references[get_target_language(segment.language_pair)].extend(segment.references)
    return {tag: _select_corpus_tokeniser(tag, texts) for tag, texts in references.items()}


def _select_corpus_tokeniser(language: str, references: list[str]) -> CorpusTokeniser:
    sample = " ".join(references[:: 1 + len(references) // _REFERENCE_SAMPLE_SIZE])
    sentence_tokeniser = select_sentence_tokeniser(language, sample)
    name, mecab = sentence_tokeniser.replace("intl", "13a"), _MECAB_LANGUAGES.get(language)
    if not language and sentence_tokeniser in _MECAB_SCRIPTS:
        candidate, script = _MECAB_SCRIPTS[sentence_tokeniser]
        if len(script.findall(sample)) > _MIN_SCRIPT_FRACTION * len(sample):
            mecab = candidate
    if mecab and adapter.is_tokeniser_installed(mecab):
        return CorpusTokeniser(mecab)
    caveat = f"BLEU uses the tokeniser {name}, and is not comparable with scores from sacrebleu's"
    if mecab:
        return CorpusTokeniser(name, f"{caveat} default, {mecab}. Install the extra mecab for it.")
    if name == "char":
        return CorpusTokeniser(name, f"{caveat} default, 13a, which needs spaces between words.")
    return CorpusTokeniser(name)


class CorpusSettings(NamedTuple):
    """The properties of a test set that corpus-level signatures record."""

    target_language: str
    bleu_tokeniser: str
    reference_counts: set[int]


class LexicalMetric(Metric, Protocol):
    """A metric that scores one `TranslationContext` per call, so it can run in the feature pass.

    A segment score equals the feature of the same name. A corpus score is a percentage.
    """

    display_name: str
    statistic_count: int
    higher_is_better: bool = True
    needs_reference: bool = True
    decimal_places: int = 1

    def score_segment(self, context: TranslationContext) -> float:
        """Return the segment-level score of `context`."""

    def compute_statistics(self, context: TranslationContext, tokeniser: str) -> Sequence[float]:
        """Return `statistic_count` sufficient statistics. `tokeniser` is that of corpus BLEU."""

    def aggregate_statistics(self, statistics: np.ndarray) -> float:
        """Return the corpus score for `statistics`, which has one row per translation."""

    def format_corpus_signature(self, settings: CorpusSettings) -> str:
        """Return the signature of a corpus score that was computed with `settings`."""

    def score_translations(self, translations: pd.DataFrame) -> MetricScores:
        """Return the segment score and the sufficient statistics of each row."""
        segments = base.group_into_segments(translations)
        compute_row = partial(self._compute_row, select_corpus_tokenisers(segments))
        rows = np.array(base.map_contexts(compute_row, segments))
        return MetricScores(rows[:, 0], statistics=rows[:, 1:])

    def _compute_row(self, tokenisers: Tokenisers, context: TranslationContext) -> list[float]:
        tokeniser = tokenisers[context.target_language].name
        return [self.score_segment(context), *self.compute_statistics(context, tokeniser)]


def _sum_counts(statistics: np.ndarray) -> list[int]:
    return statistics.sum(axis=0).astype(np.int64).tolist()


class Bleu(LexicalMetric):
    name, display_name, statistic_count = "bleu", "BLEU", 10

    @property
    def signature(self) -> str:
        return f"case:mixed|eff:yes|tok:by-language|smooth:exp|version:{get_sacrebleu_version()}"

    def compute_components(self, context: TranslationContext) -> list[float]:
        """Return sentence BLEU for `context`, its 4 n-gram precisions and its brevity penalty."""
        tokeniser = select_sentence_tokeniser(context.target_language, context.reference.string)
        statistics = self.compute_statistics(context, tokeniser)
        bleu = adapter.compute_bleu_score(statistics, is_sentence_level=True)
        return [bleu.score, *bleu.precisions, bleu.bp]

    def score_segment(self, context: TranslationContext) -> float:
        return self.compute_components(context)[0]

    def compute_statistics(self, context: TranslationContext, tokeniser: str) -> list[int]:
        # As in sacrebleu, an empty reference counts as a reference here and in chrF.
        references = tuple([reference.string for reference in context.references])
        return adapter.compute_bleu_statistics(context.translation.string, references, tokeniser)

    def aggregate_statistics(self, statistics: np.ndarray) -> float:
        return adapter.compute_bleu_score(_sum_counts(statistics), is_sentence_level=False).score

    def format_corpus_signature(self, settings: CorpusSettings) -> str:
        return adapter.format_bleu_signature(settings.bleu_tokeniser, settings.reference_counts)


class Chrf(LexicalMetric):
    name, display_name, statistic_count = "chrf", "chrF", 3 * CHRF_ORDER

    @property
    def signature(self) -> str:
        return f"case:mixed|eff:yes|nc:6|nw:0|space:no|version:{get_sacrebleu_version()}"

    def score_segment(self, context: TranslationContext) -> float:
        return max(map(compute_chrf_score, context.get_chrf_statistics()))

    def compute_statistics(self, context: TranslationContext, tokeniser: str) -> list[int]:
        return max(context.get_chrf_statistics(), key=compute_chrf_score)

    def aggregate_statistics(self, statistics: np.ndarray) -> float:
        return compute_chrf_score(_sum_counts(statistics))

    def format_corpus_signature(self, settings: CorpusSettings) -> str:
        return adapter.format_chrf_signature(settings.reference_counts)


class _EmptyWordNet:
    """A WordNet stub with no synsets. WordNet is English-only and requires a download."""

    def synsets(self, word: str) -> tuple[()]:
        return ()


@cache
def _get_meteor_scorer() -> Callable[..., Any]:
    # METEOR uses neither dependency, and they take five times as long to import as nltk itself.
    import_without_dependencies("nltk", "scipy.stats", "sklearn")
    from nltk.translate.meteor_score import meteor_score

    return partial(meteor_score, wordnet=_EmptyWordNet())


def compute_meteor(translation: TokenisedText, references: Iterable[TokenisedText]) -> float:
    """Return nltk's METEOR, from 0 to 1, with the stemmer of `translation` and no synonyms."""
    reference_tokens = [reference.lowercase_tokens for reference in references]
    scorer = _get_meteor_scorer()
    return scorer(reference_tokens, translation.lowercase_tokens, stemmer=translation.stemmer)


# The feature and the corpus statistic request the same score in succession.
_compute_cached_meteor = lru_cache(maxsize=4)(compute_meteor)


class Meteor(LexicalMetric):
    name, display_name, statistic_count = "meteor", "METEOR", 1
    signature = "tok:unicode+icu|stem:snowball|synonyms:none"

    def score_segment(self, context: TranslationContext) -> float:
        return _compute_cached_meteor(context.translation, context.references)

    def compute_statistics(self, context: TranslationContext, tokeniser: str) -> list[float]:
        return [self.score_segment(context.drop_empty_references())]

    def aggregate_statistics(self, statistics: np.ndarray) -> float:
        return 100 * fmean(statistics[:, 0].tolist())

    def format_corpus_signature(self, settings: CorpusSettings) -> str:
        stemmer = get_stemmer(settings.target_language)
        return f"mean|tok:unicode+icu|stem:{stemmer.name}|synonyms:none"


def _count_token_edits(context: TranslationContext) -> tuple[int, int]:
    """Return edit distance and token count for the reference of `context` with minimum WER."""
    tokens = context.translation.tokens
    counts = ((Levenshtein.distance(tokens, r.tokens), len(r.tokens)) for r in context.references)
    return min(counts, key=lambda count: (divide_or_zero(*count), count))


class WordErrorRate(LexicalMetric):
    name, display_name, statistic_count = "wer", "WER", 2
    higher_is_better = False
    signature = "tok:unicode+icu|case:mixed"

    def score_segment(self, context: TranslationContext) -> float:
        return divide_or_zero(*_count_token_edits(context))

    def compute_statistics(self, context: TranslationContext, tokeniser: str) -> tuple[int, int]:
        return _count_token_edits(context.drop_empty_references())

    def aggregate_statistics(self, statistics: np.ndarray) -> float:
        return 100 * divide_or_zero(*_sum_counts(statistics))

    def format_corpus_signature(self, settings: CorpusSettings) -> str:
        return f"corpus|{self.signature}"


BLEU, CHRF, METEOR, WER = Bleu(), Chrf(), Meteor(), WordErrorRate()
