"""Per-token log-probabilities: parsing, character offsets, and their table columns."""

import html
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from rapidfuzz.distance import Indel

from nodeele.corpus.columns import TOKEN_COLUMNS
from nodeele.corpus.tables import join_tokens
from nodeele.errors import InputError

END_TOKEN = "</s>"
# OpenAI-style responses report this in place of a very low log-probability.
SENTINEL_LOGPROB = -9999.0
_MIN_SEGMENTS_FOR_COUNT_CHECK = 3
# Rounding can raise the log of a probability of 1 slightly above 0.
_MAX_LOGPROB = 1e-4
# The subword markers of SentencePiece, byte-level BPE, subword-nmt and Moses.
_SUBWORD_MARKERS = re.compile(r"[▁ĠĊ\s]|@@$|^</s>$|^@(?=.@$)|(?<=^@.)@$")
_BYTE_FALLBACK = re.compile(r"(<0x[0-9A-F]{2}>)+")
# Byte-level BPE writes the bytes that are not printable in Latin-1 as U+0100 and onwards.
_BYTE_LEVEL_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], start=0x100))
_BYTE_LEVEL_TEXT = re.compile(r"[!-\u0143]+")
_SEPARATORS = str.maketrans({"\u2212": "-", "\u200b": " ", ";": " ", "[": " ", "]": " ", '"': " "})
_REASONING_START = re.compile(r"\s*(<think(ing)?>|\[THINK\]|◁think▷|<\|channel\|>)")
_REASONING_END = re.compile(
    r"(</think(ing)?>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>)[\s▁Ċ]*"
)


@dataclass(frozen=True)
class TokenScores:
    """The scores of one translation's tokens, including the end-of-sentence token.

    Attributes:
        logprobs: The natural log of each token's probability.
        tokens: The tokens, or an empty sequence if they are unknown.
        entropies: The entropy of the output distribution at each token. Engine logs have none.
    """

    logprobs: np.ndarray
    tokens: Sequence[str] = ()
    entropies: np.ndarray | None = None


# An item for each translation, which is None if the translation has no log-probabilities.
type TokenScoreRows = Sequence[TokenScores | None]


def parse_logprobs(text: str, location: str) -> np.ndarray:
    """Return the validated log-probabilities in `text`, which spaces or commas separate."""
    numbers = text.translate(_SEPARATORS)
    if "," in numbers:
        # In a line with no decimal point, a comma before a digit is a decimal comma.
        numbers = numbers if "." in numbers else re.sub(r",(?=\d)", ".", numbers)
    try:
        logprobs = np.array(numbers.replace(",", " ").split(), float)
    except ValueError:
        raise InputError(
            f"{location}: {text.strip()[:60]!r} is not a list of log-probabilities."
        ) from None
    return validate_logprobs(logprobs, location)


def validate_logprobs(logprobs: np.ndarray, location: str) -> np.ndarray:
    """Return `logprobs` clipped to at most 0, or raise `InputError` for an invalid value."""
    if len(logprobs) and not -math.inf < logprobs.min() <= logprobs.max() <= _MAX_LOGPROB:
        invalid_value = logprobs[~np.isfinite(logprobs) | (logprobs > _MAX_LOGPROB)][0]
        raise InputError(
            f"{location}: {invalid_value:g} is an invalid log-probability: it must be finite and "
            "at most 0. Convert a probability to its log, or negate a cost."
        )
    if SENTINEL_LOGPROB in logprobs:
        raise InputError(
            f"{location}: {SENTINEL_LOGPROB} is the sentinel for a token that has no value. "
            "Remove it."
        )
    return np.minimum(logprobs, 0)


def reject_sentence_level_scores(logprob_arrays: Iterable[np.ndarray], input_name: str) -> None:
    """Raise `InputError` if every non-empty item of `logprob_arrays` has exactly one value."""
    token_counts = [len(logprobs) for logprobs in logprob_arrays if len(logprobs)]
    if len(token_counts) >= _MIN_SEGMENTS_FOR_COUNT_CHECK and max(token_counts) == 1:
        raise InputError(
            f"{input_name} has 1 number per segment, which indicates sentence-level scores. "
            "Pass one log-probability per token."
        )


def match_tokens(tokens: Sequence[str], value_count: int) -> list[str]:
    """Return `value_count` tokens, appending `END_TOKEN` if needed, or [] if the counts differ."""
    is_match = tokens and value_count - len(tokens) in (0, 1)
    return [*join_tokens(tokens).split(), END_TOKEN][:value_count] if is_match else []


def concatenate_tokens(tokens: Sequence[str]) -> str:
    """Concatenate `tokens`, decoding SentencePiece's byte fallback and byte-level BPE."""
    text = _BYTE_FALLBACK.sub(
        lambda match: bytes.fromhex(re.sub("<0x|>", "", match[0])).decode(errors="replace"),
        "".join(tokens),
    )
    if not text.isascii() and _BYTE_LEVEL_TEXT.fullmatch(text):
        # Other text is practically never valid UTF-8 under this mapping.
        with suppress(UnicodeError):
            return text.translate(_BYTE_LEVEL_BYTES).encode("latin-1").decode()
    return text


def find_answer_offset(text: str) -> int:
    """Return the offset after an LLM's reasoning in `text`, or `len(text)` if it is unclosed."""
    if match := _REASONING_END.search(text):
        return match.end()
    return len(text) if _REASONING_START.match(text) else 0


def count_tokens_before(tokens: Sequence[str], offset: int) -> int:
    """Return the number of `tokens` that end at or before the character `offset`, or 0 for 0."""
    return offset and int(np.searchsorted(np.cumsum(list(map(len, tokens))), offset, "right"))


def drop_reasoning(scores: TokenScores) -> TokenScores | None:
    """Return `scores` without an LLM's reasoning tokens, or None if no token remains."""
    start = count_tokens_before(scores.tokens, find_answer_offset("".join(scores.tokens)))
    if start >= len(scores.logprobs):
        return None
    entropies = None if scores.entropies is None else scores.entropies[start:]
    return TokenScores(scores.logprobs[start:], scores.tokens[start:], entropies)


def find_token_offsets(tokens: Sequence[str], text: str) -> list[tuple[int, int]]:
    """Return the half-open character range of each of `tokens` in `text`.

    The two are aligned by edit distance, since a tokeniser may normalise or drop characters.
    """
    pieces = [
        "\ufffd" if token == "<unk>" else html.unescape(_SUBWORD_MARKERS.sub("", token))
        for token in tokens
    ]
    offsets = [offset for offset, character in enumerate(text) if not character.isspace()]
    token_characters, text_characters = "".join(pieces), "".join(text.split())
    # Maps each boundary in `token_characters` to one in `text_characters`.
    boundaries = np.full(len(token_characters) + 1, len(text_characters))
    token_index = text_index = 0
    for block in Indel.editops(token_characters, text_characters).as_matching_blocks():
        unmatched = text_index + np.arange(block.a - token_index)
        boundaries[token_index : block.a] = np.minimum(unmatched, block.b)
        token_index, text_index = block.a + block.size, block.b + block.size
        boundaries[block.a : token_index] = range(block.b, text_index)
    token_boundaries = boundaries[np.cumsum([0, *map(len, pieces)])].tolist()
    offsets.append(len(text))
    return [
        (offsets[start], offsets[end - 1] + 1 if end > start else offsets[start])
        for start, end in pairwise(token_boundaries)
    ]


def format_token_columns(token_scores: TokenScoreRows, texts: list[str]) -> dict[str, list[str]]:
    """Return the non-empty columns among `tokens`, `logprobs`, `entropies` and `spans`."""

    def format_numbers(values: np.ndarray | None) -> str:
        return "" if values is None else " ".join(map("{:.4f}".format, values.tolist()))

    rows = [scores or TokenScores(np.zeros(0)) for scores in token_scores]
    columns = {
        "tokens": [" ".join(scores.tokens) for scores in rows],
        "logprobs": [format_numbers(scores.logprobs) for scores in rows],
        "entropies": [format_numbers(scores.entropies) for scores in rows],
        "spans": [
            " ".join(f"{start}-{end}" for start, end in find_token_offsets(scores.tokens, text))
            for scores, text in zip(rows, texts, strict=True)
        ],
    }
    return {name: cells for name, cells in columns.items() if any(cells)}


def parse_token_columns(
    table: pd.DataFrame, log_base: float | None = None
) -> list[TokenScores | None]:
    """Return each row's `TokenScores` from the columns `tokens`, `logprobs` and `entropies`.

    `log_base` is that of `logprobs`, by default e. An empty translation yields None, since its
    only token is the end of the sentence.
    """
    token_scores: list[TokenScores | None] = []
    cells = table.reindex(columns=["location", *TOKEN_COLUMNS], fill_value="").to_numpy()
    texts = table.get("translation", [None] * len(table))
    for (location, token_cell, logprob_cell, entropy_cell), text in zip(cells, texts, strict=True):
        logprobs = parse_logprobs(logprob_cell, location) * math.log(log_base or math.e)
        try:
            entropies = np.array(entropy_cell.split(), float)
        except ValueError:
            raise InputError(
                f"{location}: the column entropies is not a list of numbers: {entropy_cell[:60]!r}."
            ) from None
        tokens = match_tokens(token_cell.split(), len(logprobs))
        # Entropies of a different length are stale values from another model.
        is_stale = len(entropies) != len(logprobs)
        scores = TokenScores(logprobs, tokens, None if is_stale else entropies)
        if text == "" or not len(logprobs):
            token_scores.append(None)
        else:
            # Reasoning that remains in the translation is part of the scored text.
            has_reasoning = find_answer_offset(text or "") > 0
            token_scores.append(scores if has_reasoning else drop_reasoning(scores))
    reject_sentence_level_scores((s.logprobs for s in token_scores if s), "The column logprobs")
    return token_scores
