"""The matplotlib chart renderer, with a colour-blind-safe and greyscale-safe palette."""

import io
import re
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from nodeele.evaluation.statistics import Estimate
from nodeele.report.content import to_single_line
from nodeele.report.document import BarPanel, CurvePanel, DotPanel, Panel, ScatterPanel
from nodeele.report.highlighting import RIGHT_TO_LEFT

# Okabe and Ito's colours. The first two, and the grey, also differ in lightness.
BLUE, ORANGE, GREY, TEXT_COLOUR = "#0072b2", "#e69f00", "#dcdfe3", "#1f2933"
_SERIES_STYLES = [(BLUE, "o"), (ORANGE, "s"), ("#009e73", "^"), ("#555555", "D"), ("#cc79a7", "v")]
# In inches. A panel fits a phone screen without scaling.
_PANEL_WIDTH, _ROW_HEIGHT, _MAX_COLUMNS = 3.7, 0.23, 3
_STYLE: Any = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 8.5,
    "text.color": TEXT_COLOUR,
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.edgecolor": "#9aa5b1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e9ecef",
    "legend.frameon": False,
    "legend.handlelength": 1.2,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.0,
    # Names from the user's data are text, never formulas, and the viewer's fonts render them.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "nodeele",
}
# rcParams is global and has no per-figure form. Overlapping contexts would restore each other's.
_STYLE_LOCK = threading.Lock()
_MAX_LABEL_LENGTH = 22
_DASHED_LINE = {"color": TEXT_COLOUR, "linewidth": 0.7, "linestyle": (0, (3, 2))}

# The handle and the label of each entry.
type LegendEntries = list[tuple[Any, str]]


def render_figure(
    panels: Sequence[Panel], chart_panels: Sequence[Panel], image_format: str, signature: str
) -> bytes:
    """Return `panels` as one image in `image_format`, with `signature` in its metadata.

    Dot panels share their axis limits with `chart_panels`.
    """
    content, columns = io.BytesIO(), 2 if len(panels) == 4 else min(len(panels), _MAX_COLUMNS)
    rows = -(-len(panels) // columns)
    # The user's rcParams are ignored, and restored afterwards.
    with _STYLE_LOCK, mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        size = _PANEL_WIDTH * columns, max(map(_compute_panel_height, panels)) * rows
        figure = Figure(size, layout="constrained")
        subfigures = figure.subfigures(rows, columns, squeeze=False).flat
        for panel, subfigure in zip(panels, subfigures, strict=False):
            _draw_panel(panel, chart_panels, subfigure)
        metadata: Any = {
            "svg": {"Date": None, "Creator": None, "Description": signature or None},
            "pdf": {"CreationDate": None, "Subject": signature},
            "png": {"Description": signature},
        }[image_format]
        figure.savefig(content, format=image_format, dpi=150, metadata=metadata)
    return content.getvalue()


def _compute_panel_height(panel: Panel) -> float:
    if isinstance(panel, DotPanel):
        series = len(panel.series)
        rows = len(panel.rows) * (1 + 0.75 * (series - 1)) + (series > 1) * (series + 1) // 2
    elif isinstance(panel, BarPanel):
        rows = 1.25 * len(panel.rows) + 1.3
    else:
        rows = 10
    return 0.65 + _ROW_HEIGHT * (rows + bool(panel.title))


def _draw_panel(panel: Panel, chart_panels: Sequence[Panel], subfigure: Any) -> None:
    axes, legend_entries = subfigure.add_subplot(), []
    if isinstance(panel, DotPanel):
        legend_entries = _draw_dots(panel, chart_panels, axes)
    elif isinstance(panel, BarPanel):
        legend_entries = _draw_bars(panel, axes)
    elif isinstance(panel, CurvePanel):
        legend_entries = _draw_curves(panel, axes)
    else:
        _draw_scatter(panel, axes)
    if panel.title:
        title = truncate_label(panel.title, 40)
        subfigure.suptitle(title, x=0.01, ha="left", fontsize=9, fontweight="bold")
    if len(legend_entries) > 1 or isinstance(panel, BarPanel):
        handles, labels = zip(*legend_entries, strict=True)
        labels = tuple(truncate_labels(labels))
        columns = len(legend_entries) if sum(map(len, labels)) <= 36 else 2
        subfigure.legend(handles, labels, loc="outside lower center", ncols=columns)


def _label_rows(axes: Any, rows: Sequence[str], axis_label: str) -> None:
    axes.set_yticks(range(len(rows)), truncate_labels(rows))
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=truncate_label(axis_label, 36))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def _to_percentages(estimates: Iterable[Estimate]) -> np.ndarray:
    """Return an array of three rows: the values, lower bounds and upper bounds of `estimates`."""
    return 100 * np.array([(e.value, e.low, e.high) for e in estimates]).reshape(-1, 3).T


def _draw_dots(panel: DotPanel, chart_panels: Sequence[Panel], axes: Any) -> LegendEntries:
    rows, series_count, legend_entries = panel.rows, len(panel.series), []
    text_style = {"transform": axes.get_yaxis_transform(), "va": "center", "fontsize": 8}
    for index, (name, estimates) in enumerate(panel.series.items()):
        colour, marker = _SERIES_STYLES[index % len(_SERIES_STYLES)]
        offset = (index - (series_count - 1) / 2) * 0.8 / series_count
        positions = [rows.index(row) + offset for row in estimates]
        colours = [colour if panel.highlighted_row in (None, r) else "#6b7785" for r in estimates]
        values, lows, highs = _to_percentages(estimates.values())
        axes.hlines(positions, lows, highs, colors=colours, linewidth=1.3)
        axes.scatter(values, positions, s=22, c=colours, marker=marker, zorder=3, clip_on=False)
        legend_entries.append((Line2D([], [], color=colour, marker=marker, markersize=4.5), name))
        for y, value in zip(positions, values, strict=True):
            axes.text(1.04, y, f"{value:.1f}", **text_style)
    all_series = [s for p in chart_panels if isinstance(p, DotPanel) for s in p.series.values()]
    limits = [100 * bound for s in all_series for e in s.values() for bound in (e.low, e.high)]
    if panel.reference_value is not None:
        axes.axvline(100 * panel.reference_value, **_DASHED_LINE)
        limits.append(100 * panel.reference_value)
    margin = max(0.3, np.ptp(limits) * 0.04)
    axes.set_xlim(min(limits) - margin, max(limits) + margin)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="x")
    _label_rows(axes, rows, panel.axis_label)
    for row, label in zip(rows, axes.get_yticklabels(), strict=True):
        label.set_fontweight("bold" if row == panel.highlighted_row else "normal")
    for row_index in range(1, len(rows), 2) if series_count > 1 else ():
        axes.axhspan(row_index - 0.5, row_index + 0.5, color="#f3f5f7", zorder=0, linewidth=0)
    return legend_entries


def _draw_bars(panel: BarPanel, axes: Any) -> LegendEntries:
    counts = np.array([row[:3] for row in panel.rows.values()])
    widths = 100 * counts / counts.sum(axis=1, keepdims=True)
    starts, positions, legend_entries = widths.cumsum(axis=1) - widths, np.arange(len(counts)), []
    names = panel.sides[0], "ties", panel.sides[1]
    for index, (colour, name) in enumerate(zip((BLUE, GREY, ORANGE), names, strict=True)):
        if counts[:, index].any():
            axes.barh(positions, widths[:, index], 0.78, starts[:, index], color=colour)
            legend_entries.append((Patch(color=colour), name))
    axes.axvline(50, **_DASHED_LINE)
    for y, (wins, _, losses, win_rate) in enumerate(panel.rows.values()):
        for count, width, x, side, colour in (
            (wins, widths[y, 0], 1.5, "left", "white"),
            (losses, widths[y, 2], 98.5, "right", TEXT_COLOUR),
        ):
            if width > 2 + 3.3 * len(f"{count:,}"):
                axes.text(x, y - 0.03, f"{count:,}", ha=side, va="center", color=colour, size=7.5)
        if win_rate is not None:
            # The interval is drawn below the count labels.
            value, *bounds = _to_percentages([win_rate])[:, 0]
            for colour, width in ("white", 2.8), (TEXT_COLOUR, 1.2):
                axes.plot(bounds, [y + 0.3] * 2, color=colour, lw=width, solid_capstyle="butt")
            axes.plot(value, y + 0.3, "o", color=TEXT_COLOUR, mec="white", ms=5, clip_on=False)
    axes.set(xlim=(0, 100), xticks=range(0, 101, 25))
    _label_rows(axes, list(panel.rows), panel.axis_label)
    return legend_entries


def _draw_curves(panel: CurvePanel, axes: Any) -> LegendEntries:
    legend_entries: LegendEntries = []
    for (name, points), (colour, marker) in zip(panel.series.items(), _SERIES_STYLES, strict=False):
        x, (values, *bounds) = 100 * np.array(list(points)), _to_percentages(points.values())
        (line,) = axes.plot(x, values, color=colour, marker=marker, markersize=4, linewidth=1.3)
        if panel.has_diagonal:
            axes.vlines(x, *bounds, color=colour, linewidth=1)
        elif not legend_entries:
            axes.fill_between(x, *bounds, color=colour, alpha=0.13, linewidth=0)
        legend_entries.append((line, name))
    if panel.has_diagonal:
        axes.plot([50, 100], [50, 100], **_DASHED_LINE)
    axes.set(xlabel=panel.axis_labels[0], ylabel=panel.axis_labels[1])
    axes.grid()
    return legend_entries


def _draw_scatter(panel: ScatterPanel, axes: Any) -> None:
    opacity = min(0.9, 10 / np.sqrt(len(panel.x)))
    axes.scatter(panel.x, panel.y, s=8, color=BLUE, alpha=opacity, linewidths=0, rasterized=True)
    axes.locator_params(nbins=5)
    axes.set(xlabel=truncate_label(panel.axis_labels[0], 40), ylabel=panel.axis_labels[1])


def truncate_label(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Shorten `text` to `max_length` columns with an ellipsis in the middle."""
    text = to_single_line(text)
    # CJK characters are two columns wide.
    max_length = max_length // 2 if any(letter >= "\u2e80" for letter in text) else max_length
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"
    return f"\u2068{text}\u2069" if RIGHT_TO_LEFT.search(text) else text


def truncate_labels(names: Sequence[str]) -> list[str]:
    """Truncate `names`, retaining the distinguishing substrings of labels that would collide."""
    labels = list(map(truncate_label, names))
    counts = Counter(labels)
    duplicates = [index for index, label in enumerate(labels) if counts[label] > 1]
    parts = [re.split(r"[\W_]+", names[index]) for index in duplicates]
    common_parts = set.intersection(*map(set, parts)) if parts else set()
    for index, name_parts in zip(duplicates, parts, strict=True):
        label = "…".join(["", *(part for part in name_parts if part not in common_parts), ""])
        if label.strip("…"):
            labels[index] = truncate_label(label)
    return labels
