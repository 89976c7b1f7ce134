"""The input schema: standard columns, header matching, and the settings that select columns."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import pandas as pd

from nodeele.errors import InputError, Parameter
from nodeele.options import ReadOptions

SIDES = ("a", "b")
CONTEXT_COLUMNS = ("lp", "genre", "doc_id", "seg_id")
SEGMENT_COLUMNS = [*CONTEXT_COLUMNS, "source", "references"]
# Rows that are equal in these columns belong to one segment.
SEGMENT_KEY = ["lp", "doc_id", "seg_id", "source"]
# In a judgment sheet: the record of how its rows were sampled.
DRAW_COLUMN = "sheet_draw"
# In a mediator's sheet: each annotator's label.
VOTES_COLUMN = "annotators_chose"
# As in MLQE: train, dev or test.
SPLIT_COLUMN = "split"
# A translation's tokens and their values, each separated by spaces.
TOKEN_COLUMNS = ("tokens", "logprobs", "entropies")

_REQUIRED_PAIRS_COLUMNS = ("source", "reference", "translation_a", "translation_b")
_REQUIRED_SCORED_COLUMNS = ("source", "reference", "translation")
_OPTIONAL_PAIRS_COLUMNS = ("system_a", "system_b", "label", "annotator", DRAW_COLUMN)
PAIRS_COLUMNS = (*CONTEXT_COLUMNS, *_REQUIRED_PAIRS_COLUMNS, *_OPTIONAL_PAIRS_COLUMNS)
SCORED_COLUMNS = (*CONTEXT_COLUMNS, *_REQUIRED_SCORED_COLUMNS, "system", "human_score", "annotator")
STANDARD_COLUMNS = frozenset(PAIRS_COLUMNS + SCORED_COLUMNS)

_TRANSLATION = "mt|hyp|hypothesis|output|translation"
_SYSTEM = "sys|system|engine"
# `winner` is no alias of `label`: `predict` writes it, so it is not a human judgment.
_ALIAS_PATTERNS = {
    "source": "src|(src|source)_?(text|sentence|segment)|original",
    "reference": "(ref|reference)_?(1|text|translation|sentence)?",
    **{f"reference_{n}": f"(ref|reference)_?{n}" for n in range(2, 10)},
    "translation": f"({_TRANSLATION})(_?text)?|(mt|system)_output|machine_translation|target",
    "translation_a": f"({_TRANSLATION})_?[1a]|pos",
    "translation_b": f"({_TRANSLATION})_?[2b]|neg",
    "system": f"({_SYSTEM})(_?name|_?id)?|mt_engine",
    "system_a": f"({_SYSTEM})_?[1a]",
    "system_b": f"({_SYSTEM})_?[2b]",
    "label": "preference|judge?ment",
    "human_score": "score",
    "annotator": "(annotator|rater)_?(id|name)?",
    "lp": "lang(uage)?_?pair",
    "genre": "domain",
    "doc_id": "doc(ument)?_?(id)?",
    "seg_id": "(seg|segment)_?id",
}

# `source=Quelle,label=Urteil`, or the equivalent mapping.
type ColumnMapping = str | Mapping[str, str]


class ReaderSettings(ReadOptions):
    """The user's reading options, and what an operation requires of its input.

    Attributes:
        columns: The input's header for each standard column name. A `ColumnMapping` is parsed
            into a dict on construction.
        allow_input_mismatch: Whether a failed input check is a warning and not an error.
        reads_judgments: Whether labels and scores are parsed. Prediction skips them, so that an
            invalid one cannot stop it.
        allows_empty_texts: Whether a source or a reference may be an empty cell.
        requires_text_columns: Whether the source and translation columns must exist.
        extra_columns: Further columns to read, also without judgments. A pairs table has each
            with the suffixes `_a` and `_b`.
        is_human_sample: Whether the rows are judgments for a comparison. Those are matched by
            source and translations alone, and are not merged.
        decodes_entities: Whether HTML entities in translations are decoded. An engine's tokens
            match only the translations as written.
        native_entities: For a sample of a test set, the entities that the full set retains.
    """

    columns: Any = None
    allow_input_mismatch: bool = False
    reads_judgments: bool = True
    allows_empty_texts: bool = False
    requires_text_columns: bool = True
    extra_columns: tuple[str, ...] = ()
    is_human_sample: bool = False
    decodes_entities: bool = True
    native_entities: frozenset[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "columns", parse_column_mapping(self.columns))

    @property
    def optional_columns(self) -> set[str]:
        """The text columns that may be absent or have empty cells."""
        names = set() if self.requires_text_columns else {"source", "translation"}
        return names | {"reference"} if self.no_reference or self.is_human_sample else names


def normalise_column_name(header: str) -> str:
    """Return `header` in snake case. The name of an external score keeps its case."""
    header = header.strip()
    if score := re.fullmatch(r"(metric|qe)_(.+)", header, re.IGNORECASE):
        score_name = re.sub(r"[_ ]([AB])$", lambda side: f"_{side[1].lower()}", score[2])
        return f"{score[1].lower()}_{score_name}"
    return re.sub(r"[\s_-]+", "_", header.lower())


def is_score_column(name: str) -> bool:
    return name.startswith(("metric_", "qe_"))


def is_token_column(header: str) -> bool:
    return re.sub("_[ab]$", "", normalise_column_name(header)) in TOKEN_COLUMNS


def is_reference_column(name: str) -> bool:
    return re.fullmatch(r"reference(_\d+)?", name) is not None


def is_standard_column(name: str) -> bool:
    return name in STANDARD_COLUMNS or is_reference_column(name) or is_score_column(name)


def list_score_columns(translations: pd.DataFrame) -> list[str]:
    """Return the names of the external score columns of `translations`."""
    # A pairs table's `metric_a` and `metric_b` become a column named `metric`.
    return [name for name in translations.columns if is_score_column(f"{name}_")]


def get_reference_column_name(index: int) -> str:
    return f"reference_{index + 1}" if index else "reference"


def split_references(references: pd.Series) -> dict[str, pd.Series]:
    """Return the tuples in `references` as the columns `reference`, `reference_2` and so on."""
    columns = zip_longest(*references.tolist(), fillvalue="")
    table = pd.DataFrame(dict(enumerate(map(list, columns))), references.index)
    named_columns = {get_reference_column_name(index): texts for index, texts in table.items()}
    return named_columns or {"reference": references}


def parse_column_mapping(mapping: ColumnMapping | None) -> dict[str, str]:
    """Return the header for each standard name in `mapping`, whose entries may be in any order."""
    if isinstance(mapping, str):
        entries = [entry.partition("=")[::2] for entry in re.split(r",(?=[^,=]*=)", mapping)]
    else:
        entries = [(str(name), str(header)) for name, header in (mapping or {}).items()]
    headers: dict[str, str] = {}
    for left, right in entries:
        is_name_first = is_standard_column(normalise_column_name(left))
        name, header = (left, right) if is_name_first else (right, left)
        name = normalise_column_name(name)
        if not is_standard_column(name) or not header.strip() or name in headers:
            raise InputError(
                t"{Parameter('columns')} has the invalid entry {left}={right}. Map each column "
                t"name to one header, as in source=Quelle,label=Urteil. "
                t"The names are: {', '.join(sorted(STANDARD_COLUMNS - {DRAW_COLUMN}))}."
            )
        headers[name] = header.strip()
    return headers


def is_header_row(cells: Sequence[str], mapping: Mapping[str, str]) -> bool:
    names = resolve_column_names([cell.strip().strip('"') for cell in cells], mapping)
    standard_names = set(filter(is_standard_column, names))
    return len(standard_names) >= 2 and not STANDARD_COLUMNS.isdisjoint(standard_names)


def resolve_column_names(headers: Sequence[str], mapping: Mapping[str, str]) -> list[str]:
    """Return the column name for each of `headers`: by `mapping`, as written, or by an alias."""
    normalised = list(map(normalise_column_name, headers))
    mapped = {normalise_column_name(header): name for name, header in mapping.items()}
    overridden = {mapped[name] for name in normalised if name in mapped}
    names = [mapped.get(n, f"{n} (replaced)" if n in overridden else n) for n in normalised]
    is_mapped = [name in mapped for name in normalised]
    for standard_name, pattern in _ALIAS_PATTERNS.items():
        unresolved = (i for i, name in enumerate(names) if name not in STANDARD_COLUMNS)
        matches = [i for i in unresolved if not is_mapped[i] and re.fullmatch(pattern, names[i])]
        # An ambiguous alias is ignored. If the column is required, the error asks for a mapping.
        if standard_name not in names and len(matches) == 1:
            names[matches[0]] = standard_name
    return names


def has_pairs_shape(
    names: Sequence[str], headers: Sequence[str], origin: str, optional_names: Container[str]
) -> bool:
    """Return whether the columns `names` form a pairs table, as opposed to a scored table.

    Raises:
        InputError: A required column that is not in `optional_names` is missing.
    """
    has_pair_columns = "translation_b" in names or "label" in names
    is_pairs = "translation_a" in names or (has_pair_columns and "translation" not in names)
    required = _REQUIRED_PAIRS_COLUMNS if is_pairs else _REQUIRED_SCORED_COLUMNS
    if missing := [name for name in required if name not in names and name not in optional_names]:
        hint = t" A judge can also be trained with {Parameter('no_reference', True)}."
        raise InputError(
            t"{origin} has no column {', '.join(missing)}. Its columns are: {', '.join(headers)}. "
            t"A pairs table requires {', '.join(_REQUIRED_PAIRS_COLUMNS)} and label; a scored "
            t"table requires {', '.join(_REQUIRED_SCORED_COLUMNS)} and human_score. If the column "
            t"has another header, pass {Parameter('columns', f'{missing[0]}=HEADING')}."
            t"{hint if missing == ['reference'] else ''}"
        )
    return is_pairs


def require_unique_columns(names: Iterable[str], origin: str) -> None:
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{origin} has the duplicate column {duplicates[0]}. Remove or rename it.")


def select_used_columns(
    names: Sequence[str], is_pairs: bool, extra_names: Container[str]
) -> list[str]:
    """Return the `names` that the table shape defines. A pairs table's score needs both sides."""

    def is_used(name: str) -> bool:
        if name in extra_names and not (is_pairs and is_score_column(name)):
            return True
        if is_pairs and (is_score_column(name) or name[:-2] in extra_names):
            return name[-2:] in ("_a", "_b") and all(name[:-1] + side in names for side in SIDES)
        shape_names = PAIRS_COLUMNS if is_pairs else SCORED_COLUMNS
        return name in shape_names or is_reference_column(name) or is_score_column(name)

    return list(filter(is_used, names))


def append_columns(table: pd.DataFrame, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return `table` with `columns`. An existing column of the same name becomes `input_NAME`."""
    names = set(map(normalise_column_name, columns))
    for header in [header for header in table.columns if normalise_column_name(header) in names]:
        new_header = f"input_{header}"
        while new_header in table:
            new_header = f"input_{new_header}"
        table = table.rename(columns={header: new_header})
    return pd.concat([table, pd.DataFrame(columns, table.index)], axis="columns")
