"""Measure how time and memory scale with a tenfold input.

    NODEELE_DATA=DIR python experiments/growth.py [WORD ...]

WORD selects the cases whose names contain it. Without it, the benchmark table is rewritten.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from profiling import NODEELE_COMMAND, Measurement, measure_command
from public import format_markdown_table, publish_table
from workloads import (
    COMPARE_ARGUMENTS,
    generate_distinct_pairs,
    read_public_table,
    write_lines,
    write_table,
)

# Sentences of this language pair have about 25 words.
_SENTENCES_IN_500_WORDS = 20


def write_line_files(directory: Path, scale: int) -> None:
    write_lines(generate_distinct_pairs("zh-en", 20_000 * scale), directory)


def write_long_segments(directory: Path, scale: int) -> None:
    table = generate_distinct_pairs("zh-en", 100, sentence_count=_SENTENCES_IN_500_WORDS * scale)
    write_table(table, directory / "table.tsv")


def write_repeated_table(directory: Path, scale: int) -> None:
    """Write `scale` copies of wmt23-mqm.zh-en, each with a distinct prefix on every text."""
    table = read_public_table("wmt23-mqm.zh-en")
    marked = ["doc_id", "source", "reference", "translation"]
    copies = (
        table.assign(**{name: f"{letter * 3} " + table[name] for name in marked})
        for letter in "bcdfghjklm"[:scale]
    )
    write_table(pd.concat(copies), directory / "table.tsv")


def measure_case(
    write_inputs: Callable[[Path, int], None], arguments: str, scale: int
) -> Measurement:
    with tempfile.TemporaryDirectory() as name:
        write_inputs(directory := Path(name), scale)
        return measure_command([*NODEELE_COMMAND, *arguments.split()], directory)


CASES = {
    "`compare`, 20,000 segments": (
        write_line_files,
        f"compare {' '.join(COMPARE_ARGUMENTS)} -l zh-en",
    ),
    "`features`, 100 segments of 500 words": (write_long_segments, "features table.tsv -o out.tsv"),
    "`compare --html`, the same": (write_long_segments, "compare table.tsv --html out.html"),
    "`train`, the same": (write_long_segments, "train table.tsv -o model --higher-is-better"),
    "`check`, 91,628 pairs": (write_repeated_table, "check table.tsv"),
    "`features`, 91,628 pairs": (write_repeated_table, "features table.tsv -o out.tsv"),
    "`cv`, all default models, 91,628 pairs": (write_repeated_table, "cv table.tsv"),
}


def main(name_filters: list[str]) -> None:
    rows = []
    for name, case in CASES.items():
        if name_filters and not any(name_filter in name for name_filter in name_filters):
            continue
        once, tenfold = measure_case(*case, 1), measure_case(*case, 10)
        rows.append([name])
        for small, large in zip(once[:2], tenfold[:2], strict=True):
            rows[-1] += [f"{small:,.0f} → {large:,.0f}", f"{large / small:.1f}"]
        print(*rows[-1], sep="\t", flush=True)
    if not name_filters:
        header = ["Work, and then ten times it", "Seconds", "Ratio", "MB", "Ratio"]
        publish_table("growth", format_markdown_table(header, rows))


if __name__ == "__main__":
    main(sys.argv[1:])
