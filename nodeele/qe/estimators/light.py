"""The light estimator: the mean of a ridge regression and extremely randomised trees.

Both use `Inputs.statistics`. The regression also uses hashed words and character n-grams.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize

from nodeele.text.tokenisation import tokenise_text

type Arrays = dict[str, np.ndarray]

# The blocks are the words and the character n-grams of the source and of the translation.
_BUCKET_COUNT, _BLOCK_COUNT = 1 << 15, 4
# These hyperparameters were tuned on MLQE's development sets.
_L2_STRENGTH, _STATISTICS_WEIGHT = 16.0, 0.15
_TREE_COUNT, _MIN_LEAF_SIZE, _FEATURE_FRACTION, _MAX_ROWS_PER_TREE = 40, 10, 0.3, 10_000


@dataclass(frozen=True)
class Inputs:
    """The statistics and the sublinear term frequencies of each translation."""

    statistics: np.ndarray
    term_frequencies: sparse.csr_array

    @classmethod
    def from_translations(cls, translations: pd.DataFrame, statistics: pd.DataFrame) -> Self:
        blocks = []
        for column in ("source", "translation"):
            text_ids, texts = pd.factorize(translations[column])
            word_counts = _count_hashed_terms(texts, analyzer=lambda t: tokenise_text(t.lower()))
            blocks += [word_counts[text_ids], _count_character_ngrams(texts)[text_ids]]
        counts = sparse.csr_array(sparse.hstack(blocks, "csr", np.float32))
        counts.data = 1 + np.log(counts.data)
        return cls(statistics.to_numpy(float), counts)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.statistics[rows], self.term_frequencies[rows])


def fit(inputs: Inputs, targets: np.ndarray, groups: np.ndarray, seed: int) -> Arrays:
    """Return the arrays of one member. `groups` is unused, as there is no validation split."""
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.linear_model import Ridge

    table = pd.DataFrame(inputs.statistics)
    std = table.std(ddof=0).fillna(0).to_numpy()
    term_ids = inputs.term_frequencies.indices
    row_counts = np.bincount(term_ids, minlength=_BLOCK_COUNT * _BUCKET_COUNT)
    arrays = {
        "centre": table.mean().fillna(0).to_numpy(),
        "factor": np.divide(1, std, out=np.zeros_like(std), where=std > 1e-12),
        "idf": (1 + np.log((1 + len(targets)) / (1 + row_counts))).astype(np.float32),
    }
    scaled = _scale_statistics(inputs, arrays)
    ridge = Ridge(_L2_STRENGTH, tol=1e-3).fit(_build_design_matrix(inputs, scaled, arrays), targets)
    should_subsample = len(targets) > _MAX_ROWS_PER_TREE
    forest = ExtraTreesRegressor(
        _TREE_COUNT,
        min_samples_leaf=min(_MIN_LEAF_SIZE, 1 + len(targets) // 20),
        max_features=_FEATURE_FRACTION,
        bootstrap=should_subsample,
        max_samples=_MAX_ROWS_PER_TREE if should_subsample else None,
        random_state=seed,
    )
    trees = [tree.tree_ for tree in forest.fit(scaled, targets).estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children = [np.column_stack([tree.children_left, tree.children_right]) for tree in trees]
    return arrays | {
        "weights": ridge.coef_.astype(np.float32),
        "intercept": np.array(ridge.intercept_),
        "roots": roots,
        "children": np.vstack(list(map(np.add, children, roots, strict=True)), dtype="i"),
        # Negative at a leaf.
        "features": np.concatenate([tree.feature for tree in trees], dtype="i"),
        "thresholds": np.concatenate([tree.threshold for tree in trees], dtype="f"),
        "values": np.concatenate([tree.value.ravel() for tree in trees], dtype="f"),
    }


def predict(inputs: Inputs, members: list[Arrays], subsets: list[np.ndarray]) -> list[np.ndarray]:
    """Return the predictions of each of `members` for its row indices in `subsets`."""
    return list(map(_predict_member, (inputs[rows] for rows in subsets), members, strict=True))


def _predict_member(inputs: Inputs, arrays: Arrays) -> np.ndarray:
    if not len(inputs.statistics):
        return np.zeros(0)
    scaled = _scale_statistics(inputs, arrays)
    linear = _build_design_matrix(inputs, scaled, arrays) @ arrays["weights"] + arrays["intercept"]
    # scikit-learn can store trees only by pickling, so they are traversed here.
    nodes = np.tile(arrays["roots"], len(scaled))
    active = np.arange(len(nodes))
    while len(active := active[arrays["features"][nodes[active]] >= 0]):
        parents = nodes[active]
        values = scaled[active // len(arrays["roots"]), arrays["features"][parents]]
        nodes[active] = arrays["children"][parents, (values > arrays["thresholds"][parents]) * 1]
    return (linear + arrays["values"][nodes].reshape(len(scaled), -1).mean(axis=1)) / 2


def _count_hashed_terms(texts: Iterable[str], **options: Any) -> sparse.csr_array:
    hasher = HashingVectorizer(n_features=_BUCKET_COUNT, alternate_sign=False, norm=None, **options)
    return sparse.csr_array(hasher.transform(texts))


def _count_character_ngrams(texts: Iterable[str]) -> sparse.csr_array:
    """Return the hashed character 2- to 4-gram counts of `texts`, computed per distinct word."""
    word_lists = [text.split() or [""] for text in texts]
    word_ids, words = pd.factorize(np.array([*chain.from_iterable(word_lists)], object))
    row_ends = np.cumsum([0, *map(len, word_lists)])
    word_counts = sparse.csr_array((np.ones(len(word_ids)), word_ids, row_ends))
    ngram_counts = _count_hashed_terms(words, analyzer="char_wb", ngram_range=(2, 4))
    return (word_counts @ ngram_counts).sorted_indices()


def _scale_statistics(inputs: Inputs, arrays: Arrays) -> np.ndarray:
    values = np.arcsinh((inputs.statistics - arrays["centre"]) * arrays["factor"])
    return np.nan_to_num(values).astype(np.float32)


def _build_design_matrix(inputs: Inputs, scaled: np.ndarray, arrays: Arrays) -> sparse.csr_array:
    tf_idf = inputs.term_frequencies @ sparse.diags_array(arrays["idf"])
    starts = range(0, tf_idf.shape[1], _BUCKET_COUNT)
    blocks = [normalize(tf_idf[:, start : start + _BUCKET_COUNT]) for start in starts]
    return sparse.hstack([sparse.csr_array(scaled * _STATISTICS_WEIGHT), *blocks], "csr")
