"""The training of the default model: a linear model, plus a correction by the deep layers.

TensorFlow is imported only to train the deep layers or to export the network.
"""

from collections.abc import Mapping

import numpy as np
from scipy import sparse

from nodeele.corpus.corpus import Corpus
from nodeele.corpus.external_scores import compute_score_ranges
from nodeele.features.extraction import WORD_BUCKET_COUNT, Features
from nodeele.features.feature_sets import FeatureSet
from nodeele.models import training
from nodeele.models.calibration import ModelJudge, compute_residuals
from nodeele.models.examples import Examples, compute_genre_key
from nodeele.models.judge import compute_source_hashes
from nodeele.models.learners import prepare_training_data, select_predictive_scores
from nodeele.models.linear import LinearModel
from nodeele.models.network.batching import WINDOW_SIZE
from nodeele.models.network.inference import OnnxScorer
from nodeele.models.solver import fit_linear_model
from nodeele.models.storage import Provenance, StoredModel
from nodeele.models.training import MIN_DEEP_Z_SCORE, FitResult, SmoteDecision, TrainingSet
from nodeele.options import TrainingOptions
from nodeele.parallel.local import limit_blas_threads
from nodeele.progress import Progress, ProgressCounter
from nodeele.registry import IMPORT_LOCK
from nodeele.version import __version__

# From either of these sizes, the deep layers are trained without screening.
_MIN_UNSCREENED_PAIRS, _MIN_UNSCREENED_TOKENS = 500, 100_000
# An effect that reaches `MIN_DEEP_Z_SCORE` on a fifth of the pairs reaches about 6.7 on all.
_MIN_SCREENING_Z_SCORE = 5.0
_SKIP_BIGRAM_BUCKETS = 1 << 18


def fit_nodeele(training_set: TrainingSet, with_lstm: bool = True) -> FitResult:
    """Fit the linear model on `training_set`, plus deep layers if they reduce validation loss."""
    result = training_set.fit_model(fit_linear_model)
    if not should_train_deep_layers(training_set, result.held_out_margins):
        return result
    with IMPORT_LOCK:
        from nodeele.models.network.training import fit_deep_layers

    return fit_deep_layers(training_set, result, with_lstm) or result


def fit_nodeele_without_lstm(training_set: TrainingSet) -> FitResult:
    return fit_nodeele(training_set, with_lstm=False)


def should_train_deep_layers(training_set: TrainingSet, linear_margins: np.ndarray) -> bool:
    """Return whether the deep layers could improve on the held-out `linear_margins`.

    On a few hundred pairs, importing TensorFlow and training takes longer than all other steps,
    and only a strong effect could pass validation. A score test on the residuals detects those.
    """
    examples, features, layout = training_set.examples, training_set.features, training_set.layout
    is_decisive = training_set.is_decisive
    if not training_set.inner_splits:
        return False
    is_validation = training_set.inner_splits[0].is_validation & is_decisive
    # The z-score from n sources is at most the square root of n.
    if len(np.unique(examples.source_ids[is_validation])) <= MIN_DEEP_Z_SCORE**2:
        return False
    rows = training_set.rows[is_decisive]
    token_count = features.token_counts[rows.translation_indices].sum()
    if len(rows) >= _MIN_UNSCREENED_PAIRS or token_count >= _MIN_UNSCREENED_TOKENS:
        return True
    residuals = np.nan_to_num(compute_residuals(linear_margins, examples)[is_decisive])
    _, source_indices = np.unique(examples.source_ids[is_decisive], return_inverse=True)
    residuals_by_source = sparse.csr_array((residuals, (source_indices, np.arange(len(rows)))))

    # The LSTM could learn that one word precedes another.
    first, second = (_find_skip_bigrams(features, side) for side in rows.translation_indices.T)
    # The dense layer could learn an interaction between a difference and another feature.
    matrix_h = rows.values[:, layout.is_in_matrix_h]
    is_difference = layout.swap_signs[layout.is_in_matrix_h] < 0
    factors = np.hstack([matrix_h[:, ~is_difference], abs(matrix_h[:, is_difference])])
    interactions = matrix_h[:, is_difference, None] * (factors - factors.mean(axis=0))[:, None]
    for candidates in (first - second, interactions.reshape(len(rows), -1)):
        terms = residuals_by_source @ candidates
        if (terms.sum(axis=0) ** 2 > _MIN_SCREENING_Z_SCORE**2 * (terms * terms).sum(axis=0)).any():
            return True
    return False


def _find_skip_bigrams(features: Features, text_indices: np.ndarray) -> sparse.csr_array:
    """Return a binary matrix of skip-bigrams, with a row for each of `text_indices`."""
    word_ids = np.concatenate([features.token_ids[i][:, 0] for i in text_indices], dtype=np.int64)
    row_indices = np.repeat(np.arange(len(text_indices)), features.token_counts[text_indices])
    flat_indices = []
    for gap in range(1, WINDOW_SIZE):
        pair_ids = word_ids[:-gap] * (WORD_BUCKET_COUNT - 1) + word_ids[gap:]
        buckets = pair_ids % _SKIP_BIGRAM_BUCKETS
        is_same_text = row_indices[:-gap] == row_indices[gap:]
        flat_indices.append((row_indices[gap:] * _SKIP_BIGRAM_BUCKETS + buckets)[is_same_text])
    sorted_indices = np.sort(np.concatenate(flat_indices))
    distinct_indices = sorted_indices[np.diff(sorted_indices, prepend=-1) > 0]
    entries = np.ones(len(distinct_indices)), np.divmod(distinct_indices, _SKIP_BIGRAM_BUCKETS)
    return sparse.csr_array(entries, shape=(len(text_indices), _SKIP_BIGRAM_BUCKETS))


def train_model(
    corpus: Corpus, feature_set: FeatureSet, options: TrainingOptions, progress: Progress
) -> tuple[StoredModel, list[str]]:
    """Train the default model on the judged pairs of `corpus`, and export it to ONNX.

    Args:
        corpus: The pairs, of which those without a judgment are ignored.
        feature_set: The features, external scores, glossary and encoder to use.
        options: The source of `smote`, `from_scratch` and `seed`.
        progress: The progress callback.

    Returns:
        The model, and notes on its training.

    Raises:
        InputError: There are too few decisive pairs, or their labels appear reversed.
        FloatingPointError: Training produced non-finite weights.
    """
    data, seed = prepare_training_data(corpus, feature_set, progress), options.seed
    corpus, examples, score_names = data.corpus, data.examples, feature_set.scores
    smote_decision = training.decide_smote(options.smote, corpus, examples)
    use_smote = smote_decision is SmoteDecision.USED
    prior, prior_note = training.choose_prior(feature_set, options.from_scratch)

    steps = ProgressCounter("Training and exporting", 2, progress)
    # Invalid input is rejected above, without the delay of importing TensorFlow.
    with IMPORT_LOCK:
        from nodeele.models.network import training as network

    with limit_blas_threads():
        training_set = TrainingSet(examples, feature_set.features, use_smote, seed, prior)
        if score_names:
            used_scores = select_predictive_scores(training_set, score_names)
            training_set = training_set.append_scores(score_names, used_scores)
        result = training_set.fit_model(fit_nodeele)
    steps.add_steps()
    judge, layout = training_set.fit_judge(fit_nodeele), training_set.layout
    linear_model = training_set.fit_model(fit_linear_model).scorer
    has_deep_layers = result.scorer is not linear_model
    if isinstance(result.scorer, network.NetworkScorer):
        tensors = result.scorer.weights
    else:
        tensors = network.create_linear_network_weights(linear_model, layout, seed)
    weights = {name: np.asarray(tensor) for name, tensor in tensors.items()}
    _require_finite_parameters(judge, linear_model, weights)
    scorer = OnnxScorer(network.export_onnx(layout, weights), layout, linear_model, has_deep_layers)
    steps.add_steps()

    glossary, used_scores = feature_set.glossary, list(judge.used_scores)
    settings = {**examples.features.signature, **feature_set.signature}
    provenance = Provenance(
        signature={"version": __version__, **settings, "seed": int(seed)},
        language_pairs=corpus.language_pairs,
        genres=corpus.genres,
        decisive_pairs=int(examples.is_decisive.sum()),
        sources=training_set.source_count,
        smote=use_smote,
        validation_accuracy=_compute_accuracy(result.held_out_margins, training_set.examples),
        deep_layers_used=has_deep_layers,
        glossary_terms=len(glossary.entries) if glossary else 0,
        scores=list(score_names),
        used_scores=used_scores,
        score_ranges=compute_score_ranges(examples.scores, score_names, used_scores),
        reads_reference=feature_set.reads_reference,
        encoder=feature_set.encoder,
        started_from=prior.name if prior else "",
        adapted_genres=[g for g in corpus.genres if compute_genre_key(g) in linear_model.by_genre],
    )
    hashes = np.unique(compute_source_hashes(corpus.pairs["source"].unique()))
    hashes = np.union1d(hashes, prior.source_hashes) if prior else hashes
    notes = [*data.notes, smote_decision.format_note(), prior_note, *_list_model_notes(provenance)]
    scaler, calibration = judge.scaler, judge.calibration
    return StoredModel(scaler, scorer, calibration, weights, provenance, hashes, glossary), notes


def _require_finite_parameters(
    judge: ModelJudge, linear_model: LinearModel, network_weights: Mapping[str, np.ndarray]
) -> None:
    """Raise `FloatingPointError` if `judge`, `linear_model` or `network_weights` is non-finite."""
    arrays = {
        **network_weights,
        "the linear weights": np.concatenate([*map(np.concatenate, linear_model.weight_sets)]),
        "the scaler": np.concatenate([judge.scaler.centre, judge.scaler.factor]),
        "the calibration": np.array([*vars(judge.calibration).values()]),
    }
    if names := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise FloatingPointError(f"Training produced non-finite values in {', '.join(names)}.")


def _compute_accuracy(held_out_margins: np.ndarray, examples: Examples) -> float | None:
    agreement = examples.compute_agreement(held_out_margins)[examples.is_decisive]
    return None if np.isnan(agreement).all() else float(1 + np.nanmean(agreement)) / 2


def _list_model_notes(provenance: Provenance) -> list[str]:
    notes = []
    if genres := provenance.adapted_genres:
        notes.append(
            f"These genres got weights of their own, which apply where the input names them: "
            f"{', '.join(genres)}."
        )
    if unused_scores := [name for name in provenance.scores if name not in provenance.used_scores]:
        notes.append(
            f"These scores add nothing clear here, and get no weight: {', '.join(unused_scores)}. "
            "Train without them, and the judge will not ask for them."
        )
    if not provenance.held_out_accuracy.is_above_chance:
        notes.append(
            "The held-out pairs do not show this judge to be better than chance, so `compare` will "
            "give no verdict with it. Judge more sources, and check it with `nodeele cv`."
        )
    return notes
