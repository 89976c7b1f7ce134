"""Detection of misaligned log-probability rows, from their texts or token counts."""

import html
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
from rapidfuzz.distance import Indel

from nodeele.corpus.validation import emit_warnings
from nodeele.corpus.validation.displacement import find_maximum_subarray
from nodeele.errors import reject_input_mismatches
from nodeele.qe.token_scores import TokenScoreRows, concatenate_tokens

_NON_LETTERS = re.compile(r"</s>|<unk>|[\W_ĠĊ]+")
# Detokenisation, unknown tokens and language tags change less of a text than this allows.
_MIN_TEXT_SIMILARITY = 0.85
_MIN_DISSIMILAR_ROWS = 5

_OFFSETS = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5)
_MIN_COUNTED_ROWS, _MIN_WINDOW_SIZE = 12, 60
# Residuals of log token counts are modelled as Student's t, which limits the effect of outliers.
_DEGREES_OF_FREEDOM, _MIN_RESIDUAL_SCALE = 4, 0.03
_MAX_ROW_LOG_RATIO = 3.0
# In nats, beyond the log of the number of hypotheses: rows times offsets.
_MIN_LOG_RATIO = 8.0
# In nats: how much less likely than the best start index a plausible one may be.
_MAX_START_LOG_RATIO = 5.0
# Tokenisers' residuals have a standard deviation of 0.1 to 0.2. This bound sets the minimum
# correlation that is expected of aligned rows.
_MAX_RESIDUAL_STD = 0.25
_MAX_MISMATCH_CORRELATION, _MIN_Z_SCORE = 0.4, 3.5
# For the correlation of token counts with translation lengths, in a file that has no text.
_MIN_ROWS_FOR_CORRELATION, _WEAK_CORRELATION, _STRONG_CORRELATION = 20, 0.3, 0.6


def enforce_mismatches(mismatches: Sequence[str], allow_input_mismatch: bool) -> None:
    """Raise `InputError` for `mismatches[0]`, or warn of each if `allow_input_mismatch`."""
    reject_input_mismatches(mismatches, allow_input_mismatch)
    emit_warnings(mismatches)


def count_tokens(token_scores: TokenScoreRows) -> np.ndarray:
    return np.array([len(scores.logprobs) if scores else np.nan for scores in token_scores], float)


def find_file_mismatches(
    rows: pd.DataFrame, other_translations: pd.Series, file_name: str, warnings: list[str]
) -> list[str]:
    """Return the mismatches between a system's `rows` and its file, and append to `warnings`.

    `rows` has a row per segment, with the file's `token_count`, `log_text` and `log_location`.
    `other_translations` are those of the table's other systems.
    """
    rows = _add_letter_columns(rows)
    differing = rows[rows["is_different"]]
    if len(differing) and _is_other_system(differing, other_translations):
        return [
            f"{differing['log_location'].iloc[0]} contains another system's translation, not the "
            f"one at {differing['location'].iloc[0]}. Check the system name for {file_name}."
        ]
    if mismatch := _find_text_mismatch(rows) or _find_length_mismatch(rows):
        return [
            f"{mismatch} Pass one line per segment, in the table's order, with an empty line "
            "for a segment that has no values."
        ]
    if len(differing):
        warnings.append(
            f"Translations that differ from the text in {file_name}: {len(differing):,} of "
            f"{len(rows):,}. The first is at {differing['location'].iloc[0]}."
        )
    return [] if rows["log_text"].any() else _find_order_mismatches(rows, file_name, warnings)


def find_column_mismatches(translations: pd.DataFrame, token_scores: TokenScoreRows) -> list[str]:
    """Return the first mismatch between `translations` and their column `logprobs`, if any."""
    if not any(token_scores):
        return []
    rows = translations.assign(
        token_count=count_tokens(token_scores),
        log_text=[concatenate_tokens(scores.tokens) if scores else "" for scores in token_scores],
    )
    mismatches = []
    for side, side_rows in _add_letter_columns(rows).groupby("side"):
        side_rows["log_location"] = side_rows["location"] + f", column logprobs_{side}".rstrip("_")
        mismatches.append(_find_text_mismatch(side_rows))
        # Consecutive rows of one source are not independent evidence, so each series takes one.
        run_ids = (side_rows["source"] != side_rows["source"].shift()).cumsum()
        for _, series in side_rows.groupby(run_ids.groupby(run_ids).cumcount()):
            mismatches.append(_find_length_mismatch(series))
    fix = "Check for a deleted or inserted cell there, or a sort that excluded that column."
    return [f"{mismatch} {fix}" for mismatch in mismatches if mismatch][:1]


def _extract_letters(text: str) -> str:
    """Return `text` casefolded, without whitespace, punctuation, escapes and subword markers."""
    # str.replace removes the most frequent characters several times faster than the pattern.
    text = html.unescape(text).replace(" ", "").replace("▁", "").replace("@@", "")
    return _NON_LETTERS.sub("", unicodedata.normalize("NFKC", text)).casefold()


def _add_letter_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the columns `table_letters`, `log_letters` and `is_different` to `rows`."""
    letters = rows.loc[rows["log_text"] != "", ["translation", "log_text"]].map(_extract_letters)
    letters = letters.reindex(rows.index, fill_value="")
    table, log = letters["translation"], letters["log_text"]
    is_different = (log != "") & (log != table)
    return rows.assign(table_letters=table, log_letters=log, is_different=is_different)


def _is_other_system(differing: pd.DataFrame, other_translations: pd.Series) -> bool:
    other_texts = set(map(_extract_letters, other_translations.unique()))
    other_texts -= set(differing["table_letters"])
    return bool(differing["log_letters"].isin(other_texts).mean() > 0.5)


def _find_order_mismatches(rows: pd.DataFrame, file_name: str, warnings: list[str]) -> list[str]:
    """Return a mismatch if a textless file may be sorted by `seg_id`; append to `warnings`."""
    counts, lengths = rows["token_count"], rows["translation"].str.len()
    is_testable = min(counts.nunique(), lengths.nunique()) > 2
    is_testable &= counts.count() >= _MIN_ROWS_FOR_CORRELATION
    correlation = counts.corr(lengths) if is_testable else np.nan
    if correlation < _WEAK_CORRELATION:
        warnings.append(
            f"The token counts in {file_name} do not follow the lengths of the translations, which "
            "vary too little to prove a mismatch. Check that the file is in the table's order."
        )
    if correlation >= _STRONG_CORRELATION or not _has_unsorted_segment_ids(rows):
        return []
    return [
        f"The table's rows are not sorted by seg_id, so the line order of {file_name} is "
        "ambiguous. Sort the table by seg_id or, if the file is in row order, rename the "
        "column seg_id."
    ]


def _has_unsorted_segment_ids(rows: pd.DataFrame) -> bool:
    """Return whether `seg_id` in `rows` is unique within each document and not monotonic."""
    key = ["lp", "doc_id", "split"]
    numbered = rows.assign(number=pd.to_numeric(rows["seg_id"], errors="coerce"))
    is_decreasing = numbered.groupby(key)["number"].diff() < 0
    return bool(is_decreasing.any() and not rows.duplicated([*key, "seg_id"]).any())


def _find_text_mismatch(rows: pd.DataFrame) -> str | None:
    """Return a message if a `log_text` in `rows` matches another row, or many match no row."""
    differing = rows[rows["is_different"]]
    table, log = differing["table_letters"], differing["log_letters"]
    is_moved = log.isin(rows["table_letters"]) & table.isin(rows["log_letters"]) & (table != "")
    if is_moved.any():
        row = differing[is_moved].iloc[0]
        actual_location = rows["log_location"][rows["log_letters"] == row["table_letters"]].iloc[0]
        return (
            f"The log-probabilities for the translation at {row['location']} are at "
            f"{actual_location}, and not at {row['log_location']}."
        )
    similarities = np.array(list(map(Indel.normalized_similarity, table, log, strict=True)))
    locations = differing["log_location"][similarities < _MIN_TEXT_SIMILARITY]
    if len(locations) < max(_MIN_DISSIMILAR_ROWS, rows["token_count"].count() / 4):
        return None
    return (
        f"The log-probabilities of {len(locations):,} of {len(rows):,} translations do not "
        f"match their text. The first mismatch is at {locations.iloc[0]}."
    )


def _find_length_mismatch(rows: pd.DataFrame) -> str | None:
    """Return a message if `token_count` in `rows` is inconsistent with the text lengths."""
    counts, is_confirmed = rows["token_count"], (rows["log_letters"] != "") & ~rows["is_different"]
    if counts[~is_confirmed].count() < _MIN_DISSIMILAR_ROWS or counts.count() < _MIN_COUNTED_ROWS:
        return None
    # Tokens per byte vary less between scripts than tokens per character.
    rows = rows.assign(byte_count=[len(text.encode()) for text in rows["translation"]])
    medians = rows.groupby(["lp", "system"])[["token_count", "byte_count"]].transform("median")
    # The end-of-sentence token has no length.
    ratios = (medians["token_count"] - 1).clip(lower=1) / medians["byte_count"].clip(lower=1)
    observed, expected = np.log(counts.to_numpy()), np.log1p(rows["byte_count"] * ratios).to_numpy()
    locations = rows["log_location"].tolist()
    shift = _find_shift(observed, expected, locations)
    return shift or _find_shuffle(observed, expected, locations)


def _find_shift(observed: np.ndarray, expected: np.ndarray, locations: list[str]) -> str | None:
    """Return a message if a CUSUM test detects a row offset between `observed` and `expected`.

    The change point is ambiguous among rows of similar length, so its lower bound is included.
    """
    residuals = np.array([observed - np.roll(expected, -offset) for offset in (0, *_OFFSETS)])
    # 0.74 is the median absolute value of that t distribution.
    scale = max(_MIN_RESIDUAL_SCALE, np.nanmedian(abs(residuals), axis=1).min() / 0.74)
    losses = np.log1p((residuals / scale) ** 2 / _DEGREES_OF_FREEDOM)
    losses *= (_DEGREES_OF_FREEDOM + 1) / 2
    log_ratios = np.nan_to_num(losses[0] - losses[1:]).clip(max=_MAX_ROW_LOG_RATIO)
    ranges = list(map(find_maximum_subarray, log_ratios))
    gains = [ratios[rows].sum() for ratios, rows in zip(log_ratios, ranges, strict=True)]
    if gains[best := int(np.argmax(gains))] < _MIN_LOG_RATIO + np.log(log_ratios.size):
        return None
    rows, offset = ranges[best], _OFFSETS[best]
    shifted = pd.DataFrame({"observed": observed, "expected": np.roll(expected, -offset)})[rows]
    # Among unrelated rows, some offset fits better than 0 by chance.
    if not shifted.corr().iloc[0, 1] > _MAX_MISMATCH_CORRELATION:
        return None
    start_losses = np.append(0, log_ratios[best, : rows.stop].cumsum())
    min_start = int(np.argmax(start_losses < start_losses.min() + _MAX_START_LOG_RATIO))
    location, distance = locations[rows.start], abs(offset)
    if earlier_count := rows.start - min_start:
        location += f", or up to {earlier_count:,} segment{'s' * (earlier_count > 1)} before it"
    return (
        f"The log-probabilities are misaligned from about {location}: for {len(shifted):,} "
        f"segments, their token counts match the translation {distance} "
        f"segment{'s' * (distance > 1)} {'later' if offset > 0 else 'earlier'}."
    )


def _find_shuffle(observed: np.ndarray, expected: np.ndarray, locations: list[str]) -> str | None:
    """Return a message if `observed` and `expected` correlate less than their variance implies.

    This detects a larger offset, a permutation, and a file from a different test set.
    """
    rows = pd.DataFrame({"observed": observed, "expected": expected}).dropna()
    sizes = [_MIN_WINDOW_SIZE * 2**exponent for exponent in range(len(rows).bit_length())]
    for window_size in [len(rows), *(size for size in sizes if size < len(rows))]:
        observed_std, expected_std = rows.rolling(window_size).std().to_numpy().T
        correlation = rows["observed"].rolling(window_size).corr(rows["expected"]).to_numpy()
        # Fisher's z of the correlation s / sqrt(s² + residual²) is arcsinh(s / residual).
        expected_z = np.arcsinh(expected_std / _MAX_RESIDUAL_STD)
        observed_z = np.arctanh(correlation.clip(-0.99, 0.99))
        z_scores = (expected_z - observed_z) * np.sqrt(window_size - 3)
        window_ends = np.flatnonzero(
            (z_scores > np.sqrt(_MIN_Z_SCORE**2 + 2 * np.log(len(rows) - window_size + 1)))
            & (correlation < _MAX_MISMATCH_CORRELATION)
            & (observed_std > _MIN_RESIDUAL_SCALE)
        )
        if len(window_ends):
            start, last = rows.index[[window_ends[0] - window_size + 1, window_ends[-1]]].tolist()
            return (
                "The log-probabilities are misaligned, reordered or from a different test set: "
                f"within {last + 1 - start:,} segments from {locations[start]}, their token counts "
                "do not correlate with the lengths of the translations."
            )
    return None
