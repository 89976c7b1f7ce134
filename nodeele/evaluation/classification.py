"""Agreement of out-of-fold predictions with human labels: accuracy, F1, calibration and errors."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from nodeele.corpus.columns import SEGMENT_KEY, SIDES
from nodeele.evaluation import statistics
from nodeele.evaluation.statistics import SIGNIFICANCE_LEVEL, Estimate, estimate_proportion
from nodeele.models.judge import Attributions
from nodeele.models.learners import TrainingData

_PAIRS_PER_BIN, _MIN_BIN_COUNT, _MAX_BIN_COUNT = 30, 3, 10
_MIN_COVERED_PAIR_COUNT = 20
# The probabilities of an uninformative judge stay within this distance of 0.5.
_MIN_CONFIDENCE_RANGE = 0.02
_MIN_GROUP_EFFECT = 0.0005
# The metrics of a `SystemSummary`, each with the maximum of its segment scores.
_SYSTEM_METRIC_SCALES = {"bleu": 100, "meteor": 1}


class Predictions(NamedTuple):
    """One model's predictions, with an item for each judged pair.

    Attributes:
        margins: Positive where A is predicted to win. NaN where an external score is missing.
        probabilities: The calibrated probability that A is better.
        is_tie: Whether the margin is within the tie threshold fitted in the pair's fold.
    """

    margins: np.ndarray
    probabilities: np.ndarray
    is_tie: np.ndarray


class GroundTruth(NamedTuple):
    """The human labels, with an item for each judged pair.

    Attributes:
        outcomes: 1 where the humans preferred A, -1 where they preferred B, and 0 for a tie.
        is_decisive: Whether the outcome is not a tie and the two texts differ.
        clusters: The cluster index for intervals and tests.
        first_side_signs: 1 where the positive class of `f1_a` is side A, and -1 where it is B.
        is_upset: Whether the usual winner lost.
    """

    outcomes: np.ndarray
    is_decisive: np.ndarray
    clusters: np.ndarray
    first_side_signs: np.ndarray
    is_upset: np.ndarray


@dataclass(frozen=True)
class ClassificationMetrics:
    """One model's metrics, as fractions. The field names are keys of the JSON report.

    `pairs` is the number of decisive pairs that the model scored, and `low` and `high` bound
    `accuracy`. A metric is None if its denominator is 0.
    """

    pairs: int = 0
    accuracy: float | None = None
    low: float | None = None
    high: float | None = None
    tie_aware_accuracy: float | None = None
    f1_a: float | None = None
    f1_b: float | None = None
    brier: float | None = None
    upset_accuracy: float | None = None

    @property
    def accuracy_estimate(self) -> Estimate | None:
        if self.accuracy is None or self.low is None or self.high is None:
            return None
        return Estimate(self.accuracy, self.low, self.high)


@dataclass(frozen=True)
class AccuracyDifference:
    """A paired test of two models. The field names are keys of the JSON report.

    Attributes:
        lead: A model's accuracy minus a baseline's, on the decisive pairs that both scored.
        p_value: The Holm-corrected p-value.
        significant: Whether `p_value` is below `SIGNIFICANCE_LEVEL`.
    """

    lead: float
    p_value: float
    significant: bool


@dataclass(frozen=True)
class CurvePoint:
    """The accuracy on a subset of the decisive pairs, selected by confidence.

    Attributes:
        x: The mean confidence on a calibration curve, or the coverage on a coverage curve.
        accuracy: The accuracy on the subset.
        pair_count: The size of the subset.
        min_confidence: The lowest confidence in the subset.
    """

    x: float
    accuracy: Estimate
    pair_count: int
    min_confidence: float


@dataclass(frozen=True)
class SystemSummary:
    """One MT system in a cross-validated corpus.

    Attributes:
        human_win_rate: Its human outcomes against all other systems.
        f1: The judge's F1 for the pairs that this system wins, or None if it wins none.
        metrics: By metric, the mean of its segment scores, from 0 to 1.
    """

    human_win_rate: statistics.OutcomeSummary
    f1: Estimate | None
    metrics: dict[str, Estimate]


def compute_credits(margins: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Return 1 where `margins` and `outcomes` agree in sign, 0 where not, 0.5 for margin 0."""
    return (1 + np.sign(margins) * outcomes) / 2


def compute_metrics(
    predictions: Predictions, truth: GroundTruth, mask: np.ndarray | bool = True
) -> ClassificationMetrics:
    """Return the metrics of `predictions` on the pairs in `mask` whose margin is not NaN."""
    is_scored = mask & ~np.isnan(predictions.margins)
    predicted_outcomes = np.where(predictions.is_tie, 0, np.sign(predictions.margins))
    tie_aware_accuracy = _compute_mean_or_none((predicted_outcomes == truth.outcomes)[is_scored])
    if not (is_counted := is_scored & truth.is_decisive).any():
        return ClassificationMetrics(tie_aware_accuracy=tie_aware_accuracy)
    truth = GroundTruth(*(array[is_counted] for array in truth))
    credits = compute_credits(predictions.margins[is_counted], truth.outcomes)
    is_a_win = truth.outcomes == truth.first_side_signs
    f1_a, f1_b = (_estimate_f1(credits, wins, truth.clusters) for wins in (is_a_win, ~is_a_win))
    accuracy, low, high = astuple(estimate_proportion(credits, truth.clusters))
    return ClassificationMetrics(
        pairs=len(credits),
        accuracy=accuracy,
        low=low,
        high=high,
        tie_aware_accuracy=tie_aware_accuracy,
        f1_a=f1_a.value if f1_a else None,
        f1_b=f1_b.value if f1_b else None,
        brier=float(np.mean((predictions.probabilities[is_counted] - (truth.outcomes > 0)) ** 2)),
        upset_accuracy=_compute_mean_or_none(credits[truth.is_upset]),
    )


def _compute_mean_or_none(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def _estimate_f1(credits: np.ndarray, labels: np.ndarray, clusters: np.ndarray) -> Estimate | None:
    """Return 2TP / (2TP + FP + FN) for the class where `labels` is True, or None for 0 / 0."""
    numerators = 2 * credits * labels
    # With two classes, every error is either a false positive or a false negative.
    denominators = numerators + 1 - credits
    return estimate_proportion(numerators, clusters, denominators) if denominators.any() else None


def compare_accuracies(
    predictions: Predictions, baselines: Mapping[str, Predictions], truth: GroundTruth
) -> dict[str, AccuracyDifference]:
    """Test `predictions` against each of `baselines` that has scored a decisive pair."""
    credits, leads, p_values = compute_credits(predictions.margins, truth.outcomes), {}, []
    for name, baseline in baselines.items():
        gains = credits - compute_credits(baseline.margins, truth.outcomes)
        if (mask := truth.is_decisive & ~np.isnan(gains)).any():
            leads[name] = float(gains[mask].mean())
            p_values.append(statistics.compute_sign_flip_p_value(gains[mask], truth.clusters[mask]))
    return {
        name: AccuracyDifference(leads[name], p_value, p_value < SIGNIFICANCE_LEVEL)
        for name, p_value in zip(leads, statistics.apply_holm_correction(p_values), strict=True)
    }


def _sort_decisive_pairs(predictions: Predictions, truth: GroundTruth) -> tuple[np.ndarray, ...]:
    """Return the decisive `predictions`' confidences, credits and clusters, descending."""
    mask = truth.is_decisive & ~np.isnan(predictions.margins)
    confidences = 0.5 + abs(predictions.probabilities[mask] - 0.5)
    order = np.argsort(-confidences, kind="stable")
    credits = compute_credits(predictions.margins, truth.outcomes)
    return confidences[order], credits[mask][order], truth.clusters[mask][order]


def compute_calibration_curve(predictions: Predictions, truth: GroundTruth) -> list[CurvePoint]:
    """Return the accuracy of `predictions` against their mean confidence, in equal-size bins.

    The curve is empty if there are too few pairs to bin, or if the confidence is near-constant.
    """
    confidences, credits, clusters = _sort_decisive_pairs(predictions, truth)
    bin_count = min(_MAX_BIN_COUNT, len(credits) // _PAIRS_PER_BIN)
    if bin_count < _MIN_BIN_COUNT or confidences[0] - confidences[-1] < _MIN_CONFIDENCE_RANGE:
        return []
    points = []
    for rows in reversed(np.array_split(np.arange(len(credits)), bin_count)):
        values, accuracy = confidences[rows], estimate_proportion(credits[rows], clusters[rows])
        points.append(CurvePoint(values.mean(), accuracy, len(rows), values.min()))
    return points


def compute_coverage_curve(predictions: Predictions, truth: GroundTruth) -> list[CurvePoint]:
    """Return the accuracy on the most confident 10%, 20%, ... of the decisive `predictions`.

    The curve is empty if half of the pairs are fewer than `_MIN_COVERED_PAIR_COUNT`.
    """
    confidences, credits, clusters = _sort_decisive_pairs(predictions, truth)
    counts = {tenths / 10: round(tenths / 10 * len(credits)) for tenths in range(1, 11)}
    if counts[0.5] < _MIN_COVERED_PAIR_COUNT:
        return []
    return [
        CurvePoint(coverage, estimate_proportion(credits[:n], clusters[:n]), n, confidences[n - 1])
        for coverage, n in counts.items()
        if n >= _MIN_COVERED_PAIR_COUNT
    ]


def estimate_group_effects(attributions: Attributions, truth: GroundTruth) -> dict[str, Estimate]:
    """Return each feature group's mean `attributions` to the winner in `truth`, descending."""
    signed = (attributions.values * truth.outcomes[:, None])[truth.is_decisive]
    effects = {
        group: statistics.estimate_mean(values, truth.clusters[truth.is_decisive])
        for group, values in zip(attributions.group_names, signed.T, strict=True)
        if abs(values.mean()) >= _MIN_GROUP_EFFECT
    }
    return dict(sorted(effects.items(), key=lambda item: -item[1].value))


def find_errors(predictions: Predictions, truth: GroundTruth, sources: pd.Series) -> np.ndarray:
    """Return the indices where `predictions` contradict `truth`, by confidence, one per source."""
    signed_leads = (predictions.probabilities - 0.5) * truth.outcomes
    indices = np.flatnonzero(truth.is_decisive & (signed_leads < -_MIN_CONFIDENCE_RANGE))
    indices = indices[np.argsort(signed_leads[indices], kind="stable")]
    return indices[~sources.iloc[indices].duplicated().to_numpy()]


def summarise_systems(
    data: TrainingData, predictions: Predictions, truth: GroundTruth
) -> dict[str | None, dict[str, SystemSummary]]:
    """Summarise each system, in descending order of its overall human win rate.

    Args:
        data: The judged pairs. A side without a system name is called "A" or "B".
        predictions: The judge's out-of-fold predictions.
        truth: The human labels.

    Returns:
        The summaries over all genres, under the key None, and by genre if there are several.
    """
    pairs, scores = data.corpus.pairs, data.metric_scores
    scales = {name: scale for name, scale in _SYSTEM_METRIC_SCALES.items() if name in scores}
    credits = compute_credits(predictions.margins, truth.outcomes)
    table = pd.DataFrame(truth._asdict()).assign(credit=credits)
    table["segment"] = pairs.groupby(SEGMENT_KEY).ngroup()
    rows = pd.concat(
        table.assign(
            system=pairs[f"system_{side}"].replace("", side.upper()),
            outcomes=truth.outcomes * (1 - 2 * index),
            **{name: scores[name][:, index] / scale for name, scale in scales.items()},
        )
        for index, side in enumerate(SIDES)
    )
    mean_outcomes = rows.groupby("system")["outcomes"].mean()
    systems = mean_outcomes.sort_values(ascending=False, kind="stable").index
    summaries = {}
    for genre, mask in data.corpus.genre_masks.items():
        groups = dict(list(rows[np.tile(mask, len(SIDES))].groupby("system")))
        summaries[genre] = {s: _summarise_system(groups[s]) for s in systems if s in groups}
    return summaries


def _summarise_system(rows: pd.DataFrame) -> SystemSummary:
    outcomes, credits, clusters = (rows[c].to_numpy() for c in ("outcomes", "credit", "clusters"))
    win_rate = statistics.OutcomeSummary.from_outcomes(outcomes, clusters)
    mask, is_win = rows["is_decisive"].to_numpy(), outcomes > 0
    f1 = _estimate_f1(credits[mask], is_win[mask], clusters[mask]) if is_win[mask].any() else None
    segments, metrics = rows.drop_duplicates("segment"), {}
    for name in segments.filter(list(_SYSTEM_METRIC_SCALES)):
        mean = statistics.estimate_mean(segments[name].to_numpy(), segments["clusters"].to_numpy())
        metrics[name] = Estimate(*np.clip(astuple(mean), 0, 1).tolist())
    return SystemSummary(win_rate, f1, metrics)
