"""The glass-box scores of Fomicheva et al. (2020), as columns and as a `Metric`."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nodeele import parallel
from nodeele.corpus.columns import CONTEXT_COLUMNS
from nodeele.corpus.spans import Span
from nodeele.corpus.validation import emit_warnings
from nodeele.errors import InputError, Parameter, require_choice
from nodeele.file_io import PathLike
from nodeele.metrics.base import MetricScores
from nodeele.options import GLASS_BOX_SCORES, Names, QeScoreOptions
from nodeele.progress import Progress, ignore_progress
from nodeele.qe.correlation import BEST_HEAD_COLUMN, exclude_test_sources, select_best_head
from nodeele.qe.token_scores import TokenScoreRows, TokenScores, find_token_offsets

if TYPE_CHECKING:
    from nodeele.qe.mt.inference import Measurement
    from nodeele.qe.mt.model import TranslationModel

# The scores that need only log-probabilities.
LOGPROB_SCORES = ("tp", "sent_std")
_FORCED_DROPOUT_SCORES = frozenset({"d_tp", "d_var", "d_combo"})
_LEXICAL_DROPOUT_SCORES = frozenset({"d_lex_sim", "d_lex_match"})
_HIGHER_IS_BETTER_SCORES = frozenset({"tp", "d_tp", "d_combo", *_LEXICAL_DROPOUT_SCORES})
# Requests a column for the entropy of each attention head.
_ALL_HEADS = "heads"
# A smaller variance is rounding error between equal passes.
_MIN_VARIANCE = 1e-12
# A token below one of these probabilities is a span of that severity.
_MINOR_PROBABILITY, _MAJOR_PROBABILITY = 0.1, 0.01

type ScoreColumns = dict[str, np.ndarray]


@dataclass
class QualityScores:
    """Score columns with one value per translation, and their notes and warnings.

    Attributes:
        columns: The values by column name. NaN marks a translation with no score.
        token_scores: The per-token values that the columns were computed from, if any.
        notes: How the scores were computed.
        warnings: Properties of the input that may affect the scores.
    """

    columns: ScoreColumns = field(default_factory=dict)
    token_scores: TokenScoreRows | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class QualityMetric(ABC):
    """A reference-free `Metric` whose values are the column `name` of `compute_scores`."""

    name: str
    higher_is_better = True
    needs_reference = False

    @abstractmethod
    def compute_scores(self, translations: pd.DataFrame) -> QualityScores:
        """Return all columns for `translations`, which are rows of `Corpus.translations`."""

    def score_translations(self, translations: pd.DataFrame) -> MetricScores:
        """Score `translations` in batches, and issue each warning as an `InputWarning`.

        Args:
            translations: Rows with at least `lp`, `source`, `references` and `translation`.

        Returns:
            A value for each row, NaN where it failed, and a span for each uncertain token.

        Raises:
            InputError: The model does not support the rows' languages, or an input is missing.
        """
        rows = translations.reset_index(drop=True)
        # The input checks read these columns of `Corpus.translations`.
        defaults = dict.fromkeys((*CONTEXT_COLUMNS, "system", "side", "table"), "")
        defaults["location"] = "row " + rows.index.astype(str)
        rows = rows.assign(**{name: v for name, v in defaults.items() if name not in rows})
        scores = self.compute_scores(rows)
        emit_warnings(scores.warnings)
        token_scores = scores.token_scores or ()
        spans = map(self._find_uncertain_spans, token_scores, rows["translation"], strict=False)
        return MetricScores(scores.columns[self.name], {i: s for i, s in enumerate(spans) if s})

    def _find_uncertain_spans(self, scores: TokenScores | None, text: str) -> list[Span]:
        if scores is None:
            return []
        spans, offsets = [], find_token_offsets(scores.tokens, text)
        # There are no offsets if the tokens are unknown.
        for (start, end), probability in zip(offsets, np.exp(scores.logprobs), strict=False):
            if probability < _MINOR_PROBABILITY:
                severity = "major" if probability < _MAJOR_PROBABILITY else "minor"
                detail = f"probability {probability:.2g}"
                spans.append(Span("target", start, end, "uncertain", severity, self.name, detail))
        return spans


def parse_score_names(scores: Names | None) -> tuple[str, ...]:
    """Return the names in `scores` in column order. It accepts `tp,D-TP`, `qe_tp` and `all`."""
    entries = [scores] if isinstance(scores, str) else [] if scores is None else scores
    names = [name.strip().lower().replace("-", "_") for e in entries for name in e.split(",")]
    names = [name.removeprefix("qe_") for name in names]
    for name in names:
        require_choice("scores", name, [*GLASS_BOX_SCORES, _ALL_HEADS, "all"])
    names += GLASS_BOX_SCORES if "all" in names else ()
    return tuple(name for name in (*GLASS_BOX_SCORES, _ALL_HEADS) if name in names)


def compute_logprob_scores(token_scores: TokenScoreRows, names: Sequence[str]) -> QualityScores:
    """Return the TP and Sent-Std columns of `token_scores` that are listed in `names`."""
    row_count = len(token_scores)
    counts = np.array([len(scores.logprobs) if scores else 0 for scores in token_scores])
    rows, divisors = np.repeat(np.arange(row_count), counts), np.where(counts, counts, np.nan)
    logprobs = np.concatenate([[], *(scores.logprobs for scores in token_scores if scores)])
    means = np.bincount(rows, logprobs, row_count) / divisors
    variances = np.bincount(rows, (logprobs - means[rows]) ** 2, row_count) / divisors
    columns = {"tp": means, "sent_std": np.sqrt(variances)}
    return QualityScores({f"qe_{n}": v for n, v in columns.items() if n in names}, token_scores)


def _compute_dropout_variance(measurement: Measurement) -> float:
    variance = float(measurement.dropout_tps.var())
    return variance if variance > _MIN_VARIANCE else 0.0


_MODEL_SCORE_FORMULAS: dict[str, Callable[[Measurement], float]] = {
    "softmax_ent": lambda m: m.entropies.mean(),
    "d_tp": lambda m: m.dropout_tps.mean(),
    "d_var": _compute_dropout_variance,
    "d_combo": lambda m: 1 - m.dropout_tps.mean() / (_compute_dropout_variance(m) or math.nan),
    "d_lex_sim": lambda m: m.similarities[0],
    "d_lex_match": lambda m: m.similarities[1],
    "ent_min": lambda m: m.attention_entropies.min(),
    "ent_avg": lambda m: m.attention_entropies.mean(),
}


class GlassBoxMetric(QualityMetric):
    """Scores translations by forced decoding with a translation model.

    As a `Metric`, its value is the first of the requested scores in column order.

    Args:
        options: `mt_model`, `scores`, `passes`, `seed`, `prefix`, `head` and `skip_long`.
        development: Rated translations on which to select the head of `ent_best`.
        journal_path: The file from which an interrupted run resumes.
        progress: Called with the number of finished sources.

    Raises:
        InputError: `options.head` is malformed, or `ent_best` is requested with no head.
    """

    def __init__(
        self,
        options: QeScoreOptions,
        development: pd.DataFrame | None = None,
        journal_path: PathLike | None = None,
        progress: Progress = ignore_progress,
    ) -> None:
        self._options, self._journal, self._progress = options, journal_path, progress
        self._head = list(map(int, re.findall(r"\d+", str(options.head))))
        if options.head is not None and len(self._head) != 2:
            raise InputError(
                t"{Parameter('head')} must be LAYER,HEAD, such as 5,3, not {options.head!r}."
            )
        names, self._notes = parse_score_names(options.scores) or GLASS_BOX_SCORES, []
        if "ent_best" in names and not self._head and development is None:
            fix = (
                f"pass {Parameter('dev', 'TABLE')} with human scores to choose its attention head "
                f"on, or {Parameter('head')}"
            )
            if not set(GLASS_BOX_SCORES) <= set(names):
                raise InputError(f"The score ent_best requires an attention head: {fix}.")
            names = tuple(name for name in names if name != "ent_best")
            self._notes.append(f"For qe_ent_best, {fix}.")
        self._score_names, self._development = names, development if "ent_best" in names else None
        self.name = "qe_head_1_1" if names[0] == _ALL_HEADS else f"qe_{names[0]}"
        self.higher_is_better = names[0] in _HIGHER_IS_BETTER_SCORES

    @cached_property
    def _model(self) -> TranslationModel:
        # Imported late, so that invalid input is rejected without waiting for torch.
        from nodeele.qe.mt.model import TranslationModel

        model = TranslationModel(str(self._options.mt_model), parallel.get_client_device_name())
        layer_count, head_count = model.attention_shape
        layer, head = self._head or (1, 1)
        if not (1 <= layer <= layer_count and 1 <= head <= head_count):
            raise InputError(
                t"{Parameter('head', self._options.head)} is out of range: {model.name} has "
                t"{layer_count} layers of {head_count} heads, and indices are 1-based."
            )
        return model

    @property
    def signature(self) -> str:
        """The model, the fingerprint of its weights, and the dropout settings."""
        model, options = self._model, self._options
        return f"{model.name}@{model.fingerprint},passes={options.passes},seed={options.seed}"

    def compute_scores(self, translations: pd.DataFrame) -> QualityScores:
        """Return the requested columns for `translations`, with their tokens and messages."""
        from nodeele.qe.mt.inference import DropoutPlan, build_job_groups, run_job_groups

        model, options, names = self._model, self._options, self._score_names
        groups, warnings = build_job_groups(translations, model, options.prefix, options.skip_long)
        device_name = "the cluster" if parallel.has_cluster() else model.device.type
        notes = [f"Scored by {model.name} (weights {model.fingerprint}) on {device_name}."]
        is_forced = not _FORCED_DROPOUT_SCORES.isdisjoint(names)
        is_lexical = not _LEXICAL_DROPOUT_SCORES.isdisjoint(names)
        plan = DropoutPlan()
        if is_forced or is_lexical:
            plan = DropoutPlan(int(options.passes), int(options.seed), is_forced, is_lexical)
            notes.append(f"Dropout: {options.passes} passes, seed {options.seed}.")
            if not model.dropout.sites:
                warnings.append(f"{model.name} has a dropout rate of 0, so all passes are equal.")
        best_head = self._select_head(translations, notes) if "ent_best" in names else None
        by_row, resumed_count = run_job_groups(groups, model, plan, self._journal, self._progress)
        if resumed_count:
            notes.append(f"Sources taken over from an earlier run: {resumed_count:,}.")

        rows = list(map(by_row.get, range(len(translations))))
        token_scores = [TokenScores(m.logprobs, m.tokens, m.entropies) if m else None for m in rows]
        columns = compute_logprob_scores(token_scores, names).columns
        for name in _MODEL_SCORE_FORMULAS.keys() & names:
            formula = _MODEL_SCORE_FORMULAS[name]
            columns[f"qe_{name}"] = np.array([formula(m) if m else np.nan for m in rows])
        head_columns = self._build_head_columns(by_row, len(translations))
        if best_head:
            columns[BEST_HEAD_COLUMN] = head_columns[best_head]
        columns = {f"qe_{name}": columns[f"qe_{name}"] for name in names if name != _ALL_HEADS}
        columns |= head_columns if _ALL_HEADS in names else {}
        return QualityScores(columns, token_scores, notes + self._notes, warnings)

    def _select_head(self, translations: pd.DataFrame, notes: list[str]) -> str:
        """Return the column of `options.head`, or of the best head on the development set."""
        from nodeele.qe.mt.inference import DropoutPlan, build_job_groups, run_job_groups

        if self._development is None:
            return "qe_head_{}_{}".format(*self._head)
        rows = exclude_test_sources(self._development, translations, notes)
        model, options = self._model, self._options
        groups, _ = build_job_groups(rows, model, options.prefix, options.skip_long)
        by_row, _ = run_job_groups(groups, model, DropoutPlan(), self._journal, self._progress)
        heads = pd.DataFrame(self._build_head_columns(by_row, len(rows)), rows.index)
        return select_best_head(heads, rows["human_score"], notes)

    def _build_head_columns(self, by_row: dict[int, Measurement], row_count: int) -> ScoreColumns:
        entropies = np.full((row_count, *self._model.attention_shape), np.nan)
        for row, measurement in by_row.items():
            entropies[row] = measurement.attention_entropies
        return {
            f"qe_head_{layer + 1}_{head + 1}": entropies[:, layer, head]
            for layer, head in np.ndindex(self._model.attention_shape)
        }
