"""The public functions `read_corpus`, `get_dataset`, `check` and `feature_table`.

Feature extraction and downloading are imported on first use, so that `check` starts quickly.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from nodeele.annotation.sheet import build_disagreement_sheet, write_sheet
from nodeele.api.results import Result
from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.external_scores import select_score_names
from nodeele.corpus.formats import TableSources, list_sources
from nodeele.corpus.glossary import read_glossary
from nodeele.corpus.pairing import index_translations, substitute_source_references
from nodeele.corpus.reader import load_corpus
from nodeele.corpus.validation import emit_warnings
from nodeele.corpus.validation.checks import ValidationOptions, audit_corpus, validate_corpus
from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike, check_outputs
from nodeele.options import FeatureOptions, ReadOptions, SelectionOptions, document_options
from nodeele.progress import Progress, ignore_progress
from nodeele.report.audit import serialise_audit, summarise_audit
from nodeele.report.content import ReportSummary

if TYPE_CHECKING:
    from nodeele.features.feature_sets import FeatureSet


@document_options(ReadOptions)
def read_corpus(tables: TableSources, *more: PathLike | pd.DataFrame, **keywords: Any) -> Corpus:
    """Parse `tables` (pairs tables, scored tables or standard MT file formats) into one `Corpus`.

    Args:
        tables: A path, a DataFrame or a list of them.
        *more: Further paths or DataFrames.
        **keywords

    Returns:
        The corpus. If it is read with `no_reference`, judges trained on it use no reference.

    Raises:
        InputError: If a table or an option is invalid.
    """
    settings = ReaderSettings.from_attributes(ReadOptions(**keywords))
    return load_corpus([*list_sources(tables), *more], settings)


def get_dataset(
    name: str, *, language_pair: str | None = None, progress: Progress = ignore_progress
) -> pd.DataFrame:
    """Download the public data set `name` into the cache directory, and return it as a DataFrame.

    Args:
        name: A data set, such as "ted-mqm", or one language pair of it, such as "ted-mqm.en-de".
        language_pair: Keep only this language pair.
        progress: Called with a stage's name, its completed steps and its total steps.

    Returns:
        The table. Its `attrs["credit"]` holds the licence and the citation.

    Raises:
        InputError: If `name` or `language_pair` is unknown, or the download fails.
    """
    from nodeele.corpus.datasets import find_dataset
    from nodeele.corpus.datasets.download import fetch_table

    dataset, language_pairs = find_dataset(name, language_pair)
    table, notes = fetch_table(dataset, language_pairs, progress)
    emit_warnings(notes)
    table.attrs["credit"] = "\n".join(dataset.credit)
    return table


class Check(Result):
    """The result of `check`: a corpus's counts, annotator agreement and `warnings`."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self._audit = corpus, audit_corpus(corpus)
        self.warnings = self._audit.warnings

    def disagreements(self, path: PathLike | None = None, *, force: bool = False) -> pd.DataFrame:
        """Return the pairs with conflicting annotator labels and no mediator label.

        Args:
            path: The sheet to write if there are any, or None to write nothing.
            force: Replace an existing file that is not an unedited sheet.

        Returns:
            A row for each such pair.

        Raises:
            InputError: If `path` is an input, or replacing it requires `force`.
        """
        rows = build_disagreement_sheet(self._corpus)
        if path is not None and len(rows):
            check_outputs([path], self._input_paths)
            write_sheet(rows, path, force)
        return rows

    def to_dict(self) -> dict[str, Any]:
        return serialise_audit(self._audit)

    def _build_summary(self) -> ReportSummary:
        return summarise_audit(self._audit)


def check(corpus: Corpus | TableSources) -> Check:
    """Compute pair counts, label counts and annotator agreement of `corpus`, and validate it.

    Args:
        corpus: A corpus, or tables to read.

    Returns:
        The report. A failed input check is one of its `warnings`.

    Raises:
        InputError: If a table cannot be read.
    """
    settings = ReaderSettings(allows_empty_texts=True)
    loaded_corpus = corpus if isinstance(corpus, Corpus) else load_corpus(corpus, settings)
    return Check(loaded_corpus)._protect_inputs(corpus)


@document_options(FeatureOptions)
def feature_table(
    corpus: Corpus | TableSources, *, progress: Progress = ignore_progress, **keywords: Any
) -> pd.DataFrame:
    """Compute the feature vector of each pair in `corpus`.

    Args:
        corpus: A corpus, or tables to read.
        progress: Called with a stage's name, its completed steps and its total steps.
        **keywords

    Returns:
        A row for each pair: its identifiers, its label and its unscaled features.

    Raises:
        InputError: If a table or an option is invalid, or an input check fails.
    """
    from nodeele.features.extraction import build_feature_table, extract_features
    from nodeele.metrics.risks.terms import reject_swapped_glossary

    options = FeatureOptions(**keywords)
    corpus, input_warnings = prepare_corpus(corpus, options)
    emit_warnings(input_warnings)
    feature_set = build_feature_set(corpus, options)
    if feature_set.glossary:
        reject_swapped_glossary(feature_set.glossary, index_translations(corpus.pairs)[0])
    pairs = (
        corpus.pairs if feature_set.reads_reference else substitute_source_references(corpus.pairs)
    )
    features = extract_features(
        pairs, feature_set.features, progress, feature_set.glossary, False, feature_set.encoder
    )
    return build_feature_table(corpus, features, feature_set)


def prepare_corpus(
    source: Corpus | TableSources, options: FeatureOptions
) -> tuple[Corpus, tuple[str, ...]]:
    """Read, filter and validate `source`, and return the corpus with its input warnings."""
    if isinstance(source, Corpus):
        corpus = replace(source, no_reference=True) if options.no_reference else source
    else:
        corpus = read_corpus(source, no_reference=options.no_reference)
    if isinstance(options, SelectionOptions):
        corpus = corpus.narrowed(options.systems, options.genre)
    validation = ValidationOptions(options.allow_input_mismatch, not corpus.no_reference)
    return corpus, validate_corpus(corpus, validation)


def build_feature_set(corpus: Corpus, options: FeatureOptions) -> FeatureSet:
    """Return the feature set `options.features`, with its score columns, glossary and encoder."""
    from nodeele.features.encoder import identify_encoder
    from nodeele.features.feature_sets import load_feature_set

    scores = select_score_names(options.use_scores, corpus.score_names, "The table's")
    feature_set = replace(load_feature_set(options.features), scores=scores)
    if options.glossary is not None:
        glossary = read_glossary(options.glossary, corpus.language_pairs)
        feature_set = feature_set.add_glossary(glossary)
    if options.encoder is not None:
        feature_set = feature_set.add_encoder(identify_encoder(options.encoder))
    elif feature_set.needs_encoder:
        raise InputError(
            t"The feature set {options.features} contains encoder features. Pass "
            t"{Parameter('encoder', 'default')}."
        )
    return feature_set.drop_reference_features() if corpus.no_reference else feature_set
