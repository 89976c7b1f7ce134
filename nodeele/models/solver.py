"""The fit of the default model's linear part: ridge logistic regression centred on the prior.

A few hundred segments support little more than a linear model. A convex solver finds its optimum,
whereas gradient descent from random weights overfits the training sentences first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, softmax

from nodeele.models import linear
from nodeele.models.calibration import compute_loss_z_score
from nodeele.models.examples import NO_GENRE_KEY, ScaledRows
from nodeele.models.linear import LinearExplainer, LinearModel, LinearWeights
from nodeele.models.training import MIN_TRAINING_PAIRS, FitResult, SearchGrid, TrainingSet
from nodeele.parallel.local import raise_if_cancelled

# A rarer n-gram does not generalise, and its weight could reveal words of the corpus.
_MIN_NGRAM_SEGMENTS = 3
# A column with a larger scale is regularised less, and a feature's scale is 1. An external score
# has passed a significance test, and is often more predictive than all features together.
_SCORE_SCALE = 5.0
# The scale of the norm of the difference between two vectors, relative to one n-gram.
_VECTOR_SCALE = 3.5
# The prior standard deviation of a common factor on all initial weights.
_RESCALING_DEVIATION = 0.5

_TUNING_PAIR_BUDGET = 60_000
# The L2 strength on the mean loss is a multiplier times (25 / sources + 300 / pairs).
_L2_SOURCE_COEFFICIENT, _L2_PAIR_COEFFICIENT = 25, 300
# The Gaussian prior and the range of the base-4 logarithm of that multiplier.
_LOG4_PRIOR_MEAN, _LOG4_PRIOR_DEVIATION = 0.7, 1.2
_MIN_LOG4_MULTIPLIER, _MAX_LOG4_MULTIPLIER = -6, 3
# The search stops where the log posterior is this far below its maximum.
_MAX_LOG_POSTERIOR_DROP = 1.5
# Candidate scales of the n-grams and the encoder's vectors.
_TEXT_SCALES = SearchGrid((0.0, 1.0, 2.0, 4.0, 8.0, 16.0), initial=2.0)
# The threshold is high because each genre is a separate test.
_MIN_GENRE_Z_SCORE = 2.5


class DesignMatrix:
    """The inputs of the linear model for `rows`.

    N-grams and vectors have a row for each distinct text, so each text is scored only once.
    """

    def __init__(self, rows: ScaledRows, training_set: TrainingSet) -> None:
        features, self.layout = training_set.features, training_set.layout
        text_indices, inverse_indices = np.unique(rows.translation_indices, return_inverse=True)
        self.first_indices, self.second_indices = inverse_indices.reshape(-1, 2).T
        difference_count = self.layout.difference_count
        self.values = linear.append_saturation_features(rows.values[:, :difference_count])
        self.ngram_counts = linear.compute_ngram_features(features)[text_indices]
        self.vectors = features.vectors[text_indices]
        self.segment_ids = features.reference_indices[text_indices]
        self.target = rows.target.astype(np.float32)

    def compute_margins(self, weights: LinearWeights) -> np.ndarray:
        text_scores = self.ngram_counts @ weights.ngrams + self.vectors @ weights.vectors
        return self.values @ weights.features + self.subtract_sides(text_scores)

    def subtract_sides(self, text_scores: np.ndarray) -> np.ndarray:
        """Return the first text's item of `text_scores` minus the second's, for each pair."""
        return text_scores[self.first_indices] - text_scores[self.second_indices]

    def find_frequent_ngrams(self) -> np.ndarray:
        """Return the columns of `ngram_counts` that occur in at least `_MIN_NGRAM_SEGMENTS`."""
        text_count = len(self.segment_ids)
        coordinates = self.segment_ids, np.arange(text_count)
        membership = sparse.csr_array((np.ones(text_count, np.float32), coordinates))
        segment_counts = np.bincount((membership @ self.ngram_counts).indices)
        return np.flatnonzero(segment_counts >= _MIN_NGRAM_SEGMENTS)


class RidgeSolver:
    """Fits a delta to `initial_weights` by L-BFGS, warm-started from the previous solution.

    With `allows_rescaling`, it also fits a common factor on `initial_weights`.
    """

    def __init__(
        self, design: DesignMatrix, initial_weights: LinearWeights, allows_rescaling: bool
    ) -> None:
        self._design, self._initial_weights = design, initial_weights
        self._initial_margins = design.compute_margins(initial_weights)
        self._rescaling_deviation = _RESCALING_DEVIATION * allows_rescaling
        self._ngram_indices = design.find_frequent_ngrams()
        self._ngram_counts = design.ngram_counts[:, self._ngram_indices]
        self._transposed_counts = self._ngram_counts.T
        self._vectors = design.vectors - design.vectors.mean(axis=0)
        stride = 1 + len(design.target) // 2000
        first, second = design.first_indices[::stride], design.second_indices[::stride]
        squared_norms = np.square(self._vectors[first] - self._vectors[second]).sum(axis=1)
        self._vector_scale = _VECTOR_SCALE / (np.sqrt(squared_norms.mean()) or np.inf)
        column_counts = [len(design.layout.compared_indices), len(design.layout.score_names)]
        self._feature_scales = np.tile(np.repeat([1, _SCORE_SCALE], column_counts), 2)
        # The parameters are the rescaling, and the deltas for features, n-grams and vectors.
        sizes = map(len, (initial_weights.features, self._ngram_indices, initial_weights.vectors))
        *self._split_indices, parameter_count = np.cumsum([1, *sizes])
        self._solution = np.zeros(parameter_count)

    def fit_weight_delta(self, l2_strength: float, text_scale: float) -> LinearWeights:
        """Return the fitted weights for `l2_strength` and `text_scale`, minus `initial_weights`."""
        factor_scale = self._rescaling_deviation * np.sqrt(l2_strength * len(self._design.target))
        ngram_scales = np.full(len(self._ngram_indices), text_scale)
        vector_scales = np.full(self._vectors.shape[1], text_scale * self._vector_scale)
        scales = np.concatenate([[factor_scale], self._feature_scales, ngram_scales, vector_scales])

        def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            raise_if_cancelled()
            loss, gradient = self._compute_loss_and_gradient((point * scales).astype(np.float32))
            return loss + l2_strength / 2 * point @ point, gradient * scales + l2_strength * point

        initial_point = np.divide(self._solution, scales, np.zeros_like(scales), where=scales > 0)
        result = minimize(compute_objective, initial_point, jac=True, method="L-BFGS-B", tol=1e-5)
        self._solution = result.x * scales
        parameters = self._solution.astype(np.float32)
        rescaling, features, frequent_ngrams, vectors = np.split(parameters, self._split_indices)
        ngrams = np.zeros(linear.NGRAM_BUCKETS, np.float32)
        ngrams[self._ngram_indices] = frequent_ngrams
        delta = LinearWeights(features, ngrams, vectors)
        return delta.add_weights(self._initial_weights, rescaling[0])

    def _compute_loss_and_gradient(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        design, (_, ngram_start, vector_start) = self._design, self._split_indices
        text_scores = self._ngram_counts @ parameters[ngram_start:vector_start]
        text_scores = text_scores + self._vectors @ parameters[vector_start:]
        logits = design.values @ parameters[1:ngram_start]
        logits = logits + (1 + parameters[0]) * self._initial_margins
        logits += design.subtract_sides(text_scores)
        errors = (expit(logits) - design.target) / len(logits)
        first_errors = np.bincount(design.first_indices, errors, len(text_scores))
        second_errors = np.bincount(design.second_indices, errors, len(text_scores))
        text_errors = (first_errors - second_errors).astype(np.float32)
        pair_gradients = [errors @ self._initial_margins], errors @ design.values
        text_gradients = self._transposed_counts @ text_errors, text_errors @ self._vectors
        loss = _sum_log_loss(logits, design.target) / len(logits)
        return loss, np.concatenate([*pair_gradients, *text_gradients])


def _sum_log_loss(logits: np.ndarray, target: np.ndarray) -> float:
    # np.logaddexp takes several times as long.
    softplus = np.maximum(logits, 0) + np.log1p(np.exp(-abs(logits)))
    return float((softplus - target * logits).sum(dtype=float))


@dataclass(frozen=True)
class LinearFitResult(FitResult):
    """A `FitResult` with `inner_model`, fitted without the first inner split's validation pairs."""

    scorer: LinearModel
    inner_model: LinearModel


def fit_linear_model(training_set: TrainingSet) -> LinearFitResult:
    """Fit shared weights on `training_set`, plus per-genre weights that reduce held-out loss."""
    initial_weights, examples = training_set.create_initial_weights(), training_set.examples
    split_count = len(training_set.select_inner_splits(_TUNING_PAIR_BUDGET))
    search = _RegularisationSearch(training_set, [initial_weights] * (split_count + 1))
    deltas, margins = search.fit_weight_deltas()
    shared_weights, deltas_by_genre = [initial_weights.add_weights(d) for d in deltas], {}
    for genre_key in _list_genre_keys(training_set):
        search = _RegularisationSearch(training_set, shared_weights, genre_key)
        if not search.has_lower_loss_than(margins):
            continue
        deltas, genre_margins = search.fit_weight_deltas()
        if compute_loss_z_score(genre_margins, margins, examples) >= _MIN_GENRE_Z_SCORE:
            deltas_by_genre[genre_key] = deltas
            margins = np.where(search.is_included, genre_margins, margins)
    inner_model, model = (
        LinearModel(shared_weights[index], {key: d[index] for key, d in deltas_by_genre.items()})
        for index in (0, -1)
    )
    is_logit, explainer = training_set.prior is not None, LinearExplainer(model, has_residual=True)
    return LinearFitResult(model, margins, inner_model, is_logit=is_logit, explainer=explainer)


def _list_genre_keys(training_set: TrainingSet) -> list[int]:
    """Return the genre keys of `training_set` with enough pairs, or none for a single genre."""
    genre_keys = training_set.examples.genre_keys[training_set.is_decisive]
    keys, pair_counts = np.unique(genre_keys, return_counts=True)
    is_eligible = (pair_counts >= MIN_TRAINING_PAIRS) & (keys != NO_GENRE_KEY)
    return keys[is_eligible].tolist() if len(keys) > 1 else []


@dataclass
class _RegularisationSearch:
    """Tunes the L2 strength and the text feature scale on the inner splits.

    Attributes:
        training_set: The pairs and their inner splits.
        initial_weights: One set for each inner split in use, and a last one for all pairs.
        genre_key: The genre to restrict the pairs to, if any.
    """

    training_set: TrainingSet
    initial_weights: Sequence[LinearWeights]
    genre_key: int | None = None

    def __post_init__(self) -> None:
        training_set, examples = self.training_set, self.training_set.examples
        self.is_included = (self.genre_key is None) | (examples.genre_keys == self.genre_key)
        source_ids = examples.source_ids[training_set.is_decisive & self.is_included]
        source_count, pair_count = len(np.unique(source_ids)), len(source_ids)
        strength = _L2_SOURCE_COEFFICIENT / source_count + _L2_PAIR_COEFFICIENT / pair_count
        self._base_l2_strength = strength / training_set.effective_sample_fraction
        # The pairs of one source are correlated, so their likelihood is tempered.
        self._likelihood_weight = min(1.0, np.sqrt(2 * source_count / pair_count))
        splits = training_set.inner_splits[: len(self.initial_weights) - 1]
        row_sets = map(training_set.get_training_rows, splits)
        self._solvers = list(map(self._create_solver, row_sets, self.initial_weights, strict=False))
        masks = self._validation_masks = [s.is_validation & self.is_included for s in splits]
        self._validation_designs = [DesignMatrix(training_set.rows[m], training_set) for m in masks]
        self._results: dict[tuple[float, float], tuple[list[LinearWeights], np.ndarray]] = {}

    def has_lower_loss_than(self, baseline_margins: np.ndarray) -> bool:
        """Return whether an untuned fit has a lower held-out loss than `baseline_margins`."""
        baseline_loss = self._compute_loss(np.where(self.is_included, baseline_margins, np.nan))
        return self._compute_loss(self._fit_inner_splits(1)[1]) < baseline_loss

    def fit_weight_deltas(self) -> tuple[list[LinearWeights], np.ndarray]:
        """Return a tuned delta for each of `initial_weights`, and the held-out margins."""
        log4_multiplier = self._estimate_log4_l2_multiplier()
        text_scale, margins = self.training_set.tune_hyperparameter(
            _TEXT_SCALES, lambda scale: self._fit_inner_splits(log4_multiplier, scale)[1]
        )
        inner_deltas, _ = self._fit_inner_splits(log4_multiplier, text_scale)
        # This frees their design matrices before the largest one is built.
        self._solvers.clear()
        rows = self.training_set.get_training_rows()
        solver = self._create_solver(rows, self.initial_weights[-1])
        return [*inner_deltas, self._fit_delta(solver, log4_multiplier, text_scale)], margins

    def _estimate_log4_l2_multiplier(self) -> float:
        """Return the posterior mean of log4 of the L2 multiplier, rounded to 0.25.

        The posterior mode has a high variance on small training sets.
        """

        def compute_log_posterior(value: int) -> float:
            loss = self._compute_loss(self._fit_inner_splits(value)[1])
            prior_z_score = (value - _LOG4_PRIOR_MEAN) / _LOG4_PRIOR_DEVIATION
            return -self._likelihood_weight * loss - prior_z_score**2 / 2

        log_posteriors = {value: compute_log_posterior(value) for value in (1, 0)}
        for value, step in ((0, -1), (1, 1)):
            while _MIN_LOG4_MULTIPLIER < value < _MAX_LOG4_MULTIPLIER:
                if log_posteriors[value] < max(log_posteriors.values()) - _MAX_LOG_POSTERIOR_DROP:
                    break
                value += step
                log_posteriors[value] = compute_log_posterior(value)
        return round(4 * float(softmax([*log_posteriors.values()]) @ [*log_posteriors])) / 4

    def _fit_inner_splits(
        self, log4_multiplier: float, text_scale: float = _TEXT_SCALES.initial
    ) -> tuple[list[LinearWeights], np.ndarray]:
        """Return each inner split's delta and the held-out margins, memoised by the arguments."""
        if (key := (log4_multiplier, text_scale)) not in self._results:
            deltas = [self._fit_delta(solver, *key) for solver in self._solvers]
            margins = np.full(len(self.is_included), np.nan)
            for index, design in enumerate(self._validation_designs):
                weights = self.initial_weights[index].add_weights(deltas[index])
                margins[self._validation_masks[index]] = design.compute_margins(weights)
            self._results[key] = deltas, margins
        return self._results[key]

    def _fit_delta(
        self, solver: RidgeSolver | None, log4_multiplier: float, text_scale: float
    ) -> LinearWeights:
        if solver is None:
            return LinearWeights(*map(np.zeros_like, self.initial_weights[0]))
        return solver.fit_weight_delta(self._base_l2_strength * 4**log4_multiplier, text_scale)

    def _create_solver(self, rows: ScaledRows, weights: LinearWeights) -> RidgeSolver | None:
        """Return a `RidgeSolver` initialised with `weights`, or None if `rows` are all excluded."""
        training_set = self.training_set
        if self.genre_key is not None:
            rows = rows[rows.genre_keys == self.genre_key]
        if not len(rows):
            return None
        # A genre's initial weights were fitted on these rows, so the factor would be too high.
        # After SMOTE it would be too low, if the weights correctly favour the better system.
        allows_rescaling = self.genre_key is None and training_set.effective_sample_fraction == 1
        return RidgeSolver(DesignMatrix(rows, training_set), weights, allows_rescaling)

    def _compute_loss(self, margins: np.ndarray) -> float:
        is_usable = self.training_set.is_decisive & ~np.isnan(margins)
        return _sum_log_loss(margins[is_usable], self.training_set.examples.target[is_usable])
