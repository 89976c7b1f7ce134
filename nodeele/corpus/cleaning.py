"""Converting one table's cells to validated rows with standard names, texts and numbers."""

import math
import re
from collections.abc import Callable
from difflib import get_close_matches

import pandas as pd

from nodeele.corpus import columns
from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.labels import decode_labels
from nodeele.corpus.tables import Table
from nodeele.corpus.validation import Finding, markup
from nodeele.errors import InputError, Parameter
from nodeele.text import normalisation
from nodeele.text.language import parse_language_pair, strip_language_variant

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_AMBIGUOUS_COMMA_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "nan", "none", "null"})


class CleanTable:
    """The parsed and validated cells of a table.

    Attributes:
        table: The input table.
        rows: Its rows, with all standard columns of its shape, `references` and `location`.
        is_pairs: Whether it is a pairs table, as opposed to a scored table.
        column_names: The standard name for each header.
        judgment_column: `label` or `human_score`.
        notes: How it was interpreted.
        input_warnings: The likely mistakes in it.
        findings: The defects that only its raw cells show.
        label_codes: The label for each value of a numeric or user-defined coding.
        has_direction: Whether its format or the user states the direction of its judgments.
        is_winner_first: Whether its format defines A as the better translation in every row.
    """

    def __init__(self, table: Table, settings: ReaderSettings, is_unpaired: bool = False) -> None:
        """Parse `table`.

        Args:
            table: The raw cells.
            settings: The reading options and the operation's requirements.
            is_unpaired: Whether each translation is used separately, as in quality estimation.

        Raises:
            InputError: A required column is missing or duplicated, or a cell is invalid.
        """
        headers, origin = list(table.cells.columns), table.origin
        mapping = {} if table.is_converted else settings.columns
        names = columns.resolve_column_names(headers, mapping)
        has_mlqe_score = "z_mean" in names and "human_score" not in names
        if has_mlqe_score and is_unpaired and settings.reads_judgments:
            names = columns.resolve_column_names(headers, mapping | {"human_score": "z_mean"})
        is_pairs = columns.has_pairs_shape(names, headers, origin, settings.optional_columns)
        used_names = columns.select_used_columns(names, is_pairs, settings.extra_columns)
        columns.require_unique_columns(used_names, origin)
        if table.cells.empty:
            raise InputError(f"{origin} has a header but no rows.")
        notes = [*table.notes, *_describe_headers(headers, names, used_names)]
        if not is_pairs and "system" not in used_names and not is_unpaired:
            notes.append("with no system column, a source's different translations are its systems")
        if not settings.reads_judgments:
            requested = {name + end for name in settings.extra_columns for end in ("", "_a", "_b")}
            unused = {"label", *filter(_is_numeric_column, used_names)} - requested
            used_names = [name for name in used_names if name not in unused]
        table.require_valid_cells(names, used_names)

        self.table, self.is_pairs, self.notes = table, is_pairs, notes
        self.column_names = dict(zip(headers, names, strict=True))
        self.judgment_column = "label" if is_pairs else "human_score"
        self.input_warnings = [*table.input_warnings, *self._find_misspelt_headers()]
        cells = {name: table.cells.iloc[:, names.index(name)].rename(name) for name in used_names}
        self.rows = _parse_cells(cells, is_pairs, table, settings)
        # Without ratings, a repeated row is another occurrence of the text, not a second rating.
        self.rows["is_rating"] = "human_score" in names
        self.findings = self._find_joined_references(cells)
        # Quality scores refer to the tokens, which spell a translation as the engine wrote it.
        has_tokens = is_unpaired and any(map(columns.is_token_column, used_names))
        if settings.decodes_entities and not has_tokens:
            self._decode_translations(settings.native_entities)

        header_a = headers[names.index("translation_a")] if is_pairs else ""
        is_positive_first = columns.normalise_column_name(header_a) == "pos"
        self.is_winner_first = is_positive_first and "label" not in names
        has_score_direction = settings.lower_is_better or settings.higher_is_better
        is_direction_stated = bool(settings.labels) if is_pairs else has_score_direction
        self.has_direction = table.is_converted or self.is_winner_first or is_direction_stated
        self.label_codes: dict[str, str] = {}
        if settings.reads_judgments:
            self._interpret_judgments(settings)

    def _get_location(self, row: int) -> str:
        return self.rows["location"].iloc[row]

    def _find_misspelt_headers(self) -> list[str]:
        missing_names = sorted(columns.STANDARD_COLUMNS - set(self.column_names.values()))
        return [
            f"{self.table.origin}: the column {header} is ignored. "
            f"If it is {match}, pass {Parameter('columns', f'{match}={header}')}."
            for header, name in self.column_names.items()
            if name not in columns.STANDARD_COLUMNS and not columns.is_reference_column(name)
            for match in get_close_matches(name, missing_names, 1, 0.8)
        ]

    def _find_joined_references(self, cells: dict[str, pd.Series]) -> list[Finding]:
        findings, sources = [], list(cells.get("source", [""] * len(self.rows)))
        for name in _list_reference_columns(cells):
            subject, texts = f"the column {name}", cells[name].tolist()
            findings += markup.find_tab_separated_fields(
                subject, texts, sources, self._get_location
            )
        return findings

    def _decode_translations(self, native_entities: frozenset[str] | None) -> None:
        """Decode HTML entities except `native_entities`, and add a finding per changed column."""
        rows = self.rows
        context = rows["source"].tolist(), rows["references"].tolist()
        for name in rows.columns.intersection(["translation", "translation_a", "translation_b"]):
            texts = rows[name].tolist()
            if changed_rows := markup.decode_column(texts, *context, native_entities):
                rows[name] = pd.Series(texts, rows.index, object)
                location, subject = self._get_location(changed_rows[0]), f"the column {name}"
                self.findings.append(markup.describe_decoding(location, subject, len(changed_rows)))

    def _interpret_judgments(self, settings: ReaderSettings) -> None:
        """Decode `label`, or negate a lower-is-better `human_score`, according to `settings`."""
        rows, table, name = self.rows, self.table, self.judgment_column
        if self.is_winner_first:
            rows["label"] = "a"
            self.notes.append("pos is the better translation")
        elif name not in self.column_names.values():
            self.input_warnings.append(
                f"{table.origin} has no column {name}, so none of its rows is judged. "
                f"If it has another heading, pass {Parameter('columns', f'{name}=HEADING')}."
            )
        elif self.is_pairs:
            if settings.lower_is_better:
                option = Parameter("lower_is_better", True)
                self.notes.append(f"{option} applies to scores, and this table has labels")
            rows["label"], self.label_codes, coding = decode_labels(rows, table, settings.labels)
            self.notes.append(f"labels read as {coding}")
        else:
            # In a converted format higher is always better, whatever the other tables need.
            is_negated = settings.lower_is_better and not table.is_converted
            rows["human_score"] *= -1 if is_negated else 1
            self.notes.append(f"a {'lower' if is_negated else 'higher'} human_score is better")


def _is_numeric_column(name: str) -> bool:
    return name == "human_score" or columns.is_score_column(name)


def _parse_cells(
    cells: dict[str, pd.Series], is_pairs: bool, table: Table, settings: ReaderSettings
) -> pd.DataFrame:
    """Return the parsed `cells`, with an empty column for each absent standard column."""
    parsed = {}
    for name, column in cells.items():
        parsed[name] = (parse_numbers if _is_numeric_column(name) else _parse_texts)(column, table)
    for name in columns.PAIRS_COLUMNS if is_pairs else columns.SCORED_COLUMNS:
        if name not in parsed:
            empty_value, dtype = (math.nan, float) if name == "human_score" else ("", object)
            parsed[name] = pd.Series(empty_value, table.cells.index, dtype)
    rows = pd.DataFrame(parsed)
    text_names = [] if settings.allows_empty_texts else ["source", "reference"]
    for name in (*text_names, "system"):
        is_required = name in cells and name not in settings.optional_columns
        if is_required and (is_empty := rows[name] == "").any():
            location = table.get_location(is_empty.idxmax())
            raise InputError(f"{location}: {name} is empty. Enter a value, or remove the row.")
    rows["lp"] = _parse_language_pairs(rows["lp"], table, settings.language_pair)
    reference_names = _list_reference_columns(cells)
    rows["references"] = [tuple(filter(None, texts)) for texts in rows[reference_names].to_numpy()]
    rows["location"] = [table.get_location(index) for index in rows.index]
    return rows.drop(columns=reference_names)


def _list_reference_columns(cells: dict[str, pd.Series]) -> list[str]:
    return sorted(filter(columns.is_reference_column, cells), key=lambda name: (len(name), name))


def _describe_headers(headers: list[str], names: list[str], used_names: list[str]) -> list[str]:
    """Return notes on the `headers` that are renamed to `names` or absent from `used_names`."""
    is_sheet = columns.DRAW_COLUMN in names or columns.VOTES_COLUMN in names
    expected_names = [*used_names, "comment", columns.VOTES_COLUMN] if is_sheet else used_names
    renamed, ignored = [], []
    for header, name in zip(headers, names, strict=True):
        if name not in expected_names:
            ignored.append(header or "(unnamed)")
        elif name in used_names and name != columns.normalise_column_name(header):
            renamed.append(f"{header} as {name}")
    lists = {"columns read": renamed, "ignored columns": ignored}
    return [f"{title}: {', '.join(items)}" for title, items in lists.items() if items]


def normalise_cells(cells: list[str], describe_cell: Callable[[int], str]) -> list[str]:
    """Return the normalised text of each of `cells`.

    Raises:
        InputError: A text is too long or not valid Unicode. The message starts with
            `describe_cell` of its index.
    """
    texts = {cell: normalisation.normalise_text(cell) for cell in dict.fromkeys(cells)}
    for cell, text in texts.items():
        if len(text) > normalisation.MAX_CHARACTERS:
            description = normalisation.describe_excess_length(text)
            raise InputError(f"{describe_cell(cells.index(cell))} {description}")
        if not cell.isascii() and normalisation.SURROGATE_CODE_POINT.search(cell):
            raise InputError(
                f"{describe_cell(cells.index(cell))} contains a surrogate code point, which UTF-8 "
                f"cannot encode, in {cell[:60]!r}. Export it again, or remove that code point."
            )
    return [texts[cell] for cell in cells]


def _parse_texts(cells: pd.Series, table: Table) -> pd.Series:
    texts = normalise_cells(
        cells.tolist(), lambda row: f"{table.get_location(cells.index[row])}: {cells.name}"
    )
    return pd.Series(texts, cells.index, dtype=object)


def parse_numbers(cells: pd.Series, table: Table) -> pd.Series:
    """Return `cells` as floats, with NaN for missing values, or raise `InputError`."""
    texts = {cell: cell.strip().replace("\u2212", "-") for cell in cells}
    texts_with_comma = [text for text in texts.values() if "," in text]
    # The comma in 1,250 is a decimal separator only if another cell's comma must be one.
    has_decimal_commas = not all(map(_AMBIGUOUS_COMMA_NUMBER.fullmatch, texts_with_comma))
    # The scale of 80% beside 75 is ambiguous, so the sign is accepted only if all cells have it.
    are_percentages = all(t[-1:] == "%" or t.lower() in _MISSING_VALUES for t in texts.values())
    numbers = {}
    for cell, text in texts.items():
        text = text.replace(",", ".") if has_decimal_commas else text
        text = text.removesuffix("%").strip() if are_percentages else text
        if text.lower() in _MISSING_VALUES:
            numbers[cell] = math.nan
        elif _NUMBER.fullmatch(text) and math.isfinite(float(text)):
            numbers[cell] = float(text)
        else:
            raise InputError(
                f"{table.get_location((cells == cell).idxmax())}: {cells.name} is {cell!r}. Write "
                "a finite number with a decimal point and no thousands separator, or leave the "
                "cell empty."
            )
    return cells.map(numbers).astype(float)


def _parse_language_pairs(cells: pd.Series, table: Table, language_pair: str | None) -> pd.Series:
    """Return the normalised `cells`, with `language_pair` as the default for empty ones."""
    default = parse_language_pair(language_pair) if language_pair else ""
    parsed = {"": default}
    for index, cell in cells[cells != ""].drop_duplicates().items():
        try:
            parsed[cell] = parse_language_pair(cell)
        except InputError as error:
            raise InputError(f"{table.get_location(index)}: ", *error.args) from None
        if default and strip_language_variant(parsed[cell]) != strip_language_variant(default):
            option = Parameter("language_pair")
            raise InputError(
                t"{table.get_location(index)}: lp is {cell}, but {option} is {language_pair}. "
                t"Omit {option}: it applies only to rows without a language pair."
            )
    return cells.map(parsed).astype(object)
