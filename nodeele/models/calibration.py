"""The calibration of margins into probabilities, and the judges that predict margins.

A margin is a real number that is positive if the first translation of a pair is better.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nodeele.features.extraction import Features
from nodeele.models.examples import TIE_TARGET, Examples, ScaledRows, Scaler
from nodeele.models.judge import Attributions, convert_logits
from nodeele.models.linear import LinearExplainer

# The fitted part of a model, which returns a margin for each row.
type Scorer = Callable[[ScaledRows, Features], np.ndarray]

# Scales are in units of the margins' root mean square. The Gaussian prior prevents overconfidence
# on few pairs, and the minimum preserves the sign of an uninformative judge.
_PRIOR_PRECISION = 1.0
_MIN_SCALE = 0.01
# Margins that extend a built-in judge's are logits already, to within this relative deviation.
_LOGIT_SCALE_DEVIATION = 0.5


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling of margins.

    Attributes:
        temperature: The divisor that converts a margin into a logit.
        tie_threshold: The largest absolute margin that tie-aware accuracy counts as a tie. It is
            used nowhere else.
    """

    temperature: float
    tie_threshold: float

    @classmethod
    def fit(cls, margins: np.ndarray, examples: Examples, is_logit: bool = False) -> Self:
        """Return the calibration for held-out `margins`, which are NaN for the other `examples`."""
        is_known = ~np.isnan(margins)
        scale, _ = fit_logit_scale(margins, examples, is_logit)
        return cls(1 / scale, _fit_tie_threshold(margins[is_known], examples.target[is_known]))

    def compute_probabilities(self, margins: np.ndarray) -> np.ndarray:
        return convert_logits(margins / self.temperature)


def fit_logit_scale(
    margins: np.ndarray, examples: Examples, is_logit: bool = False
) -> tuple[float, float]:
    """Return the MAP factor that converts `margins` into logits, and the summed log loss.

    The prior on the factor has mean 1 if `is_logit`, and mean 0 otherwise.
    """
    is_usable = examples.is_decisive & ~np.isnan(margins)
    signed_margins = margins[is_usable].astype(float) * (2 * examples.target[is_usable] - 1)
    rms = float(np.sqrt(np.mean(signed_margins**2))) if signed_margins.any() else 1.0
    signed_margins /= rms
    prior_mean = rms if is_logit else 0
    precision = (_LOGIT_SCALE_DEVIATION * rms) ** -2 if is_logit else _PRIOR_PRECISION
    scale = 0.0
    for _ in range(20):
        errors = (1 - np.tanh(scale * signed_margins / 2)) / 2
        gradient = np.sum(signed_margins * errors) - precision * (scale - prior_mean)
        newton_step = gradient / (np.sum(signed_margins**2 * errors * (1 - errors)) + precision)
        scale += float(newton_step)
        if abs(newton_step) < 1e-4:
            break
    scale = max(scale, _MIN_SCALE)
    return scale / rms, float(np.logaddexp(0, -scale * signed_margins).sum())


def compute_residuals(margins: np.ndarray, examples: Examples) -> np.ndarray:
    """Return `examples.target` minus the calibrated probabilities of the held-out `margins`."""
    # With a single source nothing is held out, and every probability is taken as 0.5.
    margins = np.zeros(len(margins)) if np.isnan(margins).all() else margins
    return examples.target - (1 + np.tanh(fit_logit_scale(margins, examples)[0] * margins / 2)) / 2


def compute_loss_z_score(margins: np.ndarray, baseline: np.ndarray, examples: Examples) -> float:
    """Return the log loss of the `baseline` margins minus that of `margins`, in standard errors."""
    is_usable = examples.is_decisive & ~np.isnan(margins)
    signs = 2 * examples.target[is_usable] - 1
    losses, baseline_losses = (
        np.logaddexp(0, -fit_logit_scale(values, examples)[0] * values[is_usable] * signs)
        for values in (margins, baseline)
    )
    # The pairs of one source are correlated, so they count as one observation.
    reductions = np.bincount(examples.source_ids[is_usable], baseline_losses - losses)
    return float(reductions.sum() / (np.sqrt(np.sum(reductions**2)) + 1e-9))


def _fit_tie_threshold(margins: np.ndarray, target: np.ndarray) -> float:
    """Return the threshold on `margins` that maximises tie-aware accuracy (Deutsch et al. 2023)."""
    gain_if_tied = (target == TIE_TARGET).astype(int) - (margins * (target - TIE_TARGET) > 0)
    thresholds, indices = np.unique(np.append(np.abs(margins), 0), return_inverse=True)
    return float(thresholds[np.bincount(indices, np.append(gain_if_tied, 0)).cumsum().argmax()])


@dataclass(frozen=True, kw_only=True)
class MarginJudge(ABC):
    """A fitted judge of `Examples`: the prediction interface of a cross-validation fold.

    Attributes:
        calibration: The conversion of its margins into probabilities and ties.
        used_scores: The external scores that it uses as features.
        is_reversed: Whether it negates a score, because the training labels contradict it.
    """

    calibration: Calibration
    used_scores: Sequence[str] = ()
    is_reversed: bool = False

    @abstractmethod
    def predict_margins(self, examples: Examples) -> np.ndarray:
        """Return a margin for each of `examples`.

        Returns:
            Values that are positive if side A of the table is better, and NaN for a missing score.

        Raises:
            FloatingPointError: A trained model computed a non-finite margin.
        """

    def compute_attributions(self, examples: Examples, margins: np.ndarray) -> Attributions | None:
        """Return the `Attributions` of the `margins` of `examples`, or None if unsupported."""
        return None


@dataclass(frozen=True)
class ModelJudge(MarginJudge):
    """A trained `scorer` with the `scaler` of its input."""

    scaler: Scaler
    scorer: Scorer
    explainer: LinearExplainer | None = None
    model_name: str = "nodeele"

    def predict_margins(self, examples: Examples) -> np.ndarray:
        indices = np.flatnonzero(~examples.has_equal_texts)
        # Each distinct pair is scored once, in the order of its texts.
        keys = examples.translation_indices[indices] @ [len(examples.features.values), 1]
        # The same two texts can recur with other scores, or in another genre.
        _, genre_indices = np.unique(examples.genre_keys[indices], return_inverse=True)
        subkeys = np.arange(len(keys)) if self.scaler.layout.score_names else genre_indices
        keys = keys * len(keys) + subkeys
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        chunks = self.scaler.scale_chunks(examples[indices[first_indices]])
        chunk_margins = [self.scorer(rows, examples.features) for _, rows in chunks]
        margins = np.zeros(len(examples))
        margins[indices] = np.concatenate([[], *chunk_margins])[inverse]
        # Callers would take NaN for a missing score, and silently exclude the pair.
        if invalid_count := np.count_nonzero(~np.isfinite(margins)):
            raise FloatingPointError(
                f"The model {self.model_name} computed non-finite margins for {invalid_count:,} "
                f"of {len(margins):,} pairs."
            )
        return np.where(examples.is_swapped, -margins, margins)

    def compute_attributions(self, examples: Examples, margins: np.ndarray) -> Attributions | None:
        if self.explainer is None:
            return None
        group_names, terms = self.explainer.decompose_margins(self.scaler, examples, margins)
        # The probability minus 0.5 is divided in proportion to the terms of the margin.
        leads = self.calibration.compute_probabilities(margins) - 0.5
        factors = np.divide(leads, margins, out=np.zeros_like(leads), where=margins != 0)
        return Attributions(group_names, terms * factors[:, None])
