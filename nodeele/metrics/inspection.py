"""The corpus metrics and risk flags of the systems in a comparison."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import NamedTuple, Self, cast

import numpy as np
import pandas as pd

from nodeele.corpus.glossary import Glossary
from nodeele.corpus.outputs import SystemOutputs
from nodeele.corpus.pairing import Segment
from nodeele.corpus.spans import Span
from nodeele.metrics import DEFAULT_METRIC_NAMES, base, get_metric, lexical
from nodeele.metrics.base import Metric, TranslationContext, apply_metric, compute_corpus_score
from nodeele.metrics.lexical import CorpusSettings, LexicalMetric, Tokenisers
from nodeele.metrics.risks import CHECKS, FAILURE_FLAGS, run_checks
from nodeele.metrics.risks.terms import has_terms
from nodeele.progress import Progress
from nodeele.text.language import get_source_language, get_target_language

_DEFAULT_METRICS = {name: cast(LexicalMetric, get_metric(name)) for name in DEFAULT_METRIC_NAMES}
_FLAG_COLUMNS = ["system", "flag", "segment", "detail", "source", "reference", "translation"]

type _TranslationKey = tuple[str, str, tuple[str, ...], str]


@dataclass(frozen=True)
class CorpusMetrics:
    """The corpus metrics of one language pair.

    Attributes:
        segment_count: The number of segments in the language pair.
        scores: By metric name, the score of each system.
        signatures: By metric name, the settings that determine those scores.
        bleu_caveat: Why BLEU is not comparable with published scores, or an empty string.
    """

    segment_count: int
    scores: dict[str, list[float]]
    signatures: dict[str, str]
    bleu_caveat: str = ""


@dataclass(frozen=True)
class Inspection:
    """The corpus metrics and the risk spans of all systems.

    Attributes:
        metrics: The metrics that were computed, by name and in column order.
        by_language_pair: The scores of each language pair that has any.
        language_pair_count: The number of language pairs, with or without scores.
        has_references: Whether any segment has a reference. Most risk checks need one.
        spans: By segment and system, the findings of the risk checks.
        completed_checks: For each segment, the names of the checks that could run.
        notes: Notes on the segments that a metric did not score.
    """

    metrics: dict[str, Metric]
    by_language_pair: dict[str, CorpusMetrics]
    language_pair_count: int
    has_references: bool
    spans: list[list[tuple[Span, ...]]]
    completed_checks: list[frozenset[str]]
    notes: tuple[str, ...] = ()

    @property
    def scores(self) -> dict[str, list[float]]:
        """The `CorpusMetrics.scores` of the only language pair, or {} if there are several."""
        return self._only_language_pair.scores

    @property
    def signatures(self) -> dict[str, str]:
        """The signatures of `scores`."""
        return self._only_language_pair.signatures

    @property
    def _only_language_pair(self) -> CorpusMetrics:
        candidates = self.by_language_pair.values() if self.language_pair_count == 1 else ()
        return next(iter(candidates), CorpusMetrics(0, {}, {}))


class _TranslationResult(NamedTuple):
    # The sufficient statistics of the default metrics, as packed doubles to save memory.
    statistics: bytes
    spans: tuple[Span, ...]
    completed_checks: frozenset[str]


class Inspector:
    """Computes an `Inspection`.

    As the `hook` of `extract_features`, it reuses the tokens, n-gram statistics and risk
    checks of the judge's features.

    Args:
        segments: The test set. Each segment has all systems' translations, in the same order.
        glossary: The terms for the check `term`, or None.
    """

    def __init__(self, segments: Sequence[Segment], glossary: Glossary | None) -> None:
        self._segments = segments
        self._has_references = any(any(segment.references) for segment in segments)
        scored_segments = segments if self._has_references else []
        self._tokenisers = lexical.select_corpus_tokenisers(scored_segments)
        self._results: dict[_TranslationKey, _TranslationResult] = {}
        # Workers receive this function, so it must not refer to `segments`.
        self.process_context = partial(_inspect_translation, self._tokenisers, glossary)

    def store_results(
        self, segments: Sequence[Segment], results: Iterable[_TranslationResult]
    ) -> None:
        """Store the `results` of `process_context` for the translations of `segments`."""
        keys = (key for segment in segments for key in _generate_keys(segment))
        self._results.update(zip(keys, results, strict=True))

    def compute_inspection(self, progress: Progress) -> Inspection:
        """Process the translations that have no stored result, and aggregate all results.

        Args:
            progress: The callback for progress reports.

        Returns:
            The default metrics and the risk spans.
        """
        segments, results, process = self._segments, self._results, self.process_context
        pending = [s for s in segments if not all(map(results.__contains__, _generate_keys(s)))]
        if not self._has_references:
            # The reference-free checks cost less than starting a worker process.
            self.store_results(pending, base.map_contexts_serially(process, pending))
        elif pending:
            stage = "Metrics and flags"
            self.store_results(pending, base.map_contexts(process, pending, stage, progress))
        rows = list(map(self._get_results, segments))
        groups = defaultdict(list)
        for segment in segments:
            groups[segment.language_pair].append(segment)
        scored_pairs = sorted({s.language_pair for s in segments if any(s.references)})
        return Inspection(
            metrics=dict(_DEFAULT_METRICS) if self._has_references else {},
            by_language_pair={pair: self._aggregate_results(groups[pair]) for pair in scored_pairs},
            language_pair_count=len(groups),
            has_references=self._has_references,
            spans=[[result.spans for result in row] for row in rows],
            completed_checks=[row[0].completed_checks for row in rows],
        )

    def _get_results(self, segment: Segment) -> list[_TranslationResult]:
        return [self._results[key] for key in _generate_keys(segment)]

    def _aggregate_results(self, segments: Sequence[Segment]) -> CorpusMetrics:
        """Compute the default metrics of `segments`, which all have the same language pair."""
        language = get_target_language(segments[0].language_pair)
        tokeniser = self._tokenisers[language]
        settings = CorpusSettings(language, tokeniser.name, {len(s.references) for s in segments})
        scores: dict[str, list[float]] = {name: [] for name in _DEFAULT_METRICS}
        for system_results in zip(*map(self._get_results, segments), strict=True):
            buffer = b"".join(result.statistics for result in system_results)
            statistics = np.frombuffer(buffer).reshape(len(segments), -1)
            for name, metric in _DEFAULT_METRICS.items():
                metric_statistics, statistics = np.hsplit(statistics, [metric.statistic_count])
                scores[name].append(float(metric.aggregate_statistics(metric_statistics)))
        signatures = {n: m.format_corpus_signature(settings) for n, m in _DEFAULT_METRICS.items()}
        return CorpusMetrics(len(segments), scores, signatures, tokeniser.caveat)


def _generate_keys(segment: Segment) -> Iterator[_TranslationKey]:
    for translation in segment.translations:
        yield segment.language_pair, segment.source, segment.references, translation


def _inspect_translation(
    tokenisers: Tokenisers, glossary: Glossary | None, context: TranslationContext
) -> _TranslationResult:
    statistics = array("d")
    if tokeniser := tokenisers.get(context.target_language):
        for metric in _DEFAULT_METRICS.values():
            statistics.extend(metric.compute_statistics(context, tokeniser.name))
    if glossary != context.glossary:
        context = replace(context, glossary=glossary)
    findings = run_checks(context)
    spans = tuple([span for spans in findings.values() for span in spans])
    return _TranslationResult(statistics.tobytes(), spans, _intern_names(frozenset(findings)))


@cache
def _intern_names(check_names: frozenset[str]) -> frozenset[str]:
    return check_names


def add_corpus_metrics(
    inspection: Inspection, outputs: SystemOutputs, metric_names: Iterable[str]
) -> Inspection:
    """Add the corpus scores of the metrics in `metric_names` to `inspection`.

    Args:
        inspection: The inspection of `outputs`.
        outputs: The test set, with its score columns.
        metric_names: Keys of `METRICS`, or score columns of `outputs`.

    Returns:
        A copy of `inspection`. Each new metric is aggregated over the segments on which it scored
        every system, so that its scores are comparable between systems.

    Raises:
        InputError: If a name is unknown, or a metric needs references and `outputs` has none.
    """
    names = [name for name in metric_names if name not in inspection.metrics]
    metrics = {name: get_metric(name, outputs.scores) for name in names}
    if not metrics:
        return inspection
    systems, language_pairs = outputs.systems, outputs.segments["lp"].to_numpy()
    rows = np.arange(len(outputs) * len(systems)).reshape(len(outputs), len(systems))
    translations = outputs.segments.iloc[rows.ravel() // len(systems)].assign(
        system=systems * len(outputs),
        translation=outputs.translations.to_numpy().ravel(),
        **{name: table.to_numpy().ravel() for name, table in outputs.scores.items()},
    )
    by_pair, notes = deepcopy(inspection.by_language_pair), list(inspection.notes)
    for name, metric in metrics.items():
        scores = apply_metric(metric, translations)
        is_scored = ~np.isin(rows, scores.failed_rows).any(axis=1)
        if not is_scored.all():
            notes.append(
                f"Segments on which {name} has no score for some system are left out of its "
                f"corpus scores: {(~is_scored).sum():,} of {len(outputs):,}."
            )
        for pair in set(language_pairs[is_scored]):
            is_in_pair = language_pairs == pair
            system_rows = rows[is_scored & is_in_pair].T
            values = [compute_corpus_score(metric, scores, indices) for indices in system_rows]
            entry = by_pair.setdefault(pair, CorpusMetrics(int(is_in_pair.sum()), {}, {}))
            entry.scores[name], entry.signatures[name] = values, metric.signature
    metrics, by_pair = inspection.metrics | metrics, dict(sorted(by_pair.items()))
    return replace(inspection, metrics=metrics, by_language_pair=by_pair, notes=tuple(notes))


@dataclass(frozen=True)
class Flags:
    """The risk flags of a comparison.

    Attributes:
        table: One row per translation and flag, with the columns `system`, `flag`, `segment`,
            `detail`, `source`, `reference` and `translation`.
        counts: By system and flag, the number of flagged segments, or None if the check never ran.
        masks: By flag and system, whether each judgeable segment is flagged.
        notes: Notes on the checks that could not run.
    """

    table: pd.DataFrame
    counts: dict[str, dict[str, int | None]]
    masks: dict[str, dict[str, np.ndarray]]
    notes: list[str]

    @classmethod
    def from_inspection(
        cls, inspection: Inspection, outputs: SystemOutputs, glossary: Glossary | None
    ) -> Self:
        """Tabulate the risk spans of `inspection`, which covers `outputs` and used `glossary`."""
        systems, segments, flag_names = outputs.systems, outputs.to_segments(), list(CHECKS)
        details = defaultdict(list)
        for index, segment_spans in enumerate(inspection.spans):
            for system, spans in enumerate(segment_spans):
                for span in spans:
                    details[system, flag_names.index(span.category), index].append(span.detail)
        is_flagged = np.zeros((len(systems), len(flag_names), len(segments)), bool)
        rows, segment_ids = [], outputs.segment_names
        for (system, flag, index), texts in sorted(details.items()):
            is_flagged[system, flag, index] = True
            segment = segments[index]
            reference = next(filter(None, segment.references), "")
            finding = systems[system], flag_names[flag], segment_ids[index], "; ".join(texts)
            rows.append((*finding, segment.source, reference, segment.translations[system]))

        is_glossary_unused = glossary is not None and not any(
            has_terms(segment.source, glossary, get_source_language(segment.language_pair))
            for segment in segments
        )
        checked = set(FAILURE_FLAGS).union(*set(inspection.completed_checks))
        checked -= {"term"} if is_glossary_unused else set()
        is_judgeable = pd.Index(segment_ids).isin(outputs.judgeable_subset.segment_names)
        counts = {system: dict[str, int | None]() for system in systems}
        masks = {name: dict[str, np.ndarray]() for name in flag_names}
        for (system, system_name), (flag, name) in product(enumerate(systems), enumerate(CHECKS)):
            mask = is_flagged[system, flag]
            counts[system_name][name] = int(mask.sum()) if name in checked else None
            masks[name][system_name] = mask[is_judgeable]
        notes = list(_describe_skipped_checks(inspection, segments, is_glossary_unused))
        return cls(pd.DataFrame(rows, columns=_FLAG_COLUMNS), counts, masks, notes)


def _describe_skipped_checks(
    inspection: Inspection, segments: Sequence[Segment], is_glossary_unused: bool
) -> Iterator[str]:
    if languages := {
        get_target_language(segment.language_pair) or "text with no language pair"
        for segment, check_names in zip(segments, inspection.completed_checks, strict=True)
        if any(segment.references) and "negation" not in check_names
    }:
        yield f"Negation is not checked in {', '.join(sorted(languages))}."
    if not inspection.has_references:
        yield "The metrics and most risk flags need references, and are left out."
    if is_glossary_unused:
        yield "No term of the glossary is in the source. Its source terms come first."
