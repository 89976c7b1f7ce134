"""Fitting judges on the folds in parallel, with all training pairs or for a learning curve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from nodeele.errors import InputError, Parameter
from nodeele.evaluation.classification import GroundTruth, Predictions, compute_credits
from nodeele.evaluation.splits import Fold
from nodeele.evaluation.statistics import Estimate, estimate_mean, estimate_proportion
from nodeele.features.feature_sets import FeatureSet
from nodeele.models import MODELS, get_model_spec, learners
from nodeele.models.examples import Examples
from nodeele.models.judge import Attributions
from nodeele.models.training import Prior, SmoteDecision, decide_smote
from nodeele.options import CrossValidationOptions
from nodeele.parallel import ExecutionMode, count_tasks_fitting_memory, run_tasks
from nodeele.progress import Progress, ProgressCounter

NO_SMOTE_SUFFIX, NO_SCORES_SUFFIX = "_no_smote", "_no_scores"
_MAX_PAIR_COUNT_FOR_PROCESSES = 20_000
# The peak memory of a running fold.
_BYTES_PER_FOLD, _BYTES_PER_PAIR = 200_000_000, 4000

_TRAINING_FRACTIONS = (1 / 64, 1 / 16, 1 / 4, 1 / 2)
_MIN_SOURCE_COUNT = 5
# The effect of one doubling is often smaller than the noise, so the trend spans two.
_MIN_TREND_FRACTION = 1 / 4
# A gain with an upper bound below this does not justify four times the labels.
_NEGLIGIBLE_GAIN = 0.01
_MIN_PLATEAU_PAIR_COUNT = 1000


@dataclass(frozen=True)
class FoldResults:
    """The out-of-fold predictions and training metadata, merged over all folds.

    Attributes:
        predictions: The out-of-fold predictions of each model, ablation and baseline.
        model_names: The models and their ablations, as opposed to the baselines.
        smote_decisions: For each fold, whether it used SMOTE and why.
        reversed_metrics: The score columns for which lower was better in some fold.
        score_fold_counts: For each appended score, the number of folds in which the subject
            used it.
        attributions: The subject's feature attributions, or None if it supports none.
    """

    predictions: dict[str, Predictions]
    model_names: list[str]
    smote_decisions: list[SmoteDecision]
    reversed_metrics: list[str]
    score_fold_counts: dict[str, int]
    attributions: Attributions | None


@dataclass(frozen=True)
class LearningCurvePoint:
    """The out-of-fold accuracy for one training set size of a `LearningCurve`.

    Attributes:
        fraction: The fraction of each fold's training sources. 0 denotes the built-in judge.
        pair_count: The mean number of decisive training pairs in a fold.
        accuracy: The out-of-fold accuracy.
        gain: The accuracy with all training pairs minus `accuracy`. None if `fraction` is 1.
    """

    fraction: float
    pair_count: int
    accuracy: Estimate
    gain: Estimate | None


@dataclass(frozen=True)
class LearningCurve:
    """Points in ascending order of `fraction`, the last of which uses all training pairs."""

    points: list[LearningCurvePoint]

    @property
    def trend_point(self) -> LearningCurvePoint | None:
        """The point whose `gain` measures the final slope, or None if the corpus is too small."""
        return next((p for p in self.points[:-1] if p.fraction >= _MIN_TREND_FRACTION), None)

    @property
    def is_rising(self) -> bool:
        return bool(self.trend_point and self.trend_point.gain and self.trend_point.gain.low > 0)

    @property
    def is_flat(self) -> bool:
        last, gain = self.points[-1], self.trend_point and self.trend_point.gain
        # With few labels, regularisation keeps the model near its prior, which mimics a plateau.
        is_conclusive = (
            last.pair_count >= _MIN_PLATEAU_PAIR_COUNT or last.accuracy.value > 1 - _NEGLIGIBLE_GAIN
        )
        return bool(gain and gain.high < _NEGLIGIBLE_GAIN and is_conclusive)

    @property
    def is_worse_than_prior(self) -> bool:
        """Whether the prior's accuracy is significantly higher than the fully trained model's."""
        first = self.points[0]
        return bool(first.fraction == 0 and first.gain and first.gain.high < 0)


class _FoldTask(NamedTuple):
    fold: Fold
    use_smote: bool
    learner_names: Sequence[str]
    mode: ExecutionMode = ExecutionMode.THREAD


class _JudgeResult(NamedTuple):
    """One fitted judge's output for the test pairs of one fold."""

    predictions: Predictions
    is_reversed: bool
    used_scores: Sequence[str]
    attributions: Attributions | None


@dataclass
class FoldRunner:
    """Runs the judges of one cross-validation on any folds of `data`.

    Args:
        data: The judged pairs, with their features.
        feature_set: The features and appended scores of the models.
        options: Its fields `models`, `metrics`, `smote` and `seed` are used.
        prior: The built-in judge that initialises the models that support one.
        progress: The progress callback.

    Raises:
        InputError: A metric is unknown, or a plug-in is invalid.
    """

    data: learners.TrainingData
    feature_set: FeatureSet
    options: CrossValidationOptions
    prior: Prior | None
    progress: Progress

    def __post_init__(self) -> None:
        data, feature_set, options = self.data, self.feature_set, self.options
        # The model that is tested against each of the others.
        self.subject = "nodeele" if "nodeele" in options.models else options.models[0]
        suffixes = ["", NO_SMOTE_SUFFIX] if options.smote == "both" else [""]
        suffixes += [NO_SCORES_SUFFIX] if feature_set.scores else []
        self._models_by_run, self._learners = dict[str, str](), dict[str, learners.Learner]()
        for name, suffix in product(options.models, suffixes):
            # SMOTE and appended scores do not apply to a plug-in judge.
            if name in MODELS or not suffix:
                allows_smote, allows_scores = suffix != NO_SMOTE_SUFFIX, suffix != NO_SCORES_SUFFIX
                self._models_by_run[name + suffix] = name
                self._learners[name + suffix] = learners.create_learner(
                    name, data, feature_set, self.prior, allows_smote, allows_scores
                )
        baselines = learners.create_baseline_learners(data, feature_set.scores, options.metrics)
        if conflicts := baselines.keys() & self._learners.keys():
            raise InputError(
                t"{min(conflicts)!r} in {Parameter('models')} conflicts with a baseline name. "
                t"Register the judge under a unique name."
            )
        self._learners |= baselines

    def run_all_judges(self, folds: Sequence[Fold]) -> FoldResults:
        """Run every model, ablation and baseline on `folds`."""
        decisions, stage = self._decide_smote(folds, self.options.smote), "Training and testing"
        results = self._run_folds(list(self._learners), folds, decisions, stage, self.subject)
        subject_results, pair_count = results[self.subject], len(self.data.examples)
        fold_results = zip(folds, subject_results, strict=True)
        subsets = [(fold.test_mask, r.attributions) for fold, r in fold_results if r.attributions]
        used_scores = [name for result in subject_results for name in result.used_scores]
        return FoldResults(
            predictions={name: _merge_predictions(folds, results[name]) for name in results},
            model_names=list(self._models_by_run),
            smote_decisions=decisions,
            reversed_metrics=sorted(n for n in results if any(r.is_reversed for r in results[n])),
            score_fold_counts={name: used_scores.count(name) for name in self.feature_set.scores},
            attributions=Attributions.from_subsets(subsets, pair_count) if subsets else None,
        )

    def run_subject(self, folds: Sequence[Fold], stage: str, smote_mode: str) -> Predictions:
        """Run only the subject on `folds`, and report the progress as `stage`."""
        decisions = self._decide_smote(folds, smote_mode)
        results = self._run_folds([self.subject], folds, decisions, stage)
        return _merge_predictions(folds, results[self.subject])

    def compute_learning_curve(
        self, folds: Sequence[Fold], predictions: Predictions, truth: GroundTruth
    ) -> LearningCurve:
        """Retrain the subject model on nested subsets of the training sources of `folds`.

        Args:
            folds: The folds with their complete training sets.
            predictions: The subject's out-of-fold predictions on `folds`.
            truth: The human labels.

        Returns:
            A curve without the fractions that leave a fold fewer than `_MIN_SOURCE_COUNT` sources.
        """
        examples, clusters = self.data.examples, truth.clusters[truth.is_decisive]
        final_credits = compute_credits(predictions.margins, truth.outcomes)[truth.is_decisive]
        points = []

        def append_point(fraction: float, subsets: Sequence[Fold], margins: np.ndarray) -> None:
            credits = compute_credits(margins, truth.outcomes)[truth.is_decisive]
            pair_count = np.mean([truth.is_decisive[f.training_mask].sum() for f in subsets] or [0])
            accuracy = estimate_proportion(credits, clusters)
            gain = estimate_mean(final_credits - credits, clusters) if fraction < 1 else None
            points.append(LearningCurvePoint(fraction, round(pair_count), accuracy, gain))

        if self.prior and get_model_spec(self.subject).supports_prior:
            append_point(0, [], self.prior.predict_margins(examples))
        seed, smote_mode = self.options.seed, self.options.smote
        for fraction in _TRAINING_FRACTIONS:
            subsets = [_sample_fold(f, fraction, examples, [seed, i]) for i, f in enumerate(folds)]
            if all(len(_find_training_sources(f, examples)) >= _MIN_SOURCE_COUNT for f in subsets):
                result = self.run_subject(subsets, f"With {fraction:.0%} of the labels", smote_mode)
                append_point(fraction, subsets, result.margins)
        append_point(1, folds, predictions.margins)
        return LearningCurve(points)

    def _decide_smote(self, folds: Sequence[Fold], mode: str) -> list[SmoteDecision]:
        corpus, examples = self.data.corpus, self.data.examples
        mode = "on" if mode == "both" else mode
        return [decide_smote(mode, corpus, examples[fold.training_mask]) for fold in folds]

    def _run_folds(
        self,
        names: Sequence[str],
        folds: Sequence[Fold],
        decisions: Sequence[SmoteDecision],
        stage: str,
        attributed_name: str | None = None,
    ) -> dict[str, list[_JudgeResult]]:
        """Return, for each learner in `names`, its result in each of `folds`."""
        examples, models = self.data.examples, set(self.options.models).intersection(names)
        process_names = self._select_process_learners(names)
        thread_names = [name for name in names if name not in process_names]
        tasks = [
            _FoldTask(fold, decision is SmoteDecision.USED, thread_names)
            for fold, decision in zip(folds, decisions, strict=True)
        ]
        if process_names:
            # These start after the first thread task, which loads TensorFlow.
            mode = ExecutionMode.PROCESS
            tasks[1:1] = [task._replace(learner_names=process_names, mode=mode) for task in tasks]
        selected = {name: self._learners[name] for name in names}
        run_task = partial(_run_fold_task, selected, examples, self.options.seed, attributed_name)
        max_workers = count_tasks_fitting_memory(_BYTES_PER_FOLD + _BYTES_PER_PAIR * len(examples))
        counter = ProgressCounter(stage, len(folds) * len(models), self.progress)
        results: dict[str, list[_JudgeResult]] = {name: [] for name in names}
        for task_results in run_tasks(run_task, tasks, [t.mode for t in tasks], max_workers):
            for name, result in task_results.items():
                results[name].append(result)
            counter.add_steps(len(models & set(task_results)))
        return results

    def _select_process_learners(self, names: Sequence[str]) -> list[str]:
        """Return the learners in `names` that are faster in worker processes than in threads.

        Threads share the examples and one compiled network, but a small fit mostly holds the GIL.
        On a small corpus, the other models therefore run in processes while TensorFlow loads.
        """
        specs = {name: MODELS.get(self._models_by_run.get(name, "")) for name in names}
        has_network = any(spec and spec.is_network for spec in specs.values())
        if not has_network or len(self.data.examples) > _MAX_PAIR_COUNT_FOR_PROCESSES:
            return []
        return [name for name, spec in specs.items() if spec and not spec.is_network]


def _run_fold_task(
    learners_by_name: Mapping[str, learners.Learner],
    examples: Examples,
    seed: int,
    attributed_name: str | None,
    task: _FoldTask,
) -> dict[str, _JudgeResult]:
    """Fit each learner of `task` on its training pairs, and predict its test pairs."""
    training_fold = learners.TrainingFold(examples[task.fold.training_mask], task.use_smote, seed)
    test_set, results = examples[task.fold.test_mask], {}
    for name in task.learner_names:
        judge = learners_by_name[name](training_fold)
        margins = judge.predict_margins(test_set)
        is_tie = abs(margins) <= judge.calibration.tie_threshold
        predictions = Predictions(margins, judge.calibration.compute_probabilities(margins), is_tie)
        terms = judge.compute_attributions(test_set, margins) if name == attributed_name else None
        results[name] = _JudgeResult(predictions, judge.is_reversed, judge.used_scores, terms)
    return results


def _merge_predictions(folds: Sequence[Fold], results: Sequence[_JudgeResult]) -> Predictions:
    """Return the predictions of `results`, one for each of `folds`, in the order of the pairs."""
    order = np.argsort(np.concatenate([np.flatnonzero(fold.test_mask) for fold in folds]))
    parts = [result.predictions for result in results]
    return Predictions(*(np.concatenate(arrays)[order] for arrays in zip(*parts, strict=True)))


def _find_training_sources(fold: Fold, examples: Examples) -> np.ndarray:
    """Return the distinct source indices of the decisive training pairs of `fold`."""
    return np.unique(examples.source_ids[fold.training_mask & examples.is_decisive])


def _sample_fold(fold: Fold, fraction: float, examples: Examples, seed: list[int]) -> Fold:
    """Return `fold` with `fraction` of its training sources, the unit in which labels are added.

    For one `seed`, the subset for a larger `fraction` contains that for a smaller one.
    """
    sources = np.random.default_rng(seed).permutation(_find_training_sources(fold, examples))
    is_selected = np.isin(examples.source_ids, sources[: round(fraction * len(sources))])
    return Fold(fold.training_mask & is_selected, fold.test_mask)
