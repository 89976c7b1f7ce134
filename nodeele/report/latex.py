"""The LaTeX renderer, which escapes all text from user data."""

import re

from nodeele.models.judge import format_signature
from nodeele.report.content import Table, strip_directories, to_single_line
from nodeele.report.document import Document

_ESCAPES = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        # After a row's end, these two would be read as options of the line break.
        **{mark: f"{{{mark}}}" for mark in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\textquotedbl{}",
    }
)
_MAX_ROWS_PER_PAGE, _MAX_CELL_LENGTH, _MAX_HEADER_LENGTH = 35, 32, 20
_WRAPPED_COLUMN = r">{\raggedright\arraybackslash}p{4cm}"


def render_latex(document: Document) -> str:
    """Render the tables of `document` as LaTeX, with its headline and signature as comments."""
    signature = format_signature(document.summary.signature)
    warnings = [escape_latex(strip_directories(text)) for text in document.summary.input_warnings]
    comments = [f"Warning: {warning}" for warning in warnings]
    comments += [escape_latex(document.summary.conclusion[0]), f"Signature: {signature}"]
    comments.append(r"Needs \usepackage[T1]{fontenc} and \usepackage{array,booktabs,longtable}.")
    head = "".join(f"% {to_single_line(comment)}\n" for comment in comments)
    # A comment would be lost in the paper, so the warnings are also typeset.
    paragraphs = [rf"\noindent\textbf{{Warning:}} {warning}\par" + "\n" for warning in warnings]
    tables = [_render_table(table) for table in document.tables if not table.quotes_text]
    return "\n".join([head, *paragraphs, *tables])


def escape_latex(text: str) -> str:
    # TeX would join these into dashes and quotation marks.
    return re.sub(r"([-',])(?=\1)", r"\1{}", to_single_line(text).translate(_ESCAPES))


def _render_table(table: Table) -> str:
    columns = ""
    for index, cells in enumerate(zip(table.header, *table.rows, strict=True)):
        text_format = _WRAPPED_COLUMN if max(map(len, cells)) > _MAX_CELL_LENGTH else "l"
        columns += text_format if index < table.text_column_count else "r"
    head = [r"\toprule", " & ".join(map(_render_header_cell, table.header)) + r" \\", r"\midrule"]
    body = [*map(_render_row, table.rows), r"\bottomrule"]
    caption = f"\\caption{{{escape_latex(table.title)}.}}"
    caption += rf"\label{{tab:{re.sub('[^a-z0-9]+', '-', table.title.lower()).strip('-')}}}"
    legend = [rf"\par {escape_latex(line)}" for line in table.legend.splitlines()]
    if len(table.rows) > _MAX_ROWS_PER_PAGE:
        lines = [rf"{{\footnotesize\begin{{longtable}}{{{columns}}}", rf"{caption} \\", *head]
        lines += [r"\endfirsthead", *head, r"\endhead", *body, r"\end{longtable}", *legend, "}"]
    else:
        lines = [r"\begin{table}[htbp]", rf"\centering\footnotesize{caption}\smallskip"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", *head, *body, r"\end{tabular}\smallskip"]
        lines += [*legend, r"\end{table}"]
    return "\n".join(lines) + "\n"


def _render_row(cells: list[str]) -> str:
    # A row that belongs to the one above is indented.
    indent = r"\quad " * cells[0].startswith("  ")
    return indent + " & ".join(map(_render_cell, cells)) + r" \\"


def _render_cell(text: str) -> str:
    if numbers := re.fullmatch(r"([-+<]?\d[-\d.,() to]*)([*†]?) *", text):
        mark = {"*": r"\rlap{*}", "†": r"\rlap{\dag}"}.get(numbers[2], "")
        return re.sub(r"(?<![\d.])-", "$-$", escape_latex(numbers[1])) + mark
    # An id or a path has no space to break a line at.
    return " ".join(
        r"\allowbreak{}".join(map(escape_latex, re.findall(".{1,6}", word)))
        if len(word) > _MAX_HEADER_LENGTH
        else escape_latex(word)
        for word in text.split()
    )


def _render_header_cell(text: str) -> str:
    cell = _render_cell(text)
    return rf"\parbox[b]{{2.2cm}}{{\raggedleft {cell}}}" if len(text) > _MAX_HEADER_LENGTH else cell
