"""Google's MQM TSV, which has a row for each error that a rater marked.

Its viewer, Marot, defines the headerless layout, the error weights and the `metadata` column.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path

import pandas as pd

from nodeele.corpus import columns
from nodeele.corpus.columns import CONTEXT_COLUMNS, SEGMENT_KEY, ReaderSettings
from nodeele.corpus.formats import TableFormat
from nodeele.corpus.formats.wmt import select_reference
from nodeele.corpus.identity import unify_spellings
from nodeele.corpus.spans import Span
from nodeele.corpus.tables import Table
from nodeele.errors import InputError, Parameter
from nodeele.text.normalisation import normalise_text, normalise_with_offsets

MAROT_HEADER = (
    "system\tdoc\tdocSegId\tglobalSegId\trater\tsource\ttarget\tcategory\tseverity\tmetadata"
)
# The severity of an artificial error that tests the rater's attention.
_ATTENTION_TEST = "hotw-test"
_NO_ERROR_SEVERITIES = ("no-error", "no_error", "no error")
_SEVERITY_WEIGHTS = {"critical": 5, "major": 5, "minor": 1, "trivial": 0.1, "neutral": 0}
_SEVERITY_WEIGHTS |= dict.fromkeys(_NO_ERROR_SEVERITIES, 0)
# Marot's defaults. The first pattern that matches SEVERITY:CATEGORY overrides the severity.
_WEIGHT_OVERRIDES = {
    "minor:.*punctuation|trivial:": 0.1,
    ":.*reinterpretation|:source": 0,
    "non.translation": 25,
}
_REQUIRED_COLUMNS = frozenset({"system", "source", "translation", "category", "severity"})
_ERROR_COLUMNS = ["category", "severity", "comment", "metadata", "docsegid"]
_TEXT_COLUMNS = "source", "reference", "translation"
RATING_COLUMNS = [*CONTEXT_COLUMNS, "system", *_TEXT_COLUMNS, "human_score", "annotator"]
# A temporary column. It cannot clash, since standard names contain no spaces.
_METADATA_REFERENCES = "metadata references"
# Marot shows raters with this prefix as a separate metric.
_AUTOMATIC_RATER_PREFIX = "automqm"
_HUMAN_SYSTEM = re.compile(r"(?i)ref(erence)?([-_.]?[A-Za-z0-9]|[-_.].*)?|human([-_.].*)?")
_LANGUAGE_PAIR_IN_NAME = re.compile(r"(?i)mqm.*[_.]((?:en|de|zh|ru|he|es|ja|cs){2})(?:\.|$)")
_SPAN_TAG = re.compile("</?v>")
# Some published rows lack the closing tag.
_MARKED_TEXT = re.compile(r"(?s)<v>(.*?)(?:</v>|\Z)")


@lru_cache(maxsize=1024)
def compute_penalty(category: str, severity: str) -> float:
    """Return Marot's weight for `category` and `severity`, or raise `KeyError` if unknown."""
    severity = severity.strip().lower()
    default, error = _SEVERITY_WEIGHTS[severity], f"{severity}:{category.strip().lower()}"
    overrides = (weight for regex, weight in _WEIGHT_OVERRIDES.items() if re.search(regex, error))
    return next(overrides, default)


def is_marot_row(line: str) -> bool:
    """Return whether `line` is a data row of a Marot file, whose header is optional."""
    fields = [field.strip(' "') for field in line.rstrip().split("\t", 10)]
    if len(fields) not in (9, 10):
        return False
    rater, category, severity = fields[4], fields[7], fields[8].lower()
    is_metadata_row = not (rater or category or severity) and fields[-1].startswith("{")
    return severity in (*_SEVERITY_WEIGHTS, _ATTENTION_TEST) or is_metadata_row


def _resolve_names(table: Table, options: ReaderSettings) -> list[str]:
    """Return the standard name of each column of `table`, mapping one id column to `seg_id`."""
    header = list(map(columns.normalise_column_name, table.cells.columns))
    # Beside `doc`, Google's `doc_id` is the segment's number within its document.
    aliases = {"doc_id": "docsegid"} if "doc" in header else {}
    aliases |= {"doc_seg_id": "docsegid", "global_seg_id": "globalsegid"}
    names = columns.resolve_column_names([aliases.get(n, n) for n in header], options.columns)
    if "seg_id" not in names and (ids := [n for n in ("globalsegid", "docsegid") if n in names]):
        # Marot allows a constant globalSegId.
        id_counts = [table.cells.iloc[:, names.index(name)].nunique() for name in ids]
        is_constant = id_counts[0] == 1 < id_counts[-1]
        names[names.index(ids[-1] if is_constant else ids[0])] = "seg_id"
    return names


def _supports_header(table: Table, options: ReaderSettings) -> bool:
    names = set(_resolve_names(table, options))
    return names >= _REQUIRED_COLUMNS and "human_score" not in names


def aggregate_ratings(table: Table, options: ReaderSettings) -> Table:
    """Return `table` with a row for each rater and translation, including the human translations.

    A row has the index of its first error, and minus the sum of its penalties as a float in
    `human_score`.
    """
    names = _resolve_names(table, options)
    columns.require_unique_columns([name for name in names if name], table.origin)
    table.require_valid_cells(names, RATING_COLUMNS)
    cells = table.cells.set_axis(names, axis="columns").drop(columns="", errors="ignore")
    cells = cells[cells["severity"].str.strip().str.lower() != _ATTENTION_TEST]
    if cells.empty:
        raise InputError(f"{table.origin} has a header but no rows.")
    rows = cells.drop(columns=_ERROR_COLUMNS, errors="ignore")
    clean_text = cache(lambda text: normalise_text(_SPAN_TAG.sub("", text)))
    for name in RATING_COLUMNS:
        rows[name] = list(map(clean_text, rows[name].tolist())) if name in rows else ""
    match = _LANGUAGE_PAIR_IN_NAME.match(Path(table.file_path).name)
    if match and not options.language_pair:
        rows["lp"] = rows["lp"].replace("", f"{match[1][:2]}-{match[1][2:]}".lower())
    rows["human_score"] = pd.Series(_compute_penalties(table, cells), rows.index, float)
    # Rows are summed and joined by these names before the other tables' names are unified.
    renamed = unify_spellings([rows], ["doc_id"]) | unify_spellings([rows], ["annotator"])
    renamed |= unify_spellings([rows], ["system"], SEGMENT_KEY)
    key = [*SEGMENT_KEY, "system", "translation", "annotator"]
    ratings = rows.groupby(key)["human_score"]
    rating_ids = ratings.ngroup()
    rows["human_score"] = 0 - ratings.transform("sum", min_count=1).round(9)
    rows[_METADATA_REFERENCES] = _collect_references(table, cells, rows)
    spans = _collect_spans(cells.assign(annotator=rows["annotator"]), rating_ids)
    rating_counts = rows.groupby(key[:-1])["human_score"].transform("count")
    is_retained = ~rating_ids.duplicated() & (rows["human_score"].notna() | (rating_counts == 0))
    notes = tuple(f"{old!r} is taken for {new!r}" for old, new in renamed.items())
    return replace(table, cells=rows[is_retained], spans=spans, notes=notes, cell_errors=())


def _compute_penalties(table: Table, cells: pd.DataFrame) -> Iterator[float]:
    """Yield the penalty of each row of `cells`, or NaN for a row with only metadata."""
    # Google's totals for the files from before Marot count source errors like any other.
    is_legacy_layout = {"doc", "doc_id"} <= set(map(columns.normalise_column_name, table.cells))
    rows = cells.reindex(columns=["annotator", "category", "severity"], fill_value="")
    for line, rater, category, severity in rows.itertuples():
        if is_legacy_layout and category.strip().lower() == "source error":
            category = "Other"
        if not (rater + category + severity).strip():
            yield math.nan
        elif severity.strip().lower() in _SEVERITY_WEIGHTS:
            yield compute_penalty(category, severity)
        else:
            raise InputError(
                f"{table.get_location(line)}: the severity {severity!r} is not one of "
                "Critical, Major, Minor, Trivial, Neutral and No-error."
            )


def _collect_spans(cells: pd.DataFrame, rating_ids: pd.Series) -> dict[Hashable, list[Span]]:
    """Return the spans of the errors in `cells`, by the first line of their rating."""
    names = ["source", "translation", "category", "severity", "annotator", "comment"]
    rows = cells.reindex(columns=names, fill_value="").astype(object).itertuples(name=None)
    first_lines: dict[int, Hashable] = {}
    spans: dict[Hashable, list[Span]] = defaultdict(list)
    for rating_id, row in zip(rating_ids.tolist(), rows, strict=True):
        line, source, target, category, severity, rater, comment = row
        line, severity = first_lines.setdefault(rating_id, line), severity.strip().lower()
        if severity and severity not in _NO_ERROR_SEVERITIES:
            attributes = category.strip().lower(), severity, rater, comment.strip()
            tagged = [Span("source", *span, *attributes) for span in _find_span_offsets(source)]
            tagged += [Span("target", *span, *attributes) for span in _find_span_offsets(target)]
            spans[line] += tagged or [Span("target", 0, 0, *attributes)]
    return dict(spans)


def _find_span_offsets(text: str) -> Iterator[tuple[int, int]]:
    """Yield the offsets of each `<v>` element of `text` in its normalised, untagged form."""
    if "<v>" in text:
        normalised = normalise_with_offsets(_SPAN_TAG.sub("", text))
        for match in _MARKED_TEXT.finditer(text):
            start, end = (len(_SPAN_TAG.sub("", text[:offset])) for offset in match.span(1))
            yield normalised.to_normalised_span(start, end)


def _collect_references(table: Table, cells: pd.DataFrame, rows: pd.DataFrame) -> list[dict]:
    """Return the references of each row's segment, from the `metadata` of any of its rows."""
    segment_ids = rows.groupby(SEGMENT_KEY).ngroup().tolist()
    references: dict[int, dict[str, str]] = defaultdict(dict)
    if "metadata" in cells:
        for segment_id, (line, text) in zip(segment_ids, cells["metadata"].items(), strict=True):
            references[segment_id] |= _parse_references(text, table.get_location(line))
    return [references[segment_id] for segment_id in segment_ids]


def _parse_references(metadata: str, location: str) -> dict[str, str]:
    """Return the references in a `metadata` cell by name, the primary one first."""
    # The column may also contain a plain note.
    if not metadata.lstrip().startswith("{") or '"reference' not in metadata:
        return {}
    try:
        segment = json.loads(metadata).get("segment", {})
        # A token includes the space that follows it.
        texts = segment.get("references", {}) | segment.get("reference_tokens", {})
        names = sorted(texts, key=lambda name: name != segment.get("primary_reference"))
        return {name: "".join(texts[name]) for name in names}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{location}: metadata is not a JSON object with texts in segment.references or "
            "segment.reference_tokens. Export the file again."
        ) from error


def _convert_tables(tables: list[Table], options: ReaderSettings) -> list[Table]:
    """Convert MQM `tables` to scored tables jointly, as one may contain all references."""
    tables, results = [aggregate_ratings(table, options) for table in tables], []
    for table in tables:
        rows, rating_count = table.cells, table.cells["human_score"].count()
        notes = [f"MQM errors, summed into {rating_count:,} ratings", *table.notes]
        if language_pairs := ", ".join(filter(None, rows["lp"].unique())):
            notes[0] += f" for {language_pairs}"
        is_automatic = rows["annotator"].str.lower().str.startswith(_AUTOMATIC_RATER_PREFIX)
        if 0 < is_automatic.sum() < rating_count:
            notes.append(f"ratings left out, as they are AutoMQM's: {is_automatic.sum():,}")
            rows = rows[~is_automatic]
        if not rows["reference"].any():
            candidates = pd.concat(t.cells[t.cells["lp"].isin(rows["lp"])] for t in tables)
            rows, reference_notes = _attach_references(rows, candidates, options, table.origin)
            notes += reference_notes
        if rows.empty:
            continue
        extra_columns = rows.columns.difference([*RATING_COLUMNS, _METADATA_REFERENCES], sort=False)
        cells = rows[[*RATING_COLUMNS, *extra_columns]].astype(object)
        cells["human_score"] = cells["human_score"].map(str).replace("nan", "")
        spans = {line: table.spans[line] for line in cells.index if line in table.spans}
        table = replace(table, cells=cells, spans=spans, is_converted=True)
        results.append(replace(table, notes=("; ".join(notes),)))
    if not results:
        raise InputError(
            f"{tables[0].origin} has no machine translation of a segment with a reference."
        )
    return results


def _attach_references(
    rows: pd.DataFrame, candidates: pd.DataFrame, options: ReaderSettings, origin: str
) -> tuple[pd.DataFrame, list[str]]:
    """Return `rows` with a `reference` from a human system in `candidates`, or from the metadata.

    The second result has notes on the reference's name and the number of dropped rows.
    """
    requested = options.columns.get("reference")
    means = candidates.groupby("system", sort=False)["human_score"].mean()
    human_names = [n for n in means.index if _HUMAN_SYSTEM.fullmatch(n) or n == requested]
    metadata = candidates[_METADATA_REFERENCES]
    metadata_names = list(dict.fromkeys(chain.from_iterable(metadata)))
    if human_names and (not requested or requested in human_names):
        name, note = select_reference(human_names, means.dropna().to_dict(), requested, origin)
        references = candidates["translation"].where(candidates["system"] == name, "").tolist()
    elif metadata_names:
        name, note = select_reference(metadata_names, {}, requested or metadata_names[0], origin)
        # Unless the user names one, each segment has its own primary reference.
        texts = (by_name.get(requested or next(iter(by_name), ""), "") for by_name in metadata)
        references = list(map(normalise_text, texts))
    elif options.no_reference and not requested:
        return rows, []
    else:
        raise InputError(
            t"{origin} has no reference among its systems: {', '.join(means.index)}. "
            t"Pass {Parameter('columns', 'reference=SYSTEM')}, or add a column reference."
        )
    candidates = candidates.assign(reference=references)
    candidates = candidates[candidates["reference"] != ""].drop_duplicates(SEGMENT_KEY)
    rows = rows[~rows["system"].isin([*human_names, *metadata_names])].drop(columns="reference")
    rows = rows.join(candidates.set_index(SEGMENT_KEY)["reference"], on=SEGMENT_KEY)
    missing_count = rows["reference"].isna().sum()
    missing_note = f"ratings left out, as {name} lacks their segment: {missing_count:,}"
    return rows.dropna(subset="reference"), [note, missing_note] if missing_count else [note]


MQM = TableFormat(supports_header=_supports_header, convert_tables=_convert_tables)
