"""The inputs of an estimator: text features, token statistics, scores or pretrained vectors.

Saved estimators refer to statistics by name, so a released one keeps its name and definition.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nodeele.corpus.columns import is_score_column
from nodeele.corpus.external_scores import require_scores, select_score_names
from nodeele.corpus.pairing import Segment
from nodeele.errors import InputError, Parameter
from nodeele.features.feature_sets import GROUP_BY_FEATURE, GROUPS, load_feature_set
from nodeele.features.source import RARE_WORD_THRESHOLD, build_rarity_function
from nodeele.metrics.base import build_contexts, estimate_segment_costs
from nodeele.options import QeTrainOptions
from nodeele.parallel import get_device_name, run_chunked_tasks
from nodeele.progress import Progress
from nodeele.qe.token_scores import TokenScoreRows, TokenScores, find_token_offsets
from nodeele.text.language import get_target_language
from nodeele.text.tokenisation import tokenise_with_offsets

LIGHT, BIRNN, PREDEST = KINDS = ("light", "birnn", "predest")
_KIND_BY_OPTION = {"encoder": BIRNN, "mt_model": PREDEST, "prefix": PREDEST, "use_scores": LIGHT}
_DEFAULT_ENCODER = "google-bert/bert-base-multilingual-cased"
_PERCENTILES = (0, 10, 25, 50, 75)
_SURPRISAL_THRESHOLDS = (0.25, 0.7, 1.5, 3.0)
_MIN_CONTENT_WORD_RARITY = 2.5
_WORD_CLASSES = ("copied", "function", "content", "rare", "capitalised", "mark")
# The names of the token statistics, by the column that they need.
_STATISTICS_BY_COLUMN = {
    "logprobs": (
        *("tokens", "mean", "spread", "sum", "probability"),
        *("first", "last", "worst_three", "jumps"),
        *(f"percentile_{percentile}" for percentile in _PERCENTILES),
        *(f"share_below_{threshold}" for threshold in _SURPRISAL_THRESHOLDS),
    ),
    "tokens": (
        *("tokens_per_word", "word_mean", "word_spread", "worst_word", "second_worst_word"),
        *("word_starts", "word_insides", "worst_inside"),
        *(f"{word_class}_{suffix}" for word_class in _WORD_CLASSES for suffix in ("mean", "worst")),
    ),
    "entropies": ("entropy_mean", "entropy_spread", "entropy_most", "surprise_most"),
}
TOKEN_STATISTICS = tuple(name for names in _STATISTICS_BY_COLUMN.values() for name in names)


@dataclass(frozen=True)
class InputSpec:
    """An estimator's architecture and inputs. The fields are the keys of `recipe` in its manifest.

    Attributes:
        kind: One of `KINDS`.
        statistics: The light estimator's features, token statistics and score columns.
        pretrained: The name or directory of a recurrent estimator's pretrained model.
        fingerprint: The hash of that model's weights.
        prefix: That model's task prefix, or None for its default.
    """

    kind: str
    statistics: list[str] = field(default_factory=list)
    pretrained: str = ""
    fingerprint: str = ""
    prefix: str | None = None

    @property
    def score_names(self) -> list[str]:
        return list(filter(is_score_column, self.statistics))

    @property
    def token_columns(self) -> list[str]:
        return [c for c, names in _STATISTICS_BY_COLUMN.items() if names[0] in self.statistics]

    @property
    def needs_engine_logprobs(self) -> bool:
        """Whether the training data had `logprobs` but no `entropies`, as in an engine log."""
        return bool(self.token_columns) and "entropies" not in self.token_columns

    def import_regressor(self) -> Any:
        """Import the module with this kind's `Inputs`, `fit` and `predict`."""
        return import_module(f"{__package__}.{'light' if self.kind == LIGHT else 'recurrent'}")

    def find_complete_rows(self, rows: pd.DataFrame, token_scores: TokenScoreRows) -> np.ndarray:
        """Return a mask of the `rows` with all inputs. Raise `InputError` if one is absent."""
        require_scores(self.score_names, rows.dropna(axis="columns", how="all"), "This estimator")
        has_tokens = _find_token_columns(token_scores)[self.token_columns]
        if missing := [column for column in has_tokens if not has_tokens[column].any()]:
            raise InputError(
                t"This estimator was trained on per-token values, but the input has no "
                t"{' or '.join(missing)}. Pass the {Parameter('mt_model')} or "
                t"{Parameter('logprobs')} of its training table, or a table with those columns."
            )
        return np.hstack([has_tokens, rows[self.score_names].notna()]).all(axis=1)


def resolve_kind_and_name(options: QeTrainOptions) -> tuple[str, str]:
    """Return the estimator's kind and column name, or raise `InputError` if `options` conflict."""
    kind = options.kind or (PREDEST if options.mt_model else BIRNN if options.encoder else LIGHT)
    for option_name, required_kind in _KIND_BY_OPTION.items():
        if getattr(options, option_name) and kind != required_kind:
            raise InputError(
                t"{Parameter(option_name)} requires {Parameter('kind', required_kind)}, not "
                t"{kind}. The light estimator reads the columns that `nodeele qe score` writes "
                t"with {Parameter('tokens', True)}."
            )
    if kind == PREDEST and not options.mt_model:
        raise InputError(t"{Parameter('kind', PREDEST)} requires {Parameter('mt_model')}.")
    name = "qe_" + (options.name or kind).removeprefix("qe_")
    if not re.fullmatch(r"qe_\w+(?<!_[abAB])", name):
        raise InputError(
            t"{Parameter('name')} must be alphanumeric or _, and must not end in _a or _b, but is "
            t"{options.name!r}."
        )
    return kind, name


def build_input_spec(
    translations: pd.DataFrame, token_scores: TokenScoreRows, options: QeTrainOptions
) -> tuple[InputSpec, list[str]]:
    """Return the `InputSpec` that `options` select from `translations`, and a list of notes."""
    kind, name = resolve_kind_and_name(options)
    if kind != LIGHT:
        encoder = _DEFAULT_ENCODER if options.encoder in (None, "default") else options.encoder
        model_name = str(options.mt_model or encoder)
        if (directory := Path(model_name).expanduser()).is_dir():
            model_name = str(directory.resolve())
        return InputSpec(kind, pretrained=model_name, prefix=options.prefix), []
    available_scores = list(filter(is_score_column, translations.columns))
    score_names = select_score_names(options.use_scores, available_scores, "The table's")
    if name in score_names:
        raise InputError(
            t"The estimator's output column {name} is also in {Parameter('use_scores')}. Pass "
            t"a different {Parameter('name')}."
        )
    statistics = list(load_feature_set().drop_reference_features().features)
    # A token column is an input only if most rows have it.
    for column, fraction in _find_token_columns(token_scores).mean().items():
        statistics += _STATISTICS_BY_COLUMN[column] if fraction > 0.5 else ()
    spec = InputSpec(LIGHT, [*statistics, *score_names])
    if columns := [*spec.token_columns, *spec.score_names]:
        return spec, [f"Beside the texts it reads: {', '.join(columns)}."]
    return spec, [
        "It reads the texts alone. `nodeele qe score --tokens` adds log-probabilities, from which "
        "it learns much more."
    ]


def _find_token_columns(token_scores: TokenScoreRows) -> pd.DataFrame:
    """Return whether each item of `token_scores` has `logprobs`, `tokens` and `entropies`."""
    absent = False, False, False
    flags = [(True, bool(s.tokens), s.entropies is not None) if s else absent for s in token_scores]
    return pd.DataFrame(flags, columns=list(_STATISTICS_BY_COLUMN))


class InputBuilder:
    """Computes the inputs of `spec`. It loads and verifies the pretrained model once."""

    def __init__(self, spec: InputSpec) -> None:
        self._model: Any = None
        if spec.kind == BIRNN:
            from nodeele.features.encoder.model import Encoder

            self._model = Encoder(spec.pretrained, device_name=get_device_name())
        elif spec.kind == PREDEST:
            from nodeele.qe.mt.model import TranslationModel

            self._model = TranslationModel(spec.pretrained, get_device_name())
        fingerprint = self._model.fingerprint if self._model else ""
        if spec.fingerprint not in ("", fingerprint):
            raise InputError(
                f"The weights of {spec.pretrained} have the fingerprint {fingerprint}, but the "
                f"estimator was trained with {spec.fingerprint}. Retrain it, or set "
                "recipe.pretrained in its manifest.json to the original model's directory."
            )
        self.spec = replace(spec, fingerprint=fingerprint)

    def build_inputs(
        self, translations: pd.DataFrame, token_scores: TokenScoreRows, progress: Progress
    ) -> Any:
        """Return the regressor's `Inputs`, with a row for each of `translations`."""
        inputs_class = self.spec.import_regressor().Inputs
        if self.spec.kind == LIGHT:
            table = _compute_statistics(translations, token_scores, self.spec.statistics, progress)
            return inputs_class.from_translations(translations, table)
        if self.spec.kind == PREDEST:
            from nodeele.qe.mt.inference import compute_decoder_vectors

            vectors = compute_decoder_vectors(translations, self._model, self.spec.prefix, progress)
            return inputs_class([(matrix,) for matrix in vectors])
        texts, count = [*translations["source"], *translations["translation"]], len(translations)
        vectors = self._model.compute_token_vectors(texts, progress)
        return inputs_class(list(zip(vectors[:count], vectors[count:], strict=True)))


def _compute_statistics(
    translations: pd.DataFrame, token_scores: TokenScoreRows, names: list[str], progress: Progress
) -> pd.DataFrame:
    """Return the features, token statistics and scores in `names`, with NaN where undefined."""
    texts = translations[["lp", "source", "translation"]].to_numpy()
    segments = [Segment(lp, source, (source,), (text,)) for lp, source, text in texts]
    group_names = {GROUP_BY_FEATURE[name].name for name in names if name in GROUP_BY_FEATURE}
    compute = partial(_compute_statistic_rows, group_names=group_names)
    rows, costs = list(zip(segments, token_scores, strict=True)), estimate_segment_costs(segments)
    chunks = run_chunked_tasks(compute, rows, costs, "Statistics", progress)
    features = [name for group in GROUPS if group.name in group_names for name in group.features]
    table = pd.DataFrame(np.vstack(chunks), translations.index, [*features, *TOKEN_STATISTICS])
    return table.join(translations[[name for name in names if name not in table]])[names]


def _compute_statistic_rows(
    rows: Sequence[tuple[Segment, TokenScores | None]], group_names: set[str]
) -> np.ndarray:
    functions = [g.compute_values for g in GROUPS if g.name in group_names and g.compute_values]
    contexts, table = build_contexts([segment for segment, _ in rows]), []
    for (segment, scores), (context,) in zip(rows, contexts, strict=True):
        table.append([value for function in functions for value in function(context)])
        logprob_values = _compute_logprob_statistics(scores.logprobs) if scores else []
        word_values = _compute_word_statistics(scores, segment) if scores and scores.tokens else []
        all_values = logprob_values, word_values, _compute_entropy_statistics(scores)
        for values, names in zip(all_values, _STATISTICS_BY_COLUMN.values(), strict=True):
            table[-1] += values or [np.nan] * len(names)
    return np.array(table, float)


def _compute_logprob_statistics(logprobs: np.ndarray) -> list[float]:
    ordered, count = np.sort(logprobs), len(logprobs)
    return [
        *(count, logprobs.mean(), logprobs.std(), logprobs.sum(), np.exp(logprobs).mean()),
        *(logprobs[0], logprobs[-1], np.convolve(logprobs, np.ones(3) / 3).min()),
        abs(np.diff(logprobs)).sum() / count,
        *np.interp(np.multiply(_PERCENTILES, (count - 1) / 100), np.arange(count), ordered),
        *(np.searchsorted(ordered, np.negative(_SURPRISAL_THRESHOLDS)) / count),
    ]


def _compute_word_statistics(scores: TokenScores, segment: Segment) -> list[float]:
    """Return statistics of `scores.logprobs` summed by word, or [] if no token is in a word."""
    (text,) = segment.translations
    words, _, word_ends = tokenise_with_offsets(text)
    token_starts = np.array([start for start, _ in find_token_offsets(scores.tokens, text)])
    is_in_text = token_starts < len(text)
    if not len(logprobs := scores.logprobs[is_in_text]):
        return []
    token_words = np.searchsorted(word_ends, token_starts[is_in_text], "right")
    word_indices, first_tokens = np.unique(token_words, return_index=True)
    sums = np.add.reduceat(logprobs, first_tokens)
    inner_logprobs = np.delete(logprobs, first_tokens)
    get_rarity, class_flags = build_rarity_function(get_target_language(segment.language_pair)), []
    for word in (words[index] for index in word_indices):
        is_word, rarity = word[0].isalnum(), get_rarity(word)
        is_copied = is_word and len(word) > 2 and word in segment.source
        is_content = rarity > _MIN_CONTENT_WORD_RARITY
        rarity_flags = not is_content, is_content, rarity > RARE_WORD_THRESHOLD
        flags = (is_word and not is_copied and flag for flag in rarity_flags)
        class_flags.append((is_copied, *flags, word[0].isupper(), not is_word))
    lowest = np.sort(sums)[:2]
    statistics = [len(logprobs) / len(sums), sums.mean(), sums.std(), lowest[0], lowest[-1]]
    statistics += [logprobs[first_tokens].mean(), inner_logprobs.sum() / len(logprobs)]
    statistics.append(inner_logprobs.min(initial=0))
    for mask in np.array(class_flags).T:
        statistics += [sums[mask].sum() / max(1, mask.sum()), sums[mask].min(initial=0)]
    return statistics


def _compute_entropy_statistics(scores: TokenScores | None) -> list[float]:
    if scores is None or (entropies := scores.entropies) is None:
        return []
    excess_surprisals = -scores.logprobs - entropies
    return [entropies.mean(), entropies.std(), entropies.max(), excess_surprisals.max()]
