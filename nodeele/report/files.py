"""Figure file writers, and detection of unmodified reports that have no checksum."""

import json
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodeele.errors import InputError, InputWarning
from nodeele.file_io import PathLike
from nodeele.file_io.outputs import begin_output_transaction, write_bytes
from nodeele.file_io.ownership import OutputKind, add_checksum

if TYPE_CHECKING:
    from nodeele.report.document import Chart, Document

XML_COMMENT, LATEX_COMMENT = "<!-- {} -->", "% {}"
# These match unedited files. A figure editor rewrites the header, or appends a PDF revision.
# 0.5.0's LaTeX is absent on purpose: people edit it, and nothing would show that.
_UNEDITED_PATTERNS = (
    rb'<!DOCTYPE html>\s+<html lang="en">.*Made with nodeele\. Signature: <code class="signature">'
    rb"version:0\.[1-5]\.[^<]*</code></p>\s+</footer>\s+</div>\s+</body>\s+</html>\s*",
    rb'<\?xml [^>]*>\s+<!DOCTYPE svg [^>]*>\s+<svg xmlns:xlink="[^"]*" width="[\d.]+pt" [^>\n]*>\s+'
    rb"<metadata>.{,600}<dc:description>version:0\.[1-5]\..*</svg>\s*",
    rb"\x89PNG.{29}.{4}tEXtSoftware\0Matplotlib.{,100}tEXtDescription\0version:.*",
    rb"%PDF(?!.*%%EOF.*%%EOF)(?=.*/Producer \(Matplotlib).*/Subject\s\(version:.*",
)


def dump_json(data: dict[str, Any]) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def _is_unedited_report(path: Path) -> bool:
    content = path.read_bytes()
    if not content.startswith(b"{"):
        return any(re.fullmatch(pattern, content, re.DOTALL) for pattern in _UNEDITED_PATTERNS)
    try:
        data = json.loads(content)
        is_report = "version" in data["signature"] and isinstance(data["notes"], list)
        return is_report and dump_json(data).encode() == content.replace(b"\r\n", b"\n")
    except ValueError, KeyError, TypeError, RecursionError:
        return False


REPORT = OutputKind("report", _is_unedited_report, has_checksum=True)


def check_figure_format(path: PathLike) -> None:
    if Path(path).suffix.lower() not in (".svg", ".png", ".pdf"):
        raise InputError(f"Cannot write the figure {path}: the suffix must be .svg, .png or .pdf.")


def write_figure(chart: Chart, document: Document, path: PathLike, force: bool = False) -> None:
    from nodeele.models.judge import format_signature
    from nodeele.report.drawing import render_figure

    check_figure_format(path)
    signature = format_signature(document.summary.signature)
    image_format = Path(path).suffix[1:].lower()
    content = render_figure(chart.panels, chart.panels, image_format, signature)
    if image_format == "svg":
        content = add_checksum(content.decode(), XML_COMMENT).encode()
    write_bytes(path, content, REPORT, force)


def write_figures(
    document: Document, output_directory: PathLike, force: bool = False
) -> list[Path]:
    """Write each chart of `document` to `output_directory` as SVG, and return the paths."""
    paths = [Path(output_directory) / f"{chart.name}.svg" for chart in document.charts]
    with begin_output_transaction():
        for chart, path in zip(document.charts, paths, strict=True):
            write_figure(chart, document, path, force)
    other_paths = filter(Path.is_file, set(Path(output_directory).glob("*.svg")) - set(paths))
    stale_paths = [path for path in other_paths if b"<dc:description>version:" in path.read_bytes()]
    if names := ", ".join(path.name for path in sorted(stale_paths)):
        message = f"{output_directory} also contains stale figures of an earlier report: {names}."
        warnings.warn(message, InputWarning, stacklevel=3)
    return paths
