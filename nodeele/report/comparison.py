"""Table builders and JSON serialisation for the `compare` report."""

import textwrap
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np

from nodeele.errors import Parameter
from nodeele.evaluation.comparison import ComparisonResult, SystemPairResult
from nodeele.evaluation.human_agreement import MIN_WINNER_PROBABILITY
from nodeele.evaluation.statistics import WinRate
from nodeele.evaluation.verdict import UNDECIDED, Verdict
from nodeele.metrics.base import format_score, get_display_name
from nodeele.metrics.inspection import Inspection
from nodeele.report import content
from nodeele.report.conclusion import describe_comparison, describe_verdict, format_probability
from nodeele.report.content import ReportSummary, Table, format_interval, format_percent

_MAX_SYSTEMS_FOR_ALL_PAIRS = 6
_MAX_FEATURE_GROUPS, _MAX_EXAMPLE_SEGMENTS, _MAX_FLAG_ROWS, _MAX_FLAG_SYSTEMS = 5, 5, 24, 3
_MIN_ATTRIBUTION = 0.0005


def summarise_comparison(result: ComparisonResult) -> ReportSummary:
    # With two systems, the conclusion says all that this table would.
    verdicts = [build_verdict_table(result)] if len(result.verdicts) > 1 else []
    tables = [build_ranking_table(result), *verdicts, build_head_to_head_table(result)]
    tables += [*build_metric_tables(result), build_attribution_table(result)]
    tables += build_flag_tables(result)
    conclusion, warnings = describe_comparison(result), result.input_warnings
    return ReportSummary("Comparison", conclusion, tables, result.notes, result.signature, warnings)


def build_ranking_table(result: ComparisonResult) -> Table:
    rows = []
    for entry in result.ranking if len(result.ranking) > 2 else []:
        rank_range = "-".join(map(str, dict.fromkeys([entry.best_rank, entry.worst_rank])))
        rows.append([entry.system, str(entry.group), rank_range, format_percent(entry.share)])
    legend = (
        "Each system wins against all in later groups, by the rule of the verdict. rank: "
        "its best and worst possible place. share: its mean against each of the others."
    )
    return Table("Ranking", ["system", "group", "rank", "share"], rows, legend)


def _select_verdicts(result: ComparisonResult, is_leader_first: bool) -> list[Verdict]:
    """Return the system pair verdicts of `result` to tabulate, sorted by rank."""
    verdicts, rank = result.verdicts, {e.system: index for index, e in enumerate(result.ranking)}
    if len(rank) > _MAX_SYSTEMS_FOR_ALL_PAIRS:
        verdicts = [result.get_pair_result(a, b).verdict for a, b in pairwise(rank)]
    if is_leader_first or len(verdicts) > 1:
        verdicts = [v if rank[v.a] < rank[v.b] else v.swap_sides() for v in verdicts]
    return sorted(verdicts, key=lambda v: (rank[v.a], rank[v.b]))


def build_verdict_table(result: ComparisonResult) -> Table:
    rows = []
    for verdict in _select_verdicts(result, is_leader_first=True):
        systems = (verdict.b, verdict.a) if verdict.leading_side == "b" else (verdict.a, verdict.b)
        agreement = "judged" if verdict.human_win_rate else format_probability(verdict)
        rows.append([*systems, "wins" if verdict.winner else UNDECIDED, agreement])
    legend = (
        "agree: the chance, in percent, that human raters prefer the leader. It depends on the "
        "lead, on the words left untranslated and on how close both are to the reference. A winner "
        f"needs {100 * MIN_WINNER_PROBABILITY:.0f}, and a significant lead."
    )
    header = ["leader", "against", "verdict", "agree"]
    return Table("Verdicts", header, rows, legend, text_column_count=3)


def build_head_to_head_table(result: ComparisonResult, is_leader_first: bool = False) -> Table:
    legend = "share: of the segments, to the first, ties as halves. "
    legend += f"The judge is tested by {result.units.name}. "
    legend += "* significant at 5%" + (", Holm-corrected." if len(result.verdicts) > 1 else ".")
    if len(result.ranking) > _MAX_SYSTEMS_FOR_ALL_PAIRS:
        legend += (
            f" These are the neighbours in the ranking; {Parameter('to_json')} has every pair."
        )
    rows = []
    for verdict in _select_verdicts(result, is_leader_first):
        judge, human = verdict.judge_win_rate, verdict.human_win_rate
        test = content.format_p_value(verdict.p_value, verdict.is_significant)
        counts = [f"{count:,}" for count in (judge.wins, judge.ties, judge.losses)]
        label = f"{verdict.a} vs {verdict.b}"
        rows.append([label, *counts, *_format_win_rate(judge), "" if human else test])
        if human:
            label = f"  humans ({human.judgment_count:,} judged)"
            rows.append([label, "", "", "", *_format_win_rate(human), test])
    header = ["", "wins", "ties", "losses", "share", "95% interval", "p"]
    return Table("Head to head", header, rows, legend)


def _format_win_rate(win_rate: WinRate) -> list[str]:
    return [format_percent(win_rate.estimate), format_interval(win_rate.low, win_rate.high)]


def build_attribution_table(result: ComparisonResult) -> Table:
    pair = result.top_pair
    a, b = pair.verdict.a, pair.verdict.b
    rows = [
        [content.get_group_display_name(group), a if mean > 0 else b, format_percent(abs(mean))]
        for group, mean in list(pair.attributions.means.items())[:_MAX_FEATURE_GROUPS]
        if abs(mean) >= _MIN_ATTRIBUTION
    ]
    legend = "points: what it adds to the judge's mean probability for that system."
    for system, margins in (a, pair.probabilities - 0.5), (b, 0.5 - pair.probabilities):
        largest = np.argsort(-margins, kind="stable")[:_MAX_EXAMPLE_SEGMENTS]
        if names := list(result.outputs.segment_names[largest[margins[largest] > 0]]):
            legend += f"\nClearest segments for {system}: {', '.join(names)}."
    title = "What drives the judge" + f", for {a} vs {b}" * (len(result.ranking) > 2)
    return Table(title, ["features", "favour", "points"], rows, legend, text_column_count=2)


def build_flag_tables(result: ComparisonResult) -> list[Table]:
    if not result.inspection.has_references and not len(result.flags.table):
        return []
    return [_build_flag_count_table(result), _build_flagged_segment_table(result)]


def _build_flag_count_table(result: ComparisonResult) -> Table:
    counts = {entry.system: result.flags.counts[entry.system] for entry in result.ranking}
    # Without a glossary, the column for terms is omitted.
    flags = [f for f, n in next(iter(counts.values())).items() if n is not None or f != "term"]
    rows = [
        [system, *("not checked" if n is None else f"{n:,}" for n in map(by_flag.get, flags))]
        for system, by_flag in counts.items()
    ]
    return Table("Risk flags", ["system", *flags], rows, "Segments that a person should look at.")


def _build_flagged_segment_table(result: ComparisonResult) -> Table:
    leaders = [entry.system for entry in result.ranking[:_MAX_FLAG_SYSTEMS]]
    table = result.flags.table[result.flags.table["system"].isin(leaders)]
    # Round-robin over systems and flags, so that a frequent flag cannot fill the table.
    order = table.groupby(["system", "flag"]).cumcount().sort_values(kind="stable").index
    rows = [
        [row.system, row.segment, row.flag, textwrap.shorten(row.detail, 70, placeholder=" ...")]
        for row in table.loc[order[:_MAX_FLAG_ROWS]].sort_index().itertuples()
    ]
    header, total = ["system", "segment", "flag", "detail"], len(result.flags.table)
    legend = f"{len(rows)} of {total:,}; {Parameter('flags')} writes them all."
    legend = legend if len(rows) < total else ""
    return Table("Flagged segments", header, rows, legend, text_column_count=4, quotes_text=True)


def build_metric_tables(result: ComparisonResult) -> list[Table]:
    """Return one table of corpus-level metrics per language pair with metrics in `result`."""
    inspection, tables = result.inspection, []
    indices = {entry.system: result.outputs.systems.index(entry.system) for entry in result.ranking}
    for language_pair, scores in inspection.by_language_pair.items():
        title, scope = "Metrics", "the whole test set"
        if not inspection.scores:
            title = f"Metrics, {language_pair or 'no language pair'}"
            scope = content.format_count(scores.segment_count, "segment")
        metrics = {name: inspection.metrics[name] for name in scores.scores}
        labels = {name: get_display_name(metric) for name, metric in metrics.items()}
        if inverted := [labels[name] for name in metrics if not metrics[name].higher_is_better]:
            scope += f"; a lower {' or '.join(inverted)} is better"
        legend = [f"Over {scope}.", *filter(None, [scores.bleu_caveat])]
        legend += (f"{labels[name]} {text}" for name, text in scores.signatures.items())
        if scores.bleu_caveat:
            labels["bleu"] += " (not comparable)"
        rows = [
            [system, *(format_score(metrics[name], scores.scores[name][index]) for name in metrics)]
            for system, index in indices.items()
        ]
        tables.append(Table(title, ["system", *labels.values()], rows, "\n".join(legend)))
    return tables


def serialise_comparison(result: ComparisonResult) -> dict[str, Any]:
    inspection = result.inspection
    # With several language pairs, the signatures are keyed by language pair first.
    signatures = {pair: metrics.signatures for pair, metrics in inspection.by_language_pair.items()}
    return {
        "signature": result.signature,
        "input_warnings": list(result.input_warnings),
        "summary": describe_comparison(result)[0],
        "segments": len(result.units.first_segments),
        "repeated_segments": result.units.repeated_count,
        "empty_references": result.empty_reference_count,
        "systems": result.outputs.systems,
        "comparisons": serialise_verdicts(result),
        "ranking": serialise_ranking(result),
        "metric_signatures": inspection.signatures or signatures,
        "flags": result.flags.table[["system", "flag", "segment", "detail"]].to_dict("records"),
        "regressions": list(map(asdict, result.regressions)),
        "notes": list(result.notes),
    }


def serialise_verdicts(result: ComparisonResult) -> list[dict[str, Any]]:
    return [_serialise_pair(pair, result) for pair in result.pair_results.values()]


def _serialise_pair(pair: SystemPairResult, result: ComparisonResult) -> dict[str, Any]:
    verdict, judge, human = pair.verdict, pair.verdict.judge_win_rate, None
    if human_win_rate := verdict.human_win_rate:
        is_recorded = result.samples[verdict.a, verdict.b].is_recorded
        human = _serialise_win_rate(human_win_rate) | {
            "judgments": human_win_rate.judgment_count,
            "unjudged": human_win_rate.unjudged_count,
            "gaps": human_win_rate.gap_count,
            "more_judgments": verdict.more_judgments,
            "sample": "recorded" if is_recorded else "assumed random",
        }
    return {
        "a": verdict.a,
        "b": verdict.b,
        "verdict": verdict.winning_side,
        "leading_side": verdict.leading_side,
        "human_agreement_probability": verdict.human_agreement_probability,
        "significant": verdict.is_significant,
        "more_judgments": verdict.more_judgments,
        "summary": describe_verdict(verdict, result),
        "wins": judge.wins,
        "ties": judge.ties,
        "losses": judge.losses,
        "p_value": verdict.p_value,
        "uncorrected_p_value": verdict.deciding_win_rate.p_value,
        "preference": _serialise_win_rate(judge),
        "human": human,
        "disagreeing_metrics": pair.disagreeing_metrics,
        "drivers": pair.attributions.means,
    }


def _serialise_win_rate(win_rate: WinRate) -> dict[str, Any]:
    return {"estimate": win_rate.estimate, "low": win_rate.low, "high": win_rate.high}


def serialise_ranking(result: ComparisonResult) -> list[dict[str, Any]]:
    return [
        asdict(entry)
        | _serialise_system_metrics(result.inspection, result.outputs.systems.index(entry.system))
        | {"flags": result.flags.counts[entry.system]}
        for entry in result.ranking
    ]


def _serialise_system_metrics(inspection: Inspection, system_index: int) -> dict[str, Any]:
    """Return the JSON metric fields of the system at `system_index` in `inspection`."""
    by_language_pair: dict[str, dict[str, Any]] = {}
    for language_pair, metrics in inspection.by_language_pair.items():
        scores = {name: values[system_index] for name, values in metrics.scores.items()}
        caveat = {"bleu_caveat": metrics.bleu_caveat} if metrics.bleu_caveat else {}
        by_language_pair[language_pair] = scores | caveat
    if inspection.scores or not by_language_pair:
        return next(iter(by_language_pair.values()), {})
    return dict.fromkeys(inspection.metrics) | {"metrics_by_language_pair": by_language_pair}
