"""Measure how often the input checks refuse sound data, and how often they miss a defect.

    NODEELE_DATA=DIR python experiments/input_checks.py

Each trial takes consecutive segments of two systems from a public table, as line-aligned lists.
"""

import os
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from public import find_tables, format_markdown_table, publish_table

from nodeele import InputError
from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.lines import read_line_corpus
from nodeele.corpus.reader import load_corpus, load_translations
from nodeele.corpus.validation.checks import ValidationOptions, validate_corpus

SIZES = (12, 30, 100, 400)
DIRECTORIES = ("scored", "more", "system-level")

# Lines for the keys source, reference, first and second, and one item for language_pair.
type Inputs = dict[str, list[str]]
type Defect = Callable[[Inputs, np.random.Generator], Inputs]


def make_shift(name: str, offsets: tuple[int, ...], start: float, stop: float = 1) -> Defect:
    def apply_shift(inputs: Inputs, rng: np.random.Generator) -> Inputs:
        lines = list(inputs[name])
        rows = slice(int(start * len(lines)), int(stop * len(lines)))
        lines[rows] = np.roll(np.array(lines[rows], object), rng.choice(offsets)).tolist()
        return {name: lines}

    return apply_shift


def make_shuffle(name: str) -> Defect:
    return lambda inputs, rng: {name: rng.permutation(np.array(inputs[name], object)).tolist()}


def replace_target_language(inputs: Inputs, rng: np.random.Generator) -> Inputs:
    source, target = inputs["language_pair"][0].split("-")[:2]
    others = sorted({"de", "en", "fr", "es", "ru", "el", "pl"} - {source, target})
    return {"language_pair": [f"{source}-{rng.choice(others)}"]}


DEFECTS: dict[str, Defect] = {
    "None": lambda inputs, rng: {},
    "Output shifted by 1, throughout": make_shift("second", (1, -1), 0),
    "Output shifted by 1, from the middle": make_shift("second", (1, -1), 0.5),
    "Output shifted by 2 to 5, from the middle": make_shift("second", (2, -3, 4, -5), 0.5),
    "Output shifted in its second quarter only": make_shift("second", (1, -1), 0.25, 0.5),
    "Output sorted by length": lambda inputs, _: {"second": sorted(inputs["second"], key=len)},
    "Output shuffled": make_shuffle("second"),
    "Reference shifted, from the middle": make_shift("reference", (1, -1, 2), 0.5),
    "Reference shuffled": make_shuffle("reference"),
    "Source shifted, throughout": make_shift("source", (1, -1, 2), 0),
    "Source shifted, from the middle": make_shift("source", (1, -1, 2), 0.5),
    "Source shuffled": make_shuffle("source"),
    "Source and reference exchanged, no `-l`": lambda inputs, _: {
        "source": inputs["reference"],
        "reference": inputs["source"],
        "language_pair": [""],
    },
    "Source as the reference": lambda inputs, _: {"reference": inputs["source"]},
    "Output as the reference": lambda inputs, _: {"reference": inputs["first"]},
    "Another target language in `-l`": replace_target_language,
}


def get_error_message(function: Callable[..., object], *arguments: object) -> str:
    try:
        function(*arguments)
    except InputError as error:
        return str(error)
    return ""


def check_lines(inputs: Inputs) -> None:
    outputs = {name: inputs[name] for name in ("first", "second")}
    settings = ReaderSettings(language_pair=inputs["language_pair"][0])
    validation = ValidationOptions()
    read_line_corpus(inputs["source"], [inputs["reference"]], outputs, None, settings, validation)


def draw_inputs(path: Path, rng: np.random.Generator) -> Iterator[tuple[int, Inputs]]:
    table = pd.read_csv(path, sep="\t", dtype=object, keep_default_na=False)
    key = list(table.columns.intersection(["doc_id", "seg_id", "source", "reference"]))
    for size in SIZES:
        first, second = (
            table[table["system"] == system].drop_duplicates(key)
            for system in rng.choice(table["system"].unique(), 2, replace=False)
        )
        both = first.merge(second, on=key)
        if len(both) >= size:
            rows = both[rng.integers(len(both) - size + 1) :][:size]
            column_names = "source", "reference", "translation_x", "translation_y"
            names = "source", "reference", "first", "second"
            inputs = {n: rows[h].tolist() for n, h in zip(names, column_names, strict=True)}
            yield size, inputs | {"language_pair": [table["lp"].iloc[0]]}


def measure_rejection_rates() -> str:
    rng = np.random.default_rng(0)
    outcomes: dict[tuple[str, int], list[bool]] = defaultdict(list)
    for table_name, path in find_tables(directories=DIRECTORIES).items():
        for size, inputs in draw_inputs(path, rng):
            for name, defect in DEFECTS.items():
                message = get_error_message(check_lines, inputs | defect(inputs, rng))
                outcomes[name, size].append(bool(message))
                if message and name == "None":
                    print(table_name, size, message, file=sys.stderr)
    rows = [
        [name, *(f"{100 * np.mean(outcomes[name, size]):.0f}" for size in SIZES)]
        for name in DEFECTS
    ]
    rows[0][1:] = [f"{100 * np.mean(outcomes['None', size]):.1f}" for size in SIZES]
    rows.append(["Trials in each cell", *(str(len(outcomes["None", size])) for size in SIZES)])
    return format_markdown_table(["Defect", *(f"{size} lines" for size in SIZES)], rows)


def check_corpus_files(source: Path) -> None:
    validate_corpus(
        load_corpus(source, ReaderSettings(allows_empty_texts=True)), ValidationOptions()
    )


def check_translation_files(source: Path) -> None:
    load_translations(source, ReaderSettings())


def check_output_directory(directory: Path) -> None:

    is_greek = directory.name == "en-el"
    names = ("flores-dev.en", "flores-dev.el") if is_greek else ("en-de.txt", "en-de.refA.txt")
    outputs = [path for path in sorted(directory.iterdir()) if path.name not in names]
    source, reference = (directory / name for name in names)
    settings = ReaderSettings(language_pair=directory.name[:5])
    read_line_corpus(source, reference, outputs, None, settings, ValidationOptions())


def count_rejected_tables(unpacked: Path) -> str:
    data = Path(os.environ["NODEELE_DATA"]) / "data"
    for path in data.glob("published/facebookresearch/mlqe/*/data/*.tar.gz"):
        with tarfile.open(path) as archive:
            archive.extractall(unpacked, filter="data")
    published = [
        *data.glob("published/google/*/*/ted/*/mqm_ted_????.tsv"),
        *data.glob("published/wmt-conference/*/*/data/mt-metrics-eval-v2/wmt23"),
    ]
    groups = {
        "Tables of pairs and scores": (
            check_corpus_files,
            [*find_tables(directories=("pairs", *DIRECTORIES)).values(), *published],
        ),
        "MLQE and MLQE-PE, with no references": (
            check_translation_files,
            [*data.glob("post-edits/*.tsv.gz"), *unpacked.rglob("*.tsv")],
        ),
        "Sets of line files": (check_output_directory, list(data.glob("outputs/*"))),
    }
    rows = []
    for name, (check, paths) in groups.items():
        messages = list(filter(None, (get_error_message(check, path) for path in paths)))
        print(*messages, sep="\n", file=sys.stderr)
        rows.append([name, str(len(paths)), str(len(messages))])
    return format_markdown_table(["Whole public inputs", "Checked", "Refused"], rows)


def main() -> None:
    publish_table("defects", measure_rejection_rates())
    with tempfile.TemporaryDirectory() as directory:
        publish_table("input-tables", count_rejected_tables(Path(directory)))


if __name__ == "__main__":
    main()
