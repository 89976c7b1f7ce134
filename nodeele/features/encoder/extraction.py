"""Extraction of encoder features, through an on-disk cache."""

import json
import os
import sqlite3
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any

import numpy as np

from nodeele.cache import KeyValueStore
from nodeele.corpus.pairing import Segment
from nodeele.errors import InputError, InputWarning
from nodeele.features.encoder import ENCODER_FEATURES, LAYER_QUARTERS, EncoderId
from nodeele.file_io import get_cache_directory
from nodeele.parallel import ExecutionMode, run_tasks
from nodeele.progress import Progress

# Increment it when a feature's definition changes, to invalidate cached values.
_CACHE_VERSION = 1
_DEFAULT_CACHE_MEGABYTES = 1000
# Enough UTF-8 bytes to fill batches of equal width. The hidden states take about 2 KB per byte.
_CHUNK_BYTE_COUNT = 200_000


class FeatureCache:
    """The size-limited cache of encoder features. After an I/O error it warns and is disabled."""

    def __init__(self) -> None:
        self.path = get_cache_directory() / "encoder" / "features.sqlite"
        megabytes = os.environ.get("NODEELE_CACHE_MB") or str(_DEFAULT_CACHE_MEGABYTES)
        if not megabytes.strip().isdecimal():
            raise InputError(f"NODEELE_CACHE_MB must be a non-negative integer, not {megabytes!r}.")
        max_bytes = int(megabytes) * 1_000_000
        self._store = KeyValueStore(self.path, max_bytes) if max_bytes else None

    def get_entries(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        return self._access_store(lambda store: store.get_entries(keys)) or {}

    def put_entries(self, entries: Mapping[bytes, bytes]) -> None:
        self._access_store(lambda store: store.put_entries(entries))

    def _access_store[Result](self, operation: Callable[[KeyValueStore], Result]) -> Result | None:
        if self._store is None:
            return None
        try:
            # The vectors reveal information about the user's texts.
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            return operation(self._store)
        except (sqlite3.Error, OSError) as error:
            self._store = None
            warnings.warn(
                f"The cache {self.path} cannot be used ({error}), so texts are encoded without it. "
                "Delete the file, or set NODEELE_CACHE to another directory.",
                InputWarning,
                stacklevel=2,
            )
            return None


def extract_encoder_features(
    segments: Sequence[Segment], encoder: EncoderId, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Return the encoder features of `segments`, computing and storing them on a cache miss.

    Args:
        segments: Segments whose translations are distinct.
        encoder: The encoder, which is loaded only on a cache miss.
        progress: The callback for progress reports.

    Returns:
        The values of `ENCODER_FEATURES` and the pooled vectors, each with one row per translation.

    Raises:
        InputError: If `encoder` cannot be loaded, or `NODEELE_CACHE_MB` is invalid.
    """
    cache, segment_keys = FeatureCache(), [_compute_keys(segment, encoder) for segment in segments]
    all_keys = [key for keys in segment_keys for key in keys.values()]
    entries = cache.get_entries(all_keys)
    uncached = [
        replace(segment, translations=texts)
        for segment, keys in zip(segments, segment_keys, strict=True)
        if (texts := tuple(text for text, key in keys.items() if key not in entries))
    ]
    for new_entries in _compute_entries(uncached, encoder, progress) if uncached else ():
        cache.put_entries(new_entries)
        entries |= new_entries
    rows = np.frombuffer(b"".join(map(entries.__getitem__, all_keys)), np.uint8)
    values, vectors = np.hsplit(rows.reshape(len(all_keys), -1), [4 * len(ENCODER_FEATURES)])
    return values.view("<f4"), vectors.view("<f2").astype(np.float32)


def _compute_keys(segment: Segment, encoder: EncoderId) -> dict[str, bytes]:
    """Return the cache key of each translation of `segment`."""
    context = _CACHE_VERSION, encoder.fingerprint, segment.source, sorted(segment.references)
    prefix = blake2b(json.dumps(context).encode()).digest()
    return {
        text: blake2b(prefix + text.encode(errors="surrogatepass"), digest_size=16).digest()
        for text in segment.translations
    }


def _compute_entries(
    segments: list[Segment], encoder: EncoderId, progress: Progress
) -> Iterator[dict[bytes, bytes]]:
    # Segments of several language pairs may share a source.
    chunks = list(_split_chunks(sorted(segments, key=lambda segment: segment.source)))
    task = _EncodingTask(encoder, Counter(text for s in segments for text in _collect_texts(s)))
    progress("Loading the encoder, or downloading it", 0, len(segments))
    completed_count = 0
    results = run_tasks(task, chunks, ExecutionMode.EXCLUSIVE)
    for entries, chunk in zip(results, chunks, strict=True):
        yield entries
        completed_count += len(chunk)
        progress("Encoding", completed_count, len(segments))


class _EncodingTask:
    """Computes the cache entries of a chunk, and retains a text's states until its last use."""

    def __init__(self, encoder: EncoderId, use_counts: Counter[str]) -> None:
        self._encoder, self._use_counts = encoder, use_counts
        self._states: dict[str, Any] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle the task without `use_counts`, which is invalid for a subset of the chunks."""
        return type(self), (self._encoder, Counter())

    def __call__(self, chunk: list[Segment]) -> dict[bytes, bytes]:
        model, states, entries = self._encoder.load_model(), self._states, {}
        from nodeele.features.encoder.model import UnitVectors, compute_match_features

        texts = sorted({text for s in chunk for text in _collect_texts(s)} - states.keys())
        states |= dict(zip(texts, model.compute_hidden_states(texts, LAYER_QUARTERS), strict=True))
        for segment in chunk:
            vectors = {t: UnitVectors.from_states(states[t]) for t in _collect_texts(segment)}
            source, references = vectors[segment.source], [vectors[r] for r in segment.references]
            for text, key in _compute_keys(segment, self._encoder).items():
                values, vector = compute_match_features(vectors[text], source, references)
                entries[key] = values.astype("<f4").tobytes() + vector.astype("<f2").tobytes()
            self._use_counts.subtract(vectors.keys() & self._use_counts.keys())
        self._states = {text: value for text, value in states.items() if self._use_counts[text]}
        return entries


def _collect_texts(segment: Segment) -> set[str]:
    return {segment.source, *segment.references, *segment.translations}


def _split_chunks(segments: list[Segment]) -> Iterator[list[Segment]]:
    start = byte_count = 0
    for end, segment in enumerate(segments, start=1):
        byte_count += sum(len(text.encode(errors="replace")) for text in _collect_texts(segment))
        if byte_count >= _CHUNK_BYTE_COUNT or end == len(segments):
            yield segments[start:end]
            start, byte_count = end, 0
