"""The `PairwiseJudge` protocol, its registry, and the judge that wraps a metric."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from nodeele.corpus.columns import SIDES, is_score_column
from nodeele.corpus.glossary import Glossary
from nodeele.corpus.labels import is_significantly_negative
from nodeele.errors import InputError, Parameter
from nodeele.features.extraction import ExtractionHook, Features
from nodeele.metrics import METRICS, get_metric
from nodeele.metrics.base import Metric, apply_metric
from nodeele.progress import Progress, ignore_progress
from nodeele.registry import Registry

BUILT_IN_JUDGE_NAME = "built-in"
# A component is a judge, or a class or function that returns one when called with no arguments.
JUDGES: Registry[PairwiseJudge | Callable[[], PairwiseJudge]] = Registry(
    "nodeele.judges", {BUILT_IN_JUDGE_NAME: "nodeele.models.storage:load_built_in_model"}
)

# A pair is a tie if its probability is closer than this to 0.5.
TIE_BAND = 0.001
# The one-sided 5% quantile of the normal distribution.
_MIN_ACCURACY_Z_SCORE = 1.645
# A metric's median difference maps to a probability of 0.64, about the accuracy of a metric.
_METRIC_TEMPERATURE = 1.5
# This keeps every nonzero difference outside `TIE_BAND`.
_MIN_METRIC_LOGIT = 0.01
_MAX_DIRECTION_PAIRS = 2000
# A shorter source, such as "Thank you.", can occur in any corpus.
_MIN_LONG_BYTES = 24


class PairwiseJudge(Protocol):
    """The protocol of a model that predicts the probability that translation A is better than B.

    Three extensions are optional:

    - `description`, a `JudgeDescription`, states what the judge was trained on and requires.
    - A second parameter of `predict_preferences` named `context` receives a `JudgeContext`.
    - `fit(pairs)` makes cross-validation train a copy of the judge in each fold. Its `pairs` have
      the additional column `label`, whose values are "a", "b" and "tie".
    """

    @property
    def needs_reference(self) -> bool: ...

    @property
    def signature(self) -> str:
        """The name, with the version and settings that determine the predictions."""

    def predict_preferences(self, pairs: pd.DataFrame) -> Preferences:
        """Predict the probability that `translation_a` is better, for each row of `pairs`.

        Args:
            pairs: At least the columns `lp`, `source`, `references`, `translation_a` and
                `translation_b`. Each cell of `references` is a tuple of strings.

        Returns:
            The preferences, in the order of the rows.
        """


@dataclass(frozen=True)
class Attributions:
    """The decomposition of each pair's probability minus 0.5 into one term per group.

    Attributes:
        group_names: The feature groups.
        values: A row for each pair and a column for each group.
    """

    group_names: list[str]
    values: np.ndarray

    @classmethod
    def from_subsets(cls, subsets: Sequence[tuple[np.ndarray, Self]], pair_count: int) -> Self:
        """Return the union of `subsets`, each with a mask of its pairs. Absent groups are 0."""
        group_names = sorted({name for _, subset in subsets for name in subset.group_names})
        values = np.zeros((pair_count, len(group_names)))
        for mask, subset in subsets:
            columns = np.array([group_names.index(name) for name in subset.group_names])
            values[np.ix_(mask, columns)] = subset.values
        return cls(group_names, values)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(self.group_names, self.values[index])

    @property
    def means(self) -> dict[str, float]:
        """The nonzero column means of `values` by group name, in descending order of magnitude."""
        means = self.values.mean(axis=0, dtype=float)
        return {self.group_names[i]: float(means[i]) for i in np.argsort(-abs(means)) if means[i]}

    def select_largest(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the group indices and the values of each pair's `count` largest terms."""
        indices = np.argsort(-abs(self.values), axis=1, kind="stable")[:, :count]
        return indices, np.take_along_axis(self.values, indices, axis=1)


@dataclass(frozen=True)
class Preferences:
    """The return value of `PairwiseJudge.predict_preferences`.

    Attributes:
        probabilities: For each pair, the probability that A is better. A list is converted to an
            array.
        attributions: The decomposition of the probabilities, if the judge computes one.
        notes: Messages about the input, which are shown to the user.
        features: The features that a stored model extracted.
    """

    probabilities: np.ndarray
    attributions: Attributions | None = None
    notes: Sequence[str] = ()
    features: Features | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "probabilities", np.asarray(self.probabilities, float))

    @cached_property
    def outcomes(self) -> np.ndarray:
        """For each of `probabilities`, 1 if A wins, -1 if B wins, and 0 for a tie."""
        return compute_outcomes(self.probabilities)

    def get_attributions(self) -> Attributions:
        """Return `attributions`, or an empty `Attributions` if it is None."""
        return self.attributions or Attributions([], np.zeros((len(self.probabilities), 0)))


def compute_outcomes(probabilities: np.ndarray) -> np.ndarray:
    """Return 1 where `probabilities` favour A, -1 for B, and 0 within `TIE_BAND` of 0.5."""
    leads = probabilities - 0.5
    return np.where(abs(leads) < TIE_BAND, 0, np.sign(leads)).astype(int)


def convert_logits(logits: np.ndarray) -> np.ndarray:
    """Return the sigmoid of `logits`, such that opposite logits give exactly p and 1 - p."""
    # In floating point, 1 - p is exact for p of at least 0.5.
    probabilities = 1 / (1 + np.exp(-np.abs(logits)))
    return np.where(logits < 0, 1 - probabilities, probabilities)


class JudgeContext(NamedTuple):
    """The optional callbacks and flags that a caller passes to a judge.

    Attributes:
        progress: The progress callback.
        hook: Another computation on the same translations, run within feature extraction.
        should_attribute: Whether the caller uses `Preferences.attributions`.
    """

    progress: Progress = ignore_progress
    hook: ExtractionHook | None = None
    should_attribute: bool = False


DEFAULT_CONTEXT = JudgeContext()


class HeldOutAccuracy(NamedTuple):
    """A judge's accuracy against human labels on held-out pairs. `value` is None if unmeasured."""

    value: float | None
    standard_error: float

    @property
    def is_above_chance(self) -> bool:
        return (self.value or 0) - 0.5 >= _MIN_ACCURACY_Z_SCORE * self.standard_error


@dataclass(frozen=True, kw_only=True)
class JudgeDescription:
    """The training metadata and input requirements of a judge. By default, all are unknown.

    Attributes:
        label: Its display name in reports.
        is_built_in: Whether it is one of the two built-in models, whose verdicts are calibrated.
        uses_encoder: Whether its features include a pretrained encoder's.
        held_out_accuracy: Its accuracy against human labels. If None, a comparison reports no
            winner unless it has human judgments.
        language_pairs: The language pairs of its training data. "" denotes an unspecified one.
        source_hashes: The `compute_source_hashes` of its training data, or None if unknown.
        seed: The seed of its training.
        score_names: The external scores that it requires as columns `NAME_a` and `NAME_b`.
        score_ranges: The 5th and 95th percentile of such scores in its training data.
        glossary: The glossary that it was trained with.
    """

    label: str = "a plug-in judge"
    is_built_in: bool = False
    uses_encoder: bool = False
    held_out_accuracy: HeldOutAccuracy | None = None
    language_pairs: Sequence[str] = ()
    source_hashes: np.ndarray | None = None
    seed: int | str = "none"
    score_names: Sequence[str] = ()
    score_ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    glossary: Glossary | None = None

    def find_seen_sources(self, sources: Iterable[str]) -> np.ndarray | None:
        """Return a mask of the `sources` that are in the training data, or None if unknown."""
        if self.source_hashes is None:
            return None
        return np.isin(compute_source_hashes(sources), self.source_hashes)


def compute_source_hashes(sources: Iterable[str]) -> np.ndarray:
    """Return a 32-bit hash of each of `sources`, which a model stores in place of the text."""
    digests = (blake2b(source.encode(errors="replace"), digest_size=4) for source in sources)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u4")


def count_source_overlap(sources: Iterable[str], training_hashes: np.ndarray) -> int:
    """Return the count of distinct `sources` in `training_hashes`, or 0 at hash collision level."""
    source_set = set(sources)
    long_sources = [s for s in source_set if len(s.encode(errors="replace")) >= _MIN_LONG_BYTES]
    match_count = np.isin(compute_source_hashes(source_set), training_hashes).sum()
    long_match_count = np.isin(compute_source_hashes(long_sources), training_hashes).sum()
    # About one source in a million has a hash collision.
    max_collisions = len(long_sources) // 5000 + (len(long_sources) > 200)
    is_chance = long_match_count <= max_collisions and 4 * match_count < len(source_set)
    return 0 if is_chance else int(match_count)


def get_description(judge: PairwiseJudge) -> JudgeDescription:
    """Return `judge.description`, or the default `JudgeDescription` if it has none."""
    return getattr(judge, "description", None) or JudgeDescription()


def format_signature(signature: Mapping[str, str | int]) -> str:
    """Return `signature` in sacrebleu's format, as in `version:1.0|seed:0`."""
    return "|".join(f"{key}:{value}" for key, value in signature.items())


class MetricJudge:
    """A `PairwiseJudge` that compares the `metric` scores of the two translations.

    The winner of a pair depends only on its two scores. The probability also depends on the median
    difference in the batch, which makes it independent of the unit. It is not calibrated.

    Args:
        metric: The metric.
        score_names: The score columns that `metric` reads.
    """

    def __init__(self, metric: Metric, score_names: Collection[str] = ()) -> None:
        self.metric = metric
        self.needs_reference = metric.needs_reference
        # A comparison's signature holds this as one value, so it must not contain a separator.
        self.signature = f"{metric.name}[{metric.signature.replace('|', ',')}]"
        self.description = JudgeDescription(
            label=f"the metric {metric.name}",
            source_hashes=compute_source_hashes([]),
            score_names=tuple(score_names),
        )

    def compute_differences(self, pairs: pd.DataFrame) -> np.ndarray:
        """Return the score differences of `pairs`: positive if A is better, NaN if missing."""
        names = ["translation", *self.description.score_names]
        segments = pairs[["lp", "source", "references"]]
        sides = [segments.assign(**{n: pairs[f"{n}_{side}"] for n in names}) for side in SIDES]
        rows = pd.concat(sides, ignore_index=True)
        # Each distinct translation is scored once, and those of one segment are consecutive.
        segment_ids = rows.groupby(list(segments), sort=False).ngroup()
        row_ids = rows.groupby([segment_ids, *names], dropna=False).ngroup().to_numpy()
        translations = rows.iloc[np.unique(row_ids, return_index=True)[1]].reset_index(drop=True)
        scores_a, scores_b = apply_metric(self.metric, translations).values[row_ids].reshape(2, -1)
        # Mathematically equal scores can differ by a rounding error.
        tolerance = 1e-12 * np.maximum(abs(scores_a), abs(scores_b))
        differences = np.where(abs(scores_a - scores_b) <= tolerance, 0, scores_a - scores_b)
        return differences if self.metric.higher_is_better else -differences

    def predict_preferences(self, pairs: pd.DataFrame) -> Preferences:
        """Return the preferences for `pairs`. A pair with a missing score is a tie."""
        differences, name, notes = self.compute_differences(pairs), self.metric.name, []
        if self.description.score_names:
            _require_higher_is_better(name, differences, pairs)
            notes.append(f"A higher {name} is taken as better. Negate it if it is a penalty.")
        if missing_count := np.isnan(differences).sum():
            notes.append(
                f"Of {len(pairs):,} pairs, {missing_count:,} lack {name} on a side, and are ties."
            )
        differences = np.nan_to_num(differences)
        scale = np.median(abs(differences[differences != 0])) if differences.any() else 1
        magnitudes = np.arcsinh(abs(differences) / scale) / _METRIC_TEMPERATURE
        logits = np.sign(differences) * np.maximum(magnitudes, _MIN_METRIC_LOGIT)
        return Preferences(convert_logits(logits), notes=notes)


def _require_higher_is_better(name: str, differences: np.ndarray, pairs: pd.DataFrame) -> None:
    """Raise `InputError` if the `differences` of the score column `name` contradict chrF's."""
    rows = np.flatnonzero(np.nan_to_num(differences) * pairs["references"].map(any))
    rows = rows[:: 1 + len(rows) // _MAX_DIRECTION_PAIRS]
    if not len(rows):
        return
    chrf_differences = MetricJudge(get_metric("chrf")).compute_differences(pairs.iloc[rows])
    # Centring removes each system's level, on which a good metric may well contradict chrF.
    signs = np.sign([differences[rows], chrf_differences])
    if is_significantly_negative((signs - signs.mean(axis=1, keepdims=True)).prod(axis=0)):
        raise InputError(
            f"The score column {name} correlates negatively with chrF, which indicates a penalty. "
            "Score columns must be higher-is-better, so negate its values."
        )


def is_judge_name(name: str) -> bool:
    """Return whether `resolve_judge` accepts `name`."""
    return is_score_column(name) or name in JUDGES or name in METRICS


def resolve_judge(name: str) -> PairwiseJudge:
    """Return the `PairwiseJudge` that `name` identifies.

    Args:
        name: A key of `JUDGES` such as `built-in`, a key of `METRICS` such as `chrf`, or a score
            column such as `metric_COMET`, in that order of precedence.

    Returns:
        The judge. Call it through `prediction.apply_judge`.

    Raises:
        InputError: `name` is unknown, or its plug-in does not implement `PairwiseJudge`.
    """
    if not is_judge_name(name):
        raise InputError(
            t"{Parameter('judge')} must be {', '.join([*JUDGES, *METRICS])} or a score column "
            t"such as metric_COMET, not {name!r}."
        )
    if name not in JUDGES:
        score_names = [] if name in METRICS else [name]
        return MetricJudge(get_metric(name, score_names), score_names)
    component = JUDGES[name]
    is_factory = isinstance(component, type) or not hasattr(component, "predict_preferences")
    return validate_judge(component() if is_factory and callable(component) else component, name)


def validate_judge(judge: Any, name: str) -> PairwiseJudge:
    """Return `judge`, or raise `InputError` with `name` if it is not a `PairwiseJudge`."""
    members = ("needs_reference", "signature", "predict_preferences")
    if missing_members := [member for member in members if not hasattr(judge, member)]:
        raise InputError(
            f"The judge {name!r} lacks required attributes: {', '.join(missing_members)}."
        )
    return judge
