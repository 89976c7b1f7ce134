"""Simulate equal systems and human samples on the pairs of systems in wmt23-mqm and wmt24-esa.

NODEELE_DATA=DIR python experiments/verdicts.py
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from public import find_tables, format_markdown_table, publish_table
from scipy import stats
from system_pairs import SEGMENT_COLUMNS, compare_systems, make_units, measure_outcomes, read_table

from nodeele.evaluation.human_agreement import MIN_WINNER_PROBABILITY, PLAIN_JUDGE, LeadCovariates
from nodeele.evaluation.ppi import (
    HumanWinRate,
    estimate_human_win_rate,
    estimate_initial_sample_size,
)
from nodeele.models.judge import compute_outcomes

TRIAL_COUNT, SHEET_SIZE, LEVEL = 2000, 100, 0.05
LOOKS = range(25, 251, 25)
ANNOTATOR_NOISE = 0.3


@dataclass(frozen=True)
class SystemPair:
    """Two systems, line by line."""

    probabilities: np.ndarray
    # The humans' share for A: 1, a half or 0.
    credits: np.ndarray
    differ: np.ndarray
    documents: np.ndarray
    overlap: float
    # For A as the leader.
    copying: float
    coarse_blocks: np.ndarray | None = None

    def select_lines(self, indices: np.ndarray, documents: np.ndarray) -> SystemPair:
        arrays = {n: getattr(self, n)[indices] for n in ("probabilities", "credits", "differ")}
        return replace(self, **arrays, documents=documents)

    def estimate_win_rate(
        self, indices: np.ndarray, credits: np.ndarray | None = None, gap_count: int = 0
    ) -> HumanWinRate:
        credits = self.credits[indices] if credits is None else credits
        return estimate_human_win_rate(
            credits,
            indices,
            self.probabilities,
            self.differ,
            self.documents,
            gap_count,
            self.coarse_blocks,
        )


def read_pairs(path: Path) -> Iterator[SystemPair]:
    pairs = compare_systems(path)
    lines = pd.MultiIndex.from_arrays(pairs.attrs["lines"].T)
    scores = read_table(path).pivot(index=SEGMENT_COLUMNS, columns="system", values="human_score")
    scores, documents = scores.loc[lines].astype(float), pd.factorize(lines.get_level_values(0))[0]
    for row in pairs.itertuples():
        credits = (
            1 + np.sign((scores[row.a] - scores[row.b]).round(9).to_numpy()) * row.differ
        ) / 2
        yield SystemPair(
            row.probabilities, credits, row.differ, documents, row.overlap, row.copying * row.side
        )


def simulate_equal_systems(pairs: list[SystemPair]) -> str:
    """Exchanging two outputs at random, by line or by document, makes two equal systems."""
    rng, rows = np.random.default_rng(0), []
    for document_count in 5, 19, 100:
        cells = []
        for is_by_document, has_docs in (False, True), (False, False), (True, True), (True, False):
            units, counts = {}, np.zeros(2)
            for index in rng.integers(len(pairs), size=TRIAL_COUNT):
                pair = pairs[index]
                size = len(pair.differ)
                documents = np.arange(size) * document_count // size
                if size not in units:
                    units[size] = make_units(
                        np.char.zfill(documents.astype(str), 3) if has_docs else [""] * size
                    )
                signs = rng.choice([-1, 1], size)[documents if is_by_document else slice(None)]
                measured = measure_outcomes(
                    compute_outcomes(pair.probabilities) * signs, units[size]
                )
                copying = (
                    np.tanh(np.arctanh(0.999 * pair.copying) * signs.mean()) * measured["side"]
                )
                lead = LeadCovariates(
                    measured["size"], measured["standard_error"], pair.overlap, copying
                )
                is_likely = PLAIN_JUDGE.predict_probability(lead) >= MIN_WINNER_PROBABILITY
                counts += np.array([is_likely, True]) * (measured["p_value"] < LEVEL)
            cells.append(" / ".join(f"{100 * count / TRIAL_COUNT:.1f}" for count in counts))
        rows.append([str(document_count), *cells])
    header = [f"By {unit}{docs}" for unit in ("segment", "document") for docs in (", `--docs`", "")]
    return format_markdown_table(["Documents", *header], rows)


def draw_new_test_set(pair: SystemPair, count: int, rng: np.random.Generator) -> SystemPair:
    """Draw `count` of the pair's documents with replacement, so that the whole is the truth."""
    document_indices = rng.integers(pair.documents.max() + 1, size=count)
    parts = [np.flatnonzero(pair.documents == document) for document in document_indices]
    return pair.select_lines(np.concatenate(parts), np.repeat(range(count), list(map(len, parts))))


def simulate_situations(
    pair: SystemPair, rng: np.random.Generator
) -> Iterator[tuple[str, list[HumanWinRate]]]:
    """Yield each situation's name with its estimates, all of which must cover the truth."""
    order = rng.permutation(np.flatnonzero(pair.differ))
    sheet = order[:SHEET_SIZE]
    yield "One sheet", [pair.estimate_win_rate(sheet)]
    yield (
        "Ten looks, at 25 to 250 judgments; all must cover",
        [pair.estimate_win_rate(order[:n]) for n in LOOKS],
    )
    credits = pair.credits[sheet]
    for name, is_gap in (
        ("Ties left blank", credits == 0.5),
        ("A third of one system's wins deleted", (credits == 1) & (rng.random(SHEET_SIZE) < 1 / 3)),
    ):
        yield name, [pair.estimate_win_rate(sheet[~is_gap], gap_count=int(is_gap.sum()))]
    noise = rng.choice([0, 0.5, 1], (2, SHEET_SIZE))
    first, second = np.where(rng.random((2, SHEET_SIZE)) < ANNOTATOR_NOISE, noise, credits)
    yield (
        "Two careless annotators and a mediator",
        [pair.estimate_win_rate(sheet, np.where(first == second, first, credits))],
    )
    for document_count in 10, 80:
        test_set = draw_new_test_set(pair, document_count, rng)
        order = rng.permutation(np.flatnonzero(test_set.differ))
        yield (
            f"New text, from a sheet on {document_count} documents",
            [test_set.estimate_win_rate(order[:SHEET_SIZE])],
        )
    yield "New text, from 80 fully judged documents", [test_set.estimate_win_rate(order)]
    units = make_units([""] * len(test_set.differ))
    unnamed = replace(test_set, documents=units.documents, coarse_blocks=units.coarse_blocks)
    yield "The same without `--docs`", [unnamed.estimate_win_rate(order)]


def simulate_intervals(pairs: list[SystemPair]) -> str:
    rng, results = np.random.default_rng(0), defaultdict(list)
    for index in rng.integers(len(pairs), size=TRIAL_COUNT):
        pair, truth = pairs[index], pairs[index].credits.mean()
        for name, estimates in simulate_situations(pair, rng):
            is_covered = all(estimate.low <= truth <= estimate.high for estimate in estimates)
            results[name].append((is_covered, estimates[-1].high - estimates[-1].low))
        labels = rng.choice(pair.credits, SHEET_SIZE, replace=False)
        half_width = stats.norm.ppf(1 - LEVEL / 2) * stats.sem(labels)
        results["For comparison: the textbook interval, one look"].append(
            (abs(labels.mean() - truth) <= half_width, 2 * half_width)
        )
    rows = [[name, *(f"{100 * v:.1f}" for v in np.mean(r, axis=0))] for name, r in results.items()]
    return format_markdown_table(["Situation", "Covers, %", "Mean width, points"], rows)


def simulate_advice(pairs: list[SystemPair]) -> str:
    """Measure how often the advised number of judgments decides a pair with a narrow lead."""
    rng, decided = np.random.default_rng(0), []
    for pair in pairs:
        lead = abs(compute_outcomes(pair.probabilities)[pair.differ].mean()) / 2
        count = estimate_initial_sample_size(lead, pair.documents[pair.differ], LEVEL)
        if lead < 0.15 and count <= pair.differ.sum():
            sheets = (rng.permutation(np.flatnonzero(pair.differ))[:count] for _ in range(10))
            decided.append(np.mean([pair.estimate_win_rate(s).p_value < LEVEL for s in sheets]))
    return (
        f"On {len(decided)} pairs with a share under 65% and a test set that is large enough, "
        f"the advised number of judgments decided {np.mean(decided):.0%} of the trials."
    )


def main() -> None:
    pairs = [
        pair for path in find_tables("wmt23-mqm", "wmt24-esa").values() for pair in read_pairs(path)
    ]
    publish_table("false-verdicts", simulate_equal_systems(pairs))
    publish_table("intervals", simulate_intervals(pairs))
    publish_table("advice", simulate_advice(pairs))


if __name__ == "__main__":
    main()
