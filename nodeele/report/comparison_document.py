"""The sections, charts and segment browser data of a comparison's HTML and LaTeX report."""

import warnings
from itertools import combinations
from typing import Any

import numpy as np

from nodeele.errors import InputError, InputWarning
from nodeele.evaluation.comparison import ComparisonResult, SystemPairResult
from nodeele.evaluation.verdict import Verdict
from nodeele.qe.token_scores import TokenScores, parse_token_columns
from nodeele.report import comparison, content, document
from nodeele.report.document import BAR_CAPTION, BarPanel, Chart, Document, DotPanel, Section
from nodeele.report.highlighting import CSS_CLASSES, highlight_text

_AXIS_LABEL = "segments (%)"
_MAX_DOCUMENTS_PER_SIDE, _MAX_REASONS = 6, 3
# Beyond this many decisions a page opens slowly, and the browser has only the leader's pairs.
_MAX_DECISIONS = 300_000


def build_comparison_document(result: ComparisonResult) -> Document:
    systems, top = result.outputs.systems, result.top_pair.verdict
    is_pair = len(systems) == 2
    details = [
        " against ".join(systems) if is_pair else f"{len(systems)} systems",
        content.format_count(len(result.units.first_segments), "segment"),
        *content.summarise_language_pairs(result.outputs.language_pairs),
        result.judge.label,
    ]
    metrics = comparison.build_metric_tables(result)
    head_to_head = comparison.build_head_to_head_table(result, is_leader_first=True)
    tables = [comparison.build_verdict_table(result), comparison.build_ranking_table(result)]
    tables += [head_to_head, *metrics] if is_pair else [*metrics, head_to_head]
    scope = [f"For the two leaders, {top.a} and {top.b}."] * (not is_pair)
    scope += ["These are the judge's decisions, not the humans'."] * bool(result.samples)
    sections = [
        Section("verdicts", "The numbers", [*tables, comparison.build_attribution_table(result)]),
        Section("breakdown", "Where each wins", _build_breakdown_charts(result), " ".join(scope)),
        Section("flags", "Risk flags", comparison.build_flag_tables(result)),
    ]
    chart = None
    if result.has_differences:
        chart = _build_pair_chart(top) if is_pair else _build_leader_chart(result)
    summary = comparison.summarise_comparison(result)
    return Document(summary, sections, " · ".join(details), chart, systems)


def _build_pair_chart(verdict: Verdict) -> Chart:
    judge, human = verdict.judge_win_rate, verdict.human_win_rate
    bars = BarPanel(document.to_bar_rows({"judge": judge}), (verdict.a, verdict.b), _AXIS_LABEL)
    panels: list[document.Panel] = [bars]
    caption = f"{BAR_CAPTION} If that crosses the dashed line, the lead may be chance."
    if human:
        rows = {"judge": document.to_estimate(judge), "humans": document.to_estimate(human)}
        axis = f"share (%) of {verdict.a}"
        panels.append(DotPanel({"": rows}, axis, reference_value=0.5, highlighted_row="humans"))
    else:
        caption += " The interval is of the judge's share, and leaves out the judge's own errors."
    return Chart("verdict", "Wins, ties and losses", caption, panels)


def _build_leader_chart(result: ComparisonResult) -> Chart:
    leader, *others = (entry.system for entry in result.ranking)
    verdicts = [result.get_pair_result(leader, system).verdict for system in others]
    judge_rows = document.to_bar_rows({v.b: v.judge_win_rate for v in verdicts})
    human_rows = {v.b: document.to_estimate(v.human_win_rate) for v in verdicts if v.human_win_rate}
    bars = BarPanel(judge_rows, (leader, "the other system"), _AXIS_LABEL, "The judge")
    dots = DotPanel({"": human_rows}, f"share (%) of {leader}", "Humans", reference_value=0.5)
    caption = (
        f"{BAR_CAPTION} The verdict is stricter than these lines, as it allows for testing "
        "many pairs and for the judge's own errors."
    )
    title = f"{leader} against each of the others"
    return Chart("verdict", title, caption, [dots, bars] if human_rows else [bars])


def _build_breakdown_charts(result: ComparisonResult) -> list[Chart | None]:
    top, charts = result.top_pair.verdict, []
    if not top.judge_win_rate.wins and not top.judge_win_rate.losses:
        return []
    breakdown, sides = result.top_pair_breakdown, (top.a, top.b)
    lengths = {
        f"{min_length}{f' to {max_length}' * (max_length > min_length)} words": summary
        for (min_length, max_length), summary in breakdown.lengths.items()
    }
    for name, dimension, summaries in (
        ("genre", "genre", {g or content.NO_GENRE: s for g, s in breakdown.genres.items()}),
        ("language", "language pair", {p or "(none)": s for p, s in breakdown.languages.items()}),
        ("length", "the source's length", lengths),
    ):
        panel = BarPanel(document.to_bar_rows(summaries), sides, _AXIS_LABEL)
        title = f"The judge's decisions by {dimension}"
        charts.append(document.build_chart(f"by-{name}", title, BAR_CAPTION, [panel]))
    documents = {
        name or "(no document)": (wins, ties, losses, None)
        for name, wins, ties, losses in breakdown.documents.itertuples()
    }
    return [*charts, _build_document_chart(BarPanel(documents, sides, _AXIS_LABEL))]


def _build_document_chart(panel: BarPanel) -> Chart | None:
    if not panel.rows:
        return None
    table = panel.to_table("The judge's decisions by document").drop_last_column()
    won = [name for name, (wins, _, losses, _) in panel.rows.items() if wins > losses]
    lost = [name for name, (wins, _, losses, _) in panel.rows.items() if wins < losses]
    caption = f"Of {len(panel.rows):,} documents, {len(won):,} go to {panel.sides[0]} "
    caption += f"and {len(lost):,} to {panel.sides[1]}."
    if len(panel.rows) > 2 * _MAX_DOCUMENTS_PER_SIDE:
        selected = won[:_MAX_DOCUMENTS_PER_SIDE] + lost[-_MAX_DOCUMENTS_PER_SIDE:]
        panel = panel.select_rows(selected or list(panel.rows)[:_MAX_DOCUMENTS_PER_SIDE])
        caption += " These are only the most lopsided, as chance alone makes some."
    return Chart("by-document", table.title, caption, [panel], table)


def build_browser_data(result: ComparisonResult) -> dict[str, Any]:
    """Return the texts, flags and decisions of `result` as data for templates/browser.js."""
    outputs, segments, systems = result.outputs, result.outputs.segments, result.outputs.systems
    languages = [pair.partition("-")[::2] for pair in segments["lp"]]
    scores = [_parse_token_scores(result, system) for system in systems]
    sources, references, translations = [], [], []
    texts, columns = outputs.translations.to_numpy(), segments[["source", "references"]].to_numpy()
    for index, (source, all_references) in enumerate(columns):
        source_language, language = languages[index]
        sources.append(highlight_text(source, source_language).to_list())
        references.append([highlight_text(r, language).to_list() for r in all_references if r])
        reference = next(filter(None, all_references), "")
        highlighted_texts = [
            highlight_text(text, language, reference, system_scores[index]).to_list()
            for text, system_scores in zip(texts[index], scores, strict=True)
        ]
        translations.append(highlighted_texts)
    index_by_name = {name: index for index, name in enumerate(outputs.segment_names)}
    flags: dict[str, dict[int, list[list[str]]]] = {system: {} for system in systems}
    for row in result.flags.table.itertuples():
        flags[row.system].setdefault(index_by_name[row.segment], []).append([row.flag, row.detail])
    # Each pair has its higher-ranked system first.
    pairs = list(combinations([entry.system for entry in result.ranking], 2))
    if len(pairs) * len(outputs) > _MAX_DECISIONS:
        pairs = pairs[: len(systems) - 1]
    return {
        "classes": CSS_CLASSES,
        "systems": systems,
        "groups": [*map(content.get_group_display_name, result.top_pair.attributions.group_names)],
        "names": outputs.segment_names.tolist(),
        "genres": segments["genre"].tolist(),
        "documents": segments["doc_id"].tolist(),
        "languages": languages,
        "sources": sources,
        "references": references,
        "outputs": translations,
        "flags": list(flags.values()),
        "pairs": [_serialise_decisions(result.get_pair_result(*pair), systems) for pair in pairs],
        "has_all_pairs": len(pairs) == len(outputs.system_pairs),
        "has_doubts": any(item and item.tokens for system in scores for item in system),
        "has_references": any(references),
    }


def _serialise_decisions(pair: SystemPairResult, systems: list[str]) -> dict[str, Any]:
    groups, attributions = pair.attributions.select_largest(_MAX_REASONS)
    # For each segment: a group, the thousandths that it adds for A, the next group, and so on.
    reasons = np.dstack([groups, np.rint(1000 * attributions)]).reshape(len(attributions), -1)
    return {
        "systems": [systems.index(pair.verdict.a), systems.index(pair.verdict.b)],
        "outcomes": pair.outcomes.tolist(),
        "thousandths": np.rint(1000 * pair.probabilities).astype(int).tolist(),
        "reasons": reasons.astype(int).tolist(),
        "human": pair.human_credits.to_dict(),
    }


def _parse_token_scores(result: ComparisonResult, system: str) -> list[TokenScores | None]:
    outputs = result.outputs
    if cells := {name: frame[system] for name, frame in outputs.token_cells.items()}:
        locations = outputs.segments["name"].map(lambda name: f"{system}, segment {name}")
        try:
            return parse_token_columns(locations.to_frame("location").assign(**cells))
        # The verdict does not depend on these columns, which may hold unrelated data.
        except InputError as error:
            message = f"Low-probability words are not highlighted. {error}"
            warnings.warn(message, InputWarning, stacklevel=2)
    return [None] * len(outputs)
