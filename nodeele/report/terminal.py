"""The plain-text renderer, which wraps at 80 columns."""

import io
import re

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table as RichTable

from nodeele.models.judge import format_signature
from nodeele.report.content import ReportSummary, Table, replace_control_characters

WIDTH = 80
_RULE_UNDER_HEADER = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def render_text(summary: ReportSummary) -> str:
    buffer = io.StringIO()
    # Names from the user's data are text, never markup.
    console = Console(
        file=buffer, width=WIDTH, markup=False, emoji=False, color_system=None, force_jupyter=False
    )
    for warning in summary.input_warnings:
        console.print(f"Warning: {warning}\n", overflow="fold")
    console.print(*summary.conclusion, sep="\n")
    for table in summary.tables:
        if table.rows:
            legend = filter(None, [table.legend])
            console.print(f"\n{table.title}", _build_rich_table(table), *legend, sep="\n")
    notes = RichTable.grid(padding=(0, 1))
    notes.add_column()
    notes.add_column(overflow="fold")
    for note in summary.notes:
        notes.add_row("-", note)
    if summary.notes:
        console.print("\nNotes", notes, sep="\n")
    # The spaces let it wrap between its fields.
    signature = format_signature(summary.signature).replace("|", " | ")
    console.print(f"\nSignature: {signature}", overflow="fold")
    text = replace_control_characters(buffer.getvalue())
    return re.sub(r" +$", "", text, flags=re.MULTILINE).rstrip()


def _build_rich_table(table: Table) -> RichTable:
    rich_table = RichTable(
        box=_RULE_UNDER_HEADER, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for index, column_name in enumerate(table.header):
        justify: JustifyMethod = "left" if index < table.text_column_count else "right"
        rich_table.add_column(column_name, justify=justify, overflow="fold")
    for row in table.rows:
        rich_table.add_row(*row)
    return rich_table
