"""The public functions `train`, `load` and `predict`, and the resolution of the option `judge`."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from nodeele.api.corpora import build_feature_set, prepare_corpus
from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.formats import TableSources
from nodeele.corpus.reader import load_corpus
from nodeele.corpus.validation import emit_warnings
from nodeele.corpus.validation.checks import ValidationOptions, validate_corpus
from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike
from nodeele.models import storage
from nodeele.models.judge import BUILT_IN_JUDGE_NAME, PairwiseJudge, get_description, resolve_judge
from nodeele.models.prediction import get_default_language_pair, predict_winners
from nodeele.options import InputOptions, PredictionOptions, TrainingOptions, document_options
from nodeele.progress import Progress, ignore_progress


class Judge:
    """A trained NoDeeLe network, the return type of `train` and `load`.

    Attributes:
        notes: Diagnostic messages from training. Empty for a loaded judge.
    """

    def __init__(self, model: storage.StoredModel, notes: Sequence[str] = ()) -> None:
        self._model = model
        self.notes = tuple(notes)

    @property
    def card(self) -> str:
        """The model card, in Markdown."""
        return storage.render_model_card(self._model.provenance)

    @property
    def scores(self) -> list[str]:
        """The score columns that the judge requires in its input."""
        return list(self._model.provenance.scores)

    @property
    def decisive_pair_count(self) -> int:
        """The number of decisive pairs in the training data."""
        return self._model.provenance.decisive_pairs

    @property
    def needs_reference(self) -> bool:
        """Whether the judge requires reference translations in its input."""
        return self._model.needs_reference

    @property
    def encoder(self) -> str | None:
        """The name and revision of the pretrained encoder that the judge requires, if any."""
        encoder = self._model.provenance.encoder
        return encoder.label if encoder else None

    @document_options(InputOptions)
    def predict(
        self, pairs: Corpus | TableSources, *, progress: Progress = ignore_progress, **keywords: Any
    ) -> pd.DataFrame:
        """Predict the preferred translation of each pair in `pairs`.

        Args:
            pairs: A corpus, or tables to read. Labels are not required.
            progress: Called with a stage's name, its completed steps and its total steps.
            **keywords

        Returns:
            A row for each pair: its input columns, `p_nodeele` (the probability that A is better)
            and `winner`.

        Raises:
            InputError: If a table or an option is invalid, or an input check fails.
        """
        return predict(pairs, judge=self, progress=progress, **vars(InputOptions(**keywords)))

    def save(self, folder: PathLike, *, force: bool = False) -> None:
        """Serialise the model to the output directory `folder`.

        Args:
            folder: The output directory. It must be new, empty, or contain only a model.
            force: Replace a model that is otherwise protected.

        Raises:
            InputError: If `folder` is protected from overwriting.
        """
        storage.save_model(self._model, folder, force)

    def __repr__(self) -> str:
        language_pairs = ", ".join(filter(None, self._model.provenance.language_pairs))
        return (
            f"<Judge: {language_pairs or 'no language pair given'}; learned from "
            f"{self.decisive_pair_count:,} decisive pairs>"
        )

    def _repr_markdown_(self) -> str:
        return self.card


@document_options(TrainingOptions)
def train(
    corpus: Corpus | TableSources, *, progress: Progress = ignore_progress, **keywords: Any
) -> Judge:
    """Train the default network on all labelled pairs in `corpus`.

    Args:
        corpus: A corpus, or tables to read.
        progress: Called with a stage's name, its completed steps and its total steps.
        **keywords

    Returns:
        The trained judge.

    Raises:
        InputError: If a table or an option is invalid, or an input check fails.
    """
    # Imported here, so that loading and predicting do not wait for scikit-learn.
    from nodeele.models.default_model import train_model

    options = TrainingOptions(**keywords)
    corpus, input_warnings = prepare_corpus(corpus, options)
    emit_warnings(input_warnings)
    feature_set = build_feature_set(corpus, options)
    return Judge(*train_model(corpus, feature_set, options, progress))


def load(folder: PathLike | None = None, *, encoder: PathLike | None = None) -> Judge:
    """Load the model directory `folder` or a built-in judge, without TensorFlow or code execution.

    Args:
        folder: The model directory, or None for a built-in judge.
        encoder: Without `folder`, "default" selects the built-in encoder judge. With it, the
            current location of the model's encoder.

    Returns:
        The judge.

    Raises:
        InputError: If `folder` is not a valid model, or the model was not trained with `encoder`.
    """
    return Judge(storage.load_stored_model(folder, encoder))


@document_options(PredictionOptions)
def predict(
    pairs: Corpus | TableSources, *, progress: Progress = ignore_progress, **keywords: Any
) -> pd.DataFrame:
    """Predict the preferred translation of each pair in `pairs` with `judge`.

    `judge` accepts a name, a `Judge`, a model directory or any `PairwiseJudge`.

    Args:
        pairs: A corpus, or tables to read. Labels are not required.
        progress: Called with a stage's name, its completed steps and its total steps.
        **keywords

    Returns:
        A row for each pair: its input columns, `p_nodeele` (the probability that A is better) and
        `winner`.

    Raises:
        InputError: If a table, an option or the judge is invalid, or an input check fails.
    """
    options = PredictionOptions(**keywords)
    judge = select_judge(options.judge, options.encoder)
    corpus = pairs if isinstance(pairs, Corpus) else read_pairs(pairs, judge, options)
    validation = ValidationOptions(
        options.allow_input_mismatch, judge.needs_reference, get_default_language_pair(judge)
    )
    emit_warnings(validate_corpus(corpus, validation))
    table, notes = predict_winners(judge, corpus, progress)
    emit_warnings(notes)
    return table


def read_pairs(tables: TableSources, judge: PairwiseJudge, options: InputOptions) -> Corpus:
    """Read the columns of `tables` that `judge` requires, and no judgments."""
    settings = ReaderSettings.from_attributes(
        options,
        reads_judgments=False,
        no_reference=not judge.needs_reference,
        extra_columns=tuple(get_description(judge).score_names),
    )
    return load_corpus(tables, settings)


def select_judge(judge: Any, encoder: PathLike | None) -> PairwiseJudge:
    """Resolve the options `judge` and `encoder` to a judge instance.

    A string in a list is always a name. A bare string may also be a model directory.
    """
    if isinstance(judge, list | tuple):
        if len(judge) != 1:
            raise InputError(
                t"{Parameter('judge')} must specify exactly 1 judge, not {len(judge)}: "
                t"{', '.join(map(str, judge)) or 'an empty list'}."
            )
        (judge,) = judge
        if isinstance(judge, str):
            judge = None if judge == BUILT_IN_JUDGE_NAME else resolve_judge(judge)
    return storage.load_judge(judge._model if isinstance(judge, Judge) else judge, encoder)
