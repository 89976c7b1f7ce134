"""Cross-validation of judges on a corpus: the pipeline and its result."""

from collections import Counter
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from nodeele.corpus.agreement import Agreement, compute_agreement_by_genre
from nodeele.corpus.corpus import MIN_RELIABLE_PAIRS, Corpus
from nodeele.corpus.identity import compute_pairs_digest
from nodeele.errors import InputError, Parameter
from nodeele.evaluation import classification, folds
from nodeele.evaluation.classification import AccuracyDifference, ClassificationMetrics, GroundTruth
from nodeele.evaluation.folds import NO_SCORES_SUFFIX, NO_SMOTE_SUFFIX, FoldResults, FoldRunner
from nodeele.evaluation.splits import Fold, Split, create_split
from nodeele.evaluation.statistics import SUFFICIENT_DOCUMENT_COUNT, Estimate
from nodeele.features.feature_sets import FeatureSet
from nodeele.models import MODELS, get_model_spec
from nodeele.models.learners import USUAL_WINNER, TrainingData, prepare_training_data
from nodeele.models.training import MIN_TRAINING_PAIRS, SmoteDecision, choose_prior
from nodeele.options import CrossValidationOptions
from nodeele.progress import Progress, ignore_progress
from nodeele.version import __version__


@dataclass(frozen=True)
class CrossValidationResult:
    """The result of `run_cross_validation`, and the input of its report. Properties are derived.

    Attributes:
        signature: The versions, options and data digest that determine the result.
        split_description: The kind and number of the folds, as a phrase.
        subject: The model that is tested against each of the others.
        data: The judged pairs without repeats, with their features and metric scores.
        truth: Their human labels.
        fold_results: The out-of-fold predictions of every judge.
        metrics_by_model: The metrics of every judge on all pairs.
        prediction_table: A row for each judged pair, with its fold and each model's probability.
        subject_metrics_without_smote: The metrics of the subject's SMOTE ablation: overall under
            None, and by genre if several. It is None until `add_smote_ablation` fills it.
        runner: The fold runner, for `add_smote_ablation`.
        test_folds: The folds of the split.
        learning_curve: The subject's learning curve, if it was requested.
        notes: Notes for the report.
    """

    signature: dict[str, str | int]
    split_description: str
    subject: str
    data: TrainingData
    truth: GroundTruth
    fold_results: FoldResults
    metrics_by_model: dict[str, ClassificationMetrics]
    prediction_table: pd.DataFrame
    learning_curve: folds.LearningCurve | None
    notes: tuple[str, ...]
    runner: FoldRunner
    test_folds: list[Fold]
    subject_metrics_without_smote: dict[str | None, ClassificationMetrics] | None = None

    @property
    def judged_pair_count(self) -> int:
        return len(self.truth.outcomes)

    @property
    def decisive_pair_count(self) -> int:
        return int(self.truth.is_decisive.sum())

    @cached_property
    def side_names(self) -> tuple[str, ...]:
        """The classes of `f1_a` and `f1_b`: the system names if there are two, else A and B."""
        corpus = self.data.corpus
        return ("A", "B") if corpus.is_first_system_a is None else tuple(corpus.systems)

    @property
    def subject_predictions(self) -> classification.Predictions:
        return self.fold_results.predictions[self.subject]

    @cached_property
    def metrics_by_genre(self) -> dict[str, dict[str, ClassificationMetrics]]:
        """`metrics_by_model` for each genre. Empty if the corpus has no `genre` values."""
        corpus = self.data.corpus
        genres = [] if corpus.genres == [""] else corpus.genres
        masks = {genre: (corpus.pairs["genre"] == genre).to_numpy() for genre in genres}
        return {g: _compute_all_metrics(self.fold_results, self.truth, masks[g]) for g in genres}

    @cached_property
    def accuracy_differences(self) -> dict[str, AccuracyDifference]:
        """The paired accuracy test of `subject` against each other judge, by judge name."""
        # `score_gains` tests the score ablations, so they do not enter this Holm correction.
        excluded_names = {self.subject, *self._find_ablations(NO_SCORES_SUFFIX).values()}
        predictions = self.fold_results.predictions
        baselines = {name: predictions[name] for name in predictions if name not in excluded_names}
        return classification.compare_accuracies(self.subject_predictions, baselines, self.truth)

    @cached_property
    def score_gains(self) -> dict[str, AccuracyDifference]:
        """The paired accuracy test of each model against its ablation without score features."""
        predictions, gains = self.fold_results.predictions, dict[str, AccuracyDifference]()
        for name, ablation in self._find_ablations(NO_SCORES_SUFFIX).items():
            baseline = {name: predictions[ablation]}
            gains |= classification.compare_accuracies(predictions[name], baseline, self.truth)
        return gains

    @property
    def smote_ablations(self) -> dict[str, str]:
        """With `smote="both"`, the name of each model's ablation without SMOTE."""
        return self._find_ablations(NO_SMOTE_SUFFIX)

    @property
    def ablation_names(self) -> set[str]:
        """The names of the ablation runs: those without SMOTE and those without score features."""
        return {*self.smote_ablations.values(), *self._find_ablations(NO_SCORES_SUFFIX).values()}

    @property
    def best_metric(self) -> str | None:
        """The name of the metric or score column with the smallest accuracy gap to `subject`."""
        differences = self.accuracy_differences
        names = differences.keys() - {USUAL_WINNER, *self.fold_results.model_names}
        return min(sorted(names), key=lambda name: differences[name].lead, default=None)

    @cached_property
    def system_summaries(self) -> dict[str | None, dict[str, classification.SystemSummary]]:
        """The summary of each MT system: overall under None, and by genre if several.

        Unnamed systems are identified by their side, unless the side reveals the label.
        """
        corpus = self.data.corpus
        is_winner_first = any(origin.is_winner_first for origin in corpus.origins)
        if not corpus.systems and (is_winner_first or corpus.is_scored.any()):
            return {}
        return classification.summarise_systems(self.data, self.subject_predictions, self.truth)

    @cached_property
    def annotator_agreement(self) -> dict[str | None, Agreement | None]:
        """The inter-annotator agreement: overall under None, and by genre if several."""
        return compute_agreement_by_genre(self.data.corpus)

    @cached_property
    def calibration_curve(self) -> list[classification.CurvePoint]:
        return classification.compute_calibration_curve(self.subject_predictions, self.truth)

    @cached_property
    def coverage_curves(self) -> dict[str, list[classification.CurvePoint]]:
        """The accuracy-coverage curves of `subject` and of `best_metric`."""
        predictions = self.fold_results.predictions
        names = filter(None, [self.subject, self.best_metric])
        return {n: classification.compute_coverage_curve(predictions[n], self.truth) for n in names}

    @cached_property
    def group_effects(self) -> dict[str, Estimate]:
        """The mean attribution of `subject` by feature group. Empty without attributions."""
        attributions = self.fold_results.attributions
        return (
            classification.estimate_group_effects(attributions, self.truth) if attributions else {}
        )

    @cached_property
    def confident_error_indices(self) -> np.ndarray:
        """The pair indices that `subject` misclassifies, by confidence and one per source."""
        sources = self.data.corpus.pairs["source"]
        return classification.find_errors(self.subject_predictions, self.truth, sources)

    def _find_ablations(self, suffix: str) -> dict[str, str]:
        names = self.fold_results.model_names
        return {name: name + suffix for name in names if name + suffix in names}


def run_cross_validation(
    corpus: Corpus,
    feature_set: FeatureSet,
    options: CrossValidationOptions,
    progress: Progress,
) -> CrossValidationResult:
    """Cross-validate the models of `options` and the baselines on the judged pairs of `corpus`.

    Args:
        corpus: The validated input.
        feature_set: The features, appended scores, glossary and encoder of the models.
        options: The models, the additional metrics and the split.
        progress: The callback for the progress of each stage.

    Returns:
        The predictions and metrics of every judge.

    Raises:
        InputError: A model or metric is unknown, or `corpus` is too small for the split.
    """
    if not options.models:
        raise InputError(t"{Parameter('models')} is empty. Valid values: {', '.join(MODELS)}.")
    data = prepare_training_data(corpus, feature_set, progress, options.models)
    split = create_split(data.corpus, data.examples, options)
    training_sizes = [int(data.examples.is_decisive[f.training_mask].sum()) for f in split.folds]
    if min(training_sizes) < MIN_TRAINING_PAIRS:
        raise InputError(
            t"A fold has only {min(training_sizes)} decisive training pairs after its test "
            t"sources are held out, and at least {MIN_TRAINING_PAIRS} are required. Add "
            t"judgments for more distinct sources, or change {Parameter('split')}."
        )
    prior, prior_note = choose_prior(feature_set, options.from_scratch, data.corpus)
    runner = FoldRunner(data, feature_set, options, prior, progress)
    results = runner.run_all_judges(split.folds)
    truth, cluster_notes = _build_ground_truth(data, results)
    metrics_by_model, learning_curve = _compute_all_metrics(results, truth), None
    if options.learning_curve:
        predictions = results.predictions[runner.subject]
        learning_curve = runner.compute_learning_curve(split.folds, predictions, truth)
    notes = [*data.notes, *split.notes, *cluster_notes]
    notes += [prior_note] if any(get_model_spec(n).supports_prior for n in options.models) else []
    notes += _describe_training(options, results, max(training_sizes))
    # The result outlives the callback, which may be a closed progress bar or unpicklable.
    runner.progress = ignore_progress
    return CrossValidationResult(
        signature=_build_signature(runner, len(split.folds), corpus),
        split_description=split.description,
        subject=runner.subject,
        data=data,
        truth=truth,
        fold_results=results,
        metrics_by_model=metrics_by_model,
        prediction_table=_build_prediction_table(data, split, results),
        runner=runner,
        test_folds=split.folds,
        learning_curve=learning_curve,
        notes=(*notes, *_describe_coverage(metrics_by_model, int(truth.is_decisive.sum()))),
    )


def add_smote_ablation(result: CrossValidationResult, progress: Progress) -> CrossValidationResult:
    """Return `result` with `subject_metrics_without_smote`, retraining if a fold used SMOTE."""
    used_smote = SmoteDecision.USED in result.fold_results.smote_decisions
    if result.subject_metrics_without_smote or not used_smote or result.subject not in MODELS:
        return result
    ablation = result.fold_results.predictions.get(result.subject + NO_SMOTE_SUFFIX)
    if ablation is None:
        runner = copy(result.runner)
        runner.progress = progress
        ablation = runner.run_subject(result.test_folds, "Without SMOTE", smote_mode="off")
    masks = result.data.corpus.genre_masks.items()
    metrics = {g: classification.compute_metrics(ablation, result.truth, m) for g, m in masks}
    return replace(result, subject_metrics_without_smote=metrics)


def _compute_all_metrics(
    results: FoldResults, truth: GroundTruth, mask: np.ndarray | bool = True
) -> dict[str, ClassificationMetrics]:
    """Return the metrics of each judge in `results` on the pairs in `mask`."""
    predictions = results.predictions.items()
    return {name: classification.compute_metrics(p, truth, mask) for name, p in predictions}


def _build_ground_truth(data: TrainingData, results: FoldResults) -> tuple[GroundTruth, list[str]]:
    """Return the `GroundTruth` of `data`, and a note if it has too few documents to cluster."""
    corpus, examples = data.corpus, data.examples
    document_count = len(np.unique(examples.document_ids[examples.is_decisive]))
    clusters, notes = examples.document_ids, []
    if document_count < SUFFICIENT_DOCUMENT_COUNT:
        clusters = examples.source_ids
        if (corpus.pairs["doc_id"] != "").any():
            notes.append(
                f"With under {SUFFICIENT_DOCUMENT_COUNT} document ids ({document_count}), "
                "intervals and tests go by segment, and hold for these documents only."
            )
    outcomes, is_first_a = corpus.preference, corpus.is_first_system_a
    signs = np.ones(len(corpus)) if is_first_a is None else np.where(is_first_a, 1, -1)
    is_upset = results.predictions[USUAL_WINNER].margins * outcomes < 0
    return GroundTruth(outcomes, examples.is_decisive, clusters, signs, is_upset), notes


def _build_signature(runner: FoldRunner, fold_count: int, corpus: Corpus) -> dict[str, str | int]:
    options, prior = runner.options, runner.prior
    return {
        "version": __version__,
        **runner.data.examples.features.signature,
        **runner.feature_set.signature,
        "split": options.split + ("+per-genre" if options.per_genre else ""),
        "folds": fold_count,
        "smote": options.smote,
        "start": prior.name.removesuffix(" judge").replace(" ", "-") if prior else "scratch",
        "seed": int(options.seed),
        "models": "+".join(options.models),
        **({"metrics": "+".join(options.metrics)} if options.metrics else {}),
        "data": compute_pairs_digest(corpus.select_judged_pairs().pairs),
    }


def _build_prediction_table(data: TrainingData, split: Split, results: FoldResults) -> pd.DataFrame:
    """Return a row per judged pair of `data`. A duplicate copies its original's prediction."""
    corpus, is_repeat = data.deduplication.with_repeats, data.deduplication.is_repeat
    indices, is_swapped = data.deduplication.counted_index, data.deduplication.is_swapped
    fold_numbers = np.zeros((~is_repeat).sum(), int)
    for number, fold in enumerate(split.folds, start=1):
        fold_numbers[fold.test_mask] = number
    columns = {"decisive": (corpus.is_decisive & ~is_repeat) * 1, "fold": fold_numbers[indices]}
    for name in results.model_names:
        probabilities = results.predictions[name].probabilities[indices]
        columns[f"p_{name}"] = np.where(is_swapped, 1 - probabilities, probabilities)
    return corpus.pair_identifiers.assign(**columns, repeat=is_repeat * 1)


def _describe_training(
    options: CrossValidationOptions, results: FoldResults, max_training_size: int
) -> list[str]:
    """Return notes on SMOTE, subsampling and reversed score columns in the fold `results`."""
    fold_count = len(results.smote_decisions)
    notes = [
        decision.format_note("" if count == fold_count else f" in {count} of {fold_count} folds")
        for decision, count in Counter(results.smote_decisions).items()
        if MODELS.keys() & options.models
    ]
    limits = {name: get_model_spec(name).max_pairs or max_training_size for name in options.models}
    if subsampled := [f"{name} {n:,}" for name, n in limits.items() if n < max_training_size]:
        notes.append(
            f"Of up to {max_training_size:,} training pairs a fold, these learned from a random "
            f"sample: {', '.join(subsampled)}."
        )
    if names := results.reversed_metrics:
        notes.append(
            f"{', '.join(names)} run{'s' * (len(names) == 1)} clearly against the humans in "
            "training folds, so lower is taken as better."
        )
    return notes


def _describe_coverage(metrics: dict[str, ClassificationMetrics], pair_count: int) -> list[str]:
    """Return notes on `metrics` that cover fewer than `pair_count` pairs, and on a low count."""
    notes = [
        f"{name} has scores for {model_metrics.pairs:,} of the {pair_count:,} decisive pairs, "
        "and is measured on those."
        for name, model_metrics in metrics.items()
        if model_metrics.pairs < pair_count
    ]
    advice = f"{pair_count} decisive pairs are few: go by the intervals, not by the ranking."
    return [*notes, advice] if pair_count < MIN_RELIABLE_PAIRS else notes
