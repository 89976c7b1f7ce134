"""Tokenisation and stemming for any language, with no model to download."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import chain, filterfalse

import regex
import Stemmer
from icu4py.breakers import WordBreaker

# The scripts that have no spaces between words, as the content of a character class.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED_SCRIPTS}]")
# A number with its separators, a run of letters, or any other single character.
_TOKEN = regex.compile(r"\d+(?:[.,]\d+)+|[\p{L}\p{M}\p{N}\u200c\u200d]+|\S")
_WORD_CHARACTER = regex.compile(r"[\p{L}\p{N}]")


def tokenise_text(text: str) -> list[str]:
    """Split `text` into words and single punctuation marks. ICU segments unspaced scripts."""
    if has_unspaced_script(text):
        text = " ".join(WordBreaker(text, "und"))
    return list(chain.from_iterable(map(_tokenise_substring, text.split(" "))))


@lru_cache(maxsize=1 << 17)
def _tokenise_substring(substring: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(substring))


def has_unspaced_script(text: str) -> bool:
    return not text.isascii() and UNSPACED_CHARACTER.search(text) is not None


def locate_substrings(text: str, substrings: list[str]) -> list[tuple[int, int]]:
    """Return the half-open offsets of `substrings`, which occur in `text` in this order."""
    offsets, end = [], 0
    for substring in substrings:
        start = text.index(substring, end)
        offsets.append((start, end := start + len(substring)))
    return offsets


def tokenise_with_offsets(text: str) -> tuple[list[str], list[int], list[int]]:
    """Return the tokens of `text`, their start offsets and their end offsets."""
    tokens = tokenise_text(text)
    offsets = locate_substrings(text, tokens)
    return tokens, [start for start, _ in offsets], [end for _, end in offsets]


@lru_cache(maxsize=1 << 17)
def is_word(token: str) -> bool:
    return _WORD_CHARACTER.match(token) is not None


class WordStemmer:
    """The Snowball stemmer for `language`, or the identity function if Snowball has none."""

    def __init__(self, language: str) -> None:
        try:
            self._snowball = Stemmer.Stemmer({"nb": "no", "nn": "no"}.get(language, language), 0)
        except KeyError:
            self._snowball = None
        self.is_snowball = self._snowball is not None
        self.name = f"snowball-{language}" if self.is_snowball else "none"
        # nltk's stemmer interface requires this attribute name.
        self.stem = lru_cache(maxsize=1 << 17)(self._stem_word)

    def _stem_word(self, word: str) -> str:
        # Some Greek words have an empty stem, and would all match each other.
        return (self._snowball.stemWord(word) if self._snowball else word) or word


get_stemmer = cache(WordStemmer)


@dataclass(eq=False)
class TokenisedText:
    """A normalised string with lazily computed token lists. It is hashed by identity."""

    string: str
    stemmer: WordStemmer

    @cached_property
    def tokens(self) -> list[str]:
        return tokenise_text(self.string)

    @cached_property
    def token_offsets(self) -> list[tuple[int, int]]:
        return locate_substrings(self.string, self.tokens)

    @cached_property
    def lowercase_tokens(self) -> list[str]:
        return list(map(str.lower, self.tokens))

    @cached_property
    def words(self) -> list[str]:
        """The lowercase tokens that are not punctuation or symbols."""
        return list(filter(is_word, self.lowercase_tokens))

    @cached_property
    def cased_words(self) -> list[str]:
        return list(filter(is_word, self.tokens))

    @cached_property
    def punctuation_tokens(self) -> list[str]:
        return list(filterfalse(is_word, self.tokens))

    @cached_property
    def stems(self) -> list[str]:
        return list(map(self.stemmer.stem, self.words))

    def locate_tokens(self, start: int, end: int) -> tuple[int, int]:
        """Return the character offsets of the non-empty range `tokens[start:end]`."""
        return self.token_offsets[start][0], self.token_offsets[end - 1][1]
