"""External scores such as COMET: selecting them, reading their files and checking their scale."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd

from nodeele.corpus.cleaning import parse_numbers
from nodeele.corpus.columns import SIDES, ReaderSettings, normalise_column_name
from nodeele.corpus.formats import has_binary_format, read_tables
from nodeele.corpus.formats.metric_outputs import MetricRun, parse_metric_runs
from nodeele.corpus.formats.text_files import read_file_lines
from nodeele.corpus.lines import is_path
from nodeele.corpus.tables import Table
from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike
from nodeele.text.normalisation import normalise_text

# `qe_*`, or several such patterns, in a list or separated by commas.
type ScorePatterns = str | Sequence[str]
# By score name, the 5th and 95th percentiles of its training values.
type ScoreRanges = Mapping[str, Sequence[float]]
type _SystemScores = PathLike | Iterable[float | None]
# By score name: each system's scores, in order or by system name, or one output of comet-score.
type ScoreSources = Mapping[str, PathLike | Sequence[_SystemScores] | Mapping[str, _SystemScores]]

# The square of a difference must fit in a 32-bit float.
MAX_SCORE_MAGNITUDE = 1e18
_RANGE_QUANTILES = (0.05, 0.95)
# The distinct values that a scale check needs. Good outputs have small values, so those need more.
_MIN_VALUE_COUNT, _MIN_SMALL_VALUE_COUNT = 3, 10
_MAX_SCALE_RATIO = 20


def select_score_names(
    patterns: ScorePatterns | None, available: Sequence[str], owner: str
) -> tuple[str, ...]:
    """Return the sorted names in `available` that match any of `patterns`.

    Matching ignores case and the prefix `qe_` or `metric_`.

    Raises:
        InputError: A pattern has no match. The message names `owner`, such as "The table's".
    """
    selected: set[str] = set()
    entries = [patterns] if isinstance(patterns, str) else patterns or []
    for pattern in (part for entry in entries for part in entry.split(",")):
        key = pattern.strip().strip("'\"").lower()
        matches = [name for name in available if _is_score_match(name.lower(), key)]
        if not matches:
            hint = " A pairs table needs each for both sides, as in qe_tp_a and qe_tp_b."
            raise InputError(
                f"No score matches {pattern!r}. {owner} scores are: "
                f"{', '.join(available) or 'none'}."
                f"{hint if not available and 'table' in owner else ''}"
            )
        selected.update(matches)
    return tuple(sorted(selected))


def _is_score_match(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or name.partition("_")[2] == pattern


def require_scores(names: Sequence[str], available: Iterable[str], consumer: str) -> None:
    """Raise `InputError` if one of `names`, which `consumer` needs, is not in `available`."""
    if missing := [name for name in names if name not in available]:
        has_qe_score = any(name.startswith("qe_") for name in missing)
        hint = "`nodeele qe score` makes qe_ columns. " if has_qe_score else ""
        raise InputError(
            f"{consumer} requires score columns missing from the input: {', '.join(missing)}. "
            f"{hint}In a pairs table they are {missing[0]}_a and {missing[0]}_b."
        )


def stack_pair_scores(pairs: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """Return the scores `names` of `pairs`, in an array indexed by pair, side and name.

    A score that one side lacks is NaN on both, since its presence would identify the system.
    """
    sides = [pairs.reindex(columns=[f"{name}_{side}" for name in names]) for side in SIDES]
    scores = np.stack([side.to_numpy(float) for side in sides], axis=1)
    scores = scores.clip(-MAX_SCORE_MAGNITUDE, MAX_SCORE_MAGNITUDE)
    return np.where(np.isnan(scores).any(axis=1, keepdims=True), np.nan, scores)


def describe_missing_scores(scores: np.ndarray, names: Sequence[str]) -> list[str]:
    """Return a note on the NaN values in `scores`, a result of `stack_pair_scores`, if any."""
    nan_counts = np.isnan(scores[:, 0]).sum(axis=0)
    counts = [f"{name} {count:,}" for name, count in zip(names, nan_counts, strict=True) if count]
    note = f"Of {len(scores):,} pairs, these lack a score on a side, and are judged without it: "
    return [f"{note}{', '.join(counts)}."] if counts else []


def compute_score_ranges(
    scores: np.ndarray, names: Sequence[str], used_names: Sequence[str]
) -> dict[str, list[float]]:
    """Return the `ScoreRanges` of `used_names`. `names` labels the last axis of `scores`."""
    values = {name: scores[..., names.index(name)] for name in used_names}
    return {name: np.nanquantile(values[name], _RANGE_QUANTILES).tolist() for name in used_names}


def require_same_scale(pairs: pd.DataFrame, ranges: ScoreRanges) -> None:
    """Raise `InputError` if a system's scores in `pairs` differ from `ranges` in sign or unit."""
    # Each system is checked separately: one file on another scale would decide a comparison.
    systems = pd.concat([pairs[f"system_{s}"].replace("", s.upper()) for s in SIDES]).to_numpy()
    for name, (low, high) in ranges.items():
        scores = pd.concat([pairs[f"{name}_{side}"] for side in SIDES])
        for system, system_scores in scores.groupby(systems):
            values = system_scores[system_scores != 0].dropna().unique()
            if len(values) >= _MIN_VALUE_COUNT and (cause := _find_scale_error(values, low, high)):
                raise InputError(
                    f"{name} ranged from {low:.3g} to {high:.3g} in training (5th to 95th "
                    f"percentile), but for {system} it ranges from {values.min():.3g} to "
                    f"{values.max():.3g}. This indicates {cause}. Convert it to the training "
                    "scale, or train on such scores."
                )


def _find_scale_error(values: np.ndarray, low: float, high: float) -> str | None:
    min_magnitude, max_magnitude = sorted([abs(low), abs(high)])
    sign = np.sign(low + high) * (low * high >= 0)
    # A metric may cross zero for poor outputs, but by less than its typical magnitude.
    if (values * sign < 0).all() and np.median(abs(values)) >= min_magnitude:
        return "the other sign"
    is_large = np.median(abs(values)) > _MAX_SCALE_RATIO * max_magnitude > 0
    is_small = abs(values).max() < max_magnitude / _MAX_SCALE_RATIO / 2
    is_small &= len(values) >= _MIN_SMALL_VALUE_COUNT
    return "another unit, as from a factor of 100" if is_large or is_small else None


class _ScoreFile:
    """A cached score file: one number per line, a table, or the output of a metric."""

    def __init__(self, path: PathLike, encoding: str | None) -> None:
        self._origin, self._is_binary = str(path), has_binary_format(path)
        self._lines = [] if self._is_binary else read_file_lines(path, encoding)
        self.runs = parse_metric_runs(self._lines, self._origin)
        self._read_table = cache(lambda: read_tables(path, ReaderSettings(encoding=encoding))[0])

    def to_table(
        self, name: str, is_only_score: bool, translations: pd.DataFrame, system: str
    ) -> Table:
        """Return a table whose column `name` has the scores of `system`."""
        header = "".join(self._lines[:1]).strip()
        has_column = name.lower() in header.lower() and header != name
        if self._is_binary or (has_column and not any(run.scored_file for run in self.runs)):
            return self._read_table()
        if not is_only_score:
            hint = t"Pass each score separately in {Parameter('scores')}."
            raise InputError(t"{self._origin} has no column {name}. {hint}")
        if self.runs:
            values = self._find_run(translations, system).values
            cells = pd.DataFrame({name: values}, range(1, len(values) + 1))
            return Table.from_frame(cells, self._origin)
        cells = pd.DataFrame({name: self._lines}, range(1, len(self._lines) + 1), dtype=object)
        return Table(cells[cells[name].str.strip() != name], self._origin)

    def _find_run(self, translations: pd.DataFrame, system: str) -> MetricRun:
        """Return the run that matches `translations`, or else whose file name matches `system`."""
        if self.runs[0].translations is None:
            matching = [run for run in self.runs if _is_system_file(run.scored_file, system)]
            is_named = any(_is_system_file(self.runs[0].scored_file, name) for name in translations)
            if len(matching) == 1 or (len(self.runs) == 1 and not is_named):
                return (matching or self.runs)[0]
            raise InputError(
                f"{self._origin} scores {', '.join(run.scored_file for run in self.runs)}, and "
                f"none uniquely matches {system}. Pass the files in system order, and name "
                "the outputs as they were passed to comet-score."
            )
        texts = translations[system].tolist()
        for run in self.runs:
            if list(map(normalise_text, run.translations or [])) == texts:
                return run
        raise InputError(
            f"{self._origin} has translations that do not match {system}. Pass the files in "
            "the order of the systems, and score an output again if it has changed."
        )


def read_score_sources(
    sources: ScoreSources,
    score_names: Sequence[str],
    ranges: ScoreRanges,
    translations: pd.DataFrame,
    encoding: str | None,
) -> dict[str, pd.DataFrame]:
    """Read the scores that accompany line-aligned outputs.

    Args:
        sources: The files or lists, by a pattern of score names.
        score_names: The scores that the judge needs.
        ranges: Their ranges in training, which show whether a penalty was negated.
        translations: A row for each segment and a column for each system.
        encoding: The encoding of the files, if not UTF-8.

    Returns:
        Each score, in the shape of `translations`.

    Raises:
        InputError: A pattern matches no score, or a file does not match its system's output.
    """
    scores, systems = {}, list(translations.columns)
    open_file = cache(partial(_ScoreFile, encoding=encoding))

    def read_column(source: Any, name: str, is_only_score: bool, system: str) -> list[float]:
        if not is_path(source):
            table = Table.from_frame(pd.DataFrame({name: list(source)}), f"the list of {name}")
            return _parse_score_column(table, name, len(translations))
        file = open_file(source)
        table = file.to_table(name, is_only_score, translations, system)
        values = _parse_score_column(table, name, len(translations))
        # MetricX writes penalties, which WMT publishes negated.
        was_negated = name in ranges and ranges[name][0] < 0 >= ranges[name][1]
        is_penalty = any(run.is_penalty for run in file.runs)
        return [-abs(value) for value in values] if was_negated and is_penalty else values

    for pattern, entry in sources.items():
        names = select_score_names([pattern], score_names, "The judge's")
        items = _list_system_sources(entry, systems)
        if len(items) == 1 and is_path(items[0]) and len(open_file(items[0]).runs) > 1:
            items *= len(systems)
        if len(items) != len(systems):
            raise InputError(
                t"{Parameter('scores')} {pattern} requires a file for each of "
                t"{', '.join(systems)}, in that order."
            )
        for name in names:
            by_system = zip(systems, items, strict=True)
            columns = {s: read_column(item, name, len(names) == 1, s) for s, item in by_system}
            scores[name] = pd.DataFrame(columns)
    return scores


def _list_system_sources(entry: Any, systems: list[str]) -> list[Any]:
    if isinstance(entry, Mapping):
        return [entry[system] for system in systems if system in entry]
    return [entry] if is_path(entry) else list(entry)


def _is_system_file(scored_file: str, system: str) -> bool:
    # A Windows path accepts both separators.
    path = PureWindowsPath(scored_file)
    return system == path.stem or f"/{path.as_posix()}".endswith(f"/{system}")


def _parse_score_column(table: Table, name: str, segment_count: int) -> list[float]:
    cells = table.cells.rename(columns=normalise_column_name)
    if name not in cells:
        raise InputError(f"{table.origin} has no column {name}.")
    values = parse_numbers(cells[name], table)
    # A table may have been sorted by its scores since it was written.
    ids = pd.to_numeric(cells.get("seg_id", pd.Series()), errors="coerce").to_numpy()
    if len(ids) and ids.min() in (0, 1) and set(ids - ids.min()) == set(range(len(ids))):
        values = values.iloc[ids.argsort()]
    if len(values) < segment_count or values.iloc[segment_count:].notna().any():
        counts = f"{len(values):,} values of {name}, and there are {segment_count:,} segments"
        raise InputError(f"{table.origin} has {counts}.")
    return values.iloc[:segment_count].tolist()
