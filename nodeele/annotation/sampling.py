"""Blind random samples of segments for human judgment, and the record that reproduces each."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import bdtr

from nodeele.corpus.columns import DRAW_COLUMN
from nodeele.corpus.outputs import SystemOutputs
from nodeele.errors import InputError, Parameter

_SHEET_FORMAT_VERSION = 1
_RECORD = re.compile(r"format \d+: (\d+) of (\d+), seed (\d+), texts ([0-9a-f]{12})")


class DrawRecord(NamedTuple):
    """The parameters of a sample, which a sheet stores in its column `sheet_draw`."""

    size: int
    candidate_count: int
    seed: int
    fingerprint: str

    @classmethod
    def from_text(cls, text: str) -> Self | None:
        match = _RECORD.fullmatch(text)
        return cls(int(match[1]), int(match[2]), int(match[3]), match[4]) if match else None

    def to_text(self) -> str:
        sample = f"{self.size} of {self.candidate_count}, seed {self.seed}"
        return f"format {_SHEET_FORMAT_VERSION}: {sample}, texts {self.fingerprint}"


def compute_sign_test_p_value(win_count: int, loss_count: int) -> float:
    """Return the exact two-sided p-value of `win_count` against `loss_count`, at p = 0.5."""
    return min(1.0, 2 * float(bdtr(min(win_count, loss_count), win_count + loss_count, 0.5)))


def compute_outputs_fingerprint(outputs: SystemOutputs, a: str, b: str) -> str:
    """Hash the segments of `outputs` where `a` and `b` differ, ignoring system names and order."""
    rows = zip(outputs.segments["source"], *(outputs.translations[s] for s in (a, b)), strict=True)
    lines = sorted("\t".join([source, *sorted(pair)]) for source, *pair in rows if len({*pair}) > 1)
    return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()[:12]


def _shuffle_candidates(
    outputs: SystemOutputs, differs: np.ndarray, seed: int, fingerprint: str, is_drawn: np.ndarray
) -> tuple[np.ndarray, np.random.Generator]:
    """Return shuffled indices of distinct lines in `differs & ~is_drawn`, and the generator."""
    lines = outputs.line_indices
    segments = np.flatnonzero(differs & ~np.isin(lines, lines[is_drawn]))
    candidates = np.sort(segments[np.unique(lines[segments], return_index=True)[1]])
    # Without `fingerprint` in the seed, every sheet would have the same pattern of sides.
    rng = np.random.default_rng([seed, int(fingerprint, 16), int(is_drawn.sum())])
    return rng.permutation(candidates), rng


def draw_sample(outputs: SystemOutputs, size: int, seed: int, is_drawn: np.ndarray) -> pd.DataFrame:
    """Sample segments on which two systems differ.

    Args:
        outputs: The translations of exactly two systems.
        size: The maximum number of rows.
        seed: The random seed.
        is_drawn: For each segment, whether an earlier sheet contains it. Those are excluded.

    Returns:
        A pairs table with shuffled sides, no system names and empty labels.

    Raises:
        InputError: `outputs` does not have two systems, `size` is below 1, or no segment remains.
    """
    if len(outputs.systems) != 2:
        raise InputError(
            t"A sheet requires 2 systems, not {len(outputs.systems)}. Pass two outputs, or select "
            t"two of a table with {Parameter('systems')}."
        )
    if size < 1:
        raise InputError(t"{Parameter('size')} must be at least 1, not {size}.")
    differs = outputs.compute_difference_mask(*outputs.systems)
    if not differs.any():
        names = " and ".join(outputs.systems)
        raise InputError(f"The outputs of {names} are identical, so 0 segments can be sampled.")
    fingerprint = compute_outputs_fingerprint(outputs, *outputs.systems)
    candidates, rng = _shuffle_candidates(outputs, differs, seed, fingerprint, is_drawn)
    if not len(candidates):
        raise InputError(
            t"The sheets in {Parameter('judged')} already contain all {differs.sum():,} segments "
            t"on which the two systems differ."
        )
    indices = candidates[:size]
    columns = sorted(outputs.translations.to_numpy().T.tolist())
    first, second = (np.array(column, object)[indices] for column in columns)
    # Each system is on side A equally often, so that position bias cancels out.
    is_swapped = (rng.permutation(len(indices)) + rng.integers(2)) % 2 == 0
    segments = outputs.segments.iloc[indices].reset_index(drop=True)
    id_columns = ["lp", *(name for name in ("genre", "doc_id") if segments[name].any())]
    return segments[["seg_id", "source"]].assign(
        **{name: texts.to_numpy()[indices] for name, texts in outputs.reference_columns.items()},
        translation_a=np.where(is_swapped, second, first),
        translation_b=np.where(is_swapped, first, second),
        label="",
        comment="",
        **segments[id_columns],
        **{DRAW_COLUMN: DrawRecord(len(indices), len(candidates), seed, fingerprint).to_text()},
    )


def find_skipped_segments(
    outputs: SystemOutputs,
    pair: tuple[str, str],
    draws: Mapping[DrawRecord, Sequence[int]],
    judged_indices: np.ndarray,
) -> list[str]:
    """Return the ids of the unjudged segments that were drawn before a judged one.

    `draws` has the segment indices that each draw's sheets still contain. A draw is replayed from
    its record, which reveals deleted rows and undoes sorting. If that fails, as it does without
    the earlier sheets, the file order is used, and every deleted row counts as skipped.
    """
    lines, ids = outputs.line_indices, outputs.segment_names
    differs = outputs.compute_difference_mask(*pair)
    is_drawn, unknown_count = np.zeros(len(outputs), bool), 0
    skipped: dict[int, str] = {}
    judged_lines = set(lines[judged_indices])
    for record in sorted(draws, key=lambda record: -record.candidate_count):
        present = list(dict.fromkeys(draws[record]))
        order, deleted_count = np.array(present), max(0, record.size - len(present))
        for excluded in (is_drawn, np.zeros_like(is_drawn)):
            candidates, _ = _shuffle_candidates(
                outputs, differs, record.seed, record.fingerprint, excluded
            )
            drawn = candidates[: record.size]
            if len(candidates) == record.candidate_count and {*lines[present]} <= {*lines[drawn]}:
                order, deleted_count = drawn, 0
                break
        is_drawn[order] = True
        # Rows after the last judged one are not skipped: any prefix is still a random sample.
        sheet_lines = judged_lines.intersection(lines[present])
        end = max((n for n, line in enumerate(lines[order]) if line in sheet_lines), default=0)
        skipped |= {lines[i]: ids[i] for i in order[:end] if lines[i] not in judged_lines}
        unknown_count += deleted_count
    return [*skipped.values(), *["unknown"] * unknown_count]
