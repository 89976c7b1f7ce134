"""Extraction of feature values and token IDs for the distinct translations of a corpus."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any, Protocol
from zlib import crc32

import numpy as np
import pandas as pd

from nodeele.corpus.columns import SIDES
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.glossary import Glossary
from nodeele.corpus.pairing import Segment, index_translations
from nodeele.features.encoder import ENCODER_GROUPS, EncoderId
from nodeele.features.encoder.extraction import extract_encoder_features
from nodeele.features.feature_sets import GROUP_BY_FEATURE, GROUPS, FeatureSet
from nodeele.metrics.base import TranslationContext, build_contexts, estimate_segment_costs
from nodeele.metrics.lexical import select_sentence_tokeniser
from nodeele.parallel import run_chunked_tasks
from nodeele.progress import Progress, ignore_progress
from nodeele.text.language import get_target_language
from nodeele.text.normalisation import NORMALISATION
from nodeele.text.tokenisation import get_stemmer, is_word

# Words are hashed into buckets, so that a model stores no vocabulary and none of the user's words.
WORD_BUCKET_COUNT = 8192
PADDING_ID, END_ID = 0, 1
_RESERVED_ID_COUNT, _SHAPE_COUNT, _MATCH_TYPE_COUNT = 2, 5, 4
_UNMATCHED, _SAME_STEM, _SAME_WORD, _IS_REFERENCE = range(_MATCH_TYPE_COUNT)
TAG_COUNT = _RESERVED_ID_COUNT + _SHAPE_COUNT * _MATCH_TYPE_COUNT * 2
_UNINFLECTED_LANGUAGES = {"zh", "ja", "th", "vi", "lo", "km", "my"}


@dataclass(frozen=True, eq=False)
class Features:
    """The numeric representation of a set of pairs.

    Attributes:
        names: The feature name of each column of `values`.
        values: One row per distinct translation, with its source's and reference's features.
        pairs: For each pair, the two rows of `values`.
        token_ids: The word bucket and tag of each token, for the translations and then for the
            references. It is empty unless `should_encode_tokens` was set.
        reference_indices: For each translation, the index of its reference in `token_ids`.
        vectors: The encoder's vector for each translation. It has no columns without an encoder.
        signature: The text processing settings.
        notes: Notes on target languages that have no stemmer.
    """

    names: tuple[str, ...]
    values: np.ndarray
    pairs: np.ndarray
    token_ids: list[np.ndarray]
    reference_indices: np.ndarray
    vectors: np.ndarray
    signature: dict[str, str]
    notes: list[str]

    @cached_property
    def token_counts(self) -> np.ndarray:
        return np.fromiter(map(len, self.token_ids), int)

    @cached_property
    def concatenated_token_ids(self) -> np.ndarray:
        """All rows of `token_ids`, followed by one padding row."""
        return np.vstack([*self.token_ids, [[PADDING_ID] * 2]], dtype=np.int32)

    def select_columns(self, names: Iterable[str]) -> np.ndarray:
        """Return the columns of `values` for the features `names`."""
        return self.values[:, [self.names.index(name) for name in names]]


class ExtractionHook(Protocol):
    """A computation that runs in the feature pass, to reuse its tokens and cached statistics."""

    @property
    def process_context(self) -> Callable[[TranslationContext], Any]:
        """A picklable function that is called once per distinct translation."""

    def store_results(self, segments: Sequence[Segment], results: Iterable[Any]) -> None:
        """Receive the `results` of `process_context` for the translations of `segments`."""


def extract_features(
    pairs: pd.DataFrame,
    names: Iterable[str],
    progress: Progress = ignore_progress,
    glossary: Glossary | None = None,
    should_encode_tokens: bool = True,
    encoder: EncoderId | None = None,
    hook: ExtractionHook | None = None,
) -> Features:
    """Compute the features `names` once per distinct translation in `pairs`.

    Args:
        pairs: The columns `lp`, `source`, `references`, `translation_a` and `translation_b`.
        names: The features to compute. The other features of their groups are included.
        progress: The callback for progress reports.
        glossary: The terms for `term_risk`.
        should_encode_tokens: Whether to compute `Features.token_ids`.
        encoder: The encoder whose features and vectors are added.
        hook: An `ExtractionHook` to run in the same pass.

    Returns:
        The features, in catalogue order.

    Raises:
        InputError: If `encoder` cannot be loaded.
    """
    requested_group_names = {GROUP_BY_FEATURE[name].name for name in names}
    groups = [g for g in GROUPS if g.name in requested_group_names and g.compute_values]
    segments, pair_rows = index_translations(pairs)
    translation_counts = [len(segment.translations) for segment in segments]
    encoder_values = vectors = np.zeros((sum(translation_counts), 0), np.float32)
    if encoder:
        groups += ENCODER_GROUPS
        encoder_values, vectors = extract_encoder_features(segments, encoder, progress)
    callback = hook.process_context if hook else None
    task = partial(_extract_chunk, requested_group_names, glossary, should_encode_tokens, callback)
    costs = estimate_segment_costs(segments)
    chunks = run_chunked_tasks(task, segments, costs, "Features", progress)
    values, translation_ids, reference_ids, hook_results = zip(*chunks, strict=True)
    if hook:
        hook.store_results(segments, chain.from_iterable(hook_results))
    segment_indices = np.repeat(np.arange(len(segments)), translation_counts)
    return Features(
        names=tuple(name for group in groups for name in group.features),
        values=np.hstack([np.vstack(values), encoder_values]),
        pairs=pair_rows,
        token_ids=list(chain(*translation_ids, *reference_ids)),
        reference_indices=sum(translation_counts) + segment_indices,
        vectors=vectors,
        signature=_build_signature(segments) | ({"encoder": encoder.label} if encoder else {}),
        notes=[
            f"There is no stemmer for the target language {language!r}, so only whole words match. "
            "Tags name languages, not countries: Greek is el, and Chinese zh."
            for language in sorted({get_target_language(s.language_pair) for s in segments})
            if language not in {"", *_UNINFLECTED_LANGUAGES}
            and not get_stemmer(language).is_snowball
        ],
    )


def _extract_chunk(
    group_names: Container[str],
    glossary: Glossary | None,
    should_encode_tokens: bool,
    process_context: Callable[[TranslationContext], Any] | None,
    segments: Sequence[Segment],
) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray], list[Any]]:
    groups = [(g, g.compute_values) for g in GROUPS if g.name in group_names and g.compute_values]
    translation_ids: list[np.ndarray] = []
    rows, reference_ids, hook_results = [], [], []
    for contexts in build_contexts(segments, glossary):
        # The features of the source and the reference are computed once per segment.
        cached = {g.name: call(contexts[0]) for g, call in groups if g.subject != "translation"}
        for context in contexts:
            values = [cached.get(group.name) or call(context) for group, call in groups]
            rows.append(list(chain.from_iterable(values)))
            if process_context:
                hook_results.append(process_context(context))
        if should_encode_tokens:
            translation_ids += map(_encode_tokens, contexts)
            reference_ids.append(_encode_tokens(contexts[0], is_reference=True))
    return np.array(rows, float), translation_ids, reference_ids, hook_results


@lru_cache(maxsize=1 << 17)
def _classify_token(token: str) -> tuple[int, int]:
    """Return the word bucket of `token` and the index of its orthographic shape."""
    is_shape = (not is_word(token), token[0].isdigit(), token.isupper(), token[0].isupper(), True)
    bucket = crc32(token.lower().encode()) % (WORD_BUCKET_COUNT - _RESERVED_ID_COUNT)
    return _RESERVED_ID_COUNT + bucket, is_shape.index(True)


def _encode_tokens(context: TranslationContext, is_reference: bool = False) -> np.ndarray:
    """Return the word bucket and tag of each token, followed by an end row.

    A tag encodes the token's shape, its type of match in the reference, and whether it is in the
    source. With `is_reference`, the reference is encoded instead of the translation.
    """
    text = context.reference if is_reference else context.translation
    reference_tokens, stems = set(context.reference.lowercase_tokens), set(context.reference.stems)
    source_tokens = set(context.source.lowercase_tokens)
    ids = []
    for token, lowercase_token in zip(text.tokens, text.lowercase_tokens, strict=True):
        if lowercase_token in reference_tokens:
            match_type = _IS_REFERENCE if is_reference else _SAME_WORD
        else:
            match_type = _SAME_STEM if text.stemmer.stem(lowercase_token) in stems else _UNMATCHED
        bucket, shape = _classify_token(token)
        tag = (shape * _MATCH_TYPE_COUNT + match_type) * 2 + (lowercase_token in source_tokens)
        ids += [bucket, _RESERVED_ID_COUNT + tag]
    return np.array([*ids, END_ID, END_ID], np.int16).reshape(-1, 2)


def _build_signature(segments: Sequence[Segment]) -> dict[str, str]:
    targets = [(get_target_language(s.language_pair), s.references[0]) for s in segments]
    tokenisers = {select_sentence_tokeniser(*target) for target in targets}
    stemmers = {get_stemmer(language).name for language, _ in targets}
    return {
        "normalisation": NORMALISATION,
        "tokeniser": "unicode+icu",
        "bleu_tokeniser": "+".join(sorted(tokenisers)),
        "stemmer": "+".join(sorted(stemmers)),
        "meteor_synonyms": "none",
    }


def build_feature_table(
    corpus: Corpus, features: Features, feature_set: FeatureSet
) -> pd.DataFrame:
    """Return one row per pair of `corpus`: its identifiers, `features` and external scores.

    Each feature of the translations has the two columns `NAME_a` and `NAME_b`.
    """
    names, columns = feature_set.features, {}
    for name, values in zip(names, features.select_columns(names).T, strict=True):
        if GROUP_BY_FEATURE[name].subject == "translation":
            for side, rows in zip(SIDES, features.pairs.T, strict=True):
                columns[f"{name}_{side}"] = values[rows]
        else:
            columns[name] = values[features.pairs[:, 0]]
    scores = corpus.pairs[[f"{name}_{side}" for name in feature_set.scores for side in SIDES]]
    return pd.concat([corpus.pair_identifiers, pd.DataFrame(columns), scores], axis="columns")
