"""Reading line-aligned files or lists of strings: a source, references and system outputs."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nodeele.corpus.cleaning import normalise_cells
from nodeele.corpus.columns import CONTEXT_COLUMNS, ReaderSettings, split_references
from nodeele.corpus.corpus import Corpus, TableOrigin
from nodeele.corpus.formats.text_files import get_format_suffix, read_file_lines
from nodeele.corpus.identity import derive_unique_names
from nodeele.corpus.pairing import MAX_SYSTEMS
from nodeele.corpus.validation import enforce_findings, markup
from nodeele.corpus.validation.alignment import find_reordered_series
from nodeele.corpus.validation.checks import ValidationOptions, check_texts
from nodeele.corpus.validation.texts import AlignedTexts, TextColumn
from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike
from nodeele.text.language import parse_language_pair
from nodeele.text.normalisation import normalise_text

# A file, or a string for each segment.
type Lines = PathLike | Iterable[str]
type References = Lines | Sequence[Lines]
type Outputs = Mapping[str, Lines] | Sequence[Lines]

_UNSUPPORTED_ITERABLES = Mapping | Set | pd.DataFrame | bytes
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".pdf")


@dataclass(frozen=True)
class _LineInput:
    """A line-aligned file or list of strings, with its `name` for error messages."""

    name: str
    lines: list[str]
    is_file: bool = False

    @cached_property
    def texts(self) -> list[str]:
        return normalise_cells(self.lines, self.get_location)

    def get_location(self, index: int) -> str:
        return f"{self.name}, line {index + 1}"

    def to_column(self, name: str) -> TextColumn:
        indices = np.arange(len(self.lines))
        texts = np.array(self.texts, object)
        return TextColumn(name, texts, indices, indices + 1, f"{self.name}, line ")

    def describe_role(self, role: str) -> str:
        return f"the {role} {Path(self.name).name}" if self.is_file else self.name.removesuffix("s")


def read_line_corpus(
    sources: Lines,
    references: References | None,
    outputs: Outputs,
    docs: Lines | None,
    settings: ReaderSettings,
    validation: ValidationOptions,
    min_system_count: int = 2,
) -> Corpus:
    """Read and validate line-aligned inputs.

    Args:
        sources: The source of each segment.
        references: One or several references.
        outputs: Each system's output, by name or as a list of files.
        docs: The document of each segment, optionally after its genre and a tab, as in WMT.
        settings: The language pair, the encoding, and whether HTML entities are decoded.
        validation: The options of the input checks.
        min_system_count: The minimum length of `outputs`.

    Returns:
        A corpus with a translation for each segment and system. Empty references are retained, as
        sacrebleu requires. Allowed and repaired defects are its `input_warnings`.

    Raises:
        InputError: An input is unreadable, the line counts differ, or an input check fails.
    """
    named_outputs, encoding = _name_outputs(outputs), settings.encoding
    if not min_system_count <= len(named_outputs) <= MAX_SYSTEMS:
        raise InputError(
            t"{Parameter('outputs')} must have {min_system_count} to {MAX_SYSTEMS} systems, "
            t"not {len(named_outputs)}."
        )
    findings = find_reordered_series(
        {"sources": sources, "references": references, "outputs": named_outputs, "docs": docs}
    )
    source = _open_lines(sources, "the sources", encoding)
    reference_inputs = [
        _open_lines(lines, f"reference {number}", encoding)
        for number, lines in enumerate(_list_references(references, len(source.lines)), start=1)
    ]
    systems = {name: _open_lines(lines, name, encoding) for name, lines in named_outputs.items()}
    documents = [] if docs is None else [_open_lines(docs, "the documents", encoding)]
    text_inputs = [source, *reference_inputs, *systems.values()]
    for item in text_inputs:
        if format_name := markup.detect_format(item.lines):
            findings.append(markup.describe_format(item.name, format_name))
    # A wrong format causes unequal line counts, so it is reported first.
    enforce_findings(findings, validation.allow_input_mismatch)
    _require_equal_lengths([*text_inputs, *documents])

    language_pair = parse_language_pair(settings.language_pair) if settings.language_pair else ""
    document_fields = [line.strip().split("\t") for item in documents for line in item.lines]
    reference_texts = list(zip(*(item.texts for item in reference_inputs), strict=True))
    reference_texts = reference_texts or [("",)] * len(source.lines)
    segments = {
        "lp": language_pair,
        "genre": [normalise_text(row[0]) if len(row) == 2 else "" for row in document_fields] or "",
        "doc_id": [normalise_text(" ".join(row)) for row in document_fields] or "",
        "seg_id": [str(number) for number in range(1, len(source.lines) + 1)],
        "source": source.texts,
        "references": reference_texts,
    }
    for name, output in systems.items() if settings.decodes_entities else ():
        if changed_rows := markup.decode_column(output.texts, source.texts, reference_texts):
            location, subject = output.get_location(changed_rows[0]), f"the output {name}"
            findings.append(markup.describe_decoding(location, subject, len(changed_rows)))
    texts = AlignedTexts(
        language_pair,
        source.to_column(source.describe_role("source")),
        [item.to_column(item.describe_role("reference")) for item in reference_inputs],
        [output.to_column(f"the output {name}") for name, output in systems.items()],
    )
    columns = [texts.source, *texts.references, *texts.outputs]
    for item, column in zip(text_inputs, columns, strict=True):
        source_lines = None if item is source else source.lines
        findings += markup.find_tab_separated_fields(
            column.name, item.lines, source_lines, column.get_location
        )
    findings += check_texts(texts, validation)
    input_warnings = enforce_findings(findings, validation.allow_input_mismatch)
    return _build_line_corpus(pd.DataFrame(segments, dtype=object), systems, input_warnings)


def _build_line_corpus(
    segments: pd.DataFrame, systems: dict[str, _LineInput], input_warnings: tuple[str, ...]
) -> Corpus:
    """Return a corpus whose `input_rows` are the scored table that the lines are equivalent to."""
    rows = np.arange(len(segments) * len(systems))
    segment_ids, system_keys = np.divmod(rows, len(systems))
    outputs = list(systems.values())
    cells = {
        "system": np.array(list(systems), object)[system_keys],
        "translation": [t for row in zip(*(o.texts for o in outputs), strict=True) for t in row],
    }
    texts = pd.DataFrame(cells, dtype=object)
    locations = [o.get_location(index) for index in range(len(segments)) for o in outputs]
    translations = segments.iloc[segment_ids].reset_index(drop=True).join(texts)
    translations["location"] = pd.Series(locations, dtype=object)
    translations = translations.assign(human_score=np.nan, annotator="", file="", side="", table=0)
    references = split_references(segments["references"])
    table = segments[[*CONTEXT_COLUMNS, "source"]].assign(**references)
    table = table.loc[:, (table != "").any() | (table.columns == "source")]
    return Corpus(
        translations.assign(row=rows, segment=segment_ids, system_key=system_keys, first_row=rows),
        table.iloc[segment_ids].reset_index(drop=True).join(texts),
        origins=(TableOrigin("the line inputs", has_direction=True, is_winner_first=False),),
        row_locations=translations["location"].to_numpy(),
        input_warnings=input_warnings,
    )


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _open_lines(lines: Any, name: str, encoding: str | None) -> _LineInput:
    """Read the file `lines`, or convert its items to strings. A missing item is empty."""
    if not is_path(lines):
        is_ordered = isinstance(lines, Iterable) and not isinstance(lines, _UNSUPPORTED_ITERABLES)
        items = list(lines) if is_ordered else [[lines]]
        if not all(pd.api.types.is_scalar(item) and not isinstance(item, bytes) for item in items):
            raise InputError(f"{name} must be a path, or a list with a string for each segment.")
        return _LineInput(name, ["" if pd.isna(item) else str(item) for item in items])
    if (suffix := get_format_suffix(lines)) in _BINARY_SUFFIXES:
        raise InputError(f"{lines} is a {suffix} file, not plain text with a segment on each line.")
    if format_name := markup.get_format_by_suffix(suffix):
        message = markup.describe_format(str(lines), format_name).message
        raise InputError(f"{message} If it is plain text, remove the suffix {suffix}.")
    return _LineInput(str(lines), read_file_lines(lines, encoding), is_file=True)


def _list_references(references: Any, segment_count: int) -> list[Any]:
    """Return each reference in `references`. A list of `segment_count` strings is a single one."""
    if references is None:
        return []
    if isinstance(references, pd.DataFrame):
        return [column for _, column in references.items()]
    if is_path(references) or isinstance(references, _UNSUPPORTED_ITERABLES):
        return [references]
    items = list(references)
    if all(map(pd.api.types.is_scalar, items)):
        are_files = len(items) != segment_count and all(map(os.path.isfile, map(str, items)))
        return items if items and are_files else [items]
    is_transposed = any(isinstance(item, list) and len(item) != segment_count for item in items)
    if len(items) == segment_count and is_transposed:
        raise InputError(
            t"{Parameter('references')} must have a list for each reference, as in sacrebleu, "
            t"not one for each segment."
        )
    return items


def _name_outputs(outputs: Any) -> dict[str, Any]:
    """Return `outputs` by system name. Unnamed outputs are named by path or by position."""
    if isinstance(outputs, Mapping | pd.DataFrame):
        return {str(name): outputs[name] for name in outputs}
    items = [outputs] if is_path(outputs) else list(outputs)
    paths = [Path(item if is_path(item) else f"system {n}") for n, item in enumerate(items, 1)]
    return dict(zip(derive_unique_names(paths), items, strict=True))


def _require_equal_lengths(inputs: list[_LineInput]) -> None:
    lengths = [len(item.lines) for item in inputs]
    if len(set(lengths)) > 1:
        counts = ", ".join(f"{item.name} has {len(item.lines)}" for item in inputs)
        excess_lines = (line for item in inputs for line in item.lines[min(lengths) :])
        hint = "Each requires one line per segment, and an empty line for a missing translation."
        if not any(map(normalise_text, excess_lines)):
            hint = "The longer inputs have trailing empty lines: remove them, or pad the others."
        raise InputError(f"The line counts of the inputs do not match: {counts}. {hint}")
    if not lengths[0]:
        raise InputError(f"{inputs[0].name} is empty: all inputs have 0 lines.")
