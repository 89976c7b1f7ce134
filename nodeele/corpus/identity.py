"""Name canonicalisation, content digests and detection of duplicate pairs."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nodeele.corpus.columns import SEGMENT_COLUMNS, SEGMENT_KEY, SIDES, is_score_column
from nodeele.errors import InputError
from nodeele.text.normalisation import normalise_text

if TYPE_CHECKING:
    from nodeele.corpus.corpus import Corpus

_MAX_LISTED_NAMES = 5
# Indexed by preference + 1.
_LABELS_BY_PREFERENCE = np.array(["b", "tie", "a"], object)


def fold_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case, character width and final periods."""
    return unicodedata.normalize("NFKC", normalise_text(name)).casefold().rstrip(".") or name


def format_name_list(names: np.ndarray | list[str]) -> str:
    """Return the first five `names` joined by commas, with an ellipsis if there are more."""
    ellipsis = ", ..." if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + ellipsis


def derive_unique_names(paths: list[Path]) -> list[str]:
    """Return the shortest distinguishing suffix of each of `paths`. Duplicates are numbered."""
    names, all_parts = [], [path.absolute().parts for path in paths]
    for parts in all_parts:
        others = [other for other in all_parts if other != parts]
        depth = next(d for d in count(1) if all(other[-d:] != parts[-d:] for other in others))
        names.append(Path(*parts[-depth:]).as_posix())
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names, start=1)]


def unify_spellings(
    tables: list[pd.DataFrame], column_names: Iterable[str], segment_key: list[str] | None = None
) -> dict[str, str]:
    """Replace each name in `column_names` with its most frequent spelling, in place.

    Args:
        tables: The tables to modify.
        column_names: The columns that share one set of names.
        segment_key: For system names, the columns that identify a segment. Spellings that have
            different translations of one segment are different systems, and are not replaced.

    Returns:
        The replacement for each changed spelling.
    """
    columns = [(rows, column) for rows in tables for column in column_names if column in rows]
    spellings = defaultdict(list)
    counts = Counter(name for rows, column in columns for name in rows[column].tolist())
    for name, _ in counts.most_common():
        spellings[fold_name(name)].append(name)
    replacements: dict[str, str] = {}
    for names in spellings.values():
        if len(names) > 1 and not (segment_key and _has_conflict(names, columns, segment_key)):
            replacements |= dict.fromkeys(names[1:], names[0])
    for rows, column in columns if replacements else []:
        rows[column] = rows[column].replace(replacements)
    return replacements


def _has_conflict(
    system_names: list[str], columns: list[tuple[pd.DataFrame, str]], key: list[str]
) -> bool:
    """Return whether two of `system_names` have different translations for one `key` value."""
    outputs = pd.concat(
        rows[key].assign(name=rows[column], text=rows[column.replace("system", "translation")])
        for rows, column in columns
    )
    counts = outputs[outputs["name"].isin(system_names)].groupby(key)[["name", "text"]].nunique()
    return bool((counts > 1).all(axis="columns").any())


def resolve_names(requested: str | Sequence[str], available: list[str], kind: str) -> list[str]:
    """Return the distinct `requested` names as `available` spells them, or raise `InputError`."""
    spellings = {fold_name(name): name for name in available}
    names = [
        name if name in available else spellings.get(fold_name(name), name)
        for name in ([requested] if isinstance(requested, str) else map(str, requested))
    ]
    if unknown := sorted(set(names) - set(available)):
        choices = ", ".join(filter(None, available)) or "none"
        raise InputError(f"The corpus has no {kind} {unknown[0]!r}. Its {kind}s are: {choices}.")
    return list(dict.fromkeys(names))


def compute_digest(*tables: pd.DataFrame) -> str:
    """Return 8 hexadecimal digits that depend on the cells of `tables`, but not on row order."""
    hashes = (np.sort(hash_rows(table)).astype("<u8").tobytes() for table in tables)
    return sha256(b"|".join(hashes)).hexdigest()[:8]


def hash_rows(table: pd.DataFrame) -> np.ndarray:
    """Return a 64-bit hash of each row of `table`, whose `references` may be tuples."""
    if "references" in table:
        codes, distinct = pd.factorize(table["references"])
        joined = pd.Series(["\t".join(texts) for texts in distinct])
        table = table.assign(references=hash_rows(joined.to_frame())[codes])
    return pd.util.hash_pandas_object(table, index=False).to_numpy()


def compute_pairs_digest(pairs: pd.DataFrame) -> str:
    """Return a digest of `pairs` that is also invariant to swapping the sides of a pair."""
    shared = hash_rows(pairs[SEGMENT_COLUMNS].assign(tie=pairs["label"] == "tie"))
    side_hashes = []
    for side in SIDES:
        scores = sorted(n for n in pairs if is_score_column(n) and n.endswith(f"_{side}"))
        cells = pairs[[f"system_{side}", f"translation_{side}", *scores]]
        side_hashes.append(hash_rows(cells.assign(wins=pairs["label"] == side, shared=shared)))
    return compute_digest(pd.DataFrame(side_hashes[0] + side_hashes[1]))


@dataclass(frozen=True)
class Deduplication:
    """Judged pairs with and without their repeats. The arrays have an item for each input pair.

    Attributes:
        with_repeats: Every input pair. One that represents repeats has their majority label.
        is_repeat: Whether another segment's pair represents this one.
        counted_index: The index in `without_repeats` of the pair or of its representative.
        is_swapped: Whether A and B are exchanged relative to that pair.
    """

    with_repeats: Corpus
    is_repeat: np.ndarray
    counted_index: np.ndarray
    is_swapped: np.ndarray

    @property
    def without_repeats(self) -> Corpus:
        return self.with_repeats.select_pairs(~self.is_repeat)

    @property
    def notes(self) -> list[str]:
        note = (
            "A repeated line counts once, with its majority label. Pairs left out because another "
            f"segment has the same source, references and translations: {self.is_repeat.sum():,}."
        )
        return [note] if self.is_repeat.any() else []


def deduplicate_pairs(corpus: Corpus) -> Deduplication:
    """Find the pairs of `corpus` whose language pair and texts recur in another segment.

    A footer, for example, recurs in each document. The segment with the smallest ids is the
    representative, so the order of rows has no effect.
    """
    pairs = corpus.pairs
    text_a, text_b = _factorize_sides(pairs, "translation")
    text_columns = ["lp", "source", "references", *np.sort([text_a, text_b], axis=0)]
    text_key = pairs.groupby(text_columns, sort=False).ngroup().to_numpy()
    segment = _assign_segment_ids(pairs, text_key)
    order = np.lexsort((segment, text_key))
    representative = order[np.unique(text_key[order], return_index=True)[1]][text_key]
    is_repeat = segment != segment[representative]

    # Count the votes with the sides in the order of their texts.
    direction = np.where(text_a <= text_b, 1, -1)
    votes = np.zeros((text_key.max() + 1, len(_LABELS_BY_PREFERENCE)), int)
    np.add.at(votes, (text_key, corpus.preference * direction + 1), 1)
    has_majority = (votes == votes.max(axis=1, keepdims=True)).sum(axis=1) == 1
    majority = np.where(has_majority, votes.argmax(axis=1) - 1, 0)[text_key] * direction
    represents_repeats = np.isin(text_key, text_key[is_repeat]) & ~is_repeat
    labels = pairs["label"].mask(represents_repeats, _LABELS_BY_PREFERENCE[majority + 1])

    counted = np.where(is_repeat, representative, np.arange(len(pairs)))
    counted_index, is_swapped = (np.cumsum(~is_repeat) - 1)[counted], text_a != text_a[counted]
    with_repeats = corpus.replace_pairs(pairs.assign(label=labels))
    return Deduplication(with_repeats, is_repeat, counted_index, is_swapped)


def _assign_segment_ids(pairs: pd.DataFrame, text_key: np.ndarray) -> np.ndarray:
    """Return an integer for each pair's segment, ordered by the segments' id columns.

    Where those columns do not identify a segment, identical rows count as different segments.
    """
    segment = pairs.groupby([*SEGMENT_KEY, "genre"]).ngroup().to_numpy()
    ids = pairs[SEGMENT_KEY].iloc[np.unique(segment, return_index=True)[1]].drop_duplicates()
    # Without doc_id, a seg_id that restarts in each document has several sources.
    ids_restart = ids[ids["seg_id"] != ""].duplicated(["lp", "doc_id", "seg_id"]).any()
    is_ambiguous = (pairs["seg_id"] == "") | ((pairs["doc_id"] == "") & ids_restart)
    systems = np.sort(_factorize_sides(pairs, "system"), axis=0)
    occurrence = pairs.groupby([segment, text_key, *systems]).cumcount().where(is_ambiguous, 0)
    return segment * len(pairs) + occurrence.to_numpy()


def _factorize_sides(pairs: pd.DataFrame, name: str) -> np.ndarray:
    """Return integer codes for the columns `name`_a and `name`_b, in an array of two rows."""
    return pd.factorize(pd.concat([pairs[f"{name}_{side}"] for side in SIDES]))[0].reshape(2, -1)
