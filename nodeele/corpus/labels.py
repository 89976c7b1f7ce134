"""Decoding pairwise labels, and detecting labels or scores whose direction is reversed."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nodeele.corpus.columns import SIDES, normalise_column_name
from nodeele.errors import InputError, Parameter
from nodeele.text.normalisation import normalise_text

if TYPE_CHECKING:
    from nodeele.corpus.corpus import Corpus
    from nodeele.corpus.tables import Table

LABELS = ("a", "b", "tie")
UNJUDGED = ""
_VOTE_DTYPES = {"row_a": int, "row_b": int, "annotator": object, "label": object}
NO_VOTES = pd.DataFrame(columns=list(_VOTE_DTYPES)).astype(_VOTE_DTYPES)
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?")
_CODING_HINT = t"Specify the label coding, as in {Parameter('labels', 'a=1,b=2,tie=0')}."

# In standard errors. The first is p = 0.01. The second is stricter, as each table is tested.
_CORPUS_Z_THRESHOLD, _TABLE_Z_THRESHOLD = 2.33, 3.0
_PENALTY_HEADER = re.compile(r"(?:.*_)?(?:penalty|penalties|errors?|rank|h?ter)(?:_.*)?")
_HIGHER_IS_BETTER_METRIC = re.compile(r"metric_(?:x?comet|bleu|chrf|bertscore|yisi).*", re.I)
_MIN_SCORE_COUNT, _MIN_DISTINCT_SCORES = 30, 4
_MIN_ZERO_FRACTION, _MAX_UPPER_FRACTION = 0.05, 0.25
# A shorter source, such as a name or a URL, may be identical to its correct translation.
_MIN_COPIED_WORDS = 4

# `a=1,b=2,tie=0`, or the equivalent mapping.
type LabelCoding = str | Mapping[str, object]


def _parse_coding(coding: LabelCoding) -> dict[str, str]:
    """Return the label for each cell value that `coding` defines."""
    if isinstance(coding, str):
        entries = [entry.partition("=")[::2] for entry in coding.split(",")]
    else:
        entries = [(label, str(value)) for label, value in coding.items()]
    codes: dict[str, str] = {}
    for label, value in entries:
        label, value = _fold_value(label), _fold_value(value)
        if label not in LABELS or not value or codes.setdefault(value, label) != label:
            raise InputError(t"Cannot parse the label coding {coding!r}. {_CODING_HINT}")
    if not {"a", "b"} <= set(codes.values()):
        raise InputError(t"The label coding {coding!r} must define both a and b. {_CODING_HINT}")
    return codes


def decode_labels(
    rows: pd.DataFrame, table: Table, coding: LabelCoding | None
) -> tuple[list[str], dict[str, str], str]:
    """Decode the column `label` of a pairs table.

    Args:
        rows: The cleaned rows, with the columns `label`, `system_a` and `system_b`.
        table: The table of `rows`, for locations in messages.
        coding: The user's coding, or None to infer it.

    Returns:
        Each row's item of `LABELS` or `UNJUDGED`, the label for each coded value, and a
        description of the coding.

    Raises:
        InputError: The coding is invalid or ambiguous, or a label matches no side or both.
    """
    values = [_fold_value(label) for label in rows["label"]]
    systems = [[_fold_value(name) for name in rows[f"system_{side}"]] for side in SIDES]
    distinct_values = set(values) - {UNJUDGED}
    if coding is None:
        # Systems may be numbered, and a label that names one needs no coding.
        row_values = zip(values, *systems, strict=True)
        are_system_names = all(value in (*pair, "tie", UNJUDGED) for value, *pair in row_values)
        codes = _infer_numeric_coding(distinct_values, are_system_names, table.origin)
    else:
        codes = _parse_coding(coding)
    labels = []
    for index, value, system_a, system_b in zip(rows.index, values, *systems, strict=True):
        if value == UNJUDGED or (coding is not None and value in codes):
            labels.append(codes.get(value, UNJUDGED))
            continue
        candidates = {side for side, name in (("a", system_a), ("b", system_b)) if value == name}
        if (label := codes.get(value, value)) in LABELS:
            candidates.add(label)
        if len(candidates) != 1:
            cause = "is not a, b, tie or one of this row's systems"
            if candidates:
                cause = "is ambiguous, as it matches both sides given this row's system names"
            location, cell = table.get_location(index), rows.at[index, "label"]
            raise InputError(t"{location}: the label {cell!r} {cause}. {_CODING_HINT}")
        labels.append(candidates.pop())
    return labels, codes, _describe_coding(codes, distinct_values)


def derive_labels_from_scores(score_a: pd.Series, score_b: pd.Series) -> np.ndarray:
    """Return the side with the higher score, `tie`, or `UNJUDGED` where a score is NaN."""
    # Means of equal ratings can differ by rounding.
    is_tie = np.isclose(score_a, score_b, rtol=1e-12, atol=1e-12)
    return np.select([is_tie, score_a > score_b, score_a < score_b], ["tie", "a", "b"], UNJUDGED)


def require_single_coding(codes_by_table: list[tuple[str, dict[str, str]]]) -> None:
    """Raise `InputError` if `codes_by_table` conflict: 1/0 and 1/2 may be one coding (0 = tie)."""
    origins = {tuple(codes): origin for origin, codes in codes_by_table if codes}
    if len(origins) > 1:
        details = ", and ".join(f"{name} has {' and '.join(c)}" for c, name in origins.items())
        raise InputError(t"The labels are ambiguous: {details}. {_CODING_HINT}")


def _fold_value(value: str) -> str:
    value = normalise_text(value).casefold()
    # Spreadsheets write the label 1 as 1.0 or 1,00.
    return re.sub(r"[.,]0+$", "", value) if _NUMBER.fullmatch(value) else value


def _infer_numeric_coding(values: set[str], are_system_names: bool, origin: str) -> dict[str, str]:
    numbers = {value for value in values if _NUMBER.fullmatch(value)}
    if not numbers or values & {"a", "b"}:
        return {}
    if numbers == {"1", "0"}:
        return {"1": "a", "0": "b"}
    if numbers == {"1", "2"}:
        return {"1": "a", "2": "b"}
    if are_system_names:
        return {}
    examples = ", ".join(sorted(numbers)[:8])
    raise InputError(t"{origin}: the labels ({examples}) are an ambiguous coding. {_CODING_HINT}")


def _describe_coding(codes: dict[str, str], values: set[str]) -> str:
    descriptions = {"a": "A is better", "b": "B is better", "tie": "a tie"}
    if codes:
        return "; ".join(f"{value}: {descriptions[label]}" for value, label in codes.items())
    return "a, b or tie" if values <= set(LABELS) else "the better system's name, or a, b or tie"


def is_significantly_negative(values: np.ndarray, z_threshold: float = _TABLE_Z_THRESHOLD) -> bool:
    """Return whether the sum of independent `values` has a z-score below `-z_threshold`."""
    return bool(values.sum() < -z_threshold * np.sqrt(np.sum(values**2)))


def find_reversed_judgments(
    corpus: Corpus, margins: np.ndarray, defect: str = "is further from the reference"
) -> str | None:
    """Return a message if the labels of `corpus`, or of one of its tables, contradict a metric.

    A judge fits reversed labels as well as correct ones, so its report would not reveal them.

    Args:
        corpus: The judged pairs. Tables with a stated direction are not tested.
        margins: For each pair, the metric's score for A minus its score for B.
        defect: The phrase that describes the translation with the lower score.
    """
    agreement = np.sign(margins) * corpus.preference
    source_ids = pd.factorize(corpus.pairs["source"])[0]
    table_indices = _get_table_indices(corpus)
    tested = {i: origin.name for i, origin in enumerate(corpus.origins) if not origin.has_direction}
    scopes = [("The judgments", np.isin(table_indices, list(tested)), _CORPUS_Z_THRESHOLD)]
    for index, name in tested.items():
        scopes.append((f"The judgments in {name}", table_indices == index, _TABLE_Z_THRESHOLD))
    for subject, mask, z_threshold in scopes:
        if is_significantly_negative(np.bincount(source_ids[mask], agreement[mask]), z_threshold):
            return (
                f"{subject} clearly favour the translation that {defect}, so they may be read "
                f"backwards. For ranks or penalties pass {Parameter('lower_is_better', True)}, and "
                f"for a reversed coding {Parameter('labels')}, as in a=0,b=1. If they are right as "
                f"they are, confirm it with {Parameter('higher_is_better', True)} for scores, or "
                f"{Parameter('labels')} as in a=a,b=b."
            )
    return None


def find_reversal_without_references(corpus: Corpus) -> str | None:
    """Return a message if the outputs or score columns of `corpus` indicate reversed judgments."""
    if all(origin.has_direction for origin in corpus.origins):
        return None
    pairs = corpus.pairs
    is_long = pairs["source"].str.count(" ") >= _MIN_COPIED_WORDS - 1
    texts = pairs[["translation_a", "translation_b"]]
    is_copy = texts.eq(pairs["source"].where(is_long), axis="index")
    failed_a, failed_b = ((texts == "") | is_copy).to_numpy(int).T
    margins = {"is empty or a copy of the source": failed_b - failed_a}
    for name in filter(_HIGHER_IS_BETTER_METRIC.fullmatch, corpus.score_names):
        differences = pairs[f"{name}_a"] - pairs[f"{name}_b"]
        margins[f"has the lower {name}"] = differences.fillna(0).to_numpy(float)
    messages = (find_reversed_judgments(corpus, m, defect) for defect, m in margins.items())
    return next(filter(None, messages), None) or _find_penalty_table(corpus)


def describe_penalties(scores: pd.Series, header: str) -> str | None:
    """Return the evidence that `scores`, from the column `header`, are penalties or ranks."""
    scores = scores.dropna()
    if scores.empty or scores.min() < 0:
        return None
    if _PENALTY_HEADER.fullmatch(normalise_column_name(header)):
        return f"its heading is {header!r}"
    if len(scores) < _MIN_SCORE_COUNT or scores.nunique() < _MIN_DISTINCT_SCORES:
        return None
    # Ratings of poor systems have many zeros too, but also fill the upper half of their scale.
    zero_fraction, upper_fraction = (scores == 0).mean(), (scores > scores.max() / 2).mean()
    max_upper_fraction = min(zero_fraction, _MAX_UPPER_FRACTION)
    if zero_fraction >= _MIN_ZERO_FRACTION and upper_fraction < max_upper_fraction:
        return f"{zero_fraction:.0%} of its values are 0, none is negative and few are large"
    return None


def _find_penalty_table(corpus: Corpus) -> str | None:
    headers = [header for header, name in corpus.column_names.items() if name == "human_score"]
    table_indices = _get_table_indices(corpus)
    for index, origin in enumerate(corpus.origins):
        pairs = corpus.pairs[(table_indices == index) & corpus.is_scored]
        rows = corpus.input_rows.iloc[np.union1d(pairs["row_a"], pairs["row_b"])]
        for header in [] if origin.has_direction else rows.columns.intersection(headers):
            scores = pd.to_numeric(rows[header].astype(str).str.replace(",", "."), errors="coerce")
            if evidence := describe_penalties(scores, header):
                return (
                    f"{origin.name}: human_score looks like a penalty or a rank, since {evidence}, "
                    "and there is no reference to check its direction against. Pass "
                    f"{Parameter('lower_is_better', True)} or, if a higher score is better, "
                    f"{Parameter('higher_is_better', True)}."
                )
    return None


def _get_table_indices(corpus: Corpus) -> np.ndarray:
    """Return for each pair the index in `corpus.origins` of the table with its side A."""
    tables = corpus.translations.groupby("row")["table"].first()
    return tables.loc[corpus.pairs["row_a"]].to_numpy()
