"""Combination of several annotators' rows: their names, missing ids, score scales and labels."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from nodeele.corpus.columns import CONTEXT_COLUMNS, SEGMENT_KEY, SIDES, VOTES_COLUMN
from nodeele.corpus.identity import derive_unique_names, fold_name, format_name_list
from nodeele.corpus.labels import NO_VOTES, UNJUDGED, derive_labels_from_scores
from nodeele.corpus.tables import Table
from nodeele.corpus.validation import Finding
from nodeele.errors import InputError, Parameter

_SWAPPED_LABELS = {"a": "b", "b": "a"}
_MIN_RATING_COUNT = 10
# Two raters whose scores differ by this factor probably used different scales.
_SCALE_RATIO = 5
_MIN_MIXED_SCALE_FRACTION = 0.1


def get_file_stem(path: str) -> str:
    """Return the name of `path` without its suffix and a final `.gz`."""
    return Path(Path(path).name.removesuffix(".gz")).stem


def derive_table_names(tables: Sequence[Table], table_rows: Sequence[pd.DataFrame]) -> list[str]:
    """Return the default annotator name of each of `tables`: its file stem or worksheet title."""
    paths = list(dict.fromkeys(table.file_path for table in tables))
    stems = list(map(get_file_stem, paths))
    names = stems if len(set(stems)) == len(stems) else derive_unique_names(list(map(Path, paths)))
    source_sets = defaultdict(list)
    for table, rows in zip(tables, table_rows, strict=True):
        source_sets[table.file_path].append(set(rows["source"]))
    # Worksheets with overlapping sources are annotators. Disjoint ones are genres or batches.
    overlaps = {p: 4 * len(set().union(*s)) < 3 * sum(map(len, s)) for p, s in source_sets.items()}
    name_by_path = dict(zip(paths, names, strict=True))
    return [(overlaps[t.file_path] and t.worksheet) or name_by_path[t.file_path] for t in tables]


def is_mediator_table(mediator: str | None, table_name: str, path: str) -> bool:
    """Return whether `mediator` is `table_name`, or the file name or location of `path`."""
    return bool(mediator) and (
        fold_name(str(mediator)) in (fold_name(table_name), fold_name(Path(path).name))
        or Path(str(mediator)).resolve() == Path(path).resolve()
    )


def assign_mediator(
    requested: str | None, tables: Sequence[Table], table_rows: Sequence[pd.DataFrame]
) -> str | None:
    """Return the mediator's name, and write it into the mediator's rows of `table_rows`.

    Those are the tables that `requested` names, and any sheet of disagreements, even if it was
    concatenated with the annotators' tables.
    """
    key = fold_name(str(requested))
    annotators = sorted({name for rows in table_rows for name in rows["annotator"].unique()} - {""})
    mediator = next((name for name in annotators if requested and fold_name(name) == key), None)
    for table, rows in zip(tables, table_rows, strict=True):
        if (is_mediator_row := _find_concatenated_mediator_rows(table, rows)).any():
            mediator = mediator or rows["annotator"][is_mediator_row].iloc[0]
            rows["annotator"] = rows["annotator"].mask(is_mediator_row, mediator)
            continue
        is_requested = is_mediator_table(requested, rows["file"].iloc[0], table.file_path)
        if (is_requested or VOTES_COLUMN in table.cells.columns) and len(tables) > 1:
            rows["annotator"] = mediator = mediator or rows["file"].iloc[0]
            requested = None if is_requested else requested
    if requested and key != fold_name(mediator or ""):
        if len(tables) > 1:
            annotators += [r["file"].iloc[0] for r in table_rows if not r["annotator"].all()]
        raise InputError(
            f"The mediator {requested} is not among the annotators: "
            f"{', '.join(sorted(set(annotators))) or 'there are none'}. "
            "Pass a value of the column annotator, or one of several input files."
        )
    return mediator


def _find_concatenated_mediator_rows(table: Table, rows: pd.DataFrame) -> pd.Series:
    """Return a mask of the disagreement sheet's `rows`, if `table` also has annotators' rows."""
    is_mediator_row = pd.Series(False, rows.index)
    if VOTES_COLUMN in table.cells.columns:
        has_votes = table.cells[[VOTES_COLUMN]].to_numpy().any(axis=1).astype(bool)
        is_mediator_row = rows["annotator"].isin(set(rows["annotator"][has_votes]) - {""})
    return is_mediator_row & ~is_mediator_row.all()


def infer_annotators(rows: pd.DataFrame, item_ids: np.ndarray, is_judged: pd.Series) -> pd.Series:
    """Return `annotator` of `rows`, defaulting to `file` where files share judged `item_ids`."""
    file_counts = rows["file"].where(is_judged).groupby(item_ids).transform("nunique")
    has_shared_item = rows["file"].isin(rows["file"][(file_counts > 1) & is_judged])
    return rows["annotator"].mask(has_shared_item & (rows["annotator"] == ""), rows["file"])


def fill_missing_ids(tables: Sequence[pd.DataFrame]) -> list[list[str]]:
    """Fill empty id columns of `tables` in place from each other, and return the names by table."""
    filled_names: list[list[str]] = [[] for _ in tables]
    for index, rows in enumerate(tables if len(tables) > 1 else []):
        others = [*tables[:index], *tables[index + 1 :]]
        for name in CONTEXT_COLUMNS:
            if not rows[name].any() and (candidates := [t for t in others if t[name].any()]):
                ids = [c for c in CONTEXT_COLUMNS if all(t[c].any() for t in (rows, *candidates))]
                key = ["source", "references", *ids]
                values = pd.concat(t[[*key, name]] for t in candidates).drop_duplicates()
                # An ambiguous key fills nothing.
                rows[name] = _look_up_values(rows[key], values.drop_duplicates(key, keep=False))
                if rows[name].any():
                    filled_names[index].append(name)
        if "system_a" in rows and not rows["system_a"].any() and _fill_system_names(rows, others):
            filled_names[index].append("the system names")
    return filled_names


def _fill_system_names(rows: pd.DataFrame, others: list[pd.DataFrame]) -> bool:
    """Fill `system_a` and `system_b` of `rows` from `others`, and return whether any changed."""
    names = ["source", "text", "system"]
    systems = pd.concat(
        table[["source", f"translation{suffix}", f"system{suffix}"]].set_axis(names, axis="columns")
        for table in others
        for suffix in (("_a", "_b") if "system_a" in table else ("",))
    )
    systems = systems[systems["system"] != ""].drop_duplicates()
    # Two systems with the same translation are assigned to one side each.
    first, last = (systems.drop_duplicates(names[:2], keep=keep) for keep in ("first", "last"))
    a = _look_up_values(rows[["source"]].assign(text=rows["translation_a"]), first)
    b = _look_up_values(rows[["source"]].assign(text=rows["translation_b"]), last)
    has_both = (a != "") & (b != "") & (a != b)
    rows["system_a"], rows["system_b"] = a.where(has_both, ""), b.where(has_both, "")
    return bool(has_both.any())


def _look_up_values(keys: pd.DataFrame, table: pd.DataFrame) -> pd.Series:
    """Return the last column of `table` for each row of `keys`, or "" without a match."""
    values = keys.astype(object).merge(table.astype(object), how="left").iloc[:, -1]
    return values.fillna("").set_axis(keys.index)


def infer_raters(rows: pd.DataFrame) -> pd.Series:
    """Return the rater of each of `rows` for z-normalisation, or raise `InputError` if unknown."""
    # A file with one system is not a rater: normalising it would erase the system's mean.
    has_several_systems = rows.groupby("file")["system_key"].transform("nunique") > 1
    is_rater_file = has_several_systems & (rows["file"].nunique() > 1)
    raters = rows["annotator"].mask(is_rater_file & (rows["annotator"] == ""), rows["file"])
    if (is_unnamed := (raters == "") & rows["human_score"].notna()).any():
        raise InputError(
            t"{rows['location'][is_unnamed].iloc[0]} has no annotator, which "
            t"{Parameter('z_normalise', True)} requires. Fill in the column annotator, or pass "
            t"one file for each rater, with all systems."
        )
    return raters


def compute_z_scores(rows: pd.DataFrame) -> pd.Series:
    scores = rows.groupby("annotator")["human_score"]
    deviation = scores.transform("std", ddof=0)
    return (rows["human_score"] - scores.transform("mean")) / deviation.where(deviation > 1e-12, 1)


def find_scale_warnings(ratings: pd.DataFrame, z_normalise: bool) -> list[str]:
    """Return a warning if `ratings` has inconsistent scales, or `z_normalise` is unsuitable."""
    raters = ratings[ratings["annotator"] != ""].groupby("annotator")
    option = Parameter("z_normalise", True)
    has_min_count = raters.size() >= _MIN_RATING_COUNT
    if z_normalise:
        names = has_min_count.index[~has_min_count | (raters["system_key"].nunique() == 1)].tolist()
        warning = f"{option} loses much where a rater has few ratings or one system"
        return [f"{warning}: {format_name_list(names)}."] if names else []
    ranges = (raters["human_score"].max() - raters["human_score"].min())[has_min_count]
    # MQM raters' ranges differ this much too, but they share one scale, whose maximum is 0.
    has_positive_score = ratings["human_score"].max() > 0
    if has_positive_score and len(ranges) > 1 and ranges.max() > _SCALE_RATIO * ranges.min() > 0:
        return [
            f"{ranges.idxmax()}'s scores span {ranges.max():g}, and {ranges.idxmin()}'s only "
            f"{ranges.min():g}. If they used different scales, pass {option}."
        ]
    return []


def find_scale_mismatches(pairs: pd.DataFrame, ratings: pd.DataFrame) -> list[Finding]:
    """Return a finding if many `pairs` compare scores from raters with different scales."""
    raters = ratings["annotator"].mask(ratings["annotator"] == "", ratings["file"])
    summary = ratings["human_score"].groupby(raters).agg(["size", "min", "median", "max"])
    summary = summary[summary["size"] >= _MIN_RATING_COUNT]
    if len(summary) < 2:
        return []
    large = summary.loc[summary["median"].idxmax()]
    # Penalties fail these conditions: most are near 0, however strict the rater is.
    maxima = summary["max"]
    is_small = (maxima > 0) & (maxima < large["median"]) & (_SCALE_RATIO * maxima <= large["max"])
    if not is_small.any():
        return []
    fractions = raters.isin(summary.index[is_small]).groupby(ratings["first_row"]).mean()
    differences = pairs["row_a"].map(fractions) - pairs["row_b"].map(fractions)
    mixed_count = int((differences.abs() > 0).sum())
    if mixed_count < max(_MIN_RATING_COUNT, _MIN_MIXED_SCALE_FRACTION * differences.count()):
        return []
    small = summary[is_small].iloc[0]
    message = (
        f"{ratings['location'][raters == small.name].iloc[0]}: human_score is on two scales. "
        f"{small.name} has {small['min']:g} to {small['max']:g}, and {large.name} has "
        f"{large['min']:g} to {large['max']:g}, so the scale would decide the labels of "
        f"{mixed_count:,} pairs. Convert the scores to one scale, or pass "
        f"{Parameter('z_normalise', True)} if each rater scored a similar mix of systems."
    )
    return [Finding(message)]


def derive_votes(pairs: pd.DataFrame, ratings: pd.DataFrame) -> pd.DataFrame:
    """Return each named annotator's label for the `pairs` of which they rated both sides."""
    ratings, votes = ratings[ratings["annotator"] != ""], pairs[["row_a", "row_b"]]
    if ratings.empty:
        return NO_VOTES
    scores = ratings.groupby(["first_row", "annotator"], as_index=False)["human_score"].mean()
    for side in SIDES:
        votes = votes.merge(scores.set_axis([f"row_{side}", "annotator", side], axis="columns"))
    return votes.assign(label=derive_labels_from_scores(votes["a"], votes["b"]))[NO_VOTES.columns]


def _group_unordered_pairs(
    pairs: pd.DataFrame, key: list[str], names: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return group ids of `pairs` by `key` and unordered side columns `names`, and side A's ids."""
    sides = (pairs[[f"{n}_{side}" for n in names]].set_axis(names, axis=1) for side in SIDES)
    side_ids = pd.concat(sides).groupby(names, sort=False).ngroup().to_numpy().reshape(2, -1)
    groups = pairs.groupby([*key, side_ids.min(axis=0), side_ids.max(axis=0)], sort=False)
    return groups.ngroup().to_numpy(), side_ids[0]


def find_duplicate_pairs(pairs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the first-occurrence index of each of `pairs`, and whether the side order matches."""
    group_ids, side_a_ids = _group_unordered_pairs(pairs, SEGMENT_KEY, ["translation", "system"])
    first_indices = np.unique(group_ids, return_index=True)[1][group_ids]
    return first_indices, side_a_ids == side_a_ids[first_indices]


def find_partial_matches(pairs: pd.DataFrame, first_indices: np.ndarray) -> list[str]:
    """Return warnings for `pairs` that match another file's pair only by id or only by text."""
    raters = pairs["annotator"].mask(pairs["annotator"] == "", pairs["file"])
    pairs = pairs.assign(first=first_indices, rater=raters)
    has_id = (pairs["seg_id"] != "") | (pairs["system_a"] != "")
    warnings = []
    for description, rows, key, side_columns in (
        ("its segment and systems, but not its texts", pairs[has_id], SEGMENT_KEY, ["system"]),
        ("its texts, but not its ids", pairs[pairs["file"] != ""], ["source"], ["translation"]),
    ):
        rows = rows.assign(match=_group_unordered_pairs(rows, key, side_columns)[0])
        groups = rows.groupby("match")
        # One annotator's rows may match each other, as when a segment is repeated.
        rater_counts = rows.groupby(["match", "rater"])["first"].transform("nunique")
        max_rater_counts = rater_counts.groupby(rows["match"]).transform("max")
        is_partial = groups["first"].transform("nunique") > max_rater_counts
        is_partial &= groups["file"].transform("nunique") > 1
        is_partial &= rows["first"] != groups["first"].transform("first")
        if len(locations := rows["location"][is_partial].dropna()):
            warnings.append(
                f"Rows that share with another file's pair {description}, and so count as pairs "
                f"of their own: {len(locations):,}. The first is {locations.iloc[0]}."
            )
    return warnings


def merge_judgments(
    pairs: pd.DataFrame,
    first_indices: np.ndarray,
    has_same_order: np.ndarray,
    score_votes: pd.DataFrame,
    mediator: str | None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Merge the rows that judge one pair, by majority vote and the mediator's decisions.

    Args:
        pairs: One row for each judgment.
        first_indices: The first result of `find_duplicate_pairs`.
        has_same_order: Its second result.
        score_votes: The result of `derive_votes`.
        mediator: The annotator whose label resolves disagreements.

    Returns:
        The merged pairs, and each annotator's vote in the side order of its pair.
    """
    rows = pairs[NO_VOTES.columns].assign(first=first_indices, has_same_order=has_same_order)
    named = _orient_labels(rows[rows["annotator"] != ""])
    derived = _orient_labels(score_votes.merge(rows.drop(columns=["annotator", "label"])))
    votes = _compute_majority_labels(pd.concat([named, derived]), ["first", "annotator"])
    # A row without an annotator, such as a scored table's pair, counts as one vote.
    unnamed = _orient_labels(rows[rows["annotator"] == ""])
    named = _compute_majority_labels(named[named["annotator"] != mediator], ["first", "annotator"])
    labels = _compute_majority_labels(pd.concat([named, unnamed]), ["first"])
    labels = labels.set_index("first")["label"]

    is_mediator_vote = votes["annotator"] == mediator
    label_counts = votes[~is_mediator_vote].groupby("first")["label"].nunique()
    decisions = votes[is_mediator_vote].set_index("first")["label"]
    is_disputed = decisions.index.isin(label_counts.index[label_counts > 1])
    decisions = decisions[is_disputed | ~decisions.index.isin(labels.index)]
    labels = decisions.combine_first(labels).reindex(first_indices).fillna(UNJUDGED).to_numpy()

    # Without annotator names, a repeated row remains a separate judgment.
    named_indices = first_indices[(pairs["annotator"] != "").to_numpy()]
    is_merged = np.isin(first_indices, [*named_indices, *decisions.index])
    merged = pairs.assign(label=np.where(is_merged, labels, pairs["label"]))
    merged = merged[~is_merged | (first_indices == np.arange(len(pairs)))].reset_index(drop=True)
    row_indices = pairs[["row_a", "row_b"]].iloc[votes["first"]].reset_index(drop=True)
    return merged, row_indices.join(votes[["annotator", "label"]])


def _orient_labels(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the judged `rows`, with labels in the side order of each pair's first occurrence."""
    rows = rows[rows["label"] != UNJUDGED]
    labels = rows["label"].where(rows["has_same_order"], rows["label"].replace(_SWAPPED_LABELS))
    return rows[["first", "annotator"]].assign(label=labels)


def _compute_majority_labels(rows: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    """Return the most frequent label for each value of `key`, or `tie` if it is not unique."""
    counts = rows.groupby([*key, "label"], sort=False).size().reset_index(name="count")
    is_mode = counts["count"] == counts.groupby(key)["count"].transform("max")
    modes = counts.assign(label=counts["label"].where(is_mode)).groupby(key, sort=False)["label"]
    return modes.first().where(modes.count() == 1, "tie").reset_index().astype({"first": int})
