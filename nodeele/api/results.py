"""The base class of reports, which renders them as text, JSON, HTML, LaTeX and SVG.

Each renderer is imported on first use, so that a printed report does not wait for matplotlib.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nodeele.file_io import PathLike, check_outputs, find_input_files
from nodeele.file_io.outputs import write_bytes
from nodeele.file_io.ownership import add_checksum
from nodeele.report.content import ReportSummary
from nodeele.report.files import LATEX_COMMENT, REPORT, XML_COMMENT, dump_json, write_figures

if TYPE_CHECKING:
    from nodeele.report.document import Document


class Result(ABC):
    """The base class of reports, rendered as plain text or as HTML in a notebook."""

    _cached_document: Document | None = None
    _input_paths: Sequence[Path] = ()

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the JSON report as a dictionary."""

    @abstractmethod
    def _build_summary(self) -> ReportSummary:
        """Return the `ReportSummary` that the text renderer formats."""

    @property
    def input_warnings(self) -> Sequence[str]:
        """The validation warnings for repaired input and for `allow_input_mismatch` overrides."""
        return self._build_summary().input_warnings

    def to_json(self, path: PathLike | None = None, *, force: bool = False) -> str:
        """Serialise the report as JSON, and write it to `path` unless that is None.

        Args:
            path: The file to write, or None to write nothing.
            force: Replace an existing file that is not an unedited report.

        Returns:
            The JSON text.

        Raises:
            InputError: If `path` is an input, or replacing it requires `force`.
        """
        return self._write_report(dump_json(self.to_dict()), path, force)

    def to_html(self, path: PathLike | None = None, *, force: bool = False) -> str:
        """Render the report as self-contained HTML, and write it to `path` unless that is None.

        Args:
            path: The file to write, or None to write nothing.
            force: Replace an existing file that is not an unedited report.

        Returns:
            The HTML text.

        Raises:
            InputError: If `path` is an input, or replacing it requires `force`.
        """
        from nodeele.report.html import render_html

        html = render_html(self._get_document(), True, self._build_browser_data())
        return self._write_report(add_checksum(html, XML_COMMENT), path, force)

    def to_latex(self, path: PathLike | None = None, *, force: bool = False) -> str:
        """Render the report's tables and chart data as LaTeX, and write to `path` unless None.

        Args:
            path: The file to write, or None to write nothing.
            force: Replace an existing file that is not an unedited report.

        Returns:
            The LaTeX text.

        Raises:
            InputError: If `path` is an input, or replacing it requires `force`.
        """
        from nodeele.report.latex import render_latex

        latex = render_latex(self._get_document())
        return self._write_report(add_checksum(latex, LATEX_COMMENT), path, force)

    def save_figures(self, folder: PathLike, *, force: bool = False) -> list[Path]:
        """Write each figure of the HTML report as an SVG file in the directory `folder`.

        Args:
            folder: The output directory.
            force: Replace existing files that are not unedited figures.

        Returns:
            The paths of the files.

        Raises:
            InputError: If replacing a file requires `force`.
        """
        return write_figures(self._get_document(), folder, force)

    def _protect_inputs(self, *arguments: object) -> Self:
        """Register the input files in `arguments` as invalid output paths, even with `force`."""
        self._input_paths = find_input_files(*arguments)
        return self

    def _write_report(self, text: str, path: PathLike | None, force: bool) -> str:
        if path is not None:
            check_outputs([path], self._input_paths)
            write_bytes(path, text.encode(), REPORT, force)
        return text

    def _get_document(self) -> Document:
        self._cached_document = self._cached_document or self._build_document()
        return self._cached_document

    def _build_document(self) -> Document:
        """Return the `Document` that the HTML and LaTeX renderers format."""
        from nodeele.report.document import Document

        return Document.from_summary(self._build_summary())

    def _build_browser_data(self) -> dict[str, Any] | None:
        """Return the data of the HTML report's segment browser, or None if it has none."""
        return None

    def _repr_html_(self) -> str:
        from nodeele.report.html import render_html

        return render_html(self._get_document(), is_standalone=False)

    def __repr__(self) -> str:
        from nodeele.report.terminal import render_text

        return render_text(self._build_summary())
