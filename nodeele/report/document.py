"""The structure of a full report as plain data: sections of tables, charts and example segments.

The values in a chart are fractions, which are drawn as percentages.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nodeele.evaluation.statistics import Estimate, OutcomeSummary, WinRate
from nodeele.report.content import MISSING, ReportSummary, Table, format_interval, format_percent
from nodeele.report.highlighting import HighlightedText

BAR_CAPTION = "The dot is the share with ties as halves, and its line the 95% interval."
_MAX_PANELS, _MAX_ROWS = 6, 25

# Wins, ties and losses, and the win rate's interval, with a tie as half a win.
type OutcomeCounts = tuple[int, int, int, Estimate | None]


@dataclass(frozen=True)
class DotPanel:
    """A dot plot with one estimate and its interval for each series and row."""

    series: Mapping[str, Mapping[str, Estimate]]
    axis_label: str
    title: str = ""
    # The position of a dashed line, such as 0.5 for chance.
    reference_value: float | None = None
    highlighted_row: str | None = None

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(row for estimates in self.series.values() for row in estimates))

    def select_rows(self, rows: Sequence[str]) -> Self:
        series = {
            name: {row: estimates[row] for row in estimates if row in rows}
            for name, estimates in self.series.items()
        }
        return replace(self, series=series)

    def to_table(self, title: str) -> Table:
        columns = self.series.values()
        rows = [[row, *(format_estimate(c.get(row)) for c in columns)] for row in self.rows]
        return Table(title, ["", *self.series], rows, "95% intervals in brackets.")


@dataclass(frozen=True)
class BarPanel:
    """A stacked bar chart panel of win, tie and loss fractions."""

    rows: Mapping[str, OutcomeCounts]
    # The legend's labels for wins and for losses.
    sides: tuple[str, str]
    axis_label: str
    title: str = ""

    def select_rows(self, rows: Sequence[str]) -> Self:
        return replace(self, rows={row: self.rows[row] for row in rows})

    def to_table(self, title: str) -> Table:
        rows = [
            [row, *(f"{count:,}" for count in counts), format_estimate(win_rate)]
            for row, (*counts, win_rate) in self.rows.items()
        ]
        legend = "share: the first count with half the ties, in percent. 95% intervals in brackets."
        return Table(title, ["", self.sides[0], "ties", self.sides[1], "share"], rows, legend)


@dataclass(frozen=True)
class CurvePanel:
    series: Mapping[str, Mapping[float, Estimate]]
    axis_labels: tuple[str, str]
    has_diagonal: bool = False
    title: str = ""


@dataclass(frozen=True)
class ScatterPanel:
    x: np.ndarray
    y: np.ndarray
    axis_labels: tuple[str, str]
    title: str = ""


type Panel = DotPanel | BarPanel | CurvePanel | ScatterPanel


@dataclass(frozen=True)
class Chart:
    # The stem of the figure's file name.
    name: str
    title: str
    caption: str
    # HTML lays them out side by side, or vertically on a narrow screen.
    panels: Sequence[Panel]
    table: Table | None = None


@dataclass(frozen=True)
class ExampleSegment:
    """A misclassified pair, whose predicted label differs from the human label."""

    location: str
    language_pair: str
    source: HighlightedText
    reference: HighlightedText | None
    # The system, the translation and who preferred it, with the humans' preference first.
    outputs: list[tuple[str, HighlightedText, str]]
    reasons: str


type Block = Chart | Table | ExampleSegment


@dataclass(frozen=True)
class Section:
    """A report section with a title and a sequence of `blocks`."""

    # Also the section's HTML anchor.
    name: str
    title: str
    blocks: Sequence[Block | None]
    introduction: str = ""

    @property
    def visible_blocks(self) -> list[Block]:
        """The `blocks`, excluding None values and empty tables."""
        return [b for b in self.blocks if b and (not isinstance(b, Table) or b.rows)]


@dataclass(frozen=True)
class Document:
    """The HTML and LaTeX renderer input. The first sentence of `summary` is the headline."""

    summary: ReportSummary
    all_sections: Sequence[Section]
    # A description of the input, and the chart beside the conclusion.
    subtitle: str = ""
    main_chart: Chart | None = None
    # The system and genre names that the text may contain, for bidirectional isolation.
    names: Sequence[str] = ()

    @classmethod
    def from_summary(cls, summary: ReportSummary, *charts: Chart) -> Self:
        """Return a single-section document with the tables of `summary` and with `charts`."""
        return cls(summary, [Section("results", "Results", [*summary.tables, *charts])])

    @property
    def sections(self) -> list[Section]:
        return [section for section in self.all_sections if section.visible_blocks]

    @property
    def charts(self) -> list[Chart]:
        return [block for block in self._blocks if isinstance(block, Chart)]

    @property
    def tables(self) -> list[Table]:
        """All tables, including the data table of each chart."""
        tables = (block.table if isinstance(block, Chart) else block for block in self._blocks)
        return [table for table in tables if isinstance(table, Table)]

    @property
    def _blocks(self) -> list[Block | None]:
        return [self.main_chart, *(b for section in self.sections for b in section.visible_blocks)]


def to_estimate(win_rate: WinRate) -> Estimate:
    return Estimate(win_rate.estimate, win_rate.low, win_rate.high)


def to_bar_rows(summaries: Mapping[str, OutcomeSummary]) -> dict[str, OutcomeCounts]:
    return {row: (s.wins, s.ties, s.losses, to_estimate(s)) for row, s in summaries.items()}


def format_estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return MISSING
    return f"{format_percent(estimate.value)} ({format_interval(estimate.low, estimate.high)})"


def build_chart(
    name: str, title: str, caption: str, panels: Sequence[DotPanel | BarPanel]
) -> Chart | None:
    """Return a chart of the non-empty `panels` with its data table, or None if all are empty.

    All panels must have the same columns. The chart is limited to `_MAX_PANELS` panels of
    `_MAX_ROWS` rows, and its table stays complete.
    """
    if not (panels := [panel for panel in panels if panel.rows]):
        return None
    table = panels[0].to_table(title)
    if len(panels) > 1:
        rows = [[panel.title, *row] for panel in panels for row in panel.to_table(title).rows]
        table = replace(table, header=["", *table.header], rows=rows, text_column_count=2)
    if len(panels) > _MAX_PANELS or any(len(panel.rows) > _MAX_ROWS for panel in panels):
        panels = [panel.select_rows(list(panel.rows)[:_MAX_ROWS]) for panel in panels[:_MAX_PANELS]]
        caption += " This is the first part; the table has all."
    return Chart(name, title, caption, panels, table)
