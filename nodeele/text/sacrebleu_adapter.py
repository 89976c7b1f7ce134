"""All calls to sacrebleu, which is imported on first use.

Its public API cannot reuse a reference's n-grams or score summed statistics, so this module calls
private methods. The tests compare the results with those of the public API.
"""

from collections.abc import Sequence
from copy import copy
from functools import cache, lru_cache
from typing import Any

from nodeele.text.chrf import CHRF_ORDER


@cache
def _get_chrf_scorer(order: int, beta: int) -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF(char_order=order, beta=beta)


@cache
def _get_bleu_scorer(tokeniser: str, effective_order: bool) -> Any:
    from sacrebleu.metrics import BLEU

    return BLEU(tokenize=tokeniser, effective_order=effective_order)


def compute_chrf_score(statistics: Sequence[int], order: int = CHRF_ORDER, beta: int = 2) -> float:
    """Return chrF, from 0 to 100, for the `statistics` of a segment or their sum over a corpus."""
    return _get_chrf_scorer(order, beta)._compute_f_score(statistics)


def _tokenise_for_bleu(text: str, tokeniser: str) -> str:
    if tokeniser == "13a":
        # No rule of 13a matches across a space, and words recur more often than lines do.
        return " ".join(map(_tokenise_word_with_13a, text.split()))
    return _get_bleu_scorer(tokeniser, True).tokenizer(text)


@lru_cache(maxsize=1 << 17)
def _tokenise_word_with_13a(word: str) -> str:
    return word if word.isalnum() else _get_bleu_scorer("13a", True).tokenizer(word)


@lru_cache(maxsize=8)
def _extract_reference_ngrams(references: tuple[str, ...], tokeniser: str) -> Any:
    tokenised = [_tokenise_for_bleu(reference, tokeniser) for reference in references]
    return _get_bleu_scorer(tokeniser, True)._extract_reference_info(tokenised)


@lru_cache(maxsize=4)
def compute_bleu_statistics(
    translation: str, references: tuple[str, ...], tokeniser: str
) -> list[int]:
    """Return BLEU's sufficient statistics for `translation` against `references`."""
    return _get_bleu_scorer(tokeniser, True)._compute_segment_statistics(
        _tokenise_for_bleu(translation, tokeniser), _extract_reference_ngrams(references, tokeniser)
    )


def compute_bleu_score(statistics: Sequence[int], is_sentence_level: bool) -> Any:
    """Return sacrebleu's `BLEUScore` for `statistics`.

    `is_sentence_level` enables effective order, without which an exact three-word match scores 0.
    """
    return _get_bleu_scorer("13a", is_sentence_level)._compute_score_from_stats(statistics)


def format_bleu_signature(tokeniser: str, reference_counts: set[int]) -> str:
    """Return the corpus BLEU signature for segments with `reference_counts` references."""
    return _format_signature(_get_bleu_scorer(tokeniser, False), reference_counts)


def format_chrf_signature(reference_counts: set[int]) -> str:
    """Return the corpus chrF signature for segments with `reference_counts` references."""
    return _format_signature(_get_chrf_scorer(CHRF_ORDER, 2), reference_counts)


def _format_signature(scorer: Any, reference_counts: set[int]) -> str:
    # The cached scorer is shared between threads, so the count is set on a copy.
    scorer = copy(scorer)
    # sacrebleu prints -1 as `var`.
    scorer.num_refs = min(reference_counts) if len(reference_counts) == 1 else -1
    return str(scorer.get_signature())


def is_tokeniser_installed(tokeniser: str) -> bool:
    """Return whether the optional dependencies of sacrebleu's `tokeniser` are installed."""
    from sacrebleu.metrics import BLEU

    try:
        BLEU(tokenize=tokeniser)
    except RuntimeError:
        return False
    return True


def get_sacrebleu_version() -> str:
    import sacrebleu

    return sacrebleu.__version__
