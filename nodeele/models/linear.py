"""The linear part of the default model: its weights, n-gram features and attributions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from nodeele.features.extraction import END_ID, WORD_BUCKET_COUNT, Features
from nodeele.models.examples import Examples, ScaledRows, Scaler

_BIGRAM_BUCKETS = 49_152
NGRAM_BUCKETS = 2 * WORD_BUCKET_COUNT + _BIGRAM_BUCKETS
# The attribution group of the n-grams, the encoder's vectors and the deep layers.
_RESIDUAL_GROUP = "learned_wording"
_NGRAM_CACHE: WeakKeyDictionary[Features, sparse.csr_array] = WeakKeyDictionary()


def append_saturation_features[Array: Any](values: Array, ops: Any = np) -> Array:
    """Return `values` concatenated with an odd, saturating transform of each column.

    `ops` is NumPy, or `keras.ops` inside the network.
    """
    return ops.concatenate([values, 0.75 * (ops.tanh(3 * values) - values)], axis=-1)


def compute_ngram_features(features: Features) -> sparse.csr_array:
    """Return a row of hashed counts for each translation in `features`, cached on first use.

    The columns are its unigrams, the reference's unigrams that it omits, and its bigrams. The
    counts are scaled down for a long reference.
    """
    if features in _NGRAM_CACHE:
        return _NGRAM_CACHE[features]
    lengths, word_ids = features.token_counts, features.concatenated_token_ids[:-1, 0]
    text_indices = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

    def count_buckets(buckets: np.ndarray, bucket_count: int) -> sparse.csr_array:
        ones = np.ones(len(buckets), np.float32)
        return sparse.csr_array((ones, (text_indices, buckets)), shape=(len(lengths), bucket_count))

    # Every text ends with END, so that token also precedes each first word.
    previous_ids = np.concatenate([[END_ID], word_ids[:-1]], dtype=np.int32)
    bigrams = count_buckets((word_ids * 7919 + previous_ids) % _BIGRAM_BUCKETS, _BIGRAM_BUCKETS)
    unigrams = count_buckets(word_ids, WORD_BUCKET_COUNT)
    translations = slice(len(features.reference_indices))
    omissions = (unigrams[features.reference_indices] > 0) > (unigrams[translations] > 0)
    blocks = [unigrams[translations], omissions, bigrams[translations]]
    length_factors = np.sqrt(20 / (5 + lengths[features.reference_indices]), dtype=np.float32)
    counts = sparse.diags_array(length_factors) @ sparse.hstack(blocks, "csr", np.float32)
    return _NGRAM_CACHE.setdefault(features, counts)


class LinearWeights(NamedTuple):
    """The weight vectors of a linear model: `features`, `ngrams` and `vectors`.

    Attributes:
        features: For the feature differences, and then for their saturation features.
        ngrams: For the columns of `compute_ngram_features`.
        vectors: For the encoder's vector of a translation. It is empty without an encoder.
    """

    features: np.ndarray
    ngrams: np.ndarray
    vectors: np.ndarray

    @classmethod
    def from_zeros(cls, difference_count: int, vector_size: int = 0) -> Self:
        sizes = 2 * difference_count, NGRAM_BUCKETS, vector_size
        return cls(*(np.zeros(size, np.float32) for size in sizes))

    def add_weights(self, other: LinearWeights, factor: float = 1.0) -> Self:
        """Return the elementwise sum of these weights and `factor` times `other`."""
        return type(self)(*(left + factor * right for left, right in zip(self, other, strict=True)))

    def score_features(self, rows: ScaledRows) -> np.ndarray:
        """Return the contribution of the `features` weights to the margin of each of `rows`."""
        return append_saturation_features(rows.values[:, : len(self.features) // 2]) @ self.features

    def score_texts(self, features: Features) -> np.ndarray:
        """Return a score for each translation in `features`, from its n-grams and its vector."""
        if len(self.vectors):
            # einsum sums every row in the same order. BLAS's rounding depends on the row index.
            scores = np.einsum("ij,j->i", features.vectors, self.vectors)
        else:
            # Over an empty axis, einsum can multiply uninitialised memory by 0, which may be NaN.
            scores = np.zeros(len(features.vectors), np.float32)
        if self.ngrams.any():
            return scores + compute_ngram_features(features) @ self.ngrams
        return scores


@dataclass(frozen=True)
class LinearModel:
    """A linear scorer with `shared` weights and additive per-genre weights in `by_genre`."""

    shared: LinearWeights
    by_genre: Mapping[int, LinearWeights] = field(default_factory=dict)

    @property
    def weight_sets(self) -> list[LinearWeights]:
        return [self.shared, *self.by_genre.values()]

    @property
    def has_ngram_weights(self) -> bool:
        return any(weights.ngrams.any() for weights in self.weight_sets)

    def __call__(self, rows: ScaledRows, features: Features) -> np.ndarray:
        return self.shared.score_features(rows) + self.build_offset_function(features)(rows)

    def build_offset_function(self, features: Features) -> Callable[[ScaledRows], np.ndarray]:
        """Return a function that computes the logit offset of rows from `features`.

        The offset is the margin without the `shared.features` term, a frozen network layer.
        """
        shared_scores, *genre_scores = (w.score_texts(features) for w in self.weight_sets)

        def compute_offsets(rows: ScaledRows) -> np.ndarray:
            first, second = rows.translation_indices.T
            offsets = shared_scores[first] - shared_scores[second]
            for (key, weights), scores in zip(self.by_genre.items(), genre_scores, strict=True):
                mask = rows.genre_keys == key
                text_margins = scores[first[mask]] - scores[second[mask]]
                offsets[mask] += weights.score_features(rows[mask]) + text_margins
            return offsets

        return compute_offsets


class LinearExplainer(NamedTuple):
    """Decomposes a model's margins by the feature weights of `linear_model`.

    `has_residual` states that the margins also have other terms, which form one more group.
    """

    linear_model: LinearModel
    has_residual: bool

    def decompose_margins(
        self, scaler: Scaler, examples: Examples, margins: np.ndarray
    ) -> tuple[list[str], np.ndarray]:
        """Return the group names, and a matrix of contributions whose rows sum to `margins`."""
        layout, model = scaler.layout, self.linear_model
        group_names, group_indices = np.unique(layout.group_names * 2, return_inverse=True)
        membership = np.eye(len(group_names))[group_indices]
        shared_matrix, *matrices = (w.features[:, None] * membership for w in model.weight_sets)
        terms = np.zeros((len(examples), len(group_names)))
        for chunk, rows in scaler.scale_chunks(examples):
            values = append_saturation_features(rows.values[:, : layout.difference_count])
            terms[chunk] = values @ shared_matrix
            for key, matrix in zip(model.by_genre, matrices, strict=True):
                terms[chunk][rows.genre_keys == key] += values[rows.genre_keys == key] @ matrix
        terms[examples.is_swapped] *= -1
        if not self.has_residual:
            return group_names.tolist(), terms
        residuals = margins - terms.sum(axis=1)
        return [*group_names.tolist(), _RESIDUAL_GROUP], np.column_stack([terms, residuals])
