"""Extraction of the numbers in a text, in digits or in words, with all their possible values."""

import unicodedata
from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from decimal import Decimal
from enum import IntEnum
from functools import cache, lru_cache
from itertools import groupby

import regex
from icu4py.messageformat import MessageFormat

from nodeele.metrics.risks.markup import locate_markup, strip_markup
from nodeele.text.tokenisation import TokenisedText, get_stemmer, has_unspaced_script, is_word

_NUMBER = regex.compile(
    r"""
    (?=[-−–.\d¼-¾])
    (?P<minus>(?<=^|[\p{L}:=,][ ]|[\p{Han}(=])[-−–](?=\d))?
    (?:
        (?P<date>\d\d?(?P<mark>[./-])\d\d?(?P=mark)(?:19|20)\d\d | \d{4}[./-]\d\d?[./-]\d\d?)(?!\d)
        | (?P<fraction>[¼-¾] | (?<![\d/])(?:1/[24]|3/4)(?![\d/]))
        | 10(?P<power>⁻?[⁰¹²³⁴-⁹]{1,2})
        | (?P<digits>
            \d{1,3}(?:(?:[ '’]|,[ ](?=0))\d{3})+(?!\d)(?:[.,·٫]\d+)?
            | \d\d?(?::\d\d)+(?![.,]?\d)
            | \d+(?:(?:[.,·٫٬．]|，(?=\d{3}))\d+)*
            | (?<![\w.)])\.\d+
        )
    )
    (?=[ -]?(?P<next>[百千万萬亿億兆]+|月|p\.m|μ\.μ|\p{L}+))?
    """,
    regex.VERBOSE,
)
_DIGIT = regex.compile(r"[\d¼-¾]")
_YEAR = regex.compile(r"(?:19|20)\d\d")
_SEPARATOR = regex.compile(r"(\D+)")
_DECIMAL_MARKS = frozenset(".,:·٫．")
_DECIMAL_MARK_BY_LANGUAGE = {
    **dict.fromkeys(["en", "zh", "ja", "ko"], "."),
    **dict.fromkeys(["el", "de", "fr", "ru", "it", "pt", "nl", "pl", "cs", "uk", "tr"], ","),
}
# No count or dose has more digits, and Python limits the length of integer strings.
_MAX_DIGITS = 24
_MONTH_COUNT = 12

# ICU falls back to the plain cardinal for a rule set that the language lacks.
_CARDINAL_RULES = ("", "cardinal-masculine", "cardinal-feminine", "cardinal-neuter")
_ORDINAL_RULES = ("ordinal", "ordinal-masculine")
_INFLECTED_RULES = ("cardinal-masculine-genitive", "cardinal-masculine-instrumental")
_SPELLED_VALUES = (*range(101), *range(200, 1001, 100))
_ICU_SCALES = (10**3, 10**6, 10**9, 10**12)
# The words for each power of ten that ICU does not spell.
_SCALE_WORDS = {
    2: "百",
    3: "k tsd тыс χιλ χιλιάδες tis tys 千",
    4: "万 萬",
    5: "lakh",
    6: "m mn mio mill mln млн εκ εκατ 百万",
    7: "crore 千万",
    8: "亿 億",
    9: "b bn md mds mrd mld млрд δισ δις",
    12: "tn трлн τρισ 万亿 兆",
}
# Words that imply a number, so that a translation need not repeat the digits.
_IMPLYING_WORDS = {
    0: "no none null",
    0.5: "half halb hälfte demi moitié medio mitad μισό μισή половина 半",
    1: "a an once single ein einmal une μια ένας раз",
    2: "both twice double couple pair dual beide zweimal doppelt ambos ambas doble оба обе "
    "дважды вдвое δυο διπλάσιο",
    3: "thrice triple трижды втрое",
    10: "decade jahrzehnt décennie década десятилетие δεκαετία",
    12: "dozen noon dutzend midi",
}
_HAN_DIGITS = {digit: value for value, digit in enumerate("〇一二三四五六七八九")}
_HAN_DIGITS |= {"零": 0, "两": 2, "兩": 2}
_HAN_UNITS = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
# Without a measure word after it, a numeral is often part of a word: 十分 is "very".
_MEASURE_WORD = "[片粒次天年周个個岁歲例名倍条项滴毫克]|小时"
_HAN_CHARACTERS = "".join(_HAN_DIGITS | _HAN_UNITS)
_HAN_NUMERAL = regex.compile(f"[{_HAN_CHARACTERS}]+(?=(?P<measure>{_MEASURE_WORD}))?")
_ROMAN_UNITS = ("", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX")
_ROMAN_VALUES = {"X" * (n // 10) + _ROMAN_UNITS[n % 10]: n for n in set(range(2, 22)) - {5, 10}}
# Cardinals that ICU does not spell, and the words that join cardinals.
_GREEK_CARDINALS = dict.fromkeys(["μια", "ενός", "μιας"], 1)
_GREEK_CARDINALS |= {"δυο": 2, "τριών": 3, "τεσσάρων": 4, "εφτά": 7, "οχτώ": 8}
_EXTRA_CARDINALS = {"en": {"once": 1, "twice": 2}, "el": _GREEK_CARDINALS}
_CONJUNCTIONS = {"en": {"and"}, "es": {"y"}, "fr": {"et"}, "pt": {"e"}}

type Value = Decimal | int | str


class Sensitivity(IntEnum):
    """The edit types of a `Quantity` that raise the flag, since paraphrases alter some numbers."""

    # A month number, a Roman numeral or "one": only replacement by another number.
    CHANGED = 0
    # Other number words: replacement or addition.
    ADDED = 1
    # Digits: replacement, addition or omission.
    LOST = 2


@dataclass(frozen=True)
class Quantity:
    """A number extracted from a text, with its offsets and candidate values.

    Attributes:
        text: The number as a flag's detail shows it.
        offsets: Its half-open character range.
        values: Each value that it may denote.
        sensitivity: The changes to it that raise the flag.
        parts: Its components, if it may be a time or a list.
    """

    text: str
    offsets: tuple[int, int]
    values: Set[Value]
    sensitivity: Sensitivity = Sensitivity.LOST
    parts: Set[Value] = frozenset()

    @property
    def is_possible_article(self) -> bool:
        return self.sensitivity == Sensitivity.CHANGED and self.values == {1}


@dataclass(frozen=True)
class QuantitySet:
    """The `quantities` of a text, and all `values` that it may state or imply."""

    quantities: list[Quantity] = field(default_factory=list)
    values: set[Value] = field(default_factory=set)

    def __contains__(self, quantity: Quantity) -> bool:
        has_parts = bool(quantity.parts) and quantity.parts <= self.values
        return has_parts or not self.values.isdisjoint(quantity.values)

    def add_quantity(self, quantity: Quantity) -> None:
        self.quantities.append(quantity)
        self.values.update(quantity.values, quantity.parts)


@dataclass(frozen=True)
class _NumberLexicon:
    cardinals: dict[str, int]
    # The cardinals and their other forms, such as ordinals.
    forms: dict[str, int]
    # The stems of all forms and of words that imply a number. Other words may share them.
    stems: dict[str, int | Decimal]
    # The stems of thousand, million and so on.
    scales: dict[str, int]


@cache
def _build_lexicon(language: str) -> _NumberLexicon:
    """Return the number words of `language`, from ICU's spell-out rules."""
    stem_word = get_stemmer(language).stem
    cardinals = _spell_numbers(language, _CARDINAL_RULES) | _EXTRA_CARDINALS.get(language, {})
    if language == "de":
        cardinals |= {f"{word}mal": value for word, value in cardinals.items()}
    forms = _spell_numbers(language, _ORDINAL_RULES + _INFLECTED_RULES) | cardinals
    implied = {w: Decimal(value) for value, words in _IMPLYING_WORDS.items() for w in words.split()}
    scales = {word: 10**power for power, words in _SCALE_WORDS.items() for word in words.split()}
    if language:
        spell_number = MessageFormat("{n,spellout}", language).format
        # Smaller scales overwrite larger ones: a Spanish billion is "mil millones".
        for value in reversed(_ICU_SCALES):
            scales |= {spell_number({"n": n * value}).split()[-1].lower(): value for n in (1, 2, 5)}
    stems = {stem_word(word): value for word, value in (implied | forms).items()}
    scale_stems = {stem_word(word): value for word, value in scales.items()}
    return _NumberLexicon(cardinals, forms, stems, scale_stems)


def _spell_numbers(language: str, rule_sets: tuple[str, ...]) -> dict[str, int]:
    words = {}
    for rule_set in rule_sets if language else ():
        style = f",%spellout-{rule_set}" if rule_set else ""
        spell_number = MessageFormat(f"{{n,spellout{style}}}", language).format
        for value in _SPELLED_VALUES:
            word = spell_number({"n": value}).replace("\xad", "").lower()
            words[word.removeprefix("one ").replace(" ", "")] = value
            if value == 100:
                words[word.removeprefix("ein")] = value
    return words


# Each translation of a segment requests the same source and references.
@lru_cache(maxsize=64)
def extract_quantities(text: TokenisedText, language: str, is_source: bool = False) -> QuantitySet:
    """Return the numbers in `text`.

    With `is_source`, the decimal mark of `language` resolves ambiguous separators. A translation
    may have retained the source's separators, so it keeps both interpretations.
    """
    numbers, stripped = QuantitySet(), strip_markup(text.string)
    for match in _search_numbers(stripped):
        if match["date"]:
            _add_date(numbers, match)
        elif fraction := match["fraction"]:
            parts = [int(digit) for digit in unicodedata.normalize("NFKC", fraction)[::2]]
            value, offsets = Decimal(parts[0]) / parts[1], match.span("fraction")
            numbers.add_quantity(Quantity(fraction, offsets, {value}, parts=set(parts)))
        elif match["power"]:
            power = int(unicodedata.normalize("NFKC", match["power"]).replace("−", "-"))
            value = Decimal(10) ** power
            numbers.add_quantity(Quantity(match[0], match.span(), {value}, parts={10, abs(power)}))
        elif len(match["digits"]) > _MAX_DIGITS:
            numbers.add_quantity(Quantity(match[0], match.span(), {match[0]}))
        else:
            _add_digits(numbers, match, language, is_source)
    if stripped != text.string:
        markup = locate_markup(text.string)
        numbers.quantities[:] = [_restore_offsets(q, markup) for q in numbers.quantities]
    _add_number_words(numbers, text, language)
    _add_numerals(numbers, text)
    return numbers


def _restore_offsets(quantity: Quantity, markup: list[tuple[int, int]]) -> Quantity:
    """Convert the offsets of `quantity` from the result of `strip_markup` to the full text."""
    start, end = quantity.offsets
    for markup_start, markup_end in markup:
        removed_count = markup_end - markup_start - 1
        start += removed_count * (start > markup_start)
        end += removed_count * (end > markup_start)
    return replace(quantity, offsets=(start, end))


def _search_numbers(text: str) -> Iterator[regex.Match]:
    """Yield the matches of `_NUMBER`, which is too slow to try at every offset of `text`."""
    offset = 0
    while digit := _DIGIT.search(text, offset):
        # A minus sign and a decimal point may precede the digit.
        match = _NUMBER.search(text, max(offset, digit.start() - 2))
        if match is None:
            return
        yield match
        offset = match.end()


def _add_date(numbers: QuantitySet, match: regex.Match) -> None:
    start = match.start("date")
    for part in _SEPARATOR.split(match["date"])[::2]:
        sensitivity = Sensitivity.CHANGED if int(part) <= _MONTH_COUNT else Sensitivity.LOST
        numbers.add_quantity(Quantity(part, (start, start + len(part)), {int(part)}, sensitivity))
        start += len(part) + 1


def _add_digits(numbers: QuantitySet, match: regex.Match, language: str, is_source: bool) -> None:
    text, (start, end), next_word = match[0], match.span(), (match["next"] or "").lower()
    pieces = _SEPARATOR.split(match["digits"])
    groups, separators = pieces[::2], pieces[1::2]
    values = _parse_digits(groups, separators, _DECIMAL_MARK_BY_LANGUAGE.get(language), is_source)
    if match["minus"]:
        values = {-value for value in values}
    parts = {int(group) for group in groups if group} if separators else set()
    if not values or not {":", " ", "，"}.isdisjoint(separators):
        numbers.values.update(parts)

    short_years = set()
    if scale := _build_lexicon(language).scales.get(get_stemmer(language).stem(next_word)):
        scaled_values = {value * scale for value in values}
        # One or two ASCII letters may be a unit instead, as in 5 m.
        if len(next_word) > 2 or not next_word.isascii():
            text, end, values, parts = f"{text} {next_word}", match.end("next"), set(), set()
        values |= scaled_values
    elif next_word in ("pm", "p.m", "μμ", "μ.μ") and groups[0]:
        values.add(Decimal(f"{int(groups[0]) % 12 + 12}.{groups[-1] if separators else 0}"))
    elif _YEAR.fullmatch(text):
        # The 1960s are also the '60s, and 2019-2020 is also 2019-20.
        short_years.add(f"'{text[2:]}")
        numbers.values.add(int(text[2:]))
    elif len(text) == 2 and match.string[start - 1 : start] in tuple("'’‘-–/"):
        numbers.values.add(f"'{text}")
    sensitivity = Sensitivity.CHANGED if next_word == "月" else Sensitivity.LOST
    quantity = Quantity(text, (start, end), {*values, *short_years}, sensitivity, parts)
    numbers.quantities.append(quantity)
    numbers.values.update(values)


def _is_grouped_integer(groups: list[str]) -> bool:
    # Indian notation has groups of two: 1,00,000.
    has_valid_tail = len(groups[-1]) == 3 and all(len(group) in (2, 3) for group in groups[1:])
    return len(groups) == 1 or (has_valid_tail and 0 < len(groups[0]) <= 3 and int(groups[0]) > 0)


def _parse_digits(
    groups: list[str], separators: list[str], decimal_mark: str | None, is_strict: bool
) -> set[Decimal]:
    """Return the possible values of digit `groups`: 2,4 is 2.4, and 2,375 is 2375 or 2.375.

    With `is_strict`, the language's `decimal_mark` selects one value.
    """
    integers, decimals = set(), set()
    if _is_grouped_integer(groups) and len(set(separators)) <= 1:
        integers.add(Decimal("".join(groups)))
    has_decimal_mark = separators and separators[-1] in _DECIMAL_MARKS - set(separators[:-1])
    if has_decimal_mark and _is_grouped_integer(groups[:-1]):
        decimals.add(Decimal(f"{''.join(groups[:-1])}.{groups[-1]}"))
    if not (integers and decimals):
        return integers | decimals
    if is_strict and decimal_mark:
        return decimals if separators == [decimal_mark] else integers
    # Parsing a German 1.500 as 1.5 would hide a thousandfold error.
    is_integer = groups[-1].endswith("0") and separators != [decimal_mark]
    return integers if is_integer else integers | decimals


def _add_number_words(numbers: QuantitySet, text: TokenisedText, language: str) -> None:
    lexicon, stemmer = _build_lexicon(language), get_stemmer(language)
    stems = text.stems if stemmer is text.stemmer else list(map(stemmer.stem, text.words))
    number_stems = lexicon.stems.keys() & stems
    numbers.values.update(lexicon.stems[stem] for stem in number_stems)
    if not number_stems or lexicon.cardinals.keys().isdisjoint(text.words):
        return
    token_indices = [index for index, token in enumerate(text.lowercase_tokens) if is_word(token)]
    candidates = []
    for index, word, stem in zip(token_indices, text.words, stems, strict=True):
        if word not in _CONJUNCTIONS.get(language, ()):
            scale = lexicon.scales.get(stem) if len(word) > 2 else None
            candidates.append((index, word, lexicon.cardinals.get(word, scale)))
    for is_number, group in groupby(candidates, lambda candidate: candidate[2] is not None):
        indices, words, values = zip(*group, strict=True)
        if is_number and words[0] in lexicon.cardinals:
            total, parts = _combine_word_values(values), set(values if len(values) > 1 else ())
            sensitivity = Sensitivity.ADDED if 1 < total < 100 else Sensitivity.CHANGED
            offsets = text.locate_tokens(indices[0], indices[-1] + 1)
            numbers.add_quantity(Quantity(" ".join(words), offsets, {total}, sensitivity, parts))


def _combine_word_values(values: tuple[int, ...]) -> int:
    """Return the total of number words, each of which multiplies the smaller `values` before it.

    Examples are "two hundred fifty thousand" and "quatre-vingt-dix".
    """
    terms: list[int] = []
    for value in values[:_MAX_DIGITS]:
        multiplier = 0
        while terms and terms[-1] < value and value >= 20:
            multiplier += terms.pop()
        terms.append(value * (multiplier or 1))
    return sum(terms)


def _add_numerals(numbers: QuantitySet, text: TokenisedText) -> None:
    """Add the Roman and Han numerals of `text` to `numbers`."""
    if not _ROMAN_VALUES.keys().isdisjoint(text.tokens):
        for token, offsets in zip(text.tokens, text.token_offsets, strict=True):
            if value := _ROMAN_VALUES.get(token):
                numbers.add_quantity(Quantity(token, offsets, {value}, Sensitivity.CHANGED))
    for match in _HAN_NUMERAL.finditer(text.string) if has_unspaced_script(text.string) else ():
        value = parse_han_numeral(match[0][:_MAX_DIGITS])
        numbers.values.add(value)
        if match["measure"]:
            numbers.add_quantity(Quantity(match[0], match.span(), {value}, Sensitivity.CHANGED))


def parse_han_numeral(numeral: str) -> int:
    """Return the value of a `numeral` such as 三十五, 两万 or 二〇二〇."""
    total = digits = 0
    for character in numeral:
        if character in _HAN_DIGITS:
            digits = 10 * digits + _HAN_DIGITS[character]
            continue
        unit = _HAN_UNITS[character]
        # A unit multiplies all the smaller units before it.
        smaller = total % unit if unit > 1000 else 0
        total += (smaller + digits or 1) * unit - smaller
        digits = 0
    return total + digits


def extract_compound_values(text: TokenisedText, language: str) -> QuantitySet:
    """Return the values of number words that prefix a word of `text`, as in tenfold."""
    prefixes = {word[:length] for word in text.words for length in range(3, min(len(word), 20))}
    forms = _build_lexicon(language).forms
    return QuantitySet(values={forms[prefix] for prefix in prefixes & forms.keys()})
