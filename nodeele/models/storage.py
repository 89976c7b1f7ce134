"""The stored model as a `PairwiseJudge`, with its provenance, card and directory format.

A model directory holds JSON, plain arrays, an ONNX graph and a card, so loading runs no code.
"""

import os
import re
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from hashlib import sha256
from math import sqrt
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import pandas as pd

from nodeele.corpus.external_scores import describe_missing_scores
from nodeele.corpus.glossary import Glossary
from nodeele.corpus.pairing import substitute_source_references
from nodeele.errors import InputError, Parameter
from nodeele.features.encoder import EncoderId, identify_encoder
from nodeele.features.extraction import extract_features
from nodeele.features.feature_sets import GROUP_BY_FEATURE, REFERENCE_FREE_FEATURES, FeatureSet
from nodeele.file_io import PathLike
from nodeele.metrics import METRICS
from nodeele.models import directory_format
from nodeele.models import judge as judges
from nodeele.models.calibration import Calibration, ModelJudge
from nodeele.models.directory_format import DirectoryContents, DirectoryFormat
from nodeele.models.examples import Examples, RowLayout, Scaler, compute_genre_key
from nodeele.models.judge import HeldOutAccuracy, JudgeContext, PairwiseJudge, Preferences
from nodeele.models.linear import LinearExplainer, LinearModel, LinearWeights
from nodeele.models.network.inference import OnnxScorer
from nodeele.models.prediction import remove_punctuation_padding, tie_spacing_wins

BUILT_IN_DIRECTORY = Path(__file__).parent / "built_in"
BUILT_IN_ENCODER_DIRECTORY = Path(__file__).parent / "built_in_encoder"
_GRAPH_FILENAME = "network.onnx"
# The stored array names of the fields of `LinearWeights`.
_WEIGHT_KEYS = ("features", "cues", "vectors")
# With deep layers, the held-out accuracy comes from one of five inner folds.
_DEEP_VALIDATION_FRACTION = 0.2
_TRAINED_CARD_FOOTER = """\
`nodeele cv` on the same corpus measures it properly. On other genres, languages or systems
it may be worse. {limitation}

The folder holds no sentence or word of the corpus: words are stored only as weights of hash
buckets, each shared by many words, and sources at most as short hashes.
"""
_BUILT_IN_CARD_FOOTER = """\
This judge is built in, and one trained on your own genre is usually better.
{limitation} It learned from:

{credits}
The folder holds no text from them: a weight for each feature, and a short hash of each source.
"""


@dataclass(frozen=True)
class Provenance:
    """The training metadata of a model. It excludes system names, document ids and texts.

    The field names are keys of the manifest.
    """

    signature: dict[str, str | int]
    language_pairs: list[str]
    genres: list[str]
    # The sizes of the training data.
    decisive_pairs: int
    sources: int
    smote: bool
    # On the inner validation pairs, which also tuned the model. None with a single source.
    validation_accuracy: float | None
    # Whether the correction by the LSTM and the dense layer passed validation.
    deep_layers_used: bool
    glossary_terms: int = 0
    # The external scores that the model requires, and those of them with a nonzero weight.
    scores: list[str] = field(default_factory=list)
    used_scores: list[str] = field(default_factory=list)
    # The 5th and 95th percentile of each of `used_scores` in the training data.
    score_ranges: dict[str, list[float]] = field(default_factory=dict)
    reads_reference: bool = True
    encoder: EncoderId | None = None
    # The name of the prior, if any.
    started_from: str = ""
    # The genres that have weights in addition to the shared ones.
    adapted_genres: list[str] = field(default_factory=list)
    # The public datasets of a built-in judge. It is empty for a user's model.
    credits: list[str] = field(default_factory=list)

    @property
    def is_built_in(self) -> bool:
        return bool(self.credits)

    @property
    def held_out_accuracy(self) -> HeldOutAccuracy:
        """`validation_accuracy`, whose standard error counts each source as one observation."""
        fraction = _DEEP_VALIDATION_FRACTION if self.deep_layers_used else 1
        standard_error = 0.5 / sqrt(max(1, self.sources * fraction))
        return HeldOutAccuracy(self.validation_accuracy, standard_error)

    @property
    def is_exempt_from_spacing_rule(self) -> bool:
        """Whether `tie_spacing_wins` is skipped, for compatibility with user models before 0.6."""
        version = str(self.signature["version"])
        return not self.is_built_in and bool(re.match(r"0\.[1-5]\.", version))


@dataclass(frozen=True)
class StoredModel:
    """An exported default model, which implements `PairwiseJudge`."""

    scaler: Scaler
    scorer: OnnxScorer
    calibration: Calibration
    # The weights of the Keras network from which the scorer's graph was exported.
    weights: dict[str, np.ndarray]
    provenance: Provenance
    # The hashes of the training sources. Format 1 did not record them.
    source_hashes: np.ndarray | None
    glossary: Glossary | None

    @property
    def needs_reference(self) -> bool:
        return self.provenance.reads_reference

    @cached_property
    def signature(self) -> str:
        """The kind of model and a digest of its weights, as in `trained-1a2b3c4d`."""
        shared, *genre_weights = self.scorer.linear_model.weight_sets
        arrays = [shared.ngrams, shared.vectors, *(self.weights[n] for n in sorted(self.weights))]
        arrays += [array for weights in genre_weights for array in weights]
        digest = sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:8]
        return f"{'built-in' if self.provenance.is_built_in else 'trained'}-{digest}"

    @property
    def description(self) -> judges.JudgeDescription:
        provenance = self.provenance
        return judges.JudgeDescription(
            label="the built-in judge" if provenance.is_built_in else "a trained judge",
            is_built_in=provenance.is_built_in,
            uses_encoder=bool(provenance.encoder),
            held_out_accuracy=provenance.held_out_accuracy,
            language_pairs=provenance.language_pairs,
            source_hashes=self.source_hashes,
            seed=provenance.signature.get("seed", "none"),
            score_names=provenance.scores,
            score_ranges=provenance.score_ranges,
            glossary=self.glossary,
        )

    @property
    def margin_judge(self) -> ModelJudge:
        """The `ModelJudge` that computes this model's margins from extracted features."""
        has_residual = self.scorer.needs_tokens or bool(self.provenance.encoder)
        explainer = LinearExplainer(self.scorer.linear_model, has_residual)
        return ModelJudge(self.scaler, self.scorer, explainer, calibration=self.calibration)

    def predict_preferences(
        self, pairs: pd.DataFrame, context: JudgeContext = judges.DEFAULT_CONTEXT
    ) -> Preferences:
        """Extract the features of `pairs`, and return the calibrated preferences."""
        provenance, layout, judge = self.provenance, self.scaler.layout, self.margin_judge
        # A trained model has features for such spaces, and may have learned to penalise them.
        inputs = remove_punctuation_padding(pairs) if provenance.is_built_in else pairs
        # A hook can reuse only the work that has the input's language pairs and references.
        progress, hook = context.progress, context.hook
        if provenance.language_pairs == [""]:
            # The model was trained on unstemmed text, and stemming would shift its features.
            inputs, hook = inputs.assign(lp=""), None
        if not self.needs_reference:
            inputs, hook = substitute_source_references(inputs), None
        names, needs_tokens = layout.feature_names, self.scorer.needs_tokens
        features = extract_features(
            inputs, names, progress, self.glossary, needs_tokens, provenance.encoder, hook
        )
        examples = Examples.from_pairs(inputs, features, layout.score_names)
        margins = judge.predict_margins(examples)
        terms = judge.compute_attributions(examples, margins) if context.should_attribute else None
        notes = [*describe_missing_scores(examples.scores, layout.score_names)]
        notes += self._list_genre_notes(examples)
        probabilities = self.calibration.compute_probabilities(margins)
        preferences = Preferences(probabilities, terms, notes, features)
        if provenance.is_exempt_from_spacing_rule:
            return preferences
        return tie_spacing_wins(pairs, preferences)

    def relocate_encoder(self, encoder: PathLike) -> StoredModel:
        """Return a copy that loads its encoder from the path `encoder`, with identical weights."""
        if self.provenance.encoder is None:
            raise InputError(
                t"The judge was trained with no encoder. Retrain it with {Parameter('encoder')}."
            )
        relocated_encoder = self.provenance.encoder.resolve_location(encoder)
        return replace(self, provenance=replace(self.provenance, encoder=relocated_encoder))

    def _list_genre_notes(self, examples: Examples) -> list[str]:
        adapted_genres = self.provenance.adapted_genres
        known_keys = list(map(compute_genre_key, self.provenance.genres))
        if not adapted_genres or np.isin(examples.genre_keys, known_keys).all():
            return []
        return [
            f"The judge has weights of their own for these genres: {', '.join(adapted_genres)}. "
            "Segments of a genre that it does not know, or of none, are judged by the shared "
            "weights alone."
        ]


def render_model_card(provenance: Provenance) -> str:
    """Return the Markdown card that describes the model with `provenance`."""

    def format_names(names: list[str], default: str = "not given") -> str:
        return ", ".join(f"`{name.replace('`', '')}`" for name in names if name) or default

    accuracy = provenance.validation_accuracy
    accuracy_text = "not measured" if accuracy is None else f"{accuracy:.0%}, a rough figure"
    if encoder := provenance.encoder:
        encoder_name = format_names([encoder.label])
        limitation = f"It needs the encoder {encoder_name}, which is not in this folder."
    elif provenance.reads_reference:
        limitation = "It compares wording with the reference, so it can miss a change of meaning."
    else:
        limitation = "It has no reference, so it can miss a change of meaning."
    credits = "".join(f"- {credit}\n" for credit in provenance.credits)
    template = _BUILT_IN_CARD_FOOTER if provenance.is_built_in else _TRAINED_CARD_FOOTER
    footer = template.format(limitation=limitation, credits=credits)
    if scores := provenance.scores:
        footer += (
            f"\nIt needs these scores, made as for its training: {format_names(scores)}.\n"
            f"Those with weight: {format_names(provenance.used_scores, 'none')}.\n"
        )
    if term_count := provenance.glossary_terms:
        footer += f"\nIts manifest holds the glossary, with {term_count:,} entries.\n"
    reference = ", a reference" if provenance.reads_reference else ""
    return f"""\
# A nodeele judge

Given a source{reference} and two translations, it gives the probability that the people whose
judgments it learned from would prefer the first.

    nodeele predict TABLE --model THIS_FOLDER -o predictions.tsv

- Language pairs: {format_names(provenance.language_pairs)}
- Genres: {format_names(provenance.genres)}
- Genres with weights of their own: {format_names(provenance.adapted_genres, "none")}
- Started from: {provenance.started_from or "scratch"}
- Learned from {provenance.decisive_pairs:,} decisive pairs on {provenance.sources:,} sources, \
{"with" if provenance.smote else "without"} SMOTE
- Accuracy on the pairs held out to choose its settings: {accuracy_text}
- LSTM and dense layer: {"used" if provenance.deep_layers_used else "off"}
- Signature: `{judges.format_signature(provenance.signature)}`

{footer}"""


@dataclass(frozen=True)
class _Manifest:
    """The entries of a model's manifest.json, whose keys are the field names."""

    features: tuple[str, ...]
    calibration: Calibration
    provenance: Provenance
    glossary: tuple[tuple[str, str], ...] | None


def _describe_directory(directory: Path) -> tuple[str, list[str]]:
    provenance = load_model(directory).provenance
    return render_model_card(provenance), provenance.language_pairs


MODEL_FORMAT = DirectoryFormat("model", 4, "train", _describe_directory, (_GRAPH_FILENAME,))


def list_model_files(directory: PathLike | None) -> list[str]:
    """Return the file paths of the model in `directory`, or of both built-in models for None."""
    parents = [Path(directory)] if directory else [BUILT_IN_DIRECTORY, BUILT_IN_ENCODER_DIRECTORY]
    return [str(parent / name) for parent in parents for name in MODEL_FORMAT.filenames]


def save_model(model: StoredModel, path: PathLike, force: bool = False) -> None:
    """Write `model` to the directory `path`, as `DirectoryFormat.check_destination` permits."""
    linear_model, provenance = model.scorer.linear_model, model.provenance
    arrays: dict[str, Any] = {
        "scaler.centre": model.scaler.centre,
        "scaler.factor": model.scaler.factor,
        "cues": linear_model.shared.ngrams,
        "vectors": linear_model.shared.vectors,
        **{f"network.{name}": array for name, array in model.weights.items()},
    }
    for index, genre in enumerate(provenance.adapted_genres):
        keys = (f"genre.{index}.{key}" for key in _WEIGHT_KEYS)
        arrays.update(zip(keys, linear_model.by_genre[compute_genre_key(genre)], strict=True))
    if model.source_hashes is not None:
        arrays["sources"] = model.source_hashes
    terms = model.glossary.entries if model.glossary else None
    manifest = _Manifest(model.scaler.layout.feature_names, model.calibration, provenance, terms)
    contents = DirectoryContents(asdict(manifest), arrays, {_GRAPH_FILENAME: model.scorer.graph})
    card = render_model_card(provenance)
    MODEL_FORMAT.save_contents(contents, card, provenance.language_pairs, path, force)


def load_model(path: PathLike) -> StoredModel:
    """Return the model in the directory `path`, or raise `InputError` if it is invalid."""
    with MODEL_FORMAT.open_contents(path) as (values, arrays, files):
        types = get_type_hints(_Manifest).items()
        manifest = _Manifest(*(directory_format.parse_value(values.get(k), t, k) for k, t in types))
        provenance = manifest.provenance
        layout = RowLayout(manifest.features, tuple(provenance.scores))
        _validate_manifest(manifest, layout, arrays)
        has_deep_layers = bool(arrays["network.output.kernel"].any())
        linear_model = _read_linear_model(arrays, layout, provenance.adapted_genres)
        return StoredModel(
            Scaler(layout, arrays["scaler.centre"], arrays["scaler.factor"]),
            OnnxScorer(files[_GRAPH_FILENAME], layout, linear_model, has_deep_layers),
            manifest.calibration,
            directory_format.select_by_prefix(arrays, "network."),
            provenance,
            arrays.get("sources"),
            Glossary(manifest.glossary) if manifest.glossary else None,
        )


_load_cached_model = cache(load_model)


def load_built_in_model(with_encoder: bool = False) -> StoredModel:
    """Return the built-in judge, or the built-in encoder judge if `with_encoder`."""
    return _load_cached_model(BUILT_IN_ENCODER_DIRECTORY if with_encoder else BUILT_IN_DIRECTORY)


def load_stored_model(path: PathLike | None, encoder: PathLike | None = None) -> StoredModel:
    """Return the model in `path`, or a built-in one for None. See `load_judge` for `encoder`."""
    if path is None and encoder is not None and not identify_encoder(encoder).is_default:
        raise InputError(
            t"No built-in judge uses the encoder {encoder}. Pass "
            t"{Parameter('encoder', 'default')}, or train a judge with that encoder."
        )
    model = load_built_in_model(encoder is not None) if path is None else load_model(path)
    return model if encoder is None else model.relocate_encoder(encoder)


def load_judge(
    judge: PairwiseJudge | PathLike | None, encoder: PathLike | None = None
) -> PairwiseJudge:
    """Resolve `judge`, an instance, path or name, to a `PairwiseJudge`.

    Args:
        judge: A judge, a model directory, a name for `resolve_judge`, or None for the built-in
            judge. A string that is both a model directory and a name denotes the directory.
        encoder: For the built-in judge, "default" selects the encoder judge. For a stored model,
            it is the current location of its encoder.

    Returns:
        The judge.

    Raises:
        InputError: `judge` cannot be loaded, or was not trained with `encoder`.
    """
    if isinstance(judge, str) and not Path(judge, directory_format.MANIFEST_FILENAME).exists():
        if judge == judges.BUILT_IN_JUDGE_NAME:
            judge = None
        elif judges.is_judge_name(judge) or judge.lower() in METRICS:
            judge = judges.resolve_judge(judge)
    if judge is None or isinstance(judge, str | os.PathLike):
        return load_stored_model(judge, encoder)
    judge = judge() if isinstance(judge, type) else judge
    judge = judges.validate_judge(judge, type(judge).__name__)
    if encoder is None:
        return judge
    if not isinstance(judge, StoredModel):
        raise InputError(t"{Parameter('encoder')} is invalid with the judge {judge.signature}.")
    return judge.relocate_encoder(encoder)


def _validate_manifest(manifest: _Manifest, layout: RowLayout, arrays: dict[str, Any]) -> None:
    """Raise `ValueError` if a `manifest` value is out of range or inconsistent with `arrays`."""
    feature_names, provenance = manifest.features, manifest.provenance
    if unknown_names := [name for name in feature_names if name not in GROUP_BY_FEATURE]:
        raise ValueError(f"features in manifest.json has the unsupported value {unknown_names[0]}")
    if (shape := arrays["scaler.factor"].shape) != layout.swap_signs.shape:
        raise ValueError(
            f"the features in manifest.json do not match the array scaler.factor: they imply "
            f"the shape {layout.swap_signs.shape}, not {shape}"
        )
    scores, genres = provenance.scores, provenance.adapted_genres
    directory_format.require_order(feature_names, list(GROUP_BY_FEATURE), "features")
    directory_format.require_order(scores, sorted(scores), "provenance.scores")
    directory_format.require_order(genres, sorted(genres), "provenance.adapted_genres")
    genre_count = len({name.split(".")[1] for name in arrays if name.startswith("genre.")})
    is_reference_free = set(feature_names) <= REFERENCE_FREE_FEATURES
    needs_encoder = FeatureSet("", feature_names).needs_encoder
    validity = {
        "calibration.temperature": manifest.calibration.temperature > 0,
        "calibration.tie_threshold": manifest.calibration.tie_threshold >= 0,
        "glossary": len(manifest.glossary or ()) == provenance.glossary_terms,
        "provenance.signature": "version" in provenance.signature,
        "provenance.validation_accuracy": 0 <= (provenance.validation_accuracy or 0) <= 1,
        "provenance.language_pairs": bool(provenance.language_pairs),
        "provenance.adapted_genres": len(genres) == genre_count,
        "provenance.used_scores": set(provenance.used_scores) <= set(scores),
        "provenance.score_ranges": all(len(r) == 2 for r in provenance.score_ranges.values()),
        "provenance.reads_reference": provenance.reads_reference or is_reference_free,
        "provenance.encoder": bool(provenance.encoder) or not needs_encoder,
    }
    directory_format.require_valid_values(validity)


def _read_linear_model(arrays: dict[str, Any], layout: RowLayout, genres: list[str]) -> LinearModel:
    """Return the linear model in `arrays`, whose shared feature weights are network layers."""
    kernels = np.zeros((2, len(layout.swap_signs)), np.float32)
    kernels[:, layout.is_in_matrix_h] = arrays["network.linear_h.kernel"].reshape(2, -1)
    kernels[:, ~layout.is_in_matrix_h] = arrays["network.linear_a.kernel"].reshape(2, -1)
    vectors = arrays.get("vectors", np.zeros(0, np.float32))
    shared = LinearWeights(kernels[:, : layout.difference_count].ravel(), arrays["cues"], vectors)
    by_genre = {
        compute_genre_key(genre): LinearWeights(*(arrays[f"genre.{i}.{k}"] for k in _WEIGHT_KEYS))
        for i, genre in enumerate(genres)
    }
    return LinearModel(shared, by_genre)
