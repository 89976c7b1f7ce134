"""The `Metric` protocol, its implementation for score columns, and `TranslationContext`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, groupby, product
from typing import Protocol, Self

import numpy as np
import pandas as pd

from nodeele.corpus.glossary import Glossary
from nodeele.corpus.pairing import Segment
from nodeele.corpus.spans import Span, SpanSide
from nodeele.errors import InputError
from nodeele.parallel import run_chunked_tasks
from nodeele.progress import Progress, ignore_progress
from nodeele.text.chrf import CHRF_ORDER, ChrfStatistics, compute_chrf_statistics
from nodeele.text.language import get_source_language, get_target_language
from nodeele.text.tokenisation import TokenisedText, get_stemmer

# The fixed cost of processing one translation, in characters.
_TRANSLATION_OVERHEAD = 30
_NO_REFERENCES = ("",)


@dataclass(frozen=True)
class MetricScores:
    """The result of a metric for a table of translations.

    Attributes:
        values: One score per row, or NaN where the metric failed. A list is converted to an array.
        spans: The errors that the metric located, by row index.
        statistics: One row of sufficient statistics per row, for `aggregate_statistics`.
    """

    values: np.ndarray
    spans: Mapping[int, Sequence[Span]] = field(default_factory=dict)
    statistics: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.asarray(self.values, float))

    @property
    def failed_rows(self) -> np.ndarray:
        """The indices of the rows whose item in `values` is NaN."""
        return np.flatnonzero(np.isnan(self.values))


class Metric(Protocol):
    """The protocol of a metric, which maps a table of translations to `MetricScores`.

    Three members are optional. `display_name` and `decimal_places` control the output. A metric
    with a corpus-level form returns `MetricScores.statistics` and defines
    `aggregate_statistics(statistics) -> float`; otherwise its corpus score is the mean.
    """

    @property
    def name(self) -> str: ...

    @property
    def higher_is_better(self) -> bool: ...

    @property
    def needs_reference(self) -> bool: ...

    @property
    def signature(self) -> str:
        """The settings and version that determine the scores."""

    def score_translations(self, translations: pd.DataFrame) -> MetricScores:
        """Score a batch of translations.

        Args:
            translations: At least the columns `lp`, `source`, `references` and `translation`.
                Each cell of `references` is a tuple of non-empty strings, and has at least one
                item if `needs_reference` is set.

        Returns:
            The scores, in the order of the rows.
        """


@dataclass(frozen=True)
class ScoreColumnMetric:
    """The scores in the column `name`, such as `metric_COMET` or `qe_tp`."""

    name: str
    higher_is_better = True
    needs_reference = False
    signature = "input column"

    def score_translations(self, translations: pd.DataFrame) -> MetricScores:
        """Return the column `name` of `translations`, in which an empty cell is a failed row."""
        if self.name not in translations:
            raise InputError(f"The input has no score column {self.name}.")
        return MetricScores(translations[self.name].to_numpy(float, na_value=np.nan))


def apply_metric(metric: Metric, translations: pd.DataFrame) -> MetricScores:
    """Call `metric` on the rows that it can score, and validate its result.

    Args:
        metric: A built-in metric or a plug-in.
        translations: As for `Metric.score_translations`, but references may be empty or missing.

    Returns:
        The scores. A row fails if its score is not finite, or it lacks a required reference.

    Raises:
        InputError: If no row has a required reference, or `metric` returns a result of the wrong
            type or shape.
    """
    references = [tuple(filter(None, texts)) for texts in translations["references"]]
    rows = np.flatnonzero([bool(texts) or not metric.needs_reference for texts in references])
    if not len(rows):
        if references:
            raise InputError(f"The metric {metric.name} needs references, but the input has none.")
        return MetricScores(np.empty(0))
    batch = translations.assign(references=references).iloc[rows].reset_index(drop=True)
    scores = metric.score_translations(batch)
    actual = f"shape {scores.values.shape}" if isinstance(scores, MetricScores) else type(scores)
    if not isinstance(scores, MetricScores) or scores.values.shape != rows.shape:
        raise InputError(
            f"score_translations of the metric {metric.name} must return MetricScores with values "
            f"of shape {rows.shape}, not {actual}."
        )

    def scatter_rows(array: np.ndarray) -> np.ndarray:
        full_array = np.full((len(translations), *np.shape(array)[1:]), np.nan)
        full_array[rows] = array
        return full_array

    return replace(
        scores,
        values=scatter_rows(np.where(np.isfinite(scores.values), scores.values, np.nan)),
        spans={int(rows[position]): spans for position, spans in scores.spans.items()},
        statistics=None if scores.statistics is None else scatter_rows(scores.statistics),
    )


def compute_corpus_score(metric: Metric, scores: MetricScores, rows: np.ndarray) -> float:
    """Return the corpus score over `rows`: the aggregated statistics, or else the mean score."""
    if scores.statistics is not None and hasattr(metric, "aggregate_statistics"):
        return float(metric.aggregate_statistics(scores.statistics[rows]))
    return float(scores.values[rows].mean())


def get_display_name(metric: Metric) -> str:
    """Return the `display_name` of `metric`, which defaults to its `name`."""
    return getattr(metric, "display_name", metric.name)


def format_score(metric: Metric, corpus_score: float) -> str:
    """Format `corpus_score` with the `decimal_places` of `metric`, which defaults to 3."""
    return f"{corpus_score:.{getattr(metric, 'decimal_places', 3)}f}"


@dataclass(eq=False)
class TranslationContext:
    """A tokenised translation with its source and references. Caches key on its identity."""

    source_language: str
    target_language: str
    source: TokenisedText
    references: tuple[TokenisedText, ...]
    glossary: Glossary | None
    _get_batch_chrf: Callable[[int, bool], list[ChrfStatistics]]
    translation: TokenisedText
    _chrf_rows: slice

    @property
    def reference(self) -> TokenisedText:
        """The first item of `references`."""
        return self.references[0]

    def get_chrf_statistics(
        self, order: int = CHRF_ORDER, include_spaces: bool = False
    ) -> list[ChrfStatistics]:
        """Return the chrF statistics against each reference of the segment, empty or not."""
        return self._get_batch_chrf(order, include_spaces)[self._chrf_rows]

    def drop_empty_references(self) -> Self:
        """Return this context without empty references, but with at least one reference."""
        references = tuple(text for text in self.references if text.string) or self.references[:1]
        return self if references == self.references else replace(self, references=references)


def build_contexts(
    segments: Sequence[Segment], glossary: Glossary | None = None
) -> Iterator[list[TranslationContext]]:
    """Yield the contexts of each of `segments`, with shared source and reference tokens."""

    @cache
    def get_batch_chrf(order: int, include_spaces: bool) -> list[ChrfStatistics]:
        """Return the chrF statistics of all `segments`, from one vectorised call."""
        pairs = (product(s.translations, s.references or _NO_REFERENCES) for s in segments)
        return compute_chrf_statistics(list(chain.from_iterable(pairs)), order, include_spaces)

    row = 0
    for segment in segments:
        source_language = get_source_language(segment.language_pair)
        target_language = get_target_language(segment.language_pair)
        stemmer = get_stemmer(target_language)
        source = TokenisedText(segment.source, stemmer)
        references = tuple(TokenisedText(t, stemmer) for t in segment.references or _NO_REFERENCES)
        common = source_language, target_language, source, references, glossary, get_batch_chrf
        contexts = []
        for text in segment.translations:
            chrf_rows = slice(row, row + len(references))
            contexts.append(TranslationContext(*common, TokenisedText(text, stemmer), chrf_rows))
            row = chrf_rows.stop
        yield contexts


def group_into_segments(translations: pd.DataFrame) -> list[Segment]:
    """Merge the consecutive rows of `translations` that have equal sources and references."""
    rows = translations[["lp", "source", "references", "translation"]].to_numpy().tolist()
    return [
        Segment(language_pair, source, references, tuple(row[3] for row in group))
        for (language_pair, source, references), group in groupby(rows, lambda row: row[:3])
    ]


def estimate_segment_costs(segments: Sequence[Segment]) -> list[int]:
    """Return the processing cost of each of `segments` in characters, for task chunking."""
    return [sum(len(text) + _TRANSLATION_OVERHEAD for text in s.translations) for s in segments]


def map_contexts[Result](
    function: Callable[[TranslationContext], Result],
    segments: Sequence[Segment],
    stage: str = "",
    progress: Progress = ignore_progress,
) -> list[Result]:
    """Return the result of `function` for each translation of `segments`, computed in parallel."""
    task, costs = partial(map_contexts_serially, function), estimate_segment_costs(segments)
    return list(chain.from_iterable(run_chunked_tasks(task, segments, costs, stage, progress)))


def map_contexts_serially[Result](
    function: Callable[[TranslationContext], Result], segments: Sequence[Segment]
) -> list[Result]:
    """Return the result of `function` for each translation of `segments`, in this thread."""
    return list(map(function, chain.from_iterable(build_contexts(segments))))


def create_risk_span(check: str, side: SpanSide, offsets: tuple[int, int], detail: str) -> Span:
    """Return the span at `offsets` for a finding of the risk check named `check`."""
    return Span(side, *offsets, check, "major", "risks", detail)


def divide_or_zero(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0
