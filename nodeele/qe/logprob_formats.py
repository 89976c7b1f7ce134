"""Parsers for the log-probability files that translation engines write.

To support another engine, write a function from a `LogFile` to a `LogEntry` for each segment, and
add a line to `LOGPROB_FORMATS`.
"""

import codecs
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from pandas.api.types import is_list_like

from nodeele.corpus.formats.text_files import read_file_lines
from nodeele.corpus.identity import format_name_list
from nodeele.errors import InputError, Parameter, require_choice
from nodeele.file_io import PathLike
from nodeele.qe import token_scores
from nodeele.qe.token_scores import END_TOKEN, SENTINEL_LOGPROB, TokenScores, parse_logprobs

LOG_BASE_NAMES = {math.e: "e", 2.0: "2", 10.0: "10"}
_FAIRSEQ_LINE = re.compile(r"([SHDP])-(\d+)(?:\s+|$)(.*)")
_MARIAN_FIELD = "WordScores="
_END_OF_TURN = re.compile(r"<[|｜][^<>]+[|｜]>|</s>|<eos>|<end_of_turn>")
_BYTE_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
# The sentinel marks a token outside the 20 likeliest, whose probability is thus at most 1/21.
_MAX_SENTINEL_LOGPROB = -math.log(21)


@dataclass(frozen=True)
class LogEntry:
    """One parsed segment of an engine log, with `logprobs` in the engine's log base."""

    logprobs: np.ndarray
    location: str = ""
    tokens: Sequence[str] = ()
    text: str = ""
    # Set by formats whose segments are unordered or have n-best lists.
    segment_number: int | None = None
    # The request's id in a batch.
    custom_id: str = ""
    is_truncated: bool = False


_BLANK_ENTRY = LogEntry(np.zeros(0))


@dataclass(frozen=True)
class LogFile:
    """A parser's input, and the lists to which it appends notes and warnings."""

    name: str
    # The location and the stripped text of each line.
    lines: list[tuple[str, str]]
    requested_log_base: float | None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


type FileParser = Callable[[LogFile], Iterable[LogEntry]]


class LogprobFormat(NamedTuple):
    """An engine's file format. `log_base` is None if the format does not define one."""

    description: str
    # Searched in the file's non-empty lines, each of which is preceded by a line feed.
    detection_pattern: str
    parse_file: FileParser
    log_base: float | None


class EngineLog(NamedTuple):
    """One system's log-probabilities. The lists have an item for each segment, in order."""

    name: str
    # In natural logs. None for a segment with no values.
    token_scores: list[TokenScores | None]
    # Empty strings where the format has no translation, or no request id.
    texts: list[str]
    custom_ids: list[str]
    locations: list[str]
    # Excludes trailing blank lines.
    segment_count: int
    notes: Sequence[str]
    warnings: Sequence[str]


def parse_log_base(log_base: str | float | None) -> float | None:
    """Return the number that the option `log_base` denotes: e, 2, 10 or None."""
    if log_base is None or log_base in list(LOG_BASE_NAMES):
        return None if log_base is None else float(log_base)
    name = re.sub("^(ln|natural)$", "e", str(log_base).lower())
    require_choice("log_base", name, list(LOG_BASE_NAMES.values()))
    return math.e if name == "e" else float(name)


def read_engine_log(path: PathLike, log_base: float | None, encoding: str | None) -> EngineLog:
    """Read a file in any of `LOGPROB_FORMATS`.

    Args:
        path: The file that the engine wrote.
        log_base: The base of its logs, or None for that of the detected format.
        encoding: The file's text encoding, or None to detect it.

    Returns:
        The segments in order, with natural logs.

    Raises:
        InputError: The file is malformed, has no log-probabilities, or contradicts `log_base`.
    """
    numbered_lines = enumerate(read_file_lines(path, encoding), start=1)
    lines = [(f"{path}, line {number}", line.strip()) for number, line in numbered_lines]
    file = LogFile(str(path), lines, log_base)
    if not (text := "".join(f"\n{line}" for _, line in lines if line)):
        raise InputError(f"{path} is empty: it contains no log-probabilities.")
    matches = (item for item in LOGPROB_FORMATS if re.search(item.detection_pattern, text))
    description, _, parse_file, format_base = next(matches)
    entries = list(parse_file(file))
    if log_base and format_base and log_base != format_base:
        raise InputError(
            t"{path} contains {description}, whose logs have base {LOG_BASE_NAMES[format_base]}, "
            t"but {Parameter('log_base')} is {LOG_BASE_NAMES[log_base]}. Omit that option."
        )
    if not any(len(entry.logprobs) for entry in entries):
        message = f"{path} contains {description}, but no log-probabilities of tokens."
        raise InputError(" ".join([message, *file.warnings]))
    entries, log_base = _sort_by_segment_number(entries, file), format_base or log_base or math.e
    note = f"{path}: read as {description}, with logs in base {LOG_BASE_NAMES[log_base]}."
    return _build_engine_log(replace(file, notes=[note, *file.notes]), entries, log_base)


def parse_logprob_lists(lists: Iterable[Any], name: str, log_base: float | None) -> EngineLog:
    """Return the log called `name` for `lists`, which has a list of numbers for each segment."""
    entries = []
    for number, values in enumerate(lists, start=1):
        if values is not None and not is_list_like(values):
            raise InputError(f"{name} must be a path or lists of numbers, but contains {values!r}.")
        line = " ".join(map(str, () if values is None else values))
        entries.append(_parse_number_line(f"{name}, segment {number}", line))
    if all(entry is _BLANK_ENTRY for entry in entries):
        raise InputError(f"{name} is empty: it contains no log-probabilities.")
    return _build_engine_log(LogFile(name, [], log_base), entries, log_base or math.e)


def _sort_by_segment_number(entries: list[LogEntry], file: LogFile) -> list[LogEntry]:
    """Sort numbered `entries`, keeping the first of each n-best list, and reject gaps."""
    if all(entry.segment_number is None for entry in entries):
        return entries
    entries = [entry for entry in entries if entry is not _BLANK_ENTRY]
    first_entries: dict[int, LogEntry] = {}
    for previous, entry in pairwise([_BLANK_ENTRY, *entries]):
        number = entry.segment_number
        if number is None or (number in first_entries and number != previous.segment_number):
            raise InputError(
                f"{entry.location}: the segment number is missing or repeated ({number}), so the "
                "file concatenates multiple runs. Write each run's output to a separate file."
            )
        first_entries.setdefault(number, entry)
    if missing := [str(n) for n in range(len(first_entries)) if n not in first_entries]:
        raise InputError(
            f"{file.name} lacks the segments numbered {format_name_list(missing)}, so its lines "
            "cannot be aligned. The engine may have skipped them as too long."
        )
    if len(first_entries) < len(entries):
        file.notes.append(f"{file.name}: of several translations of a segment, the first is taken.")
    return [first_entries[number] for number in sorted(first_entries)]


def _build_engine_log(file: LogFile, entries: list[LogEntry], log_base: float) -> EngineLog:
    score_rows, texts, locations = [], [], []
    for number, entry in enumerate(entries, start=1):
        tokens = token_scores.match_tokens(entry.tokens, len(entry.logprobs))
        logprobs = entry.logprobs * math.log(log_base)
        scores = token_scores.drop_reasoning(TokenScores(logprobs, tokens))
        answer_tokens = scores.tokens if scores and tokens else entry.tokens
        text = entry.text or token_scores.concatenate_tokens(answer_tokens)
        # The end-of-sentence token alone would get the best possible standard deviation.
        is_empty = any(entry.tokens) and not text.replace(END_TOKEN, "").strip(" \t\r\n▁")
        score_rows.append(None if is_empty else scores)
        texts.append(text)
        locations.append(entry.location or f"{file.name}, segment {number}")
    count = max(n for n, entry in enumerate(entries, start=1) if entry is not _BLANK_ENTRY)
    ids, messages = [entry.custom_id for entry in entries], (file.notes, file.warnings)
    return EngineLog(file.name, score_rows, texts, ids, locations, count, *messages)


def _parse_each_line(parse_line: Callable[[str, str], LogEntry]) -> FileParser:
    """Return a file parser that applies `parse_line(location, line)` to each non-empty line."""
    return lambda file: [parse_line(*line) if line[1] else _BLANK_ENTRY for line in file.lines]


def _parse_numbers(file: LogFile) -> list[LogEntry]:
    entries = [_parse_number_line(location, line) for location, line in file.lines]
    token_scores.reject_sentence_level_scores((entry.logprobs for entry in entries), file.name)
    return entries


def _parse_number_line(location: str, line: str) -> LogEntry:
    logprobs = parse_logprobs(line, location)
    return LogEntry(logprobs, location) if len(logprobs) else _BLANK_ENTRY


@_parse_each_line
def _parse_marian(location: str, line: str) -> LogEntry:
    fields = [part.strip() for part in line.split("|||")]
    index = max((i for i, part in enumerate(fields) if part.startswith(_MARIAN_FIELD)), default=-1)
    if index < 0:
        raise InputError(f"{location} has no {_MARIAN_FIELD} field, which the other lines have.")
    logprobs = parse_logprobs(fields[index].removeprefix(_MARIAN_FIELD), location)
    # An n-best list has the segment number first, and the model scores last.
    is_n_best = fields[0].isdecimal() and index < len(fields) - 1
    text = fields[is_n_best] if index else ""
    # marian-scorer writes the sentence score where the decoder writes the text.
    text = "" if re.fullmatch(r"-[\d.]+", text) else text
    tokens = text.split() if "▁" in text or "@@ " in text else []
    if len(logprobs) == 1 and not text:
        tokens = [END_TOKEN]
    return LogEntry(logprobs, location, tokens, text, int(fields[0]) if is_n_best else None)


def _parse_fairseq(file: LogFile) -> Iterator[LogEntry]:
    """Yield an entry for each `P-` line, skipping fairseq's log messages."""
    tokens: list[str] = []
    text, source_numbers = "", set()
    for location, line in file.lines:
        if not (match := _FAIRSEQ_LINE.match(line)):
            continue
        line_type, number, content = match[1], int(match[2]), match[3]
        if line_type == "S":
            if number in source_numbers:
                raise InputError(
                    f"{location}: segment {number} occurs twice. Pass the output of a single run."
                )
            source_numbers.add(number)
        elif line_type == "P":
            logprobs = parse_logprobs(content, location)
            tokens = tokens or [END_TOKEN] * (len(logprobs) == 1)
            yield LogEntry(logprobs, location, tokens, text, number)
            tokens, text = [], ""
        else:
            text = " ".join(content.split()[1:])
            tokens = text.split() if line_type == "H" else tokens


def _parse_unversioned_fairseq(file: LogFile) -> Iterator[LogEntry]:
    yield from _parse_fairseq(file)
    if file.requested_log_base is None:
        raise InputError(
            t"The log base of {file.name} is ambiguous: fairseq writes base 2 since version 0.10, "
            t"and base e before. Pass {Parameter('log_base', 2)} or {Parameter('log_base', 'e')}."
        )


@_parse_each_line
def _parse_ctranslate2(location: str, line: str) -> LogEntry:
    fields = line.split("|||")
    if len(fields) < 3:
        raise InputError(
            f"{location} has no token scores. Marian writes them with --word-scores, and "
            "CTranslate2 with with_tokens_score."
        )
    tokens = "|||".join(fields[1:-1]).split()
    return LogEntry(parse_logprobs(fields[-1], location), location, tokens)


def _parse_json(file: LogFile) -> list[LogEntry]:
    """Parse CTranslate2 results or OpenAI-style responses, as JSON Lines or one array."""
    if next(line for _, line in file.lines if line).startswith("["):
        array = _decode_json(file.name, "\n".join(line for _, line in file.lines))
        records = {f"{file.name}, entry {n}": record for n, record in enumerate(array, start=1)}
    else:
        records = {loc: _decode_json(loc, line) if line else None for loc, line in file.lines}
    sentinel_locations: list[str] = []
    entries = [
        _BLANK_ENTRY if record is None else _validate_record(location, record, sentinel_locations)
        for location, record in records.items()
    ]
    if sentinel_locations:
        file.warnings.append(
            f"{SENTINEL_LOGPROB} is the sentinel for a very unlikely token. It is replaced by the "
            f"segment's minimum log-probability, and at most {_MAX_SENTINEL_LOGPROB:.2f}. Segments "
            f"affected: {len(sentinel_locations):,}; the first is {sentinel_locations[0]}."
        )
    if truncated_locations := [entry.location for entry in entries if entry.is_truncated]:
        file.warnings.append(
            "Responses that were cut off by the token limit or a content filter: "
            f"{len(truncated_locations):,}; the first is {truncated_locations[0]}. Their scores "
            "cover only the tokens before the cut. Translate those segments again."
        )
    return _sort_by_custom_id(entries, file) if any(e.custom_id for e in entries) else entries


def _decode_json(location: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        raise InputError(f"{location} is not valid JSON. Write one object per line.") from None


def _validate_record(location: str, record: Any, sentinel_locations: list[str]) -> LogEntry:
    """Return the entry of `record`, and append to `sentinel_locations` if it has a sentinel."""
    try:
        entry = _parse_record(record)
        if entry.logprobs.ndim != 1 or {*map(type, (*entry.tokens, entry.text))} != {str}:
            raise TypeError
    except ValueError, LookupError, TypeError, AttributeError:
        raise InputError(
            f"{location} contains no log-probabilities in a known schema. Expected the key "
            "log_probs (CTranslate2), or an OpenAI-style response with logprobs."
        ) from None
    logprobs, has_value = entry.logprobs, entry.logprobs != SENTINEL_LOGPROB
    if not has_value.all():
        sentinel_locations.append(location)
        # Dropping the token would raise TP for the least likely outputs.
        substitute = logprobs[has_value].min(initial=_MAX_SENTINEL_LOGPROB)
        logprobs = np.where(has_value, logprobs, substitute)
    logprobs = token_scores.validate_logprobs(logprobs, location)
    return replace(entry, logprobs=logprobs, location=location)


def _parse_record(record: dict[str, Any]) -> LogEntry:
    """Parse the JSON object `record`. A failed request or a refusal yields an empty entry."""
    if "log_probs" in record:
        return LogEntry(np.array(record["log_probs"], float), "", list(record.get("tokens") or []))
    if "custom_id" in record:
        body = (record["response"] or {}).get("body")
        entry = _parse_record(body) if body else _BLANK_ENTRY
        return replace(entry, custom_id=str(record["custom_id"]))
    if record.get("error"):
        return _BLANK_ENTRY
    if "output" in record:
        messages = [item for item in record["output"] if item.get("type") != "reasoning"]
        parts = [part for item in messages for part in item.get("content") or []]
        token_records = [token for part in parts for token in part.get("logprobs") or []]
        text = "".join(part.get("text") or "" for part in parts)
        is_truncated = record.get("status") == "incomplete"
    else:
        choice = record["choices"][0]
        token_records, text = _parse_choice(choice)
        is_truncated = choice.get("finish_reason") in ("length", "content_filter")
    tokens, answer = _decode_tokens(token_records), text[token_scores.find_answer_offset(text) :]
    answer_range = _find_answer_range(tokens, answer)
    logprobs = np.array([token["logprob"] for token in token_records], float)[answer_range]
    return LogEntry(logprobs, "", tokens[answer_range], answer, is_truncated=is_truncated)


def _parse_choice(choice: dict[str, Any]) -> tuple[list[dict[str, Any]], str]:
    """Return the token records and the text of a chat or legacy completion's `choice`."""
    if "token_logprobs" in (logprobs := choice["logprobs"] or {}):
        pairs = zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
        token_records = [{"token": token, "logprob": logprob} for token, logprob in pairs]
        return token_records, choice.get("text") or ""
    message = choice.get("message") or {}
    text = message.get("content") or ""
    if not text and (message.get("reasoning_content") or message.get("reasoning")):
        return [], ""
    return logprobs.get("content") or [], text


def _decode_tokens(token_records: list[dict[str, Any]]) -> list[str]:
    """Decode `token_records` to strings. A multi-token character is assigned to its last token."""
    tokens = [record.get("token", "") for record in token_records]
    text = "".join(tokens)
    if "\\x" not in text and "\ufffd" not in text and "token_id:" not in text and all(tokens):
        return tokens
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    # A legacy completion has no `bytes`, only escapes such as `bytes:\xe9`.
    return [
        decoder.decode(bytes(list(record.get("bytes") or ())) or _unescape_token(token))
        for token, record in zip(tokens, token_records, strict=True)
    ]


def _unescape_token(token: str) -> bytes:
    escaped = token.removeprefix("bytes:") if "\\x" in token else token
    return _BYTE_ESCAPE.sub(lambda match: bytes([int(match[1], 16)]), escaped.encode())


def _find_answer_range(tokens: Sequence[str], answer: str) -> slice:
    """Return the index range of `tokens` that excludes reasoning and end-of-turn tokens.

    `answer` is the response text, or "" if it is unknown.
    """
    text = "".join(tokens)
    if answer and text == answer:
        return slice(None)
    start = token_scores.count_tokens_before(tokens, token_scores.find_answer_offset(text))
    end = len(tokens)
    # Only some servers report the end of the turn, so it is never scored.
    while end > start and _END_OF_TURN.fullmatch(tokens[end - 1].strip()):
        end -= 1
    # A server may also remove reasoning with unknown markers from the text.
    offset = max(0, "".join(tokens[start:end]).rfind(answer)) if answer else 0
    return slice(start + token_scores.count_tokens_before(tokens[start:end], offset), end)


def _sort_by_custom_id(entries: list[LogEntry], file: LogFile) -> list[LogEntry]:
    """Sort a batch's unordered `entries` by the numbers in their `custom_id`, and reject gaps."""
    entries = [entry for entry in entries if entry is not _BLANK_ENTRY]
    by_key = {tuple(map(int, re.findall(r"\d{1,18}", e.custom_id))): e for e in entries}
    if len(by_key) < len(entries) or len({re.sub(r"\d+", "0", e.custom_id) for e in entries}) > 1:
        raise InputError(
            f"{file.name}: the custom_id values do not number the segments: they must be unique "
            "and differ only in their numbers, as in request-1 and request-2."
        )
    keys = sorted(by_key)
    varying = [i for i, numbers in enumerate(zip(*keys, strict=True)) if len(set(numbers)) > 1]
    for before, after in pairwise(keys) if len(varying) == 1 else ():
        if after[varying[0]] > before[varying[0]] + 1:
            raise InputError(
                f"{file.name} has no response between {by_key[before].custom_id} and "
                f"{by_key[after].custom_id}. Append the batch's error file, so that every segment "
                "has a line."
            )
    first_id, last_id = by_key[keys[0]].custom_id, by_key[keys[-1]].custom_id
    file.notes.append(f"{file.name}: ordered by custom_id, from {first_id} to {last_id}.")
    return [by_key[key] for key in keys]


# A file has the first format whose pattern it matches.
LOGPROB_FORMATS = [
    LogprobFormat("JSON", r"\A\n\[?\s*\{", _parse_json, math.e),
    LogprobFormat("Marian's word scores", _MARIAN_FIELD, _parse_marian, math.e),
    # The version that changed to base 2 also introduced the `D-` lines.
    LogprobFormat("fairseq's output", r"\nD-\d", _parse_fairseq, 2.0),
    LogprobFormat("fairseq's output", r"\n[HP]-\d+(?!\S)", _parse_unversioned_fairseq, None),
    LogprobFormat("CTranslate2's scores", r"\A\n.*\|\|\|", _parse_ctranslate2, math.e),
    LogprobFormat("a line of numbers a segment", "", _parse_numbers, None),
]
