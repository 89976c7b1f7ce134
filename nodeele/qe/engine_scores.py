"""TP and Sent-Std from an engine's log-probabilities, in files, lists or the column `logprobs`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from nodeele.corpus.columns import SEGMENT_KEY
from nodeele.corpus.identity import format_name_list, resolve_names
from nodeele.corpus.lines import is_path
from nodeele.errors import InputError, Parameter
from nodeele.options import QeScoreOptions
from nodeele.qe import alignment, glass_box, logprob_formats
from nodeele.qe.glass_box import QualityScores
from nodeele.qe.logprob_formats import LOG_BASE_NAMES, EngineLog, parse_log_base
from nodeele.qe.token_scores import TokenScoreRows, match_tokens, parse_token_columns

# The key of a log that is passed without a system name.
UNNAMED_SYSTEM = ""


class _SegmentCountError(InputError):
    """Raised if the segment count of an `EngineLog` differs from that of its system's rows."""


def read_engine_logs(options: QeScoreOptions, systems: Sequence[str]) -> dict[str, EngineLog]:
    """Return the logs in `options.logprobs` by system. A list is zipped with `systems`."""
    inputs: Any = {} if options.logprobs is None else options.logprobs
    if not isinstance(inputs, Mapping):
        items = list(inputs) if is_list_like(inputs) else [inputs]
        if not items or not all(map(is_path, items)):
            inputs = {UNNAMED_SYSTEM: items}
        elif len(items) in (1, len(systems)):
            inputs = dict(zip(systems if len(items) > 1 else [UNNAMED_SYSTEM], items, strict=True))
        else:
            raise InputError(
                t"{Parameter('logprobs')} has {len(items)} files with no system names. Specify "
                t"each as {Parameter('logprobs', 'SYSTEM=FILE')}, or pass one file per item of "
                t"{Parameter('outputs')}."
            )
    logs, log_base = {}, parse_log_base(options.log_base)
    for system, value in inputs.items():
        if is_path(value):
            logs[str(system)] = logprob_formats.read_engine_log(value, log_base, options.encoding)
        else:
            lists = value if is_list_like(value) else [value]
            name = f"logprobs {system}".strip()
            logs[str(system)] = logprob_formats.parse_logprob_lists(lists, name, log_base)
    return logs


def score_engine_log(log: EngineLog, options: QeScoreOptions) -> QualityScores:
    """Return the score columns for each segment of `log`, without a table join."""
    token_scores = log.token_scores[: log.segment_count]
    scores = _score_token_rows(token_scores, options)
    warnings = [*log.warnings, *_describe_unscored_rows(token_scores)]
    return replace(scores, notes=list(log.notes), warnings=warnings)


def score_logprob_column(
    translations: pd.DataFrame, score_names: Sequence[str], options: QeScoreOptions
) -> QualityScores:
    """Return `score_names` from the column `logprobs`, after checking its alignment."""
    log_base = parse_log_base(options.log_base) or math.e
    token_scores = parse_token_columns(translations, log_base)
    mismatches = alignment.find_column_mismatches(translations, token_scores)
    alignment.enforce_mismatches(mismatches, options.allow_input_mismatch)
    note = f"The table's column logprobs is read as logs in base {LOG_BASE_NAMES[log_base]}."
    scores = glass_box.compute_logprob_scores(token_scores, score_names)
    return replace(scores, notes=[note], warnings=_describe_unscored_rows(token_scores))


def score_joined_logs(
    rows: pd.DataFrame, all_rows: pd.DataFrame, logs: dict[str, EngineLog], options: QeScoreOptions
) -> QualityScores:
    """Join each system's log to its rows, and compute their scores.

    Args:
        rows: The rows to score. Those of a system with no log retain their existing scores.
        all_rows: The rows of all splits. A log covers either these or `rows`.
        logs: The result of `read_engine_logs`.
        options: `scores` and `allow_input_mismatch`.

    Returns:
        The columns, with a value for each of `rows`.

    Raises:
        InputError: A key of `logs` is an unknown system, or does not align with that system's rows.
    """
    try:
        joined, warnings = _join_logs(rows, logs, options.allow_input_mismatch)
    except _SegmentCountError:
        if len(rows) == len(all_rows):
            raise
        joined, warnings = _join_logs(all_rows, logs, options.allow_input_mismatch)
        joined = joined[all_rows["row"].isin(rows["row"])]
    token_scores = joined["token_scores"].tolist()
    for index, cell in enumerate(rows.get("tokens", ())):
        if (row := token_scores[index]) and not row.tokens:
            token_scores[index] = replace(row, tokens=match_tokens(cell.split(), len(row.logprobs)))
    scores = _score_token_rows(token_scores, options)
    for name in scores.columns.keys() & set(rows.columns):
        scores.columns[name] = np.where(joined["has_log"], scores.columns[name], rows[name])
    warnings += [warning for log in logs.values() for warning in log.warnings]
    warnings += _describe_unscored_rows(joined["token_scores"][joined["has_log"]].tolist())
    return replace(scores, notes=[n for log in logs.values() for n in log.notes], warnings=warnings)


def _score_token_rows(token_scores: TokenScoreRows, options: QeScoreOptions) -> QualityScores:
    names = glass_box.parse_score_names(options.scores) or glass_box.LOGPROB_SCORES
    return glass_box.compute_logprob_scores(token_scores, names)


def _describe_unscored_rows(token_scores: TokenScoreRows) -> list[str]:
    count = sum(scores is None for scores in token_scores)
    description = "Translations that are empty or have no log-probabilities, and so no scores"
    return [f"{description}: {count:,}."] if count else []


def _join_logs(
    translations: pd.DataFrame, logs: Mapping[str, EngineLog], allow_input_mismatch: bool
) -> tuple[pd.DataFrame, list[str]]:
    """Return `token_scores` and `has_log` for each of `translations`, and warnings."""
    # A side of a pairs table with no system name is called a or b.
    systems = translations["system"].mask(translations["system"] == "", translations["side"])
    system_names = list(systems.unique())
    if UNNAMED_SYSTEM in logs and (len(system_names) > 1 or len(logs) > 1):
        example = f"{system_names[0] or 'SYSTEM'}={logs[UNNAMED_SYSTEM].name}"
        raise InputError(
            t"Each file requires a system name, as in {Parameter('logprobs', example)}. The "
            t"table's systems are: {', '.join(filter(None, system_names)) or 'not named'}."
        )
    token_scores = np.full(len(translations), None)
    joined_systems, mismatches = [], []
    warnings: list[str] = []
    for name, log in logs.items():
        if (system := _resolve_system_name(name, system_names)) in joined_systems:
            raise InputError(t"{Parameter('logprobs')} has two files for the system {system}.")
        joined_systems.append(system)
        rows = translations[systems == system]
        line_indices = _map_rows_to_lines(rows, translations.assign(system=systems), log, system)
        lines, first_indices = np.unique(line_indices, return_index=True)
        segments = rows.iloc[first_indices].assign(
            token_count=alignment.count_tokens([log.token_scores[line] for line in lines]),
            log_text=[log.texts[line] for line in lines],
            log_location=[log.locations[line] for line in lines],
        )
        other_texts = translations["translation"][systems != system]
        mismatches += alignment.find_file_mismatches(segments, other_texts, log.name, warnings)
        for index, line, text in zip(rows.index, line_indices, rows["translation"], strict=True):
            token_scores[index] = log.token_scores[line] if text else None
    alignment.enforce_mismatches(mismatches, allow_input_mismatch)
    if missing := [system for system in system_names if system not in joined_systems]:
        warnings.append(
            f"Systems with no log-probabilities get no new scores: {format_name_list(missing)}."
        )
    if len(logs) > 1:
        warnings.append(
            "Different engines' log-probabilities are not comparable. To compare their outputs, "
            f"score all of them with one model, with {Parameter('mt_model')}."
        )
    joined = pd.DataFrame({"token_scores": token_scores, "has_log": systems.isin(joined_systems)})
    return joined, warnings


def _resolve_system_name(name: str, system_names: list[str]) -> str:
    """Return the item of `system_names` that equals `name`, or whose file stem does."""
    if name == UNNAMED_SYSTEM:
        return system_names[0]
    stem_matches = [system for system in system_names if PurePath(system).stem == name]
    if name not in system_names and len(stem_matches) == 1:
        return stem_matches[0]
    return resolve_names(name, system_names, "system").pop()


def _map_rows_to_lines(
    rows: pd.DataFrame, translations: pd.DataFrame, log: EngineLog, system: str
) -> np.ndarray:
    """Return the line index in `log` of each of a system's `rows`.

    The log has a line per segment of `rows`, per row of `rows`, or per segment of `translations`.
    """
    segment_ids = rows.groupby([*SEGMENT_KEY, "translation"], sort=False).ngroup().to_numpy()
    candidates = [(segment_ids, segment_ids.max() + 1), (np.arange(len(rows)), len(rows))]
    # Only a system that has every segment shows the positions of those that `rows` lacks.
    all_ids = translations.groupby(SEGMENT_KEY, sort=False).ngroup()
    for _, system_ids in all_ids.groupby(translations["system"]):
        if system_ids.nunique() == all_ids.max() + 1:
            line_indices = pd.Index(system_ids.unique()).get_indexer(all_ids[rows.index])
            if np.array_equal(np.unique(line_indices, return_inverse=True)[1], segment_ids):
                candidates.append((line_indices, system_ids.nunique()))
    for line_indices, line_count in candidates:
        if log.segment_count <= line_count <= len(log.token_scores):
            return line_indices
    blanks = [log.locations[i] for i in range(log.segment_count) if not log.token_scores[i]]
    raise _SegmentCountError(
        f"{log.name} has {log.segment_count:,} segments, but the table has {candidates[0][1]:,}"
        f"{system and f' by {system}'}. Pass one line per segment, in the table's order."
        + (f" {blanks[0]} has no values, and counts as a segment." if blanks else "")
    )
