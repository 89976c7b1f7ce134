"""Inputs of any size for the benchmarks, spliced from public text so that no segment repeats."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from public import find_tables

PARTS = ("source", "reference", "translation_a", "translation_b")
COMPARE_ARGUMENTS = (
    "-s",
    "source.txt",
    "-r",
    "reference.txt",
    "-t",
    *(f"{p}.txt" for p in PARTS[2:]),
)


def read_public_table(name: str) -> pd.DataFrame:
    return pd.read_csv(find_tables(name)[name], sep="\t", dtype=str, keep_default_na=False)


def generate_distinct_pairs(
    language_pair: str, count: int, sentence_count: int = 1
) -> pd.DataFrame:
    """Return `count` distinct pairs, each of which concatenates `sentence_count` sentences."""
    names = [name for name in find_tables("wmt23", "bio", "ted") if name.endswith(language_pair)]
    rows = pd.concat(map(read_public_table, names)).astype({"human_score": float})
    segments = [
        rows_of_segment for _, rows_of_segment in rows.groupby("source") if len(rows_of_segment) > 1
    ]
    spliced = pd.DataFrame(
        islice(_splice_segments(segments), count * sentence_count), columns=[*PARTS, "lead"]
    )
    groups = spliced.groupby(spliced.index // sentence_count)
    table = groups[list(PARTS)].agg(" ".join) if sentence_count > 1 else spliced[list(PARTS)]
    label = np.array(["tie", "a", "b"])[np.sign(groups["lead"].sum()).astype(int)]
    return table.assign(label=label, lp=language_pair, doc_id=table.index // 10)


def _splice_segments(segments: list[pd.DataFrame]) -> Iterator[list[object]]:
    """Join the first half of one segment to the second half of another, in all four texts."""
    rng, seen = np.random.default_rng(0), set[str]()
    records = [rows_of_segment.to_dict("records") for rows_of_segment in segments]

    def draw_pair() -> tuple[list[str], float]:
        rows_of_segment = records[rng.integers(len(records))]
        a, b = (
            rows_of_segment[index] for index in rng.choice(len(rows_of_segment), 2, replace=False)
        )
        texts = [a["source"], a["reference"], a["translation"], b["translation"]]
        return [" ".join(text.split()) for text in texts], a["human_score"] - b["human_score"]

    while True:
        (first, lead), (second, second_lead) = draw_pair(), draw_pair()
        texts = [
            a[: _find_split_index(a)] + b[_find_split_index(b) :]
            for a, b in zip(first, second, strict=True)
        ]
        if seen.isdisjoint(texts[:2]):
            seen.update(texts[:2])
            yield [*texts, lead + second_lead]


def _find_split_index(text: str) -> int:
    half = len(text) // 2
    return max(half, text.find(" ", half, half + 20))


def write_lines(table: pd.DataFrame, directory: Path) -> None:
    """Write the files that `COMPARE_ARGUMENTS` names."""
    for part in PARTS:
        (directory / f"{part}.txt").write_text("\n".join([*table[part], ""]), encoding="utf-8")


def write_table(table: pd.DataFrame, path: Path) -> Path:
    table.to_csv(path, sep="\t", index=False)
    return path
