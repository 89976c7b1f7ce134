"""The risk check `empty`: a translation with no text or no words."""

from nodeele.corpus.spans import Span
from nodeele.metrics.base import TranslationContext, create_risk_span


def find_errors(context: TranslationContext) -> list[Span]:
    """Return a span if `context.translation` is empty, or has 0 words and no reference does."""
    source, translation = context.source.string, context.translation
    if not translation.string and (source or context.reference.string):
        return [create_risk_span("empty", "source", (0, len(source)), "no text")]
    if all(reference.words for reference in context.references) and not translation.words:
        return [create_risk_span("empty", "target", (0, len(translation.string)), "no words")]
    return []
