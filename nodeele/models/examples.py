"""Pairs in numeric form: labelled examples, their grouping, and their scaled feature rows."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self
from zlib import crc32

import numpy as np
import pandas as pd

from nodeele.corpus.corpus import Corpus
from nodeele.corpus.external_scores import MAX_SCORE_MAGNITUDE, stack_pair_scores
from nodeele.corpus.identity import fold_name
from nodeele.features.extraction import Features
from nodeele.features.feature_sets import GROUP_BY_FEATURE

TIE_TARGET = 0.5
NO_GENRE_KEY = 0
# The median absolute deviation of the standard normal distribution.
_NORMAL_MAD = 0.6745
# The number of pairs that are scaled at a time, which bounds the memory use.
_PAIRS_PER_CHUNK = 50_000


def compute_genre_key(name: str) -> int:
    """Return a hash of the genre `name` that ignores differences in case and spacing."""
    return crc32(fold_name(name).encode(errors="replace"))


@dataclass(frozen=True)
class Examples:
    """The numeric model input for a set of pairs, independent of system names and side order.

    The two translations of a pair are sorted by their text, so swapping the sides of the input
    leaves every computation bit-identical.

    Attributes:
        features: The extracted features, which are common to all subsets.
        pair_indices: The row of each example in the table of pairs.
        translation_indices: Two rows of `features.values` for each pair.
        target: 1 if the first translation is better, 0 if the second is, or `TIE_TARGET`.
        is_swapped: Whether the first translation is side B of the table.
        is_in_system_order: Whether the first translation is from the first of two systems, or
            else from side A. Only SMOTE reads it, to define its two classes.
        document_ids: An integer for each document.
        source_ids: An integer for each distinct source text.
        genre_keys: The result of `compute_genre_key`.
        scores: External scores by pair, translation and name. They belong to a table row, so
            equal texts may have different scores.
    """

    features: Features
    pair_indices: np.ndarray
    translation_indices: np.ndarray
    target: np.ndarray
    is_swapped: np.ndarray
    is_in_system_order: np.ndarray
    document_ids: np.ndarray
    source_ids: np.ndarray
    genre_keys: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_pairs(
        cls, pairs: pd.DataFrame, features: Features, score_names: Sequence[str] = ()
    ) -> Self:
        """Return the examples for `pairs`, from which `features` were extracted."""
        pairs = pairs.assign(**{n: "" for n in ("label", "doc_id", "genre") if n not in pairs})
        is_swapped = features.pairs[:, 0] > features.pairs[:, 1]
        a_target = pairs["label"].map({"a": 1.0, "b": 0.0, "tie": TIE_TARGET}).to_numpy(float)
        source_ids = pd.factorize(pairs["source"], sort=True)[0]
        # Without a doc_id, each source is a separate document.
        named_document_ids = pd.factorize(pairs["doc_id"], sort=True)[0] + source_ids.max() + 1
        genre_keys = {genre: compute_genre_key(genre) for genre in pairs["genre"].unique()}
        scores = stack_pair_scores(pairs, score_names)
        return cls(
            features=features,
            pair_indices=np.arange(len(pairs)),
            translation_indices=np.sort(features.pairs, axis=1),
            target=np.where(is_swapped, 1 - a_target, a_target),
            is_swapped=is_swapped,
            is_in_system_order=~is_swapped,
            document_ids=np.where(pairs["doc_id"] == "", source_ids, named_document_ids),
            source_ids=source_ids,
            genre_keys=pairs["genre"].map(genre_keys).to_numpy(int),
            scores=np.where(is_swapped[:, None, None], scores[:, ::-1], scores),
        )

    @classmethod
    def from_corpus(cls, corpus: Corpus, features: Features, scores: Sequence[str] = ()) -> Self:
        """Return the examples for `corpus.pairs`, oriented by system if there are two systems."""
        examples = cls.from_pairs(corpus.pairs, features, scores)
        if corpus.is_first_system_a is None:
            return examples
        return replace(examples, is_in_system_order=corpus.is_first_system_a != examples.is_swapped)

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        array_names = (field.name for field in fields(self) if field.name != "features")
        return replace(self, **{name: getattr(self, name)[index] for name in array_names})

    @property
    def has_equal_texts(self) -> np.ndarray:
        return self.translation_indices[:, 0] == self.translation_indices[:, 1]

    @cached_property
    def is_decisive(self) -> np.ndarray:
        return np.isin(self.target, (0, 1)) & ~self.has_equal_texts

    def compute_agreement(self, margins: np.ndarray) -> np.ndarray:
        """Return 1 where `margins` agree with `target`, -1 where they disagree, and 0 for a tie."""
        return np.sign(margins * (self.target - TIE_TARGET))

    def sort_pairs(self) -> Self:
        """Return a copy sorted in a canonical order that is independent of the input row order."""
        score_keys = (*self.scores[:, 0].T, *self.scores[:, 1].T)
        keys = self.genre_keys, self.document_ids, self.target, *self.translation_indices.T[::-1]
        return self[np.lexsort((*score_keys, *keys))]

    def find_disjoint_pairs(self, is_held_out: np.ndarray, by_document: bool) -> np.ndarray:
        """Return a mask of the pairs whose `source_ids` are disjoint from those in `is_held_out`.

        If `by_document` is True, their `document_ids` must be disjoint too.
        """
        is_disjoint = ~np.isin(self.source_ids, self.source_ids[is_held_out])
        if by_document:
            is_disjoint &= ~np.isin(self.document_ids, self.document_ids[is_held_out])
        return is_disjoint


def assign_groups_to_folds(
    groups: np.ndarray, weights: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    """Return a fold index for each item, such that no value of `groups` spans two folds.

    The groups are taken in an order that `seed` determines, and each is assigned to the fold with
    the lowest sum of `weights` so far.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    group_weights = np.bincount(group_indices, weights)
    fold_by_group, fold_weights = np.zeros(len(group_weights), int), [0.0] * fold_count
    order = np.random.default_rng(seed).permutation(len(group_weights))
    # Groups that would fill half a fold go first, or the last of them would unbalance the folds.
    is_small = group_weights[order] < group_weights.sum() / fold_count / 2
    for group in order[np.argsort(is_small, kind="stable")]:
        fold_by_group[group] = fold_weights.index(min(fold_weights))
        fold_weights[fold_by_group[group]] += group_weights[group]
    return fold_by_group[group_indices]


@dataclass(frozen=True)
class RowLayout:
    """The column layout of a feature row: the pairwise differences, followed by the means.

    Only the features in `compared_indices` have a difference column. In both halves, the score
    columns follow the feature columns.
    """

    feature_names: tuple[str, ...]
    score_names: tuple[str, ...] = ()

    @property
    def compared_indices(self) -> list[int]:
        """The indices in `feature_names` of the features that depend on the translation."""
        subjects = (GROUP_BY_FEATURE[name].subject for name in self.feature_names)
        return [index for index, subject in enumerate(subjects) if subject == "translation"]

    @property
    def difference_count(self) -> int:
        return len(self.compared_indices) + len(self.score_names)

    @property
    def group_names(self) -> list[str]:
        """The feature group name of each difference column. Each score is a separate group."""
        compared_names = (self.feature_names[index] for index in self.compared_indices)
        return [*(GROUP_BY_FEATURE[name].name for name in compared_names), *self.score_names]

    @property
    def score_columns(self) -> np.ndarray:
        """The column indices of each score's difference and mean."""
        end_indices = [self.difference_count, len(self.swap_signs)]
        return np.arange(-len(self.score_names), 0)[:, None] + end_indices

    @property
    def swap_signs(self) -> np.ndarray:
        """The factor by which swapping the sides of a pair multiplies each column."""
        mean_count = len(self.feature_names) + len(self.score_names)
        return np.repeat(np.array([-1, 1], np.float32), [self.difference_count, mean_count])

    @property
    def is_in_matrix_h(self) -> np.ndarray:
        """A mask of the columns of the paper's matrix H, scores included. The rest are matrix A."""
        is_in_h = np.array([GROUP_BY_FEATURE[name].matrix == "H" for name in self.feature_names])
        score_mask = np.ones(len(self.score_names), bool)
        return np.concatenate([is_in_h[self.compared_indices], score_mask, is_in_h, score_mask])


@dataclass(frozen=True)
class ScaledRows:
    """The scaled feature matrix `values`, with the corresponding arrays of `Examples`."""

    values: np.ndarray
    translation_indices: np.ndarray
    target: np.ndarray
    genre_keys: np.ndarray

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        """Return the row-wise concatenation of the `ScaledRows` in `parts`."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(*(array[index] for array in vars(self).values()))

    def swap_sides(self, mask: np.ndarray | bool, layout: RowLayout) -> Self:
        """Return a copy in which the two translations are swapped where `mask` is true."""
        mask, indices = np.broadcast_to(mask, len(self)), self.translation_indices
        return replace(
            self,
            values=np.where(mask[:, None], self.values * layout.swap_signs, self.values),
            translation_indices=np.where(mask[:, None], indices[:, ::-1], indices),
            target=np.where(mask, 1 - self.target, self.target),
        )

    def append_swapped_rows(self, layout: RowLayout) -> Self:
        """Return the rows concatenated with a copy whose sides are swapped using `layout`."""
        doubled_rows = self[np.tile(np.arange(len(self)), 2)]
        return doubled_rows.swap_sides(np.arange(len(doubled_rows)) >= len(self), layout)

    def sample_rows(self, max_count: int | None, seed: int) -> Self:
        """Return a random sample of at most `max_count` rows, in their original order."""
        if max_count is None or len(self) <= max_count:
            return self
        indices = np.random.default_rng(seed).choice(len(self), max_count, replace=False)
        return self[np.sort(indices)]


@dataclass(frozen=True)
class Scaler:
    """Standardises each column as `arcsinh((value - centre) * factor)`.

    The `factor` is 0 for a column that was constant in training, which is then ignored.
    """

    layout: RowLayout
    centre: np.ndarray
    factor: np.ndarray

    @classmethod
    def fit(cls, layout: RowLayout, examples: Examples, used_scores: Container[str] = ()) -> Self:
        """Return the scaler for `examples`. A score outside `used_scores` is scaled to 0."""
        values = _build_unscaled_rows(layout, examples)
        scores = values[:, layout.score_columns]
        # Differences stay centred on 0, so that swapping sides only changes their sign.
        means = values.mean(axis=0, dtype=float)
        centre = np.where(layout.swap_signs > 0, means, 0).astype(np.float32)
        values -= centre
        deviation = np.sqrt(np.square(values, out=values).mean(axis=0, dtype=float))
        factor = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-5)
        for index, columns in enumerate(layout.score_columns):
            is_used = layout.score_names[index] in used_scores
            centre[columns], factor[columns] = _fit_score_scale(scores[:, index], is_used)
        return cls(layout, centre, factor.astype(np.float32))

    def scale_examples(self, examples: Examples) -> ScaledRows:
        values = _build_unscaled_rows(self.layout, examples)
        values -= self.centre
        values *= self.factor
        if self.layout.score_names:
            # A missing score becomes a difference of 0 and a mean at the centre.
            np.nan_to_num(values, copy=False)
        # This limits the influence of outliers.
        np.arcsinh(values, out=values)
        indices = examples.translation_indices
        return ScaledRows(values, indices, examples.target, examples.genre_keys)

    def scale_chunks(self, examples: Examples) -> Iterator[tuple[slice, ScaledRows]]:
        """Yield consecutive slices of `examples`, each with its scaled rows."""
        for start in range(0, len(examples), _PAIRS_PER_CHUNK):
            chunk = slice(start, start + _PAIRS_PER_CHUNK)
            yield chunk, self.scale_examples(examples[chunk])


def _build_unscaled_rows(layout: RowLayout, examples: Examples) -> np.ndarray:
    values = examples.features.select_columns(layout.feature_names).astype(np.float32, order="C")
    compared_values = np.ascontiguousarray(values[:, layout.compared_indices])
    first, second = examples.translation_indices.T
    first_scores, second_scores = examples.scores[..., : len(layout.score_names)].transpose(1, 0, 2)
    differences = compared_values[first] - compared_values[second], first_scores - second_scores
    means = (values[first] + values[second]) / 2, (first_scores + second_scores) / 2
    return np.hstack([*differences, *means], dtype=np.float32)


def _fit_score_scale(values: np.ndarray, is_used: bool) -> tuple[list[float], list[float]]:
    """Return the centres and factors for `values`: a score's differences and means, as columns.

    They are based on medians, because scores such as D-Combo have a heavy tail.
    """
    values = values[~np.isnan(values[:, 0])]
    if not is_used or not len(values):
        return [0, 0], [0, 0]
    centres = [0, float(np.median(values[:, 1]))]
    deviations = [column[column > 1 / MAX_SCORE_MAGNITUDE] for column in abs(values - centres).T]
    return centres, [_NORMAL_MAD / np.median(column) if len(column) else 0 for column in deviations]
