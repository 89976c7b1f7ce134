"""Lookup of the public tables under NODEELE_DATA, and output of results to docs/benchmarks.md."""

import os
import re
import sys
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# Caches model outputs between runs. git ignores it.
CACHE_DIRECTORY = Path(__file__).parent / "scored"
T5 = "google-t5/t5-small"
MLQE_PAIRS = ("si-en", "et-en", "en-de", "en-zh")


def find_tables(
    *prefixes: str, directories: tuple[str, ...] = ("pairs", "scored")
) -> dict[str, Path]:
    """Return, by name, the tables in `directories` that start with one of `prefixes`, or all."""
    data = Path(os.environ.get("NODEELE_DATA", ".")).resolve() / "data"
    paths = [path for name in directories for path in sorted((data / name).glob("*.tsv.gz"))]
    paths_by_name = {path.name.removesuffix(".tsv.gz"): path for path in paths}
    for prefix in prefixes or [""]:
        if not any(name.startswith(prefix) for name in paths_by_name):
            sys.exit(f"No table {prefix}* is in {' or '.join(directories)}. Set NODEELE_DATA.")
    return {name: path for name, path in paths_by_name.items() if name.startswith(prefixes or "")}


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def publish_table(marker: str, table: str) -> None:
    """Replace the text between `<!-- marker -->` and `<!-- end -->` in docs/benchmarks.md."""
    path = DOCS_DIRECTORY / "benchmarks.md"
    pattern = f"(?s)(<!-- {marker} -->\n).*?(<!-- end -->)"
    text, count = re.subn(pattern, rf"\1{table}\n\2", path.read_text(encoding="utf-8"))
    if not count:
        sys.exit(f"{path} has no marker <!-- {marker} -->.")
    path.write_text(text, encoding="utf-8")
