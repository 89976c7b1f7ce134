"""The quality estimation functions `qe_score`, `qe_evaluate` and `qe_train`."""

import math
from dataclasses import replace
from typing import Any

import pandas as pd

from nodeele.api.results import Result
from nodeele.corpus.columns import TOKEN_COLUMNS, ReaderSettings, is_score_column
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.external_scores import select_score_names
from nodeele.corpus.formats import TableSources
from nodeele.corpus.lines import Lines, Outputs, References
from nodeele.corpus.reader import load_translations
from nodeele.corpus.validation import emit_warnings, enforce_findings
from nodeele.corpus.validation.checks import ValidationOptions, check_table_rows
from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike, check_outputs
from nodeele.options import QeEvaluateOptions, QeScoreOptions, QeTrainOptions, document_options
from nodeele.progress import Progress, ignore_progress
from nodeele.qe import alignment, engine_scores, ratings
from nodeele.qe.correlation import HEAD_COLUMN, CorrelationResult, evaluate_scores
from nodeele.qe.estimators.estimator import Estimator, load_estimator, train_estimator
from nodeele.qe.estimators.inputs import LIGHT, build_input_spec, resolve_kind_and_name
from nodeele.qe.glass_box import LOGPROB_SCORES, GlassBoxMetric, QualityScores, parse_score_names
from nodeele.qe.logprob_formats import parse_log_base
from nodeele.qe.token_scores import format_token_columns, parse_token_columns
from nodeele.report import correlations
from nodeele.report.content import ReportSummary
from nodeele.report.document import Document
from nodeele.report.files import write_figure

_MODEL_OPTIONS = ("prefix", "dev", "head")


@document_options(QeScoreOptions)
def qe_score(
    table: TableSources | Lines | None = None,
    outputs: Outputs | None = None,
    *,
    references: References | None = None,
    resume: PathLike | None = None,
    progress: Progress = ignore_progress,
    **keywords: Any,
) -> pd.DataFrame:
    """Compute reference-free `qe_*` scores for each translation in `table` or `outputs`.

    The scores come from `mt_model`, from `logprobs` or the table's column of that name, and from
    `estimator`. `logprobs` is a path or a list of numbers per segment, or maps systems to those.

    Args:
        table: A path, a DataFrame or a list of them. With `outputs`, the sources as a path or a
            list of strings. None scores one `logprobs` input by itself.
        outputs: Each system's path or list of strings by name, or a list of paths.
        references: With `outputs`, references to copy into the result. No score reads them.
        resume: The journal in which `mt_model`'s results are stored, and from which they are
            reused. It is not deleted.
        progress: Called with a stage's name, its completed steps and its total steps.
        **keywords

    Returns:
        The input rows with the new columns. `attrs["scores"]` lists those, and `attrs["notes"]`
        states how they were computed.

    Raises:
        InputError: The options conflict, an input is malformed, or the input checks fail.
    """
    options = QeScoreOptions(**keywords)
    _check_score_options(options)
    if table is None:
        return _score_log_without_table(options, outputs)
    estimator = options.estimator
    if estimator is not None and not isinstance(estimator, Estimator):
        estimator = load_estimator(estimator)
    settings = _build_reader_settings(options, estimator)
    full_corpus = load_translations(
        table, settings, outputs=outputs, references=references, docs=options.docs
    )
    systems = [] if outputs is None else list(full_corpus.translations["system"].unique())
    logs = engine_scores.read_engine_logs(options, systems)
    corpus = ratings.select_splits(full_corpus, options.split)
    rows = corpus.translations
    if estimator:
        estimator.check_languages(rows, options.allow_input_mismatch)

    if options.mt_model is not None:
        development = _read_development_set(table, corpus, full_corpus, options)
        metric = GlassBoxMetric(options, development, resume, progress)
        if estimator:
            estimator.check_engine_logprobs(rows, options.allow_input_mismatch)
        scores = metric.compute_scores(rows)
    elif logs:
        scores = engine_scores.score_joined_logs(rows, full_corpus.translations, logs, options)
    else:
        scores = _score_table_columns(rows, options)
    if estimator:
        estimator.add_estimates(rows, scores, options, progress)
    return _append_scores(corpus, scores, options.tokens)


def _check_score_options(options: QeScoreOptions) -> None:
    """Raise `InputError` for invalid or conflicting `options`, before any input is read."""
    parse_log_base(options.log_base)
    has_model = options.mt_model is not None
    names = [name for name in parse_score_names(options.scores) if name not in LOGPROB_SCORES]
    names += [str(Parameter(n)) for n in _MODEL_OPTIONS if getattr(options, n) is not None]
    if names and not has_model:
        raise InputError(
            t"{Parameter('mt_model')} is required for {', '.join(names)}. Log-probability input "
            t"supports only {' and '.join(LOGPROB_SCORES)}."
        )
    if has_model and options.logprobs is not None:
        raise InputError(
            t"{Parameter('logprobs')} is invalid with {Parameter('mt_model')}: both produce qe_tp."
        )
    if options.head is not None and options.dev is not None:
        raise InputError(t"Pass {Parameter('head')} or {Parameter('dev')}, not both.")


def _build_reader_settings(options: QeScoreOptions, estimator: Estimator | None) -> ReaderSettings:
    has_logs = options.logprobs is not None
    columns = [*TOKEN_COLUMNS, *(estimator.spec.score_names if estimator else ())]
    columns += [f"qe_{name}" for name in LOGPROB_SCORES if has_logs]
    # An engine's tokens match its translations as they were written.
    return ReaderSettings.from_attributes(
        options, reads_judgments=False, extra_columns=tuple(columns), decodes_entities=not has_logs
    )


def _read_development_set(
    table: Any, corpus: Corpus, full_corpus: Corpus, options: QeScoreOptions
) -> pd.DataFrame | None:
    """Return the rated rows of `options.dev`, or of a dev split that is disjoint from `corpus`."""
    settings = ReaderSettings.from_attributes(options)
    if options.dev is not None:
        return ratings.read_development_set(options.dev, settings)
    if options.head is not None or len(corpus.translations) == len(full_corpus.translations):
        return None
    # `full_corpus` was read without its human scores.
    rated_corpus = load_translations(table, settings, should_validate=False)
    return ratings.select_development_set(rated_corpus, corpus.translations)


def _score_table_columns(translations: pd.DataFrame, options: QeScoreOptions) -> QualityScores:
    """Return the scores from the `logprobs` column, which is optional with `options.estimator`."""
    # With an estimator, that column is only its input unless `scores` is set.
    default_names = LOGPROB_SCORES if options.estimator is None else ()
    names = parse_score_names(options.scores) or default_names
    if "logprobs" in translations:
        return engine_scores.score_logprob_column(translations, names, options)
    if names:
        raise InputError(
            t"Missing input for the QE scores. Pass {Parameter('mt_model')}, "
            t"{Parameter('logprobs')} or {Parameter('estimator')}, or add a column logprobs."
        )
    return QualityScores()


def _score_log_without_table(options: QeScoreOptions, outputs: Outputs | None) -> pd.DataFrame:
    logs = engine_scores.read_engine_logs(options, [])
    log = logs.pop(engine_scores.UNNAMED_SYSTEM, None)
    if log is None or logs or options.estimator is not None or outputs is not None:
        raise InputError(
            t"Missing input: pass a table, sources with {Parameter('outputs')}, or exactly 1 "
            t"{Parameter('logprobs')} file as the only input."
        )
    scores = engine_scores.score_engine_log(log, options)
    ids = log.custom_ids if any(log.custom_ids) else range(1, log.segment_count + 1)
    result = _build_score_columns(scores, [""] * len(ids) if options.tokens else None)
    result.insert(0, "seg_id", ids)
    return _attach_messages(result.drop(columns="spans", errors="ignore"), scores)


def _append_scores(corpus: Corpus, scores: QualityScores, should_add_tokens: bool) -> pd.DataFrame:
    texts = corpus.translations["translation"].tolist() if should_add_tokens else None
    result = corpus.append_translation_columns(_build_score_columns(scores, texts))
    scores.notes[:0] = corpus.reading_notes
    if names := [n for n in result if n.startswith("input_") and n not in corpus.input_rows]:
        scores.notes.append(
            f"The table's columns of the same names are kept as {', '.join(names)}."
        )
    return _attach_messages(result, scores)


def _build_score_columns(scores: QualityScores, texts: list[str] | None) -> pd.DataFrame:
    """Return the columns of `scores`, including the token columns unless `texts` is None."""
    if texts is None:
        return pd.DataFrame(scores.columns)
    if scores.token_scores is None:
        raise InputError(
            t"{Parameter('tokens')} requires {Parameter('mt_model')} or {Parameter('logprobs')}."
        )
    if count := sum(not row.tokens for row in scores.token_scores if row):
        scores.notes.append(
            f"Translations whose tokens are not given, or do not match their values: {count:,}."
        )
    return pd.DataFrame(scores.columns | format_token_columns(scores.token_scores, texts))


def _attach_messages(table: pd.DataFrame, scores: QualityScores) -> pd.DataFrame:
    """Issue the warnings of `scores`, and store its notes and column names in `table.attrs`."""
    emit_warnings(scores.warnings)
    table.attrs |= {"notes": scores.notes, "scores": list(scores.columns)}
    return table


class Correlations(Result):
    """The result of `qe_evaluate`, rendered as text or as a scatter plot in a notebook.

    Attributes:
        notes: The input warnings, followed by the notes of the report.
    """

    def __init__(self, result: CorrelationResult) -> None:
        self._result, self.notes = result, (*result.input_warnings, *result.notes)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON report as a dictionary."""
        return correlations.serialise_correlations(self._result)

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with `r`, `low` and `high` for each language pair and score."""
        return pd.DataFrame(
            {"lp": language_pair, "score": name, **correlation}
            for language_pair, result in self.to_dict()["language_pairs"].items()
            for name, correlation in result["scores"].items()
        )

    def plot(self, path: PathLike, *, force: bool = False) -> None:
        """Write a scatter plot of each score against `human_score` to `path`.

        Args:
            path: The output file, which ends in .svg, .png or .pdf.
            force: Replace an existing file that is not an unedited figure.

        Raises:
            InputError: `path` has another suffix, is an input, or replacing it requires `force`.
        """
        check_outputs([path], self._input_paths)
        write_figure(self._get_document().charts[0], self._get_document(), path, force)

    def _build_summary(self) -> ReportSummary:
        return correlations.summarise_correlations(self._result)

    def _build_document(self) -> Document:
        chart = correlations.build_scatter_chart(self._result)
        return Document.from_summary(self._build_summary(), chart)


@document_options(QeEvaluateOptions)
def qe_evaluate(tables: TableSources, **keywords: Any) -> Correlations:
    """Correlate the score columns of `tables` with `human_score`, per language pair.

    The best of the `qe_head_*` columns is selected on `dev`, or on the table's dev split.

    Args:
        tables: A path, a DataFrame or a list of them, with `human_score` and score columns.
        **keywords

    Returns:
        Pearson's r of each score with its interval, and Williams' test of each pair of scores.

    Raises:
        InputError: There is no score column, too few rows are rated, or the input checks fail.
    """
    options = QeEvaluateOptions(**keywords)
    settings = ReaderSettings.from_attributes(options, requires_text_columns=False)
    # The input checks run here, so that the report can lead with their warnings.
    corpus = load_translations(tables, settings, should_validate=False)
    findings = check_table_rows(corpus.translations, ValidationOptions(uses_references=False))
    input_warnings = enforce_findings(findings, options.allow_input_mismatch)
    rows, notes = ratings.average_ratings(ratings.select_splits(corpus, options.split, "test"))
    if not (names := list(filter(is_score_column, rows.columns))):
        raise InputError("The table has no qe_* or metric_* column. Run `nodeele qe score` first.")
    selected_names = select_score_names(options.scores or "*", names, "The table's")
    names = [name for name in names if name in selected_names]
    if options.dev is None:
        development = ratings.select_development_set(corpus, rows)
    elif any(map(HEAD_COLUMN.fullmatch, names)):
        development = ratings.read_development_set(options.dev, settings)
    else:
        raise InputError(
            t"{Parameter('dev')} requires at least 1 qe_head_* column, but the table has 0. "
            t"Score both tables with {Parameter('scores', 'all,heads')}."
        )
    result = replace(
        evaluate_scores(rows, names, development, notes), input_warnings=input_warnings
    )
    return Correlations(result)._protect_inputs(tables, options.dev)


@document_options(QeTrainOptions)
def qe_train(
    tables: TableSources,
    kind: str | None = None,
    *,
    progress: Progress = ignore_progress,
    **keywords: Any,
) -> Estimator:
    """Train a quality estimator on `tables` that predicts `human_score` from source and output.

    Args:
        tables: A path, a DataFrame or a list of them, with the column `human_score`.
        progress: Called with a stage's name, its completed steps and its total steps.
        **keywords

    Returns:
        The estimator, which can be saved or passed to `qe_score`.

    Raises:
        InputError: The options conflict, fewer than 30 sources are rated, or the input checks fail.
    """
    options = QeTrainOptions(kind=kind, **keywords)
    kind, name = resolve_kind_and_name(options)
    settings = ReaderSettings.from_attributes(options, extra_columns=TOKEN_COLUMNS)
    corpus = ratings.select_splits(load_translations(tables, settings), options.split, "train")
    rows, notes = ratings.average_ratings(corpus)
    token_scores = parse_token_columns(rows, parse_log_base(options.log_base))
    if kind == LIGHT:
        mismatches = alignment.find_column_mismatches(rows, token_scores)
        alignment.enforce_mismatches(mismatches, options.allow_input_mismatch)
    spec, input_notes = build_input_spec(rows, token_scores, options)
    if options.lower_is_better:
        notes.append("It estimates the negative of human_score, so that a higher value is better.")
    else:
        column_name = settings.columns.get("human_score", "")
        mismatches = ratings.find_reversed_scores(rows, token_scores, column_name)
        alignment.enforce_mismatches(mismatches, options.allow_input_mismatch)
    estimator = train_estimator(rows, token_scores, spec, name, options.seed, progress)
    notes += input_notes
    if (estimator.held_out_r or 0) < 2 / math.sqrt(len(rows)):
        notes.append("On held-out sources it is not clearly better than chance. Rate more of them.")
    estimator.notes = tuple(notes)
    return estimator


def read_language_pairs(tables: TableSources, options: QeTrainOptions) -> list[str]:
    """Return the sorted language pairs of `tables`, parsed with the `qe_train` `options`."""
    corpus = load_translations(tables, ReaderSettings.from_attributes(options))
    return sorted(corpus.translations["lp"].unique())
