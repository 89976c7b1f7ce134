"""Decision rules of a comparison: pairwise verdicts, the ranking and the regression gate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nodeele.annotation.sampling import compute_sign_test_p_value
from nodeele.evaluation import statistics
from nodeele.evaluation.human_agreement import MAX_PROBABILITY, MIN_WINNER_PROBABILITY
from nodeele.evaluation.ppi import HumanWinRate
from nodeele.evaluation.sampling_units import SamplingUnits
from nodeele.evaluation.statistics import SIGNIFICANCE_LEVEL, OutcomeSummary, WinRate
from nodeele.metrics.inspection import Flags
from nodeele.metrics.risks import FAILURE_FLAGS

UNDECIDED = "undecided"
PREFERENCE, ANY_FLAG = "preference", "any_flag"
_LOCAL_LOSS_ALPHA, _MAX_COARSE_CLUSTER_COUNT = 0.001, 20
# Five discordant lines give p >= 0.0625, so such a test would only increase Holm's correction.
_MIN_DISCORDANT_COUNT = 6
# No leader in the calibration data has more failures, so these thresholds are not fitted.
_MAX_LEADER_FAILURE_EXCESS, _DECISIVE_FAILURE_EXCESS = 0.02, 0.1


@dataclass(frozen=True)
class Verdict:
    """The win rates and p-value for systems `a` and `b`, from which `winner` is derived.

    Attributes:
        a: The name of the system to which the win rates refer.
        b: The name of the other system.
        judge_win_rate: The judge's outcomes by line.
        human_win_rate: The estimate from human judgments. It overrides `judge_win_rate`.
        human_agreement_probability: The probability that human raters order the systems as the
            judge does. None if `human_win_rate` is set.
        has_excess_failures: Whether the judge's leader has significantly more empty or looping
            outputs than the other system.
        p_value: The Holm-corrected p-value, set by `correct_p_values`.
        more_judgments: The number of additional human judgments that would decide an undecided
            pair. None if it has judgments and the rest of the test set would not decide it.
    """

    a: str
    b: str
    judge_win_rate: OutcomeSummary
    human_win_rate: HumanWinRate | None = None
    human_agreement_probability: float | None = None
    has_excess_failures: bool = False
    p_value: float = 1.0
    more_judgments: int | None = None

    @property
    def deciding_win_rate(self) -> WinRate:
        return self.human_win_rate or self.judge_win_rate

    @property
    def is_significant(self) -> bool:
        return self.p_value < SIGNIFICANCE_LEVEL

    @property
    def leading_side(self) -> str:
        """The side with the higher win rate, `human_win_rate` if present: "a", "b" or "none"."""
        lead = self.deciding_win_rate.estimate - 0.5
        return "none" if abs(lead) < 1e-12 else "a" if lead > 0 else "b"

    @property
    def winning_side(self) -> str:
        """`leading_side` if `p_value` and the agreement probability pass, else `UNDECIDED`."""
        probability = self.human_agreement_probability or 0
        is_likely = self.human_win_rate is not None or probability >= MIN_WINNER_PROBABILITY
        return self.leading_side if self.is_significant and is_likely else UNDECIDED

    @property
    def winner(self) -> str | None:
        """The name of the system on `winning_side`, or None if the pair is undecided."""
        return {"a": self.a, "b": self.b}.get(self.winning_side)

    def swap_sides(self) -> Self:
        """Return a copy with `a` and `b` swapped, and the win rates complemented."""
        judge, human = self.judge_win_rate.swap_sides(), self.human_win_rate
        human = human.swap_sides() if human else None
        return replace(self, a=self.b, b=self.a, judge_win_rate=judge, human_win_rate=human)

    def add_agreement(self, probability: float | None, flags: Flags, units: SamplingUnits) -> Self:
        """Return a copy with the human agreement `probability`, adjusted for failure `flags`.

        The win rate counts an empty or looping line as one loss, and human raters weight it far
        more. A `probability` of None, from a judge that is not calibrated, becomes 0.5.
        """
        systems = (self.a, self.b) if self.judge_win_rate.estimate > 0.5 else (self.b, self.a)
        leader, other = (_mark_flagged_lines(flags, s, FAILURE_FLAGS, units) for s in systems)
        is_significant = _compute_mcnemar_p_value(leader, other) < SIGNIFICANCE_LEVEL
        excess = float((leader - other).mean()) if is_significant else 0.0
        has_excess = excess >= _MAX_LEADER_FAILURE_EXCESS
        if probability is None or has_excess or self.leading_side == "none":
            probability = 0.5
        elif excess <= -_DECISIVE_FAILURE_EXCESS:
            probability = MAX_PROBABILITY
        verdict = replace(self, has_excess_failures=has_excess)
        return replace(verdict, human_agreement_probability=probability)


@dataclass(frozen=True)
class RankingEntry:
    """One system in a ranking. The field names are keys of the JSON report.

    Attributes:
        system: The name of the system.
        share: Its mean win rate against the other systems.
        best_rank: The best rank that is consistent with the verdicts.
        worst_rank: The worst rank that is consistent with the verdicts.
        group: The 1-based index of its group. It wins against every system of a later group.
    """

    system: str
    share: float
    best_rank: int
    worst_rank: int
    group: int


@dataclass(frozen=True)
class Regression:
    """A significant degradation from the baseline. The field names are keys of the JSON report.

    Attributes:
        system: The name of the degraded system.
        kind: `PREFERENCE`, the name of a flag, or `ANY_FLAG`.
        baseline_count: The number of lines that the baseline loses, or on which it has the flag.
        count: The same number for `system`.
    """

    system: str
    kind: str
    baseline_count: int
    count: int


def correct_p_values(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Return `verdicts` with a Holm-corrected `p_value`."""
    p_values = statistics.apply_holm_correction([v.deciding_win_rate.p_value for v in verdicts])
    return [replace(verdict, p_value=p) for verdict, p in zip(verdicts, p_values, strict=True)]


def rank_systems(systems: Sequence[str], verdicts: Sequence[Verdict]) -> list[RankingEntry]:
    """Return an entry for each of `systems`, best first. `verdicts` covers every pair of them."""
    count = len(systems)
    win_rates, is_winner = np.zeros((count, count)), np.zeros((count, count), bool)
    # Human win rates are closer to 0.5 than the judge's, so a mean must not mix the two.
    is_fully_judged = all(verdict.human_win_rate for verdict in verdicts)
    for verdict in verdicts:
        a, b = systems.index(verdict.a), systems.index(verdict.b)
        win_rate = verdict.deciding_win_rate if is_fully_judged else verdict.judge_win_rate
        win_rates[a, b], win_rates[b, a] = win_rate.estimate, 1 - win_rate.estimate
        is_winner[a, b], is_winner[b, a] = verdict.winning_side == "a", verdict.winning_side == "b"
    means = win_rates.sum(axis=1) / (count - 1)
    win_counts, loss_counts = is_winner.sum(axis=1), is_winner.sum(axis=0)
    # Sorting by verdicts first makes every possible group boundary a split point of `order`.
    order = np.lexsort((-means, loss_counts - win_counts))
    is_boundary = [is_winner[np.ix_(order[:i], order[i:])].all() for i in range(count)]
    groups = np.empty(count, int)
    groups[order] = np.cumsum(is_boundary)
    best_ranks, worst_ranks = (1 + loss_counts).tolist(), (count - win_counts).tolist()
    rows = zip(systems, means.tolist(), best_ranks, worst_ranks, groups.tolist(), strict=True)
    entries = [RankingEntry(*row) for row in rows]
    return sorted(entries, key=lambda entry: (entry.group, entry.best_rank, -entry.share))


def find_preference_regressions(
    verdicts: Sequence[Verdict], baseline: str, units: SamplingUnits
) -> Iterator[Regression]:
    """Yield a `Regression` for each significant loss to `baseline` in `verdicts`."""
    # A test over so few clusters cannot detect a degradation that is confined to some of them.
    is_coarse = units.clusters.max() < _MAX_COARSE_CLUSTER_COUNT
    for verdict in (v for v in verdicts if v.a == baseline and v.leading_side != "b"):
        wins, losses = verdict.judge_win_rate.wins, verdict.judge_win_rate.losses
        # A few human judgments in the same direction must not mask the judge's significant result.
        is_judge_significant = verdict.judge_win_rate.p_value * len(verdicts) < SIGNIFICANCE_LEVEL
        is_local_loss = is_coarse and compute_sign_test_p_value(wins, losses) < _LOCAL_LOSS_ALPHA
        if verdict.is_significant or (wins > losses and (is_judge_significant or is_local_loss)):
            yield Regression(verdict.b, PREFERENCE, losses, wins)


def find_flag_regressions(
    flags: Flags, baseline: str, systems: Sequence[str], units: SamplingUnits
) -> Iterator[Regression]:
    """Yield the flags that `systems` have significantly more often than `baseline`."""
    candidates, p_values = [], []
    flag_names_by_kind = {name: [name] for name in flags.masks} | {ANY_FLAG: list(flags.masks)}
    for system in systems:
        for kind, names in flag_names_by_kind.items():
            old, new = (_mark_flagged_lines(flags, s, names, units) for s in (baseline, system))
            if np.sum(old != new) >= _MIN_DISCORDANT_COUNT:
                candidates.append(Regression(system, kind, int(old.sum()), int(new.sum())))
                p_values.append(_compute_mcnemar_p_value(old, new))
    for result, p_value in zip(candidates, statistics.apply_holm_correction(p_values), strict=True):
        if p_value < SIGNIFICANCE_LEVEL and result.count > result.baseline_count:
            yield result


def _compute_mcnemar_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the exact McNemar p-value for the per-line binary arrays `first` and `second`.

    Lines are not clustered, so that consecutive failures count as independent observations.
    """
    return compute_sign_test_p_value(int(np.sum(first > second)), int(np.sum(first < second)))


def _mark_flagged_lines(
    flags: Flags, system: str, flag_names: Iterable[str], units: SamplingUnits
) -> np.ndarray:
    """Return 1 for each line on which `system` has any of `flag_names`, and 0 for the others."""
    is_flagged = np.any([flags.masks[name][system] for name in flag_names], axis=0)
    return units.mark_lines(is_flagged).astype(int)
