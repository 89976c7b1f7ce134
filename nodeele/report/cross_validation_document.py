"""The sections and charts of a cross-validation's HTML and LaTeX report.

The preference, F1, metric, SMOTE and model charts are the five figures of Mouratidis et al. (2021).
"""

from collections.abc import Callable
from dataclasses import replace

from nodeele.corpus.columns import SIDES
from nodeele.evaluation.classification import ClassificationMetrics, SystemSummary
from nodeele.evaluation.cross_validation import CrossValidationResult
from nodeele.evaluation.statistics import Estimate
from nodeele.models.learners import USUAL_WINNER
from nodeele.report import content, cross_validation, document
from nodeele.report.audit import build_agreement_table
from nodeele.report.content import Table, format_interval, format_percent, get_group_display_name
from nodeele.report.cross_validation import DisplayNames, format_accuracy
from nodeele.report.document import Chart, DotPanel, Section, build_chart, format_estimate
from nodeele.report.highlighting import highlight_text

# The key None is the entire corpus.
type MetricsByGenre = dict[str | None, ClassificationMetrics]

_MAX_ERROR_EXAMPLES, _MAX_REASONS, _MAX_FEATURE_GROUPS, _MAX_GENRE_COLUMNS = 10, 3, 12, 8
_MAX_SERIES = 3
_COMPARED_MODELS = ("nodeele", "svm", "rf")
_ACCURACY_AXIS, _SCORE_AXIS = "accuracy (%)", "score (0 to 100)"


def build_cross_validation_document(result: CrossValidationResult) -> document.Document:
    corpus, names = result.data.corpus, content.get_model_display_names(result.metrics_by_model)
    summary = cross_validation.summarise_cross_validation(result, names)
    summary = replace(summary, conclusion=[describe_reliability(result), *summary.conclusion])
    details = [f"{result.judged_pair_count:,} judged pairs"]
    details += content.summarise_language_pairs(corpus.language_pairs)
    details += [f"{len(corpus.systems)} systems"] * bool(corpus.systems)
    details += [f"{len(corpus.genres)} genres"] * (len(corpus.genres) > 1)
    sections, chart = _build_sections(result, names), _build_accuracy_chart(result, names)
    return document.Document(summary, sections, " · ".join(details), chart, corpus.systems)


def _build_sections(result: CrossValidationResult, names: DisplayNames) -> list[Section]:
    subject = names[result.subject]
    *accuracy_tables, measure_table = cross_validation.build_overall_tables(result, names)
    genre_tables = []
    if len(result.metrics_by_genre) <= _MAX_GENRE_COLUMNS:
        genre_tables = cross_validation.build_genre_tables(result, names)
    baselines = (*accuracy_tables, _build_model_chart(result, names), *genre_tables, measure_table)
    systems = (
        _build_preference_chart(result),
        _build_f1_chart(result, subject),
        _build_metric_chart(result, names),
        build_agreement_table(result.annotator_agreement),
    )
    confidence = _build_calibration_chart(result, subject), _build_coverage_chart(result, names)
    learning = _build_feature_group_chart(result), _build_smote_chart(result, subject)
    introduction = f"The pairs on which {subject} was surest and the humans chose the other side. "
    introduction += "Some may be slips of theirs."
    error_indices = result.confident_error_indices[:_MAX_ERROR_EXAMPLES]
    errors = [_build_error_example(result, index) for index in error_indices]
    return [
        Section("accuracy", "Against the baselines", baselines),
        Section("systems", "The systems", systems),
        Section("confidence", "Confidence", confidence),
        Section("labels", "More labels", [_build_learning_curve_chart(result, names)]),
        Section("learning", "What it learns", learning),
        Section("mistakes", "Mistakes", errors, introduction),
    ]


def describe_reliability(result: CrossValidationResult) -> str:
    """Return a sentence comparing the main model of `result` with chance and the best metric."""
    names = content.get_model_display_names(result.metrics_by_model)
    metrics = result.metrics_by_model[result.subject]
    accuracy = format_percent(metrics.accuracy)
    if (metrics.low or 0) <= 0.5:
        return (
            f"Do not rely on this judge: its {accuracy}% agreement with the humans may be no "
            f"better than a coin's (95% interval {format_interval(metrics.low, metrics.high)})."
        )
    best = result.best_metric or USUAL_WINNER
    baseline = f"{names[best]}, the best metric here" if result.best_metric else "the usual winner"
    lead, usual = result.accuracy_differences[best], result.accuracy_differences[USUAL_WINNER]
    comparison = "beats chance, but is not clearly better"
    if lead.significant:
        comparison = "can be trusted more" if lead.lead > 0 else "should be trusted less"
    evidence = f"{accuracy}% against {format_accuracy(result, best)}% agreement with the humans"
    sentence = f"This judge {comparison} than {baseline} ({evidence})"
    if result.best_metric and usual.significant and usual.lead < 0:
        usual_accuracy = format_accuracy(result, USUAL_WINNER)
        sentence += f"; just picking the system that usually wins gets {usual_accuracy}%"
    return f"{sentence}."


def _build_accuracy_chart(result: CrossValidationResult, names: DisplayNames) -> Chart:
    models = cross_validation.select_main_models(result).items()
    estimates = {names[name]: m.accuracy_estimate for name, m in models if m.accuracy_estimate}
    ranked = dict(sorted(estimates.items(), key=lambda entry: -entry[1].value))
    panel = DotPanel(
        {"accuracy": ranked},
        _ACCURACY_AXIS,
        reference_value=0.5,
        highlighted_row=names[result.subject],
    )
    caption = (
        "On pairs where the humans preferred one side, with 95% intervals. The dashed line is "
        "chance. The usual winner reads no text: it picks the system that won more often."
    )
    return Chart("accuracy", "Agreement with the humans", caption, [panel])


def _build_model_chart(result: CrossValidationResult, names: DisplayNames) -> Chart | None:
    # Without genres it would only repeat the accuracy chart.
    if not _has_genres(result):
        return None
    models = [m for m in _COMPARED_MODELS if m in result.metrics_by_model and m != result.subject]
    models = [result.subject, *(models or filter(None, [result.best_metric]))]
    series = {names[m]: _get_accuracies(_get_metrics_by_genre(result, m)) for m in models}
    first, *others = series
    title = f"{first}{' against ' * bool(others)}{' and '.join(others)}, by genre"
    caption = "With 95% intervals. The dashed line is chance."
    panel = DotPanel(series, _ACCURACY_AXIS, reference_value=0.5)
    return build_chart("models-by-genre", title, caption, [panel])


def _build_smote_chart(result: CrossValidationResult, subject: str) -> Chart | None:
    if not result.subject_metrics_without_smote:
        return None
    series = {
        "with SMOTE": _get_accuracies(_get_metrics_by_genre(result, result.subject)),
        "without": _get_accuracies(result.subject_metrics_without_smote),
    }
    caption = f"{subject} on the same folds. SMOTE adds made-up wins for the side that wins less "
    caption += "often, so that knowing the usual winner earns nothing."
    panel = DotPanel(series, _ACCURACY_AXIS, reference_value=0.5)
    return build_chart("smote", "Accuracy with and without SMOTE", caption, [panel])


def _get_metrics_by_genre(result: CrossValidationResult, model: str) -> MetricsByGenre:
    return {
        genre: (result.metrics_by_model if genre is None else result.metrics_by_genre[genre])[model]
        for genre in result.data.corpus.genre_masks
    }


def _get_accuracies(metrics: MetricsByGenre) -> dict[str, Estimate]:
    estimates = {_format_genre(genre): m.accuracy_estimate for genre, m in metrics.items()}
    return {genre: estimate for genre, estimate in estimates.items() if estimate}


def _build_preference_chart(result: CrossValidationResult) -> Chart | None:
    """Return the human win/tie/loss chart of `result`, with one row or panel per genre."""
    axis, systems, panels = "judged pairs (%)", _get_systems(result), []
    if len(systems) == 2:
        win_rates = _collect_by_genre(result, systems[0], lambda summary: summary.human_win_rate)
        rows = document.to_bar_rows(win_rates)
        panels.append(document.BarPanel(rows, (systems[0], systems[1]), axis))
    else:
        for genre, summaries in result.system_summaries.items():
            rows = document.to_bar_rows({name: s.human_win_rate for name, s in summaries.items()})
            title = _get_panel_title(result, genre)
            panels.append(document.BarPanel(rows, ("wins", "losses"), axis, title))
    title = "What the humans preferred" + ", by genre" * _has_genres(result)
    return build_chart("human-preference", title, document.BAR_CAPTION, panels)


def _build_f1_chart(result: CrossValidationResult, subject: str) -> Chart | None:
    axis, panels = "F1 (%)", []
    if _has_series_per_system(result):
        panels.append(DotPanel(_collect_series(result, lambda summary: summary.f1), axis))
    else:
        for genre, summaries in result.system_summaries.items():
            estimates = {system: summary.f1 for system, summary in summaries.items() if summary.f1}
            panels.append(DotPanel({axis: estimates}, axis, _get_panel_title(result, genre)))
    caption = f"How well {subject} finds the pairs that a system wins. "
    caption += "It is lower for a system that seldom does."
    return build_chart("f1", "F1 by system" + " and genre" * _has_genres(result), caption, panels)


def _build_metric_chart(result: CrossValidationResult, names: DisplayNames) -> Chart | None:
    metrics, panels = [m for m in ("bleu", "meteor") if m in result.data.metric_scores], []
    if _has_series_per_system(result):
        for metric in metrics:
            series = _collect_series(result, lambda summary, m=metric: summary.metrics[m])
            panels.append(DotPanel(series, _SCORE_AXIS, names[metric]))
    else:
        for genre, summaries in result.system_summaries.items():
            series = {names[m]: {n: s.metrics[m] for n, s in summaries.items()} for m in metrics}
            panels.append(DotPanel(series, _SCORE_AXIS, _get_panel_title(result, genre)))
    title = "BLEU and METEOR by system" + " and genre" * _has_genres(result)
    caption = "Means of the segments' scores, so the BLEU is not that of the whole corpus."
    return build_chart("metrics", title, caption, panels)


def _collect_series(
    result: CrossValidationResult, get_estimate: Callable[..., Estimate | None]
) -> dict[str, dict[str, Estimate]]:
    """Return `get_estimate` by system and genre of `result`, omitting systems without estimates."""
    series = {name: _collect_by_genre(result, name, get_estimate) for name in _get_systems(result)}
    return {system: estimates for system, estimates in series.items() if estimates}


def _collect_by_genre[T](
    result: CrossValidationResult, system: str, get_value: Callable[[SystemSummary], T | None]
) -> dict[str, T]:
    """Return `get_value` of the summary of `system` for each genre in which it is defined."""
    return {
        _format_genre(genre): value
        for genre, summaries in result.system_summaries.items()
        if system in summaries and (value := get_value(summaries[system]))
    }


def _get_systems(result: CrossValidationResult) -> list[str]:
    return list(result.system_summaries.get(None, ()))


def _has_genres(result: CrossValidationResult) -> bool:
    return len(result.metrics_by_genre) > 1


def _has_series_per_system(result: CrossValidationResult) -> bool:
    """Return whether the dot plots of `result` have one series per system and one row per genre."""
    return _has_genres(result) and len(_get_systems(result)) <= _MAX_SERIES


def _get_panel_title(result: CrossValidationResult, genre: str | None) -> str:
    return _format_genre(genre) if _has_genres(result) else ""


def _format_genre(genre: str | None) -> str:
    return "(all)" if genre is None else genre or content.NO_GENRE


def _build_calibration_chart(result: CrossValidationResult, subject: str) -> Chart | None:
    if not (points := result.calibration_curve):
        return None
    series = {subject: {point.x: point.accuracy for point in points}}
    panel = document.CurvePanel(series, ("its confidence (%)", _ACCURACY_AXIS), has_diagonal=True)
    rows = [[format_percent(p.x), f"{p.pair_count:,}", format_estimate(p.accuracy)] for p in points]
    table = Table("Calibration", ["confidence", "pairs", "accuracy"], rows, text_column_count=0)
    title = "Calibration: is it as right as it is sure?"
    caption = "Equally many pairs make each point. Below the dashed line the judge is surer than "
    caption += "it should be, and above it less sure."
    return Chart("calibration", title, caption, [panel], table)


def _build_coverage_chart(result: CrossValidationResult, names: DisplayNames) -> Chart | None:
    curves, rows = result.coverage_curves, []
    if not (points := curves[result.subject]):
        return None
    series = {names[n]: {p.x: p.accuracy for p in curve} for n, curve in curves.items() if curve}
    for point in points:
        accuracies = [format_estimate(curve.get(point.x)) for curve in series.values()]
        rows.append([format_percent(point.x), format_percent(point.min_confidence), *accuracies])
    header = ["% kept", "least confidence", *series]
    table = Table("Accuracy on the most confident pairs", header, rows, text_column_count=0)
    half = next(point for point in points if point.x == 0.5)
    caption = (
        f"On the half of the pairs where its confidence is {format_percent(half.min_confidence)}% "
        f"or more, it is right on {format_percent(half.accuracy.value)}%. The band is its 95% "
        "interval."
    )
    panel = document.CurvePanel(series, ("pairs kept (%)", _ACCURACY_AXIS))
    return Chart("coverage", "Accuracy when only confident pairs are kept", caption, [panel], table)


def _build_learning_curve_chart(result: CrossValidationResult, names: DisplayNames) -> Chart | None:
    if not (curve := result.learning_curve):
        return None
    rows = {cross_validation.format_training_size(point): point.accuracy for point in curve.points}
    best_accuracy, caption = None, cross_validation.describe_learning_curve(curve)
    if best := result.best_metric:
        best_accuracy = result.metrics_by_model[best].accuracy
        caption += f" The dashed line is {names[best]}, the best metric here."
    panel = DotPanel(
        {"accuracy": rows},
        _ACCURACY_AXIS,
        reference_value=best_accuracy,
        highlighted_row=list(rows)[-1],
    )
    table = cross_validation.build_learning_curve_table(curve)
    return Chart("learning-curve", "Accuracy by training pairs", caption, [panel], table)


def _build_feature_group_chart(result: CrossValidationResult) -> Chart | None:
    effects = {get_group_display_name(g): effect for g, effect in result.group_effects.items()}
    panel = DotPanel({"points": effects}, "points towards the humans' side", reference_value=0)
    caption = "What each adds, on unseen pairs, to the judge's probability for the side that the "
    caption += "humans chose. Groups that say the same share the credit."
    chart = build_chart("feature-groups", "Which groups of features matter", caption, [panel])
    largest = sorted(effects, key=lambda group: -abs(effects[group].value))[:_MAX_FEATURE_GROUPS]
    return chart and replace(chart, panels=[panel.select_rows(largest)])


def _build_error_example(result: CrossValidationResult, index: int) -> document.ExampleSegment:
    """Return the misclassified pair at `index` in `result`, with its feature group attributions."""
    pair, outputs, reasons = result.data.corpus.pairs.iloc[index], [], ""
    source_language, _, language = pair["lp"].partition("-")
    reference = next(filter(None, pair["references"]), "")
    probability = result.subject_predictions.probabilities[index]
    judge_remark = f"the judge's choice, {max(probability, 1 - probability):.0%} sure"
    for side in sorted(SIDES, key=lambda side: pair["label"] != side):
        text = highlight_text(pair[f"translation_{side}"], language, reference)
        remark = "the humans' choice" if pair["label"] == side else judge_remark
        outputs.append((pair[f"system_{side}"] or side.upper(), text, remark))
    if (attributions := result.fold_results.attributions) is not None:
        errors = -attributions.values[index] * result.truth.outcomes[index]
        groups = list(map(get_group_display_name, attributions.group_names))
        if order := [i for i in (-errors).argsort()[:_MAX_REASONS] if errors[i] >= 0.005]:
            entries = (f"{groups[i]} {100 * errors[i]:.0f}" for i in order)
            reasons = f"What misled it, in points: {', '.join(entries)}"
    location = " · ".join(filter(None, pair[["genre", "doc_id", "seg_id"]]))
    source = highlight_text(pair["source"], source_language)
    reference_text = highlight_text(reference, language) if reference else None
    return document.ExampleSegment(location, pair["lp"], source, reference_text, outputs, reasons)
