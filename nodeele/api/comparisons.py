"""The public functions `compare` and `sheet`, and the result class `Comparison`."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nodeele.annotation.matching import read_human_samples
from nodeele.annotation.sampling import draw_sample
from nodeele.annotation.sheet import write_sheet
from nodeele.api.judges import select_judge
from nodeele.api.results import Result
from nodeele.corpus.columns import is_score_column
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.formats import TableSources
from nodeele.corpus.glossary import read_glossary
from nodeele.corpus.lines import Lines, Outputs, References
from nodeele.corpus.outputs import build_sample_settings, load_system_outputs
from nodeele.corpus.validation import emit_warnings
from nodeele.errors import Parameter
from nodeele.evaluation import comparison
from nodeele.file_io import PathLike, check_outputs, find_input_files
from nodeele.metrics.risks.terms import reject_swapped_glossary
from nodeele.models.judge import MetricJudge, get_description
from nodeele.models.prediction import get_default_language_pair, resolve_language_pairs
from nodeele.options import ComparisonOptions, SheetOptions, document_options
from nodeele.progress import Progress, ignore_progress
from nodeele.report import comparison as comparison_report
from nodeele.report.conclusion import describe_comparison, describe_regression
from nodeele.report.content import ReportSummary

if TYPE_CHECKING:
    from nodeele.report.document import Document


class Comparison(Result):
    """The result of `compare`.

    Attributes:
        systems: The systems' names, in the order of the input.
        notes: The report's diagnostic messages about the input and the method.
    """

    def __init__(self, result: comparison.ComparisonResult) -> None:
        self._result = result
        self.systems, self.notes = result.outputs.systems, result.notes

    @property
    def verdict(self) -> str:
        """A one-sentence summary of the comparison result."""
        return describe_comparison(self._result)[0]

    @property
    def winner(self) -> str | None:
        """The name of the system that significantly outperforms all other systems, or None."""
        top_entry = self._result.ranking[0]
        return top_entry.system if top_entry.worst_rank == 1 else None

    @property
    def worse_than_first(self) -> list[str]:
        """The systems with a significant loss or flag increase relative to the first system."""
        worse_systems = {regression.system for regression in self._result.regressions}
        return [system for system in self.systems if system in worse_systems]

    @property
    def regressions(self) -> list[str]:
        """One message for each regression of a system in `worse_than_first`."""
        return [describe_regression(r, self._result) for r in self._result.regressions]

    @property
    def ranking(self) -> pd.DataFrame:
        """A DataFrame with each system's group, rank range, win rate and metrics, in rank order."""
        rows = comparison_report.serialise_ranking(self._result)
        return pd.json_normalize(rows, sep="_").set_index("system")

    @cached_property
    def segments(self) -> pd.DataFrame:
        """A DataFrame with the judge's decision and the flags for each segment and system pair."""
        return self._result.build_segment_table()

    @property
    def flags(self) -> pd.DataFrame:
        """A DataFrame with one row per risk flag and translation."""
        return self._result.flags.table

    def to_dict(self) -> dict[str, Any]:
        return comparison_report.serialise_comparison(self._result)

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with the verdict and statistics of each system pair."""
        rows = comparison_report.serialise_verdicts(self._result)
        rows = [{k: v for k, v in row.items() if k != "drivers" and v is not None} for row in rows]
        return pd.json_normalize(rows, sep="_")

    def _build_summary(self) -> ReportSummary:
        return comparison_report.summarise_comparison(self._result)

    def _build_document(self) -> Document:
        from nodeele.report.comparison_document import build_comparison_document

        return build_comparison_document(self._result)

    def _build_browser_data(self) -> dict[str, Any]:
        from nodeele.report.comparison_document import build_browser_data

        return build_browser_data(self._result)


@document_options(ComparisonOptions)
def compare(
    sources: Lines | Corpus | TableSources,
    references: References | None = None,
    outputs: Outputs | None = None,
    *,
    progress: Progress = ignore_progress,
    **keywords: Any,
) -> Comparison:
    """Rank the systems in `outputs`, and test each pairwise difference for significance.

    A winner is named only if human raters are likely to agree. With `judged`, human judgments of a
    random sample decide, and otherwise `judge` does. `judge` accepts a name, a `Judge`, a
    model directory or any `PairwiseJudge`. If it requires external scores, it reads them from the
    table or from `scores`, which maps each score name to every system's numbers or file.

    Args:
        sources: The source segments, as a path or a list of strings. Without `outputs`, a corpus or
            tables to read.
        references: One reference in the same form, or several as a list of lists or of `Path`
            objects. It may be None if the judge needs no reference.
        outputs: Each system's translations in the same form, by system name, or a list of paths.
        progress: Called with a stage's name, its completed steps and its total steps.
        **keywords

    Returns:
        The report.

    Raises:
        InputError: If an input, an option or the judge is invalid, or an input check fails.
    """
    options = ComparisonOptions(**keywords)
    judge = select_judge(options.judge, options.encoder)
    description = get_description(judge)
    score_names = tuple(
        dict.fromkeys([*description.score_names, *filter(is_score_column, options.metrics)])
    )
    # Scores that no model consumes are read as higher is better, so MetricX's files are negated.
    feature_names = () if isinstance(judge, MetricJudge) else description.score_names
    negated_ranges = {name: (-1, 0) for name in score_names if name not in feature_names}
    system_outputs = load_system_outputs(
        sources,
        references,
        outputs,
        options,
        needs_reference=judge.needs_reference,
        score_names=score_names,
        score_ranges={**negated_ranges, **description.score_ranges},
        model_language_pair=get_default_language_pair(judge),
    )
    segments, language_notes = resolve_language_pairs(judge, system_outputs.segments)
    if not description.is_built_in:
        emit_warnings(language_notes)
    system_outputs, glossary = replace(system_outputs, segments=segments), description.glossary
    if options.glossary is not None:
        glossary = read_glossary(options.glossary, system_outputs.language_pairs, options.encoding)
        reject_swapped_glossary(glossary, system_outputs.to_segments())
    settings = build_sample_settings(options, system_outputs)
    samples, notes = read_human_samples(options.judged, system_outputs.judgeable_subset, settings)
    if system_outputs.has_judgments and options.judged is None:
        notes.append(
            f"The table's own judgments count only if it is also given to {Parameter('judged')}."
        )
    result = comparison.run_comparison(
        system_outputs, judge, samples, options, glossary, notes + language_notes, progress
    )
    option_inputs = options.docs, options.judged, options.glossary, options.scores
    return Comparison(result)._protect_inputs(sources, references, outputs, *option_inputs)


@document_options(SheetOptions)
def sheet(
    sources: Lines | Corpus | TableSources,
    references: References | None = None,
    outputs: Outputs | None = None,
    path: PathLike | None = None,
    *,
    force: bool = False,
    **keywords: Any,
) -> pd.DataFrame:
    """Return a blind random sample of the segments whose `outputs` differ, for human annotation.

    Args:
        sources: As for `compare`.
        references: As for `compare`.
        outputs: As for `compare`, with two systems.
        path: The sheet to write, or None to write nothing.
        force: Replace an existing file that is not an unedited sheet.
        **keywords

    Returns:
        The rows of the sheet.

    Raises:
        InputError: If an input or an option is invalid, an input check fails, or `path` must not be
            replaced.
    """
    options = SheetOptions(**keywords)
    system_outputs = load_system_outputs(
        sources, references, outputs, options, needs_reference=not options.no_reference
    ).judgeable_subset
    emit_warnings(system_outputs.input_warnings)
    settings = build_sample_settings(options, system_outputs)
    samples, _ = read_human_samples(options.judged, system_outputs, settings)
    is_excluded = np.zeros(len(system_outputs), bool)
    for sample in samples.values():
        is_excluded[sample.segment_indices] = True
    rows = draw_sample(system_outputs, int(options.size), options.seed, is_excluded)
    if path is not None:
        input_paths = find_input_files(sources, references, outputs, options.docs, options.judged)
        check_outputs([path], input_paths)
        write_sheet(rows, path, force)
    notes = list(system_outputs.notes)
    if len(rows) < options.size:
        notes.append(f"Only {len(rows):,} segments differ and await a judgment; all are drawn.")
    emit_warnings(notes)
    return rows
