"""Validated training data, and learners: functions from a training fold to a fitted judge.

Models, metrics, the usual winner and plug-in judges are all learners. Except for a trainable
plug-in's, a learner holds only numbers, so it is cheap to send to a worker.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit, ndtr
from scipy.stats import false_discovery_control

from nodeele.corpus import labels, pairing
from nodeele.corpus.columns import SIDES, is_score_column
from nodeele.corpus.corpus import MIN_CORPUS_PAIRS, Corpus
from nodeele.corpus.external_scores import describe_missing_scores, stack_pair_scores
from nodeele.corpus.identity import Deduplication, deduplicate_pairs
from nodeele.errors import InputError, Parameter
from nodeele.features.extraction import Features, extract_features
from nodeele.features.feature_sets import REFERENCE_FREE_FEATURES, FeatureSet, load_feature_set
from nodeele.metrics import get_metric
from nodeele.metrics.risks.terms import reject_swapped_glossary
from nodeele.models import MODELS, get_model_spec
from nodeele.models import judge as judges
from nodeele.models.calibration import Calibration, MarginJudge, compute_residuals
from nodeele.models.examples import Examples
from nodeele.models.judge import MetricJudge, PairwiseJudge, count_source_overlap
from nodeele.models.prediction import apply_judge
from nodeele.models.training import Prior, TrainingSet
from nodeele.progress import Progress

type Learner = Callable[[TrainingFold], MarginJudge]
# For each metric name, the scores by pair and side.
type _PairScores = dict[str, np.ndarray]

USUAL_WINNER = "usual_winner"
_BASELINE_METRICS = ("bleu", "meteor", "wer", "chrf")
_DIRECTION_METRIC = "chrf"
_FALSE_DISCOVERY_RATE = 0.1
# A plug-in's probabilities of 0 and 1 would have infinite logits.
_MAX_LOGIT = 30


@dataclass(frozen=True)
class TrainingData:
    """A corpus that is valid for training, with its features.

    Attributes:
        corpus: The judged pairs, without duplicates.
        examples: The same pairs in numeric form.
        metric_scores: For each baseline metric, the scores by pair and side. It is empty if the
            corpus lacks references.
        notes: Messages about the corpus and its features.
        deduplication: The mapping from all judged pairs to those of `corpus`.
    """

    corpus: Corpus
    examples: Examples
    metric_scores: _PairScores
    notes: list[str]
    deduplication: Deduplication


def prepare_training_data(
    corpus: Corpus, feature_set: FeatureSet, progress: Progress, model_names: Sequence[str] = ()
) -> TrainingData:
    """Deduplicate and validate the judged pairs of a corpus, and extract their features.

    Args:
        corpus: The pairs, of which those without a judgment are ignored.
        feature_set: The features to extract.
        progress: The progress callback.
        model_names: For cross-validation, the models to run. Their features and the baseline
            metrics are extracted too.

    Returns:
        The training data.

    Raises:
        InputError: There are too few decisive pairs, the labels appear reversed, the columns of the
            glossary are swapped, or one of `model_names` is unknown.
    """
    model_features = [f for name in model_names for f in _list_model_features(name, feature_set)]
    deduplication = deduplicate_pairs(corpus.select_judged_pairs())
    corpus = deduplication.without_repeats
    if (decisive_count := corpus.is_decisive.sum()) < MIN_CORPUS_PAIRS:
        advice = " ".join([*deduplication.notes, "Add more judged pairs."])
        raise InputError(
            f"Training requires at least {MIN_CORPUS_PAIRS} decisive pairs, in which the humans "
            f"preferred one side and the two texts differ. Of {len(corpus):,} judged pairs, "
            f"{decisive_count} are decisive. {advice}"
        )
    glossary, encoder = feature_set.glossary, feature_set.encoder
    if glossary:
        reject_swapped_glossary(glossary, pairing.index_translations(corpus.pairs)[0])
    feature_names = [*feature_set.features, *model_features]
    metric_names = _BASELINE_METRICS if model_names else (_DIRECTION_METRIC,)
    notes = [*corpus.notes, *deduplication.notes]
    if feature_set.reads_reference:
        inputs, feature_names = corpus.pairs, [*feature_names, *metric_names]
    else:
        inputs = pairing.substitute_source_references(corpus.pairs)
    features = extract_features(inputs, feature_names, progress, glossary, encoder=encoder)
    if feature_set.reads_reference:
        metric_scores = _select_metric_scores(features, metric_names)
    elif pairing.has_all_references(corpus.pairs):
        metric_scores = _compute_metric_scores(corpus, metric_names, progress)
        notes.append("The trained models see no reference; the metrics beside them do.")
    else:
        metric_scores = {}
        notes.append("With no references, the direction of the labels is only partly checked.")
    _reject_reversed_labels(corpus, metric_scores, progress)
    examples = Examples.from_corpus(corpus, features, feature_set.scores)
    notes += [*features.notes, *describe_missing_scores(examples.scores, feature_set.scores)]
    return TrainingData(corpus, examples, metric_scores, notes, deduplication)


def _list_model_features(model_name: str, feature_set: FeatureSet) -> tuple[str, ...]:
    """Return the features that `model_name` uses if `feature_set` is requested."""
    if (fixed_set_name := get_model_spec(model_name).feature_set_name) is None:
        return feature_set.features
    names = load_feature_set(fixed_set_name).features
    return tuple(n for n in names if feature_set.reads_reference or n in REFERENCE_FREE_FEATURES)


def _select_metric_scores(features: Features, names: Sequence[str]) -> _PairScores:
    return {name: features.select_columns([name])[features.pairs, 0] for name in names}


def _compute_metric_scores(corpus: Corpus, names: Sequence[str], progress: Progress) -> _PairScores:
    features = extract_features(corpus.pairs, names, progress, should_encode_tokens=False)
    return _select_metric_scores(features, names)


def _reject_reversed_labels(corpus: Corpus, scores: _PairScores, progress: Progress) -> None:
    """Raise `InputError` if the labels of `corpus` clearly contradict chrF in `scores`.

    `scores` is empty if references are missing. chrF is then computed for the pairs that have
    one, and a reference-free check follows.
    """
    subset = corpus if scores else corpus.select_pairs(corpus.pairs["references"].map(any))
    if len(subset):
        subset_scores = scores or _compute_metric_scores(subset, [_DIRECTION_METRIC], progress)
        differences = subset_scores[_DIRECTION_METRIC] @ [1, -1]
        if message := labels.find_reversed_judgments(subset, differences):
            raise InputError(message)
    if not scores and (message := labels.find_reversal_without_references(corpus)):
        raise InputError(message)


def select_predictive_scores(training_set: TrainingSet, score_names: Sequence[str]) -> list[str]:
    """Return the `score_names` that correlate with the residuals of a model without scores.

    On a few hundred pairs, 12 uninformative columns reduce accuracy by 1 to 2 percentage points.
    """
    examples, p_values = training_set.examples, []
    result = training_set.fit_model(MODELS["logistic"].import_fit_function())
    residuals = compute_residuals(result.held_out_margins, examples)
    for differences in (examples.scores[:, 0] - examples.scores[:, 1]).T:
        is_usable = examples.is_decisive & ~np.isnan(residuals * differences) & (differences != 0)
        scale = np.median(abs(differences[is_usable])) if is_usable.any() else 1
        products = residuals[is_usable] * np.arcsinh(differences[is_usable] / scale)
        # The pairs of one source are correlated, so they count as one observation.
        source_sums = np.bincount(examples.source_ids[is_usable], products)
        p_values.append(2 * ndtr(-abs(source_sums.sum()) / (np.linalg.norm(source_sums) + 1e-12)))
    q_values = false_discovery_control(p_values)
    return [n for n, q in zip(score_names, q_values, strict=True) if q < _FALSE_DISCOVERY_RATE]


@dataclass(frozen=True)
class TrainingFold:
    """The training `Examples` of one fold, with a `TrainingSet` cache shared between models."""

    examples: Examples
    use_smote: bool
    seed: int
    training_sets: dict[tuple[object, ...], TrainingSet] = field(default_factory=dict, init=False)


def create_learner(
    name: str,
    data: TrainingData,
    feature_set: FeatureSet,
    prior: Prior | None,
    allows_smote: bool = True,
    allows_scores: bool = True,
) -> Learner:
    """Return the learner for the model or registered judge `name`.

    A judge with a `fit` method is trained in each fold, and its probabilities are used unchanged.
    Any other judge predicts all pairs once, here, and is only calibrated in each fold.

    Args:
        name: A key of `MODELS` or of `JUDGES`.
        data: The result of `prepare_training_data`, whose `model_names` included `name`.
        feature_set: The requested features and scores.
        prior: The built-in judge that initialises the models that use `feature_set`.
        allows_smote: Whether a model may oversample, in the folds that use SMOTE.
        allows_scores: Whether a model may use the scores of `feature_set`.

    Returns:
        A picklable function from a `TrainingFold` of `data.examples` to a judge.

    Raises:
        InputError: The judge is invalid, or was trained on sources of `data`.
    """
    if name in MODELS:
        feature_names = _list_model_features(name, feature_set)
        prior = prior if feature_names == feature_set.features else None
        score_names = feature_set.scores if allows_scores else ()
        return _ModelLearner(name, feature_names, prior, allows_smote, score_names)
    judge, pairs = judges.resolve_judge(name), data.corpus.pairs
    hashes = judges.get_description(judge).source_hashes
    if hashes is not None and (count := count_source_overlap(pairs["source"], hashes)):
        raise InputError(
            t"The judge {name} was trained on {count:,} of the corpus's sources, which leaks test "
            t"data. Remove it from {Parameter('models')}."
        )
    # A judge receives no system names, so it cannot learn which system usually wins.
    text_columns = ["source", "references", "translation_a", "translation_b"]
    score_columns = [column for column in pairs if is_score_column(column)]
    pairs = pairs[["lp", "genre", "doc_id", *text_columns, *score_columns, "label"]]
    pairs = pairs.assign(system_a="", system_b="")
    if hasattr(judge, "fit"):
        return partial(_fit_plugin_judge, judge, pairs)
    return partial(_fit_score_judge, _predict_logits(judge, pairs))


def create_baseline_learners(
    data: TrainingData, score_names: Sequence[str] = (), metric_names: Sequence[str] = ()
) -> dict[str, Learner]:
    """Return the baseline learners for `data`, which fit only a sign and a calibration.

    Args:
        data: The result of `prepare_training_data`.
        score_names: The score columns that the models use as features.
        metric_names: Further keys of `METRICS`, or score columns.

    Returns:
        By name, a learner for each baseline metric, each of `metric_names`, each column that is
        named `metric_*` or is in `score_names`, and `USUAL_WINNER`.

    Raises:
        InputError: One of `metric_names` is unknown, or its metric fails.
    """
    corpus, differences = data.corpus, {}
    for name, scores in data.metric_scores.items():
        sign = 1 if get_metric(name).higher_is_better else -1
        # Mathematically equal scores can differ by a rounding error.
        differences[name] = np.round(sign * (scores @ [1, -1]), 9)
    column_names = corpus.score_names
    for name in metric_names:
        if name not in differences and name not in column_names:
            judge = MetricJudge(get_metric(name, column_names))
            differences[name] = judge.compute_differences(corpus.pairs)
    scores_a, scores_b = stack_pair_scores(corpus.pairs, column_names).transpose(1, 2, 0)
    for name, values in zip(column_names, scores_a - scores_b, strict=True):
        is_informative_feature = name in score_names and np.nan_to_num(values).any()
        if name.startswith("metric_") or name in metric_names or is_informative_feature:
            differences[name] = values
    learners: dict[str, Learner] = {
        name: partial(_fit_score_judge, values, allows_reversal=name in column_names)
        for name, values in differences.items()
    }
    return learners | {USUAL_WINNER: _UsualWinnerLearner(corpus)}


@dataclass(frozen=True)
class _ModelLearner:
    """Trains the model `name` on `feature_names`, and on `score_names` if any is predictive."""

    name: str
    feature_names: tuple[str, ...]
    prior: Prior | None
    allows_smote: bool
    score_names: tuple[str, ...]

    def __call__(self, fold: TrainingFold) -> MarginJudge:
        fit_function, cache = MODELS[self.name].import_fit_function(), fold.training_sets
        feature_names, prior, score_names = self.feature_names, self.prior, self.score_names
        use_smote = fold.use_smote and self.allows_smote
        if (key := (feature_names, id(prior), use_smote)) not in cache:
            cache[key] = TrainingSet(fold.examples, feature_names, use_smote, fold.seed, prior)
        training_set = cache[key]
        if score_names and (key, score_names) not in cache:
            if used_scores := select_predictive_scores(training_set, score_names):
                training_set = training_set.append_scores(score_names, used_scores)
            cache[key, score_names] = training_set
        judge = cache.get((key, score_names), training_set).fit_judge(fit_function)
        return replace(judge, model_name=self.name)


@dataclass(frozen=True, kw_only=True)
class _ScoreJudge(MarginJudge):
    """Looks up precomputed `margins`, which have an item for each pair of the corpus."""

    margins: np.ndarray

    def predict_margins(self, examples: Examples) -> np.ndarray:
        return self.margins[examples.pair_indices]


def _fit_score_judge(
    differences: np.ndarray, fold: TrainingFold, allows_reversal: bool = False
) -> MarginJudge:
    """Return a judge whose margins are the score `differences`, calibrated on `fold`.

    With `allows_reversal`, the score is negated if it clearly contradicts the labels.
    """
    examples = fold.examples
    margins = differences[examples.pair_indices] * np.where(examples.is_swapped, -1, 1)
    is_usable = examples.is_decisive & ~np.isnan(margins)
    agreement = examples.compute_agreement(margins)[is_usable]
    source_sums = np.bincount(examples.source_ids[is_usable], agreement)
    is_reversed = allows_reversal and labels.is_significantly_negative(source_sums)
    sign = -1 if is_reversed else 1
    calibration = Calibration.fit(sign * margins, examples)
    return _ScoreJudge(margins=sign * differences, calibration=calibration, is_reversed=is_reversed)


class _UsualWinnerLearner:
    """Fits a judge that ranks systems by training win rate. An unnamed side is one system."""

    def __init__(self, corpus: Corpus) -> None:
        # If the format puts the winner first, the side reveals the label, and is no system.
        by_side = not any(origin.is_winner_first for origin in corpus.origins)
        names = [corpus.pairs[f"system_{s}"].replace("", f"\t{s * by_side}") for s in SIDES]
        system_ids = pd.factorize(pd.concat(names))[0].reshape(2, -1).T
        language_ids = pd.factorize(corpus.pairs["lp"])[0][:, None]
        self._groupings = system_ids, language_ids * (system_ids.max() + 1) + system_ids

    def __call__(self, fold: TrainingFold) -> MarginJudge:
        examples = fold.examples[fold.examples.is_decisive]
        is_a_win = examples.target != examples.is_swapped
        is_win = np.column_stack([is_a_win, ~is_a_win]).ravel()
        win_rates = np.full(self._groupings[0].shape, 0.5)
        # A system's overall rate is a prior of one pair for its rate in each language pair.
        for group_ids in self._groupings:
            training_ids = group_ids[examples.pair_indices].ravel()
            win_counts = np.bincount(training_ids, is_win, group_ids.max() + 1)
            pair_counts = np.bincount(training_ids, minlength=group_ids.max() + 1)
            win_rates = (win_counts[group_ids] + win_rates) / (pair_counts[group_ids] + 1)
        return _fit_score_judge(win_rates[:, 0] - win_rates[:, 1], fold)


@dataclass(frozen=True, kw_only=True)
class _PluginJudge(MarginJudge):
    """An adapter that calls the plug-in `judge` on `pairs`, indexed by `Examples.pair_indices`."""

    judge: PairwiseJudge
    pairs: pd.DataFrame

    def predict_margins(self, examples: Examples) -> np.ndarray:
        return _predict_logits(self.judge, _select_pairs(self.pairs, examples))


def _fit_plugin_judge(judge: Any, pairs: pd.DataFrame, fold: TrainingFold) -> MarginJudge:
    # Folds run in threads, and `fit` modifies its instance.
    judge = deepcopy(judge)
    judge.fit(_select_pairs(pairs, fold.examples))
    # There are no held-out margins to calibrate on.
    return _PluginJudge(judge=judge, pairs=pairs, calibration=Calibration(1.0, 0.0))


def _select_pairs(pairs: pd.DataFrame, examples: Examples) -> pd.DataFrame:
    return pairs.iloc[examples.pair_indices].reset_index(drop=True)


def _predict_logits(judge: PairwiseJudge, pairs: pd.DataFrame) -> np.ndarray:
    return logit(apply_judge(judge, pairs).probabilities).clip(-_MAX_LOGIT, _MAX_LOGIT)
