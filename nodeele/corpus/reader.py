"""Reading tables, DataFrames or line files into a `Corpus`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from nodeele.corpus import annotators, columns, pairing
from nodeele.corpus.agreement import Agreement
from nodeele.corpus.cleaning import CleanTable
from nodeele.corpus.columns import SEGMENT_KEY, SIDES, SPLIT_COLUMN, ReaderSettings
from nodeele.corpus.corpus import NO_JUDGMENTS, Corpus, TableOrigin
from nodeele.corpus.formats import TableSources, list_sources, read_sources
from nodeele.corpus.identity import unify_spellings
from nodeele.corpus.labels import UNJUDGED, require_single_coding
from nodeele.corpus.lines import Lines, Outputs, References, read_line_corpus
from nodeele.corpus.tables import Table
from nodeele.corpus.validation import emit_warnings, enforce_findings
from nodeele.corpus.validation.checks import ValidationOptions, check_table_rows
from nodeele.errors import InputError, Parameter

_SYSTEM_COLUMNS = ("system", "system_a", "system_b")
# The columns that both translations of a pairs table's row have in common, besides the segment's.
_ROW_COLUMNS = [SPLIT_COLUMN, "annotator", "is_rating", "location", "row", "table", "file"]
# The columns whose empty cells the reader fills from file names or from other tables.
_INFERRED_COLUMNS = (*columns.CONTEXT_COLUMNS, "system_a", "system_b", "annotator")


def load_corpus(sources: TableSources, settings: ReaderSettings) -> Corpus:
    """Read tables whose translations are compared within each segment.

    Args:
        sources: A path, a DataFrame, or a list of them.
        settings: The reading options and the operation's requirements.

    Returns:
        The corpus. If judgments are read, its pairs are derived at once, because its notes report
        on merged labels and on agreement.

    Raises:
        InputError: A table is invalid, or no segment has two translations.
    """
    tables = read_sources(sources, settings)
    parts = _clean_tables(tables, settings)
    require_single_coding([(part.table.origin, part.label_codes) for part in parts])
    frames, notes, mediator = [part.rows for part in parts], _list_table_notes(parts), None
    unjudged_count = sum(map(_count_unjudged_rows, parts))
    if 0 < unjudged_count < sum(map(len, frames)):
        notes.append(f"Rows not judged yet, and so left out: {unjudged_count:,}.")
    notes += _unify_names(frames)
    if settings.reads_judgments:
        for table, filled_names in zip(tables, annotators.fill_missing_ids(frames), strict=True):
            if filled_names:
                names = ", ".join(filled_names)
                notes.append(f"{table.origin}: taken from the other tables: {names}.")
        mediator = annotators.assign_mediator(settings.mediator, tables, frames)
    corpus = _build_corpus(sources, parts, settings)
    translations = pairing.assign_segments(corpus.translations)
    system_counts = pairing.count_systems(translations)
    if not any(part.is_pairs for part in parts) and system_counts.max() < 2:
        raise InputError(
            "No segment has translations by two systems. Rows belong to one segment when their "
            "lp, doc_id, seg_id and source are equal: check that seg_id is not a row index."
        )
    corpus = replace(corpus, translations=translations, mediator=mediator)
    input_warnings = tuple(warning for part in parts for warning in part.input_warnings)
    if settings.reads_judgments:
        result = pairing.pair_translations(corpus, settings)
        notes += result.notes
        input_warnings += tuple(result.input_warnings)
        findings = (*corpus.reading_findings, *result.findings)
        corpus = replace(corpus.replace_pairs(result.pairs), votes=result.votes)
        corpus = replace(corpus, repeated_rows=result.repeated_rows, reading_findings=findings)
    notes += input_warnings
    if agreement := Agreement.from_corpus(corpus, include_kappas=False):
        notes.append(agreement.format_note(mediator))
    return replace(
        corpus,
        reading_notes=tuple(notes),
        input_warnings=input_warnings,
        unpaired_count=int((system_counts == 1).sum()),
        unjudged_count=unjudged_count,
    )


def load_translations(
    sources: TableSources | Lines,
    settings: ReaderSettings,
    *,
    outputs: Outputs | None = None,
    references: References | None = None,
    docs: Lines | None = None,
    should_validate: bool = True,
) -> Corpus:
    """Read translations that are scored separately, and need no reference.

    Args:
        sources: Tables of either shape or, with `outputs`, the source lines.
        settings: The reading options and the operation's requirements.
        outputs: Each system's lines.
        references: Reference lines for `outputs`.
        docs: The document of each line of `outputs`.
        should_validate: Whether to run the input checks on tables and emit their warnings. Lines
            are always checked.

    Returns:
        A corpus whose `translations` also have the column `split`. If judgments are not read, its
        `input_rows` form one table that reads as the same corpus as `sources` do.

    Raises:
        InputError: The input is invalid, or an input check fails.
    """
    inputs: Any = sources
    validation = ValidationOptions(settings.allow_input_mismatch, uses_references=False)
    if outputs is not None:
        corpus = read_line_corpus(inputs, references, outputs, docs, settings, validation, 1)
        emit_warnings(corpus.input_warnings)
        return replace(corpus, translations=corpus.translations.assign(**{SPLIT_COLUMN: ""}))
    if references is not None or docs is not None:
        raise InputError(
            t"{Parameter('references')} and {Parameter('docs')} require {Parameter('sources')} and "
            t"{Parameter('outputs')}, and are invalid with a table."
        )
    settings = replace(settings, extra_columns=(*settings.extra_columns, SPLIT_COLUMN))
    settings = replace(settings, allows_empty_texts=True, no_reference=True)
    tables = read_sources(inputs, settings)
    parts = _clean_tables(tables, settings, is_unpaired=True)
    for part in parts:
        part.rows[SPLIT_COLUMN] = part.rows.get(SPLIT_COLUMN, "")
    unify_spellings([part.rows for part in parts], _SYSTEM_COLUMNS, SEGMENT_KEY)
    corpus = _build_corpus(inputs, parts, settings)
    if should_validate:
        findings = [*corpus.reading_findings, *check_table_rows(corpus.translations, validation)]
        emit_warnings(enforce_findings(findings, settings.allow_input_mismatch))
    if settings.reads_judgments:
        return replace(corpus, reading_notes=tuple(_list_table_notes(parts)))
    if len(tables) > 1:
        return replace(corpus, input_rows=_concatenate_tables(tables, settings))
    return corpus


def _clean_tables(
    tables: list[Table], settings: ReaderSettings, is_unpaired: bool = False
) -> list[CleanTable]:
    """Parse `tables`, and add the columns `row`, `table` and `file` to their rows."""
    parts = [CleanTable(table, settings, is_unpaired) for table in tables]
    file_names, start = annotators.derive_table_names(tables, [part.rows for part in parts]), 0
    for index, (part, file_name) in enumerate(zip(parts, file_names, strict=True)):
        rows = range(start, start + len(part.rows))
        part.rows, start = part.rows.assign(row=rows, table=index, file=file_name), rows.stop
    return parts


def _list_table_notes(parts: list[CleanTable]) -> list[str]:
    return [f"{part.table.origin}: {note}." for part in parts for note in part.notes]


def _count_unjudged_rows(part: CleanTable) -> int:
    judgments = part.rows[part.judgment_column]
    return int((judgments == UNJUDGED if part.is_pairs else judgments.isna()).sum())


def _unify_names(frames: list[pd.DataFrame]) -> list[str]:
    """Unify the spellings of all names in `frames`, and return a note on each replacement."""
    name_columns = {"genre": "genre", "document": "doc_id", "annotator": "annotator"}
    replacements = {kind: unify_spellings(frames, [name]) for kind, name in name_columns.items()}
    replacements["system"] = unify_spellings(frames, _SYSTEM_COLUMNS, SEGMENT_KEY)
    return [
        f"The {kind} {old!r} is taken for {new!r}."
        for kind, mapping in replacements.items()
        for old, new in mapping.items()
    ]


def _build_corpus(
    sources: TableSources, parts: list[CleanTable], settings: ReaderSettings
) -> Corpus:
    """Return a corpus with the translations, labels and spans of `parts`, and no notes."""
    pair_frames = [part.rows for part in parts if part.is_pairs]
    frames = [_select_side(rows, side) for rows in pair_frames for side in SIDES]
    frames += [part.rows.assign(side="") for part in parts if not part.is_pairs]
    translations = pd.concat(frames).sort_values("row", kind="stable", ignore_index=True)
    text_defaults = {n: "" for n in settings.extra_columns if not columns.is_score_column(n)}
    judgments = [rows.loc[rows["label"] != UNJUDGED, NO_JUDGMENTS.columns] for rows in pair_frames]
    origins = [TableOrigin(p.table.origin, p.has_direction, p.is_winner_first) for p in parts]
    marked_rows = [(part.table.spans, part.rows["row"]) for part in parts if part.table.spans]
    spans = {row: marks[i] for marks, rows in marked_rows for i, row in rows.items() if i in marks}
    return Corpus(
        translations.fillna(text_defaults),
        _join_input_rows([part.table for part in parts], list_sources(sources)[0]),
        pd.concat(judgments or [NO_JUDGMENTS], ignore_index=True),
        column_names={header: name for part in parts for header, name in part.column_names.items()},
        origins=tuple(origins),
        row_locations=np.concatenate([part.rows["location"].to_numpy() for part in parts]),
        marked_spans=spans,
        no_reference=settings.no_reference,
        reading_findings=tuple(finding for part in parts for finding in part.findings),
    )


def _select_side(rows: pd.DataFrame, side: str) -> pd.DataFrame:
    """Return one `side` of a pairs table's `rows`, with the columns of a scored table."""
    cells = {name[:-2]: rows[name] for name in rows.columns if name.endswith(f"_{side}")}
    shared = rows.filter([*columns.SEGMENT_COLUMNS, *_ROW_COLUMNS])
    return shared.assign(**cells, side=side, human_score=np.nan)


def _join_input_rows(tables: list[Table], first_source: object = None) -> pd.DataFrame:
    """Return the unparsed cells of all `tables`, with unique headers."""
    # A single DataFrame keeps its index and dtypes, so that predictions can be assigned to it.
    if len(tables) == 1 and isinstance(first_source, pd.DataFrame) and not tables[0].is_converted:
        return _deduplicate_headers(first_source.rename(columns=str))
    frames = [_deduplicate_headers(table.cells) for table in tables]
    return pd.concat(frames, ignore_index=True).fillna("")


def _deduplicate_headers(cells: pd.DataFrame) -> pd.DataFrame:
    headers: list[str] = []
    for header in cells.columns:
        while header in headers:
            header += "_"
        headers.append(header)
    return cells.set_axis(headers, axis="columns")


def _concatenate_tables(tables: list[Table], settings: ReaderSettings) -> pd.DataFrame:
    """Return the rows of all `tables` as one table, which reads as the same corpus as they do.

    Cells stay unparsed. Values that depend on the table boundaries become explicit: each
    file's annotator, and the ids that only another file has.
    """
    # The option `language_pair` is not a cell of any table, so it must not be written.
    settings = replace(settings, language_pair=None, extra_columns=())
    parts = _clean_tables(tables, settings, is_unpaired=True)
    if not (is_judged := pd.concat(map(_find_judged_rows, parts), ignore_index=True)).any():
        return _join_input_rows(tables)
    for part in parts:
        if (part.is_pairs, part.is_winner_first) != (parts[0].is_pairs, parts[0].is_winner_first):
            raise InputError(
                f"{tables[0].origin} and {part.table.origin} have incompatible judgment schemas, "
                "which cannot share an output table. Score each file separately into an output of "
                "the same name in another directory, and pass all outputs as inputs."
            )
    headers = {name: header for part in parts[::-1] for header, name in part.column_names.items()}
    renamed_tables = []
    for part in parts:
        names = part.column_names.items()
        mapping = {old: headers[name] for old, name in names if columns.is_standard_column(name)}
        renamed_tables.append(replace(part.table, cells=part.table.cells.rename(columns=mapping)))
    result, inferred = _join_input_rows(renamed_tables), _infer_cells(parts, is_judged)
    for name in filter(inferred.__contains__, _INFERRED_COLUMNS):
        header = headers.get(name, name)
        cells = result.get(header, pd.Series("", result.index, object))
        if (is_inferred := (cells.str.strip() == "") & (inferred[name] != "")).any():
            result[header] = cells.mask(is_inferred, inferred[name])
    return result


def _find_judged_rows(part: CleanTable) -> pd.Series:
    """Return a mask of the rows of `part` with a judgment, without decoding labels."""
    headers = [header for header, n in part.column_names.items() if n == part.judgment_column]
    is_filled = part.table.cells[headers].map(str.strip) != ""
    return is_filled.any(axis="columns") | part.is_winner_first


def _infer_cells(parts: list[CleanTable], is_judged: pd.Series) -> pd.DataFrame:
    """Return the rows of all `parts`, with the ids and annotators that `load_corpus` infers."""
    frames = [part.rows for part in parts]
    unify_spellings(frames, ["doc_id"])
    unify_spellings(frames, _SYSTEM_COLUMNS, SEGMENT_KEY)
    annotators.fill_missing_ids(frames)
    annotators.assign_mediator(None, [part.table for part in parts], frames)
    rows = pd.concat(frames, ignore_index=True)
    if parts[0].is_pairs:
        item_ids = annotators.find_duplicate_pairs(rows)[0]
    else:
        item_ids = rows.groupby([*SEGMENT_KEY, "system", "translation"]).ngroup().to_numpy()
    return rows.assign(annotator=annotators.infer_annotators(rows, item_ids, is_judged))
