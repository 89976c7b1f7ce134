"""The tables and text of a report, independent of the output format, and value formatters."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from nodeele.corpus.columns import is_score_column

MISSING = "-"
# Reports quote system outputs. Terminals interpret these, and XML and LaTeX reject them.
_CONTROL_CHARACTER = re.compile("[\0-\t\v-\x1f\x7f-\x9f\ufffe\uffff]")
# An HTML report is shared, and must not contain the user's directory paths.
_DIRECTORIES = re.compile(r"(?<!\S)(?:[A-Z]:|~)?[/\\](?:[^/\\:,]+[/\\])+")
NO_GENRE = "(no genre)"
_MAX_LISTED_LANGUAGE_PAIRS = 4
_MODEL_DISPLAY_NAMES = {
    "nodeele": "NoDeeLe",
    "nodeele_no_lstm": "NoDeeLe, no LSTM",
    "paper": "Paper's network",
    "svm": "SVM",
    "rf": "Random forest",
    "logistic": "Logistic regression",
    "usual_winner": "Usual winner",
}


@dataclass(frozen=True)
class Table:
    """A report table whose cells are formatted strings."""

    title: str
    header: list[str]
    rows: list[list[str]]
    legend: str = ""
    # The number of leading columns that are text. The others are numeric.
    text_column_count: int = 1
    # Whether the cells quote segments, which excludes the table from LaTeX.
    quotes_text: bool = False

    def drop_last_column(self) -> Self:
        """Return a copy of the table without its last column and without its legend."""
        return replace(self, header=self.header[:-1], rows=[r[:-1] for r in self.rows], legend="")


@dataclass(frozen=True)
class ReportSummary:
    """The tables and text of the terminal report. Renderers skip empty tables."""

    title: str
    conclusion: list[str]
    tables: list[Table]
    notes: Sequence[str]
    signature: dict[str, str | int]
    # Defects of the input. Every format shows them before the conclusion.
    input_warnings: Sequence[str] = ()


def replace_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER.sub("\ufffd", text)


def to_single_line(text: str) -> str:
    """Return `text` with its whitespace collapsed and its control characters replaced."""
    return replace_control_characters(" ".join(text.split()))


def strip_directories(text: str) -> str:
    return _DIRECTORIES.sub("", text)


def format_percent(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{100 * fraction:.1f}"


def format_interval(low: float | None, high: float | None) -> str:
    return MISSING if low is None else f"{format_percent(low)} to {format_percent(high)}"


def format_decimal(value: float | None, digit_count: int) -> str:
    return MISSING if value is None else f"{value:.{digit_count}f}"


def format_p_value(p_value: float, is_significant: bool = False) -> str:
    """Format `p_value` with a trailing `*` if `is_significant`, or a space for alignment."""
    return ("<0.001" if p_value < 0.001 else f"{p_value:.3f}") + ("*" if is_significant else " ")


def join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun` in the singular or plural."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


@cache
def get_metric_display_names() -> dict[str, str]:
    """Return the display name of each default metric."""
    # Imported here, so that `check` does not load the metrics.
    from nodeele.metrics import DEFAULT_METRIC_NAMES, get_metric
    from nodeele.metrics.base import get_display_name

    return {name: get_display_name(get_metric(name)) for name in DEFAULT_METRIC_NAMES}


def get_model_display_names(names: Iterable[str]) -> dict[str, str]:
    """Map model `names` to display names, retaining the `metric_` prefix on a name collision."""
    known_names = _MODEL_DISPLAY_NAMES | get_metric_display_names()
    reserved_names = {name.lower() for name in known_names.values()}
    display_names = {name: known_names.get(name) or name.removeprefix("metric_") for name in names}
    return {
        n: n if n not in known_names and text.lower() in reserved_names else text
        for n, text in display_names.items()
    }


def get_group_display_name(group: str) -> str:
    display_names = {"bleu_with_parts": "BLEU", **get_metric_display_names()}
    return group if is_score_column(group) else display_names.get(group) or group.replace("_", " ")


def summarise_language_pairs(pairs: list[str]) -> list[str]:
    pairs = list(filter(None, pairs))
    return pairs if len(pairs) <= _MAX_LISTED_LANGUAGE_PAIRS else [f"{len(pairs)} language pairs"]
