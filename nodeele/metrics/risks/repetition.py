"""The risk check `repetition`: a decoding loop over a word or a phrase."""

import re

from nodeele.corpus.spans import Span
from nodeele.metrics.base import TranslationContext, create_risk_span

_MIN_REPEAT_COUNT = 8
_LOOP = re.compile(rf"(.{{2,200}}?)\1{{{_MIN_REPEAT_COUNT - 1},}}")
_LETTER = re.compile(r"[^\W\d_]")


def find_errors(context: TranslationContext) -> list[Span]:
    """Return the first repetition span in `context`, unless the source or a reference has one."""
    text = context.translation.string
    originals = [context.source.string, *(r.string for r in context.references if r.string)]
    words = text.split()
    # The search is slow, and a text with a loop has few distinct words or excess length.
    if 3 * len(set(words)) > 2 * len(words) and len(text) < 1.3 * len(originals[-1]) + 15:
        return []
    loop = _search_loop(text)
    if loop is None or any(map(_search_loop, originals)):
        return []
    start = text.index(loop[0].strip(), max(0, loop.start() - 1))
    detail = f"{loop[1].strip()} repeated {len(loop[0]) // len(loop[1])} times"
    return [create_risk_span("repetition", "target", (start, start + len(loop[0].strip())), detail)]


def _search_loop(text: str) -> re.Match[str] | None:
    """Return the first repetition match that contains a letter, in space-padded `text`."""
    return next((match for match in _LOOP.finditer(f" {text} ") if _LETTER.search(match[1])), None)
