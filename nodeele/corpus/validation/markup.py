"""Detection of markup in plain-text input: file formats, subword marks, wrappers and entities."""

import html
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from html.entities import html5
from typing import NamedTuple

from nodeele.corpus.validation import Finding
from nodeele.corpus.validation.texts import TextColumn
from nodeele.errors import Parameter
from nodeele.text.normalisation import normalise_text

_FORMAT_SUFFIXES = {
    "XLIFF": (".xlf", ".xliff", ".sdlxliff", ".mxliff", ".mqxliff"),
    "TMX": (".tmx",),
    "gettext PO": (".po", ".pot"),
    "SRT": (".srt",),
    "WebVTT": (".vtt",),
    "SGML": (".sgm", ".sgml"),
    "JSON Lines": (".jsonl", ".ndjson"),
}
_HEAD_LINES, _HEAD_CHARACTERS = 200, 20_000
_XML_PROLOG = r"(?:<\?xml[^>]*>\s*)?(?:<[!?][^>]*>\s*)*+"
_TIMESTAMP = r"\d+:\d\d:\d\d[,.]\d+"
# Each matches at the start of a file. A segment may hold tags, so tags alone are no evidence.
_FORMAT_PATTERNS = {
    "XLIFF": rf"{_XML_PROLOG}<(?:\w+:)?(?:xliff|trans-unit)[\s>]",
    "TMX": rf"{_XML_PROLOG}<(?:tmx[\s>]|tu\b[^>]*>\s*<tuv)",
    "SGML": r"(?i)<(?:srcset|refset|tstset|mteval)[\s>]|(?:<(?:doc|p|hl)\b[^>]*>\s*)*<seg[\s>]",
    "HTML": r"(?i)<!doctype html|<html\b[^>]*>\s*<(?:head|body)",
    "XML": r"<\?xml\s|<!DOCTYPE\s",
    "WebVTT": r"WEBVTT(?:\s|$)",
    "SRT": rf"\d+\s*\n{_TIMESTAMP} *--> *{_TIMESTAMP}",
    "gettext PO": r'(?:(?:#.*|msgctxt .*|".*)?\n)*+msgid\s+"',
}
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\["\\/bfnrtu])*+"')
_ROOT_ELEMENT = re.compile(r"<([\w:.-]+)(?:\s[^<>]*)?>")

_MIN_TAB_FRACTION, _MIN_SOURCE_TAB_FRACTION = 0.2, 0.9
_MIN_SUBWORD_FRACTION = 0.05
# By the mark of BPE, SentencePiece and WordPiece. `@@name@@` is a placeholder.
_SUBWORD_PATTERNS = {
    "@@": re.compile(r"(?<!\S)[^\s@]+@@(?!\S)"),
    "▁": re.compile(r"(?<!▁)▁(?:[^\W_]| \S)"),
    "##": re.compile(r"\w ##[^\W_]+(?![\w#])"),
}

_SAMPLE_SIZE, _MIN_COUNT = 200, 4

# An API that escapes twice gives `&amp;#39;`.
_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7};|#[xX][0-9a-fA-F]{1,6};|[a-zA-Z][a-zA-Z0-9]{1,30};)")
_MIN_NATIVE_FRACTION = 0.02


def get_format_by_suffix(suffix: str) -> str | None:
    return next((name for name, suffixes in _FORMAT_SUFFIXES.items() if suffix in suffixes), None)


def detect_format(lines: Sequence[str]) -> str | None:
    """Return the name of the structured format that `lines` are in, or None for plain text."""
    head = [text for line in lines[:_HEAD_LINES] if (text := line.strip().lstrip("\ufeff"))]
    start = "\n".join(head)[:_HEAD_CHARACTERS]
    if name := next(
        (n for n, pattern in _FORMAT_PATTERNS.items() if re.match(pattern, start)), None
    ):
        return name
    if start.startswith(("{", "[")):
        if sum(map(_is_json_container, head)) > len(head) / 2:
            return "JSON Lines" if len(head) > 1 else "JSON"
        if _is_json_container("\n".join(lines)):
            return "JSON"
    # Plain lines may all be quotations, but they have no backslash escapes.
    if "\\" in start and all(map(_JSON_STRING.fullmatch, head)):
        return "JSON Lines"
    if len(head) > 1 and (root := _ROOT_ELEMENT.match(start)):
        # One element that spans the file, and not one on each line.
        before, _, after = "\n".join(lines).partition(f"</{root[1]}>")
        if _ and "\n" in before.strip() and not after.strip():
            return "XML"
    return None


def describe_format(name: str, format_name: str) -> Finding:
    return Finding(
        f"{name}, line 1: this is {format_name}, not plain text with a segment on each line, so "
        "its syntax would be scored as text. Export the segments' text, one on each line."
    )


def find_tab_separated_fields(
    name: str,
    lines: Sequence[str],
    sources: Sequence[str] | None,
    get_location: Callable[[int], str],
) -> list[Finding]:
    """Detect `lines` with more fields than `sources`, which is None for the source column."""
    rows_by_field_count = defaultdict(list)
    for index, line in enumerate(lines):
        if "\t" in line and _count_fields(line) > max(
            1, _count_fields(sources[index]) if sources else 1
        ):
            rows_by_field_count[_count_fields(line)].append(index)
    # Columns give each line the same number of fields, and tabs within a text do not.
    rows = max(rows_by_field_count.values(), key=len, default=[])
    min_fraction = _MIN_TAB_FRACTION if sources else _MIN_SOURCE_TAB_FRACTION
    if len(rows) < max(min(2, len(lines)), min_fraction * len(lines), 1):
        return []
    return [
        Finding(
            f"{get_location(rows[0])}: {name} has tab-separated fields in {len(rows):,} of "
            f"{len(lines):,} rows, which would be read as one text. Give each reference its own "
            f"file ({Parameter('references', ['A', 'B'])}) or column (reference_2), and remove any "
            "ids or scores."
        )
    ]


def find_subword_marks(column: TextColumn) -> list[Finding]:
    all_text = "\n".join(column.texts)
    for mark, pattern in _SUBWORD_PATTERNS.items():
        if mark not in all_text:
            continue
        rows = [i for i, text in enumerate(column.texts) if mark in text and pattern.search(text)]
        if len(rows) >= max(min(2, len(column)), _MIN_SUBWORD_FRACTION * len(column)):
            return [
                Finding(
                    f"{column.get_location(rows[0])}: {column.name} has subword marks ({mark}) in "
                    f"{len(rows):,} of {len(column):,} rows. Undo the subword segmentation, with "
                    "the tokeniser's decoder."
                )
            ]
    return []


def _count_fields(line: str) -> int:
    return sum(bool(field.strip()) for field in line.split("\t"))


def _is_json_container(text: str) -> bool:
    """Return whether `text` is a JSON container with a string: `[1]` is a plausible segment."""
    try:
        return isinstance(json.loads(text), dict | list) and '"' in text
    except ValueError, RecursionError:
        return False


class _Wrapper(NamedTuple):
    description: str
    pattern: str
    # The fraction of the texts that must have it.
    min_fraction: float
    # A source that matches this explains the match in its translation. By default it is `pattern`.
    source_pattern: str = ""


_WRAPPERS = (
    _Wrapper("special tokens", r"</?s>|<(?:pad|eos|bos)>|<\|\w+\|>|\[(?:CLS|SEP|PAD)\]", 0.2),
    _Wrapper("language tags", r"^(?:[a-z]{3}_[A-Z][a-z]{3}|__[a-z]{2,3}__|>>\w+<<)", 0.2),
    _Wrapper("several fields joined by |||", r" \|\|\| ", 0.2),
    _Wrapper("Python's list or dict syntax", r"""^[\[{]+['"].*['"][\]}]+$""", 0.8, r"^\W"),
    _Wrapper("line numbers", r"^\d+[.:)]? ", 0.9, r"^\W*\d"),
    _Wrapper("enclosing quotation marks", r'^".*"$', 0.9, r"^\W"),
)


def find_wrappers(column: TextColumn, source: TextColumn) -> list[Finding]:
    """Detect a wrapper pattern that is frequent in `column` and absent from `source`."""
    sample = column.sample_rows(_SAMPLE_SIZE)
    sources = source.texts[sample.segment_indices]
    for wrapper in _WRAPPERS:
        search = re.compile(wrapper.pattern).search
        matches = {row: match for row, text in enumerate(sample.texts) if (match := search(text))}
        source_pattern = wrapper.source_pattern or wrapper.pattern
        rows = [row for row in matches if not re.search(source_pattern, sources[row])]
        if len(rows) >= max(_MIN_COUNT, wrapper.min_fraction * len(sample)):
            return [
                Finding(
                    f"{sample.get_location(rows[0])}: {column.name} has {wrapper.description}, as "
                    f"in {matches[rows[0]][0][:40]!r}, in about {len(matches) / len(sample):.0%} "
                    "of its rows, which would be scored as text. Give one plain text in each row."
                )
            ]
    return []


def find_native_entities(
    sources: Iterable[str], references: Iterable[tuple[str, ...]]
) -> frozenset[str]:
    """Return the entities that are frequent in `sources` or `references` (Moses escaping)."""
    segments = set(zip(sources, references, strict=True))
    counts = Counter(
        entity
        for source, texts in segments
        for entity in _find_entities(" ".join([source, *texts]))
    )
    return frozenset(
        e for e, count in counts.items() if count >= _MIN_NATIVE_FRACTION * len(segments)
    )


def decode_column(
    translations: list[str],
    sources: Sequence[str],
    references: Sequence[tuple[str, ...]],
    native_entities: frozenset[str] | None = None,
) -> list[int]:
    """Decode `translations` in place, and return the indices of those that changed.

    For a sample, pass the full test set's `native_entities`, so that both decode identically.
    """
    candidates = [i for i, text in enumerate(translations) if "&" in text and _ENTITY.search(text)]
    if candidates and native_entities is None:
        native_entities = find_native_entities(sources, references)
    changed_rows = []
    for index in candidates:
        context = " ".join([sources[index], *references[index]])
        decoded = _decode_text(translations[index], context, native_entities or frozenset())
        changed_rows += [index] * (decoded != translations[index])
        translations[index] = decoded
    return changed_rows


def _decode_text(translation: str, context: str, native_entities: frozenset[str]) -> str:
    context_entities, literal_text = _find_entities(context), _ENTITY.sub("", context)

    def decode_match(match: re.Match[str]) -> str:
        if match[0] in context_entities or match[0] in native_entities:
            return match[0]
        if (once_decoded := f"&{match[1]}") in context_entities or not _is_entity(match[1]):
            return once_decoded
        character = html.unescape(once_decoded)
        # A segment that really holds entities keeps them, except for characters it writes plainly.
        return match[0] if context_entities and character not in literal_text else character

    return normalise_text(_ENTITY.sub(decode_match, translation))


def _find_entities(text: str) -> set[str]:
    return {match[0] for match in _ENTITY.finditer(text) if _is_entity(match[1])}


def describe_decoding(location: str, name: str, row_count: int) -> Finding:
    return Finding(
        f"{location}: {name} has HTML entities such as &#39; that its source and reference lack. "
        f"They are judged as decoded. Rows affected, from this one on: {row_count:,}.",
        is_mismatch=False,
    )


def _is_entity(body: str) -> bool:
    return body.startswith("#") or body in html5
