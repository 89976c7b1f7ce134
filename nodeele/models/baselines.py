"""The trained baselines: logistic regression, and the paper's random forest and SVM.

Each fit function tunes its hyperparameters on the inner splits, and returns an antisymmetric
scorer: swapping the sides of a pair negates its margin.
"""

from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np
from scipy.optimize import minimize
from sklearn import config_context
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from nodeele.features.extraction import Features
from nodeele.models import MODELS
from nodeele.models.calibration import Scorer
from nodeele.models.examples import ScaledRows
from nodeele.models.linear import LinearExplainer, LinearModel, LinearWeights
from nodeele.models.training import FitResult, SearchGrid, TrainingSet
from nodeele.parallel.local import raise_if_cancelled

# These are divided by the number of sources, not of pairs: the pairs of one source are correlated.
_L2_STRENGTHS = SearchGrid((800, 250, 80, 25, 8, 2.5, 0.8, 0.25, 0.08), initial=25)
_LOGISTIC_TUNING_BUDGET = 150_000

_TREE_COUNT, _TUNING_TREE_COUNT = 200, 40
_FOREST_TUNING_BUDGET = 1000
# The pairs of one segment are near duplicates, so small bootstrap samples work best.
_MAX_ROWS_PER_TREE = 2000
_LEAF_SIZES = SearchGrid((1, 3, 8, 20, 50), initial=8)
_BINS_PER_DEVIATION = 10

_SVM_TUNING_BUDGET, _MAX_SVM_TUNING_ROWS = 10_000, 5000
_LANDMARK_COUNT = 400
# C times the number of pairs per source.
_COSTS = SearchGrid((0.025, 0.075, 0.25, 0.75, 2.5, 7.5, 25.0, 250.0), initial=0.75)
# The RBF kernel's gamma times the number of feature differences.
_GAMMAS = SearchGrid((0.1, 0.3, 1.0, 3.0), initial=0.3)


@dataclass(frozen=True)
class _LogisticScorer:
    weights: np.ndarray

    def __call__(self, rows: ScaledRows, features: Features) -> np.ndarray:
        return rows.values[:, : len(self.weights)] @ self.weights


def compute_alternating_signs(rows: ScaledRows) -> tuple[np.ndarray, np.ndarray]:
    """Return a sign for each of `rows`, and the alternating 0 and 1 targets that result.

    For an antisymmetric model this equals training on both orders of each pair, at half the cost,
    and both classes are always present.
    """
    target = np.arange(len(rows)) % 2
    return np.where(rows.target == target, 1, -1).astype(np.float32), target


def fit_logistic(training_set: TrainingSet) -> FitResult:
    """Return a logistic regression over the feature differences of `training_set`."""
    splits = training_set.select_inner_splits(_LOGISTIC_TUNING_BUDGET)

    def fit_scorer(rows: ScaledRows, strength: float) -> _LogisticScorer:
        # By antisymmetry, the intercept and the weights of the means are 0.
        signs, target = compute_alternating_signs(rows)
        cost = 1 / (strength / training_set.source_count * len(rows))
        model = LogisticRegression(C=cost, fit_intercept=False, max_iter=1000)
        model.fit(rows.values[:, : training_set.layout.difference_count] * signs[:, None], target)
        return _LogisticScorer(model.coef_[0].astype(np.float32))

    def predict_margins(strength: float) -> np.ndarray:
        scorers = (fit_scorer(training_set.get_training_rows(s), strength) for s in splits)
        return training_set.predict_held_out_margins(scorers, splits)

    strength, margins = training_set.tune_hyperparameter(_L2_STRENGTHS, predict_margins)
    scorer = fit_scorer(training_set.get_training_rows(), strength)
    weights = LinearWeights.from_zeros(len(scorer.weights))
    weights.features[: len(scorer.weights)] = scorer.weights
    explainer = LinearExplainer(LinearModel(weights), has_residual=False)
    return FitResult(scorer, margins, explainer=explainer)


def _quantise_values(values: np.ndarray) -> np.ndarray:
    """Return `values` quantised to bin indices, rounded away from 0 to preserve the signs."""
    return np.copysign(np.ceil(abs(values) * _BINS_PER_DEVIATION), values)


def fit_forest(training_set: TrainingSet) -> FitResult:
    """Return a random forest that is trained on both orders of each pair of `training_set`."""
    layout, seed = training_set.layout, training_set.seed
    splits = training_set.select_inner_splits(_FOREST_TUNING_BUDGET)[:2]

    def score_rows(forest: RandomForestClassifier, rows: ScaledRows, _: Features) -> np.ndarray:
        values = _quantise_values(rows.append_swapped_rows(layout).values)
        probabilities, swapped_probabilities = np.split(forest.predict_proba(values)[:, 1], 2)
        return probabilities - swapped_probabilities

    def fit_scorer(rows: ScaledRows, leaf_size: int, tree_count: int) -> Scorer:
        rows = rows.sample_rows(MODELS["rf"].max_pairs, seed)
        forest = RandomForestClassifier(
            tree_count,
            # The trees must still be able to split a very small training set.
            min_samples_leaf=min(leaf_size, max(1, len(rows) // 4)),
            max_samples=min(_MAX_ROWS_PER_TREE, 2 * len(rows)),
            random_state=seed,
        )
        rows = rows.append_swapped_rows(layout)
        # On few pairs, validating the parameters of a tree takes as long as fitting it.
        with config_context(assume_finite=True, skip_parameter_validation=True):
            forest.fit(_quantise_values(rows.values), rows.target.astype(int))
        return partial(score_rows, forest)

    def predict_margins(leaf_size: int) -> np.ndarray:
        row_sets = map(training_set.get_training_rows, splits)
        scorers = (fit_scorer(rows, leaf_size, _TUNING_TREE_COUNT) for rows in row_sets)
        return training_set.predict_held_out_margins(scorers, splits)

    leaf_size, margins = training_set.tune_hyperparameter(_LEAF_SIZES, predict_margins)
    return FitResult(fit_scorer(training_set.get_training_rows(), leaf_size, _TREE_COUNT), margins)


def _compute_kernel(
    landmarks: np.ndarray, difference_count: int, gamma: float, values: np.ndarray
) -> np.ndarray:
    """Return the RBF kernel of `values` with `landmarks`, minus that with swapped `landmarks`."""
    odd_terms = values[:, :difference_count] @ (2 * gamma * landmarks[:, :difference_count].T)
    even_terms = values[:, difference_count:] @ (2 * gamma * landmarks[:, difference_count:].T)
    # Swapping a landmark's sides changes the sign of one term of the squared distance.
    even_terms -= gamma * np.square(values).sum(axis=1)[:, None]
    even_terms -= gamma * np.square(landmarks).sum(axis=1)
    return np.exp(even_terms + odd_terms) - np.exp(even_terms - odd_terms)


class _NystromProblem:
    """A Nyström approximation of the kernel features, computed once for all values of C.

    Nyström's method makes the time linear in the rows. Up to `_LANDMARK_COUNT` rows, it is exact.
    """

    def __init__(self, rows: ScaledRows, training_set: TrainingSet, gamma: float) -> None:
        landmarks = rows.sample_rows(_LANDMARK_COUNT, training_set.seed).values
        column_count = training_set.layout.difference_count
        self._source_count = training_set.source_count
        self._kernel = partial(_compute_kernel, landmarks, column_count, gamma / column_count)
        eigenvalues, eigenvectors = np.linalg.eigh(self._kernel(landmarks))
        self._basis = eigenvectors / np.sqrt(np.where(eigenvalues > 1e-4, eigenvalues, np.inf))
        signs = (2 * rows.target - 1).astype(np.float32)
        self._signed_rows = self._kernel(rows.values) @ self._basis * signs[:, None]

    def fit_scorer(self, cost: float) -> Scorer:
        raise_if_cancelled()
        row_cost = cost * self._source_count / len(self._signed_rows)
        kernel, weights = self._kernel, self._basis @ solve_linear_svm(self._signed_rows, row_cost)
        return lambda rows, features: kernel(rows.values) @ weights


def solve_linear_svm(signed_rows: np.ndarray, cost: float) -> np.ndarray:
    """Return the weights of `LinearSVC(C=cost)` for `signed_rows`: rows times their ±1 labels.

    On dense rows, scikit-learn's solver is 20 times slower.
    """

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        slack = np.maximum(0, 1 - signed_rows @ weights.astype(np.float32))
        loss = weights @ weights / 2 + cost * np.square(slack).sum(dtype=float)
        return loss, weights - 2 * cost * (slack @ signed_rows)

    initial_point, options = np.zeros(signed_rows.shape[1]), {"ftol": 1e-6}
    result = minimize(compute_loss, initial_point, jac=True, method="L-BFGS-B", options=options)
    return result.x.astype(np.float32)


def fit_svm(training_set: TrainingSet) -> FitResult:
    """Return a support vector machine with an RBF kernel, fitted on `training_set`."""
    splits, seed = training_set.select_inner_splits(_SVM_TUNING_BUDGET), training_set.seed

    @lru_cache(maxsize=1)
    def build_problems(gamma: float) -> list[_NystromProblem]:
        row_sets = map(training_set.get_training_rows, splits)
        samples = (rows.sample_rows(_MAX_SVM_TUNING_ROWS, seed) for rows in row_sets)
        return [_NystromProblem(rows, training_set, gamma) for rows in samples]

    @cache
    def predict_margins(gamma: float, cost: float) -> np.ndarray:
        scorers = (problem.fit_scorer(cost) for problem in build_problems(gamma))
        return training_set.predict_held_out_margins(scorers, splits)

    cost, _ = training_set.tune_hyperparameter(_COSTS, partial(predict_margins, _GAMMAS.initial))
    gamma, margins = training_set.tune_hyperparameter(_GAMMAS, lambda g: predict_margins(g, cost))
    rows = training_set.get_training_rows().sample_rows(MODELS["svm"].max_pairs, seed)
    return FitResult(_NystromProblem(rows, training_set, gamma).fit_scorer(cost), margins)
