"""Table builders, JSON serialisation and the scatter plot for the `qe evaluate` report."""

from dataclasses import asdict
from itertools import batched
from typing import Any

import numpy as np

from nodeele.qe.correlation import Correlation, CorrelationResult, LanguagePairResult
from nodeele.report.content import MISSING, ReportSummary, Table, format_p_value, join_names
from nodeele.report.document import Chart, ScatterPanel

_PAIRS_PER_TABLE, _MAX_PANELS, _MAX_POINTS = 6, 12, 3000
_TABLE_TITLE = "Pearson correlation with the human scores"
_LEGEND = "† no other score is significantly stronger (Williams' test at 5%, signs aside)."


def serialise_correlations(result: CorrelationResult) -> dict[str, Any]:
    return {
        "signature": result.signature,
        "input_warnings": list(result.input_warnings),
        "language_pairs": {name: _serialise_pair(pair) for name, pair in result.languages.items()},
        "notes": list(result.notes),
    }


def _serialise_pair(pair: LanguagePairResult) -> dict[str, Any]:
    return {
        "translations": len(pair.human_scores),
        "scores": {name: asdict(correlation) for name, correlation in pair.scores.items()},
        "williams": list(map(asdict, pair.williams_tests)),
    }


def summarise_correlations(result: CorrelationResult) -> ReportSummary:
    pairs = result.languages
    sentences = [_describe_best_score(name, p) for name, p in pairs.items() if _rank_scores(p)]
    if len(pairs) > 1:
        batches = batched(pairs.items(), _PAIRS_PER_TABLE, strict=False)
        tables = [_build_language_table(dict(batch), result) for batch in batches]
    else:
        tables = list(map(_build_detail_table, pairs.values()))
    title, warnings = "Quality estimation", result.input_warnings
    return ReportSummary(title, sentences, tables, result.notes, result.signature, warnings)


def build_scatter_chart(result: CorrelationResult) -> Chart:
    panels, panels_per_pair = [], max(1, _MAX_PANELS // len(result.languages))
    for pair_name, pair in result.languages.items():
        sample = np.random.default_rng(0).permutation(len(pair.human_scores))[:_MAX_POINTS]
        for name in _rank_scores(pair)[:panels_per_pair]:
            x, y = pair.values[name].to_numpy()[sample], pair.human_scores.to_numpy()[sample]
            title = f"{f'{pair_name}: ' * bool(pair_name)}r = {pair.scores[name].r:.3f}"
            panels.append(ScatterPanel(x, y, (name, "human score"), title))
    caption = f"The strongest first, each with up to {_MAX_POINTS:,} translations."
    return Chart("scatter", "Scores against the humans'", caption, panels)


def _rank_scores(pair: LanguagePairResult) -> list[str]:
    """Return the score names with a defined correlation in `pair`, by descending absolute r."""
    strengths = {name: abs(score.r) for name, score in pair.scores.items() if score.r is not None}
    return sorted(strengths, key=lambda name: -strengths[name])


def _describe_best_score(pair_name: str, pair: LanguagePairResult) -> str:
    first, *others = _rank_scores(pair)
    best, scope = pair.scores[first], f" on {pair_name}" * bool(pair_name)
    statistics = f"r = {best.r:.3f} over {best.translations:,} translations "
    statistics += f"(95% interval {_format_correlation_interval(best)})."
    if (best.low or 0) <= 0 <= (best.high or 0):
        return f"No score clearly follows the humans{scope}. For {first}, {statistics}"
    sentence = f"{first} follows the humans{' best' * bool(others)}{scope}: {statistics}"
    if tied_names := [name for name in others if first not in pair.scores[name].outperformed_by]:
        sentence += f" It is not clearly ahead of {join_names(tied_names)}."
    return sentence


def _format_correlation_interval(correlation: Correlation) -> str:
    return MISSING if correlation.r is None else f"{correlation.low:.3f} to {correlation.high:.3f}"


def _format_correlation(pair: LanguagePairResult, name: str) -> str:
    correlation = pair.scores.get(name)
    if correlation is None or correlation.r is None:
        return f"{MISSING} "
    is_among_best = pair.williams_tests and not correlation.outperformed_by
    return f"{correlation.r:.3f}{'†' if is_among_best else ' '}"


def _build_detail_table(pair: LanguagePairResult) -> Table:
    best, rows = _rank_scores(pair)[0], []
    tests = [test for test in pair.williams_tests if best in (test.a, test.b)]
    p_values = {test.b if test.a == best else test.a: test.p_value for test in tests}
    for name, correlation in pair.scores.items():
        estimate = _format_correlation(pair, name), _format_correlation_interval(correlation)
        p_value = format_p_value(p_values[name]) if name in p_values else ""
        rows.append([name, *estimate, f"{correlation.translations:,}", p_value])
    header = ["score", "r ", "95% interval", "translations", "p "]
    table = Table(_TABLE_TITLE, header, rows, f"{_LEGEND} p: that test, against {best}.")
    return table if p_values else table.drop_last_column()


def _build_language_table(pairs: dict[str, LanguagePairResult], result: CorrelationResult) -> Table:
    columns = pairs.values()
    rows = [[name, *(_format_correlation(p, name) for p in columns)] for name in result.score_names]
    rows.append(["translations", *(f"{len(pair.human_scores):,} " for pair in columns)])
    header = ["score", *(f"{name or '(none)'} " for name in pairs)]
    return Table(_TABLE_TITLE, header, rows, _LEGEND)
