"""The probability that human raters order two systems as a judge does.

The log-odds are a power of the judge's lead divided by the root sum of squares of two errors: the
standard error of the lead, and the judge's systematic error against human raters.
`experiments/verdict_calibration.py` fits the constants.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit

from nodeele.evaluation.sampling_units import SamplingUnits
from nodeele.features.extraction import Features
from nodeele.models.judge import JudgeDescription
from nodeele.text.language import strip_language_variant

# The lowest threshold at which under 6% of the winners are wrong in every held-out year, and on
# the scored WMT tables.
MIN_WINNER_PROBABILITY = 0.92
# The public data cannot support a higher probability.
MAX_PROBABILITY = 0.99
# The standard error at the calibration tables' 500 lines. Smaller values are not calibrated.
_MIN_STANDARD_ERROR = 0.02
# The joint effect of the covariates is bounded, because humans agree with nearly every wide lead.
_MAX_ERROR_FACTOR = 3
_OVERLAP_FEATURE, _COPYING_FEATURE = "stem_f3", "no_copied_words"
# The mean of `_OVERLAP_FEATURE` in the calibration data, and the calibrated range around it.
_TYPICAL_OVERLAP, _OVERLAP_RANGE = 0.55, 0.15
# The upper quartile of the difference in `_COPYING_FEATURE` over the calibration pairs.
_COPYING_SCALE = 0.002


class AgreementModel(NamedTuple):
    """The fitted parameters of the agreement probability for one judge.

    Attributes:
        judge_error: The judge's error against human raters, as a fraction of the segments.
        overlap_coefficient: The log-linear effect of `LeadCovariates.overlap` on that error.
        copying_coefficient: The log-linear effect of `LeadCovariates.copying` on that error.
        exponent: The power of the standardised lead. It is below 1, because the error rate
            stays positive for large leads.
    """

    judge_error: float
    overlap_coefficient: float
    copying_coefficient: float
    exponent: float

    def predict_probability(self, lead: LeadCovariates) -> Any:
        """Return the human agreement probability for the covariates `lead`, scalars or arrays."""
        effect = self.overlap_coefficient * lead.overlap + self.copying_coefficient * lead.copying
        factor = np.clip(np.exp(effect), 1 / _MAX_ERROR_FACTOR, _MAX_ERROR_FACTOR)
        sampling_error = np.maximum(lead.standard_error, _MIN_STANDARD_ERROR)
        error = np.hypot(self.judge_error * factor, sampling_error)
        return np.minimum(expit((lead.size / error) ** self.exponent), MAX_PROBABILITY)


PLAIN_JUDGE = AgreementModel(0.0354, 3.88, 0.966, 0.787)
# The plain judge's error, times the ratio of the two judges' errors on one sample.
ENCODER_JUDGE = PLAIN_JUDGE._replace(judge_error=0.0357)
# A trained judge's error is this constant divided by its held-out accuracy minus 0.5.
TRAINED_JUDGE_ERROR_SCALE = 0.00362


@dataclass(frozen=True)
class LeadCovariates:
    """The inputs of `AgreementModel` for a pair of systems, as numbers or arrays.

    Attributes:
        size: The leader's win rate over the lines, minus 0.5.
        standard_error: The standard error of that win rate.
        overlap: The two systems' mean overlap with the reference, minus its typical value.
        copying: From -1 to 1, how much more of the source the leader leaves untranslated.
    """

    size: Any
    standard_error: Any
    overlap: Any
    copying: Any

    @classmethod
    def from_outcomes(
        cls, outcomes: np.ndarray, units: SamplingUnits, features: Features | None, rows: slice
    ) -> Self:
        """Compute the covariates from the line `outcomes` and from `features.pairs[rows]`.

        A covariate whose feature the judge does not compute is 0.
        """

        def compute_side_means(name: str, default: float) -> list[float]:
            if features is None or name not in features.names:
                return [default, default]
            values = features.values[:, features.names.index(name)][features.pairs[rows]]
            return [float(units.compute_line_means(side).mean()) for side in values.T]

        overlap = np.mean(compute_side_means(_OVERLAP_FEATURE, _TYPICAL_OVERLAP)) - _TYPICAL_OVERLAP
        translated_a, translated_b = compute_side_means(_COPYING_FEATURE, 0)
        overlap = np.clip(overlap, -_OVERLAP_RANGE, _OVERLAP_RANGE)
        copying = np.sign(outcomes.sum()) * np.tanh((translated_b - translated_a) / _COPYING_SCALE)
        size = abs(outcomes.mean()) / 2
        return cls(size, compute_standard_error(outcomes, units), overlap, copying)


def compute_standard_error(outcomes: np.ndarray, units: SamplingUnits) -> float:
    """Return the maximum cluster-robust standard error of the win rate over `units.groupings`.

    The error is large if the wins in `outcomes` are concentrated in a few clusters.
    """
    # A pseudo-win and a pseudo-loss give a few unanimous `outcomes` a non-zero variance.
    variances = [(outcomes.var() * len(outcomes) + 2) / len(outcomes) ** 2]
    for grouping in units.groupings:
        totals = np.bincount(grouping, outcomes - outcomes.mean())
        variances.append(totals @ totals / len(outcomes) ** 2 / max(0.5, 1 - 1 / len(totals)))
    return float(np.sqrt(max(variances)) / 2)


def select_model(judge: JudgeDescription, language_pairs: Iterable[str]) -> AgreementModel | None:
    """Return the `AgreementModel` of `judge`, or None unless above chance on `language_pairs`."""
    if judge.is_built_in:
        return ENCODER_JUDGE if judge.uses_encoder else PLAIN_JUDGE
    if not (accuracy := judge.held_out_accuracy) or not accuracy.is_above_chance:
        return None
    training_pairs = set(map(strip_language_variant, judge.language_pairs))
    unseen_pairs = set(map(strip_language_variant, language_pairs)) - {*training_pairs, ""}
    # Training data without a language pair may be in any language pair.
    if unseen_pairs and "" not in training_pairs:
        return None
    # The held-out pairs also selected the hyperparameters, so one standard error is subtracted.
    accuracy_lead = (accuracy.value or 0) - accuracy.standard_error - 0.5
    return PLAIN_JUDGE._replace(judge_error=TRAINED_JUDGE_ERROR_SCALE / accuracy_lead)
