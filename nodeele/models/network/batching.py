"""The packing of pairs into the input arrays of the network.

A text of any length is split into overlapping windows, and the network pools over all of them.
No token is dropped, and nearly all batches have one shape, which is compiled once.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nodeele.features.extraction import Features
from nodeele.models.examples import RowLayout, ScaledRows
from nodeele.models.linear import LinearModel
from nodeele.parallel.local import raise_if_cancelled

WINDOW_SIZE = 32
_WINDOW_OVERLAP = 2
_WINDOW_STRIDE = WINDOW_SIZE - _WINDOW_OVERLAP
_SMALL_PAIR_CAPACITY = 128
# The names of the fields of `Batch` in stored ONNX graphs.
INPUT_NAMES = ("windows", "owners", "slots", "matrix_h", "matrix_a", "cue_margins")


class Batch(NamedTuple):
    """The inputs of the network. A slot is one row of the pooled text encodings.

    Attributes:
        windows: Token ids by window, position and channel.
        window_slots: For each window, the slot that it is pooled into.
        pair_slots: For each pair, the slots of its texts.
        matrix_h: For each pair, the inputs of the hidden layer.
        matrix_a: For each pair, the inputs of the output layer.
        logit_offsets: For each pair, the part of the linear model's margin outside the network.
    """

    windows: np.ndarray
    window_slots: np.ndarray
    pair_slots: np.ndarray
    matrix_h: np.ndarray
    matrix_a: np.ndarray
    logit_offsets: np.ndarray


class BatchCapacity(NamedTuple):
    window_count: int
    pair_count: int


class BatchPacker:
    """Packs pairs into `Batch`es grouped by segment, so that each translation is encoded once."""

    capacity = BatchCapacity(window_count=256, pair_count=1024)

    def __init__(
        self, features: Features, layout: RowLayout, linear_model: LinearModel | None = None
    ) -> None:
        self._compute_offsets = linear_model and linear_model.build_offset_function(features)
        self._features, self._is_in_matrix_h = features, layout.is_in_matrix_h
        self._text_starts = features.token_counts.cumsum() - features.token_counts
        if len(features.pairs) <= len(features.reference_indices):
            # With few systems, windows fill a batch long before pairs do, and padding costs time.
            pair_count = min(self.capacity.pair_count, _SMALL_PAIR_CAPACITY)
            self.capacity = self.capacity._replace(pair_count=pair_count)

    def plan_batches(
        self, rows: ScaledRows, rng: np.random.Generator | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the indices into `rows` of each batch, shuffled by `rng` if there is one.

        A group that exceeds the capacity forms a separate batch.
        """
        group_ids, window_counts = self._group_rows(self._get_text_indices(rows))
        order = np.argsort(group_ids, kind="stable")
        groups = np.split(order, np.bincount(group_ids).cumsum()[:-1])
        batch: list[np.ndarray] = []
        max_windows, max_pairs = self.capacity
        window_count = pair_count = 0
        for index in rng.permutation(len(window_counts)) if rng else range(len(window_counts)):
            window_count += window_counts[index]
            pair_count += len(groups[index])
            if batch and (window_count > max_windows or pair_count > max_pairs):
                yield np.concatenate(batch)
                batch, window_count, pair_count = [], window_counts[index], len(groups[index])
            batch.append(groups[index])
        if batch:
            yield np.concatenate(batch)

    def pack_batch(self, rows: ScaledRows) -> Batch:
        raise_if_cancelled()
        windows, window_slots, pair_slots = self._build_windows(rows)
        slots = window_slots.astype(np.int32), pair_slots.astype(np.int32)
        matrices = rows.values[:, self._is_in_matrix_h], rows.values[:, ~self._is_in_matrix_h]
        offsets = self._compute_offsets(rows) if self._compute_offsets else np.zeros(len(rows), "f")
        return Batch(windows, *slots, *matrices, offsets)

    def compute_margins(
        self, compute_logits: Callable[[Batch], np.ndarray], rows: ScaledRows
    ) -> np.ndarray:
        """Return the results of `compute_logits` for all batches, in the order of `rows`."""
        margins = np.zeros(len(rows))
        for indices in self.plan_batches(rows):
            margins[indices] = compute_logits(self.pack_batch(rows[indices]))
        return margins

    def _get_text_indices(self, rows: ScaledRows) -> np.ndarray:
        """Return the text indices of the two translations and the reference for each of `rows`."""
        indices = rows.translation_indices
        return np.column_stack([indices, self._features.reference_indices[indices[:, 0]]])

    def _group_rows(self, text_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the group id of each row of `text_indices`, and the window count of each group."""
        _, group_ids = np.unique(text_indices[:, 2], return_inverse=True)
        distinct_indices, first_positions = np.unique(text_indices, return_index=True)
        window_counts = _count_windows(self._features.token_counts[distinct_indices])
        return group_ids, np.bincount(group_ids[first_positions // 3], window_counts)

    def _build_windows(self, rows: ScaledRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the `Batch` fields `windows`, `window_slots` and `pair_slots` for `rows`."""
        text_indices, pair_slots = np.unique(self._get_text_indices(rows), return_inverse=True)
        window_counts = _count_windows(self._features.token_counts[text_indices])
        window_slots = np.repeat(np.arange(len(text_indices)), window_counts)
        windows = self._split_texts(text_indices, window_counts)
        return windows, window_slots, pair_slots.reshape(-1, 3)

    def _split_texts(self, text_indices: np.ndarray, window_counts: np.ndarray) -> np.ndarray:
        """Return `window_counts` right-padded token windows for each of `text_indices`."""
        window_texts = np.repeat(text_indices, window_counts)[:, None]
        first_windows = np.repeat(window_counts.cumsum() - window_counts, window_counts)
        window_offsets = (np.arange(window_counts.sum()) - first_windows) * _WINDOW_STRIDE
        positions = window_offsets[:, None] + np.arange(WINDOW_SIZE)
        is_token = positions < self._features.token_counts[window_texts]
        token_indices = np.where(is_token, self._text_starts[window_texts] + positions, -1)
        return self._features.concatenated_token_ids[token_indices]


class PaperBatchPacker(BatchPacker):
    """A `BatchPacker` for the paper's network: one slot per pair, with three text channels."""

    capacity = BatchCapacity(window_count=96, pair_count=96)

    def _group_rows(self, text_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        max_lengths = self._features.token_counts[text_indices].max(axis=1)
        return np.arange(len(text_indices)), _count_windows(max_lengths)

    def _build_windows(self, rows: ScaledRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        text_indices = self._get_text_indices(rows)
        slots, window_counts = self._group_rows(text_indices)
        channels = [self._split_texts(column, window_counts)[..., 0] for column in text_indices.T]
        return np.stack(channels, axis=-1), np.repeat(slots, window_counts), slots[:, None]


class TextlessBatchPacker(BatchPacker):
    """Packs one empty window for all pairs, for a network whose deep layers have zero weight."""

    def plan_batches(
        self, rows: ScaledRows, rng: np.random.Generator | None = None
    ) -> Iterator[np.ndarray]:
        yield np.arange(len(rows))

    def _build_windows(self, rows: ScaledRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.zeros((1, WINDOW_SIZE, 2), np.int32), np.zeros(1), np.zeros((len(rows), 3))


def _count_windows(lengths: np.ndarray) -> np.ndarray:
    return np.maximum(1, -(-(lengths - _WINDOW_OVERLAP) // _WINDOW_STRIDE))


def pad_batch(batch: Batch, capacity: BatchCapacity) -> list[np.ndarray]:
    """Return the arrays of `batch`, each padded by `pad_rows` to its size in `capacity`."""
    sizes = [capacity.window_count] * 2 + [capacity.pair_count] * 4
    return [pad_rows(array, size) for array, size in zip(batch, sizes, strict=True)]


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Return `array` zero-padded to the smallest `row_count * 2**k` rows that contain it."""
    while row_count < len(array):
        row_count *= 2
    padded_array = np.zeros((row_count, *array.shape[1:]), array.dtype)
    padded_array[: len(array)] = array
    return padded_array
