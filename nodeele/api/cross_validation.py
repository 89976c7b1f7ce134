"""The public function `cross_validate` and its result class `Report`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from nodeele.api.corpora import build_feature_set, prepare_corpus
from nodeele.api.results import Result
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.formats import TableSources
from nodeele.evaluation.cross_validation import (
    CrossValidationResult,
    add_smote_ablation,
    run_cross_validation,
)
from nodeele.options import CrossValidationOptions, document_options
from nodeele.progress import Progress, ignore_progress
from nodeele.report import cross_validation as report
from nodeele.report import cross_validation_document as report_document
from nodeele.report.content import ReportSummary
from nodeele.report.document import Document


class Report(Result):
    """The result of `cross_validate`."""

    def __init__(self, result: CrossValidationResult, input_warnings: Sequence[str] = ()) -> None:
        self._result, self._input_warnings = result, input_warnings

    @property
    def predictions(self) -> pd.DataFrame:
        """A DataFrame with each labelled pair's fold and each model's probability that A wins."""
        return self._result.prediction_table

    @property
    def verdict(self) -> str:
        """A one-sentence summary of the judge's accuracy relative to the baselines."""
        return report_document.describe_reliability(self._result)

    @property
    def learning_curve(self) -> pd.DataFrame:
        """A DataFrame with one row per training set size, empty unless `learning_curve=True`."""
        curve = self._result.learning_curve
        return pd.DataFrame(report.serialise_learning_curve(curve)["points"] if curve else [])

    def to_dict(self) -> dict[str, Any]:
        header = {"input_warnings": list(self._input_warnings), "summary": self.verdict}
        return header | report.serialise_cross_validation(self._result)

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with the metrics of each model and baseline, as fractions."""
        return pd.DataFrame.from_dict(self.to_dict()["models"], "index").rename_axis("model")

    def _build_summary(self) -> ReportSummary:
        summary = report.summarise_cross_validation(self._result)
        return replace(summary, input_warnings=self._input_warnings)

    def _build_document(self) -> Document:
        result = add_smote_ablation(self._result, ignore_progress)
        document = report_document.build_cross_validation_document(result)
        summary = replace(document.summary, input_warnings=self._input_warnings)
        return replace(document, summary=summary)


@document_options(CrossValidationOptions)
def cross_validate(
    corpus: Corpus | TableSources,
    folds: int | None = None,
    *,
    with_smote_ablation: bool = False,
    progress: Progress = ignore_progress,
    **keywords: Any,
) -> Report:
    """Cross-validate judges and baselines against the human labels of `corpus` in `folds` folds.

    With `use_scores`, each model is also evaluated without those scores.

    Args:
        corpus: A corpus, or tables to read.
        with_smote_ablation: Whether to run the main model without SMOTE now, if a fold used it.
            Otherwise that run is deferred until a page, LaTeX or figures need it.
        progress: Called with a stage's name, its completed steps and its total steps.
        **keywords

    Returns:
        The report.

    Raises:
        InputError: If a table or an option is invalid, or an input check fails.
    """
    options = CrossValidationOptions(folds=folds, **keywords)
    selection, input_warnings = prepare_corpus(corpus, options)
    feature_set = build_feature_set(selection, options)
    result = run_cross_validation(selection, feature_set, options, progress)
    result = add_smote_ablation(result, progress) if with_smote_ablation else result
    return Report(result, input_warnings)._protect_inputs(corpus, options.glossary)
