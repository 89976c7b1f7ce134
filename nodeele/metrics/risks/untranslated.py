"""The risk check `untranslated`: source words that are copied instead of translated."""

from itertools import groupby

import regex

from nodeele.corpus.spans import Span
from nodeele.metrics.base import TranslationContext, create_risk_span

# URLs, handles, tags, placeholders and glosses in parentheses are meant to be copied.
_VERBATIM = regex.compile(
    r"(?:\w+://|www\.|[@#])\S*|(?<![\w.])[\w.]+@\S*|<[^<>]*>|\{[^{}]*\}|[(（][^()（）]*[)）]"
)
_ALPHABETS = ("Greek", "Cyrillic", "Arabic", "Hebrew", "Hangul", "Thai", "Devanagari", "Latin")
_SCRIPTS = [regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")]
_SCRIPTS += [regex.compile(rf"\p{{{name}}}") for name in _ALPHABETS]
_WORD = regex.compile(r"\w+")
_MIN_RUN_LENGTH = 3
_MIN_WORD_LENGTH = 5


def find_errors(context: TranslationContext) -> list[Span]:
    """Return a span per distinct copied source n-gram in `context` that no reference contains."""
    translation = context.translation
    common_words = set(context.source.words).intersection(translation.words)
    common_words.difference_update(*(reference.words for reference in context.references))
    copied = set(filter(str.isalpha, common_words))
    if copied:
        copied -= set(_WORD.findall(" ".join(_VERBATIM.findall(translation.string)).lower()))
    if not copied:
        return []
    if translation.words == context.source.words:
        offsets = 0, len(translation.string)
        return [create_risk_span("untranslated", "target", offsets, "the whole source")]
    spans, end = dict[str, Span](), 0
    for is_copied, group in groupby(translation.lowercase_tokens, copied.__contains__):
        start, end = end, end + len(list(group))
        tokens = translation.tokens[start:end]
        if is_copied and _is_untranslated(tokens, context.reference.string):
            detail, offsets = " ".join(tokens), translation.locate_tokens(start, end)
            spans.setdefault(detail, create_risk_span("untranslated", "target", offsets, detail))
    return list(spans.values())


def _is_untranslated(tokens: list[str], reference: str) -> bool:
    """Return whether the copied `tokens` are unlikely to be a name or a cognate."""
    lowercase_words = [word for word in tokens if word == word.lower()]
    is_lower_or_upper_case = 2 * len(lowercase_words) > len(tokens) or all(map(str.isupper, tokens))
    if len(tokens) >= _MIN_RUN_LENGTH and is_lower_or_upper_case:
        return True
    for word in lowercase_words:
        script = next((script for script in _SCRIPTS if script.match(word)), None)
        # Short Latin symbols such as mg occur in any script, as do Greek ones in scientific text.
        is_symbol = word != word.upper() and len(word) < _MIN_WORD_LENGTH
        if script and not is_symbol and _is_minority_script(script, reference):
            return True
    return False


def _is_minority_script(script: regex.Pattern, reference: str) -> bool:
    return 2 * len(script.findall(reference)) < sum(map(str.isalpha, reference))
