"""Prediction-powered inference of the human win rate, from a random sample of judgments.

The estimator has a fitted weight (Angelopoulos, Duchi and Zrnic 2023). The sample mean is corrected
by the difference between the judge's mean on the test set and its mean on the sample. An inaccurate
judge gets a low weight, so it widens the interval but adds no bias. The estimand is the win rate on
new text that resembles the test set.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtr

from nodeele.evaluation.statistics import WinRate, compute_t_quantile

# 100 judgments determine the judge's weight only roughly, so it has a normal prior, with the mean
# and standard deviation of the weights on bio-mqm and ted-mqm.
_PRIOR_WEIGHT, _PRIOR_WEIGHT_STD = 0.5, 0.3
# The same for the correlation between the judgments of two lines of one document.
_PRIOR_CORRELATION, _PRIOR_CORRELATION_STD = 0.05, 0.1
# The degrees of freedom that the prior on the correlation contributes.
_PRIOR_DOCUMENT_COUNT = 4
# Pocock's boundary for ten interim analyses is 2.555 standard errors instead of 1.96.
_SEQUENTIAL_VARIANCE_FACTOR = (2.555 / 1.96) ** 2
# The power that the recommended number of additional judgments has at the estimated win rate.
_POWER = 0.8
# From the public tables: the variance of a judgment, and the median distance of the human win rate
# from 0.5, as an intercept and a slope on the judge's lead.
_TYPICAL_VARIANCE, _TYPICAL_LEAD, _TYPICAL_LEAD_SLOPE = 0.2, 0.04, 0.15


@dataclass(frozen=True)
class _MeanFit:
    """The mean judgment over the lines on which two systems differ, and its variance components.

    The methods accept a number or an array as `sample_size`, the number of judged lines.

    Attributes:
        mean: The estimated mean.
        population_size: The number of lines on which the systems differ.
        test_set_variance: The variance of the mean between test sets.
        test_set_dof: The degrees of freedom of `test_set_variance`.
        residual_variance: The variance of a judgment that the judge does not explain.
        weight_dof: The degrees of freedom, from 0 to 1, that fitting the judge's weight uses.
    """

    mean: float
    population_size: int
    test_set_variance: float
    test_set_dof: float
    residual_variance: float
    weight_dof: float

    def compute_lead(self, sample_size: Any) -> Any:
        """Return `mean - 0.5`, smoothed by adding one win and one loss to `sample_size`."""
        return (self.mean - 0.5) * sample_size / (sample_size + 2)

    def compute_standard_error(self, sample_size: Any) -> tuple[Any, Any]:
        """Return the standard error of `mean`, and Satterthwaite's degrees of freedom."""
        unsampled_fraction = 1 - sample_size / self.population_size
        sampling_variance = self.residual_variance * unsampled_fraction / (sample_size + 2)
        sampling_variance *= _SEQUENTIAL_VARIANCE_FACTOR
        variance = sampling_variance + self.test_set_variance
        sampling_term = sampling_variance**2 / (sample_size + 1 - self.weight_dof)
        dof = variance**2 / (sampling_term + self.test_set_variance**2 / self.test_set_dof)
        return np.sqrt(variance), dof

    def compute_excess_lead(self, sample_size: Any, alpha: float) -> Any:
        """Return the absolute lead minus its critical value at `alpha` for `sample_size`."""
        standard_error, dof = self.compute_standard_error(sample_size)
        return abs(self.compute_lead(sample_size)) - compute_t_quantile(dof, alpha) * standard_error


@dataclass(frozen=True)
class HumanWinRate(WinRate):
    """A `WinRate` estimated from human judgments.

    Attributes:
        judgment_count: The number of judged lines.
        unjudged_count: The number of unjudged lines on which the systems differ.
        gap_count: The number of lines that were sampled into a sheet and then skipped.
        fit: The fit from which the effect of additional judgments is projected.
    """

    judgment_count: int
    unjudged_count: int
    gap_count: int
    fit: _MeanFit

    def estimate_additional_sample_size(self, alpha: float) -> int | None:
        """Return the number of additional judgments that reach significance at `alpha`.

        Return None if judging all `unjudged_count` lines would not reach it.
        """
        added_counts = np.arange(max(1, self.gap_count), self.unjudged_count + 1)
        sample_sizes = self.judgment_count + added_counts
        excess_leads = self.fit.compute_excess_lead(sample_sizes, alpha)
        if not (excess_leads > 0).any():
            return None
        projection_errors = np.sqrt(self.fit.residual_variance * added_counts) / sample_sizes
        sufficient_counts = added_counts[excess_leads > ndtri(_POWER) * projection_errors]
        count = sufficient_counts[0] if len(sufficient_counts) else added_counts[-1]
        return min(_round_up_count(count), self.unjudged_count)


def estimate_human_win_rate(
    credits: np.ndarray,
    indices: np.ndarray,
    probabilities: np.ndarray,
    is_different: np.ndarray,
    documents: np.ndarray,
    gap_count: int = 0,
    coarse_blocks: np.ndarray | None = None,
) -> HumanWinRate:
    """Estimate the human win rate of system A from a random sample of judged lines.

    Args:
        credits: For each judged line, the mean judgment: 1 for A, 0 for B and 0.5 for a tie.
        indices: The index of each judged line.
        probabilities: For every line, the judge's probability that A is better.
        is_different: For every line, whether the two translations differ.
        documents: For every line, the index of its document or block.
        gap_count: The number of lines that were sampled but skipped. They may not be missing at
            random, so the interval allows any judgment for them.
        coarse_blocks: A coarser partition than `documents`, for the case that those are only
            blocks of lines and the real documents may be longer.

    Returns:
        The win rate over all lines, in which identical translations count as ties.
    """
    sample_size = len(credits)
    independent_fit = _fit_mean(credits, probabilities[indices], probabilities[is_different])

    def fit_with_clusters(clusters: np.ndarray, prior: float, z_score: float = 0.75) -> _MeanFit:
        correlation = _estimate_correlation(credits, clusters[indices], prior, z_score)
        return _add_document_variance(independent_fit, correlation, clusters[is_different])

    fits = [fit_with_clusters(documents, _PRIOR_CORRELATION)]
    if coarse_blocks is not None:
        fits.append(fit_with_clusters(coarse_blocks, 0.0))
    fit = max(fits, key=lambda candidate: candidate.test_set_variance)
    standard_error, dof = fit.compute_standard_error(sample_size)
    quantile, gap_fraction = compute_t_quantile(dof), gap_count / (sample_size + gap_count)
    # The estimate counts a gap as a tie, which is the most common reason to skip a row.
    lead, max_bias = fit.compute_lead(sample_size) * (1 - gap_fraction), gap_fraction / 2
    half_width = quantile * standard_error + max_bias
    lead_bounds = np.clip([lead - half_width, lead + half_width], -0.5, 0.5)
    # Identical translations tie without a judgment. Their fraction also varies between test sets.
    different_fraction = is_different.mean()
    relative_error = min(0.5, quantile * np.sqrt((1 - different_fraction) / is_different.sum()))
    fraction_bounds = different_fraction * np.array([1 - relative_error, 1 + relative_error])
    bounds = 0.5 + np.outer(lead_bounds, np.minimum(1, fraction_bounds))
    estimate = float(0.5 + (fit.mean - 0.5) * (1 - gap_fraction) * different_fraction)
    return HumanWinRate(
        estimate,
        low=min(estimate, float(bounds.min())),
        high=max(estimate, float(bounds.max())),
        p_value=float(2 * stdtr(dof, -max(0, abs(lead) - max_bias) / standard_error)),
        judgment_count=sample_size,
        unjudged_count=fit.population_size - sample_size,
        gap_count=gap_count,
        # The small-sample correction vanishes as more lines are judged, so the projection omits it.
        fit=fit_with_clusters(documents, _PRIOR_CORRELATION, z_score=0),
    )


def estimate_initial_sample_size(judge_lead: float, documents: np.ndarray, alpha: float) -> int:
    """Return the sample size with 50% power at `alpha`, for a system pair without judgments.

    Args:
        judge_lead: The judge's win rate for the leading system on the differing lines, minus 0.5.
        documents: The document index of each line on which the systems differ.
        alpha: The significance level.

    Returns:
        A rounded count. It exceeds `len(documents)` if the test set is too small, and is then the
        size of a fully judged test set that has that power.
    """
    line_count, mean = len(documents), 0.5 + _TYPICAL_LEAD + _TYPICAL_LEAD_SLOPE * judge_lead
    variance = _TYPICAL_VARIANCE
    fit = _MeanFit(mean, line_count, variance / line_count, line_count, variance, weight_dof=0)
    fit = _add_document_variance(fit, _PRIOR_CORRELATION, documents)
    sample_sizes = np.arange(1, line_count + 1)
    if (is_sufficient := fit.compute_excess_lead(sample_sizes, alpha) > 0).any():
        return min(_round_up_count(sample_sizes[is_sufficient][0]), line_count)
    size_ratio = fit.test_set_variance * (ndtri(alpha / 2) / (mean - 0.5)) ** 2
    return _round_up_count(max(size_ratio * line_count, line_count + 1))


def _round_up_count(count: float) -> int:
    step = 10 if count < 300 else 100
    return int(np.ceil(count / step)) * step


def _count_within_document_pairs(documents: np.ndarray) -> int:
    """Return the number of ordered pairs of distinct lines with the same index in `documents`."""
    return int(np.sum(np.bincount(documents) ** 2)) - len(documents)


def _estimate_correlation(
    credits: np.ndarray, documents: np.ndarray, prior: float, z_score: float
) -> float:
    """Return a conservative estimate of the intraclass correlation of `credits` in `documents`.

    The observed correlation is shrunk towards `prior` and then raised by `z_score` standard
    errors, because a sample of a few documents usually underestimates it.
    """
    pair_count, document_count = _count_within_document_pairs(documents), len(np.unique(documents))
    if not pair_count or document_count < 2 or not credits.var():
        return prior
    residuals = (credits - credits.mean()) / credits.std()
    product_sum = np.sum(np.bincount(documents, residuals) ** 2) - len(credits)
    # Centring on the sample mean lowers each product by the variance of that mean.
    pair_fraction = pair_count / len(credits) ** 2
    observed = max(0.0, (product_sum / pair_count + 1 / len(credits)) / (1 - pair_fraction))
    standard_error = np.sqrt(2 / pair_count) + prior * np.sqrt(2 / (document_count - 1))
    weight = _PRIOR_CORRELATION_STD**2 / (_PRIOR_CORRELATION_STD**2 + standard_error**2)
    posterior_mean = weight * observed + (1 - weight) * prior
    standard_error += observed * np.sqrt(2 / (document_count - 1))
    return float(min(1.0, posterior_mean + z_score * np.sqrt(weight) * standard_error))


def _add_document_variance(fit: _MeanFit, correlation: float, documents: np.ndarray) -> _MeanFit:
    """Return `fit` with the test-set variance that `correlation` within `documents` adds."""
    pair_count = _count_within_document_pairs(documents)
    added_variance = fit.test_set_variance * correlation * pair_count / len(documents)
    variance = fit.test_set_variance + added_variance
    # Kish's effective count, which is lower for documents of unequal length.
    document_count = len(documents) ** 2 / np.sum(np.bincount(documents) ** 2)
    added_dof = document_count - 1 + _PRIOR_DOCUMENT_COUNT
    # Satterthwaite's approximation.
    denominator = fit.test_set_variance**2 / fit.test_set_dof + added_variance**2 / added_dof
    return replace(fit, test_set_variance=variance, test_set_dof=variance**2 / denominator)


def _fit_mean(credits: np.ndarray, sample: np.ndarray, population: np.ndarray) -> _MeanFit:
    """Regress `credits` on the judge's probabilities, and predict their mean in the population.

    `sample` has the probabilities of the judged lines, and `population` those of all lines.
    """
    sample_size, centred = len(credits), sample - sample.mean()
    sample_precision = float(centred @ centred)
    prior_precision = float(credits.var()) / _PRIOR_WEIGHT_STD**2
    precision = sample_precision + prior_precision + 1e-12
    weight = weight_dof = 0.0
    if prior_precision:
        weight = max(0.0, float(centred @ credits + prior_precision * _PRIOR_WEIGHT) / precision)
        weight_dof = sample_precision / precision
    mean_shift = float(population.mean() - sample.mean())
    mean = float(np.clip(credits.mean() + weight * mean_shift, 0, 1))
    # One pseudo-win and one pseudo-loss keep both variances above zero.
    pseudo_squares, dof = mean**2 + (1 - mean) ** 2, sample_size + 1
    total_squares = sample_size * float(credits.var()) + pseudo_squares
    residual_squares = sample_size * float(np.var(credits - weight * sample)) + pseudo_squares
    variance_inflation = 1 + sample_size * mean_shift**2 * weight_dof / precision
    test_set_variance = total_squares / dof / (len(population) + 2)
    residual_variance = variance_inflation * residual_squares / (dof - weight_dof)
    return _MeanFit(mean, len(population), test_set_variance, dof, residual_variance, weight_dof)
