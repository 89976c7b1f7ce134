"""Vectorised computation of chrF's character n-gram statistics.

sacrebleu's implementation would dominate the run time of a comparison, and fastchrf does not
return the statistics that a corpus score needs. The tests compare this module with both.
"""

from collections.abc import Sequence

import numpy as np

CHRF_ORDER = 6
# Larger blocks do not fit in the CPU cache.
_BLOCK_CHARACTER_COUNT = 1 << 14
_KEY_BITS = 63

# sacrebleu's layout. For each order: the n-gram counts of the translation, of the reference, and
# of their intersection.
type ChrfStatistics = list[int]


def compute_chrf_statistics(
    pairs: Sequence[tuple[str, str]], order: int = CHRF_ORDER, include_spaces: bool = False
) -> list[ChrfStatistics]:
    """Return the character n-gram statistics of `pairs`, for n from 1 to `order`.

    Args:
        pairs: Each translation with one reference, both normalised.
        order: The maximum n-gram length.
        include_spaces: Whether spaces count as characters.

    Returns:
        The statistics of each pair, which `compute_chrf_score` converts to a score.
    """
    texts = [text if include_spaces else text.replace(" ", "") for pair in pairs for text in pair]
    lengths = np.fromiter(map(len, texts), int, len(texts)).reshape(-1, 2)
    block_indices = (lengths + 1).sum(axis=1).cumsum() // _BLOCK_CHARACTER_COUNT
    block_starts = np.flatnonzero(np.diff(block_indices, prepend=-1))
    match_counts = np.empty((len(pairs), order), int)
    for start, end in zip(block_starts, [*block_starts[1:], len(pairs)], strict=False):
        block_texts = texts[2 * start : 2 * end]
        match_counts[start:end] = _count_matching_ngrams(block_texts, lengths[start:end], order)
    translation_counts, reference_counts = np.maximum(0, lengths.T[..., None] - np.arange(order))
    counts = [translation_counts * (reference_counts > 0), reference_counts, match_counts]
    return np.stack(counts, axis=-1).reshape(len(pairs), 3 * order).tolist()


def _count_matching_ngrams(texts: list[str], lengths: np.ndarray, order: int) -> np.ndarray:
    """Return the size of each pair's n-gram intersection, for n from 1 to `order`.

    Sorting a pair's offsets by the characters that follow puts equal n-grams in one run. With
    sign 1 for the translation and -1 for the reference, a run sums to its unmatched count.
    """
    codes, code_bits = _encode_characters(texts, lengths, order)
    pair_sizes = (lengths + 1).sum(axis=1)
    pair_starts, total_size = pair_sizes.cumsum() - pair_sizes, int(pair_sizes.sum())
    signs = np.repeat(np.tile([1, -1], len(pair_sizes)), lengths.ravel() + 1)
    offsets, offset_bits = np.arange(total_size), total_size.bit_length()
    run_ids = np.repeat(np.arange(len(pair_sizes)), pair_sizes)
    unmatched_counts: list[np.ndarray] = []
    while (completed_order := len(unmatched_counts)) < order:
        free_bits = _KEY_BITS - offset_bits - int(run_ids[-1]).bit_length()
        width = min(order - completed_order, free_bits // code_bits)
        packed_codes = np.zeros(total_size, np.int64)
        for shift in range(completed_order, completed_order + width):
            packed_codes <<= code_bits
            packed_codes |= codes[shift : shift + total_size]
        keys = (run_ids << width * code_bits | packed_codes[offsets]) << offset_bits | offsets
        keys.sort()
        offsets, changed_bits = keys & ((1 << offset_bits) - 1), keys[1:] ^ keys[:-1]
        cumulative_signs = np.concatenate([[0], signs[offsets].cumsum()])
        is_boundary = np.ones(total_size + 1, bool)
        for ignored_code_count in reversed(range(width)):
            is_boundary[1:-1] = changed_bits >= 1 << offset_bits + ignored_code_count * code_bits
            boundaries = np.flatnonzero(is_boundary)
            run_sums = abs(np.diff(cumulative_signs[boundaries]))
            first_runs = np.searchsorted(boundaries, pair_starts)
            unmatched_counts.append(np.add.reduceat(run_sums, first_runs))
        run_ids = is_boundary[:-1].cumsum()
    return (pair_sizes - unmatched_counts).T // 2


def _encode_characters(texts: list[str], lengths: np.ndarray, order: int) -> tuple[np.ndarray, int]:
    """Return dense integer codes for the concatenated `texts`, and the bit width of a code.

    The terminator is 0 for a translation and 1 for a reference, so terminators never match.
    """
    encoded = (" ".join(texts) + " " * order).encode("utf-32-le", "surrogatepass")
    code_points = np.frombuffer(encoded, "<u4").astype(np.intp)
    alphabet = np.flatnonzero(np.bincount(code_points) > 0)
    code_table = np.empty(alphabet[-1] + 1, np.int64)
    code_table[alphabet] = np.arange(2, 2 + len(alphabet))
    codes = code_table[code_points]
    codes[(lengths + 1).cumsum().reshape(-1, 2) - 1] = [0, 1]
    return codes, (1 + len(alphabet)).bit_length()
