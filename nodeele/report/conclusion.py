"""Text generation for the verdict, evidence and recommendations of the `compare` report."""

from math import floor

from nodeele.annotation.matching import SystemPair
from nodeele.corpus.identity import format_name_list
from nodeele.errors import Parameter
from nodeele.evaluation.comparison import ComparisonResult
from nodeele.evaluation.human_agreement import MIN_WINNER_PROBABILITY
from nodeele.evaluation.verdict import ANY_FLAG, PREFERENCE, Regression, Verdict
from nodeele.metrics.base import get_display_name
from nodeele.report.content import format_count, format_interval, format_percent, join_names

_MAX_LISTED_PAIRS = 3
# A verdict needs this many units, since five wins of five have p = 0.0625.
_MIN_UNIT_COUNT = 6


def describe_comparison(result: ComparisonResult) -> list[str]:
    """Return the verdict, evidence and recommendation sentences for `result`, in that order."""
    verdicts, top = result.verdicts, result.top_pair.verdict
    is_pair = len(verdicts) == 1
    sentences = [describe_verdict(top, result) if is_pair else _describe_ranking(result)]
    if not result.has_differences:
        return sentences
    if is_pair and not top.human_win_rate:
        sentences.append(f"The judge gives {_describe_win_rate(top, result)}.")
    if count := result.units.repeated_count:
        segments = format_count(count, "segment")
        sentences.append(f"A repeated line counts once, which leaves out {segments}.")
    if is_pair and not top.winner and not top.human_win_rate:
        sentences += _describe_few_differences(top, result)
    pairs_with_gaps = [pair for pair, s in result.samples.items() if s.skipped_segment_ids]
    sentences += [_describe_gaps(pair, result) for pair in pairs_with_gaps]
    sentences += [_describe_next_step(v, result) for v in _select_undecided_verdicts(result)]
    sentences += _describe_metric_agreement(result)
    if is_pair and top.human_win_rate and top.winner and top.judge_win_rate.estimate < 0.5:
        sentences.append("The judge alone leans the other way.")
    if is_pair and len(flags := result.flags.table):
        flagged = flags.groupby("system")["segment"].nunique()
        counts = [f"{flagged.get(system, 0):,} by {system}" for system in result.outputs.systems]
        sentences.append(f"Translations with a risk flag: {join_names(counts)}.")
    if not top.human_win_rate:
        scope = f"The verdict on {top.a} and {top.b}" if result.samples else "This verdict"
        sentences.append(
            f"{scope} rests on no human judgments. To add some, have a `nodeele sheet` filled in, "
            f"and pass it to {Parameter('judged')}."
        )
    return sentences


def format_probability(verdict: Verdict) -> str:
    """Format the human agreement probability of `verdict` as a percentage, rounded down."""
    return str(floor(100 * (verdict.human_agreement_probability or 0.5) + 1e-9))


def describe_verdict(verdict: Verdict, result: ComparisonResult) -> str:
    """Return a one-sentence summary of the system pair `verdict` in `result`."""
    segments = _describe_segments(result)
    if not result.count_differences(verdict.a, verdict.b)[0]:
        return f"Undecided: {verdict.a} and {verdict.b} are the same on all {segments}."
    verdict = verdict.swap_sides() if verdict.leading_side == "b" else verdict
    leader, other = verdict.a, verdict.b
    if verdict.human_win_rate:
        win_rate_text = _describe_win_rate(verdict, result)
        if verdict.winner:
            return f"Humans prefer {leader} to {other}: they would give {win_rate_text}."
        return f"Undecided: humans would give {win_rate_text}, so {other} may be as good."
    if verdict.winner:
        return (
            f"{leader} is better than {other} in a test of {segments}: the chance that human "
            f"raters would agree is {format_probability(verdict)}%."
        )
    if verdict.leading_side == "none":
        return f"Undecided: {leader} and {other} are level in a test of {segments}."
    reason = _explain_undecided_verdict(verdict, result)
    return f"Undecided: {leader} leads {other} in a test of {segments}, but {reason}."


def _explain_undecided_verdict(verdict: Verdict, result: ComparisonResult) -> str:
    """Return a clause with the reason why `verdict` in `result` is inconclusive."""
    if not verdict.human_win_rate and not result.is_calibrated:
        if (held_out := result.judge.held_out_accuracy) is None:
            return "it is not known how often human raters agree with this judge"
        if held_out.is_above_chance:
            return "this judge has not been measured on this language pair"
        measured = "not measured" if held_out.value is None else f"{held_out.value:.0%}"
        return f"this judge is not shown to beat chance (held-out accuracy: {measured})"
    if verdict.has_excess_failures:
        return "it has clearly more empty or looping outputs, which the judge does not weigh fully"
    probability = verdict.human_agreement_probability or 0
    if verdict.human_win_rate or probability >= MIN_WINNER_PROBABILITY:
        return "that lead may be chance"
    return f"the chance that human raters would agree is only {format_probability(verdict)}%"


def _describe_segments(result: ComparisonResult) -> str:
    segments = format_count(len(result.units.first_segments), "segment")
    if count := result.outputs.incomplete_count:
        return f"the {segments} that all systems have ({count:,} more are left out)"
    return segments


def _describe_win_rate(verdict: Verdict, result: ComparisonResult) -> str:
    win_rate, segments = verdict.deciding_win_rate, "the segments"
    interval = f"95% interval {format_interval(win_rate.low, win_rate.high)}"
    if verdict.human_win_rate:
        segments = _describe_segments(result)
        interval += f", from {verdict.human_win_rate.judgment_count:,} judged"
    return f"{verdict.a} {format_percent(win_rate.estimate)}% of {segments} ({interval})"


def _describe_ranking(result: ComparisonResult) -> str:
    first, *others = (entry.system for entry in result.ranking)
    verdicts = [result.get_pair_result(first, other).verdict for other in others]
    scope = f"in a test of {_describe_segments(result)}"
    if undecided := [verdict for verdict in verdicts if verdict.winner != first]:
        prefix, nearest = f"Undecided: {first} ranks first {scope}, but", undecided[0]
        if winners := [verdict.b for verdict in undecided if verdict.winner]:
            return f"{prefix} loses to {join_names(winners)}."
        sentence = f"{prefix} is not clearly ahead of {join_names([v.b for v in undecided])}."
        if nearest.leading_side == "a":
            sentence += f" It leads {nearest.b}, but {_explain_undecided_verdict(nearest, result)}."
        return sentence
    by_judge = [verdict for verdict in verdicts if not verdict.human_win_rate]
    if not by_judge:
        return f"Humans prefer {first} to each of the other {len(others)} systems, {scope}."
    closest = min(by_judge, key=lambda verdict: verdict.human_agreement_probability or 0)
    return (
        f"{first} is the best of the {len(result.ranking)} systems {scope}: the chance that human "
        f"raters would prefer it to any one other is at least {format_probability(closest)}%."
    )


def _describe_few_differences(verdict: Verdict, result: ComparisonResult) -> list[str]:
    line_count, cluster_count = result.count_differences(verdict.a, verdict.b)
    for count, name in (line_count, "segment"), (cluster_count, result.units.name):
        if count < _MIN_UNIT_COUNT:
            units = format_count(count, name) + " of lines" * (name == "block")
            return [f"They differ in only {units}, and a verdict takes at least {_MIN_UNIT_COUNT}."]
    return []


def describe_regression(regression: Regression, result: ComparisonResult) -> str:
    """Return a one-sentence description of `regression` in `result`."""
    system, baseline = regression.system, result.outputs.systems[0]
    counts = f"{regression.count:,} against {regression.baseline_count:,}"
    if regression.kind != PREFERENCE:
        flag = "a risk flag" if regression.kind == ANY_FLAG else f"the flag {regression.kind}"
        return f"{system} has more segments with {flag} than {baseline}: {counts}."
    verdict = result.get_pair_result(baseline, system).verdict
    if verdict.human_win_rate and verdict.winner:
        return f"Humans prefer {baseline} to {system}."
    return f"{system} loses more segments than {baseline}: {counts}."


def _describe_gaps(pair: SystemPair, result: ComparisonResult) -> str:
    gaps = result.samples[pair].skipped_segment_ids
    of_pair = f" for {' and '.join(pair)}" * (len(result.verdicts) > 1)
    return (
        f"Rows of the sheet{of_pair} that were skipped, edited or deleted: "
        f"{len(gaps):,} (seg_id {format_name_list(list(dict.fromkeys(gaps)))}). The interval "
        "allows any judgment for them. Label them, with tie where neither is better, to narrow it."
    )


def _select_undecided_verdicts(result: ComparisonResult) -> list[Verdict]:
    """Return the verdicts in `result` that require additional human judgments."""
    top = result.top_pair.verdict
    verdicts = [v for v in result.verdicts if v.human_win_rate and not v.winner]
    if len(verdicts) > _MAX_LISTED_PAIRS:
        verdicts = [verdict for verdict in verdicts if top.a in (verdict.a, verdict.b)]
    return [top, *verdicts] if top.more_judgments and not top.human_win_rate else verdicts


def _describe_next_step(verdict: Verdict, result: ComparisonResult) -> str:
    subject = f"{verdict.a} against {verdict.b}" if len(result.verdicts) > 1 else "it"
    count = verdict.more_judgments
    if not verdict.human_win_rate:
        line_count, _ = result.count_differences(verdict.a, verdict.b)
        sentence = f"About {count:,} human judgments would have an even chance to settle {subject}"
        if (count or 0) > line_count:
            sentence += f", which takes a larger test set: the outputs differ on {line_count:,}"
        return f"{sentence}."
    if verdict.human_win_rate.gap_count:
        reason = f"while they are open, more rows may not settle {subject}"
        return f"Label the skipped rows first: {reason}."
    if count:
        return (
            f"If the humans' lead is real, about {count:,} more judgments would settle "
            f"{subject}; `nodeele sheet --judged` draws them."
        )
    if remaining_count := verdict.human_win_rate.unjudged_count:
        segments = f"all {remaining_count:,} other segments"
        return f"With so small a lead, judging {segments} would not settle {subject}."
    return f"No segment is left to judge, so only a larger test set could settle {subject}."


def _describe_metric_agreement(result: ComparisonResult) -> list[str]:
    def describe_preference(metrics: list[str], system: str) -> str:
        names = join_names([get_display_name(result.inspection.metrics[name]) for name in metrics])
        return f"{names} favour{'s' if len(metrics) == 1 else ''} {system}"

    if len(result.verdicts) == 1 and not (verdict := result.verdicts[0]).winner:
        sides = result.pair_results[verdict.a, verdict.b].favouring_metrics
        preferences = [describe_preference(sides[name], name) for name in sides if sides[name]]
        return [f"{', and '.join(preferences)}."] if preferences else []
    order = [entry.system for entry in result.ranking]
    disagreements = [
        f"{describe_preference(metrics, v.b if v.winning_side == 'a' else v.a)} over {v.winner}"
        for v in sorted(result.verdicts, key=lambda v: min(map(order.index, (v.a, v.b))))
        if (metrics := result.pair_results[v.a, v.b].disagreeing_metrics)
    ]
    if not disagreements:
        return []
    text = "; ".join(disagreements[:_MAX_LISTED_PAIRS])
    if len(disagreements) > _MAX_LISTED_PAIRS:
        text += f"; and so on for {len(disagreements) - _MAX_LISTED_PAIRS} more pairs"
    return [f"Metrics disagree with the verdict: {text}."]
