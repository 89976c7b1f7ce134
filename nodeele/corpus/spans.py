"""Error spans: a rater's annotation, a risk flag or a model's finding in one text."""

import json
import re
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Literal, NamedTuple

from rapidfuzz.distance import Levenshtein

from nodeele.errors import InputError
from nodeele.text.normalisation import normalise_with_offsets

_TOKEN_OFFSETS = re.compile(r"[\d\s-]*")
# An HTML entity, possibly escaped twice, or any other character.
_TEXT_UNIT = re.compile(r"&(?:amp;)*#?\w{1,31};|.")

type SpanSide = Literal["source", "target"]


class Span(NamedTuple):
    """A range of characters in a source or a translation, with the error that it contains.

    Attributes:
        side: The text that the offsets refer to.
        start: The offset of the first character in the normalised text.
        end: The offset after the last character. It equals `start` for an insertion point.
        category: The error type, such as `accuracy/omission` or the name of a risk check.
        severity: The severity, such as `minor` or `major`.
        origin: The annotator, check or model that reported the error.
        detail: An explanation for the reader, such as the expected term.
    """

    side: SpanSide
    start: int
    end: int
    category: str
    severity: str
    origin: str
    detail: str = ""


def parse_span_cell(cell: str, raw_text: str, origin: str, location: str) -> list[Span]:
    """Parse a cell of the column `spans`.

    Args:
        cell: A JSON list of `[start, end, severity]`. An empty cell has no spans, and neither
            have the token offsets that quality scoring writes to a column of the same name.
        raw_text: The translation as the input has it, to which the offsets in `cell` refer.
        origin: The annotator.
        location: The file and line, for messages.

    Returns:
        The spans, with offsets into the normalised `raw_text`.

    Raises:
        InputError: `cell` has another format, or a span is not within `raw_text`.
    """
    if _TOKEN_OFFSETS.fullmatch(cell):
        return []
    try:
        # A DataFrame's lists arrive in Python's notation, with single quotes.
        items = json.loads(cell.replace("'", '"'))
    except ValueError, RecursionError:
        items = None
    normalised, spans = normalise_with_offsets(raw_text), []
    for item in items if isinstance(items, list) else [None]:
        match item:
            case [int(start), int(end), str(severity)] if 0 <= start <= end <= len(raw_text):
                offsets = normalised.to_normalised_span(start, end)
                spans.append(Span("target", *offsets, "", severity, origin))
            case _:
                raise InputError(
                    f"{location}: spans is {cell[:60]!r}. Write a JSON list of [start, end, "
                    f"severity], with 0 <= start <= end <= {len(raw_text)}."
                )
    return spans


def shift_spans(spans: list[Span], text: str, decoded_text: str) -> list[Span]:
    """Return `spans` with target offsets into `decoded_text`: `text` with its entities decoded."""
    if text == decoded_text:
        return spans
    units, decoded_units = _TEXT_UNIT.findall(text), _TEXT_UNIT.findall(decoded_text)
    # For each boundary between units of `text`, the corresponding one of `decoded_text`.
    boundaries = []
    for _, start, end, new_start, new_end in Levenshtein.opcodes(units, decoded_units).as_list():
        boundaries += [min(new_start + offset, new_end) for offset in range(end - start)]
    boundaries.append(len(decoded_units))
    offsets = list(accumulate(map(len, units), initial=0))
    decoded_offsets = list(accumulate(map(len, decoded_units), initial=0))

    def shift_span(span: Span) -> Span:
        start = decoded_offsets[boundaries[bisect_right(offsets, span.start) - 1]]
        end = decoded_offsets[boundaries[bisect_left(offsets, span.end)]]
        return span._replace(start=start, end=end if span.start < span.end else start)

    return [shift_span(span) if span.side == "target" else span for span in spans]
