"""The estimator: cross-fitted training and prediction, input checks, and the stored format."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd

from nodeele.corpus.columns import is_score_column
from nodeele.corpus.validation.checks import ValidationOptions, check_table_rows
from nodeele.errors import InputError, Parameter
from nodeele.features.feature_sets import GROUP_BY_FEATURE
from nodeele.file_io import PathLike
from nodeele.models import directory_format
from nodeele.models.directory_format import DirectoryContents, DirectoryFormat, parse_value
from nodeele.models.examples import assign_groups_to_folds
from nodeele.models.judge import compute_source_hashes
from nodeele.options import QeScoreOptions
from nodeele.parallel.local import limit_blas_threads
from nodeele.progress import Progress, ignore_progress, track_progress
from nodeele.qe.alignment import enforce_mismatches, find_column_mismatches
from nodeele.qe.correlation import compute_pearson_r
from nodeele.qe.engine_scores import score_logprob_column
from nodeele.qe.estimators.inputs import KINDS, LIGHT, TOKEN_STATISTICS, InputBuilder, InputSpec
from nodeele.qe.glass_box import QualityMetric, QualityScores
from nodeele.qe.logprob_formats import parse_log_base
from nodeele.qe.token_scores import TokenScoreRows, parse_token_columns
from nodeele.text.language import strip_language_variant
from nodeele.version import __version__

_MEMBER_COUNT = 5
_MIN_SOURCE_COUNT, _MIN_DOCUMENT_COUNT = 30, 20
# The pretrained vectors of this many translations take about 400 MB.
_VECTOR_CHUNK_SIZE, _LIGHT_CHUNK_SIZE = 4000, 40_000
# Fewer translations do not show which engine their log-probabilities came from.
_MIN_ROWS_FOR_TP_SHIFT = 20
# In standard deviations of TP in training. Another domain can cause a smaller shift.
_MAX_TP_SHIFT = 2

# The contents of arrays.npz. A member's arrays have its index as a prefix, as in `0.weights`.
type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class TrainingRecord:
    """The keys of `record` in a manifest. It contains no text, system name or document id."""

    # The name of the output column.
    name: str
    version: str
    seed: int
    language_pairs: list[str]
    translations: int
    # The mean and standard deviation of the human scores, to which predictions are rescaled.
    centre: float
    spread: float
    # Pearson's r of the out-of-fold predictions.
    held_out_r: float | None
    # The mean and standard deviation of TP in training, or [] if it used no log-probabilities.
    usual_tp: list[float]


def _predict_by_fold(
    inputs: object, spec: InputSpec, arrays: Arrays, folds: np.ndarray
) -> np.ndarray:
    """Return each row's prediction by the member `folds[row]`, or the mean of all for -1."""
    members = [directory_format.select_by_prefix(arrays, f"{i}.") for i in range(_MEMBER_COUNT)]
    row_indices = [np.flatnonzero(np.isin(folds, (index, -1))) for index in range(_MEMBER_COUNT)]
    predictions = spec.import_regressor().predict(inputs, members, row_indices)
    rows = np.concatenate(row_indices)
    return np.bincount(rows, np.concatenate(predictions)) / np.bincount(rows)


class Estimator(QualityMetric):
    """A supervised quality estimator, which `qe_train` and `load_estimator` return.

    It is an ensemble of five members, each trained without one fold of the documents. A new
    source is scored by their mean, and a training source by the member that held it out, so a
    translation's rating never leaks into the score that `cv` or `train` reads for it.

    Attributes:
        name: The name of its output column, such as `qe_light`.
        held_out_r: Pearson's r of the out-of-fold predictions, or None if it is undefined.
        notes: The notes from training. A loaded estimator has none.
    """

    def __init__(self, spec: InputSpec, record: TrainingRecord, arrays: Arrays) -> None:
        self.spec, self.record, self._arrays = spec, record, arrays
        # The sorted hashes of the training sources, and the member that held out each.
        self._source_hashes, self._source_folds = arrays["sources"], arrays["outsiders"]
        self.name, self.held_out_r = record.name, record.held_out_r
        self.notes: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"<Estimator: {self.name}; learned from {self.record.translations:,} translations>"

    def _repr_markdown_(self) -> str:
        return self.card

    @property
    def signature(self) -> str:
        """The architecture, and a hash of the inputs and the training record."""
        return f"{self.spec.kind}@{sha256(repr((self.spec, self.record)).encode()).hexdigest()[:8]}"

    @property
    def card(self) -> str:
        """The model card in Markdown, which `save` writes as README.md."""
        spec, record = self.spec, self.record
        inputs = [*spec.token_columns, *spec.score_names, *filter(None, [spec.pretrained])]
        r = "not measured" if record.held_out_r is None else f"{record.held_out_r:.3f}"
        return f"""\
# A nodeele quality estimator

Given a source and its translation, it estimates the score that humans would give, as the column
`{record.name}`. Higher is better.

    nodeele qe score TABLE --estimator THIS_FOLDER -o scored.tsv

- Kind: {spec.kind}
- Language pairs: {", ".join(filter(None, record.language_pairs)) or "not given"}
- Learned from {record.translations:,} rated translations
- Pearson's r on held-out sources: {r}
- Needs, beside the texts: {", ".join(f"`{name}`" for name in inputs) or "nothing"}
- Version {record.version}, seed {record.seed}

On another genre or engine it may be much worse. The folder holds no sentence or word of the corpus:
words are stored at most as weights of hash buckets, and sources as short hashes.
"""

    def save(self, folder: PathLike, *, force: bool = False) -> None:
        """Write `manifest.json`, `arrays.npz` and the model card to the directory `folder`.

        Args:
            folder: The output directory. It must be new, empty, or contain only an estimator.
            force: Replace an estimator that is edited or has another language pair.

        Raises:
            InputError: `folder` contains other files, or replacing it requires `force`.
        """
        manifest = {"recipe": asdict(self.spec), "record": asdict(self.record)}
        contents, pairs = DirectoryContents(manifest, self._arrays, {}), self.record.language_pairs
        ESTIMATOR_FORMAT.save_contents(contents, self.card, pairs, folder, force)

    def compute_scores(self, translations: pd.DataFrame) -> QualityScores:
        """Return the predictions for `translations`, whose columns contain the other inputs."""
        options, scores = QeScoreOptions(), QualityScores()
        self.check_languages(translations, options.allow_input_mismatch)
        if "logprobs" in translations:
            scores = score_logprob_column(translations, (), options)
        self.add_estimates(translations, scores, options, ignore_progress)
        return scores

    def check_languages(self, translations: pd.DataFrame, allow_input_mismatch: bool) -> None:
        """Check that the `lp` of `translations`, or else their text, matches the training data."""
        trained_pairs, mismatches = self.record.language_pairs, []
        unlabelled = translations[translations["lp"] == ""]
        if all(trained_pairs) and (unseen := self._list_unseen_language_pairs(translations)):
            location = translations["location"][translations["lp"] == unseen[0]].iloc[0]
            mismatches.append(
                f"{location}: the language pair is {unseen[0]}, but the estimator was trained on "
                f"{', '.join(trained_pairs)}. Train one on {', '.join(unseen)} with `qe train`."
            )
        elif len(unlabelled) and len(trained_pairs) == 1 and trained_pairs[0]:
            checks = ValidationOptions(uses_references=False, model_language_pair=trained_pairs[0])
            findings = check_table_rows(unlabelled, checks)
            mismatches = [finding.message for finding in findings if finding.is_mismatch]
        enforce_mismatches(mismatches, allow_input_mismatch)

    def check_engine_logprobs(self, translations: pd.DataFrame, allow_input_mismatch: bool) -> None:
        """Require an aligned column `logprobs` in `translations` if the estimator depends on it."""
        if not self.spec.needs_engine_logprobs:
            return
        if "logprobs" not in translations:
            raise InputError(
                t"This estimator was trained on an engine's log-probabilities, which the output of "
                t"{Parameter('mt_model')} cannot replace. Add the column logprobs first, with "
                t"{Parameter('logprobs')} and {Parameter('tokens', True)}."
            )
        mismatches = find_column_mismatches(translations, parse_token_columns(translations))
        enforce_mismatches(mismatches, allow_input_mismatch)

    def add_estimates(
        self, rows: pd.DataFrame, scores: QualityScores, options: QeScoreOptions, progress: Progress
    ) -> None:
        """Add the column `name` to `scores`, with its notes and warnings.

        Args:
            rows: Rows of `Corpus.translations`.
            scores: Their glass-box columns and token scores, which are available as inputs.
            options: `log_base` and `allow_input_mismatch`.
            progress: Called while the inputs are computed.

        Raises:
            InputError: An input is missing, or the log-probabilities are another engine's.
        """
        token_scores = scores.token_scores or [None] * len(rows)
        has_entropies = any(row and row.entropies is not None for row in token_scores)
        if self.spec.needs_engine_logprobs and has_entropies:
            engine_columns = rows.drop(columns="entropies", errors="ignore")
            token_scores = parse_token_columns(engine_columns, parse_log_base(options.log_base))
        scores.warnings += self._check_tp_shift(token_scores, options.allow_input_mismatch)
        rows, trained_pairs = rows.assign(**scores.columns), self.record.language_pairs
        if len(trained_pairs) == 1:
            # Word rarity is looked up for the same language as in training.
            rows["lp"] = rows["lp"].where((rows["lp"] != "") & any(trained_pairs), trained_pairs[0])
        if not all(trained_pairs) and (unseen := self._list_unseen_language_pairs(rows)):
            scores.warnings.append(
                "The estimator was trained on rows with no language pair. Check that they were in "
                f"{', '.join(unseen)}."
            )
        estimates, training_row_count = self._predict_rows(rows, token_scores, progress)
        scores.columns[self.name] = estimates
        if count := np.isnan(estimates).sum():
            scores.warnings.append(
                f"Translations that lack an input of the estimator, and get no estimate: {count:,}."
            )
        if training_row_count:
            scores.notes.append(
                f"Translations of sources that the estimator learned from: {training_row_count:,}. "
                "Each is scored by the part of it that did not."
            )

    def _get_folds(self, sources: pd.Series) -> np.ndarray:
        """Return the index of the member that held out each of `sources`, or -1 for a new one."""
        hashes = compute_source_hashes(sources)
        indices = np.searchsorted(self._source_hashes[:-1], hashes)
        return np.where(self._source_hashes[indices] == hashes, self._source_folds[indices], -1)

    def _predict_rows(
        self, rows: pd.DataFrame, token_scores: TokenScoreRows, progress: Progress
    ) -> tuple[np.ndarray, int]:
        """Return predictions for `rows`, NaN for missing inputs, and the training row count."""
        folds = self._get_folds(rows["source"])
        is_complete = self.spec.find_complete_rows(rows, token_scores)
        builder, predictions = InputBuilder(self.spec), []
        chunk_size = _VECTOR_CHUNK_SIZE if self.spec.pretrained else _LIGHT_CHUNK_SIZE
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            inputs = builder.build_inputs(rows.iloc[chunk], token_scores[chunk], progress)
            predictions.append(_predict_by_fold(inputs, self.spec, self._arrays, folds[chunk]))
        estimates = np.concatenate(predictions) * self.record.spread + self.record.centre
        # An imputed value would reveal which system lacks the input.
        return np.where(is_complete, estimates, np.nan), int((folds >= 0).sum())

    def _list_unseen_language_pairs(self, translations: pd.DataFrame) -> list[str]:
        trained = {"", *map(strip_language_variant, self.record.language_pairs)}
        pairs = sorted(translations["lp"].unique())
        return [pair for pair in pairs if strip_language_variant(pair) not in trained]

    def _check_tp_shift(self, token_scores: TokenScoreRows, is_mismatch_allowed: bool) -> list[str]:
        """Warn if mean TP in `token_scores` differs from training. A large shift is a mismatch."""
        tps = [scores.logprobs.mean() for scores in token_scores if scores]
        if not self.record.usual_tp or len(tps) < _MIN_ROWS_FOR_TP_SHIFT:
            return []
        mean, (training_mean, training_std) = float(np.mean(tps)), self.record.usual_tp
        shift = abs(mean - training_mean) / max(training_std, 1e-6)
        message = (
            f"TP averages {mean:.2f} here and {training_mean:.2f} in the estimator's training "
            "data. Its estimates are invalid for another engine's log-probabilities."
        )
        # With a scoring model, a large shift may only mean a much better or worse system.
        if shift > _MAX_TP_SHIFT and self.spec.needs_engine_logprobs:
            fix = f"Pass the training engine's log, check {Parameter('log_base')}, or retrain."
            enforce_mismatches([f"{message} {fix}"], is_mismatch_allowed)
            return []
        return [message] if shift > 1 else []


def train_estimator(
    translations: pd.DataFrame,
    token_scores: TokenScoreRows,
    spec: InputSpec,
    name: str,
    seed: int,
    progress: Progress,
) -> Estimator:
    """Train `_MEMBER_COUNT` regressors, each without one fold of the documents.

    Args:
        translations: A row for each translation, with its `human_score`.
        token_scores: The per-token values of each row.
        spec: The architecture and its inputs.
        name: The name of the output column.
        seed: The seed of the folds and the regressors.
        progress: Called while the inputs are computed and the members are trained.

    Returns:
        The estimator, with the correlation of its out-of-fold predictions.

    Raises:
        InputError: The source count is below `_MIN_SOURCE_COUNT`, or `human_score` is constant.
    """
    # A canonical order makes the result independent of the order of the input rows.
    sort_key = ["source", "translation", "human_score", "doc_id"]
    rows = translations.sort_values(sort_key, kind="stable")
    token_scores, ratings = [token_scores[i] for i in rows.index], rows["human_score"].to_numpy()
    hashes, first_rows, source_ids = np.unique(
        compute_source_hashes(rows["source"]), return_index=True, return_inverse=True
    )
    if len(hashes) < _MIN_SOURCE_COUNT or not np.ptp(ratings):
        raise InputError(
            f"An estimator requires rated translations of at least {_MIN_SOURCE_COUNT} sources and "
            f"a non-constant human_score. The input has {len(hashes)} sources, and "
            f"{len(set(ratings))} distinct values of human_score."
        )
    documents = rows["doc_id"].mask(rows["doc_id"] == "", "\t" + rows["source"])
    # A source that occurs in several documents is assigned to the first.
    groups = pd.factorize(documents, sort=True)[0][first_rows][source_ids]
    groups = groups if len(set(groups)) >= _MIN_DOCUMENT_COUNT else source_ids
    folds = assign_groups_to_folds(groups, np.ones(len(rows)), _MEMBER_COUNT, seed)

    builder = InputBuilder(spec)
    inputs, regressor = builder.build_inputs(rows, token_scores, progress), spec.import_regressor()
    mean, std = float(ratings.mean()), float(ratings.std())
    targets, arrays = (ratings - mean) / std, {"sources": hashes, "outsiders": folds[first_rows]}
    with limit_blas_threads():
        for fold in track_progress(range(_MEMBER_COUNT), "Training", _MEMBER_COUNT, progress):
            subset, fold_seed = np.flatnonzero(folds != fold), (seed + fold) % 2**32
            member = regressor.fit(inputs[subset], targets[subset], groups[subset], fold_seed)
            arrays |= {f"{fold}.{key}": array for key, array in member.items()}
    r = compute_pearson_r(_predict_by_fold(inputs, spec, arrays, folds), targets)
    tps = [scores.logprobs.mean() for scores in token_scores if scores and spec.token_columns]
    record = TrainingRecord(
        name=name,
        version=__version__,
        seed=int(seed),
        language_pairs=sorted(rows["lp"].unique()),
        translations=len(rows),
        centre=mean,
        spread=std,
        held_out_r=None if np.isnan(r) else r,
        usual_tp=[float(np.mean(tps)), float(np.std(tps))] if tps else [],
    )
    return Estimator(builder.spec, record, arrays)


def load_estimator(folder: PathLike) -> Estimator:
    """Load the estimator in `folder` from JSON and NumPy arrays, without unpickling.

    Args:
        folder: The directory that `Estimator.save` or `nodeele qe train` wrote.

    Returns:
        The estimator, for `qe_score`.

    Raises:
        InputError: `folder` is not an estimator, is corrupt, or has a newer format.
    """
    with ESTIMATOR_FORMAT.open_contents(folder) as contents:
        spec = parse_value(contents.manifest.get("recipe"), InputSpec, "recipe")
        record = parse_value(contents.manifest.get("record"), TrainingRecord, "record")
        canonical_order = [*GROUP_BY_FEATURE, *TOKEN_STATISTICS, *sorted(spec.score_names)]
        for name in (spec.kind, *spec.statistics):
            if name not in (*KINDS, *canonical_order):
                raise ValueError(f"recipe in manifest.json has the unsupported value {name!r}")
        if len(contents.arrays.get("0.centre", ())) != len(spec.statistics):
            raise ValueError("the length of recipe.statistics does not match arrays.npz")
        directory_format.require_order(spec.statistics, canonical_order, "recipe.statistics")
        is_valid_by_key = {
            "recipe.kind": spec.kind in KINDS and (spec.kind == LIGHT) != bool(spec.pretrained),
            "record.name": is_score_column(record.name),
            "record.spread": record.spread > 0,
            "record.usual_tp": len(record.usual_tp) in (0, 2),
        }
        directory_format.require_valid_values(is_valid_by_key)
        return Estimator(spec, record, contents.arrays)


def _describe_directory(directory: Path) -> tuple[str, list[str]]:
    estimator = load_estimator(directory)
    return estimator.card, estimator.record.language_pairs


ESTIMATOR_FORMAT = DirectoryFormat("estimator", 1, "qe train", _describe_directory)
