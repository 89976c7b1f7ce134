"""The registry of risk checks, which locate errors to which overlap metrics are insensitive."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from nodeele.corpus.spans import Span
from nodeele.metrics.base import MetricScores, TranslationContext, group_into_segments, map_contexts
from nodeele.metrics.risks import empty, markup, negation, numbers, repetition, terms, untranslated
from nodeele.version import __version__


@dataclass(frozen=True)
class RiskCheck:
    """A rule that flags one kind of error.

    Attributes:
        find_spans: Returns one span per error, or None if it does not support the input. The span
            of an omission is in the source, and covers all of it if it cannot be narrowed.
        feature_description: The catalogue entry of the feature `NAME_risk`, which counts the
            spans. Stored models depend on such a check. None means that it is only a flag.
        needs_reference: Whether the check is skipped for a segment with no reference.
    """

    find_spans: Callable[[TranslationContext], list[Span] | None]
    feature_description: str | None = None
    needs_reference: bool = True


CHECKS = {
    "number": RiskCheck(numbers.find_errors, "Numbers changed, lost or added"),
    "negation": RiskCheck(negation.find_errors, "A negation lost or added"),
    "untranslated": RiskCheck(untranslated.find_errors, "Runs of untranslated source words"),
    "empty": RiskCheck(empty.find_errors, "An output with no words", needs_reference=False),
    "markup": RiskCheck(markup.find_errors, "Tags and placeholders lost, added or out of order"),
    "term": RiskCheck(terms.find_errors, "Glossary terms with no accepted translation"),
    "repetition": RiskCheck(repetition.find_errors, needs_reference=False),
}
# These flags mean that the engine failed to produce a translation.
FAILURE_FLAGS = "empty", "repetition"


@lru_cache(maxsize=16)
def run_check(context: TranslationContext, check_name: str) -> list[Span] | None:
    """Return the spans of the check `check_name` for `context`, memoised across callers."""
    return CHECKS[check_name].find_spans(context)


def run_checks(context: TranslationContext) -> dict[str, list[Span]]:
    """Return, by check name, the spans of each check that can run on `context`."""
    context = context.drop_empty_references()
    has_reference = bool(context.reference.string)
    return {
        name: spans
        for name, check in CHECKS.items()
        if (has_reference or not check.needs_reference)
        and (spans := run_check(context, name)) is not None
    }


def _collect_spans(context: TranslationContext) -> list[Span]:
    return [span for spans in run_checks(context).values() for span in spans]


class RiskCount:
    """The metric `risks`: the number of errors that the checks find, without a glossary."""

    name = "risks"
    higher_is_better = False
    needs_reference = False
    signature = f"checks:{'+'.join(n for n in CHECKS if n != 'term')}|version:{__version__}"

    def score_translations(self, translations: pd.DataFrame) -> MetricScores:
        """Return the span count and the spans of each row of `translations`."""
        rows = map_contexts(_collect_spans, group_into_segments(translations))
        spans = {index: row for index, row in enumerate(rows) if row}
        return MetricScores(np.array(list(map(len, rows))), spans)
