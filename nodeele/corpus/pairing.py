"""Deriving the pairs frame from translations and judgments, and the functions that read it."""

from dataclasses import dataclass, field
from math import comb
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nodeele.corpus import annotators, columns
from nodeele.corpus.columns import SEGMENT_COLUMNS, SEGMENT_KEY, SIDES, list_score_columns
from nodeele.corpus.labels import NO_VOTES, UNJUDGED, derive_labels_from_scores
from nodeele.corpus.validation import Finding
from nodeele.errors import InputError, Parameter

if TYPE_CHECKING:
    from nodeele.corpus.corpus import Corpus

MAX_SYSTEMS = 200
_SIDE_COLUMNS = ("system", "translation", "row")


@dataclass(frozen=True)
class Segment:
    """A source with its references and its distinct translations."""

    language_pair: str
    source: str
    references: tuple[str, ...]
    translations: tuple[str, ...]


@dataclass
class PairingResult:
    """The result of `pair_translations`: pairs, votes and messages, as documented in `Corpus`."""

    pairs: pd.DataFrame = field(default_factory=pd.DataFrame)
    votes: pd.DataFrame = field(default_factory=NO_VOTES.copy)
    repeated_rows: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    input_warnings: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def assign_segments(translations: pd.DataFrame) -> pd.DataFrame:
    """Return `translations` with three ids for each row of a scored table, and -1 for other rows.

    `segment` and `system_key` number the segments and systems in order of appearance. `first_row`
    is the first input row with the same segment and system. Existing ids are retained.

    Raises:
        InputError: Rows of one segment contradict each other, or exceed `MAX_SYSTEMS`.
    """
    if "segment" in translations:
        return translations
    rows = translations[translations["side"] == ""]
    # Without a system name, the text identifies the system and the references the segment.
    is_unnamed = rows["system"] == ""
    systems = rows["system"].mask(is_unnamed, "\t" + rows["translation"])
    reference_ids = pd.factorize(rows["references"])[0] * is_unnamed.to_numpy()
    key = rows.groupby([*SEGMENT_KEY, reference_ids], sort=False).ngroup()
    occurrence = rows.groupby([key, systems]).cumcount().where(~rows["is_rating"], 0)
    if (is_candidate := is_unnamed & rows["human_score"].isna()).any():
        occurrence, systems = _separate_equal_candidates(key, systems, occurrence, is_candidate)
    rows["segment"] = rows.groupby([key, occurrence], sort=False).ngroup()
    rows["system_key"] = pd.factorize(systems)[0]
    output_key = ["segment", "system_key"]
    _require_equal_values(rows, ["segment"], "references", "reference")
    _require_equal_values(rows, ["segment"], "genre", "genre")
    _require_equal_values(rows, output_key, "translation", "translation by the same system")
    rows["first_row"] = rows.groupby(output_key)["row"].transform("first")
    if (system_counts := count_systems(rows)).max(initial=0) > MAX_SYSTEMS:
        location = rows["location"][rows["segment"] == system_counts.argmax()].iloc[0]
        raise InputError(
            f"{location}: this segment has {system_counts.max():,} systems, and the limit is "
            f"{MAX_SYSTEMS} ({comb(MAX_SYSTEMS, 2):,} pairs). Check the system and seg_id columns."
        )
    ids = rows[[*output_key, "first_row"]].reindex(translations.index, fill_value=-1)
    return translations.assign(**ids)


def _separate_equal_candidates(
    key: pd.Series, systems: pd.Series, occurrence: pd.Series, is_candidate: pd.Series
) -> tuple[pd.Series, pd.Series]:
    """Return `occurrence` and `systems`, changed so that duplicates in an n-best list get a pair.

    A duplicate that would be the only row in its occurrence of the segment joins the previous
    occurrence, as a further candidate.
    """
    is_single = is_candidate & (systems.groupby([key, occurrence]).transform("nunique") == 1)
    previous = occurrence.mask(is_single, 0).groupby(key).transform("max")
    duplicate_index = systems.groupby([key, systems]).cumcount()
    numbered_systems = systems + "\t" + duplicate_index.astype(str)
    systems = systems.mask(is_single & (duplicate_index > 0), numbered_systems)
    return occurrence.mask(is_single, previous), systems


def _require_equal_values(rows: pd.DataFrame, key: list[str], column: str, noun: str) -> None:
    distinct = rows.drop_duplicates([*key, column])
    if (is_conflict := distinct.duplicated(key)).any():
        later = distinct[is_conflict].iloc[0]
        earlier = distinct[(distinct[key] == later[key]).all(axis="columns")].iloc[0]
        raise InputError(
            f"{later['location']}: the same segment as {earlier['location']}, but with a different "
            f"{noun}. Correct it, or assign distinct seg_id values to the segments."
        )


def count_systems(translations: pd.DataFrame) -> np.ndarray:
    """Return the number of systems for each `segment` id in `translations`."""
    return np.bincount(translations["segment"][translations["first_row"] == translations["row"]])


def average_repeated_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the first of `rows` for each segment and system, with the mean of their scores."""
    names = ["human_score", *list_score_columns(rows)]
    outputs = rows.drop_duplicates("first_row").copy()
    outputs[names] = rows.groupby("first_row", sort=False)[names].mean().to_numpy()
    return outputs


def pair_translations(
    corpus: Corpus, settings: columns.ReaderSettings | None = None
) -> PairingResult:
    """Build the pairs: each row of a pairs table, then every two systems of a scored segment.

    Args:
        corpus: The translations and judgments.
        settings: With these, scores may be z-normalised, and rows that judge the same pair are
            merged unless they are a human sample.

    Returns:
        The pairs, with the votes and the messages about their judgments.

    Raises:
        InputError: `settings.z_normalise` is set, and a score has no annotator.
    """
    translations, result, blocks = assign_segments(corpus.translations), PairingResult(), []
    mediator, z_normalise = corpus.mediator, settings is not None and settings.z_normalise
    score_names, is_scored = list_score_columns(translations), translations["side"] == ""
    if not is_scored.all():
        sides = [translations[translations["side"] == side] for side in SIDES]
        pairs = _join_sides(sides, ["annotator", "file", "location"], score_names)
        labels = corpus.judgments.set_index("row")["label"]
        blocks.append(pairs.assign(label=labels.reindex(pairs["row_a"], fill_value=UNJUDGED).array))
    if is_scored.any():
        # All scored tables are paired together, since each system may have a separate file.
        blocks.append(_pair_rated_rows(translations[is_scored], mediator, z_normalise, result))
    elif z_normalise:
        result.notes.append(f"{Parameter('z_normalise', True)} applies to scores, not to labels.")
    result.pairs = pd.concat(blocks, ignore_index=True)
    if settings and not settings.is_human_sample and (mediator or not is_scored.all()):
        _merge_annotators(result, mediator)
    scores = [f"{name}_{side}" for side in SIDES for name in score_names]
    # A pairs table's scores remain in the order of its columns.
    input_names = columns.select_used_columns(list(corpus.column_names.values()), True, ())
    scores = list(dict.fromkeys([name for name in input_names if name in scores] + scores))
    side_columns = [f"{name}_{side}" for name in _SIDE_COLUMNS for side in SIDES]
    result.pairs = result.pairs[[*SEGMENT_COLUMNS, "label", *side_columns, *scores]]
    return result


def _join_sides(
    sides: list[pd.DataFrame], shared_names: list[str], score_names: list[str]
) -> pd.DataFrame:
    """Return a pair for each row position of the two `sides`."""
    pairs = sides[0][[*SEGMENT_COLUMNS, *shared_names]].reset_index(drop=True)
    for side, rows in zip(SIDES, sides, strict=True):
        for name in (*_SIDE_COLUMNS, *score_names):
            pairs[f"{name}_{side}"] = rows[name].reset_index(drop=True)
    return pairs


def _pair_rated_rows(
    rows: pd.DataFrame, mediator: str | None, z_normalise: bool, result: PairingResult
) -> pd.DataFrame:
    """Return the pairs of the scored `rows`, and add their votes and notes to `result`."""
    is_rated = rows["human_score"].notna()
    rows["annotator"] = annotators.infer_annotators(rows, rows["first_row"].to_numpy(), is_rated)
    if z_normalise and is_rated.any():
        rows["annotator"] = annotators.infer_raters(rows)
        rows["human_score"] = annotators.compute_z_scores(rows)
        result.notes.append("Each annotator's scores are z-normalised.")
    rated = rows[is_rated]
    regular_ratings = rated[rated["annotator"] != mediator]
    result.input_warnings += annotators.find_scale_warnings(regular_ratings, z_normalise)
    if count := int(rated["first_row"].duplicated().sum()):
        note = f"Further ratings of a translation, averaged with its first: {count:,}."
        result.notes.append(note)
    # Two scores by unnamed raters are normal. Only the same score twice counts as a duplicate.
    raters = rated["annotator"].mask(rated["annotator"] == "", rated["human_score"].astype(str))
    is_duplicate = rated.assign(annotator=raters).duplicated(["first_row", "annotator"])
    result.repeated_rows += rated["row"][is_duplicate & (rated["system"] != "")].tolist()

    # The mediator resolves disagreements, and is therefore excluded from the other raters' mean.
    is_mediator = rows["annotator"] == mediator
    has_other_rater = rows["first_row"].isin(rows["first_row"][is_rated & ~is_mediator])
    rows["human_score"] = rows["human_score"].mask(is_mediator & has_other_rater)
    pairs = _combine_systems(rows)
    if not z_normalise:
        averaged = rows.dropna(subset="human_score")
        result.findings += annotators.find_scale_mismatches(pairs, averaged)
    result.votes = annotators.derive_votes(pairs, rated)
    # A table without rater names can still be one annotator beside those of a pairs table.
    files = rows["file"].where(rows["annotator"] == "", "").set_axis(rows["row"])
    return pairs.assign(annotator="", file=pairs["row_a"].map(files))


def _combine_systems(rows: pd.DataFrame) -> pd.DataFrame:
    """Return all system pairs of each segment in `rows`, labelled by mean `human_score`."""
    # Sides follow the order in which the systems first appear, so their names have no effect.
    outputs = average_repeated_rows(rows).sort_values(["segment", "system_key"])
    sizes = np.bincount(outputs["segment"])
    starts = np.cumsum(sizes) - sizes
    offsets = {size: np.array(np.triu_indices(size, 1)) for size in set(sizes)}
    indices = np.hstack([offsets[size] + start for size, start in zip(sizes, starts, strict=True)])
    score_names = ["human_score", *list_score_columns(rows)]
    outputs = outputs[[*SEGMENT_COLUMNS, *_SIDE_COLUMNS, *score_names]]
    pairs = _join_sides([outputs.iloc[side_indices] for side_indices in indices], [], score_names)
    scores = [pairs.pop(f"human_score_{side}") for side in SIDES]
    return pairs.assign(label=derive_labels_from_scores(*scores))


def _merge_annotators(result: PairingResult, mediator: str | None) -> None:
    """Merge the rows of `result.pairs` that judge the same pair, in place."""
    pairs = result.pairs
    first_indices, has_same_sides = annotators.find_duplicate_pairs(pairs)
    is_judged = pairs["label"] != UNJUDGED
    pairs["annotator"] = annotators.infer_annotators(pairs, first_indices, is_judged)
    labelled = pairs.assign(first=first_indices)[is_judged & (pairs["row_a"] == pairs["row_b"])]
    result.repeated_rows += labelled["row_a"][labelled.duplicated(["first", "annotator"])].tolist()
    if pairs["file"].nunique() > 1:
        judged = pairs[is_judged]
        result.input_warnings += annotators.find_partial_matches(judged, first_indices[is_judged])
    if pairs["annotator"].any() or mediator:
        result.pairs, result.votes = annotators.merge_judgments(
            pairs, first_indices, has_same_sides, result.votes, mediator
        )
    if count := len(pairs) - len(result.pairs):
        note = f"Rows that judge an earlier row's pair, and are merged with it: {count:,}."
        result.notes.append(note)


def has_all_references(pairs: pd.DataFrame) -> bool:
    return all(map(any, pairs["references"]))


def substitute_source_references(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return `pairs` with each source as its only reference, for a reference-free network."""
    return pairs.assign(references=[(source,) for source in pairs["source"]])


def index_translations(pairs: pd.DataFrame) -> tuple[list[Segment], np.ndarray]:
    """Return the distinct segments of `pairs`, and each pair's two indices into their translations.

    Segments and translations are sorted by text, so that no result depends on the order of rows,
    on sides or on system names.
    """
    contexts = list(zip(*(pairs[name] for name in ("lp", "source", "references")), strict=True))
    sides = [pairs[f"translation_{side}"].tolist() for side in SIDES]
    indices: dict[tuple[str, str, tuple[str, ...]], dict[str, int]] = {}
    for context, text_a, text_b in zip(contexts, *sides, strict=True):
        indices.setdefault(context, {}).update({text_a: 0, text_b: 0})
    segments, count = [], 0
    for context in sorted(indices):
        texts = tuple(sorted(indices[context]))
        indices[context] = {text: index for index, text in enumerate(texts, start=count)}
        segments.append(Segment(*context, texts))
        count += len(texts)
    by_side = [[indices[c][text] for c, text in zip(contexts, side, strict=True)] for side in sides]
    return segments, np.array(by_side, dtype=np.int64).T
