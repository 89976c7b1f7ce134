"""The risk check `term`: a glossary term in the source whose translation is missing."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import regex

from nodeele.corpus.glossary import Glossary
from nodeele.corpus.pairing import Segment
from nodeele.corpus.spans import Span
from nodeele.errors import InputError, Parameter
from nodeele.metrics.base import TranslationContext, create_risk_span
from nodeele.text import tokenisation
from nodeele.text.language import get_source_language, get_target_language
from nodeele.text.normalisation import map_lowercase_offsets
from nodeele.text.tokenisation import UNSPACED_SCRIPTS, get_stemmer, tokenise_text

# In these languages, a term can occur anywhere inside a compound.
_COMPOUNDING = frozenset({"de", "nl", "sv", "da", "no", "nb", "nn", "fi", "et", "hu", "is", "af"})
# These derive another word instead of a compound: Vermieter does not match Mieter.
_PREFIXES = frozenset({"ver", "ent", "de", "des", "un", "in", "miss", "nicht", "on", "ont"})
_MIN_PARTIAL_MATCH_LENGTH, _MAX_SUFFIX_LENGTH = 4, 2
_UNIT = regex.compile(f"[{UNSPACED_SCRIPTS}]|[^{UNSPACED_SCRIPTS}]+")
_WORD_CHARACTER = regex.compile(r"[\p{L}\p{N}\p{M}]")

type _Stems = tuple[str, ...]
type _Entries = list[tuple[str, str]]
# The entries of a term, and its range in the result of `_split_units` for the source.
type _TermMatch = tuple[_Entries, int, int]


def _split_units(text: str) -> list[str]:
    """Split `text` into lowercase words, or characters in an unspaced script.

    ICU may segment an isolated term differently from the same term in a sentence.
    """
    units = (unit for token in tokenise_text(text.lower()) for unit in _UNIT.findall(token))
    return list(filter(_WORD_CHARACTER.match, units))


@lru_cache(maxsize=4096)
def _compute_stems(text: str, language: str, is_source: bool = False) -> _Stems:
    # Snowball conflates "employment" with the term "employer", which would be a false positive.
    stem_word = _strip_plural if is_source and language == "en" else get_stemmer(language).stem
    return tuple(_normalise_stem(stem_word(unit), language) for unit in _split_units(text))


def _strip_plural(word: str) -> str:
    if len(word) > 4 and word.endswith("ies"):
        return f"{word[:-3]}y"
    return regex.sub(r"(?<=ss|x|ch|sh)es$|(?<=..[^s])s$", "", word)


def _normalise_stem(stem: str, language: str) -> str:
    # Greek omits accents in uppercase, and inflection moves them.
    if language == "el" or not language:
        return regex.sub(r"(?<=\p{Greek})\p{M}+", "", unicodedata.normalize("NFD", stem))
    # Russian inflection drops a vowel: продавец, продавца.
    return regex.sub(r"(?<=..)[ео](?=[цк]$)", "", stem) if language == "ru" else stem


@lru_cache(maxsize=8)
def _build_term_index(glossary: Glossary, language: str) -> tuple[dict[_Stems, _Entries], int]:
    """Return the entries of `glossary` by source stems, and the maximum number of stems."""
    index = defaultdict(list)
    for entry in glossary.entries:
        index[_compute_stems(entry[0], language, is_source=True)].append(entry)
    return dict(index), max(map(len, index), default=0)


@lru_cache(maxsize=64)
def _match_terms(source: str, glossary: Glossary, language: str) -> list[_TermMatch]:
    """Return the first occurrence of each term in `source`, by leftmost longest match."""
    index, max_length = _build_term_index(glossary, language)
    stems = _compute_stems(source, language, is_source=True)
    matches: dict[_Stems, _TermMatch] = {}
    start = 0
    while start < len(stems):
        candidates = (stems[start : start + length] for length in range(max_length, 0, -1))
        term = next((candidate for candidate in candidates if candidate in index), ())
        # An acronym matches case-sensitively: WHO is not "who".
        entries = [e for e in index.get(term, []) if not e[0].isupper() or e[0] in source]
        if term and entries:
            matches.setdefault(term, (entries, start, start + len(term)))
        start += len(term) or 1
    return list(matches.values())


def _is_word_form(stem: str, expected: str, language: str) -> bool:
    if stem == expected or len(expected) < _MIN_PARTIAL_MATCH_LENGTH:
        return stem == expected
    if language in _COMPOUNDING:
        return expected in stem and stem[: stem.index(expected)] not in _PREFIXES
    # A stemmer truncates the forms of one word to slightly different lengths.
    shorter, longer = sorted((stem, expected), key=len)
    min_length = max(_MIN_PARTIAL_MATCH_LENGTH, len(longer) - _MAX_SUFFIX_LENGTH)
    return len(shorter) >= min_length and longer.startswith(shorter)


def _has_target_term(translation: str, term: str, language: str) -> bool:
    stems, expected = _compute_stems(translation, language), _compute_stems(term, language)
    if not expected:
        return term in translation
    return any(
        all(_is_word_form(stems[start + i], stem, language) for i, stem in enumerate(expected))
        for start in range(len(stems) - len(expected) + 1)
    )


def has_terms(source: str, glossary: Glossary, language: str) -> bool:
    """Return whether `source`, which is in `language`, contains a source term of `glossary`."""
    return bool(_match_terms(source, glossary, language))


def find_errors(context: TranslationContext) -> list[Span] | None:
    """Return the source span of each mistranslated term, or None if `context` has no glossary."""
    if context.glossary is None:
        return None
    source, translation, spans = context.source.string, context.translation.string, []
    for entries, start, end in _match_terms(source, context.glossary, context.source_language):
        targets = dict.fromkeys(target for _, target in entries)
        if not any(_has_target_term(translation, t, context.target_language) for t in targets):
            units = tokenisation.locate_substrings(source.lower(), _split_units(source))
            offsets = map_lowercase_offsets(source, units[start][0], units[end - 1][1])
            detail = f"{entries[0][0]} is not {' or '.join(targets)}"
            spans.append(create_risk_span("term", "source", offsets, detail))
    return spans


def reject_swapped_glossary(glossary: Glossary, segments: Sequence[Segment]) -> None:
    """Raise `InputError` if `glossary` matches `segments` only with its columns swapped."""
    # A term that stays untranslated, such as a brand name, matches in either order.
    entries = [entry for entry in glossary.entries if entry[0].lower() != entry[1].lower()]
    forward = Glossary(tuple(entries))
    swapped = Glossary(tuple((target, source) for source, target in entries))

    def has_source_terms(segment: Segment, terms: Glossary) -> bool:
        return has_terms(segment.source, terms, get_source_language(segment.language_pair))

    if not entries or any(has_source_terms(segment, forward) for segment in segments):
        return
    for segment in segments:
        if has_source_terms(segment, swapped) and any(
            has_terms(text, forward, get_target_language(segment.language_pair))
            for text in (*segment.references, *segment.translations)
        ):
            raise InputError(
                t"The columns of {Parameter('glossary')} are swapped: no source contains any of "
                t"its source terms, such as {entries[0][0]!r}, but the translations do, and the "
                t"sources contain its target terms. Swap the columns, or add a header row that "
                t"has the column names source and target."
            )
