"""Parsers for the output of COMET's and MetricX's command-line tools."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nodeele.corpus.formats.json_lines import parse_json_lines
from nodeele.errors import InputError

_COMET_SEGMENT_LINE = re.compile(r"(.+?)\s+Segment (\d+)\s+score: (\S+)")


class MetricRun(NamedTuple):
    """The segment scores of one system.

    Attributes:
        scored_file: The name of the file that was scored, or "" if the output omits it.
        values: The score of each segment.
        translations: The scored translations, if the output includes them.
        is_penalty: Whether a lower score is better.
    """

    scored_file: str
    values: list[Any]
    translations: list[str] | None = None
    is_penalty: bool = False


def parse_metric_runs(lines: Sequence[str], origin: str) -> list[MetricRun]:
    """Return the runs in the `lines` of a metric's output, or [] for any other file."""
    text = "\n".join(lines)
    if re.match(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\[\s*\{', text):
        return _parse_comet_json(text, origin)
    if text.lstrip().startswith("{"):
        columns = parse_json_lines(text, origin).cells.to_dict("list")
        if "prediction" not in columns:
            return []
        return [MetricRun("", columns["prediction"], columns.get("hypothesis"), is_penalty=True)]
    scores_by_file: dict[str, list[str]] = {}
    for match in filter(None, map(_COMET_SEGMENT_LINE.match, lines)):
        scores = scores_by_file.setdefault(match[1], [])
        if int(match[2]) != len(scores):
            raise InputError(
                f"{origin} has segment {match[2]} of {match[1]} where segment {len(scores)} is "
                "expected. Pass the complete output of one run of comet-score."
            )
        scores.append(match[3])
    if not scores_by_file and re.search(r"(?m)^[^\t\n]+\tscore: -?[\d.]+\s*$", text):
        raise InputError(
            f"{origin} has no score for each segment. Run comet-score with --to_json, or without "
            "--quiet and --only_system."
        )
    return [MetricRun(name, scores) for name, scores in scores_by_file.items()]


def _parse_comet_json(text: str, origin: str) -> list[MetricRun]:
    try:
        return [
            MetricRun(name, [row["COMET"] for row in rows], [str(row["mt"]) for row in rows])
            for name, rows in json.loads(text).items()
        ]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{origin} is not the complete output of `comet-score --to_json`, which maps each "
            "file to a list of segments with the keys mt and COMET."
        ) from error
