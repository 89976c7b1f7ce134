"""The risk check `markup`: omitted, inserted or misnested tags and placeholders."""

from collections import Counter
from functools import lru_cache
from itertools import count

import regex

from nodeele.corpus.spans import Span, SpanSide
from nodeele.metrics.base import TranslationContext, create_risk_span

_MARKUP = regex.compile(
    r"""
    </?[A-Za-z][\w:.-]*(?:\s+[\w:.-]+(?:=(?:"[^"<>]*"|'[^'<>]*'|[^\s"'<>]+))?)*\s*/?>
    | </?\d+/?>
    | \{\{[^{}]*\}\} | [$%]?\{[\w.:!]*\} | \{\w+(?=,\s*(?:plural|select|number|date|time)\b)
    | %[A-Z_]{2,}% | (?<![\d%])%(?:\d+\$|\(\w+\))?[-+0]?\d*(?:\.\d+)?l{0,2}[sdifu@](?![A-Za-z])
    | (?<![\w%])%[1-9](?![.,]?\d) | \$[a-z_A-Z]{2}\w*(?![\w]*\d) | \\n
    """,
    regex.VERBOSE,
)
# The values of these attributes are translated.
_TRANSLATABLE_ATTRIBUTE = regex.compile(r"""\b(alt|title|label|placeholder)=("[^"]*"|'[^']*')""")
_PRINTF = regex.compile(r"%(?![\d]+\$|\(|[A-Z_]{2}|\d$)(.+)")
_INSIGNIFICANT_SPACE = regex.compile(r"(?<=\{) | (?=[/>}])")
_TAG = regex.compile(r"<(/?)([\w:.-]+)[^>]*(?<!/)>")


def _has_markup_character(text: str) -> bool:
    return any(map(text.__contains__, "<{%$\\"))


def locate_markup(text: str) -> list[tuple[int, int]]:
    """Return the offsets of each tag and placeholder in `text`."""
    return [match.span() for match in _MARKUP.finditer(text)] if _has_markup_character(text) else []


def strip_markup(text: str) -> str:
    """Return `text` with each tag and placeholder replaced by one space."""
    return _MARKUP.sub(" ", text) if _has_markup_character(text) else text


@lru_cache(maxsize=64)
def _extract_markup(text: str) -> list[str]:
    """Return the canonical form of each tag and placeholder in `text`."""
    items, argument_numbers = [], count(1)
    for start, end in locate_markup(text):
        item = _TRANSLATABLE_ATTRIBUTE.sub(r'\1=""', text[start:end]).replace("'", '"')
        item = _INSIGNIFICANT_SPACE.sub("", item)
        # printf consumes its arguments in order, so %s is equivalent to an indexed form like %1$s.
        match = _PRINTF.fullmatch(item)
        items.append(f"%{next(argument_numbers)}${match[1]}" if match else item)
    return items


def find_errors(context: TranslationContext) -> list[Span]:
    """Return a span per omitted or inserted markup item in `context`, or one for misnesting."""
    source, translation = context.source.string, context.translation.string
    expected, actual = _extract_markup(source), _extract_markup(translation)
    # <unknown word> is ordinary text in angle brackets if a reference translates it.
    if actual == expected or any(
        actual == _extract_markup(reference.string) != [] for reference in context.references
    ):
        return []
    spans = _find_extra_items(source, expected, actual, "source", "lost")
    spans += _find_extra_items(translation, actual, expected, "target", "added")
    if not spans and _is_well_nested(expected) and not _is_well_nested(actual):
        items = zip(actual, locate_markup(translation), strict=True)
        tags = [span for item, span in items if _TAG.fullmatch(item)]
        offsets = tags[0][0], tags[-1][1]
        return [create_risk_span("markup", "target", offsets, "tags out of order")]
    return spans


def _find_extra_items(
    text: str, items: list[str], other_items: list[str], side: SpanSide, outcome: str
) -> list[Span]:
    """Return a span at the last occurrence of each of `items` with fewer in `other_items`."""
    offsets = dict(zip(items, locate_markup(text), strict=True))
    extra = Counter(items) - Counter(other_items)
    return [create_risk_span("markup", side, offsets[item], f"{item} {outcome}") for item in extra]


def _is_well_nested(items: list[str]) -> bool:
    tags = [match.groups() for match in map(_TAG.fullmatch, items) if match]
    closed_names = {name for slash, name in tags if slash}
    stack: list[str] = []
    for slash, name in tags:
        if not slash and name in closed_names:
            stack.append(name)
        elif slash and (not stack or stack.pop() != name):
            return False
    return True
