"""The HTML renderer, for a self-contained page or a notebook cell."""

import hashlib
import re
from base64 import b64encode
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any

import regex
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from nodeele.models.judge import format_signature
from nodeele.report.content import Table, strip_directories
from nodeele.report.document import Chart, Document, Panel
from nodeele.report.highlighting import CSS_CLASSES, RIGHT_TO_LEFT, UNCERTAINTY_THRESHOLDS

_TEMPLATES = Environment(
    loader=PackageLoader("nodeele.report"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=StrictUndefined,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
_RTL_LETTER = RIGHT_TO_LEFT.pattern
_RTL_WORDS = rf"{_RTL_LETTER}(?:[\p{{M}}\p{{N}} _-]*{_RTL_LETTER}\p{{M}}*)*"


def render_html(
    document: Document, is_standalone: bool, browser_data: dict[str, Any] | None = None
) -> str:
    """Render `document` as an HTML page or fragment.

    Args:
        document: The report.
        is_standalone: Whether to return a complete page, rather than a fragment for a notebook.
        browser_data: The data of the segment browser, or None to omit the browser.
    """
    script = _read_asset("browser.js") if browser_data else ""
    return _TEMPLATES.get_template("page.html").render(
        document=document,
        prose=_create_prose_formatter(document.names),
        is_standalone=is_standalone,
        style=Markup(_read_asset("style.css")),
        browser=browser_data,
        script=Markup(script),
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read_asset(name: str) -> str:
    return (files("nodeele.report") / "templates" / name).read_text(encoding="utf-8")


def _render_inline_svg(panel: Panel, chart: Chart) -> Markup:
    """Render `panel` of `chart` as an SVG element. matplotlib escapes the text in it."""
    from nodeele.report.drawing import render_figure

    svg = render_figure([panel], chart.panels, "svg", "").decode()
    svg = re.sub(r"(?s)<metadata>.*?</metadata>|<style.*?</style>", "", svg[svg.index("<svg") :])
    # Every figure numbers its groups from 1, and an id must be unique in a page.
    return Markup(re.sub(r'<g id="[^"]*"', "<g", svg))


def _create_prose_formatter(names: Iterable[str]) -> Callable[[str], Markup]:
    """Return a function that wraps commands in `<code>`, and right-to-left text in `<bdi>`."""
    right_to_left_names = sorted(filter(RIGHT_TO_LEFT.search, names), key=len, reverse=True)
    isolated = "|".join([*map(regex.escape, right_to_left_names), _RTL_WORDS])
    pattern = regex.compile(f"`(nodeele [a-z -]+)`|({isolated})")
    templates = Markup("{}"), Markup("<code>{}</code>"), Markup("<bdi>{}</bdi>")

    def format_prose(text: str) -> Markup:
        parts = enumerate(pattern.split(text))
        return Markup().join(templates[index % 3].format(part) for index, part in parts if part)

    return format_prose


_TEMPLATES.filters |= {"svg": _render_inline_svg, "signature": format_signature}
_TEMPLATES.filters["strip_directories"] = strip_directories
_TEMPLATES.tests["chart"] = lambda block: isinstance(block, Chart)
_TEMPLATES.tests["table"] = lambda block: isinstance(block, Table)
_TEMPLATES.globals |= {"classes": CSS_CLASSES, "uncertainty_thresholds": UNCERTAINTY_THRESHOLDS}
