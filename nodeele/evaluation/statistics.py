"""Confidence intervals and significance tests for clustered observations.

`clusters` is always an array with a non-negative integer for each observation, such as the index
of its document. Observations in one cluster may be correlated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import gammaln, stdtrit

CONFIDENCE_LEVEL = 0.95
SIGNIFICANCE_LEVEL = 1 - CONFIDENCE_LEVEL
# With at least this many documents, a cluster is always a document.
SUFFICIENT_DOCUMENT_COUNT = 20


@dataclass(frozen=True)
class Estimate:
    """A point estimate with the bounds of its confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class WinRate:
    """The fraction of segments that system A wins, with a tie counted as 0.5.

    Attributes:
        estimate: The point estimate.
        low: The lower bound of the confidence interval.
        high: The upper bound of the confidence interval.
        p_value: The two-sided p-value for a rate of 0.5, before any multiple-test correction.
    """

    estimate: float
    low: float
    high: float
    p_value: float

    def swap_sides(self) -> Self:
        """Return the complementary `WinRate`: `1 - estimate`, with the bounds mirrored."""
        return replace(self, estimate=1 - self.estimate, low=1 - self.high, high=1 - self.low)


@dataclass(frozen=True)
class OutcomeSummary(WinRate):
    """A `WinRate` with the outcome counts from which it is computed."""

    wins: int
    ties: int
    losses: int

    def swap_sides(self) -> Self:
        return replace(super().swap_sides(), wins=self.losses, losses=self.wins)

    @classmethod
    def from_outcomes(cls, outcomes: np.ndarray, clusters: np.ndarray) -> Self:
        """Summarise `outcomes`, which are 1 where A wins, -1 where B wins and 0 for a tie."""
        p_value = compute_sign_flip_p_value(outcomes, clusters)
        # A pseudo-win and a pseudo-loss give a few unanimous outcomes a non-zero variance.
        totals, sizes = np.bincount(clusters, outcomes), np.bincount(clusters)
        totals, sizes = np.append(totals[sizes > 0], [1, -1]), np.append(sizes[sizes > 0], [1, 1])
        centre = totals.sum() / sizes.sum()
        variance = np.sum((totals - centre * sizes) ** 2) * len(sizes) / (len(sizes) - 1)
        half_width = compute_t_quantile(len(sizes) - 1) * np.sqrt(variance) / sizes.sum()
        bounds = [centre - half_width, centre + half_width, float(outcomes.mean())]
        if p_value >= SIGNIFICANCE_LEVEL:
            # The test is exact and the interval is approximate, so the interval is extended.
            bounds.append(0)
        low, high = (np.clip([min(bounds), max(bounds)], -1, 1) + 1) / 2
        wins, ties, losses = (int(np.sum(outcomes == outcome)) for outcome in (1, 0, -1))
        estimate = (wins + ties / 2) / len(outcomes)
        return cls(estimate, float(low), float(high), p_value, wins, ties, losses)


def compute_t_quantile(degrees_of_freedom: Any, alpha: float = SIGNIFICANCE_LEVEL) -> Any:
    """Return the two-sided critical value of Student's t distribution at the level `alpha`."""
    return stdtrit(degrees_of_freedom, 1 - alpha / 2)


def estimate_mean(values: np.ndarray, clusters: np.ndarray) -> Estimate:
    """Return the mean of `values` with a cluster-robust t interval, unbounded for one cluster."""
    mean, variance, cluster_count = _estimate_ratio(values, np.ones(len(values)), clusters)
    if cluster_count < 2:
        return Estimate(mean, -np.inf, np.inf)
    half_width = float(compute_t_quantile(cluster_count - 1) * np.sqrt(variance))
    return Estimate(mean, mean - half_width, mean + half_width)


def estimate_proportion(
    successes: np.ndarray, clusters: np.ndarray, trials: np.ndarray | None = None
) -> Estimate:
    """Return `sum(successes) / sum(trials)` with Wilson's interval at the effective sample size.

    Unlike a bootstrap interval, it has a non-zero width when a few observations all succeed.
    `trials` defaults to 1 for each observation.
    """
    trials = np.ones(len(successes)) if trials is None else trials
    mean, variance, cluster_count = _estimate_ratio(successes, trials, clusters)
    if cluster_count < 2:
        return Estimate(mean, 0.0, 1.0)
    effective_size: float = cluster_count
    if variance > 1e-15:
        effective_size = min(int(np.count_nonzero(trials)), mean * (1 - mean) / variance)
    shrinkage = compute_t_quantile(cluster_count - 1) ** 2 / effective_size
    centre = (mean + shrinkage / 2) / (1 + shrinkage)
    half_width = np.sqrt(shrinkage * mean * (1 - mean) + shrinkage**2 / 4) / (1 + shrinkage)
    low, high = np.clip([centre - half_width, centre + half_width], [0, mean], [mean, 1]).tolist()
    return Estimate(mean, low, high)


def _estimate_ratio(
    numerators: np.ndarray, denominators: np.ndarray, clusters: np.ndarray
) -> tuple[float, float, int]:
    """Return `sum(numerators) / sum(denominators)`, its robust variance and the cluster count."""
    cluster_count = int(np.count_nonzero(np.bincount(clusters, denominators)))
    ratio = float(numerators.sum() / denominators.sum())
    residuals = np.bincount(clusters, numerators - ratio * denominators)
    variance = np.sum(residuals**2) / denominators.sum() ** 2
    return ratio, variance * cluster_count / max(1, cluster_count - 1), cluster_count


def compute_sign_flip_p_value(differences: np.ndarray, clusters: np.ndarray) -> float:
    """Return the two-sided p-value for a zero mean of `differences`, sign-flipping `clusters`.

    `differences` are multiples of 0.5, so the null distribution is computed exactly, by
    convolution, and no sign patterns are sampled.
    """
    totals = np.rint(2 * np.bincount(clusters, differences)).astype(int)
    if not totals.sum():
        return 1.0
    totals = totals[totals != 0] // np.gcd.reduce(totals)
    # The tail includes the observed value. Otherwise identical judges would differ significantly.
    minority_total = int(min(totals[totals > 0].sum(), -totals[totals < 0].sum()))
    sizes = np.abs(totals)
    # tail[k] is the probability that the negative clusters sum to k. Those of size 1 are binomial.
    unit_count, k = int((sizes == 1).sum()), np.arange(minority_total + 1)
    log_factorials = gammaln(k + 1) + gammaln(np.maximum(unit_count - k, 0) + 1)
    log_binomial = gammaln(unit_count + 1) - log_factorials - unit_count * np.log(2)
    tail = np.exp(np.where(k <= unit_count, log_binomial, -np.inf))
    for size in sizes[sizes > 1]:
        tail[size:] += tail[:-size]
        tail /= 2
    return min(1.0, float(2 * tail.sum()))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted for multiple tests by the Holm-Bonferroni method."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    corrected[order] = np.minimum(1, np.maximum.accumulate(scaled))
    return corrected.tolist()
