"""The training set that every model receives: its prior, its inner splits and SMOTE.

The order of the steps prevents leakage: split, scale, and then oversample the training part only.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from typing import NamedTuple, cast

import numpy as np
from imblearn.over_sampling import SMOTE
from sklearn.neighbors import NearestNeighbors

from nodeele.corpus.corpus import Corpus
from nodeele.errors import Parameter
from nodeele.features.feature_sets import FeatureSet
from nodeele.models.calibration import Calibration, ModelJudge, Scorer, compute_loss_z_score
from nodeele.models.examples import Examples, RowLayout, ScaledRows, Scaler, assign_groups_to_folds
from nodeele.models.judge import count_source_overlap
from nodeele.models.linear import LinearExplainer, LinearWeights
from nodeele.models.storage import StoredModel, load_built_in_model
from nodeele.parallel.local import raise_if_cancelled

type FitFunction = Callable[[TrainingSet], FitResult]

MIN_TRAINING_PAIRS = 2
# The loss reduction that the deep layers need. It is high, since the best checkpoint is tested.
MIN_DEEP_Z_SCORE = 3.0
_MIN_TUNING_Z_SCORE = 1.5
_INNER_FOLD_COUNT = 5
_MIN_INNER_DOCUMENTS = 10

_MAX_AUTO_MINORITY_FRACTION = 0.4
_MIN_CLASS_SIZE = 2
_SMOTE_NEIGHBOURS = 5
# The neighbour search is quadratic in the rows, so a larger set is partitioned.
_MAX_SMOTE_ROWS = 10_000


@dataclass(frozen=True)
class Prior:
    """A built-in `model`, whose features are a subset of the new model's."""

    model: StoredModel

    @property
    def name(self) -> str:
        return "built-in encoder judge" if self.model.provenance.encoder else "built-in judge"

    @property
    def source_hashes(self) -> np.ndarray:
        return cast(np.ndarray, self.model.source_hashes)

    @property
    def weights(self) -> LinearWeights:
        return self.model.scorer.linear_model.shared

    def predict_margins(self, examples: Examples) -> np.ndarray:
        """Return the prior's margins for `examples`, whose encoder may differ from the prior's."""
        vector_size = len(self.weights.vectors)
        features = replace(examples.features, vectors=examples.features.vectors[:, :vector_size])
        return self.model.margin_judge.predict_margins(replace(examples, features=features))

    def find_columns(self, layout: RowLayout) -> np.ndarray:
        """Return the index in `layout` of each of the prior's feature differences."""
        names = [layout.feature_names[index] for index in layout.compared_indices]
        return np.array([names.index(name) for name in self.model.scaler.layout.feature_names])


def choose_prior(
    feature_set: FeatureSet, from_scratch: bool, test_corpus: Corpus | None = None
) -> tuple[Prior | None, str]:
    """Select the built-in judge whose weights initialise training on `feature_set`.

    Args:
        feature_set: The features of the new model, which must include the judge's.
        from_scratch: Whether the user has disabled the prior.
        test_corpus: A corpus that the model will be tested on. A judge that was trained on its
            sources is not used.

    Returns:
        The prior or None, and a note that names it or states why there is none.
    """
    prefix = "Training starts from scratch"
    if from_scratch:
        return None, f"{prefix}, as asked."
    if not feature_set.reads_reference:
        return None, f"{prefix}, since the built-in judges need a reference."
    models = [load_built_in_model()]
    if feature_set.encoder and feature_set.encoder.is_default:
        models.insert(0, load_built_in_model(with_encoder=True))
    models = [m for m in models if set(m.scaler.layout.feature_names) <= set(feature_set.features)]
    if not models:
        return None, (
            f"{prefix}, since the feature set {feature_set.name} lacks some of the built-in "
            "judge's features. On few labels, a set that extends the default one does better."
        )
    prior = Prior(models[0])
    test_sources = test_corpus.pairs["source"].unique() if test_corpus else []
    if overlap_count := count_source_overlap(test_sources, prior.source_hashes):
        return None, (
            f"{prefix}: the {prior.name} learned from {overlap_count:,} of these sources, and "
            "starting from it would flatter the result."
        )
    note = f"Training starts from the {prior.name}."
    if feature_set.encoder and not feature_set.encoder.is_default:
        default_encoder = Parameter("encoder", "default")
        note += f" It knows nothing of this encoder: on few labels, {default_encoder} does better."
    return prior, note


class SearchGrid[Value](NamedTuple):
    """The ordered candidate `values` of a hyperparameter, and the `initial` search value."""

    values: Sequence[Value]
    initial: Value


class InnerSplit(NamedTuple):
    """The training and validation masks of one inner split, for hyperparameter tuning."""

    is_training: np.ndarray
    is_validation: np.ndarray


@dataclass(frozen=True)
class FitResult:
    """The result of a model's fit function.

    Attributes:
        scorer: The model, fitted on the training set.
        held_out_margins: For each pair, the margin from a fit that excluded it, or NaN.
        is_logit: Whether the margins approximate logits even without calibration.
        explainer: The decomposition of the margins, if the model supports attribution.
    """

    scorer: Scorer
    held_out_margins: np.ndarray
    _: KW_ONLY
    is_logit: bool = False
    explainer: LinearExplainer | None = None


@dataclass(eq=False)
class TrainingSet:
    """The argument of a fit function: training examples and settings, without test data.

    Attributes:
        examples: The labelled pairs, in any order.
        feature_names: The features to train on.
        use_smote: Whether to oversample the minority class.
        seed: The seed of the inner splits, SMOTE and the models.
        prior: The built-in judge to initialise from, if any.
        score_names: The external scores in `examples` to append as features.
        used_scores: Those of `score_names` that are not scaled to 0.
    """

    examples: Examples
    feature_names: Sequence[str]
    use_smote: bool
    seed: int
    prior: Prior | None = None
    score_names: Sequence[str] = ()
    used_scores: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.examples, self.features = self.examples.sort_pairs(), self.examples.features
        self.layout = RowLayout(tuple(self.feature_names), tuple(self.score_names))
        self.is_decisive = self.examples.is_decisive
        self.source_count = len(np.unique(self.examples.source_ids[self.is_decisive]))
        self.scaler = Scaler.fit(self.layout, self.examples[self.is_decisive], self.used_scores)
        if self.prior:
            # The prior's weights assume the factors of its scaler.
            columns = self.prior.find_columns(self.layout)
            self.scaler.factor[columns] = self.prior.model.scaler.factor[: len(columns)]
        self.rows = self.scaler.scale_examples(self.examples)
        self.inner_splits = self._create_inner_splits()
        self._is_minority = _find_minority_wins(self.examples) if self.use_smote else None
        self._balanced_rows: dict[bytes, ScaledRows] = {}
        self._fit_results: dict[FitFunction, FitResult] = {}

    def append_scores(self, score_names: Sequence[str], used_scores: Sequence[str]) -> TrainingSet:
        """Return a new training set with `score_names` as additional features."""
        return replace(self, score_names=score_names, used_scores=used_scores)

    @property
    def effective_sample_fraction(self) -> float:
        """The effective sample size per pair after SMOTE has balanced the classes, or 1."""
        fraction = 0.5 if self._is_minority is None else self._is_minority[self.is_decisive].mean()
        return float(4 * fraction * (1 - fraction)) or 1.0

    def create_initial_weights(self) -> LinearWeights:
        """Return the weights of `prior` mapped to `layout`, with zeros for all other columns."""
        vector_size = self.features.vectors.shape[1]
        weights = LinearWeights.from_zeros(self.layout.difference_count, vector_size)
        if self.prior:
            prior_weights, columns = self.prior.weights, self.prior.find_columns(self.layout)
            weights.features.reshape(2, -1)[:, columns] = prior_weights.features.reshape(2, -1)
            weights.vectors[: len(prior_weights.vectors)] = prior_weights.vectors
        return weights

    def get_training_rows(self, split: InnerSplit | None = None) -> ScaledRows:
        """Return the decisive rows of `split`'s training part, or of all pairs, after SMOTE."""
        mask = self.is_decisive if split is None else self.is_decisive & split.is_training
        if self._is_minority is None:
            return self.rows[mask]
        if (key := mask.tobytes()) not in self._balanced_rows:
            self._balanced_rows[key] = self._balance_rows(self.rows[mask], self._is_minority[mask])
        return self._balanced_rows[key]

    def fit_model[Result: FitResult](self, fit_function: Callable[[TrainingSet], Result]) -> Result:
        """Return `fit_function(self)`, cached because one model may extend another."""
        if fit_function not in self._fit_results:
            raise_if_cancelled()
            self._fit_results[fit_function] = fit_function(self)
        return cast(Result, self._fit_results[fit_function])

    def fit_judge(self, fit_function: FitFunction) -> ModelJudge:
        """Return the model of `fit_function`, calibrated on its held-out margins."""
        result = self.fit_model(fit_function)
        calibration = Calibration.fit(result.held_out_margins, self.examples, result.is_logit)
        judge = ModelJudge(self.scaler, result.scorer, result.explainer, calibration=calibration)
        return replace(judge, used_scores=self.used_scores)

    def predict_held_out_margins(
        self, scorers: Iterable[Scorer], splits: Iterable[InnerSplit]
    ) -> np.ndarray:
        """Return the margins of `scorers` on the validation masks of `splits`, NaN elsewhere."""
        margins = np.full(len(self.rows), np.nan)
        for scorer, split in zip(scorers, splits, strict=True):
            raise_if_cancelled()
            margins[split.is_validation] = scorer(self.rows[split.is_validation], self.features)
        return margins

    def select_inner_splits(self, pair_budget: int) -> list[InnerSplit]:
        """Return the first inner splits that total about `pair_budget` pairs, at least one."""
        return self.inner_splits[: max(1, pair_budget // int(self.is_decisive.sum()))]

    def tune_hyperparameter[Value](
        self, grid: SearchGrid[Value], predict_margins: Callable[[Value], np.ndarray]
    ) -> tuple[Value, np.ndarray]:
        """Return the best value of `grid` by local search, with its held-out margins.

        The search moves from `grid.initial` only while the held-out loss falls significantly.
        Accepting every decrease overfits the validation pairs, and reduces test accuracy.
        """
        best_index = initial_index = grid.values.index(grid.initial)
        best_margins = predict_margins(grid.initial)
        for step in (1, -1):
            while 0 <= best_index + step < len(grid.values):
                margins = predict_margins(grid.values[best_index + step])
                if compute_loss_z_score(margins, best_margins, self.examples) < _MIN_TUNING_Z_SCORE:
                    break
                best_index, best_margins = best_index + step, margins
            if best_index != initial_index:
                break
        return grid.values[best_index], best_margins

    def _create_inner_splits(self) -> list[InnerSplit]:
        examples, is_decisive = self.examples, self.is_decisive
        by_document = len(np.unique(examples.document_ids[is_decisive])) >= _MIN_INNER_DOCUMENTS
        groups = examples.document_ids if by_document else examples.source_ids
        fold_indices = assign_groups_to_folds(groups, is_decisive, _INNER_FOLD_COUNT, self.seed)
        masks = (fold_indices == index for index in range(_INNER_FOLD_COUNT))
        splits = (InnerSplit(examples.find_disjoint_pairs(m, by_document), m) for m in masks)
        splits = (split for split in splits if is_decisive[split.is_validation].any())
        return [s for s in splits if is_decisive[s.is_training].sum() >= MIN_TRAINING_PAIRS]

    def _balance_rows(self, rows: ScaledRows, is_minority: np.ndarray) -> ScaledRows:
        """Return `rows` with the `is_minority` class oversampled to the majority class size."""
        minority_count = int(is_minority.sum())
        if minority_count < _MIN_CLASS_SIZE or 2 * minority_count >= len(rows):
            return rows
        part_count = min(-(-len(rows) // _MAX_SMOTE_ROWS), minority_count // _MIN_CLASS_SIZE)
        order = np.argsort(is_minority, kind="stable")
        parts = (np.sort(order[offset::part_count]) for offset in range(part_count))
        return ScaledRows.from_parts([self._apply_smote(rows[p], is_minority[p]) for p in parts])

    def _apply_smote(self, rows: ScaledRows, is_minority: np.ndarray) -> ScaledRows:
        """Return `rows` balanced by SMOTE on their `values`.

        Token ids cannot be interpolated, so a synthetic row copies the texts and the genre of its
        nearest real minority row.
        """
        minority_count = int(is_minority.sum())
        if 2 * minority_count >= len(rows):
            return rows
        # With the minority system first in every row, the target identifies the class.
        rows = rows.swap_sides(rows.target != is_minority, self.layout)
        neighbour_count = min(_SMOTE_NEIGHBOURS, minority_count - 1)
        smote = SMOTE(k_neighbors=neighbour_count, random_state=self.seed)
        values, target = smote.fit_resample(rows.values, rows.target)
        search = NearestNeighbors().fit(rows.values[is_minority])
        neighbours = search.kneighbors(values[len(rows) :], 1, return_distance=False)[:, 0]
        indices = np.concatenate([np.arange(len(rows)), np.flatnonzero(is_minority)[neighbours]])
        return replace(rows[indices], values=values, target=target)


class SmoteDecision(Enum):
    """The decision whether to apply SMOTE. Each enum value is a note template."""

    USED = "on{scope}, for the side that wins less often"
    OFF = "off{scope}, as asked"
    NOT_TWO_SYSTEMS = "off{scope}: auto uses it only on a corpus of two named systems"
    BALANCED = "off{scope}: the sides win about equally often"
    TOO_FEW = f"skipped{{scope}}: one side has under {_MIN_CLASS_SIZE} wins to interpolate between"

    def format_note(self, scope: str = "") -> str:
        """Return the note, with `scope` such as " in 3 of 10 folds" inserted."""
        return f"SMOTE was {self.value.format(scope=scope)}."


def decide_smote(mode: str, corpus: Corpus, examples: Examples) -> SmoteDecision:
    """Return the decision for the training `examples` of `corpus`. `mode` is auto, on or off."""
    if mode == "off":
        return SmoteDecision.OFF
    if mode == "auto" and corpus.is_first_system_a is None:
        return SmoteDecision.NOT_TWO_SYSTEMS
    minority_count = _find_minority_wins(examples).sum()
    max_fraction = _MAX_AUTO_MINORITY_FRACTION if mode == "auto" else 0.5
    if minority_count >= examples.is_decisive.sum() * max_fraction:
        return SmoteDecision.BALANCED
    return SmoteDecision.USED if minority_count >= _MIN_CLASS_SIZE else SmoteDecision.TOO_FEW


def _find_minority_wins(examples: Examples) -> np.ndarray:
    """Return a mask of the decisive `examples` in the minority class of winning systems."""
    is_first_system_win = examples.target == examples.is_in_system_order
    is_first_system_minority = is_first_system_win[examples.is_decisive].mean() < 0.5
    return examples.is_decisive & (is_first_system_win == is_first_system_minority)
