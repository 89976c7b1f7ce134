"""The risk check `number`: a substituted, omitted or inserted number, in any notation."""

from dataclasses import replace
from itertools import zip_longest

from nodeele.corpus.spans import Span
from nodeele.metrics.base import TranslationContext, create_risk_span
from nodeele.metrics.risks import quantities
from nodeele.metrics.risks.quantities import Quantity, QuantitySet, Sensitivity, extract_quantities


def find_errors(context: TranslationContext) -> list[Span]:
    """Return spans for `context`: target-side for wrong numbers, source-side for omissions."""
    language = context.target_language
    actual = extract_quantities(context.translation, language)
    references = [extract_quantities(reference, language) for reference in context.references]
    if not actual.quantities and not references[0].quantities:
        return []
    source = extract_quantities(context.source, context.source_language, is_source=True)
    expected = source, *references
    added = [q for q in actual.quantities if not any(q in numbers for numbers in expected)]
    # A number that the source or a reference lacks may be omitted or converted.
    required = [q for q in references[0].quantities if all(q in numbers for numbers in expected)]
    lost = [q for q in required if _disambiguate_quantity(q, source) not in actual]
    if lost:
        compounds = quantities.extract_compound_values(context.translation, language)
        lost = [quantity for quantity in lost if quantity not in compounds]
    if any(quantity.sensitivity < Sensitivity.LOST for quantity in added):
        for text in (context.source, *context.references):
            text_language = context.source_language if text is context.source else language
            compounds = quantities.extract_compound_values(text, text_language)
            added = [q for q in added if q.sensitivity == Sensitivity.LOST or q not in compounds]
    added = [quantity for quantity in added if not quantity.is_possible_article]
    if added and lost:
        lost = [quantity for quantity in lost if not quantity.is_possible_article] or lost[:1]
    else:
        added = [quantity for quantity in added if quantity.sensitivity >= Sensitivity.ADDED]
        lost = [quantity for quantity in lost if quantity.sensitivity >= Sensitivity.LOST]

    spans = []
    for old, new in zip_longest(_deduplicate_quantities(lost), _deduplicate_quantities(added)):
        if new:
            detail = f"{old.text} became {new.text}" if old else f"{new.text} added"
            spans.append(create_risk_span("number", "target", new.offsets, detail))
        else:
            offsets = _locate_quantity(old, source) or (0, len(context.source.string))
            spans.append(create_risk_span("number", "source", offsets, f"{old.text} lost"))
    return spans


def _disambiguate_quantity(quantity: Quantity, source: QuantitySet) -> Quantity:
    """Restrict `quantity` to its values in `source`: 1,250 may be 1.25, and 3 may be 3 pm."""
    if not (shared := quantity.values & source.values):
        return quantity
    alternatives = (q.values for q in source.quantities if len(q.values) > 1 and q.values & shared)
    return replace(quantity, values=set(shared).union(*alternatives))


def _locate_quantity(quantity: Quantity, source: QuantitySet) -> tuple[int, int] | None:
    """Return the offsets of the first number in `source` with a value or part of `quantity`."""
    values = quantity.values | quantity.parts
    matches = [q for q in source.quantities if q.values & quantity.values]
    matches += [q for q in source.quantities if (q.values | q.parts) & values]
    return matches[0].offsets if matches else None


def _deduplicate_quantities(numbers: list[Quantity]) -> list[Quantity]:
    first_occurrences: dict[str, Quantity] = {}
    for quantity in numbers:
        first_occurrences.setdefault(quantity.text, quantity)
    return list(first_occurrences.values())
